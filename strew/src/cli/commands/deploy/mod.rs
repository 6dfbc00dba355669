//! The commands that speak to a master.

pub mod apps;
mod attached;
mod collect;
mod follower;
mod logs;
mod master;
mod printer;
mod submit;
mod tail;

use std::path::PathBuf;

use anyhow::Result;
use strew_deploy::{app::Part, messages::Stream};
use strew_protocol::selector::Selector;

use self::{master::Master, printer::Printer};
use crate::cli::{
    Outcome,
    args::{self, Reach},
    stop_signal,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Ship a program through the swarm, and run it on the workers
    Submit(Box<submit::Args>),
    /// List the applications, or the processes of one
    Apps {
        /// An application's id, or the number at its end
        app: Option<String>,
        #[command(flatten)]
        reach: Reach,
    },
    /// Print an application's output
    Logs {
        /// An application's id, or the number at its end
        app: String,
        /// Only this executor's
        #[arg(long, value_name = "N", conflicts_with = "driver")]
        rank: Option<u32>,
        /// Only the driver's
        #[arg(long)]
        driver: bool,
        /// Go on until the application has ended
        #[arg(short, long)]
        follow: bool,
        #[command(flatten)]
        reach: Reach,
    },
    /// Bring what an application that has ended wrote in $STREW_APP_OUTPUT to DIR/rank-N/
    Collect {
        /// An application's id, or the number at its end
        app: String,
        /// The folder to write in. Ranks that are there already are skipped
        dir: PathBuf,
        #[command(flatten)]
        reach: Reach,
    },
    /// End an application, and wait until its processes are gone
    Kill {
        /// An application's id, or the number at its end
        app: String,
        #[command(flatten)]
        reach: Reach,
    },
    /// List the workers
    Workers {
        /// Wait until this many are alive
        #[arg(long, value_name = "N")]
        wait: Option<usize>,
        #[command(flatten)]
        reach: Reach,
    },
    /// Place nothing new on the selected workers, and let their programs end
    Drain {
        /// `all`, or a comma list of names, ranges (gpu[01-64]) and labels (pool=gpu), or @FILE
        #[arg(value_parser = args::parse_selector)]
        selector: Selector,
        #[command(flatten)]
        except: args::Except,
        /// Use them again
        #[arg(long)]
        undo: bool,
        #[command(flatten)]
        reach: Reach,
    },
}

pub async fn run(command: Command, json: bool) -> Result<Outcome> {
    match command {
        Command::Submit(args) => submit::run(*args, json).await,
        Command::Apps { app: None, reach } => reach.with(async |master| apps::list(master, json).await).await,
        Command::Apps { app: Some(app), reach } => {
            reach.with(async |master| apps::show(master, &app, json).await).await
        }
        Command::Logs { app, rank, driver, follow, reach } => {
            let part = rank.map(Part::Rank).or(driver.then_some(Part::Driver));
            let query = logs::Query { app, part, follows: follow, timeout: reach.timeout };
            let mut master = Master::new(reach.cluster.load()?)?;
            let result = logs::run(&mut master, query, json).await;
            master.close().await;
            result
        }
        Command::Collect { app, dir, reach } => {
            reach.with(async |master| collect::run(master, app, &dir, json).await).await
        }
        Command::Kill { app, reach } => reach.with(async |master| apps::kill(master, app, json).await).await,
        Command::Workers { wait, reach } => {
            reach.with(async |master| apps::workers(master, wait, json).await).await
        }
        Command::Drain { selector, except, undo, reach } => {
            let selector = except.apply(&selector)?;
            reach.with(async |master| apps::drain(master, selector, !undo, json).await).await
        }
    }
}

impl Reach {
    async fn with(self, work: impl AsyncFnOnce(&mut Master) -> Result<Outcome>) -> Result<Outcome> {
        let (mut master, stop) = (Master::new(self.cluster.load()?)?, stop_signal(self.timeout)?);
        let result = tokio::select! {
            result = work(&mut master) => result,
            why = stop => Err(anyhow::anyhow!(why)),
        };
        master.close().await;
        result
    }
}

/// Prints an error as other commands do, but gives up on a reader that is not reading, once `stop` has ended.
async fn print_error(error: &anyhow::Error, json: bool, stop: impl Future + Clone) -> Outcome {
    let mut stderr = Printer::new();
    stderr.note(&format!("error: {error:#}"));
    stderr.flush_until(stop.clone()).await;
    if json {
        let mut stdout = Printer::new();
        stdout.line(Stream::Stdout, &serde_json::json!({ "error": format!("{error:#}") }).to_string());
        stdout.flush_until(stop).await;
    }
    Outcome::Failed
}
