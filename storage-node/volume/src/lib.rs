//! A thin, log-structured volume on segments and a journal.
//!
//! - A write is numbered by the journal, and is acknowledged and shown to reads, in that order of numbers, once
//!   it is durable there. It never waits for the map to be read.
//! - A block's newest state is in the memtable, else in the newest run that mentions it, else it is zero. The
//!   runs are those of the top layer, then of its ancestors, then of the volumes that it was cloned from.
//! - The newest checkpoint and the records from its replay point rebuild the memtable exactly.
//! - A segment is deleted only after a checkpoint that does not list it is durable.

mod chores;
mod codec;
mod error;
mod exchange;
mod head;
mod label;
mod ledger;
mod map;
mod read;
mod replay;
mod resources;
mod sectors;
mod segments;
mod stream;
mod volume;
mod write;

pub use error::{OpenError, StorageError};
pub use exchange::{ExportError, Importer, Listing, Since, Span};
pub use label::outline;
pub use resources::{Resources, Tuning};
pub use varve_journal::Candidacy;
pub use volume::Volume;

#[cfg(test)]
mod tests;
