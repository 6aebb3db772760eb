//! When a controller looks at its resources.

use std::{sync::Arc, time::Duration};

use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, ready},
    stream,
};
use k8s_openapi::NamespaceResourceScope;
use kube::runtime::{
    Controller,
    controller::{self, Action},
    events::EventType,
    watcher,
};
use tokio::sync::watch;
use tokio_stream::wrappers::WatchStream;

use crate::{
    Result,
    caches::{Cache, Caches},
    context::{Context, Custom},
};

/// For what changes with time alone: deadlines, and the age of certificates.
const REVISIT_AFTER: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_secs(3);
/// For what waits for something that no watch shows.
const POLL_AFTER: Duration = Duration::from_secs(1);
/// Changes that come together are looked at together.
const DEBOUNCE: Duration = Duration::from_millis(100);
const CONCURRENT_OBJECTS: u16 = 8;

impl Context {
    /// Calls `look` after every change, and every second for as long as it returns true. Never returns.
    pub(crate) fn keep<F>(self: &Arc<Self>, look: impl Fn(Arc<Self>) -> F + Send + 'static) -> BoxFuture<'static, ()>
    where
        F: Future<Output = Result<bool>> + Send,
    {
        self.keep_on(self.changes.subscribe(), look)
    }

    /// Likewise, and after every change to a claim.
    pub(crate) fn keep_with_claims<F>(
        self: &Arc<Self>,
        look: impl Fn(Arc<Self>) -> F + Send + 'static,
    ) -> BoxFuture<'static, ()>
    where
        F: Future<Output = Result<bool>> + Send,
    {
        self.keep_on(self.claim_changes.subscribe(), look)
    }

    /// Likewise for each object in a cache.
    pub(crate) fn tend<K: Custom, F>(
        self: &Arc<Self>,
        cache: fn(&Caches) -> &Cache<K>,
        look: fn(Arc<K>, Arc<Self>) -> F,
    ) -> BoxFuture<'static, ()>
    where
        F: Future<Output = Result<bool>> + Send + 'static,
    {
        self.keep_with_claims(move |context| async move {
            let attempt = |object: Arc<K>| {
                let context = context.clone();
                async move {
                    let outcome = look(object.clone(), context.clone()).await;
                    context.tell_of_failure(&*object, &outcome).await;
                    outcome
                }
                .boxed()
            };
            let looks: Vec<_> = cache(&context.caches).select(|_| true).into_iter().map(attempt).collect();
            let outcomes: Vec<_> = stream::iter(looks).buffer_unordered(CONCURRENT_OBJECTS.into()).collect().await;
            outcomes.into_iter().try_fold(false, |any_waits, outcome| Ok(any_waits | outcome?))
        })
    }

    async fn tell_of_failure<T>(&self, object: &impl Custom, outcome: &Result<T>) {
        if let Some(error) = outcome.as_ref().err().filter(|error| !error.is_stale()) {
            self.event(object, EventType::Warning, "ReconcileFailed", &error.to_string()).await;
        }
    }

    fn keep_on<F>(
        self: &Arc<Self>,
        mut more: watch::Receiver<()>,
        look: impl Fn(Arc<Self>) -> F + Send + 'static,
    ) -> BoxFuture<'static, ()>
    where
        F: Future<Output = Result<bool>> + Send,
    {
        let (context, mut changes) = (self.clone(), self.changes.subscribe());
        Box::pin(async move {
            loop {
                changes.mark_unchanged();
                more.mark_unchanged();
                let look = look(context.clone());
                let patience = match look.await {
                    Ok(true) => POLL_AFTER,
                    Ok(false) => REVISIT_AFTER,
                    Err(error) => {
                        if !error.is_stale() {
                            tracing::warn!("{error}");
                        }
                        RETRY_AFTER
                    }
                };
                tokio::select! {
                    () = tokio::time::sleep(patience) => {}
                    _ = changes.changed() => {}
                    _ = more.changed() => {}
                }
                tokio::time::sleep(DEBOUNCE).await;
            }
        })
    }

    /// Never returns.
    pub(crate) fn drive<K, F>(self: &Arc<Self>, reconcile: fn(Arc<K>, Arc<Self>) -> F) -> BoxFuture<'static, ()>
    where
        K: Custom<Scope = NamespaceResourceScope>,
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let attempt = move |object: Arc<K>, context: Arc<Self>| {
            let attempt = async move {
                let outcome = reconcile(object.clone(), context.clone()).await;
                context.tell_of_failure(&*object, &outcome).await;
                outcome.map(|()| Action::requeue(REVISIT_AFTER))
            };
            attempt.boxed()
        };
        // The controller's own debounce would put a resource off for as long as changes keep coming.
        let changes = WatchStream::from_changes(self.changes.subscribe()).then(|()| tokio::time::sleep(DEBOUNCE));
        Controller::new(self.api(), watcher::Config::default())
            .with_config(controller::Config::default().concurrency(CONCURRENT_OBJECTS))
            .reconcile_all_on(changes)
            .run(attempt, |_, _, _| Action::requeue(RETRY_AFTER), self.clone())
            .for_each(|_| ready(()))
            .boxed()
    }
}
