//! One tenure of this worker as an export's server.

use std::{pin::pin, sync::Arc, thread, time::Duration};

use kube::{
    ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};
use tokio::{
    sync::{oneshot, watch},
    time::{sleep, timeout},
};
use tonic::Status;
use varve_crds::{
    NFSExport,
    common::Time,
    nfs_export::{Phase, is_server_nqn},
};
use varve_proto::names::{is_shared_nqn, one_line};

use super::{Sharing, ioctls, nfsd::Instance, relay::Door};
use crate::{
    Handle,
    capability::Filesystem,
    node::{Worker, blocking, fabrics, failed, filesystem::Wish, stage::disconnect},
    reduction::Reduction,
};

const RETRY_PAUSE: Duration = Duration::from_secs(2);
/// A filesystem that has not unmounted by then waits for its volume, and has that taken away.
const UNMOUNT_DEADLINE: Duration = Duration::from_secs(10);

type Watched = watch::Receiver<Arc<NFSExport>>;

async fn is_dismissed(export: &mut Watched) {
    while export.changed().await.is_ok() {}
}

impl Sharing {
    /// Returns once the sender of `export` has gone, and the volume is disconnected.
    pub(super) async fn serve(self: Arc<Self>, host_nqn: String, mut export: Watched) {
        let name = export.borrow().name_any();
        let Ok(handle) = Handle::parse(&export.borrow().spec.volume_ref) else { return };
        let _tenure = loop {
            match self.tenures.take(&handle.volume.to_string()).await {
                Ok(tenure) => break tenure,
                Err(_) if export.has_changed().is_err() => return,
                Err(_) => {}
            }
        };
        let Worker { name: worker, client, .. } = &*self.worker;
        let (turns, staged) = Default::default();
        let server = Arc::new(Worker { name: worker.clone(), host_nqn, client: client.clone(), turns, staged });
        let tending = tokio::spawn(server.clone().tend_paths());
        while export.has_changed().is_ok() {
            let Err(status) = self.attempt(&server, handle, &mut export).await else { break };
            tracing::warn!(export = name, "cannot be served: {}", status.message());
            let message = one_line(&format!("worker {worker}: {}", status.message()));
            let present = export.borrow().clone();
            if export.has_changed().is_ok()
                && present.status.as_ref().is_some_and(|it| it.message.as_ref() != Some(&message))
            {
                self.report(&present, json!({"phase": Phase::Assembling, "message": message})).await;
            }
            _ = timeout(RETRY_PAUSE, is_dismissed(&mut export)).await;
        }
        tending.abort();
        let outcome = disconnect(handle.volume, |host| host == server.host_nqn).await;
        tracing::info!(export = name, ?outcome, "no longer served here");
    }

    /// Only if the export is still as it was seen, and so still this tenure's.
    async fn report(&self, export: &NFSExport, status: Value) -> bool {
        let patch = Patch::Merge(json!({"metadata": {"resourceVersion": export.resource_version()}, "status": status}));
        self.exports.patch_status(&export.name_any(), &PatchParams::default(), &patch).await.is_ok()
    }

    /// Connects the volume, fences whoever else used it, and gives it a filesystem if it is new.
    async fn prepare(
        &self,
        server: &Worker,
        handle: Handle,
        export: &NFSExport,
    ) -> Result<(fabrics::Namespace, Filesystem), Status> {
        blocking(fabrics::check_driver).await.map_err(Status::failed_precondition)?;
        // It may be built in. What matters is whether it mounts.
        _ = crate::node::tools::load_module("nfsd").await;
        let volume = server.client.locate_volume(handle.request()).await?;
        if is_shared_nqn(&volume.nqn) || Reduction::of(volume.options) != Reduction::None {
            return Err(Status::failed_precondition(
                "a volume in a shared subsystem, or with dm-vdo, cannot be exported",
            ));
        }
        if volume.hosts.iter().filter(|host| is_server_nqn(host)).ne([&server.host_nqn]) {
            return Err(Status::unavailable("waiting for the operator to give it the volume, and no other server"));
        }
        {
            let _turn = self.worker.turns.take(&handle.volume.to_string()).await?;
            self.unlink(handle.volume);
            disconnect(handle.volume, |host| host != server.host_nqn).await?;
        }
        let (volume, namespace) = server.await_device(handle).await?;
        let path = namespace.0.path.clone();
        blocking(move || ioctls::reserve_afresh(&path)).await.map_err(failed("reserve the volume"))?;
        let wish = Wish {
            volume: &volume.name,
            on_record: volume.format(),
            wanted: export.spec.filesystem,
            usual: Filesystem::Xfs,
            mkfs_options: export.spec.mkfs_options.as_deref().unwrap_or_default(),
            skips_discard: false,
            is_read_only: false,
            is_clone: volume.source.is_some(),
        };
        let filesystem = wish.provide(&namespace.0, |format| server.record(&volume, format)).await?;
        Ok((namespace, filesystem))
    }

    /// Serves until it is dismissed, or fails.
    async fn attempt(&self, server: &Worker, handle: Handle, export: &mut Watched) -> Result<(), Status> {
        let first = export.borrow().clone();
        let (namespace, filesystem) = self.prepare(server, handle, &first).await?;
        let status = first.status.clone().unwrap_or_default();
        let (ip, port) = (status.mds_node_ip.unwrap_or_default(), status.port.unwrap_or_default());
        let door = Door::open(&ip, port).map_err(failed(format!("listen on port {port} of {ip}")))?;

        let ((progress, mut reached), (tell, ended), path) =
            (watch::channel(None), oneshot::channel(), namespace.0.path.clone());
        let instance =
            Instance { volume: handle.volume, namespace, filesystem, door, export: export.clone(), progress };
        thread::Builder::new()
            .name("varve-nfsd".into())
            .spawn(move || tell.send(instance.run()))
            .map_err(failed("start a thread"))?;
        let mut ended = pin!(async { ended.await.unwrap_or_else(|_| Err(Status::internal("its thread has ended"))) });
        // The volume may next be used without an export. While there are clients, those that were fenced have to stay so.
        let settle = |outcome: Result<(), Status>| async {
            outcome?;
            let is_used = |it: Arc<NFSExport>| {
                it.uid() == first.uid()
                    && it.metadata.deletion_timestamp.is_none()
                    && it.spec.workers.as_ref().is_none_or(|all| !all.is_empty())
            };
            if self.known.state().into_iter().any(is_used) {
                return Ok(());
            }
            blocking(move || ioctls::release_all(&path).map(drop)).await.map_err(failed("release the volume"))
        };
        let since = Time::now();
        while export.has_changed().is_ok() {
            let (present, size_bytes) = (export.borrow_and_update().clone(), *reached.borrow_and_update());
            let shown = present.status.as_ref().map(|it| (it.phase, it.serving_since, it.size_bytes));
            let is_shown = match size_bytes.filter(|bytes| shown != Some((Some(Phase::Ready), Some(since), *bytes))) {
                None => true,
                Some(bytes) => {
                    let status = json!({"phase": Phase::Ready, "servingSince": since, "sizeBytes": bytes, "message": null, "phaseDeadline": null});
                    self.report(&present, status).await
                }
            };
            tokio::select! {
                outcome = &mut ended => return settle(outcome).await,
                _ = export.changed() => {}
                Ok(()) = reached.changed() => {}
                () = sleep(RETRY_PAUSE), if !is_shown => {}
            }
        }
        match timeout(UNMOUNT_DEADLINE, &mut ended).await {
            Ok(outcome) => settle(outcome).await,
            Err(_) => disconnect(handle.volume, |host| host == server.host_nqn).await.and(ended.await),
        }
    }
}
