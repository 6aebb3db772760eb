//! Why nodes do not run, on its way to the operator.
//!
//! The pod has no access to Kubernetes, and all that a container can put in its pod's status is its last words. While
//! some node runs, the nodes' container must not end. So it keeps a file, and a second one ends whenever that changes.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
    process, thread,
    time::Duration,
};

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal};
use varve_crds::worker_plan::trouble_line;
use varve_proto::names::one_line;

use crate::config::replace_file;

/// No node's name, and so no node's folder, begins with a dot.
const PRESENT: &str = ".troubles";
const REPORTED: &str = ".reported";
/// Kubernetes keeps 2 KiB of a container's last lines, which the nodes share.
const MAX_REASON_BYTES: usize = 400;

pub(super) struct Troubles {
    file: PathBuf,
    /// A reason stays through the next attempts, so that a node that keeps failing is no news.
    reasons: BTreeMap<String, String>,
    /// The nodes that wait for their next attempt.
    resting: BTreeSet<String>,
}

impl Troubles {
    pub(super) fn new(work_dir: &Path) -> Self {
        Self { file: work_dir.join(PRESENT), reasons: BTreeMap::new(), resting: BTreeSet::new() }
    }

    pub(super) fn attempting(&mut self, node: &str) {
        self.resting.remove(node);
    }

    pub(super) fn failed(&mut self, node: &str, why: &str) {
        self.resting.insert(node.into());
        self.reasons.insert(node.into(), one_line(&why[..why.floor_char_boundary(MAX_REASON_BYTES)]));
        self.store();
    }

    pub(super) fn steady(&mut self, node: &str) {
        self.reasons.remove(node);
        self.store();
    }

    pub(super) fn resting(&self) -> usize {
        self.resting.len()
    }

    pub(super) fn text(&self) -> String {
        self.reasons.iter().map(|(node, why)| trouble_line(node, why)).collect()
    }

    /// A full disk must not stop the nodes that run.
    fn store(&self) {
        if let Err(error) = replace_file(&self.file, &self.text()) {
            tracing::warn!("{error:#}");
        }
    }
}

#[derive(clap::Args)]
pub(crate) struct ReportArgs {
    /// The folder that `run worker` has
    #[arg(long, value_name = "DIR")]
    work_dir: PathBuf,
    /// The file from which Kubernetes takes a container's last words
    #[arg(long, value_name = "FILE")]
    to: PathBuf,
}

pub(crate) fn report(ReportArgs { work_dir, to }: &ReportArgs) -> Result<()> {
    // As a container's first process it would ignore the signal, and hold its pod's deletion up.
    let stop = SigSet::from(Signal::SIGTERM);
    stop.thread_block()?;
    thread::spawn(move || stop.wait().map(|_| process::exit(0)));
    let read = |name| fs::read_to_string(work_dir.join(name)).unwrap_or_default();
    let reported = read(REPORTED);
    loop {
        let present = read(PRESENT);
        if present != reported {
            fs::write(to, &present).with_context(|| format!("cannot write {}", to.display()))?;
            return replace_file(&work_dir.join(REPORTED), &present);
        }
        thread::sleep(Duration::from_secs(1));
    }
}

#[cfg(test)]
mod tests {
    use varve_crds::worker_plan::trouble_in;

    use super::*;

    #[test]
    fn each_node_has_its_own_reason_until_it_runs_steadily() {
        let dir = tempfile::tempdir().unwrap();
        let mut troubles = Troubles::new(dir.path());
        let told = |node| trouble_in(&fs::read_to_string(dir.path().join(PRESENT)).unwrap(), node).map(String::from);
        troubles.failed("a", "no device\nnode b: forged");
        troubles.failed("a-1", &"€".repeat(1000));
        troubles.attempting("a");
        assert_eq!([told("a"), told("b")], [Some("no device node b: forged".into()), None]);
        assert_eq!(troubles.resting(), 1);
        troubles.steady("a");
        assert_eq!([told("a"), told("a-1")], [None, Some("€".repeat(133))]);
    }
}
