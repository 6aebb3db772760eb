//! What one seed does, from an empty cluster back to an empty cluster.

use std::time::Duration;

use fastrand::Rng;
use varve_io::BlockError;

use crate::{Command, Counts, Damage, Outage, Shape, World, budget::Domains, nemesis::Nemesis, shape::pick};

#[derive(Debug, PartialEq, Eq)]
pub struct Summary {
    pub counts: Counts,
    pub virtual_time: Duration,
    /// The same whenever this seed runs on the same code.
    pub trace_hash: u64,
}

/// # Panics
/// If the cluster breaks a promise.
pub fn run(seed: u64) -> Summary {
    let mut rng = Rng::with_seed(!seed);
    let mut shape = Shape::for_seed(seed, &mut rng);
    let cramped = rng.u8(..12) == 0;
    shape.room_units = cramped.then(|| rng.u32(8..14));
    tracing::info!("{shape:?}");
    let world = World::new(seed, shape);
    world.sim.block_on(async {
        world.wait_for_health().await;
        for _ in 0..pick(&mut rng, &[1, 1, 2, 3]) {
            let volume = world.create_volume(pick(&mut rng, &[256, 256, 512])).expect("the cluster is healthy");
            _ = world.demand_an_answer(&volume, Command::Write(0..rng.usize(1..128))).await;
        }
        let mut nemesis = Nemesis::new(&world, rng.fork());
        for _ in 0..pick(&mut rng, &[1, 1, 1, 2]) {
            nemesis.rage().await;
            nemesis.relent().await;
        }
        match rng.u8(..10) {
            0 => destroy_too_much(&world, &mut rng).await,
            _ => take_away_all_that_the_scheme_allows(&world, &nemesis.domains(), &mut rng).await,
        }
    });
    Summary { counts: world.tally.counts(), virtual_time: world.runtime.now().0, trace_hash: world.sim.trace_hash() }
}

/// As many domains lose power as leave enough for a journal, and the rest of m have all their shards ruined.
async fn take_away_all_that_the_scheme_allows(world: &World, domains: &Domains, rng: &mut Rng) {
    let mut chosen = rng.choose_multiple(domains.iter().copied(), world.shape.parity());
    let ruined = chosen.split_off(chosen.len().min(domains.len() - world.shape.parity() - 1).min(rng.usize(1..8)));
    for machine in world.machines().iter().filter(|machine| ruined.contains(&machine.domain)) {
        machine.drives().iter().for_each(|drive| Damage::Ruin.inflict(drive, rng));
    }
    let down = world.machines().into_iter().filter(|machine| chosen.contains(&machine.domain)).collect();
    let outage = Outage::PowerCut(down).begin(world);
    world.read_everything().await;
    // Some nodes hear of the deletions only when they return.
    world.volumes().iter().for_each(|volume| assert!(world.delete(volume)));
    outage.end(world);
    world.clear().await;
}

/// Reads may fail or wait now, and still never return wrong bytes.
async fn destroy_too_much(world: &World, rng: &mut Rng) {
    world.volumes().iter().for_each(|volume| volume.may_fail_reads.set(true));
    let count = rng.usize(world.shape.parity() + 1..=world.shape.domains);
    let domains = rng.choose_multiple(0..world.shape.domains, count);
    for machine in world.machines().iter().filter(|machine| domains.contains(&machine.domain)) {
        for drive in machine.drives() {
            match rng.u8(..4) {
                0 => world.swap_drive(machine, drive.id),
                1 => Damage::Ruin.inflict(&drive, rng),
                2 => Damage::Unreadable(crate::Place::Shards).inflict(&drive, rng),
                _ => Damage::Rot(crate::Place::Shards).inflict(&drive, rng),
            }
        }
    }
    // Before and after repair and a scrub have had their chance to make things up.
    for _ in 0..2 {
        for volume in world.volumes() {
            let mut host = world.host(&volume);
            for start in (0..volume.blocks()).step_by(16) {
                let outcome = host.complete(Command::Read(start..start + 16), Duration::from_millis(200)).await;
                assert!(matches!(outcome, None | Some(Ok(()) | Err(BlockError::Unrecoverable))));
            }
        }
        world.start_scrub();
        world.sleep(Duration::from_secs(8)).await;
    }
}
