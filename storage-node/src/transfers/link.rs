//! Between the heads of a volume and its replica, through the source's peer port.
//!
//! The link always has TLS, and a key that is good for one snapshot of one volume. It opens no device to the caller.

use std::{cell::Cell, net::SocketAddr, pin::pin, rc::Rc};

use futures_util::TryStreamExt;
use serde::{Deserialize, Serialize};
use varve_format::Parcel;
use varve_io::LocalFuture;
use varve_link::{Identity, Link, Message, Server};
use varve_types::{ClusterId, LinkKey, NodeId, PeerKey, SnapshotId, VolumeId};
use varve_volume::{ExportError, Listing, Since, Span};

use super::{
    Job, Setback,
    parcels::{Order, orders},
};
use crate::Node;

/// A call has 5 s, so this takes some 7 Mbit/s. Each setback in a row halves it, down to the second.
const MOST_CHANGES: u64 = 256;
const LEAST_CHANGES: u64 = 4;
const PARCELS_IN_FLIGHT: usize = 4;

/// Its first block, the one after its last, and whether it has data.
type WireSpan = (u64, u64, bool);

/// These two cross the network by position: add variants at the end.
#[derive(Serialize, Deserialize)]
enum Request {
    List { base: Option<SnapshotId>, from: u64 },
    Fetch { start: u64, end: u64, spans: Vec<WireSpan> },
}

#[derive(Serialize, Deserialize)]
enum Reply {
    Listing {
        spans: Vec<WireSpan>,
        end: u64,
    },
    /// It is the payload.
    Parcel,
    Refused(Setback),
}

fn to_wire(spans: Vec<Span>) -> Vec<WireSpan> {
    spans.into_iter().map(|span| (span.blocks.start, span.blocks.end, span.has_data)).collect()
}

fn from_wire(spans: Vec<WireSpan>) -> Vec<Span> {
    spans.into_iter().map(|(start, end, has_data)| Span { blocks: start..end, has_data }).collect()
}

fn message(head: &impl Serialize, payload: Vec<bytes::Bytes>) -> Message {
    Message { head: postcard::to_stdvec(head).expect("it is plain data").into(), payload }
}

/// Both ends go by the source volume's id.
fn identity(volume: VolumeId, key: &LinkKey) -> Identity {
    Identity {
        cluster: ClusterId(volume.0),
        node: NodeId(volume.0),
        key: PeerKey(key.0),
        needs_tls: Rc::new(Cell::new(true)),
    }
}

pub(super) fn offer(node: &Node, job: &Rc<Job>, snapshot: SnapshotId, key: &LinkKey) -> Rc<Server> {
    let (identity, job, turns) = (identity(job.volume.id(), key), Rc::downgrade(job), node.offer_turns.clone());
    let handler = move |request: Message| -> LocalFuture<'static, Message> {
        let (job, turns) = (job.clone(), turns.clone());
        Box::pin(async move {
            let _turn = turns.acquire().await;
            let answer = match job.upgrade().filter(|job| !job.is_withdrawn.get()) {
                Some(job) => answer(&job, snapshot, &request).await.map_err(Setback::from),
                None => Err(Setback::Passing("the snapshot is no longer offered here".into())),
            };
            answer.unwrap_or_else(|setback| message(&Reply::Refused(setback), Vec::new()))
        })
    };
    Server::with_limit(node.runtime.clone(), identity, Rc::new(handler), PARCELS_IN_FLIGHT + 1)
}

async fn answer(job: &Job, snapshot: SnapshotId, request: &Message) -> Result<Message, ExportError> {
    match postcard::from_bytes(&request.head).map_err(|_| ExportError::Request)? {
        Request::List { base, from } => {
            let Listing { spans, end } =
                job.volume.list(snapshot, base.map_or(Since::Anything, Since::Snapshot), from).await?;
            Ok(message(&Reply::Listing { spans: to_wire(spans), end }, Vec::new()))
        }
        Request::Fetch { start, end, spans } => {
            let parcel = job.volume.fetch(snapshot, start..end, &from_wire(spans)).await?;
            // How far the replica has got is for its own head to say.
            job.advance(job.next_block(), parcel.data_bytes());
            Ok(message(&Reply::Parcel, parcel.encode()))
        }
    }
}

pub(super) fn dial(node: &Node, address: SocketAddr, volume: VolumeId, key: &LinkKey) -> Link {
    let (runtime, network) = (node.runtime.clone(), node.network.clone());
    Link::new(runtime, network, identity(volume, key), NodeId(volume.0), address, Some(volume.to_bytes()))
}

async fn call(link: &Link, request: &Request) -> Result<(Reply, bytes::Bytes), Setback> {
    let reply = link.call(message(request, Vec::new())).await;
    let mut reply = reply.map_err(|error| Setback::Passing(format!("the link to the source is down: {error}")))?;
    match postcard::from_bytes(&reply.head).map_err(|_| unfit())? {
        Reply::Refused(Setback::Final(why)) => Err(Setback::Final(format!("the source refuses: {why}"))),
        Reply::Refused(Setback::Doubtful(why)) => Err(Setback::Doubtful(format!("the source cannot read: {why}"))),
        Reply::Refused(Setback::Passing(why)) => Err(Setback::Passing(format!("the source cannot read: {why}"))),
        head => Ok((head, reply.payload.pop().unwrap_or_default())),
    }
}

fn unfit() -> Setback {
    Setback::Doubtful("the source's answer does not fit the request".into())
}

pub(super) async fn pull(job: &Job, link: Link, base: Option<SnapshotId>, setbacks: u32) -> Result<(), Setback> {
    let link = &link;
    let list = async |from| match call(link, &Request::List { base, from }).await? {
        (Reply::Listing { spans, end }, _) => Ok(Listing { spans: from_wire(spans), end }),
        _ => Err(unfit()),
    };
    let copy = |Order { range, spans }| async move {
        let request = Request::Fetch { start: range.start, end: range.end, spans: to_wire(spans) };
        let (Reply::Parcel, bytes) = call(link, &request).await? else { return Err(unfit()) };
        let parcel =
            Parcel::decode(bytes).map_err(|error| Setback::Doubtful(format!("a parcel is damaged: {error}")))?;
        if (parcel.range.start.0..parcel.range.end.0) != range {
            return Err(unfit());
        }
        job.import(&parcel.changes).await?;
        Ok((range.end, parcel.data_bytes()))
    };
    let changes = MOST_CHANGES.checked_shr(setbacks).unwrap_or(0).max(LEAST_CHANGES);
    let mut copied = pin!(orders(job.next_block(), changes, &list).map_ok(copy).try_buffered(PARCELS_IN_FLIGHT));
    while let Some((end, bytes)) = copied.try_next().await? {
        job.advance(end, bytes);
    }
    Ok(())
}
