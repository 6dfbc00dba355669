//! A link between two hosts: dialling, its blocks in order, and its end.

use std::collections::VecDeque;

use strew_peer::transfer::{Event, LinkId};
use strew_protocol::{
    Seconds,
    control::Contact,
    spec::{Block, NodeId, Share},
};

use super::{Arrival, ORIGIN, Timer, World};
use crate::network::Flow;

/// Rates are what one TCP copy gets. QUIC's longer headers, its acknowledgements and our messages
/// put this much more on a link: 71.2 MB for 64 MiB in the lab's `flat`, against 70.2 MB.
const OVERHEAD: f64 = 1.015;
/// One-way trips from a dial to its first message at the other end.
const HANDSHAKE_TRIPS: f64 = 3.0;
/// How long a peer holds a link for a broadcast that it has not heard of, and how often it looks.
const EARLY_PATIENCE: Seconds = 3.0;
const EARLY_INTERVAL: Seconds = 0.01;

pub struct Wire {
    pub source: End,
    pub leecher: End,
    /// The first is on its way.
    blocks: VecDeque<Block>,
    share: Share,
    spare: bool,
    is_cut: bool,
}

#[derive(Clone, Copy)]
pub struct End {
    pub host: u32,
    /// Its name at that end, while it is open there.
    pub link: Option<LinkId>,
}

impl Wire {
    fn end(&mut self, host: usize) -> &mut End {
        if self.source.host as usize == host { &mut self.source } else { &mut self.leecher }
    }

    fn other(&self, host: usize) -> usize {
        self.source.host as usize + self.leecher.host as usize - host
    }
}

impl World<'_> {
    pub(super) fn dial(&mut self, host: usize, link: LinkId, contact: Contact, spare: bool) {
        let (near, far) =
            (End { host: host as u32, link: None }, End { host: contact.node.0 as u32, link: None });
        let (source, leecher) = if host == ORIGIN { (near, far) } else { (far, near) };
        let wire = self.wires.len() as Flow;
        self.wires.push(Wire {
            source,
            leecher,
            blocks: VecDeque::new(),
            share: contact.share,
            spare,
            is_cut: false,
        });
        self.attach(host, wire, link);
        let at = self.now + HANDSHAKE_TRIPS * self.scenario.latency_between(host, far.host as usize);
        self.set(at, Timer::Arrival(far.host as usize, Arrival::Dialled { wire, since: at }));
    }

    fn attach(&mut self, host: usize, wire: Flow, link: LinkId) {
        self.wires[wire as usize].end(host).link = Some(link);
        let wires = &mut self.hosts[host].wires;
        wires.resize(wires.len().max(link.0 as usize + 1), None);
        wires[link.0 as usize] = Some(wire);
        if self.wires[wire as usize].source.host as usize == host {
            self.check(|checker| checker.leechers[host] += 1);
        }
        let latency = self.scenario.latency_between(host, self.wires[wire as usize].other(host));
        if let Some(transfer) = &mut self.hosts[host].transfer {
            transfer.handle(Event::RoundTrip(link, 2.0 * latency), self.now);
            transfer.handle(Event::HasVersion2(link), self.now);
        }
    }

    pub(super) fn answer_dial(&mut self, host: usize, wire: Flow, since: Seconds) {
        let &Wire { share, spare, is_cut, .. } = &self.wires[wire as usize];
        let (dialler, now) = (self.wires[wire as usize].other(host), self.now);
        let link = match &mut self.hosts[host].transfer {
            _ if is_cut => return,
            None if now < since + EARLY_PATIENCE => {
                return self
                    .set(now + EARLY_INTERVAL, Timer::Arrival(host, Arrival::Dialled { wire, since }));
            }
            None => None,
            Some(transfer) if dialler == ORIGIN => Some(transfer.accept_origin(share, now)),
            Some(transfer) => transfer.accept_leecher(NodeId(dialler as u64), share, spare, now),
        };
        link.into_iter().for_each(|link| self.attach(host, wire, link));
        self.send(host, dialler, if link.is_some() { Arrival::Opened(wire) } else { Arrival::Closed(wire) });
        self.perform(host);
    }

    /// Tells the host's transfer of something on a wire, if that is still open there.
    pub(super) fn tell(&mut self, host: usize, wire: Flow, event: impl FnOnce(LinkId) -> Event) {
        if let Some(link) = self.wires[wire as usize].end(host).link {
            self.handle(host, event(link));
        }
    }

    pub(super) fn send_over(&mut self, host: usize, link: LinkId, arrival: impl FnOnce(Flow) -> Arrival) {
        if let Some(wire) = self.hosts[host].wire(link).filter(|&wire| !self.wires[wire as usize].is_cut) {
            self.send(host, self.wires[wire as usize].other(host), arrival(wire));
        }
    }

    pub(super) fn close(&mut self, host: usize, link: LinkId) {
        self.send_over(host, link, Arrival::Closed);
        if let Some(wire) = self.hosts[host].wires.get_mut(link.0 as usize).and_then(Option::take) {
            self.cut(wire);
            self.wires[wire as usize].end(host).link = None;
            if self.wires[wire as usize].source.host as usize == host {
                self.check(|checker| checker.leechers[host] -= 1);
            }
        }
    }

    /// Nothing more crosses the wire.
    fn cut(&mut self, id: Flow) {
        let wire = &mut self.wires[id as usize];
        (wire.is_cut, wire.blocks) = (true, VecDeque::new());
        self.network.cancel(id, wire.source.host as usize, wire.leecher.host as usize, self.now);
    }

    /// Both ends of each of the host's wires find that the connection has gone.
    pub(super) fn break_wires(&mut self, host: usize) {
        for wire in self.hosts[host].wires.clone().into_iter().flatten() {
            self.cut(wire);
            self.send(host, self.wires[wire as usize].other(host), Arrival::Closed(wire));
            self.send(self.wires[wire as usize].other(host), host, Arrival::Closed(wire));
        }
    }

    pub(super) fn upload(&mut self, host: usize, link: LinkId, block: Block) {
        let Some(id) = self.hosts[host].wire(link).filter(|&wire| !self.wires[wire as usize].is_cut) else {
            return;
        };
        let wire = &mut self.wires[id as usize];
        wire.blocks.push_back(block);
        if wire.blocks.len() == 1 {
            self.start_block(id);
        }
    }

    fn start_block(&mut self, id: Flow) {
        let wire = &self.wires[id as usize];
        if let Some(&block) = wire.blocks.front() {
            let (from, bytes) = (wire.source.host as usize, self.block_bytes(block));
            self.network.start(id, from, wire.leecher.host as usize, bytes as f64 * OVERHEAD, self.now);
            self.hosts[from].sent_bytes += bytes;
        }
    }

    pub(super) fn finish_block(&mut self, id: Flow) {
        let wire = &mut self.wires[id as usize];
        let Some(block) = wire.blocks.pop_front() else { return };
        let source = wire.source.host as usize;
        let leecher = wire.leecher.host as usize;
        let is_good = self.hosts[source].corruptions == 0;
        self.send(source, leecher, Arrival::Block { wire: id, block, is_good });
        self.start_block(id);
    }

    pub(super) fn block_bytes(&self, block: Block) -> u64 {
        let block_size = self.scenario.plan.block_size;
        (self.scenario.size - block_size.offset(block)).min(block_size.bytes() as u64)
    }
}
