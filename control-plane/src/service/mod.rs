//! The gRPC edge: who may call what, and what each refusal is called on the wire.

mod admin;
mod backups;
mod creation;
pub(crate) mod describe;
mod epoch_queue;
mod extents;
mod keys;
mod node;
pub(crate) mod partner;
mod pools;
mod publish;
mod rates;
mod recovery;
mod replication;
mod requests;
mod session;
mod snapshots;
mod standing;
mod tasks;
mod watch;

pub(crate) use admin::AdminApi;
pub(crate) use node::NodeApi;
pub(crate) use rates::Rates;
use tonic::{Code, Request, Status};
use varve_pki::Identity;

use crate::{PlaneError, decide::Refusal};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Access {
    Read,
    /// What a machine that mounts volumes needs beyond reading.
    Host,
    Write,
    /// Likewise, but also while the cluster is being recovered.
    Recover,
}

fn caller<T>(request: &Request<T>) -> Result<Identity, Status> {
    let chain = request.peer_certs();
    let identity = chain.as_deref().and_then(|chain| Identity::from_certificate(chain.first()?));
    identity.ok_or_else(|| Status::unauthenticated("the certificate names no Varve identity"))
}

fn authorize_admin<T>(request: &Request<T>, access: Access) -> Result<(), Status> {
    match (caller(request)?, access) {
        (Identity::Admin { .. }, _) | (Identity::ReadOnly { .. }, Access::Read) => Ok(()),
        (Identity::Host { .. }, Access::Read | Access::Host) => Ok(()),
        (other, Access::Read) => Err(denied(&other, "an admin's or a read-only")),
        (other, Access::Host) => Err(denied(&other, "an admin's or a host's")),
        (other, Access::Write | Access::Recover) => Err(denied(&other, "an admin's")),
    }
}

/// Returns the names of the caller's cluster and of the caller.
fn authorize_node<T>(request: &Request<T>) -> Result<(String, String), Status> {
    match caller(request)? {
        Identity::Node { cluster, name } => Ok((cluster, name)),
        other => Err(denied(&other, "a node's")),
    }
}

fn denied(caller: &Identity, needed: &str) -> Status {
    Status::permission_denied(format!("{caller} may not do this: it takes {needed} certificate"))
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        use Refusal::*;
        let code = match refusal {
            Name(_)
            | Size { .. }
            | NoGrace
            | Thresholds
            | VolumesPerNode
            | MinCopies { .. }
            | RootTooLarge { .. }
            | GroupMembers
            | Sector(_)
            | VaultUrl(_)
            | Schedule(_)
            | Retention(_)
            | Labels
            | Cadence
            | AmbiguousCluster(_) => Code::InvalidArgument,
            NotFound { .. } | UnknownVolume(_) | UnknownDevice(_) | UnknownTask(_) | NoCluster => Code::NotFound,
            Exists { .. } => Code::AlreadyExists,
            Outdated { .. } | NeedsKey => Code::Aborted,
            VolumeOverLimit { .. } | SmallerThanSource { .. } => Code::OutOfRange,
            PoolOverLimit { .. } => Code::ResourceExhausted,
            Limit { .. }
            | IdTaken(_)
            | Formatted(_)
            | NotPublished { .. }
            | DefaultPool
            | HostNotAllowed { .. }
            | KeyStoreInUse(_)
            | PoolInUse { .. }
            | TooFewDomains { .. }
            | NoHead
            | Shrink { .. }
            | Published { .. }
            | Immovable(_)
            | NodeDrained(_)
            | Needed { .. }
            | Scrubbing(_)
            | NodeUnfit { .. }
            | Migrating { .. }
            | SnapshotUnfit { .. }
            | VolumeUnfit { .. }
            | Irrevocable(_)
            | NoStore
            | InUse { .. }
            | Recovering
            | NotRecoverable(_)
            | NotHead(_)
            | NoQuorum { .. }
            | Superseded { .. }
            | NotActivated { .. }
            | OtherRoot(_) => Code::FailedPrecondition,
        };
        Self::new(code, refusal.to_string())
    }
}

impl From<PlaneError> for Status {
    fn from(error: PlaneError) -> Self {
        match error {
            PlaneError::Refused(refusal) => refusal.into(),
            PlaneError::Store(_) | PlaneError::Stopping => {
                tracing::error!("{error}");
                Self::unavailable(error.to_string())
            }
        }
    }
}
