//! Moving volumes away from nodes that have become slow, and rebalancing data after moves.
//!
//! Samples are in memory, so a new leader starts cold. Cool-downs go by the PersistentVolumeOps, and so outlast it.

mod baseline;
mod choice;
mod prometheus;
mod readings;
mod realignment;
mod settings;

use std::{collections::HashMap, sync::Arc};

use futures_util::future::BoxFuture;
use kube::{Api, ResourceExt, api::DeleteParams, runtime::events::EventType};
use tokio::{sync::Mutex, time::Instant};
use varve_crds::{
    PersistentVolumeOps, StorageCluster,
    cluster::StorageClusterStatus,
    common::Time,
    node::{LatencyMetrics, StorageNodeStatus},
    ops::volume::CreatorKind,
    placement::{BaselineStrategy, MetricsBackend, NodeLoad, RebalancingMetrics},
};
use varve_proto::{admin::Client, v1};

pub(crate) use self::settings::Settings;
use self::{
    baseline::Samples,
    choice::{Candidate, Host},
    readings::{Counters, Latency, Reading},
};
use crate::{
    Result,
    context::{Context, Custom},
    ops::{Operation, moves},
};

/// How long the record of a move stays, unless the cool-down is longer.
const KEPT_SECONDS: i64 = 3600;

/// Of one cluster.
#[derive(Default)]
struct History {
    evaluated: Option<Instant>,
    counters: Counters,
    /// By the node's id.
    samples: HashMap<String, Samples>,
}

/// Never returns.
pub(crate) fn drive(context: &Arc<Context>) -> BoxFuture<'static, ()> {
    let histories = Arc::new(Mutex::new(HashMap::<String, History>::new()));
    context.keep(move |context| {
        let histories = histories.clone();
        async move {
            let (mut histories, mut is_waiting) = (histories.lock().await, false);
            let mut before = std::mem::take(&mut *histories);
            for cluster in context.caches.clusters.select(|it| !it.is_deleted()) {
                let Some((link, overview)) = context.backend.overview(&cluster) else { continue };
                let (Ok(settings), uid) = (Settings::of(&cluster.spec), cluster.uid().unwrap_or_default()) else {
                    continue;
                };
                let mut outcome = realignment::tend(&cluster, &settings, &link.client, &context).await;
                if settings.is_enabled {
                    let history =
                        histories.entry(uid.clone()).insert_entry(before.remove(&uid).unwrap_or_default()).into_mut();
                    let cycle =
                        Cycle { cluster: &cluster, settings: &settings, client: &link.client, context: &context };
                    outcome = cycle.run_if_due(history, overview).await.and(outcome).map(|_| true);
                }
                if let Err(error) = &outcome
                    && !error.is_stale()
                {
                    context.event(&*cluster, EventType::Warning, "PlacementFailed", &error.to_string()).await;
                }
                is_waiting |= outcome.unwrap_or(true);
            }
            // While the control plane is away, nothing is forgotten.
            histories.extend(
                before.into_iter().filter(|_| context.backend.contact().0 != varve_proto::mirror::Contact::Following),
            );
            Ok(is_waiting)
        }
    })
}

struct Cycle<'a> {
    cluster: &'a StorageCluster,
    settings: &'a Settings,
    client: &'a Client,
    context: &'a Context,
}

impl Cycle<'_> {
    async fn run_if_due(&self, history: &mut History, overview: v1::Overview) -> Result<()> {
        let Self { cluster, settings, client, .. } = *self;
        if history.evaluated.is_some_and(|at| at.elapsed() < settings.interval) {
            return Ok(());
        }
        history.evaluated = Some(Instant::now());
        let volumes = client.all_volumes(&cluster.name_any()).await?;
        let reading = match settings.backend {
            MetricsBackend::ControlPlane => history.counters.read(&volumes),
            MetricsBackend::Prometheus => prometheus::read(settings, &cluster.name_any()).await?,
            MetricsBackend::Uniform => Reading::default(),
        };
        let nodes: Vec<_> = overview.nodes.into_iter().filter(moves::takes_volumes).collect();
        let mut hosts = Vec::new();
        for node in &nodes {
            let deviation = self.deviation(node, &nodes, reading.latencies.get(&node.name), history).await?;
            hosts.extend(deviation.map(|deviation_pct| Host {
                name: node.name.clone(),
                deviation_pct,
                volumes: node.volumes,
            }));
        }
        // A repair makes nodes slow too, and moving volumes would not help.
        let is_healthy = overview.status.is_some_and(|status| status.health() == v1::Health::Ok);
        let has_moved = is_healthy && self.relieve(&hosts, volumes, &reading).await?;
        self.report(&hosts, &nodes, has_moved).await
    }

    /// `None` if the node sits this cycle out.
    async fn deviation(
        &self,
        node: &v1::Node,
        all: &[v1::Node],
        latency: Option<&Latency>,
        history: &mut History,
    ) -> Result<Option<f64>> {
        let percent_over = |value: f64, usual: f64| if usual > 0.0 { (value / usual - 1.0) * 100.0 } else { 0.0 };
        if self.settings.backend == MetricsBackend::Uniform {
            let mean = all.iter().map(|it| it.volumes as f64).sum::<f64>() / all.len() as f64;
            return Ok(Some(percent_over(node.volumes as f64, mean)));
        }
        // Nothing is written through it, so it cannot be slow.
        let Some(latency) = latency else { return Ok(Some(0.0)) };
        let baseline = match self.settings.strategy {
            BaselineStrategy::Benchmark => self.frozen_baseline(node, latency).await?,
            BaselineStrategy::RollingWindow => {
                let samples = history.samples.entry(node.id.clone()).or_default();
                samples.add(Instant::now(), latency.p50_ns as f64, self.settings);
                samples.baseline(self.settings)
            }
        };
        Ok(baseline.map(|usual| percent_over(latency.p50_ns as f64, usual)))
    }

    /// The first reading, which is kept in the node's status.
    async fn frozen_baseline(&self, node: &v1::Node, latency: &Latency) -> Result<Option<f64>> {
        let Some(resource) = self.context.caches.nodes.get(&node.name) else { return Ok(None) };
        let status = resource.present_status();
        if let Some(known) = status.latency_metrics.as_ref().filter(|it| it.node_uuid == node.id) {
            return Ok(known.baseline_p50_ns.map(|ns| ns as f64));
        }
        let latency_metrics = Some(LatencyMetrics {
            node_uuid: node.id.clone(),
            baseline_p50_ns: Some(latency.p50_ns),
            baseline_p99_ns: Some(latency.p99_ns),
            baseline_measured_at: Some(Time::now()),
        });
        self.context.report(&*resource, StorageNodeStatus { latency_metrics, ..status }).await?;
        Ok(Some(latency.p50_ns as f64))
    }

    /// Returns whether it has raised a move.
    async fn relieve(&self, hosts: &[Host], volumes: Vec<v1::Volume>, reading: &Reading) -> Result<bool> {
        let Self { cluster, settings, context, .. } = *self;
        let age = |op: &PersistentVolumeOps| op.progress().completed_at.map_or(0, Time::seconds_ago);
        let own = moves::raised_by(cluster, context);
        for op in own.iter().filter(|op| age(op) > KEPT_SECONDS.max(settings.cool_down_seconds)) {
            Api::<PersistentVolumeOps>::all(context.client.clone())
                .delete_opt(&op.name_any(), &DeleteParams::default())
                .await?;
        }
        let is_busy = !context.caches.nodes.select(|it| it.present_status().active_ops_ref.is_some()).is_empty();
        if is_busy || cluster.present_status().active_ops_ref.is_some() || own.iter().any(|op| !op.has_ended()) {
            return Ok(false);
        }
        let recent = context.caches.volume_ops.select(|op| !op.has_ended() || age(op) < settings.cool_down_seconds);
        let candidate = |it: moves::Movable| {
            let score = match reading.loads.get(&it.volume.name) {
                _ if settings.backend == MetricsBackend::Uniform => 1.0,
                Some(load) => load.commands * settings.iops_weight + load.bytes / 1e6 * settings.throughput_weight,
                None => 0.0,
            };
            let is_cool = recent.iter().all(|op| op.spec.persistent_volume_name != it.persistent_volume);
            let paths = it.volume.exports.into_iter().map(|export| export.node).collect();
            let allowed = context.caches.pools.get(&it.volume.pool).and_then(|pool| pool.spec.allowed_nodes.clone());
            let barred = allowed
                .filter(|it| !it.is_empty())
                .into_iter()
                .flat_map(|allowed| context.caches.nodes.select(|node| !allowed.contains(&node.spec.worker_node)));
            let barred = barred.map(|node| node.name_any()).collect();
            is_cool.then_some(Candidate { name: it.persistent_volume, node: it.volume.head, paths, barred, score })
        };
        let candidates: Vec<_> = moves::movable(volumes, context).into_iter().filter_map(candidate).collect();
        let chosen = choice::choose(settings, hosts, &candidates);
        for (volume, to) in &chosen {
            let what = format!("{} from {} to {to}", volume.name, volume.node);
            if settings.is_dry_run {
                context.event(cluster, EventType::Normal, "MoveWithheld", &format!("it would move {what}")).await;
            } else {
                let occasion = Time::now().0.as_second().to_string();
                moves::raise((CreatorKind::StorageCluster, cluster), &occasion, &volume.name, to, context).await?;
                context.event(cluster, EventType::Normal, "MovingVolume", &format!("moving {what}")).await;
            }
        }
        Ok(!chosen.is_empty() && !settings.is_dry_run)
    }

    async fn report(&self, hosts: &[Host], nodes: &[v1::Node], has_moved: bool) -> Result<()> {
        let Some(cluster) = self.context.caches.clusters.get(&self.cluster.name_any()) else { return Ok(()) };
        let (status, now) = (cluster.present_status(), Some(Time::now()));
        let id = |host: &Host| nodes.iter().find(|node| node.name == host.name).map(|node| node.id.clone());
        let order = |a: &&Host, b: &&Host| a.deviation_pct.total_cmp(&b.deviation_pct);
        let (hottest, coolest) = (hosts.iter().max_by(order), hosts.iter().min_by(order));
        let load = |host: &Host| NodeLoad {
            node_uuid: id(host),
            latency_deviation_pct: Some(host.deviation_pct.round()),
            volume_count: host.volumes.try_into().ok(),
            last_updated: now,
        };
        let sum: f64 = hosts.iter().map(|host| host.deviation_pct).sum();
        let rebalancing_metrics = Some(RebalancingMetrics {
            avg_deviation_pct: hottest.map(|_| (sum / hosts.len() as f64).round()),
            max_deviation_pct: hottest.map(|host| host.deviation_pct.round()),
            hottest_node_uuid: hottest.and_then(id),
            coolest_node_uuid: coolest.and_then(id),
            imbalance_percent: hottest.zip(coolest).map(|(hot, cool)| (hot.deviation_pct - cool.deviation_pct).round()),
            last_evaluated_at: now,
            last_migration_at: if has_moved {
                now
            } else {
                status.rebalancing_metrics.as_ref().and_then(|it| it.last_migration_at)
            },
            node_metrics: Some(hosts.iter().map(load).collect()),
        });
        self.context.report(&*cluster, StorageClusterStatus { rebalancing_metrics, ..status }).await
    }
}
