//! The NFSExport of a shared filesystem. It is made at the first attachment, and goes with the volume.
//!
//! It lists each worker from before that gets access to the volume until after it has lost it.

use std::time::Duration;

use kube::{
    Api,
    api::{DeleteParams, Patch, PatchParams, PostParams},
};
use serde_json::{Map, Value, json};
use tokio::time::{Instant, sleep};
use tonic::Status;
use varve_crds::{
    NFSExport, VolumeState,
    names::object_name,
    nfs_export::{EXPORTS_DIR, NFSExportSpec, name_for},
};
use varve_proto::v1 as api;

use super::Controller;
use crate::{
    Handle,
    capability::{Access, Form},
    from_kubernetes,
};

/// For the export's server or the operator to act. The sidecars call again after it.
const PATIENCE: Duration = Duration::from_secs(20);
/// Its server takes the last place among the volume's hosts.
const MAX_CLIENTS: usize = varve_proto::limits::MAX_HOSTS_PER_VOLUME - 1;
const LOOK_INTERVAL: Duration = Duration::from_millis(250);

async fn patch(exports: &Api<NFSExport>, name: &str, spec: Value) -> Result<(), Status> {
    exports
        .patch(name, &PatchParams::default(), &Patch::Merge(json!({"spec": spec})))
        .await
        .map(drop)
        .map_err(from_kubernetes)
}

async fn await_export(
    exports: &Api<NFSExport>,
    name: &str,
    what: &str,
    is_done: impl Fn(&NFSExport) -> bool,
) -> Result<(), Status> {
    let deadline = Instant::now() + PATIENCE;
    while exports.get_opt(name).await.map_err(from_kubernetes)?.is_some_and(|export| !is_done(&export)) {
        if Instant::now() > deadline {
            return Err(Status::unavailable(format!("the NFSExport {name} has yet to {what}")));
        }
        sleep(LOOK_INTERVAL).await;
    }
    Ok(())
}

impl Controller {
    pub(super) fn exports(&self) -> Result<&Api<NFSExport>, Status> {
        let why = "accessModes: a ReadWriteMany filesystem needs spec.pnfs.enablePNFS in the SimplyblockDriver";
        self.exports.as_ref().ok_or_else(|| Status::invalid_argument(why))
    }

    async fn export_of(&self, identity: &str) -> Result<Option<(&Api<NFSExport>, String, NFSExport)>, Status> {
        let (Some(exports), name) = (&self.exports, name_for(identity)) else { return Ok(None) };
        Ok(exports.get_opt(&name).await.map_err(from_kubernetes)?.map(|export| (exports, name, export)))
    }

    pub(super) async fn add_to_export(
        &self,
        state: &VolumeState,
        volume: &api::Volume,
        access: &Access,
        worker: &str,
    ) -> Result<(), Status> {
        match self.export_of(&volume.identity).await? {
            Some((_, name, export)) if export.metadata.deletion_timestamp.is_some() => {
                Err(Status::aborted(format!("the NFSExport {name} is still being deleted")))
            }
            Some((_, _, export))
                if export.spec.workers.iter().flatten().filter(|(it, _)| *it != worker).count() >= MAX_CLIENTS =>
            {
                Err(Status::resource_exhausted(format!(
                    "a shared filesystem is attached to at most {MAX_CLIENTS} workers"
                )))
            }
            Some((exports, name, _)) => patch(exports, &name, json!({"workers": {worker: true}})).await,
            None => {
                let claim =
                    state.spec.claim_ref.as_ref().map(|claim| format!("{}-{:.128}", claim.namespace, claim.name));
                let spec = NFSExportSpec {
                    volume_ref: state.spec.volume_id.clone(),
                    export_path: format!("{EXPORTS_DIR}/{}", object_name(&claim.unwrap_or(volume.identity.clone()))),
                    encrypted: volume.options.unwrap_or_default().encrypted(),
                    size_bytes: Some(volume.size_bytes),
                    filesystem: if let Form::Mount { filesystem, .. } = access.form { filesystem } else { None },
                    layouts: access.has_layouts,
                    mkfs_options: state.spec.resolved.mkfs_options.clone(),
                    workers: Some([(worker.into(), true)].into()),
                };
                let export = NFSExport::new(&name_for(&volume.identity), spec);
                self.exports()?.create(&PostParams::default(), &export).await.map(drop).map_err(from_kubernetes)
            }
        }
    }

    pub(super) async fn take_from_export(
        &self,
        handle: Handle,
        is_leaving: impl Fn(&str) -> bool,
    ) -> Result<(), Status> {
        let Some((exports, name, export)) = self.export_of(&handle.volume.to_string()).await? else { return Ok(()) };
        let listed = export.spec.workers.into_iter().flatten().map(|(worker, _)| (worker, Value::Null));
        let leaving: Map<_, _> = listed.filter(|(worker, _)| is_leaving(worker)).collect();
        if leaving.is_empty() { Ok(()) } else { patch(exports, &name, json!({"workers": leaving})).await }
    }

    /// False if no worker uses the volume through an export. One that is not served grows when it next is.
    pub(super) async fn grow_export(&self, identity: &str, size_bytes: u64) -> Result<bool, Status> {
        let Some((exports, name, export)) = self.export_of(identity).await? else { return Ok(false) };
        patch(exports, &name, json!({"sizeBytes": size_bytes})).await?;
        let is_idle = |export: &NFSExport| export.spec.workers.as_ref().is_some_and(|workers| workers.is_empty());
        let has_grown = |export: &NFSExport| export.status.as_ref().is_some_and(|it| it.size_bytes >= Some(size_bytes));
        await_export(exports, &name, "grow its filesystem", |export| is_idle(export) || has_grown(export)).await?;
        Ok(!is_idle(&export))
    }

    pub(super) async fn remove_export(&self, handle: Handle) -> Result<(), Status> {
        let Some((exports, name, _)) = self.export_of(&handle.volume.to_string()).await? else { return Ok(()) };
        exports.delete_opt(&name, &DeleteParams::background()).await.map_err(from_kubernetes)?;
        await_export(exports, &name, "go", |_| false).await
    }
}
