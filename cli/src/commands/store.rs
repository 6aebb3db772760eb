//! The flags that name a backup store.

use std::{env, fs, path::PathBuf};

use anyhow::{Context, Result};
use varve_proto::v1::{self, backup_store::Location};
use varve_types::BackupStore;

use super::parse;

#[derive(clap::Args)]
#[command(next_help_heading = "Backup store")]
pub(crate) struct StoreFlags {
    /// A folder that every node and the control plane have under this path
    #[arg(long, value_name = "DIR", conflicts_with = "endpoint")]
    folder: Option<PathBuf>,
    /// The URL of an S3 server. The keys are taken from AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY
    #[arg(long, value_name = "URL", requires = "bucket")]
    endpoint: Option<String>,
    #[arg(long, value_name = "NAME[/PREFIX]", requires = "endpoint")]
    bucket: Option<String>,
    /// [default: us-east-1]
    #[arg(long, requires = "endpoint")]
    region: Option<String>,
    /// Certificates to trust beside the system's, in PEM form
    #[arg(long, value_name = "FILE", requires = "endpoint")]
    ca_file: Option<PathBuf>,
    /// How long a request of up to 4 MiB may take [default: 60s]
    #[arg(long, value_name = "TIME", requires = "endpoint", value_parser = parse::seconds)]
    request_timeout: Option<u32>,
}

impl StoreFlags {
    /// `None` if they name none.
    pub(crate) fn read(self) -> Result<Option<v1::BackupStore>> {
        let variable = |name| {
            env::var(name).with_context(|| format!("an S3 store takes its keys from the environment: set {name}"))
        };
        let location = match (self.folder, self.endpoint.zip(self.bucket)) {
            (Some(folder), _) => {
                let folder = std::path::absolute(folder)?.into_os_string().into_string();
                Location::Folder(folder.ok().context("the folder's path is not UTF-8")?)
            }
            (None, Some((endpoint, bucket))) => {
                let bucket = bucket.trim_start_matches("s3://");
                let (name, prefix) = bucket.split_once('/').unwrap_or((bucket, ""));
                let authority = self
                    .ca_file
                    .map(|path| fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display())));
                Location::S3(v1::Bucket {
                    endpoint,
                    name: name.into(),
                    prefix: prefix.into(),
                    region: self.region.unwrap_or_default(),
                    access_key: variable("AWS_ACCESS_KEY_ID")?,
                    secret_key: Some(v1::Secret { bytes: variable("AWS_SECRET_ACCESS_KEY")?.into() }),
                    authority: authority.transpose()?.unwrap_or_default(),
                    timeout_seconds: self.request_timeout.unwrap_or(0),
                })
            }
            (None, None) => return Ok(None),
        };
        Ok(Some((&BackupStore::try_from(v1::BackupStore { location: Some(location) })?).into()))
    }
}
