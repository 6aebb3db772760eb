//! What kind of cluster a run has.

use std::time::Duration;

use fastrand::Rng;
use varve_control_plane::model::{Options, Settings};
use varve_types::{Layout, StripSize};
use varve_volume::Tuning;

const SCHEMES: [&str; 4] = ["1+1", "2+1", "2+2", "4+2"];

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub layout: Layout,
    pub min_copies: u8,
    pub domains: usize,
    /// With more than one, the domains are labelled racks.
    pub nodes_per_domain: usize,
    pub drives_per_node: usize,
    pub reactors: u8,
    /// Cuts each drive down to its reserves and this many units, so that a few megabytes fill the cluster.
    pub room_units: Option<u32>,
    /// The most that each drive takes for an operation beyond a fraction of a millisecond.
    pub drive_delay: Duration,
    /// Whether clocks run at different rates.
    pub drift: bool,
    pub volume_memory_bytes: u64,
    pub tuning: Tuning,
    pub settings: Settings,
    /// For the volumes.
    pub options: Options,
}

pub(crate) fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

impl Shape {
    /// One-drive nodes, with thresholds so low that a megabyte of writes flushes, merges and cleans.
    pub fn plain(scheme: &str, domains: usize) -> Self {
        let layout = Layout { scheme: scheme.parse().expect("a scheme"), strip: StripSize::default() };
        Self {
            layout,
            min_copies: layout.scheme.parity() + 1,
            domains,
            nodes_per_domain: 1,
            drives_per_node: 1,
            reactors: 1,
            room_units: None,
            drive_delay: Duration::ZERO,
            drift: false,
            volume_memory_bytes: 256 << 20,
            tuning: Tuning {
                flush_blocks: 200,
                flush_segments: 6,
                flush_discards: 8,
                min_hidden_blocks: 64,
                inline_segments: 6,
                idle_after: Duration::from_secs(1),
                full_patience: Duration::from_secs(2),
                reads_before_copy: 3,
            },
            settings: Settings { repair_grace: Duration::from_secs(5), ..Settings::default() },
            options: Options::default(),
        }
    }

    /// The schemes take turns, so any range of seeds covers them evenly.
    pub(crate) fn for_seed(seed: u64, rng: &mut Rng) -> Self {
        let mut shape = Self::plain(SCHEMES[usize::from(seed.to_le_bytes()[0]) % SCHEMES.len()], 0);
        let scheme = shape.layout.scheme;
        // With no domain to spare, writes go to narrow groups while one is away.
        shape.domains = usize::from(scheme.width()) + pick(rng, &[0, 0, 1, 1, 2, 2]);
        match rng.u8(..6) {
            0 if shape.domains <= 4 => shape.nodes_per_domain = 2,
            1 if shape.domains <= 5 => shape.drives_per_node = 2,
            _ => {}
        }
        if rng.u8(..8) == 0 {
            shape.min_copies = rng.u8(1..=scheme.parity());
        }
        shape.layout.strip = StripSize::new(pick(rng, &[4096, 4096, 16384])).expect("a power of two");
        // Where drives are slower than the network, a power cut finds more writes in flight.
        shape.drive_delay = Duration::from_millis(pick(rng, &[0, 3]));
        shape.drift = rng.bool();
        shape.reactors = if seed % 5 == 4 { 2 } else { 1 };
        // The least leaves a few pages of cache, and makes commands wait for memory.
        shape.volume_memory_bytes = pick(rng, &[1 << 20, 16 << 20, 256 << 20]);
        shape.tuning.flush_blocks = pick(rng, &[64, 200, 1000]);
        shape.tuning.flush_segments = pick(rng, &[3, 6, 24]);
        shape.tuning.inline_segments = pick(rng, &[2, 6, 64]);
        shape.tuning.min_hidden_blocks = pick(rng, &[16, 64, 256]);
        shape.tuning.idle_after = Duration::from_millis(pick(rng, &[500, 1000, 3000]));
        shape.settings.repair_grace = Duration::from_secs(pick(rng, &[1, 3, 6, 600]));
        shape.settings.scrub_interval = Duration::from_secs(pick(rng, &[0, 0, 0, 10]));
        shape.settings.node_affinity = seed % 7 == 3 || seed % 7 == 5;
        shape.settings.peer_tls = rng.u8(..12) == 0;
        (shape.options.is_compressed, shape.options.is_encrypted) = (rng.u8(..3) == 0, rng.u8(..4) == 0);
        shape
    }

    pub fn parity(&self) -> usize {
        self.layout.scheme.parity().into()
    }

    /// In how many domains anything may be destroyed without loss.
    pub fn tolerance(&self) -> usize {
        usize::from(self.min_copies) - 1
    }
}
