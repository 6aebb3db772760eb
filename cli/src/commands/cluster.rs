//! `varve cluster` and `varve status`.

use anyhow::Result;
use serde_json::{Value, json};
use varve_proto::v1;
use varve_types::{Scheme, StripSize};

use super::{created_text, health, parse, scheme, strip_bytes, task, word};
use crate::{
    Globals,
    client::{Admin, Client, present},
    output::{fields, table},
};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Create a cluster, which nodes then join by their certificates
    Create {
        #[arg(value_parser = parse::name("cluster"))]
        name: String,
        /// The default scheme: data+parity strips to a row [default: 2+1]
        #[arg(long, visible_alias = "scheme", value_name = "K+M")]
        stripe: Option<Scheme>,
        /// The default bytes that one device holds of a row [default: 16Ki]
        #[arg(long, value_name = "SIZE", value_parser = parse::strip_size)]
        strip_size: Option<StripSize>,
        #[command(flatten)]
        settings: Settings,
    },
    /// Change the cluster's settings, and show them
    Set(Settings),
    /// List the clusters
    List,
}

#[derive(clap::Args)]
pub(crate) struct Settings {
    /// How long a device may be away before its data is rebuilt elsewhere [at first: 10m]
    #[arg(long, value_name = "TIME", value_parser = parse::seconds)]
    repair_grace: Option<u32>,
    /// The time between scrubs, or 0 for none [at first: 7d]
    #[arg(long, value_name = "TIME", value_parser = parse::seconds)]
    scrub_interval: Option<u32>,
    /// How full a device may be before the status warns [at first: 80]
    #[arg(long, value_name = "PERCENT")]
    warning_percent: Option<u32>,
    /// How full a device may be before the status calls it critical [at first: 90]
    #[arg(long, value_name = "PERCENT")]
    critical_percent: Option<u32>,
    /// A node that heads this many volumes is given no new one [at first: 4096]
    #[arg(long, value_name = "COUNT")]
    max_volumes_per_node: Option<u32>,
    /// Use TLS between the storage nodes [at first: false]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    peer_tls: Option<bool>,
    /// Keep more of a volume on the node that serves it, with copies of what is read often [at first: false]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    node_affinity: Option<bool>,
}

impl From<Settings> for v1::ClusterSettings {
    fn from(settings: Settings) -> Self {
        Self {
            repair_grace_seconds: settings.repair_grace,
            scrub_interval_seconds: settings.scrub_interval,
            warning_percent: settings.warning_percent,
            critical_percent: settings.critical_percent,
            max_volumes_per_node: settings.max_volumes_per_node,
            peer_tls: settings.peer_tls,
            node_affinity: settings.node_affinity,
        }
    }
}

pub(crate) fn run(command: Command, globals: &Globals) -> Result<()> {
    let client = Client::connect(globals)?;
    match command {
        Command::Create { name, stripe, strip_size, settings } => {
            let request = v1::CreateClusterRequest {
                name,
                scheme: stripe.map(Into::into),
                strip_bytes: strip_size.map(Into::into),
                settings: Some(settings.into()),
            };
            let response = client.call(Admin::create_cluster, request)?;
            let cluster = present(response.cluster)?;
            let mut value = to_json(&cluster);
            value["created"] = response.created.into();
            let details = format!("scheme {}", present(scheme(cluster.layout))?);
            globals.output.print(&value, &created_text("cluster", &cluster.name, response.created, &details))
        }
        Command::Set(settings) => {
            let request = v1::UpdateClusterRequest { cluster: client.cluster(), settings: Some(settings.into()) };
            globals.output.object(&to_json(&client.call(Admin::update_cluster, request)?))
        }
        Command::List => {
            let clusters = client.call(Admin::list_clusters, v1::ListClustersRequest {})?.clusters;
            globals.output.list(clusters.iter().map(to_json).collect(), &["name", "scheme", "strip_bytes", "id"])
        }
    }
}

pub(crate) fn status(globals: &Globals) -> Result<()> {
    let status = Client::connect(globals)?.status()?;
    let cluster = present(status.cluster.as_ref())?;
    let tasks: Vec<_> = status.tasks.iter().map(task::to_json).collect();
    let value = json!({
        "cluster": cluster.name,
        "health": health(status.health()),
        "tolerance": status.tolerance,
        "capacity": word(status.capacity().as_str_name()),
        "problems": status.problems,
        "scheme": scheme(cluster.layout),
        "raw_bytes": status.raw_bytes,
        "used_bytes": status.used_bytes,
        "room_bytes": status.room_bytes,
        "narrow_bytes": status.narrow_bytes,
        "nodes": status.nodes,
        "nodes_online": status.nodes_online,
        "devices": status.devices,
        "devices_online": status.devices_online,
        "failure_domains": status.failure_domains,
        "volumes": status.volumes,
        "tasks": tasks,
    });
    let mut text = fields(&value, &["tasks"]);
    if !tasks.is_empty() {
        text += &format!("\n\n{}", table(&tasks, &task::COLUMNS));
    }
    globals.output.print(&value, &text)
}

fn to_json(cluster: &v1::Cluster) -> Value {
    let settings = cluster.settings.unwrap_or_default();
    json!({
        "name": cluster.name,
        "id": cluster.id,
        "scheme": scheme(cluster.layout),
        "strip_bytes": strip_bytes(cluster.layout),
        "repair_grace_seconds": settings.repair_grace_seconds,
        "scrub_interval_seconds": settings.scrub_interval_seconds,
        "warning_percent": settings.warning_percent,
        "critical_percent": settings.critical_percent,
        "max_volumes_per_node": settings.max_volumes_per_node,
        "peer_tls": settings.peer_tls,
        "node_affinity": settings.node_affinity,
    })
}
