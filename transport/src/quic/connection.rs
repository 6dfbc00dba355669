//! One connection's state, and the handle that its users hold.

use std::{
    collections::HashMap,
    net::SocketAddr,
    ops::{Deref, DerefMut},
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard},
    task::Waker,
    time::{Duration, Instant},
};

use bytes::Bytes;
use quinn_proto::{ConnectionError, ConnectionStats, Dir, Event, StreamEvent, StreamId, VarInt};
use rustls::pki_types::CertificateDer;
use strew_protocol::lock;
use tokio::sync::Notify;

use super::{RecvStream, SendStream};

/// What a connection between peers starts with.
pub const FIRST_RECEIVE_WINDOW: ReceiveWindow = ReceiveWindow { bytes: 64 << 20, streams: 256 };

/// How much the other end may have on its way, and in how many one-way streams.
#[derive(Clone, Copy, PartialEq)]
pub struct ReceiveWindow {
    pub bytes: u32,
    pub streams: u32,
}

/// The connection is closed when its last clone and its last stream have gone.
#[derive(Clone)]
pub struct Connection(Arc<Owner>);

struct Owner(Arc<Shared>);

/// Awaiting it gives the connection, once the handshake is over.
pub struct Connecting(Connection);

/// What the users, the socket's task and the sending task share.
pub(super) struct Shared {
    pub state: Mutex<State>,
    /// There may be something to send, or another timeout.
    pub has_work: Notify,
    /// The handshake or the connection has ended, or a stream can be opened or accepted.
    changed: Notify,
}

pub(super) struct State {
    pub quic: quinn_proto::Connection,
    pub error: Option<ConnectionError>,
    pub readers: HashMap<StreamId, Waker>,
    pub writers: HashMap<StreamId, Waker>,
    is_connected: bool,
    receive_window: ReceiveWindow,
}

/// The locked state. Dropping it wakes whoever a change concerns, and the sending task.
pub(super) struct Change<'a> {
    state: MutexGuard<'a, State>,
    shared: &'a Shared,
}

impl Shared {
    pub fn new(quic: quinn_proto::Connection) -> Arc<Self> {
        let state = State {
            quic,
            error: None,
            readers: HashMap::new(),
            writers: HashMap::new(),
            is_connected: false,
            receive_window: FIRST_RECEIVE_WINDOW,
        };
        Arc::new(Self { state: state.into(), has_work: Notify::new(), changed: Notify::new() })
    }

    pub fn change(&self) -> Change<'_> {
        Change { state: lock(&self.state), shared: self }
    }

    pub fn close(&self, code: u32, reason: &[u8]) {
        let mut state = self.change();
        state.quic.close(Instant::now(), code.into(), Bytes::copy_from_slice(reason));
        self.end(&mut state, ConnectionError::LocallyClosed);
    }

    pub fn wake_users(&self, state: &mut State) {
        while let Some(event) = state.quic.poll() {
            let waker = match event {
                Event::Stream(StreamEvent::Readable { id }) => state.readers.remove(&id),
                Event::Stream(StreamEvent::Writable { id } | StreamEvent::Stopped { id, .. }) => {
                    state.writers.remove(&id)
                }
                Event::Stream(StreamEvent::Opened { .. } | StreamEvent::Available { .. })
                | Event::Connected => {
                    state.is_connected |= matches!(event, Event::Connected);
                    self.changed.notify_waiters();
                    None
                }
                Event::ConnectionLost { reason } => {
                    self.end(state, reason);
                    None
                }
                _ => None,
            };
            if let Some(waker) = waker {
                waker.wake();
            }
        }
    }

    /// The first cause counts.
    pub fn end(&self, state: &mut State, error: ConnectionError) {
        state.error.get_or_insert(error);
        for (_, waker) in state.readers.drain().chain(state.writers.drain()) {
            waker.wake();
        }
        self.changed.notify_waiters();
    }
}

impl Deref for Change<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Change<'_> {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

impl Drop for Change<'_> {
    fn drop(&mut self) {
        self.shared.has_work.notify_one();
        self.shared.wake_users(&mut self.state);
    }
}

impl Connecting {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self(Connection(Arc::new(Owner(shared))))
    }
}

impl IntoFuture for Connecting {
    type Output = Result<Connection, ConnectionError>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async {
            self.0.wait(|state| state.is_connected.then_some(())).await?;
            Ok(self.0)
        })
    }
}

impl Connection {
    pub(super) fn shared(&self) -> &Shared {
        &self.0.0
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.shared().state)
    }

    /// Cancel-safe, and so is all that is built on it.
    async fn wait<T>(&self, mut attempt: impl FnMut(&mut State) -> Option<T>) -> Result<T, ConnectionError> {
        loop {
            let changed = self.shared().changed.notified();
            {
                let mut state = self.state();
                if let Some(value) = attempt(&mut state) {
                    return Ok(value);
                }
                if let Some(error) = &state.error {
                    return Err(error.clone());
                }
            }
            changed.await;
        }
    }

    /// The other end hears of a stream only once it is written to.
    pub async fn open_bi(&self) -> Result<(SendStream, RecvStream), ConnectionError> {
        let id = self.wait(|state| state.quic.streams().open(Dir::Bi)).await?;
        Ok((SendStream::new(self.clone(), id), RecvStream::new(self.clone(), id)))
    }

    pub async fn open_uni(&self) -> Result<SendStream, ConnectionError> {
        let id = self.wait(|state| state.quic.streams().open(Dir::Uni)).await?;
        Ok(SendStream::new(self.clone(), id))
    }

    pub async fn accept_bi(&self) -> Result<(SendStream, RecvStream), ConnectionError> {
        let id = self.wait(|state| state.quic.streams().accept(Dir::Bi)).await?;
        Ok((SendStream::new(self.clone(), id), RecvStream::new(self.clone(), id)))
    }

    pub async fn accept_uni(&self) -> Result<RecvStream, ConnectionError> {
        let id = self.wait(|state| state.quic.streams().accept(Dir::Uni)).await?;
        Ok(RecvStream::new(self.clone(), id))
    }

    /// What has been written and not yet delivered is lost.
    pub fn close(&self, code: u32, reason: &[u8]) {
        self.shared().close(code, reason);
    }

    pub async fn closed(&self) -> ConnectionError {
        let Err(error) = self.wait(|_| None::<std::convert::Infallible>).await;
        error
    }

    /// Whether the other end is heard from within this time.
    pub async fn answers_within(&self, time: Duration) -> bool {
        let heard_before = self.stats().udp_rx.datagrams;
        self.shared().change().quic.ping();
        tokio::time::sleep(time).await;
        self.stats().udp_rx.datagrams > heard_before
    }

    pub fn close_reason(&self) -> Option<ConnectionError> {
        self.state().error.clone()
    }

    /// It never narrows, since other links may share the connection.
    pub fn widen_receive_window(&self, wanted: ReceiveWindow) {
        let mut state = self.shared().change();
        let bytes = state.receive_window.bytes.max(wanted.bytes);
        let streams = state.receive_window.streams.max(wanted.streams);
        if std::mem::replace(&mut state.receive_window, ReceiveWindow { bytes, streams })
            != state.receive_window
        {
            state.quic.set_receive_window(bytes.into());
            state.quic.set_max_concurrent_streams(Dir::Uni, VarInt::from(streams));
        }
    }

    pub fn remote_address(&self) -> SocketAddr {
        self.state().quic.remote_address()
    }

    pub fn rtt(&self) -> Duration {
        self.state().quic.rtt()
    }

    pub fn min_rtt(&self) -> Duration {
        self.state().quic.min_rtt()
    }

    pub fn stats(&self) -> ConnectionStats {
        self.state().quic.stats()
    }

    /// No other connection has it while this one is held.
    pub fn stable_id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// The other end's, once TLS has verified its chain.
    pub(crate) fn certificate(&self) -> Option<CertificateDer<'static>> {
        let chain = self.state().quic.crypto_session().peer_identity()?;
        chain.downcast::<Vec<CertificateDer>>().ok()?.into_iter().next()
    }

    /// A secret that only the two ends of this connection can derive.
    pub(crate) fn export_secret(&self, label: &[u8]) -> [u8; 32] {
        let mut secret = [0; 32];
        let exported = self.state().quic.crypto_session().export_keying_material(&mut secret, label, b"");
        exported.expect("the handshake is over, and TLS exports 32 bytes");
        secret
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.close(0, b"");
    }
}
