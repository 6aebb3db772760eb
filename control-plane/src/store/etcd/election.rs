//! Who leads: whoever created the leader key, for as long as the lease that it hangs on is renewed.
//!
//! - The store's safety rests on the key alone, and on no clock.
//! - A leader counts its lease from before it asked, and etcd from when it answered. So the leader stops answering
//!   before another can begin.

use std::time::Duration;

use etcd_client::{Client, Compare, CompareOp, KeyValue, PutOptions, Txn, TxnOp, WatchOptions};
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout},
};
use tracing::{info, warn};

use super::{Etcd, EtcdStore, members::CallError, revision_of};
use crate::store::StoreError;

/// Its value is this version byte, and then the leader's name for whoever looks.
pub(super) const LEADER_KEY: &str = "varve/leader";
const VERSION: u8 = 1;

/// The shortest that etcd grants with its default election timeout. A slower etcd grants more.
const LEASE_SECONDS: u8 = 2;
const RENEWAL_INTERVAL: Duration = Duration::from_millis(400);
/// With the interval, this leaves time to try three members before the lease ends.
const RENEWAL_DEADLINE: Duration = Duration::from_millis(600);
const CALL_DEADLINE: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// A watch on a member that has fallen silent never fires, so replicas also look this often.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// One replica's time as the leader. Dropping it leaves the lease to run out.
pub struct Term {
    etcd: Etcd,
    lease_id: i64,
    length: Duration,
    fence: i64,
    ends: watch::Sender<Instant>,
}

/// Tells whether a term is sure not to have ended.
#[derive(Clone)]
pub struct Lease(watch::Receiver<Instant>);

impl Lease {
    pub fn is_held(&self) -> bool {
        Instant::now() < *self.0.borrow()
    }
}

enum Attempt {
    Won(Term),
    /// `seen` is a revision at which `leader` led.
    Lost {
        leader: String,
        seen: i64,
    },
}

impl Etcd {
    /// Waits until this replica leads, however long others do or etcd is away. `news` is told why it does not yet.
    pub async fn campaign(&self, name: &str, mut news: impl FnMut(&str)) -> Term {
        let (mut followed, mut warned) = (None, None::<Instant>);
        loop {
            match self.try_to_lead(name).await {
                Ok(Attempt::Won(term)) => return term,
                Ok(Attempt::Lost { leader, seen }) => {
                    news(&format!("the leader is {leader}"));
                    if followed.as_ref() != Some(&leader) {
                        info!("following {leader}");
                    }
                    followed = Some(leader);
                    self.pause_after(seen).await;
                }
                Err(error) => {
                    news(&error.to_string());
                    if warned.is_none_or(|warned| warned.elapsed() >= WARNING_INTERVAL) {
                        warn!("cannot stand for election: {error}");
                        (followed, warned) = (None, Some(Instant::now()));
                    }
                    sleep(RETRY_PAUSE).await;
                }
            }
        }
    }

    /// The leader key, and the revision at which it was so.
    async fn leader(&self) -> Result<(Option<KeyValue>, i64), StoreError> {
        let mut found =
            self.call(LOOK_INTERVAL, |mut client| async move { client.get(LEADER_KEY, None).await }).await?;
        Ok((found.take_kvs().pop(), revision_of(found.header())?))
    }

    async fn try_to_lead(&self, name: &str) -> Result<Attempt, StoreError> {
        loop {
            if let (Some(leader), seen) = self.leader().await? {
                let leader = String::from_utf8_lossy(leader.value().get(1..).unwrap_or_default()).into_owned();
                return Ok(Attempt::Lost { leader, seen });
            }
            let asked = Instant::now();
            let grant = |mut client: Client| async move { client.lease_grant(LEASE_SECONDS.into(), None).await };
            let lease = self.call(CALL_DEADLINE, grant).await?;
            let value = [&[VERSION], name.as_bytes()].concat();
            let claim = Txn::new()
                .when([Compare::create_revision(LEADER_KEY, CompareOp::Equal, 0)])
                .and_then([TxnOp::put(LEADER_KEY, value, Some(PutOptions::new().with_lease(lease.id())))]);
            let claim = self.call(CALL_DEADLINE, |mut client| async move { client.txn(claim).await }).await?;
            if claim.succeeded() {
                let length = Duration::from_secs(u16::try_from(lease.ttl()).unwrap_or(LEASE_SECONDS.into()).into());
                let (fence, ends) = (revision_of(claim.header())?, watch::Sender::new(asked + length));
                return Ok(Attempt::Won(Term { etcd: self.clone(), lease_id: lease.id(), length, fence, ends }));
            }
        }
    }

    /// Returns when the leader key has changed since `seen`, or when it is time to look anyway.
    async fn pause_after(&self, seen: i64) {
        let options = Some(WatchOptions::new().with_start_revision(seen.saturating_add(1)));
        let change = async {
            let watch = self.call(LOOK_INTERVAL, |mut client| async move { client.watch(LEADER_KEY, options).await });
            if let Ok(mut watch) = watch.await {
                while let Ok(Some(response)) = watch.message().await
                    && !response.canceled()
                {
                    if !response.events().is_empty() {
                        return;
                    }
                }
            }
            sleep(RETRY_PAUSE).await;
        };
        _ = timeout(LOOK_INTERVAL, change).await;
    }
}

impl Term {
    pub fn store(&self) -> EtcdStore {
        EtcdStore::new(self.etcd.clone(), self.fence)
    }

    pub fn lease(&self) -> Lease {
        Lease(self.ends.subscribe())
    }

    /// Renews the lease for as long as it is polled. Returns why the term is over.
    pub async fn hold(&self) -> String {
        let mut failure = None;
        tokio::select! {
            biased;
            () = self.expiry() => {}
            () = self.keep_renewing(&mut failure) => return "etcd has ended its lease".into(),
            () = self.loss_of_key() => return "its key is gone from etcd".into(),
        }
        match failure {
            Some(failure) => format!("its lease ran out: {failure}"),
            None => "its lease ran out while it was held up".into(),
        }
    }

    async fn expiry(&self) {
        while self.lease().is_held() {
            let ends = *self.ends.borrow();
            sleep_until(ends).await;
        }
    }

    /// Returns if etcd no longer knows the lease. A renewal is not written to etcd's disks, so it does not wait for them.
    async fn keep_renewing(&self, failure: &mut Option<CallError>) {
        let lease_id = self.lease_id;
        loop {
            let asked = Instant::now();
            let renew = |mut client: Client| async move { client.lease_keep_alive(lease_id).await.map(drop) };
            match self.etcd.call(RENEWAL_DEADLINE, renew).await {
                Ok(()) => {
                    self.ends.send_replace(asked + self.length);
                    *failure = None;
                    sleep_until(asked + RENEWAL_INTERVAL).await;
                }
                Err(error) if error.is_lease_gone() => return,
                Err(error) => {
                    *failure = Some(error);
                    sleep_until(asked + RETRY_PAUSE).await;
                }
            }
        }
    }

    /// The key can go while the lease stays, if someone deletes it.
    async fn loss_of_key(&self) {
        loop {
            match self.etcd.leader().await {
                Ok((Some(leader), seen)) if leader.mod_revision() == self.fence => self.etcd.pause_after(seen).await,
                Ok(_) => return,
                Err(_) => sleep(LOOK_INTERVAL).await,
            }
        }
    }

    /// Lets another replica lead at once. If etcd does not hear of it, the lease runs out instead.
    pub async fn resign(self) {
        self.ends.send_replace(Instant::now());
        let lease_id = self.lease_id;
        _ = self.etcd.call(RENEWAL_DEADLINE, |mut client| async move { client.lease_revoke(lease_id).await }).await;
    }
}
