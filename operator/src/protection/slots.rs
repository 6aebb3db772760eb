//! The ReplicationSlot: enabling replication for one claim, showing how it stands, and ending it.

use std::sync::Arc;

use kube::{Resource, ResourceExt, api::DeleteParams};
use varve_crds::{
    ReplicationSlot,
    common::{Time, with_condition},
    names::GROUP_LABEL,
    replication::{Direction, ReplicationSlotStatus, State},
};
use varve_proto::v1::{self, Side};

use super::{
    claims::{Wish, wish},
    scoped_name,
};
use crate::{
    Result,
    backend::Link,
    context::{Context, Custom},
    volumes::{Claim, Handle},
};

pub(crate) async fn reconcile(slot: Arc<ReplicationSlot>, context: Arc<Context>) -> Result<bool> {
    if !context.hold(&*slot).await? {
        return Ok(false);
    }
    let Some(handle) = Handle::parse(&slot.spec.volume_id) else {
        return context.release(&*slot).await.map(|()| false);
    };
    let has_the_volume = |claim: &Arc<Claim>| {
        claim.volume(&context).is_some_and(|it| it.handle().is_some_and(|it| it.whole == handle.whole))
    };
    let claim =
        context.caches.claims.get_in(&slot.namespace().unwrap_or_default(), &slot.spec.pvc_ref).filter(has_the_volume);
    let wish = claim.as_ref().map_or(Wish::Off, |claim| wish(claim, handle.cluster, &context));
    // One that was made anew, as in a recovery, has not asked for the end of anything.
    let is_remade = claim
        .as_ref()
        .is_some_and(|claim| slot.owner_references().iter().all(|it| Some(&it.uid) != claim.meta().uid.as_ref()));
    if slot.is_deleted() && (wish != Wish::Off || is_remade) {
        return context.release(&*slot).await.map(|()| false);
    }
    if !slot.is_deleted() && wish != Wish::Unknown && wish != Wish::Policy(slot.spec.policy_ref.clone()) {
        context.api_of(&*slot).delete_opt(&slot.name_any(), &DeleteParams::default()).await?;
        return Ok(false);
    }
    let copies = context.backend.copies(&handle, |copies| copies.iter().copied().cloned().collect::<Vec<_>>());
    let Some((link, copies)) = context.backend.link().zip(copies) else { return Ok(false) };

    let before = slot.present_status();
    let (state, outcome) = match claim.as_ref().filter(|_| !slot.is_deleted()) {
        Some(claim) => (State::Error, attach(&slot, claim, &handle, &copies, &link).await),
        None => (State::Detaching, detach(&slot, claim.is_some(), &copies, &link, &context).await),
    };
    let mut status = match &outcome {
        Ok(()) if slot.is_deleted() => return context.release(&*slot).await.map(|()| false),
        Ok(()) => describe(&handle, &copies, before),
        Err(error) => ReplicationSlotStatus { state: Some(state), message: Some(error.to_string()), ..before },
    };
    let is_ready = status.state == Some(State::Replicating) && status.message.is_none();
    status.conditions =
        with_condition(status.conditions, "Ready", is_ready, status.message.as_deref().unwrap_or_default());
    context.report(&*slot, status).await?;
    outcome.map(|()| false)
}

async fn attach(
    slot: &ReplicationSlot,
    claim: &Claim,
    handle: &Handle<'_>,
    copies: &[v1::Volume],
    link: &Link,
) -> Result<()> {
    let group = claim.labels().get(GROUP_LABEL).filter(|group| !group.is_empty());
    let (policy, group) =
        (&slot.spec.policy_ref, group.map(|it| scoped_name(&claim.namespace().unwrap_or_default(), it)));
    let is_due = |it: &v1::Replication| {
        it.at_origin && it.side() == Side::Primary && (&it.policy, &it.group) != (policy, &group)
    };
    match copies.iter().find(|copy| copy.cluster_id == handle.cluster) {
        Some(copy) if copy.replication.as_ref().is_none_or(is_due) => {
            let (cluster, volume, policy) = (copy.cluster_id.clone(), copy.id.clone(), policy.clone());
            let request = v1::EnableReplicationRequest { cluster, volume, policy, group: group.unwrap_or_default() };
            Ok(link.client.enable_replication(request).await.map(drop)?)
        }
        _ => Ok(()),
    }
}

/// Only the site that leads ends it. If the claim is gone the standby stays, or the driver deletes it with the volume.
async fn detach(
    slot: &ReplicationSlot,
    has_claim: bool,
    copies: &[v1::Volume],
    link: &Link,
    context: &Context,
) -> Result<()> {
    let namespace = slot.namespace().unwrap_or_default();
    // A slot can name any volume. It speaks for it only if the volume names its claim.
    let own = context.caches.volumes.select(|it| {
        it.claim() == Some((&namespace, &slot.spec.pvc_ref))
            && it.handle().is_some_and(|it| it.whole == slot.spec.volume_id)
    });
    let primary = copies.iter().find(|copy| copy.replication.as_ref().is_some_and(|it| it.side() == Side::Primary));
    if let Some(copy) = primary.filter(|_| own.first().is_some_and(|persistent| has_claim || persistent.is_retained)) {
        let (cluster, volume) = (copy.cluster_id.clone(), copy.id.clone());
        link.client
            .disable_replication(v1::DisableReplicationRequest { cluster, volume, delete_standby: has_claim })
            .await?;
    }
    Ok(())
}

fn describe(handle: &Handle<'_>, copies: &[v1::Volume], before: ReplicationSlotStatus) -> ReplicationSlotStatus {
    let target = copies.iter().find(|copy| copy.id != handle.volume);
    let sides: Vec<_> = copies.iter().filter_map(|copy| Some(copy.replication.as_ref()?.side())).collect();
    let target_nqn = target
        .filter(|it| it.replication.as_ref().is_none_or(|it| it.side() == Side::Primary))
        .map(|it| it.nqn.clone());
    let status =
        ReplicationSlotStatus { source_lvol_id: Some(handle.volume.into()), target_nqn, message: None, ..before };
    let own = copies.iter().find(|copy| copy.cluster_id == handle.cluster);
    let Some(own) = own.and_then(|own| own.replication.as_ref()) else {
        let (state, message) = match (own, target) {
            (Some(_), _) => (State::Attaching, None),
            (None, Some(_)) => (State::CutoverDone, Some("its source is deleted, so it has no replica".into())),
            (None, None) => (State::Error, Some("the control plane has no such volume".into())),
        };
        return ReplicationSlotStatus { state: Some(state), message, ..status };
    };
    let is_sending = own.side() == Side::Primary;
    let state = match status.state {
        _ if sides.iter().any(|side| matches!(side, Side::Leaving | Side::Demoted)) => State::CutoverPending,
        _ if own.side() == Side::Deposed => State::FailedOver,
        _ if is_sending == own.at_origin && own.synced_unix_millis.is_none() => State::Attaching,
        _ if is_sending == own.at_origin => State::Replicating,
        Some(State::FailedOver) => State::FailedOver,
        Some(State::CutoverPending | State::CutoverDone) => State::CutoverDone,
        _ if own.at_origin => State::CutoverDone,
        _ => State::FailedOver,
    };
    ReplicationSlotStatus {
        state: Some(state),
        direction: Some(if matches!(own.side(), Side::Secondary | Side::Deposed) {
            Direction::Target
        } else {
            Direction::Source
        }),
        target_lvol_id: target.map(|it| it.id.clone()).or(own.partner_volume_id.clone()),
        last_replicated_at: own.synced_unix_millis.map(|at| Time::at(at / 1000)).or(status.last_replicated_at),
        message: copies.iter().find_map(|copy| copy.replication.as_ref()?.trouble.clone()),
        ..status
    }
}
