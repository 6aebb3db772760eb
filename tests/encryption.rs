//! Encrypted volumes, with their wrapping keys in files and in a real Vault.

use std::{fs, path::Path, process::Command};

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::{
    can_run,
    harness::{Cluster, HOST, MIB, stdout, wait_until},
    host::Host,
    kubernetes::lab::{Lab, PROGRAMS},
    ledger::Ledger,
    site::Network,
    vault::Vault,
};

/// The files under `dir` that hold the text.
fn holders(dir: &Path, text: &str) -> Vec<String> {
    let output = Command::new("grep").args(["-rlaF", "--", text]).arg(dir).env("LC_ALL", "C").output().unwrap();
    assert!(output.stderr.is_empty() || output.status.code() == Some(2), "{output:?}");
    String::from_utf8(output.stdout).unwrap().lines().map(Into::into).collect()
}

fn publish(cluster: &Cluster, name: &str) -> Value {
    cluster.json(&format!("volume publish {name} --host-nqn {HOST}"))
}

#[test]
fn a_known_plaintext_is_on_no_device_of_an_encrypted_volume() {
    let cluster = Cluster::start(&std::env::temp_dir(), None, "--device-size 256Mi");
    // The newlines keep grep's lines short.
    let text = |name: &str| format!("{:-<31}\n", format!("the plaintext of {name}"));
    let volumes = [("plain", ""), ("sealed", "--encrypt"), ("packed", "--encrypt --compress --sector-size 512")];
    for (name, flags) in volumes {
        cluster.json(&format!("volume create {name} --size 64M {flags}"));
        let (host, data) =
            (Host::connect(&publish(&cluster, name), HOST).unwrap(), text(name).repeat(1 << 16).into_bytes());
        host.write(0, &data).unwrap();
        cluster.json(&format!("snapshot create {name} {name}"));
        // Small writes go through the journal, and the last is in no other place yet.
        host.write(8 * MIB, &data[..4096]).unwrap();
        host.write(9 * MIB, &data[..if name == "packed" { 512 } else { 8192 }]).unwrap();
    }
    let check = || {
        assert!(holders(&cluster.dir(), text("plain").trim()).len() >= 2, "the search finds nothing at all");
        assert_eq!(holders(&cluster.dir(), "the plaintext of sealed"), [""; 0]);
        assert_eq!(holders(&cluster.dir(), "the plaintext of packed"), [""; 0]);
    };
    cluster.kill_all();
    check();

    cluster.restart();
    let first = cluster.json("key show")["current"].clone();
    let rotated = cluster.json("key rotate");
    assert_eq!(rotated["in_use"], serde_json::json!([{"id": rotated["current"], "volumes": 2}]));
    assert_ne!(rotated["current"], first);
    for key in fs::read_dir(cluster.dir().join("keys")).unwrap().map(|entry| entry.unwrap().path()) {
        assert_eq!(holders(&cluster.dir(), fs::read_to_string(&key).unwrap().trim()), [key.display().to_string()]);
        if key.extension().unwrap() == first.as_str().unwrap() {
            fs::remove_file(key).unwrap();
        }
    }
    // A rotation saves volumes that run from the loss of their wrapping key.
    fs::remove_dir_all(cluster.dir().join("keys")).unwrap();
    cluster.json("key rotate");
    cluster.kill_all();
    cluster.restart();
    for name in ["sealed", "packed"] {
        cluster.json(&format!("volume create {name}-clone --from-snapshot {name}"));
        cluster.json(&format!("volume flatten {name}-clone --wait"));
        let clone = Host::connect(&publish(&cluster, &format!("{name}-clone")), HOST).unwrap();
        assert!(clone.read(0..2 * MIB).unwrap() == text(name).repeat(1 << 16).into_bytes());
        let last = Host::connect(&publish(&cluster, name), HOST).unwrap().read(9 * MIB..9 * MIB + 4096).unwrap();
        assert!(last.starts_with(text(name).repeat(16).as_bytes()));
    }
    check();
}

fn running_volumes_go_on_and_others_wait_while_it_is_down(cluster: &Cluster, vault: &Vault, ledger: &mut Ledger) {
    vault.run("operator seal");
    ledger.under_load(|load| {
        // A new control plane has no key, so the new head has to have kept its own.
        let head = cluster.json("volume show running")["head"].as_str().unwrap().to_owned();
        cluster.kill("control-plane");
        cluster.restart();
        cluster.kill(&head);
        load.advances();
        assert_ne!(cluster.json("volume show running")["head"], head);
    });
    cluster.restart();
    for line in
        ["volume create third --size 8M --encrypt", &format!("volume publish resting --host-nqn {HOST} --timeout 1")]
    {
        wait_until(line, || cluster.refusal(line).contains("Vault is sealed"));
    }
    assert!(
        cluster.json("volume show resting")["waiting_for"].as_str().unwrap().contains("the key store cannot be used")
    );
    assert!(cluster.json("status")["problems"].to_string().contains("Vault is sealed"));
    assert_eq!(cluster.json("volume list").as_array().unwrap().len(), 2);
    cluster.volume("plain", "8M");

    vault.run(&format!("operator unseal {}", vault.unseal_key().unwrap()));
    wait_until("the volume is served unasked", || cluster.json("volume show resting")["state"] == "serving");
    vault.daemon.signal(Signal::SIGSTOP);
    assert!(cluster.refusal("key rotate").contains("it does not answer"));
    vault.daemon.signal(Signal::SIGCONT);
}

#[test]
fn vault_keeps_the_wrapping_keys_with_a_token_or_kubernetes_auth() {
    const LAB: &str = "the Vault lab";
    let programs = [&PROGRAMS[..], &["vault"]].concat();
    let Some(network) = can_run(LAB, &programs, "/proc/self").then(|| Network::enter(LAB)).flatten() else { return };
    let lab = Lab::without_workers(&network);
    let (vault, cluster) = (
        Vault::start(lab.file("vault"), "127.0.0.1"),
        Cluster::start(&std::env::temp_dir(), None, "--device-size 256Mi"),
    );
    let settings = cluster.dir().join("vault");
    let set = |file: &str, text: &str| {
        fs::create_dir_all(&settings).and_then(|()| fs::write(settings.join(file), text)).unwrap()
    };
    let create = "volume create running --size 64M --encrypt";
    for account in ["varve", "stranger"] {
        lab.kubectl(&format!("create serviceaccount {account} -n default"));
    }
    vault.trust(&lab, "kubernetes", ["default", "varve"]);
    assert!(cluster.refusal("key set --vault http://vault.test:8200").contains("use https"));
    cluster.json(&format!("key set --vault {}", vault.url));

    set("token", "expired");
    assert!(cluster.refusal(create).contains("certificate"));
    set("ca.crt", &fs::read_to_string(vault.dir.join("vault-ca.pem")).unwrap());
    assert!(cluster.refusal(create).contains("status 403"));
    // As Notepad saves it.
    set("token", &format!("\u{feff}{}\r\n", vault.run("token create -policy varve -field token")));
    cluster.json(create);
    let mut ledger = Ledger::fill(publish(&cluster, "running"), 4 * MIB);

    fs::remove_file(settings.join("token")).unwrap();
    set("jwt", &lab.kubectl("create token stranger -n default"));
    assert!(cluster.refusal("key rotate").contains("status 403"));
    set("jwt", &lab.kubectl("create token varve -n default"));
    cluster.json("volume create resting --size 64M --encrypt");
    let resting = Ledger::fill(publish(&cluster, "resting"), MIB);
    cluster.json(&format!("volume unpublish resting --host-nqn {HOST}"));

    let first = cluster.json("key show")["current"].clone();
    stdout(cluster.command("key set --schedule").arg("*/2 * * * * *"));
    wait_until("the schedule replaces the key", || {
        cluster.json("key show")["in_use"].as_array().unwrap().iter().all(|wrapper| wrapper["id"] != first)
    });
    stdout(cluster.command("key set --schedule").arg(""));
    let id = cluster.json("cluster list")[0]["id"].clone();
    vault.run(&format!("kv metadata delete secret/varve/{}/{}", id.as_str().unwrap(), first.as_str().unwrap()));
    assert!(
        !cluster.dir().join("keys").exists() && cluster.refusal("key set --vault=").contains("lacks the wrapping keys")
    );
    wait_until("it can go by another name", || {
        crate::harness::succeeds(
            &mut cluster.command(&format!("key set --vault {}", vault.url.replace("127.0.0.1", "localhost"))),
        )
    });

    wait_until("it is closed", || cluster.json("volume show resting")["state"] == "closed");
    running_volumes_go_on_and_others_wait_while_it_is_down(&cluster, &vault, &mut ledger);
    resting.check_every_block();
}
