//! How a program gets at a copy that it has been lent, also if it reaches the socket but not the store, as in a container.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use strew_protocol::manifest::{Manifest, Seal};
use strew_transport::frames::FrameError;

use super::{Ask, Chunk, Held, Socket};
use crate::{
    disk::{ContentFiles, CopyError, StoredCopy, Subset, real},
    ingest::{Filter, Pattern},
};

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
        if let Some(copy) = self.open_lent_copy(held).await? {
            return blocking(move || use_copy(copy)).await.map(|()| None);
        }
        let path = own_path()?;
        self.read_to(&path, held.about.seal, &[]).await?;
        Ok(Some(path))
    }

    /// Makes a verified copy of what has just been lent, or of the entries that `includes` match, and gives its seal.
    /// Errors are as for [`Self::use_lent_copy`].
    pub async fn copy_lent_copy(
        &mut self,
        held: &Held,
        includes: &[Pattern],
        path: &Path,
    ) -> Result<Seal, CopyError> {
        let Some(copy) = self.open_lent_copy(held).await? else {
            return self.read_to(path, held.about.seal, includes).await;
        };
        let filter = Filter::new(includes, &[]).map_err(io::Error::other)?;
        let path = path.to_owned();
        blocking(move || copy.copy_to(&path, &filter)).await
    }

    /// `None` if its bytes must come over the socket.
    async fn open_lent_copy(&self, held: &Held) -> Result<Option<StoredCopy>, CopyError> {
        let lent = held.clone();
        match blocking(move || Ok(lent.open())).await? {
            Ok(copy) => Ok(Some(copy)),
            Err(_) if self.has_version_2() => Ok(None),
            // Such a daemon would give its copy up on our word.
            Err(_) if !held.is_in_sight() => Err(io::Error::other(format!(
                "this program cannot see {}; mount the store, or upgrade the daemon",
                held.path.display()
            ))
            .into()),
            Err(error) => Err(error),
        }
    }

    async fn read_to(&mut self, path: &Path, seal: Seal, includes: &[Pattern]) -> Result<Seal, CopyError> {
        self.send(&if includes.is_empty() { Ask::Read } else { Ask::ReadSome(includes.into()) }).await?;
        let manifest = self.read_manifest().await?;
        if manifest.seal() != Some(seal) {
            return Err(unexpected());
        }
        let subset = Subset::new(&manifest, &Filter::new(includes, &[]).map_err(io::Error::other)?);
        let (folder, name) = real::open_parent(path)?;
        let files = Arc::new(ContentFiles::create(&*folder, name, manifest.spec().plan.is_tree())?);
        for expected in (0..manifest.blocks()).filter_map(|block| subset.expected(&manifest, block)) {
            let Chunk::Block = self.chunk().await? else { return Err(unexpected()) };
            let bytes = self.reader.raw(expected.len).await.map_err(lost)?;
            let files = files.clone();
            blocking(move || Ok(files.write(&expected.verify(bytes).ok_or_else(unexpected)?)?)).await?;
        }
        blocking(move || Ok(files.finish(&subset).map(|()| subset.seal)?)).await
    }

    async fn read_manifest(&mut self) -> Result<Manifest, CopyError> {
        let Chunk::Spec(spec) = self.chunk().await? else { return Err(unexpected()) };
        let mut manifest = Manifest::new(*spec);
        let mut times = None;
        while manifest.seal().is_none() {
            match self.chunk().await? {
                Chunk::Times(next) => times = Some(next),
                Chunk::Page(page) => {
                    let index = manifest.page_ends().len() as u32;
                    manifest.accept(*page).map_err(|_| unexpected())?;
                    if times.take().is_some_and(|times| !manifest.accept_times(index, &times)) {
                        return Err(unexpected());
                    }
                }
                _ => return Err(unexpected()),
            }
        }
        Ok(manifest)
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
