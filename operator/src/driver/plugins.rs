//! The pods of the two CSI plugins with their sidecars. Their service accounts come from the chart.

use serde_json::{Value, json};
use varve_crds::{
    SimplyblockDriver,
    driver::{SidecarImages, SimplyblockDriverSpec},
};
use varve_pki::{Authority, Holder, Identity};

use crate::{
    Result,
    certificates::Trust,
    changed_blocks,
    children::{Owner, pods, with},
    context::Context,
    monitoring,
    pod_spec::{arguments, from_field, host_path, mount, secret_volume, unprivileged},
};

const SOCKET: &str = "/csi/csi.sock";

/// The spec of the CSIDriver.
pub(crate) fn registration() -> Value {
    json!({"attachRequired": true, "fsGroupPolicy": "File", "volumeLifecycleModes": ["Persistent"]})
}

pub(crate) struct Plugins<'a> {
    pub(crate) spec: &'a SimplyblockDriverSpec,
    /// `None` for the driver of pillar agents, which no resource stands for.
    pub(crate) resource: Option<&'a SimplyblockDriver>,
    pub(crate) issuer: (&'a Authority, &'a Trust),
    /// The flags that say where the volumes are.
    pub(crate) backing: Vec<String>,
    pub(crate) context: &'a Context,
    /// Whether those kinds are served and wanted. The sidecar hangs if it looks for one that is not.
    pub(crate) snapshots: bool,
    pub(crate) groups: bool,
}

impl Plugins<'_> {
    pub(crate) fn image(&self) -> &str {
        self.spec.image.as_deref().filter(|image| !image.is_empty()).unwrap_or(&self.context.config.image)
    }

    /// `None` if neither the resource nor the chart names an image for it.
    fn sidecar(&self, name: &str, image: fn(&SidecarImages) -> &Option<String>, flags: &str) -> Option<Value> {
        let mut images = self.spec.sidecar_images.iter().chain([&self.context.config.sidecars]);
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
        self.context
            .identity(&secret, self.resource.map_or(Owner::NONE, Owner::of), self.issuer, Holder::Varve(identity))
            .await?;
        let line = format!(
            "run csi-driver --socket {SOCKET} --tls-dir /etc/varve/tls --driver-name {} {flags}",
            self.spec.driver_name
        );
        let line = [arguments(&line), self.backing.clone()].concat();
        let program = with(
            self.context.daemon("varve", self.image(), line),
            json!({"imagePullPolicy": self.spec.image_pull_policy}),
        );
        Ok((program, secret_volume("tls", &secret)))
    }

    pub(crate) async fn controller(&self, name: &str) -> Result<Value> {
        let monitor = monitoring::flags(monitoring::PORT, self.context).await?;
        let (spec, flags) = (self.spec, format!("--controller {} {monitor}", self.context.config.namespace));
        let (plugin, tls) = self.plugin(name, Identity::Admin { name: "csi-controller".into() }, &flags).await?;
        let mounts = [mount("socket", "/csi"), mount("tls", "/etc/varve/tls"), mount("monitor", "/etc/varve/monitor")];
        let more =
            json!({"resources": spec.controller_resources, "securityContext": unprivileged(), "volumeMounts": mounts});
        // A volume is thin and opens in a moment, so a failed call is worth repeating soon.
        let usual = "--leader-election --timeout=60s --retry-interval-max=15s";
        // A claim's annotation chooses the filesystem of a pillar agent's volume, which the provisioner does not see.
        let provisioner =
            format!("{usual} --extra-create-metadata {}", self.resource.map_or("", |_| "--default-fstype=ext4"));
        let snapshotter = format!("{usual} --feature-gates=CSIVolumeGroupSnapshot={}", self.groups);
        let flags =
            format!("--port={} --tls-cert=/etc/varve/tls.crt --tls-key=/etc/varve/tls.key", changed_blocks::PORT);
        let metadata = self.sidecar("snapshot-metadata", |images| &images.snapshot_metadata, &flags);
        let secret = match self.resource {
            Some(driver) => {
                changed_blocks::offer(driver, name, self.snapshots && metadata.is_some(), self.context).await?
            }
            None => None,
        };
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

    pub(crate) async fn node(&self, name: &str) -> Result<Value> {
        let (spec, kubelet) = (self.spec, &self.context.config.kubelet_dir);
        let port = self.resource.map_or(monitoring::PILLAR_NODE_PLUGIN_PORT, |_| monitoring::NODE_PLUGIN_PORT);
        let flags = format!("--node $(WORKER) {}", monitoring::flags(port, self.context).await?);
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
