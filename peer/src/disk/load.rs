//! Claims a store folder and finds out what it holds. That takes no room on the disk, unless the folder is new.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::Arc,
};

use strew_protocol::{
    data_folder::FORMAT,
    dest::{Dest, STORE_FOLDER},
    frame,
    hash::Id,
    listing::Item,
    lock,
    manifest::{Kind, Seal},
    signing::PublicKey,
    spec::{Plan, Spec, Strategy},
};

use super::{
    Access, CopyError, CopyName, DiskError, Epoch, File, FileKind, FoundCopy, Inventory, Occupant, Place,
    Record, Stat, Store, StoredCopy, SyncScope,
    dests::{enter, linked_copy, make_and_enter},
    file::{if_exists, join},
    files::SINGLE_SYNCS_MAX,
    is_damage,
    store::{Claim, FORMAT_FILE, OpenStore},
};

/// Others may open a version that they have been told of, but not list them.
const FOLDER_MODE: u32 = 0o711;
/// The search for copies without a record looks at this many names under the dest root.
const SEARCHED_NAMES_MAX: usize = 2_000_000;

impl Store {
    /// The first load, which makes the folders that are missing.
    pub fn load(&self) -> Result<Inventory, DiskError> {
        self.load_in(Epoch::default(), true)
    }

    pub(super) fn load_in(&self, epoch: Epoch, creates: bool) -> Result<Inventory, DiskError> {
        // The path may still lead to the folder that is locked.
        let old_claim = std::mem::replace(&mut *lock(&self.claim), Err(DiskError::Moved));
        drop(old_claim);
        let loaded = self
            .claim_folder(epoch, creates)
            .and_then(|(store, claim)| Ok((store.read_inventory(self.place)?, claim)));
        match loaded {
            Ok((inventory, claim)) => {
                *lock(&self.claim) = Ok(Arc::new(claim));
                Ok(inventory)
            }
            Err(error) => {
                let root = self.root_path().display();
                let error = DiskError::Failed(format!("cannot use {root} (from {}): {error}", self.flag()));
                *lock(&self.claim) = Err(error.clone());
                Err(error)
            }
        }
    }

    fn flag(&self) -> &'static str {
        if self.place == Place::Dest { "--dest-root" } else { "--data-dir" }
    }

    fn claim_folder(&self, epoch: Epoch, creates: bool) -> io::Result<(OpenStore<'_>, Claim)> {
        if creates {
            self.volume.create()?;
        }
        let root = self.volume.open()?;
        let folder = match if_exists(enter(&*root, STORE_FOLDER))? {
            Some(folder) => folder,
            None if creates => make_and_enter(&*root, STORE_FOLDER)?,
            None => return Err(io::ErrorKind::NotFound.into()),
        };
        let store = OpenStore { volume: &*self.volume, root, folder, store: self };
        let file = store.open_format_file()?;
        if !file.try_lock()? {
            let why =
                format!("another strew peer is using it; stop it, or give this one its own {}", self.flag());
            return Err(io::Error::other(why));
        }
        store.check_format(&file)?;
        if store.folder.stat(b"")?.mode != FOLDER_MODE {
            store.folder.set_mode(FOLDER_MODE)?;
        }
        // A process that was killed may have left names that are not durable yet, and the node relies on what it reads.
        if !store.folder.space()?.is_read_only {
            store.root.sync(SyncScope::File)?;
            store.folder.sync(SyncScope::File)?;
        }
        let stat = file.stat(b"")?;
        Ok((store, Claim { _file: file, stat, epoch }))
    }
}

impl OpenStore<'_> {
    /// NFS locks only files that are open for writing.
    fn open_format_file(&self) -> io::Result<File> {
        match self.folder.open(FORMAT_FILE, Access::Update) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                self.folder.open(FORMAT_FILE, Access::Write)
            }
            Err(error) if error.kind() == io::ErrorKind::ReadOnlyFilesystem => {
                self.folder.open(FORMAT_FILE, Access::Read)
            }
            opened => opened,
        }
    }

    fn check_format(&self, file: &File) -> io::Result<()> {
        match String::from_utf8_lossy(&self.read_small(FORMAT_FILE)?).trim_matches(['\0', '\n', '\r', ' ']) {
            "" => {
                // An empty file stands for this format, so a disk without room for the number is of use all the same.
                let _ =
                    file.append(format!("{FORMAT}\n").as_bytes()).and_then(|()| file.sync(SyncScope::File));
                Ok(())
            }
            found if found == FORMAT.to_string() => Ok(()),
            found => Err(io::Error::other(format!(
                "it has format {found:?}, and this strew reads format {FORMAT}; upgrade strew"
            ))),
        }
    }

    fn read_inventory(&self, place: Place) -> io::Result<Inventory> {
        let mut inventory = Inventory {
            space: self.folder.space()?,
            device: self.folder.stat(b"")?.device,
            ..Inventory::default()
        };
        let names = self.list_by_content()?;
        let mut unrecorded = BTreeMap::new();
        for (&name, extensions) in &names {
            self.discard_if_listed(name, extensions, &["staged", "link"]);
            if !extensions.contains("") {
                inventory.garbage.push(name);
            } else if let Some(record) = self.read_record(name)? {
                self.discard_if_listed(name, extensions, &["part"]);
                inventory.copies.push(self.found_copy(place, name, record, false)?);
            } else if !extensions.contains("record")
                && let Some(label) =
                    self.read_undamaged(&name.with("part"))?.and_then(|bytes| frame::decode(&bytes).ok())
            {
                inventory.parts.push((name, label));
            } else {
                match self.folder.stat(&name.content()) {
                    Err(error) if is_about_the_file(&error) => inventory.garbage.push(name),
                    stat => drop(unrecorded.insert(name, stat?)),
                }
            }
        }
        let mut search =
            if place == Place::Dest { self.search_dests(&unrecorded)? } else { Search::default() };
        for (name, stat) in unrecorded {
            if let Some(dest) = search.found.remove(&name) {
                inventory
                    .notes
                    .push(format!("the record of {dest} was damaged or missing, and has been rebuilt"));
                inventory.copies.push(self.found_copy(
                    place,
                    name,
                    self.rebuild_record(name, dest, &stat),
                    true,
                )?);
            } else if search.is_incomplete {
                inventory
                    .notes
                    .push(format!("{name} has no intact record, and stays, since a dest may lead to it"));
            } else if names[&name].contains("record") && self.has_additions(name)? {
                let path = self.volume.path().join(STORE_FOLDER).join(name.to_string());
                inventory.notes.push(format!(
                    "{} has a damaged record, and stays for the files that were added to it; delete it when done",
                    path.display()
                ));
            } else {
                if names[&name].contains("record") {
                    inventory
                        .notes
                        .push(format!("the record of {name} was damaged, so that copy has been given up"));
                }
                inventory.garbage.push(name);
            }
        }
        // A newer version may keep files here that this one does not know. They go with their content.
        for name in &inventory.garbage {
            for extension in
                names[name].iter().filter(|extension| !["", "record"].contains(&extension.as_str()))
            {
                self.discard(&name.with(extension));
            }
        }
        if !inventory.space.is_read_only {
            self.sync_dests(&inventory.copies)?;
        }
        Ok(inventory)
    }

    /// A process that was killed may have left a link that is not durable, and the copy that it replaced may now go.
    fn sync_dests(&self, copies: &[FoundCopy]) -> io::Result<()> {
        let dests = copies.iter().filter(|copy| copy.is_at_dest).map(|copy| &copy.record.dest);
        let parents = BTreeSet::from_iter(dests.filter_map(|dest| Some(dest.as_str().rsplit_once('/')?.0)));
        if parents.len() > SINGLE_SYNCS_MAX {
            return self.folder.sync(SyncScope::FileSystem);
        }
        for parent in parents {
            match self
                .root
                .open(parent.as_bytes(), Access::Folder)
                .and_then(|folder| folder.sync(SyncScope::File))
            {
                Err(error) if is_about_the_file(&error) => {}
                synced => synced?,
            }
        }
        Ok(())
    }

    /// Whether a tree holds anything that its manifest does not list.
    fn has_additions(&self, name: CopyName) -> io::Result<bool> {
        let copy = match StoredCopy::open_in(&*self.folder, &name.content()) {
            Ok(copy) => copy,
            Err(CopyError::Io(error)) if !is_about_the_file(&error) => return Err(error),
            Err(_) => return Ok(false),
        };
        let entries = || copy.manifest.packs().flat_map(|entries| entries.iter());
        let listed = BTreeSet::from_iter(entries().map(|entry| &*entry.path));
        let folders = entries().filter(|entry| matches!(entry.item, Item::Folder { .. }));
        let top = copy.manifest.spec().plan.is_tree().then_some(&[][..]);
        for folder in top.into_iter().chain(folders.map(|entry| &*entry.path)) {
            let path = if folder.is_empty() { name.content() } else { join(&name.content(), folder) };
            match self.folder.open(&path, Access::ReadOwn).and_then(|folder| folder.list()) {
                Ok(names) if names.iter().any(|name| !listed.contains(&*join(folder, name))) => {
                    return Ok(true);
                }
                Err(error) if !is_about_the_file(&error) => return Err(error),
                _ => {}
            }
        }
        Ok(false)
    }

    /// The extensions that each name has in the folder. That of the content itself is empty.
    fn list_by_content(&self) -> io::Result<BTreeMap<CopyName, BTreeSet<String>>> {
        let mut names: BTreeMap<CopyName, BTreeSet<String>> = BTreeMap::new();
        for file_name in self.folder.list()? {
            let file_name = String::from_utf8_lossy(&file_name);
            let (stem, extension) = file_name.split_once('.').unwrap_or((&file_name, ""));
            if let Some(name) = CopyName::parse(stem) {
                names.entry(name).or_default().insert(extension.into());
            }
        }
        Ok(names)
    }

    fn discard_if_listed(&self, name: CopyName, listed: &BTreeSet<String>, extensions: &[&str]) {
        for extension in extensions.iter().filter(|&&extension| listed.contains(extension)) {
            self.discard(&name.with(extension));
        }
    }

    fn read_record(&self, name: CopyName) -> io::Result<Option<Record>> {
        let record = self.read_undamaged(&name.with("record"))?.and_then(|bytes| Record::decode(&bytes).ok());
        Ok(record.filter(|record| record.spec.broadcast == name.broadcast))
    }

    /// `None` if the file is missing, or cannot be read for a cause of its own.
    fn read_undamaged(&self, name: &[u8]) -> io::Result<Option<Vec<u8>>> {
        match self.read_small(name) {
            Err(error) if is_about_the_file(&error) => Ok(None),
            read => read.map(Some),
        }
    }

    fn found_copy(
        &self,
        place: Place,
        name: CopyName,
        record: Record,
        is_rebuilt: bool,
    ) -> io::Result<FoundCopy> {
        // Both give only hints.
        let manifest = self.folder.stat(&name.with("manifest")).ok();
        let record_file = self.folder.stat(&name.with("record")).ok().filter(|_| !is_rebuilt);
        Ok(FoundCopy {
            name,
            is_rebuilt,
            is_at_dest: place == Place::Dest && self.is_at_dest(name, &record.dest)?,
            used_at: manifest.map_or(0.0, |stat| stat.modified),
            checked_at: record_file.map_or(0.0, |stat| stat.modified),
            manifest_bytes: manifest.map_or(0, |stat| stat.size),
            record,
        })
    }

    fn is_at_dest(&self, name: CopyName, dest: &Dest) -> io::Result<bool> {
        match self.occupant(dest, &[name]) {
            Err(error) if is_about_the_file(&error) => Ok(false),
            found => Ok(found? == Occupant::Copy(name)),
        }
    }

    /// The manifest has all but the version, which comes with the tracker's next order. Without a manifest either, the
    /// copy counts as damaged, and the record only says that it is ours.
    fn rebuild_record(&self, name: CopyName, dest: Dest, stat: &Stat) -> Record {
        let copy = self.open_copy(name).ok().filter(|copy| copy.manifest.spec().broadcast == name.broadcast);
        let is_damaged = copy.is_none();
        let (spec, seal) = match copy {
            Some(copy) => (copy.manifest.spec().clone(), copy.seal),
            None => {
                let entries = (stat.kind == FileKind::Folder).then_some(0);
                let plan = Plan { entries, ..Plan::new(Strategy::Swarm, None) };
                let spec = Spec { broadcast: name.broadcast, origin: PublicKey([0; 32]), plan };
                (spec, Seal { id: Id([0; 32]), size: 0, kind: Kind::File { mode: 0 } })
            }
        };
        Record { spec, dest, seal, version: None, is_wanted: true, is_damaged, sequence: 1 }
    }

    /// Walks the dest root for links to these contents.
    fn search_dests(&self, contents: &BTreeMap<CopyName, Stat>) -> io::Result<Search> {
        let may_be_linked = |stat: &Stat| stat.kind == FileKind::Folder || stat.links > 1;
        let sought = contents.values().filter(|stat| may_be_linked(stat)).count();
        let by_inode =
            BTreeMap::from_iter(contents.iter().map(|(&name, stat)| ((stat.device, stat.inode), name)));
        let mut search = Search::default();
        let mut folders = vec![Vec::new()];
        let mut names_seen = 0;
        while let Some(path) = folders.pop().filter(|_| search.found.len() < sought) {
            let mut visit = || {
                let folder = self.root.open(if path.is_empty() { b"." } else { &path }, Access::Read)?;
                for name in folder.list()? {
                    names_seen += 1;
                    let inner = join(&path, &name);
                    let Some(dest) = str::from_utf8(&inner).ok().and_then(|text| text.parse::<Dest>().ok())
                    else {
                        continue;
                    };
                    let Some(stat) = if_exists(folder.stat(&name))? else { continue };
                    let linked = match stat.kind {
                        FileKind::Folder => {
                            folders.push(inner);
                            None
                        }
                        FileKind::Symlink => linked_copy(&dest, &folder.read_symlink(&name)?),
                        FileKind::File | FileKind::Other => by_inode.get(&(stat.device, stat.inode)).copied(),
                    };
                    if let Some(name) = linked.filter(|name| contents.contains_key(name)) {
                        search.found.entry(name).or_insert(dest);
                    }
                }
                io::Result::Ok(())
            };
            match visit() {
                Ok(()) => {}
                // The peer cannot have delivered into a folder that is closed to it, such as `lost+found`.
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
                Err(error) if is_about_the_file(&error) => search.is_incomplete = true,
                Err(error) => return Err(error),
            }
            if names_seen > SEARCHED_NAMES_MAX {
                search.is_incomplete = true;
                break;
            }
        }
        Ok(search)
    }
}

/// Any other error, such as a lack of descriptors, says nothing about what is on the disk. It fails the load.
fn is_about_the_file(error: &io::Error) -> bool {
    is_damage(error) || matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::NotADirectory)
}

#[derive(Default)]
struct Search {
    found: BTreeMap<CopyName, Dest>,
    is_incomplete: bool,
}
