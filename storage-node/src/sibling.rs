//! A reactor other than the first. It listens nowhere, and is passed its connections.

use std::{os::fd::OwnedFd, pin::pin, thread};

use bytes::BytesMut;
use futures_util::future::select;
use tokio::sync::{mpsc, oneshot};
use varve_io::Sibling;
use varve_nvme::Greeting;
use varve_reactor::Reactor;

use crate::{
    NodeError,
    daemon::{Portion, follow, new_target},
    idle::thrifty_reactor,
};

/// A further connection is closed, and whoever dialled tries again.
const MAX_ERRANDS: usize = 1024;

enum Errand {
    Host(OwnedFd, Greeting),
    Peer(OwnedFd, BytesMut),
    HandOver(oneshot::Sender<()>),
}

pub(crate) struct SiblingThread(mpsc::Sender<Errand>);

impl SiblingThread {
    pub(crate) fn spawn(index: usize, portion: Portion, failure: mpsc::Sender<NodeError>) -> Result<Self, NodeError> {
        let (sender, errands) = mpsc::channel(MAX_ERRANDS);
        let run = move || {
            let outcome =
                thrifty_reactor().map_err(NodeError::from).and_then(|it| it.block_on(serve(&it, portion, errands)));
            if let Err(error) = outcome {
                // The first failure ends the node.
                _ = failure.try_send(error);
            }
        };
        thread::Builder::new().name(format!("varve-reactor-{index}")).spawn(run).map_err(NodeError::Thread)?;
        Ok(Self(sender))
    }

    pub(crate) fn for_host(&self) -> Sibling<Greeting> {
        self.entrance(Errand::Host)
    }

    pub(crate) fn for_peer(&self) -> Sibling<BytesMut> {
        self.entrance(Errand::Peer)
    }

    fn entrance<T: 'static>(&self, errand: fn(OwnedFd, T) -> Errand) -> Sibling<T> {
        let errands = self.0.clone();
        Box::new(move |stream, learnt| {
            if !stream.detach().is_ok_and(|socket| errands.try_send(errand(socket, learnt)).is_ok()) {
                tracing::debug!(peer = %stream.peer_address(), "a connection could not be passed to its reactor");
            }
        })
    }

    /// Its devices serve on afterwards, since the other reactors may need them to finish.
    pub(crate) async fn hand_over(&self) {
        let (done, finished) = oneshot::channel();
        _ = self.0.send(Errand::HandOver(done)).await;
        _ = finished.await;
    }
}

async fn serve(reactor: &Reactor, portion: Portion, mut errands: mpsc::Receiver<Errand>) -> Result<(), NodeError> {
    let (agent, target) = (portion.agent.clone(), new_target(reactor, portion.memory_bytes));
    let node = portion.start(reactor, target.clone()).await?;
    let run_errands = async {
        while let Some(errand) = errands.recv().await {
            let admitted = match errand {
                Errand::Host(socket, greeting) => reactor.attach(socket).map(|it| target.admit(it, greeting)),
                Errand::Peer(socket, received) => {
                    reactor.attach(socket).map(|it| node.peer_server().admit(it, received))
                }
                Errand::HandOver(done) => {
                    let node = node.clone();
                    reactor.runtime().spawn(async move {
                        node.hand_over().await;
                        _ = done.send(());
                    });
                    Ok(())
                }
            };
            if let Err(error) = admitted {
                tracing::debug!(%error, "a connection was lost on its way to its reactor");
            }
        }
        Ok(())
    };
    select(pin!(async { Err(follow(&node, &agent).await) }), pin!(run_errands)).await.factor_first().0
}
