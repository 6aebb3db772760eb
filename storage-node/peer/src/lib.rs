//! Calls to any device of the cluster, local or remote. Callers name a device and never see a node or a socket.

mod health;
mod loans;
mod strips;
mod wire;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    net::SocketAddr,
    rc::Rc,
    time::Duration,
};

use bytes::Bytes;
pub use health::Stamp;
pub use strips::Strips;
use tokio::sync::oneshot;
use varve_device::{DeviceError, DeviceStore, Reply, Request};
use varve_io::{LocalFuture, Network, Runtime, Signal};
use varve_link::{Endpoint, Identity, Link, Server};
use varve_types::{ClusterMap, DeviceId, NodeId};

use crate::health::Health;

/// A disk of this node gets as long as a link gives another node.
const LOCAL_DEADLINE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CallError {
    /// The request may or may not have been carried out.
    #[error("it cannot be reached: {0}")]
    Unreachable(String),
    #[error(transparent)]
    Device(#[from] DeviceError),
}

impl CallError {
    /// Whether the device is out of use for now, and did not merely refuse this request.
    pub fn is_outage(&self) -> bool {
        matches!(self, Self::Unreachable(_) | Self::Device(DeviceError::Failed(_) | DeviceError::Stalled))
    }

    /// For an answer of a kind that does not go with the request.
    pub fn unexpected() -> Self {
        Self::Unreachable("its answer does not fit the request".into())
    }
}

pub type Call = LocalFuture<'static, Result<Reply, CallError>>;

/// Devices of a node with one reactor share a link. Where it has several, each gets its own, to the one that has it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Way {
    node: NodeId,
    address: SocketAddr,
    endpoint: Option<Endpoint>,
}

impl Way {
    fn to(device: DeviceId, map: &ClusterMap) -> Option<Self> {
        let node = map.devices.get(&device)?.node;
        let entry = map.nodes.get(&node)?;
        Some(Self { node, address: entry.peer_address, endpoint: (entry.reactors > 1).then(|| device.to_bytes()) })
    }

    fn is_in(&self, map: &ClusterMap) -> bool {
        match self.endpoint {
            Some(device) => Self::to(DeviceId::from_bytes(device), map) == Some(*self),
            None => map.nodes.get(&self.node).is_some_and(|it| it.peer_address == self.address && it.reactors <= 1),
        }
    }
}

/// One for each reactor. The devices of the node's other reactors are called like those of other nodes.
pub struct Peers {
    runtime: Rc<dyn Runtime>,
    network: Rc<dyn Network>,
    identity: Identity,
    local: BTreeMap<DeviceId, Rc<DeviceStore>>,
    map: RefCell<Rc<ClusterMap>>,
    links: RefCell<BTreeMap<Way, Link>>,
    health: RefCell<BTreeMap<DeviceId, Health>>,
    stamp: Cell<Stamp>,
    changed: Signal,
}

impl Peers {
    pub fn new(
        runtime: Rc<dyn Runtime>,
        network: Rc<dyn Network>,
        identity: Identity,
        devices: impl IntoIterator<Item = Rc<DeviceStore>>,
    ) -> Rc<Self> {
        let local = devices.into_iter().map(|store| (store.label().device, store)).collect();
        let (map, links, health, stamp, changed) = Default::default();
        Rc::new(Self { runtime, network, identity, local, map, links, health, stamp, changed })
    }

    pub fn runtime(&self) -> &Rc<dyn Runtime> {
        &self.runtime
    }

    pub fn map(&self) -> Rc<ClusterMap> {
        self.map.borrow().clone()
    }

    pub fn set_map(self: &Rc<Self>, map: ClusterMap) {
        if *self.map() == map {
            return;
        }
        let is_same_kind = self.identity.needs_tls.replace(map.peer_tls) == map.peer_tls;
        self.links.borrow_mut().retain(|way, _| is_same_kind && way.is_in(&map));
        let before = self.map.replace(Rc::new(map));
        self.note_map(&before);
    }

    fn is_local(&self, device: DeviceId) -> bool {
        self.local.contains_key(&device)
    }

    pub fn is_on_this_node(&self, device: DeviceId) -> bool {
        let is_with_a_sibling = |way: Way| way.node == self.identity.node && way.endpoint.is_some();
        self.is_local(device) || Way::to(device, &self.map.borrow()).is_some_and(is_with_a_sibling)
    }

    /// A request that changes something is under way when this returns, and goes on if the future is dropped.
    pub fn call(self: &Rc<Self>, device: DeviceId, request: Request, payload: Vec<Bytes>) -> Call {
        let (this, touches_disk) = (self.clone(), request.touches_disk());
        match self.local.get(&device).cloned() {
            Some(store) if matches!(request, Request::ReadShard { .. }) => Box::pin(async move {
                let answer = this.runtime.timeout(LOCAL_DEADLINE, store.handle(request, payload)).await;
                this.note(device, touches_disk, answer.unwrap_or(Err(DeviceError::Stalled)).map_err(CallError::from))
            }),
            Some(store) => {
                let (answer, answered) = oneshot::channel();
                self.runtime.spawn(async move { drop(answer.send(store.handle(request, payload).await)) });
                Box::pin(async move {
                    let result = match this.runtime.timeout(LOCAL_DEADLINE, answered).await {
                        Some(Ok(result)) => result.map_err(CallError::from),
                        Some(Err(_)) => Err(CallError::Unreachable("the node is stopping".into())),
                        None => Err(DeviceError::Stalled.into()),
                    };
                    this.note(device, touches_disk, result)
                })
            }
            None => {
                let sent = self.with_link(device, |link| link.call(wire::encode_request(device, &request, payload)));
                Box::pin(async move {
                    let result = match sent {
                        Some(sent) => sent.await.map_err(|error| CallError::Unreachable(error.to_string())),
                        None => Err(CallError::Unreachable("the cluster map does not say where it is".into())),
                    };
                    this.note(device, touches_disk, result.and_then(wire::decode_reply))
                })
            }
        }
    }

    fn with_link<T>(&self, device: DeviceId, use_link: impl FnOnce(&Link) -> T) -> Option<T> {
        let way @ Way { node, address, endpoint } = Way::to(device, &self.map.borrow())?;
        let dial =
            || Link::new(self.runtime.clone(), self.network.clone(), self.identity.clone(), node, address, endpoint);
        Some(use_link(self.links.borrow_mut().entry(way).or_insert_with(dial)))
    }

    /// Something to answer others' calls to this reactor's devices. An endpoint is the id of a device.
    pub fn server(self: Rc<Self>) -> Rc<Server> {
        let (runtime, identity) = (self.runtime.clone(), self.identity.clone());
        let handler = move |message: varve_link::Message| -> LocalFuture<'static, _> {
            let target = wire::decode_request(&message.head).and_then(|(device, request)| {
                let store = self.local.get(&device).ok_or(DeviceError::Failed("it is not on this node".into()))?;
                Ok((store.clone(), request))
            });
            Box::pin(async move {
                wire::encode_reply(match target {
                    Ok((store, request)) => store.handle(request, message.payload).await,
                    Err(error) => Err(error),
                })
            })
        };
        Server::new(runtime, identity, Rc::new(handler))
    }
}
