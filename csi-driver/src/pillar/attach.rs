//! Granting a worker access to a volume, and revoking it.

use tonic::Status;
use varve_crds::{
    PillarVolumeState,
    pillar::volume::{Phase, PillarVolumeStateStatus},
};
use varve_proto::pools;

use super::{Agent, Controller, Handle, from_agent, provision::access, status};
use crate::{check_worker, handle::worker_of, host_nqn, required, unless_gone, v1};

impl Agent {
    /// The status, caught up with the agent if the record was restored or has lost it.
    async fn status_of(
        &mut self,
        handle: &Handle,
        state: &PillarVolumeState,
    ) -> Result<PillarVolumeStateStatus, Status> {
        let stored = unless_gone(self.client.get_export(handle.name.clone()).await.map_err(from_agent))?;
        let (before, generation) = (status(state), stored.map_or(0, |export| export.get_ref().generation));
        let (publication_generation, export_spec) =
            (before.publication_generation.max(generation), Some(self.export_spec(state)));
        Ok(PillarVolumeStateStatus { publication_generation, export_spec, ..before })
    }

    /// A repeated call revokes nothing, so the agent fails it if the volume's disks have died. The worker has left all the same.
    async fn confirm_revocation(
        &mut self,
        outcome: Result<(), Status>,
        (handle, generation): (&Handle, u64),
        is_leaving: impl Fn(&str) -> bool,
    ) -> Result<(), Status> {
        let Err(failure) = unless_gone(outcome) else { return Ok(()) };
        let has_left = |stored: &pools::Export| {
            stored.generation == generation && !stored.hosts.keys().filter_map(|host| worker_of(host)).any(&is_leaving)
        };
        match self.client.get_export(handle.name.clone()).await {
            Ok(stored) if has_left(stored.get_ref()) => Ok(()),
            _ => Err(failure),
        }
    }
}

impl Controller {
    pub(super) async fn attach(
        &self,
        request: v1::ControllerPublishVolumeRequest,
    ) -> Result<v1::ControllerPublishVolumeResponse, Status> {
        required("volume_id", &request.volume_id)?;
        host_nqn(&request.node_id)?;
        let (access, handle) = (access(request.volume_capability.as_ref())?, Handle::parse(&request.volume_id)?);
        let state = handle.state(&self.states).await?;
        check_worker(&self.kubernetes, &request.node_id).await?;
        let mut agent = self.agent(&handle.agent).await?;
        let mut next = agent.status_of(&handle, &state).await?;
        if next.deleting {
            return Err(Status::not_found("the volume is being deleted"));
        }
        let is_first = next.published_nodes.is_empty();
        access.record(&request.node_id, request.readonly, &mut next.published_nodes)?;
        next.phase = if is_first { Some(Phase::ControllerPublished) } else { next.phase };
        agent.export(&self.update(state, next).await?).await?;
        Ok(v1::ControllerPublishVolumeResponse {})
    }

    pub(super) async fn detach(
        &self,
        request: v1::ControllerUnpublishVolumeRequest,
    ) -> Result<v1::ControllerUnpublishVolumeResponse, Status> {
        let done = Ok(v1::ControllerUnpublishVolumeResponse {});
        let Some(handle) = unless_gone(Handle::parse(&request.volume_id))? else { return done };
        let mut agent = self.agent(&handle.agent).await?;
        let is_leaving = |worker: &str| ["", worker].contains(&request.node_id.as_str());
        let Some(state) = unless_gone(handle.state(&self.states).await)? else {
            // Without a record, the agent's own list is all that there is.
            if let Some(export) = unless_gone(agent.client.get_export(handle.name.clone()).await.map_err(from_agent))? {
                let mut export = export.into_inner();
                export.hosts.retain(|host, _| !worker_of(host).is_some_and(is_leaving));
                let generation = export.generation;
                let outcome = agent.client.set_export(export).await.map(drop).map_err(from_agent);
                agent.confirm_revocation(outcome, (&handle, generation), is_leaving).await?;
            }
            return done;
        };
        let mut next = agent.status_of(&handle, &state).await?;
        if next.deleting {
            return done;
        }
        next.published_nodes.iter_mut().for_each(|it| it.revoking |= is_leaving(&it.node_id));
        let state = self.update(state, next).await?;
        let outcome = agent.export(&state).await;
        agent.confirm_revocation(outcome, (&handle, status(&state).publication_generation), is_leaving).await?;

        let mut next = status(&state);
        if next.published_nodes.extract_if(.., |it| is_leaving(&it.node_id)).count() > 0
            && next.published_nodes.is_empty()
        {
            (next.phase, next.partial_failure) = (Some(Phase::Ready), None);
        }
        self.update(state, next).await?;
        done
    }
}
