//! `varve backup`.

use anyhow::{Context, Result};
use serde_json::{Value, json};
use varve_proto::admin;
use varve_proto::v1::{self, backup_store::Location};
use varve_types::BackupId;

use super::{
    parse, print_deleted,
    store::StoreFlags,
    task::{self, Wait, time},
    word,
};
use crate::{
    Globals,
    client::{Admin, Client},
    output::Format,
};

const COLUMNS: [&str; 8] = ["id", "volume", "taken_at", "state", "size_bytes", "added_bytes", "policy", "failure"];
const POLICY_COLUMNS: [&str; 5] = ["name", "schedule", "max_versions", "max_age", "last_backup_at"];

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Say where backups are kept
    #[command(subcommand)]
    Store(StoreCommand),
    /// Back a volume up, also while it is in use. Only what has changed since its last backup is sent.
    Create {
        #[arg(value_parser = parse::name("volume"))]
        volume: String,
        /// Let this policy's retention delete it in time
        #[arg(long, value_parser = parse::name("policy"))]
        policy: Option<String>,
        #[command(flatten)]
        wait: Wait,
    },
    /// List what the store holds, whichever cluster wrote it, oldest first
    List {
        /// Only those of the volumes with this name or id
        #[arg(long, value_parser = parse::name("volume"))]
        volume: Option<String>,
    },
    /// Show one backup
    Show { id: BackupId },
    /// Make a new volume from a backup
    Restore {
        id: BackupId,
        /// The new volume
        #[arg(value_parser = parse::name("volume"))]
        name: String,
        #[arg(long, value_parser = parse::name("pool"))]
        pool: Option<String>,
        #[command(flatten)]
        wait: Wait,
    },
    /// Read all that a restore would, and check it
    Verify { id: BackupId },
    /// Delete a backup. All others stay whole.
    Delete {
        id: BackupId,
        /// Even if another cluster has written it, or its manifest is damaged
        #[arg(long)]
        force: bool,
    },
    /// Manage schedules and retention
    #[command(subcommand)]
    Policy(PolicyCommand),
    /// Back up the control plane's records of the cluster, for `varve recover`
    Catalogue {
        /// [default: the time]
        #[arg(value_parser = parse::name("backup"))]
        name: Option<String>,
        /// In place of the cluster's
        #[command(flatten)]
        store: StoreFlags,
    },
}

#[derive(clap::Subcommand)]
pub(crate) enum StoreCommand {
    /// Set the store, once the control plane has reached it
    Set(StoreFlags),
    Show,
    /// Leave the cluster without one. No backup is deleted.
    Unset,
}

#[derive(clap::Subcommand)]
pub(crate) enum PolicyCommand {
    /// Create or replace a policy
    Set {
        #[arg(value_parser = parse::name("policy"))]
        name: String,
        /// Intervals, each with the number of backups to keep at it, such as "15m,4 1h,11 1d,7"
        #[arg(long, default_value = "", hide_default_value = true)]
        schedule: String,
        /// The most to keep of one volume
        #[arg(long, value_name = "COUNT", default_value_t = 0, hide_default_value = true)]
        max_versions: u32,
        /// How long to keep one, such as 30d. A volume's newest is always kept.
        #[arg(long, value_name = "TIME", default_value = "", hide_default_value = true)]
        max_age: String,
    },
    List,
    /// Back a volume up by a policy, beginning now
    Attach(Attachment),
    /// Stop that. Its backups stay.
    Detach(Attachment),
    /// Delete a policy. Its backups stay.
    Delete {
        #[arg(value_parser = parse::name("policy"))]
        name: String,
    },
}

#[derive(clap::Args)]
pub(crate) struct Attachment {
    #[arg(value_parser = parse::name("policy"))]
    policy: String,
    #[arg(value_parser = parse::name("volume"))]
    volume: String,
}

pub(crate) fn run(command: Command, globals: &Globals) -> Result<()> {
    let client = Client::connect(globals)?;
    let (cluster, output) = (client.cluster(), globals.output);
    match command {
        Command::Store(command) => store(&client, output, command),
        Command::Policy(command) => policy(&client, output, command),
        Command::Create { volume, policy, wait } => {
            let id = BackupId::random().to_string();
            let request =
                v1::CreateBackupRequest { cluster, volume, id: id.clone(), policy: policy.unwrap_or_default() };
            task::report_with(
                &client,
                output,
                client.call(Admin::create_backup, request)?,
                wait,
                "",
                json!({"backup": id}),
            )
        }
        Command::List { volume } => {
            output.list(list(&client, volume.unwrap_or_default())?.iter().map(to_json).collect(), &COLUMNS)
        }
        Command::Show { id } => {
            let found = list(&client, String::new())?.into_iter().find(|backup| backup.id == id.to_string());
            output.object(&to_json(&found.with_context(|| format!("the backup store has no backup {id}"))?))
        }
        Command::Restore { id, name, pool, wait } => {
            let needless = format!("volume {name} has been restored from that backup already");
            let request = v1::RestoreBackupRequest {
                cluster,
                id: id.to_string(),
                name,
                pool: pool.unwrap_or_default(),
                ..Default::default()
            };
            task::report(&client, output, client.call(Admin::restore_backup, request)?, wait, &needless)
        }
        Command::Verify { id } => {
            let response =
                client.call(Admin::verify_backup, v1::BackupRequest { cluster, id: id.to_string(), force: false })?;
            task::report(&client, output, response, Wait::ALWAYS, "")
        }
        Command::Delete { id, force } => {
            let response =
                client.call(Admin::delete_backup, v1::BackupRequest { cluster, id: id.to_string(), force })?;
            print_deleted(output, "backup", &id.to_string(), response.deleted)
        }
        Command::Catalogue { name, store } => {
            let request = v1::BackUpCatalogueRequest { cluster, store: store.read()?, name: name.unwrap_or_default() };
            let v1::BackUpCatalogueResponse { path, bytes } = client.call(Admin::back_up_catalogue, request)?;
            output
                .print(&json!({"path": path, "size_bytes": bytes}), &format!("stored the cluster's records as {path}"))
        }
    }
}

fn store(client: &Client, output: Format, command: StoreCommand) -> Result<()> {
    let set =
        |store| client.call(Admin::set_backup_store, v1::SetBackupStoreRequest { cluster: client.cluster(), store });
    let protection = match command {
        StoreCommand::Set(flags) => {
            set(Some(flags.read()?.context("name a store, with --folder or with --endpoint and --bucket")?))?
        }
        StoreCommand::Unset => set(None)?,
        StoreCommand::Show => client.protection()?,
    };
    match protection.store.and_then(|store| store.location) {
        None => output.print(&json!({}), "the cluster has no backup store"),
        Some(Location::Folder(path)) => output.object(&json!({"folder": path})),
        Some(Location::S3(v1::Bucket { endpoint, name, prefix, region, access_key, .. })) => output.object(&json!({
            "endpoint": endpoint,
            "bucket": name,
            "prefix": Some(prefix).filter(|prefix| !prefix.is_empty()),
            "region": region,
            "access_key": access_key,
        })),
    }
}

fn policy(client: &Client, output: Format, command: PolicyCommand) -> Result<()> {
    let cluster = client.cluster();
    let attach = |Attachment { policy, volume }, detach| {
        let text =
            format!("volume {volume} is {} by policy {policy}", if detach { "not backed up" } else { "backed up" });
        let volume = client.call(
            Admin::attach_backup_policy,
            v1::AttachBackupPolicyRequest { cluster: client.cluster(), volume, policy, detach },
        )?;
        output.print(&json!({"name": volume.name, "backup_policies": volume.backup_policies}), &text)
    };
    match command {
        PolicyCommand::Set { name, schedule, max_versions, max_age } => {
            let policy = Some(v1::BackupPolicy { name, schedule, max_versions, max_age, ..Default::default() });
            output.object(&policy_json(
                &client.call(Admin::put_backup_policy, v1::PutBackupPolicyRequest { cluster, policy })?,
            ))
        }
        PolicyCommand::List => {
            output.list(client.protection()?.backup_policies.iter().map(policy_json).collect(), &POLICY_COLUMNS)
        }
        PolicyCommand::Attach(attachment) => attach(attachment, false),
        PolicyCommand::Detach(attachment) => attach(attachment, true),
        PolicyCommand::Delete { name } => {
            let response = client.call(Admin::delete_backup_policy, v1::NameRequest { cluster, name: name.clone() })?;
            print_deleted(output, "policy", &name, response.deleted)
        }
    }
}

fn list(client: &Client, volume: String) -> Result<Vec<v1::Backup>> {
    let request = v1::ListBackupsRequest { cluster: client.cluster(), page_token: String::new(), volume };
    let mut backups = client.all(admin::Client::backups, request)?;
    backups.sort_by_key(|backup| backup.started_unix_millis);
    Ok(backups)
}

fn to_json(backup: &v1::Backup) -> Value {
    let mut value = json!({"id": backup.id, "state": word(backup.state().as_str_name()), "failure": backup.failure, "volume_id": backup.volume_id});
    let known = json!({
        "volume": backup.volume,
        "pool": backup.pool,
        "cluster_id": backup.cluster_id,
        "taken_at": time(backup.started_unix_millis / 1000),
        "completed_at": backup.completed_unix_millis.map(|at| time(at / 1000)),
        "size_bytes": backup.size_bytes,
        "added_bytes": backup.added_bytes,
        "stored_bytes": backup.stored_bytes,
        "encrypted": backup.encrypted,
        "policy": backup.policy,
        "previous": backup.previous,
    });
    if backup.failure.is_none() {
        super::merge(&mut value, known);
    }
    value
}

fn policy_json(policy: &v1::BackupPolicy) -> Value {
    json!({
        "name": policy.name,
        "schedule": Some(&policy.schedule).filter(|text| !text.is_empty()),
        "max_versions": Some(policy.max_versions).filter(|count| *count > 0),
        "max_age": Some(&policy.max_age).filter(|text| !text.is_empty()),
        "last_backup_at": policy.last_backup_unix_seconds.map(time),
    })
}
