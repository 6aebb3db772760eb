//! `varve pool`.

use anyhow::Result;
use serde_json::{Value, json};
use varve_proto::v1;
use varve_types::{Scheme, StripSize};

use super::{
    created_text,
    options::{self, Options},
    parse, print_deleted, scheme, strip_bytes,
};
use crate::{
    Globals,
    client::{Admin, Client, present},
    size,
};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Create a pool
    Create {
        #[arg(value_parser = parse::name("pool"))]
        name: String,
        /// The scheme: data+parity strips to a row [default: the cluster's]
        #[arg(long, visible_alias = "scheme", value_name = "K+M")]
        stripe: Option<Scheme>,
        /// The bytes that one device holds of a row [default: the cluster's]
        #[arg(long, value_name = "SIZE", value_parser = parse::strip_size)]
        strip_size: Option<StripSize>,
        /// The fewest copies that a write may have while failure domains are down [default: M+1]
        #[arg(long, value_name = "N")]
        min_copies: Option<u32>,
        #[command(flatten)]
        limits: Limits,
        #[command(flatten, next_help_heading = "Defaults for its new volumes")]
        defaults: Options,
    },
    /// Change a pool's limits and defaults. Its volumes stay as they are.
    Set {
        #[arg(value_parser = parse::name("pool"))]
        name: String,
        #[command(flatten)]
        limits: Limits,
        #[command(flatten, next_help_heading = "Defaults for its new volumes")]
        defaults: Options,
    },
    /// List the pools
    List,
    /// Show one pool
    Show {
        #[arg(value_parser = parse::name("pool"))]
        name: String,
    },
    /// Delete a pool that has no volumes
    Delete {
        #[arg(value_parser = parse::name("pool"))]
        name: String,
    },
}

#[derive(clap::Args)]
pub(crate) struct Limits {
    /// The most that its volumes' sizes may add up to; 0 is unlimited
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    capacity: Option<u64>,
    /// The largest volume that it may have; 0 is unlimited
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    max_volume_size: Option<u64>,
    /// The most commands a second for all its volumes together; 0 is unlimited
    #[arg(long, value_name = "N")]
    total_iops: Option<u64>,
    /// The most bytes a second for all its volumes together, reads and writes; 0 is unlimited
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    total_throughput: Option<u64>,
    /// Likewise for reads alone
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    total_read_throughput: Option<u64>,
    /// Likewise for writes alone
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    total_write_throughput: Option<u64>,
    /// Publish its volumes to no hosts but these; repeatable, and replaces the list
    #[arg(long = "allow-host", value_name = "NQN", value_delimiter = ',', value_parser = parse::nqn)]
    allowed_hosts: Vec<String>,
    /// Drop the list of allowed hosts
    #[arg(long, conflicts_with = "allowed_hosts")]
    allow_any_host: bool,
}

impl From<Limits> for v1::PoolLimits {
    fn from(limits: Limits) -> Self {
        let ceilings =
            [limits.total_iops, limits.total_throughput, limits.total_read_throughput, limits.total_write_throughput];
        let hosts = Some(limits.allowed_hosts).filter(|hosts| limits.allow_any_host || !hosts.is_empty());
        Self {
            capacity_bytes: limits.capacity,
            max_volume_bytes: limits.max_volume_size,
            ceilings: Some(ceilings.into()),
            allowed_hosts: hosts.map(|nqns| v1::HostList { nqns }),
        }
    }
}

pub(crate) fn run(command: Command, globals: &Globals) -> Result<()> {
    let client = Client::connect(globals)?;
    let (cluster, output) = (client.cluster(), globals.output);
    match command {
        Command::Create { name, stripe, strip_size, min_copies, limits, defaults } => {
            let (asked, strip_bytes) = (stripe.map(Into::into), strip_size.map(Into::into));
            let request = v1::CreatePoolRequest {
                cluster,
                name,
                scheme: asked,
                strip_bytes,
                min_copies,
                limits: Some(limits.into()),
                defaults: Some(defaults.into()),
            };
            let response = client.call(Admin::create_pool, request)?;
            let pool = present(response.pool)?;
            let mut value = to_json(&pool);
            value["created"] = response.created.into();
            let details = format!("scheme {}", present(scheme(pool.layout))?);
            output.print(&value, &created_text("pool", &pool.name, response.created, &details))
        }
        Command::Set { name, limits, defaults } => {
            let request =
                v1::UpdatePoolRequest { cluster, name, limits: Some(limits.into()), defaults: Some(defaults.into()) };
            output.object(&to_json(&client.call(Admin::update_pool, request)?))
        }
        Command::List => {
            let pools = client.call(Admin::list_pools, v1::ListPoolsRequest { cluster })?.pools;
            let columns =
                ["name", "scheme", "strip_bytes", "min_copies", "volumes", "provisioned_bytes", "capacity_bytes"];
            output.list(pools.iter().map(to_json).collect(), &columns)
        }
        Command::Show { name } => {
            output.object(&to_json(&client.call(Admin::get_pool, v1::GetPoolRequest { cluster, name })?))
        }
        Command::Delete { name } => {
            let response = client.call(Admin::delete_pool, v1::DeletePoolRequest { cluster, name: name.clone() })?;
            print_deleted(output, "pool", &name, response.deleted)
        }
    }
}

fn to_json(pool: &v1::Pool) -> Value {
    let limits = pool.limits.clone().unwrap_or_default();
    let mut value = json!({
        "name": pool.name,
        "id": pool.id,
        "scheme": scheme(pool.layout),
        "strip_bytes": strip_bytes(pool.layout),
        "min_copies": pool.min_copies,
        "volumes": pool.volumes,
        "provisioned_bytes": pool.provisioned_bytes,
        "capacity_bytes": limits.capacity_bytes.filter(|bytes| *bytes > 0),
        "max_volume_bytes": limits.max_volume_bytes.filter(|bytes| *bytes > 0),
        "allowed_hosts": limits.allowed_hosts.unwrap_or_default().nqns,
    });
    options::show_ceilings("total", limits.ceilings, &mut value);
    options::show(pool.defaults, &mut value);
    value
}
