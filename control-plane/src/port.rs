//! The listening socket, with its TLS and its keep-alives.
//!
//! Connections have threads of their own, which never wait for the state. So however long a call or a decision takes,
//! pings are answered, and no node is taken for dead because the control plane was busy.

use std::{
    convert::Infallible,
    io,
    net::{SocketAddr, TcpListener},
    path::Path,
};

use socket2::{Domain, Socket, Type};
use tokio::{runtime::Handle, task::JoinSet};
use tonic::{
    Request, Status,
    service::{InterceptorLayer, Routes},
};
use tower::{layer::layer_fn, util::MapFuture};
use varve_pki::{Identity, identity_in};
use varve_proto::{
    dial::{Credentials, DialError, SERVER_PINGS, root_cause},
    incoming::{self, Bounds},
};

use crate::{ServerError, runtimes::stint};

/// Calls in flight on one connection. More wait at the caller.
const MAX_STREAMS: u32 = 256;
/// A worker has one for each of its nodes and plugins. Many workers may be behind one address.
const CONNECTIONS: Bounds = Bounds { total: 16_384, per_address: 2048 };
/// After an election every node dials at once.
const BACKLOG: i32 = 4096;

/// Belongs to no runtime. While nothing serves on it, callers wait in the kernel's backlog.
pub(crate) struct Port {
    listener: TcpListener,
    address: SocketAddr,
    builder: tonic::transport::Server,
}

impl Port {
    pub(crate) fn bind(address: SocketAddr, tls_dir: &Path) -> Result<Self, ServerError> {
        let credentials = Credentials::load(tls_dir)?;
        if identity_in(tls_dir) != Some(Identity::ControlPlane) {
            return Err(ServerError::WrongIdentity(tls_dir.to_owned()));
        }
        let builder = tonic::transport::Server::builder()
            .http2_keepalive_interval(Some(SERVER_PINGS.interval))
            .http2_keepalive_timeout(Some(SERVER_PINGS.timeout))
            .max_concurrent_streams(MAX_STREAMS)
            .tls_config(credentials.server_config())
            .map_err(|error| DialError::Tls { origin: tls_dir.display().to_string(), cause: root_cause(&error) })?;
        let listen = || {
            let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
            socket.set_reuse_address(true)?;
            socket.bind(&address.into())?;
            socket.listen(BACKLOG)?;
            let listener = TcpListener::from(socket);
            Ok(Self { address: listener.local_addr()?, listener, builder })
        };
        listen().map_err(|cause: io::Error| ServerError::Listen { address, cause })
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }

    /// Every call has to get past `admit`, and runs on the caller's runtime. Connections last as long as this future.
    pub(crate) async fn serve(
        &self,
        routes: Routes,
        admit: impl Fn() -> Result<(), Status> + Clone + Send + Sync + 'static,
    ) -> Result<Infallible, ServerError> {
        let (address, workers) = (self.address, Handle::current());
        let gate = InterceptorLayer::new(move |request: Request<()>| admit().map(|()| request));
        let elsewhere = layer_fn(move |routes: Routes| {
            let workers = workers.clone();
            MapFuture::new(routes, move |call| run_on(workers.clone(), call))
        });
        let (router, listener) =
            (self.builder.clone().layer(gate).layer(elsewhere).add_routes(routes), self.listener.try_clone());
        stint(async move {
            let listen_error = |cause| ServerError::Listen { address, cause };
            let listener = listener.and_then(tokio::net::TcpListener::from_std).map_err(listen_error)?;
            router.serve_with_incoming(incoming::accept(listener, CONNECTIONS)).await.map_err(ServerError::Serve)?;
            Err(listen_error(io::Error::other("the socket has closed")))
        })
        .await
    }
}

/// Dropping the future ends the call.
async fn run_on<T: Send + 'static>(workers: Handle, call: impl Future<Output = T> + Send + 'static) -> T {
    let mut task = JoinSet::new();
    task.spawn_on(call, &workers);
    match task.join_next().await {
        Some(Ok(answer)) => answer,
        Some(Err(failure)) if failure.is_panic() => std::panic::resume_unwind(failure.into_panic()),
        // The workers are gone, and the connection is about to follow.
        _ => std::future::pending().await,
    }
}
