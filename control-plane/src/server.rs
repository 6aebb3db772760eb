//! The daemon: a store, a port and the services.

use std::{io, net::SocketAddr, path::PathBuf, sync::Arc};

use tokio::runtime::Builder;
use tonic::{
    Request, Response, Status,
    service::{Routes, interceptor::InterceptedService},
};
use tracing::info;
use varve_key_store::KeyStores;
use varve_proto::{
    dial::{DialError, root_cause},
    levels,
    limits::{MAX_ADMIN_REQUEST_BYTES, MAX_NODE_REQUEST_BYTES},
    stop::stop_signal,
    v1::{
        self,
        admin_service_server::AdminServiceServer,
        node_service_server::NodeServiceServer,
        partner_service_server::PartnerServiceServer,
        replica_service_server::{ReplicaService, ReplicaServiceServer},
    },
};

use crate::{
    PlaneError, Replica, ReplicaConfig,
    keeper::Keeper,
    plane::Plane,
    port::Port,
    protect::Protector,
    runtimes::runtime,
    service::{AdminApi, NodeApi, Rates, partner::PartnerApi},
    showing, steering,
    store::{EtcdConfigError, RocksStore},
};

#[derive(Clone, Debug)]
pub struct Config {
    pub listen: SocketAddr,
    pub store_dir: PathBuf,
    /// Holds `ca.crt`, `tls.crt` and `tls.key`.
    pub tls_dir: PathBuf,
    pub key_stores: KeyStores,
}

#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    #[error(transparent)]
    Credentials(#[from] DialError),
    #[error("the certificate in {} is not a control plane's", .0.display())]
    WrongIdentity(PathBuf),
    #[error("cannot listen on {address}: {cause}")]
    Listen { address: SocketAddr, cause: io::Error },
    #[error("cannot open {}: {cause}", dir.display())]
    Open { dir: PathBuf, cause: PlaneError },
    #[error(transparent)]
    Etcd(#[from] EtcdConfigError),
    #[error("cannot use the state in etcd: {0}")]
    Load(PlaneError),
    #[error("the server failed: {}", root_cause(.0))]
    Serve(tonic::transport::Error),
    #[error("cannot start the runtime: {0}")]
    Runtime(io::Error),
}

/// A control plane by itself, on the embedded store.
pub struct Server {
    port: Port,
    plane: Arc<Plane>,
    key_stores: KeyStores,
}

impl Server {
    pub async fn bind(config: &Config) -> Result<Self, ServerError> {
        let port = Port::bind(config.listen, &config.tls_dir)?;
        let open = async { Plane::open(Arc::new(RocksStore::open(&config.store_dir)?)).await };
        let plane = open.await.map_err(|cause| ServerError::Open { dir: config.store_dir.clone(), cause })?;
        Ok(Self { port, plane, key_stores: config.key_stores.clone() })
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// Serves until the runtime is dropped. Every answer is durable first, so there is nothing to wind down.
    pub async fn serve(self) -> Result<(), ServerError> {
        match self.port.serve(routes(self.plane, self.key_stores), || Ok(())).await? {}
    }
}

/// Also starts to steer, to keep keys, to back up, to replicate and to show its state, for as long as the runtime lasts.
pub(crate) fn routes(plane: Arc<Plane>, key_stores: KeyStores) -> Routes {
    tokio::spawn(steering::run(Arc::clone(&plane)));
    tokio::spawn(showing::run(Arc::clone(&plane)));
    let keeper = Keeper::new(Arc::clone(&plane), key_stores);
    tokio::spawn(Arc::clone(&keeper).run());
    let protector = Protector::new(Arc::clone(&plane), Arc::clone(&keeper));
    tokio::spawn(Arc::clone(&protector).run());
    let rates = Arc::new(Rates::new());
    tokio::spawn(Arc::clone(&rates).sweep());
    let paced = move |request| rates.admit(&request).map(|()| request);
    let partner = PartnerServiceServer::new(PartnerApi(Arc::clone(&protector)))
        .max_decoding_message_size(MAX_ADMIN_REQUEST_BYTES);
    let admin = AdminApi { plane: Arc::clone(&plane), keeper, protector, watchers: Default::default() };
    let admin = AdminServiceServer::new(admin).max_decoding_message_size(MAX_ADMIN_REQUEST_BYTES);
    let node = NodeServiceServer::new(NodeApi::new(plane)).max_decoding_message_size(MAX_NODE_REQUEST_BYTES);
    // A probe costs nothing, and a refusal would make the leader look like a follower.
    Routes::new(InterceptedService::new(admin, paced.clone()))
        .add_service(InterceptedService::new(node, paced.clone()))
        .add_service(InterceptedService::new(partner, paced))
        .add_service(ReplicaServiceServer::new(Leading).max_decoding_message_size(MAX_ADMIN_REQUEST_BYTES))
}

/// Only a leader has routes, so a probe that gets this far has its answer.
struct Leading;

#[tonic::async_trait]
impl ReplicaService for Leading {
    async fn probe(&self, request: Request<v1::ProbeRequest>) -> Result<Response<v1::ProbeResponse>, Status> {
        levels::answer(request.get_ref()).map(Response::new)
    }
}

/// Blocks until SIGTERM or SIGINT. Call it with no tokio runtime running.
pub fn run(config: &Config) -> Result<(), ServerError> {
    runtime()?.block_on(async {
        let stop = until_stopped()?;
        let server = Server::bind(config).await?;
        info!("the control plane listens on {}", server.address());
        tokio::select! {
            result = server.serve() => result,
            () = stop => Ok(()),
        }
    })
}

/// Like [`run`], as one of several replicas.
pub fn run_replica(config: &ReplicaConfig) -> Result<(), ServerError> {
    Builder::new_current_thread().enable_all().build().map_err(ServerError::Runtime)?.block_on(async {
        let stop = until_stopped()?;
        let replica = Replica::bind(config).await?;
        info!("the replica listens on {}", replica.address());
        replica.serve(stop).await
    })
}

fn until_stopped() -> Result<impl Future<Output = ()>, ServerError> {
    let stop = stop_signal().map_err(ServerError::Runtime)?;
    Ok(async move {
        stop.await;
        info!("stopping");
    })
}
