//! Creating, changing and deleting volumes.

use tonic::{Code, Status};
use varve_crds::{
    VolumeState,
    common::Labels,
    volume_state::{Resolved, VolumeStateSpec, VolumeStateStatus},
};
use varve_proto::{limits::MIN_VOLUME_BYTES, v1 as api};
use varve_types::{VolumeId, size::human};

use super::{
    Controller, placement, present,
    records::status,
    source::{self, vdo_limit},
    unless_gone,
};
use crate::{
    Handle, WORKER_KEY,
    attributes::Attributes,
    capability::{Access, Filesystem},
    claims,
    handle::{request_for, stored_name},
    parameters::{ClusterChoice, MKFS_OPTIONS, Parameters, selected_node},
    reduction::Reduction,
    required,
    services::Services,
    signed,
    sizes::{growth, size_for},
    v1,
};

/// The cluster's name or id, and the topology from which it can be reached if that is not everywhere.
pub(super) fn cluster_for(choice: &ClusterChoice, places: &[v1::Topology]) -> Result<(String, Option<Labels>), Status> {
    match choice {
        ClusterChoice::TheOnlyOne => Ok((String::new(), None)),
        ClusterChoice::Named(cluster) => Ok((cluster.clone(), None)),
        ClusterChoice::ByTopology(key, clusters) => {
            let mut values = places.iter().filter_map(|place| clusters.get_key_value(place.segments.get(*key)?));
            let none = || Status::resource_exhausted(format!("the class maps no cluster to the {key} of that worker"));
            let (value, cluster) = values.next().ok_or_else(none)?;
            Ok((cluster.clone(), Some([(key.to_string(), value.clone())].into())))
        }
    }
}

/// With the worker that the scheduler has chosen first.
fn places(request: &v1::CreateVolumeRequest) -> Vec<v1::Topology> {
    let requirement = request.accessibility_requirements.clone().unwrap_or_default();
    [requirement.preferred, requirement.requisite].concat()
}

impl Controller {
    pub(super) async fn create(&self, request: v1::CreateVolumeRequest) -> Result<v1::CreateVolumeResponse, Status> {
        let name = required("name", &request.name)?;
        let access = Access::parse(request.volume_capabilities.first())?;
        request.volume_capabilities.iter().try_for_each(|capability| Access::parse(Some(capability)).map(drop))?;
        let attributes = Attributes::parse(&request.mutable_parameters).map_err(Status::invalid_argument)?;
        let state = match self.records.named(name).await? {
            Some(state) => state,
            None => self.resolve(&request, &access, &attributes).await?,
        };
        if status(&state).deleting {
            return Err(Status::aborted(format!("an earlier volume {name} is still being deleted")));
        }
        let VolumeStateSpec { volume_id, volume_name, capacity_bytes, resolved, .. } = state.spec.clone();
        let (handle, range) = (Handle::parse(&volume_id)?, request.capacity_range.unwrap_or_default());
        let limit = if range.limit_bytes == 0 { i64::MAX } else { range.limit_bytes };
        if !(range.required_bytes..=limit).contains(&signed(capacity_bytes)) {
            return Err(Status::already_exists(format!("volume {name} exists with {}", human(capacity_bytes))));
        }

        if source::asked_for(&request)? != [resolved.source_snapshot.clone(), resolved.source_volume.clone()] {
            return Err(Status::already_exists(format!("volume {name} exists with another source")));
        }

        let options =
            Services(resolved.services.clone().unwrap_or_default()).options().map_err(Status::invalid_argument)?;
        let asked = Parameters::parse(&request.parameters).and_then(|it| it.services.options()).unwrap_or_default();
        if asked.encrypted() && !options.encrypted() || asked.authenticated() && !options.authenticated() {
            let why = "was begun without the protection that its class asks for now: make the claim again";
            return Err(Status::already_exists(format!("volume {name} {why}")));
        }

        let (options, mut size_bytes) = (Some(options), capacity_bytes);
        if status(&state).phase.is_some() {
            let volume = self.client.locate_volume(handle.request()).await?;
            size_bytes = Reduction::of(volume.options).inner(volume.size_bytes);
        } else {
            let near = match places(&request).first().and_then(|place| place.segments.get(WORKER_KEY)) {
                Some(worker) => self.storage_node_on(worker, &self.cluster(&handle.cluster.to_string()).await?.name),
                None => String::new(),
            };
            let scheme = resolved.data_chunks.zip(resolved.parity_chunks);
            let creation = api::CreateVolumeRequest {
                cluster: handle.cluster.to_string(),
                name: volume_name,
                size_bytes: Reduction::of(options).outer(size_bytes),
                options,
                source: self.recorded_source(&resolved).await?,
                pool: resolved.pool,
                scheme: scheme.map(|(data, parity)| api::Scheme { data, parity }),
                strip_bytes: resolved.strip_bytes,
                id: Some(handle.volume.to_string()),
                preferred_node: resolved.selected_storage_node.unwrap_or(near),
                labels: Default::default(),
            };
            self.client.create_volume(creation).await?;
            if attributes.flattens {
                self.client.flatten_volume(handle.request()).await?;
            }
            self.records.update(state.clone(), status(&state)).await?;
        }
        let topology = resolved.topology.map(|segments| v1::Topology { segments: segments.into_iter().collect() });
        let volume = v1::Volume {
            capacity_bytes: signed(size_bytes),
            volume_id,
            volume_context: resolved.mkfs_options.map(|options| (MKFS_OPTIONS.into(), options)).into_iter().collect(),
            content_source: request.volume_content_source,
            accessible_topology: topology.into_iter().collect(),
        };
        Ok(v1::CreateVolumeResponse { volume: Some(volume) })
    }

    /// An empty name stands for the only one.
    pub(super) async fn cluster(&self, name_or_id: &str) -> Result<api::Cluster, Status> {
        let mut clusters = self.client.list_clusters(api::ListClustersRequest {}).await?.clusters;
        clusters.retain(|cluster| ["", &cluster.name, &cluster.id].contains(&name_or_id));
        match <[_; 1]>::try_from(clusters) {
            Ok([cluster]) => Ok(cluster),
            Err(all) => Err(Status::invalid_argument(format!(
                "parameter cluster_id is {name_or_id:.200?}, which fits {} clusters",
                all.len()
            ))),
        }
    }

    /// Settles all that the volume will be, its id included, and records that.
    async fn resolve(
        &self,
        request: &v1::CreateVolumeRequest,
        access: &Access,
        attributes: &Attributes,
    ) -> Result<VolumeState, Status> {
        let filesystem = access.filesystem();
        let parameters = Parameters::parse(&request.parameters).map_err(Status::invalid_argument)?;
        let mkfs_options = filesystem.map_or(Ok(None), |filesystem| parameters.mkfs_options(filesystem));
        let asked_source = source::asked_for(request)?;
        let source = self.inspect_source(&asked_source).await?;
        let least_bytes =
            source.as_ref().map_or(filesystem.map_or(MIN_VOLUME_BYTES, Filesystem::least_bytes), |it| it.size_bytes);
        let capacity_bytes =
            size_for(request.capacity_range.unwrap_or_default(), least_bytes, parameters.max_size_bytes)?;
        let (cluster, topology) = cluster_for(&parameters.cluster, &places(request))?;
        let cluster = self.cluster(&cluster).await?.id;
        if source.as_ref().is_some_and(|source| source.cluster != cluster) {
            return Err(Status::invalid_argument("the source is in another cluster than the class chooses"));
        }
        let pool =
            self.client.get_pool(api::GetPoolRequest { cluster: cluster.clone(), name: parameters.pool.clone() });
        let pool = pool.await.map_err(|status| match status.code() {
            Code::NotFound | Code::InvalidArgument => {
                Status::invalid_argument(format!("parameter pool_name: {}", status.message()))
            }
            _ => status,
        })?;

        let (claim_ref, annotations) = claims::look_up(&self.kubernetes, &request.parameters).await?;
        let usual = source.as_ref().map_or(Reduction::of(pool.defaults), |source| source.reduction);
        let mut services =
            parameters.services.settle(usual, &annotations, &attributes.services).map_err(Status::invalid_argument)?;
        for capability in &request.volume_capabilities {
            if Access::parse(Some(capability))?.is_exported {
                self.exports()?;
                // Its server has paths of its own, which no other volume may keep connected.
                services.0.insert("max_namespace_per_subsys".into(), "1".into());
            }
        }
        let options = services.options().map_err(Status::invalid_argument)?;
        source.iter().try_for_each(|source| source.admit(options, capacity_bytes))?;
        let (reduction, scheme) = (Reduction::of(Some(options)), attributes.scheme.or(parameters.scheme));
        request.volume_capabilities.iter().try_for_each(|it| reduction.admit(&Access::parse(Some(it))?))?;
        let needed = placement::requirements(&services, reduction);
        self.check_scheduled_worker(&annotations, &pool, &needed).await?;
        let topology =
            Some(topology.into_iter().flatten().chain(needed).collect()).filter(|all: &Labels| !all.is_empty());

        let volume_name = stored_name(&request.name);
        // The record of an earlier attempt may have been lost, with its volume left.
        let lookup = api::GetVolumeRequest { cluster: cluster.clone(), name: volume_name.clone() };
        let earlier = unless_gone(self.client.get_volume(lookup).await)?;
        let id = earlier.map_or_else(|| VolumeId::random().to_string(), |volume| volume.id);
        let handle = Handle::from_parts(&cluster, &pool.id, &id)?;
        let [source_snapshot, source_volume] = asked_source;
        let resolved = Resolved {
            pool: pool.name,
            data_chunks: scheme.map(|scheme| scheme.data().into()),
            parity_chunks: scheme.map(|scheme| scheme.parity().into()),
            strip_bytes: parameters.strip.map(Into::into),
            max_size_bytes: parameters.max_size_bytes,
            vdo_limit_bytes: source.and_then(|source| source.vdo_limit_bytes),
            selected_storage_node: selected_node(&annotations),
            services: Some(services.0),
            mkfs_options: mkfs_options.map_err(Status::invalid_argument)?,
            topology,
            source_snapshot,
            source_volume,
        };
        let spec = VolumeStateSpec { volume_id: handle.to_string(), volume_name, capacity_bytes, claim_ref, resolved };
        self.records.create(&request.name, handle, spec).await
    }

    pub(super) async fn expand(
        &self,
        request: v1::ControllerExpandVolumeRequest,
    ) -> Result<v1::ControllerExpandVolumeResponse, Status> {
        let range = growth(&request)?;
        let volume = self.client.locate_volume(Handle::parse(&request.volume_id)?.request()).await?;
        let spec = self.records.of(&volume).await?.spec;
        let reduction = Reduction::of(volume.options);
        let inner_bytes = size_for(range, reduction.inner(volume.size_bytes), spec.resolved.max_size_bytes)?;
        if let Some(most) = vdo_limit(reduction, &spec).filter(|most| inner_bytes > *most) {
            return Err(Status::out_of_range(format!(
                "its dm-vdo can grow to {}, not {}",
                human(most),
                human(inner_bytes)
            )));
        }
        let size_bytes = reduction.outer(inner_bytes).max(volume.size_bytes);
        let growth = api::ResizeVolumeRequest { cluster: volume.cluster_id, name: volume.id, size_bytes };
        let capacity_bytes =
            signed(reduction.inner(present(self.client.resize_volume(growth).await?.volume)?.size_bytes));
        let is_exported = self.grow_export(&volume.identity, size_bytes).await?;
        Ok(v1::ControllerExpandVolumeResponse { capacity_bytes, node_expansion_required: !is_exported })
    }

    pub(super) async fn modify(
        &self,
        request: v1::ControllerModifyVolumeRequest,
    ) -> Result<v1::ControllerModifyVolumeResponse, Status> {
        let handle = Handle::parse(&request.volume_id)?;
        let Attributes { services, scheme, flattens } =
            Attributes::parse(&request.mutable_parameters).map_err(Status::invalid_argument)?;
        let options = Some(services.options().map_err(Status::invalid_argument)?);
        let copy = request_for(&self.client.locate_volume(handle.request()).await?);
        // It is the likeliest to be refused, and then nothing has changed.
        if let Some(scheme) = scheme {
            let api::GetVolumeRequest { cluster, name } = copy.clone();
            self.client.recode_volume(api::RecodeVolumeRequest { cluster, name, scheme: Some(scheme.into()) }).await?;
        }
        let api::GetVolumeRequest { cluster, name } = copy.clone();
        self.client.update_volume(api::UpdateVolumeRequest { cluster, name, options, ..Default::default() }).await?;
        if flattens {
            self.client.flatten_volume(copy).await?;
        }
        Ok(v1::ControllerModifyVolumeResponse {})
    }

    pub(super) async fn delete(&self, request: v1::DeleteVolumeRequest) -> Result<v1::DeleteVolumeResponse, Status> {
        if let Some(handle) = unless_gone(Handle::parse(&request.volume_id))? {
            let state = match unless_gone(self.client.locate_volume(handle.request()).await)? {
                Some(volume) => Some(self.records.of(&volume).await?),
                None => self.records.with_handle(handle).await?,
            };
            if let Some(state) = state {
                self.destroy(state).await?;
            }
        }
        Ok(v1::DeleteVolumeResponse {})
    }

    pub(super) async fn destroy(&self, state: VolumeState) -> Result<(), Status> {
        let (before, handle) = (status(&state), Handle::parse(&state.spec.volume_id)?);
        if let Some(publication) = before.published_nodes.first() {
            return Err(Status::failed_precondition(format!("it is still attached to worker {}", publication.node_id)));
        }
        let state = self.records.update(state, VolumeStateStatus { deleting: true, ..before }).await?;
        self.remove_export(handle).await?;
        let copy = unless_gone(self.client.locate_volume(handle.request()).await)?;
        let api::GetVolumeRequest { cluster, name } = copy.as_ref().map_or(handle.request(), request_for);
        // A replica goes with its primary. A primary never goes with its replica.
        if copy.and_then(|copy| copy.replication).is_some_and(|it| it.side() == api::Side::Primary) {
            let (cluster, volume) = (cluster.clone(), name.clone());
            let request = api::DisableReplicationRequest { cluster, volume, delete_standby: true };
            match self.client.disable_replication(request).await {
                // The other site may be gone for good.
                Err(status) if status.code() == Code::FailedPrecondition => {
                    tracing::warn!(volume = name, "its replica stays: {}", status.message())
                }
                outcome => _ = outcome?,
            }
        }
        unless_gone(
            self.client.delete_volume(api::DeleteVolumeRequest { cluster, name, force: false, id: None }).await,
        )?;
        self.records.remove(&state).await
    }
}
