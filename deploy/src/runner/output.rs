//! The folder in which a run leaves its results.

use std::{fs, io, os::unix::fs::lchown, path::PathBuf};

use super::launch::Site;
use crate::{
    app::RunId,
    messages::{Piece, RESULT_BYTES_MAX, RESULT_RUNS_MAX},
    results::{OUTPUT, Packer},
};

/// These calls block.
impl Site {
    pub fn output_of(&self, run: RunId) -> PathBuf {
        self.logs.folder_of(run).join(OUTPUT)
    }

    pub fn make_output(&self, run: RunId) -> io::Result<()> {
        let path = self.output_of(run);
        fs::create_dir_all(&path)?;
        self.run_as.as_ref().map_or(Ok(()), |user| lchown(path, Some(user.uid), Some(user.gid)))
    }

    /// What goes wrong here goes wrong again when the results are read, and is reported then.
    pub fn hash_output(&self, run: RunId) {
        let _ = self.with_packer(run, |packer| packer.head());
    }

    /// The first runs take all of `bytes_max` that they can use, and those that get none are left out.
    pub fn read_results(&self, offsets: &[(RunId, u64)], bytes_max: u32) -> Vec<Piece> {
        let mut left = bytes_max.min(RESULT_BYTES_MAX) as usize;
        let mut pieces = Vec::new();
        for &(run, offset) in offsets.iter().take(RESULT_RUNS_MAX) {
            if left == 0 {
                break;
            }
            let bytes = self.with_packer(run, |packer| packer.read(offset, left));
            left -= bytes.as_ref().map_or(0, Vec::len);
            let explain = |error: io::Error| match error.kind() {
                io::ErrorKind::NotFound => {
                    "it has no output folder: it never started, or that has been cleared".into()
                }
                _ => format!("cannot read them on its worker: {error}"),
            };
            pieces.push(Piece { run, offset, bytes: bytes.map_err(explain) });
        }
        pieces
    }

    fn with_packer<T>(&self, run: RunId, work: impl FnOnce(Packer) -> T) -> T {
        work(Packer {
            run_folder: &self.logs.folder_of(run),
            owner: self.run_as.as_ref().map(|user| user.uid),
        })
    }
}
