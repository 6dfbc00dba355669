//! `get`: through this node's daemon if it has one, else as a temporary peer.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Instant,
};

use anyhow::{Context, Result, bail};
use serde_json::json;
use strew_peer::{
    daemon::{Config, Daemon, Mode},
    local::{About, Get, Held, Reply, Request, Socket},
};
use strew_protocol::{
    control::{Profile, Wanted},
    endpoint::Listen,
    hash::Id,
    keys::Key,
    manifest::Kind,
};
use tokio::sync::oneshot;

use crate::cli::{Outcome, Usage, args, output, progress::Progress, stop_signal, units, variables};

pub async fn run(args: args::Get, json: bool) -> Result<Outcome> {
    let (started, stop) = (Instant::now(), stop_signal(args.timeout)?);
    let what = args.what.as_str().parse().map_or_else(|_| Wanted::Dest(args.what.clone()), Wanted::Id);
    let mut output = Output::new(&args.path, args.force)?;
    let (fetched, via) = match find_daemon(&args).await? {
        Some(socket) => (
            tokio::select! {
                fetched = through_daemon(socket, what, &mut output) => fetched,
                why = stop => Err(anyhow::anyhow!(why)),
            },
            "this node's daemon",
        ),
        None => (as_temporary_peer(&args.cluster, what, &mut output, stop).await, "a temporary peer"),
    };
    let About { dest, version, seal, .. } = fetched.with_context(|| format!("cannot get {}", args.what))?;
    let (path, seconds) = (output.path(dest.split().1), started.elapsed().as_secs_f64());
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
    let cluster = args.cluster.key.as_deref().map(Key::load).transpose()?.map(|key| key.cluster);
    if let Some(folder) = &args.data_dir {
        return Ok(Some(Socket::find(Some(folder), cluster).await?));
    }
    if let Some(folder) = variables::peer_data_dir()
        && let Ok(socket) = Socket::find(Some(&folder), cluster).await
    {
        return Ok(Some(socket));
    }
    match Socket::find(None, cluster).await {
        Err(why) if cluster.is_none() => {
            Err(Usage(format!("{why}; give --tracker and --key to fetch without one")).into())
        }
        found => Ok(found.ok()),
    }
}

/// The daemon's copy may have been edited, so it is checked on the way, and fetched again if need be.
async fn through_daemon(mut socket: Socket, what: Wanted, output: &mut Output) -> Result<About> {
    let mut get = Get { what, damaged: None };
    loop {
        socket.send(&get).await?;
        let (about, source) = follow(async || socket.reply().await, output).await?;
        let Some(source) = source else { return Ok(about) };
        let (part, id) = (output.part(), about.seal.id);
        if tokio::task::spawn_blocking(move || copy_checked(&source, &part, id)).await?? {
            return output.publish(&output.part(), &about).map(|()| about);
        }
        if get.damaged.is_some() {
            bail!("the daemon's copy does not match its id, also when fetched again; check its disk");
        }
        get = Get { what: Wanted::Broadcast(about.broadcast), damaged: Some(about.broadcast) };
    }
}

async fn as_temporary_peer(
    cluster: &args::Cluster,
    what: Wanted,
    output: &mut Output,
    stop: impl Future<Output = String>,
) -> Result<About> {
    let ((key, trackers), folder) = (cluster.load()?, output.scratch.path().to_owned());
    let name = format!("get-{}", std::process::id()).parse()?;
    let daemon = Daemon::open(Config {
        key,
        trackers,
        listen: Listen::default(),
        advertise: None,
        profile: Profile { name, zone: cluster.zone.clone(), labels: Default::default() },
        data_dir: folder.clone(),
        dest_root: folder,
        max_upload: None,
        max_download: None,
        mode: Mode::Temporary,
    })?;
    let (request, mut replies) = Request::new(Get { what, damaged: None });
    daemon.requests().send(request).await.ok().context("the temporary peer has stopped")?;
    let (keep_running, done) = oneshot::channel::<()>();
    let daemon = tokio::spawn(daemon.run(async { drop(done.await) }));
    let next = async || match replies.changed().await {
        Ok(()) => replies.borrow_and_update().clone(),
        Err(_) => Reply::Failed("the temporary peer has stopped".into()),
    };
    let fetched = tokio::select! {
        fetched = follow(next, output) => fetched,
        why = stop => Err(anyhow::anyhow!(why)),
    };
    drop(keep_running);
    daemon.await??;
    let (about, source) = fetched?;
    source.map(|source| output.publish(&source, &about)).transpose()?;
    Ok(about)
}

/// Waits for the content. Its path is `None` if the output already is that content.
async fn follow(
    mut next: impl AsyncFnMut() -> Reply,
    output: &mut Output,
) -> Result<(About, Option<PathBuf>)> {
    let mut progress = Progress::new();
    loop {
        let (about, path) = match next().await {
            Reply::Searching => continue,
            Reply::Failed(why) => bail!(why),
            Reply::Done(Held { about, path }) => (about, Some(path)),
            Reply::Progress { about, held_bytes } => {
                progress.show(held_bytes, Some(about.seal.size), "");
                (about, None)
            }
        };
        if output.is_already(&about).await? {
            return Ok((about, None));
        }
        if path.is_some() {
            return Ok((about, path));
        }
    }
}

/// Where the content goes. Nothing appears there before it is whole.
struct Output {
    folder: PathBuf,
    /// By default, the dest's last name.
    name: Option<PathBuf>,
    force: bool,
    is_checked: bool,
    /// On the same file system, so that a rename ends the job.
    scratch: tempfile::TempDir,
}

impl Output {
    fn new(path: &Path, force: bool) -> Result<Self> {
        let is_folder = path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/");
        let (folder, name) = match (path.parent(), path.file_name()) {
            (Some(parent), Some(name)) if !is_folder => (parent, Some(name.into())),
            _ => (path, None),
        };
        let here = Path::new(".").join(folder);
        let scratch = fs::create_dir_all(&here).and_then(|()| {
            tempfile::Builder::new()
                .prefix(".strew-get-")
                .permissions(fs::Permissions::from_mode(0o700))
                .tempdir_in(&here)
        });
        let scratch = scratch.with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self { folder: folder.into(), name, force, is_checked: false, scratch })
    }

    fn path(&self, default_name: &str) -> PathBuf {
        self.folder.join(self.name.as_deref().unwrap_or(default_name.as_ref()))
    }

    fn part(&self) -> PathBuf {
        self.scratch.path().join("part")
    }

    /// It is an error if something else is there and must stay.
    async fn is_already(&mut self, about: &About) -> Result<bool> {
        let (path, seal) = (self.path(about.dest.split().1), about.seal);
        let (false, Ok(found)) = (std::mem::replace(&mut self.is_checked, true), path.symlink_metadata())
        else {
            return Ok(false);
        };
        let file = path.clone();
        let is_same = found.is_file()
            && found.len() == seal.size
            && tokio::task::spawn_blocking(move || file_id(&file)).await?? == seal.id;
        if !is_same && !found.is_file() && !found.is_symlink() {
            bail!("{} exists and is not a file; name another path", path.display());
        }
        if !is_same && !self.force {
            bail!("{} exists and is something else; add --force to replace it", path.display());
        }
        Ok(is_same)
    }

    fn publish(&self, source: &Path, about: &About) -> Result<()> {
        let (path, Kind::File { mode }) = (self.path(about.dest.split().1), about.seal.kind);
        let publish = || {
            fs::set_permissions(source, fs::Permissions::from_mode(mode & 0o777))?;
            let source = tempfile::TempPath::try_from_path(source)?;
            if self.force {
                source.persist(&path)?
            } else {
                source.persist_noclobber(&path)?
            };
            File::open(Path::new(".").join(&self.folder))?.sync_all()
        };
        publish().with_context(|| format!("cannot write {}", path.display()))
    }
}

pub fn file_id(path: &Path) -> Result<Id> {
    let hash = File::open(path).and_then(|file| Ok(blake3::Hasher::new().update_reader(file)?.finalize()));
    Ok(Id(hash.with_context(|| format!("cannot read {}", path.display()))?.into()))
}

/// Returns whether the bytes that were copied have this id.
fn copy_checked(from: &Path, to: &Path, id: Id) -> Result<bool> {
    let copy = || {
        let mut source = match File::open(from) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
            opened => opened?,
        };
        let (mut target, mut hasher, mut buffer) =
            (File::create(to)?, blake3::Hasher::new(), vec![0; 1 << 20]);
        while let count @ 1.. = source.read(&mut buffer)? {
            hasher.update(&buffer[..count]);
            target.write_all(&buffer[..count])?;
        }
        target.sync_all().map(|()| hasher.finalize() == id.0)
    };
    copy().with_context(|| format!("cannot copy {} from the daemon", from.display()))
}
