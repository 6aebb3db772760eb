//! The operator, for the resources of one namespace.
//!
//! - It keeps nothing but what is in Kubernetes and the control plane, and every step is safe to repeat. So it may be
//!   killed at any moment.
//! - It watches both. A change has every resource that it may concern looked at, in memory, and only what differs is written.
//! - It never erases a device that Varve has used, and deletes no volume but a drill's clone or a standby copy.

mod admission;
mod backend;
mod budgets;
mod caches;
mod certificates;
mod changed_blocks;
mod children;
mod cluster;
mod context;
mod control_plane;
mod deployment;
mod devices;
mod driver;
mod elastic;
mod election;
mod exports;
mod hub;
mod loops;
mod metrics_api;
mod monitoring;
mod node;
mod ops;
mod pillar;
mod placement;
mod pod_spec;
mod pods;
mod pool;
mod protection;
mod shard_groups;
mod showing;
mod snapshot_api;
mod volumes;
mod workers;

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering},
};

use varve_crds::driver::SidecarImages;
use varve_proto::stop::stop_signal;

use crate::{context::Context, election::Election};

pub struct Config {
    pub namespace: String,
    /// Its name among the operator's replicas.
    pub identity: String,
    /// Its own image, which is that of all else unless a resource names another.
    pub image: String,
    /// If there are any, every image has to begin with one.
    pub image_prefixes: Vec<String>,
    pub sidecars: SidecarImages,
    pub kubelet_dir: String,
    /// The cert-manager ClusterIssuer that the authority comes from, if not from the operator.
    pub cluster_issuer: Option<String>,
    pub certificate_days: u16,
    /// Whether it serves ElasticClusters and their classes.
    pub elastic: bool,
    /// Set if it serves pillar-csi's kinds: the pools of the agents that it runs, as their `--backends` takes them.
    pub pillar_backends: Option<String>,
    /// Whether the pods that it makes log in JSON.
    pub json_logs: bool,
    pub webhook_listen: SocketAddr,
    /// The host and port at which the API server reaches the webhook, if not through the chart's Service.
    pub webhook_address: Option<SocketAddr>,
}

impl Config {
    /// The address that stands for all of a pod's.
    fn any_address(&self) -> &'static str {
        if self.webhook_listen.is_ipv6() { "[::]" } else { "0.0.0.0" }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}", explain(.0))]
    Kubernetes(Box<kube::Error>),
    #[error("{}", .0.message())]
    ControlPlane(#[from] tonic::Status),
    #[error(transparent)]
    Pki(#[from] varve_pki::PkiError),
    #[error(transparent)]
    Dial(#[from] varve_proto::dial::DialError),
    /// Something that a user or another controller has to provide.
    #[error("{0}")]
    Waiting(String),
    /// Something that an operation asks for and cannot have.
    #[error("{0}")]
    Refused(String),
    #[error("cannot serve the webhook: {0}")]
    Webhook(String),
    #[error("this replica may no longer be the leader: {0}")]
    Deposed(String),
    #[error("cannot start the runtime: {0}")]
    Runtime(io::Error),
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        Self::Kubernetes(error.into())
    }
}

impl Error {
    fn no_contact() -> Self {
        Self::Waiting("waiting for the control plane".into())
    }

    /// Kubernetes will not have what a resource asks for, so only a change to that helps.
    fn is_invalid(&self) -> bool {
        matches!(self, Self::Kubernetes(error) if matches!(&**error, kube::Error::Api(status) if status.code == 422))
    }

    /// A write that rested on a copy that was out of date. The watch brings the newer one.
    fn is_stale(&self) -> bool {
        matches!(self, Self::Kubernetes(error) if matches!(&**error, kube::Error::Api(status) if [404, 409].contains(&status.code)))
    }
}

fn explain(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => format!("Kubernetes refuses: {}", status.message),
        other => format!("cannot reach Kubernetes: {other}"),
    }
}

type Result<T, E = Error> = std::result::Result<T, E>;

/// Blocks until SIGTERM or SIGINT, or until it loses the lead.
pub fn run(config: Config) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    runtime.map_err(Error::Runtime)?.block_on(async {
        let stop = stop_signal().map_err(Error::Runtime)?;
        let client = kube::Client::try_default().await?;
        let election = Election::new(client.clone(), &config).await?;
        let context = Context::new(client, config);
        tokio::select! {
            outcome = Box::pin(serve(context, &election)) => return outcome,
            () = stop => {}
        }
        election.resign().await;
        Ok(())
    })
}

async fn serve(context: Arc<Context>, election: &Election) -> Result<()> {
    context.caches.filled().await;
    // Every replica answers the API server.
    let webhook = admission::Webhook::bind(&context).await?;
    let _shown = varve_monitor::show(showing::Operator(context.clone()));
    let lead = async {
        election.win().await;
        tracing::info!("leading");
        context.is_leading.store(true, Ordering::Relaxed);
        let controllers = [
            context.drive(control_plane::reconcile),
            context.drive(cluster::reconcile),
            context.drive(node::reconcile),
            context.drive(pool::reconcile),
            context.drive(driver::reconcile),
            context.drive(shard_groups::reconcile),
            context.drive(deployment::reconcile),
            context.keep(budgets::reconcile),
            context.drive(protection::backups::reconcile),
            context.keep_with_claims(protection::claims::reconcile),
            context.tend(|caches| &caches.backup_policies, protection::backup_policies::reconcile),
            context.tend(|caches| &caches.pairs, protection::pairs::reconcile),
            context.tend(|caches| &caches.replication_policies, protection::replication_policies::reconcile),
            context.tend(|caches| &caches.slots, protection::slots::reconcile),
            context.tend(|caches| &caches.drills, hub::drill::reconcile),
            context.tend(|caches| &caches.sites, hub::site::reconcile),
            context.keep(control_plane::members::reconcile),
            context.tend(|caches| &caches.exports, exports::reconcile),
            context.tend(|caches| &caches.elastic_clusters, elastic::reconcile),
            context.tend(|caches| &caches.elastic_classes, elastic::class::reconcile),
            context.keep(pillar::install),
            context.tend(|caches| &caches.pillar_agents, pillar::agents::reconcile),
            context.tend(|caches| &caches.pillar_stores, pillar::stores::reconcile),
            context.tend(|caches| &caches.pillar_protocols, pillar::classes::reconcile_protocol),
            context.tend(|caches| &caches.pillar_classes, pillar::classes::reconcile),
            placement::drive(&context),
            ops::drive::<varve_crds::ReplicationOps>(&context),
            ops::drive::<varve_crds::StorageBackupOps>(&context),
            ops::drive::<varve_crds::ControlPlaneOps>(&context),
            ops::drive::<varve_crds::OperatorOps>(&context),
            ops::drive::<varve_crds::PersistentVolumeOps>(&context),
            ops::drive::<varve_crds::StorageClusterOps>(&context),
            ops::drive::<varve_crds::StorageDeviceOps>(&context),
            ops::drive::<varve_crds::StorageNodeOps>(&context),
            ops::drive::<varve_crds::StoragePoolOps>(&context),
            ops::drive::<varve_crds::VolumeGroupSnapshotOps>(&context),
        ];
        tokio::select! {
            deposed = election.lose() => deposed,
            _ = futures_util::future::select_all(controllers) => Error::Deposed("a controller has ended".into()),
        }
    };
    tokio::select! {
        never = webhook.serve(context.clone()) => match never {},
        deposed = lead => Err(deposed),
    }
}
