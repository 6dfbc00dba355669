//! `logs`, and the output that `submit` streams. Lines of different processes never mix.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use serde_json::{Value, json};
use strew_deploy::{
    app::{Part, RunId, RunState},
    messages::{Answer, AppInfo, Ask, Chunk, Cursor, Stream},
};

use super::{
    apps,
    master::{Master, PAUSE},
};
use crate::cli::{Outcome, commands::lists::unexpected, output, units};

/// A longer line is printed in pieces.
const LINE_BYTES_MAX: usize = 1 << 20;
/// How long the log of a process that has ended is waited for.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
pub enum Sink {
    /// Each stream goes to our own of that name.
    Alike,
    /// Standard output is kept for a JSON document.
    Stderr,
    Memory,
}

pub struct Follower {
    part: Option<Part>,
    follows: bool,
    sink: Sink,
    tails: BTreeMap<(RunId, Stream), Tail>,
    remark: Option<String>,
    has_gaps: bool,
    is_unread: bool,
}

#[derive(Default)]
struct Tail {
    offset: u64,
    unprinted: Vec<u8>,
    /// Where it ended when it was first read.
    first_end: Option<u64>,
    missed_since: Option<Instant>,
    is_done: bool,
}

pub async fn run(
    master: &mut Master,
    app: &str,
    part: Option<Part>,
    follows: bool,
    json: bool,
) -> Result<Outcome> {
    let mut app = master.ask_about(Ask::App { app: app.into(), known: None }).await?;
    match part {
        Some(Part::Driver) if app.driver.is_none() => bail!("{} has no driver", app.id),
        Some(Part::Rank(rank)) if rank >= app.executors => {
            bail!("{} has the ranks 0 to {}", app.id, app.executors - 1)
        }
        _ => master.is_patient = follows,
    }
    let mut follower = Follower::new(part, follows, if json { Sink::Memory } else { Sink::Alike });
    while !follower.is_unread && follower.advance(master, &mut app).await? {}
    if json {
        let object = |((run, stream), tail): (&(RunId, Stream), &Tail)| json!({ "rank": apps::rank(run.part), "attempt": run.attempt, "stream": stream.name(), "text": String::from_utf8_lossy(&tail.unprinted) });
        output::json(&follower.tails.iter().map(object).collect::<Value>());
    }
    Ok(if follower.has_gaps { Outcome::Partial } else { Outcome::Done })
}

impl Follower {
    pub fn new(part: Option<Part>, follows: bool, sink: Sink) -> Self {
        Self { part, follows, sink, tails: BTreeMap::new(), remark: None, has_gaps: false, is_unread: false }
    }

    /// Prints what is new, and returns whether more may come. Cancel-safe.
    pub async fn advance(&mut self, master: &mut Master, app: &mut AppInfo) -> Result<bool> {
        if self.follows {
            master.refresh(app).await?;
            if !app.state.has_ended() && std::mem::replace(&mut self.remark, app.remark.clone()) != app.remark
            {
                app.remark.iter().for_each(|remark| output::note(&format!("{} is {remark}", app.id)));
            }
        }
        let runs = app.runs.iter().filter(|run| {
            self.part.is_none_or(|part| part == run.id.part) && run.state != RunState::Launching
        });
        let mut open: Vec<_> = runs.flat_map(|run| Stream::BOTH.map(|stream| (run, stream))).collect();
        open.retain(|&(run, stream)| !self.tails.entry((run.id, stream)).or_default().is_done);
        let cursors = open.iter().map(|&(run, stream)| Cursor {
            run: run.id,
            stream,
            offset: Some(self.tails[&(run.id, stream)].offset),
        });
        let answer = if open.is_empty() {
            Answer::Logs(Vec::new())
        } else {
            master.ask(Ask::Logs(cursors.collect())).await?
        };
        let Answer::Logs(chunks) = answer else { return Err(unexpected()) };
        let is_behind = chunks.iter().any(|chunk| chunk.offset + (chunk.bytes.len() as u64) < chunk.kept.1);
        let mut chunks: BTreeMap<_, _> =
            chunks.into_iter().map(|chunk| ((chunk.run, chunk.stream), chunk)).collect();
        let mut is_open = self.follows && !app.is_over();
        for (run, stream) in open {
            let (tail, may_grow) =
                (self.tails.entry((run.id, stream)).or_default(), self.follows && run.state.is_active());
            let log = || format!("the {} of {} on {}", stream.name(), run.id.part, run.worker);
            if let Some(Chunk { offset, bytes, kept: (_, end), .. }) = chunks.remove(&(run.id, stream)) {
                if offset > tail.offset {
                    output::note(&format!(
                        "warning: {} of {} are no longer kept",
                        units::size(offset - tail.offset),
                        log()
                    ));
                }
                (tail.offset, tail.missed_since) = (offset + bytes.len() as u64, None);
                tail.unprinted.extend(bytes);
                tail.is_done = !may_grow
                    && tail.offset
                        >= if self.follows { end } else { end.min(*tail.first_end.get_or_insert(end)) };
            } else if !may_grow
                && (!self.follows
                    || run.state == RunState::Lost
                    || tail.missed_since.get_or_insert_with(Instant::now).elapsed() > PATIENCE)
            {
                if stream == Stream::Stdout {
                    output::note(&format!(
                        "warning: the output of {} is on {}, which is out of reach",
                        run.id.part, run.worker
                    ));
                }
                (tail.is_done, self.has_gaps) = (true, true);
            }
            is_open |= !tail.is_done;
            let prefix = match run.id.part {
                _ if self.part.is_some() => String::new(),
                Part::Driver => "[driver] ".into(),
                Part::Rank(rank) => format!("[{rank}] "),
            };
            let printed = match (self.sink, stream) {
                (Sink::Memory, _) => Ok(()),
                (Sink::Alike, Stream::Stdout) => tail.print(&prefix, io::stdout()),
                _ => tail.print(&prefix, io::stderr()),
            };
            self.is_unread |= printed.is_err();
        }
        if is_open && !is_behind {
            tokio::time::sleep(PAUSE).await;
        }
        Ok(is_open)
    }
}

impl Tail {
    /// Without a prefix, the bytes pass as they are.
    fn print(&mut self, prefix: &str, mut out: impl Write) -> io::Result<()> {
        let whole_lines = self
            .unprinted
            .iter()
            .rposition(|&byte| byte == b'\n' || byte == b'\r')
            .map_or(0, |last| last + 1);
        let is_all = prefix.is_empty() || self.is_done || self.unprinted.len() - whole_lines > LINE_BYTES_MAX;
        let (ready, mut bytes) = (if is_all { self.unprinted.len() } else { whole_lines }, Vec::new());
        for line in self.unprinted[..ready].split_inclusive(|&byte| byte == b'\n') {
            let end = if prefix.is_empty() || line.ends_with(b"\n") { "" } else { "\n" };
            bytes.extend([prefix.as_bytes(), line, end.as_bytes()].concat());
        }
        self.unprinted.drain(..ready);
        out.write_all(&bytes).and_then(|()| out.flush())
    }
}
