//! The StatefulSets and Services of a control plane that the operator installs.

use serde_json::{Value, json};
use varve_crds::control_plane::{Component, Local, Store};
use varve_pki::{Authority, Holder, Identity};

use super::{
    keys,
    members::{self, ETCD_PEER_PORT, ETCD_PORT},
    store,
};
use crate::{
    Result,
    certificates::{Files, Trust},
    children::{Kind, Owner, WORKLOAD_LABEL, count, digest, pods, with},
    context::Context,
    monitoring,
    pod_spec::{arguments, container, from_field, secret_volume, unprivileged},
};

pub(crate) const REPLICAS: &str = "varve-control-plane";
/// The Secret with which the `varve` command works in a replica's pod.
pub(super) const ADMIN: &str = "varve-admin";
/// The Secret, if a user has made it, that says how to log in to Vault.
pub(crate) const VAULT: &str = "varve-vault";
pub(crate) const ETCD: &str = "varve-etcd";
pub(super) const ETCD_CLIENT: &str = "varve-etcd-client";
/// As the schema has it.
const MAX_REPLICAS: u16 = 9;
pub(super) const PORT: u16 = 14400;

/// Each replica has a Service, since callers look for the leader themselves, and a Service's address outlasts its pod.
pub(super) fn urls(local: &Local, namespace: &str) -> Vec<String> {
    (0..local.replicas).map(|index| format!("https://{REPLICAS}-{index}.{namespace}.svc:{PORT}")).collect()
}

pub(super) struct Installed {
    pub(super) components: Vec<Component>,
    /// What the store waits for. It is no error, since the members that have a worker may well be serving.
    pub(super) shortage: Option<String>,
}

/// All that `install` makes, but for the store, the keys and the authorities.
pub(super) async fn remove(context: &Context) -> Result<()> {
    for name in [REPLICAS, ETCD] {
        context.remove(Kind::StatefulSet, name).await?;
        context.remove(Kind::Service, name).await?;
    }
    for index in 0..MAX_REPLICAS {
        context.remove(Kind::Service, &format!("{REPLICAS}-{index}")).await?;
    }
    for name in [REPLICAS, ADMIN, ETCD, ETCD_CLIENT, members::SECRET] {
        context.remove_secret(name).await?;
    }
    keys::hold(context, false).await
}

struct Installer<'a> {
    local: &'a Local,
    store: Store,
    context: &'a Context,
    /// The address that stands for all of a pod's.
    any: &'static str,
}

pub(super) async fn install(
    local: &Local,
    issuer: (&Authority, &Trust),
    serving: Files,
    context: &Context,
) -> Result<Installed> {
    let store = members::store(local);
    let any = context.config.any_address();
    let installer = Installer { local, store, context, any };
    let for_replicas = |present: &Files| {
        let own =
            context.tls_files(present, (issuer.0, &Trust::only(issuer.0)), &Holder::Varve(Identity::ControlPlane))?;
        Ok(own.into_iter().chain(serving.clone()).collect())
    };
    let mut certificates = vec![context.secret(REPLICAS, Owner::NONE, for_replicas).await?];
    let mut line = format!("run control-plane --listen {any}:{PORT} --tls-dir /etc/varve/tls");
    keys::provide(context).await?;
    line += &format!(" --key-secret {} --vault-dir /etc/varve/vault", keys::SECRET);
    let for_commands = |present: &Files| {
        let mut files = context.tls_files(present, issuer, &Holder::Varve(Identity::Admin { name: ADMIN.into() }))?;
        let urls = json!(urls(local, &context.config.namespace));
        files.insert("client.toml".into(), format!("control_plane = {urls}\ntls_dir = \".\"\n"));
        Ok(files)
    };
    context.secret(ADMIN, Owner::NONE, for_commands).await?;
    let mut secrets = vec![("tls", REPLICAS.to_owned()), ("admin", ADMIN.to_owned()), ("vault", VAULT.to_owned())];
    line += &format!(" {}", monitoring::flags(monitoring::PORT, context).await?);
    secrets.push(("monitor", monitoring::SECRET.into()));
    let mut sets = Vec::new();
    if local.replicas == 1 {
        line += " --store-dir /var/lib/varve/store";
    } else {
        // etcd admits whomever its authority vouches for, so it has one of its own.
        let authority = context.own_authority("varve-etcd-authority").await?;
        let issuer = (&authority, &Trust::only(&authority));
        certificates.push(context.identity(ETCD_CLIENT, Owner::NONE, issuer, Holder::Plain(Vec::new())).await?);
        sets.push(installer.etcd(&authority).await?);
        let urls: Vec<_> = (0..installer.store.replicas).map(|index| members::client_url(index, context)).collect();
        line += &format!(" --etcd-tls-dir /etc/varve/etcd --etcd {}", urls.join(","));
        secrets.push(("etcd", ETCD_CLIENT.into()));
    }

    for index in 0..local.replicas {
        let name = format!("{REPLICAS}-{index}");
        let spec = json!({"selector": {"statefulset.kubernetes.io/pod-name": name}, "ports": [{"name": "grpc", "port": PORT}]});
        context.apply(Owner::NONE, Kind::Service, &name, spec).await?;
    }
    let program = with(
        context.daemon("control-plane", &local.image, arguments(&line)),
        json!({"resources": local.resources, "env": [{"name": "VARVE_CONFIG", "value": "/etc/varve/admin"}]}),
    );
    // A replica reads its certificates when it starts.
    let annotations = json!({"varve.io/certificates": digest(&json!(certificates))});
    let set = Set {
        name: REPLICAS,
        replicas: local.replicas,
        has_store: local.replicas == 1,
        port: PORT,
        program,
        secrets,
        annotations,
    };
    sets.insert(0, installer.stateful_set(set).await?);
    let (components, shortages): (_, Vec<_>) = sets.into_iter().unzip();
    Ok(Installed { components, shortage: shortages.into_iter().flatten().next() })
}

struct Set {
    name: &'static str,
    replicas: u16,
    has_store: bool,
    port: u16,
    program: Value,
    /// Each folder under /etc/varve, and the Secret that it shows.
    secrets: Vec<(&'static str, String)>,
    annotations: Value,
}

impl Installer<'_> {
    fn domain(&self) -> String {
        format!("{ETCD}.{}.svc", self.context.config.namespace)
    }

    async fn etcd(&self, authority: &Authority) -> Result<(Component, Option<String>)> {
        let Self { local, context, any, .. } = self;
        let holder = Holder::Plain(vec![format!("*.{}", self.domain())]);
        context.identity(ETCD, Owner::NONE, (authority, &Trust::only(authority)), holder).await?;
        let ports = json!([{"name": "client", "port": ETCD_PORT}, {"name": "peer", "port": ETCD_PEER_PORT}]);
        let service = json!({"clusterIP": "None", "publishNotReadyAddresses": true, "selector": {WORKLOAD_LABEL: ETCD}, "ports": ports});
        context.apply(Owner::NONE, Kind::Service, ETCD, service).await?;

        let own = format!("https://$(POD).{}", self.domain());
        let tls = |prefix: &str| {
            format!(
                "--{prefix}client-cert-auth --{prefix}trusted-ca-file=/etc/varve/tls/ca.crt \
                 --{prefix}cert-file=/etc/varve/tls/tls.crt --{prefix}key-file=/etc/varve/tls/tls.key"
            )
        };
        // A peer is known by its certificate, and its address has no name that the certificate could be checked against.
        let line = format!(
            "--name=$(POD) --data-dir=/var/lib/varve/store --logger=zap --auto-compaction-retention=5m {} {} \
             --listen-client-urls=https://{any}:{ETCD_PORT} --advertise-client-urls={own}:{ETCD_PORT} \
             --listen-peer-urls=https://{any}:{ETCD_PEER_PORT} --initial-advertise-peer-urls={own}:{ETCD_PEER_PORT} \
             --experimental-peer-skip-client-san-verification --enable-grpc-gateway=false",
            tls(""),
            tls("peer-"),
        );
        // Who the members are is no part of the template, so that a further one restarts none of the others.
        let (env, known) = ([from_field("POD", "metadata.name")], json!([{"secretRef": {"name": members::SECRET}}]));
        let more = json!({"env": env, "envFrom": known, "resources": self.store.resources});
        let program = with(container("etcd", &local.image, "etcd", arguments(&line)), more);
        let (replicas, secrets) = (members::listed(self.store.replicas, context).await?, vec![("tls", ETCD.into())]);
        let annotations = json!({"varve.io/certificates": digest(&json!(authority.certificate()))});
        self.stateful_set(Set { name: ETCD, replicas, has_store: true, port: ETCD_PORT, program, secrets, annotations })
            .await
    }

    /// With what its store waits for, if anything.
    async fn stateful_set(&self, set: Set) -> Result<(Component, Option<String>)> {
        let (
            Self { local, store, context, .. },
            Set { name, replicas, has_store, port, program, secrets, annotations },
        ) = (self, set);
        let selector = store.node_selector.as_ref().filter(|_| has_store).or(local.node_selector.as_ref());
        let mounts = secrets
            .iter()
            .map(|(dir, _)| json!({"name": dir, "mountPath": format!("/etc/varve/{dir}"), "readOnly": true}));
        let store_mount = has_store.then(|| json!({"name": store::CLAIM, "mountPath": "/var/lib/varve"}));
        let program = with(
            program,
            json!({
                "imagePullPolicy": local.image_pull_policy,
                "securityContext": unprivileged(),
                "readinessProbe": {"tcpSocket": {"port": port}, "periodSeconds": 3},
                "volumeMounts": mounts.chain(store_mount).collect::<Vec<_>>(),
            }),
        );
        let apart =
            json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {WORKLOAD_LABEL: name}}});
        // Members that share a worker are lost together. Replicas without a store only do better apart.
        let apart = match has_store {
            true => json!({"requiredDuringSchedulingIgnoredDuringExecution": [apart]}),
            false => {
                json!({"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": apart}]})
            }
        };
        let has_folder = has_store && store.storage_class_name.is_none();
        let volume = |(dir, secret): &(&str, String)| {
            let mut volume = secret_volume(dir, secret);
            volume["secret"]["optional"] = (secret == VAULT).into();
            volume
        };
        let pod = json!({
            "serviceAccountName": "varve-control-plane",
            // The kubelet makes the folder for root, and gives it no SELinux label that a container may write to.
            "securityContext": has_folder.then(|| json!({"runAsUser": 0, "seLinuxOptions": {"type": "spc_t"}})),
            "containers": [program],
            "volumes": secrets.iter().map(volume).collect::<Vec<_>>(),
            "automountServiceAccountToken": name == REPLICAS,
            "priorityClassName": "system-cluster-critical",
            "nodeSelector": selector,
            "tolerations": local.tolerations,
            "affinity": {"podAntiAffinity": apart},
        });
        let spec = with(
            pods(name, annotations, pod),
            json!({
                "replicas": replicas,
                "serviceName": name,
                "podManagementPolicy": "Parallel",
                "minReadySeconds": 5,
                "volumeClaimTemplates": has_store.then(|| [store::claim(store)]),
            }),
        );
        let ready = count(&*context.apply(Owner::NONE, Kind::StatefulSet, name, spec).await?, "readyReplicas");
        let tolerations = local.tolerations.as_deref().unwrap_or_default();
        let shortage = match has_folder && ready < u32::from(replicas) {
            true => store::provide_folders(context, name, replicas, selector, tolerations).await?,
            false => None,
        };
        Ok((
            Component { name: name.into(), desired: Some(replicas.into()), ready: Some(ready), essential: Some(true) },
            shortage,
        ))
    }
}
