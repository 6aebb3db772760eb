//! Real kubelets with Varve's image: as a rule four, each with a blank drive.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, process::Command};

use serde_json::{Value, json};

use super::lab::{Lab, PROGRAMS, ROOT, example, text};
use crate::{
    can_run,
    harness::{HOST, MIB, VARVE, stdout, wait_until},
    ledger::Ledger,
    loop_device::Loop,
};

pub(super) const CLUSTER: &str = "storageclusters/main";
pub(super) const NODE_PODS: &str = "pods?labelSelector=varve.io/workload%3Dmain-nodes";

pub(super) struct Workers {
    pub(super) lab: Lab,
    pub(super) drives: Vec<Loop>,
}

impl Workers {
    /// `None` if the lab has to be skipped.
    pub(super) fn start(name: &str) -> Option<Self> {
        let mut workers = Self::without_drives(name, 4, &[])?;
        workers.add_drives();
        Some(workers)
    }

    /// For the first four.
    pub(super) fn add_drives(&mut self) {
        self.drives = (1..=4).map(|it| Loop::new(&self.lab.file(&format!("drive-{it}")), 512 * MIB, 4096)).collect();
    }

    /// `options` are for kube-node-up.
    pub(super) fn without_drives(name: &str, count: u8, options: &[&str]) -> Option<Self> {
        let programs =
            ["kubelet", "kube-proxy", "containerd", "runc", "coredns", "nft", "busybox", "losetup", "mkfs.xfs", "lvm"];
        // That folder is there with cgroup v1 only.
        can_run(name, &[&PROGRAMS[..], &programs].concat(), "/sys/fs/cgroup/memory").then_some(())?;
        let workers = Self { lab: Lab::with_workers(count, options), drives: Vec::new() };
        stdout(Command::new(format!("{ROOT}/tests/lab/image-root")).arg(workers.lab.file("image")).arg(VARVE));
        workers.load_image("varve", &workers.lab.file("image"));
        Some(workers)
    }

    /// A shell script, inside the worker with that number.
    pub(super) fn run(&self, worker: u8, script: &str) -> String {
        stdout(self.lab.script("kube-node-up", "node").arg(worker.to_string()).args(["sh", "-ec", script]))
    }

    pub(super) fn load_image(&self, name: &str, root: &Path) {
        stdout(self.lab.script("kube-node-up", "image").arg(name).arg(root));
    }

    /// The example, with these workers and drives.
    pub(super) fn cluster_manifest(&self) -> String {
        let fill = |manifest: String, drive: &Loop| manifest.replacen("/dev/nvme1n1", &drive.path, 1);
        self.drives.iter().fold(example("cluster.yaml").replace("worker-", "node"), fill)
    }

    pub(super) fn await_online(&self) -> Value {
        (1..=4).for_each(|node| drop(self.lab.await_phase(&format!("storagenodes/main-{node}"), "Online")));
        self.lab.await_phase("storagepools/main-default", "Ready");
        self.lab.await_phase(CLUSTER, "Online")
    }

    /// A command, where the manual says to run it.
    pub(super) fn varve(&self, line: &str) -> Value {
        serde_json::from_str(&self.lab.kubectl(&format!("exec varve-control-plane-0 -- varve {line} -o json"))).unwrap()
    }

    pub(super) fn publish(&self) -> Value {
        self.varve(&format!("volume publish data --host-nqn {HOST} --timeout 600"))
    }

    /// The volume `data`.
    pub(super) fn fill_a_volume(&self) -> Ledger {
        self.varve("volume create data --size 1G --pool main-default --encrypt");
        Ledger::fill(self.publish(), 16 * MIB)
    }

    /// Begins an update to an image that runs and does nothing, and sees it stop at the first worker.
    pub(super) fn update_to_a_mute_image(&self) {
        let (root, image) = (self.lab.file("mute"), "localhost/mute:lab");
        stdout(Command::new("cp").arg("-a").arg(self.lab.file("lab/nodes/busybox")).arg(&root));
        fs::write(root.join("bin/varve"), "#!/bin/sh\ntrap exit TERM\nsleep inf & wait\n").unwrap();
        fs::set_permissions(root.join("bin/varve"), PermissionsExt::from_mode(0o755)).unwrap();
        self.load_image("mute", &root);
        self.lab.patch(CLUSTER, &json!({"spec": {"storageNodes": {"image": image}}}));
        let is_mute = |pod: &Value| {
            pod["spec"]["containers"][0]["image"] == image && pod["status"]["containerStatuses"][0]["ready"] == true
        };
        wait_until("a pod of that image is ready", || self.lab.list(NODE_PODS).iter().any(is_mute));
        self.lab.await_message(CLUSTER, "updating: 3 worker(s) to go, waiting for the pod on node1");
    }

    /// Changes the pods' template, with the usual image, and sees them all replaced, with no two down at once.
    pub(super) fn update_the_pods(&self) {
        let resources = json!({"requests": {"memory": "77Mi"}});
        self.lab.patch(CLUSTER, &json!({"spec": {"storageNodes": {"containerResources": resources, "image": null}}}));
        wait_until("all pods are replaced", || {
            let is_up =
                |pod: &Value| pod["status"]["phase"] == "Running" && pod["metadata"]["deletionTimestamp"].is_null();
            let is_varve = |pod: &Value| pod["spec"]["containers"][0]["image"] == "localhost/varve:lab";
            let up: Vec<_> = self.lab.list(NODE_PODS).into_iter().filter(is_up).filter(is_varve).collect();
            assert!(up.len() >= 3, "only {} pods are up", up.len());
            up.iter().filter(|pod| pod["spec"]["containers"][0]["resources"] == resources).count() == 4
        });
        self.lab.await_object(CLUSTER, "is updated", |it| {
            it["status"]["phase"] == "Online" && it["status"]["message"].is_null()
        });
    }

    /// Deletes the StorageNode that is the volume's head, and sees its data move first.
    pub(super) fn remove_the_head(&self, ledger: &mut Ledger) {
        let head = text(&self.varve("volume show data")["head"]).to_owned();
        ledger.under_load(|_| {
            self.lab.kubectl(&format!("delete storagenode {head} --wait=false"));
            self.lab.await_gone(&format!("storagenodes/{head}"));
            wait_until("its pod is gone", || self.lab.list(NODE_PODS).len() == 3);
        });
        wait_until("its StorageDevice is gone", || self.lab.list("storagedevices").len() == 3);
        assert_eq!(self.lab.await_phase(CLUSTER, "Online")["status"]["maxFaultTolerance"], 1);
        ledger.follow(self.publish());
        ledger.check_every_block();
    }
}
