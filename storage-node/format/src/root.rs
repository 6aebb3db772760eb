//! A volume's root: with the journal records from `replay_from` on, it leads to all of the volume.

use bytes::{Buf, BufMut, Bytes};
use varve_types::{Plan, Reservations, SectorSize, VolumeId};

use crate::{
    BlockRange, FormatError, Layers, SegmentEntry, SegmentKey, Sequence, TableRoot,
    codec::{
        Decoded, MUST_UNDERSTAND, begin_document, get_array, get_list, get_section, open_document, put_list,
        put_section, require, require_known, seal_document, skip_unknown,
    },
    reservations,
    segment_table::{get_entry, put_entry},
};

const MAGIC: [u8; 8] = *b"VARVEVOL";

const VOLUME: u16 = MUST_UNDERSTAND | 1;
const LAYERS: u16 = MUST_UNDERSTAND | 2;
const TABLE: u16 = MUST_UNDERSTAND | 3;
const REPLAY: u16 = MUST_UNDERSTAND | 4;
const RESERVATIONS: u16 = MUST_UNDERSTAND | 5;
const LABEL: u16 = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Discard {
    pub sequence: Sequence,
    pub range: BlockRange,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Root {
    pub volume: VolumeId,
    pub size_bytes: u64,
    pub sector: SectorSize,
    pub layers: Layers,
    pub table: TableRoot,
    /// Records before this one are in the layers' runs.
    pub mapped_before: Sequence,
    /// Records before this one are in the runs, in the summaries of `pinned`, or in `discards`.
    pub replay_from: Sequence,
    /// Segments whose summaries are not yet in the runs. Opening reads these, and needs no table for it.
    pub pinned: Vec<(SegmentKey, SegmentEntry)>,
    pub discards: Vec<Discard>,
    /// As of a record at or after `replay_from`, so replay may go through older ones on its way to the newest.
    pub reservations: Reservations,
    /// The control plane's. Like the reservations, it may be newer than `replay_from`.
    pub label: Bytes,
}

impl Root {
    pub fn blank(volume: VolumeId, size_bytes: u64) -> Self {
        Self {
            volume,
            size_bytes,
            sector: SectorSize::default(),
            layers: Layers::blank(),
            table: TableRoot::default(),
            mapped_before: Sequence(1),
            replay_from: Sequence(1),
            pinned: Vec::new(),
            discards: Vec::new(),
            reservations: Reservations::default(),
            label: Bytes::new(),
        }
    }

    pub fn encode(&self) -> Bytes {
        let mut out = begin_document(MAGIC);
        put_section(&mut out, VOLUME, |out| {
            out.put_slice(&self.volume.to_bytes());
            out.put_u64_le(self.size_bytes);
            out.put_u32_le(self.sector.bytes());
            // The compatible and the incompatible features.
            out.put_bytes(0, 16);
        });
        put_section(&mut out, LAYERS, |out| self.layers.put(out));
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
        if self.reservations != Reservations::default() {
            put_section(&mut out, RESERVATIONS, |out| reservations::put(&self.reservations, out));
        }
        if !self.label.is_empty() {
            put_section(&mut out, LABEL, |out| out.put_slice(&self.label));
        }
        seal_document(out).into()
    }

    pub fn decode(bytes: &Bytes) -> Decoded<Self> {
        let mut input = open_document(bytes, MAGIC)?;
        let [mut volume, mut layers, mut table, mut replay, mut label] = [const { Bytes::new() }; 5];
        let mut reservations = Reservations::default();
        while !input.is_empty() {
            match get_section(&mut input)? {
                (VOLUME, body) => volume = body,
                (LAYERS, body) => layers = body,
                (TABLE, body) => table = body,
                (REPLAY, body) => replay = body,
                (RESERVATIONS, mut body) => reservations = reservations::get(&mut body)?,
                (LABEL, body) => label = Bytes::copy_from_slice(&body),
                (other, _) => skip_unknown(other, "root section")?,
            }
        }

        let (id, size_bytes) = (VolumeId::from_bytes(get_array(&mut volume)?), volume.try_get_u64_le()?);
        let sector_bytes = volume.try_get_u32_le()?;
        let unknown = FormatError::Unsupported { what: "sector size", value: sector_bytes.into() };
        let (_compatible, incompatible) = (volume.try_get_u64_le()?, volume.try_get_u64_le()?);
        require_known(incompatible, 0u64, "feature set")?;
        let root = Self {
            volume: id,
            size_bytes,
            sector: SectorSize::new(sector_bytes).ok_or(unknown)?,
            reservations,
            label,
            layers: Layers::get(&mut layers)?,
            table: TableRoot::get(&mut table)?,
            mapped_before: Sequence::get(&mut replay)?,
            replay_from: Sequence::get(&mut replay)?,
            pinned: get_list(&mut replay, get_entry)?,
            discards: get_list(&mut replay, |input| {
                Ok(Discard { sequence: Sequence::get(input)?, range: BlockRange::get(input)? })
            })?,
        };
        require(root.label.len() <= Plan::MAX_LABEL_BYTES, "label")?;
        require(root.mapped_before <= root.replay_from, "replay point").map(|()| root)
    }
}

/// What a shard of [`crate::Content::Root`] holds of an encoded root, before its padding.
pub fn root_for_shard(root: &[u8]) -> Vec<u8> {
    [&(root.len() as u64).to_le_bytes()[..], root].concat()
}

/// The root, still encoded.
pub fn root_in_shard(strips: &Bytes) -> Option<Bytes> {
    let mut rest = strips.clone();
    let length = usize::try_from(rest.try_get_u64_le().ok()?).ok()?;
    (length <= rest.len()).then(|| rest.split_to(length))
}
