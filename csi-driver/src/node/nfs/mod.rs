//! Shared filesystems: serving those that the operator has given this worker, and mounting any.
//!
//! - A volume has one server. The operator revokes a server's NQN before it grants the next, and none is granted twice.
//! - A worker is never connected to a volume both as its server and as a client. The kernel would take the two for
//!   paths to one device, and a server that was fenced could write through the other.
//! - Each start of nfsd takes the volume's reservation afresh, which fences every client that has an older layout.

mod client;
mod ioctls;
mod nfsd;
mod relay;
mod server;
mod tracking;

use std::{
    collections::HashMap,
    pin::pin,
    sync::{Arc, Mutex},
};

use futures_util::StreamExt;
use kube::{
    Api, ResourceExt,
    runtime::{WatchStreamExt, reflector, watcher},
};
use tokio::sync::watch;
use varve_crds::{NFSExport, nfs_export::Phase};
use varve_proto::turns::Turns;
use varve_types::VolumeId;

pub(super) use self::client::limit_patience;
use super::{Worker, device::attribute};

pub(super) struct Sharing {
    /// As a client.
    worker: Arc<Worker>,
    exports: Api<NFSExport>,
    known: reflector::Store<NFSExport>,
    /// A volume's is taken for as long as this worker serves it, or is still letting go of it.
    tenures: Turns,
    links: Mutex<HashMap<VolumeId, client::Link>>,
}

/// Linux has SCSI layouts on NVMe from 6.11 on, as a server and as a client.
fn kernel_has_layouts() -> bool {
    let release = attribute("/proc/sys/kernel".as_ref(), "osrelease");
    release.split(['.', '-']).map_while(|part| part.parse().ok()).collect::<Vec<u32>>() >= vec![6, 11]
}

impl Sharing {
    pub(super) fn start(worker: Arc<Worker>, exports: Api<NFSExport>) -> Arc<Self> {
        client::remove_old_links();
        let (known, writer) = reflector::store();
        let sharing = Arc::new(Self { worker, exports, known, tenures: Turns::default(), links: Mutex::default() });
        tokio::spawn(sharing.clone().follow(writer));
        sharing
    }

    async fn follow(self: Arc<Self>, writer: reflector::store::Writer<NFSExport>) {
        let mut events =
            pin!(watcher(self.exports.clone(), watcher::Config::default()).default_backoff().reflect(writer));
        // By the export's uid and the server's NQN. A server stops when its entry goes.
        let mut servers = HashMap::<_, watch::Sender<Arc<NFSExport>>>::new();
        let mut starts = HashMap::new();
        while let Some(event) = events.next().await {
            if let Err(error) = event {
                tracing::warn!("cannot watch the NFS exports: {error}");
                continue;
            }
            let (mut before, earlier_starts) = (std::mem::take(&mut servers), std::mem::take(&mut starts));
            for export in self.known.state() {
                let status = export.status.clone().unwrap_or_default();
                if let Some(nqn) =
                    status.server_nqn().filter(|_| status.mds_node_name.as_ref() == Some(&self.worker.name))
                {
                    let key = (export.uid(), nqn.clone());
                    let sender = before.remove(&key).unwrap_or_else(|| {
                        let (sender, receiver) = watch::channel(export.clone());
                        tokio::spawn(self.clone().serve(nqn, receiver));
                        sender
                    });
                    sender
                        .send_if_modified(|present| !Arc::ptr_eq(&std::mem::replace(present, export.clone()), &export));
                    servers.insert(key, sender);
                }
                // After either, clients have to look the device up again.
                let start = (status.phase == Some(Phase::Ready)).then_some((status.serving_since, status.size_bytes));
                if start.is_some() && earlier_starts.get(&export.uid()) != Some(&start) {
                    tokio::spawn(self.clone().refresh(export.clone()));
                }
                starts.insert(export.uid(), start);
            }
        }
    }
}
