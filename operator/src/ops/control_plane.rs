//! Restarting and upgrading a control plane that the operator has installed. Attached volumes go on working meanwhile.

use k8s_openapi::api::core::v1::Pod;
use kube::{
    ResourceExt,
    api::{LogParams, Patch, PatchParams},
};
use serde_json::json;
use varve_crds::{
    ControlPlane, ControlPlaneOps, StorageClusterOps, StorageDeviceOps, StorageNodeOps,
    control_plane::{Component, Local},
    ops::control_plane::Action,
};
use varve_proto::mirror::Contact;

use super::{OPERATION_LABEL, Operation, Plan, Turn, missing, plan, require, target::Target, wait_for, wait_unless};
use crate::pod_spec;
use crate::{
    Error, Result,
    admission::operations,
    caches::{Cache, Caches},
    children::{Kind, Owner, count, with},
    context::Custom,
    pods,
};

type Run = super::Run<ControlPlaneOps>;

// Keys of the memo.
/// The uids of the pods that are to restart.
const OLD_PODS: &str = "oldPods";
/// The release that the new image has.
const VERSION: &str = "version";

static RESTART: Plan<ControlPlaneOps> = plan![
    Draining(LONG, Allowed) => drain,
    Restarting(BRIEF, TooLate) => restart,
    Awaiting(BRIEF, TooLate) => await_restart
];
static UPGRADE: Plan<ControlPlaneOps> = plan![
    Preflight(BRIEF, Allowed) => preflight,
    Draining(LONG, Allowed) => drain,
    Applying(BRIEF, TooLate) => apply,
    Verifying(BRIEF, TooLate) => verify
];

impl Operation for ControlPlaneOps {
    fn cache(caches: &Caches) -> &Cache<Self> {
        &caches.control_plane_ops
    }

    fn target(&self) -> Target {
        Target::ControlPlane(self.spec.control_plane_ref.clone())
    }

    fn plan(&self) -> &'static Plan<Self> {
        match self.spec.action {
            Action::Restart => &RESTART,
            Action::Upgrade => &UPGRADE,
            Action::Backup => &super::catalogue::BACK_UP,
        }
    }

    fn is_called_off(&self) -> bool {
        self.spec.abort
    }
}

/// With the components that the operation concerns.
fn subject(run: &Run) -> Result<(Local, Vec<Component>)> {
    let (findings, name) = (operations::control_plane(&run.op, &run.context), &run.op.spec.control_plane_ref);
    require(findings.refusals.is_empty(), findings.refusals.join("; "))?;
    let plane = run.context.caches.control_planes.get(name).ok_or_else(|| missing("ControlPlane", name))?;
    let restart = run.op.spec.restart.clone().filter(|_| run.op.spec.action == Action::Restart);
    let named = restart.and_then(|it| it.components).unwrap_or_default();
    let mut components = plane.present_status().components.unwrap_or_default();
    wait_unless(!components.is_empty(), "waiting for the control plane to be installed")?;
    if let Some(unknown) = named.iter().find(|name| components.iter().all(|it| it.name != **name)) {
        return Err(missing("component", unknown));
    }
    components.retain(|it| named.is_empty() || named.contains(&it.name));
    Ok((plane.spec.source.local.clone().unwrap_or_default(), components))
}

fn between_steps<K: Operation>(caches: &Caches) -> Option<String> {
    K::cache(caches).select(|op| op.binding_step().is_some()).pop().map(|op| op.name_any())
}

/// Others could go on afterwards, but a node that they have stopped would stay down for longer.
async fn drain(run: &mut Run) -> Result<Turn> {
    let (context, (_, components)) = (run.context.clone(), subject(run)?);
    let others =
        [between_steps::<StorageClusterOps>, between_steps::<StorageNodeOps>, between_steps::<StorageDeviceOps>];
    // While it does not answer, they wait for this very restart.
    let other = others
        .iter()
        .find_map(|find| find(&context.caches))
        .filter(|_| context.backend.contact().0 == Contact::Following);
    wait_for(other.map(|name| format!("waiting for the operation {name}")))?;
    let pods = components.iter().flat_map(|it| context.pods_of(&it.name));
    run.note(OLD_PODS, pods.filter_map(|pod| pod.uid()).collect::<Vec<_>>().join(" "));
    Ok(Turn::Next)
}

/// One of a component at a time, so that etcd keeps its quorum. A pod that is not ready adds nothing to that, and goes at once.
async fn restart(run: &mut Run) -> Result<Turn> {
    let is_old = |pod: &Pod| pod.uid().is_some_and(|uid| run.recall(OLD_PODS).unwrap_or("").contains(&uid));
    let mut all = Vec::new();
    for component in subject(run)?.1 {
        all.push((run.context.fresh_pods_of(&component.name).await?, component));
    }
    let is_whole = |pods: &[Pod], component: &Component| {
        u32::try_from(pods.iter().filter(|pod| pods::is_ready(pod)).count()).ok() >= component.desired
    };
    let left = all.iter().flat_map(|(pods, _)| pods).filter(|pod| is_old(pod)).count();
    let next = all.iter().find_map(|(pods, component)| {
        let mut present = pods.iter().filter(|pod| is_old(pod) && pod.metadata.deletion_timestamp.is_none());
        present.find(|pod| is_whole(pods, component) || !pods::is_ready(pod))
    });
    let unready = all.iter().flat_map(|(pods, _)| pods).find(|pod| !pods::is_ready(pod));
    let why = unready.map(|pod| format!("; {} is not ready", pod.name_any())).unwrap_or_default();
    if let Some(pod) = next {
        run.context.api::<Pod>().delete_opt(&pod.name_any(), &crate::context::only(pod.uid())).await?;
    }
    run.advance_to(left);
    wait_unless(left == 0, format!("{left} pod(s) have yet to restart{why}"))?;
    Ok(Turn::Next)
}

/// Waits until all pods are ready and `is_current`, and returns the release that answers.
async fn await_pods(run: &Run, is_current: impl Fn(&Pod) -> bool) -> Result<String> {
    for Component { name, desired, .. } in subject(run)?.1 {
        let pods = run.context.fresh_pods_of(&name).await?;
        wait_for(pods.iter().find_map(pods::trouble))?;
        let set = run.context.child(Kind::StatefulSet, &name);
        let is_whole =
            u32::try_from(pods.len()).ok() >= desired && set.map(|it| count(&it, "readyReplicas")) >= desired;
        wait_unless(is_whole && pods.iter().all(&is_current), format!("waiting for the pods of {name}"))?;
    }
    let (contact, version) = run.context.backend.contact();
    wait_unless(contact == Contact::Following, "waiting for the control plane to answer")?;
    Ok(version)
}

async fn await_restart(run: &mut Run) -> Result<Turn> {
    await_pods(run, |_| true).await?;
    Ok(Turn::Done("the control plane has restarted".into()))
}

fn image(run: &Run) -> String {
    run.op.spec.upgrade.clone().unwrap_or_default().image
}

fn numbers(version: &str) -> Vec<u64> {
    version.split(['.', '-', '+']).map_while(|part| part.parse().ok()).collect()
}

/// Shows that the image can be pulled and run, and learns its release.
async fn preflight(run: &mut Run) -> Result<Turn> {
    let ((local, _), name) = (subject(run)?, format!("varve-preflight-{:.8}", run.uid()));
    let Some(pod) = run.context.caches.pods.get(&name) else {
        let program = pod_spec::container("varve", &image(run), "varve", vec!["--version".into()]);
        let more = json!({"imagePullPolicy": local.image_pull_policy, "securityContext": pod_spec::powerless()});
        let spec = json!({
            "containers": [with(program, more)],
            "restartPolicy": "Never",
            "automountServiceAccountToken": false,
            "nodeSelector": local.node_selector,
            "tolerations": local.tolerations,
        });
        run.context.create_pod(&name, (OPERATION_LABEL, &run.uid()), Owner::of(&run.op), spec).await?;
        return Err(Error::Waiting("trying the image".into()));
    };
    wait_unless(pods::has_ended(&pod), pods::trouble(&pod).unwrap_or("trying the image".into()))?;
    require(pods::has_succeeded(&pod), format!("the image does not run; {}", pods::trouble(&pod).unwrap_or_default()))?;
    let said =
        run.context.api::<Pod>().logs(&name, &LogParams { limit_bytes: Some(256), ..Default::default() }).await?;
    let version = said.trim().strip_prefix("varve ").filter(|it| !numbers(it).is_empty());
    let version = version.ok_or_else(|| Error::Refused("the image names no release of Varve".into()))?;
    let plane = run.context.caches.control_planes.get(&run.op.spec.control_plane_ref);
    let present = plane.and_then(|plane| plane.present_status().version).unwrap_or_default();
    require(
        numbers(version) >= numbers(&present),
        format!("{version} is older than {present}, whose store it may not read"),
    )?;
    run.note(VERSION, version);
    Ok(Turn::Next)
}

async fn apply(run: &mut Run) -> Result<Turn> {
    let patch = Patch::Merge(json!({"spec": {"source": {"local": {"image": image(run)}}}}));
    run.context.api::<ControlPlane>().patch(&run.op.spec.control_plane_ref, &PatchParams::default(), &patch).await?;
    Ok(Turn::Next)
}

/// A failure is not rolled back, since the new release may have migrated the store.
async fn verify(run: &mut Run) -> Result<Turn> {
    let (image, wanted) = (image(run), run.recall(VERSION).unwrap_or_default());
    let has_image =
        |pod: &Pod| pod.spec.iter().flat_map(|it| &it.containers).any(|it| it.image.as_ref() == Some(&image));
    let version = await_pods(run, has_image).await?;
    wait_unless(version == wanted, format!("the control plane says that it is {version}, and not {wanted}"))?;
    Ok(Turn::Done(format!("the control plane runs {version}; storage nodes follow, one worker at a time")))
}
