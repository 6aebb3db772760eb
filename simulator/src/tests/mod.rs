//! Seeded runs, and scripted scenarios on the same harness. Every read in either is checked against the history.

mod capacity;
mod failover;
mod repair;
mod seeds;
mod services;
mod snapshots;

use std::{rc::Rc, time::Duration};

use crate::{Command, Shape, Volume, World};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const BLOCKS: usize = 512;

/// Runs `script` on a healthy cluster with one volume, all of which is written. Afterwards the cluster must heal, and
/// every block read right.
fn scenario(seed: u64, shape: Shape, script: impl AsyncFnOnce(&World, &Rc<Volume>)) {
    unhealed_scenario(seed, shape, async |world, volume| {
        script(world, volume).await;
        world.heal().await;
        world.read_everything().await;
    });
}

fn unhealed_scenario(seed: u64, shape: Shape, script: impl AsyncFnOnce(&World, &Rc<Volume>)) {
    if std::env::var_os("RUST_LOG").is_some() {
        crate::log::enable();
    }
    let world = World::new(seed, shape);
    world.sim.block_on(async {
        world.wait_for_health().await;
        let volume = world.create_volume(BLOCKS).unwrap();
        fill(&world, &volume).await;
        script(&world, &volume).await;
    });
}

async fn fill(world: &World, volume: &Rc<Volume>) {
    for start in (0..volume.blocks()).step_by(128) {
        world.demand(volume, Command::Write(start..start + 128)).await;
    }
}

fn holds(condition: bool) -> Result<(), String> {
    condition.then_some(()).ok_or_else(|| "it is not so".into())
}
