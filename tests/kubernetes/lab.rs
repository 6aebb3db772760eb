//! A throwaway Kubernetes cluster, and what the chart's service accounts have asked of it.

use std::{
    fs::{self, File},
    io::{Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::Mutex,
    thread,
};

use kube::config::{KubeConfigOptions, Kubeconfig};
use nix::sched::{CloneFlags, setns};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::{
    harness::{stdout, succeeds, wait_until},
    site::{Network, Side},
};

pub(crate) const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
pub(crate) const PROGRAMS: [&str; 7] =
    ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl", "helm", "etcd", "openssl"];
const NAMESPACE: &str = "varve";

/// Everything is in the namespace `varve`. The test fails if a service account of the chart was ever refused.
pub(crate) struct Lab {
    /// Of the API server, and of the test.
    pub(crate) address: String,
    pub(crate) runtime: Runtime,
    client: kube::Client,
    unchecked: Mutex<Audit>,
    servers: Servers,
}

struct Servers {
    script: &'static str,
    dir: TempDir,
    outside: File,
}

impl Servers {
    fn up(script: &'static str, address: &str, more: &[&str]) -> Self {
        let (dir, outside) = (TempDir::with_prefix("varve-").unwrap(), File::open("/proc/thread-self/ns/net").unwrap());
        let (servers, ours) = (Self { script, dir, outside }, [format!("system:serviceaccounts:{NAMESPACE}")]);
        let rules = json!([
            {"level": "RequestResponse", "userGroups": ours, "verbs": ["create", "update", "patch"]},
            {"level": "Metadata", "userGroups": ours},
        ]);
        let policy = json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "omitManagedFields": true, "rules": rules});
        let [policy_file, log] = ["policy.json", "audit.log"].map(|name| servers.dir.path().join(name));
        fs::write(&policy_file, policy.to_string()).unwrap();
        let flags = format!("--audit-policy-file {} --audit-log-path {}", policy_file.display(), log.display());
        stdout(servers.command(script, "up").args(more).env("KUBE_ADDR", address).env("KUBE_APISERVER_ARGS", flags));
        servers
    }

    fn command(&self, script: &str, verb: &str) -> Command {
        let mut command = Command::new(format!("{ROOT}/tests/lab/{script}"));
        command.arg(verb).arg(self.dir.path().join("lab"));
        command
    }
}

impl Drop for Servers {
    fn drop(&mut self) {
        let _ = setns(&self.outside, CloneFlags::CLONE_NEWNET);
        succeeds(&mut self.command(self.script, "down"));
    }
}

/// `resource` is a plural, with `/NAME` or a query after it, and `NAMESPACE:` before it unless that is the usual one.
fn url(resource: &str) -> String {
    let (namespace, resource) =
        resource.split_once(':').filter(|(it, _)| !it.contains(['/', '?'])).unwrap_or((NAMESPACE, resource));
    let (group, is_namespaced) = match resource.split(['/', '?']).next().unwrap() {
        "events" | "persistentvolumeclaims" | "pods" | "secrets" | "services" => ("api/v1", true),
        "namespaces" | "nodes" | "persistentvolumes" => ("api/v1", false),
        "daemonsets" | "deployments" | "statefulsets" => ("apis/apps/v1", true),
        "poddisruptionbudgets" => ("apis/policy/v1", true),
        "persistentvolumeops" => ("apis/storage.simplyblock.io/v1alpha2", false),
        "leases" => ("apis/coordination.k8s.io/v1", true),
        "csidrivers" | "storageclasses" => ("apis/storage.k8s.io/v1", false),
        "volumesnapshots" => ("apis/snapshot.storage.k8s.io/v1", true),
        "volumesnapshotclasses" => ("apis/snapshot.storage.k8s.io/v1", false),
        "volumegroupsnapshots" => ("apis/groupsnapshot.storage.k8s.io/v1", true),
        "snapshotmetadataservices" => ("apis/cbt.storage.k8s.io/v1beta1", false),
        "manifestworks" => ("apis/work.open-cluster-management.io/v1", true),
        "managedclusterviews" => ("apis/view.open-cluster-management.io/v1beta1", true),
        plural if plural.starts_with("replication") => ("apis/storage.simplyblock.io/v1alpha1", true),
        "shardgroups" => ("apis/varve.io/v1alpha1", true),
        "volumereverts" => ("apis/varve.io/v1alpha1", true),
        plural if plural.starts_with("elastic") => ("apis/storage.deckhouse.io/v1alpha1", true),
        plural if plural.starts_with("pillar") => ("apis/pillar-csi.bhyoo.com/v1alpha1", false),
        "blockdevices" | "volumestates" => ("apis/varve.io/v1alpha1", false),
        _ => ("apis/storage.simplyblock.io/v1alpha2", true),
    };
    if is_namespaced { format!("/{group}/namespaces/{namespace}/{resource}") } else { format!("/{group}/{resource}") }
}

pub(crate) fn example(name: &str) -> String {
    fs::read_to_string(format!("{ROOT}/deploy/examples/{name}")).unwrap()
}

/// Of Varve's main API.
pub(crate) fn resource(kind: &str, name: &str, spec: &Value) -> Value {
    json!({"apiVersion": "storage.simplyblock.io/v1alpha2", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Null if its status has none of that type.
pub(crate) fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    object["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten()
        .find(|it| it["type"] == kind)
        .unwrap_or(&Value::Null)
}

impl Lab {
    /// On the hosts' side of the network that the test is in.
    pub(crate) fn without_workers(_: &Network) -> Self {
        let address = Side::Hosts.hub_address();
        Self::connect(Servers::up("kube-up", &address, &[]), address)
    }

    /// Without workers, on the network of one that has them.
    pub(crate) fn beside(other: &Self) -> Self {
        Self::connect(Servers::up("kube-up", &other.address, &[]), other.address.clone())
    }

    /// Named node1 and so on, with kube-node-up's `options`. The calling thread is on their network while the lab lives.
    pub(crate) fn with_workers(count: u8, options: &[&str]) -> Self {
        let address = "10.200.0.1".to_owned();
        let servers = Servers::up("kube-node-up", &address, &[&[&*count.to_string()], options].concat());
        let hub = fs::read_to_string(servers.dir.path().join("lab/hub.pid")).unwrap();
        setns(File::open(format!("/proc/{}/ns/net", hub.trim())).unwrap(), CloneFlags::CLONE_NEWNET).unwrap();
        Self::connect(servers, address)
    }

    fn connect(servers: Servers, address: String) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let kubeconfig = Kubeconfig::read_from(servers.dir.path().join("lab/admin.kubeconfig")).unwrap();
        let client = runtime.block_on(async {
            let config = kube::Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await;
            config.unwrap().try_into().unwrap()
        });
        let unchecked = Audit { log: servers.dir.path().join("audit.log"), read_bytes: 0 }.into();
        Self { address, runtime, client, unchecked, servers }
    }

    /// A place for the test's own files. The lab's are under `lab/`.
    pub(crate) fn file(&self, name: &str) -> PathBuf {
        self.servers.dir.path().join(name)
    }

    /// One of tests/lab, with a verb and the lab's folder.
    pub(crate) fn script(&self, script: &str, verb: &str) -> Command {
        self.servers.command(script, verb)
    }

    /// kubectl or helm, as the administrator. `line` is split at spaces.
    pub(crate) fn client(&self, program: &str, line: &str) -> Command {
        let mut command = Command::new(program);
        command.args(["--namespace", NAMESPACE]).args(line.split_whitespace());
        command.env("KUBECONFIG", self.file("lab/admin.kubeconfig")).env("HOME", self.file("home"));
        command
    }

    pub(crate) fn kubectl(&self, line: &str) -> String {
        stdout(&mut self.client("kubectl", line))
    }

    pub(crate) fn helm(&self, line: &str) -> String {
        stdout(&mut self.client("helm", line))
    }

    /// What kubectl wrote to stderr: its warnings, or its reasons.
    pub(crate) fn offer(&self, line: &str, input: &str) -> Result<String, String> {
        let mut command = self.client("kubectl", line);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        if output.status.success() { Ok(said) } else { Err(said) }
    }

    pub(crate) fn try_patch(&self, resource: &str, patch: &Value) -> Result<String, String> {
        self.offer(&format!("patch {resource} --type merge --patch-file /dev/stdin"), &patch.to_string())
    }

    /// Like [`Self::patch`], it waits for an operator that is not answering its webhook.
    pub(crate) fn apply(&self, manifest: &str) {
        self.apply_in(NAMESPACE, manifest);
    }

    pub(crate) fn apply_in(&self, namespace: &str, manifest: &str) {
        insist(|| self.offer(&format!("apply --namespace {namespace} -f -"), manifest));
    }

    pub(crate) fn patch(&self, resource: &str, patch: &Value) {
        insist(|| self.try_patch(resource, patch));
    }

    pub(crate) fn usual_values() -> Value {
        let sidecars = json!({"provisioner": "", "attacher": "", "resizer": "", "snapshotter": "", "metadata": "", "registrar": ""});
        json!({"image": "localhost/varve:lab", "driver": {"sidecars": sidecars}})
    }

    /// There are no sidecars unless `values` names them.
    pub(crate) fn install_chart(&self, values: &Value) {
        let mut command = self.client("helm", "install varve --create-namespace");
        for (name, values) in [("usual.json", &Self::usual_values()), ("values.json", values)] {
            fs::write(self.file(name), values.to_string()).unwrap();
            command.arg("--values").arg(self.file(name));
        }
        stdout(command.arg(Path::new(ROOT).join("deploy/chart")));
    }

    pub(crate) fn upgrade_chart(&self, flags: &str) {
        stdout(
            self.client("helm", &format!("upgrade --reuse-values {flags} varve"))
                .arg(Path::new(ROOT).join("deploy/chart")),
        );
    }

    /// The path of a kubeconfig for a service account of the chart.
    pub(crate) fn kubeconfig_of(&self, account: &str) -> PathBuf {
        let (path, token) = (self.file(account), self.kubectl(&format!("create token {account} --duration 2h")));
        let cluster = &Kubeconfig::read_from(self.file("lab/admin.kubeconfig")).unwrap().clusters[0];
        let config = json!({
            "current-context": "lab",
            "clusters": [cluster],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": account}}],
            "users": [{"name": account, "user": {"token": token.trim()}}],
        });
        fs::write(&path, config.to_string()).unwrap();
        path
    }

    /// Lays a Secret out as the kubelet would, and returns the folder.
    pub(crate) fn mount(&self, secret: &str) -> String {
        let stored = self.await_object(&format!("secrets/{secret}"), "exists", Value::is_object);
        let secret: k8s_openapi::api::core::v1::Secret = serde_json::from_value(stored).unwrap();
        let dir = self.file(&secret.metadata.name.unwrap());
        fs::create_dir_all(&dir).unwrap();
        secret.data.into_iter().flatten().for_each(|(name, bytes)| fs::write(dir.join(name), bytes.0).unwrap());
        dir.display().to_string()
    }

    /// Null if there is no such thing.
    pub(crate) fn get(&self, resource: &str) -> Value {
        let request = hyper::Request::get(url(resource)).body(Vec::new()).unwrap();
        match self.runtime.block_on(self.client.request(request)) {
            Err(kube::Error::Api(status)) if status.code == 404 => Value::Null,
            outcome => outcome.unwrap(),
        }
    }

    /// Quicker than kubectl, for what no webhook sees.
    pub(crate) fn merge(&self, resource: &str, patch: &Value) {
        let request = hyper::Request::patch(url(resource)).header("content-type", "application/merge-patch+json");
        self.runtime.block_on(self.client.request::<Value>(request.body(patch.to_string().into()).unwrap())).unwrap();
    }

    /// With a JSON patch.
    pub(crate) fn replace_unless_gone(&self, resource: &str, patch: &Value) {
        let request = hyper::Request::patch(url(resource)).header("content-type", "application/json-patch+json");
        match self.runtime.block_on(self.client.request::<Value>(request.body(patch.to_string().into()).unwrap())) {
            Err(kube::Error::Api(status)) if status.code == 404 => {}
            outcome => drop(outcome.unwrap()),
        }
    }

    pub(crate) fn list(&self, resources: &str) -> Vec<Value> {
        self.get(resources)["items"].as_array().cloned().unwrap_or_default()
    }

    /// Waits for that phase in a status that answers the present spec.
    pub(crate) fn await_phase(&self, resource: &str, phase: &str) -> Value {
        self.await_object(resource, &format!("is {phase}"), |it| {
            it["status"]["phase"] == phase && it["status"]["observedGeneration"] == it["metadata"]["generation"]
        })
    }

    pub(crate) fn await_message(&self, resource: &str, words: &str) {
        self.await_object(resource, &format!("says {words}"), |it| text(&it["status"]["message"]).contains(words));
    }

    /// Waits until the condition of that type has that reason, and returns its message.
    pub(crate) fn await_reason(&self, resource: &str, kind: &str, reason: &str) -> String {
        let object =
            self.await_object(resource, &format!("has {kind}: {reason}"), |it| condition(it, kind)["reason"] == reason);
        text(&condition(&object, kind)["message"]).into()
    }

    pub(crate) fn await_ready(&self, resource: &str) -> Value {
        self.await_object(resource, "is ready", |it| condition(it, "Ready")["status"] == "True")
    }

    pub(crate) fn await_gone(&self, resource: &str) {
        self.await_object(resource, "is gone", Value::is_null);
    }

    pub(crate) fn await_object(&self, resource: &str, what: &str, condition: impl Fn(&Value) -> bool) -> Value {
        let mut object = Value::Null;
        wait_until(&format!("{resource} {what}"), || {
            object = self.get(resource);
            condition(&object)
        });
        object
    }

    /// Waits for an event about the object with that name, and returns its text.
    pub(crate) fn await_event(&self, name: &str, reason: &str) -> String {
        let mut events = Vec::new();
        wait_until(&format!("{name} has the event {reason}"), || {
            events = self.list(&format!("events?fieldSelector=involvedObject.name%3D{name},reason%3D{reason}"));
            !events.is_empty()
        });
        text(&events[0]["message"]).into()
    }

    /// A PersistentVolume and a bound claim, both with the volume's name. `shown` is what `varve volume show` says.
    pub(crate) fn claim(&self, namespace: &str, cluster: &str, shown: &Value) {
        let (name, id) =
            (text(&shown["name"]), self.get(&format!("storageclusters/{cluster}"))["status"]["uuid"].take());
        let handle = format!("{}:00000000-0000-0000-0000-000000000000:{}", text(&id), text(&shown["id"]));
        let (modes, size) = (["ReadWriteOnce"], json!({"storage": "1Gi"}));
        let volume = json!({"accessModes": modes, "capacity": size, "claimRef": {"namespace": namespace, "name": name},
            "csi": {"driver": "csi.simplyblock.io", "volumeHandle": handle}});
        let claim =
            json!({"accessModes": modes, "resources": {"requests": size}, "volumeName": name, "storageClassName": ""});
        for (kind, spec) in [("PersistentVolume", volume), ("PersistentVolumeClaim", claim)] {
            let manifest = json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
            self.offer(&format!("apply --namespace {namespace} -f -"), &manifest.to_string()).unwrap();
        }
    }

    pub(crate) fn audit(&self) -> Audit {
        Audit { log: self.file("audit.log"), read_bytes: 0 }
    }

    /// Since the last call.
    pub(crate) fn first_refusal(&self) -> Option<Value> {
        let mut answers =
            self.unchecked.lock().unwrap().news().into_iter().map(|request| request["responseStatus"].clone());
        answers.find(|answer| answer["code"] == 403)
    }

    fn show_all(&self) {
        for line in [
            "get varve,pods,pvc,pv --all-namespaces -o wide",
            "get events",
            "logs --prefix --all-containers --tail 30 \
            --max-log-requests 30 --ignore-errors -l app.kubernetes.io/part-of=varve --request-timeout 20s",
        ] {
            let output = self.client("kubectl", line).output();
            output.iter().for_each(|output| eprintln!("{}", String::from_utf8_lossy(&output.stdout)));
        }
    }
}

fn insist(attempt: impl Fn() -> Result<String, String>) {
    wait_until("the webhook answers", || match attempt() {
        Err(reason) if reason.contains("failed calling webhook") => false,
        outcome => outcome.map(|_| true).unwrap(),
    });
}

impl Drop for Lab {
    fn drop(&mut self) {
        let refused = self.first_refusal();
        if thread::panicking() {
            self.show_all();
            eprintln!("the first request that was forbidden: {refused:?}");
        } else {
            assert_eq!(refused, None, "the chart grants too little");
        }
    }
}

/// The API server's log of the requests of the chart's service accounts.
pub(crate) struct Audit {
    log: PathBuf,
    read_bytes: u64,
}

impl Audit {
    /// Those that were answered since the last call.
    pub(crate) fn news(&mut self) -> Vec<Value> {
        let (Ok(mut file), mut bytes) = (File::open(&self.log), Vec::new()) else { return Vec::new() };
        file.seek(SeekFrom::Start(self.read_bytes)).and_then(|_| file.read_to_end(&mut bytes)).unwrap();
        let lines = bytes.split_inclusive(|byte| *byte == b'\n').filter(|line| line.ends_with(b"\n"));
        lines
            .inspect(|line| self.read_bytes += line.len() as u64)
            .map(|it| serde_json::from_slice(it).unwrap())
            .collect()
    }

    /// Likewise, of the writes but for those to a Lease or an event.
    pub(crate) fn new_writes(&mut self) -> Vec<Value> {
        let counts = |request: &Value| {
            !["get", "list", "watch"].contains(&text(&request["verb"]))
                && !["leases", "events"].contains(&text(&request["objectRef"]["resource"]))
        };
        self.news().into_iter().filter(counts).collect()
    }
}
