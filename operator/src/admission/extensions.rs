//! The rules for Deckhouse's and pillar-csi's kinds, which the chart switches on.

use ipnet::IpNet;
use kube::core::Selector;
use varve_crds::{
    ElasticCluster, PillarAgent, PillarProtocol, PillarStorageClass, PillarStore, common::LabelSelector,
    pillar::protocol::Tuning,
};
use varve_proto::names::{check_distinct_name, check_name};

use super::review::{Findings, Review};
use crate::{context::Context, pillar};

/// As the target has it.
const MOST_CAPSULE_BYTES: u32 = 32 << 10;

impl Review {
    pub(super) fn networks<'a>(&mut self, field: &str, networks: impl IntoIterator<Item = &'a String>) {
        for network in networks.into_iter().filter(|network| network.parse::<IpNet>().is_err()) {
            self.refuse_if(true, field, &format!("{network:?} is not a CIDR, such as 10.0.1.0/24"));
        }
    }

    fn selector(&mut self, field: &str, selector: &LabelSelector) {
        let mut terms = selector.match_expressions.iter().flatten();
        let has_odd_values =
            terms.any(|it| it.operator.ends_with("In") == it.values.as_ref().is_none_or(Vec::is_empty));
        let is_wrong = has_odd_values || Selector::try_from(selector.clone()).is_err();
        self.refuse_if(
            is_wrong,
            &format!("{field}.matchExpressions"),
            "In and NotIn take values, and Exists and DoesNotExist none",
        );
    }

    fn tuning(&mut self, field: &str, tuning: &Tuning) {
        let is_over = tuning.in_capsule_data_size > Some(MOST_CAPSULE_BYTES);
        self.findings.warnings.extend(
            is_over.then(|| format!("spec.{field}.inCapsuleDataSize counts as {MOST_CAPSULE_BYTES}, the most")),
        );
    }
}

pub(crate) fn elastic_cluster(cluster: &ElasticCluster) -> Findings {
    let (spec, mut review) = (&cluster.spec, Review::of(&cluster.spec));
    let name = cluster.metadata.name.as_deref().unwrap_or_default();
    review
        .findings
        .refusals
        .extend(check_distinct_name("cluster", name).err().map(|it| format!("metadata.name: {it}")));
    review.networks("network.public", spec.network.iter().flat_map(|it| &it.public));
    review.networks("network.cluster", spec.network.iter().flat_map(|it| &it.cluster));
    review.selector("storage.nodeSelector", &spec.storage.node_selector);
    review.selector("storage.blockDeviceSelector", &spec.storage.block_device_selector);
    let fault = spec.stronghold().and_then(|it| varve_key_store::check_url(&it.address).err());
    review.refuse_if(fault.is_some(), "storage.encryptionKeyStore.stronghold.address", fault.unwrap_or_default());
    let is_idle = spec.storage.encryption_key_store.is_some() && !spec.storage.encrypted;
    review.warn_if(is_idle, "storage.encryptionKeyStore", "storage.encrypted is not set");
    review.findings
}

pub(super) fn agent(agent: &PillarAgent, context: &Context) -> Findings {
    let (mut review, wish) = (Review::of(&agent.spec), agent.spec.node_ref.as_ref());
    review.networks(
        "nodeRef.addressSelector",
        wish.and_then(|it| it.address_selector.as_ref()).filter(|it| !it.is_empty()),
    );
    let is_beside = |other: &PillarAgent| {
        other.metadata.name != agent.metadata.name
            && wish.zip(other.spec.node_ref.as_ref()).is_some_and(|(own, other)| own.name == other.name)
    };
    review.refuse_if(
        !context.caches.pillar_agents.select(is_beside).is_empty(),
        "nodeRef.name",
        "that worker has an agent already",
    );
    review.findings
}

pub(super) fn store(store: &PillarStore) -> Findings {
    let (backend, mut review) = (&store.spec.backend, Review::of(&store.spec));
    review.findings.refusals.extend(backend.check().err().map(|why| format!("spec.backend.{why}")));
    let names = backend.place().split_terminator('/').chain([backend.pool()]);
    review
        .findings
        .refusals
        .extend(names.filter_map(|name| check_name("pool", name).err()).map(|it| format!("spec.backend: {it}")));
    review.findings
}

pub(super) fn protocol(protocol: &PillarProtocol) -> Findings {
    let (nvme, mut review) = (protocol.spec.protocol.nvme(), Review::of(&protocol.spec));
    review.tuning("protocol.nvmeofTcp", &nvme.tuning);
    let warning = "spec.protocol.nvmeofTcp.acl is false: whoever reaches the port can read and write its volumes, and no worker is fenced";
    review.findings.warnings.extend((!nvme.acl).then(|| warning.into()));
    review.findings
}

pub(super) fn class(class: &PillarStorageClass, context: &Context) -> Findings {
    let mut review = Review::of(&class.spec);
    let tuning = class.spec.overrides.as_ref().and_then(|it| it.protocol.as_ref()?.nvmeof_tcp.as_ref());
    tuning.into_iter().for_each(|tuning| review.tuning("overrides.protocol.nvmeofTcp", tuning));
    let alone = || {
        class
            .spec
            .filesystem
            .clone()
            .unwrap_or_default()
            .checked_mkfs_options()
            .map(drop)
            .map_err(|why| format!("spec.filesystem.{why}"))
    };
    review.findings.refusals.extend(pillar::classes::fit(class, context).unwrap_or_else(alone).err());
    review.findings
}
