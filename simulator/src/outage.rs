//! Faults that end by themselves and destroy nothing.

use std::{net::IpAddr, rc::Rc, time::Duration};

use crate::{Drive, Machine, Volume, World};

/// A way from one address to another.
pub type Way = (IpAddr, IpAddr);

pub enum Outage {
    PowerCut(Vec<Rc<Machine>>),
    GracefulStop(Rc<Machine>),
    Freeze(Rc<Machine>),
    Cut(Vec<Way>),
    Delay(Vec<Way>, Duration),
    HungDrive(Drive),
    SlowDrive(Drive, Duration),
    /// It gives errors for a while, as with a loose cable. Its node is restarted afterwards.
    FailingDrive(Rc<Machine>, Drive),
    PlaneDown,
    PlaneFrozen,
    LossyCalls,
    Unpublished(Rc<Volume>),
}

impl Outage {
    /// Cuts a machine off from the other machines and the control plane, but not from hosts.
    pub fn isolation(world: &World, machine: &Machine) -> Self {
        Self::Cut(both_ways(machine.ip, &world.addresses_but(machine.ip)))
    }

    pub fn begin(self, world: &World) -> Self {
        tracing::info!("BEGIN {self}");
        match &self {
            Self::PowerCut(machines) => machines.iter().for_each(|machine| machine.crash()),
            Self::GracefulStop(machine) => machine.stop(),
            Self::Freeze(machine) => machine.pause(),
            Self::Cut(ways) => ways.iter().for_each(|(from, to)| world.sim.cut_one_way(*from, *to)),
            Self::Delay(ways, delay) => ways.iter().for_each(|(from, to)| world.sim.set_delay(*from, *to, *delay)),
            Self::HungDrive(drive) => drive.disk.set_hung(true),
            Self::SlowDrive(drive, delay) => drive.disk.set_delay(*delay),
            Self::FailingDrive(_, drive) => drive.disk.set_failing(true),
            Self::PlaneDown => world.plane.crash(),
            Self::PlaneFrozen => world.plane.process().iter().for_each(|process| process.pause()),
            Self::LossyCalls => world.plane.lossy.set(true),
            Self::Unpublished(volume) => _ = world.unpublish(volume),
        }
        self
    }

    /// A volume stays unpublished if the control plane does not answer just then.
    pub fn end(&self, world: &World) {
        tracing::info!("END {self}");
        let restart = |machine: &Machine| {
            machine.crash();
            world.start(machine);
        };
        match self {
            Self::PowerCut(machines) => machines.iter().for_each(|machine| world.start(machine)),
            Self::GracefulStop(machine) => restart(machine),
            Self::Freeze(machine) => machine.resume(),
            Self::Cut(ways) => ways.iter().for_each(|(from, to)| world.sim.heal_one_way(*from, *to)),
            Self::Delay(ways, _) => ways.iter().for_each(|(from, to)| world.sim.set_delay(*from, *to, Duration::ZERO)),
            Self::HungDrive(drive) => drive.disk.set_hung(false),
            Self::SlowDrive(drive, _) => drive.disk.set_delay(world.shape.drive_delay),
            Self::FailingDrive(machine, drive) => {
                drive.disk.set_failing(false);
                restart(machine);
            }
            Self::PlaneDown => world.start_plane(),
            Self::PlaneFrozen => world.plane.process().iter().for_each(|process| process.resume()),
            Self::LossyCalls => world.plane.lossy.set(false),
            Self::Unpublished(volume) => _ = world.publish(volume),
        }
    }

    /// Whether commands may wait for its end, however few domains are away.
    pub(crate) fn may_hold_up_hosts(&self) -> bool {
        matches!(self, Self::PlaneDown | Self::PlaneFrozen | Self::LossyCalls | Self::Unpublished(_))
    }
}

pub fn both_ways(own: IpAddr, others: &[IpAddr]) -> Vec<Way> {
    others.iter().flat_map(|other| [(own, *other), (*other, own)]).collect()
}

impl std::fmt::Display for Outage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::PowerCut(machines) => {
                write!(f, "power cut of {:?}", machines.iter().map(|machine| &machine.name).collect::<Vec<_>>())
            }
            Self::GracefulStop(machine) => write!(f, "stop of {}", machine.name),
            Self::Freeze(machine) => write!(f, "freeze of {}", machine.name),
            Self::Cut(ways) => write!(f, "cut of {ways:?}"),
            Self::Delay(ways, delay) => write!(f, "delay of {ways:?} by {delay:?}"),
            Self::HungDrive(drive) => write!(f, "hang of {}", drive.id),
            Self::SlowDrive(drive, delay) => write!(f, "delay of {} by {delay:?}", drive.id),
            Self::FailingDrive(_, drive) => write!(f, "errors from {}", drive.id),
            Self::PlaneDown => write!(f, "power cut of the control plane"),
            Self::PlaneFrozen => write!(f, "freeze of the control plane"),
            Self::LossyCalls => write!(f, "loss of calls to the control plane"),
            Self::Unpublished(volume) => write!(f, "withdrawal of {}", volume.name),
        }
    }
}
