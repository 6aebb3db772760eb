//! Failing over, failing back and migrating. Each volume has its own result, and one that fails holds up no other.

use std::{collections::HashMap, sync::Arc};

use kube::ResourceExt;
use tonic::Code;
use varve_crds::{
    ReplicationOps,
    ops::{
        Phase,
        replication::{Action, Outcome, Scope, VolumeResult},
    },
};
use varve_proto::v1::{self, Side, Steer};

use super::{Operation, Plan, Turn, missing, plan, require, target::Target, wait_for};
use crate::{
    Error, Result,
    backend::Link,
    caches::{Cache, Caches},
    context::{Context, Custom},
    volumes::Handle,
};

type Run = super::Run<ReplicationOps>;

/// So that the status fits in an object.
const MAX_VOLUMES: usize = 2000;

// Keys of the memo.
const CLUSTER: &str = "cluster";
/// Those of its volumes, with spaces between.
const POLICIES: &str = "policies";
/// With a volume's id after it, for each that has no result yet. The value is what its result will be.
const OPEN: &str = "volume.";
const MOVES: &str = "moves";
const STAYS: &str = "stays";
/// And its source has yet to be deleted.
const MOVED: &str = "moved";

const CUTTING_OVER: &str = "CuttingOver";

/// It has no abort. Deleting it calls off the hand-overs that are still waiting.
static STEER: Plan<ReplicationOps> = plan![
    Validating(BRIEF, Allowed) => validate,
    AcquiringLock(DAY, Allowed) => await_turn,
    CuttingOver(DAY, Allowed) => cut_over;
    undo call_off
];

impl Operation for ReplicationOps {
    fn cache(caches: &Caches) -> &Cache<Self> {
        &caches.replication_ops
    }

    /// Which policies it needs is known only once it has begun.
    fn target(&self) -> Target {
        Target::Unlocked(self.uid().unwrap_or_default())
    }

    fn plan(&self) -> &'static Plan<Self> {
        &STEER
    }

    fn is_called_off(&self) -> bool {
        false
    }

    fn note_step(status: &mut Self::Status) {
        status.subphase = status.step.as_ref().map(|step| step.state.clone()).filter(|_| status.completed_at.is_none());
    }
}

fn policies(op: &ReplicationOps) -> Option<Vec<String>> {
    Some(op.progress().memo.get(POLICIES)?.split(' ').map(Into::into).collect())
}

fn has_turn(op: &ReplicationOps) -> bool {
    op.progress().phase == Some(Phase::Running) && op.progress().step.is_some_and(|step| step.state == CUTTING_OVER)
}

/// The name of one that has its turn. `is_meant` sees it and its policies.
pub(crate) fn active(context: &Context, is_meant: impl Fn(&ReplicationOps, &[String]) -> bool) -> Option<String> {
    let ops =
        context.caches.replication_ops.select(|op| has_turn(op) && is_meant(op, &policies(op).unwrap_or_default()));
    ops.first().map(|op| op.name_any())
}

fn link(run: &Run) -> Result<Arc<Link>> {
    run.context.backend.link().ok_or_else(crate::Error::no_contact)
}

/// The id of this site's cluster, and its copies of the volumes in scope.
async fn in_scope(run: &Run) -> Result<(String, Vec<v1::Volume>)> {
    let (caches, name, scope) = (&run.context.caches, &run.op.spec.r#ref, run.op.spec.scope);
    let is_named = |slot: &varve_crds::ReplicationSlot| {
        slot.name_any() == *name || format!("{}/{}", slot.namespace().unwrap_or_default(), slot.name_any()) == *name
    };
    let slot = match &caches.slots.select(|slot| scope == Scope::Volume && is_named(slot))[..] {
        [] if scope == Scope::Volume => return Err(missing("ReplicationSlot", name)),
        [_, _, ..] => {
            return Err(Error::Refused(format!(
                "several namespaces have a ReplicationSlot {name}: write NAMESPACE/{name}"
            )));
        }
        found => found.first().cloned(),
    };
    let policy = slot.as_ref().map_or(name, |slot| &slot.spec.policy_ref);
    let pair = match scope {
        Scope::Target => name.clone(),
        _ => caches
            .replication_policies
            .get(policy)
            .ok_or_else(|| missing("ReplicationPolicy", policy))?
            .spec
            .pair_ref
            .clone(),
    };
    let source = caches.pairs.get(&pair).ok_or_else(|| missing("ReplicationPair", &pair))?.spec.source_cluster.clone();
    let cluster = caches
        .clusters
        .get(&source)
        .and_then(|it| it.present_status().uuid)
        .ok_or_else(|| missing("StorageCluster", &source))?;
    let mut volumes = link(run)?.client.all_volumes(&cluster).await?;
    volumes.retain(|it| {
        it.replication.as_ref().is_some_and(|it| it.pair == pair && (scope == Scope::Target || it.policy == *policy))
    });
    volumes.retain(|it| {
        slot.as_ref()
            .is_none_or(|slot| Handle::parse(&slot.spec.volume_id).is_some_and(|handle| handle.volume == it.identity))
    });
    require(!volumes.is_empty(), format!("no volume is replicated under {name}"))?;
    require(volumes.len() <= MAX_VOLUMES, format!("it takes at most {MAX_VOLUMES} volumes: go policy by policy"))?;
    Ok((cluster, volumes))
}

async fn validate(run: &mut Run) -> Result<Turn> {
    let (spec, (cluster, volumes)) = (run.op.spec.clone(), in_scope(run).await?);
    require(
        spec.action != Action::Failover || spec.delete_source != Some(true),
        "spec.deleteSource: after a failover the source may have the only copy of some writes",
    )?;
    let all: Vec<_> = volumes.into_iter().filter_map(|volume| volume.replication).collect();
    if let Some(wanted) = spec.source_cluster_id.filter(|id| !id.is_empty() && spec.action == Action::Failback) {
        let is_origin = |it: &v1::Replication| wanted == if it.at_origin { &cluster } else { it.partner_cluster_id() };
        require(
            all.iter().all(is_origin),
            "spec.sourceClusterID: a failback goes to the cluster that the volumes came from",
        )?;
    }
    let policies: std::collections::BTreeSet<_> = all.into_iter().map(|it| it.policy).collect();
    run.note(POLICIES, Vec::from_iter(policies).join(" "));
    run.note(CLUSTER, cluster);
    Ok(Turn::Next)
}

/// They go in order of creation. One that has not said which policies it needs may need any.
async fn await_turn(run: &mut Run) -> Result<Turn> {
    let (own, place) = (policies(&run.op).unwrap_or_default(), |op: &ReplicationOps| {
        (!has_turn(op), op.creation_timestamp(), op.name_any())
    });
    let overlaps = |op: &ReplicationOps| policies(op).is_none_or(|theirs| theirs.iter().any(|it| own.contains(it)));
    let is_ahead =
        |op: &ReplicationOps| op.uid() != run.op.uid() && !op.has_ended() && place(op) < place(&run.op) && overlaps(op);
    let ahead = run.context.caches.replication_ops.select(is_ahead);
    wait_for(
        ahead.first().map(|op| format!("waiting for the operation {}; deleting that calls it off", op.name_any())),
    )?;
    for volume in in_scope(run).await?.1 {
        let copy = volume.replication.unwrap_or_default();
        let is_at_origin = copy.at_origin == matches!(copy.side(), Side::Primary | Side::Leaving | Side::Demoted);
        let stays = is_at_origin == (run.op.spec.action == Action::Failback);
        run.note(&format!("{OPEN}{}", volume.id), if stays { STAYS } else { MOVES });
    }
    Ok(Turn::Next)
}

fn open(run: &Run) -> Vec<String> {
    run.progress.memo.keys().filter_map(|key| key.strip_prefix(OPEN)).map(Into::into).collect()
}

async fn cut_over(run: &mut Run) -> Result<Turn> {
    let (link, cluster, spec) = (link(run)?, run.recall(CLUSTER).unwrap_or_default().to_owned(), run.op.spec.clone());
    let action = match spec.action {
        Action::Failover => Steer::FailOver,
        Action::Failback => Steer::FailBack,
        Action::Migration => Steer::Migrate,
    };
    let slots = run.context.caches.slots.select(|_| true);
    let slots: HashMap<_, _> =
        slots.iter().filter_map(|it| Some((Handle::parse(&it.spec.volume_id)?.volume, it.name_any()))).collect();
    let mut waiting_for = None;
    for id in open(run) {
        let key = format!("{OPEN}{id}");
        let known = run.context.backend.read(&cluster, |mirror| mirror.volumes.get(&id).cloned());
        let known = known.ok_or_else(crate::Error::no_contact)?.unwrap_or_default();
        let steered = async {
            let (cluster, volume) = (cluster.clone(), id.clone());
            if run.recall(&key) == Some(MOVED) {
                link.client
                    .disable_replication(v1::DisableReplicationRequest { cluster, volume, delete_standby: true })
                    .await?;
                return Ok(v1::SteerReplicationResponse {
                    replication: known.replication.clone(),
                    ..Default::default()
                });
            }
            let request = v1::SteerReplicationRequest {
                cluster,
                volume,
                action: action.into(),
                force: false,
                timeout_ms: Some(0),
            };
            link.client.steer_replication(request).await
        };
        let (status, detail, copy) = match steered.await {
            Ok(response) if !response.changed && run.recall(&key) == Some(STAYS) => {
                (Outcome::Skipped, Some("it was there already".into()), response.replication)
            }
            Ok(_) if spec.delete_source == Some(true) && run.recall(&key) != Some(MOVED) => {
                waiting_for = Some("deleting the copies that were left".into());
                run.note(&key, MOVED);
                continue;
            }
            Ok(response) => (Outcome::Succeeded, None, response.replication),
            Err(status) if status.code() == Code::Unavailable => return Err(status.into()),
            Err(status) if status.code() == Code::DeadlineExceeded => {
                waiting_for = status.message().split(';').next().map(str::to_owned);
                run.note(&key, MOVES);
                continue;
            }
            Err(status) => (Outcome::Failed, Some(status.message().into()), None),
        };
        let target_lvol_id =
            copy.and_then(|copy| if copy.at_origin { copy.partner_volume_id } else { Some(id.clone()) });
        let slot_ref =
            slots.get(known.identity.as_str()).cloned().unwrap_or(if known.name.is_empty() { id } else { known.name });
        run.status.results.get_or_insert_default().push(VolumeResult { slot_ref, status, detail, target_lvol_id });
        run.progress.memo.remove(&key);
    }
    wait_for(waiting_for)?;
    let results = run.status.results.clone().unwrap_or_default();
    let [succeeded, skipped, failed] = [Outcome::Succeeded, Outcome::Skipped, Outcome::Failed]
        .map(|status| results.iter().filter(|it| it.status == status).count());
    let summary = format!("{succeeded} volume(s) succeeded, {skipped} were skipped and {failed} failed");
    require(failed == 0, &summary).map(|()| Turn::Done(summary))
}

/// A copy that is still waiting for its hosts to leave takes new ones again, if this control plane has it.
async fn call_off(run: &mut Run) -> Result<()> {
    for id in open(run) {
        let (link, cluster) = (link(run)?, run.recall(CLUSTER).unwrap_or_default().to_owned());
        let identity = match link.client.get_volume(v1::GetVolumeRequest { cluster: cluster.clone(), name: id }).await {
            Err(status) if status.code() == Code::NotFound => continue,
            outcome => outcome?.identity,
        };
        let leader =
            link.client.locate_volume(v1::GetVolumeRequest { cluster: cluster.clone(), name: identity }).await?;
        if leader.replication.is_some_and(|it| it.side() == Side::Leaving) {
            let (cluster, volume, action) = (leader.cluster_id, leader.id, Steer::Promote.into());
            link.client
                .steer_replication(v1::SteerReplicationRequest {
                    cluster,
                    volume,
                    action,
                    force: false,
                    timeout_ms: None,
                })
                .await?;
        }
    }
    Ok(())
}
