//! The gRPC service: who may call, and how many at once.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Semaphore, watch},
    time::{sleep, timeout},
};
use tonic::{Request, Response, Status};
use varve_pki::Identity;
use varve_proto::pools::{self, Empty, pool_service_server::PoolService};

use crate::agent::Agent;

/// Further callers are told to come again, so that calls do not pile up behind a pool that hangs.
const MAX_CALLS: u16 = 256;
const MEND_INTERVAL: Duration = Duration::from_secs(5);
/// Within the time that Kubernetes and systemd give a process to stop.
const STOP_DEADLINE: Duration = Duration::from_secs(20);

type Reply<T> = Result<Response<T>, Status>;

#[derive(Clone)]
pub(crate) struct Service {
    agent: Arc<Agent>,
    calls: Arc<Semaphore>,
    answered: watch::Sender<()>,
}

impl Service {
    pub(crate) fn start(agent: Agent) -> Self {
        let service = Self {
            agent: agent.into(),
            calls: Semaphore::new(MAX_CALLS.into()).into(),
            answered: watch::Sender::new(()),
        };
        for index in 0..service.agent.pools.len() {
            let (agent, mut answered) = (service.agent.clone(), service.answered.subscribe());
            tokio::spawn(async move {
                loop {
                    let are_all_served = agent.mend(&agent.pools[index]).await;
                    if are_all_served { _ = answered.changed().await } else { sleep(MEND_INTERVAL).await }
                }
            });
        }
        service
    }

    /// Lets the calls under way end. A command of LVM's that is killed may leave its volume suspended until the next start.
    pub(crate) async fn stop(&self) {
        _ = timeout(STOP_DEADLINE, self.calls.acquire_many(MAX_CALLS.into())).await;
        self.calls.close();
    }

    /// `work` runs to its end even if the caller gives up.
    async fn call<In, Out, F>(&self, request: Request<In>, work: impl FnOnce(Arc<Agent>, In) -> F) -> Reply<Out>
    where
        Out: Send + 'static,
        F: Future<Output = Result<Out, Status>> + Send + 'static,
    {
        let caller = request.peer_certs().and_then(|chain| Identity::from_certificate(chain.first()?));
        if !matches!(caller, Some(Identity::Admin { .. })) {
            return Err(Status::permission_denied("this takes an admin's certificate"));
        }
        let permit = self
            .calls
            .clone()
            .try_acquire_owned()
            .map_err(|_| Status::unavailable("the agent is busy, or stopping"))?;
        let (work, answered) = (work(self.agent.clone(), request.into_inner()), self.answered.clone());
        let task = tokio::spawn(async move {
            let (outcome, _permit) = (work.await, permit);
            answered.send_replace(());
            outcome
        });
        task.await.map_err(|_| Status::unavailable("the agent is stopping"))?.map(Response::new)
    }
}

fn empty((): ()) -> Empty {
    Empty {}
}

#[tonic::async_trait]
impl PoolService for Service {
    async fn describe(&self, request: Request<Empty>) -> Reply<pools::Description> {
        self.call(request, |agent, _| async move { Ok(agent.describe().await) }).await
    }

    async fn create_volume(&self, request: Request<pools::CreateVolumeRequest>) -> Reply<pools::Volume> {
        self.call(request, |agent, it| async move { agent.create(it).await }).await
    }

    async fn grow_volume(&self, request: Request<pools::GrowVolumeRequest>) -> Reply<pools::Volume> {
        self.call(request, |agent, it| async move { agent.grow(it).await }).await
    }

    async fn delete_volume(&self, request: Request<pools::Name>) -> Reply<Empty> {
        self.call(request, |agent, it| async move { agent.delete(it).await.map(empty) }).await
    }

    async fn set_export(&self, request: Request<pools::Export>) -> Reply<Empty> {
        self.call(request, |agent, it| async move { agent.set_export(it).await.map(empty) }).await
    }

    async fn get_export(&self, request: Request<pools::Name>) -> Reply<pools::Export> {
        self.call(request, |agent, it| async move { agent.export(&it).await }).await
    }

    async fn finish_restore(&self, request: Request<Empty>) -> Reply<Empty> {
        self.call(request, |agent, _| async move { agent.finish_restore().map(empty) }).await
    }

    async fn create_snapshot(&self, request: Request<pools::SnapshotName>) -> Reply<pools::Snapshot> {
        self.call(request, |agent, it| async move { agent.snapshot(it).await }).await
    }

    async fn delete_snapshot(&self, request: Request<pools::SnapshotName>) -> Reply<Empty> {
        self.call(request, |agent, it| async move { agent.delete_snapshot(it).await.map(empty) }).await
    }
}
