//! A file for each key.

use std::{
    fs::{DirBuilder, File},
    io::Write,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::Path,
};

use crate::{Result, files::access};

/// A file that is cut short by a crash is harmless, since nothing names it yet.
pub(crate) async fn put(dir: &Path, name: String, text: String) -> Result<()> {
    let (path, dir) = (dir.join(name), dir.to_owned());
    let write = move |path: &Path| {
        DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
        writeln!(file, "{text}").and_then(|()| file.sync_all())?;
        dir.canonicalize()?.ancestors().take(2).try_for_each(|dir| File::open(dir)?.sync_all())
    };
    access(&path, write).await
}
