//! `varve replication`.

use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use tonic::{Code, Status};
use varve_proto::v1::{self, Steer};

use super::{Patience, parse, print_deleted, task::time, word};
use crate::{
    Globals,
    client::{Admin, Client, present},
    output::Format,
};

const COLUMNS: [&str; 8] = ["volume", "side", "pair", "policy", "group", "synced_at", "lag_seconds", "trouble"];

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Manage how often volumes are sent, and through which pair
    #[command(subcommand)]
    Policy(PolicyCommand),
    /// Give a volume a replica
    Enable {
        #[arg(value_parser = parse::name("volume"))]
        volume: String,
        #[arg(long, value_parser = parse::name("policy"))]
        policy: String,
        /// Volumes of one group are sent as of one moment, and fail over together
        #[arg(long, value_parser = parse::name("group"))]
        group: Option<String>,
    },
    /// Make the primary copy a plain volume
    Disable {
        #[arg(value_parser = parse::name("volume"))]
        volume: String,
        /// Also delete the other copy, unless it is deposed
        #[arg(long)]
        delete_standby: bool,
    },
    /// List the replicated volumes, with their lag
    List,
    /// Make the target primary at once, as of its last round. Later writes stay only with the origin.
    Failover(Scope),
    /// Make the target primary once it has every write
    Migrate(Planned),
    /// Make the origin primary again once it has every write. What only it had is kept in a snapshot.
    Failback(Planned),
    /// Make this cluster's copy primary, once the other is demoted
    Promote {
        #[command(flatten)]
        scope: Scope,
        /// Even if it lacks writes
        #[arg(long)]
        force: bool,
    },
    /// Have this cluster's copy take no more hosts, and send its last round
    Demote(Planned),
    /// Let this cluster's copy be overwritten, after the other was promoted by force
    Resync(Scope),
}

#[derive(clap::Args)]
pub(crate) struct Scope {
    #[arg(value_parser = parse::name("volume"), required_unless_present_any = ["policy", "pair"], conflicts_with_all = ["policy", "pair"])]
    volume: Option<String>,
    /// All volumes of this policy
    #[arg(long, value_parser = parse::name("policy"))]
    policy: Option<String>,
    /// All volumes of this pair
    #[arg(long, value_parser = parse::name("pair"))]
    pair: Option<String>,
    #[command(flatten)]
    patience: Patience,
}

#[derive(clap::Args)]
pub(crate) struct Planned {
    #[command(flatten)]
    scope: Scope,
    /// Cut its hosts off, in place of waiting until they are unpublished
    #[arg(long)]
    force: bool,
}

#[derive(clap::Subcommand)]
pub(crate) enum PolicyCommand {
    /// Create a policy, or change its interval and retention
    Set {
        #[arg(value_parser = parse::name("policy"))]
        name: String,
        #[arg(long, value_parser = parse::name("pair"))]
        pair: String,
        /// From the start of one round to the start of the next
        #[arg(long, value_name = "TIME", default_value = "5m", value_parser = parse::seconds)]
        interval: u32,
        /// How many rounds the replica keeps as snapshots
        #[arg(long, value_name = "COUNT", default_value_t = 3)]
        keep: u32,
    },
    List,
    Delete {
        #[arg(value_parser = parse::name("policy"))]
        name: String,
    },
}

pub(crate) fn run(command: Command, globals: &Globals) -> Result<()> {
    let client = Client::connect(globals)?;
    let (cluster, output) = (client.cluster(), globals.output);
    let steer = |action, scope, force| steer(&client, output, action, scope, force);
    match command {
        Command::Policy(command) => policy(&client, output, command),
        Command::Enable { volume, policy, group } => {
            let request = v1::EnableReplicationRequest { cluster, volume, policy, group: group.unwrap_or_default() };
            output.object(&present(to_json(&client.call(Admin::enable_replication, request)?))?)
        }
        Command::Disable { volume, delete_standby } => {
            let request = v1::DisableReplicationRequest { cluster, volume: volume.clone(), delete_standby };
            let disabled = client.call(Admin::disable_replication, request)?.deleted;
            let text = format!("volume {volume} is {} replicated", if disabled { "no longer" } else { "not" });
            output.print(&json!({"volume": volume, "disabled": disabled}), &text)
        }
        Command::List => output.list(client.volumes()?.iter().filter_map(to_json).collect(), &COLUMNS),
        Command::Failover(scope) => steer(Steer::FailOver, scope, false),
        Command::Migrate(Planned { scope, force }) => steer(Steer::Migrate, scope, force),
        Command::Failback(Planned { scope, force }) => steer(Steer::FailBack, scope, force),
        Command::Promote { scope, force } => steer(Steer::Promote, scope, force),
        Command::Demote(Planned { scope, force }) => steer(Steer::Demote, scope, force),
        Command::Resync(scope) => steer(Steer::Resync, scope, false),
    }
}

/// One volume that fails holds up no other.
fn steer(client: &Client, output: Format, action: Steer, scope: Scope, force: bool) -> Result<()> {
    let is_in_scope = |it: &v1::Replication| {
        scope.policy.as_ref().is_none_or(|policy| *policy == it.policy)
            && scope.pair.as_ref().is_none_or(|pair| *pair == it.pair)
    };
    let volumes: Vec<_> = match &scope.volume {
        Some(volume) => vec![volume.clone()],
        None => client
            .volumes()?
            .into_iter()
            .filter(|it| it.replication.as_ref().is_some_and(is_in_scope))
            .map(|it| it.name)
            .collect(),
    };
    ensure!(!volumes.is_empty(), "no volume of this cluster is replicated so");
    let ask = |volume: &String, wait: Duration| {
        let (cluster, timeout_ms) = (client.cluster(), wait.as_millis().try_into().ok());
        let request =
            v1::SteerReplicationRequest { cluster, volume: volume.clone(), action: action.into(), force, timeout_ms };
        client.try_call(wait, Admin::steer_replication, request)
    };
    // All are set going before any is waited for. One that cannot answer at once has work under way.
    let begun: Vec<_> = volumes.iter().map(|volume| ask(volume, Duration::ZERO)).collect();
    let deadline = std::time::Instant::now() + scope.patience.duration();
    let conclude = |(volume, begun): (&String, Result<v1::SteerReplicationResponse, Status>)| {
        let finish = |first: Status| {
            let rest = ask(volume, deadline.saturating_duration_since(std::time::Instant::now()))?;
            Ok::<_, Status>(rest.changed || first.code() == Code::DeadlineExceeded)
        };
        match begun.map(|response| response.changed).or_else(finish) {
            Ok(changed) => json!({"volume": volume, "result": if changed { "succeeded" } else { "skipped" }}),
            Err(error) => json!({"volume": volume, "result": "failed", "detail": error.message()}),
        }
    };
    let rows: Vec<_> = volumes.iter().zip(begun).map(conclude).collect();
    let failures: Vec<_> = rows.iter().filter_map(|row| row["detail"].as_str()).map(str::to_owned).collect();
    output.list(rows, &["volume", "result", "detail"])?;
    ensure!(failures.is_empty(), "{} of {} volume(s) failed: {}", failures.len(), volumes.len(), failures[0]);
    Ok(())
}

fn policy(client: &Client, output: Format, command: PolicyCommand) -> Result<()> {
    let to_json = |it: &v1::ReplicationPolicy| json!({"name": it.name, "pair": it.pair, "interval_seconds": it.interval_seconds, "keep": it.retention});
    let cluster = client.cluster();
    match command {
        PolicyCommand::Set { name, pair, interval: interval_seconds, keep: retention } => {
            let policy = Some(v1::ReplicationPolicy { name, pair, interval_seconds, retention, id: String::new() });
            output.object(&to_json(
                &client.call(Admin::put_replication_policy, v1::PutReplicationPolicyRequest { cluster, policy })?,
            ))
        }
        PolicyCommand::List => output.list(
            client.protection()?.replication_policies.iter().map(to_json).collect(),
            &["name", "pair", "interval_seconds", "keep"],
        ),
        PolicyCommand::Delete { name } => {
            let response =
                client.call(Admin::delete_replication_policy, v1::NameRequest { cluster, name: name.clone() })?;
            print_deleted(output, "policy", &name, response.deleted)
        }
    }
}

fn to_json(volume: &v1::Volume) -> Option<Value> {
    let replication = volume.replication.as_ref()?;
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    Some(json!({
        "volume": volume.name,
        "side": word(replication.side().as_str_name()),
        "at_origin": replication.at_origin,
        "term": replication.term,
        "pair": replication.pair,
        "policy": replication.policy,
        "group": replication.group,
        "synced_at": replication.synced_unix_millis.map(|at| time(at / 1000)),
        "synced_unix_millis": replication.synced_unix_millis,
        "lag_seconds": replication.synced_unix_millis.map(|at| now.saturating_sub(Duration::from_millis(at)).as_secs()),
        "trouble": replication.trouble,
        "partner_cluster_id": replication.partner_cluster_id,
        "partner_volume_id": replication.partner_volume_id,
    }))
}
