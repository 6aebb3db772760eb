//! `decisions`, `failover`, `repair`, `placement`, `publications`, `services`, `snapshots`, `standing` and `format`
//! drive the pure parts. The others go through real gRPC, certificates and stores, with the real agent.

mod access;
mod decisions;
mod etcd;
mod etcd_lab;
mod failover;
mod format;
mod model;
mod pairs;
mod placement;
mod publications;
mod repair;
mod replicas;
mod rig;
mod services;
mod sessions;
mod snapshots;
mod standing;
mod store_suite;
mod volumes;
mod world;
