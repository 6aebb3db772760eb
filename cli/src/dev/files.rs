//! The certificates, devices and client configuration of a dev cluster.

use std::{
    fs::{File, OpenOptions},
    io::{self, Read, Write},
    net::SocketAddr,
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use anyhow::{Context, Result, bail};
use atomic_write_file::AtomicWriteFile;
use varve_pki::{Authority, DEFAULT_VALID_DAYS, Identity};
use varve_proto::dial::CERTIFICATE_FILE;

use super::{
    CLUSTER_NAME,
    daemon::Daemon,
    layout::{DEVICE_FILE, ETCD_TLS_DIR, Layout, TLS_DIR, TOKEN_FILE},
    settings::Settings,
};
use crate::config::{self, ClientConfig};

const AUTHORITY_DIR: &str = "ca";
const ADMIN_DIR: &str = "admin";
/// A device's label and the start of its table, which no device in use has all zero.
const HEAD_BYTES: u64 = 64 << 10;

/// What a new cluster puts in its folder, besides a folder for each daemon.
pub(super) const SHARED: [&str; 3] = [AUTHORITY_DIR, ADMIN_DIR, config::FILE_NAME];

/// A folder may hold other things, as long as none is where the cluster's files go.
pub(super) fn check_vacant<'a>(dir: &Path, names: impl IntoIterator<Item = &'a str>) -> Result<()> {
    match names.into_iter().map(|name| dir.join(name)).find(|path| path.symlink_metadata().is_ok()) {
        Some(path) => bail!("{} is in the way of the cluster: move it, or use another folder", path.display()),
        None => Ok(()),
    }
}

/// Makes what is not there yet, so it can finish what an interrupted run began.
pub(super) fn create(dir: &Path, layout: &Layout) -> Result<()> {
    Authority::ensure(&dir.join(AUTHORITY_DIR))?;
    ensure_identity(dir, &Identity::Admin { name: "admin".into() }, &dir.join(ADMIN_DIR))?;
    for control_plane in &layout.control_planes {
        ensure_identity(dir, &Identity::ControlPlane, &control_plane.folder.join(TLS_DIR))?;
    }
    if let Some(etcd) = &layout.etcd {
        let (authority, _) = Authority::ensure(&etcd.folder.join(AUTHORITY_DIR))?;
        let server = (etcd.addresses.iter().map(SocketAddr::ip).collect(), etcd.folder.join(TLS_DIR));
        let clients = layout.control_planes.iter().map(|daemon| (Vec::new(), daemon.folder.join(ETCD_TLS_DIR)));
        for (addresses, tls_dir) in clients.chain([server]).filter(|(_, dir)| !dir.join(CERTIFICATE_FILE).exists()) {
            authority.issue_for_etcd(&addresses, DEFAULT_VALID_DAYS, &tls_dir)?;
        }
    }
    Ok(())
}

/// Gives a node its certificate and a blank device, if it lacks them. Returns whether its device is blank.
pub(super) fn equip(dir: &Path, settings: &Settings, node: &Daemon) -> Result<bool> {
    ensure_identity(
        dir,
        &Identity::Node { cluster: CLUSTER_NAME.into(), name: node.name.clone() },
        &node.folder.join(TLS_DIR),
    )?;
    let (device, mut head) = (node.folder.join(DEVICE_FILE), Vec::new());
    match File::open(&device).and_then(|file| file.take(HEAD_BYTES).read_to_end(&mut head)) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            return Err(error).with_context(|| format!("cannot read {}", device.display()));
        }
        _ if head.is_empty() => create_sparse(&device, settings.device_bytes)
            .with_context(|| format!("cannot create {}", device.display()))?,
        _ => {}
    }
    Ok(head.iter().all(|byte| *byte == 0))
}

fn ensure_identity(dir: &Path, identity: &Identity, tls_dir: &Path) -> Result<()> {
    if !tls_dir.join(CERTIFICATE_FILE).exists() {
        Authority::open(&dir.join(AUTHORITY_DIR))?.issue(identity, DEFAULT_VALID_DAYS, tls_dir)?;
    }
    Ok(())
}

/// Unlike the rest, this holds nothing that could be lost, so a missing one is written again.
pub(super) fn ensure_client_config(dir: &Path, settings: &Settings) -> Result<ClientConfig> {
    let control_plane = settings.control_plane_urls();
    let config = ClientConfig { control_plane, tls_dir: ADMIN_DIR.into(), cluster: Some(CLUSTER_NAME.into()) };
    let path = dir.join(config::FILE_NAME);
    if !path.exists() {
        config::write_toml(&path, &config)?;
    }
    Ok(ClientConfig { tls_dir: dir.join(ADMIN_DIR), ..config })
}

pub(super) fn ensure_token(dir: &Path) -> Result<()> {
    let path = dir.join(TOKEN_FILE);
    match OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        file => (file.and_then(|mut file| writeln!(file, "{}", uuid::Uuid::new_v4().simple())))
            .with_context(|| format!("cannot write {}", path.display())),
    }
}

fn create_sparse(path: &Path, bytes: u64) -> io::Result<()> {
    let file = AtomicWriteFile::options().mode(0o600).open(path)?;
    file.set_len(bytes)?;
    file.commit()
}
