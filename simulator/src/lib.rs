//! A whole cluster on one thread, in virtual time, under faults that all follow from one seed.
//!
//! The nodes and the control plane's decisions are the production code. docs/simulator.md has the fault model.

mod agent;
mod audit;
mod budget;
mod channel;
mod damage;
mod extents;
mod history;
mod host;
mod keys;
mod load;
pub mod log;
mod machine;
mod nemesis;
mod operator;
mod outage;
mod picture;
mod plane;
mod run;
pub mod runner;
mod services;
mod shape;
mod snapshots;
mod tally;
#[cfg(test)]
mod tests;
mod verify;
mod witness;
mod world;

pub use audit::Inventory;
pub use damage::{Damage, Place};
pub use host::{Attempt, Command, Host, Volume};
pub use load::{Load, Pace};
pub use machine::{Drive, Machine};
pub use outage::{Outage, Way, both_ways};
pub use plane::ControlPlane;
pub use run::{Summary, run};
pub use shape::Shape;
pub use snapshots::Snapshot;
pub use tally::{Counts, Event, Tally};
pub use world::World;
