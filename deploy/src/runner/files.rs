//! The work folder: for each application a working copy of its bundle, and a folder for each run.

use std::{
    collections::BTreeMap,
    env,
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::{DirBuilderExt, PermissionsExt, lchown},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use futures_util::future::try_join_all;
use rustix::fs::{Access, access};
use strew_peer::{
    disk::CopyError,
    local::{Get, Held, Reply, Request},
};
use strew_protocol::{Invalid, control::Wanted, data_folder, lock};
use tokio::{
    sync::{OnceCell, mpsc, watch},
    task::spawn_blocking,
};
use tracing::{info, warn};

use super::User;
use crate::app::{AppId, Bundle, Need};

const COPY: &str = "files";
/// It holds the id of the boot in which the copy was made, since the copy is not synced. Its time is that
/// of the last start or end of a run.
const MARK: &str = "used";
/// For programs whose user has no home of their own. It is never cleared.
const HOME: &str = "home";
const MARKED_MAX: usize = 10_000;

pub struct WorkDir {
    pub path: PathBuf,
    requests: mpsc::Sender<Request>,
    owner: Option<User>,
    /// Whoever holds an application's turn makes its copy.
    turns: Mutex<BTreeMap<AppId, Weak<tokio::sync::Mutex<()>>>>,
    provided: Mutex<BTreeMap<AppId, Weak<OnceCell<Vec<Provided>>>>>,
    _lock: File,
}

/// A version that a run needs.
pub struct Provided {
    pub variable: String,
    pub path: PathBuf,
    _pin: watch::Receiver<Reply>,
}

impl WorkDir {
    pub fn open(path: &Path, requests: mpsc::Sender<Request>, owner: Option<User>) -> Result<Self, Invalid> {
        let folder_lock = data_folder::lock_folder(path, "worker", "--work-dir")?;
        let path = path
            .canonicalize()
            .map_err(|error| Invalid(format!("cannot use {}: {error}", path.display())))?;
        Ok(Self {
            path,
            requests,
            owner,
            turns: Mutex::default(),
            provided: Mutex::default(),
            _lock: folder_lock,
        })
    }

    /// The home folder of programs. That of a system user is often `/`, or does not exist, and libraries keep caches there.
    pub fn home(&self) -> PathBuf {
        let own = match &self.owner {
            Some(user) => Some(user.home.clone()).filter(|home| user.may_write(home)),
            None => {
                env::var_os("HOME").map(PathBuf::from).filter(|home| access(home, Access::WRITE_OK).is_ok())
            }
        };
        if let Some(home) = own {
            return home;
        }
        let home = self.path.join(HOME);
        let make = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&home)?;
            self.owner.as_ref().map_or(Ok(()), |user| lchown(&home, Some(user.uid), Some(user.gid)))
        };
        if let Err(error) = make() {
            warn!("programs have no home: cannot make {}: {error}", home.display());
        }
        home
    }

    /// Returns the working copy. Dropping the future half way leaves nothing that counts as one.
    pub async fn prepare(&self, app: AppId, bundle: Option<&Bundle>) -> Result<PathBuf, String> {
        let turn = share(&self.turns, app);
        let (turn, folder) = (Arc::new(turn.lock_owned().await), self.path.join(app.to_string()));
        let mut get = bundle.map(|bundle| Get { what: Wanted::Id(bundle.id), damaged: None });
        while fs::read(folder.join(MARK)).ok() != Some(boot_id()) {
            let mut replies = None;
            let mut source = None;
            if let Some(get) = get.clone() {
                let held = await_content(replies.insert(self.ask(get).await), "the bundle").await?;
                source = Some((held, bundle.and_then(|bundle| bundle.file.clone())));
            }
            let (broadcast, owner, folder, turn) = (
                source.as_ref().map(|(held, _)| held.about.broadcast),
                self.owner.clone(),
                folder.clone(),
                turn.clone(),
            );
            let made =
                spawn_blocking(move || (make_copy(&folder, source, owner.as_ref()), drop((turn, replies))).0)
                    .await;
            match (made.map_err(|error| error.to_string())?, &mut get) {
                (Ok(()), _) => break,
                (Err(CopyError::Damaged(_)), Some(get)) if get.damaged.is_none() => get.damaged = broadcast,
                (Err(error), _) => {
                    return Err(format!("cannot copy the bundle to {}: {error}", self.path.display()));
                }
            }
        }
        self.touch(app);
        Ok(folder.join(COPY))
    }

    /// Fetches what the node does not hold yet, and checks all of it, once for the runs that overlap. The node keeps it
    /// for as long as the result lives.
    pub async fn provide(&self, app: AppId, needs: &[Need]) -> Result<Arc<OnceCell<Vec<Provided>>>, String> {
        let shared = share(&self.provided, app);
        shared.get_or_try_init(|| try_join_all(needs.iter().map(|need| self.provide_one(need)))).await?;
        Ok(shared)
    }

    /// Users can edit what is at a dest, and the node may not have noticed.
    async fn provide_one(&self, need: &Need) -> Result<Provided, String> {
        let mut get =
            Get::new(need.content.map_or_else(|| Wanted::Dest(need.dest.clone()), Wanted::Broadcast));
        let mut attempts = 0;
        loop {
            attempts += 1;
            let mut replies = self.ask(get).await;
            let held = await_content(&mut replies, need.dest.as_str()).await?;
            let lent = held.clone();
            match spawn_blocking(move || lent.open()?.check()).await.map_err(|error| error.to_string())? {
                Ok(()) => return Ok(Provided { variable: need.variable(), path: held.path, _pin: replies }),
                Err(CopyError::Damaged(_)) if attempts < Get::ATTEMPTS => get = Get::after_damage(&held),
                Err(error) => return Err(format!("cannot use the node's copy of {}: {error}", need.dest)),
            }
        }
    }

    async fn ask(&self, get: Get) -> watch::Receiver<Reply> {
        let (request, replies) = Request::new(get);
        // If the peer has stopped, the replies say so.
        let _ = self.requests.send(request).await;
        replies
    }

    pub fn touch(&self, app: AppId) {
        let _ = File::open(self.path.join(app.to_string()).join(MARK))
            .and_then(|mark| mark.set_modified(std::time::SystemTime::now()));
    }

    /// Blocks.
    pub fn older_than(&self, age: Duration) -> Vec<String> {
        let names = fs::read_dir(&self.path)
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| entry.file_name().into_string().ok());
        names.filter(|name| self.is_old(name, age)).take(MARKED_MAX).collect()
    }

    /// Blocks. The names come from the network.
    pub fn delete(&self, names: &[String], age: Duration) {
        for name in names.iter().filter(|name| self.is_old(name, age)) {
            match strew_peer::delete(&self.path.join(name)) {
                Ok(()) => info!("cleared the folder of {name}"),
                Err(error) => warn!("cannot clear the folder of {name}: {error}"),
            }
        }
    }

    fn is_old(&self, name: &str, age: Duration) -> bool {
        let is_ours = name
            .strip_prefix("app-")
            .is_some_and(|rest| rest.len() > 15 && rest.bytes().all(|c| c.is_ascii_digit() || c == b'-'));
        let found =
            || self.path.join(name).join(MARK).metadata().or_else(|_| self.path.join(name).metadata());
        is_ours
            && found()
                .and_then(|found| found.modified())
                .is_ok_and(|at| at.elapsed().is_ok_and(|since| since > age))
    }
}

/// The value that an application's runs have in common, for as long as any of them holds it.
fn share<T: Default>(values: &Mutex<BTreeMap<AppId, Weak<T>>>, app: AppId) -> Arc<T> {
    let mut values = lock(values);
    values.retain(|_, value| value.strong_count() > 0);
    let value = values.get(&app).and_then(Weak::upgrade).unwrap_or_default();
    values.insert(app, Arc::downgrade(&value));
    value
}

async fn await_content(replies: &mut watch::Receiver<Reply>, name: &str) -> Result<Held, String> {
    let reply =
        replies.wait_for(|reply| matches!(reply, Reply::Done(_) | Reply::Failed(_) | Reply::Gone)).await;
    match reply.map(|reply| reply.clone()) {
        Ok(Reply::Done(held)) => Ok(held),
        Ok(Reply::Failed(why)) => Err(format!("cannot fetch {name}: {why}")),
        Ok(Reply::Gone) => Err(format!("{name} is gone; submit it again")),
        _ => Err("the peer has stopped".into()),
    }
}

fn boot_id() -> Vec<u8> {
    fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| std::process::id().to_string().into())
}

fn make_copy(
    folder: &Path,
    source: Option<(Held, Option<(String, u32)>)>,
    owner: Option<&User>,
) -> Result<(), CopyError> {
    let copy = folder.join(COPY);
    fs::create_dir_all(folder)?;
    // No program may reach in while root is at work there.
    fs::set_permissions(folder, fs::Permissions::from_mode(0o700))?;
    strew_peer::delete(&copy)?;
    if !matches!(source, Some((_, None))) {
        fs::create_dir(&copy)?;
    }
    if let Some((held, file)) = source {
        let stored = held.open()?;
        let name = file.as_ref().and_then(|(name, _)| Path::new(name).file_name());
        let path = name.map_or(copy.clone(), |name| copy.join(name));
        stored.clone_to(&path)?;
        file.map(|(_, mode)| fs::set_permissions(path, fs::Permissions::from_mode(mode & 0o777)))
            .transpose()?;
    }
    fs::set_permissions(&copy, fs::Permissions::from_mode(copy.metadata()?.permissions().mode() | 0o700))?;
    if let Some(owner) = owner {
        hand_over(&copy, owner)?;
        lchown(folder, None, Some(owner.gid))?;
    }
    fs::set_permissions(folder, fs::Permissions::from_mode(0o750))?;
    Ok(fs::write(folder.join(MARK), boot_id())?)
}

fn hand_over(root: &Path, owner: &User) -> io::Result<()> {
    let mut paths = vec![root.to_owned()];
    while let Some(path) = paths.pop() {
        if path.symlink_metadata()?.is_dir() {
            fs::read_dir(&path)?.try_for_each(|entry| entry.map(|entry| paths.push(entry.path())))?;
        }
        lchown(path, Some(owner.uid), Some(owner.gid))?;
    }
    Ok(())
}
