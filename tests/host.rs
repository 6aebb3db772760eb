//! Varve's own multipath NVMe/TCP host, one blocking command at a time.

use std::{net::SocketAddr, ops::Range, rc::Rc, time::Duration};

use serde_json::Value;
use varve_io::Runtime;
use varve_nvme::host::{Controller, Error, Multipath, Options, Persistence};
use varve_reactor::Reactor;

use crate::harness::{MIB, number};

/// The patience only turns a hang into a failure.
const PERSISTENCE: Persistence =
    Persistence { reconnect_delay: Duration::from_millis(200), patience: Duration::from_secs(600) };

/// `publication` is what `varve volume publish` printed.
pub(crate) fn addresses(publication: &Value) -> Vec<SocketAddr> {
    let address = |path: &Value| {
        SocketAddr::new(path["address"].as_str().unwrap().parse().unwrap(), number(&path["port"]).try_into().unwrap())
    };
    publication["paths"].as_array().unwrap().iter().map(address).collect()
}

/// Whether every path refuses a new connection of the host.
pub(crate) fn is_refused(publication: &Value, host_nqn: &str) -> bool {
    let (reactor, nqn) = (Reactor::new().unwrap(), publication["nqn"].as_str().unwrap());
    let (network, options) = (reactor.network(), Options::new(host_nqn));
    addresses(publication).into_iter().all(|address| {
        let attempt = Controller::connect(reactor.runtime(), &*network, address, nqn, &options);
        matches!(reactor.block_on(attempt), Err(Error::Refused(_)))
    })
}

pub(crate) fn noise(seed: u64, len: u64) -> Vec<u8> {
    let mut bytes = vec![0; len.try_into().unwrap()];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub(crate) struct Host {
    multipath: Multipath,
    reactor: Reactor,
}

impl Host {
    /// Without a keep-alive timer, since the host stands still between commands.
    pub(crate) fn connect(publication: &Value, host_nqn: &str) -> Result<Self, Error> {
        Self::connect_with(publication, &Options { keep_alive: Duration::ZERO, ..Options::new(host_nqn) })
    }

    pub(crate) fn connect_with(publication: &Value, options: &Options) -> Result<Self, Error> {
        let (reactor, nqn) = (Reactor::new().unwrap(), publication["nqn"].as_str().unwrap());
        let (runtime, network, paths) = (reactor.runtime(), reactor.network(), addresses(publication));
        let multipath = reactor.block_on(Multipath::connect(runtime, network, &paths, nqn, options, PERSISTENCE))?;
        Ok(Self { multipath, reactor })
    }

    pub(crate) fn run<T>(&self, work: impl AsyncFnOnce(&Multipath, Rc<dyn Runtime>) -> T) -> T {
        self.reactor.block_on(work(&self.multipath, self.reactor.runtime()))
    }

    /// How often it has had to move to another connection.
    pub(crate) fn switches(&self) -> u64 {
        self.multipath.switches()
    }

    pub(crate) fn size_bytes(&self) -> u64 {
        self.reactor.block_on(self.multipath.run(Controller::identify)).unwrap().size_bytes
    }

    pub(crate) fn write(&self, offset: u64, data: &[u8]) -> Result<(), Error> {
        let mut parts = (offset..).step_by(1 << 20).zip(data.chunks(1 << 20));
        parts.try_for_each(|(offset, part)| self.reactor.block_on(self.multipath.write(offset, part.to_vec().into())))
    }

    pub(crate) fn read(&self, range: Range<u64>) -> Result<Vec<u8>, Error> {
        let mut data = Vec::new();
        for offset in range.clone().step_by(1 << 20) {
            let len = (range.end - offset).min(MIB).try_into().unwrap();
            data.extend_from_slice(&self.reactor.block_on(self.multipath.read(offset, len))?);
        }
        Ok(data)
    }

    pub(crate) fn deallocate(&self, range: Range<u64>) {
        let ranges = [range];
        self.reactor.block_on(self.multipath.run(async |controller| controller.deallocate(&ranges).await)).unwrap();
    }
}
