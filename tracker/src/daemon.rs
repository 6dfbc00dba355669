//! Drives the [`Tracker`] over QUIC, and keeps its records in the embedded database.

use std::{
    net::SocketAddr,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use dashmap::DashMap;
use strew_protocol::{
    Clock, Invalid,
    control::{Complaint, ORDER_BYTES_MAX, REPORT_BYTES_MAX, Report},
    database::{self, Database},
    endpoint::{Endpoint, IDLE_TIMEOUT, Listen, Service},
    frame::{self, FrameError, FrameReader},
    invalid,
    keys::{Key, Role},
    name::NAMES_MAX,
    session, signing,
};
use tokio::{sync::mpsc, time};
use tracing::{debug, info, warn};

use crate::{Action, Record, SessionId, Settings, Tracker};

/// Reports that wait for the tracker. When it is full, QUIC holds the senders back.
const INBOX: usize = 4096;
/// A client that leaves this much unread is cut off.
const UNSENT_BYTES_MAX: usize = 2 * ORDER_BYTES_MAX;
/// Every node, and as many commands.
const SESSIONS_MAX: usize = 2 * NAMES_MAX;

pub struct Config {
    pub key: Key,
    pub listen: Listen,
    pub data_dir: PathBuf,
    pub forget_after: Duration,
}

pub struct Daemon {
    endpoint: Endpoint,
    database: Arc<Database>,
    tracker: Tracker,
    clock: Clock,
    outlets: Arc<DashMap<SessionId, Outlet>>,
}

/// The sending half of a session.
struct Outlet {
    connection: quinn::Connection,
    frames: mpsc::UnboundedSender<Vec<u8>>,
    unsent_bytes: Arc<AtomicUsize>,
}

/// No report means that the session has ended.
type Input = (SessionId, Option<(Role, Report)>);

impl Daemon {
    pub fn open(config: Config) -> Result<Self, Invalid> {
        config.key.require(&[Role::Tracker], "run a tracker")?;
        let database = Database::open(&config.data_dir, "tracker")?;
        let secret = database::secret(&config.data_dir, "tracker")?;
        let endpoint = Endpoint::server(&config.key, config.listen, Service::Tracker, &secret)?;
        let seed = u64::from_le_bytes(signing::random());
        let (clock, settings) =
            (Clock::start(), Settings { forget_after: config.forget_after.as_secs_f64(), seed });
        let tracker = Tracker::new(settings, database.read(Record::PREFIX)?, clock.now());
        Ok(Self { endpoint, database: database.into(), tracker, clock, outlets: Arc::default() })
    }

    pub fn address(&self) -> SocketAddr {
        self.endpoint.address()
    }

    /// Serves until `stop`, or until the database fails.
    pub async fn run(mut self, stop: impl Future<Output = ()>) -> Result<(), Invalid> {
        info!("tracker listening on {}", self.address());
        let (inputs, inbox) = mpsc::channel(INBOX);
        let accepting = tokio::spawn(accept(self.endpoint.clone(), self.outlets.clone(), inputs));
        let result = tokio::select! {
            result = self.decide(inbox) => result,
            () = stop => Ok(()),
        };
        accepting.abort();
        self.endpoint.close().await;
        result
    }

    async fn decide(&mut self, mut inbox: mpsc::Receiver<Input>) -> Result<(), Invalid> {
        let mut batch = Vec::new();
        loop {
            let wake = self.clock.instant(self.tracker.next_wake());
            let _ = time::timeout_at(wake, inbox.recv_many(&mut batch, INBOX)).await;
            let now = self.clock.now();
            for (session, input) in batch.drain(..) {
                match input {
                    Some((role, report)) => self.tracker.handle(session, role, report, now),
                    None => self.tracker.disconnected(session, now),
                }
            }
            self.tracker.tick(now);
            self.perform().await?;
        }
    }

    /// One commit covers the whole batch, and comes before all of its messages.
    async fn perform(&mut self) -> Result<(), Invalid> {
        let (mut updates, mut messages) = (Vec::new(), Vec::new());
        while let Some(action) = self.tracker.poll_action() {
            match action {
                Action::Save(key, record) => updates.push((key, Some(frame::encode(&record)))),
                Action::Erase(key) => updates.push((key, None)),
                Action::Send(session, order) => messages.push((session, Some(order))),
                Action::Close(session) => messages.push((session, None)),
            }
        }
        if !updates.is_empty() {
            let database = self.database.clone();
            let commit = tokio::task::spawn_blocking(move || database.commit(&updates));
            commit.await.map_err(|error| Invalid(error.to_string()))??;
        }
        for (session, order) in messages {
            let Some(outlet) = self.outlets.get(&session) else { continue };
            let mut bytes = Vec::new();
            order.iter().for_each(|order| frame::put(&mut bytes, order));
            if order.is_none()
                || outlet.unsent_bytes.fetch_add(bytes.len(), Ordering::Relaxed) > UNSENT_BYTES_MAX
            {
                outlet.connection.close(0u8.into(), b"replaced by a newer connection, or not reading");
            } else {
                let _ = outlet.frames.send(bytes);
            }
        }
        Ok(())
    }
}

async fn accept(endpoint: Endpoint, outlets: Arc<DashMap<SessionId, Outlet>>, inputs: mpsc::Sender<Input>) {
    for session in (0..).map(SessionId) {
        let Some(incoming) = endpoint.accept().await else { return };
        if outlets.len() >= SESSIONS_MAX {
            incoming.refuse();
            continue;
        }
        let (endpoint, outlets, inputs) = (endpoint.clone(), outlets.clone(), inputs.clone());
        tokio::spawn(async move {
            let address = session::canonical(incoming.remote_address());
            let connection = match endpoint.handshake(incoming).await {
                Ok(connection) => connection,
                Err(error @ quinn::ConnectionError::TransportError(_)) => {
                    return warn!("refused {address}: {error}");
                }
                Err(error) => return debug!("no handshake with {address}: {error}"),
            };
            let Err(error) = serve(session, &connection, &outlets, &inputs).await;
            match error {
                FrameError::Closed | FrameError::Io(_) => debug!("{address} has left: {error}"),
                _ => warn!("closing the connection from {address}: {error}"),
            }
            connection.close(0u8.into(), error.to_string().as_bytes());
            outlets.remove(&session);
            let _ = inputs.send((session, None)).await;
        });
    }
}

async fn serve(
    session: SessionId,
    connection: &quinn::Connection,
    outlets: &DashMap<SessionId, Outlet>,
    inputs: &mpsc::Sender<Input>,
) -> Result<std::convert::Infallible, FrameError> {
    let Some(role) = Role::of_remote(connection) else { invalid!("its certificate has no role") };
    let Ok(Ok((mut orders, reports))) = time::timeout(IDLE_TIMEOUT, connection.accept_bi()).await else {
        return Err(FrameError::Closed);
    };
    let (frames, mut queue) = mpsc::unbounded_channel::<Vec<u8>>();
    let unsent_bytes = Arc::<AtomicUsize>::default();
    outlets.insert(
        session,
        Outlet { connection: connection.clone(), frames, unsent_bytes: unsent_bytes.clone() },
    );
    tokio::spawn(async move {
        orders.write_all(&frame::greeting()).await?;
        while let Some(bytes) = queue.recv().await {
            orders.write_all(&bytes).await?;
            unsent_bytes.fetch_sub(bytes.len(), Ordering::Relaxed);
        }
        Ok::<_, quinn::WriteError>(())
    });
    let mut reports = FrameReader::new(reports, REPORT_BYTES_MAX);
    loop {
        let mut report: Report = reports.next().await?;
        if report.claim().is_some_and(|(key, proof)| !key.is_proven(connection, proof)) {
            invalid!("it claims a key that it does not hold");
        }
        match &mut report {
            Report::Join(join) if join.address.ip().is_unspecified() => {
                join.address.set_ip(session::canonical(connection.remote_address()).ip());
            }
            Report::Complain { broadcast, complaint: Complaint::Corrupt(source) } => {
                warn!("node {:016x} sent a bad block in broadcast {broadcast}", source.0);
            }
            _ => {}
        }
        inputs.send((session, Some((role, report)))).await.map_err(|_| FrameError::Closed)?;
    }
}
