//! Fills new content from what the node already holds, so that only changes cross the network.
//!
//! The manifests of other copies say where to look, and so does the content's own. Whatever is read there is verified like a fetched block. Every call
//! here blocks.

use std::{
    collections::HashMap,
    io,
    sync::{Arc, Mutex},
};

use strew_protocol::{
    block::{Expected, Shape, Verified},
    hash::{BlockHash, Id},
    listing::{Entry, Item},
    lock,
    manifest::Piece,
    spec::{Block, Plan, Spec},
};

use super::{Base, Content, Deferral, Input, repeats::Firsts, requests::REPEATS_PART_MIN};
use crate::{
    disk::{ContentFiles, CopyName, Original, PerPlace, Place, Store, StoredCopy},
    transfer::{Event, LinkId},
};

/// A file that may have moved is compared with this many others of its size.
const TWINS_MAX: usize = 256;
/// A smaller file is written faster than it is reflinked.
const REFLINK_BYTES_MIN: usize = 16 << 10;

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
    /// What the content is to update. It has no manifest, so its files are tried by their paths.
    outdated: Option<Arc<ContentFiles>>,
    files: HashMap<Id, Spot>,
    parts: HashMap<BlockHash, Spot>,
    /// Hashes of another block size do not compare, so such a copy's large files are tried by
    /// their path and by their size.
    by_path: HashMap<Box<[u8]>, Spot>,
    by_size: HashMap<u64, Vec<Spot>>,
    /// For each new file that was tried by its size, the one that matched.
    twins: Mutex<HashMap<Box<[u8]>, Option<Spot>>>,
    firsts: Mutex<Firsts>,
}

impl Reuse {
    /// A tree has blocks without bytes, which every node has. This call does not block.
    pub fn is_worthwhile(sources: &[ReuseSource], plan: &Plan, files: &ContentFiles) -> bool {
        plan.is_tree() || !sources.is_empty() || files.outdated().is_some()
    }

    /// Earlier sources are preferred. One that cannot be opened is of no use, and no more than that.
    pub fn open(sources: Vec<ReuseSource>, stores: &PerPlace<Arc<Store>>, content: &Content) -> Self {
        let outdated = content.files.as_ref().and_then(|files| files.outdated().cloned());
        let mut bases = Vec::from_iter(outdated.clone().map(|files| Base { files, is_related: true }));
        let mut reuse = Self { outdated, ..Self::default() };
        for source in sources {
            match source {
                ReuseSource::Copy { place, name, is_same_dest } => {
                    if let Ok(copy) = stores[place].open_copy(name) {
                        reuse.add(&copy, is_same_dest, &content.spec.plan);
                        bases.push(Base { files: copy.files.clone(), is_related: is_same_dest });
                        reuse.copies.push(copy);
                    }
                }
                ReuseSource::Part(files) => reuse.parts_on_disk.push(files),
                ReuseSource::OldTree(files) => reuse.old_trees.push(files),
            }
        }
        content.set_bases(bases);
        reuse
    }

    /// Another copy of this very content has its manifest, so a repair may need no source. This call does not block.
    pub fn own_pages(&self, spec: &Spec) -> impl Iterator<Item = Input> {
        let own = self.copies.iter().map(|copy| &copy.manifest).find(|manifest| manifest.spec() == spec);
        (0..).map_while(move |index| {
            Some(Input::Page {
                link: LinkId::NONE,
                index,
                page: own?.page(index)?.into(),
                times: own?.page_times(index).map(Box::new),
            })
        })
    }

    /// The blocks that are worth a [`Self::copy`], and what the exchange must hear of the others.
    pub fn look_for(&self, content: &Content, blocks: Vec<Block>) -> (Vec<Block>, Input) {
        let selection = content.selection();
        let mut likely = Vec::new();
        let mut missing = Vec::new();
        let mut deferred = Vec::new();
        for expected in blocks.into_iter().filter_map(|block| content.manifest().expected(block)) {
            let block = expected.block;
            self.take_over(content, &expected);
            self.borrow_large_file(content, &expected);
            if !content.select(&selection, &expected) {
                deferred.push((block, Deferral::Unselected(selection.generation)));
                continue;
            }
            // A first file that nobody has selected would never come.
            let repeats =
                if selection.filters.is_none() { self.repeats(content, &expected) } else { Vec::new() };
            let is_written = |first: Block| lock(&content.written).blocks.contains(first);
            let coming = Vec::from_iter(repeats.iter().filter(|&&(first, _)| !is_written(first)));
            let coming_bytes: usize = coming.iter().map(|(_, bytes)| bytes).sum();
            match coming.iter().map(|&&(first, _)| first).max() {
                Some(last) if coming_bytes > expected.len / REPEATS_PART_MIN => {
                    deferred.push((block, Deferral::Repeats(last)))
                }
                _ if coming.len() < repeats.len()
                    || self.may_have(content, &expected)
                    || self.parts_on_disk.iter().any(|part| part.may_have(&expected)) =>
                {
                    likely.push(block);
                }
                _ => missing.push(miss(content, &expected)),
            }
        }
        (likely, Input::Looked { missing, deferred })
    }

    /// Returns what the exchange must hear of it.
    pub fn copy(&self, content: &Content, block: Block) -> Input {
        let expected = content.manifest().expected(block).expect("a block is looked for after its page");
        let selection = content.selection();
        match self.copy_block(content, &expected) {
            Ok(true) => Input::Event(Event::Reused(block)),
            Ok(false) if content.select(&selection, &expected) => {
                Input::Event(Event::Missing(vec![miss(content, &expected)]))
            }
            Ok(false) => Input::Looked {
                missing: Vec::new(),
                deferred: vec![(block, Deferral::Unselected(selection.generation))],
            },
            Err(error) => Input::DiskFailed(error),
        }
    }

    /// The earlier blocks that have bytes of this one which no other copy has, each with how many.
    fn repeats(&self, content: &Content, expected: &Expected) -> Vec<(Block, usize)> {
        let is_elsewhere =
            matches!(&expected.shape, Shape::Part { hash, .. } if self.parts.contains_key(hash));
        if !content.spec.plan.is_tree() || is_elsewhere {
            return Vec::new();
        }
        lock(&self.firsts).add(expected, |entry| self.small(entry).is_none())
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

    /// It must be in place before its blocks are looked for. A small file is borrowed once it has been verified.
    fn borrow_large_file(&self, content: &Content, expected: &Expected) {
        if let (Some(_), [before @ .., entry @ Entry { item: Item::Large { .. }, .. }]) =
            (&self.outdated, expected.entries())
        {
            let _ = content.change_files(|files| {
                files.borrow(entry, expected.time(before.len()));
                Ok(())
            });
        }
    }

    /// For an update, the small files at this one's path that have its size: the one that an interrupted update has
    /// fetched, and the one that is to be updated.
    fn at_same_path<'a>(
        &'a self,
        content: &'a Content,
        entry: &'a Entry,
    ) -> impl Iterator<Item = Original<'a>> {
        let own = content.files.as_deref().filter(|_| self.outdated.is_some() && !self.old_trees.is_empty());
        let size = entry.packed_bytes() as u64;
        let places = own.into_iter().chain(self.outdated.as_deref());
        let alike = places.filter(move |files| size > 0 && files.file_size(&entry.path) == Some(size));
        alike.map(|files| Original { start: 0, files, path: (*entry.path).into(), offset: 0 })
    }

    /// A block without bytes is always at hand.
    fn may_have(&self, content: &Content, expected: &Expected) -> bool {
        match &expected.shape {
            Shape::Part { .. } => {
                let bases = content.bases.known(expected.path()).unwrap_or_default();
                self.likeliest(expected).is_some()
                    || self.outdated.as_ref().is_some_and(|outdated| outdated.may_have(expected))
                    || !self.of_same_size(content, expected).is_empty()
                    || bases.iter().any(|base| base.unchanged_shift().is_some_and(|shift| shift != 0))
            }
            Shape::Pack(entries) => {
                let is_at_hand =
                    |entry| self.small(entry).is_some() || self.at_same_path(content, entry).next().is_some();
                expected.len == 0 || entries.iter().any(is_at_hand)
            }
        }
    }

    fn small(&self, entry: &Entry) -> Option<Spot> {
        let Item::Small { size: 1.., id, .. } = entry.item else { return None };
        self.files.get(&id).copied()
    }

    fn likeliest(&self, expected: &Expected) -> Option<Spot> {
        let Shape::Part { hash, is_whole_file, .. } = &expected.shape else { return None };
        let exact = if *is_whole_file { self.files.get(&Id(hash.0)) } else { self.parts.get(hash) };
        exact.or_else(|| self.by_path.get(expected.path())).copied()
    }

    fn of_same_size(&self, content: &Content, expected: &Expected) -> &[Spot] {
        let spots = content.file_size(expected).and_then(|size| self.by_size.get(&size));
        spots.map_or(&[], |spots| &spots[..spots.len().min(TWINS_MAX)])
    }

    fn original(&self, (copy, entry): Spot, offset: u64) -> Original<'_> {
        let StoredCopy { manifest, files, .. } = &self.copies[copy as usize];
        let path = match entry.map(|(pack, position)| (&manifest.pieces()[pack as usize], position)) {
            Some((Piece::Pack(entries), position)) => &*entries[usize::from(position)].path,
            _ => &[],
        };
        Original { start: 0, files, path: path.into(), offset }
    }

    /// Returns whether the whole block is now stored.
    fn copy_block(&self, content: &Content, expected: &Expected) -> io::Result<bool> {
        let borrower = content.files.as_ref().filter(|own| {
            self.parts_on_disk.is_empty() && expected.owner().is_some() && own.is_borrowed(expected.path())
        });
        for part in self.parts_on_disk.iter().chain(borrower).filter(|part| part.may_have(expected)) {
            let mut buffer = content.pool.take();
            let is_read = part.read(expected, buffer.as_mut()).is_ok();
            if let Some(block) =
                is_read.then(|| expected.clone().verify(buffer.freeze(expected.len))).flatten()
            {
                let is_own = content.files.as_ref().is_some_and(|own| Arc::ptr_eq(own, part));
                return if is_own {
                    content.keep(&block).map(|()| true)
                } else {
                    content.write_reused(&block, Vec::new(), &[])
                };
            }
        }
        match expected.shape {
            Shape::Part { offset, .. } => self.copy_part(content, expected, offset),
            Shape::Pack(_) => self.copy_pack(content, expected),
        }
    }

    fn copy_part(&self, content: &Content, expected: &Expected, offset: u64) -> io::Result<bool> {
        let attempt = |spot: Spot| read_part(content, expected, self.original(spot, offset));
        let repeated = || {
            let first = lock(&self.firsts).of_part(expected);
            let (files, first) = written_block(content, first?)?;
            read_part(
                content,
                expected,
                Original { start: 0, files, path: first.path().to_vec().into(), offset },
            )
        };
        let by_size = || {
            let known = lock(&self.twins).get(expected.path()).copied();
            if let Some(twin) = known {
                return attempt(twin?);
            }
            let spots = self.of_same_size(content, expected);
            let found = spots.iter().find_map(|&spot| Some((spot, attempt(spot)?)));
            if !spots.is_empty() {
                lock(&self.twins).insert(expected.path().into(), found.as_ref().map(|(spot, _)| *spot));
            }
            found.map(|(_, block)| block)
        };
        let in_place = || {
            let files = self.outdated.as_deref()?;
            read_part(
                content,
                expected,
                Original { start: 0, files, path: expected.path().to_vec().into(), offset },
            )
        };
        let bases = content.bases.known(expected.path()).unwrap_or_default();
        let moved = || {
            bases.iter().find_map(|base| {
                let (files, path) = base.location();
                let offset = offset.checked_add_signed(base.unchanged_shift()?)?;
                read_part(content, expected, Original { start: 0, files, path: path.into(), offset })
            })
        };
        let found = self.likeliest(expected).and_then(attempt).or_else(in_place);
        match found.or_else(repeated).or_else(moved).or_else(by_size) {
            Some((block, original)) => content.write_reused(&block, Vec::new(), &[original]),
            None => Ok(false),
        }
    }

    /// Where this node has a small file: in another copy, or else in an earlier pack of this content.
    fn small_original<'a>(&'a self, content: &'a Content, entry: &Entry) -> Option<Original<'a>> {
        if let Some(spot) = self.small(entry) {
            return Some(self.original(spot, 0));
        }
        let Item::Small { id, .. } = entry.item else { return None };
        let first = lock(&self.firsts).of_file(id);
        let (files, first) = written_block(content, first?)?;
        let is_equal = |other: &&Entry| matches!(other.item, Item::Small { id: other, .. } if other == id);
        let path = first.entries().iter().find(is_equal)?.path.to_vec().into();
        Some(Original { start: 0, files, path, offset: 0 })
    }

    /// The files that are at hand are written, and only the others will be asked for.
    fn copy_pack(&self, content: &Content, expected: &Expected) -> io::Result<bool> {
        // An edited copy is rare, so files are hashed one by one only once the pack has failed.
        for is_wary in [false, true] {
            let mut buffer = content.pool.take();
            let mut len = 0;
            let mut found = Vec::new();
            let mut missing = Vec::new();
            let mut originals = Vec::new();
            for (position, entry) in (0..=u16::MAX).zip(expected.entries()) {
                let room = &mut buffer.as_mut()[len..len + entry.packed_bytes()];
                if !room.is_empty() {
                    let by_id = std::iter::once_with(|| self.small_original(content, entry)).flatten();
                    let original = self.at_same_path(content, entry).chain(by_id).find(|original| {
                        let is_right = |bytes: &[u8]| matches!(entry.item, Item::Small { id, .. } if blake3::hash(bytes) == id.0);
                        original.read(room) && (!is_wary || is_right(room))
                    });
                    let Some(original) = original else {
                        missing.push(position);
                        continue;
                    };
                    let is_in_place = original.is_in(content.files.as_ref()) && *original.path == *entry.path;
                    if room.len() >= REFLINK_BYTES_MIN && !is_in_place
                        || original.is_in(self.outdated.as_ref())
                    {
                        originals.push(Original { start: len, ..original });
                    }
                }
                len += room.len();
                found.push(position);
            }
            let wanted = if missing.is_empty() { Some(expected.clone()) } else { expected.narrow(&found) };
            if let Some(block) = wanted.and_then(|wanted| wanted.verify(buffer.freeze(len))) {
                return content.write_reused(&block, missing, &originals);
            }
        }
        Ok(false)
    }
}

/// The block will be asked for, and its request names the bases of its file.
fn miss(content: &Content, expected: &Expected) -> Block {
    if let Shape::Part { .. } = expected.shape {
        content.bases.look_up(expected.path(), content.file_size(expected));
    }
    expected.block
}

fn read_part<'a>(
    content: &Content,
    expected: &Expected,
    original: Original<'a>,
) -> Option<(Verified, Original<'a>)> {
    let mut buffer = content.pool.take();
    original.read(&mut buffer.as_mut()[..expected.len]).then_some(())?;
    Some((expected.clone().verify(buffer.freeze(expected.len))?, original))
}

/// One of the content's own blocks, with the files that hold it.
fn written_block(content: &Content, block: Block) -> Option<(&ContentFiles, Expected)> {
    let is_written = lock(&content.written).blocks.contains(block);
    Some((content.files.as_deref().filter(|_| is_written)?, content.manifest().expected(block)?))
}
