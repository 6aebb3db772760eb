//! Between messages and domain types.

mod desired;
mod epochs;
mod orders;
mod report;
mod services;
mod survey;
#[cfg(test)]
mod tests;
mod transfers;

use std::{net::SocketAddr, ops::RangeInclusive};

pub use report::NodeHello;
pub use services::chap_secret;
pub use transfers::link_key;
use varve_types::{DeviceId, Flow, Layout, NodeEntry, Pace, Scheme, SchemeError, StripSize, VolumeStats};

use crate::{
    names::{NameError, excerpt},
    v1,
};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ConvertError {
    #[error("{0} is missing")]
    Missing(&'static str),
    #[error("{0} has the wrong length")]
    Length(&'static str),
    #[error("{0} is out of range")]
    Range(&'static str),
    #[error("{0} is listed twice")]
    Duplicate(&'static str),
    #[error("{0} is not in the cluster map")]
    Dangling(&'static str),
    #[error("{count} {what} are too many: the limit is {limit}")]
    TooMany { what: &'static str, count: usize, limit: usize },
    #[error("the {what} {text:?} cannot be dialled by others: it needs a definite IP address and port")]
    Address { what: &'static str, text: String },
    #[error("the backup store will not do: {0}")]
    Store(&'static str),
    #[error(transparent)]
    Name(#[from] NameError),
    #[error(transparent)]
    Scheme(#[from] SchemeError),
}

impl From<ConvertError> for tonic::Status {
    fn from(error: ConvertError) -> Self {
        Self::invalid_argument(error.to_string())
    }
}

impl From<NameError> for tonic::Status {
    fn from(error: NameError) -> Self {
        Self::invalid_argument(error.to_string())
    }
}

/// Reads an id, as in `id_from_wire("a volume id", bytes, VolumeId::from_bytes)`.
pub fn id_from_wire<T>(what: &'static str, bytes: &[u8], make: fn([u8; 16]) -> T) -> Result<T, ConvertError> {
    bytes.try_into().map(make).map_err(|_| ConvertError::Length(what))
}

pub fn device_ids_from_wire(ids: &[Vec<u8>]) -> Result<Vec<DeviceId>, ConvertError> {
    ids.iter().map(|id| id_from_wire("a device id", id, DeviceId::from_bytes)).collect()
}

/// An address that others will be told to dial, so neither a wildcard nor port 0.
pub fn advertised_address(what: &'static str, text: &str) -> Result<SocketAddr, ConvertError> {
    let definite = |address: &SocketAddr| !address.ip().is_unspecified() && address.port() != 0;
    text.parse().ok().filter(definite).ok_or_else(|| ConvertError::Address { what, text: excerpt(text) })
}

fn reactors(count: u32) -> Result<u8, ConvertError> {
    let count = u8::try_from(count.max(1)).ok().filter(|count| *count <= NodeEntry::MAX_REACTORS);
    count.ok_or(ConvertError::Range("the number of reactors"))
}

fn required<M, T>(what: &'static str, field: Option<M>) -> Result<T, ConvertError>
where
    T: TryFrom<M, Error = ConvertError>,
{
    field.ok_or(ConvertError::Missing(what))?.try_into()
}

fn at_most(what: &'static str, count: usize, limit: usize) -> Result<(), ConvertError> {
    if count <= limit { Ok(()) } else { Err(ConvertError::TooMany { what, count, limit }) }
}

impl From<Scheme> for v1::Scheme {
    fn from(scheme: Scheme) -> Self {
        Self { data: scheme.data().into(), parity: scheme.parity().into() }
    }
}

impl TryFrom<v1::Scheme> for Scheme {
    type Error = ConvertError;

    fn try_from(scheme: v1::Scheme) -> Result<Self, ConvertError> {
        Ok(Self::new(scheme.data, scheme.parity)?)
    }
}

impl From<Layout> for v1::Layout {
    fn from(layout: Layout) -> Self {
        Self { scheme: Some(layout.scheme.into()), strip_bytes: layout.strip.into() }
    }
}

impl TryFrom<v1::Layout> for Layout {
    type Error = ConvertError;

    fn try_from(layout: v1::Layout) -> Result<Self, ConvertError> {
        Ok(Self { scheme: required("a scheme", layout.scheme)?, strip: StripSize::new(layout.strip_bytes)? })
    }
}

impl From<&RangeInclusive<u16>> for v1::ControllerIdRange {
    fn from(range: &RangeInclusive<u16>) -> Self {
        Self { first: (*range.start()).into(), last: (*range.end()).into() }
    }
}

impl TryFrom<v1::ControllerIdRange> for RangeInclusive<u16> {
    type Error = ConvertError;

    fn try_from(range: v1::ControllerIdRange) -> Result<Self, ConvertError> {
        /// NVMe reserves the ids above it.
        const LAST_CONTROLLER_ID: u16 = 0xffef;
        match (u16::try_from(range.first), u16::try_from(range.last)) {
            (Ok(first), Ok(last)) if first <= last && last <= LAST_CONTROLLER_ID => Ok(first..=last),
            _ => Err(ConvertError::Range("a controller id")),
        }
    }
}

impl From<Flow> for v1::Flow {
    fn from(Flow { bytes, micros, latencies, errors, pace }: Flow) -> Self {
        let Pace { commands_per_second, bytes_per_second, mean_micros } = pace;
        Self { bytes, micros, latencies: latencies.into(), errors, commands_per_second, bytes_per_second, mean_micros }
    }
}

impl From<v1::Flow> for Flow {
    fn from(flow: v1::Flow) -> Self {
        let v1::Flow { bytes, micros, latencies, errors, commands_per_second, bytes_per_second, mean_micros } = flow;
        let latencies = std::array::from_fn(|bucket| latencies.get(bucket).copied().unwrap_or(0));
        Self { bytes, micros, latencies, errors, pace: Pace { commands_per_second, bytes_per_second, mean_micros } }
    }
}

impl From<VolumeStats> for v1::VolumeStats {
    fn from(stats: VolumeStats) -> Self {
        Self {
            live_bytes: stats.live_bytes,
            allocated_bytes: stats.allocated_bytes,
            narrow_bytes: stats.narrow_bytes,
            local_copy_bytes: stats.local_copy_bytes,
            client_written_bytes: stats.client_written_bytes,
            cleaner_written_bytes: stats.cleaner_written_bytes,
            map_written_bytes: stats.map_written_bytes,
            open_micros: stats.open_micros,
            settled: stats.settled,
            size_bytes: stats.size_bytes,
            reads: Some(stats.reads.into()),
            writes: Some(stats.writes.into()),
        }
    }
}

impl From<v1::VolumeStats> for VolumeStats {
    fn from(stats: v1::VolumeStats) -> Self {
        Self {
            live_bytes: stats.live_bytes,
            allocated_bytes: stats.allocated_bytes,
            narrow_bytes: stats.narrow_bytes,
            local_copy_bytes: stats.local_copy_bytes,
            client_written_bytes: stats.client_written_bytes,
            cleaner_written_bytes: stats.cleaner_written_bytes,
            map_written_bytes: stats.map_written_bytes,
            open_micros: stats.open_micros,
            settled: stats.settled,
            size_bytes: stats.size_bytes,
            reads: stats.reads.unwrap_or_default().into(),
            writes: stats.writes.unwrap_or_default().into(),
        }
    }
}
