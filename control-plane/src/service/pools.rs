//! Making and changing pools.

use std::sync::Arc;

use tonic::Status;
use varve_proto::v1;
use varve_types::{ClusterId, PoolId};

use super::{
    describe,
    requests::{layout_or, limits_or},
};
use crate::{
    decide::{Ensured, Refusal, clusters},
    model::{Cluster, Options, Pool, PoolLimits},
    plane::Plane,
    wire::wishes,
};

pub(super) async fn create(
    plane: &Arc<Plane>,
    cluster: ClusterId,
    request: v1::CreatePoolRequest,
) -> Result<v1::CreatePoolResponse, Status> {
    let v1::CreatePoolRequest { name, scheme, strip_bytes, min_copies, limits, defaults, .. } = request;
    let layout = layout_or(plane.read(cluster, |cluster| cluster.spec.layout), scheme, strip_bytes)?;
    let small = |asked: u32| u8::try_from(asked).map_err(|_| Refusal::MinCopies { scheme: layout.scheme, asked });
    let (min_copies, limits) = (min_copies.map(small).transpose()?, limits_or(PoolLimits::default(), limits));
    let pool = Pool {
        id: PoolId::random(),
        name,
        layout,
        min_copies,
        limits,
        defaults: wishes(defaults)?.over(Options::default()),
    };
    let Ensured { id, created } =
        plane.change(cluster, move |cluster| clusters::create_pool(cluster, pool.clone())).await?;
    Ok(v1::CreatePoolResponse { pool: Some(described(plane, cluster, id)?), created })
}

pub(super) async fn update(
    plane: &Arc<Plane>,
    cluster: ClusterId,
    request: v1::UpdatePoolRequest,
) -> Result<v1::Pool, Status> {
    let v1::UpdatePoolRequest { name, limits, defaults, .. } = request;
    let defaults = wishes(defaults)?;
    let limit = move |cluster: &Cluster| {
        let pool = clusters::find_pool(cluster, &name)?;
        clusters::update_pool(
            cluster,
            pool,
            limits_or(pool.limits.clone(), limits.clone()),
            defaults.over(pool.defaults),
        )
    };
    described(plane, cluster, plane.change(cluster, limit).await?)
}

fn described(plane: &Plane, cluster: ClusterId, id: PoolId) -> Result<v1::Pool, Status> {
    let pool = plane.read(cluster, |cluster| cluster.pools.get(&id).map(|pool| describe::pool(cluster, pool)));
    pool.ok_or_else(|| Status::aborted("the pool was deleted meanwhile"))
}
