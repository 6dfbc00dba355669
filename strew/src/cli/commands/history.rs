//! `history`.

use anyhow::Result;
use serde::Serialize;
use strew_client::internal::Conversation;
use strew_protocol::{
    control::{Order, Report},
    dest::Dest,
    history::{Annotation, Entry},
    printable,
};

use crate::cli::{Outcome, args, output, units};

/// Without `--last`, people get this many, and JSON has all.
const SHOWN_BY_DEFAULT: u64 = 50;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Only the last N entries [default: 50, or with --json all]
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    last: Option<u64>,
    #[command(flatten)]
    list: args::List,
}

/// It borrows, since there may be a hundred thousand.
#[derive(Serialize)]
pub struct Object<'a> {
    number: u64,
    time: String,
    command: &'static str,
    dest: Option<&'a Dest>,
    version: Option<u64>,
    subject: Option<&'a str>,
    holder: Option<&'a str>,
    key: Option<String>,
    from: Option<std::net::SocketAddr>,
    to: Option<&'a str>,
    source: Option<&'a str>,
    commit: Option<&'a str>,
    message: Option<&'a str>,
    result: &'static str,
    remark: &'a str,
}

pub async fn run(Args { last, list }: Args, json: bool) -> Result<Outcome> {
    let count = last.unwrap_or(if json { u64::MAX } else { SHOWN_BY_DEFAULT });
    let (entries, has_older) =
        list.reach.converse(async |tracker| fetch(tracker, &list.dest, count).await).await?;
    if json {
        output::line(&serde_json::to_string(&Vec::from_iter(entries.iter().map(entry_json)))?);
    } else if entries.is_empty() {
        output::line(&list.dest.map_or("Nothing has been changed yet.".into(), |dest| {
            format!("The history has nothing at or under {dest}.")
        }));
    } else {
        if has_older && last.is_none() {
            output::note(&format!("These are the last {count} entries; --last N shows more."));
        }
        output::line(&Vec::from_iter(entries.iter().map(paragraph)).join("\n"));
    }
    Ok(Outcome::Done)
}

/// Returns the last entries, the oldest first, and whether there are older ones.
async fn fetch(tracker: &mut Conversation, under: &Option<Dest>, count: u64) -> Result<(Vec<Entry>, bool)> {
    let mut all = Vec::<Entry>::new();
    loop {
        let before = all.last().map_or(u64::MAX, |entry| entry.number);
        let question = Report::History { under: under.clone(), before, count_max: count - all.len() as u64 };
        let read = |order| {
            if let Order::History { entries, has_older } = order { Some((entries, has_older)) } else { None }
        };
        let (page, has_older) = tracker.ask(&[question], read).await?;
        all.extend(page);
        if !has_older || all.len() as u64 >= count {
            all.reverse();
            return Ok((all, has_older));
        }
    }
}

pub fn entry_json(Entry { number, unix_seconds, author, event, verdict, remark }: &Entry) -> Object<'_> {
    Object {
        number: *number,
        time: units::date(*unix_seconds),
        command: event.command.name(),
        dest: event.dest.as_ref(),
        version: event.version,
        subject: event.subject.as_deref(),
        holder: author.holder.as_deref(),
        key: author.key.map(|key| key.to_string()),
        from: author.address,
        to: event.selector.as_deref(),
        source: event.annotation.source.as_deref(),
        commit: event.annotation.commit.as_deref(),
        message: event.annotation.message.as_deref(),
        result: verdict.name(),
        remark,
    }
}

fn paragraph(Entry { unix_seconds, author, event, verdict, remark, .. }: &Entry) -> String {
    let Annotation { message, source, commit } = &event.annotation;
    let separator = if remark.is_empty() { "" } else { ", " };
    let details = [
        ("by", &Some(author.to_string())),
        ("nodes", &event.selector),
        ("source", source),
        ("commit", commit),
        ("message", message),
        ("result", &Some(format!("{}{separator}{remark}", verdict.name()))),
    ];
    let mut text = format!("{}  {}", units::date(*unix_seconds), printable(event.to_string()));
    for (name, detail) in details {
        if let Some(detail) = detail {
            text += &format!("\n  {name:8} {}", printable(detail));
        }
    }
    text
}
