//! Joining two layers that no backup tells apart any more, which drops the blocks that the upper one replaces.
//!
//! Only layers of like size are joined. So a block is rewritten a logarithmic number of times, and the layers between
//! two backups take less than twice the room of the largest.

use std::{collections::BTreeSet, iter::Peekable, vec};

use futures_util::{Stream, TryStreamExt};
use varve_format::{BlockNumber, BlockRange, Change, Parcel};
use varve_types::{BackupId, VolumeId};

use crate::{Layer, LayerRef, Manifest, Result, Store, layer::Pack};

/// Layers below this size count as alike.
const SMALL_BYTES: u64 = 64 << 10;

/// Two layers, and the one that has been written to take their place.
pub struct Merge {
    volume: VolumeId,
    pair: [LayerRef; 2],
    joined: LayerRef,
}

/// The upper, the lower, and whether nothing lies below that.
fn next_pair(manifests: &[Manifest]) -> Option<([LayerRef; 2], bool)> {
    let lists = || manifests.iter().map(|manifest| &manifest.layers[..]);
    let is_inseparable = |pair: &[LayerRef]| {
        lists().all(|layers| layers.windows(2).any(|it| it == pair) || !layers.iter().any(|it| pair.contains(it)))
    };
    let is_alike = |pair: &[LayerRef]| pair[0].stored_bytes.max(SMALL_BYTES).saturating_mul(2) >= pair[1].stored_bytes;
    let pair = lists().flat_map(|layers| layers.windows(2)).find(|pair| is_alike(pair) && is_inseparable(pair))?;
    Some(([pair[0], pair[1]], lists().all(|layers| !layers.contains(&pair[1]) || layers.ends_with(pair))))
}

struct Reader<S> {
    parcels: S,
    changes: Peekable<vec::IntoIter<Change>>,
}

impl<S: Stream<Item = Result<(Pack, Parcel)>> + Unpin> Reader<S> {
    fn new(parcels: S) -> Self {
        Self { parcels, changes: Vec::new().into_iter().peekable() }
    }

    /// What is left of the first change that ends after `from`.
    async fn first_after(&mut self, from: BlockNumber) -> Result<Option<Change>> {
        loop {
            while self.changes.next_if(|change| change.range().end <= from).is_some() {}
            match self.changes.peek() {
                Some(Change::Zeros(range)) => {
                    return Ok(Some(Change::Zeros(BlockRange { start: range.start.max(from), ..*range })));
                }
                Some(block) => return Ok(Some(block.clone())),
                None => {}
            }
            let Some((_, parcel)) = self.parcels.try_next().await? else { return Ok(None) };
            self.changes = parcel.changes.into_iter().peekable();
        }
    }
}

async fn join([upper, lower]: [(Layer, Vec<Pack>); 2], is_bottom: bool, target: &Layer) -> Result<()> {
    let (mut upper, mut lower) = (Reader::new(upper.0.parcels(upper.1)), Reader::new(lower.0.parcels(lower.1)));
    let (mut start, mut reached, mut changes) = (BlockNumber(0), BlockNumber(0), Vec::new());
    loop {
        let (newer, older) = (upper.first_after(reached).await?, lower.first_after(reached).await?);
        let until = newer.as_ref().map_or(BlockNumber::END, |newer| newer.range().start);
        let next = match older.filter(|older| older.range().start < until) {
            Some(Change::Zeros(range)) => Some(Change::Zeros(BlockRange { end: range.end.min(until), ..range })),
            older => older.or(newer),
        };
        if next.is_none() || changes.len() == Parcel::MAX_CHANGES {
            let end = next.as_ref().map_or(BlockNumber::END, |next| next.range().start);
            let range = BlockRange { start: std::mem::replace(&mut start, end), end };
            target.clone().put(Parcel { range, changes: std::mem::take(&mut changes) }).await?;
        }
        let Some(next) = next else { return Ok(()) };
        reached = next.range().end;
        match next {
            Change::Zeros(_) if is_bottom => {}
            // A copy, so that one block does not keep its whole pack in memory.
            Change::Block(block, meta, data) => changes.push(Change::Block(block, meta, data.to_vec().into())),
            zeros => changes.push(zeros),
        }
    }
}

impl Store {
    /// `None` while one of them cannot be read.
    async fn manifests(&self, volume: VolumeId) -> Result<Option<Vec<Manifest>>> {
        Ok(self.backups(Some(volume), &[]).await?.into_iter().map(|listed| listed.manifest.ok()).collect())
    }

    /// Writes the layer `id`, if two are worth joining. It changes no manifest, so it may overlap with anything.
    pub async fn merge(&self, volume: VolumeId, id: BackupId) -> Result<Option<Merge>> {
        let Some((pair, is_bottom)) = self.manifests(volume).await?.as_deref().and_then(next_pair) else {
            return Ok(None);
        };
        let ([upper, lower], target) = (pair.map(|layer| self.layer(volume, layer.id)), self.layer(volume, id));
        let packs = [upper.index(pair[0]).await?, lower.index(pair[1]).await?];
        let [upper_packs, lower_packs] = packs;
        if let Err(error) = join([(upper, upper_packs), (lower, lower_packs)], is_bottom, &target).await {
            // Otherwise a later sweep does.
            _ = target.remove().await;
            return Err(error);
        }
        Ok(Some(Merge { volume, pair, joined: target.seal().await? }))
    }

    /// Puts the new layer in the manifests. Each is right before and after, so it may be cut short.
    pub async fn adopt(&self, Merge { volume, pair, joined }: Merge, now_ms: u64) -> Result<()> {
        self.layer(volume, joined.id).index(joined).await?;
        for mut manifest in self.manifests(volume).await?.unwrap_or_default() {
            if let Some(at) = manifest.layers.windows(2).position(|layers| layers == pair) {
                manifest.layers.splice(at..at + 2, [joined]);
                self.put_manifest(&manifest).await?;
            }
        }
        self.sweep(volume, &BTreeSet::from([pair[0].id, pair[1].id, joined.id]), now_ms).await
    }
}
