//! The snapshot metadata service: which blocks a snapshot has, and which may differ between two.

use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use tonic::{Code, Request, Response, Status};
use varve_proto::v1 as api;

use super::{Controller, Plugin};
use crate::{
    Reply,
    handle::SnapshotHandle,
    reduction::Reduction,
    signed,
    v1::{
        self,
        metadata_response::{BlockMetadata, BlockMetadataType},
    },
};

type Pages = BoxStream<'static, Result<v1::MetadataResponse, Status>>;

/// At least one, so that the caller learns the size.
fn messages(page: &api::ListExtentsResponse, most: usize) -> Vec<Result<v1::MetadataResponse, Status>> {
    let block = |range: &api::Range| BlockMetadata {
        byte_offset: signed(range.start),
        size_bytes: signed(range.end.saturating_sub(range.start)),
    };
    let message = |extents: &[api::Range]| v1::MetadataResponse {
        block_metadata_type: BlockMetadataType::VariableLength.into(),
        volume_capacity_bytes: signed(page.size_bytes),
        block_metadata: extents.iter().map(block).collect(),
    };
    let chunks = page.extents.chunks(most).chain(page.extents.is_empty().then_some(&[][..]));
    chunks.map(message).map(Ok).collect()
}

impl Controller {
    async fn extents(
        &self,
        target: SnapshotHandle,
        base: Option<SnapshotHandle>,
        offset: i64,
        max_results: i32,
    ) -> Reply<Pages> {
        let most = usize::try_from(max_results).map_err(|_| Status::invalid_argument("max_results is negative"))?;
        let most = if most == 0 { usize::MAX } else { most };
        let snapshot = self.client.get_snapshot(target.clone().request()).await?;
        if Reduction::of(snapshot.options) != Reduction::None {
            return Err(Status::failed_precondition(
                "with client compression or deduplication, only the worker knows where a block is",
            ));
        }
        if let Some(base) = &base
            && self.client.get_snapshot(base.clone().request()).await?.volume_id != snapshot.volume_id
        {
            return Err(Status::invalid_argument("the two snapshots are of different volumes"));
        }
        let offset = u64::try_from(offset).ok().filter(|offset| *offset <= snapshot.size_bytes);
        let offset = offset.ok_or_else(|| Status::out_of_range("starting_offset is outside the volume"))?;
        let base = base.map(|base| base.key).unwrap_or_default();
        let (client, request) = (
            self.client.clone(),
            api::ListExtentsRequest { cluster: target.cluster, snapshot: target.key, base, offset },
        );
        let pages = stream::try_unfold(Some(offset), move |offset| {
            let (client, request) = (client.clone(), request.clone());
            async move {
                let Some(offset) = offset else { return Ok(None) };
                match client.list_extents(api::ListExtentsRequest { offset, ..request }).await {
                    Ok(page) => Ok(Some((stream::iter(messages(&page, most)), page.next_offset))),
                    // The caller's own deadline has not passed, and it may go on from where it is.
                    Err(status) if status.code() == Code::DeadlineExceeded => {
                        Err(Status::unavailable(status.message()))
                    }
                    Err(status) => Err(status),
                }
            }
        });
        Ok(Response::new(pages.try_flatten().boxed()))
    }
}

#[tonic::async_trait]
impl v1::snapshot_metadata_server::SnapshotMetadata for Plugin {
    type GetMetadataAllocatedStream = Pages;
    type GetMetadataDeltaStream = Pages;

    async fn get_metadata_allocated(&self, request: Request<v1::GetMetadataAllocatedRequest>) -> Reply<Pages> {
        let request = request.into_inner();
        let snapshot = SnapshotHandle::parse("snapshot_id", &request.snapshot_id)?;
        self.controller.extents(snapshot, None, request.starting_offset, request.max_results).await
    }

    async fn get_metadata_delta(&self, request: Request<v1::GetMetadataDeltaRequest>) -> Reply<Pages> {
        let request = request.into_inner();
        let base = SnapshotHandle::parse("base_snapshot_id", &request.base_snapshot_id)?;
        let target = SnapshotHandle::parse("target_snapshot_id", &request.target_snapshot_id)?;
        self.controller.extents(target, Some(base), request.starting_offset, request.max_results).await
    }
}
