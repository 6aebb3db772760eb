//! Requests as the model has them. What a request leaves unset is taken from a base.

use std::time::Duration;

use tonic::Status;
use varve_proto::{ConvertError, v1};
use varve_types::{ClusterId, Layout, PeerKey, Scheme, StripSize};

use crate::{
    keeper::random,
    model::{ClusterSpec, PoolLimits, Settings},
};

pub(super) fn layout_or(
    base: Layout,
    scheme: Option<v1::Scheme>,
    strip_bytes: Option<u64>,
) -> Result<Layout, ConvertError> {
    Ok(Layout {
        scheme: scheme.map_or(Ok(base.scheme), TryInto::try_into)?,
        strip: strip_bytes.map_or(Ok(base.strip), StripSize::new)?,
    })
}

/// With a new id and a new peer key.
pub(super) fn new_cluster(
    name: String,
    scheme: Option<v1::Scheme>,
    strip_bytes: Option<u64>,
    settings: Option<v1::ClusterSettings>,
) -> Result<ClusterSpec, Status> {
    let usual = Layout { scheme: Scheme::new(2, 1).expect("a valid scheme"), strip: StripSize::default() };
    let (layout, settings) = (layout_or(usual, scheme, strip_bytes)?, settings_or(Settings::default(), settings));
    Ok(ClusterSpec { id: ClusterId::random(), name, layout, peer_key: PeerKey(random()?), settings })
}

pub(super) fn settings_or(base: Settings, asked: Option<v1::ClusterSettings>) -> Settings {
    let asked = asked.unwrap_or_default();
    let seconds = |asked: Option<u32>, base| asked.map_or(base, |seconds| Duration::from_secs(seconds.into()));
    let percent = |asked: Option<u32>, base| asked.map_or(base, |percent| percent.try_into().unwrap_or(u8::MAX));
    Settings {
        repair_grace: seconds(asked.repair_grace_seconds, base.repair_grace),
        scrub_interval: seconds(asked.scrub_interval_seconds, base.scrub_interval),
        warning_percent: percent(asked.warning_percent, base.warning_percent),
        critical_percent: percent(asked.critical_percent, base.critical_percent),
        max_volumes_per_node: asked.max_volumes_per_node.map_or(base.max_volumes_per_node, |count| count as usize),
        peer_tls: asked.peer_tls.unwrap_or(base.peer_tls),
        node_affinity: asked.node_affinity.unwrap_or(base.node_affinity),
    }
}

pub(super) fn limits_or(base: PoolLimits, asked: Option<v1::PoolLimits>) -> PoolLimits {
    let asked = asked.unwrap_or_default();
    let limit = |asked: Option<u64>, base| asked.map_or(base, |bytes| Some(bytes).filter(|bytes| *bytes > 0));
    PoolLimits {
        capacity_bytes: limit(asked.capacity_bytes, base.capacity_bytes),
        max_volume_bytes: limit(asked.max_volume_bytes, base.max_volume_bytes),
        ceilings: asked.ceilings.unwrap_or_default().or(base.ceilings),
        allowed_hosts: asked.allowed_hosts.map_or(base.allowed_hosts, |hosts| hosts.nqns.into_iter().collect()),
    }
}
