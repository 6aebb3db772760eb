//! One of several control planes on one etcd. It follows until it is elected, leads until it is deposed, and repeats.
//!
//! - Each stint in either role has a runtime of its own. Ending it ends every connection, session and steering task
//!   at once, so nothing of a lost term lives on. The port stays open throughout.
//! - The election runs on the caller's runtime, where a busy leader cannot hold up its own lease.
//! - A term starts from the store alone. Nodes report the rest again.

use std::{convert::Infallible, fs, net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use tokio::{sync::watch, time::sleep};
use tonic::{Status, service::Routes};
use tracing::{info, warn};
use varve_key_store::KeyStores;

use crate::{
    PlaneError, ServerError,
    plane::Plane,
    port::Port,
    runtimes::stint,
    server::routes,
    store::{Etcd, EtcdConfig, StoreError, Term},
};

/// Gives the others the first try, in case the trouble is this replica's own.
const PAUSE_AFTER_TERM: Duration = Duration::from_millis(100);

#[derive(Clone, Debug)]
pub struct ReplicaConfig {
    pub listen: SocketAddr,
    /// Holds `ca.crt`, `tls.crt` and `tls.key`.
    pub tls_dir: PathBuf,
    pub etcd: EtcdConfig,
    /// All replicas need the same ones.
    pub key_stores: KeyStores,
}

pub struct Replica {
    port: Arc<Port>,
    etcd: Etcd,
    key_stores: KeyStores,
    /// What the others call it.
    name: String,
}

impl Replica {
    /// It does not wait for etcd.
    pub async fn bind(config: &ReplicaConfig) -> Result<Self, ServerError> {
        let etcd = Etcd::new(&config.etcd).await?;
        let port = Arc::new(Port::bind(config.listen, &config.tls_dir)?);
        let name = match (port.address(), fs::read_to_string("/proc/sys/kernel/hostname")) {
            (address, Ok(host)) if address.ip().is_unspecified() => format!("{}:{}", host.trim(), address.port()),
            (address, _) => address.to_string(),
        };
        Ok(Self { port, etcd, key_stores: config.key_stores.clone(), name })
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// Serves until `stop`, and then resigns if it leads.
    pub async fn serve(self, stop: impl Future<Output = ()>) -> Result<(), ServerError> {
        tokio::pin!(stop);
        loop {
            let term = tokio::select! {
                term = self.follow() => term?,
                () = &mut stop => return Ok(()),
            };
            info!("elected");
            let lost = tokio::select! {
                reason = term.hold() => Ok(Some(reason)),
                reason = self.lead(&term) => reason.map(Some),
                () = &mut stop => Ok(None),
            };
            term.resign().await;
            let Some(reason) = lost? else { return Ok(()) };
            warn!("this replica no longer leads: {reason}");
            sleep(PAUSE_AFTER_TERM).await;
        }
    }

    async fn follow(&self) -> Result<Term, ServerError> {
        let (news, latest) = watch::channel("it has not heard from etcd yet".to_owned());
        let refuse = move || Err(Status::unavailable(format!("this replica does not lead: {}", *latest.borrow())));
        let port = Arc::clone(&self.port);
        tokio::select! {
            term = self.etcd.campaign(&self.name, |reason| _ = news.send_replace(reason.to_owned())) => Ok(term),
            failure = stint(async move { port.serve(Routes::default(), refuse).await }) => failure.map(|never| match never {}),
        }
    }

    /// Returns why it cannot, if another term may do better.
    async fn lead(&self, term: &Term) -> Result<String, ServerError> {
        let (store, lease, port) = (Arc::new(term.store()), term.lease(), Arc::clone(&self.port));
        // A process that was frozen may get to a call before it gets to its timers.
        let admit = move || match lease.is_held() {
            true => Ok(()),
            false => Err(Status::unavailable("this replica does not lead: its lease has ended")),
        };
        let key_stores = self.key_stores.clone();
        stint(async move {
            match Plane::open(store).await {
                Ok(plane) => port.serve(routes(plane, key_stores), admit).await.map(|never: Infallible| match never {}),
                Err(cause @ PlaneError::Store(StoreError::Damaged { .. } | StoreError::NewerFormat { .. })) => {
                    Err(ServerError::Load(cause))
                }
                Err(passing) => Ok(passing.to_string()),
            }
        })
        .await
    }
}
