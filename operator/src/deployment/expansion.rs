//! The cluster and the nodes that a document stands for.

use std::collections::BTreeSet;

use kube::{Resource, ResourceExt, core::object::HasSpec};
use serde::Serialize;
use serde_json::json;
use varve_crds::{
    ClusterDeploymentConfig, StorageCluster, StorageNode,
    cluster::{DeviceClass, StorageClusterSpec, Workload},
    deployment::{Group, NodeSet, Template},
    names::object_name,
    node::{Config, StorageNodeSpec},
};
use varve_proto::{
    limits::{MAX_DEVICES_PER_NODE, MAX_NAME_BYTES},
    names::one_line,
    v1,
};

use crate::{
    admission::rules,
    children::digest,
    cluster::{plan, shortfall, workload::MAX_NODES},
    context::{Context, Custom},
};

/// On what a document has made: its uid, and a digest of the spec that it gave the object.
const EXPANDED_FROM: &str = "varve.io/expanded-from";

/// Whether the same document has made `present` as it would make `wanted`. What an earlier form of it made is not.
pub(super) fn is_made_as(present: &impl Resource, wanted: &impl Resource) -> bool {
    present.annotations().get(EXPANDED_FROM) == wanted.annotations().get(EXPANDED_FROM)
}

fn marked<K: Resource + HasSpec<Spec: Serialize>>(mut object: K, config: &ClusterDeploymentConfig) -> K {
    let mark = format!("{}/{}", config.uid().unwrap_or_default(), digest(&json!(object.spec())));
    object.annotations_mut().insert(EXPANDED_FROM.into(), mark);
    object
}

pub(super) struct Expansion {
    pub(super) cluster: StorageCluster,
    pub(super) nodes: Vec<StorageNode>,
    is_growth: bool,
}

fn groups(config: &ClusterDeploymentConfig) -> impl Iterator<Item = (&NodeSet, &Group)> {
    config.spec.node_sets.iter().flat_map(|set| set.groups.iter().map(move |group| (set, group)))
}

fn devices(group: &Group) -> Option<(DeviceClass, &Vec<String>)> {
    let devices = group.devices.as_ref()?;
    devices
        .nvme
        .as_ref()
        .map(|it| (DeviceClass::NVMe, it))
        .or(devices.block.as_ref().map(|it| (DeviceClass::LogicalBlock, it)))
}

fn new_cluster(template: Template, config: &ClusterDeploymentConfig) -> StorageCluster {
    let (ports, image) = (template.ports.unwrap_or_default(), config.spec.images.clone().and_then(|it| it.node_agent));
    let image = image.unwrap_or_default();
    let workload = Workload {
        image: image.image,
        image_pull_policy: image.image_pull_policy.unwrap_or_default(),
        mgmt_interface: groups(config).find_map(|(_, group)| group.mgmt_interface.clone()),
        data_interfaces: groups(config).find_map(|(_, group)| group.data_interfaces.clone()),
        sockets_to_use: template.sockets_to_use,
        nodes_per_socket: template.nodes_per_socket.unwrap_or(1),
        node_provisioning_budget: template.node_provisioning_budget.unwrap_or(1),
        enable_journal_device: template.enable_journal_device,
        enable_block_format: template.enable_drive_format,
        tolerations: template.tolerations,
        container_resources: template.container_resources,
        ..Default::default()
    };
    let usual: StorageClusterSpec = serde_json::from_str("{}").expect("every field has a default");
    let spec = StorageClusterSpec {
        max_subsystem_count: template.max_subsystem_count,
        vcpu_count: template.vcpu_count,
        stripe: template.stripe,
        allow_compact: template.allow_compact,
        fabric_type: template.fabric_type,
        nvmf_base_port: ports.nvmf.unwrap_or(usual.nvmf_base_port),
        rpc_base_port: ports.rpc.unwrap_or(usual.rpc_base_port),
        snode_api_port: ports.node_agent.unwrap_or(usual.snode_api_port),
        enable_failure_domains: template.enable_failure_domains,
        enable_node_affinity: template.enable_node_affinity,
        enable_checksum_validation: template.enable_checksum_validation.unwrap_or_default(),
        enable_atomicity_4k: template.enable_atomicity_4k.unwrap_or_default(),
        device_class: groups(config).find_map(|(_, group)| Some(devices(group)?.0)).unwrap_or_default(),
        backup: template.backup,
        kms: template.kms,
        storage_nodes: Some(workload),
        ..usual
    };
    marked(StorageCluster::new(&template.name, spec), config)
}

fn group_fault(group: &Group, cluster: &StorageClusterSpec) -> Option<String> {
    let (workload, slots) = (cluster.workload(), plan::slots(cluster));
    let Some((class, names)) = devices(group) else { return Some("lists no devices".into()) };
    let faults = [
        (
            class != cluster.device_class,
            format!("lists {class:?} devices, and the cluster has {:?} ones", cluster.device_class),
        ),
        (names.len() < slots, format!("lists fewer devices than the {slots} node(s) of a worker")),
        (names.len() > slots * MAX_DEVICES_PER_NODE, format!("gives a node over {MAX_DEVICES_PER_NODE} devices")),
        (names.iter().collect::<BTreeSet<_>>().len() < names.len(), "lists a device twice".into()),
        (
            group.failure_domain.as_ref().is_none_or(String::is_empty) && cluster.enable_failure_domains == Some(true),
            "needs a failureDomain".into(),
        ),
        (
            group.mgmt_interface.is_some() && group.mgmt_interface != workload.mgmt_interface
                || group.data_interfaces.is_some() && group.data_interfaces != workload.data_interfaces,
            "names other interfaces than the rest of the cluster".into(),
        ),
    ];
    faults.into_iter().find_map(|(holds, fault)| holds.then_some(fault))
}

fn new_node(cluster: &StorageCluster, (set, group): (&NodeSet, &Group), worker: &str, slot: usize) -> StorageNode {
    let names = devices(group).into_iter().flat_map(|(_, names)| names).skip(slot).step_by(plan::slots(&cluster.spec));
    let config = Config {
        device_names: Some(names.cloned().collect()),
        failure_domain: group.failure_domain.clone().filter(|_| cluster.spec.enable_failure_domains == Some(true)),
        spdk_system_memory: group.spdk_system_memory.clone(),
        reserved_system_cpu: group.reserved_system_cpu.clone(),
        journal_manager: group.journal_manager.clone(),
        ..Default::default()
    };
    let name = format!("{}-{worker}-{slot}", cluster.name_any());
    let spec = StorageNodeSpec {
        cluster_ref: cluster.name_any(),
        node_set: Some(set.name.clone()),
        worker_node: worker.into(),
        slot: slot.try_into().ok(),
        config,
        ..Default::default()
    };
    StorageNode::new(&if name.len() <= MAX_NAME_BYTES { name } else { object_name(&format!("{name}_")) }, spec)
}

/// A node that has moved keeps a name that speaks of its first worker, and so does one that was removed.
fn unclaimed(mut node: StorageNode, config: &ClusterDeploymentConfig, context: &Context) -> StorageNode {
    let has_left = |it: &StorageNode| {
        it.spec.worker_node != node.spec.worker_node
            || it.present_status().phase == Some(varve_crds::node::Phase::Removed)
    };
    if context.caches.nodes.get(&node.name_any()).is_some_and(|it| has_left(&it) && !is_made_as(&*it, &node)) {
        node.metadata.name = Some(format!("{:.120}-{:.6}", node.name_any(), config.uid().unwrap_or_default()));
    }
    node
}

impl Expansion {
    /// The error is all that is wrong with it.
    pub(super) fn of(config: &ClusterDeploymentConfig, context: &Context) -> Result<Self, String> {
        let (caches, mut faults) = (&context.caches, Vec::new());
        let cluster = match &config.spec.cluster_ref {
            Some(name) => {
                StorageCluster::clone(&*caches.clusters.get(name).ok_or(format!("there is no StorageCluster {name}"))?)
            }
            None => {
                let cluster = new_cluster(config.spec.cluster.clone().unwrap_or_default(), config);
                if caches.clusters.get(&cluster.name_any()).is_some_and(|it| !is_made_as(&*it, &cluster)) {
                    return Err(format!(
                        "there is a StorageCluster {} already: name it in clusterRef, or delete it",
                        cluster.name_any()
                    ));
                }
                faults.extend(
                    rules::cluster(&cluster, &context.config).refusals.iter().map(|it| format!("the cluster's {it}")),
                );
                cluster
            }
        };
        let slots = plan::slots(&cluster.spec);
        if groups(config).map(|(_, group)| group.workers.len()).sum::<usize>() * slots > MAX_NODES {
            return Err(format!("a cluster has at most {MAX_NODES} nodes"));
        }
        let (mut nodes, mut seen) = (Vec::new(), BTreeSet::new());
        for (set, group) in groups(config) {
            if let Some(fault) = group_fault(group, &cluster.spec) {
                faults.push(format!("the group {} {fault}", group.name));
                continue;
            }
            for worker in &group.workers {
                faults.extend((!seen.insert(worker)).then(|| format!("{worker} is listed twice")));
                faults.extend(caches.workers.get(worker).is_none().then(|| format!("there is no worker {worker}")));
                nodes.extend(
                    (0..slots)
                        .map(|slot| marked(new_node(&cluster, (set, group), worker, slot), config))
                        .map(|node| unclaimed(node, config, context)),
                );
            }
        }
        for node in &nodes {
            let name = node.name_any();
            match caches.nodes.get(&name) {
                Some(present) if is_made_as(&*present, node) => {}
                Some(_) => faults.push(format!("there is a StorageNode {name} already")),
                None => faults.extend(
                    rules::node_in(node, Some(&cluster), context).refusals.iter().map(|it| format!("{name}'s {it}")),
                ),
            }
        }
        match faults.is_empty() {
            true => Ok(Self { cluster, nodes, is_growth: config.spec.cluster_ref.is_some() }),
            false => Err(one_line(&faults.join("; "))),
        }
    }

    /// What a reviewer should know.
    pub(super) fn summary(&self) -> String {
        let (spec, name) = (&self.cluster.spec, self.cluster.name_any());
        let drives: usize = self.nodes.iter().flat_map(|node| &node.spec.config.device_names).map(Vec::len).sum();
        let (k, m) = spec.scheme();
        let what =
            if self.is_growth { format!("it adds to {name}") } else { format!("it makes {name}, {k}+{m}, with") };
        let once_joined = |node: &StorageNode| v1::Node {
            failure_domain: Some(node.spec.config.failure_domain.clone().unwrap_or(node.spec.worker_node.clone())),
            devices: vec![v1::Device { state: v1::DeviceState::Online.into(), ..Default::default() }],
            ..Default::default()
        };
        let lack = shortfall(spec, &self.nodes.iter().map(once_joined).collect::<Vec<_>>()).filter(|_| !self.is_growth);
        let parts = [
            Some(format!("{what} {} node(s) and {drives} device(s)", self.nodes.len())),
            (spec.workload().enable_block_format == Some(true)).then(|| "what those hold is ERASED".into()),
            (m == 0).then(|| "the loss of any one loses data".into()),
            lack.map(|lack| format!("that is too few to activate it: {lack}")),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join("; ")
    }
}
