//! Objects in a bucket or a folder, and what it means when one cannot be had.

use std::{error::Error, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::{
    BackoffConfig, Certificate, ClientOptions, ObjectMeta, ObjectStore, ObjectStoreExt, PutPayload, RetryConfig,
    aws::AmazonS3Builder, local::LocalFileSystem, path::Path, prefix::PrefixStore,
};
use varve_types::{BackupStore, Bucket};

use crate::Result;

/// Callers go on trying after these, and say meanwhile what they wait for.
const RETRIES: usize = 3;
/// In one listing. A layer of this many packs has 16 TiB.
pub(crate) const MAX_OBJECTS: usize = 4 << 20;
const CATALOGUES: &str = "catalogues";
const MAX_CATALOGUE_BYTES: usize = 1 << 30;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    /// Try again.
    #[error("the backup store does not answer: {cause}")]
    Unavailable { cause: String },
    #[error("the backup store denies access: {cause}")]
    Denied { cause: String },
    #[error("the backup store lacks {0}")]
    Missing(String),
    #[error("{path} in the backup store is damaged: {why}")]
    Damaged { path: String, why: String },
    #[error("the backup store cannot be used: {0}")]
    Unusable(String),
}

impl StoreError {
    pub(crate) fn damaged(path: &Path, why: impl ToString) -> Self {
        Self::Damaged { path: path.to_string(), why: why.to_string() }
    }

    pub(crate) fn newer(path: &Path, version: u32) -> Self {
        Self::Unusable(format!("{path} has version {version} of the format, which needs a newer Varve"))
    }
}

/// `path` is set where an object's absence is an answer. Elsewhere it is the bucket that is not there.
fn explain(error: &object_store::Error, path: Option<&Path>) -> StoreError {
    use object_store::Error::{NotFound, PermissionDenied, Unauthenticated};
    let causes = || std::iter::successors(Some::<&dyn Error>(error), |error| (*error).source());
    let text = causes().last().map(ToString::to_string).unwrap_or_default();
    let between = |open, close| Some(text.split_once(open)?.1.split_once(close)?.0);
    let cause = between("<Message>", "</Message>").or(between("<Code>", "</Code>")).unwrap_or(&text).to_owned();
    // A listing's failure has its status only in words.
    let has_status = |status| text.contains(&format!("status code: {status}"));
    let is_forbidden = |cause: &dyn Error| cause.to_string().contains("(os error 13)");
    match (error, path) {
        _ if text.contains("NoSuchBucket") => StoreError::Unusable("there is no such bucket".into()),
        (NotFound { .. }, Some(path)) => StoreError::Missing(path.to_string()),
        (PermissionDenied { .. } | Unauthenticated { .. }, _) => StoreError::Denied { cause },
        _ if has_status(401) || has_status(403) || causes().any(is_forbidden) => StoreError::Denied { cause },
        _ => StoreError::Unavailable { cause },
    }
}

fn bucket(bucket: &Bucket) -> object_store::Result<Arc<dyn ObjectStore>> {
    // It fails only if one has been installed already.
    #[expect(deprecated, reason = "tonic and kube use ring too, and one provider is enough to build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let timeout = Duration::from_secs(bucket.timeout_seconds.into());
    let mut options =
        ClientOptions::new().with_allow_http(bucket.endpoint.starts_with("http://")).with_timeout(timeout);
    for certificate in Certificate::from_pem_bundle(bucket.authority.as_bytes())? {
        options = options.with_root_certificate(certificate);
    }
    let backoff =
        BackoffConfig { init_backoff: Duration::from_millis(50), max_backoff: Duration::from_secs(2), base: 2.0 };
    // With both keys given, the client asks no metadata service for others.
    let builder = AmazonS3Builder::new()
        .with_endpoint(&bucket.endpoint)
        .with_bucket_name(&bucket.name)
        .with_region(&bucket.region)
        .with_access_key_id(&bucket.access_key)
        .with_secret_access_key(&bucket.secret_key.0)
        .with_retry(RetryConfig { backoff, max_retries: RETRIES, retry_timeout: timeout });
    let build = |options| builder.clone().with_client_options(options).build();
    // A machine without authorities of its own fails the first, even if the endpoint needs none.
    let client = build(options.clone()).or_else(|_| build(options.with_no_system_certificates(true)))?;
    Ok(Arc::new(PrefixStore::new(client, Path::parse(&bucket.prefix)?)))
}

#[derive(Clone)]
pub struct Store(Arc<dyn ObjectStore>);

impl Store {
    /// It sends no request.
    pub fn open(location: &BackupStore) -> Result<Self> {
        match location {
            BackupStore::S3(it) => bucket(it).map(Self).map_err(|error| StoreError::Unusable(error.to_string())),
            // It may only not be mounted yet.
            BackupStore::Folder(path) => match LocalFileSystem::new_with_prefix(path) {
                Ok(folder) => Ok(Self(Arc::new(folder.with_fsync(true).with_automatic_cleanup(true)))),
                Err(_) => Err(StoreError::Unavailable { cause: format!("there is no folder {path}") }),
            },
        }
    }

    pub(crate) async fn put(&self, path: &Path, payload: impl Into<PutPayload>) -> Result<()> {
        self.0.put(path, payload.into()).await.map(drop).map_err(|error| explain(&error, None))
    }

    pub(crate) async fn get(&self, path: &Path, max_bytes: usize) -> Result<Bytes> {
        let found = self.0.get(path).await.map_err(|error| explain(&error, Some(path)))?;
        if found.meta.size > max_bytes as u64 {
            return Err(StoreError::damaged(path, "it is too long"));
        }
        found.bytes().await.map_err(|error| explain(&error, Some(path)))
    }

    /// In order of path.
    pub(crate) async fn list(&self, prefix: &Path) -> Result<Vec<ObjectMeta>> {
        let found = self.0.list(Some(prefix)).take(MAX_OBJECTS + 1).try_collect::<Vec<_>>().await;
        let mut found = found.map_err(|error| explain(&error, None))?;
        if found.len() > MAX_OBJECTS {
            return Err(StoreError::Unusable(format!("{prefix} has more than {MAX_OBJECTS} objects")));
        }
        found.sort_by(|a, b| a.location.cmp(&b.location));
        Ok(found)
    }

    /// The names of the folders directly in one.
    pub(crate) async fn folders(&self, prefix: &Path) -> Result<Vec<String>> {
        let found = self.0.list_with_delimiter(Some(prefix)).await.map_err(|error| explain(&error, None))?;
        Ok(found.common_prefixes.iter().filter_map(|path| Some(path.filename()?.to_owned())).collect())
    }

    pub(crate) async fn remove(&self, paths: Vec<Path>) -> Result<()> {
        let mut outcomes = self.0.delete_stream(stream::iter(paths).map(Ok).boxed());
        while let Some(outcome) = outcomes.next().await {
            match outcome {
                Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
                Err(error) => return Err(explain(&error, None)),
            }
        }
        Ok(())
    }

    /// Whether it answers and lets us list.
    pub async fn probe(&self) -> Result<()> {
        self.folders(&CATALOGUES.into()).await.map(drop)
    }

    /// A copy of the control plane's records of one cluster. Returns its path.
    pub async fn put_catalogue(&self, cluster: &str, name: &str, bytes: Vec<u8>) -> Result<String> {
        let path = Path::from_iter([CATALOGUES, cluster, name]);
        self.put(&path, bytes).await.map(|()| path.to_string())
    }

    /// Without a name, the one that was written last.
    pub async fn catalogue(&self, cluster: &str, name: Option<&str>) -> Result<Bytes> {
        let folder = Path::from_iter([CATALOGUES, cluster]);
        let path = match name {
            Some(name) => Path::from_iter([CATALOGUES, cluster, name]),
            None => {
                let newest = self.list(&folder).await?.into_iter().max_by_key(|object| object.last_modified);
                newest.ok_or_else(|| StoreError::Missing(format!("anything in {folder}")))?.location
            }
        };
        self.get(&path, MAX_CATALOGUE_BYTES).await
    }
}
