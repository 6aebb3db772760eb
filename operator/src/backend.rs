//! The connection to the control plane, and the copy of its state.

use std::sync::{Arc, Mutex, MutexGuard};

use tokio::{sync::watch, task::JoinHandle};
use varve_pki::{Authority, Holder, Identity, Issued};
use varve_proto::{
    admin::Client,
    dial::{Credentials, Directory, SERVER_NAME},
    mirror::{ClusterMirror, Contact, Mirror},
    v1,
};

use crate::{Result, certificates::Trust, context::MANAGER, volumes::Handle};

pub(crate) struct Link {
    pub(crate) urls: Vec<String>,
    pub(crate) authority: Authority,
    pub(crate) trust: Trust,
    pub(crate) client: Client,
    own: Issued,
}

impl Link {
    pub(crate) fn issuer(&self) -> (&Authority, &Trust) {
        (&self.authority, &self.trust)
    }
}

pub(crate) struct Backend {
    link: Mutex<Option<(Arc<Link>, JoinHandle<()>)>>,
    mirror: watch::Sender<Mirror>,
}

impl Backend {
    pub(crate) fn new(changes: watch::Sender<()>) -> Self {
        let (mirror, mut mirrored) = watch::channel(Mirror::default());
        tokio::spawn(async move {
            while mirrored.changed().await.is_ok() {
                changes.send_replace(());
            }
        });
        Self { link: Mutex::default(), mirror }
    }

    fn slot(&self) -> MutexGuard<'_, Option<(Arc<Link>, JoinHandle<()>)>> {
        self.link.lock().expect("nothing panics while it holds the link")
    }

    /// It does nothing if it is connected so already, and its own certificate is not due.
    pub(crate) fn connect(&self, urls: Vec<String>, authority: Authority, trust: Trust, valid_days: u16) -> Result<()> {
        let (present, holder) = (self.link(), Holder::Varve(Identity::Admin { name: MANAGER.into() }));
        let own = authority.renew(present.as_ref().map(|link| link.own.clone()), &holder, valid_days)?;
        if present.is_some_and(|link| (&link.urls, &link.trust, &link.own) == (&urls, &trust, &own)) {
            return Ok(());
        }
        let credentials = Credentials::from_pem(
            "the authority's Secret",
            trust.authorities.as_bytes(),
            own.certificate.as_bytes(),
            own.key.as_bytes(),
        );
        let credentials = credentials.expecting(trust.server_name.as_deref().unwrap_or(SERVER_NAME));
        let client = Client::new(Directory::Fixed { urls: urls.clone(), credentials })?;
        self.disconnect();
        let (follower, mirror) = (client.clone(), self.mirror.clone());
        let task =
            tokio::spawn(async move { match Mirror::follow(&follower, v1::WatchRequest::default(), &mirror).await {} });
        *self.slot() = Some((Link { urls, authority, trust, client, own }.into(), task));
        Ok(())
    }

    pub(crate) fn disconnect(&self) {
        if let Some((_, task)) = self.slot().take() {
            task.abort();
            self.mirror.send_replace(Mirror::default());
        }
    }

    pub(crate) fn link(&self) -> Option<Arc<Link>> {
        self.slot().as_ref().map(|(link, _)| link.clone())
    }

    /// With the control plane's release.
    pub(crate) fn contact(&self) -> (Contact, String) {
        let mirror = self.mirror.borrow();
        (mirror.contact.clone(), mirror.version.clone())
    }

    /// `None` unless the control plane is in contact, and has a cluster with that id.
    pub(crate) fn read<T>(&self, cluster_id: &str, read: impl FnOnce(&ClusterMirror) -> T) -> Option<T> {
        let mirror = self.mirror.borrow();
        mirror.clusters.get(cluster_id).filter(|_| mirror.contact == Contact::Following).map(read)
    }

    pub(crate) fn is_following(&self) -> bool {
        self.mirror.borrow().contact == Contact::Following
    }

    pub(crate) fn cluster_id(&self, name_or_id: &str) -> Option<String> {
        let name = |cluster: &ClusterMirror| Some(cluster.overview.status.as_ref()?.cluster.as_ref()?.name.clone());
        let mirror = self.mirror.borrow();
        let found = mirror
            .clusters
            .iter()
            .find(|(id, cluster)| *id == name_or_id || name(cluster).as_deref() == Some(name_or_id));
        found.map(|(id, _)| id.clone())
    }

    /// `read` sees the volume and its replica, that in the handle's cluster first. `None` while there is no contact.
    pub(crate) fn copies<T>(&self, handle: &Handle<'_>, read: impl FnOnce(&[&v1::Volume]) -> T) -> Option<T> {
        let mirror = self.mirror.borrow();
        let mut copies: Vec<_> =
            mirror.clusters.values().filter_map(|cluster| cluster.copy_of(handle.volume)).collect();
        copies.sort_by_key(|copy| copy.cluster_id != handle.cluster);
        (mirror.contact == Contact::Following).then(|| read(&copies))
    }

    /// From the volumes of all clusters.
    pub(crate) fn pick<T>(&self, pick: impl FnMut(&v1::Volume) -> Option<T>) -> Vec<T> {
        self.mirror.borrow().clusters.values().flat_map(|cluster| cluster.volumes.values()).filter_map(pick).collect()
    }

    pub(crate) fn overview(&self, cluster: &varve_crds::StorageCluster) -> Option<(Arc<Link>, v1::Overview)> {
        let id = cluster.status.as_ref()?.uuid.as_ref()?;
        self.link().zip(self.read(id, |cluster| cluster.overview.clone()))
    }
}

/// As the CLI writes the value of an enum: `online` for `DEVICE_STATE_ONLINE`.
pub(crate) fn word(name: &str) -> String {
    name.rsplit('_').next().unwrap_or(name).to_ascii_lowercase()
}
