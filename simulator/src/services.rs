//! The data services that a seed uses between its faults.

use std::rc::Rc;

use fastrand::Rng;
use varve_control_plane::model::Wishes;
use varve_types::{PriorityClass, Scheme};

use crate::{Shape, Volume, World, shape::pick};

/// These keep the drives from filling.
const MAX_SNAPSHOTS: usize = 6;
const MAX_VOLUMES: usize = 4;
const MAX_BLOCKS: usize = 1024;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Service {
    Snapshot,
    Group,
    DeleteSnapshot,
    CloneSnapshot,
    CloneVolume,
    Revert,
    Flatten,
    Recode,
    Grow,
    RotateKeys,
    DeleteVolume,
    Compress,
    Limit,
    SwitchTls,
}

impl Service {
    /// Half of the seeds use none. On drives that fill, only those are used that cannot hold hosts up for want of room.
    pub(crate) fn choose(shape: &Shape, rng: &mut Rng) -> Vec<Self> {
        use Service::*;
        let others = [
            Group,
            DeleteSnapshot,
            CloneSnapshot,
            CloneVolume,
            Revert,
            Flatten,
            Flatten,
            Recode,
            Grow,
            RotateKeys,
            DeleteVolume,
            Compress,
            Limit,
            SwitchTls,
        ];
        match rng.usize(..2 * others.len()).checked_sub(others.len()) {
            None => Vec::new(),
            Some(_) if shape.room_units.is_some() => vec![Snapshot, Group, DeleteSnapshot],
            Some(count) => [vec![Snapshot], rng.choose_multiple(others, count + 1)].concat(),
        }
    }

    /// Returns a volume that it has created.
    pub(crate) fn apply(self, world: &World, rng: &mut Rng) -> Option<Rc<Volume>> {
        let (volumes, snapshots) = (world.volumes(), world.snapshots());
        let (volume, snapshot) = (rng.choice(&volumes)?, rng.choice(&snapshots));
        let has_room = volumes.len() < MAX_VOLUMES;
        match self {
            Self::Snapshot if snapshots.len() < MAX_SNAPSHOTS => _ = world.take_snapshot(volume),
            Self::Group if snapshots.len() + volumes.len() <= MAX_SNAPSHOTS => _ = world.take_group(&volumes),
            Self::Snapshot | Self::Group | Self::DeleteSnapshot => _ = world.delete_snapshot(snapshot?),
            // Data that was written with less parity cannot be cloned until it has been widened.
            Self::CloneSnapshot | Self::CloneVolume if world.shape.tolerance() < world.shape.parity() => {}
            Self::CloneSnapshot if has_room => return world.clone_snapshot(snapshot?),
            Self::CloneVolume if has_room => return world.clone_volume(volume),
            Self::CloneSnapshot | Self::CloneVolume | Self::DeleteVolume => {
                _ = volumes.len() > 1 && world.delete(volume)
            }
            Self::Revert => _ = world.revert(snapshot?),
            Self::Flatten => _ = volumes.iter().rev().any(|volume| world.flatten(volume)),
            Self::Grow => world.grow(volume, (volume.blocks() + 16 * rng.usize(1..=16)).min(MAX_BLOCKS)),
            Self::RotateKeys => world.rotate_keys(),
            Self::Compress => {
                world.change_options(volume, Wishes { is_compressed: Some(rng.bool()), ..Wishes::default() })
            }
            Self::Limit => {
                let [own, of_pool] = [(); 2].map(|()| [pick(rng, &[0, 50, 400]), pick(rng, &[0, 4 << 20]), 0, 0]);
                let priority = Some(pick(rng, &[PriorityClass::Low, PriorityClass::Normal, PriorityClass::High]));
                world.change_options(volume, Wishes { ceilings: own.map(Some).into(), priority, ..Wishes::default() });
                world.limit_pool(of_pool.into());
            }
            Self::SwitchTls => world.set_peer_tls(rng.bool()),
            // The same parity and no more width, so that the budget of faults still holds.
            Self::Recode => {
                let full = world.shape.layout.scheme;
                world.recode(volume, Scheme::new(rng.u32(1..=full.data().into()), full.parity().into()).ok()?);
            }
        }
        None
    }
}
