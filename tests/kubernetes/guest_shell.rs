//! A QEMU guest that runs whatever scripts the test sends it.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use crate::{guest::Guest, site::Network};

/// Its power is cut when it is dropped.
pub(super) struct GuestShell {
    pub(super) address: &'static str,
    _guest: Guest,
}

impl GuestShell {
    /// `flags` are for guest-run.
    pub(super) fn boot(network: &Network, address: &'static str, flags: &[&str]) -> Self {
        let mut guest = Guest::boot_at(network, address, flags, "worker", &[]);
        // An earlier guest had the same address.
        guest.when_asked("serving", || crate::tool("ip", &["neighbour", "flush", "to", address]));
        Self { address, _guest: guest }
    }

    /// What a shell script printed, by whether it succeeded.
    pub(super) fn try_run(&self, script: &str) -> Result<String, String> {
        let (mut shell, mut output) = (TcpStream::connect((self.address, 2200)).unwrap(), String::new());
        writeln!(shell, "(set -e -o pipefail; trap '' PIPE; {script}) </dev/null 2>&1; echo \"status $?\"; exit")
            .unwrap();
        shell.read_to_string(&mut output).unwrap();
        output.strip_suffix("status 0\n").map(|printed| printed.trim().into()).ok_or(output)
    }

    #[track_caller]
    pub(super) fn run(&self, script: &str) -> String {
        self.try_run(script).unwrap_or_else(|output| panic!("{script}: {output}"))
    }

    /// Leaves it running, with its output in the guest's.
    pub(super) fn start(&self, name: &str, command: &str) {
        self.run(&format!("{command} &>/run/output & echo $! >/run/{name}.pid"));
    }

    pub(super) fn kill(&self, name: &str) {
        self.run(&format!("kill -KILL $(</run/{name}.pid)"));
    }
}
