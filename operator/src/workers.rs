//! What a Kubernetes node says of itself.

use k8s_openapi::api::core::v1::{Node, Taint, Toleration};

pub(crate) fn slim(worker: &mut Node) {
    if let Some(status) = &mut worker.status {
        (status.images, status.volumes_attached, status.volumes_in_use) = (None, None, None);
    }
}

pub(crate) fn is_cordoned(worker: &Node) -> bool {
    worker.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true))
}

pub(crate) fn is_ready(worker: &Node) -> bool {
    let mut conditions = worker.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|it| it.type_ == "Ready" && it.status == "True")
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let fits = |own: &Option<String>, other: &str| own.as_deref().is_none_or(|own| own.is_empty() || own == other);
    let values = [&toleration.value, &taint.value].map(|value| value.as_deref().unwrap_or(""));
    fits(&toleration.key, &taint.key)
        && fits(&toleration.effect, &taint.effect)
        && (toleration.operator.as_deref() == Some("Exists") || values[0] == values[1])
}

/// A worker that is cordoned or not ready has a taint that says so.
pub(crate) fn admits(worker: &Node, tolerations: &[Toleration]) -> bool {
    let is_borne =
        |taint: &Taint| taint.effect == "PreferNoSchedule" || tolerations.iter().any(|it| tolerates(it, taint));
    worker.spec.iter().flat_map(|spec| spec.taints.iter().flatten()).all(is_borne)
}

/// Those of one type, such as InternalIP.
pub(crate) fn addresses<'a>(worker: &'a Node, kind: &'a str) -> impl Iterator<Item = std::net::IpAddr> + 'a {
    let all = worker.status.iter().flat_map(|status| status.addresses.iter().flatten());
    all.filter(move |it| it.type_ == kind).filter_map(|it| it.address.parse().ok())
}
