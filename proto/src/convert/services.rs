//! Ceilings, priorities and keys.

use base64::{Engine, prelude::BASE64_STANDARD};
use varve_types::{Ceilings, ChapKey, ChapKeys, PriorityClass};

use super::ConvertError;
use crate::v1;

impl From<Ceilings> for v1::Ceilings {
    fn from(ceilings: Ceilings) -> Self {
        ceilings.into_array().map(Some).into()
    }
}

impl From<[Option<u64>; 4]> for v1::Ceilings {
    fn from([commands, bytes, read_bytes, write_bytes]: [Option<u64>; 4]) -> Self {
        Self { commands, bytes, read_bytes, write_bytes }
    }
}

impl v1::Ceilings {
    pub fn into_array(self) -> [Option<u64>; 4] {
        [self.commands, self.bytes, self.read_bytes, self.write_bytes]
    }

    /// With `base` for the fields that are unset.
    pub fn or(self, base: Ceilings) -> Ceilings {
        std::array::from_fn(|index| self.into_array()[index].unwrap_or(base.into_array()[index])).into()
    }
}

pub(super) fn ceilings(message: Option<v1::Ceilings>) -> Ceilings {
    message.unwrap_or_default().or(Ceilings::default())
}

impl From<PriorityClass> for v1::Priority {
    fn from(class: PriorityClass) -> Self {
        match class {
            PriorityClass::Low => Self::Low,
            PriorityClass::Normal => Self::Normal,
            PriorityClass::High => Self::High,
        }
    }
}

impl v1::Priority {
    pub fn class(self) -> Option<PriorityClass> {
        match self {
            Self::Unspecified => None,
            Self::Low => Some(PriorityClass::Low),
            Self::Normal => Some(PriorityClass::Normal),
            Self::High => Some(PriorityClass::High),
        }
    }
}

impl v1::Secret {
    pub(super) fn open<const BYTES: usize>(self, what: &'static str) -> Result<[u8; BYTES], ConvertError> {
        self.bytes.try_into().map_err(|_| ConvertError::Length(what))
    }
}

impl From<Option<ChapKeys>> for v1::HostKeys {
    fn from(keys: Option<ChapKeys>) -> Self {
        let (host, controller) = keys.map(|keys| (keys.host, keys.controller)).unzip();
        let [host, controller] = [host, controller].map(|key| key.map(|key| v1::Secret { bytes: key.0.into() }));
        Self { host, controller }
    }
}

impl TryFrom<v1::HostKeys> for Option<ChapKeys> {
    type Error = ConvertError;

    fn try_from(keys: v1::HostKeys) -> Result<Self, ConvertError> {
        let Some((host, controller)) = keys.host.zip(keys.controller) else { return Ok(None) };
        Ok(Some(ChapKeys {
            host: ChapKey(host.open("a host's key")?),
            controller: ChapKey(controller.open("a controller's key")?),
        }))
    }
}

/// The key as nvme-cli and Linux take it.
pub fn chap_secret(key: &ChapKey) -> String {
    format!("DHHC-1:00:{}:", BASE64_STANDARD.encode([&key.0[..], &crc32fast::hash(&key.0).to_le_bytes()].concat()))
}
