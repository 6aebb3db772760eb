//! `varve top`.

use std::{
    cmp::Reverse,
    io::{self, IsTerminal},
    thread,
    time::Duration,
};

use anyhow::Result;
use serde_json::{Value, json};
use varve_proto::v1;
use varve_types::VolumeStats;

use super::{health, parse};
use crate::{
    Globals,
    client::Client,
    output::{Format, table},
    size,
};

const COLUMNS: [&str; 8] = ["name", "head", "reads", "read_bytes", "read_us", "writes", "written_bytes", "write_us"];
/// To the top left corner, and then clear all below.
const CLEAR: &str = "\x1b[H\x1b[J";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The time between views
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = parse::seconds)]
    interval: u32,
    /// How many views to show [default: without end on a terminal, and otherwise one]
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// How many volumes to show
    #[arg(long, default_value_t = 20)]
    rows: usize,
}

/// Rates are those of the last second.
fn row(volume: &v1::Volume, stats: &VolumeStats) -> Value {
    let (reads, writes) = (stats.reads.pace, stats.writes.pace);
    json!({
        "name": volume.name,
        "head": volume.head,
        "reads": reads.commands_per_second,
        "read_bytes": reads.bytes_per_second,
        "read_us": (reads.commands_per_second > 0).then_some(reads.mean_micros),
        "writes": writes.commands_per_second,
        "written_bytes": writes.bytes_per_second,
        "write_us": (writes.commands_per_second > 0).then_some(writes.mean_micros),
    })
}

fn view(client: &Client, most_rows: usize) -> Result<(Value, String)> {
    let (status, volumes) = (client.status()?, client.volumes()?);
    let mut open: Vec<_> = volumes.iter().filter_map(|it| Some((it, VolumeStats::from(it.stats.clone()?)))).collect();
    let commands =
        |it: &VolumeStats| it.reads.pace.commands_per_second.saturating_add(it.writes.pace.commands_per_second);
    open.sort_by_key(|(_, stats)| Reverse(commands(stats)));
    let (all, health) =
        (open.iter().fold(0, |sum: u64, (_, it)| sum.saturating_add(commands(it))), health(status.health()));
    let rows: Vec<_> = open.iter().take(most_rows).map(|(volume, stats)| row(volume, stats)).collect();
    let text = format!(
        "health {health}, {} of {} nodes online, {} of {} used, {} task(s)\n{all} commands a second on {} open volume(s)\n\n{}",
        status.nodes_online,
        status.nodes,
        size::human(status.used_bytes),
        size::human(status.raw_bytes),
        status.tasks.len(),
        open.len(),
        table(&rows, &COLUMNS),
    );
    Ok((json!({"health": health, "commands": all, "volumes": rows}), text))
}

pub(crate) fn run(args: &Args, globals: &Globals) -> Result<()> {
    let (client, is_live) = (Client::connect(globals)?, io::stdout().is_terminal() && globals.output == Format::Table);
    for number in 0..args.count.unwrap_or(if is_live { u64::MAX } else { 1 }) {
        if number > 0 {
            thread::sleep(Duration::from_secs(args.interval.max(1).into()));
        }
        let (value, text) = match view(&client, args.rows) {
            Err(error) if is_live && number > 0 => (Value::Null, error.to_string()),
            outcome => outcome?,
        };
        globals.output.print(&value, &format!("{}{text}", if is_live { CLEAR } else { "" }))?;
    }
    Ok(())
}
