//! A volume's settings, from the lowest layer up: its store and protocol, its PillarStorageClass, the documents among its
//! StorageClass's parameters, and those among its claim's annotations.

use serde::de::DeserializeOwned;
use varve_crds::pillar::{
    PREFIX, class::FilesystemConfig, protocol::ProtocolOverrides, store::BackendOverrides, volume::Resolved,
};

/// These say where a volume is and who may reach it, which only its store and its protocol do.
const STRUCTURAL: [&str; 7] = [
    "zfs.pool",
    "zfs.parentDataset",
    "zfs.volumeType",
    "lvm.volumeGroup",
    "lvm.thinPool",
    "nvmeofTcp.port",
    "nvmeofTcp.acl",
];
pub(super) const DOCUMENTS: [&str; 3] = ["backend", "protocol", "filesystem"];
const MAX_DOCUMENT_BYTES: usize = 8 << 10;

/// Others name devices, change what is mounted, or stop the worker at an error.
const TENANTS_MOUNT_OPTIONS: &str = "ro rw atime noatime relatime strictatime lazytime nodiratime sync async dirsync nodev \
    nosuid noexec discard nodiscard commit data barrier acl user_xattr stripe delalloc nodelalloc norecovery allocsize \
    logbufs logbsize largeio nolargeio inode32 inode64 swalloc wsync noquota prjquota usrquota grpquota pquota uquota gquota";
/// Others take space beyond the claim's, read files of the agent's machine, or make flushes a pretence.
const TENANTS_PROPERTIES: [&str; 7] =
    ["checksum", "compression", "logbias", "primarycache", "redundant_metadata", "secondarycache", "volblocksize"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Author {
    /// Of a StorageClass.
    Admin,
    /// Of a claim.
    Tenant,
}

/// YAML or JSON. The error begins with the path of its field.
fn decode<T: DeserializeOwned + Default>(text: &str) -> Result<T, String> {
    if text.len() > MAX_DOCUMENT_BYTES {
        return Err(format!("it has over {MAX_DOCUMENT_BYTES} bytes"));
    }
    let (mut unknown, mut track) = (Vec::new(), serde_path_to_error::Track::new());
    let document = serde_saphyr::with_deserializer_from_str(text, |yaml| {
        let tracked = serde_path_to_error::Deserializer::new(yaml, &mut track);
        // An optional part adds a question mark to the path.
        serde_ignored::deserialize(tracked, |path| unknown.push(path.to_string().replace(".?", "")))
    });
    match (unknown.first(), document) {
        (Some(path), _) if STRUCTURAL.contains(&path.as_str()) => {
            Err(format!("{path}: it is structural, and cannot be overridden"))
        }
        (Some(path), _) => Err(format!("{path:.100}: there is no such field")),
        (None, Err(error)) => {
            Err(format!("{}: {}", track.path(), error.to_string().lines().next().unwrap_or_default()))
        }
        (None, Ok(document)) => Ok(document),
    }
}

fn apply(resolved: &mut Resolved, document: &str, text: &str, author: Author) -> Result<(), String> {
    match document {
        "backend" => {
            let overrides: BackendOverrides = decode(text)?;
            let mut keys =
                overrides.zfs.iter().flat_map(|zfs| zfs.properties.iter().flatten()).map(|(key, _)| key.as_str());
            if let Some(key) = keys.find(|key| author == Author::Tenant && !TENANTS_PROPERTIES.contains(key)) {
                return Err(format!("zfs.properties.{key:.100}: only a store or a class may set it"));
            }
            resolved.backend.apply(overrides)
        }
        "protocol" => resolved.protocol.apply(decode::<ProtocolOverrides>(text)?),
        _ => {
            let config: FilesystemConfig = decode(text)?;
            let is_harmless = |option: &str| {
                let (name, value) = option.split_once('=').unwrap_or((option, ""));
                TENANTS_MOUNT_OPTIONS.split_whitespace().any(|it| it == name)
                    && value.chars().all(|c| c.is_ascii_alphanumeric())
            };
            let mut options = config.mount_options.iter().flatten().flat_map(|list| list.split(','));
            if let Some(option) = options.find(|option| author == Author::Tenant && !is_harmless(option)) {
                return Err(format!("mountOptions has {option:.100?}, which only a class may set"));
            }
            resolved.filesystem.get_or_insert_default().apply(config);
            Ok(())
        }
    }
}

/// Lays those of `entries` that are documents over `resolved`. An empty one changes nothing.
pub(super) fn overlay<'a>(
    resolved: &mut Resolved,
    entries: impl IntoIterator<Item = (&'a String, &'a String)>,
    author: Author,
) -> Result<(), String> {
    let kind = if author == Author::Admin { "parameter" } else { "annotation" };
    for (key, text) in entries {
        match key.strip_prefix(PREFIX) {
            Some(document) if DOCUMENTS.contains(&document) && !text.trim().is_empty() => {
                apply(resolved, document, text, author).map_err(|why| format!("{kind} {key}: {why}"))?;
            }
            Some(other) if author == Author::Tenant && !DOCUMENTS.contains(&other) => {
                return Err(format!("{kind} {key:.200}: a claim may have {}", DOCUMENTS.join(", ")));
            }
            _ => {}
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};
    use varve_crds::common::Labels;

    use super::*;

    fn resolve(layers: &[(Author, &str, &str)]) -> Result<Value, String> {
        let backend = json!({"zfs": {"pool": "tank", "properties": {"compression": "lz4", "sync": "always"}}});
        let filesystem = json!({"fsType": "xfs", "mkfsOptions": ["-K"], "mountOptions": ["noatime"]});
        let mut resolved = from_value(
            json!({"backend": backend, "protocol": {"nvmeofTcp": {"ctrlLossTmo": 9}}, "filesystem": filesystem}),
        )
        .unwrap();
        for (author, document, text) in layers {
            overlay(&mut resolved, &Labels::from([(format!("{PREFIX}{document}"), text.to_string())]), *author)?;
        }
        Ok(json!(resolved))
    }

    #[test]
    fn each_layer_changes_only_what_it_names_and_an_empty_list_clears() {
        let resolved = resolve(&[
            (Author::Admin, "backend", r#"{"zfs": {"properties": {"compression": "zstd", "volblocksize": "4096"}}}"#),
            (Author::Admin, "protocol", "nvmeofTcp: {maxQueueSize: 64, reconnectDelay: 3}"),
            (
                Author::Tenant,
                "backend",
                "\u{feff}zfs:\r\n  properties:\r\n    volblocksize: 8192\r\n    checksum: on\r\n",
            ),
            (Author::Tenant, "protocol", "nvmeofTcp: {maxQueueSize: 32, reconnectDelay: null}"),
            (Author::Tenant, "protocol", " \n"),
            (Author::Tenant, "filesystem", "mkfsOptions: []\nmountOptions:\n"),
        ])
        .unwrap();
        assert_eq!(
            resolved["backend"]["zfs"]["properties"],
            json!({"compression": "zstd", "volblocksize": "8192", "checksum": "on", "sync": "always"})
        );
        assert_eq!(
            resolved["protocol"]["nvmeofTcp"],
            json!({"port": 4420, "acl": false, "maxQueueSize": 32, "ctrlLossTmo": 9, "reconnectDelay": 3})
        );
        assert_eq!(resolved["filesystem"], json!({"fsType": "xfs", "mkfsOptions": [], "mountOptions": ["noatime"]}));
    }

    #[test]
    fn a_bad_document_is_told_its_path() {
        for (document, text, words) in [
            ("backend", "zfs: {pool: other}", "backend: zfs.pool: it is structural"),
            ("backend", "lvm: {thinPool: other}", "lvm.thinPool: it is structural"),
            ("backend", "lvm: {}", "lvm: the store's backend is zfs"),
            ("backend", "{zfs: {}, lvm: {}}", "set exactly one"),
            ("backend", "zfs: {properties: {keylocation: 'file:///x'}}", "zfs.properties.keylocation"),
            ("backend", "zfs: {properties: {refreservation: 1T}}", "only a store or a class may set it"),
            ("protocol", "nvmeofTcp: {acl: false}", "nvmeofTcp.acl: it is structural"),
            ("protocol", "nvmeofTcp: {maxQueueSize: 8}", "nvmeofTcp.maxQueueSize: write 16"),
            ("protocol", "nvmeofTcp: {ctrlLossTmo: -1}", "nvmeofTcp.ctrlLossTmo: "),
            ("protocol", "iscsi: {}", "iscsi: there is no such field"),
            ("filesystem", "fsType: btrfs", "fsType: "),
            ("filesystem", "fstype: xfs", "fstype: there is no such field"),
            ("filesystem", "mountOptions: ['noatime,logdev=/dev/sda']", "logdev=/dev/sda"),
            ("filesystem", "mountOptions: [bind]", "only a class may set"),
            ("filesystem", "[", "filesystem: "),
            ("store-ref", "other", "a claim may have backend, protocol, filesystem"),
        ] {
            let outcome = resolve(&[(Author::Tenant, document, text)]);
            assert!(outcome.as_ref().is_err_and(|why| why.contains(words)), "{text}: {outcome:?}");
        }
        assert!(resolve(&[(Author::Admin, "filesystem", "mountOptions: [nouuid]")]).is_ok());
    }
}
