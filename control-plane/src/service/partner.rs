//! The service that the other cluster of a pair calls. For one of this control plane, the functions are called directly.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, timeout_at};
use tonic::{Request, Response, Status};
use uuid::Uuid;
use varve_pki::Identity;
use varve_proto::{
    ConvertError, advertised_address, id_from_wire,
    limits::MAX_SNAPSHOTS_PER_VOLUME,
    link_key,
    names::{check_name, check_nqn},
    v1::{self, act_request::Action, partner_service_server::PartnerService, receive_response},
};
use varve_types::{ClusterId, DataKey, KeyId, SnapshotId, VolumeId};

use super::{caller, denied, requests::wishes};
use crate::{
    PlaneError,
    decide::{
        Refusal, clusters,
        replication::{
            self, Role, Standing, pairs,
            receive::{self, Progress, Round},
            roles::{self, Act},
        },
        transfers,
        volumes::NewVolume,
    },
    model::{Cluster, Format, Partner},
    protect::Protector,
};

/// How long a call waits for its round before it says how that is going.
const ROUND_PATIENCE: Duration = Duration::from_secs(2);

pub(crate) struct PartnerApi(pub(crate) Arc<Protector>);

impl PartnerApi {
    fn admit<T>(&self, request: &Request<T>) -> Result<(ClusterId, String), Status> {
        let (cluster, pair) = match caller(request)? {
            Identity::Partner { cluster, pair } => (cluster, pair),
            other => return Err(denied(&other, "a partner's")),
        };
        let current = self.0.plane.current();
        let cluster = clusters::find(&current.state, &cluster)?;
        match pairs::find(cluster, &pair)?.partner {
            Partner::Remote(_) => Ok((cluster.spec.id, pair)),
            Partner::Local(_) => {
                Err(Status::permission_denied(format!("pair {pair} is with a cluster of this control plane")))
            }
        }
    }
}

#[tonic::async_trait]
impl PartnerService for PartnerApi {
    async fn greet(&self, request: Request<v1::GreetRequest>) -> Result<Response<v1::CheckPairResponse>, Status> {
        let (cluster, pair) = self.admit(&request)?;
        greet(&self.0, cluster, &pair, request.into_inner()).await.map(Response::new)
    }

    async fn receive(&self, request: Request<v1::ReceiveRequest>) -> Result<Response<v1::ReceiveResponse>, Status> {
        let (cluster, pair) = self.admit(&request)?;
        receive(&self.0, cluster, &pair, request.into_inner()).await.map(Response::new)
    }

    async fn act(&self, request: Request<v1::ActRequest>) -> Result<Response<v1::ActResponse>, Status> {
        let (cluster, pair) = self.admit(&request)?;
        act(&self.0, cluster, &pair, request.into_inner()).await.map(Response::new)
    }
}

pub(crate) fn side(role: Role) -> v1::Side {
    match role {
        Role::Primary => v1::Side::Primary,
        Role::Leaving => v1::Side::Leaving,
        Role::Demoted => v1::Side::Demoted,
        Role::Secondary => v1::Side::Secondary,
        Role::Deposed => v1::Side::Deposed,
    }
}

pub(crate) fn to_wire(standing: &Standing) -> v1::Standing {
    v1::Standing {
        identity: standing.identity.to_bytes().into(),
        cluster: standing.cluster.to_bytes().into(),
        volume: standing.volume.to_bytes().into(),
        nqn: standing.nqn.clone(),
        side: side(standing.role).into(),
        term: standing.term,
        at_origin: standing.at_origin,
        began_at: standing.began_at.map(|id| id.to_bytes().into()),
    }
}

fn snapshot_id(bytes: &[u8]) -> Result<SnapshotId, ConvertError> {
    id_from_wire("a snapshot id", bytes, SnapshotId::from_bytes)
}

pub(crate) fn from_wire(standing: v1::Standing) -> Result<Standing, ConvertError> {
    let roles = [Role::Primary, Role::Leaving, Role::Demoted, Role::Secondary, Role::Deposed];
    check_nqn(&standing.nqn)?;
    Ok(Standing {
        identity: id_from_wire("a volume id", &standing.identity, VolumeId::from_bytes)?,
        cluster: id_from_wire("a cluster id", &standing.cluster, ClusterId::from_bytes)?,
        volume: id_from_wire("a volume id", &standing.volume, VolumeId::from_bytes)?,
        role: roles
            .into_iter()
            .find(|role| side(*role) == standing.side())
            .ok_or(ConvertError::Range("a copy's side"))?,
        term: Some(standing.term).filter(|term| *term < 1 << 62).ok_or(ConvertError::Range("a term"))?,
        at_origin: standing.at_origin,
        began_at: standing.began_at.as_deref().map(snapshot_id).transpose()?,
        nqn: standing.nqn,
    })
}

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
