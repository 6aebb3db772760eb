//! What an agent is told of a volume's export. The operator says the same to one that has lost its exports.

use varve_crds::{PillarVolumeState, names::fingerprint, pillar::volume::ExportSpec};
use varve_proto::pools;
use varve_types::VolumeId;

/// The UUID that a worker's kernel knows the volume with that handle by.
pub(crate) fn identity(handle: &str) -> VolumeId {
    VolumeId(fingerprint(handle))
}

/// The volume in its pool.
pub fn name(state: &PillarVolumeState) -> pools::Name {
    let (pool, volume) = state.spec.pool_and_name();
    pools::Name { backend: state.spec.backend_type.clone(), pool: pool.into(), volume: volume.into() }
}

pub fn request(state: &PillarVolumeState, spec: &ExportSpec) -> pools::Export {
    let status = super::status(state);
    pools::Export {
        volume: Some(name(state)),
        generation: status.publication_generation,
        identity: identity(&state.spec.volume_id).to_string(),
        address: spec.address().map(|address| address.to_string()).unwrap_or_default(),
        open: !spec.acl_enabled,
        hosts: status.granted(),
        capsule_bytes: spec.in_capsule_data_size,
    }
}

#[cfg(test)]
mod tests {
    use varve_crds::pillar;
    use varve_proto::pools;

    /// Neither crate may know the other, and the word passes between them as it is.
    #[test]
    fn resources_and_agents_have_the_same_words_for_back_ends() {
        assert_eq!([pillar::LVM, pillar::ZFS], [pools::LVM, pools::ZFS]);
    }
}
