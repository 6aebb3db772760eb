//! What the two kinds of pool have in common. Every name that gets here has been checked, and no tool meets a shell.

use std::path::PathBuf;

use tokio::process::Command;
use tonic::Status;
use varve_proto::{
    names::one_line,
    pools::{CreateVolumeRequest, Snapshot},
};

use crate::{lvm::VolumeGroup, zfs::Dataset};

pub(crate) enum Pool {
    Lvm(VolumeGroup),
    Zfs(Dataset),
}

pub(crate) struct Space {
    pub(crate) total_bytes: u64,
    pub(crate) available_bytes: u64,
}

/// What a new volume starts as.
#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    Volume(&'a str),
    Snapshot { volume: &'a str, name: &'a str },
}

macro_rules! either {
    ($pool:expr, $it:ident => $call:expr) => {
        match $pool {
            Pool::Lvm($it) => $call,
            Pool::Zfs($it) => $call,
        }
    };
}

impl Pool {
    pub(crate) fn backend(&self) -> &'static str {
        if matches!(self, Self::Lvm(_)) { varve_proto::pools::LVM } else { varve_proto::pools::ZFS }
    }

    pub(crate) fn name(&self) -> &str {
        match self {
            Self::Lvm(group) => &group.name,
            Self::Zfs(dataset) => &dataset.pool,
        }
    }

    /// The thin pool or the parent dataset. It may be empty.
    pub(crate) fn place(&self) -> &str {
        match self {
            Self::Lvm(group) => &group.thin_pool,
            Self::Zfs(dataset) => &dataset.parent,
        }
    }

    pub(crate) fn path(&self, volume: &str) -> PathBuf {
        either!(self, it => it.path(volume))
    }

    pub(crate) async fn space(&self) -> Result<Space, Status> {
        either!(self, it => it.space().await)
    }

    /// It does nothing to one that is finished. A clone has its source's size.
    pub(crate) async fn create(
        &self,
        volume: &str,
        source: Option<Source<'_>>,
        request: &CreateVolumeRequest,
    ) -> Result<(), Status> {
        either!(self, it => it.create(volume, source, request).await)
    }

    /// Returns its size, which is never less than before.
    pub(crate) async fn grow(&self, volume: &str, size_bytes: u64) -> Result<u64, Status> {
        either!(self, it => it.grow(volume, size_bytes).await)
    }

    /// Makes sure that it is the agent's own, and that its device is at its path.
    pub(crate) async fn activate(&self, volume: &str) -> Result<(), Status> {
        either!(self, it => it.activate(volume).await)
    }

    pub(crate) async fn delete(&self, volume: &str) -> Result<(), Status> {
        either!(self, it => it.delete(volume).await)
    }

    pub(crate) async fn snapshot(&self, volume: &str, name: &str) -> Result<Snapshot, Status> {
        either!(self, it => it.snapshot(volume, name).await)
    }

    pub(crate) async fn delete_snapshot(&self, volume: &str, name: &str) -> Result<(), Status> {
        either!(self, it => it.delete_snapshot(volume, name).await)
    }
}

/// Returns what it printed.
pub(crate) async fn run(program: &str, arguments: &[&str]) -> Result<String, Status> {
    let mut command = Command::new(program);
    let output = command.args(arguments).env("LC_ALL", "C").env("LVM_SUPPRESS_FD_WARNINGS", "1").output().await;
    let output = output.map_err(|error| Status::failed_precondition(format!("cannot run {program}: {error}")))?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into());
    }
    let said = String::from_utf8_lossy(&output.stderr).split_whitespace().collect::<Vec<_>>().join(" ");
    let is_full = ["insufficient free", "out of space", "greater than available"]
        .iter()
        .any(|it| said.to_lowercase().contains(it));
    let message = one_line(&format!("{program} {} failed: {said}", arguments.first().unwrap_or(&"")));
    Err(if is_full { Status::resource_exhausted(message) } else { Status::internal(message) })
}

pub(crate) fn number(text: &str) -> Result<u64, Status> {
    text.trim().parse().map_err(|_| Status::internal(format!("a pool's tool gives {text:.40?} as a number")))
}

pub(crate) fn missing(name: &str) -> Status {
    Status::not_found(format!("the pool has no {name}"))
}

pub(crate) fn foreign(name: &str) -> Status {
    Status::failed_precondition(format!("{name} was not made by Varve, and is left alone"))
}
