//! A control plane and storage nodes, set up by hand as on plain hosts.

use std::{
    fs::File,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use serde_json::Value;

use crate::{
    harness::{VARVE, free_ports, stdout, succeeds, wait_until},
    site::Daemon,
};

/// A control plane with the clusters `main` and `other`.
pub(crate) struct Site {
    _control_plane: Daemon,
    pub(crate) dir: PathBuf,
    port: u16,
}

fn varve(dir: &Path, line: &str) -> Command {
    let mut command = Command::new(VARVE);
    command.args(line.split_whitespace()).current_dir(dir).env("VARVE_CONFIG", "ops");
    command
}

impl Site {
    pub(crate) fn new(dir: &Path) -> Self {
        let port = free_ports();
        stdout(&mut varve(dir, "cert init ca"));
        stdout(&mut varve(dir, "cert issue control-plane --ca ca --out plane"));
        stdout(&mut varve(
            dir,
            &format!("cert issue admin ops --ca ca --out ops --control-plane https://127.0.0.1:{port}"),
        ));
        for (node, cluster) in (1..).zip(["main", "main", "main", "other"]) {
            stdout(&mut varve(
                dir,
                &format!("cert issue node node-{node} --cluster {cluster} --ca ca --out node-{node}"),
            ));
        }
        let line = format!("run control-plane --listen 127.0.0.1:{port} --store-dir store --tls-dir plane");
        let control_plane = Daemon(varve(dir, &line).stderr(Stdio::null()).spawn().unwrap());
        wait_until("the control plane answers", || succeeds(&mut varve(dir, "cluster create main --stripe 2+1")));
        stdout(&mut varve(dir, "cluster create other --stripe 1+0"));
        Self { _control_plane: control_plane, dir: dir.into(), port }
    }

    pub(crate) fn json(&self, cluster: &str, line: &str) -> Value {
        serde_json::from_str(&stdout(&mut varve(&self.dir, &format!("{line} --cluster {cluster} -o json")))).unwrap()
    }

    pub(crate) fn spawn(&self, node: u16, flags: &str) -> (Daemon, PathBuf) {
        let (port, peer, log) = (self.port, self.port + 2 * node, self.dir.join(format!("node-{node}/log")));
        let addresses = format!("--peer-address 127.0.0.1:{peer} --nvme-address 127.0.0.1:{}", peer + 1);
        let line = format!(
            "run storage-node --control-plane https://127.0.0.1:{port} --tls-dir node-{node} {addresses} {flags}"
        );
        (Daemon(varve(&self.dir, &line).stderr(File::create(&log).unwrap()).spawn().unwrap()), log)
    }
}
