//! Varve's own NVMe/TCP host, one blocking command at a time.

use std::{net::SocketAddr, ops::Range};

use serde_json::Value;
use varve_nvme::host::{Controller, Error, Options};
use varve_reactor::Reactor;

use crate::harness::{MIB, number};

pub(crate) fn address(publication: &Value) -> SocketAddr {
    let path = &publication["paths"][0];
    SocketAddr::new(path["address"].as_str().unwrap().parse().unwrap(), number(&path["port"]).try_into().unwrap())
}

pub(crate) fn noise(seed: u64, len: u64) -> Vec<u8> {
    let mut bytes = vec![0; len.try_into().unwrap()];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub(crate) struct Host {
    controller: Controller,
    reactor: Reactor,
}

impl Host {
    /// `publication` is what `varve volume publish` printed.
    pub(crate) fn connect(publication: &Value, host_nqn: &str) -> Result<Self, Error> {
        let (reactor, nqn) = (Reactor::new().unwrap(), publication["nqn"].as_str().unwrap());
        let (network, options) =
            (reactor.network(), Options { keep_alive: std::time::Duration::ZERO, ..Options::new(host_nqn) });
        let controller =
            reactor.block_on(Controller::connect(reactor.runtime(), &*network, address(publication), nqn, &options))?;
        Ok(Self { controller, reactor })
    }

    pub(crate) fn size_bytes(&self) -> u64 {
        self.reactor.block_on(self.controller.identify()).unwrap().size_bytes
    }

    pub(crate) fn write(&self, offset: u64, data: &[u8]) -> Result<(), Error> {
        let mut parts = (offset..).step_by(1 << 20).zip(data.chunks(1 << 20));
        parts.try_for_each(|(offset, part)| self.reactor.block_on(self.controller.write(offset, part.to_vec().into())))
    }

    pub(crate) fn read(&self, range: Range<u64>) -> Result<Vec<u8>, Error> {
        let mut data = Vec::new();
        for offset in range.clone().step_by(1 << 20) {
            let len = (range.end - offset).min(MIB).try_into().unwrap();
            data.extend_from_slice(&self.reactor.block_on(self.controller.read(offset, len))?);
        }
        Ok(data)
    }

    pub(crate) fn deallocate(&self, range: Range<u64>) {
        self.reactor.block_on(self.controller.deallocate(&[range])).unwrap();
    }
}
