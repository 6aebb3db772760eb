//! `varve dev up`: start what is not running, and watch it until the cluster serves.

use std::{
    env, io,
    path::Path,
    slice, thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use serde_json::json;
use varve_proto::{dial::Credentials, v1};

use super::{
    CLUSTER_NAME, POLL,
    daemon::{Daemon, ETCD, Started, stop_all},
    files,
    layout::{Layout, TOKEN_FILE},
    settings::{Flags, Settings},
};
use crate::{
    client::{Admin, Client},
    commands::health,
    config::{self, ClientConfig},
    output::{Format, shell_word},
};

/// Short enough to watch a repair begin.
const REPAIR_GRACE_SECONDS: u32 = 60;
const READY_DEADLINE: Duration = Duration::from_secs(60);
/// The kernel may hold a killed process's ports and locks for a moment, while it tears down its io_uring.
const RELEASE_DEADLINE: Duration = Duration::from_secs(5);
/// What a daemon says when its predecessor's port, device or store is still held.
const STILL_HELD: [&str; 3] = ["already in use", "by another process", "temporarily unavailable"];

pub(super) fn run(dir: &Path, flags: &Flags, output: Format) -> Result<()> {
    let recorded = Settings::load(dir)?;
    let (is_new, old_nodes) = (recorded.is_none(), recorded.as_ref().map_or(0, |settings| settings.nodes));
    let mut settings = recorded.map_or_else(|| Settings::new(flags), Ok)?;
    settings.grow(flags)?;
    let layout = Layout::new(dir, &settings);
    let nodes = &layout.nodes;
    if layout.etcd.as_ref().is_some_and(|etcd| etcd.running_pid().is_none()) {
        let is_installed =
            env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|dir| dir.join(ETCD).is_file());
        ensure!(is_installed, "several control planes need etcd 3.4 or newer, and there is none on the PATH");
    }
    let mut newcomers: Vec<_> = nodes.iter().skip(old_nodes.into()).collect();
    if is_new {
        files::check_vacant(dir, files::SHARED)?;
        newcomers.splice(..0, layout.control());
    }
    if !newcomers.is_empty() {
        // Nothing is recorded until the flags are known to work, so that others can be tried.
        files::check_vacant(dir, newcomers.iter().map(|daemon| daemon.name.as_str()))?;
        newcomers.into_iter().try_for_each(Daemon::check_ports)?;
        settings.save(dir)?;
    }
    if settings.created {
        let (store, sign_of_use) = layout.store();
        ensure!(store.join(sign_of_use).exists(), "the control plane's store {} is gone: put it back", store.display());
    } else {
        files::create(dir, &layout)?;
    }
    let config = files::ensure_client_config(dir, &settings)?;
    Credentials::load(&config.tls_dir)?;
    files::ensure_token(dir)?;

    let mut supervisor = Supervisor { config, client: None, watched: layout.control().map(Watched::new).collect() };
    supervisor.wait_until(|client| client.call(Admin::list_clusters, v1::ListClustersRequest {}).map(drop))?;
    let with_grace = |seconds| Some(v1::ClusterSettings { repair_grace_seconds: Some(seconds), ..Default::default() });
    if !settings.created {
        let (scheme, strip_bytes) = (Some(settings.stripe.into()), Some(settings.strip_bytes.into()));
        let request = v1::CreateClusterRequest {
            name: CLUSTER_NAME.into(),
            scheme,
            strip_bytes,
            settings: with_grace(REPAIR_GRACE_SECONDS),
        };
        supervisor.client()?.call(Admin::create_cluster, request)?;
        settings.created = true;
        settings.save(dir)?;
    }
    if let Some(seconds) = flags.repair_grace {
        let request = v1::UpdateClusterRequest { cluster: CLUSTER_NAME.into(), settings: with_grace(seconds) };
        supervisor.client()?.call(Admin::update_cluster, request)?;
    }

    for node in nodes {
        if files::equip(dir, &settings, node)? {
            // If it runs, it still holds the device that was deleted or wiped.
            stop_all(slice::from_ref(node))?;
        }
    }
    supervisor.watched.extend(nodes.iter().map(Watched::new));
    supervisor.wait_until(|client| check_nodes(client, nodes))?;
    // Once more for the nodes, in case the first answer came from the session of one that was just killed.
    supervisor.wait_until(|client| check_nodes(client, nodes).and_then(|()| check_volumes(client)))?;
    report(dir, &settings, &mut supervisor, output)
}

fn report(dir: &Path, settings: &Settings, supervisor: &mut Supervisor<'_>, output: Format) -> Result<()> {
    let health = health(supervisor.client()?.status()?.health());
    let started = supervisor.watched.iter().filter(|watched| watched.started.is_some());
    let started: Vec<_> = started.map(|watched| watched.daemon.name.as_str()).collect();
    let config = dir.join(config::FILE_NAME);
    let page = format!("http://{}/", settings.control_plane_monitor(1));
    let value = json!({
        "dir": dir.to_string_lossy(),
        "config": config.to_string_lossy(),
        "nodes": settings.nodes,
        "scheme": settings.stripe.to_string(),
        "health": health,
        "started": started,
        "page": page,
    });
    let text = format!(
        "{}\nthe cluster serves: {} node(s), scheme {}, health {health}\nits web page is {page}, with the token in {}\nexport VARVE_CONFIG={}",
        if started.is_empty() { "everything was running".into() } else { format!("started {}", started.join(", ")) },
        settings.nodes,
        settings.stripe,
        shell_word(&dir.join(TOKEN_FILE).to_string_lossy()),
        shell_word(&config.to_string_lossy()),
    );
    output.print(&value, &text)
}

fn check_nodes(client: &Client, daemons: &[Daemon]) -> Result<()> {
    let nodes = client.nodes()?;
    for daemon in daemons {
        let (name, log) = (&daemon.name, daemon.log());
        if nodes.iter().any(|node| node.name == *name && node.stopped) {
            continue;
        }
        let Some(node) = nodes.iter().find(|node| node.name == *name && node.online) else {
            bail!("{name} is not online (see {})", log.display());
        };
        // A device that was replaced stays on record as missing, so one that is online is enough.
        if !node.devices.iter().any(|device| device.state() == v1::DeviceState::Online) {
            let failure = node.devices.iter().find_map(|device| device.failure.as_deref());
            bail!("the device of {name} is not online: {} (see {})", failure.unwrap_or("not reported"), log.display());
        }
    }
    Ok(())
}

fn check_volumes(client: &Client) -> Result<()> {
    let waiting = |volume: &v1::Volume| !volume.hosts.is_empty() && volume.state() != v1::VolumeState::Serving;
    match client.volumes()?.into_iter().find(waiting) {
        Some(v1::Volume { name, head, waiting_for, .. }) => {
            bail!("{head} does not serve volume {name}: {}", waiting_for.as_deref().unwrap_or("it is still opening"))
        }
        None => Ok(()),
    }
}

struct Supervisor<'a> {
    config: ClientConfig,
    client: Option<Client>,
    watched: Vec<Watched<'a>>,
}

impl Supervisor<'_> {
    fn client(&mut self) -> Result<&Client> {
        let client = self.client.take().map_or_else(|| Client::with_config(&self.config), Ok)?;
        Ok(self.client.insert(client))
    }

    /// Keeps the daemons going until `ready` succeeds. Fails at once if one dies, and at the deadline with the last
    /// error of `ready`.
    fn wait_until(&mut self, ready: impl Fn(&Client) -> Result<()>) -> Result<()> {
        let (deadline, mut line) = (Instant::now() + READY_DEADLINE, crate::status_line::StatusLine::default());
        loop {
            let mut all_running = true;
            for watched in &mut self.watched {
                all_running &= watched.keep_running()?;
            }
            thread::sleep(POLL);
            if !all_running {
                continue;
            }
            match self.client().and_then(&ready) {
                Ok(()) => return Ok(()),
                Err(error) if Instant::now() >= deadline => {
                    return Err(error.context(format!("the cluster does not serve after {READY_DEADLINE:?}")));
                }
                Err(error) => line.show(&format!("starting: {error}")),
            }
        }
    }
}

struct Watched<'a> {
    daemon: &'a Daemon,
    started: Option<Started>,
    /// When it was first found not running.
    down_since: Option<Instant>,
}

impl<'a> Watched<'a> {
    fn new(daemon: &'a Daemon) -> Self {
        Self { daemon, started: None, down_since: None }
    }

    /// Starts the daemon if need be. Returns whether it was found running, and fails if it never will be.
    fn keep_running(&mut self) -> Result<bool> {
        let last_words = match &mut self.started {
            None if self.daemon.running_pid().is_some() => return Ok(true),
            None => None,
            Some(started) => match started.last_words()? {
                None => return Ok(true),
                words => words,
            },
        };
        let patient = self.down_since.get_or_insert_with(Instant::now).elapsed() < RELEASE_DEADLINE;
        if let Some(words) = last_words {
            let still_held = STILL_HELD.iter().any(|phrase| words.contains(phrase));
            ensure!(
                patient && still_held,
                "{} stopped: {words} (see {})",
                self.daemon.name,
                self.daemon.log().display()
            );
            self.started = None;
            return Ok(false);
        }
        match self.daemon.check_ports() {
            Ok(()) => self.started = Some(self.daemon.spawn()?),
            Err(error) if patient && error.kind() == io::ErrorKind::AddrInUse => {}
            Err(error) => return Err(error.into()),
        }
        Ok(false)
    }
}
