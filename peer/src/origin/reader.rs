//! Cuts an input into blocks, and reads and hashes them on several threads as fast as the spool drains.

use std::{
    io::{self, Read},
    ops::Range,
    os::unix::fs::FileExt,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use strew_protocol::{
    Invalid,
    hash::{BlockHash, Id},
    listing::{Entry, Item},
    manifest::{PAGE_BYTES_MAX, Piece},
    spec::Block,
    threads,
};
use tokio::sync::mpsc;

use super::{
    input::{Input, Source},
    tree::{Node, NodeKind},
};
use crate::{content::Content, lock};

/// More would only wait for the network.
const THREADS_MAX: usize = 8;

/// One block is in the spool. Blocks may come out of order.
pub struct Hashed {
    pub block: Block,
    /// Empty input has no block.
    pub piece: Option<Piece>,
    /// The input's size, if this is its last block.
    pub end: Option<u64>,
    /// How long the spool was full before it.
    pub paused: Duration,
    pub bytes: usize,
}

#[derive(Default)]
struct Cursor {
    next: Block,
    /// The bytes before the next block, and the nodes that have been listed.
    position: u64,
    listed: usize,
    /// What is left of the large file that was listed last.
    rest: Range<u64>,
    /// A stream is read one byte ahead, since the last block must be known as such.
    ahead: Option<u8>,
    is_done: bool,
}

enum Job<'a> {
    Part { node: Option<&'a Node>, offset: u64 },
    Pack(&'a [Node], Vec<Entry>),
}

/// The threads end with the input, or when the content is closed. After an error, the caller must close it.
pub fn start(input: &Arc<Input>, content: &Arc<Content>) -> mpsc::UnboundedReceiver<Result<Hashed, Invalid>> {
    // The spool bounds this queue.
    let (results, receiver) = mpsc::unbounded_channel();
    let cursor = Arc::new(Mutex::new(Cursor::default()));
    for _ in 0..threads::for_hashing().min(THREADS_MAX) {
        let (input, content, cursor, results) =
            (input.clone(), content.clone(), cursor.clone(), results.clone());
        std::thread::spawn(move || {
            while let Some(result) = next(&input, &content, &cursor).transpose() {
                // Another thread may hold the cursor while it waits for input or for room in the spool, and
                // there is no room until this result has been passed on. So this must not take the cursor.
                let has_failed = result.is_err();
                if results.send(result).is_err() || has_failed {
                    break;
                }
            }
        });
    }
    receiver
}

fn next(input: &Input, content: &Content, cursor: &Mutex<Cursor>) -> Result<Option<Hashed>, Invalid> {
    let mut cursor = lock(cursor);
    let asked_at = Instant::now();
    if cursor.is_done || !content.reserve() {
        return Ok(None);
    }
    let (paused, mut buffer, block) = (asked_at.elapsed(), content.pool.take(), cursor.next);
    let room = buffer.as_mut();
    let (mut job, mut len, mut is_last) = cursor.cut(input, room.len());
    if let Source::Stream(stream) = &input.source {
        // Whatever goes wrong, no other thread may read on.
        cursor.is_done = true;
        (len, is_last) = cursor.read_stream(input, &mut **lock(stream), &mut room[..len], is_last)?;
    }
    (cursor.next, cursor.position, cursor.is_done) = (block + 1, cursor.position + len as u64, is_last);
    let end = is_last.then_some(cursor.position);
    drop(cursor);

    let (read, mut start) = (|node, offset, room: &mut [u8]| read_disk(input, node, offset, room), 0);
    let piece = match &mut job {
        &mut Job::Part { node, offset } => {
            let bytes = &mut room[..len];
            read(node, offset, bytes)?;
            let is_whole_file = offset == 0 && is_last;
            (len > 0).then(|| {
                Piece::Part(if is_whole_file {
                    BlockHash::plain(bytes)
                } else {
                    BlockHash::subtree(offset, bytes)
                })
            })
        }
        Job::Pack(nodes, entries) => {
            for (node, entry) in nodes.iter().zip(entries.iter_mut()) {
                if let Item::Small { size, id, .. } = &mut entry.item {
                    let bytes = &mut room[start..start + *size as usize];
                    read(Some(node), 0, bytes)?;
                    (*id, start) = (Id(blake3::hash(bytes).into()), start + bytes.len());
                }
            }
            (!entries.is_empty()).then(|| Piece::Pack(std::mem::take(entries).into()))
        }
    };
    content.spool(block, buffer.freeze(len));
    Ok(Some(Hashed { block, piece, end, paused, bytes: len }))
}

/// Blocks from before and after a change would add up to content that never existed.
fn read_disk(input: &Input, node: Option<&Node>, offset: u64, room: &mut [u8]) -> Result<(), Invalid> {
    let Source::Disk(body, own_stamp) = &input.source else { return Ok(()) };
    let (path, stamp, opened) = match node {
        Some(Node { path, kind: NodeKind::File { stamp, .. }, .. }) => {
            (&**path, stamp, Some(body.entry(path)))
        }
        _ => (&[][..], own_stamp, None),
    };
    let opened = opened.transpose().map_err(|error| input.failed(path, &error))?;
    let file = opened.as_ref().unwrap_or(body.root());
    let read = file.read_exact_at(room, offset);
    match stamp
        .map_or(Ok(true), |stamp| stamp.holds_for(file))
        .and_then(|holds| if holds { read.map(|()| true) } else { Ok(false) })
    {
        Ok(true) => Ok(()),
        Ok(false) => Err(input.changed(path)),
        Err(error) => Err(input.failed(path, &error)),
    }
}

impl Cursor {
    /// The next block, its length, and whether it is the last, as far as the input's size tells.
    fn cut<'a>(&mut self, input: &'a Input, block_bytes: usize) -> (Job<'a>, usize, bool) {
        let Some(tree) = input.tree() else {
            let rest = input.size().map_or(u64::MAX, |size| size - self.position);
            let job = Job::Part { node: None, offset: self.position };
            return (job, rest.min(block_bytes as u64) as usize, rest <= block_bytes as u64);
        };
        let (first, mut len) = (self.listed, 0);
        let job = if self.rest.is_empty() {
            let (mut entries, mut listed_bytes) = (Vec::new(), 0);
            for entry in tree.nodes[first..].iter().map(|node| node.entry(block_bytes)) {
                listed_bytes += entry.listed_bytes();
                if len + entry.packed_bytes() > block_bytes
                    || listed_bytes > PAGE_BYTES_MAX / 2
                    || !self.rest.is_empty()
                {
                    break;
                }
                if let Item::Large { size, .. } = entry.item {
                    self.rest = 0..size;
                }
                len += entry.packed_bytes();
                entries.push(entry);
            }
            self.listed += entries.len();
            Job::Pack(&tree.nodes[first..self.listed], entries)
        } else {
            let offset = self.rest.start;
            len = (self.rest.end - offset).min(block_bytes as u64) as usize;
            self.rest.start += len as u64;
            Job::Part { node: tree.nodes.get(first - 1), offset }
        };
        (job, len, self.listed == tree.nodes.len() && self.rest.is_empty())
    }

    /// Returns the block's length, and whether it is the last. A stream of known size must end there.
    fn read_stream(
        &mut self,
        input: &Input,
        stream: &mut dyn Read,
        room: &mut [u8],
        is_last: bool,
    ) -> Result<(usize, bool), Invalid> {
        let mut fill = |room: &mut [u8], mut len: usize| {
            while len < room.len() {
                match stream.read(&mut room[len..]) {
                    Ok(0) => break,
                    Ok(count) => len += count,
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    Err(error) => return Err(input.failed(&[], &error)),
                }
            }
            Ok(len)
        };
        let carried = self.ahead.take().map(|byte| room[0] = byte).is_some();
        let (len, mut next) = (fill(room, carried.into())?, [0]);
        let has_more = len == room.len() && (input.size().is_some() && !is_last || fill(&mut next, 0)? == 1);
        if input.size().is_none() {
            self.ahead = has_more.then_some(next[0]);
        } else if len < room.len() || has_more == is_last {
            return Err(input.wrong_size(self.position + len as u64, !has_more));
        }
        Ok((len, !has_more))
    }
}
