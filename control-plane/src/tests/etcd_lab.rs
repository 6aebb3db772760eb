//! A real etcd on loopback, which wants client certificates.

use std::{
    fs::File,
    io::Write,
    net::Ipv4Addr,
    process::{Child, Command},
};

use etcd_client::{Client, ConnectOptions};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tempfile::TempDir;
use varve_pki::Authority;
use varve_proto::dial::Credentials;

use super::rig::within_patience;
use crate::store::{Etcd, EtcdConfig, Term};

/// Small, so that a test can write several times as much.
pub(super) const QUOTA_BYTES: usize = 32 << 20;
const CLIENT_PORT: u16 = 12379;
const PEER_PORT: u16 = 12380;

pub(super) struct EtcdLab {
    members: Vec<Child>,
    pub(super) config: EtcdConfig,
    pub(super) dir: TempDir,
}

impl EtcdLab {
    /// `None`, after one line that says so, if there is no etcd. With CI=true that is a failure.
    pub(super) fn start(members: u8) -> Option<Self> {
        if Command::new("etcd").arg("--version").output().is_err() {
            assert!(std::env::var("CI").as_deref() != Ok("true"), "etcd is not installed");
            // Past the test runner's capture, which would hide the line.
            std::io::stderr().write_all(b"skipped a test against etcd: etcd is not installed\n").unwrap();
            return None;
        }
        // In memory: these tests are not about etcd's disk, and leases are short.
        let dir = TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap();
        let (high, low) = (fastrand::u8(1..), fastrand::u8(..));
        let hosts: Vec<_> = (1..=members).map(|member| Ipv4Addr::new(127, high, low, member)).collect();
        let (authority, _) = Authority::ensure(&dir.path().join("ca")).unwrap();
        let addresses: Vec<_> = hosts.iter().map(|host| (*host).into()).collect();
        authority.issue_for_etcd(&addresses, 1, &dir.path().join("server")).unwrap();
        authority.issue_for_etcd(&[], 1, &dir.path().join("client")).unwrap();

        let peers: Vec<_> = hosts.iter().map(|host| format!("{host}=http://{host}:{PEER_PORT}")).collect();
        let start = |host: &Ipv4Addr| {
            let (client, peer) = (format!("https://{host}:{CLIENT_PORT}"), format!("http://{host}:{PEER_PORT}"));
            let flags = format!(
                "--name {host} --listen-client-urls {client} --advertise-client-urls {client} --listen-peer-urls {peer} \
                 --initial-advertise-peer-urls {peer} --initial-cluster {} --quota-backend-bytes {QUOTA_BYTES} \
                 --client-cert-auth --trusted-ca-file server/ca.crt --cert-file server/tls.crt --key-file server/tls.key",
                peers.join(",")
            );
            let log = File::create(dir.path().join(format!("{host}.log"))).unwrap();
            Command::new("etcd").args(flags.split_whitespace()).current_dir(&dir).stderr(log).spawn().unwrap()
        };
        let urls = hosts.iter().map(|host| format!("https://{host}:{CLIENT_PORT}")).collect();
        let config = EtcdConfig { urls, tls_dir: Some(dir.path().join("client")), allow_plaintext: false };
        Some(Self { members: hosts.iter().map(start).collect(), config, dir })
    }

    /// Waits for any other term to end. Nothing renews this one.
    pub(super) async fn elect(&self) -> Term {
        within_patience(Etcd::new(&self.config).await.unwrap().campaign("a test", |_| {})).await
    }

    /// For doing things behind Varve's back.
    pub(super) async fn client(&self) -> Client {
        let tls = Credentials::load(&self.dir.path().join("client")).unwrap().client_config();
        Client::connect(&self.config.urls, Some(ConnectOptions::new().with_tls(tls))).await.unwrap()
    }

    pub(super) fn signal(&self, member: usize, signal: Signal) {
        kill(Pid::from_raw(self.members[member].id().cast_signed()), signal).unwrap();
    }
}

impl Drop for EtcdLab {
    fn drop(&mut self) {
        for member in &mut self.members {
            member.kill().unwrap();
            member.wait().unwrap();
        }
    }
}
