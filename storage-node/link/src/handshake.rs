//! Mutual challenge and response.
//!
//! ```text
//! dialler ── hello ─────────▶ acceptor
//!         ◀─ hello, proof ──
//!         ── proof ─────────▶
//! ```
//!
//! A proof is the HMAC-SHA256, under the cluster's key, of its sender's role and both hellos. Each hello holds a
//! fresh nonce, so no proof can be replayed, and the role keeps one from being reflected. An acceptor that
//! objects to a hello sends its own without a proof, from which the dialler can name the cause.
//!
//! The connection speaks the highest version in both ranges. The layout of a hello never changes.

use std::ops::RangeInclusive;

use ring::hmac;
use varve_io::{Inbox, Runtime, Stream};
use varve_types::{ClusterId, NodeId};
use zerocopy::{
    FromBytes, Immutable, IntoBytes,
    little_endian::{U16, U64},
};

use crate::{Identity, LinkError};

const MAGIC: [u8; 8] = *b"VARVLINK";
const VERSIONS: RangeInclusive<u16> = 1..=1;
pub(crate) const PROOF_BYTES: usize = 32;

/// Names one [`Link`](crate::Link) among those of its node.
pub(crate) type LinkId = [u8; 16];

/// One connection of a link. The numbers rise, so the acceptor can tell which connection is the newest.
#[derive(Clone, Copy, Default)]
pub(crate) struct Attempt {
    pub(crate) link: LinkId,
    pub(crate) number: u64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Hello {
    magic: [u8; 8],
    pub(crate) lowest_version: U16,
    pub(crate) highest_version: U16,
    cluster: [u8; 16],
    from: [u8; 16],
    to: [u8; 16],
    link: LinkId,
    attempt: U64,
    nonce: [u8; 32],
}

pub(crate) const HELLO_BYTES: usize = size_of::<Hello>();
const _: () = assert!(HELLO_BYTES == 116);

impl Hello {
    pub(crate) fn new(runtime: &dyn Runtime, identity: &Identity, to: NodeId, attempt: Attempt) -> Self {
        let mut nonce = [0; 32];
        runtime.fill_secret(&mut nonce);
        Self {
            magic: MAGIC,
            lowest_version: (*VERSIONS.start()).into(),
            highest_version: (*VERSIONS.end()).into(),
            cluster: identity.cluster.to_bytes(),
            from: identity.node.to_bytes(),
            to: to.to_bytes(),
            link: attempt.link,
            attempt: attempt.number.into(),
            nonce,
        }
    }

    async fn read(inbox: &mut Inbox) -> Result<Self, LinkError> {
        if inbox.peek(MAGIC.len()).await? != MAGIC {
            return Err(LinkError::NotAPeer);
        }
        Ok(Self::read_from_bytes(&inbox.take(HELLO_BYTES).await?).expect("exactly one hello"))
    }

    /// Whether this hello, from the other end, fits `ours`.
    fn check(&self, ours: &Self) -> Result<(), LinkError> {
        let theirs = self.lowest_version.get()..=self.highest_version.get();
        if !VERSIONS.into_iter().any(|version| theirs.contains(&version)) {
            return Err(LinkError::NoCommonVersion { ours: VERSIONS, theirs });
        }
        if self.cluster != ours.cluster {
            let [ours, theirs] = [ours.cluster, self.cluster].map(ClusterId::from_bytes);
            return Err(LinkError::WrongCluster { ours, theirs });
        }
        for (meant, reached) in [(ours.to, self.from), (self.to, ours.from)] {
            if meant != reached {
                let [meant, reached] = [meant, reached].map(NodeId::from_bytes);
                return Err(LinkError::WrongNode { meant, reached });
            }
        }
        Ok(())
    }
}

#[derive(Clone, Copy)]
enum Role {
    Dialler = 1,
    Acceptor = 2,
}

struct Transcript<'a> {
    key: hmac::Key,
    dialler: &'a Hello,
    acceptor: &'a Hello,
}

impl<'a> Transcript<'a> {
    fn new(identity: &Identity, dialler: &'a Hello, acceptor: &'a Hello) -> Self {
        Self { key: hmac::Key::new(hmac::HMAC_SHA256, &identity.key.0), dialler, acceptor }
    }

    fn signed_by(&self, role: Role) -> Vec<u8> {
        [&[role as u8], self.dialler.as_bytes(), self.acceptor.as_bytes()].concat()
    }

    fn proof(&self, role: Role) -> hmac::Tag {
        hmac::sign(&self.key, &self.signed_by(role))
    }

    async fn verify(&self, role: Role, inbox: &mut Inbox) -> Result<(), LinkError> {
        let proof = inbox.take(PROOF_BYTES).await?;
        hmac::verify(&self.key, &self.signed_by(role), &proof).map_err(|_| LinkError::WrongKey)
    }
}

pub(crate) async fn as_dialler(
    identity: &Identity,
    ours: &Hello,
    stream: &dyn Stream,
    inbox: &mut Inbox,
) -> Result<(), LinkError> {
    send(stream, &[ours.as_bytes()]).await?;
    let theirs = Hello::read(inbox).await?;
    theirs.check(ours)?;
    let transcript = Transcript::new(identity, ours, &theirs);
    transcript.verify(Role::Acceptor, inbox).await?;
    send(stream, &[transcript.proof(Role::Dialler).as_ref()]).await
}

/// Gives the node that dialled, and which of its connections this is.
pub(crate) async fn as_acceptor(
    runtime: &dyn Runtime,
    identity: &Identity,
    stream: &dyn Stream,
    inbox: &mut Inbox,
) -> Result<(NodeId, Attempt), LinkError> {
    let theirs = Hello::read(inbox).await?;
    let (peer, attempt) =
        (NodeId::from_bytes(theirs.from), Attempt { link: theirs.link, number: theirs.attempt.get() });
    let ours = Hello::new(runtime, identity, peer, attempt);
    if let Err(objection) = theirs.check(&ours) {
        // The objection says more than a failure to tell the dialler of it would.
        let _ = send(stream, &[ours.as_bytes()]).await;
        return Err(objection);
    }
    let transcript = Transcript::new(identity, &theirs, &ours);
    send(stream, &[ours.as_bytes(), transcript.proof(Role::Acceptor).as_ref()]).await?;
    transcript.verify(Role::Dialler, inbox).await?;
    Ok((peer, attempt))
}

async fn send(stream: &dyn Stream, parts: &[&[u8]]) -> Result<(), LinkError> {
    Ok(stream.write_all(vec![parts.concat().into()]).await?)
}
