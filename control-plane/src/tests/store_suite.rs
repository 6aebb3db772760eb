//! What every back end must do. A new one gets a `Backend` and a line at the bottom.

use std::sync::Arc;

use tempfile::TempDir;
use tokio::task::JoinSet;
use varve_types::{ClusterId, PeerKey, PoolId};

use super::model::layout;
use crate::{decide::clusters, model::ClusterSpec, plane::Plane, store::*};

/// Starts out empty, and keeps its data from one `open` to the next.
trait Backend: Default {
    async fn open(&self) -> Arc<dyn Store>;
}

fn put(key: &str, value: &[u8]) -> Operation {
    Operation::Put { key: key.into(), value: value.into() }
}

fn when(conditions: &[(&str, Option<Revision>)], operations: Vec<Operation>) -> Transaction {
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
    drop(store);

    let store = backend.open().await;
    let entry = |key: &str, value: &[u8], revision| Entry { key: key.into(), value: value.into(), revision };
    let entries = vec![entry("a", b"3", second), entry("revision", b"", first)];
    assert_eq!(store.snapshot().await.unwrap(), Snapshot { revision: third, entries });
    let fourth = store.commit(when(&[], vec![put("c", b"")])).await.unwrap();
    assert!([empty.revision, first, second, third, fourth].is_sorted_by(|a, b| a < b));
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
    store.commit(when(&[], many(MAX_OPERATIONS))).await.unwrap();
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
                super::$case(super::$backend::default()).await
            })*
        }
    };
}

struct Rocks(TempDir);

impl Default for Rocks {
    fn default() -> Self {
        Self(TempDir::new().unwrap())
    }
}

impl Backend for Rocks {
    async fn open(&self) -> Arc<dyn Store> {
        Arc::new(RocksStore::open(self.0.path()).unwrap())
    }
}

suite!(rocksdb, Rocks);
