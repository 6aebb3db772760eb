//! `varve volume`.

use anyhow::Result;
use serde_json::{Value, json};
use varve_proto::{
    chap_secret,
    v1::{self, create_volume_request::Source},
};
use varve_types::{ChapKeys, Scheme, StripSize};

use super::{
    Patience, created_text, health,
    options::{self, Changeable, Options},
    parse, print_deleted, recover, scheme, strip_bytes, task, word,
};
use crate::{
    Globals,
    client::{Admin, Client, present},
    output::{Format, shell_word},
    size,
};

/// Linux's defaults take five seconds or more to notice a silent head, retry every ten, and give up after ten minutes.
const CONNECT_OPTIONS: &str = "--keep-alive-tmo=2 --reconnect-delay=1 --ctrl-loss-tmo=-1";

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Create a thin volume, empty or as a clone
    Create {
        #[command(flatten)]
        volume: Name,
        /// From 1Mi to 1Pi, rounded up to 4Ki [default for a clone: its source's]
        #[arg(long, value_parser = size::parse, allow_hyphen_values = true)]
        #[arg(required_unless_present_any = ["from_snapshot", "from_volume"])]
        size: Option<u64>,
        /// The pool that gives it its scheme and strip size [default: its source's, or else default]
        #[arg(long, value_parser = parse::name("pool"))]
        pool: Option<String>,
        /// The scheme: data+parity strips to a row [default: the pool's]
        #[arg(long, visible_alias = "scheme", value_name = "K+M")]
        stripe: Option<Scheme>,
        /// The bytes that one device holds of a row [default: the pool's]
        #[arg(long, value_name = "SIZE", value_parser = parse::strip_size)]
        strip_size: Option<StripSize>,
        /// Give it the contents of this snapshot
        #[arg(long, value_name = "SNAPSHOT", value_parser = parse::name("snapshot"), conflicts_with = "from_volume")]
        from_snapshot: Option<String>,
        /// Give it the present contents of this volume
        #[arg(long, value_name = "VOLUME", value_parser = parse::name("volume"))]
        from_volume: Option<String>,
        #[command(flatten, next_help_heading = "Services [default: the pool's]")]
        options: Options,
    },
    /// Change a volume's ceilings, priority or compression, also while it is in use
    Set {
        #[command(flatten)]
        volume: Name,
        #[command(flatten)]
        options: Changeable,
    },
    /// List the volumes
    List,
    /// Print a PersistentVolume and a claim for each volume that has had one, in any Kubernetes cluster
    Manifests,
    /// Show one volume
    Show(Name),
    /// Grow a volume, also while it is in use
    Resize {
        #[command(flatten)]
        volume: Name,
        /// The new size
        #[arg(long, value_parser = size::parse, allow_hyphen_values = true)]
        size: u64,
    },
    /// Give an unpublished volume the contents of one of its snapshots. What was written since is lost.
    Revert {
        #[command(flatten)]
        volume: Name,
        #[arg(long, value_name = "SNAPSHOT", value_parser = parse::name("snapshot"))]
        to: String,
        #[command(flatten)]
        patience: Patience,
    },
    /// Copy what a clone reads from its source, so that it needs that no more
    Flatten {
        #[command(flatten)]
        volume: Name,
        #[command(flatten)]
        wait: task::Wait,
    },
    /// Give a volume another scheme, also while it is in use
    Recode {
        #[command(flatten)]
        volume: Name,
        /// The new scheme
        #[arg(long, visible_alias = "scheme", value_name = "K+M")]
        stripe: Scheme,
        #[command(flatten)]
        wait: task::Wait,
    },
    /// Delete a volume and its data. Its snapshots stay.
    Delete {
        #[command(flatten)]
        volume: Name,
        /// Delete it even while it is published
        #[arg(long)]
        force: bool,
    },
    /// Let a host connect, and print the command with which it does
    Publish {
        #[command(flatten)]
        publication: Publication,
        /// Refuse its writes
        #[arg(long)]
        read_only: bool,
    },
    /// Shut a host out
    Unpublish(Publication),
    /// Make another node its head, and return once that serves it
    Migrate {
        #[command(flatten)]
        volume: Name,
        /// The new head
        #[arg(long, value_name = "NODE", value_parser = parse::name("node"))]
        to: String,
        /// How long the hosts that are connected may take to reach that node
        #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = parse::timeout(3600))]
        timeout: u32,
    },
}

#[derive(clap::Args)]
pub(crate) struct Name {
    #[arg(value_parser = parse::name("volume"))]
    name: String,
}

#[derive(clap::Args)]
pub(crate) struct Publication {
    #[arg(value_parser = parse::name("volume"))]
    name: String,
    /// The host's NQN, as in its /etc/nvme/hostnqn
    #[arg(long, value_name = "NQN", value_parser = parse::nqn)]
    host_nqn: String,
    #[command(flatten)]
    patience: Patience,
}

pub(crate) fn run(command: Command, globals: &Globals) -> Result<()> {
    let client = Client::connect(globals)?;
    let (cluster, output) = (client.cluster(), globals.output);
    match command {
        Command::Create {
            volume: Name { name },
            size,
            pool,
            stripe,
            strip_size,
            from_snapshot,
            from_volume,
            options,
        } => {
            let request = v1::CreateVolumeRequest {
                cluster,
                name,
                size_bytes: size.unwrap_or(0),
                pool: pool.unwrap_or_default(),
                source: from_snapshot.map(Source::FromSnapshot).or(from_volume.map(Source::FromVolume)),
                scheme: stripe.map(Into::into),
                strip_bytes: strip_size.map(Into::into),
                options: Some(options.into()),
                ..Default::default()
            };
            let response = client.call(Admin::create_volume, request)?;
            let volume = present(response.volume)?;
            let mut value = to_json(&volume);
            value["created"] = response.created.into();
            let (size, scheme) = (size::human(volume.size_bytes), present(scheme(volume.layout))?);
            let details = format!("{size}, scheme {scheme}, head {}", volume.head);
            output.print(&value, &created_text("volume", &volume.name, response.created, &details))
        }
        Command::Set { volume: Name { name }, options } => {
            let request =
                v1::UpdateVolumeRequest { cluster, name, options: Some(options.into()), ..Default::default() };
            output.object(&to_json(&client.call(Admin::update_volume, request)?))
        }
        Command::List => {
            let columns = ["name", "size_bytes", "live_bytes", "pool", "scheme", "head", "state", "health"];
            output.list(client.volumes()?.iter().map(to_json).collect(), &columns)
        }
        Command::Manifests => {
            let manifests = recover::manifests(&client.volumes()?);
            output.print(&json!(manifests), &recover::as_yaml(&manifests)?)
        }
        Command::Show(Name { name }) => output.object(&to_json(&client.volume(&name)?)),
        Command::Resize { volume: Name { name }, size } => {
            let response =
                client.call(Admin::resize_volume, v1::ResizeVolumeRequest { cluster, name, size_bytes: size })?;
            let volume = present(response.volume)?;
            let mut value = to_json(&volume);
            value["pending"] = response.pending.into();
            let note = if response.pending { "; hosts see that once its head has caught up" } else { "" };
            output.print(&value, &format!("volume {} has {}{note}", volume.name, size::human(volume.size_bytes)))
        }
        Command::Revert { volume: Name { name }, to, patience } => {
            let request =
                v1::RevertVolumeRequest { cluster, name, snapshot: to.clone(), timeout_ms: patience.millis() };
            let volume = client.call_waiting(patience.duration(), Admin::revert_volume, request)?;
            output.print(&to_json(&volume), &format!("reverted volume {} to snapshot {to}", volume.name))
        }
        Command::Flatten { volume: Name { name }, wait } => {
            let needless = format!("volume {name} reads nothing from another");
            let response = client.call(Admin::flatten_volume, v1::GetVolumeRequest { cluster, name })?;
            task::report(&client, output, response, wait, &needless)
        }
        Command::Recode { volume: Name { name }, stripe, wait } => {
            let needless = format!("volume {name} has scheme {stripe} already");
            let request = v1::RecodeVolumeRequest { cluster, name, scheme: Some(stripe.into()) };
            task::report(&client, output, client.call(Admin::recode_volume, request)?, wait, &needless)
        }
        Command::Delete { volume: Name { name }, force } => {
            let request = v1::DeleteVolumeRequest { cluster, name: name.clone(), force, id: None };
            print_deleted(output, "volume", &name, client.call(Admin::delete_volume, request)?.deleted)
        }
        Command::Publish { publication, read_only } => publish(&client, output, &publication, read_only),
        Command::Unpublish(publication) => unpublish(&client, output, &publication),
        Command::Migrate { volume: Name { name }, to, timeout } => {
            let request =
                v1::MigrateVolumeRequest { cluster, name: name.clone(), node: to, patience_seconds: Some(timeout) };
            let started = client.call(Admin::migrate_volume, request)?.task;
            let done = started.map(|started| task::await_done(&client, started)).transpose()?;
            let volume = client.volume(&name)?;
            let mut value = to_json(&volume);
            value["moved"] = done.is_some().into();
            output.print(&value, &format!("the head of volume {name} is {}", volume.head))
        }
    }
}

fn publish(client: &Client, output: Format, publication: &Publication, read_only: bool) -> Result<()> {
    let Publication { name, host_nqn, patience } = publication;
    let volume = client.publish(name, host_nqn, read_only, patience.duration())?;
    let keys = client.host_keys(&volume, host_nqn)?.as_ref().map(key_flags).unwrap_or_default();
    let lines: Vec<_> =
        volume.exports.iter().map(|export| connect_line(export, &volume.nqn, host_nqn) + &keys).collect();
    let value = json!({
        "name": name,
        "nqn": volume.nqn,
        "namespace": volume.namespace,
        "host_nqn": host_nqn,
        "paths": paths(&volume),
        "connect": lines,
    });
    output.print(&value, &lines.join("\n"))
}

fn unpublish(client: &Client, output: Format, Publication { name, host_nqn, patience }: &Publication) -> Result<()> {
    let v1::UnpublishVolumeResponse { volume, removed, head_offline } =
        client.unpublish(name, host_nqn, patience.duration())?;
    let mut text = match (&volume, removed) {
        (_, true) => format!("unpublished volume {name} from {host_nqn}"),
        (Some(_), false) => format!("volume {name} is not published to {host_nqn}"),
        (None, false) => format!("there is no volume {name} to unpublish"),
    };
    if head_offline {
        text += "; its head is offline, and shuts the host out when it next reaches the control plane";
    }
    output.print(&json!({"name": name, "host_nqn": host_nqn, "removed": removed, "head_offline": head_offline}), &text)
}

fn connect_line(export: &v1::Export, nqn: &str, host_nqn: &str) -> String {
    let [address, nqn, host_nqn] = [&export.address, nqn, host_nqn].map(shell_word);
    format!("nvme connect -t tcp -a {address} -s {} -n {nqn} --hostnqn={host_nqn} {CONNECT_OPTIONS}", export.port)
}

fn key_flags(keys: &ChapKeys) -> String {
    let [host, controller] = [&keys.host, &keys.controller].map(|key| shell_word(&chap_secret(key)));
    format!(" --dhchap-secret={host} --dhchap-ctrl-secret={controller}")
}

fn paths(volume: &v1::Volume) -> Value {
    volume.exports.iter().map(|path| json!({"node": path.node, "address": path.address, "port": path.port})).collect()
}

fn connections(export: &v1::Export) -> impl Iterator<Item = Value> {
    export.connected_hosts.iter().map(|host| json!({"node": export.node, "host_nqn": host}))
}

fn to_json(volume: &v1::Volume) -> Value {
    let mut value = json!({
        "name": volume.name,
        "id": volume.id,
        "size_bytes": volume.size_bytes,
        "pool": volume.pool,
        "scheme": scheme(volume.layout),
        "strip_bytes": strip_bytes(volume.layout),
        "head": volume.head,
        "state": word(volume.state().as_str_name()),
        "waiting_for": volume.waiting_for,
        "health": health(volume.health()),
        "tolerance": volume.tolerance,
        "min_copies": volume.min_copies,
        "epoch": volume.epoch,
        "nqn": volume.nqn,
        "namespace": volume.namespace,
        "hosts": volume.hosts,
        "readers": volume.readers,
        "paths": paths(volume),
        "connections": volume.exports.iter().flat_map(connections).collect::<Value>(),
    });
    options::show(volume.options, &mut value);
    if let Some(source) = &volume.source {
        value["borrows"] = volume.borrows.into();
        match source {
            v1::volume::Source::SourceSnapshot(id) => value["source_snapshot"] = id.as_str().into(),
            v1::volume::Source::SourceVolume(id) => value["source_volume"] = id.as_str().into(),
            v1::volume::Source::SourceBackup(id) => value["source_backup"] = id.as_str().into(),
        }
    }
    let extras = json!({
        "restoring": volume.restoring.then_some(true),
        "backup_policies": Some(&volume.backup_policies).filter(|policies| !policies.is_empty()),
        "replication": volume.replication.as_ref().map(|it| word(it.side().as_str_name())),
        "claim": volume.labels.get("claim-namespace").zip(volume.labels.get("claim")).map(|(space, name)| format!("{space}/{name}")),
    });
    super::merge(&mut value, extras);
    if let Some(stats) = &volume.stats {
        value["live_bytes"] = stats.live_bytes.into();
        value["allocated_bytes"] = stats.allocated_bytes.into();
        value["narrow_bytes"] = stats.narrow_bytes.into();
        value["local_copy_bytes"] = stats.local_copy_bytes.into();
        value["client_written_bytes"] = stats.client_written_bytes.into();
        value["cleaner_written_bytes"] = stats.cleaner_written_bytes.into();
        value["map_written_bytes"] = stats.map_written_bytes.into();
        value["open_micros"] = stats.open_micros.into();
        value["settled"] = stats.settled.into();
    }
    value
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connect_line_keeps_a_hostile_nqn_as_text() {
        let export = v1::Export { address: "::1".into(), port: 4420, ..Default::default() };
        assert_eq!(
            connect_line(&export, "nqn.2026-01.io.varve:v", "nqn.x;$(id)"),
            "nvme connect -t tcp -a ::1 -s 4420 -n nqn.2026-01.io.varve:v --hostnqn='nqn.x;$(id)' \
             --keep-alive-tmo=2 --reconnect-delay=1 --ctrl-loss-tmo=-1"
        );
    }
}
