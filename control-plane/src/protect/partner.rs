//! Calling the other cluster of a pair, whether this control plane has it or another does.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard},
    time::Duration,
};

use tonic::{Code, Status};
use varve_proto::{
    admin::Client,
    dial::{Credentials, DialError, Directory},
    names::one_line,
    v1::{self, partner_service_client::PartnerServiceClient},
};
use varve_types::ClusterId;

use super::{Protector, answers};
use crate::{
    decide::replication::pairs,
    model::{Partner, Remote},
};

#[derive(Default)]
pub(super) struct Clients(Mutex<BTreeMap<(ClusterId, String), (Remote, Client)>>);

enum Way {
    Local(ClusterId),
    Remote(Client),
}

impl Remote {
    /// It checks the addresses and the certificates, and does not connect.
    pub(crate) fn client(&self) -> Result<Client, DialError> {
        let credentials = Credentials::from_pem(
            "the pair",
            self.authority.as_bytes(),
            self.certificate.as_bytes(),
            self.key.0.as_bytes(),
        );
        let credentials =
            if self.server_name.is_empty() { credentials } else { credentials.expecting(&self.server_name) };
        Client::new(Directory::Fixed { urls: self.urls.clone(), credentials })
    }
}

/// Our own callers would take the partner's code for ours, and UNAVAILABLE for a control plane that is gone.
fn passed_on(status: &Status) -> Status {
    let what = if status.code() == Code::Unavailable { "the partner is out of reach" } else { "the partner says" };
    Status::failed_precondition(one_line(&format!("{what}: {}", status.message())))
}

macro_rules! calls {
    ($($name:ident: $method:ident($request:ident) -> $response:ident;)*) => {
        impl Protector {
            $(pub(crate) async fn $name(&self, cluster: ClusterId, pair: &str, request: v1::$request) -> Result<v1::$response, Status> {
                let send = |channel| {
                    let request = Clone::clone(&request);
                    async move { PartnerServiceClient::new(channel).$method(request).await }
                };
                match self.way(cluster, pair)? {
                    Way::Local(other) => answers::$method(self, other, pair, Clone::clone(&request)).await,
                    Way::Remote(client) => client.call_any(Duration::ZERO, send).await,
                }
                .map_err(|status| passed_on(&status))
            })*
        }
    };
}

calls! {
    greet_partner: greet(GreetRequest) -> CheckPairResponse;
    send_to_partner: receive(ReceiveRequest) -> ReceiveResponse;
    ask_partner: act(ActRequest) -> ActResponse;
}

impl Clients {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<(ClusterId, String), (Remote, Client)>> {
        self.0.lock().expect("nothing panics while it holds them")
    }
}

impl Protector {
    /// Its key and its connection.
    pub(crate) fn forget_partner(&self, cluster: ClusterId, pair: &str) {
        self.partners.lock().remove(&(cluster, pair.to_owned()));
    }

    fn way(&self, cluster: ClusterId, pair: &str) -> Result<Way, Status> {
        let remote =
            match self.plane.read(cluster, |cluster| pairs::find(cluster, pair).map(|pair| pair.partner.clone()))? {
                Partner::Local(other) if self.plane.current().state.clusters.contains_key(&other) => {
                    return Ok(Way::Local(other));
                }
                Partner::Local(other) => {
                    return Err(Status::failed_precondition(format!("this control plane has no cluster {other}")));
                }
                Partner::Remote(remote) => remote,
            };
        let (mut clients, key) = (self.partners.lock(), (cluster, pair.to_owned()));
        if let Some((_, client)) = clients.get(&key).filter(|(known, _)| *known == remote) {
            return Ok(Way::Remote(client.clone()));
        }
        let client = remote.client().map_err(|error| Status::failed_precondition(error.to_string()))?;
        clients.insert(key, (remote, client.clone()));
        Ok(Way::Remote(client))
    }
}
