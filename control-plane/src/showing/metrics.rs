//! Health, redundancy, capacity and tasks. What hosts do is in the metrics of the nodes.

use std::time::Duration;

use varve_monitor::{Labels, Sheet};
use varve_proto::v1::{self, DeviceState, Health};

use super::word;
use crate::{clock, decide::health::Assessor, model::Cluster, service::describe};

const TASK_KINDS: [&str; 10] =
    ["repair", "drain", "rebalance", "migrate", "scrub", "flatten", "recode", "backup", "restore", "verify"];

fn with<'a>(labels: &Labels<'a>, more: &Labels<'a>) -> Vec<(&'a str, &'a str)> {
    [labels, more].concat()
}

fn of_status(sheet: &mut Sheet, own: &Labels<'_>, status: &v1::ClusterStatus) {
    for health in [Health::Ok, Health::Degraded, Health::Unavailable] {
        let name = word(health.as_str_name());
        sheet.flag(
            "varve_cluster_health",
            "1 for its health.",
            &with(own, &[("health", &name)]),
            status.health() == health,
        );
    }
    for level in [v1::Capacity::Ok, v1::Capacity::Warning, v1::Capacity::Critical, v1::Capacity::Full] {
        let (name, help) = (word(level.as_str_name()), "1 for how full its fullest device is.");
        sheet.flag("varve_cluster_capacity", help, &with(own, &[("level", &name)]), status.capacity() == level);
    }
    for (name, help, value) in [
        ("varve_cluster_tolerance", "How many more failure domains may be lost.", status.tolerance.into()),
        ("varve_cluster_raw_bytes", "The size of its devices.", status.raw_bytes),
        ("varve_cluster_used_bytes", "What is allocated on them.", status.used_bytes),
        ("varve_cluster_room_bytes", "What they can still take, parity included.", status.room_bytes),
        ("varve_cluster_narrow_bytes", "Data that waits to be coded as widely as its scheme.", status.narrow_bytes),
        ("varve_cluster_volumes", "How many volumes it has.", status.volumes),
    ] {
        sheet.gauge(name, help, own, value as f64);
    }
}

fn of_node(sheet: &mut Sheet, own: &Labels<'_>, node: &v1::Node) {
    let own = with(own, &[("node", &node.name)]);
    let devices: Vec<_> = node.devices.iter().filter(|device| device.state() != DeviceState::Removed).collect();
    if devices.is_empty() && !node.online {
        return;
    }
    sheet.flag("varve_node_online", "Whether it serves, and is in contact.", &own, node.online);
    sheet.flag("varve_node_stopped", "Whether it has been told to stop.", &own, !node.stopped_for.is_empty());
    sheet.gauge("varve_node_volumes", "The volumes that have it as their head.", &own, node.volumes as f64);
    for device in devices {
        let own = with(&own, &[("device", &device.id), ("path", &device.path)]);
        sheet.flag("varve_device_online", "Whether it can be used.", &own, device.state() == DeviceState::Online);
        sheet.gauge("varve_device_size_bytes", "Its size.", &own, device.size_bytes as f64);
        if let Some(bytes) = device.used_bytes {
            sheet.gauge("varve_device_used_bytes", "What is allocated on it.", &own, bytes as f64);
        }
    }
}

fn of_tasks(sheet: &mut Sheet, own: &Labels<'_>, cluster: &Cluster) {
    let tasks = crate::decide::tasks::progress(cluster, cluster.tasks.values());
    for kind in TASK_KINDS {
        let (own, of_kind) =
            (with(own, &[("kind", kind)]), || tasks.iter().filter(|(task, _)| task.work.kind() == kind));
        let open = || of_kind().filter(|(task, _)| task.end.is_none()).map(|(_, progress)| progress);
        let waiting = open().filter(|progress| progress.waiting_for.is_some()).count();
        let left = open().fold(0.0, |sum, it| sum + it.total_bytes.saturating_sub(it.done.bytes) as f64);
        let lost = of_kind().fold(0.0, |sum, (_, it)| sum + it.done.lost as f64);
        sheet.gauge("varve_tasks_running", "Tasks that are at work.", &own, (open().count() - waiting) as f64);
        sheet.gauge("varve_tasks_waiting", "Tasks that cannot go on yet.", &own, waiting as f64);
        sheet.gauge("varve_tasks_left_bytes", "What those have yet to copy or check.", &own, left);
        sheet.gauge("varve_tasks_lost_shards", "Shards that the tasks on record could not make whole.", &own, lost);
    }
}

fn of_protection(sheet: &mut Sheet, own: &Labels<'_>, cluster: &Cluster) {
    let age = |at: Duration| clock::now().saturating_sub(at).as_secs_f64();
    for policy in cluster.provisions.backup_policies.values() {
        let own = with(own, &[("policy", &policy.name)]);
        if let Some(at) = policy.last_backup {
            sheet.gauge("varve_backup_age_seconds", "Since the policy last completed a backup.", &own, age(at));
        }
        if let Some(interval) = policy.retention.interval() {
            sheet.gauge("varve_backup_interval_seconds", "How often it takes one.", &own, interval.as_secs_f64());
        }
    }
    for (volume, mirror) in cluster.protected().filter_map(|volume| Some((volume, volume.protection.mirror.as_ref()?)))
    {
        let own = with(own, &[("volume", &volume.name), ("pair", &mirror.pair), ("policy", &mirror.policy)]);
        let (interval, is_stuck) =
            (cluster.cadence_of(mirror).interval, cluster.memo.round_troubles.contains_key(&volume.id));
        sheet.flag("varve_replication_primary", "Whether this copy sends.", &own, mirror.side.leads());
        sheet.flag(
            "varve_replication_stuck",
            "Whether its round fails or waits.",
            &own,
            mirror.side.leads() && is_stuck,
        );
        sheet.gauge("varve_replication_interval_seconds", "How often a round begins.", &own, interval.as_secs_f64());
        if let Some(at) = mirror.synced_at {
            sheet.gauge(
                "varve_replication_lag_seconds",
                "Since the moment that the last whole round shows.",
                &own,
                age(at),
            );
        }
    }
}

pub(super) fn of(sheet: &mut Sheet, cluster: &Cluster) {
    let own = [("storage_cluster", &*cluster.spec.name)];
    of_status(sheet, &own, &describe::status(cluster));
    describe::nodes(cluster).iter().for_each(|node| of_node(sheet, &own, node));
    of_tasks(sheet, &own, cluster);
    for pool in describe::pools(cluster) {
        let (own, bytes) = (with(&own, &[("pool", &pool.name)]), pool.provisioned_bytes as f64);
        sheet.gauge("varve_pool_provisioned_bytes", "The sizes of its volumes.", &own, bytes);
    }
    of_protection(sheet, &own, cluster);
    let mut assessor = Assessor::new(cluster);
    for volume in cluster.volumes.values().filter(|volume| !volume.is_hidden) {
        let own = with(&own, &[("pool", &cluster.pools[&volume.pool].name), ("volume", &volume.name)]);
        let tolerance = assessor.tolerance(volume).into();
        sheet.gauge("varve_volume_size_bytes", "Its size.", &own, volume.size_bytes as f64);
        sheet.gauge("varve_volume_tolerance", "How many more failure domains it may lose.", &own, tolerance);
    }
}
