//! The certificates, devices and client configuration of a new dev cluster.

use std::{
    fs::{self, OpenOptions},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use anyhow::{Context, Result, bail};
use varve_control_plane::{Authority, DEFAULT_VALID_DAYS, Identity};
use varve_proto::dial::CERTIFICATE_FILE;

use super::{CLUSTER_NAME, daemon::Daemon, settings::Settings};
use crate::config::{self, ClientConfig};

const AUTHORITY_DIR: &str = "ca";
const ADMIN_DIR: &str = "admin";

/// A folder may hold other things, as long as none is where the cluster's files go.
pub(super) fn check_vacant<'a>(dir: &Path, daemons: impl Iterator<Item = &'a Daemon>) -> Result<()> {
    let names = daemons.map(|daemon| daemon.name.as_str()).chain([AUTHORITY_DIR, ADMIN_DIR, config::FILE_NAME]);
    match names.map(|name| dir.join(name)).find(|path| path.symlink_metadata().is_ok()) {
        Some(path) => bail!("{} is in the way of a new cluster: use another folder", path.display()),
        None => Ok(()),
    }
}

/// Makes what is not there yet, so it can finish what an interrupted run began.
pub(super) fn create(dir: &Path, settings: &Settings, control_plane: &Daemon, nodes: &[Daemon]) -> Result<()> {
    let (authority, _) = Authority::ensure(&dir.join(AUTHORITY_DIR))?;
    let issue = |identity, tls_dir: &Path| match tls_dir.join(CERTIFICATE_FILE).exists() {
        true => Ok(()),
        false => authority.issue(&identity, DEFAULT_VALID_DAYS, tls_dir),
    };
    issue(Identity::Admin { name: "admin".into() }, &dir.join(ADMIN_DIR))?;
    issue(Identity::ControlPlane, &control_plane.tls_dir())?;
    for node in nodes {
        issue(Identity::Node { cluster: CLUSTER_NAME.into(), name: node.name.clone() }, &node.tls_dir())?;
        if !node.data.exists() {
            create_sparse(&node.data, settings.device_bytes)
                .with_context(|| format!("cannot create {}", node.data.display()))?;
        }
    }
    Ok(())
}

/// Unlike the rest, this holds nothing that could be lost, so a missing one is written again.
pub(super) fn ensure_client_config(dir: &Path, settings: &Settings) -> Result<ClientConfig> {
    let control_plane = vec![settings.control_plane_url()];
    let config = ClientConfig { control_plane, tls_dir: ADMIN_DIR.into(), cluster: Some(CLUSTER_NAME.into()) };
    let path = dir.join(config::FILE_NAME);
    if !path.exists() {
        config::write_toml(&path, &config)?;
    }
    Ok(ClientConfig { tls_dir: dir.join(ADMIN_DIR), ..config })
}

fn create_sparse(path: &Path, bytes: u64) -> std::io::Result<()> {
    let draft = path.with_added_extension("new");
    let file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    file.set_len(bytes)?;
    file.sync_all()?;
    fs::rename(draft, path)?;
    path.parent().map_or(Ok(()), |folder| fs::File::open(folder)?.sync_all())
}
