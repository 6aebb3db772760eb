//! What a cluster does when its partner calls, from this control plane or from another.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, timeout_at};
use tonic::Status;
use uuid::Uuid;
use varve_proto::{
    ConvertError, advertised_address, id_from_wire,
    limits::MAX_SNAPSHOTS_PER_VOLUME,
    link_key,
    names::check_name,
    v1::{self, act_request::Action, receive_response},
};
use varve_types::{ClusterId, DataKey, KeyId, SnapshotId, VolumeId};

use super::Protector;
use crate::{
    PlaneError,
    decide::{
        Refusal,
        replication::{
            self, Role, Standing, pairs,
            receive::{self, Progress, Round},
            roles::{self, Act},
        },
        transfers,
        volumes::NewVolume,
    },
    model::{Cluster, Format},
    wire::{from_wire, snapshot_id, to_wire, wishes},
};

/// How long a call waits for its round before it says how that is going.
const ROUND_PATIENCE: Duration = Duration::from_secs(2);

fn required(standing: Option<v1::Standing>) -> Result<Standing, ConvertError> {
    from_wire(standing.ok_or(ConvertError::Missing("the caller's standing"))?)
}

/// Where this cluster's copy stands, if it has one.
fn own(protector: &Protector, cluster: ClusterId, pair: &str, identity: VolumeId) -> Result<Option<Standing>, Refusal> {
    protector.plane.read(cluster, |cluster| {
        pairs::find(cluster, pair)?;
        replication::copy_for(cluster, pair, identity)?.map(|volume| replication::standing(cluster, volume)).transpose()
    })
}

pub(crate) async fn greet(
    protector: &Protector,
    cluster: ClusterId,
    pair: &str,
    _: v1::GreetRequest,
) -> Result<v1::CheckPairResponse, Status> {
    protector.plane.read(cluster, |cluster| {
        pairs::find(cluster, pair)?;
        Ok(v1::CheckPairResponse { cluster_id: cluster.spec.id.to_string(), cluster_name: cluster.spec.name.clone() })
    })
}

fn round(pair: &str, request: v1::ReceiveRequest) -> Result<Round, Status> {
    check_name("policy", &request.policy)?;
    request.group.iter().try_for_each(|group| check_name("group", group))?;
    let format = match request.format() {
        v1::Format::Never => Format::Never,
        v1::Format::Begun => Format::Begun,
        v1::Format::Done | v1::Format::Unspecified => Format::Done,
    };
    let new = NewVolume {
        wishes: wishes(request.options)?,
        labels: request.labels.into_iter().collect(),
        ..NewVolume::new(VolumeId::random(), &request.name, request.size_bytes, &request.pool)
    };
    Ok(Round {
        pair: pair.into(),
        from: required(request.standing)?,
        new,
        key_id: request.key_id.map(|id| id_from_wire("a key id", &id, KeyId::from_bytes)).transpose()?,
        policy: request.policy,
        group: request.group,
        cadence: pairs::cadence(request.interval_seconds, request.retention)?,
        snapshot: snapshot_id(&request.snapshot)?,
        cut: id_from_wire("a cut's id", &request.cut, Uuid::from_bytes)?,
        taken: Duration::from_millis(request.taken_unix_millis),
        format,
        bases: request
            .bases
            .iter()
            .take(MAX_SNAPSHOTS_PER_VOLUME)
            .map(|id| snapshot_id(id))
            .collect::<Result<_, _>>()?,
        address: advertised_address("peer address", &request.address)?,
        link_key: link_key(request.link_key)?,
        is_last: request.last,
        hands_over: request.hand_over,
    })
}

pub(crate) async fn receive(
    protector: &Protector,
    cluster: ClusterId,
    pair: &str,
    mut request: v1::ReceiveRequest,
) -> Result<v1::ReceiveResponse, Status> {
    let (plane, data_key, deadline) = (&protector.plane, request.data_key.take(), Instant::now() + ROUND_PATIENCE);
    let mut round = round(pair, request)?;
    let (identity, mut changes) = (round.from.identity, plane.watch_changes());
    let is_new = own(protector, cluster, pair, identity)?.is_none();
    if let Some(secret) = data_key.filter(|_| is_new) {
        let key = DataKey(secret.bytes.try_into().map_err(|_| ConvertError::Length("a data key"))?);
        round.new.key = Some(protector.keeper.wrap(cluster, Some(&key)).await?);
    }
    let round = Arc::new(round);
    let (progress, waiting_for) = loop {
        changes.mark_unchanged();
        let offered = Arc::clone(&round);
        let waiting_for = match plane.change_if_due(cluster, move |cluster| receive::step(cluster, &offered)).await {
            Err(PlaneError::Refused(Refusal::NeedsKey)) => break (receive_response::Progress::NeedsKey, None),
            Err(error) => return Err(error.into()),
            Ok(Progress::Failed(why)) => break (receive_response::Progress::Failed, Some(why)),
            Ok(Progress::Done) => break (receive_response::Progress::Done, None),
            Ok(Progress::Declined) => break (receive_response::Progress::Declined, None),
            Ok(Progress::Working(waiting_for)) => waiting_for,
        };
        if is_new {
            // Its layout may be new.
            plane.reconcile(cluster).await?;
        }
        // A replica that is deleted meanwhile must not be made again by this call.
        if is_new
            || timeout_at(deadline, changes.changed()).await.is_err()
            || own(protector, cluster, pair, identity)?.is_none()
        {
            break (receive_response::Progress::Working, waiting_for);
        }
    };
    let standing = own(protector, cluster, pair, identity)?;
    if let Some(volume) = standing.as_ref().map(|standing| standing.volume) {
        let pulls: Vec<_> = plane.read(cluster, |it| {
            it.volumes.get(&volume).into_iter().flat_map(|it| it.agenda.transfers.keys().copied()).collect()
        });
        for id in pulls {
            plane.change_if_due(cluster, move |cluster| Ok(transfers::note_progress(cluster, volume, id))).await?;
        }
    }
    Ok(v1::ReceiveResponse { progress: progress.into(), standing: standing.as_ref().map(to_wire), waiting_for })
}

pub(crate) async fn act(
    protector: &Protector,
    cluster: ClusterId,
    pair: &str,
    request: v1::ActRequest,
) -> Result<v1::ActResponse, Status> {
    let (plane, force) = (&protector.plane, request.force);
    let action = Action::try_from(request.action).map_err(|_| ConvertError::Range("the action"))?;
    let other = required(request.standing)?;
    // A repeat finds the volume plain. It is there, and that is all that the caller has to know.
    let plain = |cluster: &Cluster| {
        let is_plain =
            cluster.copy_of(other.identity).is_some_and(|it| action == Action::Disable && it.side().is_none());
        is_plain.then(|| Standing { role: Role::Primary, ..other.clone() })
    };
    let standing = || {
        plane
            .read(cluster, plain)
            .map_or_else(|| own(protector, cluster, pair, other.identity), |plain| Ok(Some(plain)))
    };
    if let (None, Some(Standing { volume, .. })) = (plane.read(cluster, plain), standing()?) {
        // Its term is only proposed, and must not depose a copy that has been promoted.
        if action != Action::Withdraw {
            let heard = other.clone();
            plane.change_if_due(cluster, move |cluster| roles::hear(cluster, volume, &heard)).await?;
        }
        let act = match action {
            Action::None => None,
            Action::Promote => Some(Act::Promote { force }),
            Action::Resync => Some(Act::Resync(SnapshotId::random())),
            Action::HandOver => Some(Act::Demote { force, hands_over: true }),
            Action::Withdraw => Some(Act::Withdraw { term: other.term }),
            Action::Delete => Some(Act::Delete),
            Action::Disable => Some(Act::Disable),
        };
        if let Some(act) = act {
            plane.change_if_due(cluster, move |cluster| roles::act(cluster, volume, act)).await?;
        }
    }
    Ok(v1::ActResponse { standing: standing()?.as_ref().map(to_wire) })
}
