use varve_types::*;

use super::model::{GIB, Model};
use crate::{
    decide::{
        clones::{self, CloneOf},
        desired, epochs, snapshots,
        volumes::{self, NewVolume},
    },
    model::{PoolLimits, SnapshotState, Volume},
};

const IMAGE: &[u8] = b"image";

impl Model {
    fn plan(&self, volume: &Volume) -> Plan {
        let assignments = desired::for_node(self.cluster(), volume.head, 0).volumes;
        assignments.into_iter().find(|it| it.spec.id == volume.id).map(|it| it.plan).unwrap_or_default()
    }

    fn tell(&mut self, volume: &Volume, progress: Progress) {
        let (state, stats) = (HeadState::Serving { epoch: progress.epoch }, VolumeStats::default());
        let report = HeadReport { volume: volume.id, state, stats, progress: Some(progress) };
        self.report_head(volume, report);
        self.reconcile();
    }

    /// Plays the head for the orders that it has now, and returns those.
    fn obey(&mut self, volume: &Volume, succeeds: bool) -> Vec<Action> {
        self.reconcile();
        let orders = self.plan(volume).orders;
        let outcome = |order: &Order| match order.action {
            _ if !succeeds => (order.number, Outcome::Missed("no".into())),
            Action::Lend(_) => (order.number, Outcome::Lent(IMAGE.into())),
            _ => (order.number, Outcome::Taken),
        };
        let orders_done = self.cluster().volumes[&volume.id].agenda.last_order;
        self.tell(
            volume,
            Progress { orders_done, outcomes: orders.iter().map(outcome).collect(), ..Progress::default() },
        );
        orders.iter().map(|order| order.action).collect()
    }

    fn snapshot(&mut self, volume: &Volume, name: &str) -> SnapshotId {
        let id = SnapshotId::from_bytes(self.id());
        self.decide(|cluster| snapshots::create(cluster, &volume.name, name, id)).unwrap().id
    }

    fn new_clone(&mut self, name: &str, of: CloneOf) -> NewVolume {
        NewVolume { clone_of: Some(of), ..NewVolume::new(VolumeId::from_bytes(self.id()), name, 0, "") }
    }
}

#[test]
fn a_deleted_volume_gets_its_tombstone_only_after_its_last_snapshot_and_clone() {
    let (mut model, _) = Model::with_nodes("2+1", 4);
    let source = model.create("v", None).unwrap();
    let id = model.snapshot(&source, "s");
    assert_eq!(model.snapshot(&source, "s"), id);
    let new = model.new_clone("c", CloneOf::Snapshot("s".into()));
    assert!(model.decide(|cluster| volumes::create(cluster, &new)).unwrap_err().to_string().contains("being taken"));
    assert_eq!(model.obey(&source, true), [Action::Take(id)]);

    model.decide(|cluster| volumes::create(cluster, &new)).unwrap();
    let clone = model.publish("c");
    let grant = |model: &mut Model| model.decide(|cluster| epochs::grant(cluster, clone.head, clone.id, &[]));
    assert!(grant(&mut model).is_err(), "it would open blank");
    assert_eq!(model.obey(&source, true), [Action::Lend(id)]);
    assert_eq!(grant(&mut model).unwrap().predecessor, Predecessor::Source { image: IMAGE.into() });

    model.decide(|cluster| snapshots::delete(cluster, "s")).unwrap();
    // The second is a repeat by id, which would bury a volume that does not exist.
    for name in ["v".to_owned(), source.id.to_string()] {
        model.decide(|cluster| volumes::delete(cluster, &name, None, false)).unwrap();
    }
    assert_eq!(model.obey(&source, true), [Action::Retire]);
    let namesake = model.create("v", None).unwrap();
    assert!(model.cluster().tombstones.is_empty());

    model.tell(&clone, Progress { borrows: false, ..Progress::default() });
    assert_eq!(model.cluster().tombstones, [source.id].into());
    model.reload();
    assert!(model.cluster().snapshots.is_empty() && model.volume("v").id == namesake.id);
}

#[test]
fn a_clone_that_fails_leaves_nothing_and_can_be_asked_for_again() {
    let (mut model, _) = Model::with_nodes("2+1", 4);
    let source = model.create("v", None).unwrap();
    let id = SnapshotId::from_bytes(model.id());
    let new = model.new_clone("c", CloneOf::Volume("v".into(), id));
    model.decide(|cluster| volumes::create(cluster, &new)).unwrap();
    let growth = model.decide(|cluster| volumes::resize(cluster, "v", source.size_bytes + GIB));
    assert!(growth.unwrap_err().to_string().contains("is being cloned"));
    model.obey(&source, false);
    model.decide(|cluster| Ok(clones::discard_failed(cluster, new.id))).unwrap();
    assert_eq!(model.obey(&source, true), [Action::Delete(id)]);
    assert!(model.cluster().snapshots.is_empty());
    assert!(model.decide(|cluster| volumes::create(cluster, &new)).unwrap().created);
}

#[test]
fn a_failed_clone_that_nobody_waits_for_says_why_and_does_not_block_its_snapshot() {
    let (mut model, _) = Model::with_nodes("2+1", 4);
    let source = model.create("v", None).unwrap();
    let id = model.snapshot(&source, "s");
    model.obey(&source, true);
    let [first, second] = ["first", "second"].map(|name| model.new_clone(name, CloneOf::Snapshot("s".into())));
    model.decide(|cluster| volumes::create(cluster, &first)).unwrap();
    model.obey(&source, false);
    let clone = model.publish("first");
    let grant = |model: &mut Model| model.decide(|cluster| epochs::grant(cluster, clone.head, clone.id, &[]));
    assert!(grant(&mut model).unwrap_err().to_string().contains("could not be cloned: volume v: no"));

    model.decide(|cluster| volumes::create(cluster, &second)).unwrap();
    assert_eq!(model.obey(&source, true), [Action::Lend(id)]);
    assert_eq!(grant(&mut model).unwrap().predecessor, Predecessor::Source { image: IMAGE.into() });
}

#[test]
fn a_snapshot_that_a_revert_does_not_find_has_failed() {
    let (mut model, _) = Model::with_nodes("2+1", 4);
    let volume = model.create("v", None).unwrap();
    let id = model.snapshot(&volume, "s");
    model.obey(&volume, true);
    for (succeeds, state) in [(true, SnapshotState::Ready), (false, SnapshotState::Failed("volume v: no".into()))] {
        model.decide(|cluster| snapshots::revert(cluster, "v", "s")).unwrap();
        assert_eq!(model.obey(&volume, succeeds), [Action::Revert(id)]);
        assert_eq!(model.cluster().snapshots[&id].state, state);
    }
}

#[test]
fn a_group_is_released_only_when_all_hold_and_fails_as_a_whole() {
    let (mut model, _) = Model::with_nodes("2+1", 4);
    let pair = ["a", "b"].map(|name| model.create(name, None).unwrap());
    let members = ["a", "b"].map(|name| (name.to_owned(), SnapshotId::from_bytes(model.id())));
    model.decide(|cluster| snapshots::create_group(cluster, "g", &members)).unwrap();
    for (index, poise, expected) in [
        (0, Poise::Armed, [Cue::Arm; 2]),
        (1, Poise::Armed, [Cue::Cut; 2]),
        (1, Poise::Holding, [Cue::Cut; 2]),
        (0, Poise::Holding, [Cue::Release(Epoch(7)), Cue::Release(Epoch(8))]),
    ] {
        let (epoch, poise) = ([Epoch(7), Epoch(8)][index], Some((OrderNumber(1), poise)));
        model.tell(&pair[index], Progress { epoch, poise, ..Progress::default() });
        assert_eq!(pair.each_ref().map(|volume| model.plan(volume).orders[0].cue.unwrap()), expected);
    }
    model.obey(&pair[0], true);
    assert!(model.decide(|cluster| snapshots::revert(cluster, "a", "g.1")).is_err());
    model.obey(&pair[1], false);
    assert!(model.cluster().snapshots.values().all(|it| it.state == SnapshotState::Failed("volume b: no".into())));
}

#[test]
fn a_request_over_a_pools_limit_names_the_limit_and_the_use_and_changes_nothing() {
    let (mut model, _) = Model::with_nodes("2+1", 4);
    let limits =
        PoolLimits { capacity_bytes: Some(5 * GIB / 2), max_volume_bytes: Some(2 * GIB), ..PoolLimits::default() };
    model.set_pool(&limits, Default::default());
    let before = ["a", "b"].map(|name| model.create(name, None).unwrap());
    let full = "pool default has a capacity of 2.5 GiB and uses 2 GiB, so 1 GiB more do not fit";
    assert_eq!(model.create("c", None).unwrap_err().to_string(), full);
    let mut grow = |bytes| model.decide(|cluster| volumes::resize(cluster, "a", bytes)).map_err(|why| why.to_string());
    assert_eq!(grow(2 * GIB).unwrap_err(), full);
    assert_eq!(grow(3 * GIB).unwrap_err(), "pool default allows volumes of up to 2 GiB, not 3 GiB");
    assert_eq!((model.cluster().volumes.len(), ["a", "b"].map(|name| model.volume(name))), (2, before));
    model.decide(|cluster| volumes::resize(cluster, "a", 3 * GIB / 2)).unwrap();
}
