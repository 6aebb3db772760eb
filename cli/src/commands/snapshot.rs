//! `varve snapshot`.

use anyhow::Result;
use serde_json::{Value, json};
use varve_proto::{admin, v1};

use super::{Patience, created_text, parse, print_deleted, task::time, word};
use crate::{
    Globals,
    client::{Admin, Client, present},
};

const COLUMNS: [&str; 7] = ["name", "volume", "size_bytes", "created_at", "state", "clones", "group"];

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Take a snapshot, also of a volume that is in use
    Create {
        #[arg(value_parser = parse::name("volume"))]
        volume: String,
        #[arg(value_parser = parse::name("snapshot"))]
        name: String,
        #[command(flatten)]
        patience: Patience,
    },
    /// Take snapshots of several volumes at one moment, named NAME.1, NAME.2 and so on
    CreateGroup {
        #[arg(value_parser = parse::name("group"))]
        name: String,
        #[arg(value_name = "VOLUME", required = true, value_parser = parse::name("volume"))]
        volumes: Vec<String>,
        #[command(flatten)]
        patience: Patience,
    },
    /// List the snapshots
    List {
        /// Only those of this volume
        #[arg(long, value_parser = parse::name("volume"))]
        volume: Option<String>,
        /// Only those of this group
        #[arg(long, value_parser = parse::name("group"))]
        group: Option<String>,
    },
    /// Show one snapshot
    Show {
        #[arg(value_parser = parse::name("snapshot"))]
        name: String,
    },
    /// List where a snapshot holds data, or may differ from another
    Changes {
        #[arg(value_parser = parse::name("snapshot"))]
        name: String,
        /// Another snapshot of the same volume
        #[arg(long, value_name = "SNAPSHOT", value_parser = parse::name("snapshot"))]
        since: Option<String>,
    },
    /// Delete a snapshot. Its clones keep their data.
    Delete {
        #[arg(value_parser = parse::name("snapshot"))]
        name: String,
    },
    /// Delete all the snapshots of a group
    DeleteGroup {
        #[arg(value_parser = parse::name("group"))]
        name: String,
    },
}

pub(crate) fn run(command: Command, globals: &Globals) -> Result<()> {
    let client = Client::connect(globals)?;
    let (cluster, output) = (client.cluster(), globals.output);
    match command {
        Command::Create { volume, name, patience } => {
            let request = v1::CreateSnapshotRequest { cluster, name, volume, timeout_ms: patience.millis() };
            let response = client.call_waiting(patience.duration(), Admin::create_snapshot, request)?;
            let snapshot = present(response.snapshot)?;
            let mut value = to_json(&snapshot);
            value["created"] = response.created.into();
            let details = format!("volume {} at {}", snapshot.volume, time(snapshot.created_unix_seconds));
            output.print(&value, &created_text("snapshot", &snapshot.name, response.created, &details))
        }
        Command::CreateGroup { name, volumes, patience } => {
            let request =
                v1::CreateSnapshotGroupRequest { cluster, name: name.clone(), volumes, timeout_ms: patience.millis() };
            let v1::CreateSnapshotGroupResponse { snapshots, created } =
                client.call_waiting(patience.duration(), Admin::create_snapshot_group, request)?;
            let members: Vec<_> = snapshots.iter().map(|it| format!("{} of {}", it.name, it.volume)).collect();
            let value = json!({"name": name, "created": created, "snapshots": snapshots.iter().map(to_json).collect::<Value>()});
            output.print(&value, &created_text("group", &name, created, &members.join(", ")))
        }
        Command::List { volume, group } => {
            let (volume, group) = (volume.unwrap_or_default(), group.unwrap_or_default());
            let request = v1::ListSnapshotsRequest { cluster, volume, group, page_token: String::new() };
            let snapshots = client.all(admin::Client::snapshots, request)?;
            output.list(snapshots.iter().map(to_json).collect(), &COLUMNS)
        }
        Command::Show { name } => {
            output.object(&to_json(&client.call(Admin::get_snapshot, v1::SnapshotRequest { cluster, name })?))
        }
        Command::Changes { name, since } => {
            let request =
                v1::ListExtentsRequest { cluster, snapshot: name, base: since.unwrap_or_default(), offset: 0 };
            let (mut rows, mut next) = (Vec::new(), Some(0));
            while let Some(offset) = next {
                let page = client.call(Admin::list_extents, v1::ListExtentsRequest { offset, ..request.clone() })?;
                rows.extend(
                    page.extents
                        .iter()
                        .map(|it| json!({"offset": it.start, "length": it.end.saturating_sub(it.start)})),
                );
                next = page.next_offset;
            }
            output.list(rows, &["offset", "length"])
        }
        Command::Delete { name } => {
            let response = client.call(Admin::delete_snapshot, v1::SnapshotRequest { cluster, name: name.clone() })?;
            print_deleted(output, "snapshot", &name, response.deleted)
        }
        Command::DeleteGroup { name } => {
            let response =
                client.call(Admin::delete_snapshot_group, v1::SnapshotRequest { cluster, name: name.clone() })?;
            print_deleted(output, "group", &name, response.deleted)
        }
    }
}

fn to_json(snapshot: &v1::Snapshot) -> Value {
    json!({
        "name": snapshot.name,
        "id": snapshot.id,
        "volume": snapshot.volume,
        "volume_id": snapshot.volume_id,
        "volume_deleted": snapshot.volume_deleted,
        "size_bytes": snapshot.size_bytes,
        "created_at": time(snapshot.created_unix_seconds),
        "state": word(snapshot.state().as_str_name()),
        "failure": snapshot.failure,
        "clones": snapshot.clones,
        "group": snapshot.group,
    })
}
