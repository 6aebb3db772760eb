//! The flags of the daemons that talk to Kubernetes. They find it as kubectl does, or through their pod.

use std::{net::SocketAddr, path::PathBuf};

use varve_crds::{driver::SidecarImages, names::DRIVER};
use varve_csi::Backing;
use varve_proto::dial::Directory;

#[derive(clap::Args)]
pub(super) struct Operator {
    /// The namespace whose resources it manages
    #[arg(long)]
    namespace: String,
    /// Its name among the operator's replicas
    #[arg(long, value_name = "NAME")]
    identity: String,
    /// Varve's image, for whatever names none
    #[arg(long)]
    image: String,
    /// Allow only images that begin with this; repeatable
    #[arg(long, value_name = "TEXT")]
    image_prefix: Vec<String>,
    #[arg(long, value_name = "IMAGE", help_heading = "CSI sidecars")]
    provisioner: Option<String>,
    #[arg(long, value_name = "IMAGE", help_heading = "CSI sidecars")]
    attacher: Option<String>,
    #[arg(long, value_name = "IMAGE", help_heading = "CSI sidecars")]
    resizer: Option<String>,
    #[arg(long, value_name = "IMAGE", help_heading = "CSI sidecars")]
    snapshotter: Option<String>,
    #[arg(long, value_name = "IMAGE", help_heading = "CSI sidecars")]
    metadata: Option<String>,
    #[arg(long, value_name = "IMAGE", help_heading = "CSI sidecars")]
    registrar: Option<String>,
    /// The kubelet's folder on the workers
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kubelet")]
    kubelet_dir: String,
    /// Get the certificate authority from this ClusterIssuer of cert-manager
    #[arg(long, value_name = "NAME")]
    cluster_issuer: Option<String>,
    /// How long certificates are valid. They are renewed with a third of that left
    #[arg(long, value_name = "DAYS", default_value_t = 365, value_parser = clap::value_parser!(u16).range(1..))]
    certificate_days: u16,
    /// Serve ElasticClusters and their classes
    #[arg(long)]
    elastic: bool,
    /// Serve pillar-csi's kinds, and give the agents on workers these pools
    #[arg(long, value_name = "YAML")]
    pillar_backends: Option<String>,
    /// Where the webhook listens. With an IPv6 address, the control plane listens on IPv6 too
    #[arg(long, value_name = "IP:PORT", default_value = "0.0.0.0:9443")]
    webhook_listen: SocketAddr,
    /// Where the API server reaches the webhook of an operator that runs outside the cluster
    #[arg(long, value_name = "IP:PORT")]
    webhook_address: Option<SocketAddr>,
}

impl From<Operator> for varve_operator::Config {
    fn from(flags: Operator) -> Self {
        let Operator { provisioner, attacher, resizer, snapshotter, metadata, registrar, .. } = flags;
        Self {
            namespace: flags.namespace,
            identity: flags.identity,
            image: flags.image,
            image_prefixes: flags.image_prefix,
            sidecars: SidecarImages {
                provisioner,
                attacher,
                resizer,
                snapshotter,
                snapshot_metadata: metadata,
                node_driver_registrar: registrar,
                ..Default::default()
            },
            kubelet_dir: flags.kubelet_dir,
            cluster_issuer: flags.cluster_issuer,
            certificate_days: flags.certificate_days,
            elastic: flags.elastic,
            pillar_backends: flags.pillar_backends,
            json_logs: false,
            webhook_listen: flags.webhook_listen,
            webhook_address: flags.webhook_address,
        }
    }
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("service").required(true).multiple(true))]
pub(super) struct CsiDriver {
    /// The Unix socket to serve on
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,
    /// Be the controller plugin, for the storage nodes in this namespace
    #[arg(long, value_name = "NAMESPACE", group = "service")]
    controller: Option<String>,
    /// Be the node plugin of this worker
    #[arg(long, value_name = "WORKER", group = "service")]
    node: Option<String>,
    /// What StorageClasses name as their provisioner
    #[arg(long, value_name = "NAME", default_value = DRIVER)]
    driver_name: String,
    /// The URL of each replica of the control plane
    #[arg(long, value_name = "URL", required_unless_present = "pillar", value_delimiter = ',')]
    control_plane: Vec<String>,
    /// Have shared filesystems, with their NFSExports in this namespace
    #[arg(long, value_name = "NAMESPACE")]
    exports: Option<String>,
    /// Provide the volumes of pillar agents, in place of those of clusters
    #[arg(long, conflicts_with_all = ["control_plane", "exports"])]
    pillar: bool,
    /// The folder with an admin's identity or, for the node plugin alone, a host's
    #[arg(long, value_name = "DIR")]
    tls_dir: PathBuf,
}

impl From<CsiDriver> for varve_csi::Config {
    fn from(
        CsiDriver { socket, controller, node, driver_name, control_plane, exports, pillar, tls_dir }: CsiDriver,
    ) -> Self {
        let backing = match pillar {
            true => Backing::PillarAgents { tls_dir },
            false => Backing::Clusters { control_plane: Directory::Folder { urls: control_plane, tls_dir }, exports },
        };
        Self { socket, driver_name, backing, controller, node }
    }
}
