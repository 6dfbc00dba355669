//! `logs`.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use futures_util::FutureExt;
use serde_json::{Value, json};
use strew_deploy::{
    app::{Part, RunId},
    messages::{AppInfo, Ask, Stream},
};

use super::{
    apps,
    follower::{Follower, Sink, Step},
    master::Master,
    print_error,
    tail::Tail,
};
use crate::cli::{Outcome, stop_signal};

pub struct Query {
    pub app: String,
    pub part: Option<Part>,
    pub follows: bool,
    pub timeout: Option<Duration>,
}

pub async fn run(master: &mut Master, query: Query, json: bool) -> Result<Outcome> {
    let stop = stop_signal(query.timeout)?.shared();
    let found = tokio::select! {
        found = find(master, &query) => found,
        why = stop.clone() => Err(anyhow!(why)),
    };
    let mut app = match found {
        Ok(app) => app,
        Err(error) => return Ok(print_error(&error, json, stop).await),
    };
    master.is_patient = query.follows;
    let sink = if json { Sink::Memory } else { Sink::Alike };
    let mut follower = Follower::new(&app, query.part, query.follows, sink);
    let printed = tokio::select! {
        printed = print(&mut follower, master, &mut app, json) => printed,
        why = stop.clone() => Err(anyhow!(why)),
    };
    if let Err(error) = printed {
        follower.print_unfinished_lines();
        follower.printer.flush_until(stop.clone()).await;
        return Ok(print_error(&error, json, stop).await);
    }
    Ok(if follower.has_gaps { Outcome::Partial } else { Outcome::Done })
}

async fn find(master: &mut Master, query: &Query) -> Result<AppInfo> {
    let app = master.ask_about(Ask::App { app: query.app.clone(), known: None }).await?;
    match query.part {
        Some(Part::Driver) if app.driver.is_none() => bail!("{} has no driver", app.id),
        Some(Part::Rank(rank)) if rank >= app.executors => {
            bail!("{} has the ranks 0 to {}", app.id, app.executors - 1)
        }
        _ => Ok(app),
    }
}

async fn print(follower: &mut Follower, master: &mut Master, app: &mut AppInfo, json: bool) -> Result<()> {
    while follower.printer.failure(Stream::Stdout).is_none()
        && follower.advance(master, app).await? != Step::Done
    {}
    if json {
        let logs = follower.tails.iter().map(|(&(run, stream), tail)| to_json(run, stream, tail));
        follower.printer.line(Stream::Stdout, &logs.collect::<Value>().to_string());
    }
    follower.printer.flush().await;
    follower.check_printed()
}

fn to_json(run: RunId, stream: Stream, tail: &Tail) -> Value {
    json!({
        "rank": apps::rank(run.part),
        "attempt": run.attempt,
        "stream": stream.name(),
        "text": String::from_utf8_lossy(&tail.unprinted),
        "lost_bytes": tail.lost_bytes,
    })
}
