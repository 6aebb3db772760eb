//! Giving an agent the exports that it lacks, from the volumes' records. It is a no-op unless the agent has lost its own.

use kube::{
    ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tonic::Code;
use varve_crds::{
    PillarVolumeState,
    common::{Finding, with_findings},
    pillar::volume::Phase,
};
use varve_csi::pillar_export;
use varve_proto::{dial::explain, pools};

use crate::{
    Result,
    context::{Context, Custom},
};

const CONDITION: &str = "ExportReconciled";

/// Only a volume that has had trouble gets the condition.
async fn note(state: &PillarVolumeState, finding: Finding, context: &Context) -> Result<()> {
    let before = state.present_status().conditions;
    if finding.is_good() && before.iter().flatten().all(|it| it.type_ != CONDITION) {
        return Ok(());
    }
    let conditions = with_findings(before.clone(), [(CONDITION, finding)], None);
    if conditions != before {
        let patch =
            json!({"metadata": {"resourceVersion": state.resource_version()}, "status": {"conditions": conditions}});
        context.api_of(state).patch_status(&state.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await?;
    }
    Ok(())
}

/// Returns the finding for `ExportsReady`.
pub(super) async fn run(
    agent: &str,
    description: &pools::Description,
    client: &mut pools::Client,
    context: &Context,
) -> Result<Finding> {
    let mut obstacle = None;
    for state in context.caches.pillar_volumes.select(|state| state.spec.agent_ref == agent) {
        let (status, name) = (state.present_status(), Some(pillar_export::name(&state)));
        if status.deleting || matches!(status.phase, Some(Phase::Provisioning | Phase::CreatePartial)) {
            continue;
        }
        let present =
            description.exports.iter().find(|it| it.volume == name && it.generation >= status.publication_generation);
        let finding = match (present, &status.export_spec) {
            (Some(present), _) => {
                present.trouble.as_ref().map_or(Finding::good("ExportServing"), |why| Finding::bad("ExportFailed", why))
            }
            // Its creation has only just begun, or its status was lost. The next attachment gives it one.
            (None, None) if status.phase.is_none() => continue,
            (None, None) => Finding::bad("ExportSpecMissing", "its record does not say how it was exported"),
            (None, Some(spec)) => {
                match client.set_export(pillar_export::request(&state, spec)).await {
                    // A volume that is gone must not hold the others up.
                    Err(refusal) if refusal.code() == Code::NotFound => {
                        Finding::bad("VolumeMissing", refusal.message())
                    }
                    Err(refusal) if refusal.code() != Code::Aborted => {
                        obstacle = Some(format!("{}: {}", state.name_any(), explain(&refusal)));
                        Finding::bad("ExportFailed", explain(&refusal))
                    }
                    _ => Finding::good("ExportServing"),
                }
            }
        };
        note(&state, finding, context).await?;
    }
    let unserved =
        |it: &pools::description::Exported| Some(format!("{}: {}", it.volume.as_ref()?, it.trouble.as_ref()?));
    Ok(match obstacle {
        _ if !description.awaits_restore => {
            let why = description.exports.iter().find_map(unserved).or(obstacle);
            why.map_or(Finding::good("ExportsServing"), |why| Finding::bad("ExportRestoreFailed", why))
        }
        Some(why) => Finding::bad("ExportRestoreFailed", why),
        None => match client.finish_restore(pools::Empty {}).await {
            Ok(_) => Finding::good("ExportsServing"),
            Err(refusal) => Finding::bad("ExportRestorePending", explain(&refusal)),
        },
    })
}
