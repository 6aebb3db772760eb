//! The CSI driver. Its controller plugin keeps its records in VolumeStates. Its node plugin keeps none: all that it
//! needs to know is in the kernel and the control plane, so it can be replaced at any moment.

/// Runs a method of the controller in the turn of the volume that a field of the request names.
macro_rules! in_turn {
    ($plugin:ident.$method:ident($request:ident.$field:ident)) => {{
        let (controller, request) = ($plugin.controller.clone(), $request.into_inner());
        $plugin
            .turns
            .run(stringify!($method), request.$field.clone(), async move { controller.$method(request).await })
            .await
    }};
}

pub mod addons;
mod attributes;
mod capability;
mod claims;
mod controller;
mod fencing;
mod handle;
mod identity;
mod node;
mod parameters;
mod pillar;
mod reduction;
mod services;
mod sizes;

use std::{
    fs, io,
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
    sync::Arc,
};

pub use handle::{Handle, host_nqn};
pub use pillar::export as pillar_export;
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Response, Status, service::Routes, transport::Server};
use varve_crds::names::WORKER_KEY;
use varve_proto::{
    admin::Client,
    dial::{DialError, Directory, root_cause},
    stop::stop_signal,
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

/// The topology key that workers with dm-vdo have, as `true`.
const VDO_KEY: &str = "topology.varve.io/vdo";
const ZONE_KEY: &str = "topology.kubernetes.io/zone";
const REGION_KEY: &str = "topology.kubernetes.io/region";

pub struct Config {
    pub socket: PathBuf,
    pub driver_name: String,
    pub backing: Backing,
    /// Serves the controller service, with the StorageNodes of this namespace.
    pub controller: Option<String>,
    /// Serves the node service, as this worker.
    pub node: Option<String>,
}

/// Where the driver's volumes are.
pub enum Backing {
    Clusters {
        control_plane: Directory,
        /// The namespace of the NFSExports. Without one there are no shared filesystems.
        exports: Option<String>,
    },
    /// The controller shows the agents the admin's identity in this folder.
    PillarAgents { tls_dir: PathBuf },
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
        let stop = stop_signal().map_err(DriverError::Runtime)?;
        tokio::select! {
            outcome = serve(config) => outcome,
            () = stop => Ok(()),
        }
    });
    // A thread may be waiting for a volume that has no path.
    runtime.shutdown_background();
    outcome
}

async fn serve(Config { socket, driver_name, backing, controller, node }: Config) -> Result<(), DriverError> {
    let kubernetes = kube::Client::try_default().await.map_err(|error| DriverError::Kubernetes(error.into()))?;
    let has_cluster_volumes = matches!(backing, Backing::Clusters { .. });
    let identity = || identity::Identity { driver_name: driver_name.clone(), has_cluster_volumes };
    let mut routes = Routes::new(IdentityServer::new(identity()));
    let node = match backing {
        Backing::Clusters { control_plane, exports } => {
            let (client, exports) =
                (Client::new(control_plane)?, exports.map(|it| kube::Api::namespaced(kubernetes.clone(), &it)));
            if let Some(namespace) = controller {
                let plugin = Arc::new(controller::Plugin::start(
                    client.clone(),
                    kubernetes.clone(),
                    &namespace,
                    exports.clone(),
                ));
                routes = routes
                    .add_service(ControllerServer::from_arc(plugin.clone()))
                    .add_service(SnapshotMetadataServer::from_arc(plugin.clone()))
                    .add_service(GroupControllerServer::from_arc(plugin))
                    .add_service(addons::identity::identity_server::IdentityServer::new(identity()))
                    .add_service(addons::replication::controller_server::ControllerServer::new(addons::Replicator(
                        client.clone(),
                    )));
            }
            node.map(|worker| node::Plugin::for_clusters(client, kubernetes, worker, exports))
        }
        Backing::PillarAgents { tls_dir } => {
            if controller.is_some() {
                routes = routes.add_service(ControllerServer::new(pillar::Plugin::start(kubernetes.clone(), tls_dir)?));
            }
            node.map(|worker| node::Plugin::for_pillar_agents(kubernetes, worker))
        }
    };
    if let Some(plugin) = node {
        routes = routes.add_service(NodeServer::new(plugin.map_err(DriverError::Worker)?));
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

/// For calls that have nothing to do if the volume is not there.
fn unless_gone<T>(outcome: Result<T, Status>) -> Result<Option<T>, Status> {
    match outcome {
        Err(status) if status.code() == tonic::Code::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

async fn check_worker(kubernetes: &kube::Client, worker: &str) -> Result<(), Status> {
    let workers = kube::Api::<k8s_openapi::api::core::v1::Node>::all(kubernetes.clone());
    let found = workers.get_metadata_opt(worker).await.map_err(from_kubernetes)?;
    found.map(drop).ok_or_else(|| Status::not_found(format!("there is no worker {worker}")))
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
