//! How a volume is to be used.

use tonic::Status;
pub(crate) use varve_crds::filesystem::Filesystem;
use varve_crds::volume_state::{Clash, Publication};

use crate::v1::{
    VolumeCapability,
    volume_capability::{AccessType, access_mode::Mode},
};

/// The fstype that asks for an export with layouts, whatever the access mode. Its filesystem is xfs.
const EXPORTED: &str = "pnfs";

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
    /// One worker mounts it, and all use it over NFS.
    pub(crate) is_exported: bool,
    pub(crate) has_layouts: bool,
}

impl Access {
    pub(crate) fn parse(capability: Option<&VolumeCapability>) -> Result<Self, Status> {
        let capability = capability.ok_or_else(|| Status::invalid_argument("volume_capability is missing"))?;
        let (form, asks_for_export) = match &capability.access_type {
            None => return Err(Status::invalid_argument("volume_capability has neither block nor mount")),
            Some(AccessType::Block(_)) => (Form::Block, false),
            Some(AccessType::Mount(mount)) => {
                let asks_for_export = mount.fs_type.eq_ignore_ascii_case(EXPORTED);
                let filesystem = match mount.fs_type.as_str() {
                    _ if asks_for_export => Some(Filesystem::Xfs),
                    "" => None,
                    name => Some(Filesystem::parse(name).map_err(Status::invalid_argument)?),
                };
                (Form::Mount { filesystem, options: mount.mount_flags.clone() }, asks_for_export)
            }
        };
        match capability.access_mode.unwrap_or_default().mode() {
            Mode::Unknown => Err(Status::invalid_argument("volume_capability has no access_mode")),
            Mode::MultiNodeSingleWriter => Err(Status::invalid_argument("access_mode: all workers write, or none")),
            mode => {
                let is_exported = asks_for_export || mode == Mode::MultiNodeMultiWriter && form != Form::Block;
                Ok(Self { form, mode, is_exported, has_layouts: asks_for_export })
            }
        }
    }

    /// Adds the worker to those that a volume is attached to, unless one of them keeps it out.
    pub(crate) fn record(&self, worker: &str, readonly: bool, others: &mut Vec<Publication>) -> Result<(), Status> {
        let (node_id, initiator_id, access_mode) =
            (worker.into(), crate::host_nqn(worker)?, self.mode.as_str_name().into());
        let publication = Publication { node_id, initiator_id, access_mode, readonly, revoking: false };
        publication.join(others, self.is_shared()).map_err(|clash| match clash {
            Clash::AttachedTo(other) => Status::failed_precondition(format!("the volume is still attached to {other}")),
            Clash::AttachedAs(mode) => Status::already_exists(format!("it is attached there as {mode}")),
            Clash::BeingDetached => Status::aborted("the volume is still being detached"),
        })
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
            Form::Mount { filesystem: None, .. } if self.is_exported => Some(Filesystem::Xfs),
            Form::Mount { filesystem, .. } => Some(filesystem.unwrap_or(Filesystem::USUAL)),
        }
    }
}
