//! The API of the agent for LVM and ZFS pools, and how to dial it.

use std::net::SocketAddr;

use tonic::transport::Channel;

use crate::dial::{Credentials, DialError};

tonic::include_proto!("varve.pools.v1");

/// The name in every agent's certificate, which clients check whatever address they dial.
pub const SERVER_NAME: &str = "pillar-agent.varve.internal";

/// The back ends.
pub const LVM: &str = "lvm-lv";
pub const ZFS: &str = "zfs-zvol";

pub type Client = pool_service_client::PoolServiceClient<Channel>;

/// It connects at the first call.
pub fn client(credentials: Credentials, address: SocketAddr) -> Result<Client, DialError> {
    let endpoint = credentials.expecting(SERVER_NAME).endpoint(&address.to_string())?;
    // An agent shares its machine with whatever else uses the pool, so it may be slow to answer a ping.
    Ok(Client::new(endpoint.keep_alive_timeout(std::time::Duration::from_secs(20)).connect_lazy()))
}

impl std::fmt::Display for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.pool, self.volume)
    }
}
