//! The DaemonSet of a cluster's nodes, and the Secret that tells each of its pods what to run.

use std::{collections::BTreeMap, sync::Arc};

use kube::ResourceExt;
use serde_json::{Value, json};
use varve_crds::{
    StorageCluster, StorageNode,
    names::CONTROL_PLANE,
    worker_plan::{WorkerPlan, file_name},
};
use varve_pki::{Holder, Identity};
use varve_proto::v1;

use super::{has_joined, plan};
use crate::{
    Result,
    backend::Link,
    certificates::{Files, owned_by, pair},
    children::{Kind, count, digest, pods, with},
    context::{Context, Custom},
    pods::{arguments, container, from_field, secret_volume, worker},
};

/// Stands for all of a pod's template but the list of workers, whose change is no reason to restart the others.
pub(super) const TEMPLATE_ANNOTATION: &str = "varve.io/template";

/// Of the DaemonSet and of the Secret.
pub(crate) fn name(cluster: &StorageCluster) -> String {
    format!("{}-nodes", cluster.name_any())
}

/// What the pods should be.
pub(super) struct Wanted {
    /// `None` until the DaemonSet's controller has seen it, and so would make new pods from it.
    pub(super) template: Option<String>,
    pub(super) plans: Vec<WorkerPlan>,
}

fn plan_in(files: &Files, worker: &str) -> Option<WorkerPlan> {
    serde_json::from_str(files.get(&file_name(worker))?).ok()
}

pub(super) async fn apply(
    cluster: &StorageCluster,
    nodes: &[Arc<StorageNode>],
    overview: &v1::Overview,
    link: &Link,
    context: &Context,
) -> Result<Wanted> {
    let (name, workload) = (name(cluster), cluster.spec.workload());
    let mut by_worker = BTreeMap::<_, Vec<_>>::new();
    nodes.iter().for_each(|node| by_worker.entry(node.spec.worker_node.as_str()).or_default().push(node));
    if by_worker.is_empty() {
        context.remove(Kind::DaemonSet, &name).await?;
        return Ok(Wanted { template: None, plans: Vec::new() });
    }
    let running = context.pods_of(&name);
    let peer_interfaces =
        workload.data_interfaces.filter(|it| !it.is_empty()).unwrap_or(workload.mgmt_interface.into_iter().collect());
    let fill = |present: &Files| {
        let mut files = link.trust.files();
        for (&name, nodes) in &by_worker {
            let before = plan_in(present, name);
            // A node that runs goes on as it is, if its resource has been given something that cannot be done.
            let earlier = |node: &StorageNode| {
                before.iter().flat_map(|it| &it.nodes).find(|it| it.name == node.name_any()).cloned()
            };
            let mut plan = WorkerPlan {
                worker: name.into(),
                cluster_id: cluster.present_status().uuid.unwrap_or_default(),
                control_plane: link.urls.clone(),
                peer_interfaces: peer_interfaces.clone(),
                client_interface: cluster.spec.client_data_ifname.clone().filter(|it| !it.is_empty()),
                nodes: nodes
                    .iter()
                    .filter_map(|node| plan::for_node(node, &cluster.spec).ok().or_else(|| earlier(node)))
                    .collect(),
                newcomers: nodes
                    .iter()
                    .filter(|node| !has_joined(node, overview))
                    .map(|node| node.name_any())
                    .collect(),
                outdated_pod: None,
            };
            let newest =
                running.iter().filter(|pod| worker(pod) == Some(name)).max_by_key(|pod| pod.creation_timestamp());
            plan.outdated_pod = match before {
                Some(before) if before.runs_like(&plan) => before.outdated_pod,
                _ => newest.and_then(|pod| pod.uid()),
            };
            for node in &plan.nodes {
                let [certificate, key] = ["crt", "key"].map(|extension| format!("{}.{extension}", node.name));
                let holder = Holder::Varve(Identity::Node { cluster: cluster.name_any(), name: node.name.clone() });
                let issued = link.authority.renew(
                    pair(present, &certificate, &key),
                    &holder,
                    context.config.certificate_days,
                )?;
                files.extend([(certificate, issued.certificate), (key, issued.key)]);
            }
            files.insert(file_name(name), json!(plan).to_string());
        }
        Ok(files)
    };
    let files = context.secret(&name, owned_by(cluster), fill).await?;

    let pod = pod(cluster, context);
    let template = digest(&pod);
    let terms: Vec<_> = by_worker
        .keys()
        .map(|it| json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [it]}]}))
        .collect();
    let affinity =
        json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}});
    let spec = pods(&name, json!({TEMPLATE_ANNOTATION: template}), with(pod, json!({"affinity": affinity})));
    // Kubernetes would go by the pods' readiness, which says nothing of the data.
    let set = context
        .apply(cluster, Kind::DaemonSet, &name, with(spec, json!({"updateStrategy": {"type": "OnDelete"}})))
        .await?;
    let is_seen = set.metadata.generation == Some(count(&set, "observedGeneration").into());
    Ok(Wanted {
        template: is_seen.then_some(template),
        plans: by_worker.keys().filter_map(|it| plan_in(&files, it)).collect(),
    })
}

fn pod(cluster: &StorageCluster, context: &Context) -> Value {
    let workload = cluster.spec.workload();
    let source =
        context.caches.control_planes.get(CONTROL_PLANE).map(|plane| plane.spec.source.clone()).unwrap_or_default();
    let images = [workload.image, source.local.map(|it| it.image), source.managed.and_then(|it| it.storage_node_image)];
    let image = images.into_iter().flatten().find(|image| !image.is_empty()).unwrap_or(context.config.image.clone());
    let line = "run worker --plans /etc/varve --work-dir /run/varve --name $(WORKER) --address $(ADDRESS)";
    let program = with(
        container("node", &image, "varve", arguments(line)),
        json!({
            "imagePullPolicy": workload.image_pull_policy,
            "env": [from_field("WORKER", "spec.nodeName"), from_field("ADDRESS", "status.hostIP")],
            "resources": workload.container_resources,
            // For the worker's devices, and for io_uring, which the usual seccomp profile forbids.
            "securityContext": {"privileged": true, "readOnlyRootFilesystem": true},
            "volumeMounts": [
                {"name": "plans", "mountPath": "/etc/varve", "readOnly": true},
                {"name": "work", "mountPath": "/run/varve"},
                {"name": "dev", "mountPath": "/dev"},
            ],
        }),
    );
    json!({
        "containers": [program],
        "volumes": [secret_volume("plans", &name(cluster)), {"name": "work", "emptyDir": {}}, {"name": "dev", "hostPath": {"path": "/dev"}}],
        "hostNetwork": true,
        "dnsPolicy": "ClusterFirstWithHostNet",
        "automountServiceAccountToken": false,
        "priorityClassName": "system-node-critical",
        "tolerations": workload.tolerations,
    })
}
