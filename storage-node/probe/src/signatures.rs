//! Where other software marks a device as its own, and how.
//!
//! Only zeros count as blank. Recognising a signature merely improves the message, so an unknown format is as safe
//! as a known one.

use std::ops::Range;

use varve_io::SECTOR_BYTES;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const SECTOR: u64 = SECTOR_BYTES as u64;

const BTRFS_SUPERBLOCKS: [u64; 3] = [64 * KIB, 64 * MIB, 256 * GIB];
const BLUESTORE_LABELS: [u64; 5] = [0, GIB, 10 * GIB, 100 * GIB, 1000 * GIB];
const LUKS2_SECOND_HEADERS: [u64; 9] =
    [16 * KIB, 32 * KIB, 64 * KIB, 128 * KIB, 256 * KIB, 512 * KIB, MIB, 2 * MIB, 4 * MIB];
/// The primary, then the first backup for blocks of 1 KiB and of 4 KiB.
const EXT_SUPERBLOCKS: [u64; 3] = [KIB, 8 * MIB + KIB, 128 * MIB];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Contents {
    /// The first and the last MiB are zeros, and so is every other place where a known signature lives.
    Blank,
    /// A noun phrase, such as "an ext4 filesystem".
    Foreign(String),
}

// The names that decisions go by.
const UNKNOWN: &str = "data of an unknown kind";
const GPT: &str = "a GPT partition table";
const MBR: &str = "an MBR partition table";
const XFS: &str = "an XFS filesystem";
const EXT: [&str; 3] = ["an ext2 filesystem", "an ext3 filesystem", "an ext4 filesystem"];

impl Contents {
    /// Whether it bears the signature of a format that has a name.
    pub fn is_recognised(&self) -> bool {
        matches!(self, Self::Foreign(name) if name != UNKNOWN)
    }

    pub fn is_partition_table(&self) -> bool {
        self.is_one_of(&[GPT, MBR])
    }

    pub fn is_xfs(&self) -> bool {
        self.is_one_of(&[XFS])
    }

    /// Of any generation.
    pub fn is_ext(&self) -> bool {
        self.is_one_of(&EXT)
    }

    fn is_one_of(&self, names: &[&str]) -> bool {
        matches!(self, Self::Foreign(name) if names.contains(&name.as_str()))
    }
}

/// What decides whether a device is blank. Each range starts at a sector, and ends at one or at the device's end.
pub(crate) fn inspected_ranges(size_bytes: u64) -> impl Iterator<Item = Range<u64>> {
    let sector_start = |offset: u64| offset - offset % SECTOR;
    let copies = [&BTRFS_SUPERBLOCKS[..], &BLUESTORE_LABELS, &LUKS2_SECOND_HEADERS, &EXT_SUPERBLOCKS].concat();
    let copies = copies.into_iter().filter(|offset| *offset >= MIB).map(sector_start).map(|at| at..at + SECTOR);
    // The start comes last: after an interrupted wipe it still says what the device held.
    let ranges = copies.chain([sector_start(size_bytes.saturating_sub(MIB))..size_bytes, 0..MIB]);
    ranges.map(move |range| range.start..range.end.min(size_bytes)).filter(|range| !range.is_empty())
}

/// The bytes of the inspected ranges, each with its offset.
pub(crate) struct Sample {
    pub(crate) size_bytes: u64,
    pub(crate) pieces: Vec<(u64, Vec<u8>)>,
}

impl Sample {
    pub(crate) fn contents(&self) -> Contents {
        if self.pieces.iter().all(|(_, bytes)| bytes.iter().all(|byte| *byte == 0)) {
            return Contents::Blank;
        }
        let name = self.container().or_else(|| self.filesystem()).or_else(|| self.remnant());
        Contents::Foreign(name.unwrap_or(UNKNOWN).to_owned())
    }

    /// These come first, because what they contain may show through.
    fn container(&self) -> Option<&'static str> {
        let size = self.size_bytes;
        // Superblock versions 1.1, 1.2, 1.0 and 0.90.
        let md = [0, 4 * KIB, size.saturating_sub(8 * KIB) & !0xfff, size.saturating_sub(64 * KIB) & !0xffff];
        // Four labels of 256 KiB, each with a ring of uberblocks in its second half.
        let zfs_end = (size & !0x3_ffff).saturating_sub(512 * KIB);
        let zfs_labels = [0, 256 * KIB, zfs_end, zfs_end + 256 * KIB];
        let zfs: Vec<_> = zfs_labels.iter().flat_map(|label| (128..256).map(move |slot| label + slot * KIB)).collect();
        self.first_match(&[
            (&md, &0xa92b_4efc_u32.to_le_bytes(), "a member of an md RAID array"),
            (&[0], b"LUKS\xba\xbe", "a LUKS encrypted volume"),
            (&[0, 512, 1024, 1536], b"LABELONE", "an LVM physical volume"),
            (&[0], b"bluestore block device", "a Ceph BlueStore device"),
            (&zfs, &0x00ba_b10c_u64.to_le_bytes(), "a member of a ZFS pool"),
            (&zfs, &0x00ba_b10c_u64.to_be_bytes(), "a member of a ZFS pool"),
            (&[32 * KIB + 1], b"CD001", "an ISO 9660 image"),
            (&[512, 4 * KIB], b"EFI PART", GPT),
        ])
    }

    fn filesystem(&self) -> Option<&'static str> {
        let page_ends = [4, 8, 16, 64].map(|page| page * KIB - 10);
        self.ext(EXT_SUPERBLOCKS[0]).or_else(|| {
            self.first_match(&[
                (&[0], b"XFSB", XFS),
                (&[BTRFS_SUPERBLOCKS[0] + 64], b"_BHRfS_M", "a btrfs filesystem"),
                (&page_ends, b"SWAPSPACE2", "a swap area"),
                (&[3], b"NTFS    ", "an NTFS filesystem"),
                (&[3], b"EXFAT   ", "an exFAT filesystem"),
                (&[54], b"FAT1", "a FAT filesystem"),
                (&[82], b"FAT32   ", "a FAT filesystem"),
                // Last, because the boot sectors of the filesystems above end like this too.
                (&[510], b"\x55\xaa", MBR),
            ])
        })
    }

    /// Backup copies, from which a device whose start was overwritten may still be recovered.
    fn remnant(&self) -> Option<&'static str> {
        let last_sectors = [512, 4 * KIB].map(|sector| self.size_bytes.saturating_sub(sector));
        let named = self.first_match(&[
            (&last_sectors, b"EFI PART", GPT),
            (&LUKS2_SECOND_HEADERS, b"SKUL\xba\xbe", "a LUKS encrypted volume"),
            (&BLUESTORE_LABELS, b"bluestore block device", "a Ceph BlueStore device"),
            (&BTRFS_SUPERBLOCKS.map(|at| at + 64), b"_BHRfS_M", "a btrfs filesystem"),
        ]);
        named.or_else(|| EXT_SUPERBLOCKS.into_iter().find_map(|at| self.ext(at)))
    }

    /// The three generations share a magic number, and differ in their feature bits.
    fn ext(&self, superblock: u64) -> Option<&'static str> {
        const HAS_JOURNAL: u32 = 0x4;
        const EXT3_INCOMPATIBLE: u32 = 0x16;
        const EXT3_READ_ONLY_COMPATIBLE: u32 = 0x7;
        let field = |offset| Some(u32::from_le_bytes(self.bytes(superblock + offset, 4)?.try_into().ok()?));
        let (log_block_size, magic) = (field(24)?, field(56)? & 0xffff);
        if magic != 0xef53 || log_block_size > 6 {
            return None;
        }
        Some(if field(96)? & !EXT3_INCOMPATIBLE != 0 || field(100)? & !EXT3_READ_ONLY_COMPATIBLE != 0 {
            EXT[2]
        } else if field(92)? & HAS_JOURNAL != 0 {
            EXT[1]
        } else {
            EXT[0]
        })
    }

    /// Each signature is the offsets at which it may stand, its bytes, and its name.
    fn first_match(&self, signatures: &[(&[u64], &[u8], &'static str)]) -> Option<&'static str> {
        let found =
            |offsets: &[u64], magic: &[u8]| offsets.iter().any(|at| self.bytes(*at, magic.len()) == Some(magic));
        signatures.iter().find(|(offsets, magic, _)| found(offsets, magic)).map(|(_, _, name)| *name)
    }

    fn bytes(&self, offset: u64, len: usize) -> Option<&[u8]> {
        self.pieces.iter().find_map(|(start, bytes)| {
            let from = usize::try_from(offset.checked_sub(*start)?).ok()?;
            bytes.get(from..)?.get(..len)
        })
    }
}
