//! One namespace over several paths, handled much as Linux's native multipath does.
//!
//! - Commands go to one accessible path, and stay there for as long as it is accessible.
//! - A command that the target may still hold is repeated only after all connections of its controller are closed.
//! - While that path works, a command costs no timer, allocation or wait beyond those of its controller.

use std::{
    cell::{Cell, OnceCell, RefCell},
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    rc::Rc,
    time::Duration,
};

use bytes::Bytes;
use varve_io::{Network, Runtime, Signal, Time};

use super::{
    Controller, Error, Identity, Options,
    admin::nqn_field,
    path::{Path, PathState},
};

/// Further ones, whether given or discovered, are ignored.
const MAX_PATHS: usize = 16;

/// What a host does about paths that fail.
#[derive(Clone, Copy, Debug)]
pub struct Persistence {
    pub reconnect_delay: Duration,
    /// How long a command goes on looking for a path, from when it first finds none or fails on one.
    pub patience: Duration,
}

/// Its connections close when it is dropped.
pub struct Multipath {
    subsystem: Rc<Subsystem>,
}

/// What the commands and the tasks of the paths share.
pub(super) struct Subsystem {
    pub(super) runtime: Rc<dyn Runtime>,
    pub(super) network: Rc<dyn Network>,
    pub(super) nqn: String,
    pub(super) options: Options,
    pub(super) persistence: Persistence,
    /// The identity and depth of the first controller. Later ones must lead to the same namespace.
    pub(super) first: OnceCell<(Identity, usize)>,
    /// Notified when a path's state changes.
    pub(super) changed: Signal,
    paths: RefCell<BTreeMap<SocketAddr, Rc<Path>>>,
    current: RefCell<Option<Route>>,
    switches: Cell<u64>,
}

#[derive(Clone)]
struct Route {
    path: Rc<Path>,
    controller: Rc<Controller>,
}

impl Multipath {
    /// Returns once a path is accessible. The others, and those that the targets' discovery logs name now or later,
    /// are connected in the background.
    pub async fn connect(
        runtime: Rc<dyn Runtime>,
        network: Rc<dyn Network>,
        addresses: &[SocketAddr],
        nqn: &str,
        options: &Options,
        persistence: Persistence,
    ) -> Result<Self, Error> {
        nqn_field(nqn).and(nqn_field(&options.host_nqn))?;
        let deadline = runtime.now() + persistence.patience;
        let subsystem = Rc::new(Subsystem {
            runtime,
            network,
            nqn: nqn.into(),
            options: options.clone(),
            persistence,
            first: OnceCell::new(),
            changed: Signal::default(),
            paths: RefCell::default(),
            current: RefCell::default(),
            switches: Cell::new(0),
        });
        subsystem.add_paths(addresses.iter().copied());
        let multipath = Self { subsystem };
        multipath.subsystem.await_route(deadline).await?;
        Ok(multipath)
    }

    /// As it was when the host first connected.
    pub fn identity(&self) -> &Identity {
        &self.first().0
    }

    /// How many commands the queues of a path hold.
    pub fn depth(&self) -> usize {
        self.first().1
    }

    pub fn paths(&self) -> BTreeMap<SocketAddr, PathState> {
        self.subsystem.states()
    }

    /// How often commands have moved to another controller, on the same path or another.
    pub fn switches(&self) -> u64 {
        self.subsystem.switches.get()
    }

    pub async fn read(&self, offset: u64, len: u32) -> Result<Bytes, Error> {
        self.run(async |controller| controller.read(offset, len).await).await
    }

    pub async fn write(&self, offset: u64, data: Bytes) -> Result<(), Error> {
        self.run(async |controller| controller.write(offset, data.clone()).await).await
    }

    /// Repeats `command` until it has an outcome that is not the fault of a path.
    pub async fn run<T>(&self, command: impl AsyncFn(&Controller) -> Result<T, Error>) -> Result<T, Error> {
        let subsystem = &self.subsystem;
        let mut first_trouble = None;
        let mut deadline = || *first_trouble.get_or_insert_with(|| subsystem.runtime.now()) + self.patience();
        loop {
            let Route { path, controller } = match subsystem.route() {
                Some(route) => route,
                // Boxed, so that the rare wait does not enlarge every command.
                None => Box::pin(subsystem.await_route(deadline())).await?,
            };
            let error = match command(&controller).await {
                Err(error @ Error::Failed { status, .. }) if status.is_path_error() => {
                    path.doubt(&controller);
                    error
                }
                Err(error) if error.ends_connection() => {
                    path.tear_down(&controller, &error);
                    error
                }
                outcome => return outcome,
            };
            if subsystem.runtime.now() >= deadline() {
                return Err(error);
            }
        }
    }

    fn patience(&self) -> Duration {
        self.subsystem.persistence.patience
    }

    fn first(&self) -> &(Identity, usize) {
        self.subsystem.first.get().expect("a path was accessible when the host connected")
    }
}

impl Drop for Multipath {
    fn drop(&mut self) {
        self.subsystem.current.take();
        self.subsystem.paths.take().values().for_each(|path| path.retire());
    }
}

impl Subsystem {
    pub(super) fn add_paths(self: &Rc<Self>, addresses: impl Iterator<Item = SocketAddr>) {
        let mut paths = self.paths.borrow_mut();
        for address in addresses {
            if paths.len() < MAX_PATHS {
                paths.entry(address).or_insert_with(|| Path::start(self.clone(), address));
            }
        }
    }

    /// Gives up a path that is down, if other targets list the subsystem's paths and none lists this one.
    pub(super) fn retire_if_unlisted(&self, address: SocketAddr) {
        let mut paths = self.paths.borrow_mut();
        let listed: BTreeSet<_> = paths.values().flat_map(|path| path.listed()).collect();
        if !listed.is_empty() && !listed.contains(&address) {
            paths.remove(&address).inspect(|path| path.retire());
        }
    }

    fn states(&self) -> BTreeMap<SocketAddr, PathState> {
        self.paths.borrow().iter().map(|(address, path)| (*address, path.state())).collect()
    }

    fn route(&self) -> Option<Route> {
        let mut current = self.current.borrow_mut();
        if let Some(route) = current.as_ref().filter(|route| route.path.serves_through(&route.controller)) {
            return Some(route.clone());
        }
        let route = |path: &Rc<Path>| Some(Route { controller: path.accessible_controller()?, path: path.clone() });
        let route = self.paths.borrow().values().find_map(route)?;
        if current.replace(route.clone()).is_some_and(|old| !Rc::ptr_eq(&old.controller, &route.controller)) {
            self.switches.update(|switches| switches + 1);
        }
        Some(route)
    }

    async fn await_route(&self, deadline: Time) -> Result<Route, Error> {
        let route = self.runtime.timeout(deadline - self.runtime.now(), self.changed.wait_for(|| self.route())).await;
        route.ok_or_else(|| Error::NoPath { patience: self.persistence.patience, paths: self.states() })
    }
}
