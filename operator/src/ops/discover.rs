//! Probing workers for unused drives, and writing a draft. A probe only reads.

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    ResourceExt,
    api::{LogParams, PostParams},
    runtime::events::EventType,
};
use serde_json::json;
use varve_crds::{
    ClusterDeploymentConfig, OperatorOps,
    common::Time,
    names::{REWRITES_DRAFT, fingerprint},
    node::Phase as NodePhase,
    ops::discover::Discover,
    worker_plan::Offer,
};

use super::{OPERATION_LABEL, Operation, Plan, Turn, missing, plan, require, target::Target, wait_unless};
use crate::pod_spec;
use crate::{
    Error, Result,
    admission::operations,
    caches::{Cache, Caches},
    children::{Owner, with},
    context::{Context, Custom},
    deployment::draft::{self, Finding},
    pods, workers,
};

type Run = super::Run<OperatorOps>;

const MAX_WORKERS: usize = 1024;
const CONCURRENT_PROBES: usize = 16;
/// A worker whose probe takes longer is left out.
const PROBE_SECONDS: i64 = 300;
const MAX_ANSWER_BYTES: i64 = 64 << 10;
/// On a draft: the uid of the operation that wrote it.
pub(crate) const WRITTEN_BY: &str = "varve.io/discovered-by";

static DISCOVER: Plan<OperatorOps> =
    plan![Inspecting(BRIEF, Allowed) => inspect, Probing(BRIEF, Allowed) => probe, Writing(BRIEF, Allowed) => write];

impl Operation for OperatorOps {
    fn cache(caches: &Caches) -> &Cache<Self> {
        &caches.operator_ops
    }

    /// Two probes on one worker would each find the other's drives busy.
    fn target(&self) -> Target {
        Target::Unlocked("the workers".into())
    }

    fn plan(&self) -> &'static Plan<Self> {
        &DISCOVER
    }

    fn is_called_off(&self) -> bool {
        self.spec.abort
    }
}

fn wish(run: &Run) -> Discover {
    run.op.spec.discover.clone().unwrap_or_default()
}

fn objection(worker: &Node, wish: &Discover, context: &Context) -> Option<&'static str> {
    let is_taken = |it: &varve_crds::StorageNode| {
        it.spec.worker_node == worker.name_any() && it.present_status().phase != Some(NodePhase::Removed)
    };
    let roles = ["control-plane", "master"].map(|role| format!("node-role.kubernetes.io/{role}"));
    let is_spared =
        wish.enable_control_plane_nodes != Some(true) && roles.iter().any(|it| worker.labels().contains_key(it));
    let objections = [
        (!context.caches.nodes.select(is_taken).is_empty(), "it has a storage node already"),
        (is_spared, "it runs Kubernetes's control plane, and enableControlPlaneNodes is not set"),
        (workers::is_cordoned(worker), "it is cordoned"),
        (!workers::is_ready(worker), "it is not ready"),
        (
            !workers::admits(worker, wish.tolerations.as_deref().unwrap_or_default()),
            "it has a taint that is not tolerated",
        ),
    ];
    objections.into_iter().find_map(|(holds, why)| holds.then_some(why))
}

/// The worker is the event's second object, which keeps those of several apart.
async fn decline(run: &Run, worker: &str, why: &str) -> String {
    let mut node = Node::default();
    node.metadata.name = Some(worker.into());
    let note = format!("{worker} is left out: {why}");
    run.context.event_about(&run.op, &node, EventType::Warning, "WorkerDeclined", &note).await;
    note
}

async fn inspect(run: &mut Run) -> Result<Turn> {
    let (wish, context) = (wish(run), run.context.clone());
    let findings = operations::discover(&run.op, &context);
    require(findings.refusals.is_empty(), findings.refusals.join("; "))?;
    if let Some(name) = &wish.cluster_ref {
        context.caches.clusters.get(name).ok_or_else(|| missing("StorageCluster", name))?;
    }
    let is_selected =
        |it: &Node| wish.node_selector.iter().flatten().all(|(key, value)| it.labels().get(key) == Some(value));
    let selected = || context.caches.workers.select(is_selected).iter().map(|it| it.name_any()).collect();
    let mut names: Vec<String> = wish.workers.clone().filter(|it| !it.is_empty()).unwrap_or_else(selected);
    names.sort();
    names.dedup();
    let (mut fit, mut example) = (Vec::new(), "none matches".to_owned());
    for name in names {
        match context.caches.workers.get(&name).map_or(Some("there is none"), |it| objection(&it, &wish, &context)) {
            Some(why) => example = decline(run, &name, why).await,
            None => fit.push(name),
        }
    }
    require(!fit.is_empty(), format!("no worker can be probed: {example}"))?;
    require(fit.len() <= MAX_WORKERS, format!("select at most {MAX_WORKERS} workers"))?;
    run.status.environment = Some(draft::environment(&context.caches.workers.select(|_| true)));
    run.status.workers = Some(fit);
    Ok(Turn::Next)
}

fn pod_name(run: &Run, worker: &str) -> String {
    format!("varve-probe-{:.8}-{:.12}", run.uid(), fingerprint(worker).simple().to_string())
}

fn is_awaited(pod: &Pod) -> bool {
    !pods::has_ended(pod) && pod.creation_timestamp().is_some_and(|at| Time(at.0).seconds_ago() < PROBE_SECONDS)
}

async fn probe(run: &mut Run) -> Result<Turn> {
    let (wish, context, names) = (wish(run), run.context.clone(), run.status.workers.clone().unwrap_or_default());
    let search = json!(draft::search(&wish).map_err(Error::Refused)?).to_string();
    let pods: Vec<_> = names.iter().map(|name| (name, context.caches.pods.get(&pod_name(run, name)))).collect();
    let running: Vec<_> = pods.iter().filter_map(|(_, pod)| pod.as_ref()).filter(|pod| is_awaited(pod)).collect();
    let waiting: Vec<_> = pods.iter().filter(|(_, pod)| pod.is_none()).map(|(name, _)| *name).collect();
    for worker in waiting.iter().take(CONCURRENT_PROBES.saturating_sub(running.len())) {
        // The kubelet would expand $(NAME) in a drive's model.
        let arguments = vec!["run".into(), "probe".into(), search.replace('$', "$$")];
        let more = json!({
            "securityContext": {"privileged": true, "readOnlyRootFilesystem": true},
            "volumeMounts": [{"name": "dev", "mountPath": "/dev"}],
        });
        let spec = json!({
            "nodeName": worker,
            "containers": [with(pod_spec::container("probe", &context.config.image, "varve", arguments), more)],
            "volumes": [{"name": "dev", "hostPath": {"path": "/dev"}}],
            "restartPolicy": "Never",
            "serviceAccountName": "varve-storage-node",
            "automountServiceAccountToken": false,
            "tolerations": wish.tolerations,
        });
        context.create_pod(&pod_name(run, worker), (OPERATION_LABEL, &run.uid()), Owner::of(&run.op), spec).await?;
    }
    let left = running.len() + waiting.len();
    run.advance_to(left);
    let why = running.first().and_then(|pod| pods::trouble(pod)).map(|why| format!("; {why}")).unwrap_or_default();
    wait_unless(left == 0, format!("{left} probe(s) have yet to answer{why}"))?;
    Ok(Turn::Next)
}

/// The inner error is why the worker offers nothing.
async fn answer(run: &Run, worker: &str) -> Result<Result<Finding, String>> {
    let (name, caches) = (pod_name(run, worker), &run.context.caches);
    let Some((pod, worker)) = caches.pods.get(&name).zip(caches.workers.get(worker)) else {
        return Ok(Err("it or its probe is gone".into()));
    };
    if !pods::has_succeeded(&pod) {
        return Ok(Err(pods::trouble(&pod).unwrap_or_default()));
    }
    let params = LogParams { tail_lines: Some(1), limit_bytes: Some(MAX_ANSWER_BYTES), ..Default::default() };
    let said = match run.context.api::<Pod>().logs(&name, &params).await {
        // The API server has answered, and it is the kubelet that does not.
        Err(kube::Error::Api(status)) => return Ok(Err(status.message)),
        outcome => outcome?,
    };
    Ok(match serde_json::from_str::<Vec<Offer>>(&said) {
        Ok(offers) if offers.is_empty() => Err("it has no blank, unused drive that passes the filters".into()),
        Ok(offers) => Ok(Finding { worker, offers }),
        Err(error) => Err(format!("its probe's answer cannot be read: {error}")),
    })
}

async fn write(run: &mut Run) -> Result<Turn> {
    let (mut findings, mut example) = (Vec::new(), String::new());
    for worker in run.status.workers.clone().unwrap_or_default() {
        match answer(run, &worker).await? {
            Ok(finding) => findings.push(finding),
            Err(why) => example = decline(run, &worker, &why).await,
        }
    }
    require(!findings.is_empty(), format!("no worker offers a drive: {example}"))?;
    let (wish, started) = (wish(run), run.progress.started_at.unwrap_or_default().0);
    let name = wish.config_name.clone().unwrap_or(format!(
        "discovered-{}-{:.4}",
        started.strftime("%Y%m%d-%H%M%S"),
        run.uid()
    ));
    let mut config = ClusterDeploymentConfig::new(&name, draft::write(&wish, run.status.environment, &findings));
    config.annotations_mut().insert(WRITTEN_BY.into(), run.uid());
    let api = run.context.api::<ClusterDeploymentConfig>();
    if !run.context.create(&api, &config).await? {
        let present = api.get(&name).await?;
        if present.annotations().get(WRITTEN_BY) != Some(&run.uid()) {
            let may_rewrite = run.op.annotations().contains_key(REWRITES_DRAFT) && !present.spec.approved;
            require(may_rewrite, format!("there is a ClusterDeploymentConfig {name} already"))?;
            config.metadata.resource_version = present.resource_version();
            api.replace(&name, &PostParams::default(), &config).await?;
        }
    }
    run.status.config_ref = Some(name.clone());
    let drives: usize = findings.iter().map(|it| it.offers.len()).sum();
    Ok(Turn::Done(format!("{drives} drive(s) on {} worker(s): review and approve {name}", findings.len())))
}
