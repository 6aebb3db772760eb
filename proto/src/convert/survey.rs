//! What devices say of themselves in a recovery.

use varve_types::{
    DeviceId, Epoch, Generation, GroupId, Layout, MAX_VOLUME_BYTES, OrderNumber, Outline, Plan, Sighting, SnapshotId,
    StoredState, SurveyPage, VolumeId,
};

use super::{ConvertError, id_from_wire, required};
use crate::{
    limits::MAX_ROOT_BYTES,
    v1::{
        self,
        sighting::{self, Thing},
        stored_state,
    },
};

impl From<&SurveyPage> for v1::SurveyPage {
    fn from(page: &SurveyPage) -> Self {
        let sightings =
            page.sightings.iter().map(|sighting| v1::Sighting { thing: Some(to_wire(sighting.clone())) }).collect();
        Self {
            survey: page.survey,
            device: page.device.to_bytes().into(),
            number: page.number,
            last: page.is_last,
            sightings,
        }
    }
}

impl TryFrom<v1::SurveyPage> for SurveyPage {
    type Error = ConvertError;

    fn try_from(page: v1::SurveyPage) -> Result<Self, ConvertError> {
        Ok(Self {
            survey: page.survey,
            device: id_from_wire("a device id", &page.device, DeviceId::from_bytes)?,
            number: page.number,
            is_last: page.last,
            sightings: page.sightings.into_iter().map(from_wire).collect::<Result<_, _>>()?,
        })
    }
}

fn to_wire(sighting: Sighting) -> Thing {
    match sighting {
        Sighting::Seat { group, slot, layout, generation, shards } => Thing::Seat(sighting::Seat {
            group: group.0,
            slot: slot.into(),
            layout: Some(layout.into()),
            generation: generation.0,
            shards,
        }),
        Sighting::Floor { group, generation } => {
            Thing::Floor(sighting::Floor { group: group.0, generation: generation.0 })
        }
        Sighting::Shards { volume, epoch } => {
            Thing::Shards(sighting::Shards { volume: volume.to_bytes().into(), epoch: epoch.0 })
        }
        Sighting::Journal { volume, epoch, fence, members, write_quorum, was_activated, state } => {
            Thing::Journal(sighting::Journal {
                volume: volume.to_bytes().into(),
                epoch: epoch.0,
                fence: fence.0,
                members: members.into(),
                write_quorum: write_quorum.into(),
                activated: was_activated,
                state: Some(state.into()),
            })
        }
        Sighting::Root { volume, epoch, root, state } => Thing::Root(sighting::Root {
            volume: volume.to_bytes().into(),
            epoch: epoch.0,
            root,
            state: Some(state.into()),
        }),
    }
}

fn from_wire(sighting: v1::Sighting) -> Result<Sighting, ConvertError> {
    let volume = |bytes: &[u8]| id_from_wire("a volume id", bytes, VolumeId::from_bytes);
    let small = |what, number: u32| u8::try_from(number).map_err(|_| ConvertError::Range(what));
    Ok(match sighting.thing.ok_or(ConvertError::Missing("what a device holds"))? {
        Thing::Seat(it) => {
            let (layout, slot): (Layout, _) = (required("a group's layout", it.layout)?, small("a slot", it.slot)?);
            if slot >= layout.scheme.width() {
                return Err(ConvertError::Range("a slot"));
            }
            Sighting::Seat {
                group: GroupId(it.group),
                slot,
                layout,
                generation: Generation(it.generation),
                shards: it.shards,
            }
        }
        Thing::Floor(it) => Sighting::Floor { group: GroupId(it.group), generation: Generation(it.generation) },
        Thing::Shards(it) => Sighting::Shards { volume: volume(&it.volume)?, epoch: Epoch(it.epoch) },
        Thing::Journal(it) => Sighting::Journal {
            volume: volume(&it.volume)?,
            epoch: Epoch(it.epoch),
            fence: Epoch(it.fence),
            members: small("a journal's members", it.members)?,
            write_quorum: small("a journal's quorum", it.write_quorum)?,
            was_activated: it.activated,
            state: it.state.unwrap_or_default().try_into()?,
        },
        Thing::Root(it) if it.root.len() > MAX_ROOT_BYTES => return Err(ConvertError::Length("a root")),
        Thing::Root(it) => Sighting::Root {
            volume: volume(&it.volume)?,
            epoch: Epoch(it.epoch),
            root: it.root,
            state: it.state.unwrap_or_default().try_into()?,
        },
    })
}

impl From<StoredState> for v1::StoredState {
    fn from(StoredState { outline, label }: StoredState) -> Self {
        let snapshot = |(id, image): (SnapshotId, _)| stored_state::Snapshot { id: id.to_bytes().into(), image };
        let outline = outline.map(|(sequence, Outline { size_bytes, orders_done, borrows, snapshots })| {
            let snapshots = snapshots.into_iter().map(snapshot).collect();
            stored_state::Outline { sequence, size_bytes, orders_done: orders_done.0, borrows, snapshots }
        });
        Self { outline, label: label.map(|(sequence, bytes)| stored_state::Label { sequence, bytes }) }
    }
}

impl TryFrom<v1::StoredState> for StoredState {
    type Error = ConvertError;

    fn try_from(v1::StoredState { outline, label }: v1::StoredState) -> Result<Self, ConvertError> {
        if label.as_ref().is_some_and(|label| label.bytes.len() > Plan::MAX_LABEL_BYTES) {
            return Err(ConvertError::Length("a label"));
        }
        let snapshot = |stored_state::Snapshot { id, image }| match image {
            Some(image) if image.len() > MAX_ROOT_BYTES => Err(ConvertError::Length("an image")),
            image => Ok((id_from_wire("a snapshot id", &id, SnapshotId::from_bytes)?, image)),
        };
        let outline = outline.map(|stored_state::Outline { sequence, size_bytes, orders_done, borrows, snapshots }| {
            if size_bytes > MAX_VOLUME_BYTES || orders_done >= 1 << 63 {
                return Err(ConvertError::Range("a root's size or last order"));
            }
            let snapshots = snapshots.into_iter().map(snapshot).collect::<Result<_, _>>()?;
            Ok((sequence, Outline { size_bytes, orders_done: OrderNumber(orders_done), borrows, snapshots }))
        });
        Ok(Self { outline: outline.transpose()?, label: label.map(|label| (label.sequence, label.bytes)) })
    }
}
