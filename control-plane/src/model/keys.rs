//! The keys of encrypted volumes. The store has them only wrapped, and the key store only what wraps them.
//!
//! The order of the fields of [`Keyring`] and [`WrappedKey`] is the stored format.

use std::{collections::BTreeMap, time::Duration};

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use serde::{Deserialize, Serialize};
use varve_types::{DataKey, KeyId, WrapperId, WrappingKey};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keyring {
    /// Without one, the wrapping keys are in the control plane's own key store.
    pub vault: Option<String>,
    /// A cron expression, in UTC.
    pub schedule: Option<String>,
    pub current: Option<Wrapper>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wrapper {
    pub id: WrapperId,
    pub since: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WrappedKey {
    pub id: KeyId,
    pub wrapper: WrapperId,
    pub nonce: [u8; NONCE_LEN],
    /// By AES-256-GCM, with `id` as the associated data.
    pub sealed: Vec<u8>,
}

/// What is in memory only.
#[derive(Clone, Debug, Default)]
pub struct Unwrapped {
    /// Of the volumes that have hosts.
    pub keys: BTreeMap<KeyId, DataKey>,
    /// Why the keeper's last round left work undone.
    pub trouble: Option<String>,
}

pub(crate) fn cipher(key: &WrappingKey) -> LessSafeKey {
    LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &key.0).expect("it has the length"))
}

impl WrappedKey {
    /// The nonce has to be random.
    pub fn new(key: &DataKey, (wrapper, with): (WrapperId, &WrappingKey), nonce: [u8; NONCE_LEN]) -> Self {
        let (id, mut sealed) = (key.id(), key.0.to_vec());
        cipher(with)
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(id.to_bytes()), &mut sealed)
            .expect("it is short");
        Self { id, wrapper, nonce, sealed }
    }

    /// `None` if that is not the key that wraps it.
    pub fn open(&self, with: &WrappingKey) -> Option<DataKey> {
        let (nonce, mut sealed) = (Nonce::assume_unique_for_key(self.nonce), self.sealed.clone());
        let plain = cipher(with).open_in_place(nonce, Aad::from(self.id.to_bytes()), &mut sealed).ok()?;
        (&*plain).try_into().ok().map(DataKey)
    }
}
