//! `varve run export` on a file and on a block device. tests/kernel.rs has Linux use one.

use std::{fs, os::unix::fs::MetadataExt, process::Command};

use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};
use varve_nvme::{Status, host::Error};

use crate::{
    can_run,
    harness::{HOST, MIB, RawExport, VARVE, stdout},
    host::{Host, is_refused, noise},
    loop_device::Loop,
};

const LOOPBACK: &str = "127.0.0.1";

fn varve(line: &str) -> Command {
    let mut command = Command::new(VARVE);
    command.args(line.split_whitespace());
    command
}

fn refusal(line: &str) -> String {
    let output = varve(line).output().unwrap();
    assert!(!output.status.success(), "{line}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_file_is_served_as_it_is_to_the_listed_hosts_only() {
    let (file, mut model) = (NamedTempFile::new().unwrap(), noise(1, 8 * MIB + 100));
    fs::write(&file, &model).unwrap();
    let (path, nqn) = (file.path().display(), RawExport::NQN);
    let export = RawExport::start(file.path(), LOOPBACK, &[]);
    let publication = export.publication("raw");
    assert!(is_refused(&publication, &format!("{HOST}-stranger")));
    let second = refusal(&format!("run export {path} --listen {LOOPBACK}:0 --nqn {nqn} --host-nqn {HOST}"));
    assert!(second.contains("lock"), "{second}");
    let bench = format!("bench --nqn {nqn} --address {} --host-nqn {HOST} --pattern write --bytes 1M", export.address);
    assert!(refusal(&bench).contains("data that bench did not write"));

    let host = Host::connect(&publication, HOST).unwrap();
    assert_eq!(host.size_bytes(), 8 * MIB);
    assert!(host.read(0..8 * MIB).unwrap() == model[..8 << 20]);
    for (offset, len) in [(0, 4096), (8192, 2 << 20)] {
        model[offset..offset + len].copy_from_slice(&noise(2, len as u64));
        host.write(offset as u64, &model[offset..offset + len]).unwrap();
    }
    host.deallocate(4 * MIB..8 * MIB);
    model[4 << 20..8 << 20].fill(0);
    let address = export.address;
    drop(export);
    assert!(fs::read(&file).unwrap() == model);
    assert!(fs::metadata(&file).unwrap().blocks() * 512 < 5 * MIB);

    let _export = RawExport::start_at(file.path(), address, &["--read-only"]);
    assert!(host.read(0..8 * MIB).unwrap() == model[..8 << 20]);
    assert!(matches!(host.write(0, &[0; 4096]), Err(Error::Failed { status: Status::WRITE_PROTECTED, .. })));
}

#[test]
fn bench_verifies_an_exported_block_device() {
    if !can_run("the export of a block device", &["losetup", "blockdev"], "/dev/loop-control") {
        return;
    }
    let dir = TempDir::new().unwrap();
    let device = Loop::new(&dir.path().join("image"), 16 * MIB, 512);
    let export = RawExport::start(device.path.as_ref(), LOOPBACK, &[]);
    let target = format!("--nqn {} --address {} --host-nqn {HOST}", RawExport::NQN, export.address);
    let line = format!("-o json bench {target} --pattern write --block-size 64k --bytes 16M --verify");
    let report: Value = serde_json::from_str(&stdout(&mut varve(&line))).unwrap();
    assert_eq!(report["verified_blocks"], 4096);
    Host::connect(&export.publication("raw"), HOST).unwrap().deallocate(0..4096);
    let start = device.start(8192);
    assert!(start[..4096] == [0; 4096] && start[4096..].starts_with(b"VRVBNCH1"));
}
