//! The control plane as a node sees it. Production reaches it through the agent, and the simulator directly.

use varve_agent::Agent;
use varve_io::LocalFuture;
use varve_journal::Authority;
use varve_types::{Activation, AuthorityError, DeviceId, Epoch, EpochGrant, NodeReport, SurveyPage, VolumeId};

pub trait Control: Authority {
    /// Never waits. The latest report gets through, also after a lost connection.
    fn report(&self, report: NodeReport);

    fn tell(&self, page: SurveyPage) -> LocalFuture<'_, Result<(), AuthorityError>>;
}

pub(crate) struct OverGrpc(pub(crate) Agent);

impl Control for OverGrpc {
    fn report(&self, report: NodeReport) {
        self.0.report(report);
    }

    fn tell(&self, page: SurveyPage) -> LocalFuture<'_, Result<(), AuthorityError>> {
        Box::pin(self.0.tell(&page))
    }
}

impl Authority for OverGrpc {
    fn grant_epoch(&self, volume: VolumeId, avoid: &[DeviceId]) -> LocalFuture<'_, Result<EpochGrant, AuthorityError>> {
        Box::pin(self.0.grant_epoch(volume, avoid))
    }

    fn activate(&self, activation: Activation) -> LocalFuture<'_, Result<(), AuthorityError>> {
        Box::pin(self.0.activate(activation))
    }

    fn close(&self, volume: VolumeId, epoch: Epoch, root: Vec<u8>) -> LocalFuture<'_, Result<(), AuthorityError>> {
        Box::pin(self.0.close_volume(volume, epoch, root))
    }
}
