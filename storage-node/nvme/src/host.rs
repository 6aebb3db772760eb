//! An NVMe/TCP host, for benchmarks and tests.
//!
//! A [`Controller`] uses one path and one namespace, and neither retries nor reconnects: every error reaches the
//! caller. A [`Multipath`] keeps one on each path, and carries commands through failures.

mod admin;
mod authenticate;
mod discovery;
mod error;
mod multipath;
mod path;
mod queue;

use std::{cell::Cell, net::SocketAddr, ops::Range, rc::Rc, time::Duration};

use bytes::Bytes;
use varve_io::{Network, Runtime};
use varve_types::ChapKeys;
use zerocopy::IntoBytes;

pub use self::{
    admin::Identity,
    discovery::{DiscoveredPath, discover},
    error::Error,
    multipath::{Multipath, Persistence},
    path::PathState,
};
use self::{admin::Session, queue::Queue};
use crate::wire::{
    command::{Command, DatasetRange, NAMESPACE, nvm},
    log::Notice,
};

#[derive(Clone, Debug)]
pub struct Options {
    pub host_nqn: String,
    /// For a target that asks for them.
    pub keys: Option<ChapKeys>,
    pub namespace: u32,
    /// Asks for header and data digests, and fails if the target declines them.
    pub digests: bool,
    /// How many commands may be in flight. The host opens as many I/O queues as that takes and the target grants;
    /// further commands wait their turn.
    pub depth: usize,
    /// Each end gives up on the other after this much silence.
    pub keep_alive: Duration,
    /// A command that takes longer ends the connection.
    pub command_timeout: Duration,
}

impl Options {
    pub fn new(host_nqn: impl Into<String>) -> Self {
        Self {
            host_nqn: host_nqn.into(),
            keys: None,
            namespace: NAMESPACE,
            digests: false,
            depth: 127,
            keep_alive: Duration::from_secs(15),
            command_timeout: Duration::from_secs(60),
        }
    }
}

/// A connection to a subsystem, which closes when it is dropped. Offsets and lengths are bytes, in whole blocks.
pub struct Controller {
    session: Session,
    identity: Identity,
    queues: Vec<Rc<Queue>>,
    next_queue: Cell<usize>,
}

impl Controller {
    pub async fn connect(
        runtime: Rc<dyn Runtime>,
        network: &dyn Network,
        address: SocketAddr,
        nqn: &str,
        options: &Options,
    ) -> Result<Self, Error> {
        let session = Session::open(runtime, network, address, nqn, options).await?;
        let identity = session.identify().await?;
        let queues = session.open_io_queues(network).await?;
        Ok(Self { session, identity, queues, next_queue: Cell::new(0) })
    }

    /// As it was when the host connected.
    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// Asks the target again, as after [`Notice::NamespaceChanged`].
    pub async fn identify(&self) -> Result<Identity, Error> {
        self.session.identify().await
    }

    /// How many commands the queues hold.
    pub fn depth(&self) -> usize {
        self.queues.iter().map(|queue| queue.depth()).sum()
    }

    /// Whether this path serves I/O now.
    pub async fn is_accessible(&self) -> Result<bool, Error> {
        self.session.is_accessible().await
    }

    /// Waits for an asynchronous event, and clears it so that the next of its kind is reported too.
    pub async fn next_notice(&self) -> Result<Notice, Error> {
        self.session.next_notice(&[Notice::NamespaceChanged, Notice::AnaChanged]).await
    }

    /// Reads at most [`Identity::max_transfer_bytes`].
    pub async fn read(&self, offset: u64, len: u32) -> Result<Bytes, Error> {
        let command = self.on_blocks(nvm::READ, offset, len.into(), self.identity.max_transfer_bytes.into())?;
        self.queue().fetch("Read", command, len).await
    }

    /// Writes at most [`Identity::max_transfer_bytes`].
    pub async fn write(&self, offset: u64, data: Bytes) -> Result<(), Error> {
        let command = self.on_blocks(nvm::WRITE, offset, data.len() as u64, self.identity.max_transfer_bytes.into())?;
        self.queue().submit("Write", command, data).await.map(drop)
    }

    /// Zeroes at most 65,536 blocks.
    pub async fn write_zeroes(&self, offset: u64, len: u64) -> Result<(), Error> {
        let command = self.on_blocks(nvm::WRITE_ZEROES, offset, len, u64::MAX)?;
        self.queue().submit("Write Zeroes", command, Bytes::new()).await.map(drop)
    }

    /// Gives back any number of ranges, each of fewer than 2³² blocks.
    pub async fn deallocate(&self, ranges: &[Range<u64>]) -> Result<(), Error> {
        for batch in ranges.chunks(nvm::MAX_RANGES) {
            let mut data = Vec::new();
            for range in batch {
                let len = range.end.saturating_sub(range.start);
                let (first, count) = self.blocks(range.start, len, u64::from(u32::MAX) * self.block_bytes())?;
                let range = DatasetRange { attributes: 0.into(), blocks: count.into(), first_block: first.into() };
                data.extend_from_slice(range.as_bytes());
            }
            let last_range = u32::try_from(batch.len() - 1).expect("a batch is short");
            let command =
                Command::new(nvm::DATASET_MANAGEMENT, self.session.namespace(), &[last_range, nvm::DEALLOCATE]);
            self.queue().submit("Dataset Management", command, data.into()).await?;
        }
        Ok(())
    }

    pub async fn flush(&self) -> Result<(), Error> {
        self.queue()
            .submit("Flush", Command::new(nvm::FLUSH, self.session.namespace(), &[]), Bytes::new())
            .await
            .map(drop)
    }

    /// Closes all its connections, and ends every command with `cause`.
    fn close(&self, cause: &Error) {
        self.session.close(cause);
    }

    fn block_bytes(&self) -> u64 {
        self.identity.block_bytes.into()
    }

    fn on_blocks(&self, opcode: u8, offset: u64, len: u64, max_len: u64) -> Result<Command, Error> {
        let (first, count) = self.blocks(offset, len, max_len.min(self.block_bytes() << u16::BITS))?;
        Ok(Command::on_blocks(opcode, self.session.namespace(), first, count))
    }

    fn blocks(&self, offset: u64, len: u64, max_len: u64) -> Result<(u64, u32), Error> {
        let block_bytes = self.block_bytes();
        let valid =
            offset.is_multiple_of(block_bytes) && len.is_multiple_of(block_bytes) && (1..=max_len).contains(&len);
        match u32::try_from(len / block_bytes) {
            Ok(count) if valid => Ok((offset / block_bytes, count)),
            _ => Err(Error::BadRange { offset, len, block_bytes, max_len }),
        }
    }

    /// The first queue with room, since commands on one socket share its writes. If all are full, each in turn.
    fn queue(&self) -> &Queue {
        self.queues.iter().find(|queue| queue.has_room()).unwrap_or_else(|| {
            self.next_queue.update(|index| (index + 1) % self.queues.len());
            &self.queues[self.next_queue.get()]
        })
    }
}
