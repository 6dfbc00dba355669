//! A daemon's data folder: a lock, a format version, a secret, and records in an embedded database.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use redb::{ReadableDatabase, TableDefinition};
use serde::de::DeserializeOwned;

use crate::{Invalid, frame, invalid, signing};

const FORMAT: u32 = 1;
const TABLE: TableDefinition<&[u8], &[u8]> = TableDefinition::new("records");
const CACHE_BYTES: usize = 4 << 20;

pub struct Database {
    db: redb::Database,
    path: PathBuf,
    _lock: File,
}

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

    /// The records whose keys start with `prefix`, in the order of their keys.
    pub fn read<T: DeserializeOwned>(&self, prefix: &[u8]) -> Result<Vec<T>, Invalid> {
        let read = || -> Result<Vec<T>, Box<dyn std::error::Error>> {
            let table = match self.db.begin_read()?.open_table(TABLE) {
                Err(redb::TableError::TableDoesNotExist(_)) => return Ok(Vec::new()),
                table => table?,
            };
            let mut records = Vec::new();
            for entry in redb::ReadableTable::range(&table, prefix..)? {
                let (key, value) = entry?;
                if !key.value().starts_with(prefix) {
                    break;
                }
                records.push(frame::decode(value.value())?);
            }
            Ok(records)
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
            let staged = path.with_extension("staged");
            let mut file =
                File::options().write(true).create(true).truncate(true).mode(0o600).open(&staged)?;
            file.write_all(&signing::random::<32>()).and_then(|()| file.sync_all())?;
            fs::rename(staged, &path)?;
            File::open(folder)?.sync_all()?;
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
    fs::create_dir_all(folder).map_err(failed)?;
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
