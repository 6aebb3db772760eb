//! A new claim from each member of a VolumeGroupSnapshot. No claim is ever deleted or taken over.

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::{
    Api, ResourceExt,
    api::{DynamicObject, ListParams},
};
use serde_json::{Value, json};
use varve_crds::{
    VolumeGroupSnapshotOps,
    names::GROUP_LABEL,
    ops::group_snapshot::{Member, Restore},
};

use super::{Operation, Plan, Turn, missing, plan, require, target::Target, wait_unless};
use crate::{
    Error, Result,
    caches::{Cache, Caches},
    snapshot_api::{self, GROUP_SNAPSHOTS, SNAPSHOTS},
};

type Run = super::Run<VolumeGroupSnapshotOps>;

/// On a claim: the uid of the operation that made it.
const RESTORED_BY: &str = "varve.io/restored-by";

/// It has no abort, so that only says where it may be deleted.
static RESTORE: Plan<VolumeGroupSnapshotOps> = plan![
    Validating(BRIEF, Allowed) => validate,
    CreatingClaims(BRIEF, TooLate) => create_claims,
    WaitingForBind(DAY, Allowed) => await_binding
];

impl Operation for VolumeGroupSnapshotOps {
    fn cache(caches: &Caches) -> &Cache<Self> {
        &caches.group_snapshot_ops
    }

    /// Restores only read their group, and one may wait long for pods. So each has a queue of its own.
    fn target(&self) -> Target {
        Target::Unlocked(self.uid().unwrap_or_default())
    }

    fn plan(&self) -> &'static Plan<Self> {
        &RESTORE
    }

    fn is_called_off(&self) -> bool {
        false
    }
}

fn wish(run: &Run) -> Restore {
    run.op.spec.restore.clone().unwrap_or_default()
}

fn api(run: &Run, group: &str, kind: &str) -> Api<DynamicObject> {
    let namespace = run.op.metadata.namespace.as_ref().filter(|_| !kind.ends_with("Content"));
    run.context.untyped(&snapshot_api::resource(group, kind), namespace)
}

fn source_of(snapshot: &DynamicObject) -> String {
    snapshot.data["spec"]["source"]["persistentVolumeClaimName"].as_str().map_or(snapshot.name_any(), Into::into)
}

/// What a snapshot or a group is bound to.
async fn content_of(run: &Run, object: &DynamicObject, group: &str, kind: &str) -> Result<Value> {
    let Some(name) = object.data["status"][format!("bound{kind}Name")].as_str() else { return Ok(Value::Null) };
    Ok(api(run, group, kind).get_opt(name).await?.map(|content| content.data).unwrap_or_default())
}

async fn claim_for(run: &Run, member: &Member) -> Result<PersistentVolumeClaim> {
    let (name, wish) = (&member.volume_snapshot_name, wish(run));
    let snapshot = api(run, SNAPSHOTS, "VolumeSnapshot").get_opt(name).await?;
    let snapshot = snapshot.ok_or_else(|| missing("VolumeSnapshot", name))?;
    let size = &snapshot.data["status"]["restoreSize"];
    wait_unless(
        snapshot.data["status"]["readyToUse"] == true && !size.is_null(),
        format!("waiting for {name} to be ready"),
    )?;
    let source = json!(run.claims().get_opt(&source_of(&snapshot)).await?)["spec"].take();
    let class =
        wish.storage_class_name.filter(|it| !it.is_empty()).map_or(source["storageClassName"].clone(), Value::from);
    let why = format!("the claim {} is gone, so spec.restore.storageClassName is needed", source_of(&snapshot));
    require(!class.is_null(), why)?;
    let (modes, volume_mode) = match source.is_null() {
        true => {
            let content = content_of(run, &snapshot, SNAPSHOTS, "VolumeSnapshotContent").await?;
            (json!(["ReadWriteOnce"]), content["spec"]["sourceVolumeMode"].clone())
        }
        false => (source["accessModes"].clone(), source["volumeMode"].clone()),
    };
    let group = wish.consistency_group.filter(|it| !it.is_empty());
    let claim = json!({
        "metadata": {
            "name": member.persistent_volume_claim_name,
            "labels": group.map(|group| json!({GROUP_LABEL: group})),
            "annotations": {RESTORED_BY: run.uid()},
        },
        "spec": {
            "accessModes": modes,
            "volumeMode": volume_mode,
            "storageClassName": class,
            "resources": {"requests": {"storage": size}},
            "dataSource": {"apiGroup": SNAPSHOTS, "kind": "VolumeSnapshot", "name": name},
        },
    });
    serde_json::from_value(claim).map_err(|error| Error::Refused(format!("no claim can be made from {name}: {error}")))
}

/// `None` if it has yet to be made.
async fn restored(run: &Run, member: &Member) -> Result<Option<PersistentVolumeClaim>> {
    run.restored_claim(&member.persistent_volume_claim_name, |claim| claim.annotations().get(RESTORED_BY)).await
}

async fn validate(run: &mut Run) -> Result<Turn> {
    let name = run.op.spec.volume_group_snapshot_ref.clone();
    let group = api(run, GROUP_SNAPSHOTS, "VolumeGroupSnapshot").get_opt(&name).await?;
    let group = group.ok_or_else(|| missing("VolumeGroupSnapshot", &name))?;
    wait_unless(group.data["status"]["readyToUse"] == true, format!("waiting for {name} to be ready"))?;
    let mut snapshots = api(run, SNAPSHOTS, "VolumeSnapshot").list(&ListParams::default()).await?.items;
    snapshots.retain(|it| {
        it.metadata.deletion_timestamp.is_none()
            && it.owner_references().iter().any(|it| Some(it.uid.clone()) == group.uid())
    });
    let content = content_of(run, &group, GROUP_SNAPSHOTS, "VolumeGroupSnapshotContent").await?;
    let taken = content["status"]["volumeSnapshotInfoList"].as_array().cloned().unwrap_or_default();
    let expected = taken.len().max(snapshots.len());
    run.status.members_expected = Some(expected);
    if snapshots.is_empty() || snapshots.len() < expected && wish(run).enable_partial_restore != Some(true) {
        let left = snapshots.iter().map(source_of).collect::<Vec<_>>().join(", ");
        let count = snapshots.len();
        require(
            false,
            format!("{name} has only {count} of its {expected} members ({left}): see enablePartialRestore"),
        )?;
    }
    let prefix = wish(run).name_prefix.filter(|it| !it.is_empty()).unwrap_or(run.op.name_any());
    let member = |snapshot: &DynamicObject| Member {
        volume_snapshot_name: snapshot.name_any(),
        persistent_volume_claim_name: format!("{prefix}-{}", source_of(snapshot)),
        bound: false,
    };
    let members: Vec<_> = snapshots.iter().map(member).collect();
    // So that it makes all or none.
    for member in &members {
        restored(run, member).await?;
        claim_for(run, member).await?;
    }
    (run.status.members, run.status.members_bound) = (Some(members), Some(0));
    Ok(Turn::Next)
}

async fn create_claims(run: &mut Run) -> Result<Turn> {
    for member in &run.status.members.clone().unwrap_or_default() {
        if restored(run, member).await?.is_none() {
            run.context.create(&run.claims(), &claim_for(run, member).await?).await?;
        }
    }
    Ok(Turn::Next)
}

async fn await_binding(run: &mut Run) -> Result<Turn> {
    let mut members = run.status.members.clone().unwrap_or_default();
    for member in &mut members {
        let claim =
            restored(run, member).await?.ok_or_else(|| missing("claim", &member.persistent_volume_claim_name))?;
        member.bound = claim.status.is_some_and(|status| status.phase.as_deref() == Some("Bound"));
    }
    let (bound, count) = (members.iter().filter(|member| member.bound).count(), members.len());
    (run.status.members, run.status.members_bound) = (Some(members), Some(bound));
    wait_unless(bound == count, format!("{bound} of {count} claims are bound; their class may wait for a pod"))?;
    Ok(Turn::Done(format!("{count} claim(s) are restored and bound")))
}
