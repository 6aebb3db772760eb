//! The parameters of a StorageClass, and the annotations of a claim.

use std::collections::{BTreeMap, HashMap};

use varve_crds::{common::Labels, names::PIN_ANNOTATION};
use varve_types::{Scheme, StripSize, size};

use crate::{REGION_KEY, ZONE_KEY, capability::Filesystem, services::Services};

/// Also the key under which the node plugin gets them.
pub(crate) const MKFS_OPTIONS: &str = "mkfs_options";
pub(crate) const KUBERNETES_PREFIX: &str = "csi.storage.k8s.io/";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum ClusterChoice {
    #[default]
    TheOnlyOne,
    Named(String),
    /// From the values of a topology key.
    ByTopology(&'static str, BTreeMap<String, String>),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Parameters {
    pub(crate) cluster: ClusterChoice,
    pub(crate) pool: String,
    pub(crate) scheme: Option<Scheme>,
    pub(crate) strip: Option<StripSize>,
    pub(crate) max_size_bytes: Option<u64>,
    pub(crate) services: Services,
    mkfs_options: String,
    reserved_percent: Option<String>,
}

pub(crate) fn number<T: std::str::FromStr>(value: &str) -> Result<T, String> {
    value.parse().map_err(|_| "write a whole number that is in range".into())
}

pub(crate) fn switch(value: &str) -> Result<bool, String> {
    value.to_ascii_lowercase().parse().map_err(|_| "write true or false".into())
}

impl Parameters {
    pub(crate) fn parse(given: &HashMap<String, String>) -> Result<Self, String> {
        let (mut parsed, mut chunks) = (Self { pool: "default".into(), ..Self::default() }, [None; 2]);
        for (key, value) in given.iter().collect::<BTreeMap<_, _>>() {
            let complain = |why| format!("parameter {key:.100} is {value:.100?}: {why}");
            parsed.take(key, value.trim(), &mut chunks).map_err(complain)?;
        }
        parsed.scheme = match chunks {
            [None, None] => None,
            [Some(data), Some(parity)] => Some(
                Scheme::new(data.into(), parity.into())
                    .map_err(|error| format!("parameters distr_ndcs and distr_npcs: {error}"))?,
            ),
            _ => return Err("parameters distr_ndcs and distr_npcs: give both or neither".into()),
        };
        Ok(parsed)
    }

    fn take(&mut self, key: &str, value: &str, chunks: &mut [Option<u8>; 2]) -> Result<(), String> {
        let mut choose = |choice| match std::mem::replace(&mut self.cluster, choice) {
            ClusterChoice::TheOnlyOne => Ok(()),
            _ => Err("give only one of cluster_id, zone_cluster_map and region_cluster_map".to_owned()),
        };
        let map = || serde_json::from_str(value).map_err(|error| format!("write a JSON object of strings ({error})"));
        let mut chunk = |index: usize| match (chunks[index].replace(number(value)?), chunks[index]) {
            (Some(before), Some(now)) if before != now => Err(format!("its other spelling says {before}")),
            _ => Ok(()),
        };
        match key {
            _ if key.starts_with(KUBERNETES_PREFIX) => {}
            "cluster_id" => choose(ClusterChoice::Named(value.into()))?,
            "zone_cluster_map" => choose(ClusterChoice::ByTopology(ZONE_KEY, map()?))?,
            "region_cluster_map" => choose(ClusterChoice::ByTopology(REGION_KEY, map()?))?,
            "pool_name" => self.pool = value.into(),
            "distr_ndcs" | "dataLayout.dataChunks" => chunk(0)?,
            "distr_npcs" | "dataLayout.parityChunks" => chunk(1)?,
            "dataLayout.stripSizeKB" => {
                let bytes = u64::from(number::<u32>(value)?) << 10;
                self.strip = Some(StripSize::new(bytes).map_err(|error| error.to_string())?);
            }
            "max_size" => self.max_size_bytes = Some(size::parse(value)?).filter(|bytes| *bytes > 0),
            MKFS_OPTIONS => self.mkfs_options = value.into(),
            "tune2fs_reserved_blocks" if value.is_empty() => {}
            "tune2fs_reserved_blocks" => match value.parse::<f64>() {
                Ok(percent) if (0.0..=50.0).contains(&percent) => self.reserved_percent = Some(percent.to_string()),
                _ => return Err("write a percentage from 0 to 50".into()),
            },
            "fabric" if value.is_empty() || value.eq_ignore_ascii_case("tcp") => {}
            "fabric" => return Err("Varve serves tcp only".into()),
            // The operator acts on it.
            "replicate" => _ = switch(value)?,
            _ => self.services.take(key, value)?,
        }
        Ok(())
    }

    pub(crate) fn mkfs_options(&self, filesystem: Filesystem) -> Result<Option<String>, String> {
        let options = match (&self.reserved_percent, filesystem) {
            (Some(percent), Filesystem::Ext4) => format!("{} -m {percent}", self.mkfs_options),
            _ => self.mkfs_options.clone(),
        };
        Ok(Some(mkfs_arguments(filesystem, &options)?.join(" ")).filter(|options| !options.is_empty()))
    }
}

pub(crate) fn mkfs_arguments(filesystem: Filesystem, options: &str) -> Result<Vec<&str>, String> {
    filesystem.mkfs_arguments(options).map_err(|why| format!("parameter {MKFS_OPTIONS} has {why}"))
}

/// For a snapshot class.
pub(crate) fn refuse_parameters(parameters: &HashMap<String, String>) -> Result<(), tonic::Status> {
    match parameters.keys().filter(|key| !key.starts_with(KUBERNETES_PREFIX)).min() {
        Some(key) => Err(tonic::Status::invalid_argument(format!("parameter {key:.100}: a snapshot class takes none"))),
        None => Ok(()),
    }
}

/// The StorageNode that a claim asks for as its volume's head.
pub(crate) fn selected_node(annotations: &Labels) -> Option<String> {
    let name = annotations.get(PIN_ANNOTATION)?.trim();
    (!name.is_empty()).then(|| name.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(pairs: &[(&str, &str)]) -> Result<Parameters, String> {
        Parameters::parse(&pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect())
    }

    #[test]
    fn parameters_are_read_as_people_write_them() {
        let parsed = parse(&[
            ("zone_cluster_map", "{\"a\": \"main\"}\r\n"),
            ("pool_name", " fast "),
            ("distr_ndcs", "4"),
            ("dataLayout.parityChunks", "2"),
            ("dataLayout.stripSizeKB", "64"),
            ("max_size", "10G"),
            ("encryption", "False"),
            ("qos_rw_iops", "0"),
            ("max_read_mbytes_per_sec", " 3"),
            ("max_mbytes_per_sec", ""),
            ("lvol_priority_class", "High"),
            ("sector_size", "512"),
            ("fabric", "TCP"),
            ("mkfs_options", "-I  512"),
            ("tune2fs_reserved_blocks", "0"),
            ("csi.storage.k8s.io/pvc/name", "data"),
            ("csi.storage.k8s.io/pvc/namespace", "shop"),
        ])
        .unwrap();
        assert_eq!(parsed.cluster, ClusterChoice::ByTopology(ZONE_KEY, [("a".into(), "main".into())].into()));
        assert_eq!((&*parsed.pool, parsed.scheme, parsed.max_size_bytes), ("fast", "4+2".parse().ok(), Some(10 << 30)));
        assert_eq!(parsed.strip, StripSize::new(64 << 10).ok());
        let options = parsed.services.options().unwrap();
        assert_eq!(options.ceilings.unwrap().into_array(), [Some(0), None, Some(3 << 20), None]);
        assert_eq!(
            (options.encrypted, options.sector_bytes, options.priority()),
            (Some(false), Some(512), varve_proto::v1::Priority::High)
        );
        assert_eq!(parsed.mkfs_options(Filesystem::Ext4), Ok(Some("-I 512 -m 0".into())));
    }

    #[test]
    fn a_bad_parameter_is_named() {
        for pair in [
            ("pool-name", "p"),
            ("replicate", "always"),
            ("max-iops", ""),
            ("compression", "yes"),
            ("sector_size", "1024"),
            ("max_iops", "-1"),
            ("max_size", "ten"),
            ("distr_ndcs", "2"),
            ("dataLayout.stripSizeKB", "48"),
            ("zone_cluster_map", "a=b"),
            ("tune2fs_reserved_blocks", "NaN"),
            ("fabric", "rdma"),
        ] {
            assert!(parse(&[pair]).unwrap_err().contains(pair.0), "{pair:?}");
        }
        assert!(parse(&[("cluster_id", "a"), ("region_cluster_map", "{}")]).unwrap_err().contains("only one"));
        assert!(parse(&[("distr_ndcs", "2"), ("dataLayout.dataChunks", "4")]).unwrap_err().contains("other spelling"));
    }
}
