//! Reaching the control plane over mutual TLS.

use std::{
    error::Error,
    fs, io,
    path::{Path, PathBuf},
};

use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity, ServerTlsConfig, Uri};

/// The name in every control plane's certificate. Clients check it whatever address they dial, so a control plane can
/// move without a new certificate. No other identity is issued this name.
pub const SERVER_NAME: &str = "control-plane.varve.internal";

pub const CA_FILE: &str = "ca.crt";
pub const CERTIFICATE_FILE: &str = "tls.crt";
pub const KEY_FILE: &str = "tls.key";
/// A control plane that has these two serves with them, and uses its own authority only to know its callers.
pub const SERVING_CERTIFICATE_FILE: &str = "serving.crt";
pub const SERVING_KEY_FILE: &str = "serving.key";
/// A caller that has this expects the name in it, in place of [`SERVER_NAME`].
pub const SERVER_NAME_FILE: &str = "server-name";

pub use varve_types::timing::{CLIENT_PINGS, CONNECT_TIMEOUT, SERVER_PINGS};

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error("{} holds no {expected} in PEM form", path.display())]
    NotPem { path: PathBuf, expected: &'static str },
    #[error("cannot use the certificates in {origin}: {cause}")]
    Tls { origin: String, cause: String },
    #[error("no control plane is configured")]
    NoControlPlane,
    #[error("{0:?} is not a control plane's address: write https://HOST:PORT")]
    Url(String),
}

/// One identity: its certificate and key, and the authority that it trusts.
#[derive(Clone)]
pub struct Credentials {
    origin: String,
    authority: Certificate,
    identity: Identity,
    server_name: String,
}

impl Credentials {
    pub fn load(dir: &Path) -> Result<Self, DialError> {
        let read = |file: &str, expected: &'static str| {
            let path = dir.join(file);
            match fs::read(&path) {
                Ok(pem) if String::from_utf8_lossy(&pem).contains(&format!("{expected}-----")) => Ok(pem),
                Ok(_) => Err(DialError::NotPem { path, expected }),
                Err(cause) => Err(DialError::Read { path, cause }),
            }
        };
        let (authority, certificate) = (read(CA_FILE, "CERTIFICATE")?, read(CERTIFICATE_FILE, "CERTIFICATE")?);
        let (certificate, key) = match dir.join(SERVING_CERTIFICATE_FILE).exists() {
            true => (read(SERVING_CERTIFICATE_FILE, "CERTIFICATE")?, read(SERVING_KEY_FILE, "PRIVATE KEY")?),
            false => (certificate, read(KEY_FILE, "PRIVATE KEY")?),
        };
        let credentials = Self::from_pem(&dir.display().to_string(), &authority, &certificate, &key);
        let path = dir.join(SERVER_NAME_FILE);
        match fs::read_to_string(&path) {
            Ok(name) => Ok(credentials.expecting(name.trim())),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(credentials),
            Err(cause) => Err(DialError::Read { path, cause }),
        }
    }

    #[must_use]
    pub fn expecting(self, server_name: &str) -> Self {
        Self { server_name: server_name.into(), ..self }
    }

    /// `origin` says where they are from, for errors.
    pub fn from_pem(origin: &str, authority: &[u8], certificate: &[u8], key: &[u8]) -> Self {
        let (authority, identity) = (Certificate::from_pem(authority), Identity::from_pem(certificate, key));
        Self { origin: origin.into(), authority, identity, server_name: SERVER_NAME.into() }
    }

    /// `url` is `https://HOST:PORT`, or just `HOST:PORT`.
    pub fn endpoint(&self, url: &str) -> Result<Endpoint, DialError> {
        Endpoint::from(parse_url(url)?)
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(CLIENT_PINGS.interval)
            .keep_alive_timeout(CLIENT_PINGS.timeout)
            .tls_config(self.client_config().domain_name(&self.server_name))
            .map_err(|error| DialError::Tls { origin: self.origin.clone(), cause: root_cause(&error) })
    }

    /// Trusts only servers with a certificate from the same authority.
    pub fn client_config(&self) -> ClientTlsConfig {
        ClientTlsConfig::new()
            .ca_certificate(self.authority.clone())
            .identity(self.identity.clone())
            .timeout(CONNECT_TIMEOUT)
    }

    /// Admits only callers with a certificate from the same authority.
    pub fn server_config(&self) -> ServerTlsConfig {
        ServerTlsConfig::new()
            .identity(self.identity.clone())
            .client_ca_root(self.authority.clone())
            .timeout(CONNECT_TIMEOUT)
    }
}

/// The replicas of a control plane, and who we are to them.
#[derive(Clone)]
pub enum Directory {
    /// The folder is read at each dial, so a certificate can be renewed while its holder runs.
    Folder {
        urls: Vec<String>,
        tls_dir: PathBuf,
    },
    Fixed {
        urls: Vec<String>,
        credentials: Credentials,
    },
}

impl Directory {
    /// There is at least one.
    pub fn endpoints(&self) -> Result<Vec<Endpoint>, DialError> {
        let (urls, credentials) = match self {
            Self::Folder { urls, .. } | Self::Fixed { urls, .. } if urls.is_empty() => {
                return Err(DialError::NoControlPlane);
            }
            Self::Folder { urls, tls_dir } => (urls, &Credentials::load(tls_dir)?),
            Self::Fixed { urls, credentials } => (urls, credentials),
        };
        urls.iter().map(|url| credentials.endpoint(url)).collect()
    }
}

fn parse_url(url: &str) -> Result<Uri, DialError> {
    let full = if url.contains("://") { url.to_owned() } else { format!("https://{url}") };
    let usable = |uri: &Uri| {
        uri.scheme_str() == Some("https")
            && uri.host().is_some_and(|host| !host.is_empty())
            && uri.port_u16().is_some()
            && uri.path() == "/"
    };
    full.parse().ok().filter(usable).ok_or_else(|| DialError::Url(url.to_owned()))
}

/// The innermost error. The layers around it say only "transport error".
pub fn root_cause(mut error: &dyn Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    let text = error.to_string();
    // How rustls words any process that exits. HTTP/2 has its own framing, so nothing can be cut short unnoticed.
    if text.contains("close_notify") { "the other end closed the connection".into() } else { text }
}

/// Why a call failed: the control plane's own words, or else what went wrong on the way.
pub fn explain(status: &tonic::Status) -> String {
    match status.source() {
        Some(source) => root_cause(source),
        None if status.message().is_empty() => status.code().description().to_owned(),
        None => status.message().to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_tls_addresses_with_a_port_are_dialled() {
        for good in ["https://127.0.0.1:1", "localhost:14400", "[::1]:14400", "https://localhost:1/"] {
            assert_eq!(parse_url(good).unwrap().scheme_str(), Some("https"));
        }
        for bad in ["", "http://localhost:1", "localhost", ":1", "https://localhost:1/x", "localhost:99999", "a b:1"] {
            assert!(parse_url(bad).is_err(), "{bad:?}");
        }
    }
}
