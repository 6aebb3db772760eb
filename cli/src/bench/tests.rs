//! Runs against the real target on the simulator, over a device that can be made to lie.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    net::{Ipv4Addr, SocketAddr},
    rc::Rc,
    time::Duration,
};

use anyhow::Result;
use bytes::Bytes;
use uuid::Uuid;
use varve_io::{BlockDevice, BlockError, Issuer, LocalFuture, Runtime};
use varve_nvme::{Export, ExportId, Limits, Target, host::Options};
use varve_sim::{Process, Sim};
use varve_types::Reservations;

use super::{
    drive::{Access, Drive},
    job::{self, Report},
    load::{Length, Mismatch, Pattern, Plan},
    stamp::{BLOCK_BYTES, Defect, Stamp},
};

const NQN: &str = "nqn.2026-01.io.varve:volume";
const HOST: &str = "nqn.2026-01.io.varve:host";
const SIZE: usize = 4 << 20;

/// Completes commands out of order.
struct Device {
    runtime: Rc<dyn Runtime>,
    contents: RefCell<Vec<u8>>,
    /// Writes here are acknowledged and dropped, once the block has been written.
    frozen_offset: Cell<Option<u64>>,
    failure: Cell<Option<BlockError>>,
    busy: RefCell<BTreeSet<u64>>,
    saw_overlap: Cell<bool>,
}

impl Device {
    async fn begin(&self, offset: u64) -> Result<usize, BlockError> {
        let alone = self.busy.borrow_mut().insert(offset);
        self.saw_overlap.update(|seen| seen || !alone);
        self.runtime.sleep(Duration::from_micros(self.runtime.random() % 2000)).await;
        self.busy.borrow_mut().remove(&offset);
        self.failure.get().map_or(Ok(offset.try_into().unwrap()), Err)
    }
}

impl BlockDevice for Device {
    fn size_bytes(&self) -> u64 {
        SIZE as u64
    }

    fn read<'a>(&'a self, offset: u64, len: u32, _: &'a Issuer) -> LocalFuture<'a, Result<Vec<Bytes>, BlockError>> {
        Box::pin(async move {
            let at = self.begin(offset).await?;
            Ok(vec![Bytes::copy_from_slice(&self.contents.borrow()[at..][..len as usize])])
        })
    }

    fn write<'a>(&'a self, offset: u64, data: Bytes, _: &'a Issuer) -> LocalFuture<'a, Result<(), BlockError>> {
        Box::pin(async move {
            let at = self.begin(offset).await?;
            let place = &mut self.contents.borrow_mut()[at..][..data.len()];
            if self.frozen_offset.get() != Some(offset) || place[0] == 0 {
                place.copy_from_slice(&data);
            }
            Ok(())
        })
    }

    fn zero<'a>(&'a self, _: u64, _: u64, _: &'a Issuer) -> LocalFuture<'a, Result<(), BlockError>> {
        unreachable!("bench only reads and writes")
    }

    fn reservations(&self) -> Rc<Reservations> {
        Rc::default()
    }

    fn keep<'a>(&'a self, _: Reservations, _: &'a Issuer) -> LocalFuture<'a, Result<(), BlockError>> {
        unreachable!("bench reserves nothing")
    }

    fn confirm<'a>(&'a self, _: &'a Issuer) -> LocalFuture<'a, Result<(), BlockError>> {
        unreachable!("nothing is reserved")
    }
}

struct Lab {
    sim: Sim,
    node: Process,
    target: Rc<Target>,
    device: Rc<Device>,
}

impl Lab {
    const PATH: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 4420);

    fn new() -> Self {
        let sim = Sim::new(1);
        let node = sim.start_process(Self::PATH.ip());
        let target = Target::new(node.runtime(), Limits::default());
        node.runtime().spawn(target.clone().serve(node.network().listen(Self::PATH).unwrap()));
        let device = Rc::new(Device {
            runtime: node.runtime(),
            contents: RefCell::new(vec![0; SIZE]),
            frozen_offset: Cell::default(),
            failure: Cell::default(),
            busy: RefCell::default(),
            saw_overlap: Cell::default(),
        });
        target.set_export(Export::plain(NQN, Uuid::max(), SIZE as u64, &[HOST], Self::PATH));
        target.set_device(&ExportId::sole(NQN), Some(device.clone()));
        Self { sim, node, target, device }
    }

    fn run(&self, plan: &Plan, scan: bool) -> Result<Report> {
        self.sim.block_on(async {
            // Nothing listens on the second path.
            let paths = [Self::PATH, SocketAddr::new(Self::PATH.ip(), 4421)];
            let (runtime, network) = (self.node.runtime(), self.node.network());
            let access = Access { options: Options::new(HOST), patience: Duration::from_secs(30) };
            let drive = Drive::connect(runtime, network, &paths, NQN, &access, Rc::default()).await?;
            job::run(&drive, plan, scan).await
        })
    }

    fn mismatch(&self, plan: &Plan) -> Mismatch {
        self.run(plan, false).unwrap_err().downcast().unwrap()
    }

    fn after(&self, seconds: u64, change: impl FnOnce(&Target, Rc<Device>) + 'static) {
        let (runtime, target, device) = (self.node.runtime(), self.target.clone(), self.device.clone());
        self.node.runtime().spawn(async move {
            runtime.sleep(Duration::from_secs(seconds)).await;
            change(&target, device);
        });
    }
}

/// A verified run of `commands` commands over 16 slots of two blocks.
fn plan(pattern: Pattern, commands: u64) -> Plan {
    let length = Length::Bytes(commands * 8192);
    Plan { pattern, command_bytes: 8192, depth: 32, length, slots: 16, seed: 7, verify: true }
}

#[test]
fn every_byte_of_a_stamped_block_counts_and_none_repeats() {
    let stamp = Stamp { address: 4096, seed: 1, run: 2, version: 3 };
    let mut blocks = [0; 2 * BLOCK_BYTES];
    let (block, next_version) = blocks.split_at_mut(BLOCK_BYTES);
    stamp.write(block);
    Stamp { version: 4, ..stamp }.write(next_version);
    assert_eq!(stamp.check(block), Ok(()));
    for at in 0..BLOCK_BYTES {
        block[at] ^= 1;
        assert!(Stamp::read(block, 4096).is_err(), "byte {at}");
        block[at] ^= 1;
    }
    assert_eq!(Stamp::read(&[&block[..512], &next_version[512..]].concat(), 4096), Err(Defect::Damaged(512)));
    // Compressors live on repeats of four bytes or more, and only the headers have any.
    assert!(blocks.windows(4).collect::<BTreeSet<_>>().len() > blocks.len() - 80);
}

#[test]
fn an_honest_device_passes_and_the_report_counts_what_was_done() {
    let lab = Lab::new();
    let filled = lab.run(&plan(Pattern::Write, 16), true).unwrap();
    assert_eq!((filled.ops, filled.bytes, filled.verified_blocks), (16, 16 * 8192, 32));
    assert!(lab.device.contents.borrow()[16 * 8192..].iter().all(|byte| *byte == 0));
    assert_eq!(lab.run(&plan(Pattern::Randwrite, 500), true).unwrap().verified_blocks, 32);
    assert!((400..700).contains(&lab.run(&plan(Pattern::Randrw, 500), true).unwrap().verified_blocks));
    assert!(!lab.device.saw_overlap.get());
    for pattern in [Pattern::Read, Pattern::Randread] {
        assert_eq!(lab.run(&plan(pattern, 100), false).unwrap().verified_blocks, 200);
    }

    let timed =
        Plan { length: Length::Time(Duration::from_secs(1)), depth: 4, verify: false, ..plan(Pattern::Randrw, 0) };
    let report = lab.run(&timed, false).unwrap();
    assert!((1.0..1.1).contains(&report.seconds) && report.verified_blocks == 0);
    let in_flight = report.iops * report.latency_us.mean / 1e6;
    assert!((3.9..4.1).contains(&in_flight), "{report:?}");
}

#[test]
fn a_lost_overwrite_is_caught_within_a_run_and_across_runs_with_one_seed() {
    let lab = Lab::new();
    lab.device.frozen_offset.set(Some(3 * 8192));
    let within = lab.mismatch(&plan(Pattern::Randwrite, 500));
    assert!(matches!(within, Mismatch { offset: 24_576, defect: Defect::OtherVersion { .. } }), "{within}");

    let lab = Lab::new();
    lab.device.frozen_offset.set(Some(3 * 8192));
    lab.run(&plan(Pattern::Write, 16), false).unwrap();
    assert_eq!(lab.mismatch(&plan(Pattern::Write, 16)), Mismatch { offset: 24_576, defect: Defect::OtherRun });
}

#[test]
fn a_verified_read_names_the_block_that_is_wrong() {
    type Harm = fn(&mut [u8]);
    let cases: [(Harm, Defect); 4] = [
        (|contents| contents[4096 + 4000] ^= 1, Defect::Damaged(4000)),
        (|contents| contents.copy_within(..4096, 4096), Defect::Misplaced(0)),
        (|contents| contents[4096..8192].fill(0), Defect::Blank),
        (|contents| contents[4096..8192].fill(1), Defect::Foreign),
    ];
    for (harm, defect) in cases {
        let lab = Lab::new();
        lab.run(&plan(Pattern::Write, 16), false).unwrap();
        harm(&mut lab.device.contents.borrow_mut());
        assert_eq!(lab.mismatch(&plan(Pattern::Read, 16)), Mismatch { offset: 4096, defect });
    }
}

#[test]
fn one_foreign_byte_stops_a_run_before_it_writes() {
    let lab = Lab::new();
    lab.device.contents.borrow_mut()[SIZE - 1] = 1;
    let error = lab.run(&plan(Pattern::Write, 16), true).unwrap_err().to_string();
    assert!(error.contains("offset 4190208") && error.contains("--overwrite"), "{error}");
    assert!(lab.device.contents.borrow()[..SIZE - 1].iter().all(|byte| *byte == 0));
}

#[test]
fn a_pause_is_waited_out_and_shows_as_latency() {
    let lab = Lab::new();
    lab.target.set_device(&ExportId::sole(NQN), None);
    lab.device.failure.set(Some(BlockError::NotServing));
    lab.after(2, |target, device| target.set_device(&ExportId::sole(NQN), Some(device)));
    lab.after(5, |_, device| device.failure.set(None));
    let report = lab.run(&plan(Pattern::Write, 100), false).unwrap();
    assert!((2.8e6..3.2e6).contains(&report.latency_us.max), "{report:?}");
    assert!((2800.0..3200.0).contains(&report.longest_pause_ms) && report.path_switches == 0, "{report:?}");
}

#[test]
fn a_verified_run_survives_the_loss_of_its_connections() {
    let lab = Lab::new();
    lab.after(1, |target, _| target.set_device(&ExportId::sole(NQN), None));
    lab.after(5, |target, device| target.set_device(&ExportId::sole(NQN), Some(device)));
    let timed = Plan { length: Length::Time(Duration::from_secs(6)), depth: 4, ..plan(Pattern::Randrw, 0) };
    let report = lab.run(&timed, false).unwrap();
    assert!((3900.0..4100.0).contains(&report.longest_pause_ms) && report.path_switches == 1, "{report:?}");
}

#[test]
fn failures_end_the_run_with_their_cause() {
    let lab = Lab::new();
    let cause = || format!("{:#}", lab.run(&plan(Pattern::Write, 16), false).unwrap_err());
    lab.device.failure.set(Some(BlockError::CapacityExceeded));
    assert!(cause().contains("Write failed: Capacity Exceeded"));
    lab.device.failure.set(Some(BlockError::NotServing));
    assert!(cause().contains("at offset") && cause().to_lowercase().contains("inaccessible"));
    lab.target.set_device(&ExportId::sole(NQN), None);
    assert!(cause().contains("127.0.0.1:4420 is inaccessible"));
}
