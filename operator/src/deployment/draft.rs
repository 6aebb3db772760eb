//! From what a discovery asks for to its probes' question, and from their answers to a document.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use varve_crds::{
    cluster::Stripe,
    deployment::{ClusterDeploymentConfigSpec, Devices, Environment, Group, NodeSet, Template},
    ops::discover::Discover,
    worker_plan::{DeviceChoice, Offer, Search},
};

use crate::cluster::plan::size_range;

const ZONE: &str = "topology.kubernetes.io/zone";
/// As the schema has them.
const MAX_GROUPS: usize = 64;
const MAX_GROUP_WORKERS: usize = 200;

pub(crate) struct Finding {
    pub(crate) worker: Arc<Node>,
    pub(crate) offers: Vec<Offer>,
}

/// The error names the field.
pub(crate) fn search(wish: &Discover) -> Result<Search, String> {
    let filter = wish.device_filter.clone().unwrap_or_default();
    let sizes = filter.drive_size_range.as_deref().filter(|text| !text.is_empty()).map(size_range).transpose();
    let choice = DeviceChoice {
        names: filter.block_allow_list.unwrap_or_default(),
        added: Vec::new(),
        picked: None,
        may_erase: wish.enable_partitioned_devices == Some(true),
        nvme_only: wish.enable_logical_block_devices != Some(true),
        allowed_addresses: filter.pcie_allow_list.unwrap_or_default(),
        denied_addresses: filter.pcie_deny_list.unwrap_or_default(),
        model: filter.pcie_model,
        size_bytes: sizes.map_err(|why| format!("spec.discover.deviceFilter.driveSizeRange: {why}"))?,
    };
    Ok(Search { choice, denied_names: filter.block_deny_list.unwrap_or_default() })
}

pub(crate) fn environment(workers: &[Arc<Node>]) -> Environment {
    let of = |worker: &Arc<Node>| {
        let info = worker.status.as_ref().and_then(|status| status.node_info.clone()).unwrap_or_default();
        let signs = [
            (worker.labels().contains_key("node.openshift.io/os_id"), Environment::OpenShift),
            (info.os_image.starts_with("Talos"), Environment::Talos),
            (info.kubelet_version.contains("+k3s"), Environment::K3s),
            (info.kubelet_version.contains("+rke2"), Environment::Rancher),
        ];
        signs.into_iter().find_map(|(holds, environment)| holds.then_some(environment))
    };
    workers.iter().find_map(of).unwrap_or(Environment::Vanilla)
}

fn template(wish: &Discover, findings: &[Finding]) -> Template {
    let zones: Option<BTreeSet<_>> = findings.iter().map(|it| it.worker.labels().get(ZONE)).collect();
    let (data, parity) = match findings.len() {
        ..3 => (1, 0),
        3 => (1, 1),
        _ => (2, 1),
    };
    Template {
        name: "main".into(),
        stripe: Some(Stripe { data_chunks: Some(data), parity_chunks: Some(parity) }),
        enable_failure_domains: zones.is_some_and(|zones| zones.len() >= 3).then_some(true),
        enable_drive_format: findings.iter().flat_map(|it| &it.offers).any(|it| it.is_partitioned).then_some(true),
        tolerations: wish.tolerations.clone(),
        ..Default::default()
    }
}

/// Workers with the same zone and the same names for their drives make a group.
pub(crate) fn write(
    wish: &Discover,
    environment: Option<Environment>,
    findings: &[Finding],
) -> ClusterDeploymentConfigSpec {
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for Finding { worker, offers } in findings {
        let names: Vec<_> = offers.iter().map(|offer| offer.name.clone()).collect();
        alike.entry((worker.labels().get(ZONE), names)).or_default().push(worker.name_any());
    }
    let by_path = wish.enable_logical_block_devices == Some(true);
    let mut groups = Vec::new();
    for ((zone, names), workers) in &alike {
        groups.extend(workers.chunks(MAX_GROUP_WORKERS).map(|workers| Group {
            name: workers[0].clone(),
            workers: workers.into(),
            devices: Some(Devices { nvme: (!by_path).then(|| names.clone()), block: by_path.then(|| names.clone()) }),
            failure_domain: zone.filter(|zone| !zone.is_empty()).cloned(),
            ..Default::default()
        }));
    }
    let set =
        |(number, groups): (usize, &[Group])| NodeSet { name: format!("discovered-{number}"), groups: groups.into() };
    ClusterDeploymentConfigSpec {
        environment,
        cluster_ref: wish.cluster_ref.clone(),
        cluster: wish.cluster_ref.is_none().then(|| template(wish, findings)),
        node_sets: (1..).zip(groups.chunks(MAX_GROUPS)).map(set).collect(),
        ..Default::default()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn finding(name: &str, zone: &str, drive: &str) -> Finding {
        let worker = serde_json::from_value(json!({"metadata": {"name": name, "labels": {ZONE: zone}}})).unwrap();
        Finding { worker: Arc::new(worker), offers: vec![Offer { name: drive.into(), is_partitioned: drive == "old" }] }
    }

    #[test]
    fn a_draft_groups_workers_that_are_alike_and_erases_only_for_a_partition_table() {
        let mut findings = vec![finding("a", "x", "1"), finding("b", "x", "1"), finding("c", "y", "1")];
        let draft = json!(write(&Discover::default(), None, &findings));
        assert_eq!(draft["cluster"], json!({"name": "main", "stripe": {"dataChunks": 1, "parityChunks": 1}}));
        let first = json!({"name": "a", "workers": ["a", "b"], "devices": {"nvme": ["1"]}, "failureDomain": "x"});
        assert_eq!((&draft["nodeSets"][0]["groups"][0], &draft["approved"]), (&first, &json!(false)));

        findings.push(finding("d", "z", "old"));
        let cluster = write(&Discover::default(), None, &findings).cluster.unwrap();
        assert_eq!([cluster.enable_failure_domains, cluster.enable_drive_format], [Some(true); 2]);
    }
}
