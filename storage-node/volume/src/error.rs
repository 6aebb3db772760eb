//! What can go wrong below a volume.

use varve_format::FormatError;
use varve_journal::{Stop, TakeoverError};
use varve_peer::CallError;
use varve_segment::{CreateError, ReadError};

/// A step failed and changed nothing. It is tried again later.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StorageError {
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error("a segment cannot be created: {0}")]
    Create(#[from] CreateError),
    #[error("a device failed a request: {0}")]
    Call(#[from] CallError),
    #[error("a page cannot be decoded: {0}")]
    Format(#[from] FormatError),
    #[error("the journal has stopped: {0}")]
    Stopped(#[from] Stop),
    #[error("a stray shard is not yet below a checkpoint's floor")]
    NotYet,
    #[error("the segment has been replaced meanwhile")]
    Replaced,
}

impl StorageError {
    /// Whether something is gone or damaged, unless it has only been moved meanwhile.
    pub fn is_loss(&self) -> bool {
        matches!(self, Self::Read(ReadError::Lost(_)) | Self::Format(_))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error(transparent)]
    Takeover(#[from] TakeoverError),
    #[error("its recent changes cannot be replayed: {0}")]
    Replay(#[from] StorageError),
}
