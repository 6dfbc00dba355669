//! The back end in memory. It fills up, fails, rots, and loses what was not synced, on its owner's word.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard},
};

use rand::{Rng, RngExt};
use rustix::io::Errno;
use strew_protocol::{Seconds, lock, times::UnixNanos};

use super::{
    Access, File, FileKind, OpenFile, Space, Stat, SyncScope, Volume,
    file::{downcast, if_exists},
};

/// Clones are the same disk.
#[derive(Clone)]
pub struct MemoryDisk {
    path: PathBuf,
    state: Arc<Mutex<State>>,
}

/// What goes wrong at a chosen call.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Mishap {
    /// The process ends: this call and all later ones fail, until [`MemoryDisk::resume`].
    Halt,
    /// This call alone fails for lack of descriptors.
    NoDescriptors,
}

struct State {
    device: u64,
    /// By number. The first is the root.
    inodes: Vec<Inode>,
    root: usize,
    capacity: u64,
    now: Seconds,
    /// It strikes once this many more calls have been made.
    mishap: Option<(u32, Mishap)>,
    is_halted: bool,
    open_files: usize,
}

struct Inode {
    /// As programs see it, and as the disk has it.
    seen: Node,
    durable: Node,
    links: u64,
    modified: Seconds,
}

#[derive(Clone)]
struct Node {
    mode: u32,
    data: Data,
}

#[derive(Clone)]
enum Data {
    File(Arc<Vec<u8>>),
    Folder(BTreeMap<Vec<u8>, usize>),
    Symlink(Vec<u8>),
}

struct MemoryFile {
    state: Arc<Mutex<State>>,
    inode: usize,
}

impl MemoryDisk {
    pub fn new(path: PathBuf, device: u64) -> Self {
        let mut state = State {
            device,
            inodes: Vec::new(),
            root: 0,
            capacity: 1 << 40,
            now: 0.0,
            mishap: None,
            is_halted: false,
            open_files: 0,
        };
        state.mount_empty();
        Self { path, state: Arc::new(Mutex::new(state)) }
    }

    pub fn set_time(&self, now: Seconds) {
        lock(&self.state).now = now;
    }

    /// Leaves this much room, or with `None` plenty.
    pub fn set_free_bytes(&self, free_bytes: Option<u64>) {
        let mut state = lock(&self.state);
        state.capacity = free_bytes.map_or(1 << 40, |free_bytes| state.used_bytes() + free_bytes);
    }

    pub fn plan_mishap(&self, mishap: Option<(u32, Mishap)>) {
        lock(&self.state).mishap = mishap;
    }

    pub fn is_halted(&self) -> bool {
        lock(&self.state).is_halted
    }

    pub fn resume(&self) {
        lock(&self.state).is_halted = false;
    }

    pub fn open_files(&self) -> usize {
        lock(&self.state).open_files
    }

    /// From now on, the disk's path leads to an empty folder.
    pub fn mount_empty(&self) {
        lock(&self.state).mount_empty();
    }

    /// Each file's mode and bytes, and each name in each folder, either keep or lose what was not synced.
    pub fn lose_power(&self, rng: &mut impl Rng) {
        let mut state = lock(&self.state);
        let luck = [0.0, 0.5, 0.9][rng.random_range(0..3)];
        for inode in &mut state.inodes {
            inode.durable = inode.after_power_loss(|| rng.random_bool(luck));
            inode.seen = inode.durable.clone();
        }
        state.count_links();
    }

    /// The disk as it is now, or with `durable_only` as the worst loss of power would leave it. No mishap strikes there.
    pub fn snapshot(&self, durable_only: bool) -> Self {
        let state = lock(&self.state);
        let copy = |inode: &Inode| {
            let node = if durable_only { &inode.durable } else { &inode.seen };
            Inode { seen: node.clone(), durable: node.clone(), ..*inode }
        };
        let inodes = state.inodes.iter().map(copy).collect();
        let state = State { inodes, mishap: None, is_halted: false, open_files: 0, ..*state };
        Self { path: self.path.clone(), state: Arc::new(Mutex::new(state)) }
    }

    /// Flips one bit of a file, in memory and on the disk, and returns whether there was such a bit.
    pub fn rot(&self, path: &[u8], position: usize) -> bool {
        let mut state = lock(&self.state);
        let Ok(number) = state.find(state.root, path) else { return false };
        let Inode { seen, durable, .. } = &mut state.inodes[number];
        let mut has_rotted = false;
        for node in [seen, durable] {
            if let Data::File(bytes) = &mut node.data
                && let Some(index) = (position / 8).checked_rem(bytes.len())
            {
                Arc::make_mut(bytes)[index] ^= 1 << (position % 8);
                has_rotted = true;
            }
        }
        has_rotted
    }
}

impl Inode {
    fn after_power_loss(&self, mut is_lucky: impl FnMut() -> bool) -> Node {
        let mode = if self.seen.mode != self.durable.mode && is_lucky() {
            self.seen.mode
        } else {
            self.durable.mode
        };
        let data = match (&self.seen.data, &self.durable.data) {
            (Data::Folder(seen), Data::Folder(durable)) => {
                let mut names = durable.clone();
                names.retain(|name, _| seen.contains_key(name) || !is_lucky());
                for (name, &number) in seen {
                    if durable.get(name) != Some(&number) && is_lucky() {
                        names.insert(name.clone(), number);
                    }
                }
                Data::Folder(names)
            }
            (Data::File(seen), Data::File(durable)) if !Arc::ptr_eq(seen, durable) && is_lucky() => {
                // A file may get its new length without its new bytes.
                let mut bytes = if is_lucky() { seen.to_vec() } else { durable.to_vec() };
                bytes.resize(seen.len(), 0);
                Data::File(bytes.into())
            }
            (_, durable) => durable.clone(),
        };
        Node { mode, data }
    }
}

impl State {
    fn mount_empty(&mut self) {
        self.root = self.add(0o755, Data::Folder(BTreeMap::new()));
        self.count_links();
    }

    fn add(&mut self, mode: u32, data: Data) -> usize {
        let node = Node { mode, data };
        self.inodes.push(Inode { seen: node.clone(), durable: node, links: 0, modified: self.now });
        self.inodes.len() - 1
    }

    fn count_links(&mut self) {
        for inode in &mut self.inodes {
            inode.links = 0;
        }
        let mut reached = vec![self.root];
        while let Some(number) = reached.pop() {
            let inode = &mut self.inodes[number];
            inode.links += 1;
            if let (Data::Folder(names), 1) = (&inode.seen.data, inode.links) {
                reached.extend(names.values());
            }
        }
    }

    fn used_bytes(&self) -> u64 {
        self.inodes.iter().filter(|inode| inode.links > 0).map(|inode| inode.seen.size()).sum()
    }

    fn take_room(&self, bytes: u64) -> io::Result<()> {
        if bytes > 0 && self.used_bytes() + bytes > self.capacity { Err(Errno::NOSPC.into()) } else { Ok(()) }
    }

    fn names(&mut self, folder: usize) -> io::Result<&mut BTreeMap<Vec<u8>, usize>> {
        match &mut self.inodes[folder].seen.data {
            Data::Folder(names) => Ok(names),
            _ => Err(Errno::NOTDIR.into()),
        }
    }

    fn bytes(&mut self, file: usize) -> io::Result<&mut Arc<Vec<u8>>> {
        match &mut self.inodes[file].seen.data {
            Data::File(bytes) => Ok(bytes),
            _ => Err(Errno::ISDIR.into()),
        }
    }

    fn find(&self, start: usize, path: &[u8]) -> io::Result<usize> {
        let mut number = start;
        for name in path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b".")) {
            let Data::Folder(names) = &self.inodes[number].seen.data else {
                return Err(Errno::NOTDIR.into());
            };
            number = *names.get(name).ok_or(Errno::NOENT)?;
        }
        Ok(number)
    }

    /// Makes `path` a name of the inode, or of none.
    fn bind(&mut self, start: usize, path: &[u8], number: Option<usize>) -> io::Result<()> {
        let split = path.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1);
        let folder = self.find(start, &path[..split])?;
        let names = self.names(folder)?;
        let old = match number {
            Some(number) => names.insert(path[split..].to_vec(), number),
            None => names.remove(&path[split..]),
        };
        if let Some(old) = old {
            self.inodes[old].links = self.inodes[old].links.saturating_sub(1);
        }
        if let Some(number) = number {
            self.inodes[number].links += 1;
        }
        Ok(())
    }

    fn require_vacant(&self, start: usize, path: &[u8]) -> io::Result<()> {
        if if_exists(self.find(start, path))?.is_some() { Err(Errno::EXIST.into()) } else { Ok(()) }
    }

    fn make(&mut self, start: usize, path: &[u8], mode: u32, data: Data) -> io::Result<usize> {
        self.require_vacant(start, path)?;
        self.take_room(1)?;
        let number = self.add(mode, data);
        self.bind(start, path, Some(number))?;
        Ok(number)
    }

    fn write(&mut self, file: usize, new: &[u8], offset: usize) -> io::Result<()> {
        let end = offset + new.len();
        let growth = end.saturating_sub(self.bytes(file)?.len());
        self.take_room(growth as u64)?;
        let bytes = Arc::make_mut(self.bytes(file)?);
        bytes.resize(bytes.len().max(end), 0);
        bytes[offset..end].copy_from_slice(new);
        self.inodes[file].modified = self.now;
        Ok(())
    }
}

impl Node {
    fn size(&self) -> u64 {
        if let Data::File(bytes) = &self.data { bytes.len() as u64 } else { 0 }
    }

    fn kind(&self) -> FileKind {
        match self.data {
            Data::File(_) => FileKind::File,
            Data::Folder(_) => FileKind::Folder,
            Data::Symlink(_) => FileKind::Symlink,
        }
    }
}

/// Begins one system call.
fn call(state: &Mutex<State>) -> io::Result<MutexGuard<'_, State>> {
    let mut state = lock(state);
    match state.mishap.take() {
        Some((0, Mishap::Halt)) => state.is_halted = true,
        Some((0, Mishap::NoDescriptors)) => return Err(Errno::MFILE.into()),
        Some((calls, mishap)) => state.mishap = Some((calls - 1, mishap)),
        None => {}
    }
    if state.is_halted { Err(Errno::SHUTDOWN.into()) } else { Ok(state) }
}

fn open_inode(shared: &Arc<Mutex<State>>, state: &mut State, inode: usize) -> File {
    state.open_files += 1;
    Box::new(MemoryFile { state: shared.clone(), inode })
}

impl Volume for MemoryDisk {
    fn path(&self) -> &Path {
        &self.path
    }

    fn open(&self) -> io::Result<File> {
        let mut state = call(&self.state)?;
        let root = state.root;
        Ok(open_inode(&self.state, &mut state, root))
    }

    fn create(&self) -> io::Result<()> {
        Ok(())
    }

    fn delete(&self, inner_path: &str) -> io::Result<()> {
        let mut state = call(&self.state)?;
        let root = state.root;
        if if_exists(state.find(root, inner_path.as_bytes()))?.is_some() {
            state.bind(root, inner_path.as_bytes(), None)?;
            state.count_links();
        }
        Ok(())
    }
}

impl Drop for MemoryFile {
    fn drop(&mut self) {
        lock(&self.state).open_files -= 1;
    }
}

impl OpenFile for MemoryFile {
    fn open(&self, path: &[u8], access: Access) -> io::Result<File> {
        let mut state = call(&self.state)?;
        let empty = Data::File(Arc::default());
        let number = match (if_exists(state.find(self.inode, path))?, access) {
            (Some(number), _) => number,
            (None, Access::Write) => state.make(self.inode, path, 0o600, empty)?,
            (None, Access::Replace(mode)) => state.make(self.inode, path, mode, empty)?,
            (None, _) => return Err(Errno::NOENT.into()),
        };
        match (state.inodes[number].seen.kind(), access) {
            (FileKind::Symlink, _) => return Err(Errno::LOOP.into()),
            (FileKind::File, Access::Folder) => return Err(Errno::NOTDIR.into()),
            (_, Access::Replace(_)) => *state.bytes(number)? = Arc::default(),
            _ => {}
        }
        Ok(open_inode(&self.state, &mut state, number))
    }

    fn stat(&self, path: &[u8]) -> io::Result<Stat> {
        let state = call(&self.state)?;
        let number = state.find(self.inode, path)?;
        let Inode { seen, links, modified, .. } = &state.inodes[number];
        Ok(Stat {
            kind: seen.kind(),
            mode: seen.mode,
            size: seen.size(),
            disk_bytes: seen.size(),
            device: state.device,
            inode: number as u64,
            links: *links,
            modified: *modified,
        })
    }

    fn list(&self) -> io::Result<Vec<Vec<u8>>> {
        Ok(call(&self.state)?.names(self.inode)?.keys().cloned().collect())
    }

    fn make_folder(&self, path: &[u8], mode: u32) -> io::Result<()> {
        call(&self.state)?.make(self.inode, path, mode, Data::Folder(BTreeMap::new())).map(drop)
    }

    fn make_symlink(&self, path: &[u8], target: &[u8]) -> io::Result<()> {
        call(&self.state)?.make(self.inode, path, 0o777, Data::Symlink(target.into())).map(drop)
    }

    fn read_symlink(&self, path: &[u8]) -> io::Result<Vec<u8>> {
        let state = call(&self.state)?;
        match &state.inodes[state.find(self.inode, path)?].seen.data {
            Data::Symlink(target) => Ok(target.clone()),
            _ => Err(Errno::INVAL.into()),
        }
    }

    fn hard_link(&self, path: &[u8], folder: &dyn OpenFile, new_path: &[u8]) -> io::Result<()> {
        let mut state = call(&self.state)?;
        let folder = downcast::<Self>(folder).inode;
        let number = state.find(self.inode, path)?;
        state.require_vacant(folder, new_path)?;
        state.bind(folder, new_path, Some(number))
    }

    fn rename(&self, path: &[u8], folder: &dyn OpenFile, new_path: &[u8], replaces: bool) -> io::Result<()> {
        let mut state = call(&self.state)?;
        let folder = downcast::<Self>(folder).inode;
        let number = state.find(self.inode, path)?;
        if !replaces {
            state.require_vacant(folder, new_path)?;
        }
        state.bind(folder, new_path, Some(number))?;
        state.bind(self.inode, path, None)
    }

    fn remove_file(&self, path: &[u8]) -> io::Result<()> {
        let mut state = call(&self.state)?;
        if state.inodes[state.find(self.inode, path)?].seen.kind() == FileKind::Folder {
            return Err(Errno::ISDIR.into());
        }
        state.bind(self.inode, path, None)
    }

    fn remove_empty_folder(&self, path: &[u8]) -> io::Result<()> {
        let mut state = call(&self.state)?;
        let number = state.find(self.inode, path)?;
        if !state.names(number)?.is_empty() {
            return Err(Errno::NOTEMPTY.into());
        }
        state.bind(self.inode, path, None)
    }

    fn read_exact_at(&self, room: &mut [u8], offset: u64) -> io::Result<()> {
        let mut state = call(&self.state)?;
        let range = offset as usize..offset as usize + room.len();
        room.copy_from_slice(state.bytes(self.inode)?.get(range).ok_or(io::ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        call(&self.state)?.write(self.inode, bytes, offset as usize)
    }

    fn append(&self, bytes: &[u8]) -> io::Result<()> {
        let mut state = call(&self.state)?;
        let end = state.bytes(self.inode)?.len();
        state.write(self.inode, bytes, end)
    }

    fn set_len(&self, len: u64) -> io::Result<()> {
        Arc::make_mut(call(&self.state)?.bytes(self.inode)?).resize(len as usize, 0);
        Ok(())
    }

    fn set_mode(&self, mode: u32) -> io::Result<()> {
        call(&self.state)?.inodes[self.inode].seen.mode = mode;
        Ok(())
    }

    fn touch(&self) -> io::Result<()> {
        let mut state = call(&self.state)?;
        state.inodes[self.inode].modified = state.now;
        Ok(())
    }

    fn set_modified(&self, path: &[u8], time: UnixNanos) -> io::Result<()> {
        let inode = self.stat(path)?.inode;
        lock(&self.state).inodes[inode as usize].modified = time as f64 / 1e9;
        Ok(())
    }

    fn reflink(&self, _source: &dyn OpenFile) -> io::Result<()> {
        Err(Errno::OPNOTSUPP.into())
    }

    fn sync(&self, scope: SyncScope) -> io::Result<()> {
        let mut state = call(&self.state)?;
        let synced =
            if scope == SyncScope::FileSystem { 0..state.inodes.len() } else { self.inode..self.inode + 1 };
        for inode in &mut state.inodes[synced] {
            inode.durable.data = inode.seen.data.clone();
            if scope != SyncScope::Data {
                inode.durable.mode = inode.seen.mode;
            }
        }
        Ok(())
    }

    fn space(&self) -> io::Result<Space> {
        let state = call(&self.state)?;
        let free_bytes = state.capacity.saturating_sub(state.used_bytes());
        Ok(Space { free_bytes, total_bytes: state.capacity, free_inodes: u64::MAX, is_read_only: false })
    }

    fn try_lock(&self) -> io::Result<bool> {
        Ok(true)
    }

    fn now(&self) -> Seconds {
        lock(&self.state).now
    }
}
