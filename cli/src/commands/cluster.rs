//! `varve cluster` and `varve status`.

use anyhow::Result;
use serde_json::{Value, json};
use varve_proto::v1;
use varve_types::{Scheme, StripSize};

use super::{created_text, health, parse, scheme, strip_bytes};
use crate::{
    Globals,
    client::{Admin, Client, present},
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
    },
    /// List the clusters
    List,
}

pub(crate) fn run(command: Command, globals: &Globals) -> Result<()> {
    let client = Client::connect(globals)?;
    match command {
        Command::Create { name, stripe, strip_size } => {
            let request = v1::CreateClusterRequest {
                name,
                scheme: stripe.map(Into::into),
                strip_bytes: strip_size.map(Into::into),
            };
            let response = client.call(Admin::create_cluster, request)?;
            let cluster = present(response.cluster)?;
            let mut value = to_json(&cluster);
            value["created"] = response.created.into();
            let details = format!("scheme {}", present(scheme(cluster.layout))?);
            globals.output.print(&value, &created_text("cluster", &cluster.name, response.created, &details))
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
    globals.output.object(&json!({
        "cluster": cluster.name,
        "health": health(status.health()),
        "problems": status.problems,
        "scheme": scheme(cluster.layout),
        "raw_bytes": status.raw_bytes,
        "used_bytes": status.used_bytes,
        "nodes": status.nodes,
        "nodes_online": status.nodes_online,
        "devices": status.devices,
        "devices_online": status.devices_online,
        "failure_domains": status.failure_domains,
        "volumes": status.volumes,
    }))
}

fn to_json(cluster: &v1::Cluster) -> Value {
    json!({
        "name": cluster.name,
        "id": cluster.id,
        "scheme": scheme(cluster.layout),
        "strip_bytes": strip_bytes(cluster.layout),
    })
}
