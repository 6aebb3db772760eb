//! A blocking client of the admin service.

use std::{error::Error, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use tokio::runtime::Runtime;
use tonic::{Response, Status, transport::Channel};
use varve_proto::{
    dial::{Credentials, explain, root_cause},
    limits::MAX_RESPONSE_BYTES,
    v1::{self, admin_service_client::AdminServiceClient},
};

use crate::{Globals, config::ClientConfig};

pub(crate) type Admin = AdminServiceClient<Channel>;

/// On top of the time that a call is asked to wait for a head. A dead control plane is noticed sooner, by keep-alive.
const CALL_DEADLINE: Duration = Duration::from_secs(60);

pub(crate) struct Client {
    admin: Admin,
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
        let credentials = Credentials::load(&config.tls_dir)?;
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let mut failures = Vec::new();
        for url in &config.control_plane {
            match runtime.block_on(credentials.endpoint(url)?.connect()) {
                Ok(channel) => {
                    let admin = Admin::new(channel).max_decoding_message_size(MAX_RESPONSE_BYTES);
                    return Ok(Self { admin, runtime, cluster: config.cluster.clone().unwrap_or_default() });
                }
                Err(error) => failures.push(format!("{url}: {}", root_cause(&error))),
            }
        }
        bail!("cannot reach the control plane at {}", failures.join("; nor at "))
    }

    /// For the `cluster` field of a request.
    pub(crate) fn cluster(&self) -> String {
        self.cluster.clone()
    }

    /// Makes one call, as in `client.call(Admin::get_status, request)`.
    pub(crate) fn call<Q, R>(
        &self,
        method: impl AsyncFnOnce(&mut Admin, Q) -> Result<Response<R>, Status>,
        request: Q,
    ) -> Result<R> {
        self.call_waiting(Duration::ZERO, method, request)
    }

    fn call_waiting<Q, R>(
        &self,
        wait: Duration,
        method: impl AsyncFnOnce(&mut Admin, Q) -> Result<Response<R>, Status>,
        request: Q,
    ) -> Result<R> {
        let call = async { tokio::time::timeout(wait + CALL_DEADLINE, method(&mut self.admin.clone(), request)).await };
        match self.runtime.block_on(call) {
            Ok(Ok(response)) => Ok(response.into_inner()),
            Ok(Err(status)) if status.source().is_none() => Err(anyhow!(explain(&status))),
            // TLS 1.3 refuses a client's certificate only after the handshake, and its reason is often lost.
            Ok(Err(status)) => bail!(
                "the connection to the control plane broke ({}): it has stopped, or our certificate is expired or not \
                 from its authority",
                explain(&status)
            ),
            Err(_) => bail!("the control plane did not answer in time; the command is safe to repeat"),
        }
    }

    pub(crate) fn status(&self) -> Result<v1::ClusterStatus> {
        self.call(Admin::get_status, v1::GetStatusRequest { cluster: self.cluster() })
    }

    pub(crate) fn nodes(&self) -> Result<Vec<v1::Node>> {
        Ok(self.call(Admin::list_nodes, v1::ListNodesRequest { cluster: self.cluster() })?.nodes)
    }

    pub(crate) fn volume(&self, name: &str) -> Result<v1::Volume> {
        self.call(Admin::get_volume, v1::GetVolumeRequest { cluster: self.cluster(), name: name.into() })
    }

    pub(crate) fn volumes(&self) -> Result<Vec<v1::Volume>> {
        all_pages(|page_token| {
            let page =
                self.call(Admin::list_volumes, v1::ListVolumesRequest { cluster: self.cluster(), page_token })?;
            Ok((page.volumes, page.next_page_token))
        })
    }

    pub(crate) fn groups(&self) -> Result<Vec<v1::Group>> {
        all_pages(|page_token| {
            let page = self.call(Admin::list_groups, v1::ListGroupsRequest { cluster: self.cluster(), page_token })?;
            Ok((page.groups, page.next_page_token))
        })
    }

    /// Returns once the host can connect to the volume's `exports`.
    pub(crate) fn publish(&self, name: &str, host_nqn: &str, wait: Duration) -> Result<v1::Volume> {
        let (cluster, timeout_ms) = (self.cluster(), Some(wait.as_millis().try_into()?));
        let request = v1::PublishVolumeRequest { cluster, name: name.into(), host_nqn: host_nqn.into(), timeout_ms };
        present(self.call_waiting(wait, Admin::publish_volume, request)?.volume)
    }

    pub(crate) fn unpublish(&self, name: &str, host_nqn: &str, wait: Duration) -> Result<v1::UnpublishVolumeResponse> {
        let (cluster, timeout_ms) = (self.cluster(), Some(wait.as_millis().try_into()?));
        let request = v1::UnpublishVolumeRequest { cluster, name: name.into(), host_nqn: host_nqn.into(), timeout_ms };
        self.call_waiting(wait, Admin::unpublish_volume, request)
    }
}

/// A part of an answer that protobuf makes optional and the API does not.
pub(crate) fn present<T>(field: Option<T>) -> Result<T> {
    field.context("the control plane's answer is incomplete")
}

fn all_pages<T>(page: impl Fn(String) -> Result<(Vec<T>, String)>) -> Result<Vec<T>> {
    let (mut items, mut token) = page(String::new())?;
    while !token.is_empty() {
        let (more, next) = page(token)?;
        items.extend(more);
        token = next;
    }
    Ok(items)
}
