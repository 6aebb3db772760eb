//! The listening socket, with its TLS and its keep-alives.

use std::{
    convert::Infallible,
    io,
    net::{SocketAddr, TcpListener},
    path::Path,
};

use socket2::{Domain, Socket, Type};
use tonic::{
    Request, Status,
    service::{InterceptorLayer, Routes},
    transport::server::TcpIncoming,
};
use varve_pki::{Identity, identity_in};
use varve_proto::dial::{Credentials, DialError, SERVER_PINGS, root_cause};

use crate::ServerError;

/// Calls in flight on one connection. More wait at the caller.
const MAX_STREAMS: u32 = 256;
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

    /// Every call has to get past `admit`. Connections last until the runtime is dropped.
    pub(crate) async fn serve(
        &self,
        routes: Routes,
        admit: impl Fn() -> Result<(), Status> + Clone + Send + Sync + 'static,
    ) -> Result<Infallible, ServerError> {
        let listen_error = |cause| ServerError::Listen { address: self.address, cause };
        let listener = self.listener.try_clone().and_then(tokio::net::TcpListener::from_std).map_err(listen_error)?;
        let gate = InterceptorLayer::new(move |request: Request<()>| admit().map(|()| request));
        let router = self.builder.clone().layer(gate).add_routes(routes);
        let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
        router.serve_with_incoming(incoming).await.map_err(ServerError::Serve)?;
        Err(listen_error(io::Error::other("the socket has closed")))
    }
}
