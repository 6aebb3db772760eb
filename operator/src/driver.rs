//! The SimplyblockDriver: the two CSI plugins with their sidecars. Their service accounts come from the chart.

use std::sync::Arc;

use kube::ResourceExt;
use serde_json::{Value, json};
use varve_crds::{
    SimplyblockDriver,
    driver::{Origin, Phase, SidecarImages, SimplyblockDriverStatus, SnapshotSupport},
    names::CONTROL_PLANE,
};
use varve_pki::{Holder, Identity};

use crate::{
    Result,
    admission::rules,
    backend::Link,
    changed_blocks,
    children::{Kind, Owner, count, pods, with},
    context::{Context, Custom},
    monitoring,
    pods::{arguments, from_field, secret_volume, trouble, unprivileged},
    snapshot_api::SnapshotApi,
};

const SOCKET: &str = "/csi/csi.sock";
const NO_SNAPSHOT_API: &str = "VolumeSnapshots need the snapshot CRDs and their controller, which this cluster lacks";

pub(crate) async fn reconcile(driver: Arc<SimplyblockDriver>, context: Arc<Context>) -> Result<()> {
    let name = &driver.spec.driver_name;
    if !context.hold(&*driver).await? {
        return Ok(());
    }
    if driver.is_deleted() {
        for api in SnapshotApi::ALL {
            api.offer(&context, name, false).await?;
        }
        if context.child(Kind::CsiDriver, name).is_some() {
            context.remove(Kind::CsiDriver, name).await?;
        }
        return context.release(&*driver).await;
    }
    let before = SimplyblockDriverStatus { observed_generation: driver.metadata.generation, ..driver.present_status() };
    let installing = SimplyblockDriverStatus { phase: before.phase.or(Some(Phase::Installing)), ..before.clone() };
    if before.origin.is_none() {
        let exists = Kind::CsiDriver.api(&context.client, "").get_opt(name).await?.is_some();
        let origin = Some(if exists { Origin::Adopted } else { Origin::Created });
        return context.report(&*driver, SimplyblockDriverStatus { origin, ..installing }).await;
    }
    let link = match (rules::driver(&driver, &context.config).require(), context.backend.link()) {
        (Ok(()), Some(link)) => link,
        (Ok(()), None) if before.phase != Some(Phase::Installing) => return Ok(()),
        (refusal, _) => {
            let message =
                refusal.map_or_else(|it| it.to_string(), |()| format!("waiting for the ControlPlane {CONTROL_PLANE}"));
            return context.report(&*driver, SimplyblockDriverStatus { message: Some(message), ..installing }).await;
        }
    };

    let registration = json!({"attachRequired": true, "fsGroupPolicy": "File", "volumeLifecycleModes": ["Persistent"]});
    // What is not in a namespace cannot be owned by what is.
    context.apply(Owner::NONE, Kind::CsiDriver, name, registration).await?;
    let snapshots = SnapshotApi::Volumes.offer(&context, name, driver.spec.enable_volume_snapshots).await?;
    let groups = SnapshotApi::Groups.offer(&context, name, snapshots).await?;
    let plugins = Plugins { driver: &driver, link: &link, context: &context, snapshots, groups };
    let [controller, node] = ["controller", "node"].map(|plugin| format!("{}-csi-{plugin}", driver.name_any()));
    let apply = |kind, name, spec| context.apply(Owner::of(&*driver), kind, name, spec);
    let deployment = apply(Kind::Deployment, &controller, plugins.controller(&controller).await?).await;
    let daemon_set = apply(Kind::DaemonSet, &node, plugins.node(&node).await?).await;
    let (deployment, daemon_set) = match (deployment, daemon_set) {
        (Err(error), _) | (_, Err(error)) if error.is_invalid() => {
            let message = Some(error.to_string());
            return context.report(&*driver, SimplyblockDriverStatus { message, ..installing }).await;
        }
        (deployment, daemon_set) => (deployment?, daemon_set?),
    };

    let (nodes_ready, nodes_total) = (count(&daemon_set, "numberReady"), count(&daemon_set, "desiredNumberScheduled"));
    let controller_ready = count(&deployment, "readyReplicas") > 0;
    let why = |workload: &str| {
        context.pods_of(workload).iter().find_map(|pod| trouble(pod)).or(Some(format!("{workload} lacks a pod")))
    };
    let (phase, message) = match (controller_ready, nodes_total > 0 && nodes_ready == nodes_total) {
        (true, true) => {
            (Phase::Ready, (driver.spec.enable_volume_snapshots && !snapshots).then(|| NO_SNAPSHOT_API.into()))
        }
        (true, false) => (Phase::Degraded, why(&node)),
        (false, _) => (Phase::Unavailable, why(&controller)),
    };
    let status = SimplyblockDriverStatus {
        phase: Some(if phase != Phase::Ready && before.phase == Some(Phase::Installing) {
            Phase::Installing
        } else {
            phase
        }),
        version: (plugins.image() == context.config.image).then(|| env!("CARGO_PKG_VERSION").into()),
        snapshot_support: snapshots.then_some(SnapshotSupport::Detected),
        nodes_ready,
        nodes_total,
        controller_ready: Some(controller_ready),
        message,
        ..before
    };
    context.report(&*driver, status).await
}

struct Plugins<'a> {
    driver: &'a SimplyblockDriver,
    link: &'a Link,
    context: &'a Context,
    /// Whether those kinds are served and wanted. The sidecar hangs if it looks for one that is not.
    snapshots: bool,
    groups: bool,
}

fn mount(name: &str, path: &str) -> Value {
    json!({"name": name, "mountPath": path})
}

fn host_path(name: &str, path: &str, kind: &str) -> Value {
    json!({"name": name, "hostPath": {"path": path, "type": kind}})
}

impl Plugins<'_> {
    fn image(&self) -> &str {
        self.driver.spec.image.as_deref().filter(|image| !image.is_empty()).unwrap_or(&self.context.config.image)
    }

    /// `None` if neither the resource nor the chart names an image for it.
    fn sidecar(&self, name: &str, image: fn(&SidecarImages) -> &Option<String>, flags: &str) -> Option<Value> {
        let mut images = self.driver.spec.sidecar_images.iter().chain([&self.context.config.sidecars]);
        let image = images.find_map(|images| image(images).as_ref().filter(|image| !image.is_empty()))?;
        Some(json!({
            "name": name,
            "image": image,
            "imagePullPolicy": "IfNotPresent",
            "args": arguments(&format!("--csi-address={SOCKET} {flags}")),
            "securityContext": unprivileged(),
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [mount("socket", "/csi")],
        }))
    }

    fn addons(&self) -> Option<Value> {
        let namespace = &self.context.config.namespace;
        let line = format!(
            "--csi-addons-address={SOCKET} --controller-port=9070 --node-id=$(WORKER) --pod=$(POD) --pod-uid=$(POD_UID) \
             --namespace={namespace} --leader-election-namespace={namespace}"
        );
        let fields = [("WORKER", "spec.nodeName"), ("POD", "metadata.name"), ("POD_UID", "metadata.uid")];
        let more =
            json!({"args": arguments(&line), "env": fields.map(|(variable, field)| from_field(variable, field))});
        Some(with(self.sidecar("csi-addons", |images| &images.csi_addons, "")?, more))
    }

    /// With the volume that holds its identity.
    async fn plugin(&self, workload: &str, identity: Identity, flags: &str) -> Result<(Value, Value)> {
        let secret = format!("{workload}-client-tls");
        self.context.identity(&secret, Owner::of(self.driver), self.link.issuer(), Holder::Varve(identity)).await?;
        let line = format!(
            "run csi-driver --socket {SOCKET} --tls-dir /etc/varve/tls --driver-name {} {flags}",
            self.driver.spec.driver_name
        );
        let line = [arguments(&line), vec![format!("--control-plane={}", self.link.urls.join(","))]].concat();
        let program = with(
            self.context.daemon("varve", self.image(), line),
            json!({"imagePullPolicy": self.driver.spec.image_pull_policy}),
        );
        Ok((program, secret_volume("tls", &secret)))
    }

    async fn controller(&self, name: &str) -> Result<Value> {
        let monitor = monitoring::flags(monitoring::PORT, self.context).await?;
        let (spec, flags) = (&self.driver.spec, format!("--controller {} {monitor}", self.context.config.namespace));
        let (plugin, tls) = self.plugin(name, Identity::Admin { name: "csi-controller".into() }, &flags).await?;
        let mounts = [mount("socket", "/csi"), mount("tls", "/etc/varve/tls"), mount("monitor", "/etc/varve/monitor")];
        let more =
            json!({"resources": spec.controller_resources, "securityContext": unprivileged(), "volumeMounts": mounts});
        // A volume is thin and opens in a moment, so a failed call is worth repeating soon.
        let usual = "--leader-election --timeout=60s --retry-interval-max=15s";
        let provisioner = format!("{usual} --extra-create-metadata --default-fstype=ext4");
        let snapshotter = format!("{usual} --feature-gates=CSIVolumeGroupSnapshot={}", self.groups);
        let flags =
            format!("--port={} --tls-cert=/etc/varve/tls.crt --tls-key=/etc/varve/tls.key", changed_blocks::PORT);
        let metadata = self.sidecar("snapshot-metadata", |images| &images.snapshot_metadata, &flags);
        let secret =
            changed_blocks::offer(self.driver, name, self.snapshots && metadata.is_some(), self.context).await?;
        let mounts = json!({"volumeMounts": [mount("socket", "/csi"), mount("metadata-tls", "/etc/varve")]});
        let pod = json!({
            "serviceAccountName": "varve-csi-controller",
            "priorityClassName": "system-cluster-critical",
            "nodeSelector": spec.controller_node_selector,
            "tolerations": spec.controller_tolerations,
            "containers": [
                with(plugin, more),
                self.sidecar("provisioner", |images| &images.provisioner, &provisioner),
                self.sidecar("attacher", |images| &images.attacher, usual),
                self.sidecar("resizer", |images| &images.resizer, &format!("{usual} --handle-volume-inuse-error=false")),
                self.sidecar("snapshotter", |images| &images.snapshotter, &snapshotter).filter(|_| self.snapshots),
                metadata.filter(|_| secret.is_some()).map(|sidecar| with(sidecar, mounts)),
                self.sidecar("health-monitor", |images| &images.health_monitor, "--leader-election"),
                self.addons(),
            ],
            "volumes": [{"name": "socket", "emptyDir": {}}, tls, secret_volume("monitor", monitoring::SECRET), secret.map(|it| secret_volume("metadata-tls", &it))],
        });
        Ok(with(pods(name, Value::Null, pod), json!({"replicas": spec.controller_replicas})))
    }

    async fn node(&self, name: &str) -> Result<Value> {
        let (spec, kubelet) = (&self.driver.spec, &self.context.config.kubelet_dir);
        let flags =
            format!("--node $(WORKER) {}", monitoring::flags(monitoring::NODE_PLUGIN_PORT, self.context).await?);
        let (plugin, tls) = self.plugin(name, Identity::Host { name: "csi-node".into() }, &flags).await?;
        let more = json!({
            "env": [from_field("WORKER", "spec.nodeName")],
            "resources": spec.node_resources,
            "securityContext": {"privileged": true},
            "volumeMounts": [
                mount("socket", "/csi"),
                mount("tls", "/etc/varve/tls"),
                mount("monitor", "/etc/varve/monitor"),
                mount("dev", "/dev"),
                mount("sys", "/sys"),
                with(mount("modules", "/lib/modules"), json!({"readOnly": true})),
                with(mount("kubelet", kubelet), json!({"mountPropagation": "Bidirectional"})),
            ],
        });
        let own = format!("{kubelet}/plugins/{}", spec.driver_name);
        let registrar = self.sidecar(
            "registrar",
            |images| &images.node_driver_registrar,
            &format!("--kubelet-registration-path={own}/csi.sock"),
        );
        let mounts = json!({"volumeMounts": [mount("socket", "/csi"), mount("registration", "/registration")]});
        Ok(pods(
            name,
            Value::Null,
            json!({
                "serviceAccountName": "varve-csi-node",
                "priorityClassName": "system-node-critical",
                // The kernel's connections are made in the plugin's network, which has to outlast the pod.
                "hostNetwork": true,
                "dnsPolicy": "ClusterFirstWithHostNet",
                "nodeSelector": spec.node_selector,
                "tolerations": spec.tolerations,
                "containers": [with(plugin, more), registrar.map(|registrar| with(registrar, mounts))],
                "volumes": [
                    host_path("socket", &own, "DirectoryOrCreate"),
                    host_path("registration", &format!("{kubelet}/plugins_registry"), "Directory"),
                    host_path("kubelet", kubelet, "Directory"),
                    host_path("dev", "/dev", "Directory"),
                    host_path("sys", "/sys", "Directory"),
                    host_path("modules", "/lib/modules", ""),
                    tls,
                    secret_volume("monitor", monitoring::SECRET),
                ],
            }),
        ))
    }
}
