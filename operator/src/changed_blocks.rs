//! What backup tools need to find and trust the snapshot-metadata sidecar.

use k8s_openapi::ByteString;
use kube::ResourceExt;
use serde_json::json;
use varve_crds::SimplyblockDriver;
use varve_pki::Holder;

use crate::{
    Result,
    certificates::Trust,
    children::{Kind, Owner, WORKLOAD_LABEL},
    context::Context,
    snapshot_api::SnapshotApi,
};

pub(crate) const PORT: u16 = 50051;
/// Of its own, since a certificate from the control plane's would open that.
const AUTHORITY: &str = "varve-snapshot-metadata-authority";

/// Returns the name of the Secret with the sidecar's certificate, if it is to run in the pods of `workload`.
pub(crate) async fn offer(
    driver: &SimplyblockDriver,
    workload: &str,
    is_wanted: bool,
    context: &Context,
) -> Result<Option<String>> {
    let (api, driver_name) = (SnapshotApi::Metadata, &driver.spec.driver_name);
    if !is_wanted || api.served(context).is_none() {
        return api.offer_as(context, driver_name, None).await.map(|_| None);
    }
    let name = format!("{}-snapshot-metadata", driver.name_any());
    let (host, authority) =
        (format!("{name}.{}.svc", context.config.namespace), context.own_authority(AUTHORITY).await?);
    let holder = Holder::Plain(vec![host.clone()]);
    context.identity(&name, Owner::of(driver), (&authority, &Trust::only(&authority)), holder).await?;
    let service = json!({"selector": {WORKLOAD_LABEL: workload}, "ports": [{"name": "grpc", "port": PORT}]});
    context.apply(Owner::of(driver), Kind::Service, &name, service).await?;
    let trusted = ByteString(authority.certificate().into());
    let spec = json!({"address": format!("{host}:{PORT}"), "audience": driver_name, "caCert": trusted});
    Ok(api.offer_as(context, driver_name, Some(json!({"spec": spec}))).await?.then_some(name))
}
