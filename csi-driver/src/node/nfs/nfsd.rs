//! The kernel's nfsd for one export, on a thread with a network, mounts and a host name of its own.
//!
//! So each export has its own grace period and its own name as a server, which go with it from worker to worker, and
//! the worker's own nfsd is left alone. The kernel takes it all down when this process ends, however it does.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, SystemTime},
};

use nix::{
    mount::{MsFlags, mount, umount},
    sched::{CloneFlags, unshare},
};
use tokio::{sync::watch, time::sleep};
use tonic::Status;
use varve_crds::{
    NFSExport,
    nfs_export::{EXPORTS_DIR, NFS_PORT, name_for},
};
use varve_types::VolumeId;

use super::{ioctls, kernel_has_layouts, relay, tracking::Tracker};
use crate::{
    capability::Filesystem,
    node::{fabrics::Namespace, failed, filesystem},
};

const CONTROL: &str = "/var/lib/simplyblock/nfsd";
const PIPES: &str = "/var/lib/simplyblock/pipes";
const THREADS: u8 = 16;
const LEASE_SECONDS: u8 = 20;
/// Time for a client to give its dead connection up, and to come back. It ends early once all have.
const GRACE_SECONDS: u8 = 45;
const GROWTH_RETRY: Duration = Duration::from_secs(1);

// From linux/nfsd/export.h. Writes are synchronous, and root is root.
const ANY_PORT: u32 = 0x2;
const NO_SUBTREE_CHECK: u32 = 0x400;
const PNFS: u32 = 0x2_0000;

pub(super) struct Instance {
    pub(super) volume: VolumeId,
    pub(super) namespace: Namespace,
    pub(super) filesystem: Filesystem,
    pub(super) door: relay::Door,
    /// The instance stops when its sender goes.
    pub(super) export: watch::Receiver<Arc<NFSExport>>,
    /// Set once it serves: the size in the spec that the filesystem has reached, if any.
    pub(super) progress: watch::Sender<Option<Option<u64>>>,
}

fn set(file: &str, value: impl std::fmt::Display) -> io::Result<()> {
    fs::write(Path::new(CONTROL).join(file), format!("{value}\n"))
        .map_err(|error| io::Error::other(format!("{file}: {error}")))
}

fn isolate(volume: VolumeId) -> io::Result<()> {
    unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWUTS)?;
    // As a slave it lets go of other volumes when they are unmounted.
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_SLAVE, None::<&str>)?;
    let own = Path::new(EXPORTS_DIR).parent().expect("it is two deep");
    for (kind, point) in [("tmpfs", own), ("nfsd", CONTROL.as_ref()), ("rpc_pipefs", PIPES.as_ref())] {
        fs::create_dir_all(point)?;
        let mounted = mount(Some(kind), point, Some(kind), MsFlags::empty(), None::<&str>);
        mounted
            .map_err(|error| io::Error::other(format!("{kind}: {error}; the worker needs the kernel module nfsd")))?;
    }
    fs::write("/proc/sys/kernel/hostname", name_for(&volume.to_string()))?;
    ioctls::raise_loopback()
}

/// Tells the kernel all that it would ask rpc.mountd. File handles carry the volume's id, so no other export takes them.
fn publish(volume: VolumeId, point: &Path, has_layouts: bool) -> io::Result<()> {
    let never = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() + (100 * 365 * 86_400);
    let (id, point) = (volume.0.simple(), point.display());
    let flags = ANY_PORT | NO_SUBTREE_CHECK | if has_layouts { PNFS } else { 0 };
    let entries = [
        ("auth.unix.ip", format!("nfsd 127.0.0.1 {never} relay")),
        ("nfsd.export", format!(r"relay {point} {never} {flags} 65534 65534 0 uuid \x{id}")),
        // The root of the server, and then the same by its UUID.
        ("nfsd.fh", format!(r"relay 1 \x00000000 {never} {point}")),
        ("nfsd.fh", format!(r"relay 6 \x{id} {never} {point}")),
    ];
    entries.into_iter().try_for_each(|(cache, line)| {
        let written = fs::write(format!("/proc/thread-self/net/rpc/{cache}/channel"), line + "\n");
        written.map_err(|error| io::Error::other(format!("{cache}: {error}")))
    })
}

fn start(is_tracking: &AtomicBool) -> io::Result<()> {
    set("versions", "-3 +4 -4.0")?;
    set("nfsv4leasetime", LEASE_SECONDS)?;
    set("nfsv4gracetime", GRACE_SECONDS)?;
    set("portlist", format!("tcp {NFS_PORT}"))?;
    set("threads", THREADS)?;
    is_tracking
        .load(Ordering::SeqCst)
        .then_some(())
        .ok_or_else(|| io::Error::other("it did not ask for its clients' record"))
}

impl Instance {
    /// It changes the calling thread for good, and returns once the filesystem is unmounted.
    pub(super) fn run(self) -> Result<(), Status> {
        isolate(self.volume).map_err(failed("set nfsd up"))?;
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(failed("start a runtime"))?;
        let point = PathBuf::from(&self.export.borrow().spec.export_path);
        if point.parent() != Some(EXPORTS_DIR.as_ref()) || point.file_name().is_none() {
            return Err(Status::invalid_argument(format!("spec.exportPath has to name a folder in {EXPORTS_DIR}")));
        }
        // A clone's xfs has the UUID of its source. The server itself runs nothing from there.
        let options = ["nosuid", "nodev", "nouuid"].map(String::from);
        let options = &options[..if self.filesystem == Filesystem::Xfs { 3 } else { 2 }];
        runtime.block_on(filesystem::mount(&self.filesystem.to_string(), &self.namespace.0.path, &point, options))?;
        let outcome = self.serve(&runtime, &point);
        outcome.and(umount(&point).map_err(Into::into).map_err(failed("unmount the export")))
    }

    fn serve(&self, runtime: &tokio::runtime::Runtime, point: &Path) -> Result<(), Status> {
        let tracker = Tracker::open(point, self.volume).map_err(failed("read the record of NFS clients"))?;
        let (is_tracking, is_called_off) = (AtomicBool::new(false), AtomicBool::new(false));
        thread::scope(|scope| {
            scope.spawn(|| {
                let outcome = tracker.run(&Path::new(PIPES).join("nfsd/cld"), &is_tracking, &is_called_off);
                outcome.inspect_err(|error| tracing::warn!("NFS clients are no longer recorded: {error}"))
            });
            let has_layouts =
                self.export.borrow().spec.layouts && self.filesystem == Filesystem::Xfs && kernel_has_layouts();
            let started = publish(self.volume, point, has_layouts).and_then(|()| start(&is_tracking));
            let outcome = started.map_err(failed("start nfsd")).and_then(|()| {
                self.progress.send_replace(Some(None));
                runtime.block_on(async {
                    tokio::select! {
                        outcome = relay::run(&self.door, &self.namespace, self.export.clone()) => outcome,
                        never = self.keep_grown(point) => match never {},
                    }
                })
            });
            is_called_off.store(true, Ordering::Relaxed);
            // With its threads go its pipe, and its hold on the filesystem.
            let stopped =
                set("threads", 0).and_then(|()| fs::write("/proc/thread-self/net/rpc/nfsd.export/flush", "1\n"));
            let stopped = stopped.and_then(|()| fs::write("/proc/thread-self/net/rpc/nfsd.fh/flush", "1\n"));
            outcome.and(stopped.map_err(failed("stop nfsd")))
        })
    }

    async fn keep_grown(&self, point: &Path) -> std::convert::Infallible {
        let (mut export, Namespace(device), mut reached) = (self.export.clone(), &self.namespace, None);
        loop {
            let wanted = Some(export.borrow_and_update().spec.size_bytes.unwrap_or(0));
            if reached == wanted {
                if export.changed().await.is_err() {
                    return std::future::pending().await;
                }
            } else if Some(device.size_bytes()) < wanted {
                self.namespace.rescan();
                sleep(GROWTH_RETRY).await;
            } else if let Err(status) = filesystem::grow(self.filesystem, &device.path, point).await {
                tracing::warn!(volume = %self.volume, "its filesystem does not grow: {}", status.message());
                sleep(10 * GROWTH_RETRY).await;
            } else {
                reached = wanted;
                self.progress.send_replace(Some(reached.filter(|bytes| *bytes > 0)));
            }
        }
    }
}
