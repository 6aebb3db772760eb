//! Operations. [`engine`] runs them all, and each action only declares its steps.
//!
//! - A step is run again and again until it passes, and any run may be cut short. So each is safe to repeat.
//! - A step that has to wait returns [`Error::Waiting`], as a refusal of the control plane does, and says why.
//! - What decides a stop or a move is asked afresh, and never taken from a copy.

pub(crate) mod catalogue;
mod cluster;
mod control_plane;
mod device;
mod discover;
mod engine;
mod group_restore;
mod maintenance;
pub(crate) mod moves;
mod node;
mod pool;
pub(crate) mod raised;
mod relocation;
mod removal;
pub(crate) mod replication;
mod restore;
mod restored;
mod rolling_restart;
mod storage;
mod target;
mod volume;

use std::{fmt::Debug, sync::Arc};

use futures_util::future::BoxFuture;
use kube::{Resource, ResourceExt, core::object::HasStatus};
use serde::{Serialize, de::DeserializeOwned};
use varve_crds::{
    common::Time,
    ops::{HasProgress, Phase, Progress},
};

use self::target::Target;
pub(crate) use self::{discover::WRITTEN_BY, engine::drive, maintenance::holds_worker};
use crate::{
    Error, Result,
    caches::{Cache, Caches},
    context::Context,
};

/// On the pods that an operation makes, which go when it ends. Its value is the operation's uid.
const OPERATION_LABEL: &str = "varve.io/operation";

/// The deadlines of steps, in seconds.
const BRIEF: i64 = 10 * 60;
/// For a step that waits for redundancy, or moves data. Each sign of progress renews it.
const LONG: i64 = 60 * 60;
/// For one that waits for a person.
const DAY: i64 = 24 * 60 * 60;

pub(crate) trait Operation:
    Resource<DynamicType = ()>
    + HasStatus<Status: HasProgress + Serialize + PartialEq + Clone + Default + Send + Sync>
    + Clone
    + Debug
    + DeserializeOwned
    + Send
    + Sync
    + 'static
{
    fn cache(caches: &Caches) -> &Cache<Self>;
    fn target(&self) -> Target;
    fn plan(&self) -> &'static Plan<Self>;
    fn is_called_off(&self) -> bool;

    /// Whether it is to be aborted and deleted, since nobody has a use for it any more.
    fn is_obsolete(&self, _: &Caches) -> bool {
        false
    }

    fn note_queued(_: &mut Self::Status) {}

    fn note_step(_: &mut Self::Status) {}

    fn progress(&self) -> Progress {
        self.status().map(HasProgress::progress).unwrap_or_default()
    }

    fn has_ended(&self) -> bool {
        self.progress().phase.is_some_and(Phase::is_final)
    }

    /// The step that it is running, if it cannot be stopped there.
    fn binding_step(&self) -> Option<&'static str> {
        let Progress { phase: Some(Phase::Running), step: Some(step), .. } = self.progress() else { return None };
        self.plan().find(&step.state).filter(|step| step.abort == Abort::TooLate).map(|step| step.name)
    }
}

type Work<K, T> = for<'a> fn(&'a mut Run<K>) -> BoxFuture<'a, Result<T>>;

pub(crate) struct Plan<K: Operation> {
    steps: &'static [Step<K>],
    /// Runs after an abort or a failure, however far the operation had got.
    undo: Option<Work<K, ()>>,
}

impl<K: Operation> Plan<K> {
    fn find(&self, name: &str) -> Option<&Step<K>> {
        self.steps.iter().find(|step| step.name == name)
    }
}

struct Step<K: Operation> {
    name: &'static str,
    seconds: i64,
    abort: Abort,
    run: Work<K, Turn>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Abort {
    Allowed,
    TooLate,
}

/// `plan![Name(deadline, abort) => function, ...; undo function]`
macro_rules! plan {
    ($($name:ident($seconds:ident, $abort:ident) => $run:expr),+ $(; undo $undo:expr)?) => {
        super::Plan {
            steps: &[$(super::Step {
                name: stringify!($name),
                seconds: super::$seconds,
                abort: super::Abort::$abort,
                run: |run| Box::pin($run(run)),
            }),+],
            undo: super::plan!(@undo $($undo)?),
        }
    };
    (@undo) => { None };
    (@undo $undo:expr) => { Some(|run| Box::pin($undo(run))) };
}

use plan;

/// How a step has passed.
enum Turn {
    Next,
    To(&'static str),
    /// With what came of it.
    Done(String),
    /// The reason for the operation is gone. It is undone like one that is aborted.
    Moot(String),
}

/// One look at an operation. What is changed in `status` and `progress` is stored afterwards, even after an error.
pub(crate) struct Run<K: Operation> {
    op: K,
    status: K::Status,
    progress: Progress,
    context: Arc<Context>,
}

impl<K: Operation> Run<K> {
    fn uid(&self) -> String {
        self.op.uid().unwrap_or_default()
    }

    /// For which it stops nodes. Withdrawing it undoes no other stop.
    fn reason(&self) -> String {
        storage::reason_of(&self.op)
    }

    fn step(&self) -> &str {
        self.progress.step.as_ref().map_or("", |step| &step.state)
    }

    fn recall(&self, key: &str) -> Option<&str> {
        self.progress.memo.get(key).map(String::as_str)
    }

    fn note(&mut self, key: &str, value: impl ToString) {
        self.progress.memo.insert(key.into(), value.to_string());
    }

    /// Notes how things stand before a step changes them, and waits until that is stored.
    fn note_first(&mut self, key: &str, value: impl ToString) -> Result<()> {
        if self.recall(key).is_some() {
            return Ok(());
        }
        self.note(key, value);
        Err(Error::Waiting("starting".into()))
    }

    /// Renews the step's deadline if `mark` has changed.
    fn advance_to(&mut self, mark: impl ToString) {
        let (mark, plan) = (mark.to_string(), self.op.plan());
        if self.progress.memo.insert("mark".into(), mark.clone()) != Some(mark)
            && let Some(step) = &mut self.progress.step
        {
            step.deadline = plan.find(&step.state).map(|it| Time::in_seconds(it.seconds));
        }
    }
}

fn wait_unless(is_met: bool, why: impl Into<String>) -> Result<()> {
    if is_met { Ok(()) } else { Err(Error::Waiting(why.into())) }
}

fn wait_for(obstacle: Option<String>) -> Result<()> {
    obstacle.map_or(Ok(()), |why| Err(Error::Waiting(why)))
}

fn require(is_met: bool, why: impl Into<String>) -> Result<()> {
    if is_met { Ok(()) } else { Err(Error::Refused(why.into())) }
}

fn missing(kind: &str, name: &str) -> Error {
    Error::Refused(format!("there is no {kind} {name}"))
}
