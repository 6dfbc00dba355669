//! A daemon's data folder: its lock, its format version, its secret, and small files that change in one step.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use crate::{Invalid, invalid, signing};

pub const FORMAT: u32 = 1;

/// Random bytes that stay the same for as long as the folder exists. The caller holds its lock.
pub fn secret(folder: &Path, daemon: &str) -> Result<[u8; 32], Invalid> {
    let path = secret_path(folder, daemon);
    let load = || {
        if !path.try_exists()? {
            replace_file(&path, &signing::random::<32>())?;
        }
        fs::read(&path)?.try_into().map_err(|_| io::Error::other("it is damaged"))
    };
    load().map_err(|error: io::Error| Invalid(format!("cannot use {}: {error}", path.display())))
}

pub fn secret_path(folder: &Path, daemon: &str) -> PathBuf {
    folder.join(format!("{daemon}.secret"))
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
    let staged = staged_path(path);
    let mut file = create_private(&staged)?;
    file.write_all(bytes).and_then(|()| file.sync_all())?;
    fs::rename(staged, path)?;
    File::open(folder_of(path))?.sync_all()
}

pub fn staged_path(path: &Path) -> PathBuf {
    path.with_added_extension("staged")
}

pub fn create_private(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(true).mode(0o600).open(path)
}

/// Makes what is missing of a path, durably.
pub fn create_folder(path: &Path) -> io::Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|above| !Path::new(".").join(above).exists()).collect();
    fs::create_dir_all(path)?;
    missing.into_iter().try_for_each(|made| File::open(folder_of(made))?.sync_all())
}

pub fn folder_of(path: &Path) -> PathBuf {
    Path::new(".").join(path.parent().unwrap_or(path))
}
