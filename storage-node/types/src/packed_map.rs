//! An ordered map for the tables that grow with the data stored.

use std::{
    collections::BTreeMap,
    ops::Bound::{Excluded, Unbounded},
};

/// An insertion moves at most this many entries.
const CHUNK_ENTRIES: usize = 64;
/// A chunk grows by this many entries at a time, and keeps at most twice as many spare.
const SPARE_ENTRIES: usize = 2;

/// Takes about a tenth more memory than its entries. A `BTreeMap` that is filled in order takes four fifths more,
/// since it leaves each node half empty.
#[derive(Debug)]
pub struct PackedMap<K, V> {
    /// Each is sorted and not empty. Its keys are no less than its own, and less than that of the next.
    chunks: BTreeMap<K, Vec<(K, V)>>,
}

impl<K, V> Default for PackedMap<K, V> {
    fn default() -> Self {
        Self { chunks: BTreeMap::new() }
    }
}

fn search<K: Ord, V>(chunk: &[(K, V)], key: &K) -> Result<usize, usize> {
    chunk.binary_search_by(|(other, _)| other.cmp(key))
}

impl<K: Ord + Copy, V> PackedMap<K, V> {
    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        let (_, chunk) = self.chunks.range(..=key).next_back()?;
        Some(&chunk[search(chunk, key).ok()?].1)
    }

    pub fn insert(&mut self, key: K, value: V) -> Option<V> {
        if self.chunks.first_key_value().is_none_or(|(first, _)| key < *first) {
            let first = self.chunks.pop_first().map(|(_, chunk)| chunk);
            self.chunks.insert(key, first.unwrap_or_default());
        }
        let (_, chunk) = self.chunks.range_mut(..=key).next_back().expect("the first chunk reaches down to the key");
        let position = match search(chunk, &key) {
            Ok(position) => return Some(std::mem::replace(&mut chunk[position].1, value)),
            Err(position) => position,
        };
        if chunk.len() == chunk.capacity() {
            chunk.reserve_exact(SPARE_ENTRIES);
        }
        chunk.insert(position, (key, value));
        if chunk.len() >= CHUNK_ENTRIES {
            let upper = chunk.split_off(CHUNK_ENTRIES / 2);
            tighten(chunk);
            self.chunks.insert(upper[0].0, upper);
        }
        None
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        let (&start, chunk) = self.chunks.range_mut(..=key).next_back()?;
        let (_, value) = chunk.remove(search(chunk, key).ok()?);
        if chunk.len() < CHUNK_ENTRIES / 4 {
            self.fold_into_previous(start);
        } else if chunk.capacity() > chunk.len() + 2 * SPARE_ENTRIES {
            tighten(chunk);
        }
        Some(value)
    }

    /// A small chunk stays only if it is the first, or the one before it is nearly full.
    fn fold_into_previous(&mut self, start: K) {
        let mut small = self.chunks.remove(&start).unwrap_or_default();
        match self.chunks.range_mut(..start).next_back() {
            _ if small.is_empty() => {}
            Some((_, previous)) if previous.len() + small.len() < CHUNK_ENTRIES => {
                previous.reserve_exact(small.len());
                previous.append(&mut small);
            }
            _ => {
                tighten(&mut small);
                self.chunks.insert(start, small);
            }
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.chunks.values().flatten().map(|(key, value)| (key, value))
    }

    /// The entries whose keys are `first` or greater, in order.
    pub fn iter_from(&self, first: K) -> impl Iterator<Item = (&K, &V)> {
        let straddling = self.chunks.range(..=first).next_back();
        let rest = straddling.map(|(_, chunk)| &chunk[chunk.partition_point(|(key, _)| *key < first)..]);
        let later = self.chunks.range((Excluded(first), Unbounded)).flat_map(|(_, chunk)| chunk);
        rest.into_iter().flatten().chain(later).map(|(key, value)| (key, value))
    }
}

/// `shrink_to_fit` would not do: an allocator may leave a block that shrinks by half or less as it is.
fn tighten<T>(chunk: &mut Vec<T>) {
    let mut exact = Vec::with_capacity(chunk.len());
    exact.append(chunk);
    *chunk = exact;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_acts_like_a_btree_map_and_stays_packed_while_it_grows_and_shrinks() {
        for seed in 0..20 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut packed, mut model) = (PackedMap::default(), BTreeMap::new());
            for (inserts_of_ten, in_order) in [(10, true), (7, false), (1, false), (9, false), (0, false)] {
                for step in 0..3000 {
                    let key = if in_order { step + 100 } else { rng.u16(..3200) };
                    if rng.u8(..10) < inserts_of_ten {
                        assert_eq!(packed.insert(key, step), model.insert(key, step), "seed {seed}");
                    } else {
                        assert_eq!(packed.remove(&key), model.remove(&key), "seed {seed}");
                    }
                    let other = rng.u16(..3300);
                    assert_eq!(packed.get(&other), model.get(&other), "seed {seed}");
                    assert!(packed.iter_from(other).take(70).eq(model.range(other..).take(70)), "seed {seed}");
                }
                assert!(packed.iter().eq(&model), "seed {seed}");
                let room: usize = packed.chunks.values().map(Vec::capacity).sum();
                assert!(room <= model.len() * 5 / 4 && packed.chunks.len() <= model.len() / 16, "seed {seed}");
            }
            model.iter().for_each(|(key, value)| assert_eq!(packed.remove(key), Some(*value)));
            assert!(packed.is_empty());
        }
    }
}
