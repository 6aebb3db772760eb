//! What can go wrong for a host.

use std::{collections::BTreeMap, io, net::SocketAddr, time::Duration};

use super::PathState;
use crate::{
    transport::Broken,
    wire::{pdu::Violation, status::Status},
};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("cannot reach the target at {address}: {cause}")]
    Unreachable { address: SocketAddr, cause: io::ErrorKind },
    #[error("the target refused the connection: {}", refusal(*.0))]
    Refused(Status),
    #[error("authentication failed: {0}")]
    Unproven(&'static str),
    #[error("{command} failed: {status}")]
    Failed { command: &'static str, status: Status },
    #[error("the data of {command} does not match its digest")]
    DataDigest { command: &'static str },
    #[error("the connection to the target ended: {0}")]
    Disconnected(io::ErrorKind),
    #[error("the target did not answer within {0:?}")]
    TimedOut(Duration),
    #[error("the target broke the protocol: {0}")]
    Protocol(Violation),
    #[error("the target closed the connection over a protocol error: {0}")]
    Terminated(Violation),
    #[error("the target is unusable: {0}")]
    Unusable(&'static str),
    #[error("an NQN has 1 to 223 bytes and no NUL, unlike {0:?}")]
    BadNqn(String),
    #[error(
        "{len} bytes at offset {offset} are not whole blocks of {block_bytes} bytes, from one block to {max_len} bytes"
    )]
    BadRange { offset: u64, len: u64, block_bytes: u64, max_len: u64 },
    #[error("no path served the volume within {patience:?}{}", obstacles(paths))]
    NoPath { patience: Duration, paths: BTreeMap<SocketAddr, PathState> },
}

impl Error {
    /// If so, the target may still hold the command that met this error.
    pub(super) fn ends_connection(&self) -> bool {
        matches!(self, Self::Disconnected(_) | Self::TimedOut(_) | Self::Protocol(_) | Self::Terminated(_))
    }
}

fn obstacles(paths: &BTreeMap<SocketAddr, PathState>) -> String {
    paths.iter().map(|(address, state)| format!("; {address} {state}")).collect()
}

fn refusal(status: Status) -> String {
    match status {
        Status::CONNECT_INVALID_HOST => format!("this host NQN is not allowed: {status}"),
        Status::CONNECT_INVALID_PARAMETERS => format!("it may not have this subsystem: {status}"),
        _ => status.to_string(),
    }
}

impl From<&Broken> for Error {
    fn from(broken: &Broken) -> Self {
        match broken {
            Broken::Stream(error) => Self::Disconnected(error.kind()),
            Broken::Violation(violation) => Self::Protocol(*violation),
            Broken::Terminated(violation) => Self::Terminated(*violation),
        }
    }
}
