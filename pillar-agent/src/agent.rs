//! What each call does to the pools, the records and the target.
//!
//! A pool's commands may take hours, or hang. They hold up only their own volume, and never a change to who may reach it.

use std::{collections::BTreeMap, io, path::PathBuf, sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::{
    sync::{Mutex, OwnedMutexGuard},
    time::timeout,
};
use tonic::Status;
use varve_node::raw::{Exporter, Offer};
use varve_probe::OpenDevice;
use varve_proto::{
    limits::{MAX_HOSTS_PER_VOLUME, MAX_VOLUMES_PER_HEAD, MIN_VOLUME_BYTES},
    names::{check_name, check_nqn, volume_nqn},
    pools::{self, CreateVolumeRequest, Description, Export, GrowVolumeRequest, Name, SnapshotName, description},
    turns::Turns,
};
use varve_types::{MAX_VOLUME_BYTES, VolumeId};

use crate::{
    AgentError,
    pool::{Pool, Source, Space},
    records::Records,
};

const SPACE_DEADLINE: Duration = Duration::from_secs(15);

struct Exported {
    export: Export,
    /// Why it is not served.
    trouble: Option<String>,
}

pub(crate) struct Agent {
    pub(crate) pools: Vec<Pool>,
    turns: Turns,
    records: Records,
    exporter: Exporter,
    /// By backend, pool and name. It is held while the records or the target change, and never while a pool works.
    exports: Mutex<BTreeMap<String, Exported>>,
}

fn invalid(error: impl ToString) -> Status {
    Status::invalid_argument(error.to_string())
}

fn unrecorded(error: io::Error) -> Status {
    Status::internal(format!("cannot write the agent's records: {error}"))
}

fn key(name: &Name) -> String {
    format!("{}/{name}", name.backend)
}

fn checked_size(bytes: u64) -> Result<u64, Status> {
    let is_valid = (MIN_VOLUME_BYTES..=MAX_VOLUME_BYTES).contains(&bytes) && bytes.is_multiple_of(4096);
    if is_valid { Ok(bytes) } else { Err(Status::out_of_range("a volume has 1 MiB to 1 PiB, in blocks of 4 KiB")) }
}

fn offer(export: &Export) -> Result<Offer, Status> {
    let identity = export.identity.parse::<VolumeId>().ok().filter(|it| it.to_string() == export.identity);
    let identity = identity.ok_or_else(|| invalid("an export's identity is a UUID"))?;
    if export.hosts.len() > MAX_HOSTS_PER_VOLUME || export.capsule_bytes.is_some_and(|bytes| bytes < 1024) {
        return Err(invalid(format!(
            "an export has at most {MAX_HOSTS_PER_VOLUME} hosts, and capsules of 1024 bytes or more"
        )));
    }
    export.hosts.keys().try_for_each(|host| check_nqn(host)).map_err(invalid)?;
    Ok(Offer {
        nqn: volume_nqn(identity),
        uuid: identity.0,
        address: varve_proto::advertised_address("export's address", &export.address)?,
        is_open: export.open,
        hosts: export.hosts.clone(),
        capsule_bytes: export.capsule_bytes,
    })
}

impl Agent {
    /// Its exports are served at the first [`Self::mend`].
    pub(crate) async fn start(pools: Vec<Pool>, state_dir: PathBuf) -> Result<Self, AgentError> {
        let (records, stored) =
            Records::open(state_dir.clone()).map_err(|cause| AgentError::Records { path: state_dir, cause })?;
        let (turns, exports) = Default::default();
        let agent = Self { pools, turns, records, exporter: Exporter::start().await?, exports };
        for export in stored {
            let name = export.volume.clone().unwrap_or_default();
            let trouble =
                agent.pool(&name).map_or_else(|it| it.message().into(), |_| "the agent has just started".into());
            agent.exports.lock().await.insert(key(&name), Exported { export, trouble: Some(trouble) });
        }
        Ok(agent)
    }

    /// Not `Aborted`, which says that a call is outdated.
    async fn turn(&self, name: &Name) -> Result<OwnedMutexGuard<()>, Status> {
        self.turns.take(&key(name)).await.map_err(|busy| Status::unavailable(busy.message()))
    }

    fn pool(&self, name: &Name) -> Result<&Pool, Status> {
        check_name("volume", &name.volume).map_err(invalid)?;
        let found = self.pools.iter().find(|pool| (pool.backend(), pool.name()) == (&name.backend, &name.pool));
        found.ok_or_else(|| {
            Status::failed_precondition(format!("the agent was given no {:.20} pool {:.128}", name.backend, name.pool))
        })
    }

    /// Serves an export that is on record, unless it is served. It needs the volume's turn.
    async fn serve(&self, name: &Name) -> Result<(), Status> {
        if self.exports.lock().await.get(&key(name)).is_none_or(|it| it.trouble.is_none()) {
            return Ok(());
        }
        let opening = async {
            let pool = self.pool(name)?;
            pool.activate(&name.volume).await?;
            let path = pool.path(&name.volume);
            let device = tokio::task::spawn_blocking(move || OpenDevice::open(&path)).await.expect("it does not panic");
            device.map_err(|error| Status::unavailable(error.to_string()))
        };
        let (device, mut exports) = (opening.await, self.exports.lock().await);
        // Its hosts may have changed meanwhile.
        let Some(Exported { export, trouble }) = exports.get_mut(&key(name)) else { return Ok(()) };
        let adding = async {
            self.exporter.add(offer(export)?, device?).await.map_err(|error| Status::unavailable(error.to_string()))
        };
        let outcome = adding.await;
        let before = std::mem::replace(trouble, outcome.as_ref().err().map(|status| status.message().into()));
        match trouble {
            None => tracing::info!(volume = %name, address = export.address, "exporting"),
            Some(why) if before.as_ref() != Some(why) => {
                tracing::warn!(volume = %name, "cannot be exported yet: {why}")
            }
            Some(_) => {}
        }
        outcome
    }

    /// Tries a pool's exports that are not served, as when it comes up after the agent. False while any is left.
    pub(crate) async fn mend(&self, pool: &Pool) -> bool {
        let is_here = |name: &Name| self.pool(name).is_ok_and(|own| std::ptr::eq(own, pool));
        let troubled: Vec<_> = {
            let exports = self.exports.lock().await;
            exports
                .values()
                .filter(|it| it.trouble.is_some())
                .filter_map(|it| it.export.volume.clone())
                .filter(is_here)
                .collect()
        };
        let mut are_all_served = true;
        for name in troubled {
            let turn = self.turn(&name).await;
            are_all_served &= turn.is_ok() && self.serve(&name).await.is_ok();
        }
        // Linux gives a volume up for good once it is refused, so nobody is while an export may yet come.
        if self.records.is_whole() && self.exports.lock().await.values().all(|it| it.trouble.is_none()) {
            self.exporter.set_ready().await;
        }
        are_all_served
    }

    /// A command that hangs keeps its turn, so that no more are started.
    async fn describe_pool(self: Arc<Self>, index: usize) -> description::Pool {
        let pool = &self.pools[index];
        let (backend, name, place) = (pool.backend().into(), pool.name().into(), pool.place().into());
        let described = description::Pool { backend, name, place, ..Default::default() };
        let agent = self.clone();
        let asking = tokio::spawn(async move {
            let _turn = agent.turns.take(&index.to_string()).await.ok()?;
            Some(agent.pools[index].space().await)
        });
        match timeout(SPACE_DEADLINE, asking).await {
            Ok(Ok(Some(Ok(Space { total_bytes, available_bytes })))) => {
                description::Pool { total_bytes, available_bytes, ..described }
            }
            Ok(Ok(Some(Err(status)))) => description::Pool { trouble: Some(status.message().into()), ..described },
            _ => description::Pool { trouble: Some("its commands hang".into()), ..described },
        }
    }

    pub(crate) async fn describe(self: Arc<Self>) -> Description {
        let pools = join_all((0..self.pools.len()).map(|index| self.clone().describe_pool(index))).await;
        let exported = |Exported { export, trouble }: &Exported| description::Exported {
            volume: export.volume.clone(),
            generation: export.generation,
            trouble: trouble.clone(),
        };
        let (version, exports) =
            (env!("CARGO_PKG_VERSION").into(), self.exports.lock().await.values().map(exported).collect());
        let (lowest_level, highest_level) = varve_proto::levels::OF_POOLS.into_inner();
        Description { version, pools, exports, awaits_restore: !self.records.is_whole(), lowest_level, highest_level }
    }

    pub(crate) async fn create(&self, request: CreateVolumeRequest) -> Result<pools::Volume, Status> {
        let (name, size_bytes) = (request.name.clone().unwrap_or_default(), checked_size(request.size_bytes)?);
        let pool = self.pool(&name)?;
        if request.place != pool.place() || request.thin && pool.place().is_empty() {
            let (asked, own) = (&request.place, pool.place());
            return Err(Status::failed_precondition(format!(
                "BackendLayoutMismatch: the store has its volumes in {asked:.128?} of {}, and the agent in {own:?}",
                name.pool
            )));
        }
        let SnapshotName { volume: origin, snapshot } = request.source.clone().unwrap_or_default();
        let source = match &origin {
            None => None,
            Some(origin) if !std::ptr::eq(self.pool(origin)?, pool) => {
                return Err(invalid("the source is in another pool"));
            }
            Some(origin) if snapshot.is_empty() => Some(Source::Volume(&origin.volume)),
            Some(origin) => {
                check_name("snapshot", &snapshot).map_err(invalid)?;
                Some(Source::Snapshot { volume: &origin.volume, name: &snapshot })
            }
        };
        let _turn = self.turn(&name).await?;
        pool.create(&name.volume, source, &request).await?;
        self.enlarge(&name, size_bytes).await
    }

    pub(crate) async fn grow(&self, request: GrowVolumeRequest) -> Result<pools::Volume, Status> {
        let (name, size_bytes) = (request.name.unwrap_or_default(), checked_size(request.size_bytes)?);
        let _turn = self.turn(&name).await?;
        self.enlarge(&name, size_bytes).await
    }

    async fn enlarge(&self, name: &Name, size_bytes: u64) -> Result<pools::Volume, Status> {
        let pool = self.pool(name)?;
        let size_bytes = pool.grow(&name.volume, size_bytes).await?;
        if let Ok(export) = self.export(name).await {
            let grown = self.exporter.grow(offer(&export)?.nqn, size_bytes).await;
            grown.map_err(|error| Status::unavailable(error.to_string()))?;
        }
        Ok(pools::Volume { size_bytes, path: pool.path(&name.volume).display().to_string() })
    }

    pub(crate) async fn delete(&self, name: Name) -> Result<(), Status> {
        let (pool, _turn) = (self.pool(&name)?, self.turn(&name).await?);
        let mut exports = self.exports.lock().await;
        if let Some(Exported { export, .. }) = exports.get(&key(&name)) {
            if let Some(host) = export.hosts.keys().next() {
                return Err(Status::failed_precondition(format!("{name} is still attached to {host}")));
            }
            self.records.remove(export).map_err(unrecorded)?;
            self.exporter.remove(offer(export)?.nqn).await;
            exports.remove(&key(&name));
        }
        drop(exports);
        pool.delete(&name.volume).await
    }

    pub(crate) async fn export(&self, name: &Name) -> Result<Export, Status> {
        let exports = self.exports.lock().await;
        exports.get(&key(name)).map(|it| it.export.clone()).ok_or_else(|| Status::not_found("it is not exported"))
    }

    /// Puts it on record, and in force if it is served. False if it grants something that nobody can use yet.
    async fn store(&self, name: &Name, export: &Export, may_be_new: bool) -> Result<bool, Status> {
        let mut exports = self.exports.lock().await;
        let present = exports.get(&key(name));
        match present.map(|it| &it.export) {
            Some(present) if present.generation > export.generation => {
                return Err(Status::aborted(format!(
                    "{name} is at generation {}, past this call's",
                    present.generation
                )));
            }
            Some(present) if (&present.identity, &present.address) != (&export.identity, &export.address) => {
                return Err(Status::already_exists(format!(
                    "{name} is exported as {} on {}",
                    present.identity, present.address
                )));
            }
            Some(_) => {}
            None if !may_be_new => return Ok(false),
            None if exports.len() >= MAX_VOLUMES_PER_HEAD => {
                return Err(Status::resource_exhausted(format!("an agent has at most {MAX_VOLUMES_PER_HEAD} exports")));
            }
            None if exports.values().any(|other| other.export.identity == export.identity) => {
                return Err(Status::already_exists("another volume has that identity"));
            }
            None => {}
        }
        // A worker has to be able to leave a volume whose disks have died.
        let only_revokes = present.is_some_and(|it| {
            export.hosts.len() < it.export.hosts.len()
                && export.hosts.keys().all(|host| it.export.hosts.contains_key(host))
        });
        let trouble = present.map_or(Some("it is new".into()), |it| it.trouble.clone());
        self.records.put(export).map_err(unrecorded)?;
        exports.insert(key(name), Exported { export: export.clone(), trouble });
        Ok(self.exporter.update(offer(export)?).await || only_revokes)
    }

    pub(crate) async fn set_export(&self, export: Export) -> Result<(), Status> {
        let name = export.volume.clone().unwrap_or_default();
        offer(&export)?;
        if self.store(&name, &export, false).await? {
            return Ok(());
        }
        let _turn = self.turn(&name).await?;
        if self.export(&name).await.is_err() {
            // A call that comes after its volume's deletion must leave no record.
            self.pool(&name)?.activate(&name.volume).await?;
            self.store(&name, &export, true).await?;
        }
        self.serve(&name).await
    }

    pub(crate) fn finish_restore(&self) -> Result<(), Status> {
        self.records.set_whole().map_err(unrecorded)
    }

    pub(crate) async fn snapshot(
        &self,
        SnapshotName { volume, snapshot }: SnapshotName,
    ) -> Result<pools::Snapshot, Status> {
        let name = volume.unwrap_or_default();
        check_name("snapshot", &snapshot).map_err(invalid)?;
        let _turn = self.turn(&name).await?;
        self.pool(&name)?.snapshot(&name.volume, &snapshot).await
    }

    pub(crate) async fn delete_snapshot(&self, SnapshotName { volume, snapshot }: SnapshotName) -> Result<(), Status> {
        let name = volume.unwrap_or_default();
        check_name("snapshot", &snapshot).map_err(invalid)?;
        let _turn = self.turn(&name).await?;
        self.pool(&name)?.delete_snapshot(&name.volume, &snapshot).await
    }
}
