//! One term: reports go to the state machines, their updates to storage, and only then their messages out.
//!
//! So the state machines run ahead of storage, and nobody may learn how far. There are two ways to fail:
//!
//! - A write hangs. Their messages are held back until it ends, and commands are refused meanwhile.
//! - A write fails. They start over from what is stored, and are read-only: changes are refused, and what
//!   they save by themselves is dropped. When writes work again, they start over once more.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    mem,
    pin::pin,
    sync::Arc,
    time::Duration,
};

use strew_protocol::{
    Invalid, Seconds,
    checkup::{self, Survey},
    control::{Order, Report},
    features::Feature,
    frame,
    keys::{Actor, Author, KeyId, Role},
    signing,
    spec::BroadcastId,
};
use strew_transport::Clock;
use tokio::time::{self, Instant};
use tracing::{info, warn};

use super::{
    Host,
    backups::Backups,
    clients::{self, Clients},
    plugin::{Call, Caller, Unavailable},
    sessions::{Input, Sessions},
    storage::{Failure, Leadership},
};
use crate::{
    Action, Record, SessionId, Settings, Tracker,
    backup::Contents,
    database::{Entry, Update},
    refusal_line,
};

/// Storage that takes longer counts as hung. A disk that is only busy can take seconds to sync.
const STORAGE_TIMEOUT: Duration = Duration::from_secs(10);
/// How often a read-only tracker tries to write.
const WRITE_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A node that is cut off connects again at once.
const REJOIN_TIMEOUT: Duration = Duration::from_secs(1);
/// The orders that are held back while storage hangs. Beyond that, whoever reports is cut off.
const HELD_ORDERS_MAX: usize = 1 << 20;

struct Leader<'a> {
    host: &'a mut Host,
    tracker: Tracker,
    sessions: Sessions,
    clients: Clients,
    backups: Backups,
    clock: Clock,
    /// Calls that await the plugin's answer. Their sessions count down, so that none is a connection's.
    callers: BTreeMap<SessionId, Caller>,
    last_caller: u64,
    /// What the next commit covers.
    output: Output,
    read_only: Option<ReadOnly>,
    storage_name: Arc<str>,
}

#[derive(Default)]
struct Output {
    updates: Vec<Update>,
    revoked: Vec<KeyId>,
    /// `None` closes the session.
    orders: Vec<(SessionId, Option<Order>)>,
}

struct ReadOnly {
    why: String,
    check_at: Instant,
}

pub async fn lead(host: &mut Host, leadership: &mut Leadership) -> Result<Infallible, Failure> {
    let entries = leadership.read().await?;
    let clock = Clock::start();
    let tracker = start_machines(host, entries, None, clock.now())?;
    let term = tracker.term(leadership.epoch());
    let mut leader = Leader {
        sessions: Sessions::start(host.endpoint.clone(), term, host.mirror.clone()),
        host,
        tracker,
        clients: Clients::default(),
        backups: Backups::default(),
        clock,
        callers: BTreeMap::new(),
        last_caller: u64::MAX,
        output: Output::default(),
        read_only: None,
        storage_name: leadership.storage_name(),
    };
    loop {
        leader.step().await;
        match leader.commit(leadership).await {
            Err(Failure::Unwritable(cause)) => leader.become_read_only(leadership, &cause).await?,
            result => result?,
        }
        leader.recover_if_writable(leadership).await?;
        leader.take_backup(leadership).await?;
    }
}

fn start_machines(
    host: &mut Host,
    entries: Vec<Entry>,
    read_only: Option<&str>,
    now: Seconds,
) -> Result<Tracker, Invalid> {
    let records = Record::decode_all(&entries)?;
    host.endpoint.revoke(records.iter().filter_map(Record::revoked));
    if let Some(plugin) = &mut host.plugin {
        plugin.start(&entries, read_only, now)?;
    }
    let seed = u64::from_le_bytes(signing::random());
    Ok(Tracker::new(Settings { forget_after: host.forget_after.as_secs_f64(), seed }, records, now))
}

/// Empty bytes say that this tracker has no plugin.
fn plugin_refusal(host: &Host, tracker: &Tracker, session: SessionId, why: &str) -> Order {
    Order::Plugin(
        host.plugin.as_ref().map(|plugin| plugin.refusal(tracker, session, why)).unwrap_or_default(),
    )
}

impl Leader<'_> {
    async fn step(&mut self) {
        let plugin_wake = self.host.plugin.as_ref().map_or(Seconds::INFINITY, |plugin| plugin.next_wake());
        let wake = self.clock.instant(self.tracker.next_wake().min(plugin_wake));
        tokio::select! {
            batch = self.sessions.next_batch() => {
                let now = self.clock.now();
                for (session, input) in batch {
                    self.handle_input(session, input, now);
                }
            }
            Some(call) = self.host.calls.recv() => self.handle_call(call),
            () = time::sleep_until(wake) => {}
        }
        self.tracker.tick(self.clock.now());
    }

    fn handle_input(&mut self, session: SessionId, input: Input, now: Seconds) {
        match input {
            Input::Report { actor, report, .. } => self.handle_report(session, actor, report, now),
            Input::Silence(silence) => {
                self.tracker.note_silence(session, silence.map(|silence| now - silence.as_secs_f64()))
            }
            Input::Ended => {
                self.clients.remove(session);
                self.backups.remove(session);
                if let Some(plugin) = &mut self.host.plugin {
                    plugin.end_session(session);
                }
                self.tracker.disconnected(session, now);
            }
        }
    }

    fn handle_report(&mut self, session: SessionId, actor: Arc<Actor>, report: Report, now: Seconds) {
        if let Some(read_only) = &self.read_only
            && self.needs_writing(&report, now)
        {
            return self.refuse(session, &actor, &report, &read_only.why);
        }
        self.clients.handle_report(session, &report);
        match (report, &mut self.host.plugin) {
            (report, _) if !report.is_allowed(actor.role) => {
                self.tracker.handle(session, &actor, report, now)
            }
            (Report::Backup { offset }, _) => {
                if offset == 0 {
                    info!("taking a backup for {}", actor.author);
                }
                if let Some(order) = self.backups.handle_request(session, offset) {
                    self.sessions.send(session, &order);
                }
            }
            (Report::Plugin(bytes), Some(plugin)) => {
                if let Err(Invalid(why)) = plugin.handle(&mut self.tracker, session, &actor, &bytes, now) {
                    self.sessions.close(session, &why);
                }
            }
            (report, _) => self.tracker.handle(session, &actor, report, now),
        }
    }

    fn needs_writing(&self, report: &Report, now: Seconds) -> bool {
        match report {
            // A send whose version is stored can finish.
            Report::Resume { broadcast, .. } => !self.has_version(*broadcast, now),
            report => clients::changes_records(report),
        }
    }

    fn has_version(&self, broadcast: BroadcastId, now: Seconds) -> bool {
        let mut holds = self.tracker.overviews(now).into_iter().map(|overview| overview.hold);
        holds.any(|hold| hold.spec.broadcast == broadcast && hold.version.is_some())
    }

    fn refuse(&self, session: SessionId, actor: &Actor, report: &Report, why: &str) {
        if report.is_question() {
            warn!("{}", refusal_line(&actor.author, why));
        }
        let for_plugin = || plugin_refusal(self.host, &self.tracker, session, why);
        self.sessions.send(session, &clients::refusal(report, why, for_plugin));
    }

    fn handle_call(&mut self, call: Call) {
        let now = self.clock.now();
        match (call, &mut self.host.plugin) {
            (Call::Look(look), _) => look(Ok((&self.tracker, now))),
            (Call::Ask(bytes, caller), Some(plugin)) => {
                self.last_caller -= 1;
                let session = SessionId(self.last_caller);
                let author = Author { holder: Some("the web UI".into()), ..Author::default() };
                let actor = Actor { author, ..Actor::with_role(Role::Admin) };
                if plugin.handle(&mut self.tracker, session, &actor, &bytes, now).is_ok() {
                    self.callers.insert(session, caller);
                }
            }
            (Call::Ask(..), None) => {}
        }
    }

    fn collect_actions(&mut self) {
        let Output { updates, revoked, orders } = &mut self.output;
        while let Some(action) = self.tracker.poll_action() {
            match action {
                Action::Save(key, record) => {
                    revoked.extend(record.revoked());
                    updates.push((key, Some(frame::encode(&record))));
                }
                Action::Erase(key) => updates.push((key, None)),
                Action::Send(session, Order::Survey(survey)) => {
                    if let Some(read_only) = &self.read_only
                        && self.tracker.client_has(session, Feature::StorageOutages)
                    {
                        orders.push((session, Some(Order::Warning(read_only.why.clone()))));
                    }
                    let survey = Survey { unix_seconds: checkup::unix_seconds(), ..survey };
                    orders.push((session, Some(Order::Survey(survey))));
                }
                Action::Send(session, order) => orders.push((session, Some(order))),
                Action::Close(session) => orders.push((session, None)),
                Action::Info(text) => info!("{text}"),
                Action::Warn(text) => warn!("{text}"),
                Action::Forgotten(name) => {
                    if let Some(plugin) = &mut self.host.plugin {
                        plugin.forget_node(&name, self.clock.now());
                    }
                }
            }
        }
    }

    /// One commit covers the whole batch, and comes before all of its messages.
    async fn commit(&mut self, leadership: &mut Leadership) -> Result<(), Failure> {
        self.collect_actions();
        let Output { mut updates, revoked, orders } = mem::take(&mut self.output);
        let now = self.clock.now();
        let effects = self.host.plugin.as_mut().map(|plugin| plugin.step(now)).unwrap_or_default();
        updates.extend(effects.updates);
        if self.read_only.is_some() {
            updates.clear();
        }
        self.await_storage(leadership.commit(updates)).await?;
        self.host.endpoint.revoke(revoked);
        for (session, order) in orders {
            match order {
                Some(order) => {
                    self.clients.handle_order(session, &order);
                    self.sessions.send(session, &order);
                }
                None => self.sessions.close(session, "replaced by a newer connection"),
            }
        }
        for (session, bytes) in effects.messages {
            match self.callers.remove(&session) {
                Some(caller) => {
                    let _ = caller.send(Ok(bytes));
                }
                None => self.sessions.send(session, &Order::Plugin(bytes)),
            }
        }
        Ok(())
    }

    /// Between two commits, what is stored is of one moment.
    async fn take_backup(&mut self, leadership: &mut Leadership) -> Result<(), Failure> {
        if !self.backups.is_awaited() {
            return Ok(());
        }
        let mut entries = self.await_storage(leadership.read()).await?;
        entries.extend(self.tracker.records_for_backup().map(|record| record.encode()));
        let contents =
            Contents { cluster: self.host.cluster, unix_seconds: checkup::unix_seconds() as u64, entries };
        for (session, order) in self.backups.supply(contents.encode()) {
            self.sessions.send(session, &order);
        }
        Ok(())
    }

    /// Waits for `work`, however long it takes, and sees to it that nobody else does.
    async fn await_storage<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        let started = Instant::now();
        if let Ok(result) = time::timeout(STORAGE_TIMEOUT, &mut work).await {
            return result;
        }
        let name = self.storage_name.clone();
        let why = format!("{name} has not answered for more than {} s", STORAGE_TIMEOUT.as_secs());
        let to_waiting = format!("{why}; a change that was under way may still take effect when it does");
        let for_plugin = |session| plugin_refusal(self.host, &self.tracker, session, &to_waiting);
        for (session, order) in self.clients.refuse_all(&to_waiting, for_plugin) {
            self.sessions.send(session, &order);
        }
        self.refuse_callers(&why);
        warn!("{why}; refusing commands until it does");
        let mut ticks = time::interval(Duration::from_secs(1));
        loop {
            tokio::select! {
                result = &mut work => {
                    info!("{name} answers again");
                    return result;
                }
                _ = ticks.tick() => for session in self.clients.overdue_sends(started.elapsed()) {
                    self.sessions.send(session, &Order::Refused(to_waiting.clone()));
                },
                batch = self.sessions.next_batch() => self.handle_batch_while_hung(batch, &why),
                Some(call) = self.host.calls.recv() => call.refuse(&why),
            }
        }
    }

    /// Nodes are still heard, so that no worker counts as silent, and no request waits behind their news.
    fn handle_batch_while_hung(&mut self, batch: Vec<(SessionId, Input)>, why: &str) {
        let now = self.clock.now();
        for (session, input) in batch {
            match &input {
                Input::Report { actor, report, .. }
                    if clients::is_awaited(report, self.tracker.node_of(session).is_some()) =>
                {
                    self.refuse(session, actor, report, why)
                }
                Input::Report { .. } if self.output.orders.len() >= HELD_ORDERS_MAX => {
                    self.sessions.close(session, why)
                }
                _ => self.handle_input(session, input, now),
            }
        }
        self.collect_actions();
    }

    fn refuse_callers(&mut self, why: &str) {
        for caller in mem::take(&mut self.callers).into_values() {
            let _ = caller.send(Err(Unavailable::Storage(why.into())));
        }
    }

    async fn become_read_only(&mut self, leadership: &mut Leadership, cause: &str) -> Result<(), Failure> {
        let why = format!("the tracker takes no changes until it can save them: {cause}");
        self.read_only = Some(ReadOnly { why: why.clone(), check_at: Instant::now() + WRITE_CHECK_INTERVAL });
        self.start_over(leadership, &why).await?;
        warn!("{why}");
        Ok(())
    }

    async fn recover_if_writable(&mut self, leadership: &mut Leadership) -> Result<(), Failure> {
        const RECOVERED: &str = "the tracker takes changes again";
        let Some(read_only) = self.read_only.as_mut().filter(|state| state.check_at <= Instant::now()) else {
            return Ok(());
        };
        read_only.check_at = Instant::now() + WRITE_CHECK_INTERVAL;
        match self.await_storage(leadership.check_writable()).await {
            Err(Failure::Unwritable(_)) => return Ok(()),
            result => result?,
        }
        self.read_only = None;
        self.start_over(leadership, RECOVERED).await?;
        info!("{RECOVERED}");
        Ok(())
    }

    /// Drops all that is not stored. As after a restart, nodes then join again and say what they hold.
    async fn start_over(&mut self, leadership: &mut Leadership, why: &str) -> Result<(), Failure> {
        let entries = self.await_storage(leadership.read()).await?;
        let read_only = self.read_only.as_ref().map(|read_only| read_only.why.as_str());
        let ledger_before = self.tracker.ledger();
        self.tracker = start_machines(self.host, entries, read_only, self.clock.now())?;
        self.output = Output::default();
        let to_writers = format!("{why}; a change that was under way may have been saved before that");
        let nodes = self.clients.node_count();
        for (session, refusal) in self.clients.dismiss_all(&to_writers) {
            match refusal {
                Some(refusal) => self.sessions.send(session, &refusal),
                None => self.sessions.close(session, why),
            }
        }
        self.refuse_callers(why);
        // The very first commit has failed, so the term names a ledger that was never stored.
        if self.tracker.ledger() != ledger_before {
            let term = self.tracker.term(leadership.epoch());
            self.sessions = Sessions::start(self.host.endpoint.clone(), term, self.host.mirror.clone());
        }
        self.await_nodes(nodes).await;
        Ok(())
    }

    /// Lets that many nodes join before anyone else is heard, so that no command is told that they are down.
    async fn await_nodes(&mut self, count: usize) {
        let deadline = Instant::now() + REJOIN_TIMEOUT;
        let mut inputs = Vec::new();
        let mut nodes = BTreeSet::new();
        while nodes.len() < count
            && Instant::now() < deadline
            && let Ok(batch) = time::timeout_at(deadline, self.sessions.next_batch()).await
        {
            for (session, input) in batch {
                if let Input::Report { report: Report::Join(_), .. } = input {
                    nodes.insert(session);
                }
                inputs.push((session, input));
            }
        }
        inputs.sort_by_key(|(session, _)| !nodes.contains(session));
        let now = self.clock.now();
        for (session, input) in inputs {
            self.handle_input(session, input, now);
        }
    }
}
