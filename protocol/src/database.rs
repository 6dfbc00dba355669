//! A daemon's data folder: a lock, a format version, a secret, and records in an embedded database.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use redb::{ReadableDatabase, TableDefinition};

use crate::{Invalid, invalid, signing};

const FORMAT: u32 = 1;
const TABLE: TableDefinition<&[u8], &[u8]> = TableDefinition::new("records");
const CACHE_BYTES: usize = 4 << 20;

pub struct Database {
    db: redb::Database,
    path: PathBuf,
    _lock: File,
}

pub type Entry = (Vec<u8>, Vec<u8>);
/// Sets a key's value, or removes the key.
pub type Update = (Vec<u8>, Option<Vec<u8>>);

impl Database {
    /// `daemon` names the files, so that a tracker and a peer may share a folder.
    pub fn open(folder: &Path, daemon: &str) -> Result<Self, Invalid> {
        let lock = lock_folder(folder, daemon, "--data-dir")?;
        let path = folder.join(format!("{daemon}.redb"));
        let open = || -> Result<_, redb::Error> {
            let mut options = File::options();
            options.read(true).write(true).create(true).mode(0o600).open(&path)?;
            let db = redb::Builder::new().set_cache_size(CACHE_BYTES).create(&path)?;
            File::open(folder)?.sync_all()?;
            Ok(db)
        };
        let db = open().map_err(|error| Invalid(format!("cannot open {}: {error}", path.display())))?;
        Ok(Self { db, path, _lock: lock })
    }

    /// Every key and its value, in the order of the keys.
    pub fn read(&self) -> Result<Vec<Entry>, Invalid> {
        let read = || -> Result<_, redb::Error> {
            let table = match self.db.begin_read()?.open_table(TABLE) {
                Err(redb::TableError::TableDoesNotExist(_)) => return Ok(Vec::new()),
                table => table?,
            };
            let entries = redb::ReadableTable::iter(&table)?;
            entries
                .map(|entry| Ok(entry.map(|(key, value)| (key.value().into(), value.value().into()))?))
                .collect()
        };
        read().map_err(|error| Invalid(format!("cannot read {}: {error}", self.path.display())))
    }

    /// All or nothing, and durable when it returns.
    pub fn commit(&self, writes: &[Update]) -> Result<(), Invalid> {
        let commit = || -> Result<(), redb::Error> {
            let transaction = self.db.begin_write()?;
            let mut table = transaction.open_table(TABLE)?;
            for (key, value) in writes {
                match value {
                    Some(value) => table.insert(&key[..], &value[..])?,
                    None => table.remove(&key[..])?,
                };
            }
            drop(table);
            Ok(transaction.commit()?)
        };
        commit().map_err(|error| Invalid(format!("cannot write {}: {error}", self.path.display())))
    }
}

/// Random bytes that stay the same for as long as the folder exists. The caller holds its lock.
pub fn secret(folder: &Path, daemon: &str) -> Result<[u8; 32], Invalid> {
    let path = folder.join(format!("{daemon}.secret"));
    let load = || {
        if !path.try_exists()? {
            replace_file(&path, &signing::random::<32>())?;
        }
        fs::read(&path)?.try_into().map_err(|_| io::Error::other("it is damaged"))
    };
    load().map_err(|error: io::Error| Invalid(format!("cannot use {}: {error}", path.display())))
}

/// Claims a folder for as long as the returned file is open, and checks its format before anything
/// in it is touched.
pub fn lock_folder(folder: &Path, daemon: &str, flag: &str) -> Result<File, Invalid> {
    let shown = folder.display();
    let failed = |error: io::Error| Invalid(format!("cannot use {shown} (from {flag}): {error}"));
    create_folder(folder).map_err(failed)?;
    let path = folder.join(format!("{daemon}.format"));
    let mut file = File::options().read(true).append(true).create(true).open(path).map_err(failed)?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            invalid!("another strew {daemon} is using {shown}; stop it, or give this one its own {flag}")
        }
        Err(TryLockError::Error(error)) => return Err(failed(error)),
    }
    match io::read_to_string(&file).map_err(failed)?.trim() {
        "" => {
            file.write_all(format!("{FORMAT}\n").as_bytes()).and_then(|()| file.sync_all()).map_err(failed)?
        }
        found if found == FORMAT.to_string() => {}
        found => {
            invalid!("{shown} has format {found:?}, and this strew reads format {FORMAT}; upgrade strew")
        }
    }
    Ok(file)
}

/// In one durable step, for its owner alone.
pub fn replace_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let staged = path.with_added_extension("staged");
    let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&staged)?;
    file.write_all(bytes).and_then(|()| file.sync_all())?;
    fs::rename(staged, path)?;
    File::open(folder_of(path))?.sync_all()
}

/// Makes what is missing of a path, durably.
pub fn create_folder(path: &Path) -> io::Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|above| !Path::new(".").join(above).exists()).collect();
    fs::create_dir_all(path)?;
    missing.into_iter().try_for_each(|made| File::open(folder_of(made))?.sync_all())
}

fn folder_of(path: &Path) -> PathBuf {
    Path::new(".").join(path.parent().unwrap_or(path))
}
