//! Sending one round of the volumes that go together.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::time::Instant;
use tonic::Status;
use tracing::warn;
use uuid::Uuid;
use varve_proto::{
    names::one_line,
    v1::{self, receive_response::Progress},
};
use varve_types::{ClusterId, LinkKey, Route, SnapshotId, VolumeId};

use super::{Protector, archive::millis};
use crate::{
    decide::{
        health::head_obstacle,
        replication::{self, Role, roles, send},
    },
    keeper::random,
    model::{Cluster, Purpose, Side, SnapshotState, Volume},
    wire,
};

/// Then it says what it waits for, and gives its turn to another.
const PATIENCE: Duration = Duration::from_secs(10);

/// `None` unless it has a round whose snapshot is ready.
fn request(cluster: &Cluster, volume: &Volume) -> Option<(String, SnapshotId, v1::ReceiveRequest)> {
    let mirror = volume.protection.mirror.as_ref()?;
    let (snapshot, key) = volume.agenda.transfers.values().find_map(|(route, _)| match route {
        Route::Offer { snapshot, key } => Some((cluster.snapshots.get(snapshot)?, key)),
        _ => None,
    })?;
    let (Purpose::Round { cut, .. }, SnapshotState::Ready) = (snapshot.purpose, &snapshot.state) else { return None };
    let (cadence, rounds) = (cluster.cadence_of(mirror), cluster.ready_rounds_of(volume.id));
    let request = v1::ReceiveRequest {
        standing: Some(wire::to_wire(&replication::standing(cluster, volume).ok()?)),
        name: volume.name.clone(),
        pool: cluster.pools[&volume.pool].name.clone(),
        options: Some(wire::options(volume.options)),
        key_id: volume.key.as_ref().map(|key| key.id.to_bytes().into()),
        data_key: None,
        policy: mirror.policy.clone(),
        group: mirror.group.clone(),
        interval_seconds: cadence.interval.as_secs().try_into().unwrap_or(u32::MAX),
        retention: cadence.retention,
        snapshot: snapshot.id.to_bytes().into(),
        cut: cut.into_bytes().into(),
        taken_unix_millis: millis(snapshot.created),
        size_bytes: snapshot.size_bytes,
        format: wire::format(snapshot.format).into(),
        labels: volume.protection.labels.clone().into_iter().collect(),
        bases: rounds.iter().filter(|(.., it)| it.id != snapshot.id).map(|(.., it)| it.id.to_bytes().into()).collect(),
        address: cluster.nodes[&volume.head].peer_address.to_string(),
        link_key: Some(v1::Secret { bytes: key.0.into() }),
        last: matches!(mirror.side, Side::Demoted { last, .. } if last == snapshot.id),
        hand_over: matches!(mirror.side, Side::Demoted { hands_over: true, .. }),
    };
    Some((mirror.pair.clone(), snapshot.id, request))
}

impl Protector {
    fn note_round(&self, cluster: ClusterId, volume: VolumeId, trouble: Option<String>) {
        self.plane.note(cluster, |memo| match &trouble {
            Some(trouble) => memo.round_troubles.insert(volume, trouble.clone()),
            None => memo.round_troubles.remove(&volume),
        } != trouble);
    }

    /// Those of volumes that are no longer replicated, and so have no further round to clear them.
    pub(super) fn forget_ended_troubles(&self, cluster: ClusterId) {
        let ended: Vec<_> = self.plane.read(cluster, |cluster| {
            let has_ended = |id: &VolumeId| cluster.volumes.get(id).is_none_or(|it| it.protection.mirror.is_none());
            cluster.memo.round_troubles.keys().copied().filter(has_ended).collect()
        });
        ended.into_iter().for_each(|volume| self.note_round(cluster, volume, None));
    }

    /// False if it has to be tried again.
    pub(super) async fn send_round(self: Arc<Self>, cluster: ClusterId, volumes: Vec<VolumeId>) -> bool {
        let Err(status) = self.try_round(cluster, &volumes).await else { return true };
        let is_news =
            |cluster: &Cluster| cluster.memo.round_troubles.get(&volumes[0]).is_none_or(|old| old != status.message());
        if self.plane.read(cluster, is_news) {
            warn!(volume = %volumes[0], "a round of replication waits: {}", status.message());
        }
        volumes.iter().for_each(|volume| self.note_round(cluster, *volume, Some(status.message().into())));
        false
    }

    async fn try_round(&self, cluster: ClusterId, volumes: &[VolumeId]) -> Result<(), Status> {
        let ticket = |volume: &VolumeId| {
            Ok::<_, Status>(send::Ticket { volume: *volume, snapshot: SnapshotId::random(), key: LinkKey(random()?) })
        };
        let (tickets, cut) = (volumes.iter().map(ticket).collect::<Result<Vec<_>, _>>()?, Uuid::new_v4());
        let volumes = self.plane.change_if_due(cluster, move |cluster| send::begin(cluster, &tickets, cut)).await?;

        let taking = |cluster: &Cluster| {
            let is_taking = |id| {
                cluster
                    .snapshots
                    .get(&id)
                    .is_some_and(|it| matches!(it.state, SnapshotState::Taking | SnapshotState::Cut))
            };
            let volume = volumes
                .iter()
                .filter_map(|id| cluster.volumes.get(id))
                .find(|it| it.offered().is_some_and(is_taking))?;
            Some(format!(
                "volume {} has no snapshot yet: {}",
                volume.name,
                head_obstacle(cluster, volume).unwrap_or("its head is at work".into())
            ))
        };
        self.plane
            .wait_for(cluster, Instant::now() + PATIENCE, |cluster| taking(cluster).is_none().then_some(()))
            .await;
        self.plane.read(cluster, taking).map_or(Ok(()), |why| Err(Status::aborted(why)))?;
        let members = volumes.clone();
        if let Some(why) =
            self.plane.change_if_due(cluster, move |cluster| Ok(send::drop_failed(cluster, &members))).await?
        {
            return Err(Status::aborted(format!("its snapshot has failed: {why}")));
        }

        // Until all have it, each keeps the round before, which is the newest that a failover of the group could use.
        let sent = join_all(volumes.iter().map(|volume| self.deliver(cluster, *volume))).await;
        for (volume, sent) in volumes.into_iter().zip(sent.into_iter().collect::<Result<Vec<_>, _>>()?) {
            if let Some(sent) = sent {
                self.plane.change_if_due(cluster, move |cluster| Ok(send::end(cluster, volume, sent))).await?;
            }
            self.note_round(cluster, volume, None);
        }
        Ok(())
    }

    /// The round, once the replica has it. `None` if the volume no longer has one to send.
    async fn deliver(&self, cluster: ClusterId, id: VolumeId) -> Result<Option<SnapshotId>, Status> {
        let (mut data_key, mut moving_at) = (None, Instant::now());
        loop {
            let found = self.plane.read(cluster, |it| {
                it.volumes.get(&id).filter(|_| !it.is_recovering()).and_then(|volume| request(it, volume))
            });
            let Some((pair, snapshot, request)) = found else { return Ok(None) };
            let response = self
                .send_to_partner(cluster, &pair, v1::ReceiveRequest { data_key: data_key.clone(), ..request })
                .await?;
            let (progress, other) = (response.progress(), response.standing.map(wire::from_wire).transpose()?);
            if let Some(other) = other.clone() {
                self.plane.change_if_due(cluster, move |cluster| roles::hear(cluster, id, &other)).await?;
            }
            let still_leads =
                self.plane.read(cluster, |it| it.volumes.get(&id).and_then(Volume::side).is_some_and(Side::leads));
            match progress {
                _ if !still_leads => return Ok(None),
                Progress::Done => return Ok(Some(snapshot)),
                Progress::Working => match response.waiting_for.as_deref().map(one_line) {
                    Some(why) if moving_at.elapsed() > PATIENCE => return Err(Status::aborted(why)),
                    why => {
                        moving_at = if why.is_none() { Instant::now() } else { moving_at };
                        self.note_round(cluster, id, why);
                    }
                },
                Progress::Failed => {
                    let why = one_line(&format!("the round has failed: {}", response.waiting_for.unwrap_or_default()));
                    self.plane.change_if_due(cluster, move |cluster| Ok(send::give_up(cluster, id))).await?;
                    return Err(Status::aborted(why));
                }
                Progress::NeedsKey => {
                    let wrapped =
                        self.plane.read(cluster, |it| it.volumes.get(&id)?.key.clone()).filter(|_| data_key.is_none());
                    let wrapped = wrapped.ok_or_else(|| Status::aborted("the partner cannot take the volume's key"))?;
                    data_key =
                        Some(v1::Secret { bytes: self.keeper.unwrap(cluster, cluster, &wrapped).await?.0.into() });
                }
                Progress::Declined if other.is_some_and(|other| other.role == Role::Deposed) => {
                    return Err(Status::aborted(
                        "the other copy may have writes that this one lacks: resync it, or fail back",
                    ));
                }
                Progress::Declined => return Err(Status::aborted("the other copy leads too: delete one of them")),
            }
        }
    }
}
