//! The PillarProtocol, and the PillarStorageClass with its StorageClass.

use std::{collections::BTreeSet, sync::Arc};

use k8s_openapi::api::storage::v1::StorageClass;
use kube::{Api, ResourceExt, api::ObjectMeta};
use varve_crds::{
    PillarProtocol, PillarStorageClass,
    common::{Finding, readiness, with_findings},
    pillar::{
        BINDING_PARAMETER, DRIVER, class::PillarStorageClassStatus, protocol::PillarProtocolStatus, volume::Resolved,
    },
};

use crate::{
    Result,
    children::Owner,
    context::{Context, Custom},
};

pub(crate) async fn reconcile_protocol(protocol: Arc<PillarProtocol>, context: Arc<Context>) -> Result<bool> {
    if !context.hold(&*protocol).await? {
        return Ok(false);
    }
    let classes = context.caches.pillar_classes.select(|it| it.spec.protocol_ref == protocol.name_any());
    let ready = match (protocol.is_deleted(), classes.first()) {
        (false, _) => Finding::good("ProtocolConfigured"),
        (true, Some(class)) => Finding::bad(
            "DeletionBlocked",
            format!("its deletion waits for the PillarStorageClass {}", class.name_any()),
        ),
        (true, None) => return context.release(&*protocol).await.map(|()| false),
    };
    let stores = classes.iter().filter_map(|class| context.caches.pillar_stores.get(&class.spec.store_ref));
    let agents: BTreeSet<_> = stores.map(|store| store.spec.agent_ref.clone()).collect();
    let status = PillarProtocolStatus {
        storage_class_count: classes.len().try_into().ok(),
        active_agents: Some(agents.into_iter().collect()),
        conditions: with_findings(
            protocol.present_status().conditions,
            [("Ready", ready)],
            protocol.metadata.generation,
        ),
    };
    context.report(&*protocol, status).await.map(|()| false)
}

/// What does not fit its store or its protocol. `None` while one of them is missing.
pub(crate) fn fit(class: &PillarStorageClass, context: &Context) -> Option<Result<(), String>> {
    let backend = context.caches.pillar_stores.get(&class.spec.store_ref)?.spec.backend.clone();
    let protocol = context.caches.pillar_protocols.get(&class.spec.protocol_ref)?.spec.protocol.clone();
    Some(class.spec.apply_to(&mut Resolved { backend, protocol, filesystem: None }))
}

/// The overrides are no part of it: the driver reads them at each volume's creation.
fn wanted(class: &PillarStorageClass) -> StorageClass {
    let template = class.spec.storage_class.clone().unwrap_or_default();
    let name = template.name.or(class.metadata.name.clone());
    StorageClass {
        metadata: ObjectMeta { name, owner_references: Owner::of(class).references(), ..ObjectMeta::default() },
        provisioner: DRIVER.into(),
        parameters: Some([(BINDING_PARAMETER.into(), class.name_any())].into()),
        mount_options: class
            .spec
            .filesystem
            .clone()
            .and_then(|it| it.mount_options)
            .filter(|options| !options.is_empty()),
        reclaim_policy: Some(format!("{:?}", template.reclaim_policy)),
        volume_binding_mode: Some(format!("{:?}", template.volume_binding_mode)),
        allow_volume_expansion: Some(template.allow_volume_expansion.unwrap_or(true)),
        allowed_topologies: None,
    }
}

async fn provide(class: &PillarStorageClass, mut wanted: StorageClass, context: &Context) -> Result<Finding> {
    let (api, name) = (Api::<StorageClass>::all(context.client.clone()), wanted.name_any());
    if let Some(present) = context.caches.classes.get(&name) {
        if present.owner_references().iter().all(|owner| Some(&owner.uid) != class.metadata.uid.as_ref()) {
            return Ok(Finding::bad("StorageClassError", format!("there is a StorageClass {name} already")));
        }
        if *present == (StorageClass { metadata: present.metadata.clone(), ..wanted.clone() }) {
            return Ok(Finding::good("StorageClassCreated"));
        }
        // It may be the cluster's default.
        (wanted.metadata.labels, wanted.metadata.annotations) =
            (present.metadata.labels.clone(), present.metadata.annotations.clone());
        api.delete_opt(&name, &crate::context::only(present.uid())).await?;
    }
    Ok(match context.create(&api, &wanted).await {
        Ok(true) => Finding::good("StorageClassCreated"),
        Ok(false) => Finding::unknown("Pending", format!("there is a StorageClass {name} already")),
        Err(error) if error.is_invalid() => Finding::bad("StorageClassError", error),
        Err(error) => return Err(error),
    })
}

pub(crate) async fn reconcile(class: Arc<PillarStorageClass>, context: Arc<Context>) -> Result<bool> {
    if class.is_deleted() {
        return Ok(false);
    }
    let (spec, caches) = (&class.spec, &context.caches);
    let refer = |kind: &str, name: &str, conditions: Option<_>, good: &str| match conditions.map(|it| readiness(&it)) {
        None => Finding::bad(&format!("{kind}NotFound"), format!("there is no Pillar{kind} {name}")),
        Some(ready) if ready.is_good() => Finding::good(good),
        Some(ready) => Finding::bad(&format!("{kind}NotReady"), format!("Pillar{kind} {name}: {}", ready.message)),
    };
    let store = refer(
        "Store",
        &spec.store_ref,
        caches.pillar_stores.get(&spec.store_ref).map(|it| it.present_status().conditions),
        "StoreReady",
    );
    let conditions = caches.pillar_protocols.get(&spec.protocol_ref).map(|it| it.present_status().conditions);
    let protocol = refer("Protocol", &spec.protocol_ref, conditions, "ProtocolValid");
    let compatible = match fit(&class, &context) {
        None => Finding::unknown("Pending", "its store or its protocol is missing"),
        Some(outcome) => outcome.map_or_else(|why| Finding::bad("Incompatible", why), |()| Finding::good("Compatible")),
    };
    let (wanted, before) = (wanted(&class), class.present_status());
    let (name, usable) = (wanted.name_any(), Finding::all([&store, &protocol, &compatible]));
    // One that has been made stays while its agent is away, so that new claims wait.
    let created = match usable.is_good() || before.storage_class_name.is_some() {
        true => provide(&class, wanted, &context).await?,
        false => Finding::bad("ConditionsNotMet", &usable.message),
    };
    let (storage_class_name, ready) = (created.is_good().then_some(name), Finding::all([&usable, &created]));
    let findings = [
        ("StoreReady", store),
        ("ProtocolValid", protocol),
        ("Compatible", compatible),
        ("StorageClassCreated", created),
        ("Ready", ready),
    ];
    let conditions = with_findings(before.conditions, findings, class.metadata.generation);
    context.report(&*class, PillarStorageClassStatus { storage_class_name, conditions }).await.map(|()| false)
}
