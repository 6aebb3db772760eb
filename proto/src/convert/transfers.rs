//! Transfers, their reports, and the backup store.

use varve_types::{
    BackupId, BackupStore, Bucket, Epoch, LinkKey, Route, SecretText, SnapshotId, Transfer, TransferId, TransferReport,
    TransferState, VolumeId,
};

use super::{ConvertError, advertised_address, id_from_wire};
use crate::{
    limits::MAX_TEXT_BYTES,
    names::one_line,
    v1::{self, backup_store::Location, transfer, transfer_report},
};

const USUAL_REGION: &str = "us-east-1";
const USUAL_TIMEOUT_SECONDS: u32 = 60;
const MAX_TIMEOUT_SECONDS: u32 = 3600;
const MAX_AUTHORITY_BYTES: usize = 16 << 10;

impl From<&BackupStore> for v1::BackupStore {
    fn from(store: &BackupStore) -> Self {
        let location = match store.clone() {
            BackupStore::Folder(path) => Location::Folder(path),
            BackupStore::S3(Bucket {
                endpoint,
                name,
                prefix,
                region,
                access_key,
                secret_key,
                authority,
                timeout_seconds,
            }) => {
                let secret_key = Some(v1::Secret { bytes: secret_key.0.into_bytes() });
                Location::S3(v1::Bucket {
                    endpoint,
                    name,
                    prefix,
                    region,
                    access_key,
                    secret_key,
                    authority,
                    timeout_seconds,
                })
            }
        };
        Self { location: Some(location) }
    }
}

fn require(holds: bool, complaint: &'static str) -> Result<(), ConvertError> {
    if holds { Ok(()) } else { Err(ConvertError::Store(complaint)) }
}

/// Of letters, digits and these signs, so that it is safe in a URL or a header.
fn is_word(text: &str, signs: &str) -> bool {
    (1..=MAX_TEXT_BYTES).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric() || signs.contains(c))
}

fn is_path(text: &str) -> bool {
    text.len() <= MAX_TEXT_BYTES && text.split('/').all(|part| is_word(part, "._-") && !matches!(part, "." | ".."))
}

fn is_endpoint(text: &str) -> bool {
    let has_port =
        |uri: &tonic::transport::Uri| uri.port_u16().is_some() || uri.authority().map(|it| it.as_str()) == uri.host();
    text.parse::<tonic::transport::Uri>().is_ok_and(|uri| {
        matches!(uri.scheme_str(), Some("http" | "https"))
            && is_word(text, ":/._-[]")
            && uri.host().is_some_and(|host| !host.is_empty())
            && has_port(&uri)
    })
}

impl TryFrom<v1::BackupStore> for BackupStore {
    type Error = ConvertError;

    fn try_from(store: v1::BackupStore) -> Result<Self, ConvertError> {
        let bucket = match store.location.ok_or(ConvertError::Missing("the backup store's location"))? {
            Location::S3(bucket) => bucket,
            Location::Folder(path) => {
                let is_fit = path.starts_with('/') && path.len() <= MAX_TEXT_BYTES && !path.contains(char::is_control);
                return require(is_fit, "a folder is an absolute path").map(|()| Self::Folder(path));
            }
        };
        let secret_key = String::from_utf8(bucket.secret_key.unwrap_or_default().bytes).unwrap_or_default();
        let bucket = Bucket {
            endpoint: bucket.endpoint.trim().trim_end_matches('/').into(),
            name: bucket.name,
            prefix: bucket.prefix.trim_matches('/').into(),
            region: if bucket.region.is_empty() { USUAL_REGION.into() } else { bucket.region },
            access_key: bucket.access_key.trim().into(),
            secret_key: SecretText(secret_key.trim().into()),
            authority: bucket.authority,
            timeout_seconds: if bucket.timeout_seconds == 0 { USUAL_TIMEOUT_SECONDS } else { bucket.timeout_seconds },
        };
        require(is_endpoint(&bucket.endpoint), "an endpoint is a URL such as https://s3.example.com")?;
        require(
            is_path(&bucket.name) && !bucket.name.contains('/'),
            "a bucket's name has letters, digits, '.', '_' and '-'",
        )?;
        require(
            bucket.prefix.is_empty() || is_path(&bucket.prefix),
            "a prefix has letters, digits, '.', '_', '-' and '/'",
        )?;
        require(is_word(&bucket.region, "_-"), "a region has letters, digits, '_' and '-'")?;
        require(is_word(&bucket.access_key, "._-+=@:$"), "it needs an access key, of letters, digits and plain signs")?;
        require((1..=MAX_TEXT_BYTES).contains(&bucket.secret_key.0.len()), "it needs a secret key")?;
        require(bucket.authority.len() <= MAX_AUTHORITY_BYTES, "its authority has at most 16 KiB")?;
        require(
            bucket.authority.is_empty() || bucket.authority.contains("CERTIFICATE-----"),
            "its authority is not in PEM form",
        )?;
        require(bucket.timeout_seconds <= MAX_TIMEOUT_SECONDS, "its timeout is at most an hour")?;
        Ok(Self::S3(bucket))
    }
}

pub(super) fn to_wire((id, Transfer { route, from_block, epoch, store }): (&TransferId, &Transfer)) -> v1::Transfer {
    let bytes = |id: &SnapshotId| id.to_bytes().to_vec();
    let secret = |key: &LinkKey| Some(v1::Secret { bytes: key.0.into() });
    let route = match route {
        Route::ToStore { snapshot, base } => {
            transfer::Route::ToStore(transfer::ToStore { snapshot: bytes(snapshot), base: base.as_ref().map(bytes) })
        }
        Route::FromStore { volume, backup } => transfer::Route::FromStore(transfer::FromStore {
            volume: volume.to_bytes().into(),
            backup: backup.to_bytes().into(),
        }),
        Route::Offer { snapshot, key } => {
            transfer::Route::Offer(transfer::Offer { snapshot: bytes(snapshot), key: secret(key) })
        }
        Route::Pull { address, volume, key, base } => transfer::Route::Pull(transfer::Pull {
            address: address.to_string(),
            volume: volume.to_bytes().into(),
            key: secret(key),
            base: base.as_ref().map(bytes),
        }),
    };
    let store = store.as_ref().map(Into::into);
    v1::Transfer { id: id.to_bytes().into(), route: Some(route), from_block: *from_block, epoch: epoch.0, store }
}

pub fn link_key(secret: Option<v1::Secret>) -> Result<LinkKey, ConvertError> {
    secret.unwrap_or_default().open("a link's key").map(LinkKey)
}

pub(super) fn from_wire(transfer: v1::Transfer) -> Result<(TransferId, Transfer), ConvertError> {
    let snapshot = |bytes: Vec<u8>| id_from_wire("a snapshot id", &bytes, SnapshotId::from_bytes);
    let volume = |bytes: Vec<u8>| id_from_wire("a volume id", &bytes, VolumeId::from_bytes);
    let route = match transfer.route.ok_or(ConvertError::Missing("a transfer's route"))? {
        transfer::Route::ToStore(it) => {
            Route::ToStore { snapshot: snapshot(it.snapshot)?, base: it.base.map(snapshot).transpose()? }
        }
        transfer::Route::FromStore(it) => Route::FromStore {
            volume: volume(it.volume)?,
            backup: id_from_wire("a backup id", &it.backup, BackupId::from_bytes)?,
        },
        transfer::Route::Offer(it) => Route::Offer { snapshot: snapshot(it.snapshot)?, key: link_key(it.key)? },
        transfer::Route::Pull(it) => Route::Pull {
            address: advertised_address("peer address", &it.address)?,
            volume: volume(it.volume)?,
            key: link_key(it.key)?,
            base: it.base.map(snapshot).transpose()?,
        },
    };
    let (from_block, epoch, store) =
        (transfer.from_block, Epoch(transfer.epoch), transfer.store.map(TryInto::try_into).transpose()?);
    Ok((
        id_from_wire("a transfer id", &transfer.id, TransferId::from_bytes)?,
        Transfer { route, from_block, epoch, store },
    ))
}

pub(super) fn report_to_wire((id, report): (&TransferId, &TransferReport)) -> v1::TransferReport {
    let state = match &report.state {
        TransferState::Running => None,
        TransferState::Waiting(why) => Some(transfer_report::State::Waiting(one_line(why))),
        TransferState::Done => Some(transfer_report::State::Done(transfer_report::Done {})),
        TransferState::Failed(why) => Some(transfer_report::State::Failed(one_line(why))),
    };
    v1::TransferReport {
        id: id.to_bytes().into(),
        next_block: report.next_block,
        moved_bytes: report.moved_bytes,
        state,
    }
}

pub(super) fn report_from_wire(report: v1::TransferReport) -> Result<(TransferId, TransferReport), ConvertError> {
    let state = match report.state {
        None => TransferState::Running,
        Some(transfer_report::State::Waiting(why)) => TransferState::Waiting(one_line(&why)),
        Some(transfer_report::State::Done(_)) => TransferState::Done,
        Some(transfer_report::State::Failed(why)) => TransferState::Failed(one_line(&why)),
    };
    let id = id_from_wire("a transfer id", &report.id, TransferId::from_bytes)?;
    Ok((id, TransferReport { next_block: report.next_block, moved_bytes: report.moved_bytes, state }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn store(change: impl FnOnce(&mut v1::Bucket)) -> Result<BackupStore, ConvertError> {
        let (endpoint, name, access_key) = ("https://s3.example.com/".into(), "b".into(), "id\n".into());
        let mut bucket = v1::Bucket {
            endpoint,
            name,
            access_key,
            secret_key: Some(v1::Secret { bytes: b"s\n".into() }),
            ..Default::default()
        };
        change(&mut bucket);
        v1::BackupStore { location: Some(Location::S3(bucket)) }.try_into()
    }

    #[test]
    fn a_store_is_tidied_once_and_what_could_not_go_in_a_request_is_refused() {
        let tidy = store(|bucket| bucket.prefix = "/site/a/".into()).unwrap();
        assert_eq!(tidy.to_string(), "https://s3.example.com/b/site/a");
        assert_eq!(v1::BackupStore::from(&tidy).try_into(), Ok(tidy));
        for endpoint in
            ["s3.example.com", "ftp://a", "https://", "https://u:p@a", "https://a:99999", "https://a?x", "https://a b"]
        {
            assert!(store(|bucket| bucket.endpoint = endpoint.into()).is_err(), "{endpoint}");
        }
        assert!(
            store(|bucket| bucket.name = "a/b".into()).is_err()
                && store(|bucket| bucket.prefix = "a/../b".into()).is_err()
        );
        assert!(
            store(|bucket| bucket.access_key = "a\nb".into()).is_err()
                && store(|bucket| bucket.secret_key = None).is_err()
        );
    }
}
