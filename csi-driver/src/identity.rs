//! The identity service.

use tonic::{Request, Response};

use crate::{
    Reply,
    v1::{
        self,
        plugin_capability::{Service, Type, VolumeExpansion, service, volume_expansion},
    },
};

pub(crate) struct Identity {
    pub(crate) driver_name: String,
    /// Otherwise they are in pillar agents' pools, which have no topology, groups or changed-block lists.
    pub(crate) has_cluster_volumes: bool,
}

#[tonic::async_trait]
impl v1::identity_server::Identity for Identity {
    async fn get_plugin_info(&self, _: Request<v1::GetPluginInfoRequest>) -> Reply<v1::GetPluginInfoResponse> {
        let (name, vendor_version) = (self.driver_name.clone(), env!("CARGO_PKG_VERSION").into());
        Ok(Response::new(v1::GetPluginInfoResponse { name, vendor_version }))
    }

    async fn get_plugin_capabilities(
        &self,
        _: Request<v1::GetPluginCapabilitiesRequest>,
    ) -> Reply<v1::GetPluginCapabilitiesResponse> {
        let more = [
            service::Type::VolumeAccessibilityConstraints,
            service::Type::GroupControllerService,
            service::Type::SnapshotMetadataService,
        ];
        let services =
            [service::Type::ControllerService].into_iter().chain(more.into_iter().filter(|_| self.has_cluster_volumes));
        let growth = Type::VolumeExpansion(VolumeExpansion { r#type: volume_expansion::Type::Online.into() });
        let kinds = services.map(|kind| Type::Service(Service { r#type: kind.into() })).chain([growth]);
        let capabilities = kinds.map(|kind| v1::PluginCapability { r#type: Some(kind) }).collect();
        Ok(Response::new(v1::GetPluginCapabilitiesResponse { capabilities }))
    }

    /// It does not ask the control plane: restarting the plugin would not bring that back.
    async fn probe(&self, _: Request<v1::ProbeRequest>) -> Reply<v1::ProbeResponse> {
        Ok(Response::new(v1::ProbeResponse { ready: Some(true) }))
    }
}
