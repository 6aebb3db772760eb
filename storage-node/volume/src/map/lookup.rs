//! Finding blocks in the runs.

use std::rc::Rc;

use varve_format::{BlockNumber, FormatError, MapEntry, MapPage, Mapping, PageRef, Run, Stack, StoredBlock};
use varve_segment::Reader;
use varve_types::VolumeId;

use super::{View, cache::PageKey, page::Page};
use crate::{StorageError, head::Head};

/// A block, and the volume whose segment has it.
#[derive(Clone, Copy)]
pub(crate) struct Located {
    pub(crate) owner: VolumeId,
    pub(crate) stored: StoredBlock,
}

/// The page that would hold a block, and the first block that a later page would hold instead.
pub(super) struct Leaf {
    pub(super) page: Option<Rc<Page>>,
    pub(super) until: BlockNumber,
}

impl Leaf {
    pub(super) fn entries(&self) -> &[MapEntry] {
        if let Some(Page::Leaf(leaf)) = self.page.as_deref() { &leaf.entries } else { &[] }
    }

    fn mapping(&self, block: BlockNumber) -> Option<Mapping> {
        if let Some(Page::Leaf(leaf)) = self.page.as_deref() { leaf.mapping(block) } else { None }
    }
}

/// Something that has leaves.
#[derive(Clone, Copy)]
enum Source<'a> {
    Run(VolumeId, &'a Run),
    Stack(u32, &'a Stack),
}

impl Source<'_> {
    fn locate(self, mapping: Mapping) -> Option<Located> {
        let (Self::Run(owner, _) | Self::Stack(_, &Stack { owner, .. })) = self;
        if let Mapping::Data(stored) = mapping { Some(Located { owner, stored }) } else { None }
    }
}

impl Head {
    /// Newest first. However many layers lie below the top, a block takes one look for each owner.
    fn sources<'a>(&self, view: &'a View) -> impl Iterator<Item = Source<'a>> + use<'a> {
        let below = view.below.iter().map(|(number, stack)| match &stack.runs[..] {
            [run] => Source::Run(stack.owner, run),
            _ => Source::Stack(*number, stack),
        });
        let owner = self.id;
        view.top.iter().map(move |run| Source::Run(owner, run)).chain(below)
    }

    /// Where each of `blocks`, which ascend, is stored. `None` means zeros.
    pub(crate) async fn look_up(
        &self,
        view: &View,
        blocks: &[BlockNumber],
    ) -> Result<Vec<Option<Located>>, StorageError> {
        self.look_through(self.sources(view), blocks).await
    }

    /// [`Head::look_up`] in some of the volume's own runs alone.
    pub(crate) async fn look_up_in(
        &self,
        runs: &[Run],
        blocks: &[BlockNumber],
    ) -> Result<Vec<Option<Located>>, StorageError> {
        self.look_through(runs.iter().map(|run| Source::Run(self.id, run)), blocks).await
    }

    /// Likewise in runs of any owners, newest first.
    pub(crate) async fn look_up_among(
        &self,
        runs: &[(VolumeId, Run)],
        blocks: &[BlockNumber],
    ) -> Result<Vec<Option<Located>>, StorageError> {
        self.look_through(runs.iter().map(|(owner, run)| Source::Run(*owner, run)), blocks).await
    }

    async fn look_through(
        &self,
        sources: impl Iterator<Item = Source<'_>>,
        blocks: &[BlockNumber],
    ) -> Result<Vec<Option<Located>>, StorageError> {
        let mut found: Vec<Option<Option<Located>>> = vec![None; blocks.len()];
        for source in sources {
            let mut leaf = Leaf { page: None, until: BlockNumber(0) };
            for (block, found) in blocks.iter().zip(&mut found).filter(|(_, found)| found.is_none()) {
                if *block >= leaf.until {
                    leaf = self.leaf(source, *block).await?;
                }
                *found = leaf.mapping(*block).map(|mapping| source.locate(mapping));
            }
        }
        Ok(found.into_iter().map(Option::flatten).collect())
    }

    /// [`Head::look_up`] for one block, without its lists.
    pub(crate) async fn look_up_one(&self, view: &View, block: BlockNumber) -> Result<Option<Located>, StorageError> {
        for source in self.sources(view) {
            if let Some(mapping) = self.leaf(source, block).await?.mapping(block) {
                return Ok(source.locate(mapping));
            }
        }
        Ok(None)
    }

    async fn leaf(&self, source: Source<'_>, block: BlockNumber) -> Result<Leaf, StorageError> {
        match source {
            Source::Run(owner, run) => self.descend(owner, run, block).await,
            Source::Stack(number, stack) => self.region(number, stack, block).await,
        }
    }

    pub(super) async fn descend(&self, owner: VolumeId, run: &Run, block: BlockNumber) -> Result<Leaf, StorageError> {
        let (mut reference, mut until) = (run.root, BlockNumber::END);
        for level in (0..=run.height).rev() {
            let page = match self.resources.cache.get(owner, PageKey::Stored(reference.address)) {
                Some(page) => page,
                None => Box::pin(self.load_page(owner, run, reference)).await?,
            };
            match &*page {
                Page::Leaf(_) if level == 0 => return Ok(Leaf { page: Some(page), until }),
                Page::Index(children) if level > 0 => {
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

    async fn load_page(&self, owner: VolumeId, run: &Run, reference: PageRef) -> Result<Rc<Page>, StorageError> {
        let bytes = self.resources.segments.read_blocks(Reader::Chore, owner, &[reference]).await?;
        let page = Rc::new(Page::from(MapPage::decode(&bytes[0])?));
        self.resources.cache.insert(owner, run.id, PageKey::Stored(reference.address), page.clone());
        Ok(page)
    }
}
