//! What a node says about itself.

use std::{collections::BTreeSet, net::SocketAddr};

use varve_types::{DeviceId, DeviceReport, DeviceState, Epoch, HeadReport, HeadState, NodeReport, VolumeId};

use super::{ConvertError, advertised_address, at_most, id_from_wire};
use crate::{
    limits::{MAX_DEVICES_PER_NODE, MAX_VOLUMES},
    names::{check_name, one_line},
    v1::{self, head_report},
};

/// What stays the same for as long as a node runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeHello {
    pub failure_domain: Option<String>,
    pub peer_address: SocketAddr,
    pub nvme_address: SocketAddr,
}

impl From<&NodeHello> for v1::Hello {
    fn from(hello: &NodeHello) -> Self {
        Self {
            failure_domain: hello.failure_domain.clone(),
            peer_address: hello.peer_address.to_string(),
            nvme_address: hello.nvme_address.to_string(),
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
        })
    }
}

impl From<&NodeReport> for v1::NodeReport {
    fn from(report: &NodeReport) -> Self {
        Self {
            applied_revision: report.applied_revision,
            devices: report.devices.iter().map(Into::into).collect(),
            heads: report.heads.iter().map(Into::into).collect(),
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
        Ok(Self { applied_revision: report.applied_revision, devices, heads })
    }
}

impl From<&DeviceReport> for v1::DeviceReport {
    fn from(device: &DeviceReport) -> Self {
        Self {
            id: device.id.to_bytes().into(),
            path: one_line(&device.path),
            failure: match &device.state {
                DeviceState::Online => None,
                DeviceState::Failed { reason } => Some(one_line(reason)),
            },
            size_bytes: device.size_bytes,
            used_bytes: device.used_bytes,
            written_bytes: device.written_bytes,
            volumes: device.volumes.iter().map(|volume| volume.to_bytes().into()).collect(),
        }
    }
}

impl TryFrom<v1::DeviceReport> for DeviceReport {
    type Error = ConvertError;

    fn try_from(device: v1::DeviceReport) -> Result<Self, ConvertError> {
        let volumes = device.volumes.iter().map(|id| id_from_wire("a volume id", id, VolumeId::from_bytes));
        Ok(Self {
            id: id_from_wire("a device id", &device.id, DeviceId::from_bytes)?,
            path: one_line(&device.path),
            state: device.failure.map_or(DeviceState::Online, |why| DeviceState::Failed { reason: one_line(&why) }),
            size_bytes: device.size_bytes,
            used_bytes: device.used_bytes,
            written_bytes: device.written_bytes,
            volumes: volumes.collect::<Result<_, _>>()?,
        })
    }
}

impl From<&HeadReport> for v1::HeadReport {
    fn from(head: &HeadReport) -> Self {
        let state = match &head.state {
            HeadState::Opening { waiting_for } => {
                head_report::State::Opening(head_report::Opening { waiting_for: one_line(waiting_for) })
            }
            HeadState::Serving { epoch } => head_report::State::Serving(head_report::Serving { epoch: epoch.0 }),
            HeadState::Closing => head_report::State::Closing(head_report::Closing {}),
        };
        Self { volume: head.volume.to_bytes().into(), stats: Some(head.stats.into()), state: Some(state) }
    }
}

impl TryFrom<v1::HeadReport> for HeadReport {
    type Error = ConvertError;

    fn try_from(head: v1::HeadReport) -> Result<Self, ConvertError> {
        let state = match head.state.ok_or(ConvertError::Missing("a head's state"))? {
            head_report::State::Opening(opening) => HeadState::Opening { waiting_for: one_line(&opening.waiting_for) },
            head_report::State::Serving(serving) => HeadState::Serving { epoch: Epoch(serving.epoch) },
            head_report::State::Closing(_) => HeadState::Closing,
        };
        Ok(Self {
            volume: id_from_wire("a volume id", &head.volume, VolumeId::from_bytes)?,
            state,
            stats: head.stats.unwrap_or_default().into(),
        })
    }
}
