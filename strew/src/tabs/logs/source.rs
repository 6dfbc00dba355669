//! Where a log's bytes come from. An application's log is found by its run's id, never by a path.

use std::{
    collections::VecDeque,
    io,
    sync::{Arc, Mutex},
};

use strew_deploy::{
    app::{RunId, RunState},
    messages::{Answer, Ask, Cursor, NO_LOG, Stream},
    runner::Board,
};
use strew_protocol::{lock, name::Name};
use strew_ui::{Problem, Request};

use crate::tabs::{Leader, Subject, parts::Silent, status, unexpected};

const OWN_BYTES_KEPT: usize = 1 << 20;

/// The end of the daemon's own log, and how much has come before that.
#[derive(Clone, Default)]
pub struct OwnLog(Arc<Mutex<(u64, VecDeque<u8>)>>);

#[derive(Clone)]
pub enum Source {
    Own(OwnLog),
    /// Through the master, from the run's worker.
    Remote(Leader, RunId, Stream),
    Local(Arc<Mutex<Board>>, RunId, Stream),
}

/// The process that writes a log.
pub struct Writer {
    pub run: RunId,
    pub stream: Stream,
    pub app_name: String,
    pub state: RunState,
    pub worker: Name,
    pub silent: Option<Silent>,
}

/// Some of a log. Offsets count all that has been written.
#[derive(Default)]
pub struct Slice {
    pub start: u64,
    pub bytes: Vec<u8>,
    pub first_kept: u64,
    pub total: u64,
    /// The worker has no folder for this run.
    pub is_missing: bool,
}

impl io::Write for OwnLog {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (dropped, kept) = &mut *lock(&self.0);
        kept.extend(bytes);
        *dropped += kept.drain(..kept.len().saturating_sub(OWN_BYTES_KEPT)).len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Slice {
    pub fn end(&self) -> u64 {
        self.start.saturating_add(self.bytes.len() as u64)
    }
}

impl Source {
    /// The log that the request's `app`, `run` and `stream` name.
    pub async fn find(subject: &Subject, request: &Request) -> Result<(Self, Writer), Problem> {
        let unknown =
            || Problem::not_found("There is no such log here. Follow a link from an application's page.");
        let stream = Stream::BOTH.into_iter().find(|stream| Some(stream.name()) == request.get("stream"));
        let stream = stream.ok_or_else(unknown)?;
        let is_meant = |run: RunId| Some(&*run.folder()) == request.get("run");
        if let Some(master) = &subject.master {
            let app = master.app(request).await?;
            let run = app.runs.into_iter().find(|run| is_meant(run.id)).ok_or_else(unknown)?;
            let silent = master.silent_nodes().await?.remove(&run.worker);
            let writer = Writer {
                run: run.id,
                stream,
                app_name: app.name,
                state: run.state,
                worker: run.worker,
                silent,
            };
            return Ok((Self::Remote(master.clone(), run.id, stream), writer));
        }
        let (board, peer) = subject.board.as_ref().zip(subject.peer.as_ref()).ok_or_else(unknown)?;
        let worker = status::look(peer).await?.profile.name;
        let is_of_app = |run: RunId| Some(&*run.app.to_string()) == request.get("app");
        let run = lock(board).runs.iter().find(|run| is_meant(run.id) && is_of_app(run.id)).cloned();
        let run = run.ok_or_else(unknown)?;
        let writer =
            Writer { run: run.id, stream, app_name: run.name, state: run.state, worker, silent: None };
        Ok((Self::Local(board.clone(), run.id, stream), writer))
    }

    /// Without an offset, the end is meant. The slice starts after any gap at the offset, and ends before the next.
    /// `None` means that the worker is out of reach.
    pub async fn read(&self, offset: Option<u64>, length: usize) -> Result<Option<Slice>, Problem> {
        let mut chunk = match *self {
            Self::Own(ref log) => return Ok(Some(log.read(offset, length))),
            Self::Remote(ref master, run, stream) => {
                let ask = Ask::Logs(vec![Cursor { run, stream, offset }]);
                let Answer::Logs(mut chunks) = master.ask(ask).await? else { return Err(unexpected()) };
                let Some(chunk) = chunks.pop() else { return Ok(None) };
                chunk
            }
            Self::Local(ref board, run, stream) => {
                let logs = lock(board).logs.clone();
                let reading =
                    tokio::task::spawn_blocking(move || logs.read(&Cursor { run, stream, offset }, length));
                let read = reading.await.unwrap_or_else(|error| Err(error.into()));
                read.map_err(|error| Problem::unavailable(format!("The log cannot be read: {error}.")))?
            }
        };
        if chunk.kept == NO_LOG {
            return Ok(Some(Slice { is_missing: true, ..Slice::default() }));
        }
        // A worker gives the master as much as it may.
        let skipped = if offset.is_none() { chunk.bytes.len().saturating_sub(length) } else { 0 };
        chunk.bytes.drain(..skipped);
        chunk.bytes.truncate(length);
        let (first_kept, total) = chunk.kept;
        let start = chunk.offset.saturating_add(skipped as u64);
        Ok(Some(Slice { start, bytes: chunk.bytes, first_kept, total, is_missing: false }))
    }
}

impl OwnLog {
    pub fn read(&self, offset: Option<u64>, length: usize) -> Slice {
        let &(first_kept, ref kept) = &*lock(&self.0);
        let total = first_kept + kept.len() as u64;
        let start = offset.unwrap_or(total.saturating_sub(length as u64)).clamp(first_kept, total);
        let bytes = Vec::from_iter(kept.range((start - first_kept) as usize..).take(length).copied());
        Slice { start, bytes, first_kept, total, is_missing: false }
    }
}
