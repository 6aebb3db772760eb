//! Deckhouse's two kinds, which the operator expands into those of the main API.

pub mod class;
pub mod cluster;
pub mod status;

use crate::schema::words;

words! {
    pub enum Phase { Pending, InProgress, Ready, Error }
}
