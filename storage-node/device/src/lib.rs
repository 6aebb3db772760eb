//! Shards and journals on one device. It knows no volume's contents, no peer and no parity.
//!
//! - A request is answered only after all that it changed is durable.
//! - A sector that holds acknowledged data is never rewritten, except the table and the superblock, whose two
//!   copies are written one after the other.
//! - Units are handed out again only after the table durably says that they are free.
//! - After one failed write the device refuses everything.

mod index;
mod journal;
mod journal_scan;
mod lent;
mod loan;
mod media;
mod protocol;
mod shard;
mod space;
mod store;
mod table;
mod upkeep;

pub use loan::{Loan, LoanDraft};
pub use protocol::{
    DeviceError, JournalCursor, JournalId, MAX_LIST_SHARDS, MAX_READ_BYTES, Priority, Reply, Request, Response, Room,
    Seat, ShardId, ShardPage, ShardState, StripCheck,
};
pub use shard::ShardDraft;
pub use store::{DeviceStore, DeviceUsage, OpenError};

#[cfg(test)]
mod tests;
