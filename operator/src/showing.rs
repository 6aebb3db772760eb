//! The operator's own metrics, and its list of the daemons' ports for Prometheus.

use std::{
    net::{IpAddr, SocketAddr},
    sync::{Arc, atomic::Ordering},
};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::{Value, json};
use varve_crds::ops::Phase;
use varve_monitor::{Sheet, Source};
use varve_proto::mirror::Contact;

use crate::{
    children::WORKLOAD_LABEL,
    cluster::plan,
    context::{Context, Custom},
    control_plane::REPLICAS,
    monitoring::{NODE_PLUGIN_PORT, PILLAR_NODE_PLUGIN_PORT, PORT},
    ops::Operation,
    pods,
};

pub(crate) struct Operator(pub(crate) Arc<Context>);

fn count<K: Operation>(sheet: &mut Sheet, context: &Context) {
    let (ops, kind) = (K::cache(&context.caches).select(|_| true), K::kind(&()));
    for phase in [Phase::Pending, Phase::Running, Phase::Succeeded, Phase::Failed, Phase::Aborted] {
        let count = ops.iter().filter(|op| op.progress().phase.unwrap_or_default() == phase).count();
        let labels = [("kind", &*kind), ("phase", &format!("{phase:?}"))];
        sheet.gauge("varve_operations", "The operations that are on record.", &labels, count as f64);
    }
}

fn address(pod: &Pod, port: u16) -> Option<SocketAddr> {
    Some((pod.status.as_ref()?.pod_ip.as_ref()?.parse::<IpAddr>().ok()?, port).into())
}

impl Operator {
    /// In the form of Prometheus's HTTP service discovery.
    fn targets(&self) -> Vec<Value> {
        let caches = &self.0.caches;
        let target = |address: SocketAddr, daemon: &str, instance: String| json!({"targets": [address.to_string()], "labels": {"daemon": daemon, "instance": instance}});
        let of_pod = |pod: &Arc<Pod>| {
            let (daemon, port) = match pod.labels().get(WORKLOAD_LABEL)? {
                name if name == REPLICAS => ("control-plane", PORT),
                name if name == crate::pillar::NODE_PLUGIN => ("csi-driver", PILLAR_NODE_PLUGIN_PORT),
                name if name.ends_with("-csi-controller") || name == crate::pillar::CONTROLLER_PLUGIN => {
                    ("csi-driver", PORT)
                }
                name if name.ends_with("-csi-node") => ("csi-driver", NODE_PLUGIN_PORT),
                _ => return None,
            };
            Some(target(address(pod, port)?, daemon, pod.name_any()))
        };
        let of_node = |node: &Arc<varve_crds::StorageNode>| {
            let cluster = caches.clusters.get(&node.spec.cluster_ref)?;
            let pods = self.0.pods_of(&crate::cluster::workload::name(&cluster));
            let pod = pods.iter().find(|pod| pods::worker(pod) == Some(&node.spec.worker_node))?;
            let port = plan::for_node(node, &cluster.spec).ok()?.monitor_port?;
            Some(target(address(pod, port)?, "storage-node", node.name_any()))
        };
        let nodes = caches.nodes.select(|node| node.present_status().phase != Some(varve_crds::node::Phase::Removed));
        caches.pods.select(|_| true).iter().filter_map(of_pod).chain(nodes.iter().filter_map(of_node)).collect()
    }
}

impl Source for Operator {
    fn metrics(&self, sheet: &mut Sheet) {
        let context = &*self.0;
        let is_leading = context.is_leading.load(Ordering::Relaxed);
        sheet.flag("varve_operator_leading", "Whether this replica acts.", &[], is_leading);
        if is_leading {
            let is_connected = context.backend.contact().0 == Contact::Following;
            sheet.flag("varve_operator_connected", "Whether it reaches the control plane.", &[], is_connected);
            count::<varve_crds::ControlPlaneOps>(sheet, context);
            count::<varve_crds::OperatorOps>(sheet, context);
            count::<varve_crds::PersistentVolumeOps>(sheet, context);
            count::<varve_crds::ReplicationOps>(sheet, context);
            count::<varve_crds::StorageBackupOps>(sheet, context);
            count::<varve_crds::StorageClusterOps>(sheet, context);
            count::<varve_crds::StorageDeviceOps>(sheet, context);
            count::<varve_crds::StorageNodeOps>(sheet, context);
            count::<varve_crds::StoragePoolOps>(sheet, context);
            count::<varve_crds::VolumeGroupSnapshotOps>(sheet, context);
        }
    }

    fn json(&self, path: &str) -> Option<String> {
        (path == "/targets").then(|| json!(self.targets()).to_string())
    }
}
