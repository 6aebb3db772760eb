//! How many volumes lean on each node and device. It is kept up as volumes change, so no choice has to count them.

use std::collections::BTreeMap;

use varve_types::{DeviceId, NodeId};

use super::Volume;

#[derive(Clone, Debug)]
pub struct Counts<K>(BTreeMap<K, usize>);

impl<K> Default for Counts<K> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord + Copy> Counts<K> {
    pub fn of(&self, key: K) -> usize {
        self.0.get(&key).copied().unwrap_or(0)
    }

    pub fn add(&mut self, key: K, step: isize) {
        let count = self.0.entry(key).or_default();
        *count = count.saturating_add_signed(step);
        if *count == 0 {
            self.0.remove(&key);
        }
    }

    /// Those above 0.
    pub fn keys(&self) -> impl DoubleEndedIterator<Item = &K> {
        self.0.keys()
    }
}

#[derive(Clone, Debug, Default)]
pub struct Load {
    /// A head that is about to move counts for its successor.
    pub heads: Counts<NodeId>,
    pub exports: Counts<NodeId>,
    /// By the highest grants of assigned volumes.
    pub journals: Counts<DeviceId>,
}

impl Load {
    pub fn replace(&mut self, old: Option<&Volume>, new: Option<&Volume>) {
        for (volume, step) in [(old, -1), (new, 1)] {
            let Some(volume) = volume else { continue };
            self.heads.add(volume.successor.unwrap_or(volume.head), step);
            volume.exports.iter().for_each(|export| self.exports.add(export.node, step));
            volume.granted_journal().iter().for_each(|member| self.journals.add(*member, step));
        }
    }
}
