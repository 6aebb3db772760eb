//! Authorities and certificates, kept in Secrets.

use std::collections::BTreeMap;

use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::api::{DeleteParams, ObjectMeta, PostParams};
use varve_pki::{Authority, CA_KEY_FILE, Holder, Issued};
use varve_proto::dial::{CA_FILE, CERTIFICATE_FILE, KEY_FILE, SERVER_NAME_FILE};

use crate::{
    Error, Result,
    children::{MANAGED_BY, Owner},
    context::Context,
};

/// The contents of a Secret.
pub(crate) type Files = BTreeMap<String, String>;

/// What the holder of a certificate knows the other end by.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Trust {
    pub(crate) authorities: String,
    /// Unless it is the usual one.
    pub(crate) server_name: Option<String>,
}

impl Trust {
    pub(crate) fn only(authority: &Authority) -> Self {
        Self { authorities: authority.certificate().into(), server_name: None }
    }

    pub(crate) fn files(&self) -> Files {
        let name = self.server_name.clone().map(|name| (SERVER_NAME_FILE.into(), name));
        name.into_iter().chain([(CA_FILE.into(), self.authorities.clone())]).collect()
    }
}

pub(crate) fn files(secret: &Secret) -> Files {
    let text = |(name, bytes): (&String, &ByteString)| (name.clone(), String::from_utf8_lossy(&bytes.0).into_owned());
    secret.data.iter().flatten().map(text).collect()
}

pub(crate) fn pair(files: &Files, certificate: &str, key: &str) -> Option<Issued> {
    Some(Issued { certificate: files.get(certificate)?.clone(), key: files.get(key)?.clone() })
}

/// As `varve cert init` lays it out, or else as cert-manager does.
pub(crate) fn authority_in(secret_name: &str, files: &Files) -> Result<Authority> {
    let own = pair(files, CA_FILE, CA_KEY_FILE).or_else(|| pair(files, CERTIFICATE_FILE, KEY_FILE));
    let own =
        own.ok_or_else(|| Error::Waiting(format!("the Secret {secret_name} lacks {CA_FILE} or {CA_KEY_FILE}")))?;
    Ok(Authority::parse(&own, &format!("the Secret {secret_name}"))?)
}

impl Context {
    /// Brings a Secret to what `fill` makes of its present contents, and returns that.
    ///
    /// New keys are random, so a write rests on a fresh read and fails if another came between.
    pub(crate) async fn secret(
        &self,
        name: &str,
        owner: Owner,
        fill: impl Fn(&Files) -> Result<Files>,
    ) -> Result<Files> {
        if let Some(present) = self.caches.secrets.get(name).map(|secret| files(&secret))
            && fill(&present)? == present
        {
            return Ok(present);
        }
        let api = self.api::<Secret>();
        let stored = api.get_opt(name).await?;
        let present = stored.as_ref().map(files).unwrap_or_default();
        let wanted = fill(&present)?;
        let data = Some(wanted.iter().map(|(name, text)| (name.clone(), ByteString(text.clone().into()))).collect());
        match stored {
            Some(_) if wanted == present => {}
            Some(stored) => _ = api.replace(name, &PostParams::default(), &Secret { data, ..stored }).await?,
            None => {
                let labels = Some([(MANAGED_BY.0.into(), MANAGED_BY.1.into())].into());
                let owner_references = owner.references();
                let metadata =
                    ObjectMeta { name: Some(name.into()), labels, owner_references, ..ObjectMeta::default() };
                api.create(&PostParams::default(), &Secret { metadata, data, ..Secret::default() }).await?;
            }
        }
        Ok(wanted)
    }

    pub(crate) async fn remove_secret(&self, name: &str) -> Result<()> {
        self.api::<Secret>().delete_opt(name, &DeleteParams::default()).await?;
        Ok(())
    }

    /// Made once and never removed, so that deleting a resource does not shut out the pods that are left.
    pub(crate) async fn own_authority(&self, name: &str) -> Result<Authority> {
        let fill = |present: &Files| {
            if !present.is_empty() {
                return Ok(present.clone());
            }
            let Issued { certificate, key } = Authority::generate()?;
            Ok([(CA_FILE.into(), certificate), (CA_KEY_FILE.into(), key)].into())
        };
        authority_in(name, &self.secret(name, Owner::NONE, fill).await?)
    }

    /// A Secret that is a TLS folder, renewed when two thirds of its time are over.
    pub(crate) async fn identity(
        &self,
        name: &str,
        owner: Owner,
        issuer: (&Authority, &Trust),
        holder: Holder,
    ) -> Result<Files> {
        self.secret(name, owner, |present| self.tls_files(present, issuer, &holder)).await
    }

    pub(crate) fn tls_files(
        &self,
        present: &Files,
        (authority, trust): (&Authority, &Trust),
        holder: &Holder,
    ) -> Result<Files> {
        let issued =
            authority.renew(pair(present, CERTIFICATE_FILE, KEY_FILE), holder, self.config.certificate_days)?;
        let files = [(CERTIFICATE_FILE, issued.certificate), (KEY_FILE, issued.key)];
        Ok(files.map(|(name, text)| (name.into(), text)).into_iter().chain(trust.files()).collect())
    }
}
