//! A temporary peer on one host, from its job to its end.

mod dest;
mod inbox;
mod merge;
mod occupant;
mod owners;
pub(crate) mod workspace;

use std::{
    fs::{self, Permissions},
    net::{IpAddr, SocketAddr},
    os::unix::fs::PermissionsExt,
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use strew_client::internal::Target;
use strew_peer::{
    daemon::{Config, Daemon, Mode, Monitor},
    local::{Get, Held, Reply, Request},
};
use strew_protocol::{control::Wanted, name::Name};
use strew_transport::{keys::Key, session::PATIENCE};
use tokio::{
    task::{JoinSet, spawn_blocking},
    time::{self, timeout},
};

use self::{
    dest::Dest,
    inbox::{Inbox, say},
    occupant::Occupant,
    workspace::{Claim, Workspace},
};
use crate::{
    launch::Role,
    messages::{DEST, FromGuest, Job, ToGuest},
    network, probe,
};

/// If the network is cut, standard input may never end.
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(60);
/// This outlasts an orphan that has the workspace of an update.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(90);

struct Guest {
    role: Role,
    name: Name,
    job: Job,
    inbox: Inbox,
    /// The claim is made on a thread that may hang with its file system.
    claiming: JoinSet<Result<(Dest, Claim)>>,
    workspace: Option<Workspace>,
    has_joined: bool,
}

/// `stop` ends when a signal has come, and names it.
pub async fn run(role: Role, stop: impl Future<Output = String>) -> Result<()> {
    let (mut inbox, dismissed) = Inbox::open(role.name());
    let mut end = std::pin::pin!(async {
        tokio::select! {
            () = dismissed => "the sender has left".into(),
            why = stop => why,
        }
    });
    let (name, job) = tokio::select! {
        job = inbox.job() => job,
        _ = &mut end => {
            say(&FromGuest::Left);
            return Ok(());
        }
    };
    let mut guest =
        Guest { role, name, job, inbox, claiming: JoinSet::new(), workspace: None, has_joined: false };
    let (result, is_stopped) = tokio::select! {
        result = guest.work() => (result, false),
        why = &mut end => (Err(anyhow!(why)), true),
    };
    say(&result.unwrap_or_else(|error| match guest.workspace.as_ref().and_then(Workspace::resumable) {
        Some(folder) => FromGuest::Failed(format!(
            "{error:#}. What has arrived stays in {}, for the next --update",
            folder.display()
        )),
        None => FromGuest::Failed(format!("{error:#}")),
    }));
    // Other hosts on this file system may have yet to find the claim.
    if !is_stopped && !guest.has_joined && guest.workspace.is_some() {
        let _ = timeout(ORPHAN_TIMEOUT, end).await;
    }
    // A claim that is still under way would leave its workspace behind.
    let _ = timeout(Duration::from_secs(1), guest.claiming.join_next()).await;
    drop(guest);
    say(&FromGuest::Left);
    Ok(())
}

impl Guest {
    async fn work(&mut self) -> Result<FromGuest> {
        let (job, name) = (self.job.clone(), self.name.clone());
        self.claiming.spawn_blocking(move || claim(&job, &name));
        let claimed = timeout(CLAIM_TIMEOUT + Duration::from_secs(5), self.claiming.join_next()).await;
        let (dest, claim) = claimed
            .context("the file system of the dest does not answer")?
            .expect("it has been spawned")??;
        match claim {
            Claim::Source => return Ok(FromGuest::IsSource),
            Claim::Shared(owner) => return Ok(FromGuest::Shares(owner)),
            Claim::Own(workspace) => self.workspace = Some(workspace),
        }
        if self.job.update && dest.path.is_dir() {
            let fetched = self.fetch(&dest.path).await?.path;
            // From here on nothing is awaited, so no signal stops it halfway.
            merge::merge(&fetched, &dest.path, &self.workspace().folder.clone(), self.job.force)?;
            self.workspace().give_up_resuming();
            return Ok(FromGuest::Done);
        }
        self.replace(dest).await
    }

    async fn replace(&mut self, dest: Dest) -> Result<FromGuest> {
        let path = dest.path.clone();
        let job = self.job.clone();
        let mut occupant = spawn_blocking(move || Occupant::find(dest, &job)).await?;
        if let Some(occupant) = &mut occupant {
            let mut is_known_to_differ = true;
            if occupant.may_be_content {
                say(&FromGuest::Occupied);
                let (wanted, ()) = tokio::join!(self.inbox.id(), occupant.hash());
                if wanted.is_some() && wanted == occupant.id {
                    return self.keep(&path).map(|()| FromGuest::Same);
                }
                is_known_to_differ = wanted.is_some();
            }
            if is_known_to_differ {
                occupant.check_replaceable(&self.job)?;
            }
        }
        let Held { about, path: fetched } = self.fetch(&path).await?;
        // From here on nothing is awaited, so no signal stops it halfway.
        match occupant {
            Some(occupant) if occupant.id == Some(about.seal.id) => {
                return self.keep(&path).map(|()| FromGuest::Done);
            }
            Some(occupant) => occupant.check_replaceable(&self.job)?,
            None => {}
        }
        let replaces = self.job.force || self.job.update && !self.job.is_tree();
        let workspace = self.workspace();
        let inner_path = fetched.strip_prefix(&workspace.folder)?;
        workspace.give_up_resuming();
        let fetched = workspace.folder.join(inner_path);
        owners::inherit(&fetched, &path, &workspace.folder);
        Target::exact(&path, replaces, workspace.scratch()).publish(&fetched, &about)?;
        Ok(FromGuest::Done)
    }

    /// For a path that has the content's bytes. A file's id does not cover its mode.
    fn keep(&mut self, path: &Path) -> Result<()> {
        let mode = self.job.kind.mode();
        if self.job.update && path.metadata()?.permissions().mode() & 0o777 != mode {
            fs::set_permissions(path, Permissions::from_mode(mode)).with_context(|| cannot_write(path))?;
        }
        self.workspace().give_up_resuming();
        Ok(())
    }

    fn workspace(&mut self) -> &mut Workspace {
        self.workspace.as_mut().expect("it has been claimed")
    }

    /// Returns once the sender has said to commit.
    async fn fetch(&mut self, path: &Path) -> Result<Held> {
        let key = Key::parse(self.job.key.as_bytes()).context("the key is damaged")?;
        let mut host = None;
        if let Some(network) = &self.job.network {
            host = Some(
                network
                    .own_address()
                    .with_context(|| format!("it has no address in {network}, from --network"))?,
            );
        }
        let (tracker, is_relayed) = self.find_tracker(host).await;
        let zone = self.role.zone();
        let folder = self.workspace().folder.clone();
        let cluster = (key, tracker.to_string().parse()?);
        let mut config = Config::passing(Mode::Guest, cluster, self.name.clone(), zone.clone(), &folder);
        config.upkeep.scrub_every = Duration::ZERO;
        config.listen.host = host;
        // The tracker sees only its end of the tunnel.
        if is_relayed && host.is_none() {
            host = Some(network::address_towards(tracker)?);
        }
        config.advertise = host.map(|host| SocketAddr::new(host, 0));
        let daemon =
            if self.job.update { Daemon::open_for_update(config, path) } else { Daemon::open(config) }?;
        let address = host.filter(|_| is_relayed).map(|host| SocketAddr::new(host, daemon.address().port()));
        let monitor = daemon.monitor();
        let requests = daemon.requests();
        let work = async {
            if !joins(&monitor, PATIENCE).await {
                bail!("it cannot join the sender over UDP at {tracker}");
            }
            self.has_joined = true;
            say(&FromGuest::Joined { address, zone });
            let orphaned = async {
                while joins(&monitor, ORPHAN_TIMEOUT).await {
                    time::sleep(Duration::from_secs(1)).await;
                }
            };
            tokio::select! {
                ToGuest::Commit = self.inbox.next() => {}
                () = orphaned => bail!("it has lost the sender"),
            }
            let (request, mut replies) =
                Request::new(Get { what: Wanted::Dest(DEST.parse()?), damaged: None });
            let _ = requests.send(request).await;
            let reply = replies.wait_for(|reply| !matches!(reply, Reply::Searching)).await?.clone();
            if let Reply::Done(held) = reply { Ok(held) } else { bail!("its copy is gone") }
        };
        let mut held = None;
        daemon.run(async { held = Some(work.await) }).await?;
        held.context("the peer has stopped")?
    }

    /// Also says whether the address is a relay's. `own` is this host's address in the chosen network.
    async fn find_tracker(&mut self, own: Option<IpAddr>) -> (SocketAddr, bool) {
        say(&FromGuest::Ready);
        loop {
            let ToGuest::Join(route) = self.inbox.next().await else { continue };
            let caller = self.role.caller().filter(|_| route.tries_caller);
            let hosts = Vec::from_iter(caller.into_iter().chain(route.hosts));
            if let Some(host) = probe::find(&hosts, route.echo, own).await {
                return (SocketAddr::new(host, route.port), route.is_relayed);
            }
            say(&FromGuest::Unreachable { process: std::process::id() });
        }
    }
}

/// This call blocks.
fn claim(job: &Job, name: &Name) -> Result<(Dest, Claim)> {
    let dest = Dest::find(job)?;
    if dest.is_source(job)? {
        return Ok((dest, Claim::Source));
    }
    dest.check_kind(job)?;
    let claim =
        Workspace::claim(&dest.path, job, name, CLAIM_TIMEOUT).with_context(|| cannot_write(&dest.path))?;
    Ok((dest, claim))
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

async fn joins(monitor: &Monitor, time: Duration) -> bool {
    let joined = async {
        while monitor.status().await.is_none_or(|status| status.lost.is_some()) {
            time::sleep(Duration::from_millis(5)).await;
        }
    };
    timeout(time, joined).await.is_ok()
}
