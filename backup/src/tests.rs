//! Series of backups in a folder, against a plain model of the volume.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use tempfile::TempDir;
use tokio::sync::mpsc;
use varve_format::{BlockMeta, BlockNumber, BlockRange, Change, Parcel};
use varve_types::{BackupId, BackupStore, ClusterId, NodeId, PoolId, VolumeId};

use crate::{Formatted, Manifest, Source, Store, StoreError};

const VOLUME: VolumeId = VolumeId::from_bytes([1; 16]);
const BLOCKS: u64 = 3000;
const NOW_MS: u64 = 1_000_000_000_000;

type Model = BTreeMap<u64, Bytes>;

struct Series {
    dir: TempDir,
    store: Store,
    random: fastrand::Rng,
    model: Model,
    kept: Vec<(BackupId, Model)>,
    last: Option<BackupId>,
}

fn manifest(id: BackupId) -> Manifest {
    let source = Source {
        cluster_id: ClusterId::from_bytes([2; 16]),
        pool_id: PoolId::from_bytes([3; 16]),
        pool: "default".into(),
        volume_id: VOLUME,
        volume: "data".into(),
        node_id: NodeId::from_bytes([4; 16]),
        size_bytes: BLOCKS * 4096,
        sector_bytes: 4096,
        compressed: true,
        client_compression: false,
        client_deduplication: false,
        formatted: Formatted::Done,
        key: None,
        labels: BTreeMap::new(),
    };
    Manifest {
        id,
        policy: None,
        previous: None,
        started_at: 1,
        completed_at: None,
        added_bytes: 0,
        source,
        layers: Vec::new(),
    }
}

fn range(start: u64, end: u64) -> BlockRange {
    BlockRange { start: BlockNumber(start), end: BlockNumber(end) }
}

fn files(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

impl Series {
    fn new(seed: u64) -> Self {
        let dir = TempDir::new().unwrap();
        let store = Store::open(&BackupStore::Folder(dir.path().to_str().unwrap().into())).unwrap();
        Self { dir, store, random: fastrand::Rng::with_seed(seed), model: Model::new(), kept: Vec::new(), last: None }
    }

    /// Changes about one block in `spread`, and returns that in parcels.
    fn change(&mut self, spread: u64) -> Vec<Parcel> {
        let (mut parcels, mut changes, mut start, mut block) = (Vec::new(), Vec::new(), 0, self.random.u64(..spread));
        while block < BLOCKS {
            let change = if self.random.u8(..) < 8 {
                let end = BLOCKS.min(block + self.random.u64(1..60));
                self.model.retain(|other, _| !(block..end).contains(other));
                Change::Zeros(range(block, end))
            } else {
                let data: Bytes = (0..self.random.usize(16..200)).map(|_| self.random.u8(..)).collect();
                self.model.insert(block, data.clone());
                Change::Block(BlockNumber(block), BlockMeta::of(&data), data)
            };
            block = change.range().end.0 + self.random.u64(..spread);
            changes.push(change);
            if changes.len() == 700 {
                parcels.push(Parcel {
                    range: range(std::mem::replace(&mut start, block), block),
                    changes: std::mem::take(&mut changes),
                });
            }
        }
        parcels.push(Parcel { range: range(start, BlockNumber::END.0), changes });
        parcels
    }

    async fn back_up(&mut self, spread: u64) -> BackupId {
        let id = BackupId::from_bytes(self.random.u128(..).to_le_bytes());
        assert_eq!(self.store.begin(manifest(id), self.last).await.unwrap().previous, self.last);
        for parcel in self.change(spread) {
            self.store.layer(VOLUME, id).put(parcel).await.unwrap();
        }
        self.store.complete(VOLUME, id, NOW_MS).await.unwrap();
        self.kept.push((id, self.model.clone()));
        *self.last.insert(id)
    }

    async fn restored(&self, id: BackupId, from: u64) -> Result<Model, StoreError> {
        let ((sender, mut deliveries), mut found) = (mpsc::channel(10_000), Model::new());
        self.store.clone().restore(VOLUME, id, BlockNumber(from), sender).await?;
        let mut done = from;
        while let Some(delivery) = deliveries.recv().await {
            for change in delivery.changes {
                let Change::Block(block, _, data) = change else { panic!("a blank volume needs no zeros") };
                assert!(
                    block.0 >= done && found.insert(block.0, data).is_none(),
                    "block {} comes twice or late",
                    block.0
                );
            }
            done = delivery.done_before.0;
        }
        assert_eq!(done, BLOCKS);
        Ok(found)
    }

    async fn merge_all(&mut self) -> usize {
        let mut merges = 0;
        while let Some(merge) = self.store.merge(VOLUME, BackupId::random()).await.unwrap() {
            self.store.adopt(merge, NOW_MS).await.unwrap();
            merges += 1;
        }
        merges
    }
}

#[tokio::test]
async fn deleting_and_merging_in_any_order_never_breaks_a_backup_that_is_kept() {
    for seed in 0..3 {
        let (mut series, mut merges) = (Series::new(seed), 0);
        for round in 0..14 {
            let spread = if round == 0 { 1 } else { series.random.choice([2, 5, 100]).unwrap() };
            series.back_up(spread).await;
            if series.kept.len() > 3 {
                let (id, _) = series.kept.remove(series.random.usize(..3));
                series.store.delete(VOLUME, &[id], NOW_MS).await.unwrap();
                merges += series.merge_all().await;
            }
            for (id, model) in series.kept.clone() {
                let from = series.random.u64(..BLOCKS);
                assert!(series.restored(id, 0).await.unwrap() == model, "seed {seed}, round {round}");
                assert!(series.restored(id, from).await.unwrap() == model.clone().split_off(&from));
            }
        }
        assert!(merges >= 5, "only {merges} merges");
        let ids: Vec<_> = series.kept.iter().map(|(id, _)| *id).collect();
        series.store.delete(VOLUME, &ids, NOW_MS).await.unwrap();
        assert_eq!(files(series.dir.path()), Vec::<PathBuf>::new());
    }
}

#[tokio::test]
async fn any_object_that_is_damaged_or_missing_fails_a_restore_and_a_check() {
    let mut series = Series::new(7);
    let (first, id) = (series.back_up(1).await, series.back_up(5).await);
    series.store.delete(VOLUME, &[first], NOW_MS).await.unwrap();
    let objects = files(series.dir.path());
    assert!(objects.len() >= 6);
    for path in objects {
        let whole = fs::read(&path).unwrap();
        let mut flipped = whole.clone();
        flipped[series.random.usize(whole.len() / 2..whole.len())] ^= 1;
        for contents in [Some(&flipped[..]), Some(&whole[..whole.len() - 1]), Some(&[][..]), None] {
            contents.map_or_else(|| fs::remove_file(&path), |bytes| fs::write(&path, bytes)).unwrap();
            for error in [
                series.restored(id, 0).await.unwrap_err(),
                series.store.verify(VOLUME, id, |_, _| {}).await.unwrap_err(),
            ] {
                assert!(error.to_string().contains(path.file_name().unwrap().to_str().unwrap()), "{error}");
                assert_eq!(matches!(error, StoreError::Missing(_)), contents.is_none(), "{error}");
            }
        }
        fs::write(&path, whole).unwrap();
    }
    assert!(series.restored(id, 0).await.unwrap() == series.model);
}

#[tokio::test]
async fn an_unfinished_backup_resumes_at_its_first_gap_and_holds_its_base() {
    let mut series = Series::new(3);
    let (base, id) = (series.back_up(1).await, BackupId::random());
    series.store.begin(manifest(id), Some(base)).await.unwrap();
    let (parcels, layer) = (series.change(1), series.store.layer(VOLUME, id));
    for parcel in [&parcels[0]].into_iter().chain(&parcels[2..]) {
        layer.clone().put(parcel.clone()).await.unwrap();
    }
    assert_eq!(layer.clone().resume_point().await, Ok(parcels[1].range.start));
    assert!(series.store.complete(VOLUME, id, NOW_MS).await.is_err() && series.restored(id, 0).await.is_err());

    // Long after, so that nothing is spared for its age.
    series.store.delete(VOLUME, &[base], u64::MAX / 2).await.unwrap();
    layer.put(parcels[1].clone()).await.unwrap();
    series.store.complete(VOLUME, id, NOW_MS).await.unwrap();
    series.store.abandon(VOLUME, id, NOW_MS).await.unwrap();
    assert!(series.restored(id, 0).await.unwrap() == series.model);
}

#[tokio::test]
async fn a_manifest_of_a_newer_format_is_named_and_keeps_every_layer() {
    let mut series = Series::new(5);
    let (first, second) = (series.back_up(1).await, series.back_up(5).await);
    let path = series.dir.path().join(format!("backups/{VOLUME}/{second}.json"));
    let text = fs::read_to_string(&path).unwrap();
    fs::write(&path, text.replacen(r#""version":1"#, r#""version":2"#, 1)).unwrap();
    assert!(series.restored(second, 0).await.unwrap_err().to_string().contains("needs a newer Varve"));
    series.store.delete(VOLUME, &[first], u64::MAX / 2).await.unwrap();
    fs::write(&path, text).unwrap();
    assert!(series.restored(second, 0).await.unwrap() == series.model);
}

#[tokio::test]
async fn an_id_is_never_used_for_another_moment() {
    let mut series = Series::new(4);
    let (first, second) = (series.back_up(1).await, series.back_up(1).await);
    let again = || Manifest { started_at: manifest(first).started_at + 1, ..manifest(first) };
    assert!(matches!(series.store.begin(again(), Some(second)).await, Err(StoreError::Unusable(_))));
    // Its layer is still needed.
    series.store.delete(VOLUME, &[first], NOW_MS).await.unwrap();
    assert!(matches!(series.store.begin(again(), Some(second)).await, Err(StoreError::Unusable(_))));
    assert!(series.restored(second, 0).await.unwrap() == series.model);
}
