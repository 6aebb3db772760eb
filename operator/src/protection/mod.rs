//! Backups and replication. The control plane does the work, so it goes on while the operator is away.
//!
//! Deleting one of these resources deletes no backup and no replica. Only what is done to a claim ends its replication.

pub(crate) mod backup_policies;
pub(crate) mod backups;
pub(crate) mod claims;
pub(crate) mod pairs;
pub(crate) mod replication_policies;
pub(crate) mod slots;

use std::sync::Arc;

use varve_crds::names::fingerprint;
use varve_proto::{names::check_name, v1};

use crate::{Error, Result, backend::Link, context::Context};

/// What the control plane calls something that has its name within a namespace.
pub(crate) fn scoped_name(namespace: &str, name: &str) -> String {
    let whole = format!("{namespace}.{name}");
    if check_name("object", &whole).is_ok() { whole } else { format!("{namespace}.{}", fingerprint(name).simple()) }
}

/// What the control plane has for the StorageCluster of that name, and its id.
fn provisions(cluster: &str, context: &Context) -> Result<(Arc<Link>, String, v1::Protection)> {
    let found = context.caches.clusters.get(cluster).and_then(|cluster| context.backend.overview(&cluster));
    let (link, overview) = found.ok_or_else(|| Error::Waiting(format!("waiting for the StorageCluster {cluster}")))?;
    let id = overview.status.and_then(|status| status.cluster).unwrap_or_default().id;
    Ok((link, id, overview.protection.unwrap_or_default()))
}
