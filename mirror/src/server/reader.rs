//! Reads a range of an object in order: from the cache, from a transfer while that runs, or else from the upstream.

use std::{ops::Range, sync::Arc, time::Duration};

use bytes::Bytes;
use strew_peer::{
    blocks::Allowance,
    content::{Checked, Content, ReadError},
    daemon::{ObjectError, ObjectState, Objects, Upstream, on_disk},
    disk::CopyError,
    local::Held,
};
use strew_protocol::{object::Route, spec::Block};
use tokio::{
    sync::{mpsc, watch},
    time::{self, Instant},
};
use tracing::{info, warn};

use super::download::Source;

/// Blocks are read this much at a time.
const BATCH_BYTES: u64 = 512 << 10;
const PIECES_MAX: usize = 2;
/// When the swarm has brought nothing for this long, the reader turns to the upstream. The tracker acts sooner.
const STALL_TIMEOUT: Duration = Duration::from_secs(45);
/// An object goes on arriving for this long after its reader has left, which may be about to resume.
const LINGER: Duration = Duration::from_secs(10);
/// A copy that is damaged again and again is on a disk that cannot be used.
const DAMAGED_COPIES_MAX: u32 = 2;

pub enum Piece {
    /// These and all before them are those of an object that has its digest. They may be none.
    Verified(Bytes),
    /// Without a transfer, they come straight from the upstream.
    Unverified(Bytes, Option<Arrival>),
    Failed(String),
}

/// The transfer that brings an object.
#[derive(Clone)]
pub struct Arrival {
    content: Arc<Content>,
    checks: watch::Receiver<()>,
}

struct Reader {
    objects: Objects,
    source: Source,
    /// What has yet to be passed on.
    rest: Range<u64>,
    pieces: mpsc::Sender<Piece>,
    /// The node keeps the object for as long as this stays.
    state: Option<watch::Receiver<ObjectState>>,
}

/// Why reading from the cache has ended before the range has.
enum Detour {
    Failed(String),
    /// The upstream must give the rest, which follows these bytes.
    ToUpstream(Box<Checked>, String),
}

/// The last piece is `Verified` or `Failed`.
pub fn start(objects: Objects, source: Source, range: Range<u64>) -> mpsc::Receiver<Piece> {
    let (pieces_tx, pieces_rx) = mpsc::channel(PIECES_MAX);
    let mut reader = Reader { objects, source, rest: range, pieces: pieces_tx.clone(), state: None };
    tokio::spawn(async move {
        tokio::select! {
            result = reader.run() => drop(pieces_tx.send(result.map_or_else(Piece::Failed, |()| Piece::Verified(Bytes::new()))).await),
            () = pieces_tx.closed() => {}
        }
        let Reader { state, .. } = reader;
        drop(pieces_tx);
        if let Some(mut state) = state {
            let has_ended =
                |state: &ObjectState| matches!(state, ObjectState::Stored(_) | ObjectState::Failed(_));
            let _ = time::timeout(LINGER, state.wait_for(has_ended)).await;
        }
    });
    pieces_rx
}

impl Arrival {
    pub fn is_verified(&self) -> bool {
        self.content.checked().is_verified
    }

    /// While it is, every new reader of the object gets the same bytes.
    pub fn is_running(&self) -> bool {
        self.checks.has_changed().is_ok()
    }

    /// Whether the object has had its digest.
    pub async fn outcome(mut self) -> bool {
        while !self.is_verified() && self.checks.changed().await.is_ok() {}
        self.is_verified()
    }
}

impl Reader {
    async fn run(&mut self) -> Result<(), String> {
        match self.read_from_cache().await {
            Ok(()) => Ok(()),
            Err(Detour::Failed(why)) => Err(why),
            Err(Detour::ToUpstream(checked, why)) => {
                info!("{} goes past the cache: {why}", self.source.object.name);
                self.state = None;
                self.pass_through(*checked).await
            }
        }
    }

    async fn read_from_cache(&mut self) -> Result<(), Detour> {
        let mut damaged = None;
        for _ in 0..DAMAGED_COPIES_MAX {
            self.state = None;
            let mut state =
                self.objects.read(self.source.object.clone(), Arc::new(self.source.clone()), damaged).await;
            self.state = Some(state.clone());
            let is_known = |state: &ObjectState| !matches!(state, ObjectState::Waiting);
            let _ = time::timeout(STALL_TIMEOUT, state.wait_for(is_known)).await;
            let known = state.borrow_and_update().clone();
            match known {
                ObjectState::Waiting => return Err(self.to_upstream("its fetch has not begun")),
                ObjectState::Failed(ObjectError::Cache(why)) => return Err(self.to_upstream(&why)),
                ObjectState::Failed(ObjectError::Upstream(why)) => return Err(Detour::Failed(why)),
                ObjectState::Arriving(content, checks) => {
                    return self.read_arriving(Arrival { content, checks }, state).await;
                }
                ObjectState::Stored(held) => {
                    damaged = Some(held.about.broadcast);
                    match self.read_stored(held).await {
                        Ok(()) => return Ok(()),
                        Err(ReadError::Gone) => {}
                        Err(ReadError::Io(error)) => return Err(self.to_upstream(&error.to_string())),
                    }
                }
            }
        }
        Err(self.to_upstream("its copies keep being damaged"))
    }

    fn to_upstream(&self, why: &str) -> Detour {
        Detour::ToUpstream(Checked::nothing(&self.source.object.key).into(), why.into())
    }

    async fn read_stored(&mut self, held: Held) -> Result<(), ReadError> {
        let copy = on_disk(&self.objects.disk, move || held.open()).await.map_err(|error| match error {
            CopyError::Damaged(_) => ReadError::Gone,
            CopyError::Io(error) => ReadError::Io(error),
        })?;
        let content = Content::new(copy.manifest, Some(copy.files), Allowance::LEAST);
        self.read_blocks(&content, self.rest.end, Piece::Verified).await
    }

    /// What has been passed on was hashed by this transfer. So if that ends early, its hash goes on with the rest.
    async fn read_arriving(
        &mut self,
        mut arrival: Arrival,
        mut state: watch::Receiver<ObjectState>,
    ) -> Result<(), Detour> {
        let mut progress = (0, Instant::now());
        let mut given_up = None;
        loop {
            let checked = arrival.content.checked();
            if checked.bytes >= self.source.object.key.size && !checked.is_verified {
                return Err(Detour::Failed(self.wrong_digest()));
            }
            let piece = |bytes| match checked.is_verified {
                true => Piece::Verified(bytes),
                false => Piece::Unverified(bytes, Some(arrival.clone())),
            };
            let read = self.read_blocks(&arrival.content, checked.bytes, piece).await;
            read.map_err(|error| Detour::Failed(format!("cannot read the cache: {error}")))?;
            if checked.is_verified {
                return Ok(());
            }
            if let Some(why) = given_up {
                return Err(Detour::ToUpstream(checked.into(), why));
            }
            let bytes = arrival.content.summary(0.0).held_bytes + arrival.content.checked().bytes;
            if bytes > progress.0 {
                progress = (bytes, Instant::now());
            } else if progress.1.elapsed() >= STALL_TIMEOUT {
                given_up = Some("the swarm brings nothing".into());
            }
            tokio::select! {
                Ok(()) = arrival.checks.changed() => {}
                Ok(()) = state.changed() => match &*state.borrow() {
                    ObjectState::Failed(ObjectError::Upstream(why)) => return Err(Detour::Failed(why.clone())),
                    ObjectState::Failed(ObjectError::Cache(why)) => given_up = Some(why.clone()),
                    _ => given_up = Some("its fetch has started over".into()),
                },
                () = time::sleep(STALL_TIMEOUT / 10) => {}
            }
        }
    }

    /// Passes on what the range has before `end`, which is that of a block or of the range.
    async fn read_blocks(
        &mut self,
        content: &Arc<Content>,
        end: u64,
        piece: impl Fn(Bytes) -> Piece,
    ) -> Result<(), ReadError> {
        let block_size = content.spec.plan.block_size;
        let end = end.min(self.rest.end);
        while self.rest.start < end {
            let first = (self.rest.start / block_size.bytes() as u64) as Block;
            let blocks = first..block_size.count(end.min(block_size.offset(first) + BATCH_BYTES)) as Block;
            let content = content.clone();
            let read = move || blocks.map(|block| content.read_block(block)).collect::<Result<Vec<_>, _>>();
            for (block, bytes) in (first..).zip(on_disk(&self.objects.disk, read).await?) {
                self.pass_on(block_size.offset(block), bytes, &piece).await;
            }
        }
        Ok(())
    }

    /// All of the object is downloaded, also for a small range, since only that can be checked.
    async fn pass_through(
        &mut self,
        Checked { bytes: mut position, mut hasher, .. }: Checked,
    ) -> Result<(), String> {
        let key = self.source.object.key.clone();
        let mut route = Route::Direct;
        while position < key.size {
            let start = position;
            let mut chunks = self.source.download(start, route);
            let mut failure = "the download has ended early".to_owned();
            while let Some(chunk) = chunks.recv().await {
                let Ok(bytes) = chunk.map_err(|why| failure = why) else { break };
                self.objects.pass_through(bytes.len()).await;
                hasher.update(&bytes);
                let offset = position;
                position += bytes.len() as u64;
                self.pass_on(offset, bytes, &|bytes| Piece::Unverified(bytes, None)).await;
            }
            if position == start && route == Route::ViaTracker {
                return Err(failure);
            }
            route = if position == start { Route::ViaTracker } else { Route::Direct };
        }
        if hasher.finish() == key.digest {
            return Ok(());
        }
        warn!("{}: {}", self.source.object.name, self.wrong_digest());
        Err(self.wrong_digest())
    }

    /// Passes on what the range has of these bytes, which begin at `offset` and not after the range's rest.
    async fn pass_on(&mut self, offset: u64, bytes: Bytes, piece: &impl Fn(Bytes) -> Piece) {
        let end = self.rest.end.min(offset + bytes.len() as u64);
        if self.rest.start < end {
            let bytes = bytes.slice((self.rest.start - offset) as usize..(end - offset) as usize);
            self.rest.start = end;
            let _ = self.pieces.send(piece(bytes)).await;
        }
    }

    fn wrong_digest(&self) -> String {
        format!("the bytes that arrived do not have the digest {}", self.source.object.key.digest)
    }
}
