//! Since when a volume's head has been doing badly, and how often that has been acted on.

use std::{collections::BTreeSet, time::Duration};

use varve_types::{Epoch, HeadReport, HeadState, NodeId};

use super::{Cluster, Duty, Volume};

/// After so long without a remedy, the next one is as prompt as the first. It is above every back-off.
const FORGIVEN_AFTER: Duration = Duration::from_secs(400);
const MOST_DOUBLINGS: u32 = 6;

/// Makes a remedy that does not help ever rarer.
#[derive(Clone, Copy, Debug, Default)]
pub struct BackOff {
    pub tries: u32,
    pub last: Duration,
}

impl BackOff {
    pub fn stretch(self, span: Duration) -> Duration {
        span * (1 << self.tries.min(MOST_DOUBLINGS))
    }

    fn note(&mut self, now: Duration) {
        *self = Self { tries: self.tries.saturating_add(1), last: now };
    }

    fn forgive(&mut self, now: Duration) {
        if now - self.last >= FORGIVEN_AFTER {
            *self = Self::default();
        }
    }
}

#[derive(Clone, Debug)]
pub struct VolumeWatch {
    head: NodeId,
    rejournal: Option<Epoch>,
    pub leaving_since: Option<Duration>,
    /// The head does not serve, though a journal quorum is online.
    pub stuck_since: Option<Duration>,
    /// A standby is reached by all of the head's hosts, and more.
    pub outreached_since: Option<Duration>,
    /// Moves for either of those reasons.
    pub moves: BackOff,
    /// The last head that was moved for being stuck. More hosts are no reason to go back to it soon.
    pub shunned: Option<NodeId>,
    /// New journal sets that were asked for, in a row, to take in devices that the head had left out.
    pub rejournals: BackOff,
}

impl VolumeWatch {
    pub(super) fn new(volume: &Volume) -> Self {
        Self {
            head: volume.head,
            rejournal: volume.rejournal,
            leaving_since: None,
            stuck_since: None,
            outreached_since: None,
            moves: BackOff::default(),
            shunned: None,
            rejournals: BackOff::default(),
        }
    }

    /// Whether no time is being counted.
    pub(super) fn is_blank(&self) -> bool {
        [self.leaving_since, self.stuck_since, self.outreached_since] == [None; 3]
            && [self.moves.tries, self.rejournals.tries] == [0; 2]
    }

    /// Returns the old head, if it has changed.
    pub(super) fn observe(&mut self, cluster: &Cluster, volume: &Volume, online_domains: usize) -> Option<NodeId> {
        let now = cluster.now;
        let old = (self.head != volume.head).then_some(self.head);
        if let Some(old) = old {
            let ailing = self.stuck_since.or(self.outreached_since).is_some();
            let remedy = ailing && cluster.is_node_online(old) && !cluster.is_stopping(old);
            let (mut moves, shunned) = (self.moves, self.stuck_since.map(|_| old).or(self.shunned));
            *self = Self::new(volume);
            if remedy {
                moves.note(now);
                (self.moves, self.shunned) = (moves, shunned);
            }
        }
        if let Some(asked) = std::mem::replace(&mut self.rejournal, volume.rejournal)
            && asked != volume.epoch()
        {
            let members = volume.open_tenure().into_iter().flat_map(|tenure| &tenure.journal.members);
            let staying = members.filter(|member| cluster.duty(**member) == Duty::Active).count();
            let whole = staying >= online_domains.min(volume.most_journal_members());
            if whole { self.rejournals = BackOff::default() } else { self.rejournals.note(now) }
        }
        self.moves.forgive(now);
        self.rejournals.forgive(now);
        self.shunned = self.shunned.filter(|_| self.moves.tries > 0);

        let note = |since: &mut Option<Duration>, holds: bool| *since = holds.then(|| since.unwrap_or(now));
        note(&mut self.leaving_since, volume.successor.is_some());
        if volume.successor.is_none() {
            let state = cluster.head_report(volume).map(|report| &report.state);
            let waits = matches!(state, Some(HeadState::Opening { .. } | HeadState::Blocked { .. }))
                || cluster.lacks_key(volume, volume.head);
            note(&mut self.stuck_since, waits && cluster.can_be_taken_over(volume, online_domains));
            note(&mut self.outreached_since, volume.standbys().any(|node| cluster.outreaches_head(volume, node)));
        }
        old
    }
}

impl Cluster {
    pub fn head_report(&self, volume: &Volume) -> Option<&HeadReport> {
        self.presence.get(&volume.head)?.heads.get(&volume.id)
    }

    pub fn has_resigned(&self, volume: &Volume) -> bool {
        self.head_report(volume).is_some_and(|report| report.state == HeadState::Resigned)
    }

    /// The allowed hosts that have a controller on the node's export.
    pub fn hosts_on<'a>(&'a self, volume: &'a Volume, node: NodeId) -> BTreeSet<&'a str> {
        let connected = self.presence.get(&node).and_then(|presence| presence.connected_hosts.get(&volume.id));
        connected.into_iter().flat_map(|hosts| hosts.intersection(&volume.hosts)).map(String::as_str).collect()
    }

    /// Whether the node could not serve the volume's hosts, and cannot be given what it takes while the key store is down.
    pub fn lacks_key(&self, volume: &Volume, node: NodeId) -> bool {
        volume.key.as_ref().is_some_and(|key| !volume.hosts.is_empty() && !self.unwrapped.keys.contains_key(&key.id))
            && self.presence.get(&node).is_none_or(|presence| !presence.keyed.contains(&volume.id))
    }

    pub fn outreaches_head(&self, volume: &Volume, standby: NodeId) -> bool {
        let theirs = self.hosts_on(volume, standby);
        !theirs.is_empty() && !self.lacks_key(volume, standby) && {
            let ours = self.hosts_on(volume, volume.head);
            theirs.len() > ours.len() && theirs.is_superset(&ours)
        }
    }

    /// Whether a new head would find the old journal's recovery quorum online, and get a set for its own.
    pub fn can_be_taken_over(&self, volume: &Volume, online_domains: usize) -> bool {
        online_domains >= volume.min_copies.into()
            && volume.open_tenure().is_none_or(|tenure| {
                let online = tenure.journal.members.iter().filter(|member| self.is_device_online(**member));
                online.count() >= tenure.journal.recovery_quorum()
            })
    }
}
