//! Where the control plane's records are kept.
//!
//! Without a StorageClass, each member has a folder on one worker, and a PersistentVolume says which. That is in no
//! namespace and has no owner, so the records are found again after the namespace has been deleted.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Node, PersistentVolume, Toleration};
use kube::{
    Api, ResourceExt,
    api::{ListParams, Patch, PatchParams, PostParams},
};
use serde_json::{Value, json};
use varve_crds::{common::Labels, control_plane::Store};

use crate::{Result, context::Context};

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

pub(super) async fn fit_workers(
    context: &Context,
    selector: Option<&Labels>,
    tolerations: &[Toleration],
) -> Result<BTreeSet<String>> {
    let labels: Vec<_> = selector.into_iter().flatten().map(|(key, value)| format!("{key}={value}")).collect();
    let workers =
        Api::<Node>::all(context.client.clone()).list(&ListParams::default().labels(&labels.join(","))).await?;
    let fit = workers.iter().filter(|worker| crate::workers::admits(worker, tolerations));
    Ok(fit.filter_map(|worker| worker.labels().get(HOSTNAME).cloned()).collect())
}

fn worker_of(volume: &PersistentVolume) -> Option<&String> {
    let terms = &volume.spec.as_ref()?.node_affinity.as_ref()?.required.as_ref()?.node_selector_terms;
    terms.first()?.match_expressions.as_ref()?.first()?.values.as_ref()?.first()
}

/// Gives each member that has no folder one on a worker of its own, or else none of them, and returns what that waits for.
pub(super) async fn provide_folders(
    context: &Context,
    set: &str,
    members: u16,
    selector: Option<&Labels>,
    tolerations: &[Toleration],
) -> Result<Option<String>> {
    let (namespace, volumes) = (&context.config.namespace, Api::<PersistentVolume>::all(context.client.clone()));
    let name = |index: u16| format!("{set}-{index}.{namespace}");
    let (mut homeless, mut taken) = (Vec::new(), BTreeSet::new());
    for index in 0..members {
        let Some(volume) = volumes.get_opt(&name(index)).await? else {
            homeless.push(index);
            continue;
        };
        taken.extend(worker_of(&volume).cloned());
        if volume.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Released")) {
            let metadata = json!({"resourceVersion": volume.resource_version()});
            let patch = json!({"metadata": metadata, "spec": {"claimRef": {"uid": null, "resourceVersion": null}}});
            volumes.patch(&name(index), &PatchParams::default(), &Patch::Merge(patch)).await?;
        }
    }
    if homeless.is_empty() {
        return Ok(None);
    }
    let free = &fit_workers(context, selector, tolerations).await? - &taken;
    if free.len() < homeless.len() {
        return Ok(Some(format!(
            "waiting for {} more ready worker(s) to fit the store's nodeSelector and tolerations: each of the \
             {members} member(s) of {set} needs its own",
            homeless.len() - free.len()
        )));
    }
    for (index, worker) in homeless.into_iter().zip(free) {
        let only_there = json!({"matchExpressions": [{"key": HOSTNAME, "operator": "In", "values": [worker]}]});
        let spec = json!({
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": SIZE},
            "persistentVolumeReclaimPolicy": "Retain",
            "claimRef": {"namespace": namespace, "name": format!("{CLAIM}-{set}-{index}")},
            "hostPath": {"path": format!("/var/lib/varve/{namespace}/{set}-{index}"), "type": "DirectoryOrCreate"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [only_there]}},
        });
        let volume = serde_json::from_value(json!({"metadata": {"name": name(index)}, "spec": spec}));
        volumes.create(&PostParams::default(), &volume.expect("it has the form of one")).await?;
    }
    Ok(None)
}
