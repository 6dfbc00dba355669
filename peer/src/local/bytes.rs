//! How a program gets at a copy that it has been lent, also if it reaches the socket but not the store, as in a container.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use strew_protocol::manifest::{Manifest, Seal};
use strew_transport::frames::FrameError;

use super::{Ask, Chunk, Held, Socket};
use crate::disk::{ContentFiles, CopyError, StoredCopy, real};

impl Socket {
    /// Runs `use_copy`, which may block, on the copy that the daemon has just lent. If this process cannot open that,
    /// the bytes come over the socket instead, and make a verified copy at the path that `own_path` gives. That path is
    /// returned then. After an error other than `Damaged`, the socket is of no more use.
    pub async fn use_lent_copy(
        &mut self,
        held: &Held,
        use_copy: impl FnOnce(StoredCopy) -> Result<(), CopyError> + Send + 'static,
        own_path: impl FnOnce() -> io::Result<PathBuf>,
    ) -> Result<Option<PathBuf>, CopyError> {
        let lent = held.clone();
        match blocking(move || Ok(lent.open().map(use_copy))).await? {
            Ok(used) => used.map(|()| None),
            Err(_) if self.reader.version() >= Some(2) => {
                let path = own_path()?;
                self.read_to(&path, held.about.seal).await?;
                Ok(Some(path))
            }
            // Such a daemon would give its copy up on our word.
            Err(_) if !held.is_in_sight() => Err(io::Error::other(format!(
                "this program cannot see {}; mount the store, or upgrade the daemon",
                held.path.display()
            ))
            .into()),
            Err(error) => Err(error),
        }
    }

    async fn read_to(&mut self, path: &Path, seal: Seal) -> Result<(), CopyError> {
        self.send(&Ask::Read).await?;
        let Chunk::Spec(spec) = self.chunk().await? else { return Err(unexpected()) };
        let mut manifest = Manifest::new(*spec);
        while manifest.seal().is_none() {
            let Chunk::Page(page) = self.chunk().await? else { return Err(unexpected()) };
            manifest.accept(*page).map_err(|_| unexpected())?;
        }
        if manifest.seal() != Some(seal) {
            return Err(unexpected());
        }
        let (folder, name) = real::open_parent(path)?;
        let files = Arc::new(ContentFiles::create(&*folder, name, manifest.spec().plan.is_tree())?);
        for expected in (0..).map_while(|block| manifest.expected(block)) {
            let Chunk::Block = self.chunk().await? else { return Err(unexpected()) };
            let bytes = self.reader.raw(expected.len).await.map_err(lost)?;
            let files = files.clone();
            blocking(move || Ok(files.write(&expected.verify(bytes).ok_or_else(unexpected)?)?)).await?;
        }
        let packs = Vec::from_iter(manifest.packs().cloned());
        blocking(move || Ok(files.finish(&packs, seal)?)).await
    }

    async fn chunk(&mut self) -> Result<Chunk, CopyError> {
        match self.reader.next().await.map_err(lost)? {
            Chunk::Damaged(why) => Err(CopyError::Damaged(why)),
            Chunk::Failed(why) => Err(io::Error::other(why).into()),
            chunk => Ok(chunk),
        }
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, CopyError> + Send + 'static,
) -> Result<T, CopyError> {
    tokio::task::spawn_blocking(work).await.map_err(io::Error::other)?
}

fn unexpected() -> CopyError {
    io::Error::other("the daemon has sent something other than the content").into()
}

fn lost(error: FrameError) -> CopyError {
    io::Error::other(format!("lost this node's daemon: {error}")).into()
}
