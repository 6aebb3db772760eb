//! ZFS volumes. A user property says which are the agent's.
//!
//! ZFS ties a snapshot to its volume and a clone to its snapshot. So one that is deleted while another rests on it is
//! only marked, and destroyed with the last that needs it.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::time::{sleep, timeout};
use tonic::Status;
use varve_proto::pools::{CreateVolumeRequest, Snapshot};

use crate::pool::{Source, Space, foreign, missing, number, run};

const MARK: &str = "io.varve:state";
const LIVE: &str = "live";
const DELETED: &str = "deleted";
/// A volume's size is a multiple of its block size, and this is one of all but the very largest.
const UNIT_BYTES: u64 = 1 << 20;
/// For udev to make a volume's link.
const LINK_DEADLINE: Duration = Duration::from_secs(10);

pub(crate) struct Dataset {
    pub(crate) pool: String,
    /// Empty for the pool's root.
    pub(crate) parent: String,
}

/// A volume or a snapshot right under the parent.
struct Entry {
    name: String,
    /// Empty unless it is set on this very volume or snapshot, and not inherited.
    mark: String,
    size_bytes: u64,
    created_unix_seconds: u64,
}

fn property(key: &str, value: &str) -> Result<String, Status> {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "_:.-".contains(c);
    if !key.starts_with(|c: char| c.is_ascii_lowercase())
        || !key.chars().all(is_plain)
        || value.contains(char::is_control)
    {
        return Err(Status::invalid_argument(format!(
            "zfs.properties has {key:.100?}, which is no property with a value"
        )));
    }
    if ["volsize", "volmode", "readonly", MARK].contains(&key) {
        return Err(Status::invalid_argument(format!("zfs.properties.{key}: the agent sets that itself")));
    }
    Ok(format!("-o{key}={value}"))
}

/// The name of the snapshot through which `clone` is made of a volume.
fn passing_snapshot(clone: &str) -> String {
    format!("for-{clone}")
}

impl Dataset {
    fn root(&self) -> String {
        [&*self.pool, &self.parent].join("/").trim_end_matches('/').into()
    }

    fn full(&self, name: &str) -> String {
        format!("{}/{name}", self.root())
    }

    pub(crate) fn path(&self, volume: &str) -> PathBuf {
        Path::new("/dev/zvol").join(self.full(volume))
    }

    /// A pool that is not imported is an error, so a volume is never taken for deleted because its disks are away.
    async fn entries(&self) -> Result<Vec<Entry>, Status> {
        let (root, properties) = (self.root(), format!("volsize,creation,{MARK}"));
        let printed =
            run("zfs", &["get", "-Hpd2", "-tvolume,snapshot", "-oname,value,source", &properties, &root]).await?;
        let rows: Vec<Vec<_>> = printed.lines().map(|line| line.split('\t').collect()).collect();
        let entry = |[size, creation, mark]: &[Vec<&str>; 3]| {
            let name = size.first()?.strip_prefix(&root)?.strip_prefix('/')?.into();
            let mark = mark.get(1).filter(|_| mark.get(2) == Some(&"local")).copied().unwrap_or_default().into();
            Some(Entry {
                name,
                mark,
                size_bytes: size.get(1)?.parse().ok()?,
                created_unix_seconds: creation.get(1)?.parse().ok()?,
            })
        };
        Ok(rows.as_chunks().0.iter().filter_map(entry).collect())
    }

    async fn find(&self, name: &str) -> Result<Option<Entry>, Status> {
        Ok(self.entries().await?.into_iter().find(|entry| entry.name == name))
    }

    async fn own(&self, name: &str) -> Result<Entry, Status> {
        let found = self.find(name).await?.filter(|it| it.mark != DELETED).ok_or_else(|| missing(&self.full(name)))?;
        if found.mark == LIVE { Ok(found) } else { Err(foreign(&self.full(name))) }
    }

    pub(crate) async fn space(&self) -> Result<Space, Status> {
        let printed = run("zfs", &["list", "-Hp", "-oused,available", &self.root()]).await?;
        let (used, available) = printed.split_once('\t').unwrap_or_default();
        let available_bytes = number(available)?;
        Ok(Space { total_bytes: number(used)?.saturating_add(available_bytes), available_bytes })
    }

    pub(crate) async fn create(
        &self,
        volume: &str,
        source: Option<Source<'_>>,
        request: &CreateVolumeRequest,
    ) -> Result<(), Status> {
        // A clone has the block size of its source. Without `volmode`, the machine would show a tenant's partitions.
        let given = request.properties.iter().filter(|(key, _)| source.is_none() || *key != "volblocksize");
        let mut flags = given.map(|(key, value)| property(key, value)).collect::<Result<Vec<_>, _>>()?;
        flags.extend([format!("-o{MARK}={LIVE}"), "-ovolmode=dev".into()]);
        let (flags, full): (Vec<_>, _) = (flags.iter().map(String::as_str).collect(), self.full(volume));
        let passing = passing_snapshot(volume);
        match (self.find(volume).await?, source) {
            (Some(found), _) if found.mark == LIVE => {}
            (Some(found), _) if found.mark == DELETED => {
                return Err(Status::already_exists(format!("a deleted {full} is kept for its snapshots")));
            }
            (Some(_), _) => return Err(foreign(&full)),
            (None, None) => {
                let size = request.size_bytes.next_multiple_of(UNIT_BYTES).to_string();
                run("zfs", &[&["create", "-V", &size], &flags[..], &[&full]].concat()).await?;
            }
            (None, Some(source)) => {
                let origin = match source {
                    Source::Volume(volume) => {
                        self.snapshot(volume, &passing).await.map(|_| format!("{volume}@{passing}"))?
                    }
                    Source::Snapshot { volume, name } => self.own(&format!("{volume}@{name}")).await?.name,
                };
                run("zfs", &[&["clone"], &flags[..], &[&self.full(&origin), &full]].concat()).await?;
            }
        }
        match source {
            Some(Source::Volume(source)) => self.delete_snapshot(source, &passing).await,
            _ => Ok(()),
        }
    }

    pub(crate) async fn grow(&self, volume: &str, size_bytes: u64) -> Result<u64, Status> {
        let (present, wanted) = (self.own(volume).await?.size_bytes, size_bytes.next_multiple_of(UNIT_BYTES));
        if present < wanted {
            run("zfs", &["set", &format!("volsize={wanted}"), &self.full(volume)]).await?;
        }
        Ok(present.max(wanted))
    }

    pub(crate) async fn activate(&self, volume: &str) -> Result<(), Status> {
        self.own(volume).await?;
        let path = self.path(volume);
        let appears = async {
            while !path.exists() {
                sleep(Duration::from_millis(100)).await;
            }
        };
        timeout(LINK_DEADLINE, appears)
            .await
            .map_err(|_| Status::unavailable(format!("udev has not made {}", path.display())))
    }

    pub(crate) async fn delete(&self, volume: &str) -> Result<(), Status> {
        // Its creation may have failed half way.
        let suffix = format!("@{}", passing_snapshot(volume));
        for left in self.entries().await?.iter().filter(|it| it.mark == LIVE && it.name.ends_with(&suffix)) {
            self.retire(&left.name).await?;
        }
        self.retire(volume).await
    }

    pub(crate) async fn snapshot(&self, volume: &str, name: &str) -> Result<Snapshot, Status> {
        let name = format!("{volume}@{name}");
        if self.find(&name).await?.is_none() {
            self.own(volume).await?;
            run("zfs", &["snapshot", &format!("-o{MARK}={LIVE}"), &self.full(&name)]).await?;
        }
        let Entry { size_bytes, created_unix_seconds, .. } = self.own(&name).await?;
        Ok(Snapshot { size_bytes, created_unix_seconds })
    }

    pub(crate) async fn delete_snapshot(&self, volume: &str, name: &str) -> Result<(), Status> {
        self.retire(&format!("{volume}@{name}")).await
    }

    async fn retire(&self, name: &str) -> Result<(), Status> {
        match self.find(name).await? {
            Some(found) if found.mark == LIVE => {
                _ = run("zfs", &["set", &format!("{MARK}={DELETED}"), &self.full(name)]).await?
            }
            Some(found) if found.mark != DELETED => return Err(foreign(&self.full(name))),
            _ => {}
        }
        self.sweep(name).await
    }

    /// Destroys all that is marked and that nothing rests on. It is never recursive, so nothing else can go with it.
    async fn sweep(&self, latest: &str) -> Result<(), Status> {
        loop {
            let entries = self.entries().await?;
            let has_snapshots =
                |volume: &str| entries.iter().any(|it| it.name.split_once('@').is_some_and(|(of, _)| of == volume));
            for entry in entries.iter().filter(|it| it.mark == DELETED && !has_snapshots(&it.name)) {
                // With -d, ZFS itself keeps a snapshot for as long as it has clones.
                let deferred: &[_] = if entry.name.contains('@') { &["-d"] } else { &[] };
                match run("zfs", &[&["destroy"], deferred, &[&self.full(&entry.name)]].concat()).await {
                    Err(status) if entry.name == latest => return Err(status),
                    Err(status) => tracing::warn!("a deleted volume stays for now: {}", status.message()),
                    Ok(_) => {}
                }
            }
            if self.entries().await?.len() >= entries.len() {
                return Ok(());
            }
        }
    }
}
