//! Who waits for the tracker, and how to tell each of them that its storage has failed.
//!
//! Clients differ in that. A command ends on `Order::Refused`. A plugin's command ignores it. A node
//! leaves the tracker on it, so each of a node's requests is failed by its number.

use std::collections::{BTreeMap, BTreeSet};

use strew_protocol::control::{Found, Order, Report, Task};

use super::plugin::Plugin;
use crate::SessionId;

/// The unanswered requests of one session that are remembered. The tracker leaves fewer open.
const REQUESTS_MAX: usize = 8192;

/// The sessions that the tracker has heard from.
#[derive(Default)]
pub struct Clients(BTreeMap<SessionId, Client>);

struct Client {
    kind: Kind,
    requests: BTreeSet<u64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Node,
    /// A command that has only asked questions, or a temporary peer that has yet to be let in.
    Reader,
    /// A command that has asked for a change, and does not connect again by itself.
    Writer,
    Origin,
    PluginCommand,
}

/// Whether a report is to be refused while no record can be written.
///
/// A node may join: what is saved of that comes from the node, which says it again when it next joins.
pub fn changes_records(report: &Report) -> bool {
    match report {
        Report::Publish { .. } => true,
        Report::Release { destroys, .. } => *destroys,
        Report::Errand(_, Task::Verify { .. })
        | Report::Join(_)
        | Report::Resume { .. }
        | Report::Seal(_)
        | Report::Unregister
        | Report::Peers { .. }
        | Report::Versions { .. }
        | Report::Status
        | Report::Preview(_)
        | Report::Survey
        | Report::Examine
        | Report::Plugin(_) => false,
        // That leaves the commands that change something, and a node's news.
        other => other.is_question(),
    }
}

/// Whether a user or a program waits for the answer to this report.
pub fn is_awaited(report: &Report, is_from_node: bool) -> bool {
    match report {
        Report::Join(join) => join.temporary,
        Report::Plugin(_) => !is_from_node,
        Report::Unregister => false,
        other => other.is_question() || request_number(other).is_some(),
    }
}

/// The answer that fails a report.
pub fn refusal(report: &Report, why: &str, plugin: Option<&dyn Plugin>) -> Order {
    match (request_number(report), report) {
        (Some(request), _) => failed(request, why),
        (None, Report::Plugin(_)) => plugin_refusal(why, plugin),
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
        let client = self.0.entry(session).or_insert(Client { kind, requests: BTreeSet::new() });
        if client.kind == Kind::Reader {
            client.kind = kind;
        }
        if client.requests.len() < REQUESTS_MAX {
            client.requests.extend(request_number(report));
        }
    }

    /// Call it when the order leaves.
    pub fn handle_order(&mut self, session: SessionId, order: &Order) {
        let Some(client) = self.0.get_mut(&session) else { return };
        match order {
            Order::Joined => client.kind = Kind::Node,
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

    /// The orders that end every command and every request. Nodes stay.
    pub fn refuse_all(&mut self, why: &str, plugin: Option<&dyn Plugin>) -> Vec<(SessionId, Order)> {
        let mut orders = Vec::new();
        for (&session, client) in &mut self.0 {
            for request in std::mem::take(&mut client.requests) {
                orders.push((session, failed(request, why)));
            }
            match client.kind {
                Kind::Node => {}
                Kind::PluginCommand => orders.push((session, plugin_refusal(why, plugin))),
                Kind::Reader | Kind::Writer | Kind::Origin => {
                    orders.push((session, Order::Refused(why.into())))
                }
            }
        }
        orders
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

/// Empty bytes say that this tracker has no plugin.
fn plugin_refusal(why: &str, plugin: Option<&dyn Plugin>) -> Order {
    Order::Plugin(plugin.map(|plugin| plugin.refusal(why)).unwrap_or_default())
}
