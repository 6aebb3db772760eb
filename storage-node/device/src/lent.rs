//! Which of a device's free units are [on loan](crate::Loan).

use std::{cell::Cell, collections::BTreeMap, ops::Range, rc::Rc};

#[derive(Default)]
pub(crate) struct Lent {
    /// A set bit is a unit on loan. It ends with the last word that ever had one.
    words: Vec<u64>,
    /// By first unit: the end, and whether the loan holds.
    loans: BTreeMap<u32, (u32, Rc<Cell<bool>>)>,
    units: u32,
}

impl Lent {
    pub(crate) fn units(&self) -> u32 {
        self.units
    }

    /// The bits of 64 units.
    pub(crate) fn word(&self, index: u32) -> u64 {
        self.words.get(index as usize).copied().unwrap_or(0)
    }

    /// None of `units` is on loan. Returns what says whether this loan holds.
    pub(crate) fn add(&mut self, units: Range<u32>) -> Rc<Cell<bool>> {
        let holds = Rc::new(Cell::new(true));
        self.words.resize(self.words.len().max(units.end.div_ceil(64) as usize), 0);
        self.loans.insert(units.start, (units.end, holds.clone()));
        self.units += units.end - units.start;
        self.flip(units);
        holds
    }

    /// Ends the loan that has `unit`, if one does.
    pub(crate) fn recall(&mut self, unit: u32) {
        let Some((&first, _)) = self.loans.range(..=unit).next_back().filter(|(_, (end, _))| unit < *end) else {
            return;
        };
        let (end, holds) = self.loans.remove(&first).expect("it was just found");
        holds.set(false);
        self.units -= end - first;
        self.flip(first..end);
    }

    fn flip(&mut self, units: Range<u32>) {
        units.for_each(|unit| self.words[unit as usize / 64] ^= 1 << (unit % 64));
    }
}
