//! A storage node's connection to the control plane, in domain types only.
//!
//! - The agent runs on a thread of its own, which ends with the last clone of the [`Agent`].
//! - Its futures need no particular executor. Dropping one does not take back a call that was sent.
//! - A call is sent at most once, so that [`AuthorityError::Refused`] is the truth about it.

mod session;

use std::{io, net::SocketAddr, path::PathBuf, sync::Arc, thread};

use tokio::{runtime, sync::watch};
use tonic::{Code, Response, Status};
use varve_proto::{
    ConvertError, NodeHello,
    dial::{DialError, Directory, explain},
    limits::MAX_ROOT_BYTES,
    v1,
};
use varve_types::timing::CALL_DEADLINE;
use varve_types::{
    Activation, AuthorityError, DesiredState, DeviceId, Epoch, EpochGrant, NodeReport, SurveyPage, VolumeId,
};

use crate::session::{Client, Dialer};

#[derive(Clone, Debug)]
pub struct AgentConfig {
    /// The URL of each replica.
    pub control_plane: Vec<String>,
    /// Holds `ca.crt`, `tls.crt` and `tls.key`. The certificate names the node and its cluster.
    pub tls_dir: PathBuf,
    pub failure_domain: Option<String>,
    pub peer_address: SocketAddr,
    pub nvme_address: SocketAddr,
    pub reactors: u8,
}

#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error(transparent)]
    Config(#[from] ConvertError),
    #[error("cannot start the agent's thread: {0}")]
    Thread(io::Error),
}

#[derive(Clone)]
pub struct Agent {
    runtime: runtime::Handle,
    report: watch::Sender<Option<NodeReport>>,
    desired: watch::Receiver<Option<Arc<DesiredState>>>,
    /// Set while a session is up.
    client: watch::Receiver<Option<Client>>,
}

impl Agent {
    /// Checks the configuration and starts dialling. It does not wait for the control plane.
    pub fn start(config: AgentConfig) -> Result<Self, AgentError> {
        let AgentConfig { control_plane, tls_dir, failure_domain, peer_address, nvme_address, reactors } = config;
        let hello = v1::Hello::from(&NodeHello { failure_domain, peer_address, nvme_address, reactors });
        // What the control plane would refuse at every dial is better refused once, here.
        NodeHello::try_from(hello.clone())?;
        let directory = Directory::Folder { urls: control_plane, tls_dir };
        let endpoints = directory.endpoints()?;

        let (report, reports) = watch::channel(None);
        let (desired_sender, desired) = watch::channel(None);
        let (client_sender, client) = watch::channel(None);
        let dialer = Dialer { directory, hello, reports, desired: desired_sender, client: client_sender };

        let runtime = runtime::Builder::new_current_thread().enable_all().build().map_err(AgentError::Thread)?;
        let handle = runtime.handle().clone();
        thread::Builder::new()
            .name("varve-agent".into())
            .spawn(move || runtime.block_on(dialer.run(endpoints)))
            .map_err(AgentError::Thread)?;
        Ok(Self { runtime: handle, report, desired, client })
    }

    /// `None` until the control plane is first reached. After that the last state stays, connected or not.
    pub fn desired(&self) -> watch::Receiver<Option<Arc<DesiredState>>> {
        self.desired.clone()
    }

    /// Never blocks. The latest report is sent if it differs from the one before, and again after every redial.
    pub fn report(&self, report: NodeReport) {
        self.report.send_if_modified(|last| replace_if_different(last, report));
    }

    pub fn last_report(&self) -> Option<NodeReport> {
        self.report.borrow().clone()
    }

    pub fn is_connected(&self) -> bool {
        self.client.borrow().is_some()
    }

    pub fn grant_epoch(
        &self,
        volume: VolumeId,
        avoid: &[DeviceId],
    ) -> impl Future<Output = Result<EpochGrant, AuthorityError>> + Send + use<> {
        let avoid = avoid.iter().map(|device| device.to_bytes().into()).collect();
        let request = v1::GrantEpochRequest { volume: volume.to_bytes().into(), avoid };
        let call = self.call(|mut client| async move { client.grant_epoch(request).await });
        async move {
            let unreadable = |error| AuthorityError::Unreachable(format!("its grant is unreadable: {error}"));
            call.await?.try_into().map_err(unreadable)
        }
    }

    /// Succeeds again when repeated.
    pub fn activate(&self, activation: Activation) -> impl Future<Output = Result<(), AuthorityError>> + Send + use<> {
        let request = v1::ActivateEpochRequest::from(activation);
        let call = self.call(|mut client| async move { client.activate_epoch(request).await });
        async move { call.await.map(drop) }
    }

    /// Succeeds again when repeated with the same root, which has at most 256 KiB.
    pub fn close_volume(
        &self,
        volume: VolumeId,
        epoch: Epoch,
        root: Vec<u8>,
    ) -> impl Future<Output = Result<(), AuthorityError>> + Send + use<> {
        let root_bytes = root.len();
        let request = v1::CloseEpochRequest { volume: volume.to_bytes().into(), epoch: epoch.0, root };
        let call = self.call(|mut client| async move { client.close_epoch(request).await });
        async move {
            if root_bytes > MAX_ROOT_BYTES {
                let reason = format!("a root has at most {MAX_ROOT_BYTES} bytes, not {root_bytes}");
                return Err(AuthorityError::Refused(reason));
            }
            call.await.map(drop)
        }
    }

    pub fn tell(&self, page: &SurveyPage) -> impl Future<Output = Result<(), AuthorityError>> + Send + use<> {
        let request = v1::SurveyPage::from(page);
        let call = self.call(|mut client| async move { client.tell_survey(request).await });
        async move { call.await.map(drop) }
    }

    /// Runs `send` on the agent's thread once the returned future is polled and a session is up.
    fn call<T, F, S>(&self, send: S) -> impl Future<Output = Result<T, AuthorityError>> + Send + use<T, F, S>
    where
        T: Send + 'static,
        F: Future<Output = Result<Response<T>, Status>> + Send + 'static,
        S: FnOnce(Client) -> F + Send + 'static,
    {
        let (runtime, mut clients) = (self.runtime.clone(), self.client.clone());
        let unreachable = |reason: &str| AuthorityError::Unreachable(reason.to_owned());
        let attempt = async move {
            let deadline = tokio::time::Instant::now() + CALL_DEADLINE;
            let connected = async { clients.wait_for(Option::is_some).await.ok().and_then(|client| client.clone()) };
            let client = tokio::time::timeout_at(deadline, connected).await.ok().flatten();
            let client = client.ok_or_else(|| unreachable("this node is not connected to it"))?;
            match tokio::time::timeout_at(deadline, send(client)).await {
                Ok(answer) => answer.map(Response::into_inner).map_err(|status| authority_error(&status)),
                Err(_) => Err(unreachable("the call timed out")),
            }
        };
        async move { runtime.spawn(attempt).await.unwrap_or_else(|_| Err(unreachable("the agent has stopped"))) }
    }
}

/// Only the codes that the API reserves for "nothing changed" count as a refusal.
fn authority_error(status: &Status) -> AuthorityError {
    match status.code() {
        Code::FailedPrecondition | Code::NotFound | Code::InvalidArgument | Code::PermissionDenied => {
            AuthorityError::Refused(explain(status))
        }
        _ => AuthorityError::Unreachable(explain(status)),
    }
}

fn replace_if_different<T: PartialEq>(slot: &mut Option<T>, value: T) -> bool {
    let differs = slot.as_ref() != Some(&value);
    if differs {
        *slot = Some(value);
    }
    differs
}
