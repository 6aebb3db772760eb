//! The chart, the operator and the CSI driver against a real API server, under the chart's own service accounts.

mod admission;
mod backups;
mod certificates;
mod controller;
mod csi;
mod guest_worker;
mod hub;
mod install;
pub(crate) mod lab;
mod lifecycle;
mod node_plugin;
mod operations;
mod operator;
mod placement;
mod rehearsal;
mod replication;
mod restarts;
mod rig;
mod services;
mod snapshot_api;
mod survival;
mod upstream;
mod workers;
