//! The `varve` executable: every command, and each daemon as a subcommand.

mod bench;
mod client;
mod commands;
mod config;
mod dev;
mod help;
mod label;
mod output;
mod status_line;
mod worker;

use std::{
    io::{self, Write},
    panic,
    path::PathBuf,
    process::{self, ExitCode},
};

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand, error::ErrorKind};
use varve_types::size;

use crate::{
    commands::{
        backup, cert, cluster, doctor, inventory, key, pair, parse, pool, recover, replica, replication, run, snapshot,
        task, top, volume,
    },
    output::Format,
};

/// The data path allocates some tens of times for each command, which costs a tenth of its time with glibc's allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Erasure-coded block storage, served over NVMe/TCP.
///
/// Sizes are written as 10G, 10Gi, 10GiB, 1.5T, 512m or plain bytes. Every suffix is a power of 1024.
#[derive(Parser)]
#[command(name = "varve", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    globals: Globals,
}

#[derive(Args)]
#[command(next_help_heading = "Global options")]
struct Globals {
    /// How to print the result
    #[arg(short, long, global = true, value_name = "FORMAT", default_value = "table", ignore_case = true)]
    output: Format,
    /// The client.toml that says how to reach the control plane [default: $VARVE_CONFIG]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The cluster to act on [default: the one in client.toml, or the only one]
    #[arg(long, global = true, value_name = "NAME", value_parser = parse::name("cluster"))]
    cluster: Option<String>,
}

#[derive(Subcommand)]
enum Command {
    /// Show the cluster's health and capacity, and what is being done
    Status,
    /// Show the busiest volumes, live
    Top(top::Args),
    /// Check this machine and the cluster, and collect a support bundle
    Doctor(doctor::Args),
    /// Create, publish and manage volumes
    #[command(subcommand)]
    Volume(volume::Command),
    /// Take, list and delete snapshots
    #[command(subcommand)]
    Snapshot(snapshot::Command),
    /// Back volumes up to S3 or a folder, and restore them
    #[command(subcommand)]
    Backup(backup::Command),
    /// Replicate volumes to another cluster, and fail over and back
    #[command(subcommand)]
    Replication(replication::Command),
    /// Manage the clusters that this one replicates with
    #[command(subcommand)]
    Pair(pair::Command),
    /// Rebuild a cluster's records from its devices, and print the manifests that bind its claims again
    Recover(recover::Args),
    /// Measure a volume's speed, and verify its data
    Bench(bench::Args),
    /// Manage pools, which give volumes their scheme and limits
    #[command(subcommand)]
    Pool(pool::Command),
    /// Manage the key that wraps the keys of encrypted volumes
    #[command(subcommand)]
    Key(key::Command),
    /// Show, stop and drain storage nodes
    #[command(subcommand)]
    Node(inventory::NodeCommand),
    /// Show, drain and give up devices
    #[command(subcommand)]
    Device(inventory::DeviceCommand),
    /// Show the groups of devices that data is coded over
    #[command(subcommand)]
    Group(inventory::GroupCommand),
    /// Follow and cancel repairs, drains and other long work
    #[command(subcommand)]
    Task(task::Command),
    /// Verify every shard, and mend those that are damaged
    Scrub(task::Wait),
    /// Move data from the fuller devices to the emptier ones
    Rebalance(task::Wait),
    /// Show what has happened lately
    #[command(subcommand)]
    Event(task::EventCommand),
    /// Create, list and configure clusters
    #[command(subcommand)]
    Cluster(cluster::Command),
    /// Show the control plane's replicas
    #[command(subcommand)]
    Replica(replica::Command),
    /// Make a certificate authority and issue identities
    #[command(subcommand)]
    Cert(cert::Command),
    /// Run a whole cluster on this machine, on files
    #[command(subcommand)]
    Dev(dev::Command),
    /// Run a daemon in the foreground
    Run(run::Args),
    /// Print a shell's script for completing these commands
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    abort_on_panic();
    let parsed =
        help::with_examples(Cli::command()).try_get_matches().and_then(|matches| Cli::from_arg_matches(&matches));
    let Cli { command, globals } = match parsed {
        Ok(cli) => cli,
        Err(error) => return usage(&error),
    };
    let result = match command {
        Command::Status => cluster::status(&globals),
        Command::Top(args) => top::run(&args, &globals),
        Command::Doctor(args) => doctor::run(&args, &globals),
        Command::Volume(command) => volume::run(command, &globals),
        Command::Snapshot(command) => snapshot::run(command, &globals),
        Command::Backup(command) => backup::run(command, &globals),
        Command::Replication(command) => replication::run(command, &globals),
        Command::Pair(command) => pair::run(command, &globals),
        Command::Recover(args) => recover::run(args, &globals),
        Command::Bench(args) => bench::run(&args, &globals),
        Command::Pool(command) => pool::run(command, &globals),
        Command::Key(command) => key::run(command, &globals),
        Command::Node(command) => inventory::node(command, &globals),
        Command::Device(command) => inventory::device(command, &globals),
        Command::Group(command) => inventory::group(command, &globals),
        Command::Task(command) => task::run(command, &globals),
        Command::Scrub(wait) => task::scrub(wait, &globals),
        Command::Rebalance(wait) => task::rebalance(wait, &globals),
        Command::Event(command) => task::event(command, &globals),
        Command::Cluster(command) => cluster::run(command, &globals),
        Command::Replica(command) => replica::run(command, &globals),
        Command::Cert(command) => cert::run(command, &globals),
        Command::Dev(command) => dev::run(command, &globals),
        Command::Run(args) => run::run(args, &globals),
        Command::Completions { shell } => help::print_completions(shell, Cli::command()),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => fail(&causes(&error), 1),
    }
}

/// A broken invariant in any thread stops the whole process: stopping beats writing bad parity.
fn abort_on_panic() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |details| {
        report(details);
        process::abort();
    }));
}

/// The error and its causes, leaving out a cause that the text before it already quotes.
fn causes(error: &anyhow::Error) -> String {
    error
        .chain()
        .skip(1)
        .map(ToString::to_string)
        .fold(error.to_string(), |text, cause| if text.contains(&cause) { text } else { format!("{text}: {cause}") })
}

fn usage(error: &clap::Error) -> ExitCode {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        // Whoever closed the pipe has read all the help that they want.
        _ = error.print();
        return ExitCode::from(if error.use_stderr() { 2 } else { 0 });
    }
    let text = error.to_string();
    let trailer = |paragraph: &&str| paragraph.starts_with("Usage:") || paragraph.starts_with("For more information");
    let paragraphs: Vec<_> = text.split("\n\n").take_while(|paragraph| !trailer(paragraph)).map(str::trim).collect();
    fail(paragraphs.join("; ").trim_start_matches("error: "), 2)
}

/// Every failure is one line on stderr.
fn fail(message: &str, status: u8) -> ExitCode {
    let line = message.lines().map(str::trim).collect::<Vec<_>>().join(" ").replace(char::is_control, " ");
    // With stderr closed, the status is all that is left to say it with.
    _ = writeln!(io::stderr(), "varve: {line}");
    ExitCode::from(status)
}
