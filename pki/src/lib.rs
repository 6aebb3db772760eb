//! Identities, and the authority that issues their certificates.

mod authority;
mod folder;
mod identity;

use std::{io, path::PathBuf};

pub use authority::{Authority, DEFAULT_VALID_DAYS, Holder, Issued};
pub use folder::{CA_KEY_FILE, identity_in};
pub use identity::{Identity, common_name};
use varve_proto::names::NameError;

#[derive(Debug, thiserror::Error)]
pub enum PkiError {
    #[error("cannot {action} {}: {cause}", path.display())]
    File { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("{origin} holds no certificate authority: {cause}")]
    Unreadable { origin: String, cause: rcgen::Error },
    #[error("{} already holds another authority's certificate or another identity: use an empty folder", .0.display())]
    Occupied(PathBuf),
    #[error("{} has ca.key and no ca.crt: put that back, or delete the key if it has never been used", .0.display())]
    LoneKey(PathBuf),
    #[error("cannot make a certificate: {0}")]
    Make(#[from] rcgen::Error),
    #[error(transparent)]
    Name(#[from] NameError),
}
