//! `varve pair`: the clusters that this one replicates with.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use varve_proto::{
    dial::{CA_FILE, CERTIFICATE_FILE, KEY_FILE, SERVER_NAME_FILE},
    v1::{self, pair},
};

use super::{parse, print_deleted};
use crate::{
    Globals,
    client::{Admin, Client},
    config::ClientConfig,
};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Let this cluster replicate with another, or renew the certificate for that
    Set {
        #[arg(value_parser = parse::name("pair"))]
        name: String,
        /// A cluster of the same control plane, which gets the pair too
        #[arg(long, value_name = "CLUSTER", value_parser = parse::name("cluster"), required_unless_present = "invitation")]
        with: Option<String>,
        /// The folder that `cert issue partner` has made at the other site
        #[arg(long, value_name = "DIR", conflicts_with = "with")]
        invitation: Option<PathBuf>,
    },
    List,
    /// Ask the other cluster whether it has a pair for this one
    Check {
        #[arg(value_parser = parse::name("pair"))]
        name: String,
    },
    /// Delete a pair that nothing is sent through. Replicas stay.
    Delete {
        #[arg(value_parser = parse::name("pair"))]
        name: String,
    },
}

fn invited(path: &std::path::Path) -> Result<pair::Remote> {
    let ClientConfig { control_plane: urls, tls_dir, .. } = ClientConfig::load(path)?;
    let read = |file| {
        fs::read_to_string(tls_dir.join(file)).with_context(|| format!("cannot read {}", tls_dir.join(file).display()))
    };
    Ok(pair::Remote {
        urls,
        authority: read(CA_FILE)?,
        certificate: read(CERTIFICATE_FILE)?,
        key: Some(v1::Secret { bytes: read(KEY_FILE)?.into() }),
        server_name: read(SERVER_NAME_FILE).unwrap_or_default().trim().into(),
    })
}

pub(crate) fn run(command: Command, globals: &Globals) -> Result<()> {
    let client = Client::connect(globals)?;
    let (cluster, output) = (client.cluster(), globals.output);
    match command {
        Command::Set { name, with, invitation } => {
            let remote = invitation.as_deref().map(invited).transpose()?.map(pair::Partner::Remote);
            let pair = Some(v1::Pair { name, partner: with.map(pair::Partner::Cluster).or(remote), id: String::new() });
            output.object(&to_json(&client.call(Admin::put_pair, v1::PutPairRequest { cluster, pair })?))
        }
        Command::List => output
            .list(client.protection()?.pairs.iter().map(to_json).collect(), &["name", "cluster_id", "control_plane"]),
        Command::Check { name } => {
            let found = client.call(Admin::check_pair, v1::NameRequest { cluster, name: name.clone() })?;
            let text = format!("pair {name} leads to cluster {}", varve_proto::names::one_line(&found.cluster_name));
            output.print(&json!({"name": name, "cluster": found.cluster_name, "cluster_id": found.cluster_id}), &text)
        }
        Command::Delete { name } => {
            let response = client.call(Admin::delete_pair, v1::NameRequest { cluster, name: name.clone() })?;
            print_deleted(output, "pair", &name, response.deleted)
        }
    }
}

fn to_json(pair: &v1::Pair) -> Value {
    match &pair.partner {
        Some(pair::Partner::Cluster(id)) => json!({"name": pair.name, "cluster_id": id}),
        Some(pair::Partner::Remote(remote)) => json!({"name": pair.name, "control_plane": remote.urls}),
        None => json!({"name": pair.name}),
    }
}
