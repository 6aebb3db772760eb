//! How far a new image has got through the control plane and the nodes.

use std::{collections::BTreeSet, sync::Arc};

use k8s_openapi::api::core::v1::Pod;
use varve_crds::{
    StorageCluster,
    common::{Finding, Time},
    elastic::status::{ElasticClusterStatus, Progress, Stage, Version},
};
use varve_proto::v1;

use super::topology;
use crate::{
    cluster::workload,
    context::Context,
    control_plane::{ETCD, REPLICAS},
    pods,
};

/// Returns the findings for `UpgradeInProgress` and `UpgradeReady`.
pub(super) fn describe(
    cluster: &StorageCluster,
    overview: &v1::Overview,
    status: &mut ElasticClusterStatus,
    context: &Context,
) -> [(&'static str, Finding); 2] {
    let (plane, nodes) =
        (topology::local(context).map(|local| local.image).unwrap_or_default(), workload::image(cluster, context));
    let before = status.ceph_version.take().and_then(|version| version.upgrade_progress);
    let stages = [
        (Stage::MonUpgrading, ETCD.into(), &plane),
        (Stage::MgrUpgrading, REPLICAS.into(), &plane),
        (Stage::OsdUpgrading, workload::name(cluster), &nodes),
    ];
    let under_way = stages.into_iter().find_map(|(phase, workload, image): (_, String, _)| {
        let all = context.pods_of(&workload);
        let (current, outdated): (Vec<_>, Vec<_>) = all.iter().partition(|pod| pods::image(pod) == Some(image));
        let earlier = before.as_ref().filter(|it| it.phase == phase);
        // A pod that is being replaced is not there for a moment, or is there twice.
        let place = |pod: &Arc<Pod>| {
            if phase == Stage::OsdUpgrading { pods::worker(pod).map(String::from) } else { pod.metadata.name.clone() }
        };
        let [completed, present] = [
            current.iter().filter(|pod| pods::is_ready(pod)).count(),
            all.iter().filter_map(place).collect::<BTreeSet<_>>().len(),
        ]
        .map(|it| it.try_into().unwrap_or(u32::MAX));
        let is_under_way = !outdated.is_empty() || earlier.is_some() && completed < present;
        is_under_way.then_some(Progress {
            phase,
            completed,
            total: present.max(earlier.map_or(0, |it| it.total)),
            last_transition_time: None,
        })
    });
    let done = before.as_ref().map(|it| Progress { phase: Stage::Completed, completed: it.total, ..it.clone() });
    let in_progress = match &under_way {
        Some(it) => Finding {
            message: format!("{} of {} pods", it.completed, it.total),
            ..Finding::good(&format!("{:?}", it.phase))
        },
        None => Finding::bad("UpToDate", ""),
    };
    let upgrade_progress = under_way.or(done).map(|progress| {
        let since = before.filter(|it| it.phase == progress.phase).and_then(|it| it.last_transition_time);
        Progress { last_transition_time: since.or(Some(Time::now())), ..progress }
    });

    let (version, report) = (context.backend.contact().1, overview.status.clone().unwrap_or_default());
    let agree = overview.nodes.iter().filter_map(|node| node.version.as_ref()).all(|own| *own == version);
    let requested = (nodes == context.config.image).then(|| env!("CARGO_PKG_VERSION").into());
    status.ceph_version = Some(Version { requested, running: agree.then_some(version), upgrade_progress });
    let may_go_on = match report.health() {
        v1::Health::Ok => Finding::good("Healthy"),
        _ => Finding::bad("NotHealthy", "nodes are restarted only while the cluster is healthy"),
    };
    [("UpgradeInProgress", in_progress), ("UpgradeReady", may_go_on)]
}
