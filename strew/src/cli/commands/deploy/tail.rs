//! How far one log has been read, and what its chunks mean. It does no I/O.

use strew_deploy::messages::Chunk;

/// A longer line is printed in pieces.
const LINE_BYTES_MAX: usize = 1 << 20;

#[derive(Default)]
pub struct Tail {
    pub offset: u64,
    pub unprinted: Vec<u8>,
    /// All that has been skipped.
    pub lost_bytes: u64,
    pub is_done: bool,
    /// Where the log ended when it was first read.
    first_end: Option<u64>,
    /// While a gap keeps growing, the bytes of it that have not been reported.
    open_gap: Option<u64>,
}

/// The bytes that are missing ahead of a chunk, by their cause.
#[derive(Debug, Default, PartialEq)]
pub struct Loss {
    pub rolled_away: u64,
    pub not_stored: u64,
}

/// Where reading ends.
#[derive(Clone, Copy)]
pub enum Until {
    /// The log may still grow.
    Later,
    End,
    /// The end that the first chunk has named, since a running program may write faster than it is read.
    FirstEnd,
}

impl Tail {
    /// Moves past the chunk, and returns what to report ahead of its bytes. A disk that stays full gets one report
    /// when the gap opens, and one for the rest when it closes.
    pub fn advance(&mut self, chunk: &Chunk, until: Until) -> Loss {
        let (first_kept, end) = chunk.kept;
        let skipped = chunk.offset.saturating_sub(self.offset);
        // Rolling always leaves something.
        let rolled_away =
            if first_kept < end { first_kept.saturating_sub(self.offset).min(skipped) } else { 0 };
        let mut not_stored = skipped - rolled_away;
        self.lost_bytes = self.lost_bytes.saturating_add(skipped);
        self.offset = self.offset.max(chunk.offset.saturating_add(chunk.bytes.len() as u64));
        self.is_done = match until {
            Until::Later => false,
            Until::End => self.offset >= end,
            Until::FirstEnd => self.offset >= end.min(*self.first_end.get_or_insert(end)),
        };
        if self.is_done || !chunk.bytes.is_empty() {
            not_stored = not_stored.saturating_add(self.open_gap.take().unwrap_or(0));
        } else if let Some(unreported) = &mut self.open_gap {
            *unreported = unreported.saturating_add(std::mem::take(&mut not_stored));
        } else if not_stored > 0 {
            self.open_gap = Some(0);
        }
        Loss { rolled_away, not_stored }
    }

    /// Removes and returns what can be printed: whole lines, or with `is_all` the last part of one too.
    /// Without a prefix, the bytes pass as they are.
    pub fn take_lines(&mut self, prefix: &str, is_all: bool) -> Vec<u8> {
        if prefix.is_empty() {
            return std::mem::take(&mut self.unprinted);
        }
        let last_end = self.unprinted.iter().rposition(|&byte| byte == b'\n' || byte == b'\r');
        let whole_lines = last_end.map_or(0, |last| last + 1);
        let is_all = is_all || self.unprinted.len() - whole_lines > LINE_BYTES_MAX;
        let ready = if is_all { self.unprinted.len() } else { whole_lines };
        let mut bytes = Vec::new();
        for line in self.unprinted[..ready].split_inclusive(|&byte| byte == b'\n') {
            bytes.extend(prefix.as_bytes());
            bytes.extend(line);
            if !line.ends_with(b"\n") {
                bytes.push(b'\n');
            }
        }
        self.unprinted.drain(..ready);
        bytes
    }
}

#[cfg(test)]
mod tests {
    use strew_deploy::{
        app::{AppId, Part, RunId},
        messages::Stream,
    };

    use super::*;

    fn chunk(offset: u64, len: usize, kept: (u64, u64)) -> Chunk {
        let run = RunId { app: AppId { number: 1, unix_seconds: 0 }, part: Part::Rank(0), attempt: 1 };
        Chunk { run, stream: Stream::Stdout, offset, bytes: vec![b'x'; len], kept }
    }

    #[test]
    fn each_missing_byte_is_reported_once_under_its_cause() {
        let mut tail = Tail::default();
        for (chunk, until, rolled_away, not_stored) in [
            (chunk(10, 5, (10, 15)), Until::Later, 10, 0),
            (chunk(20, 0, (10, 20)), Until::Later, 0, 5),
            (chunk(30, 0, (10, 30)), Until::Later, 0, 0),
            // The worker has listed its folder while the end of the gap was being renamed.
            (chunk(15, 0, (10, 15)), Until::Later, 0, 0),
            (chunk(33, 2, (10, 35)), Until::Later, 0, 13),
            (chunk(40, 0, (10, 40)), Until::Later, 0, 5),
            (chunk(50, 0, (10, 50)), Until::End, 0, 10),
        ] {
            assert_eq!(tail.advance(&chunk, until), Loss { rolled_away, not_stored });
        }
        assert!(tail.is_done);
        assert_eq!(tail.lost_bytes, 50 - 7);
    }
}
