//! End-to-end tests: the real `varve` executable, real processes and real devices. One binary, to link once.

mod affinity;
mod by_hand;
mod commands;
mod dev;
mod devices;
mod encryption;
mod endurance;
mod golden;
mod guest;
mod harness;
mod host;
mod kernel;
mod kubernetes;
mod ledger;
mod loop_device;
mod machine;
mod manual;
mod monitor;
mod outages;
mod protection;
mod raw;
mod reactors;
mod replicas;
mod services;
mod site;
mod snapshots;
mod soak;
mod upkeep;
mod vault;

use machine::{can_run, skip, tool};
