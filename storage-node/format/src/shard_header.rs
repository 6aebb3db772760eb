//! The first sector of a shard, written when it is sealed. Its strips follow, one for each row.

use bytes::{Buf, BufMut};
use varve_types::StripSize;

use crate::{
    FORMAT_VERSION, FormatError, TableEntry, UNIT_BYTES,
    codec::{Decoded, get_list, open_page, put_list, require_known, seal_page},
};

pub const SHARD_HEADER_BYTES: u32 = 4096;

const MAGIC: [u8; 8] = *b"VARVESHD";
/// As many strip checksums as the header holds.
const MAX_ROWS: u32 = 960;

/// The rows that fit in a shard of `units`; possibly none.
pub fn max_shard_rows(strip: StripSize, units: u32) -> u32 {
    ((units * UNIT_BYTES).saturating_sub(SHARD_HEADER_BYTES) / strip.bytes()).min(MAX_ROWS)
}

pub fn shard_units(strip: StripSize, rows: u32) -> u32 {
    (SHARD_HEADER_BYTES + rows.min(MAX_ROWS) * strip.bytes()).div_ceil(UNIT_BYTES)
}

/// Lets a shard be identified and checked with neither the table nor its volume.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShardHeader {
    pub entry: TableEntry,
    pub strip_crcs: Vec<u32>,
}

impl ShardHeader {
    /// Stands for the checksum of a strip that nobody could vouch for.
    pub const UNKNOWN_CRC: u32 = 0;

    pub fn encode(&self) -> Vec<u8> {
        let mut out = MAGIC.to_vec();
        out.put_u32_le(FORMAT_VERSION);
        self.entry.put(&mut out);
        put_list(&mut out, &self.strip_crcs, |crc, out| out.put_u32_le(*crc));
        seal_page(out, &[])
    }

    /// The caller compares the entry with the table's, to tell a header that outlived its shard.
    pub fn decode(page: &[u8]) -> Decoded<Self> {
        let mut input = open_page(page, &[])?.strip_prefix(&MAGIC).ok_or(FormatError::Invalid("magic"))?;
        require_known(input.try_get_u32_le()?, FORMAT_VERSION, "version")?;
        let entry = TableEntry::get(&mut input)?.ok_or(FormatError::Invalid("identity"))?;
        Ok(Self { entry, strip_crcs: get_list(&mut input, |input| Ok(input.try_get_u32_le()?))? })
    }
}
