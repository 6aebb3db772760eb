//! Keeps each of a worker's nodes running, whatever becomes of the others.

use std::{
    cell::RefCell,
    io::{self, Write},
    pin::pin,
    process::{ExitStatus, Stdio},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use futures_util::future::join_all;
use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    process::{Child, ChildStderr, Command},
    sync::{Mutex, watch},
    time::sleep,
};
use varve_proto::stop::stop_signal;

use super::{Launcher, troubles::Troubles};

/// The pause between a node's attempts doubles from the one to the other.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
/// A node that has run for this long has got over its last failure.
const STEADY_AFTER: Duration = Duration::from_secs(30);
/// A longer line of a node's log is passed on in pieces.
const MAX_LINE_BYTES: u64 = 16 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    Asked,
    AllFailed,
}

struct Supervisor {
    /// The lock is fair, so the nodes first choose their devices in the order of the plan.
    launcher: Arc<Mutex<Launcher>>,
    nodes: Vec<String>,
    troubles: RefCell<Troubles>,
    end: watch::Sender<Option<End>>,
}

/// Returns at SIGTERM or SIGINT, or with each node's reason once none of them runs. Kubernetes then shows the pod as broken.
pub(super) async fn supervise(launcher: Launcher) -> Result<Option<String>> {
    let stop = stop_signal()?;
    let supervisor = Supervisor {
        nodes: launcher.plan.nodes.iter().map(|node| node.name.clone()).collect(),
        troubles: Troubles::new(&launcher.args.work_dir).into(),
        launcher: Arc::new(launcher.into()),
        end: watch::Sender::new(None),
    };
    let mut all = pin!(join_all((0..supervisor.nodes.len()).map(|index| supervisor.keep(index))));
    tokio::select! {
        _ = &mut all => {}
        () = stop => {
            supervisor.end.send_replace(Some(End::Asked));
            all.await;
        }
    }
    Ok((*supervisor.end.borrow() == Some(End::AllFailed)).then(|| supervisor.troubles.borrow().text()))
}

impl Supervisor {
    async fn ended(&self) {
        _ = self.end.subscribe().wait_for(Option::is_some).await;
    }

    async fn keep(&self, index: usize) {
        let (node, mut pause) = (&self.nodes[index], FIRST_PAUSE);
        loop {
            self.troubles.borrow_mut().attempting(node);
            let error = match self.attempt(index, &mut pause).await {
                Ok(()) if self.end.borrow().is_some() => return,
                Ok(()) => continue,
                Err(error) => error,
            };
            let why = format!("{error:#}");
            self.troubles.borrow_mut().failed(node, &why);
            if self.troubles.borrow().resting() == self.nodes.len() {
                self.end.send_modify(|end| _ = end.get_or_insert(End::AllFailed));
                return;
            }
            tracing::warn!("{node} is tried again in {pause:?}: {why}");
            tokio::select! {
                biased;
                () = self.ended() => return,
                () = sleep(pause) => pause = LONGEST_PAUSE.min(2 * pause),
            }
        }
    }

    /// Runs the node once. It succeeds only if it was asked to end, or to start afresh.
    async fn attempt(&self, index: usize, pause: &mut Duration) -> Result<()> {
        let node = &self.nodes[index];
        let prepare = async {
            let mut launcher = self.launcher.clone().lock_owned().await;
            // A slow disk must not hold up the logs of the nodes that run.
            tokio::task::spawn_blocking(move || launcher.prepare(index)).await?
        };
        let (command, cores) = tokio::select! {
            biased;
            () = self.ended() => return Ok(()),
            prepared = prepare => prepared?,
        };
        let mut child = spawn(command, &cores)?;
        let (log, pid) = (child.stderr.take().context("a node has no log")?, child.id());
        let label = if self.nodes.len() > 1 { format!("{node} ") } else { String::new() };
        // The child is reaped only as this ends, so until then the pid is its own.
        let mut run = pin!(async { (relay(log, &label).await, child.wait().await) });
        let (mut steady, mut is_steady) = (pin!(sleep(STEADY_AFTER)), false);
        loop {
            tokio::select! {
                (last_line, status) = &mut run => {
                    let status = status?;
                    return if status.success() { Ok(()) } else { Err(failure(&last_line, status)) };
                }
                () = &mut steady, if !is_steady => {
                    (is_steady, *pause) = (true, FIRST_PAUSE);
                    self.troubles.borrow_mut().steady(node);
                }
                () = self.ended() => break,
            }
        }
        if let Some(pid) = pid.and_then(|pid| pid.try_into().ok()) {
            kill(Pid::from_raw(pid), Signal::SIGTERM)?;
        }
        Ok(run.await.1.map(drop)?)
    }
}

/// A process starts with the cores of the thread that starts it.
fn spawn(mut command: Command, cores: &CpuSet) -> Result<Child> {
    let thread = Pid::from_raw(0);
    let all = sched_getaffinity(thread)?;
    sched_setaffinity(thread, cores).context("cannot choose cores")?;
    let child = command.stderr(Stdio::piped()).kill_on_drop(true).spawn();
    sched_setaffinity(thread, &all).context("cannot choose cores")?;
    child.context("cannot start it")
}

/// Copies a node's log to the pod's, and returns its last line.
async fn relay(log: ChildStderr, label: &str) -> String {
    let (mut log, mut last_line) = (BufReader::new(log), String::new());
    loop {
        let mut line = Vec::new();
        if (&mut log).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await.unwrap_or(0) == 0 {
            return last_line;
        }
        last_line = String::from_utf8_lossy(&line).trim_end().into();
        // A log that cannot be written must not stop the node.
        _ = io::stderr().write_all(format!("{label}{last_line}\n").as_bytes());
    }
}

fn failure(last_line: &str, status: ExitStatus) -> anyhow::Error {
    last_line.strip_prefix("varve: ").map_or_else(|| anyhow!("it has ended with {status}"), |why| anyhow!("{why}"))
}
