//! A blocking client of the admin service, which follows the leader from replica to replica.

use std::{
    error::Error,
    ops::ControlFlow,
    sync::Mutex,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail};
use tokio::{runtime::Runtime, time::timeout};
use tonic::{
    Code, Response, Status,
    transport::{Channel, Endpoint},
};
use varve_proto::{
    dial::explain,
    leader::{self, Miss},
    limits::MAX_RESPONSE_BYTES,
    v1::{self, admin_service_client::AdminServiceClient},
};

use crate::{Globals, config::ClientConfig};

pub(crate) type Admin = AdminServiceClient<Channel>;

/// On top of the time that a call is asked to wait for a head. A dead control plane is noticed sooner, by keep-alive.
const CALL_DEADLINE: Duration = Duration::from_secs(60);
/// Time for etcd to elect its leader and then for the replicas to elect theirs, several times over.
const ELECTION_DEADLINE: Duration = Duration::from_secs(20);
/// How often a call is sent again after its control plane failed under it. The API makes every call safe to repeat.
const REPEATS: usize = 4;

pub(crate) struct Client {
    replicas: Vec<Endpoint>,
    /// The connection to the leader.
    admin: Mutex<Admin>,
    /// It has a thread of its own, which answers the control plane's pings between calls.
    runtime: Runtime,
    /// Empty for the only cluster.
    cluster: String,
}

impl Client {
    pub(crate) fn connect(globals: &Globals) -> Result<Self> {
        let mut config = ClientConfig::find(globals.config.as_deref())?;
        config.cluster = globals.cluster.clone().or(config.cluster);
        Self::with_config(&config)
    }

    pub(crate) fn with_config(config: &ClientConfig) -> Result<Self> {
        let replicas = config.endpoints()?;
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let admin = Mutex::new(runtime.block_on(find_leader(&replicas))?);
        Ok(Self { replicas, admin, runtime, cluster: config.cluster.clone().unwrap_or_default() })
    }

    /// For the `cluster` field of a request.
    pub(crate) fn cluster(&self) -> String {
        self.cluster.clone()
    }

    /// Makes one call, as in `client.call(Admin::get_status, request)`.
    pub(crate) fn call<Q: Clone, R>(
        &self,
        method: impl AsyncFn(&mut Admin, Q) -> Result<Response<R>, Status>,
        request: Q,
    ) -> Result<R> {
        self.call_waiting(Duration::ZERO, method, request)
    }

    fn call_waiting<Q: Clone, R>(
        &self,
        wait: Duration,
        method: impl AsyncFn(&mut Admin, Q) -> Result<Response<R>, Status>,
        request: Q,
    ) -> Result<R> {
        let mut repeats = 0;
        let mut admin = self.admin.lock().expect("no call panics");
        loop {
            let call = async { timeout(wait + CALL_DEADLINE, method(&mut admin, request.clone())).await };
            let status = match self.runtime.block_on(call) {
                Ok(Ok(response)) => return Ok(response.into_inner()),
                Ok(Err(status)) => status,
                Err(_) => bail!("the control plane did not answer in time; the command is safe to repeat"),
            };
            let failure = match status.source() {
                Some(_) => format!("the connection to the control plane broke ({})", explain(&status)),
                None if status.code() == Code::Unavailable => explain(&status),
                None => bail!(explain(&status)),
            };
            if repeats == REPEATS {
                bail!("{failure}; the command is safe to repeat");
            }
            repeats += 1;
            *admin = self.runtime.block_on(find_leader(&self.replicas)).context(failure)?;
        }
    }

    pub(crate) fn status(&self) -> Result<v1::ClusterStatus> {
        self.call(Admin::get_status, v1::GetStatusRequest { cluster: self.cluster() })
    }

    pub(crate) fn nodes(&self) -> Result<Vec<v1::Node>> {
        Ok(self.call(Admin::list_nodes, v1::ListNodesRequest { cluster: self.cluster() })?.nodes)
    }

    pub(crate) fn volume(&self, name: &str) -> Result<v1::Volume> {
        self.call(Admin::get_volume, v1::GetVolumeRequest { cluster: self.cluster(), name: name.into() })
    }

    pub(crate) fn volumes(&self) -> Result<Vec<v1::Volume>> {
        all_pages(|page_token| {
            let page =
                self.call(Admin::list_volumes, v1::ListVolumesRequest { cluster: self.cluster(), page_token })?;
            Ok((page.volumes, page.next_page_token))
        })
    }

    pub(crate) fn groups(&self) -> Result<Vec<v1::Group>> {
        all_pages(|page_token| {
            let page = self.call(Admin::list_groups, v1::ListGroupsRequest { cluster: self.cluster(), page_token })?;
            Ok((page.groups, page.next_page_token))
        })
    }

    /// Returns once the host can connect to the volume's `exports`.
    pub(crate) fn publish(&self, name: &str, host_nqn: &str, wait: Duration) -> Result<v1::Volume> {
        let (cluster, timeout_ms) = (self.cluster(), Some(wait.as_millis().try_into()?));
        let request = v1::PublishVolumeRequest { cluster, name: name.into(), host_nqn: host_nqn.into(), timeout_ms };
        present(self.call_waiting(wait, Admin::publish_volume, request)?.volume)
    }

    pub(crate) fn unpublish(&self, name: &str, host_nqn: &str, wait: Duration) -> Result<v1::UnpublishVolumeResponse> {
        let (cluster, timeout_ms) = (self.cluster(), Some(wait.as_millis().try_into()?));
        let request = v1::UnpublishVolumeRequest { cluster, name: name.into(), host_nqn: host_nqn.into(), timeout_ms };
        self.call_waiting(wait, Admin::unpublish_volume, request)
    }
}

/// Gives up once every replica has failed, unless one has spoken up as a follower: then an election may be under way.
async fn find_leader(replicas: &[Endpoint]) -> Result<Admin> {
    let (began, mut misses, mut has_follower) = (Instant::now(), vec![None; replicas.len()], false);
    let found = leader::find(replicas, |index, miss| {
        has_follower |= matches!(miss, Miss::Follower(_));
        misses[index] = Some(format!("{}: {miss}", replicas[index].uri().to_string().trim_end_matches('/')));
        if misses.contains(&None) || (has_follower && began.elapsed() < ELECTION_DEADLINE) {
            return ControlFlow::Continue(());
        }
        let misses: Vec<_> = misses.iter().flatten().map(String::as_str).collect();
        ControlFlow::Break(anyhow!("cannot reach the control plane at {}", misses.join("; nor at ")))
    });
    Ok(Admin::new(found.await?.1).max_decoding_message_size(MAX_RESPONSE_BYTES))
}

/// A part of an answer that protobuf makes optional and the API does not.
pub(crate) fn present<T>(field: Option<T>) -> Result<T> {
    field.context("the control plane's answer is incomplete")
}

fn all_pages<T>(page: impl Fn(String) -> Result<(Vec<T>, String)>) -> Result<Vec<T>> {
    let (mut items, mut token) = page(String::new())?;
    while !token.is_empty() {
        let (more, next) = page(token)?;
        items.extend(more);
        token = next;
    }
    Ok(items)
}
