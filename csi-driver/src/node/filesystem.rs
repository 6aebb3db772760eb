//! Deciding whether a volume may be formatted, and the tools that make, mount and grow its filesystem.

use std::{ffi::OsStr, path::Path};

use tokio::process::Command;
use tonic::Status;
use varve_probe::Contents;
use varve_proto::{names::one_line, v1::Format};

use super::failed;
use crate::capability::Filesystem;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Format(Filesystem),
    Mount(Filesystem),
}

/// Both the record and the volume itself have to say that there is nothing to lose.
pub(super) fn judge(record: Format, contents: &Contents, wanted: Option<Filesystem>) -> Result<Verdict, String> {
    let found = match contents {
        Contents::Foreign(what) if what == "an XFS filesystem" => Some(Filesystem::Xfs),
        Contents::Foreign(what) if what.starts_with("an ext") => Some(Filesystem::Ext4),
        _ => None,
    };
    match (record, contents, found) {
        // It was blank when that was recorded, and has been mounted by nobody since.
        (Format::Begun, ..) | (Format::Never, Contents::Blank, _) => {
            Ok(Verdict::Format(wanted.unwrap_or(Filesystem::USUAL)))
        }
        (_, Contents::Blank, _) => {
            Err("it reads as blank, though it is on record as formatted or used as a raw device".into())
        }
        (_, _, Some(found)) if wanted.is_none_or(|wanted| wanted == found) => Ok(Verdict::Mount(found)),
        (_, Contents::Foreign(what), _) => {
            Err(format!("it holds {what}, and not {}", wanted.unwrap_or(Filesystem::USUAL)))
        }
    }
}

/// Gives what it printed.
pub(super) fn run<'a>(
    program: &str,
    arguments: impl IntoIterator<Item = &'a OsStr>,
) -> impl Future<Output = Result<String, Status>> {
    let output = Command::new(program).args(arguments).output();
    async move {
        let output = output.await.map_err(failed(format!("run {program}")))?;
        if output.status.success() {
            return Ok(String::from_utf8_lossy(&output.stdout).into());
        }
        Err(Status::internal(format!("{program} failed: {}", one_line(String::from_utf8_lossy(&output.stderr).trim()))))
    }
}

pub(super) async fn make(filesystem: Filesystem, device: &Path, options: &[&str]) -> Result<(), Status> {
    let force = if filesystem == Filesystem::Xfs { "-f" } else { "-F" };
    let flags = ["-q", force].into_iter().chain(options.iter().copied());
    run(&format!("mkfs.{filesystem}"), flags.map(OsStr::new).chain([device.as_os_str()]).collect::<Vec<_>>())
        .await
        .map(drop)
}

pub(super) async fn mount(
    filesystem: Filesystem,
    device: &Path,
    point: &Path,
    options: &[String],
) -> Result<(), Status> {
    let (kind, options) = (filesystem.to_string(), [&["defaults".to_owned()], options].concat().join(","));
    let flags = ["--internal-only", "--no-mtab", "-t", &kind, "-o", &options, "--"].map(OsStr::new);
    run("mount", [&flags[..], &[device.as_os_str(), point.as_os_str()]].concat()).await.map(drop)
}

pub(super) async fn grow(filesystem: Filesystem, device: &Path, point: &Path) -> Result<(), Status> {
    match filesystem {
        Filesystem::Ext4 => run("resize2fs", [device.as_os_str()]).await,
        Filesystem::Xfs => run("xfs_growfs", [OsStr::new("-d"), point.as_os_str()]).await,
    }
    .map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_volume_that_is_blank_and_on_record_as_never_formatted_is_formatted() {
        let holds = |what: &str| Contents::Foreign(what.into());
        let (xfs, unknown) = (holds("an XFS filesystem"), holds("data of an unknown kind"));
        let (ext4, any) = (Some(Filesystem::Ext4), None);
        assert_eq!(judge(Format::Never, &Contents::Blank, any), Ok(Verdict::Format(Filesystem::Ext4)));
        assert_eq!(judge(Format::Begun, &unknown, ext4), Ok(Verdict::Format(Filesystem::Ext4)));
        for record in [Format::Never, Format::Done, Format::Unspecified] {
            assert_eq!(judge(record, &xfs, any), Ok(Verdict::Mount(Filesystem::Xfs)));
            assert!(judge(record, &xfs, ext4).is_err() && judge(record, &unknown, ext4).is_err());
            assert_eq!(judge(record, &Contents::Blank, ext4).is_ok(), record == Format::Never);
        }
    }
}
