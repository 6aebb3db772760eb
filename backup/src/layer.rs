//! A layer: packs whose ranges cover a volume without a gap, and an index of them.
//!
//! A pack's name has its range and its checksum. So two heads that write one layer never overwrite each other, and what a
//! head had stored before it died can be told from a listing.

use std::collections::BTreeMap;

use bytes::{Buf, BufMut, Bytes};
use futures_util::{Stream, StreamExt, stream};
use object_store::path::Path;
use serde::{Deserialize, Serialize};
use varve_format::{BlockNumber, BlockRange, Parcel};
use varve_types::{BackupId, VolumeId};

use crate::{Result, Store, StoreError, VERSION, checksum, store::MAX_OBJECTS};

const PACK_MAGIC: [u8; 8] = *b"VARVEPAK";
const INDEX_MAGIC: [u8; 8] = *b"VARVEIDX";
const HEADER_BYTES: usize = 12;
const INDEX_ENTRY_BYTES: usize = 24;
const INDEX: &str = "index";
/// The fastest of the usual ones. A backup should wait for the network, not for a core.
const ZSTD_LEVEL: i32 = 1;
const MAX_PACK_BYTES: usize = Parcel::MAX_BYTES + (64 << 10);
const PACKS_IN_FLIGHT: usize = 3;

/// A finished layer, as a manifest names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LayerRef {
    pub id: BackupId,
    #[serde(with = "crate::manifest::hex")]
    pub checksum: u64,
    pub stored_bytes: u64,
}

#[derive(Clone, Copy)]
pub(crate) struct Pack {
    pub(crate) range: BlockRange,
    checksum: u64,
    pub(crate) bytes: u64,
}

impl Pack {
    fn name(&self) -> String {
        format!("{:010x}-{:010x}-{:016x}", self.range.start.0, self.range.end.0, self.checksum)
    }

    fn named(name: &str, bytes: u64) -> Option<Self> {
        let numbers: Vec<_> = name.split('-').map(|part| u64::from_str_radix(part, 16).ok()).collect::<Option<_>>()?;
        let [start, end, checksum] = numbers[..] else { return None };
        let pack = Self { range: BlockRange { start: BlockNumber(start), end: BlockNumber(end) }, checksum, bytes };
        (start < end && end <= BlockNumber::END.0 && pack.name() == name).then_some(pack)
    }
}

fn header(magic: [u8; 8]) -> Vec<u8> {
    [&magic[..], &VERSION.to_le_bytes()].concat()
}

#[derive(Clone)]
pub struct Layer {
    store: Store,
    id: BackupId,
    folder: Path,
}

pub(crate) fn folder_of(volume: VolumeId) -> Path {
    Path::from(format!("layers/{volume}"))
}

impl Store {
    pub fn layer(&self, volume: VolumeId, id: BackupId) -> Layer {
        Layer { store: self.clone(), id, folder: format!("{}/{id}", folder_of(volume)).into() }
    }
}

impl Layer {
    fn path(&self, name: &str) -> Path {
        format!("{}/{name}", self.folder).into()
    }

    pub async fn put(self, parcel: Parcel) -> Result<()> {
        let (plain, mut packed) = (parcel.encode().concat(), header(PACK_MAGIC));
        packed.reserve_exact(zstd::zstd_safe::compress_bound(plain.len()));
        let mut out = std::io::Cursor::new(packed);
        out.set_position(HEADER_BYTES as u64);
        let compressed =
            zstd::bulk::Compressor::new(ZSTD_LEVEL).and_then(|mut it| it.compress_to_buffer(&plain, &mut out));
        compressed.map_err(|error| StoreError::Unavailable { cause: format!("cannot compress: {error}") })?;
        let (range, packed) = (parcel.range, out.into_inner());
        drop((parcel, plain));
        let pack = Pack { range, checksum: checksum(&packed), bytes: packed.len() as u64 };
        self.store.put(&self.path(&pack.name()), packed).await
    }

    /// The longest run of stored packs from block 0 on.
    async fn stored(&self) -> Result<Vec<Pack>> {
        let mut reaching = BTreeMap::<BlockNumber, Pack>::new();
        for object in self.store.list(&self.folder).await? {
            let pack = object.location.filename().and_then(|name| Pack::named(name, object.size));
            if let Some(pack) = pack.filter(|pack| pack.range.start.0 == 0 || reaching.contains_key(&pack.range.start))
            {
                reaching.entry(pack.range.end).or_insert(pack);
            }
        }
        let backwards = std::iter::successors(reaching.values().next_back(), |pack| reaching.get(&pack.range.start));
        let mut packs: Vec<_> = backwards.copied().collect();
        packs.reverse();
        Ok(packs)
    }

    pub async fn resume_point(self) -> Result<BlockNumber> {
        Ok(self.stored().await?.last().map_or(BlockNumber(0), |pack| pack.range.end))
    }

    /// Writes the index, if the packs are all there.
    pub(crate) async fn seal(&self) -> Result<LayerRef> {
        let (packs, mut index) = (self.stored().await?, header(INDEX_MAGIC));
        if packs.last().is_none_or(|last| last.range.end != BlockNumber::END) {
            return Err(StoreError::Missing(format!("packs of {} that a node has written", self.folder)));
        }
        for pack in &packs {
            [pack.range.end.0, pack.checksum, pack.bytes].into_iter().for_each(|number| index.put_u64_le(number));
        }
        let sealed =
            LayerRef { id: self.id, checksum: checksum(&index), stored_bytes: packs.iter().map(|it| it.bytes).sum() };
        self.store.put(&self.path(INDEX), index).await.map(|()| sealed)
    }

    /// The body of an object that has this checksum.
    async fn open(&self, path: &Path, magic: [u8; 8], expected: u64, max_bytes: usize) -> Result<Bytes> {
        let mut bytes = self.store.get(path, max_bytes).await?;
        if checksum(&bytes) != expected || bytes.len() < HEADER_BYTES || bytes.split_to(magic.len()) != magic[..] {
            return Err(StoreError::damaged(path, "its checksum is wrong"));
        }
        match bytes.get_u32_le() {
            VERSION => Ok(bytes),
            other => Err(StoreError::newer(path, other)),
        }
    }

    pub(crate) async fn index(&self, expected: LayerRef) -> Result<Vec<Pack>> {
        let (path, most) = (self.path(INDEX), HEADER_BYTES + MAX_OBJECTS * INDEX_ENTRY_BYTES);
        let (body, mut start) = (self.open(&path, INDEX_MAGIC, expected.checksum, most).await?, BlockNumber(0));
        let entry = |mut entry: &[u8]| {
            let end = BlockNumber(entry.get_u64_le());
            let range = BlockRange { start: std::mem::replace(&mut start, end), end };
            Pack { range, checksum: entry.get_u64_le(), bytes: entry.get_u64_le() }
        };
        let packs: Vec<_> = body.chunks_exact(INDEX_ENTRY_BYTES).map(entry).collect();
        let is_whole = start == BlockNumber::END && packs.iter().all(|pack| pack.range.start < pack.range.end);
        if is_whole { Ok(packs) } else { Err(StoreError::damaged(&path, "its packs do not cover the volume")) }
    }

    async fn parcel(self, pack: Pack) -> Result<(Pack, Parcel)> {
        let path = self.path(&pack.name());
        let packed = self.open(&path, PACK_MAGIC, pack.checksum, MAX_PACK_BYTES).await?;
        let plain =
            zstd::bulk::decompress(&packed, Parcel::MAX_BYTES).map_err(|error| StoreError::damaged(&path, error))?;
        let parcel = Parcel::decode(plain.into()).map_err(|error| StoreError::damaged(&path, error))?;
        if parcel.range == pack.range {
            Ok((pack, parcel))
        } else {
            Err(StoreError::damaged(&path, "it has other blocks"))
        }
    }

    pub(crate) fn parcels(self, packs: Vec<Pack>) -> impl Stream<Item = Result<(Pack, Parcel)>> + Send + Unpin {
        stream::iter(packs).map(move |pack| self.clone().parcel(pack)).buffered(PACKS_IN_FLIGHT).boxed()
    }

    /// When the last of its objects was written, in seconds since 1970.
    pub(crate) async fn touched_at(&self) -> Result<i64> {
        Ok(self.store.list(&self.folder).await?.iter().map(|it| it.last_modified.timestamp()).max().unwrap_or(0))
    }

    /// The index goes first, so a layer that has one is whole.
    pub(crate) async fn remove(&self) -> Result<()> {
        self.store.remove(vec![self.path(INDEX)]).await?;
        self.store.remove(self.store.list(&self.folder).await?.into_iter().map(|it| it.location).collect()).await
    }
}
