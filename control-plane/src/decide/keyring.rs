//! Which key wraps the keys of volumes, and when it is replaced. [`crate::keeper`] does the work with the key store.

use std::{collections::BTreeSet, time::Duration};

use croner::Cron;
use jiff::{Timestamp, tz::TimeZone};
use varve_proto::{limits::MAX_NAME_BYTES, names::one_line};
use varve_types::{VolumeId, WrapperId};

use super::{Decision, Refusal, batch::Batch};
use crate::model::{Cluster, Keyring, Record, Volume, WrappedKey, Wrapper};

/// An empty text stands for the control plane's own key store.
pub fn vault_named(url: &str) -> Result<Option<String>, Refusal> {
    let url = Some(url.trim().trim_end_matches('/')).filter(|url| !url.is_empty());
    url.map(|url| varve_key_store::check_url(url).map(|()| url.into())).transpose().map_err(Refusal::VaultUrl)
}

/// `None` keeps a value, and an empty text clears it. `found` are the wrapping keys that the new key store has.
pub fn configure(
    cluster: &Cluster,
    vault: Option<&str>,
    found: &BTreeSet<WrapperId>,
    schedule: Option<&str>,
) -> Result<Decision<()>, Refusal> {
    let given = |text: &str| Some(text.trim().to_owned()).filter(|text| !text.is_empty());
    let mut keyring = cluster.keyring.clone();
    if let Some(vault) = vault.map(vault_named).transpose()?.filter(|url| *url != keyring.vault) {
        let keys = cluster.volumes.values().flat_map(|volume| &volume.key);
        if let volumes @ 1.. = keys.filter(|key| !found.contains(&key.wrapper)).count() {
            return Err(Refusal::KeyStoreInUse(volumes));
        }
        (keyring.vault, keyring.current) = (vault, keyring.current.filter(|current| found.contains(&current.id)));
    }
    if let Some(schedule) = schedule.map(given) {
        schedule.as_deref().map(|text| next_after(text, cluster.now)).transpose()?;
        keyring.schedule = schedule;
    }
    Ok(match keyring == cluster.keyring {
        true => Decision::unchanged(cluster, ()),
        false => Decision::put(cluster, Record::Keyring(keyring), ()),
    })
}

fn next_after(schedule: &str, since: Duration) -> Result<Duration, Refusal> {
    let refusal = |why: &dyn std::fmt::Display| Refusal::Schedule(one_line(&why.to_string()));
    if schedule.len() > MAX_NAME_BYTES || !schedule.is_ascii() {
        return Err(refusal(&format_args!("it has at most {MAX_NAME_BYTES} ASCII characters")));
    }
    let cron: Cron = schedule.parse().map_err(|why| refusal(&why))?;
    let since = Timestamp::from_second(since.as_secs().cast_signed()).map_err(|why| refusal(&why))?;
    let next = cron
        .find_next_occurrence(&since.to_zoned_datetime(TimeZone::UTC), false)
        .map_err(|_| refusal(&"it never comes"))?;
    Ok(Duration::from_secs(next.timestamp().as_second().cast_unsigned()))
}

/// A time that passed while no control plane ran is made up for once.
pub fn next_rotation(keyring: &Keyring) -> Option<Duration> {
    next_after(keyring.schedule.as_deref()?, keyring.current?.since).ok()
}

/// For a key that has been put in the key store that `vault` names. The outcome is false if that is no longer ours.
pub fn install(cluster: &Cluster, vault: Option<&str>, id: WrapperId) -> Decision<bool> {
    let keyring = Keyring { current: Some(Wrapper { id, since: cluster.now }), ..cluster.keyring.clone() };
    match keyring.vault.as_deref() == vault {
        true => Decision::put(cluster, Record::Keyring(keyring), true),
        false => Decision::unchanged(cluster, false),
    }
}

pub fn is_current(cluster: &Cluster, key: &WrappedKey) -> bool {
    cluster.keyring.current.is_some_and(|current| current.id == key.wrapper)
}

/// Stores the first of the keys. The outcome is how many it has dealt with.
pub fn rewrap(cluster: &Cluster, keys: &[(VolumeId, WrappedKey)]) -> Decision<usize> {
    let (mut batch, mut count) = (Batch::default(), 0);
    while let Some((id, key)) = keys.get(count).filter(|_| !batch.is_full()) {
        let fits =
            |volume: &&Volume| volume.key.as_ref().is_some_and(|old| old.id == key.id) && is_current(cluster, key);
        if let Some(volume) = cluster.volumes.get(id).filter(fits) {
            batch.put(Record::Volume(Volume { key: Some(key.clone()), ..volume.clone() }));
        }
        count += 1;
    }
    batch.decide(cluster, count)
}
