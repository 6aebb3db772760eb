//! DH-HMAC-CHAP with SHA-256: its messages, and the proofs that both ends compute.
//!
//! ```text
//! host ── negotiate ──────────────────▶ controller
//!      ◀─ challenge ──────────────────
//!      ── proof, its own challenge ───▶
//!      ◀─ success, with a proof ──────
//!      ── success ────────────────────▶
//! ```

use ring::{digest, hmac};
use varve_types::ChapKey;
use zerocopy::{
    FromBytes,
    little_endian::{U16, U32},
};

use super::{
    command::{Command, fabrics},
    layout,
};

pub(crate) const SHA_256: u8 = 1;
pub(crate) const HASH_BYTES: u8 = 32;
pub(crate) const NO_GROUP: u8 = 0;
pub(crate) const FFDHE_2048: u8 = 1;
/// What a host sets aside for a message, and so the most that one has.
pub(crate) const MESSAGE_BYTES: u32 = 4096;
/// In dword 10 of both commands: the security protocol, and its two parameters.
pub(crate) const PROTOCOL: u32 = 0xe9_01_01_00;

pub(crate) type Digest = [u8; HASH_BYTES as usize];

/// The type and the id with which each message begins.
pub(crate) mod kind {
    pub(crate) const NEGOTIATE: [u8; 2] = [0, 0];
    pub(crate) const CHALLENGE: [u8; 2] = [1, 1];
    pub(crate) const REPLY: [u8; 2] = [1, 2];
    pub(crate) const CONTROLLER_SUCCESS: [u8; 2] = [1, 3];
    pub(crate) const HOST_SUCCESS: [u8; 2] = [1, 4];
    pub(crate) const CONTROLLER_FAILURE: [u8; 2] = [0, 0xf1];
}

layout! {
    Header[6] {
        kind: [u8; 2],
        reserved: [u8; 2],
        transaction: U16,
    }
}

layout! {
    /// Its offers follow it.
    Negotiate[8] {
        header: Header,
        secure_channel: u8,
        offers: u8,
    }
}

layout! {
    Offer[64] {
        protocol: u8,
        reserved: u8,
        hash_count: u8,
        group_count: u8,
        hashes: [u8; 30],
        groups: [u8; 30],
    }
}

impl Offer {
    pub(crate) const DH_HMAC_CHAP: u8 = 1;
}

layout! {
    /// The controller's public value follows it.
    Challenge[48] {
        header: Header,
        hash_bytes: u8,
        reserved: u8,
        hash: u8,
        group: u8,
        public_bytes: U16,
        sequence @ 12: U32,
        challenge: Digest,
    }
}

layout! {
    /// The host's public value follows it.
    Reply[80] {
        header: Header,
        hash_bytes: u8,
        reserved_7: u8,
        has_challenge: u8,
        reserved_9: u8,
        public_bytes: U16,
        sequence @ 12: U32,
        proof: Digest,
        challenge: Digest,
    }
}

layout! {
    ControllerSuccess[48] {
        header: Header,
        hash_bytes: u8,
        reserved_7: u8,
        has_proof: u8,
        reserved_9: [u8; 7],
        proof @ 16: Digest,
    }
}

layout! {
    HostSuccess[16] {
        header: Header,
        reserved: [u8; 10],
    }
}

layout! {
    Failure[8] {
        header: Header,
        /// Always 1.
        code: u8,
        explanation: u8,
    }
}

impl Header {
    pub(crate) fn new(kind: [u8; 2], transaction: U16) -> Self {
        Self { kind, reserved: [0; 2], transaction }
    }

    /// The message that begins with this header, and what follows it.
    pub(crate) fn open<T: FromBytes>(self, bytes: &[u8]) -> Option<(T, &[u8])> {
        let (found, _) = Self::read_from_prefix(bytes).ok()?;
        T::read_from_prefix(bytes).ok().filter(|_| (found.kind, found.transaction) == (self.kind, self.transaction))
    }
}

pub(crate) fn send_command(len: u32) -> Command {
    Command::fabrics(fabrics::AUTHENTICATION_SEND, &[PROTOCOL, len])
}

pub(crate) fn receive_command() -> Command {
    Command::fabrics(fabrics::AUTHENTICATION_RECEIVE, &[PROTOCOL, MESSAGE_BYTES])
}

#[derive(Clone, Copy)]
pub(crate) enum Prover {
    Host,
    Controller,
}

/// What both proofs of one exchange cover.
pub(crate) struct Transaction<'a> {
    pub(crate) id: U16,
    pub(crate) host: &'a str,
    pub(crate) subsystem: &'a str,
    /// From Diffie-Hellman, if a group was chosen.
    pub(crate) shared_secret: Option<Vec<u8>>,
}

impl Transaction<'_> {
    pub(crate) fn prove(&self, prover: Prover, key: &ChapKey, challenge: &Digest, sequence: U32) -> Digest {
        let proof = hmac::sign(&hmac_key(&key.0), &self.statement(prover, challenge, sequence));
        proof.as_ref().try_into().expect("it is SHA-256")
    }

    pub(crate) fn verify(
        &self,
        prover: Prover,
        key: &ChapKey,
        challenge: &Digest,
        sequence: U32,
        proof: &Digest,
    ) -> bool {
        hmac::verify(&hmac_key(&key.0), &self.statement(prover, challenge, sequence), proof).is_ok()
    }

    fn statement(&self, prover: Prover, challenge: &Digest, sequence: U32) -> Vec<u8> {
        let augment =
            |secret: &[u8]| hmac::sign(&hmac_key(digest::digest(&digest::SHA256, secret).as_ref()), challenge);
        let augmented = self.shared_secret.as_deref().map(augment);
        let names = match prover {
            Prover::Host => format!("\0HostHost{}\0{}", self.host, self.subsystem),
            Prover::Controller => format!("\0Controller{}\0{}", self.subsystem, self.host),
        };
        let challenge = augmented.as_ref().map_or(&challenge[..], AsRef::as_ref);
        [challenge, &sequence.to_bytes(), &self.id.to_bytes(), names.as_bytes()].concat()
    }
}

fn hmac_key(secret: &[u8]) -> hmac::Key {
    hmac::Key::new(hmac::HMAC_SHA256, secret)
}
