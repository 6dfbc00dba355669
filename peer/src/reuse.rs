//! Fills new content from what the node already holds, so that only changes cross the network.
//!
//! The donors' manifests say where to look. Whatever is read there is verified like a fetched block.

use std::{
    collections::HashMap,
    io,
    ops::Range,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use strew_protocol::{
    block::{Expected, Shape},
    hash::{BlockHash, Id},
    listing::{Entry, Item},
    manifest::Piece,
    spec::{Block, Plan},
    threads,
};
use tokio::{
    sync::{Semaphore, mpsc},
    task::JoinSet,
};

use crate::{
    blocking,
    body::Body,
    content::Content,
    driver::Input,
    kept::Kept,
    lock,
    transfer::{Event, LinkId},
};

/// A file that may have moved is compared with this many others of its size.
const TWINS_MAX: usize = 256;

pub enum Donor {
    /// One of kin was sent to the same dest, so its paths mean the same.
    Whole { path: PathBuf, is_kin: bool },
    /// A part for the same dest, whose bytes may be in the right places. It may be the new content's own.
    Part(Arc<Body>),
    /// An abandoned tree, whose files move to the new one.
    Abandoned(Body),
}

/// A file in a donor: the donor, and the pack and position of its entry unless it is a lone file.
type Spot = (u32, Option<(Block, u16)>);

#[derive(Default)]
struct Index {
    donors: Vec<Kept>,
    parts_on_disk: Vec<Arc<Body>>,
    abandoned: Vec<Body>,
    files: HashMap<Id, Spot>,
    parts: HashMap<BlockHash, Spot>,
    /// Hashes of another block size do not compare, so such a donor's large files are tried by
    /// their path and by their size.
    by_path: HashMap<Box<[u8]>, Spot>,
    by_size: HashMap<u64, Vec<Spot>>,
    /// For each new file that was tried by its size, the one that matched.
    twins: Mutex<HashMap<Box<[u8]>, Option<Spot>>>,
    size: Option<u64>,
}

/// Answers each block of `pages` with `Reused` or `Missing`. The manifest bounds both queues.
pub async fn run(
    content: Arc<Content>,
    donors: Vec<Donor>,
    mut pages: mpsc::UnboundedReceiver<Range<Block>>,
    inputs: mpsc::Sender<Input>,
) {
    let spec = content.manifest().spec().clone();
    let plan = spec.plan;
    let index = Arc::new(blocking(move || Index::new(donors, &plan)).await);
    let (likely, mut queue) = mpsc::unbounded_channel();
    // Looking runs ahead of copying, so that the network need not wait for the disk.
    let look = async {
        // A damaged copy of this very content has its manifest, so a repair may need no source.
        let own = index.donors.iter().map(|donor| &donor.manifest).find(|manifest| *manifest.spec() == spec);
        for (index, page) in (0..).map_while(|index| Some((index, own?.page(index)?))) {
            let _ = inputs.send(Input::Page { link: LinkId::NONE, index, page: page.into() }).await;
        }
        while let Some(blocks) = pages.recv().await {
            let (index, content) = (index.clone(), content.clone());
            let (found, missing): (Vec<_>, _) = blocking(move || {
                let expected = |block| content.manifest().expected(block);
                blocks.partition(|&block| {
                    expected(block).is_some_and(|expected| {
                        index.take_over(&content, &expected);
                        index.may_have(&expected)
                            || index.parts_on_disk.iter().any(|part| part.may_have(&expected))
                    })
                })
            })
            .await;
            let _ = found.into_iter().try_for_each(|block| likely.send(block));
            let _ = inputs.send(Input::Event(Event::Missing(missing))).await;
        }
    };
    let copy = async {
        let (turns, mut copies) = (Arc::new(Semaphore::new(threads::count().min(8))), JoinSet::new());
        while let (Some(block), Ok(turn)) = (queue.recv().await, turns.clone().acquire_owned().await) {
            while copies.try_join_next().is_some() {}
            let (index, content, inputs) = (index.clone(), content.clone(), inputs.clone());
            copies.spawn_blocking(move || {
                let _ = inputs.blocking_send(match index.copy(&content, block) {
                    Ok(true) => Input::Event(Event::Reused(block)),
                    Ok(false) => Input::Event(Event::Missing(vec![block])),
                    Err(error) => Input::DiskFailed(error),
                });
                drop(turn);
            });
        }
    };
    tokio::join!(look, copy);
}

impl Index {
    /// Earlier donors are preferred.
    fn new(donors: Vec<Donor>, plan: &Plan) -> Self {
        let mut index = Self { size: plan.size, ..Self::default() };
        for donor in donors {
            match donor {
                Donor::Whole { path, is_kin } => {
                    if let Ok(kept) = Kept::open(&path) {
                        index.add(&kept, is_kin, plan);
                        index.donors.push(kept);
                    }
                }
                Donor::Part(body) => index.parts_on_disk.push(body),
                Donor::Abandoned(body) => index.abandoned.push(body),
            }
        }
        index
    }

    fn add(&mut self, Kept { manifest, seal, .. }: &Kept, is_kin: bool, plan: &Plan) {
        let (donor, theirs) = (self.donors.len() as u32, manifest.spec().plan);
        let (is_alike, block_bytes) = (theirs.block_size == plan.block_size, plan.block_size.bytes() as u64);
        let mut add_file = |spot: Spot, path: &[u8], size: u64, id: Option<Id>| match id {
            Some(id) if size <= block_bytes => drop(self.files.entry(id).or_insert(spot)),
            _ if is_alike => {}
            _ => {
                self.by_size.entry(size).or_default().push(spot);
                if is_kin {
                    self.by_path.entry(path.into()).or_insert(spot);
                }
            }
        };
        let mut spot = (donor, None);
        if !theirs.is_tree() {
            add_file(spot, &[], seal.size, Some(seal.id));
        }
        for (block, piece) in (0..).zip(manifest.pieces()) {
            match piece {
                Piece::Part(hash) if is_alike => drop(self.parts.entry(*hash).or_insert(spot)),
                Piece::Part(_) => {}
                Piece::Pack(entries) => {
                    for (position, Entry { path, item }) in (0..=u16::MAX).zip(entries.iter()) {
                        spot = (donor, Some((block, position)));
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

    /// No block of these files has been asked for yet.
    fn take_over(&self, content: &Content, expected: &Expected) {
        if let (Shape::Pack(entries), false) = (&expected.shape, self.abandoned.is_empty()) {
            let _ = content.using_disk(|body| {
                for entry in entries.iter() {
                    let _ = self.abandoned.iter().any(|old| body.take_over(old, entry).is_ok());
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

    fn read(&self, (donor, entry): Spot, offset: u64, room: &mut [u8]) -> bool {
        let Kept { manifest, body, .. } = &self.donors[donor as usize];
        let path = match entry.map(|(pack, position)| (&manifest.pieces()[pack as usize], position)) {
            Some((Piece::Pack(entries), position)) => &*entries[usize::from(position)].path,
            _ => &[],
        };
        body.read_at(path, offset, room).is_ok()
    }

    /// Returns whether the whole block is now stored.
    fn copy(&self, content: &Arc<Content>, block: Block) -> io::Result<bool> {
        let Some(expected) = content.manifest().expected(block) else { return Ok(false) };
        for part in self.parts_on_disk.iter().filter(|part| part.may_have(&expected)) {
            let mut buffer = content.pool.take();
            let is_read = part.read(&expected, buffer.as_mut()).is_ok();
            if let Some(block) =
                is_read.then(|| expected.clone().verify(buffer.freeze(expected.len))).flatten()
            {
                let is_own = content.body.as_ref().is_some_and(|own| Arc::ptr_eq(own, part));
                return if is_own { content.keep(&block) } else { content.reuse(&block, Vec::new()) }
                    .map(|()| true);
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
            Some(block) => content.reuse(&block, Vec::new()).map(|()| true),
            None => Ok(false),
        }
    }

    /// The files that are at hand are written, and only the others will be asked for.
    fn copy_pack(&self, content: &Arc<Content>, expected: &Expected, entries: &[Entry]) -> io::Result<bool> {
        // An edited donor is rare, so files are hashed one by one only once the pack has failed.
        for is_wary in [false, true] {
            let (mut buffer, mut len, mut found, mut missing) =
                (content.pool.take(), 0, Vec::new(), Vec::new());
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
                let is_whole = missing.is_empty();
                return content.reuse(&block, missing).map(|()| is_whole);
            }
        }
        Ok(false)
    }
}
