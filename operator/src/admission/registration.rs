//! Telling the API server where the webhook is, and which requests to bring to it.

use k8s_openapi::{ByteString, api::admissionregistration::v1::ValidatingWebhookConfiguration};
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use serde_json::json;

use crate::{
    Result,
    context::{Context, MANAGER},
};

/// Fills in the configuration that the chart has left empty.
pub(super) async fn register(authority: &str, path: &str, context: &Context) -> Result<ValidatingWebhookConfiguration> {
    let mut client = match context.config.webhook_address {
        Some(address) => json!({"url": format!("https://{address}{path}")}),
        None => json!({"service": {"namespace": context.config.namespace, "name": MANAGER, "port": 443, "path": path}}),
    };
    client["caBundle"] = json!(ByteString(authority.into()));
    let entities = [
        "controlplanes",
        "simplyblockdrivers",
        "storageclusters",
        "storagenodes",
        "storagepools",
        "clusterdeploymentconfigs",
        "replicationpairs",
        "replicationpolicies",
        "storagebackuppolicies",
        "storagesitedeployments",
        "testfailovers",
    ];
    let ops = [
        "controlplaneops",
        "operatorops",
        "persistentvolumeops",
        "replicationops",
        "storagebackupops",
        "storageclusterops",
        "storagedeviceops",
        "storagenodeops",
        "storagepoolops",
        "volumegroupsnapshotops",
    ];
    let rule = |operations: &[&str], resources: &[&str]| json!({"apiGroups": ["storage.simplyblock.io"], "apiVersions": ["v1alpha1", "v1alpha2"], "operations": operations, "resources": resources});
    let opted_in = |is_on: bool, group: &str, resources: &[&str]| {
        is_on.then(|| json!({"apiGroups": [group], "apiVersions": ["v1alpha1"], "operations": ["CREATE", "UPDATE"], "resources": resources}))
    };
    let pillar_kinds = ["pillaragents", "pillarprotocols", "pillarstorageclasses", "pillarstores"];
    let mut rules = vec![
        rule(&["CREATE", "UPDATE"], &entities),
        rule(&["CREATE", "DELETE"], &ops),
        rule(&["UPDATE"], &["volumegroupsnapshotops", "storagebackupops"]),
        rule(&["CREATE", "UPDATE"], &["replicationslots", "storagebackups"]),
    ];
    rules.extend(opted_in(
        context.config.elastic,
        "storage.deckhouse.io",
        &["elasticclusters", "elasticstorageclasses"],
    ));
    rules.extend(opted_in(context.config.pillar_backends.is_some(), varve_crds::pillar::DRIVER, &pillar_kinds));
    // While the operator is down, a finalizer can be removed, and an operation that is not running deleted.
    // A tenant's object with a time that cannot be parsed would fail every list. It fails here instead.
    let matters = "request.operation == 'DELETE' ? oldObject.?status.?phase.orValue('') == 'Running' \
                       : oldObject == null || object.spec != oldObject.spec \
                       || object.metadata.?managedFields.orValue([]).exists(it, it.?time.orValue('').startsWith('9999'))";
    let webhook = json!({
        "name": "validate.varve.io",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "failurePolicy": "Fail",
        "clientConfig": client,
        "rules": rules,
        "matchConditions": [{"name": "it-matters", "expression": matters}],
    });
    let patch = json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration", "webhooks": [webhook]});
    let configurations = Api::<ValidatingWebhookConfiguration>::all(context.client.clone());
    Ok(configurations.patch(MANAGER, &PatchParams::apply(MANAGER).force(), &Patch::Apply(patch)).await?)
}
