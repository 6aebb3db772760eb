//! Which devices hold a volume's journal, and when its head should take a new epoch to get better ones.

use std::{collections::BTreeSet, time::Duration};

use varve_types::{DeviceId, HeadState, JournalSet, NodeId};

use super::{Refusal, batch::Batch};
use crate::model::{Cluster, Counts, Duty, Record, Volume};

/// Hedged appends hide a member that is away, so it is replaced only once that looks like more than a hiccup.
const MEMBER_PATIENCE: Duration = Duration::from_secs(3);
/// How long a node must have been back before journals return to it. Also the first back-off.
const STEADY_AFTER: Duration = Duration::from_secs(2);

/// Up to 2m+1 online devices in distinct domains: one of the head's, then those with the fewest journals.
///
/// Draining devices are taken only to keep m+1 copies. Those that the head cannot reach, or whose node is stopping, are
/// taken only if there would be no journal otherwise.
pub(super) fn choose(
    cluster: &Cluster,
    load: &Counts<DeviceId>,
    volume: &Volume,
    avoid: &[DeviceId],
) -> Result<JournalSet, Refusal> {
    let parity = volume.layout.scheme.parity();
    let mut candidates: Vec<_> = (cluster.devices.values())
        .filter(|device| cluster.is_device_online(device.id) && cluster.may_be_written(device.id))
        .filter(|device| parity > 0 || device.node == volume.head)
        .map(|device| {
            let shunned = avoid.contains(&device.id) || cluster.is_stopping(device.node);
            let others = load.of(device.id).saturating_sub(volume.granted_journal().contains(&device.id).into());
            (shunned, cluster.duty(device.id) == Duty::Drained, device.node != volume.head, others, device.id)
        })
        .collect();
    candidates.sort_unstable();
    let pick = |take_shunned: bool| {
        let (mut domains, mut members) = (BTreeSet::new(), Vec::new());
        for &(shunned, draining, .., device) in &candidates {
            let most = if draining { usize::from(parity) + 1 } else { volume.most_journal_members() };
            if members.len() < most && (take_shunned || !shunned) && domains.insert(cluster.domain_of(device)) {
                members.push(device);
            }
        }
        members
    };
    let needed = volume.min_copies.into();
    let mut members = Some(pick(false)).filter(|members| members.len() >= needed).unwrap_or_else(|| pick(true));
    if members.len() < needed {
        return Err(Refusal::NoQuorum { needed, online: members.len() });
    }
    members.sort_by_key(|member| cluster.devices[member].node != volume.head);
    let write_quorum = u8::try_from(members.len()).unwrap_or(u8::MAX).min(parity + 1);
    Ok(JournalSet { members, write_quorum })
}

/// What a new journal set could be made of.
struct Supply {
    domains: usize,
    /// Those of the domains that did not come back just now.
    steady_domains: usize,
    /// With the domains that have only draining devices.
    online_domains: usize,
    nodes: BTreeSet<NodeId>,
}

/// Asks heads for a new journal set, and withdraws the requests that have lost their point.
pub(super) fn steer(cluster: &Cluster, batch: &mut Batch) {
    let ready = || cluster.devices.keys().copied().filter(|device| cluster.is_device_ready(*device));
    let steady = |device: &DeviceId| {
        let node = cluster.watch.nodes.get(&cluster.devices[device].node);
        node.is_some_and(|node| cluster.has_lasted(node.since, STEADY_AFTER))
    };
    let supply = Supply {
        domains: cluster.count_domains(ready()),
        steady_domains: cluster.count_domains(ready().filter(steady)),
        online_domains: cluster.online_domain_count(),
        nodes: ready().map(|device| cluster.devices[&device].node).collect(),
    };
    for volume in cluster.restless() {
        if batch.is_full() {
            return;
        }
        let Some(tenure) = volume.open_tenure() else { continue };
        let state = cluster.head_report(volume).map(|report| &report.state);
        let Some(HeadState::Serving { epoch } | HeadState::Blocked { epoch }) = state else { continue };
        if *epoch == tenure.epoch && volume.is_wanted() {
            let rejournal = can_be_bettered(cluster, volume, &tenure.journal, &supply).then_some(tenure.epoch);
            if rejournal != volume.rejournal {
                batch.put(Record::Volume(Volume { rejournal, ..volume.clone() }));
            }
        }
    }
}

fn can_be_bettered(cluster: &Cluster, volume: &Volume, journal: &JournalSet, supply: &Supply) -> bool {
    let full_quorum = usize::from(volume.layout.scheme.parity()) + 1;
    let limit = |domains: usize| match full_quorum {
        1 => usize::from(supply.nodes.contains(&volume.head)),
        _ => domains.min(volume.most_journal_members()),
    };
    let (possible, steady) = (limit(supply.domains), limit(supply.steady_domains));

    let members = || journal.members.iter().copied();
    let gone = |member: DeviceId| {
        cluster.is_device_broken(member) || matches!(cluster.duty(member), Duty::Lost | Duty::Condemned)
    };
    let up = |member: &DeviceId| !gone(*member) && !cluster.is_device_away_for(*member, MEMBER_PATIENCE);
    let working = cluster.count_domains(members().filter(up));
    let staying = cluster.count_domains(members().filter(up).filter(|member| cluster.duty(*member) == Duty::Active));

    let quorum = usize::from(journal.write_quorum);
    let possible_quorum = possible.max(supply.online_domains.min(full_quorum)).min(full_quorum);
    let possible_quorum = if full_quorum == 1 { possible } else { possible_quorum };
    let unblocks = working < quorum && possible_quorum >= volume.min_copies.into();
    let grows = steady > staying && steady >= volume.min_copies.into();
    // A member that is not coming back is dropped even for a smaller set, since it is only an obstacle to recovery.
    let sheds = (members().any(gone) && possible_quorum >= quorum)
        || (members().any(|member| cluster.duty(member) == Duty::Drained) && possible >= full_quorum);
    if !(unblocks || grows || sheds) {
        return false;
    }
    // A head that cannot reach a device leaves it out of every set, so asking again and again would never end.
    let Some(seen) = cluster.watch.volumes.get(&volume.id) else { return false };
    unblocks
        || seen.rejournals.tries == 0
        || cluster.has_lasted(seen.rejournals.last, seen.rejournals.stretch(STEADY_AFTER))
}
