//! When a volume's head moves, and where to.
//!
//! Naming a head is always safe, since the new one fences the old. Only the length of the pause is at stake here.
//! A volume without parity never moves.

use std::time::Duration;

use varve_types::NodeId;

use super::{batch::Batch, exports::Placer, health::Assessor};
use crate::model::{Cluster, Stage, Volume, VolumeWatch};

/// A session that broke by accident is back within this time.
const FAILOVER_DELAY: Duration = Duration::from_millis(300);
/// Nodes that were all cut off from the control plane, or have a new one to find, dial in within this time of each
/// other.
const ARRIVAL_SPREAD: Duration = Duration::from_secs(2);
/// A node resigns its volumes a few at a time, and serves the rest meanwhile. If it resigns none for so long, it is
/// fenced instead.
const RESIGN_PATIENCE: Duration = Duration::from_secs(3);
/// How long a head may be stuck, or reached by fewer hosts than a standby, the first time.
const PATIENCE: Duration = Duration::from_secs(5);

enum Move {
    /// The head is changed at once.
    Seize(NodeId),
    /// The head is asked to resign first.
    Plan(NodeId),
    /// The head stays after all.
    CallOff,
}

struct Judge<'a> {
    cluster: &'a Cluster,
    placer: Placer<'a>,
    assessor: Option<Assessor<'a>>,
    online_domains: usize,
}

pub(super) fn steer(cluster: &Cluster, batch: &mut Batch) {
    let online_domains = cluster.online_domain_count();
    let mut judge = Judge { cluster, placer: Placer::new(cluster), assessor: None, online_domains };
    for volume in cluster.restless().filter(|volume| volume.layout.scheme.parity() > 0) {
        if batch.is_full() {
            return;
        }
        let Some(found) = cluster.watch.volumes.get(&volume.id).and_then(|seen| judge.judge(volume, seen)) else {
            continue;
        };
        let mut volume = volume.clone();
        match found {
            Move::Seize(node) => {
                volume.successor = None;
                judge.placer.export_on(&mut volume, node);
                (volume.head, volume.rejournal) = (node, None);
            }
            Move::Plan(node) => volume.successor = Some(node),
            Move::CallOff => volume.successor = None,
        }
        judge.placer.put(batch, volume);
    }
}

/// Whether every host that the head serves would be served by `node` too.
pub(super) fn keeps_hosts(cluster: &Cluster, volume: &Volume, node: NodeId) -> bool {
    !cluster.lacks_key(volume, node)
        && cluster.hosts_on(volume, node).is_superset(&cluster.hosts_on(volume, volume.head))
}

impl Judge<'_> {
    fn judge(&mut self, volume: &Volume, seen: &VolumeWatch) -> Option<Move> {
        let cluster = self.cluster;
        if let Some(successor) = volume.successor {
            return self.follow_plan(volume, seen, successor);
        }
        if !volume.is_assigned() {
            let lost = cluster.is_node_away_for(volume.head, cluster.spec.settings.repair_grace);
            let must_go = lost || cluster.sheds_heads(volume.head);
            return must_go.then(|| self.fresh_head(volume)).flatten().map(Move::Seize);
        }
        if !cluster.is_node_online(volume.head) {
            return self.fail_over(volume).map(Move::Seize);
        }
        let stopping = cluster.is_stopping(volume.head);
        if !stopping && !cluster.sheds_heads(volume.head) {
            return self.remedy(volume, seen);
        }
        if !cluster.can_be_taken_over(volume, self.online_domains) {
            return None;
        }
        let fit = |node| stopping || cluster.is_node_ready(node) && keeps_hosts(cluster, volume, node);
        (self.placer.best_standby_where(volume, fit).map(Move::Plan)).or_else(|| self.remedy(volume, seen))
    }

    fn follow_plan(&self, volume: &Volume, seen: &VolumeWatch, successor: NodeId) -> Option<Move> {
        let cluster = self.cluster;
        if !cluster.is_node_online(successor) || cluster.is_stopping(successor) {
            // Just after a start, both may be on their way.
            let unheard = cluster.presence.get(&successor).is_none_or(|presence| presence.session == 0);
            return (!unheard || cluster.is_node_away_for(successor, ARRIVAL_SPREAD)).then_some(Move::CallOff);
        }
        let last_resigned = cluster.watch.nodes.get(&volume.head)?.resigned;
        let overdue = || seen.leaving_since.is_some_and(|t| cluster.has_lasted(t.max(last_resigned), RESIGN_PATIENCE));
        let gone = !cluster.is_node_online(volume.head);
        (cluster.has_resigned(volume) || gone || !volume.is_assigned() || overdue()).then_some(Move::Seize(successor))
    }

    /// For a volume that no host is connected to.
    fn fresh_head(&self, volume: &Volume) -> Option<NodeId> {
        let standby = self.placer.best_standby_where(volume, |node| self.cluster.is_node_ready(node));
        standby.or_else(|| self.placer.choose_head(volume.layout.scheme).ok())
    }

    fn fail_over(&self, volume: &Volume) -> Option<NodeId> {
        let cluster = self.cluster;
        if !cluster.can_be_taken_over(volume, self.online_domains) {
            return None;
        }
        // A session may have begun or ended since the last observation, which then says nothing of how long ago.
        let left = cluster.watch.nodes.get(&volume.head).filter(|head| !head.online)?.since;
        let presence = cluster.presence.get(&volume.head);
        let ended = presence.is_some_and(|presence| presence.stage == Stage::Gone && presence.session > 0);
        // A node that was here before the head left, and has spoken since, shows that the head alone is gone.
        let is_due = |node: NodeId| {
            cluster.watch.nodes.get(&node).filter(|node| node.online).is_some_and(|node| {
                let witness = ended && node.since < left && node.heard >= left;
                match witness {
                    true => cluster.has_lasted(left, FAILOVER_DELAY),
                    false => cluster.has_lasted(left.max(node.since), ARRIVAL_SPREAD),
                }
            })
        };
        let Some(best) = self.placer.best_standby(volume) else {
            // No host knows the new path, so the old ones get a moment more.
            let away = |node| cluster.is_node_online(node) || cluster.is_node_away_for(node, ARRIVAL_SPREAD);
            let all_away = volume.exports.iter().all(|export| away(export.node));
            let other = all_away.then(|| self.placer.choose_head(volume.layout.scheme).ok()).flatten();
            return other.filter(|node| is_due(*node));
        };
        // A standby that is slow to answer is waited for briefly, so that the first to answer does not get every head.
        if is_due(best) {
            return Some(best);
        }
        let hosts = |node| (!cluster.lacks_key(volume, node), cluster.hosts_on(volume, node).len());
        let as_good = |node| hosts(node) >= hosts(best) && is_due(node);
        cluster.has_lasted(left, 2 * FAILOVER_DELAY).then(|| self.placer.best_standby_where(volume, as_good)).flatten()
    }

    /// For a head that is online, and is not doing its job as well as a standby might.
    fn remedy(&mut self, volume: &Volume, seen: &VolumeWatch) -> Option<Move> {
        let cluster = self.cluster;
        let too_long =
            |since: Option<Duration>| since.is_some_and(|t| cluster.has_lasted(t, seen.moves.stretch(PATIENCE)));
        if too_long(seen.stuck_since) {
            // Where the devices themselves are down, any other head would wait just the same.
            if !self.assessor.get_or_insert_with(|| Assessor::new(cluster)).has_devices_for(volume) {
                return None;
            }
            let unreached = cluster.hosts_on(volume, volume.head).is_empty();
            let reached =
                |node| !cluster.lacks_key(volume, node) && (unreached || !cluster.hosts_on(volume, node).is_empty());
            let untried = self.placer.best_standby_where(volume, |node| reached(node) && Some(node) != seen.shunned);
            return untried.or_else(|| self.placer.best_standby_where(volume, reached)).map(Move::Seize);
        }
        if too_long(seen.outreached_since) && cluster.can_be_taken_over(volume, self.online_domains) {
            let better = |node| cluster.outreaches_head(volume, node) && Some(node) != seen.shunned;
            return self.placer.best_standby_where(volume, better).map(Move::Plan);
        }
        None
    }
}
