//! The Service of an NFSExport, and who may use it.

use std::{collections::BTreeSet, net::IpAddr};

use kube::api::ListParams;
use serde_json::json;
use varve_crds::{
    NFSExport,
    nfs_export::{NFS_PORT, NFSExportStatus},
};

use crate::{
    Error, Result,
    children::{Kind, Owner},
    context::{Context, MANAGER},
    workers,
};

/// On the workers' own addresses, below the ports of Services and of outgoing connections.
const PORTS: std::ops::Range<u16> = 20490..24586;

/// Returns its address. One that was deleted gets the address back that its clients have mounted.
pub(super) async fn service(
    name: &str,
    export: &NFSExport,
    status: &NFSExportStatus,
    context: &Context,
) -> Result<Option<String>> {
    let service = match context.child(Kind::Service, name) {
        Some(present) => present,
        None => {
            let spec = json!({"clusterIP": status.service_address, "ports": [{"name": "nfs", "port": NFS_PORT}]});
            context.apply(Owner::of(export), Kind::Service, name, spec).await?
        }
    };
    Ok(service.data["spec"]["clusterIP"].as_str().map(Into::into))
}

/// Without a server it leads nowhere, so that clients are refused at once and try again soon.
pub(super) async fn point(name: &str, export: &NFSExport, status: &NFSExportStatus, context: &Context) -> Result<()> {
    let labels = json!({"kubernetes.io/service-name": name, "endpointslice.kubernetes.io/managed-by": MANAGER});
    let endpoint = |ip| json!({"addresses": [ip], "conditions": {"ready": true}, "nodeName": status.mds_node_name});
    let slice = json!({
        "metadata": {"labels": labels},
        "addressType": if is_ipv4(status) { "IPv4" } else { "IPv6" },
        "ports": [{"name": "nfs", "port": status.port}],
        "endpoints": status.mds_node_ip.iter().map(endpoint).collect::<Vec<_>>(),
    });
    context.apply_whole(Owner::of(export), Kind::EndpointSlice, name, slice).await.map(drop)
}

pub(super) fn is_ipv4(status: &NFSExportStatus) -> bool {
    status.service_address.as_ref().and_then(|it| it.parse::<IpAddr>().ok()).is_none_or(|ip| ip.is_ipv4())
}

/// It does not go by the cache, which may lack the last one that was given out.
pub(super) async fn free_port(context: &Context) -> Result<u16> {
    let exports = context.api::<NFSExport>().list(&ListParams::default()).await?;
    let taken: BTreeSet<_> = exports.into_iter().filter_map(|export| export.status?.port).collect();
    PORTS
        .clone()
        .find(|port| !taken.contains(port))
        .ok_or_else(|| Error::Waiting(format!("there are {} exports already", PORTS.len())))
}

pub(super) fn allowed_clients(export: &NFSExport, context: &Context) -> Vec<String> {
    let is_listed = |name: &String| export.spec.workers.as_ref().is_none_or(|listed| listed.contains_key(name));
    let listed = context.caches.workers.select(|worker| worker.metadata.name.as_ref().is_some_and(is_listed));
    listed.iter().flat_map(|worker| workers::addresses(worker, "InternalIP")).map(|ip| ip.to_string()).collect()
}
