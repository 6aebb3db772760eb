//! NFSExport.

use std::collections::BTreeMap;

use crate::{
    common::Time,
    filesystem::Filesystem,
    names::HOST_PREFIX,
    schema::{immutable, parts, words},
};

const HANDLE: &str = "^[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}:[^:]+:[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}$";
const PATH: &str = "^/var/lib/simplyblock/exports/[A-Za-z0-9._-]+$";

/// What every `exportPath` is in.
pub const EXPORTS_DIR: &str = "/var/lib/simplyblock/exports";
/// That of each export's Service.
pub const NFS_PORT: u16 = 2049;
/// Comes between a worker's NQN and the number of a tenure.
const SERVER_MARK: &str = "/nfs-";

parts! {
    #[derive(kube::CustomResource)]
    #[kube(group = "storage.simplyblock.io", version = "v1alpha2", namespaced, kind = "NFSExport", plural = "nfsexports")]
    #[kube(status = "NFSExportStatus", derive = "PartialEq")]
    #[kube(doc = "A volume whose filesystem one worker serves to the others over NFS.")]
    #[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
    #[kube(printcolumn(name = "Server", type_ = "string", json_path = ".status.mdsNodeName"))]
    #[kube(printcolumn(name = "Address", type_ = "string", json_path = ".status.serviceAddress"))]
    #[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.message"))]
    #[schemars(transform = immutable(&["volumeRef", "exportPath", "encrypted"]))]
    pub struct NFSExportSpec {
        /// The volume's CSI handle.
        #[schemars(length(max = 253), pattern(HANDLE))]
        pub volume_ref: String,
        /// Where its server mounts it, in a mount namespace of its own.
        #[schemars(length(max = 253), pattern(PATH))]
        pub export_path: String,
        /// A note: a new volume reads as zeros whether or not it is encrypted.
        #[serde(default)]
        pub encrypted: bool,
        /// The size that the volume was last given. A change has the server grow the filesystem.
        pub size_bytes: Option<u64>,
        /// For a blank volume. Unset, it is whichever the volume has, or else xfs, the only one with layouts.
        pub filesystem: Option<Filesystem>,
        /// Lets clients write straight to the volume. Linux then loses what they have not yet told a server that stops.
        #[serde(default)]
        pub layouts: bool,
        /// The arguments for mkfs, separated by spaces.
        #[schemars(length(max = 1024))]
        pub mkfs_options: Option<String>,
        /// The workers that it is attached to. It is served while there is one. Unset, it is served to all, always.
        pub workers: Option<BTreeMap<String, bool>>,
    }

    pub struct NFSExportStatus {
        pub phase: Option<Phase>,
        /// When its server is given up and fenced.
        pub phase_deadline: Option<Time>,
        /// The worker that serves it.
        pub mds_node_name: Option<String>,
        /// That worker's address, to which the Service leads.
        #[serde(rename = "mdsNodeIP")]
        pub mds_node_ip: Option<String>,
        /// The port there. No other export has it, so a stale route cannot lead to another filesystem.
        pub port: Option<u16>,
        /// Rises with each server, which connects to the volume under an NQN that has this number.
        #[serde(default)]
        pub tenure: u64,
        /// The NQN of the last server, until the volume's head has confirmed that it is shut out.
        pub fencing: Option<String>,
        /// The worker that was last given up, which is chosen again only if there is no other.
        pub last_failed_node_name: Option<String>,
        /// When its nfsd last started.
        pub serving_since: Option<Time>,
        /// The size in the spec to which the filesystem has been grown.
        pub size_bytes: Option<u64>,
        /// The address that clients mount. It never changes.
        pub service_address: Option<String>,
        /// The addresses that the server accepts.
        pub allowed_clients: Option<Vec<String>>,
        /// Why it is in this phase, or what it waits for.
        pub message: Option<String>,
        /// The generation of the spec that this status answers.
        pub observed_generation: Option<i64>,
    }
}

words! {
    pub enum Phase { Pending, Assembling, Ready, Degraded }
}

/// Of the Service, and of an export that the CSI controller makes.
pub fn name_for(volume_id: &str) -> String {
    format!("nfs-{volume_id}")
}

/// It is never granted again once it has been revoked, and is not the NQN that the worker has as a client.
pub fn server_nqn(worker: &str, tenure: u64) -> String {
    format!("{HOST_PREFIX}{worker}{SERVER_MARK}{tenure}")
}

pub fn is_server_nqn(nqn: &str) -> bool {
    nqn.starts_with(HOST_PREFIX) && nqn.contains(SERVER_MARK)
}

impl NFSExportStatus {
    pub fn server_nqn(&self) -> Option<String> {
        self.mds_node_name.as_ref().map(|worker| server_nqn(worker, self.tenure))
    }
}
