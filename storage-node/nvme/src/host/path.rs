//! One path of a multipath host: the task that keeps it connected, and follows its ANA state and discovery log.

use std::{
    cell::{Cell, RefCell},
    convert::Infallible,
    fmt, io,
    net::SocketAddr,
    pin::pin,
    rc::Rc,
    time::Duration,
};

use futures_util::future::{select, try_join3};
use varve_io::Signal;

use super::{Controller, Error, Options, discovery::Discovery, multipath::Subsystem};

/// Short, since TCP waits ever longer between its attempts to reach a machine that may be back by now.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Between readings of the ANA log. It paces the repeats on a path that says it is accessible and refuses commands.
const RECHECK_INTERVAL: Duration = Duration::from_millis(20);
/// The path's own controller notices a silent target, so the discovery controller can be quiet.
const DISCOVERY_KEEP_ALIVE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PathState {
    /// For the first time.
    Connecting,
    /// The host keeps trying, even after a refusal: a node may not have heard of a new host yet.
    Down(Box<Error>),
    Inaccessible,
    Accessible,
}

impl fmt::Display for PathState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Connecting => f.write_str("does not answer"),
            Self::Down(cause) => write!(f, "is down ({cause})"),
            Self::Inaccessible => f.write_str("is inaccessible"),
            Self::Accessible => f.write_str("is accessible"),
        }
    }
}

pub(super) struct Path {
    address: SocketAddr,
    /// It is `Accessible` or `Inaccessible` only while there is a controller.
    state: RefCell<PathState>,
    controller: RefCell<Option<Rc<Controller>>>,
    /// The ANA log has to be read again.
    stale: Cell<bool>,
    /// The subsystem's paths according to this target, while it is connected.
    listed: RefCell<Vec<SocketAddr>>,
    retired: Cell<bool>,
    /// Notified when `stale` or `retired` is set.
    nudged: Signal,
}

impl Path {
    pub(super) fn start(subsystem: Rc<Subsystem>, address: SocketAddr) -> Rc<Self> {
        let path = Rc::new(Self {
            address,
            state: RefCell::new(PathState::Connecting),
            controller: RefCell::default(),
            stale: Cell::new(false),
            listed: RefCell::default(),
            retired: Cell::new(false),
            nudged: Signal::default(),
        });
        let task = path.clone();
        subsystem.runtime.clone().spawn(async move {
            select(pin!(task.nudged.wait_until(|| task.retired.get())), pin!(task.maintain(&subsystem))).await;
        });
        path
    }

    pub(super) fn state(&self) -> PathState {
        self.state.borrow().clone()
    }

    pub(super) fn listed(&self) -> Vec<SocketAddr> {
        self.listed.borrow().clone()
    }

    pub(super) fn accessible_controller(&self) -> Option<Rc<Controller>> {
        self.controller.borrow().clone().filter(|controller| self.serves_through(controller))
    }

    pub(super) fn serves_through(&self, controller: &Rc<Controller>) -> bool {
        matches!(*self.state.borrow(), PathState::Accessible) && self.has(controller)
    }

    /// After a path error: no command comes this way until the ANA log has been read again.
    pub(super) fn doubt(&self, controller: &Rc<Controller>) {
        if self.serves_through(controller) {
            self.state.replace(PathState::Inaccessible);
            self.recheck();
        }
    }

    /// Closes all connections of `controller`, which may be an earlier one of this path.
    pub(super) fn tear_down(&self, controller: &Rc<Controller>, cause: &Error) {
        controller.close(cause);
        if self.has(controller) {
            self.controller.take();
            self.listed.take();
            self.state.replace(PathState::Down(cause.clone().into()));
        }
    }

    /// Closes the path for good.
    pub(super) fn retire(&self) {
        let controller = self.controller.borrow().clone();
        controller.inspect(|it| self.tear_down(it, &Error::Disconnected(io::ErrorKind::ConnectionAborted)));
        self.retired.set(true);
        self.nudged.notify();
    }

    fn has(&self, controller: &Rc<Controller>) -> bool {
        self.controller.borrow().as_ref().is_some_and(|own| Rc::ptr_eq(own, controller))
    }

    fn recheck(&self) {
        self.stale.set(true);
        self.nudged.notify();
    }

    async fn maintain(&self, subsystem: &Rc<Subsystem>) {
        loop {
            match self.connect(subsystem).await {
                Ok(controller) => {
                    self.controller.replace(Some(controller.clone()));
                    self.stale.set(true);
                    let (notices, states) = (self.follow_notices(&controller), self.follow_ana(subsystem, &controller));
                    let Err(cause) = try_join3(notices, states, self.follow_discovery(subsystem)).await;
                    self.tear_down(&controller, &cause);
                }
                Err(cause) => *self.state.borrow_mut() = PathState::Down(cause.into()),
            }
            subsystem.retire_if_unlisted(self.address);
            subsystem.runtime.sleep(subsystem.persistence.reconnect_delay).await;
        }
    }

    async fn connect(&self, subsystem: &Subsystem) -> Result<Rc<Controller>, Error> {
        let Subsystem { runtime, network, nqn, options, first, .. } = subsystem;
        let attempt = Controller::connect(runtime.clone(), &**network, self.address, nqn, options);
        let controller = runtime.timeout(CONNECT_TIMEOUT, attempt).await.ok_or(Error::TimedOut(CONNECT_TIMEOUT))??;
        let (identity, _) = first.get_or_init(|| (controller.identity().clone(), controller.depth()));
        if controller.identity().nguid != identity.nguid {
            return Err(Error::Unusable("it has another namespace under this name"));
        }
        Ok(Rc::new(controller))
    }

    /// There is always an event request in flight, so this also notices when the controller fails.
    async fn follow_notices(&self, controller: &Controller) -> Result<Infallible, Error> {
        loop {
            controller.next_notice().await?;
            self.recheck();
        }
    }

    async fn follow_ana(&self, subsystem: &Subsystem, controller: &Rc<Controller>) -> Result<Infallible, Error> {
        loop {
            self.nudged.wait_until(|| self.stale.take()).await;
            let accessible = controller.is_accessible().await?;
            if self.has(controller) {
                self.state.replace(if accessible { PathState::Accessible } else { PathState::Inaccessible });
                subsystem.changed.notify();
            }
            subsystem.runtime.sleep(RECHECK_INTERVAL).await;
        }
    }

    /// It never fails: a path is of use without discovery.
    async fn follow_discovery(&self, subsystem: &Rc<Subsystem>) -> Result<Infallible, Error> {
        loop {
            let Err(error) = self.learn_paths(subsystem).await;
            tracing::debug!(address = %self.address, %error, "cannot follow a discovery log");
            subsystem.runtime.sleep(CONNECT_TIMEOUT).await;
        }
    }

    async fn learn_paths(&self, subsystem: &Rc<Subsystem>) -> Result<Infallible, Error> {
        let options = Options { keep_alive: DISCOVERY_KEEP_ALIVE, ..subsystem.options.clone() };
        let discovery = Discovery::open(subsystem.runtime.clone(), &*subsystem.network, self.address, &options).await?;
        loop {
            let ours = discovery.paths().await?.into_iter().filter(|path| path.nqn == subsystem.nqn);
            self.listed.replace(ours.map(|path| path.address).collect());
            subsystem.add_paths(self.listed().into_iter());
            discovery.changed().await?;
        }
    }
}
