//! File access that cannot hold up the control plane: a folder that replicas share may be on a server that hangs.

use std::{fs, io, path::Path, time::Duration};

use tokio::{sync::Semaphore, task::spawn_blocking, time::timeout};

use crate::{KeyStoreError, Result};

const DEADLINE: Duration = Duration::from_secs(5);
/// The most threads that a hung filesystem can keep.
static THREADS: Semaphore = Semaphore::const_new(4);

pub(crate) async fn access<T: Send + 'static>(
    path: &Path,
    work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> Result<T> {
    let owned = path.to_owned();
    let run = async {
        let permit = THREADS.acquire().await;
        spawn_blocking(move || (work(&owned), permit).0).await.map_err(io::Error::other)?
    };
    let outcome = timeout(DEADLINE, run).await.unwrap_or(Err(io::ErrorKind::TimedOut.into()));
    outcome.map_err(|error| KeyStoreError::File { path: path.into(), cause: error.kind() })
}

/// Without the space and the byte-order mark that editors put around a value.
pub(crate) async fn read(path: &Path) -> Result<String> {
    Ok(access(path, |path| fs::read_to_string(path)).await?.trim_start_matches('\u{feff}').trim().into())
}

pub(crate) async fn read_if_there(path: &Path) -> Result<Option<String>> {
    match read(path).await {
        Err(KeyStoreError::File { cause: io::ErrorKind::NotFound, .. }) => Ok(None),
        outcome => outcome.map(|text| Some(text).filter(|text| !text.is_empty())),
    }
}
