//! How often a caller may call. Without a bound, a client in a loop would slow every failover.
//!
//! A caller is an identity at an address, since all workers of a Kubernetes cluster have the same `host` identity.

use std::{net::IpAddr, num::NonZeroU32, sync::Arc, time::Duration};

use governor::{DefaultKeyedRateLimiter, Quota, RateLimiter};
use tonic::{Request, Status};
use varve_pki::Identity;
use varve_proto::throttle;

use super::caller;

/// A caller that has been quiet may use up so many seconds' calls at once.
const BURST_SECONDS: u32 = 10;
/// A caller whose allowance is whole again is forgotten within this.
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

struct Tier {
    calls_per_second: u32,
    callers: DefaultKeyedRateLimiter<(String, Option<IpAddr>)>,
}

impl Tier {
    fn new(calls_per_second: u32) -> Self {
        let [rate, burst] = [1, BURST_SECONDS].map(|it| NonZeroU32::new(it * calls_per_second).expect("no rate is 0"));
        Self { calls_per_second, callers: RateLimiter::keyed(Quota::per_second(rate).allow_burst(burst)) }
    }
}

pub(crate) struct Rates {
    readers: Tier,
    hosts: Tier,
    /// A partner makes a few calls for each volume and round.
    partners: Tier,
    /// Admins and nodes.
    trusted: Tier,
}

impl Rates {
    pub(crate) fn new() -> Self {
        Self { readers: Tier::new(100), hosts: Tier::new(500), partners: Tier::new(2000), trusted: Tier::new(10_000) }
    }

    pub(crate) fn admit(&self, request: &Request<()>) -> Result<(), Status> {
        let identity = caller(request).ok();
        let tier = match identity {
            Some(Identity::Admin { .. } | Identity::Node { .. }) => &self.trusted,
            Some(Identity::Partner { .. }) => &self.partners,
            Some(Identity::Host { .. }) => &self.hosts,
            Some(Identity::ReadOnly { .. } | Identity::ControlPlane | Identity::PillarAgent) | None => &self.readers,
        };
        let name = identity.map_or_else(|| "a caller without an identity".into(), |identity| identity.to_string());
        let key = (name, request.remote_addr().map(|address| address.ip()));
        tier.callers.check_key(&key).map_err(|_| {
            throttle::refusal(format!("{} may make {} calls a second: call less often", key.0, tier.calls_per_second))
        })
    }

    /// Never returns.
    pub(crate) async fn sweep(self: Arc<Self>) {
        loop {
            tokio::time::sleep(SWEEP_INTERVAL).await;
            for tier in [&self.readers, &self.hosts, &self.partners, &self.trusted] {
                tier.callers.retain_recent();
                tier.callers.shrink_to_fit();
            }
        }
    }
}
