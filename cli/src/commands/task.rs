//! `varve task`, `varve scrub`, `varve rebalance` and `varve event`, and the waiting that other commands share.

use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};
use serde_json::{Value, json};
use varve_proto::v1;

use super::word;
use crate::{
    Globals,
    client::{Admin, Client, present},
    output::Format,
    size,
    status_line::StatusLine,
};

pub(super) const COLUMNS: [&str; 8] =
    ["id", "kind", "state", "done_bytes", "total_bytes", "seconds_left", "subject", "reason"];

/// How often progress is shown. The end of a task is noticed at once.
const PROGRESS_MS: u32 = 1000;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// List the tasks that run, and the last hundred that ended
    List,
    /// Show one task
    Show {
        id: u64,
        #[command(flatten)]
        wait: Wait,
    },
    /// Stop a task from starting anything new
    Cancel { id: u64 },
}

#[derive(clap::Subcommand)]
pub(crate) enum EventCommand {
    /// List the last thousand events since the control plane started, oldest first
    List,
}

#[derive(Clone, Copy, clap::Args)]
pub(crate) struct Wait {
    /// Return only when the task has ended, and fail unless it is done
    #[arg(long)]
    wait: bool,
}

impl Wait {
    pub(super) const ALWAYS: Self = Self { wait: true };
}

pub(crate) fn run(command: Command, globals: &Globals) -> Result<()> {
    let client = Client::connect(globals)?;
    let (cluster, output) = (client.cluster(), globals.output);
    match command {
        Command::List => {
            let tasks = client.call(Admin::list_tasks, v1::ListTasksRequest { cluster })?.tasks;
            output.list(tasks.iter().map(to_json).collect(), &COLUMNS)
        }
        Command::Show { id, wait } => {
            let task = client.call(Admin::get_task, v1::GetTaskRequest { cluster, id, wait_ms: 0 })?;
            output.object(&to_json(&if wait.wait { await_done(&client, task)? } else { task }))
        }
        Command::Cancel { id } => {
            let response = client.call(Admin::cancel_task, v1::CancelTaskRequest { cluster, id })?;
            let task = present(response.task)?;
            let mut value = to_json(&task);
            value["cancelled"] = response.changed.into();
            output.print(&value, &summary(&task))
        }
    }
}

pub(crate) fn scrub(wait: Wait, globals: &Globals) -> Result<()> {
    let client = Client::connect(globals)?;
    let response = client.call(Admin::scrub, v1::ScrubRequest { cluster: client.cluster(), device: String::new() })?;
    report(&client, globals.output, response, wait, "there is nothing to scrub")
}

pub(crate) fn rebalance(wait: Wait, globals: &Globals) -> Result<()> {
    let client = Client::connect(globals)?;
    let response = client.call(Admin::rebalance, v1::RebalanceRequest { cluster: client.cluster() })?;
    report(&client, globals.output, response, wait, "no move would spread the data more evenly")
}

pub(crate) fn event(EventCommand::List: EventCommand, globals: &Globals) -> Result<()> {
    let client = Client::connect(globals)?;
    let events = client.call(Admin::list_events, v1::ListEventsRequest { cluster: client.cluster() })?.events;
    let rows = events.iter().map(|event| {
        json!({
            "number": event.number,
            "time": time(event.unix_seconds),
            "severity": word(event.severity().as_str_name()),
            "kind": event.kind,
            "text": event.text,
        })
    });
    globals.output.list(rows.collect(), &["time", "severity", "kind", "text"])
}

/// Prints the task that a command has started or found running, or else `needless`.
pub(super) fn report(
    client: &Client,
    output: Format,
    response: v1::TaskResponse,
    wait: Wait,
    needless: &str,
) -> Result<()> {
    report_with(client, output, response, wait, needless, Value::Null)
}

/// Likewise, with the keys of `more` in the JSON.
pub(super) fn report_with(
    client: &Client,
    output: Format,
    response: v1::TaskResponse,
    Wait { wait }: Wait,
    needless: &str,
    more: Value,
) -> Result<()> {
    let Some(task) = response.task else {
        return output.print(&json!({"id": null, "state": "done", "reason": needless, "created": false}), needless);
    };
    let task = if wait { await_done(client, task)? } else { task };
    let mut value = to_json(&task);
    value["created"] = response.changed.into();
    super::merge(&mut value, more);
    output.print(&value, &summary(&task))
}

/// Shows progress on a terminal. Interrupting it leaves the task running.
pub(super) fn await_done(client: &Client, mut task: v1::Task) -> Result<v1::Task> {
    let mut line = StatusLine::default();
    while task.ended_unix_seconds.is_none() {
        line.show(&summary(&task));
        let request = v1::GetTaskRequest { cluster: client.cluster(), id: task.id, wait_ms: PROGRESS_MS };
        task = client.call(Admin::get_task, request)?;
    }
    if task.state() != v1::TaskState::Done {
        bail!("{}", summary(&task));
    }
    Ok(task)
}

fn summary(task: &v1::Task) -> String {
    let mut text = format!("task {}, {} of {}: {}", task.id, task.kind, task.subject, word(task.state().as_str_name()));
    if task.total_bytes > 0 {
        text += &format!(", {} of {}", size::human(task.done_bytes), size::human(task.total_bytes));
    }
    if let Some(seconds) = task.seconds_left {
        text += &format!(", {} left", humantime::format_duration(Duration::from_secs(seconds)));
    }
    if task.kind == "scrub" {
        text += &format!(", {} repaired, {} lost", task.repaired, task.lost);
    }
    if let Some(reason) = &task.reason {
        text += &format!(": {reason}");
    }
    text.replace(char::is_control, " ")
}

/// RFC 3339, in UTC.
pub(super) fn time(unix_seconds: u64) -> String {
    /// The last second that has a four-digit year.
    const LATEST: u64 = 253_402_300_799;
    humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_secs(unix_seconds.min(LATEST)))
        .to_string()
}

pub(super) fn to_json(task: &v1::Task) -> Value {
    json!({
        "id": task.id,
        "kind": task.kind,
        "state": word(task.state().as_str_name()),
        "subject": task.subject,
        "reason": task.reason,
        "total_bytes": task.total_bytes,
        "done_bytes": task.done_bytes,
        "seconds_left": task.seconds_left,
        "repaired": task.repaired,
        "lost": task.lost,
        "skipped_devices": task.skipped_devices,
        "started": time(task.started_unix_seconds),
        "ended": task.ended_unix_seconds.map(time),
    })
}
