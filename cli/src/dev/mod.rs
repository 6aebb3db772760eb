//! `varve dev`: a whole cluster on this machine, as background processes on files in one folder.

mod daemon;
mod files;
mod layout;
mod settings;
mod up;

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use self::{
    daemon::stop_all,
    layout::Layout,
    settings::{Flags, Settings},
};
use crate::Globals;

const CLUSTER_NAME: &str = "dev";
const POLL: Duration = Duration::from_millis(25);

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Start a cluster in DIR, or whatever of it is not running, and return when it serves
    Up {
        dir: PathBuf,
        #[command(flatten)]
        flags: Flags,
    },
    /// Stop the cluster in DIR and keep its data
    Down { dir: PathBuf },
}

pub(crate) fn run(command: Command, globals: &Globals) -> Result<()> {
    match command {
        Command::Up { dir, flags } => {
            if !dir.exists() {
                // Flags that make no cluster leave no folder behind either.
                Settings::new(&flags)?;
                fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
            }
            let (dir, _lock) = lock(&dir)?;
            up::run(&dir, &flags, globals.output)
        }
        Command::Down { dir } => {
            let (dir, _lock) = lock(&dir)?;
            let settings = Settings::load(&dir)?.with_context(|| format!("{} holds no dev cluster", dir.display()))?;
            let Layout { etcd, control_planes, nodes } = Layout::new(&dir, &settings);
            let (mut stopped, mut killed) = (Vec::new(), Vec::new());
            // With the control plane gone first, no node hands its volumes to another that is about to stop.
            for daemons in [&control_planes, &nodes, etcd.as_slice()] {
                let (running, stubborn) = stop_all(daemons)?;
                stopped.extend(running);
                killed.extend(stubborn);
            }
            let mut text = match stopped.len() {
                0 => "nothing was running".to_owned(),
                _ => format!("stopped {}", stopped.join(", ")),
            };
            if !killed.is_empty() {
                text += &format!("; {} ignored SIGTERM and had to be killed", killed.join(", "));
            }
            globals.output.print(&json!({"dir": dir.to_string_lossy(), "stopped": stopped, "killed": killed}), &text)
        }
    }
}

/// Makes commands on one folder take turns. Returns its absolute path, and the file that holds the lock.
fn lock(dir: &Path) -> Result<(PathBuf, File)> {
    let context = || format!("cannot open {}", dir.display());
    let dir = dir.canonicalize().with_context(context)?;
    ensure!(dir.is_dir(), "{} is not a folder", dir.display());
    let file = File::open(&dir).with_context(context)?;
    file.lock().with_context(context)?;
    Ok((dir, file))
}
