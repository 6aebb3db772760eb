//! A volume as the rest of the node sees it.

use std::{ops::Range, rc::Rc, time::Duration};

use bytes::Bytes;
use varve_format::{BlockNumber, BlockRange, UNIT_BYTES};
use varve_io::{BlockDevice, BlockError, Issuer, LocalFuture};
use varve_journal::{Authority, Candidacy, Stop};
use varve_types::{
    AuthorityError, BLOCK_BYTES, DataKey, Epoch, Layout, MAX_VOLUME_BYTES, Plan, Progress, Reservations, SectorSize,
    VolumeId, VolumeSpec, VolumeStats,
};

use crate::{OpenError, Resources, chores::Chore, head::Head, replay::replay};

const CLOSE_RETRY: Duration = Duration::from_millis(500);
const SLIM_DEADLINE: Duration = Duration::from_millis(500);

/// Dropping it stops it, as a crash would.
pub struct Volume {
    pub(crate) head: Rc<Head>,
    open_time: Duration,
}

impl Volume {
    /// Takes the volume over from whoever had it last.
    pub async fn open(
        resources: &Rc<Resources>,
        authority: &dyn Authority,
        spec: VolumeSpec,
    ) -> Result<Self, OpenError> {
        let started = resources.peers.runtime().now();
        let candidacy = Self::stand_for(resources, authority, spec).await?;
        let preparation = resources.peers.runtime().now() - started;
        let mut volume = Self::open_as(candidacy, resources, authority, spec).await?;
        volume.open_time += preparation;
        Ok(volume)
    }

    /// The part of opening that leaves the present head serving.
    pub async fn stand_for(
        resources: &Resources,
        authority: &dyn Authority,
        spec: VolumeSpec,
    ) -> Result<Candidacy, OpenError> {
        Ok(Candidacy::begin(&resources.peers, authority, spec.id).await?)
    }

    pub async fn open_as(
        candidacy: Candidacy,
        resources: &Rc<Resources>,
        authority: &dyn Authority,
        spec: VolumeSpec,
    ) -> Result<Self, OpenError> {
        let runtime = resources.peers.runtime();
        let started = runtime.now();
        let takeover = candidacy.take_over(&resources.peers, authority, spec, &resources.openings).await?;
        let head = replay(resources, spec, takeover.journal, takeover.history).await?;
        drop(takeover.memory);
        head.spawn(head.clone().apply_durable());
        head.spawn(head.clone().pump());
        head.spawn(head.clone().supply_segments());
        head.spawn(head.clone().start_chores());
        head.spawn(head.clone().audit_journal());
        Ok(Self { head, open_time: (runtime.now() - started).saturating_sub(takeover.lease_wait) })
    }

    pub fn id(&self) -> VolumeId {
        self.head.id
    }

    pub fn epoch(&self) -> Epoch {
        self.head.journal.epoch()
    }

    /// A volume never shrinks.
    pub fn grow(&self, size_bytes: u64) {
        self.head.size_bytes.update(|old| old.max(size_bytes.min(MAX_VOLUME_BYTES)));
    }

    /// For the writes from now on.
    pub fn compress(&self, is_wanted: bool) {
        self.head.codec.compresses.set(is_wanted);
    }

    /// Until it has its key, an encrypted volume does all but take commands.
    pub fn unlock(&self, key: &DataKey) {
        self.head.codec.unlock(key);
    }

    pub fn is_locked(&self) -> bool {
        self.head.codec.is_locked()
    }

    /// A new one takes effect when the volume is next opened.
    pub fn layout(&self) -> Layout {
        self.head.layout
    }

    /// Each plan replaces the one before.
    pub fn follow(&self, plan: &Plan) {
        self.head.follow(plan);
    }

    pub fn progress(&self) -> Progress {
        self.head.progress()
    }

    /// Waits until [`Volume::progress`] says something that the control plane waits for. It is for one caller.
    pub async fn news(&self) {
        self.head.agenda.news().await;
    }

    pub fn stats(&self) -> VolumeStats {
        let head = &self.head;
        let (live_pages, allocated_pages) = head.usage();
        VolumeStats {
            live_bytes: live_pages * u64::from(BLOCK_BYTES),
            allocated_bytes: allocated_pages * u64::from(BLOCK_BYTES),
            narrow_bytes: head.narrow_units() * u64::from(UNIT_BYTES),
            local_copy_bytes: head.resources.copies.bytes_of(head.id),
            client_written_bytes: head.counters.client_bytes.get(),
            cleaner_written_bytes: head.counters.cleaner_bytes.get(),
            map_written_bytes: head.counters.map_bytes.get(),
            open_micros: self.open_time.as_micros().try_into().unwrap_or(u64::MAX),
            settled: head.is_settled(),
            size_bytes: head.size_bytes.get(),
            ..VolumeStats::default()
        }
    }

    /// Whether its journal has had no quorum for so long that another node may be serving it.
    pub fn is_cut_off(&self) -> bool {
        self.head.journal.is_cut_off()
    }

    /// Whether commands have been waiting for devices for seconds.
    pub fn is_blocked(&self) -> bool {
        let head = &self.head;
        self.is_cut_off()
            || head.blocked_reads.get() > 0
            || head.stream.borrow().supply.is_blocked(head.runtime().now())
    }

    /// Whether a member has lost its copy of the journal, so that the volume should be opened anew.
    pub fn needs_a_new_journal(&self) -> bool {
        self.head.journal.has_lost_a_member()
    }

    /// Shortens the journal while the volume goes on serving, so that a planned takeover is quick.
    pub async fn slim(&self) {
        self.head.runtime().timeout(SLIM_DEADLINE, self.head.slim()).await;
    }

    /// Stops serving at once, and spares the next head the wait for the lease.
    pub async fn resign(&self) {
        self.head.halt();
        self.head.journal.resign().await;
    }

    /// Waits until the volume can no longer be served under this epoch.
    pub async fn stopped(&self) -> Stop {
        self.head.until_halted().await;
        self.head.journal.stop_reason().unwrap_or(Stop::Closed)
    }

    /// Drains the journal, publishes the root and frees the journal.
    ///
    /// The volume serves no more whatever the outcome. After an error the journal still holds everything.
    pub async fn close(&self, authority: &dyn Authority) -> Result<(), AuthorityError> {
        let head = &self.head;
        head.closing.set(true);
        head.rest();
        let tidy = || {
            head.stream.borrow().is_empty()
                && head.applied.get() == head.journal.next()
                && [Chore::Checkpoint, Chore::Delete].into_iter().all(|chore| head.is_done(chore))
        };
        head.signals.chores.wait_until(|| head.halted.get() || tidy()).await;
        if let Some(stop) = head.journal.stop_reason() {
            return Err(AuthorityError::Refused(stop.to_string()));
        }
        // Nothing runs between these two lines, so nothing that the root names is deleted after it is made.
        let root = head.root().encode();
        head.halt();

        // The devices have to describe the volume even if the control plane's store is lost.
        let copied = head.store_root(&root).await;
        loop {
            match authority.close(head.id, self.epoch(), root.to_vec()).await {
                Err(AuthorityError::Unreachable(_)) => head.runtime().sleep(CLOSE_RETRY).await,
                outcome => break outcome?,
            }
        }
        match copied {
            Ok(()) => head.journal.release().await,
            Err(error) => {
                tracing::warn!(volume = %head.id, %error, "a closed volume keeps its journal, for want of a copy of its root")
            }
        }
        Ok(())
    }

    fn range(&self, offset: u64, len: u64) -> Result<Range<u64>, BlockError> {
        let is_aligned = (offset | len).is_multiple_of(self.head.codec.sector.bytes().into());
        let end = offset.checked_add(len).filter(|end| *end <= self.size_bytes() && is_aligned);
        end.map(|end| offset..end).ok_or(BlockError::OutOfRange)
    }
}

fn whole_blocks(bytes: Range<u64>) -> BlockRange {
    let [start, end] = [bytes.start, bytes.end].map(|offset| BlockNumber(offset / u64::from(BLOCK_BYTES)));
    BlockRange { start, end }
}

impl Drop for Volume {
    fn drop(&mut self) {
        self.head.halt();
        let map = self.head.map.borrow();
        let runs: Vec<_> = map.tree.layers().own.iter().flat_map(|layer| &layer.runs).map(|run| run.id).collect();
        self.head.resources.cache.forget(self.head.id, &runs);
        self.head.resources.copies.forget_volume(self.head.id);
    }
}

impl BlockDevice for Volume {
    fn size_bytes(&self) -> u64 {
        self.head.size_bytes.get()
    }

    fn read<'a>(
        &'a self,
        offset: u64,
        len: u32,
        issuer: &'a Issuer,
    ) -> LocalFuture<'a, Result<Vec<Bytes>, BlockError>> {
        let (head, bytes) = (&self.head, self.range(offset, len.into()));
        match head.codec.sector {
            SectorSize::Block => Box::pin(async move { head.read(whole_blocks(bytes?), issuer).await }),
            SectorSize::Small => Box::pin(async move { head.read_sectors(bytes?, issuer).await }),
        }
    }

    fn write<'a>(&'a self, offset: u64, data: Bytes, issuer: &'a Issuer) -> LocalFuture<'a, Result<(), BlockError>> {
        let (head, bytes) = (&self.head, self.range(offset, data.len() as u64));
        match head.codec.sector {
            SectorSize::Block => Box::pin(async move { head.write(whole_blocks(bytes?).start, data, issuer).await }),
            SectorSize::Small => Box::pin(async move { head.write_sectors(bytes?.start, data, issuer).await }),
        }
    }

    fn zero<'a>(&'a self, offset: u64, len: u64, issuer: &'a Issuer) -> LocalFuture<'a, Result<(), BlockError>> {
        let (head, bytes) = (&self.head, self.range(offset, len));
        match head.codec.sector {
            SectorSize::Block => Box::pin(async move { head.zero(whole_blocks(bytes?), issuer).await }),
            SectorSize::Small => Box::pin(async move { head.zero_sectors(bytes?, issuer).await }),
        }
    }

    fn reservations(&self) -> Rc<Reservations> {
        self.head.reservations.borrow().clone()
    }

    fn keep<'a>(&'a self, reservations: Reservations, issuer: &'a Issuer) -> LocalFuture<'a, Result<(), BlockError>> {
        Box::pin(self.head.keep(reservations, issuer))
    }

    fn confirm<'a>(&'a self, issuer: &'a Issuer) -> LocalFuture<'a, Result<(), BlockError>> {
        Box::pin(async move { self.head.read(whole_blocks(0..0), issuer).await.map(drop) })
    }
}
