//! A node's end of its session, in place of `varve-agent`, whose redialling and deadlines it copies.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    sync::Arc,
};

use varve_control_plane::model;
use varve_io::{LocalFuture, Network, Runtime, Signal};
use varve_journal::Authority;
use varve_node::Control;
use varve_types::timing::{CALL_DEADLINE, FIRST_PAUSE, LONGEST_PAUSE};
use varve_types::{
    Activation, AuthorityError, DesiredState, DeviceId, Epoch, EpochGrant, NodeReport, SurveyPage, VolumeId,
};

use crate::{
    channel::Sender,
    plane::{self, Answer, Call, ControlPlane, ToNode, ToPlane},
};

pub(crate) struct Agent {
    runtime: Rc<dyn Runtime>,
    /// Set from a session's first desired state to its end.
    session: RefCell<Option<Rc<Sender<ToPlane>>>>,
    report: RefCell<Option<NodeReport>>,
    /// The newest state, until the node takes it.
    desired: RefCell<Option<Arc<DesiredState>>>,
    next_call: Cell<u64>,
    /// The calls that are under way, and their answers once they have come.
    calls: RefCell<BTreeMap<u64, Option<Answer>>>,
    changed: Signal,
}

impl Agent {
    pub(crate) fn start(
        runtime: Rc<dyn Runtime>,
        network: Rc<dyn Network>,
        plane: Rc<ControlPlane>,
        hello: model::Node,
    ) -> Rc<Self> {
        let (session, report, desired, next_call, calls, changed) = Default::default();
        let agent = Rc::new(Self { runtime, session, report, desired, next_call, calls, changed });
        let this = agent.clone();
        agent.runtime.spawn(async move {
            let mut pause = FIRST_PAUSE;
            loop {
                this.follow(&*network, &plane, hello.clone()).await;
                if this.session.take().is_some() {
                    pause = FIRST_PAUSE;
                }
                this.calls.borrow_mut().retain(|_, answer| answer.is_some());
                this.changed.notify();
                this.runtime.sleep(pause).await;
                pause = LONGEST_PAUSE.min(pause * 2);
            }
        });
        agent
    }

    pub(crate) async fn next_state(&self) -> Arc<DesiredState> {
        self.changed.wait_for(|| self.desired.take()).await
    }

    async fn follow(&self, network: &dyn Network, plane: &ControlPlane, hello: model::Node) -> Option<()> {
        let (sender, mut receiver) = plane.exchange.dial(&self.runtime, network, plane::ADDRESS).await?;
        let sender = Rc::new(sender);
        sender.send(ToPlane::Hello(hello));
        loop {
            match receiver.next().await? {
                ToNode::State(state) => {
                    self.desired.replace(Some(state));
                    if self.session.replace(Some(sender.clone())).is_none() {
                        self.report.borrow().iter().for_each(|report| sender.send(ToPlane::Report(report.clone())));
                    }
                }
                ToNode::Answer(id, answer) => {
                    self.calls.borrow_mut().entry(id).and_modify(|slot| *slot = Some(answer));
                }
            }
            self.changed.notify();
        }
    }

    async fn call(&self, call: Call) -> Answer {
        let id = self.next_call.replace(self.next_call.get() + 1);
        let exchange = async {
            self.changed.wait_for(|| self.session.borrow().clone()).await.send(ToPlane::Call(id, call));
            self.calls.borrow_mut().insert(id, None);
            self.changed.wait_until(|| self.calls.borrow().get(&id).is_none_or(Option::is_some)).await;
        };
        self.runtime.timeout(CALL_DEADLINE, exchange).await;
        let answer = self.calls.borrow_mut().remove(&id).flatten();
        answer.unwrap_or_else(|| Err(AuthorityError::Unreachable("the call timed out or its session ended".into())))
    }
}

impl Control for Agent {
    fn report(&self, report: NodeReport) {
        if self.report.borrow().as_ref() != Some(&report) {
            self.session.borrow().iter().for_each(|session| session.send(ToPlane::Report(report.clone())));
            self.report.replace(Some(report));
        }
    }

    fn tell(&self, page: SurveyPage) -> LocalFuture<'_, Result<(), AuthorityError>> {
        Box::pin(async move { self.call(Call::Tell(page)).await.map(drop) })
    }
}

impl Authority for Agent {
    fn grant_epoch(&self, volume: VolumeId, avoid: &[DeviceId]) -> LocalFuture<'_, Result<EpochGrant, AuthorityError>> {
        let call = Call::Grant { volume, avoid: avoid.to_vec() };
        Box::pin(async { Ok(self.call(call).await?.expect("a grant is answered with one")) })
    }

    fn activate(&self, activation: Activation) -> LocalFuture<'_, Result<(), AuthorityError>> {
        Box::pin(async move { self.call(Call::Activate(activation)).await.map(drop) })
    }

    fn close(&self, volume: VolumeId, epoch: Epoch, root: Vec<u8>) -> LocalFuture<'_, Result<(), AuthorityError>> {
        Box::pin(async move { self.call(Call::Close { volume, epoch, root }).await.map(drop) })
    }
}
