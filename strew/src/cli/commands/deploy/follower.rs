//! Reads an application's logs through the master, and prints them. Lines of different processes never mix, and
//! all output that is not printed gets a warning.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use strew_deploy::{
    app::{Part, Run, RunId, RunState},
    messages::{Answer, AppInfo, Ask, Chunk, Cursor, NO_LOG, Stream},
};

use super::{
    master::{Master, PAUSE, unexpected},
    printer::{Failure, Printer},
    tail::{Loss, Tail, Until},
};
use crate::cli::units;

/// How long the log of a process that has ended is waited for.
const LOG_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
pub enum Sink {
    /// Each stream goes to our own of that name.
    Alike,
    /// Standard output is kept for a JSON document.
    Stderr,
    Memory,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Step {
    /// More may come.
    Open,
    /// The reader of our output has kept us waiting for one [`PAUSE`].
    Blocked,
    Done,
}

pub struct Follower {
    pub printer: Printer,
    pub tails: BTreeMap<(RunId, Stream), Tail>,
    /// Output is missing for another reason than the size limit of logs.
    pub has_gaps: bool,
    part: Option<Part>,
    follows: bool,
    sink: Sink,
    /// The application had ended before we came.
    was_over: bool,
    remark: Option<String>,
    /// The first attempt of each part that the master lists, if that is not 1.
    first_attempts: BTreeMap<Part, u32>,
    /// Since when the worker of a run that has ended gives no answer.
    unanswered_since: BTreeMap<RunId, Instant>,
    /// The runs whose logs have been reported as out of reach or gone.
    reported: BTreeSet<RunId>,
}

impl Follower {
    pub fn new(app: &AppInfo, part: Option<Part>, follows: bool, sink: Sink) -> Self {
        Self {
            printer: Printer::new(),
            tails: BTreeMap::new(),
            has_gaps: false,
            part,
            follows,
            sink,
            was_over: app.is_over(),
            remark: None,
            first_attempts: BTreeMap::new(),
            unanswered_since: BTreeMap::new(),
            reported: BTreeSet::new(),
        }
    }

    /// Prints what is new. It keeps `app` up to date even while our output is unread. Cancel-safe.
    pub async fn advance(&mut self, master: &mut Master, app: &mut AppInfo) -> Result<Step> {
        if self.follows && !app.is_over() {
            master.refresh(app).await?;
        }
        if tokio::time::timeout(PAUSE, self.printer.flush()).await.is_err() {
            return Ok(Step::Blocked);
        }
        self.print_remark(app);
        self.drop_unlisted_attempts(app);
        let open = self.open_logs(app);
        if open.is_empty() && (!self.follows || app.is_over()) {
            return Ok(if self.printer.is_flushed() { Step::Done } else { Step::Open });
        }
        let mut chunks = self.fetch(master, &open).await?;
        let mut is_behind = false;
        for &(run, stream) in &open {
            match chunks.remove(&(run.id, stream)) {
                Some(chunk) if chunk.kept == NO_LOG => self.handle_no_log(run, stream),
                Some(chunk) => {
                    is_behind |= chunk.offset.saturating_add(chunk.bytes.len() as u64) < chunk.kept.1;
                    self.handle_chunk(run, chunk);
                }
                None => self.handle_no_answer(run, stream),
            }
        }
        let is_waiting = self.tails.values().any(|tail| !tail.is_done) || self.follows && !app.is_over();
        if is_waiting && !is_behind {
            tokio::time::sleep(PAUSE).await;
        }
        Ok(Step::Open)
    }

    /// Prints the lines that still lack their end, for a command that leaves early.
    pub fn print_unfinished_lines(&mut self) {
        for (run, stream) in Vec::from_iter(self.tails.keys().copied()) {
            self.print(run, stream, true);
        }
    }

    /// Fails if a stream of ours has failed. A reader that has left is no error.
    pub fn check_printed(&self) -> Result<()> {
        for stream in Stream::BOTH {
            if let Some(Failure::Error(cause)) = self.printer.failure(stream) {
                bail!("cannot write to {}: {cause}", stream.name());
            }
        }
        Ok(())
    }

    fn print_remark(&mut self, app: &AppInfo) {
        if self.follows && !app.state.has_ended() && self.remark != app.remark {
            self.remark = app.remark.clone();
            if let Some(remark) = &app.remark {
                self.printer.note(&format!("{} is {remark}", app.id));
            }
        }
    }

    /// The master lists only the last attempts of each part, and relays no others.
    fn drop_unlisted_attempts(&mut self, app: &AppInfo) {
        for attempts in app.runs.chunk_by(|one, other| one.id.part == other.id.part) {
            let first = attempts[0].id;
            let before = self.first_attempts.get(&first.part).copied().unwrap_or(1);
            if first.attempt <= before || !self.selects(first.part) {
                continue;
            }
            self.first_attempts.insert(first.part, first.attempt);
            let unlisted = (RunId { attempt: 0, ..first }, Stream::Stdout)..(first, Stream::Stdout);
            let mut complete_logs = 0;
            for (run, stream) in Vec::from_iter(self.tails.range(unlisted).map(|(&log, _)| log)) {
                self.print(run, stream, true);
                complete_logs +=
                    u64::from(self.tails.remove(&(run, stream)).is_some_and(|tail| tail.is_done));
                self.reported.remove(&run);
                self.unanswered_since.remove(&run);
            }
            if complete_logs < 2 * u64::from(first.attempt - before) {
                self.printer.note(&format!(
                    "warning: output of {} before attempt {} is left out, as the master no longer lists those \
                     attempts; it is in the workers' work folders",
                    first.part, first.attempt
                ));
            }
        }
    }

    fn open_logs<'a>(&mut self, app: &'a AppInfo) -> Vec<(&'a Run, Stream)> {
        let mut open = Vec::new();
        for run in &app.runs {
            if !self.selects(run.id.part) || run.state == RunState::Launching {
                continue;
            }
            for stream in Stream::BOTH {
                let has_failed = self.target(stream).is_some_and(|own| self.printer.failure(own).is_some());
                let tail = self.tail(run.id, stream);
                tail.is_done |= has_failed;
                if !tail.is_done {
                    open.push((run, stream));
                }
            }
        }
        open
    }

    async fn fetch(
        &self,
        master: &mut Master,
        logs: &[(&Run, Stream)],
    ) -> Result<BTreeMap<(RunId, Stream), Chunk>> {
        if logs.is_empty() {
            return Ok(BTreeMap::new());
        }
        let cursors = logs.iter().map(|&(run, stream)| Cursor {
            run: run.id,
            stream,
            offset: Some(self.tails[&(run.id, stream)].offset),
        });
        let Answer::Logs(chunks) = master.ask(Ask::Logs(cursors.collect())).await? else {
            return Err(unexpected());
        };
        Ok(chunks.into_iter().map(|chunk| ((chunk.run, chunk.stream), chunk)).collect())
    }

    fn handle_chunk(&mut self, run: &Run, chunk: Chunk) {
        let stream = chunk.stream;
        let until = match self.follows {
            true if run.state.is_active() => Until::Later,
            true => Until::End,
            false => Until::FirstEnd,
        };
        self.unanswered_since.remove(&run.id);
        let loss = self.tail(run.id, stream).advance(&chunk, until);
        if loss != Loss::default() {
            // The line that the gap has cut must not be joined to what follows it.
            self.print(run.id, stream, true);
            self.report_loss(run, stream, &loss);
        }
        let tail = self.tail(run.id, stream);
        tail.unprinted.extend(chunk.bytes);
        let is_done = tail.is_done;
        self.print(run.id, stream, is_done);
    }

    fn report_loss(&mut self, run: &Run, stream: Stream, loss: &Loss) {
        let log = format!("the {} of {} on {}", stream.name(), run.id.part, run.worker);
        if loss.rolled_away > 0 {
            let size = units::size(loss.rolled_away);
            self.printer.note(&format!(
                "warning: {size} of {log} are no longer kept; see the worker's --max-log-size"
            ));
        }
        if loss.not_stored > 0 {
            let size = units::size(loss.not_stored);
            self.printer
                .note(&format!("warning: {size} of {log} are lost, as its work disk is full or failing"));
            self.has_gaps = true;
        }
    }

    fn handle_no_log(&mut self, run: &Run, stream: Stream) {
        let is_read = self.tail(run.id, stream).offset > 0;
        let cause = if is_read || matches!(run.state, RunState::Running | RunState::Exited) {
            Some("its folder has been cleared")
        } else {
            // No folder is cleared before its application has ended, but a lost worker may return without it.
            let may_be_gone = self.was_over || run.state == RunState::Lost;
            may_be_gone.then_some("it never started, or its folder has been cleared")
        };
        if let Some(cause) = cause {
            self.report_once(run.id, &format!("{} has no log of {}: {cause}", run.worker, run.id.part));
        }
        if !self.may_grow(run) {
            self.close(run.id, stream);
        }
    }

    fn handle_no_answer(&mut self, run: &Run, stream: Stream) {
        if self.may_grow(run) {
            return;
        }
        let since = self.unanswered_since.entry(run.id).or_insert_with(Instant::now);
        if !self.follows || run.state == RunState::Lost || since.elapsed() > LOG_TIMEOUT {
            self.close(run.id, stream);
            let text = format!("the output of {} is on {}, which is out of reach", run.id.part, run.worker);
            self.report_once(run.id, &text);
        }
    }

    fn report_once(&mut self, run: RunId, text: &str) {
        self.has_gaps = true;
        if self.reported.insert(run) {
            self.printer.note(&format!("warning: {text}"));
        }
    }

    fn close(&mut self, run: RunId, stream: Stream) {
        self.tail(run, stream).is_done = true;
        self.print(run, stream, true);
    }

    fn print(&mut self, run: RunId, stream: Stream, is_all: bool) {
        let Some(own) = self.target(stream) else { return };
        let prefix = match run.part {
            _ if self.part.is_some() => String::new(),
            Part::Driver => "[driver] ".into(),
            Part::Rank(rank) => format!("[{rank}] "),
        };
        let lines = self.tail(run, stream).take_lines(&prefix, is_all);
        self.printer.print(own, lines);
    }

    /// Our own stream to which a process's `stream` goes.
    fn target(&self, stream: Stream) -> Option<Stream> {
        match self.sink {
            Sink::Alike => Some(stream),
            Sink::Stderr => Some(Stream::Stderr),
            Sink::Memory => None,
        }
    }

    fn tail(&mut self, run: RunId, stream: Stream) -> &mut Tail {
        self.tails.entry((run, stream)).or_default()
    }

    fn selects(&self, part: Part) -> bool {
        self.part.is_none_or(|only| only == part)
    }

    fn may_grow(&self, run: &Run) -> bool {
        self.follows && run.state.is_active()
    }
}
