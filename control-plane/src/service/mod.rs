//! The gRPC edge: who may call what.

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
use tonic::{Request, Status};
use varve_pki::Identity;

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
