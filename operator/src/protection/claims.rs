//! What follows from a claim being bound: its volume's labels, and its ReplicationSlot.

use std::{collections::HashSet, sync::Arc};

use kube::{Api, Resource, ResourceExt};
use varve_crds::{
    ReplicationSlot,
    names::{REPLICATION_ANNOTATION, object_name},
    replication::ReplicationSlotSpec,
};
use varve_proto::v1;

use super::provisions;
use crate::{
    Error, Result,
    context::Context,
    volumes::{Claim, Persistent},
};

#[derive(PartialEq, Eq)]
pub(super) enum Wish {
    Policy(String),
    Off,
    /// What would say is missing, so replication is neither begun nor ended.
    Unknown,
}

/// The claim's annotation decides, or else its class's. The parameter `replicate` stands for the cluster's only policy.
pub(super) fn wish(claim: &Claim, cluster_id: &str, context: &Context) -> Wish {
    let class = context.caches.classes.get(claim.class_name());
    let of_class = class.as_ref().and_then(|class| class.annotations().get(REPLICATION_ANNOTATION));
    let asks_for_any = |class: &Arc<k8s_openapi::api::storage::v1::StorageClass>| {
        class.parameters.as_ref().and_then(|it| it.get("replicate")).is_some_and(|it| it.eq_ignore_ascii_case("true"))
    };
    match claim.annotations().get(REPLICATION_ANNOTATION).or(of_class).map(|name| name.trim()) {
        Some("" | "0") => Wish::Off,
        Some(name) => Wish::Policy(name.chars().take(253).collect()),
        None if class.is_none() && !claim.class_name().is_empty() => Wish::Unknown,
        None if !class.as_ref().is_some_and(asks_for_any) => Wish::Off,
        None => {
            let source = |pair: &str| provisions(&context.caches.pairs.get(pair)?.spec.source_cluster, context).ok();
            let is_its_own = |pair: &str| source(pair).is_some_and(|(_, id, _)| id == cluster_id);
            match &context.caches.replication_policies.select(|policy| is_its_own(&policy.spec.pair_ref))[..] {
                [only] => Wish::Policy(only.name_any()),
                _ => Wish::Unknown,
            }
        }
    }
}

/// `None` unless the copy that takes hosts has other labels.
fn relabelling(persistent: &Persistent, context: &Context) -> Option<v1::UpdateVolumeRequest> {
    let (claim, handle) = (persistent.described.as_ref()?, persistent.handle()?);
    context.backend.copies(&handle, |copies| {
        let volume =
            copies.iter().find(|it| it.replication.as_ref().is_none_or(|it| it.side() == v1::Side::Primary))?;
        (varve_crds::claim::Claim::in_labels(&volume.labels) != *claim).then(|| v1::UpdateVolumeRequest {
            cluster: volume.cluster_id.clone(),
            name: volume.id.clone(),
            options: None,
            labels: claim.clone().labels().into_iter().collect(),
        })
    })?
}

/// `None` unless the claim lacks it.
fn new_slot(persistent: &Persistent, context: &Context) -> Option<ReplicationSlot> {
    let ((namespace, name), handle) = (persistent.claim()?, persistent.handle()?);
    let is_bound =
        |claim: &Arc<Claim>| claim.volume_name() == persistent.name_any() && claim.meta().deletion_timestamp.is_none();
    let claim = context.caches.claims.get_in(namespace, name).filter(is_bound)?;
    let Wish::Policy(policy_ref) = wish(&claim, handle.cluster, context) else { return None };
    // Another policy and claim may spell the usual name too.
    let slots = ['-', '/'].map(|joint| object_name(&format!("{policy_ref}{joint}{name}")));
    let slots = slots.map(|slot_name| (context.caches.slots.get_in(namespace, &slot_name), slot_name));
    let has_one = slots.iter().flat_map(|(slot, _)| slot).any(|slot| slot.spec.pvc_ref == name);
    slots.into_iter().find(|(slot, _)| slot.is_none() && !has_one).map(|(_, slot_name)| {
        let spec = ReplicationSlotSpec { policy_ref, pvc_ref: name.into(), volume_id: handle.whole.into() };
        let mut slot = ReplicationSlot::new(&slot_name, spec);
        (slot.metadata.namespace, slot.metadata.owner_references) =
            (claim.namespace(), claim.owner_ref(&()).map(|it| vec![it]));
        slot
    })
}

/// One claim that fails holds up no other.
pub(crate) async fn reconcile(context: Arc<Context>) -> Result<bool> {
    let Some(link) = context.backend.link() else { return Ok(false) };
    let (mut seen, mut outcome) = (HashSet::new(), Ok(false));
    let mut all = context.caches.volumes.select(|it| it.described.is_some());
    // Of two PersistentVolumes with one handle, the newer has replaced the other.
    all.sort_by_key(|it| std::cmp::Reverse(it.creation_timestamp()));
    for persistent in all.iter().filter(|it| it.handle().is_some_and(|handle| seen.insert(handle.volume.to_owned()))) {
        if let Some(request) = relabelling(persistent, &context) {
            outcome = link.client.update_volume(request).await.map_err(Error::from).and(outcome);
        }
        if let Some(slot) = new_slot(persistent, &context) {
            let slots = Api::namespaced(context.client.clone(), &slot.namespace().unwrap_or_default());
            outcome = context.create(&slots, &slot).await.and(outcome);
        }
    }
    outcome
}
