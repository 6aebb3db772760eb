use std::{fs, os::unix::fs::PermissionsExt, path::Path, pin::pin};

use futures_util::{
    StreamExt,
    future::{join_all, try_join_all},
    stream,
};
use tonic::{
    Code, Request,
    client::Grpc,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint},
};
use tonic_prost::ProstCodec;
use varve_pki::{Authority, Identity, PkiError};
use varve_proto::{
    admin,
    dial::{Credentials, Directory, SERVER_NAME, root_cause},
    v1::{self, replica_service_client::ReplicaServiceClient},
};
use varve_types::AuthorityError;

use super::rig::{Admin, Rig};
use crate::{Config, Server, ServerError};

/// The calls of AdminService that change nothing and give away no secret.
const READS: &str = "ListClusters GetStatus Watch GetKeyring GetNode ListNodes ListDevices ListGroups GetPool ListPools \
    GetVolume LocateVolume ListVolumes GetSnapshot ListSnapshots ListExtents CheckOutage GetTask ListTasks ListEvents \
    GetProtection ListBackups CheckPair";
const FOR_HOSTS: &str = "GetHostKeys RecordFormat";

/// Every service with its methods, from the .proto files, so that none can be forgotten.
fn methods() -> Vec<(&'static str, &'static str)> {
    let files = [
        include_str!("../../../proto/varve/v1/admin.proto"),
        include_str!("../../../proto/varve/v1/node.proto"),
        include_str!("../../../proto/varve/v1/partner.proto"),
    ];
    let declared = |file: &'static str, keyword| {
        file.lines().filter_map(move |line| line.trim_start().strip_prefix(keyword)?.split([' ', '(']).next())
    };
    let of = |file| declared(file, "rpc ").map(move |method| (declared(file, "service ").next().unwrap(), method));
    files.into_iter().flat_map(of).collect()
}

/// Sends an empty request.
async fn is_denied(channel: Channel, service: &str, method: &str) -> bool {
    let (mut client, path) = (Grpc::new(channel), format!("/varve.v1.{service}/{method}").parse().unwrap());
    client.ready().await.unwrap();
    let outcome = client.server_streaming(Request::new(()), path, ProstCodec::<(), ()>::default()).await;
    let code = outcome.map_or_else(|status| status.code(), |_| Code::Ok);
    assert!(![Code::Unimplemented, Code::Unavailable, Code::Unknown].contains(&code), "{method}: {code}");
    code == Code::PermissionDenied
}

#[tokio::test]
async fn each_identity_may_make_its_own_calls_and_no_other() {
    let (rig, methods) = (Rig::new().await, methods());
    assert!(methods.len() > 80, "{methods:?}");
    let (name, cluster) = (|| "x".to_owned(), || "main".to_owned());
    for identity in [
        Identity::Admin { name: name() },
        Identity::ReadOnly { name: name() },
        Identity::Host { name: name() },
        Identity::Node { cluster: cluster(), name: name() },
        Identity::Partner { cluster: cluster(), pair: name() },
    ] {
        let channel = rig.channel(&identity);
        for &(service, method) in &methods {
            let is_in = |list: &str| list.split(' ').any(|it| it == method);
            let may = match identity {
                Identity::Admin { .. } => service == "AdminService",
                Identity::ReadOnly { .. } => is_in(READS),
                Identity::Host { .. } => is_in(READS) || is_in(FOR_HOSTS),
                Identity::Node { .. } => service == "NodeService",
                _ => service == "PartnerService",
            };
            assert_eq!(is_denied(channel.clone(), service, method).await, !may, "{identity} calls {method}");
        }
    }
}

#[tokio::test]
async fn a_caller_in_a_loop_is_refused_for_a_moment_and_nobody_else_is() {
    let rig = Rig::new().await;
    let reader = |name: &str| rig.channel(&Identity::ReadOnly { name: name.into() });
    let call = async |channel: Channel| Admin::new(channel).list_clusters(v1::ListClustersRequest {}).await.err();
    let (eager, other) = (reader("eager"), reader("other"));
    let calls = stream::iter(0..100_000).map(|_| call(eager.clone())).buffer_unordered(64).enumerate();
    let refusals = calls.filter_map(async |(earlier, refusal)| Some((earlier, refusal?)));
    let (earlier, refusal) = pin!(refusals).next().await.expect("no call was refused");
    assert!(earlier >= 1000 - 64, "{earlier}");
    assert_eq!(
        (refusal.code(), refusal.message()),
        (Code::Unavailable, "varve://read-only/eager may make 100 calls a second: call less often")
    );
    assert!(join_all((0..200).map(|_| call(other.clone()))).await.iter().all(Option::is_none));
    let probe = async |_| ReplicaServiceClient::new(eager.clone()).probe(v1::ProbeRequest::default()).await;
    try_join_all((0..200).map(probe)).await.unwrap();

    // Our own client waits, however many of its calls are refused.
    let credentials = Credentials::load(&rig.issue(&Identity::ReadOnly { name: "eager".into() })).unwrap();
    let client = admin::Client::new(Directory::Fixed { urls: vec![rig.url()], credentials }).unwrap();
    try_join_all((0..300).map(|_| client.list_clusters(v1::ListClustersRequest {}))).await.unwrap();
}

#[tokio::test]
async fn a_caller_is_served_at_the_highest_common_level_or_told_to_upgrade() {
    let rig = Rig::new().await;
    let mut client = ReplicaServiceClient::new(rig.channel(&Identity::ReadOnly { name: "x".into() }));
    let mut probe =
        async |lowest_level, highest_level| client.probe(v1::ProbeRequest { lowest_level, highest_level }).await;
    for (lowest, highest) in [(0, 0), (1, 1), (1, 2)] {
        assert_eq!(probe(lowest, highest).await.unwrap().get_ref().level, 1);
    }
    let refusal = probe(2, 3).await.unwrap_err();
    assert!(
        refusal.code() == Code::FailedPrecondition && refusal.message().contains("the caller needs 2 to 3"),
        "{refusal}"
    );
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
    for server in [Identity::ControlPlane, Identity::PillarAgent] {
        assert!(!answers(rig.channel(&server)).await);
    }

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
    fs::remove_file(ca.join("ca.crt")).unwrap();
    assert!(matches!(Authority::ensure(&ca), Err(PkiError::LoneKey(_))));

    let impostor = Server::bind(&Config { tls_dir: admin, ..rig.config.clone() }).await;
    assert!(matches!(impostor, Err(ServerError::WrongIdentity(_))));
}
