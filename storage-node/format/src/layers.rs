//! A volume's layers: the one that is written, those that its snapshots have frozen, and those of other volumes.

use bytes::{Buf, BufMut, Bytes};
use varve_types::{KeyId, OrderNumber, SnapshotId, VolumeId};

use crate::{
    FormatError, PageRef, SegmentNumber, Sequence,
    codec::{
        Decoded, begin_document, get_array, get_list, open_document, put_list, require, require_known, seal_document,
    },
};

const IMAGE_MAGIC: [u8; 8] = *b"VARVEIMG";
const CIPHER_NONE: u32 = 0;
const CIPHER_AES_256_XTS: u32 = 1;

const HAS_PARENT: u8 = 1;
const IS_SNAPSHOT: u8 = 2;
const IS_LENT: u8 = 4;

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

/// The number of the order that began the layer, and 0 for a volume's first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LayerId(pub u64);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layer {
    pub id: LayerId,
    /// What shows through where its runs say nothing. Without one, that is the borrowed runs.
    pub parent: Option<LayerId>,
    pub snapshot: Option<SnapshotId>,
    pub key: Option<KeyId>,
    /// Clones read it and its ancestors, so none of their pages or blocks may move.
    pub is_lent: bool,
    /// Newest first. The last is the base.
    pub runs: Vec<Run>,
}

/// Runs whose pages and blocks are in one volume's segments, newest first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stack {
    pub owner: VolumeId,
    pub key: Option<KeyId>,
    pub runs: Vec<Run>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layers {
    pub orders_done: OrderNumber,
    /// A tree, in order of id. The last is the top, which takes the writes.
    pub own: Vec<Layer>,
    /// From which record on each layer took the writes, in order. A block's summary thus leads to its layer.
    pub eras: Vec<(Sequence, LayerId)>,
    /// Newest first.
    pub borrowed: Vec<Stack>,
}

/// All that a lent snapshot shows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Image(pub Vec<Stack>);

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
        let (id, root, height) = (RunId(SegmentNumber::get(input)?), PageRef::get_page(input)?, input.try_get_u8()?);
        let mut count = || {
            let count = input.try_get_u64_le()?;
            require(count < 1 << 48, "entry count").map(|()| count)
        };
        Ok(Self { id, root, height, data_entries: count()?, zero_entries: count()?, hides_blocks: count()? })
    }
}

/// The cipher of their blocks and the id of its key, and then the runs.
fn put_runs(out: &mut Vec<u8>, key: Option<KeyId>, runs: &[Run]) {
    out.put_u32_le(if key.is_some() { CIPHER_AES_256_XTS } else { CIPHER_NONE });
    out.put_slice(&key.map_or([0; 16], KeyId::to_bytes));
    put_list(out, runs, Run::put);
}

fn get_runs(input: &mut Bytes) -> Decoded<(Option<KeyId>, Vec<Run>)> {
    let (cipher, key) = (input.try_get_u32_le()?, KeyId::from_bytes(get_array(input)?));
    if cipher != CIPHER_NONE {
        require_known(cipher, CIPHER_AES_256_XTS, "cipher")?;
    }
    Ok(((cipher != CIPHER_NONE).then_some(key), get_list(input, Run::get)?))
}

impl Layer {
    pub fn empty(id: LayerId, parent: Option<LayerId>, key: Option<KeyId>) -> Self {
        Self { id, parent, snapshot: None, key, is_lent: false, runs: Vec::new() }
    }

    fn put(&self, out: &mut Vec<u8>) {
        let flags =
            [(self.parent.is_some(), HAS_PARENT), (self.snapshot.is_some(), IS_SNAPSHOT), (self.is_lent, IS_LENT)];
        out.put_u64_le(self.id.0);
        out.put_u8(flags.into_iter().filter(|(is_set, _)| *is_set).map(|(_, flag)| flag).sum());
        self.parent.inspect(|parent| out.put_u64_le(parent.0));
        self.snapshot.inspect(|snapshot| out.put_slice(&snapshot.to_bytes()));
        put_runs(out, self.key, &self.runs);
    }

    fn get(input: &mut Bytes) -> Decoded<Self> {
        let (id, flags) = (LayerId(input.try_get_u64_le()?), input.try_get_u8()?);
        if flags & !(HAS_PARENT | IS_SNAPSHOT | IS_LENT) != 0 {
            return Err(FormatError::Unsupported { what: "layer kind", value: flags.into() });
        }
        let parent = (flags & HAS_PARENT != 0).then(|| input.try_get_u64_le()).transpose()?.map(LayerId);
        let snapshot = (flags & IS_SNAPSHOT != 0).then(|| get_array(input)).transpose()?.map(SnapshotId::from_bytes);
        let (key, runs) = get_runs(input)?;
        Ok(Self { id, parent, snapshot, key, is_lent: flags & IS_LENT != 0, runs })
    }
}

impl Stack {
    fn put(&self, out: &mut Vec<u8>) {
        out.put_slice(&self.owner.to_bytes());
        put_runs(out, self.key, &self.runs);
    }

    fn get(input: &mut Bytes) -> Decoded<Self> {
        let (owner, (key, runs)) = (VolumeId::from_bytes(get_array(input)?), get_runs(input)?);
        Ok(Self { owner, key, runs })
    }
}

impl Layers {
    pub fn blank() -> Self {
        let (own, eras) = (vec![Layer::empty(LayerId(0), None, None)], vec![(Sequence(0), LayerId(0))]);
        Self { orders_done: OrderNumber(0), own, eras, borrowed: Vec::new() }
    }

    pub fn top(&self) -> &Layer {
        self.own.last().expect("there is always a top")
    }

    /// Whether every block that they lead to has this key.
    pub fn all_have(&self, key: Option<KeyId>) -> bool {
        self.own.iter().map(|layer| layer.key).chain(self.borrowed.iter().map(|stack| stack.key)).all(|it| it == key)
    }

    pub fn find(&self, id: LayerId) -> Option<&Layer> {
        self.own.binary_search_by_key(&id, |layer| layer.id).ok().map(|index| &self.own[index])
    }

    pub fn find_mut(&mut self, id: LayerId) -> Option<&mut Layer> {
        self.own.binary_search_by_key(&id, |layer| layer.id).ok().map(|index| &mut self.own[index])
    }

    pub(crate) fn put(&self, out: &mut Vec<u8>) {
        out.put_u64_le(self.orders_done.0);
        put_list(out, &self.own, Layer::put);
        put_list(out, &self.eras, |(since, layer), out| [since.0, layer.0].into_iter().for_each(|n| out.put_u64_le(n)));
        put_list(out, &self.borrowed, Stack::put);
    }

    pub(crate) fn get(input: &mut Bytes) -> Decoded<Self> {
        let layers = Self {
            orders_done: OrderNumber(input.try_get_u64_le()?),
            own: get_list(input, Layer::get)?,
            eras: get_list(input, |input| Ok((Sequence::get(input)?, LayerId(input.try_get_u64_le()?))))?,
            borrowed: get_list(input, Stack::get)?,
        };
        require(layers.is_a_tree(), "tree of layers").map(|()| layers)
    }

    fn is_a_tree(&self) -> bool {
        let has_its_parent = |layer: &Layer| layer.parent.is_none_or(|id| id < layer.id && self.find(id).is_some());
        self.own.is_sorted_by(|a, b| a.id < b.id)
            && self.own.last().is_some_and(|top| top.snapshot.is_none() && top.id.0 <= self.orders_done.0)
            && self.own.iter().all(|layer| has_its_parent(layer) && (layer.snapshot.is_some() || !layer.is_lent))
            && self.eras.is_sorted_by_key(|(since, _)| *since)
            && self.eras.iter().all(|(_, layer)| self.find(*layer).is_some())
    }
}

impl Image {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = begin_document(IMAGE_MAGIC);
        put_list(&mut out, &self.0, Stack::put);
        seal_document(out)
    }

    pub fn decode(bytes: &Bytes) -> Decoded<Self> {
        get_list(&mut open_document(bytes, IMAGE_MAGIC)?, Stack::get).map(Self)
    }
}
