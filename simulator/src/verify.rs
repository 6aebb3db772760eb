//! What must be true of a cluster once its faults have stopped.

use std::{collections::BTreeMap, rc::Rc, time::Duration};

use varve_control_plane::{
    decide::{desired, health},
    model::{self, Cluster},
};
use varve_io::BlockError;
use varve_types::{VolumeId, VolumeStats};

use crate::{
    Command, Drive, Event, Inventory, Volume, World,
    audit::{Account, check_space},
    history::BLOCK,
};

/// Several times the longest chain of timeouts and retries that healing can need.
const HEALING_LIMIT: Duration = Duration::from_secs(120);
/// The same for a command, with no more domains away than the scheme allows.
const PAUSE_LIMIT: Duration = Duration::from_secs(40);
const READ_BLOCKS: usize = 256;

impl World {
    /// Has a new host carry out a command.
    ///
    /// # Panics
    /// If it fails or waits for long.
    pub async fn demand(&self, volume: &Rc<Volume>, command: Command) {
        let outcome = self.demand_an_answer(volume, command.clone()).await;
        assert_eq!(outcome, Ok(()), "I/O error: {command:?} of {}", volume.name);
    }

    /// The same, but it may fail as any host's command may.
    pub(crate) async fn demand_an_answer(&self, volume: &Rc<Volume>, command: Command) -> Result<(), BlockError> {
        let outcome = self.host(volume).complete(command.clone(), PAUSE_LIMIT).await;
        let status = || self.plane.inspect(health::problems);
        outcome.unwrap_or_else(|| {
            panic!("I/O hangs: {command:?} of {} waits for {PAUSE_LIMIT:?}: {:?}", volume.name, status())
        })
    }

    pub async fn read_everything(&self) {
        for volume in self.volumes() {
            self.read_all_of(&volume).await;
        }
    }

    /// Each through a clone that is deleted again.
    pub async fn read_snapshots(&self) {
        let mut earlier = BTreeMap::new();
        for snapshot in self.snapshots().iter().filter(|snapshot| self.is_ready(snapshot) == Some(true)) {
            // A cluster that has been drained down may take no new volume.
            let Some(clone) = self.clone_snapshot(snapshot) else { continue };
            self.read_all_of(&clone).await;
            let (mut host, mut data) = (self.host(&clone), Vec::new());
            while data.len() < clone.blocks() * BLOCK {
                data.extend(
                    host.read_raw(data.len()..(data.len() + READ_BLOCKS * BLOCK).min(clone.blocks() * BLOCK)).await,
                );
            }
            assert!(self.delete(&clone));
            self.check_extents((snapshot, &data), None).await;
            if let Some((base, before)) = earlier.insert(snapshot.volume.id, (snapshot.clone(), data.clone())) {
                self.check_extents((snapshot, &data), Some((&base, &before))).await;
            }
        }
    }

    pub async fn read_all_of(&self, volume: &Rc<Volume>) {
        for start in (0..volume.blocks()).step_by(READ_BLOCKS) {
            self.demand(volume, Command::Read(start..volume.blocks().min(start + READ_BLOCKS))).await;
        }
    }

    pub fn inventories(&self) -> Result<Vec<Inventory>, String> {
        // Nothing mends a drive that has been emptied and taken out of use, so damage may end or outdate its table.
        let is_retired = |drive: &Drive| {
            self.plane.inspect(|cluster| cluster.devices.get(&drive.id).is_some_and(|device| device.removed))
                == Some(true)
        };
        let is_undamaged = |read: &Result<Inventory, _>| read.as_ref().is_ok_and(|read| read.check_twins().is_ok());
        let read = |drive: Drive| Some(Inventory::of(&drive)).filter(|read| !is_retired(&drive) || is_undamaged(read));
        self.machines().iter().flat_map(|machine| machine.drives()).filter_map(read).collect()
    }

    /// Waits until the control plane has nothing to complain of or to do.
    pub async fn wait_for_health(&self) {
        self.eventually("no healing", HEALING_LIMIT, || self.inspect(|cluster| self.check_health(cluster))).await;
    }

    /// Waits until it is healthy, its volumes rest, and the drives hold what those account for and no more.
    pub async fn wait_for_rest(&self) {
        let check = |cluster: &Cluster| {
            self.check_health(cluster)?;
            let (accounts, inventories) = (accounts(cluster)?, self.inventories()?);
            check_space(&inventories, &desired::for_node(cluster, self.machine(0).id, 0).map, &accounts)?;
            let differs = |inventory: &&Inventory| {
                cluster.device_report(inventory.drive.id).map(|report| report.used_bytes)
                    != Some(inventory.used_bytes())
            };
            inventories.iter().find(differs).map_or(Ok(()), |inventory| {
                let (id, listed) = (inventory.drive.id, inventory.used_bytes());
                Err(format!("the table of {id} lists {listed} bytes, against {:?}", cluster.device_report(id)))
            })
        };
        self.eventually("no rest", HEALING_LIMIT, || self.inspect(check)).await;
    }

    /// Lets the cluster heal and scrubs it. After this no earlier damage counts against the scheme.
    pub async fn heal(&self) {
        self.wait_for_health().await;
        assert_eq!(self.scrub().await.lost, 0, "a scrub finds shards lost");
        self.wait_for_rest().await;
        // A drive that has been emptied and taken out of use is not scrubbed.
        let in_use = |cluster: &Cluster, inventory: &Inventory| !cluster.devices[&inventory.drive.id].removed;
        let check = || {
            self.inspect(|cluster| {
                self.inventories()?
                    .iter()
                    .filter(|inventory| in_use(cluster, inventory))
                    .try_for_each(Inventory::check_contents)
            })
        };
        self.eventually("damage outlives a scrub", Duration::from_secs(5), check).await;
        self.tally.note(Event::Healed);
    }

    /// Deletes every snapshot and volume, and waits until the drives are empty.
    pub async fn clear(&self) {
        self.snapshots().iter().for_each(|snapshot| assert!(self.delete_snapshot(snapshot)));
        self.volumes().iter().for_each(|volume| assert!(self.delete(volume)));
        let hidden = |cluster: &Cluster| cluster.volumes.values().next().map_or(Ok(()), |it| Err(it.name.clone()));
        self.eventually("a deleted volume stays", HEALING_LIMIT, || self.inspect(hidden)).await;
        self.wait_for_rest().await;
        let units: usize = self.inventories().expect("they were just read").iter().map(Inventory::units).sum();
        assert_eq!(units, 0, "space leaks");
    }

    pub fn inspect<T>(&self, check: impl FnOnce(&Cluster) -> Result<T, String>) -> Result<T, String> {
        self.plane.inspect(check).unwrap_or_else(|| Err("the control plane does not answer".into()))
    }

    fn check_health(&self, cluster: &Cluster) -> Result<(), String> {
        let is_known = |machine: &Rc<crate::Machine>| {
            cluster.is_node_online(machine.id)
                && machine.drives().iter().all(|drive| cluster.devices.contains_key(&drive.id))
        };
        if let Some(machine) = self.machines().iter().find(|machine| !is_known(machine)) {
            return Err(format!("{} or one of its drives has not joined", machine.name));
        }
        if let Some(group) = cluster.groups.values().find(|group| !group.handovers.is_empty()) {
            let devices = cluster.presence.values().flat_map(|presence| presence.devices.values());
            let copies: Vec<_> =
                devices.flat_map(|device| &device.copies).filter(|copy| copy.group == group.id).collect();
            return Err(format!("a handover goes on: {group:?}, {copies:?}"));
        }
        if let Some(task) = cluster.running_tasks().find(|task| !matches!(task.work, model::Work::Scrub { .. })) {
            return Err(format!("a task goes on: {task:?}"));
        }
        match &health::problems(cluster)[..] {
            [] => Ok(()),
            problems => Err(format!("status says {problems:?}")),
        }
    }
}

fn accounts(cluster: &Cluster) -> Result<BTreeMap<VolumeId, Account>, String> {
    let account = |volume: &model::Volume| {
        let report = cluster.head_report(volume);
        let busy = || format!("volume {} is busy: {:?} {report:?}", volume.name, volume.agenda);
        if volume.is_hidden && !volume.is_assigned() {
            return Ok((volume.id, Account::default()));
        }
        // What clones read cannot be widened.
        let lends = cluster.snapshots_of(volume.id).any(|snapshot| snapshot.image().is_some());
        let is_at_rest = |stats: &VolumeStats| stats.settled && (stats.narrow_bytes == 0 || lends);
        let stats = report.map(|report| report.stats).filter(|_| volume.agenda.is_empty() && !volume.is_hidden);
        let (stats, tenure) = stats.filter(is_at_rest).zip(volume.open_tenure()).ok_or_else(busy)?;
        let journal = tenure.journal.members.clone();
        Ok((volume.id, Account { epoch: tenure.epoch, journal, allocated_bytes: Some(stats.allocated_bytes) }))
    };
    cluster.volumes.values().map(account).collect()
}
