//! The folder in which a run leaves its results.

use std::{
    collections::BTreeMap,
    fs, io,
    os::unix::fs::{PermissionsExt, lchown},
    path::PathBuf,
    sync::{Arc, Mutex},
};

use serde_bytes::ByteBuf;
use strew_protocol::lock;

use super::launch::Site;
use crate::{
    app::RunId,
    messages::{Piece, RESULT_BYTES_MAX, RESULT_RUNS_MAX},
    results::{OUTPUT, Packer},
};

/// For each run that is being read: a lock, so that its files are hashed once, around [`Packer::unsaved_head`].
pub type Listings = BTreeMap<RunId, Arc<Mutex<Option<Vec<u8>>>>>;

/// These calls block.
impl Site {
    pub fn output_of(&self, run: RunId) -> PathBuf {
        self.logs.folder_of(run).join(OUTPUT)
    }

    pub fn make_output(&self, run: RunId) -> io::Result<()> {
        let path = self.output_of(run);
        fs::create_dir_all(&path)?;
        let Some(user) = &self.run_as else { return Ok(()) };
        // The user must get there whatever the umask. The application's folder keeps others out.
        for folder in [&self.work_dir.path, &self.logs.folder_of(run)] {
            let mode = folder.metadata()?.permissions().mode();
            fs::set_permissions(folder, fs::Permissions::from_mode(mode | 0o011))?;
        }
        lchown(path, Some(user.uid), Some(user.gid))
    }

    /// The first runs take all of `bytes_max` that they can use, and those that get none are left out.
    pub fn read_results(&self, offsets: &[(RunId, u64)], bytes_max: u32) -> Vec<Piece> {
        let mut left = bytes_max.min(RESULT_BYTES_MAX) as usize;
        let mut pieces = Vec::new();
        for &(run, offset) in offsets.iter().take(RESULT_RUNS_MAX) {
            if left == 0 {
                break;
            }
            let listing = self.listing_of(run);
            let Ok(mut unsaved_head) = listing.try_lock() else {
                pieces.push(Piece { run, offset, bytes: Ok(ByteBuf::new()) });
                break;
            };
            let mut packer = Packer {
                run_folder: &self.logs.folder_of(run),
                owner: self.run_as.as_ref().map(|user| user.uid),
                unsaved_head: &mut unsaved_head,
            };
            let bytes = packer.read(offset, left).map_err(explain);
            left -= bytes.as_ref().map_or(0, Vec::len);
            pieces.push(Piece { run, offset, bytes: bytes.map(ByteBuf::from) });
        }
        pieces
    }

    fn listing_of(&self, run: RunId) -> Arc<Mutex<Option<Vec<u8>>>> {
        let mut listings = lock(&self.listings);
        if listings.len() >= RESULT_RUNS_MAX && !listings.contains_key(&run) {
            listings.retain(|_, listing| Arc::strong_count(listing) > 1);
        }
        listings.entry(run).or_default().clone()
    }
}

fn explain(error: io::Error) -> String {
    match error.kind() {
        io::ErrorKind::NotFound => {
            "it has no output folder: it never started, or that has been cleared".into()
        }
        _ => format!("cannot read them on its worker: {error}"),
    }
}
