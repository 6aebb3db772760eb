//! The CSI controller plugin: its records, its retries and its successors.

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
};

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tonic::{Code, Status};
use varve_csi::host_nqn;

use super::{
    csi::{BLOCK, Csi, Volume, cloning, creation, restoration, retry},
    lab::{example, text},
    operator::Operator,
    rig::{Rig, WORKERS},
};
use crate::{
    harness::{MIB, wait_until},
    host::{Host, is_refused, noise},
};

const CLAIMS: usize = 200;

#[track_caller]
pub(super) fn refused<T: std::fmt::Debug>(outcome: Result<T, Status>, code: Code, words: &str) {
    assert!(outcome.as_ref().is_err_and(|it| it.code() == code && it.message().contains(words)), "{outcome:?}");
}

fn a_bad_class_is_told_its_parameter(csi: &Csi) {
    for (key, value) in [("pool_nam", "p"), ("pool_name", "none"), ("cluster_id", "none"), ("distr_ndcs", "two")] {
        refused(csi.create(creation("pvc-bad", "ext4", MIB, &[(key, value)])), Code::InvalidArgument, key);
    }
    refused(csi.create(creation("pvc-bad", "zfs", MIB, &[])), Code::InvalidArgument, "fstype");
    refused(csi.create(creation("pvc-bad", BLOCK, 11 << 30, &[("max_size", "10G")])), Code::OutOfRange, "max_size");
}

fn a_retry_gets_what_the_first_attempt_resolved(rig: &Rig, csi: &Csi) {
    let with = |chunks| creation("pvc-replayed", BLOCK, MIB, &[("distr_ndcs", chunks), ("distr_npcs", "1")]);
    let first = csi.create(with("1")).unwrap();
    // As if the controller had died between its record and its call.
    rig.site.json("volume delete pvc-replayed");
    let mut record = rig.state("pvc-replayed");
    rig.lab.kubectl("delete volumestate pvc-replayed");
    record["metadata"] = json!({"name": "pvc-replayed", "labels": record["metadata"]["labels"]});
    let id = format!("{}:{}", first.id().rsplit_once(':').unwrap().0, varve_types::VolumeId::random());
    record["spec"]["volumeID"] = id.clone().into();
    rig.lab.apply(&record.to_string());

    let second = csi.create(with("2")).unwrap();
    assert_eq!((second.id(), text(&rig.site.show("pvc-replayed")["scheme"])), (id, "1+1"));
    refused(csi.create(creation("pvc-replayed", BLOCK, 2 * MIB, &[])), Code::AlreadyExists, "exists");
    csi.delete(&second).and_then(|()| csi.delete(&second)).unwrap();
    assert_eq!(rig.state("pvc-replayed"), Value::Null);
}

fn a_publication_is_on_record_for_as_long_as_it_gives_access(rig: &mut Rig, csi: &Csi) {
    let volume = csi.create(creation("pvc-shared", BLOCK, MIB, &[])).unwrap();
    let recorded = |rig: &Rig| rig.state("pvc-shared")["status"]["publishedNodes"].clone();
    csi.attach(&volume, "worker-1").unwrap();
    refused(csi.attach(&volume, "worker-2"), Code::FailedPrecondition, "still attached to worker-1");
    refused(csi.attach(&volume, "nobody"), Code::NotFound, "no worker nobody");
    refused(csi.delete(&volume), Code::FailedPrecondition, "still attached");

    // No node can confirm the revocation, so the record stays, and keeps other workers out.
    let nodes = rig.site.nodes();
    nodes.iter().for_each(|node| rig.site.freeze(*node));
    assert!(csi.detach(&volume, "worker-1").is_err());
    assert_eq!([&recorded(rig)[0]["nodeID"], &recorded(rig)[0]["revoking"]], [&json!("worker-1"), &json!(true)]);
    refused(csi.attach(&volume, "worker-2"), Code::FailedPrecondition, "still attached to worker-1");
    nodes.iter().for_each(|node| rig.site.thaw(*node));
    retry("detaching", || csi.detach(&volume, "worker-1"));
    assert_eq!(recorded(rig), json!([]));
    assert!(is_refused(&rig.site.show("pvc-shared"), &host_nqn("worker-1").unwrap()));

    retry("attaching", || csi.attach(&volume, "worker-2"));
    assert_eq!(rig.site.show("pvc-shared")["hosts"], json!([host_nqn("worker-2").unwrap()]));
    csi.detach(&volume, "worker-2").and_then(|()| csi.delete(&volume)).unwrap();
    rig.site.await_health("ok");
}

fn only_an_abandoned_volume_that_was_never_used_is_cleaned_up(rig: &Rig, csi: &Csi) {
    rig.lab.apply(example("claim.yaml").split("---").next().unwrap());
    let claim = |name| [("csi.storage.k8s.io/pvc/namespace", "varve"), ("csi.storage.k8s.io/pvc/name", name)];
    let claimed = |name: &str, by| csi.create(creation(name, BLOCK, MIB, &claim(by))).unwrap();
    // In the order in which the sweep meets them.
    let (wanted, used) = (claimed("pvc-a-wanted", "data"), claimed("pvc-b-used", "gone"));
    // It has never been opened either, and may be the only copy of its data.
    let mut request = cloning("pvc-b-with-a-source", MIB, &used);
    request.parameters = claim("gone").map(|(key, value)| (key.into(), value.into())).into();
    let clone = csi.create(request).unwrap();
    claimed("pvc-c-abandoned", "gone");
    csi.attach(&used, "worker-1").and_then(|()| csi.detach(&used, "worker-1")).unwrap();
    let _successor = rig.controller("successor");
    rig.lab.await_gone("volumestates/pvc-c-abandoned");
    let names: Vec<_> = rig.site.list("volume").iter().map(|volume| text(&volume["name"]).to_owned()).collect();
    assert_eq!(names, ["pvc-a-wanted", "pvc-b-used", "pvc-b-with-a-source"]);
    csi.delete(&clone).unwrap();
    csi.delete(&wanted).and_then(|()| csi.delete(&used)).unwrap();
}

fn a_group_restores_after_its_volumes_are_gone(rig: &Rig, csi: &Csi) {
    let with_host = |volume: &Volume, work: &dyn Fn(Host)| {
        csi.attach(volume, "worker-1").unwrap();
        work(Host::connect(&rig.site.show(&volume.name), &host_nqn("worker-1").unwrap()).unwrap());
        csi.detach(volume, "worker-1").unwrap();
    };
    let volumes = ["pvc-one", "pvc-two"].map(|name| csi.create(creation(name, BLOCK, 2 * MIB, &[])).unwrap());
    volumes.iter().zip(0..).for_each(|(it, seed)| with_host(it, &|host| host.write(0, &noise(seed, 8192)).unwrap()));
    let group = csi.snapshot_group("a group", &volumes).unwrap();
    assert!(group.ready_to_use && csi.snapshot_group("a group", &volumes).unwrap() == group);
    refused(csi.snapshot_group("a group", &volumes[..1]), Code::AlreadyExists, "other volumes");
    volumes.iter().for_each(|volume| csi.delete(volume).unwrap());

    let restored = csi.create(restoration("pvc-restored", BLOCK, 4 * MIB, &group.snapshots[1])).unwrap();
    refused(
        csi.create(restoration("pvc-restored", BLOCK, 4 * MIB, &group.snapshots[0])),
        Code::AlreadyExists,
        "source",
    );
    let mut partial = group.clone();
    partial.snapshots.pop();
    refused(csi.delete_group(&partial), Code::InvalidArgument, "snapshot_ids");
    csi.delete_group(&group).and_then(|()| csi.delete_group(&group)).unwrap();
    with_host(&restored, &|host| assert!(host.read(0..8192).unwrap() == noise(1, 8192)));
    csi.delete(&restored).unwrap();
    wait_until("nothing is left", || rig.site.json("status")["volumes"] == 0);
}

fn a_pools_limits_hold_until_they_are_lifted(rig: &Rig, csi: &Csi) {
    let pool = text(&rig.lab.list("storagepools")[0]["metadata"]["name"]).to_owned();
    let limit = |limits: Value, capacity: Value| {
        rig.lab.patch(&format!("storagepools/{pool}"), &json!({"spec": {"limits": limits}}));
        wait_until("the limits are in force", || {
            rig.site.json(&format!("pool show {pool}"))["capacity_bytes"] == capacity
        });
    };
    let create = |name, bytes| csi.create(creation(name, BLOCK, bytes, &[("pool_name", &pool)]));
    limit(json!({"capacity": "3M", "maxVolumeSize": "2Mi"}), json!(3 * MIB));
    let first = create("pvc-within", 2 * MIB).unwrap();
    refused(create("pvc-beyond", 2 * MIB), Code::ResourceExhausted, "a capacity of 3 MiB and uses 2 MiB");
    refused(csi.grow(&first, 3 * MIB), Code::OutOfRange, "up to 2 MiB");
    limit(Value::Null, Value::Null);
    [first, create("pvc-beyond", 2 * MIB).unwrap()].iter().for_each(|volume| csi.delete(volume).unwrap());
}

/// Runs `work` for all claims at once, and `midway` when a third of them are through.
fn all_at_once<T: Send>(work: impl Fn(usize) -> T + Sync, midway: impl FnOnce()) -> Vec<T> {
    let done = AtomicUsize::new(0);
    let counted = |claim| (work(claim), done.fetch_add(1, Relaxed)).0;
    thread::scope(|scope| {
        let threads: Vec<_> = (0..CLAIMS).map(|claim| scope.spawn(move || counted(claim))).collect();
        wait_until("a third are through", || done.load(Relaxed) >= CLAIMS / 3);
        midway();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn parallel_claims_outlast_their_controller_and_the_control_plane(rig: &mut Rig) {
    let (controllers, leader) = (["a", "b", "c"].map(|name| rig.controller(name)), AtomicUsize::new(0));
    let (csi, worker) = (|| &controllers[leader.load(Relaxed)].csi, |claim: usize| WORKERS[claim % WORKERS.len()]);
    let depose = || controllers[leader.fetch_add(1, Relaxed)].daemon.signal(Signal::SIGKILL);
    let provide = |claim: usize| {
        let create = || retry("creating", || csi().create(creation(&format!("pvc-{claim}"), BLOCK, MIB, &[])));
        let volume = create();
        assert_eq!(create().id(), volume.id());
        retry("attaching", || csi().attach(&volume, worker(claim)));
        volume
    };
    let volumes = all_at_once(provide, || {
        depose();
        rig.site.kill_control_plane();
        rig.site.revive_control_plane();
    });

    assert_eq!(volumes.iter().map(Volume::id).collect::<BTreeSet<_>>().len(), CLAIMS);
    let (listed, states) = (rig.site.list("volume"), rig.lab.list("volumestates"));
    assert_eq!([listed.len(), states.len()], [CLAIMS; 2]);
    let connect = |claim: usize| {
        let shown = listed.iter().find(|it| it["name"] == volumes[claim].name).unwrap();
        let nqn = host_nqn(worker(claim)).unwrap();
        assert_eq!(shown["hosts"], json!([nqn]));
        assert!(volumes[claim].id().ends_with(text(&shown["id"])));
        Host::connect(shown, &nqn).unwrap()
    };
    (0..CLAIMS).for_each(|claim| connect(claim).write(0, &noise(claim as u64, 4096)).unwrap());
    assert!((0..CLAIMS).all(|claim| connect(claim).read(0..4096).unwrap() == noise(claim as u64, 4096)));
    wait_until("each has a ShardGroup", || rig.lab.list("shardgroups").len() == CLAIMS);

    let remove = |claim: usize| {
        retry("detaching", || csi().detach(&volumes[claim], worker(claim)));
        retry("deleting", || csi().delete(&volumes[claim]));
    };
    all_at_once(remove, depose);
    assert_eq!([rig.site.list("volume").len(), rig.lab.list("volumestates").len()], [0, 0]);
    wait_until("the ShardGroups are gone", || rig.lab.list("shardgroups").is_empty());
}

#[test]
fn the_controller_keeps_its_records_through_retries_and_successors() {
    let Some(mut rig) = Rig::start("the CSI controller's lab") else { return };
    let (controller, _operator) = (rig.controller("first"), Operator::start(&rig.lab, "only"));
    rig.declare_the_site();
    // 2+1 on four devices of 2 GiB, less their reserves.
    assert!((4 << 30..(16 << 30) / 3).contains(&controller.csi.capacity()));
    a_bad_class_is_told_its_parameter(&controller.csi);
    a_retry_gets_what_the_first_attempt_resolved(&rig, &controller.csi);
    a_publication_is_on_record_for_as_long_as_it_gives_access(&mut rig, &controller.csi);
    only_an_abandoned_volume_that_was_never_used_is_cleaned_up(&rig, &controller.csi);
    a_group_restores_after_its_volumes_are_gone(&rig, &controller.csi);
    a_pools_limits_hold_until_they_are_lifted(&rig, &controller.csi);
    super::services::check_all(&rig, &controller.csi);
    super::snapshot_api::the_driver_follows_the_snapshot_api(&rig.lab);
    parallel_claims_outlast_their_controller_and_the_control_plane(&mut rig);
}
