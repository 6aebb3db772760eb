//! The quorum journal, with its epochs, fences and leases.
//!
//! - A record is durable once w of the n members hold it and every record before it.
//! - Any r = n-w+1 members share one with any w. So after r fences the old head can neither add a record nor
//!   renew its lease, and those r members hold between them every record that it acknowledged.
//! - Of a record's meaning this crate knows one thing: where a checkpoint says that replay starts.

mod head;
mod lease;
mod recovery;
mod replicate;
mod takeover;

pub use head::{Journal, Stop};
pub use lease::LEASE;
pub use recovery::History;
pub use takeover::{Authority, Candidacy, Takeover, TakeoverError};
