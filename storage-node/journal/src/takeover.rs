//! Becoming a volume's head. First opening, restart, failover and a change of journal set are all this.
//!
//! Until the last step succeeds nothing is served or deleted, so a crash on the way leaves the old epoch whole.

use std::{rc::Rc, time::Duration};

use tokio::sync::SemaphorePermit;
use varve_device::{JournalId, Request, Response};
use varve_format::{FormatError, Image, Root, UNIT_BYTES};
use varve_io::LocalFuture;
use varve_io::MemoryLimit;
use varve_peer::{CallError, Peers};
use varve_types::{Activation, AuthorityError, DeviceId, Epoch, EpochGrant, Predecessor, VolumeId, VolumeSpec};

use crate::{
    History, Journal, Stop,
    recovery::{STRAGGLER_PATIENCE, fence},
};

/// Bounds what a takeover reads, copies and holds in memory.
const MAX_JOURNAL_BYTES: u64 = 32 << 20;
/// What a takeover holds beside the records: members' answers, and the summaries that it replays.
const READ_BYTES: u64 = 512 << 10;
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
    #[error("its data has another key or sector size than the control plane has on record")]
    OtherEncoding,
    #[error("the new journal cannot be created on device {device}: {cause}")]
    Create { device: DeviceId, cause: CallError },
    #[error("too few members of the new journal take writes")]
    Copy,
    #[error("the new journal stopped: {0}")]
    Stopped(#[from] Stop),
}

pub struct Takeover<'a> {
    pub journal: Journal,
    pub history: History,
    /// The time spent only on waiting for the previous head's lease to end.
    pub lease_wait: Duration,
    /// To be held for as long as `history` is.
    pub memory: SemaphorePermit<'a>,
}

/// An epoch whose journal exists, empty, on every member, so that one that is absent later is a lost one.
///
/// The previous head is not disturbed yet, and goes on if this is dropped.
pub struct Candidacy {
    id: JournalId,
    grant: EpochGrant,
    limit_bytes: u64,
}

impl Candidacy {
    pub async fn begin(peers: &Rc<Peers>, authority: &dyn Authority, volume: VolumeId) -> Result<Self, TakeoverError> {
        let grant = authority.grant_epoch(volume, &peers.unreachable()).await?;
        let id = JournalId { volume, epoch: grant.epoch };
        Ok(Self { id, limit_bytes: create_journal(peers, id, &grant).await?, grant })
    }

    /// The last activated epoch, or 0.
    pub fn predecessor(&self) -> Epoch {
        self.grant.predecessor.epoch()
    }

    /// The fence comes before the wait for memory, so that the leases of all volumes of a dead node end together.
    pub async fn take_over<'a>(
        self,
        peers: &Rc<Peers>,
        authority: &dyn Authority,
        spec: VolumeSpec,
        memory: &'a MemoryLimit,
    ) -> Result<Takeover<'a>, TakeoverError> {
        let (Self { id, grant, limit_bytes }, runtime, volume) = (self, peers.runtime(), spec.id);
        let (history, memory, lease_ends) = match &grant.predecessor {
            Predecessor::None => (History::starting_at(blank(spec)), memory.reserve(READ_BYTES).await, None),
            Predecessor::Source { image } => {
                let mut root = blank(spec);
                root.layers.borrowed = Image::decode(&image.clone().into())?.0;
                (History::starting_at(root), memory.reserve(READ_BYTES).await, None)
            }
            Predecessor::Closed { root, .. } => {
                (History::starting_at(Root::decode(&root.clone().into())?), memory.reserve(READ_BYTES).await, None)
            }
            Predecessor::Open { epoch, journal } => {
                let fenced = fence(peers, JournalId { volume, epoch: *epoch }, journal, grant.epoch).await?;
                let (memory, lease_ends) =
                    (memory.reserve(fenced.bytes().saturating_add(READ_BYTES)).await, fenced.lease_ends);
                (fenced.read(peers).await?, memory, Some(lease_ends))
            }
        };
        if history.root.volume != volume
            || history.records.iter().any(|record| record.len() > Journal::MAX_RECORD_BYTES)
        {
            return Err(FormatError::Invalid("root").into());
        }

        if !history.root.layers.all_have(spec.encoding.key) || history.root.sector != spec.encoding.sector {
            return Err(TakeoverError::OtherEncoding);
        }

        let journal = Journal::start(peers.clone(), id, &grant.journal, history.root.replay_from, limit_bytes);
        for record in &history.records {
            journal.append(record.clone());
        }
        runtime.timeout(COPY_DEADLINE, journal.durable_before(journal.next())).await.ok_or(TakeoverError::Copy)??;

        let lease_wait = lease_ends.map_or(Duration::ZERO, |lease_ends| lease_ends - runtime.now());
        runtime.sleep(lease_wait).await;
        authority.activate(Activation { volume, epoch: grant.epoch, recovered: grant.predecessor.epoch() }).await?;
        Ok(Takeover { journal, history, lease_wait, memory })
    }
}

fn blank(spec: VolumeSpec) -> Root {
    let mut root = Root { sector: spec.encoding.sector, ..Root::blank(spec.id, spec.size_bytes) };
    root.layers.own[0].key = spec.encoding.key;
    root
}

/// Returns how large the journal may grow.
async fn create_journal(peers: &Rc<Peers>, id: JournalId, grant: &EpochGrant) -> Result<u64, TakeoverError> {
    let (set, recovered) = (&grant.journal, grant.predecessor.epoch());
    let members = u8::try_from(set.members.len()).ok().filter(|members| (1..=*members).contains(&set.write_quorum));
    let members = members.ok_or(TakeoverError::Copy)?;
    let request = Request::CreateJournal { id, recovered, members, write_quorum: set.write_quorum };
    let calls = set.members.iter().map(|member| (*member, peers.call(*member, request.clone(), Vec::new())));
    // The next grant can do without a member that is given up, since w others have answered.
    let has_quorum = |successes, _| successes >= set.write_quorum.into();
    let answers = peers.gather(calls.collect(), 2 * STRAGGLER_PATIENCE, has_quorum).await;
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
