//! What steps ask of a cluster: stopping and starting nodes, replacing their pods, and following tasks.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use kube::{Resource, ResourceExt};
use varve_crds::{StorageCluster, StorageNode};
use varve_proto::{
    admin::Client,
    v1::{self, DeviceState, TaskState},
};

use super::{Operation, Run, missing, wait_for, wait_unless};
use crate::{
    Error, Result,
    backend::word,
    caches::Caches,
    cluster::workload,
    context::{Context, Custom},
    pods,
};

/// The reason for which a node stays stopped after the operation that stopped it has ended.
const SHUTDOWN: &str = "shutdown";
const REASON_PREFIX: &str = "operation-";

// Keys of the memo.
const TASK: &str = "task";
/// Set if the task was running anyway, and so is not the operation's to cancel.
const JOINED: &str = "joined";

pub(super) fn reason_of(op: &impl Resource) -> String {
    format!("{REASON_PREFIX}{}", op.uid().unwrap_or_default())
}

fn belongs_to_a_running_operation(reason: &str, caches: &Caches) -> bool {
    fn has<K: Operation>(reason: &str, caches: &Caches) -> bool {
        !K::cache(caches).select(|op| reason_of(op) == reason && !op.has_ended()).is_empty()
    }
    has::<varve_crds::StorageClusterOps>(reason, caches)
        || has::<varve_crds::StorageNodeOps>(reason, caches)
        || has::<varve_crds::StorageDeviceOps>(reason, caches)
}

pub(super) fn has_devices(node: &v1::Node) -> bool {
    node.devices.iter().any(|device| device.state() != DeviceState::Removed)
}

pub(super) fn is_silent(node: &v1::Node) -> bool {
    !node.online && !node.stopped
}

pub(super) fn is_removed(node: &v1::Node) -> bool {
    node.drained && !has_devices(node)
}

pub(super) struct Storage {
    pub(super) resource: Arc<StorageCluster>,
    pub(super) client: Client,
    context: Arc<Context>,
}

impl Storage {
    pub(super) fn find(context: &Arc<Context>, cluster: &str) -> Result<Self> {
        let resource = context.caches.clusters.get(cluster).ok_or_else(|| missing("StorageCluster", cluster))?;
        super::require(resource.present_status().uuid.is_some(), format!("{cluster} has not been created yet"))?;
        let link = context.backend.link().ok_or_else(crate::Error::no_contact)?;
        Ok(Self { resource, client: link.client.clone(), context: context.clone() })
    }

    pub(super) fn of_node(context: &Arc<Context>, node: &str) -> Result<(Self, Arc<StorageNode>)> {
        let node = context.caches.nodes.get(node).ok_or_else(|| missing("StorageNode", node))?;
        Ok((Self::find(context, &node.spec.cluster_ref)?, node))
    }

    pub(super) fn name(&self) -> String {
        self.resource.name_any()
    }

    pub(super) fn id(&self) -> String {
        self.resource.present_status().uuid.unwrap_or_default()
    }

    pub(super) fn about(&self, node: &str) -> v1::NodeRequest {
        v1::NodeRequest { cluster: self.name(), name: node.into() }
    }

    pub(super) async fn status(&self) -> Result<v1::ClusterStatus> {
        Ok(self.client.get_status(v1::GetStatusRequest { cluster: self.name() }).await?)
    }

    pub(super) async fn node(&self, name: &str) -> Result<v1::Node> {
        Ok(self.client.get_node(v1::GetNodeRequest { cluster: self.name(), name: name.into() }).await?)
    }

    pub(super) async fn nodes(&self) -> Result<Vec<v1::Node>> {
        Ok(self.client.list_nodes(v1::ListNodesRequest { cluster: self.name() }).await?.nodes)
    }

    /// For a choice that goes by who is offline. A control plane that has just started first waits for its nodes.
    pub(super) async fn settled_nodes(&self) -> Result<Vec<v1::Node>> {
        self.client.check_outage(v1::CheckOutageRequest { cluster: self.name(), ..Default::default() }).await?;
        self.nodes().await
    }

    /// From the copy, which may lag.
    pub(super) fn volumes(&self, wanted: impl Fn(&v1::Volume) -> bool) -> Result<Vec<v1::Volume>> {
        let read =
            self.context.backend.read(&self.id(), |it| it.volumes.values().filter(|it| wanted(it)).cloned().collect());
        read.ok_or_else(crate::Error::no_contact)
    }

    pub(super) async fn pods(&self) -> Result<Vec<Pod>> {
        self.context.fresh_pods_of(&workload::name(&self.resource)).await
    }

    pub(super) async fn pod_on(&self, worker: &str) -> Result<Option<Pod>> {
        Ok(self.pods().await?.into_iter().find(|pod| pods::worker(pod) == Some(worker)))
    }

    fn nodes_on(&self, worker: Option<&str>) -> Vec<String> {
        let is_there = |it: &StorageNode| {
            it.spec.cluster_ref == self.name()
                && Some(it.spec.worker_node.as_str()) == worker
                && it.present_status().uuid.is_some()
        };
        self.context.caches.nodes.select(is_there).iter().map(|node| node.name_any()).collect()
    }

    /// Waits until the volumes can do without these, and without the pods that are on their way out. The control plane
    /// hears of those only a moment later. To act on the answer, hold [`Context::disruptions`].
    pub(super) async fn await_spare(&self, mut nodes: Vec<String>, devices: Vec<String>) -> Result<()> {
        let leaving = self.pods().await?.into_iter().filter(|pod| pod.metadata.deletion_timestamp.is_some());
        nodes.extend(leaving.flat_map(|pod| self.nodes_on(pods::worker(&pod))));
        let request = v1::CheckOutageRequest { cluster: self.name(), nodes, devices };
        wait_for(self.client.check_outage(request).await?.obstacle.map(|why| format!("waiting, since {why}")))
    }

    pub(super) async fn stop(&self, name: &str, reason: &str, force: bool) -> Result<v1::Node> {
        let _turn = self.context.disruptions.lock().await;
        let node = self.node(name).await?;
        if node.stopped_for.iter().any(|it| it == reason) {
            return Ok(node);
        }
        if !force && node.online && node.stopped_for.is_empty() {
            self.await_spare(vec![name.into()], Vec::new()).await?;
        }
        let request = v1::StopNodeRequest { cluster: self.name(), name: name.into(), reason: reason.into(), force };
        Ok(self.client.stop_node(request).await?)
    }

    pub(super) async fn withdraw(&self, name: &str, reason: &str) -> Result<v1::Node> {
        let request = v1::StartNodeRequest { cluster: self.name(), name: name.into(), reason: reason.into() };
        Ok(self.client.start_node(request).await?)
    }

    /// Keeps a node that was stopped for `reason` so, after its operation has ended.
    pub(super) async fn leave_stopped(&self, name: &str, reason: &str, force: bool) -> Result<v1::Node> {
        self.stop(name, SHUTDOWN, force).await?;
        self.withdraw(name, reason).await
    }

    /// Withdraws `own`, and every reason that no other running operation has.
    pub(super) async fn start(&self, node: &v1::Node, own: &str) -> Result<()> {
        for reason in &node.stopped_for {
            if reason == own || !belongs_to_a_running_operation(reason, &self.context.caches) {
                self.withdraw(&node.name, reason).await?;
            }
        }
        Ok(())
    }

    /// Waits while the node may be serving out of the control plane's sight: its pod runs, it is not the only silent one,
    /// and volumes lack them. No check of what the volumes can spare holds then.
    pub(super) async fn await_sight_of(&self, node: &StorageNode) -> Result<()> {
        let (name, nodes) = (node.name_any(), self.settled_nodes().await?);
        let silent: Vec<_> = nodes.iter().filter(|it| is_silent(it) && has_devices(it)).collect();
        let may_serve = (silent.len() > 1 && silent.iter().any(|it| it.name == name))
            && self.status().await?.health() == v1::Health::Unavailable
            && self.pod_on(&node.spec.worker_node).await?.is_some_and(|pod| workload::is_running(&pod));
        let why = format!(
            "waiting, since {} nodes are out of contact and may still serve; `force` overrides this",
            silent.len()
        );
        wait_unless(!may_serve, why)
    }

    /// Waits until a fresh process of the node is in contact, and has no device open.
    pub(super) async fn bring_down(&self, node: &StorageNode, reason: &str, force: bool) -> Result<()> {
        let name = node.name_any();
        // One that has its order is silent for a moment too, while it starts anew.
        let is_deaf = |it: &v1::Node| it.name == name && is_silent(it) && it.stopped_for.iter().all(|it| it != reason);
        if self.settled_nodes().await?.iter().any(is_deaf) {
            if !force {
                self.await_sight_of(node).await?;
            }
            if let Some(pod) = self.pod_on(&node.spec.worker_node).await? {
                self.replace(&pod, force).await?;
            }
        }
        let is_stopped = self.stop(&name, reason, force).await?.stopped;
        wait_unless(is_stopped, self.trouble(node).unwrap_or(format!("waiting for node {name} to stop")))
    }

    pub(super) async fn bring_up(&self, node: &StorageNode, reason: &str) -> Result<v1::Node> {
        self.start(&self.node(&node.name_any()).await?, reason).await?;
        self.await_online(node).await
    }

    pub(super) async fn await_online(&self, node: &StorageNode) -> Result<v1::Node> {
        let reported = self.node(&node.name_any()).await?;
        let name = &reported.name;
        wait_for(reported.stopped_for.first().map(|reason| format!("node {name} stays stopped for {reason}")))?;
        wait_unless(reported.online, self.trouble(node).unwrap_or(format!("waiting for node {name} to start")))?;
        Ok(reported)
    }

    pub(super) fn trouble(&self, node: &StorageNode) -> Option<String> {
        let pods = self.context.pods_of(&workload::name(&self.resource));
        let pod = pods.iter().find(|pod| pods::worker(pod) == Some(&node.spec.worker_node))?;
        workload::trouble(pod, &node.name_any())
    }

    /// Deletes it, once the volumes can do without all nodes of its worker.
    pub(super) async fn replace(&self, pod: &Pod, force: bool) -> Result<()> {
        let _turn = self.context.disruptions.lock().await;
        if pod.metadata.deletion_timestamp.is_some() {
            return Ok(());
        }
        if !force {
            self.await_spare(self.nodes_on(pods::worker(pod)), Vec::new()).await?;
        }
        self.context.api::<Pod>().delete_opt(&pod.name_any(), &crate::context::only(pod.uid())).await?;
        Ok(())
    }
}

impl<K: Operation> Run<K> {
    pub(super) fn note_task(&mut self, response: v1::TaskResponse) {
        if let Some(task) = response.task {
            self.note(TASK, task.id);
            self.progress.memo.extend((!response.changed).then(|| (JOINED.into(), "true".into())));
        }
    }

    pub(super) fn task_id(&self) -> Option<u64> {
        self.recall(TASK)?.parse().ok()
    }

    /// Waits until the noted task is done. `None` if there was nothing to do.
    pub(super) async fn await_task(&mut self, storage: &Storage) -> Result<Option<v1::Task>> {
        let Some(id) = self.task_id() else { return Ok(None) };
        let task = storage.client.get_task(v1::GetTaskRequest { cluster: storage.name(), id, wait_ms: 0 }).await?;
        let why = task.reason.as_ref().map(|why| format!(": {why}")).unwrap_or_default();
        match task.state() {
            TaskState::Done => Ok(Some(task)),
            TaskState::Failed | TaskState::Cancelled => {
                Err(Error::Refused(format!("task {id} has ended as {}{why}", word(task.state().as_str_name()))))
            }
            _ => {
                // Finer than the message, since a hundredth of a large cluster can take longer than the deadline.
                let thousandths =
                    (u128::from(task.done_bytes) * 1000).checked_div(task.total_bytes.into()).unwrap_or(0);
                self.advance_to(thousandths);
                Err(Error::Waiting(format!(
                    "task {id}, {} of {}, is at {}%{why}",
                    task.kind,
                    task.subject,
                    thousandths / 10
                )))
            }
        }
    }

    pub(super) async fn cancel_task(&mut self, storage: &Storage) -> Result<()> {
        if let Some(id) = self.task_id().filter(|_| self.recall(JOINED).is_none()) {
            storage.client.cancel_task(v1::CancelTaskRequest { cluster: storage.name(), id }).await?;
        }
        Ok(())
    }
}
