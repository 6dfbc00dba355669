//! Reads and hashes an origin's input, on several threads, as fast as the spool drains.

use std::{
    fs::{File, Metadata},
    io::{self, Read},
    os::{
        fd::AsFd,
        unix::fs::{FileExt, MetadataExt},
    },
    path::Path,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use strew_protocol::{Invalid, hash::BlockHash, invalid, spec::Block};
use tokio::sync::mpsc;

use crate::{content::Content, lock};

/// More would only wait for the network.
const THREADS_MAX: usize = 8;

pub struct Input {
    name: String,
    file: File,
    /// What a regular file was like when it was opened. Anything else is read once, as a stream.
    before: Option<Metadata>,
    /// The input must have exactly this size.
    size: Option<u64>,
}

/// One block is in the spool. Blocks may come out of order.
pub struct Hashed {
    pub block: Block,
    /// Empty input has no block to hash.
    pub hash: Option<BlockHash>,
    /// The input's size, if this is its last block.
    pub end: Option<u64>,
    /// How long the spool was full before it.
    pub paused: Duration,
}

#[derive(Default)]
struct Cursor {
    next: Block,
    /// A stream is read one byte ahead, since the last block must be known as such.
    ahead: Option<u8>,
    is_done: bool,
}

impl Input {
    pub fn open(path: &Path) -> Result<Self, Invalid> {
        let name = path.display().to_string();
        let opened = File::open(path).and_then(|file| Ok((file.metadata()?, file)));
        let (metadata, file) = opened.map_err(|error| Invalid(format!("cannot read {name}: {error}")))?;
        if metadata.is_dir() {
            invalid!("{name} is a directory, and this strew sends files; try `tar -c {name} | strew send -`");
        }
        // Files in /proc and the like claim to be empty.
        let is_sized = metadata.is_file()
            && (metadata.len() > 0 || file.read_at(&mut [0], 0).is_ok_and(|count| count == 0));
        let before = is_sized.then_some(metadata);
        Ok(Self { name, file, size: before.as_ref().map(Metadata::len), before })
    }

    pub fn stdin() -> Result<Self, Invalid> {
        let file = io::stdin().as_fd().try_clone_to_owned();
        let file = file.map_err(|error| Invalid(format!("cannot read standard input: {error}")))?;
        // A wider pipe wakes both of its ends less often.
        let _ = rustix::pipe::fcntl_setpipe_size(&file, 1 << 20);
        Ok(Self { name: "standard input".into(), file: file.into(), before: None, size: None })
    }

    /// Input of any other size is never delivered.
    pub fn expect_size(&mut self, size: u64) -> Result<(), Invalid> {
        match self.size.replace(size) {
            Some(found) if found != size => Err(self.wrong_size(found, true)),
            _ => Ok(()),
        }
    }

    pub fn size(&self) -> Option<u64> {
        self.size
    }

    pub fn is_stream(&self) -> bool {
        self.before.is_none()
    }

    pub(super) fn mode(&self) -> u32 {
        self.before.as_ref().map_or(0o644, |before| before.mode() & 0o777)
    }

    /// A second handle, if blocks can be read again.
    pub(super) fn reopen(&self) -> Result<Option<File>, Invalid> {
        self.before.as_ref().map(|_| self.file.try_clone()).transpose().map_err(|error| self.failed(error))
    }

    /// The threads end with the input, with an error, or when the content is closed.
    pub(super) fn start(
        self: &Arc<Self>,
        content: &Arc<Content>,
    ) -> mpsc::UnboundedReceiver<Result<Hashed, Invalid>> {
        // The spool bounds this queue.
        let (results, receiver) = mpsc::unbounded_channel();
        let cursor = Arc::new(Mutex::new(Cursor::default()));
        // The other half of the cores encrypts and sends.
        let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2));
        for _ in 0..threads.min(THREADS_MAX) {
            let (input, content, cursor, results) =
                (self.clone(), content.clone(), cursor.clone(), results.clone());
            std::thread::spawn(move || {
                while let Some(result) = input.next(&content, &cursor).transpose() {
                    lock(&cursor).is_done |= result.is_err();
                    if results.send(result).is_err() {
                        break;
                    }
                }
            });
        }
        receiver
    }

    fn next(&self, content: &Content, cursor: &Mutex<Cursor>) -> Result<Option<Hashed>, Invalid> {
        let mut cursor = lock(cursor);
        let asked_at = Instant::now();
        if cursor.is_done || !content.reserve() {
            return Ok(None);
        }
        let (paused, mut buffer, block) = (asked_at.elapsed(), content.pool.take(), cursor.next);
        let room = buffer.as_mut();
        let offset = u64::from(block) * room.len() as u64;
        cursor.next += 1;
        let (len, is_last) = if let Some(before) = &self.before {
            let len = (before.len() - offset).min(room.len() as u64);
            let is_last = offset + len == before.len();
            cursor.is_done = is_last;
            drop(cursor);
            let read = self.file.read_exact_at(&mut room[..len as usize], offset);
            self.check_unchanged()?;
            read.map_err(|error| self.failed(error))?;
            (len as usize, is_last)
        } else {
            let len = self.read_stream(room, &mut cursor.ahead).map_err(|error| self.failed(error))?;
            cursor.is_done = cursor.ahead.is_none();
            let (is_last, total) = (cursor.is_done, offset + len as u64);
            drop(cursor);
            if self.size.is_some_and(|size| if is_last { total != size } else { total >= size }) {
                return Err(self.wrong_size(total, is_last));
            }
            (len, is_last)
        };
        let bytes = buffer.freeze(len);
        let hash = (len > 0).then(|| match block == 0 && is_last {
            true => BlockHash::plain(&bytes),
            false => BlockHash::subtree(offset, &bytes),
        });
        content.spool(block, bytes);
        Ok(Some(Hashed { block, hash, end: is_last.then_some(offset + len as u64), paused }))
    }

    fn read_stream(&self, room: &mut [u8], ahead: &mut Option<u8>) -> io::Result<usize> {
        let fill = |room: &mut [u8], mut len: usize| {
            while len < room.len() {
                match (&self.file).read(&mut room[len..]) {
                    Ok(0) => break,
                    Ok(count) => len += count,
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    Err(error) => return Err(error),
                }
            }
            Ok(len)
        };
        let carried = ahead.take().map(|byte| room[0] = byte).is_some();
        let (len, mut next) = (fill(room, carried.into())?, [0]);
        if len == room.len() && fill(&mut next, 0)? == 1 {
            *ahead = Some(next[0]);
        }
        Ok(len)
    }

    /// Blocks from before and after a change would add up to a file that never existed.
    pub(super) fn check_unchanged(&self) -> Result<(), Invalid> {
        let Some(before) = &self.before else { return Ok(()) };
        let now = self.file.metadata().map_err(|error| self.failed(error))?;
        let written = |m: &Metadata| (m.len(), m.mtime(), m.mtime_nsec());
        // The change time catches a writer that restores the other one. Links and modes move it too.
        let touched = |m: &Metadata| (m.ctime(), m.ctime_nsec());
        let is_explained = (now.nlink(), now.mode()) != (before.nlink(), before.mode());
        if written(&now) != written(before) || touched(&now) != touched(before) && !is_explained {
            return Err(self.changed());
        }
        Ok(())
    }

    pub(super) fn changed(&self) -> Invalid {
        Invalid(format!(
            "{} changed while it was being sent; send it again when nothing writes to it",
            self.name
        ))
    }

    fn wrong_size(&self, found: u64, is_all: bool) -> Invalid {
        let (more, expected) = (if is_all { "" } else { "more than " }, self.size.unwrap_or(0));
        Invalid(format!("{} has {more}{found} bytes, and --expect-size says {expected}", self.name))
    }

    fn failed(&self, error: io::Error) -> Invalid {
        Invalid(format!("cannot read {}: {error}", self.name))
    }
}
