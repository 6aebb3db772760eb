//! All work with the key store: making keys, unwrapping those that volumes need, and replacing the wrapping key.
//!
//! - A wrapping key is in the key store before any record names it, and is never removed from there.
//! - Wrapping keys are fetched for each round and not kept. A volume's key is kept for as long as it has hosts.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use tokio::{
    sync::Mutex,
    time::{Instant, sleep, timeout},
};
use tonic::Status;
use tracing::{info, warn};
use varve_key_store::{KeyName, KeyStoreError, KeyStores};
use varve_proto::names::one_line;
use varve_types::{ClusterId, DataKey, VolumeId, WrapperId, WrappingKey};

use crate::{
    PlaneError,
    decide::{Refusal, keyring},
    model::{Cluster, WrappedKey},
    plane::{Plane, Reach},
    steering,
};

const RETRY_AFTER: Duration = Duration::from_secs(2);
/// A rotation that fails may leave a key behind each time.
const ROTATE_AGAIN_AFTER: Duration = Duration::from_secs(600);
/// How often the key store is asked whether it still has the current key.
const CHECK_INTERVAL: Duration = Duration::from_secs(600);
/// A look goes through every volume, and changes come in bursts. It rests this long for each thousand volumes begun.
const REST: Duration = Duration::from_millis(5);

#[derive(Debug, thiserror::Error)]
pub(crate) enum KeyError {
    #[error("the key store cannot be used: {0}")]
    Store(#[from] KeyStoreError),
    #[error("the wrapping key {0} in the key store is not the one that volumes' keys were wrapped with")]
    Changed(WrapperId),
    #[error("there is no entropy for a key: {0}")]
    Entropy(getrandom::Error),
    #[error(transparent)]
    Plane(#[from] PlaneError),
}

impl From<KeyError> for Status {
    fn from(error: KeyError) -> Self {
        match error {
            KeyError::Plane(error) => error.into(),
            // Clients take UNAVAILABLE for a control plane that is gone.
            other => Self::failed_precondition(one_line(&other.to_string())),
        }
    }
}

type Result<T> = std::result::Result<T, KeyError>;

pub(crate) fn random<const BYTES: usize>() -> Result<[u8; BYTES]> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).map(|()| bytes).map_err(KeyError::Entropy)
}

/// One volume's key for each wrapping key in use.
fn samples(cluster: &Cluster) -> Vec<(VolumeId, WrappedKey)> {
    let keys = cluster.volumes.values().filter_map(|volume| Some((volume.id, volume.key.as_ref()?)));
    let by_wrapper: BTreeMap<_, _> = keys.map(|(volume, key)| (key.wrapper, (volume, key))).collect();
    by_wrapper.into_values().map(|(volume, key)| (volume, key.clone())).collect()
}

/// What one cluster's loop remembers.
#[derive(Default)]
struct Memory {
    checked: Option<Instant>,
    failed_rotation: Option<(Instant, String)>,
}

pub(crate) struct Keeper {
    plane: Arc<Plane>,
    stores: KeyStores,
    /// Held while a wrapping key is made, so that callers who all lack the first one do not each make one.
    making: Mutex<()>,
}

impl Keeper {
    pub(crate) fn new(plane: Arc<Plane>, stores: KeyStores) -> Arc<Self> {
        Arc::new(Self { plane, stores, making: Mutex::new(()) })
    }

    /// Never returns. Each cluster has a loop of its own, since each may have a Vault of its own to wait for.
    pub(crate) async fn run(self: Arc<Self>) {
        self.plane.for_each_cluster(|cluster| drop(tokio::spawn(Arc::clone(&self).tend(cluster)))).await;
    }

    async fn tend(self: Arc<Self>, cluster: ClusterId) {
        let (mut changes, mut memory) = (self.plane.watch_desired(), Memory::default());
        loop {
            changes.mark_unchanged();
            let trouble = self.round(cluster, &mut memory).await.map(|trouble| one_line(&trouble));
            if self.plane.read(cluster, |cluster| cluster.unwrapped.trouble != trouble) {
                trouble.iter().for_each(|trouble| warn!(%cluster, "{trouble}"));
                let note = |it: &mut Cluster| it.unwrapped.trouble.clone_from(&trouble);
                self.plane.update(|current| (Reach::Waiters, note(current.state.cluster_mut(cluster))));
            }
            if trouble.is_some() {
                sleep(RETRY_AFTER).await;
            } else {
                let thousands = self.plane.read(cluster, |cluster| cluster.volumes.len() / 1000 + 1);
                sleep(REST * thousands.try_into().expect("a cluster has few volumes")).await;
                _ = timeout(self.until_rotation(cluster).min(CHECK_INTERVAL), changes.changed()).await;
            }
        }
    }

    fn until_rotation(&self, cluster: ClusterId) -> Duration {
        let due = self.plane.read(cluster, |cluster| keyring::next_rotation(&cluster.keyring));
        due.map_or(Duration::MAX, |due| due.saturating_sub(crate::clock::now()))
    }

    /// Gives the first thing that went wrong.
    async fn round(&self, cluster: ClusterId, memory: &mut Memory) -> Option<String> {
        // Its records may be out of date, and are about to be written over.
        if self.plane.read(cluster, Cluster::is_recovering) {
            return None;
        }
        let unlocked = self.unlock(cluster).await;
        let is_due = self.until_rotation(cluster).is_zero();
        memory.failed_rotation.take_if(|(at, _)| !is_due || at.elapsed() >= ROTATE_AGAIN_AFTER);
        if is_due && memory.failed_rotation.is_none() {
            let _making = self.making.lock().await;
            memory.failed_rotation =
                self.make_wrapper(cluster).await.err().map(|why| (Instant::now(), why.to_string()));
        }
        let outcome = unlocked.and(self.rewrap(cluster).await).and(self.check(cluster, memory).await);
        let failed_rotation = memory.failed_rotation.as_ref().map(|(_, why)| format!("a rotation is overdue: {why}"));
        outcome.err().map(|error| error.to_string()).or(failed_rotation)
    }

    /// A key that has gone should be missed while the volumes that it wraps still run.
    async fn check(&self, cluster: ClusterId, memory: &mut Memory) -> Result<()> {
        if memory.checked.is_none_or(|at| at.elapsed() >= CHECK_INTERVAL) {
            let samples = self.plane.read(cluster, samples);
            self.open(cluster, samples).await.1?;
            memory.checked = Some(Instant::now());
        }
        Ok(())
    }

    /// Those of the wrapping keys in use that another key store has too.
    pub(crate) async fn wrappers_in(&self, cluster: ClusterId, vault: Option<&str>) -> Result<BTreeSet<WrapperId>> {
        let mut found = BTreeSet::new();
        for (_, WrappedKey { wrapper, .. }) in self.plane.read(cluster, samples) {
            match self.stores.get(KeyName { vault, cluster, wrapper }).await {
                Err(KeyStoreError::Missing(_)) => {}
                outcome => _ = found.insert(outcome?.id()),
            }
        }
        Ok(found)
    }

    async fn fetch(&self, cluster: ClusterId, wrapper: WrapperId) -> Result<WrappingKey> {
        let vault = self.plane.read(cluster, |cluster| cluster.keyring.vault.clone());
        self.find(vault.as_deref(), cluster, wrapper).await
    }

    /// Those that it could open, and the first failure. One that is missing does not hold up the others.
    async fn open(
        &self,
        cluster: ClusterId,
        wanted: Vec<(VolumeId, WrappedKey)>,
    ) -> (Vec<(VolumeId, DataKey)>, Result<()>) {
        let (mut opened, mut outcome, mut by_wrapper) = (Vec::new(), Ok(()), BTreeMap::<_, Vec<_>>::new());
        wanted.into_iter().for_each(|(volume, key)| by_wrapper.entry(key.wrapper).or_default().push((volume, key)));
        for (wrapper, keys) in by_wrapper {
            let round = self.fetch(cluster, wrapper).await.and_then(|with| {
                let before = opened.len();
                opened.extend(keys.iter().filter_map(|(volume, key)| Some((*volume, key.open(&with)?))));
                if opened.len() - before == keys.len() { Ok(()) } else { Err(KeyError::Changed(wrapper)) }
            });
            outcome = outcome.and(round);
        }
        (opened, outcome)
    }

    async fn unlock(&self, cluster: ClusterId) -> Result<()> {
        let lacking: Vec<_> = {
            let mut current = self.plane.current();
            let cluster = current.state.cluster_mut(cluster);
            let used = cluster.volumes.values().filter(|volume| !volume.hosts.is_empty());
            let used: BTreeMap<_, _> =
                used.filter_map(|it| it.key.as_ref().map(|key| (key.id, (it.id, key)))).collect();
            cluster.unwrapped.keys.retain(|id, _| used.contains_key(id));
            let lacking = used.into_values().filter(|(_, key)| !cluster.unwrapped.keys.contains_key(&key.id));
            lacking.map(|(volume, key)| (volume, key.clone())).collect()
        };
        let (opened, outcome) = self.open(cluster, lacking).await;
        if !opened.is_empty() {
            let keys = opened.into_iter().map(|(_, key)| (key.id(), key));
            self.plane.update(|current| (Reach::Nodes, current.state.cluster_mut(cluster).unwrapped.keys.extend(keys)));
        }
        outcome
    }

    async fn make_wrapper(&self, cluster: ClusterId) -> Result<WrapperId> {
        let key = WrappingKey(random()?);
        let wrapper = key.id();
        let vault = self.plane.read(cluster, |cluster| cluster.keyring.vault.clone());
        self.stores.put(KeyName { vault: vault.as_deref(), cluster, wrapper }, &key).await?;
        steering::observe(&self.plane, cluster);
        if !self.plane.change(cluster, move |it| Ok(keyring::install(it, vault.as_deref(), wrapper))).await? {
            return Err(PlaneError::Refused(Refusal::NeedsKey).into());
        }
        info!(%cluster, %wrapper, "wrapping key made");
        Ok(wrapper)
    }

    fn current(&self, cluster: ClusterId) -> Option<WrapperId> {
        self.plane.read(cluster, |cluster| cluster.keyring.current).map(|current| current.id)
    }

    /// The present wrapping key, which is made if there is none yet.
    pub(crate) async fn wrapping_key(&self, cluster: ClusterId) -> Result<WrappingKey> {
        let making = self.making.lock().await;
        let wrapper =
            if let Some(wrapper) = self.current(cluster) { wrapper } else { self.make_wrapper(cluster).await? };
        drop(making);
        self.fetch(cluster, wrapper).await
    }

    /// The key of a new volume: `key`, or else a new one.
    pub(crate) async fn wrap(&self, cluster: ClusterId, key: Option<&DataKey>) -> Result<WrappedKey> {
        let (key, with) = (key.cloned().map_or_else(|| random().map(DataKey), Ok)?, self.wrapping_key(cluster).await?);
        Ok(WrappedKey::new(&key, (with.id(), &with), random()?))
    }

    /// A key that `maker` has wrapped. Its wrapping key is in this cluster's key store, under either cluster's name.
    pub(crate) async fn unwrap(&self, cluster: ClusterId, maker: ClusterId, key: &WrappedKey) -> Result<DataKey> {
        let vault = self.plane.read(cluster, |cluster| cluster.keyring.vault.clone());
        let with = match self.find(vault.as_deref(), maker, key.wrapper).await {
            Err(KeyError::Store(KeyStoreError::Missing(_))) if maker != cluster => {
                self.fetch(cluster, key.wrapper).await
            }
            found => found,
        };
        key.open(&with?).ok_or(KeyError::Changed(key.wrapper))
    }

    /// For a cluster that need not be on record.
    pub(crate) async fn find(
        &self,
        vault: Option<&str>,
        cluster: ClusterId,
        wrapper: WrapperId,
    ) -> Result<WrappingKey> {
        Ok(self.stores.get(KeyName { vault, cluster, wrapper }).await?)
    }

    pub(crate) async fn rotate(&self, cluster: ClusterId) -> Result<()> {
        let making = self.making.lock().await;
        self.make_wrapper(cluster).await?;
        drop(making);
        self.rewrap(cluster).await
    }

    /// Brings every volume's key under the current wrapping key.
    async fn rewrap(&self, cluster: ClusterId) -> Result<()> {
        let stale = |cluster: &Cluster| {
            let keys = cluster.volumes.values().filter_map(|volume| Some((volume.id, volume.key.as_ref()?)));
            keys.filter(|(_, key)| !keyring::is_current(cluster, key)).map(|(id, key)| (id, key.clone())).collect()
        };
        let stale: Vec<(VolumeId, WrappedKey)> = self.plane.read(cluster, stale);
        let Some(wrapper) = self.current(cluster).filter(|_| !stale.is_empty()) else { return Ok(()) };
        let with = self.fetch(cluster, wrapper).await?;
        // So a rotation saves the volumes that run, even if their wrapping key is lost.
        let at_hand = self.plane.read(cluster, |cluster| cluster.unwrapped.keys.clone());
        let (running, resting): (Vec<_>, _) = stale.into_iter().partition(|(_, key)| at_hand.contains_key(&key.id));
        let (mut opened, outcome) = self.open(cluster, resting).await;
        opened.extend(running.into_iter().map(|(volume, key)| (volume, at_hand[&key.id].clone())));
        let wrap = |(volume, key): &(_, DataKey)| Ok((*volume, WrappedKey::new(key, (wrapper, &with), random()?)));
        let (keys, mut done) = (opened.iter().map(wrap).collect::<Result<Arc<[_]>>>()?, 0);
        while done < keys.len() {
            let keys = Arc::clone(&keys);
            done += self.plane.change(cluster, move |cluster| Ok(keyring::rewrap(cluster, &keys[done..]))).await?;
        }
        outcome
    }
}
