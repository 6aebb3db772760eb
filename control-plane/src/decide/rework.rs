//! The tasks in which a volume's head writes its data anew: flattening a clone, and changing a scheme.

use varve_types::{Layout, Scheme};

use super::tasks::Started;
use super::{Decision, Refusal, batch::Batch, health::head_obstacle, tasks, unfit, volumes};
use crate::model::{Change, Cluster, Outcome, Record, Tally, Task, Volume, Work};

fn running<'a>(cluster: &'a Cluster, work: &Work) -> Option<&'a Task> {
    cluster.running_tasks().find(|task| task.work == *work)
}

fn found(cluster: &Cluster, work: &Work) -> Started {
    tasks::found(cluster, running(cluster, work))
}

fn start(cluster: &Cluster, volume: Volume, work: Work, subject: String) -> Started {
    if cluster.awaited_origin(&volume).is_some() {
        return Err(unfit(&volume, "is still being cloned"));
    }
    if cluster.snapshots_of(volume.id).any(|snapshot| cluster.clone_count(snapshot.id) > 0) {
        return Err(unfit(&volume, "has clones that read its blocks in place: flatten or delete those first"));
    }
    let replaced = running(cluster, &work).map(|old| old.ended(cluster.now, Outcome::Cancelled, "it was reversed"));
    let (task, outcome) = tasks::start(cluster, work, subject)?;
    let records = [Record::Volume(volume), task].into_iter().chain(replaced.map(Record::Task));
    Ok(Decision::new(cluster, records.map(Change::Put).collect(), Some(outcome)))
}

/// The outcome is the task, unless the volume borrows nothing.
pub fn flatten(cluster: &Cluster, name: &str) -> Started {
    let mut volume = volumes::find(cluster, name)?.clone();
    let (work, subject) = (Work::Flatten(volume.id), format!("volume {}", volume.name));
    if volume.origin.is_none() || volume.agenda.is_flattening {
        return found(cluster, &work);
    }
    volume.agenda.is_flattening = true;
    start(cluster, volume, work, subject)
}

/// The outcome is the task, unless all of the volume has that scheme already.
pub fn recode(cluster: &Cluster, name: &str, scheme: Scheme) -> Started {
    let mut volume = volumes::find(cluster, name)?.clone();
    let (work, present) = (Work::Recode(volume.id), volume.layout.scheme);
    if scheme == present {
        return found(cluster, &work);
    }
    if scheme.parity() == 0 || present.parity() == 0 {
        return Err(unfit(&volume, "cannot change to or from a scheme without parity: clone and flatten it instead"));
    }
    if let Some(former) = volume.agenda.former_scheme.filter(|former| *former != scheme) {
        return Err(unfit(&volume, format!("is still changing from {former} to {present}")));
    }
    // Its writes would have to wait for the missing domains.
    let (needed, online) = (scheme.width().into(), cluster.online_domain_count());
    if online < needed {
        return Err(Refusal::TooFewDomains { scheme, needed, present: online });
    }
    volume.layout = Layout { scheme, ..volume.layout };
    volumes::check_room_for_groups(cluster, volume.layout, volume.head)?;
    volume.min_copies = cluster.pools[&volume.pool].min_copies_for(scheme);
    volume.agenda.former_scheme = Some(present);
    let subject = format!("volume {} to {scheme}", volume.name);
    start(cluster, volume, work, subject)
}

/// The bytes that are done and those that are left, as far as the present head knows, and what holds the rest up.
pub(super) fn outlook(cluster: &Cluster, task: &Task, volume: &Volume) -> (u64, u64, Option<String>) {
    let left = cluster.progress_of(volume).map_or(0, |progress| match task.work {
        Work::Flatten(_) => progress.borrowed_bytes,
        _ => progress.miscoded_bytes,
    });
    let done = cluster.head_report(volume).map_or(0, |report| report.stats.cleaner_written_bytes);
    (done, left, head_obstacle(cluster, volume))
}

pub(super) fn steer(cluster: &Cluster, batch: &mut Batch) {
    let mut touched = Vec::new();
    for task in cluster.running_tasks() {
        let (Work::Flatten(id) | Work::Recode(id)) = task.work else { continue };
        if batch.is_full() || touched.contains(&id) {
            continue;
        }
        let Some(stored) = cluster.volumes.get(&id) else {
            batch.put(Record::Task(task.ended(cluster.now, Outcome::Failed, "the volume was deleted")));
            continue;
        };
        let (outcome, note) = match task.work {
            Work::Flatten(_) if stored.origin.is_none() => (Outcome::Done, ""),
            Work::Flatten(_) if stored.is_hidden => (Outcome::Failed, "the volume was deleted"),
            Work::Recode(_) if is_recoded(cluster, stored) => (Outcome::Done, ""),
            _ => continue,
        };
        let mut volume = stored.clone();
        match task.work {
            Work::Flatten(_) => volume.agenda.is_flattening = false,
            _ => volume.agenda.former_scheme = None,
        }
        volume.agenda.is_tidying = true;
        let tally = Tally { bytes: outlook(cluster, task, stored).0, ..task.tally };
        batch.put(Record::Volume(volume));
        batch.put(Record::Task(Task { tally, ..task.ended(cluster.now, outcome, note) }));
        touched.push(id);
    }
}

/// Only the newest epoch counts: after a reversal, an older one speaks of the time before.
fn is_recoded(cluster: &Cluster, volume: &Volume) -> bool {
    cluster.progress_of(volume).is_some_and(|progress| {
        progress.coded_as == Some(volume.layout.scheme)
            && volume.granted.as_ref().is_some_and(|granted| granted.epoch == progress.epoch)
    })
}
