//! The disk, network, clock and block-device traits of the data plane, and the few tools built on them.
//!
//! Everything runs on one thread. The reactor implements the traits on io_uring and the simulator on seeded
//! fakes, so code above them must take time and randomness from [`Runtime`] and keep hash order out of decisions.
//!
//! Every future here may be dropped at any point. The operation may then still happen, and it keeps its buffers.

mod aligned;
mod block;
mod boxes;
mod disk;
mod memory;
mod net;
mod runtime;
mod signal;

pub use aligned::AlignedBuf;
pub use block::{BlockDevice, BlockError, Issuer, Pass};
pub use boxes::{Inbox, Outbox};
pub use disk::{Disk, SECTOR_BYTES};
pub use memory::MemoryLimit;
pub use net::{Listener, Network, Sibling, Stream, Usher};
pub use runtime::{Runtime, Time, yield_now};
pub use signal::Signal;

pub type LocalFuture<'a, T> = std::pin::Pin<Box<dyn Future<Output = T> + 'a>>;
