//! The daemon: a store, a port and the two services.

use std::{io, net::SocketAddr, path::PathBuf, sync::Arc};

use tokio::signal::unix::{SignalKind, signal};
use tonic::transport::server::{Router, TcpIncoming};
use tracing::info;
use varve_proto::{
    dial::{Credentials, DialError, KEEP_ALIVE_INTERVAL, KEEP_ALIVE_TIMEOUT, root_cause},
    limits::{MAX_ADMIN_REQUEST_BYTES, MAX_NODE_REQUEST_BYTES},
    v1::{admin_service_server::AdminServiceServer, node_service_server::NodeServiceServer},
};

use crate::{
    Identity, PlaneError,
    pki::identity_in,
    plane::Plane,
    service::{AdminApi, NodeApi},
    store::RocksStore,
};

/// Calls in flight on one connection. More wait at the caller.
const MAX_STREAMS: u32 = 256;

#[derive(Clone, Debug)]
pub struct Config {
    pub listen: SocketAddr,
    pub store_dir: PathBuf,
    /// Holds `ca.crt`, `tls.crt` and `tls.key`.
    pub tls_dir: PathBuf,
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
    #[error("the server failed: {}", root_cause(.0))]
    Serve(tonic::transport::Error),
    #[error("cannot start the runtime: {0}")]
    Runtime(io::Error),
}

pub struct Server {
    router: Router,
    incoming: TcpIncoming,
    address: SocketAddr,
}

impl Server {
    pub async fn bind(config: &Config) -> Result<Self, ServerError> {
        let credentials = Credentials::load(&config.tls_dir)?;
        if identity_in(&config.tls_dir) != Some(Identity::ControlPlane) {
            return Err(ServerError::WrongIdentity(config.tls_dir.clone()));
        }
        let mut builder = tonic::transport::Server::builder()
            .http2_keepalive_interval(Some(KEEP_ALIVE_INTERVAL))
            .http2_keepalive_timeout(Some(KEEP_ALIVE_TIMEOUT))
            .max_concurrent_streams(MAX_STREAMS)
            .tls_config(credentials.server_config())
            .map_err(|error| DialError::Tls { dir: config.tls_dir.clone(), cause: root_cause(&error) })?;

        let listen_error = |cause| ServerError::Listen { address: config.listen, cause };
        let incoming = TcpIncoming::bind(config.listen).map_err(listen_error)?.with_nodelay(Some(true));
        let address = incoming.local_addr().map_err(listen_error)?;

        let open = async { Plane::open(Arc::new(RocksStore::open(&config.store_dir)?)).await };
        let plane = open.await.map_err(|cause| ServerError::Open { dir: config.store_dir.clone(), cause })?;
        let admin = AdminServiceServer::new(AdminApi { plane: Arc::clone(&plane) });
        let router = builder
            .add_service(admin.max_decoding_message_size(MAX_ADMIN_REQUEST_BYTES))
            .add_service(NodeServiceServer::new(NodeApi { plane }).max_decoding_message_size(MAX_NODE_REQUEST_BYTES));
        Ok(Self { router, incoming, address })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves until the runtime is dropped. Every answer is durable first, so there is nothing to wind down.
    pub async fn serve(self) -> Result<(), ServerError> {
        self.router.serve_with_incoming(self.incoming).await.map_err(ServerError::Serve)
    }
}

/// Blocks until SIGTERM or SIGINT. Call it with no tokio runtime running.
pub fn run(config: &Config) -> Result<(), ServerError> {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    runtime.map_err(ServerError::Runtime)?.block_on(async {
        let mut terminate = signal(SignalKind::terminate()).map_err(ServerError::Runtime)?;
        let mut interrupt = signal(SignalKind::interrupt()).map_err(ServerError::Runtime)?;
        let server = Server::bind(config).await?;
        info!("the control plane listens on {}", server.address());
        tokio::select! {
            result = server.serve() => return result,
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        info!("stopping");
        Ok(())
    })
}
