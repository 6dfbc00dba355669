//! A program's way into a cluster. The `strew` crate and the Python package export the part that is stable.

mod config;
mod conversation;
mod error;
mod get;
mod node;
mod own_folder;
mod path_lock;
mod raw;
mod scratch;
mod send;
mod source;
mod target;
mod targets;
mod value;
mod variables;
mod versions;
mod watch;

use std::{future::poll_fn, pin::pin, sync::Arc, task::Poll};

pub use self::{
    config::Config,
    error::{Error, ErrorKind},
    get::{Fetched, Get},
    send::{SendPath, Sent},
    targets::Delivery,
    value::Broadcast,
    versions::{Remove, Switch, Version},
    watch::Watch,
};

/// For the command line and the Python package.
pub mod internal {
    pub use strew_protocol::threads;

    pub use crate::{
        conversation::{Conversation, Listed},
        get::{check_understood, held, parse_wanted},
        node::{Node, find_daemon, use_own_copy},
        raw::{Handle, Upload},
        scratch::Scratch,
        source::{last_name, url_in},
        target::{PREFIX as SCRATCH_PREFIX, Target, holds_own_folder, id_at},
        variables::{Variables, parse_selector, read_text},
        watch::next_version,
    };

    /// Runs `work`, and gives a panic in it as an error.
    pub fn catch_panic_in<T>(work: impl FnOnce() -> T) -> Result<T, crate::Error> {
        // What a call shares with others is behind locks that ignore poisoning, and is whole between statements.
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).map_err(crate::Error::from_panic)
    }

    pub fn node(client: &crate::Client) -> &Node {
        &client.node
    }
}

/// A connection to a cluster. Clones are cheap, and share it.
///
/// It goes through this node's daemon if there is one, so that the node fetches each thing once. Otherwise it runs a
/// temporary peer, which ends with the last clone and takes its files along. It needs a Tokio runtime. To cancel a
/// call, or to give it a timeout, drop its future.
#[derive(Clone)]
pub struct Client {
    node: Arc<node::Node>,
    values: Arc<value::Cache>,
}

/// How far a send or a get is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// What has arrived. For a send, on the average target.
    pub bytes: u64,
    /// The content's size, once it is known.
    pub total: Option<u64>,
}

type Show = Box<dyn FnMut(Progress) + Send>;
type Pending<T> = std::pin::Pin<Box<dyn Future<Output = Result<T, Error>> + Send>>;

impl Client {
    /// Fails if there is neither a daemon on this node, nor a tracker and a key in `config`.
    pub async fn connect(config: Config) -> Result<Self, Error> {
        Ok(Self { node: catch_panic(node::Node::open(config)).await?.into(), values: Arc::default() })
    }
}

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Client").field("config", &self.node.config).finish_non_exhaustive()
    }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(Error::from_task)
}

/// Each public call runs inside this, so that a panic reaches its caller as an error. It is as cancel-safe as `work`.
async fn catch_panic<T>(work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let mut work = pin!(work);
    poll_fn(|context| {
        internal::catch_panic_in(|| work.as_mut().poll(context))
            .unwrap_or_else(|error| Poll::Ready(Err(error)))
    })
    .await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_panic_is_an_error_with_its_message() {
        let number = 7;
        let later = catch_panic::<()>(async {
            tokio::task::yield_now().await;
            panic!("number {number}")
        });
        assert_eq!(later.await.unwrap_err().to_string(), "a panic has ended the call: number 7");
        let error = blocking::<()>(|| panic!("plain")).await.unwrap_err();
        assert_eq!(error.to_string(), "a panic has ended the call: plain");
    }
}
