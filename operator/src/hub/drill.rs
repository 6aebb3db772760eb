//! The TestFailover: clones of replicas, bound to claims on another cluster. The source is only read.

use std::{collections::BTreeSet, sync::Arc};

use futures_util::TryStreamExt;
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::{ResourceExt, api::DeleteParams};
use serde_json::json;
use tonic::Code;
use varve_crds::{
    TestFailover,
    claim::Claim,
    common::{Step, Time},
    drill::{Phase, Recovered, Report, Scope, TestFailoverStatus},
    names::{CONTROL_PLANE, fingerprint},
};
use varve_proto::{admin::Client, v1};

use super::Spoke;
use crate::{
    Error, Result,
    children::digest,
    context::{Context, Custom, is_past},
    protection::scoped_name,
    volumes::Handle,
};

const STEP_SECONDS: i64 = 600;
const CLONING: &str = "Cloning";
const PLACING: &str = "Placing";
const CLEANING: &str = "CleaningUp";

fn step(state: &str) -> Option<Step> {
    Some(Step { state: state.into(), deadline: Some(Time::in_seconds(STEP_SECONDS)) })
}

/// What the names of its clones begin with. Only volumes with such a name are ever deleted here.
fn prefix(drill: &TestFailover) -> String {
    format!("drill-{}-", drill.uid().unwrap_or_default())
}

fn client(context: &Context) -> Result<Client> {
    let link = context.backend.link().filter(|_| context.backend.is_following());
    link.map(|link| link.client.clone()).ok_or_else(crate::Error::no_contact)
}

pub(crate) async fn reconcile(drill: Arc<TestFailover>, context: Arc<Context>) -> Result<bool> {
    if !context.hold(&*drill).await? {
        return Ok(false);
    }
    let mut status = TestFailoverStatus { observed_generation: drill.metadata.generation, ..drill.present_status() };
    let ttl = drill.spec.ttl_seconds.filter(|seconds| *seconds > 0);
    let seconds_left = ttl.zip(status.started_at).map(|(ttl, start)| i64::from(ttl) - start.seconds_ago());
    if !drill.is_deleted() && seconds_left.is_some_and(|left| left <= 0) {
        context.api::<TestFailover>().delete_opt(&drill.name_any(), &DeleteParams::default()).await?;
        return Ok(false);
    }
    // Each phase is stored before its work begins, so a stale copy cannot make again what has been torn down.
    match status.phase {
        Some(Phase::TearingDown) => match tear_down(&drill, &context).await {
            Ok(()) if drill.is_deleted() => return context.release(&*drill).await.map(|()| false),
            Ok(()) => (status.phase, status.step, status.completed_at) = (Some(Phase::Failed), None, Some(Time::now())),
            Err(error) if drill.is_deleted() => status.message = Some(error.to_string()),
            Err(_) => {}
        },
        _ if drill.is_deleted() => {
            (status.phase, status.step, status.message) = (Some(Phase::TearingDown), step(CLEANING), None)
        }
        None | Some(Phase::Pending) => {
            (status.phase, status.step, status.started_at) =
                (Some(Phase::Provisioning), step(CLONING), Some(Time::now()))
        }
        Some(Phase::Provisioning) => {
            let outcome = match status.clones {
                None => clone_replicas(&drill, &mut status, &context).await,
                Some(_) => place(&drill, &mut status, &context).await,
            };
            if let Err(error) = outcome {
                if matches!(error, Error::Refused(_)) || is_past(status.step.as_ref().and_then(|step| step.deadline)) {
                    (status.phase, status.step) = (Some(Phase::TearingDown), step(CLEANING));
                }
                status.message = Some(error.to_string());
            }
        }
        Some(Phase::Ready | Phase::Failed) => {}
    }
    let is_busy = !matches!(status.phase, Some(Phase::Ready | Phase::Failed));
    context.report(&*drill, status).await?;
    Ok(is_busy || seconds_left.is_some_and(|left| left < 90))
}

struct Member {
    persistent: PersistentVolume,
    claim: Claim,
    handle: String,
    /// The copy that receives.
    replica: v1::Volume,
}

/// The namespace and the name of each claim. A group's are those on its replicas.
fn claims_in_scope(drill: &TestFailover, context: &Context) -> Result<BTreeSet<(String, String)>> {
    let spec = &drill.spec;
    if spec.scope == Scope::Volume {
        return Ok([(spec.source_namespace.clone().unwrap_or_default(), spec.source_ref.clone())].into());
    }
    let member = |volume: &v1::Volume| {
        let (group, Claim { namespace, name, .. }) =
            (volume.replication.as_ref()?.group.as_ref()?, Claim::in_labels(&volume.labels));
        let is_meant = *group == scoped_name(&namespace, &spec.source_ref)
            && spec.source_namespace.as_ref().is_none_or(|it| *it == namespace);
        is_meant.then_some((namespace, name))
    };
    let claims: BTreeSet<_> = context.backend.pick(member).into_iter().collect();
    match claims.first().zip(claims.last()) {
        None => Err(Error::Refused(format!("no claim is replicated in the group {}", spec.source_ref))),
        Some((first, last)) if first.0 != last.0 => {
            Err(Error::Refused(format!("{} and {} both have that group: set sourceNamespace", first.0, last.0)))
        }
        Some(_) => Ok(claims),
    }
}

/// With the fingerprint of all about the source that a drill must not change.
async fn members(drill: &TestFailover, context: &Context) -> Result<(Vec<Member>, String)> {
    let (source, client) = (Spoke::new(&drill.spec.source_cluster, drill, context), client(context)?);
    let look = async |(namespace, name): (String, String)| {
        let refused = |why: &str| Error::Refused(format!("the claim {namespace}/{name} of {} {why}", source.cluster));
        let found =
            source.view::<PersistentVolumeClaim>(&namespace, &name).await?.ok_or_else(|| refused("is not there"))?;
        let bound =
            found.spec.as_ref().and_then(|spec| spec.volume_name.clone()).ok_or_else(|| refused("is not bound"))?;
        let persistent = source.view::<PersistentVolume>("", &bound).await?.ok_or_else(|| refused("is not bound"))?;
        let claim = Claim::of(&persistent)
            .filter(|it| (&it.namespace, &it.name) == (&namespace, &name))
            .ok_or_else(|| refused("is not bound"))?;
        let handle = persistent
            .spec
            .as_ref()
            .and_then(|spec| spec.csi.as_ref())
            .map(|csi| csi.volume_handle.clone())
            .unwrap_or_default();
        let ids = Handle::parse(&handle).ok_or_else(|| refused("has another driver's volume"))?;
        let copies = context
            .backend
            .copies(&ids, |copies| copies.iter().copied().cloned().collect::<Vec<_>>())
            .unwrap_or_default();
        let roles: Vec<_> =
            copies.iter().map(|it| json!([it.id, it.replication.as_ref().map(|it| (it.side, it.term))])).collect();
        let replica =
            copies.into_iter().find(|it| it.replication.as_ref().is_some_and(|it| it.side() == v1::Side::Secondary));
        let replica = replica.ok_or_else(|| refused("has no replica in the hub's control plane"))?;
        let replica = client.get_volume(v1::GetVolumeRequest { cluster: replica.cluster_id, name: replica.id }).await?;
        let facts = json!([found.uid(), persistent.uid(), handle, roles]);
        Ok::<_, Error>((Member { persistent, claim, handle, replica }, facts))
    };
    let mut outcomes = Vec::new();
    for claim in claims_in_scope(drill, context)? {
        outcomes.push(look(claim).await);
    }
    let (members, facts): (_, Vec<_>) = outcomes.into_iter().collect::<Result<_>>()?;
    Ok((members, digest(&facts.into())))
}

/// One round of each, all of the newest moment that each has.
async fn newest_rounds(members: &[Member], client: &Client) -> Result<Vec<v1::Snapshot>> {
    let mut all = Vec::new();
    for Member { replica, .. } in members {
        let (cluster, volume) = (replica.cluster_id.clone(), replica.id.clone());
        let mut rounds: Vec<_> =
            client.snapshots(v1::ListSnapshotsRequest { cluster, volume, ..Default::default() }).try_collect().await?;
        rounds.retain(|it| it.cut.is_some() && it.state() == v1::SnapshotState::Ready);
        all.push(rounds);
    }
    let with_cut = |first: &v1::Snapshot| {
        all.iter().map(|rounds| rounds.iter().find(|it| it.cut == first.cut).cloned()).collect::<Option<Vec<_>>>()
    };
    let newest =
        all.first().into_iter().flatten().filter_map(with_cut).max_by_key(|rounds| rounds[0].created_unix_seconds);
    newest.ok_or_else(|| Error::Waiting("waiting for a round that all replicas have".into()))
}

/// If a round is pruned meanwhile, the next attempt takes a newer one, and the clones of this one go in the end.
async fn clone_replicas(drill: &TestFailover, status: &mut TestFailoverStatus, context: &Context) -> Result<()> {
    let ((members, facts), client) = (members(drill, context).await?, client(context)?);
    let (bubble, namespace) = (Spoke::new(&drill.spec.bubble_cluster, drill, context), &drill.spec.bubble_namespace);
    let mut views = Vec::new();
    for Member { claim, .. } in &members {
        views.push(bubble.view::<PersistentVolumeClaim>(namespace, &claim.name).await);
    }
    // The work would take it over, and delete it in the end.
    if let Some(taken) = views.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten().next() {
        return Err(Error::Refused(format!("{} has a claim {namespace}/{} already", bubble.cluster, taken.name_any())));
    }
    let (rounds, mut clones) = (newest_rounds(&members, &client).await?, Vec::new());
    for (Member { persistent, claim, handle, .. }, round) in members.into_iter().zip(&rounds) {
        let request = v1::CreateVolumeRequest {
            cluster: round.cluster_id.clone(),
            name: format!("{}{:.8}", prefix(drill), fingerprint(&round.id).simple().to_string()),
            source: Some(v1::create_volume_request::Source::FromSnapshot(round.id.clone())),
            ..Default::default()
        };
        let clone = client.create_volume(request).await?.volume.unwrap_or_default();
        let mut attributes = persistent.spec.and_then(|spec| spec.csi?.volume_attributes);
        attributes.iter_mut().for_each(|all| all.retain(|key, _| !key.contains('/')));
        clones.push(Recovered {
            source_ref: claim.name.clone(),
            source_handle: handle,
            snapshot_id: round.id.clone(),
            clone_handle: varve_proto::handle::Handle::of(&clone)?.to_string(),
            clone_id: clone.id,
            pvc_name: claim.name,
            size_bytes: clone.size_bytes,
            source_volume_context: attributes.filter(|all| !all.is_empty()),
            source_fs_type: claim.fs_type,
            source_volume_mode: claim.volume_mode,
        });
    }
    let taken = Time::at(rounds[0].created_unix_seconds);
    status.report = Some(Report {
        bubble_cluster: bubble.cluster.into(),
        recovery_point: rounds[0].cut.clone().unwrap_or_default(),
        recovery_point_time: taken,
        recovery_point_age_seconds: taken.seconds_ago().max(0),
        invariants_held: None,
    });
    (status.clones, status.source_fingerprint, status.step, status.message) =
        (Some(clones), Some(facts), step(PLACING), None);
    Ok(())
}

async fn place(drill: &TestFailover, status: &mut TestFailoverStatus, context: &Context) -> Result<()> {
    let (bubble, namespace) = (Spoke::new(&drill.spec.bubble_cluster, drill, context), &drill.spec.bubble_namespace);
    let ((members, facts), clones) = (members(drill, context).await?, status.clones.clone().unwrap_or_default());
    let mut manifests = vec![json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}})];
    for clone in &clones {
        let source = members.iter().find(|it| it.claim.name == clone.source_ref).map(|it| it.claim.clone());
        let source =
            source.ok_or_else(|| Error::Refused(format!("the claim {} has left the group", clone.source_ref)))?;
        // Without a class, nothing replicates it in turn.
        let (namespace, persistent_volume) = (namespace.clone(), format!("drill-{}", clone.clone_id));
        let claim = Claim { namespace, persistent_volume, storage_class: String::new(), ..source };
        let (mut persistent, claim) = claim.binding(&clone.clone_handle, clone.size_bytes, "Retain");
        persistent
            .spec
            .iter_mut()
            .flat_map(|it| &mut it.csi)
            .for_each(|it| it.volume_attributes = clone.source_volume_context.clone());
        manifests.extend([json!(persistent), json!(claim)]);
    }
    // An update would undo what Kubernetes adds to them as it binds them.
    let once = |it: &serde_json::Value| {
        let (resource, metadata) =
            (format!("{}s", it["kind"].as_str().unwrap_or_default().to_lowercase()), &it["metadata"]);
        json!({"group": "", "resource": resource, "namespace": metadata["namespace"].as_str().unwrap_or_default(), "name": metadata["name"]})
    };
    let configs: Vec<_> = manifests
        .iter()
        .map(|it| json!({"resourceIdentifier": once(it), "updateStrategy": {"type": "CreateOnly"}}))
        .collect();
    let deletion = json!({"propagationPolicy": "SelectivelyOrphan", "selectivelyOrphans": {"orphaningRules": [once(&manifests[0])]}});
    bubble.deliver(manifests, json!({"deleteOption": deletion, "manifestConfigs": configs})).await?;

    for clone in &clones {
        let claim = json!(bubble.view::<PersistentVolumeClaim>(namespace, &clone.pvc_name).await?);
        if claim["status"]["phase"] != "Bound" || claim["spec"]["volumeName"] != format!("drill-{}", clone.clone_id) {
            return Err(Error::Waiting(format!("waiting for the claim {} to be bound", clone.pvc_name)));
        }
    }
    let held = status.source_fingerprint == Some(facts);
    status.report.iter_mut().for_each(|report| report.invariants_held = Some(held));
    (status.phase, status.step, status.ready_at) = (Some(Phase::Ready), None, Some(Time::now()));
    status.message = Some(format!("{} claim(s) are bound in {namespace} of {}", clones.len(), bubble.cluster));
    Ok(())
}

async fn tear_down(drill: &TestFailover, context: &Context) -> Result<()> {
    let [source, bubble] =
        [&drill.spec.source_cluster, &drill.spec.bubble_cluster].map(|it| Spoke::new(it, drill, context));
    source.remove(&Spoke::views()).await?;
    bubble.remove(&Spoke::views()).await?;
    if !bubble.remove(&Spoke::works()).await? {
        return Err(Error::Waiting(format!(
            "waiting for {} to delete the claims, which pods may still use",
            bubble.cluster
        )));
    }
    if context.caches.control_planes.get(CONTROL_PLANE).is_none() {
        return Ok(());
    }
    let (client, prefix) = (client(context)?, prefix(drill));
    let clones =
        context.backend.pick(|it| it.name.starts_with(&prefix).then(|| (it.cluster_id.clone(), it.id.clone())));
    for (cluster, name) in clones {
        match client.delete_volume(v1::DeleteVolumeRequest { cluster, name, force: false, id: None }).await {
            Err(status) if status.code() != Code::NotFound => return Err(status.into()),
            _ => {}
        }
    }
    Ok(())
}
