//! The discovery log: for each host, every path of every subsystem that lists it.

use std::{cell::Cell, iter, net::SocketAddr};

use zerocopy::{FromZeros, IntoBytes};

use super::{Export, QUEUE_ENTRIES, Target, controller::Roster};
use crate::wire::{
    command::DYNAMIC_CONTROLLER,
    log::{DISCOVERY_RECORD_BYTES, DiscoveryEntry, DiscoveryHeader, Notice, TRANSPORT_TCP},
    padded,
};

#[derive(Default)]
pub(super) struct Discovery {
    /// Rises with every change to any host's log, so that a host notices one between two partial reads.
    generation: Cell<u64>,
    pub(super) controllers: Roster,
}

impl Discovery {
    /// Tells the hosts whose logs differ because an export goes from `old` to `new`.
    pub(super) fn announce(&self, old: Option<&Export>, new: Option<&Export>) {
        if old
            .zip(new)
            .is_some_and(|(old, new)| old.hosts == new.hosts && old.is_open == new.is_open && old.paths == new.paths)
        {
            return;
        }
        self.generation.update(|generation| generation + 1);
        for controller in self.controllers.live() {
            let [before, after] =
                [old, new].map(|export| export.map_or(&[][..], |export| paths_for(export, &controller.host.nqn)));
            if before != after {
                controller.raise(Notice::DiscoveryChanged);
            }
        }
    }
}

fn paths_for<'a>(export: &'a Export, host: &str) -> &'a [SocketAddr] {
    if export.access(host).is_some() { &export.paths } else { &[] }
}

/// The host's log from `offset`, for at least `len` bytes or to its end. `None` if `offset` is past the end.
pub(super) fn read_log(target: &Target, host: &str, offset: usize, len: usize) -> Option<Vec<u8>> {
    let subsystems = target.subsystems.borrow();
    let mut paths = Vec::new();
    for (nqn, subsystem) in subsystems.iter() {
        let mut addresses = Vec::new();
        for address in subsystem.seen_by(host).flat_map(|namespace| namespace.export().paths.clone()) {
            addresses.extend((!addresses.contains(&address)).then_some(address));
        }
        paths.extend(iter::zip(1..=u16::MAX, addresses).map(|(id, address)| (nqn, id, address)));
    }
    let size = (paths.len() + 1) * DISCOVERY_RECORD_BYTES;
    let end = offset + size.checked_sub(offset)?.min(len);

    let mut records = Vec::new();
    for index in offset / DISCOVERY_RECORD_BYTES..end.div_ceil(DISCOVERY_RECORD_BYTES) {
        if let Some((nqn, port_id, path)) = index.checked_sub(1).map(|index| paths[index]) {
            records.extend_from_slice(entry(nqn, port_id, &path).as_bytes());
        } else {
            let (generation, entries) = (target.discovery.generation.get().into(), (paths.len() as u64).into());
            records.extend_from_slice(DiscoveryHeader { generation, entries, ..FromZeros::new_zeroed() }.as_bytes());
        }
    }
    Some(records.split_off(offset % DISCOVERY_RECORD_BYTES))
}

fn entry(nqn: &str, port_id: u16, path: &SocketAddr) -> DiscoveryEntry {
    let address = path.ip().to_canonical();
    DiscoveryEntry {
        transport: TRANSPORT_TCP,
        family: if address.is_ipv4() { DiscoveryEntry::IPV4 } else { DiscoveryEntry::IPV6 },
        subsystem_kind: DiscoveryEntry::NVM_SUBSYSTEM,
        requirements: DiscoveryEntry::FLOW_CONTROL_OPTIONAL,
        port_id: port_id.into(),
        controller: DYNAMIC_CONTROLLER.into(),
        admin_entries: QUEUE_ENTRIES.into(),
        service: padded(&path.port().to_string(), b' '),
        subsystem: padded(nqn, 0),
        address: padded(&address.to_string(), b' '),
        ..FromZeros::new_zeroed()
    }
}
