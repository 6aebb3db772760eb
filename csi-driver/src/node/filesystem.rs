//! Deciding whether a volume may be formatted, and the tools that make, mount and grow its filesystem.

use std::{ffi::OsStr, path::Path};

use tonic::Status;
use varve_probe::{Contents, OpenDevice};
use varve_proto::v1::Format;

use super::{blocking, device::Device, failed, tools::run};
use crate::{capability::Filesystem, parameters::mkfs_arguments};

#[derive(Debug, PartialEq, Eq)]
enum Verdict {
    Format,
    Mount(Filesystem),
}

/// Both the record and the volume itself have to say that there is nothing to lose.
fn judge(record: Format, contents: &Contents, wanted: Option<Filesystem>) -> Result<Verdict, String> {
    let found = contents.is_xfs().then_some(Filesystem::Xfs).or(contents.is_ext().then_some(Filesystem::Ext4));
    match (record, contents, found) {
        // It was blank when that was recorded, and has been mounted by nobody since.
        (Format::Begun, ..) | (Format::Never, Contents::Blank, _) => Ok(Verdict::Format),
        (_, Contents::Blank, _) => {
            Err("it reads as blank, though it is on record as formatted or used as a raw device".into())
        }
        (_, _, Some(found)) if wanted.is_none_or(|wanted| wanted == found) => Ok(Verdict::Mount(found)),
        (_, Contents::Foreign(what), _) => {
            Err(format!("it holds {what}, and not {}", wanted.unwrap_or(Filesystem::USUAL)))
        }
    }
}

async fn make(filesystem: Filesystem, device: &Path, options: &[&str]) -> Result<(), Status> {
    let own: &[&str] = match filesystem {
        Filesystem::Xfs if options.iter().any(|it| it.contains("nrext64")) => &["-f"],
        // Newer releases of mkfs.xfs turn this on, and a worker with Linux before 5.19 could not mount the volume.
        Filesystem::Xfs => &["-f", "-i", "nrext64=0"],
        Filesystem::Ext4 => &["-F"],
    };
    let flags = ["-q"].iter().chain(own).chain(options).copied();
    run(&format!("mkfs.{filesystem}"), flags.map(OsStr::new).chain([device.as_os_str()]).collect::<Vec<_>>())
        .await
        .map(drop)
}

pub(super) async fn contents(device: &Device) -> Result<Contents, Status> {
    let path = device.path.clone();
    blocking(move || OpenDevice::open_to_read(&path)?.contents())
        .await
        .map_err(|error| Status::unavailable(error.to_string()))
}

/// The filesystem that a volume is to have.
pub(super) struct Wish<'a> {
    /// Its name, for messages.
    pub(super) volume: &'a str,
    pub(super) on_record: Format,
    /// Without one, it is whichever the volume has.
    pub(super) wanted: Option<Filesystem>,
    /// For a blank volume, if none is wanted.
    pub(super) usual: Filesystem,
    pub(super) mkfs_options: &'a str,
    pub(super) skips_discard: bool,
    pub(super) is_read_only: bool,
    /// It is a clone, whose xfs has the UUID of its source. That may be mounted here too.
    pub(super) is_clone: bool,
}

impl Wish<'_> {
    /// Finds the filesystem, or makes it. `record` has to refuse to go back from `Done`, so that a format cannot rest on
    /// a stale answer.
    pub(super) async fn provide<F>(&self, device: &Device, record: impl Fn(Format) -> F) -> Result<Filesystem, Status>
    where
        F: Future<Output = Result<(), Status>>,
    {
        let untouched = |why| Status::failed_precondition(format!("volume {} is left as it is: {why}", self.volume));
        let filesystem = match judge(self.on_record, &contents(device).await?, self.wanted).map_err(untouched)? {
            Verdict::Mount(filesystem) => filesystem,
            Verdict::Format if self.is_read_only => return Err(untouched("it is blank, and wanted read-only".into())),
            Verdict::Format => {
                let filesystem = self.wanted.unwrap_or(self.usual);
                let arguments = mkfs_arguments(filesystem, self.mkfs_options).map_err(Status::invalid_argument)?;
                let no_discard: &[_] = if filesystem == Filesystem::Xfs { &["-K"] } else { &["-E", "nodiscard"] };
                record(Format::Begun).await?;
                make(
                    filesystem,
                    &device.path,
                    &[if self.skips_discard { no_discard } else { &[] }, &arguments].concat(),
                )
                .await?;
                filesystem
            }
        };
        record(Format::Done).await.map(|()| filesystem)
    }

    pub(super) async fn mount(
        &self,
        filesystem: Filesystem,
        device: &Device,
        point: &Path,
        options: &[String],
    ) -> Result<(), Status> {
        let added = [(self.is_read_only, "ro"), (self.is_clone && filesystem == Filesystem::Xfs, "nouuid")];
        let added = added.into_iter().filter(|(is_due, _)| *is_due).map(|(_, option)| option.into());
        let options: Vec<_> = options.iter().cloned().chain(added).collect();
        let hint = "; a filesystem that was not unmounted cleanly needs one writable mount, or the option norecovery";
        let mounted = mount(&filesystem.to_string(), &device.path, point, &options).await;
        mounted.map_err(|status| {
            Status::new(status.code(), status.message().to_owned() + if self.is_read_only { hint } else { "" })
        })?;
        // A clone or a reverted volume may be larger than its filesystem, and Kubernetes would not ask for growth.
        if !options.iter().any(|option| option == "ro")
            && let Err(status) = grow(filesystem, &device.path, point).await
        {
            tracing::warn!(volume = self.volume, "its filesystem may be smaller than it: {}", status.message());
        }
        Ok(())
    }
}

pub(super) async fn mount(kind: &str, device: &Path, point: &Path, options: &[String]) -> Result<(), Status> {
    std::fs::create_dir_all(point).map_err(failed(format!("create {}", point.display())))?;
    let options = [&["defaults".to_owned()], options].concat().join(",");
    let flags = ["--internal-only", "--no-mtab", "-t", kind, "-o", &options, "--"].map(OsStr::new);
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
        assert_eq!(judge(Format::Never, &Contents::Blank, any), Ok(Verdict::Format));
        assert_eq!(judge(Format::Begun, &unknown, ext4), Ok(Verdict::Format));
        for record in [Format::Never, Format::Done, Format::Unspecified] {
            assert_eq!(judge(record, &xfs, any), Ok(Verdict::Mount(Filesystem::Xfs)));
            assert!(judge(record, &xfs, ext4).is_err() && judge(record, &unknown, ext4).is_err());
            assert_eq!(judge(record, &Contents::Blank, ext4).is_ok(), record == Format::Never);
        }
    }
}
