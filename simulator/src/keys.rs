//! The keys of encrypted volumes. The key store has every wrapping key, and takes its time.

use varve_control_plane::model::{Cluster, WrappedKey};
use varve_types::{DataKey, VolumeId, WrapperId, WrappingKey};

fn stored(wrapper: WrapperId) -> WrappingKey {
    WrappingKey(std::array::from_fn(|index| wrapper.to_bytes()[index % 16]))
}

fn wrap(key: &DataKey, wrapper: WrapperId) -> WrappedKey {
    WrappedKey::new(key, (wrapper, &stored(wrapper)), [0; 12])
}

fn open(key: &WrappedKey) -> DataKey {
    key.open(&stored(key.wrapper)).expect("a key opens with the wrapper that it names")
}

pub(crate) fn mint(volume: VolumeId, wrapper: WrapperId) -> WrappedKey {
    wrap(&DataKey(std::array::from_fn(|index| volume.to_bytes()[index % 16] ^ index.to_le_bytes()[0])), wrapper)
}

pub(crate) fn rewrap(cluster: &Cluster, wrapper: WrapperId) -> Vec<(VolumeId, WrappedKey)> {
    cluster
        .volumes
        .values()
        .filter_map(|volume| Some((volume.id, wrap(&open(volume.key.as_ref()?), wrapper))))
        .collect()
}

/// Those that volumes with hosts need, and the control plane does not have.
pub(crate) fn lacking(cluster: &Cluster) -> impl Iterator<Item = &WrappedKey> {
    let keys = cluster.volumes.values().filter(|volume| !volume.hosts.is_empty()).flat_map(|volume| &volume.key);
    keys.filter(|key| !cluster.unwrapped.keys.contains_key(&key.id))
}

pub(crate) fn unwrap(cluster: &mut Cluster) {
    let keys: Vec<_> = lacking(cluster).map(|key| (key.id, open(key))).collect();
    cluster.unwrapped.keys.extend(keys);
}
