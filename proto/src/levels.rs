//! Agreeing on a level of the API. Every caller here does so at its probe, before any other call.
//!
//! Protobuf drops a field that it does not know, so an older control plane would quietly ignore, say, a new option of a
//! volume. A release that adds such a thing raises the highest level, and uses it only where that level was agreed. It keeps
//! the level of the release before, so that the two can run together in a rolling upgrade.

use std::ops::RangeInclusive;

use tonic::Status;

use crate::v1::{ProbeRequest, ProbeResponse};

const OURS: RangeInclusive<u32> = 1..=1;

pub(crate) fn offer() -> ProbeRequest {
    ProbeRequest { lowest_level: *OURS.start(), highest_level: *OURS.end() }
}

pub fn answer(offer: &ProbeRequest) -> Result<ProbeResponse, Status> {
    let theirs = offer.lowest_level.max(1)..=offer.highest_level.max(1);
    let level = highest_common(&OURS, &theirs).ok_or_else(|| {
        let [ours, theirs] = [&OURS, &theirs].map(|levels| format!("{} to {}", levels.start(), levels.end()));
        Status::failed_precondition(format!(
            "the control plane is Varve {} with API levels {ours}, and the caller needs {theirs}: upgrade the older one",
            env!("CARGO_PKG_VERSION")
        ))
    })?;
    Ok(ProbeResponse { level })
}

fn highest_common(a: &RangeInclusive<u32>, b: &RangeInclusive<u32>) -> Option<u32> {
    Some(*a.end().min(b.end())).filter(|level| a.contains(level) && b.contains(level))
}
