//! The NFSExport: giving it a server, and taking it from one that has failed.
//!
//! A server is chosen only once the volume's head has confirmed that the last one is shut out. So it is always safe to
//! give a server up, and a wrong suspicion costs only a pause.

mod choice;
mod route;

use std::sync::Arc;

use kube::{ResourceExt, api::PostParams, runtime::events::EventType};
use tonic::Code;
use varve_crds::{
    NFSExport,
    common::Time,
    names::HOST_PREFIX,
    nfs_export::{NFSExportStatus, Phase, is_server_nqn, name_for},
};
use varve_proto::v1;

use crate::{
    Error, Result,
    backend::Link,
    context::{Context, Custom, is_past},
    volumes::Handle,
};

const ASSEMBLY_SECONDS: i64 = 90;
/// For a server that is not connected to its volume to be so again.
const ABSENCE_SECONDS: i64 = 10;
/// For its node plugin to be replaced.
const PLUGIN_SECONDS: i64 = 60;
/// For a server that is dismissed to unmount.
const UNMOUNT_SECONDS: i64 = 20;
const HEAD_PATIENCE_MS: u32 = 3000;

struct Look<'a> {
    export: &'a NFSExport,
    status: NFSExportStatus,
    handle: Handle<'a>,
    context: &'a Context,
}

fn is_connected(volume: &v1::Volume, nqn: &String) -> bool {
    volume.exports.iter().any(|path| path.connected_hosts.contains(nqn))
}

pub(crate) async fn reconcile(export: Arc<NFSExport>, context: Arc<Context>) -> Result<bool> {
    let Some(handle) = Handle::parse(&export.spec.volume_ref) else { return Ok(false) };
    if !context.hold(&*export).await? {
        return Ok(false);
    }
    let status = NFSExportStatus { observed_generation: export.metadata.generation, ..export.present_status() };
    let (name, mut look) = (name_for(handle.volume), Look { export: &export, status, handle, context: &context });
    let age = |it: &NFSExport| (it.creation_timestamp(), it.name_any());
    let is_elder = |other: &NFSExport| other.spec.volume_ref.ends_with(look.handle.volume) && age(other) < age(&export);
    if let Some(elder) = context.caches.exports.select(is_elder).first().filter(|_| look.status.port.is_none()) {
        if export.is_deleted() {
            return context.release(&*export).await.map(|()| false);
        }
        look.wait(Phase::Degraded, format!("the NFSExport {} has that volume", elder.name_any()));
        return look.write().await.map(|()| false);
    }
    let _ports = if look.status.port.is_none() { Some(context.ports.lock().await) } else { None };
    if !export.is_deleted() {
        look.status.port = Some(match look.status.port {
            Some(port) => port,
            None => route::free_port(&context).await?,
        });
        look.status.service_address = route::service(&name, &export, &look.status, &context).await?;
        look.status.allowed_clients = Some(route::allowed_clients(&export, &context));
    }

    match look.steer().await {
        Ok(true) => return context.release(&*export).await.map(|()| false),
        Ok(false) => {}
        Err(error @ (Error::Waiting(_) | Error::ControlPlane(_))) if look.status.mds_node_name.is_none() => {
            look.wait(Phase::Pending, error.to_string())
        }
        Err(Error::Waiting(_)) => {}
        Err(error) => return Err(error),
    }
    look.write().await?;
    if !export.is_deleted() {
        route::point(&name, &export, &look.status, &context).await?;
    }
    Ok(look.status.phase_deadline.is_some() || look.status.fencing.is_some())
}

impl Look<'_> {
    fn wait(&mut self, phase: Phase, message: String) {
        (self.status.phase, self.status.message) = (Some(phase), Some(message));
    }

    /// Its server writes there too, so the whole status is replaced, and only if it is as it was read.
    async fn write(&self) -> Result<()> {
        if self.export.status.as_ref() != Some(&self.status) {
            let export = NFSExport { status: Some(self.status.clone()), ..self.export.clone() };
            self.context.api::<NFSExport>().replace_status(&export.name_any(), &PostParams::default(), &export).await?;
        }
        Ok(())
    }

    fn is_wanted(&self) -> bool {
        !self.export.is_deleted() && self.export.spec.workers.as_ref().is_none_or(|workers| !workers.is_empty())
    }

    /// True once the export may go.
    async fn steer(&mut self) -> Result<bool> {
        if self.export.is_deleted() && self.status.mds_node_name.is_none() && self.status.fencing.is_none() {
            return Ok(true);
        }
        let in_use =
            |copies: &[&v1::Volume]| copies.iter().find(|it| !it.hosts.is_empty()).or(copies.first()).copied().cloned();
        let known = self.context.backend.link().zip(self.context.backend.copies(&self.handle, in_use));
        let (link, volume) = known.ok_or_else(crate::Error::no_contact)?;
        match (self.status.server_nqn(), volume) {
            (Some(nqn), Some(volume)) => self.oversee(nqn, &volume, &link).await?,
            (Some(_), None) => self.dismiss("its volume is gone", false).await,
            (None, volume) => {
                self.fence(volume.as_ref(), &link).await?;
                self.choose(&link).await?;
            }
        }
        Ok(false)
    }

    async fn locate(&self, link: &Link) -> Result<Option<v1::Volume>> {
        let request = v1::GetVolumeRequest { cluster: self.handle.cluster.into(), name: self.handle.volume.into() };
        match link.client.locate_volume(request).await {
            Err(status) if status.code() == Code::NotFound => Ok(None),
            outcome => Ok(Some(outcome?)),
        }
    }

    async fn revoke(volume: &v1::Volume, nqn: &str, link: &Link) -> Result<()> {
        let (cluster, name, timeout_ms) = (volume.cluster_id.clone(), volume.id.clone(), Some(HEAD_PATIENCE_MS));
        let request = v1::UnpublishVolumeRequest { cluster, name, host_nqn: nqn.into(), timeout_ms, generation: None };
        let outcome = link.client.unpublish_volume(request).await?;
        // A head that is cut off may go on serving it until a successor has fenced that.
        match outcome.head_offline && outcome.volume.is_some_and(|it| it.state() != v1::VolumeState::Closed) {
            true => Err(Error::Waiting("the last server cannot be fenced while the volume's head is offline".into())),
            false => Ok(()),
        }
    }

    async fn dismiss(&mut self, why: &str, has_failed: bool) {
        let (fencing, worker) = (self.status.server_nqn(), self.status.mds_node_name.take());
        let note = format!("worker {} is dismissed: {why}", worker.as_deref().unwrap_or_default());
        self.context
            .event(
                self.export,
                if has_failed { EventType::Warning } else { EventType::Normal },
                "ServerDismissed",
                &note,
            )
            .await;
        (self.status.fencing, self.status.mds_node_ip, self.status.serving_since) = (fencing, None, None);
        self.status.last_failed_node_name = worker.filter(|_| has_failed);
        self.status.phase_deadline = Some(Time::in_seconds(if has_failed { -1 } else { UNMOUNT_SECONDS }));
        self.wait(Phase::Pending, note);
    }

    async fn oversee(&mut self, nqn: String, volume: &v1::Volume, link: &Link) -> Result<()> {
        let (all, worker) =
            (choice::candidates(self.export, &self.status, volume, self.context), self.status.mds_node_name.clone());
        let own = all
            .iter()
            .find(|it| Some(&it.name) == worker.as_ref() && Some(it.ip.to_string()) == self.status.mds_node_ip);
        let Some(flaws) = own.map(|own| own.flaws).filter(|_| self.is_wanted()) else {
            self.dismiss(
                if self.is_wanted() { "it is gone, or has another address" } else { "no worker uses the export" },
                false,
            )
            .await;
            return Ok(());
        };
        let has_better = |is_free_of: fn(choice::Flaws) -> bool| {
            !is_free_of(flaws) && all.iter().any(|it| it.flaws < flaws && is_free_of(it.flaws))
        };
        if has_better(|flaws| !flaws.is_cordoned) {
            self.dismiss("it is cordoned", false).await;
            return Ok(());
        }
        let suspicion = match self.status.phase {
            Some(Phase::Ready) if volume.state() == v1::VolumeState::Serving && !is_connected(volume, &nqn) => {
                Some((ABSENCE_SECONDS, "its server is not connected to the volume".into()))
            }
            Some(Phase::Ready) if has_better(|flaws| !flaws.lacks_plugin) => {
                Some((PLUGIN_SECONDS, "its server's node plugin is not ready".into()))
            }
            Some(Phase::Ready) => None,
            _ => Some((ASSEMBLY_SECONDS, self.status.message.clone().unwrap_or("its server is starting".into()))),
        };
        if let Some((_, why)) = suspicion.as_ref().filter(|_| is_past(self.status.phase_deadline)) {
            self.dismiss(why, true).await;
            return Ok(());
        }
        let deadline = |seconds| self.status.phase_deadline.into_iter().fold(Time::in_seconds(seconds), Time::min);
        (self.status.phase_deadline, self.status.message) =
            suspicion.map(|(seconds, why)| (deadline(seconds), why)).unzip();

        // An operator that was replaced may have granted an earlier tenure late.
        for other in volume.hosts.iter().filter(|host| is_server_nqn(host) && **host != nqn) {
            Self::revoke(volume, other, link).await?;
        }
        if !volume.hosts.contains(&nqn) {
            self.grant(nqn, link).await?;
        }
        Ok(())
    }

    async fn grant(&mut self, host_nqn: String, link: &Link) -> Result<()> {
        // The copy of the export may be one from before that server was fenced.
        let fresh = self.context.api::<NFSExport>().get(&self.export.name_any()).await?;
        let volume =
            self.locate(link).await?.filter(|_| fresh.present_status().server_nqn().as_ref() == Some(&host_nqn));
        let Some(v1::Volume { cluster_id: cluster, id: name, generation, .. }) = volume else { return Ok(()) };
        let request = v1::PublishVolumeRequest {
            cluster,
            name,
            host_nqn,
            timeout_ms: Some(HEAD_PATIENCE_MS),
            // Without one, a filesystem that the last server left half made would count as finished.
            generation: Some(generation),
            ..Default::default()
        };
        if let Some(status) =
            link.client.publish_volume(request).await.err().filter(|it| it.code() != Code::DeadlineExceeded)
        {
            self.status.message = Some(status.message().into());
        }
        Ok(())
    }

    /// Shuts out the last server, once that has unmounted or has had its time to.
    async fn fence(&mut self, seen: Option<&v1::Volume>, link: &Link) -> Result<()> {
        let last = self.status.fencing.clone();
        if seen.zip(last.as_ref()).is_some_and(|(volume, nqn)| is_connected(volume, nqn))
            && !is_past(self.status.phase_deadline)
        {
            return Err(Error::Waiting("waiting for the last server to unmount".into()));
        }
        if (last.is_some() || seen.is_some_and(|it| it.hosts.iter().any(|host| is_server_nqn(host))))
            && let Some(volume) = self.locate(link).await?
        {
            for nqn in
                volume.hosts.iter().filter(|host| is_server_nqn(host) && Some(*host) != last.as_ref()).chain(&last)
            {
                Self::revoke(&volume, nqn, link).await?;
            }
        }
        (self.status.fencing, self.status.phase_deadline) = (None, None);
        Ok(())
    }

    async fn choose(&mut self, link: &Link) -> Result<()> {
        if !self.is_wanted() {
            return Err(Error::Waiting("no worker uses it".into()));
        }
        let volume = self.locate(link).await?.ok_or_else(|| Error::Waiting("there is no such volume".into()))?;
        let is_client = |nqn: &str| {
            nqn.strip_prefix(HOST_PREFIX)
                .zip(self.export.spec.workers.as_ref())
                .is_some_and(|(name, all)| all.contains_key(name))
        };
        if let Some(other) = volume.hosts.iter().find(|host| !is_client(host)) {
            self.wait(Phase::Degraded, format!("the volume is attached to {other}, which may have it mounted"));
            return Ok(());
        }
        let best = choice::candidates(self.export, &self.status, &volume, self.context).into_iter().next();
        let best = best.ok_or_else(|| {
            Error::Waiting("waiting for a worker that has the node plugin, and that the pool allows".into())
        })?;
        // By the clock too, so that an export which is made anew repeats no NQN.
        self.status.tenure = (self.status.tenure + 1).max(Time::now().0.as_second().cast_unsigned());
        (self.status.mds_node_name, self.status.mds_node_ip) = (Some(best.name), Some(best.ip.to_string()));
        self.status.phase_deadline = Some(Time::in_seconds(ASSEMBLY_SECONDS));
        self.wait(Phase::Assembling, "its server is starting".into());
        Ok(())
    }
}
