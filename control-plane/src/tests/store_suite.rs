//! What every back end must do. A new one gets a `Backend` and a line at the bottom.

use std::{cell::RefCell, sync::Arc};

use tempfile::TempDir;
use tokio::task::JoinSet;
use varve_types::{ClusterId, PeerKey, PoolId};

use super::{etcd::lasting_store, etcd_lab::EtcdLab, model::layout};
use crate::{decide::clusters, model::ClusterSpec, plane::Plane, store::*};

/// Starts out empty, and keeps its data from one `open` to the next.
trait Backend: Sized {
    /// `None` if this machine cannot run it.
    fn start() -> Option<Self>;
    async fn open(&self) -> Arc<dyn Store>;
}

pub(super) fn put(key: &str, value: &[u8]) -> Operation {
    Operation::Put { key: key.into(), value: value.into() }
}

pub(super) fn when(conditions: &[(&str, Option<Revision>)], operations: Vec<Operation>) -> Transaction {
    let conditions = conditions.iter().map(|&(key, revision)| Condition { key: key.into(), revision }).collect();
    Transaction { conditions, operations }
}

async fn commits_outlive_the_store(backend: impl Backend) {
    let store = backend.open().await;
    let empty = store.snapshot().await.unwrap();
    assert_eq!(empty.entries, []);
    let first = store.commit(when(&[], vec![put("revision", b""), put("b", b"1"), put("a", b"2")])).await.unwrap();
    let second = store.commit(when(&[], vec![put("a", b"3")])).await.unwrap();
    let third = store.commit(when(&[], vec![Operation::Delete { key: "b".into() }])).await.unwrap();
    assert_eq!(store.snapshot().await.unwrap().revision, third);
    drop(store);

    let store = backend.open().await;
    let entry = |key: &str, value: &[u8], revision| Entry { key: key.into(), value: value.into(), revision };
    let entries = vec![entry("a", b"3", second), entry("revision", b"", first)];
    let reopened = store.snapshot().await.unwrap();
    assert_eq!(reopened.entries, entries);
    let fourth = store.commit(when(&[], vec![put("c", b"")])).await.unwrap();
    assert!([empty.revision, first, second, third, fourth].is_sorted_by(|a, b| a < b));
    // An election takes revisions too.
    assert!((third..fourth).contains(&reopened.revision));
}

async fn a_failed_condition_writes_nothing(backend: impl Backend) {
    let store = backend.open().await;
    let old = store.commit(when(&[("a", None)], vec![put("a", b"1")])).await.unwrap();
    let new = store.commit(when(&[("a", Some(old)), ("b", None)], vec![put("a", b"1")])).await.unwrap();
    let before = store.snapshot().await.unwrap();
    for conditions in [&[("a", None)][..], &[("a", Some(old))], &[("a", Some(new)), ("b", Some(new))]] {
        let result = store.commit(when(conditions, vec![put("a", b"2"), put("b", b"2")])).await;
        assert!(matches!(result, Err(StoreError::Conflict)));
    }
    assert_eq!(store.snapshot().await.unwrap(), before);
}

async fn limits_are_enforced(backend: impl Backend) {
    let store = backend.open().await;
    let many = |count| (0..count).map(|key: usize| put(&key.to_string(), b"")).collect();
    let huge = vec![put("a", &vec![0; MAX_TRANSACTION_BYTES])];
    for operations in [many(0), many(MAX_OPERATIONS + 1), vec![put("a", b"1"), put("a", b"2")], huge] {
        assert!(matches!(store.commit(when(&[], operations)).await, Err(StoreError::Malformed)));
    }
    let absent = [("absent", None); MAX_OPERATIONS];
    assert!(matches!(store.commit(when(&absent, many(1))).await, Err(StoreError::Malformed)));
    let share = vec![0; MAX_TRANSACTION_BYTES / MAX_OPERATIONS - "absent123".len()];
    let largest = (0..MAX_OPERATIONS).map(|key| put(&key.to_string(), &share)).collect();
    store.commit(when(&absent[1..], largest)).await.unwrap();
    assert_eq!(store.snapshot().await.unwrap().entries.len(), MAX_OPERATIONS);
}

async fn one_of_many_racers_wins(backend: impl Backend) {
    let store = backend.open().await;
    let race = |racer| {
        let store = Arc::clone(&store);
        async move { store.commit(when(&[("a", None)], vec![put("a", &[racer])])).await.ok().map(|_| racer) }
    };
    let winners: Vec<u8> = (0..16).map(race).collect::<JoinSet<_>>().join_all().await.into_iter().flatten().collect();
    assert_eq!(winners, store.snapshot().await.unwrap().entries[0].value);
}

async fn a_plane_that_fell_behind_decides_again(backend: impl Backend) {
    let store = backend.open().await;
    let planes = [Plane::open(Arc::clone(&store)).await.unwrap(), Plane::open(store).await.unwrap()];
    let mut outcomes = Vec::new();
    for plane in planes {
        let spec = ClusterSpec {
            id: ClusterId::random(),
            name: "c".into(),
            layout: layout("2+1"),
            peer_key: PeerKey([0; 32]),
            settings: Default::default(),
        };
        let pool = PoolId::random();
        outcomes.push(plane.change_state(move |state| clusters::create(state, spec.clone(), pool)).await.unwrap());
    }
    assert_eq!((outcomes[0].id, outcomes[0].created, outcomes[1].created), (outcomes[1].id, true, false));
}

macro_rules! suite {
    ($module:ident, $backend:ident) => {
        suite!($module, $backend: commits_outlive_the_store a_failed_condition_writes_nothing limits_are_enforced
            one_of_many_racers_wins a_plane_that_fell_behind_decides_again);
    };
    ($module:ident, $backend:ident: $($case:ident)*) => {
        mod $module {
            $(#[tokio::test]
            async fn $case() {
                if let Some(backend) = <super::$backend as super::Backend>::start() {
                    super::$case(backend).await
                }
            })*
        }
    };
}

struct Rocks(TempDir);

impl Backend for Rocks {
    fn start() -> Option<Self> {
        Some(Self(TempDir::new().unwrap()))
    }

    async fn open(&self) -> Arc<dyn Store> {
        Arc::new(RocksStore::open(self.0.path()).unwrap())
    }
}

struct RealEtcd {
    /// Renews the lease of the store that was opened last.
    term: RefCell<JoinSet<String>>,
    lab: EtcdLab,
}

impl Backend for RealEtcd {
    fn start() -> Option<Self> {
        Some(Self { term: RefCell::default(), lab: EtcdLab::start(1)? })
    }

    async fn open(&self) -> Arc<dyn Store> {
        drop(self.term.take());
        let (store, term) = lasting_store(&self.lab).await;
        self.term.replace(term);
        store
    }
}

suite!(rocksdb, Rocks);
suite!(etcd, RealEtcd);
