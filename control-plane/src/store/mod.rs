//! A transactional key-value store, on an embedded RocksDB or on etcd.

mod etcd;
mod rocks;

use std::collections::BTreeSet;

pub use etcd::{Etcd, EtcdConfig, EtcdConfigError, EtcdStore, Lease, Term};
pub use rocks::RocksStore;

/// etcd's default limit, which applies to conditions and to operations. One condition is the store's own.
pub const MAX_OPERATIONS: usize = 128;
/// Keys and values of one transaction. It stays under etcd's default limit on a request.
pub const MAX_TRANSACTION_BYTES: usize = 1 << 20;

/// Counts the whole store's commits. It never falls, also across restarts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Revision(pub u64);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub key: String,
    pub value: Vec<u8>,
    /// That of the commit that last wrote it.
    pub revision: Revision,
}

/// Everything in the store at one revision, in order of key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    pub revision: Revision,
    pub entries: Vec<Entry>,
}

/// Holds if `key` was last written at `revision` or, for `None`, is absent.
#[derive(Clone, Debug)]
pub struct Condition {
    pub key: String,
    pub revision: Option<Revision>,
}

#[derive(Clone, Debug)]
pub enum Operation {
    Put { key: String, value: Vec<u8> },
    Delete { key: String },
}

/// Has at least one operation, and at most one for each key.
#[derive(Clone, Debug, Default)]
pub struct Transaction {
    pub conditions: Vec<Condition>,
    pub operations: Vec<Operation>,
}

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    /// Nothing was written.
    #[error("the store was changed by another writer")]
    Conflict,
    /// Nothing was written, and nothing ever will be through this store.
    #[error("this replica no longer leads")]
    Deposed,
    /// Nothing was written.
    #[error(
        "a transaction has 1 to {MAX_OPERATIONS} operations on distinct keys, within {MAX_TRANSACTION_BYTES} bytes"
    )]
    Malformed,
    #[error("the store has format version {found}, and this Varve reads up to {supported}: run a newer Varve")]
    NewerFormat { found: u8, supported: u8 },
    #[error("the store is damaged at key {key:?}")]
    Damaged { key: String },
    /// A commit may or may not have happened.
    #[error("{0}")]
    Backend(Box<dyn std::error::Error + Send + Sync>),
}

#[tonic::async_trait]
pub trait Store: Send + Sync {
    async fn snapshot(&self) -> Result<Snapshot, StoreError>;

    /// Applies every operation if every condition holds, and none otherwise. Returns once that is durable.
    async fn commit(&self, transaction: Transaction) -> Result<Revision, StoreError>;
}

impl Transaction {
    /// Every back end enforces the same limits, so that what works on one works on all.
    pub fn check(&self) -> Result<(), StoreError> {
        let keys: BTreeSet<_> = self.operations.iter().map(Operation::key).collect();
        let valid = (1..=MAX_OPERATIONS).contains(&keys.len())
            && keys.len() == self.operations.len()
            && self.conditions.len() < MAX_OPERATIONS
            && self.bytes() <= MAX_TRANSACTION_BYTES;
        if valid { Ok(()) } else { Err(StoreError::Malformed) }
    }

    fn bytes(&self) -> usize {
        let operations = self.operations.iter().map(|operation| match operation {
            Operation::Put { key, value } => key.len() + value.len(),
            Operation::Delete { key } => key.len(),
        });
        self.conditions.iter().map(|condition| condition.key.len()).chain(operations).sum()
    }
}

impl Operation {
    fn key(&self) -> &str {
        let (Self::Put { key, .. } | Self::Delete { key }) = self;
        key
    }
}
