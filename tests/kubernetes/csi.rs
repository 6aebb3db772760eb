//! The calls that the sidecars and the kubelet make to a CSI plugin, one blocking call at a time.

use tokio::runtime::Handle;
use tonic::{
    Status,
    transport::{Channel, Endpoint},
};
use varve_csi::addons::replication::{self, controller_client::ControllerClient as ReplicationClient};
use varve_csi::v1::{
    self,
    controller_client::ControllerClient,
    group_controller_client::GroupControllerClient,
    identity_client::IdentityClient,
    node_client::NodeClient,
    snapshot_metadata_client::SnapshotMetadataClient,
    volume_capability::{AccessMode, AccessType, BlockVolume, MountVolume, access_mode::Mode},
    volume_content_source::{SnapshotSource, Type, VolumeSource},
};

use crate::harness::wait_until;

pub(crate) const BLOCK: &str = "block";

/// `form` is a filesystem, or [`BLOCK`].
pub(crate) fn capability(form: &str) -> v1::VolumeCapability {
    let mount = AccessType::Mount(MountVolume { fs_type: form.into(), mount_flags: vec!["noatime".into()] });
    v1::VolumeCapability {
        access_type: Some(if form == BLOCK { AccessType::Block(BlockVolume {}) } else { mount }),
        access_mode: Some(AccessMode { mode: Mode::SingleNodeWriter.into() }),
    }
}

fn range(bytes: u64) -> Option<v1::CapacityRange> {
    Some(v1::CapacityRange { required_bytes: bytes.try_into().unwrap(), limit_bytes: 0 })
}

pub(crate) fn creation(name: &str, form: &str, bytes: u64, parameters: &[(&str, &str)]) -> v1::CreateVolumeRequest {
    v1::CreateVolumeRequest {
        name: name.into(),
        capacity_range: range(bytes),
        volume_capabilities: vec![capability(form)],
        parameters: parameters.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect(),
        ..Default::default()
    }
}

pub(crate) fn restoration(name: &str, form: &str, bytes: u64, snapshot: &v1::Snapshot) -> v1::CreateVolumeRequest {
    let source = Type::Snapshot(SnapshotSource { snapshot_id: snapshot.snapshot_id.clone() });
    let volume_content_source = Some(v1::VolumeContentSource { r#type: Some(source) });
    v1::CreateVolumeRequest { volume_content_source, ..creation(name, form, bytes, &[]) }
}

pub(crate) fn cloning(name: &str, bytes: u64, volume: &Volume) -> v1::CreateVolumeRequest {
    let source = Type::Volume(VolumeSource { volume_id: volume.id() });
    let volume_content_source = Some(v1::VolumeContentSource { r#type: Some(source) });
    v1::CreateVolumeRequest { volume_content_source, ..creation(name, &volume.form, bytes, &[]) }
}

/// Calls until it works, as every caller of a CSI plugin does.
pub(crate) fn retry<T>(what: &str, mut call: impl FnMut() -> Result<T, Status>) -> T {
    let (mut answer, mut last_failure) = (None, String::new());
    wait_until(what, || {
        match call() {
            Ok(value) => answer = Some(value),
            Err(status) if status.message() == last_failure => {}
            Err(status) => {
                eprintln!("{what}: {}", status.message());
                last_failure = status.message().into();
            }
        }
        answer.is_some()
    });
    answer.unwrap()
}

#[derive(Clone, Debug)]
pub(crate) struct Volume {
    pub(crate) name: String,
    pub(crate) form: String,
    pub(crate) mode: Mode,
    pub(crate) created: v1::Volume,
}

impl Volume {
    pub(crate) fn id(&self) -> String {
        self.created.volume_id.clone()
    }

    fn capability(&self) -> Option<v1::VolumeCapability> {
        Some(v1::VolumeCapability {
            access_mode: Some(AccessMode { mode: self.mode.into() }),
            ..capability(&self.form)
        })
    }

    pub(crate) fn staging_path(&self) -> String {
        format!("/run/staged/{}", self.name)
    }

    pub(crate) fn pod_path(&self) -> String {
        format!("/run/pod/{}", self.name)
    }
}

#[derive(Clone)]
pub(crate) struct Csi {
    runtime: Handle,
    channel: Channel,
}

/// Makes one call, and returns its answer.
macro_rules! call {
    ($csi:ident, $client:ident.$method:ident($request:expr)) => {
        $csi.runtime.block_on($client::new($csi.channel.clone()).$method($request)).map(tonic::Response::into_inner)
    };
}

impl Csi {
    pub(crate) fn new(runtime: &Handle, url: String) -> Self {
        let _entered = runtime.enter();
        Self { runtime: runtime.clone(), channel: Endpoint::from_shared(url).unwrap().connect_lazy() }
    }

    pub(crate) fn await_ready(&self) {
        wait_until("the plugin answers", || call!(self, IdentityClient.probe(v1::ProbeRequest {})).is_ok());
    }

    pub(crate) fn create(&self, request: v1::CreateVolumeRequest) -> Result<Volume, Status> {
        let form = match &request.volume_capabilities[0].access_type {
            Some(AccessType::Mount(mount)) => mount.fs_type.clone(),
            _ => BLOCK.into(),
        };
        let name = request.name.clone();
        Ok(Volume {
            name,
            form,
            mode: Mode::SingleNodeWriter,
            created: call!(self, ControllerClient.create_volume(request))?.volume.unwrap(),
        })
    }

    pub(crate) fn delete(&self, volume: &Volume) -> Result<(), Status> {
        call!(self, ControllerClient.delete_volume(v1::DeleteVolumeRequest { volume_id: volume.id() })).map(drop)
    }

    pub(crate) fn attach(&self, volume: &Volume, worker: &str) -> Result<(), Status> {
        let (volume_id, node_id, volume_capability) = (volume.id(), worker.into(), volume.capability());
        let request = v1::ControllerPublishVolumeRequest { volume_id, node_id, volume_capability, readonly: false };
        call!(self, ControllerClient.controller_publish_volume(request)).map(drop)
    }

    pub(crate) fn detach(&self, volume: &Volume, worker: &str) -> Result<(), Status> {
        let request = v1::ControllerUnpublishVolumeRequest { volume_id: volume.id(), node_id: worker.into() };
        call!(self, ControllerClient.controller_unpublish_volume(request)).map(drop)
    }

    pub(crate) fn grow(&self, volume: &Volume, bytes: u64) -> Result<(), Status> {
        let request = v1::ControllerExpandVolumeRequest { volume_id: volume.id(), capacity_range: range(bytes) };
        call!(self, ControllerClient.controller_expand_volume(request)).map(drop)
    }

    pub(crate) fn modify(&self, volume: &Volume, parameters: &[(&str, &str)]) -> Result<(), Status> {
        let mutable_parameters = creation("", BLOCK, 0, parameters).parameters;
        let request = v1::ControllerModifyVolumeRequest { volume_id: volume.id(), mutable_parameters };
        call!(self, ControllerClient.controller_modify_volume(request)).map(drop)
    }

    pub(crate) fn snapshot(&self, name: &str, volume: &Volume) -> v1::Snapshot {
        let request =
            v1::CreateSnapshotRequest { name: name.into(), source_volume_id: volume.id(), ..Default::default() };
        call!(self, ControllerClient.create_snapshot(request)).unwrap().snapshot.unwrap()
    }

    pub(crate) fn delete_snapshot(&self, snapshot: &v1::Snapshot) -> Result<(), Status> {
        let request = v1::DeleteSnapshotRequest { snapshot_id: snapshot.snapshot_id.clone() };
        call!(self, ControllerClient.delete_snapshot(request)).map(drop)
    }

    /// The offset and the length of each, which come one to a message.
    pub(crate) fn extents(
        &self,
        target: &v1::Snapshot,
        base: Option<&v1::Snapshot>,
        starting_offset: i64,
    ) -> Result<Vec<[i64; 2]>, Status> {
        let (snapshot_id, max_results) = (target.snapshot_id.clone(), 1);
        let mut stream = match base.map(|base| base.snapshot_id.clone()) {
            None => {
                let request = v1::GetMetadataAllocatedRequest { snapshot_id, starting_offset, max_results };
                call!(self, SnapshotMetadataClient.get_metadata_allocated(request))?
            }
            Some(base_snapshot_id) => {
                let request = v1::GetMetadataDeltaRequest {
                    base_snapshot_id,
                    target_snapshot_id: snapshot_id,
                    starting_offset,
                    max_results,
                };
                call!(self, SnapshotMetadataClient.get_metadata_delta(request))?
            }
        };
        let mut extents = Vec::new();
        while let Some(message) = self.runtime.block_on(stream.message())? {
            assert!(message.block_metadata.len() <= 1 && message.volume_capacity_bytes == target.size_bytes);
            extents.extend(message.block_metadata.iter().map(|block| [block.byte_offset, block.size_bytes]));
        }
        Ok(extents)
    }

    pub(crate) fn snapshot_group(&self, name: &str, volumes: &[Volume]) -> Result<v1::VolumeGroupSnapshot, Status> {
        let source_volume_ids = volumes.iter().map(Volume::id).collect();
        let request =
            v1::CreateVolumeGroupSnapshotRequest { name: name.into(), source_volume_ids, ..Default::default() };
        Ok(call!(self, GroupControllerClient.create_volume_group_snapshot(request))?.group_snapshot.unwrap())
    }

    pub(crate) fn delete_group(&self, group: &v1::VolumeGroupSnapshot) -> Result<(), Status> {
        let snapshot_ids = group.snapshots.iter().map(|snapshot| snapshot.snapshot_id.clone()).collect();
        let request =
            v1::VolumeGroupSnapshotRequest { group_snapshot_id: group.group_snapshot_id.clone(), snapshot_ids };
        call!(self, GroupControllerClient.delete_volume_group_snapshot(request)).map(drop)
    }

    /// `parameters` are those of a VolumeReplicationClass.
    pub(crate) fn addons(&self, volume: &Volume, parameters: &[(&str, &str)]) -> Addons {
        let source = replication::ReplicationSource {
            volume: Some(replication::replication_source::Volume { volume_id: volume.id() }),
        };
        let parameters = creation("", BLOCK, 0, parameters).parameters;
        Addons(
            self.clone(),
            replication::RoleRequest { parameters, replication_source: Some(source), ..Default::default() },
        )
    }

    pub(crate) fn listed_ids(&self) -> Vec<String> {
        let entries = call!(self, ControllerClient.list_volumes(v1::ListVolumesRequest::default())).unwrap().entries;
        entries.into_iter().map(|entry| entry.volume.unwrap().volume_id).collect()
    }

    pub(crate) fn capacity(&self) -> i64 {
        call!(self, ControllerClient.get_capacity(v1::GetCapacityRequest::default())).unwrap().available_capacity
    }

    pub(crate) fn stage(&self, volume: &Volume) -> Result<(), Status> {
        let request = v1::NodeStageVolumeRequest {
            volume_id: volume.id(),
            staging_target_path: volume.staging_path(),
            volume_capability: volume.capability(),
            volume_context: volume.created.volume_context.clone(),
        };
        call!(self, NodeClient.node_stage_volume(request)).map(drop)
    }

    pub(crate) fn unstage(&self, volume: &Volume) -> Result<(), Status> {
        let request =
            v1::NodeUnstageVolumeRequest { volume_id: volume.id(), staging_target_path: volume.staging_path() };
        call!(self, NodeClient.node_unstage_volume(request)).map(drop)
    }

    pub(crate) fn publish(&self, volume: &Volume, readonly: bool) -> Result<(), Status> {
        let request = v1::NodePublishVolumeRequest {
            volume_id: volume.id(),
            staging_target_path: volume.staging_path(),
            target_path: volume.pod_path(),
            volume_capability: volume.capability(),
            readonly,
        };
        call!(self, NodeClient.node_publish_volume(request)).map(drop)
    }

    pub(crate) fn unpublish(&self, volume: &Volume) -> Result<(), Status> {
        let request = v1::NodeUnpublishVolumeRequest { volume_id: volume.id(), target_path: volume.pod_path() };
        call!(self, NodeClient.node_unpublish_volume(request)).map(drop)
    }

    pub(crate) fn expand(&self, volume: &Volume, bytes: u64) -> Result<(), Status> {
        let (volume_id, volume_path) = (volume.id(), volume.pod_path());
        let request = v1::NodeExpandVolumeRequest { volume_id, volume_path, capacity_range: range(bytes) };
        call!(self, NodeClient.node_expand_volume(request)).map(drop)
    }

    /// Its size as the pod sees it, and what is wrong with it.
    pub(crate) fn stats(&self, volume: &Volume) -> (u64, Option<String>) {
        let request = v1::NodeGetVolumeStatsRequest { volume_id: volume.id(), volume_path: volume.pod_path() };
        let stats = call!(self, NodeClient.node_get_volume_stats(request)).unwrap();
        let trouble = stats.volume_condition.filter(|it| it.abnormal).map(|it| it.message);
        (stats.usage.first().map_or(0, |usage| usage.total.try_into().unwrap()), trouble)
    }
}

/// The calls of the csi-addons sidecar, for one volume.
pub(crate) struct Addons(Csi, replication::RoleRequest);

impl Addons {
    fn switch(&self) -> replication::SwitchRequest {
        let replication::RoleRequest { volume_id, parameters, replication_source, .. } = self.1.clone();
        replication::SwitchRequest { volume_id, parameters, replication_source }
    }

    pub(crate) fn enable(&self) -> Result<(), Status> {
        let csi = &self.0;
        call!(csi, ReplicationClient.enable_volume_replication(self.switch())).map(drop)
    }

    pub(crate) fn disable(&self) -> Result<(), Status> {
        let csi = &self.0;
        call!(csi, ReplicationClient.disable_volume_replication(self.switch())).map(drop)
    }

    pub(crate) fn promote(&self, force: bool) -> Result<(), Status> {
        let Self(csi, request) = self;
        call!(csi, ReplicationClient.promote_volume(replication::RoleRequest { force, ..request.clone() })).map(drop)
    }

    pub(crate) fn demote(&self) -> Result<(), Status> {
        let Self(csi, request) = self;
        call!(csi, ReplicationClient.demote_volume(request.clone())).map(drop)
    }

    pub(crate) fn resync(&self) -> Result<bool, Status> {
        let Self(csi, request) = self;
        Ok(call!(csi, ReplicationClient.resync_volume(request.clone()))?.ready)
    }

    pub(crate) fn last_sync_seconds(&self) -> Result<i64, Status> {
        let (csi, replication_source) = (&self.0, self.1.replication_source.clone());
        let request = replication::InfoRequest { replication_source, ..Default::default() };
        Ok(call!(csi, ReplicationClient.get_volume_replication_info(request))?.last_sync_time.unwrap().seconds)
    }
}
