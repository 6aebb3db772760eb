//! Which workers can use a new volume.

use k8s_openapi::api::core::v1::Node;
use kube::{Api, ResourceExt};
use tonic::Status;
use varve_crds::{common::Labels, names::ALLOWED};
use varve_proto::v1 as api;

use super::Controller;
use crate::{
    VDO_KEY, from_kubernetes, host_nqn,
    reduction::Reduction,
    services::{NODE_SELECTOR, Services},
};

/// The scheduler puts it on a claim, and takes another worker after RESOURCE_EXHAUSTED.
const SCHEDULED: &str = "volume.kubernetes.io/selected-node";

/// It does not remember which it has tried.
const ADVICE: &str = "name the workers that will do in the class's allowedTopologies";

/// The labels that a worker needs.
pub(super) fn requirements(services: &Services, reduction: Reduction) -> Labels {
    let allowed = services.0.get(NODE_SELECTOR).map(|key| (key.clone(), ALLOWED.into()));
    allowed.into_iter().chain((reduction != Reduction::None).then(|| (VDO_KEY.into(), "true".into()))).collect()
}

pub(super) fn allows(pool: &api::Pool, host_nqn: &str) -> bool {
    let mut lists = pool.limits.iter().flat_map(|limits| &limits.allowed_hosts);
    lists.all(|hosts| hosts.nqns.is_empty() || hosts.nqns.iter().any(|nqn| nqn == host_nqn))
}

impl Controller {
    pub(super) async fn check_scheduled_worker(
        &self,
        claim: &Labels,
        pool: &api::Pool,
        needed: &Labels,
    ) -> Result<(), Status> {
        let Some(worker) = claim.get(SCHEDULED) else { return Ok(()) };
        let nqn = host_nqn(worker)?;
        if !allows(pool, &nqn) {
            return Err(Status::resource_exhausted(format!(
                "pool {} does not allow worker {worker}: {ADVICE}",
                pool.name
            )));
        }
        if needed.is_empty() {
            return Ok(());
        }
        let node = Api::<Node>::all(self.kubernetes.clone()).get_metadata(worker).await.map_err(from_kubernetes)?;
        match needed.iter().find(|(key, value)| node.labels().get(*key) != Some(value)) {
            Some((key, value)) => {
                Err(Status::resource_exhausted(format!("worker {worker} lacks the label {key}={value}: {ADVICE}")))
            }
            None => Ok(()),
        }
    }
}
