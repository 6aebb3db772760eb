//! The keys of encrypted volumes. The key store has one wrapping key, and takes its time.

use varve_control_plane::model::{Cluster, WrappedKey};
use varve_types::{DataKey, VolumeId, WrapperId, WrappingKey};

pub(crate) const WRAPPER: WrapperId = WrapperId::from_bytes([3; 16]);
const WRAPPING_KEY: WrappingKey = WrappingKey([4; 32]);

pub(crate) fn mint(volume: VolumeId) -> WrappedKey {
    let key = DataKey(std::array::from_fn(|index| volume.to_bytes()[index % 16] ^ index.to_le_bytes()[0]));
    WrappedKey::new(&key, (WRAPPER, &WRAPPING_KEY), [0; 12])
}

/// Those that volumes with hosts need, and the control plane does not have.
pub(crate) fn lacking(cluster: &Cluster) -> impl Iterator<Item = &WrappedKey> {
    let keys = cluster.volumes.values().filter(|volume| !volume.hosts.is_empty()).flat_map(|volume| &volume.key);
    keys.filter(|key| !cluster.unwrapped.keys.contains_key(&key.id))
}

pub(crate) fn unwrap(cluster: &mut Cluster) {
    let keys: Vec<_> =
        lacking(cluster).map(|key| (key.id, key.open(&WRAPPING_KEY).expect("there is one wrapper"))).collect();
    cluster.unwrapped.keys.extend(keys);
}
