//! `submit`: sends the bundle if no node has it, hands the request over, and follows the application.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail};
use futures_util::FutureExt;
use strew_deploy::{
    app::{Bundle, EXECUTORS_MAX, Need, Options, Program, Request, Resources},
    messages::{Answer, AppInfo, Ask},
};
use strew_peer::{
    ingest::{Filter, Pattern},
    origin::{self, WalkOptions},
};
use strew_protocol::{
    control::{Change, TargetState},
    dest::Dest,
    keys::Role,
    selector::Selector,
    signing,
    spec::Strategy,
};

use super::{
    apps, attached, collect,
    master::{Master, unexpected},
    print_error,
};
use crate::cli::{Outcome, Usage, args, commands::send, output, stop_signal, units};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// What each executor runs, without a shell
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<String>,
    /// A directory or a file to ship. The processes start in a copy of it
    #[arg(long, value_name = "PATH")]
    files: Option<PathBuf>,
    /// Leave out of --files what matches, as in .gitignore
    #[arg(long, value_name = "GLOB", requires = "files")]
    exclude: Vec<Pattern>,
    /// For lists [default: the command]
    #[arg(long)]
    name: Option<String>,
    /// The workers that may run it
    #[arg(long, value_name = "SELECTOR", default_value = "all", value_parser = args::parse_selector)]
    to: Selector,
    #[command(flatten)]
    except: args::Except,
    /// Start only on nodes that hold this dest, which fetch it first; its path is in $STREW_NEEDS_DEST. Repeat it for more
    #[arg(long, value_name = "DEST")]
    needs: Vec<Dest>,
    /// Bring what each rank wrote in $STREW_APP_OUTPUT to DIR/rank-N/, also if it fails
    #[arg(long, value_name = "DIR", conflicts_with = "detach")]
    collect: Option<PathBuf>,
    /// How many processes run the command
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=i64::from(EXECUTORS_MAX)))]
    executors: u32,
    /// The cores of each
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    executor_cores: u32,
    /// The memory of each, as in 4G [default: none is booked, and there is no limit]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_memory)]
    executor_memory: Option<u64>,
    /// The GPUs of each
    #[arg(long, value_name = "N", default_value_t = 0)]
    executor_gpus: u32,
    /// A variable for every process; repeat it for more
    #[arg(long, value_name = "K=V", value_parser = parse_variable)]
    env: Vec<(String, String)>,
    /// Fill one worker before the next
    #[arg(long)]
    pack: bool,
    /// Start all ranks or none, restart them together, and set torch.distributed's variables
    #[arg(long)]
    gang: bool,
    /// As --gang, with torchrun's variables; each rank sees all of the gang's GPUs on its node, and LOCAL_RANK names its own
    #[arg(long)]
    torchrun: bool,
    /// How often a rank that fails is started again
    #[arg(long, value_name = "N", default_value_t = 3)]
    retries: u32,
    /// A program that starts first, and whose end is the application's. It is split as by a shell
    #[arg(long, value_name = "COMMAND")]
    driver: Option<String>,
    /// The driver's cores
    #[arg(long, value_name = "N", default_value_t = 1, requires = "driver", value_parser = clap::value_parser!(u32).range(1..))]
    driver_cores: u32,
    /// The driver's memory [default: none is booked, and there is no limit]
    #[arg(long, value_name = "SIZE", requires = "driver", value_parser = units::parse_memory)]
    driver_memory: Option<u64>,
    /// Start the driver again if it fails, and its executors with it
    #[arg(long, requires = "driver")]
    supervise: bool,
    /// Print the id, and return once the master has stored the application
    #[arg(long)]
    detach: bool,
    /// Give up after this long, and kill the application
    #[arg(long, value_name = "TIME", value_parser = units::parse_time)]
    timeout: Option<Duration>,
    #[command(flatten)]
    cluster: args::Cluster,
}

fn parse_variable(text: &str) -> Result<(String, String)> {
    let (name, value) =
        text.split_once('=').filter(|(name, _)| !name.is_empty()).context("write NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

pub async fn run(args: Args, json: bool) -> Result<Outcome> {
    let (request, cluster) = (args.request()?, args.cluster.load()?);
    cluster.0.require(&[Role::Admin], "submit")?;
    if let Some(folder) = &args.collect {
        collect::prepare_folder(folder)?;
    }
    if args.gang && !args.torchrun && args.executor_gpus > 0 {
        output::note(
            "tip: with --gang, each rank sees only its own GPUs; a script that takes device LOCAL_RANK needs --torchrun",
        );
    }
    let mut master = Master::new(cluster)?;
    let result = submit(&args, request, &mut master, json).await;
    master.close().await;
    result
}

async fn submit(args: &Args, request: Request, master: &mut Master, json: bool) -> Result<Outcome> {
    let stop = stop_signal(args.timeout)?.shared();
    let app = match hand_over(args, request, master, stop.clone()).await {
        Ok(app) => app,
        Err(error) if error.is::<Usage>() => return Err(error),
        Err(error) => return Ok(print_error(&error, json, stop).await),
    };
    if !args.detach {
        return Ok(attached::run(master, app, args.collect.as_deref(), stop, json).await);
    }
    if json {
        output::json(&apps::to_json(&app))
    } else {
        output::line(&app.id.to_string())
    }
    Ok(Outcome::Done)
}

/// Returns the application if the master has accepted it, even after `stop`, so that it is not left running.
async fn hand_over(
    args: &Args,
    mut request: Request,
    master: &mut Master,
    stop: impl Future<Output = String> + Clone,
) -> Result<AppInfo> {
    tokio::select! {
        biased;
        why = stop.clone() => bail!("{why}; nothing has been submitted"),
        prepared = prepare(args, &mut request, master) => prepared?,
    }
    let why = tokio::select! {
        biased;
        app = master.ask_about(Ask::Submit(request.into())) => return app,
        why = stop => why,
    };
    let unsure = || format!("{why}; it may have been submitted, so check with `strew apps`");
    let again = stop_signal(None)?;
    let answer = tokio::select! {
        answer = master.pending_answer() => answer.with_context(unsure)?,
        _ = again => bail!(unsure()),
    };
    let Some(Answer::App(app)) = answer else { bail!("{why}; nothing has been submitted") };
    Ok(*app)
}

/// Leaves the bundle on at least one node.
async fn prepare(args: &Args, request: &mut Request, master: &mut Master) -> Result<()> {
    let Some(path) = &args.files else { return Ok(()) };
    let found = path.metadata().with_context(|| format!("cannot read {}", path.display()))?;
    if !found.is_dir() && !found.is_file() {
        bail!("{} is neither a file nor a directory", path.display());
    }
    let options = WalkOptions { filter: Filter::new(&[], &args.exclude)?, ..WalkOptions::default() };
    let hash = {
        let path = path.clone();
        let options = options.clone();
        move || origin::id_of(&path, &options)
    };
    let id = tokio::task::spawn_blocking(hash).await??;
    let file_name = path.file_name().filter(|_| found.is_file()).map(|name| name.to_string_lossy().into());
    let mode = std::os::unix::fs::MetadataExt::mode(&found) & 0o777;
    request.bundle = Some(Bundle { id, file: file_name.map(|name| (name, mode)) });
    let Answer::SendTo(names) = master.ask(Ask::Prepare(request.clone().into())).await? else {
        return Err(unexpected());
    };
    if names.is_empty() {
        return Ok(());
    }
    let (input, (key, trackers)) = (send::open_path(path, options).await?, args.cluster.load()?);
    let selector = Selector::of_names(names);
    let change = Change { once: true, ..Change::new(Dest::bundle(id), selector) };
    let config = origin::Config {
        stall_timeout: None,
        message: None,
        key,
        trackers,
        zone: args.cluster.zone.clone(),
        change,
        plan: input.plan(Strategy::Swarm),
    };
    let report = send::send(config, input, None).await?;
    let state = &report.state;
    report.print_failures("warning");
    let holders = state.targets.iter().filter(|(_, target)| target.state == TargetState::Delivered).count();
    if holders == 0 {
        bail!("no worker has taken the bundle, so nothing has been submitted");
    }
    if state.seal.is_none_or(|seal| seal.id != id) {
        bail!(
            "{} changed while it was being sent; submit it again when nothing writes to it",
            path.display()
        );
    }
    master.notes.note(&format!(
        "Sent {} to {} in {}.",
        units::size(state.read_bytes),
        units::count(holders, "worker"),
        units::time(state.seconds)
    ));
    master.notes.flush().await;
    Ok(())
}

impl Args {
    fn request(&self) -> Result<Request, Usage> {
        let split = |line: &String| {
            shlex::split(line)
                .filter(|words| !words.is_empty())
                .ok_or_else(|| Usage("--driver is empty, or has an open quote".into()))
        };
        let needs = |cores, memory: Option<u64>, gpus| Resources { cores, memory: memory.unwrap_or(0), gpus };
        let driver = self.driver.as_ref().map(split).transpose()?;
        let request = Request {
            token: u64::from_le_bytes(signing::random()),
            name: self.name.clone().unwrap_or_else(|| self.command.join(" ").chars().take(40).collect()),
            bundle: None,
            executor: Program {
                command: self.command.clone(),
                needs: needs(self.executor_cores, self.executor_memory, self.executor_gpus),
            },
            executors: self.executors,
            driver: driver
                .map(|command| Program { command, needs: needs(self.driver_cores, self.driver_memory, 0) }),
            env: self.env.clone(),
            selector: self.except.apply(&self.to)?,
            pack: self.pack,
            gang: self.gang || self.torchrun,
            retries: self.retries,
            supervise: self.supervise,
            options: Options {
                needs: self.needs.iter().map(|dest| Need { dest: dest.clone(), content: None }).collect(),
                collects: self.collect.is_some(),
                torchrun: self.torchrun,
            },
        };
        request.check().map(|()| request).map_err(|error| Usage(error.0))
    }
}
