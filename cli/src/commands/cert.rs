//! `varve cert`: identities for plain hosts.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use varve_pki::{Authority, DEFAULT_VALID_DAYS, Identity};
use varve_proto::dial::Credentials;

use crate::{
    Globals,
    config::{self, ClientConfig},
};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Make a certificate authority. Whoever can read its folder can issue any identity
    Init { dir: PathBuf },
    /// Issue or renew an identity, as ca.crt, tls.crt and tls.key
    Issue(Issue),
}

#[derive(clap::Args)]
pub(crate) struct Issue {
    role: Role,
    /// The name of the node or the user or, for a partner, of the pair here. A node and a partner also need --cluster
    name: Option<String>,
    /// The folder that `cert init` made
    #[arg(long, value_name = "DIR")]
    ca: PathBuf,
    /// The folder to write to
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// How long it is valid
    #[arg(long, default_value_t = DEFAULT_VALID_DAYS, value_parser = clap::value_parser!(u16).range(1..))]
    days: u16,
    /// Also write a client.toml that dials this address; repeatable
    #[arg(long, value_name = "URL")]
    control_plane: Vec<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Role {
    ControlPlane,
    PillarAgent,
    Node,
    Admin,
    ReadOnly,
    Host,
    Partner,
}

pub(crate) fn run(command: Command, globals: &Globals) -> Result<()> {
    match command {
        Command::Init { dir } => {
            let (_, created) = Authority::ensure(&dir)?;
            let text = if created { "created a certificate authority in" } else { "there is already an authority in" };
            let dir = dir.display().to_string();
            globals.output.print(&json!({"dir": dir, "created": created}), &format!("{text} {dir}"))
        }
        Command::Issue(arguments) => issue(arguments, globals),
    }
}

fn issue(Issue { role, name, ca, out, days, control_plane }: Issue, globals: &Globals) -> Result<()> {
    let identity = match (role, name) {
        (Role::ControlPlane, None) => Identity::ControlPlane,
        (Role::PillarAgent, None) => Identity::PillarAgent,
        (Role::ControlPlane | Role::PillarAgent, Some(_)) => bail!("this certificate takes no name"),
        (_, None) => bail!("this certificate needs a name, after the role"),
        (Role::Node, Some(name)) => {
            Identity::Node { cluster: globals.cluster.clone().context("a node's certificate needs --cluster")?, name }
        }
        (Role::Partner, Some(pair)) => {
            ensure!(
                !control_plane.is_empty(),
                "a partner's certificate needs --control-plane, as the other site reaches it"
            );
            Identity::Partner {
                cluster: globals.cluster.clone().context("a partner's certificate needs --cluster")?,
                pair,
            }
        }
        (Role::Admin, Some(name)) => Identity::Admin { name },
        (Role::ReadOnly, Some(name)) => Identity::ReadOnly { name },
        (Role::Host, Some(name)) => Identity::Host { name },
    };
    let is_user = matches!(role, Role::Admin | Role::ReadOnly | Role::Partner);
    ensure!(is_user || control_plane.is_empty(), "--control-plane is for admin, read-only and partner identities");
    Authority::open(&ca)?.issue(&identity, days, &out)?;
    if !control_plane.is_empty() {
        write_client_config(&out, control_plane, globals.cluster.clone())?;
    }
    let (identity, dir) = (identity.to_string(), out.display().to_string());
    let text = format!("issued {identity} to {dir}, valid for {days} days");
    globals.output.print(&json!({"identity": identity, "dir": dir, "days": days}), &text)
}

fn write_client_config(dir: &Path, control_plane: Vec<String>, cluster: Option<String>) -> Result<()> {
    let credentials = Credentials::load(dir)?;
    for url in &control_plane {
        credentials.endpoint(url)?;
    }
    config::write_toml(&dir.join(config::FILE_NAME), &ClientConfig { control_plane, tls_dir: ".".into(), cluster })
}
