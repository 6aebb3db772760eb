//! One cluster's loop, which starts whatever is due: tasks, scheduled backups, rounds, pruning and new labels.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use tokio::{task::JoinSet, time::sleep};
use tracing::warn;
use varve_types::{BackupId, ClusterId, VolumeId};

use super::Protector;
use crate::{
    clock::now,
    decide::{backups, health::head_obstacle, orders, replication::send},
    model::{Cluster, TaskId, Work},
};

/// Of each kind at once. Nodes take only a few transfers at a time, so more would only hold snapshots for longer.
const MAX_SCHEDULED_BACKUPS: usize = 16;
const MAX_ROUNDS: usize = 64;
const MAX_UPKEEPS: usize = 2;
/// Changes come in bursts.
const REST: Duration = Duration::from_millis(20);
const RETRY_AFTER: Duration = Duration::from_secs(2);
const UPKEEP_RETRY_AFTER: Duration = Duration::from_secs(30);
/// A volume that is about to be published gets its label from that.
const LABEL_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Job {
    Task(TaskId),
    /// Beginning a scheduled backup.
    Backup(VolumeId),
    Round(VolumeId),
    Upkeep(VolumeId),
}

struct Schedule {
    protector: Arc<Protector>,
    cluster: ClusterId,
    /// Each gives the jobs that it stood for, and how long those rest.
    running: JoinSet<(Vec<Job>, Duration)>,
    /// Those that run have no time.
    busy: BTreeMap<Job, Option<Duration>>,
    /// The volumes that have lacked a label since then.
    unlabelled: (Duration, BTreeSet<VolumeId>),
}

pub(super) async fn run(protector: Arc<Protector>, cluster: ClusterId) {
    let (mut changes, mut asked) = (protector.plane.watch_desired(), protector.archive.asked.subscribe());
    let (running, busy, unlabelled) = Default::default();
    let mut schedule = Schedule { protector: Arc::clone(&protector), cluster, running, busy, unlabelled };
    loop {
        changes.mark_unchanged();
        let due = schedule.start_due().await;
        sleep(REST).await;
        tokio::select! {
            _ = changes.changed() => {}
            _ = asked.changed() => {}
            () = sleep(due.map_or(Duration::MAX, |due| due.saturating_sub(now()))) => {}
            Some(ended) = schedule.running.join_next() => schedule.note(ended.ok()),
        }
        while let Some(ended) = schedule.running.try_join_next() {
            schedule.note(ended.ok());
        }
    }
}

impl Schedule {
    fn note(&mut self, ended: Option<(Vec<Job>, Duration)>) {
        let (jobs, rest) = ended.unwrap_or_default();
        self.busy.extend(jobs.into_iter().map(|job| (job, Some(now() + rest))));
    }

    fn count(&self, is_of_kind: impl Fn(&Job) -> bool) -> usize {
        self.busy.iter().filter(|(job, until)| until.is_none() && is_of_kind(job)).count()
    }

    /// Unless one of the jobs runs or rests. `work` gives how long they rest afterwards.
    fn start<F>(&mut self, jobs: Vec<Job>, work: impl FnOnce(Arc<Protector>, ClusterId) -> F) -> bool
    where
        F: Future<Output = Duration> + Send + 'static,
    {
        let is_free = !jobs.iter().any(|job| self.busy.contains_key(job));
        if is_free {
            self.busy.extend(jobs.iter().map(|job| (*job, None)));
            let work = work(Arc::clone(&self.protector), self.cluster);
            self.running.spawn(async move { (jobs, work.await) });
        }
        is_free
    }

    fn read<T>(&self, read: impl FnOnce(&Cluster) -> T) -> T {
        self.protector.plane.read(self.cluster, read)
    }

    /// Returns when something is next due by time alone.
    async fn start_due(&mut self) -> Option<Duration> {
        let now = now();
        self.busy.retain(|_, until| until.is_none_or(|until| until > now));
        if self.read(Cluster::is_recovering) {
            return None;
        }
        self.start_tasks();
        self.start_upkeeps();
        let due = [self.start_backups(now), self.start_rounds(now), self.relabel(now).await];
        due.into_iter().chain(self.busy.values().copied()).flatten().min()
    }

    fn start_tasks(&mut self) {
        let is_ours = |work: &Work| matches!(work, Work::Backup { .. } | Work::Restore { .. } | Work::Verify(_));
        let tasks: Vec<_> =
            self.read(|it| it.running_tasks().filter(|task| is_ours(&task.work)).map(|task| task.id).collect());
        for task in tasks {
            self.start(vec![Job::Task(task)], |protector, cluster| async move {
                protector.carry_out(cluster, task).await;
                Duration::ZERO
            });
        }
    }

    fn start_upkeeps(&mut self) {
        let room = MAX_UPKEEPS.saturating_sub(self.count(|job| matches!(job, Job::Upkeep(_))));
        let is_free = |volume: VolumeId| !self.busy.contains_key(&Job::Upkeep(volume));
        for volume in self.protector.archive.take_untidy(self.cluster, room, is_free) {
            self.start(vec![Job::Upkeep(volume)], |protector, cluster| async move {
                let Err(error) = protector.tidy(cluster, volume).await else { return Duration::ZERO };
                warn!(%volume, "old backups are not pruned yet: {error}");
                UPKEEP_RETRY_AFTER
            });
        }
    }

    fn start_backups(&mut self, now: Duration) -> Option<Duration> {
        let (mut wanted, running) = self.read(|cluster| {
            let running: BTreeSet<_> = (cluster.running_tasks())
                .filter_map(|task| if let Work::Backup { of, .. } = task.work { Some(of.volume) } else { None })
                .collect();
            let idle = cluster.protected().filter(|it| cluster.provisions.store.is_some() && !running.contains(&it.id));
            let wanted = idle
                .filter_map(|it| backups::next_due(cluster, it).map(|(due, policy)| (due, it.id, policy.to_owned())));
            // One that waits for its head must not keep others from their turn.
            let is_moving =
                |id: &&VolumeId| cluster.volumes.get(id).is_some_and(|it| head_obstacle(cluster, it).is_none());
            (wanted.collect::<Vec<_>>(), running.iter().filter(is_moving).count())
        });
        wanted.sort();
        let mut room = MAX_SCHEDULED_BACKUPS.saturating_sub(running + self.count(|job| matches!(job, Job::Backup(_))));
        for (due, volume, policy) in wanted {
            if due > now || room == 0 {
                return (due > now).then_some(due);
            }
            room -= usize::from(self.start(vec![Job::Backup(volume)], |protector, cluster| async move {
                let id = BackupId::random();
                let begin = move |cluster: &Cluster| backups::begin(cluster, &volume.to_string(), id, Some(&policy));
                let Err(error) = protector.plane.change_if_due(cluster, begin).await else { return Duration::ZERO };
                warn!(%volume, "a scheduled backup cannot begin: {error}");
                UPKEEP_RETRY_AFTER
            }));
        }
        None
    }

    fn start_rounds(&mut self, now: Duration) -> Option<Duration> {
        self.protector.forget_ended_troubles(self.cluster);
        let mut convoys = self.read(send::convoys);
        convoys.sort();
        for (due, volumes) in convoys {
            if due > now
                || self.running.len() >= MAX_ROUNDS && self.count(|job| matches!(job, Job::Round(_))) >= MAX_ROUNDS
            {
                return (due > now).then_some(due);
            }
            self.start(volumes.iter().copied().map(Job::Round).collect(), |protector, cluster| async move {
                if protector.send_round(cluster, volumes).await { REST } else { RETRY_AFTER }
            });
        }
        None
    }

    async fn relabel(&mut self, now: Duration) -> Option<Duration> {
        if self.read(|cluster| cluster.unlabelled.is_empty()) {
            self.unlabelled.1.clear();
            return None;
        }
        let is_ripe = now >= self.unlabelled.0 + LABEL_PATIENCE;
        if is_ripe || self.unlabelled.1.is_empty() {
            let present = self.read(|cluster| cluster.unlabelled.clone());
            let (_, waiting) = std::mem::replace(&mut self.unlabelled, (now, present));
            let relabel = move |cluster: &Cluster| Ok(orders::relabel(cluster, &waiting));
            if let Err(error) = self.protector.plane.change_if_due(self.cluster, relabel).await {
                warn!("closed volumes are not labelled yet: {error}");
            }
        }
        Some(self.unlabelled.0 + LABEL_PATIENCE)
    }
}
