//! Reading and writing VolumeStates. Nothing is cached: each decision rests on what the API server has now.

use kube::{
    Api, ResourceExt,
    api::{ListParams, PostParams},
};
use tonic::Status;
use varve_crds::{
    VolumeState,
    names::{VOLUME_ID_LABEL, object_name},
    volume_state::{Phase, Resolved, VolumeStateSpec, VolumeStateStatus},
};
use varve_proto::v1;

pub(super) use crate::fencing::status;
use crate::{Handle, fencing, from_kubernetes, reduction::Reduction};

pub(super) struct Records {
    pub(super) api: Api<VolumeState>,
}

impl Records {
    pub(super) fn new(kubernetes: kube::Client) -> Self {
        Self { api: Api::all(kubernetes) }
    }

    pub(super) async fn named(&self, name: &str) -> Result<Option<VolumeState>, Status> {
        self.api.get_opt(&object_name(name)).await.map_err(from_kubernetes)
    }

    /// It costs the API server a search, so it is for volumes whose name is no longer known.
    pub(super) async fn with_handle(&self, handle: Handle) -> Result<Option<VolumeState>, Status> {
        let selection = ListParams::default().labels(&format!("{VOLUME_ID_LABEL}={}", handle.volume));
        Ok(self.api.list(&selection).await.map_err(from_kubernetes)?.items.pop())
    }

    /// The record of a volume that exists. One that was made by hand, or whose record was lost, gets a new one.
    pub(super) async fn of(&self, volume: &v1::Volume) -> Result<VolumeState, Status> {
        let handle = Handle::of(volume)?;
        // A namesake, in another cluster perhaps, may have the usual name.
        for name in [&volume.name, &volume.identity] {
            match self.named(name).await? {
                Some(state) if Handle::parse(&state.spec.volume_id).is_ok_and(|it| it.volume == handle.volume) => {
                    return Ok(state);
                }
                Some(_) => {}
                None => {
                    let spec = VolumeStateSpec {
                        volume_id: handle.to_string(),
                        volume_name: volume.name.clone(),
                        capacity_bytes: Reduction::of(volume.options).inner(volume.size_bytes),
                        claim_ref: None,
                        resolved: Resolved { pool: volume.pool.clone(), ..Resolved::default() },
                    };
                    return match self.with_handle(handle).await? {
                        Some(state) => Ok(state),
                        None => self.create(name, handle, spec).await,
                    };
                }
            }
        }
        Err(Status::failed_precondition(format!("the VolumeState {} is that of another volume", volume.identity)))
    }

    pub(super) async fn create(
        &self,
        name: &str,
        handle: Handle,
        spec: VolumeStateSpec,
    ) -> Result<VolumeState, Status> {
        let mut state = VolumeState::new(&object_name(name), spec);
        state.labels_mut().insert(VOLUME_ID_LABEL.into(), handle.volume.to_string());
        self.api.create(&PostParams::default(), &state).await.map_err(from_kubernetes)
    }

    /// Writes the status of a volume that exists, unless the record has changed since it was read.
    pub(super) async fn update(&self, state: VolumeState, mut next: VolumeStateStatus) -> Result<VolumeState, Status> {
        next.phase = match next.published_nodes.is_empty() {
            _ if next.deleting => status(&state).phase.or(Some(Phase::Provisioning)),
            true => Some(Phase::Ready),
            false => Some(Phase::ControllerPublished),
        };
        fencing::update(&self.api, state, next).await
    }

    pub(super) async fn remove(&self, state: &VolumeState) -> Result<(), Status> {
        fencing::remove(&self.api, state).await
    }
}
