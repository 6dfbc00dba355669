//! `backup`.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail};
use serde_json::json;
use strew_client::internal::Conversation;
use strew_protocol::{
    control::{Order, Report},
    data_folder::folder_of,
};
use strew_tracker::backup::{Backup, MAGIC, MEBIBYTES_MAX};

use crate::cli::{Outcome, args, output, units};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The file to write. An earlier backup there is replaced, in one step
    file: PathBuf,
    #[command(flatten)]
    reach: args::Reach,
}

pub async fn run(Args { file, reach }: Args, json: bool) -> Result<Outcome> {
    let shown = file.display();
    if !is_replaceable(&file).with_context(|| format!("cannot use {shown}"))? {
        bail!("{shown} exists, and is no backup; name another file");
    }
    let bytes = reach.converse(async |tracker| fetch(tracker).await).await?;
    let backup = Backup::decode(&bytes).map_err(|problem| anyhow!("what the tracker has sent {problem}"))?;
    write(&file, &bytes).with_context(|| format!("cannot write {shown}"))?;
    let records = backup.contents.entries.len();
    if json {
        let taken = units::date(backup.contents.unix_seconds);
        output::json(
            &json!({ "file": file.to_string_lossy(), "records": records, "bytes": bytes.len(), "taken": taken }),
        );
    } else {
        let size = units::size(bytes.len() as u64);
        output::line(&format!("Saved {} ({size}) in {shown}.", units::count(records, "record")));
    }
    Ok(Outcome::Done)
}

/// An empty file may be one that a script has just made for this.
fn is_replaceable(path: &Path) -> io::Result<bool> {
    match path.symlink_metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(true),
        Ok(found) if !found.is_file() => Ok(false),
        _ => {
            let mut start = Vec::new();
            File::open(path)?.take(MAGIC.len() as u64).read_to_end(&mut start)?;
            Ok(start.is_empty() || start == MAGIC)
        }
    }
}

async fn fetch(tracker: &mut Conversation) -> Result<Vec<u8>> {
    let mut all = Vec::new();
    loop {
        let read = |order| if let Order::Backup { size, bytes } = order { Some((size, bytes)) } else { None };
        let (size, part) = tracker.ask(&[Report::Backup { offset: all.len() as u64 }], read).await?;
        if size > MEBIBYTES_MAX << 20 {
            bail!("the records take {}, and a backup has at most {MEBIBYTES_MAX} MiB", units::size(size));
        }
        all.extend(&part);
        if all.len() as u64 >= size || part.is_empty() {
            return Ok(all);
        }
    }
}

/// Only its owner may read it, since it holds the variables of applications.
fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut staged = tempfile::NamedTempFile::new_in(folder_of(path))?;
    io::Write::write_all(&mut staged, bytes)?;
    staged.as_file().sync_all()?;
    staged.persist(path)?;
    File::open(folder_of(path))?.sync_all()
}
