//! Which worker is to serve an export.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use varve_crds::{
    NFSExport,
    names::{HOST_PREFIX, WORKER_KEY},
    nfs_export::NFSExportStatus,
};
use varve_proto::v1;

use super::route::is_ipv4;
use crate::{children::WORKLOAD_LABEL, context::Context, pods, workers};

/// What speaks against a worker, the gravest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Flaws {
    pub(super) lacks_plugin: bool,
    pub(super) is_not_ready: bool,
    pub(super) is_cordoned: bool,
}

pub(super) struct Candidate {
    pub(super) name: String,
    pub(super) ip: IpAddr,
    pub(super) flaws: Flaws,
}

/// The workers with the node plugin that the volume's pool allows, the best first.
///
/// One that is no client is better: the clients keep their way straight to the volume, and its death takes none along
/// for which the next server would have to wait.
pub(super) fn candidates(
    export: &NFSExport,
    status: &NFSExportStatus,
    volume: &v1::Volume,
    context: &Context,
) -> Vec<Candidate> {
    let caches = &context.caches;
    let pool = context
        .backend
        .read(&volume.cluster_id, |it| it.overview.pools.iter().find(|pool| pool.id == volume.pool_id).cloned());
    let allowed = pool.flatten().and_then(|pool| pool.limits?.allowed_hosts).unwrap_or_default().nqns;
    let is_plugin = |pod: &_| {
        ResourceExt::labels(pod).get(WORKLOAD_LABEL).is_some_and(|it| it.ends_with("-csi-node")) && pods::is_ready(pod)
    };
    let (plugins, exports) = (caches.pods.select(is_plugin), caches.exports.select(|_| true));
    let with_plugin: std::collections::BTreeSet<_> = plugins.iter().filter_map(|pod| pods::worker(pod)).collect();
    let candidate = |worker: &Node| {
        let (name, ip) =
            (worker.name_any(), workers::addresses(worker, "InternalIP").find(|ip| ip.is_ipv4() == is_ipv4(status))?);
        let flaws = Flaws {
            lacks_plugin: !with_plugin.contains(&*name),
            is_not_ready: !workers::is_ready(worker),
            is_cordoned: workers::is_cordoned(worker),
        };
        (allowed.is_empty() || allowed.contains(&format!("{HOST_PREFIX}{name}"))).then_some(Candidate {
            name,
            ip,
            flaws,
        })
    };
    let mut all: Vec<_> = caches
        .workers
        .select(|it| it.labels().contains_key(WORKER_KEY))
        .iter()
        .filter_map(|it| candidate(it))
        .collect();
    all.sort_by_cached_key(|Candidate { name, flaws, .. }| {
        let served = exports
            .iter()
            .filter(|it| it.status.as_ref().is_some_and(|it| it.mds_node_name.as_ref() == Some(name)))
            .count();
        let is_client = export.spec.workers.as_ref().is_some_and(|listed| listed.contains_key(name));
        // Kubernetes takes a while to notice that a worker has died.
        let has_failed = status.last_failed_node_name.as_ref() == Some(name);
        (flaws.lacks_plugin, flaws.is_not_ready, has_failed, flaws.is_cordoned, is_client, served)
    });
    all
}
