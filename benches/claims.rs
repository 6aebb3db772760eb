//! How long a claim waits for its volume when there are many already, and what the operator then holds.

use std::time::Instant;

use nix::unistd::Pid;

use crate::{
    harness::{MIB, memory_bytes, wait_until},
    kubernetes::{
        csi::{creation, retry},
        operator::Operator,
        rig::{Rig, WORKERS},
    },
    report::{Bound, Budgets},
};

const PRESENT: usize = 1000;
const TIMED: usize = 101;

pub(crate) fn run() {
    let Some(rig) = Rig::start("the benchmark of claims") else { return };
    let (controller, operator) = (rig.controller("only"), Operator::start(&rig.lab, "only"));
    rig.declare_the_site();
    let provide = |claim: usize| {
        let (began, request) = (Instant::now(), creation(&format!("pvc-{claim}"), "ext4", 1 << 30, &[]));
        let volume = retry("creating", || controller.csi.create(request.clone()));
        retry("attaching", || controller.csi.attach(&volume, WORKERS[claim % WORKERS.len()]));
        began.elapsed().as_secs_f64() * 1e3
    };
    eprintln!("creating and publishing {PRESENT} volumes");
    (0..PRESENT).for_each(|claim| _ = provide(claim));
    let await_groups = |count| wait_until("each has a ShardGroup", || rig.lab.list("shardgroups").len() == count);
    await_groups(PRESENT);
    let mut times_ms: Vec<_> = (PRESENT..PRESENT + TIMED).map(provide).collect();
    times_ms.sort_by(f64::total_cmp);
    await_groups(PRESENT + TIMED);

    let peak_bytes = memory_bytes(Pid::from_raw(operator.daemon.0.id().try_into().unwrap()), "VmHWM");
    let mut budgets = Budgets::new();
    budgets.add("Create and publish, median ms", times_ms[TIMED / 2], Bound::AtMost(200.0));
    budgets.add("Peak resident MiB of the operator", peak_bytes as f64 / MIB as f64, Bound::AtMost(100.0));
    println!("With {PRESENT} volumes published:\n\n{budgets}\n\nThe slowest took {:.0} ms.\n", times_ms[TIMED - 1]);
}
