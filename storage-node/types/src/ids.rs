//! Identifiers. None is ever reused.

use std::{cmp::Ordering, fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

macro_rules! uuid_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub struct $name(pub Uuid);

        /// The order of the bytes, without a call to `memcmp` at every step through a map.
        impl Ord for $name {
            #[inline]
            fn cmp(&self, other: &Self) -> Ordering {
                u128::from_be_bytes(*self.0.as_bytes()).cmp(&u128::from_be_bytes(*other.0.as_bytes()))
            }
        }

        impl PartialOrd for $name {
            #[inline]
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                Some(self.cmp(other))
            }
        }

        impl $name {
            /// A new id from the system's entropy. Code that the simulator runs must not call this.
            pub fn random() -> Self {
                Self(Uuid::new_v4())
            }

            pub const fn from_bytes(bytes: [u8; 16]) -> Self {
                Self(Uuid::from_bytes(bytes))
            }

            pub const fn to_bytes(self) -> [u8; 16] {
                self.0.into_bytes()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl FromStr for $name {
            type Err = uuid::Error;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                text.parse().map(Self)
            }
        }
    };
}

macro_rules! number_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub u32);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

uuid_id!(
    /// A backup has the id of the snapshot that it was made from, and so has the layer that it adds.
    BackupId
);
uuid_id!(ClusterId);
uuid_id!(NodeId);
uuid_id!(
    /// Written on the device when it is formatted, so it follows the device from host to host.
    DeviceId
);
uuid_id!(
    /// A fingerprint of a data key, from which the key cannot be had.
    KeyId
);
uuid_id!(PoolId);
uuid_id!(SnapshotId);
uuid_id!(
    /// Of an NVMe subsystem that several volumes share.
    SubsystemId
);
uuid_id!(TransferId);
uuid_id!(VolumeId);
uuid_id!(
    /// Names a wrapping key in the key store.
    WrapperId
);

number_id!(
    /// Unique within a cluster. Stored block addresses contain it.
    GroupId
);
number_id!(
    /// Rises whenever the membership of a group changes.
    Generation
);
number_id!(
    /// One head's tenure of a volume. The first is 1; 0 stands before all of them.
    Epoch
);
