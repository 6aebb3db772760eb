//! All that the web page shows of a cluster.

use std::cmp::Reverse;

use serde_json::{Value, json};
use varve_proto::v1::{self, DeviceState};
use varve_types::{Pace, VolumeStats};

use super::word;
use crate::{
    decide::{health::Assessor, total},
    model::{Cluster, Volume},
    service::describe,
};

const MAX_VOLUMES: usize = 100;
const MAX_EVENTS: usize = 10;

fn paces(cluster: &Cluster, volume: &Volume) -> [Pace; 2] {
    let of = |stats: &VolumeStats| [stats.reads.pace, stats.writes.pace];
    cluster.head_report(volume).map(|report| of(&report.stats)).unwrap_or_default()
}

fn pace(paces: impl Iterator<Item = Pace> + Clone) -> Value {
    let commands = total(paces.clone().map(|it| it.commands_per_second));
    let micros = total(paces.clone().map(|it| it.mean_micros.saturating_mul(it.commands_per_second)));
    json!({"commands": commands, "bytes": total(paces.map(|it| it.bytes_per_second)), "micros": micros.checked_div(commands)})
}

fn node(node: &v1::Node) -> Value {
    let states = [
        (node.stopped, "stopped"),
        (!node.online, "offline"),
        (node.drained, "drained"),
        (node.suspended, "suspended"),
    ];
    let device = |it: &v1::Device| json!({"path": it.path, "state": word(it.state().as_str_name()), "size": it.size_bytes, "used": it.used_bytes});
    json!({
        "name": node.name,
        "state": states.into_iter().find_map(|(holds, state)| holds.then_some(state)).unwrap_or("online"),
        "domain": node.failure_domain,
        "volumes": node.volumes,
        "devices": node.devices.iter().filter(|it| it.state() != DeviceState::Removed).map(device).collect::<Vec<_>>(),
    })
}

fn task(task: &v1::Task) -> Value {
    let v1::Task { id, kind, subject, done_bytes, total_bytes, reason, .. } = task;
    json!({"id": id, "kind": kind, "subject": subject, "done": done_bytes, "total": total_bytes, "reason": reason})
}

pub(super) fn of(cluster: &Cluster) -> Value {
    let (status, mut assessor) = (describe::status(cluster), Assessor::new(cluster));
    let mut all: Vec<_> =
        cluster.volumes.values().filter(|it| !it.is_hidden).map(|it| (it, paces(cluster, it))).collect();
    all.sort_by_key(|(volume, paces)| (Reverse(total(paces.iter().map(|it| it.commands_per_second))), &volume.name));
    let mut volume = |(stored, [reads, writes]): &(&Volume, [Pace; 2])| {
        let volume = describe::assessed_volume(cluster, stored, &mut assessor);
        json!({
            "name": volume.name,
            "state": word(volume.state().as_str_name()),
            "health": word(volume.health().as_str_name()),
            "pool": volume.pool,
            "head": volume.head,
            "size": volume.size_bytes,
            "live": volume.stats.as_ref().map(|stats| stats.live_bytes),
            "reads": pace([*reads].into_iter()),
            "writes": pace([*writes].into_iter()),
        })
    };
    let events = &cluster.watch.events;
    let recent = events.after(events.last_number().saturating_sub(MAX_EVENTS as u64));
    json!({
        "name": cluster.spec.name,
        "health": word(status.health().as_str_name()),
        "tolerance": status.tolerance,
        "problems": status.problems,
        "raw": status.raw_bytes,
        "used": status.used_bytes,
        "room": status.room_bytes,
        "reads": pace(all.iter().map(|(_, paces)| paces[0])),
        "writes": pace(all.iter().map(|(_, paces)| paces[1])),
        "nodes": describe::nodes(cluster).iter().map(node).collect::<Vec<_>>(),
        "volumeCount": all.len(),
        "volumes": all.iter().take(MAX_VOLUMES).map(&mut volume).collect::<Vec<_>>(),
        "tasks": status.tasks.iter().map(task).collect::<Vec<_>>(),
        "events": recent.map(|it| json!({"at": it.at.as_secs(), "text": it.text})).collect::<Vec<_>>(),
    })
}
