//! The ControlPlane: installing one or finding it, and connecting to it.

mod keys;
pub(crate) mod members;
mod service_ca;
mod store;
mod workloads;

use std::sync::Arc;

use kube::ResourceExt;
use serde_json::json;
use varve_crds::{
    ControlPlane,
    common::{SecretRef, Step, Time, TlsProvider},
    control_plane::{ControlPlaneStatus, Managed, Phase},
    names::CONTROL_PLANE,
};
use varve_pki::Authority;
use varve_proto::{
    dial::{CA_FILE, SERVER_NAME_FILE},
    mirror::Contact,
};

use self::workloads::Installed;
pub(crate) use self::workloads::{ETCD, REPLICAS, VAULT};
use crate::{
    Error, Result,
    admission::rules,
    certificates::{Files, Trust, authority_in, files},
    children::{Kind, Owner},
    context::{Context, Custom, is_past},
    pods,
};

const AUTHORITY: &str = "varve-authority";
const ISSUED_AUTHORITY: &str = "varve-issued-authority";
const ENDPOINTS_ANNOTATION: &str = "varve.io/endpoints";
const INSTALL_SECONDS: i64 = 600;

pub(crate) fn managed_urls(plane: &ControlPlane, managed: &Managed) -> Vec<String> {
    let more = plane.annotations().get(ENDPOINTS_ANNOTATION).into_iter().flat_map(|list| list.split(','));
    [managed.endpoint.as_str()]
        .into_iter()
        .chain(more.map(str::trim).filter(|url| !url.is_empty()))
        .map(Into::into)
        .collect()
}

pub(crate) async fn reconcile(plane: Arc<ControlPlane>, context: Arc<Context>) -> Result<()> {
    if !context.hold(&*plane).await? {
        return Ok(());
    }
    let clusters = context.caches.clusters.select(|_| true);
    if plane.is_deleted() && clusters.is_empty() {
        context.backend.disconnect();
        if plane.spec.source.local.is_some() {
            workloads::remove(&context).await?;
        }
        return context.release(&*plane).await;
    }
    let before = plane.present_status();
    let (components, obstacle, failure) = match Box::pin(set_up(&plane, &context)).await {
        Ok(Some(Installed { components, shortage })) => (Some(components), shortage, None),
        Ok(None) => (None, None, None),
        Err(error) if error.is_stale() => return Err(error),
        Err(error) => (before.components.clone(), Some(error.to_string()), Some(error)),
    };
    let (contact, version) = context.backend.contact();
    let has_worked = before.phase.is_some_and(|phase| phase != Phase::Installing);
    let lacking = components.iter().flatten().find(|component| component.ready < component.desired);
    let trouble = lacking.map(|component| {
        let why = context.pods_of(&component.name).iter().find_map(|pod| pods::trouble(pod));
        why.unwrap_or_else(|| format!("{} lacks a pod", component.name))
    });
    let (phase, message) = match contact {
        // The operator has only just started, and knows no better than before.
        Contact::NotYet if has_worked && obstacle.is_none() => return Ok(()),
        Contact::Following if trouble.is_some() => (Phase::Degraded, obstacle.or(trouble)),
        Contact::Following => (Phase::Available, obstacle),
        _ => {
            let reason = if let Contact::Lost(reason) = contact { reason } else { "connecting".into() };
            (if has_worked { Phase::Unavailable } else { Phase::Installing }, obstacle.or(trouble).or(Some(reason)))
        }
    };
    let begun = || Step { state: "Awaiting".into(), deadline: Some(Time::in_seconds(INSTALL_SECONDS)) };
    let step = (phase == Phase::Installing).then(|| before.step.clone().unwrap_or_else(begun));
    let message = match clusters.first() {
        Some(cluster) if plane.is_deleted() => {
            Some(format!("its deletion waits for the StorageCluster {}", cluster.name_any()))
        }
        _ if step.as_ref().is_some_and(|step| is_past(step.deadline)) => message.map(|why| format!("overdue: {why}")),
        _ => message,
    };
    let status = ControlPlaneStatus {
        last_checked: if before.phase == Some(phase) { before.last_checked } else { Some(Time::now()) },
        phase: Some(phase),
        step,
        endpoint: context.backend.link().map(|link| link.urls[0].clone()),
        version: Some(version).filter(|version| !version.is_empty()).or(before.version.clone()),
        components,
        message,
        observed_generation: plane.metadata.generation,
        ..before
    };
    context.report(&*plane, status).await?;
    failure.filter(|error| !matches!(error, Error::Waiting(_))).map_or(Ok(()), Err)
}

/// `None` if it runs elsewhere.
async fn set_up(plane: &ControlPlane, context: &Context) -> Result<Option<Installed>> {
    rules::control_plane(plane, &context.config).require()?;
    let days = context.config.certificate_days;
    if let Some(managed) = &plane.spec.source.managed {
        return connect_to_managed(plane, managed, context).map(|()| None);
    }
    let local = members::sized(&plane.spec.source.local.clone().unwrap_or_default(), context);
    let authority = authority(context).await?;
    let (trust, serving) = match local.tls.provider {
        TlsProvider::CertManager => (Trust::only(&authority), Files::new()),
        TlsProvider::OpenShift => service_ca::obtain(context).await?,
    };
    let installed = workloads::install(&local, (&authority, &trust), serving, context).await?;
    context.backend.connect(workloads::urls(&local, &context.config.namespace), authority, trust, days)?;
    Ok(Some(installed))
}

fn connect_to_managed(plane: &ControlPlane, managed: &Managed, context: &Context) -> Result<()> {
    let name = &managed.credentials_secret_ref.clone().unwrap_or_default().name;
    let authority = authority_in(name, &given(context, name)?)?;
    let more = |SecretRef { name }: &SecretRef| {
        given(context, name)?
            .remove(CA_FILE)
            .ok_or_else(|| Error::Waiting(format!("the Secret {name} lacks {CA_FILE}")))
    };
    let more = managed.ca_bundle_secret_ref.as_ref().map(more).transpose()?.unwrap_or_default();
    let trust = Trust { authorities: format!("{}\n{more}", authority.certificate()), server_name: None };
    context.backend.connect(managed_urls(plane, managed), authority, trust, context.config.certificate_days)
}

/// For a replica that does not lead, and so may write nothing: connects with what the leader has set up.
pub(crate) fn connect_as_standby(context: &Context) -> Result<()> {
    let plane = context.caches.control_planes.get(CONTROL_PLANE);
    let plane = plane.ok_or_else(|| Error::Waiting(format!("there is no ControlPlane {CONTROL_PLANE}")))?;
    rules::control_plane(&plane, &context.config).require()?;
    let Some(local) = &plane.spec.source.local else {
        return connect_to_managed(&plane, &plane.spec.source.managed.clone().unwrap_or_default(), context);
    };
    let name = if context.config.cluster_issuer.is_some() { ISSUED_AUTHORITY } else { AUTHORITY };
    let (authority, mut admin) = (authority_in(name, &given(context, name)?)?, given(context, workloads::ADMIN)?);
    let trust =
        Trust { authorities: admin.remove(CA_FILE).unwrap_or_default(), server_name: admin.remove(SERVER_NAME_FILE) };
    let urls = workloads::urls(&members::sized(local, context), &context.config.namespace);
    context.backend.connect(urls, authority, trust, context.config.certificate_days)
}

fn given(context: &Context, name: &str) -> Result<Files> {
    let secret = context.caches.secrets.get(name);
    secret.map(|secret| files(&secret)).ok_or_else(|| Error::Waiting(format!("waiting for the Secret {name}")))
}

/// cert-manager issues an authority for Varve alone, since whoever can get a certificate from that is an admin.
/// Like the operator's own, it outlasts the ControlPlane.
async fn authority(context: &Context) -> Result<Authority> {
    let Some(issuer) = &context.config.cluster_issuer else { return context.own_authority(AUTHORITY).await };
    if context.caches.secrets.get(ISSUED_AUTHORITY).is_none() || context.backend.link().is_none() {
        let spec = json!({
            "secretName": ISSUED_AUTHORITY,
            "isCA": true,
            "commonName": format!("Varve CA {}", context.config.namespace),
            "duration": "87600h",
            // With the key kept, a renewal leaves the certificates under it valid.
            "privateKey": {"algorithm": "ECDSA", "size": 256, "encoding": "PKCS8", "rotationPolicy": "Never"},
            "issuerRef": {"group": "cert-manager.io", "kind": "ClusterIssuer", "name": issuer},
        });
        context.apply(Owner::NONE, Kind::Certificate, ISSUED_AUTHORITY, spec).await?;
    }
    authority_in(ISSUED_AUTHORITY, &given(context, ISSUED_AUTHORITY)?)
}
