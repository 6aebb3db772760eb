//! Getting one batch onto w members.

use std::{collections::VecDeque, time::Duration};

use futures_util::{
    FutureExt, StreamExt,
    future::{Either, select},
    stream::FuturesUnordered,
};
use varve_device::{Request, Response};
use varve_format::Batch;
use varve_peer::CallError;
use varve_types::DeviceId;

use crate::head::Head;

/// After this long the batch also goes to the members that have not had it, and again to those that failed.
const PATIENCE: Duration = Duration::from_millis(50);

impl Head {
    /// Tries until it succeeds. False if the journal stopped first.
    pub(crate) async fn replicate(&self, batch: &Batch) -> bool {
        let (payload, runtime) = (batch.encode(), self.peers.runtime());
        let offer = |member: DeviceId| {
            let call = self.peers.call(member, Request::AppendJournal { id: self.id }, payload.clone());
            call.map(move |result| (member, result))
        };
        let started = self.begin_asking();
        self.members.borrow_mut().sort_by_key(|member| self.peers.is_suspect(*member));
        let mut untried: VecDeque<DeviceId> = self.members.borrow().iter().copied().collect();
        let (mut waiting_on, mut failed, mut copies) = (Vec::new(), Vec::new(), 0);
        let mut calls = FuturesUnordered::new();
        let mut patience = runtime.sleep_until(started + PATIENCE);
        let mut wanted = self.write_quorum;

        while copies < self.write_quorum {
            if self.stop.get().is_some() {
                return false;
            }
            while copies + waiting_on.len() < wanted
                && let Some(member) = untried.pop_front()
            {
                waiting_on.push(member);
                calls.push(offer(member));
            }
            let answer = if calls.is_empty() {
                (&mut patience).await;
                None
            } else if let Either::Left((answer, _)) = select(calls.next(), &mut patience).await {
                answer
            } else {
                None
            };
            let Some((member, result)) = answer else {
                // An earlier batch's success may have ended the wait that this one is still in.
                patience = runtime.sleep_until(self.begin_asking() + PATIENCE);
                untried.extend(failed.drain(..));
                wanted = usize::MAX;
                continue;
            };
            waiting_on.retain(|other| *other != member);
            match result.map(|reply| reply.response) {
                Ok(Response::Appended { crowded }) => {
                    self.crowded.set(crowded || copies > 0 && self.crowded.get());
                    copies += 1;
                }
                refusal => {
                    self.note_refusal(member, &refusal.err().unwrap_or_else(CallError::unexpected));
                    failed.push(member);
                }
            }
        }
        // Members that failed or lagged are the last to be offered the next batch.
        self.members.borrow_mut().sort_by_key(|member| failed.contains(member) || waiting_on.contains(member));
        self.extend_lease(started);
        true
    }
}
