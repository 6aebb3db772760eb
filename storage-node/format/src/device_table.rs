//! A device's table: which units hold which shard or piece of a journal.

use bytes::{Buf, BufMut};
use serde::{Deserialize, Serialize};
use varve_types::{Epoch, Generation, GroupId, Layout, Scheme, StripSize, VolumeId};

use crate::{
    FormatError, SegmentKey, SegmentNumber, Sequence,
    codec::{CHECKSUM_CRC32, Decoded, get_array, open_page, require, require_known, seal_page},
    max_shard_rows, shard_units,
};

pub const ENTRIES_PER_PAGE: u32 = 31;
/// An entry lists its units one by one, so free space is usable however scattered it is.
pub const MAX_ENTRY_UNITS: u32 = 16;

pub(crate) const ENTRY_BYTES: usize = 128;
const UNITS_OFFSET: usize = 64;

/// Reed-Solomon over GF(2^8) with polynomial 0x11d: a Vandermonde matrix, made systematic.
const MATRIX_VANDERMONDE: u8 = 1;

const FREE: u8 = 0;
const SHARD: u8 = 1;
const JOURNAL: u8 = 2;
const JOURNAL_PIECE: u8 = 3;
const GROUP_FLOOR: u8 = 4;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TableEntry {
    pub volume: VolumeId,
    pub epoch: Epoch,
    /// Seeds the checksums of a journal piece's frames, so that what its units held before never looks valid.
    pub nonce: u64,
    pub units: Vec<u32>,
    pub body: EntryBody,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EntryBody {
    Shard(ShardEntry),
    Journal(JournalEntry),
    JournalPiece {
        index: u64,
    },
    /// The device takes no writes to the group from a writer whose map has an older generation.
    GroupFloor {
        group: GroupId,
        generation: Generation,
    },
}

/// What a segment holds. Devices do not act on it; it lets a volume be found from the devices alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Content {
    Blocks = 1,
    Map = 2,
    Summary = 3,
    SegmentTable = 4,
    Root = 5,
}

/// How far a shard's strips can be trusted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Standing {
    #[default]
    Sound = 0,
    /// Some could not be checked or rebuilt when it was sealed or copied.
    Doubtful = 1,
    /// Some were decoded from strips that nothing confirmed. They agree with those whether or not those are right.
    Guessed = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShardEntry {
    pub group: GroupId,
    pub sequence: u32,
    pub generation: Generation,
    pub layout: Layout,
    pub slot: u8,
    pub content: Content,
    pub sealed: bool,
    pub standing: Standing,
    /// The rows it has room for, or once sealed, the rows it has.
    pub rows: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JournalEntry {
    /// Heads of lower epochs are refused.
    pub fence: Epoch,
    pub members: u8,
    pub write_quorum: u8,
    /// Pieces before this one are trimmed.
    pub first_piece: u64,
    /// The index of that piece's first frame.
    pub first_frame: u64,
    /// Records before this one may be gone.
    pub trimmed: Sequence,
}

impl ShardEntry {
    pub fn key(&self, epoch: Epoch) -> SegmentKey {
        SegmentKey { number: SegmentNumber { epoch, sequence: self.sequence }, group: self.group }
    }

    pub fn is_doubtful(&self) -> bool {
        self.standing != Standing::Sound
    }

    /// The room that it takes on its device.
    pub fn stored_bytes(&self) -> u64 {
        u64::from(shard_units(self.layout.strip, self.rows)) * u64::from(crate::UNIT_BYTES)
    }

    pub fn is_valid(&self) -> bool {
        self.slot < self.layout.scheme.width()
            && (1..=max_shard_rows(self.layout.strip, MAX_ENTRY_UNITS)).contains(&self.rows)
    }

    fn put(&self, out: &mut Vec<u8>) {
        for number in [self.group.0, self.sequence, self.generation.0, self.rows, self.layout.strip.bytes()] {
            out.put_u32_le(number);
        }
        let scheme = self.layout.scheme;
        out.put_slice(&[scheme.data(), scheme.parity(), self.slot, MATRIX_VANDERMONDE, CHECKSUM_CRC32]);
        out.put_slice(&[self.content as u8, self.sealed.into(), self.standing as u8]);
    }

    fn get(input: &mut &[u8]) -> Decoded<Self> {
        let (group, sequence) = (GroupId(input.try_get_u32_le()?), input.try_get_u32_le()?);
        let (generation, rows) = (Generation(input.try_get_u32_le()?), input.try_get_u32_le()?);
        let strip = StripSize::new(input.try_get_u32_le()?.into()).map_err(|_| FormatError::Invalid("strip size"))?;
        let [data, parity, slot, matrix, checksum, content, sealed, standing] = get_array(input)?;
        let scheme = Scheme::new(data.into(), parity.into()).map_err(|_| FormatError::Invalid("scheme"))?;
        require_known(matrix, MATRIX_VANDERMONDE, "erasure matrix")?;
        require_known(checksum, CHECKSUM_CRC32, "checksum algorithm")?;
        let content = [Content::Blocks, Content::Map, Content::Summary, Content::SegmentTable, Content::Root]
            .into_iter()
            .find(|known| *known as u8 == content)
            .ok_or(FormatError::Unsupported { what: "shard content", value: content.into() })?;
        let standing = [Standing::Sound, Standing::Doubtful, Standing::Guessed]
            .into_iter()
            .find(|known| *known as u8 == standing)
            .ok_or(FormatError::Unsupported { what: "shard standing", value: standing.into() })?;
        let layout = Layout { scheme, strip };
        let shard = Self { group, sequence, generation, layout, slot, content, sealed: sealed != 0, standing, rows };
        require(shard.is_valid(), "shard").map(|()| shard)
    }
}

impl JournalEntry {
    fn put(&self, out: &mut Vec<u8>) {
        out.put_u32_le(self.fence.0);
        out.put_slice(&[self.members, self.write_quorum, 0, 0]);
        for number in [self.first_piece, self.first_frame, self.trimmed.0] {
            out.put_u64_le(number);
        }
    }

    fn get(input: &mut &[u8]) -> Decoded<Self> {
        let fence = Epoch(input.try_get_u32_le()?);
        let [members, write_quorum, _, _] = get_array(input)?;
        let (first_piece, first_frame) = (get_index(input)?, get_index(input)?);
        Ok(Self { fence, members, write_quorum, first_piece, first_frame, trimmed: Sequence::get(input)? })
    }
}

fn get_index(input: &mut &[u8]) -> Decoded<u64> {
    let index = input.try_get_u64_le()?;
    require(index < 1 << 63, "index").map(|()| index)
}

impl TableEntry {
    pub(crate) fn put(&self, out: &mut Vec<u8>) {
        assert!(self.has_its_units(), "{self:?}");
        let start = out.len();
        let kind = match self.body {
            EntryBody::Shard(_) => SHARD,
            EntryBody::Journal(_) => JOURNAL,
            EntryBody::JournalPiece { .. } => JOURNAL_PIECE,
            EntryBody::GroupFloor { .. } => GROUP_FLOOR,
        };
        out.put_slice(&[kind, self.units.len().to_le_bytes()[0], 0, 0]);
        out.put_u32_le(self.epoch.0);
        out.put_slice(&self.volume.to_bytes());
        out.put_u64_le(self.nonce);
        match &self.body {
            EntryBody::Shard(shard) => shard.put(out),
            EntryBody::Journal(journal) => journal.put(out),
            EntryBody::JournalPiece { index } => out.put_u64_le(*index),
            EntryBody::GroupFloor { group, generation } => {
                [group.0, generation.0].into_iter().for_each(|number| out.put_u32_le(number))
            }
        }
        out.resize(start + UNITS_OFFSET, 0);
        self.units.iter().for_each(|unit| out.put_u32_le(*unit));
        out.resize(start + ENTRY_BYTES, 0);
    }

    /// `None` for a free entry.
    pub(crate) fn get(input: &mut &[u8]) -> Decoded<Option<Self>> {
        let raw: [u8; ENTRY_BYTES] = get_array(input)?;
        let (mut fields, mut units) = raw.split_at(UNITS_OFFSET);
        let [kind, unit_count, _, _] = get_array(&mut fields)?;
        let epoch = Epoch(fields.try_get_u32_le()?);
        let volume = VolumeId::from_bytes(get_array(&mut fields)?);
        let nonce = fields.try_get_u64_le()?;
        let body = match kind {
            FREE => return Ok(None),
            SHARD => EntryBody::Shard(ShardEntry::get(&mut fields)?),
            JOURNAL => EntryBody::Journal(JournalEntry::get(&mut fields)?),
            JOURNAL_PIECE => EntryBody::JournalPiece { index: get_index(&mut fields)? },
            GROUP_FLOOR => EntryBody::GroupFloor {
                group: GroupId(fields.try_get_u32_le()?),
                generation: Generation(fields.try_get_u32_le()?),
            },
            other => return Err(FormatError::Unsupported { what: "table entry kind", value: other.into() }),
        };
        let units = (0..unit_count).map(|_| units.try_get_u32_le()).collect::<Result<_, _>>()?;
        let entry = Self { volume, epoch, nonce, units, body };
        require(entry.has_its_units(), "unit list").map(|()| Some(entry))
    }

    fn has_its_units(&self) -> bool {
        match self.body {
            EntryBody::Shard(shard) => self.units.len() == shard_units(shard.layout.strip, shard.rows) as usize,
            EntryBody::Journal(_) | EntryBody::GroupFloor { .. } => self.units.is_empty(),
            EntryBody::JournalPiece { .. } => (1..=MAX_ENTRY_UNITS as usize).contains(&self.units.len()),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TablePage {
    /// Rises with each rewrite, and so tells the newer of two copies.
    pub revision: u64,
    pub entries: [Option<TableEntry>; ENTRIES_PER_PAGE as usize],
}

impl TablePage {
    fn seed(device_nonce: u64, page: u32) -> Vec<u8> {
        [&device_nonce.to_le_bytes()[..], &page.to_le_bytes()].concat()
    }

    pub fn encode(&self, device_nonce: u64, page: u32) -> Vec<u8> {
        let mut out = Vec::with_capacity(crate::PAGE_BYTES);
        for entry in &self.entries {
            match entry {
                Some(entry) => entry.put(&mut out),
                None => out.put_bytes(FREE, ENTRY_BYTES),
            }
        }
        out.put_u64_le(self.revision);
        seal_page(out, &Self::seed(device_nonce, page))
    }

    pub fn decode(bytes: &[u8], device_nonce: u64, page: u32) -> Decoded<Self> {
        let mut input = open_page(bytes, &Self::seed(device_nonce, page))?;
        let mut this = Self::default();
        for entry in &mut this.entries {
            *entry = TableEntry::get(&mut input)?;
        }
        this.revision = get_index(&mut input)?;
        Ok(this)
    }
}
