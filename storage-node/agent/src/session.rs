//! Keeps one session with the control plane up, for ever, with whichever replica leads.

use std::{convert::Infallible, future, ops::ControlFlow, sync::Arc, time::Duration};

use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep, timeout},
};
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use tonic::{
    Code, Status, Streaming,
    transport::{Channel, Endpoint},
};
use tracing::{info, warn};
use varve_proto::{
    ConvertError,
    dial::{Directory, explain},
    leader,
    limits::MAX_RESPONSE_BYTES,
    v1::{self, follow_request::Message, node_service_client::NodeServiceClient},
};
use varve_types::timing::{FIRST_PAUSE, LONGEST_PAUSE};
use varve_types::{DesiredState, NodeReport};

use crate::replace_if_different;

pub(crate) type Client = NodeServiceClient<Channel>;

/// Two processes with one name take the session from each other. This keeps them from spinning.
const PAUSE_WHEN_REPLACED: Duration = Duration::from_secs(5);
/// A search that has lasted this long begins again, with the certificate as it is by then.
const REREAD_AFTER: Duration = Duration::from_secs(10);
/// A control plane that answers pings and sends no state is dialled afresh.
const GREETING_DEADLINE: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
enum Ended {
    #[error("{}", explain(.0))]
    Status(#[from] Status),
    #[error("it sent an unreadable state: {0}")]
    Unreadable(#[from] ConvertError),
    #[error("it sent no state")]
    Silent,
    #[error("it ended the session")]
    Closed,
}

pub(crate) struct Dialer {
    pub(crate) directory: Directory,
    pub(crate) hello: v1::Hello,
    pub(crate) reports: watch::Receiver<Option<NodeReport>>,
    pub(crate) desired: watch::Sender<Option<Arc<DesiredState>>>,
    pub(crate) client: watch::Sender<Option<Client>>,
}

impl Dialer {
    /// Returns when the last agent is dropped.
    pub(crate) async fn run(self, endpoints: Vec<Endpoint>) {
        let mut reports = self.reports.clone();
        tokio::select! {
            never = self.redial(endpoints) => match never {},
            () = async { while reports.changed().await.is_ok() {} } => {}
        }
    }

    async fn redial(&self, mut endpoints: Vec<Endpoint>) -> Infallible {
        let mut pause = FIRST_PAUSE;
        let mut logged = vec![String::new(); endpoints.len()];
        loop {
            // While a certificate is being replaced, the last one that could be read does.
            endpoints = self.directory.endpoints().unwrap_or(endpoints);
            let began = Instant::now();
            let found = leader::find(&endpoints, |index, miss| {
                log_once(&endpoints[index], &mut logged[index], &miss);
                if began.elapsed() < REREAD_AFTER { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            });
            let Ok((leader, channel)) = found.await else { continue };
            let Err(ended) = self.session(&endpoints[leader], channel).await;
            if self.client.send_replace(None).is_some() {
                pause = FIRST_PAUSE;
                logged[leader].clear();
            }
            log_once(&endpoints[leader], &mut logged[leader], &ended);
            if matches!(ended, Ended::Status(status) if status.code() == Code::Aborted) {
                sleep(PAUSE_WHEN_REPLACED).await;
            }
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    async fn session(&self, endpoint: &Endpoint, channel: Channel) -> Result<Infallible, Ended> {
        let mut client = Client::new(channel).max_decoding_message_size(MAX_RESPONSE_BYTES);
        let (outbox, reports) = mpsc::channel(1);
        let requests = tokio_stream::once(Message::Hello(self.hello.clone()))
            .chain(ReceiverStream::new(reports))
            .map(|message| v1::FollowRequest { message: Some(message) });
        let greeting = async {
            let mut states = client.follow(requests).await?.into_inner();
            next_state(&mut states, None).await.map(|first| (states, first))
        };
        let (states, first) = timeout(GREETING_DEADLINE, greeting).await.map_err(|_| Ended::Silent)??;
        info!("connected to the control plane at {}", endpoint.uri());
        self.client.send_replace(Some(client));
        tokio::select! {
            ended = self.follow(states, first) => ended,
            never = self.send_reports(outbox) => match never {},
        }
    }

    /// A session's first state is taken whatever its revision: the store may have been restored from a copy.
    async fn follow(&self, mut states: Streaming<v1::DesiredState>, first: DesiredState) -> Result<Infallible, Ended> {
        let mut state = Arc::new(first);
        loop {
            let newest = state.revision;
            self.desired.send_if_modified(|last| replace_if_different(last, Arc::clone(&state)));
            while state.revision <= newest {
                state = Arc::new(next_state(&mut states, Some(&state)).await?);
            }
        }
    }

    async fn send_reports(&self, outbox: mpsc::Sender<Message>) -> Infallible {
        let mut reports = self.reports.clone();
        reports.mark_changed();
        while reports.changed().await.is_ok() {
            // Room comes first, so that what is sent is the latest.
            let Ok(room) = outbox.reserve().await else { break };
            if let Some(report) = &*reports.borrow_and_update() {
                room.send(Message::Report(report.into()));
            }
        }
        // The other direction tells why the session ended.
        future::pending().await
    }
}

async fn next_state(
    states: &mut Streaming<v1::DesiredState>,
    before: Option<&DesiredState>,
) -> Result<DesiredState, Ended> {
    Ok(states.message().await?.ok_or(Ended::Closed)?.read(before)?)
}

fn log_once(endpoint: &Endpoint, logged: &mut String, reason: &impl ToString) {
    let reason = reason.to_string();
    if *logged != reason {
        warn!("no session with the control plane at {}: {reason}; redialling", endpoint.uri());
        *logged = reason;
    }
}
