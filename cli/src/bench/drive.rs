//! The volume as bench uses it: one controller on the path that serves I/O, with a host's patience.

use std::{net::SocketAddr, rc::Rc, time::Duration};

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use varve_io::{Network, Runtime};
use varve_nvme::host::{Controller, Error, Options};

use super::progress::Progress;

/// How long the volume may be out of reach, at the start or for one command.
const PATIENCE: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

pub(super) struct Drive {
    pub(super) runtime: Rc<dyn Runtime>,
    pub(super) controller: Controller,
    pub(super) progress: Rc<Progress>,
}

impl Drive {
    /// Tries `paths` in order, again and again, until one serves I/O. If none does, the error is the first one's.
    ///
    /// Even a refusal is tried again: a node may not have heard of a new host yet.
    pub(super) async fn connect(
        runtime: Rc<dyn Runtime>,
        network: &dyn Network,
        paths: &[SocketAddr],
        nqn: &str,
        options: &Options,
        progress: Rc<Progress>,
    ) -> Result<Self> {
        let mut obstacle = anyhow!("no node answers");
        let search = async {
            loop {
                for &path in paths {
                    let failure = match try_path(&runtime, network, path, nqn, options).await {
                        Ok(Some(controller)) => return controller,
                        Ok(None) => anyhow!("the path through {path} is inaccessible"),
                        Err(error) => error.into(),
                    };
                    if path == paths[0] {
                        obstacle = failure;
                    }
                }
                runtime.sleep(RETRY_INTERVAL).await;
            }
        };
        match runtime.timeout(PATIENCE, search).await {
            Some(controller) => Ok(Self { runtime, controller, progress }),
            None => Err(obstacle.context(format!("no path served the volume within {PATIENCE:?}"))),
        }
    }

    pub(super) async fn read(&self, offset: u64, len: u32) -> Result<Bytes> {
        self.persist(offset, len.into(), async || self.controller.read(offset, len).await).await
    }

    pub(super) async fn write(&self, offset: u64, data: Bytes) -> Result<()> {
        self.persist(offset, data.len() as u64, async || self.controller.write(offset, data.clone()).await).await
    }

    /// Repeats a command that meets a path error, as a host would, so that a pause shows as latency.
    async fn persist<T>(&self, offset: u64, len: u64, command: impl AsyncFn() -> Result<T, Error>) -> Result<T> {
        let mut deadline = None;
        loop {
            match command().await {
                Ok(value) => {
                    self.progress.add(len);
                    return Ok(value);
                }
                Err(Error::Failed { status, .. })
                    if status.is_path_error()
                        && self.runtime.now() < *deadline.get_or_insert(self.runtime.now() + PATIENCE) =>
                {
                    self.runtime.sleep(RETRY_INTERVAL).await;
                }
                Err(error) => return Err(error).with_context(|| format!("at offset {offset}")),
            }
        }
    }
}

/// `None` if the path is inaccessible.
async fn try_path(
    runtime: &Rc<dyn Runtime>,
    network: &dyn Network,
    path: SocketAddr,
    nqn: &str,
    options: &Options,
) -> Result<Option<Controller>, Error> {
    /// Short enough that a silent node leaves time for the others.
    const TIMEOUT: Duration = Duration::from_secs(5);
    let attempt = async {
        let controller = Controller::connect(runtime.clone(), network, path, nqn, options).await?;
        Ok(controller.is_accessible().await?.then_some(controller))
    };
    runtime.timeout(TIMEOUT, attempt).await.unwrap_or(Err(Error::TimedOut(TIMEOUT)))
}
