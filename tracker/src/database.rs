//! The tracker's records in an embedded database.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use redb::{ReadableDatabase, StorageBackend, TableDefinition, backends::InMemoryBackend};
use strew_protocol::{
    Invalid,
    data_folder::{create_private, folder_of, lock_folder, secret_path, staged_path},
};
use tracing::warn;

const TABLE: TableDefinition<&[u8], &[u8]> = TableDefinition::new("records");
/// redb checks pages only when it opens the file. Up to this size they stay in memory from then on, so
/// that later damage to the file is not copied into new pages, under a checksum that fits.
const CACHE_BYTES: usize = 512 << 20;

pub struct Database {
    /// `None` while the file cannot be written. After a failed write, redb must open it anew.
    db: Option<redb::Database>,
    path: PathBuf,
    _lock: File,
}

pub type Entry = (Vec<u8>, Vec<u8>);
/// Sets a key's value, or removes the key.
pub type Update = (Vec<u8>, Option<Vec<u8>>);

impl Database {
    /// `daemon` names the files, so that a tracker and a peer may share a folder. A damaged database is
    /// refused, or else with `replaces_damaged` moved aside. One that cannot be written is not.
    pub fn open(folder: &Path, daemon: &str, replaces_damaged: bool) -> Result<Self, Invalid> {
        let lock = lock_folder(folder, daemon, "--data-dir")?;
        let mut database = Self { db: None, path: folder.join(format!("{daemon}.redb")), _lock: lock };
        let is_new = match fs::metadata(&database.path) {
            // The secret is made after the database, so beside one, an empty file has lost its records.
            Ok(found) => found.len() == 0 && !secret_path(folder, daemon).exists(),
            Err(error) => error.kind() == io::ErrorKind::NotFound,
        };
        if is_new {
            database.create().map_err(|error| database.write_error(error))?;
        }
        match database.read_entries() {
            Err(error) if replaces_damaged && !is_from_system(&error) => {
                database.db = None;
                let aside = database.path.with_added_extension("damaged");
                let replaced = fs::rename(&database.path, &aside).map_err(redb::Error::from);
                replaced.and_then(|()| database.create()).map_err(|error| database.write_error(error))?;
                warn!("the database is damaged ({error}), and has been moved to {}", aside.display());
            }
            Err(error) => return Err(database.read_error(error)),
            Ok(_) => {}
        }
        Ok(database)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Every key and its value, in the order of the keys. It needs no room on the disk.
    pub fn read(&mut self) -> Result<Vec<Entry>, Invalid> {
        self.read_entries().map_err(|error| self.read_error(error))
    }

    fn read_entries(&mut self) -> Result<Vec<Entry>, redb::Error> {
        match self.writable() {
            Ok(db) => read_entries(db),
            Err(error) if is_from_system(&error) => self.copy_to_memory().and_then(|db| read_entries(&db)),
            Err(error) => Err(error),
        }
    }

    fn read_error(&self, error: redb::Error) -> Invalid {
        let path = self.path.display();
        match error {
            error if is_from_system(&error) => Invalid(format!("cannot read {path}: {error}")),
            error => Invalid(format!(
                "{path} is damaged ({error}); restore a backup with --restore, or move it away to start with no records"
            )),
        }
    }

    /// All or nothing, and durable when it succeeds. After a failure, [`Self::read`] tells which it was.
    pub fn commit(&mut self, updates: &[Update]) -> Result<(), Invalid> {
        let result = self.writable().and_then(|db| write_updates(db, updates));
        if result.is_err() {
            self.db = None;
        }
        result.map_err(|error| self.write_error(error))
    }

    /// Succeeds if the disk takes that many bytes, and the database a commit. The file has holes, so a
    /// commit alone may succeed on a disk that is too full for the next.
    pub fn check_writable(&mut self, bytes: u64) -> Result<(), Invalid> {
        let fill = || {
            let staged = staged_path(&self.path);
            let mut file = create_private(&staged)?;
            fs::remove_file(staged)?;
            io::copy(&mut io::repeat(1).take(bytes), &mut file)?;
            file.sync_data()
        };
        fill().map_err(|error| self.write_error(error.into()))?;
        self.commit(&[])
    }

    /// The file gets its name only when it is whole.
    fn create(&self) -> Result<(), redb::Error> {
        let staged = staged_path(&self.path);
        create_private(&staged)?;
        redb::Database::create(&staged)?.close()?;
        fs::rename(staged, &self.path)?;
        Ok(File::open(folder_of(&self.path))?.sync_all()?)
    }

    fn writable(&mut self) -> Result<&redb::Database, redb::Error> {
        let db = match self.db.take() {
            Some(db) => db,
            None => checking_builder().open(&self.path)?,
        };
        Ok(self.db.insert(db))
    }

    /// redb writes to a file in order to open it, unless that was closed in good order.
    fn copy_to_memory(&self) -> Result<redb::Database, redb::Error> {
        let bytes = fs::read(&self.path)?;
        if bytes.is_empty() {
            return Err(redb::Error::Corrupted("the file is empty".into()));
        }
        let copy = InMemoryBackend::new();
        copy.set_len(bytes.len() as u64)?;
        copy.write(0, &bytes)?;
        Ok(checking_builder().create_with_backend(copy)?)
    }

    fn write_error(&self, error: redb::Error) -> Invalid {
        let cause = match error {
            redb::Error::Io(error) => error.to_string(),
            error => error.to_string(),
        };
        Invalid(format!("cannot write {}: {cause}", self.path.display()))
    }
}

/// Without the check, redb trusts the file, and damage makes it panic or return other bytes.
fn checking_builder() -> redb::Builder {
    let mut builder = redb::Builder::new();
    builder.set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true);
    builder
}

/// redb also reports some kinds of damage as I/O errors, but those have no error number.
fn is_from_system(error: &redb::Error) -> bool {
    matches!(error, redb::Error::Io(error) if error.raw_os_error().is_some())
}

fn read_entries(db: &redb::Database) -> Result<Vec<Entry>, redb::Error> {
    let table = match db.begin_read()?.open_table(TABLE) {
        Err(redb::TableError::TableDoesNotExist(_)) => return Ok(Vec::new()),
        table => table?,
    };
    let entries = redb::ReadableTable::iter(&table)?;
    entries.map(|entry| Ok(entry.map(|(key, value)| (key.value().into(), value.value().into()))?)).collect()
}

fn write_updates(db: &redb::Database, updates: &[Update]) -> Result<(), redb::Error> {
    let mut transaction = db.begin_write()?;
    // With one phase, damage to the last commit looks like a crash during it, and redb drops it in silence.
    transaction.set_two_phase_commit(true);
    let mut table = transaction.open_table(TABLE)?;
    for (key, value) in updates {
        match value {
            Some(value) => table.insert(&key[..], &value[..])?,
            None => table.remove(&key[..])?,
        };
    }
    drop(table);
    Ok(transaction.commit()?)
}
