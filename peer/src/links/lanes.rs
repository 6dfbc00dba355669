//! The connections that carry one link's blocks.
//!
//! One connection uses one core at each end, so the end that dialled a fast link gives it more.

use std::{
    convert::Infallible,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use strew_protocol::{
    frame,
    link::{BlockHeader, Dialler, Open},
    lock,
};
use strew_transport::{frames::FrameError, quic, session::canonical};
use tokio::{
    sync::{self, mpsc},
    task::JoinSet,
    time,
};
use tracing::debug;

use super::{
    connections::{Channel, Connection, Connections},
    link::LinkIo,
};

pub const LANES_MAX: usize = 16;
const REVIEW_INTERVAL: Duration = Duration::from_millis(100);
/// Blocks that share a link are all late, so each lane must carry this many in an interval.
const BLOCKS_PER_LANE: usize = 10;

pub struct Lanes {
    over_quic: Mutex<Vec<Arc<QuicLane>>>,
    blocks: AtomicUsize,
    /// Once there is a lane over TCP, all further blocks take one. Whichever is free takes the next.
    pub has_tcp: AtomicBool,
    tcp_queue: mpsc::Sender<(BlockHeader, Bytes)>,
    tcp_next: sync::Mutex<mpsc::Receiver<(BlockHeader, Bytes)>>,
}

pub struct QuicLane {
    pub connection: quic::Connection,
    /// That of the lane's own stream.
    pub stream_id: u64,
    /// Each block on its way holds a clone.
    load: Arc<()>,
}

struct CountedBytes {
    bytes: Bytes,
    _load: Arc<()>,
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
    pub fn new() -> Self {
        let (tcp_queue, tcp_next) = mpsc::channel(1);
        Self {
            over_quic: Mutex::default(),
            blocks: AtomicUsize::new(0),
            has_tcp: AtomicBool::new(false),
            tcp_queue,
            tcp_next: tcp_next.into(),
        }
    }

    pub fn add(&self, route: &Route) {
        let lane = QuicLane { connection: route.0.quic.clone(), stream_id: route.1, load: Arc::default() };
        lock(&self.over_quic).push(lane.into());
    }

    /// Lanes are not equally fast, since some share a socket at the other end.
    pub fn emptiest(&self) -> Option<Arc<QuicLane>> {
        lock(&self.over_quic).iter().min_by_key(|lane| Arc::strong_count(&lane.load)).cloned()
    }

    pub async fn queue_for_tcp(&self, header: BlockHeader, bytes: Bytes) {
        self.tcp_queue.send((header, bytes)).await.expect("both ends of the queue are here");
    }

    pub async fn next_for_tcp(&self) -> (BlockHeader, Bytes) {
        self.tcp_next.lock().await.recv().await.expect("both ends of the queue are here")
    }

    /// Lets twice this many blocks be on their way to us, since QUIC gives credit back only now and then.
    pub fn make_room_for(&self, blocks: usize, block_bytes: usize) {
        let window = quic::ReceiveWindow {
            bytes: u32::try_from(2 * blocks * block_bytes).unwrap_or(u32::MAX),
            streams: 2 * blocks as u32,
        };
        for lane in lock(&self.over_quic).iter() {
            lane.connection.widen_receive_window(window);
        }
    }

    pub fn count_block(&self) {
        self.blocks.fetch_add(1, Relaxed);
    }

    /// Returns once the link carries enough for this many lanes.
    pub async fn wait_until_fast(&self, lanes: usize) {
        loop {
            let before = self.blocks.load(Relaxed);
            time::sleep(REVIEW_INTERVAL).await;
            if self.blocks.load(Relaxed) - before >= lanes * BLOCKS_PER_LANE {
                return;
            }
        }
    }
}

impl QuicLane {
    /// QUIC drops the bytes when the last of them is acknowledged.
    pub fn count_until_acknowledged(&self, bytes: Bytes) -> Bytes {
        Bytes::from_owner(CountedBytes { bytes, _load: self.load.clone() })
    }
}

impl AsRef<[u8]> for CountedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Opens lanes as the link's rate grows. Returns when one breaks, since its blocks are lost. One that cannot be
/// opened has had no blocks, so the link goes on with those that it has.
pub async fn widen(io: &Arc<LinkIo>, connections: &Connections, first: &quic::Connection, open: Open) {
    let mut lanes = JoinSet::new();
    let mut lanes_max = connections.lanes_max();
    let open = Open { dialler: Dialler::Lane, ..open };
    loop {
        let number = lanes.len() + 1;
        let next = async {
            io.lanes.wait_until_fast(number + 1).await;
            if io.lanes.has_tcp.load(Relaxed) {
                return None;
            }
            connections.open((canonical(first.remote_address()), number)).await
        };
        tokio::select! {
            Some(_) = lanes.join_next() => return,
            channel = next, if number < lanes_max => match channel {
                Some(channel) => drop(lanes.spawn(keep(io.clone(), channel, Some(open.clone())))),
                None => lanes_max = number,
            },
            else => std::future::pending().await,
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
