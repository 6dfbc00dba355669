//! The sender's side: a tracker inside this process, and the talk with each guest.

mod host;
mod relay;

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result};
use futures_util::future::join_all;
use strew_client::internal::Scratch;
use strew_peer::origin::{self, Detours, Input, State, WalkOptions};
use strew_protocol::{
    control::{Change, Summary, Target, TargetState},
    keys::Role,
    manifest::Seal,
    name::Name,
    selector::Selector,
    signing,
    spec::Plan,
};
use strew_transport::{
    endpoint::Listen,
    keys::{Authority, Key},
};
use tokio::{
    sync::OnceCell,
    time::{self, timeout},
};
use tracing::info;

use self::{
    host::{Briefing, Host},
    relay::Relay,
};
use crate::{
    Network,
    launch::{self, Launcher, Line},
    messages::{DEST, FromGuest, Inode, Job, ToGuest},
};

const KEY_LIFETIME: Duration = Duration::from_secs(30 * 86_400);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

pub struct Config {
    pub launcher: Launcher,
    /// As each host is to read it.
    pub path: PathBuf,
    pub force: bool,
    pub update: bool,
    /// Where the hosts reach this machine. A port of 0 means any.
    pub advertise: Option<(String, u16)>,
    pub network: Option<Network>,
    /// No host tries to reach this machine by itself.
    pub relay: bool,
    /// A source that can be read twice.
    pub source: Option<(PathBuf, WalkOptions)>,
    pub source_name: Option<String>,
    /// The content is not the source as it lies on the disk, nor a part of that.
    pub alters_source: bool,
    /// The content may lack some of the source's files.
    pub filters_source: bool,
}

/// The guests of one send. Call [`Self::prepare`], send to them, and then [`Self::commit`] and [`Self::close`].
pub struct Guests {
    briefing: Briefing,
    authority: Authority,
    hosts: BTreeMap<Name, Host>,
    relay: Option<Relay>,
    detours: Detours,
}

/// How far [`Guests::prepare`] is.
pub struct Preparation<'a> {
    pub waiting: &'a BTreeSet<Name>,
    pub hosts: usize,
    pub is_shipping: bool,
}

impl Guests {
    /// Starts the tracker, and no guest yet.
    pub fn new(config: Config, input: &Input) -> Result<Self> {
        let authority = Authority::generate()?;
        let port = start_tracker(
            key(&authority, Role::Tracker)?,
            config.advertise.as_ref().map_or(0, |(_, port)| *port),
        )?;
        let job = Job {
            key: authority.issue(Role::Peer, KEY_LIFETIME)?,
            token: u64::from_le_bytes(signing::random()),
            path: config.path.clone().into(),
            force: config.force,
            update: config.update,
            network: config.network.clone(),
            kind: input.kind(),
            size: input.size(),
            source_name: config.source_name.clone(),
            source_inode: config.source.as_ref().and_then(|(path, _)| Inode::of(path)),
            alters_source: config.alters_source,
            filters_source: config.filters_source,
        };
        Ok(Self {
            hosts: config.launcher.names().into_iter().map(|name| (name, Host::default())).collect(),
            briefing: Briefing {
                config,
                job,
                tracker: (Ipv4Addr::LOCALHOST, port).into(),
                source_id: OnceCell::new(),
            },
            authority,
            relay: None,
            detours: Detours::new(),
        })
    }

    /// Returns when each host has joined the tracker, has failed, or needs nothing.
    pub async fn prepare(&mut self, mut show: impl FnMut(Preparation)) -> Result<()> {
        let hosts = self.hosts.len();
        let waiting = RefCell::new(BTreeSet::from_iter(self.hosts.keys().cloned()));
        let route = self.briefing.direct_route()?;
        let each = self.hosts.iter_mut().map(async |(name, host)| {
            let result = host.prepare(name, &self.briefing, &route).await;
            host.settle(result);
            waiting.borrow_mut().remove(name);
        });
        let progress = async {
            loop {
                time::sleep(PROGRESS_INTERVAL).await;
                show(Preparation { waiting: &waiting.borrow(), hosts, is_shipping: launch::is_shipping() });
            }
        };
        tokio::select! {
            _ = join_all(each) => {}
            _ = progress => {}
        }
        self.relay_the_rest().await;
        for (name, host) in &self.hosts {
            let Some(FromGuest::Joined { address, zone }) = &host.state else { continue };
            if let Some(zone) = zone {
                info!("{name} is in zone {zone}");
            }
            if let (Some(address), Some(relay)) = (*address, &mut self.relay) {
                self.detours
                    .insert(address, relay.tunnel.detour_to(address).context("cannot open a socket")?);
            }
        }
        // The report has the content's id, also if nothing is to be sent.
        if self.joined().next().is_none()
            && self.hosts.values().any(|host| host.state == Some(FromGuest::IsSource))
        {
            self.briefing.source_id().await?;
        }
        Ok(())
    }

    fn joined(&self) -> impl Iterator<Item = &Name> {
        let joined =
            self.hosts.iter().filter(|(_, host)| matches!(host.state, Some(FromGuest::Joined { .. })));
        joined.map(|(name, _)| name)
    }

    /// The host that the content goes through, if any.
    pub fn relay(&self) -> Option<&Name> {
        self.relay.as_ref().map(|relay| &relay.host)
    }

    /// How to send to the guests that have joined, if there are any.
    pub fn origin(
        &self,
        plan: Plan,
        zone: Option<Name>,
        stall_timeout: Option<Duration>,
    ) -> Result<Option<(origin::Config, Detours)>> {
        let selector = Selector { names: self.joined().cloned().collect(), ..Selector::default() };
        if selector.names.is_empty() {
            return Ok(None);
        }
        let config = origin::Config {
            key: key(&self.authority, Role::Admin)?,
            trackers: self.briefing.tracker.to_string().parse()?,
            zone: zone.or_else(|| self.briefing.config.launcher.own_zone()),
            change: Change { once: true, ..Change::new(DEST.parse()?, selector) },
            plan,
            stall_timeout,
            message: None,
        };
        Ok(Some((config, self.detours.clone())))
    }

    /// Has each guest that holds the content put it in place. `stopped` says why the send did not run to its end.
    pub async fn commit(&mut self, sent: &State, stopped: Option<&str>) {
        let targets = BTreeMap::from_iter(sent.targets.iter().map(|(name, target)| (name, &target.state)));
        let lost_relay =
            self.relay.as_ref().filter(|relay| relay.tunnel.is_closed()).map(|relay| &relay.host);
        let resumes = if self.briefing.job.update { ", and the same command resumes" } else { "" };
        let each = self.hosts.iter_mut().map(async |(name, host)| {
            let (Some(line), Some(state)) = (&mut host.line, targets.get(name)) else { return };
            let why = match state {
                TargetState::Delivered => {
                    line.send(ToGuest::Commit);
                    let result = line.receive().await;
                    return host.settle(result);
                }
                TargetState::Failed(why) | TargetState::Replaced(why) => why.clone(),
                TargetState::Fetching | TargetState::Waiting(_) => {
                    format!("{}; nothing has changed{resumes}", stopped.unwrap_or("unfinished"))
                }
                TargetState::Away | TargetState::Down => match (line.failure(), lost_relay) {
                    (Some(why), _) => why,
                    (None, Some(relay)) => {
                        format!("the way through {relay} has broken; nothing has changed{resumes}")
                    }
                    (None, None) => {
                        line.give_up();
                        "the host has stopped answering".into()
                    }
                },
            };
            host.state = Some(FromGuest::Failed(why));
        });
        join_all(each).await;
    }

    /// Returns once the guests have cleaned up, or false if that takes too long.
    pub async fn close(&mut self) -> bool {
        let lines = self.hosts.values_mut().filter_map(|host| host.line.take());
        let closing =
            timeout(self.briefing.config.launcher.cleanup_timeout(), join_all(lines.map(Line::close)));
        let has_finished = closing.await.is_ok();
        if let Some(Relay { tunnel, mut child, .. }) = self.relay.take() {
            drop(tunnel);
            let _ = timeout(Duration::from_secs(1), child.wait()).await;
        }
        self.briefing.config.launcher.close().await;
        has_finished
    }

    /// Gives the state of a send a target for each host, also for those that have fetched nothing.
    pub fn conclude(&self, sent: State) -> State {
        let Briefing { job, source_id, .. } = &self.briefing;
        let compared = source_id.get().map(|&id| Seal { id, size: job.size.unwrap_or(0), kind: job.kind });
        let has_changed = sent.seal.is_some_and(|seal| Some(seal.id) != compared.map(|seal| seal.id));
        let fetched = BTreeMap::from_iter(
            sent.targets.iter().enumerate().map(|(position, (name, target))| (name, (position, target))),
        );
        let mut targets = Vec::new();
        let mut limits = BTreeMap::new();
        for (name, host) in &self.hosts {
            let mut target =
                Target { state: self.result(host, has_changed), seconds: 0.0, summary: Summary::default() };
            if let Some((position, own)) = fetched.get(name) {
                target.seconds = own.seconds;
                target.summary = own.summary;
                limits.extend(sent.limits.get(position).map(|limit| (targets.len(), *limit)));
            } else if matches!(host.state, Some(FromGuest::Same | FromGuest::IsSource)) {
                target.summary.reused_bytes = job.size.unwrap_or(0);
            }
            targets.push((name.clone(), target));
        }
        let seal = sent.seal.or(compared);
        State {
            targets,
            limits,
            seal,
            read_bytes: seal.map_or(sent.read_bytes, |seal| seal.size),
            version: None,
            would_gain_by_tcp: false,
            ..sent
        }
    }

    /// `has_changed` says that what was sent is not what the hosts were compared with.
    fn result(&self, host: &Host, has_changed: bool) -> TargetState {
        let worker = match &host.state {
            Some(FromGuest::Shares(owner)) => self.hosts.get(owner),
            _ => Some(host),
        };
        match worker.and_then(|worker| worker.state.as_ref()) {
            Some(FromGuest::Same) if has_changed => {
                TargetState::Failed("the source has changed since it was compared; send it again".into())
            }
            Some(FromGuest::Same | FromGuest::IsSource | FromGuest::Done) => TargetState::Delivered,
            Some(FromGuest::Failed(why)) => TargetState::Failed(why.clone()),
            _ => TargetState::Failed("the host gave no result".into()),
        }
    }
}

fn key(authority: &Authority, role: Role) -> Result<Key> {
    Key::parse(authority.issue(role, KEY_LIFETIME)?.as_bytes()).context("cannot make a key")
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
