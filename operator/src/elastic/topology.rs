//! The size of the control plane, as an ElasticCluster asks for it and shows it.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use varve_crds::{
    ElasticCluster,
    common::{Finding, Time},
    control_plane::Local,
    elastic::{
        class::Preset,
        status::{Bucket, Daemons, ElasticClusterStatus, Topology},
    },
    names::CONTROL_PLANE,
};

use crate::{
    context::{Context, Custom},
    control_plane::{ETCD, REPLICAS, members},
    pods,
};

/// The members and the replicas with which a control plane outlives two workers.
const HIGH: (u16, u16) = (5, 3);

/// `None` if it runs elsewhere.
pub(super) fn local(context: &Context) -> Option<Local> {
    context.caches.control_planes.get(CONTROL_PLANE)?.spec.source.local.clone()
}

/// `least` is what the ControlPlane asks for, and `members` what etcd has.
fn next(before: Option<Topology>, least: (u16, u16), members: u16, is_demanded: bool) -> Topology {
    let needed = if is_demanded { (least.0.max(HIGH.0), least.1.max(HIGH.1)) } else { least };
    let earlier = before.as_ref().map_or(least, |it| (it.mon_count, it.mgr_count));
    let counts = (needed.0.max(earlier.0).max(members), needed.1.max(earlier.1));
    let reason = match is_demanded {
        _ if counts != needed => "StickyHighWaterMark",
        true => "HighRedundancyESCPresent",
        false => "Standard",
    };
    let is_promotion = is_demanded && counts != earlier;
    let last_promoted_at = is_promotion.then(Time::now).or(before.and_then(|it| it.last_promoted_at));
    Topology { mon_count: counts.0, mgr_count: counts.1, reason: Some(reason.into()), last_promoted_at }
}

/// Whether the control plane outlives two workers. That of one which runs elsewhere is its owner's concern.
pub(super) fn is_promoted(context: &Context) -> Finding {
    let Some(local) = local(context) else { return Finding::good("Promoted") };
    let (voters, replicas) = (members::voters(context).unwrap_or(0), context.pods_of(REPLICAS));
    // Until it is restarted, a replica knows only the members that there were before.
    let last_member = members::client_url(HIGH.0 - 1, context);
    let knows_all = |pod: &Pod| pods::has_in_arguments(pod, &last_member);
    let workers: BTreeSet<_> = replicas
        .iter()
        .filter(|pod| pods::is_ready(pod) && knows_all(pod))
        .filter_map(|pod| pods::worker(pod))
        .collect();
    if local.replicas == 1 {
        Finding::bad(
            "ControlPlaneTooSmall",
            "it needs a control plane on etcd: install the chart with controlPlane.spec.replicas=2",
        )
    } else if voters < HIGH.0 || workers.len() < HIGH.1.into() {
        Finding::bad(
            "Promoting",
            format!(
                "the control plane has {voters} of {} members of its store, and replicas that know them on {} of {} workers",
                HIGH.0,
                workers.len(),
                HIGH.1
            ),
        )
    } else {
        Finding::good("Promoted")
    }
}

pub(super) fn describe(elastic: &ElasticCluster, status: &mut ElasticClusterStatus, context: &Context) {
    let endpoint = |url: &String| url.trim_start_matches("https://").trim_end_matches('/').to_owned();
    status.mon_endpoints =
        context.backend.link().map(|link| link.urls.iter().map(endpoint).collect()).or(status.mon_endpoints.take());
    let Some(local) = local(context) else { return };
    let (has_etcd, store) = (local.replicas > 1, members::store(&local));
    let demands = context.caches.elastic_classes.select(|class| {
        class.spec.cluster_ref == elastic.name_any()
            && class.spec.replication == Preset::HighRedundancy
            && !class.is_deleted()
    });
    let (least, voters) =
        if has_etcd { ((store.replicas, local.replicas), members::voters(context)) } else { ((1, 1), Some(1)) };
    status.ceph_topology =
        Some(next(status.ceph_topology.take(), least, voters.unwrap_or(0), has_etcd && !demands.is_empty()));
    status.mon_max_id = voters.map(|voters| voters.saturating_sub(1).to_string());
    let folder = store.storage_class_name.is_none().then(|| format!("/var/lib/varve/{}", context.config.namespace));
    status.data_dir_host_path = status.data_dir_host_path.take().or(folder);

    let daemons = |set: &str, version: String| {
        let ready: Vec<_> = context.pods_of(set).into_iter().filter(|pod| pods::is_ready(pod)).collect();
        let count = ready.len().try_into().unwrap_or(u32::MAX);
        // Only the leader names its release, so it holds for all only while they run one image.
        let is_known =
            count > 0 && !version.is_empty() && ready.iter().all(|pod| pods::image(pod) == Some(&local.image));
        Some(Daemons { known_to_ceph: count, by_version: is_known.then(|| vec![Bucket { version, count }]) })
    };
    let version = context.backend.contact().1;
    (status.mgrs, status.mons) =
        (daemons(REPLICAS, version.clone()), daemons(if has_etcd { ETCD } else { REPLICAS }, version));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_promotion_sticks_until_it_is_cleared_and_etcd_never_shrinks() {
        let shown =
            |it: &Topology| (it.mon_count, it.mgr_count, it.reason.clone().unwrap(), it.last_promoted_at.is_some());
        let standard = next(None, (3, 2), 3, false);
        assert_eq!(shown(&standard), (3, 2, "Standard".into(), false));
        let promoted = next(Some(standard), (3, 2), 3, true);
        assert_eq!(shown(&promoted), (5, 3, "HighRedundancyESCPresent".into(), true));
        assert_eq!(shown(&next(Some(promoted), (3, 2), 3, false)), (5, 3, "StickyHighWaterMark".into(), true));
        assert_eq!(shown(&next(None, (3, 2), 5, false)), (5, 2, "StickyHighWaterMark".into(), false));
        assert_eq!(shown(&next(None, (7, 2), 7, true)).0, 7);
    }
}
