//! Logical volumes, linear and thin. Tags say which are the agent's, and are written together with the volume.

mod command;

use std::{
    fs::File,
    io,
    ops::Range,
    path::{Path, PathBuf},
};

use nix::fcntl::{FallocateFlags, fallocate};
use serde::Deserialize;
use tonic::Status;
use varve_proto::pools::{CreateVolumeRequest, Snapshot};

use self::command::lvm;
use crate::pool::{Source, Space, foreign, missing, number};

const VOLUME_TAG: &str = "varve.volume";
/// An offset follows, from which a linear volume may still hold what its extents held before. No host sees that part.
const UNCLEARED_TAG: &str = "varve.uncleared-from=";
/// The name of its volume follows.
const SNAPSHOT_TAG: &str = "varve.snapshot-of=";

pub(crate) struct VolumeGroup {
    pub(crate) name: String,
    /// Empty for none.
    pub(crate) thin_pool: String,
}

/// A row of `lvs`.
#[derive(Deserialize)]
struct Logical {
    lv_size: String,
    lv_tags: String,
    lv_time: String,
    pool_lv: String,
    data_percent: String,
    lv_suspended: String,
    zero: String,
}

impl Logical {
    fn has(&self, tag: &str) -> bool {
        self.lv_tags.split(',').any(|own| own == tag)
    }
}

/// The kernel writes the zeros itself where the drive has no faster way.
fn zero(path: &Path, Range { start, end }: Range<u64>) -> io::Result<()> {
    let file = File::options().write(true).open(path)?;
    let attempt = |mode| {
        fallocate(&file, mode | FallocateFlags::FALLOC_FL_KEEP_SIZE, start.cast_signed(), (end - start).cast_signed())
    };
    if start < end {
        attempt(FallocateFlags::FALLOC_FL_PUNCH_HOLE).or_else(|_| attempt(FallocateFlags::FALLOC_FL_ZERO_RANGE))?;
    }
    file.sync_all()
}

impl VolumeGroup {
    fn full(&self, name: &str) -> String {
        format!("{}/{name}", self.name)
    }

    pub(crate) fn path(&self, volume: &str) -> PathBuf {
        Path::new("/dev").join(self.full(volume))
    }

    /// A group that is not there is an error, so a volume is never taken for deleted because its disks are away.
    async fn find(&self, name: &str) -> Result<Option<Logical>, Status> {
        let (fields, selection) = (
            "-olv_size,lv_tags,lv_time,pool_lv,data_percent,lv_suspended,zero",
            format!("--select=lv_name=\"{name}\""),
        );
        let format = ["--reportformat=json", "--units=b", "--nosuffix", "--binary"];
        let printed = lvm(&[&["lvs", fields, &selection, &self.name], &format[..]].concat()).await?;
        let rows = serde_json::from_str(&printed)
            .and_then(|mut it: serde_json::Value| serde_json::from_value(it["report"][0]["lv"].take()));
        rows.map(|mut rows: Vec<_>| rows.pop())
            .map_err(|error| Status::internal(format!("cannot read what lvs prints: {error}")))
    }

    async fn own(&self, name: &str, tag: &str) -> Result<Logical, Status> {
        let found = self.find(name).await?.ok_or_else(|| missing(&self.full(name)))?;
        if found.has(tag) { Ok(found) } else { Err(foreign(&self.full(name))) }
    }

    pub(crate) async fn space(&self) -> Result<Space, Status> {
        if self.thin_pool.is_empty() {
            let printed =
                lvm(&["vgs", "--noheadings", "--units=b", "--nosuffix", "-ovg_size,vg_free", &self.name]).await?;
            let (total, free) = printed.trim().split_once(' ').unwrap_or_default();
            return Ok(Space { total_bytes: number(total)?, available_bytes: number(free)? });
        }
        let pool = self.find(&self.thin_pool).await?.ok_or_else(|| missing(&self.full(&self.thin_pool)))?;
        if pool.data_percent.is_empty() {
            return Err(Status::failed_precondition(format!(
                "{} is not an active thin pool",
                self.full(&self.thin_pool)
            )));
        }
        if pool.zero != "1" {
            return Err(Status::failed_precondition(format!(
                "new volumes would show what old ones held: run `lvchange --zero y {}`",
                self.full(&self.thin_pool)
            )));
        }
        // It has two decimals.
        let (total_bytes, used) = (number(&pool.lv_size)?, number(&pool.data_percent.replace('.', ""))?);
        let used_bytes = u64::try_from(u128::from(total_bytes) * u128::from(used) / 10_000).unwrap_or(total_bytes);
        Ok(Space { total_bytes, available_bytes: total_bytes.saturating_sub(used_bytes) })
    }

    /// Without a size, LVM makes a snapshot thin, and so independent of its origin.
    async fn thin_copy(
        &self,
        origin: &str,
        found: &Logical,
        name: &str,
        tag: &str,
        flags: &[&str],
    ) -> Result<(), Status> {
        if found.pool_lv.is_empty() {
            return Err(Status::failed_precondition(format!(
                "{} is linear, and only thin volumes have snapshots and clones",
                self.full(origin)
            )));
        }
        lvm(&[&["lvcreate", "--snapshot", "--name", name, "--addtag", tag, &self.full(origin)], flags].concat())
            .await
            .map(drop)
    }

    pub(crate) async fn create(
        &self,
        volume: &str,
        source: Option<Source<'_>>,
        request: &CreateVolumeRequest,
    ) -> Result<(), Status> {
        let size = format!("{}b", request.size_bytes);
        let kind = match (self.find(volume).await?, source) {
            (Some(found), _) if found.has(VOLUME_TAG) => return Ok(()),
            (Some(_), _) => return Err(foreign(&self.full(volume))),
            (None, Some(source)) => {
                let (origin, tag) = match source {
                    Source::Volume(name) => (name, VOLUME_TAG.into()),
                    Source::Snapshot { volume, name } => (name, format!("{SNAPSHOT_TAG}{volume}")),
                };
                let flags = ["--setactivationskip=n", "--permission=rw"];
                return self.thin_copy(origin, &self.own(origin, &tag).await?, volume, VOLUME_TAG, &flags).await;
            }
            (None, None) if request.thin => {
                self.space().await?;
                ["--type", "thin", "--thinpool", &self.thin_pool, "--virtualsize", &size]
            }
            (None, None) => {
                ["--size", &size, "--zero=n", "--wipesignatures=n", "--addtag", &format!("{UNCLEARED_TAG}0")]
            }
        };
        lvm(&[&["lvcreate", "--name", volume, "--addtag", VOLUME_TAG, &self.name], &kind[..]].concat()).await.map(drop)
    }

    pub(crate) async fn grow(&self, volume: &str, size_bytes: u64) -> Result<u64, Status> {
        let (found, full) = (self.finished(volume).await?, self.full(volume));
        let present = number(&found.lv_size)?;
        if present >= size_bytes {
            return Ok(present);
        }
        if found.pool_lv.is_empty() {
            lvm(&["lvchange", "--addtag", &format!("{UNCLEARED_TAG}{present}"), &full]).await?;
        }
        lvm(&["lvextend", "--size", &format!("{size_bytes}b"), &full]).await?;
        number(&self.finished(volume).await?.lv_size)
    }

    pub(crate) async fn activate(&self, volume: &str) -> Result<(), Status> {
        self.finished(volume).await.map(drop)
    }

    /// Makes its device usable, whatever step an earlier call was cut short at.
    async fn finished(&self, volume: &str) -> Result<Logical, Status> {
        let (found, full, path) = (self.own(volume, VOLUME_TAG).await?, self.full(volume), self.path(volume));
        if found.lv_suspended == "1" {
            lvm(&["lvchange", "--refresh", &full]).await?;
        }
        if !path.exists() {
            lvm(&["lvchange", "--activate=y", &full]).await?;
        }
        if let Some(offset) = found.lv_tags.split(',').find_map(|tag| tag.strip_prefix(UNCLEARED_TAG)) {
            let range = number(offset)?..number(&found.lv_size)?;
            let zeroed = tokio::task::spawn_blocking(move || zero(&path, range)).await.expect("it does not panic");
            zeroed.map_err(|error| Status::unavailable(format!("cannot clear {full}: {error}")))?;
            lvm(&["lvchange", "--deltag", &format!("{UNCLEARED_TAG}{offset}"), &full]).await?;
        }
        Ok(found)
    }

    async fn remove(&self, name: &str, tag: &str) -> Result<(), Status> {
        match self.find(name).await? {
            None => Ok(()),
            Some(found) if found.has(tag) => lvm(&["lvremove", "--yes", &self.full(name)]).await.map(drop),
            Some(_) => Err(foreign(&self.full(name))),
        }
    }

    pub(crate) async fn delete(&self, volume: &str) -> Result<(), Status> {
        self.remove(volume, VOLUME_TAG).await
    }

    pub(crate) async fn snapshot(&self, volume: &str, name: &str) -> Result<Snapshot, Status> {
        let tag = format!("{SNAPSHOT_TAG}{volume}");
        let found = match self.find(name).await? {
            Some(found) if found.has(&tag) => found,
            Some(_) => return Err(Status::already_exists(format!("{} is no snapshot of {volume}", self.full(name)))),
            None => {
                self.thin_copy(volume, &self.own(volume, VOLUME_TAG).await?, name, &tag, &["--permission=r"]).await?;
                self.own(name, &tag).await?
            }
        };
        Ok(Snapshot { size_bytes: number(&found.lv_size)?, created_unix_seconds: number(&found.lv_time)? })
    }

    pub(crate) async fn delete_snapshot(&self, volume: &str, name: &str) -> Result<(), Status> {
        self.remove(name, &format!("{SNAPSHOT_TAG}{volume}")).await
    }
}
