//! A `varve run export` process.

use std::{
    fs::{self, File},
    net::SocketAddr,
    path::Path,
    process::{Child, Command},
};

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::{HOST, VARVE, free_ports, wait_until};

/// Gets kill -9 when it is dropped.
pub(crate) struct RawExport {
    pub(crate) process: Child,
    pub(crate) address: SocketAddr,
}

impl RawExport {
    pub(crate) const NQN: &str = "nqn.2026-01.io.varve:raw";

    pub(crate) fn start(device: &Path, ip: &str, flags: &[&str]) -> Self {
        Self::start_at(device, SocketAddr::new(ip.parse().unwrap(), free_ports()), flags)
    }

    pub(crate) fn start_at(device: &Path, address: SocketAddr, flags: &[&str]) -> Self {
        let (log, mut command) = (NamedTempFile::new().unwrap(), Command::new(VARVE));
        command.args(["run", "export", "--nqn", Self::NQN, "--host-nqn", HOST, "--listen", &address.to_string()]);
        let process = command.arg(device).args(flags).stderr(File::create(&log).unwrap()).spawn().unwrap();
        let mut export = Self { process, address };
        wait_until("the export is ready", || {
            let (status, said) = (export.process.try_wait().unwrap(), fs::read_to_string(&log).unwrap());
            assert_eq!(status, None, "{said}");
            said.contains("exporting")
        });
        export
    }

    /// Like what `varve volume publish` prints.
    pub(crate) fn publication(&self, name: &str) -> Value {
        let (ip, port, nqn) = (self.address.ip().to_string(), self.address.port(), Self::NQN);
        let connect = format!("nvme connect -t tcp -a {ip} -s {port} -n {nqn} -q {HOST} -c 1 -l -1");
        json!({"name": name, "nqn": nqn, "namespace": 1, "paths": [{"address": ip, "port": port}], "connect": [connect]})
    }
}

impl Drop for RawExport {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}
