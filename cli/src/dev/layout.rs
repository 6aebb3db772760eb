//! Which daemons a dev cluster has, where their files are, and what each is started with.

use std::{
    ffi::{OsStr, OsString},
    net::SocketAddr,
    path::{Path, PathBuf},
};

use varve_proto::dial::{CA_FILE, CERTIFICATE_FILE, KEY_FILE};

use super::{
    daemon::{Daemon, ETCD},
    settings::Settings,
};

// In a daemon's folder.
pub(super) const TLS_DIR: &str = "tls";
pub(super) const ETCD_TLS_DIR: &str = "etcd-tls";
pub(super) const DEVICE_FILE: &str = "device-0.img";
const STORE_DIR: &str = "store";
/// In the cluster's folder.
pub(super) const TOKEN_FILE: &str = "monitor-token";

pub(super) struct Layout {
    pub(super) etcd: Option<Daemon>,
    pub(super) control_planes: Vec<Daemon>,
    pub(super) nodes: Vec<Daemon>,
}

impl Layout {
    pub(super) fn new(dir: &Path, settings: &Settings) -> Self {
        Self {
            etcd: settings.etcd_addresses().map(|addresses| etcd(dir, addresses)),
            control_planes: (1..=settings.control_planes).map(|number| control_plane(dir, settings, number)).collect(),
            nodes: (1..=settings.nodes).map(|number| node(dir, settings, number)).collect(),
        }
    }

    /// All but the nodes.
    pub(super) fn control(&self) -> impl Iterator<Item = &Daemon> {
        self.etcd.iter().chain(&self.control_planes)
    }

    /// The folder of the cluster's records, and a name that is in it once it has been used.
    pub(super) fn store(&self) -> (PathBuf, &'static str) {
        match &self.etcd {
            Some(etcd) => (etcd.folder.join(STORE_DIR), "member"),
            None => (self.control_planes[0].folder.join(STORE_DIR), "CURRENT"),
        }
    }
}

fn flag(name: &str, value: impl AsRef<OsStr>) -> OsString {
    OsString::from_iter([format!("--{name}=").as_ref(), value.as_ref()])
}

fn monitor(dir: &Path, address: SocketAddr) -> [OsString; 2] {
    [flag("monitor-listen", address.to_string()), flag("monitor-token-file", dir.join(TOKEN_FILE))]
}

fn control_plane(dir: &Path, settings: &Settings, number: u8) -> Daemon {
    let name = if number == 1 { "control-plane".into() } else { format!("control-plane-{number}") };
    let (folder, address) = (dir.join(&name), settings.control_plane_address(number));
    let mut arguments = vec![flag("listen", address.to_string()), flag("tls-dir", folder.join(TLS_DIR))];
    arguments.extend([flag("key-dir", dir.join("keys")), flag("vault-dir", dir.join("vault"))]);
    arguments.extend(monitor(dir, settings.control_plane_monitor(number)));
    match settings.etcd_addresses() {
        Some([etcd, _]) => {
            arguments.extend([flag("etcd", format!("https://{etcd}")), flag("etcd-tls-dir", folder.join(ETCD_TLS_DIR))])
        }
        None => arguments.push(flag("store-dir", folder.join(STORE_DIR))),
    }
    Daemon { name, folder, subcommand: "control-plane", arguments, addresses: vec![address] }
}

fn node(dir: &Path, settings: &Settings, number: u16) -> Daemon {
    let name = format!("node-{number}");
    let folder = dir.join(&name);
    let (peer, nvme) = (settings.peer_address(number), settings.nvme_address(number));
    let mut arguments = vec![
        flag("tls-dir", folder.join(TLS_DIR)),
        flag("peer-address", peer.to_string()),
        flag("nvme-address", nvme.to_string()),
        flag("device", folder.join(DEVICE_FILE)),
        flag("memory-cap", settings.memory_cap_bytes.to_string()),
        flag("reactors", settings.reactors.to_string()),
    ];
    arguments.extend(monitor(dir, settings.node_monitor(number)));
    arguments.extend(settings.control_plane_urls().iter().map(|url| flag("control-plane", url)));
    arguments.extend(settings.failure_domain(number).map(|rack| flag("failure-domain", rack)));
    Daemon { name, folder, subcommand: "storage-node", arguments, addresses: vec![peer, nvme] }
}

/// One member, which admits only holders of a certificate on both its ports: other users of this machine can reach them.
fn etcd(dir: &Path, addresses: [SocketAddr; 2]) -> Daemon {
    let folder = dir.join(ETCD);
    let [client_url, peer_url] = addresses.map(|address| format!("https://{address}"));
    let mut arguments = vec![
        "--".into(),
        flag("name", "dev"),
        flag("data-dir", folder.join(STORE_DIR)),
        flag("listen-client-urls", &client_url),
        flag("advertise-client-urls", &client_url),
        flag("listen-peer-urls", &peer_url),
        flag("initial-advertise-peer-urls", &peer_url),
        flag("initial-cluster", format!("dev={peer_url}")),
        flag("enable-grpc-gateway", "false"),
        flag("logger", "zap"),
    ];
    let tls = folder.join(TLS_DIR);
    for port in ["", "peer-"] {
        let files = [("trusted-ca-file", CA_FILE), ("cert-file", CERTIFICATE_FILE), ("key-file", KEY_FILE)];
        arguments.extend(files.map(|(name, file)| flag(&format!("{port}{name}"), tls.join(file))));
        arguments.push(flag(&format!("{port}client-cert-auth"), "true"));
    }
    Daemon { name: ETCD.into(), folder, subcommand: ETCD, arguments, addresses: addresses.into() }
}
