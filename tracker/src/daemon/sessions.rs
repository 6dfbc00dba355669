//! The tracker's connections: who may say what, how fast, and how much may wait for them.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use dashmap::DashMap;
use strew_protocol::{
    Invalid,
    control::{ORDER_BYTES_MAX, Order, REPORT_BYTES_MAX, Report, Term, Welcome},
    features::{Features, HELLO_VERSION, Hello},
    frame, invalid,
    keys::Actor,
};
use strew_transport::{
    endpoint::{Arrival, Endpoint, IDLE_TIMEOUT},
    frames::{FrameError, FrameReader},
    keys::{Credential, REVOKED_MAX},
    quic::{Connection, RecvStream, SendStream},
    session::canonical,
};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    task::JoinSet,
    time::{self, Instant},
};
use tracing::{debug, info, warn};

use crate::{SessionId, refusal_line};

/// Reports that wait for the tracker: in all, and of one session. Then QUIC holds the senders back.
const INBOX: usize = 4096;
const TURNS: usize = 64;
/// Questions cost more than reports, so beyond a burst a session gets one in each interval.
const QUESTION_INTERVAL: Duration = Duration::from_millis(50);
const QUESTION_BURST: Duration = Duration::from_secs(1);
/// A client that leaves this much unread gets no more answers, and at the limit it is cut off.
const UNSENT_BYTES_PAUSE: usize = 1 << 20;
const UNSENT_BYTES_MAX: usize = 2 * ORDER_BYTES_MAX;
/// From a frame's first byte to its last.
const FRAME_PATIENCE: Duration = Duration::from_secs(30);
/// A client sends a packet every 2 s, so one that is silent for longer is shown as out of touch.
const SILENCE_SHOWN: Duration = Duration::from_secs(3);
/// How long a client that has broken a rule gets to read why, before it is cut off.
const REFUSAL_LINGER: Duration = Duration::from_secs(1);

/// Dropping it ends every session.
pub struct Sessions {
    outlets: Arc<DashMap<SessionId, Outlet>>,
    inbox: mpsc::Receiver<(SessionId, Input)>,
    _accepting: JoinSet<()>,
}

pub enum Input {
    Report {
        actor: Arc<Actor>,
        report: Report,
        _turn: OwnedSemaphorePermit,
    },
    /// No packet has come for this long. `None` says that packets come again.
    Silence(Option<Duration>),
    Ended,
}

/// A question for the mirror. It goes past the tracker, and so waits for neither its loop nor its storage.
pub struct MirrorRequest {
    pub bytes: Vec<u8>,
    outlet: Outlet,
}

impl MirrorRequest {
    pub fn answer(self, bytes: Vec<u8>) {
        self.outlet.send(&Order::Mirror(bytes));
    }
}

/// The sending half of a session.
#[derive(Clone)]
struct Outlet {
    connection: Connection,
    frames: mpsc::UnboundedSender<Vec<u8>>,
    unsent_bytes: Arc<AtomicUsize>,
    /// The bits of what the client has said that it can do.
    features: Arc<AtomicU64>,
}

#[derive(Clone)]
struct Server {
    endpoint: Endpoint,
    term: Term,
    outlets: Arc<DashMap<SessionId, Outlet>>,
    inputs: mpsc::Sender<(SessionId, Input)>,
    mirror: Option<mpsc::Sender<MirrorRequest>>,
}

impl Sessions {
    pub fn start(endpoint: Endpoint, term: Term, mirror: Option<mpsc::Sender<MirrorRequest>>) -> Self {
        let ((inputs, inbox), outlets) = (mpsc::channel(INBOX), Arc::<DashMap<_, _>>::default());
        let server = Server { endpoint, term, outlets: outlets.clone(), inputs, mirror };
        Self { outlets, inbox, _accepting: [server.accept()].into_iter().collect() }
    }

    /// Cancel-safe.
    pub async fn next_batch(&mut self) -> Vec<(SessionId, Input)> {
        let mut batch = Vec::new();
        self.inbox.recv_many(&mut batch, INBOX).await;
        batch
    }

    pub fn send(&self, session: SessionId, order: &Order) {
        self.outlets.get(&session).into_iter().for_each(|outlet| outlet.send(order));
    }

    pub fn close(&self, session: SessionId, why: &str) {
        self.outlets.get(&session).into_iter().for_each(|outlet| outlet.connection.close(0, why.as_bytes()));
    }
}

impl Outlet {
    fn send(&self, order: &Order) {
        let Some(order) = order.for_reader(Features(self.features.load(Relaxed))) else { return };
        let mut bytes = Vec::new();
        frame::put(&mut bytes, &order);
        match self.unsent_bytes.fetch_add(bytes.len(), Relaxed) > UNSENT_BYTES_MAX {
            true => self.connection.close(0, b"it does not read"),
            false => drop(self.frames.send(bytes)),
        }
    }
}

impl Server {
    async fn accept(self) {
        let mut tasks = JoinSet::new();
        for session in (0..).map(SessionId) {
            let Some(arrival) = self.endpoint.accept().await else { return };
            while tasks.try_join_next().is_some() {}
            tasks.spawn(self.clone().attend(session, arrival));
        }
    }

    async fn attend(self, session: SessionId, arrival: Arrival) {
        let Some((connection, client, _seat)) = self.endpoint.handshake(arrival).await else { return };
        let address = canonical(connection.remote_address());
        let Ok(Ok((orders, reports))) = time::timeout(IDLE_TIMEOUT, connection.accept_bi()).await else {
            return;
        };
        let mut reports = FrameReader::new(reports, REPORT_BYTES_MAX);
        // A bad greeting fails again in `read`, once the client has been sent ours.
        let Ok(_) = time::timeout(IDLE_TIMEOUT, reports.greet()).await else { return };
        let says_hello = reports.version() >= Some(HELLO_VERSION);
        let (frames, queue) = mpsc::unbounded_channel();
        let outlet = Outlet {
            connection: connection.clone(),
            frames,
            unsent_bytes: Arc::default(),
            features: Arc::default(),
        };
        self.outlets.insert(session, outlet.clone());
        let read = async {
            let Err(error) = self.read(session, &client, &outlet, reports).await;
            // The client would take a closed connection for an outage, and say the same again.
            if let FrameError::Malformed(why) | FrameError::Incompatible(why) = &error {
                outlet.send(&Order::Refused(why.to_string()));
                let _ = time::timeout(REFUSAL_LINGER, connection.closed()).await;
            }
            error
        };
        let error = tokio::select! {
            biased;
            error = read => error,
            _ = self.write(orders, queue, &outlet, says_hello) => FrameError::Closed,
            () = self.endpoint.guard(&connection) => FrameError::Closed,
            error = self.watch_path(session, &connection) => error,
        };
        match error {
            FrameError::Closed | FrameError::Io(_) => debug!("{address} has left: {error}"),
            _ => warn!("closing the connection from {address}: {error}"),
        }
        if connection.close_reason().is_none() {
            connection.close(0, error.to_string().as_bytes());
        }
        self.outlets.remove(&session);
        let _ = self.inputs.send((session, Input::Ended)).await;
    }

    async fn write(
        &self,
        mut orders: SendStream,
        mut queue: mpsc::UnboundedReceiver<Vec<u8>>,
        outlet: &Outlet,
        says_hello: bool,
    ) -> Option<()> {
        let (mut revoked, mut bytes) = (self.endpoint.revoked(), frame::greeting());
        let welcome =
            Welcome { term: self.term, revoked: revoked.borrow_and_update().iter().copied().collect() };
        frame::put(&mut bytes, &welcome);
        if says_hello {
            frame::put(&mut bytes, &Hello::ours());
        }
        orders.write_all(&bytes).await.ok()?;
        loop {
            tokio::select! {
                bytes = queue.recv() => {
                    orders.write_all(bytes.as_ref()?).await.ok()?;
                    outlet.unsent_bytes.fetch_sub(bytes?.len(), Relaxed);
                }
                Ok(()) = revoked.changed() => {
                    outlet.send(&Order::Revoked(revoked.borrow_and_update().iter().copied().collect()));
                }
            }
        }
    }

    async fn read(
        &self,
        session: SessionId,
        client: &Credential,
        outlet: &Outlet,
        mut reports: FrameReader<RecvStream>,
    ) -> Result<Infallible, FrameError> {
        let turns = Arc::new(Semaphore::new(TURNS));
        let (connection, mut booked_until, mut is_node) = (&outlet.connection, Instant::now(), false);
        let actor = Arc::new(client.actor(canonical(connection.remote_address())));
        reports.greet().await?;
        loop {
            reports.begin().await?;
            let Ok(report) = time::timeout(FRAME_PATIENCE, reports.next::<Report>()).await else {
                invalid!("a frame has taken more than {} s", FRAME_PATIENCE.as_secs());
            };
            let mut report = report?;
            if let Report::Hello(hello) = &report {
                outlet.features.store(hello.features.0, Relaxed);
            }
            is_node |= matches!(report, Report::Join(_));
            // A worker's reports come as fast as its programs end.
            if report.is_question() && !(is_node && matches!(report, Report::Plugin(_))) {
                booked_until = booked_until.max(Instant::now()) + QUESTION_INTERVAL;
                while booked_until > Instant::now() + QUESTION_BURST
                    || outlet.unsent_bytes.load(Relaxed) > UNSENT_BYTES_PAUSE
                {
                    time::sleep(QUESTION_INTERVAL).await;
                }
            }
            if report.claim().is_some_and(|(key, proof)| !strew_transport::is_proven(key, connection, proof))
            {
                invalid!("it claims a key that it does not hold");
            }
            if let Err(Invalid(why)) = self.screen(client, connection, &mut report) {
                warn!("{}", refusal_line(&actor.author, &why));
                outlet.send(&Order::Refused(why));
                continue;
            }
            if report.is_allowed(actor.role)
                && let (Report::Mirror(bytes), Some(mirror)) = (&mut report, &self.mirror)
            {
                let request = MirrorRequest { bytes: std::mem::take(bytes), outlet: outlet.clone() };
                mirror.send(request).await.map_err(|_| FrameError::Closed)?;
                continue;
            }
            let turn = turns.clone().acquire_owned().await.map_err(|_| FrameError::Closed)?;
            let input = Input::Report { actor: actor.clone(), report, _turn: turn };
            self.inputs.send((session, input)).await.map_err(|_| FrameError::Closed)?;
        }
    }

    /// The checks that take the connection, or the client's certificate.
    fn screen(
        &self,
        client: &Credential,
        connection: &Connection,
        report: &mut Report,
    ) -> Result<(), Invalid> {
        let address = canonical(connection.remote_address());
        match report {
            _ if !report.is_allowed(client.grant.role) => {}
            Report::Join(join) => {
                if let Some(own) =
                    client.grant.name.as_ref().filter(|&own| *own != join.profile.name && !join.temporary)
                {
                    invalid!("this key is for the node {own}, and not for {}", join.profile.name);
                }
                if join.address.ip().is_unspecified() {
                    join.address.set_ip(address.ip());
                }
                info!("{} connects from {address} with key {}", join.profile.name, client.id);
            }
            Report::Revoke(key) if *key == client.id => {
                invalid!("a key cannot revoke itself; use another admin key")
            }
            Report::Revoke(key) if *key == self.endpoint.credential().id => {
                invalid!("the tracker is using that key; replace its key file first")
            }
            Report::Revoke(_) if self.endpoint.revoked().borrow().len() >= REVOKED_MAX => {
                invalid!(
                    "{REVOKED_MAX} keys have been revoked, which is the limit; make new keys with `strew init`"
                )
            }
            _ => {}
        }
        Ok(())
    }

    /// Ends when the client has moved, since other nodes must learn of its new address, and joining again tells them.
    ///
    /// It also ends when the client has fallen silent. QUIC's own timer starts anew with the first order that goes
    /// unanswered, and so could take twice as long.
    async fn watch_path(&self, session: SessionId, connection: &Connection) -> FrameError {
        const INTERVAL: Duration = Duration::from_secs(1);
        let address = canonical(connection.remote_address());
        let mut packets = 0;
        // Intervals are counted, so that a pause of this process is not held against the client.
        let mut silence = Duration::ZERO;
        while silence < IDLE_TIMEOUT {
            time::sleep(INTERVAL).await;
            if canonical(connection.remote_address()).ip() != address.ip() {
                return Invalid("its address has changed".into()).into();
            }
            let was_silent = silence >= SILENCE_SHOWN;
            let packets_now = connection.stats().udp_rx.datagrams;
            silence = if packets_now == packets { silence + INTERVAL } else { Duration::ZERO };
            packets = packets_now;
            let is_silent = silence >= SILENCE_SHOWN;
            if is_silent != was_silent {
                let _ = self.inputs.send((session, Input::Silence(is_silent.then_some(silence)))).await;
            }
        }
        FrameError::Io(std::io::ErrorKind::TimedOut.into())
    }
}
