//! A shared filesystem on three guests: Linux's nfsd and NFS client, behind a Service that the real kube-proxy routes.

use std::{
    fs::{self, File},
    process::Command,
    thread,
};

use serde_json::{Value, json};
use varve_crds::nfs_export::server_nqn;
use varve_csi::v1::volume_capability::access_mode::Mode;

use super::{
    csi::{Csi, Volume, creation, retry},
    guest_shell::GuestShell,
    guest_worker::GuestWorker,
    lab::{Lab, text},
    operator::Operator,
    rig::{Controller, Rig},
};
use crate::{
    can_run,
    guest::can_boot,
    harness::{MIB, number, wait_until},
    host::is_refused,
    site::Daemon,
};

const SIZE_BYTES: u64 = 320 * MIB;
const MACHINES: [(&str, &str); 3] = [("worker-1", "10.77.0.2"), ("worker-2", "10.77.0.3"), ("worker-3", "10.77.0.4")];
/// Whatever is not for this machine goes through the hub, so that kube-proxy's rules see both directions.
const ROUTES: &str = "sysctl -qw net.ipv4.conf.{all,eth0}.accept_redirects=0; \
    for it in 10.96.0.0/16 10.77.0.{2,3,4}; do ip route add $it via 10.77.0.1; done";

/// In the hub's network namespace.
fn route_services(lab: &Lab) -> Daemon {
    fs::write("/proc/sys/net/ipv4/ip_forward", "1").unwrap();
    let mut command = Command::new("kube-proxy");
    command.args(
        "--proxy-mode nftables --conntrack-max-per-core 0 --oom-score-adj 0 --hostname-override guest".split(' '),
    );
    command.arg("--kubeconfig").arg(lab.file("lab/admin.kubeconfig"));
    Daemon(command.stderr(File::create(lab.file("proxy.log")).unwrap()).spawn().unwrap())
}

/// Registers it as the kubelet would.
fn boot(rig: &Rig, (name, address): (&str, &'static str)) -> GuestWorker {
    let shell = GuestShell::boot(&rig.site.network, address, &[]);
    shell.run(&format!("hostname {name}; {ROUTES}"));
    let addresses = json!([{"type": "InternalIP", "address": address}]);
    rig.lab.merge(&format!("nodes/{name}/status"), &json!({"status": {"addresses": addresses}}));
    rig.lab.merge(&format!("nodes/{name}"), &json!({"metadata": {"labels": {"topology.varve.io/worker": name}}}));
    GuestWorker::on(
        shell,
        &rig.lab,
        "varve-csi-node",
        &format!("--node {name} --exports varve {}", rig.access_of("host")),
    )
}

struct Scene<'a> {
    rig: &'a Rig,
    controller: &'a Csi,
    volume: Volume,
    export: String,
    /// One has the kernel module for layouts, and the other not.
    direct: &'a GuestWorker,
    plain: &'a GuestWorker,
}

impl Scene<'_> {
    fn status(&self) -> Value {
        self.rig.lab.get(&self.export)["status"].take()
    }

    fn run(&self, worker: &GuestWorker, script: &str) -> String {
        worker.run(&format!("cd {}; {script}", self.volume.pod_path()))
    }

    /// The bytes that the worker has written to the volume itself, and those that it has sent to the server.
    fn written(&self, worker: &GuestWorker) -> [u64; 2] {
        let script = "shopt -s nullglob; awk '{n += $7} END {print n * 512}' /dev/null /sys/block/nvme*c*n*/stat; \
            awk '$1 == \"WRITE:\" {print $5; exit}' /proc/self/mountstats";
        worker.run(script).lines().map(|line| line.parse().unwrap()).collect::<Vec<_>>().try_into().unwrap()
    }

    /// Returns whether the data went straight to the volume.
    fn write(&self, worker: &GuestWorker, file: &str) -> bool {
        let [straight, sent] = self.written(worker);
        self.run(worker, &format!("head -c 2M /dev/urandom >/run/data; dd if=/run/data of={file} bs=1M conv=fsync; md5sum </run/data >{file}.md5"));
        let after = self.written(worker);
        after[0] - straight >= 2 * MIB && after[1] - sent < MIB
    }

    fn each_reads_every_file(&self, files: &[&str]) {
        for worker in [self.direct, self.plain] {
            let script = format!(
                "echo 3 >/proc/sys/vm/drop_caches; for it in {}; do md5sum <$it | cmp - $it.md5; done",
                files.join(" ")
            );
            self.run(worker, &script);
        }
    }

    fn is_locked(&self, worker: &GuestWorker) -> bool {
        self.run(worker, "flock -n -E 7 lock true && echo free || echo $?") == "7"
    }

    fn it_grows_in_use(&self) {
        let before = self.plain.csi.stats(&self.volume).0;
        retry("growing", || self.controller.grow(&self.volume, 2 * SIZE_BYTES));
        for worker in [self.direct, self.plain] {
            worker.csi.expand(&self.volume, 2 * SIZE_BYTES).unwrap();
            assert!(worker.csi.stats(&self.volume).0 > before + SIZE_BYTES * 9 / 10);
        }
    }

    /// Both clients append numbered lines throughout, and none may fail or be lost.
    fn under_load(&self, events: impl FnOnce()) {
        let clients = [(self.direct, "direct"), (self.plain, "plain")];
        let progress = |worker: &GuestWorker| {
            worker.run("[[ ! -e /run/ended ]]; wc -l </run/acknowledged").parse::<u64>().unwrap()
        };
        let advances = || {
            for (worker, _) in clients {
                let before = progress(worker);
                wait_until("the load advances", || progress(worker) > before + 3);
            }
        };
        for (worker, name) in clients {
            let script = format!(
                "rm -f {name}.log /run/stop /run/ended; : >/run/acknowledged; (while [[ ! -e /run/stop ]] && \
                 echo $((++n)) | dd of={name}.log oflag=append conv=notrunc,fsync status=none; \
                 do echo $n >>/run/acknowledged; sleep 0.2; done; : >/run/ended) &>/run/output &"
            );
            self.run(worker, &format!("{script} :"));
        }
        advances();
        events();
        advances();
        for ((worker, name), (other, _)) in clients.into_iter().zip(clients.into_iter().rev()) {
            let acknowledged =
                worker.run(": >/run/stop; until [[ -e /run/ended ]]; do sleep 0.2; done; cat /run/acknowledged");
            assert_eq!(self.run(other, &format!("cat {name}.log")), acknowledged);
        }
    }

    fn the_server_is_fenced_before_the_export_moves(&self, server: GuestWorker) {
        let before = self.status();
        let nqn = server_nqn(text(&before["mdsNodeName"]), number(&before["tenure"]));
        assert!(!is_refused(&self.rig.site.show(&self.volume.name), &nqn));
        drop(server);
        self.rig.lab.await_object(&self.export, "has moved", |it| {
            it["status"]["mdsNodeName"].is_string() && it["status"]["tenure"] != before["tenure"]
        });
        assert!(is_refused(&self.rig.site.show(&self.volume.name), &nqn));
        let after = self.rig.lab.await_phase(&self.export, "Ready")["status"].take();
        assert_ne!(after["mdsNodeName"], before["mdsNodeName"]);
        assert_eq!(after["serviceAddress"], before["serviceAddress"]);
    }
}

#[test]
fn two_guests_share_a_filesystem_through_the_death_of_its_server() {
    const LAB: &str = "the shared filesystem's lab";
    let can_start = can_boot(LAB) && can_run(LAB, &["kube-proxy", "nft"], "/proc/self");
    let Some(rig) = can_start.then(|| Rig::start(LAB)).flatten() else { return };
    let (_operator, _proxy) = (Operator::start(&rig.lab, "only"), route_services(&rig.lab));
    rig.declare_the_site();
    let controller = Controller::start(&rig.lab, "only", &format!("--exports varve {}", rig.access_of("ops")));
    let [server, direct, plain] = thread::scope(|scope| {
        MACHINES
            .map(|machine| {
                scope.spawn({
                    let rig = &rig;
                    move || boot(rig, machine)
                })
            })
            .map(|it| it.join().unwrap())
    });
    plain.run("mkdir -p /etc/modprobe.d; echo install blocklayoutdriver false >/etc/modprobe.d/plain.conf");

    let volume = controller.csi.create(creation("shared", "pnfs", SIZE_BYTES, &[])).unwrap();
    let volume = Volume { mode: Mode::MultiNodeMultiWriter, ..volume };
    for (worker, name) in [(&direct, "worker-2"), (&plain, "worker-3")] {
        retry("attaching", || controller.csi.attach(&volume, name));
        retry("staging", || worker.csi.stage(&volume));
        worker.mount(&volume);
    }
    let export = format!("nfsexports/nfs-{}", text(&rig.site.show("shared")["id"]));
    let scene = Scene { rig: &rig, controller: &controller.csi, volume, export, direct: &direct, plain: &plain };
    let status = scene.status();
    assert_eq!(
        [&status["mdsNodeName"], &status["allowedClients"]],
        [&json!("worker-1"), &json!(["10.77.0.3", "10.77.0.4"])]
    );
    let stranger = format!(
        "mkdir /run/other; timeout 20 mount -i -t nfs4 -o vers=4.1,soft,timeo=10,retrans=1,addr={0} {0}:/ /run/other",
        text(&status["serviceAddress"])
    );
    assert!(server.try_run(&stranger).is_err(), "a worker to which it is not attached has mounted it");

    assert!(scene.write(&direct, "a"), "no layout was used");
    assert!(!scene.write(&plain, "b"));
    scene.each_reads_every_file(&["a", "b"]);
    scene.run(&direct, "flock lock sh -c ': >/run/locked; exec sleep inf' &>/run/output & until [[ -e /run/locked ]]; do sleep 0.2; done");
    assert!(scene.is_locked(&plain));
    scene.under_load(|| scene.it_grows_in_use());

    // A client has to serve it next, and the other is to keep its layouts.
    rig.lab.kubectl("cordon worker-2");
    scene.under_load(|| scene.the_server_is_fenced_before_the_export_moves(server));
    assert!(scene.is_locked(&plain));
    wait_until("layouts are used again", || scene.write(&direct, "c"));
    scene.write(&plain, "d");
    scene.each_reads_every_file(&["a", "b", "c", "d"]);

    scene.under_load(|| {
        plain.kill_plugin();
        plain.start_plugin();
    });
    scene.each_reads_every_file(&["a", "b", "c", "d"]);

    direct.run(&format!("fuser -k {}/lock", scene.volume.pod_path()));
    for (worker, name) in [(&direct, "worker-2"), (&plain, "worker-3")] {
        retry("unmounting", || worker.csi.unpublish(&scene.volume).and_then(|()| worker.csi.unstage(&scene.volume)));
        controller.csi.detach(&scene.volume, name).unwrap();
    }
    wait_until("its server has let go", || rig.site.show("shared")["hosts"] == json!([]) && plain.paths().is_empty());

    // What was shared is a sound filesystem, which one worker can have to itself.
    let alone = Volume { form: "xfs".into(), mode: Mode::SingleNodeWriter, ..scene.volume.clone() };
    retry("attaching", || controller.csi.attach(&alone, "worker-2"));
    direct.mount(&alone);
    scene.run(&direct, "for it in a b c d; do md5sum <$it | cmp - $it.md5; done; cp a e; sync e");
    direct.csi.unpublish(&alone).unwrap();
    direct.run(&format!("it=$(findmnt -no SOURCE {0}); umount {0}; xfs_repair -n $it", alone.staging_path()));
    direct.unmount(&alone);
    controller.csi.detach(&alone, "worker-2").unwrap();
    retry("deleting", || controller.csi.delete(&alone));
    assert_eq!(rig.lab.get(&scene.export), Value::Null);
    rig.lab.await_gone(&scene.export.replace("nfsexports", "services"));
}
