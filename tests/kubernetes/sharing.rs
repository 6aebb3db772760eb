//! A shared filesystem on three guests: Linux's nfsd and NFS client, behind a Service that the real kube-proxy routes.

use std::thread;

use serde_json::{Value, json};
use varve_crds::nfs_export::server_nqn;
use varve_csi::v1::volume_capability::access_mode::Mode;

use super::{
    csi::{Csi, Volume, creation, retry},
    guest_shell::GuestShell,
    guest_worker::GuestWorker,
    lab::text,
    operator::Operator,
    rig::{Controller, Rig},
};
use crate::{
    can_run,
    guest::can_boot,
    harness::{MIB, number, wait_until},
    host::is_refused,
};

const SIZE_BYTES: u64 = 320 * MIB;
const MACHINES: [(&str, &str); 3] = [("worker-1", "10.77.0.2"), ("worker-2", "10.77.0.3"), ("worker-3", "10.77.0.4")];

/// Registers it as the kubelet would, and starts what else a worker runs.
fn enlist(rig: &Rig, name: &str, shell: GuestShell) -> GuestWorker {
    let address = shell.address;
    // The address on the loopback is the one that kube-proxy gives to what the worker sends to itself.
    shell.run(&format!("hostname {name}; ip address add 192.0.2.1/32 dev lo; ip route add default via 10.77.0.1"));
    let addresses = json!([{"type": "InternalIP", "address": address}]);
    rig.lab.merge(&format!("nodes/{name}/status"), &json!({"status": {"addresses": addresses}}));
    rig.lab.merge(&format!("nodes/{name}"), &json!({"metadata": {"labels": {"topology.varve.io/worker": name}}}));
    let (flags, kubeconfig) =
        ("--proxy-mode nftables --cluster-cidr 10.244.0.0/16", rig.lab.file("lab/admin.kubeconfig"));
    shell.run("modprobe -a nft_chain_nat nft_nat nft_masq nft_ct nft_numgen nft_reject_ipv4 nft_fib_ipv4 nf_conntrack_netlink");
    shell.start("proxy", &format!("kube-proxy {flags} --kubeconfig {}", kubeconfig.display()));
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

impl<'a> Scene<'a> {
    fn mount(rig: &'a Rig, controller: &'a Csi, form: &str, [direct, plain]: [&'a GuestWorker; 2]) -> Self {
        let volume = controller.create(creation(form, form, SIZE_BYTES, &[])).unwrap();
        let volume = Volume { mode: Mode::MultiNodeMultiWriter, ..volume };
        for (worker, name) in [(direct, "worker-2"), (plain, "worker-3")] {
            retry("attaching", || controller.attach(&volume, name));
            retry("staging", || worker.csi.stage(&volume));
            worker.mount(&volume);
        }
        let export = format!("nfsexports/nfs-{}", text(&rig.site.show(form)["id"]));
        let scene = Self { rig, controller, volume, export, direct, plain };
        let status = scene.status();
        assert_eq!(
            [&status["mdsNodeName"], &status["allowedClients"]],
            [&json!("worker-1"), &json!(["10.77.0.3", "10.77.0.4"])]
        );
        scene
    }

    fn status(&self) -> Value {
        self.rig.lab.get(&self.export)["status"].take()
    }

    fn run(&self, worker: &GuestWorker, script: &str) -> String {
        worker.run(&format!("cd {}; {script}", self.volume.pod_path()))
    }

    /// The bytes that the worker has written to volumes itself, and those that it has sent to servers.
    fn written(&self, worker: &GuestWorker) -> [u64; 2] {
        let script = "shopt -s nullglob; awk '{n += $7} END {print n * 512}' /dev/null /sys/block/nvme*c*n*/stat; \
            awk '$1 == \"WRITE:\" {n += $5} END {print n}' /proc/self/mountstats";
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
                 ((++n)) && echo $n | dd of={name}.log oflag=append conv=notrunc,fsync status=none; \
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

    /// `before` is its status from when that server was alive.
    fn the_server_is_fenced_before_the_export_moves(&self, before: &Value) {
        self.rig.lab.await_object(&self.export, "has moved", |it| {
            it["status"]["mdsNodeName"].is_string() && it["status"]["tenure"] != before["tenure"]
        });
        assert!(self.shuts_out_the_server(before));
        let after = self.rig.lab.await_phase(&self.export, "Ready")["status"].take();
        assert_eq!([&after["mdsNodeName"], &after["serviceAddress"]], [&json!("worker-3"), &before["serviceAddress"]]);
    }

    fn shuts_out_the_server(&self, status: &Value) -> bool {
        let nqn = server_nqn(text(&status["mdsNodeName"]), number(&status["tenure"]));
        is_refused(&self.rig.site.show(&self.volume.name), &nqn)
    }

    fn unmount(&self) {
        for (worker, name) in [(self.direct, "worker-2"), (self.plain, "worker-3")] {
            retry("unmounting", || worker.csi.unpublish(&self.volume).and_then(|()| worker.csi.unstage(&self.volume)));
            self.controller.detach(&self.volume, name).unwrap();
        }
        wait_until("its server has let go", || self.rig.site.show(&self.volume.name)["hosts"] == json!([]));
    }

    fn it_is_sound_and_one_worker_can_have_it_alone(&self, form: &str, check: &str) {
        let alone = Volume { form: form.into(), mode: Mode::SingleNodeWriter, ..self.volume.clone() };
        retry("attaching", || self.controller.attach(&alone, "worker-2"));
        self.direct.mount(&alone);
        self.run(self.direct, "for it in a b c d; do md5sum <$it | cmp - $it.md5; done; cp a e; sync e");
        self.direct.csi.unpublish(&alone).unwrap();
        self.direct.run(&format!("it=$(findmnt -no SOURCE {0}); umount {0}; {check} $it", alone.staging_path()));
        self.direct.unmount(&alone);
        self.controller.detach(&alone, "worker-2").unwrap();
        retry("deleting", || self.controller.delete(&alone));
        assert_eq!(self.rig.lab.get(&self.export), Value::Null);
        self.rig.lab.await_gone(&self.export.replace("nfsexports", "services"));
    }
}

#[test]
fn two_guests_share_a_filesystem_through_the_death_of_its_server() {
    const LAB: &str = "the shared filesystem's lab";
    let can_start = can_boot(LAB) && can_run(LAB, &["kube-proxy", "nft"], "/proc/self");
    let Some(rig) = can_start.then(|| Rig::start(LAB)).flatten() else { return };
    let _operator = Operator::start(&rig.lab, "only");
    rig.declare_the_site();
    let controller = Controller::start(&rig.lab, "controller", &format!("--exports varve {}", rig.access_of("ops")));
    let shells = thread::scope(|scope| {
        let network = &rig.site.network;
        let booting =
            MACHINES.map(|(name, address)| (name, scope.spawn(move || GuestShell::boot(network, address, &[]))));
        booting.map(|(name, shell)| (name, shell.join().unwrap()))
    });
    let [server, direct, plain] = shells.map(|(name, shell)| enlist(&rig, name, shell));
    plain.run("mkdir -p /etc/modprobe.d; echo install blocklayoutdriver false >/etc/modprobe.d/plain.conf");

    rig.lab.kubectl("cordon worker-2 worker-3");
    let both = ["ext4", "pnfs"].map(|form| Scene::mount(&rig, &controller.csi, form, [&direct, &plain]));
    let ([usual, with_layouts], before) = (&both, both.each_ref().map(Scene::status));
    let mount = format!(
        "mkdir /run/other; modprobe nfsv4; timeout 5 mount -i -t nfs4 -o vers=4.1,soft,timeo=10,retrans=1,addr={0} {0}:/ /run/other",
        text(&before[0]["serviceAddress"])
    );
    assert!(server.try_run(&mount).is_err(), "a worker to which it is not attached has mounted it");

    let went_straight = both.each_ref().map(|scene| [scene.write(&direct, "a"), scene.write(&plain, "b")]);
    assert_eq!(went_straight, [[false, false], [true, false]]);
    for (scene, before) in both.iter().zip(&before) {
        scene.each_reads_every_file(&["a", "b"]);
        scene.under_load(|| scene.it_grows_in_use());
        assert!(!scene.shuts_out_the_server(before));
    }
    let hold = "exec 9>lock; flock 9; sleep inf &>/run/output & echo $! >/run/holder.pid";
    usual.run(&direct, hold);
    assert!(usual.is_locked(&plain));

    // A client has to serve them next, and the other is to keep its layouts.
    rig.lab.kubectl("uncordon worker-3");
    usual.under_load(|| {
        drop(server);
        both.iter().zip(&before).for_each(|(scene, before)| scene.the_server_is_fenced_before_the_export_moves(before));
    });
    assert!(usual.is_locked(&plain));
    direct.kill("holder");
    wait_until("layouts are used again", || with_layouts.write(&direct, "c"));
    usual.write(&direct, "c");
    both.iter().for_each(|scene| _ = scene.write(&plain, "d"));
    usual.under_load(|| {
        plain.kill_plugin();
        plain.start_plugin();
    });
    for scene in &both {
        scene.each_reads_every_file(&["a", "b", "c", "d"]);
        scene.unmount();
    }
    wait_until("nothing is left in the server's kernel", || plain.paths().is_empty());
    usual.it_is_sound_and_one_worker_can_have_it_alone("ext4", "e2fsck -fn");
    with_layouts.it_is_sound_and_one_worker_can_have_it_alone("xfs", "xfs_repair -n");
}
