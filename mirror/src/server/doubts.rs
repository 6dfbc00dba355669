//! Knows of which objects a client may hold a beginning that was never verified.
//!
//! Such a client resumes with a range, and would finish a wrong beginning with a right end. So it is sent the whole
//! object. The node may be killed in the middle of a response, so each such object has an empty file, named after its
//! digest, from before the first unverified byte leaves.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use strew_protocol::{data_folder, digest::Digest, lock};
use tokio::{runtime, task, time};

use super::reader::Arrival;

/// An unfinished download is taken to have been deleted after this long, or once there are this many later ones.
const LIFETIME: Duration = Duration::from_secs(30 * 86_400);
const OBJECTS_MAX: usize = 65_536;
/// A disk that takes longer must not make the client give up.
const WRITE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Doubts {
    folder: PathBuf,
    state: Mutex<State>,
    /// Held while a file is made to agree with the state.
    writing: Mutex<()>,
}

#[derive(Default)]
struct State {
    objects: BTreeMap<Digest, InDoubt>,
    doubts_made: u64,
}

#[derive(Default)]
struct InDoubt {
    /// When a response last ended without its bytes having been verified.
    unsettled_at: Option<SystemTime>,
    /// The responses that may yet be, each with the transfer that brings its bytes, if one does.
    open: BTreeMap<u64, Option<Arrival>>,
}

/// About one response. If it is dropped, it stays, unless the transfer that it follows goes on to verify the object.
pub struct Doubt {
    doubts: Arc<Doubts>,
    digest: Digest,
    number: u64,
    is_cleared: bool,
}

impl Doubts {
    /// This call blocks.
    pub fn load(folder: PathBuf) -> Self {
        let mut state = State::default();
        for entry in fs::read_dir(&folder).into_iter().flatten().flatten() {
            let Ok(digest) = entry.file_name().to_string_lossy().parse() else { continue };
            let at = entry.metadata().and_then(|facts| facts.modified()).unwrap_or(SystemTime::now());
            if is_over(at) {
                let _ = fs::remove_file(entry.path());
            } else {
                state.objects.insert(digest, InDoubt { unsettled_at: Some(at), open: BTreeMap::new() });
            }
        }
        Self { folder, state: Mutex::new(state), writing: Mutex::default() }
    }

    /// Whether whatever beginning a client has had of this object fits what a reader gets now. That reader's `own` doubt does not count.
    pub fn may_resume(&self, digest: &Digest, own: Option<&Doubt>) -> bool {
        let fits = |(&number, arrival): (&u64, &Option<Arrival>)| {
            own.is_some_and(|own| own.number == number)
                || arrival.as_ref().is_some_and(|arrival| arrival.is_running() || arrival.is_verified())
        };
        let is_settled =
            |object: &InDoubt| object.unsettled_at.is_none_or(is_over) && object.open.iter().all(fits);
        lock(&self.state).objects.get(digest).is_none_or(is_settled)
    }

    pub async fn raise(self: &Arc<Self>, digest: &Digest) -> Doubt {
        let number = {
            let mut state = lock(&self.state);
            state.doubts_made += 1;
            let number = state.doubts_made;
            state.objects.entry(digest.clone()).or_default().open.insert(number, None);
            number
        };
        let doubt = Doubt { doubts: self.clone(), digest: digest.clone(), number, is_cleared: false };
        let _ = time::timeout(WRITE_TIMEOUT, self.write(digest.clone())).await;
        doubt
    }

    fn settle(self: &Arc<Self>, digest: Digest, number: u64, is_verified: bool) {
        let mut state = lock(&self.state);
        let object = state.objects.get_mut(&digest).expect("an object stays while it has an open doubt");
        object.open.remove(&number);
        if !is_verified {
            object.unsettled_at = Some(SystemTime::now());
        }
        let mut forgotten = (object.open.is_empty() && object.unsettled_at.is_none()).then_some(digest);
        if forgotten.is_none() && state.objects.len() > OBJECTS_MAX {
            let closed = state.objects.iter().filter(|(_, object)| object.open.is_empty());
            forgotten =
                closed.min_by_key(|(_, object)| object.unsettled_at).map(|(digest, _)| digest.clone());
        }
        if let Some(digest) = forgotten {
            state.objects.remove(&digest);
            self.write(digest);
        }
    }

    /// On a disk that takes no file, the doubt lasts only as long as the process.
    fn write(self: &Arc<Self>, digest: Digest) -> task::JoinHandle<io::Result<()>> {
        let doubts = self.clone();
        task::spawn_blocking(move || {
            let path = doubts.folder.join(digest.to_string());
            let writing = lock(&doubts.writing);
            if !lock(&doubts.state).objects.contains_key(&digest) {
                return fs::remove_file(path);
            }
            data_folder::create_folder(&doubts.folder)?;
            File::create(path)?;
            drop(writing);
            File::open(&doubts.folder)?.sync_all()
        })
    }
}

impl Doubt {
    pub fn follow(&self, arrival: Option<Arrival>) {
        if let Some(object) = lock(&self.doubts.state).objects.get_mut(&self.digest) {
            object.open.insert(self.number, arrival);
        }
    }

    /// The response's bytes have been verified.
    pub fn clear(mut self) {
        self.is_cleared = true;
    }
}

impl Drop for Doubt {
    fn drop(&mut self) {
        let Ok(runtime) = runtime::Handle::try_current() else { return };
        let Self { doubts, digest, number, is_cleared } = self;
        let arrival =
            lock(&doubts.state).objects.get(digest).and_then(|object| object.open.get(number)?.clone());
        match arrival.filter(|_| !*is_cleared) {
            Some(arrival) => {
                let (doubts, digest, number) = (doubts.clone(), digest.clone(), *number);
                runtime.spawn(async move { doubts.settle(digest, number, arrival.outcome().await) });
            }
            None => doubts.settle(digest.clone(), *number, *is_cleared),
        }
    }
}

fn is_over(at: SystemTime) -> bool {
    at.elapsed().is_ok_and(|age| age > LIFETIME)
}
