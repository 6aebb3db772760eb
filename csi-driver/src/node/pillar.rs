//! Staging a volume of a pillar agent. Its PillarVolumeState says where it is, and whether it has been formatted.

use std::time::Duration;

use kube::{Api, ResourceExt, api::PostParams};
use tokio::time::{Instant, timeout};
use tonic::{Code, Status};
use varve_crds::{
    PillarVolumeState,
    common::Time,
    pillar::{
        protocol::Tuning,
        volume::{self, PartialFailure, Phase, PillarVolumeStateStatus},
    },
};
use varve_proto::{names::volume_nqn, v1::Format};

use super::{
    fabrics::Namespace,
    filesystem::Wish,
    paths,
    stage::{DEVICE_DEADLINE, Staging, look_for},
};
use crate::{capability::Form, from_kubernetes, pillar::Handle};

/// A phase is only a note, and must not hold up a pod while the API server is away.
const NOTE_DEADLINE: Duration = Duration::from_secs(3);
const WRITE_ATTEMPTS: usize = 5;

pub(super) struct Stager {
    pub(super) host_nqn: String,
    pub(super) states: Api<PillarVolumeState>,
}

fn connect_options(tuning: &Tuning) -> String {
    let seconds = |value: u32| value.min(i32::MAX.cast_unsigned() / 2);
    let loss = tuning.ctrl_loss_tmo.map_or("-1".into(), |it| seconds(it).to_string());
    let depth = tuning.max_queue_size.map(|it| format!(",queue_size={it}")).unwrap_or_default();
    format!("reconnect_delay={},ctrl_loss_tmo={loss}{depth}", seconds(tuning.reconnect_delay.unwrap_or(1)).max(1))
}

impl Stager {
    /// It fails unless the volume is attached to this worker.
    async fn state(&self, volume_id: &str) -> Result<(PillarVolumeState, PillarVolumeStateStatus), Status> {
        let state = Handle::parse(volume_id)?.state(&self.states).await?;
        let status = state.status.clone().filter(|status| status.granted().contains_key(&self.host_nqn));
        Ok((state, status.ok_or_else(|| Status::failed_precondition("the volume is not attached to this worker"))?))
    }

    async fn change(
        &self,
        volume_id: &str,
        change: impl Fn(&mut PillarVolumeStateStatus) -> Result<(), Status>,
    ) -> Result<(), Status> {
        let mut outcome = Ok(());
        for _ in 0..WRITE_ATTEMPTS {
            let (state, mut status) = self.state(volume_id).await?;
            change(&mut status)?;
            if state.status.as_ref() == Some(&status) {
                return Ok(());
            }
            let state = PillarVolumeState { status: Some(status), ..state };
            outcome = self
                .states
                .replace_status(&state.name_any(), &PostParams::default(), &state)
                .await
                .map(drop)
                .map_err(from_kubernetes);
            if outcome.as_ref().err().is_none_or(|status| status.code() != Code::Aborted) {
                break;
            }
        }
        outcome
    }

    pub(super) async fn note(&self, volume_id: &str, phase: Phase, failure: Option<PartialFailure>) {
        let change = self.change(volume_id, |status| {
            (status.phase, status.partial_failure) = (Some(phase), failure.clone());
            Ok(())
        });
        _ = timeout(NOTE_DEADLINE, change).await;
    }

    async fn record(&self, volume_id: &str, format: Format) -> Result<(), Status> {
        self.change(volume_id, |status| {
            status.format = Some(match (status.format, format) {
                (Some(volume::Format::Done), Format::Begun) => {
                    return Err(Status::aborted("it has been formatted meanwhile"));
                }
                (_, Format::Begun) => volume::Format::Begun,
                _ => volume::Format::Done,
            });
            Ok(())
        })
        .await
    }

    pub(super) async fn stage(&self, volume_id: &str, staging: &Staging<'_>) -> Result<(), Status> {
        staging.run(&self.host_nqn, self.set_up(volume_id, staging)).await
    }

    async fn set_up(&self, volume_id: &str, staging: &Staging<'_>) -> Result<(), Status> {
        let (state, status) = self.state(volume_id).await?;
        let resolved = state.spec.resolved.clone().unwrap_or_default();
        let Namespace(device) =
            self.await_device(staging, &status, &connect_options(&resolved.protocol.nvme().tuning)).await?;
        let mounting = async {
            let Form::Mount { options, .. } = &staging.access.form else {
                return self.record(volume_id, Format::Done).await;
            };
            // A claim's annotation may have chosen otherwise than its PersistentVolume says.
            let config = resolved.filesystem.unwrap_or_default();
            let wish = Wish {
                volume: &state.spec.agent_volume_id,
                on_record: status
                    .format
                    .map_or(Format::Never, |it| if it == volume::Format::Begun { Format::Begun } else { Format::Done }),
                wanted: Some(config.kind()),
                usual: config.kind(),
                mkfs_options: &config.checked_mkfs_options().map_err(Status::invalid_argument)?,
                skips_discard: false,
                is_read_only: staging.access.is_read_only() || status.granted()[&self.host_nqn],
                is_clone: state.spec.source_id.is_some(),
            };
            let filesystem = wish.provide(&device, |format| self.record(volume_id, format)).await?;
            wish.mount(filesystem, &device, staging.point, config.mount_options.as_ref().unwrap_or(options)).await
        };
        let outcome = mounting.await;
        let failure = outcome.as_ref().err().map(|status| PartialFailure {
            failed_operation: "NodeStageMount".into(),
            failed_at: Time::now(),
            reason: Some("MountFailed".into()),
            message: Some(status.message().into()),
            backend_created: Some(true),
            export_created: Some(true),
        });
        self.note(volume_id, if failure.is_some() { Phase::NodeStagePartial } else { Phase::NodeStaged }, failure)
            .await;
        outcome
    }

    async fn await_device(
        &self,
        staging: &Staging<'_>,
        status: &PillarVolumeStateStatus,
        options: &str,
    ) -> Result<Namespace, Status> {
        let address = status.export_spec.as_ref().and_then(volume::ExportSpec::address);
        let address = address.ok_or_else(|| Status::failed_precondition("the volume's record has no export"))?;
        let deadline = Instant::now() + DEVICE_DEADLINE;
        loop {
            let outcome = paths::connect(&volume_nqn(staging.volume), &self.host_nqn, None, address, options).await;
            if let Some(namespace) = look_for(staging.volume).await {
                return Ok(namespace);
            }
            if Instant::now() > deadline {
                let why = outcome.map_or_else(|error| error.to_string(), |()| "it is connected".into());
                return Err(Status::unavailable(format!("no block device has appeared from {address} ({why})")));
            }
        }
    }
}
