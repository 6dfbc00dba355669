//! Hands each report to the decision that it calls for, by who has sent it.

use strew_protocol::{
    Invalid, Seconds,
    control::{Complaint, Found, Order, Report},
    history::Entry,
    invalid,
    keys::{Actor, Role},
    object::{ObjectOrder, ObjectReport},
    printable,
    spec::{BroadcastId, NodeId},
};

use super::{Party, Tracker, errands::Kind};
use crate::{
    outbox::SessionId,
    queries::{self, Scope},
};

const RELEASE_CHARS_MAX: usize = 40;

impl Tracker {
    pub(super) fn dispatch(
        &mut self,
        session: SessionId,
        actor: &Actor,
        report: Report,
        now: Seconds,
    ) -> Result<(), Invalid> {
        let role = actor.role;
        if !report.is_allowed(role) {
            invalid!("a key with the {role} role may not do this; use admin.pem");
        }
        match (self.sessions.get(&session).copied(), report) {
            (_, Report::Hello(hello)) => {
                let client = self.clients.entry(session).or_default();
                client.features = hello.features;
                client.release = Some(printable(hello.release).chars().take(RELEASE_CHARS_MAX).collect());
            }
            (_, Report::Annotate(annotation)) => {
                self.clients.entry(session).or_default().annotation = annotation
            }
            (_, Report::StallTimeout(seconds)) => {
                self.clients.entry(session).or_default().stall_timeout = Some(seconds.into());
            }
            (_, Report::Peers { alive_min }) => {
                self.watchers.insert(session, alive_min);
                self.answer_watchers();
            }
            (_, Report::Versions { under }) => {
                actor.check_listing(under.as_ref())?;
                let scope = Scope { under: under.as_ref(), actor };
                self.out
                    .send(session, Order::Versions(queries::versions(&self.versions, &self.nodes, scope)));
            }
            (_, Report::VersionPage { under, after }) => {
                actor.check_listing(under.as_ref())?;
                let scope = Scope { under: under.as_ref(), actor };
                for order in queries::version_page(&self.versions, &self.nodes, scope, after.as_ref()) {
                    self.out.send(session, order);
                }
            }
            (_, Report::History { under, before, count_max }) => {
                actor.check_listing(under.as_ref())?;
                let scope = Scope { under: under.as_ref(), actor };
                let is_wanted = |entry: &Entry| match &entry.event.dest {
                    Some(dest) => scope.has(dest),
                    None => under.is_none() && role == Role::Admin,
                };
                let (entries, has_older) = self.history.page(before, count_max, is_wanted);
                self.out.send(session, Order::History { entries, has_older });
            }
            (_, Report::Values) => {
                self.out.send(session, Order::Values(queries::values(&self.versions, &self.nodes)))
            }
            (_, Report::Survey) => self.survey(session, role, false, now),
            (_, Report::Examine) => self.survey(session, role, true, now),
            (party, Report::Release { request, broadcast, destroys }) => {
                let may = |publisher| {
                    role == Role::Admin || matches!(party, Some(Party::Node(id)) if id == publisher)
                };
                let answer = self.release((session, request), may, broadcast, destroys, now);
                if let Some(answer) = answer.unwrap_or_else(|Invalid(why)| Some(Found::Failed(why))) {
                    self.out.send(session, Order::Found { request, answer });
                }
            }
            (_, Report::Plugin(_)) => self.out.send(session, Order::Plugin(Vec::new())),
            (_, Report::Mirror(_)) => self.out.send(session, Order::Mirror(Vec::new())),
            (_, Report::Object(ObjectReport::List)) => {
                self.out.send(session, Order::Object(ObjectOrder::List(self.objects())));
            }
            (None, Report::Object(ObjectReport::Holdings(objects))) => {
                self.clients.entry(session).or_default().objects = objects;
            }
            (_, Report::Status) => {
                self.send_troubles(session, role);
                let shown = self.broadcasts.values().filter(|broadcast| actor.reaches(&broadcast.hold.dest));
                self.out.send(session, Order::Status(queries::status(shown, &self.nodes, now)));
            }
            (None, Report::Preview(change)) => {
                if let Some(targets) = self.admit(session, actor, &change, now)? {
                    let alive = |(id, name)| (name, self.nodes.session(id).is_some());
                    self.out.send(session, Order::Previewed(targets.into_iter().map(alive).collect()));
                }
            }
            (None, Report::Revoke(key)) => self.revoke(session, actor, key, now),
            (None, Report::Cancel(dest)) => self.cancel(session, actor, dest, now)?,
            (None, Report::Limit(selector, change)) => self.limit(session, actor, selector, change, now)?,
            (None, Report::Forget(selector)) => self.forget_nodes(session, actor, selector, now)?,
            (None, Report::Errand(change, task)) => {
                self.start_errand(session, actor, *change, task.into(), now)?
            }
            (None, Report::SwitchBack(change)) => {
                self.start_errand(session, actor, *change, Kind::SwitchBack, now)?
            }
            (None, Report::Join(join)) => self.join(session, *join, now)?,
            (None, Report::Register(register)) => self.register(session, actor, *register, now)?,
            (None, Report::Resume { broadcast, key, .. }) => self.resume(session, broadcast, key, now)?,
            (Some(Party::Node(node)), report) => self.dispatch_node(session, node, report, now)?,
            (Some(Party::Origin(broadcast)), report) => {
                self.dispatch_origin(session, broadcast, report, now)?
            }
            // These may follow a refusal that the sender has not seen yet.
            (None, _) => {}
        }
        Ok(())
    }

    fn dispatch_node(
        &mut self,
        session: SessionId,
        node: NodeId,
        report: Report,
        now: Seconds,
    ) -> Result<(), Invalid> {
        if matches!(report, Report::Delivered { .. } | Report::Overtaken { .. } | Report::Dropped { .. }) {
            self.windows_to_fill.insert(node);
        }
        let ended_fetch = match report {
            Report::Stored { broadcast, .. }
            | Report::Dropped { broadcast, .. }
            | Report::Cancelled { broadcast } => Some(broadcast),
            _ => None,
        };
        match report {
            Report::Progress { broadcast, summary } => self.set_summary(node, broadcast, summary, now),
            Report::Complain { broadcast, complaint } => {
                if let Complaint::Corrupt(source) = complaint {
                    self.accuse(source, node, broadcast, now);
                }
                self.note_complaint(broadcast, node, complaint, now);
                self.with(broadcast, |broadcast| broadcast.complain(node, complaint, now));
            }
            Report::Measured { broadcast, measurement } => {
                self.with(broadcast, |broadcast| broadcast.handle_measurement(node, &measurement, now));
            }
            Report::Blocks { broadcast, map } => self.with(broadcast, |broadcast| {
                broadcast.members.entry(node).and_modify(|member| member.trace.map = map);
            }),
            Report::Vitals(vitals) => {
                self.nodes.get_mut(node).into_iter().for_each(|node| node.vitals = Some(vitals))
            }
            Report::Stored { broadcast, summary } => self.stored(node, broadcast, summary, now),
            Report::Delivered { broadcast, serial } => self.delivered(node, broadcast, serial, now),
            Report::Overtaken { broadcast, by } => self.overtaken(node, broadcast, by, now),
            Report::Working(work) => self.note_work(node, work),
            Report::Removed { dest, result } => self.removed(node, dest, result.map_err(printable), now),
            Report::Verified { errand, problem, was_wanted } => {
                self.verified(node, SessionId(errand), problem.map(printable), was_wanted, now)
            }
            Report::Dropped { broadcast, error } => self.dropped(node, broadcast, error.map(printable), now),
            Report::Damaged { broadcast } => self.damaged(node, broadcast, now),
            Report::Displaced { broadcast, why, repairs } => {
                self.displaced(node, broadcast, printable(why), repairs, now)
            }
            Report::Cancelled { broadcast } => self.cancelled(node, broadcast, now),
            Report::Troubles(troubles) => self.set_troubles(node, troubles),
            Report::Find { request, what } => self.handle_find(node, request, what, now),
            Report::Publish { request, spec, seal } => {
                let answer =
                    self.publish(node, spec, seal, now).unwrap_or_else(|Invalid(why)| Found::Failed(why));
                self.out.send(session, Order::Found { request, answer });
            }
            Report::Examined { ticket, checkup } => self.examined(node, SessionId(ticket), checkup),
            Report::Described(descriptions) => self.described(node, descriptions),
            Report::Staged { broadcast } => self.staged(node, broadcast, now),
            Report::Rates(rates) => {
                if let Some(node) = self.nodes.get_mut(node) {
                    node.rates = Some(rates);
                }
            }
            Report::Object(report) => self.handle_object_report(node, report, now),
            _ => invalid!("this connection is a peer's"),
        }
        if let Some(broadcast) = ended_fetch {
            self.note_object_left(node, broadcast, now);
        }
        Ok(())
    }

    fn dispatch_origin(
        &mut self,
        session: SessionId,
        id: BroadcastId,
        report: Report,
        now: Seconds,
    ) -> Result<(), Invalid> {
        let Some(broadcast) = self.broadcasts.get_mut(&id) else { return Ok(()) };
        match report {
            Report::Progress { summary, .. } => {
                broadcast.sender.iter_mut().for_each(|sender| sender.read_bytes = summary.held_bytes);
            }
            Report::Complain { complaint, .. } => {
                let origin = broadcast.hold.spec.origin.node();
                broadcast.complain(origin, complaint, now);
                self.note_complaint(id, origin, complaint, now);
            }
            Report::Seal(seal) => self.seal(id, seal, now)?,
            Report::Unregister => {
                self.unregister(id, now);
                self.out.send(session, Order::Unregistered);
            }
            _ => invalid!("this connection is an origin's"),
        }
        Ok(())
    }
}
