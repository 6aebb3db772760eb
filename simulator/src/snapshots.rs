//! An operator's calls for snapshots and clones, and their place in the volumes' histories.
//!
//! A call that gives `false` or `None` was refused, or the control plane did not answer. None waits for a head.

use std::{rc::Rc, time::Duration};

use varve_control_plane::{
    decide::{Ensured, clones::CloneOf, rework, snapshots},
    model::{Cluster, SnapshotState},
};
use varve_types::{Scheme, SnapshotId};

use crate::{
    Event, Volume, World,
    history::{Effect, HostId},
    machine::id_bytes,
    picture::Picture,
};

/// How soon the end of an order is noticed, and so how precisely a snapshot's moment is checked.
const POLL: Duration = Duration::from_millis(5);

pub struct Snapshot {
    pub id: SnapshotId,
    pub volume: Rc<Volume>,
    group: Option<String>,
    picture: Rc<Picture>,
}

impl World {
    pub fn snapshots(&self) -> Vec<Rc<Snapshot>> {
        self.snapshots.borrow().clone()
    }

    fn snapshot_id(&self) -> SnapshotId {
        SnapshotId::from_bytes(id_bytes(&*self.runtime, self.number()))
    }

    /// Calls `then` once the control plane shows that `is_over`.
    fn when(&self, is_over: impl Fn(&Cluster) -> bool + 'static, then: impl FnOnce(&Cluster) + 'static) {
        let (plane, runtime) = (self.plane.clone(), self.runtime.clone());
        self.runtime.spawn(async move {
            while plane.inspect(&is_over) != Some(true) {
                runtime.sleep(POLL).await;
            }
            plane.inspect(then);
        });
    }

    fn picture(&self, volume: &Rc<Volume>, id: SnapshotId, event: Event) -> Rc<Picture> {
        let state = move |cluster: &Cluster| cluster.snapshots.get(&id).map(|snapshot| snapshot.state.clone());
        let (picture, tally) = (Picture::begin(volume), self.tally.clone());
        let settled = picture.clone();
        self.when(
            move |cluster| !matches!(state(cluster), Some(SnapshotState::Taking | SnapshotState::Cut)),
            move |cluster| {
                tracing::info!("SNAPSHOT {id} is {:?}", state(cluster));
                settled.settle();
                if state(cluster) == Some(SnapshotState::Ready) {
                    tally.note(event);
                }
            },
        );
        picture
    }

    fn note_snapshot(&self, volume: &Rc<Volume>, id: SnapshotId, group: Option<String>) -> Rc<Snapshot> {
        tracing::info!("SNAPSHOT {id} of {} in {group:?}", volume.name);
        let picture = self.picture(volume, id, if group.is_some() { Event::GroupTaken } else { Event::SnapshotTaken });
        let snapshot = Rc::new(Snapshot { id, volume: volume.clone(), group, picture });
        self.snapshots.borrow_mut().push(snapshot.clone());
        snapshot
    }

    pub fn take_snapshot(&self, volume: &Rc<Volume>) -> Option<Rc<Snapshot>> {
        let (id, name) = (self.snapshot_id(), format!("s{}", self.number()));
        self.plane.ask(|cluster| snapshots::create(cluster, &volume.name, &name, id))?.ok()?;
        Some(self.note_snapshot(volume, id, None))
    }

    pub fn take_group(&self, volumes: &[Rc<Volume>]) -> Option<Vec<Rc<Snapshot>>> {
        let members: Vec<_> = volumes.iter().map(|volume| (volume.name.clone(), self.snapshot_id())).collect();
        let name = format!("g{}", self.number());
        let Ensured { id: ids, .. } =
            self.plane.ask(|cluster| snapshots::create_group(cluster, &name, &members))?.ok()?;
        Some(volumes.iter().zip(ids).map(|(volume, id)| self.note_snapshot(volume, id, Some(name.clone()))).collect())
    }

    /// `None` while it is being taken.
    pub fn is_ready(&self, snapshot: &Snapshot) -> Option<bool> {
        match self.plane.inspect(|cluster| cluster.snapshots[&snapshot.id].state.clone())? {
            SnapshotState::Taking | SnapshotState::Cut => None,
            state => Some(state == SnapshotState::Ready),
        }
    }

    /// With the others of its group.
    pub fn delete_snapshot(&self, snapshot: &Snapshot) -> bool {
        tracing::info!("DELETE snapshot {}", snapshot.id);
        let outcome = self.plane.ask(|cluster| match &snapshot.group {
            Some(group) => snapshots::delete_group(cluster, group),
            None => snapshots::delete(cluster, &snapshot.id.to_string()),
        });
        let deleted = matches!(outcome, Some(Ok(_)));
        let is_gone =
            |other: &Snapshot| other.id == snapshot.id || other.group.is_some() && other.group == snapshot.group;
        self.snapshots.borrow_mut().retain(|other| !deleted || !is_gone(other));
        deleted
    }

    pub fn clone_snapshot(&self, snapshot: &Snapshot) -> Option<Rc<Volume>> {
        let source = Some(CloneOf::Snapshot(snapshot.id.to_string()));
        let clone = self.create_from(snapshot.volume.blocks(), source, || Effect::Restore(snapshot.picture.clone()))?;
        self.tally.note(Event::Cloned);
        Some(clone)
    }

    pub fn clone_volume(&self, volume: &Rc<Volume>) -> Option<Rc<Volume>> {
        let id = self.snapshot_id();
        let contents = || Effect::Restore(self.picture(volume, id, Event::Cloned));
        self.create_from(volume.blocks(), Some(CloneOf::Volume(volume.name.clone(), id)), contents)
    }

    /// The volume is published again at once, so its hosts wait for the revert.
    pub fn revert(&self, snapshot: &Snapshot) -> bool {
        let (volume, name) = (snapshot.volume.clone(), snapshot.id.to_string());
        self.unpublish(&volume);
        let outcome = self.plane.ask(|cluster| snapshots::revert(cluster, &volume.name, &name));
        self.publish(&volume);
        let Some(Ok((id, order))) = outcome else { return false };
        tracing::info!("REVERT {} to {name}", volume.name);
        snapshot.picture.settle();
        let (all, effect) = (0..volume.blocks(), Effect::Restore(snapshot.picture.clone()));
        let change = volume.history.borrow_mut().begin(HostId(self.number()), all, effect);
        let tally = self.tally.clone();
        self.when(
            move |cluster| cluster.volumes.get(&id).is_none_or(|it| it.agenda.orders.iter().all(|it| it.0 != order)),
            move |cluster| {
                if cluster.volumes.contains_key(&id) {
                    volume.history.borrow_mut().acknowledge(change);
                    tally.note(Event::Reverted);
                }
            },
        );
        true
    }

    pub fn flatten(&self, volume: &Volume) -> bool {
        tracing::info!("FLATTEN {}", volume.name);
        matches!(self.plane.ask(|cluster| rework::flatten(cluster, &volume.name)), Some(Ok(Some(_))))
    }

    pub fn recode(&self, volume: &Volume, scheme: Scheme) -> bool {
        tracing::info!("RECODE {} to {scheme}", volume.name);
        matches!(self.plane.ask(|cluster| rework::recode(cluster, &volume.name, scheme)), Some(Ok(Some(_))))
    }
}
