//! Running transfers, and the links that carry their messages, pages and blocks.

use std::{collections::BTreeMap, rc::Rc, sync::Arc};

use strew_peer::{
    blocks::encoding::Encoding,
    content::{Arrival, Content, Exchange, Input, Output, ReadError, Request, Reuse, Role, Upload},
    disk::Place,
    node::{self, TransferId},
    transfer::{Action, Event, LinkId},
};
use strew_protocol::{
    Seconds,
    control::Contact,
    link::ToSource,
    spec::{Block, BroadcastId, NodeId, Share},
};
use strew_transport::endpoint::IDLE_TIMEOUT;

use super::World;

/// How long a node holds a link for a broadcast that it has no transfer of.
const WAITING_LINK_TIMEOUT: Seconds = 3.0;

#[derive(Default)]
pub struct Links {
    transfers: BTreeMap<u64, Transfer>,
    wires: BTreeMap<u64, Wire>,
}

#[derive(Clone, Copy)]
pub enum Owner {
    Node { host: usize, id: TransferId, place: Place },
    Sender(u64),
}

struct Transfer {
    owner: Owner,
    content: Arc<Content>,
    exchange: Exchange,
    /// Until it is open, the blocks to look for wait here.
    reuse: Result<Rc<Reuse>, Vec<Vec<Block>>>,
    wires: BTreeMap<LinkId, u64>,
    wake_at: Option<Seconds>,
}

struct Wire {
    /// The end that has dialled comes first.
    ends: [End; 2],
    /// What each request that the source has yet to serve has asked for.
    requests: Vec<(Block, Request)>,
    /// Blocks keep their order among themselves, and messages may overtake them.
    last_block_at: Seconds,
    is_cut: bool,
}

#[derive(Clone, Copy)]
struct End {
    /// A sender has none.
    host: Option<usize>,
    /// The transfer and its name for the link, while that is open there.
    link: Option<(u64, LinkId)>,
    last_arrival_at: Seconds,
}

/// A link that a node has not accepted yet.
pub struct WaitingLink {
    pub broadcast: BroadcastId,
    share: Share,
    spare: bool,
}

impl Links {
    pub fn content(&self, transfer: u64) -> &Arc<Content> {
        &self.transfers[&transfer].content
    }

    pub fn is_empty(&self) -> bool {
        self.transfers.is_empty()
    }
}

impl Owner {
    fn host(self) -> Option<usize> {
        if let Self::Node { host, .. } = self { Some(host) } else { None }
    }
}

impl World {
    pub(super) fn start_transfer(&mut self, owner: Owner, content: Arc<Content>, role: Role) -> u64 {
        let id = self.new_id();
        let exchange = Exchange::new(content.clone(), role, self.now);
        let transfer = Transfer {
            owner,
            content,
            exchange,
            reuse: Err(Vec::new()),
            wires: BTreeMap::new(),
            wake_at: None,
        };
        self.links.transfers.insert(id, transfer);
        self.drain_transfer(id);
        id
    }

    pub(super) fn stop_transfer(&mut self, id: u64) {
        let transfer = self.links.transfers.remove(&id).expect("a transfer stops once");
        for (link, wire) in transfer.wires {
            self.close_wire(wire, (id, link));
        }
    }

    /// What is for a transfer that has stopped is dropped.
    pub(super) fn tell_transfer(&mut self, id: u64, input: Input) {
        if let Some(transfer) = self.links.transfers.get_mut(&id) {
            transfer.exchange.handle(input, self.now);
            self.drain_transfer(id);
        }
    }

    fn drain_transfer(&mut self, id: u64) {
        let now = self.now;
        while let Some(output) = self.transfer(id).exchange.poll_output(now) {
            match (output, self.transfer(id).owner) {
                (Output::Link(action), _) => self.perform_on_link(id, action),
                (Output::AskAgain(link, block, request), _) => {
                    self.count("blocks asked for again");
                    self.request((id, link), block, request);
                }
                (Output::LookFor(blocks), _) => self.look_for(id, blocks),
                (Output::CheckDigest { end }, _) => {
                    let content = self.transfer(id).content.clone();
                    self.on_disk_of(
                        id,
                        move || content.check_digest(end),
                        move |world, input| world.tell_transfer(id, input),
                    );
                }
                (Output::Notice(notice), Owner::Node { host, id, .. }) => {
                    self.on_process(host, now, move |world| {
                        world.tell_node(host, node::Event::Transfer(id, notice))
                    });
                }
                (Output::Notice(notice), Owner::Sender(sender)) => self.notify_sender(sender, notice),
            }
        }
        let transfer = self.transfer(id);
        let wake_at = transfer.exchange.next_wake();
        if wake_at < transfer.wake_at.unwrap_or(Seconds::INFINITY) {
            transfer.wake_at = Some(wake_at);
            self.at(wake_at, move |world| {
                if let Some(transfer) = world.links.transfers.get_mut(&id)
                    && transfer.wake_at.take_if(|planned| *planned == wake_at).is_some()
                {
                    transfer.exchange.tick(world.now);
                    world.drain_transfer(id);
                }
            });
        }
    }

    fn transfer(&mut self, id: u64) -> &mut Transfer {
        self.links.transfers.get_mut(&id).expect("the transfer is running")
    }

    /// A sender's own disk has no faults, and takes no time.
    fn on_disk_of<T: 'static>(
        &mut self,
        id: u64,
        work: impl FnOnce() -> T + 'static,
        then: impl FnOnce(&mut Self, T) + 'static,
    ) {
        match self.transfer(id).owner {
            Owner::Node { host, place, .. } => self.on_disk(host, place, |_| work(), then),
            Owner::Sender(_) => self.after(0.0, move |world| then(world, work())),
        }
    }

    pub(super) fn start_reuse(&mut self, id: u64, reuse: Reuse) {
        let Some(transfer) = self.links.transfers.get_mut(&id) else { return };
        let pages = Vec::from_iter(reuse.own_pages(&transfer.content.spec));
        let waiting = std::mem::replace(&mut transfer.reuse, Ok(Rc::new(reuse)));
        for blocks in waiting.err().unwrap_or_default() {
            self.look_for(id, blocks);
        }
        for page in pages {
            self.tell_transfer(id, page);
        }
    }

    fn look_for(&mut self, id: u64, blocks: Vec<Block>) {
        let transfer = self.transfer(id);
        let reuse = match &mut transfer.reuse {
            Ok(reuse) => reuse.clone(),
            Err(waiting) => return waiting.push(blocks),
        };
        let content = transfer.content.clone();
        let look = move || (reuse.look_for(&content, blocks), reuse, content);
        self.on_disk_of(id, look, move |world, ((likely, others), reuse, content)| {
            world.tell_transfer(id, others);
            for block in likely {
                let reuse = reuse.clone();
                let content = content.clone();
                if world.links.transfers.contains_key(&id) {
                    world.on_disk_of(
                        id,
                        move || reuse.copy(&content, block),
                        move |world, input| world.tell_transfer(id, input),
                    );
                }
            }
        });
    }

    fn perform_on_link(&mut self, id: u64, action: Action) {
        let content = self.transfer(id).content.clone();
        match action {
            Action::Dial { link, contact, spare } => self.dial(id, link, contact, spare),
            Action::Close(link) => {
                if let Some(wire) = self.transfer(id).wires.remove(&link) {
                    self.close_wire(wire, (id, link));
                }
            }
            Action::ToSource(link, ToSource::Request(block)) => {
                self.request((id, link), block, content.request(block, true))
            }
            Action::ToSource(link, message) => {
                self.send_over((id, link), move |link| Input::Event(Event::FromLeecher(link, message)));
            }
            Action::ToLeecher(link, message) => {
                self.send_over((id, link), move |link| Input::Event(Event::FromSource(link, message)));
            }
            Action::SendPages { link, first, count } => {
                for index in first..first + count {
                    let page =
                        content.manifest().page(index).expect("only pages that are there are sent").into();
                    let times = content.manifest().page_times(index).map(Box::new);
                    self.send_over((id, link), move |link| Input::Page { link, index, page, times });
                }
            }
            Action::Upload(link, block) => {
                let Some(wire) = self.wire_of((id, link)) else { return };
                let (_, request) = wire
                    .requests
                    .iter()
                    .find(|(other, _)| *other == block)
                    .cloned()
                    .expect("it was asked for");
                match content.prepare_upload(block, request.form.clone(), true, self.now) {
                    Ok(upload) => self.send_block((id, link), block, request, upload),
                    Err(work) => self.on_disk_of(id, work, move |world, read| {
                        world.end_read((id, link), block, request, read)
                    }),
                }
            }
            action => unreachable!("the exchange itself performs {action:?}"),
        }
    }

    fn request(&mut self, from: (u64, LinkId), block: Block, request: Request) {
        if let Some(wire) = self.wire_of(from) {
            wire.requests.retain(|(other, _)| *other != block);
            wire.requests.push((block, request));
        }
        self.send_over(from, move |link| Input::Event(Event::FromLeecher(link, ToSource::Request(block))));
    }

    fn end_read(
        &mut self,
        (id, link): (u64, LinkId),
        block: Block,
        request: Request,
        read: Result<Upload, ReadError>,
    ) {
        match read {
            Ok(upload) => {
                if upload.has_blanks {
                    self.count("packs served in part");
                    self.tell_transfer(id, Input::ServedInPart);
                }
                self.send_block((id, link), block, request, upload);
            }
            Err(ReadError::Gone) => self.tell_transfer(id, Input::Event(Event::Withdrawn(link, block))),
            Err(ReadError::Io(_)) => self.tell_transfer(id, Input::Event(Event::Closed(link))),
        }
    }

    fn send_block(&mut self, from: (u64, LinkId), block: Block, request: Request, upload: Upload) {
        let Some((wire, end)) = self.far_end(from) else { return };
        let earliest = self.open_at(wire) + self.latency() + self.delay() / 10.0;
        let state = self.links.wires.get_mut(&wire).expect("it has just been found");
        state.last_block_at = state.last_block_at.max(earliest);
        let at = state.last_block_at;
        self.at(at, move |world| {
            let Some((id, link)) = world.links.wires.get(&wire).and_then(|wire| wire.ends[end].link) else {
                return;
            };
            let content = world.transfer(id).content.clone();
            if upload.is_encoded && Encoding::of(&upload.bytes) == Some(Encoding::Difference) {
                world.count("differences");
            }
            let arrival =
                Arrival { link, block, request, bytes: upload.bytes, is_encoded: upload.is_encoded };
            world.on_disk_of(
                id,
                move || content.receive(arrival),
                move |world, input| {
                    // An upstream that has told two nodes different things has given them different pages.
                    if matches!(input, Input::Event(Event::Corrupt(_))) && !world.mirror.has_lied {
                        world.fail("a source has sent bytes that it had not verified".into());
                    }
                    world.tell_transfer(id, input);
                },
            );
        });
    }

    fn dial(&mut self, id: u64, link: LinkId, contact: Contact, spare: bool) {
        let wire = self.new_id();
        let host = contact.node.0 as usize;
        let transfer = self.transfer(id);
        transfer.wires.insert(link, wire);
        let broadcast = transfer.content.spec.broadcast;
        let near = End { host: transfer.owner.host(), link: Some((id, link)), last_arrival_at: 0.0 };
        let far = End { host: Some(host), link: None, last_arrival_at: 0.0 };
        self.links.wires.insert(
            wire,
            Wire { ends: [near, far], requests: Vec::new(), last_block_at: 0.0, is_cut: false },
        );
        let at = self.open_at(wire) + 3.0 * self.latency();
        self.at(at, move |world| {
            if world.hosts[host].process.is_none() {
                return world.cut_wire(wire);
            }
            world
                .process(host)
                .waiting_links
                .insert(wire, WaitingLink { broadcast, share: contact.share, spare });
            world.tell_node(host, node::Event::LinkWaiting(broadcast));
            world.after(WAITING_LINK_TIMEOUT, move |world| {
                if world.links.wires.get(&wire).is_some_and(|wire| wire.ends[1].link.is_none()) {
                    world.close_end(wire, 0);
                }
                if let Some(process) = &mut world.hosts[host].process {
                    process.waiting_links.remove(&wire);
                }
            });
        });
    }

    pub(super) fn accept_links(&mut self, id: u64, links: Vec<(u64, WaitingLink)>) {
        let Some(transfer) = self.links.transfers.get_mut(&id) else { return };
        transfer.exchange.note_links_offered();
        for (wire, WaitingLink { share, spare, .. }) in links {
            let Some(dialler) = self.links.wires.get(&wire).map(|wire| wire.ends[0]) else { continue };
            let now = self.now;
            let exchange = &mut self.transfer(id).exchange;
            let accepted = match dialler.host {
                Some(host) => exchange.accept_leecher(NodeId(host as u64), share, spare, now),
                None => Some(exchange.accept_origin(share, now)),
            };
            let Some(link) = accepted else {
                self.close_end(wire, 0);
                continue;
            };
            self.transfer(id).wires.insert(link, wire);
            self.links.wires.get_mut(&wire).expect("it has just been found").ends[1].link = Some((id, link));
            self.send_over((id, link), |link| Input::Event(Event::Opened(link)));
        }
        self.drain_transfer(id);
    }

    fn wire_of(&mut self, (id, link): (u64, LinkId)) -> Option<&mut Wire> {
        self.links.wires.get_mut(self.links.transfers.get(&id)?.wires.get(&link)?)
    }

    /// The wire and the number of its other end, unless nothing crosses it.
    fn far_end(&self, from: (u64, LinkId)) -> Option<(u64, usize)> {
        let wire = *self.links.transfers.get(&from.0)?.wires.get(&from.1)?;
        let state = self.links.wires.get(&wire).filter(|state| !state.is_cut)?;
        Some((wire, usize::from(state.ends[0].link == Some(from))))
    }

    /// When both of its hosts can be reached.
    fn open_at(&self, wire: u64) -> Seconds {
        let hosts = self.links.wires[&wire].ends.iter().filter_map(|end| end.host);
        hosts.map(|host| self.hosts[host].cut_until).fold(self.now, f64::max)
    }

    fn send_over(&mut self, from: (u64, LinkId), input: impl FnOnce(LinkId) -> Input + 'static) {
        let Some((wire, end)) = self.far_end(from) else { return };
        let at = self.next_arrival(wire, end);
        self.at(at, move |world| {
            if let Some((id, link)) = world.links.wires.get(&wire).and_then(|wire| wire.ends[end].link) {
                world.tell_transfer(id, input(link));
            }
        });
    }

    fn next_arrival(&mut self, wire: u64, end: usize) -> Seconds {
        let earliest = self.open_at(wire) + self.latency();
        let end = &mut self.links.wires.get_mut(&wire).expect("the wire is open").ends[end];
        end.last_arrival_at = end.last_arrival_at.max(earliest);
        end.last_arrival_at
    }

    /// One end has closed it. The other hears of that after all that was sent before.
    fn close_wire(&mut self, wire: u64, closed: (u64, LinkId)) {
        let Some(state) = self.links.wires.get_mut(&wire) else { return };
        let other = usize::from(state.ends[0].link == Some(closed));
        state.ends[1 - other].link = None;
        if !state.is_cut {
            let at = self.next_arrival(wire, other);
            self.at(at, move |world| world.close_end(wire, other));
        }
    }

    fn close_end(&mut self, wire: u64, end: usize) {
        if let Some((id, link)) = self.links.wires.remove(&wire).and_then(|wire| wire.ends[end].link) {
            self.transfer(id).wires.remove(&link);
            self.tell_transfer(id, Input::Event(Event::Closed(link)));
        }
    }

    /// Its ends find out by their idle timeout.
    fn cut_wire(&mut self, wire: u64) {
        let Some(state) = self.links.wires.get_mut(&wire) else { return };
        state.is_cut = true;
        self.after(IDLE_TIMEOUT.as_secs_f64(), move |world| {
            for (id, link) in world
                .links
                .wires
                .remove(&wire)
                .into_iter()
                .flat_map(|wire| wire.ends)
                .filter_map(|end| end.link)
            {
                world.transfer(id).wires.remove(&link);
                world.tell_transfer(id, Input::Event(Event::Closed(link)));
            }
        });
    }

    pub(super) fn cut_links_of(&mut self, host: usize) {
        let wires =
            self.links.wires.iter().filter(|(_, wire)| wire.ends.iter().any(|end| end.host == Some(host)));
        for wire in Vec::from_iter(wires.map(|(&wire, _)| wire)) {
            self.cut_wire(wire);
        }
    }
}
