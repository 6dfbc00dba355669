//! A private folder that goes when it is dropped, whatever the modes inside it.

use std::{
    fs::Permissions,
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

pub struct Scratch(PathBuf);

impl Scratch {
    pub fn new(parent: &Path, prefix: &str) -> io::Result<Self> {
        let made = tempfile::Builder::new()
            .prefix(prefix)
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(parent)?;
        Ok(Self(made.keep()))
    }

    /// Takes charge of a folder that exists.
    pub fn adopt(path: PathBuf) -> Self {
        Self(path)
    }

    /// Moves it into another folder of the same mount.
    pub fn move_into(&mut self, parent: &Path) -> io::Result<()> {
        let path = parent.join(self.0.file_name().unwrap_or_default());
        std::fs::rename(&self.0, &path)?;
        self.0 = path;
        Ok(())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn clear(&self) {
        // A peer that is stopping may still be adding files.
        for _ in 0..50 {
            if strew_peer::delete(&self.0).is_ok() {
                return;
            }
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.clear();
    }
}
