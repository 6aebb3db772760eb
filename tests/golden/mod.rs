//! What each release stored and offered, in `VERSION.tar.xz`, and the proof that this code still honours it.

mod protos;
mod resources;
mod stored;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use tempfile::TempDir;

use crate::harness::stdout;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const PROTOS: &str = "proto/varve";
const MANIFESTS: &str = "crds/manifests";

fn folder() -> PathBuf {
    Path::new(ROOT).join("tests/golden")
}

/// The files below a folder whose names end so, in order.
fn files_in(folder: &Path, ending: &str) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            found.extend(files_in(&path, ending));
        } else if path.to_string_lossy().ends_with(ending) {
            found.push(path);
        }
    }
    found.sort();
    found
}

fn archives() -> Vec<PathBuf> {
    let archives = files_in(&folder(), ".tar.xz");
    assert!(!archives.is_empty());
    archives
}

fn unpack(archive: &Path, into: &Path, members: &[&str]) {
    stdout(Command::new("tar").arg("-xf").arg(archive).arg("-C").arg(into).args(members));
}

/// `breaks` compares two trees, each of which has `part`.
fn assert_no_break(part: &str, breaks: fn(old: &Path, new: &Path) -> Vec<String>) {
    for archive in archives() {
        let old = TempDir::new().unwrap();
        unpack(&archive, old.path(), &[part]);
        let found = breaks(&old.path().join(part), &Path::new(ROOT).join(part));
        assert!(found.is_empty(), "this breaks the users of {}:\n{}", archive.display(), found.join("\n"));
    }
}

#[test]
#[ignore = "writes the archive of this version, as `make golden`"]
fn record_this_version() {
    let site = stored::make();
    let mut tar = Command::new("tar");
    tar.args([
        "--sparse",
        "--owner=0",
        "--group=0",
        "--numeric-owner",
        "--exclude=LOG*",
        "--exclude=OPTIONS-*",
        "-cJf",
    ]);
    tar.arg(folder().join(concat!(env!("CARGO_PKG_VERSION"), ".tar.xz")));
    stdout(tar.args(["-C", ROOT, PROTOS, MANIFESTS, "-C"]).arg(site.file("")).args(stored::MEMBERS));
}
