//! One of a node's two folders, and how each job is done in it.

use std::{
    io,
    ops::{Index, IndexMut},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use strew_protocol::{
    dest::{Dest, STORE_FOLDER},
    frame, lock,
    manifest::Manifest,
};

use super::{
    Access, ContentFiles, CopyError, CopyName, DiskError, Done, Epoch, File, FoundCopy, Inventory, Job,
    Occupant, Record, Stat, StoredCopy, Subset, SyncScope, Volume, file::if_exists,
    stored_copy::write_manifest,
};

/// It holds the format's number, and the lock.
pub(super) const FORMAT_FILE: &[u8] = b"peer.format";
const SMALL_FILE_BYTES_MAX: u64 = 64 << 10;

/// Versions lie under the dest root, and all else in a cache in the data folder.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Dest,
    Cache,
}

#[derive(Debug, Clone, Default)]
pub struct PerPlace<T> {
    pub dest: T,
    pub cache: T,
}

pub struct Store {
    pub(super) place: Place,
    pub(super) volume: Box<dyn Volume>,
    /// The store of a temporary peer is not made again, since it is deleted when that peer ends.
    pub(super) is_permanent: bool,
    /// What the content of this store is to update, where that lies outside it.
    pub(super) outdated: Option<Arc<ContentFiles>>,
    /// The error says why the last load failed.
    pub(super) claim: Mutex<Result<Arc<Claim>, DiskError>>,
}

/// The lock on a store folder. The open file also keeps its inode's number from being used again.
pub(super) struct Claim {
    pub _file: File,
    pub stat: Stat,
    pub epoch: Epoch,
}

/// A store, opened for one job. Names in `folder` are copies, and paths under `root` are dests.
pub(super) struct OpenStore<'a> {
    pub volume: &'a dyn Volume,
    pub root: File,
    pub folder: File,
    pub store: &'a Store,
}

impl Place {
    pub const ALL: [Self; 2] = [Self::Dest, Self::Cache];
}

impl<T> PerPlace<T> {
    pub fn new(mut make: impl FnMut(Place) -> T) -> Self {
        Self { dest: make(Place::Dest), cache: make(Place::Cache) }
    }
}

impl<T> Index<Place> for PerPlace<T> {
    type Output = T;

    fn index(&self, place: Place) -> &T {
        if place == Place::Dest { &self.dest } else { &self.cache }
    }
}

impl<T> IndexMut<Place> for PerPlace<T> {
    fn index_mut(&mut self, place: Place) -> &mut T {
        if place == Place::Dest { &mut self.dest } else { &mut self.cache }
    }
}

impl Store {
    /// It is of no use until [`Self::load`] has succeeded.
    pub fn new(place: Place, volume: Box<dyn Volume>, is_permanent: bool) -> Self {
        Self { place, volume, is_permanent, outdated: None, claim: Mutex::new(Err(DiskError::Moved)) }
    }

    /// Makes this the store of an update: new content draws on `outdated`, and on all that an interrupted update has
    /// left here. Its copies become parts again, since they belong to a tracker that is gone.
    pub fn load_for_update(&mut self, outdated: Option<Arc<ContentFiles>>) -> Result<Inventory, DiskError> {
        self.outdated = outdated;
        for FoundCopy { name, record, .. } in self.load()?.copies {
            let label = record.label();
            self.run(Epoch::default(), Job::Clear { dest: record.dest, own: vec![name] })?;
            self.run(Epoch::default(), Job::Unrecord { name, label })?;
        }
        self.load()
    }

    pub fn root_path(&self) -> &Path {
        self.volume.path()
    }

    /// The folder that holds the copies.
    pub fn folder_path(&self) -> PathBuf {
        self.root_path().join(STORE_FOLDER)
    }

    pub fn open_copy(&self, name: CopyName) -> Result<StoredCopy, DiskError> {
        self.open(&*self.claim()?)?.open_copy(name)
    }

    pub fn run(&self, epoch: Epoch, job: Job) -> Result<Done, DiskError> {
        if let Job::Load = job {
            return self.load_in(epoch, self.is_permanent).map(|inventory| Done::Loaded(inventory.into()));
        }
        let open = || match self.claim()? {
            claim if claim.epoch > epoch => Err(DiskError::Moved),
            claim => self.open(&claim),
        };
        let changes_dest = matches!(job, Job::Deliver(_) | Job::Clear { .. });
        let result = open()?.run(job);
        // If the folder has moved meanwhile, a dest has changed where nobody looks, and an error is about no copy.
        if (changes_dest || result.is_err()) && matches!(open(), Err(DiskError::Moved)) {
            return Err(DiskError::Moved);
        }
        result
    }

    fn claim(&self) -> Result<Arc<Claim>, DiskError> {
        lock(&self.claim).clone()
    }

    /// Goes by the path each time. A descriptor would go on leading to a folder that users no longer see.
    fn open(&self, claim: &Claim) -> Result<OpenStore<'_>, DiskError> {
        let open = || {
            let root = self.volume.open()?;
            let folder = root.open(STORE_FOLDER.as_bytes(), Access::Folder)?;
            let is_claimed = folder.stat(FORMAT_FILE)?.is_same_file(&claim.stat);
            io::Result::Ok(is_claimed.then_some(OpenStore {
                volume: &*self.volume,
                root,
                folder,
                store: self,
            }))
        };
        match open() {
            Ok(store) => store.ok_or(DiskError::Moved),
            Err(error) => Err(match error.kind() {
                io::ErrorKind::NotFound
                | io::ErrorKind::NotADirectory
                | io::ErrorKind::StaleNetworkFileHandle => DiskError::Moved,
                _ => DiskError::Failed(format!("cannot use {}: {error}", self.root_path().display())),
            }),
        }
    }
}

impl OpenStore<'_> {
    fn run(&self, job: Job) -> Result<Done, DiskError> {
        let written =
            |result: io::Result<()>| result.map(|()| Done::Nothing).map_err(|error| self.failed(&error));
        match job {
            Job::Load => unreachable!("a load opens the store itself"),
            Job::Probe { delivered, used } => self.probe(delivered, &used),
            Job::Look { dest, own, current } => self.look_durably(&dest, &own, current).map(Done::Looked),
            Job::Create(create) => self.create(*create),
            Job::Sync { name, files, manifest, rereads } => self.sync_part(name, &files, &manifest, rereads),
            Job::WriteRecord { name, record } => written(self.write_record(name, &record)),
            Job::Unrecord { name, label } => {
                // Without its label, the part is only lost to a restart.
                let _ = self.write_small(&name.with("part"), &frame::encode(&label));
                written(self.remove_record(name))
            }
            Job::Deliver(deliver) => self.deliver(&deliver).map(|()| Done::Nothing),
            Job::Clear { dest, own } => self.clear(&dest, &own).map(Done::Looked),
            Job::Delete { name, files, heir } => {
                if let Some(files) = files.upgrade() {
                    files.stop_writing();
                }
                if let Some(heir) = heir {
                    written(self.move_additions(name, heir))?;
                }
                self.delete(name).map(|()| Done::Nothing)
            }
            Job::WriteManifest { name, files, manifest } => {
                written(files.change(|| write_manifest(&*self.folder, &name.content(), &manifest)).map(drop))
            }
            Job::Open { name, bases } => {
                let open = |base: &CopyName| ContentFiles::open(&*self.folder, &base.content()).ok();
                Ok(Done::Opened {
                    copy: self.open_copy(name)?.into(),
                    bases: bases.iter().filter_map(open).collect(),
                })
            }
            Job::Check { name, record, threads } => self.check(name, &record, threads),
        }
    }

    fn probe(&self, delivered: Vec<(Dest, CopyName)>, used: &[CopyName]) -> Result<Done, DiskError> {
        for &name in used {
            self.touch(&name.with("manifest"));
        }
        let has_changed = |(dest, name): &(Dest, CopyName)| {
            self.look(dest, &[*name]).is_ok_and(|occupant| occupant != Occupant::Copy(*name))
        };
        let changed = delivered.into_iter().filter(has_changed).map(|(dest, _)| dest).collect();
        let space = self.folder.space().map_err(|error| self.failed(&error))?;
        Ok(Done::Probed { space, changed })
    }

    fn sync_part(
        &self,
        name: CopyName,
        files: &ContentFiles,
        manifest: &Mutex<Manifest>,
        rereads: bool,
    ) -> Result<Done, DiskError> {
        let all = Subset::all(&lock(manifest));
        let synced = files.change(|| {
            files.finish(&all)?;
            write_manifest(&*self.folder, &name.content(), manifest)
        });
        let manifest_bytes = synced.map_err(|error| self.failed_with_size(&error, all.seal.size))?;
        // Where case is ignored, two paths of a tree could be one file.
        let folds_case = || self.folder.stat(&FORMAT_FILE.to_ascii_uppercase()).is_ok();
        if rereads || files.has_unverified_bytes() || files.is_tree() && folds_case() {
            self.open_copy(name)?.check()?;
        }
        Ok(Done::Synced { manifest_bytes, disk_ms: files.busy_ms() })
    }

    fn check(&self, name: CopyName, record: &Record, threads: usize) -> Result<Done, DiskError> {
        let copy = self.open_copy(name)?;
        if copy.seal != record.seal || *copy.manifest.spec() != record.spec {
            return Err(DiskError::Damaged("its manifest is another's".into()));
        }
        copy.check_with(threads)?;
        self.touch(&name.with("record"));
        let is_record_intact =
            self.read_small(&name.with("record")).is_ok_and(|bytes| bytes == record.encode());
        Ok(Done::Checked { is_record_intact })
    }

    pub fn open_copy(&self, name: CopyName) -> Result<StoredCopy, DiskError> {
        Ok(StoredCopy::open_in(&*self.folder, &name.content())?)
    }

    /// When it returns, the copy's other names are durable too.
    pub fn write_record(&self, name: CopyName, record: &Record) -> io::Result<()> {
        let staged = name.with("staged");
        let written = self
            .write_small(&staged, &record.encode())
            .and_then(|file| file.sync(SyncScope::File))
            .and_then(|()| self.folder.rename(&staged, &*self.folder, &name.with("record"), true));
        written.inspect_err(|_| self.discard(&staged))?;
        self.discard(&name.with("part"));
        self.folder.sync(SyncScope::File)
    }

    /// It is synced, or a loss of power could bring back the record of half a tree.
    fn remove_record(&self, name: CopyName) -> io::Result<()> {
        match if_exists(self.folder.remove_file(&name.with("record")))? {
            Some(()) => self.folder.sync(SyncScope::File),
            None => Ok(()),
        }
    }

    fn delete(&self, name: CopyName) -> Result<(), DiskError> {
        let path = self.volume.path().join(STORE_FOLDER).join(name.to_string());
        let failed = |error: io::Error| {
            DiskError::Failed(match error.kind() {
                io::ErrorKind::PermissionDenied | io::ErrorKind::DirectoryNotEmpty => {
                    format!("the peer may not delete some files in {}; delete them", path.display())
                }
                _ => format!("cannot delete {}: {error}", path.display()),
            })
        };
        self.remove_record(name).map_err(failed)?;
        for extension in [".part", ".manifest", ".staged", ".link", ""] {
            self.volume.delete(&format!("{STORE_FOLDER}/{name}{extension}")).map_err(failed)?;
        }
        Ok(())
    }

    pub fn write_small(&self, name: &[u8], bytes: &[u8]) -> io::Result<File> {
        let file = self.folder.open(name, Access::Replace(0o600))?;
        file.append(bytes)?;
        Ok(file)
    }

    pub fn read_small(&self, name: &[u8]) -> io::Result<Vec<u8>> {
        let file = self.folder.open(name, Access::ReadOwn)?;
        let mut bytes = vec![0; file.stat(b"")?.size.min(SMALL_FILE_BYTES_MAX) as usize];
        file.read_exact_at(&mut bytes, 0)?;
        Ok(bytes)
    }

    /// For a name that the next load would clear away.
    pub fn discard(&self, name: &[u8]) {
        let _ = self.folder.remove_file(name);
    }

    /// A manifest's time is when its copy was last used, and a record's when it was last checked. Both are only hints.
    fn touch(&self, name: &[u8]) {
        let _ = self.folder.open(name, Access::Read).and_then(|file| file.touch());
    }

    pub fn failed(&self, error: &io::Error) -> DiskError {
        DiskError::Failed(format!("cannot write under {}: {error}", self.volume.path().display()))
    }

    pub fn failed_with_size(&self, error: &io::Error, size: u64) -> DiskError {
        let free_bytes = self.folder.space().map_or(0, |space| space.free_bytes);
        DiskError::write_failed(self.volume.path(), &error.to_string(), free_bytes, size)
    }
}

impl DiskError {
    /// `size` is the content's, or 0 if that is unknown.
    pub fn write_failed(root: &Path, cause: &str, free_bytes: u64, size: u64) -> Self {
        let needed = if size > 0 { format!(", and the content has {size}") } else { String::new() };
        Self::Failed(format!(
            "cannot write under {}: {cause}; {free_bytes} bytes are free there{needed}",
            root.display()
        ))
    }
}

impl From<CopyError> for DiskError {
    fn from(error: CopyError) -> Self {
        match error {
            CopyError::Damaged(why) => Self::Damaged(why),
            CopyError::Io(error) => Self::Failed(error.to_string()),
        }
    }
}
