//! A process's output on disk. A log is a few segments, each named by its offset, as in `stdout.0`, and the
//! symlink `stdout` names the newest.

use std::{
    collections::VecDeque,
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

use crate::{
    app::RunId,
    messages::{Chunk, Cursor, LOG_BYTES_MAX, Stream},
};

const SEGMENTS: usize = 4;
/// Fits both logs of every process that a worker could run, and of their earlier attempts.
const CURSORS_MAX: usize = 50_000;

pub fn folder_of(work_dir: &Path, run: RunId) -> PathBuf {
    work_dir.join(run.app.to_string()).join(run.folder())
}

/// Blocks until the input ends. What the disk does not take is dropped, so that the process goes on.
pub fn record(mut input: impl Read, folder: &Path, stream: Stream, bytes_max: u64) {
    let (path, segment_bytes) = (folder.join(stream.name()), (bytes_max / SEGMENTS as u64).max(1));
    let (mut segments, mut offset, mut buffer) = (VecDeque::new(), 0, vec![0; 64 << 10]);
    let mut begin = |offset: u64| {
        if segments.len() >= SEGMENTS {
            segments.pop_front().map(fs::remove_file);
        }
        let (name, link) = (format!("{}.{offset}", stream.name()), path.with_extension("next"));
        let file = File::create(folder.join(&name)).ok()?;
        let _ = std::os::unix::fs::symlink(&name, &link).and_then(|()| fs::rename(link, &path));
        segments.push_back(folder.join(name));
        Some(file)
    };
    let (mut file, mut room) = (begin(0), segment_bytes);
    loop {
        let most = buffer.len().min(if room == 0 { segment_bytes } else { room } as usize);
        let count = match input.read(&mut buffer[..most]) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Ok(0) | Err(_) => return,
            Ok(count) => count,
        };
        if room == 0 {
            (file, room) = (begin(offset), segment_bytes);
        }
        file.take_if(|file| file.write_all(&buffer[..count]).is_err());
        (offset, room) = (offset + count as u64, room - count as u64);
    }
}

/// Blocks. The cursors share `bytes_max`.
pub fn read_all(work_dir: &Path, cursors: &[Cursor], bytes_max: u32) -> Vec<Chunk> {
    let (cursors, mut left) =
        (&cursors[..cursors.len().min(CURSORS_MAX)], bytes_max.min(LOG_BYTES_MAX) as usize);
    let read_one = |(index, cursor): (usize, &Cursor)| {
        let chunk = read(work_dir, cursor, (left / (cursors.len() - index)).max(left / 4));
        left -= chunk.bytes.len();
        chunk
    };
    cursors.iter().enumerate().map(read_one).collect()
}

/// Blocks. A log that does not exist is empty.
pub fn read(work_dir: &Path, &Cursor { run, stream, offset }: &Cursor, bytes_max: usize) -> Chunk {
    let folder = folder_of(work_dir, run);
    let segment = |entry: fs::DirEntry| {
        let start: u64 =
            entry.file_name().to_str()?.strip_prefix(stream.name())?.strip_prefix('.')?.parse().ok()?;
        let found = entry.metadata().ok().filter(fs::Metadata::is_file)?;
        Some((start, start.checked_add(found.len())?, entry.path()))
    };
    let mut segments: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().filter_map(segment).collect();
    segments.sort();
    let kept = (segments.first().map_or(0, |first| first.0), segments.last().map_or(0, |last| last.1));
    let wanted = offset.unwrap_or(kept.1.saturating_sub(bytes_max as u64));
    let mut chunk = Chunk { run, stream, offset: wanted.min(kept.1), bytes: Vec::new(), kept };
    for (start, end, path) in segments.into_iter().filter(|&(_, end, _)| end > wanted) {
        if chunk.bytes.is_empty() {
            chunk.offset = wanted.max(start);
        }
        let Some(skip) = (chunk.offset + chunk.bytes.len() as u64).checked_sub(start) else { break };
        let most = (bytes_max - chunk.bytes.len()).min((end - start).saturating_sub(skip) as usize);
        let _ = File::open(path).and_then(|mut file| {
            file.seek(SeekFrom::Start(skip))?;
            file.take(most as u64).read_to_end(&mut chunk.bytes)
        });
        if chunk.bytes.len() == bytes_max {
            break;
        }
    }
    chunk
}
