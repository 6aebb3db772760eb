//! Real LVM and ZFS pools on one guest, whose volumes the kernel of another mounts.

use std::{fs::File, process::Command, thread};

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tonic::Code;
use varve_csi::{host_nqn, v1};

use super::{
    csi::{BLOCK, Volume, cloning, creation, restoration, retry},
    guest_shell::GuestShell,
    guest_worker::GuestWorker,
    lab::{Lab, PROGRAMS, ROOT, condition, example, text},
    operator::Operator,
    rig::Controller,
    upstream::{program, run_csi_sanity},
};
use crate::{
    can_run,
    guest::can_boot,
    harness::{MIB, VARVE, stdout, wait_until},
    host::{Host, is_refused, noise},
    site::Network,
};

const SIZE_BYTES: u64 = 320 * MIB;
const PREFIX: &str = "pillar-csi.bhyoo.com";
const AGENT: &str = "pillaragents/shelf";
const SHELF: &str = "10.77.0.3";

/// The machine with the pools.
struct Recipe {
    kernel: &'static str,
    /// Scripts: for each boot, for the first, and for each later one.
    load: String,
    make: &'static str,
    import: &'static str,
    backends: Value,
}

struct Scene {
    recipe: Recipe,
    shelf: Option<GuestShell>,
    worker: GuestWorker,
    controller: Controller,
    operator: Operator,
    lab: Lab,
    network: Network,
}

fn pillar(kind: &str, name: &str, spec: &Value) -> String {
    json!({"apiVersion": format!("{PREFIX}/v1alpha1"), "kind": kind, "metadata": {"name": name}, "spec": spec})
        .to_string()
}

/// `plugin` is `controller` or `node`.
fn plugin_flags(lab: &Lab, plugin: &str) -> String {
    format!("--pillar --driver-name {PREFIX} --tls-dir {}", lab.mount(&format!("varve-pillar-{plugin}-client-tls")))
}

fn power_on(recipe: &Recipe, lab: &Lab, network: &Network) -> GuestShell {
    let drive = format!("file={},format=raw,if=virtio,discard=unmap", lab.file("drive").display());
    let shelf = GuestShell::boot(network, SHELF, &["-k", recipe.kernel, "-q", "-drive", "-q", &drive]);
    shelf.run(&format!("modprobe virtio_blk; until [[ -b /dev/vda ]]; do sleep 0.2; done; {}", recipe.load));
    shelf
}

impl Scene {
    fn start(name: &str, recipe: Recipe) -> Option<Self> {
        let network = (can_boot(name) && can_run(name, &PROGRAMS, "/proc/self")).then(|| Network::enter(name))??;
        let lab = Lab::without_workers(&network);
        File::create(lab.file("drive")).unwrap().set_len(4096 * MIB).unwrap();
        lab.install_chart(
            &json!({"controlPlane": {"create": false}, "driver": {"create": false}, "pillar": {"enabled": true}}),
        );
        let operator = Operator::start(&lab, "only");
        let (shelf, shell) = thread::scope(|scope| {
            let shelf = scope.spawn(|| power_on(&recipe, &lab, &network));
            let shell = GuestShell::boot(&network, crate::guest::FIRST_ADDRESS, &[]);
            (shelf.join().unwrap(), shell)
        });
        for name in ["guest", "other"] {
            lab.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}}).to_string());
        }
        let flags = |plugin| plugin_flags(&lab, plugin);
        let controller = Controller::start(&lab, "controller", &flags("controller"));
        let worker = GuestWorker::on(shell, &lab, "varve-csi-node", &format!("--node guest {}", flags("node")));
        let authority = lab.mount("varve-pillar-authority");
        stdout(
            Command::new(VARVE)
                .args(["cert", "issue", "pillar-agent", "--ca", &authority, "--out"])
                .arg(lab.file("agent")),
        );
        shelf.run(recipe.make);

        lab.apply(&pillar("PillarAgent", "shelf", &json!({"external": {"address": SHELF, "port": 9500}})));
        lab.await_reason(AGENT, "AgentConnected", "HealthCheckFailed");
        let scene = Self { recipe, shelf: Some(shelf), worker, controller, operator, lab, network };
        scene.start_agent();
        let protocol = example("pillar.yaml").split("---").nth(2).unwrap().to_owned();
        scene.lab.apply(&protocol);
        scene.lab.await_ready(AGENT);
        Some(scene)
    }

    fn shelf(&self) -> &GuestShell {
        self.shelf.as_ref().unwrap()
    }

    /// As the operator's pod would run it.
    fn start_agent(&self) {
        let command = format!(
            "DM_DISABLE_UDEV=1 {VARVE} run pillar-agent --listen {SHELF}:9500 --tls-dir {} --state-dir /run/agent --backends '{}'",
            self.lab.file("agent").display(),
            self.recipe.backends
        );
        self.shelf().start("agent", &command);
    }

    /// A store and a class of that name.
    fn declare(&self, name: &str, backend: &Value, more: &Value) {
        self.lab.apply(&pillar("PillarStore", name, &json!({"agentRef": "shelf", "backend": backend})));
        let mut spec = more.clone();
        (spec["storeRef"], spec["protocolRef"]) = (name.into(), "nvme".into());
        self.lab.apply(&pillar("PillarStorageClass", name, &spec));
        self.lab.await_ready(&format!("pillarstorageclasses/{name}"));
    }

    /// With the parameters of the StorageClass that the operator has made, and those that name a new claim.
    fn create(
        &self,
        class: &str,
        mut request: v1::CreateVolumeRequest,
        documents: &[(&str, &str)],
    ) -> Result<Volume, tonic::Status> {
        let class = self.lab.get(&format!("storageclasses/{class}"));
        assert_eq!(class["provisioner"], PREFIX);
        request.parameters = serde_json::from_value(class["parameters"].clone()).unwrap();
        let annotations: Value = documents.iter().map(|(key, text)| (format!("{PREFIX}/{key}"), *text)).collect();
        let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}});
        let metadata = json!({"name": request.name, "annotations": annotations});
        self.lab.apply(
            &json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec})
                .to_string(),
        );
        for (key, value) in [("name", &*request.name), ("namespace", "varve")] {
            request.parameters.insert(format!("csi.storage.k8s.io/pvc/{key}"), value.into());
        }
        self.controller.csi.create(request)
    }

    fn state(&self, volume: &Volume) -> Value {
        self.lab.get(&format!("pillarvolumestates/{}", volume.name))
    }

    /// In the form of `varve volume publish`.
    fn publication(&self, volume: &Volume) -> Value {
        let info = self.state(volume)["status"]["exportInfo"].take();
        json!({"nqn": info["targetID"], "paths": [{"address": info["address"], "port": info["port"]}]})
    }

    /// The worker `other` is Varve's own host.
    fn host(&self, volume: &Volume) -> Host {
        self.controller.csi.attach(volume, "other").unwrap();
        Host::connect(&self.publication(volume), &host_nqn("other").unwrap()).unwrap()
    }

    fn mount(&self, volume: &Volume) {
        self.controller.csi.attach(volume, "guest").unwrap();
        self.worker.mount(volume);
    }

    fn remove(&self, volume: &Volume) {
        self.worker.csi.unpublish(volume).and_then(|()| self.worker.csi.unstage(volume)).unwrap();
        self.controller.csi.detach(volume, "").unwrap();
        retry("deleting", || self.controller.csi.delete(volume));
        assert_eq!(self.state(volume), Value::Null);
    }

    fn write(&self, volume: &Volume, file: &str) {
        self.worker.run(&format!("dd if=/bin/bash of={}/{file} bs=1M conv=fsync", volume.pod_path()));
    }

    fn files(&self, volume: &Volume) -> String {
        self.worker.run(&format!(
            "echo 3 >/proc/sys/vm/drop_caches; cd {}; for it in ?; do cmp $it /bin/bash; done; echo ?",
            volume.pod_path()
        ))
    }

    /// Leaves it mounted, with the file `a`.
    fn a_filesystem_is_made_and_grown(&self, class: &str, form: &str) -> Volume {
        let volume = self.create(class, creation(&format!("{class}-1"), form, SIZE_BYTES, &[]), &[]).unwrap();
        assert_eq!(
            self.create(class, creation(&format!("{class}-1"), form, SIZE_BYTES, &[]), &[]).unwrap().created,
            volume.created
        );
        self.mount(&volume);
        self.write(&volume, "a");
        assert_eq!(self.worker.run(&format!("findmnt -no FSTYPE {}", volume.pod_path())), form);
        assert_eq!(self.state(&volume)["status"]["phase"], "NodePublished");
        let before = self.worker.csi.stats(&volume).0;
        self.controller.csi.grow(&volume, 400 * MIB).and_then(|()| self.worker.csi.expand(&volume, 400 * MIB)).unwrap();
        assert!(self.worker.csi.stats(&volume).0 > before + 70 * MIB);
        assert_eq!(self.files(&volume), "a");
        volume
    }

    /// The source has the file `a`, and is left with `b` too.
    fn copies_keep_their_moment(&self, class: &str, source: &Volume) {
        let snapshot = self.controller.csi.snapshot("moment", source);
        self.write(source, "b");
        let restored = self.create(class, restoration("restored", &source.form, 480 * MIB, &snapshot), &[]).unwrap();
        let clone = self.create(class, cloning("clone", 400 * MIB, source), &[]).unwrap();
        self.controller.csi.delete_snapshot(&snapshot).unwrap();
        for (copy, files) in [(restored, "a c"), (clone, "a b c")] {
            self.mount(&copy);
            self.write(&copy, "c");
            assert_eq!(self.files(&copy), files);
            self.remove(&copy);
        }
        assert_eq!(self.files(source), "a b");
    }

    fn only_the_attached_worker_gets_in_and_a_discard_frees_space(&self, class: &str, used: &str) {
        let (volume, other) =
            (self.create(class, creation("raw", BLOCK, 64 * MIB, &[]), &[]).unwrap(), host_nqn("other").unwrap());
        assert!(is_refused(&self.publication(&volume), &other));
        let (host, used) = (self.host(&volume), || self.shelf().run(used).parse::<f64>().unwrap());
        host.write(0, &noise(1, 8 * MIB)).unwrap();
        let before = used();
        host.deallocate(0..8 * MIB);
        wait_until("the space is free", || used() < before / 4.0);
        assert_eq!(self.controller.csi.attach(&volume, "guest").unwrap_err().code(), Code::FailedPrecondition);
        self.controller.csi.detach(&volume, "other").unwrap();
        assert!(is_refused(&self.publication(&volume), &other));
        self.remove(&volume);
    }

    /// The second time it has lost its records, and whatever the machine had not flushed.
    fn exports_return_after_a_kill_and_after_a_power_cut(&mut self, class: &str, mounted: &[&Volume]) {
        let raw = self.create(class, creation("durable", BLOCK, 64 * MIB, &[]), &[]).unwrap();
        self.operator.daemon.signal(Signal::SIGSTOP);
        self.shelf().kill("agent");
        self.start_agent();
        mounted.iter().for_each(|volume| self.write(volume, "k"));
        self.operator.daemon.signal(Signal::SIGCONT);

        retry("attaching", || self.controller.csi.attach(&raw, "other"));
        let flushes = || self.shelf().run("awk '{print $16}' /sys/block/vda/stat").parse::<u64>().unwrap();
        let (host, before, data) = (self.host(&raw), flushes(), noise(2, 64 << 10));
        host.write(0, &data).unwrap();
        assert!(flushes() > before, "the drive's cache was not flushed");
        host.write(32 * MIB, &data).unwrap();
        drop(self.shelf.take());
        drop(host);
        self.lab.await_reason(AGENT, "AgentConnected", "HealthCheckFailed");
        self.shelf = Some(power_on(&self.recipe, &self.lab, &self.network));
        self.shelf().run(self.recipe.import);
        self.start_agent();
        for volume in mounted {
            self.write(volume, "p");
            assert!(self.files(volume).ends_with("k p"));
        }
        self.lab.await_ready(AGENT);
        let host = Host::connect(&self.publication(&raw), &host_nqn("other").unwrap()).unwrap();
        assert!(host.read(32 * MIB..32 * MIB + (64 << 10)).unwrap() == data);
        assert!(is_refused(&self.publication(&raw), &host_nqn("guest").unwrap()));
        drop(host);
        self.remove(&raw);
    }

    fn a_store_that_does_not_match_its_agent_is_not_used(&self, backend: &Value, reason: &str) {
        self.lab.apply(&pillar("PillarStore", "odd", &json!({"agentRef": "shelf", "backend": backend})));
        self.lab.await_reason("pillarstores/odd", "PoolDiscovered", reason);
        let parameters = [(&*format!("{PREFIX}/store-ref"), "odd"), (&*format!("{PREFIX}/protocol-ref"), "nvme")];
        let refusal = self.controller.csi.create(creation("odd", BLOCK, MIB, &parameters)).unwrap_err();
        assert!(refusal.code() == Code::FailedPrecondition && refusal.message().contains("not ready"), "{refusal}");
        self.lab.kubectl("delete pillarstore odd");
    }
}

fn overrides_apply_from_the_store_to_the_claim(scene: &Scene) {
    let request = || creation("tuned", "ext4", 64 * MIB, &[]);
    for (document, text, words) in [
        ("backend", "lvm: {volumeGroup: other}", "lvm.volumeGroup: it is structural"),
        ("filesystem", "mkfsOptions: [-L, '$(reboot)']", "mkfsOptions has"),
    ] {
        let refusal = scene.create("linear", request(), &[(document, text)]).unwrap_err();
        assert!(refusal.code() == Code::InvalidArgument && refusal.message().contains(words), "{refusal}");
    }
    let documents = [
        ("backend", "lvm: {provisioningMode: thin}"),
        ("protocol", "nvmeofTcp: {maxQueueSize: 32}"),
        ("filesystem", "mountOptions: [nodiratime]"),
    ];
    let volume = scene.create("linear", request(), &documents).unwrap();
    scene.mount(&volume);
    assert_eq!(scene.shelf().run("lvs --noheadings -o pool_lv data/tuned 2>/dev/null"), "thin");
    let seen = scene.worker.run(&format!(
        "findmnt -no OPTIONS {0}; blkid -p $(findmnt -no SOURCE {0}); it=$(grep -lxF {1} /sys/class/nvme/*/subsysnqn); \
         echo depth $(<${{it%/*}}/sqsize) delay $(<${{it%/*}}/reconnect_delay)",
        volume.pod_path(),
        text(&scene.publication(&volume)["nqn"])
    ));
    assert!(
        ["nodiratime", "LABEL=\"classy\"", "depth 31 delay 2"].iter().all(|it| seen.contains(it))
            && !seen.contains("noatime"),
        "{seen}"
    );
    scene.remove(&volume);
}

fn no_volume_shows_or_takes_what_is_not_its_own(scene: &Scene) {
    let first = scene.create("linear", creation("first", BLOCK, 8 * MIB, &[]), &[]).unwrap();
    scene.host(&first).write(0, &noise(3, 8 * MIB)).unwrap();
    let extents = |name| scene.shelf().run(&format!("lvs --noheadings -o seg_pe_ranges data/{name} 2>/dev/null"));
    let before = extents("first");
    scene.remove(&first);
    let second = scene.create("linear", creation("second", BLOCK, 4 * MIB, &[]), &[]).unwrap();
    scene.controller.csi.grow(&second, 8 * MIB).unwrap();
    assert_eq!(extents("second"), before);
    assert!(scene.host(&second).read(0..8 * MIB).unwrap().iter().all(|byte| *byte == 0));
    scene.remove(&second);

    let refusal = scene.create("linear", creation("theirs", BLOCK, 4 * MIB, &[]), &[]).unwrap_err();
    assert!(refusal.message().contains("was not made by Varve"), "{refusal}");
    let refusal = scene.create("linear", creation("huge", BLOCK, 8192 * MIB, &[]), &[]).unwrap_err();
    assert_eq!(refusal.code(), Code::ResourceExhausted, "{refusal}");
}

/// A node plugin's certificate is on every worker.
fn only_an_admin_may_call(scene: &Scene) {
    let flags = plugin_flags(&scene.lab, "node");
    let parameters = [(&*format!("{PREFIX}/storage-class"), "linear")];
    let refusal =
        Controller::start(&scene.lab, "worker", &flags).csi.create(creation("barred", BLOCK, MIB, &parameters));
    assert!(refusal.as_ref().is_err_and(|it| it.message().contains("an admin's certificate")), "{refusal:?}");
}

/// LVM reads every disk, and so would wait for a volume that waits for the agent.
fn an_agent_starts_beside_a_volume_of_its_own(scene: &Scene) {
    let volume = scene.create("thin", creation("near", BLOCK, 8 * MIB, &[]), &[]).unwrap();
    scene.controller.csi.attach(&volume, "other").unwrap();
    scene.shelf().run(&format!(
        "modprobe nvme-tcp; nvme connect -t tcp -a {SHELF} -s 4421 -n {} -q {} -c 1 -l -1; until [[ -b /dev/nvme0n1 ]]; do sleep 0.2; done",
        text(&scene.publication(&volume)["nqn"]),
        host_nqn("other").unwrap()
    ));
    scene.shelf().kill("agent");
    scene.start_agent();
    scene.shelf().run("timeout 300 dd if=/dev/nvme0n1 of=/dev/null bs=4k count=1 iflag=direct; nvme disconnect-all");
    retry("detaching", || scene.controller.csi.detach(&volume, ""));
    scene.remove(&volume);
}

fn lvm(mode: &str) -> Value {
    json!({"lvm": {"volumeGroup": "data", "thinPool": "thin", "provisioningMode": mode}})
}

fn start_with_lvm() -> Option<Scene> {
    const LAB: &str = "the LVM lab";
    let recipe = Recipe {
        kernel: "linux-image-6.12-amd64",
        load: "modprobe dm_thin_pool".into(),
        make: "export DM_DISABLE_UDEV=1; vgcreate data /dev/vda; lvcreate -L 1G -T data/thin; lvcreate -L 4M -n theirs data",
        import: "DM_DISABLE_UDEV=1 vgchange -ay data",
        backends: json!([{"lvm": {"volumeGroup": "data", "thinPool": "thin"}}]),
    };
    can_run(LAB, &["lvm", "thin_check"], "/proc/self").then(|| Scene::start(LAB, recipe))?
}

#[test]
#[ignore = "needs VARVE_CSI_TOOLS"]
fn upstream_csi_sanity_passes() {
    program("csi-sanity");
    let mut scene = start_with_lvm().unwrap();
    scene.declare("thin", &lvm("thin"), &json!({}));
    let flags = format!("--node guest --controller varve {}", plugin_flags(&scene.lab, "controller"));
    scene.worker.restart_plugin_as(&scene.lab, "varve-csi-controller", &flags);
    run_csi_sanity(&scene.worker, &scene.lab.get("storageclasses/thin")["parameters"], &json!({}));
    assert_eq!(scene.shelf().run("lvs --noheadings -o lv_name data 2>/dev/null | xargs"), "theirs thin");
}

#[test]
fn lvm_volumes_go_from_creation_to_a_mounted_filesystem() {
    let Some(mut scene) = start_with_lvm() else { return };
    let filesystem = json!({"mkfsOptions": ["-L", "classy"], "mountOptions": ["noatime"]});
    let overrides = json!({"protocol": {"nvmeofTcp": {"maxQueueSize": 64, "reconnectDelay": 2}}});
    scene.declare("linear", &lvm("linear"), &json!({"filesystem": filesystem, "overrides": overrides}));
    scene.declare("thin", &lvm("thin"), &json!({"filesystem": {"fsType": "xfs"}}));
    assert_eq!(scene.lab.get("pillarstores/thin")["status"]["capacity"]["total"], "1Gi");
    for (group, reason) in [("data", "BackendLayoutMismatch"), ("none", "PoolNotFound")] {
        scene.a_store_that_does_not_match_its_agent_is_not_used(&json!({"lvm": {"volumeGroup": group}}), reason);
    }

    let [linear, thin] =
        [("linear", "ext4"), ("thin", "xfs")].map(|(class, form)| scene.a_filesystem_is_made_and_grown(class, form));
    let kinds = "lvs --noheadings -o segtype data/linear-1 data/thin-1 2>/dev/null | sort -u | xargs";
    assert_eq!(scene.shelf().run(kinds), "linear thin");
    scene.copies_keep_their_moment("thin", &thin);
    let refusal = scene.create("linear", cloning("none", 400 * MIB, &linear), &[]).unwrap_err();
    assert!(refusal.message().contains("only thin volumes have snapshots"), "{refusal}");
    overrides_apply_from_the_store_to_the_claim(&scene);
    no_volume_shows_or_takes_what_is_not_its_own(&scene);
    only_an_admin_may_call(&scene);
    scene.only_the_attached_worker_gets_in_and_a_discard_frees_space(
        "thin",
        "lvs --noheadings -o data_percent data/raw 2>/dev/null",
    );
    an_agent_starts_beside_a_volume_of_its_own(&scene);
    scene.exports_return_after_a_kill_and_after_a_power_cut("thin", &[&linear, &thin]);

    scene.lab.kubectl("delete pillaragent shelf --wait=false");
    assert!(scene.lab.await_reason(AGENT, "Ready", "DeletionBlocked").contains("PillarStore"));
    [linear, thin].iter().for_each(|volume| scene.remove(volume));
    assert_eq!(scene.shelf().run("lvs --noheadings -o lv_name data 2>/dev/null | xargs"), "theirs thin");
    assert_eq!(condition(&scene.lab.get("pillarprotocols/nvme"), "Ready")["status"], "True");
}

#[test]
#[ignore = "needs ZFS's modules, which `make zfs` builds"]
fn zfs_volumes_go_from_creation_to_a_mounted_filesystem() {
    const KERNEL: &str = "linux-image-amd64";
    let tools = format!("{}/zfs", std::env::var("VARVE_CACHE").unwrap());
    crate::tool(&format!("{ROOT}/tests/lab/guest-run"), &["-k", KERNEL, "-f"]);
    let recipe = Recipe {
        kernel: KERNEL,
        load: format!("{ROOT}/tests/lab/zfs-up {tools}"),
        make: "echo , | sfdisk -q /dev/vda; zpool create -m none tank /dev/vda1; zfs create tank/k8s; zfs create -V 4M tank/k8s/theirs",
        import: "zpool import -f -d /dev tank",
        backends: json!([{"zfs": {"pool": "tank", "parentDataset": "k8s"}}]),
    };
    let Some(mut scene) = Scene::start("the ZFS lab", recipe) else { return };
    let properties = json!({"compression": "lz4", "volblocksize": "16K"});
    let overrides = json!({"backend": {"zfs": {"properties": {"logbias": "throughput"}}}});
    scene.declare(
        "zfs",
        &json!({"zfs": {"pool": "tank", "parentDataset": "k8s", "properties": properties}}),
        &json!({"overrides": overrides}),
    );
    scene.a_store_that_does_not_match_its_agent_is_not_used(&json!({"zfs": {"pool": "tank"}}), "BackendLayoutMismatch");

    let volume = scene.a_filesystem_is_made_and_grown("zfs", "ext4");
    scene.copies_keep_their_moment("zfs", &volume);
    let documents = [("backend", "zfs: {properties: {compression: zstd}}")];
    let tuned = scene.create("zfs", cloning("tuned", 400 * MIB, &volume), &documents).unwrap();
    assert_eq!(
        scene.shelf().run("zfs list -Ho compression,volblocksize,logbias tank/k8s/tuned"),
        "zstd\t16K\tthroughput"
    );
    let refusal = scene.create("zfs", creation("theirs", BLOCK, 4 * MIB, &[]), &[]).unwrap_err();
    assert!(refusal.message().contains("was not made by Varve"), "{refusal}");
    scene.only_the_attached_worker_gets_in_and_a_discard_frees_space(
        "zfs",
        "zpool sync; zfs list -Hpo referenced tank/k8s/raw",
    );
    scene.exports_return_after_a_kill_and_after_a_power_cut("zfs", &[&volume]);

    // A clone outlives its source, and takes along what was kept for it.
    scene.remove(&volume);
    scene.mount(&tuned);
    assert_eq!(scene.files(&tuned), "a b");
    scene.remove(&tuned);
    assert_eq!(scene.shelf().run("zfs list -Ho name -t volume,snapshot"), "tank/k8s/theirs");
}
