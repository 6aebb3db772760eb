//! OpenShift's service CA. It signs for servers only, so callers still get their identities from Varve's authority.

use serde_json::json;
use varve_proto::dial::{CERTIFICATE_FILE, KEY_FILE, SERVING_CERTIFICATE_FILE, SERVING_KEY_FILE};

use super::{
    given,
    workloads::{PORT, REPLICAS},
};
use crate::{
    Error, Result,
    caches::SERVICE_CA_BUNDLE,
    certificates::{Files, Trust, pair},
    children::{Kind, Owner, WORKLOAD_LABEL},
    context::Context,
};

const SECRET: &str = "varve-control-plane-serving";

/// What callers are to trust, and the files with which the replicas serve.
pub(super) async fn obtain(context: &Context) -> Result<(Trust, Files)> {
    let annotations = json!({"service.beta.openshift.io/serving-cert-secret-name": SECRET});
    let spec = json!({"selector": {WORKLOAD_LABEL: REPLICAS}, "ports": [{"name": "grpc", "port": PORT}]});
    context.apply_annotated(Owner::NONE, Kind::Service, REPLICAS, annotations, spec).await?;
    let issued = pair(&given(context, SECRET)?, CERTIFICATE_FILE, KEY_FILE);
    let issued =
        issued.ok_or_else(|| Error::Waiting(format!("the Secret {SECRET} lacks {CERTIFICATE_FILE} or {KEY_FILE}")))?;
    let bundle = context.caches.service_ca.get(SERVICE_CA_BUNDLE);
    let authorities = bundle.and_then(|bundle| bundle.data.as_ref()?.get("service-ca.crt").cloned());
    let authorities =
        authorities.ok_or_else(|| Error::Waiting(format!("waiting for the ConfigMap {SERVICE_CA_BUNDLE}")))?;
    // That authority signs for every Service, so the name has to be this one's.
    let server_name = Some(format!("{REPLICAS}.{}.svc", context.config.namespace));
    let files = [(SERVING_CERTIFICATE_FILE.into(), issued.certificate), (SERVING_KEY_FILE.into(), issued.key)];
    Ok((Trust { authorities, server_name }, files.into()))
}
