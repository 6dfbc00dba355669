//! The connections that carry one link's blocks.
//!
//! One connection uses one core at each end, so the end that dialled a fast link gives it more.

use std::{
    convert::Infallible,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use strew_protocol::{
    frame,
    link::{Dialler, Open},
    lock,
};
use strew_transport::{frames::FrameError, quic, session::canonical};
use tokio::{sync::mpsc, task::JoinSet, time};
use tracing::debug;

use super::{
    connections::{Channel, Connection, Connections},
    link::LinkIo,
};

pub const LANES_MAX: usize = 16;
const REVIEW_INTERVAL: Duration = Duration::from_millis(100);
/// Blocks that share a link are all late, so each lane must carry this many in an interval.
const BLOCKS_PER_LANE: usize = 10;

#[derive(Default)]
pub struct Lanes {
    /// Each with the id of its own stream.
    open: Mutex<Vec<(quic::Connection, u64)>>,
    blocks: AtomicUsize,
}

/// Routes a connection's blocks to a link for as long as it lives.
pub struct Route(Arc<Connection>, u64);

impl Route {
    pub fn new(channel: &Channel, io: &Arc<LinkIo>) -> Self {
        let route = Self(channel.connection.clone(), channel.writer.id());
        route.0.links.insert(route.1, io.clone());
        route
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        self.0.links.remove(&self.1);
    }
}

impl Lanes {
    pub fn add(&self, route: &Route) {
        lock(&self.open).push((route.0.quic.clone(), route.1));
    }

    /// Counts a block, and gives the lane whose turn it is.
    pub fn next(&self) -> Option<(quic::Connection, u64)> {
        let open = lock(&self.open);
        open.get(self.blocks.fetch_add(1, Relaxed).checked_rem(open.len())?).cloned()
    }

    pub fn count_arrival(&self) {
        self.blocks.fetch_add(1, Relaxed);
    }
}

/// Opens lanes as the link's rate grows. Returns when one breaks, since its blocks are lost. One that cannot be
/// opened has had no blocks, so the link goes on with those that it has.
pub async fn widen(io: &Arc<LinkIo>, connections: &Connections, first: &quic::Connection, open: Open) {
    let (mut lanes, mut counted) = (JoinSet::new(), 0);
    let mut lanes_max = connections.lanes_max().min(LANES_MAX);
    let open = Open { dialler: Dialler::Lane, ..open };
    loop {
        let number = lanes.len() + 1;
        tokio::select! {
            Some(_) = lanes.join_next() => return,
            () = time::sleep(REVIEW_INTERVAL), if number < lanes_max => {}
            else => std::future::pending().await,
        }
        let blocks = io.lanes.blocks.load(Relaxed);
        if blocks - std::mem::replace(&mut counted, blocks) >= (number + 1) * BLOCKS_PER_LANE {
            let channel = tokio::select! {
                Some(_) = lanes.join_next() => return,
                channel = connections.open((canonical(first.remote_address()), number)) => channel,
            };
            match channel {
                Some(channel) => drop(lanes.spawn(keep(io.clone(), channel, Some(open.clone())))),
                None => lanes_max = number,
            }
        }
    }
}

/// The other end's side of [`widen`].
pub async fn accept(io: &Arc<LinkIo>, mut offered: mpsc::Receiver<Channel>) {
    let mut lanes = JoinSet::new();
    loop {
        tokio::select! {
            None | Some(_) = lanes.join_next(), if !lanes.is_empty() => return,
            channel = offered.recv() => match channel.filter(|_| lanes.len() < LANES_MAX) {
                Some(channel) => drop(lanes.spawn(keep(io.clone(), channel, None))),
                None => return,
            },
        }
    }
}

/// Neither end sends a block before the other can route it.
async fn keep(io: Arc<LinkIo>, mut channel: Channel, open: Option<Open>) -> Result<Infallible, FrameError> {
    let (route, mut bytes) = (Route::new(&channel, &io), frame::greeting());
    match &open {
        Some(open) => frame::put(&mut bytes, open),
        None => frame::put(&mut bytes, &()),
    }
    channel.writer.write_all(&bytes).await.map_err(|_| FrameError::Closed)?;
    if open.is_some() {
        channel.reader.next::<()>().await?;
    }
    io.lanes.add(&route);
    debug!("a link has one more lane");
    channel.reader.next::<()>().await?;
    Err(FrameError::Closed)
}
