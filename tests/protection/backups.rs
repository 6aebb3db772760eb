//! Backups to MinIO and to a folder.

use std::{collections::BTreeSet, env::temp_dir, fs, process::Command};

use super::{
    back_up, check_restore, found_in,
    minio::{BUCKET, KEYS, Minio, use_bucket},
    runbook, text,
};
use crate::{
    can_run,
    harness::{Cluster, HOST, MIB, number, stdout, wait_until},
    host::Host,
    ledger::Ledger,
    site::Network,
};

pub(super) fn lab() -> Option<(Minio, Network)> {
    const LAB: &str = "the backup lab";
    let network = can_run(LAB, &["minio", "curl"], "/proc/self/ns/net").then(|| Network::enter(LAB)).flatten()?;
    Some((Minio::start(&temp_dir()), network))
}

#[test]
fn each_backup_moves_only_changes_and_another_cluster_restores_it_whichever_others_are_deleted() {
    let Some((minio, _network)) = lab() else { return };
    let [cluster, other] = [(); 2].map(|()| Cluster::start(&temp_dir(), None, "--device-size 256Mi"));
    let mut data = Ledger::fill(cluster.volume("data", "64M"), 16 * MIB);
    assert!(cluster.refusal("backup create data").contains("backup store"));
    let line = format!("backup store set --endpoint http://127.0.0.1:{} --bucket {BUCKET}", minio.port);
    let refused = cluster.command(&line).envs(KEYS).env(KEYS[1].0, "wrong").output().unwrap();
    assert!(String::from_utf8(refused.stderr).unwrap().contains("denies access"));
    use_bucket(&cluster, minio.port, "");
    assert!(!cluster.json("backup store show").to_string().contains(KEYS[1].1));

    let mut taken = vec![(back_up(&cluster, "data"), data.clone())];
    data.rewrite((0..4096).step_by(100));
    data.discard(MIB..3 * MIB);
    taken.push((back_up(&cluster, "data"), data.clone()));
    let added = number(&cluster.json(&format!("backup show {}", taken[1].0))["added_bytes"]);
    assert!((30 * 4096..16 * MIB / 50).contains(&added), "{added}");
    data.under_load(|_| _ = back_up(&cluster, "data"));
    cluster.json("volume resize data --size 128M");
    data.rewrite([300, 4095]);
    taken.push((back_up(&cluster, "data"), data.clone()));
    cluster.kill_all();

    let (endpoint, bucket) = (format!("http://127.0.0.1:{}", minio.port), format!("{BUCKET}/site"));
    let given =
        [("ENDPOINT", &*endpoint), ("BUCKET", &bucket), ("BACKUP", &taken[2].0), ("VOLUME", "data"), KEYS[0], KEYS[1]];
    let listed = runbook::follow("The cluster is lost", &other.command(""), &given);
    assert!(taken.iter().all(|(id, _)| listed.contains(id)), "{listed}");
    found_in(&other, "data", &data);
    assert_eq!(number(&other.json("volume show data")["size_bytes"]), 128 * MIB);
    assert!(other.refusal(&format!("backup delete {}", taken[0].0)).contains("force"));

    cluster.restart();
    while !taken.is_empty() {
        taken.iter().for_each(|(id, ledger)| check_restore(&other, id, ledger));
        assert_eq!(cluster.json(&format!("backup delete {}", taken.remove(0).0))["deleted"], true);
    }
    // Its base is gone, so this one is whole.
    let last = back_up(&cluster, "data");
    runbook::follow("A volume is damaged or deleted", &cluster.command(""), &[("BACKUP", &last), ("VOLUME", "data")]);
    found_in(&cluster, "data-restored", &data);
    for backup in cluster.json("backup list").as_array().unwrap() {
        cluster.json(&format!("backup delete {}", text(&backup["id"])));
    }
    wait_until("the bucket is empty", || !stdout(&mut minio.curl("?list-type=2")).contains("<Key>"));
}

#[test]
fn a_backup_is_compressed_or_else_encrypted_and_then_needs_the_key() {
    let folder = tempfile::tempdir().unwrap();
    let [cluster, other] = [(); 2].map(|()| Cluster::start(&temp_dir(), None, "--device-size 256Mi"));
    [&cluster, &other]
        .iter()
        .for_each(|it| _ = it.json(&format!("backup store set --folder {}", folder.path().display())));
    let data = format!("{:-<31}\n", "some plaintext").repeat(1 << 16).into_bytes();
    let [plain, sealed, packed] =
        [("plain", ""), ("sealed", "--encrypt"), ("packed", "--encrypt --compress --sector-size 512")].map(
            |(name, flags)| {
                cluster.json(&format!("volume create {name} --size 64M {flags}"));
                let host =
                    Host::connect(&cluster.json(&format!("volume publish {name} --host-nqn {HOST}")), HOST).unwrap();
                host.write(MIB, &data).unwrap();
                cluster.json(&format!("backup show {}", back_up(&cluster, name)))
            },
        );
    assert!(number(&plain["stored_bytes"]) < MIB / 10 && number(&sealed["stored_bytes"]) >= 2 * MIB);
    let search = Command::new("grep").args(["-rlaF", "some plaintext"]).arg(folder.path()).output().unwrap();
    let holders = String::from_utf8(search.stdout).unwrap();
    assert!(holders.lines().all(|path| path.contains(&text(&plain["volume_id"]))) && !holders.is_empty(), "{holders}");

    other.json(&format!("backup verify {}", text(&sealed["id"])));
    assert!(other.refusal(&format!("backup restore {} sealed --wait", text(&sealed["id"]))).contains("key"));
    assert_eq!(other.json("status")["volumes"], 0);
    fs::create_dir_all(other.dir().join("keys")).unwrap();
    for key in fs::read_dir(cluster.dir().join("keys")).unwrap().map(Result::unwrap) {
        fs::copy(key.path(), other.dir().join("keys").join(key.file_name())).unwrap();
    }
    for (name, backup) in [("plain", plain), ("sealed", sealed), ("packed", packed)] {
        other.json(&format!("backup restore {} {name} --wait", text(&backup["id"])));
        let host = Host::connect(&other.json(&format!("volume publish {name} --host-nqn {HOST}")), HOST).unwrap();
        assert!(host.read(0..4 * MIB).unwrap() == [&[0; 1 << 20][..], &data, &[0; 1 << 20]].concat(), "{name}");
    }
}

#[test]
fn a_policy_backs_up_and_prunes_by_itself_and_what_it_keeps_is_whole() {
    let (folder, cluster) = (tempfile::tempdir().unwrap(), Cluster::start(&temp_dir(), None, "--device-size 256Mi"));
    cluster.json(&format!("backup store set --folder {}", folder.path().display()));
    let mut data = Ledger::fill(cluster.volume("data", "64M"), 4 * MIB);
    let (by_hand, then) = (back_up(&cluster, "data"), data.clone());
    assert!(cluster.refusal("backup policy set often --schedule 1s").contains("1s"));
    cluster.json("backup policy set often --schedule 1s,2");
    cluster.json("backup policy attach often data");
    let scheduled = || {
        let listed = cluster.json("backup list");
        let wanted =
            listed.as_array().unwrap().iter().filter(|it| it["policy"] == "often" && it["state"] == "available");
        wanted.map(|backup| text(&backup["id"])).collect::<Vec<_>>()
    };
    let mut seen = BTreeSet::new();
    let mut await_more = |count| {
        let before = seen.len();
        wait_until("more backups are made", || {
            seen.extend(scheduled());
            seen.len() >= before + count
        });
    };
    data.under_load(|_| await_more(3));
    cluster.kill("control-plane");
    cluster.restart();
    await_more(3);
    cluster.json("backup policy set often --max-versions 2");
    let is_idle = || cluster.json("task list").as_array().unwrap().iter().all(|task| !task["ended"].is_null());
    wait_until("two are left", || is_idle() && scheduled().len() == 2);
    scheduled().iter().for_each(|backup| check_restore(&cluster, backup, &data));
    check_restore(&cluster, &by_hand, &then);
    assert_eq!(cluster.json("snapshot list").as_array().unwrap().len(), 1);
}
