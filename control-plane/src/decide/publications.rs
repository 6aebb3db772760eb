//! Which hosts may use a volume, and what they have recorded of it.

use std::collections::BTreeSet;

use varve_proto::{
    limits::{MAX_HOSTS_PER_SUBSYSTEM, MAX_HOSTS_PER_VOLUME},
    names::{check_name, check_nqn},
};
use varve_types::{ChapKeys, VolumeId};

use super::{
    Decision, Refusal, check_room, check_usable,
    exports::Placer,
    unfit,
    volumes::{find, update},
};
use crate::model::{Cluster, Format, Side, Volume};

#[derive(Clone, Debug, Default)]
pub struct Publication {
    pub volume: String,
    pub host: String,
    /// Given by callers that may have been replaced by the time that their call arrives.
    pub generation: Option<u64>,
    pub is_read_only: bool,
}

impl Publication {
    pub fn new(volume: &str, host: &str) -> Self {
        Self { volume: volume.into(), host: host.into(), generation: None, is_read_only: false }
    }

    /// The volume at this call's generation.
    fn admit(&self, volume: &Volume) -> Result<Volume, Refusal> {
        let (present, asked) = (volume.generation, self.generation.unwrap_or(volume.generation));
        if asked < present {
            return Err(Refusal::Outdated { name: volume.name.clone(), present, asked });
        }
        Ok(Volume { generation: asked, ..volume.clone() })
    }
}

/// Allows a host. A closed volume with parity is tied to no node, so it goes to the one named `preferred` if it can,
/// and leaves a head that is offline.
pub fn publish(cluster: &Cluster, publication: &Publication, preferred: &str) -> Result<Decision<VolumeId>, Refusal> {
    check_nqn(&publication.host)?;
    let mut volume = publication.admit(find(cluster, &publication.volume)?)?;
    check_usable(&volume)?;
    let was_assigned = volume.is_assigned();
    if !volume.hosts.contains(&publication.host) {
        check_newcomer(cluster, &volume, &publication.host)?;
        volume.hosts.insert(publication.host.clone());
    }
    match publication.is_read_only {
        true => volume.readers.insert(publication.host.clone()),
        false => volume.readers.remove(&publication.host),
    };
    // Someone who keeps no record may now put data on the unfinished filesystem, so it must not be made again.
    if publication.generation.is_none() && volume.format == Format::Begun {
        volume.format = Format::Done;
    }
    let wanted = cluster.node_named(preferred).map(|node| node.id).filter(|node| !was_assigned && *node != volume.head);
    let is_stranded = volume.open_tenure().is_none() && !cluster.is_node_online(volume.head);
    if volume.layout.scheme.parity() > 0 && (wanted.is_some() || is_stranded) {
        let placer = Placer::new(cluster);
        let other = || placer.best_standby(&volume).or(placer.choose_head(volume.layout.scheme).ok());
        if let Some(head) = wanted.filter(|node| placer.welcomes(*node)).or_else(|| is_stranded.then(other).flatten()) {
            if !was_assigned && !volume.is_exported_by(head) {
                // No host knows the old paths.
                volume.exports.clear();
            }
            placer.export_on(&mut volume, head);
            (volume.head, volume.successor) = (head, None);
            placer.add_standbys(&mut volume);
        }
    }
    let id = volume.id;
    Ok(update(cluster, volume, id))
}

fn check_newcomer(cluster: &Cluster, volume: &Volume, host: &str) -> Result<(), Refusal> {
    if matches!(volume.side(), Some(Side::Leaving { .. })) {
        return Err(unfit(volume, "is handing over to its replica, and takes no new host"));
    }
    let pool = &cluster.pools[&volume.pool];
    let allowed = &pool.limits.allowed_hosts;
    // A worker serves a shared filesystem under its own NQN, with a slash and more after it.
    let is_listed = allowed.contains(host) || host.rsplit_once('/').is_some_and(|(own, _)| allowed.contains(own));
    if !allowed.is_empty() && !is_listed {
        return Err(Refusal::HostNotAllowed { name: pool.name.clone(), allowed: allowed.len(), host: host.into() });
    }
    if volume.sharing.is_some() {
        let hosts = cluster.volumes.values().filter(|other| other.nqn == volume.nqn).flat_map(|other| &other.hosts);
        let others: BTreeSet<_> = hosts.filter(|other| *other != host).collect();
        check_room("hosts of a shared subsystem", others.len(), MAX_HOSTS_PER_SUBSYSTEM)?;
    }
    check_room("hosts of a volume", volume.hosts.len(), MAX_HOSTS_PER_VOLUME)
}

/// `None` if the volume asks for none.
pub fn host_keys(cluster: &Cluster, name: &str, host: &str) -> Result<Option<ChapKeys>, Refusal> {
    let volume = find_published(cluster, name, host)?;
    Ok(volume.options.is_authenticated.then(|| cluster.spec.peer_key.chap_keys(&volume.nqn, host)))
}

fn find_published<'a>(cluster: &'a Cluster, name: &str, host: &str) -> Result<&'a Volume, Refusal> {
    check_nqn(host)?;
    let volume = find(cluster, name)?;
    match volume.hosts.contains(host) {
        true => Ok(volume),
        false => Err(Refusal::NotPublished { name: volume.name.clone(), host: host.into() }),
    }
}

/// The outcome is the volume, if there is one, and whether the host was allowed until now.
pub fn unpublish(cluster: &Cluster, publication: &Publication) -> Result<Decision<Option<(VolumeId, bool)>>, Refusal> {
    check_name("volume", &publication.volume)?;
    check_nqn(&publication.host)?;
    let Some(volume) = cluster.volume_named(&publication.volume) else { return Ok(Decision::unchanged(cluster, None)) };
    let mut volume = publication.admit(volume)?;
    volume.readers.remove(&publication.host);
    let outcome = Some((volume.id, volume.hosts.remove(&publication.host)));
    Ok(update(cluster, volume, outcome))
}

pub fn record_format(cluster: &Cluster, name: &str, host: &str, format: Format) -> Result<Decision<VolumeId>, Refusal> {
    let volume = find_published(cluster, name, host)?;
    if format < volume.format {
        return Err(Refusal::Formatted(volume.name.clone()));
    }
    Ok(update(cluster, Volume { format, ..volume.clone() }, volume.id))
}
