//! Checking shards and mending those that are damaged: all of them in a scrub, and single ones on suspicion.

use std::{collections::BTreeSet, pin::pin, rc::Rc, time::Duration};

use futures_util::future::{Either, select};
use varve_device::{DeviceError, ShardId};
use varve_format::Standing;
use varve_peer::CallError;
use varve_types::ScrubReport;

use crate::{
    Keeper, Throttle,
    rebuild::{Holder, RebuildError, Search, holders},
    row::Trust,
};

const FIRST_RETRY: Duration = Duration::from_millis(200);
const LONGEST_RETRY: Duration = Duration::from_secs(30);
/// Only its owner can replace a damaged journal, or rewrite a segment that a crash cut short. A scrub or a copy
/// waits this long for that before it counts anything as lost, and a scrub also for devices that are away.
pub(crate) const OWNER_PATIENCE: Duration = Duration::from_secs(30);
/// Further ones wait for the next scrub.
const MAX_RETRIED_SHARDS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Condition {
    /// Also one that is dead, or no longer this device's to keep.
    Sound,
    Repaired,
    /// Nothing is known to be wrong with it, and too few other shards can confirm that.
    Unconfirmed,
    /// Its segment's shards have no checksums and disagree. Only the owner's map can tell which is right.
    Disputed,
    Damaged,
}

pub(crate) struct Finding {
    pub(crate) condition: Condition,
    /// Holders that might have helped.
    pub(crate) unheard: Vec<Holder>,
}

impl From<Condition> for Finding {
    fn from(condition: Condition) -> Self {
        Self { condition, unheard: Vec::new() }
    }
}

fn count(report: &mut ScrubReport, condition: Condition) {
    report.repaired += u64::from(condition == Condition::Repaired);
    report.lost += u64::from(matches!(condition, Condition::Damaged | Condition::Disputed));
}

impl Keeper {
    /// Whether the device's own checksums leave nothing to mend.
    async fn verify(&self, search: &Search) -> Result<bool, CallError> {
        let (shard, own) = (search.shard, Holder { slot: search.shard.slot, device: self.device() });
        let (_memory, mut next_row) = (self.throttle.reserve(shard.layout, 1).await, 0);
        while next_row < shard.rows {
            let (began, step) = (self.runtime().now(), Throttle::step_rows(shard.layout, self.store.is_busy()));
            let fetched = self.fetch(search, own, next_row..next_row + step).await?;
            if fetched.strips.iter().any(|strip| strip.trust == Trust::Damaged || shard.sealed && !strip.is_vouched()) {
                return Ok(false);
            }
            next_row += step;
            self.throttle.after_step(began, fetched.busy).await;
        }
        Ok(true)
    }

    /// An error is this device's own, and says nothing of the shard.
    pub(crate) async fn check(&self, id: ShardId) -> Result<Finding, DeviceError> {
        loop {
            let (map, Some(shard)) = (self.peers.map(), self.store.shard(id)) else {
                return Ok(Condition::Sound.into());
            };
            let own = Holder { slot: shard.slot, device: self.device() };
            let group = map.groups.get(&shard.group).filter(|group| group.layout == shard.layout);
            let Some(group) = group.filter(|group| holders(group).any(|holder| holder == own)) else {
                return Ok(Condition::Sound.into());
            };
            let sources = [own].into_iter().chain(holders(group).filter(|holder| *holder != own));
            let mut search = Search::new(id, shard, group.generation, sources.collect());
            search.is_mend = true;
            let outcome = match if shard.is_doubtful() { Ok(false) } else { self.verify(&search).await } {
                Ok(true) => return Ok(Condition::Sound.into()),
                Ok(false) => self.rebuild(&mut search).await,
                Err(CallError::Device(error)) => Err(error.into()),
                Err(CallError::Unreachable(reason)) => Err(DeviceError::Failed(reason).into()),
            };
            let is_absent = |slot| {
                holders(group).filter(|holder| holder.slot == slot).all(|holder| search.absent.contains(&holder))
            };
            let condition = match outcome {
                // It was sealed, replaced or deleted meanwhile.
                Err(_) if self.store.shard(id) != Some(shard) => continue,
                Err(RebuildError::TooFewShards) => Condition::Damaged,
                Err(RebuildError::Local(error)) => return Err(error),
                Ok(rebuilt) if rebuilt.standing == Standing::Sound && (rebuilt.corrected || !shard.is_doubtful()) => {
                    Condition::Repaired
                }
                Ok(rebuilt) if rebuilt.standing == Standing::Sound => Condition::Sound,
                // A live segment has a shard in every slot, so this is one that its owner's sweep has yet to reach.
                Ok(_) if (0..shard.layout.scheme.width()).any(is_absent) => Condition::Sound,
                Ok(rebuilt) if rebuilt.damaged => Condition::Damaged,
                // An open shard's last rows may be torn or unwritten, so they need not agree.
                Ok(_) if search.unheard.is_empty() && shard.sealed => Condition::Disputed,
                Ok(_) => Condition::Unconfirmed,
            };
            let (device, volume, segment) = (self.device(), id.volume, id.number);
            match condition {
                Condition::Repaired => tracing::warn!(%device, %volume, %segment, "mended a damaged shard"),
                Condition::Damaged => tracing::error!(%device, %volume, %segment, "a damaged shard cannot be mended"),
                Condition::Disputed => tracing::warn!(%device, %volume, %segment, "a segment's shards disagree"),
                Condition::Sound | Condition::Unconfirmed => {}
            }
            return Ok(Finding { condition, unheard: search.unheard });
        }
    }

    pub(crate) async fn mend_suspects(self: Rc<Self>) {
        // Those that could not be mended while devices were away.
        let (mut waiting, mut pause) = (BTreeSet::new(), FIRST_RETRY);
        loop {
            let ids = if waiting.is_empty() {
                pause = FIRST_RETRY;
                self.store.take_suspects().await
            } else {
                let (fresh, change) =
                    (pin!(self.store.take_suspects()), pin!(self.peers.changed_since(self.peers.stamp())));
                match self.runtime().timeout(pause, select(fresh, change)).await {
                    Some(Either::Left((fresh, _))) => fresh,
                    _ => {
                        self.runtime().sleep(FIRST_RETRY).await;
                        pause = LONGEST_RETRY.min(pause * 2);
                        std::mem::take(&mut waiting).into_iter().collect()
                    }
                }
            };
            for id in ids {
                let is_settled = self.check(id).await.is_ok_and(|finding| {
                    matches!(finding.condition, Condition::Sound | Condition::Repaired) || finding.unheard.is_empty()
                });
                if !is_settled && waiting.len() < MAX_RETRIED_SHARDS {
                    waiting.insert(id);
                }
            }
        }
    }

    pub(crate) async fn scrub_when_ordered(self: Rc<Self>) {
        loop {
            let pass = self.scrub_ordered.wait_for(|| self.scrub_order.get().filter(|_| self.scrub().is_none())).await;
            let total_bytes = self.store.seat_bytes().into_values().sum();
            let mut report = ScrubReport { pass, total_bytes, ..ScrubReport::default() };
            self.scrub.set(Some(report));
            report.finished = self.scrub_pass(&mut report).await.is_some();
            self.scrub.set(report.finished.then_some(ScrubReport { done_bytes: total_bytes, ..report }));
            (self.news)();
        }
    }

    /// `None` if it was called off.
    async fn scrub_pass(&self, report: &mut ScrubReport) -> Option<()> {
        report.repaired += self.persist(report.pass, async || self.store.scrub_metadata().await).await?;
        let (mut next, mut deferred) = (Some(ShardId::FIRST), Vec::new());
        while let Some(from) = next {
            let page = self.store.page(from, |_, _| true);
            for (id, shard) in page.shards {
                match self.scrub_shard(report.pass, id).await? {
                    finding if self.may_yet_be_settled(id, &finding) && deferred.len() < MAX_RETRIED_SHARDS => {
                        deferred.push(id)
                    }
                    finding => count(report, finding.condition),
                }
                report.done_bytes = report.total_bytes.min(report.done_bytes + shard.stored_bytes());
                self.scrub.set(Some(*report));
            }
            next = page.next;
        }
        let deadline = self.runtime().now() + OWNER_PATIENCE;
        for id in deferred {
            let mut pause = FIRST_RETRY;
            let condition = loop {
                let finding = self.scrub_shard(report.pass, id).await?;
                if !self.may_yet_be_settled(id, &finding) || self.runtime().now() >= deadline {
                    break finding.condition;
                }
                self.runtime().sleep(pause.min(deadline - self.runtime().now())).await;
                pause *= 2;
            };
            count(report, condition);
        }
        while self.store.damaged_journals() > 0 && self.runtime().now() < deadline {
            self.runtime().sleep(FIRST_RETRY).await;
        }
        let unreplaced = self.store.damaged_journals();
        (report.repaired, report.lost) = (report.repaired.saturating_sub(unreplaced), report.lost + unreplaced);
        Some(())
    }

    /// Whether a shard that seems lost may be helped by a device that returns, or by its owner.
    fn may_yet_be_settled(&self, id: ShardId, finding: &Finding) -> bool {
        let is_unfinished = self.store.shard(id).is_none_or(|shard| shard.is_doubtful() || !shard.sealed);
        matches!(finding.condition, Condition::Disputed | Condition::Damaged)
            && (is_unfinished || finding.unheard.iter().any(|holder| self.is_awaited(holder)))
    }

    async fn scrub_shard(&self, pass: u64, id: ShardId) -> Option<Finding> {
        let check = async || match self.check(id).await {
            Err(DeviceError::NoSpace) => Ok(Condition::Damaged.into()),
            outcome => outcome,
        };
        self.persist(pass, check).await
    }

    /// Repeats `step` while the device fails it, for as long as the pass is wanted.
    async fn persist<T>(&self, pass: u64, step: impl AsyncFn() -> Result<T, DeviceError>) -> Option<T> {
        while self.scrub_order.get() == Some(pass) {
            match step().await {
                Ok(value) => return Some(value),
                Err(_) => self.runtime().sleep(FIRST_RETRY).await,
            }
        }
        None
    }
}
