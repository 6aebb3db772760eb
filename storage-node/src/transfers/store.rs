//! Between a volume and the backup store. The store's side runs on the courier's threads, and never on a reactor.

use std::pin::pin;

use futures_util::{TryStreamExt, future::try_join, stream};
use tokio::sync::mpsc;
use varve_backup::{Store, courier};
use varve_format::{BlockNumber, Parcel};
use varve_types::{BackupId, BackupStore, SnapshotId, VolumeId};
use varve_volume::Since;

use super::{
    Job, Setback,
    parcels::{Order, orders},
};

const PARCELS_IN_FLIGHT: usize = 4;

async fn open(store: &BackupStore) -> Result<Store, Setback> {
    let store = store.clone();
    Ok(courier::run(async move { Store::open(&store) }).await?)
}

/// It goes on from what the store has, so it needs no record of earlier attempts.
pub(super) async fn back_up(
    job: &Job,
    store: &BackupStore,
    snapshot: SnapshotId,
    base: Option<SnapshotId>,
) -> Result<(), Setback> {
    let layer = open(store).await?.layer(job.volume.id(), BackupId(snapshot.0));
    let from = courier::run(layer.clone().resume_point()).await?;
    job.report.borrow_mut().next_block = from.0;
    let since = base.map_or(Since::Blank, Since::Snapshot);
    let list = async |from| Ok(job.volume.list(snapshot, since, from).await?);
    let send = |Order { range, spans }| {
        let layer = layer.clone();
        async move {
            let parcel = job.volume.fetch(snapshot, range, &spans).await?;
            let (end, bytes) = (parcel.range.end.0, parcel.data_bytes());
            courier::run(layer.put(parcel)).await?;
            Ok((end, bytes))
        }
    };
    let mut sent = pin!(orders(from.0, Parcel::MAX_CHANGES as u64, &list).map_ok(send).try_buffered(PARCELS_IN_FLIGHT));
    while let Some((end, bytes)) = sent.try_next().await? {
        job.advance(end, bytes);
    }
    Ok(())
}

pub(super) async fn restore(job: &Job, store: &BackupStore, volume: VolumeId, backup: BackupId) -> Result<(), Setback> {
    let (store, (sender, mut deliveries)) = (open(store).await?, mpsc::channel(1));
    let fetch = courier::run(store.restore(volume, backup, BlockNumber(job.next_block()), sender));
    let import = |varve_backup::Delivery { changes, done_before }| async move {
        job.import(&changes).await?;
        Ok((done_before.0, changes.iter().map(|change| change.data_bytes() as u64).sum()))
    };
    let write = async {
        let deliveries =
            stream::poll_fn(|context| deliveries.poll_recv(context).map(|next| next.map(Ok::<_, Setback>)));
        let mut written = pin!(deliveries.map_ok(import).try_buffered(PARCELS_IN_FLIGHT / 2));
        while let Some((done_before, bytes)) = written.try_next().await? {
            job.advance(done_before, bytes);
        }
        Ok(())
    };
    // What was delivered before a failure is written first, so that the next attempt begins after it.
    let (fetched, ()) = try_join(async { Ok::<_, Setback>(fetch.await) }, write).await?;
    Ok(fetched?)
}
