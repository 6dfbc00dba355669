//! What only the origin does: it dials its leechers, sends each block once before it sends any
//! twice, and decides when a block may leave the spool.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use strew_protocol::{
    Seconds,
    control::{Complaint, Contact},
    link::{PAGES_ASKED_MAX, ToLeecher},
    spec::{Block, NodeId, Plan, Strategy},
};

use super::{Link, Source};
use crate::transfer::{Action, LinkId, Shared};

/// A dial, or an offer that is never taken up, fails after at least this long.
const SILENCE_MIN: Seconds = 3.0;
/// While the tracker gives no other leecher, a broken one is dialled again this often.
const REDIAL_INTERVAL: Seconds = 2.0;
const LONG_ROUND_TRIP: Seconds = 0.005;
/// If each hash stands for this much, sending the pages to every leecher costs less than 0.5%.
const PUSHED_ENTRY_BYTES_MIN: u64 = 256 << 10;

pub struct Origin {
    /// Each block is offered to one leecher, and the swarm copies it from there.
    pub is_rationing: bool,
    assigned: Vec<Contact>,
    redial_at: Seconds,
    /// How many peers must hold a block before a spooling origin forgets it.
    copies: u8,
    unoffered: BTreeSet<Block>,
    spool: BTreeMap<Block, Spooled>,
    /// Blocks that the origin has not read, and so must not offer when their pages are signed.
    skipped: BTreeSet<Block>,
}

#[derive(Default)]
struct Spooled {
    offered_at: Seconds,
}

impl Origin {
    pub fn new(plan: &Plan) -> Self {
        let (assigned, unoffered, spool) = Default::default();
        Self {
            is_rationing: plan.strategy == Strategy::Swarm,
            assigned,
            redial_at: 0.0,
            copies: 2,
            unoffered,
            spool,
            skipped: BTreeSet::new(),
        }
    }
}

impl Source {
    pub(in crate::transfer) fn assign(&mut self, shared: &mut Shared, leechers: Vec<Contact>, copies: u8) {
        let Some(origin) = &mut self.origin else { return };
        let wanted: BTreeSet<_> = leechers.iter().map(|contact| (contact.node, contact.share)).collect();
        (origin.assigned, origin.copies) = (leechers, copies);
        let stale = self.links.iter().filter(|(_, link)| !wanted.contains(&(link.node, link.share)));
        for id in stale.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.close(shared, id);
        }
        self.dial_assigned(shared);
        let spooled: Vec<_> = self.origin.iter().flat_map(|origin| origin.spool.keys().copied()).collect();
        spooled.into_iter().for_each(|block| self.forget_if_safe(shared, block));
    }

    fn dial_assigned(&mut self, shared: &mut Shared) {
        let Some(origin) = &self.origin else { return };
        let linked: BTreeSet<_> = self.links.values().map(|link| link.node).collect();
        let missing: Vec<_> =
            origin.assigned.iter().filter(|contact| !linked.contains(&contact.node)).copied().collect();
        for contact in missing {
            let link = self.add_link(shared, contact.node, contact.share);
            shared.act(Action::Dial { link, contact, spare: false });
        }
    }

    pub(super) fn note_broken(&mut self, shared: &mut Shared, node: NodeId) {
        if let Some(origin) = &mut self.origin {
            origin.redial_at = shared.now + REDIAL_INTERVAL;
            shared.act(Action::Complain(Complaint::Broken(node)));
        }
    }

    pub(super) fn review_leechers(&mut self, shared: &mut Shared) {
        let Some(origin) = &self.origin else { return };
        let (may_redial, patience) =
            (origin.redial_at <= shared.now, SILENCE_MIN.max(8.0 * self.estimator.latency()));
        let is_silent = |link: &Link| {
            let untaken =
                link.jobs.iter().find(|job| !job.is_sent).map(|job| job.start.at.max(link.heard_at));
            untaken
                .or((!link.is_open).then_some(link.heard_at))
                .is_some_and(|since| shared.now - since > patience)
        };
        let silent: Vec<_> =
            self.links.iter().filter(|(_, link)| is_silent(link)).map(|(&id, _)| id).collect();
        if may_redial && origin.assigned.len() > self.links.len() {
            self.dial_assigned(shared);
        }
        silent.into_iter().for_each(|id| self.lose(shared, id));
    }

    /// The blocks of a lost link may have no other copy, so they are offered again first.
    pub(super) fn take_back(&mut self, shared: &mut Shared, link: &Link) {
        let Some(origin) = self.origin.as_mut().filter(|origin| origin.is_rationing) else { return };
        let stored = origin.spool.keys().copied().filter(|&block| link.got.contains(block));
        let offered = link.jobs.iter().map(|job| job.block).filter(|_| link.is_rationed);
        // A block that another leecher has got might find no taker, and would hold up all later ones.
        let has_holder = |block: Block| self.links.values().any(|other| other.got.contains(block));
        let orphans =
            stored.chain(offered).filter(|&block| shared.held.contains(block) && !has_holder(block));
        origin.unoffered.extend(orphans);
        if link.is_rationed {
            self.share_pages(shared);
        }
    }

    pub(in crate::transfer) fn skip(&mut self, blocks: Vec<Block>) {
        if let Some(origin) = &mut self.origin {
            origin.skipped.extend(blocks);
        }
    }

    pub(super) fn produce(&mut self, shared: &mut Shared, blocks: Range<Block>) {
        let Some(origin) = &mut self.origin else { return };
        for block in blocks {
            if origin.skipped.remove(&block) {
                shared.act(Action::Release(block));
                continue;
            }
            shared.held.insert(block);
            self.log.push(block);
            origin.spool.insert(block, Spooled::default());
            if origin.is_rationing {
                origin.unoffered.insert(block);
            }
        }
        self.push_pages(shared);
        self.announce_all(shared);
        self.share_pages(shared);
    }

    /// On a long link, asking for a page would keep each of its blocks in the spool for another round trip.
    pub(super) fn push_pages(&mut self, shared: &mut Shared) {
        let plan = &shared.plan;
        let entry_bytes =
            plan.size.zip(plan.entries).map_or(u64::MAX, |(size, entries)| size / entries.max(1));
        if self.origin.is_none() || entry_bytes.min(plan.block_size.bytes() as u64) < PUSHED_ENTRY_BYTES_MIN {
            return;
        }
        for (&id, link) in
            self.links.iter_mut().filter(|(_, link)| link.latency.round_trip >= LONG_ROUND_TRIP)
        {
            let count = shared.pages() - link.pages_pushed;
            if link.is_open && (1..=PAGES_ASKED_MAX).contains(&count) {
                shared.act(Action::SendPages { link: id, first: link.pages_pushed, count });
                link.pages_pushed += count;
            }
        }
    }

    /// Pages are rationed too: one leecher hears of them, and the others only as offers need them.
    pub(super) fn share_pages(&mut self, shared: &mut Shared) {
        let rationed = self.links.iter_mut().filter(|(_, link)| link.is_rationed && link.is_open);
        if let Some((&id, link)) = rationed.max_by_key(|(_, link)| link.pages_told)
            && link.pages_told < shared.pages()
        {
            link.pages_told = shared.pages();
            link.tell(shared, id, Vec::new());
        }
    }

    /// Offers one block, if there is a block to offer and a leecher to take it.
    pub(super) fn offer(&mut self, shared: &mut Shared) -> bool {
        let Some(origin) = self.origin.as_mut().filter(|origin| origin.is_rationing) else { return false };
        if origin.unoffered.is_empty() && shared.sealed {
            self.stop_rationing(shared);
            return false;
        }
        let taker = |block: Block| {
            let is_able = |link: &Link| link.is_open && link.is_rationed && !link.got.contains(block);
            let takers = self.links.iter().filter(|(_, link)| is_able(link) && link.is_prompt(block));
            takers
                .min_by_key(|(_, link)| (link.jobs.len(), link.offered_at.to_bits()))
                .map(|(&id, _)| (id, block))
        };
        // With nothing new to send, a block that is stuck in the spool gets a second taker.
        let patience = 4.0 * self.estimator.latency() + 0.01;
        let choice = match origin.unoffered.first() {
            Some(&block) => taker(block),
            None => origin
                .spool
                .iter()
                .filter(|(_, s)| s.offered_at + patience <= shared.now)
                .find_map(|(&block, _)| taker(block)),
        };
        let Some((id, block)) = choice else {
            if origin.unoffered.is_empty() && !origin.spool.is_empty() {
                shared.wake_source(shared.now + patience);
            }
            return false;
        };
        origin.unoffered.remove(&block);
        origin.spool.entry(block).and_modify(|spooled| spooled.offered_at = shared.now);
        let Some(link) = self.links.get_mut(&id) else { return false };
        link.pages_told =
            link.pages_told.max(shared.page_ends.partition_point(|&end| end <= block) as u32 + 1);
        (link.offered_at, link.spoke_at) = (shared.now, shared.now);
        shared.act(Action::ToLeecher(id, ToLeecher::Offer { pages: link.pages_told, block }));
        self.start_job(shared, id, block, false);
        true
    }

    /// Every block has been offered once. From here on the origin is a source like any other.
    fn stop_rationing(&mut self, shared: &mut Shared) {
        self.origin.iter_mut().for_each(|origin| origin.is_rationing = false);
        let mut open = Vec::new();
        for (&id, link) in &mut self.links {
            if std::mem::take(&mut link.is_rationed) && link.is_open {
                open.push(id);
            }
        }
        open.into_iter().for_each(|id| self.opened(shared, id));
    }

    pub(super) fn note_got(&mut self, shared: &mut Shared, id: LinkId, block: Block, was_reused: bool) {
        let (Some(origin), Some(link)) = (&mut self.origin, self.links.get_mut(&id)) else { return };
        origin.unoffered.remove(&block);
        if let Some(spooled) = origin.spool.get_mut(&block) {
            if was_reused {
                // Others are likely to have it too, and then it is never passed on.
                spooled.offered_at = Seconds::NEG_INFINITY;
            }
            if shared.plan.spooled {
                link.got.insert(block);
                self.forget_if_safe(shared, block);
            } else {
                // A file can be read again.
                origin.spool.remove(&block);
                shared.act(Action::Release(block));
            }
        }
    }

    pub(super) fn note_passed(&mut self, shared: &mut Shared, id: LinkId, block: Block) {
        if let Some(link) = self.links.get_mut(&id).filter(|link| link.got.contains(block)) {
            link.passed.insert(block);
            self.forget_if_safe(shared, block);
        }
    }

    /// Input that is read once needs enough holders, and must also have reached each leecher that has
    /// no other source for the block. Only open links count: a peer whose link has gone may have failed.
    fn forget_if_safe(&mut self, shared: &mut Shared, block: Block) {
        let Some(origin) = self.origin.as_mut().filter(|origin| origin.spool.contains_key(&block)) else {
            return;
        };
        let still_needs =
            |link: &Link| !link.is_rationed && link.share.contains(block) && !link.got.contains(block);
        if self.links.values().any(still_needs) {
            return;
        }
        // A peer that has got the block from a holder is a second one, but no more: it may have a link too.
        let linked = self.links.values().filter(|link| link.got.contains(block)).count();
        let is_passed = self.links.values().any(|link| link.passed.contains(block));
        let holders = if is_passed { linked.max(2) } else { linked };
        if holders >= origin.copies.max(1).into() {
            shared.held.remove(block);
            origin.unoffered.remove(&block);
            origin.spool.remove(&block);
            shared.act(Action::Release(block));
        }
    }
}

#[cfg(test)]
mod tests {
    use strew_protocol::{link::ToSource, spec::Share};

    use super::*;
    use crate::transfer::{Event, Transfer};

    fn contact(node: u64) -> Contact {
        Contact {
            node: NodeId(node),
            address: ([127, 0, 0, 1], 1).into(),
            share: Share::ALL,
            crosses_zones: false,
        }
    }

    fn take_offers(transfer: &mut Transfer) -> Vec<(LinkId, Block)> {
        let offer = |action| match action {
            Action::ToLeecher(link, ToLeecher::Offer { block, .. }) => Some((link, block)),
            _ => None,
        };
        std::iter::from_fn(|| transfer.poll_action()).filter_map(offer).collect()
    }

    #[test]
    fn a_block_that_was_offered_twice_holds_up_no_others_when_one_link_goes() {
        let (holder, lost) = (LinkId(1), LinkId(2));
        let plan = Plan { spooled: true, ..Plan::new(Strategy::Swarm, None) };
        let mut transfer = Transfer::origin(plan, 0.0);
        transfer.handle(Event::Leechers { leechers: vec![contact(1), contact(2)], copies: 2 }, 0.0);
        transfer.handle(Event::Opened(holder), 0.0);
        transfer.handle(Event::Opened(lost), 0.0);
        transfer.handle(Event::Page { blocks: 1, sealed: false }, 0.0);
        assert_eq!(take_offers(&mut transfer), [(holder, 0)]);

        // It is not passed on, so it gets a second taker.
        transfer.handle(Event::FromLeecher(holder, ToSource::Got(0)), 1.0);
        assert_eq!(take_offers(&mut transfer), [(lost, 0)]);

        transfer.handle(Event::Closed(lost), 1.0);
        transfer.handle(Event::Page { blocks: 2, sealed: false }, 1.0);
        assert_eq!(take_offers(&mut transfer), [(holder, 1)]);
    }

    /// It drops an origin that has more than 32 offers of 2 MiB waiting for their hashes.
    #[test]
    fn a_leecher_of_0_1_0_gets_no_more_offers_than_it_takes() {
        for (takes_many, expected) in [(false, 32..33), (true, 100..1000)] {
            let link = LinkId(1);
            let mut transfer = Transfer::origin(Plan::new(Strategy::Swarm, Some(1 << 40)), 0.0);
            transfer.handle(Event::Leechers { leechers: vec![contact(1)], copies: 1 }, 0.0);
            transfer.handle(Event::Opened(link), 0.0);
            transfer.handle(Event::RoundTrip(link, 0.05), 0.0);
            transfer.handle(Event::WindowLimit(200), 0.0);
            if takes_many {
                transfer.handle(Event::HasVersion2(link), 0.0);
            }
            transfer.handle(Event::Page { blocks: 10_000, sealed: false }, 0.0);
            let mut offers = take_offers(&mut transfer);
            for round in 1..12 {
                for (_, block) in offers {
                    for message in [ToSource::Request(block), ToSource::Got(block)] {
                        transfer.handle(Event::FromLeecher(link, message), 0.1 * f64::from(round));
                    }
                }
                offers = take_offers(&mut transfer);
            }
            assert!(expected.contains(&offers.len()), "{}", offers.len());
        }
    }
}
