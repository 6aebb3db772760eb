//! The control plane: the record of what should exist, and the gRPC services through which it changes.
//!
//! - [`model`] is the state and [`decide`] every decision about it. Neither knows a runtime, a clock or entropy.
//! - [`store`] makes changes durable. Nothing is acted on or answered before it is stored.
//! - Liveness and usage are in memory only. Nodes report them again after any restart.

mod catalogue;
mod clock;
mod codec;
pub mod decide;
mod keeper;
pub mod model;
mod plane;
mod port;
mod protect;
mod replica;
mod runtimes;
mod server;
mod service;
mod showing;
mod steering;
pub mod store;
#[cfg(test)]
mod tests;
mod wire;

pub use plane::PlaneError;
pub use replica::{Replica, ReplicaConfig};
pub use server::{Config, Server, ServerError, run, run_replica};
pub use showing::PAGE;
