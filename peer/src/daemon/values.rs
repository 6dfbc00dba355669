//! Takes in a value from one of this node's programs, as the pinned copy behind a handle.

use std::{
    io,
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use bytes::Bytes;
use strew_protocol::{
    Invalid,
    control::Hold,
    dest::Dest,
    hash::BlockHash,
    manifest::{Kind, Piece, Seal},
    signing::{self, Signer},
    spec::{BroadcastId, Plan, Spec, Strategy},
};
use tokio::sync::{mpsc, watch};

use super::{Daemon, chores::Chore, gets::Question, orders::make_durable};
use crate::{blocking, content::Content, kept::CopyError, local::Reply, origin::page_blocks, store::Place};

/// Programs of other users map it. Only those who are told its name can find it.
const KIND: Kind = Kind::File { mode: 0o444 };

impl Daemon {
    pub(super) async fn start_publishing(
        &mut self,
        size: u64,
        blocks: mpsc::Receiver<Bytes>,
        replies: watch::Sender<Reply>,
    ) {
        let (signer, broadcast) =
            (Signer::from_seed(&signing::random()), BroadcastId(u64::from_le_bytes(signing::random())));
        let spec = Spec { broadcast, origin: signer.public(), plan: Plan::new(Strategy::Swarm, Some(size)) };
        let hold = Hold {
            spec,
            dest: Dest::value(self.host.signer.public().node(), broadcast),
            force: false,
            version: None,
        };
        let (order, in_use) = (hold.clone(), self.in_use());
        let begun = self.with_store(move |store| {
            order.spec.plan.check()?;
            let (_, content, _) = store.begin(&order, Place::Cache, &in_use)?;
            Ok((content, store.part_path(broadcast).unwrap_or_default()))
        });
        match begun.await {
            Ok((content, path)) => drop(self.chores.spawn(async move {
                Chore::Published {
                    result: take_in(content, path, size, signer, blocks).await,
                    hold: hold.into(),
                    replies,
                }
            })),
            Err(Invalid(why)) => drop(replies.send_replace(Reply::Failed(why))),
        }
    }

    pub(super) async fn end_publishing(
        &mut self,
        hold: Hold,
        result: Result<Seal, CopyError>,
        replies: watch::Sender<Reply>,
    ) {
        let (spec, broadcast) = (hold.spec.clone(), hold.spec.broadcast);
        let stored = match result {
            Ok(seal) => self.with_store(move |store| store.finish(&hold, seal, true).map(|()| seal)).await,
            Err(error) => Err(self.explain(broadcast, error).await),
        };
        match stored {
            Ok(seal) => self.wait(Question::Publish(spec, seal), replies),
            Err(Invalid(why)) => {
                self.abandon(broadcast, false).await;
                replies.send_replace(Reply::Failed(why));
            }
        }
    }
}

async fn take_in(
    content: Arc<Content>,
    path: PathBuf,
    size: u64,
    signer: Signer,
    mut blocks: mpsc::Receiver<Bytes>,
) -> Result<Seal, CopyError> {
    let (mut offset, mut pieces) = (0, Vec::new());
    loop {
        if offset < size {
            let (bytes, content) =
                (blocks.recv().await.ok_or(io::Error::from(io::ErrorKind::UnexpectedEof))?, content.clone());
            let len = bytes.len() as u64;
            let write = move || {
                content.using_disk(|body| body.root().write_all_at(&bytes, offset))?;
                content.held_bytes.fetch_add(len, Relaxed);
                io::Result::Ok(if len == size {
                    BlockHash::plain(&bytes)
                } else {
                    BlockHash::subtree(offset, &bytes)
                })
            };
            pieces.push(Piece::Part(blocking(write).await?));
            offset += len;
        }
        let seal = {
            let mut manifest = content.manifest();
            if offset == size || pieces.len() == page_blocks(manifest.blocks()) as usize {
                manifest
                    .sign(std::mem::take(&mut pieces), (offset == size).then_some((size, KIND)), &signer)
                    .map_err(io::Error::other)?;
            }
            manifest.seal()
        };
        if let Some(seal) = seal {
            return blocking(move || make_durable(&content, &path, false)).await.map(|()| seal);
        }
    }
}
