//! Secrets. None of them shows in a `Debug` output.

use std::fmt;

use ring::hmac;
use serde::{Deserialize, Serialize};

use crate::{KeyId, WrapperId};

macro_rules! secret {
    ($(#[$doc:meta])* $name:ident[$bytes:literal]) => {
        $(#[$doc])*
        #[derive(Clone, PartialEq, Eq)]
        pub struct $name(pub [u8; $bytes]);

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(concat!(stringify!($name), "(..)"))
            }
        }
    };
}

secret!(
    /// With it the nodes of one cluster authenticate each other.
    PeerKey[32]
);
secret!(
    /// The two AES-256 keys of XTS. A volume and its clones share one.
    DataKey[64]
);
secret!(
    /// Wraps data keys. It is stored only in the key store.
    WrappingKey[32]
);
secret!(
    /// One direction of DH-HMAC-CHAP.
    ChapKey[32]
);

secret!(
    /// With it two heads in different clusters authenticate each other, for one round of replication.
    #[derive(Serialize, Deserialize)]
    LinkKey[32]
);

/// A password, or a key in PEM form.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SecretText(pub String);

impl fmt::Debug for SecretText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SecretText(..)")
    }
}

/// What one host and one subsystem prove to each other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ChapKeys {
    pub host: ChapKey,
    pub controller: ChapKey,
}

/// No part holds a NUL, so different lists give different keys.
fn derive(secret: &[u8], parts: &[&str]) -> [u8; 32] {
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), parts.join("\0").as_bytes());
    tag.as_ref().try_into().expect("SHA-256 gives 32 bytes")
}

impl PeerKey {
    /// Every node and the control plane arrive at the same keys, so these are stored nowhere.
    pub fn chap_keys(&self, subsystem_nqn: &str, host_nqn: &str) -> ChapKeys {
        let key = |direction| ChapKey(derive(&self.0, &["varve chap", direction, subsystem_nqn, host_nqn]));
        ChapKeys { host: key("host"), controller: key("controller") }
    }

    /// The seed of the Ed25519 key that both ends of a TLS connection between nodes show.
    pub fn tls_seed(&self) -> [u8; 32] {
        derive(&self.0, &["varve peer tls"])
    }
}

impl WrappingKey {
    /// So a key that the key store has damaged is known by its name, before anything is wrapped with it.
    pub fn id(&self) -> WrapperId {
        WrapperId::from_bytes(*derive(&self.0, &["varve wrapper id"]).first_chunk().expect("it is longer"))
    }
}

impl DataKey {
    pub fn id(&self) -> KeyId {
        KeyId::from_bytes(*derive(&self.0, &["varve key id"]).first_chunk().expect("it is longer"))
    }
}
