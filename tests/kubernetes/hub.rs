//! A hub of Open Cluster Management. Its agents are stood in for, and the API servers at both ends are real.

use std::{
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use serde_json::{Value, json};

use super::{
    lab::{Lab, example, text},
    operator::Operator,
    workers::Workers,
};
use crate::harness::wait_until;

const WORKS: &str = "manifestworks";
const VIEWS: &str = "managedclusterviews";

/// They apply a work's objects, delete those that it does not orphan, and fill in views.
pub(super) struct Agents<'a> {
    hub: &'a Lab,
    /// The generation of each work that has been applied.
    applied: BTreeMap<String, Value>,
}

fn definition(group: &str, version: &str, kind: &str, plural: &str) -> Value {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let version =
        json!({"name": version, "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}});
    let group = format!("{group}.open-cluster-management.io");
    let spec = json!({"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": [version]});
    json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": format!("{plural}.{group}")}, "spec": spec})
}

fn plural(kind: &Value) -> String {
    let kind = text(kind).to_lowercase();
    if kind.ends_with("ops") { kind } else { kind + "s" }
}

fn status(kind: &str, outcome: &Result<String, String>) -> Value {
    let message = outcome.as_ref().err().cloned().unwrap_or_default();
    json!({"type": kind, "status": if outcome.is_ok() { "True" } else { "False" }, "message": message})
}

impl<'a> Agents<'a> {
    /// They work for as long as `test` runs.
    pub(super) fn run(hub: &'a Lab, spokes: &[(&str, &Lab)], test: impl FnOnce()) {
        hub.apply(&definition("work", "v1", "ManifestWork", WORKS).to_string());
        hub.apply(&definition("view", "v1beta1", "ManagedClusterView", VIEWS).to_string());
        spokes.iter().for_each(|(name, _)| _ = hub.kubectl(&format!("create namespace {name}")));
        let (mut agents, is_over) = (Self { hub, applied: BTreeMap::new() }, AtomicBool::new(false));
        thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    for (name, spoke) in spokes {
                        hub.list(&format!("{name}:{WORKS}")).iter().for_each(|work| agents.work(name, spoke, work));
                        hub.list(&format!("{name}:{VIEWS}")).iter().for_each(|view| agents.view(name, spoke, view));
                    }
                    thread::sleep(Duration::from_millis(300));
                }
            });
            let outcome = catch_unwind(AssertUnwindSafe(test));
            is_over.store(true, Relaxed);
            outcome.unwrap_or_else(|panic| resume_unwind(panic));
        });
    }

    fn work(&mut self, cluster: &str, spoke: &Lab, work: &Value) {
        let (metadata, spec) = (&work["metadata"], &work["spec"]);
        let (own, manifests) = (
            format!("{cluster}:{WORKS}/{}", text(&metadata["name"])),
            spec["workload"]["manifests"].as_array().unwrap(),
        );
        let is_about = |identifier: &Value, it: &Value| {
            identifier["resource"] == plural(&it["kind"]) && identifier["name"] == it["metadata"]["name"]
        };
        let namespace =
            |it: &Value| format!("--namespace {}", it["metadata"]["namespace"].as_str().unwrap_or("default"));
        if !metadata["deletionTimestamp"].is_null() {
            let (option, none) = (&spec["deleteOption"], Vec::new());
            let rules = option["selectivelyOrphans"]["orphaningRules"].as_array().unwrap_or(&none);
            let is_kept =
                |it: &Value| option["propagationPolicy"] == "Orphan" || rules.iter().any(|rule| is_about(rule, it));
            for manifest in manifests.iter().rev().filter(|it| !is_kept(it)) {
                spoke
                    .offer(&format!("delete {} --ignore-not-found -f -", namespace(manifest)), &manifest.to_string())
                    .unwrap();
            }
            return self.hub.merge(&own, &json!({"metadata": {"finalizers": null}}));
        }
        if self.applied.get(&own) == Some(&metadata["generation"]) {
            return;
        }
        self.hub.merge(
            &own,
            &json!({"metadata": {"finalizers": ["cluster.open-cluster-management.io/manifest-work-cleanup"]}}),
        );
        let outcome = manifests.iter().try_fold(String::new(), |_, manifest| {
            let config = spec["manifestConfigs"]
                .as_array()
                .unwrap()
                .iter()
                .find(|it| is_about(&it["resourceIdentifier"], manifest));
            let verb = match text(&config.unwrap()["updateStrategy"]["type"]) {
                "CreateOnly" => "create",
                "ServerSideApply" => "apply --server-side --force-conflicts --field-manager work-agent",
                other => panic!("the agents do not know the strategy {other}"),
            };
            let outcome = spoke.offer(&format!("{verb} {} -f -", namespace(manifest)), &manifest.to_string());
            outcome.or_else(|said| if said.contains("AlreadyExists") { Ok(said) } else { Err(said) })
        });
        let mut applied = status("Applied", &outcome);
        applied["observedGeneration"] = metadata["generation"].clone();
        self.hub.merge(&format!("{own}/status"), &json!({"status": {"conditions": [applied]}}));
        self.applied.extend(outcome.is_ok().then(|| (own, metadata["generation"].clone())));
    }

    fn view(&self, cluster: &str, spoke: &Lab, view: &Value) {
        let scope = &view["spec"]["scope"];
        let result =
            spoke.get(&format!("{}:{}/{}", text(&scope["namespace"]), plural(&scope["kind"]), text(&scope["name"])));
        let outcome = if result.is_null() {
            Err(format!("failed to get resource: {} not found", scope["name"]))
        } else {
            Ok(String::new())
        };
        if view["status"].is_null() || view["status"]["result"] != result {
            let own = format!("{cluster}:{VIEWS}/{}/status", text(&view["metadata"]["name"]));
            let status = json!({"conditions": [status("Processing", &outcome)], "result": result});
            self.hub.replace_unless_gone(&own, &json!([{"op": "add", "path": "/status", "value": status}]));
        }
    }
}

#[test]
fn a_hub_has_a_site_discover_size_and_deploy_its_storage_and_leaves_it_there() {
    const REQUEST: &str = "storagesitedeployments/away";
    let Some(Workers { lab: site, drives }) = &Workers::start("the hub's lab") else { return };
    site.install_chart(&json!({}));
    let hub = Lab::beside(site);
    hub.install_chart(&json!({"hub": true, "controlPlane": {"create": false}, "driver": {"create": false}}));
    let _operator = Operator::start(&hub, "hub");
    site.await_phase("controlplanes/simplyblock", "Available");
    hub.apply(&example("site-deployment.yaml"));
    hub.await_message(REQUEST, "this is no hub");

    Agents::run(&hub, &[("away", site)], || {
        assert!(text(&hub.await_phase(REQUEST, "Failed")["status"]["message"]).contains("no worker offers a drive"));
        // All workers see the same drives here, so it takes one.
        for (worker, drive) in ["node1", "node2"].into_iter().zip(drives) {
            let discover = json!({"workers": [worker], "enableLogicalBlockDevices": true, "deviceFilter": {"blockAllowList": [drive.path]}});
            hub.patch(
                REQUEST,
                &json!({"spec": {"discover": discover, "sizing": {"stripe": {"dataChunks": 1, "parityChunks": 0}}}}),
            );
            let draft = hub.await_phase(REQUEST, "Drafted")["status"]["draft"].take();
            assert_eq!(
                draft["nodeSets"][0]["groups"],
                json!([{"name": worker, "workers": [worker], "devices": {"block": [drive.path]}}])
            );
            assert_eq!([&draft["cluster"]["name"], &draft["cluster"]["vcpuCount"]], [&json!("edge"), &json!(2)]);
        }
        assert!(site.list("storageclusters").is_empty());
        // What the site's own administrator adds stays.
        site.patch(
            "clusterdeploymentconfigs/site-draft",
            &json!({"spec": {"images": {"nodeAgent": {"imagePullPolicy": "IfNotPresent"}}}}),
        );
        hub.patch(REQUEST, &json!({"spec": {"approved": true}}));
        let status = hub.await_phase(REQUEST, "Online")["status"].take();
        let cluster = &status["storageCluster"];
        assert_eq!(cluster["uuid"], site.get("storageclusters/edge")["status"]["uuid"]);
        assert_eq!([&cluster["pool"], &cluster["nodes"][0]["hostname"]], ["edge-default", "node2"]);
        assert!(status["conditions"].as_array().unwrap().iter().all(|it| it["status"] == "True"), "{status}");
        assert!(
            hub.try_patch(REQUEST, &json!({"spec": {"approved": false}})).unwrap_err().contains("cannot be taken back")
        );
        hub.kubectl("delete ssd away");
        wait_until("the hub is tidy", || {
            hub.list(&format!("away:{WORKS}")).is_empty() && hub.list(&format!("away:{VIEWS}")).is_empty()
        });
    });
    assert!(site.await_phase("storageclusters/edge", "Online")["metadata"]["deletionTimestamp"].is_null());
}
