//! The life of every operation: its turn, its steps, its end.
//!
//! - A step is stored before it runs, and runs only for a fresh copy of the operation. So no earlier step runs again.
//! - The decision to end early is stored before anything is undone, and is never taken back.
//! - The finalizer stays from before the lock is taken until after it is given up.

use std::sync::Arc;

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    ResourceExt,
    api::{DeleteParams, DynamicObject, ListParams},
    runtime::events::EventType,
};
use serde_json::json;
use tonic::Code;
use varve_crds::{
    common::{self, Time},
    ops::{HasProgress, Phase},
};
use varve_proto::names::one_line;

use super::{
    Abort, OPERATION_LABEL, Operation, Run, Step, Turn,
    target::{Found, Target},
};
use crate::{
    Error, Result,
    context::{Context, FINALIZER, is_held, is_past},
};

const CONCURRENT_OPERATIONS: usize = 8;

// Keys of the memo.
/// Its resource version when it was created. Times of creation are in whole seconds, and so do not give an order.
const ARRIVAL: &str = "arrival";
/// Why it ends early, under the key that says how.
const ABORTING: &str = "aborting";
const FAILING: &str = "failing";
const OVERDUE: &str = "overdue";

const TOO_LATE: &str = "the abort arrived too late";

/// Runs all operations of a kind. Never returns.
pub(crate) fn drive<K: Operation>(context: &Arc<Context>) -> BoxFuture<'static, ()> {
    context.keep(|context| async move {
        let needs_a_look = |op: &K| !op.has_ended() || is_held(op) || op.is_obsolete(&context.caches);
        let ops = K::cache(&context.caches).select(needs_a_look);
        let looks: Vec<_> = ops.iter().map(|op| look(op.clone(), context.clone()).boxed()).collect();
        stream::iter(looks).buffer_unordered(CONCURRENT_OPERATIONS).count().await;
        Ok(!ops.is_empty())
    })
}

async fn look<K: Operation>(op: Arc<K>, context: Arc<Context>) {
    let outcome = async {
        let is_queued = op.progress().phase == Some(Phase::Pending)
            && !wants_out(&*op, &context)
            && ahead_of(&*op, &context).is_some_and(|other| op.progress().message == Some(queued_behind(&other)));
        if is_queued {
            return Ok(());
        }
        let Some(fresh) = context.api_of(&*op).get_opt(&op.name_any()).await? else { return Ok(()) };
        Run::<K>::new(parse(fresh)?, context.clone()).look().await
    };
    if let Err(error) = outcome.await
        && !Error::is_stale(&error)
    {
        tracing::warn!(kind = %K::kind(&()), name = op.name_any(), "{error}");
    }
}

fn parse<K: Operation>(object: DynamicObject) -> Result<K> {
    object.try_parse().map_err(|error| Error::Waiting(format!("the operation cannot be read: {error}")))
}

fn wants_out(op: &impl Operation, context: &Context) -> bool {
    op.is_called_off() || op.meta().deletion_timestamp.is_some() || op.is_obsolete(&context.caches)
}

fn place_in_queue<K: Operation>(op: &K) -> impl Ord + use<K> {
    let mut progress = op.progress();
    let arrival = progress.memo.remove(ARRIVAL).or(op.resource_version()).and_then(|it| it.parse::<u64>().ok());
    (progress.phase != Some(Phase::Running), op.creation_timestamp(), arrival, op.name_any())
}

/// The first of those that come before it. The watch delivers them in order, so none is missing.
fn ahead_of<K: Operation>(op: &K, context: &Context) -> Option<String> {
    let (target, own) = (op.target(), place_in_queue(op));
    let is_ahead =
        |it: &K| it.target() == target && it.uid() != op.uid() && !it.has_ended() && place_in_queue(it) < own;
    K::cache(&context.caches).select(is_ahead).iter().min_by_key(|it| place_in_queue(&***it)).map(|it| it.name_any())
}

fn queued_behind(other: &str) -> String {
    format!("waiting for the operation {other}")
}

/// Whether trying again cannot help.
fn is_hopeless(error: &Error) -> bool {
    match error {
        Error::Refused(_) => true,
        Error::ControlPlane(status) => matches!(status.code(), Code::NotFound | Code::InvalidArgument),
        other => other.is_invalid(),
    }
}

impl<K: Operation> Run<K> {
    fn new(op: K, context: Arc<Context>) -> Self {
        Self { status: op.status().cloned().unwrap_or_default(), progress: op.progress(), op, context }
    }

    async fn look(&mut self) -> Result<()> {
        if self.progress.phase.is_none() {
            self.progress.phase = Some(Phase::Pending);
            self.note(ARRIVAL, self.op.resource_version().unwrap_or_default());
            self.save().await?;
        }
        if !self.op.has_ended() && !is_held(&self.op) && self.op.meta().deletion_timestamp.is_none() {
            self.set_finalizers([self.op.finalizers(), &[FINALIZER.into()]].concat()).await?;
        }
        if self.progress.phase == Some(Phase::Pending) {
            self.await_turn().await?;
        }
        if self.progress.phase == Some(Phase::Running) && self.early_end().is_none() {
            self.take_step().await?;
        }
        if self.progress.phase == Some(Phase::Running)
            && let Some((phase, why)) = self.early_end()
        {
            self.undo(phase, why).await?;
        }
        if self.op.has_ended() { self.wind_up().await } else { Ok(()) }
    }

    async fn await_turn(&mut self) -> Result<()> {
        let (context, name) = (self.context.clone(), self.op.name_any());
        if wants_out(&self.op, &context) {
            return self.end(Phase::Aborted, "it was aborted before it began".into()).await;
        }
        if let Some(other) = ahead_of(&self.op, &context) {
            return self.queue_behind(&other).await;
        }
        match self.op.target().find(&context).await? {
            Found::Missing(target) => return self.end(Phase::Failed, format!("there is no {target}")).await,
            Found::Lock(lock) if lock.holder() != Some(&name) => {
                // A lock that names no running operation was left by one that was deleted by force.
                if let Some(holder) = lock.holder()
                    && let Some(other) = context.api_of(&self.op).get_opt(holder).await?
                    && parse::<K>(other)?.progress().phase == Some(Phase::Running)
                {
                    return self.queue_behind(holder).await;
                }
                lock.give_to(Some(&name)).await?;
            }
            Found::Lock(_) | Found::Unlocked => {}
        }
        (self.progress.phase, self.progress.started_at) = (Some(Phase::Running), Some(Time::now()));
        self.enter(&self.op.plan().steps[0]);
        self.save().await?;
        self.tell(EventType::Normal, "OperationStarted", "it has begun").await;
        Ok(())
    }

    async fn queue_behind(&mut self, other: &str) -> Result<()> {
        let message = queued_behind(other);
        let is_news = self.progress.message.replace(message.clone()).is_none();
        K::note_queued(&mut self.status);
        self.save().await?;
        if is_news {
            self.tell(EventType::Normal, "OperationQueued", &message).await;
        }
        Ok(())
    }

    fn enter(&mut self, step: &Step<K>) {
        self.progress.step =
            Some(common::Step { state: step.name.into(), deadline: Some(Time::in_seconds(step.seconds)) });
        self.progress.message = None;
    }

    async fn take_step(&mut self) -> Result<()> {
        let (plan, wants_out) = (self.op.plan(), wants_out(&self.op, &self.context));
        let Some(index) = plan.steps.iter().position(|step| step.name == self.step()) else {
            self.note(FAILING, format!("this release has no step {:?} for that action", self.step()));
            return self.save().await;
        };
        let step = &plan.steps[index];
        let with_notice = |text: String| if wants_out { format!("{TOO_LATE}; {text}") } else { text };
        if wants_out && step.abort == Abort::Allowed {
            self.note(ABORTING, format!("it was aborted in step {}", step.name));
        } else if is_past(self.progress.step.as_ref().and_then(|step| step.deadline)) {
            let why = self.progress.message.as_ref().map(|why| format!(": {why}")).unwrap_or_default();
            self.note(OVERDUE, one_line(&format!("step {} has passed its deadline{why}", step.name)));
        } else {
            if wants_out && !self.progress.message.as_ref().is_some_and(|it| it.starts_with(TOO_LATE)) {
                self.progress.message = Some(with_notice(format!("step {} cannot be undone", step.name)));
                self.save().await?;
            }
            match (step.run)(self).await {
                Ok(Turn::Next) => self.enter(&plan.steps[index + 1]),
                Ok(Turn::To(name)) => self.enter(plan.find(name).expect("a step leads to one of its own plan")),
                Ok(Turn::Done(text)) => return self.end(Phase::Succeeded, with_notice(text)).await,
                Ok(Turn::Moot(why)) => self.note(ABORTING, why),
                Err(error) if error.is_stale() => {}
                Err(error) if is_hopeless(&error) => self.note(FAILING, one_line(&error.to_string())),
                Err(error) => self.progress.message = Some(one_line(&with_notice(error.to_string()))),
            }
        }
        self.save().await
    }

    fn early_end(&self) -> Option<(Phase, String)> {
        let ends = [(ABORTING, Phase::Aborted), (FAILING, Phase::Failed), (OVERDUE, Phase::Failed)];
        ends.into_iter().find_map(|(key, phase)| Some((phase, self.recall(key)?.to_owned())))
    }

    /// It has no deadline: giving up could leave a node stopped with no record of why.
    async fn undo(&mut self, phase: Phase, why: String) -> Result<()> {
        let outcome = match self.op.plan().undo {
            Some(undo) => undo(self).await,
            None => Ok(()),
        };
        match outcome {
            Err(error) if !is_hopeless(&error) => {
                self.progress.message = Some(one_line(&format!("{why}; undoing it: {error}")));
                self.save().await
            }
            // What there was to undo is gone.
            Err(crate::Error::ControlPlane(status)) if status.code() == tonic::Code::NotFound => {
                self.end(phase, why).await
            }
            Err(error) => self.end(phase, format!("{why}; it could not be undone: {error}")).await,
            Ok(()) => self.end(phase, why).await,
        }
    }

    async fn end(&mut self, phase: Phase, message: String) -> Result<()> {
        (self.progress.phase, self.progress.message) = (Some(phase), Some(one_line(&message)));
        self.progress.completed_at = Some(Time::now());
        self.progress.step.iter_mut().for_each(|step| step.deadline = None);
        self.progress.memo.retain(|key, _| key == OVERDUE);
        self.save().await
    }

    async fn wind_up(&mut self) -> Result<()> {
        let (context, name) = (self.context.clone(), self.op.name_any());
        if is_held(&self.op) {
            if let Found::Lock(lock) = self.op.target().find(&context).await?
                && lock.holder() == Some(&name)
            {
                lock.give_to(None).await?;
            }
            let (pods, own) = (context.api::<Pod>(), format!("{OPERATION_LABEL}={}", self.uid()));
            for pod in pods.list_metadata(&ListParams::default().labels(&own)).await? {
                pods.delete_opt(&pod.name_any(), &DeleteParams::default()).await?;
            }
            let message = self.progress.message.clone().unwrap_or_default();
            if self.recall(OVERDUE).is_some() {
                self.tell(EventType::Warning, "StepDeadlineExceeded", &message).await;
            }
            let (type_, reason) = match self.progress.phase {
                Some(Phase::Succeeded) => (EventType::Normal, "OperationSucceeded"),
                Some(Phase::Aborted) => (EventType::Normal, "OperationAborted"),
                _ => (EventType::Warning, "OperationFailed"),
            };
            self.tell(type_, reason, &message).await;
            self.set_finalizers(self.op.finalizers().iter().filter(|it| *it != FINALIZER).cloned().collect()).await?;
        }
        if self.op.is_obsolete(&context.caches) {
            context.api_of(&self.op).delete_opt(&name, &DeleteParams::default()).await?;
        }
        Ok(())
    }

    async fn tell(&self, type_: EventType, reason: &str, note: &str) {
        let context = &self.context;
        context.event(&self.op, type_, reason, note).await;
        if let Target::Node(node) = self.op.target()
            && let Some(node) = context.caches.nodes.get(&node)
        {
            context.event_about(&*node, &self.op, type_, reason, &format!("{}: {note}", self.op.name_any())).await;
        }
    }

    /// It fails if the operation has changed, as by an abort.
    async fn save(&mut self) -> Result<()> {
        self.progress.observed_generation = self.op.meta().generation;
        self.status.set_progress(self.progress.clone());
        K::note_step(&mut self.status);
        if self.op.status() != Some(&self.status) {
            self.op = parse(self.context.write_status(&self.op, &json!(self.status)).await?)?;
        }
        Ok(())
    }

    async fn set_finalizers(&mut self, finalizers: Vec<String>) -> Result<()> {
        self.op = parse(self.context.set_finalizers(&self.op, finalizers).await?)?;
        Ok(())
    }
}
