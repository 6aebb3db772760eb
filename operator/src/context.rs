//! What every controller works with, and what each does to its own resource: status, finalizer and events.

use std::{
    fmt::Debug,
    sync::{Arc, atomic::AtomicBool},
};

use k8s_openapi::{NamespaceResourceScope, api::core::v1::ObjectReference};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject, Patch, PatchParams, PostParams, Preconditions},
    core::object::{HasSpec, HasStatus},
    runtime::events::{Event, EventType, Recorder, Reporter},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::sync::{Mutex, watch};
use varve_crds::common::Time;

use crate::{
    Config, Result, backend::Backend, caches::Caches, children::Applied, cluster::Absences,
    protection::backups::Listings, snapshot_api::Offered,
};

pub(crate) const MANAGER: &str = "varve-operator";
pub(crate) const FINALIZER: &str = "varve.io/operator";
/// The phases that are worth a warning.
const TROUBLED: [&str; 4] = ["Degraded", "Unavailable", "Failed", "Offline"];

/// For deleting that object, and no successor with its name.
pub(crate) fn only(uid: Option<String>) -> DeleteParams {
    DeleteParams::default().preconditions(Preconditions { uid, resource_version: None })
}

pub(crate) fn is_held(object: &impl Resource) -> bool {
    object.finalizers().iter().any(|finalizer| finalizer == FINALIZER)
}

pub(crate) trait Custom:
    Resource<DynamicType = ()>
    + HasStatus<Status: Serialize + PartialEq + Clone + Default + Sync>
    + Clone
    + Debug
    + Serialize
    + DeserializeOwned
    + Send
    + Sync
    + 'static
{
    fn present_status(&self) -> Self::Status {
        self.status().cloned().unwrap_or_default()
    }

    fn is_deleted(&self) -> bool {
        self.meta().deletion_timestamp.is_some()
    }
}

impl Custom for varve_crds::ClusterDeploymentConfig {}
impl Custom for varve_crds::ControlPlane {}
impl Custom for varve_crds::ElasticCluster {}
impl Custom for varve_crds::ElasticStorageClass {}
impl Custom for varve_crds::NFSExport {}
impl Custom for varve_crds::PillarAgent {}
impl Custom for varve_crds::PillarProtocol {}
impl Custom for varve_crds::PillarStorageClass {}
impl Custom for varve_crds::PillarStore {}
impl Custom for varve_crds::PillarVolumeState {}
impl Custom for varve_crds::ReplicationPair {}
impl Custom for varve_crds::ReplicationPolicy {}
impl Custom for varve_crds::ReplicationSlot {}
impl Custom for varve_crds::ShardGroup {}
impl Custom for varve_crds::StorageBackup {}
impl Custom for varve_crds::StorageBackupPolicy {}
impl Custom for varve_crds::StorageSiteDeployment {}
impl Custom for varve_crds::TestFailover {}
impl Custom for varve_crds::SimplyblockDriver {}
impl Custom for varve_crds::StorageCluster {}
impl Custom for varve_crds::StorageDevice {}
impl Custom for varve_crds::StorageNode {}
impl Custom for varve_crds::StoragePool {}

pub(crate) fn is_past(deadline: Option<Time>) -> bool {
    deadline.is_some_and(|deadline| deadline < Time::now())
}

pub(crate) struct Context {
    pub(crate) client: Client,
    pub(crate) config: Config,
    pub(crate) caches: Caches,
    pub(crate) backend: Backend,
    pub(crate) applied: Applied,
    pub(crate) offered: Offered,
    pub(crate) absences: Absences,
    /// Held from when it is found that volumes can do without something until that has been taken away.
    pub(crate) disruptions: Mutex<()>,
    pub(crate) is_leading: AtomicBool,
    pub(crate) listings: Listings,
    pub(crate) agents_seen: crate::pillar::agents::Seen,
    /// Held from when it is found which ports are free until one has been written down.
    pub(crate) ports: Mutex<()>,
    pub(crate) changes: watch::Sender<()>,
    pub(crate) claim_changes: watch::Sender<()>,
    recorder: Recorder,
}

impl Context {
    pub(crate) fn new(client: Client, config: Config) -> Arc<Self> {
        let [changes, claim_changes] = [(); 2].map(watch::Sender::new);
        let reporter = Reporter { controller: MANAGER.into(), instance: Some(config.identity.clone()) };
        Arc::new(Self {
            caches: Caches::start(&client, &config, &changes, &claim_changes),
            backend: Backend::new(changes.clone()),
            applied: Applied::default(),
            offered: Offered::default(),
            absences: Absences::new(changes.clone()),
            disruptions: Mutex::default(),
            is_leading: AtomicBool::new(false),
            recorder: Recorder::new(client.clone(), reporter),
            client,
            config,
            listings: Listings::default(),
            agents_seen: Default::default(),
            ports: Mutex::default(),
            changes,
            claim_changes,
        })
    }

    pub(crate) fn api<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.config.namespace)
    }

    /// For a kind that may be in any namespace, or in none.
    pub(crate) fn api_of<K: Resource<DynamicType = ()>>(&self, object: &K) -> Api<DynamicObject> {
        self.untyped(&ApiResource::erase::<K>(&()), object.meta().namespace.as_ref())
    }

    pub(crate) fn untyped(&self, resource: &ApiResource, namespace: Option<&String>) -> Api<DynamicObject> {
        match namespace {
            Some(namespace) => Api::namespaced_with(self.client.clone(), namespace, resource),
            None => Api::all_with(self.client.clone(), resource),
        }
    }

    /// False if there is one of that name already, which is left as it is.
    pub(crate) async fn create<K>(&self, api: &Api<K>, object: &K) -> Result<bool>
    where
        K: Clone + Debug + Serialize + DeserializeOwned,
    {
        match api.create(&PostParams::default(), object).await {
            Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(false),
            outcome => Ok(outcome.map(|_| true)?),
        }
    }

    pub(crate) async fn event<K: Resource<DynamicType = ()>>(
        &self,
        object: &K,
        type_: EventType,
        reason: &str,
        note: &str,
    ) {
        self.record(object.object_ref(&()), None, type_, reason, note).await;
    }

    /// Events that differ only in their note are counted as one. Those about different objects are not.
    pub(crate) async fn event_about(
        &self,
        object: &impl Resource<DynamicType = ()>,
        other: &impl Resource<DynamicType = ()>,
        type_: EventType,
        reason: &str,
        note: &str,
    ) {
        self.record(object.object_ref(&()), Some(other.object_ref(&())), type_, reason, note).await;
    }

    /// An event that cannot be recorded is only logged.
    async fn record(
        &self,
        object: ObjectReference,
        secondary: Option<ObjectReference>,
        type_: EventType,
        reason: &str,
        note: &str,
    ) {
        tracing::info!(kind = object.kind, name = object.name, reason, "{note}");
        let note = Some(varve_proto::names::one_line(note));
        let event = Event { type_, reason: reason.into(), note, action: "Reconcile".into(), secondary };
        if let Err(error) = self.recorder.publish(&event, &object).await {
            tracing::warn!("cannot record an event: {error}");
        }
    }

    /// Writes the status if it differs, and only if `object` is current. A change of phase is an event too.
    pub(crate) async fn report<K: Custom>(&self, object: &K, status: K::Status) -> Result<()> {
        if object.status() == Some(&status) {
            return Ok(());
        }
        let (before, status) = (json!(object.status()), json!(status));
        self.write_status(object, &status).await?;
        if let Some(phase) = status["phase"].as_str().filter(|phase| before["phase"] != *phase) {
            let type_ = if TROUBLED.contains(&phase) { EventType::Warning } else { EventType::Normal };
            self.event(object, type_, phase, status["message"].as_str().unwrap_or(phase)).await;
        }
        Ok(())
    }

    /// It fails unless `object` is current, and returns what is stored.
    pub(crate) async fn write_status<K: Resource<DynamicType = ()>>(
        &self,
        object: &K,
        status: &Value,
    ) -> Result<DynamicObject> {
        let metadata = json!({"resourceVersion": object.resource_version()});
        let patch =
            json!({"apiVersion": K::api_version(&()), "kind": K::kind(&()), "metadata": metadata, "status": status});
        let params = PatchParams::apply(MANAGER).force();
        Ok(self.api_of(object).patch_status(&object.name_any(), &params, &Patch::Apply(patch)).await?)
    }

    /// Whether there is work to do on it. If the finalizer had to be added, the watch brings it round again.
    pub(crate) async fn hold<K: Custom>(&self, object: &K) -> Result<bool> {
        let is_held = is_held(object);
        if !is_held && !object.is_deleted() {
            self.set_finalizers(object, [object.finalizers(), &[FINALIZER.into()]].concat()).await?;
        }
        Ok(is_held)
    }

    pub(crate) async fn release<K: Custom>(&self, object: &K) -> Result<()> {
        self.set_finalizers(object, object.finalizers().iter().filter(|it| *it != FINALIZER).cloned().collect())
            .await
            .map(drop)
    }

    /// Returns what is stored.
    pub(crate) async fn set_finalizers<K: Resource<DynamicType = ()>>(
        &self,
        object: &K,
        finalizers: Vec<String>,
    ) -> Result<DynamicObject> {
        let patch = json!({"metadata": {"resourceVersion": object.resource_version(), "finalizers": finalizers}});
        Ok(self.api_of(object).patch(&object.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await?)
    }

    /// Has `owner` control the object, so that it goes when that does.
    pub(crate) async fn adopt<K: Custom>(&self, object: &K, owner: &impl Custom) -> Result<bool> {
        if object.owner_references().iter().any(|reference| Some(&reference.uid) == owner.meta().uid.as_ref()) {
            return Ok(false);
        }
        let others = object.owner_references().iter().filter(|reference| reference.controller != Some(true)).cloned();
        let owners: Vec<_> = others.chain(owner.controller_owner_ref(&())).collect();
        let patch = json!({"metadata": {"resourceVersion": object.resource_version(), "ownerReferences": owners}});
        self.api_of(object).patch(&object.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await?;
        Ok(true)
    }

    /// Makes a resource that only reports on something else equal to `wanted`.
    pub(crate) async fn mirror<K>(&self, present: Option<&K>, mut wanted: K, owner: &impl Custom) -> Result<()>
    where
        K: Custom<Scope = NamespaceResourceScope> + HasSpec<Spec: PartialEq>,
    {
        let status = wanted.status_mut().take().unwrap_or_default();
        wanted.owner_references_mut().extend(owner.controller_owner_ref(&()));
        match present.filter(|it| it.spec() == wanted.spec() && it.owner_references() == wanted.owner_references()) {
            Some(present) => self.report(present, status).await,
            None => {
                let (api, params) = (self.api::<K>(), PatchParams::apply(MANAGER).force());
                self.report(&api.patch(&wanted.name_any(), &params, &Patch::Apply(&wanted)).await?, status).await
            }
        }
    }
}
