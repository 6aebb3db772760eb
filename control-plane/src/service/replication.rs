//! The admin calls for pairs and replicated volumes. Those that need both copies ask the partner.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tonic::Status;
use tracing::info;
use uuid::Uuid;
use varve_proto::{
    ConvertError,
    v1::{self, Steer, act_request::Action, pair},
};
use varve_types::{ClusterId, SecretText, SnapshotId, VolumeId};

use super::{describe, publish::deadline};
use crate::{
    decide::{
        Refusal, clusters,
        replication::{
            self, Role, Standing, pairs,
            roles::{self, Act},
        },
        volumes,
    },
    model::{Cluster, Pair, Partner, Remote, ReplicationPolicy, Side, State, Volume},
    protect::Protector,
    wire,
};

const POLL: Duration = Duration::from_millis(100);
const MAX_PARTNER_URLS: usize = 16;

pub(super) fn describe_pair(pair: &Pair) -> v1::Pair {
    let partner = match pair.partner.clone() {
        Partner::Local(cluster) => pair::Partner::Cluster(cluster.to_string()),
        Partner::Remote(Remote { urls, authority, certificate, server_name, key: _ }) => {
            pair::Partner::Remote(pair::Remote { urls, authority, certificate, key: None, server_name })
        }
    };
    v1::Pair { name: pair.name.clone(), partner: Some(partner), id: pair.id.to_string() }
}

pub(super) fn describe_policy(policy: &ReplicationPolicy) -> v1::ReplicationPolicy {
    v1::ReplicationPolicy {
        name: policy.name.clone(),
        pair: policy.pair.clone(),
        interval_seconds: policy.cadence.interval.as_secs().try_into().unwrap_or(u32::MAX),
        retention: policy.cadence.retention,
        id: policy.id.to_string(),
    }
}

pub(super) fn describe_mirror(cluster: &Cluster, volume: &Volume) -> Option<v1::Replication> {
    let mirror = volume.protection.mirror.as_ref()?;
    Some(v1::Replication {
        pair: mirror.pair.clone(),
        policy: mirror.policy.clone(),
        group: mirror.group.clone(),
        side: wire::side(mirror.side.into()).into(),
        at_origin: mirror.at_origin,
        term: mirror.term,
        synced_unix_millis: mirror.synced_at.and_then(|at| at.as_millis().try_into().ok()),
        trouble: cluster.memo.round_troubles.get(&volume.id).filter(|_| mirror.side.leads()).cloned(),
        partner_cluster_id: mirror.partner.map(|(cluster, _)| cluster.to_string()),
        partner_volume_id: mirror.partner.map(|(_, volume)| volume.to_string()),
        complete: matches!(mirror.side, Side::Secondary { is_complete: true, .. }),
    })
}

/// A copy in the cluster that was named can have been replaced only by its own replica, whatever other partners claim.
pub(super) fn locate(state: &State, request: &v1::GetVolumeRequest) -> Result<v1::Volume, Status> {
    let identity = request.name.parse().map_err(|_| Status::invalid_argument("an identity is a UUID"))?;
    let named = clusters::find(state, &request.cluster).ok().map(|cluster| cluster.spec.id);
    if state
        .clusters
        .values()
        .any(|cluster| cluster.is_recovering() && named.is_none_or(|named| named == cluster.spec.id))
    {
        return Err(Refusal::Recovering.into());
    }
    let copies: Vec<_> =
        state.clusters.values().filter_map(|cluster| Some((cluster, cluster.copy_of(identity)?))).collect();
    let own = copies.iter().find(|(cluster, _)| Some(cluster.spec.id) == named);
    let partner =
        own.and_then(|(cluster, volume)| cluster.provisions.pairs.get(&volume.protection.mirror.as_ref()?.pair));
    let counts = |id| own.is_none() || Some(id) == named || partner.is_some_and(|it| it.partner == Partner::Local(id));
    let best = copies.iter().filter(|(cluster, _)| counts(cluster.spec.id)).max_by_key(|(cluster, volume)| {
        let mirror = volume.protection.mirror.as_ref();
        (mirror.is_none_or(|it| it.side.leads()), mirror.map(|it| it.term), Some(cluster.spec.id) == named)
    });
    let (cluster, volume) = best.ok_or(Refusal::NotFound { kind: "volume", name: request.name.clone() })?;
    Ok(describe::volume(cluster, volume))
}

pub(super) async fn put_pair(
    protector: &Protector,
    cluster: ClusterId,
    asked: Option<v1::Pair>,
) -> Result<v1::Pair, Status> {
    let (plane, v1::Pair { name, partner, .. }) = (&protector.plane, asked.unwrap_or_default());
    let partner = match partner.ok_or(ConvertError::Missing("the pair's partner"))? {
        pair::Partner::Cluster(other) => {
            let other = clusters::find(&plane.current().state, &other)?.spec.id;
            if other == cluster {
                return Err(Status::invalid_argument("a pair is of two different clusters"));
            }
            // A refusal here must leave nothing there.
            let forth = Pair { id: Uuid::new_v4(), name: name.clone(), partner: Partner::Local(other) };
            plane.read(cluster, |cluster| pairs::put(cluster, forth).map(drop))?;
            let back = Pair { id: Uuid::new_v4(), name: name.clone(), partner: Partner::Local(cluster) };
            plane.change(other, move |other| pairs::put(other, back.clone())).await?;
            Partner::Local(other)
        }
        pair::Partner::Remote(pair::Remote { urls, authority, certificate, key, server_name }) => {
            let key = SecretText(String::from_utf8_lossy(&key.unwrap_or_default().bytes).into_owned());
            let remote = Remote { urls, authority, certificate, key, server_name };
            if remote.urls.len() > MAX_PARTNER_URLS {
                return Err(Refusal::Limit { what: "addresses of a partner", limit: MAX_PARTNER_URLS }.into());
            }
            remote.client().map_err(|error| Status::invalid_argument(error.to_string()))?;
            Partner::Remote(remote)
        }
    };
    let pair = Pair { id: Uuid::new_v4(), name, partner };
    Ok(describe_pair(&plane.change(cluster, move |cluster| pairs::put(cluster, pair.clone())).await?))
}

/// The pair that leads back from a cluster of this control plane goes too, unless that cluster uses it.
pub(super) async fn delete_pair(protector: &Protector, cluster: ClusterId, name: String) -> Result<bool, Status> {
    let plane = &protector.plane;
    let partner_of =
        |cluster| plane.read(cluster, |it| it.provisions.pairs.get(&name).map(|pair| pair.partner.clone()));
    let (partner, deleted_name) = (partner_of(cluster), name.clone());
    let delete = move |cluster: &Cluster| pairs::delete(cluster, &deleted_name);
    let deleted = plane.change(cluster, delete.clone()).await?;
    protector.forget_partner(cluster, &name);
    let exists = |other| plane.current().state.clusters.contains_key(&other);
    if let Some(Partner::Local(other)) = partner
        && exists(other)
        && partner_of(other) == Some(Partner::Local(cluster))
    {
        _ = plane.change(other, delete).await;
    }
    Ok(deleted)
}

pub(super) async fn put_policy(
    protector: &Protector,
    cluster: ClusterId,
    asked: Option<v1::ReplicationPolicy>,
) -> Result<v1::ReplicationPolicy, Status> {
    let v1::ReplicationPolicy { name, pair, interval_seconds, retention, .. } = asked.unwrap_or_default();
    let policy =
        ReplicationPolicy { id: Uuid::new_v4(), name, pair, cadence: pairs::cadence(interval_seconds, retention)? };
    Ok(describe_policy(&protector.plane.change(cluster, move |it| pairs::put_policy(it, policy.clone())).await?))
}

/// This cluster's copy of one volume, and the way to the other.
struct Copies<'a> {
    protector: &'a Protector,
    cluster: ClusterId,
    volume: VolumeId,
    name: String,
    pair: String,
    /// As the partner last said.
    other: Option<Standing>,
}

impl<'a> Copies<'a> {
    fn find(protector: &'a Protector, cluster: ClusterId, name: &str) -> Result<Self, Refusal> {
        protector.plane.read(cluster, |found| {
            let volume = volumes::find(found, name)?;
            let pair = replication::mirror(volume)?.pair.clone();
            Ok(Self { protector, cluster, volume: volume.id, name: volume.name.clone(), pair, other: None })
        })
    }

    fn read<T>(&self, read: impl FnOnce(&Cluster, &Volume) -> Result<T, Refusal>) -> Result<T, Status> {
        let plane = &self.protector.plane;
        Ok(plane.read(self.cluster, |cluster| read(cluster, volumes::find(cluster, &self.volume.to_string())?))?)
    }

    fn own(&self) -> Result<Standing, Status> {
        self.read(replication::standing)
    }

    async fn here(&self, act: Act) -> Result<bool, Status> {
        let volume = self.volume;
        Ok(self.protector.plane.change_if_due(self.cluster, move |cluster| roles::act(cluster, volume, act)).await?)
    }

    async fn tell(&mut self, own: &Standing, action: Action, force: bool) -> Result<(), Status> {
        let request = v1::ActRequest { standing: Some(wire::to_wire(own)), action: action.into(), force };
        let response = self.protector.ask_partner(self.cluster, &self.pair, request).await?;
        self.other = response.standing.map(wire::from_wire).transpose()?;
        Ok(())
    }

    /// Each copy also takes note of where the other stands.
    async fn there(&mut self, action: Action, force: bool) -> Result<(), Status> {
        self.tell(&self.own()?, action, force).await?;
        let (volume, Some(other)) = (self.volume, self.other.clone()) else { return Ok(()) };
        Ok(self
            .protector
            .plane
            .change_if_due(self.cluster, move |cluster| roles::hear(cluster, volume, &other))
            .await?)
    }

    async fn promote(&mut self, force: bool) -> Result<bool, Status> {
        let own = self.own()?;
        let is_undoing = own.role == Role::Demoted && !force;
        if is_undoing {
            let term = self.read(|_, volume| replication::mirror(volume).map(roles::next_term))?;
            self.tell(&Standing { term, ..own }, Action::Withdraw, false).await?;
        }
        let changed = self.here(Act::Promote { force: force || is_undoing }).await?;
        // One of another control plane hears of it from the next round, which must not hold a failover up.
        if self.read(|cluster, _| {
            Ok(pairs::find(cluster, &self.pair).is_ok_and(|it| matches!(it.partner, Partner::Local(_))))
        })? {
            _ = self.there(Action::None, false).await;
        }
        Ok(changed)
    }

    async fn fail_over(&mut self) -> Result<bool, Status> {
        if !self.own()?.at_origin {
            return self.promote(true).await;
        }
        let before = self.own()?.term;
        self.there(Action::Promote, true).await?;
        let no_replica = || Status::failed_precondition(format!("volume {} has no replica yet", self.name));
        Ok(self.other.as_ref().ok_or_else(no_replica)?.term != before)
    }

    /// What it waits for, if it is not over.
    async fn step_towards(&mut self, to_origin: bool, force: bool) -> Result<Option<&'static str>, Status> {
        self.there(Action::None, false).await?;
        let (own, other) = (self.own()?, self.other.as_ref().map(|other| other.role));
        let is_here = own.at_origin == to_origin;
        let (destination, source) = if is_here { (Some(own.role), other) } else { (other, Some(own.role)) };
        let (on_destination, act, action) = match (destination, source) {
            (Some(Role::Primary), Some(source)) if source.leads() => return Ok(Some("the other copy to hear of it")),
            (Some(Role::Primary), _) => return Ok(None),
            (Some(Role::Leaving), _) => (true, Act::Promote { force: false }, Action::Promote),
            (Some(Role::Deposed), Some(source)) if source.leads() => {
                (true, Act::Resync(SnapshotId::random()), Action::Resync)
            }
            (Some(Role::Secondary) | None, Some(source)) if source.leads() => {
                (false, Act::Demote { force, hands_over: true }, Action::HandOver)
            }
            _ => {
                return Err(Status::failed_precondition(format!(
                    "volume {} has no primary that could hand over: promote a copy",
                    self.name
                )));
            }
        };
        match on_destination == is_here {
            true => self.here(act).await.map(drop)?,
            false => self.there(action, force && action == Action::HandOver).await?,
        }
        Ok(Some(match (action, source) {
            (Action::Resync, _) => "a snapshot of the copy that was replaced",
            (_, Some(Role::Demoted)) => "the last round",
            _ => "its hosts to be unpublished, and its replica to catch up",
        }))
    }

    async fn step(&mut self, action: Steer, force: bool) -> Result<(bool, Option<&'static str>), Status> {
        Ok(match action {
            Steer::Unspecified => return Err(ConvertError::Missing("the action").into()),
            Steer::Promote => (self.promote(force).await?, None),
            Steer::FailOver => (self.fail_over().await?, None),
            Steer::Demote => {
                let changed = self.here(Act::Demote { force, hands_over: false }).await?;
                let waiting_for = self.read(|_, volume| match volume.side() {
                    Some(Side::Leaving { .. }) if !volume.hosts.is_empty() => Ok(Some("its hosts to be unpublished")),
                    Some(Side::Leaving { .. }) => Ok(Some("the last round")),
                    _ => Ok(volume.offered().map(|_| "the last round")),
                });
                (changed, waiting_for?)
            }
            Steer::Resync => {
                if self.own()?.role.leads() {
                    self.there(Action::None, false).await?;
                }
                let changed = self.here(Act::Resync(SnapshotId::random())).await?;
                (changed, (self.own()?.role == Role::Deposed).then_some("a snapshot of what it has"))
            }
            Steer::Migrate | Steer::FailBack => {
                let waiting_for = self.step_towards(action == Steer::FailBack, force).await?;
                (waiting_for.is_some(), waiting_for)
            }
        })
    }
}

pub(super) async fn steer(
    protector: &Protector,
    cluster: ClusterId,
    request: v1::SteerReplicationRequest,
) -> Result<v1::SteerReplicationResponse, Status> {
    let (mut copies, deadline, mut changed) =
        (Copies::find(protector, cluster, &request.volume)?, deadline(request.timeout_ms), false);
    loop {
        let (has_changed, waiting_for) = copies.step(request.action(), request.force).await?;
        let replication = copies.read(|cluster, volume| Ok(describe_mirror(cluster, volume)))?;
        changed |= has_changed;
        match waiting_for {
            None => {
                info!(volume = copies.name, action = request.action().as_str_name(), changed, "replication steered");
                return Ok(v1::SteerReplicationResponse {
                    changed,
                    replication,
                    partner_nqn: copies.other.map(|other| other.nqn),
                });
            }
            Some(what) if Instant::now() >= deadline => {
                let trouble = replication.and_then(|it| it.trouble).map(|why| format!(" ({why})")).unwrap_or_default();
                let name = &copies.name;
                return Err(Status::deadline_exceeded(format!(
                    "volume {name} waits for {what}{trouble}; repeat the command to keep waiting"
                )));
            }
            Some(_) => sleep(POLL).await,
        }
    }
}

/// Returns whether it was replicated. A copy is deleted only while the other is known to lead, and never if it is deposed.
pub(super) async fn disable(
    protector: &Protector,
    cluster: ClusterId,
    request: v1::DisableReplicationRequest,
) -> Result<bool, Status> {
    let mut copies = match Copies::find(protector, cluster, &request.volume) {
        Err(Refusal::NotFound { .. } | Refusal::VolumeUnfit { .. }) => return Ok(false),
        found => found?,
    };
    let has_led = copies.own()?.role.leads();
    if request.delete_standby {
        copies.there(Action::None, false).await.or_else(|status| if has_led { Err(status) } else { Ok(()) })?;
    }
    let own = copies.own()?;
    if has_led && !own.role.leads() {
        return Err(Status::failed_precondition(format!(
            "volume {} has just been replaced by its replica",
            copies.name
        )));
    }
    let is_deposed = own.role == Role::Deposed || copies.other.as_ref().is_some_and(|it| it.role == Role::Deposed);
    let delete_standby = request.delete_standby && !is_deposed;
    if own.role.leads() {
        copies.here(Act::Disable).await?;
        if delete_standby {
            // A repeat would find no mirror, and so no way to the replica.
            copies.tell(&own, Action::Delete, false).await.map_err(|status| {
                let (name, why) = (&copies.name, status.message());
                Status::failed_precondition(format!(
                    "volume {name} is no longer replicated, and its replica may be left: delete that in its own cluster ({why})"
                ))
            })?;
        }
        return Ok(true);
    }
    copies.tell(&own, Action::Disable, false).await?;
    match copies.other {
        None => Err(Status::failed_precondition(format!(
            "volume {} is the only copy left: promote it, or delete it",
            copies.name
        ))),
        Some(_) if delete_standby => copies.here(Act::Delete).await,
        Some(_) => Ok(true),
    }
}
