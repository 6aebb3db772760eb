//! Raising a PersistentVolumeOps for each of many volumes.

use std::{collections::HashMap, sync::Arc};

use kube::{
    Api, Resource, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;
use varve_crds::{
    PersistentVolumeOps,
    names::object_name,
    ops::{
        Phase,
        volume::{Creator, CreatorKind, Migrate, NodeRef, PersistentVolumeOpsSpec},
    },
};
use varve_proto::v1;

use super::{Operation, Run, storage::has_devices, wait_unless};
use crate::{Result, context::Context};

/// Each move pauses its volume for a moment.
const CONCURRENT_MOVES: usize = 8;

pub(crate) struct Movable {
    pub(crate) persistent_volume: String,
    pub(crate) volume: v1::Volume,
}

pub(super) struct Tally {
    pub(super) moved: usize,
    pub(super) left: usize,
    /// What one that did not succeed says.
    pub(super) failure: Option<String>,
}

pub(super) fn lacks_parity(volume: &v1::Volume) -> bool {
    volume.layout.and_then(|layout| layout.scheme).is_none_or(|scheme| scheme.parity == 0)
}

pub(crate) fn takes_volumes(node: &v1::Node) -> bool {
    node.online && !node.drained && !node.suspended && node.stopped_for.is_empty() && has_devices(node)
}

/// Those that have parity and a PersistentVolume, and whose claim does not pin them.
pub(crate) fn movable(volumes: Vec<v1::Volume>, context: &Context) -> Vec<Movable> {
    let all = context.caches.volumes.select(|_| true);
    let by_id: HashMap<_, _> = all.iter().filter_map(|it| Some((it.handle()?.volume, it))).collect();
    let of = |volume: v1::Volume| {
        let persistent = by_id.get(volume.identity.as_str())?;
        let claim = persistent.claim().and_then(|(namespace, name)| context.caches.claims.get_in(namespace, name));
        (!lacks_parity(&volume) && claim.is_none_or(|claim| claim.pin().is_none()))
            .then(|| Movable { persistent_volume: persistent.name_any(), volume })
    };
    volumes.into_iter().filter_map(of).collect()
}

pub(crate) fn raised_by(creator: &impl Resource, context: &Context) -> Vec<Arc<PersistentVolumeOps>> {
    context.caches.volume_ops.select(|op| op.spec.creator_ref.as_ref().map(|it| &it.uid) == creator.meta().uid.as_ref())
}

/// `occasion` tells the moves of one volume apart.
pub(crate) async fn raise(
    (kind, creator): (CreatorKind, &impl Resource),
    occasion: &str,
    volume: &str,
    node: &str,
    context: &Context,
) -> Result<()> {
    let namespace = context.config.namespace.clone();
    let spec = PersistentVolumeOpsSpec {
        persistent_volume_name: volume.into(),
        migrate: Migrate { target_node_ref: NodeRef { namespace: namespace.clone(), name: node.into() } },
        creator_ref: Some(Creator {
            kind,
            namespace,
            name: creator.name_any(),
            uid: creator.uid().unwrap_or_default(),
        }),
        ..Default::default()
    };
    let op = PersistentVolumeOps::new(&object_name(&format!("move-{volume}-{occasion}")), spec);
    context.create(&Api::all(context.client.clone()), &op).await.map(drop)
}

/// Raises the next moves. Each volume gets one, to a node that its hosts are connected to already if there is one.
pub(super) async fn fan_out<K: Operation>(
    run: &Run<K>,
    kind: CreatorKind,
    mut volumes: Vec<Movable>,
    mut targets: Vec<v1::Node>,
) -> Result<Tally> {
    let raised = raised_by(&run.op, &run.context);
    volumes.retain(|it| raised.iter().all(|op| op.spec.persistent_volume_name != it.persistent_volume));
    targets.retain(takes_volumes);
    let (ended, open): (Vec<_>, Vec<_>) = raised.iter().partition(|op| op.has_ended());
    for Movable { persistent_volume, volume } in volumes.iter().take(CONCURRENT_MOVES.saturating_sub(open.len())) {
        let is_new_path = |node: &v1::Node| volume.exports.iter().all(|export| export.node != node.name);
        let target = targets.iter_mut().min_by_key(|node| (is_new_path(node), node.volumes));
        let target = target.ok_or_else(|| crate::Error::Waiting("waiting for a node that can take volumes".into()))?;
        target.volumes += 1;
        raise((kind, &run.op), &format!("{:.8}", run.uid()), persistent_volume, &target.name, &run.context).await?;
    }
    let (moved, others): (Vec<&Arc<PersistentVolumeOps>>, Vec<_>) =
        ended.into_iter().partition(|op| op.progress().phase == Some(Phase::Succeeded));
    let failure = others.first().map(|op| format!("{}: {}", op.name_any(), op.progress().message.unwrap_or_default()));
    Ok(Tally { moved: moved.len(), left: volumes.len() + open.len(), failure })
}

/// Aborts the moves that the operation has raised, and waits until they have ended.
pub(super) async fn call_off<K: Operation>(run: &mut Run<K>) -> Result<()> {
    let open: Vec<_> = raised_by(&run.op, &run.context).into_iter().filter(|op| !op.has_ended()).collect();
    for op in open.iter().filter(|op| !op.spec.abort) {
        let patch = json!({"metadata": {"resourceVersion": op.resource_version()}, "spec": {"abort": true}});
        let api = Api::<PersistentVolumeOps>::all(run.context.client.clone());
        api.patch(&op.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await?;
    }
    wait_unless(open.is_empty(), format!("waiting for {} move(s) to end", open.len()))
}
