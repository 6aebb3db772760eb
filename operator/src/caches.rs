//! Copies of all that the controllers read, kept current by watches.

use std::{collections::HashMap, fmt::Debug, hash::Hash, sync::Arc};

use futures_util::{StreamExt, future::ready};
use k8s_openapi::{
    api::{
        core::v1::{ConfigMap, Node, Pod, Secret},
        storage::v1::StorageClass,
    },
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::DynamicObject,
    runtime::{
        WatchStreamExt,
        reflector::{ObjectRef, Store, store::Writer},
        watcher,
    },
};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use varve_crds::{
    BlockDevice, ControlPlane, ControlPlaneOps, ElasticCluster, ElasticStorageClass, NFSExport, OperatorOps,
    PersistentVolumeOps, PillarAgent, PillarProtocol, PillarStorageClass, PillarStore, PillarVolumeState,
    ReplicationOps, ReplicationPair, ReplicationPolicy, ReplicationSlot, ShardGroup, StorageBackup, StorageBackupOps,
    StorageBackupPolicy, StorageCluster, StorageClusterOps, StorageDevice, StorageDeviceOps, StorageNode,
    StorageNodeOps, StoragePool, StoragePoolOps, StorageSiteDeployment, TestFailover, VolumeGroupSnapshotOps,
};

use crate::{
    children::{Kind, MANAGED_BY},
    snapshot_api::SnapshotApi,
    volumes::{Claim, Persistent},
};

/// OpenShift puts it in every namespace.
pub(crate) const SERVICE_CA_BUNDLE: &str = "openshift-service-ca.crt";

/// In kube-system. It says how the API server makes itself known to an API that it aggregates.
pub(crate) const FRONT_PROXY: &str = "extension-apiserver-authentication";

pub(crate) struct Cache<K: Resource<DynamicType: Eq + Hash> + 'static> {
    store: Store<K>,
    kind: K::DynamicType,
    namespace: Option<String>,
}

impl<K> Cache<K>
where
    K: Resource<DynamicType: Clone + Eq + Hash + Send + Sync> + Clone + Debug + DeserializeOwned + Send + Sync,
{
    fn start(api: Api<K>, kind: K::DynamicType, config: watcher::Config, changes: &watch::Sender<()>) -> Self {
        Self::start_with(api, kind, config, changes, |_| {})
    }

    /// Unless `is_on` it stays empty. Another product may then have kinds of that name, in another form.
    fn start_if(is_on: bool, api: Api<K>, changes: &watch::Sender<()>) -> Self
    where
        K::DynamicType: Default,
    {
        if is_on {
            return Self::start(api, Default::default(), watcher::Config::default(), changes);
        }
        let mut writer = Writer::<K>::default();
        writer.apply_watcher_event(&watcher::Event::InitDone);
        Self { store: writer.as_reader(), kind: Default::default(), namespace: None }
    }

    /// `slim` drops what is not needed of an object.
    fn start_with(
        api: Api<K>,
        kind: K::DynamicType,
        config: watcher::Config,
        changes: &watch::Sender<()>,
        slim: fn(&mut K),
    ) -> Self {
        let (writer, changes, plural) = (Writer::new(kind.clone()), changes.clone(), K::plural(&kind).into_owned());
        let cache = Self { store: writer.as_reader(), kind, namespace: api.namespace().map(Into::into) };
        let events = watcher(api, config).default_backoff().modify(move |object| {
            object.managed_fields_mut().clear();
            slim(object);
        });
        tokio::spawn(events.reflect(writer).for_each(move |event| {
            match event {
                Ok(_) => changes.send_replace(()),
                Err(error) => tracing::warn!("cannot watch {plural}: {error}"),
            }
            ready(())
        }));
        cache
    }

    pub(crate) fn get(&self, name: &str) -> Option<Arc<K>> {
        let mut key = ObjectRef::new_with(name, self.kind.clone());
        key.namespace = self.namespace.clone();
        self.store.get(&key)
    }

    /// For a cache of all namespaces.
    pub(crate) fn get_in(&self, namespace: &str, name: &str) -> Option<Arc<K>> {
        self.store.get(&ObjectRef::new_with(name, self.kind.clone()).within(namespace))
    }

    /// In order of name.
    pub(crate) fn select(&self, wanted: impl Fn(&K) -> bool) -> Vec<Arc<K>> {
        let mut objects = self.store.state_filter(wanted);
        objects.sort_by(|a, b| a.meta().name.cmp(&b.meta().name));
        objects
    }

    async fn filled(&self) {
        self.store.wait_until_ready().await.expect("a watch never ends");
    }
}

pub(crate) struct Caches {
    pub(crate) control_planes: Cache<ControlPlane>,
    pub(crate) clusters: Cache<StorageCluster>,
    pub(crate) nodes: Cache<StorageNode>,
    pub(crate) devices: Cache<StorageDevice>,
    pub(crate) pools: Cache<StoragePool>,
    pub(crate) shard_groups: Cache<ShardGroup>,
    pub(crate) secrets: Cache<Secret>,
    pub(crate) service_ca: Cache<ConfigMap>,
    pub(crate) pods: Cache<Pod>,
    pub(crate) classes: Cache<StorageClass>,
    pub(crate) workers: Cache<Node>,
    pub(crate) volumes: Cache<Persistent>,
    pub(crate) claims: Cache<Claim>,
    pub(crate) front_proxy: Cache<ConfigMap>,
    pub(crate) cluster_ops: Cache<StorageClusterOps>,
    pub(crate) control_plane_ops: Cache<ControlPlaneOps>,
    pub(crate) device_ops: Cache<StorageDeviceOps>,
    pub(crate) group_snapshot_ops: Cache<VolumeGroupSnapshotOps>,
    pub(crate) node_ops: Cache<StorageNodeOps>,
    pub(crate) operator_ops: Cache<OperatorOps>,
    pub(crate) pool_ops: Cache<StoragePoolOps>,
    pub(crate) volume_ops: Cache<PersistentVolumeOps>,
    pub(crate) backups: Cache<StorageBackup>,
    pub(crate) backup_policies: Cache<StorageBackupPolicy>,
    pub(crate) backup_ops: Cache<StorageBackupOps>,
    pub(crate) pairs: Cache<ReplicationPair>,
    pub(crate) replication_policies: Cache<ReplicationPolicy>,
    pub(crate) slots: Cache<ReplicationSlot>,
    pub(crate) replication_ops: Cache<ReplicationOps>,
    pub(crate) drills: Cache<TestFailover>,
    pub(crate) sites: Cache<StorageSiteDeployment>,
    pub(crate) exports: Cache<NFSExport>,
    pub(crate) elastic_clusters: Cache<ElasticCluster>,
    pub(crate) elastic_classes: Cache<ElasticStorageClass>,
    pub(crate) block_devices: Cache<BlockDevice>,
    pub(crate) pillar_agents: Cache<PillarAgent>,
    pub(crate) pillar_stores: Cache<PillarStore>,
    pub(crate) pillar_protocols: Cache<PillarProtocol>,
    pub(crate) pillar_classes: Cache<PillarStorageClass>,
    pub(crate) pillar_volumes: Cache<PillarVolumeState>,
    pub(crate) children: HashMap<Kind, Cache<DynamicObject>>,
    pub(crate) snapshot_apis: HashMap<SnapshotApi, Cache<CustomResourceDefinition>>,
}

impl Caches {
    /// Claims change too often to wake every controller for, so they tell `claim_changes`.
    pub(crate) fn start(
        client: &Client,
        config: &crate::Config,
        changes: &watch::Sender<()>,
        claim_changes: &watch::Sender<()>,
    ) -> Self {
        let (namespace, elastic, pillar) = (&*config.namespace, config.elastic, config.pillar_backends.is_some());
        let all = watcher::Config::default;
        let ours = || all().labels(&format!("{}={}", MANAGED_BY.0, MANAGED_BY.1));
        macro_rules! here {
            ($config:expr) => {
                Cache::start(Api::namespaced(client.clone(), namespace), (), $config, changes)
            };
        }
        let child = |kind: Kind| (kind, Cache::start(kind.api(client, namespace), kind.resource(), ours(), changes));
        let definition = |api: SnapshotApi| {
            let named = all().fields(&format!("metadata.name={}", api.definition()));
            (api, Cache::start(Api::all(client.clone()), (), named, changes))
        };
        let front_proxy = all().fields(&format!("metadata.name={FRONT_PROXY}"));
        Self {
            control_planes: here!(all()),
            clusters: here!(all()),
            nodes: here!(all()),
            devices: here!(all()),
            pools: here!(all()),
            shard_groups: here!(all()),
            secrets: here!(all().fields("type!=helm.sh/release.v1")),
            service_ca: here!(all().fields(&format!("metadata.name={SERVICE_CA_BUNDLE}"))),
            pods: here!(ours()),
            classes: Cache::start(Api::all(client.clone()), (), all(), changes),
            workers: Cache::start_with(Api::all(client.clone()), (), all(), changes, crate::workers::slim),
            volumes: Cache::start(Api::all(client.clone()), (), all(), claim_changes),
            claims: Cache::start_with(Api::all(client.clone()), (), all(), claim_changes, Claim::slim),
            front_proxy: Cache::start(
                Api::namespaced(client.clone(), "kube-system"),
                (),
                front_proxy,
                &watch::Sender::new(()),
            ),
            cluster_ops: here!(all()),
            control_plane_ops: here!(all()),
            device_ops: here!(all()),
            group_snapshot_ops: Cache::start(Api::all(client.clone()), (), all(), changes),
            node_ops: here!(all()),
            operator_ops: here!(all()),
            pool_ops: here!(all()),
            volume_ops: Cache::start(Api::all(client.clone()), (), all(), changes),
            backups: here!(all()),
            backup_policies: Cache::start(Api::all(client.clone()), (), all(), changes),
            backup_ops: Cache::start(Api::all(client.clone()), (), all(), changes),
            pairs: here!(all()),
            replication_policies: here!(all()),
            slots: Cache::start(Api::all(client.clone()), (), all(), claim_changes),
            replication_ops: here!(all()),
            drills: here!(all()),
            sites: here!(all()),
            exports: here!(all()),
            elastic_clusters: Cache::start_if(elastic, Api::namespaced(client.clone(), namespace), changes),
            elastic_classes: Cache::start_if(elastic, Api::namespaced(client.clone(), namespace), changes),
            block_devices: Cache::start_if(elastic, Api::all(client.clone()), changes),
            pillar_agents: Cache::start_if(pillar, Api::all(client.clone()), changes),
            pillar_stores: Cache::start_if(pillar, Api::all(client.clone()), changes),
            pillar_protocols: Cache::start_if(pillar, Api::all(client.clone()), changes),
            pillar_classes: Cache::start_if(pillar, Api::all(client.clone()), changes),
            pillar_volumes: Cache::start_if(pillar, Api::all(client.clone()), claim_changes),
            children: Kind::WATCHED.map(child).into(),
            snapshot_apis: SnapshotApi::ALL.map(definition).into(),
        }
    }

    /// Before this, an object that is not in its cache may well exist.
    pub(crate) async fn filled(&self) {
        tokio::join!(self.control_planes.filled(), self.clusters.filled(), self.nodes.filled(), self.devices.filled());
        tokio::join!(self.pools.filled(), self.shard_groups.filled(), self.secrets.filled(), self.pods.filled());
        tokio::join!(self.classes.filled(), self.workers.filled(), self.service_ca.filled());
        tokio::join!(self.volumes.filled(), self.claims.filled(), self.front_proxy.filled(), self.node_ops.filled());
        tokio::join!(self.cluster_ops.filled(), self.control_plane_ops.filled(), self.device_ops.filled());
        tokio::join!(self.group_snapshot_ops.filled(), self.operator_ops.filled(), self.pool_ops.filled());
        tokio::join!(
            self.volume_ops.filled(),
            self.backups.filled(),
            self.backup_policies.filled(),
            self.slots.filled()
        );
        tokio::join!(self.backup_ops.filled(), self.pairs.filled(), self.replication_policies.filled());
        tokio::join!(self.replication_ops.filled(), self.drills.filled(), self.sites.filled());
        tokio::join!(self.exports.filled(), self.elastic_clusters.filled(), self.elastic_classes.filled());
        tokio::join!(self.block_devices.filled(), self.pillar_agents.filled(), self.pillar_stores.filled());
        tokio::join!(self.pillar_protocols.filled(), self.pillar_classes.filled(), self.pillar_volumes.filled());
        for cache in self.children.values() {
            cache.filled().await;
        }
        for cache in self.snapshot_apis.values() {
            cache.filled().await;
        }
    }
}
