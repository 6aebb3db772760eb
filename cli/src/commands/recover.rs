//! `varve recover`, and the manifests that bind claims to the volumes again.

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Result, anyhow, ensure};
use serde_json::{Value, json};
use varve_crds::{claim::Claim, names::object_name};
use varve_proto::v1::{self, begin_recovery_request as begin};
use varve_types::ClusterId;

use super::store::StoreFlags;
use crate::{
    Globals,
    client::{Admin, Client},
};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How many storage nodes the cluster has. What is on a node that is left out is taken to be lost.
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..), required_unless_present = "print_id")]
    nodes: Option<u32>,
    /// For a new control plane: one of the cluster's devices, from which its id is read
    #[arg(long, value_name = "PATH", group = "from")]
    device: Option<PathBuf>,
    /// Only print that id. It needs no control plane
    #[arg(long, requires = "device")]
    print_id: bool,
    /// Or that id
    #[arg(long, group = "from")]
    id: Option<ClusterId>,
    /// Or a backup of its records in the store that the flags below name: the newest, or this one
    #[arg(long, value_name = "NAME", group = "from", num_args = 0..=1, default_missing_value = "")]
    from_backup: Option<String>,
    /// The Vault that has the cluster's wrapping keys, if it has one
    #[arg(long, value_name = "URL")]
    vault: Option<String>,
    /// Go on without devices that are on record and away
    #[arg(long)]
    force: bool,
    /// How long to wait for the nodes
    #[arg(long, value_name = "SECONDS", default_value_t = 120, value_parser = super::parse::timeout(600))]
    timeout: u32,
    #[command(flatten)]
    store: StoreFlags,
}

fn cluster_on(device: &Path) -> Result<ClusterId> {
    let label =
        crate::label::read(device).map_err(|error| anyhow!("{} shows no label of Varve's: {error}", device.display()));
    Ok(label?.cluster)
}

pub(crate) fn run(args: Args, globals: &Globals) -> Result<()> {
    if let Some(device) = args.device.as_deref().filter(|_| args.print_id) {
        let id = cluster_on(device)?.to_string();
        return globals.output.print(&json!({"id": id}), &id);
    }
    let (store, vault) = (args.store.read()?, args.vault.unwrap_or_default());
    ensure!(
        store.is_some() == args.from_backup.is_some(),
        "--from-backup goes with a store: --folder, or --endpoint and --bucket"
    );
    let id = args.device.as_deref().map(cluster_on).transpose()?.or(args.id).map(|id| begin::From::Id(id.to_string()));
    let backup =
        args.from_backup.map(|name| begin::From::Catalogue(begin::Catalogue { store, name, vault: vault.clone() }));
    let (client, from) = (Client::connect(globals)?, id.or(backup));
    ensure!(
        from.is_none() || !client.cluster().is_empty(),
        "name the cluster as its nodes' certificates do, with --cluster"
    );
    let cluster =
        client.call(Admin::begin_recovery, v1::BeginRecoveryRequest { name: client.cluster(), from, scheme: None })?;
    if !vault.is_empty() {
        client.call(
            Admin::update_keyring,
            v1::UpdateKeyringRequest { cluster: client.cluster(), vault: Some(vault), schedule: None },
        )?;
    }

    let wait = Duration::from_secs(args.timeout.into());
    let request = v1::FinishRecoveryRequest {
        cluster: cluster.id.clone(),
        nodes: args.nodes.unwrap_or_default(),
        force: args.force,
        timeout_ms: Some(args.timeout * 1000),
    };
    let report = client.call_waiting(wait, Admin::finish_recovery, request)?;
    let manifests = manifests(&client.volumes()?);
    // The manifests alone go to standard output, so that they can be applied as they are.
    let mut notes = vec![format!(
        "cluster {} has {} volume(s), of which {} were not on record, and {} snapshot(s)",
        cluster.name, report.volumes, report.adopted_volumes, report.snapshots
    )];
    notes.extend(report.warnings.iter().map(|warning| format!("warning: {warning}")));
    notes.iter().for_each(|note| _ = writeln!(io::stderr(), "{note}"));
    let value = json!({
        "cluster": cluster.name,
        "id": cluster.id,
        "recovered": report.recovered,
        "devices": report.devices,
        "volumes": report.volumes,
        "adopted_volumes": report.adopted_volumes,
        "snapshots": report.snapshots,
        "warnings": report.warnings,
        "manifests": manifests,
    });
    globals.output.print(&value, &as_yaml(&manifests)?)
}

/// A PersistentVolume and a claim for each volume that has had one, and that can take hosts.
pub(super) fn manifests(volumes: &[v1::Volume]) -> Vec<Value> {
    let binding = |volume: &v1::Volume| {
        let mut claim = Some(Claim::in_labels(&volume.labels)).filter(|claim| !claim.name.is_empty())?;
        if claim.persistent_volume.is_empty() {
            claim.persistent_volume = object_name(&volume.name);
        }
        // Whatever the class said: a mistake now must not cost the data.
        let (volume, claim) =
            claim.binding(&varve_proto::handle::Handle::of(volume).ok()?.to_string(), volume.size_bytes, "Retain");
        Some([json!(volume), json!(claim)])
    };
    let takes_hosts = |volume: &&v1::Volume| {
        !volume.restoring && volume.replication.as_ref().is_none_or(|it| it.side() == v1::Side::Primary)
    };
    volumes.iter().filter(takes_hosts).filter_map(binding).flatten().collect()
}

pub(super) fn as_yaml(manifests: &[Value]) -> Result<String> {
    let documents =
        manifests.iter().map(|manifest| serde_saphyr::to_string(manifest).map(|text| format!("---\n{text}")));
    let text = documents.collect::<Result<String, _>>()?;
    Ok(if text.is_empty() { "# No volume has had a claim.".into() } else { text.trim_end().into() })
}
