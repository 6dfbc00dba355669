//! Writes one stream of a process to disk, in the layout that [`super::logs`] describes.

use std::{
    collections::VecDeque,
    fs::{self, File},
    io::{self, Write},
    ops::Range,
    os::unix::fs::{MetadataExt, symlink},
    path::{Path, PathBuf},
};

use crate::messages::Stream;

/// A log that has reached its size consists of this many segments, and loses one at a time.
const FULL_SEGMENTS: u64 = 4;
/// Each gap ends a segment early, so a disk that fills up again and again makes many short ones.
const SEGMENTS_MAX: usize = 64;

pub struct LogWriter {
    folder: PathBuf,
    stream: Stream,
    bytes_max: u64,
    /// The offsets that each file holds, the oldest first.
    segments: VecDeque<Range<u64>>,
    /// The last segment, if it is open.
    file: Option<File>,
    /// Counts all output, also what the disk has not taken.
    offset: u64,
}

impl LogWriter {
    pub fn new(folder: &Path, stream: Stream, bytes_max: u64) -> Self {
        Self { folder: folder.into(), stream, bytes_max, segments: VecDeque::new(), file: None, offset: 0 }
    }

    /// Makes the empty log. After a failure, the first write tries again and returns the error.
    pub fn create(&mut self) {
        if self.begin_segment().is_ok() {
            self.link_to(0);
        }
    }

    /// After an error, what was not written is a gap in the log, and the next call tries the disk again.
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let end = self.offset + bytes.len() as u64;
        let result = self.append(bytes);
        if result.is_err() {
            self.offset = end;
            // An empty segment records where the gap ends. It needs no data block, so a full disk may still take it.
            let _ = self.begin_segment();
        }
        result
    }

    fn append(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        // Someone may have deleted it to make room, and what was written to it then would reach nobody.
        if self.file.take_if(|file| file.metadata().is_ok_and(|found| found.nlink() == 0)).is_some() {
            self.segments.pop_back();
        }
        let segment_bytes = self.segment_bytes();
        while !bytes.is_empty() {
            let is_open = |last: &&mut Range<u64>| last.end == self.offset && len(last) < segment_bytes;
            let (Some(file), Some(last)) = (&mut self.file, self.segments.back_mut().filter(is_open)) else {
                self.begin_segment()?;
                continue;
            };
            let room = (segment_bytes - len(last)).min(bytes.len() as u64) as usize;
            let count = match file.write(&bytes[..room]) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                written => written?,
            };
            last.end += count as u64;
            let start = last.start;
            if start == self.offset {
                self.link_to(start);
            }
            self.offset += count as u64;
            bytes = &bytes[count..];
        }
        Ok(())
    }

    fn begin_segment(&mut self) -> io::Result<()> {
        let path = self.path_of(self.offset);
        // The segment at 0 stays even if it is empty, or a gap at the start would look like rolling.
        if let Some(empty) = self.segments.back().filter(|last| last.is_empty() && last.start > 0) {
            fs::rename(self.path_of(empty.start), path)?;
            self.segments.pop_back();
        } else {
            self.file = None;
            self.roll();
            self.file = Some(File::create(path)?);
        }
        self.segments.push_back(self.offset..self.offset);
        Ok(())
    }

    /// Deletes the oldest segments until one more fits.
    fn roll(&mut self) {
        while (self.segments.len() >= SEGMENTS_MAX
            || self.segments.iter().map(len).sum::<u64>() + self.segment_bytes() > self.bytes_max)
            && let Some(oldest) = self.segments.pop_front()
        {
            let _ = fs::remove_file(self.path_of(oldest.start));
        }
    }

    /// The symlink is only for people, so a failure loses nothing.
    fn link_to(&self, start: u64) {
        let link = self.folder.join(self.stream.name());
        let next = link.with_extension("next");
        let _ = symlink(self.name_of(start), &next).and_then(|()| fs::rename(next, link));
    }

    fn segment_bytes(&self) -> u64 {
        (self.bytes_max / FULL_SEGMENTS).max(1)
    }

    fn name_of(&self, start: u64) -> String {
        format!("{}.{start}", self.stream.name())
    }

    fn path_of(&self, start: u64) -> PathBuf {
        self.folder.join(self.name_of(start))
    }
}

fn len(segment: &Range<u64>) -> u64 {
    segment.end - segment.start
}
