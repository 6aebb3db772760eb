//! Ceilings and priorities for the volumes that one reactor heads.

mod meter;
mod precedence;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    time::Duration,
};

use varve_io::{BlockError, Issuer, Pass, Runtime, Time};
use varve_types::{Ceilings, Demand, DesiredState, PoolId, PriorityClass, Quality, Rates, Role};

use self::{meter::Meter, precedence::Precedence};
use crate::Division;

/// A command is then given back to its host, since Linux resets a controller that keeps one for 30 s.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// A pool's meter on this node.
#[derive(Default)]
struct Tenant {
    meter: Meter,
    ceilings: Cell<Ceilings>,
    demand: Cell<Demand>,
}

pub(crate) struct Traffic {
    runtime: Rc<dyn Runtime>,
    tenants: RefCell<BTreeMap<PoolId, Rc<Tenant>>>,
    measured: Cell<Time>,
    precedence: Rc<Precedence>,
}

impl Traffic {
    pub(crate) fn new(runtime: Rc<dyn Runtime>) -> Rc<Self> {
        let (tenants, precedence) = Default::default();
        Rc::new(Self { measured: Cell::new(runtime.now()), runtime, tenants, precedence })
    }

    pub(crate) fn apply(&self, desired: &DesiredState, division: &Division) {
        let headed =
            || desired.volumes.iter().filter(|volume| volume.role != Role::Standby).map(|volume| volume.quality);
        self.precedence.lowest.set(headed().map(|quality| quality.priority).min().unwrap_or_default());
        let mut tenants = self.tenants.borrow_mut();
        tenants.retain(|_, tenant| Rc::strong_count(tenant) > 1);
        headed().for_each(|quality| _ = tenants.entry(quality.pool).or_default());
        drop(tenants);
        self.allow(desired, division);
    }

    /// The other reactors' demands change without a new desired state, so this is due after each measurement too.
    pub(crate) fn allow(&self, desired: &DesiredState, division: &Division) {
        for (pool, tenant) in self.tenants.borrow().iter() {
            let allowance =
                desired.allowances.get(pool).map(|it| division.own_allowance(*pool, *it)).unwrap_or_default();
            tenant.meter.set(allowance.share);
            tenant.ceilings.set(allowance.of_pool);
        }
    }

    /// Ends the span that the next demands are about.
    pub(crate) fn measure(&self) {
        let now = self.runtime.now();
        let span = now - self.measured.replace(now);
        for tenant in self.tenants.borrow().values() {
            tenant.demand.set(tenant.meter.take_demand(tenant.ceilings.get(), span));
        }
    }

    pub(crate) fn demands(&self) -> BTreeMap<PoolId, Demand> {
        let tenants = self.tenants.borrow();
        let limited = tenants.iter().filter(|(_, tenant)| tenant.ceilings.get() != Ceilings::default());
        limited.map(|(pool, tenant)| (*pool, tenant.demand.get())).collect()
    }
}

/// One volume's way through the traffic.
pub(crate) struct Lane {
    traffic: Rc<Traffic>,
    tenant: Rc<Tenant>,
    meter: Meter,
    class: Cell<PriorityClass>,
}

impl Lane {
    pub(crate) fn new(traffic: &Rc<Traffic>, pool: PoolId) -> Rc<Self> {
        let tenant = traffic.tenants.borrow_mut().entry(pool).or_default().clone();
        Rc::new(Self { traffic: traffic.clone(), tenant, meter: Meter::default(), class: Cell::default() })
    }

    pub(crate) fn set(&self, quality: Quality) {
        self.meter.set(quality.ceilings);
        self.class.set(quality.priority);
    }

    /// Notes a command, and says whether it can go ahead without [`Lane::wait`].
    pub(crate) fn arrive(&self) -> bool {
        let Traffic { runtime, precedence, .. } = &*self.traffic;
        !precedence.must_yield(self.class.get(), runtime)
            && self.meter.is_unlimited()
            && self.tenant.meter.is_unlimited()
    }

    /// For the ceilings, and then for higher classes.
    pub(crate) async fn wait(&self, read_bytes: u64, write_bytes: u64, issuer: &Issuer) -> Result<Pass, BlockError> {
        let Traffic { runtime, precedence, .. } = &*self.traffic;
        let cost = Rates { commands: 1, bytes: read_bytes + write_bytes, read_bytes, write_bytes };
        let all = async {
            self.meter.take(cost, runtime, issuer).await?;
            self.tenant.meter.take(cost, runtime, issuer).await?;
            Ok(precedence.take_turn(self.class.get(), runtime, issuer).await.map(|turn| Box::new(turn) as _))
        };
        runtime.timeout(LONGEST_WAIT, all).await.unwrap_or(Err(BlockError::Throttled))
    }
}
