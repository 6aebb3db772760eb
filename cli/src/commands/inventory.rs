//! `varve node`, `varve device` and `varve group`.

use anyhow::Result;
use serde_json::{Value, json};
use varve_proto::v1;
use varve_types::DeviceId;

use super::{
    health, parse, scheme, strip_bytes,
    task::{self, Wait},
    word,
};
use crate::{
    Globals,
    client::{Admin, Client},
    output::{Format, fields, table},
};

const DEVICE_COLUMNS: [&str; 8] = ["id", "node", "state", "duty", "size_bytes", "used_bytes", "written_bytes", "path"];

#[derive(clap::Subcommand)]
pub(crate) enum NodeCommand {
    /// List the nodes
    List,
    /// Show one node and its devices
    Show {
        #[arg(value_parser = parse::name("node"))]
        name: String,
    },
    /// Move a node's volumes and data away, and keep it empty
    Drain {
        #[arg(value_parser = parse::name("node"))]
        name: String,
        #[command(flatten)]
        wait: Wait,
    },
    /// Have a node hand its volumes over and let go of its devices, if the cluster can do without it
    Stop {
        #[arg(value_parser = parse::name("node"))]
        name: String,
        /// Even if volumes then have to wait for it
        #[arg(long)]
        force: bool,
    },
    /// Start a stopped node afresh, whoever stopped it
    Start {
        #[arg(value_parser = parse::name("node"))]
        name: String,
    },
    /// Move a node's volumes away, and leave its data
    Suspend {
        #[arg(value_parser = parse::name("node"))]
        name: String,
    },
    /// Put a drained or suspended node back in use
    Resume {
        #[arg(value_parser = parse::name("node"))]
        name: String,
    },
}

#[derive(clap::Subcommand)]
pub(crate) enum DeviceCommand {
    /// List the devices
    List,
    /// Move a device's data away, and keep it empty
    Drain {
        id: DeviceId,
        #[command(flatten)]
        wait: Wait,
    },
    /// Declare a device gone for good: rebuild its data now, and give up what cannot be rebuilt
    Fail {
        id: DeviceId,
        #[command(flatten)]
        wait: Wait,
    },
    /// Put a device that was drained or declared gone back in use
    Resume { id: DeviceId },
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
            let columns =
                ["name", "state", "drained", "suspended", "failure_domain", "nvme_address", "raw_bytes", "volumes"];
            globals.output.list(client.nodes()?.iter().map(node_json).collect(), &columns)
        }
        NodeCommand::Show { name } => {
            let node = client.call(Admin::get_node, v1::GetNodeRequest { cluster: client.cluster(), name })?;
            let (value, devices) = (node_json(&node), node.devices.iter().map(device_json).collect::<Vec<_>>());
            let text = format!("{}\n\n{}", fields(&value, &["devices"]), table(&devices, &DEVICE_COLUMNS));
            globals.output.print(&value, &text)
        }
        NodeCommand::Drain { name, wait } => {
            let response = client.call(Admin::drain_node, v1::NodeRequest { cluster: client.cluster(), name })?;
            task::report(&client, globals.output, response, wait, "the node is drained already")
        }
        NodeCommand::Stop { name, force } => {
            let request = v1::StopNodeRequest { cluster: client.cluster(), name, reason: "command".into(), force };
            print_told(globals.output, &client.call(Admin::stop_node, request)?, "stop")
        }
        NodeCommand::Start { name } => {
            let request = v1::StartNodeRequest { cluster: client.cluster(), name, reason: String::new() };
            print_told(globals.output, &client.call(Admin::start_node, request)?, "start")
        }
        NodeCommand::Suspend { name } => {
            let node = client.call(Admin::suspend_node, v1::NodeRequest { cluster: client.cluster(), name })?;
            print_told(globals.output, &node, "give up its volumes")
        }
        NodeCommand::Resume { name } => {
            let subject = format!("node {name}");
            let response = client.call(Admin::resume_node, v1::NodeRequest { cluster: client.cluster(), name })?;
            print_resumed(globals.output, &subject, response)
        }
    }
}

pub(crate) fn device(command: DeviceCommand, globals: &Globals) -> Result<()> {
    const REMOVED: &str = "the device is removed already";
    let (client, output) = (Client::connect(globals)?, globals.output);
    let request = |id: DeviceId| v1::DeviceRequest { cluster: client.cluster(), id: id.to_string() };
    match command {
        DeviceCommand::List => {
            let list = client.call(Admin::list_devices, v1::ListDevicesRequest { cluster: client.cluster() })?;
            output.list(list.devices.iter().map(device_json).collect(), &DEVICE_COLUMNS)
        }
        DeviceCommand::Drain { id, wait } => {
            task::report(&client, output, client.call(Admin::drain_device, request(id))?, wait, REMOVED)
        }
        DeviceCommand::Fail { id, wait } => {
            task::report(&client, output, client.call(Admin::fail_device, request(id))?, wait, REMOVED)
        }
        DeviceCommand::Resume { id } => {
            print_resumed(output, &format!("device {id}"), client.call(Admin::resume_device, request(id))?)
        }
    }
}

fn print_told(output: Format, node: &v1::Node, what: &str) -> Result<()> {
    output
        .print(&node_json(node), &format!("node {} is told to {what}: `varve node list` shows when it has", node.name))
}

fn print_resumed(output: Format, subject: &str, v1::ResumeResponse { resumed }: v1::ResumeResponse) -> Result<()> {
    let text = format!("{subject} {}", if resumed { "is in use again" } else { "was not taken out of use" });
    output.print(&json!({"resumed": resumed}), &text)
}

pub(crate) fn group(GroupCommand::List: GroupCommand, globals: &Globals) -> Result<()> {
    let groups = Client::connect(globals)?.groups()?;
    let columns = ["id", "scheme", "strip_bytes", "health", "retired", "handovers", "nodes"];
    globals.output.list(groups.iter().map(group_json).collect(), &columns)
}

pub(crate) fn node_json(node: &v1::Node) -> Value {
    let in_use = node.devices.iter().filter(|device| device.state() != v1::DeviceState::Removed);
    json!({
        "name": node.name,
        "id": node.id,
        "state": if node.online { "online" } else if node.stopped { "stopped" } else { "offline" },
        "drained": node.drained,
        "suspended": node.suspended,
        "stopped_for": node.stopped_for,
        "failure_domain": node.failure_domain,
        "peer_address": node.peer_address,
        "nvme_address": node.nvme_address,
        "raw_bytes": in_use.map(|device| device.size_bytes).fold(0, u64::saturating_add),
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
        "duty": word(device.duty().as_str_name()),
        "failure": device.failure,
        "size_bytes": device.size_bytes,
        "used_bytes": device.used_bytes,
        "room_bytes": device.room_bytes,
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
        "handovers": group.slots.iter().filter(|slot| !slot.handover_from.is_empty()).count(),
        "nodes": group.slots.iter().map(|slot| slot.node.as_str()).collect::<Value>(),
        "devices": group.slots.iter().map(|slot| slot.device.as_str()).collect::<Value>(),
    })
}
