//! Replicas on a real etcd, with the real agent.

use std::{net::Ipv4Addr, ops::ControlFlow};

use nix::sys::signal::Signal;
use tokio::{sync::oneshot, task::JoinHandle};
use tonic::{Code, transport::Endpoint};
use varve_agent::{Agent, AgentConfig};
use varve_pki::{Authority, Identity};
use varve_proto::{
    dial::Credentials,
    leader::{self, Miss},
    v1,
};
use varve_types::*;

use super::{
    etcd_lab::EtcdLab,
    model::{GIB, device},
    rig::{Admin, FakeNode, eventually, within_patience},
};
use crate::{Replica, ReplicaConfig, ServerError};

struct Replicas {
    stops: Vec<Option<oneshot::Sender<()>>>,
    tasks: Vec<JoinHandle<Result<(), ServerError>>>,
    urls: Vec<String>,
    endpoints: Vec<Endpoint>,
    authority: Authority,
    lab: EtcdLab,
}

impl Replicas {
    async fn start(lab: EtcdLab, count: usize) -> Self {
        let dir = lab.dir.path();
        let (authority, _) = Authority::ensure(&dir.join("varve-ca")).unwrap();
        authority.issue(&Identity::ControlPlane, 1, &dir.join("plane")).unwrap();
        authority.issue(&Identity::Admin { name: "root".into() }, 1, &dir.join("admin")).unwrap();
        // With a loopback address of its own, nothing takes the port of one that has stopped.
        let listen = (Ipv4Addr::new(127, fastrand::u8(1..), fastrand::u8(..), 1), 0).into();
        let config = ReplicaConfig {
            listen,
            tls_dir: dir.join("plane"),
            etcd: lab.config.clone(),
            key_stores: Default::default(),
        };
        let (mut stops, mut tasks, mut urls) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..count {
            let (replica, (stop, stopped)) = (Replica::bind(&config).await.unwrap(), oneshot::channel());
            urls.push(format!("https://{}", replica.address()));
            stops.push(Some(stop));
            tasks.push(tokio::spawn(replica.serve(async { _ = stopped.await })));
        }
        let admin = Credentials::load(&dir.join("admin")).unwrap();
        let endpoints = urls.iter().map(|url| admin.endpoint(url).unwrap()).collect();
        Self { stops, tasks, urls, endpoints, authority, lab }
    }

    async fn leader(&self) -> (usize, Admin) {
        let found = leader::find::<()>(&self.endpoints, |_, _| ControlFlow::Continue(()));
        let (index, channel) = within_patience(found).await.unwrap();
        (index, Admin::new(channel))
    }

    async fn create_cluster(&self, name: &str) {
        let request = v1::CreateClusterRequest { name: name.into(), ..Default::default() };
        eventually("a cluster is created", async || {
            self.leader().await.1.create_cluster(request.clone()).await.is_ok()
        })
        .await;
    }

    fn node(&self) -> FakeNode {
        let tls_dir = self.lab.dir.path().join("node");
        self.authority.issue(&Identity::Node { cluster: "main".into(), name: "n0".into() }, 1, &tls_dir).unwrap();
        let (peer_address, nvme_address) = ("127.0.0.1:1".parse().unwrap(), "127.0.0.1:2".parse().unwrap());
        let config = AgentConfig {
            control_plane: self.urls.clone(),
            tls_dir,
            failure_domain: None,
            peer_address,
            nvme_address,
            reactors: 1,
        };
        let node = FakeNode { agent: Agent::start(config).unwrap(), devices: vec![device(DeviceId::random(), GIB)] };
        node.report(0, &[]);
        node
    }
}

/// The revision at which the node learns that it is online, under a later leader than that of `after`.
async fn online_under_next_leader(node: &FakeNode, after: u64) -> u64 {
    let online = |state: &DesiredState| state.map.devices.values().any(|device| device.online);
    node.desired(|state| state.revision >> 40 > after >> 40 && online(state)).await.revision
}

#[tokio::test]
async fn only_the_leader_serves_and_a_node_follows_it_from_replica_to_replica() {
    let Some(lab) = EtcdLab::start(1) else { return };
    let mut replicas = Replicas::start(lab, 3).await;
    replicas.create_cluster("main").await;
    let node = replicas.node();
    let mut revision = online_under_next_leader(&node, 0).await;

    let (leader, _) = replicas.leader().await;
    let mut follower = Admin::new(replicas.endpoints[(leader + 1) % 3].connect_lazy());
    let request = v1::CreateClusterRequest { name: "never".into(), ..Default::default() };
    eventually("the follower names the leader", async || {
        let refusal = follower.create_cluster(request.clone()).await.unwrap_err();
        assert_eq!(refusal.code(), Code::Unavailable);
        refusal.message().ends_with(replicas.urls[leader].trim_start_matches("https://"))
    })
    .await;

    for _ in 0..2 {
        let (leader, _) = replicas.leader().await;
        replicas.stops[leader] = None;
        within_patience(&mut replicas.tasks[leader]).await.unwrap().unwrap();
        let holder = replicas.lab.client().await.get("varve/leader", None).await.unwrap().take_kvs().pop();
        let name = replicas.urls[leader].trim_start_matches("https://");
        assert!(holder.is_none_or(|holder| !holder.value().ends_with(name.as_bytes())), "it stopped without resigning");
        revision = online_under_next_leader(&node, revision).await;
    }
    let clusters = replicas.leader().await.1.list_clusters(v1::ListClustersRequest {}).await.unwrap().into_inner();
    assert!(clusters.clusters.iter().map(|cluster| &cluster.name).eq(["main"]));
}

#[tokio::test]
async fn replicas_outlive_any_one_member_of_etcd_and_wait_for_a_quorum() {
    let Some(lab) = EtcdLab::start(3) else { return };
    let replicas = Replicas::start(lab, 2).await;
    replicas.create_cluster("main").await;
    let node = replicas.node();
    for member in 0..3 {
        replicas.lab.signal(member, Signal::SIGSTOP);
        replicas.create_cluster(&format!("without-{member}")).await;
        replicas.lab.signal(member, Signal::SIGCONT);
    }

    let revision = online_under_next_leader(&node, 0).await;
    replicas.lab.signal(0, Signal::SIGKILL);
    replicas.lab.signal(1, Signal::SIGSTOP);
    for endpoint in &replicas.endpoints {
        let blames_etcd = |miss| matches!(miss, Miss::Follower(reason) if reason.contains("etcd at"));
        eventually("nobody leads", async || leader::probe(endpoint).await.is_err_and(blames_etcd)).await;
    }
    replicas.lab.signal(1, Signal::SIGCONT);
    online_under_next_leader(&node, revision).await;
    replicas.create_cluster("last").await;
    let clusters = replicas.leader().await.1.list_clusters(v1::ListClustersRequest {}).await.unwrap().into_inner();
    assert_eq!(clusters.clusters.len(), 5);
}

#[tokio::test]
async fn a_replica_that_cannot_read_the_store_resigns_and_stops() {
    let Some(lab) = EtcdLab::start(1) else { return };
    let mut etcd = lab.client().await;
    eventually("etcd is up", async || etcd.put("varve/data/guard", [200], None).await.is_ok()).await;
    let mut replicas = Replicas::start(lab, 1).await;
    let failure = within_patience(&mut replicas.tasks[0]).await.unwrap().unwrap_err();
    assert!(failure.to_string().contains("run a newer Varve"), "{failure}");
    assert!(etcd.get("varve/leader", None).await.unwrap().kvs().is_empty());
}
