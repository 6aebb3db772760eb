//! Heading one volume: open it, serve it for as long as it has hosts, close it, and start again after a failure.

use std::{
    cell::{Cell, RefCell},
    pin::pin,
    rc::Rc,
    time::Duration,
};

use futures_util::future::{Either, select};
use varve_io::Signal;
use varve_nvme::Target;
use varve_types::{HeadReport, HeadState, VolumeAssignment, VolumeSpec};
use varve_volume::Volume;

use crate::node::Node;

const FIRST_RETRY: Duration = Duration::from_millis(100);
/// Each attempt uses up an epoch and a write at the control plane.
const LONGEST_RETRY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Wanted {
    Served,
    Closed,
    /// It has moved, or is closed or deleted.
    NotHere,
}

pub(crate) struct Headship {
    nqn: String,
    spec: Cell<VolumeSpec>,
    wanted: Cell<Wanted>,
    changed: Signal,
    /// `None` once it is closed.
    state: RefCell<Option<HeadState>>,
    volume: RefCell<Option<Rc<Volume>>>,
}

impl Headship {
    pub(crate) fn start(node: &Rc<Node>, assignment: &VolumeAssignment) -> Rc<Self> {
        let headship = Rc::new(Self {
            nqn: assignment.nqn.clone(),
            spec: Cell::new(assignment.spec),
            wanted: Cell::new(Wanted::NotHere),
            changed: Signal::default(),
            state: RefCell::default(),
            volume: RefCell::default(),
        });
        node.runtime.spawn(headship.clone().run(node.clone()));
        headship
    }

    pub(crate) fn assign(&self, assignment: Option<&VolumeAssignment>) {
        self.wanted.set(match assignment {
            Some(assignment) if assignment.hosts.is_empty() => Wanted::Closed,
            Some(_) => Wanted::Served,
            None => Wanted::NotHere,
        });
        if let Some(VolumeAssignment { spec, .. }) = assignment {
            self.spec.set(*spec);
            self.volume.borrow().iter().for_each(|volume| volume.grow(spec.size_bytes));
        }
        self.changed.notify();
    }

    /// Also tells the target how much of the volume is in use.
    pub(crate) fn report(&self, target: &Target) -> Option<HeadReport> {
        let stats = self.volume.borrow().as_ref().map(|volume| volume.stats());
        stats.inspect(|stats| target.set_usage(&self.nqn, stats.live_bytes));
        Some(HeadReport {
            volume: self.spec.get().id,
            state: self.state.borrow().clone()?,
            stats: stats.unwrap_or_default(),
        })
    }

    fn enter(&self, node: &Rc<Node>, state: Option<HeadState>) {
        self.state.replace(state);
        node.report_soon();
    }

    async fn until(&self, condition: impl Fn(Wanted) -> bool) {
        self.changed.wait_until(|| condition(self.wanted.get())).await;
    }

    async fn run(self: Rc<Self>, node: Rc<Node>) {
        let (mut waiting_for, mut pause) = (String::new(), FIRST_RETRY);
        while self.wanted.get() != Wanted::NotHere {
            self.enter(&node, Some(HeadState::Opening { waiting_for: waiting_for.clone() }));
            let opening = pin!(Volume::open(&node.resources, &*node.control, self.spec.get()));
            match select(opening, pin!(self.until(|wanted| wanted == Wanted::NotHere))).await {
                Either::Left((Ok(volume), _)) => {
                    (waiting_for, pause) = (String::new(), FIRST_RETRY);
                    self.serve(&node, Rc::new(volume)).await;
                }
                Either::Left((Err(error), _)) => {
                    if std::mem::replace(&mut waiting_for, error.to_string()).is_empty() {
                        tracing::warn!(volume = %self.spec.get().id, %error, "a volume cannot be opened yet");
                    }
                    self.enter(&node, Some(HeadState::Opening { waiting_for: waiting_for.clone() }));
                    node.runtime.sleep(pause).await;
                    pause = (pause * 2).min(LONGEST_RETRY);
                }
                Either::Right(_) => {}
            }
        }
        node.headships.borrow_mut().remove(&self.spec.get().id);
        node.report_soon();
    }

    async fn serve(&self, node: &Rc<Node>, volume: Rc<Volume>) {
        let (id, epoch) = (self.spec.get().id, volume.epoch());
        volume.grow(self.spec.get().size_bytes);
        self.volume.replace(Some(volume.clone()));
        if self.wanted.get() == Wanted::Served {
            tracing::info!(volume = %id, %epoch, "serving a volume");
            node.target.set_device(&self.nqn, Some(volume.clone()));
            self.enter(node, Some(HeadState::Serving { epoch }));
            let unwanted = pin!(self.until(|wanted| wanted != Wanted::Served));
            if let Either::Left((why, _)) = select(pin!(volume.stopped()), unwanted).await {
                tracing::warn!(volume = %id, %epoch, %why, "a volume has stopped");
            }
            node.target.set_device(&self.nqn, None);
        }
        let mut closed = false;
        if self.wanted.get() == Wanted::Closed {
            self.enter(node, Some(HeadState::Closing));
            let outcome = volume.close(&*node.control).await;
            closed =
                outcome.inspect_err(|error| tracing::warn!(volume = %id, %error, "a volume was not closed")).is_ok();
        }
        self.volume.take();
        drop(volume);
        if closed {
            tracing::info!(volume = %id, %epoch, "closed a volume");
            self.enter(node, None);
            // The assignment that asked for this is stale now, and must not open the volume again.
            self.until(|wanted| wanted != Wanted::Closed).await;
        }
    }
}
