//! A volume with 512-byte sectors and reservations, whose hosts repeat each change until it is acknowledged.
//!
//! So exactly one outcome is right for every read. The hosts own alternate runs of sectors, and meet in every block.

use std::{cell::Cell, rc::Rc, time::Duration};

use fastrand::Rng;
use varve_control_plane::model::Wishes;
use varve_types::{ReservationKind, Reservations, SectorSize};

use crate::{Event, Host, Volume, World, history::Effect};

const SECTOR: usize = 512;
/// The sectors that a host writes at once. Runs of three straddle blocks.
const RUN: usize = 3;
const RUNS: usize = 16;
const HOSTS: usize = 2;
const BEAT: Duration = Duration::from_millis(700);

pub(crate) struct Witness {
    volume: Rc<Volume>,
    is_stopped: Rc<Cell<bool>>,
    at_work: Rc<Cell<usize>>,
}

fn reservations(generation: u32) -> Reservations {
    let holder = u128::from(generation).to_le_bytes();
    let held = (generation > 0).then_some((ReservationKind::WriteExclusive, holder));
    Reservations { generation, registrants: held.map(|_| (holder, generation.into())).into_iter().collect(), held }
}

struct Writer {
    host: Host,
    number: usize,
    /// The byte that each run is full of.
    runs: [u8; RUNS],
    generation: u32,
}

impl Writer {
    async fn change(&mut self, rng: &mut Rng) {
        let run = rng.usize(..RUNS / HOSTS) * HOSTS + self.number;
        let (offset, byte, host) = ((run * RUN * SECTOR) as u64, rng.u8(..), &mut self.host);
        if self.number == 0 && rng.u8(..3) == 0 {
            self.generation += 1;
            let next = reservations(self.generation);
            return host
                .insist(move |device, issuer| {
                    let next = next.clone();
                    async move { device.keep(next, &issuer).await }
                })
                .await;
        }
        self.runs[run] = if byte < 32 { 0 } else { byte };
        host.insist(move |device, issuer| async move {
            match byte {
                ..32 => device.zero(offset, (RUN * SECTOR) as u64, &issuer).await,
                _ => device.write(offset, vec![byte; RUN * SECTOR].into(), &issuer).await,
            }
        })
        .await;
    }

    async fn check(&mut self) {
        let host = &mut self.host;
        let data = host.read_raw(0..RUNS * RUN * SECTOR).await;
        for (run, found) in data.chunks(RUN * SECTOR).enumerate().skip(self.number).step_by(HOSTS) {
            let expected = self.runs[run];
            assert!(
                found.iter().all(|byte| *byte == expected),
                "wrong sectors: run {run} is not all {expected}: {:?}",
                found.iter().step_by(SECTOR).collect::<Vec<_>>()
            );
        }
        host.tally.note(Event::SectorsChecked);
        if self.number == 0 {
            let found = host.insist(|device, issuer| async move {
                let found = device.reservations();
                device.confirm(&issuer).await.map(|()| found)
            });
            assert_eq!(*found.await, reservations(self.generation), "wrong reservations");
            host.tally.note(Event::ReservationsChecked);
        }
    }
}

impl Witness {
    pub(crate) fn start(world: &World) -> Option<Self> {
        let wishes = Wishes { sector: Some(SectorSize::Small), ..Wishes::default() };
        let volume = world.create_unlisted(256, None, wishes, || Effect::Zeros)?;
        let witness = Self { volume, is_stopped: Rc::default(), at_work: Rc::new(Cell::new(HOSTS)) };
        for number in 0..HOSTS {
            let mut writer = Writer { host: world.host(&witness.volume), number, runs: [0; RUNS], generation: 0 };
            let (runtime, is_stopped, at_work) =
                (world.runtime.clone(), witness.is_stopped.clone(), witness.at_work.clone());
            world.runtime.spawn(async move {
                let mut rng = Rng::with_seed(runtime.random());
                while !is_stopped.get() {
                    for _ in 0..rng.u8(1..5) {
                        writer.change(&mut rng).await;
                    }
                    // Both wake on the same beat, or they would rarely meet.
                    runtime
                        .sleep(
                            BEAT - Duration::from_nanos(
                                (runtime.now().0.as_nanos() % BEAT.as_nanos()).try_into().expect("it is short"),
                            ),
                        )
                        .await;
                    writer.check().await;
                }
                at_work.update(|hosts| hosts - 1);
            });
        }
        Some(witness)
    }

    pub(crate) async fn finish(self, world: &World) {
        self.is_stopped.set(true);
        let has_ended = || if self.at_work.get() == 0 { Ok(()) } else { Err(format!("{} waits", self.volume.name)) };
        world.eventually("I/O hangs", Duration::from_secs(120), has_ended).await;
        assert!(world.delete(&self.volume));
    }
}
