//! Keeps servers on the first core and clients on the second.

use std::{path::PathBuf, process::Command, thread};

use nix::{
    sched::{CpuSet, sched_setaffinity},
    unistd::Pid,
};

use crate::skip;

/// In a thread of its own, whose processes and threads inherit the core.
fn on_core<T: Send>(core: usize, work: impl FnOnce() -> T + Send) -> T {
    let mut cores = CpuSet::new();
    cores.set(core).unwrap();
    let pinned = || {
        sched_setaffinity(Pid::from_raw(0), &cores).unwrap();
        work()
    };
    thread::scope(|scope| scope.spawn(pinned).join().unwrap())
}

pub(crate) fn as_server(what: &str, work: impl FnOnce() + Send) {
    if thread::available_parallelism().is_ok_and(|cores| cores.get() >= 2) {
        on_core(0, work);
    } else {
        skip(what, "it needs two cores");
    }
}

pub(crate) fn as_client<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    on_core(1, work)
}

pub(crate) fn client_command(program: impl Into<PathBuf>, flags: &str) -> Command {
    let mut command = Command::new("taskset");
    command.args(["-c", "1"]).arg(program.into()).args(flags.split_whitespace());
    command
}
