//! `submit --collect` and `collect`: brings the results of each part's last attempt.

use std::{
    collections::BTreeMap,
    fs::{self, File, TryLockError},
    io::Write,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use strew_deploy::{
    app::{AppId, Part, RunId},
    messages::{Answer, AppInfo, Ask, Piece, RESULT_BYTES_MAX},
    results::{Summary, Unpacker},
};
use strew_protocol::printable;
use tokio::{task::block_in_place, time};

use super::{
    apps,
    master::{Master, PAUSE, unexpected},
};
use crate::cli::{Outcome, Usage, output, units};

/// Each has a file open.
const RUNS_AT_ONCE: usize = 64;
/// How long the workers may all be out of reach. It covers a restart, or a failover of the master.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a worker may say that it is hashing. It covers the largest results on a disk of 10 MB/s.
const HASHING_TIMEOUT: Duration = Duration::from_secs(1800);
/// The master drops answers that are late, so pieces grow only while they take less time than this.
const PIECE_TIME: Duration = Duration::from_millis(500);
const PIECE_BYTES_MIN: u32 = 64 << 10;
/// It names the application whose results are in the folder.
const MARK: &str = ".strew-app";

pub struct Collected {
    app: AppId,
    folder: PathBuf,
    parts: BTreeMap<Part, Result<Summary, String>>,
    /// The parts that an earlier command has brought.
    skipped: usize,
}

/// Call it before the application is submitted, so that no results are made that have nowhere to go.
pub fn prepare_folder(folder: &Path) -> Result<()> {
    let unusable = || format!("cannot write in {} (from --collect)", folder.display());
    fs::create_dir_all(folder).with_context(unusable)?;
    tempfile::tempfile_in(folder).with_context(unusable)?;
    check_free(folder)
}

fn check_free(folder: &Path) -> Result<()> {
    for entry in fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if name == "driver" || name.strip_prefix("rank-").is_some_and(|rank| rank.parse::<u32>().is_ok()) {
            let taken = folder.join(name);
            Err(Usage(format!(
                "{} exists, and results are never overwritten; name another folder",
                taken.display()
            )))?;
        }
    }
    Ok(())
}

pub async fn run(master: &mut Master, app: String, folder: &Path, json: bool) -> Result<Outcome> {
    let app = master.ask_about(Ask::App { app, known: None }).await?;
    if !app.is_over() {
        bail!("{} has not ended; `strew logs {} --follow` waits until it has", app.id, app.id);
    }
    fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    let collected = collect(master, &app, folder).await?;
    for problem in collected.problems() {
        output::note(&problem);
    }
    match json {
        true => output::json(&json!({ "id": app.id.to_string(), "results": collected.to_json() })),
        false => output::line(&collected.summary()),
    }
    Ok(collected.outcome())
}

/// Parts that have their folder already are skipped.
pub async fn collect(master: &mut Master, app: &AppInfo, folder: &Path) -> Result<Collected> {
    let _claim = claim(folder, app.id)?;
    let mut collected = Collected { app: app.id, folder: folder.into(), parts: BTreeMap::new(), skipped: 0 };
    // Later attempts come later, and take the place of earlier ones.
    let mut waiting = BTreeMap::from_iter(app.runs.iter().map(|run| (run.id.part, run.id)));
    collected.skipped =
        waiting.extract_if(.., |&part, _| collected.path_of(part).symlink_metadata().is_ok()).count();
    let mut open = BTreeMap::<RunId, Unpacker>::new();
    let mut bytes_max = PIECE_BYTES_MIN;
    let mut heard_at = Instant::now();
    let mut advanced_at = heard_at;
    loop {
        while open.len() < RUNS_AT_ONCE
            && let Some((part, run)) = waiting.pop_first()
        {
            let unpacker = Unpacker::new(collected.path_of(part));
            open.insert(run, unpacker.with_context(|| format!("cannot write in {}", folder.display()))?);
        }
        if open.is_empty() {
            return Ok(collected);
        }
        let offsets = open.iter().map(|(&run, unpacker)| (run, unpacker.offset())).collect();
        let asked_at = Instant::now();
        let answer = time::timeout(SILENCE_TIMEOUT, master.ask(Ask::Results { offsets, bytes_max })).await;
        let Answer::Results(mut pieces) = answer.ok().context("the master does not answer")?? else {
            return Err(unexpected());
        };
        bytes_max = if asked_at.elapsed() < PIECE_TIME { bytes_max * 2 } else { bytes_max / 2 };
        bytes_max = bytes_max.clamp(PIECE_BYTES_MIN, RESULT_BYTES_MAX);
        if !pieces.is_empty() {
            heard_at = Instant::now();
        }
        pieces.retain(|piece| !piece.bytes.as_ref().is_ok_and(|bytes| bytes.is_empty()));
        if !pieces.is_empty() {
            block_in_place(|| pieces.into_iter().for_each(|piece| collected.take(piece, &mut open)));
        } else if heard_at.elapsed() < SILENCE_TIMEOUT && advanced_at.elapsed() < HASHING_TIMEOUT {
            time::sleep(PAUSE).await;
            continue;
        } else {
            let why = "its worker is out of reach, or cannot read its disk";
            collected
                .parts
                .extend(std::mem::take(&mut open).into_keys().map(|run| (run.part, Err(why.into()))));
        }
        heard_at = Instant::now();
        advanced_at = heard_at;
    }
}

/// Makes sure that the folder's results are all of one application. The claim lasts as long as the file is open.
fn claim(folder: &Path, app: AppId) -> Result<File> {
    let shown = folder.display();
    let path = folder.join(MARK);
    let unusable = || format!("cannot write in {shown}");
    let mark = File::options().append(true).create(true).open(&path).with_context(unusable)?;
    if let Err(TryLockError::WouldBlock) = mark.try_lock() {
        bail!("another command is collecting results in {shown}; name another folder");
    }
    let line = format!("{app}\n");
    if fs::read(&path).with_context(unusable)? != line.as_bytes() {
        check_free(folder)?;
        mark.set_len(0).and_then(|()| (&mark).write_all(line.as_bytes())).with_context(unusable)?;
    }
    Ok(mark)
}

impl Collected {
    fn path_of(&self, part: Part) -> PathBuf {
        self.folder.join(part.to_string().replace(' ', "-"))
    }

    fn take(&mut self, Piece { run, offset, bytes }: Piece, open: &mut BTreeMap<RunId, Unpacker>) {
        let Some(mut unpacker) = open.remove(&run) else { return };
        let pushed = bytes.map_err(printable).and_then(|bytes| match offset == unpacker.offset() {
            true => unpacker.push(&bytes).map_err(|error| error.to_string()),
            false => Err("they have changed while they were being read".into()),
        });
        if pushed.is_ok() && !unpacker.is_whole() {
            open.insert(run, unpacker);
            return;
        }
        self.parts
            .insert(run.part, pushed.and_then(|()| unpacker.finish().map_err(|error| error.to_string())));
    }

    pub fn outcome(&self) -> Outcome {
        let arrived = Vec::from_iter(self.parts.values().flatten());
        match arrived.len() {
            count
                if count == self.parts.len() && arrived.iter().all(|summary| summary.left_out.count == 0) =>
            {
                Outcome::Done
            }
            0 => Outcome::Failed,
            _ => Outcome::Partial,
        }
    }

    pub fn summary(&self) -> String {
        let arrived = || self.parts.values().flatten();
        let earlier = match self.skipped {
            0 => String::new(),
            count => format!(" Those of {count} more were there already."),
        };
        format!(
            "Collected {} ({}) from {} of {} processes in {}.{earlier}",
            units::count(arrived().map(|summary| summary.files as usize).sum(), "file"),
            units::size(arrived().map(|summary| summary.bytes).sum()),
            arrived().count(),
            self.parts.len(),
            self.folder.display()
        )
    }

    pub fn problems(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (part, result) in &self.parts {
            match result {
                Err(why) => lines.push(format!("error: no results from {part}: {why}")),
                Ok(Summary { left_out, .. }) if left_out.count > 0 => lines.push(format!(
                    "warning: of the results of {part}, {} left on its worker: {}",
                    left_out.count,
                    printable(left_out.examples.join("; "))
                )),
                Ok(_) => {}
            }
        }
        if self.parts.values().any(Result::is_err) {
            lines.push(format!("`strew collect {} DIR` tries those again.", self.app));
        }
        lines
    }

    pub fn to_json(&self) -> Value {
        let object = |(&part, result): (&Part, &Result<Summary, String>)| {
            let summary = result.as_ref().ok();
            json!({
                "rank": apps::rank(part),
                "path": summary.map(|_| self.path_of(part).to_string_lossy().into_owned()),
                "files": summary.map(|summary| summary.files),
                "bytes": summary.map(|summary| summary.bytes),
                "left_out": summary.map(|summary| summary.left_out.count),
                "error": result.as_ref().err(),
            })
        };
        self.parts.iter().map(object).collect()
    }
}
