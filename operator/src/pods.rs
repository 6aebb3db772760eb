//! What a pod's status says.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{ContainerStatus, Pod};
use kube::{ResourceExt, api::ListParams};

use crate::{Result, children::WORKLOAD_LABEL, context::Context};

impl Context {
    pub(crate) fn pods_of(&self, workload: &str) -> Vec<Arc<Pod>> {
        self.caches.pods.select(|pod| pod.labels().get(WORKLOAD_LABEL).is_some_and(|label| label == workload))
    }

    pub(crate) async fn fresh_pods_of(&self, workload: &str) -> Result<Vec<Pod>> {
        Ok(self.api::<Pod>().list(&ListParams::default().labels(&format!("{WORKLOAD_LABEL}={workload}"))).await?.items)
    }
}

/// Where a DaemonSet's pod runs, or is to run.
pub(crate) fn worker(pod: &Pod) -> Option<&str> {
    let spec = pod.spec.as_ref()?;
    let intended = || {
        let required = spec.affinity.as_ref()?.node_affinity.as_ref()?;
        let terms = &required.required_during_scheduling_ignored_during_execution.as_ref()?.node_selector_terms;
        terms.first()?.match_fields.as_ref()?.first()?.values.as_ref()?.first()
    };
    spec.node_name.as_ref().or_else(intended).map(String::as_str)
}

/// That of its first container.
pub(crate) fn image(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.containers.first()?.image.as_deref()
}

pub(crate) fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    pod.metadata.deletion_timestamp.is_none() && conditions.any(|it| it.type_ == "Ready" && it.status == "True")
}

fn phase(pod: &Pod) -> Option<&str> {
    pod.status.as_ref()?.phase.as_deref()
}

pub(crate) fn has_succeeded(pod: &Pod) -> bool {
    phase(pod) == Some("Succeeded")
}

pub(crate) fn has_ended(pod: &Pod) -> bool {
    has_succeeded(pod) || phase(pod) == Some("Failed")
}

pub(crate) fn container_status<'a>(pod: &'a Pod, name: &str) -> Option<&'a ContainerStatus> {
    pod.status.as_ref()?.container_statuses.iter().flatten().find(|container| container.name == name)
}

/// What it said when it last ended.
pub(crate) fn last_words(container: &ContainerStatus) -> Option<&str> {
    container.state.iter().chain(&container.last_state).find_map(|state| state.terminated.as_ref())?.message.as_deref()
}

pub(crate) fn has_in_arguments(pod: &Pod, text: &str) -> bool {
    let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
    containers.flat_map(|container| container.args.iter().flatten()).any(|argument| argument.contains(text))
}

/// Why it is not ready, at best in the last words of its program.
pub(crate) fn trouble(pod: &Pod) -> Option<String> {
    let status = pod.status.as_ref().filter(|_| !is_ready(pod))?;
    let of_container = status.container_statuses.iter().flatten().filter(|it| !it.ready).find_map(|container| {
        let waiting =
            || container.state.as_ref()?.waiting.as_ref().and_then(|it| it.message.as_deref().or(it.reason.as_deref()));
        last_words(container).and_then(|words| words.lines().last()).or_else(waiting)
    });
    let unmet =
        || status.conditions.iter().flatten().find_map(|it| it.message.as_deref().filter(|_| it.status != "True"));
    let why = of_container.or_else(unmet).unwrap_or("it has not started yet");
    Some(format!("pod {}: {}", pod.name_any(), varve_proto::names::one_line(why.trim_start_matches("varve: "))))
}
