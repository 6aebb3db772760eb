//! Where wrapping keys are kept.
//!
//! - A key is written once, under a name that is never reused, and is neither changed nor removed here.
//! - Nothing is cached, credentials included. So access that is withdrawn ends at once.
//! - No error holds a key or a token.

mod files;
mod folder;
mod http;
mod secret;
mod vault;

use std::{io, path::PathBuf};

use base64::{Engine, prelude::BASE64_STANDARD};
use varve_types::{ClusterId, WrapperId, WrappingKey};
pub use vault::check_url;

use crate::files::read_if_there;

/// Where a pod has its service account's token, its namespace and the API server's authority.
const ACCOUNT_DIR: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum KeyStoreError {
    #[error("the control plane has no key store: start it with --key-dir or --key-secret, or give the cluster a Vault")]
    None,
    #[error("cannot use {}: {cause}", path.display())]
    File { path: PathBuf, cause: io::ErrorKind },
    #[error("cannot reach {service}: {cause}")]
    Unreachable { service: String, cause: String },
    #[error("{service} refuses with status {status}: {message}")]
    Refused { service: String, status: u16, message: String },
    #[error("the key store lacks the wrapping key {0}, or it is damaged")]
    Missing(WrapperId),
}

type Result<T> = std::result::Result<T, KeyStoreError>;

/// The store of the clusters that name no Vault.
#[derive(Clone, Debug)]
pub enum Own {
    Folder(PathBuf),
    /// One that exists, in the pod's namespace.
    Secret(String),
}

#[derive(Clone, Debug, Default)]
pub struct KeyStores {
    pub own: Option<Own>,
    /// Says how to log in to Vault. See [`vault`].
    pub vault_dir: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug)]
pub struct KeyName<'a> {
    /// The cluster's Vault, if it has one.
    pub vault: Option<&'a str>,
    pub cluster: ClusterId,
    pub wrapper: WrapperId,
}

impl KeyName<'_> {
    fn flat(self) -> String {
        format!("{}.{}", self.cluster, self.wrapper)
    }
}

impl KeyStores {
    /// Succeeds only once the key can be read back.
    pub async fn put(&self, name: KeyName<'_>, key: &WrappingKey) -> Result<()> {
        let text = BASE64_STANDARD.encode(key.0);
        match (name.vault, &self.own) {
            (Some(url), _) => vault::Session::open(url, self.vault_dir.as_deref()).await?.put(name, &text).await?,
            (None, Some(Own::Folder(dir))) => folder::put(dir, name.flat(), text).await?,
            (None, Some(Own::Secret(secret))) => secret::put(secret, &name.flat(), &text).await?,
            (None, None) => return Err(KeyStoreError::None),
        }
        self.get(name).await.map(drop)
    }

    pub async fn get(&self, name: KeyName<'_>) -> Result<WrappingKey> {
        let text = match (name.vault, &self.own) {
            (Some(url), _) => vault::Session::open(url, self.vault_dir.as_deref()).await?.get(name).await?,
            (None, Some(Own::Folder(dir))) => read_if_there(&dir.join(name.flat())).await?,
            (None, Some(Own::Secret(secret))) => secret::get(secret, &name.flat()).await?,
            (None, None) => return Err(KeyStoreError::None),
        };
        let key = text.and_then(|text| BASE64_STANDARD.decode(text).ok()?.try_into().ok());
        key.map(WrappingKey).filter(|key| key.id() == name.wrapper).ok_or(KeyStoreError::Missing(name.wrapper))
    }
}
