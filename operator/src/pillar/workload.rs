//! The pod of an agent that is on a worker.

use kube::ResourceExt;
use serde_json::{Value, json};
use varve_crds::{PillarAgent, names::fingerprint};
use varve_pki::{Authority, Holder, Identity};

use crate::{
    Result,
    certificates::Trust,
    children::{Kind, Owner, only_on, pods, with},
    context::Context,
    pod_spec::{arguments, host_path, mount, secret_volume},
};

const SECRET: &str = "varve-pillar-agent";
const STATE_DIR: &str = "/var/lib/varve/pillar-agent";

/// Short enough for a label, whatever the agent is called.
pub(super) fn name(agent: &PillarAgent) -> String {
    format!("varve-pillar-agent-{:.8}", fingerprint(&agent.name_any()).simple().to_string())
}

pub(super) async fn apply(
    agent: &PillarAgent,
    worker: &str,
    port: u16,
    authority: &Authority,
    context: &Context,
) -> Result<()> {
    context
        .identity(SECRET, Owner::NONE, (authority, &Trust::only(authority)), Holder::Varve(Identity::PillarAgent))
        .await?;
    let any = context.config.any_address();
    let mut line =
        arguments(&format!("run pillar-agent --listen {any}:{port} --tls-dir /etc/varve/tls --state-dir {STATE_DIR}"));
    // The kubelet would take $(NAME) for a variable.
    line.extend(
        context.config.pillar_backends.iter().map(|backends| format!("--backends={}", backends.replace('$', "$$"))),
    );
    // LVM's locks and its configuration are the worker's, so that its own commands and the agent's keep out of each other's way.
    let shared = [
        ("dev", "/dev"),
        ("state", STATE_DIR),
        ("lvm", "/etc/lvm"),
        ("lvm-locks", "/run/lock/lvm"),
        ("lvm-run", "/run/lvm"),
    ];
    let mounts = shared.map(|(name, path)| mount(name, path)).into_iter().chain([mount("tls", "/etc/varve/tls")]);
    let modules = with(mount("modules", "/lib/modules"), json!({"readOnly": true}));
    let more = json!({
        "imagePullPolicy": "IfNotPresent",
        // The worker's udev cannot tell a container that it has made a device's name.
        "env": [{"name": "DM_DISABLE_UDEV", "value": "1"}],
        "securityContext": {"privileged": true},
        "volumeMounts": mounts.chain([modules]).collect::<Vec<_>>(),
    });
    let volumes = shared.map(|(name, path)| host_path(name, path, "DirectoryOrCreate")).into_iter();
    let pod = json!({
        "containers": [with(context.daemon("agent", &context.config.image, line), more)],
        "volumes": volumes.chain([secret_volume("tls", SECRET), host_path("modules", "/lib/modules", "")]).collect::<Vec<_>>(),
        "serviceAccountName": "varve-storage-node",
        "automountServiceAccountToken": false,
        "hostNetwork": true,
        "priorityClassName": "system-node-critical",
        "tolerations": [{"operator": "Exists"}],
        "affinity": only_on([worker]),
    });
    context.apply(Owner::NONE, Kind::DaemonSet, &name(agent), pods(&name(agent), Value::Null, pod)).await.map(drop)
}
