//! The embedded back end. Only this module knows RocksDB.
//!
//! Every value is a version byte, a little-endian revision and the caller's bytes. `data/KEY` holds an entry, and
//! `revision` the store's revision. A commit is one synced write batch.

use std::{
    fs::DirBuilder,
    os::unix::fs::DirBuilderExt,
    path::Path,
    sync::{Arc, Mutex},
};

use rocksdb::{DB, DBCompressionType, DBRecoveryMode, IteratorMode, Options, WriteBatch, WriteOptions};

use super::{Entry, Operation, Revision, Snapshot, Store, StoreError, Transaction};

const VERSION: u8 = 1;
const DATA_PREFIX: &str = "data/";
const REVISION_KEY: &str = "revision";

pub struct RocksStore {
    /// The lock makes checking conditions and writing one step.
    db: Arc<Mutex<DB>>,
}

impl RocksStore {
    /// Creates the store if there is none. Only one process can have it open.
    pub fn open(dir: &Path) -> Result<Self, StoreError> {
        // It holds the clusters' peer keys.
        DirBuilder::new().recursive(true).mode(0o700).create(dir).map_err(backend)?;
        let mut options = Options::default();
        options.create_if_missing(true);
        // Builds of RocksDB differ in their codecs, and each must read what another wrote.
        options.set_compression_type(DBCompressionType::None);
        // The default drops everything after damage in the log, which would grant an epoch twice. This drops only an
        // unfinished last write.
        options.set_wal_recovery_mode(DBRecoveryMode::TolerateCorruptedTailRecords);
        options.set_write_buffer_size(4 << 20);
        options.set_keep_log_file_num(4);
        options.set_stats_dump_period_sec(0);
        let db = DB::open(&options, dir).map_err(backend)?;
        revision_of(&db, REVISION_KEY)?;
        Ok(Self { db: Arc::new(Mutex::new(db)) })
    }

    async fn with_db<T: Send + 'static>(
        &self,
        work: impl FnOnce(&DB) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let db = Arc::clone(&self.db);
        tokio::task::spawn_blocking(move || work(&db.lock().expect("no commit panics"))).await.map_err(backend)?
    }
}

#[tonic::async_trait]
impl Store for RocksStore {
    async fn snapshot(&self) -> Result<Snapshot, StoreError> {
        self.with_db(|db| {
            let mut entries = Vec::new();
            for pair in db.iterator(IteratorMode::Start) {
                let (key, stored) = pair.map_err(backend)?;
                let key = String::from_utf8_lossy(&key);
                let (revision, value) = unwrap(&key, &stored)?;
                if let Some(key) = key.strip_prefix(DATA_PREFIX) {
                    entries.push(Entry { key: key.to_owned(), value: value.to_vec(), revision });
                }
            }
            Ok(Snapshot { revision: revision_of(db, REVISION_KEY)?.unwrap_or_default(), entries })
        })
        .await
    }

    async fn commit(&self, transaction: Transaction) -> Result<Revision, StoreError> {
        transaction.check()?;
        self.with_db(move |db| {
            for condition in &transaction.conditions {
                if revision_of(db, &data_key(&condition.key))? != condition.revision {
                    return Err(StoreError::Conflict);
                }
            }
            let revision = Revision(revision_of(db, REVISION_KEY)?.unwrap_or_default().0 + 1);
            let mut batch = WriteBatch::default();
            batch.put(REVISION_KEY, wrap(revision, &[]));
            for operation in &transaction.operations {
                match operation {
                    Operation::Put { key, value } => batch.put(data_key(key), wrap(revision, value)),
                    Operation::Delete { key } => batch.delete(data_key(key)),
                }
            }
            let mut options = WriteOptions::default();
            options.set_sync(true);
            db.write_opt(batch, &options).map_err(backend)?;
            Ok(revision)
        })
        .await
    }
}

fn backend(error: impl std::error::Error + Send + Sync + 'static) -> StoreError {
    StoreError::Backend(Box::new(error))
}

fn data_key(key: &str) -> String {
    format!("{DATA_PREFIX}{key}")
}

fn revision_of(db: &DB, key: &str) -> Result<Option<Revision>, StoreError> {
    db.get_pinned(key).map_err(backend)?.map(|stored| Ok(unwrap(key, &stored)?.0)).transpose()
}

fn wrap(revision: Revision, value: &[u8]) -> Vec<u8> {
    [&[VERSION][..], &revision.0.to_le_bytes(), value].concat()
}

fn unwrap<'a>(key: &str, stored: &'a [u8]) -> Result<(Revision, &'a [u8]), StoreError> {
    let parts = match stored {
        [VERSION, rest @ ..] => rest.split_first_chunk(),
        &[found, ..] if found > VERSION => return Err(StoreError::NewerFormat { found, supported: VERSION }),
        _ => None,
    };
    let (revision, value) = parts.ok_or_else(|| StoreError::Damaged { key: key.to_owned() })?;
    Ok((Revision(u64::from_le_bytes(*revision)), value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_format_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        RocksStore::open(dir.path()).unwrap().db.lock().unwrap().put(REVISION_KEY, [VERSION + 1]).unwrap();
        assert!(matches!(RocksStore::open(dir.path()), Err(StoreError::NewerFormat { found: 2, supported: 1 })));
    }

    #[tokio::test]
    async fn damage_in_the_log_is_an_error_and_not_a_step_back_in_time() {
        let dir = tempfile::tempdir().unwrap();
        let store = RocksStore::open(dir.path()).unwrap();
        for key in ["a", "b", "c"] {
            let operations = vec![Operation::Put { key: key.into(), value: vec![7; 100] }];
            store.commit(Transaction { operations, ..Transaction::default() }).await.unwrap();
        }
        drop(store);
        let files = std::fs::read_dir(dir.path()).unwrap().map(|entry| entry.unwrap().path());
        let log = files.filter(|path| path.extension().is_some_and(|end| end == "log")).max().unwrap();
        let mut bytes = std::fs::read(&log).unwrap();
        let middle = bytes.len() / 2;
        bytes[middle] ^= 1;
        std::fs::write(&log, bytes).unwrap();
        assert!(RocksStore::open(dir.path()).is_err_and(|error| error.to_string().contains("Corruption")));
    }
}
