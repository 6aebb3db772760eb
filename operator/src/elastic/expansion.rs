//! The StorageCluster of an ElasticCluster, and its entries among the control plane's settings for Vault.

use kube::{
    ResourceExt,
    api::{ListParams, Patch, PatchParams},
};
use serde_json::{Value, from_value, json};
use varve_crds::{
    ElasticCluster, StorageCluster,
    cluster::{KeyRotation, StorageClusterSpec},
    elastic::cluster::Stronghold,
    names::ELASTIC_LABEL,
};

use crate::{
    Error, Result,
    certificates::{Files, files},
    children::Owner,
    context::Context,
    control_plane::VAULT,
};

/// Between the ports of two clusters, which may share workers. A worker has at most this many nodes of one.
const PORT_STRIDE: u16 = 64;

fn profile(elastic: &ElasticCluster) -> String {
    format!("elastic-{}", elastic.name_any())
}

async fn write_profile(elastic: &ElasticCluster, stronghold: &Stronghold, context: &Context) -> Result<()> {
    let authority = |name: &String| {
        let certificate = context.caches.secrets.get(name).and_then(|secret| files(&secret).remove("cert"));
        certificate.ok_or_else(|| Error::Waiting(format!("waiting for the Secret {name}, with the entry cert")))
    };
    let entries = [
        ("ca.crt", stronghold.ca_cert_secret_name.as_ref().filter(|name| !name.is_empty()).map(authority).transpose()?),
        ("insecure", (stronghold.insecure_skip_tls_verify == Some(true)).then(|| "true".into())),
        ("role", Some(stronghold.role.clone())),
        ("auth-mount", Some(stronghold.auth_mount_path.clone())),
        ("kv-mount", Some(stronghold.kv_path.clone())),
    ];
    let prefix = format!("{}.", profile(elastic));
    let fill = |present: &Files| {
        let others = present.clone().into_iter().filter(|(name, _)| !name.starts_with(&prefix));
        Ok(others
            .chain(entries.iter().filter_map(|(name, text)| Some((format!("{prefix}{name}"), text.clone()?))))
            .collect())
    };
    context.secret(VAULT, Owner::NONE, fill).await.map(drop)
}

fn rotation(elastic: &ElasticCluster) -> Option<KeyRotation> {
    elastic.spec.storage.key_rotation.clone().map(|it| KeyRotation { enabled: it.enabled, schedule: it.schedule })
}

/// Its own scheme is the least that any class needs. Each class has a pool with its own.
fn first_spec(elastic: &ElasticCluster, port_offset: u16) -> StorageClusterSpec {
    let (spec, network) = (&elastic.spec, elastic.spec.network.as_ref());
    let vault = spec.stronghold().map(|it| json!({"vault": {"endpoint": it.address, "profile": profile(elastic)}}));
    let whole = json!({
        "stripe": {"dataChunks": 1, "parityChunks": 1},
        "allowPair": true,
        "deviceClass": "LogicalBlock",
        "nvmfBasePort": 4420 + port_offset,
        "rpcBasePort": 8080 + port_offset,
        "snodeApiPort": 50001 + port_offset,
        "clientNetworks": network.map(|it| &it.public),
        "peerNetworks": network.map(|it| &it.cluster),
        "encryptAllVolumes": spec.storage.encrypted,
        "kms": vault,
        "keyRotation": rotation(elastic),
        // The selector alone says which workers store data.
        "storageNodes": {"imagePullPolicy": "IfNotPresent", "nodeProvisioningBudget": 64, "tolerations": [{"operator": "Exists"}]},
    });
    from_value(whole).expect("it has the form of one")
}

/// Of the StorageCluster, only the rotation is kept current: the rest cannot change, or is the administrator's to tune.
pub(super) async fn apply(elastic: &ElasticCluster, present: Option<&StorageCluster>, context: &Context) -> Result<()> {
    if let Some(stronghold) = elastic.spec.stronghold() {
        write_profile(elastic, stronghold, context).await?;
    }
    let (api, name) = (context.api::<StorageCluster>(), elastic.name_any());
    match present {
        Some(present) if present.spec.key_rotation == rotation(elastic) => {}
        Some(_) => {
            let wanted =
                rotation(elastic).map_or(Value::Null, |it| json!({"enabled": it.enabled, "schedule": it.schedule}));
            api.patch(&name, &PatchParams::default(), &Patch::Merge(json!({"spec": {"keyRotation": wanted}}))).await?;
        }
        None => {
            let _ports = context.ports.lock().await;
            let others = api.list(&ListParams::default()).await?.items;
            let is_free = |spec: &StorageClusterSpec| {
                let ports = |it: &StorageClusterSpec| [it.nvmf_base_port, it.rpc_base_port, it.snode_api_port];
                others
                    .iter()
                    .flat_map(|other| ports(&other.spec))
                    .all(|port| ports(spec).iter().all(|own| own.abs_diff(port) >= PORT_STRIDE))
            };
            let spec = (0..32).map(|index| first_spec(elastic, index * PORT_STRIDE)).find(is_free);
            let mut cluster = StorageCluster::new(
                &name,
                spec.ok_or_else(|| Error::Waiting("other clusters have all the ports".into()))?,
            );
            cluster.labels_mut().insert(ELASTIC_LABEL.into(), name);
            context.create(&api, &cluster).await?;
        }
    }
    Ok(())
}
