//! Backup policies, and the tasks that back up, restore and verify. [`crate::protect`] does their work with the store.
//!
//! A volume keeps the snapshot of its last backup, which is what the next one is the difference from.

use std::time::Duration;

use uuid::Uuid;
use varve_backup::retention::Retention;
use varve_proto::{
    limits::{MAX_POLICIES, MAX_POLICIES_PER_VOLUME},
    names::check_name,
};
use varve_types::{BLOCK_BYTES, BackupId, BackupStore, KeyId, Route, SnapshotId, TransferId, TransferState, VolumeId};

use super::tasks::{Started, found};
use super::{
    Decision, Refusal,
    batch::Batch,
    check_room, check_usable, snapshots, tasks, transfers, unfit,
    volumes::{self, NewVolume},
};
use crate::model::{
    BackupPolicy, BackupRef, Change, Cluster, Format, Outcome, Purpose, Record, Snapshot, SnapshotState, Source, Tally,
    Task, TaskId, TaskNote, Volume, Work,
};

/// A scheduled backup that fails is tried again after this, or after its interval if that is shorter.
const RETRY_AFTER: Duration = Duration::from_secs(600);

pub fn store(cluster: &Cluster) -> Result<&BackupStore, Refusal> {
    cluster.provisions.store.as_ref().ok_or(Refusal::NoStore)
}

/// Tasks that run go on with the new one. They fail unless it has what they have done so far.
pub fn set_store(cluster: &Cluster, store: Option<BackupStore>) -> Decision<()> {
    if cluster.provisions.store == store {
        Decision::unchanged(cluster, ())
    } else {
        Decision::put(cluster, Record::BackupStore(store), ())
    }
}

pub fn find_policy<'a>(cluster: &'a Cluster, name: &str) -> Result<&'a BackupPolicy, Refusal> {
    check_name("policy", name)?;
    cluster.provisions.backup_policies.get(name).ok_or(Refusal::NotFound { kind: "backup policy", name: name.into() })
}

/// `id` is for a new one.
pub fn put_policy(
    cluster: &Cluster,
    id: Uuid,
    name: &str,
    retention: Retention,
) -> Result<Decision<BackupPolicy>, Refusal> {
    check_name("policy", name)?;
    let policies = &cluster.provisions.backup_policies;
    let policy = match policies.get(name) {
        Some(old) if old.retention == retention => return Ok(Decision::unchanged(cluster, old.clone())),
        Some(old) => BackupPolicy { retention, ..old.clone() },
        None => {
            check_room("backup policies", policies.len(), MAX_POLICIES)?;
            BackupPolicy { id, name: name.into(), retention, last_backup: None }
        }
    };
    Ok(Decision::put(cluster, Record::BackupPolicy(policy.clone()), policy))
}

/// Detaches its volumes first. The outcome is whether there was such a policy, or `None` if it has to be repeated.
pub fn delete_policy(cluster: &Cluster, name: &str) -> Decision<Option<bool>> {
    let mut batch = Batch::default();
    for volume in cluster.protected().filter(|volume| volume.protection.backup_policies.contains_key(name)) {
        if batch.is_full() {
            return batch.decide(cluster, None);
        }
        let mut volume = volume.clone();
        volume.protection.backup_policies.remove(name);
        batch.put(Record::Volume(volume));
    }
    let exists = cluster.provisions.backup_policies.contains_key(name);
    if exists {
        batch.push(Change::RemoveBackupPolicy(name.into()));
    }
    batch.decide(cluster, Some(exists))
}

/// Its first backup is due at once.
pub fn attach(cluster: &Cluster, volume: &str, policy: &str, is_wanted: bool) -> Result<Decision<VolumeId>, Refusal> {
    let mut volume = volumes::find(cluster, volume)?.clone();
    let (id, attached) = (volume.id, &mut volume.protection.backup_policies);
    if !is_wanted {
        attached.remove(policy);
    } else if !attached.contains_key(&find_policy(cluster, policy)?.name) {
        check_room("backup policies of a volume", attached.len(), MAX_POLICIES_PER_VOLUME)?;
        attached.insert(policy.into(), Duration::ZERO);
    }
    Ok(volumes::update(cluster, volume, id))
}

/// When the volume's next scheduled backup is due, and for which policy.
pub fn next_due<'a>(cluster: &Cluster, volume: &'a Volume) -> Option<(Duration, &'a str)> {
    let due = |(name, since): (&'a String, &Duration)| {
        let interval = cluster.provisions.backup_policies.get(name)?.retention.interval()?;
        Some((if since.is_zero() { Duration::ZERO } else { since.saturating_add(interval) }, name.as_str()))
    };
    volume.protection.backup_policies.iter().filter_map(due).min().filter(|_| volume.why_unusable().is_none())
}

pub fn running_for(cluster: &Cluster, volume: VolumeId) -> Option<&Task> {
    cluster.running_tasks().find(|task| matches!(task.work, Work::Backup { of, .. } if of.volume == volume))
}

/// A task that is making or reading it.
pub fn user_of(cluster: &Cluster, id: BackupId) -> Option<&Task> {
    cluster.running_tasks().find(|task| match task.work {
        Work::Backup { of: backup, .. } | Work::Restore { from: backup, .. } | Work::Verify(backup) => backup.id == id,
        _ => false,
    })
}

fn start(cluster: &Cluster, mut changes: Vec<Change>, work: Work, subject: String) -> Started {
    store(cluster)?;
    let (task, outcome) = tasks::start(cluster, work, subject)?;
    changes.push(Change::Put(task));
    Ok(Decision::new(cluster, changes, Some(outcome)))
}

pub fn begin(cluster: &Cluster, volume: &str, id: BackupId, policy: Option<&str>) -> Started {
    let (volume, snapshot_id) = (volumes::find(cluster, volume)?, SnapshotId(id.0));
    let of = BackupRef { volume: volume.id, id };
    if let Some(task) =
        cluster.tasks.values().find(|task| matches!(task.work, Work::Backup { of: other, .. } if other == of))
    {
        return found(cluster, Some(task));
    }
    check_usable(volume)?;
    policy.map(|name| find_policy(cluster, name)).transpose()?;
    if let Some(other) = running_for(cluster, volume.id) {
        return Err(unfit(volume, format!("is being backed up by task {}: wait for that", other.id)));
    }
    let name = format!("backup.{id}");
    if cluster.snapshots.contains_key(&snapshot_id) || cluster.snapshot_named(&name).is_some() {
        return Err(Refusal::Exists { kind: "backup", name: id.to_string(), differs: "another moment".into() });
    }
    let (mut volume, snapshot) = snapshots::begin(cluster, volume, snapshot_id)?;
    policy
        .and_then(|name| volume.protection.backup_policies.get_mut(name))
        .into_iter()
        .for_each(|since| *since = cluster.now);
    let (subject, snapshot) = (
        format!("volume {} as {id}", volume.name),
        Snapshot { name: Some(name), purpose: Purpose::Backup, ..snapshot },
    );
    let changes = [Record::Volume(volume), Record::Snapshot(snapshot)].map(Change::Put).into();
    start(cluster, changes, Work::Backup { of, policy: policy.map(Into::into) }, subject)
}

fn other_snapshots(cluster: &Cluster, of: BackupRef) -> impl Iterator<Item = &Snapshot> {
    cluster
        .snapshots_of(of.volume)
        .filter(move |it| it.purpose == Purpose::Backup && it.name.is_some() && it.id.0 != of.id.0)
}

/// The backup that this one can be the difference from, if the store has it.
pub fn base_for(cluster: &Cluster, of: BackupRef) -> Option<BackupId> {
    let ready = other_snapshots(cluster, of).filter(|snapshot| snapshot.state == SnapshotState::Ready);
    ready.max_by_key(|snapshot| snapshot.created).map(|snapshot| BackupId(snapshot.id.0))
}

/// The volume whose head does the task's copying, and the transfer.
pub fn transfer_of(work: &Work) -> Option<(VolumeId, TransferId)> {
    match *work {
        Work::Backup { of, .. } => Some((of.volume, TransferId(of.id.0))),
        Work::Restore { to, .. } => Some((to, TransferId(to.0))),
        _ => None,
    }
}

/// Sets the head to work, unless the task is over.
pub fn start_transfer(cluster: &Cluster, task: TaskId, route: Route) -> Decision<()> {
    let work = cluster.tasks.get(&task).filter(|task| task.end.is_none()).and_then(|task| transfer_of(&task.work));
    let Some((volume, id)) = work.and_then(|(volume, id)| Some((cluster.volumes.get(&volume)?, id))) else {
        return Decision::unchanged(cluster, ());
    };
    let mut volume = volume.clone();
    if !volume.is_hidden && (!route.writes() || volume.protection.is_restoring) {
        volume.agenda.transfers.entry(id).or_insert((route, 0));
    }
    volumes::update(cluster, volume, ())
}

/// `new` has the backup's size and options.
pub fn restore(cluster: &Cluster, new: &NewVolume, from: BackupRef, key: Option<KeyId>, format: Format) -> Started {
    let subject = format!("backup {} to volume {}", from.id, new.name);
    if let Some(existing) = cluster.volume_named(&new.name).filter(|it| it.source == Some(Source::Backup(from.id))) {
        let work = Work::Restore { from, to: existing.id };
        return match cluster.tasks.values().rfind(|task| task.work == work) {
            // A recovery has found the volume, and not its task.
            task if existing.protection.is_restoring && task.is_none_or(|task| task.end.is_some()) => {
                start(cluster, Vec::new(), work, subject)
            }
            task => found(cluster, task),
        };
    }
    let prepare = |volume: &mut Volume| {
        (volume.source, volume.format, volume.protection.is_restoring) = (Some(Source::Backup(from.id)), format, true)
    };
    let changes = transfers::create_destination(cluster, new, key, prepare)?.changes;
    start(cluster, changes, Work::Restore { from, to: new.id }, subject)
}

pub fn verify(cluster: &Cluster, backup: BackupRef) -> Started {
    match cluster.running_tasks().find(|task| task.work == Work::Verify(backup)) {
        Some(task) => found(cluster, Some(task)),
        None => start(cluster, Vec::new(), Work::Verify(backup), format!("backup {}", backup.id)),
    }
}

/// What has to go of a task that does not succeed.
pub(super) fn undo(cluster: &Cluster, task: &Task) -> Vec<Change> {
    let Some((volume, id)) = transfer_of(&task.work).and_then(|(volume, id)| Some((cluster.volumes.get(&volume)?, id)))
    else {
        return Vec::new();
    };
    let Work::Backup { of, policy } = &task.work else {
        return if volume.protection.is_restoring { volumes::removal(cluster, volume) } else { Vec::new() };
    };
    let mut volume = volume.clone();
    volume.agenda.transfers.remove(&id);
    let interval = policy.as_ref().and_then(|name| cluster.provisions.backup_policies.get(name)?.retention.interval());
    if let Some((since, interval)) =
        policy.as_ref().and_then(|name| volume.protection.backup_policies.get_mut(name)).zip(interval)
    {
        *since = (*since).min((cluster.now + RETRY_AFTER).saturating_sub(interval));
    }
    let snapshot = cluster.snapshots.get(&SnapshotId(of.id.0)).map(snapshots::deleted);
    snapshot.into_iter().chain([Change::Put(Record::Volume(volume))]).collect()
}

/// After a backup could not be read, the next one of its volume is a full one, and so shares no layer with it.
fn distrust(cluster: &Cluster, work: &Work) -> Option<Change> {
    let (Work::Verify(of) | Work::Restore { from: of, .. }) = work else { return None };
    let base = cluster.snapshots_of(of.volume).find(|it| it.purpose == Purpose::Backup && it.name.is_some());
    base.filter(|_| running_for(cluster, of.volume).is_none()).map(snapshots::deleted)
}

/// `outcome` has the bytes that were moved, or why it has failed.
pub fn end(cluster: &Cluster, task: TaskId, outcome: Result<u64, String>) -> Decision<()> {
    let Some(task) = cluster.tasks.get(&task).filter(|task| task.end.is_none()) else {
        return Decision::unchanged(cluster, ());
    };
    let bytes = match outcome {
        Ok(bytes) => bytes,
        Err(why) => {
            let ended = Change::Put(Record::Task(task.ended(cluster.now, Outcome::Failed, why)));
            let changes = undo(cluster, task).into_iter().chain(distrust(cluster, &task.work)).chain([ended]);
            return Decision::new(cluster, changes.collect(), ());
        }
    };
    let mut batch = Batch::default();
    batch
        .put(Record::Task(Task { tally: Tally { bytes, ..task.tally }, ..task.ended(cluster.now, Outcome::Done, "") }));
    if let Some((volume, id)) =
        transfer_of(&task.work).and_then(|(volume, id)| Some((cluster.volumes.get(&volume)?, id)))
    {
        let mut volume = volume.clone();
        volume.agenda.transfers.remove(&id);
        volume.protection.is_restoring = false;
        batch.put(Record::Volume(volume));
    }
    if let Work::Backup { of, policy } = &task.work {
        if let Some(policy) = policy.as_ref().and_then(|name| cluster.provisions.backup_policies.get(name)) {
            batch.put(Record::BackupPolicy(BackupPolicy { last_backup: Some(cluster.now), ..policy.clone() }));
        }
        for older in other_snapshots(cluster, *of) {
            if !batch.is_full() {
                batch.push(snapshots::deleted(older));
            }
        }
    }
    batch.decide(cluster, ())
}

/// A head knows only how far into the volume it is, so the total is a guess from that.
pub(super) fn outlook(cluster: &Cluster, task: &Task) -> TaskNote {
    let mut note = cluster.memo.task_notes.get(&task.id).cloned().unwrap_or_default();
    if let Some((volume, id)) =
        transfer_of(&task.work).and_then(|(volume, id)| Some((cluster.volumes.get(&volume)?, id)))
    {
        if let TransferState::Waiting(why) = transfers::state(cluster, volume, id) {
            note.waiting_for.get_or_insert(why);
        }
        if let Some(report) = cluster.transfer_report(volume, id) {
            let blocks = volume.size_bytes / u64::from(BLOCK_BYTES);
            let guess =
                (u128::from(report.moved_bytes) * u128::from(blocks)).checked_div(report.next_block.min(blocks).into());
            note.done_bytes = report.moved_bytes;
            note.total_bytes =
                guess.and_then(|bytes| u64::try_from(bytes).ok()).unwrap_or(u64::MAX).min(volume.size_bytes);
        }
    }
    note
}
