//! What each refusal is called on the wire.

use tonic::{Code, Status};

use crate::{PlaneError, decide::Refusal};

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        use Refusal::*;
        let code = match refusal {
            Name(_)
            | Size { .. }
            | NoGrace
            | Thresholds
            | VolumesPerNode
            | MinCopies { .. }
            | RootTooLarge { .. }
            | GroupMembers
            | Sector(_)
            | VaultUrl(_)
            | Schedule(_)
            | Retention(_)
            | Labels
            | Cadence
            | AmbiguousCluster(_) => Code::InvalidArgument,
            NotFound { .. } | UnknownVolume(_) | UnknownDevice(_) | UnknownTask(_) | NoCluster => Code::NotFound,
            Exists { .. } => Code::AlreadyExists,
            Outdated { .. } | NeedsKey => Code::Aborted,
            VolumeOverLimit { .. } | SmallerThanSource { .. } => Code::OutOfRange,
            PoolOverLimit { .. } => Code::ResourceExhausted,
            Limit { .. }
            | IdTaken(_)
            | Formatted(_)
            | NotPublished { .. }
            | DefaultPool
            | HostNotAllowed { .. }
            | KeyStoreInUse(_)
            | PoolInUse { .. }
            | TooFewDomains { .. }
            | NoHead
            | Shrink { .. }
            | Published { .. }
            | Immovable(_)
            | NodeDrained(_)
            | Needed { .. }
            | Scrubbing(_)
            | NodeUnfit { .. }
            | Migrating { .. }
            | SnapshotUnfit { .. }
            | VolumeUnfit { .. }
            | Irrevocable(_)
            | NoStore
            | InUse { .. }
            | Recovering
            | NotRecoverable(_)
            | NotHead(_)
            | NoQuorum { .. }
            | Superseded { .. }
            | NotActivated { .. }
            | OtherRoot(_) => Code::FailedPrecondition,
        };
        Self::new(code, refusal.to_string())
    }
}

impl From<PlaneError> for Status {
    fn from(error: PlaneError) -> Self {
        match error {
            PlaneError::Refused(refusal) => refusal.into(),
            PlaneError::Store(_) | PlaneError::Stopping => {
                tracing::error!("{error}");
                Self::unavailable(error.to_string())
            }
        }
    }
}
