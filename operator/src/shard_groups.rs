//! A ShardGroup for each volume of a cluster.

use std::{collections::BTreeMap, sync::Arc};

use futures_util::{StreamExt, TryStreamExt, stream};
use kube::{ResourceExt, api::DeleteParams};
use varve_crds::{
    ShardGroup, StorageCluster,
    names::object_name,
    shard_group::{ShardGroupSpec, ShardGroupStatus, State},
};
use varve_proto::v1;

use crate::{
    Result,
    backend::word,
    context::{Context, Custom},
};

const CONCURRENT_WRITES: usize = 4;

fn describe(volume: &v1::Volume, tasks: &[v1::Task]) -> ShardGroup {
    let (layout, head) = (volume.layout.unwrap_or_default(), volume.exports.first());
    let v1::Scheme { data, parity } = layout.scheme.unwrap_or_default();
    let spec = ShardGroupSpec {
        volume_name: volume.name.clone(),
        data_chunks: data,
        parity_chunks: parity,
        strip_size_kb: layout.strip_bytes >> 10,
        node_id: volume.head.clone(),
    };
    let runs = |kind: &str| tasks.iter().any(|task| task.kind == kind && task.state() == v1::TaskState::Running);
    let status = ShardGroupStatus {
        state: match volume.health() {
            v1::Health::Ok => State::Healthy,
            v1::Health::Degraded => State::Degraded,
            v1::Health::Unavailable | v1::Health::Unspecified => State::Unavailable,
        },
        process_state: word(volume.state().as_str_name()),
        failed_count: parity.saturating_sub(volume.tolerance),
        rebuild_in_progress: volume.health() != v1::Health::Ok && runs("repair"),
        scrub_in_progress: runs("scrub"),
        grow_in_progress: volume.growing,
        storage_ip: head.map(|it| it.address.clone()).unwrap_or_default(),
        port: head.map_or(0, |it| it.port),
        nqn: volume.nqn.clone(),
        size_bytes: volume.size_bytes,
        message: volume.waiting_for.clone(),
    };
    // A claim's volume has a name that is unique in Kubernetes. Its replica has the same, and any other may recur.
    let name = if volume.name.starts_with("pvc-") && volume.id == volume.identity {
        volume.name.clone()
    } else {
        format!("{}-{:.8}", volume.name, volume.id)
    };
    ShardGroup { status: Some(status), ..ShardGroup::new(&object_name(&name), spec) }
}

pub(crate) async fn reconcile(cluster: Arc<StorageCluster>, context: Arc<Context>) -> Result<()> {
    let is_ours =
        |group: &ShardGroup| group.owner_references().iter().any(|it| Some(&it.uid) == cluster.metadata.uid.as_ref());
    let mut left: BTreeMap<_, _> =
        context.caches.shard_groups.select(is_ours).into_iter().map(|it| (it.name_any(), it)).collect();
    let differing = context.backend.read(&cluster.present_status().uuid.unwrap_or_default(), |mirror| {
        let tasks = mirror.overview.status.as_ref().map_or(&[][..], |status| &status.tasks);
        let pairs =
            mirror.volumes.values().map(|volume| describe(volume, tasks)).map(|it| (left.remove(&it.name_any()), it));
        let differs = |(present, wanted): &(Option<Arc<ShardGroup>>, ShardGroup)| {
            present.as_ref().is_none_or(|it| (&it.spec, &it.status) != (&wanted.spec, &wanted.status))
        };
        pairs.filter(differs).collect::<Vec<_>>()
    });
    let Some(differing) = differing else { return Ok(()) };
    let (context, cluster) = (&context, &*cluster);
    let write = |(present, wanted): (Option<Arc<ShardGroup>>, _)| async move {
        context.mirror(present.as_deref(), wanted, cluster).await
    };
    let writes: Vec<_> = differing.into_iter().map(write).map(Box::pin).collect();
    stream::iter(writes).buffer_unordered(CONCURRENT_WRITES).try_collect::<()>().await?;
    for name in left.into_keys() {
        context.api::<ShardGroup>().delete_opt(&name, &DeleteParams::default()).await?;
    }
    Ok(())
}
