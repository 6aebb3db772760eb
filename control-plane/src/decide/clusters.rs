//! Clusters and their pools.

use varve_proto::{
    limits::{MAX_ALLOWED_HOSTS, MAX_CLUSTERS, MAX_POOLS, MAX_VOLUMES_PER_HEAD},
    names::{check_distinct_name, check_name, check_nqn},
};
use varve_types::{ClusterId, Layout, PoolId};

use super::{Decision, Ensured, Refusal, check_room};
use crate::model::{Change, Cluster, ClusterSpec, Options, Pool, PoolLimits, Record, Settings, State};

pub const DEFAULT_POOL: &str = "default";

/// An id does for a name, and an empty name stands for the only cluster.
pub fn find<'a>(state: &'a State, name: &str) -> Result<&'a Cluster, Refusal> {
    let mut clusters = state.clusters.values();
    if name.is_empty() {
        return match clusters.len() {
            0 | 1 => clusters.next().ok_or(Refusal::NoCluster),
            count => Err(Refusal::AmbiguousCluster(count)),
        };
    }
    check_name("cluster", name)?;
    let id = name.parse().ok();
    let found = clusters.find(|cluster| cluster.spec.name == name || Some(cluster.spec.id) == id);
    found.ok_or(Refusal::NotFound { kind: "cluster", name: name.into() })
}

pub fn find_pool<'a>(cluster: &'a Cluster, name: &str) -> Result<&'a Pool, Refusal> {
    check_name("pool", name)?;
    cluster.pool_named(name).ok_or(Refusal::NotFound { kind: "pool", name: name.into() })
}

/// Settings can be changed later, so those of a cluster that exists are neither compared nor touched.
pub fn create(state: &State, spec: ClusterSpec, default_pool: PoolId) -> Result<Decision<Ensured<ClusterId>>, Refusal> {
    check_distinct_name("cluster", &spec.name)?;
    check_settings(spec.settings)?;
    if let Ok(existing) = find(state, &spec.name) {
        check_same_layout("cluster", &spec.name, existing.spec.layout, spec.layout)?;
        return Ok(Decision::unchanged(existing, Ensured { id: existing.spec.id, created: false }));
    }
    check_room("clusters", state.clusters.len(), MAX_CLUSTERS)?;
    let pool = Pool {
        id: default_pool,
        name: DEFAULT_POOL.into(),
        layout: spec.layout,
        min_copies: None,
        limits: PoolLimits::default(),
        defaults: Options::default(),
    };
    Ok(Decision {
        cluster: spec.id,
        outcome: Ensured { id: spec.id, created: true },
        changes: vec![Change::Put(Record::Cluster(spec)), Change::Put(Record::Pool(pool))],
    })
}

pub fn configure(cluster: &Cluster, settings: Settings) -> Result<Decision<()>, Refusal> {
    check_settings(settings)?;
    if settings == cluster.spec.settings {
        return Ok(Decision::unchanged(cluster, ()));
    }
    Ok(Decision::put(cluster, Record::Cluster(ClusterSpec { settings, ..cluster.spec.clone() }), ()))
}

fn check_settings(settings: Settings) -> Result<(), Refusal> {
    if settings.repair_grace.as_secs() == 0 {
        return Err(Refusal::NoGrace);
    }
    if !(1..=MAX_VOLUMES_PER_HEAD).contains(&settings.max_volumes_per_node) {
        return Err(Refusal::VolumesPerNode);
    }
    let in_order = [1, settings.warning_percent, settings.critical_percent, 100].is_sorted();
    if in_order { Ok(()) } else { Err(Refusal::Thresholds) }
}

pub fn create_pool(cluster: &Cluster, pool: Pool) -> Result<Decision<Ensured<PoolId>>, Refusal> {
    check_name("pool", &pool.name)?;
    check_limits(&pool.limits)?;
    let scheme = pool.layout.scheme;
    let copies = |pool: &Pool| pool.min_copies.unwrap_or(scheme.parity() + 1);
    if !(1..=scheme.parity() + 1).contains(&copies(&pool)) {
        return Err(Refusal::MinCopies { scheme, asked: copies(&pool).into() });
    }
    if let Some(existing) = cluster.pool_named(&pool.name) {
        check_same_layout("pool", &pool.name, existing.layout, pool.layout)?;
        if existing.min_copies != pool.min_copies {
            let differs = match existing.min_copies {
                Some(copies) => format!("a minimum of {copies} copies"),
                None => "no minimum of copies of its own".into(),
            };
            return Err(Refusal::Exists { kind: "pool", name: pool.name, differs });
        }
        return Ok(Decision::unchanged(cluster, Ensured { id: existing.id, created: false }));
    }
    check_room("pools in a cluster", cluster.pools.len(), MAX_POOLS)?;
    let outcome = Ensured { id: pool.id, created: true };
    Ok(Decision::put(cluster, Record::Pool(pool), outcome))
}

/// Volumes that are over the new limits stay, and so do their hosts.
pub fn update_pool(
    cluster: &Cluster,
    pool: &Pool,
    limits: PoolLimits,
    defaults: Options,
) -> Result<Decision<PoolId>, Refusal> {
    check_limits(&limits)?;
    let updated = Pool { limits, defaults, ..pool.clone() };
    Ok(match updated == *pool {
        true => Decision::unchanged(cluster, pool.id),
        false => Decision::put(cluster, Record::Pool(updated), pool.id),
    })
}

fn check_limits(limits: &PoolLimits) -> Result<(), Refusal> {
    limits.allowed_hosts.iter().try_for_each(|host| check_nqn(host))?;
    check_room("allowed hosts of a pool", limits.allowed_hosts.len().saturating_sub(1), MAX_ALLOWED_HOSTS)
}

/// The outcome is whether there was such a pool.
pub fn delete_pool(cluster: &Cluster, name: &str) -> Result<Decision<bool>, Refusal> {
    check_name("pool", name)?;
    if name == DEFAULT_POOL {
        return Err(Refusal::DefaultPool);
    }
    let Some(pool) = cluster.pool_named(name) else { return Ok(Decision::unchanged(cluster, false)) };
    match cluster.volumes.values().filter(|volume| volume.pool == pool.id).count() {
        0 => Ok(Decision::new(cluster, vec![Change::RemovePool(pool.id)], true)),
        volumes => Err(Refusal::PoolInUse { name: name.into(), volumes }),
    }
}

pub(super) fn check_same_layout(kind: &'static str, name: &str, present: Layout, asked: Layout) -> Result<(), Refusal> {
    let differs = if present.scheme != asked.scheme {
        format!("scheme {} and not {}", present.scheme, asked.scheme)
    } else if present.strip != asked.strip {
        format!("strips of {} bytes and not {}", present.strip.bytes(), asked.strip.bytes())
    } else {
        return Ok(());
    };
    Err(Refusal::Exists { kind, name: name.into(), differs })
}
