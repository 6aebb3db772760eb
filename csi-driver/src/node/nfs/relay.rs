//! Carries clients' connections from the worker's network to that of an export's nfsd.
//!
//! No answer passes while the volume has no path. A server that was fenced would otherwise give its clients stale data
//! or I/O errors, where they should wait for the next one.

use std::{
    cell::Cell,
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use nix::{ifaddrs::getifaddrs, sys::socket::SockaddrStorage};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, BufReader, copy_buf},
    net::{TcpListener, TcpStream},
    sync::watch,
    time::{Instant, sleep},
};
use tonic::Status;
use varve_crds::{NFSExport, nfs_export::NFS_PORT};

use crate::node::{fabrics::Namespace, failed};

/// Each worker needs one, or up to 16 with `nconnect`.
const MAX_CONNECTIONS: usize = 256;
const BUFFER_BYTES: usize = 128 << 10;
/// Far less than the second that passes between the loss of the last path and the first error.
const FRESH_FOR: Duration = Duration::from_millis(100);
const LOOK_INTERVAL: Duration = Duration::from_secs(2);
/// Longer than a failover of the volume's head. After it, clients are sent back to the Service.
const PATIENCE: Duration = Duration::from_secs(6);
const KEEP_ALIVE: Duration = Duration::from_secs(30);

/// On the worker's own network.
pub(super) struct Door {
    listener: std::net::TcpListener,
    /// The worker's addresses.
    own: Vec<IpAddr>,
}

impl Door {
    pub(super) fn open(ip: &str, port: u16) -> io::Result<Self> {
        let ip_of = |it: SockaddrStorage| {
            it.as_sockaddr_in().map(|it| it.ip().into()).or(it.as_sockaddr_in6().map(|it| it.ip().into()))
        };
        let own = getifaddrs()?.filter_map(|interface| ip_of(interface.address?)).collect();
        Ok(Self { listener: std::net::TcpListener::bind((ip, port))?, own })
    }
}

struct Gate<'a> {
    namespace: &'a Namespace,
    last_served: Cell<Instant>,
}

impl Gate<'_> {
    /// Waits until the volume has a path.
    async fn pass(&self) -> io::Result<()> {
        let began = Instant::now();
        while self.last_served.get().elapsed() > FRESH_FOR {
            let now = Instant::now();
            if self.namespace.is_served() {
                self.last_served.set(now);
                break;
            } else if began.elapsed() > PATIENCE {
                return Err(io::Error::other("the volume has no path"));
            }
            sleep(FRESH_FOR).await;
        }
        Ok(())
    }
}

/// Only from the address of a worker that has the volume, and a port that its ordinary users cannot have.
fn admits(export: &NFSExport, own: &[IpAddr], peer: SocketAddr) -> bool {
    let Some(status) = export.status.as_ref().filter(|_| peer.port() < 1024) else { return false };
    let is_allowed = |ip: IpAddr| status.allowed_clients.iter().flatten().any(|address| address.parse() == Ok(ip));
    // kube-proxy gives what this worker sends to itself any one of its addresses.
    is_allowed(peer.ip().to_canonical())
        || status.mds_node_ip.iter().flat_map(|it| it.parse()).any(is_allowed) && own.contains(&peer.ip())
}

async fn carry(
    mut client: TcpStream,
    is_admitted: impl Fn(&NFSExport) -> bool,
    gate: &Gate<'_>,
    mut export: watch::Receiver<Arc<NFSExport>>,
) -> io::Result<()> {
    let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, NFS_PORT)).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    SockRef::from(&client).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEP_ALIVE).with_interval(KEEP_ALIVE))?;
    let ((calls, mut to_client), (mut answers, mut to_server)) = (client.split(), server.split());
    let mut calls = BufReader::with_capacity(BUFFER_BYTES, calls);
    let answering = async {
        let mut buffer = vec![0; BUFFER_BYTES];
        while let len @ 1.. = answers.read(&mut buffer).await? {
            gate.pass().await?;
            to_client.write_all(&buffer[..len]).await?;
        }
        Ok(())
    };
    // nfsd gives no answer at all to a call that waits for the volume.
    let watching = async {
        loop {
            sleep(LOOK_INTERVAL).await;
            gate.pass().await?;
        }
    };
    tokio::select! {
        outcome = copy_buf(&mut calls, &mut to_server) => outcome.map(drop),
        outcome = answering => outcome,
        outcome = watching => outcome,
        _ = async { export.wait_for(|export| !is_admitted(export)).await.map(drop) } => Ok(()),
    }
}

/// Returns when the export's sender goes, or with an error when the volume's device does.
pub(super) async fn run(
    Door { listener, own }: &Door,
    namespace: &Namespace,
    mut export: watch::Receiver<Arc<NFSExport>>,
) -> Result<(), Status> {
    let listener =
        listener.try_clone().and_then(|it| it.set_nonblocking(true).and_then(|()| TcpListener::from_std(it)));
    let listener = listener.map_err(failed("accept NFS clients"))?;
    let (gate, mut connections) = (Gate { namespace, last_served: Instant::now().into() }, FuturesUnordered::new());
    while namespace.0.dir.exists() {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((client, peer)) if connections.len() < MAX_CONNECTIONS && admits(&export.borrow(), own, peer) => {
                    connections.push(carry(client, move |it| admits(it, own, peer), &gate, export.clone()));
                }
                Ok((_, peer)) => tracing::debug!(%peer, "refused an NFS client"),
                Err(_) => sleep(FRESH_FOR).await,
            },
            Some(outcome) = connections.next() => {
                outcome.unwrap_or_else(|error| tracing::info!("an NFS connection has ended: {error}"));
            }
            changed = export.changed() => if changed.is_err() {
                return Ok(());
            }
        }
    }
    Err(Status::unavailable("the volume's device has gone"))
}
