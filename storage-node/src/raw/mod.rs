//! Block devices and files that are exported as they are: the target alone, with no cluster and no redundancy.

mod device;
mod exporter;
#[cfg(test)]
mod tests;

use std::{net::SocketAddr, path::PathBuf, pin::pin, rc::Rc};

use futures_util::future::select;
use uuid::Uuid;
pub use varve_nvme::MODEL;
use varve_nvme::{Export, Limits, Target};
use varve_probe::OpenDevice;

use self::device::RawDevice;
pub use self::exporter::{Exporter, Offer};
use crate::{NodeError, idle::thrifty_reactor, stop_signal};

#[derive(Clone, Debug)]
pub struct Config {
    pub device: PathBuf,
    pub listen: SocketAddr,
    pub nqn: String,
    /// The NQNs of the hosts that may connect.
    pub hosts: Vec<String>,
    pub is_read_only: bool,
}

/// Exports one until SIGTERM or SIGINT. All that was acknowledged is durable already.
pub fn run(Config { device: path, listen, nqn, hosts, is_read_only }: Config) -> Result<(), NodeError> {
    let stop = stop_signal().map_err(NodeError::Signals)?;
    let device = if is_read_only { OpenDevice::open_to_read(&path)? } else { OpenDevice::open(&path)? };
    let size_bytes = exporter::whole_blocks(device.size_bytes());
    if size_bytes == 0 {
        return Err(NodeError::NothingToExport { path, size_bytes: device.size_bytes() });
    }
    let reactor = thrifty_reactor()?;
    let listener = reactor.network().listen(listen).map_err(|cause| NodeError::Listen { address: listen, cause })?;
    let address = listener.local_address();

    // Hosts reconnect only to a namespace with the same identifiers, and nothing is stored.
    let uuid = Uuid::new_v5(&Uuid::NAMESPACE_URL, nqn.as_bytes());
    let hosts: Vec<_> = hosts.iter().map(String::as_str).collect();
    let mut export = Export { is_raw: true, ..Export::plain(&nqn, uuid, size_bytes, &hosts, address) };
    export.hosts.values_mut().for_each(|access| access.is_read_only = is_read_only);

    let (target, id) = (Target::new(reactor.runtime(), Limits::default()), export.id.clone());
    target.set_export(export);
    target.set_device(&id, Some(Rc::new(RawDevice::new(reactor.disk(device.into_file(), size_bytes)))));
    target.set_ready();
    let _shown = varve_monitor::show(());
    tracing::info!(?path, size_bytes, %address, nqn, "exporting");
    reactor.block_on(async { drop(select(pin!(target.serve(listener)), stop).await) });
    Ok(())
}
