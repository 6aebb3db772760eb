//! The CSI node plugin on Linux's nvme-tcp driver, and the ways in which such plugins have failed their users.

use std::{fs::File, os::unix::fs::FileExt, thread};

use nix::sys::signal::Signal;
use tonic::Code;
use varve_csi::{host_nqn, v1::volume_capability::access_mode::Mode};

use super::{
    csi::{BLOCK, Csi, Volume, cloning, creation, restoration, retry},
    guest_worker::GuestWorker,
    rig::Rig,
};
use crate::{
    guest::can_boot,
    harness::{MIB, number, wait_until},
    host::{Host, noise},
};

const SIZE_BYTES: u64 = 320 * MIB;

struct Scene<'a> {
    rig: &'a Rig,
    controller: &'a Csi,
    worker: &'a GuestWorker,
}

/// A new volume that is attached to the guest.
fn attached(controller: &Csi, name: &str, form: &str, parameters: &[(&str, &str)]) -> Volume {
    let volume = controller.create(creation(name, form, SIZE_BYTES, parameters)).unwrap();
    retry("attaching", || controller.attach(&volume, "guest"));
    volume
}

/// The file on it, or the device itself.
fn data_path(volume: &Volume) -> String {
    if volume.form == BLOCK { volume.pod_path() } else { format!("{}/data", volume.pod_path()) }
}

fn write(volume: &Volume) -> String {
    format!("dd if=/bin/bash of={} bs=64k count=8 oflag=direct conv=fsync", data_path(volume))
}

fn compare(volume: &Volume) -> String {
    format!("cmp -n 512K /bin/bash {}", data_path(volume))
}

impl Scene<'_> {
    fn host(&self, volume: &Volume, worker: &str) -> Host {
        Host::connect(&self.rig.site.show(&volume.name), &host_nqn(worker).unwrap()).unwrap()
    }

    fn a_volume_is_staged_published_grown_and_taken_away(&self, form: &str) {
        let Self { rig, controller, worker } = self;
        let volume = attached(controller, form, form, &[("mkfs_options", "-L named")]);
        // Each call is safe to repeat.
        (0..2).for_each(|_| worker.mount(&volume));
        worker.await_right_paths(rig, &volume);
        worker.run(&write(&volume));
        if form != BLOCK {
            let mount = worker
                .run(&format!("findmnt -no FSTYPE,OPTIONS {0}; blkid -p $(findmnt -no SOURCE {0})", volume.pod_path()));
            assert!(
                mount.starts_with(form) && mount.contains("noatime") && mount.contains("LABEL=\"named\""),
                "{mount}"
            );
        }
        let (before, trouble) = worker.csi.stats(&volume);
        assert!((SIZE_BYTES * 3 / 4..=SIZE_BYTES).contains(&before) && trouble.is_none(), "{before} {trouble:?}");
        controller.grow(&volume, 2 * SIZE_BYTES).and_then(|()| worker.csi.expand(&volume, 2 * SIZE_BYTES)).unwrap();
        assert!(worker.csi.stats(&volume).0 > before + SIZE_BYTES * 9 / 10);
        if form == "xfs" {
            self.a_larger_clone_mounts_beside(&volume, 3 * SIZE_BYTES);
        }
        (0..2).for_each(|_| worker.unmount(&volume));

        worker.csi.stage(&volume).and_then(|()| worker.csi.publish(&volume, true)).unwrap();
        worker.run(&compare(&volume));
        assert!(worker.try_run(&write(&volume)).is_err(), "a read-only {form} volume took a write");
        worker.unmount(&volume);
    }

    fn a_volume_is_mounted_from_its_replica(&self) {
        let Self { rig: Rig { site, .. }, controller, worker } = self;
        let volume = attached(controller, "moving", "xfs", &[("cluster_id", "main")]);
        for line in [
            "pair set near --with standby",
            "replication policy set hourly --pair near --interval 1h",
            "replication enable moving --policy hourly",
        ] {
            site.json(line);
        }
        worker.mount(&volume);
        worker.run(&write(&volume));
        let take_away = || {
            worker.csi.unpublish(&volume).and_then(|()| worker.csi.unstage(&volume)).unwrap();
            controller.detach(&volume, "guest").unwrap();
        };
        take_away();
        site.json("replication migrate moving --timeout 600");
        retry("attaching", || controller.attach(&volume, "guest"));
        worker.mount(&volume);
        worker.run(&compare(&volume));
        let nqn = site.json("volume show moving --cluster standby")["nqn"].as_str().unwrap().to_owned();
        let has_path = || worker.try_run(&format!("grep -qxF {nqn} /sys/class/nvme/*/subsysnqn")).is_ok();
        assert!(has_path());
        take_away();
        assert!(!has_path());
    }

    fn a_larger_clone_mounts_beside(&self, source: &Volume, bytes: u64) {
        let Self { controller, worker, .. } = self;
        let clone = controller.create(cloning("clone", bytes, source)).unwrap();
        retry("attaching", || controller.attach(&clone, "guest"));
        worker.mount(&clone);
        worker.run(&compare(&clone));
        assert!(worker.csi.stats(&clone).0 > worker.csi.stats(source).0 + SIZE_BYTES * 3 / 4);
        worker.csi.unpublish(&clone).and_then(|()| worker.csi.unstage(&clone)).unwrap();
        controller.detach(&clone, "guest").and_then(|()| controller.delete(&clone)).unwrap();
    }

    fn a_late_device_node_or_a_damaged_superblock_leads_to_no_format(&self) {
        let (worker, volume) = (self.worker, attached(self.controller, "damaged", "ext4", &[]));
        worker.mount(&volume);
        worker.run(&write(&volume));
        worker.csi.unpublish(&volume).unwrap();
        // For a while, the device's name is that of one that reads as zeros.
        worker.run(&format!(
            "umount {}; it=$(echo /dev/nvme*n1); mv $it /dev/late; mknod $it c 1 5; \
             (sleep 3; mv /dev/late $it) &>/dev/null &",
            volume.staging_path()
        ));
        worker.mount(&volume);
        worker.run(&compare(&volume));
        worker.unmount(&volume);

        let whole = self.host(&volume, "guest").read(0..4 * MIB).unwrap();
        // A backup superblock tells of the filesystem at first, and in the end only the record does.
        for (lost_bytes, words) in [(4096, "mount failed"), (SIZE_BYTES, "is left as it is")] {
            self.host(&volume, "guest").deallocate(0..lost_bytes);
            let damaged = self.host(&volume, "guest").read(0..4 * MIB).unwrap();
            let refusal = worker.csi.stage(&volume).unwrap_err();
            assert!(refusal.message().contains(words) && damaged != whole, "{refusal:?}");
            assert!(self.host(&volume, "guest").read(0..4 * MIB).unwrap() == damaged);
            assert_eq!(worker.paths(), [""; 0]);
        }
    }

    /// It is on record as never formatted, so only the read can save it.
    fn a_read_error_leads_to_no_format(&self) {
        let volume = attached(self.controller, "rotten", "ext4", &[("distr_ndcs", "1"), ("distr_npcs", "0")]);
        let data = noise(7, 16 << 10);
        self.host(&volume, "guest").write(0, &data).unwrap();
        self.controller.detach(&volume, "guest").unwrap();
        wait_until("it is closed", || self.rig.site.show("rotten")["state"] == "closed");
        let device = self.rig.site.device_file(self.rig.site.head("rotten"));
        let (device, mut page) = (File::options().read(true).write(true).open(device).unwrap(), [0; 4096]);
        let holds_data = |offset: &u64| {
            device.read_exact_at(&mut page, *offset).unwrap();
            page == data[..page.len()]
        };
        // It is one whole strip.
        device.write_all_at(&vec![0; data.len()], (0..).step_by(4096).find(holds_data).unwrap()).unwrap();
        device.sync_all().unwrap();

        self.controller.attach(&volume, "guest").unwrap();
        let refusal = self.worker.csi.stage(&volume).unwrap_err();
        assert!(refusal.code() == Code::Unavailable && refusal.message().contains("cannot be read"), "{refusal:?}");
        assert_eq!(self.rig.site.show("rotten")["client_written_bytes"], 0);
        self.controller.detach(&volume, "guest").and_then(|()| self.controller.delete(&volume)).unwrap();
    }

    fn a_stage_that_is_cut_short_leaks_nothing(&self) {
        let Self { rig, controller, worker } = self;
        for step in ["connect", "before-mkfs.ext4", "after-mkfs.ext4", "before-mount", "after-mount"] {
            for is_retried in [true, false] {
                let volume = attached(controller, &format!("{step}-{is_retried}"), "ext4", &[]);
                worker.run(&match step {
                    "connect" => "(until compgen -G '/sys/class/nvme/*'; do :; done; kill -KILL $(</run/plugin.pid)) &>/dev/null &".into(),
                    _ => format!(": >/run/die-{step}"),
                });
                assert!(worker.csi.stage(&volume).is_err(), "it outlived {step}");
                worker.start_plugin();
                if is_retried {
                    worker.mount(&volume);
                    worker.await_right_paths(rig, &volume);
                    worker.run(&write(&volume));
                }
                worker.unmount(&volume);
            }
        }
    }

    fn paths_follow_moves_while_the_plugin_is_replaced_under_load(&self) {
        let Self { rig, controller, worker } = self;
        let (site, volume) = (&rig.site, attached(controller, "busy", "xfs", &[]));
        worker.mount(&volume);
        let (write, compare) = (write(&volume), compare(&volume));
        let unexported = || site.other_than(&[site.standbys("busy"), vec![site.head("busy")]].concat());
        let advances =
            || worker.run("rm -f /run/round; until [[ -e /run/round ]]; do [[ ! -e /run/failed ]]; sleep 0.1; done");
        thread::scope(|scope| {
            scope.spawn(|| worker.run(&format!(
                "trap ': >/run/failed' EXIT; until [[ -e /run/enough ]]; do {write} status=none; {compare}; : >/run/round; sleep 0.1; done"
            )));
            advances();
            worker.kill_plugin();
            advances();
            // With no plugin to connect the new path, the move is given up.
            let (head, new) = (site.head("busy"), unexported());
            assert!(!site.succeeds(&format!("volume migrate busy --to node-{new} --timeout 2")));
            worker.start_plugin();
            worker.await_right_paths(rig, &volume);
            assert_eq!(site.head("busy"), head);

            // It is given up with the new path connected, or else it has got through by then.
            for timeout in [0, 1, 600] {
                let new = unexported();
                let has_moved = site.succeeds(&format!("volume migrate busy --to node-{new} --timeout {timeout}"));
                assert!(has_moved && site.head("busy") == new || timeout < 600);
                wait_until("the move is over", || site.is_quiet() && site.standbys("busy").len() == 2);
                worker.await_right_paths(rig, &volume);
                advances();
            }
            worker.run(": >/run/enough");
        });
        worker.unmount(&volume);
    }

    fn authenticated_volumes_share_their_paths(&self) {
        let Self { controller, worker, .. } = self;
        let class = [("max_namespace_per_subsys", "4"), ("dhchap_node_selector", "any"), ("sector_size", "512")];
        let [first, second] =
            [("first", "ext4"), ("second", BLOCK)].map(|(name, form)| attached(controller, name, form, &class));
        for volume in [&first, &second] {
            worker.mount(volume);
            worker.run(&write(volume));
        }
        assert_eq!(
            worker.run(&format!("ls /sys/class/nvme-subsystem | wc -l; blockdev --getss {}", second.pod_path())),
            "1\n512"
        );
        let take_away = |volume: &Volume| {
            worker.csi.unpublish(volume).and_then(|()| worker.csi.unstage(volume)).unwrap();
            controller.detach(volume, "guest").unwrap();
        };
        take_away(&first);
        worker.run(&write(&second));

        let reader = Volume { mode: Mode::MultiNodeReaderOnly, ..first };
        ["worker-1", "guest"].iter().for_each(|name| controller.attach(&reader, name).unwrap());
        worker.mount(&reader);
        worker.run(&compare(&reader));
        assert!(worker.try_run(&write(&reader)).is_err());
        [reader, second].iter().for_each(take_away);
        wait_until("the nodes have ended the paths", || worker.paths().is_empty());
    }

    fn dm_vdo_stores_a_copy_once_and_grows_and_is_restored(&self) {
        let Self { rig, controller, worker } = self;
        let volume = attached(
            controller,
            "reduced",
            "ext4",
            &[("client_compression", "true"), ("client_deduplication", "true")],
        );
        assert_eq!(volume.created.capacity_bytes.cast_unsigned(), SIZE_BYTES);
        worker.run(": >/run/die-after-vdoformat");
        assert!(worker.csi.stage(&volume).is_err());
        worker.start_plugin();
        worker.mount(&volume);
        worker.run(&write(&volume));
        let used_blocks = || worker.run("dmsetup status | awk '{print $(NF - 1)}'").parse::<u64>().unwrap();
        let before = used_blocks();
        worker.run(&format!(
            "for it in {{1..16}}; do dd if={0} of={0}.$it bs=64k oflag=direct conv=fsync; done",
            data_path(&volume)
        ));
        assert!(used_blocks() - before < 16 * 128 / 4, "{before} blocks have become {}", used_blocks());

        // The first step is less than a slab.
        for bytes in [SIZE_BYTES + 32 * MIB, 4 * SIZE_BYTES] {
            controller.grow(&volume, bytes).and_then(|()| worker.csi.expand(&volume, bytes)).unwrap();
            assert!((bytes * 3 / 4..=bytes).contains(&worker.csi.stats(&volume).0));
        }
        assert_eq!(controller.grow(&volume, 2 << 40).unwrap_err().code(), Code::OutOfRange);
        let snapshot = controller.snapshot("reduced", &volume);
        assert_eq!(snapshot.size_bytes.cast_unsigned(), 4 * SIZE_BYTES);
        assert!(number(&rig.site.show("reduced")["size_bytes"]) > 4 * SIZE_BYTES + (3 << 30));
        worker.unmount(&volume);

        let restored = controller.create(restoration("restored", "ext4", 6 * SIZE_BYTES, &snapshot)).unwrap();
        controller.attach(&restored, "guest").unwrap();
        worker.mount(&restored);
        worker.run(&compare(&restored));
        assert!(worker.csi.stats(&restored).0 > 5 * SIZE_BYTES);
        worker.unmount(&restored);
        assert_eq!(worker.run("dmsetup ls"), "No devices found");
    }

    fn a_worker_that_is_cut_off_is_fenced(&self) {
        let Self { controller, worker, .. } = self;
        let volume = attached(controller, "fenced", BLOCK, &[]);
        worker.mount(&volume);
        worker.run(&write(&volume));
        crate::tool("ip", &["link", "set", "tap0", "nomaster"]);
        controller.detach(&volume, "guest").and_then(|()| controller.attach(&volume, "worker-1")).unwrap();
        let (successor, data) = (self.host(&volume, "worker-1"), noise(9, MIB));
        successor.write(0, &data).unwrap();
        crate::tool("ip", &["link", "set", "tap0", "master", "hosts"]);

        assert!(worker.try_run(&write(&volume)).is_err());
        assert!(successor.read(0..MIB).unwrap() == data);
        assert!(worker.csi.stats(&volume).1.is_some());
        worker.unmount(&volume);
    }
}

fn start(lab: &str) -> Option<Rig> {
    (can_boot(lab) && crate::can_run(lab, &["socat", "dmsetup", "vdoformat"], "/proc/self")).then(|| Rig::start(lab))?
}

#[test]
fn the_node_plugin_serves_real_volumes_and_never_formats_data() {
    let Some(rig) = start("the node plugin's lab") else { return };
    let (controller, worker) = (rig.controller("only"), GuestWorker::boot(&rig, false));
    let scene = Scene { rig: &rig, controller: &controller.csi, worker: &worker };
    for form in ["ext4", "xfs", BLOCK] {
        scene.a_volume_is_staged_published_grown_and_taken_away(form);
    }
    scene.a_late_device_node_or_a_damaged_superblock_leads_to_no_format();
    scene.a_read_error_leads_to_no_format();
    scene.a_stage_that_is_cut_short_leaks_nothing();
    scene.paths_follow_moves_while_the_plugin_is_replaced_under_load();
    scene.a_worker_that_is_cut_off_is_fenced();
}

#[test]
fn the_node_plugin_shares_subsystems_reduces_data_and_follows_a_migration() {
    let Some(mut rig) = start("the node plugin's lab for services") else { return };
    let (controller, worker) = (rig.controller("only"), GuestWorker::boot(&rig, false));
    let scene = Scene { rig: &rig, controller: &controller.csi, worker: &worker };
    scene.authenticated_volumes_share_their_paths();
    scene.dm_vdo_stores_a_copy_once_and_grows_and_is_restored();
    rig.site.add_cluster("standby");
    Scene { rig: &rig, controller: &controller.csi, worker: &worker }.a_volume_is_mounted_from_its_replica();
}

#[test]
fn attached_volumes_come_back_after_everything_has_lost_power() {
    let Some(mut rig) = start("the cold start lab") else { return };
    let (first, worker) = (rig.controller("first"), GuestWorker::boot(&rig, false));
    let (staying, moving) = (attached(&first.csi, "staying", "xfs", &[]), attached(&first.csi, "moving", "ext4", &[]));
    for volume in [&staying, &moving] {
        worker.mount(volume);
        worker.run(&write(volume));
    }
    // Its record and the control plane will name a worker that never returns.
    worker.csi.unpublish(&moving).and_then(|()| worker.csi.unstage(&moving)).unwrap();
    first.csi.detach(&moving, "guest").and_then(|()| first.csi.attach(&moving, "worker-1")).unwrap();
    drop(worker);
    first.daemon.signal(Signal::SIGKILL);
    rig.site.kill_control_plane();
    rig.site.nodes().into_iter().for_each(|node| rig.site.kill(node));

    let (second, worker) = (rig.controller("second"), GuestWorker::boot(&rig, false));
    let seed = std::env::var("VARVE_SEED").map_or(0, |seed| seed.parse().unwrap());
    let mut order = [vec![0], rig.site.nodes()].concat();
    fastrand::Rng::with_seed(seed).shuffle(&mut order);
    thread::scope(|scope| {
        for volume in [&staying, &moving] {
            scope.spawn(|| {
                retry("detaching", || second.csi.detach(volume, "worker-1"));
                retry("attaching", || second.csi.attach(volume, "guest"));
                retry("staging", || worker.csi.stage(volume));
                worker.csi.publish(volume, false).unwrap();
                worker.run(&compare(volume));
            });
        }
        for daemon in order {
            if daemon == 0 { rig.site.revive_control_plane() } else { rig.site.power_on(daemon) }
        }
    });
    wait_until("all paths are back", || worker.paths().iter().filter(|path| path.ends_with("live")).count() == 6);
}
