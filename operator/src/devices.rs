//! A StorageDevice for each device that a node reports.

use kube::{ResourceExt, api::DeleteParams};
use varve_crds::{
    StorageCluster, StorageDevice, StorageNode,
    device::{Capacity, Phase, Role, StorageDeviceSpec, StorageDeviceStatus},
    names::object_name,
};
use varve_proto::v1::{self, DeviceState, Duty};

use crate::{
    Result,
    backend::word,
    context::{Context, Custom},
};

fn phase(device: &v1::Device) -> Phase {
    match device.state() {
        DeviceState::Online => Phase::Online,
        DeviceState::Stalled => Phase::Degraded,
        DeviceState::Failed | DeviceState::Missing => Phase::Failed,
        DeviceState::Offline | DeviceState::Unspecified => Phase::Unknown,
        DeviceState::Removed if device.duty() == Duty::Drained => Phase::Migrated,
        DeviceState::Removed => Phase::Removed,
    }
}

pub(crate) async fn mirror(
    node: &StorageNode,
    cluster: &StorageCluster,
    reported: &v1::Node,
    context: &Context,
) -> Result<()> {
    let mut left = context.caches.devices.select(|device| device.spec.node_ref == reported.name);
    for device in &reported.devices {
        let name = object_name(&format!("{}-{:.8}", reported.name, device.id));
        let present = left.iter().position(|it| it.name_any() == name).map(|index| left.swap_remove(index));
        let mut wanted = StorageDevice::new(
            &name,
            StorageDeviceSpec { node_ref: reported.name.clone(), device_id: device.id.clone() },
        );
        let before = present.as_ref().map(|it| it.present_status()).unwrap_or_default();
        wanted.status = Some(StorageDeviceStatus {
            // That its node is away is no news of a device that has failed.
            phase: Some(phase(device))
                .filter(|now| (*now, before.phase) != (Phase::Unknown, Some(Phase::Failed)))
                .or(before.phase),
            device_status: Some(word(device.state().as_str_name())),
            role: Some(Role::Storage),
            path: Some(device.path.clone()),
            capacity: Some(Capacity { total_bytes: Some(device.size_bytes) }),
            cluster_id: cluster.present_status().uuid,
            node_id: Some(reported.id.clone()),
            message: device.failure.clone(),
            // No field of the spec can change.
            observed_generation: Some(1),
            ..before
        });
        context.mirror(present.as_deref(), wanted, node).await?;
    }
    // These have moved to another node.
    for device in left {
        context.api::<StorageDevice>().delete_opt(&device.name_any(), &DeleteParams::default()).await?;
    }
    Ok(())
}
