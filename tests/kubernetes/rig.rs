//! An API server without kubelets, beside a cluster on plain hosts, for CSI plugins that run as processes.

use std::{fs::File, path::PathBuf, process::Command, thread};

use serde_json::{Value, json};

use super::{
    csi::{BLOCK, Csi, Volume, creation},
    lab::{Lab, PROGRAMS, resource},
};
use crate::{
    can_run,
    harness::{MIB, VARVE, show_tail},
    site::{Daemon, Plan, Site, control_plane_address},
};

pub(crate) const WORKERS: [&str; 4] = ["guest", "worker-1", "worker-2", "worker-3"];

pub(crate) struct Rig {
    pub(crate) lab: Lab,
    pub(crate) site: Site,
}

pub(crate) struct Controller {
    pub(crate) csi: Csi,
    pub(crate) daemon: Daemon,
    log: PathBuf,
}

impl Controller {
    /// `flags` are split at spaces.
    pub(crate) fn start(lab: &Lab, name: &str, flags: &str) -> Self {
        let [socket, log] = ["sock", "log"].map(|extension| lab.file(&format!("{name}.{extension}")));
        let mut command = Command::new(VARVE);
        command.args(["run", "csi-driver", "--controller", "varve", "--socket"]).arg(&socket);
        command.args(flags.split_whitespace()).env("KUBECONFIG", lab.kubeconfig_of("varve-csi-controller"));
        let daemon = Daemon(command.stderr(File::create(&log).unwrap()).spawn().unwrap());
        let controller =
            Self { csi: Csi::new(lab.runtime.handle(), format!("unix://{}", socket.display())), daemon, log };
        controller.csi.await_ready();
        controller
    }
}

impl Drop for Controller {
    fn drop(&mut self) {
        if thread::panicking() {
            show_tail("controller", &self.log);
        }
    }
}

impl Rig {
    /// `None` if the lab has to be skipped.
    pub(crate) fn start(name: &str) -> Option<Self> {
        let plan = Plan { device_bytes: 2048 * MIB, ..Plan::default() };
        let site = can_run(name, &PROGRAMS, "/proc/self").then(|| Site::start(name, plan))??;
        let lab = Lab::without_workers(&site.network);
        lab.install_chart(&json!({"controlPlane": {"create": false}, "driver": {"create": false}}));
        let workers = WORKERS.map(|name| json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}}));
        lab.apply(&json!({"apiVersion": "v1", "kind": "List", "items": workers}).to_string());
        site.json("cert issue host csi-node --ca ca --out host");
        site.await_health("ok");
        Some(Self { lab, site })
    }

    /// The flags with which a plugin reaches the control plane as `ops`, an admin, or as `host`.
    pub(crate) fn access_of(&self, identity: &str) -> String {
        format!("--tls-dir {} --control-plane https://{}", self.site.file(identity).display(), control_plane_address())
    }

    pub(crate) fn controller(&self, name: &str) -> Controller {
        Controller::start(&self.lab, name, &self.access_of("ops"))
    }

    /// A volume `pvc-NAME` of the cluster `main`, and its bound claim, as the provisioner would make them.
    pub(crate) fn claim(
        &self,
        controller: &Controller,
        namespace: &str,
        name: &str,
        form: &str,
        metadata: &Value,
    ) -> Volume {
        self.claim_of_class(controller, namespace, name, form, metadata, "")
    }

    pub(crate) fn claim_of_class(
        &self,
        controller: &Controller,
        namespace: &str,
        name: &str,
        form: &str,
        metadata: &Value,
        class: &str,
    ) -> Volume {
        let (parameters, volume_name) =
            ([("cluster_id", "main"), ("pool_name", "main-default")], format!("pvc-{name}"));
        let volume = controller.csi.create(creation(&volume_name, form, 320 * MIB, &parameters)).unwrap();
        let (modes, size, mode) =
            (["ReadWriteOnce"], json!({"storage": "320Mi"}), if form == BLOCK { "Block" } else { "Filesystem" });
        let csi = json!({"driver": "csi.simplyblock.io", "volumeHandle": volume.id(), "fsType": (form != BLOCK).then_some(form)});
        let spec = json!({"accessModes": modes, "capacity": size, "storageClassName": class, "volumeMode": mode, "claimRef": {"namespace": namespace, "name": name}, "csi": csi});
        self.lab.apply(
            &json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": volume_name}, "spec": spec})
                .to_string(),
        );
        let spec = json!({"accessModes": modes, "resources": {"requests": size}, "volumeMode": mode, "volumeName": volume_name, "storageClassName": class});
        let mut claim =
            json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec});
        claim["metadata"]["name"] = name.into();
        self.lab.apply_in(namespace, &claim.to_string());
        volume
    }

    pub(crate) fn state(&self, volume: &str) -> Value {
        self.lab.get(&format!("volumestates/{volume}"))
    }

    /// Hands the site to an operator, as a remote control plane with a cluster to adopt.
    pub(crate) fn declare_the_site(&self) {
        let [certificate, key] = ["ca/ca.crt", "ca/ca.key"].map(|name| self.site.file(name).display().to_string());
        self.lab.kubectl(&format!("create secret generic authority --from-file {certificate} --from-file {key}"));
        let endpoint = format!("https://{}", control_plane_address());
        let source = json!({"managed": {"endpoint": endpoint, "credentialsSecretRef": {"name": "authority"}}});
        for (kind, name, spec) in [
            ("ControlPlane", "simplyblock", json!({"source": source})),
            ("StorageCluster", "main", json!({"enableNodeAffinity": true})),
        ] {
            self.lab.apply(&resource(kind, name, &spec).to_string());
        }
        self.lab.await_phase("storagepools/main-default", "Ready");
    }

    /// Likewise with a StorageNode for each node. Their workers take no pods, since nothing would run them.
    pub(crate) fn declare_the_nodes(&self) {
        self.declare_the_site();
        for (node, worker) in self.site.nodes().into_iter().zip(WORKERS) {
            self.lab.kubectl(&format!("taint node {worker} lab=empty:NoSchedule"));
            let spec = json!({"clusterRef": "main", "workerNode": worker, "config": {}});
            self.lab.apply(&resource("StorageNode", &format!("node-{node}"), &spec).to_string());
        }
        self.site
            .nodes()
            .iter()
            .for_each(|node| drop(self.lab.await_phase(&format!("storagenodes/node-{node}"), "Online")));
    }
}
