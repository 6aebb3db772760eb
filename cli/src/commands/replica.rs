//! `varve replica`: the control planes that `client.toml` lists.

use anyhow::Result;
use futures_util::future::join_all;
use serde_json::json;
use varve_proto::leader::{Miss, probe};

use crate::{Globals, config::ClientConfig};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Ask each control plane whether it leads
    List,
}

pub(crate) fn run(Command::List: Command, globals: &Globals) -> Result<()> {
    let config = ClientConfig::find(globals.config.as_deref())?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let answers = runtime.block_on(join_all(config.directory().endpoints()?.iter().map(probe)));
    let rows = config.control_plane.iter().zip(answers).map(|(url, answer)| {
        let role = match answer {
            Ok(_) => "leader",
            Err(Miss::Follower(_)) => "follower",
            Err(Miss::Unreachable(_) | Miss::TurnedAway) => "unreachable",
        };
        json!({"url": url, "role": role, "reason": answer.err().map(|miss| miss.to_string())})
    });
    globals.output.list(rows.collect(), &["url", "role", "reason"])
}
