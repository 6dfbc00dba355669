//! QUIC connections between peers. One carries the links of any number of broadcasts.

use std::{collections::HashMap, net::SocketAddr, sync::Arc, time::Duration};

use dashmap::DashMap;
use strew_protocol::{
    keys::Role,
    link::{BlockHeader, Dialler, FRAME_BYTES_MAX, Open},
};
use strew_transport::{
    endpoint::{Endpoint, IDLE_TIMEOUT, Service},
    frames::FrameReader,
    quic::{self, RecvStream, SendStream},
};
use tokio::{
    io::AsyncReadExt,
    sync::{OnceCell, mpsc},
    time,
};
use tracing::debug;

use super::{Tcp, lanes::LANES_MAX, link::LinkIo, meters::Meters};
use crate::transfer::Event;

/// A connection without links stays about this long, for the next broadcast.
const LINGER: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct Connections {
    pub meters: Arc<Meters>,
    pub tcp: Option<Arc<Tcp>>,
    pub detours: Arc<Detours>,
    endpoint: Endpoint,
    dialled: Arc<DashMap<Lane, Arc<OnceCell<Arc<Connection>>>>>,
}

/// For peers that this machine has no route to: the address to dial in place of each one's own.
pub type Detours = HashMap<SocketAddr, SocketAddr>;

/// An address, and which of the connections to it.
type Lane = (SocketAddr, usize);

pub struct Connection {
    meters: Arc<Meters>,
    pub quic: quic::Connection,
    /// Where blocks go, by the id of their link's own stream.
    pub links: DashMap<u64, Arc<LinkIo>>,
}

/// A link's own stream.
pub struct Channel {
    pub connection: Arc<Connection>,
    pub writer: SendStream,
    pub reader: FrameReader<RecvStream>,
}

/// A link that the other end has opened.
pub struct Incoming {
    pub open: Open,
    pub channel: Channel,
}

impl Connections {
    pub fn new(endpoint: Endpoint, tcp: Option<Arc<Tcp>>) -> Self {
        Self { meters: Arc::default(), tcp, detours: Arc::default(), endpoint, dialled: Arc::default() }
    }

    pub fn lanes_max(&self) -> usize {
        self.endpoint.socket_count().min(LANES_MAX)
    }

    pub async fn open(&self, lane: Lane) -> Option<Channel> {
        // Dials that failed or were given up leave empty cells.
        self.dialled.retain(|_, cell| cell.initialized() || Arc::strong_count(cell) > 1);
        let cell = self.dialled.entry(lane).or_default().clone();
        let connection = cell.get_or_try_init(|| self.dial(lane)).await.ok()?.clone();
        let (writer, reader) = connection.quic.open_bi().await.ok()?;
        Some(Channel { connection, writer, reader: FrameReader::new(reader, FRAME_BYTES_MAX) })
    }

    async fn dial(&self, lane @ (address, _): Lane) -> Result<Arc<Connection>, ()> {
        let failed = |error: &dyn std::fmt::Display| debug!("cannot reach {address}: {error}");
        let way = self.detours.get(&address).copied().unwrap_or(address);
        let connecting = self.endpoint.dial(way, Service::Peer).map_err(|error| failed(&error))?;
        let connection =
            Connection::new(connecting.await.map_err(|error| failed(&error))?, self.meters.clone());
        self.endpoint.vet(&connection.quic).map_err(|error| failed(&error))?;
        let (Self { endpoint, dialled, .. }, kept) = (self.clone(), connection.clone());
        tokio::spawn(async move {
            let unused = async {
                // The table and this task hold the two references that are not a link's.
                while {
                    time::sleep(LINGER).await;
                    Arc::strong_count(&kept) > 2
                } {}
            };
            tokio::select! {
                () = kept.receive_blocks() => {}
                () = endpoint.guard(&kept.quic) => {}
                () = unused => {}
            }
            dialled.remove(&lane);
            if kept.quic.close_reason().is_none() {
                kept.quic.close(0, b"");
            }
        });
        Ok(connection)
    }

    /// Hands over each link that a peer or an origin opens, until the endpoint closes.
    pub async fn accept(self, links: mpsc::Sender<Incoming>) {
        while let Some(arrival) = self.endpoint.accept().await {
            let (Self { endpoint, meters, .. }, links) = (self.clone(), links.clone());
            tokio::spawn(async move {
                let Some((quic, theirs, _seat)) = endpoint.handshake(arrival).await else { return };
                if theirs.grant.role != Role::Tracker {
                    let connection = Connection::new(quic, meters);
                    tokio::select! {
                        () = connection.receive_blocks() => {}
                        () = connection.receive_links(links, theirs.grant.role) => {}
                        () = endpoint.guard(&connection.quic) => {}
                    }
                }
            });
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.meters.closed(&self.quic);
    }
}

impl Connection {
    fn new(quic: quic::Connection, meters: Arc<Meters>) -> Arc<Self> {
        meters.opened(&quic);
        Arc::new(Self { meters, quic, links: DashMap::with_shard_amount(2) })
    }

    async fn receive_links(self: &Arc<Self>, links: mpsc::Sender<Incoming>, role: Role) {
        while let Ok((writer, reader)) = self.quic.accept_bi().await {
            let (connection, links) = (self.clone(), links.clone());
            tokio::spawn(async move {
                let mut reader = FrameReader::new(reader, FRAME_BYTES_MAX);
                match time::timeout(IDLE_TIMEOUT, reader.next()).await {
                    // It could otherwise read other teams' content, given the number of a broadcast.
                    Ok(Ok(Open { dialler: Dialler::Leecher { .. }, .. })) if role == Role::Publisher => {
                        connection.quic.close(0, b"a key with the publisher role may not fetch");
                    }
                    Ok(Ok(open)) => drop(
                        links.send(Incoming { open, channel: Channel { connection, writer, reader } }).await,
                    ),
                    Ok(Err(error)) => connection.quic.close(0, error.to_string().as_bytes()),
                    Err(_) => {}
                }
            });
        }
    }

    async fn receive_blocks(self: &Arc<Self>) {
        while let Ok(mut stream) = self.quic.accept_uni().await {
            let connection = self.clone();
            tokio::spawn(async move {
                let mut header = [0; BlockHeader::BYTES];
                stream.read_exact(&mut header).await.ok()?;
                let header = BlockHeader::from_bytes(header);
                let io = connection.links.get(&header.link)?.clone();
                if io.receive(header, &mut stream).await.is_err() {
                    io.send_event(Event::Closed(io.id)).await;
                    return None;
                }
                // Reading the stream's end spares the source a message that stops it.
                stream.read_u8().await.ok()
            });
        }
    }
}
