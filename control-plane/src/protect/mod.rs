//! The work for backups and replication that talks to a store or to a partner, and so cannot be a pure decision.
//!
//! All of it follows from the records, and each step is safe to repeat. So it goes on under another leader.

pub(crate) mod answers;
mod archive;
mod partner;
mod rounds;
mod schedule;
mod tasks;

use std::sync::Arc;

pub(crate) use archive::store_status;

use crate::{keeper::Keeper, plane::Plane};

pub(crate) struct Protector {
    pub(crate) plane: Arc<Plane>,
    pub(crate) keeper: Arc<Keeper>,
    archive: archive::Archive,
    partners: partner::Clients,
    /// Held while a cluster is imported or adopted, which takes several transactions.
    pub(crate) recovering: tokio::sync::Mutex<()>,
}

impl Protector {
    pub(crate) fn new(plane: Arc<Plane>, keeper: Arc<Keeper>) -> Arc<Self> {
        let (archive, partners, recovering) = Default::default();
        Arc::new(Self { plane, keeper, archive, partners, recovering })
    }

    /// Never returns.
    pub(crate) async fn run(self: Arc<Self>) {
        self.plane.for_each_cluster(|cluster| drop(tokio::spawn(schedule::run(Arc::clone(&self), cluster)))).await;
    }
}
