//! Chooses a seed's faults and operations, and their moments, within the budget.

use std::{collections::BTreeSet, rc::Rc, time::Duration};

use fastrand::Rng;
use varve_control_plane::model::DeviceStatus;
use varve_io::Time;
use varve_types::DeviceId;

use crate::{
    Command, Damage, Drive, Event, Load, Machine, Outage, Pace, Place, Volume, World, both_ways,
    budget::{Domains, Harm},
    plane,
    services::Service,
    shape::pick,
    witness::Witness,
};

/// A node that is back takes a moment to boot, and its peers to dial it again. It counts as away for that long.
const RETURN_TIME: Duration = Duration::from_secs(2);
const MAX_MACHINES: usize = 10;

#[derive(Clone, Copy, Debug)]
enum Action {
    Crash,
    Blackout,
    Stop,
    Freeze,
    Isolate,
    CutFromPlane,
    CutSomeWays,
    Split,
    Delay,
    HangDrive,
    SlowDrive,
    LoosenDrive,
    CrashPlane,
    FreezePlane,
    LoseCalls,
    Harm(Damage),
    SwapDrive,
    Republish,
    Migrate,
    DrainNode,
    DrainDrive,
    AddNode,
    Scrub,
    ReplaceVolume,
}

const ACTIONS: [Action; 34] = {
    use Action::*;
    [
        Crash,
        Crash,
        Blackout,
        Blackout,
        Stop,
        Freeze,
        Isolate,
        CutFromPlane,
        CutSomeWays,
        Split,
        Delay,
        HangDrive,
        SlowDrive,
        LoosenDrive,
        CrashPlane,
        FreezePlane,
        LoseCalls,
        Harm(Damage::Rot(Place::Shards)),
        Harm(Damage::Rot(Place::Journals)),
        Harm(Damage::Rot(Place::Metadata)),
        Harm(Damage::Unreadable(Place::Shards)),
        Harm(Damage::Unreadable(Place::Journals)),
        Harm(Damage::Unreadable(Place::Metadata)),
        Harm(Damage::MisdirectedWrite),
        Harm(Damage::Wipe),
        Harm(Damage::Death),
        SwapDrive,
        Republish,
        Migrate,
        DrainNode,
        DrainDrive,
        AddNode,
        Scrub,
        ReplaceVolume,
    ]
};

struct Ongoing {
    outage: Outage,
    domains: Domains,
    until: Time,
}

pub(crate) struct Nemesis<'a> {
    world: &'a World,
    rng: Rng,
    /// This seed's share of all there are. A few that recur reach deeper than many that come once.
    actions: Vec<Action>,
    /// Likewise. They come between the faults.
    services: Vec<Service>,
    pace: Pace,
    loads: Vec<(Rc<Volume>, Load)>,
    witness: Option<Witness>,
    ongoing: Vec<Ongoing>,
    returning: Vec<(Domains, Time)>,
    /// Only its `damaged` and `journal_may_lie`.
    damage: Harm,
    /// They are replaced when the faults stop.
    doomed: BTreeSet<DeviceId>,
    drained: BTreeSet<DeviceId>,
    drained_nodes: BTreeSet<usize>,
    /// The machines from this one on were added since the cluster was last whole.
    first_new_machine: usize,
}

impl<'a> Nemesis<'a> {
    pub(crate) fn new(world: &'a World, mut rng: Rng) -> Self {
        let count = pick(&mut rng, &[2, 3, 4, 6, 10, ACTIONS.len()]);
        let actions = rng.choose_multiple(ACTIONS, count);
        let pace = Pace {
            rest: Duration::from_millis(pick(&mut rng, &[400, 1000, 2500])),
            blocks: pick(&mut rng, &[4, 40, 100]),
        };
        let services = Service::choose(&world.shape, &mut rng);
        tracing::info!("{actions:?} {services:?} {pace:?}");
        let (loads, ongoing, returning, damage, doomed, drained, drained_nodes) = Default::default();
        let first_new_machine = world.machines().len();
        Self {
            world,
            rng,
            actions,
            services,
            pace,
            loads,
            witness: None,
            ongoing,
            returning,
            damage,
            doomed,
            drained,
            drained_nodes,
            first_new_machine,
        }
    }

    /// Runs hosts and faults together, and leaves every fault in force.
    pub(crate) async fn rage(&mut self) {
        self.world.volumes().into_iter().for_each(|volume| self.load(volume));
        if self.world.shape.room_units.is_none() && self.rng.u8(..5) == 0 {
            self.witness = Witness::start(self.world);
        }
        for _ in 0..self.rng.usize(2..10) {
            self.wait_for_a_moment().await;
            self.use_services().await;
            let action = pick(&mut self.rng, &self.actions);
            if matches!(action, Action::Blackout) && self.rng.bool() {
                // The instant at which a promise has just been made.
                self.world
                    .runtime
                    .timeout(Duration::from_secs(1), self.world.tally.next(Event::WriteAcknowledged))
                    .await;
            }
            if self.act(action).is_some() {
                self.world.tally.note(Event::FaultInjected);
            }
            if self.rng.u8(..4) == 0 {
                self.demand_progress().await;
            }
        }
        while !self.ongoing.is_empty() && self.rng.u8(..4) > 0 {
            self.wait_for_a_moment().await;
        }
    }

    /// The fault that follows often finds the last of them under way.
    async fn use_services(&mut self) {
        for _ in 0..self.rng.usize(..4) {
            let Some(&service) = self.rng.choice(&self.services) else { return };
            service.apply(self.world, &mut self.rng).into_iter().for_each(|clone| self.load(clone));
            let volumes = self.world.volumes();
            self.loads.retain(|(loaded, _)| volumes.iter().any(|volume| volume.id == loaded.id));
            let lag = pick(&mut self.rng, &[5, 40, 150, 600]);
            let until = self.world.runtime.now() + Duration::from_millis(self.rng.u64(..lag));
            self.advance_to(until).await;
        }
    }

    /// Ends every fault, does what the runbook asks of an operator, and checks that the cluster heals.
    pub(crate) async fn relent(&mut self) {
        let world = self.world;
        // Everything returns in turn, as it might have by itself.
        while let Some(next) = self.ongoing.iter().map(|ongoing| ongoing.until).min() {
            self.advance_to(next).await;
        }
        world.volumes().iter().for_each(|volume| assert!(world.publish(volume)));
        self.loads.clear();
        self.drives().for_each(|(_, drive)| drive.disk.misdirect_next_write(None));
        if self.damage.journal_may_lie {
            // Restarting a node for a new drive must not overdraw the budget.
            world.sleep(RETURN_TIME).await;
        }
        self.replace_lost_drives().await;
        if let Some(witness) = self.witness.take() {
            witness.finish(world).await;
        }
        if self.damage.journal_may_lie {
            // A scrub cannot miss a frame that a member has forgotten. A new epoch copies the journal afresh.
            world.reopen_volumes().await;
        }
        if world.shape.room_units.is_some() {
            // Repair and widening need room. A write that still waits for some would take it again.
            world.sleep(2 * world.shape.tuning.full_patience).await;
            world.read_everything().await;
            world.snapshots().iter().for_each(|snapshot| assert!(world.delete_snapshot(snapshot)));
            // However little a volume holds, its blocks, its map and its table take a unit each on a drive.
            for (volume, kept) in world.volumes().iter().zip([16].into_iter().chain(std::iter::repeat(0))) {
                world.demand(volume, Command::Discard(kept..volume.blocks())).await;
            }
        }
        world.heal().await;
        world.read_everything().await;
        world.read_snapshots().await;
        for volume in world.volumes().iter().filter(|volume| volume.may_run_out_of_room).take(1) {
            world.demand(volume, Command::Write(0..1)).await;
            world.wait_for_rest().await;
        }
        // What is still unreadable holds no data, and a drive remaps such sectors.
        for (_, drive) in self.drives() {
            drive.disk.remap_unreadable_sectors();
        }
        (self.damage, self.first_new_machine) = (Harm::default(), world.machines().len());
    }

    /// The domains that could hold data: those with a drive that is not drained.
    pub(crate) fn domains(&self) -> Domains {
        let counts = |(machine, drive): &(Rc<Machine>, Drive)| {
            machine.index < self.first_new_machine && !self.drained.contains(&drive.id)
        };
        self.drives().filter(counts).map(|(machine, _)| machine.domain).collect()
    }

    fn drives(&self) -> impl Iterator<Item = (Rc<Machine>, Drive)> + use<> {
        let with_owner = |machine: Rc<Machine>| machine.drives().into_iter().map(move |drive| (machine.clone(), drive));
        self.world.machines().into_iter().flat_map(with_owner)
    }

    /// Damage may have cost a drive its table, or been more than a node forgives.
    async fn replace_lost_drives(&mut self) {
        let world = self.world;
        if self.damage.damaged.is_empty() {
            return;
        }
        for scrubbed in [false, true] {
            if scrubbed {
                world.wait_for_nodes().await;
                world.scrub().await;
            }
            let damaged = self.damage.damaged.clone();
            for (machine, drive) in self.drives().filter(|(machine, _)| damaged.contains(&machine.domain)) {
                let failed = |cluster: &varve_control_plane::model::Cluster| {
                    cluster.devices.contains_key(&drive.id)
                        && matches!(cluster.device_status(drive.id), DeviceStatus::Failed(_))
                };
                if self.doomed.remove(&drive.id) || world.plane.inspect(failed) == Some(true) {
                    self.swap(&machine, &drive);
                }
            }
        }
    }

    /// The cluster must heal whether or not it is told that the old drive is gone.
    fn swap(&mut self, machine: &Machine, old: &Drive) {
        self.world.swap_drive(machine, old.id);
        if self.drained_nodes.contains(&machine.index) {
            self.drained.extend(machine.drives().iter().map(|drive| drive.id));
        }
        if self.rng.bool() {
            self.world.fail_drive(old.id);
        }
    }

    fn load(&mut self, volume: Rc<Volume>) {
        let hosts: Vec<_> = (0..self.rng.usize(1..=3)).map(|_| self.world.host(&volume)).collect();
        self.loads.push((volume, Load::start(hosts, self.pace)));
    }

    /// A fault at a random time mostly hits a cluster that is doing nothing, so most wait for something to happen.
    async fn wait_for_a_moment(&mut self) {
        use Event::*;
        let world = self.world;
        let mut until = world.runtime.now() + Duration::from_millis(self.rng.u64(..2500));
        let cues = [WriteAcknowledged, WriteAcknowledged, EpochGranted, EpochActivated, HeadMoved, HandoverBegun];
        if let Some(cue) = cues.get(self.rng.usize(..cues.len() + 2)) {
            until = until + Duration::from_secs(1);
            while world.runtime.now() < until {
                let next = self.ongoing.iter().map(|ongoing| ongoing.until).fold(until, Time::min);
                if world.runtime.timeout(next - world.runtime.now(), world.tally.next(*cue)).await.is_some() {
                    let lag = pick(&mut self.rng, &[1, 400, 3000, 20_000]);
                    until = world.runtime.now() + Duration::from_micros(self.rng.u64(..lag));
                    break;
                }
                self.advance_to(next).await;
            }
        }
        self.advance_to(until).await;
    }

    /// Ends the outages that are due on the way.
    async fn advance_to(&mut self, time: Time) {
        self.ongoing.sort_by_key(|ongoing| std::cmp::Reverse(ongoing.until));
        while let Some(Ongoing { outage, domains, until }) = self.ongoing.pop_if(|ongoing| ongoing.until <= time) {
            self.world.runtime.sleep_until(until).await;
            outage.end(self.world);
            self.returning.push((domains, self.world.runtime.now() + RETURN_TIME));
        }
        self.world.runtime.sleep_until(time).await;
    }

    fn harm(&self) -> Harm {
        let returning = self.returning.iter().filter(|(_, until)| self.world.runtime.now() < *until);
        let away = self.ongoing.iter().map(|ongoing| &ongoing.domains).chain(returning.map(|(domains, _)| domains));
        Harm { away: away.flatten().copied().collect(), ..self.damage.clone() }
    }

    /// Holds every outage for as long as each volume takes to complete a write and a read, if it has to.
    async fn demand_progress(&mut self) {
        let world = self.world;
        let excused = self.ongoing.iter().any(|ongoing| ongoing.outage.may_hold_up_hosts());
        if excused || !self.harm().allows_progress(&world.shape, self.domains().len()) {
            return;
        }
        tracing::info!("DEMAND progress");
        for volume in world.volumes() {
            assert!(world.publish(&volume));
            // A head that is cut off from the control plane may not have heard of growth.
            let start = self.rng.usize(..volume.first_blocks - 32);
            _ = world.demand_an_answer(&volume, Command::Write(start..start + pick(&mut self.rng, &[1, 32]))).await;
            world.demand(&volume, Command::Read(0..32)).await;
        }
        world.tally.note(Event::ProgressDemanded);
    }

    /// Half of the time, a head.
    fn victim(&mut self) -> Rc<Machine> {
        let volume = self.rng.choice(self.world.volumes()).filter(|_| self.rng.bool());
        let head = volume.and_then(|volume| self.world.head(&volume));
        head.unwrap_or_else(|| self.world.machine(self.rng.usize(..self.world.machines().len())))
    }

    /// `None` if the budget or the state of things does not allow it.
    fn act(&mut self, action: Action) -> Option<()> {
        let (world, machine) = (self.world, self.victim());
        let (drive, volume) = (self.rng.choice(machine.drives())?, self.rng.choice(world.volumes())?);
        let (others, own) = (world.addresses_but(machine.ip), Domains::from([machine.domain]));
        let delay = Duration::from_millis(pick(&mut self.rng, &[10, 80, 400]));
        let in_domains = |domains: &Domains| {
            world.machines().into_iter().filter(|machine| domains.contains(&machine.domain)).collect::<Vec<_>>()
        };
        match action {
            Action::Crash if self.rng.bool() => self.begin(Outage::PowerCut(in_domains(&own)), own),
            Action::Crash => self.begin(Outage::PowerCut(vec![machine]), own),
            Action::Blackout => {
                let all: Domains = world.machines().iter().map(|machine| machine.domain).collect();
                for machine in world.machines() {
                    self.begin(Outage::PowerCut(vec![machine]), all.clone())?;
                }
                self.begin(Outage::PlaneDown, Domains::new())
            }
            Action::Stop => self.begin(Outage::GracefulStop(machine), own),
            Action::Freeze => self.begin(Outage::Freeze(machine), own),
            Action::Isolate => self.begin(Outage::isolation(world, &machine), own),
            Action::CutFromPlane => self.begin(Outage::Cut(both_ways(machine.ip, &[plane::IP])), own),
            Action::CutSomeWays => {
                let ways = both_ways(machine.ip, &others).into_iter().filter(|_| self.rng.u8(..3) == 0).collect();
                self.begin(Outage::Cut(ways), own)
            }
            Action::Split => {
                let side: Domains =
                    world.machines().iter().map(|machine| machine.domain).filter(|_| self.rng.u8(..3) == 0).collect();
                let inside: Vec<_> = in_domains(&side).iter().map(|machine| machine.ip).collect();
                let outside: Vec<_> =
                    others.into_iter().chain([machine.ip]).filter(|ip| !inside.contains(ip)).collect();
                self.begin(Outage::Cut(inside.iter().flat_map(|ip| both_ways(*ip, &outside)).collect()), side)
            }
            Action::Delay => self.begin(Outage::Delay(both_ways(machine.ip, &others), delay), own),
            Action::HangDrive => self.begin(Outage::HungDrive(drive), own),
            Action::SlowDrive => self.begin(Outage::SlowDrive(drive, delay), own),
            Action::LoosenDrive if self.doomed.contains(&drive.id) => None,
            Action::LoosenDrive => self.begin(Outage::FailingDrive(machine, drive), own),
            Action::CrashPlane => self.begin(Outage::PlaneDown, Domains::new()),
            Action::FreezePlane => self.begin(Outage::PlaneFrozen, Domains::new()),
            Action::LoseCalls => self.begin(Outage::LossyCalls, Domains::new()),
            Action::Republish => self.begin(Outage::Unpublished(volume), Domains::new()),
            Action::Harm(damage) => {
                self.spend(machine.domain, damage.can_make_a_journal_lie())?;
                damage.inflict(&drive, &mut self.rng);
                self.doomed.extend(matches!(damage, Damage::Wipe | Damage::Death).then_some(drive.id));
                Some(())
            }
            Action::SwapDrive => self.spend(machine.domain, false).map(|()| self.swap(&machine, &drive)),
            Action::Migrate => {
                let to = self.rng.choice(world.machines())?;
                world.migrate(&volume, &to).then_some(())
            }
            Action::DrainNode => self
                .drain(&machine.drives(), || world.drain_node(&machine))
                .map(|()| _ = self.drained_nodes.insert(machine.index)),
            Action::DrainDrive => self.drain(std::slice::from_ref(&drive), || world.drain_drive(&drive)),
            Action::AddNode => {
                let count = world.machines().len();
                let domain = if world.shape.nodes_per_domain > 1 { machine.domain } else { count };
                tracing::info!("ADD a node");
                (count < MAX_MACHINES).then(|| _ = world.add_machine(domain))
            }
            Action::Scrub => world.start_scrub().map(drop),
            Action::ReplaceVolume => {
                let new = world.create_volume(volume.blocks())?;
                assert!(world.delete(&volume));
                self.loads.retain(|(loaded, _)| loaded.id != volume.id);
                self.load(new);
                Some(())
            }
        }
    }

    fn begin(&mut self, outage: Outage, domains: Domains) -> Option<()> {
        let mut harm = self.harm();
        harm.away.extend(&domains);
        harm.is_survivable(&self.world.shape).then_some(())?;
        let longest_millis = pick(&mut self.rng, &[50, 1500, 6000, 9000]);
        let until = self.world.runtime.now() + Duration::from_millis(self.rng.u64(longest_millis / 3..longest_millis));
        self.ongoing.push(Ongoing { outage: outage.begin(self.world), domains, until });
        Some(())
    }

    fn spend(&mut self, domain: usize, journal_may_lie: bool) -> Option<()> {
        let mut harm = self.harm();
        harm.damaged.insert(domain);
        harm.journal_may_lie |= journal_may_lie;
        harm.is_survivable(&self.world.shape).then(|| self.damage = harm)
    }

    /// Only while the other drives still span as many domains as the scheme is wide, and have room.
    fn drain(&mut self, drives: &[Drive], ask: impl FnOnce() -> bool) -> Option<()> {
        let before = self.drained.clone();
        self.drained.extend(drives.iter().map(|drive| drive.id));
        let shape = &self.world.shape;
        let done = self.domains().len() >= shape.layout.scheme.width().into() && shape.room_units.is_none() && ask();
        if !done {
            self.drained = before;
        }
        done.then_some(())
    }
}
