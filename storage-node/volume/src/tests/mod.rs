//! The production device store, peer protocol, journal, segment store and volume, on simulated machines.

mod cluster;
mod copies;
mod property;
mod scenarios;
