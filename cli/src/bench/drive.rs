//! The volume as bench uses it: all its paths, with the timing of the printed connect lines.

use std::{net::SocketAddr, rc::Rc, time::Duration};

use anyhow::{Context, Result};
use bytes::Bytes;
use varve_io::{Network, Runtime};
use varve_nvme::host::{Multipath, Options, Persistence};

use super::progress::Progress;

const KEEP_ALIVE: Duration = Duration::from_secs(2);
const RECONNECT_DELAY: Duration = Duration::from_secs(1);

/// How to reach a volume.
pub(super) struct Access {
    pub(super) options: Options,
    /// How long the volume may be out of reach, at the start or for one command.
    pub(super) patience: Duration,
}

pub(super) struct Drive {
    pub(super) runtime: Rc<dyn Runtime>,
    pub(super) host: Multipath,
    pub(super) progress: Rc<Progress>,
}

impl Drive {
    pub(super) async fn connect(
        runtime: Rc<dyn Runtime>,
        network: Rc<dyn Network>,
        paths: &[SocketAddr],
        nqn: &str,
        access: &Access,
        progress: Rc<Progress>,
    ) -> Result<Self> {
        let options = Options { keep_alive: KEEP_ALIVE, ..access.options.clone() };
        let persistence = Persistence { reconnect_delay: RECONNECT_DELAY, patience: access.patience };
        let host = Multipath::connect(runtime.clone(), network, paths, nqn, &options, persistence).await?;
        Ok(Self { runtime, host, progress })
    }

    pub(super) async fn read(&self, offset: u64, len: u32) -> Result<Bytes> {
        let data = self.host.read(offset, len).await.with_context(|| format!("at offset {offset}"))?;
        self.progress.add(len.into());
        Ok(data)
    }

    pub(super) async fn write(&self, offset: u64, data: Bytes) -> Result<()> {
        let len = data.len() as u64;
        self.host.write(offset, data).await.with_context(|| format!("at offset {offset}"))?;
        self.progress.add(len);
        Ok(())
    }
}
