//! The admin client, made to block.

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use futures_util::TryStreamExt;
use tokio::runtime::Runtime;
use tonic::{Response, Status};
pub(crate) use varve_proto::admin::Admin;
use varve_proto::{admin, v1};
use varve_types::ChapKeys;

use crate::{Globals, config::ClientConfig, status_line::StatusLine};

pub(crate) struct Client {
    inner: admin::Client,
    /// It has a thread of its own, which answers the control plane's pings between calls.
    runtime: Runtime,
    /// Empty for the only cluster.
    cluster: String,
}

impl Client {
    pub(crate) fn connect(globals: &Globals) -> Result<Self> {
        let mut config = ClientConfig::find(globals.config.as_deref())?;
        config.cluster = globals.cluster.clone().or(config.cluster);
        Self::with_config(&config)
    }

    pub(crate) fn with_config(config: &ClientConfig) -> Result<Self> {
        let inner = admin::Client::new(config.directory())?;
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        runtime.block_on(inner.connect()).map_err(in_words)?;
        Ok(Self { inner, runtime, cluster: config.cluster.clone().unwrap_or_default() })
    }

    /// For the `cluster` field of a request.
    pub(crate) fn cluster(&self) -> String {
        self.cluster.clone()
    }

    /// Makes one call, as in `client.call(Admin::get_status, request)`.
    pub(crate) fn call<Q: Clone, R>(
        &self,
        method: impl AsyncFn(&mut Admin, Q) -> Result<Response<R>, Status>,
        request: Q,
    ) -> Result<R> {
        self.call_waiting(Duration::ZERO, method, request)
    }

    pub(crate) fn call_waiting<Q: Clone, R>(
        &self,
        wait: Duration,
        method: impl AsyncFn(&mut Admin, Q) -> Result<Response<R>, Status>,
        request: Q,
    ) -> Result<R> {
        self.try_call(wait, method, request).map_err(in_words)
    }

    /// For a caller that goes by the error's code.
    pub(crate) fn try_call<Q: Clone, R>(
        &self,
        wait: Duration,
        method: impl AsyncFn(&mut Admin, Q) -> Result<Response<R>, Status>,
        request: Q,
    ) -> Result<R, Status> {
        let (method, request) = (&method, &request);
        let send = |mut admin| async move { method(&mut admin, request.clone()).await };
        let call = async {
            tokio::select! {
                outcome = self.inner.call(wait, send) => outcome,
                never = show_patience(wait), if !wait.is_zero() => match never {},
            }
        };
        self.runtime.block_on(call)
    }

    pub(crate) fn status(&self) -> Result<v1::ClusterStatus> {
        self.call(Admin::get_status, v1::GetStatusRequest { cluster: self.cluster() })
    }

    pub(crate) fn protection(&self) -> Result<v1::Protection> {
        self.call(Admin::get_protection, v1::GetProtectionRequest { cluster: self.cluster() })
    }

    pub(crate) fn nodes(&self) -> Result<Vec<v1::Node>> {
        Ok(self.call(Admin::list_nodes, v1::ListNodesRequest { cluster: self.cluster() })?.nodes)
    }

    pub(crate) fn volume(&self, name: &str) -> Result<v1::Volume> {
        self.call(Admin::get_volume, v1::GetVolumeRequest { cluster: self.cluster(), name: name.into() })
    }

    pub(crate) fn volumes(&self) -> Result<Vec<v1::Volume>> {
        self.runtime.block_on(self.inner.all_volumes(&self.cluster)).map_err(in_words)
    }

    pub(crate) fn groups(&self) -> Result<Vec<v1::Group>> {
        self.all(admin::Client::groups, v1::ListGroupsRequest { cluster: self.cluster(), ..Default::default() })
    }

    /// Every page of a list, as in `client.all(admin::Client::backups, request)`.
    pub(crate) fn all<Q, T>(&self, list: fn(&admin::Client, Q) -> admin::Listing<'_, T>, request: Q) -> Result<Vec<T>> {
        self.runtime.block_on(list(&self.inner, request).try_collect()).map_err(in_words)
    }

    /// Returns once the host can connect to the volume's `exports`.
    pub(crate) fn publish(&self, name: &str, host_nqn: &str, read_only: bool, wait: Duration) -> Result<v1::Volume> {
        let (cluster, timeout_ms) = (self.cluster(), Some(wait.as_millis().try_into()?));
        let request = v1::PublishVolumeRequest {
            cluster,
            name: name.into(),
            host_nqn: host_nqn.into(),
            timeout_ms,
            read_only,
            ..Default::default()
        };
        present(self.call_waiting(wait, Admin::publish_volume, request)?.volume)
    }

    /// `None` if the volume asks for none.
    pub(crate) fn host_keys(&self, volume: &v1::Volume, host_nqn: &str) -> Result<Option<ChapKeys>> {
        if !volume.options.unwrap_or_default().authenticated() {
            return Ok(None);
        }
        let request =
            v1::GetHostKeysRequest { cluster: self.cluster(), name: volume.id.clone(), host_nqn: host_nqn.into() };
        Ok(self.call(Admin::get_host_keys, request)?.try_into()?)
    }

    pub(crate) fn unpublish(&self, name: &str, host_nqn: &str, wait: Duration) -> Result<v1::UnpublishVolumeResponse> {
        let (cluster, timeout_ms) = (self.cluster(), Some(wait.as_millis().try_into()?));
        let request = v1::UnpublishVolumeRequest {
            cluster,
            name: name.into(),
            host_nqn: host_nqn.into(),
            timeout_ms,
            ..Default::default()
        };
        self.call_waiting(wait, Admin::unpublish_volume, request)
    }
}

async fn show_patience(wait: Duration) -> Infallible {
    let (mut line, began) = (StatusLine::default(), Instant::now());
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        line.show(&format!("waiting for the cluster: {} s of at most {}", began.elapsed().as_secs(), wait.as_secs()));
    }
}

fn in_words(status: Status) -> anyhow::Error {
    anyhow!("{}", status.message())
}

/// A part of an answer that protobuf makes optional and the API does not.
pub(crate) fn present<T>(field: Option<T>) -> Result<T> {
    field.context("the control plane's answer is incomplete")
}
