//! The UDP socket under an endpoint.
//!
//! It joins quinn's batches of ten packets into the largest that the kernel takes, since the cost of
//! the network stack goes by the batch. When the link is the limit, connections take turns to send a
//! batch, and small packets pass them.

mod kernel;

use std::{
    cell::Cell,
    collections::VecDeque,
    io::{self, IoSliceMut},
    net::{IpAddr, SocketAddr},
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, Waker},
};

use quinn::{
    AsyncUdpSocket, UdpPoller,
    udp::{EcnCodepoint, RecvMeta, Transmit},
};
use strew_protocol::lock;

use self::kernel::Kernel;
pub use self::kernel::{BUFFER_BYTES_MAX, packet_bytes_towards};
use super::Listen;

/// What one send may hold.
const BATCH_BYTES_MAX: usize = 65_507;
/// What quinn hands over at once when it has more to send.
const QUINN_PACKETS: usize = 10;
/// Ten larger packets would not fit one send, and would vanish without an error.
pub const PACKET_BYTES_MAX: u16 = 6500;
/// Up to this much waits for no turn: messages, handshakes, and the end of a block.
const SMALL_BYTES: usize = 4 << 10;

thread_local! {
    /// quinn does not say which connection sends. But a connection polls its own [`Poller`] just
    /// before a send, and just after a refused one, and this carries word between those calls.
    static WORD: Cell<Option<Word>> = const { Cell::new(None) };
}

#[derive(Clone, Copy, PartialEq)]
enum Word {
    HasTurn,
    Refused,
}

#[derive(Debug)]
pub struct Socket(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    kernel: Kernel,
    held: Mutex<Held>,
}

#[derive(Debug, Default)]
struct Held {
    /// One for each connection that is in the middle of a burst.
    batches: Vec<Batch>,
    spare: Vec<Vec<u8>>,
    /// The connections that wait for a turn, by ticket.
    line: VecDeque<Waker>,
    turns_given: u64,
    is_watched: bool,
}

#[derive(Debug)]
struct Batch {
    route: (SocketAddr, Option<IpAddr>, Option<EcnCodepoint>),
    packet_bytes: usize,
    bytes: Vec<u8>,
    has_grown: bool,
}

#[derive(Debug)]
struct Poller {
    shared: Arc<Shared>,
    ticket: Option<u64>,
}

impl Socket {
    pub fn bind(listen: Listen, is_shared: bool) -> io::Result<Arc<Self>> {
        let kernel = Kernel::bind(listen, is_shared)?;
        Ok(Arc::new(Self(Arc::new(Shared { kernel, held: Mutex::default() }))))
    }
}

impl Shared {
    /// On an error the batch is held again.
    fn send(&self, mut batch: Batch) -> io::Result<()> {
        let (destination, src_ip, ecn) = batch.route;
        let segment_size = Some(batch.packet_bytes);
        let sent =
            self.kernel.send(&Transmit { destination, ecn, contents: &batch.bytes, segment_size, src_ip });
        if sent.is_err() {
            lock(&self.held).batches.insert(0, batch);
        } else {
            batch.bytes.clear();
            lock(&self.held).spare.push(batch.bytes);
        }
        sent
    }

    fn take(&self, wanted: impl FnMut(&Batch) -> bool) -> Option<Batch> {
        let mut held = lock(&self.held);
        let index = held.batches.iter().position(wanted)?;
        Some(held.batches.remove(index))
    }

    /// Sends each batch that has stopped growing, and gives out turns.
    async fn attend(self: Arc<Self>) {
        loop {
            while let Some(batch) = self.take(|batch| !batch.has_grown) {
                if self.send(batch).is_err() {
                    self.kernel.room().await;
                }
            }
            let is_turn_due = {
                let mut held = lock(&self.held);
                held.batches.iter_mut().for_each(|batch| batch.has_grown = false);
                held.is_watched = !(held.batches.is_empty() && held.line.is_empty());
                if !held.is_watched {
                    return;
                }
                held.batches.is_empty()
            };
            if is_turn_due {
                self.kernel.room().await;
                let mut held = lock(&self.held);
                held.turns_given += 1;
                held.line.pop_front().into_iter().for_each(Waker::wake);
            }
            let_others_run().await;
        }
    }

    fn watch(self: &Arc<Self>) {
        let mut held = lock(&self.held);
        let has_work = !(held.batches.is_empty() && held.line.is_empty());
        if has_work && !std::mem::replace(&mut held.is_watched, true) {
            tokio::spawn(self.clone().attend());
        }
    }

    fn add(&self, transmit: &Transmit, has_turn: bool) -> io::Result<()> {
        let (route, contents) = ((transmit.destination, transmit.src_ip, transmit.ecn), transmit.contents);
        let packet_bytes = transmit.segment_size.unwrap_or(contents.len());
        let fits = |len: usize, packet_bytes: usize| {
            len + contents.len() <= BATCH_BYTES_MAX.min(packet_bytes * self.kernel.state.max_gso_segments())
        };
        let has_sequel =
            |len: usize| contents.len() == QUINN_PACKETS * packet_bytes && fits(len, packet_bytes);
        // Only the last packet of a batch may be shorter.
        let continues = |batch: &Batch| {
            let is_alike =
                batch.packet_bytes == packet_bytes || contents.len() == packet_bytes.min(batch.packet_bytes);
            let is_open = batch.bytes.len().is_multiple_of(batch.packet_bytes)
                && fits(batch.bytes.len(), batch.packet_bytes);
            batch.route == route && is_alike && is_open
        };
        let mut batch = match self.take(|batch| batch.route.0 == route.0) {
            Some(batch) if continues(&batch) => batch,
            earlier => {
                earlier.map_or(Ok(()), |batch| self.send(batch))?;
                let is_free = || {
                    let is_first = lock(&self.held).line.is_empty();
                    is_first && self.kernel.has_room()
                };
                if contents.len() > SMALL_BYTES && !has_turn && !is_free() {
                    return Err(io::ErrorKind::WouldBlock.into());
                }
                if !has_sequel(contents.len()) {
                    return self.kernel.send(transmit);
                }
                let bytes = lock(&self.held).spare.pop().unwrap_or_default();
                Batch { route, packet_bytes, bytes, has_grown: true }
            }
        };
        batch.bytes.extend_from_slice(contents);
        batch.has_grown = true;
        if has_sequel(batch.bytes.len()) {
            lock(&self.held).batches.push(batch);
        } else {
            // The packets are ours now: if the socket is full, they leave later.
            let _ = self.send(batch);
        }
        Ok(())
    }
}

/// Unlike tokio's own, this does not poll the system in between.
async fn let_others_run() {
    let mut has_waited = false;
    std::future::poll_fn(|cx| {
        if std::mem::replace(&mut has_waited, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

impl UdpPoller for Poller {
    /// A connection has one task for life, so its first waker stays good.
    fn poll_writable(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        if WORD.take() == Some(Word::Refused) && self.ticket.is_none() {
            let mut held = lock(&self.shared.held);
            held.line.push_back(cx.waker().clone());
            let ticket = held.turns_given + held.line.len() as u64;
            drop(held);
            self.ticket = Some(ticket);
            self.shared.watch();
        }
        if let Some(ticket) = self.ticket {
            if lock(&self.shared.held).turns_given < ticket {
                return Poll::Pending;
            }
            self.ticket = None;
            WORD.set(Some(Word::HasTurn));
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncUdpSocket for Socket {
    fn try_send(&self, transmit: &Transmit) -> io::Result<()> {
        let result = self.0.add(transmit, WORD.take() == Some(Word::HasTurn));
        WORD.set(result.is_err().then_some(Word::Refused));
        self.0.watch();
        result
    }

    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(Poller { shared: self.0.clone(), ticket: None })
    }

    fn poll_recv(
        &self,
        cx: &mut Context,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        self.0.kernel.poll_recv(cx, buffers, meta)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.kernel.address()
    }

    fn max_transmit_segments(&self) -> usize {
        self.0.kernel.state.max_gso_segments()
    }

    fn max_receive_segments(&self) -> usize {
        self.0.kernel.state.gro_segments()
    }

    fn may_fragment(&self) -> bool {
        self.0.kernel.state.may_fragment()
    }
}
