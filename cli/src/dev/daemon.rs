//! One background process of a dev cluster, and its folder.
//!
//! A pid file is only a hint. A process is ours if it is alive, runs our subcommand and works in our folder.

use std::{
    env,
    ffi::OsString,
    fs::{self, File, OpenOptions},
    io::{self, Read, Seek, SeekFrom},
    net::{SocketAddr, TcpListener},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use nix::{
    errno::Errno,
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use super::POLL;
use crate::config::replace_file;

const STOP_DEADLINE: Duration = Duration::from_secs(30);
const LOG_TAIL_BYTES: u64 = 8 << 10;
pub(super) const ETCD: &str = "etcd";

pub(super) struct Daemon {
    pub(super) name: String,
    pub(super) folder: PathBuf,
    /// What follows `varve run`.
    pub(super) subcommand: &'static str,
    pub(super) arguments: Vec<OsString>,
    /// Where it listens.
    pub(super) addresses: Vec<SocketAddr>,
}

impl Daemon {
    pub(super) fn log(&self) -> PathBuf {
        self.folder.join("log")
    }

    fn pid_file(&self) -> PathBuf {
        self.folder.join("pid")
    }

    pub(super) fn running_pid(&self) -> Option<Pid> {
        let pid = Pid::from_raw(fs::read_to_string(self.pid_file()).ok()?.trim().parse().ok().filter(|pid| *pid > 0)?);
        // A zombie has neither a command line nor a working folder.
        let command_line = fs::read(format!("/proc/{pid}/cmdline")).ok()?;
        let words = || command_line.split(|byte| *byte == 0);
        // `varve run etcd` turns into etcd itself.
        let ours = words().skip(1).take(2).eq([b"run", self.subcommand.as_bytes()])
            || (self.subcommand == ETCD && words().next() == Some(ETCD.as_bytes()));
        let inode = |path: &Path| fs::metadata(path).ok().map(|metadata| (metadata.dev(), metadata.ino()));
        let here = inode(format!("/proc/{pid}/cwd").as_ref())? == inode(&self.folder)?;
        (ours && here && !is_being_killed(pid)).then_some(pid)
    }

    pub(super) fn check_ports(&self) -> io::Result<()> {
        self.addresses.iter().try_for_each(|address| match TcpListener::bind(address) {
            Ok(_) => Ok(()),
            Err(error) => {
                Err(io::Error::new(error.kind(), format!("{} cannot listen on {address}: {error}", self.name)))
            }
        })
    }

    pub(super) fn spawn(&self) -> Result<Started> {
        let context = || format!("cannot start {}", self.name);
        let log = OpenOptions::new().create(true).append(true).open(self.log()).with_context(context)?;
        let log_start = log.metadata()?.len();
        let mut command = Command::new(env::current_exe()?);
        command.args(["run", self.subcommand, "--detach"]).args(&self.arguments);
        command.current_dir(&self.folder).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        let mut child = command.spawn().with_context(context)?;
        if let Err(error) = replace_file(&self.pid_file(), &format!("{}\n", child.id())) {
            // Nothing could find it to stop it later.
            child.kill()?;
            return Err(error);
        }
        Ok(Started { child, log: self.log(), log_start })
    }
}

/// A daemon that this process started.
pub(super) struct Started {
    child: Child,
    log: PathBuf,
    log_start: u64,
}

impl Started {
    /// If it has exited: its last line in the log, or else how it ended.
    pub(super) fn last_words(&mut self) -> Result<Option<String>> {
        let Some(status) = self.child.try_wait()? else { return Ok(None) };
        let (mut log, mut tail) = (File::open(&self.log)?, Vec::new());
        log.seek(SeekFrom::Start(self.log_start.max(log.metadata()?.len().saturating_sub(LOG_TAIL_BYTES))))?;
        log.read_to_end(&mut tail)?;
        let tail = String::from_utf8_lossy(&tail);
        let line = tail.lines().rfind(|line| !line.trim().is_empty());
        Ok(Some(match line.map(|line| line.strip_prefix("varve: ").ok_or(line)) {
            Some(Ok(error)) => error.to_owned(),
            Some(Err(line)) => format!("{status}, after: {line}"),
            None => status.to_string(),
        }))
    }
}

/// Returns the names of those that were running, and of those among them that had to be killed.
pub(super) fn stop_all(daemons: &[Daemon]) -> Result<(Vec<String>, Vec<String>)> {
    let running: Vec<_> = daemons.iter().filter_map(|daemon| Some((daemon, daemon.running_pid()?))).collect();
    // A frozen process acts on SIGTERM only once it is continued.
    let stubborn = signal_and_wait(running.clone(), &[Signal::SIGTERM, Signal::SIGCONT])?;
    if let Some((daemon, pid)) = signal_and_wait(stubborn.clone(), &[Signal::SIGKILL])?.first() {
        bail!("{} (pid {pid}) does not exit even when killed", daemon.name);
    }
    for path in daemons.iter().map(Daemon::pid_file).filter(|path| path.exists()) {
        fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
    }
    let names = |list: Vec<(&Daemon, Pid)>| list.into_iter().map(|(daemon, _)| daemon.name.clone()).collect();
    Ok((names(running), names(stubborn)))
}

/// Returns those still there at the deadline.
fn signal_and_wait<'a>(mut daemons: Vec<(&'a Daemon, Pid)>, signals: &[Signal]) -> Result<Vec<(&'a Daemon, Pid)>> {
    for (daemon, pid) in &daemons {
        match signals.iter().try_for_each(|signal| kill(*pid, *signal)) {
            Ok(()) | Err(Errno::ESRCH) => {}
            Err(error) => bail!("cannot stop {} (pid {pid}): {}", daemon.name, error.desc()),
        }
    }
    let deadline = Instant::now() + STOP_DEADLINE;
    while !daemons.is_empty() && Instant::now() < deadline {
        thread::sleep(POLL);
        daemons.retain(|(_, pid)| !has_exited(*pid));
    }
    Ok(daemons)
}

fn status_field(pid: Pid, name: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().to_owned()))
}

/// `kill -9` returns before its victim has run, and until then the victim looks alive.
fn is_being_killed(pid: Pid) -> bool {
    let pending = status_field(pid, "ShdPnd").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
    pending.is_some_and(|mask| mask & 1 << (Signal::SIGKILL as u32 - 1) != 0)
}

/// Where nothing reaps orphans, as in some containers, a zombie stays for ever. Its files close with its last thread.
fn has_exited(pid: Pid) -> bool {
    status_field(pid, "State").is_none_or(|state| state.starts_with(['Z', 'X']))
        && status_field(pid, "Threads").is_none_or(|threads| threads == "1")
}

#[cfg(test)]
mod tests {
    use super::{
        super::{
            layout::Layout,
            settings::{Flags, Settings},
        },
        *,
    };

    /// A shell that looks like `varve run control-plane`, and waits for its stdin to close.
    fn lookalike(folder: &Path) -> Child {
        fs::create_dir_all(folder).unwrap();
        fs::write(folder.join("run"), "echo; read line").unwrap();
        let mut command = Command::new("sh");
        command.args(["run", "control-plane"]).current_dir(folder).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        child
    }

    #[test]
    fn a_pid_file_is_trusted_only_for_our_own_live_daemon() {
        let dir = tempfile::tempdir().unwrap();
        let daemon = Layout::new(dir.path(), &Settings::new(&Flags::default()).unwrap()).control_planes.remove(0);
        let (mut ours, mut other) = (lookalike(&daemon.folder), lookalike(&dir.path().join("other")));
        let trusts = |text: String| {
            fs::write(daemon.pid_file(), text).unwrap();
            daemon.running_pid().is_some()
        };
        for text in ["", "junk", "0", "-1", &std::process::id().to_string(), &other.id().to_string()] {
            assert!(!trusts(text.into()), "{text}");
        }
        assert_eq!(stop_all(std::slice::from_ref(&daemon)).unwrap(), (vec![], vec![]));
        assert!(other.try_wait().unwrap().is_none(), "another cluster's daemon was stopped");

        assert!(trusts(format!("{}\n", ours.id())));
        ours.kill().unwrap();
        assert!(!trusts(ours.id().to_string()), "killed and not yet reaped");
        ours.wait().unwrap();
        other.wait().unwrap();
    }
}
