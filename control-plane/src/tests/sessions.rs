use std::{
    pin::pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    thread,
};

use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    sync::oneshot,
};
use tokio_stream::StreamExt;
use tonic::Code;
use varve_agent::{Agent, AgentConfig, AgentError};
use varve_pki::Identity;
use varve_proto::{
    limits::MAX_ROOT_BYTES,
    v1::{self, follow_request::Message, node_service_client::NodeServiceClient},
};
use varve_types::*;

use super::{
    model::{GIB, device},
    rig::{FakeNode, Rig, eventually, new_volume},
};

fn hello(nvme_address: &str) -> Message {
    let (peer_address, nvme_address) = ("127.0.0.1:1".into(), nvme_address.into());
    Message::Hello(v1::Hello { failure_domain: None, peer_address, nvme_address, reactors: 1, version: String::new() })
}

/// A session without the agent, which stays open after `messages`.
async fn follow(rig: &Rig, messages: Vec<Message>) -> Result<tonic::Streaming<v1::DesiredState>, tonic::Status> {
    let mut client =
        NodeServiceClient::new(rig.channel(&Identity::Node { cluster: "main".into(), name: "raw".into() }));
    let requests = tokio_stream::iter(messages).map(|message| v1::FollowRequest { message: Some(message) });
    Ok(client.follow(requests.chain(tokio_stream::pending())).await?.into_inner())
}

async fn end_of(session: Result<tonic::Streaming<v1::DesiredState>, tonic::Status>) -> Code {
    match session {
        Ok(states) => states.filter_map(Result::err).next().await.unwrap().code(),
        Err(status) => status.code(),
    }
}

/// An executor that is not tokio.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Unpark(thread::Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (waker, mut future) = (Waker::from(Arc::new(Unpark(thread::current()))), pin!(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(result) => return result,
            Poll::Pending => thread::park(),
        }
    }
}

#[tokio::test]
async fn both_sides_converge_after_the_control_plane_restarts() {
    let mut rig = Rig::new().await;
    let nodes = rig.nodes(4).await;
    let (head, volume) = (&nodes[0], rig.create("v").await);
    rig.publish("v", 0).await.unwrap_err();
    head.open(volume).await;
    let root = vec![0xfe; MAX_ROOT_BYTES];
    head.agent.close_volume(volume, Epoch(1), root.clone()).await.unwrap();
    let before = head.desired(|state| !state.volumes.is_empty()).await;

    rig.stop();
    assert!(matches!(head.agent.grant_epoch(volume, &[]).await, Err(AuthorityError::Unreachable(_))));
    rig.start().await;
    let all_back = |state: &DesiredState| state.map.devices.values().all(|device| device.online);
    let after = head.desired(|state| state.revision >> 40 > before.revision >> 40 && all_back(state)).await;
    assert_eq!(DesiredState { revision: before.revision, ..(*after).clone() }, *before);

    head.agent.close_volume(volume, Epoch(1), root.clone()).await.unwrap();
    let grant = head.agent.grant_epoch(volume, &[]);
    let grant = thread::spawn(|| block_on(grant)).join().unwrap().unwrap();
    assert!((grant.epoch, grant.predecessor) == (Epoch(2), Predecessor::Closed { epoch: Epoch(1), root }));
}

#[tokio::test]
async fn a_node_follows_a_store_that_went_back_in_time() {
    let mut rig = Rig::new().await;
    rig.stop();
    let copy = rig.dir.path().join("copy");
    assert!(
        std::process::Command::new("cp").arg("-r").args([&rig.config.store_dir, &copy]).status().unwrap().success()
    );
    for _ in 0..2 {
        rig.stop();
        rig.start().await;
    }
    let node = rig.node("main", "n0").await;
    let newest = node.desired(|_| true).await.revision;
    rig.stop();
    rig.config.store_dir = copy;
    rig.start().await;
    assert!(node.desired(|state| state.revision < newest).await.tombstones.is_empty());
}

#[tokio::test]
async fn a_restarted_node_keeps_its_id_and_its_devices_are_tracked() {
    let rig = Rig::new().await;
    let FakeNode { agent, mut devices } = rig.node("main", "n0").await;
    let id = agent.desired().borrow().as_ref().unwrap().node;
    let first_device = async || {
        rig.admin().list_devices(v1::ListDevicesRequest::default()).await.unwrap().into_inner().devices.remove(0)
    };
    drop(agent);
    eventually("offline", async || first_device().await.state() == v1::DeviceState::Offline).await;

    // The first address is dead, and the node now has a label.
    let mut config = AgentConfig { failure_domain: Some("rack".into()), ..rig.agent_config("main", "n0") };
    config.control_plane.insert(0, format!("https://{}:1", rig.config.listen.ip()));
    let mut node = FakeNode { agent: Agent::start(config).unwrap(), devices: Vec::new() };
    assert_eq!(node.desired(|_| true).await.node, id);
    node.report(0, &[]);
    eventually("missing", async || first_device().await.state() == v1::DeviceState::Missing).await;

    devices[0].path = "/dev/renamed".into();
    devices[0].state = DeviceState::Failed { reason: "flush\nfailed".into() };
    node.devices = devices;
    node.report(0, &[]);
    eventually("renamed", async || first_device().await.path == "/dev/renamed").await;
    assert_eq!(first_device().await.failure(), "flush failed");
    eventually("removed, as it holds nothing", async || first_device().await.state() == v1::DeviceState::Removed).await;
    assert_eq!((rig.status().await.devices, node.desired(|_| true).await.map.devices.len()), (0, 1));
}

#[tokio::test]
async fn a_node_is_sent_only_what_differs_for_it() {
    let rig = Rig::new().await;
    let mut nodes = rig.nodes(3).await;
    // Without parity it has no standby. The groups for it are news to all.
    let local = v1::CreateVolumeRequest { scheme: Some(v1::Scheme { data: 1, parity: 0 }), ..new_volume("v") };
    rig.admin().create_volume(local).await.unwrap();
    let before = nodes[2].desired(|state| state.map.groups.values().any(|group| group.slots.len() == 1)).await;
    nodes[2].devices[0].used_bytes = 77;
    nodes[2].report(before.revision, &[]);
    eventually("usage", async || rig.status().await.used_bytes == 77).await;
    let volume = rig.volume("v").await.id.parse().unwrap();
    rig.publish("v", 0).await.unwrap_err();
    nodes[0].open(volume).await;
    // The answer follows, on the same connection, whatever was sent before it.
    nodes[2].agent.grant_epoch(volume, &[]).await.unwrap_err();
    assert_eq!(nodes[2].desired(|_| true).await, before);
}

#[tokio::test]
async fn a_second_session_replaces_the_first() {
    let rig = Rig::new().await;
    let first = follow(&rig, vec![hello("127.0.0.1:2")]).await;
    let _second = follow(&rig, vec![hello("127.0.0.1:3"), Message::Report(v1::NodeReport::default())]).await.unwrap();
    assert_eq!(end_of(first).await, Code::Aborted);
    eventually("online", async || rig.status().await.nodes_online == 1).await;
    let nodes = rig.admin().list_nodes(v1::ListNodesRequest::default()).await.unwrap().into_inner().nodes;
    assert_eq!(nodes.iter().map(|node| node.nvme_address.as_str()).collect::<Vec<_>>(), ["127.0.0.1:3"]);
}

#[tokio::test]
async fn malformed_sessions_are_ended() {
    let rig = Rig::new().await;
    let report = |devices| Message::Report(v1::NodeReport { devices, ..Default::default() });
    let some_device = || v1::DeviceReport::from(&device(DeviceId::random(), GIB));
    let good = || hello("127.0.0.1:2");
    for messages in [
        vec![report(vec![])],
        vec![hello("0.0.0.0:4420")],
        vec![good(), good()],
        vec![good(), report(vec![v1::DeviceReport::default()])],
        vec![good(), report(vec![some_device(); 2])],
        vec![good(), report((0..65).map(|_| some_device()).collect())],
    ] {
        assert_eq!(end_of(follow(&rig, messages).await).await, Code::InvalidArgument);
    }
    assert_eq!(rig.status().await.devices, 0);

    let wildcard = AgentConfig { nvme_address: "[::]:4420".parse().unwrap(), ..rig.agent_config("main", "n0") };
    assert!(matches!(Agent::start(wildcard), Err(AgentError::Config(_))));
}

#[tokio::test]
async fn both_ends_notice_a_silent_link() {
    let rig = Rig::new().await;
    let (relay, target) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), rig.config.listen);
    let control_plane = vec![format!("https://{}", relay.local_addr().unwrap())];
    let agent = Agent::start(AgentConfig { control_plane, ..rig.agent_config("main", "n0") }).unwrap();
    agent.report(NodeReport::default());
    let (silence, silenced) = oneshot::channel::<()>();
    let redialled = tokio::spawn(async move {
        let (mut near, mut far) = (relay.accept().await.unwrap().0, TcpStream::connect(target).await.unwrap());
        tokio::select! {
            _ = copy_bidirectional(&mut near, &mut far) => panic!("the session ended by itself"),
            _ = silenced => {}
        }
        relay.accept().await.unwrap();
        (near, far)
    });
    eventually("online", async || rig.status().await.nodes_online == 1).await;
    silence.send(()).unwrap();
    eventually("offline", async || rig.status().await.nodes_online == 0).await;
    eventually("the agent redials", async || redialled.is_finished()).await;
    redialled.await.unwrap();
}

#[tokio::test]
async fn a_control_plane_that_is_busy_for_seconds_keeps_its_sessions() {
    let rig = Rig::new().await;
    let mut states = follow(&rig, vec![hello("127.0.0.1:2")]).await.unwrap();
    states.message().await.unwrap();
    rig.stall(std::time::Duration::from_secs(4)).await;
    let _other = rig.node("main", "other").await;
    assert_eq!(states.message().await.unwrap().unwrap().map.unwrap().nodes.len(), 2);
}
