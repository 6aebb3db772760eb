//! Finding the one replica of the control plane that serves.
//!
//! All replicas are asked side by side, so one that is frozen or cut off delays nobody.

use std::{error::Error, ops::ControlFlow, time::Duration};

use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout},
};
use tonic::{
    Code,
    transport::{Channel, Endpoint},
};

use crate::{
    dial::{CONNECT_TIMEOUT, explain, root_cause},
    levels,
    v1::replica_service_client::ReplicaServiceClient,
};

const SHORTEST_PAUSE: Duration = Duration::from_millis(25);
/// Short, since a new leader takes a node that stays away for two seconds to be offline.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// The pause between probes is this fraction of the search so far: quick through an election, light in an outage.
const PAUSE_DIVISOR: u32 = 10;

/// Why a replica will not do.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Miss {
    /// In its own words.
    #[error("{0}")]
    Follower(String),
    #[error("{0}")]
    Unreachable(String),
    /// TLS 1.3 refuses a client's certificate only after the handshake, and its reason is often lost.
    #[error("it hung up at once: it is stopping, or our certificate is expired or not from its authority")]
    TurnedAway,
}

/// Connects, and asks whether this replica leads and speaks one of our levels.
pub async fn probe(endpoint: &Endpoint) -> Result<Channel, Miss> {
    let channel = endpoint.connect().await.map_err(|error| Miss::Unreachable(root_cause(&error)))?;
    match timeout(CONNECT_TIMEOUT, ReplicaServiceClient::new(channel.clone()).probe(levels::offer())).await {
        Ok(Ok(_)) => Ok(channel),
        Ok(Err(status)) if status.source().is_some() => Err(Miss::TurnedAway),
        Ok(Err(status)) if status.code() == Code::Unavailable => Err(Miss::Follower(explain(&status))),
        Ok(Err(status)) => Err(Miss::Unreachable(explain(&status))),
        Err(_) => Err(Miss::Unreachable("it does not answer".into())),
    }
}

/// Probes each of `endpoints`, which are not empty, again and again. Returns the index of the first that leads and the
/// connection to it, unless `missed` gives up before.
pub async fn find<E>(
    endpoints: &[Endpoint],
    mut missed: impl FnMut(usize, Miss) -> ControlFlow<E>,
) -> Result<(usize, Channel), E> {
    let began = Instant::now();
    let attempt = |index: usize, pause: Option<Duration>| {
        let endpoint = endpoints[index].clone();
        async move {
            if let Some(pause) = pause {
                sleep(pause).await;
            }
            (index, probe(&endpoint).await)
        }
    };
    let mut probes: JoinSet<_> = (0..endpoints.len()).map(|index| attempt(index, None)).collect();
    loop {
        match probes.join_next().await.expect("there is an endpoint").expect("a probe does not panic") {
            (index, Ok(channel)) => return Ok((index, channel)),
            (index, Err(miss)) => {
                if let ControlFlow::Break(reason) = missed(index, miss) {
                    return Err(reason);
                }
                let pause = (began.elapsed() / PAUSE_DIVISOR).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
                probes.spawn(attempt(index, Some(pause)));
            }
        }
    }
}
