//! Admission of Deckhouse's and pillar-csi's kinds, and of exports, once the examples have been applied.

use serde_json::json;

use super::lab::Lab;

fn manifest(kind: &str, spec: &str) -> String {
    let api = match kind {
        "NFSExport" => "storage.simplyblock.io/v1alpha2",
        _ if kind.starts_with("Elastic") => "storage.deckhouse.io/v1alpha1",
        _ => "pillar-csi.bhyoo.com/v1alpha1",
    };
    format!("\u{feff}apiVersion: {api}\r\nkind: {kind}\r\nmetadata: {{name: trial}}\r\nspec: {{{spec}}}\r\n")
}

pub(super) fn bad_manifests_are_refused_by_field(lab: &Lab) {
    let storage = |more: &str| {
        manifest("ElasticCluster", &format!("storage: {{nodeSelector: {{}}, blockDeviceSelector: {{}}, {more}}}"))
    };
    let network = |public: &str| {
        let rest = "cluster: [10.0.0.0/8]}, storage: {nodeSelector: {}, blockDeviceSelector: {}}";
        manifest("ElasticCluster", &format!("network: {{public: [{public}], {rest}"))
    };
    let store = |backend: &str| manifest("PillarStore", &format!("agentRef: shelf, backend: {{{backend}}}"));
    let class = |more: &str| manifest("PillarStorageClass", &format!("storeRef: data, protocolRef: nvme, {more}"));
    let loose = "storage: {nodeSelector: {matchExpressions: [{key: a, operator: In}]}, blockDeviceSelector: {}}";
    for (manifest, expected) in [
        (network("10.0.0.0"), "spec.network.public[0]"),
        (network("10.0.0.0/33"), "spec.network.public: \"10.0.0.0/33\" is not a CIDR"),
        (network("300.0.0.0/8"), "is not a CIDR"),
        (network(""), "spec.network.public"),
        (manifest("ElasticCluster", "storage: {nodeSelector: {}}"), "spec.storage.blockDeviceSelector: Required value"),
        (manifest("ElasticCluster", loose), "spec.storage.nodeSelector.matchExpressions"),
        (storage("keyRotation: {enabled: true}"), "spec.storage.keyRotation: Invalid value"),
        (storage("encrypted: true, encryptionKeyStore: {type: Stronghold}"), "encryptionKeyStore.stronghold"),
        (storage("encrypted: 'True'"), "spec.storage.encrypted in body must be of type boolean"),
        (manifest("ElasticStorageClass", "clusterRef: elastic, type: rbd"), "spec.type: Unsupported value"),
        (manifest("PillarAgent", ""), "set either nodeRef or external"),
        (
            manifest("PillarAgent", "nodeRef: {name: a}, external: {address: b, port: 1}"),
            "set either nodeRef or external",
        ),
        (manifest("PillarAgent", "nodeRef: {name: a, addressSelector: 10.0.0/24}"), "spec.nodeRef.addressSelector"),
        (manifest("PillarAgent", "nodeRef: {name: worker-1}"), "that worker has an agent already"),
        (manifest("PillarAgent", "external: {address: b, port: 70000}"), "spec.external.port"),
        (store(""), "set either zfs or lvm"),
        (store("lvm: {volumeGroup: a}, zfs: {pool: b}"), "set either zfs or lvm"),
        (store("lvm: {volumeGroup: a, provisioningMode: thin}"), "spec.backend.lvm.provisioningMode: thin needs"),
        (store("lvm: {volumeGroup: '--all'}"), "not a valid pool name"),
        (manifest("PillarProtocol", "protocol: {}"), "set nvmeofTcp"),
        (class("overrides: {backend: {zfs: {}}}"), "spec.overrides.backend.zfs: the store's backend is lvm"),
        (class("overrides: {backend: {lvm: {volumeGroup: b}}}"), "spec.overrides.backend.lvm.volumeGroup"),
        (class("overrides: {protocol: {nvmeofTcp: {acl: false}}}"), "spec.overrides.protocol.nvmeofTcp.acl"),
        (class("filesystem: {mkfsOptions: [-d, /etc]}"), "spec.filesystem.mkfsOptions"),
        (class("filesystem: {mkfsOptions: [-L, 'a -m 0']}"), "each entry is one argument"),
        (manifest("NFSExport", "volumeRef: a, exportPath: /etc"), "spec.exportPath"),
    ] {
        let outcome = lab.offer("create --dry-run=server -f -", &manifest);
        assert!(outcome.as_ref().is_err_and(|reason| reason.contains(expected)), "{manifest}{outcome:?}");
    }
    let warning = lab.offer("create --dry-run=server -f -", &manifest("PillarProtocol", "protocol: {nvmeofTcp: {}}"));
    assert!(warning.as_ref().is_ok_and(|it| it.contains("acl is false")), "{warning:?}");
}

pub(super) fn what_is_fixed_cannot_change(lab: &Lab) {
    let network = json!({"public": ["10.0.0.0/8"], "cluster": ["10.0.0.0/8"]});
    for (resource, spec, expected) in [
        ("ec/elastic", json!({"network": network}), "spec.network"),
        ("ec/elastic", json!({"storage": {"encrypted": false, "keyRotation": null}}), "spec.storage.encrypted"),
        ("ec/elastic", json!({"storage": {"encryptionKeyStore": {}}}), "spec.storage.encryptionKeyStore"),
        ("esc/block", json!({"replication": "HighRedundancy"}), "spec.replication"),
        ("esc/block", json!({"type": "CephFS"}), "spec.type"),
        ("esc/block", json!({"clusterRef": "other"}), "spec.clusterRef"),
        ("pillaragent/shelf", json!({"nodeRef": {"name": "worker-2"}}), "spec.nodeRef.name"),
        ("pillarstore/data", json!({"agentRef": "other"}), "spec.agentRef"),
        ("pillarstore/data", json!({"backend": {"lvm": null, "zfs": {"pool": "data"}}}), "spec.backend"),
        ("pillarstorageclass/lvm-thin", json!({"storeRef": "other"}), "spec.storeRef"),
    ] {
        let outcome = lab.try_patch(resource, &json!({"spec": spec}));
        assert!(outcome.as_ref().is_err_and(|reason| reason.contains(expected)), "{spec}: {outcome:?}");
    }
    lab.patch("ec/elastic", &json!({"spec": {"storage": {"nodeSelector": {"matchLabels": {"rack": "a"}}}}}));
    lab.await_reason("pillaragents/shelf", "NodeExists", "NodeNotFound");
    lab.await_reason("pillarstorageclasses/lvm-thin", "StoreReady", "StoreNotReady");
    lab.await_reason("elasticstorageclasses/block", "PoolReady", "ClusterNotReady");
}
