//! Reads a process's output from disk. A log is a few segments, each named by its offset, as in `stdout.0`, and
//! the symlink `stdout` names the newest. Offsets that no segment holds are output that the disk did not take.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
    sync::Mutex,
};

use strew_protocol::lock;
use tracing::debug;

use crate::{
    app::RunId,
    messages::{Chunk, Cursor, LOG_BYTES_MAX, NO_LOG, Stream},
};

/// Fits both logs of every process that a worker could run, and of their earlier attempts.
const LOGS_MAX: usize = 50_000;

/// The logs in one work folder.
#[derive(Default)]
pub struct Logs {
    work_dir: PathBuf,
    /// Where the last gap of a log ends. A disk that drops output may also refuse to record that it has.
    gap_ends: Mutex<BTreeMap<(RunId, Stream), u64>>,
}

struct Segment {
    start: u64,
    end: u64,
    path: PathBuf,
}

impl Logs {
    pub fn new(work_dir: &Path) -> Self {
        Self { work_dir: work_dir.into(), gap_ends: Mutex::default() }
    }

    pub fn folder_of(&self, run: RunId) -> PathBuf {
        self.work_dir.join(run.app.to_string()).join(run.folder())
    }

    /// Returns whether this is the first gap in that log.
    pub fn add_gap(&self, run: RunId, stream: Stream, end: u64) -> bool {
        let mut gap_ends = lock(&self.gap_ends);
        if gap_ends.len() >= LOGS_MAX {
            gap_ends.pop_first();
        }
        gap_ends.insert((run, stream), end).is_none()
    }

    /// This call blocks. The cursors share `bytes_max`. A log that cannot be read is left out, so that it counts
    /// as out of reach and not as empty.
    pub fn read_all(&self, cursors: &[Cursor], bytes_max: u32) -> Vec<Chunk> {
        let cursors = &cursors[..cursors.len().min(LOGS_MAX)];
        let mut left = bytes_max.min(LOG_BYTES_MAX) as usize;
        let mut chunks = Vec::new();
        for (index, cursor) in cursors.iter().enumerate() {
            match self.read(cursor, (left / (cursors.len() - index)).max(left / 4)) {
                Ok(chunk) => {
                    left -= chunk.bytes.len();
                    chunks.push(chunk);
                }
                Err(error) => debug!("cannot read {}: {error}", self.folder_of(cursor.run).display()),
            }
        }
        chunks
    }

    /// This call blocks. The chunk starts after any gap at the cursor, and ends before the next.
    pub fn read(&self, &Cursor { run, stream, offset }: &Cursor, bytes_max: usize) -> io::Result<Chunk> {
        // This comes before the listing, so that all that was written ahead of the gap is listed.
        let gap_end = lock(&self.gap_ends).get(&(run, stream)).copied().unwrap_or(0);
        let folder = self.folder_of(run);
        // The symlink comes after the first segment, so where it stands alone, the segments have been deleted.
        let has_begun = gap_end == 0 && folder.join(stream.name()).is_symlink();
        let segments = unless_missing(list(&folder, stream))?;
        let Some(segments) = segments.filter(|segments| !(has_begun && segments.is_empty())) else {
            return Ok(Chunk { run, stream, offset: 0, bytes: Vec::new(), kept: NO_LOG });
        };
        let first = segments.first().map_or(0, |first| first.start);
        let end = segments.last().map_or(0, |last| last.end).max(gap_end);
        let wanted = offset.unwrap_or_else(|| start_of_last(&segments, bytes_max as u64));
        let mut chunk = Chunk { run, stream, offset: end, bytes: Vec::new(), kept: (first, end) };
        for segment in segments.iter().filter(|segment| segment.end > wanted.max(segment.start)) {
            let from = wanted.max(segment.start);
            if chunk.bytes.is_empty() {
                chunk.offset = from;
            } else if chunk.offset + chunk.bytes.len() as u64 != from {
                break;
            }
            let Some(mut file) = unless_missing(File::open(&segment.path))? else {
                // It has been rolled away since the listing.
                if chunk.bytes.is_empty() {
                    chunk.kept.0 = segment.end;
                }
                continue;
            };
            file.seek(SeekFrom::Start(from - segment.start))?;
            let room = (bytes_max - chunk.bytes.len()) as u64;
            file.take(room.min(segment.end - from)).read_to_end(&mut chunk.bytes)?;
            if chunk.bytes.len() == bytes_max {
                break;
            }
        }
        Ok(chunk)
    }
}

/// The segments of a log, the oldest first.
fn list(folder: &Path, stream: Stream) -> io::Result<Vec<Segment>> {
    // All names are read before any size. A segment that has a successor is then complete, and shows no false gap.
    let entries = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
    let start_of = |entry: &fs::DirEntry| {
        entry.file_name().to_str()?.strip_prefix(stream.name())?.strip_prefix('.')?.parse::<u64>().ok()
    };
    let mut segments = Vec::new();
    for entry in entries {
        if let Some(start) = start_of(&entry)
            && let Some(found) = unless_missing(entry.metadata())?.filter(fs::Metadata::is_file)
            && let Some(end) = start.checked_add(found.len())
        {
            segments.push(Segment { start, end, path: entry.path() });
        }
    }
    segments.sort_by_key(|segment| segment.start);
    Ok(segments)
}

/// Where the last `bytes_max` of the kept output begin, without reaching back over a gap.
fn start_of_last(segments: &[Segment], bytes_max: u64) -> u64 {
    let mut filled = segments.iter().rev().filter(|segment| segment.end > segment.start);
    let Some(last) = filled.next() else { return 0 };
    let start =
        filled.fold(last.start, |start, earlier| if earlier.end == start { earlier.start } else { start });
    start.max(last.end.saturating_sub(bytes_max))
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
