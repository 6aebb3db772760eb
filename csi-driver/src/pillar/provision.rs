//! Creating, growing and deleting volumes and their snapshots.

use std::collections::BTreeSet;

use kube::{
    ResourceExt,
    api::{ListParams, PostParams},
};
use tonic::Status;
use varve_crds::{
    PillarVolumeState,
    common::{Finding, Time, with_findings},
    pillar::{
        store::Provisioning,
        volume::{ExportInfo, PartialFailure, Phase, PillarVolumeStateStatus},
    },
};
use varve_proto::{limits::MIN_VOLUME_BYTES, names::volume_nqn, pools};

use super::{Controller, Handle, from_agent, handle::stored_name, resolve::source_of, status};
use crate::{
    capability::Access,
    claims, fencing, from_kubernetes,
    handle::identity_of,
    parameters::refuse_parameters,
    required, signed,
    sizes::{growth, size_for},
    unless_gone, v1,
};

pub(super) fn access(capability: Option<&v1::VolumeCapability>) -> Result<Access, Status> {
    let access = Access::parse(capability)?;
    let why =
        "accessModes: ReadWriteMany takes volumeMode Block, since only a cluster's volumes can be shared filesystems";
    if access.is_exported { Err(Status::invalid_argument(why)) } else { Ok(access) }
}

fn creation(handle: &Handle, state: &PillarVolumeState) -> Result<pools::CreateVolumeRequest, Status> {
    let backend = state.spec.resolved.clone().unwrap_or_default().backend;
    Ok(pools::CreateVolumeRequest {
        name: Some(handle.name.clone()),
        size_bytes: state.spec.capacity_bytes.unwrap_or_default(),
        place: backend.place().into(),
        thin: backend.lvm.is_some_and(|lvm| lvm.provisioning_mode == Provisioning::Thin),
        properties: backend.zfs.and_then(|zfs| zfs.properties).unwrap_or_default(),
        source: state.spec.source_id.as_deref().map(Handle::parse_source).transpose()?.map(|(_, name)| name),
    })
}

/// The status of a volume that is in its pool, after an attempt to export it.
fn after_export(
    state: &PillarVolumeState,
    path: String,
    outcome: &Result<(), Status>,
) -> Result<PillarVolumeStateStatus, Status> {
    let (before, nqn) = (status(state), Some(volume_nqn(identity_of(&state.spec.volume_id)?)));
    let export =
        outcome.as_ref().map_or_else(|it| Finding::bad("AgentRPCFailed", it.message()), |()| Finding::good("Exported"));
    let findings =
        [("BackendCreated", Finding::good("Created")), ("Ready", Finding::all([&export])), ("ExportCreated", export)];
    let failure = |status: &Status| PartialFailure {
        failed_operation: "ExportVolume".into(),
        failed_at: Time::now(),
        reason: Some("AgentRPCFailed".into()),
        message: Some(status.message().into()),
        backend_created: Some(true),
        export_created: Some(false),
    };
    let address = before.export_spec.as_ref().and_then(|spec| spec.address()).filter(|_| outcome.is_ok());
    let info = |it: std::net::SocketAddr| ExportInfo {
        target_id: nqn.clone(),
        address: Some(it.ip().to_string()),
        port: Some(it.port()),
        volume_ref: nqn.clone(),
    };
    Ok(PillarVolumeStateStatus {
        phase: Some(if outcome.is_ok() { Phase::Ready } else { Phase::CreatePartial }),
        partial_failure: outcome.as_ref().err().map(failure),
        backend_device_path: outcome.is_err().then_some(path),
        export_info: address.map(info),
        conditions: with_findings(before.conditions.clone(), findings, None),
        ..before
    })
}

impl Controller {
    pub(super) async fn create(&self, request: v1::CreateVolumeRequest) -> Result<v1::CreateVolumeResponse, Status> {
        let (name, first) =
            (stored_name(required("name", &request.name)?), access(request.volume_capabilities.first())?);
        request.volume_capabilities.iter().try_for_each(|capability| access(Some(capability)).map(drop))?;
        if let Some(key) = request.mutable_parameters.keys().min() {
            return Err(Status::invalid_argument(format!(
                "parameter {key:.100}: these volumes take no attributes class"
            )));
        }
        let mut state = match self.states.get_opt(&name).await.map_err(from_kubernetes)? {
            Some(state) => state,
            None => {
                let state = PillarVolumeState::new(&name, self.resolve(&name, &request, &first).await?);
                self.states.create(&PostParams::default(), &state).await.map_err(from_kubernetes)?
            }
        };
        let (before, range) = (status(&state), request.capacity_range.unwrap_or_default());
        let allowed = range.required_bytes..=if range.limit_bytes == 0 { i64::MAX } else { range.limit_bytes };
        if before.deleting {
            return Err(Status::aborted(format!("an earlier volume {name} is still being deleted")));
        }
        if !allowed.contains(&signed(state.spec.capacity_bytes.unwrap_or_default()))
            || source_of(&request)? != state.spec.source_id
        {
            return Err(Status::already_exists(format!("volume {name} exists with another size or source")));
        }

        let handle = Handle::parse(&state.spec.volume_id)?;
        let (mut agent, creation) = (self.agent(&handle.agent).await?, creation(&handle, &state)?);
        if before.phase.is_none() {
            let export_spec = Some(agent.export_spec(&state));
            state = self
                .update(
                    state,
                    PillarVolumeStateStatus { phase: Some(Phase::Provisioning), export_spec, ..before.clone() },
                )
                .await?;
        }
        // One that was made is never made again: if it has gone, so has its data.
        let volume = match before.phase {
            None | Some(Phase::Provisioning) => agent.client.create_volume(creation).await,
            _ => {
                agent
                    .client
                    .grow_volume(pools::GrowVolumeRequest { name: creation.name, size_bytes: creation.size_bytes })
                    .await
            }
        };
        let pools::Volume { size_bytes, path } = volume.map_err(from_agent)?.into_inner();
        if !allowed.contains(&signed(size_bytes)) {
            return Err(Status::out_of_range(format!(
                "the pool has made it {size_bytes} bytes, which is over the limit"
            )));
        }
        if matches!(before.phase, None | Some(Phase::Provisioning | Phase::CreatePartial)) {
            let outcome = agent.export(&state).await;
            self.update(state.clone(), after_export(&state, path, &outcome)?).await?;
            outcome?;
        }
        let (capacity_bytes, volume_id, content_source) =
            (signed(size_bytes), state.spec.volume_id, request.volume_content_source);
        Ok(v1::CreateVolumeResponse {
            volume: Some(v1::Volume { capacity_bytes, volume_id, content_source, ..Default::default() }),
        })
    }

    pub(super) async fn expand(
        &self,
        request: v1::ControllerExpandVolumeRequest,
    ) -> Result<v1::ControllerExpandVolumeResponse, Status> {
        let range = growth(&request)?;
        let size_bytes = size_for(range, MIN_VOLUME_BYTES, None)?;
        let Handle { agent, name } = Handle::parse(&request.volume_id)?;
        let grown = self
            .agent(&agent)
            .await?
            .client
            .grow_volume(pools::GrowVolumeRequest { name: Some(name), size_bytes })
            .await;
        let capacity_bytes = signed(grown.map_err(from_agent)?.get_ref().size_bytes);
        Ok(v1::ControllerExpandVolumeResponse { capacity_bytes, node_expansion_required: true })
    }

    pub(super) async fn delete(&self, request: v1::DeleteVolumeRequest) -> Result<v1::DeleteVolumeResponse, Status> {
        let Some(handle) = unless_gone(Handle::parse(&request.volume_id))? else {
            return Ok(v1::DeleteVolumeResponse {});
        };
        match unless_gone(handle.state(&self.states).await)? {
            Some(state) => self.destroy(state).await?,
            None => _ = self.agent(&handle.agent).await?.client.delete_volume(handle.name).await.map_err(from_agent)?,
        }
        Ok(v1::DeleteVolumeResponse {})
    }

    async fn destroy(&self, state: PillarVolumeState) -> Result<(), Status> {
        let (before, handle) = (status(&state), Handle::parse(&state.spec.volume_id)?);
        if let Some(publication) = before.published_nodes.first() {
            return Err(Status::failed_precondition(format!("it is still attached to worker {}", publication.node_id)));
        }
        let state = self.update(state, PillarVolumeStateStatus { deleting: true, ..before }).await?;
        self.agent(&handle.agent).await?.client.delete_volume(handle.name).await.map_err(from_agent)?;
        fencing::remove(&self.states, &state).await
    }

    /// Only a volume that is on record as never attached counts as abandoned, and a clone only if it was never finished.
    pub(super) async fn sweep(&self, bound: BTreeSet<String>) -> Result<(), Status> {
        for state in self.states.list(&ListParams::default()).await.map_err(from_kubernetes)? {
            let (name, status) = (state.name_any(), status(&state));
            let holds_nothing = match status.phase {
                _ if status.format.is_some() || status.publication_generation > u64::from(status.deleting) => false,
                Some(Phase::Provisioning | Phase::CreatePartial) => true,
                phase => phase == Some(Phase::Ready) && state.spec.source_id.is_none(),
            };
            if let Some(claim) = state.spec.claim_ref.as_ref().filter(|_| holds_nothing && !bound.contains(&name))
                && claims::is_gone(&self.kubernetes, claim).await?
            {
                claims::log_sweep(&name, self.destroy(state).await);
            }
        }
        Ok(())
    }

    pub(super) async fn take_snapshot(
        &self,
        request: v1::CreateSnapshotRequest,
    ) -> Result<v1::CreateSnapshotResponse, Status> {
        let snapshot = stored_name(required("name", &request.name)?);
        let Handle { agent, name } = Handle::parse(required("source_volume_id", &request.source_volume_id)?)?;
        refuse_parameters(&request.parameters)?;
        let snapshot_id = format!("{}@{snapshot}", request.source_volume_id);
        let taken = self
            .agent(&agent)
            .await?
            .client
            .create_snapshot(pools::SnapshotName { volume: Some(name), snapshot })
            .await;
        let pools::Snapshot { size_bytes, created_unix_seconds } = taken.map_err(from_agent)?.into_inner();
        let snapshot = v1::Snapshot {
            size_bytes: signed(size_bytes),
            snapshot_id,
            source_volume_id: request.source_volume_id,
            creation_time: Some(v1::Timestamp { seconds: signed(created_unix_seconds) }),
            ready_to_use: true,
            group_snapshot_id: String::new(),
        };
        Ok(v1::CreateSnapshotResponse { snapshot: Some(snapshot) })
    }

    pub(super) async fn drop_snapshot(
        &self,
        request: v1::DeleteSnapshotRequest,
    ) -> Result<v1::DeleteSnapshotResponse, Status> {
        let source = unless_gone(Handle::parse_source(required("snapshot_id", &request.snapshot_id)?))?;
        if let Some((handle, name)) = source.filter(|(_, name)| !name.snapshot.is_empty()) {
            self.agent(&handle.agent).await?.client.delete_snapshot(name).await.map_err(from_agent)?;
        }
        Ok(v1::DeleteSnapshotResponse {})
    }
}
