//! The service that people and their tools call. Each method admits its caller, and hands the work on.

use std::{sync::Arc, time::Duration};

use tonic::{Request, Response, Status};
use varve_proto::{
    ConvertError,
    v1::{self, admin_service_server::AdminService},
};
use varve_types::{ClusterId, PoolId, VolumeId};

use super::{
    Access, authorize_admin, backups, creation, describe, extents, keys, pools, publish, recovery, replication,
    requests::{new_cluster, settings_or},
    snapshots, standing, tasks, watch,
};
use crate::{
    decide::{
        self, Ensured, Refusal, clusters, duties, members, migrate, publications, rebalance, replication::pairs,
        rework, scrub, volumes,
    },
    keeper::Keeper,
    model::{Cluster, TaskId},
    plane::Plane,
    protect::Protector,
    steering,
    wire::wishes,
};

const USUAL_PATIENCE_SECONDS: u32 = 60;
const MOST_PATIENCE_SECONDS: u32 = 3600;

type Reply<T> = Result<Response<T>, Status>;

fn deleted(deleted: bool) -> Reply<v1::DeletedResponse> {
    Ok(Response::new(v1::DeletedResponse { deleted }))
}

pub(crate) struct AdminApi {
    pub(crate) plane: Arc<Plane>,
    pub(crate) keeper: Arc<Keeper>,
    pub(crate) protector: Arc<Protector>,
    pub(crate) watchers: watch::Watchers,
}

impl AdminApi {
    /// Checks the caller and finds the cluster that its request names.
    fn admit<T>(&self, request: &Request<T>, access: Access, cluster: &str) -> Result<ClusterId, Status> {
        authorize_admin(request, access)?;
        let current = self.plane.current();
        match clusters::find(&current.state, cluster)? {
            found if found.is_recovering() && matches!(access, Access::Host | Access::Write) => {
                Err(Refusal::Recovering.into())
            }
            found => Ok(found.spec.id),
        }
    }

    fn volume(&self, cluster: ClusterId, id: VolumeId) -> Reply<v1::Volume> {
        publish::described(&self.plane, cluster, id).map(Response::new)
    }

    fn read<T, R>(
        &self,
        request: &Request<T>,
        cluster: &str,
        read: impl FnOnce(&Cluster) -> Result<R, Status>,
    ) -> Reply<R> {
        let cluster = self.admit(request, Access::Read, cluster)?;
        self.plane.read(cluster, read).map(Response::new)
    }

    /// For an answer that goes by the time, which stands still while the steering loop sleeps.
    fn read_now<T, R>(&self, request: &Request<T>, cluster: &str, read: impl FnOnce(&Cluster) -> R) -> Reply<R> {
        let cluster = self.admit(request, Access::Read, cluster)?;
        steering::observe(&self.plane, cluster);
        Ok(Response::new(self.plane.read(cluster, read)))
    }
}

#[tonic::async_trait]
impl AdminService for AdminApi {
    async fn create_cluster(&self, request: Request<v1::CreateClusterRequest>) -> Reply<v1::CreateClusterResponse> {
        authorize_admin(&request, Access::Write)?;
        let v1::CreateClusterRequest { name, scheme, strip_bytes, settings } = request.into_inner();
        let (spec, pool) = (new_cluster(name, scheme, strip_bytes, settings)?, PoolId::random());
        let Ensured { id, created } =
            self.plane.change_state(move |state| clusters::create(state, spec.clone(), pool)).await?;
        Ok(Response::new(v1::CreateClusterResponse { cluster: Some(self.plane.read(id, describe::cluster)), created }))
    }

    async fn update_cluster(&self, request: Request<v1::UpdateClusterRequest>) -> Reply<v1::Cluster> {
        let cluster = self.admit(&request, Access::Recover, &request.get_ref().cluster)?;
        let asked = request.into_inner().settings;
        let configure =
            move |cluster: &Cluster| clusters::configure(cluster, settings_or(cluster.spec.settings, asked));
        self.plane.change(cluster, configure).await?;
        Ok(Response::new(self.plane.read(cluster, describe::cluster)))
    }

    async fn list_clusters(&self, request: Request<v1::ListClustersRequest>) -> Reply<v1::ListClustersResponse> {
        authorize_admin(&request, Access::Read)?;
        let mut clusters: Vec<_> = self.plane.current().state.clusters.values().map(describe::cluster).collect();
        clusters.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Response::new(v1::ListClustersResponse { clusters }))
    }

    async fn get_status(&self, request: Request<v1::GetStatusRequest>) -> Reply<v1::ClusterStatus> {
        self.read_now(&request, &request.get_ref().cluster, describe::status)
    }

    type WatchStream = watch::Stream;

    async fn watch(&self, request: Request<v1::WatchRequest>) -> Reply<Self::WatchStream> {
        authorize_admin(&request, Access::Read)?;
        Ok(Response::new(watch::start(Arc::clone(&self.plane), &self.watchers, request.into_inner())))
    }

    async fn get_keyring(&self, request: Request<v1::KeyringRequest>) -> Reply<v1::Keyring> {
        self.read(&request, &request.get_ref().cluster, |cluster| Ok(keys::describe(cluster)))
    }

    async fn update_keyring(&self, request: Request<v1::UpdateKeyringRequest>) -> Reply<v1::Keyring> {
        let cluster = self.admit(&request, Access::Recover, &request.get_ref().cluster)?;
        keys::update(&self.plane, &self.keeper, cluster, request.into_inner()).await.map(Response::new)
    }

    async fn rotate_keyring(&self, request: Request<v1::KeyringRequest>) -> Reply<v1::Keyring> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        self.keeper.rotate(cluster).await?;
        Ok(Response::new(self.plane.read(cluster, keys::describe)))
    }

    async fn get_node(&self, request: Request<v1::GetNodeRequest>) -> Reply<v1::Node> {
        let v1::GetNodeRequest { cluster, name } = request.get_ref();
        self.read(&request, cluster, |cluster| Ok(describe::node(cluster, members::find_node(cluster, name)?)))
    }

    async fn list_nodes(&self, request: Request<v1::ListNodesRequest>) -> Reply<v1::ListNodesResponse> {
        self.read(&request, &request.get_ref().cluster, |cluster| {
            Ok(v1::ListNodesResponse { nodes: describe::nodes(cluster) })
        })
    }

    async fn list_devices(&self, request: Request<v1::ListDevicesRequest>) -> Reply<v1::ListDevicesResponse> {
        self.read(&request, &request.get_ref().cluster, |cluster| {
            Ok(v1::ListDevicesResponse { devices: describe::devices(cluster, |_| true) })
        })
    }

    async fn list_groups(&self, request: Request<v1::ListGroupsRequest>) -> Reply<v1::ListGroupsResponse> {
        let v1::ListGroupsRequest { cluster, page_token } = request.get_ref();
        self.read(&request, cluster, |cluster| describe::groups(cluster, page_token))
    }

    async fn create_pool(&self, request: Request<v1::CreatePoolRequest>) -> Reply<v1::CreatePoolResponse> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        pools::create(&self.plane, cluster, request.into_inner()).await.map(Response::new)
    }

    async fn update_pool(&self, request: Request<v1::UpdatePoolRequest>) -> Reply<v1::Pool> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        pools::update(&self.plane, cluster, request.into_inner()).await.map(Response::new)
    }

    async fn get_pool(&self, request: Request<v1::GetPoolRequest>) -> Reply<v1::Pool> {
        let v1::GetPoolRequest { cluster, name } = request.get_ref();
        self.read(&request, cluster, |cluster| Ok(describe::pool(cluster, clusters::find_pool(cluster, name)?)))
    }

    async fn list_pools(&self, request: Request<v1::ListPoolsRequest>) -> Reply<v1::ListPoolsResponse> {
        self.read(&request, &request.get_ref().cluster, |cluster| {
            Ok(v1::ListPoolsResponse { pools: describe::pools(cluster) })
        })
    }

    async fn delete_pool(&self, request: Request<v1::DeletePoolRequest>) -> Reply<v1::DeletePoolResponse> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        let name = request.into_inner().name;
        let deleted = self.plane.change(cluster, move |cluster| clusters::delete_pool(cluster, &name)).await?;
        Ok(Response::new(v1::DeletePoolResponse { deleted }))
    }

    async fn create_volume(&self, request: Request<v1::CreateVolumeRequest>) -> Reply<v1::CreateVolumeResponse> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        creation::create_volume(&self.plane, &self.keeper, cluster, request.into_inner()).await.map(Response::new)
    }

    async fn get_volume(&self, request: Request<v1::GetVolumeRequest>) -> Reply<v1::Volume> {
        let v1::GetVolumeRequest { cluster, name } = request.get_ref();
        self.read(&request, cluster, |cluster| Ok(describe::volume(cluster, volumes::find(cluster, name)?)))
    }

    async fn locate_volume(&self, request: Request<v1::GetVolumeRequest>) -> Reply<v1::Volume> {
        authorize_admin(&request, Access::Read)?;
        replication::locate(&self.plane.current().state, request.get_ref()).map(Response::new)
    }

    async fn list_volumes(&self, request: Request<v1::ListVolumesRequest>) -> Reply<v1::ListVolumesResponse> {
        let v1::ListVolumesRequest { cluster, page_token } = request.get_ref();
        self.read(&request, cluster, |cluster| Ok(describe::volumes(cluster, page_token)))
    }

    async fn update_volume(&self, request: Request<v1::UpdateVolumeRequest>) -> Reply<v1::Volume> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        let v1::UpdateVolumeRequest { name, options, labels, .. } = request.into_inner();
        publish::update(&self.plane, cluster, name, wishes(options)?, labels.into_iter().collect())
            .await
            .map(Response::new)
    }

    async fn resize_volume(&self, request: Request<v1::ResizeVolumeRequest>) -> Reply<v1::ResizeVolumeResponse> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        publish::resize(&self.plane, cluster, request.into_inner()).await.map(Response::new)
    }

    async fn delete_volume(&self, request: Request<v1::DeleteVolumeRequest>) -> Reply<v1::DeleteVolumeResponse> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        publish::delete(&self.plane, cluster, request.into_inner()).await.map(Response::new)
    }

    async fn publish_volume(&self, request: Request<v1::PublishVolumeRequest>) -> Reply<v1::PublishVolumeResponse> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        self.plane.reconcile(cluster).await?;
        publish::publish(&self.plane, cluster, request.into_inner()).await.map(Response::new)
    }

    async fn unpublish_volume(
        &self,
        request: Request<v1::UnpublishVolumeRequest>,
    ) -> Reply<v1::UnpublishVolumeResponse> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        publish::unpublish(&self.plane, cluster, request.into_inner()).await.map(Response::new)
    }

    async fn get_host_keys(&self, request: Request<v1::GetHostKeysRequest>) -> Reply<v1::HostKeys> {
        let v1::GetHostKeysRequest { cluster, name, host_nqn } = request.get_ref();
        let cluster = self.admit(&request, Access::Host, cluster)?;
        Ok(Response::new(self.plane.read(cluster, |cluster| publications::host_keys(cluster, name, host_nqn))?.into()))
    }

    async fn record_format(&self, request: Request<v1::RecordFormatRequest>) -> Reply<v1::Volume> {
        let cluster = self.admit(&request, Access::Host, &request.get_ref().cluster)?;
        publish::record_format(&self.plane, cluster, request.into_inner()).await.map(Response::new)
    }

    async fn create_snapshot(&self, request: Request<v1::CreateSnapshotRequest>) -> Reply<v1::CreateSnapshotResponse> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        snapshots::create(&self.plane, cluster, request.into_inner()).await.map(Response::new)
    }

    async fn create_snapshot_group(
        &self,
        request: Request<v1::CreateSnapshotGroupRequest>,
    ) -> Reply<v1::CreateSnapshotGroupResponse> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        snapshots::create_group(&self.plane, cluster, request.into_inner()).await.map(Response::new)
    }

    async fn revert_volume(&self, request: Request<v1::RevertVolumeRequest>) -> Reply<v1::Volume> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        snapshots::revert(&self.plane, cluster, request.into_inner()).await.map(Response::new)
    }

    async fn get_snapshot(&self, request: Request<v1::SnapshotRequest>) -> Reply<v1::Snapshot> {
        let v1::SnapshotRequest { cluster, name } = request.get_ref();
        self.read(&request, cluster, |cluster| {
            Ok(snapshots::described(cluster, [decide::snapshots::find(cluster, name)?].into_iter()).remove(0))
        })
    }

    async fn list_snapshots(&self, request: Request<v1::ListSnapshotsRequest>) -> Reply<v1::ListSnapshotsResponse> {
        self.read(&request, &request.get_ref().cluster, |cluster| Ok(snapshots::list(cluster, request.get_ref())))
    }

    async fn list_extents(&self, request: Request<v1::ListExtentsRequest>) -> Reply<v1::ListExtentsResponse> {
        let cluster = self.admit(&request, Access::Read, &request.get_ref().cluster)?;
        extents::list(&self.plane, cluster, request.into_inner()).await.map(Response::new)
    }

    async fn delete_snapshot(&self, request: Request<v1::SnapshotRequest>) -> Reply<v1::DeleteSnapshotResponse> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        let name = request.into_inner().name;
        let deleted = self.plane.change(cluster, move |cluster| decide::snapshots::delete(cluster, &name)).await?;
        Ok(Response::new(v1::DeleteSnapshotResponse { deleted }))
    }

    async fn delete_snapshot_group(&self, request: Request<v1::SnapshotRequest>) -> Reply<v1::DeleteSnapshotResponse> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        let name = request.into_inner().name;
        let deleted =
            self.plane.change(cluster, move |cluster| decide::snapshots::delete_group(cluster, &name)).await?;
        Ok(Response::new(v1::DeleteSnapshotResponse { deleted }))
    }

    async fn flatten_volume(&self, request: Request<v1::GetVolumeRequest>) -> Reply<v1::TaskResponse> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        let name = request.into_inner().name;
        tasks::start(&self.plane, cluster, move |cluster| rework::flatten(cluster, &name)).await.map(Response::new)
    }

    async fn recode_volume(&self, request: Request<v1::RecodeVolumeRequest>) -> Reply<v1::TaskResponse> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        let v1::RecodeVolumeRequest { name, scheme, .. } = request.into_inner();
        let scheme = scheme.ok_or(ConvertError::Missing("the scheme"))?.try_into()?;
        let task = tasks::start(&self.plane, cluster, move |cluster| rework::recode(cluster, &name, scheme)).await?;
        self.plane.reconcile(cluster).await?;
        Ok(Response::new(task))
    }

    async fn migrate_volume(&self, request: Request<v1::MigrateVolumeRequest>) -> Reply<v1::TaskResponse> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        let v1::MigrateVolumeRequest { name, node, patience_seconds, .. } = request.into_inner();
        let patience =
            Duration::from_secs(patience_seconds.unwrap_or(USUAL_PATIENCE_SECONDS).min(MOST_PATIENCE_SECONDS).into());
        let begin = move |cluster: &Cluster| migrate::begin(cluster, &name, &node, patience);
        tasks::start(&self.plane, cluster, begin).await.map(Response::new)
    }

    async fn drain_node(&self, request: Request<v1::NodeRequest>) -> Reply<v1::TaskResponse> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        let name = request.into_inner().name;
        tasks::start(&self.plane, cluster, move |cluster| duties::drain_node(cluster, &name)).await.map(Response::new)
    }

    async fn drain_device(&self, request: Request<v1::DeviceRequest>) -> Reply<v1::TaskResponse> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        let id = tasks::device_id(&request.get_ref().id)?;
        tasks::start(&self.plane, cluster, move |cluster| duties::drain_device(cluster, id)).await.map(Response::new)
    }

    async fn fail_device(&self, request: Request<v1::DeviceRequest>) -> Reply<v1::TaskResponse> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        let id = tasks::device_id(&request.get_ref().id)?;
        tasks::start(&self.plane, cluster, move |cluster| duties::fail_device(cluster, id)).await.map(Response::new)
    }

    async fn rebalance(&self, request: Request<v1::RebalanceRequest>) -> Reply<v1::TaskResponse> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        tasks::start(&self.plane, cluster, |cluster| Ok(rebalance::begin(cluster))).await.map(Response::new)
    }

    async fn scrub(&self, request: Request<v1::ScrubRequest>) -> Reply<v1::TaskResponse> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        let device = Some(&request.get_ref().device).filter(|id| !id.is_empty());
        let device = device.map(|id| tasks::device_id(id)).transpose()?;
        tasks::start(&self.plane, cluster, move |cluster| scrub::begin_exactly(cluster, device))
            .await
            .map(Response::new)
    }

    async fn stop_node(&self, request: Request<v1::StopNodeRequest>) -> Reply<v1::Node> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        standing::stop(&self.plane, cluster, request.into_inner()).await.map(Response::new)
    }

    async fn start_node(&self, request: Request<v1::StartNodeRequest>) -> Reply<v1::Node> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        standing::start(&self.plane, cluster, request.into_inner()).await.map(Response::new)
    }

    async fn suspend_node(&self, request: Request<v1::NodeRequest>) -> Reply<v1::Node> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        standing::suspend(&self.plane, cluster, request.into_inner().name).await.map(Response::new)
    }

    async fn check_outage(&self, request: Request<v1::CheckOutageRequest>) -> Reply<v1::CheckOutageResponse> {
        let cluster = self.admit(&request, Access::Read, &request.get_ref().cluster)?;
        standing::check_outage(&self.plane, cluster, request.get_ref()).await.map(Response::new)
    }

    async fn resume_node(&self, request: Request<v1::NodeRequest>) -> Reply<v1::ResumeResponse> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        let name = request.into_inner().name;
        let resumed = tasks::change(&self.plane, cluster, move |cluster| duties::resume_node(cluster, &name)).await?;
        Ok(Response::new(v1::ResumeResponse { resumed }))
    }

    async fn resume_device(&self, request: Request<v1::DeviceRequest>) -> Reply<v1::ResumeResponse> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        let id = tasks::device_id(&request.get_ref().id)?;
        let resumed = tasks::change(&self.plane, cluster, move |cluster| duties::resume_device(cluster, id)).await?;
        Ok(Response::new(v1::ResumeResponse { resumed }))
    }

    async fn get_task(&self, request: Request<v1::GetTaskRequest>) -> Reply<v1::Task> {
        let cluster = self.admit(&request, Access::Read, &request.get_ref().cluster)?;
        let v1::GetTaskRequest { id, wait_ms, .. } = request.into_inner();
        tasks::get(&self.plane, cluster, TaskId(id), wait_ms).await.map(Response::new)
    }

    async fn list_tasks(&self, request: Request<v1::ListTasksRequest>) -> Reply<v1::ListTasksResponse> {
        self.read_now(&request, &request.get_ref().cluster, |cluster| v1::ListTasksResponse {
            tasks: tasks::describe(cluster, cluster.tasks.values()),
        })
    }

    async fn cancel_task(&self, request: Request<v1::CancelTaskRequest>) -> Reply<v1::TaskResponse> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        tasks::cancel(&self.plane, cluster, TaskId(request.get_ref().id)).await.map(Response::new)
    }

    async fn list_events(&self, request: Request<v1::ListEventsRequest>) -> Reply<v1::ListEventsResponse> {
        self.read_now(&request, &request.get_ref().cluster, |cluster| v1::ListEventsResponse {
            events: tasks::events(cluster),
        })
    }

    async fn get_protection(&self, request: Request<v1::GetProtectionRequest>) -> Reply<v1::Protection> {
        self.read(&request, &request.get_ref().cluster, |cluster| Ok(backups::protection(cluster)))
    }

    async fn set_backup_store(&self, request: Request<v1::SetBackupStoreRequest>) -> Reply<v1::Protection> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        backups::set_store(&self.protector, cluster, request.into_inner().store).await.map(Response::new)
    }

    async fn put_backup_policy(&self, request: Request<v1::PutBackupPolicyRequest>) -> Reply<v1::BackupPolicy> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        backups::put_policy(&self.protector, cluster, request.into_inner().policy).await.map(Response::new)
    }

    async fn delete_backup_policy(&self, request: Request<v1::NameRequest>) -> Reply<v1::DeletedResponse> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        deleted(backups::delete_policy(&self.protector, cluster, &request.get_ref().name).await?)
    }

    async fn attach_backup_policy(&self, request: Request<v1::AttachBackupPolicyRequest>) -> Reply<v1::Volume> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        let v1::AttachBackupPolicyRequest { volume, policy, detach, .. } = request.into_inner();
        self.volume(
            cluster,
            self.plane.change(cluster, move |it| decide::backups::attach(it, &volume, &policy, !detach)).await?,
        )
    }

    async fn list_backups(&self, request: Request<v1::ListBackupsRequest>) -> Reply<v1::ListBackupsResponse> {
        let cluster = self.admit(&request, Access::Read, &request.get_ref().cluster)?;
        backups::list(&self.protector, cluster, request.into_inner()).await.map(Response::new)
    }

    async fn delete_backup(&self, request: Request<v1::BackupRequest>) -> Reply<v1::DeletedResponse> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        let v1::BackupRequest { id, force, .. } = request.get_ref();
        deleted(self.protector.delete_backup(cluster, backups::backup_id(id)?, *force).await?)
    }

    async fn create_backup(&self, request: Request<v1::CreateBackupRequest>) -> Reply<v1::TaskResponse> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        let v1::CreateBackupRequest { volume, id, policy, .. } = request.into_inner();
        let (id, policy) = (backups::backup_id(&id)?, Some(policy).filter(|policy| !policy.is_empty()));
        tasks::start(&self.plane, cluster, move |it| decide::backups::begin(it, &volume, id, policy.as_deref()))
            .await
            .map(Response::new)
    }

    async fn restore_backup(&self, request: Request<v1::RestoreBackupRequest>) -> Reply<v1::TaskResponse> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        backups::restore(&self.protector, cluster, request.into_inner()).await.map(Response::new)
    }

    async fn verify_backup(&self, request: Request<v1::BackupRequest>) -> Reply<v1::TaskResponse> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        backups::verify(&self.protector, cluster, &request.get_ref().id).await.map(Response::new)
    }

    async fn put_pair(&self, request: Request<v1::PutPairRequest>) -> Reply<v1::Pair> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        replication::put_pair(&self.protector, cluster, request.into_inner().pair).await.map(Response::new)
    }

    async fn check_pair(&self, request: Request<v1::NameRequest>) -> Reply<v1::CheckPairResponse> {
        let cluster = self.admit(&request, Access::Read, &request.get_ref().cluster)?;
        self.protector.greet_partner(cluster, &request.get_ref().name, v1::GreetRequest {}).await.map(Response::new)
    }

    async fn delete_pair(&self, request: Request<v1::NameRequest>) -> Reply<v1::DeletedResponse> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        let name = request.into_inner().name;
        deleted(replication::delete_pair(&self.protector, cluster, name).await?)
    }

    async fn put_replication_policy(
        &self,
        request: Request<v1::PutReplicationPolicyRequest>,
    ) -> Reply<v1::ReplicationPolicy> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        replication::put_policy(&self.protector, cluster, request.into_inner().policy).await.map(Response::new)
    }

    async fn delete_replication_policy(&self, request: Request<v1::NameRequest>) -> Reply<v1::DeletedResponse> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        let name = request.into_inner().name;
        deleted(self.plane.change(cluster, move |cluster| pairs::delete_policy(cluster, &name)).await?)
    }

    async fn enable_replication(&self, request: Request<v1::EnableReplicationRequest>) -> Reply<v1::Volume> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        let v1::EnableReplicationRequest { volume, policy, group, .. } = request.into_inner();
        let group = Some(group).filter(|group| !group.is_empty());
        self.volume(
            cluster,
            self.plane.change(cluster, move |it| pairs::enable(it, &volume, &policy, group.as_deref())).await?,
        )
    }

    async fn disable_replication(&self, request: Request<v1::DisableReplicationRequest>) -> Reply<v1::DeletedResponse> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        deleted(replication::disable(&self.protector, cluster, request.into_inner()).await?)
    }

    async fn steer_replication(
        &self,
        request: Request<v1::SteerReplicationRequest>,
    ) -> Reply<v1::SteerReplicationResponse> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        replication::steer(&self.protector, cluster, request.into_inner()).await.map(Response::new)
    }

    async fn back_up_catalogue(
        &self,
        request: Request<v1::BackUpCatalogueRequest>,
    ) -> Reply<v1::BackUpCatalogueResponse> {
        let cluster = self.admit(&request, Access::Write, &request.get_ref().cluster)?;
        recovery::back_up(&self.protector, cluster, request.into_inner()).await.map(Response::new)
    }

    async fn begin_recovery(&self, request: Request<v1::BeginRecoveryRequest>) -> Reply<v1::Cluster> {
        authorize_admin(&request, Access::Recover)?;
        recovery::begin(&self.protector, request.into_inner()).await.map(Response::new)
    }

    async fn finish_recovery(&self, request: Request<v1::FinishRecoveryRequest>) -> Reply<v1::RecoveryReport> {
        let cluster = self.admit(&request, Access::Recover, &request.get_ref().cluster)?;
        recovery::finish(&self.protector, cluster, request.into_inner()).await.map(Response::new)
    }
}
