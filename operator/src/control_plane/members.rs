//! How large the control plane is to be, and adding members to its etcd while that serves.
//!
//! A new member is a learner until it has caught up, so one that never starts costs no quorum. None is ever removed.

use std::{sync::Arc, time::Duration};

use etcd_client::{Client, ConnectOptions, MemberAddOptions};
use varve_crds::{
    control_plane::{Local, Store},
    names::CONTROL_PLANE,
};
use varve_proto::dial::{CA_FILE, CERTIFICATE_FILE, CONNECT_TIMEOUT, Credentials, KEY_FILE};

use super::{
    given, store,
    workloads::{ETCD, ETCD_CLIENT},
};
use crate::{
    Error, Result,
    certificates::{Files, files},
    children::{Kind, Owner, count},
    context::{Context, Custom},
};

pub(super) const ETCD_PORT: u16 = 2379;
pub(super) const ETCD_PEER_PORT: u16 = 2380;
/// The environment of etcd's pods. A member heeds it only at its very first start.
pub(super) const SECRET: &str = "varve-etcd-members";
const CLUSTER: &str = "ETCD_INITIAL_CLUSTER";
const STATE: &str = "ETCD_INITIAL_CLUSTER_STATE";
/// How many members etcd itself has said to have a vote.
const VOTERS: &str = "VARVE_VOTERS";
const CALL_DEADLINE: Duration = Duration::from_secs(5);

fn url(index: u16, port: u16, context: &Context) -> String {
    format!("https://{ETCD}-{index}.{ETCD}.{}.svc:{port}", context.config.namespace)
}

pub(crate) fn client_url(index: u16, context: &Context) -> String {
    url(index, ETCD_PORT, context)
}

pub(crate) fn store(local: &Local) -> Store {
    local.foundation_db.clone().unwrap_or(Store { replicas: 3, ..Store::default() })
}

fn present(context: &Context) -> Files {
    context.caches.secrets.get(SECRET).map(|secret| files(&secret)).unwrap_or_default()
}

fn number_in(files: &Files) -> u16 {
    files.get(CLUSTER).map_or(0, |list| list.split(',').count().try_into().unwrap_or(u16::MAX))
}

/// `None` until etcd has been asked.
pub(crate) fn voters(context: &Context) -> Option<u16> {
    present(context).get(VOTERS)?.parse().ok()
}

/// The spec, raised to what the ElasticClusters ask for and to the members that etcd has. An embedded store stays one.
pub(crate) fn sized(local: &Local, context: &Context) -> Local {
    if local.replicas == 1 {
        return local.clone();
    }
    let (mut replicas, mut store) = (local.replicas, store(local));
    store.replicas = store.replicas.max(number_in(&present(context)));
    for cluster in context.caches.elastic_clusters.select(|_| true) {
        let topology = cluster.present_status().ceph_topology.unwrap_or_default();
        (replicas, store.replicas) = (replicas.max(topology.mgr_count), store.replicas.max(topology.mon_count));
    }
    Local { replicas, foundation_db: Some(store), ..local.clone() }
}

fn listing(members: u16, state: &str, context: &Context) -> Files {
    let entries: Vec<_> =
        (0..members).map(|index| format!("{ETCD}-{index}={}", url(index, ETCD_PEER_PORT, context))).collect();
    [(CLUSTER.into(), entries.join(",")), (STATE.into(), state.into())].into()
}

/// The members that are to run. A new etcd has `at_first`.
pub(super) async fn listed(at_first: u16, context: &Context) -> Result<u16> {
    let fill = |present: &Files| {
        Ok(if present.contains_key(CLUSTER) { present.clone() } else { listing(at_first, "new", context) })
    };
    Ok(number_in(&context.secret(SECRET, Owner::NONE, fill).await?))
}

fn waiting(error: impl ToString) -> Error {
    Error::Waiting(format!("cannot change etcd's members yet: {}", error.to_string()))
}

/// Takes one step, and returns whether more may follow.
pub(crate) async fn reconcile(context: Arc<Context>) -> Result<bool> {
    let plane = context.caches.control_planes.get(CONTROL_PLANE).filter(|plane| !plane.is_deleted());
    let Some(local) = plane.and_then(|plane| plane.spec.source.local.clone()).filter(|local| local.replicas > 1) else {
        return Ok(false);
    };
    let (wanted, listed) = (store(&sized(&local, &context)), number_in(&present(&context)));
    let ready = context.child(Kind::StatefulSet, ETCD).map_or(0, |set| count(&set, "readyReplicas"));
    if voters(&context) == Some(wanted.replicas) || listed == 0 || ready < listed.into() {
        return Ok(false);
    }
    // Four members are no safer than three, so none is added until there is a place for all.
    let (selector, tolerations) = (
        wanted.node_selector.as_ref().or(local.node_selector.as_ref()),
        local.tolerations.as_deref().unwrap_or_default(),
    );
    let has_room = match wanted.storage_class_name {
        Some(_) => store::fit_workers(&context, selector, tolerations).await?.len() >= wanted.replicas.into(),
        None => store::provide_folders(&context, ETCD, wanted.replicas, selector, tolerations).await?.is_none(),
    };

    let identity = given(&context, ETCD_CLIENT)?;
    let [authority, certificate, key] =
        [CA_FILE, CERTIFICATE_FILE, KEY_FILE].map(|file| identity.get(file).map_or(&[][..], |it| it.as_bytes()));
    let tls = Credentials::from_pem(ETCD_CLIENT, authority, certificate, key).client_config();
    let options = ConnectOptions::new().with_tls(tls).with_connect_timeout(CONNECT_TIMEOUT).with_timeout(CALL_DEADLINE);
    // All are ready, and the first has never been a learner.
    let mut etcd = Client::connect([client_url(0, &context)], Some(options)).await.map_err(waiting)?;
    let mut members = etcd.member_list().await.map_err(waiting)?.members().to_vec();
    let known = u16::try_from(members.len()).unwrap_or(u16::MAX);
    match members.iter().find(|member| member.is_learner()) {
        // Its pod is not listed yet.
        Some(_) if known > listed => {}
        Some(learner) => members = etcd.member_promote(learner.id()).await.map_err(waiting)?.members().to_vec(),
        None if known == listed && known < wanted.replicas && has_room => {
            let added = etcd
                .member_add([url(known, ETCD_PEER_PORT, &context)], Some(MemberAddOptions::new().with_is_learner()))
                .await;
            members = added.map_err(waiting)?.member_list().to_vec();
        }
        None => {}
    }

    let (known, voting) =
        (members.len().try_into().unwrap_or(u16::MAX), members.iter().filter(|member| !member.is_learner()).count());
    let fill = |present: &Files| {
        let mut files = if known > number_in(present) { listing(known, "existing", &context) } else { present.clone() };
        files.insert(VOTERS.into(), voting.to_string());
        Ok(files)
    };
    context.secret(SECRET, Owner::NONE, fill).await.map(|_| has_room)
}
