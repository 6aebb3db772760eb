//! The parts of the model that both the admin service and a partner's calls carry, as messages and back.

mod codes;

use varve_proto::{ConvertError, id_from_wire, names::check_nqn, v1};
use varve_types::{ClusterId, SectorSize, SnapshotId, VolumeId};

use crate::{
    decide::{
        Refusal,
        replication::{Role, Standing},
    },
    model::{Format, Options, Wishes},
};

pub(crate) fn format(format: Format) -> v1::Format {
    match format {
        Format::Never => v1::Format::Never,
        Format::Begun => v1::Format::Begun,
        Format::Done => v1::Format::Done,
    }
}

pub(crate) fn options(options: Options) -> v1::VolumeOptions {
    v1::VolumeOptions {
        encrypted: Some(options.is_encrypted),
        authenticated: Some(options.is_authenticated),
        compressed: Some(options.is_compressed),
        sector_bytes: Some(options.sector.bytes()),
        max_namespaces: Some(options.max_namespaces),
        client_compression: Some(options.reduction.compresses),
        client_deduplication: Some(options.reduction.deduplicates),
        ceilings: Some(options.ceilings.into()),
        priority: v1::Priority::from(options.priority).into(),
    }
}

pub(crate) fn wishes(asked: Option<v1::VolumeOptions>) -> Result<Wishes, Refusal> {
    let asked = asked.unwrap_or_default();
    Ok(Wishes {
        is_encrypted: asked.encrypted,
        is_authenticated: asked.authenticated,
        sector: asked.sector_bytes.map(|bytes| SectorSize::new(bytes).ok_or(Refusal::Sector(bytes))).transpose()?,
        max_namespaces: asked.max_namespaces,
        host_compresses: asked.client_compression,
        host_deduplicates: asked.client_deduplication,
        is_compressed: asked.compressed,
        ceilings: asked.ceilings.unwrap_or_default().into_array().into(),
        priority: asked.priority().class(),
    })
}

pub(crate) fn side(role: Role) -> v1::Side {
    match role {
        Role::Primary => v1::Side::Primary,
        Role::Leaving => v1::Side::Leaving,
        Role::Demoted => v1::Side::Demoted,
        Role::Secondary => v1::Side::Secondary,
        Role::Deposed => v1::Side::Deposed,
    }
}

pub(crate) fn to_wire(standing: &Standing) -> v1::Standing {
    v1::Standing {
        identity: standing.identity.to_bytes().into(),
        cluster: standing.cluster.to_bytes().into(),
        volume: standing.volume.to_bytes().into(),
        nqn: standing.nqn.clone(),
        side: side(standing.role).into(),
        term: standing.term,
        at_origin: standing.at_origin,
        began_at: standing.began_at.map(|id| id.to_bytes().into()),
    }
}

pub(crate) fn snapshot_id(bytes: &[u8]) -> Result<SnapshotId, ConvertError> {
    id_from_wire("a snapshot id", bytes, SnapshotId::from_bytes)
}

pub(crate) fn from_wire(standing: v1::Standing) -> Result<Standing, ConvertError> {
    let roles = [Role::Primary, Role::Leaving, Role::Demoted, Role::Secondary, Role::Deposed];
    check_nqn(&standing.nqn)?;
    Ok(Standing {
        identity: id_from_wire("a volume id", &standing.identity, VolumeId::from_bytes)?,
        cluster: id_from_wire("a cluster id", &standing.cluster, ClusterId::from_bytes)?,
        volume: id_from_wire("a volume id", &standing.volume, VolumeId::from_bytes)?,
        role: roles
            .into_iter()
            .find(|role| side(*role) == standing.side())
            .ok_or(ConvertError::Range("a copy's side"))?,
        term: Some(standing.term).filter(|term| *term < 1 << 62).ok_or(ConvertError::Range("a term"))?,
        at_origin: standing.at_origin,
        began_at: standing.began_at.as_deref().map(snapshot_id).transpose()?,
        nqn: standing.nqn,
    })
}
