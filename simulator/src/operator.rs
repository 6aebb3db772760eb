//! What an operator asks of the cluster, through the decisions that the admin service calls.
//!
//! A call that gives `false` or `None` was refused, or the control plane did not answer.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::Duration,
};

use varve_control_plane::{
    decide::{
        Ensured,
        clones::CloneOf,
        clusters, duties, keyring, migrate, options,
        publications::{self, Publication},
        scrub, volumes,
    },
    model::{Cluster, Pool, PoolLimits, Settings, Tally, TaskId, Wishes},
};
use varve_types::{Ceilings, DeviceId, PoolId, VolumeId, WrapperId};

use crate::{
    Drive, Event, Machine, Volume, World,
    history::{BLOCK, Effect, History},
    keys,
    machine::id_bytes,
};

const HOST_NQN: &str = "nqn.2026-01.io.varve:simulated-host";
const POOL: &str = "simulated";
const PATIENCE: Duration = Duration::from_secs(120);

impl World {
    /// Creates a volume and publishes it.
    pub fn create_volume(&self, blocks: usize) -> Option<Rc<Volume>> {
        self.create_from(blocks, None, || Effect::Zeros)
    }

    /// `contents` is asked for once the volume exists.
    pub(crate) fn create_from(
        &self,
        blocks: usize,
        clone_of: Option<CloneOf>,
        contents: impl FnOnce() -> Effect,
    ) -> Option<Rc<Volume>> {
        let volume = self.create_unlisted(blocks, clone_of, Wishes::default(), contents)?;
        self.volumes.borrow_mut().push(volume.clone());
        Some(volume)
    }

    /// One that faults and hosts are not chosen for.
    pub(crate) fn create_unlisted(
        &self,
        blocks: usize,
        clone_of: Option<CloneOf>,
        wishes: Wishes,
        contents: impl FnOnce() -> Effect,
    ) -> Option<Rc<Volume>> {
        if self.plane.inspect(|cluster| cluster.keyring.current.is_none())? {
            self.rotate_keys();
        }
        let wrapper = self.plane.inspect(|cluster| cluster.keyring.current)??.id;
        let pool = Pool {
            id: PoolId::from_bytes([2; 16]),
            name: POOL.into(),
            layout: self.shape.layout,
            min_copies: Some(self.shape.min_copies),
            limits: Default::default(),
            defaults: self.shape.options,
        };
        self.plane.ask(|cluster| clusters::create_pool(cluster, pool))?.expect("a valid pool");
        let number = self.number();
        let (id, name) = (VolumeId::from_bytes(id_bytes(&*self.runtime, number)), format!("v{number}"));
        let size_bytes = (blocks * BLOCK) as u64;
        let new = volumes::NewVolume {
            clone_of,
            wishes,
            key: Some(keys::mint(id, wrapper)),
            ..volumes::NewVolume::new(id, &name, size_bytes, POOL)
        };
        self.plane.ask(|cluster| volumes::create(cluster, &new))?.ok()?;
        tracing::info!("CREATE {name} as {id} from {:?}", new.clone_of);
        let volume = Rc::new(Volume {
            id,
            name,
            first_blocks: blocks,
            may_fail_reads: Cell::new(false),
            may_run_out_of_room: self.shape.room_units.is_some(),
            nqn: self.plane.inspect(|cluster| cluster.volumes[&id].nqn.clone())?,
            history: RefCell::new(History::new(number.try_into().expect("a few volumes"), blocks, contents())),
        });
        assert!(self.publish(&volume));
        Some(volume)
    }

    pub fn change_options(&self, volume: &Volume, wishes: Wishes) {
        tracing::info!("OPTIONS of {}: {wishes:?}", volume.name);
        if let Some(Ok(_)) =
            self.plane.ask(|cluster| options::update(cluster, &volume.name, wishes, &Default::default()))
        {
            self.tally.note(Event::OptionsChanged);
        }
    }

    pub fn grow(&self, volume: &Volume, blocks: usize) {
        tracing::info!("GROW {} to {blocks} blocks", volume.name);
        if let Some(Ok(_)) = self.plane.ask(|cluster| volumes::resize(cluster, &volume.name, (blocks * BLOCK) as u64)) {
            volume.history.borrow_mut().grow(blocks);
        }
    }

    /// Makes a new wrapping key, and wraps the keys of all volumes with it.
    pub fn rotate_keys(&self) {
        let wrapper = WrapperId::from_bytes(id_bytes(&*self.runtime, self.number()));
        tracing::info!("ROTATE to {wrapper}");
        self.plane.ask(|cluster| Ok(keyring::install(cluster, None, wrapper)));
        if let Some(Ok(1..)) = self.plane.ask(|cluster| Ok(keyring::rewrap(cluster, &keys::rewrap(cluster, wrapper)))) {
            self.tally.note(Event::KeysRewrapped);
        }
    }

    pub fn limit_pool(&self, ceilings: Ceilings) {
        tracing::info!("LIMIT the pool to {ceilings:?}");
        self.plane.ask(|cluster| {
            let pool = clusters::find_pool(cluster, POOL)?;
            clusters::update_pool(cluster, pool, PoolLimits { ceilings, ..PoolLimits::default() }, pool.defaults)
        });
    }

    pub fn set_peer_tls(&self, peer_tls: bool) {
        tracing::info!("TLS between nodes: {peer_tls}");
        self.plane.ask(|cluster| clusters::configure(cluster, Settings { peer_tls, ..cluster.spec.settings }));
    }

    pub fn publish(&self, volume: &Volume) -> bool {
        matches!(
            self.plane.ask(|cluster| publications::publish(cluster, &Publication::new(&volume.name, HOST_NQN), "")),
            Some(Ok(_))
        )
    }

    pub fn unpublish(&self, volume: &Volume) -> bool {
        matches!(
            self.plane.ask(|cluster| publications::unpublish(cluster, &Publication::new(&volume.name, HOST_NQN))),
            Some(Ok(_))
        )
    }

    /// By force: hosts may still be at it.
    pub fn delete(&self, volume: &Volume) -> bool {
        tracing::info!("DELETE {}", volume.name);
        let deleted =
            matches!(self.plane.ask(|cluster| volumes::delete(cluster, &volume.name, None, true)), Some(Ok(_)));
        if deleted {
            volume.may_fail_reads.set(true);
            self.volumes.borrow_mut().retain(|other| other.id != volume.id);
        }
        deleted
    }

    /// Closes every volume and opens it again.
    pub async fn reopen_volumes(&self) {
        self.volumes().iter().for_each(|volume| assert!(self.unpublish(volume)));
        self.wait_until_closed().await;
        self.volumes().iter().for_each(|volume| assert!(self.publish(volume)));
    }

    pub async fn wait_until_closed(&self) {
        let closed = |cluster: &Cluster| match cluster.volumes.values().find(|volume| volume.is_assigned()) {
            Some(open) => Err(format!("{} is open: {:?}", open.name, cluster.head_report(open))),
            None => Ok(()),
        };
        self.eventually("a volume does not close", PATIENCE, || self.inspect(closed)).await;
    }

    pub fn head(&self, volume: &Volume) -> Option<Rc<Machine>> {
        let head = self.plane.inspect(|cluster| Some(cluster.volumes.get(&volume.id)?.head))??;
        self.machines().into_iter().find(|machine| machine.id == head)
    }

    /// Cuts the machine's power, changes a drive for a blank one, and starts it again if it was running.
    pub fn swap_drive(&self, machine: &Machine, old: DeviceId) {
        tracing::info!("SWAP drive {old} of {}", machine.name);
        let was_running = machine.is_running();
        machine.crash();
        machine.replace_drive(&*self.runtime, old);
        if was_running {
            self.start(machine);
        }
    }

    pub async fn wait_for_nodes(&self) {
        let online =
            |cluster: &Cluster| match self.machines().iter().find(|machine| !cluster.is_node_online(machine.id)) {
                Some(machine) => Err(format!("{} is offline", machine.name)),
                None => Ok(()),
            };
        self.eventually("a node does not join", PATIENCE, || self.inspect(online)).await;
    }

    pub fn migrate(&self, volume: &Volume, to: &Machine) -> bool {
        tracing::info!("MIGRATE {} to {}", volume.name, to.name);
        matches!(
            self.plane.ask(|cluster| migrate::begin(cluster, &volume.name, &to.name, Duration::from_secs(10))),
            Some(Ok(_))
        )
    }

    pub fn events(&self) -> Vec<String> {
        self.plane
            .inspect(|cluster| cluster.watch.events.after(0).map(|event| event.text.clone()).collect())
            .unwrap_or_default()
    }

    pub fn is_in_a_group(&self, drive: &Drive) -> bool {
        let holds =
            |cluster: &Cluster| cluster.groups.values().any(|group| group.holders().any(|holder| holder == drive.id));
        self.plane.inspect(holds).unwrap_or(true)
    }

    pub fn drain_node(&self, machine: &Machine) -> bool {
        tracing::info!("DRAIN {}", machine.name);
        matches!(self.plane.ask(|cluster| duties::drain_node(cluster, &machine.name)), Some(Ok(_)))
    }

    pub fn drain_drive(&self, drive: &Drive) -> bool {
        tracing::info!("DRAIN {}", drive.id);
        matches!(self.plane.ask(|cluster| duties::drain_device(cluster, drive.id)), Some(Ok(_)))
    }

    /// Says that a drive will not come back.
    pub fn fail_drive(&self, drive: DeviceId) -> bool {
        tracing::info!("FAIL {drive}");
        matches!(self.plane.ask(|cluster| duties::fail_device(cluster, drive)), Some(Ok(_)))
    }

    /// If one is running already, that is the answer.
    pub fn start_scrub(&self) -> Option<Ensured<TaskId>> {
        self.plane.ask(|cluster| Ok(scrub::begin(cluster)))?.ok()
    }

    /// Runs a whole scrub that begins after this call.
    pub async fn scrub(&self) -> Tally {
        loop {
            let Ensured { id, created } = self.start_scrub().expect("the control plane answers");
            let ended = |cluster: &Cluster| {
                let task = &cluster.tasks[&id];
                task.end.as_ref().map(|_| task.tally).ok_or_else(|| format!("{task:?} goes on"))
            };
            let tally = self.eventually("a scrub does not end", PATIENCE, || self.inspect(ended)).await;
            if created {
                return tally;
            }
        }
    }
}
