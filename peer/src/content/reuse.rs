//! Fills new content from what the node already holds, so that only changes cross the network.
//!
//! The manifests of other copies say where to look. Whatever is read there is verified like a fetched block. Every call
//! here blocks.

use std::{
    collections::HashMap,
    io,
    ops::Range,
    sync::{Arc, Mutex},
};

use strew_protocol::{
    block::{Expected, Shape},
    hash::{BlockHash, Id},
    listing::{Entry, Item},
    lock,
    manifest::Piece,
    spec::{Block, Plan, Spec},
};

use super::{Content, Input};
use crate::{
    disk::{ContentFiles, CopyName, PerPlace, Place, Store, StoredCopy},
    transfer::{Event, LinkId},
};

/// A file that may have moved is compared with this many others of its size.
const TWINS_MAX: usize = 256;

pub enum ReuseSource {
    /// In a copy of the same dest, paths mean the same.
    Copy { place: Place, name: CopyName, is_same_dest: bool },
    /// A part for the same dest, whose bytes may be in the right places. It may be the new content's own.
    Part(Arc<ContentFiles>),
    /// An abandoned tree, whose files move to the new one.
    OldTree(ContentFiles),
}

/// A file in a copy: its number, and the pack and position of its entry unless it is a lone file.
type Spot = (u32, Option<(Block, u16)>);

#[derive(Default)]
pub struct Reuse {
    copies: Vec<StoredCopy>,
    parts_on_disk: Vec<Arc<ContentFiles>>,
    old_trees: Vec<ContentFiles>,
    files: HashMap<Id, Spot>,
    parts: HashMap<BlockHash, Spot>,
    /// Hashes of another block size do not compare, so such a copy's large files are tried by
    /// their path and by their size.
    by_path: HashMap<Box<[u8]>, Spot>,
    by_size: HashMap<u64, Vec<Spot>>,
    /// For each new file that was tried by its size, the one that matched.
    twins: Mutex<HashMap<Box<[u8]>, Option<Spot>>>,
    size: Option<u64>,
}

impl Reuse {
    /// A tree has blocks without bytes, which every node has. This call does not block.
    pub fn is_worthwhile(sources: &[ReuseSource], plan: &Plan) -> bool {
        plan.is_tree() || !sources.is_empty()
    }

    /// Earlier sources are preferred. One that cannot be opened is of no use, and no more than that.
    pub fn open(sources: Vec<ReuseSource>, stores: &PerPlace<Arc<Store>>, plan: &Plan) -> Self {
        let mut reuse = Self { size: plan.size, ..Self::default() };
        for source in sources {
            match source {
                ReuseSource::Copy { place, name, is_same_dest } => {
                    if let Ok(copy) = stores[place].open_copy(name) {
                        reuse.add(&copy, is_same_dest, plan);
                        reuse.copies.push(copy);
                    }
                }
                ReuseSource::Part(files) => reuse.parts_on_disk.push(files),
                ReuseSource::OldTree(files) => reuse.old_trees.push(files),
            }
        }
        reuse
    }

    /// Another copy of this very content has its manifest, so a repair may need no source. This call does not block.
    pub fn own_pages(&self, spec: &Spec) -> impl Iterator<Item = Input> {
        let own = self.copies.iter().map(|copy| &copy.manifest).find(|manifest| manifest.spec() == spec);
        (0..).map_while(move |index| {
            Some(Input::Page { link: LinkId::NONE, index, page: own?.page(index)?.into() })
        })
    }

    /// The blocks that are worth a [`Self::copy`], and those that are missing.
    pub fn look_for(&self, content: &Content, blocks: Range<Block>) -> (Vec<Block>, Vec<Block>) {
        blocks.partition(|&block| {
            content.expected(block, None).is_some_and(|expected| {
                self.take_over(content, &expected);
                self.may_have(&expected) || self.parts_on_disk.iter().any(|part| part.may_have(&expected))
            })
        })
    }

    /// Returns what the exchange must hear of it.
    pub fn copy(&self, content: &Content, block: Block) -> Input {
        match self.copy_block(content, block) {
            Ok(true) => Input::Event(Event::Reused(block)),
            Ok(false) => Input::Event(Event::Missing(vec![block])),
            Err(error) => Input::DiskFailed(error),
        }
    }

    fn add(&mut self, StoredCopy { manifest, seal, .. }: &StoredCopy, is_same_dest: bool, plan: &Plan) {
        let copy = self.copies.len() as u32;
        let theirs = manifest.spec().plan;
        let is_alike = theirs.block_size == plan.block_size;
        let block_bytes = plan.block_size.bytes() as u64;
        let mut add_file = |spot: Spot, path: &[u8], size: u64, id: Option<Id>| match id {
            Some(id) if size <= block_bytes => {
                self.files.entry(id).or_insert(spot);
            }
            _ if is_alike => {}
            _ => {
                self.by_size.entry(size).or_default().push(spot);
                if is_same_dest {
                    self.by_path.entry(path.into()).or_insert(spot);
                }
            }
        };
        let mut spot = (copy, None);
        if !theirs.is_tree() {
            add_file(spot, &[], seal.size, Some(seal.id));
        }
        for (block, piece) in (0..).zip(manifest.pieces()) {
            match piece {
                Piece::Part(hash) if is_alike => {
                    self.parts.entry(*hash).or_insert(spot);
                }
                Piece::Part(_) => {}
                Piece::Pack(entries) => {
                    for (position, Entry { path, item }) in (0..=u16::MAX).zip(entries.iter()) {
                        spot = (copy, Some((block, position)));
                        match *item {
                            Item::Small { size, id, .. } => add_file(spot, path, size.into(), Some(id)),
                            Item::Large { size, .. } => add_file(spot, path, size, manifest.large_id(block)),
                            _ => {}
                        }
                    }
                }
            }
        }
    }

    fn take_over(&self, content: &Content, expected: &Expected) {
        if let (Shape::Pack(entries), false) = (&expected.shape, self.old_trees.is_empty()) {
            let _ = content.change_files(|files| {
                for entry in entries.iter() {
                    let _ = self.old_trees.iter().any(|old| files.take_over(old, entry).is_ok());
                }
                Ok(())
            });
        }
    }

    /// A block without bytes is always at hand.
    fn may_have(&self, expected: &Expected) -> bool {
        match &expected.shape {
            Shape::Part { .. } => {
                self.likeliest(expected).is_some() || !self.of_same_size(expected).is_empty()
            }
            Shape::Pack(entries) => {
                expected.len == 0 || entries.iter().any(|entry| self.small(entry).is_some())
            }
        }
    }

    fn small(&self, entry: &Entry) -> Option<(Spot, Id)> {
        let Item::Small { size: 1.., id, .. } = entry.item else { return None };
        Some((*self.files.get(&id)?, id))
    }

    fn likeliest(&self, expected: &Expected) -> Option<Spot> {
        let Shape::Part { hash, is_whole_file, .. } = &expected.shape else { return None };
        let exact = if *is_whole_file { self.files.get(&Id(hash.0)) } else { self.parts.get(hash) };
        exact.or_else(|| self.by_path.get(expected.path())).copied()
    }

    fn of_same_size(&self, expected: &Expected) -> &[Spot] {
        let size = match expected.owner() {
            Some(&Entry { item: Item::Large { size, .. }, .. }) => Some(size),
            _ => self.size,
        };
        size.and_then(|size| self.by_size.get(&size))
            .map_or(&[], |spots| &spots[..spots.len().min(TWINS_MAX)])
    }

    fn read(&self, (copy, entry): Spot, offset: u64, room: &mut [u8]) -> bool {
        let StoredCopy { manifest, files, .. } = &self.copies[copy as usize];
        let path = match entry.map(|(pack, position)| (&manifest.pieces()[pack as usize], position)) {
            Some((Piece::Pack(entries), position)) => &*entries[usize::from(position)].path,
            _ => &[],
        };
        files.read_at(path, offset, room).is_ok()
    }

    /// Returns whether the whole block is now stored.
    fn copy_block(&self, content: &Content, block: Block) -> io::Result<bool> {
        let Some(expected) = content.manifest().expected(block) else { return Ok(false) };
        for part in self.parts_on_disk.iter().filter(|part| part.may_have(&expected)) {
            let mut buffer = content.pool.take();
            let is_read = part.read(&expected, buffer.as_mut()).is_ok();
            if let Some(block) =
                is_read.then(|| expected.clone().verify(buffer.freeze(expected.len))).flatten()
            {
                let is_own = content.files.as_ref().is_some_and(|own| Arc::ptr_eq(own, part));
                return if is_own {
                    content.keep(&block).map(|()| true)
                } else {
                    content.write_reused(&block, Vec::new())
                };
            }
        }
        let offset = match &expected.shape {
            Shape::Part { offset, .. } => *offset,
            Shape::Pack(entries) => return self.copy_pack(content, &expected, entries),
        };
        let attempt = |spot: Spot| {
            let mut buffer = content.pool.take();
            let is_read = self.read(spot, offset, &mut buffer.as_mut()[..expected.len]);
            is_read.then(|| expected.clone().verify(buffer.freeze(expected.len)))?
        };
        let by_size = || {
            let known = lock(&self.twins).get(expected.path()).copied();
            if let Some(twin) = known {
                return attempt(twin?);
            }
            let spots = self.of_same_size(&expected);
            let found = spots.iter().find_map(|&spot| Some((spot, attempt(spot)?)));
            if !spots.is_empty() {
                lock(&self.twins).insert(expected.path().into(), found.as_ref().map(|(spot, _)| *spot));
            }
            found.map(|(_, block)| block)
        };
        match self.likeliest(&expected).and_then(attempt).or_else(by_size) {
            Some(block) => content.write_reused(&block, Vec::new()),
            None => Ok(false),
        }
    }

    /// The files that are at hand are written, and only the others will be asked for.
    fn copy_pack(&self, content: &Content, expected: &Expected, entries: &[Entry]) -> io::Result<bool> {
        // An edited copy is rare, so files are hashed one by one only once the pack has failed.
        for is_wary in [false, true] {
            let mut buffer = content.pool.take();
            let mut len = 0;
            let mut found = Vec::new();
            let mut missing = Vec::new();
            for (position, entry) in (0..=u16::MAX).zip(entries) {
                let room = &mut buffer.as_mut()[len..len + entry.packed_bytes()];
                let is_here = room.is_empty()
                    || self.small(entry).is_some_and(|(spot, id)| {
                        self.read(spot, 0, room) && (!is_wary || blake3::hash(room) == id.0)
                    });
                len += if is_here { room.len() } else { 0 };
                if is_here { &mut found } else { &mut missing }.push(position);
            }
            let wanted = if missing.is_empty() { Some(expected.clone()) } else { expected.narrow(&found) };
            if let Some(block) = wanted.and_then(|wanted| wanted.verify(buffer.freeze(len))) {
                return content.write_reused(&block, missing);
            }
        }
        Ok(false)
    }
}
