//! Backing the control plane's records up, cluster by cluster.

use kube::ResourceExt;
use varve_crds::{ControlPlaneOps, cluster::BackupStore};
use varve_proto::v1::{self, backup_store::Location};

use super::{Plan, Turn, plan, require};
use crate::{Error, Result, context::Custom, protection::backups::bucket};

type Run = super::Run<ControlPlaneOps>;

pub(super) static BACK_UP: Plan<ControlPlaneOps> = plan![Requesting(BRIEF, Allowed) => request];

/// What a `blobstore://[KEY:SECRET@]HOST[:PORT]/[NAME]?bucket=BUCKET` says, as FoundationDB writes it.
#[derive(Debug, PartialEq)]
pub(crate) struct BlobStore {
    store: BackupStore,
    keys: Option<(String, String)>,
    name: Option<String>,
}

impl BlobStore {
    /// `None` for each cluster's own store.
    pub(crate) fn parse(url: &str) -> Result<Option<Self>, &'static str> {
        const FORM: &str =
            "write blobstore://HOST[:PORT]/?bucket=BUCKET, or leave it empty for each cluster's own store";
        if url.is_empty() {
            return Ok(None);
        }
        let (place, query) = url.strip_prefix("blobstore://").and_then(|rest| rest.split_once('?')).ok_or(FORM)?;
        let (account, place) = place.rsplit_once('@').unwrap_or(("", place));
        let (host, name) = place.split_once('/').unwrap_or((place, ""));
        let value = |keys: &[&str]| {
            form_urlencoded::parse(query.as_bytes()).find(|(key, _)| keys.contains(&&**key)).map(|it| it.1.into_owned())
        };
        let scheme = if value(&["secure_connection", "sc"]).as_deref() == Some("0") { "http" } else { "https" };
        let (endpoint, bucket) =
            (format!("{scheme}://{host}"), value(&["bucket"]).filter(|_| !host.is_empty()).ok_or(FORM)?);
        Ok(Some(Self {
            store: BackupStore { endpoint, bucket, region: value(&["region"]), ..Default::default() },
            keys: account.split_once(':').map(|(key, secret)| (key.into(), secret.into())),
            name: Some(name.to_owned()).filter(|name| !name.is_empty()),
        }))
    }
}

/// Without keys in the URL, it takes those of a StorageCluster whose store is on the same server.
fn locate(run: &Run, BlobStore { store, keys, .. }: BlobStore) -> Result<v1::BackupStore> {
    let (name, prefix) = store.bucket.split_once('/').unwrap_or((&store.bucket, ""));
    let mut stores = run.context.caches.clusters.select(|_| true).into_iter().filter_map(|it| it.spec.backup.clone());
    let access = match (keys, stores.find(|it| it.endpoint.trim_end_matches('/') == store.endpoint)) {
        (Some((access_key, secret)), _) => {
            v1::Bucket { access_key, secret_key: Some(v1::Secret { bytes: secret.into() }), ..Default::default() }
        }
        (None, Some(known)) => bucket(&known, &run.context)?,
        (None, None) => {
            return Err(Error::Refused(format!(
                "spec.backup.blobStore: no StorageCluster has keys for {}",
                store.endpoint
            )));
        }
    };
    let (name, prefix, region) = (name.into(), prefix.into(), store.region.unwrap_or(access.region.clone()));
    Ok(v1::BackupStore {
        location: Some(Location::S3(v1::Bucket { endpoint: store.endpoint, name, prefix, region, ..access })),
    })
}

async fn request(run: &mut Run) -> Result<Turn> {
    let wish = run.op.spec.backup.clone().unwrap_or_default();
    let blob_store =
        BlobStore::parse(&wish.blob_store).map_err(|why| Error::Refused(format!("spec.backup.blobStore: {why}")))?;
    let name = wish.backup_name.filter(|name| !name.is_empty()).or(blob_store.as_ref().and_then(|it| it.name.clone()));
    let (name, store) = (name.unwrap_or(run.op.name_any()), blob_store.map(|it| locate(run, it)).transpose()?);
    let link = run.context.backend.link().ok_or_else(crate::Error::no_contact)?;
    let clusters = run.context.caches.clusters.select(|cluster| cluster.present_status().uuid.is_some());
    require(!clusters.is_empty(), "there is no StorageCluster, and so nothing to back up")?;
    let mut paths = Vec::new();
    for cluster in clusters {
        let request =
            v1::BackUpCatalogueRequest { cluster: cluster.name_any(), store: store.clone(), name: name.clone() };
        paths.push(link.client.back_up_catalogue(request).await?.path);
    }
    run.status.backup_ref = Some(name);
    Ok(Turn::Done(format!("stored as {}", paths.join(", "))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_blob_store_is_read_or_refused() {
        let read = BlobStore::parse("blobstore://key:a/b@s3.test:9000/daily?bucket=safe&sc=0").unwrap().unwrap();
        assert_eq!([&read.store.endpoint, &read.store.bucket], ["http://s3.test:9000", "safe"]);
        assert_eq!((read.keys, read.name), (Some(("key".into(), "a/b".into())), Some("daily".into())));
        assert_eq!(
            BlobStore::parse("blobstore://key@s3.test?bucket=safe").unwrap().unwrap().store.endpoint,
            "https://s3.test"
        );
        for bad in
            ["s3://safe", "blobstore://s3.test/daily", "blobstore://?bucket=safe", "blobstore://s3.test?region=x"]
        {
            assert!(BlobStore::parse(bad).is_err(), "{bad}");
        }
    }
}
