//! A copy of the control plane's state, kept current through `Watch`.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use tokio::{sync::watch, time::sleep};
use tonic::Status;

use crate::{admin::Client, dial::explain, v1};

const REDIAL_PAUSE: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Contact {
    #[default]
    NotYet,
    Following,
    /// With the reason. The copy is as it was last seen.
    Lost(String),
}

#[derive(Debug, Default)]
pub struct Mirror {
    pub contact: Contact,
    pub version: String,
    /// By id.
    pub clusters: BTreeMap<String, ClusterMirror>,
}

#[derive(Debug, Default)]
pub struct ClusterMirror {
    pub overview: v1::Overview,
    /// By id.
    pub volumes: BTreeMap<String, v1::Volume>,
    /// The id of each that is or was a replica, by its identity.
    replicas: BTreeMap<String, String>,
}

impl ClusterMirror {
    pub fn copy_of(&self, identity: &str) -> Option<&v1::Volume> {
        self.volumes.get(identity).or_else(|| self.volumes.get(self.replicas.get(identity)?))
    }
}

impl Mirror {
    fn apply(&mut self, changes: v1::Changes) {
        if std::mem::replace(&mut self.contact, Contact::Following) != Contact::Following {
            self.clusters.clear();
        }
        self.version = changes.version;
        for v1::ClusterChanges { id, overview, volumes, removed_volumes } in changes.clusters {
            let cluster = self.clusters.entry(id).or_default();
            if let Some(overview) = overview {
                cluster.overview = overview;
            }
            for removed in removed_volumes.iter().filter_map(|id| cluster.volumes.remove(id)) {
                cluster.replicas.remove(&removed.identity);
            }
            let replicas = volumes.iter().filter(|volume| volume.identity != volume.id);
            cluster.replicas.extend(replicas.map(|volume| (volume.identity.clone(), volume.id.clone())));
            cluster.volumes.extend(volumes.into_iter().map(|volume| (volume.id.clone(), volume)));
        }
    }

    /// Keeps `mirror` current for as long as it is polled.
    pub async fn follow(client: &Client, request: v1::WatchRequest, mirror: &watch::Sender<Self>) -> Infallible {
        mirror.send_modify(|mirror| mirror.contact = Contact::NotYet);
        loop {
            let Err(status) = Self::follow_once(client, request.clone(), mirror).await;
            let lost = Contact::Lost(explain(&status));
            mirror.send_if_modified(|mirror| std::mem::replace(&mut mirror.contact, lost.clone()) != lost);
            sleep(REDIAL_PAUSE).await;
        }
    }

    async fn follow_once(
        client: &Client,
        request: v1::WatchRequest,
        mirror: &watch::Sender<Self>,
    ) -> Result<Infallible, Status> {
        let mut stream = client.watch(request).await?;
        while let Some(changes) = stream.message().await? {
            mirror.send_modify(|mirror| mirror.apply(changes));
        }
        Err(Status::unavailable("the control plane has ended the watch"))
    }
}
