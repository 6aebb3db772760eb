//! What the etcd back end has to do beyond the store suite.

use std::{fs, sync::Arc};

use etcd_client::{GetOptions, KeyValue};
use varve_pki::Authority;

use super::{
    etcd_lab::{EtcdLab, QUOTA_BYTES},
    rig::{eventually, within_patience},
    store_suite::{put, when},
};
use crate::store::*;

/// A store whose term is kept up in the background.
pub(super) async fn lasting_store(lab: &EtcdLab) -> (Arc<EtcdStore>, tokio::task::JoinSet<String>) {
    let term = lab.elect().await;
    (Arc::new(term.store()), [async move { term.hold().await }].into_iter().collect())
}

#[tokio::test]
async fn a_leader_that_stops_renewing_is_replaced_and_can_commit_nothing() {
    let Some(lab) = EtcdLab::start(1) else { return };
    let frozen = lab.elect().await;
    let revision = frozen.store().commit(when(&[], vec![put("a", b"old")])).await.unwrap();

    let (store, _term) = lasting_store(&lab).await;
    assert!(!frozen.lease().is_held(), "two replicas answered at once");
    // The new leader has written nothing, so the old one's own condition still holds.
    let late = frozen.store().commit(when(&[("a", Some(revision))], vec![put("a", b"late")])).await;
    assert!(matches!(late, Err(StoreError::Deposed)), "{late:?}");
    assert!(within_patience(frozen.hold()).await.contains("lease"));
    frozen.resign().await;
    store.commit(when(&[("a", Some(revision))], vec![put("a", b"new")])).await.unwrap();
}

#[tokio::test]
async fn resigning_or_losing_the_key_ends_a_term() {
    let Some(lab) = EtcdLab::start(1) else { return };
    let (term, mut etcd) = (lab.elect().await, lab.client().await);
    let (store, lease) = (term.store(), term.lease());
    term.resign().await;
    assert!(!lease.is_held() && etcd.get("varve/leader", None).await.unwrap().kvs().is_empty());
    assert!(matches!(store.commit(when(&[], vec![put("a", b"")])).await, Err(StoreError::Deposed)));

    let (store, mut term) = lasting_store(&lab).await;
    etcd.delete("varve/leader", None).await.unwrap();
    assert_eq!(within_patience(term.join_next()).await.unwrap().unwrap(), "its key is gone from etcd");
    assert!(matches!(store.commit(when(&[], vec![put("a", b"")])).await, Err(StoreError::Deposed)));
}

#[tokio::test]
async fn a_snapshot_of_many_pages_is_of_one_moment() {
    let Some(lab) = EtcdLab::start(1) else { return };
    let (store, _term) = lasting_store(&lab).await;
    // More keys than a page has, and then more bytes.
    for batch in 0..20 {
        let small = (0..MAX_OPERATIONS).map(|key| put(&format!("k{batch:02}-{key:03}"), b"")).collect();
        store.commit(when(&[], small)).await.unwrap();
        store.commit(when(&[], vec![put(&format!("large-{batch:02}"), &vec![batch; 900_000])])).await.unwrap();
    }
    // Neighbours in etcd, on either side of the prefix.
    let mut etcd = lab.client().await;
    for key in ["varve/data", "varve/data0", "other"] {
        etcd.put(key, "", None).await.unwrap();
    }
    let write_both_ends = async |round: u32| {
        let value = round.to_le_bytes();
        store.commit(when(&[], vec![put("a", &value), put("z", &value)])).await.unwrap()
    };
    write_both_ends(0).await;
    let writer = async {
        for round in 1.. {
            let revision = write_both_ends(round).await;
            if round == 3 {
                etcd.compact(revision.0.cast_signed(), None).await.unwrap();
            }
        }
    };
    let Snapshot { revision, entries } = tokio::select! {
        snapshot = store.snapshot() => snapshot.unwrap(),
        () = writer => unreachable!(),
    };
    assert_eq!(entries.len(), 20 * MAX_OPERATIONS + 20 + 2);
    assert!(entries.is_sorted_by(|a, b| a.key < b.key));
    let (first, last) = (&entries[0], &entries[entries.len() - 1]);
    assert_eq!((&first.value, first.revision, last.revision), (&last.value, revision, revision));
    assert!(entries[entries.len() - 2].value == vec![19; 900_000]);
}

#[tokio::test]
async fn history_is_compacted_before_etcd_fills() {
    let Some(lab) = EtcdLab::start(1) else { return };
    let ((store, _term), mut etcd) = (lasting_store(&lab).await, lab.client().await);
    let root = vec![7; 256 << 10];
    for _ in 0..4 * QUOTA_BYTES / root.len() {
        store.commit(when(&[], vec![put("root", &root)])).await.unwrap();
    }
    assert!(usize::try_from(etcd.status().await.unwrap().db_size()).unwrap() < QUOTA_BYTES);
    let keys = etcd.get("", Some(GetOptions::new().with_all_keys())).await.unwrap();
    assert!(keys.kvs().iter().map(KeyValue::key).eq([&b"varve/data/root"[..], b"varve/leader"]));
}

#[tokio::test]
async fn both_ends_check_certificates() {
    let Some(lab) = EtcdLab::start(1) else { return };
    lab.elect().await.resign().await;
    let foreign = lab.dir.path().join("foreign");
    Authority::ensure(&lab.dir.path().join("foreign-ca")).unwrap().0.issue_for_etcd(&[], 1, &foreign).unwrap();
    let first_news = async || {
        let etcd = Etcd::new(&EtcdConfig { tls_dir: Some(foreign.clone()), ..lab.config.clone() }).await.unwrap();
        let (tell, mut told) = tokio::sync::mpsc::unbounded_channel();
        tokio::select! {
            _ = etcd.campaign("a stranger", |news| tell.send(news.to_owned()).unwrap()) => panic!("a stranger leads"),
            news = told.recv() => news.unwrap(),
        }
    };
    eventually("we distrust etcd", async || first_news().await.contains("UnknownIssuer")).await;
    fs::copy(lab.dir.path().join("ca/ca.crt"), foreign.join("ca.crt")).unwrap();
    assert!(first_news().await.starts_with(&format!("etcd at {}", lab.config.urls[0])));
}
