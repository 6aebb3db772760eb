//! Which devices answer this node.
//!
//! A device becomes suspect when a call to it fails, when it falls silent, or when the control plane loses it. It
//! stays so until its disk answers again. Probes find that out, so that no client's command has to.

use std::{fmt::Display, future::poll_fn, pin::pin, rc::Rc, task::Poll, time::Duration};

use futures_util::future::{Either, join_all, select};
use varve_device::{Reply, Request};
use varve_io::Time;
use varve_types::{ClusterMap, DeviceId};

use crate::{Call, CallError, Peers};

const FIRST_PROBE: Duration = Duration::from_millis(25);
const LONGEST_PROBE: Duration = Duration::from_millis(400);
/// The control plane usually says when such a device is back, but running I/O must not depend on it.
const LONGEST_PROBE_WHILE_OFFLINE: Duration = Duration::from_secs(3);
/// A probe only reads, so it does not show that a device has stopped being slow to write. Longer than a head waits
/// between two attempts to open a volume.
const SLOWNESS_LASTS: Duration = Duration::from_millis(1500);
/// Shorter silences happen to any busy device.
const TELLING_SILENCE: Duration = Duration::from_millis(400);
/// A device that answers others but not this call is given up after this many times the patience.
const LAG_LIMIT: u32 = 10;

/// Rises whenever the map changes, or a device becomes suspect or stops being so.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp(u64);

#[derive(Default)]
pub(crate) struct Health {
    /// Counts the answers that came from its disk.
    answers: u64,
    suspect: bool,
    probed: bool,
    logged: bool,
    fell_silent: Option<Time>,
    /// When it last got shards by another way than from their owners.
    filled: Stamp,
}

impl Peers {
    /// Whether a call would probably fail or hang.
    pub fn is_suspect(&self, device: DeviceId) -> bool {
        self.health.borrow().get(&device).is_some_and(|health| health.suspect)
    }

    /// The devices that the control plane takes to be online, and that are suspect or have just been too slow.
    pub fn unreachable(&self) -> Vec<DeviceId> {
        let (map, now) = (self.map(), self.runtime.now());
        let is_poor =
            |health: &Health| health.suspect || health.fell_silent.is_some_and(|at| now - at < SLOWNESS_LASTS);
        let is_online = |device: &DeviceId| map.devices.get(device).is_some_and(|entry| entry.online);
        self.health
            .borrow()
            .iter()
            .filter(|(device, health)| is_poor(health) && is_online(device))
            .map(|(device, _)| *device)
            .collect()
    }

    pub fn stamp(&self) -> Stamp {
        self.stamp.get()
    }

    pub async fn changed_since(&self, stamp: Stamp) {
        self.changed.wait_until(|| self.stamp() != stamp).await;
    }

    /// The devices that have joined the map or ended a handover since then.
    pub fn filled_since(&self, stamp: Stamp) -> Vec<DeviceId> {
        self.health.borrow().iter().filter(|(_, health)| health.filled > stamp).map(|(device, _)| *device).collect()
    }

    fn advance(&self) -> Stamp {
        self.stamp.update(|stamp| Stamp(stamp.0 + 1));
        self.changed.notify();
        self.stamp()
    }

    pub(crate) fn note_map(self: &Rc<Self>, before: &ClusterMap) {
        let (map, stamp) = (self.map(), self.advance());
        let mark_filled = |device| self.health.borrow_mut().entry(device).or_default().filled = stamp;
        for (device, entry) in &map.devices {
            let was_online = before.devices.get(device).map(|entry| entry.online);
            if was_online.is_none() {
                mark_filled(*device);
            }
            let has_gone_offline = !entry.online && was_online != Some(false) && !self.is_local(*device);
            // One that was called before the map had it is suspect, and could not be probed.
            if has_gone_offline || was_online.is_none() && self.is_suspect(*device) {
                self.suspect(*device, None);
            }
        }
        for (id, group) in map.groups.iter() {
            let Some(old) = before.groups.get(id).filter(|old| old.generation != group.generation) else { continue };
            let ended = group.slots.iter().zip(&old.slots).filter(|(slot, old)| slot.handover.is_none() && slot != old);
            ended.for_each(|(slot, _)| mark_filled(slot.device));
        }
    }

    pub(crate) fn note(
        self: &Rc<Self>,
        device: DeviceId,
        touches_disk: bool,
        result: Result<Reply, CallError>,
    ) -> Result<Reply, CallError> {
        match &result {
            Err(error) if error.is_outage() => self.suspect(device, Some(error)),
            Ok(_) if touches_disk => {
                let mut all = self.health.borrow_mut();
                let health = all.entry(device).or_default();
                health.answers += 1;
                if std::mem::take(&mut health.suspect) {
                    self.advance();
                }
                if std::mem::take(&mut health.logged) {
                    tracing::info!(%device, "a device answers again");
                }
            }
            _ => {}
        }
        result
    }

    fn suspect(self: &Rc<Self>, device: DeviceId, error: Option<&dyn Display>) {
        let mut all = self.health.borrow_mut();
        let health = all.entry(device).or_default();
        if !std::mem::replace(&mut health.suspect, true) {
            self.advance();
        }
        if let Some(error) = error
            && !std::mem::replace(&mut health.logged, true)
        {
            tracing::warn!(%device, %error, "a device does not answer");
        }
        if !std::mem::replace(&mut health.probed, true) {
            self.runtime.spawn(self.clone().probe(device));
        }
    }

    async fn probe(self: Rc<Self>, device: DeviceId) {
        let is_online = || self.map.borrow().devices.get(&device).map(|entry| entry.online);
        let mut pause = FIRST_PROBE;
        while self.is_suspect(device) && is_online().is_some() {
            let was_online = is_online();
            if self.call(device, Request::Probe, Vec::new()).await.is_ok() {
                break;
            }
            let news = self.changed.wait_until(|| is_online() != was_online);
            let longest = if was_online == Some(true) { LONGEST_PROBE } else { LONGEST_PROBE_WHILE_OFFLINE };
            pause = match self.runtime.timeout(pause, news).await {
                Some(()) => FIRST_PROBE,
                None => (pause * 2).min(longest),
            };
        }
        self.health.borrow_mut().entry(device).or_default().probed = false;
    }

    /// Ends when `device` has answered nothing for `patience`, and makes it suspect. A disk that is merely busy keeps
    /// answering, and gets ten times as long. One that is suspect already gets a quarter, in case it is just back.
    pub async fn silence(self: &Rc<Self>, device: DeviceId, patience: Duration) {
        let answers = || self.health.borrow().get(&device).map(|health| health.answers);
        for _ in 0..LAG_LIMIT {
            let span = if self.is_suspect(device) { patience / 4 } else { patience };
            let (seen, deadline) = (answers(), self.runtime.now() + span);
            self.runtime.sleep_until(deadline).await;
            // If this node was itself held up, the answer may be waiting to be read.
            if answers() == seen && self.runtime.now() - deadline < patience / 2 {
                break;
            }
        }
        self.suspect(device, None);
        if patience >= TELLING_SILENCE {
            self.health.borrow_mut().entry(device).or_default().fell_silent = Some(self.runtime.now());
        }
    }

    /// The outcomes of `calls`, in their order. Once `enough` says so of the counts of successes and failures, a
    /// call whose device falls silent is given up, and fails.
    pub async fn gather(
        self: &Rc<Self>,
        calls: Vec<(DeviceId, Call)>,
        patience: Duration,
        enough: impl Fn(usize, usize) -> bool,
    ) -> Vec<Result<Reply, CallError>> {
        let mut outcomes: Vec<_> = calls.iter().map(|_| None).collect();
        let (devices, mut calls): (Vec<_>, Vec<_>) = calls.into_iter().unzip();
        let (mut successes, mut failures) = (0, 0);
        poll_fn(|context| {
            for (call, outcome) in calls.iter_mut().zip(&mut outcomes).filter(|(_, outcome)| outcome.is_none()) {
                if let Poll::Ready(result) = call.as_mut().poll(context) {
                    *if result.is_ok() { &mut successes } else { &mut failures } += 1;
                    *outcome = Some(result);
                }
            }
            let is_over = successes + failures == calls.len() || enough(successes, failures);
            if is_over { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        let rest = devices.into_iter().zip(calls).zip(outcomes).map(async |((device, call), outcome)| match outcome {
            Some(outcome) => outcome,
            None => self.unless_silent(device, call, patience).await,
        });
        join_all(rest).await
    }

    pub async fn unless_silent(
        self: &Rc<Self>,
        device: DeviceId,
        call: Call,
        patience: Duration,
    ) -> Result<Reply, CallError> {
        match select(call, pin!(self.silence(device, patience))).await {
            Either::Left((outcome, _)) => outcome,
            Either::Right(_) => Err(CallError::Unreachable("it has fallen silent".into())),
        }
    }
}
