//! Which units are free, and who may have them. Only the table is stored; this is rebuilt from it.

use std::{cell::Cell, rc::Rc};

use varve_format::Superblock;

use crate::{DeviceError, Priority, Room, lent::Lent};

/// The units of one shard or journal piece, in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Units {
    Run { first: u32, count: u32 },
    Scattered(Box<[u32]>),
}

impl Units {
    pub(crate) fn new(units: &[u32]) -> Self {
        match (units.first(), u32::try_from(units.len())) {
            (Some(&first), Ok(count)) if units.is_sorted_by(|a, b| a.checked_add(1) == Some(*b)) => {
                Self::Run { first, count }
            }
            _ => Self::Scattered(units.into()),
        }
    }

    pub(crate) fn get(&self, index: usize) -> u32 {
        match self {
            Self::Run { first, count } => (*first..first + count).nth(index).expect("offsets are checked"),
            Self::Scattered(units) => units[index],
        }
    }

    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Run { count, .. } => *count as usize,
            Self::Scattered(units) => units.len(),
        }
    }

    pub(crate) fn to_vec(&self) -> Vec<u32> {
        (0..self.len()).map(|index| self.get(index)).collect()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Holder {
    Shard,
    Journal,
}

/// What a search does with units that are on loan.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Loans {
    Spare,
    End,
}

pub(crate) struct Space {
    superblock: Superblock,
    /// A set bit is a unit in use. So are those before the first data unit and past the last.
    used: Vec<u64>,
    free: u32,
    /// These count as free, and are taken last.
    lent: Lent,
    journal_used: u32,
    /// Where the next search starts.
    cursor: u32,
}

impl Space {
    /// How far to look for adjacent units before taking any.
    const SEARCH_UNITS: usize = 4096;

    pub(crate) fn new(superblock: Superblock) -> Self {
        let first = superblock.first_data_unit();
        let used = vec![u64::MAX; (superblock.units as usize).div_ceil(64)];
        let mut space = Self { superblock, used, free: 0, lent: Lent::default(), journal_used: 0, cursor: first };
        (first..superblock.units).for_each(|unit| space.release(&[unit], Holder::Shard));
        space
    }

    pub(crate) fn used_units(&self) -> u32 {
        self.superblock.units - self.free
    }

    pub(crate) fn room(&self) -> Room {
        let plan = &self.superblock;
        let for_journals = plan.journal_units.saturating_sub(self.journal_used) + plan.takeover_units;
        let maintenance = self.free.saturating_sub(for_journals);
        Room { client: maintenance.saturating_sub(plan.maintenance_units), maintenance }
    }

    /// Journals may outgrow their share while there is room. Past that they eat the reserves.
    pub(crate) fn journals_are_crowded(&self) -> bool {
        self.journal_used > self.superblock.journal_units && self.room().client == 0
    }

    pub(crate) fn allocate_shard(&mut self, count: u32, priority: Priority) -> Result<Vec<u32>, DeviceError> {
        if count > self.room().units(priority) {
            Err(DeviceError::NoSpace)
        } else {
            Ok(self.take(count, Holder::Shard))
        }
    }

    /// A numbered record has to be stored, so a journal may take the very last unit.
    pub(crate) fn allocate_journal(&mut self, wanted: u32) -> Result<Vec<u32>, DeviceError> {
        let count = if self.journals_are_crowded() { 1 } else { wanted.min(self.free).max(1) };
        if count > self.free { Err(DeviceError::NoSpace) } else { Ok(self.take(count, Holder::Journal)) }
    }

    /// Loans get half of the room for clients, so that new shards seldom have to end one.
    pub(crate) fn lendable_units(&self) -> u32 {
        (self.room().client / 2).saturating_sub(self.lent.units())
    }

    /// Adjacent units, which are a shard's until they are lent.
    pub(crate) fn allocate_loan(&mut self, count: u32) -> Option<Vec<u32>> {
        let units = (1..=self.lendable_units()).contains(&count).then(|| self.find_run(count, Loans::Spare))??;
        Some(self.take_these(units, Holder::Shard))
    }

    /// Frees what [`Space::allocate_loan`] gave. Returns what says whether none of it has been taken since.
    pub(crate) fn lend(&mut self, units: &[u32]) -> Rc<Cell<bool>> {
        self.release(units, Holder::Shard);
        self.lent.add(units[0]..units[units.len() - 1] + 1)
    }

    pub(crate) fn recall(&mut self, unit: u32) {
        self.lent.recall(unit);
    }

    /// Marks units that the table names. False if one does not exist or is taken.
    pub(crate) fn claim(&mut self, units: &[u32], holder: Holder) -> bool {
        units.iter().all(|&unit| {
            let free = self.is_free(unit);
            if free {
                self.used[unit as usize / 64] |= 1 << (unit % 64);
                self.lent.recall(unit);
                self.free -= 1;
                self.journal_used += u32::from(holder == Holder::Journal);
            }
            free
        })
    }

    pub(crate) fn release(&mut self, units: &[u32], holder: Holder) {
        for &unit in units {
            assert!(!self.is_free(unit), "unit {unit} is freed twice");
            self.used[unit as usize / 64] &= !(1 << (unit % 64));
            self.free += 1;
            self.journal_used -= u32::from(holder == Holder::Journal);
        }
    }

    fn is_free(&self, unit: u32) -> bool {
        self.used.get(unit as usize / 64).is_some_and(|word| word & (1 << (unit % 64)) == 0)
    }

    /// All free units, starting about at the cursor and wrapping round.
    fn free_units(&self, loans: Loans) -> impl Iterator<Item = u32> {
        let (start, words) = (self.cursor / 64, self.superblock.units.div_ceil(64));
        let taken =
            move |word: u32| self.used[word as usize] | if loans == Loans::Spare { self.lent.word(word) } else { 0 };
        let words = (start..words).chain(0..start).map(move |word| (word, taken(word)));
        let free_in = |(word, taken): (u32, u64)| {
            (0..64).filter(move |bit| taken & (1 << bit) == 0).map(move |bit| word * 64 + bit)
        };
        words.filter(|(_, taken)| *taken != u64::MAX).flat_map(free_in)
    }

    fn find_run(&self, count: u32, loans: Loans) -> Option<Vec<u32>> {
        let mut units = Vec::new();
        for unit in self.free_units(loans).take(Self::SEARCH_UNITS) {
            if units.len() == count as usize {
                break;
            }
            if units.last().is_some_and(|last| last + 1 != unit) {
                units.clear();
            }
            units.push(unit);
        }
        (units.len() == count as usize).then_some(units)
    }

    fn take(&mut self, count: u32, holder: Holder) -> Vec<u32> {
        let run = self.find_run(count, Loans::Spare).or_else(|| self.find_run(count, Loans::End));
        let units = run.unwrap_or_else(|| self.free_units(Loans::End).take(count as usize).collect());
        assert!(units.len() == count as usize);
        self.take_these(units, holder)
    }

    fn take_these(&mut self, units: Vec<u32>, holder: Holder) -> Vec<u32> {
        assert!(self.claim(&units, holder));
        self.cursor = units.last().copied().unwrap_or(self.cursor);
        units
    }
}
