//! `varve node`, `varve device` and `varve group`.

use anyhow::Result;
use serde_json::{Value, json};
use varve_proto::v1;

use super::{health, parse, scheme, strip_bytes, word};
use crate::{
    Globals,
    client::{Admin, Client},
    output::{fields, table},
};

const DEVICE_COLUMNS: [&str; 7] = ["id", "node", "state", "size_bytes", "used_bytes", "written_bytes", "path"];

#[derive(clap::Subcommand)]
pub(crate) enum NodeCommand {
    /// List the nodes
    List,
    /// Show one node and its devices
    Show {
        #[arg(value_parser = parse::name("node"))]
        name: String,
    },
}

#[derive(clap::Subcommand)]
pub(crate) enum DeviceCommand {
    /// List the devices
    List,
}

#[derive(clap::Subcommand)]
pub(crate) enum GroupCommand {
    /// List the groups, each with its data slots and then its parity slots
    List,
}

pub(crate) fn node(command: NodeCommand, globals: &Globals) -> Result<()> {
    let client = Client::connect(globals)?;
    match command {
        NodeCommand::List => {
            let columns = ["name", "state", "failure_domain", "nvme_address", "raw_bytes", "volumes"];
            globals.output.list(client.nodes()?.iter().map(node_json).collect(), &columns)
        }
        NodeCommand::Show { name } => {
            let node = client.call(Admin::get_node, v1::GetNodeRequest { cluster: client.cluster(), name })?;
            let (value, devices) = (node_json(&node), node.devices.iter().map(device_json).collect::<Vec<_>>());
            let text = format!("{}\n\n{}", fields(&value, &["devices"]), table(&devices, &DEVICE_COLUMNS));
            globals.output.print(&value, &text)
        }
    }
}

pub(crate) fn device(DeviceCommand::List: DeviceCommand, globals: &Globals) -> Result<()> {
    let client = Client::connect(globals)?;
    let devices = client.call(Admin::list_devices, v1::ListDevicesRequest { cluster: client.cluster() })?.devices;
    globals.output.list(devices.iter().map(device_json).collect(), &DEVICE_COLUMNS)
}

pub(crate) fn group(GroupCommand::List: GroupCommand, globals: &Globals) -> Result<()> {
    let groups = Client::connect(globals)?.groups()?;
    let columns = ["id", "scheme", "strip_bytes", "health", "retired", "nodes"];
    globals.output.list(groups.iter().map(group_json).collect(), &columns)
}

fn node_json(node: &v1::Node) -> Value {
    json!({
        "name": node.name,
        "id": node.id,
        "state": if node.online { "online" } else { "offline" },
        "failure_domain": node.failure_domain,
        "peer_address": node.peer_address,
        "nvme_address": node.nvme_address,
        "raw_bytes": node.devices.iter().map(|device| device.size_bytes).fold(0, u64::saturating_add),
        "volumes": node.volumes,
        "devices": node.devices.iter().map(device_json).collect::<Value>(),
    })
}

fn device_json(device: &v1::Device) -> Value {
    json!({
        "id": device.id,
        "node": device.node,
        "path": device.path,
        "state": word(device.state().as_str_name()),
        "failure": device.failure,
        "size_bytes": device.size_bytes,
        "used_bytes": device.used_bytes,
        "written_bytes": device.written_bytes,
    })
}

fn group_json(group: &v1::Group) -> Value {
    json!({
        "id": group.id,
        "generation": group.generation,
        "scheme": scheme(group.layout),
        "strip_bytes": strip_bytes(group.layout),
        "health": health(group.health()),
        "retired": group.retired,
        "nodes": group.slots.iter().map(|slot| slot.node.as_str()).collect::<Value>(),
        "devices": group.slots.iter().map(|slot| slot.device.as_str()).collect::<Value>(),
    })
}
