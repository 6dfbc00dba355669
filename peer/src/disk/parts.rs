//! Makes the part that new content goes into, out of abandoned ones where it can.

use std::{io, sync::Arc};

use strew_protocol::{dest::STORE_FOLDER, frame};

use super::{
    Access, ContentFiles, CopyName, Create, DiskError, Done, FileKind, OpenFile, borrowing::Lender,
    file::join, store::OpenStore,
};

impl OpenStore<'_> {
    pub fn create(&self, create: Create) -> Result<Done, DiskError> {
        if let Some(replaceable) = &create.replaceable {
            self.replaceable_occupant(&create.label.dest, replaceable)?;
        }
        for files in create.forebears.iter().filter_map(|forebear| forebear.files.upgrade()) {
            files.stop_writing();
        }
        let forebears = Vec::from_iter(create.forebears.iter().map(|forebear| forebear.name));
        // A lone file is made of one forebear, and a tree draws on all of them.
        let (old_file, old_trees) = match create.label.is_tree {
            true => (None, forebears),
            false => (forebears.into_iter().max_by_key(|&name| self.disk_bytes(name)), Vec::new()),
        };
        // A tree may be able to borrow all of the files that it updates.
        let lender = self.store.outdated.as_ref().filter(|outdated| outdated.is_tree());
        let bytes_at_hand = || {
            let in_parts: u64 = old_trees.iter().chain(&old_file).map(|&name| self.disk_bytes(name)).sum();
            in_parts + lender.map_or(0, |lender| disk_bytes(&*lender.root, b"."))
        };
        self.check_room(&create, bytes_at_hand)?;
        let mut files =
            self.make_part(&create, old_file).map_err(|error| self.failed_with_size(&error, create.size))?;
        files.lender = self.store.outdated.clone().map(Lender::new);
        let open = |name: &CopyName| ContentFiles::open(&*self.folder, &name.content()).ok();
        Ok(Done::Created { files: Arc::new(files), old_trees: old_trees.iter().filter_map(open).collect() })
    }

    fn make_part(&self, create: &Create, old_file: Option<CopyName>) -> io::Result<ContentFiles> {
        let name = create.name.content();
        self.write_small(&create.name.with("part"), &frame::encode(&create.label))?;
        // A file with a second name may be a user's by now, and must not be written.
        let is_unshared = |old: &CopyName| self.folder.stat(&old.content()).is_ok_and(|stat| stat.links == 1);
        match old_file
            .filter(is_unshared)
            .map(|old| self.folder.rename(&old.content(), &*self.folder, &name, true))
        {
            Some(Ok(())) => ContentFiles::take_over_file(&*self.folder, &name),
            _ => match self.create_beside_dest(create) {
                Some(files) => Ok(files),
                None => ContentFiles::create(&*self.folder, &name, create.label.is_tree),
            },
        }
    }

    /// Content must get the group and the ACL that it would have if it were written at its dest. Only the kernel can
    /// give a group that the daemon is not in. So it is made there, empty, and moved to the store at once.
    fn create_beside_dest(&self, create: &Create) -> Option<ContentFiles> {
        let folder =
            self.open_nearest_folder(&create.label.dest).filter(|folder| folder.passes_on_rights())?;
        let passing_name = format!("{STORE_FOLDER}-{}", create.name).into_bytes();
        let files = ContentFiles::create(&*folder, &passing_name, create.label.is_tree).ok()?;
        if folder.rename(&passing_name, &*self.folder, &create.name.content(), true).is_ok() {
            return Some(files);
        }
        let _ = folder.remove_file(&passing_name).or_else(|_| folder.remove_empty_folder(&passing_name));
        None
    }

    fn check_room(&self, create: &Create, bytes_at_hand: impl Fn() -> u64) -> Result<(), DiskError> {
        let space = self.folder.space().map_err(|error| self.failed(&error))?;
        let free_bytes = space.free_bytes.saturating_sub(create.promised_bytes);
        let mut needed_bytes = create.needed_bytes;
        if free_bytes < needed_bytes {
            needed_bytes = needed_bytes.saturating_sub(bytes_at_hand());
        }
        let lack = if free_bytes < needed_bytes {
            format!("{free_bytes} bytes free, and the content needs {needed_bytes}")
        } else if space.free_inodes < create.needed_inodes {
            format!("{} inodes free, and the content needs {}", space.free_inodes, create.needed_inodes)
        } else {
            return Ok(());
        };
        let root = self.volume.path().display();
        let or_remove = if self.store.is_permanent { ", or use `strew rm`" } else { "" };
        Err(DiskError::NoRoom(format!("{root} has {lack}; make room there{or_remove}")))
    }

    fn disk_bytes(&self, name: CopyName) -> u64 {
        disk_bytes(&*self.folder, &name.content())
    }
}

fn disk_bytes(parent: &dyn OpenFile, name: &[u8]) -> u64 {
    let mut paths = vec![name.to_vec()];
    let mut bytes = 0;
    while let Some(path) = paths.pop() {
        let Ok(stat) = parent.stat(&path) else { continue };
        bytes += stat.disk_bytes;
        if stat.kind == FileKind::Folder {
            let names = parent.open(&path, Access::Read).and_then(|folder| folder.list());
            paths.extend(names.unwrap_or_default().iter().map(|name| join(&path, name)));
        }
    }
    bytes
}
