//! What a device says of itself, and where its parts are.
//!
//! Unit 0 holds the two superblocks. The two copies of the table follow, then the units that are handed out.

use bytes::{Buf, BufMut};
use varve_types::{ClusterId, DeviceId, NodeId};

use crate::{
    ENTRIES_PER_PAGE, FormatError, PAGE_BYTES, UNIT_BYTES,
    codec::{CHECKSUM_CRC32, Decoded, get_array, open_page, require, require_known, seal_page},
};

pub const FORMAT_VERSION: u32 = 1;
pub const SUPERBLOCK_OFFSETS: [u64; 2] = [0, 128 << 10];
/// Below this the reserves are too small to keep the cleaner going.
pub const MIN_DEVICE_BYTES: u64 = 64 << 20;
/// A device keeps a floor for each group that it was in during a handover, and a small one is in no fewer groups.
const MIN_FLOORS: u32 = 4096;

const MAGIC: [u8; 8] = *b"VARVEDEV";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    pub cluster: ClusterId,
    /// The node that formatted it. It may have moved since.
    pub node: NodeId,
    pub device: DeviceId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Superblock {
    pub label: Label,
    /// Features that a reader may ignore. They are kept when the superblock is rewritten.
    pub compatible_features: u64,
    /// Rises with each rewrite.
    pub revision: u64,
    /// Seeds the checksums of table pages, so that those of an earlier format never pass.
    pub nonce: u64,
    pub units: u32,
    /// The pages that each copy of the table has room for.
    pub table_pages: u32,
    /// The leading pages that have been written. Start-up reads only these.
    pub table_pages_used: u32,
    /// Kept for journals.
    pub journal_units: u32,
    /// Kept for the cleaner, the map and draining journals.
    pub maintenance_units: u32,
    /// Kept for journals beyond their share, so that a takeover has room for its copy.
    pub takeover_units: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SuperblockError {
    #[error("it has no Varve label")]
    Absent,
    #[error("it has format version {version}, and this Varve reads up to version {FORMAT_VERSION}")]
    Newer { version: u32, cluster: ClusterId },
    #[error("it uses format features {features:#x}, which need a newer Varve")]
    Features { features: u64, cluster: ClusterId },
    #[error("its Varve label is damaged: {0}")]
    Damaged(#[from] FormatError),
}

impl Superblock {
    /// `None` if the device is too small. Only the first PiB of one is used.
    pub fn plan(label: Label, size_bytes: u64, nonce: u64) -> Option<Self> {
        let units = u32::try_from(size_bytes / u64::from(UNIT_BYTES)).unwrap_or(u32::MAX);
        // 1/32 of a small device, and little more than the largest map needs of a large one.
        let reserve = (units / 32).min((2 << 30) / UNIT_BYTES + units / 256).max(16);
        (size_bytes >= MIN_DEVICE_BYTES).then_some(Self {
            label,
            compatible_features: 0,
            revision: 1,
            nonce,
            units,
            // One entry for each unit, and beyond those the journals' own entries and the groups' floors.
            table_pages: (units / ENTRIES_PER_PAGE + 1) * 3 / 2 + MIN_FLOORS.div_ceil(ENTRIES_PER_PAGE),
            table_pages_used: 0,
            journal_units: reserve,
            maintenance_units: reserve,
            takeover_units: reserve / 2,
        })
    }

    pub fn size_bytes(&self) -> u64 {
        u64::from(self.units) * u64::from(UNIT_BYTES)
    }

    /// How many groups' floors the table takes. The rest of it is left to shards and journals.
    pub fn max_floors(&self) -> u64 {
        let entries = u64::from(self.table_pages) * u64::from(ENTRIES_PER_PAGE);
        entries.saturating_sub(u64::from(self.units) * 5 / 4)
    }

    /// `copy` is 0 or 1.
    pub fn table_page_offset(&self, copy: u32, page: u32) -> u64 {
        u64::from(UNIT_BYTES) + (u64::from(copy) * u64::from(self.table_pages) + u64::from(page)) * PAGE_BYTES as u64
    }

    pub fn first_data_unit(&self) -> u32 {
        u32::try_from(self.table_page_offset(2, 0).div_ceil(UNIT_BYTES.into())).unwrap_or(u32::MAX)
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = MAGIC.to_vec();
        out.put_u32_le(FORMAT_VERSION);
        out.put_u32_le(CHECKSUM_CRC32.into());
        out.put_slice(&self.label.cluster.to_bytes());
        out.put_slice(&self.label.node.to_bytes());
        out.put_slice(&self.label.device.to_bytes());
        for wide in [self.compatible_features, 0, self.revision, self.nonce] {
            out.put_u64_le(wide);
        }
        let geometry = [UNIT_BYTES, self.units, self.table_pages, self.table_pages_used];
        for narrow in geometry.into_iter().chain([self.journal_units, self.maintenance_units, self.takeover_units]) {
            out.put_u32_le(narrow);
        }
        seal_page(out, &[])
    }

    /// The magic, the version, the cluster id and the page's checksum keep their places in every version.
    pub fn decode(page: &[u8]) -> Result<Self, SuperblockError> {
        let mut input = page.strip_prefix(&MAGIC).ok_or(SuperblockError::Absent)?;
        open_page(page, &[])?;
        let version = u32::from_le_bytes(get_array(&mut input)?);
        let checksum = u32::from_le_bytes(get_array(&mut input)?);
        let cluster = ClusterId::from_bytes(get_array(&mut input)?);
        if version > FORMAT_VERSION {
            return Err(SuperblockError::Newer { version, cluster });
        }
        require(version == FORMAT_VERSION && checksum == u32::from(CHECKSUM_CRC32), "version")?;
        let node = NodeId::from_bytes(get_array(&mut input)?);
        let device = DeviceId::from_bytes(get_array(&mut input)?);
        let compatible_features = u64::from_le_bytes(get_array(&mut input)?);
        match u64::from_le_bytes(get_array(&mut input)?) {
            0 => Ok(Self::decode_geometry(input, Label { cluster, node, device }, compatible_features)?),
            features => Err(SuperblockError::Features { features, cluster }),
        }
    }

    fn decode_geometry(mut input: &[u8], label: Label, compatible_features: u64) -> Decoded<Self> {
        let (revision, nonce) = (input.try_get_u64_le()?, input.try_get_u64_le()?);
        require_known(input.try_get_u32_le()?, UNIT_BYTES, "unit size")?;
        let this = Self {
            label,
            compatible_features,
            revision,
            nonce,
            units: input.try_get_u32_le()?,
            table_pages: input.try_get_u32_le()?,
            table_pages_used: input.try_get_u32_le()?,
            journal_units: input.try_get_u32_le()?,
            maintenance_units: input.try_get_u32_le()?,
            takeover_units: input.try_get_u32_le()?,
        };
        let kept = [this.first_data_unit(), this.journal_units, this.maintenance_units, this.takeover_units];
        require(kept.into_iter().map(u64::from).sum::<u64>() < this.units.into(), "geometry")?;
        require(this.table_pages_used <= this.table_pages && revision < 1 << 63, "table size")?;
        Ok(this)
    }

    /// The newer of the copies that can be read. One from a newer Varve wins, so that the device is left alone.
    pub fn choose(copies: [&[u8]; 2]) -> Result<Self, SuperblockError> {
        use SuperblockError::{Absent, Features, Newer};
        match copies.map(Self::decode) {
            [Err(error @ (Newer { .. } | Features { .. })), _] | [_, Err(error @ (Newer { .. } | Features { .. }))] => {
                Err(error)
            }
            [Ok(first), Ok(second)] if first.label != second.label => Err(FormatError::Invalid("second copy").into()),
            [Ok(first), Ok(second)] => Ok(if first.revision >= second.revision { first } else { second }),
            [Ok(only), Err(_)] | [Err(_), Ok(only)] => Ok(only),
            [Err(Absent), Err(error)] | [Err(error), Err(_)] => Err(error),
        }
    }
}
