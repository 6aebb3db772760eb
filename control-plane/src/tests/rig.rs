//! A real control plane on loopback, and nodes that are the real agent with made-up reports.

use std::{
    net::{Ipv4Addr, SocketAddr, TcpListener},
    path::PathBuf,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use tempfile::TempDir;
use tokio::{runtime::Handle, sync::oneshot, time::timeout};
use tonic::{Status, transport::Channel};
use varve_agent::{Agent, AgentConfig};
use varve_key_store::{KeyStores, Own};
use varve_pki::{Authority, Identity};
use varve_proto::{
    dial::Credentials,
    v1::{self, admin_service_client::AdminServiceClient},
};
use varve_types::*;

use super::model::{GIB, HOST, device};
use crate::{Config, Server, store::RocksStore};

pub(super) type Admin = AdminServiceClient<Channel>;

/// Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

pub(super) async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let poll = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(PATIENCE, poll).await.unwrap_or_else(|_| panic!("never happened: {what}"));
}

pub(super) async fn within_patience<T>(work: impl Future<Output = T>) -> T {
    timeout(PATIENCE, work).await.expect("it never finished")
}

pub(super) struct Rig {
    authority: Authority,
    pub(super) config: Config,
    running: Option<(oneshot::Sender<()>, thread::JoinHandle<()>, Handle)>,
    pub(super) dir: TempDir,
}

impl Rig {
    /// A control plane with one 2+1 cluster, `main`.
    pub(super) async fn new() -> Self {
        let dir = TempDir::new().unwrap();
        let (authority, _) = Authority::ensure(&dir.path().join("ca")).unwrap();
        // With a loopback address of its own, nothing takes its port while it restarts.
        let listen = SocketAddr::from((Ipv4Addr::new(127, fastrand::u8(1..), fastrand::u8(..), 1), 0));
        let key_stores = KeyStores { own: Some(Own::Folder(dir.path().join("keys"))), vault_dir: None };
        let config = Config { listen, store_dir: dir.path().join("store"), tls_dir: PathBuf::new(), key_stores };
        let mut rig = Self { authority, config, running: None, dir };
        rig.config.tls_dir = rig.issue(&Identity::ControlPlane);
        rig.start().await;
        rig.create_cluster("main").await;
        rig
    }

    pub(super) async fn start(&mut self) {
        let ((stop, stopped), (bound, address)) = (oneshot::channel(), oneshot::channel());
        let config = self.config.clone();
        let thread = thread::spawn(move || {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
                let server = Server::bind(&config).await.unwrap();
                bound.send((server.address(), Handle::current())).unwrap();
                tokio::select! {
                    result = server.serve() => panic!("the server ended: {result:?}"),
                    _ = stopped => {}
                }
            });
        });
        let (address, workers) = address.await.unwrap();
        (self.config.listen, self.running) = (address, Some((stop, thread, workers)));
    }

    /// Keeps the one thread busy that takes calls and makes decisions.
    pub(super) async fn stall(&self, span: Duration) {
        self.running.as_ref().unwrap().2.spawn(async move { thread::sleep(span) }).await.unwrap();
    }

    /// Drops every connection and task where it stands.
    pub(super) fn stop(&mut self) {
        if let Some((stop, thread, _)) = self.running.take() {
            drop(stop);
            thread.join().unwrap();
            // The threads of its connections let go of the port and the store in their own time.
            let is_free =
                || TcpListener::bind(self.config.listen).is_ok() && RocksStore::open(&self.config.store_dir).is_ok();
            let deadline = Instant::now() + PATIENCE;
            while !is_free() {
                assert!(Instant::now() < deadline, "the control plane keeps its port or its store");
                thread::sleep(Duration::from_millis(2));
            }
        }
    }

    pub(super) fn url(&self) -> String {
        format!("https://{}", self.config.listen)
    }

    pub(super) fn issue(&self, identity: &Identity) -> PathBuf {
        let dir = self.dir.path().join(identity.to_string().replace('/', "_"));
        if !dir.exists() {
            self.authority.issue(identity, 1, &dir).unwrap();
        }
        dir
    }

    pub(super) fn channel(&self, identity: &Identity) -> Channel {
        Credentials::load(&self.issue(identity)).unwrap().endpoint(&self.url()).unwrap().connect_lazy()
    }

    pub(super) fn admin(&self) -> Admin {
        Admin::new(self.channel(&Identity::Admin { name: "root".into() }))
    }

    pub(super) fn agent_config(&self, cluster: &str, name: &str) -> AgentConfig {
        AgentConfig {
            control_plane: vec![self.url()],
            tls_dir: self.issue(&Identity::Node { cluster: cluster.into(), name: name.into() }),
            failure_domain: None,
            peer_address: "127.0.0.1:1".parse().unwrap(),
            nvme_address: "[::1]:4420".parse().unwrap(),
            reactors: 1,
        }
    }

    pub(super) async fn create_cluster(&self, name: &str) {
        self.admin()
            .create_cluster(v1::CreateClusterRequest { name: name.into(), ..Default::default() })
            .await
            .unwrap();
    }

    /// Returns once it is online, with one device.
    pub(super) async fn node(&self, cluster: &str, name: &str) -> FakeNode {
        let agent = Agent::start(self.agent_config(cluster, name)).unwrap();
        let node = FakeNode { agent, devices: vec![device(DeviceId::random(), GIB)] };
        node.report(0, &[]);
        node.desired(|state| state.map.devices.get(&node.devices[0].id).is_some_and(|device| device.online)).await;
        node
    }

    /// Named `n0`, `n1` and so on. The first volume's head is `n0`.
    pub(super) async fn nodes(&self, count: usize) -> Vec<FakeNode> {
        let mut nodes = Vec::new();
        for number in 0..count {
            nodes.push(self.node("main", &format!("n{number}")).await);
        }
        nodes
    }

    pub(super) async fn create(&self, name: &str) -> VolumeId {
        let response = self.admin().create_volume(new_volume(name)).await.unwrap().into_inner();
        response.volume.unwrap().id.parse().unwrap()
    }

    pub(super) async fn volume(&self, name: &str) -> v1::Volume {
        let request = v1::GetVolumeRequest { cluster: "main".into(), name: name.into() };
        self.admin().get_volume(request).await.unwrap().into_inner()
    }

    pub(super) async fn status(&self) -> v1::ClusterStatus {
        self.admin().get_status(v1::GetStatusRequest { cluster: "main".into() }).await.unwrap().into_inner()
    }

    pub(super) async fn publish(&self, name: &str, timeout_ms: u32) -> Result<v1::Volume, Status> {
        let (cluster, timeout_ms) = ("main".into(), Some(timeout_ms));
        let request = v1::PublishVolumeRequest {
            cluster,
            name: name.into(),
            host_nqn: HOST.into(),
            timeout_ms,
            ..Default::default()
        };
        Ok(self.admin().publish_volume(request).await?.into_inner().volume.unwrap())
    }

    pub(super) async fn unpublish(&self, name: &str, timeout_ms: u32) -> Result<v1::UnpublishVolumeResponse, Status> {
        let (cluster, timeout_ms) = ("main".into(), Some(timeout_ms));
        let request = v1::UnpublishVolumeRequest {
            cluster,
            name: name.into(),
            host_nqn: HOST.into(),
            timeout_ms,
            ..Default::default()
        };
        Ok(self.admin().unpublish_volume(request).await?.into_inner())
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.stop();
    }
}

pub(super) fn new_volume(name: &str) -> v1::CreateVolumeRequest {
    v1::CreateVolumeRequest { cluster: "main".into(), name: name.into(), size_bytes: GIB, ..Default::default() }
}

pub(super) struct FakeNode {
    pub(super) agent: Agent,
    pub(super) devices: Vec<DeviceReport>,
}

impl FakeNode {
    pub(super) async fn desired(&self, wanted: impl Fn(&DesiredState) -> bool) -> Arc<DesiredState> {
        let mut states = self.agent.desired();
        let state = timeout(PATIENCE, states.wait_for(|state| state.as_deref().is_some_and(&wanted))).await;
        state.expect("the desired state never came").unwrap().clone().unwrap()
    }

    pub(super) fn report(&self, applied_revision: u64, heads: &[(VolumeId, HeadState)]) {
        let stats = VolumeStats { live_bytes: 4096, ..VolumeStats::default() };
        let heads =
            heads.iter().cloned().map(|(volume, state)| HeadReport { volume, state, stats, progress: None }).collect();
        self.agent.report(NodeReport {
            applied_revision,
            devices: self.devices.clone(),
            heads,
            ..NodeReport::default()
        });
    }

    pub(super) async fn open(&self, volume: VolumeId) -> EpochGrant {
        let grant = self.agent.grant_epoch(volume, &[]).await.unwrap();
        let activation = Activation { volume, epoch: grant.epoch, recovered: grant.predecessor.epoch() };
        self.agent.activate(activation).await.unwrap();
        grant
    }

    /// Confirms every desired state, with these heads, for as long as `call` takes.
    pub(super) async fn confirming<T>(&self, heads: &[(VolumeId, HeadState)], call: impl Future<Output = T>) -> T {
        let confirm = async {
            let mut revision = 0;
            loop {
                revision = self.desired(|state| state.revision > revision).await.revision;
                self.report(revision, heads);
            }
        };
        tokio::select! {
            result = call => result,
            never = confirm => never,
        }
    }
}
