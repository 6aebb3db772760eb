use std::fmt::Debug;

use prost::Message;
use varve_types::*;

use super::ConvertError;
use crate::v1;

const NODE: NodeId = NodeId::from_bytes([1; 16]);
const DEVICES: [DeviceId; 2] = [DeviceId::from_bytes([2; 16]), DeviceId::from_bytes([3; 16])];
const DRAINED: DeviceId = DeviceId::from_bytes([7; 16]);
const POOL: PoolId = PoolId::from_bytes([9; 16]);
const VOLUME: VolumeId = VolumeId::from_bytes([4; 16]);

fn desired() -> DesiredState {
    let layout = Layout { scheme: Scheme::new(1, 1).unwrap(), strip: StripSize::default() };
    let handover = Some(Handover { from: vec![DRAINED], since: Generation(2) });
    let slots = vec![GroupSlot::new(DEVICES[0]), GroupSlot { device: DEVICES[1], handover }];
    let actions = [Action::Take, Action::Delete, Action::Lend, Action::Recall, Action::Revert];
    let actions = actions.map(|of| of(SnapshotId::from_bytes([8; 16]))).into_iter().chain([Action::Retire]);
    let cues = [Some(Cue::Arm), Some(Cue::Cut), Some(Cue::Release(Epoch(2))), Some(Cue::Abort), None, None];
    let orders = actions.zip(cues).zip(1..).map(|((action, cue), n)| Order { number: OrderNumber(n), action, cue });
    let key = DataKey([201; 64]);
    let inquiry = Inquiry {
        snapshot: SnapshotId::from_bytes([8; 16]),
        base: Some(SnapshotId::from_bytes([9; 16])),
        from_block: 5,
    };
    let (snapshot, link) = (SnapshotId::from_bytes([8; 16]), LinkKey([201; 32]));
    let [endpoint, name, prefix, region, access_key, authority] =
        ["https://s3.test", "n", "p", "r", "k", ""].map(String::from);
    let secret_key = SecretText("201".into());
    let bucket = Bucket { endpoint, name, prefix, region, access_key, secret_key, authority, timeout_seconds: 9 };
    let transfers = [
        (Route::FromStore { volume: VOLUME, backup: BackupId::from_bytes([3; 16]) }, Some(BackupStore::S3(bucket))),
        (
            Route::Pull { address: "127.0.0.1:3".parse().unwrap(), volume: VOLUME, key: link, base: Some(snapshot) },
            None,
        ),
    ];
    let transfers = transfers.into_iter().zip(1..).map(|((route, store), n)| {
        (TransferId::from_bytes([n; 16]), Transfer { route, from_block: 4, epoch: Epoch(2), store })
    });
    DesiredState {
        recovery: Some(Recovery { survey: Some(3) }),
        revision: 7,
        is_stopped: true,
        cluster: ClusterId::from_bytes([5; 16]),
        node: NODE,
        peer_key: PeerKey([201; 32]),
        map: ClusterMap {
            nodes: [(NODE, NodeEntry { name: "a".into(), peer_address: "127.0.0.1:1".parse().unwrap(), reactors: 2 })]
                .into(),
            devices: [DEVICES[0], DEVICES[1], DRAINED]
                .map(|id| (id, DeviceEntry { node: NODE, size_bytes: 9, online: true, condemned: id == DRAINED }))
                .into(),
            groups: std::sync::Arc::new(
                [(GroupId(1), Group { generation: Generation(2), layout, slots, retired: true })].into(),
            ),
            peer_tls: true,
            node_affinity: true,
        },
        volumes: vec![VolumeAssignment {
            spec: VolumeSpec {
                id: VOLUME,
                size_bytes: 1 << 20,
                layout,
                min_copies: 1,
                encoding: Encoding { sector: SectorSize::Small, is_compressed: true, key: Some(key.id()) },
            },
            identity: VolumeId::from_bytes([11; 16]),
            name: "v".into(),
            nqn: "nqn.2026-01.io.varve:v".into(),
            role: Role::Leaving,
            rejournal: Some(Epoch(4)),
            hosts: ["nqn.2026-01.io.varve:host".into()].into(),
            readers: ["nqn.2026-01.io.varve:host".into()].into(),
            authenticates: true,
            sharing: Some(Sharing { subsystem: SubsystemId::from_bytes([9; 16]), namespace: 7 }),
            quality: Quality { pool: POOL, ceilings: [1, 2, 3, 4].into(), priority: PriorityClass::High },
            key: Some(key),
            plan: Plan {
                orders: orders.collect(),
                flatten: true,
                inquiries: [(InquiryId(1), inquiry)].into(),
                keep_open: false,
                barred: true,
                transfers: transfers.collect(),
                label: [1, 2].into(),
            },
            controller_ids: 1..=4096,
            paths: vec![ExportPath { node: NODE, address: "[::1]:2".parse().unwrap() }],
        }],
        tombstones: [VolumeId::from_bytes([6; 16])].into(),
        scrubs: [(DEVICES[0], 3)].into(),
        allowances: [(POOL, Allowance { of_pool: [5, 6, 7, 8].into(), share: [1, 2, 3, 4].into() })].into(),
    }
}

/// `message` converts to `value`, and damage to any byte of it gives an error or a value, not a panic.
fn check<M: Message + Default, T: PartialEq + Debug>(message: M, read: fn(M) -> Result<T, ConvertError>, value: &T) {
    let bytes = message.encode_to_vec();
    assert_eq!(read(M::decode(&*bytes).unwrap()).as_ref(), Ok(value));
    let mut refused = 0;
    for (at, flip) in (0..bytes.len()).flat_map(|at| [1, 8, 0x80, 0xff].map(|flip| (at, flip))) {
        let mut damaged = bytes.clone();
        damaged[at] ^= flip;
        refused += usize::from(M::decode(&*damaged).is_ok_and(|message| read(message).is_err()));
    }
    assert!(refused > 0);
}

#[test]
fn desired_states_cross_the_wire() {
    check(v1::DesiredState::new(&desired(), None), |message| message.read(None), &desired());
    assert!(!format!("{:?}", v1::DesiredState::new(&desired(), None)).contains("201"), "a key is printed");
}

#[test]
fn reports_cross_the_wire() {
    let stats = VolumeStats {
        live_bytes: 1,
        allocated_bytes: 2,
        narrow_bytes: 7,
        local_copy_bytes: 17,
        client_written_bytes: 3,
        cleaner_written_bytes: 4,
        map_written_bytes: 5,
        open_micros: 6,
        settled: true,
        size_bytes: 8,
        reads: varve_types::Flow { bytes: 9, micros: 10, latencies: [11; 20], errors: 12, ..Default::default() },
        writes: varve_types::Flow {
            pace: varve_types::Pace { commands_per_second: 13, bytes_per_second: 14, mean_micros: 15 },
            ..Default::default()
        },
    };
    let copy = |state| CopyReport { group: GroupId(1), since: Generation(2), total_bytes: 4, done_bytes: 3, state };
    let device = |id, state| DeviceReport {
        id,
        path: "/dev/x".into(),
        state,
        size_bytes: 3,
        used_bytes: 2,
        written_bytes: 1,
        volumes: [VOLUME].into(),
        room_bytes: 4,
        group_bytes: [(GroupId(1), 5)].into(),
        copies: [
            CopyState::Running,
            CopyState::Waiting { reason: "x".into(), volume: Some(VolumeId::random()) },
            CopyState::Done { lost: 1, heard_all: true },
        ]
        .map(copy)
        .into(),
        scrub: Some(ScrubReport { pass: 1, total_bytes: 5, done_bytes: 4, repaired: 3, lost: 2, finished: true }),
    };
    let states = [
        HeadState::Opening { waiting_for: "x".into() },
        HeadState::Serving { epoch: Epoch(3) },
        HeadState::Blocked { epoch: Epoch(4) },
        HeadState::Closing,
        HeadState::Resigned,
    ];
    let outcomes = [Outcome::Taken, Outcome::Lent(vec![1]), Outcome::Missed("why".into())];
    let progress = Progress {
        epoch: Epoch(2),
        orders_done: OrderNumber(3),
        outcomes: (1..).map(OrderNumber).zip(outcomes).collect(),
        poise: Some((OrderNumber(4), Poise::Holding)),
        barred: false,
        is_locked: true,
        answers: [
            (InquiryId(1), Ok(Extents { ranges: vec![1..2, 4..6], resume_at: Some(9) })),
            (InquiryId(2), Err("why".into())),
        ]
        .into(),
        borrows: true,
        borrowed_bytes: 5,
        coded_as: "4+2".parse().ok(),
        miscoded_bytes: 6,
        transfers: [TransferState::Waiting("why".into()), TransferState::Done]
            .into_iter()
            .zip(1..)
            .map(|(state, n)| {
                (TransferId::from_bytes([n; 16]), TransferReport { next_block: 1, moved_bytes: 2, state })
            })
            .collect(),
    };
    let report = NodeReport {
        applied_revision: 9,
        devices: vec![
            device(DEVICES[0], DeviceState::Online),
            device(DRAINED, DeviceState::Stalled),
            device(DEVICES[1], DeviceState::Failed { reason: String::new() }),
        ],
        heads: states.map(|state| HeadReport { volume: VOLUME, state, stats, progress: Some(progress.clone()) }).into(),
        connected_hosts: [(VOLUME, ["nqn.2026-01.io.varve:host".into()].into())].into(),
        stopping: true,
        demands: [(POOL, [1, 2, 3, 1000].into())].into(),
        keyed: [VOLUME].into(),
    };
    check(v1::NodeReport::from(&report), TryInto::try_into, &report);
}

#[test]
fn surveys_cross_the_wire() {
    let (group, generation, volume, epoch) = (GroupId(1), Generation(2), VOLUME, Epoch(3));
    let snapshots = vec![(SnapshotId::from_bytes([8; 16]), Some(vec![4])), (SnapshotId::from_bytes([9; 16]), None)];
    let outline = Outline { size_bytes: 1 << 20, orders_done: OrderNumber(5), borrows: true, snapshots };
    let state = StoredState { outline: Some((6, outline)), label: Some((7, vec![8])) };
    let sightings = vec![
        Sighting::Seat { group, slot: 1, layout: desired().volumes[0].spec.layout, generation, shards: 9 },
        Sighting::Floor { group, generation },
        Sighting::Shards { volume, epoch },
        Sighting::Journal { volume, epoch, fence: Epoch(4), members: 3, write_quorum: 2, was_activated: true, state },
        Sighting::Root { volume, epoch, root: vec![1], state: StoredState::default() },
    ];
    let page = SurveyPage { survey: 1, device: DRAINED, number: 2, is_last: true, sightings };
    check(v1::SurveyPage::from(&page), TryInto::try_into, &page);
}

#[test]
fn grants_cross_the_wire_and_never_default_to_a_blank_volume() {
    let journal = JournalSet { members: DEVICES.into(), write_quorum: 2 };
    let open = Predecessor::Open { epoch: Epoch(1), journal: journal.clone() };
    let source = Predecessor::Source { image: vec![3] };
    for predecessor in [Predecessor::None, source, open, Predecessor::Closed { epoch: Epoch(2), root: vec![1, 2] }] {
        let grant = EpochGrant { epoch: Epoch(3), journal: journal.clone(), predecessor };
        let message = v1::GrantEpochResponse::from(grant.clone());
        check(message.clone(), TryInto::try_into, &grant);
        let unknown = v1::GrantEpochResponse { predecessor: None, ..message };
        assert_eq!(EpochGrant::try_from(unknown), Err(ConvertError::Missing("the predecessor")));
    }
}

#[test]
fn inconsistent_maps_are_refused() {
    let error = |damage: fn(&mut v1::ClusterMap)| {
        let mut map = v1::ClusterMap::from(&desired().map);
        damage(&mut map);
        ClusterMap::try_from(map).unwrap_err()
    };
    assert_eq!(error(|map| map.nodes.clear()), ConvertError::Dangling("a device's node"));
    assert_eq!(error(|map| map.devices.truncate(1)), ConvertError::Dangling("a group's device"));
    assert_eq!(error(|map| map.groups[0].slots.truncate(1)), ConvertError::Length("a group's list of slots"));
}

#[test]
fn groups_are_sent_only_when_they_have_changed() {
    let (state, other) = (desired(), DesiredState { map: ClusterMap::default(), ..desired() });
    let brief = v1::DesiredState::new(&state, Some(&state));
    assert!(brief.map.as_ref().unwrap().groups.is_empty());
    assert_eq!(brief.clone().read(Some(&state)), Ok(state.clone()));
    assert_eq!(brief.clone().read(None), Err(ConvertError::Missing("the groups")));
    let mut damaged = brief;
    damaged.map.as_mut().unwrap().devices.truncate(1);
    assert_eq!(damaged.read(Some(&state)), Err(ConvertError::Dangling("a group's device")));
    assert_eq!(v1::DesiredState::new(&state, Some(&other)).read(Some(&other)), Ok(state));
}

#[test]
fn volumes_are_sent_only_when_they_have_changed() {
    let with = |volumes: &[(u8, &str)]| {
        let model = desired().volumes.remove(0);
        let volume = |&(id, name): &(u8, &str)| VolumeAssignment {
            spec: VolumeSpec { id: VolumeId::from_bytes([id; 16]), ..model.spec },
            name: name.into(),
            ..model.clone()
        };
        DesiredState { volumes: volumes.iter().map(volume).collect(), ..desired() }
    };
    let before = with(&[(2, "same"), (3, "old"), (4, "gone")]);
    let after = with(&[(1, "added"), (2, "same"), (3, "new")]);
    let brief = v1::DesiredState::new(&after, Some(&before));
    assert_eq!(brief.volumes.iter().map(|volume| &volume.name).collect::<Vec<_>>(), ["added", "new"]);
    assert_eq!(brief.clone().read(Some(&before)), Ok(after));
    let alone = v1::DesiredState { same_groups: false, ..brief };
    assert_eq!(alone.read(None), Err(ConvertError::Missing("the unchanged volumes")));
}
