//! The actions on a StorageDevice. A node opens its devices only when it starts, so Restart and Replace restart it.

use std::sync::Arc;

use varve_crds::{StorageDeviceOps, StorageNode, ops::device::Action};
use varve_proto::v1::{self, DeviceState, Duty};
use varve_types::size::human;

use super::{
    Operation, Plan, Turn, missing, moves::lacks_parity, plan, require, storage::Storage, target::Target, wait_for,
};
use crate::{
    Result,
    backend::word,
    caches::{Cache, Caches},
};

type Run = super::Run<StorageDeviceOps>;

// Keys of the memo.
const WAS_IN_USE: &str = "wasInUse";
/// The ids of the node's devices before it restarted.
const KNOWN: &str = "known";

static RESTART: Plan<StorageDeviceOps> =
    plan![Requesting(LONG, Allowed) => stop_node, Awaiting(BRIEF, TooLate) => await_return; undo withdraw_stop];
static FAIL: Plan<StorageDeviceOps> = plan![
    Removing(LONG, Allowed) => await_spare,
    Failing(LONG, TooLate) => fail,
    Awaiting(LONG, TooLate) => await_removal
];
static SELF_TEST: Plan<StorageDeviceOps> =
    plan![Requesting(LONG, Allowed) => scrub, Awaiting(LONG, Allowed) => await_scrub; undo cancel_scrub];
static MIGRATE: Plan<StorageDeviceOps> =
    plan![Requesting(BRIEF, Allowed) => drain, Awaiting(LONG, Allowed) => await_removal; undo put_back];
static REPLACE: Plan<StorageDeviceOps> = plan![
    Requesting(LONG, Allowed) => stop_node,
    Adding(BRIEF, TooLate) => await_successor,
    Removing(LONG, TooLate) => retire,
    Awaiting(LONG, TooLate) => await_removal;
    undo withdraw_stop
];

impl Operation for StorageDeviceOps {
    fn cache(caches: &Caches) -> &Cache<Self> {
        &caches.device_ops
    }

    fn target(&self) -> Target {
        Target::Device(self.spec.device_ref.clone())
    }

    fn plan(&self) -> &'static Plan<Self> {
        match self.spec.action {
            Action::Restart => &RESTART,
            Action::Fail => &FAIL,
            Action::SelfTest => &SELF_TEST,
            Action::Replace => &REPLACE,
            Action::Migrate => &MIGRATE,
        }
    }

    fn is_called_off(&self) -> bool {
        self.spec.abort
    }
}

struct Subject {
    storage: Storage,
    node: Arc<StorageNode>,
    device: v1::Device,
    siblings: Vec<v1::Device>,
}

impl Subject {
    async fn of(run: &mut Run) -> Result<Self> {
        let name = &run.op.spec.device_ref;
        let resource = run.context.caches.devices.get(name).ok_or_else(|| missing("StorageDevice", name))?;
        let (storage, node) = Storage::of_node(&run.context, &resource.spec.node_ref)?;
        let devices = storage.node(&resource.spec.node_ref).await?.devices;
        let (mut own, siblings): (Vec<_>, _) = devices.into_iter().partition(|it| it.id == resource.spec.device_id);
        let device = own.pop().ok_or_else(|| missing("device", &resource.spec.device_id))?;
        run.status.device_status_before.get_or_insert(word(device.state().as_str_name()));
        Ok(Self { storage, node, device, siblings })
    }

    fn request(&self) -> v1::DeviceRequest {
        v1::DeviceRequest { cluster: self.storage.name(), id: self.device.id.clone() }
    }

    fn require_online(&self) -> Result<()> {
        let why = self.device.failure.as_ref().map(|why| format!(": {why}")).unwrap_or_default();
        let state = self.device.state();
        require(state == DeviceState::Online, format!("the device is {}{why}", word(state.as_str_name())))
    }
}

async fn stop_node(run: &mut Run) -> Result<Turn> {
    let Subject { storage, node, device, siblings } = Subject::of(run).await?;
    let is_out_of_use = matches!(device.duty(), Duty::Drained | Duty::Condemned);
    require(!is_out_of_use || run.op.spec.action == Action::Replace, "the device has been taken out of use")?;
    run.note_first(KNOWN, siblings.iter().map(|it| it.id.as_str()).collect::<Vec<_>>().join(" "))?;
    storage.bring_down(&node, &run.reason(), false).await?;
    Ok(Turn::Next)
}

async fn start_node(run: &mut Run) -> Result<Subject> {
    let Subject { storage, node, .. } = Subject::of(run).await?;
    storage.bring_up(&node, &run.reason()).await?;
    Subject::of(run).await
}

async fn withdraw_stop(run: &mut Run) -> Result<()> {
    let Subject { storage, device, .. } = Subject::of(run).await?;
    storage.withdraw(&device.node, &run.reason()).await.map(drop)
}

async fn await_return(run: &mut Run) -> Result<Turn> {
    let subject = start_node(run).await?;
    // One that was repaired away is taken back a moment after it is online.
    super::wait_unless(subject.device.state() != DeviceState::Removed, "waiting for the device to be taken back")?;
    subject.require_online()?;
    Ok(Turn::Done("its node has restarted, and the device is online".into()))
}

/// Any other may be only out of sight, with its node.
fn is_beyond_reading(device: &v1::Device) -> bool {
    matches!(device.state(), DeviceState::Failed | DeviceState::Missing | DeviceState::Removed)
}

async fn await_spare(run: &mut Run) -> Result<Turn> {
    let Subject { storage, device, .. } = Subject::of(run).await?;
    if device.duty() != Duty::Condemned {
        if !is_beyond_reading(&device) {
            let bare = storage.volumes(|it| it.head == device.node && lacks_parity(it))?.pop();
            wait_for(
                bare.map(|it| format!("waiting, since volume {} has no parity; Migrate would move its data", it.name)),
            )?;
        }
        storage.await_spare(Vec::new(), vec![device.id]).await?;
    }
    Ok(Turn::Next)
}

/// It would give up the shards that only this device has, so it looks once more.
async fn fail(run: &mut Run) -> Result<Turn> {
    let context = run.context.clone();
    let _turn = context.disruptions.lock().await;
    await_spare(run).await?;
    let subject = Subject::of(run).await?;
    run.note_task(subject.storage.client.fail_device(subject.request()).await?);
    Ok(Turn::Next)
}

async fn await_removal(run: &mut Run) -> Result<Turn> {
    let storage = Subject::of(run).await?.storage;
    let moved = run.await_task(&storage).await?.map_or(0, |task| task.done_bytes);
    require(Subject::of(run).await?.device.state() == DeviceState::Removed, "the device was put back in use")?;
    Ok(Turn::Done(format!("{} is on other devices now, and this one can be pulled", human(moved))))
}

async fn scrub(run: &mut Run) -> Result<Turn> {
    let subject = Subject::of(run).await?;
    subject.require_online()?;
    let request = v1::ScrubRequest { cluster: subject.storage.name(), device: subject.device.id };
    // Whatever scrub of this one device runs is this operation's.
    run.note_task(v1::TaskResponse { changed: true, ..subject.storage.client.scrub(request).await? });
    Ok(Turn::Next)
}

async fn await_scrub(run: &mut Run) -> Result<Turn> {
    let storage = Subject::of(run).await?.storage;
    let task = run.await_task(&storage).await?.unwrap_or_default();
    let found = format!("{} read: {} shard(s) mended, {} lost", human(task.done_bytes), task.repaired, task.lost);
    require(task.lost == 0 && task.skipped_devices == 0, format!("the device did not pass; {found}"))?;
    Ok(Turn::Done(found))
}

async fn cancel_scrub(run: &mut Run) -> Result<()> {
    let storage = Subject::of(run).await?.storage;
    run.cancel_task(&storage).await
}

async fn drain(run: &mut Run) -> Result<Turn> {
    let subject = Subject::of(run).await?;
    run.note_first(WAS_IN_USE, matches!(subject.device.duty(), Duty::Active | Duty::Lost))?;
    run.note_task(subject.storage.client.drain_device(subject.request()).await?);
    Ok(Turn::Next)
}

async fn put_back(run: &mut Run) -> Result<()> {
    let subject = Subject::of(run).await?;
    if run.recall(WAS_IN_USE) == Some("true") && !subject.storage.node(&subject.device.node).await?.drained {
        subject.storage.client.resume_device(subject.request()).await?;
    }
    Ok(())
}

async fn await_successor(run: &mut Run) -> Result<Turn> {
    let Subject { device, siblings, .. } = start_node(run).await?;
    // A drive that was swapped earlier may have been taken at an earlier start, under the same name.
    let is_successor = |it: &v1::Device| !run.recall(KNOWN).unwrap_or("").contains(&it.id) || it.path == device.path;
    let has_one = siblings.iter().any(|it| it.state() == DeviceState::Online && is_successor(it));
    require(has_one, "the node has found no new, blank drive under a name that it lists; Migrate does without one")?;
    Ok(Turn::Next)
}

async fn retire(run: &mut Run) -> Result<Turn> {
    if is_beyond_reading(&Subject::of(run).await?.device) { fail(run).await } else { drain(run).await }
}
