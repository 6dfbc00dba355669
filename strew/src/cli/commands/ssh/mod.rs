//! `send --ssh`: a tracker inside this process, with throw-away keys, and a guest on each host.

pub mod guest;
mod hosts;
mod link;
mod messages;

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use futures_util::future::join_all;
use strew_client::internal::Scratch;
use strew_peer::origin::{self, Input, State, WalkOptions};
use strew_protocol::{
    control::{Change, Summary, Target, TargetState},
    dest,
    keys::Role,
    manifest::Seal,
    name::{self, Name},
    selector::Selector,
    signing,
};
use strew_transport::{
    endpoint::Listen,
    keys::{Authority, Key},
    session,
};
use tokio::sync::{OnceCell, Semaphore};

use self::{
    hosts::Hosts,
    link::Link,
    messages::{DEST, FromGuest, Job, ToGuest},
};
use super::{daemons, dry_run, report::Report, send};
use crate::cli::{Outcome, Usage, args, progress::Progress, stop_signal};

const KEY_LIFETIME: Duration = Duration::from_secs(30 * 86_400);
const LOGINS_AT_ONCE: usize = 64;
/// How long a guest may take to clean up while we watch. It goes on without us.
const CLEANUP_PATIENCE: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
#[command(next_help_heading = "Without a cluster")]
pub struct Flags {
    /// Send to these hosts through ssh, in place of --to: a comma list of [USER@]HOST, with ranges, or @FILE
    #[arg(long, value_name = "HOSTS", value_parser = hosts::parse, conflicts_with_all = ["to", "once", "together", "keep", "except", "message"])]
    ssh: Option<Hosts>,
    /// ssh with options of your own, as in 'ssh -p 2222 -i key'
    #[arg(long, value_name = "COMMAND", conflicts_with = "to")]
    ssh_command: Option<String>,
    /// Where the hosts reach this machine over UDP [default: where they see ssh come from, and any port]
    #[arg(long, value_name = "HOST[:PORT]", conflicts_with = "to", value_parser = |text: &str| session::parse_host(text, 0))]
    advertise: Option<(String, u16)>,
}

struct Host {
    name: Name,
    user: Option<Name>,
    link: Option<Link>,
    /// `None` while it is being prepared.
    state: Option<FromGuest>,
}

/// What all hosts are prepared with.
struct Briefing {
    command: Vec<String>,
    job: Job,
    logins: Semaphore,
    binary: OnceCell<Vec<u8>>,
    /// A source that can be read twice, with its seal but for the id.
    source: Option<(PathBuf, WalkOptions, Seal)>,
    seal: OnceCell<Seal>,
}

pub async fn run(args: args::Send, json: bool) -> Result<Outcome> {
    let (started, stop) = (Instant::now(), stop_signal(args.timeout)?);
    let command =
        shlex::split(args.remote.ssh_command.as_deref().unwrap_or("ssh")).filter(|words| !words.is_empty());
    let command =
        command.ok_or_else(|| Usage("--ssh-command is empty, or has a quote that is not closed".into()))?;
    if args.dest.is_none() {
        send::last_name(&args.source)?;
    }
    let opened = send::open(&args).await?;
    let given = match &args.dest {
        Some(path) => path.clone(),
        None => opened.last_name(&args.source)?.as_str().into(),
    };
    let send::Opened { input, plan, pinned } = opened;
    let commit = pinned.map(|pinned| pinned.commit);
    let options = args.walk_options()?;
    let path = remote_path(&given, &input)?;
    let listed = args.remote.ssh.clone().into_iter().flat_map(|Hosts(hosts)| hosts);
    let mut hosts = Vec::from_iter(listed.map(|(name, user)| Host { name, user, link: None, state: None }));
    let mut report =
        Report { dest: given.display().to_string(), plan, state: State::default(), stopped: None, commit };
    if args.dry_run {
        return dry_run::print(
            &report.dest,
            &Vec::from_iter(hosts.into_iter().map(|host| (host.name, true))),
            &input,
            json,
        );
    }

    daemons::raise_descriptor_limit();
    let (authority, (advertised, port)) = (Authority::generate()?, args.remote.advertise.clone().unzip());
    let key =
        |role: Role| Key::parse(authority.issue(role, KEY_LIFETIME)?.as_bytes()).context("cannot make a key");
    let port = start_tracker(key(Role::Tracker)?, port.unwrap_or(0))?;
    let seal =
        Seal { id: strew_protocol::hash::Id([0; 32]), size: input.size().unwrap_or(0), kind: input.kind() };
    let shared = Briefing {
        command,
        job: Job {
            key: authority.issue(Role::Peer, KEY_LIFETIME)?,
            tracker: (advertised, port),
            name: DEST.parse()?,
            position: 0,
            token: u64::from_le_bytes(signing::random()),
            path: path.into(),
            force: args.force,
        },
        logins: Semaphore::new(LOGINS_AT_ONCE),
        binary: OnceCell::new(),
        source: (!plan.spooled).then(|| (args.source.clone(), options, seal)),
        seal: OnceCell::new(),
    };
    let mut stop = std::pin::pin!(stop);
    let work = async {
        tokio::select! {
            () = prepare(&mut hosts, &shared) => {}
            why = &mut stop => bail!("{why} while the hosts were being prepared; nothing has changed"),
        }
        let names = hosts
            .iter()
            .filter(|host| host.state == Some(FromGuest::Joined))
            .map(|host| host.name.clone())
            .collect();
        let change =
            Change { once: true, ..Change::new(DEST.parse()?, Selector { names, ..Default::default() }) };
        if !change.selector.names.is_empty() {
            let config = origin::Config {
                key: key(Role::Admin)?,
                trackers: format!("127.0.0.1:{port}").parse()?,
                zone: None,
                change,
                plan,
                stall_timeout: args.stall_timeout,
                message: None,
            };
            let sent = send::send(
                config,
                input,
                args.timeout.map(|timeout| timeout.saturating_sub(started.elapsed())),
            )
            .await?;
            (report.state, report.stopped) = (sent.state, sent.stopped);
            tokio::select! {
                _ = join_all(hosts.iter_mut().map(|host| host.commit(&report))) => {}
                why = stop_signal(None)? => bail!("{why} while the hosts were putting the content in place"),
            }
        }
        Ok(())
    };
    let result = work.await;
    let closing = join_all(hosts.iter_mut().filter_map(|host| {
        let patience = if host.state.is_some() { CLEANUP_PATIENCE } else { Duration::from_secs(2) };
        Some(host.link.take()?.close(patience))
    }));
    tokio::select! {
        _ = closing => {}
        _ = stop_signal(None)? => {}
    }
    result?;
    conclude(&mut report, &hosts, shared.seal.get().copied());
    report.print(json);
    Ok(report.outcome())
}

/// A relative path starts in the home folder, as with scp.
fn remote_path(given: &Path, input: &Input) -> Result<PathBuf, Usage> {
    let path = PathBuf::from_iter(given.strip_prefix("~").unwrap_or(given).components());
    let is_folder_for_file = input.tree().is_none() && dest::is_written_as_folder(given);
    match path.file_name().is_none() || is_folder_for_file {
        true => Err(Usage(format!(
            "with --ssh, the dest is the exact path, so add a name to {}",
            given.display()
        ))),
        false => Ok(path),
    }
}

/// Returns its port.
fn start_tracker(key: Key, port: u16) -> Result<u16> {
    // Its files work on without their names, so even SIGKILL leaves none.
    let folder =
        Scratch::new(&std::env::temp_dir(), "strew-ssh-").context("cannot make a temporary folder")?;
    let tracker = strew_tracker::daemon::Daemon::open(strew_tracker::daemon::Config {
        key,
        listen: Listen { host: None, port },
        data_dir: folder.path().into(),
        forget_after: KEY_LIFETIME,
        etcd: None,
        restore: None,
        plugin: None,
        mirror: None,
    })?;
    let port = tracker.address().port();
    tokio::spawn(tracker.run(std::future::pending()));
    Ok(port)
}

async fn prepare(hosts: &mut [Host], briefing: &Briefing) {
    let (all, waiting) = (
        hosts.len(),
        std::cell::RefCell::new(std::collections::BTreeSet::from_iter(
            hosts.iter().map(|host| host.name.clone()),
        )),
    );
    let each = hosts.iter_mut().enumerate().map(async |(position, host)| {
        host.state = Some(
            host.prepare(position, briefing)
                .await
                .unwrap_or_else(|error| FromGuest::Failed(format!("{error:#}"))),
        );
        waiting.borrow_mut().remove(&host.name);
    });
    let show = async {
        let mut progress = Progress::new();
        loop {
            tokio::time::sleep(Duration::from_millis(200)).await;
            let (waiting, copying) = (
                waiting.borrow(),
                if briefing.binary.initialized() { ", which may need a copy of strew" } else { "" },
            );
            progress.show_share(
                1.0 - waiting.len() as f64 / all as f64,
                format!("preparing {}{copying}", name::fold(&*waiting)),
            );
        }
    };
    tokio::select! {
        _ = join_all(each) => {}
        _ = show => {}
    }
}

impl Briefing {
    /// The source is read for this only if some host has something at the dest.
    async fn seal(&self) -> Result<Option<Seal>> {
        let Some((path, options, seal)) = self.source.clone() else { return Ok(None) };
        let hash = async || {
            anyhow::Ok(Seal {
                id: tokio::task::spawn_blocking(move || origin::id_of(&path, &options)).await??,
                ..seal
            })
        };
        Ok(Some(*self.seal.get_or_try_init(hash).await?))
    }
}

impl Host {
    async fn prepare(&mut self, position: usize, briefing: &Briefing) -> Result<FromGuest> {
        let turn = briefing.logins.acquire().await?;
        let link = self.link.insert(Link::spawn(&briefing.command, self.user.as_ref(), &self.name)?);
        if link.log_in().await? {
            link.install(briefing.binary.get_or_try_init(async || std::fs::read("/proc/self/exe")).await?)
                .await?;
        }
        drop(turn);
        link.tell(&ToGuest::Job(Job { name: self.name.clone(), position, ..briefing.job.clone() })).await;
        loop {
            match link.hear().await? {
                FromGuest::Occupied => link.tell(&ToGuest::Seal(briefing.seal().await?)).await,
                answer => return Ok(answer),
            }
        }
    }

    async fn commit(&mut self, report: &Report) {
        let (Some(link), Some(target)) = (&mut self.link, target_of(&report.state, &self.name)) else {
            return;
        };
        self.state = Some(match &target.state {
            TargetState::Delivered => {
                link.tell(&ToGuest::Commit).await;
                link.hear().await.unwrap_or_else(|error| FromGuest::Failed(error.to_string()))
            }
            TargetState::Failed(why) | TargetState::Replaced(why) => FromGuest::Failed(why.clone()),
            TargetState::Fetching | TargetState::Waiting(_) => FromGuest::Failed(format!(
                "{}; nothing has changed",
                report.stopped.as_deref().unwrap_or("unfinished")
            )),
            TargetState::Away | TargetState::Down => {
                self.link = None;
                FromGuest::Failed("the host has stopped answering".into())
            }
        });
    }
}

fn target_of<'a>(state: &'a State, name: &Name) -> Option<&'a Target> {
    state.targets.iter().find(|(other, _)| other == name).map(|(_, target)| target)
}

/// Gives the report a target for each host, also for those that fetched nothing. `compared` is what those were
/// compared with.
fn conclude(report: &mut Report, hosts: &[Host], compared: Option<Seal>) {
    let state = &report.state;
    let result = |mut position: usize| {
        for _ in hosts {
            match hosts.get(position).and_then(|host| host.state.as_ref()) {
                Some(&FromGuest::Shares(owner)) => position = owner,
                Some(FromGuest::Same)
                    if state.seal.is_some_and(|seal| Some(seal.id) != compared.map(|seal| seal.id)) =>
                {
                    return TargetState::Failed(
                        "the source has changed since it was compared; send it again".into(),
                    );
                }
                Some(FromGuest::Same | FromGuest::Done) => return TargetState::Delivered,
                Some(FromGuest::Failed(why)) => return TargetState::Failed(why.clone()),
                _ => break,
            }
        }
        TargetState::Failed("the host gave no result".into())
    };
    let target = |(position, host): (usize, &Host)| {
        let reused_bytes =
            compared.filter(|_| host.state == Some(FromGuest::Same)).map_or(0, |seal| seal.size);
        let (seconds, summary) = target_of(state, &host.name)
            .map_or((0.0, Summary { reused_bytes, ..Summary::default() }), |target| {
                (target.seconds, target.summary)
            });
        (host.name.clone(), Target { state: result(position), seconds, summary })
    };
    let seal = state.seal.or(compared);
    report.state = State {
        targets: hosts.iter().enumerate().map(target).collect(),
        seal,
        read_bytes: seal.map_or(state.read_bytes, |seal| seal.size),
        version: None,
        ..state.clone()
    };
}
