//! Which options a volume gets, and which of them can be changed.

use std::collections::BTreeMap;

use varve_types::{Sharing, SubsystemId, VolumeId};

use super::{
    Decision, Refusal, keyring, unfit,
    volumes::{self, NewVolume},
};
use crate::model::{Cluster, Options, Pool, Volume, Wishes, WrappedKey};

/// A clone reads its source's blocks as they are stored, so it has the same key, sectors and reduction.
pub(super) fn for_new(
    cluster: &Cluster,
    new: &NewVolume,
    pool: &Pool,
    source: Option<&Volume>,
) -> Result<(Options, Option<WrappedKey>), Refusal> {
    let wishes = new.wishes.within(pool.defaults);
    let Some(source) = source else {
        let options = wishes.over(pool.defaults);
        let key = || new.key.clone().filter(|key| keyring::is_current(cluster, key)).ok_or(Refusal::NeedsKey);
        return Ok((options, options.is_encrypted.then(key).transpose()?));
    };
    let Options { is_encrypted, sector, reduction, .. } = source.options;
    let usual = if new.pool.is_empty() { source.options } else { pool.defaults };
    let options = wishes.over(Options {
        is_encrypted: is_encrypted || pool.defaults.is_encrypted,
        is_authenticated: usual.is_authenticated || pool.defaults.is_authenticated,
        sector,
        reduction,
        ..usual
    });
    match (Options { is_encrypted, sector, reduction, ..options }).lasting_difference(options) {
        Some(has) => Err(unfit(source, format!("has {has}, and its clones have to be alike"))),
        None => Ok((options, source.key.clone())),
    }
}

/// A place in a subsystem whose volumes are alike and that has room, or else in a new one.
pub(super) fn sharing(cluster: &Cluster, id: VolumeId, pool: &Pool, options: Options) -> Option<Sharing> {
    let kind = |options: Options| (options.is_authenticated, options.max_namespaces);
    let most =
        usize::try_from(options.max_namespaces.min(Sharing::MAX_NAMESPACES.into())).ok().filter(|most| *most > 1)?;
    let mut subsystems = BTreeMap::<_, Vec<_>>::new();
    let alike = cluster.volumes.values().filter(|it| it.pool == pool.id && kind(it.options) == kind(options));
    alike.filter_map(|it| it.sharing).for_each(|it| subsystems.entry(it.subsystem).or_default().push(it.namespace));
    let roomy = subsystems.into_iter().find(|(_, taken)| taken.len() < most);
    let (subsystem, taken) = roomy.unwrap_or((SubsystemId(id.0), Vec::new()));
    // Linux refuses a namespace with the number of another that it still remembers, so numbers are rarely used again.
    let first = u16::from_le_bytes([id.to_bytes()[14], id.to_bytes()[15]]);
    let namespace = (first..=u16::MAX).chain(0..).find(|number| *number > 0 && !taken.contains(number))?;
    Some(Sharing { subsystem, namespace })
}

/// What the volume has that goes against the wishes, and cannot be changed.
pub(super) fn conflict(cluster: &Cluster, volume: &Volume, wishes: Wishes) -> Option<String> {
    let differs = |wishes: Wishes| volume.options.lasting_difference(wishes.over(volume.options));
    differs(wishes).and(differs(wishes.within(cluster.pools[&volume.pool].defaults)))
}

/// A label with an empty value is removed.
pub fn update(
    cluster: &Cluster,
    name: &str,
    wishes: Wishes,
    labels: &BTreeMap<String, String>,
) -> Result<Decision<VolumeId>, Refusal> {
    let volume = volumes::find(cluster, name)?;
    let mut updated = Volume { options: wishes.over(volume.options), ..volume.clone() };
    updated.protection.labels.extend(labels.clone());
    updated.protection.labels.retain(|_, value| !value.is_empty());
    volumes::check_labels(&updated.protection.labels)?;
    match volume.options.lasting_difference(updated.options) {
        Some(has) => Err(unfit(volume, format!("has {has}, which cannot be changed"))),
        None => Ok(volumes::update(cluster, updated, volume.id)),
    }
}
