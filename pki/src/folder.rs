//! An authority and its identities as folders of files.

use std::{
    fs::{self, DirBuilder},
    io::Write,
    net::IpAddr,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::Path,
};

use atomic_write_file::{AtomicWriteFile, unix::OpenOptionsExt as _};
use varve_proto::dial::{CA_FILE, CERTIFICATE_FILE, KEY_FILE};

use crate::{Authority, Holder, Identity, Issued, PkiError};

pub const CA_KEY_FILE: &str = "ca.key";

impl Authority {
    /// Makes an authority in `dir` unless there is one. Also returns whether it did.
    pub fn ensure(dir: &Path) -> Result<(Self, bool), PkiError> {
        let create = !dir.join(CA_FILE).exists();
        if create {
            if dir.join(CA_KEY_FILE).exists() {
                return Err(PkiError::LoneKey(dir.to_owned()));
            }
            let Issued { certificate, key } = Self::generate()?;
            write(dir, CA_KEY_FILE, &key, 0o600)?;
            write(dir, CA_FILE, &certificate, 0o644)?;
        }
        Ok((Self::open(dir)?, create))
    }

    pub fn open(dir: &Path) -> Result<Self, PkiError> {
        let read = |file| {
            let path = dir.join(file);
            fs::read_to_string(&path).map_err(|cause| PkiError::File { action: "read", path, cause })
        };
        Self::parse(&Issued { certificate: read(CA_FILE)?, key: read(CA_KEY_FILE)? }, &dir.display().to_string())
    }

    /// Writes `ca.crt`, `tls.crt` and `tls.key` to `dir`. If it has this identity already, that is renewed.
    pub fn issue(&self, identity: &Identity, valid_days: u16, dir: &Path) -> Result<(), PkiError> {
        let issued = self.sign(&Holder::Varve(identity.clone()), valid_days)?;
        let other_authority = fs::read_to_string(dir.join(CA_FILE)).is_ok_and(|pem| pem != self.certificate());
        let other_identity = dir.join(CERTIFICATE_FILE).exists() && identity_in(dir).as_ref() != Some(identity);
        if other_authority || other_identity {
            return Err(PkiError::Occupied(dir.to_owned()));
        }
        self.store(&issued, dir)
    }

    /// A certificate for either end of a connection to etcd, which names no Varve identity. etcd admits whomever its
    /// authority vouches for, so this must not be the authority of the nodes and users.
    pub fn issue_for_etcd(&self, addresses: &[IpAddr], valid_days: u16, dir: &Path) -> Result<(), PkiError> {
        self.store(&self.sign(&Holder::Plain(addresses.iter().map(IpAddr::to_string).collect()), valid_days)?, dir)
    }

    fn store(&self, issued: &Issued, dir: &Path) -> Result<(), PkiError> {
        write(dir, CA_FILE, self.certificate(), 0o644)?;
        write(dir, KEY_FILE, &issued.key, 0o600)?;
        write(dir, CERTIFICATE_FILE, &issued.certificate, 0o644)
    }
}

/// Whom the certificate in a TLS folder names.
pub fn identity_in(dir: &Path) -> Option<Identity> {
    let (_, pem) = x509_parser::pem::parse_x509_pem(&fs::read(dir.join(CERTIFICATE_FILE)).ok()?).ok()?;
    Identity::from_certificate(&pem.contents)
}

/// Replaces the file in one step. It has its mode from the moment that it exists.
fn write(dir: &Path, name: &str, text: &str, mode: u32) -> Result<(), PkiError> {
    let path = dir.join(name);
    let replace = || {
        DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        let mut file = AtomicWriteFile::options().preserve_mode(false).mode(mode).open(&path)?;
        file.write_all(text.as_bytes())?;
        file.commit()
    };
    replace().map_err(|cause| PkiError::File { action: "write", path: path.clone(), cause })
}
