//! The connections of an HTTP port that anyone can reach.
//!
//! None waits for a place. When there is none, the oldest connection of the address that has the most is closed, so
//! whoever opens many and says nothing displaces only their own.

use std::{convert::Infallible, net::IpAddr, time::Duration};

use itertools::Itertools;
use tokio::{
    net::{TcpListener, TcpStream},
    task::AbortHandle,
    time::{sleep, timeout},
};

const CONNECTION_DEADLINE: Duration = Duration::from_secs(10);
/// An accept fails when descriptors or memory run out, which takes a moment to pass.
const ACCEPT_REST: Duration = Duration::from_millis(100);

pub async fn serve_each<F>(listener: TcpListener, places: usize, serve: impl Fn(TcpStream) -> F) -> Infallible
where
    F: Future<Output: Send> + Send + 'static,
{
    // Oldest first.
    let mut present = Vec::<(IpAddr, AbortHandle)>::new();
    loop {
        let Ok((stream, from)) = listener.accept().await else {
            sleep(ACCEPT_REST).await;
            continue;
        };
        present.retain(|(_, task)| !task.is_finished());
        present.push((from.ip(), tokio::spawn(timeout(CONNECTION_DEADLINE, serve(stream))).abort_handle()));
        if present.len() > places {
            let counts = present.iter().counts_by(|(address, _)| *address);
            let most = counts.values().max();
            let oldest = present.iter().position(|(address, _)| counts.get(address) == most);
            present.remove(oldest.expect("some address has the most")).1.abort();
        }
    }
}
