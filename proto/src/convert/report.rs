//! What a node says about itself.

use std::{collections::BTreeSet, net::SocketAddr};

use varve_types::{
    CopyReport, CopyState, DeviceId, DeviceReport, DeviceState, Epoch, FULL_DEMAND, Generation, GroupId, HeadReport,
    HeadState, NodeReport, PoolId, ScrubReport, VolumeId,
};

use super::{ConvertError, advertised_address, at_most, id_from_wire};
use crate::{
    limits::{MAX_DEVICES_PER_NODE, MAX_GROUPS, MAX_HOSTS_PER_VOLUME, MAX_POOLS, MAX_VOLUMES},
    names::{check_name, check_nqn, one_line},
    v1::{self, copy_report, head_report},
};

/// What stays the same for as long as a node runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeHello {
    pub failure_domain: Option<String>,
    pub peer_address: SocketAddr,
    pub nvme_address: SocketAddr,
    pub reactors: u8,
}

impl From<&NodeHello> for v1::Hello {
    fn from(hello: &NodeHello) -> Self {
        Self {
            failure_domain: hello.failure_domain.clone(),
            peer_address: hello.peer_address.to_string(),
            nvme_address: hello.nvme_address.to_string(),
            reactors: hello.reactors.into(),
            version: env!("CARGO_PKG_VERSION").into(),
        }
    }
}

impl TryFrom<v1::Hello> for NodeHello {
    type Error = ConvertError;

    fn try_from(hello: v1::Hello) -> Result<Self, ConvertError> {
        if let Some(label) = &hello.failure_domain {
            check_name("failure domain", label)?;
        }
        Ok(Self {
            failure_domain: hello.failure_domain,
            peer_address: advertised_address("peer address", &hello.peer_address)?,
            nvme_address: advertised_address("NVMe address", &hello.nvme_address)?,
            reactors: super::reactors(hello.reactors)?,
        })
    }
}

impl From<&NodeReport> for v1::NodeReport {
    fn from(report: &NodeReport) -> Self {
        let connected_hosts = report.connected_hosts.iter().map(|(volume, hosts)| v1::ConnectedHosts {
            volume: volume.to_bytes().into(),
            hosts: hosts.iter().cloned().collect(),
        });
        Self {
            applied_revision: report.applied_revision,
            devices: report.devices.iter().map(Into::into).collect(),
            heads: report.heads.iter().map(Into::into).collect(),
            connected_hosts: connected_hosts.collect(),
            stopping: report.stopping,
            keyed: report.keyed.iter().map(|volume| volume.to_bytes().into()).collect(),
            demands: (report.demands.iter())
                .map(|(pool, demand)| v1::Demand {
                    pool: pool.to_bytes().into(),
                    thousandths: demand.into_array().map(Into::into).into(),
                })
                .collect(),
        }
    }
}

impl TryFrom<v1::NodeReport> for NodeReport {
    type Error = ConvertError;

    fn try_from(report: v1::NodeReport) -> Result<Self, ConvertError> {
        at_most("devices on one node", report.devices.len(), MAX_DEVICES_PER_NODE)?;
        at_most("heads on one node", report.heads.len(), MAX_VOLUMES)?;
        let devices = report.devices.into_iter().map(DeviceReport::try_from).collect::<Result<Vec<_>, _>>()?;
        if devices.iter().map(|device| device.id).collect::<BTreeSet<_>>().len() < devices.len() {
            return Err(ConvertError::Duplicate("a device"));
        }
        let heads = report.heads.into_iter().map(TryInto::try_into).collect::<Result<_, _>>()?;
        at_most("exports on one node", report.connected_hosts.len(), MAX_VOLUMES)?;
        let connected_hosts = report.connected_hosts.into_iter().map(|export| {
            at_most("hosts of one volume", export.hosts.len(), MAX_HOSTS_PER_VOLUME)?;
            export.hosts.iter().try_for_each(|nqn| check_nqn(nqn))?;
            Ok((id_from_wire("a volume id", &export.volume, VolumeId::from_bytes)?, export.hosts.into_iter().collect()))
        });
        let connected_hosts = connected_hosts.collect::<Result<_, ConvertError>>()?;
        at_most("pools", report.demands.len(), MAX_POOLS)?;
        let demands = report.demands.into_iter().map(|demand| {
            let parts: [u32; 4] = demand.thousandths.try_into().map_err(|_| ConvertError::Length("a demand"))?;
            let parts = parts.map(|part| u16::try_from(part).unwrap_or(FULL_DEMAND).min(FULL_DEMAND));
            Ok((id_from_wire("a pool id", &demand.pool, PoolId::from_bytes)?, parts.into()))
        });
        at_most("keys on one node", report.keyed.len(), MAX_VOLUMES)?;
        let keyed = report.keyed.iter().map(|id| id_from_wire("a volume id", id, VolumeId::from_bytes));
        Ok(Self {
            keyed: keyed.collect::<Result<_, _>>()?,
            demands: demands.collect::<Result<_, ConvertError>>()?,
            applied_revision: report.applied_revision,
            devices,
            heads,
            connected_hosts,
            stopping: report.stopping,
        })
    }
}

impl From<&DeviceReport> for v1::DeviceReport {
    fn from(device: &DeviceReport) -> Self {
        Self {
            id: device.id.to_bytes().into(),
            path: one_line(&device.path),
            failure: match &device.state {
                DeviceState::Online | DeviceState::Stalled => None,
                DeviceState::Failed { reason } => Some(one_line(reason)),
            },
            size_bytes: device.size_bytes,
            used_bytes: device.used_bytes,
            written_bytes: device.written_bytes,
            volumes: device.volumes.iter().map(|volume| volume.to_bytes().into()).collect(),
            stalled: device.state == DeviceState::Stalled,
            room_bytes: device.room_bytes,
            group_bytes: device.group_bytes.iter().map(|(group, bytes)| (group.0, *bytes)).collect(),
            copies: device.copies.iter().map(Into::into).collect(),
            scrub: device.scrub.map(Into::into),
        }
    }
}

impl TryFrom<v1::DeviceReport> for DeviceReport {
    type Error = ConvertError;

    fn try_from(device: v1::DeviceReport) -> Result<Self, ConvertError> {
        at_most("groups on one device", device.group_bytes.len().max(device.copies.len()), MAX_GROUPS)?;
        let state = match device.failure {
            Some(why) => DeviceState::Failed { reason: one_line(&why) },
            None if device.stalled => DeviceState::Stalled,
            None => DeviceState::Online,
        };
        let volumes = device.volumes.iter().map(|id| id_from_wire("a volume id", id, VolumeId::from_bytes));
        Ok(Self {
            id: id_from_wire("a device id", &device.id, DeviceId::from_bytes)?,
            path: one_line(&device.path),
            state,
            size_bytes: device.size_bytes,
            used_bytes: device.used_bytes,
            written_bytes: device.written_bytes,
            volumes: volumes.collect::<Result<_, _>>()?,
            room_bytes: device.room_bytes,
            group_bytes: device.group_bytes.into_iter().map(|(group, bytes)| (GroupId(group), bytes)).collect(),
            copies: device.copies.into_iter().map(TryInto::try_into).collect::<Result<_, _>>()?,
            scrub: device.scrub.map(Into::into),
        })
    }
}

impl From<&CopyReport> for v1::CopyReport {
    fn from(copy: &CopyReport) -> Self {
        let state = match copy.state {
            CopyState::Running => copy_report::State::Running(copy_report::Running {}),
            CopyState::Waiting { ref reason, volume } => copy_report::State::Waiting(copy_report::Waiting {
                reason: one_line(reason),
                volume: volume.map(|id| id.to_bytes().into()),
            }),
            CopyState::Done { lost, heard_all } => copy_report::State::Done(copy_report::Done { lost, heard_all }),
        };
        let CopyReport { group, since, total_bytes, done_bytes, .. } = *copy;
        Self { group: group.0, since: since.0, total_bytes, done_bytes, state: Some(state) }
    }
}

impl TryFrom<v1::CopyReport> for CopyReport {
    type Error = ConvertError;

    fn try_from(copy: v1::CopyReport) -> Result<Self, ConvertError> {
        let v1::CopyReport { group, since, total_bytes, done_bytes, state } = copy;
        let state = match state.ok_or(ConvertError::Missing("a copy's state"))? {
            copy_report::State::Running(_) => CopyState::Running,
            copy_report::State::Waiting(waiting) => CopyState::Waiting {
                reason: one_line(&waiting.reason),
                volume: waiting.volume.map(|id| id_from_wire("a volume id", &id, VolumeId::from_bytes)).transpose()?,
            },
            copy_report::State::Done(copy_report::Done { lost, heard_all }) => CopyState::Done { lost, heard_all },
        };
        Ok(Self { group: GroupId(group), since: Generation(since), total_bytes, done_bytes, state })
    }
}

impl From<ScrubReport> for v1::ScrubReport {
    fn from(ScrubReport { pass, total_bytes, done_bytes, repaired, lost, finished }: ScrubReport) -> Self {
        Self { pass, total_bytes, done_bytes, repaired, lost, finished }
    }
}

impl From<v1::ScrubReport> for ScrubReport {
    fn from(v1::ScrubReport { pass, total_bytes, done_bytes, repaired, lost, finished }: v1::ScrubReport) -> Self {
        Self { pass, total_bytes, done_bytes, repaired, lost, finished }
    }
}

impl From<&HeadReport> for v1::HeadReport {
    fn from(head: &HeadReport) -> Self {
        let state = match &head.state {
            HeadState::Opening { waiting_for } => {
                head_report::State::Opening(head_report::Opening { waiting_for: one_line(waiting_for) })
            }
            HeadState::Serving { epoch } => head_report::State::Serving(head_report::Serving { epoch: epoch.0 }),
            HeadState::Blocked { epoch } => head_report::State::Blocked(head_report::Blocked { epoch: epoch.0 }),
            HeadState::Closing => head_report::State::Closing(head_report::Closing {}),
            HeadState::Resigned => head_report::State::Resigned(head_report::Resigned {}),
        };
        let (stats, progress) = (Some(head.stats.into()), head.progress.as_ref().map(Into::into));
        Self { volume: head.volume.to_bytes().into(), stats, state: Some(state), progress }
    }
}

impl TryFrom<v1::HeadReport> for HeadReport {
    type Error = ConvertError;

    fn try_from(head: v1::HeadReport) -> Result<Self, ConvertError> {
        let state = match head.state.ok_or(ConvertError::Missing("a head's state"))? {
            head_report::State::Opening(opening) => HeadState::Opening { waiting_for: one_line(&opening.waiting_for) },
            head_report::State::Serving(serving) => HeadState::Serving { epoch: Epoch(serving.epoch) },
            head_report::State::Blocked(blocked) => HeadState::Blocked { epoch: Epoch(blocked.epoch) },
            head_report::State::Closing(_) => HeadState::Closing,
            head_report::State::Resigned(_) => HeadState::Resigned,
        };
        Ok(Self {
            volume: id_from_wire("a volume id", &head.volume, VolumeId::from_bytes)?,
            state,
            stats: head.stats.unwrap_or_default().into(),
            progress: head.progress.map(TryInto::try_into).transpose()?,
        })
    }
}
