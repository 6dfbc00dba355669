//! `get`: through this node's daemon if it has one, else as a temporary peer.

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use serde_json::json;
use strew_client::internal::{self, Target};
use strew_peer::{
    daemon::{Config, Daemon, Mode},
    disk::CopyError,
    ingest::{Filter, Pattern},
    local::{About, Ask, Get, Held, NoDaemon, Reply, Request, Socket},
};
use strew_protocol::{
    control::{STALL_TIMEOUT, Wanted, work_timeout},
    listing::Listing,
    manifest::{Kind, Seal},
};
use strew_transport::keys::Key;
use tokio::{sync::oneshot, time};

use crate::cli::{Outcome, Usage, args, output, progress::Progress, stop_signal, units, variables};

pub async fn run(args: args::Get, json: bool) -> Result<Outcome> {
    let (started, stop) = (Instant::now(), stop_signal(args.timeout)?);
    let what = internal::parse_wanted(&args.what, args.version);
    let mut target = Target::new(&args.path, args.force)?;
    let (fetched, via) = match find_daemon(&args).await? {
        Some(socket) => (
            tokio::select! {
                fetched = through_daemon(socket, &args, what, &mut target) => fetched,
                why = stop => Err(anyhow::anyhow!(why)),
            },
            "this node's daemon",
        ),
        None => (as_temporary_peer(&args, what, &mut target, stop).await, "a temporary peer"),
    };
    let about = fetched.with_context(|| format!("cannot get {}", args.what))?;
    let (path, seconds) = (target.path(&about), started.elapsed().as_secs_f64());
    let About { dest, version, seal, .. } = about;
    // Another version with the same content may have served.
    let version = args.version.or(version);
    if json {
        let (id, path) = (seal.id.to_string(), path.to_string_lossy());
        output::json(
            &json!({ "id": id, "dest": dest, "version": version, "bytes": seal.size, "seconds": seconds, "path": path }),
        );
    } else {
        let version = version.map(|number| format!("version {number} of ")).unwrap_or_default();
        let (size, time) = (units::size(seal.size), units::time(seconds));
        output::line(&format!("{} is {version}{dest}: {size} in {time}, through {via}.", path.display()));
    }
    Ok(Outcome::Done)
}

async fn find_daemon(args: &args::Get) -> Result<Option<Socket>> {
    let key = args.cluster.key.as_deref();
    if let Some(folder) = &args.data_dir {
        return Ok(Some(
            Socket::find(Some(folder), key.and_then(|key| Some(Key::read(key).ok()?.cluster))).await?,
        ));
    }
    match internal::find_daemon(key, variables::peer_data_dir().as_deref()).await {
        Err(why @ NoDaemon::Forbidden(_)) if key.is_none() => Err(Usage(why.to_string()).into()),
        Err(why) if key.is_none() => {
            Err(Usage(format!("{why}; give --tracker and --key to fetch without one")).into())
        }
        found => Ok(found.ok()),
    }
}

/// The daemon's copy may have been edited, so it is checked on the way, and fetched again if need be.
async fn through_daemon(
    mut socket: Socket,
    args: &args::Get,
    what: Wanted,
    target: &mut Target,
) -> Result<About> {
    let includes = &args.include[..];
    if !includes.is_empty() && !socket.has_version_2() {
        output::note("warning: this node's daemon fetches all files, despite --include; upgrade it");
    }
    let stall_timeout = match (socket.has_version_2(), args.stall_timeout) {
        (true, chosen) => Some(chosen.unwrap_or(STALL_TIMEOUT)),
        (false, None) => None,
        (false, Some(_)) => bail!("--stall-timeout needs a newer daemon; upgrade the one on this node"),
    };
    internal::check_understood(&socket, &what)?;
    let mut get = Get::new(what);
    for attempt in 0..Get::ATTEMPTS {
        socket.send(&ask(get, if socket.has_version_2() { includes } else { &[] })).await?;
        let (about, source) = follow(async || socket.reply().await, target, includes, stall_timeout).await?;
        let Some(path) = source else { return Ok(about) };
        let held = Held { about, path };
        let part = target.part(attempt);
        match socket.copy_lent_copy(&held, includes, &part).await {
            Ok(seal) => return publish(target, &part, About { seal, ..held.about }, includes).await,
            Err(CopyError::Io(error)) => bail!("cannot copy it from the daemon: {error}"),
            Err(CopyError::Damaged(_)) => strew_peer::delete(&part)?,
        }
        get = Get::after_damage(&held);
    }
    bail!("the daemon's copy does not match its id, also when fetched again; check its disk")
}

fn ask(get: Get, includes: &[Pattern]) -> Ask {
    if includes.is_empty() { Ask::Get(get) } else { Ask::GetSome(get, includes.into()) }
}

/// The seal of chosen files is known only now, so only now can they be compared with what is at the target.
async fn publish(target: &mut Target, source: &Path, about: About, includes: &[Pattern]) -> Result<About> {
    if !includes.is_empty() && about.seal.id == Listing::default().id() {
        bail!("nothing in it matches --include");
    }
    if !target.is_already(&about).await? {
        target.publish(source, &about)?;
    }
    Ok(about)
}

/// A temporary peer's own copy is moved to the target, unless only some of its files are wanted.
async fn take_files(held: Held, includes: &[Pattern], part: PathBuf) -> Result<(Seal, PathBuf)> {
    if includes.is_empty() {
        return Ok((held.about.seal, held.path));
    }
    let filter = Filter::new(includes, &[])?;
    tokio::task::spawn_blocking(move || Ok((held.open()?.copy_to(&part, &filter)?, part))).await?
}

async fn as_temporary_peer(
    args: &args::Get,
    what: Wanted,
    target: &mut Target,
    stop: impl Future<Output = String>,
) -> Result<About> {
    let name = format!("get-{}", std::process::id()).parse()?;
    let daemon = Daemon::open(Config::passing(
        Mode::Temporary,
        args.cluster.load()?,
        name,
        args.cluster.zone.clone(),
        target.scratch(),
    ))?;
    let (request, mut replies) = Request::new(ask(Get::new(what), &args.include));
    daemon.requests().send(request).await.ok().context("the temporary peer has stopped")?;
    let (keep_running, done) = oneshot::channel::<()>();
    let daemon = tokio::spawn(daemon.run(async { drop(done.await) }));
    let next = async || match replies.changed().await {
        Ok(()) => replies.borrow_and_update().clone(),
        Err(_) => Reply::Failed("the temporary peer has stopped".into()),
    };
    let fetch = async {
        let stall_timeout = Some(args.stall_timeout.unwrap_or(STALL_TIMEOUT));
        let (about, source) = follow(next, target, &args.include, stall_timeout).await?;
        let Some(path) = source else { return Ok((about, None)) };
        let (seal, path) =
            take_files(Held { about: about.clone(), path }, &args.include, target.part(0)).await?;
        Ok((About { seal, ..about }, Some(path)))
    };
    let fetched = tokio::select! {
        fetched = fetch => fetched,
        why = stop => Err(anyhow::anyhow!(why)),
    };
    drop(keep_running);
    daemon.await??;
    match fetched? {
        (about, Some(source)) => publish(target, &source, about, &args.include).await,
        (about, None) => Ok(about),
    }
}

/// How long the content has got nowhere.
struct Stall {
    timeout: Option<Duration>,
    since: Instant,
    held_bytes: u64,
    /// Once all bytes are there: how long syncing them may take.
    sync_timeout: Option<Duration>,
}

impl Stall {
    /// A daemon reports each second, so it may seem idle for this long when it is not.
    const REPORT_LAG: Duration = Duration::from_secs(2);
    const SHOWN_AFTER: Duration = Duration::from_secs(5);

    fn new(timeout: Option<Duration>) -> Self {
        Self { timeout, since: Instant::now(), held_bytes: 0, sync_timeout: None }
    }

    fn restart(&mut self) {
        self.since = Instant::now();
    }

    fn note_progress(&mut self, held_bytes: u64, size: u64) {
        if held_bytes > self.held_bytes {
            self.restart();
        }
        self.held_bytes = held_bytes;
        self.sync_timeout = (held_bytes >= size).then(|| Duration::from_secs_f64(work_timeout(size, 0)));
    }

    fn remark(&self) -> &'static str {
        match self.sync_timeout {
            Some(_) => ", syncing",
            None if self.since.elapsed() > Self::SHOWN_AFTER => ", no blocks are arriving",
            None => "",
        }
    }

    /// Ends once the time is up, if there is a limit.
    async fn expiry(&self) -> anyhow::Error {
        let Some(timeout) = self.timeout else { return std::future::pending().await };
        let limit = timeout.max(self.sync_timeout.unwrap_or_default());
        time::sleep(limit.saturating_add(Self::REPORT_LAG).saturating_sub(self.since.elapsed())).await;
        anyhow::anyhow!(
            "it has got nowhere for {} s; check this node's disk, and `strew status`",
            limit.as_secs()
        )
    }
}

/// Waits for the content. Its path is `None` if the target already is that content.
async fn follow(
    mut next: impl AsyncFnMut() -> Reply,
    target: &mut Target,
    includes: &[Pattern],
    stall_timeout: Option<Duration>,
) -> Result<(About, Option<PathBuf>)> {
    let mut progress = Progress::new();
    let mut stall = Stall::new(stall_timeout);
    loop {
        let reply = tokio::select! {
            biased;
            reply = next() => reply,
            error = stall.expiry() => return Err(error),
        };
        let (about, path) = match reply {
            Reply::Released | Reply::Delivered => continue,
            Reply::Searching => {
                progress.show_share(0.0, "waiting for a send, for a check or for its turn".into());
                stall.restart();
                continue;
            }
            Reply::Gone => bail!("the version is no longer on record"),
            Reply::Failed(why) => bail!(why),
            Reply::Done(Held { about, path }) => (about, Some(path)),
            Reply::Progress { about, held_bytes } => {
                stall.note_progress(held_bytes, about.seal.size);
                progress.show(held_bytes, 0, includes.is_empty().then_some(about.seal.size), stall.remark());
                (about, None)
            }
        };
        if !includes.is_empty() && matches!(about.seal.kind, Kind::File { .. }) {
            Err(Usage("it is a single file, and --include is for directories".into()))?;
        }
        let comparing_since = Instant::now();
        if includes.is_empty() && target.is_already(&about).await? {
            return Ok((about, None));
        }
        stall.since += comparing_since.elapsed();
        if path.is_some() {
            return Ok((about, path));
        }
    }
}
