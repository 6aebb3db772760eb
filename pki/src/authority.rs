//! A certificate authority in memory.

use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, SanType,
};
use ring::hmac;
use varve_proto::dial::SERVER_NAME;
use varve_types::ClusterId;
use x509_parser::pem::parse_x509_pem;

use crate::{Identity, PkiError};

pub const DEFAULT_VALID_DAYS: u16 = 3650;
const AUTHORITY_VALID_DAYS: u16 = 3 * DEFAULT_VALID_DAYS;
/// Certificates are valid from this much before they are made, for hosts whose clocks are behind.
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// Whom a certificate is for.
#[derive(Clone, Debug)]
pub enum Holder {
    Varve(Identity),
    /// Either end of another protocol's connection. With host names or addresses it may serve under those.
    Plain(Vec<String>),
}

/// In PEM form.
#[derive(Clone, PartialEq, Eq)]
pub struct Issued {
    pub certificate: String,
    pub key: String,
}

pub struct Authority {
    certificate: String,
    issuer: Issuer<'static, KeyPair>,
}

impl Authority {
    pub fn generate() -> Result<Issued, PkiError> {
        let key = KeyPair::generate()?;
        // A name of its own makes a stranger's certificate fail as "unknown issuer", not as a bad signature.
        let mut params = params(&format!("Varve CA {}", ClusterId::random()), Vec::new(), AUTHORITY_VALID_DAYS)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Ok(Issued { certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem() })
    }

    /// `origin` says where it is from, for the error. Of a chain, only the first certificate is kept: the authority
    /// above may vouch for strangers.
    pub fn parse(own: &Issued, origin: &str) -> Result<Self, PkiError> {
        const END: &str = "-----END CERTIFICATE-----";
        let unreadable = |cause| PkiError::Unreadable { origin: origin.into(), cause };
        let certificate = format!("{}\n", own.certificate.split_inclusive(END).next().unwrap_or_default());
        let issuer = Issuer::from_ca_cert_pem(&certificate, KeyPair::from_pem(&own.key).map_err(unreadable)?);
        Ok(Self { issuer: issuer.map_err(unreadable)?, certificate })
    }

    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    /// 32 hexadecimal digits, the same for all who hold this authority. They tell nothing of its key.
    pub fn password_for(&self, purpose: &str) -> String {
        let key = hmac::Key::new(hmac::HMAC_SHA256, self.issuer.key().serialized_der());
        hmac::sign(&key, purpose.as_bytes()).as_ref()[..16].iter().map(|byte| format!("{byte:02x}")).collect()
    }

    pub fn sign(&self, holder: &Holder, valid_days: u16) -> Result<Issued, PkiError> {
        use ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
        let (names, usages) = match holder {
            Holder::Varve(Identity::ControlPlane) => (vec![SERVER_NAME.into()], vec![ServerAuth]),
            Holder::Varve(Identity::PillarAgent) => (vec![varve_proto::pools::SERVER_NAME.into()], vec![ServerAuth]),
            Holder::Plain(names) if !names.is_empty() => (names.clone(), vec![ClientAuth, ServerAuth]),
            _ => (Vec::new(), vec![ClientAuth]),
        };
        let mut params = params("Varve", names, valid_days)?;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = usages;
        if let Holder::Varve(identity) = holder {
            identity.check()?;
            params.subject_alt_names.insert(0, SanType::URI(identity.to_string().try_into()?));
        }
        let key = KeyPair::generate()?;
        Ok(Issued { certificate: params.signed_by(&key, &self.issuer)?.pem(), key: key.serialize_pem() })
    }

    /// Keeps `present` if this authority signed it, and over a third of `valid_days` is left of it.
    pub fn renew(&self, present: Option<Issued>, holder: &Holder, valid_days: u16) -> Result<Issued, PkiError> {
        let wanted_until = since_1970() + DAY * u32::from(valid_days) / 3;
        match present {
            Some(present) if self.vouches_until(&present).is_some_and(|end| end > wanted_until) => Ok(present),
            _ => self.sign(holder, valid_days),
        }
    }

    fn vouches_until(&self, issued: &Issued) -> Option<Duration> {
        let [own, other] = [&self.certificate, &issued.certificate].map(|pem| parse_x509_pem(pem.as_bytes()).ok());
        let ((_, own), (_, other)) = (own?, other?);
        let (own, other) = (own.parse_x509().ok()?, other.parse_x509().ok()?);
        other.verify_signature(Some(own.public_key())).ok().filter(|()| other.issuer() == own.subject())?;
        Some(Duration::from_secs(other.validity().not_after.timestamp().try_into().ok()?))
    }
}

fn since_1970() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn params(common_name: &str, names: Vec<String>, valid_days: u16) -> Result<CertificateParams, rcgen::Error> {
    let now = rcgen::date_time_ymd(1970, 1, 1) + since_1970();
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_before = now - DAY;
    params.not_after = now + DAY * u32::from(valid_days);
    Ok(params)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_a_chain_only_the_first_certificate_is_trusted_however_its_lines_end() {
        let [own, above] = [(); 2].map(|()| Authority::generate().unwrap());
        assert_eq!(Authority::parse(&own, "memory").unwrap().certificate(), own.certificate);
        for line_end in ["\n", "\r\n"] {
            let certificate = format!("{}{}", own.certificate, above.certificate).replace('\n', line_end);
            let authority = Authority::parse(&Issued { certificate, key: own.key.clone() }, "memory").unwrap();
            assert_eq!(authority.certificate().matches("BEGIN").count(), 1);
        }
    }

    #[test]
    fn a_certificate_is_renewed_when_it_is_old_or_from_another_authority_and_not_otherwise() {
        let authority = || Authority::parse(&Authority::generate().unwrap(), "memory").unwrap();
        let (ours, holder) = (authority(), Holder::Varve(Identity::ControlPlane));
        let is_kept = |issued: Issued| ours.renew(Some(issued.clone()), &holder, 90).unwrap() == issued;
        assert!(is_kept(ours.sign(&holder, 31).unwrap()));
        assert!(!is_kept(ours.sign(&holder, 29).unwrap()));
        assert!(!is_kept(authority().sign(&holder, 90).unwrap()));
        assert!(!is_kept(Issued { certificate: "rubbish".into(), key: String::new() }));
    }
}
