//! Hosts that keep a volume busy with commands of every kind, in bursts with rests between them.

use std::{cell::Cell, ops::Range, rc::Rc, time::Duration};

use crate::{Command, Host, shape::pick};

/// A third of the commands go to this many blocks, so that hosts race each other.
const HOT_BLOCKS: usize = 12;

/// Dropping it stops its hosts, once their commands have ended or timed out.
pub struct Load {
    stopped: Rc<Cell<bool>>,
}

#[derive(Clone, Copy, Debug)]
pub struct Pace {
    /// The longest rest between two bursts of one host.
    pub rest: Duration,
    /// The most blocks in a read or a write.
    pub blocks: usize,
}

impl Load {
    pub fn start(hosts: impl IntoIterator<Item = Host>, pace: Pace) -> Self {
        let stopped = Rc::new(Cell::new(false));
        for host in hosts {
            host.runtime.clone().spawn(work(host, pace, stopped.clone()));
        }
        Self { stopped }
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.stopped.set(true);
    }
}

async fn work(mut host: Host, pace: Pace, stopped: Rc<Cell<bool>>) {
    while !stopped.get() {
        for _ in 0..host.rng.usize(1..=8) {
            if stopped.get() {
                return;
            }
            let command = choose(&mut host, pace);
            issue(&mut host, command).await;
        }
        // A deposed head is dangerous for a moment only, so a rest ends when a second node offers the volume.
        let (until, paths) = (host.runtime.now() + pace.rest.mul_f32(host.rng.f32()), host.paths().len());
        while host.runtime.now() < until && host.paths().len() <= paths.max(1) {
            host.runtime.sleep_until(until.min(host.runtime.now() + Duration::from_millis(100))).await;
        }
    }
}

fn choose(host: &mut Host, pace: Pace) -> Command {
    let (rng, size) = (&mut host.rng, host.volume.blocks());
    let start = if rng.u8(..3) == 0 { rng.usize(..HOT_BLOCKS) } else { rng.usize(..size) };
    let longest = pick(rng, &[1, 1, 2, 4, 18, pace.blocks]).min(pace.blocks);
    let from_start = |len: usize| start..(start + len).min(size);
    match rng.u8(..100) {
        0 => Command::Discard(from_start(rng.usize(1..=size / 2))),
        1..7 => Command::Discard(from_start(rng.usize(1..=longest))),
        7..65 => Command::Write(from_start(rng.usize(1..=longest))),
        _ => Command::Read(from_start(rng.usize(1..=longest))),
    }
}

async fn issue(host: &mut Host, command: Command) {
    let Some(path) = host.rng.choice(host.paths()) else { return };
    // Now and then a connection breaks with a command on it.
    let patience = if host.rng.u8(..16) == 0 { host.rng.u64(..1500) } else { host.rng.u64(300_000..4_000_000) };
    let outcome = host.try_on(path, command.clone(), Duration::from_micros(patience)).await;
    let (Command::Write(blocks) | Command::Discard(blocks)) = command else { return };
    let first: Range<usize> = blocks.start..blocks.start + 1;
    let brief = Duration::from_millis(200);
    match outcome {
        // Whoever else still offers the volume must not show what was there before.
        Some(Ok(())) => {
            for rival in host.paths().into_iter().filter(|rival| *rival != path) {
                if host.paths().contains(&rival) {
                    host.try_on(rival, Command::Read(first.clone()), brief).await;
                }
            }
        }
        // The write that was given up must not land on the next.
        None if host.rng.bool() => _ = host.complete(Command::Write(first), brief).await,
        _ => {}
    }
}
