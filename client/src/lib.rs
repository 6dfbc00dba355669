//! A program's way into a cluster. The `strew` crate and the Python package export the part that is stable.

mod config;
mod error;
mod get;
mod node;
mod raw;
mod scratch;
mod send;
mod target;
mod value;
mod variables;

use std::sync::Arc;

pub use self::{
    config::Config,
    error::{Error, ErrorKind},
    get::{Fetched, Get},
    send::{Delivery, SendPath, Sent},
    value::Broadcast,
};

/// For the command line and the Python package.
pub mod internal {
    pub use strew_protocol::threads;

    pub use crate::{
        get::{fetch, follow, parse_wanted},
        node::{Node, find_daemon},
        raw::{Handle, Upload},
        scratch::Scratch,
        target::Target,
        variables::{Variables, parse_selector, read_text},
    };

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
        Ok(Self { node: node::Node::open(config).await?.into(), values: Arc::default() })
    }
}

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Client").field("config", &self.node.config).finish_non_exhaustive()
    }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(Error::failed)
}
