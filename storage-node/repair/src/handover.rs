//! Taking over the slots that the map hands to this device, and giving up those that it takes away.
//!
//! A pass fences the group's holders, so that the segments from before the handover are final, and then copies
//! whichever of those this device lacks. A live segment has a shard in every slot. So one slot whose holders all
//! answer lists them all, and a segment that such a slot lacks is dead.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    time::Duration,
};

use futures_util::{StreamExt, future::join_all, stream};
use varve_device::{DeviceError, Request, Response, Seat, ShardId};
use varve_format::{ShardEntry, Standing};
use varve_peer::CallError;
use varve_types::{CopyReport, CopyState, DeviceId, Generation, Group, GroupId, VolumeId};

use crate::{
    Keeper,
    rebuild::{Holder, RebuildError, Search, holders},
    scrub::{Condition, OWNER_PATIENCE},
};

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(10);
/// Enough to read the next shard while one is written.
const CONCURRENT_SHARDS: usize = 4;

/// Why a pass has to be made again.
#[derive(Clone, Debug, thiserror::Error)]
enum Hindrance {
    #[error("device {0} does not answer")]
    Unheard(DeviceId),
    #[error("a copy cannot be confirmed until device {0} answers, or the head of volume {1} rewrites the segment")]
    Unconfirmed(DeviceId, VolumeId),
    #[error("a segment that a crash cut short waits for the head of volume {0} to rewrite it")]
    Unfinished(VolumeId),
    #[error("device {0} refuses: {1}")]
    Refused(DeviceId, CallError),
    #[error(transparent)]
    Rebuild(#[from] RebuildError),
    #[error("the slot has been handed on")]
    Superseded,
}

impl From<Hindrance> for CopyState {
    fn from(hindrance: Hindrance) -> Self {
        let volume = match hindrance {
            Hindrance::Unconfirmed(_, volume) | Hindrance::Unfinished(volume) => Some(volume),
            _ => None,
        };
        Self::Waiting { reason: hindrance.to_string(), volume }
    }
}

impl From<DeviceError> for Hindrance {
    fn from(error: DeviceError) -> Self {
        Self::Rebuild(error.into())
    }
}

/// The shards of one segment.
type Listed = Vec<(Holder, ShardEntry)>;

struct Pass<'a> {
    keeper: &'a Keeper,
    id: GroupId,
    group: &'a Group,
    slot: u8,
    since: Generation,
    /// Those that have stored the fence. Only they are listed and read.
    fenced: Vec<Holder>,
    tally: RefCell<Tally>,
}

#[derive(Default)]
struct Tally {
    lost: u64,
    /// Holders that might have had what is lost.
    unheard: Vec<Holder>,
    hindrance: Option<Hindrance>,
}

fn is_over(state: &CopyState) -> bool {
    matches!(state, CopyState::Done { lost: 0, .. } | CopyState::Done { heard_all: true, .. })
}

impl Keeper {
    /// The slot that is being handed to this device, and since when.
    fn handover_in(&self, group: &Group) -> Option<(u8, Generation)> {
        let (seat, slot) = group.slots.iter().zip(0..).find(|(seat, _)| seat.device == self.device())?;
        Some((slot, seat.handover.as_ref()?.since))
    }

    /// Evictions and copies take turns in this one task, so that neither undoes the other.
    pub(crate) async fn follow_map(self: Rc<Self>) {
        let mut pause = FIRST_RETRY;
        loop {
            let stamp = self.peers.stamp();
            let held: BTreeSet<_> = self.store.seat_bytes().into_keys().map(|(group, _)| group).collect();
            let mut is_finished = true;
            for id in self.due_copies() {
                is_finished &= self.copy_group(id).await;
            }
            for id in held {
                if let Some(group) = self.peers.map().groups.get(&id) {
                    is_finished &= self.evict_from(id, group).await.is_ok();
                }
            }
            if is_finished {
                pause = FIRST_RETRY;
                self.peers.changed_since(stamp).await;
            } else {
                self.runtime().sleep(FIRST_RETRY).await;
                self.runtime().timeout(pause - FIRST_RETRY, self.peers.changed_since(stamp)).await;
                pause = LONGEST_RETRY.min(pause * 2);
            }
        }
    }

    /// Brings the reports in line with the map, and returns the groups that need a pass.
    fn due_copies(&self) -> Vec<GroupId> {
        let (map, mut copies) = (self.peers.map(), self.copies.borrow_mut());
        let mut before = std::mem::take(&mut *copies);
        for (&id, group) in map.groups.iter() {
            if let Some((_, since)) = self.handover_in(group) {
                let fresh = CopyReport { group: id, since, total_bytes: 0, done_bytes: 0, state: CopyState::Running };
                copies.insert(id, before.remove(&id).filter(|copy| copy.since == since).unwrap_or(fresh));
            }
        }
        let is_current = |(group, since): &_| copies.get(group).is_some_and(|copy| copy.since == *since);
        self.owner_deadlines.borrow_mut().retain(|key, _| is_current(key));
        copies.values().filter(|copy| !is_over(&copy.state)).map(|copy| copy.group).collect()
    }

    async fn evict_from(&self, id: GroupId, group: &Group) -> Result<(), DeviceError> {
        for slot in self.store.slots_in(id) {
            if !holders(group).any(|holder| holder == Holder { slot, device: self.device() }) {
                self.store.evict(id, slot, group.generation).await?;
            }
        }
        Ok(())
    }

    /// Makes one pass. False if another is needed.
    async fn copy_group(&self, id: GroupId) -> bool {
        let map = self.peers.map();
        let Some((group, (slot, since))) =
            map.groups.get(&id).and_then(|group| Some((group, self.handover_in(group)?)))
        else {
            return true;
        };
        let mut pass = Pass { keeper: self, id, group, slot, since, fenced: Vec::new(), tally: RefCell::default() };
        let state = pass.run().await.unwrap_or_else(CopyState::from);
        let is_over = is_over(&state);
        pass.report(|copy| {
            if let CopyState::Done { lost, .. } = state {
                copy.done_bytes = copy.total_bytes;
                if lost > 0 && copy.state != state {
                    tracing::error!(device = %self.device(), group = %id, lost, "some shards cannot be rebuilt");
                }
            }
            copy.state = state;
        });
        (self.news)();
        is_over
    }
}

impl Pass<'_> {
    fn report(&self, change: impl FnOnce(&mut CopyReport)) {
        self.keeper.copies.borrow_mut().get_mut(&self.id).filter(|copy| copy.since == self.since).map(change);
    }

    fn is_wanted(&self) -> bool {
        let map = self.keeper.peers.map();
        map.groups.get(&self.id).and_then(|group| self.keeper.handover_in(group)) == Some((self.slot, self.since))
    }

    fn unfenced(&self) -> impl Iterator<Item = Holder> {
        holders(self.group).filter(|holder| !self.fenced.contains(holder))
    }

    /// The slots whose holders have all answered.
    fn complete_slots(&self) -> impl Iterator<Item = u8> {
        (0..self.group.layout.scheme.width()).filter(|slot| !self.unfenced().any(|holder| holder.slot == *slot))
    }

    async fn run(&mut self) -> Result<CopyState, Hindrance> {
        self.keeper.evict_from(self.id, self.group).await?;
        self.fence().await?;
        let mut next = Some(ShardId::FIRST);
        while let Some(from) = next {
            let segments;
            (segments, next) = self.list(from).await?;
            let this = &*self;
            let copy = async |(id, listed): (_, Listed)| {
                if let Err(hindrance) = this.copy(id, listed).await {
                    this.tally.borrow_mut().hindrance.get_or_insert(hindrance);
                }
            };
            stream::iter(segments).map(copy).buffer_unordered(CONCURRENT_SHARDS).collect::<()>().await;
        }

        let Tally { lost, unheard, hindrance } = self.tally.take();
        hindrance.map_or(Ok(()), Err)?;
        // Without a complete slot there may be segments that nobody has listed.
        let lost = lost.max(self.complete_slots().next().is_none().into());
        let unheard: Vec<_> = self.unfenced().chain(unheard).filter(|holder| self.keeper.is_awaited(holder)).collect();
        match unheard.iter().find(|holder| holder.slot != self.slot) {
            // The control plane judges only whether to wait for this slot's earlier holders.
            Some(other) if lost > 0 => Err(Hindrance::Unheard(other.device)),
            _ => Ok(CopyState::Done { lost, heard_all: !unheard.iter().any(|holder| holder.slot == self.slot) }),
        }
    }

    async fn fence(&mut self) -> Result<(), Hindrance> {
        let (peers, own) = (&self.keeper.peers, self.keeper.device());
        let asked: Vec<_> =
            holders(self.group).filter(|holder| holder.device == own || !peers.is_suspect(holder.device)).collect();
        let fence = |holder: &Holder| {
            let seat = Seat { group: self.id, slot: holder.slot, generation: self.since };
            peers.call(holder.device, Request::FenceGroup { seat }, Vec::new())
        };
        let (answers, mut total_bytes, mut held_bytes) = (join_all(asked.iter().map(fence)).await, 0, 0);
        for (holder, answer) in asked.into_iter().zip(answers) {
            match answer.map(|reply| reply.response) {
                Ok(Response::GroupFenced { bytes }) => {
                    total_bytes = bytes.max(total_bytes);
                    held_bytes += if holder.device == own { bytes } else { 0 };
                    self.fenced.push(holder);
                }
                Err(error) if holder.device == own => return Err(Hindrance::Refused(own, error)),
                _ => {}
            }
        }
        self.report(|copy| (copy.total_bytes, copy.done_bytes) = (total_bytes, held_bytes));
        match (self.complete_slots().next(), self.unfenced().find(|holder| self.keeper.is_awaited(holder))) {
            (None, Some(holder)) => Err(Hindrance::Unheard(holder.device)),
            _ => Ok(()),
        }
    }

    /// The segments from `from` on, as far as every holder's answer reaches, and where to go on.
    async fn list(&self, from: ShardId) -> Result<(BTreeMap<ShardId, Listed>, Option<ShardId>), Hindrance> {
        let list = |holder: &Holder| {
            let seat = Seat { group: self.id, slot: holder.slot, generation: self.group.generation };
            self.keeper.peers.call(holder.device, Request::ListSeat { seat, from }, Vec::new())
        };
        let (mut segments, mut ends) = (BTreeMap::<_, Listed>::new(), Vec::new());
        for (holder, answer) in self.fenced.iter().zip(join_all(self.fenced.iter().map(list)).await) {
            let page = match answer.map(|reply| reply.response) {
                Ok(Response::Page(page)) if page.next.is_none_or(|next| next > from) => page,
                other => {
                    return Err(Hindrance::Refused(holder.device, other.err().unwrap_or_else(CallError::unexpected)));
                }
            };
            ends.extend(page.next);
            let is_older = |shard: &ShardEntry| shard.generation < self.since && shard.layout == self.group.layout;
            for (id, shard) in page.shards.into_iter().filter(|(_, shard)| is_older(shard)) {
                segments.entry(id).or_default().push((*holder, shard));
            }
        }
        let next = ends.into_iter().min();
        segments.retain(|id, _| next.is_none_or(|next| *id < next));
        Ok((segments, next))
    }

    fn note_lost(&self, unheard: Vec<Holder>) {
        let tally = &mut *self.tally.borrow_mut();
        tally.lost += 1;
        for holder in unheard {
            if !tally.unheard.contains(&holder) {
                tally.unheard.push(holder);
            }
        }
    }

    /// The owner's map has checksums for what an unfinished segment's shards cannot confirm, so it may yet save it.
    fn wait_for_owner(&self, id: ShardId, listed: &Listed) -> Result<(), Hindrance> {
        let is_finished = |shard: &ShardEntry| shard.sealed && !shard.is_doubtful();
        if listed
            .iter()
            .filter(|(holder, _)| holder.device != self.keeper.device())
            .all(|(_, shard)| is_finished(shard))
        {
            return Ok(());
        }
        let (now, mut deadlines) = (self.keeper.runtime().now(), self.keeper.owner_deadlines.borrow_mut());
        let deadline = *deadlines.entry((self.id, self.since)).or_insert(now + OWNER_PATIENCE);
        if now < deadline { Err(Hindrance::Unfinished(id.volume)) } else { Ok(()) }
    }

    /// An earlier holder drops its shards when the handover ends, and a guess must not take the place of one.
    fn keep_original(&self, id: ShardId, unheard: &[Holder]) -> Result<(), Hindrance> {
        let is_guess = self.keeper.store.shard(id).is_some_and(|shard| shard.standing == Standing::Guessed);
        let has_original = |holder: &&Holder| is_guess && holder.slot == self.slot && self.keeper.is_awaited(holder);
        unheard.iter().find(has_original).map_or(Ok(()), |holder| Err(Hindrance::Unconfirmed(holder.device, id.volume)))
    }

    async fn copy(&self, id: ShardId, listed: Listed) -> Result<(), Hindrance> {
        if !self.is_wanted() {
            return Err(Hindrance::Superseded);
        }
        match self.keeper.store.shard(id) {
            Some(held) if held.slot != self.slot => return Err(DeviceError::Closed.into()),
            Some(held) if held.is_doubtful() => {
                let finding = self.keeper.check(id).await?;
                match finding.condition {
                    Condition::Damaged => {
                        self.wait_for_owner(id, &listed)?;
                        self.note_lost(finding.unheard);
                    }
                    Condition::Sound | Condition::Repaired => {}
                    Condition::Unconfirmed | Condition::Disputed => self.keep_original(id, &finding.unheard)?,
                }
                return Ok(());
            }
            Some(_) => return Ok(()),
            None => {}
        }
        let slots: BTreeSet<_> = listed.iter().map(|(holder, _)| holder.slot).collect();
        let is_dead = self.complete_slots().any(|slot| !slots.contains(&slot));
        if !slots.contains(&self.slot) && slots.len() < self.group.layout.scheme.data().into() {
            if !is_dead {
                self.note_lost(Vec::new());
            }
            return Ok(());
        }

        let shortest = listed.iter().map(|(_, shard)| *shard).min_by_key(|shard| (!shard.sealed, shard.rows));
        let standing = Standing::Sound;
        let shard = ShardEntry { group: self.id, slot: self.slot, standing, ..shortest.expect("it was listed") };
        let sources = listed.iter().map(|(holder, _)| *holder).collect();
        let mut search = Search::new(id, shard, self.group.generation, sources);
        search.unheard.extend(self.unfenced());
        match self.keeper.rebuild(&mut search).await? {
            _ if is_dead => {}
            rebuilt if rebuilt.damaged => {
                self.wait_for_owner(id, &listed)?;
                self.note_lost(search.unheard);
            }
            _ => self.keep_original(id, &search.unheard)?,
        }
        self.report(|copy| {
            (copy.done_bytes, copy.state) =
                (copy.total_bytes.min(copy.done_bytes + shard.stored_bytes()), CopyState::Running);
        });
        Ok(())
    }
}
