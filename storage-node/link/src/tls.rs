//! TLS 1.3 under a link.
//!
//! Both ends show the same raw Ed25519 key, which derives from the cluster's peer key, and accept no other. So it needs
//! no certificates, and the handshake that follows inside says which node each end is.

use std::{
    cell::RefCell,
    io::{self, BufRead, IoSlice, Write},
    net::SocketAddr,
    rc::Rc,
    sync::Arc,
};

use bytes::{Buf, Bytes, BytesMut};
use rustls::{
    CertificateError, ClientConfig, ClientConnection, Connection, DigitallySignedStruct, DistinguishedName, Error,
    ServerConfig, ServerConnection, SignatureScheme,
    client::{
        AlwaysResolvesClientRawPublicKeys, Resumption,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{CryptoProvider, ring, verify_tls13_signature_with_raw_key},
    pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime},
    server::{
        AlwaysResolvesServerRawPublicKeys,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
    sign::CertifiedKey,
    version::TLS13,
};
use varve_io::{LocalFuture, Stream};
use varve_types::PeerKey;

use crate::LinkError;

/// The first byte of a connection with TLS. One without begins with a letter.
pub(crate) const HANDSHAKE_RECORD: u8 = 0x16;
/// PKCS #8 for an Ed25519 key, up to its seed.
const KEY_PREFIX: [u8; 16] = [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];
const READ_BYTES: usize = 64 << 10;
/// How much is encrypted before it is written, which bounds the copy.
const WRITE_BYTES: usize = 256 << 10;

/// The cluster's key, and the judge of the other end's.
#[derive(Debug)]
struct Pin {
    own: Arc<CertifiedKey>,
    provider: Arc<CryptoProvider>,
}

impl Pin {
    fn new(key: &PeerKey) -> Result<Arc<Self>, Error> {
        let private =
            ring::sign::any_eddsa_type(&PrivatePkcs8KeyDer::from([&KEY_PREFIX[..], &key.tls_seed()].concat()))?;
        let public = private.public_key().ok_or(Error::NoCertificatesPresented)?.to_vec();
        let own = Arc::new(CertifiedKey::new(vec![public.into()], private));
        #[expect(deprecated, reason = "tonic and kube use ring too, and one provider is enough to build")]
        let provider = Arc::new(ring::default_provider());
        Ok(Arc::new(Self { own, provider }))
    }

    fn check(&self, shown: &CertificateDer<'_>) -> Result<(), Error> {
        if self.own.cert[0] == *shown { Ok(()) } else { Err(CertificateError::UnknownIssuer.into()) }
    }
}

/// What the two verifier traits have in common.
macro_rules! judge_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = &self.provider.signature_verification_algorithms;
            verify_tls13_signature_with_raw_key(message, &key.as_ref().into(), signed, algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for Pin {
    judge_signatures!();

    fn verify_server_cert(
        &self,
        shown: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(shown).map(|()| ServerCertVerified::assertion())
    }
}

impl ClientCertVerifier for Pin {
    judge_signatures!();

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        shown: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(shown).map(|()| ClientCertVerified::assertion())
    }
}

impl From<Error> for LinkError {
    fn from(error: Error) -> Self {
        if let Error::InvalidCertificate(_) = error { Self::WrongKey } else { Self::Tls(error.to_string()) }
    }
}

pub(crate) async fn dial(key: &PeerKey, stream: Rc<dyn Stream>) -> Result<Rc<dyn Stream>, LinkError> {
    let pin = Pin::new(key)?;
    let mut config = ClientConfig::builder_with_provider(pin.provider.clone())
        .with_protocol_versions(&[&TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(pin.clone())
        .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(pin.own.clone())));
    config.resumption = Resumption::disabled();
    let session = ClientConnection::new(Arc::new(config), stream.peer_address().ip().into())?;
    Secured::establish(stream, session.into(), BytesMut::new()).await
}

/// `received` is what has been read from the stream already.
pub(crate) async fn accept(
    key: &PeerKey,
    stream: Rc<dyn Stream>,
    received: BytesMut,
) -> Result<Rc<dyn Stream>, LinkError> {
    let pin = Pin::new(key)?;
    let mut config = ServerConfig::builder_with_provider(pin.provider.clone())
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(pin.clone())
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(pin.own.clone())));
    config.send_tls13_tickets = 0;
    Secured::establish(stream, ServerConnection::new(Arc::new(config))?.into(), received).await
}

/// Records that reading gives rise to, such as the answer to a change of keys, leave with the next write.
struct Secured {
    stream: Rc<dyn Stream>,
    session: RefCell<Connection>,
    /// Not yet given to the session.
    received: RefCell<BytesMut>,
}

impl Secured {
    async fn establish(
        stream: Rc<dyn Stream>,
        mut session: Connection,
        received: BytesMut,
    ) -> Result<Rc<dyn Stream>, LinkError> {
        session.set_buffer_limit(None);
        let secured = Self { stream, session: RefCell::new(session), received: RefCell::new(received) };
        loop {
            secured.flush().await?;
            if !secured.session.borrow().is_handshaking() {
                return Ok(Rc::new(secured));
            }
            secured.receive().await?;
            secured.digest()?;
        }
    }

    /// Does nothing while there are bytes left from before.
    async fn receive(&self) -> io::Result<()> {
        if self.received.borrow().is_empty() {
            let mut buffer = self.received.take();
            buffer.reserve(READ_BYTES);
            self.received.replace(self.stream.read(buffer).await?);
        }
        Ok(())
    }

    /// Gives the session as many received bytes as it takes at once. Its plaintext has to be used up.
    fn digest(&self) -> Result<(), Error> {
        let (mut session, mut received) = (self.session.borrow_mut(), self.received.borrow_mut());
        let taken = session.read_tls(&mut &received[..]).map_err(|error| Error::General(error.to_string()))?;
        received.advance(taken);
        session.process_new_packets().map(drop)
    }

    /// Whether there was any.
    fn take_plaintext(&self, buffer: &mut BytesMut) -> io::Result<bool> {
        let mut session = self.session.borrow_mut();
        let mut reader = session.reader();
        let len = match reader.fill_buf() {
            Ok([]) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(plain) => {
                let len = plain.len().min(buffer.capacity() - buffer.len());
                buffer.extend_from_slice(&plain[..len]);
                len
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
            Err(error) => return Err(error),
        };
        reader.consume(len);
        Ok(true)
    }

    async fn flush(&self) -> io::Result<()> {
        let mut records = Vec::new();
        while self.session.borrow().wants_write() {
            self.session.borrow_mut().write_tls(&mut records)?;
        }
        if records.is_empty() { Ok(()) } else { self.stream.write_all(vec![records.into()]).await }
    }
}

impl Stream for Secured {
    fn local_address(&self) -> SocketAddr {
        self.stream.local_address()
    }

    fn peer_address(&self) -> SocketAddr {
        self.stream.peer_address()
    }

    fn read(&self, mut buffer: BytesMut) -> LocalFuture<'_, io::Result<BytesMut>> {
        Box::pin(async move {
            let before = buffer.len();
            while buffer.len() < buffer.capacity() {
                if !self.take_plaintext(&mut buffer)? {
                    if buffer.len() > before && self.received.borrow().is_empty() {
                        break;
                    }
                    self.receive().await?;
                    self.digest().map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
                }
            }
            Ok(buffer)
        })
    }

    fn write_all(&self, parts: Vec<Bytes>) -> LocalFuture<'_, io::Result<()>> {
        Box::pin(async move {
            let mut bytes = 0;
            let go_together = |part: &Bytes, _: &Bytes| {
                bytes = if bytes < WRITE_BYTES { bytes + part.len() } else { part.len() };
                bytes < WRITE_BYTES
            };
            for batch in parts.chunk_by(go_together) {
                let slices: Vec<_> = batch.iter().map(|part| IoSlice::new(part)).collect();
                let taken = self.session.borrow_mut().writer().write_vectored(&slices)?;
                if taken < batch.iter().map(Bytes::len).sum() {
                    return Err(io::ErrorKind::WriteZero.into());
                }
                self.flush().await?;
            }
            Ok(())
        })
    }

    fn shutdown(&self) {
        self.stream.shutdown();
    }
}
