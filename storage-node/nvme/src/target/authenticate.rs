//! The controller's side of DH-HMAC-CHAP, between a Connect and the joining of its queue.
//!
//! Until it has succeeded the connection counts as pending, and has no effect on any controller.

use bytes::BytesMut;
use openssl::error::ErrorStack;
use varve_io::Runtime;
use varve_types::ChapKeys;
use zerocopy::{FromBytes, FromZeros, IntoBytes, little_endian::U16};

use super::{
    connection::next_command,
    key_exchange::{EXPONENT_BYTES, GROUP_BYTES, PrivateKey},
    queue::{BACKLOG_BYTES, Queue},
};
use crate::{
    transport::{Broken, Integrity, Receiver},
    wire::{
        chap::{
            self, Challenge, ControllerSuccess, Failure, Header, HostSuccess, Negotiate, Offer, Prover, Reply, kind,
        },
        command::fabrics,
        status::Status,
    },
};

/// With the explanations that the protocol numbers.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(super) enum Rejection {
    #[error("its key is wrong")]
    WrongKey = 1,
    #[error("it does not offer DH-HMAC-CHAP")]
    Protocol = 2,
    #[error("it asks for a secure channel")]
    SecureChannel = 3,
    #[error("it does not offer SHA-256")]
    Hash = 4,
    #[error("it offers no usable Diffie-Hellman group")]
    Group = 5,
    #[error("it sent a malformed message, or did not accept this node's proof")]
    Message = 6,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Unproven {
    #[error(transparent)]
    Rejected(#[from] Rejection),
    #[error(transparent)]
    Broken(#[from] Broken),
}

impl From<ErrorStack> for Unproven {
    fn from(_: ErrorStack) -> Self {
        Rejection::Group.into()
    }
}

pub(super) struct Exchange<'a> {
    pub(super) runtime: &'a dyn Runtime,
    pub(super) queue: &'a Queue,
    pub(super) receiver: &'a mut Receiver,
    pub(super) keys: &'a ChapKeys,
    pub(super) transaction: chap::Transaction<'a>,
}

impl Exchange<'_> {
    pub(super) async fn run(&mut self) -> Result<(), Unproven> {
        let group = self.negotiate().await?;
        let (mut challenge, mut sequence) = ([0; _], [0; 4]);
        [&mut challenge[..], &mut sequence].into_iter().for_each(|bytes| self.runtime.fill_secret(bytes));
        let sequence = u32::from_le_bytes(sequence).max(1).into();
        let private = (group != chap::NO_GROUP).then(|| self.private_key()).transpose()?;
        let public = private.as_ref().map(PrivateKey::public_value).transpose()?;
        let message = Challenge {
            header: self.header(kind::CHALLENGE),
            hash_bytes: chap::HASH_BYTES,
            reserved: 0,
            hash: chap::SHA_256,
            group,
            public_bytes: if public.is_some() { GROUP_BYTES } else { 0 }.into(),
            sequence,
            challenge,
        };
        self.send(&[message.as_bytes(), &public.unwrap_or_default()].concat()).await?;

        let bytes = self.receive().await?;
        let (reply, rest) = self.header(kind::REPLY).open::<Reply>(&bytes).ok_or(Rejection::Message)?;
        let is_sound = reply.hash_bytes == chap::HASH_BYTES && reply.public_bytes == message.public_bytes;
        let theirs = rest.get(..reply.public_bytes.get().into()).filter(|_| is_sound).ok_or(Rejection::Message)?;
        self.transaction.shared_secret = private.map(|key| key.shared_secret(theirs)).transpose()?;
        if !self.transaction.verify(Prover::Host, &self.keys.host, &challenge, sequence, &reply.proof) {
            return Err(Rejection::WrongKey.into());
        }

        let (header, is_mutual) = (self.header(kind::CONTROLLER_SUCCESS), reply.has_challenge != 0);
        let mut success = ControllerSuccess { header, hash_bytes: chap::HASH_BYTES, ..FromZeros::new_zeroed() };
        if is_mutual {
            success.has_proof = 1;
            success.proof =
                self.transaction.prove(Prover::Controller, &self.keys.controller, &reply.challenge, reply.sequence);
        }
        self.send(success.as_bytes()).await?;
        if is_mutual {
            let bytes = self.receive().await?;
            self.header(kind::HOST_SUCCESS).open::<HostSuccess>(&bytes).ok_or(Rejection::Message)?;
        }
        Ok(())
    }

    /// Tells the host why, if it asks, and refuses all else until it hangs up.
    pub(super) async fn reject(&mut self, rejection: Rejection) -> Broken {
        let failure = Failure { header: self.header(kind::CONTROLLER_FAILURE), code: 1, explanation: rejection as u8 };
        loop {
            if let Err(broken) = self.send(failure.as_bytes()).await {
                return broken;
            }
        }
    }

    fn header(&self, kind: [u8; 2]) -> Header {
        Header::new(kind, self.transaction.id)
    }

    fn private_key(&self) -> Result<PrivateKey, ErrorStack> {
        let mut exponent = [0; EXPONENT_BYTES];
        self.runtime.fill_secret(&mut exponent);
        PrivateKey::new(&exponent)
    }

    /// Returns the group.
    async fn negotiate(&mut self) -> Result<u8, Unproven> {
        let bytes = self.receive().await?;
        self.transaction.id = Header::read_from_prefix(&bytes).map_or(U16::ZERO, |(header, _)| header.transaction);
        let (message, rest) = self.header(kind::NEGOTIATE).open::<Negotiate>(&bytes).ok_or(Rejection::Message)?;
        if message.secure_channel != 0 {
            return Err(Rejection::SecureChannel.into());
        }
        let (offers, _) =
            <[Offer]>::ref_from_prefix_with_elems(rest, message.offers.into()).or(Err(Rejection::Message))?;
        let offer = offers.iter().find(|offer| offer.protocol == Offer::DH_HMAC_CHAP).ok_or(Rejection::Protocol)?;
        let has = |list: &[u8], count: u8, wanted: u8| list.iter().take(count.into()).any(|id| *id == wanted);
        if !has(&offer.hashes, offer.hash_count, chap::SHA_256) {
            return Err(Rejection::Hash.into());
        }
        let mut groups = [chap::FFDHE_2048, chap::NO_GROUP].into_iter();
        Ok(groups.find(|group| has(&offer.groups, offer.group_count, *group)).ok_or(Rejection::Group)?)
    }

    async fn receive(&mut self) -> Result<BytesMut, Broken> {
        let (command, _, data) = self.next(fabrics::AUTHENTICATION_SEND).await?;
        self.queue.respond(command, Status::SUCCESS, 0);
        Ok(data)
    }

    async fn send(&mut self, message: &[u8]) -> Result<(), Broken> {
        let (command, len, _) = self.next(fabrics::AUTHENTICATION_RECEIVE).await?;
        let mut data = message.to_vec();
        data.resize(len as usize, 0);
        self.queue.respond_with_data(command, len, &[data.into()]);
        Ok(())
    }

    /// The id, the length and the data of the next sound command of that kind. Those before it are refused.
    async fn next(&mut self, wanted: u8) -> Result<(u16, u32, BytesMut), Broken> {
        loop {
            self.queue.sender.outbox.below(BACKLOG_BYTES).await;
            let ((command, pdu), mut data) = (next_command(self.receiver).await?, BytesMut::new());
            let (integrity, len) = (self.receiver.copy_data(&pdu, &mut data).await?, command.dword11.get());
            self.queue.consume_entry();
            let verdict = match command.fabrics_kind() {
                kind if kind != Some(wanted) => Err(Status::AUTHENTICATION_REQUIRED),
                _ if integrity == Integrity::Damaged => Err(Status::TRANSIENT_TRANSPORT_ERROR),
                _ if command.dword10.get() >> 8 != chap::PROTOCOL >> 8 => Err(Status::INVALID_FIELD),
                _ if !(1..=chap::MESSAGE_BYTES).contains(&len) => Err(Status::INVALID_FIELD),
                Some(fabrics::AUTHENTICATION_SEND) => command.check_capsule_data(pdu.data_len),
                _ => command.check_transport_data(len),
            };
            match verdict {
                Ok(()) => return Ok((command.id.get(), len, data)),
                Err(status) => self.queue.respond(command.id.get(), status, 0),
            }
        }
    }
}
