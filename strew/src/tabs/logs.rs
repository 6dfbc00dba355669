//! `/logs`: the daemon's own, and those of applications. A log is found by its run's id, never by a path.

use std::{
    collections::VecDeque,
    io,
    sync::{Arc, Mutex},
};

use maud::{Markup, html};
use serde::Serialize;
use serde_json::{Value, json};
use strew_deploy::messages::{Answer, Ask, Cursor, LOG_BYTES_MAX, NO_LOG, Stream};
use strew_protocol::{lock, units};
use strew_ui::{Problem, Request, Tab};

use super::{
    Subject,
    parts::{self, items, text},
    status,
    table::Table,
    unexpected, with,
};

const PAGE_BYTES: usize = 100 << 10;
const OWN_BYTES_KEPT: usize = 1 << 20;

/// The end of the daemon's own log, and how much has come before that.
#[derive(Clone, Default)]
pub struct OwnLog(Arc<Mutex<(u64, VecDeque<u8>)>>);

/// Offsets count all that has been written.
#[derive(Serialize)]
struct Excerpt {
    title: String,
    /// Of its HTML page.
    #[serde(skip)]
    path: String,
    start: u64,
    end: u64,
    first_kept: u64,
    total: u64,
    /// The worker has no folder for this run.
    #[serde(skip)]
    is_missing: bool,
    /// Next to these bytes is output that the disk did not take.
    #[serde(skip)]
    borders_gap: bool,
    #[serde(rename = "text", serialize_with = "lossy")]
    bytes: Vec<u8>,
}

fn lossy<S: serde::Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&String::from_utf8_lossy(bytes))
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

pub fn tab(subject: &Subject, log: OwnLog) -> Tab {
    let own_text = |log, request| async { Ok(load_own(log, request).await?.bytes) };
    let run_text = |subject, request| async { Ok(load_run(subject, request).await?.bytes) };
    Tab::new("logs", "Logs")
        .page("", with(&(subject.clone(), log.clone()), load_index), render_index)
        .text("text", with(&log, own_text))
        .page(
            "{app}/{run}/{stream}",
            with(subject, load_run),
            |excerpt, request| html! { h1 { "Log" } (render(excerpt, request)) },
        )
        .text("{app}/{run}/{stream}/text", with(subject, run_text))
}

/// For a row with `app` and `run`.
pub fn links(row: &Value) -> Markup {
    html! { @for stream in Stream::BOTH {
        a href={ "logs/" (text(&row["app"])) "/" (text(&row["run"])) "/" (stream.name()) } { (stream.name()) } " "
    } }
}

/// Without an offset, the end of the log is meant.
fn window(request: &Request) -> Result<(Option<u64>, usize), Problem> {
    let number = |name| {
        request
            .get(name)
            .map(str::parse::<u64>)
            .transpose()
            .map_err(|_| Problem::bad_request(format!("{name} is a number of bytes.")))
    };
    Ok((
        number("offset")?,
        number("length")?.map_or(PAGE_BYTES, |length| length.clamp(1, LOG_BYTES_MAX.into()) as usize),
    ))
}

async fn load_own(log: OwnLog, request: Request) -> Result<Excerpt, Problem> {
    let ((offset, length), (first_kept, kept)) = (window(&request)?, &*lock(&log.0));
    let total = first_kept + kept.len() as u64;
    let start = offset.unwrap_or(total.saturating_sub(length as u64)).clamp(*first_kept, total);
    let bytes = Vec::from_iter(kept.range((start - first_kept) as usize..).take(length).copied());
    Ok(Excerpt {
        title: "This daemon".into(),
        path: "logs".into(),
        start,
        end: start + bytes.len() as u64,
        first_kept: *first_kept,
        total,
        is_missing: false,
        borders_gap: false,
        bytes,
    })
}

async fn load_run(subject: Subject, request: Request) -> Result<Excerpt, Problem> {
    let unknown =
        || Problem::not_found("There is no such log here. Follow a link from an application's page.");
    let stream = Stream::BOTH
        .into_iter()
        .find(|stream| Some(stream.name()) == request.get("stream"))
        .ok_or_else(unknown)?;
    let ((offset, length), folder) = (window(&request)?, request.get("run").unwrap_or_default());
    let mut chunk = match (&subject.master, &subject.board) {
        (Some(master), _) => {
            let run = master
                .app(&request)
                .await?
                .runs
                .iter()
                .map(|run| run.id)
                .find(|id| id.folder() == folder)
                .ok_or_else(unknown)?;
            let Answer::Logs(mut chunks) =
                master.ask(Ask::Logs(vec![Cursor { run, stream, offset }])).await?
            else {
                return Err(unexpected());
            };
            chunks
                .pop()
                .ok_or_else(|| Problem::unavailable("The log is on a worker that is out of reach."))?
        }
        (_, Some(board)) => {
            let is_meant = |id: &strew_deploy::app::RunId| {
                id.folder() == folder && Some(&*id.app.to_string()) == request.get("app")
            };
            let run = lock(board).runs.iter().map(|run| run.id).find(is_meant).ok_or_else(unknown)?;
            let logs = lock(board).logs.clone();
            let reading =
                tokio::task::spawn_blocking(move || logs.read(&Cursor { run, stream, offset }, length));
            let read = reading.await.map_err(|_| unknown())?;
            read.map_err(|error| Problem::unavailable(format!("The log cannot be read: {error}.")))?
        }
        _ => return Err(unknown()),
    };
    let is_missing = chunk.kept == NO_LOG;
    if is_missing {
        chunk.kept = (0, 0);
    }
    // A worker gives the master as much as it may.
    let skipped = if offset.is_none() { chunk.bytes.len().saturating_sub(length) } else { 0 };
    chunk.bytes.drain(..skipped);
    chunk.bytes.truncate(length);
    let (run, start) = (chunk.run, chunk.offset.saturating_add(skipped as u64));
    let end = start.saturating_add(chunk.bytes.len() as u64);
    let (first_kept, total) = chunk.kept;
    let has_gap_before = offset.is_some_and(|offset| start > offset.max(first_kept));
    let has_gap_after = end < total && chunk.bytes.len() < length;
    Ok(Excerpt {
        is_missing,
        borders_gap: has_gap_before || has_gap_after || (total > 0 && first_kept == total),
        title: format!("{} of {}, attempt {}, in {}", stream.name(), run.part, run.attempt, run.app),
        path: format!("logs/{}/{}/{}", run.app, run.folder(), stream.name()),
        start,
        end,
        first_kept,
        total,
        bytes: chunk.bytes,
    })
}

fn render(log: &Excerpt, _: &Request) -> Markup {
    let page = |start: u64, end: u64| {
        format!(
            "{}?offset={start}&length={}",
            log.path,
            end.saturating_sub(start).clamp(1, PAGE_BYTES as u64)
        )
    };
    let earlier = page(log.start.saturating_sub(PAGE_BYTES as u64).max(log.first_kept), log.start);
    let pager = html! { span.pager {
        span.muted { "Bytes " (log.start) " to " (log.end) " of " (units::size(log.total)) }
        @if log.start > log.first_kept { a href=(page(log.first_kept, u64::MAX)) { "First" } a href=(earlier) { "Earlier" } }
        @if log.end < log.total { a href=(page(log.end, u64::MAX)) { "Later" } a href=(log.path) { "Last" } }
        a href={ (log.path) "/text?offset=" (log.start) "&length=" (log.bytes.len().max(PAGE_BYTES)) } { "Plain text" }
    } };
    let is_tail = log.end == log.total;
    parts::card(
        &log.title,
        pager,
        html! {
            @if log.is_missing { p.empty { "The process has not started, or its folder has been cleared." } }
            @else if log.total == 0 { p.empty { "Nothing has been written yet." } }
            @if log.borders_gap { p.muted { "Output is missing here, as the work disk was full or failing." } }
            @if log.start == log.first_kept && (1..log.total).contains(&log.start) { p.muted { "What came before this has been rolled away." } }
            pre.log tabindex="0" data-tail[is_tail] data-still[!is_tail] { (String::from_utf8_lossy(&log.bytes)) }
        },
    )
}

#[derive(Serialize)]
struct Index {
    log: Excerpt,
    processes: Value,
}

async fn load_index((subject, log): (Subject, OwnLog), request: Request) -> Result<Index, Problem> {
    let processes =
        json!(subject.board.map(|board| lock(&board).runs.iter().map(status::run_row).collect::<Value>()));
    Ok(Index { log: load_own(log, request).await?, processes })
}

fn render_index(Index { log, processes }: &Index, request: &Request) -> Markup {
    let empty = "Nothing has run here yet. Try `strew submit -- hostname`";
    let table =
        Table { id: "processes", title: "Executors and drivers", empty, columns: status::RUN_COLUMNS };
    html! { h1 { "Logs" } @if processes.is_array() { (table.render(items(processes), request)) } (render(log, request)) }
}
