//! Connections to the members of an etcd cluster.
//!
//! Calls stay with one member until it fails one, and then go to the next. A call is never sent twice.

use std::{
    net::IpAddr,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use etcd_client::{Client, ConnectOptions};
use tokio::time::timeout;
use tonic::{Code, Status, transport::Uri};
use varve_proto::dial::{CONNECT_TIMEOUT, Credentials, DialError, explain, root_cause};

/// etcd hangs up on a client that pings more often than every five seconds.
const PING_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub struct EtcdConfig {
    /// The members' client URLs.
    pub urls: Vec<String>,
    /// Holds `ca.crt` of etcd's authority, and the `tls.crt` and `tls.key` that etcd knows us by.
    pub tls_dir: Option<PathBuf>,
    /// Allows `http://` to other hosts than this one.
    pub allow_plaintext: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum EtcdConfigError {
    #[error("no etcd is configured")]
    NoMembers,
    #[error("{0:?} is not an etcd member's address: write https://HOST:PORT")]
    Url(String),
    #[error("{0} needs a client certificate: give --etcd-tls-dir")]
    NoCredentials(String),
    #[error("{0} would not use the certificates of --etcd-tls-dir: write https://")]
    UnusedCredentials(String),
    #[error("{0} would carry the clusters' keys over the network unencrypted: use https://, or --etcd-allow-plaintext")]
    Plaintext(String),
    #[error(transparent)]
    Credentials(#[from] DialError),
    #[error("cannot use {url}: {cause}")]
    Client { url: String, cause: String },
}

#[derive(Clone)]
pub struct Etcd {
    members: Arc<[Member]>,
    /// The index of the member in use.
    current: Arc<AtomicUsize>,
}

struct Member {
    url: String,
    client: Client,
}

/// The call may or may not have had its effect.
#[derive(Debug, thiserror::Error)]
#[error("etcd at {url}: {}", explain(.status))]
pub(super) struct CallError {
    url: String,
    status: Status,
}

impl CallError {
    pub(super) fn is_compacted(&self) -> bool {
        self.status.code() == Code::OutOfRange && self.status.message().contains("has been compacted")
    }

    pub(super) fn is_too_large(&self) -> bool {
        self.status.code() == Code::OutOfRange && self.status.message().contains("too large")
    }

    pub(super) fn is_lease_gone(&self) -> bool {
        self.status.code() == Code::NotFound
    }
}

impl Etcd {
    /// Checks the configuration, and dials only later. The connections live on the caller's runtime.
    pub async fn new(config: &EtcdConfig) -> Result<Self, EtcdConfigError> {
        if config.urls.is_empty() {
            return Err(EtcdConfigError::NoMembers);
        }
        // A member that has lost its quorum then fails calls at once, where it would hold them.
        let mut options = ConnectOptions::new()
            .with_require_leader(true)
            .with_connect_timeout(CONNECT_TIMEOUT)
            .with_keep_alive(PING_INTERVAL, CONNECT_TIMEOUT)
            .with_keep_alive_while_idle(false);
        config.urls.iter().try_for_each(|url| config.check_url(url))?;
        if let Some(dir) = &config.tls_dir {
            options = options.with_tls(Credentials::load(dir)?.client_config());
        }
        let mut members = Vec::new();
        for url in &config.urls {
            let client = Client::connect([url], Some(options.clone())).await;
            let unusable = |error| EtcdConfigError::Client { url: url.clone(), cause: explain(&status(error)) };
            members.push(Member { url: url.clone(), client: client.map_err(unusable)? });
        }
        Ok(Self { members: members.into(), current: Arc::default() })
    }

    pub(super) async fn call<T, F: Future<Output = Result<T, etcd_client::Error>>>(
        &self,
        deadline: Duration,
        send: impl FnOnce(Client) -> F,
    ) -> Result<T, CallError> {
        let index = self.current.load(Ordering::Relaxed);
        let Member { url, client } = &self.members[index];
        let status = match timeout(deadline, send(client.clone())).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(error)) => status(error),
            Err(_) => Status::deadline_exceeded(format!("no answer within {deadline:?}")),
        };
        if !matches!(status.code(), Code::OutOfRange | Code::NotFound) {
            // Of several calls that fail together, only the first moves on.
            let next = (index + 1) % self.members.len();
            _ = self.current.compare_exchange(index, next, Ordering::Relaxed, Ordering::Relaxed);
        }
        Err(CallError { url: url.clone(), status })
    }
}

fn status(error: etcd_client::Error) -> Status {
    match error {
        etcd_client::Error::GRpcStatus(status) => status,
        etcd_client::Error::LeaseKeepAliveError(reason) if reason.contains("not found") => Status::not_found(reason),
        etcd_client::Error::TransportError(error) => Status::unavailable(root_cause(&error)),
        other => Status::unknown(other.to_string()),
    }
}

impl EtcdConfig {
    fn check_url(&self, url: &str) -> Result<(), EtcdConfigError> {
        let malformed = || EtcdConfigError::Url(url.into());
        let uri = url.parse::<Uri>().ok().filter(|uri| uri.port_u16().is_some() && uri.path() == "/");
        let host = uri.as_ref().and_then(Uri::host).filter(|host| !host.is_empty()).ok_or_else(malformed)?;
        let is_local =
            host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        match (url.split_once("://"), &self.tls_dir) {
            (Some(("https", _)), Some(_)) => Ok(()),
            (Some(("https", _)), None) => Err(EtcdConfigError::NoCredentials(url.into())),
            (Some(("http", _)), Some(_)) => Err(EtcdConfigError::UnusedCredentials(url.into())),
            (Some(("http", _)), None) if is_local || self.allow_plaintext => Ok(()),
            (Some(("http", _)), None) => Err(EtcdConfigError::Plaintext(url.into())),
            _ => Err(malformed()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_cross_a_network_in_the_clear_only_when_asked() {
        for (url, tls, allow_plaintext, complaint) in [
            ("https://etcd.example:2379", true, false, None),
            ("http://127.0.0.1:2379", false, false, None),
            ("http://[::1]:2379", false, false, None),
            ("http://localhost:2379", false, false, None),
            ("http://192.0.2.1:2379", false, true, None),
            ("http://192.0.2.1:2379", false, false, Some("unencrypted")),
            ("http://localhost.example:2379", false, false, Some("unencrypted")),
            ("http://127.0.0.1@etcd.example:2379", false, false, Some("unencrypted")),
            ("http://127.0.0.1:2379", true, false, Some("would not use")),
            ("https://etcd.example:2379", false, true, Some("client certificate")),
            ("etcd.example:2379", true, false, Some("not an etcd member's address")),
            ("https://etcd.example", true, false, Some("not an etcd member's address")),
            ("", false, false, Some("not an etcd member's address")),
        ] {
            let config = EtcdConfig { urls: Vec::new(), tls_dir: tls.then(PathBuf::new), allow_plaintext };
            match (config.check_url(url), complaint) {
                (Ok(()), None) => {}
                (Err(error), Some(complaint)) if error.to_string().contains(complaint) => {}
                (outcome, _) => panic!("{url}: {outcome:?}"),
            }
        }
    }
}
