//! A certificate authority in a folder, and the identities that it issues.

use std::{
    fs::{self, DirBuilder, File, OpenOptions},
    io::{self, Write},
    net::IpAddr,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, SanType,
};
use varve_proto::{
    dial::{CA_FILE, CERTIFICATE_FILE, KEY_FILE, SERVER_NAME},
    names::NameError,
};
use varve_types::ClusterId;

use crate::Identity;

pub const DEFAULT_VALID_DAYS: u16 = 3650;
const AUTHORITY_VALID_DAYS: u16 = 3 * DEFAULT_VALID_DAYS;
const CA_KEY_FILE: &str = "ca.key";
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Debug, thiserror::Error)]
pub enum PkiError {
    #[error("cannot {action} {}: {cause}", path.display())]
    File { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("{} is not a certificate authority's: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: rcgen::Error },
    #[error("{} already holds another authority's certificate or another identity: use an empty folder", .0.display())]
    Occupied(PathBuf),
    #[error("cannot make a certificate: {0}")]
    Make(#[from] rcgen::Error),
    #[error(transparent)]
    Name(#[from] NameError),
}

pub struct Authority {
    certificate_pem: String,
    issuer: Issuer<'static, KeyPair>,
}

impl Authority {
    /// Makes an authority in `dir` unless there is one. Also returns whether it did.
    pub fn ensure(dir: &Path) -> Result<(Self, bool), PkiError> {
        // The certificate is written last, so without it no identity can have been issued.
        let create = !dir.join(CA_FILE).exists();
        if create {
            let key = KeyPair::generate()?;
            // A name of its own makes a stranger's certificate fail as "unknown issuer", not as a bad signature.
            let mut params = params(&format!("Varve CA {}", ClusterId::random()), AUTHORITY_VALID_DAYS);
            params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
            params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
            let certificate = params.self_signed(&key)?;
            write(dir, CA_KEY_FILE, &key.serialize_pem(), 0o600)?;
            write(dir, CA_FILE, &certificate.pem(), 0o644)?;
        }
        Ok((Self::open(dir)?, create))
    }

    pub fn open(dir: &Path) -> Result<Self, PkiError> {
        let read = |file| {
            let path = dir.join(file);
            fs::read_to_string(&path).map_err(|cause| PkiError::File { action: "read", path, cause })
        };
        let unreadable = |file| move |cause| PkiError::Unreadable { path: dir.join(file), cause };
        let certificate_pem = read(CA_FILE)?;
        let key = KeyPair::from_pem(&read(CA_KEY_FILE)?).map_err(unreadable(CA_KEY_FILE))?;
        let issuer = Issuer::from_ca_cert_pem(&certificate_pem, key).map_err(unreadable(CA_FILE))?;
        Ok(Self { certificate_pem, issuer })
    }

    /// Writes `ca.crt`, `tls.crt` and `tls.key` to `dir`. If it has this identity already, that is renewed.
    pub fn issue(&self, identity: &Identity, valid_days: u16, dir: &Path) -> Result<(), PkiError> {
        identity.check()?;
        let other_authority = fs::read_to_string(dir.join(CA_FILE)).is_ok_and(|pem| pem != self.certificate_pem);
        let other_identity = dir.join(CERTIFICATE_FILE).exists() && identity_in(dir).as_ref() != Some(identity);
        if other_authority || other_identity {
            return Err(PkiError::Occupied(dir.to_owned()));
        }
        let mut params = params("Varve", valid_days);
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.subject_alt_names = vec![SanType::URI(identity.to_string().try_into()?)];
        if *identity == Identity::ControlPlane {
            params.subject_alt_names.push(SanType::DnsName(SERVER_NAME.try_into()?));
            params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        } else {
            params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        }
        self.sign(&params, dir)
    }

    /// A certificate for either end of a connection to etcd, which names no Varve identity. etcd admits whomever its
    /// authority vouches for, so this must not be the authority of the nodes and users.
    pub fn issue_for_etcd(&self, addresses: &[IpAddr], valid_days: u16, dir: &Path) -> Result<(), PkiError> {
        let mut params = params("Varve", valid_days);
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.subject_alt_names = addresses.iter().copied().map(SanType::IpAddress).collect();
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        if !addresses.is_empty() {
            params.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
        }
        self.sign(&params, dir)
    }

    fn sign(&self, params: &CertificateParams, dir: &Path) -> Result<(), PkiError> {
        let key = KeyPair::generate()?;
        let certificate = params.signed_by(&key, &self.issuer)?;
        write(dir, CA_FILE, &self.certificate_pem, 0o644)?;
        write(dir, KEY_FILE, &key.serialize_pem(), 0o600)?;
        write(dir, CERTIFICATE_FILE, &certificate.pem(), 0o644)
    }
}

/// Whom the certificate in a TLS folder names.
pub(crate) fn identity_in(dir: &Path) -> Option<Identity> {
    let (_, pem) = x509_parser::pem::parse_x509_pem(&fs::read(dir.join(CERTIFICATE_FILE)).ok()?).ok()?;
    Identity::from_certificate(&pem.contents)
}

fn params(common_name: &str, valid_days: u16) -> CertificateParams {
    let now = rcgen::date_time_ymd(1970, 1, 1) + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    // A day early, for hosts whose clocks are behind.
    params.not_before = now - DAY;
    params.not_after = now + DAY * u32::from(valid_days);
    params
}

/// Replaces the file in one step. It has its mode from the moment that it exists.
fn write(dir: &Path, name: &str, text: &str, mode: u32) -> Result<(), PkiError> {
    let (path, draft) = (dir.join(name), dir.join(format!(".{name}.new")));
    let replace = || {
        DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        if draft.exists() {
            fs::remove_file(&draft)?;
        }
        let mut file = OpenOptions::new().write(true).create_new(true).mode(mode).open(&draft)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        fs::rename(&draft, &path)?;
        File::open(dir)?.sync_all()
    };
    replace().map_err(|cause| PkiError::File { action: "write", path: path.clone(), cause })
}
