//! The five kinds of metrics. A figure that is not known is left out.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering},
};

use kube::{Resource, ResourceExt};
use serde_json::{Value, json};
use varve_crds::{StorageCluster, common::Time};
use varve_proto::{admin::Client, v1};

use super::{GROUP, VERSION};
use crate::{
    Result,
    children::with,
    context::{Context, Custom},
    control_plane,
    volumes::{Claim, Persistent},
};

/// Up to this many claims are asked for one by one, which costs less than a list of all volumes.
const FEW_CLAIMS: usize = 32;

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Cluster,
    Node,
    Pool,
    Device,
    Volume,
}

#[derive(Clone, Copy)]
pub(super) struct Scope<'a> {
    pub(super) namespace: Option<&'a str>,
    pub(super) name: Option<&'a str>,
}

impl Scope<'_> {
    fn has(self, object: &impl Resource) -> bool {
        let fits = |wanted: Option<&str>, own: &Option<String>| wanted.is_none() || wanted == own.as_deref();
        fits(self.namespace, &object.meta().namespace) && fits(self.name, &object.meta().name)
    }
}

/// In bytes.
#[derive(Default)]
struct Capacity {
    total: Option<u64>,
    used: Option<u64>,
    free: Option<u64>,
    provisioned: Option<u64>,
}

fn sum(figures: impl IntoIterator<Item = Option<u64>>) -> Option<u64> {
    figures.into_iter().try_fold(0, |sum: u64, figure| sum.checked_add(figure?))
}

impl Capacity {
    fn of_devices<'a>(devices: impl Iterator<Item = &'a v1::Device>) -> Self {
        let devices: Vec<_> = devices.filter(|it| it.state() != v1::DeviceState::Removed).collect();
        let sum_of = |figure: fn(&v1::Device) -> Option<u64>| sum(devices.iter().map(|it| figure(it)));
        Self {
            total: sum_of(|it| Some(it.size_bytes)),
            used: sum_of(|it| it.used_bytes),
            free: sum_of(|it| it.room_bytes),
            provisioned: None,
        }
    }

    fn within(total: Option<u64>, used: Option<u64>, provisioned: u64) -> Self {
        Self {
            total,
            used,
            free: total.zip(used).map(|(total, used)| total.saturating_sub(used)),
            provisioned: Some(provisioned),
        }
    }

    fn json(&self) -> Value {
        let figures =
            [("total", self.total), ("used", self.used), ("free", self.free), ("provisioned", self.provisioned)];
        let quantities = figures.into_iter().filter_map(|(key, bytes)| Some((key, Value::from(bytes?.to_string()))));
        let percent = self.used.zip(self.total).and_then(|(used, total)| used.saturating_mul(100).checked_div(total));
        quantities.chain(percent.map(|it| ("utilizationPercent", it.into()))).collect()
    }
}

/// Only its head knows, so this is not known of one that has been used and is closed.
fn live_bytes(volume: &v1::Volume) -> Option<u64> {
    volume.stats.as_ref().map(|stats| stats.live_bytes).or((volume.epoch == 0).then_some(0))
}

impl Kind {
    pub(super) const ALL: [Self; 5] = [Self::Cluster, Self::Node, Self::Pool, Self::Device, Self::Volume];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Cluster => "StorageClusterMetrics",
            Self::Node => "StorageNodeMetrics",
            Self::Pool => "StoragePoolMetrics",
            Self::Device => "StorageDeviceMetrics",
            Self::Volume => "LogicalVolumeMetrics",
        }
    }

    pub(super) fn plural(self) -> String {
        self.name().to_ascii_lowercase()
    }

    pub(super) fn short_name(self) -> String {
        self.name().chars().filter(char::is_ascii_uppercase).collect::<String>().to_ascii_lowercase()
    }

    fn object(self, subject: &impl Resource, capacity: &Capacity, more: Value) -> Value {
        let meta = subject.meta();
        let metadata =
            json!({"name": meta.name, "namespace": meta.namespace, "creationTimestamp": meta.creation_timestamp});
        let version = format!("{GROUP}/{VERSION}");
        with(
            json!({"apiVersion": version, "kind": self.name(), "metadata": metadata, "timestamp": Time::now(), "capacity": capacity.json()}),
            more,
        )
    }

    pub(super) async fn objects(self, scope: Scope<'_>, context: &Context) -> Result<Vec<Value>> {
        let mut objects = Vec::new();
        let is_elsewhere =
            scope.namespace.is_some_and(|it| it != context.config.namespace) && !matches!(self, Self::Volume);
        for cluster in context.caches.clusters.select(|it| !is_elsewhere && it.present_status().uuid.is_some()) {
            if !context.is_leading.load(Ordering::Relaxed) {
                control_plane::connect_as_standby(context)?;
            }
            let link = context.backend.link().ok_or_else(crate::Error::no_contact)?;
            let survey = Survey { kind: self, scope, cluster: &cluster, client: &link.client, context };
            objects.extend(match self {
                Self::Cluster => survey.cluster().await?,
                Self::Node => survey.nodes().await?,
                Self::Pool => survey.pools().await?,
                Self::Device => survey.devices().await?,
                Self::Volume => survey.volumes().await?,
            });
        }
        Ok(objects)
    }
}

/// Of one cluster.
struct Survey<'a> {
    kind: Kind,
    scope: Scope<'a>,
    cluster: &'a StorageCluster,
    client: &'a Client,
    context: &'a Context,
}

impl Survey<'_> {
    fn name(&self) -> String {
        self.cluster.name_any()
    }

    async fn reported_nodes(&self) -> Result<Vec<v1::Node>> {
        Ok(self.client.list_nodes(v1::ListNodesRequest { cluster: self.name() }).await?.nodes)
    }

    async fn reported_pools(&self) -> Result<Vec<v1::Pool>> {
        Ok(self.client.list_pools(v1::ListPoolsRequest { cluster: self.name() }).await?.pools)
    }

    async fn cluster(&self) -> Result<Vec<Value>> {
        if !self.scope.has(self.cluster) {
            return Ok(Vec::new());
        }
        let report = self.client.get_status(v1::GetStatusRequest { cluster: self.name() }).await?;
        let provisioned = sum(self.reported_pools().await?.iter().map(|pool| Some(pool.provisioned_bytes)));
        let capacity = Capacity {
            total: Some(report.raw_bytes),
            used: Some(report.used_bytes),
            free: Some(report.room_bytes),
            provisioned,
        };
        let status = self.cluster.present_status();
        let more = json!({"clusterID": status.uuid, "erasureCodingScheme": status.erasure_coding_scheme});
        Ok(vec![self.kind.object(self.cluster, &capacity, more)])
    }

    async fn nodes(&self) -> Result<Vec<Value>> {
        let (nodes, volumes) = (self.reported_nodes().await?, self.client.all_volumes(&self.name()).await?);
        let of = |node: &v1::Node| {
            let resource = self
                .context
                .caches
                .nodes
                .get(&node.name)
                .filter(|it| self.scope.has(&**it) && it.spec.cluster_ref == self.name())?;
            let provisioned = sum(volumes.iter().filter(|it| it.head == node.name).map(|it| Some(it.size_bytes)));
            let more =
                json!({"nodeID": node.id, "storageCluster": self.name(), "workerNode": resource.spec.worker_node});
            Some(self.kind.object(
                &*resource,
                &Capacity { provisioned, ..Capacity::of_devices(node.devices.iter()) },
                more,
            ))
        };
        Ok(nodes.iter().filter_map(of).collect())
    }

    async fn devices(&self) -> Result<Vec<Value>> {
        let nodes = self.reported_nodes().await?;
        let devices: HashMap<_, _> = nodes.iter().flat_map(|node| &node.devices).map(|it| (&it.id, it)).collect();
        let of = |resource: &Arc<varve_crds::StorageDevice>| {
            let device = *devices.get(&resource.spec.device_id)?;
            let more = json!({"deviceID": device.id, "storageNode": device.node});
            Some(self.kind.object(&**resource, &Capacity::of_devices([device].into_iter()), more))
        };
        Ok(self.context.caches.devices.select(|it| self.scope.has(it)).iter().filter_map(of).collect())
    }

    async fn pools(&self) -> Result<Vec<Value>> {
        let (pools, volumes) = (self.reported_pools().await?, self.client.all_volumes(&self.name()).await?);
        let of = |pool: &v1::Pool| {
            let resource = self
                .context
                .caches
                .pools
                .get(&pool.name)
                .filter(|it| self.scope.has(&**it) && it.spec.cluster_ref == self.name())?;
            let limit = pool.limits.as_ref().and_then(|limits| limits.capacity_bytes).filter(|bytes| *bytes > 0);
            let used = sum(volumes.iter().filter(|it| it.pool_id == pool.id).map(live_bytes));
            let more = json!({"poolID": pool.id, "clusterID": self.cluster.present_status().uuid});
            Some(self.kind.object(&*resource, &Capacity::within(limit, used, pool.provisioned_bytes), more))
        };
        Ok(pools.iter().filter_map(of).collect())
    }

    async fn volumes(&self) -> Result<Vec<Value>> {
        let (id, claims) =
            (self.cluster.present_status().uuid, self.context.caches.claims.select(|it| self.scope.has(it)));
        let is_here = |it: &Arc<Persistent>| it.handle().is_some_and(|handle| Some(handle.cluster) == id.as_deref());
        let bound: Vec<_> =
            claims.iter().filter_map(|claim| Some((claim, claim.volume(self.context).filter(is_here)?))).collect();
        let mut volumes =
            if bound.len() > FEW_CLAIMS { self.client.all_volumes(&self.name()).await? } else { Vec::new() };
        if bound.len() <= FEW_CLAIMS {
            let ids: Vec<String> = bound.iter().filter_map(|(_, it)| Some(it.handle()?.volume.into())).collect();
            for name in ids {
                match self.client.get_volume(v1::GetVolumeRequest { cluster: self.name(), name }).await {
                    Err(status) if status.code() == tonic::Code::NotFound => {}
                    outcome => volumes.push(outcome?),
                }
            }
        }
        let volumes: HashMap<_, _> = volumes.iter().map(|volume| (volume.id.as_str(), volume)).collect();
        let of = |(claim, persistent): &(&Arc<Claim>, Arc<Persistent>)| {
            let handle = persistent.handle()?;
            let volume = volumes.get(handle.volume)?;
            let more = json!({"volumeHandle": handle.whole, "persistentVolume": persistent.name_any(), "poolName": volume.pool});
            Some(self.kind.object(
                &***claim,
                &Capacity::within(Some(volume.size_bytes), live_bytes(volume), volume.size_bytes),
                more,
            ))
        };
        Ok(bound.iter().filter_map(of).collect())
    }
}
