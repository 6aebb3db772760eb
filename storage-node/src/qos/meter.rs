//! Holding commands to ceilings.

use std::{cell::Cell, rc::Rc, time::Duration};

use tokio::sync::Mutex;
use varve_io::{BlockError, Issuer, Runtime, Time};
use varve_types::{Ceilings, Demand, FULL_DEMAND, Rates};

/// What a quiet spell saves up for the commands after it.
const BURST: Duration = Duration::from_millis(50);
/// A command that waits looks at its issuer and at the rate this often.
const LONGEST_NAP: Duration = Duration::from_millis(50);
/// A demand is this much above what was used, so that a steady load is not held back.
const HEADROOM_PERCENT: u128 = 105;
/// Smaller changes of a demand are not worth a new desired state.
const DEMAND_STEP: u16 = 5;
const NANOS: u128 = 1_000_000_000;

/// A token bucket that may go into debt, so that a command of any size passes in the end.
#[derive(Default)]
struct Bucket {
    rate: Cell<u64>,
    /// What is owed beyond a full bucket, in billionths of a token.
    spent: Cell<u128>,
    refilled: Cell<Time>,
    /// First come, first served.
    line: Mutex<()>,
    used: Cell<u64>,
    waiting: Cell<u32>,
    has_waited: Cell<bool>,
}

struct Waiting<'a>(&'a Bucket);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.waiting.update(|commands| commands - 1);
        self.0.has_waited.set(true);
    }
}

impl Bucket {
    /// How long the next command has to wait.
    fn delay(&self, now: Time) -> Duration {
        let (rate, elapsed) = (u128::from(self.rate.get()), now - self.refilled.replace(now));
        self.spent.update(|spent| if rate == 0 { 0 } else { spent.saturating_sub(elapsed.as_nanos() * rate) });
        let nanos = self.spent.get().checked_div(rate).unwrap_or(0);
        Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX)).saturating_sub(BURST)
    }

    async fn take(&self, tokens: u64, runtime: &Rc<dyn Runtime>, issuer: &Issuer) -> Result<(), BlockError> {
        if self.waiting.get() > 0 || !self.delay(runtime.now()).is_zero() {
            self.waiting.update(|commands| commands + 1);
            let (_waiting, _turn) = (Waiting(self), self.line.lock().await);
            while let delay = self.delay(runtime.now())
                && !delay.is_zero()
                && !issuer.is_revoked()
            {
                runtime.sleep(delay.min(LONGEST_NAP)).await;
            }
        }
        if issuer.is_revoked() {
            return Err(BlockError::Revoked);
        }
        self.spent.update(|spent| spent + u128::from(tokens) * NANOS);
        self.used.update(|used| used.saturating_add(tokens));
        Ok(())
    }

    fn take_demand(&self, ceiling: u64, span: Duration) -> u16 {
        let wanted = u128::from(self.used.take()) * NANOS * HEADROOM_PERCENT * u128::from(FULL_DEMAND) / 100;
        let share = wanted.div_ceil((u128::from(ceiling) * span.as_nanos()).max(1)).try_into().unwrap_or(FULL_DEMAND);
        match self.has_waited.take() || self.waiting.get() > 0 {
            true => FULL_DEMAND,
            false => share.min(FULL_DEMAND).next_multiple_of(DEMAND_STEP),
        }
    }
}

#[derive(Default)]
pub(crate) struct Meter([Bucket; 4]);

impl Meter {
    pub(crate) fn set(&self, ceilings: Ceilings) {
        self.0.iter().zip(ceilings.into_array()).for_each(|(bucket, rate)| bucket.rate.set(rate));
    }

    pub(super) fn is_unlimited(&self) -> bool {
        self.0.iter().all(|bucket| bucket.rate.get() == 0)
    }

    pub(super) async fn take(
        &self,
        cost: Rates<u64>,
        runtime: &Rc<dyn Runtime>,
        issuer: &Issuer,
    ) -> Result<(), BlockError> {
        for (bucket, tokens) in self.0.iter().zip(cost.into_array()) {
            if tokens > 0 && bucket.rate.get() > 0 {
                bucket.take(tokens, runtime, issuer).await?;
            }
        }
        Ok(())
    }

    /// What the commands of the last `span` would have liked of `ceilings`.
    pub(super) fn take_demand(&self, ceilings: Ceilings, span: Duration) -> Demand {
        std::array::from_fn(|index| self.0[index].take_demand(ceilings.into_array()[index], span)).into()
    }
}
