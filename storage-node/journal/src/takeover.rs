//! Becoming a volume's head. First opening, restart, failover and a change of journal set are all this.
//!
//! Until the last step succeeds nothing is served or deleted, so a crash on the way leaves the old epoch whole.

use std::{rc::Rc, time::Duration};

use futures_util::future::join_all;
use varve_device::{JournalId, Request, Response};
use varve_format::{FormatError, Root, UNIT_BYTES};
use varve_io::LocalFuture;
use varve_peer::{CallError, Peers};
use varve_types::{Activation, AuthorityError, DeviceId, Epoch, EpochGrant, Predecessor, VolumeId, VolumeSpec};

use crate::{History, Journal, Stop, lease::LEASE_WITH_DRIFT, recovery::recover};

/// Bounds what a takeover reads, copies and holds in memory.
const MAX_JOURNAL_BYTES: u64 = 32 << 20;
/// A journal set that cannot take the copy in this time is given up for a new one.
const COPY_DEADLINE: Duration = Duration::from_secs(20);

/// The control plane's part.
pub trait Authority {
    /// The journal set leaves out the devices in `avoid` if it can do without them.
    fn grant_epoch(&self, volume: VolumeId, avoid: &[DeviceId]) -> LocalFuture<'_, Result<EpochGrant, AuthorityError>>;

    fn activate(&self, activation: Activation) -> LocalFuture<'_, Result<(), AuthorityError>>;

    /// Stores the root of a volume that is no longer served, if `epoch` is still the newest.
    fn close(&self, volume: VolumeId, epoch: Epoch, root: Vec<u8>) -> LocalFuture<'_, Result<(), AuthorityError>>;
}

/// Each leaves the volume as it was, and a later attempt may succeed.
#[derive(Debug, thiserror::Error)]
pub enum TakeoverError {
    #[error(transparent)]
    Authority(#[from] AuthorityError),
    #[error("epoch {0} is taking over")]
    Superseded(Epoch),
    #[error("only {found} of the {needed} needed copies of the journal can be read ({troubles})")]
    NoQuorum { found: usize, needed: usize, troubles: String },
    #[error("the journal holds no whole checkpoint")]
    NoCheckpoint,
    #[error("the volume's root or journal cannot be read: {0}")]
    Format(#[from] FormatError),
    #[error("the new journal cannot be created on device {device}: {cause}")]
    Create { device: DeviceId, cause: CallError },
    #[error("too few members of the new journal take writes")]
    Copy,
    #[error("the new journal stopped: {0}")]
    Stopped(#[from] Stop),
}

pub struct Takeover {
    pub journal: Journal,
    pub history: History,
    /// The time spent only on waiting for the previous head's lease to end.
    pub lease_wait: Duration,
}

pub async fn take_over(
    peers: &Rc<Peers>,
    authority: &dyn Authority,
    spec: VolumeSpec,
) -> Result<Takeover, TakeoverError> {
    let (runtime, volume) = (peers.runtime(), spec.id);
    let grant = authority.grant_epoch(volume, &peers.unreachable()).await?;
    let (id, recovered) = (JournalId { volume, epoch: grant.epoch }, grant.predecessor.epoch());

    let (history, fenced_at) = match &grant.predecessor {
        Predecessor::None => (History::starting_at(Root::blank(volume, spec.size_bytes)), None),
        Predecessor::Closed { root, .. } => (History::starting_at(Root::decode(&root.clone().into())?), None),
        Predecessor::Open { epoch, journal } => {
            let (history, fenced_at) =
                recover(peers, JournalId { volume, epoch: *epoch }, journal, grant.epoch).await?;
            (history, Some(fenced_at))
        }
    };
    if history.root.volume != volume || history.records.iter().any(|record| record.len() > Journal::MAX_RECORD_BYTES) {
        return Err(FormatError::Invalid("root").into());
    }

    let limit_bytes = create_journal(peers, id, &grant).await?;
    let journal = Journal::start(peers.clone(), id, &grant.journal, history.root.replay_from, limit_bytes);
    for record in &history.records {
        journal.append(record.clone());
    }
    runtime.timeout(COPY_DEADLINE, journal.durable_before(journal.next())).await.ok_or(TakeoverError::Copy)??;

    let lease_wait = fenced_at.map_or(Duration::ZERO, |fenced_at| (fenced_at + LEASE_WITH_DRIFT) - runtime.now());
    runtime.sleep(lease_wait).await;
    authority.activate(Activation { volume, epoch: grant.epoch, recovered }).await?;
    Ok(Takeover { journal, history, lease_wait })
}

/// On every member, so that a journal that is absent later is a lost one. Returns how large it may grow.
async fn create_journal(peers: &Rc<Peers>, id: JournalId, grant: &EpochGrant) -> Result<u64, TakeoverError> {
    let (set, recovered) = (&grant.journal, grant.predecessor.epoch());
    let members = u8::try_from(set.members.len()).ok().filter(|members| (1..=*members).contains(&set.write_quorum));
    let members = members.ok_or(TakeoverError::Copy)?;
    let request = Request::CreateJournal { id, recovered, members, write_quorum: set.write_quorum };
    let answers = join_all(set.members.iter().map(|member| peers.call(*member, request.clone(), Vec::new()))).await;
    let mut limit_bytes = MAX_JOURNAL_BYTES;
    for (device, answer) in set.members.iter().copied().zip(answers) {
        match answer.map(|reply| reply.response) {
            Ok(Response::JournalCreated { journal_units }) => {
                limit_bytes = limit_bytes.min(u64::from(journal_units) * u64::from(UNIT_BYTES));
            }
            refusal => {
                return Err(TakeoverError::Create {
                    device,
                    cause: refusal.err().unwrap_or_else(CallError::unexpected),
                });
            }
        }
    }
    Ok(limit_bytes)
}
