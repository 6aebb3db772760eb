//! Grants and activations.

use varve_types::{Activation, DeviceId, Epoch, EpochGrant, JournalSet, Predecessor, Scheme, VolumeId};

use super::{ConvertError, at_most, id_from_wire, required};
use crate::v1::{self, grant_epoch_response as grant};

impl From<JournalSet> for v1::JournalSet {
    fn from(journal: JournalSet) -> Self {
        Self {
            members: journal.members.iter().map(|device| device.to_bytes().into()).collect(),
            write_quorum: journal.write_quorum.into(),
        }
    }
}

impl TryFrom<v1::JournalSet> for JournalSet {
    type Error = ConvertError;

    fn try_from(journal: v1::JournalSet) -> Result<Self, ConvertError> {
        at_most("journal members", journal.members.len(), 2 * usize::from(Scheme::MAX_PARITY) + 1)?;
        let mut members = Vec::new();
        for member in &journal.members {
            let device = id_from_wire("a device id", member, DeviceId::from_bytes)?;
            if members.contains(&device) {
                return Err(ConvertError::Duplicate("a journal member"));
            }
            members.push(device);
        }
        let write_quorum = u8::try_from(journal.write_quorum)
            .ok()
            .filter(|quorum| (1..=members.len()).contains(&usize::from(*quorum)))
            .ok_or(ConvertError::Range("the write quorum"))?;
        Ok(Self { members, write_quorum })
    }
}

impl From<EpochGrant> for v1::GrantEpochResponse {
    fn from(granted: EpochGrant) -> Self {
        let predecessor = match granted.predecessor {
            Predecessor::None => grant::Predecessor::Blank(grant::Blank {}),
            Predecessor::Source { image } => grant::Predecessor::Source(image),
            Predecessor::Open { epoch, journal } => {
                grant::Predecessor::Open(grant::Open { epoch: epoch.0, journal: Some(journal.into()) })
            }
            Predecessor::Closed { epoch, root } => grant::Predecessor::Closed(grant::Closed { epoch: epoch.0, root }),
        };
        Self { epoch: granted.epoch.0, journal: Some(granted.journal.into()), predecessor: Some(predecessor) }
    }
}

impl TryFrom<v1::GrantEpochResponse> for EpochGrant {
    type Error = ConvertError;

    fn try_from(granted: v1::GrantEpochResponse) -> Result<Self, ConvertError> {
        let predecessor = match granted.predecessor.ok_or(ConvertError::Missing("the predecessor"))? {
            grant::Predecessor::Blank(_) => Predecessor::None,
            grant::Predecessor::Source(image) => Predecessor::Source { image },
            grant::Predecessor::Open(open) => Predecessor::Open {
                epoch: Epoch(open.epoch),
                journal: required("the predecessor's journal set", open.journal)?,
            },
            grant::Predecessor::Closed(closed) => Predecessor::Closed { epoch: Epoch(closed.epoch), root: closed.root },
        };
        let epoch = Epoch(granted.epoch);
        if epoch <= predecessor.epoch() {
            return Err(ConvertError::Range("the granted epoch"));
        }
        Ok(Self { epoch, journal: required("the journal set", granted.journal)?, predecessor })
    }
}

impl From<Activation> for v1::ActivateEpochRequest {
    fn from(activation: Activation) -> Self {
        Self {
            volume: activation.volume.to_bytes().into(),
            epoch: activation.epoch.0,
            recovered: activation.recovered.0,
        }
    }
}

impl TryFrom<v1::ActivateEpochRequest> for Activation {
    type Error = ConvertError;

    fn try_from(request: v1::ActivateEpochRequest) -> Result<Self, ConvertError> {
        Ok(Self {
            volume: id_from_wire("a volume id", &request.volume, VolumeId::from_bytes)?,
            epoch: Epoch(request.epoch),
            recovered: Epoch(request.recovered),
        })
    }
}
