//! The agent for LVM and ZFS pools that exist: it makes volumes in them, and exports those through Varve's target.
//!
//! - It changes, exports and deletes only volumes that carry its mark.
//! - An export is on disk before it is in force, so it returns after a restart without any caller.
//! - A write is durable in its volume when it completes.

mod agent;
mod config;
mod lvm;
mod pool;
mod records;
mod service;
mod zfs;

use std::{
    io,
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::net::TcpListener;
use tonic::transport::Server;
use varve_pki::{Identity, identity_in};
use varve_proto::{
    dial::{Credentials, DialError, root_cause},
    incoming::{self, Bounds},
    limits::MAX_ADMIN_REQUEST_BYTES,
    pools::pool_service_server::PoolServiceServer,
    stop::stop_signal,
};

use crate::{agent::Agent, service::Service};

/// Calls in flight on one connection.
const MAX_STREAMS: u32 = 64;
/// Its callers are the operator and the CSI controller.
const CONNECTIONS: Bounds = Bounds { total: 1024, per_address: 256 };
const CERTIFICATE_CHECK_INTERVAL: Duration = Duration::from_secs(600);

pub struct Config {
    pub listen: SocketAddr,
    pub tls_dir: PathBuf,
    pub state_dir: PathBuf,
    /// A list in YAML or JSON.
    pub backends: String,
}

#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    #[error("--backends: {0}")]
    Backends(String),
    #[error("{} holds no agent's certificate: use `varve cert issue pillar-agent`", .0.display())]
    WrongIdentity(PathBuf),
    #[error("cannot use {}: {cause}", path.display())]
    Records { path: PathBuf, cause: io::Error },
    #[error("cannot serve on {address}: {cause}")]
    Serve { address: SocketAddr, cause: String },
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error(transparent)]
    Target(#[from] varve_node::NodeError),
    #[error("cannot start the runtime: {0}")]
    Runtime(io::Error),
}

/// Blocks until SIGTERM or SIGINT.
pub fn run(Config { listen, tls_dir, state_dir, backends }: Config) -> Result<(), AgentError> {
    let pools = config::parse(&backends).map_err(AgentError::Backends)?;
    Credentials::load(&tls_dir)?;
    if identity_in(&tls_dir) != Some(Identity::PillarAgent) {
        return Err(AgentError::WrongIdentity(tls_dir));
    }
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    let runtime = runtime.map_err(AgentError::Runtime)?;
    let outcome = runtime.block_on(async {
        let stop = stop_signal().map_err(AgentError::Runtime)?;
        let service = Service::start(Agent::start(pools, state_dir).await?);
        let outcome = tokio::select! {
            outcome = serve(&service, listen, &tls_dir) => outcome,
            () = stop => Ok(()),
        };
        service.stop().await;
        outcome
    });
    runtime.shutdown_background();
    outcome
}

async fn serve(service: &Service, address: SocketAddr, tls_dir: &Path) -> Result<(), AgentError> {
    let _shown = varve_monitor::show(());
    let failed = |error: &dyn std::error::Error| AgentError::Serve { address, cause: root_cause(error) };
    let certificate = || std::fs::read(tls_dir.join(varve_proto::dial::CERTIFICATE_FILE)).ok();
    let load = || {
        let tls = Credentials::load(tls_dir)?.server_config();
        Server::builder().max_concurrent_streams(MAX_STREAMS).tls_config(tls).map_err(|error| failed(&error))
    };
    let (mut present, mut server) = (certificate(), load()?);
    // A renewed certificate takes a new listener, which the exports do not notice. A bad one must not end them.
    loop {
        let renewal = async {
            loop {
                tokio::time::sleep(CERTIFICATE_CHECK_INTERVAL).await;
                let found = certificate();
                match (found != present).then(load) {
                    Some(Ok(server)) => return (found, server),
                    Some(Err(error)) => tracing::warn!("keeping the old certificate: {error}"),
                    None => {}
                }
            }
        };
        let service = PoolServiceServer::new(service.clone()).max_decoding_message_size(MAX_ADMIN_REQUEST_BYTES);
        let listener = TcpListener::bind(address).await.map_err(|error| failed(&error))?;
        tracing::info!(%address, "serving");
        (present, server) = tokio::select! {
            outcome = server.add_service(service).serve_with_incoming(incoming::accept(listener, CONNECTIONS)) => {
                return outcome.map_err(|error| failed(&error));
            }
            renewed = renewal => renewed,
        };
    }
}
