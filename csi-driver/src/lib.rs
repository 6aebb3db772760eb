//! The CSI driver. Its controller plugin keeps its records in VolumeStates. Its node plugin keeps none: all that it
//! needs to know is in the kernel and the control plane, so it can be replaced at any moment.

pub mod addons;
mod attributes;
mod capability;
mod controller;
mod handle;
mod identity;
mod node;
mod parameters;
mod reduction;
mod services;
mod turns;

use std::{
    fs, io,
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
    sync::Arc,
};

pub use handle::{Handle, host_nqn};
use tokio::{
    net::UnixListener,
    signal::unix::{SignalKind, signal},
};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Response, Status, service::Routes, transport::Server};
use varve_proto::{
    admin::Client,
    dial::{DialError, Directory, root_cause},
};

use crate::v1::{
    controller_server::ControllerServer, group_controller_server::GroupControllerServer,
    identity_server::IdentityServer, node_server::NodeServer, snapshot_metadata_server::SnapshotMetadataServer,
};

/// Generated from `csi.proto`.
pub mod v1 {
    tonic::include_proto!("csi.v1");
}

type Reply<T> = Result<Response<T>, Status>;

/// The topology key whose value is the worker's name.
const WORKER_KEY: &str = "topology.varve.io/worker";
/// The topology key that workers with dm-vdo have, as `true`.
const VDO_KEY: &str = "topology.varve.io/vdo";
const ZONE_KEY: &str = "topology.kubernetes.io/zone";
const REGION_KEY: &str = "topology.kubernetes.io/region";

pub struct Config {
    pub socket: PathBuf,
    pub driver_name: String,
    pub control_plane: Directory,
    /// Serves the controller service, with the StorageNodes of this namespace.
    pub controller: Option<String>,
    /// Serves the node service, as this worker.
    pub node: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum DriverError {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error("cannot reach Kubernetes: {0}")]
    Kubernetes(Box<kube::Error>),
    #[error("{}", .0.message())]
    Worker(Status),
    #[error("cannot serve on {}: {cause}", path.display())]
    Serve { path: PathBuf, cause: String },
    #[error("cannot start the runtime: {0}")]
    Runtime(io::Error),
}

/// Blocks until SIGTERM or SIGINT. Every call is safe to cut short, so it waits for none.
pub fn run(config: Config) -> Result<(), DriverError> {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    let runtime = runtime.map_err(DriverError::Runtime)?;
    let outcome = runtime.block_on(async {
        let mut terminate = signal(SignalKind::terminate()).map_err(DriverError::Runtime)?;
        tokio::select! {
            outcome = serve(config) => outcome,
            _ = terminate.recv() => Ok(()),
            _ = tokio::signal::ctrl_c() => Ok(()),
        }
    });
    // A thread may be waiting for a volume that has no path.
    runtime.shutdown_background();
    outcome
}

async fn serve(Config { socket, driver_name, control_plane, controller, node }: Config) -> Result<(), DriverError> {
    let client = Client::new(control_plane)?;
    let kubernetes = kube::Client::try_default().await.map_err(|error| DriverError::Kubernetes(error.into()))?;
    let mut routes = Routes::new(IdentityServer::new(identity::Identity { driver_name: driver_name.clone() }));
    if let Some(namespace) = controller {
        let plugin = Arc::new(controller::Plugin::start(client.clone(), kubernetes.clone(), &namespace));
        routes = routes.add_service(ControllerServer::from_arc(plugin.clone()));
        routes = routes.add_service(SnapshotMetadataServer::from_arc(plugin.clone()));
        routes = routes.add_service(GroupControllerServer::from_arc(plugin));
        routes = routes
            .add_service(addons::identity::identity_server::IdentityServer::new(identity::Identity { driver_name }));
        routes = routes.add_service(addons::replication::controller_server::ControllerServer::new(addons::Replicator(
            client.clone(),
        )));
    }
    if let Some(worker) = node {
        let plugin = node::Plugin::start(client, kubernetes, worker).map_err(DriverError::Worker)?;
        routes = routes.add_service(NodeServer::new(plugin));
    }
    let failed = |cause| DriverError::Serve { path: socket.clone(), cause };
    let listener = listen(&socket).map_err(|error| failed(error.to_string()))?;
    let _shown = varve_monitor::show(());
    tracing::info!("serving on {}", socket.display());
    let server = Server::builder().add_routes(routes).serve_with_incoming(UnixListenerStream::new(listener));
    server.await.map_err(|error| failed(root_cause(&error)))
}

/// A socket that is there is a predecessor's.
fn listen(socket: &Path) -> io::Result<UnixListener> {
    if fs::symlink_metadata(socket).is_ok_and(|metadata| metadata.file_type().is_socket()) {
        fs::remove_file(socket)?;
    }
    UnixListener::bind(socket)
}

fn required<'a>(field: &str, value: &'a str) -> Result<&'a str, Status> {
    if value.is_empty() { Err(Status::invalid_argument(format!("{field} is missing"))) } else { Ok(value) }
}

fn signed(bytes: u64) -> i64 {
    bytes.try_into().unwrap_or(i64::MAX)
}

/// A write that lost a race is ABORTED, so that the whole call is made again on what is true by then.
fn from_kubernetes(error: kube::Error) -> Status {
    match error {
        kube::Error::Api(status) if status.code == 409 => Status::aborted(status.message),
        kube::Error::Api(status) => Status::unavailable(format!("Kubernetes refuses: {}", status.message)),
        other => Status::unavailable(format!("cannot reach Kubernetes: {other}")),
    }
}
