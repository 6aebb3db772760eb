//! A client of the admin service, which follows the leader from replica to replica.

use std::{
    error::Error,
    ops::ControlFlow,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use tokio::{
    sync::OnceCell,
    time::{Instant, sleep, timeout},
};
use tonic::{Code, Response, Status, Streaming, transport::Channel};

use crate::{
    dial::{DialError, Directory, explain},
    leader::{self, Miss},
    limits::MAX_RESPONSE_BYTES,
    throttle,
    v1::{self, admin_service_client::AdminServiceClient},
};

pub type Admin = AdminServiceClient<Channel>;

/// On top of the time that a call is asked to wait for a head. A dead control plane is noticed sooner, by keep-alive.
const CALL_DEADLINE: Duration = Duration::from_secs(60);
/// Time for etcd to elect its leader and then for the replicas to elect theirs, several times over.
const ELECTION_DEADLINE: Duration = Duration::from_secs(20);
/// How often a call is sent again after its control plane failed under it. The API makes every call safe to repeat.
const REPEATS: usize = 4;

/// Its errors carry their whole explanation in their message. `UNAVAILABLE` means that no control plane answered.
#[derive(Clone)]
pub struct Client {
    directory: Directory,
    leader: Arc<Mutex<Search>>,
}

/// All calls that need the leader at one time share one search, and its outcome.
type Search = Arc<OnceCell<Result<Channel, String>>>;

fn admin(channel: Channel) -> Admin {
    Admin::new(channel).max_decoding_message_size(MAX_RESPONSE_BYTES)
}

async fn within_its_rate<R, F: Future<Output = Result<R, Status>>>(send: impl Fn() -> F) -> Result<R, Status> {
    loop {
        match send().await {
            Err(status) if throttle::is_refusal(&status) => {}
            outcome => return outcome,
        }
        sleep(throttle::PAUSE).await;
    }
}

impl Client {
    /// Checks the configuration. It connects at the first call.
    pub fn new(directory: Directory) -> Result<Self, DialError> {
        directory.endpoints()?;
        Ok(Self { directory, leader: Arc::default() })
    }

    fn leader(&self) -> MutexGuard<'_, Search> {
        self.leader.lock().expect("nothing panics while it holds the connection")
    }

    pub async fn connect(&self) -> Result<Admin, Status> {
        let search = self.leader().clone();
        self.outcome_of(&search).await.map(admin)
    }

    async fn outcome_of(&self, search: &Search) -> Result<Channel, Status> {
        let outcome = search.get_or_init(|| self.find_leader()).await.clone();
        outcome.map_err(Status::unavailable).inspect_err(|_| self.forget(search))
    }

    /// Unless another call has begun a newer one.
    fn forget(&self, search: &Search) {
        let mut leader = self.leader();
        if Arc::ptr_eq(&leader, search) {
            *leader = Search::default();
        }
    }

    /// Gives up once every replica has failed, unless one has spoken up as a follower: then an election may be under way.
    async fn find_leader(&self) -> Result<Channel, String> {
        let replicas = self.directory.endpoints().map_err(|error| error.to_string())?;
        let (began, mut misses, mut has_follower) = (Instant::now(), vec![None; replicas.len()], false);
        let found = leader::find(&replicas, |index, miss| {
            has_follower |= matches!(miss, Miss::Follower(_));
            misses[index] = Some(format!("{}: {miss}", replicas[index].uri().to_string().trim_end_matches('/')));
            if misses.contains(&None) || (has_follower && began.elapsed() < ELECTION_DEADLINE) {
                return ControlFlow::Continue(());
            }
            let misses: Vec<_> = misses.iter().flatten().map(String::as_str).collect();
            ControlFlow::Break(format!("cannot reach the control plane at {}", misses.join("; nor at ")))
        });
        Ok(found.await?.1)
    }

    /// `wait` is how long the call itself may wait for a head.
    pub async fn call<R, F>(&self, wait: Duration, send: impl Fn(Admin) -> F) -> Result<R, Status>
    where
        F: Future<Output = Result<Response<R>, Status>>,
    {
        self.call_any(wait, |channel| send(admin(channel))).await
    }

    /// Likewise, to any of the leader's services.
    pub async fn call_any<R, F>(&self, wait: Duration, send: impl Fn(Channel) -> F) -> Result<R, Status>
    where
        F: Future<Output = Result<Response<R>, Status>>,
    {
        let mut failure = String::new();
        for _ in 0..=REPEATS {
            let search = self.leader().clone();
            let channel = self.outcome_of(&search).await.map_err(|status| match failure.as_str() {
                "" => status,
                failure => Status::unavailable(format!("{failure}: {}", status.message())),
            })?;
            failure = match timeout(wait + CALL_DEADLINE, within_its_rate(|| send(channel.clone()))).await {
                Ok(Ok(response)) => return Ok(response.into_inner()),
                Ok(Err(status)) if status.source().is_some() => {
                    format!("the connection to the control plane broke ({})", explain(&status))
                }
                Ok(Err(status)) if status.code() == Code::Unavailable => explain(&status),
                Ok(Err(status)) => return Err(Status::new(status.code(), explain(&status))),
                Err(_) => {
                    failure = "the control plane did not answer in time".into();
                    break;
                }
            };
            self.forget(&search);
        }
        Err(Status::unavailable(format!("{failure}; the command is safe to repeat")))
    }
}

/// A list that comes in pages, each of which is fetched when it is needed.
pub type Listing<'a, T> = BoxStream<'a, Result<T, Status>>;

macro_rules! listings {
    ($($name:ident: $method:ident($request:ident) -> $item:ident;)*) => {
        impl Client {
            $(
            /// From the request's page on.
            pub fn $name(&self, request: v1::$request) -> Listing<'_, v1::$item> {
                let pages = stream::try_unfold(Some(request), move |request| async move {
                    let Some(request) = request else { return Ok::<_, Status>(None) };
                    let page = self.$method(request.clone()).await?;
                    let token = Some(page.next_page_token).filter(|token| !token.is_empty());
                    let next = token.map(|page_token| v1::$request { page_token, ..request });
                    Ok(Some((stream::iter(page.$name).map(Ok), next)))
                });
                pages.try_flatten().boxed()
            })*
        }
    };
}

listings! {
    groups: list_groups(ListGroupsRequest) -> Group;
    volumes: list_volumes(ListVolumesRequest) -> Volume;
    snapshots: list_snapshots(ListSnapshotsRequest) -> Snapshot;
    backups: list_backups(ListBackupsRequest) -> Backup;
}

impl Client {
    pub async fn all_volumes(&self, cluster: &str) -> Result<Vec<v1::Volume>, Status> {
        self.volumes(v1::ListVolumesRequest { cluster: cluster.into(), ..Default::default() }).try_collect().await
    }
}

macro_rules! calls {
    ($($method:ident($request:ident) -> $response:ty;)*) => {
        impl Client {
            $(pub async fn $method(&self, request: v1::$request) -> Result<$response, Status> {
                self.call(Duration::ZERO, |mut admin| {
                    let request = Clone::clone(&request);
                    async move { admin.$method(request).await }
                })
                .await
            })*
        }
    };
}

calls! {
    create_cluster(CreateClusterRequest) -> v1::CreateClusterResponse;
    update_cluster(UpdateClusterRequest) -> v1::Cluster;
    list_clusters(ListClustersRequest) -> v1::ListClustersResponse;
    get_status(GetStatusRequest) -> v1::ClusterStatus;
    watch(WatchRequest) -> Streaming<v1::Changes>;
    create_pool(CreatePoolRequest) -> v1::CreatePoolResponse;
    get_pool(GetPoolRequest) -> v1::Pool;
    update_pool(UpdatePoolRequest) -> v1::Pool;
    delete_pool(DeletePoolRequest) -> v1::DeletePoolResponse;
    create_volume(CreateVolumeRequest) -> v1::CreateVolumeResponse;
    get_volume(GetVolumeRequest) -> v1::Volume;
    list_groups(ListGroupsRequest) -> v1::ListGroupsResponse;
    list_volumes(ListVolumesRequest) -> v1::ListVolumesResponse;
    update_volume(UpdateVolumeRequest) -> v1::Volume;
    get_host_keys(GetHostKeysRequest) -> v1::HostKeys;
    list_extents(ListExtentsRequest) -> v1::ListExtentsResponse;
    get_keyring(KeyringRequest) -> v1::Keyring;
    update_keyring(UpdateKeyringRequest) -> v1::Keyring;
    rotate_keyring(KeyringRequest) -> v1::Keyring;
    resize_volume(ResizeVolumeRequest) -> v1::ResizeVolumeResponse;
    delete_volume(DeleteVolumeRequest) -> v1::DeleteVolumeResponse;
    publish_volume(PublishVolumeRequest) -> v1::PublishVolumeResponse;
    unpublish_volume(UnpublishVolumeRequest) -> v1::UnpublishVolumeResponse;
    record_format(RecordFormatRequest) -> v1::Volume;
    create_snapshot(CreateSnapshotRequest) -> v1::CreateSnapshotResponse;
    create_snapshot_group(CreateSnapshotGroupRequest) -> v1::CreateSnapshotGroupResponse;
    get_snapshot(SnapshotRequest) -> v1::Snapshot;
    list_snapshots(ListSnapshotsRequest) -> v1::ListSnapshotsResponse;
    delete_snapshot(SnapshotRequest) -> v1::DeleteSnapshotResponse;
    delete_snapshot_group(SnapshotRequest) -> v1::DeleteSnapshotResponse;
    revert_volume(RevertVolumeRequest) -> v1::Volume;
    flatten_volume(GetVolumeRequest) -> v1::TaskResponse;
    recode_volume(RecodeVolumeRequest) -> v1::TaskResponse;
    drain_node(NodeRequest) -> v1::TaskResponse;
    resume_node(NodeRequest) -> v1::ResumeResponse;
    get_node(GetNodeRequest) -> v1::Node;
    list_nodes(ListNodesRequest) -> v1::ListNodesResponse;
    list_pools(ListPoolsRequest) -> v1::ListPoolsResponse;
    stop_node(StopNodeRequest) -> v1::Node;
    start_node(StartNodeRequest) -> v1::Node;
    suspend_node(NodeRequest) -> v1::Node;
    check_outage(CheckOutageRequest) -> v1::CheckOutageResponse;
    drain_device(DeviceRequest) -> v1::TaskResponse;
    fail_device(DeviceRequest) -> v1::TaskResponse;
    resume_device(DeviceRequest) -> v1::ResumeResponse;
    migrate_volume(MigrateVolumeRequest) -> v1::TaskResponse;
    rebalance(RebalanceRequest) -> v1::TaskResponse;
    scrub(ScrubRequest) -> v1::TaskResponse;
    get_task(GetTaskRequest) -> v1::Task;
    list_tasks(ListTasksRequest) -> v1::ListTasksResponse;
    cancel_task(CancelTaskRequest) -> v1::TaskResponse;
    locate_volume(GetVolumeRequest) -> v1::Volume;
    get_protection(GetProtectionRequest) -> v1::Protection;
    set_backup_store(SetBackupStoreRequest) -> v1::Protection;
    put_backup_policy(PutBackupPolicyRequest) -> v1::BackupPolicy;
    delete_backup_policy(NameRequest) -> v1::DeletedResponse;
    attach_backup_policy(AttachBackupPolicyRequest) -> v1::Volume;
    list_backups(ListBackupsRequest) -> v1::ListBackupsResponse;
    restore_backup(RestoreBackupRequest) -> v1::TaskResponse;
    put_pair(PutPairRequest) -> v1::Pair;
    check_pair(NameRequest) -> v1::CheckPairResponse;
    delete_pair(NameRequest) -> v1::DeletedResponse;
    put_replication_policy(PutReplicationPolicyRequest) -> v1::ReplicationPolicy;
    delete_replication_policy(NameRequest) -> v1::DeletedResponse;
    enable_replication(EnableReplicationRequest) -> v1::Volume;
    disable_replication(DisableReplicationRequest) -> v1::DeletedResponse;
    steer_replication(SteerReplicationRequest) -> v1::SteerReplicationResponse;
    back_up_catalogue(BackUpCatalogueRequest) -> v1::BackUpCatalogueResponse;
    begin_recovery(BeginRecoveryRequest) -> v1::Cluster;
    finish_recovery(FinishRecoveryRequest) -> v1::RecoveryReport;
}
