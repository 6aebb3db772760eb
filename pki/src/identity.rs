//! Who a certificate says its holder is: one `varve://` URI among its alternative names.

use std::fmt;

use varve_proto::names::{NameError, check_name};
use x509_parser::{extensions::GeneralName, parse_x509_certificate};

const URI_SCHEME: &str = "varve://";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Identity {
    /// Serves the API, and calls none of it.
    ControlPlane,
    /// Serves the API for LVM and ZFS pools, and calls nothing.
    PillarAgent,
    /// Speaks for this one node of this one cluster, and administers nothing.
    Node {
        cluster: String,
        name: String,
    },
    Admin {
        name: String,
    },
    ReadOnly {
        name: String,
    },
    /// Reads, and records that it formats a volume. It is for the machines that mount volumes.
    Host {
        name: String,
    },
    /// Another cluster's control plane, which replicates with this cluster through this one of its pairs.
    Partner {
        cluster: String,
        pair: String,
    },
}

/// Of a certificate that another authority has issued.
pub fn common_name(der: &[u8]) -> Option<String> {
    let (_, certificate) = parse_x509_certificate(der).ok()?;
    Some(certificate.subject().iter_common_name().next()?.as_str().ok()?.to_owned())
}

impl Identity {
    /// `None` unless the certificate has exactly one identity. It does not verify the certificate: TLS does.
    pub fn from_certificate(der: &[u8]) -> Option<Self> {
        let (_, certificate) = parse_x509_certificate(der).ok()?;
        let names = certificate.subject_alternative_name().ok()??;
        let mut paths = names.value.general_names.iter().filter_map(|name| match name {
            GeneralName::URI(uri) => uri.strip_prefix(URI_SCHEME),
            _ => None,
        });
        let (Some(path), None) = (paths.next(), paths.next()) else { return None };
        let identity = match path.split('/').collect::<Vec<_>>()[..] {
            ["control-plane"] => Self::ControlPlane,
            ["pillar-agent"] => Self::PillarAgent,
            ["node", cluster, name] => Self::Node { cluster: cluster.into(), name: name.into() },
            ["partner", cluster, pair] => Self::Partner { cluster: cluster.into(), pair: pair.into() },
            ["admin", name] => Self::Admin { name: name.into() },
            ["read-only", name] => Self::ReadOnly { name: name.into() },
            ["host", name] => Self::Host { name: name.into() },
            _ => return None,
        };
        identity.check().is_ok().then_some(identity)
    }

    pub(crate) fn check(&self) -> Result<(), NameError> {
        match self {
            Self::ControlPlane | Self::PillarAgent => Ok(()),
            Self::Node { cluster, name } => check_name("cluster", cluster).and(check_name("node", name)),
            Self::Partner { cluster, pair } => check_name("cluster", cluster).and(check_name("pair", pair)),
            Self::Admin { name } | Self::ReadOnly { name } | Self::Host { name } => check_name("user", name),
        }
    }
}

/// The URI.
impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ControlPlane => write!(f, "{URI_SCHEME}control-plane"),
            Self::PillarAgent => write!(f, "{URI_SCHEME}pillar-agent"),
            Self::Node { cluster, name } => write!(f, "{URI_SCHEME}node/{cluster}/{name}"),
            Self::Partner { cluster, pair } => write!(f, "{URI_SCHEME}partner/{cluster}/{pair}"),
            Self::Admin { name } => write!(f, "{URI_SCHEME}admin/{name}"),
            Self::ReadOnly { name } => write!(f, "{URI_SCHEME}read-only/{name}"),
            Self::Host { name } => write!(f, "{URI_SCHEME}host/{name}"),
        }
    }
}
