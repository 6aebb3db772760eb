use std::{fmt::Write, time::Duration};

use uuid::Uuid;
use varve_backup::retention::Retention;
use varve_types::*;

use super::model::layout;
use crate::{
    codec::{self, Guard},
    model::{
        self, Activated, Agenda, BackupPolicy, BackupRef, Cadence, Change, ClusterSpec, Device, Duty, End, Export,
        Format, Group, Handover, Loan, Membership, Mirror, Node, Outcome, Pair, Partner, Pool, PoolLimits, Protection,
        Purpose, Record, RecoveryRecord, RecoveryStage, Remote, ReplicationPolicy, Side, SnapshotState, Source, Tally,
        Task, TaskId, Tenure, Volume, Work,
    },
    store::{Entry, Operation, Revision, Snapshot, StoreError},
};

const CLUSTER: ClusterId = ClusterId::from_bytes([0xc1; 16]);

/// One of each, in order of key.
fn records() -> Vec<Record> {
    let (node, device) = (NodeId::from_bytes([0xa0; 16]), DeviceId::from_bytes([0xde; 16]));
    let (pool, layout) = (PoolId::from_bytes([0xb0; 16]), layout("1+0"));
    let (volume, snapshot) = (VolumeId::from_bytes([0xf0; 16]), SnapshotId::from_bytes([0x50; 16]));
    let limits = PoolLimits {
        capacity_bytes: Some(9),
        max_volume_bytes: Some(8),
        ceilings: [1, 2, 3, 4].into(),
        allowed_hosts: ["nqn.a".into()].into(),
    };
    let options = model::Options {
        is_encrypted: true,
        is_authenticated: false,
        sector: SectorSize::Small,
        max_namespaces: 9,
        reduction: model::Reduction { compresses: true, deduplicates: false },
        is_compressed: true,
        ceilings: [5, 6, 7, 8].into(),
        priority: PriorityClass::High,
    };
    let wrapper = WrapperId::from_bytes([0x77; 16]);
    let snapshots = [
        (SnapshotState::Taking, Loan::None, Cue::Arm),
        (SnapshotState::Cut, Loan::Asked(OrderNumber(2)), Cue::Cut),
        (SnapshotState::Ready, Loan::Granted(vec![1]), Cue::Release(Epoch(3))),
        (SnapshotState::Failed("f".into()), Loan::Refused("r".into()), Cue::Abort),
    ];
    let [taking, cut, ready, failed] = std::array::from_fn(|index| {
        let (state, loan, cue) = snapshots[index].clone();
        let (id, group) = (SnapshotId::from_bytes([b"PQRS"[index]; 16]), Some(Membership { name: "g".into(), cue }));
        let (name, created, format) = (Some(format!("s{index}")), Duration::from_secs(7), Format::Begun);
        let purpose = [Purpose::User, Purpose::Backup, Purpose::Round { number: 3, cut: Uuid::max() }][index % 3];
        Record::Snapshot(model::Snapshot {
            id,
            name,
            volume,
            created,
            size_bytes: 1 << 20,
            format,
            group,
            state,
            loan,
            purpose,
        })
    });
    let actions = [Action::Take, Action::Delete, Action::Lend, Action::Recall, Action::Revert].map(|of| of(snapshot));
    let tenure =
        |epoch| Tenure { epoch: Epoch(epoch), node, journal: JournalSet { members: vec![device], write_quorum: 1 } };
    let task = |id, work, outcome: Option<Outcome>| {
        let end = outcome.map(|outcome| End { at: Duration::from_secs(5), outcome, note: "e".into() });
        let (started, tally) = (Duration::from_secs(4), Tally { bytes: 1, repaired: 2, lost: 3 });
        Record::Task(Task { id: TaskId(id), work, subject: "s".into(), started, tally, end })
    };
    let (backup, key) = (BackupRef { volume, id: BackupId::from_bytes([0xba; 16]) }, LinkKey([4; 32]));
    let cadence = Cadence { interval: Duration::from_secs(10), retention: 3 };
    let pair = |name: &str, partner| Record::Pair(Pair { id: Uuid::max(), name: name.into(), partner });
    let [endpoint, name, prefix, region, access_key, authority, certificate, server_name] =
        ["e", "n", "p", "r", "k", "a", "c", "s"].map(String::from);
    let secret = SecretText("x".into());
    let routes = [
        Route::ToStore { snapshot, base: Some(snapshot) },
        Route::FromStore { volume, backup: backup.id },
        Route::Offer { snapshot, key: key.clone() },
        Route::Pull { address: "127.0.0.1:3".parse().unwrap(), volume, key, base: None },
    ];
    let mirror = Mirror {
        pair: "l".into(),
        policy: "r".into(),
        cadence,
        group: Some("g".into()),
        side: Side::Secondary { rests_on: Some(snapshot), is_complete: true },
        at_origin: false,
        term: 5,
        began_at: Some(snapshot),
        partner: Some((CLUSTER, volume)),
        synced_at: Some(Duration::from_secs(11)),
    };
    vec![
        Record::Cluster(ClusterSpec {
            id: CLUSTER,
            name: "c".into(),
            layout,
            peer_key: PeerKey([7; 32]),
            settings: Default::default(),
        }),
        Record::BackupStore(Some(BackupStore::S3(Bucket {
            endpoint,
            name,
            prefix,
            region,
            access_key,
            secret_key: secret.clone(),
            authority: authority.clone(),
            timeout_seconds: 9,
        }))),
        Record::Device(Device {
            id: device,
            node,
            path: "/d".into(),
            size_bytes: 1 << 30,
            duty: Duty::Drained,
            removed: true,
            fresh: false,
            has_moved: true,
        }),
        Record::Drained(node),
        Record::Group(Group {
            id: GroupId(1),
            generation: Generation(2),
            layout,
            slots: vec![device],
            handovers: [(0, Handover { from: vec![device], since: Generation(2), task: Some(TaskId(1)) })].into(),
        }),
        Record::Keyring(model::Keyring {
            vault: Some("v".into()),
            schedule: Some("s".into()),
            current: Some(model::Wrapper { id: wrapper, since: Duration::from_secs(8) }),
        }),
        Record::Node(Node {
            id: node,
            name: "n".into(),
            failure_domain: Some("r".into()),
            peer_address: "127.0.0.1:1".parse().unwrap(),
            nvme_address: "[::1]:2".parse().unwrap(),
            number: 3,
            reactors: 2,
        }),
        pair("l", Partner::Local(CLUSTER)),
        pair("r", Partner::Remote(Remote { urls: vec!["u".into()], authority, certificate, key: secret, server_name })),
        Record::BackupPolicy(BackupPolicy {
            id: Uuid::max(),
            name: "b".into(),
            retention: Retention {
                tiers: vec![(cadence.interval, 4)],
                max_versions: 5,
                max_age: Some(cadence.interval),
            },
            last_backup: Some(Duration::from_secs(12)),
        }),
        Record::Pool(Pool {
            id: pool,
            name: "p".into(),
            layout,
            min_copies: Some(1),
            limits,
            defaults: Default::default(),
        }),
        Record::Recovery(RecoveryRecord { stage: Some(RecoveryStage::AwaitingDevices), last_spent_group: GroupId(6) }),
        Record::ReplicationPolicy(ReplicationPolicy { id: Uuid::max(), name: "r".into(), pair: "l".into(), cadence }),
        Record::ScrubbedAt(Duration::from_secs(9)),
        taking,
        cut,
        ready,
        failed,
        Record::Standing(model::Standing { node, is_suspended: true, stopped_for: ["r".into()].into() }),
        task(1, Work::Repair(device), Some(Outcome::Done)),
        task(2, Work::DrainDevice(device), Some(Outcome::Failed)),
        task(3, Work::DrainNode(node), Some(Outcome::Cancelled)),
        task(4, Work::Rebalance, None),
        task(
            5,
            Work::Migrate { volume: VolumeId::from_bytes([0xf0; 16]), to: node, patience: Duration::from_secs(6) },
            None,
        ),
        task(6, Work::Scrub { owing: [device].into(), skipped: 7, only: None }, None),
        task(7, Work::Flatten(volume), None),
        task(8, Work::Recode(volume), None),
        task(9, Work::Backup { of: backup, policy: Some("b".into()) }, None),
        task(10, Work::Restore { from: backup, to: volume }, None),
        task(11, Work::Verify(backup), None),
        Record::Tombstone(VolumeId::from_bytes([0xdd; 16])),
        Record::Volume(Volume {
            id: VolumeId::from_bytes([0xf0; 16]),
            name: "v".into(),
            pool,
            size_bytes: 1 << 20,
            layout,
            min_copies: 1,
            nqn: "nqn.v".into(),
            head: node,
            successor: None,
            next_id_range: 1,
            rejournal: Some(Epoch(4)),
            exports: vec![Export { node, controller_ids: 1..=4096 }],
            hosts: ["nqn.h".into()].into(),
            granted: Some(tenure(5)),
            activated: Some(Activated { tenure: tenure(4), recovered: Epoch(3), root: Some(vec![8, 9]) }),
            format: Format::Done,
            generation: 6,
            source: Some(Source::Volume(volume)),
            origin: Some(snapshot),
            is_hidden: false,
            agenda: Agenda {
                orders: (1..).map(OrderNumber).zip(actions.into_iter().chain([Action::Retire])).collect(),
                last_order: OrderNumber(6),
                is_flattening: true,
                former_scheme: Some(layout.scheme),
                is_tidying: true,
                tidied_for: model::Occasion { scrub: Some(TaskId(6)), generations: Some(7) },
                transfers: routes
                    .into_iter()
                    .zip(1..)
                    .map(|(route, n)| (TransferId::from_bytes([n; 16]), (route, 7)))
                    .collect(),
            },
            options,
            key: Some(model::WrappedKey::new(&DataKey([1; 64]), (wrapper, &WrappingKey([2; 32])), [3; 12])),
            sharing: Some(Sharing { subsystem: SubsystemId::from_bytes([0x55; 16]), namespace: 300 }),
            readers: ["nqn.h".into()].into(),
            protection: Protection {
                labels: [("k".into(), "v".into())].into(),
                backup_policies: [("b".into(), Duration::from_secs(13))].into(),
                is_restoring: true,
                original: Some(VolumeId::from_bytes([0x0e; 16])),
                mirror: Some(mirror),
            },
        }),
    ]
}

fn snapshot() -> Snapshot {
    let operations = records().into_iter().map(|record| codec::operation(CLUSTER, &Change::Put(record)));
    let entries = operations.chain([codec::put_guard(Guard { starts: 3 })]).map(|operation| match operation {
        Operation::Put { key, value } => Entry { key, value, revision: Revision(1) },
        Operation::Delete { .. } => unreachable!(),
    });
    Snapshot { revision: Revision(1), entries: entries.collect() }
}

#[test]
fn version_1_keeps_its_bytes() {
    let mut text = String::new();
    for Entry { key, value, .. } in snapshot().entries {
        writeln!(text, "{key} {}", value.iter().map(|byte| format!("{byte:02x}")).collect::<String>()).unwrap();
    }
    assert!(text == include_str!("format-v1.txt"), "the stored format has changed to:\n{text}");

    let loaded = codec::load(&snapshot()).unwrap();
    let volume = loaded.state.clusters[&CLUSTER].volume_named("v").unwrap().clone();
    assert_eq!((Some(Record::Volume(volume)), loaded.guard.starts), (records().pop(), 3));
}

#[test]
fn newer_and_damaged_records_are_refused() {
    let load = |change: &dyn Fn(&mut Vec<Entry>)| {
        let mut snapshot = snapshot();
        change(&mut snapshot.entries);
        codec::load(&snapshot).map(drop)
    };
    for (index, entry) in snapshot().entries.iter().enumerate() {
        let newer = load(&|entries| entries[index].value[0] = 2);
        assert!(matches!(newer, Err(StoreError::NewerFormat { found: 2, supported: 1 })));
        assert!(load(&|entries| entries[index].value.push(0)).is_err());
        assert!((0..entry.value.len()).all(|length| load(&|entries| entries[index].value.truncate(length)).is_err()));
    }
    for needed in ["cluster", "device", "node", "pool", "snapshot", "volume"] {
        let is_needed = |entry: &Entry| entry.key.rsplit('/').nth(1) == Some(needed);
        let result = load(&|entries| entries.retain(|entry| !is_needed(entry)));
        assert!(matches!(result, Err(StoreError::Damaged { .. })), "{needed}");
    }
}
