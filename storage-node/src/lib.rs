//! The storage node daemon.
