use std::{
    fs::{self, File, Permissions},
    io::Write,
    os::unix::fs::{FileExt, MetadataExt, PermissionsExt},
    path::Path,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use nix::fcntl::{FcntlArg, fcntl};
use tempfile::NamedTempFile;

use crate::{Cause, Contents, OpenDevice};

const MIB: u64 = 1 << 20;

fn sparse(size_bytes: u64) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    file.as_file().set_len(size_bytes).unwrap();
    file
}

/// Runs a system tool on `path`, and gives whether it succeeded.
fn run(command: &[&str], path: &Path, input: &str) -> bool {
    let mut child = Command::new(command[0])
        .env("PATH", format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap()))
        .args(&command[1..])
        .arg(path)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()
        .unwrap_or_else(|error| panic!("cannot run {}: {error}", command[0]));
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    child.wait().unwrap().success()
}

#[track_caller]
fn assert_found_and_wiped(file: &NamedTempFile, description: &str) {
    let stamp = || file.as_file().metadata().map(|metadata| (metadata.len(), metadata.modified().unwrap())).unwrap();
    let before = stamp();
    let device = OpenDevice::open(file.path()).unwrap();
    assert_eq!(device.contents().unwrap(), Contents::Foreign(description.to_owned()));
    assert_eq!(stamp(), before);
    device.wipe().unwrap();
    assert_eq!(device.contents().unwrap(), Contents::Blank, "{description}");
    assert_eq!(stamp().0, before.0);
    assert_ne!(fcntl(device.into_file(), FcntlArg::F_GETFL).unwrap() & libc::O_DIRECT, 0);
}

#[test]
fn what_the_real_tools_make_is_named_and_a_wipe_hides_it_from_blkid() {
    let cases: [(&[&str], &str, &str); 7] = [
        (&["mkfs.ext4", "-q"], "", "an ext4 filesystem"),
        (&["mkfs.ext3", "-q", "-J", "size=4"], "", "an ext3 filesystem"),
        (&["mkfs.ext2", "-q"], "", "an ext2 filesystem"),
        (&["mkfs.xfs", "-q"], "", "an XFS filesystem"),
        (&["mkswap"], "", "a swap area"),
        (&["sfdisk", "-q", "--no-tell-kernel"], "label: gpt\n,\n", "a GPT partition table"),
        (&["sfdisk", "-q", "--no-tell-kernel"], "label: dos\n,\n", "an MBR partition table"),
    ];
    for (command, input, description) in cases {
        let file = sparse(320 * MIB + 512);
        assert!(run(command, file.path(), input));
        assert!(run(&["blkid", "-p"], file.path(), ""));
        assert_found_and_wiped(&file, description);
        assert!(!run(&["blkid", "-p"], file.path(), ""), "{description}");
    }
}

#[test]
fn backups_give_away_a_device_whose_start_was_zeroed() {
    let cases: [(&[&str], &str, &str); 2] = [
        (&["mkfs.ext4", "-q", "-b", "4096"], "", "an ext4 filesystem"),
        (&["sfdisk", "-q", "--no-tell-kernel"], "label: gpt\n,\n", "a GPT partition table"),
    ];
    for (command, input, description) in cases {
        let file = sparse(320 * MIB);
        assert!(run(command, file.path(), input));
        file.as_file().write_all_at(&vec![0; 1 << 20], 0).unwrap();
        assert_found_and_wiped(&file, description);
    }
}

#[test]
fn signatures_and_stray_bytes_are_found_where_they_live() {
    let size = 2048 * MIB + 1000;
    let cases: [(u64, &[u8], &str); 16] = [
        (65_600, b"_BHRfS_M", "a btrfs filesystem"),
        (64 * MIB + 64, b"_BHRfS_M", "a btrfs filesystem"),
        (82, b"FAT32   ", "a FAT filesystem"),
        (3, b"NTFS    ", "an NTFS filesystem"),
        (512, b"LABELONE", "an LVM physical volume"),
        (0, b"LUKS\xba\xbe", "a LUKS encrypted volume"),
        (4 * MIB, b"SKUL\xba\xbe", "a LUKS encrypted volume"),
        (4096, b"\xfc\x4e\x2b\xa9", "a member of an md RAID array"),
        (2048 * MIB - 8192, b"\xfc\x4e\x2b\xa9", "a member of an md RAID array"),
        (2048 * MIB - 65_536, b"\xfc\x4e\x2b\xa9", "a member of an md RAID array"),
        (132 << 10, b"\x0c\xb1\xba", "a member of a ZFS pool"),
        (1024 * MIB, b"bluestore block device", "a Ceph BlueStore device"),
        (32_769, b"CD001", "an ISO 9660 image"),
        (MIB - 1, b"x", "data of an unknown kind"),
        (size - MIB, b"x", "data of an unknown kind"),
        (size - 1, b"x", "data of an unknown kind"),
    ];
    for (offset, bytes, description) in cases {
        let file = sparse(size);
        file.as_file().write_all_at(bytes, offset).unwrap();
        assert_found_and_wiped(&file, description);
    }
}

#[test]
fn tiny_files_are_read_and_wiped_within_their_size() {
    assert_eq!(OpenDevice::open(sparse(0).path()).unwrap().contents().unwrap(), Contents::Blank);
    for size in [1, 511, 4096, 5000, (1 << 20) + 1] {
        let file = sparse(0);
        fs::write(&file, vec![0xee; size]).unwrap();
        assert_found_and_wiped(&file, "data of an unknown kind");
    }
}

#[test]
fn reads_need_no_alignment_and_stop_at_the_end() {
    let (file, data) = (sparse(0), Vec::from_iter((0..=250).cycle().take(10_000)));
    fs::write(&file, &data).unwrap();
    let device = OpenDevice::open(file.path()).unwrap();
    assert_eq!((device.size_bytes(), device.path()), (10_000, file.path()));
    assert_eq!(device.read_at(4090, 5910).unwrap(), data[4090..]);
    for (offset, len) in [(4090, 5911), (u64::MAX, 2)] {
        assert!(matches!(device.read_at(offset, len).unwrap_err().cause, Cause::OutOfRange { .. }));
    }
}

#[test]
fn unusable_paths_get_one_line_with_the_device_and_the_cause() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    fs::create_dir(path("folder")).unwrap();
    nix::unistd::mkfifo(&path("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    for (name, ending) in [
        ("two\nlines", "two\\nlines does not exist"),
        ("folder", "folder is a directory, not a block device or a regular file"),
        ("pipe", "pipe is a pipe, not a block device or a regular file"),
    ] {
        let text = OpenDevice::open(&path(name)).unwrap_err().to_string();
        assert_eq!(text, format!("device {}/{ending}", folder.path().display()));
    }
    File::create(path("protected")).unwrap().set_permissions(Permissions::from_mode(0o444)).unwrap();
    assert!(matches!(OpenDevice::open(&path("protected")).unwrap_err().cause, Cause::ReadOnly));
}

#[test]
fn a_held_file_is_refused_until_its_holder_lets_go() {
    let file = sparse(MIB);
    let holder = OpenDevice::open(file.path()).unwrap().into_file();
    assert!(matches!(OpenDevice::open(file.path()).unwrap_err().cause, Cause::Locked));
    let release = thread::spawn(move || {
        thread::sleep(Duration::from_millis(50));
        drop(holder);
    });
    OpenDevice::open(file.path()).unwrap();
    release.join().unwrap();
}

#[test]
fn reserving_space_fills_the_holes_and_keeps_the_data() {
    let file = sparse(16 * MIB);
    file.as_file().write_all_at(b"kept", 5 * MIB).unwrap();
    let device = OpenDevice::open(file.path()).unwrap();
    device.reserve_space().unwrap();
    assert!(file.as_file().metadata().unwrap().blocks() * 512 >= 16 * MIB);
    assert_eq!(device.read_at(5 * MIB, 4).unwrap(), b"kept");
}
