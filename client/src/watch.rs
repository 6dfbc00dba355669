//! Each version of a dest, as it arrives on this node.

use std::{fmt, path::PathBuf, sync::Arc, time::Duration};

use strew_peer::local::{self, Ask, Reply, Socket};
use strew_protocol::control::Wanted;
use tokio::time;

use crate::{
    Client, Error, ErrorKind, Fetched, catch_panic,
    get::{Lent, fetch, follow},
    node::Node,
};

/// A node hears only of the versions that are sent to it. For others, it must ask.
const INTERVAL: Duration = Duration::from_secs(1);

/// From [`Client::watch`].
pub struct Watch {
    node: Arc<Node>,
    dest: String,
    /// The path in the store of the last version that was returned.
    last: Option<PathBuf>,
    /// It keeps that version also after the daemon has restarted.
    pin: Option<Socket>,
    news: Option<Socket>,
}

impl Client {
    /// Follows a dest, so that a server can reload.
    pub fn watch(&self, dest: impl Into<String>) -> Watch {
        Watch { node: self.node.clone(), dest: dest.into(), last: None, pin: None, news: None }
    }
}

impl Watch {
    /// First the version that [`Client::get`] would take, and then each change, a rollback too. Of versions in quick
    /// succession it may return only the last.
    ///
    /// It waits out a dest that does not exist yet, and a daemon that restarts. It is cancel-safe.
    pub async fn next(&mut self) -> Result<Fetched, Error> {
        catch_panic(next_version(self, false, &mut |_| ())).await
    }

    /// `None` if the version is still the same.
    async fn look(&mut self, what: &Wanted, needs_store: bool) -> Result<Option<Fetched>, Error> {
        let mut socket = self.node.socket().await?;
        let ask = Ask::Get(local::Get::new(what.clone()));
        socket.send(&ask).await.map_err(|error| self.node.explain(error))?;
        let held = follow(&self.node, &mut socket, &mut drop).await?;
        if needs_store && !held.is_in_sight() {
            let path = held.path.display();
            return Err(Error::failed(format!(
                "this program cannot see {path}; mount the store at that path"
            )));
        }
        if self.last.as_ref() == Some(&held.path) {
            self.pin = Some(socket);
            return Ok(None);
        }
        // The daemon checks what it delivers. Only what was there before needs to be read again.
        let lent = match self.last.is_some() && held.is_in_sight() {
            true => Lent::in_store(held),
            false => fetch(&self.node, &mut socket, what.clone(), &mut drop).await?,
        };
        self.last = Some(lent.held.path.clone());
        self.pin = None;
        Ok(Some(Fetched::new(lent, socket, self.node.clone())))
    }

    async fn subscribe(&self) -> Option<Socket> {
        let mut socket = self.node.socket().await.ok()?;
        socket.send(&Ask::Watch).await.ok()?;
        Some(socket)
    }

    async fn await_news(&mut self) {
        let Some(socket) = &mut self.news else { return time::sleep(INTERVAL).await };
        if let Ok(Reply::Failed(_)) = time::timeout(INTERVAL, socket.reply()).await {
            self.news = None;
        }
    }
}

/// With `needs_store`, a program that cannot see the store gets no copy of its own, and waits. `waiting` gets the result
/// of each look that has found nothing new.
pub async fn next_version(
    watch: &mut Watch,
    needs_store: bool,
    waiting: &mut (dyn FnMut(Option<&Error>) + Send),
) -> Result<Fetched, Error> {
    let what = Wanted::Dest(watch.dest.parse().map_err(Error::usage)?);
    loop {
        if watch.news.is_none() {
            watch.news = watch.subscribe().await;
        }
        match watch.look(&what, needs_store).await {
            Ok(Some(fetched)) => return Ok(fetched),
            Err(error) if error.kind() == ErrorKind::Usage || watch.node.has_failed() => return Err(error),
            looked => waiting(looked.as_ref().err()),
        }
        watch.await_news().await;
    }
}

impl fmt::Debug for Watch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Watch").field(&self.dest).finish()
    }
}
