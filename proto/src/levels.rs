//! Agreeing on a level of the API. Every caller here does so at its probe, before any other call.
//!
//! Protobuf drops a field that it does not know, so an older control plane would quietly ignore, say, a new option of a
//! volume. A release that adds such a thing raises the highest level, and uses it only where that level was agreed. It keeps
//! the level of the release before, so that the two can run together in a rolling upgrade.

use std::ops::RangeInclusive;

use tonic::Status;

use crate::{
    pools::Description,
    v1::{ProbeRequest, ProbeResponse},
};

const OURS: RangeInclusive<u32> = 1..=1;
/// Those of a pillar agent's API, which it names in its description.
pub const OF_POOLS: RangeInclusive<u32> = 1..=1;

pub(crate) fn offer() -> ProbeRequest {
    ProbeRequest { lowest_level: *OURS.start(), highest_level: *OURS.end() }
}

pub fn answer(offer: &ProbeRequest) -> Result<ProbeResponse, Status> {
    let server = format!("the control plane is Varve {}", env!("CARGO_PKG_VERSION"));
    Ok(ProbeResponse { level: agree(&server, OURS, stated(offer.lowest_level, offer.highest_level))? })
}

pub fn agree_with_agent(agent: &Description) -> Result<u32, Status> {
    agree(
        &format!("the agent is Varve {:.32}", agent.version),
        stated(agent.lowest_level, agent.highest_level),
        OF_POOLS,
    )
}

/// Whoever states none has the first.
fn stated(lowest: u32, highest: u32) -> RangeInclusive<u32> {
    lowest.max(1)..=highest.max(1)
}

/// The highest level that both have.
fn agree(server: &str, served: RangeInclusive<u32>, needed: RangeInclusive<u32>) -> Result<u32, Status> {
    let level = *served.end().min(needed.end());
    if served.contains(&level) && needed.contains(&level) {
        return Ok(level);
    }
    let [served, needed] = [served, needed].map(|levels| format!("{} to {}", levels.start(), levels.end()));
    Err(Status::failed_precondition(format!(
        "{server} with API levels {served}, and the caller needs {needed}: upgrade the older one"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agent_of_the_next_release_is_used_and_one_that_has_dropped_our_level_is_not() {
        let agent = |lowest_level, highest_level| {
            agree_with_agent(&Description { version: "9.0".into(), lowest_level, highest_level, ..Default::default() })
        };
        assert_eq!([agent(0, 0).unwrap(), agent(1, 2).unwrap()], [1, 1]);
        assert!(agent(2, 3).unwrap_err().message().starts_with("the agent is Varve 9.0 with API levels 2 to 3"));
    }
}
