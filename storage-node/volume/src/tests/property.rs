//! A volume acts like a plain byte array, whatever is written, discarded, cleaned or crashed meanwhile.
//!
//! `VARVE_SEEDS=FIRST..END` runs other seeds than the few that every test run takes.

use std::{cell::RefCell, ops::Range, rc::Rc, time::Duration};

use bytes::Bytes;
use fastrand::Rng;
use varve_io::{BlockDevice, Issuer};
use varve_types::{Layout, StripSize};

use super::cluster::{Cluster, EAGER, MIB, ip, layout};
use crate::Volume;

const BLOCK: usize = 4096;
const VOLUME_BLOCKS: usize = 4096;
const ROUNDS: usize = 24;
const HOSTS: usize = 6;

struct Model {
    bytes: Vec<u8>,
    /// Commands under way, with what they write. Each of their blocks may be old or new after a crash.
    under_way: Vec<(Range<usize>, Option<Bytes>)>,
    completed: usize,
    pausing: bool,
}

fn first_wrong_block(found: &[u8], expected: &[u8]) -> Option<usize> {
    assert_eq!(found.len(), expected.len());
    found.chunks(BLOCK).zip(expected.chunks(BLOCK)).position(|(found, expected)| found != expected)
}

/// Issues commands one after another. No two commands overlap in both time and place, so each has one right result.
async fn host(volume: Rc<Volume>, model: Rc<RefCell<Model>>, mut random: Rng) {
    let issuer = Issuer::default();
    while !model.borrow().pausing {
        let kind = random.u8(..100);
        let longest = match (kind, random.u8(..20)) {
            (0..4, 0) => VOLUME_BLOCKS / 2,
            (_, 0) => 300,
            (_, 1..5) => 32,
            _ => 2,
        };
        // Half of the commands go to a tenth of the volume, so that some segments die and others stay.
        let span = if random.bool() { VOLUME_BLOCKS / 10 } else { VOLUME_BLOCKS };
        let start = random.usize(..span);
        let range = start * BLOCK..(start + random.usize(1..=longest)).min(VOLUME_BLOCKS) * BLOCK;
        if model.borrow().under_way.iter().any(|(other, _)| other.start < range.end && range.start < other.end) {
            varve_io::yield_now().await;
            continue;
        }
        let data = match kind {
            0..4 => Some(Bytes::from(vec![0; range.len()])),
            4..70 => {
                let words: Vec<_> = (0..range.len() / 512).map(|_| random.u64(..).to_le_bytes().repeat(64)).collect();
                Some(Bytes::from(words.concat()))
            }
            _ => None,
        };
        model.borrow_mut().under_way.push((range.clone(), data.clone()));
        let offset = range.start as u64;
        let outcome = match &data {
            Some(_) if kind < 4 => volume.zero(offset, range.len() as u64, &issuer).await,
            Some(data) => volume.write(offset, data.clone(), &issuer).await,
            None => volume.read(offset, range.len().try_into().unwrap(), &issuer).await.map(|parts| {
                let wrong = first_wrong_block(&parts.concat(), &model.borrow().bytes[range.clone()]);
                assert_eq!(wrong, None, "a read from block {start}");
            }),
        };
        if let Err(error) = outcome {
            return assert_eq!(error, varve_io::BlockError::NotServing);
        }
        let mut model = model.borrow_mut();
        model.under_way.retain(|(other, _)| *other != range);
        model.completed += 1;
        data.inspect(|data| model.bytes[range].copy_from_slice(data));
    }
}

struct Run {
    cluster: Cluster,
    random: Rng,
    model: Rc<RefCell<Model>>,
    head: usize,
    volume: Rc<Volume>,
    cleaner_bytes: u64,
}

impl Run {
    fn start_hosts(&mut self) {
        self.model.borrow_mut().pausing = false;
        for _ in 0..self.random.usize(1..=HOSTS) {
            let host = host(self.volume.clone(), self.model.clone(), self.random.fork());
            self.cluster.node(self.head).process.runtime().spawn(host);
        }
    }

    /// Ends in the middle of things.
    fn work(&mut self) {
        let goal = self.model.borrow().completed + self.random.usize(1..400);
        for _ in 0..400_000 {
            if self.model.borrow().completed >= goal {
                return;
            }
            self.cluster.run_for(Duration::from_micros(300));
        }
        panic!("commands make no progress");
    }

    fn pause_hosts(&self) {
        self.model.borrow_mut().pausing = true;
        self.cluster.run_until("the hosts pause", || self.model.borrow().under_way.is_empty());
    }

    fn reopen_on(&mut self, head: usize) {
        self.cleaner_bytes += self.volume.stats().cleaner_written_bytes;
        (self.head, self.volume) = (head, self.cluster.open(head));
    }

    /// Reads everything. Whatever an interrupted command is found to have done must then stay.
    fn verify(&self) {
        let found = self.cluster.read(&self.volume, 0, (VOLUME_BLOCKS * BLOCK) as u64).unwrap();
        let model = &mut *self.model.borrow_mut();
        for (range, data) in model.under_way.drain(..) {
            for (at, new) in range.step_by(BLOCK).zip(data.iter().flat_map(|data| data.chunks(BLOCK))) {
                if found[at..at + BLOCK] == *new {
                    model.bytes[at..at + BLOCK].copy_from_slice(new);
                }
            }
        }
        assert_eq!(first_wrong_block(&found, &model.bytes), None);
    }

    fn round(&mut self) {
        let (nodes, parity) = (self.cluster.nodes.len(), usize::from(self.cluster.spec.layout.scheme.parity()));
        let (any_node, another) =
            (self.random.usize(..nodes), (self.head + self.random.usize(1..nodes.max(2))) % nodes);
        self.start_hosts();
        self.work();
        match self.random.u8(..8) {
            // The head loses power, and maybe so does its successor, while it takes over or soon after.
            0 | 1 => {
                self.cluster.crash(self.head);
                self.cluster.start_all();
                if self.random.bool() {
                    let _opening = self.cluster.begin_open(any_node, None);
                    let span = self.random.u64(..40_000) + if self.random.bool() { 1_100_000 } else { 0 };
                    self.cluster.run_for(Duration::from_micros(span));
                    self.cluster.crash(any_node);
                    self.cluster.start_all();
                }
                self.reopen_on(any_node);
            }
            // Everything loses power at once.
            2 => {
                (0..nodes).for_each(|node| self.cluster.crash(node));
                self.cluster.start_all();
                self.reopen_on(any_node);
            }
            // The head loses power together with as many others as the scheme allows, and they stay down for now.
            3 if parity > 0 => {
                (self.head..self.head + parity).for_each(|node| self.cluster.crash(node % nodes));
                self.reopen_on((self.head + parity) % nodes);
                self.verify();
                self.cluster.start_all();
                // The live head is deposed, and the journal has its full set of members again.
                self.reopen_on(any_node);
            }
            // Another node loses power, and the hosts must not notice.
            4 if parity > 0 => {
                self.cluster.crash(another);
                self.work();
                self.cluster.start_all();
                self.work();
                self.pause_hosts();
            }
            // Another node is cut off from the head for a while.
            5 if parity > 0 => {
                self.cluster.sim.cut(ip(self.head), ip(another));
                self.work();
                self.cluster.sim.heal(ip(self.head), ip(another));
                self.pause_hosts();
            }
            6 => {
                self.pause_hosts();
                self.cluster.sim.block_on(self.volume.close(&self.cluster.control_plane)).unwrap();
                self.reopen_on(any_node);
            }
            _ => {
                self.pause_hosts();
                self.cluster.settle(&self.volume);
            }
        }
        self.verify();
    }
}

fn acts_like_a_byte_array(layout: Layout, default_seeds: u64) {
    let seeds = std::env::var("VARVE_SEEDS").map_or(0..default_seeds, |seeds| {
        let (first, end) = seeds.split_once("..").expect("VARVE_SEEDS is FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let mut cleaner_bytes = 0;
    for seed in seeds {
        println!("{} with seed {seed}", layout.scheme);
        let cluster = Cluster::new(seed, layout, 256 * MIB, (VOLUME_BLOCKS * BLOCK) as u64, EAGER);
        let model =
            Model { bytes: vec![0; VOLUME_BLOCKS * BLOCK], under_way: Vec::new(), completed: 0, pausing: false };
        let (model, volume) = (Rc::new(RefCell::new(model)), cluster.open(0));
        let mut run = Run { cluster, random: Rng::with_seed(seed), model, head: 0, volume, cleaner_bytes: 0 };
        (0..ROUNDS).for_each(|_| run.round());

        // With everything discarded, a miscounted reference would keep a segment alive.
        run.cluster.zero(&run.volume, 0, run.volume.size_bytes()).unwrap();
        run.cluster.settle(&run.volume);
        assert_eq!((run.volume.stats().live_bytes, run.volume.stats().allocated_bytes), (0, 0));
        cleaner_bytes += run.cleaner_bytes;
    }
    assert!(cleaner_bytes > 0, "the cleaner never ran");
}

macro_rules! schemes {
    ($($name:ident: $scheme:literal,)*) => {$(
        #[test]
        fn $name() {
            acts_like_a_byte_array(layout($scheme), 3);
        }
    )*};
}

schemes! {
    scheme_1_0: "1+0",
    scheme_1_1: "1+1",
    scheme_2_1: "2+1",
    scheme_4_1: "4+1",
    scheme_1_2: "1+2",
    scheme_2_2: "2+2",
    scheme_4_2: "4+2",
}

#[test]
fn the_widest_scheme_with_the_smallest_strips() {
    acts_like_a_byte_array(Layout { strip: StripSize::new(4096).unwrap(), ..layout("16+4") }, 1);
}

#[test]
fn the_largest_strips() {
    acts_like_a_byte_array(Layout { strip: StripSize::new(MIB).unwrap(), ..layout("3+1") }, 1);
}
