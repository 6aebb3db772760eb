//! How a volume is to be used.

use std::fmt;

use tonic::Status;

use crate::v1::{
    VolumeCapability,
    volume_capability::{AccessType, access_mode::Mode},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Filesystem {
    Ext4,
    Xfs,
}

impl Filesystem {
    pub(crate) const USUAL: Self = Self::Ext4;

    pub(crate) fn parse(name: &str) -> Result<Self, String> {
        match name.to_ascii_lowercase().as_str() {
            "ext4" => Ok(Self::Ext4),
            "xfs" => Ok(Self::Xfs),
            _ => Err(format!("fstype is {name:.40?}, and may be ext4 or xfs")),
        }
    }

    /// mkfs refuses less, or leaves the journal out.
    pub(crate) fn least_bytes(self) -> u64 {
        match self {
            Self::Ext4 => 16 << 20,
            Self::Xfs => 300 << 20,
        }
    }
}

impl fmt::Display for Filesystem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Ext4 { "ext4" } else { "xfs" })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    Block,
    /// Without a filesystem named, it is whichever the volume has.
    Mount {
        filesystem: Option<Filesystem>,
        options: Vec<String>,
    },
}

#[derive(Clone, Debug)]
pub(crate) struct Access {
    pub(crate) form: Form,
    pub(crate) mode: Mode,
}

impl Access {
    pub(crate) fn parse(capability: Option<&VolumeCapability>) -> Result<Self, Status> {
        let capability = capability.ok_or_else(|| Status::invalid_argument("volume_capability is missing"))?;
        let form = match &capability.access_type {
            None => return Err(Status::invalid_argument("volume_capability has neither block nor mount")),
            Some(AccessType::Block(_)) => Form::Block,
            Some(AccessType::Mount(mount)) => {
                let filesystem = (!mount.fs_type.is_empty()).then(|| Filesystem::parse(&mount.fs_type)).transpose();
                Form::Mount {
                    filesystem: filesystem.map_err(Status::invalid_argument)?,
                    options: mount.mount_flags.clone(),
                }
            }
        };
        match capability.access_mode.unwrap_or_default().mode() {
            Mode::Unknown => Err(Status::invalid_argument("volume_capability has no access_mode")),
            Mode::MultiNodeSingleWriter | Mode::MultiNodeMultiWriter if form != Form::Block => {
                Err(Status::invalid_argument(
                    "accessModes: ReadWriteMany takes volumeMode Block, since ext4 and xfs serve one worker",
                ))
            }
            Mode::MultiNodeSingleWriter => Err(Status::invalid_argument("access_mode: all workers write, or none")),
            mode => Ok(Self { form, mode }),
        }
    }

    pub(crate) fn is_read_only(&self) -> bool {
        matches!(self.mode, Mode::SingleNodeReaderOnly | Mode::MultiNodeReaderOnly)
    }

    pub(crate) fn is_shared(&self) -> bool {
        matches!(self.mode, Mode::MultiNodeReaderOnly | Mode::MultiNodeMultiWriter)
    }

    /// What it would be formatted with.
    pub(crate) fn filesystem(&self) -> Option<Filesystem> {
        match self.form {
            Form::Block => None,
            Form::Mount { filesystem, .. } => Some(filesystem.unwrap_or(Filesystem::USUAL)),
        }
    }
}
