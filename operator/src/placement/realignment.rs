//! Asking for a rebalance once enough volumes have moved.

use kube::{
    ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;
use varve_crds::{StorageCluster, cluster::StorageClusterStatus, common::Time};
use varve_proto::{admin::Client, v1};

use super::Settings;
use crate::{
    Result,
    context::{Context, Custom},
};

/// On a StorageCluster, with any value: asks for one now.
const TRIGGER_ANNOTATION: &str = "varve.io/realign";

/// Returns whether one waits for its time.
pub(super) async fn tend(
    cluster: &StorageCluster,
    settings: &Settings,
    client: &Client,
    context: &Context,
) -> Result<bool> {
    let (status, is_asked_for) = (cluster.present_status(), cluster.annotations().contains_key(TRIGGER_ANNOTATION));
    let moves = status.volume_move_generation.unwrap_or(0) - status.realigned_generation.unwrap_or(0);
    let is_wanted = settings.realigns && moves >= settings.realignment_moves;
    let is_early = |at: Time| at.seconds_ago() < settings.realignment_interval.as_secs().cast_signed();
    if !is_asked_for && (!is_wanted || status.last_data_realignment_at.is_some_and(is_early)) {
        return Ok(is_wanted);
    }
    client.rebalance(v1::RebalanceRequest { cluster: cluster.name_any() }).await?;
    let (realigned_generation, last_data_realignment_at) = (status.volume_move_generation, Some(Time::now()));
    context.report(cluster, StorageClusterStatus { realigned_generation, last_data_realignment_at, ..status }).await?;
    if is_asked_for {
        let patch = Patch::Merge(json!({"metadata": {"annotations": {TRIGGER_ANNOTATION: null}}}));
        context.api::<StorageCluster>().patch(&cluster.name_any(), &PatchParams::default(), &patch).await?;
    }
    Ok(false)
}
