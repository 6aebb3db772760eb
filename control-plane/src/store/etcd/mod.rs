//! The replicated back end. Only this module knows etcd.
//!
//! - `varve/data/KEY` holds an entry as the caller gave it, and revisions are etcd's own.
//! - A store exists only for a [`Term`]. Every commit is conditional on that term's leader key, so a replica that has
//!   been deposed writes nothing, whatever it believes and however late its request arrives.
//! - etcd keeps every old value until it is told otherwise. The leader does so, by how much it has written.

mod election;
mod members;

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

pub use election::{Lease, Term};
use etcd_client::{Compare, CompareOp, GetOptions, KeyValue, ResponseHeader, Txn, TxnOp, TxnOpResponse};
pub use members::{Etcd, EtcdConfig, EtcdConfigError};
use tracing::warn;

use self::{election::LEADER_KEY, members::CallError};
use super::{Entry, Operation, Revision, Snapshot, Store, StoreError, Transaction};

const DATA_PREFIX: &str = "varve/data/";
/// The first key after all that have the prefix.
const DATA_END: &str = "varve/data0";

/// Under a node's own deadline, so that it hears of the failure.
const COMMIT_DEADLINE: Duration = Duration::from_secs(4);
const PAGE_DEADLINE: Duration = Duration::from_secs(10);
/// etcd pages by count alone. A page that turns out over [`PAGE_BYTES`] is asked for again with fewer keys.
const PAGE_KEYS: i64 = 1024;
const PAGE_BYTES: usize = 16 << 20;

/// History that may build up between compactions. etcd's default quota is 2 GiB.
const HISTORY_BYTES: usize = 4 << 20;
/// A generous guess at what etcd stores with each key and value.
const OPERATION_OVERHEAD_BYTES: usize = 256;

pub struct EtcdStore {
    etcd: Etcd,
    /// The revision at which this term's leader key was written.
    fence: i64,
    /// Written since the last compaction.
    history_bytes: Arc<AtomicUsize>,
}

impl EtcdStore {
    fn new(etcd: Etcd, fence: i64) -> Self {
        // What earlier leaders left is unknown, so the first commit compacts.
        Self { etcd, fence, history_bytes: Arc::new(HISTORY_BYTES.into()) }
    }

    /// Compacts in the background once enough has been written. After a failure the next commit tries again.
    fn note_written(&self, bytes: usize, revision: i64) {
        if self.history_bytes.fetch_add(bytes, Ordering::Relaxed) + bytes < HISTORY_BYTES {
            return;
        }
        self.history_bytes.store(0, Ordering::Relaxed);
        let (etcd, history_bytes) = (self.etcd.clone(), Arc::clone(&self.history_bytes));
        tokio::spawn(async move {
            match etcd.call(COMMIT_DEADLINE, |mut client| async move { client.compact(revision, None).await }).await {
                Err(error) if !error.is_compacted() => {
                    warn!("cannot compact: {error}");
                    history_bytes.store(HISTORY_BYTES, Ordering::Relaxed);
                }
                _ => {}
            }
        });
    }
}

#[tonic::async_trait]
impl Store for EtcdStore {
    /// Every page is read at the revision of the first.
    async fn snapshot(&self) -> Result<Snapshot, StoreError> {
        let mut entries = Vec::new();
        let (mut from, mut revision, mut page_keys) = (Vec::from(DATA_PREFIX), None, PAGE_KEYS);
        loop {
            let options = GetOptions::new().with_range(DATA_END).with_limit(page_keys);
            // To etcd, revision 0 is the newest.
            let (key, options) = (from.clone(), Some(options.with_revision(revision.unwrap_or(0))));
            let page = self.etcd.call(PAGE_DEADLINE, |client| async move {
                client.kv_client().max_decoding_message_size(PAGE_BYTES).get(key, options).await
            });
            let mut page = match page.await {
                Err(error) if error.is_compacted() => {
                    // The revision of the first page is gone, so the read starts over.
                    (from, revision) = (DATA_PREFIX.into(), None);
                    entries.clear();
                    continue;
                }
                Err(error) if error.is_too_large() && page_keys > 1 => {
                    page_keys = (page_keys / 8).max(1);
                    continue;
                }
                page => page?,
            };
            let read_at = *revision.get_or_insert(revision_of(page.header())?);
            let pairs = page.take_kvs();
            if pairs.iter().map(|pair| pair.value().len()).sum::<usize>() < PAGE_BYTES / 4 {
                page_keys = (page_keys * 2).min(PAGE_KEYS);
            }
            let next = pairs.last().filter(|_| page.more()).map(|last| [last.key(), &[0]].concat());
            for pair in pairs {
                entries.push(entry(pair)?);
            }
            match next {
                Some(next) => from = next,
                None => return Ok(Snapshot { revision: Revision(read_at.cast_unsigned()), entries }),
            }
        }
    }

    async fn commit(&self, transaction: Transaction) -> Result<Revision, StoreError> {
        transaction.check()?;
        let history_bytes = transaction.bytes() + transaction.operations.len() * OPERATION_OVERHEAD_BYTES;
        // An absent key compares as written at revision 0.
        let written_at = |key, revision| Compare::mod_revision(key, CompareOp::Equal, revision);
        let mut conditions = vec![written_at(LEADER_KEY.to_owned(), self.fence)];
        for condition in transaction.conditions {
            let revision = condition.revision.map_or(0, |revision| revision.0.cast_signed());
            conditions.push(written_at(data_key(&condition.key), revision));
        }
        let operations = transaction.operations.into_iter().map(|operation| match operation {
            Operation::Put { key, value } => TxnOp::put(data_key(&key), value, None),
            Operation::Delete { key } => TxnOp::delete(data_key(&key), None),
        });
        let request = Txn::new()
            .when(conditions)
            .and_then(operations.collect::<Vec<_>>())
            .or_else([TxnOp::get(LEADER_KEY, None)]);

        let response = self.etcd.call(COMMIT_DEADLINE, |mut client| async move { client.txn(request).await }).await?;
        if !response.succeeded() {
            let ours = |leader: &KeyValue| leader.mod_revision() == self.fence;
            return Err(match response.op_responses().first() {
                Some(TxnOpResponse::Get(leader)) if leader.kvs().iter().any(ours) => StoreError::Conflict,
                _ => StoreError::Deposed,
            });
        }
        let revision = revision_of(response.header())?;
        self.note_written(history_bytes, revision);
        Ok(Revision(revision.cast_unsigned()))
    }
}

impl From<CallError> for StoreError {
    fn from(error: CallError) -> Self {
        Self::Backend(Box::new(error))
    }
}

fn data_key(key: &str) -> String {
    format!("{DATA_PREFIX}{key}")
}

fn entry(pair: KeyValue) -> Result<Entry, StoreError> {
    let revision = Revision(pair.mod_revision().cast_unsigned());
    let (key, value) = pair.into_key_value();
    match str::from_utf8(&key).ok().and_then(|key| key.strip_prefix(DATA_PREFIX)) {
        Some(key) => Ok(Entry { key: key.to_owned(), value, revision }),
        None => Err(StoreError::Damaged { key: String::from_utf8_lossy(&key).into_owned() }),
    }
}

fn revision_of(header: Option<&ResponseHeader>) -> Result<i64, StoreError> {
    let revision = header.map(ResponseHeader::revision).filter(|revision| *revision > 0);
    revision.ok_or_else(|| StoreError::Backend("etcd answered without a revision".into()))
}
