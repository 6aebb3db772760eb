use std::collections::BTreeMap;

use tokio::task::JoinSet;
use tonic::{Code, Status};
use varve_proto::{limits::PAGE_ITEMS, v1};
use varve_types::*;

use super::{
    model::{GIB, HOST},
    rig::{Rig, eventually, new_volume},
};

const LONG: u32 = 60_000;
/// Long enough for a wrong success to show. A slow machine can only make these checks more lenient.
const SHORT: u32 = 200;

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T, Status>, code: Code, text: &str) {
    let status = result.unwrap_err();
    assert!(status.code() == code && status.message().contains(text), "{status:?}");
}

fn serving(volume: VolumeId, epoch: u32) -> [(VolumeId, HeadState); 1] {
    [(volume, HeadState::Serving { epoch: Epoch(epoch) })]
}

#[tokio::test]
async fn calls_can_be_repeated_and_contradictions_fail() {
    let rig = Rig::new().await;
    let (_nodes, mut admin) = (rig.nodes(3).await, rig.admin());
    let mirror = Some(v1::Scheme { data: 1, parity: 1 });

    let cluster = v1::CreateClusterRequest { name: "main".into(), ..Default::default() };
    assert!(!admin.create_cluster(cluster.clone()).await.unwrap().get_ref().created);
    let other = v1::CreateClusterRequest { scheme: mirror, ..cluster };
    assert_fails(admin.create_cluster(other).await, Code::AlreadyExists, "scheme 2+1 and not 1+1");

    let pool = v1::CreatePoolRequest { name: "p".into(), scheme: mirror, ..Default::default() };
    let volume = v1::CreateVolumeRequest { pool: "p".into(), size_bytes: GIB - 1, ..new_volume("v") };
    for first in [true, false] {
        assert_eq!(admin.create_pool(pool.clone()).await.unwrap().get_ref().created, first);
        assert_eq!(admin.create_volume(volume.clone()).await.unwrap().get_ref().created, first);
    }
    let shown = rig.volume("v").await;
    assert_eq!((shown.size_bytes, shown.layout.unwrap().scheme, shown.health()), (GIB, mirror, v1::Health::Ok));
    let other = v1::CreatePoolRequest { strip_bytes: Some(4096), ..pool };
    assert_fails(admin.create_pool(other).await, Code::AlreadyExists, "strips of 16384 bytes");
    assert_fails(admin.create_volume(new_volume("v")).await, Code::AlreadyExists, "pool p and not default");
    let other = v1::CreateVolumeRequest { size_bytes: 2 * GIB, ..volume };
    assert_fails(admin.create_volume(other).await, Code::AlreadyExists, "a size of 1073741824");

    let resize = |size_bytes| v1::ResizeVolumeRequest { name: "v".into(), size_bytes, ..Default::default() };
    for _ in 0..2 {
        assert_eq!(
            admin.resize_volume(resize(2 * GIB)).await.unwrap().into_inner().volume.unwrap().size_bytes,
            2 * GIB
        );
    }
    assert_fails(admin.resize_volume(resize(GIB)).await, Code::FailedPrecondition, "cannot shrink");

    let delete_pool = |name: &str| v1::DeletePoolRequest { name: name.into(), ..Default::default() };
    assert_fails(admin.delete_pool(delete_pool("p")).await, Code::FailedPrecondition, "1 volume");
    assert_fails(admin.delete_pool(delete_pool("default")).await, Code::FailedPrecondition, "default pool");
    for first in [true, false] {
        let delete = v1::DeleteVolumeRequest { name: "v".into(), ..Default::default() };
        assert_eq!(admin.delete_volume(delete).await.unwrap().get_ref().deleted, first);
        assert_eq!(admin.delete_pool(delete_pool("p")).await.unwrap().get_ref().deleted, first);
    }
    assert_eq!(rig.unpublish("v", LONG).await.unwrap(), v1::UnpublishVolumeResponse::default());
}

#[tokio::test]
async fn bad_volumes_are_refused_with_the_cause() {
    let rig = Rig::new().await;
    let _nodes = rig.nodes(3).await;
    let sized = |size_bytes| v1::CreateVolumeRequest { size_bytes, ..new_volume("v") };
    let coded = |data, parity| v1::CreateVolumeRequest { scheme: Some(v1::Scheme { data, parity }), ..new_volume("v") };
    for (request, code, text) in [
        (new_volume("../v"), Code::InvalidArgument, "not a valid volume name"),
        (new_volume(&"v".repeat(200_000)), Code::OutOfRange, "too large"),
        (sized((1 << 20) - 1), Code::InvalidArgument, "1 MiB to 1 PiB"),
        (sized(u64::MAX), Code::InvalidArgument, "1 MiB to 1 PiB"),
        (coded(17, 1), Code::InvalidArgument, "1 to 16 data strips"),
        (coded(4, 2), Code::FailedPrecondition, "needs 6 failure domain(s) with a device, and the cluster has 3"),
        (v1::CreateVolumeRequest { pool: "p".into(), ..new_volume("v") }, Code::NotFound, "no pool named p"),
    ] {
        assert_fails(rig.admin().create_volume(request).await, code, text);
    }
    assert_eq!(rig.status().await.volumes, 0);
    rig.admin().create_volume(sized(MAX_VOLUME_BYTES)).await.unwrap();
}

#[tokio::test]
async fn parallel_creates_make_each_volume_once_and_spread_the_heads() {
    let rig = Rig::new().await;
    let (_nodes, admin, count) = (rig.nodes(4).await, rig.admin(), PAGE_ITEMS + 4);
    let create = |call: usize| {
        let mut admin = admin.clone();
        async move { admin.create_volume(new_volume(&format!("v{}", call / 2))).await.unwrap().into_inner().created }
    };
    let created = (0..2 * count).map(create).collect::<JoinSet<_>>().join_all().await;
    assert_eq!(created.into_iter().filter(|created| *created).count(), count);

    let (mut heads, mut request) = (BTreeMap::<String, usize>::new(), v1::ListVolumesRequest::default());
    for last in [false, true] {
        let page = rig.admin().list_volumes(request.clone()).await.unwrap().into_inner();
        page.volumes.into_iter().for_each(|volume| *heads.entry(volume.head).or_default() += 1);
        assert_eq!(page.next_page_token.is_empty(), last);
        request.page_token = page.next_page_token;
    }
    assert_eq!(heads.into_values().collect::<Vec<_>>(), [count / 4; 4]);
}

#[tokio::test]
async fn publish_waits_for_the_present_epoch_and_the_present_allow_list() {
    let rig = Rig::new().await;
    let nodes = rig.nodes(3).await;
    let (head, volume) = (&nodes[0], rig.create("v").await);
    let state = async || rig.volume("v").await.state();

    head.report(0, &[(volume, HeadState::Opening { waiting_for: "n1 is slow".into() })]);
    assert_fails(rig.publish("v", SHORT).await, Code::DeadlineExceeded, "the host stays allowed");
    eventually("the reason", async || rig.volume("v").await.waiting_for.is_some()).await;
    assert_fails(rig.publish("v", SHORT).await, Code::DeadlineExceeded, "n1 is slow");

    head.open(volume).await;
    head.report(u64::MAX, &serving(volume, 1));
    eventually("serving", async || state().await == v1::VolumeState::Serving).await;
    assert_fails(rig.publish("v", SHORT).await, Code::DeadlineExceeded, "has not confirmed the host");
    let epoch_1 = serving(volume, 1);
    let lagging = async || {
        let refusal = head.confirming(&epoch_1, nodes[1].confirming(&[], rig.publish("v", SHORT))).await.unwrap_err();
        refusal.message().contains("its standby n2 has not confirmed the host")
    };
    eventually("only a standby lags", lagging).await;
    let publish = async || nodes[1].confirming(&[], nodes[2].confirming(&[], rig.publish("v", LONG))).await;
    let shown = head.confirming(&epoch_1, publish()).await.unwrap();
    assert_eq!((shown.exports.len(), &*shown.exports[0].node), (3, "n0"));
    assert_eq!((&*shown.exports[0].address, shown.exports[0].port), ("::1", 4420));
    assert_eq!((shown.hosts, shown.stats.unwrap().live_bytes), (vec![HOST.to_owned()], 4096));

    assert_fails(rig.unpublish("v", SHORT).await, Code::DeadlineExceeded, "has not confirmed the removal");
    let repeat = head.confirming(&serving(volume, 1), rig.unpublish("v", LONG)).await.unwrap();
    assert!(!repeat.removed && !repeat.head_offline);
    assert!(head.desired(|_| true).await.volumes[0].hosts.is_empty(), "an open volume stays assigned");
    head.agent.close_volume(volume, Epoch(1), vec![1]).await.unwrap();
    head.desired(|state| state.volumes.is_empty()).await;
    assert_eq!((state().await, rig.volume("v").await.stats), (v1::VolumeState::Closed, None));

    let stale = head.confirming(&serving(volume, 1), rig.publish("v", SHORT)).await;
    assert_fails(stale, Code::DeadlineExceeded, "still opening");
    assert_eq!(head.open(volume).await.predecessor, Predecessor::Closed { epoch: Epoch(1), root: vec![1] });
    assert_eq!(head.confirming(&serving(volume, 2), publish()).await.unwrap().epoch, 2);
}

#[tokio::test]
async fn of_racing_grants_only_the_highest_is_activated() {
    let rig = Rig::new().await;
    let nodes = rig.nodes(3).await;
    let (agent, volume) = (&nodes[0].agent, rig.create("v").await);
    rig.publish("v", 0).await.unwrap_err();
    let grants = (0..8).map(|_| agent.grant_epoch(volume, &[])).collect::<JoinSet<_>>().join_all().await;
    let mut epochs: Vec<_> = grants.into_iter().map(|grant| grant.unwrap().epoch.0).collect();
    epochs.sort_unstable();
    assert_eq!(epochs, [1, 2, 3, 4, 5, 6, 7, 8]);

    let activate = |epoch| agent.activate(Activation { volume, epoch: Epoch(epoch), recovered: Epoch(0) });
    let results = epochs.into_iter().map(activate).collect::<JoinSet<_>>().join_all().await;
    assert_eq!(results.iter().filter(|result| matches!(result, Err(AuthorityError::Refused(_)))).count(), 7);
    assert_eq!(agent.grant_epoch(volume, &[]).await.unwrap().predecessor.epoch(), Epoch(8));
    assert_eq!(activate(8).await, Ok(()));
    assert!(matches!(agent.close_volume(volume, Epoch(8), vec![]).await, Err(AuthorityError::Refused(_))));
}

#[tokio::test]
async fn an_offline_head_is_reported_and_learns_of_a_deletion_later() {
    let mut rig = Rig::new().await;
    let mut nodes = rig.nodes(4).await;
    // Without parity it cannot fail over.
    let local = v1::CreateVolumeRequest { scheme: Some(v1::Scheme { data: 1, parity: 0 }), ..new_volume("v") };
    rig.admin().create_volume(local).await.unwrap();
    let volume = rig.volume("v").await.id.parse().unwrap();
    rig.publish("v", 0).await.unwrap_err();
    nodes[0].open(volume).await;
    let mut devices = nodes.remove(0).devices;
    eventually("offline", async || rig.volume("v").await.state() == v1::VolumeState::Offline).await;
    assert_eq!(rig.status().await.health(), v1::Health::Unavailable);

    let response = rig.unpublish("v", LONG).await.unwrap();
    assert!(response.removed && response.head_offline);
    assert_fails(rig.publish("v", SHORT).await, Code::DeadlineExceeded, "its head n0 is offline");
    let delete = |force| v1::DeleteVolumeRequest { name: "v".into(), force, ..Default::default() };
    assert_fails(rig.admin().delete_volume(delete(false)).await, Code::FailedPrecondition, "published to 1 host");
    assert!(rig.admin().delete_volume(delete(true)).await.unwrap().get_ref().deleted);
    assert_ne!(rig.create("v").await, volume);

    rig.stop();
    rig.start().await;
    let mut back = rig.node("main", "n0").await;
    devices[0].volumes = [volume, VolumeId::random()].into();
    back.devices = devices;
    back.report(0, &[]);
    let state = back.desired(|state| !state.tombstones.is_empty()).await;
    assert_eq!((&state.tombstones, state.volumes.len()), (&[volume].into(), 0));
}

#[tokio::test]
async fn the_volumes_of_a_node_that_hangs_up_are_taken_over() {
    let rig = Rig::new().await;
    let mut nodes = rig.nodes(4).await;
    let volume = rig.create("v").await;
    rig.publish("v", 0).await.unwrap_err();
    let old = nodes.remove(0).open(volume).await;
    eventually("a new head", async || rig.volume("v").await.head != "n0").await;

    let successor = &nodes[rig.volume("v").await.head[1..].parse::<usize>().unwrap() - 1];
    successor.desired(|state| state.volumes.iter().any(|volume| volume.role == Role::Head)).await;
    let predecessor = Predecessor::Open { epoch: old.epoch, journal: old.journal };
    assert_eq!(successor.open(volume).await.predecessor, predecessor);
}

#[tokio::test]
async fn a_scrub_outlives_the_control_plane_and_bad_requests_name_their_cause() {
    let mut rig = Rig::new().await;
    let (mut node, mut admin) = (rig.node("main", "n0").await, rig.admin());
    let id = admin.scrub(v1::ScrubRequest::default()).await.unwrap().into_inner().task.unwrap().id;
    rig.stop();
    rig.start().await;
    let pass = node.desired(|state| !state.scrubs.is_empty()).await.scrubs[&node.devices[0].id];
    let report = ScrubReport { pass, total_bytes: 9, done_bytes: 9, repaired: 2, lost: 1, finished: true };
    node.devices[0].scrub = Some(report);
    node.report(0, &[]);
    let mut admin = rig.admin();
    let task =
        admin.get_task(v1::GetTaskRequest { id, wait_ms: LONG, ..Default::default() }).await.unwrap().into_inner();
    assert_eq!((task.state(), task.repaired, task.lost, task.done_bytes), (v1::TaskState::Done, 2, 1, 9));
    node.desired(|state| state.scrubs.is_empty()).await;
    assert!(rig.status().await.problems.iter().any(|problem| problem.contains("1 shard(s) beyond repair")));

    let device = |id: &str| v1::DeviceRequest { id: id.into(), ..Default::default() };
    assert_fails(admin.drain_device(device("sda")).await, Code::InvalidArgument, "a device id is a UUID");
    assert_fails(admin.fail_device(device(&DeviceId::random().to_string())).await, Code::NotFound, "no device with id");
    assert_fails(admin.cancel_task(v1::CancelTaskRequest::default()).await, Code::NotFound, "no task 0");
    for min_copies in [0, 3, 257] {
        let pool = v1::CreatePoolRequest { name: "p".into(), min_copies: Some(min_copies), ..Default::default() };
        assert_fails(admin.create_pool(pool).await, Code::InvalidArgument, "a minimum of 1 to 2 copies");
    }
    for (settings, text) in [
        (v1::ClusterSettings { repair_grace_seconds: Some(0), ..Default::default() }, "at least one second"),
        (v1::ClusterSettings { warning_percent: Some(91), ..Default::default() }, "no higher than the critical"),
        (v1::ClusterSettings { critical_percent: Some(356), ..Default::default() }, "from 1 to 100"),
    ] {
        let request = v1::UpdateClusterRequest { settings: Some(settings), ..Default::default() };
        assert_fails(admin.update_cluster(request).await, Code::InvalidArgument, text);
    }
}
