//! `/logs`: the daemon's own, and those of applications.

mod download;
mod source;
mod text;

use maud::{Markup, html};
use serde::{Serialize, Serializer, ser::Error};
use serde_json::{Value, json};
use strew_deploy::{
    app::RunState,
    messages::{LOG_BYTES_MAX, Stream},
};
use strew_protocol::{lock, units};
use strew_ui::{Problem, Request, Tab, server};

pub use self::source::OwnLog;
use self::source::{Slice, Source, Writer};
use super::{
    Subject,
    parts::{self, items},
    status,
    table::Table,
    with,
};

const PAGE_BYTES: usize = 100 << 10;

/// The part of a log that a page asks for.
#[derive(Clone, Copy)]
struct Window {
    /// Without one, it is the log's end.
    offset: Option<u64>,
    length: usize,
    /// It was chosen by where it ends, so it may start in the middle of a line.
    is_backwards: bool,
}

struct Excerpt {
    title: String,
    /// Of its HTML page.
    path: String,
    window: Window,
    /// `None` while the worker is out of reach.
    slice: Option<Slice>,
    writer: Option<Writer>,
}

#[derive(Serialize)]
struct Index {
    log: Excerpt,
    processes: Value,
}

pub fn tab(subject: &Subject, log: OwnLog) -> Tab {
    let own_text = |log, request| download::open(Source::Own(log), request);
    let run_text = |subject, request| async move {
        let (source, _) = Source::find(&subject, &request).await?;
        download::open(source, request).await
    };
    let tab = Tab::new("logs", "Logs")
        .page("", with(&(subject.clone(), log.clone()), load_index), render_index)
        .page("{app}/{run}/{stream}", with(subject, load_run), render_run);
    let tab = server::with_stream(tab, "text", with(&log, own_text));
    server::with_stream(tab, "{app}/{run}/{stream}/text", with(subject, run_text))
}

/// For a row with `app` and `run`.
pub fn links(row: &Value) -> Markup {
    html! { @for stream in Stream::BOTH {
        a href={ "logs/" (parts::text(&row["app"])) "/" (parts::text(&row["run"])) "/" (stream.name()) } { (stream.name()) } " "
    } }
}

fn number(request: &Request, name: &str) -> Result<Option<u64>, Problem> {
    let number = request.get(name).map(str::parse).transpose();
    number.map_err(|_| Problem::bad_request(format!("{name} is a number of bytes.")))
}

impl Window {
    fn of(request: &Request) -> Result<Self, Problem> {
        let length = number(request, "length")?.unwrap_or(PAGE_BYTES as u64).clamp(1, LOG_BYTES_MAX.into());
        let offset = number(request, "offset")?;
        let is_backwards = offset.is_none() || request.get("back").is_some();
        Ok(Self { offset, length: length as usize, is_backwards })
    }
}

/// The JSON has the bytes as they were asked for. Without them it is an error, which is served with status 503.
impl Serialize for Excerpt {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let slice = self.slice.as_ref().ok_or_else(|| S::Error::custom(download::OUT_OF_REACH))?;
        let object = json!({
            "title": self.title,
            "start": slice.start,
            "end": slice.end(),
            "first_kept": slice.first_kept,
            "total": slice.total,
            "text": String::from_utf8_lossy(&slice.bytes),
        });
        object.serialize(serializer)
    }
}

async fn load_index((subject, log): (Subject, OwnLog), request: Request) -> Result<Index, Problem> {
    let processes =
        json!(subject.board.map(|board| lock(&board).runs.iter().map(status::run_row).collect::<Value>()));
    let window = Window::of(&request)?;
    let slice = Some(log.read(window.offset, window.length));
    let log = Excerpt { title: "This daemon".into(), path: "logs".into(), window, slice, writer: None };
    Ok(Index { log, processes })
}

fn render_index(Index { log, processes }: &Index, request: &Request) -> Markup {
    let table = Table {
        id: "processes",
        title: "Executors and drivers",
        empty: "Nothing has run here yet. Try `strew submit -- hostname`",
        columns: status::RUN_COLUMNS,
        key: &["app", "run"],
    };
    html! { h1 { "Logs" } @if processes.is_array() { (table.render(items(processes), request)) } (render(log)) }
}

async fn load_run(subject: Subject, request: Request) -> Result<Excerpt, Problem> {
    let window = Window::of(&request)?;
    let (source, writer) = Source::find(&subject, &request).await?;
    let Writer { run, stream, .. } = writer;
    Ok(Excerpt {
        title: format!("{} of {}, attempt {}, in {}", stream.name(), run.part, run.attempt, run.app),
        path: format!("logs/{}/{}/{}", run.app, run.folder(), stream.name()),
        window,
        slice: match writer.silent {
            Some(_) => None,
            None => source.read(window.offset, window.length).await?,
        },
        writer: Some(writer),
    })
}

fn render_run(log: &Excerpt, _: &Request) -> Markup {
    let Writer { run, app_name, state, worker, silent, .. } =
        log.writer.as_ref().expect("a run has written it");
    let status =
        silent.filter(|_| state.is_active()).map_or(state.name(run.part).into(), |silent| silent.state());
    html! {
        h1 { (app_name) " " span.muted { (run.part) " on " (worker) } " " (parts::badge(&status)) }
        ul.reasons #remark {
            @if let Some(cause) = state.cause() { li.bad { (cause) } }
            @if log.slice.is_none() {
                li.slow { "The log is on " (worker) ", which " @match silent {
                    Some(silent) => { "is " (silent.remark()) },
                    None => "does not give it",
                } "." }
            }
        }
        (render(log))
    }
}

/// An open page scrolls with a log that `data-follows`, and does not load again at all with `data-still`. With
/// `data-keeps`, it goes on showing the text that it has.
fn render(log: &Excerpt) -> Markup {
    let Some(slice) = &log.slice else {
        return html! { section.card data-id="log" data-log data-keeps { h2 { (log.title) } pre.log {} } };
    };
    let Window { offset, length, is_backwards } = log.window;
    let is_start_cut = is_backwards && slice.start > slice.first_kept;
    let is_end_cut = slice.end() < slice.total && slice.bytes.len() == length;
    let shown = text::whole_part(&slice.bytes, is_start_cut, is_end_cut && !is_backwards);
    let start = slice.start.saturating_add(shown.start as u64);
    let end = slice.start.saturating_add(shown.end as u64);
    let earlier = start.saturating_sub(PAGE_BYTES as u64).max(slice.first_kept);
    let has_gap_before = offset.is_some_and(|offset| slice.start > offset.max(slice.first_kept));
    let has_gap_after = slice.end() < slice.total && !is_end_cut;
    let is_all_gone = slice.total > 0 && slice.first_kept == slice.total;
    html! { section.card data-id="log" data-log data-follows[offset.is_none()] data-still[offset.is_some()] {
        div.head {
            h2 { (log.title) }
            @if !slice.is_missing { span.pager {
                span.muted { "Bytes " (start) " to " (end) " of " (units::size(slice.total)) }
                @if slice.start > slice.first_kept {
                    a href={ (log.path) "?offset=" (slice.first_kept) } { "First" }
                    a href={ (log.path) "?offset=" (earlier) "&length=" (start - earlier) "&back=1" } { "Earlier" }
                }
                @if slice.end() < slice.total { a href={ (log.path) "?offset=" (end) } { "Later" } }
                @if offset.is_some() { a href=(log.path) { "Follow" } }
                a href={ (log.path) "/text" } download={ (log.path.trim_start_matches("logs/").replace('/', "-")) ".txt" } { "Download all" }
            } }
        }
        @if slice.total == 0 { p.empty { (why_empty(slice, log.writer.as_ref())) } }
        @if has_gap_before || has_gap_after || is_all_gone { p.muted { "Output is missing here, as the work disk was full or failing." } }
        @if slice.start == slice.first_kept && (1..slice.total).contains(&slice.start) { p.muted { "What came before this has been rolled away." } }
        // A browser drops the first line break.
        pre.log tabindex="0" { "\n" (text::readable(&slice.bytes[shown])) }
        p.hint { "It stands still while you read. To follow it, scroll to its end and select nothing." }
    } }
}

fn why_empty(slice: &Slice, writer: Option<&Writer>) -> &'static str {
    match writer.map(|writer| &writer.state) {
        Some(RunState::Launching) => "The process has not started yet.",
        Some(RunState::Error(_)) => "The process could not be started.",
        _ if slice.is_missing => {
            "This log has been removed from its worker, as all are after --app-data-ttl."
        }
        Some(state) if !state.is_active() => "The process has written nothing here.",
        _ => "Nothing has been written yet.",
    }
}
