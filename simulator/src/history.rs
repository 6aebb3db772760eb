//! What hosts did to one volume, and whether a read could have returned what it did.
//!
//! Each block must be a linearizable register. A version of a block, with the reads that returned it, has to be the
//! block's value at some time no later than the earliest of their ends, and at some time no earlier than the latest of
//! their starts. A history is wrong exactly when two versions each have to come before the other.
//!
//! A write without an answer may take effect or not, and however late, but for two rules. It comes before every write
//! that starts after its issuer was revoked, and before every write that its own host starts after giving it up.
//!
//! A snapshot is a read of every block whose result is not known until a clone or a revert shows it. Those two are
//! writes of that result.

use std::{ops::Range, rc::Rc, sync::LazyLock};

use bytes::Bytes;

use crate::picture::Picture;

pub(crate) const BLOCK: usize = 4096;
const STAMP: usize = 16;
const NEVER: Tick = Tick(u64::MAX);

/// Blocks are cut from this, so that they are cheap to make and to compare.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; 16 * BLOCK];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    // So blocks shrink to every length, and some not at all.
    noise[6 * BLOCK..9 * BLOCK].fill(7);
    noise[11 * BLOCK..].chunks_mut(BLOCK / 2).step_by(2).for_each(|stretch| stretch.fill(9));
    noise
});

/// Orders all that happens to one volume.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tick(u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct HostId(pub(crate) usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ChangeId(usize);

/// The mark of the volume that a block was written to, and that write. `None` for zeros.
pub(crate) type Content = Option<(u32, ChangeId)>;

#[derive(Debug)]
pub(crate) enum Effect {
    Write,
    Zeros,
    Restore(Rc<Picture>),
}

#[derive(Debug)]
struct Change {
    host: HostId,
    blocks: Range<usize>,
    effect: Effect,
    began: Tick,
    abandoned: Tick,
    revoked: Tick,
}

#[derive(Clone, Copy, Debug)]
struct Version {
    change: ChangeId,
    latest_start: Tick,
    /// [`NEVER`] for as long as it need not have taken effect.
    earliest_end: Tick,
}

pub(crate) struct History {
    /// Tells this volume's blocks from any other's.
    mark: u32,
    now: Tick,
    changes: Vec<Change>,
    blocks: Vec<Vec<Version>>,
}

impl History {
    pub(crate) fn new(mark: u32, blocks: usize, effect: Effect) -> Self {
        let began = Tick(0);
        let host = HostId(usize::MAX);
        let blank = Change { host, blocks: 0..blocks, effect, began, abandoned: NEVER, revoked: NEVER };
        let version = Version { change: ChangeId(0), latest_start: began, earliest_end: began };
        Self { mark, now: began, changes: vec![blank], blocks: vec![vec![version]; blocks] }
    }

    pub(crate) fn block_count(&self) -> usize {
        self.blocks.len()
    }

    /// The new blocks hold zeros.
    pub(crate) fn grow(&mut self, blocks: usize) {
        let added = self.blocks.len()..blocks;
        self.blocks.resize(blocks, Vec::new());
        let change = self.begin(HostId(usize::MAX), added, Effect::Zeros);
        self.acknowledge(change);
    }

    pub(crate) fn tick(&mut self) -> Tick {
        self.now.0 += 1;
        self.now
    }

    pub(crate) fn begin(&mut self, host: HostId, blocks: Range<usize>, effect: Effect) -> ChangeId {
        let (change, began) = (ChangeId(self.changes.len()), self.tick());
        for versions in &mut self.blocks[blocks.clone()] {
            versions.push(Version { change, latest_start: began, earliest_end: NEVER });
        }
        self.changes.push(Change { host, blocks, effect, began, abandoned: NEVER, revoked: NEVER });
        change
    }

    /// What a write carries.
    pub(crate) fn data(&self, change: ChangeId) -> Bytes {
        let blocks = self.changes[change.0].blocks.clone();
        let mut data = Vec::with_capacity(blocks.len() * BLOCK);
        for block in blocks {
            let (stamp, rest) = contents(self.mark, change, block);
            data.extend_from_slice(&stamp);
            data.extend_from_slice(rest);
        }
        data.into()
    }

    pub(crate) fn acknowledge(&mut self, change: ChangeId) {
        let now = self.tick();
        for versions in &mut self.blocks[self.changes[change.0].blocks.clone()] {
            let version = versions.iter_mut().rfind(|version| version.change == change).expect("it has begun");
            version.earliest_end = version.earliest_end.min(now);
        }
    }

    pub(crate) fn abandon(&mut self, change: ChangeId) {
        self.changes[change.0].abandoned = self.tick();
    }

    /// Its issuer is revoked, or it has ended with an error, or its node has died.
    pub(crate) fn revoke(&mut self, change: ChangeId) {
        self.changes[change.0].revoked = self.tick().min(self.changes[change.0].revoked);
    }

    /// Takes the result of a read that ends now.
    pub(crate) fn check_read(&mut self, began: Tick, first_block: usize, parts: &[Bytes]) -> Result<(), String> {
        let ended = self.tick();
        let joined;
        let found: Vec<&[u8]> = if parts.iter().all(|part| part.len() % BLOCK == 0) {
            parts.iter().flat_map(|part| part.chunks(BLOCK)).collect()
        } else {
            joined = parts.concat();
            joined.chunks(BLOCK).collect()
        };
        (first_block..).zip(found).try_for_each(|(block, found)| self.check_block(block, found, began..ended))
    }

    /// What each block may have held for a read that ends now.
    pub(crate) fn candidates(&mut self, began: Tick) -> Vec<Vec<Content>> {
        let read = began..self.tick();
        let of_block = |(block, versions): (usize, &Vec<Version>)| {
            let possible = versions.iter().filter(|version| self.see(block, version, &read).1.is_none());
            possible.flat_map(|version| self.contents_of(version, block)).collect()
        };
        self.blocks.iter().enumerate().map(of_block).collect()
    }

    fn contents_of(&self, version: &Version, block: usize) -> Vec<Content> {
        match &self.changes[version.change.0].effect {
            Effect::Write => vec![Some((self.mark, version.change))],
            Effect::Zeros => vec![None],
            Effect::Restore(picture) => picture.candidates(block),
        }
    }

    fn may_hold(&self, version: &Version, block: usize, content: Content) -> bool {
        match &self.changes[version.change.0].effect {
            Effect::Write => content == Some((self.mark, version.change)),
            Effect::Zeros => content.is_none(),
            Effect::Restore(picture) => picture.candidates(block).contains(&content),
        }
    }

    /// The version as it would be if the read had returned it, and another that rules this out.
    fn see(&self, block: usize, version: &Version, read: &Range<Tick>) -> (Version, Option<Version>) {
        let seen = Version {
            latest_start: version.latest_start.max(read.start),
            earliest_end: version.earliest_end.min(read.end),
            ..*version
        };
        let contradicts = |other: &&Version| {
            other.change != seen.change
                && other.earliest_end != NEVER
                && self.must_precede(&seen, other)
                && self.must_precede(other, &seen)
        };
        (seen, self.blocks[block].iter().rfind(contradicts).copied())
    }

    fn check_block(&mut self, block: usize, found: &[u8], read: Range<Tick>) -> Result<(), String> {
        let written = identify(block, found)?;
        let (mut possible, mut newer) = (Vec::new(), None);
        for (index, version) in self.blocks[block].iter().enumerate().rev() {
            match self.may_hold(version, block, written).then(|| self.see(block, version, &read)) {
                Some((seen, Some(other))) => newer = newer.or(Some((seen, other))),
                Some((seen, None)) => possible.push((index, seen)),
                None => {}
            }
        }
        match (&possible[..], newer) {
            (&[(index, seen)], _) => {
                self.blocks[block][index] = seen;
                if let Effect::Restore(picture) = &self.changes[seen.change.0].effect {
                    picture.narrow(block, written);
                }
            }
            // Zeros that may be from either of two discards say nothing about which took effect.
            ([_, _, ..], _) => {}
            ([], None) => return Err(format!("wrong bytes: block {block} holds {written:?}, which nothing put there")),
            ([], Some((seen, other))) => {
                let kind =
                    match (written, self.changes[seen.change.0].revoked.min(self.changes[seen.change.0].abandoned)) {
                        (None, _) => "zeros for data",
                        (Some(_), NEVER) => "stale read",
                        (Some(_), _) => "stale read or ghost write",
                    };
                let describe = |version: Version| format!("{version:?} {:?}", self.changes[version.change.0]);
                return Err(format!(
                    "{kind}: block {block}, read in {read:?}, holds {} despite {}",
                    describe(seen),
                    describe(other)
                ));
            }
        }
        Ok(())
    }

    fn must_precede(&self, first: &Version, second: &Version) -> bool {
        let (earlier, later) = (&self.changes[first.change.0], &self.changes[second.change.0]);
        first.earliest_end < second.latest_start
            || earlier.revoked < later.began
            || earlier.host == later.host && earlier.abandoned < later.began
    }
}

fn identify(block: usize, found: &[u8]) -> Result<Content, String> {
    if found == [0; BLOCK] {
        return Ok(None);
    }
    let claimed = found
        .first_chunk()
        .map(|stamp| u128::from_le_bytes(*stamp))
        .and_then(|stamp| Some((u32::try_from(stamp >> 96).ok()?, ChangeId(usize::try_from(stamp % (1 << 64)).ok()?))));
    let is_whole = |(mark, change): &(u32, ChangeId)| {
        let (stamp, rest) = contents(*mark, *change, block);
        found.split_at_checked(STAMP) == Some((&stamp, rest))
    };
    let wrong = || format!("wrong bytes: block {block} is no host's, and begins {:02x?}", found.get(..STAMP));
    claimed.filter(is_whole).map(Some).ok_or_else(wrong)
}

fn contents(mark: u32, change: ChangeId, block: usize) -> ([u8; STAMP], &'static [u8]) {
    let stamp = u128::from(mark) << 96 | (block as u128) << 64 | change.0 as u128;
    let start = change.0.wrapping_mul(7919).wrapping_add(block * 31) % (NOISE.len() - BLOCK);
    (stamp.to_le_bytes(), &NOISE[start..start + BLOCK - STAMP])
}

#[cfg(test)]
mod tests {
    use super::*;

    const ONE: HostId = HostId(1);
    const TWO: HostId = HostId(2);

    fn write(history: &mut History, host: HostId) -> ChangeId {
        let change = history.begin(host, 0..1, Effect::Write);
        history.acknowledge(change);
        change
    }

    /// The kind of complaint about a read that returns `change`, or zeros.
    fn read(history: &mut History, change: Option<ChangeId>) -> Option<String> {
        let (began, data) = (history.tick(), change.map_or(vec![0; BLOCK].into(), |change| history.data(change)));
        history.check_read(began, 0, &[data]).err().map(|error| error.split(':').next().unwrap().to_owned())
    }

    #[test]
    fn only_the_newest_acknowledged_write_may_be_read() {
        let history = &mut History::new(1, 1, Effect::Zeros);
        assert_eq!(read(history, None), None);
        let (old, new) = (write(history, ONE), write(history, TWO));
        assert_eq!(read(history, Some(new)), None);
        assert_eq!(read(history, Some(old)).unwrap(), "stale read");
        assert_eq!(read(history, None).unwrap(), "zeros for data");
        let discard = history.begin(ONE, 0..1, Effect::Zeros);
        history.acknowledge(discard);
        assert_eq!(read(history, None), None);
        assert_eq!(read(history, Some(new)).unwrap(), "stale read");
    }

    #[test]
    fn an_unanswered_write_may_land_late_and_then_has_to_stay() {
        let history = &mut History::new(1, 1, Effect::Zeros);
        let (old, unanswered) = (write(history, ONE), history.begin(ONE, 0..1, Effect::Write));
        history.revoke(unanswered);
        assert_eq!([read(history, Some(old)), read(history, Some(unanswered))], [None, None]);
        assert_eq!(read(history, Some(old)).unwrap(), "stale read");
    }

    #[test]
    fn a_write_that_was_given_up_may_not_land_on_a_later_one() {
        for (revoked, later_host, allowed) in [(true, TWO, false), (false, ONE, false), (false, TWO, true)] {
            let history = &mut History::new(1, 1, Effect::Zeros);
            let stalled = history.begin(ONE, 0..1, Effect::Write);
            history.abandon(stalled);
            if revoked {
                history.revoke(stalled);
            }
            write(history, later_host);
            assert_eq!(read(history, Some(stalled)).is_none(), allowed);
        }
    }

    #[test]
    fn concurrent_writes_may_land_in_either_order_but_in_one() {
        let history = &mut History::new(1, 1, Effect::Zeros);
        let both = [ONE, TWO].map(|host| history.begin(host, 0..1, Effect::Write));
        both.into_iter().for_each(|change| history.acknowledge(change));
        assert_eq!(read(history, Some(both[0])), None);
        assert_eq!(read(history, Some(both[1])).unwrap(), "stale read");
    }

    #[test]
    fn a_torn_misplaced_or_foreign_block_is_wrong() {
        let (mut history, mut other) = (History::new(1, 2, Effect::Zeros), History::new(2, 2, Effect::Zeros));
        let change = history.begin(ONE, 0..2, Effect::Write);
        other.begin(ONE, 0..2, Effect::Write);
        let mut torn = history.data(change).to_vec();
        torn[BLOCK - 1] ^= 1;
        for found in [torn.into(), history.data(change).slice(BLOCK..), other.data(change)] {
            assert!(history.check_read(Tick(1), 0, &[found]).unwrap_err().starts_with("wrong bytes"));
        }
    }
}
