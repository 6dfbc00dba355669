//! What a run has left in its output folder, on its way to whoever collects it.
//!
//! It travels as one stream: the length of the [`Listing`] in 4 bytes, the listing in postcard, and then the bytes of
//! each file. There are only folders and plain files in it, so unpacking can follow no link.

mod pack;
mod unpack;

use serde::{Deserialize, Serialize};
use strew_protocol::hash::Id;

pub(crate) use self::pack::{OUTPUT, Packer};
pub use self::unpack::{Summary, Unpacker};

/// For each run. Files beyond these limits stay on the worker.
pub const BYTES_MAX: u64 = 16 << 30;
pub const ENTRIES_MAX: usize = 100_000;
const PATHS_BYTES_MAX: usize = 16 << 20;
/// Fits those paths, and what else each entry has.
const LISTING_BYTES_MAX: usize = 32 << 20;
const LENGTH_BYTES: usize = 4;

#[derive(Default, Serialize, Deserialize)]
struct Listing {
    /// A folder comes before what is in it.
    entries: Vec<Entry>,
    left_out: LeftOut,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    path: Vec<u8>,
    /// `None` for a folder.
    file: Option<FileInfo>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct FileInfo {
    size: u64,
    mode: u32,
    id: Id,
}

/// What is in the output folder, and not in the stream.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct LeftOut {
    pub count: u64,
    /// The first few, each with the reason.
    pub examples: Vec<String>,
}

#[cfg(test)]
mod tests {
    use std::{fs, path::Path};

    use strew_protocol::frame;

    use super::*;

    fn stream(files: &[(&str, &[u8])], sent: &[u8]) -> Vec<u8> {
        let entry = |&(path, bytes): &(&str, &[u8])| Entry {
            path: path.into(),
            file: Some(FileInfo {
                size: bytes.len() as u64,
                mode: 0o4755,
                id: Id(blake3::hash(bytes).into()),
            }),
        };
        let mut stream = Vec::new();
        frame::put(
            &mut stream,
            &Listing { entries: files.iter().map(entry).collect(), ..Listing::default() },
        );
        [&stream, sent].concat()
    }

    fn count(folder: &Path) -> usize {
        fs::read_dir(folder).unwrap().count()
    }

    #[test]
    fn a_worker_that_lies_leaves_nothing_behind() {
        let top = tempfile::tempdir().unwrap();
        let folder = top.path().join("results");
        fs::create_dir(&folder).unwrap();
        let absolute = top.path().join("absolute");
        let escapes = ["../../up", absolute.to_str().unwrap(), "a/../../../up", "", ".", "a//b", "a\0b"];
        let mut streams = Vec::from(escapes.map(|path| stream(&[(path, b"x")], b"x")));
        streams.push(stream(&[("a", b"right")], b"wrong"));
        streams.push(stream(&[("a", b"x"), ("a", b"y")], b"xy"));
        streams.push(stream(&[("a", b"x")], b"xy"));
        streams.push(u32::MAX.to_le_bytes().into());
        for stream in streams {
            let mut unpacker = Unpacker::new(folder.join("rank-0")).unwrap();
            assert!(unpacker.push(&stream).is_err());
            drop(unpacker);
            assert_eq!((count(top.path()), count(&folder)), (1, 0));
        }
    }

    #[test]
    fn files_beyond_the_limit_stay_and_the_rest_arrive_in_pieces_of_any_size() {
        let top = tempfile::tempdir().unwrap();
        let output = top.path().join(OUTPUT);
        fs::create_dir_all(output.join("deep/empty")).unwrap();
        fs::File::create(output.join("a-huge")).unwrap().set_len(BYTES_MAX + 1).unwrap();
        fs::write(output.join("deep/nothing"), "").unwrap();
        fs::write(output.join("deep/text"), "hello").unwrap();
        fs::write(output.join("z"), "last").unwrap();
        for piece_bytes in [1, 7, 1000] {
            let target = top.path().join(format!("rank-{piece_bytes}"));
            let mut unpacker = Unpacker::new(target.clone()).unwrap();
            let mut packer = Packer { run_folder: top.path(), owner: None, unsaved_head: &mut None };
            while !unpacker.is_whole() {
                unpacker.push(&packer.read(unpacker.offset(), piece_bytes).unwrap()).unwrap();
            }
            let left_out = unpacker.finish().unwrap().left_out;
            assert!(left_out.count == 1 && left_out.examples[0].contains("a-huge"), "{left_out:?}");
            assert_eq!(fs::read(target.join("deep/text")).unwrap(), b"hello");
            assert_eq!(fs::read(target.join("z")).unwrap(), b"last");
            assert_eq!((count(&target), count(&target.join("deep"))), (2, 3));
        }
    }
}
