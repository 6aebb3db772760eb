//! The calls that start, follow and stop long work, and how the API shows it.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;
use tonic::Status;
use varve_proto::v1;
use varve_types::{ClusterId, DeviceId};

use crate::{
    decide::{Decision, Ensured, Refusal, tasks},
    model::{Cluster, Outcome, Severity, Task, TaskId, Work},
    plane::Plane,
    steering,
};

/// The longest that one call waits for a task to end.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

pub(super) fn device_id(text: &str) -> Result<DeviceId, Status> {
    text.parse().map_err(|_| Status::invalid_argument("a device id is a UUID, as `varve device list` shows it"))
}

/// For a decision that notes the time.
pub(super) async fn change<T: Send + 'static>(
    plane: &Arc<Plane>,
    cluster: ClusterId,
    decide: impl Fn(&Cluster) -> Result<Decision<T>, Refusal> + Send + Sync + 'static,
) -> Result<T, Status> {
    steering::observe(plane, cluster);
    Ok(plane.change(cluster, decide).await?)
}

pub(super) async fn start<T: Into<Option<Ensured<TaskId>>> + Send + 'static>(
    plane: &Arc<Plane>,
    cluster: ClusterId,
    decide: impl Fn(&Cluster) -> Result<Decision<T>, Refusal> + Send + Sync + 'static,
) -> Result<v1::TaskResponse, Status> {
    plane.settle(cluster, Cluster::is_everyone_online).await;
    let Some(Ensured { id, created }) = change(plane, cluster, decide).await?.into() else {
        return Ok(v1::TaskResponse::default());
    };
    Ok(v1::TaskResponse { task: Some(get(plane, cluster, id, 0).await?), changed: created })
}

pub(super) async fn cancel(plane: &Arc<Plane>, cluster: ClusterId, id: TaskId) -> Result<v1::TaskResponse, Status> {
    let changed = change(plane, cluster, move |cluster| tasks::cancel(cluster, id)).await?;
    Ok(v1::TaskResponse { task: Some(get(plane, cluster, id, 0).await?), changed })
}

pub(super) async fn get(plane: &Plane, cluster: ClusterId, id: TaskId, wait_ms: u32) -> Result<v1::Task, Status> {
    let deadline = Instant::now() + Duration::from_millis(wait_ms.into()).min(LONGEST_WAIT);
    let is_over = |cluster: &Cluster| cluster.tasks.get(&id).is_none_or(|task| task.end.is_some()).then_some(());
    plane.wait_for(cluster, deadline, is_over).await;
    steering::observe(plane, cluster);
    plane.read(cluster, |cluster| Ok(describe(cluster, [tasks::find(cluster, id)?].into_iter()).remove(0)))
}

pub(super) fn describe<'a>(cluster: &'a Cluster, tasks: impl Iterator<Item = &'a Task>) -> Vec<v1::Task> {
    let describe = |(task, progress): (&Task, tasks::Progress)| {
        let state = match task.end.as_ref().map(|end| end.outcome) {
            None if progress.waiting_for.is_some() => v1::TaskState::Waiting,
            None => v1::TaskState::Running,
            Some(Outcome::Done) => v1::TaskState::Done,
            Some(Outcome::Failed) => v1::TaskState::Failed,
            Some(Outcome::Cancelled) => v1::TaskState::Cancelled,
        };
        v1::Task {
            id: task.id.0,
            kind: task.work.kind().into(),
            state: state.into(),
            subject: task.subject.clone(),
            total_bytes: progress.total_bytes,
            done_bytes: progress.done.bytes,
            seconds_left: progress.time_left.map(|left| left.as_secs()),
            reason: task
                .end
                .as_ref()
                .map(|end| end.note.clone())
                .filter(|note| !note.is_empty())
                .or(progress.waiting_for),
            repaired: progress.done.repaired,
            lost: progress.done.lost,
            skipped_devices: if let Work::Scrub { skipped, .. } = task.work { skipped } else { 0 },
            r#move: match task.work {
                Work::Migrate { volume, to, .. } => cluster
                    .nodes
                    .get(&to)
                    .map(|node| v1::task::Move { volume_id: volume.to_string(), to: node.name.clone() }),
                _ => None,
            },
            started_unix_seconds: task.started.as_secs(),
            ended_unix_seconds: task.end.as_ref().map(|end| end.at.as_secs()),
        }
    };
    tasks::progress(cluster, tasks).into_iter().map(describe).collect()
}

pub(super) fn events(cluster: &Cluster) -> Vec<v1::Event> {
    let events = cluster.watch.events.after(0).map(|event| v1::Event {
        number: event.number,
        unix_seconds: event.at.as_secs(),
        severity: match event.severity {
            Severity::Info => v1::Severity::Info,
            Severity::Warning => v1::Severity::Warning,
            Severity::Critical => v1::Severity::Critical,
        }
        .into(),
        kind: event.kind.clone(),
        text: event.text.clone(),
    });
    events.collect()
}
