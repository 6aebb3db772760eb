//! Reading a target's discovery log.

use std::{net::SocketAddr, rc::Rc};

use varve_io::{Network, Runtime};

use super::{
    Error, Options,
    admin::{Session, parse},
};
use crate::wire::{
    DISCOVERY_NQN,
    log::{DISCOVERY_RECORD_BYTES, DiscoveryEntry, DiscoveryHeader, Notice, TRANSPORT_TCP, page},
    trimmed,
};

const MAX_ENTRIES: usize = 1 << 16;
/// 8 KiB, which no controller's transfer limit is below.
const ENTRIES_PER_READ: usize = 8;
/// How often the log may change under the reader before it gives up.
const ATTEMPTS: usize = 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DiscoveredPath {
    pub nqn: String,
    pub address: SocketAddr,
}

/// The TCP paths of all subsystems that the target at `address` offers this host.
pub async fn discover(
    runtime: Rc<dyn Runtime>,
    network: &dyn Network,
    address: SocketAddr,
    options: &Options,
) -> Result<Vec<DiscoveredPath>, Error> {
    Discovery::open(runtime, network, address, options).await?.paths().await
}

/// A discovery controller.
pub(super) struct Discovery(Session);

impl Discovery {
    pub(super) async fn open(
        runtime: Rc<dyn Runtime>,
        network: &dyn Network,
        address: SocketAddr,
        options: &Options,
    ) -> Result<Self, Error> {
        Session::open(runtime, network, address, DISCOVERY_NQN, options).await.map(Self)
    }

    pub(super) async fn paths(&self) -> Result<Vec<DiscoveredPath>, Error> {
        let mut before = header(&self.0).await?;
        for _ in 0..ATTEMPTS {
            // A read past the end of a log that has shrunk fails, so an error counts only if the log is unchanged.
            let paths = entries(&self.0, &before).await;
            let after = header(&self.0).await?;
            if after.generation == before.generation {
                return paths;
            }
            before = after;
        }
        Err(Error::Unusable("its discovery log keeps changing"))
    }

    pub(super) async fn changed(&self) -> Result<(), Error> {
        self.0.next_notice(&[Notice::DiscoveryChanged]).await.map(drop)
    }
}

async fn header(session: &Session) -> Result<DiscoveryHeader, Error> {
    Ok(parse(&session.log(page::DISCOVERY, 0, DISCOVERY_RECORD_BYTES, 0).await?))
}

async fn entries(session: &Session, header: &DiscoveryHeader) -> Result<Vec<DiscoveredPath>, Error> {
    let count = usize::try_from(header.entries.get()).ok().filter(|count| *count <= MAX_ENTRIES);
    let count = count.ok_or(Error::Unusable("its discovery log has more than 65,536 entries"))?;
    let mut paths = Vec::new();
    for first in (0..count).step_by(ENTRIES_PER_READ) {
        let offset = u32::try_from((first + 1) * DISCOVERY_RECORD_BYTES).expect("the number of entries is bounded");
        let len = ENTRIES_PER_READ.min(count - first) * DISCOVERY_RECORD_BYTES;
        let records = session.log(page::DISCOVERY, offset, len, 0).await?;
        paths.extend(records.chunks(DISCOVERY_RECORD_BYTES).filter_map(|record| path_of(&parse(record))));
    }
    Ok(paths)
}

/// `None` for a referral, another transport, or an address that is not an IP address and port.
fn path_of(entry: &DiscoveryEntry) -> Option<DiscoveredPath> {
    if entry.transport != TRANSPORT_TCP || entry.subsystem_kind != DiscoveryEntry::NVM_SUBSYSTEM {
        return None;
    }
    let address = SocketAddr::new(trimmed(&entry.address)?.parse().ok()?, trimmed(&entry.service)?.parse().ok()?);
    Some(DiscoveredPath { nqn: trimmed(&entry.subsystem)?.to_owned(), address })
}
