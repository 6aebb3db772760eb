//! Keeping each staged volume connected to all of its exports, and to no others.
//!
//! Volumes that share a subsystem share its paths, which end only when their nodes have nothing left for the worker.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use tokio::{
    net::TcpStream,
    sync::watch,
    time::{sleep, timeout},
};
use tonic::Status;
use varve_proto::{
    mirror::{Contact, Mirror},
    names::is_shared_nqn,
    v1 as api,
};
use varve_types::ChapKeys;

use super::{
    Worker, blocking,
    fabrics::{Controller, OPTIONS},
    publish::is_in_use,
};

/// The kernel connects one path at a time, and would hold up all others for minutes on an address that is silent.
const KNOCK_DEADLINE: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_secs(2);
/// The kernel deletes a path that a node refuses, and nothing tells of that.
const CHECK_INTERVAL: Duration = Duration::from_secs(30);

fn addresses(volume: &api::Volume) -> Vec<SocketAddr> {
    let address =
        |export: &api::Export| Some(SocketAddr::new(export.address.parse().ok()?, export.port.try_into().ok()?));
    volume.exports.iter().filter_map(address).collect()
}

pub(super) async fn connect(
    nqn: &str,
    host_nqn: &str,
    keys: Option<ChapKeys>,
    address: SocketAddr,
    options: &str,
) -> io::Result<()> {
    timeout(KNOCK_DEADLINE, TcpStream::connect(address)).await??;
    let [nqn, host_nqn, options] = [nqn, host_nqn, options].map(str::to_owned);
    blocking(move || Controller::connect(&nqn, &host_nqn, keys.as_ref(), address, &options)).await
}

/// A node that is gone cannot end the path to a shared subsystem, and the kernel would try it for ever.
fn drop_forsaken(host_nqn: &str, wanted: &BTreeSet<String>) {
    let paths = Controller::matching(|nqn| is_shared_nqn(nqn) && !wanted.contains(nqn), host_nqn);
    for path in paths.iter().filter(|path| !path.is_live() && !path.devices().iter().any(is_in_use)) {
        let outcome = path.disconnect();
        tracing::info!(address = ?path.address, ?outcome, "disconnected a path that no volume needs");
    }
}

impl Worker {
    async fn keys(&self, volume: &api::Volume) -> Result<Option<ChapKeys>, Status> {
        if !volume.options.unwrap_or_default().authenticated() {
            return Ok(None);
        }
        let (cluster, name, host_nqn) = (volume.cluster_id.clone(), volume.id.clone(), self.host_nqn.clone());
        Ok(self.client.get_host_keys(api::GetHostKeysRequest { cluster, name, host_nqn }).await?.try_into()?)
    }

    /// Returns what went wrong with each path that is still missing.
    pub(super) async fn connect_paths(&self, volume: &api::Volume) -> Vec<String> {
        let (present, mut missing, mut troubles) =
            (Controller::all(&volume.nqn, &self.host_nqn), addresses(volume), Vec::new());
        missing.retain(|address| !present.iter().any(|path| path.address == Some(*address)));
        let keys = match if missing.is_empty() { Ok(None) } else { self.keys(volume).await } {
            Ok(keys) => keys,
            Err(status) => return vec![format!("its keys: {}", status.message())],
        };
        for address in missing {
            match connect(&volume.nqn, &self.host_nqn, keys.clone(), address, OPTIONS).await {
                Ok(()) => tracing::info!(volume = volume.name, %address, "connected a path"),
                Err(error) => troubles.push(format!("{address}: {error}")),
            }
        }
        volume.identity.parse().into_iter().for_each(super::nfs::limit_patience);
        troubles
    }

    pub(super) async fn tend_paths(self: Arc<Self>) {
        let (sender, mut mirror) = watch::channel(Mirror::default());
        let follow = Mirror::follow(&self.client, api::WatchRequest { host_nqn: self.host_nqn.clone() }, &sender);
        let tend = async {
            loop {
                let (volumes, is_following): (Vec<_>, _) = {
                    let mirror = mirror.borrow_and_update();
                    let is_following = mirror.contact == Contact::Following;
                    let current = mirror.clusters.values().filter(|_| is_following);
                    (current.flat_map(|cluster| cluster.volumes.values().cloned()).collect(), is_following)
                };
                let mut subsystems = BTreeMap::<_, Vec<_>>::new();
                volumes.iter().for_each(|volume| subsystems.entry(&volume.nqn).or_default().push(volume));
                let tended =
                    futures_util::future::join_all(subsystems.values().map(|volumes| self.tend(volumes))).await;
                if is_following {
                    let (host_nqn, wanted) = (self.host_nqn.clone(), subsystems.into_keys().cloned().collect());
                    blocking(move || drop_forsaken(&host_nqn, &wanted)).await;
                }
                tokio::select! {
                    _ = mirror.changed() => {}
                    () = self.staged.notified() => {}
                    () = sleep(if tended.contains(&false) { RETRY_PAUSE } else { CHECK_INTERVAL }) => {}
                }
            }
        };
        tokio::select! {
            never = follow => match never {},
            () = tend => {}
        }
    }

    /// For the volumes of one subsystem. False if something is left to do.
    async fn tend(&self, volumes: &[&api::Volume]) -> bool {
        let [volume, ..] = volumes else { return true };
        let wanted: BTreeSet<_> = volumes.iter().flat_map(|volume| addresses(volume)).collect();
        let is_wanted = |path: &Controller| path.address.is_some_and(|address| wanted.contains(&address));
        let is_right =
            |paths: &[Controller]| paths.is_empty() || paths.len() == wanted.len() && paths.iter().all(is_wanted);
        // Without any path it is not staged here. That is looked at again in its turn, since it may be being unstaged.
        if is_right(&Controller::all(&volume.nqn, &self.host_nqn)) {
            return true;
        }
        let Ok(_turn) = self.turns.take(&volume.identity).await else { return false };
        if is_right(&Controller::all(&volume.nqn, &self.host_nqn)) {
            return true;
        }
        for volume in volumes {
            self.connect_paths(volume).await;
        }
        let (kept, stale): (Vec<_>, Vec<_>) =
            Controller::all(&volume.nqn, &self.host_nqn).into_iter().partition(is_wanted);
        // The block device goes with the last path. A live one ends by itself when its node drops the export.
        let live: Vec<_> = kept.iter().filter(|path| path.is_live()).filter_map(|path| path.address).collect();
        let all_are_reached = volumes.iter().all(|volume| addresses(volume).iter().any(|it| live.contains(it)));
        for path in stale.into_iter().filter(|path| !path.is_live() && all_are_reached) {
            let address = path.address;
            let outcome = blocking(move || path.disconnect()).await;
            tracing::info!(volume = volume.name, ?address, ?outcome, "disconnected a path that is no longer exported");
        }
        is_right(&Controller::all(&volume.nqn, &self.host_nqn))
    }
}
