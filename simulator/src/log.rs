//! The log of one run: each line has the virtual time and the process that wrote it.

use std::{cell::RefCell, fmt, rc::Rc};

use tracing::{Instrument, Span};
use tracing_subscriber::{
    EnvFilter,
    fmt::{format::Writer, time::FormatTime},
};
use varve_io::{LocalFuture, Runtime, Time};

thread_local! {
    static TRUE_TIME: RefCell<Option<Rc<dyn Runtime>>> = const { RefCell::new(None) };
}

/// Sends the log to standard output from now on. `RUST_LOG=debug` adds each command of each host.
pub fn enable() {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("info"));
    let format = tracing_subscriber::fmt().with_timer(VirtualTime).with_ansi(false).with_target(false);
    // A second call changes nothing.
    _ = format.with_env_filter(filter).with_test_writer().try_init();
}

pub(crate) fn follow(clock: Option<Rc<dyn Runtime>>) {
    TRUE_TIME.replace(clock);
}

struct VirtualTime;

impl FormatTime for VirtualTime {
    fn format_time(&self, out: &mut Writer<'_>) -> fmt::Result {
        let now = TRUE_TIME.with_borrow(|clock| clock.as_ref().map(|clock| clock.now())).unwrap_or_default();
        write!(out, "{:11.6}", now.0.as_secs_f64())
    }
}

/// The same runtime, whose tasks log under `name`.
pub(crate) fn labelled(runtime: Rc<dyn Runtime>, name: &str) -> Rc<dyn Runtime> {
    let span = tracing::error_span!(parent: None, "", message = %name);
    if span.is_disabled() { runtime } else { Rc::new(Labelled { runtime, span }) }
}

struct Labelled {
    runtime: Rc<dyn Runtime>,
    span: Span,
}

impl Runtime for Labelled {
    fn now(&self) -> Time {
        self.runtime.now()
    }

    fn sleep_until(&self, deadline: Time) -> LocalFuture<'static, ()> {
        self.runtime.sleep_until(deadline)
    }

    fn spawn_boxed(&self, task: LocalFuture<'static, ()>) {
        self.runtime.spawn(task.instrument(self.span.clone()));
    }

    fn random(&self) -> u64 {
        self.runtime.random()
    }

    fn fill_secret(&self, bytes: &mut [u8]) {
        self.runtime.fill_secret(bytes);
    }
}
