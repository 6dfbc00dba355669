//! What a peer's daemon and the sender do around their [`Transfer`].

use std::cmp::Reverse;

use strew_peer::{
    ingest::{Spool, page_blocks},
    node::{Admission, Budget, Demand, Priority, TransferId},
    transfer::{Action, Event, LinkId, Transfer},
};
use strew_protocol::{
    Seconds,
    control::{COPIES_TO_PAUSE, Hold, Order, Report, Summary},
    spec::{Block, BroadcastId, NodeId},
};
use strew_tracker::SessionId;

use super::{Arrival, ORIGIN, Timer, World};
use crate::network::Flow;

#[derive(Default)]
pub struct Host {
    pub transfer: Option<Transfer>,
    /// The node's budget, and the transfer's grant in it.
    memory: Option<Box<(Admission, TransferId)>>,
    /// By link id.
    pub wires: Vec<Option<Flow>>,
    tick_at: Option<Seconds>,
    pub pages: u32,
    pub sent_bytes: u64,
    /// Incidents of each kind that are going on.
    pub freezes: u8,
    pub deaths: u8,
    pub failures: u8,
    pub corruptions: u8,
    pub is_whole: bool,
    pub silent_since: Option<Seconds>,
    /// What has reached it while frozen.
    pub backlog: Vec<Arrival>,
    pub session: Option<SessionId>,
    pub broadcast: Option<BroadcastId>,
    has_version: bool,
    disk_free_at: Seconds,
    /// Up to `disk_free_at`.
    disk_busy: Seconds,
    pub delivered_at: Option<Seconds>,
}

impl Host {
    pub fn wire(&self, link: LinkId) -> Option<Flow> {
        *self.wires.get(link.0 as usize)?
    }
}

impl World<'_> {
    pub(super) fn arrive(&mut self, index: usize, arrival: Arrival) {
        let host = &mut self.hosts[index];
        match arrival {
            Arrival::Report(session, report) => self.hear_report(index, session, *report),
            _ if host.deaths > 0 => {}
            _ if host.freezes > 0 => host.backlog.push(arrival),
            Arrival::ToSource(wire, message) => {
                self.tell(index, wire, |link| Event::FromLeecher(link, message))
            }
            Arrival::ToLeecher(wire, message) => {
                self.tell(index, wire, |link| Event::FromSource(link, message))
            }
            Arrival::Page(wire, page) => {
                if page == host.pages && self.wires[wire as usize].leecher.link.is_some() {
                    self.add_page(index);
                }
            }
            Arrival::Block { wire, is_good: false, .. } => self.tell(index, wire, Event::Corrupt),
            Arrival::Block { wire, block, .. } => match self.use_disk(index, self.block_bytes(block)) {
                Some(at) => self.set(at, Timer::Arrival(index, Arrival::Written(wire, block))),
                None => self.store(index, wire, block),
            },
            Arrival::Written(wire, block) => self.store(index, wire, block),
            Arrival::Dialled { wire, since } => self.answer_dial(index, wire, since),
            Arrival::Opened(wire) => self.tell(index, wire, Event::Opened),
            Arrival::Closed(wire) => self.tell(index, wire, Event::Closed),
            Arrival::Order(session, order) if host.session == Some(session) => self.obey(index, *order),
            Arrival::Disconnected(session) if host.session == Some(session) => {
                host.session = None;
                self.handle(index, Event::Tracker { connected: false });
                self.connect(index);
            }
            Arrival::Order(..) | Arrival::Disconnected(_) => {}
            Arrival::Connect => self.connect(index),
            Arrival::Fail => self.fail(index),
            Arrival::Read { blocks } => {
                self.is_reading = false;
                self.page_ends.push(blocks);
                self.add_page(ORIGIN);
                self.read_input();
            }
        }
    }

    /// When the disk will be done with these bytes, unless it takes no time.
    fn use_disk(&mut self, host: usize, bytes: u64) -> Option<Seconds> {
        let rate = self.scenario.hosts[host].disk;
        let host = &mut self.hosts[host];
        rate.is_finite().then(|| {
            host.disk_busy += bytes as f64 / rate;
            host.disk_free_at = host.disk_free_at.max(self.now) + bytes as f64 / rate;
            host.disk_free_at
        })
    }

    fn store(&mut self, host: usize, wire: Flow, block: Block) {
        if let Some(link) = self.wires[wire as usize].leecher.link {
            self.stored_blocks += 1;
            self.progress_at = self.progress_at.max(self.now);
            self.check(|checker| checker.stored(host, block));
            self.handle(host, Event::Stored(link, block));
        }
    }

    fn add_page(&mut self, host: usize) {
        let blocks = self.page_ends[self.hosts[host].pages as usize];
        let sealed = blocks == self.scenario.blocks();
        self.hosts[host].pages += 1;
        self.check(|checker| checker.learned(host, blocks));
        if sealed && host == ORIGIN {
            self.report(ORIGIN, Report::Seal(self.seal()));
        }
        self.handle(host, Event::Page { blocks, sealed });
    }

    pub(super) fn is_sealed(&self) -> bool {
        self.page_ends.last() == Some(&self.scenario.blocks())
    }

    fn read_input(&mut self) {
        let read = self.page_ends.last().copied().unwrap_or(0);
        if self.is_reading || self.is_paused || self.is_sealed() || self.spool.is_full() {
            return;
        }
        // The real origin cuts a page when it is full, or when it has waited 5 ms for a slow disk.
        let block_bytes = self.scenario.plan.block_size.bytes() as u64;
        let timely = (self.scenario.hosts[ORIGIN].disk * 0.005 / block_bytes as f64).max(1.0) as u32;
        let wanted = page_blocks(read)
            .min(self.spool.page_blocks_max())
            .min(timely)
            .min(self.scenario.blocks() - read);
        let count = (0..wanted).take_while(|_| self.spool.reserve()).count() as u32;
        self.is_reading = true;
        let at = self.use_disk(ORIGIN, u64::from(count) * block_bytes).unwrap_or(self.now);
        self.set(at, Timer::Arrival(ORIGIN, Arrival::Read { blocks: read + count }));
    }

    fn obey(&mut self, index: usize, order: Order) {
        match order {
            Order::Joined => self.handle(index, Event::Tracker { connected: true }),
            Order::Hold(hold) | Order::CatchUp(hold) => self.hold(index, &hold),
            Order::Sources { sources, spares, .. } => self.handle(index, Event::Sources { sources, spares }),
            Order::Measure { .. } => self.handle(index, Event::Measure),
            Order::Leechers { leechers, copies } => {
                self.is_paused = copies == COPIES_TO_PAUSE;
                self.handle(index, Event::Leechers { leechers, copies });
                self.read_input();
            }
            Order::Registered { spec, .. } if self.hosts[index].transfer.is_none() => {
                self.hosts[index].transfer = Some(Transfer::origin(spec.plan, self.now));
                self.hosts[index].broadcast = Some(spec.broadcast);
                self.read_input();
            }
            Order::NotYet | Order::Refused(_) if index == ORIGIN && self.hosts[index].transfer.is_none() => {
                self.hosts[index].session = None;
                self.set(self.now + 0.1, Timer::Arrival(index, Arrival::Connect));
            }
            Order::Refused(why) if index == ORIGIN => self.refusal = Some(why),
            Order::Abandon { .. } => self.forget(index),
            _ => {}
        }
    }

    fn hold(&mut self, index: usize, hold: &Hold) {
        let host = &mut self.hosts[index];
        (host.broadcast, host.has_version) = (Some(hold.spec.broadcast), hold.version.is_some());
        if host.failures > 0 {
            return self.fail(index);
        }
        if host.transfer.is_none() {
            let seed = self.scenario.seed.rotate_left(32) ^ index as u64;
            host.transfer = Some(Transfer::leecher(hold.spec.plan, NodeId(ORIGIN as u64), seed, self.now));
            self.admit(index, hold.spec.broadcast);
        }
        self.deliver(index);
    }

    /// The transfer is the node's only one.
    fn admit(&mut self, index: usize, broadcast: BroadcastId) {
        let mut admission = Admission::new(Budget { memory_bytes: self.scenario.max_memory, descriptors: 0 });
        let demand = Demand { plan: self.scenario.plan, size: Some(self.scenario.size), descriptors: 0 };
        admission.request(broadcast, Priority::Waited, demand);
        let (id, allowance) = admission.admit(Priority::Waited).expect("one transfer always runs");
        self.peer_memory_bytes = self.peer_memory_bytes.max(admission.memory_bytes());
        self.hosts[index].memory = Some(Box::new((admission, id)));
        self.handle(index, Event::WindowLimit(allowance.window_blocks));
    }

    fn widen(&mut self, index: usize, wanted: usize) -> Option<usize> {
        if index == ORIGIN {
            let blocks = Spool::window(self.scenario.plan.block_size, wanted);
            if self.scenario.spool_blocks.is_none() {
                self.spool.widen(blocks);
            }
            return Some(blocks);
        }
        let (admission, id) = &mut **self.hosts[index].memory.as_mut()?;
        let blocks = admission.widen(*id, wanted)?;
        self.peer_memory_bytes = self.peer_memory_bytes.max(admission.memory_bytes());
        Some(blocks)
    }

    fn deliver(&mut self, index: usize) {
        let host = &mut self.hosts[index];
        let Some(broadcast) = host.broadcast.filter(|_| host.is_whole && host.has_version) else { return };
        if host.delivered_at.is_none() {
            host.delivered_at = Some(self.now);
            self.waiting -= usize::from(self.scenario.hosts[index].timed);
        }
        self.report(index, Report::Delivered { broadcast, serial: 1 });
    }

    fn fail(&mut self, index: usize) {
        let error = Some("the disk is full".into());
        self.report_on(index, |broadcast| Report::Dropped { broadcast, error });
        self.hosts[index].is_whole = false;
        self.forget(index);
    }

    /// Ends the host's process. What was whole is on disk.
    pub(super) fn forget(&mut self, index: usize) {
        self.break_wires(index);
        (0..self.hosts[index].wires.len() as u32).for_each(|link| self.close(index, LinkId(link)));
        let host = &mut self.hosts[index];
        (host.tick_at, host.backlog) = (None, Vec::new());
        host.transfer =
            host.is_whole.then(|| Transfer::holder(self.scenario.plan, self.page_ends.clone(), self.now));
        if !host.is_whole {
            (host.pages, host.broadcast) = (0, None);
            self.check(|checker| checker.wiped(index));
        }
    }

    pub(super) fn handle(&mut self, host: usize, event: Event) {
        if let Some(transfer) = &mut self.hosts[host].transfer {
            transfer.handle(event, self.now);
            self.perform(host);
        }
    }

    pub(super) fn tick(&mut self, index: usize, at: Seconds) {
        let host = &mut self.hosts[index];
        if host.tick_at.take_if(|due| *due == at).is_some()
            && let Some(transfer) = host.transfer.as_mut().filter(|_| host.silent_since.is_none())
        {
            transfer.tick(self.now);
            self.perform(index);
        }
    }

    pub(super) fn perform(&mut self, index: usize) {
        while let Some(action) =
            self.hosts[index].transfer.as_mut().and_then(|transfer| transfer.poll_action())
        {
            self.check(|checker| checker.acted(index, &action));
            match action {
                Action::Dial { link, contact, spare } => self.dial(index, link, contact, spare),
                Action::Close(link) => self.close(index, link),
                Action::ToSource(link, message) => {
                    self.send_over(index, link, |wire| Arrival::ToSource(wire, message))
                }
                Action::ToLeecher(link, message) => {
                    self.send_over(index, link, |wire| Arrival::ToLeecher(wire, message))
                }
                Action::Upload(link, block) => self.upload(index, link, block),
                Action::SendPages { link, first, count } => {
                    (first..first + count)
                        .for_each(|page| self.send_over(index, link, |wire| Arrival::Page(wire, page)));
                }
                Action::SendTimes { .. } => unreachable!("content without bytes lacks no times"),
                Action::Release(_) => {
                    self.spool.release();
                    self.read_input();
                }
                Action::WantWindow(wanted) => {
                    if let Some(blocks) = self.widen(index, wanted) {
                        self.handle(index, Event::WindowLimit(blocks));
                    }
                }
                Action::Complain(complaint) => {
                    self.report_on(index, |broadcast| Report::Complain { broadcast, complaint })
                }
                Action::Measured(measurement) => {
                    self.report_on(index, |broadcast| Report::Measured { broadcast, measurement })
                }
                Action::Complete => {
                    self.hosts[index].is_whole = true;
                    let summary = self.summary(index);
                    self.report_on(index, |broadcast| Report::Stored { broadcast, summary });
                    self.deliver(index);
                }
            }
        }
        let host = &mut self.hosts[index];
        let Some(transfer) = &host.transfer else { return };
        self.checker.iter_mut().for_each(|checker| checker.settled(index, transfer));
        let at = transfer.next_wake();
        if at < host.tick_at.unwrap_or(Seconds::INFINITY) {
            host.tick_at = Some(at);
            self.ticks.push(Reverse((at.to_bits(), index as u32)));
        }
    }

    pub(super) fn summary(&self, index: usize) -> Summary {
        let blocks = match &self.hosts[index].transfer {
            Some(transfer) if index != ORIGIN => transfer.held().len(),
            _ => self.page_ends.last().copied().unwrap_or(0),
        };
        let host = &self.hosts[index];
        let disk_seconds = host.disk_busy - (host.disk_free_at - self.now).max(0.0);
        Summary {
            held_bytes: self.scenario.plan.block_size.offset(blocks).min(self.scenario.size),
            sent_bytes: host.sent_bytes,
            disk_ms: (disk_seconds * 1e3) as u64,
            ..Summary::default()
        }
    }

    pub(super) fn report_progress(&mut self, index: usize) {
        if !self.hosts[index].is_whole && self.hosts[index].silent_since.is_none() {
            let summary = self.summary(index);
            self.report_on(index, |broadcast| Report::Progress { broadcast, summary });
        }
    }

    fn report_on(&mut self, host: usize, report: impl FnOnce(BroadcastId) -> Report) {
        if let Some(broadcast) = self.hosts[host].broadcast {
            self.report(host, report(broadcast));
        }
    }
}
