//! Stopping, starting and suspending nodes. None of these moves data, but a node that stays stopped for longer than the
//! repair grace is repaired like any other that is away.

use std::collections::BTreeSet;

use varve_proto::{limits::MAX_STOP_REASONS, names::check_name};

use super::{Decision, Refusal, check_room, members::find_node, outage};
use crate::model::{Cluster, Record, Standing};

fn change(
    cluster: &Cluster,
    name: &str,
    change: impl FnOnce(&mut Standing) -> Result<(), Refusal>,
) -> Result<Decision<()>, Refusal> {
    let node = find_node(cluster, name)?.id;
    let usual = Standing { node, is_suspended: false, stopped_for: BTreeSet::new() };
    let before = cluster.standings.get(&node).unwrap_or(&usual);
    let mut after = before.clone();
    change(&mut after)?;
    Ok(match after == *before {
        true => Decision::unchanged(cluster, ()),
        false => Decision::put(cluster, Record::Standing(after), ()),
    })
}

/// The check and the record are one decision, so two callers cannot both take the last spare node.
pub fn stop(cluster: &Cluster, name: &str, reason: &str, force: bool) -> Result<Decision<()>, Refusal> {
    check_name("reason", reason)?;
    change(cluster, name, |standing| {
        if !force && let Some(why) = outage::obstacle(cluster, &[standing.node], &[]) {
            return Err(Refusal::Needed { name: name.into(), why });
        }
        standing.stopped_for.insert(reason.into());
        check_room("reasons to stop a node", standing.stopped_for.len() - 1, MAX_STOP_REASONS)
    })
}

/// Withdraws that reason or, if it is empty, all.
pub fn start(cluster: &Cluster, name: &str, reason: &str) -> Result<Decision<()>, Refusal> {
    change(cluster, name, |standing| {
        standing.stopped_for.retain(|other| !reason.is_empty() && other != reason);
        Ok(())
    })
}

pub fn suspend(cluster: &Cluster, name: &str) -> Result<Decision<()>, Refusal> {
    change(cluster, name, |standing| {
        standing.is_suspended = true;
        Ok(())
    })
}
