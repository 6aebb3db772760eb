//! One node's stream of reports, and of desired states back.
//!
//! A node is online from when its first report has been acted on until its newest session ends.

use std::{convert::Infallible, sync::Arc};

use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};
use tracing::{error, info, warn};
use varve_proto::{
    dial::explain,
    v1::{self, follow_request::Message},
};
use varve_types::{ClusterId, DesiredState, NodeReport};

use crate::{
    decide::desired,
    model::{News, Node, Presence, Stage},
    plane::{Current, Plane, Reach},
};

type Outbox = mpsc::Sender<Result<v1::DesiredState, Status>>;

pub(super) struct Session {
    plane: Arc<Plane>,
    cluster: ClusterId,
    node: Node,
    number: u64,
}

fn replaced(node: &Node) -> Status {
    Status::aborted(format!("another process has connected as node {}", node.name))
}

impl Session {
    pub(super) fn begin(plane: Arc<Plane>, cluster: ClusterId, node: Node, version: String) -> Result<Self, Status> {
        let number = plane.update(|current| {
            let cluster = current.state.cluster_mut(cluster);
            // Of two that greet at once, the one whose addresses are on record gets the session.
            let on_record = cluster.nodes.get(&node.id) == Some(&node);
            let greet = || {
                let presence = cluster.presence_mut(node.id);
                presence.version = version;
                presence.greet()
            };
            (Reach::Nodes, on_record.then(greet))
        });
        Ok(Self { number: number.ok_or_else(|| replaced(&node))?, plane, cluster, node })
    }

    pub(super) fn spawn(
        self,
        requests: Streaming<v1::FollowRequest>,
    ) -> ReceiverStream<Result<v1::DesiredState, Status>> {
        let (outbox, states) = mpsc::channel(1);
        tokio::spawn(async move {
            let Err(reason) = tokio::select! {
                ended = self.take_reports(requests) => ended,
                ended = self.send_states(&outbox) => ended,
            };
            warn!(node = self.node.name, "session ended: {}", explain(&reason));
            self.end().await;
            // It fails only if the node is gone already.
            _ = outbox.send(Err(reason)).await;
        });
        ReceiverStream::new(states)
    }

    /// Fails once a newer session has taken over.
    fn presence<'a>(&self, current: &'a mut Current) -> Result<&'a mut Presence, Status> {
        let presence = current.state.cluster_mut(self.cluster).presence_mut(self.node.id);
        if presence.session == self.number { Ok(presence) } else { Err(replaced(&self.node)) }
    }

    async fn take_reports(&self, mut requests: Streaming<v1::FollowRequest>) -> Result<Infallible, Status> {
        loop {
            let request = requests.message().await?.ok_or_else(|| Status::cancelled("the node hung up"))?;
            match request.message {
                Some(Message::Report(report)) => self.take_report(report.try_into()?).await?,
                Some(Message::Hello(_)) => return Err(Status::invalid_argument("a session has only one hello")),
                // A newer node's kind of message.
                None => {}
            }
        }
    }

    async fn take_report(&self, mut report: NodeReport) -> Result<(), Status> {
        let news = self.plane.update(|current| {
            // A revision that was never issued here, as after a restore of the store, confirms nothing.
            if report.applied_revision > current.revision {
                report.applied_revision = 0;
            }
            let tombstones = |it: &Current| desired::tombstones(&it.state.clusters[&self.cluster], self.node.id);
            let before = tombstones(current);
            match self.presence(current).map(|presence| presence.take_report(report)) {
                news @ Ok(News::Holdings) if tombstones(current) != before => (Reach::Only(vec![self.node.id]), news),
                news @ Ok(News::Demands | News::Devices) => (Reach::Nodes, news),
                news => (Reach::Waiters, news),
            }
        })?;
        if news == News::Devices {
            self.plane.reconcile(self.cluster).await?;
            self.plane.update(|current| match self.presence(current) {
                Ok(presence) if presence.stage != Stage::Online => {
                    presence.stage = Stage::Online;
                    current.note_arrival();
                    info!(node = self.node.name, "online");
                    (Reach::Nodes, ())
                }
                _ => (Reach::Waiters, ()),
            });
        }
        Ok(())
    }

    async fn send_states(&self, outbox: &Outbox) -> Result<Infallible, Status> {
        let mut changes = self.plane.current().watch_node(self.node.id);
        let mut sent = None::<DesiredState>;
        loop {
            // Room comes first, so that a slow node skips states and no queue grows.
            let room = outbox.reserve().await.map_err(|_| Status::cancelled("the node hung up"))?;
            changes.mark_unchanged();
            let (mut state, is_owed, revision) = {
                let mut current = self.plane.current();
                let sent_revision = sent.as_ref().map_or(0, |sent| sent.revision);
                let is_owed = sent_revision < self.presence(&mut current)?.wanted_revision;
                let cluster = &current.state.clusters[&self.cluster];
                (desired::for_node(cluster, self.node.id, sent_revision), is_owed, current.revision)
            };
            if is_owed || sent.as_ref() != Some(&state) {
                state.revision = revision;
                room.send(Ok(v1::DesiredState::new(&state, sent.as_ref())));
                sent = Some(state);
            } else {
                drop(room);
            }
            changes.changed().await.map_err(|_| Status::unavailable("the control plane is stopping"))?;
        }
    }

    async fn end(&self) {
        self.plane.update(|current| (Reach::Nodes, _ = self.presence(current).map(Presence::leave)));
        // Another node may have been waiting to take over a device that was moved to it.
        if let Err(failure) = self.plane.reconcile(self.cluster).await {
            error!("{failure}");
        }
    }
}
