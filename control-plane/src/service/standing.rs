//! The calls that take a node out of service without moving its data.

use std::sync::Arc;

use tonic::Status;
use varve_proto::v1;
use varve_types::ClusterId;

use super::{describe, tasks};
use crate::{
    decide::{Decision, Refusal, duties::find_device, members::find_node, outage, standing},
    model::Cluster,
    plane::Plane,
};

async fn change(
    plane: &Arc<Plane>,
    cluster: ClusterId,
    name: String,
    decide: impl Fn(&Cluster, &str) -> Result<Decision<()>, Refusal> + Send + Sync + 'static,
) -> Result<v1::Node, Status> {
    let subject = name.clone();
    tasks::change(plane, cluster, move |cluster| decide(cluster, &subject)).await?;
    plane.read(cluster, |cluster| Ok(describe::node(cluster, find_node(cluster, &name)?)))
}

pub(super) async fn stop(
    plane: &Arc<Plane>,
    cluster: ClusterId,
    request: v1::StopNodeRequest,
) -> Result<v1::Node, Status> {
    let v1::StopNodeRequest { name, reason, force, .. } = request;
    // Just after a start every node seems offline, and so could be stopped at no cost.
    plane.settle(cluster, Cluster::is_everyone_online).await;
    change(plane, cluster, name, move |cluster, name| standing::stop(cluster, name, &reason, force)).await
}

pub(super) async fn start(
    plane: &Arc<Plane>,
    cluster: ClusterId,
    request: v1::StartNodeRequest,
) -> Result<v1::Node, Status> {
    let v1::StartNodeRequest { name, reason, .. } = request;
    change(plane, cluster, name, move |cluster, name| standing::start(cluster, name, &reason)).await
}

pub(super) async fn suspend(plane: &Arc<Plane>, cluster: ClusterId, name: String) -> Result<v1::Node, Status> {
    change(plane, cluster, name, standing::suspend).await
}

pub(super) async fn check_outage(
    plane: &Plane,
    cluster: ClusterId,
    request: &v1::CheckOutageRequest,
) -> Result<v1::CheckOutageResponse, Status> {
    plane.settle(cluster, Cluster::is_everyone_online).await;
    plane.read(cluster, |cluster| {
        let nodes = request.nodes.iter().map(|name| Ok(find_node(cluster, name)?.id));
        let devices = request.devices.iter().map(|id| Ok(find_device(cluster, tasks::device_id(id)?)?.id));
        let (nodes, devices) =
            (nodes.collect::<Result<Vec<_>, Status>>()?, devices.collect::<Result<Vec<_>, Status>>()?);
        Ok(v1::CheckOutageResponse { obstacle: outage::obstacle(cluster, &nodes, &devices) })
    })
}
