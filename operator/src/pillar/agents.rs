//! The PillarAgent: finding its address, running it if it is on a worker, and asking what it has.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use ipnet::IpNet;
use kube::ResourceExt;
use tokio::time::{Instant, timeout};
use varve_crds::{
    PillarAgent,
    common::{Finding, quantity, with_findings},
    pillar::{
        LVM, NVME_TCP,
        agent::{Capabilities, DiscoveredPool, NodeRef, PillarAgentStatus, USUAL_PORT},
    },
};
use varve_pki::{Authority, Holder, Identity, Issued};
use varve_proto::{
    dial::{Credentials, explain},
    pools,
};

use super::{restore, workload};
use crate::{
    Result,
    children::Kind,
    context::{Context, Custom, MANAGER},
    pods, workers,
};

/// Each answer costs the agent a command for each pool, so it is asked no more often however much else changes.
const ASK_INTERVAL: Duration = Duration::from_secs(15);
const RETRY_INTERVAL: Duration = Duration::from_secs(3);
const ASK_DEADLINE: Duration = Duration::from_secs(40);
/// The other agents wait meanwhile. The next pass goes on with the exports that are left.
const RESTORE_DEADLINE: Duration = Duration::from_secs(30);

#[derive(Clone)]
struct Answer {
    address: SocketAddr,
    at: Instant,
    connected: Finding,
    exports: Finding,
    description: Option<pools::Description>,
}

/// The last answer of each agent, by its name.
#[derive(Default)]
pub(crate) struct Seen(Mutex<HashMap<String, Answer>>);

fn on_worker(wish: &NodeRef, context: &Context) -> (Finding, Result<SocketAddr, String>) {
    let Some(worker) = context.caches.workers.get(&wish.name) else {
        let why = format!("there is no worker {}", wish.name);
        return (Finding::bad("NodeNotFound", &why), Err(why));
    };
    let (kind, selector) =
        (format!("{:?}", wish.address_type), wish.address_selector.as_deref().filter(|it| !it.is_empty()));
    let is_picked = |ip: &_| {
        selector.is_none_or(|cidr| cidr.parse::<IpNet>().is_ok_and(|network| network.contains::<&std::net::IpAddr>(ip)))
    };
    let found = workers::addresses(&worker, &kind)
        .find(is_picked)
        .map(|ip| SocketAddr::new(ip, wish.port.unwrap_or(USUAL_PORT)));
    let within = selector.map(|cidr| format!(" in {cidr}")).unwrap_or_default();
    (Finding::good("NodeFound"), found.ok_or(format!("worker {} has no {kind}{within}", wish.name)))
}

async fn ask(name: &str, address: SocketAddr, authority: &Authority, context: &Context) -> Result<Answer> {
    let Issued { certificate, key } = authority.sign(&Holder::Varve(Identity::Admin { name: MANAGER.into() }), 1)?;
    let credentials = Credentials::from_pem(
        "the agents' authority",
        authority.certificate().as_bytes(),
        certificate.as_bytes(),
        key.as_bytes(),
    );
    let mut client = pools::client(credentials, address)?;
    let described = timeout(ASK_DEADLINE, client.describe(pools::Empty {})).await;
    let (connected, description) = match described.map(|it| it.map_err(|status| explain(&status))) {
        Ok(Ok(description)) => match varve_proto::levels::agree_with_agent(description.get_ref()) {
            Ok(_) => (Finding::good("Authenticated"), Some(description.into_inner())),
            Err(refusal) => (Finding::bad("IncompatibleRelease", refusal.message()), None),
        },
        Ok(Err(why)) if why.contains("certificate") || why.contains("fatal alert") => {
            (Finding::bad("TLSHandshakeFailed", why), None)
        }
        Ok(Err(why)) => (Finding::bad("HealthCheckFailed", format!("{address}: {why}")), None),
        Err(_) => (Finding::bad("AgentUnhealthy", "a pool's commands hang"), None),
    };
    let exports = match &description {
        Some(description) => timeout(RESTORE_DEADLINE, restore::run(name, description, &mut client, context))
            .await
            .unwrap_or_else(|_| Ok(Finding::bad("ExportRestorePending", "its exports are still being set")))?,
        None => not_connected(),
    };
    Ok(Answer { address, at: Instant::now(), connected, exports, description })
}

fn not_connected() -> Finding {
    Finding::unknown("AgentNotConnected", "the agent does not answer")
}

fn discovered(pool: &pools::description::Pool) -> Option<DiscoveredPool> {
    let (is_lvm, place) = (pool.backend == LVM, Some(pool.place.clone()).filter(|place| !place.is_empty()));
    pool.trouble.is_none().then(|| DiscoveredPool {
        name: pool.name.clone(),
        r#type: if is_lvm { "lvm" } else { "zfs" }.into(),
        total: Some(quantity(pool.total_bytes >> 20 << 20)),
        available: Some(quantity(pool.available_bytes >> 20 << 20)),
        parent_dataset: place.clone().filter(|_| !is_lvm),
        thin_pool: place.filter(|_| is_lvm),
    })
}

/// What its deletion waits for.
fn user(name: &str, context: &Context) -> Option<String> {
    let store = context
        .caches
        .pillar_stores
        .select(|it| it.spec.agent_ref == name)
        .pop()
        .map(|it| format!("PillarStore {}", it.name_any()));
    store.or_else(|| {
        context
            .caches
            .pillar_volumes
            .select(|it| it.spec.agent_ref == name)
            .pop()
            .map(|it| format!("volume {}", it.name_any()))
    })
}

pub(crate) async fn reconcile(agent: Arc<PillarAgent>, context: Arc<Context>) -> Result<bool> {
    if !context.hold(&*agent).await? {
        return Ok(false);
    }
    let (name, mut status) = (agent.name_any(), agent.present_status());
    let seen = || context.agents_seen.0.lock().expect("nothing panics while it holds the map");
    let held_by = agent.is_deleted().then(|| user(&name, &context));
    if held_by == Some(None) {
        context.remove(Kind::DaemonSet, &workload::name(&agent)).await?;
        seen().remove(&name);
        return context.release(&*agent).await.map(|()| false);
    }
    let authority = super::authority(&context).await?;
    let (node, address) = match (&agent.spec.node_ref, agent.spec.external.clone().unwrap_or_default()) {
        (Some(wish), _) => {
            workload::apply(&agent, &wish.name, wish.port.unwrap_or(USUAL_PORT), &authority, &context).await?;
            on_worker(wish, &context)
        }
        (None, external) => {
            let found = tokio::net::lookup_host((external.address.trim_matches(['[', ']']), external.port)).await;
            let found =
                found.map_err(|error| error.to_string()).and_then(|all| all.min().ok_or("it has no address".into()));
            (Finding::good("ExternalMode"), found.map_err(|why| format!("{}: {why}", external.address)))
        }
    };
    let (mut connected, exports) = match address {
        Err(why) => (Finding::bad("HealthCheckFailed", why), not_connected()),
        Ok(address) => {
            let lasts =
                |it: &Answer| it.at.elapsed() < if it.exports.is_good() { ASK_INTERVAL } else { RETRY_INTERVAL };
            let recent = seen().get(&name).filter(|it| it.address == address && lasts(it)).cloned();
            let answer =
                if let Some(recent) = recent { recent } else { ask(&name, address, &authority, &context).await? };
            seen().insert(name, answer.clone());
            status.resolved_address = Some(address.to_string());
            let trouble = answer.description.map(|description| describe(description, &mut status)).unwrap_or_default();
            (
                if trouble.is_empty() { answer.connected } else { Finding { message: trouble, ..answer.connected } },
                answer.exports,
            )
        }
    };
    if let Some(why) = context
        .pods_of(&workload::name(&agent))
        .iter()
        .find_map(|pod| pods::trouble(pod))
        .filter(|_| !connected.is_good())
    {
        connected.message = why;
    }
    // One export that fails does not keep new volumes from being made.
    let awaits_restore =
        seen().get(&agent.name_any()).and_then(|it| it.description.as_ref()).is_none_or(|it| it.awaits_restore);
    let mut ready = Finding::all([&node, &connected].into_iter().chain(awaits_restore.then_some(&exports)));
    let is_ready = ready.is_good() && exports.is_good();
    if let Some(Some(user)) = held_by {
        ready = Finding::bad("DeletionBlocked", format!("its deletion waits for the {user}"));
    }
    let findings = [("NodeExists", node), ("AgentConnected", connected), ("ExportsReady", exports), ("Ready", ready)];
    status.conditions = with_findings(status.conditions, findings, agent.metadata.generation);
    context.report(&*agent, status).await.map(|()| !is_ready)
}

/// Returns what is wrong with its pools. One that is missing does not keep the others from being used.
fn describe(description: pools::Description, status: &mut PillarAgentStatus) -> String {
    let backends: std::collections::BTreeSet<_> = description.pools.iter().map(|pool| pool.backend.clone()).collect();
    status.agent_version = Some(description.version);
    status.capabilities =
        Some(Capabilities { backends: Some(backends.into_iter().collect()), protocols: Some(vec![NVME_TCP.into()]) });
    status.discovered_pools = Some(description.pools.iter().filter_map(discovered).collect());
    description
        .pools
        .into_iter()
        .filter_map(|pool| Some(format!("pool {}: {}", pool.name, pool.trouble?)))
        .collect::<Vec<_>>()
        .join("; ")
}
