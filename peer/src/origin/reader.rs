//! Reads and hashes an input on several threads, as fast as the spool drains.

use std::{
    io::{self, Read},
    os::unix::fs::FileExt,
    sync::{Arc, Mutex},
    time::Instant,
};

use strew_protocol::{Invalid, Seconds, lock, manifest::Piece, threads};
use tokio::sync::mpsc;

use super::{
    input::{Input, Source},
    walk::{self, stamp_of},
};
use crate::{
    content::Content,
    ingest::{Cut, Cutter, FileRead, Hashed, TreeEntry, TreeEntryKind},
    links::catch_panic,
};

/// More would only wait for the network.
const THREADS_MAX: usize = 8;

/// A block that is in the spool, and how long the spool was full before it.
pub type ReadResult = Result<(Hashed, Seconds), Invalid>;

struct Cursor {
    cutter: Cutter,
    /// A stream is read one byte ahead, since the last block must be known as such.
    ahead: Option<u8>,
    has_failed: bool,
}

/// The threads end with the input, or when the content is closed. After an error, the caller must close it.
pub fn start(input: &Arc<Input>, content: &Arc<Content>) -> mpsc::UnboundedReceiver<ReadResult> {
    // The spool bounds this queue.
    let (results_tx, results_rx) = mpsc::unbounded_channel();
    let cursor = Arc::new(Mutex::new(Cursor {
        cutter: Cutter::new(&content.spec.plan),
        ahead: None,
        has_failed: false,
    }));
    for _ in 0..threads::for_hashing().min(THREADS_MAX) {
        let input = input.clone();
        let content = content.clone();
        let cursor = cursor.clone();
        let results = results_tx.clone();
        std::thread::spawn(move || {
            let read = || {
                catch_panic(|| read_block(&input, &content, &cursor))
                    .map_err(|error| input.failed(&[], &error))?
            };
            while let Some(result) = read().transpose() {
                // Another thread may hold the cursor while it waits for input or for room in the spool, and
                // there is no room until this result has been passed on. So this must not take the cursor.
                let has_failed = result.is_err();
                if results.send(result).is_err() || has_failed {
                    break;
                }
            }
        });
    }
    results_rx
}

fn read_block(
    input: &Input,
    content: &Content,
    cursor: &Mutex<Cursor>,
) -> Result<Option<(Hashed, Seconds)>, Invalid> {
    let mut cursor = lock(cursor);
    let asked_at = Instant::now();
    if cursor.cutter.is_done() || cursor.has_failed || !content.reserve() {
        return Ok(None);
    }
    let spool_wait = asked_at.elapsed().as_secs_f64();
    let mut cut = cursor.cutter.cut(input.tree());
    let known_part = input.known_files.as_ref().zip(cut.part());
    if let Some((known, (path, offset))) = known_part
        && let Some(hashes) = known.skipped(path)
    {
        let hash = hashes[offset as usize / content.spec.plan.block_size.bytes()];
        known.add_hash(path, offset, hash);
        // A download reports a wrong checksum only after its last byte.
        if let (true, Source::Stream(stream)) = (cut.is_last, &input.source) {
            io::copy(&mut **lock(stream), &mut io::sink()).map_err(|error| input.failed(&[], &error))?;
        }
        content.skip(cut.block);
        return Ok(Some((cut.with_hash(hash), spool_wait)));
    }
    let mut buffer = content.pool.take();
    if let Source::Stream(stream) = &input.source {
        let read = cursor.read_stream(input, &mut **lock(stream), &mut cut, buffer.as_mut());
        cursor.has_failed = read.is_err();
        read?;
    }
    drop(cursor);

    if let Source::Disk { .. } = input.source {
        for read in cut.reads() {
            read_disk(input, &read, &mut buffer.as_mut()[read.range.clone()])?;
        }
    }
    let bytes = buffer.freeze(cut.len);
    let hashed = cut.hash(&bytes);
    if let (Some((known, (path, offset))), Some(Piece::Part(hash))) = (known_part, &hashed.piece) {
        known.add_hash(path, offset, *hash);
    }
    content.spool(hashed.block, bytes);
    Ok(Some((hashed, spool_wait)))
}

/// Blocks from before and after a change would add up to content that never existed.
fn read_disk(input: &Input, read: &FileRead, room: &mut [u8]) -> Result<(), Invalid> {
    let Source::Disk { root, stamp, follows_links, .. } = &input.source else { return Ok(()) };
    let (path, stamp) = match read.file {
        Some(TreeEntry { path, kind: TreeEntryKind::File { stamp, .. }, .. }) => (&**path, stamp),
        _ => (&[][..], stamp),
    };
    let failed = |error: io::Error| input.failed(path, &error);
    let opened = read.file.map(|_| walk::open(root, path, *follows_links)).transpose().map_err(failed)?;
    let file = opened.as_ref().unwrap_or(root);
    let result = file.read_exact_at(room, read.offset);
    let now = stamp_of(&rustix::fs::fstat(file).map_err(|error| failed(error.into()))?);
    if stamp.is_some_and(|stamp| stamp.was_written_before(&now)) {
        return Err(input.changed(path));
    }
    result.map_err(failed)
}

impl Cursor {
    /// A stream of known size must end there.
    fn read_stream(
        &mut self,
        input: &Input,
        stream: &mut dyn Read,
        cut: &mut Cut,
        room: &mut [u8],
    ) -> Result<(), Invalid> {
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
        let room = &mut room[..cut.len];
        let mut len = 0;
        if let Some(byte) = self.ahead.take() {
            room[0] = byte;
            len = 1;
        }
        len = fill(room, len)?;
        let mut next = [0];
        let must_go_on = input.size().is_some() && !cut.is_last;
        let has_more = len == room.len() && (must_go_on || fill(&mut next, 0)? == 1);
        match input.size() {
            None if has_more => self.ahead = Some(next[0]),
            None => self.cutter.end_at(cut, len),
            Some(_) if len < room.len() || has_more == cut.is_last => {
                return Err(input.wrong_size(cut.position + len as u64, !has_more));
            }
            Some(_) => {}
        }
        Ok(())
    }
}
