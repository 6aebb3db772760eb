//! What a backup is of, and which layers it has. A manifest is a line of JSON with a checksum, and then JSON.

use std::collections::BTreeMap;

use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::{ObjectMeta, path::Path};
use serde::{Deserialize, Serialize};
use varve_types::{BackupId, ClusterId, KeyId, NodeId, PoolId, VolumeId, WrapperId};

use crate::{LayerRef, Result, Store, StoreError, VERSION, checksum};

const FOLDER: &str = "backups";
const KIND: &str = "varve-backup";
const MAX_BYTES: usize = 256 << 10;
/// In one store.
const MAX_BACKUPS: usize = 262_144;
const READS_IN_FLIGHT: usize = 16;

/// A checksum as text, since many readers of JSON round a number of that size.
pub(crate) mod hex {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub(crate) fn serialize<S: Serializer>(value: &u64, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&format!("{value:016x}"))
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
        u64::from_str_radix(&String::deserialize(deserializer)?, 16).map_err(D::Error::custom)
    }
}

#[derive(Serialize, Deserialize)]
struct Header {
    format: String,
    version: u32,
    #[serde(with = "hex")]
    checksum: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    pub id: BackupId,
    /// The one whose retention applies to it.
    pub policy: Option<String>,
    /// The backup that its own layer is the difference from. It may have been deleted since.
    pub previous: Option<BackupId>,
    /// In milliseconds since 1970. The first is the moment that it shows, and the second is set once it can be restored.
    pub started_at: u64,
    pub completed_at: Option<u64>,
    /// What it added to the store.
    pub added_bytes: u64,
    pub source: Source,
    /// Newest first. Until it is complete, its own is not among them.
    pub layers: Vec<LayerRef>,
}

/// The volume, as it was.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    pub cluster_id: ClusterId,
    pub pool_id: PoolId,
    pub pool: String,
    pub volume_id: VolumeId,
    pub volume: String,
    pub node_id: NodeId,
    pub size_bytes: u64,
    pub sector_bytes: u32,
    pub compressed: bool,
    pub client_compression: bool,
    pub client_deduplication: bool,
    pub formatted: Formatted,
    pub key: Option<Key>,
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Formatted {
    Never,
    Begun,
    Done,
}

/// An encrypted volume's key, wrapped with one that is not in the store.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Key {
    pub id: KeyId,
    pub wrapper: WrapperId,
    pub nonce: [u8; 12],
    pub sealed: Vec<u8>,
}

impl Manifest {
    pub fn is_available(&self) -> bool {
        self.completed_at.is_some()
    }

    /// Of all its layers, which other backups may share.
    pub fn stored_bytes(&self) -> u64 {
        self.layers.iter().fold(0, |sum, layer| sum.saturating_add(layer.stored_bytes))
    }
}

/// A manifest in the store, whether or not it can be read.
#[derive(Clone, Debug)]
pub struct Listed {
    pub volume: VolumeId,
    pub id: BackupId,
    pub manifest: Result<Manifest>,
    object: ObjectMeta,
}

pub(crate) fn path_of(volume: VolumeId, id: BackupId) -> Path {
    format!("{FOLDER}/{volume}/{id}.json").into()
}

fn ids_in(path: &Path) -> Option<(VolumeId, BackupId)> {
    let (volume, id) = path.as_ref().strip_prefix(FOLDER)?.strip_prefix('/')?.strip_suffix(".json")?.split_once('/')?;
    Some((volume.parse().ok()?, id.parse().ok()?)).filter(|(volume, id)| path_of(*volume, *id) == *path)
}

impl Store {
    pub(crate) async fn put_manifest(&self, manifest: &Manifest) -> Result<()> {
        let body = serde_json::to_string_pretty(manifest).expect("it is plain data") + "\n";
        let header = Header { format: KIND.into(), version: VERSION, checksum: checksum(body.as_bytes()) };
        let text = format!("{}\n{body}", serde_json::to_string(&header).expect("it is plain data"));
        self.put(&path_of(manifest.source.volume_id, manifest.id), text).await
    }

    pub async fn manifest(&self, volume: VolumeId, id: BackupId) -> Result<Manifest> {
        let path = path_of(volume, id);
        let (bytes, damaged) =
            (self.get(&path, MAX_BYTES).await?, |why: &dyn ToString| StoreError::damaged(&path, why.to_string()));
        let (first, body) = bytes.split_at(bytes.iter().position(|byte| *byte == b'\n').map_or(0, |end| end + 1));
        let header = serde_json::from_slice::<Header>(first).ok().filter(|header| header.format == KIND);
        let header = header.ok_or_else(|| damaged(&"it is not a manifest"))?;
        if header.version != VERSION {
            return Err(StoreError::newer(&path, header.version));
        }
        if header.checksum != checksum(body) {
            return Err(damaged(&"its checksum is wrong"));
        }
        let manifest: Manifest = serde_json::from_slice(body).map_err(|error| damaged(&error))?;
        match (manifest.source.volume_id, manifest.id) == (volume, id) {
            true if manifest.is_available() && manifest.layers.is_empty() => Err(damaged(&"it has no layers")),
            true => Ok(manifest),
            false => Err(damaged(&"it is that of another backup")),
        }
    }

    /// Those of one volume, or all. A manifest that is as it was in `known` is not read again.
    pub async fn backups(&self, volume: Option<VolumeId>, known: &[Listed]) -> Result<Vec<Listed>> {
        let folder = volume.map_or_else(|| FOLDER.into(), |volume| format!("{FOLDER}/{volume}"));
        let objects = self.list(&folder.into()).await?;
        if objects.len() > MAX_BACKUPS {
            return Err(StoreError::Unusable(format!("it has more than {MAX_BACKUPS} backups")));
        }
        let known: BTreeMap<_, _> = known.iter().map(|listed| (&listed.object.location, listed)).collect();
        let mut reads = Vec::new();
        for object in objects {
            let Some((volume, id)) = ids_in(&object.location) else { continue };
            let same = known.get(&object.location).filter(|old| old.object == object && old.manifest.is_ok());
            reads.push(self.listed(volume, id, object, same.copied()));
        }
        let found: Vec<_> = stream::iter(reads).buffered(READS_IN_FLIGHT).try_collect().await?;
        Ok(found)
    }

    async fn listed(
        &self,
        volume: VolumeId,
        id: BackupId,
        object: ObjectMeta,
        known: Option<&Listed>,
    ) -> Result<Listed> {
        let manifest = match known {
            Some(known) => known.manifest.clone(),
            None => self.manifest(volume, id).await,
        };
        match manifest {
            Err(error @ (StoreError::Unavailable { .. } | StoreError::Denied { .. })) => Err(error),
            manifest => Ok(Listed { volume, id, manifest, object }),
        }
    }
}
