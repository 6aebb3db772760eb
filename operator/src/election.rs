//! One replica acts at a time, by a Lease.

use std::time::Duration;

use kube_lease_manager::{LeaseManager, LeaseManagerBuilder};
use tokio::time::{sleep, timeout};

use crate::{Config, Error, Result};

const LEASE: &str = "varve-operator";
const LEASE_SECONDS: u64 = 15;
/// It is renewed with this much of it left.
const GRACE_SECONDS: u64 = 10;
const RETRY_PAUSE: Duration = Duration::from_secs(2);

pub(crate) struct Election(LeaseManager);

impl Election {
    pub(crate) async fn new(client: kube::Client, config: &Config) -> Result<Self> {
        let builder =
            LeaseManagerBuilder::new(client, LEASE).with_namespace(&config.namespace).with_identity(&config.identity);
        let manager = builder.with_duration(LEASE_SECONDS).with_grace(GRACE_SECONDS).build().await;
        manager.map(Self).map_err(|error| Error::Waiting(format!("cannot use the Lease {LEASE}: {error}")))
    }

    pub(crate) async fn win(&self) {
        loop {
            match self.0.changed().await {
                Ok(true) => return,
                Ok(false) => {}
                Err(error) => {
                    tracing::warn!("cannot stand for election: {error}");
                    sleep(RETRY_PAUSE).await;
                }
            }
        }
    }

    /// Renews the lease until that fails. The process then ends, so that nothing that it has begun goes on.
    pub(crate) async fn lose(&self) -> Error {
        Error::Deposed(
            self.0.changed().await.map_or_else(|error| error.to_string(), |_| "another has the lease".into()),
        )
    }

    /// It only spares the successor a wait.
    pub(crate) async fn resign(&self) {
        _ = timeout(RETRY_PAUSE, self.0.release()).await;
    }
}
