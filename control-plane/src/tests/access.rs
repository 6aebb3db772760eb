use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use tonic::{
    Code,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint},
};
use varve_pki::{Authority, Identity, PkiError};
use varve_proto::{
    dial::{Credentials, SERVER_NAME, root_cause},
    v1::{self, node_service_client::NodeServiceClient},
};
use varve_types::AuthorityError;

use super::rig::{Admin, Rig};
use crate::{Config, Server, ServerError};

/// Which of the calls, each with an empty request, are denied.
macro_rules! denials {
    ($client:expr, $($method:ident($request:expr))*) => {
        [$($client.$method($request).await.is_err_and(|status| status.code() == Code::PermissionDenied)),*]
    };
}

#[tokio::test]
async fn each_identity_may_do_its_own_part_only() {
    let rig = Rig::new().await;
    let name = || "x".to_owned();
    for (identity, may_read, may_write, is_node) in [
        (Identity::Admin { name: name() }, true, true, false),
        (Identity::ReadOnly { name: name() }, true, false, false),
        (Identity::Host { name: name() }, true, false, false),
        (Identity::Node { cluster: "main".into(), name: name() }, false, false, true),
    ] {
        let (mut admin, mut node) =
            (Admin::new(rig.channel(&identity)), NodeServiceClient::new(rig.channel(&identity)));
        let reads = denials!(admin,
            list_clusters(v1::ListClustersRequest::default()) get_status(v1::GetStatusRequest::default())
            get_node(v1::GetNodeRequest::default()) list_nodes(v1::ListNodesRequest::default())
            list_devices(v1::ListDevicesRequest::default()) list_groups(v1::ListGroupsRequest::default())
            get_pool(v1::GetPoolRequest::default()) list_pools(v1::ListPoolsRequest::default())
            get_volume(v1::GetVolumeRequest::default()) list_volumes(v1::ListVolumesRequest::default())
            get_task(v1::GetTaskRequest::default()) list_tasks(v1::ListTasksRequest::default())
            list_events(v1::ListEventsRequest::default()) watch(v1::WatchRequest::default())
            get_keyring(v1::KeyringRequest::default()) list_extents(v1::ListExtentsRequest::default())
            check_outage(v1::CheckOutageRequest::default()));
        let writes = denials!(admin,
            create_cluster(v1::CreateClusterRequest::default()) create_pool(v1::CreatePoolRequest::default())
            delete_pool(v1::DeletePoolRequest::default()) create_volume(v1::CreateVolumeRequest::default())
            resize_volume(v1::ResizeVolumeRequest::default()) delete_volume(v1::DeleteVolumeRequest::default())
            publish_volume(v1::PublishVolumeRequest::default())
            unpublish_volume(v1::UnpublishVolumeRequest::default()) update_cluster(v1::UpdateClusterRequest::default())
            migrate_volume(v1::MigrateVolumeRequest::default()) cancel_task(v1::CancelTaskRequest::default())
            drain_node(v1::NodeRequest::default()) resume_node(v1::NodeRequest::default())
            drain_device(v1::DeviceRequest::default()) fail_device(v1::DeviceRequest::default())
            resume_device(v1::DeviceRequest::default()) rebalance(v1::RebalanceRequest::default())
            scrub(v1::ScrubRequest::default()) update_volume(v1::UpdateVolumeRequest::default())
            update_keyring(v1::UpdateKeyringRequest::default()) rotate_keyring(v1::KeyringRequest::default())
            stop_node(v1::StopNodeRequest::default()) start_node(v1::StartNodeRequest::default())
            suspend_node(v1::NodeRequest::default()));
        let node_calls = denials!(node,
            follow(tokio_stream::empty()) grant_epoch(v1::GrantEpochRequest::default())
            activate_epoch(v1::ActivateEpochRequest::default()) close_epoch(v1::CloseEpochRequest::default()));
        assert_eq!((reads, writes, node_calls), ([!may_read; 17], [!may_write; 24], [!is_node; 4]), "{identity}");
        let may_record = may_write || matches!(identity, Identity::Host { .. });
        let hosts = denials!(admin,
            record_format(v1::RecordFormatRequest::default()) get_host_keys(v1::GetHostKeysRequest::default()));
        assert_eq!(hosts, [!may_record; 2], "{identity}");
    }
}

#[tokio::test]
async fn callers_without_a_certificate_of_ours_get_nothing() {
    let rig = Rig::new().await;
    let answers = async |channel: Channel| Admin::new(channel).list_clusters(v1::ListClustersRequest {}).await.is_ok();
    let with = |dir: &Path| Credentials::load(dir).unwrap().endpoint(&rig.url()).unwrap();
    let ours = rig.issue(&Identity::Admin { name: "root".into() });
    assert!(answers(with(&ours).connect_lazy()).await);

    let plain = Endpoint::from_shared(format!("http://{}", rig.config.listen)).unwrap();
    assert!(!answers(plain.connect_lazy()).await);

    let authority = Certificate::from_pem(fs::read(ours.join("ca.crt")).unwrap());
    let tls = ClientTlsConfig::new().domain_name(SERVER_NAME).ca_certificate(authority);
    assert!(!answers(Endpoint::from_shared(rig.url()).unwrap().tls_config(tls).unwrap().connect_lazy()).await);
    assert!(!answers(rig.channel(&Identity::ControlPlane)).await);

    let foreign = rig.dir.path().join("foreign");
    let (stranger, _) = Authority::ensure(&rig.dir.path().join("foreign-ca")).unwrap();
    stranger.issue(&Identity::Admin { name: "root".into() }, 1, &foreign).unwrap();
    let distrust = root_cause(&with(&foreign).connect().await.unwrap_err());
    assert!(distrust.contains("UnknownIssuer"), "{distrust}");
    fs::copy(ours.join("ca.crt"), foreign.join("ca.crt")).unwrap();
    assert!(!answers(with(&foreign).connect_lazy()).await);
}

#[tokio::test]
async fn a_node_is_bound_to_its_name_and_cluster() {
    let rig = Rig::new().await;
    rig.create_cluster("other").await;
    let (nodes, namesake) = (rig.nodes(3).await, rig.node("other", "n0").await);
    let volume = rig.create("v").await;
    rig.publish("v", 0).await.unwrap_err();
    for node in [&nodes[1], &namesake] {
        assert!(matches!(node.agent.grant_epoch(volume, &[]).await, Err(AuthorityError::Refused(_))));
    }
    nodes[0].open(volume).await;

    let (ours, theirs) = (nodes[0].desired(|_| true).await, namesake.desired(|_| true).await);
    assert!(ours.peer_key != theirs.peer_key && theirs.map.nodes.len() == 1 && theirs.volumes.is_empty());
    let unnamed = rig.admin().get_status(v1::GetStatusRequest::default()).await.unwrap_err();
    assert_eq!(unnamed.message(), "there are 2 clusters: name one");
}

#[tokio::test]
async fn keys_are_private_and_are_not_overwritten_by_mistake() {
    let rig = Rig::new().await;
    let (ca, admin) = (rig.dir.path().join("ca"), rig.issue(&Identity::Admin { name: "root".into() }));
    for (path, mode) in
        [(ca.join("ca.key"), 0o600), (admin.join("tls.key"), 0o600), (rig.config.store_dir.clone(), 0o700)]
    {
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, mode, "{path:?}");
    }
    let (authority, created) = Authority::ensure(&ca).unwrap();
    assert!(!created);
    assert!(matches!(authority.issue(&Identity::ControlPlane, 1, &admin), Err(PkiError::Occupied(_))));
    let forged = Identity::Node { cluster: "main".into(), name: "../admin/x".into() };
    assert!(matches!(authority.issue(&forged, 1, &rig.dir.path().join("x")), Err(PkiError::Name(_))));
    authority.issue(&Identity::Admin { name: "root".into() }, 2, &admin).unwrap();
    rig.status().await;

    let impostor = Server::bind(&Config { tls_dir: admin, ..rig.config.clone() }).await;
    assert!(matches!(impostor, Err(ServerError::WrongIdentity(_))));
}
