//! The design's invariants. The checker sees only what hosts and the tracker do, and keeps its own
//! books: it shares no state with the code that it checks.

use strew_peer::transfer::{Action, Transfer};
use strew_protocol::{
    Seconds,
    control::{Complaint, Contact, Order, Report},
    link::{ToLeecher, ToSource},
    spec::{Block, Plan, Share, Strategy},
};

use crate::{Scenario, world::ORIGIN};

/// How long a leecher may be without a path. A source that sent bad blocks is shunned for 10 s, and
/// the tracker takes 8 s to give up on a silent one.
const PATHLESS_MAX: Seconds = 45.0;
/// How long a send must wait for a host that is out of touch, before its blocks count as lost.
const ABSENCE_MIN: Seconds = 15.0;

pub struct Checker {
    /// The first one found.
    pub violation: Option<String>,
    /// Links that are open at each source.
    pub leechers: Vec<u32>,
    plan: Plan,
    blocks: u32,
    hosts: Vec<Books>,
    /// As the origin was last told.
    copies: u8,
    has_new_orders: bool,
}

#[derive(Default, Clone)]
struct Books {
    stored: Vec<bool>,
    stored_count: u32,
    ever_stored: Vec<bool>,
    known: u32,
    /// The tracker's view: in touch, holding everything, and its sources as last ordered.
    is_joined: bool,
    is_holder: bool,
    /// Each has a bit for those of the first 16 blocks that its link carries, which covers every stripe.
    sources: Vec<(usize, u16)>,
    pathless_since: Option<Seconds>,
    absent_since: Option<Seconds>,
}

impl Checker {
    pub fn new(scenario: &Scenario) -> Self {
        let none = vec![false; scenario.blocks() as usize];
        let books = Books { stored: none.clone(), ever_stored: none, ..Books::default() };
        let (count, plan, blocks) = (scenario.hosts.len(), scenario.plan, scenario.blocks());
        Self {
            violation: None,
            leechers: vec![0; count],
            plan,
            blocks,
            hosts: vec![books; count],
            copies: 2,
            has_new_orders: false,
        }
    }

    fn require(&mut self, holds: bool, violation: impl FnOnce() -> String) {
        if !holds {
            self.violation.get_or_insert_with(violation);
        }
    }

    pub fn stored(&mut self, host: usize, block: Block) {
        let books = &mut self.hosts[host];
        books.stored_count += u32::from(!std::mem::replace(&mut books.stored[block as usize], true));
        books.ever_stored[block as usize] = true;
    }

    pub fn learned(&mut self, host: usize, blocks: u32) {
        if host == ORIGIN {
            (self.hosts[host].known..blocks).for_each(|block| self.stored(host, block));
        }
        self.hosts[host].known = blocks;
    }

    pub fn wiped(&mut self, host: usize) {
        let books = &mut self.hosts[host];
        books.stored.fill(false);
        (books.stored_count, books.known) = (0, 0);
    }

    pub fn acted(&mut self, host: usize, action: &Action) {
        let books = &self.hosts[host];
        let has = |block: Block| books.stored.get(block as usize) == Some(&true);
        let problem = match *action {
            Action::ToLeecher(_, ToLeecher::Have { ref runs, .. }) => {
                let mut named = runs.iter().flat_map(|run| run.first..run.first + run.count);
                named
                    .any(|block| !books.ever_stored[block as usize] || host != ORIGIN && !has(block))
                    .then_some("announces a block that it has not stored")
            }
            Action::ToLeecher(_, ToLeecher::Offer { block, .. }) | Action::Upload(_, block) => {
                (!books.ever_stored[block as usize] || host != ORIGIN && !has(block))
                    .then_some("sends a block that it has not stored")
            }
            Action::ToSource(_, ToSource::Request(block)) if block >= books.known => {
                Some("asks for a block without its hash")
            }
            Action::ToSource(_, ToSource::Request(block)) => {
                has(block).then_some("asks for a block that it holds")
            }
            Action::ToSource(_, ToSource::Got(block)) => {
                (!has(block)).then_some("acknowledges a block that it has not stored")
            }
            Action::Complete => (books.stored_count < self.blocks).then_some("completes without all blocks"),
            Action::Release(block) if self.plan.spooled => {
                let holders =
                    self.hosts[1..].iter().filter(|books| books.ever_stored[block as usize]).count();
                (holders < self.copies.into()).then_some("forgets a block that too few peers hold")
            }
            _ => None,
        };
        self.require(problem.is_none(), || {
            format!("host {host} {}: {action:?}", problem.unwrap_or_default())
        });
        if let Action::Release(block) = *action
            && self.plan.spooled
        {
            self.hosts[host].stored[block as usize] = false;
        }
    }

    /// The host has carried out all of its actions.
    pub fn settled(&mut self, host: usize, transfer: &Transfer) {
        let (leechers, stored) = (self.leechers[host], self.hosts[host].stored_count);
        self.require(leechers <= self.plan.max_degree, || format!("host {host} serves {leechers} leechers"));
        self.require(host == ORIGIN || transfer.held().len() == stored, || {
            format!("host {host} has not kept what it had")
        });
    }

    pub fn reported(&mut self, host: usize, report: &Report) {
        let books = &mut self.hosts[host];
        match *report {
            Report::Join(ref join) => {
                let is_holder =
                    join.holdings.iter().any(|holding| holding.1 == strew_protocol::control::Holding::Stored);
                (books.is_joined, books.is_holder) = (true, is_holder);
                books.absent_since = None;
            }
            Report::Register(_) | Report::Resume { .. } => (books.is_joined, books.is_holder) = (true, true),
            Report::Dropped { .. } => self.unlink(host),
            Report::Stored { .. } => (books.is_holder, books.sources) = (true, Vec::new()),
            Report::Complain { complaint: Complaint::Broken(other) | Complaint::Corrupt(other), .. } => {
                let (source, leecher) =
                    if host == ORIGIN { (host, other.0 as usize) } else { (other.0 as usize, host) };
                self.hosts[leecher].sources.retain(|&(other, _)| other != source);
            }
            _ => {}
        }
    }

    pub fn left(&mut self, host: usize, now: Seconds) {
        if host != ORIGIN {
            self.hosts[host].absent_since.get_or_insert(now);
        }
        self.unlink(host);
    }

    fn unlink(&mut self, host: usize) {
        self.hosts[host].is_joined = false;
        if host != ORIGIN {
            self.hosts[host].sources.clear();
            self.hosts.iter_mut().for_each(|books| books.sources.retain(|&(source, _)| source != host));
        }
    }

    pub fn tracker_stopped(&mut self, now: Seconds) {
        (0..self.hosts.len()).for_each(|host| self.left(host, now));
    }

    pub fn ordered(&mut self, host: usize, order: &Order) {
        let end = |contact: &Contact| {
            let carried = (0..Block::from(Share::COUNT_MAX)).filter(|&block| contact.share.contains(block));
            (contact.node.0 as usize, carried.fold(0, |bits, block| bits | 1 << block))
        };
        match order {
            Order::Sources { sources, .. } => {
                let own = &mut self.hosts[host].sources;
                own.retain(|&(source, _)| source == ORIGIN);
                own.extend(sources.iter().map(end));
            }
            Order::Leechers { leechers, copies } => {
                // The origin may act on the old number until this order arrives.
                self.copies = self.copies.min(*copies);
                self.hosts.iter_mut().for_each(|books| books.sources.retain(|&(source, _)| source != ORIGIN));
                leechers
                    .iter()
                    .map(end)
                    .for_each(|(leecher, blocks)| self.hosts[leecher].sources.push((ORIGIN, blocks)));
            }
            _ => return,
        }
        self.has_new_orders = true;
    }

    /// The tracker has given all the orders of one tick.
    pub fn review_orders(&mut self) {
        if !std::mem::take(&mut self.has_new_orders) {
            return;
        }
        // An origin that is out of touch has not heard which of its links have gone.
        let is_current = |source: usize| self.hosts[source].is_joined;
        let mut counts = vec![0; self.hosts.len()];
        self.hosts
            .iter()
            .flat_map(|books| &books.sources)
            .filter(|s| is_current(s.0))
            .for_each(|&(source, _)| counts[source] += 1);
        let crowded = counts.iter().position(|&count| count > self.plan.max_degree);
        // A spooled send may add a source outside the tree, to find forgotten blocks.
        let is_forest = self.plan.strategy != Strategy::Swarm && !self.plan.spooled;
        let looped =
            is_forest.then(|| (0..self.hosts.len()).find(|&host| self.is_own_ancestor(host))).flatten();
        self.require(crowded.is_none(), || format!("the tracker exceeds the max degree of host {crowded:?}"));
        self.require(looped.is_none(), || {
            format!("the tracker puts host {looped:?} under its own descendant")
        });
    }

    fn is_own_ancestor(&self, host: usize) -> bool {
        (0..Block::from(Share::COUNT_MAX)).any(|block| {
            let parent = |&child: &usize| {
                self.hosts[child].sources.iter().find(|(_, blocks)| blocks >> block & 1 == 1).map(|s| s.0)
            };
            std::iter::successors(parent(&host), parent)
                .take(self.hosts.len())
                .any(|ancestor| ancestor == host)
        })
    }

    /// The tracker has ended the send. Only a block that nobody holds is a reason for that.
    pub fn review_loss(&mut self, now: Seconds) {
        let counts = |books: &&Books| books.absent_since.is_none_or(|since| now - since < ABSENCE_MIN);
        let is_lost = |block: usize| self.hosts.iter().filter(counts).all(|books| !books.stored[block]);
        let has_lost = (0..self.hosts[ORIGIN].known as usize).any(is_lost);
        self.require(has_lost, || "the tracker ends a send of which no block is lost".into());
    }

    /// Every leecher soon has a path from a holder, for each block.
    pub fn review_paths(&mut self, now: Seconds) {
        let is_root = |books: &Books| books.is_joined && books.is_holder;
        let mut reached: Vec<u16> =
            self.hosts.iter().map(|books| if is_root(books) { u16::MAX } else { 0 }).collect();
        let mut has_grown = true;
        while std::mem::take(&mut has_grown) {
            for (host, books) in self.hosts.iter().enumerate() {
                for &(source, blocks) in &books.sources {
                    let gained = reached[source] & blocks & !reached[host];
                    reached[host] |= gained;
                    has_grown |= gained != 0;
                }
            }
        }
        // Under `central` with a max degree, leechers queue by design.
        let may_wait = !self.hosts.iter().any(is_root)
            || self.plan.strategy == Strategy::Central && self.plan.max_degree < u32::MAX;
        for (host, blocks) in reached.into_iter().enumerate() {
            let books = &mut self.hosts[host];
            let is_fine = blocks == u16::MAX || may_wait || !books.is_joined;
            books.pathless_since = (!is_fine).then(|| books.pathless_since.unwrap_or(now));
            let seconds = books.pathless_since.map_or(0.0, |since| now - since);
            self.require(seconds < PATHLESS_MAX, || {
                format!("host {host} has had no path for {seconds:.0} s")
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use strew_peer::transfer::LinkId;
    use strew_protocol::spec::{BroadcastId, NodeId};

    use super::*;

    fn violation(strategy: Strategy, misbehave: impl FnOnce(&mut Checker)) -> String {
        let mut checker = Checker::new(&Scenario::flat(4, 1 << 20, 1.0, strategy));
        for host in &mut checker.hosts {
            host.is_joined = true;
        }
        checker.hosts[ORIGIN].is_holder = true;
        misbehave(&mut checker);
        checker.review_orders();
        checker.violation.unwrap_or_default()
    }

    fn assign(checker: &mut Checker, links: &[(u64, usize)]) {
        for &(source, leecher) in links {
            let contact = Contact {
                node: NodeId(source),
                address: ([127, 0, 0, 1], 0).into(),
                share: Share::ALL,
                crosses_zones: false,
            };
            checker.ordered(
                leecher,
                &Order::Sources { broadcast: BroadcastId(0), sources: vec![contact], spares: vec![] },
            );
        }
    }

    #[test]
    fn the_checker_catches_what_it_is_there_for() {
        let (link, tree) = (LinkId(1), Strategy::Tree);
        assert!(violation(tree, |c| c.acted(1, &Action::Upload(link, 3))).contains("has not stored"));
        assert!(
            violation(tree, |c| c.acted(1, &Action::ToSource(link, ToSource::Request(3))))
                .contains("without its hash")
        );
        assert!(violation(tree, |c| c.acted(1, &Action::Complete)).contains("without all blocks"));
        assert!(violation(tree, |c| assign(c, &[(1, 2), (1, 3), (1, 4)])).contains("max degree"));
        assert!(violation(tree, |c| assign(c, &[(1, 2), (2, 3), (3, 1)])).contains("own descendant"));
        let closed_group = |checker: &mut Checker| {
            assign(checker, &[(0, 1), (1, 2), (3, 4), (4, 3)]);
            [0.0, 60.0].into_iter().for_each(|now| checker.review_paths(now));
        };
        assert!(violation(Strategy::Swarm, closed_group).contains("host 3 has had no path"));
        let ends_send = |checker: &mut Checker| {
            checker.learned(ORIGIN, 4);
            checker.review_loss(60.0);
        };
        assert!(violation(tree, ends_send).contains("no block is lost"));
        assert_eq!(violation(tree, |c| assign(c, &[(1, 2), (1, 3), (2, 4)])), "");
    }
}
