//! The host's side of DH-HMAC-CHAP, in both directions and without a Diffie-Hellman group.

use varve_io::Runtime;
use varve_types::ChapKeys;
use zerocopy::{FromZeros, IntoBytes};

use super::{Error, queue::Queue};
use crate::wire::chap::{
    self, Challenge, ControllerSuccess, Header, HostSuccess, Negotiate, Offer, Prover, Reply, Transaction, kind,
};

pub(super) async fn authenticate(
    runtime: &dyn Runtime,
    queue: &Queue,
    keys: &ChapKeys,
    transaction: &Transaction<'_>,
) -> Result<(), Error> {
    let header = |kind| Header::new(kind, transaction.id);
    let send = async |message: &[u8]| {
        let command = chap::send_command(message.len().try_into().expect("a message is short"));
        queue.submit("Authentication Send", command, message.to_vec().into()).await
    };
    let receive = async || queue.fetch("Authentication Receive", chap::receive_command(), chap::MESSAGE_BYTES).await;

    let mut offer = Offer { protocol: Offer::DH_HMAC_CHAP, hash_count: 1, group_count: 1, ..FromZeros::new_zeroed() };
    (offer.hashes[0], offer.groups[0]) = (chap::SHA_256, chap::NO_GROUP);
    let negotiate = Negotiate { header: header(kind::NEGOTIATE), secure_channel: 0, offers: 1 };
    send(&[negotiate.as_bytes(), offer.as_bytes()].concat()).await?;
    let theirs = header(kind::CHALLENGE).open::<Challenge>(&receive().await?).map(|(challenge, _)| challenge);
    let theirs = theirs.ok_or(Error::Unproven("the target accepts nothing that this host offers"))?;

    let mut reply = Reply {
        header: header(kind::REPLY),
        hash_bytes: chap::HASH_BYTES,
        has_challenge: 1,
        sequence: 1.into(),
        proof: transaction.prove(Prover::Host, &keys.host, &theirs.challenge, theirs.sequence),
        ..FromZeros::new_zeroed()
    };
    runtime.fill_secret(&mut reply.challenge);
    send(reply.as_bytes()).await?;
    let success = header(kind::CONTROLLER_SUCCESS).open::<ControllerSuccess>(&receive().await?).map(|(it, _)| it);
    let proof = success.ok_or(Error::Unproven("the target refuses this host's key"))?.proof;
    if !transaction.verify(Prover::Controller, &keys.controller, &reply.challenge, reply.sequence, &proof) {
        return Err(Error::Unproven("the target does not have the controller's key"));
    }
    send(HostSuccess { header: header(kind::HOST_SUCCESS), reserved: [0; _] }.as_bytes()).await.map(drop)
}
