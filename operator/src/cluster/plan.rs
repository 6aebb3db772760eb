//! From a StorageNode to what its process is started with.

use kube::ResourceExt;
use varve_crds::{
    StorageNode,
    cluster::{DeviceClass, StorageClusterSpec},
    names::{ADDED_DEVICES_ANNOTATION, ELASTIC_LABEL, PICKED_ANNOTATION, object_name},
    worker_plan::{DeviceChoice, NodePlan},
};
use varve_proto::{limits::MAX_DEVICES_PER_NODE, names::check_name};
use varve_types::{NodeEntry, size};

const USUAL_MEMORY_BYTES: u64 = 512 << 20;
/// For each reactor.
const LEAST_MEMORY_BYTES: u64 = 128 << 20;

pub(crate) fn size_range(text: &str) -> Result<(u64, u64), String> {
    let (least, most) = text.split_once('-').ok_or("write two sizes with a hyphen between, as in 1T-4T")?;
    let range = (size::parse(least)?, size::parse(most)?);
    if range.0 <= range.1 { Ok(range) } else { Err("the smaller size comes first".into()) }
}

/// How many nodes a worker may have.
pub(crate) fn slots(cluster: &StorageClusterSpec) -> usize {
    let workload = cluster.workload();
    workload.sockets_to_use.map_or(1, |it| it.len().max(1)) * usize::from(workload.nodes_per_socket)
}

pub(crate) fn added_devices(node: &StorageNode) -> Vec<String> {
    listed(node, ADDED_DEVICES_ANNOTATION)
}

pub(crate) fn picked_attachments(node: &StorageNode) -> Vec<String> {
    listed(node, PICKED_ANNOTATION)
}

fn listed(node: &StorageNode, annotation: &str) -> Vec<String> {
    let names = node.annotations().get(annotation).into_iter().flat_map(|list| list.split(','));
    names
        .map(str::trim)
        .filter(|name| !name.is_empty() && !name.contains(".."))
        .take(MAX_DEVICES_PER_NODE)
        .map(Into::into)
        .collect()
}

/// The error names the field.
pub(crate) fn for_node(node: &StorageNode, cluster: &StorageClusterSpec) -> Result<NodePlan, String> {
    let (config, workload, slot) = (&node.spec.config, cluster.workload(), node.spec.slot.unwrap_or(0));
    let port = |base: u16| base.checked_add(slot).ok_or("spec.slot: with the cluster's base port it is over 65535");
    let memory = config.spdk_system_memory.as_deref().map_or(Ok(USUAL_MEMORY_BYTES), size::parse).ok();
    let memory = memory.filter(|bytes| *bytes >= LEAST_MEMORY_BYTES);
    let memory_cap_bytes = memory.ok_or("spec.config.spdkSystemMemory: write at least 128M, with the unit")?;
    let cores = config.sizing.as_ref().and_then(|sizing| sizing.vcpu_count).or(cluster.vcpu_count).unwrap_or(1);
    let reactors = u8::try_from(u64::from(cores).min(memory_cap_bytes / LEAST_MEMORY_BYTES)).unwrap_or(u8::MAX);
    let size_bytes = config.drive_size_range.as_deref().filter(|text| !text.is_empty()).map(size_range).transpose();

    let sockets = workload.sockets_to_use.filter(|sockets| !sockets.is_empty()).unwrap_or(vec!["0".into()]);
    let socket = sockets.get(usize::from(slot / workload.nodes_per_socket.max(1)));
    let socket = socket.ok_or("spec.slot: the cluster's socketsToUse and nodesPerSocket give a worker fewer slots")?;
    // Nodes that share a worker fail together.
    let worker = &node.spec.worker_node;
    let worker = if check_name("", worker).is_ok() { worker.clone() } else { object_name(&format!("{worker}_")) };
    let label = config.failure_domain.clone().filter(|_| cluster.enable_failure_domains == Some(true));
    Ok(NodePlan {
        name: node.name_any(),
        failure_domain: label.unwrap_or(worker),
        peer_port: port(cluster.rpc_base_port)?,
        nvme_port: port(cluster.nvmf_base_port)?,
        monitor_port: Some(port(cluster.snode_api_port)?),
        memory_cap_bytes,
        reactors: reactors.clamp(1, NodeEntry::MAX_REACTORS),
        reserved_cores: config.reserved_system_cpu.clone().or(workload.reserved_system_cpu),
        socket: (workload.enable_cpu_topology == Some(true))
            .then(|| node.spec.socket_id.as_ref().unwrap_or(socket).clone()),
        devices: DeviceChoice {
            names: config.device_names.clone().unwrap_or_default(),
            added: added_devices(node),
            picked: node.labels().contains_key(ELASTIC_LABEL).then(|| picked_attachments(node)),
            may_erase: workload.enable_block_format == Some(true),
            nvme_only: cluster.device_class == DeviceClass::NVMe,
            allowed_addresses: config.pcie_allow_list.clone().unwrap_or_default(),
            denied_addresses: config.pcie_deny_list.clone().unwrap_or_default(),
            model: config.pcie_model.clone(),
            size_bytes: size_bytes.map_err(|why| format!("spec.config.driveSizeRange: {why}"))?,
        },
    })
}
