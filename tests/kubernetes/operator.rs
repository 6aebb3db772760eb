//! The operator as a process beside the lab, with the flags and the service account that the chart gives its pod.

use std::{
    fs::{self, File},
    net::TcpStream,
    path::PathBuf,
    process::Command,
    thread,
};

use super::lab::{Lab, text};
use crate::{
    harness::{VARVE, free_ports, wait_until},
    site::Daemon,
};

pub(crate) struct Operator {
    pub(crate) daemon: Daemon,
    command: Command,
    log: PathBuf,
}

impl Operator {
    /// Returns once its webhook is in force.
    pub(crate) fn start(lab: &Lab, identity: &str) -> Self {
        let pod = &lab.get("deployments/varve-operator")["spec"]["template"]["spec"];
        let flags =
            pod["containers"][0]["args"].as_array().unwrap().iter().map(|it| text(it).replace("$(POD)", identity));
        // Several may run on one address.
        let flags = flags.filter(|flag| !flag.starts_with("--monitor"));
        let (resolver, log) = (lab.file("resolv.conf"), lab.file(&format!("{identity}.log")));
        fs::write(&resolver, format!("nameserver {}\nsearch cluster.local\noptions ndots:5\n", lab.address)).unwrap();
        let webhook = format!("{}:{}", lab.address, free_ports());
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-c", "mount --bind \"$0\" /etc/resolv.conf && exec \"$@\""]).arg(resolver);
        command.arg(VARVE).args(flags).args(["--webhook-listen", &webhook, "--webhook-address", &webhook]);
        command.env("KUBECONFIG", lab.kubeconfig_of("varve-operator"));
        command.stderr(File::options().create(true).append(true).open(&log).unwrap());
        let mut operator = Self { daemon: Daemon(command.spawn().unwrap()), command, log };

        let elsewhere = r#"{"apiVersion": "storage.simplyblock.io/v1alpha2", "kind": "StoragePool",
            "metadata": {"name": "probe"}, "spec": {"clusterRef": "none"}}"#;
        wait_until("the webhook is in force", || {
            assert_eq!(operator.daemon.0.try_wait().unwrap(), None, "the operator has stopped");
            TcpStream::connect(&webhook).is_ok()
                && lab.offer("create --namespace default --dry-run=server -f -", elsewhere).is_err_and(|reason| {
                    reason.contains("metadata.namespace: Varve's operator manages the namespace varve only")
                })
        });
        operator
    }

    pub(crate) fn kill_and_restart(&mut self) {
        assert_eq!(self.daemon.0.try_wait().unwrap(), None, "the operator has stopped by itself");
        self.daemon.0.kill().and_then(|()| self.daemon.0.wait()).unwrap();
        self.daemon = Daemon(self.command.spawn().unwrap());
    }
}

impl Drop for Operator {
    fn drop(&mut self) {
        if thread::panicking() {
            crate::harness::show_tail("operator", &self.log);
        }
    }
}
