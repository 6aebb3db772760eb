//! A copy of one cluster's records, for the backup store. They include its peer key and credentials, so it is sealed.

use ring::aead::{Aad, NONCE_LEN, Nonce};
use varve_types::{ClusterId, WrapperId, WrappingKey};

use crate::model::{Record, cipher};

const MAGIC: [u8; 8] = *b"VARVECAT";
/// The records are as in version 1 of the store.
const VERSION: u32 = 1;
/// The magic, the version, the ids of the cluster and of the wrapping key, and the nonce.
const HEADER_BYTES: usize = 8 + 4 + 16 + 16 + NONCE_LEN;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum CatalogueError {
    #[error("that backup of the control plane is damaged")]
    Damaged,
    #[error("that backup of the control plane has version {0}, which needs a newer Varve")]
    Newer(u32),
}

/// The nonce has to be random.
pub(crate) fn seal(cluster: ClusterId, records: &[Record], key: &WrappingKey, nonce: [u8; NONCE_LEN]) -> Vec<u8> {
    let header = [&MAGIC[..], &VERSION.to_le_bytes(), &cluster.to_bytes(), &key.id().to_bytes(), &nonce].concat();
    let mut body = postcard::to_stdvec(records).expect("records are plain data");
    let sealed =
        cipher(key).seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(&header), &mut body);
    sealed.expect("it is far below the cipher's limit");
    [header, body].concat()
}

/// Which key opens it.
pub(crate) fn key_of(bytes: &[u8]) -> Result<(ClusterId, WrapperId), CatalogueError> {
    let rest =
        bytes.get(..HEADER_BYTES).and_then(|header| header.strip_prefix(&MAGIC)).ok_or(CatalogueError::Damaged)?;
    let id = |at: usize| *rest[at..].first_chunk().expect("it is within the header");
    match u32::from_le_bytes(*rest.first_chunk().expect("it is within the header")) {
        VERSION => Ok((ClusterId::from_bytes(id(4)), WrapperId::from_bytes(id(20)))),
        other => Err(CatalogueError::Newer(other)),
    }
}

pub(crate) fn open(bytes: &[u8], key: &WrappingKey) -> Result<Vec<Record>, CatalogueError> {
    key_of(bytes)?;
    let (header, mut body) = (&bytes[..HEADER_BYTES], bytes[HEADER_BYTES..].to_vec());
    let nonce = Nonce::assume_unique_for_key(*header.last_chunk().expect("it is within the header"));
    let plain = cipher(key).open_in_place(nonce, Aad::from(header), &mut body).map_err(|_| CatalogueError::Damaged)?;
    postcard::from_bytes(plain).map_err(|_| CatalogueError::Damaged)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_opens_only_whole_and_with_its_key() {
        let (cluster, key) = (ClusterId::from_bytes([1; 16]), WrappingKey([2; 32]));
        let records = [Record::BackupStore(Some(varve_types::BackupStore::Folder("/plain-to-see".into())))];
        let sealed = seal(cluster, &records, &key, [3; NONCE_LEN]);
        assert_eq!((key_of(&sealed), open(&sealed, &key)), (Ok((cluster, key.id())), Ok(records.into())));
        assert!(!String::from_utf8_lossy(&sealed).contains("plain-to-see"));
        assert_eq!(open(&sealed, &WrappingKey([4; 32])), Err(CatalogueError::Damaged));
        for at in 0..sealed.len() {
            let mut flipped = sealed.clone();
            flipped[at] ^= 2;
            assert!(open(&flipped, &key).is_err() && open(&sealed[..at], &key).is_err(), "byte {at}");
        }
    }
}
