//! Settling all that a new volume will be, from the resources as they are at its first attempt.

use std::collections::HashMap;

use tonic::Status;
use varve_crds::{
    PillarProtocol, PillarStorageClass, PillarStore,
    common::readiness,
    pillar::{
        BINDING_PARAMETER, NVME_TCP, PREFIX,
        class::{FilesystemConfig, PillarStorageClassSpec},
        volume::{PillarVolumeStateSpec, Resolved},
    },
};
use varve_proto::{limits::MIN_VOLUME_BYTES, pools};

use super::{
    Controller, Handle,
    layers::{self, Author, DOCUMENTS},
};
use crate::{
    capability::{Access, Form},
    claims,
    parameters::KUBERNETES_PREFIX,
    sizes::size_for,
    v1::{self, volume_content_source::Type},
};

/// In a class that was written by hand, in place of a PillarStorageClass.
const REFERENCES: [&str; 2] = ["store-ref", "protocol-ref"];

pub(super) fn source_of(request: &v1::CreateVolumeRequest) -> Result<Option<String>, Status> {
    match request.volume_content_source.as_ref().and_then(|source| source.r#type.clone()) {
        Some(Type::Snapshot(it)) if !it.snapshot_id.contains('@') => {
            Err(Status::not_found("there is no such snapshot"))
        }
        Some(Type::Snapshot(it)) => Ok(Some(it.snapshot_id)),
        Some(Type::Volume(it)) => Handle::parse(&it.volume_id).map(|_| Some(it.volume_id)),
        None => Ok(None),
    }
}

impl Controller {
    pub(super) async fn binding(&self, parameters: &HashMap<String, String>) -> Result<PillarStorageClassSpec, Status> {
        let is_known = |key: &&String| {
            let own = key.strip_prefix(PREFIX).unwrap_or_default();
            key.starts_with(KUBERNETES_PREFIX)
                || *key == BINDING_PARAMETER
                || REFERENCES.contains(&own)
                || DOCUMENTS.contains(&own)
        };
        if let Some(key) = parameters.keys().filter(|key| !is_known(key)).min() {
            return Err(Status::invalid_argument(format!("parameter {key:.200}: there is no such parameter")));
        }
        let given =
            |key: &str| parameters.get(key).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        match (given(BINDING_PARAMETER), REFERENCES.map(|key| given(&format!("{PREFIX}{key}")))) {
            (Some(name), [None, None]) => Ok(self.named::<PillarStorageClass>(&name).await?.spec),
            (None, [Some(store_ref), Some(protocol_ref)]) => {
                Ok(PillarStorageClassSpec { store_ref, protocol_ref, ..Default::default() })
            }
            _ => Err(Status::invalid_argument(format!(
                "a class has either the parameter {BINDING_PARAMETER}, or {PREFIX}store-ref and {PREFIX}protocol-ref"
            ))),
        }
    }

    pub(super) async fn resolve(
        &self,
        name: &str,
        request: &v1::CreateVolumeRequest,
        access: &Access,
    ) -> Result<PillarVolumeStateSpec, Status> {
        let binding = self.binding(&request.parameters).await?;
        let store = self.named::<PillarStore>(&binding.store_ref).await?;
        let ready = readiness(&store.status.unwrap_or_default().conditions);
        if !ready.is_good() {
            let why =
                format!("the PillarStore {} is not ready: {}: {}", binding.store_ref, ready.reason, ready.message);
            return Err(Status::failed_precondition(why));
        }
        let protocol = self.named::<PillarProtocol>(&binding.protocol_ref).await?.spec.protocol;
        let fs_type = if let Form::Mount { filesystem, .. } = access.form { filesystem } else { None };
        let filesystem = Some(FilesystemConfig { fs_type, ..Default::default() });
        let mut resolved = Resolved { backend: store.spec.backend, protocol, filesystem };
        let (claim_ref, annotations) = claims::look_up(&self.kubernetes, &request.parameters).await?;
        binding
            .apply_to(&mut resolved)
            .and_then(|()| layers::overlay(&mut resolved, &request.parameters, Author::Admin))
            .and_then(|()| layers::overlay(&mut resolved, &annotations, Author::Tenant))
            .and_then(|()| resolved.backend.check())
            .map_err(Status::invalid_argument)?;
        resolved.filesystem = resolved.filesystem.filter(|_| access.form != Form::Block);
        resolved
            .filesystem
            .iter()
            .try_for_each(|it| it.checked_mkfs_options().map(drop))
            .map_err(Status::invalid_argument)?;

        let (backend, pool) = (resolved.backend.token(), resolved.backend.pool());
        let name = pools::Name { backend: backend.into(), pool: pool.into(), volume: name.into() };
        let (handle, source_id) = (Handle { agent: store.spec.agent_ref, name }, source_of(request)?);
        if let Some((source, _)) = source_id.as_deref().map(Handle::parse_source).transpose()?
            && (&source.agent, &source.name.backend, &source.name.pool)
                != (&handle.agent, &handle.name.backend, &handle.name.pool)
        {
            return Err(Status::invalid_argument("the source is in another pool than the class chooses"));
        }
        let least_bytes = resolved.filesystem.as_ref().map_or(MIN_VOLUME_BYTES, |it| it.kind().least_bytes());
        Ok(PillarVolumeStateSpec {
            volume_id: handle.to_string(),
            agent_volume_id: handle.name.to_string(),
            agent_ref: handle.agent,
            backend_type: backend.into(),
            protocol_type: NVME_TCP.into(),
            capacity_bytes: Some(size_for(request.capacity_range.unwrap_or_default(), least_bytes, None)?),
            claim_ref,
            resolved: Some(resolved),
            source_id,
        })
    }
}
