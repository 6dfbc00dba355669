//! Carries UDP between the sender and one host, the relay, through the relay's standard input and output.
//!
//! Each end has entrances: sockets that stand for a server at the other end. The relay has one for the tracker, and the
//! sender one for each guest. So the swarm works as ever, deltas too, and the origin still sends about one copy.

mod window;

use std::{
    collections::{HashMap, HashSet, hash_map::Entry},
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use strew_protocol::{frame, lock};
use strew_transport::{frames::FrameReader, quic::PACKET_BYTES_MAX, session::canonical};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader},
    net::UdpSocket,
    sync::{mpsc, watch},
    task::JoinSet,
};

use self::window::Window;
use crate::{
    Network,
    launch::Role,
    network::{self, bind},
    probe::Echo,
};

const FRAME_BYTES_MAX: usize = 64 << 10;
/// What is read or written at once.
const BATCH_BYTES: usize = 256 << 10;
/// Packets that wait for the line. More are dropped, and so are those that have waited too long: QUIC then slows down.
const QUEUED_PACKETS_MAX: usize = 4096;
const QUEUE_TIME_MAX: Duration = Duration::from_millis(250);
/// Each guest has a few sockets. The packets of further flows are dropped.
const FLOWS_MAX: usize = 32_768;

#[derive(Serialize, Deserialize)]
struct Start {
    /// As the sender reaches it.
    tracker: SocketAddr,
    network: Option<Network>,
}

/// Where guests may reach the relay's entrance for the tracker.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Listening {
    pub hosts: Vec<String>,
    pub port: u16,
    pub echo: Echo,
}

#[derive(Serialize, Deserialize)]
enum Frame {
    Packet(Packet),
    /// The bytes of all packets that this end has read.
    Taken(u64),
}

#[derive(Serialize, Deserialize)]
struct Packet {
    flow: Flow,
    is_to_server: bool,
    bytes: ByteBuf,
}

/// Each address is as the end on that side knows it.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Flow {
    client: SocketAddr,
    server: SocketAddr,
}

/// One end. Its sockets close when it is dropped.
pub(crate) struct Tunnel {
    shared: Arc<Shared>,
    tasks: JoinSet<()>,
}

struct Shared {
    tracker: SocketAddr,
    /// By the server that each stands for.
    entrances: Mutex<HashMap<SocketAddr, Arc<UdpSocket>>>,
    /// Those that have come in at an entrance. Nothing goes out of one to any other client.
    flows: Mutex<HashSet<Flow>>,
    /// The tracker's packets pass those of blocks, or a slow line would look like a dead node.
    urgent: mpsc::Sender<Packet>,
    bulk: mpsc::Sender<(Instant, Packet)>,
    taken_here: watch::Sender<u64>,
    taken_there: watch::Sender<u64>,
    is_closed: watch::Sender<bool>,
}

/// The relay's end. It returns when the sender has left.
pub async fn relay(role: Role) -> Result<()> {
    let mut reader =
        FrameReader::new(BufReader::with_capacity(BATCH_BYTES, tokio::io::stdin()), FRAME_BYTES_MAX);
    let Start { tracker, network } = reader.next().await.context("only `strew send` runs this")?;
    let entrance = network::bind_any()?;
    let hosts = match network {
        Some(network) => Vec::from_iter(network.own_address()),
        None => Vec::from_iter(role.called_address().into_iter().chain(network::own_addresses())),
    };
    let listening = Listening {
        hosts: hosts.iter().map(ToString::to_string).collect(),
        port: entrance.local_addr()?.port(),
        echo: Echo::start()?,
    };
    let mut writer = tokio::io::stdout();
    greet(&mut writer, &listening).await?;
    let mut tunnel = Tunnel::new(tracker, reader, writer, |_| true);
    tunnel.add_entrance(tracker, entrance);
    tunnel.closed().await;
    Ok(())
}

impl Tunnel {
    /// The sender's end.
    pub async fn open(
        reader: impl AsyncRead + Unpin + Send + 'static,
        mut writer: impl AsyncWrite + Unpin + Send + 'static,
        tracker: SocketAddr,
        network: Option<Network>,
    ) -> Result<(Self, Listening)> {
        greet(&mut writer, &Start { tracker, network }).await?;
        let mut reader = FrameReader::new(reader, FRAME_BYTES_MAX);
        let listening = reader.next().await?;
        // A host must not be able to reach anything else on the sender's network.
        Ok((Self::new(tracker, reader, writer, move |server| server == tracker), listening))
    }

    fn new(
        tracker: SocketAddr,
        reader: FrameReader<impl AsyncRead + Unpin + Send + 'static>,
        writer: impl AsyncWrite + Unpin + Send + 'static,
        may_reach: impl Fn(SocketAddr) -> bool + Send + 'static,
    ) -> Self {
        let (urgent_tx, urgent_rx) = mpsc::channel(QUEUED_PACKETS_MAX);
        let (bulk_tx, bulk_rx) = mpsc::channel(QUEUED_PACKETS_MAX);
        let shared = Arc::new(Shared {
            tracker,
            entrances: Mutex::default(),
            flows: Mutex::default(),
            urgent: urgent_tx,
            bulk: bulk_tx,
            taken_here: watch::Sender::new(0),
            taken_there: watch::Sender::new(0),
            is_closed: watch::Sender::new(false),
        });
        let mut tasks = JoinSet::new();
        let own = shared.clone();
        tasks.spawn(async move {
            tokio::select! {
                _ = own.read_line(reader, may_reach) => {}
                _ = own.write_line(writer, urgent_rx, bulk_rx) => {}
            }
            own.is_closed.send_replace(true);
        });
        Self { shared, tasks }
    }

    /// An address on this machine that leads to `server`, on the relay's network.
    pub fn detour_to(&mut self, server: SocketAddr) -> io::Result<SocketAddr> {
        let entrance = bind((Ipv4Addr::LOCALHOST, 0).into())?;
        let address = entrance.local_addr()?;
        self.add_entrance(server, entrance);
        Ok(address)
    }

    pub async fn closed(&self) {
        let _ = self.shared.is_closed.subscribe().wait_for(|is_closed| *is_closed).await;
    }

    pub fn is_closed(&self) -> bool {
        *self.shared.is_closed.borrow()
    }

    fn add_entrance(&mut self, server: SocketAddr, socket: UdpSocket) {
        let socket = Arc::new(socket);
        lock(&self.shared.entrances).insert(server, socket.clone());
        self.tasks
            .spawn(self.shared.clone().read_socket(socket, true, move |client| Flow { client, server }));
    }
}

impl Shared {
    /// `flow_of` is given where a packet has come from.
    async fn read_socket(
        self: Arc<Self>,
        socket: Arc<UdpSocket>,
        is_to_server: bool,
        flow_of: impl Fn(SocketAddr) -> Flow,
    ) {
        let mut buffer = vec![0; PACKET_BYTES_MAX.into()];
        loop {
            // An error only tells of a packet that was refused.
            let Ok((len, from)) = socket.recv_from(&mut buffer).await else { continue };
            let packet = Packet { flow: flow_of(from), is_to_server, bytes: ByteBuf::from(&buffer[..len]) };
            if is_to_server && lock(&self.flows).len() < FLOWS_MAX {
                lock(&self.flows).insert(packet.flow);
            }
            if packet.flow.server == self.tracker {
                let _ = self.urgent.try_send(packet);
            } else {
                let _ = self.bulk.try_send((Instant::now(), packet));
            }
        }
    }

    async fn read_line(
        self: &Arc<Self>,
        mut reader: FrameReader<impl AsyncRead + Unpin>,
        may_reach: impl Fn(SocketAddr) -> bool,
    ) -> Result<()> {
        let mut exits: HashMap<Flow, Arc<UdpSocket>> = HashMap::new();
        let mut tasks = JoinSet::new();
        loop {
            let Packet { flow, is_to_server, bytes } = match reader.next().await? {
                Frame::Packet(packet) => packet,
                Frame::Taken(bytes) => {
                    self.taken_there.send_replace(bytes);
                    continue;
                }
            };
            self.taken_here.send_modify(|taken| *taken += bytes.len() as u64);
            if !is_to_server {
                let entrance = lock(&self.entrances).get(&flow.server).cloned();
                if let Some(entrance) = entrance.filter(|_| lock(&self.flows).contains(&flow)) {
                    let _ = entrance.send_to(&bytes, flow.client).await;
                }
                continue;
            }
            if !may_reach(flow.server) {
                bail!("the relay has asked for {}", flow.server);
            }
            let has_room = exits.len() < FLOWS_MAX;
            let exit = match exits.entry(flow) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) if has_room => {
                    let Ok(socket) = connect(flow.server).await else { continue };
                    tasks.spawn(self.clone().read_socket(socket.clone(), false, move |_| flow));
                    new.insert(socket)
                }
                Entry::Vacant(_) => continue,
            };
            // Waiting for room would let one dead guest hold up the packets of all.
            let _ = exit.try_send(&bytes);
        }
    }

    async fn write_line(
        &self,
        mut writer: impl AsyncWrite + Unpin,
        mut urgent: mpsc::Receiver<Packet>,
        mut bulk: mpsc::Receiver<(Instant, Packet)>,
    ) -> io::Result<()> {
        let mut taken_here = self.taken_here.subscribe();
        let mut taken_there = self.taken_there.subscribe();
        let mut window = Window::default();
        let mut batch = Vec::new();
        loop {
            let packet = tokio::select! {
                biased;
                _ = taken_here.changed() => {
                    frame::put(&mut batch, &Frame::Taken(*taken_here.borrow()));
                    None
                }
                _ = taken_there.changed() => {
                    window.handle_taken(*taken_there.borrow(), Instant::now());
                    None
                }
                Some(packet) = urgent.recv() => Some(packet),
                Some((since, packet)) = bulk.recv(), if window.has_room() => {
                    (since.elapsed() < QUEUE_TIME_MAX).then_some(packet)
                }
            };
            if let Some(packet) = packet {
                window.handle_sent(packet.bytes.len() as u64);
                frame::put(&mut batch, &Frame::Packet(packet));
            }
            let has_more = !urgent.is_empty() || !bulk.is_empty() && window.has_room();
            if !batch.is_empty() && (!has_more || batch.len() >= BATCH_BYTES) {
                writer.write_all(&batch).await?;
                writer.flush().await?;
                batch.clear();
            }
        }
    }
}

async fn greet(writer: &mut (impl AsyncWrite + Unpin), first: &impl Serialize) -> io::Result<()> {
    let mut bytes = frame::greeting();
    frame::put(&mut bytes, first);
    writer.write_all(&bytes).await?;
    writer.flush().await
}

async fn connect(server: SocketAddr) -> io::Result<Arc<UdpSocket>> {
    let server = canonical(server);
    let socket = bind(network::any_address_like(server))?;
    socket.connect(server).await?;
    socket.writable().await?;
    Ok(socket.into())
}
