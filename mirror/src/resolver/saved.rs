//! Answers on the tracker's disk, so that it can serve them after a restart while their upstream is down.
//!
//! Each is a file of its own: a header, a checksum, and then the name and the answer. None is synced, since a lost one
//! is only asked for again.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
};

use strew_protocol::{data_folder, frame};
use tracing::warn;

use crate::{messages::Answer, name::Name};

const HEADER: &[u8] = b"strew answer1";
/// While the disk hangs, further changes are lost.
const CHANGES_MAX: usize = 4096;

pub type Change = (Name, Option<Arc<Answer>>);

/// The oldest first. This call blocks.
pub fn load(folder: &Path) -> Vec<(Name, Answer)> {
    let mut answers = Vec::new();
    for path in fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()) {
        let Ok(bytes) = fs::read(&path) else { continue };
        match decode(&bytes) {
            Some(saved) => answers.push(saved),
            None if bytes.starts_with(HEADER) || HEADER.starts_with(&bytes) => drop(fs::remove_file(path)),
            None => {}
        }
    }
    answers.sort_by(|(_, a), (_, b)| a.asked_at.total_cmp(&b.asked_at));
    answers
}

pub fn start_writer(folder: PathBuf) -> mpsc::SyncSender<Change> {
    let (changes_tx, changes_rx) = mpsc::sync_channel::<Change>(CHANGES_MAX);
    std::thread::spawn(move || {
        let mut has_warned = false;
        for (name, answer) in changes_rx {
            if let Err(error) = write(&folder, &name, answer.as_deref())
                && !std::mem::replace(&mut has_warned, true)
            {
                warn!("cannot keep the mirror's answers in {}: {error}", folder.display());
            }
        }
    });
    changes_tx
}

fn write(folder: &Path, name: &Name, answer: Option<&Answer>) -> io::Result<()> {
    let path = folder.join(blake3::hash(&frame::encode(name)).to_string());
    let _ = fs::remove_file(&path);
    let Some(answer) = answer else { return Ok(()) };
    let text = frame::encode(&(name, answer));
    data_folder::create_folder(folder)?;
    data_folder::create_private(&path)?.write_all(&[HEADER, blake3::hash(&text).as_bytes(), &text].concat())
}

fn decode(bytes: &[u8]) -> Option<(Name, Answer)> {
    let (checksum, text) = bytes.strip_prefix(HEADER)?.split_first_chunk::<32>()?;
    (blake3::hash(text) == *checksum).then(|| frame::decode(text).ok())?
}
