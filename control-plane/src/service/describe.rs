//! The model as the admin API shows it.

use std::ops::Bound;

use tonic::Status;
use varve_proto::{limits::PAGE_ITEMS, v1};
use varve_types::{GroupId, HeadState};

use super::{replication, tasks};
use crate::{
    decide::{
        health::{self, Activity, Assessor, Health},
        total,
        volumes::provisioned_bytes,
    },
    model::{Cluster, Device, DeviceStatus, Duty, Fullness, Group, Node, Pool, PoolLimits, Source, Stage, Volume},
    wire::{format, options},
};

const MAX_PROBLEMS: usize = 20;
const MAX_STATUS_TASKS: usize = 20;

fn health_code(health: Health) -> i32 {
    match health {
        Health::Ok => v1::Health::Ok,
        Health::Degraded => v1::Health::Degraded,
        Health::Unavailable => v1::Health::Unavailable,
    }
    .into()
}

fn count<T>(items: impl Iterator<Item = T>) -> u64 {
    items.count() as u64
}

pub(super) fn cluster(cluster: &Cluster) -> v1::Cluster {
    let spec = &cluster.spec;
    let settings = Some(v1::ClusterSettings {
        repair_grace_seconds: spec.settings.repair_grace.as_secs().try_into().ok(),
        scrub_interval_seconds: spec.settings.scrub_interval.as_secs().try_into().ok(),
        warning_percent: Some(spec.settings.warning_percent.into()),
        critical_percent: Some(spec.settings.critical_percent.into()),
        max_volumes_per_node: spec.settings.max_volumes_per_node.try_into().ok(),
        peer_tls: Some(spec.settings.peer_tls),
        node_affinity: Some(spec.settings.node_affinity),
    });
    let recovering = cluster.is_recovering();
    v1::Cluster {
        id: spec.id.to_string(),
        name: spec.name.clone(),
        layout: Some(spec.layout.into()),
        settings,
        recovering,
    }
}

pub(crate) fn status(cluster: &Cluster) -> v1::ClusterStatus {
    let problems = health::problems(cluster);
    let devices = || cluster.devices.values().filter(|device| !device.removed);
    let online = || devices().filter(|device| cluster.is_device_online(device.id));
    let in_use = online().filter(|device| cluster.duty(device.id) == Duty::Active);
    let heads = cluster.volumes.values().filter_map(|volume| cluster.head_report(volume));
    let capacity = match cluster.fullest().map_or(Fullness::Ok, |(level, ..)| level) {
        Fullness::Ok => v1::Capacity::Ok,
        Fullness::Warning => v1::Capacity::Warning,
        Fullness::Critical => v1::Capacity::Critical,
        Fullness::Full => v1::Capacity::Full,
    };
    v1::ClusterStatus {
        cluster: Some(self::cluster(cluster)),
        health: health_code(problems.first().map_or(Health::Ok, |worst| worst.health)),
        problems: (problems.into_iter().take(MAX_PROBLEMS).map(|problem| problem.text))
            .chain(health::capacity_warning(cluster))
            .collect(),
        raw_bytes: total(devices().map(|device| device.size_bytes)),
        used_bytes: total(devices().filter_map(|device| Some(cluster.device_report(device.id)?.used_bytes))),
        nodes: count(cluster.nodes.keys()),
        nodes_online: count(cluster.nodes.keys().filter(|node| cluster.is_node_online(**node))),
        devices: count(devices()),
        devices_online: count(online()),
        failure_domains: cluster.domain_count() as u64,
        volumes: count(cluster.volumes.keys()),
        tolerance: health::tolerance(cluster),
        capacity: capacity.into(),
        room_bytes: total(in_use.filter_map(|device| Some(cluster.device_report(device.id)?.room_bytes))),
        narrow_bytes: total(heads.map(|head| head.stats.narrow_bytes)),
        tasks: tasks::describe(cluster, cluster.running_tasks().take(MAX_STATUS_TASKS)),
    }
}

pub(crate) fn nodes(cluster: &Cluster) -> Vec<v1::Node> {
    let mut nodes: Vec<_> = cluster.nodes.values().map(|stored| node(cluster, stored)).collect();
    nodes.sort_by(|a, b| a.name.cmp(&b.name));
    nodes
}

pub(super) fn node(cluster: &Cluster, node: &Node) -> v1::Node {
    v1::Node {
        id: node.id.to_string(),
        name: node.name.clone(),
        failure_domain: node.failure_domain.clone(),
        online: cluster.is_node_online(node.id),
        peer_address: node.peer_address.to_string(),
        nvme_address: node.nvme_address.to_string(),
        devices: devices(cluster, |device| device.node == node.id),
        volumes: cluster.load.heads.of(node.id) as u64,
        drained: cluster.drained.contains(&node.id),
        suspended: cluster.is_suspended(node.id),
        stopped_for: cluster.standings.get(&node.id).into_iter().flat_map(|it| it.stopped_for.clone()).collect(),
        stopped: cluster.is_told_to_stop(node.id)
            && cluster.presence.get(&node.id).is_some_and(|presence| presence.stage == Stage::Greeted),
        version: cluster
            .presence
            .get(&node.id)
            .filter(|_| cluster.is_node_online(node.id))
            .map(|it| it.version.clone()),
    }
}

pub(super) fn devices(cluster: &Cluster, wanted: impl Fn(&Device) -> bool) -> Vec<v1::Device> {
    let mut devices: Vec<_> = cluster.devices.values().filter(|d| wanted(d)).map(|d| device(cluster, d)).collect();
    devices.sort_by(|a, b| (&a.node, &a.path).cmp(&(&b.node, &b.path)));
    devices
}

fn device(cluster: &Cluster, device: &Device) -> v1::Device {
    let report = cluster.device_report(device.id);
    let (state, failure) = match cluster.device_status(device.id) {
        DeviceStatus::Online => (v1::DeviceState::Online, None),
        DeviceStatus::Offline => (v1::DeviceState::Offline, None),
        DeviceStatus::Stalled => (v1::DeviceState::Stalled, None),
        DeviceStatus::Missing => (v1::DeviceState::Missing, None),
        DeviceStatus::Failed(reason) => (v1::DeviceState::Failed, Some(reason.to_owned())),
    };
    let duty = match cluster.duty(device.id) {
        Duty::Active => v1::Duty::Active,
        Duty::Lost => v1::Duty::Lost,
        Duty::Drained => v1::Duty::Drained,
        Duty::Condemned => v1::Duty::Condemned,
    };
    v1::Device {
        id: device.id.to_string(),
        node: cluster.nodes[&device.node].name.clone(),
        path: device.path.clone(),
        state: if device.removed { v1::DeviceState::Removed } else { state }.into(),
        duty: duty.into(),
        failure,
        size_bytes: device.size_bytes,
        used_bytes: report.map(|report| report.used_bytes),
        written_bytes: report.map(|report| report.written_bytes),
        room_bytes: report.map(|report| report.room_bytes),
    }
}

pub(super) fn groups(cluster: &Cluster, page_token: &str) -> Result<v1::ListGroupsResponse, Status> {
    let after = match page_token {
        "" => Bound::Unbounded,
        id => Bound::Excluded(GroupId(id.parse().map_err(|_| Status::invalid_argument("a bad page token"))?)),
    };
    let page = cluster.groups.range((after, Bound::Unbounded)).take(PAGE_ITEMS);
    let groups: Vec<_> = page.map(|(_, stored)| group(cluster, stored)).collect();
    let next_page_token = groups.get(PAGE_ITEMS - 1).map(|last| last.id.to_string()).unwrap_or_default();
    Ok(v1::ListGroupsResponse { groups, next_page_token })
}

fn group(cluster: &Cluster, group: &Group) -> v1::Group {
    let slots = group.slots.iter().enumerate().map(|(slot, &device)| v1::group::Slot {
        device: device.to_string(),
        node: cluster.node_of(device).name.clone(),
        online: cluster.is_device_online(device),
        handover_from: group.holders_of(slot).skip(1).map(|holder| holder.to_string()).collect(),
    });
    v1::Group {
        id: group.id.0,
        generation: group.generation.0,
        layout: Some(group.layout.into()),
        slots: slots.collect(),
        retired: cluster.is_retired(group),
        health: health_code(health::of_group(cluster, group)),
    }
}

pub(crate) fn pools(cluster: &Cluster) -> Vec<v1::Pool> {
    let mut pools: Vec<_> = cluster.pools.values().map(|stored| pool(cluster, stored)).collect();
    pools.sort_by(|a, b| a.name.cmp(&b.name));
    pools
}

pub(super) fn pool(cluster: &Cluster, pool: &Pool) -> v1::Pool {
    let limit = |bytes: Option<u64>| Some(bytes.unwrap_or(0));
    let PoolLimits { capacity_bytes, max_volume_bytes, ceilings, ref allowed_hosts } = pool.limits;
    v1::Pool {
        id: pool.id.to_string(),
        name: pool.name.clone(),
        layout: Some(pool.layout.into()),
        volumes: count(cluster.volumes.values().filter(|volume| volume.pool == pool.id)),
        provisioned_bytes: provisioned_bytes(cluster, pool),
        min_copies: pool.min_copies_for(pool.layout.scheme).into(),
        limits: Some(v1::PoolLimits {
            capacity_bytes: limit(capacity_bytes),
            max_volume_bytes: limit(max_volume_bytes),
            ceilings: Some(ceilings.into()),
            allowed_hosts: Some(v1::HostList { nqns: allowed_hosts.iter().cloned().collect() }),
        }),
        defaults: Some(options(pool.defaults)),
    }
}

pub(super) fn volumes(cluster: &Cluster, page_token: &str) -> v1::ListVolumesResponse {
    let mut assessor = Assessor::new(cluster);
    let page = cluster.volume_names.range::<str, _>((Bound::Excluded(page_token), Bound::Unbounded)).take(PAGE_ITEMS);
    let volumes: Vec<_> = page.map(|(_, id)| assessed_volume(cluster, &cluster.volumes[id], &mut assessor)).collect();
    let next_page_token = volumes.get(PAGE_ITEMS - 1).map(|last| last.name.clone()).unwrap_or_default();
    v1::ListVolumesResponse { volumes, next_page_token }
}

pub(super) fn volume(cluster: &Cluster, volume: &Volume) -> v1::Volume {
    assessed_volume(cluster, volume, &mut Assessor::new(cluster))
}

pub(crate) fn assessed_volume(cluster: &Cluster, volume: &Volume, assessor: &mut Assessor<'_>) -> v1::Volume {
    let (state, waiting_for) = match health::activity(cluster, volume) {
        Activity::Closed => {
            let origin = cluster.awaited_origin(volume);
            (v1::VolumeState::Closed, origin.map_or("", |it| it.failure().unwrap_or("its source's head")))
        }
        Activity::Opening { waiting_for } => (v1::VolumeState::Opening, waiting_for),
        Activity::Serving => (v1::VolumeState::Serving, ""),
        Activity::Blocked => (v1::VolumeState::Blocked, ""),
        Activity::Closing => (v1::VolumeState::Closing, ""),
        Activity::Offline => (v1::VolumeState::Offline, ""),
    };
    let open_report = cluster.head_report(volume).filter(|report| match report.state {
        HeadState::Opening { .. } | HeadState::Resigned => false,
        HeadState::Serving { epoch } | HeadState::Blocked { epoch } => {
            volume.open_tenure().is_some_and(|tenure| tenure.epoch == epoch)
        }
        HeadState::Closing => volume.open_tenure().is_some(),
    });
    let mut exports: Vec<_> = volume.exports.iter().collect();
    exports.sort_by_key(|export| export.node != volume.head);
    let exports = exports.into_iter().map(|export| {
        let node = &cluster.nodes[&export.node];
        v1::Export {
            node: node.name.clone(),
            address: node.nvme_address.ip().to_string(),
            port: node.nvme_address.port().into(),
            controller_ids: Some((&export.controller_ids).into()),
            connected_hosts: cluster.hosts_on(volume, export.node).into_iter().map(Into::into).collect(),
        }
    });
    v1::Volume {
        id: volume.id.to_string(),
        name: volume.name.clone(),
        pool: cluster.pools[&volume.pool].name.clone(),
        size_bytes: volume.size_bytes,
        layout: Some(volume.layout.into()),
        head: cluster.nodes[&volume.head].name.clone(),
        nqn: volume.nqn.clone(),
        hosts: volume.hosts.iter().cloned().collect(),
        exports: exports.collect(),
        state: state.into(),
        waiting_for: (!waiting_for.is_empty()).then(|| waiting_for.to_owned()),
        epoch: volume.epoch().0,
        health: health_code(assessor.health(volume)),
        tolerance: assessor.tolerance(volume),
        min_copies: volume.min_copies.into(),
        stats: open_report.map(|report| report.stats.into()),
        pool_id: volume.pool.to_string(),
        cluster_id: cluster.spec.id.to_string(),
        format: format(volume.format).into(),
        generation: volume.generation,
        growing: open_report.is_some_and(|report| report.stats.size_bytes < volume.size_bytes),
        source: volume.source.map(|source| match source {
            Source::Snapshot(id) => v1::volume::Source::SourceSnapshot(id.to_string()),
            Source::Volume(id) => v1::volume::Source::SourceVolume(id.to_string()),
            Source::Backup(id) => v1::volume::Source::SourceBackup(id.to_string()),
        }),
        borrows: volume.origin.is_some(),
        options: Some(options(volume.options)),
        namespace: volume.sharing.map_or(1, |sharing| sharing.namespace.into()),
        readers: volume.readers.iter().cloned().collect(),
        identity: volume.identity().to_string(),
        labels: volume.protection.labels.clone().into_iter().collect(),
        restoring: volume.protection.is_restoring,
        backup_policies: volume.protection.backup_policies.keys().cloned().collect(),
        replication: replication::describe_mirror(cluster, volume),
    }
}
