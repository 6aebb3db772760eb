//! The control plane's report on a cluster, in Ceph's words.

use varve_crds::{
    common::{Quantity, Time, quantity},
    elastic::status::{Bucket, Capacity, Check, Devices, ElasticClusterStatus, Health, Severity},
};
use varve_proto::v1::{self, DeviceState};

use super::topology;
use crate::context::Context;

fn check(name: &str, severity: Severity, message: impl ToString) -> Check {
    Check { name: name.into(), severity, message: message.to_string() }
}

fn checks(report: &v1::ClusterStatus, status: &ElasticClusterStatus, is_embedded: bool) -> Vec<Check> {
    use Severity::{Error, Warning};
    let (first, last) =
        (report.problems.first().map_or("", String::as_str), report.problems.last().map_or("", String::as_str));
    let down = |what: &str, up: u64, all: u64| (up < all).then(|| format!("{} of {all} {what} down", all - up));
    let wanted = status.ceph_topology.clone().unwrap_or_default();
    let [mons, mgrs] =
        [&status.mons, &status.mgrs].map(|daemons| daemons.as_ref().map_or(0, |it| it.known_to_ceph).into());
    let all = [
        (report.health() == v1::Health::Unavailable).then(|| check("PG_AVAILABILITY", Error, first)),
        (report.capacity() == v1::Capacity::Full).then(|| check("OSD_FULL", Error, last)),
        matches!(report.capacity(), v1::Capacity::Warning | v1::Capacity::Critical)
            .then(|| check("OSD_NEARFULL", Warning, last)),
        down("storage nodes", report.nodes_online, report.nodes).map(|it| check("OSD_HOST_DOWN", Warning, it)),
        down("devices", report.devices_online, report.devices).map(|it| check("OSD_DOWN", Warning, it)),
        (report.health() == v1::Health::Degraded).then(|| check("PG_DEGRADED", Warning, first)),
        down("members of the control plane's store", mons, wanted.mon_count.into())
            .map(|it| check("MON_DOWN", Warning, it)),
        down("replicas of the control plane", mgrs, wanted.mgr_count.into()).map(|it| check("MGR_DOWN", Warning, it)),
        is_embedded.then(|| {
            check(
                "MON_NO_REDUNDANCY",
                Warning,
                "the control plane is on one worker, without which no volume fails over",
            )
        }),
    ];
    all.into_iter().flatten().collect()
}

fn set_health(checks: Vec<Check>, status: &mut ElasticClusterStatus) {
    let (severity, message) =
        (checks.first().map_or(Severity::Ok, |it| it.severity), checks.first().map(|it| it.message.clone()));
    let earlier = status.health.take().filter(|it| it.checks.as_ref() == Some(&checks)).and_then(|it| it.last_checked);
    status.health = Some(Health {
        status: Some(severity),
        message,
        checks: Some(checks),
        last_checked: earlier.or(Some(Time::now())),
    });
}

/// For a cluster that has been heard of before.
pub(super) fn describe_silence(status: &mut ElasticClusterStatus) {
    if status.health.is_some() {
        set_health(
            vec![check(
                "MON_DOWN",
                Severity::Error,
                "the control plane does not answer; attached volumes go on working",
            )],
            status,
        );
    }
}

pub(super) fn describe(overview: &v1::Overview, desired: usize, status: &mut ElasticClusterStatus, context: &Context) {
    let report = overview.status.clone().unwrap_or_default();
    set_health(checks(&report, status, topology::local(context).is_some_and(|local| local.replicas == 1)), status);

    let (total, used) = (report.raw_bytes, report.used_bytes);
    let is_near = |it: &Capacity| {
        let then = it.used.as_ref().and_then(|Quantity(text)| varve_types::size::parse(text).ok());
        it.total == Some(quantity(total)) && then.is_some_and(|then| then.abs_diff(used) <= total / 1000)
    };
    let now = || Capacity {
        total: Some(quantity(total)),
        used: Some(quantity(used)),
        available: Some(quantity(total.saturating_sub(used))),
        used_percent: Some(format!("{:.2}", 100.0 * used as f64 / total as f64)),
        last_updated: Some(Time::now()),
    };
    status.capacity = status.capacity.take().filter(is_near).or_else(|| (total > 0).then(now));

    let mut counts = std::collections::BTreeMap::<_, u32>::new();
    for node in &overview.nodes {
        let online = node.devices.iter().filter(|device| device.state() == DeviceState::Online);
        online.for_each(|_| *counts.entry(node.version.clone().unwrap_or_default()).or_default() += 1);
    }
    let mut buckets: Vec<_> = counts.into_iter().map(|(version, count)| Bucket { version, count }).collect();
    buckets.sort_by_key(|bucket| std::cmp::Reverse(bucket.count));
    let (desired, known_to_ceph) =
        (desired.try_into().unwrap_or(u32::MAX), buckets.iter().map(|bucket| bucket.count).sum());
    status.osds = Some(Devices { desired, known_to_ceph, by_version: Some(buckets) });
}
