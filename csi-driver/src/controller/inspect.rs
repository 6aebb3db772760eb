//! The calls that change nothing.

use std::collections::BTreeSet;

use futures_util::TryStreamExt;
use tonic::Status;
use varve_proto::{limits::PAGE_ITEMS, v1 as api};
use varve_types::{ClusterId, MAX_VOLUME_BYTES};

use super::{Controller, present, provision::cluster_for};
use crate::{
    Handle,
    capability::Access,
    handle::worker_of,
    parameters::Parameters,
    reduction::Reduction,
    required, signed,
    v1::{self, list_volumes_response::Entry, validate_volume_capabilities_response::Confirmed},
};

fn describe(volume: &api::Volume, volume_id: String) -> Entry {
    let message = match (volume.health(), &volume.waiting_for) {
        (api::Health::Ok, _) => "it has all its redundancy".to_owned(),
        (api::Health::Degraded, _) => format!("it is degraded, and can take {} more failure(s)", volume.tolerance),
        (_, Some(reason)) => format!("its I/O waits: {reason}"),
        (_, None) => "its I/O waits for storage nodes that are down".into(),
    };
    let status = v1::VolumeStatus {
        published_node_ids: volume.hosts.iter().filter_map(|host| worker_of(host)).map(Into::into).collect(),
        volume_condition: Some(v1::VolumeCondition { abnormal: volume.health() != api::Health::Ok, message }),
    };
    let capacity_bytes = signed(Reduction::of(volume.options).inner(volume.size_bytes));
    Entry { volume: Some(v1::Volume { capacity_bytes, volume_id, ..Default::default() }), status: Some(status) }
}

/// The most entries of a page, the cluster with which it begins, and the name after which.
pub(super) fn page_start(max_entries: i32, token: &str) -> Result<(usize, &str, &str), Status> {
    let most = usize::try_from(max_entries).map_err(|_| Status::invalid_argument("max_entries is negative"))?;
    // Without a bound from the caller, a page still has to fit in its 4 MiB.
    let most = if most == 0 { 20 * PAGE_ITEMS } else { most };
    match token.split_once('/') {
        None if token.is_empty() => Ok((most, "", "")),
        Some((cluster, name)) if cluster.parse::<ClusterId>().is_ok() => Ok((most, cluster, name)),
        _ => Err(Status::aborted("starting_token is not one that this driver gave")),
    }
}

impl Controller {
    /// In order.
    pub(super) async fn cluster_ids_from(&self, first: &str) -> Result<BTreeSet<String>, Status> {
        let clusters = self.client.list_clusters(api::ListClustersRequest {}).await?.clusters;
        Ok(clusters.into_iter().map(|cluster| cluster.id).filter(|id| id.as_str() >= first).collect())
    }

    pub(super) async fn validate(
        &self,
        request: v1::ValidateVolumeCapabilitiesRequest,
    ) -> Result<v1::ValidateVolumeCapabilitiesResponse, Status> {
        let v1::ValidateVolumeCapabilitiesRequest { volume_id, volume_capabilities } = request;
        required("volume_id", &volume_id)?;
        if volume_capabilities.is_empty() {
            return Err(Status::invalid_argument("volume_capabilities is missing"));
        }
        let reduction = Reduction::of(self.client.locate_volume(Handle::parse(&volume_id)?.request()).await?.options);
        let admit = |access: &Access| {
            reduction.admit(access).and_then(|()| if access.is_exported { self.exports().map(drop) } else { Ok(()) })
        };
        let refusal = |it| Access::parse(Some(it)).and_then(|access| admit(&access)).err();
        let (confirmed, message) = match volume_capabilities.iter().find_map(refusal) {
            Some(refusal) => (None, refusal.message().to_owned()),
            None => (Some(Confirmed { volume_capabilities }), String::new()),
        };
        Ok(v1::ValidateVolumeCapabilitiesResponse { confirmed, message })
    }

    pub(super) async fn get(
        &self,
        request: v1::ControllerGetVolumeRequest,
    ) -> Result<v1::ControllerGetVolumeResponse, Status> {
        let Entry { volume, status } = describe(
            &self.client.locate_volume(Handle::parse(&request.volume_id)?.request()).await?,
            request.volume_id,
        );
        Ok(v1::ControllerGetVolumeResponse { volume, status })
    }

    /// A replica that has taken over goes by its original's handle, which only the record has.
    async fn known_handle(&self, volume: &api::Volume) -> Result<String, Status> {
        let own = Handle::of(volume)?;
        let leads = volume.replication.as_ref().is_none_or(|it| it.side() == api::Side::Primary);
        let record = if volume.id != volume.identity && leads { self.records.with_handle(own).await? } else { None };
        Ok(record.map_or_else(|| own.to_string(), |state| state.spec.volume_id))
    }

    /// A token is the cluster and the name of the last volume that was listed.
    pub(super) async fn list(&self, request: v1::ListVolumesRequest) -> Result<v1::ListVolumesResponse, Status> {
        let (most, first, after) = page_start(request.max_entries, &request.starting_token)?;
        let (mut entries, mut last) = (Vec::new(), String::new());
        for cluster in self.cluster_ids_from(first).await? {
            let page_token = if cluster == first { after.to_owned() } else { String::new() };
            let mut volumes = self.client.volumes(api::ListVolumesRequest { cluster: cluster.clone(), page_token });
            while let Some(volume) = volumes.try_next().await? {
                if entries.len() == most {
                    return Ok(v1::ListVolumesResponse { entries, next_token: last });
                }
                entries.push(describe(&volume, self.known_handle(&volume).await?));
                last = format!("{cluster}/{}", volume.name);
            }
        }
        Ok(v1::ListVolumesResponse { entries, next_token: String::new() })
    }

    pub(super) async fn capacity(&self, request: v1::GetCapacityRequest) -> Result<v1::GetCapacityResponse, Status> {
        let parameters = Parameters::parse(&request.parameters).map_err(Status::invalid_argument)?;
        let Ok((cluster, _)) = cluster_for(&parameters.cluster, request.accessible_topology.as_slice()) else {
            return Ok(v1::GetCapacityResponse { available_capacity: 0, maximum_volume_size: Some(0) });
        };
        let pool =
            self.client.get_pool(api::GetPoolRequest { cluster: cluster.clone(), name: parameters.pool }).await?;
        let scheme = parameters.scheme.map(Into::into).or(pool.layout.and_then(|layout| layout.scheme));
        let api::Scheme { data, parity } = present(scheme)?;
        let room_bytes = self.client.get_status(api::GetStatusRequest { cluster }).await?.room_bytes;
        let room_bytes = room_bytes / u64::from(data.saturating_add(parity).max(1)) * u64::from(data);
        let (limits, or_unlimited) =
            (pool.limits.unwrap_or_default(), |bytes| if bytes == 0 { u64::MAX } else { bytes });
        let left = or_unlimited(limits.capacity_bytes()).saturating_sub(pool.provisioned_bytes);
        // Volumes are thin, so one may be larger than the room that is left.
        let largest =
            parameters.max_size_bytes.unwrap_or(MAX_VOLUME_BYTES).min(or_unlimited(limits.max_volume_bytes()));
        Ok(v1::GetCapacityResponse {
            available_capacity: signed(room_bytes.min(left)),
            maximum_volume_size: Some(signed(largest.min(left))),
        })
    }
}
