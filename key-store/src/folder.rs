//! A file for each key.

use std::{
    fs::{DirBuilder, File},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::Path,
};

use crate::{KeyStoreError, Result};

/// A file that is cut short by a crash is harmless, since nothing names it yet.
pub(crate) async fn put(dir: &Path, name: String, text: String) -> Result<()> {
    let (path, dir) = (dir.join(&name), dir.to_owned());
    let write = move || {
        DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(dir.join(name))?;
        writeln!(file, "{text}").and_then(|()| file.sync_all())?;
        dir.canonicalize()?.ancestors().take(2).try_for_each(|dir| File::open(dir)?.sync_all())
    };
    let outcome = tokio::task::spawn_blocking(write).await.unwrap_or_else(|error| Err(io::Error::other(error)));
    outcome.map_err(|error| KeyStoreError::File { path, cause: error.kind() })
}
