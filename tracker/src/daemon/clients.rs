//! Who waits for the tracker, and how to tell each of them that its storage has failed.
//!
//! Clients differ in that. A command ends on `Order::Refused`. A plugin's command ignores it. A node
//! leaves the tracker on it, so each of a node's requests is failed by its number.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use strew_protocol::control::{Found, Order, RateChange, Report, Task};

use crate::SessionId;

/// The unanswered requests of one session that are remembered. The tracker leaves fewer open.
const REQUESTS_MAX: usize = 8192;
/// How long storage may hang before a send under way is ended. One that is still reading may have hours of a pipe
/// to lose, and needs no write yet, so it waits as long as for a tracker that is down.
const READING_SEND_TIMEOUT: Duration = Duration::from_secs(600);
const SEALED_SEND_TIMEOUT: Duration = Duration::from_secs(30);

/// The sessions that the tracker has heard from.
#[derive(Default)]
pub struct Clients(BTreeMap<SessionId, Client>);

struct Client {
    kind: Kind,
    has_sealed: bool,
    requests: BTreeSet<u64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Node,
    /// A command that has only asked questions, or a temporary peer that has yet to be let in.
    Reader,
    /// A command that has asked for a change, and does not connect again by itself.
    Writer,
    /// A send that has yet to be accepted.
    Origin,
    Send,
    PluginCommand,
}

/// Whether a report is to be refused while no record can be written.
///
/// A node may join: what is saved of that comes from the node, which says it again when it next joins.
pub fn changes_records(report: &Report) -> bool {
    match report {
        Report::Publish { .. } => true,
        Report::Release { destroys, .. } => *destroys,
        Report::Limit(_, change) => *change != RateChange::default(),
        Report::Errand(_, Task::Verify { .. })
        | Report::Join(_)
        | Report::Resume { .. }
        | Report::Seal(_)
        | Report::Unregister
        | Report::Peers { .. }
        | Report::Versions { .. }
        | Report::VersionPage { .. }
        | Report::Status
        | Report::Preview(_)
        | Report::Survey
        | Report::Examine
        | Report::Object(_)
        | Report::History { .. }
        | Report::Backup { .. }
        | Report::Values
        | Report::Plugin(_) => false,
        // That leaves the commands that change something, and a node's news.
        other => other.is_question(),
    }
}

/// Whether this report is refused at once while storage hangs, since a user or a program waits for its answer.
pub fn is_awaited(report: &Report, is_from_node: bool) -> bool {
    match report {
        Report::Join(join) => join.temporary,
        Report::Plugin(_) => !is_from_node,
        Report::Seal(_) | Report::Unregister => false,
        other => other.is_question() || request_number(other).is_some(),
    }
}

/// The answer that fails a report. `plugin_refusal` gives that for a report to the plugin.
pub fn refusal(report: &Report, why: &str, plugin_refusal: impl Fn() -> Order) -> Order {
    match (request_number(report), report) {
        (Some(request), _) => failed(request, why),
        (None, Report::Plugin(_)) => plugin_refusal(),
        (None, _) => Order::Refused(why.into()),
    }
}

impl Clients {
    pub fn handle_report(&mut self, session: SessionId, report: &Report) {
        let kind = match report {
            Report::Join(join) if join.temporary => Kind::Reader,
            Report::Join(_) => Kind::Node,
            Report::Plugin(_) => Kind::PluginCommand,
            _ if report.claim().is_some() => Kind::Origin,
            _ if report.is_question() && changes_records(report) => Kind::Writer,
            _ => Kind::Reader,
        };
        let client =
            self.0.entry(session).or_insert(Client { kind, has_sealed: false, requests: BTreeSet::new() });
        if client.kind == Kind::Reader {
            client.kind = kind;
        }
        client.has_sealed |= matches!(report, Report::Seal(_));
        if client.requests.len() < REQUESTS_MAX {
            client.requests.extend(request_number(report));
        }
    }

    /// Call it when the order leaves.
    pub fn handle_order(&mut self, session: SessionId, order: &Order) {
        let Some(client) = self.0.get_mut(&session) else { return };
        match order {
            Order::Joined => client.kind = Kind::Node,
            Order::Registered { .. } => client.kind = Kind::Send,
            Order::Found { request, .. } => {
                client.requests.remove(request);
            }
            _ => {}
        }
    }

    pub fn remove(&mut self, session: SessionId) {
        self.0.remove(&session);
    }

    pub fn node_count(&self) -> usize {
        self.0.values().filter(|client| client.kind == Kind::Node).count()
    }

    /// The orders that end every command and every request. Nodes stay, and sends under way are only warned.
    pub fn refuse_all(
        &mut self,
        why: &str,
        plugin_refusal: impl Fn(SessionId) -> Order,
    ) -> Vec<(SessionId, Order)> {
        let mut orders = Vec::new();
        for (&session, client) in &mut self.0 {
            for request in std::mem::take(&mut client.requests) {
                orders.push((session, failed(request, why)));
            }
            match client.kind {
                Kind::Node => {}
                Kind::Send => orders.push((session, Order::Warning(format!("{why}; still waiting")))),
                Kind::PluginCommand => orders.push((session, plugin_refusal(session))),
                Kind::Reader | Kind::Writer | Kind::Origin => {
                    orders.push((session, Order::Refused(why.into())))
                }
            }
        }
        orders
    }

    /// The sends that should wait no longer for storage that has hung for this long.
    pub fn overdue_sends(&self, hung_for: Duration) -> impl Iterator<Item = SessionId> {
        let is_overdue = move |client: &Client| {
            let timeout = if client.has_sealed { SEALED_SEND_TIMEOUT } else { READING_SEND_TIMEOUT };
            client.kind == Kind::Send && hung_for >= timeout
        };
        self.0.iter().filter(move |(_, client)| is_overdue(client)).map(|(&session, _)| session)
    }

    /// Forgets all sessions. Each comes with the order that ends its command, or with `None` if it is to be
    /// closed, so that its client says everything again on a new one.
    pub fn dismiss_all(&mut self, why: &str) -> Vec<(SessionId, Option<Order>)> {
        let refusal = |client: Client| (client.kind == Kind::Writer).then(|| Order::Refused(why.into()));
        std::mem::take(&mut self.0).into_iter().map(|(session, client)| (session, refusal(client))).collect()
    }
}

fn request_number(report: &Report) -> Option<u64> {
    match report {
        Report::Find { request, .. } | Report::Publish { request, .. } | Report::Release { request, .. } => {
            Some(*request)
        }
        _ => None,
    }
}

fn failed(request: u64, why: &str) -> Order {
    Order::Found { request, answer: Found::Failed(why.into()) }
}
