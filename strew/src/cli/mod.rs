//! Parses the command line, runs one command, and turns its result into an exit code.

mod args;
mod commands;
mod etcd;
mod mirror;
mod output;
mod progress;
mod tracker;
mod units;
mod variables;
mod web;

use std::{process::ExitCode, time::Duration};

use anyhow::{Context, Result};
use clap::{CommandFactory, FromArgMatches};
use strew_client::internal::Variables;
use strew_deploy::runner::keeper;
use strew_protocol::threads;
use tokio::signal::unix::{SignalKind, signal};
use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::fmt::writer::{BoxMakeWriter, MakeWriterExt};

pub use self::commands::{deploy::apps::worker_json, history::entry_json};
use self::{
    args::{Cli, Command},
    web::Web,
};
use crate::tabs::OwnLog;

/// Lines that wait for a tracker's log. More are dropped.
const LOG_LINES_MAX: usize = 16_384;

/// How a command that ran to its end went.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Outcome {
    Done = 0,
    Failed = 1,
    Partial = 3,
}

impl Outcome {
    pub fn of(done: usize, all: usize) -> Self {
        match done {
            0 => Self::Failed,
            _ if done < all => Self::Partial,
            _ => Self::Done,
        }
    }
}

/// An error in how the command was called.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

pub fn main(started: Box<dyn FnOnce(strew_ui::Ui) + Send>) -> ExitCode {
    if std::env::args_os().next().is_some_and(|name| name == keeper::NAME) {
        return ExitCode::from(u8::from(keeper::main().is_err()));
    }
    let (cli, settings) = match variables::load()
        .and_then(configure_threads)
        .map(|variables| variables::apply(Cli::command(), Some(&variables)))
    {
        Ok(mut command) => {
            let matches = command
                .try_get_matches_from_mut(std::env::args_os())
                .unwrap_or_else(|error| exit_with(&error));
            (
                Cli::from_arg_matches(&matches).unwrap_or_else(|error| exit_with(&error)),
                web::settings(&command, &matches),
            )
        }
        Err(error) => return fail(&error, asks_for_json()),
    };
    let (log, queue) = start_logging(&cli);
    let json = cli.json;
    let result = run(cli, Web { started, settings, log });
    drop(queue);
    if let Some(error) = output::write_error() {
        output::note(&format!("error: cannot write to standard output: {error}"));
    }
    match result {
        Ok(Outcome::Done) if output::write_error().is_some() => ExitCode::from(Outcome::Failed as u8),
        Ok(outcome) => ExitCode::from(outcome as u8),
        Err(error) => fail(&error, json),
    }
}

/// For errors that come before the flags have been parsed.
fn asks_for_json() -> bool {
    std::env::args_os().take_while(|arg| arg != "--").any(|arg| arg == "--json")
}

/// Help and the version arrive as errors too.
fn exit_with(error: &clap::Error) -> ! {
    if error.use_stderr() && asks_for_json() {
        let text = error.render().to_string();
        let cause = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
        output::json(&serde_json::json!({ "error": Vec::from_iter(cause.split_whitespace()).join(" ") }));
    }
    error.exit()
}

fn configure_threads(variables: Variables) -> Result<Variables> {
    if let Some(count) = variables.get(&[threads::VARIABLE]) {
        threads::configure(&count.to_string_lossy()).map_err(|error| Usage(error.0))?;
    }
    Ok(variables)
}

/// Dropping the guard writes out the lines that are still queued.
fn start_logging(cli: &Cli) -> (OwnLog, Option<WorkerGuard>) {
    let daemon = match &cli.command {
        Command::Tracker(tracker) | Command::Master(args::Master { tracker, .. }) => Some(&tracker.web),
        Command::Peer(peer) => Some(&peer.web),
        Command::Worker(worker) => Some(&worker.peer.web),
        _ => None,
    };
    let level = cli.log.unwrap_or(if daemon.is_some() { LevelFilter::INFO } else { LevelFilter::WARN });
    let log = OwnLog::default();
    let kept = log.clone();
    // A log on a full disk must not end the process.
    let logger =
        tracing_subscriber::fmt().log_internal_errors(false).with_max_level(level).with_target(false);
    // A tracker must go on answering when its disk hangs, and its log may be on that disk.
    let is_tracker = matches!(cli.command, Command::Tracker(_) | Command::Master(_));
    let (stderr, queue) = if is_tracker {
        let (writer, guard) =
            NonBlockingBuilder::default().buffered_lines_limit(LOG_LINES_MAX).finish(std::io::stderr());
        (BoxMakeWriter::new(writer), Some(guard))
    } else {
        (BoxMakeWriter::new(std::io::stderr), None)
    };
    let logger = logger.with_writer(stderr.and(move || kept.clone()));
    // A program that embeds the command may have its own logger.
    let _ = match daemon.is_some_and(|flags| flags.log_format == "json") {
        true => logger.json().flatten_event(true).try_init(),
        false => logger.try_init(),
    };
    (log, queue)
}

fn run(Cli { command, json, .. }: Cli, web: Web) -> Result<Outcome> {
    // The demo runs many peers on the threads that one would have for itself.
    let workers = if matches!(command, Command::Demo(_)) { threads::count() } else { threads::for_network() };
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(workers)
        .enable_all()
        .max_blocking_threads(threads::for_disks())
        .build();
    let runtime = runtime.context("cannot start threads")?;
    let result = runtime.block_on(async {
        match command {
            Command::Demo(args) => commands::demo::run(args, json, web).await,
            Command::Init(args) => commands::daemons::init(&args, json),
            Command::Key(command) => commands::keys::run(command, json).await,
            Command::Tracker(args) => commands::daemons::tracker(args, None, web).await,
            Command::Master(args) => {
                commands::daemons::tracker(args.tracker, Some(args.worker_timeout), web).await
            }
            Command::Worker(args) => commands::daemons::worker(*args, web).await,
            Command::Deploy(command) => commands::deploy::run(command, json).await,
            Command::Peer(args) => commands::daemons::peer(args, web).await,
            Command::Peers(args) => commands::peers::run(args, json).await,
            Command::Send(args) => commands::send::run(args, json).await,
            Command::Get(args) => commands::get::run(args, json).await,
            Command::Watch(args) => commands::watch::run(args, json).await,
            Command::Doctor(args) => commands::doctor::run(args, json).await,
            Command::Completions { shell } => commands::manual::completions(shell),
            Command::Man { dir } => commands::manual::man(&dir),
            Command::SshGuest(flags) => commands::send::remote::run_guest(false, flags).await,
            Command::SlurmGuest(flags) => commands::send::remote::run_guest(true, flags).await,
            Command::Ls(args) => commands::ls::run(args, json).await,
            Command::Switch(args) => commands::errands::switch(args, json).await,
            Command::Rm(args) => commands::errands::rm(args, json).await,
            Command::Verify(args) => commands::errands::verify(args, json).await,
            Command::Sim(args) => commands::sim::run(*args, json),
            Command::Status(args) => commands::status::run(args, json).await,
            Command::History(args) => commands::history::run(args, json).await,
            Command::Cancel(args) => commands::controls::cancel(args, json).await,
            Command::Limit(args) => commands::controls::limit(args, json).await,
            Command::Forget(args) => commands::controls::forget(args, json).await,
            Command::Backup(args) => commands::backup::run(args, json).await,
            Command::Values(args) => commands::values::run(args, json).await,
        }
    });
    // A thread may be stuck in a read that will never return.
    runtime.shutdown_background();
    result
}

fn fail(error: &anyhow::Error, json: bool) -> ExitCode {
    output::note(&format!("error: {error:#}"));
    if json {
        output::json(&serde_json::json!({ "error": format!("{error:#}") }));
    }
    let is_usage = error
        .downcast_ref()
        .is_some_and(|error: &strew_client::Error| error.kind() == strew_client::ErrorKind::Usage);
    ExitCode::from(if is_usage || error.is::<Usage>() { 2 } else { Outcome::Failed as u8 })
}

/// Ends at Ctrl-C, at SIGTERM or after `timeout`, and says which. Signals count from this call.
pub fn stop_signal(timeout: Option<Duration>) -> Result<impl Future<Output = String>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => "interrupted".into(),
            _ = terminate.recv() => "terminated".into(),
            () = tokio::time::sleep(timeout.unwrap_or_default()), if timeout.is_some() => {
                format!("timed out after {}", humantime::format_duration(timeout.unwrap_or_default()))
            }
        }
    })
}
