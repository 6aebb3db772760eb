//! Finding blocks in the runs.

use std::rc::Rc;

use varve_format::{BlockNumber, FormatError, MapEntry, MapPage, Mapping, PageRef, Run, StoredBlock};

use crate::{StorageError, head::Head};

/// The page that would hold a block, and the first block that a later page would hold instead.
struct Leaf {
    page: Option<Rc<MapPage>>,
    until: BlockNumber,
}

impl Leaf {
    fn mapping(&self, block: BlockNumber) -> Option<Mapping> {
        let MapPage::Leaf(entries) = self.page.as_deref()? else { return None };
        // Where a volume is fully written, the entry's place is known, which spares a search its cache misses.
        let place = usize::try_from(block.0.checked_sub(entries.first()?.start.0)?).ok();
        let in_place = place.and_then(|place| entries.get(place)).filter(|entry| entry.start == block);
        let entry: &MapEntry =
            in_place.or_else(|| entries[..entries.partition_point(|entry| entry.start <= block)].last())?;
        (block < entry.end()).then_some(entry.mapping)
    }
}

fn stored(mapping: Mapping) -> Option<StoredBlock> {
    if let Mapping::Data(stored) = mapping { Some(stored) } else { None }
}

impl Head {
    /// Where each of `blocks`, which ascend, is stored according to `runs`. `None` means zeros.
    pub(crate) async fn look_up(
        &self,
        runs: &[Run],
        blocks: &[BlockNumber],
    ) -> Result<Vec<Option<StoredBlock>>, StorageError> {
        let mut found: Vec<Option<Mapping>> = vec![None; blocks.len()];
        for run in runs {
            let mut leaf = Leaf { page: None, until: BlockNumber(0) };
            for (block, found) in blocks.iter().zip(&mut found).filter(|(_, found)| found.is_none()) {
                if *block >= leaf.until {
                    leaf = self.descend(run, *block).await?;
                }
                *found = leaf.mapping(*block);
            }
        }
        Ok(found.into_iter().map(|mapping| mapping.and_then(stored)).collect())
    }

    /// [`Head::look_up`] for one block, without its lists.
    pub(crate) async fn look_up_one(
        &self,
        runs: &[Run],
        block: BlockNumber,
    ) -> Result<Option<StoredBlock>, StorageError> {
        for run in runs {
            if let Some(mapping) = self.descend(run, block).await?.mapping(block) {
                return Ok(stored(mapping));
            }
        }
        Ok(None)
    }

    async fn descend(&self, run: &Run, block: BlockNumber) -> Result<Leaf, StorageError> {
        let (mut reference, mut until) = (run.root, BlockNumber::END);
        for level in (0..=run.height).rev() {
            let page = match self.resources.cache.get(self.id, reference.address) {
                Some(page) => page,
                None => Box::pin(self.load_page(run, reference)).await?,
            };
            match &*page {
                MapPage::Leaf(_) if level == 0 => return Ok(Leaf { page: Some(page), until }),
                MapPage::Index(children) if level > 0 => {
                    let (before, after) = children.split_at(children.partition_point(|child| child.start <= block));
                    until = after.first().map_or(until, |next| next.start);
                    let Some(child) = before.last() else { return Ok(Leaf { page: None, until }) };
                    reference = child.page;
                }
                _ => break,
            }
        }
        Err(FormatError::Invalid("place in the map").into())
    }

    async fn load_page(&self, run: &Run, reference: PageRef) -> Result<Rc<MapPage>, StorageError> {
        let bytes = self.resources.segments.read_blocks(self.id, &[reference]).await?;
        let page = Rc::new(MapPage::decode(&bytes[0])?);
        self.resources.cache.insert(self.id, run.id, reference.address, page.clone());
        Ok(page)
    }
}
