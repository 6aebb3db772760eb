//! Sector-aligned buffers for direct I/O, pooled per thread.

use std::{
    cell::RefCell,
    ops::{Deref, DerefMut},
};

use bytes::Bytes;

use crate::SECTOR_BYTES;

/// Buffers of 1, 2, 4, ... 256 sectors are pooled; larger ones are rare.
const CLASSES: usize = 9;
/// What each class keeps, so a thread's pool holds at most 18 MiB.
const CLASS_BYTES: usize = 2 << 20;

#[derive(Default)]
struct Pool {
    free: [Vec<Vec<u8>>; CLASSES],
    /// Since [`AlignedBuf::empty_pool_if_quiet`] last looked.
    requests: usize,
}

impl Pool {
    fn take(&mut self, class: usize) -> Option<Vec<u8>> {
        self.requests = self.requests.saturating_add(1);
        self.free.get_mut(class)?.pop()
    }

    /// A thread that only drops buffers, as one that uploads a backup does, would never use what it kept.
    fn offer(&mut self, class: usize, storage: Vec<u8>) {
        if let Some(free) = self.free.get_mut(class)
            && self.requests > 0
            && free.len() < CLASS_BYTES / (SECTOR_BYTES << class)
        {
            free.push(storage);
        }
    }
}

thread_local! {
    static POOL: RefCell<Pool> = RefCell::default();
}

/// Starts at a sector boundary in memory, and does not move while it lives.
pub struct AlignedBuf {
    /// One sector longer than the class, which leaves room to align the start.
    storage: Vec<u8>,
    start: usize,
    len: usize,
    class: usize,
}

impl AlignedBuf {
    /// The contents are whatever an earlier user left: overwrite all of it before it leaves the process.
    pub fn recycled(len: usize) -> Self {
        let class = len.div_ceil(SECTOR_BYTES).next_power_of_two().ilog2() as usize;
        let pooled = POOL.with_borrow_mut(|pool| pool.take(class));
        let capacity = if class < CLASSES { SECTOR_BYTES << class } else { len };
        let storage = pooled.unwrap_or_else(|| vec![0; capacity + SECTOR_BYTES]);
        let start = storage.as_ptr().addr().wrapping_neg() % SECTOR_BYTES;
        Self { storage, start, len, class }
    }

    pub fn zeroed(len: usize) -> Self {
        let mut buffer = Self::recycled(len);
        buffer.fill(0);
        buffer
    }

    /// The concatenation of `parts`, padded with zeros to whole sectors.
    pub fn gather<'a>(parts: impl IntoIterator<Item = &'a [u8], IntoIter: Clone>) -> Self {
        let parts = parts.into_iter();
        let len: usize = parts.clone().map(<[u8]>::len).sum();
        let mut buffer = Self::recycled(len.next_multiple_of(SECTOR_BYTES));
        let mut at = 0;
        for part in parts {
            buffer[at..at + part.len()].copy_from_slice(part);
            at += part.len();
        }
        buffer[at..].fill(0);
        buffer
    }

    /// A copy of `data` that is ready for a disk.
    pub fn padded(data: &[u8]) -> Bytes {
        Self::gather([data]).freeze()
    }

    /// `data` itself if it starts at a sector boundary, and otherwise a copy that does. It has whole sectors.
    pub fn aligned(data: Bytes) -> Bytes {
        if data.as_ptr().addr().is_multiple_of(SECTOR_BYTES) { data } else { Self::padded(&data) }
    }

    /// Frees this thread's pool, and says so, unless over `most_requests` buffers were asked for since the last call.
    pub fn empty_pool_if_quiet(most_requests: usize) -> bool {
        POOL.with_borrow_mut(|pool| {
            let is_quiet = std::mem::take(&mut pool.requests) <= most_requests;
            if is_quiet {
                *pool = Pool::default();
            }
            is_quiet
        })
    }

    /// Shares the buffer without a copy. It returns to the pool when the last slice is dropped.
    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }
}

impl Deref for AlignedBuf {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.storage[self.start..self.start + self.len]
    }
}

impl DerefMut for AlignedBuf {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.storage[self.start..self.start + self.len]
    }
}

impl AsRef<[u8]> for AlignedBuf {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for AlignedBuf {
    fn drop(&mut self) {
        // The pool is gone while its thread exits; the buffer is then simply freed.
        let _ = POOL.try_with(|pool| pool.borrow_mut().offer(self.class, std::mem::take(&mut self.storage)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gathered_buffers_are_aligned_and_leak_nothing_of_their_last_user() {
        for len in [1, 4096, 5000, (1 << 20) + 1] {
            AlignedBuf::recycled(len + 1).fill(0xff);
            let data = vec![7; len];
            let buffer = AlignedBuf::gather([&data[..], &[9]]).freeze();
            assert_eq!(buffer.as_ptr().addr() % SECTOR_BYTES, 0);
            assert_eq!(buffer.len(), (len + 1).next_multiple_of(SECTOR_BYTES));
            assert_eq!(buffer[len], 9);
            assert!(buffer[len + 1..].iter().all(|byte| *byte == 0));
        }
    }

    #[test]
    fn a_pool_is_kept_while_it_is_busy_and_no_longer() {
        let is_pooled = || AlignedBuf::recycled(SECTOR_BYTES)[0] == 7;
        AlignedBuf::recycled(SECTOR_BYTES).fill(7);
        assert!(is_pooled() && !AlignedBuf::empty_pool_if_quiet(1));
        assert!(is_pooled() && AlignedBuf::empty_pool_if_quiet(1));
        assert!(!is_pooled());
    }

    #[test]
    fn a_thread_that_asks_for_no_buffers_keeps_none() {
        let mut buffer = AlignedBuf::recycled(SECTOR_BYTES);
        buffer.fill(7);
        let drop_and_ask = move || {
            drop(buffer);
            AlignedBuf::recycled(SECTOR_BYTES)[0]
        };
        assert_eq!(std::thread::spawn(drop_and_ask).join().unwrap(), 0);
    }
}
