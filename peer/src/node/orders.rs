//! The conversation with the tracker. An order only says what is wanted, and may come many times.

use strew_protocol::{
    control::{DESCRIBED_MAX, Description, Hold, Holding, Order, Report},
    dest::Dest,
    features::Features,
    spec::BroadcastId,
};

use super::{
    Action, Node,
    admission::Priority,
    catalogue::Condition,
    checks::Verification,
    entry::{Entry, FetchOrder, Goal},
    parts::Remains,
};
use crate::{disk::Place, transfer};

impl Node {
    pub(super) fn join(&mut self, features: Features) {
        self.contact.features = features;
        // The tracker counts answers from the join on, and repeats the orders that it still waits for.
        for work in self.dests.values_mut() {
            work.removal.orders = 0;
        }
        let mut holdings = self.catalogue.holdings();
        for (&broadcast, entry) in &self.entries {
            let holding = match entry.order.as_ref().map(|order| order.goal) {
                Some(Goal::Deliver) => Holding::Fetching,
                Some(Goal::Get) => Holding::Getting,
                Some(Goal::Publish(_) | Goal::Object) | None => continue,
            };
            holdings.entry(broadcast).or_insert(holding);
        }
        self.report_object_holdings();
        self.act(Action::Join {
            holdings: holdings.into_iter().collect(),
            applied: self.catalogue.applied(),
        });
    }

    pub(super) fn lose_tracker(&mut self, why: String) {
        let since = self.contact.lost.take().map_or(self.now, |(since, _)| since);
        self.contact.lost = Some((since, why));
        self.send_to_all_transfers(&transfer::Event::Tracker { connected: false });
    }

    pub(super) fn handle_order(&mut self, order: Order) {
        match order {
            Order::Joined => self.handle_joined(),
            Order::Hold(hold) => {
                let priority = if hold.version.is_none() { Priority::Waited } else { Priority::Ordered };
                self.add_order(FetchOrder { hold: *hold, goal: Goal::Deliver, priority });
            }
            Order::CatchUp(hold) => {
                self.add_order(FetchOrder { hold: *hold, goal: Goal::Deliver, priority: Priority::CatchUp });
            }
            Order::Stage(hold) => {
                let broadcast = hold.spec.broadcast;
                let dest = hold.dest.clone();
                self.add_order(FetchOrder { hold: *hold, goal: Goal::Deliver, priority: Priority::Ordered });
                self.entry(broadcast, &dest).is_staging = true;
            }
            Order::Describe(broadcasts) => self.describe(&broadcasts),
            Order::Sources { broadcast, sources, spares } => {
                let event = transfer::Event::Sources { sources, spares };
                if let Some(entry) = self.entries.get_mut(&broadcast) {
                    entry.sources = Some(event.clone());
                }
                self.send_to_transfer(broadcast, event);
            }
            Order::Measure { broadcast } => self.send_to_transfer(broadcast, transfer::Event::Measure),
            // The tracker has yet to hear of this value.
            Order::Abandon { broadcast } if self.programs.is_publishing(broadcast) => {}
            Order::Abandon { broadcast } => {
                self.abandon(broadcast, Remains::Resumable);
                self.programs.ask_again_for(broadcast);
            }
            Order::Check { broadcast } => self.handle_accusation(broadcast),
            Order::Remove(dest) => self.handle_removal(&dest),
            Order::Verify { errand, broadcast, repairs } => {
                self.verify(Verification { errand, broadcast, repairs })
            }
            Order::Found { request, answer } => self.handle_answer(request, answer),
            Order::Object(order) => self.handle_object_order(order),
            _ => {}
        }
    }

    fn handle_joined(&mut self) {
        self.contact.has_ever_joined = true;
        self.contact.lost = None;
        self.contact.changed_dests.clear();
        for report in std::mem::take(&mut self.contact.unreported) {
            self.report(report);
        }
        let mut damaged = Vec::from_iter(self.catalogue.all().map(|(name, _)| name.broadcast));
        damaged.dedup();
        damaged.retain(|&broadcast| self.catalogue.condition(broadcast) == Condition::Damaged);
        for broadcast in damaged {
            self.report(Report::Damaged { broadcast });
        }
        self.health.forget_reported();
        self.send_to_all_transfers(&transfer::Event::Tracker { connected: true });
        self.programs.ask_all_again();
        self.send_questions();
        self.ask_for_objects_again();
    }

    fn describe(&mut self, broadcasts: &[BroadcastId]) {
        let description = |&broadcast: &BroadcastId| {
            let (_, copy) = self.catalogue.intact(broadcast).filter(|(_, copy)| copy.place == Place::Dest)?;
            Some(Description { broadcast, dest: copy.record.dest.clone(), version: copy.record.version? })
        };
        let descriptions = broadcasts.iter().take(DESCRIBED_MAX).filter_map(description).collect();
        self.report(Report::Described(descriptions));
    }

    pub(super) fn add_order(&mut self, order: FetchOrder) {
        let broadcast = order.hold.spec.broadcast;
        let dest = order.hold.dest.clone();
        self.correct_dest(&order.hold);
        self.work(&dest).needs_look |= order.goes_to_dest();
        let entry = self.entry(broadcast, &dest);
        let order = match entry.order.take() {
            Some(known) => merge(known, order),
            None => order,
        };
        let priority = order.priority;
        entry.order = Some(order);
        if let Some(id) = entry.fetch().map(|fetch| fetch.id) {
            self.admission.set_priority(id, priority);
        }
    }

    /// The content's entry, which is made if there is none. Its dest is due.
    pub(super) fn entry(&mut self, broadcast: BroadcastId, dest: &Dest) -> &mut Entry {
        self.work(dest).contents.insert(broadcast);
        let entry = self.entries.entry(broadcast).or_insert_with(|| Entry::new(dest.clone()));
        assert_eq!(entry.dest, *dest, "a content has one dest");
        entry
    }

    /// The tracker knows a content's dest better than a record without a checksum, or one that has been rebuilt.
    fn correct_dest(&mut self, hold: &Hold) {
        let broadcast = hold.spec.broadcast;
        if let Some(wrong) =
            self.entries.get(&broadcast).map(|entry| entry.dest.clone()).filter(|dest| *dest != hold.dest)
        {
            self.abandon(broadcast, Remains::Nothing);
            self.entries.remove(&broadcast);
            self.work(&wrong).contents.remove(&broadcast);
        }
        let misfiled = self.catalogue.of_content(broadcast).filter(|(_, copy)| copy.record.dest != hold.dest);
        for name in Vec::from_iter(misfiled.map(|(name, _)| name)) {
            let mut copy = self.catalogue.remove(name).expect("it has just been found");
            copy.record.dest = hold.dest.clone();
            self.catalogue.insert(name, copy);
            self.change_record(name, |_| {});
        }
    }

    /// A send that has no version yet may have begun after the `rm`, and goes on.
    fn handle_removal(&mut self, dest: &Dest) {
        let work = self.work(dest);
        work.removal.is_wanted = true;
        work.removal.orders += 1;
        for broadcast in work.contents.clone() {
            if self.entries[&broadcast].order.as_ref().is_some_and(|order| order.hold.version.is_some()) {
                self.fail_programs(broadcast, &format!("{dest} has been removed"));
                self.abandon(broadcast, Remains::Nothing);
            }
        }
    }

    /// The order has been carried out, and the programs that wait for its content get that.
    pub(super) fn finish_order(&mut self, broadcast: BroadcastId) {
        let entry = self.entries.get_mut(&broadcast).expect("an order has an entry");
        assert!(entry.take_fetch().is_none(), "an order outlasts its fetch");
        entry.order = None;
        entry.sources = None;
        entry.is_staging = false;
        let dest = entry.dest.clone();
        if dest.is_object() {
            return self.lend_to_readers(broadcast);
        }
        self.lend_to_waiting(broadcast);
        self.prune_again(&dest);
    }

    /// Gives the content up, and tells all who wait for it why.
    pub(super) fn fail(&mut self, broadcast: BroadcastId, why: String) {
        self.act(Action::Warn(format!("broadcast {broadcast}: {why}")));
        let is_version = self.catalogue.of_content(broadcast).any(|(_, copy)| copy.is_version());
        if is_version {
            self.lend_to_waiting(broadcast);
        }
        self.fail_programs(broadcast, &why);
        self.fail_object(broadcast, &why);
        self.report(Report::Dropped { broadcast, error: Some(why) });
        self.abandon(broadcast, Remains::Nothing);
        // The tracker now takes the node for holding nothing, and its copy may be the last.
        match self.catalogue.condition(broadcast) {
            Condition::Intact if is_version => {
                self.report(Report::Stored { broadcast, summary: Default::default() })
            }
            Condition::Damaged if is_version => self.report(Report::Damaged { broadcast }),
            _ => {}
        }
    }
}

/// One order that does the work of both.
fn merge(known: FetchOrder, new: FetchOrder) -> FetchOrder {
    let priority = known.priority.min(new.priority);
    let is_new_outdated = match (known.hold.version, new.hold.version) {
        (Some(known), Some(new)) => known.ledger == new.ledger && known.serial > new.serial,
        _ => false,
    };
    let mut order = match (known.goal, new.goal) {
        (Goal::Deliver, Goal::Get) | (Goal::Publish(_), _) => known.clone(),
        (Goal::Deliver, Goal::Deliver) if is_new_outdated => known.clone(),
        _ => new,
    };
    // A repair forces its way, whatever order for the same change follows.
    order.hold.force |=
        known.goal == Goal::Deliver && known.hold.force && known.hold.version == order.hold.version;
    FetchOrder { priority, ..order }
}
