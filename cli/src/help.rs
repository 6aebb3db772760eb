//! The examples under `--help`, and completions for shells.

use std::io::{self, Write};

use anyhow::Result;
use clap::Command;
use clap_complete::Shell;

/// A command's help has those that begin with its words.
const EXAMPLES: &str = "\
status -o json
top --interval 5s --rows 10
doctor --device /dev/nvme0n1 --bundle support.json
volume create data --size 100Gi
volume create copy --from-snapshot nightly
volume publish data --host-nqn nqn.2026-01.org.example:db-1
volume resize data --size 200Gi
volume migrate data --to node-2
volume recode data --stripe 4+2 --wait
snapshot create data nightly
snapshot create-group before-upgrade tables log
snapshot changes nightly --since weekly
backup store set --endpoint https://s3.example.org --bucket safe/prod
backup create data --wait
backup list --volume data
backup policy set hourly --schedule 1h,24 --max-age 30d
backup policy attach hourly data
replication policy set often --pair offsite --interval 10s
replication enable data --policy often
replication failover --pair offsite
pair set offsite --invitation invitation
pair check offsite
recover --cluster prod --nodes 4 --device /dev/nvme0n1
bench scratch --pattern randwrite --depth 32 --verify
pool create shop --stripe 4+2 --capacity 10Ti --compress
pool set shop --total-iops 50000
key set --vault https://vault.example.org:8200 --schedule @weekly
key rotate
node drain node-3 --wait
node stop node-3
device list
group list -o json
task show 7 --wait
scrub --wait
rebalance --wait
event list
cluster create prod --stripe 2+1
cluster set --repair-grace 30m
replica list
cert init ca
cert issue node node-1 --cluster prod --ca ca --out node-1
cert issue admin ops --ca ca --out ops --control-plane https://192.0.2.10:14400
dev up trial --nodes 6 --stripe 4+2
dev down trial
run control-plane --listen 192.0.2.10:14400 --store-dir store --tls-dir plane
run export /dev/nvme0n1 --listen 192.0.2.11:4420 --nqn nqn.2026-01.org.example:disk --host-nqn nqn.2026-01.org.example:db-1
completions bash";

/// `path` is the words that lead to `command`.
fn add_examples(command: Command, path: &[String]) -> Command {
    let is_its = |example: &&str| example.split(' ').take(path.len()).eq(path.iter().map(String::as_str));
    let lines: String = EXAMPLES.lines().filter(is_its).map(|example| format!("\n  varve {example}")).collect();
    let command = command.mut_subcommands(|below| {
        let path = [path, &[below.get_name().into()]].concat();
        add_examples(below, &path)
    });
    if lines.is_empty() || path.is_empty() { command } else { command.after_help(format!("Examples:{lines}")) }
}

pub(crate) fn with_examples(command: Command) -> Command {
    add_examples(command, &[])
}

pub(crate) fn print_completions(shell: Shell, mut command: Command) -> Result<()> {
    // The generator panics at an error of its writer.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "varve", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, Parser};

    use super::*;
    use crate::Cli;

    #[test]
    fn each_command_has_an_example_and_each_example_is_understood() {
        for command in with_examples(Cli::command()).get_subcommands() {
            assert!(command.get_after_help().is_some(), "{command}");
        }
        for example in EXAMPLES.lines() {
            let outcome = Cli::try_parse_from(["varve"].into_iter().chain(example.split(' ')));
            assert!(outcome.is_ok(), "{example}: {:?}", outcome.err().map(|error| error.to_string()));
        }
    }
}
