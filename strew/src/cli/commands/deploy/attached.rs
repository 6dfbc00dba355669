//! The part of `submit` in which an application may be running: it is followed to its end, or killed.
//!
//! Nothing here writes to a stream itself, since the write could block for good.

use std::{collections::BTreeMap, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use strew_deploy::{
    app::{AppState, Part},
    messages::{AppInfo, Ask, Stream},
};
use strew_protocol::name::{self, Name};

use super::{
    apps,
    collect::{self, Collected},
    follower::{Follower, Sink, Step},
    master::{Master, PAUSE},
    print_error,
    printer::{Failure, Printer, READER_TIMEOUT},
};
use crate::cli::{Outcome, stop_signal, units};

/// How long a kill is followed. It exceeds the time in which a master gives up on a silent worker, by default.
const KILL_TIMEOUT: Duration = Duration::from_secs(90);

struct Attached<'a> {
    master: &'a mut Master,
    app: AppInfo,
    follower: Follower,
    has_reported_stdout: bool,
    /// We have given up on the reader of our output.
    is_cut: bool,
}

/// Once `stop` has ended, the application is killed.
pub async fn run(
    master: &mut Master,
    app: AppInfo,
    results_folder: Option<&Path>,
    stop: impl Future<Output = String> + Clone,
    json: bool,
) -> Outcome {
    let mut follower = Follower::new(&app, None, true, if json { Sink::Stderr } else { Sink::Alike });
    follower.printer.note(&format!("Submitted {}.", app.id));
    master.is_patient = true;
    let mut attached = Attached { master, app, follower, has_reported_stdout: false, is_cut: false };
    let ended = tokio::select! {
        biased;
        why = stop.clone() => Err(why),
        followed = attached.follow() => Ok(followed),
    };
    let followed = match ended {
        Ok(followed) => followed,
        Err(why) => attached.kill(&why).await,
    };
    let result = match followed {
        Ok(()) => attached.conclude(results_folder, stop.clone(), json).await,
        Err(error) => {
            attached.follower.print_unfinished_lines();
            attached.follower.printer.flush_until(stop.clone()).await;
            Err(error)
        }
    };
    match result {
        Ok(outcome) => outcome,
        Err(error) => print_error(&error, json, stop).await,
    }
}

impl Attached<'_> {
    async fn follow(&mut self) -> Result<()> {
        while self.advance().await? != Step::Done {}
        Ok(())
    }

    async fn advance(&mut self) -> Result<Step> {
        let step = self.follower.advance(self.master, &mut self.app).await?;
        if let Some(failure) = self.follower.printer.failure(Stream::Stdout)
            && !std::mem::replace(&mut self.has_reported_stdout, true)
        {
            let what = match failure {
                Failure::Closed => "warning: stdout has been closed".into(),
                Failure::Error(cause) => format!("error: cannot write to stdout: {cause}"),
            };
            self.follower.printer.note(&format!("{what}; `strew logs {}` has the output", self.app.id));
            return Ok(Step::Open);
        }
        Ok(step)
    }

    /// A second signal ends the wait.
    async fn kill(&mut self, why: &str) -> Result<()> {
        let id = self.app.id.to_string();
        let again = stop_signal(Some(KILL_TIMEOUT))?;
        self.master.notes.note(&format!("{why}; killing {id}"));
        self.master.is_patient = false;
        let kill = async {
            self.master.ask(Ask::Kill(id.clone())).await?;
            let mut time_left = READER_TIMEOUT;
            loop {
                match self.advance().await? {
                    Step::Done => return Ok(()),
                    Step::Blocked if self.app.is_over() && time_left.is_zero() => {
                        self.is_cut = true;
                        return Ok(());
                    }
                    Step::Blocked if self.app.is_over() => time_left = time_left.saturating_sub(PAUSE),
                    Step::Blocked | Step::Open => {}
                }
            }
        };
        let killed = tokio::select! {
            killed = kill => killed,
            why = again => Err(anyhow!(why)),
        };
        killed.with_context(|| format!("{id} may still run; check with `strew apps`"))
    }

    /// A signal ends it. The time limit is the application's, and does not, so that one which has timed out still has
    /// its results.
    async fn collect(&mut self, folder: &Path) -> Result<Collected> {
        let stop = stop_signal(None)?;
        let collected = tokio::select! {
            collected = collect::collect(self.master, &self.app, folder) => collected,
            why = stop => Err(anyhow!(why)),
        };
        let AppInfo { id, state, .. } = self.app;
        collected.with_context(|| {
            format!("{id} is {}, and `strew collect {id} DIR` can still bring its results", state.name())
        })
    }

    async fn conclude(
        &mut self,
        results_folder: Option<&Path>,
        stop: impl Future + Clone,
        json: bool,
    ) -> Result<Outcome> {
        let id = self.app.id;
        let collected = match results_folder {
            Some(folder) => Some(self.collect(folder).await?),
            None => None,
        };
        let notes = &mut self.master.notes;
        if self.is_cut {
            notes.note(&format!("warning: the output is not being read; `strew logs {id}` has the rest"));
        } else if self.follower.tails.values().any(|tail| tail.lost_bytes > 0) || self.follower.has_gaps {
            notes.note("warning: some of the output is missing, as said above");
        }
        for line in collected
            .iter()
            .flat_map(|collected| collected.problems().into_iter().chain([collected.summary()]))
        {
            notes.note(&line);
        }
        sum_up(&self.app, notes);
        notes.flush_until(stop.clone()).await;
        if json {
            let mut printer = Printer::new();
            let mut object = apps::to_json(&self.app);
            if let Some(collected) = &collected {
                object["results"] = collected.to_json();
            }
            printer.line(Stream::Stdout, &object.to_string());
            if !printer.flush_until(stop).await {
                return Ok(Outcome::Failed);
            }
            if let Some(Failure::Error(cause)) = printer.failure(Stream::Stdout) {
                bail!("cannot write to stdout: {cause}");
            }
        }
        let is_printed = !self.is_cut && self.follower.check_printed().is_ok();
        if self.app.state != AppState::Finished || !is_printed {
            return Ok(Outcome::Failed);
        }
        Ok(collected.map_or(Outcome::Done, |collected| collected.outcome()))
    }
}

/// One line for each cause, with the parts and the nodes that it struck.
fn sum_up(app: &AppInfo, notes: &mut Printer) {
    let mut causes = BTreeMap::<_, (Vec<Name>, Vec<&Name>)>::new();
    for (run, cause) in app.runs.iter().filter_map(|run| Some((run, run.state.cause()?))) {
        let (parts, workers) = causes.entry(cause).or_default();
        parts.extend(
            if let Part::Rank(rank) = run.id.part { format!("rank{rank}") } else { "driver".into() }.parse(),
        );
        workers.push(&run.worker);
    }
    let kind = if app.state == AppState::Failed { "error" } else { "warning" };
    for (cause, (parts, workers)) in &causes {
        notes.note(&format!(
            "{kind}: {} on {}: {cause}",
            name::fold(parts).replace("rank", "rank "),
            name::fold(workers.iter().copied())
        ));
    }
    let cause =
        app.remark.as_ref().filter(|_| causes.is_empty()).map(|why| format!(": {why}")).unwrap_or_default();
    notes.note(&format!("{} is {} after {}{cause}.", app.id, app.state.name(), units::time(app.seconds)));
}
