//! Authenticated request and reply connections between nodes. Nothing here knows what a message means.
//!
//! - A request reaches the handler at most once, and never after a later request of the same [`Link`], even
//!   across a redial.
//! - A call that fails may have been handled, or may yet be.
//! - Both ends prove that they hold the cluster's key when they connect. Without TLS what follows is neither
//!   encrypted nor signed, so this keeps strangers out but does not stop someone who can alter packets on the path.

mod client;
mod error;
mod frame;
mod handshake;
mod server;
mod session;
#[cfg(test)]
mod tests;
mod tls;

use std::{cell::Cell, rc::Rc};

use bytes::Bytes;
pub use client::Link;
pub use error::LinkError;
pub use server::{Annex, Handler, Server};
use varve_types::{ClusterId, NodeId, PeerKey};

/// Something within a node that a link can ask for, so that it gets to the reactor which has that.
pub type Endpoint = [u8; 16];
/// Opens a connection that names an endpoint. Neither a hello nor TLS starts with it.
const ENDPOINT_MARK: u8 = 1;

pub const MAX_HEAD_BYTES: usize = 1 << 20;
pub const MAX_PAYLOAD_BYTES: usize = 4 << 20;

/// A received message shares its connection's receive buffer, so copy what is to be kept for long.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Message {
    /// Covered by a checksum on the way.
    pub head: Bytes,
    /// Sent without a copy or a checksum. It arrives as one part, or as none if it is empty.
    pub payload: Vec<Bytes>,
}

/// Who this node is, and its means of proving it.
#[derive(Clone, Debug)]
pub struct Identity {
    pub cluster: ClusterId,
    pub node: NodeId,
    pub key: PeerKey,
    /// Whether new connections need TLS. One that has it is always accepted.
    pub needs_tls: Rc<Cell<bool>>,
}
