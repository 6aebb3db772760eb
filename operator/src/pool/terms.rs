//! A pool's limits and defaults, as the control plane and its classes have them.

use kube::ResourceExt;
use serde_json::json;
use varve_crds::{
    StoragePool,
    common::Labels,
    names::{HOST_PREFIX, allowed_label},
    pool::Throughput,
};
use varve_proto::{limits::MAX_ALLOWED_HOSTS, names::check_nqn, v1};
use varve_types::{PriorityClass, size};

/// The parameters that say what its volumeDefaults do.
pub(super) fn parameters(pool: &StoragePool) -> Labels {
    let defaults = pool.spec.volume_defaults.clone().unwrap_or_default();
    let throughput = defaults.throughput.unwrap_or_default();
    let is_restricted = pool.spec.allowed_nodes.as_ref().is_some_and(|workers| !workers.is_empty());
    let number = |value: Option<u64>| value.filter(|value| *value > 0).map(|value| value.to_string());
    let switch = |is_on: Option<bool>| (is_on == Some(true)).then(|| "true".to_owned());
    let all = [
        ("csi.storage.k8s.io/fstype", json!(defaults.filesystem).as_str().map(Into::into)),
        ("tune2fs_reserved_blocks", defaults.tune2fs_reserved_blocks),
        ("max_iops", number(defaults.iops)),
        ("max_mbytes_per_sec", number(throughput.read_write)),
        ("max_read_mbytes_per_sec", number(throughput.read)),
        ("max_write_mbytes_per_sec", number(throughput.write)),
        ("encryption", switch(defaults.enable_encryption)),
        ("compression", switch(defaults.enable_compression)),
        ("client_compression", switch(defaults.enable_client_compression)),
        ("client_deduplication", switch(defaults.enable_client_deduplication)),
        ("replicate", switch(defaults.enable_replication)),
        ("priority_class", defaults.priority_class),
        ("max_namespace_per_subsys", number(defaults.max_namespaces_per_subsystem.map(Into::into))),
        ("dhchap_node_selector", is_restricted.then(|| allowed_label(&pool.name_any()))),
    ];
    all.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect()
}

fn ceilings(iops: Option<u64>, throughput: Option<Throughput>) -> Option<v1::Ceilings> {
    let Throughput { read, write, read_write } = throughput.unwrap_or_default();
    let bytes = |megabytes: Option<u64>| megabytes.unwrap_or(0).saturating_mul(1 << 20);
    Some([iops.unwrap_or(0), bytes(read_write), bytes(read), bytes(write)].map(Some).into())
}

/// 0 is unlimited, as in the control plane.
pub(crate) fn limits(pool: &StoragePool) -> Result<v1::PoolLimits, String> {
    let limits = pool.spec.limits.clone().unwrap_or_default();
    let bytes = |field, text: Option<String>| match text.filter(|text| !text.trim().is_empty()) {
        Some(text) => size::parse(&text).map(Some).map_err(|why| format!("spec.limits.{field}: {why}")),
        None => Ok(Some(0)),
    };
    // Workers that do not exist are listed too, since an empty list would allow all.
    let mut nqns: Vec<_> = pool.spec.allowed_nodes.iter().flatten().map(|it| format!("{HOST_PREFIX}{it}")).collect();
    nqns.sort();
    nqns.dedup();
    if nqns.len() > MAX_ALLOWED_HOSTS || nqns.iter().any(|nqn| check_nqn(nqn).is_err()) {
        return Err(format!("spec.allowedNodes: write the names of at most {MAX_ALLOWED_HOSTS} workers"));
    }
    Ok(v1::PoolLimits {
        capacity_bytes: bytes("capacity", limits.capacity)?,
        max_volume_bytes: bytes("maxVolumeSize", limits.max_volume_size)?,
        ceilings: ceilings(limits.iops, limits.throughput),
        allowed_hosts: Some(v1::HostList { nqns }),
    })
}

/// They hold for a class that leaves a parameter out, too.
pub(super) fn defaults(pool: &StoragePool, encrypts_all: bool) -> Option<v1::VolumeOptions> {
    let defaults = pool.spec.volume_defaults.clone().or(encrypts_all.then(Default::default))?;
    let priority = defaults.priority_class.and_then(|class| class.parse::<PriorityClass>().ok());
    Some(v1::VolumeOptions {
        encrypted: Some(encrypts_all || defaults.enable_encryption == Some(true)),
        authenticated: defaults.enable_dhchap.or(Some(false)),
        compressed: defaults.enable_compression.or(Some(false)),
        sector_bytes: None,
        max_namespaces: defaults.max_namespaces_per_subsystem.or(Some(1)),
        ceilings: ceilings(defaults.iops, defaults.throughput),
        priority: v1::Priority::from(priority.unwrap_or_default()).into(),
        client_compression: defaults.enable_client_compression.or(Some(false)),
        client_deduplication: defaults.enable_client_deduplication.or(Some(false)),
    })
}

pub(super) fn holds(wanted: v1::VolumeOptions, present: Option<v1::VolumeOptions>) -> bool {
    present.is_some_and(|present| wanted == v1::VolumeOptions { sector_bytes: None, ..present })
}
