//! The stream of changes. Each caller costs a hash for every volume that it follows, and one message in flight.

use std::{
    collections::{BTreeMap, HashMap},
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{sync::mpsc, time::sleep};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;
use varve_proto::v1;
use varve_types::{ClusterId, VolumeId};

use super::{backups, describe};
use crate::{decide::health::Assessor, model::Cluster, plane::Plane};

const SHORTEST_REST: Duration = Duration::from_millis(200);
/// A stream gets at most this part of the time during which the state can be held.
const REST_FACTOR: u32 = 50;
/// And all streams of one kind together this part.
const SHARED_REST_FACTOR: u32 = 8;
/// One look that was kept off the processor must not leave a host without news for longer than a migration waits.
const LONGEST_SHARED_REST: Duration = Duration::from_secs(10);

/// Each open stream holds a clone of its kind's. Those of hosts are many and cheap, and must not slow the operator's.
#[derive(Default)]
pub(crate) struct Watchers {
    of_hosts: Arc<()>,
    of_everything: Arc<()>,
}

pub(super) type Stream = ReceiverStream<Result<v1::Changes, Status>>;

/// What the caller has been told of one cluster.
#[derive(Default)]
struct Told {
    overview: Option<v1::Overview>,
    volumes: HashMap<VolumeId, u64>,
    hasher: RandomState,
}

impl Told {
    fn catch_up(&mut self, cluster: &Cluster, host: &str) -> v1::ClusterChanges {
        let overview = host.is_empty().then(|| v1::Overview {
            status: Some(describe::status(cluster)),
            nodes: describe::nodes(cluster),
            pools: describe::pools(cluster),
            protection: Some(backups::protection(cluster)),
        });
        let mut changes = v1::ClusterChanges { id: cluster.spec.id.to_string(), ..Default::default() };
        if overview != self.overview {
            (changes.overview, self.overview) = (overview.clone(), overview);
        }
        let (mut before, mut assessor) = (std::mem::take(&mut self.volumes), None);
        let visible = cluster.volumes.values().filter(|volume| !volume.is_hidden);
        for stored in visible.filter(|volume| host.is_empty() || volume.hosts.contains(host)) {
            let assessor = assessor.get_or_insert_with(|| Assessor::new(cluster));
            let volume = v1::Volume { stats: None, ..describe::assessed_volume(cluster, stored, assessor) };
            let hash = self.hasher.hash_one(prost::Message::encode_to_vec(&volume));
            self.volumes.insert(stored.id, hash);
            if before.remove(&stored.id) != Some(hash) {
                changes.volumes.push(volume);
            }
        }
        changes.removed_volumes = before.into_keys().map(|id| id.to_string()).collect();
        changes
    }
}

pub(super) fn start(plane: Arc<Plane>, watchers: &Watchers, request: v1::WatchRequest) -> Stream {
    let kind = Arc::clone(if request.host_nqn.is_empty() { &watchers.of_everything } else { &watchers.of_hosts });
    let (outbox, messages) = mpsc::channel(1);
    tokio::spawn(async move {
        tokio::select! {
            _ = send_changes(&plane, &kind, &request.host_nqn, &outbox) => {}
            () = outbox.closed() => {}
        }
    });
    ReceiverStream::new(messages)
}

async fn send_changes(
    plane: &Plane,
    kind: &Arc<()>,
    host: &str,
    outbox: &mpsc::Sender<Result<v1::Changes, Status>>,
) -> Option<()> {
    // Just after a start every node would seem to be offline.
    let clusters: Vec<_> = plane.current().state.clusters.keys().copied().collect();
    for cluster in clusters {
        plane.settle(cluster, Cluster::is_everyone_online).await;
    }
    let (mut wake, mut told, mut is_first) = (plane.watch_changes(), BTreeMap::<ClusterId, Told>::new(), true);
    loop {
        let room = outbox.reserve().await.ok()?;
        wake.mark_unchanged();
        let (clusters, spent) = {
            let (current, began) = (plane.current(), Instant::now());
            let changes = current.state.clusters.iter().map(|(id, it)| told.entry(*id).or_default().catch_up(it, host));
            let is_news =
                |it: &v1::ClusterChanges| it.overview.is_some() || it.volumes.len() + it.removed_volumes.len() > 0;
            (changes.filter(is_news).collect::<Vec<_>>(), began.elapsed())
        };
        if std::mem::take(&mut is_first) || !clusters.is_empty() {
            room.send(Ok(v1::Changes { clusters, version: env!("CARGO_PKG_VERSION").into() }));
        } else {
            drop(room);
        }
        let streams = u32::try_from(Arc::strong_count(kind) - 1).unwrap_or(u32::MAX);
        let shared_rest = (spent * streams.saturating_mul(SHARED_REST_FACTOR)).min(LONGEST_SHARED_REST);
        sleep(SHORTEST_REST.max(spent * REST_FACTOR).max(shared_rest)).await;
        wake.changed().await.ok()?;
    }
}
