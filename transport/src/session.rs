//! The standing connection from a peer or a command to the tracker.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
    time::Duration,
};

use strew_protocol::{
    Invalid,
    checkup::Survey,
    control::{ORDER_BYTES_MAX, Order, PORT, REPORT_BYTES_MAX, Report, STALL_TIMEOUT, Term, Welcome},
    features::{Feature, Features, HELLO_VERSION, Hello},
    frame, invalid,
};
use tokio::{
    task::JoinSet,
    time::{self, Instant},
};

use crate::{
    endpoint::{DISTRUSTED, Endpoint, NO_ROLE, Service},
    frames::{FrameError, FrameReader},
    quic::{Connection, ConnectionError, RecvStream, SendStream},
};

/// How long a command looks for the tracker before it says that there is none.
pub const PATIENCE: Duration = Duration::from_secs(8);
/// QUIC's own retries grow further apart, so a fresh attempt finds a new tracker sooner.
const ATTEMPT_INTERVAL: Duration = Duration::from_millis(500);

/// With several trackers, that must also cover an election.
const ELECTION_PATIENCE: Duration = Duration::from_secs(15);
/// An elected tracker that is silent for this long may have a successor.
const SUSPICION: Duration = Duration::from_secs(3);
/// How long a later epoch shuts out earlier ones. Not forever: etcd may be restored from a backup.
const FENCE_LIFETIME: Duration = Duration::from_secs(60);

/// `HOST[:PORT][,…]`, looked up anew for each attempt.
#[derive(Debug, Clone)]
pub struct Trackers(Vec<(String, u16)>);

pub struct Session {
    pub connection: Connection,
    pub term: Term,
    /// What the tracker has said that it can do.
    tracker: Hello,
    endpoint: Endpoint,
    _guard: JoinSet<()>,
    reports: SendStream,
    orders: FrameReader<RecvStream>,
    /// Frames that the stream has not taken yet.
    unsent: Vec<u8>,
    /// The size of a report that no tracker would take.
    oversized_bytes: Option<usize>,
}

#[derive(Debug, thiserror::Error)]
pub enum SessionError {
    /// Trying again may help.
    #[error("{0}")]
    Lost(String),
    /// It will not, until someone changes a key, a binary or the request.
    #[error("{0}")]
    Rejected(String),
}

impl Session {
    /// Tries every address again and again, until one answers or patience is over. A tracker from
    /// before the term `known` does not count.
    pub async fn connect(
        endpoint: &Endpoint,
        trackers: &Trackers,
        known: Option<Term>,
    ) -> Result<Self, SessionError> {
        let (mut attempts, is_lone) = (JoinSet::new(), trackers.0.len() == 1);
        let (mut cause, mut rejected) =
            ("check that `strew tracker` runs there, and that UDP reaches it".to_owned(), None);
        let is_deposed =
            |term: Term| known.is_some_and(|known| known.ledger == term.ledger && term.epoch < known.epoch);
        let mut ticks = time::interval(ATTEMPT_INTERVAL);
        let mut deadline = std::pin::pin!(time::sleep(if is_lone { PATIENCE } else { ELECTION_PATIENCE }));
        loop {
            tokio::select! {
                _ = ticks.tick() => for (host, port) in trackers.0.clone() {
                    attempts.spawn(attempt(endpoint.clone(), host, port));
                },
                Some(Ok(result)) = attempts.join_next() => match result {
                    Ok(Some(session)) if is_deposed(session.term) => cause = "only a deposed leader does".into(),
                    Ok(Some(session)) => return Ok(session),
                    Ok(None) => {}
                    Err(SessionError::Lost(why)) => cause = why,
                    Err(error) if is_lone => return Err(error),
                    Err(error) => rejected = Some(error),
                },
                () = &mut deadline => {
                    let silence = SessionError::Lost(format!("no tracker answers at {trackers}: {cause}"));
                    return Err(rejected.unwrap_or(silence));
                }
            }
        }
    }

    /// `None` means silence.
    async fn open(endpoint: Endpoint, address: SocketAddr) -> Result<Option<Self>, SessionError> {
        let Ok(connecting) = endpoint.dial(address, Service::Tracker) else { return Ok(None) };
        let connection = match connecting.await {
            Err(ConnectionError::TimedOut) => return Ok(None),
            connected => connected.map_err(|error| explain(address, &error))?,
        };
        let distrusted =
            |why| SessionError::Rejected(format!("the tracker at {address} is not trusted: {why}"));
        endpoint.vet(&connection).map_err(distrusted)?;
        let (mut reports, orders) = connection.open_bi().await.map_err(|error| explain(address, &error))?;
        let (mut orders, _) =
            (FrameReader::new(orders, ORDER_BYTES_MAX), reports.write_all(&frame::greeting()).await);
        let Welcome { term, revoked } = orders.next().await.map_err(|error| broken(&connection, error))?;
        endpoint.revoke(revoked);
        let mut unsent = Vec::new();
        let mut tracker = Hello::of_version_1();
        if orders.version() >= Some(HELLO_VERSION) {
            tracker = orders.next().await.map_err(|error| broken(&connection, error))?;
            frame::put(&mut unsent, &Report::Hello(Hello::ours()));
        }
        let (mut guard, guarded) = (JoinSet::new(), (endpoint.clone(), connection.clone()));
        guard.spawn(async move { guarded.0.guard(&guarded.1).await });
        Ok(Some(Self {
            connection,
            term,
            tracker,
            endpoint,
            _guard: guard,
            reports,
            orders,
            unsent,
            oversized_bytes: None,
        }))
    }

    /// Queues a report, in a form that the tracker can read. It leaves during the next call of [`Self::next`].
    pub fn send(&mut self, report: &Report) {
        let Some(report) = report.for_reader(self.tracker.features) else { return };
        let start = self.unsent.len();
        frame::put(&mut self.unsent, &report);
        let bytes = self.unsent.len() - start;
        if bytes > REPORT_BYTES_MAX {
            self.unsent.truncate(start);
            self.oversized_bytes = Some(bytes);
        }
    }

    /// What the tracker can do.
    pub fn features(&self) -> Features {
        self.tracker.features
    }

    /// Says what to upgrade, if the tracker lacks the feature that `user` needs.
    fn require(&self, feature: Feature, user: &str) -> Result<(), Invalid> {
        if !self.tracker.features.has(feature) {
            let address = canonical(self.connection.remote_address());
            let release = strew_protocol::printable(&self.tracker.release);
            invalid!(
                "{user} needs a newer tracker; upgrade the one at {address}, which runs strew {release}"
            );
        }
        Ok(())
    }

    /// A peer that the tracker sees on loopback shares its machine, and so its address.
    fn localise(&self, mut order: Order) -> Order {
        let tracker = canonical(self.connection.remote_address()).ip();
        let addresses: Vec<_> = match &mut order {
            Order::Sources { sources, spares, .. } => {
                sources.iter_mut().chain(spares).map(|contact| &mut contact.address).collect()
            }
            Order::Leechers { leechers, .. } => {
                leechers.iter_mut().map(|contact| &mut contact.address).collect()
            }
            Order::Examine { partners, .. } | Order::Survey(Survey { partners, .. }) => {
                partners.iter_mut().map(|(_, address)| address).collect()
            }
            _ => return order,
        };
        for address in addresses {
            if address.ip().is_loopback() && !tracker.is_loopback() {
                address.set_ip(tracker);
            }
        }
        order
    }

    /// Cancel-safe.
    pub async fn next(&mut self) -> Result<Order, SessionError> {
        if let Some(bytes) = self.oversized_bytes.take() {
            return Err(SessionError::Rejected(format!(
                "a request of {bytes} bytes exceeds the tracker's limit of {} MiB; if it lists many nodes, \
                 select them by a label",
                REPORT_BYTES_MAX >> 20
            )));
        }
        loop {
            let error = tokio::select! {
                biased;
                written = self.reports.write(&self.unsent), if !self.unsent.is_empty() => match written {
                    Ok(count) => {
                        self.unsent.drain(..count);
                        continue;
                    }
                    Err(error) => FrameError::Io(error),
                },
                order = self.orders.next() => match order {
                    Ok(Order::Revoked(keys)) => {
                        self.endpoint.revoke(keys);
                        continue;
                    }
                    Ok(order) => return Ok(order),
                    Err(error) => error,
                },
            };
            return Err(broken(&self.connection, error));
        }
    }
}

/// A session that connects again whenever it is lost.
pub struct ReconnectingSession {
    endpoint: Endpoint,
    trackers: Trackers,
    session: Option<Session>,
    connecting: JoinSet<Result<Session, SessionError>>,
    pause: Duration,
    /// The last session's term, and when that was last known to hold.
    known: Option<(Term, Instant)>,
    /// How many packets the session had taken in, and when to look again.
    pulse: (u64, Instant),
}

pub enum SessionEvent {
    /// Reports from before are gone: say again who you are.
    Connected(Connection),
    Order(Order),
    /// Comes when the session ends, and again after each [`PATIENCE`] without a new one.
    Lost(SessionError),
}

impl ReconnectingSession {
    pub fn new(endpoint: Endpoint, trackers: Trackers) -> Self {
        Self {
            endpoint,
            trackers,
            session: None,
            connecting: JoinSet::new(),
            pause: Duration::ZERO,
            known: None,
            pulse: (0, Instant::now()),
        }
    }

    /// Without a connection the report is dropped.
    pub fn send(&mut self, report: &Report) {
        self.session.iter_mut().for_each(|session| session.send(report));
    }

    /// Has the tracker give up on targets that get nowhere, until this connection ends. An older tracker cannot, which
    /// is an error only if the user has `chosen` the time.
    pub fn set_stall_timeout(&mut self, chosen: Option<Duration>) -> Result<(), Invalid> {
        let Some(session) = &mut self.session else { return Ok(()) };
        if chosen.is_some() {
            session.require(Feature::Stalls, "--stall-timeout")?;
        }
        let seconds = chosen.unwrap_or(STALL_TIMEOUT).as_secs();
        session.send(&Report::StallTimeout(seconds.try_into().unwrap_or(u32::MAX)));
        Ok(())
    }

    /// As [`Self::send`], but says what to upgrade if the tracker cannot do what the report asks for.
    pub fn ask(&mut self, report: &Report) -> Result<(), Invalid> {
        if let Some(user) = report.operating_use() {
            self.require(Feature::Operating, user)?;
        }
        self.send(report);
        Ok(())
    }

    /// Says what to upgrade, if there is a connection and its tracker lacks the feature that `user` needs.
    pub fn require(&self, feature: Feature, user: &str) -> Result<(), Invalid> {
        self.session.as_ref().map_or(Ok(()), |session| session.require(feature, user))
    }

    /// What the tracker can do. Without a connection, that is nothing.
    pub fn features(&self) -> Features {
        self.session.as_ref().map(Session::features).unwrap_or_default()
    }

    /// Drops the connection, and makes a new one at once.
    pub fn reconnect(&mut self) {
        self.restart();
        self.pause = Duration::ZERO;
    }

    /// Drops the connection, and makes a new one after a pause.
    pub fn restart(&mut self) {
        self.known = self.session.take().map(|session| (session.term, Instant::now())).or(self.known);
        self.pause = PATIENCE / 2;
    }

    /// Cancel-safe.
    pub async fn next(&mut self) -> SessionEvent {
        self.listen().await.unwrap_or_else(|error| {
            self.restart();
            if let SessionError::Lost(_) = error {
                self.pause = Duration::from_millis(50);
            }
            SessionEvent::Lost(error)
        })
    }

    async fn listen(&mut self) -> Result<SessionEvent, SessionError> {
        while let Some(session) = &mut self.session {
            let term = session.term;
            tokio::select! {
                order = session.next() => return order.map(|order| SessionEvent::Order(session.localise(order))),
                Some(Ok(found)) = self.connecting.join_next() => {
                    if let Some(successor) = found.ok().filter(|found| found.term != term) {
                        return Ok(self.adopt(successor));
                    }
                }
                () = time::sleep_until(self.pulse.1), if term.epoch > 0 => {
                    let packets = session.connection.stats().udp_rx.datagrams;
                    if std::mem::replace(&mut self.pulse, (packets, Instant::now() + SUSPICION)).0 == packets {
                        self.search(Some(term), Duration::ZERO);
                    }
                }
            }
        }
        let known = self.known.filter(|(_, at)| at.elapsed() < FENCE_LIFETIME);
        self.search(known.map(|(term, _)| term), self.pause);
        let found = self.connecting.join_next().await.and_then(Result::ok);
        Ok(self.adopt(found.unwrap_or_else(|| Err(SessionError::Lost("the attempt was cancelled".into())))?))
    }

    fn search(&mut self, known: Option<Term>, pause: Duration) {
        if self.connecting.is_empty() {
            let (endpoint, trackers) = (self.endpoint.clone(), self.trackers.clone());
            self.connecting.spawn(async move {
                if !pause.is_zero() {
                    time::sleep(pause).await;
                }
                Session::connect(&endpoint, &trackers, known).await
            });
        }
    }

    fn adopt(&mut self, session: Session) -> SessionEvent {
        self.pulse = (0, Instant::now());
        SessionEvent::Connected(self.session.insert(session).connection.clone())
    }
}

/// `None` means silence. One name may stand for several trackers.
async fn attempt(endpoint: Endpoint, host: String, port: u16) -> Result<Option<Session>, SessionError> {
    let addresses = tokio::net::lookup_host((host.as_str(), port)).await;
    let addresses =
        addresses.map_err(|error| SessionError::Lost(format!("cannot look up {host}: {error}")))?;
    let mut handshakes: JoinSet<_> =
        addresses.map(|address| Session::open(endpoint.clone(), address)).collect();
    let mut refused = Ok(None);
    while let Some(Ok(result)) = handshakes.join_next().await {
        match result {
            Ok(None) => {}
            Err(SessionError::Lost(_)) => refused = result,
            _ => return result,
        }
    }
    refused
}

fn broken(connection: &Connection, error: FrameError) -> SessionError {
    let address = canonical(connection.remote_address());
    match (connection.close_reason(), error) {
        (_, FrameError::Incompatible(why)) => {
            SessionError::Rejected(format!("cannot talk to the tracker at {address}: {why}"))
        }
        (Some(reason), _) => explain(address, &reason),
        (None, error) => SessionError::Lost(format!("lost the tracker at {address}: {error}")),
    }
}

fn explain(address: SocketAddr, error: &ConnectionError) -> SessionError {
    const TLS_ALERTS: std::ops::Range<u64> = 0x100..0x200;
    const WRONG_ALPN: u64 = 0x178;
    const REFUSED: u64 = 2;
    let code = match error {
        ConnectionError::TransportError(error) => error.code.into(),
        ConnectionError::ConnectionClosed(close) => close.error_code.into(),
        ConnectionError::ApplicationClosed(close) if close.error_code == DISTRUSTED.into() => {
            let why = strew_protocol::printable(String::from_utf8_lossy(&close.reason));
            let remedy = match why == NO_ROLE {
                true => "a publisher's key needs a newer tracker, so upgrade that",
                false => "replace it with `strew key issue`",
            };
            return SessionError::Rejected(format!("the tracker at {address} says that {why}; {remedy}"));
        }
        _ => 0,
    };
    match code {
        REFUSED => SessionError::Lost(format!("the tracker at {address} is a standby, or is full")),
        WRONG_ALPN => {
            SessionError::Rejected(format!("{address} is not a tracker; check the port in --tracker"))
        }
        _ if TLS_ALERTS.contains(&code) => SessionError::Rejected(format!(
            "this key and the tracker at {address} do not trust each other ({error}); \
             use a key from the same `strew init` as the tracker's, and check both clocks"
        )),
        _ => SessionError::Lost(strew_protocol::printable(format!("lost the tracker at {address}: {error}"))),
    }
}

/// Undoes the IPv6 form that a dual-stack socket gives to IPv4 addresses.
pub fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        ip @ IpAddr::V4(_) => SocketAddr::new(ip, address.port()),
        IpAddr::V6(_) => address,
    }
}

/// Reads `HOST[:PORT]`. An IPv6 address needs brackets only before a port.
pub fn parse_host(text: &str, default_port: u16) -> Result<(String, u16), Invalid> {
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if bare.parse::<IpAddr>().is_err() => {
            (host.trim_matches(['[', ']']), port.parse().ok().filter(|&port| port != 0))
        }
        _ => (bare, Some(default_port)),
    };
    let is_name = !host.is_empty() && host.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c));
    match port {
        Some(port) if is_name || host.parse::<IpAddr>().is_ok() => Ok((host.to_owned(), port)),
        _ => invalid!("{text:?} is not an address; write HOST or HOST:PORT"),
    }
}

impl FromStr for Trackers {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        text.split(',').map(|item| parse_host(item.trim(), PORT)).collect::<Result<_, _>>().map(Self)
    }
}

impl fmt::Display for Trackers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |(host, port): &(String, u16)| match host.contains(':') {
            true => format!("[{host}]:{port}"),
            false => format!("{host}:{port}"),
        };
        f.write_str(&self.0.iter().map(show).collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_get_the_default_port() {
        let trackers: Trackers = "ctl, a.b:9,::1,[::1],[::1]:5".parse().unwrap();
        assert_eq!(trackers.to_string(), "ctl:7440,a.b:9,[::1]:7440,[::1]:7440,[::1]:5");
        for bad in ["", "a,", "a:", "a:0", "a:70000", ":5", "udp://a:1", "a b"] {
            assert!(bad.parse::<Trackers>().is_err(), "{bad:?}");
        }
    }
}
