//! How a command asks the tracker: until it has its answer, its time is up, or it is interrupted.

use std::time::Duration;

use anyhow::Result;
use strew_client::internal::Conversation;
use strew_protocol::control::{Order, Report};

use super::{args, stop_signal};

/// The command has been stopped before it had its answer.
#[derive(Debug, thiserror::Error)]
#[error("{why} with no answer from the tracker at {trackers}")]
pub struct Stopped {
    pub why: String,
    pub was_connected: bool,
    trackers: String,
}

pub async fn converse<T>(
    cluster: &args::Cluster,
    timeout: Option<Duration>,
    work: impl AsyncFnOnce(&mut Conversation) -> Result<T>,
) -> Result<T> {
    let cluster = cluster.load()?;
    let trackers = cluster.1.to_string();
    let stop = stop_signal(timeout)?;
    let mut tracker = Conversation::new(cluster)?;
    let ended = tokio::select! {
        result = work(&mut tracker) => Ok(result),
        why = stop => Err(why),
    };
    let was_connected = tracker.is_connected();
    tracker.close().await;
    ended.unwrap_or_else(|why| Err(Stopped { why, was_connected, trackers }.into()))
}

impl args::Reach {
    pub async fn converse<T>(&self, work: impl AsyncFnOnce(&mut Conversation) -> Result<T>) -> Result<T> {
        converse(&self.cluster, self.timeout, work).await
    }

    /// For a single question. See [`Conversation::ask`].
    pub async fn ask<T>(&self, question: Report, read: impl FnMut(Order) -> Option<T>) -> Result<T> {
        self.converse(async |tracker| Ok(tracker.ask(&[question], read).await?)).await
    }
}
