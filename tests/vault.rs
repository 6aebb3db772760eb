//! A real Vault, in its development mode and with TLS.

use std::{
    fs::{self, File},
    path::PathBuf,
    process::Command,
};

use crate::{
    harness::{free_ports, stdout, wait_until},
    kubernetes::lab::Lab,
    site::Daemon,
};

pub(crate) struct Vault {
    pub(crate) url: String,
    /// Its authority is there, as vault-ca.pem.
    pub(crate) dir: PathBuf,
    pub(crate) daemon: Daemon,
}

impl Vault {
    pub(crate) fn start(dir: PathBuf, ip: &str) -> Self {
        fs::create_dir(&dir).unwrap();
        let (address, mut command) = (format!("{ip}:{}", free_ports()), Command::new("vault"));
        command.args(["server", "-dev-tls", "-dev-no-store-token", "-dev-root-token-id=root", "-dev-tls-san", ip]);
        command.args(["-dev-listen-address", &address, "-dev-tls-cert-dir"]).arg(&dir).env("HOME", &dir);
        let log = File::create(dir.join("log")).unwrap();
        let daemon = Daemon(command.stderr(log.try_clone().unwrap()).stdout(log).spawn().unwrap());
        let vault = Self { url: format!("https://{address}"), dir, daemon };
        wait_until("Vault has started", || vault.unseal_key().is_some());
        vault
    }

    pub(crate) fn unseal_key(&self) -> Option<String> {
        let log = fs::read_to_string(self.dir.join("log")).unwrap();
        Some(log.split_once("Unseal Key: ")?.1.split_once('\n')?.0.into())
    }

    pub(crate) fn run(&self, line: &str) -> String {
        let mut command = Command::new("vault");
        command.args(line.split_whitespace()).env("VAULT_ADDR", &self.url).env("VAULT_TOKEN", "root");
        stdout(command.env("VAULT_CACERT", self.dir.join("vault-ca.pem")).env("HOME", &self.dir)).trim().into()
    }

    /// Gives one service account the role `varve`, with no more than the manual's policy.
    pub(crate) fn trust(&self, lab: &Lab, mount: &str, [namespace, account]: [&str; 2]) {
        let policy = r#"path "secret/data/varve/*" { capabilities = ["create", "read"] }"#;
        fs::write(self.dir.join("policy"), policy).unwrap();
        self.run(&format!("policy write varve {}", self.dir.join("policy").display()));
        lab.kubectl(
            "create clusterrolebinding reviews --clusterrole system:auth-delegator --group system:serviceaccounts",
        );
        let (server, authority) = (lab.kubectl("config view -o jsonpath={..server}"), lab.file("lab/pki/ca.crt"));
        self.run(&format!("auth enable -path {mount} kubernetes"));
        self.run(&format!(
            "write auth/{mount}/config disable_local_ca_jwt=true kubernetes_host={server} kubernetes_ca_cert=@{}",
            authority.display()
        ));
        self.run(&format!(
            "write auth/{mount}/role/varve bound_service_account_names={account} \
             bound_service_account_namespaces={namespace} policies=varve"
        ));
    }
}
