//! A small cluster that was killed in mid-flight: its devices, its store, its key and its backups.
//!
//! Older archives are checked against these same tables. So a row may be added only for the versions that have it, and
//! none may change.

use std::{fs, ops::Range, path::Path};

use serde_json::Value;

use super::{archives, unpack};
use crate::{
    harness::{HOST, MIB, number, wait_until},
    host::Host,
    site::{Plan, Site},
};

const LAB: &str = "the lab of golden clusters";
pub(super) const MEMBERS: [&str; 6] =
    ["store", "keys", "backups", "node-1/device.img", "node-2/device.img", "node-3/device.img"];
const BLOCK_BYTES: usize = 4096;
const VOLUME_BYTES: u64 = 4 * MIB;

/// Blocks are written with a word, or discarded.
type Step = (Range<usize>, Option<&'static str>);

/// Whole rows, which skip the journal, and a few blocks more.
const FIRST: [Step; 2] = [(0..16, Some("rows")), (700..703, Some("stray"))];
const SECOND: [Step; 2] = [(2..4, Some("second")), (8..11, None)];
const IN_THE_CLONE: [Step; 1] = [(15..18, Some("cloned"))];
const JOURNALED: [Step; 1] = [(3..4, Some("journaled"))];

/// Each gets `FIRST`, a snapshot and a backup, then `SECOND` and another backup, and last `JOURNALED`.
const VOLUMES: [(&str, &str); 4] = [
    ("plain", ""),
    ("encrypted", "--encrypt"),
    ("compressed", "--compress"),
    ("mirrored", "--stripe 1+1 --encrypt --compress"),
];

fn heading(volume: &str, block: usize, word: &str) -> String {
    format!("<{volume} {block} {word}>")
}

/// It depends on no library, whose output might change.
fn contents(volume: &str, (blocks, word): &Step) -> Vec<u8> {
    let block = |block| match word {
        Some(word) => {
            heading(volume, block, word).bytes().chain((0..=250).cycle().skip(block)).take(BLOCK_BYTES).collect()
        }
        None => vec![0; BLOCK_BYTES],
    };
    blocks.clone().flat_map(block).collect()
}

fn connect(site: &Site, volume: &str) -> Host {
    Host::connect(&site.json(&format!("volume publish {volume} --host-nqn {HOST} --timeout 600")), HOST).unwrap()
}

fn apply(host: &Host, volume: &str, steps: &[Step]) {
    for step @ (blocks, word) in steps {
        let [start, end] = [blocks.start, blocks.end].map(|block| (block * BLOCK_BYTES) as u64);
        if word.is_some() { host.write(start, &contents(volume, step)).unwrap() } else { host.deallocate(start..end) }
    }
}

/// Every byte of `volume`, whose blocks were written as those of `origin`.
fn check(site: &Site, volume: &str, origin: &str, history: &[&[Step]]) {
    let (host, mut expected) = (connect(site, volume), vec![0; VOLUME_BYTES.try_into().unwrap()]);
    for step @ (blocks, _) in history.iter().copied().flatten() {
        expected[blocks.start * BLOCK_BYTES..blocks.end * BLOCK_BYTES].copy_from_slice(&contents(origin, step));
    }
    assert!(host.read(0..host.size_bytes()).unwrap() == expected, "{volume} is wrong");
}

fn start() -> Option<Site> {
    Site::start(LAB, Plan { nodes: 3, device_bytes: 128 * MIB, ..Plan::default() })
}

fn cut_power(site: &mut Site) {
    site.nodes().into_iter().for_each(|node| site.freeze(node));
    site.kill_control_plane();
    site.nodes().into_iter().for_each(|node| site.kill(node));
}

fn use_backups(site: &Site) {
    site.json(&format!("backup store set --folder {}", site.file("backups").display()));
}

pub(super) fn make() -> Site {
    let mut site = start().unwrap();
    site.await_health("ok");
    fs::create_dir(site.file("backups")).unwrap();
    use_backups(&site);
    let hosts = VOLUMES.map(|(volume, flags)| {
        site.json(&format!("volume create {volume} --size {VOLUME_BYTES} {flags}"));
        let host = connect(&site, volume);
        apply(&host, volume, &FIRST);
        site.json(&format!("snapshot create {volume} {volume}-first"));
        site.json(&format!("backup create {volume} --wait"));
        apply(&host, volume, &SECOND);
        site.json(&format!("backup create {volume} --wait"));
        host
    });
    site.json("volume create clone --from-snapshot encrypted-first");
    apply(&connect(&site, "clone"), "encrypted", &IN_THE_CLONE);
    site.json(&format!("volume unpublish clone --host-nqn {HOST}"));
    wait_until("the clone is closed", || site.show("clone")["state"] == "closed");
    site.json("backup catalogue");
    hosts.iter().zip(VOLUMES).for_each(|(host, (volume, _))| apply(host, volume, &JOURNALED));
    cut_power(&mut site);

    // The first of those writes is on its two journal members, and in no segment yet.
    let mark = heading("plain", 3, "journaled");
    let copies = |node| {
        fs::read(site.device_file(node)).unwrap().windows(mark.len()).filter(|it| *it == mark.as_bytes()).count()
    };
    assert_eq!(site.nodes().into_iter().map(copies).sum::<usize>(), 2);
    site
}

/// The site keeps its certificates, and has the archive's members in place of its own but for those `lost`.
fn revive_from(site: &mut Site, archive: &Path, lost: &[&str]) {
    cut_power(site);
    for path in MEMBERS.map(|member| site.file(member)) {
        _ = fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path));
    }
    unpack(archive, &site.file(""), &MEMBERS.into_iter().filter(|it| !lost.contains(it)).collect::<Vec<_>>());
    site.revive_control_plane();
    site.nodes().into_iter().for_each(|node| site.power_on(node));
}

fn check_volumes(site: &Site) {
    for (volume, _) in VOLUMES {
        check(site, volume, volume, &[&FIRST, &SECOND, &JOURNALED]);
        site.json(&format!("volume create {volume}-then --from-snapshot {volume}-first"));
        check(site, &format!("{volume}-then"), volume, &[&FIRST]);
    }
    check(site, "clone", "encrypted", &[&FIRST, &IN_THE_CLONE]);
}

fn check_backups(site: &Site) {
    use_backups(site);
    for (volume, _) in VOLUMES {
        let mut backups: Vec<Value> =
            serde_json::from_value(site.json(&format!("backup list --volume {volume}"))).unwrap();
        // The second builds on the first.
        backups.sort_by_key(|backup| number(&backup["stored_bytes"]));
        assert_eq!(backups.len(), 2);
        for (backup, history) in backups.iter().zip([&[&FIRST[..]][..], &[&FIRST, &SECOND]]) {
            site.json(&format!("backup restore {} restored --wait", backup["id"].as_str().unwrap()));
            check(site, "restored", volume, history);
            site.json("volume delete restored --force");
        }
    }
}

#[test]
fn what_each_version_stored_opens_with_every_byte() {
    let Some(mut site) = start() else { return };
    for archive in archives() {
        revive_from(&mut site, &archive, &[]);
        check_volumes(&site);
        check_backups(&site);
        site.await_health("ok");
        assert_eq!(number(&site.json("scrub --wait")["lost"]), 0);

        // The parity.
        revive_from(&mut site, &archive, &[]);
        site.await_health("ok");
        site.kill(1);
        check(&site, "plain", "plain", &[&FIRST, &SECOND, &JOURNALED]);
        site.revive(1);

        // The devices' labels, and the backup of the records.
        let [device, backups] = ["node-1/device.img", "backups"].map(|it| site.file(it).display().to_string());
        for source in [format!("--device {device}"), format!("--from-backup --folder {backups}")] {
            revive_from(&mut site, &archive, &["store"]);
            site.json(&format!("recover --cluster main --nodes 3 {source}"));
            check_volumes(&site);
        }
    }
}
