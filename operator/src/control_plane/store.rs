//! Where the control plane's records are kept.
//!
//! Without a StorageClass, each member has a folder on one worker, and a PersistentVolume says which. That is in no
//! namespace and has no owner, so the records are found again after the namespace has been deleted.

use k8s_openapi::api::core::v1::{Node, PersistentVolume, Taint, Toleration};
use kube::{
    Api, ResourceExt,
    api::{ListParams, Patch, PatchParams, PostParams},
};
use serde_json::{Value, json};
use varve_crds::{common::Labels, control_plane::Store};

use crate::{Error, Result, context::Context};

pub(super) const CLAIM: &str = "store";
/// A volume's affinity is matched against a worker's labels, and not against its name.
const HOSTNAME: &str = "kubernetes.io/hostname";
/// Twice etcd's own quota.
const SIZE: &str = "4Gi";

pub(super) fn claim(store: &Store) -> Value {
    let class = store.storage_class_name.as_deref().unwrap_or("");
    let spec = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": class, "resources": {"requests": {"storage": SIZE}}});
    json!({"metadata": {"name": CLAIM}, "spec": spec})
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let fits = |own: &Option<String>, other: &str| own.as_deref().is_none_or(|own| own.is_empty() || own == other);
    let values = [&toleration.value, &taint.value].map(|value| value.as_deref().unwrap_or(""));
    fits(&toleration.key, &taint.key)
        && fits(&toleration.effect, &taint.effect)
        && (toleration.operator.as_deref() == Some("Exists") || values[0] == values[1])
}

/// A worker that is cordoned or not ready has a taint that says so.
async fn fit_workers(context: &Context, selector: Option<&Labels>, tolerations: &[Toleration]) -> Result<Vec<String>> {
    let labels: Vec<_> = selector.into_iter().flatten().map(|(key, value)| format!("{key}={value}")).collect();
    let workers =
        Api::<Node>::all(context.client.clone()).list(&ListParams::default().labels(&labels.join(","))).await?;
    let is_borne =
        |taint: &Taint| taint.effect == "PreferNoSchedule" || tolerations.iter().any(|it| tolerates(it, taint));
    let fit =
        workers.iter().filter(|worker| worker.spec.iter().flat_map(|spec| spec.taints.iter().flatten()).all(is_borne));
    Ok(fit.filter_map(|worker| worker.labels().get(HOSTNAME).cloned()).collect())
}

pub(super) async fn provide_folders(
    context: &Context,
    set: &str,
    members: u16,
    selector: Option<&Labels>,
    tolerations: &[Toleration],
) -> Result<()> {
    let (namespace, volumes) = (&context.config.namespace, Api::<PersistentVolume>::all(context.client.clone()));
    for index in 0..members {
        let name = format!("{set}-{index}.{namespace}");
        match volumes.get_opt(&name).await? {
            Some(volume)
                if volume.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Released")) =>
            {
                let metadata = json!({"resourceVersion": volume.resource_version()});
                let patch = json!({"metadata": metadata, "spec": {"claimRef": {"uid": null, "resourceVersion": null}}});
                volumes.patch(&name, &PatchParams::default(), &Patch::Merge(patch)).await?;
            }
            Some(_) => {}
            None => {
                let workers = fit_workers(context, selector, tolerations).await?;
                let none =
                    || Error::Waiting("no ready worker fits the nodeSelector and tolerations of the store".into());
                let worker = workers.iter().cycle().nth(index.into()).ok_or_else(none)?;
                let only_there = json!({"matchExpressions": [{"key": HOSTNAME, "operator": "In", "values": [worker]}]});
                let spec = json!({
                    "accessModes": ["ReadWriteOnce"],
                    "capacity": {"storage": SIZE},
                    "persistentVolumeReclaimPolicy": "Retain",
                    "claimRef": {"namespace": namespace, "name": format!("{CLAIM}-{set}-{index}")},
                    "hostPath": {"path": format!("/var/lib/varve/{namespace}/{set}-{index}"), "type": "DirectoryOrCreate"},
                    "nodeAffinity": {"required": {"nodeSelectorTerms": [only_there]}},
                });
                let volume = serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec}));
                volumes.create(&PostParams::default(), &volume.expect("it has the form of one")).await?;
            }
        }
    }
    Ok(())
}
