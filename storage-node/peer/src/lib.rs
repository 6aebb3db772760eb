//! Calls to any device of the cluster, local or remote. Callers name a device and never see a node or a socket.

mod wire;

use std::{cell::RefCell, collections::BTreeMap, net::SocketAddr, rc::Rc, time::Duration};

use bytes::Bytes;
use tokio::sync::oneshot;
use varve_device::{DeviceError, DeviceStore, Reply, Request};
use varve_io::{Listener, LocalFuture, Network, Runtime, Time};
use varve_link::{Identity, Link};
use varve_types::{ClusterMap, DeviceId, NodeId};

/// How long a device that did not answer is avoided where there is a choice.
const SUSPICION: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CallError {
    /// The request may or may not have been carried out.
    #[error("it cannot be reached: {0}")]
    Unreachable(String),
    #[error(transparent)]
    Device(#[from] DeviceError),
}

impl CallError {
    /// For an answer of a kind that does not go with the request.
    pub fn unexpected() -> Self {
        Self::Unreachable("its answer does not fit the request".into())
    }
}

pub type Call = LocalFuture<'static, Result<Reply, CallError>>;

pub struct Peers {
    runtime: Rc<dyn Runtime>,
    network: Rc<dyn Network>,
    identity: Identity,
    local: BTreeMap<DeviceId, Rc<DeviceStore>>,
    map: RefCell<Rc<ClusterMap>>,
    links: RefCell<BTreeMap<NodeId, (SocketAddr, Link)>>,
    suspect_until: RefCell<BTreeMap<DeviceId, Time>>,
}

impl Peers {
    pub fn new(
        runtime: Rc<dyn Runtime>,
        network: Rc<dyn Network>,
        identity: Identity,
        devices: impl IntoIterator<Item = Rc<DeviceStore>>,
    ) -> Rc<Self> {
        let local = devices.into_iter().map(|store| (store.label().device, store)).collect();
        let (map, links, suspect_until) = Default::default();
        Rc::new(Self { runtime, network, identity, local, map, links, suspect_until })
    }

    pub fn runtime(&self) -> &Rc<dyn Runtime> {
        &self.runtime
    }

    pub fn map(&self) -> Rc<ClusterMap> {
        self.map.borrow().clone()
    }

    pub fn set_map(&self, map: ClusterMap) {
        let unchanged = |node: &NodeId, address| map.nodes.get(node).is_some_and(|node| node.peer_address == address);
        self.links.borrow_mut().retain(|node, (address, _)| unchanged(node, *address));
        self.map.replace(Rc::new(map));
    }

    pub fn is_local(&self, device: DeviceId) -> bool {
        self.local.contains_key(&device)
    }

    /// Whether a call would probably fail. Only a hint: where nothing else will do, call anyway.
    pub fn is_suspect(&self, device: DeviceId) -> bool {
        self.suspect_until.borrow().get(&device).is_some_and(|until| self.runtime.now() < *until)
            || !self.is_local(device) && !self.map.borrow().devices.get(&device).is_some_and(|entry| entry.online)
    }

    /// The devices that have lately not answered this node, whatever the control plane hears from them.
    pub fn unreachable(&self) -> Vec<DeviceId> {
        let now = self.runtime.now();
        self.suspect_until.borrow().iter().filter(|(_, until)| now < **until).map(|(device, _)| *device).collect()
    }

    /// A request that changes something is under way when this returns, and goes on if the future is dropped.
    pub fn call(self: &Rc<Self>, device: DeviceId, request: Request, payload: Vec<Bytes>) -> Call {
        let this = self.clone();
        match self.local.get(&device).cloned() {
            Some(store) if matches!(request, Request::ReadShard { .. }) => {
                Box::pin(
                    async move { this.note(device, store.handle(request, payload).await.map_err(CallError::from)) },
                )
            }
            Some(store) => {
                let (answer, answered) = oneshot::channel();
                self.runtime.spawn(async move { drop(answer.send(store.handle(request, payload).await)) });
                Box::pin(async move {
                    let result = answered.await.map_err(|_| CallError::Unreachable("the node is stopping".into()))?;
                    this.note(device, result.map_err(CallError::from))
                })
            }
            None => {
                let sent = self.with_link(device, |link| link.call(wire::encode_request(device, &request, payload)));
                Box::pin(async move {
                    let result = match sent {
                        Some(sent) => sent.await.map_err(|error| CallError::Unreachable(error.to_string())),
                        None => Err(CallError::Unreachable("the cluster map does not say where it is".into())),
                    };
                    this.note(device, result.and_then(wire::decode_reply))
                })
            }
        }
    }

    fn with_link<T>(&self, device: DeviceId, use_link: impl FnOnce(&Link) -> T) -> Option<T> {
        let map = self.map.borrow();
        let node = map.devices.get(&device)?.node;
        let address = map.nodes.get(&node)?.peer_address;
        let dial = || Link::new(self.runtime.clone(), self.network.clone(), self.identity.clone(), node, address);
        Some(use_link(&self.links.borrow_mut().entry(node).or_insert_with(|| (address, dial())).1))
    }

    fn note(&self, device: DeviceId, result: Result<Reply, CallError>) -> Result<Reply, CallError> {
        let mut suspects = self.suspect_until.borrow_mut();
        match &result {
            Err(error @ (CallError::Unreachable(_) | CallError::Device(DeviceError::Failed(_)))) => {
                if suspects.insert(device, self.runtime.now() + SUSPICION).is_none() {
                    tracing::warn!(%device, %error, "a device does not answer");
                }
            }
            _ => {
                if suspects.remove(&device).is_some() {
                    tracing::info!(%device, "a device answers again");
                }
            }
        }
        result
    }

    /// Answers other nodes' calls to this node's devices, for ever.
    pub async fn serve(self: Rc<Self>, listener: Box<dyn Listener>) {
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
        varve_link::serve(runtime, listener, identity, Rc::new(handler)).await;
    }
}
