//! The DaemonSet of a cluster's nodes, and the Secret that tells each of its pods what to run.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::{Value, json};
use varve_crds::{
    StorageCluster, StorageNode,
    names::CONTROL_PLANE,
    worker_plan::{MONITOR_TOKEN_FILE, WorkerPlan, file_name, trouble_in},
};
use varve_pki::{Holder, Identity};
use varve_proto::v1;

use super::{has_joined, plan};
use crate::{
    Result,
    backend::Link,
    certificates::{Files, files, pair},
    children::{Kind, Owner, count, digest, only_on, pods, with},
    context::{Context, Custom},
    monitoring,
    pod_spec::{arguments, from_field, secret_volume, unprivileged},
    pods::{self, worker},
};

/// Stands for all of a pod's template but the list of workers, whose change is no reason to restart the others.
pub(super) const TEMPLATE_ANNOTATION: &str = "varve.io/template";

/// Each node takes some 1.5 KB of the Secret, and Kubernetes allows that 1 MiB. Beyond it no certificate could be renewed.
pub(crate) const MAX_NODES: usize = 500;

/// The container that runs a worker's nodes.
const NODES: &str = "node";
/// The container that passes on why a node does not start, while others of its worker keep theirs running.
const REPORTER: &str = "report";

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

/// As the worker's next pod would find it.
pub(crate) fn plan_of(cluster: &StorageCluster, worker: &str, context: &Context) -> Option<WorkerPlan> {
    let secret = context.caches.secrets.get(&name(cluster))?;
    plan_in(&files(&secret), worker)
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
        if context.child(Kind::DaemonSet, &name).is_some() {
            context.remove(Kind::DaemonSet, &name).await?;
        }
        return Ok(Wanted { template: None, plans: Vec::new() });
    }
    let running = context.pods_of(&name);
    let peer_interfaces =
        workload.data_interfaces.filter(|it| !it.is_empty()).unwrap_or(workload.mgmt_interface.into_iter().collect());
    let token = monitoring::token(context).await?;
    let fill = |present: &Files| {
        let mut files = link.trust.files();
        files.insert(MONITOR_TOKEN_FILE.into(), token.clone());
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
                peer_networks: cluster.spec.peer_networks.clone().unwrap_or_default(),
                client_networks: cluster.spec.client_networks.clone().unwrap_or_default(),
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
    let files = context.secret(&name, Owner::NONE, fill).await?;

    let pod = pod(cluster, context);
    let template = digest(&pod);
    let affinity = only_on(by_worker.keys().copied());
    let spec = pods(&name, json!({TEMPLATE_ANNOTATION: template}), with(pod, json!({"affinity": affinity})));
    // Kubernetes would go by the pods' readiness, which says nothing of the data.
    let set = context
        .apply(Owner::NONE, Kind::DaemonSet, &name, with(spec, json!({"updateStrategy": {"type": "OnDelete"}})))
        .await?;
    let is_seen = set.metadata.generation == Some(count(&set, "observedGeneration").into());
    Ok(Wanted {
        template: is_seen.then_some(template),
        plans: by_worker.keys().filter_map(|it| plan_in(&files, it)).collect(),
    })
}

pub(super) async fn remove(cluster: &StorageCluster, context: &Context) -> Result<()> {
    context.remove(Kind::DaemonSet, &name(cluster)).await?;
    context.remove_secret(&name(cluster)).await
}

/// By the last word of its kubelet, which may be away.
pub(crate) fn is_running(pod: &Pod) -> bool {
    pods::container_status(pod, NODES).is_some_and(|it| it.ready)
}

/// The reporter ends whenever it has news, which does the nodes no harm.
pub(super) fn is_ready(pod: &Pod) -> bool {
    let is_reporting = pods::container_status(pod, REPORTER).is_some_and(|it| !it.ready);
    pods::is_ready(pod) || pod.metadata.deletion_timestamp.is_none() && is_running(pod) && is_reporting
}

/// Why that node does not run in its pod, if the pod tells.
pub(crate) fn trouble(pod: &Pod, node: &str) -> Option<String> {
    let teller = pods::container_status(pod, if is_running(pod) { REPORTER } else { NODES });
    match teller.and_then(pods::last_words).and_then(|words| trouble_in(words, node)) {
        Some(why) => Some(format!("pod {}: {}", pod.name_any(), varve_proto::names::one_line(why))),
        None => pods::trouble(pod).filter(|_| !is_ready(pod)),
    }
}

/// The one that its nodes are to run.
pub(crate) fn image(cluster: &StorageCluster, context: &Context) -> String {
    let source =
        context.caches.control_planes.get(CONTROL_PLANE).map(|plane| plane.spec.source.clone()).unwrap_or_default();
    let images = [
        cluster.spec.workload().image,
        source.local.map(|it| it.image),
        source.managed.and_then(|it| it.storage_node_image),
    ];
    images.into_iter().flatten().find(|image| !image.is_empty()).unwrap_or(context.config.image.clone())
}

fn pod(cluster: &StorageCluster, context: &Context) -> Value {
    let (workload, image) = (cluster.spec.workload(), image(cluster, context));
    let line = "run worker --plans /etc/varve --work-dir /run/varve --name $(WORKER) --address $(ADDRESS)";
    let program = with(
        context.daemon(NODES, &image, arguments(line)),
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
    // With limits, so that it does not cost the pod its guaranteed class.
    let small = json!({"cpu": "100m", "memory": "64Mi"});
    let line = "run worker-report --work-dir /run/varve --to /dev/termination-log";
    let reporter = with(
        context.daemon(REPORTER, &image, arguments(line)),
        json!({
            "imagePullPolicy": workload.image_pull_policy,
            "resources": {"requests": small, "limits": small},
            "securityContext": unprivileged(),
            "volumeMounts": [{"name": "work", "mountPath": "/run/varve"}],
        }),
    );
    json!({
        "containers": [program, (plan::slots(&cluster.spec) > 1).then_some(reporter)],
        "serviceAccountName": "varve-storage-node",
        "volumes": [secret_volume("plans", &name(cluster)), {"name": "work", "emptyDir": {}}, {"name": "dev", "hostPath": {"path": "/dev"}}],
        "hostNetwork": true,
        "dnsPolicy": "ClusterFirstWithHostNet",
        "automountServiceAccountToken": false,
        "priorityClassName": "system-node-critical",
        "tolerations": workload.tolerations,
    })
}
