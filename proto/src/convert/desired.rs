//! What a node is told to do. A state that converts is consistent: every id in it is in its map.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use varve_types::{
    Allowance, BLOCK_BYTES, ClusterId, ClusterMap, DataKey, DesiredState, DeviceEntry, DeviceId, Encoding, Epoch,
    ExportPath, Generation, Group, GroupId, GroupSlot, Handover, KeyId, Layout, MAX_VOLUME_BYTES, NodeEntry, NodeId,
    PeerKey, PoolId, Quality, Recovery, Role, SectorSize, Sharing, SubsystemId, VolumeAssignment, VolumeId, VolumeSpec,
};

use super::{ConvertError, advertised_address, device_ids_from_wire, id_from_wire, required, services::ceilings};
use crate::{
    names::{check_name, check_nqn},
    v1::{self, volume_assignment},
};

impl v1::DesiredState {
    /// `before` is the state that was last sent on the stream.
    pub fn new(desired: &DesiredState, before: Option<&DesiredState>) -> Self {
        let same_groups = before.is_some_and(|before| before.map.groups == desired.map.groups);
        let mut known = volumes_of(before);
        let changed = desired.volumes.iter().filter(|volume| known.remove(&volume.spec.id) != Some(volume));
        let volumes = changed.map(Into::into).collect();
        let map = match same_groups {
            true => (&ClusterMap { groups: Arc::default(), ..desired.map.clone() }).into(),
            false => (&desired.map).into(),
        };
        Self {
            same_groups,
            revision: desired.revision,
            stopped: desired.is_stopped,
            recovery: desired.recovery.map(|Recovery { survey }| v1::Recovery { survey }),
            cluster: desired.cluster.to_bytes().into(),
            node: desired.node.to_bytes().into(),
            peer_key: Some(v1::Secret { bytes: desired.peer_key.0.into() }),
            allowances: (desired.allowances.iter())
                .map(|(pool, it)| v1::Allowance {
                    pool: pool.to_bytes().into(),
                    of_pool: Some(it.of_pool.into()),
                    share: Some(it.share.into()),
                })
                .collect(),
            map: Some(map),
            volumes,
            only_changed_volumes: before.is_some(),
            dropped_volumes: known.into_keys().map(|volume| volume.to_bytes().into()).collect(),
            tombstones: desired.tombstones.iter().map(|volume| volume.to_bytes().into()).collect(),
            scrubs: desired
                .scrubs
                .iter()
                .map(|(device, pass)| v1::ScrubOrder { device: device.to_bytes().into(), pass: *pass })
                .collect(),
        }
    }

    /// `before` is the state that last came on the stream. The volumes come out in the order of their ids.
    pub fn read(self, before: Option<&DesiredState>) -> Result<DesiredState, ConvertError> {
        let mut map: ClusterMap = required("the cluster map", self.map)?;
        if self.same_groups {
            let before = &before.ok_or(ConvertError::Missing("the groups"))?.map;
            if !before.devices.keys().all(|device| map.devices.contains_key(device)) {
                return Err(ConvertError::Dangling("a group's device"));
            }
            map.groups = Arc::clone(&before.groups);
        }
        let changed: Vec<VolumeAssignment> =
            self.volumes.into_iter().map(TryInto::try_into).collect::<Result<_, _>>()?;
        let mut volumes = match self.only_changed_volumes {
            true => volumes_of(Some(before.ok_or(ConvertError::Missing("the unchanged volumes"))?)),
            false => BTreeMap::new(),
        };
        for id in &self.dropped_volumes {
            volumes.remove(&id_from_wire("a volume id", id, VolumeId::from_bytes)?);
        }
        volumes.extend(changed.iter().map(|volume| (volume.spec.id, volume)));
        let secret = self.peer_key.ok_or(ConvertError::Missing("the peer key"))?;
        let allowance = |it: v1::Allowance| {
            let pool = id_from_wire("a pool id", &it.pool, PoolId::from_bytes)?;
            Ok((pool, Allowance { of_pool: ceilings(it.of_pool), share: ceilings(it.share) }))
        };
        let tombstones = self.tombstones.iter().map(|id| id_from_wire("a volume id", id, VolumeId::from_bytes));
        let scrub = |order: &v1::ScrubOrder| {
            Ok((id_from_wire("a device id", &order.device, DeviceId::from_bytes)?, order.pass))
        };
        let state = DesiredState {
            revision: self.revision,
            is_stopped: self.stopped,
            recovery: self.recovery.map(|v1::Recovery { survey }| Recovery { survey }),
            cluster: id_from_wire("the cluster id", &self.cluster, ClusterId::from_bytes)?,
            node: node_id(&self.node)?,
            peer_key: PeerKey(secret.open("the peer key")?),
            allowances: self.allowances.into_iter().map(allowance).collect::<Result<_, ConvertError>>()?,
            map,
            volumes: volumes.into_values().cloned().collect(),
            tombstones: tombstones.collect::<Result<_, _>>()?,
            scrubs: self.scrubs.iter().map(scrub).collect::<Result<_, ConvertError>>()?,
        };
        let exporters = state.volumes.iter().flat_map(|volume| &volume.paths).map(|path| path.node);
        if !exporters.chain([state.node]).all(|node| state.map.nodes.contains_key(&node)) {
            return Err(ConvertError::Dangling("a node"));
        }
        Ok(state)
    }
}

fn volumes_of(state: Option<&DesiredState>) -> BTreeMap<VolumeId, &VolumeAssignment> {
    state.into_iter().flat_map(|state| &state.volumes).map(|volume| (volume.spec.id, volume)).collect()
}

fn node_id(bytes: &[u8]) -> Result<NodeId, ConvertError> {
    id_from_wire("a node id", bytes, NodeId::from_bytes)
}

impl From<&ClusterMap> for v1::ClusterMap {
    fn from(map: &ClusterMap) -> Self {
        let nodes = map.nodes.iter().map(|(id, node)| v1::MapNode {
            id: id.to_bytes().into(),
            name: node.name.clone(),
            peer_address: node.peer_address.to_string(),
            reactors: node.reactors.into(),
        });
        let devices = map.devices.iter().map(|(id, device)| v1::MapDevice {
            id: id.to_bytes().into(),
            node: device.node.to_bytes().into(),
            size_bytes: device.size_bytes,
            online: device.online,
            condemned: device.condemned,
        });
        let groups = map.groups.iter().map(|(id, group)| v1::MapGroup {
            id: id.0,
            generation: group.generation.0,
            layout: Some(group.layout.into()),
            slots: group.slots.iter().map(Into::into).collect(),
            retired: group.retired,
        });
        Self {
            nodes: nodes.collect(),
            devices: devices.collect(),
            groups: groups.collect(),
            peer_tls: map.peer_tls,
            node_affinity: map.node_affinity,
        }
    }
}

impl TryFrom<v1::ClusterMap> for ClusterMap {
    type Error = ConvertError;

    fn try_from(message: v1::ClusterMap) -> Result<Self, ConvertError> {
        let mut map = Self { peer_tls: message.peer_tls, node_affinity: message.node_affinity, ..Self::default() };
        for node in message.nodes {
            check_name("node", &node.name)?;
            let peer_address = advertised_address("peer address", &node.peer_address)?;
            let entry = NodeEntry { name: node.name, peer_address, reactors: super::reactors(node.reactors)? };
            if map.nodes.insert(node_id(&node.id)?, entry).is_some() {
                return Err(ConvertError::Duplicate("a node"));
            }
        }
        for device in message.devices {
            let entry = DeviceEntry {
                node: node_id(&device.node)?,
                size_bytes: device.size_bytes,
                online: device.online,
                condemned: device.condemned,
            };
            if !map.nodes.contains_key(&entry.node) {
                return Err(ConvertError::Dangling("a device's node"));
            }
            if map.devices.insert(id_from_wire("a device id", &device.id, DeviceId::from_bytes)?, entry).is_some() {
                return Err(ConvertError::Duplicate("a device"));
            }
        }
        let mut groups = BTreeMap::new();
        for group in message.groups {
            let (id, group) = (GroupId(group.id), Group::try_from(group)?);
            if !group.holders().all(|device| map.devices.contains_key(&device)) {
                return Err(ConvertError::Dangling("a group's device"));
            }
            if groups.insert(id, group).is_some() {
                return Err(ConvertError::Duplicate("a group"));
            }
        }
        Ok(Self { groups: Arc::new(groups), ..map })
    }
}

impl TryFrom<v1::MapGroup> for Group {
    type Error = ConvertError;

    fn try_from(group: v1::MapGroup) -> Result<Self, ConvertError> {
        let layout: Layout = required("a group's layout", group.layout)?;
        if group.slots.len() != usize::from(layout.scheme.width()) {
            return Err(ConvertError::Length("a group's list of slots"));
        }
        let slots = group.slots.into_iter().map(TryInto::try_into).collect::<Result<_, _>>()?;
        let group = Self { generation: Generation(group.generation), layout, slots, retired: group.retired };
        if group.holders().collect::<BTreeSet<_>>().len() < group.holders().count() {
            return Err(ConvertError::Duplicate("a group's device"));
        }
        if group.slots.iter().flat_map(|slot| &slot.handover).any(|handover| handover.since > group.generation) {
            return Err(ConvertError::Range("a handover's generation"));
        }
        Ok(group)
    }
}

impl From<&GroupSlot> for v1::MapSlot {
    fn from(slot: &GroupSlot) -> Self {
        let handover = slot.handover.as_ref().map(|handover| v1::Handover {
            from: handover.from.iter().map(|device| device.to_bytes().into()).collect(),
            since: handover.since.0,
        });
        Self { device: slot.device.to_bytes().into(), handover }
    }
}

impl TryFrom<v1::MapSlot> for GroupSlot {
    type Error = ConvertError;

    fn try_from(slot: v1::MapSlot) -> Result<Self, ConvertError> {
        let handover = slot.handover.map(|handover| {
            if !(1..=Handover::MAX_SOURCES).contains(&handover.from.len()) {
                return Err(ConvertError::Length("a handover's list of devices"));
            }
            Ok(Handover { from: device_ids_from_wire(&handover.from)?, since: Generation(handover.since) })
        });
        Ok(Self {
            device: id_from_wire("a device id", &slot.device, DeviceId::from_bytes)?,
            handover: handover.transpose()?,
        })
    }
}

impl From<&VolumeAssignment> for v1::VolumeAssignment {
    fn from(volume: &VolumeAssignment) -> Self {
        let path =
            |path: &ExportPath| v1::ExportPath { node: path.node.to_bytes().into(), address: path.address.to_string() };
        let role = match volume.role {
            Role::Head => volume_assignment::Role::Head,
            Role::Leaving => volume_assignment::Role::Leaving,
            Role::Standby => volume_assignment::Role::Standby,
        };
        Self {
            id: volume.spec.id.to_bytes().into(),
            name: volume.name.clone(),
            nqn: volume.nqn.clone(),
            identity: (volume.identity != volume.spec.id).then(|| volume.identity.to_bytes().into()),
            size_bytes: volume.spec.size_bytes,
            layout: Some(volume.spec.layout.into()),
            role: role.into(),
            min_copies: volume.spec.min_copies.into(),
            rejournal: volume.rejournal.map(|epoch| epoch.0),
            hosts: volume.hosts.iter().cloned().collect(),
            plan: Some((&volume.plan).into()),
            controller_ids: Some((&volume.controller_ids).into()),
            paths: volume.paths.iter().map(path).collect(),
            readers: volume.readers.iter().cloned().collect(),
            authenticates: volume.authenticates,
            subsystem: volume.sharing.map(|sharing| sharing.subsystem.to_bytes().into()),
            namespace: volume.sharing.map_or(1, |sharing| sharing.namespace.into()),
            pool: volume.quality.pool.to_bytes().into(),
            ceilings: Some(volume.quality.ceilings.into()),
            priority: v1::Priority::from(volume.quality.priority).into(),
            sector_bytes: volume.spec.encoding.sector.bytes(),
            compressed: volume.spec.encoding.is_compressed,
            key_id: volume.spec.encoding.key.map(|id| id.to_bytes().into()),
            key: volume.key.as_ref().map(|key| v1::Secret { bytes: key.0.into() }),
        }
    }
}

impl TryFrom<v1::VolumeAssignment> for VolumeAssignment {
    type Error = ConvertError;

    fn try_from(volume: v1::VolumeAssignment) -> Result<Self, ConvertError> {
        check_name("volume", &volume.name)?;
        volume.hosts.iter().chain([&volume.nqn]).try_for_each(|nqn| check_nqn(nqn))?;
        let size_bytes = volume.size_bytes;
        if !(1..=MAX_VOLUME_BYTES).contains(&size_bytes) || !size_bytes.is_multiple_of(BLOCK_BYTES.into()) {
            return Err(ConvertError::Range("a volume's size"));
        }
        let layout: Layout = required("a volume's layout", volume.layout)?;
        let min_copies = (1..=layout.scheme.parity() + 1).find(|copies| u32::from(*copies) == volume.min_copies);
        let role = match volume.role.try_into().map_err(|_| ConvertError::Range("a node's role"))? {
            volume_assignment::Role::Head => Role::Head,
            volume_assignment::Role::Leaving => Role::Leaving,
            volume_assignment::Role::Standby => Role::Standby,
        };
        let paths = volume.paths.iter().map(|path| {
            Ok(ExportPath { node: node_id(&path.node)?, address: advertised_address("NVMe address", &path.address)? })
        });
        let encoding = Encoding {
            sector: SectorSize::new(volume.sector_bytes).ok_or(ConvertError::Range("a sector size"))?,
            is_compressed: volume.compressed,
            key: volume.key_id.as_ref().map(|id| id_from_wire("a key id", id, KeyId::from_bytes)).transpose()?,
        };
        let namespace =
            u16::try_from(volume.namespace).ok().filter(|id| *id > 0).ok_or(ConvertError::Range("a namespace id"))?;
        let subsystem = volume.subsystem.as_ref().map(|id| id_from_wire("a subsystem id", id, SubsystemId::from_bytes));
        Ok(Self {
            sharing: subsystem.transpose()?.map(|subsystem| Sharing { subsystem, namespace }),
            quality: Quality {
                pool: id_from_wire("a pool id", &volume.pool, PoolId::from_bytes)?,
                ceilings: ceilings(volume.ceilings),
                priority: volume.priority().class().unwrap_or_default(),
            },
            key: volume.key.map(|key| key.open("a data key").map(DataKey)).transpose()?,
            identity: id_from_wire(
                "a volume id",
                volume.identity.as_ref().unwrap_or(&volume.id),
                VolumeId::from_bytes,
            )?,
            readers: volume.readers.into_iter().collect(),
            authenticates: volume.authenticates,
            spec: VolumeSpec {
                encoding,
                id: id_from_wire("a volume id", &volume.id, VolumeId::from_bytes)?,
                size_bytes,
                layout,
                min_copies: min_copies.ok_or(ConvertError::Range("a volume's minimum of copies"))?,
            },
            name: volume.name,
            nqn: volume.nqn,
            role,
            rejournal: volume.rejournal.map(Epoch),
            hosts: volume.hosts.into_iter().collect(),
            plan: volume.plan.unwrap_or_default().try_into()?,
            controller_ids: required("the controller-id range", volume.controller_ids)?,
            paths: paths.collect::<Result<_, ConvertError>>()?,
        })
    }
}
