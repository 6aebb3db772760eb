//! Pairs of clusters that one control plane has.

use tonic::Code;
use varve_proto::v1::{self, pair::Partner};

use super::rig::Rig;

#[tokio::test]
async fn a_pair_that_is_refused_leaves_nothing_in_the_other_cluster() {
    let rig = Rig::new().await;
    for name in ["second", "third"] {
        rig.create_cluster(name).await;
    }
    let pair_with = async |other: &str| {
        let pair =
            v1::Pair { name: "link".into(), partner: Some(Partner::Cluster(other.into())), ..Default::default() };
        rig.admin().put_pair(v1::PutPairRequest { cluster: "main".into(), pair: Some(pair) }).await
    };
    let pairs_of = async |cluster: &str| {
        let protection = rig.admin().get_protection(v1::GetProtectionRequest { cluster: cluster.into() }).await;
        protection.unwrap().get_ref().pairs.len()
    };
    pair_with("second").await.unwrap();
    assert_eq!(pair_with("third").await.unwrap_err().code(), Code::AlreadyExists);
    assert_eq!([pairs_of("main").await, pairs_of("second").await, pairs_of("third").await], [1, 1, 0]);
    rig.admin().delete_pair(v1::NameRequest { cluster: "main".into(), name: "link".into() }).await.unwrap();
    assert_eq!([pairs_of("main").await, pairs_of("second").await], [0, 0]);
}
