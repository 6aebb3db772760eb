//! What is refused in a resource, and what is accepted with a warning.

use std::{net::IpAddr, sync::Arc};

use kube::ResourceExt;
use varve_crds::{
    ClusterDeploymentConfig, ControlPlane, SimplyblockDriver, StorageCluster, StorageNode, StoragePool,
    cluster::DeviceClass, worker_plan::is_pci_address,
};
use varve_proto::names::check_distinct_name;

use super::review::{Findings, Review, asks_for_something};
use crate::{
    Config,
    cluster::{plan, workload::MAX_NODES},
    context::{Context, Custom},
    control_plane::managed_urls,
};

const NO_HUGE_PAGES: &str = "Varve uses no huge pages";
const BY_CERTIFICATE: &str = "callers are known by their certificates";
const ALWAYS_TLS: &str = "every connection uses mutual TLS";

/// Every pod has to be able to dial it, and none may be pointed at its own machine.
fn endpoint_fault(url: &str) -> Option<&'static str> {
    let uri = url
        .parse::<hyper::Uri>()
        .ok()
        .filter(|it| it.scheme_str() == Some("https") && it.port().is_some() && it.path() == "/");
    let Some(host) = uri.as_ref().and_then(|uri| uri.host()) else { return Some("write https://HOST:PORT") };
    let is_local = match host.trim_matches(['[', ']']).parse().map(|ip: IpAddr| ip.to_canonical()) {
        Ok(IpAddr::V4(ip)) => ip.is_loopback() || ip.is_link_local() || ip.is_unspecified(),
        Ok(IpAddr::V6(ip)) => ip.is_loopback() || ip.is_unicast_link_local() || ip.is_unspecified(),
        Err(_) => host.eq_ignore_ascii_case("localhost"),
    };
    is_local.then_some("a loopback or link-local address is another machine on each worker")
}

pub(crate) fn control_plane(plane: &ControlPlane, config: &Config) -> Findings {
    let mut review = Review::of(&plane.spec);
    review.images(&["source.local.image", "source.managed.storageNodeImage"], config);
    review.meaningless(&["source.local.adminTokenSecretRef"], BY_CERTIFICATE);
    review.meaningless(&["source.local.observability"], "Varve sets up no Graylog or OpenSearch");
    for field in ["source.local.tls.enableTLS", "source.local.tls.enableMutualTLS"] {
        review.warn_if(*review.value(field) == false, field, ALWAYS_TLS);
    }
    if let Some(local) = &plane.spec.source.local {
        review.refuse_if(local.image.is_empty(), "source.local.image", "it is empty");
    }
    if let Some(managed) = &plane.spec.source.managed {
        let fault = managed_urls(plane, managed).iter().find_map(|url| endpoint_fault(url));
        review.refuse_if(fault.is_some(), "source.managed.endpoint", fault.unwrap_or_default());
        let why = "name a Secret with the ca.crt and ca.key of the control plane's authority";
        review.refuse_if(managed.credentials_secret_ref.is_none(), "source.managed.credentialsSecretRef", why);
    }
    review.findings
}

pub(crate) fn cluster(cluster: &StorageCluster, config: &Config) -> Findings {
    let (spec, mut review) = (&cluster.spec, Review::of(&cluster.spec));
    review
        .findings
        .refusals
        .extend(check_distinct_name("cluster", &cluster.name_any()).err().map(|it| format!("metadata.name: {it}")));
    review.images(&["storageNodes.image"], config);
    review.tcp_only("fabricType");
    review.networks("clientNetworks", spec.client_networks.iter().flatten());
    review.networks("peerNetworks", spec.peer_networks.iter().flatten());
    review.warn_if(spec.allow_pair == Some(true) && spec.scheme() != (1, 1), "allowPair", "the scheme is not 1+1");
    review.unsupported(&["storageNodes.enableJournalDevice"]);
    review.findings.refusals.extend(crate::placement::Settings::of(spec).err());
    let jobs = ["volumeAutoPlacement.enableLatencyBenchmark", "volumeMigrationSettings.rebalancerImage"];
    review.meaningless(&jobs, "latency is that of hosts' own commands, and no job measures it");
    let fault = review.value("kms.vault.endpoint").as_str().and_then(|url| varve_key_store::check_url(url).err());
    review.refuse_if(fault.is_some(), "kms.vault.endpoint", fault.unwrap_or_default());
    review.meaningless(&["minHugePagesSize"], NO_HUGE_PAGES);
    review.meaningless(&["storageNodes.enableFormat4K"], "Varve writes 4 KiB blocks to drives of any sector size");
    let tuning = ["storageNodes.enableKubeletConfiguration", "storageNodes.ubuntuHost", "storageNodes.openshift"];
    review.meaningless(&tuning, "Varve needs no change to a worker");
    review.meaningless(&["storageNodes.initContainerResources"], "the pods have no init container");
    let overlap = |a: u16, b: u16| usize::from(a.abs_diff(b)) < plan::slots(spec);
    review.refuse_if(
        overlap(spec.nvmf_base_port, spec.rpc_base_port),
        "rpcBasePort",
        "its ports overlap nvmfBasePort's",
    );
    let is_taken = [spec.nvmf_base_port, spec.rpc_base_port].iter().any(|it| overlap(*it, spec.snode_api_port));
    review.refuse_if(is_taken, "snodeApiPort", "its ports overlap those of nvmfBasePort or rpcBasePort");
    let [warning, critical] =
        ["warningThreshold.capacity", "criticalThreshold.capacity"].map(|it| review.value(it).as_u64());
    review.refuse_if(
        critical.is_some() && warning > critical,
        "warningThreshold.capacity",
        "it is above the critical one",
    );
    review.findings
}

pub(crate) fn node(node: &StorageNode, context: &Context) -> Findings {
    node_in(node, context.caches.clusters.get(&node.spec.cluster_ref).as_deref(), context)
}

pub(crate) fn node_in(node: &StorageNode, cluster: Option<&StorageCluster>, context: &Context) -> Findings {
    let (config, mut review) = (&node.spec.config, Review::of(&node.spec));
    review.unsupported(&["config.journalManager"]);
    review.meaningless(&["config.sizing.minHugePagesSize"], NO_HUGE_PAGES);
    review.meaningless(&["config.spdkImage", "config.spdkProxyImage"], "Varve has no SPDK");
    for (field, list) in
        [("config.pcieAllowList", &config.pcie_allow_list), ("config.pcieDenyList", &config.pcie_deny_list)]
    {
        review.refuse_if(
            !list.iter().flatten().all(|it| is_pci_address(it)),
            field,
            "write PCI addresses as 0000:5e:00.0",
        );
    }
    let Some(cluster) = cluster else { return review.findings };
    let by_address = cluster.spec.device_class == DeviceClass::NVMe;
    let why = match by_address {
        true => {
            "a cluster whose deviceClass is NVMe takes PCI addresses; for names and paths it has to be LogicalBlock"
        }
        false => "a cluster whose deviceClass is LogicalBlock takes names and paths, and no PCI addresses",
    };
    review.refuse_if(
        config.device_names.iter().flatten().any(|it| is_pci_address(it) != by_address),
        "config.deviceNames",
        why,
    );
    for field in ["config.pcieAllowList", "config.pcieDenyList", "config.pcieModel"] {
        review.refuse_if(!by_address && asks_for_something(review.value(field)), field, why);
    }
    if cluster.spec.enable_failure_domains != Some(true) {
        review.meaningless(&["config.failureDomain"], "its cluster does not have enableFailureDomains");
    }
    let own = plan::for_node(node, &cluster.spec).map_err(|refusal| review.findings.refusals.push(refusal));
    let ahead = nodes_ahead_of(node, context);
    let is_full = ahead.iter().filter(|other| other.spec.cluster_ref == node.spec.cluster_ref).count() >= MAX_NODES;
    review.refuse_if(is_full, "clusterRef", &format!("a cluster has at most {MAX_NODES} nodes"));
    let Ok(own) = own else { return review.findings };
    for other in ahead.iter().filter(|other| other.spec.worker_node == node.spec.worker_node) {
        let cluster = context.caches.clusters.get(&other.spec.cluster_ref);
        let plan = cluster.and_then(|it| plan::for_node(other, &it.spec).ok());
        let clashes = plan.is_some_and(|it| {
            [it.peer_port, it.nvme_port].iter().any(|port| [own.peer_port, own.nvme_port].contains(port))
        });
        let why = format!("the StorageNode {} has those ports on that worker", other.name_any());
        review.refuse_if(clashes, "slot", &why);
    }
    review.findings
}

/// Those that a node has to give way to: none once it has joined. Among stored ones that have not, names decide.
fn nodes_ahead_of(node: &StorageNode, context: &Context) -> Vec<Arc<StorageNode>> {
    if node.present_status().uuid.is_some() {
        return Vec::new();
    }
    let (name, nodes) = (node.name_any(), &context.caches.nodes);
    let is_new = node.creation_timestamp().is_none() || nodes.get(&name).is_none();
    nodes.select(|other| {
        let (status, other) = (other.status.as_ref(), other.metadata.name.as_deref().unwrap_or_default());
        other != name
            && status.is_none_or(|it| it.phase != Some(varve_crds::node::Phase::Removed))
            && (is_new || other < name.as_str() || status.is_some_and(|it| it.uuid.is_some()))
    })
}

/// The changes that are for the operator alone to make.
pub(super) fn guarded_changes(before: &StorageNode, after: &StorageNode) -> Vec<String> {
    let (before, mut review) = (Review::of(&before.spec), Review::of(&after.spec));
    for field in ["workerNode", "socketId", "nodeIndex", "config.sizing", "config.pcieAllowList"] {
        review.refuse_if(before.value(field) != review.value(field), field, "only the operator may change it");
    }
    review.findings.refusals
}

/// What is wrong with its contents is in its status, so that a draft can be stored and mended.
pub(super) fn deployment(config: &ClusterDeploymentConfig, before: Option<&ClusterDeploymentConfig>) -> Findings {
    let mut review = Review::of(&config.spec);
    let is_expanding =
        before.is_some_and(|it| it.present_status().phase == Some(varve_crds::deployment::Phase::Expanding));
    review.refuse_if(is_expanding, "approved", "the document cannot be changed while it is being expanded");
    review.meaningless(&["images.spdk", "images.spdkProxy"], "Varve has no SPDK");
    review.meaningless(&["cluster.minHugePagesSize"], NO_HUGE_PAGES);
    review.meaningless(&["cluster.openshift"], "Varve needs no change to a worker");
    review.meaningless(&["cluster.initContainerResources"], "the pods have no init container");
    if config.spec.cluster_ref.is_some() {
        review.meaningless(&["cluster", "images.nodeAgent"], "the cluster that clusterRef names has its own settings");
    }
    review.findings
}

pub(crate) fn pool(pool: &StoragePool) -> Findings {
    let mut review = Review::of(&pool.spec);
    review.tcp_only("volumeDefaults.fabric");
    review.findings.refusals.extend(crate::pool::limits(pool).err());
    let field = "volumeDefaults.priorityClass";
    let fault = review.value(field).as_str().and_then(|class| class.parse::<varve_types::PriorityClass>().err());
    review.refuse_if(fault.is_some(), field, fault.unwrap_or_default());
    let field = "volumeDefaults.tune2fsReservedBlocks";
    let is_percentage = |text: &str| text.is_empty() || text.parse().is_ok_and(|it: f64| (0.0..=50.0).contains(&it));
    review.refuse_if(!review.value(field).as_str().is_none_or(is_percentage), field, "write a percentage from 0 to 50");
    review.findings
}

pub(crate) fn driver(driver: &SimplyblockDriver, config: &Config) -> Findings {
    let mut review = Review::of(&driver.spec);
    review.images(&["image"], config);
    for sidecar in [
        "provisioner",
        "attacher",
        "resizer",
        "snapshotter",
        "snapshotMetadata",
        "healthMonitor",
        "nodeDriverRegistrar",
        "csiAddons",
    ] {
        review.images(&[&format!("sidecarImages.{sidecar}")], config);
    }
    review.refuse_if(
        driver.spec.driver_name == varve_crds::pillar::DRIVER,
        "driverName",
        "it is that of the pillar agents' driver",
    );
    review.meaningless(&["enableServiceAccountAuth"], BY_CERTIFICATE);
    review.warn_if(
        driver.spec.tls.is_some(),
        "tls",
        "the plugins always use mutual TLS, under the control plane's authority",
    );
    review.findings
}

#[cfg(test)]
mod tests {
    use super::endpoint_fault;

    #[test]
    fn an_endpoint_is_tls_with_a_port_on_another_machine() {
        for good in ["https://10.0.0.1:14400", "https://plane.example.org:443/"] {
            assert_eq!(endpoint_fault(good), None);
        }
        for bad in [
            "http://a:1",
            "https://a",
            "https://a:1/v1",
            "https://127.0.0.9:1",
            "https://169.254.0.1:1",
            "https://LocalHost:1",
        ] {
            assert!(endpoint_fault(bad).is_some(), "{bad}");
        }
    }
}
