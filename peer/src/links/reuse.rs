//! Runs a [`Reuse`] beside a transfer's links.

use std::sync::Arc;

use strew_protocol::{spec::Block, threads};
use tokio::{
    runtime,
    sync::{Semaphore, mpsc},
    task::JoinSet,
};

use super::{catch_panic, on_disk, write_back_if_due};
use crate::content::{Content, Input, Reuse};

/// More would only wait for the disk.
const THREADS_MAX: usize = 8;

/// It reads manifests, and so blocks.
pub type OpenReuse = Box<dyn FnOnce() -> Reuse + Send>;

/// Answers each block of `pages` as a [`Reuse`] does. The manifest bounds both queues.
pub async fn run(
    content: Arc<Content>,
    open: OpenReuse,
    disk: runtime::Handle,
    mut pages: mpsc::UnboundedReceiver<Vec<Block>>,
    inputs: mpsc::Sender<Input>,
) {
    let reuse = Arc::new(on_disk(&disk, open).await);
    let (likely_tx, mut likely_rx) = mpsc::unbounded_channel();
    // Looking runs ahead of copying, so that the network need not wait for the disk.
    let look = async {
        for page in reuse.own_pages(&content.spec) {
            let _ = inputs.send(page).await;
        }
        while let Some(blocks) = pages.recv().await {
            let reuse = reuse.clone();
            let content = content.clone();
            let (likely, others) = on_disk(&disk, move || reuse.look_for(&content, blocks)).await;
            let _ = likely.into_iter().try_for_each(|block| likely_tx.send(block));
            let _ = inputs.send(others).await;
        }
    };
    let copy = async {
        let turns = Arc::new(Semaphore::new(threads::count().min(THREADS_MAX)));
        let mut copies = JoinSet::new();
        while let (Some(block), Ok(turn)) = (likely_rx.recv().await, turns.clone().acquire_owned().await) {
            while copies.try_join_next().is_some() {}
            write_back_if_due(&disk, &content);
            let reuse = reuse.clone();
            let content = content.clone();
            let inputs = inputs.clone();
            let copy = move || {
                let _turn = turn;
                let _ = inputs.blocking_send(
                    catch_panic(|| reuse.copy(&content, block)).unwrap_or_else(Input::DiskFailed),
                );
            };
            copies.spawn_blocking_on(copy, &disk);
        }
    };
    tokio::join!(look, copy);
}
