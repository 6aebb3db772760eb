//! A volume's root: with the journal records from `replay_from` on, it leads to all of the volume.

use bytes::{Buf, BufMut, Bytes};
use varve_types::{BLOCK_BYTES, VolumeId};

use crate::{
    BlockRange, FORMAT_VERSION, FormatError, PageRef, SegmentEntry, SegmentKey, SegmentNumber, Sequence, TableRoot,
    codec::{
        Decoded, MUST_UNDERSTAND, checksum, get_array, get_list, get_section, put_list, put_section, require,
        require_known, skip_unknown,
    },
    segment_table::{get_entry, put_entry},
};

const MAGIC: [u8; 8] = *b"VARVEVOL";

const VOLUME: u16 = MUST_UNDERSTAND | 1;
const LAYERS: u16 = MUST_UNDERSTAND | 2;
const TABLE: u16 = MUST_UNDERSTAND | 3;
const REPLAY: u16 = MUST_UNDERSTAND | 4;

const CIPHER_NONE: u32 = 0;

/// Drawn from the owner's segment numbers, so it is never reused either.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RunId(pub SegmentNumber);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    pub id: RunId,
    pub root: PageRef,
    /// The levels of index pages above the leaves.
    pub height: u8,
    pub data_entries: u64,
    pub zero_entries: u64,
    /// At most this many blocks of older runs are hidden by this one and not yet known to be dead.
    pub hides_blocks: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layer {
    pub id: u64,
    /// Whose segments hold its pages and blocks.
    pub owner: VolumeId,
    /// Newest first. The last is the base.
    pub runs: Vec<Run>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Discard {
    pub sequence: Sequence,
    pub range: BlockRange,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Root {
    pub volume: VolumeId,
    pub size_bytes: u64,
    /// The format holds a chain of layers, top first. This version writes and reads a chain of one.
    pub layer: Layer,
    pub table: TableRoot,
    /// Records before this one are in the layer's runs.
    pub mapped_before: Sequence,
    /// Records before this one are in the runs, in the summaries of `pinned`, or in `discards`.
    pub replay_from: Sequence,
    /// Segments whose summaries are not yet in the runs. Opening reads these, and needs no table for it.
    pub pinned: Vec<(SegmentKey, SegmentEntry)>,
    pub discards: Vec<Discard>,
}

impl Run {
    fn put(&self, out: &mut Vec<u8>) {
        self.id.0.put(out);
        self.root.put(out);
        out.put_u8(self.height);
        for count in [self.data_entries, self.zero_entries, self.hides_blocks] {
            out.put_u64_le(count);
        }
    }

    fn get(input: &mut Bytes) -> Decoded<Self> {
        let (id, root, height) = (RunId(SegmentNumber::get(input)?), PageRef::get(input)?, input.try_get_u8()?);
        let mut count = || {
            let count = input.try_get_u64_le()?;
            require(count < 1 << 48, "entry count").map(|()| count)
        };
        Ok(Self { id, root, height, data_entries: count()?, zero_entries: count()?, hides_blocks: count()? })
    }
}

impl Layer {
    fn put(&self, out: &mut Vec<u8>) {
        out.put_u64_le(self.id);
        out.put_slice(&self.owner.to_bytes());
        out.put_u32_le(CIPHER_NONE);
        // The id of the layer's key, of which there is none.
        out.put_bytes(0, 16);
        put_list(out, &self.runs, Run::put);
    }

    fn get(input: &mut Bytes) -> Decoded<Self> {
        let (id, owner) = (input.try_get_u64_le()?, VolumeId::from_bytes(get_array(input)?));
        require_known(input.try_get_u32_le()?, CIPHER_NONE, "cipher")?;
        get_array::<16>(input)?;
        Ok(Self { id, owner, runs: get_list(input, Run::get)? })
    }
}

impl Root {
    pub fn blank(volume: VolumeId, size_bytes: u64) -> Self {
        Self {
            volume,
            size_bytes,
            layer: Layer { id: 1, owner: volume, runs: Vec::new() },
            table: TableRoot::default(),
            mapped_before: Sequence(1),
            replay_from: Sequence(1),
            pinned: Vec::new(),
            discards: Vec::new(),
        }
    }

    pub fn encode(&self) -> Bytes {
        let mut out = MAGIC.to_vec();
        out.put_u32_le(FORMAT_VERSION);
        put_section(&mut out, VOLUME, |out| {
            out.put_slice(&self.volume.to_bytes());
            out.put_u64_le(self.size_bytes);
            // The sector size that hosts see, then the compatible and the incompatible features.
            out.put_u32_le(BLOCK_BYTES);
            out.put_bytes(0, 16);
        });
        put_section(&mut out, LAYERS, |out| put_list(out, std::slice::from_ref(&self.layer), Layer::put));
        put_section(&mut out, TABLE, |out| self.table.put(out));
        put_section(&mut out, REPLAY, |out| {
            out.put_u64_le(self.mapped_before.0);
            out.put_u64_le(self.replay_from.0);
            put_list(out, &self.pinned, put_entry);
            put_list(out, &self.discards, |discard, out| {
                out.put_u64_le(discard.sequence.0);
                discard.range.put(out);
            });
        });
        let crc = checksum([&out[..]]);
        out.put_u32_le(crc);
        out.into()
    }

    pub fn decode(bytes: &Bytes) -> Decoded<Self> {
        let (body, crc) = bytes.split_last_chunk().ok_or(FormatError::Truncated)?;
        let mut input = bytes.slice_ref(body.strip_prefix(&MAGIC).ok_or(FormatError::Invalid("magic"))?);
        if checksum([body]) != u32::from_le_bytes(*crc) {
            return Err(FormatError::Checksum);
        }
        require_known(input.try_get_u32_le()?, FORMAT_VERSION, "version")?;
        let [mut volume, mut layers, mut table, mut replay] = [const { Bytes::new() }; 4];
        while !input.is_empty() {
            match get_section(&mut input)? {
                (VOLUME, body) => volume = body,
                (LAYERS, body) => layers = body,
                (TABLE, body) => table = body,
                (REPLAY, body) => replay = body,
                (other, _) => skip_unknown(other, "root section")?,
            }
        }

        let (id, size_bytes) = (VolumeId::from_bytes(get_array(&mut volume)?), volume.try_get_u64_le()?);
        require_known(volume.try_get_u32_le()?, BLOCK_BYTES, "sector size")?;
        let (_compatible, incompatible) = (volume.try_get_u64_le()?, volume.try_get_u64_le()?);
        require_known(incompatible, 0u64, "feature set")?;
        require_known(layers.try_get_u32_le()?, 1u32, "number of layers")?;
        let root = Self {
            volume: id,
            size_bytes,
            layer: Layer::get(&mut layers)?,
            table: TableRoot::get(&mut table)?,
            mapped_before: Sequence::get(&mut replay)?,
            replay_from: Sequence::get(&mut replay)?,
            pinned: get_list(&mut replay, get_entry)?,
            discards: get_list(&mut replay, |input| {
                Ok(Discard { sequence: Sequence::get(input)?, range: BlockRange::get(input)? })
            })?,
        };
        require(root.mapped_before <= root.replay_from, "replay point").map(|()| root)
    }
}
