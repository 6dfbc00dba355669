//! The task that drives one [`Transfer`]: it turns its actions into I/O, and I/O into its events.

use std::{
    collections::HashMap,
    io,
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use strew_protocol::{
    Invalid, Seconds,
    control::{Complaint, Contact, Measurement, Summary},
    gauges::BlockMap,
    link::{Dialler, LeecherFrame, Open},
    manifest::{PageError, SignedPage},
    signing::{self, Signer},
    spec::{BLOCKS_MAX, Block, BroadcastId, Spec},
};
use strew_transport::Clock;
use tokio::{
    sync::mpsc,
    task::{AbortHandle, JoinSet},
    time::{self, MissedTickBehavior},
};
use tracing::warn;

use crate::{
    connections::{Connections, Incoming},
    content::Content,
    limits::Limits,
    link::Gauges,
    link::{Link, Outgoing, Side},
    reuse::{self, Donor},
    transfer::{Action, Event, LinkId, Transfer},
};

/// Inputs that wait for the driver. When it is full, QUIC holds the other ends back.
const INBOX: usize = 1024;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);
/// A peer that has everything frees its memory after this long without leechers.
const LINGER: Seconds = 2.0;

pub enum Input {
    Event(Event),
    Incoming(Box<Incoming>),
    Page { link: LinkId, index: u32, page: Box<SignedPage> },
    DiskFailed(io::Error),
}

/// What a driver tells its owner.
pub enum Notice {
    Complain(Complaint),
    Measured(Measurement),
    Progress(Summary, BlockMap),
    /// Every block is written, though not yet synced.
    Complete(Summary),
    Failed(io::Error),
    /// The origin has signed a manifest that breaks a rule.
    Refused(Invalid),
    /// Content that was whole no longer matches its hashes.
    Damaged,
    /// It is whole, and nobody is fetching it.
    Idle,
}

/// What all of a process's transfers share.
#[derive(Clone)]
pub struct Host {
    pub signer: Arc<Signer>,
    pub connections: Connections,
    pub limits: Limits,
    /// Unbounded, but a driver adds only a few each second.
    pub notices: mpsc::UnboundedSender<(BroadcastId, Notice)>,
}

/// Dropping it ends the transfer.
pub struct Handle {
    pub content: Arc<Content>,
    inputs: mpsc::Sender<Input>,
    task: AbortHandle,
}

struct Driver {
    host: Host,
    spec: Spec,
    content: Arc<Content>,
    transfer: Transfer,
    is_origin: bool,
    is_whole: bool,
    links: HashMap<LinkId, Link>,
    /// Where new pages go to be looked for on this node, and the task that looks.
    reuse: Option<(mpsc::UnboundedSender<Range<Block>>, JoinSet<()>)>,
    inputs: mpsc::Sender<Input>,
    clock: Clock,
    leeched_at: Seconds,
}

impl Handle {
    /// The host is the origin if the manifest says so, and a holder if the manifest is sealed.
    pub fn spawn(host: Host, content: Arc<Content>, donors: Vec<Donor>) -> Self {
        let (clock, manifest) = (Clock::start(), content.manifest());
        let (spec, now) = (manifest.spec().clone(), clock.now());
        let (is_origin, is_sealed) = (spec.origin == host.signer.public(), manifest.seal().is_some());
        let mut transfer = if is_origin {
            Transfer::origin(spec.plan, now)
        } else if is_sealed {
            Transfer::holder(spec.plan, manifest.page_ends().collect(), now)
        } else {
            Transfer::leecher(spec.plan, spec.origin.node(), u64::from_le_bytes(signing::random()), now)
        };
        drop(manifest);
        let (inputs, inbox) = mpsc::channel(INBOX);
        // A tree has blocks without bytes, which every node has.
        let reuse = (!is_origin && !is_sealed && (spec.plan.is_tree() || !donors.is_empty())).then(|| {
            let ((pages, queue), mut task) = (mpsc::unbounded_channel(), JoinSet::new());
            task.spawn(reuse::run(content.clone(), donors, queue, inputs.clone()));
            transfer.look_before_asking();
            (pages, task)
        });
        let driver = Driver {
            host: Host { limits: host.limits.and(spec.plan.max_rate, spec.plan.max_rate), ..host },
            spec,
            content: content.clone(),
            transfer,
            is_origin,
            is_whole: is_origin || is_sealed,
            links: HashMap::new(),
            reuse,
            inputs: inputs.clone(),
            clock,
            leeched_at: now,
        };
        Self { content, inputs, task: tokio::spawn(driver.run(inbox)).abort_handle() }
    }

    pub async fn tell(&self, event: Event) {
        let _ = self.inputs.send(Input::Event(event)).await;
    }

    pub async fn accept(&self, incoming: Incoming) {
        let _ = self.inputs.send(Input::Incoming(incoming.into())).await;
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.task.abort();
        self.content.close();
    }
}

impl Driver {
    async fn run(mut self, mut inbox: mpsc::Receiver<Input>) {
        let mut batch = Vec::new();
        let mut progress = time::interval_at(time::Instant::now() + PROGRESS_INTERVAL, PROGRESS_INTERVAL);
        progress.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut wake_at = self.transfer.next_wake();
        let mut timer = std::pin::pin!(time::sleep_until(self.clock.instant(wake_at)));
        loop {
            tokio::select! {
                _ = inbox.recv_many(&mut batch, INBOX) => {
                    let now = self.clock.now();
                    batch.drain(..).for_each(|input| self.handle(input, now));
                }
                () = &mut timer => {
                    // A timer may fire a rounding error early.
                    let now = self.clock.now();
                    self.transfer.tick(if wake_at - now < 1e-3 { now.max(wake_at) } else { now });
                    wake_at = Seconds::NAN;
                }
                _ = progress.tick() => self.report(),
            }
            while let Some(action) = self.transfer.poll_action() {
                self.perform(action);
            }
            self.content.leechers.store(self.transfer.leecher_count() as u64, Relaxed);
            if wake_at != self.transfer.next_wake() {
                wake_at = self.transfer.next_wake();
                timer.as_mut().reset(self.clock.instant(wake_at));
            }
        }
    }

    fn handle(&mut self, input: Input, now: Seconds) {
        match input {
            // A stream's blocks leave the spool by design.
            Input::Event(event @ Event::Withdrawn(..))
                if self.is_whole && !(self.is_origin && self.spec.plan.spooled) =>
            {
                self.notify(Notice::Damaged);
                self.transfer.handle(event, now);
            }
            Input::Event(event) => self.transfer.handle(event, now),
            Input::Incoming(incoming) => self.accept(*incoming, now),
            Input::Page { link, index, page } => self.accept_page(link, index, *page, now),
            Input::DiskFailed(error) => self.notify(Notice::Failed(error)),
        }
    }

    fn accept(&mut self, Incoming { open, channel }: Incoming, now: Seconds) {
        let (id, side) = match open.dialler {
            Dialler::Leecher { key, proof, spare } => {
                let node =
                    strew_transport::is_proven(&key, &channel.connection.quic, &proof).then(|| key.node());
                (
                    node.and_then(|node| self.transfer.accept_leecher(node, open.share, spare, now)),
                    Side::Source,
                )
            }
            Dialler::Origin { proof } => {
                let is_origin =
                    strew_transport::is_proven(&self.spec.origin, &channel.connection.quic, &proof);
                (is_origin.then(|| self.transfer.accept_origin(open.share, now)), Side::Leecher)
            }
            Dialler::Lane => {
                let link = self.links.values().find(|link| link.token == open.token);
                return link.map_or((), |link| link.add_lane(channel));
            }
        };
        if let Some(id) = id {
            let link = Link::spawn(
                id,
                side,
                open.token,
                self.content.clone(),
                self.gauges(open.crosses_zones),
                self.inputs.clone(),
                async { Some((channel, None)) },
            );
            self.links.insert(id, link);
        }
    }

    fn accept_page(&mut self, link: LinkId, index: u32, page: SignedPage, now: Seconds) {
        let mut manifest = self.content.manifest();
        if index as usize != manifest.page_ends().len() {
            return;
        }
        let first = manifest.blocks();
        let event = match manifest.accept(page) {
            Ok(()) => {
                self.reuse.iter().for_each(|(pages, _)| drop(pages.send(first..manifest.blocks())));
                Event::Page { blocks: manifest.blocks(), sealed: manifest.seal().is_some() }
            }
            Err(PageError::Refused(why)) => return self.notify(Notice::Refused(why)),
            Err(PageError::Forged) => {
                warn!("page {index} of broadcast {} is not signed by its origin", self.spec.broadcast);
                Event::Corrupt(link)
            }
        };
        self.transfer.handle(event, now);
    }

    fn perform(&mut self, action: Action) {
        let send = |id: LinkId, message| (id, self.links.get(&id).is_none_or(|link| link.send(message)));
        let (id, keeps_up) = match action {
            Action::ToSource(id, message) => send(id, Outgoing::ToSource(LeecherFrame::Message(message))),
            Action::ToLeecher(id, message) => send(id, Outgoing::ToLeecher(message)),
            Action::SendPages { link, first, count } => send(link, Outgoing::Pages { first, count }),
            Action::Upload(id, block) => (id, self.links.get(&id).is_none_or(|link| link.upload(block))),
            Action::Dial { link, contact, spare } => return self.dial(link, contact, spare),
            Action::Close(id) => return drop(self.links.remove(&id)),
            Action::Release(block) => return self.content.release(block),
            Action::Complain(complaint) => return self.notify(Notice::Complain(complaint)),
            Action::Measured(measurement) => return self.notify(Notice::Measured(measurement)),
            Action::Complete => return self.finish(),
        };
        if !keeps_up {
            self.transfer.handle(Event::Closed(id), self.clock.now());
        }
    }

    fn dial(&mut self, id: LinkId, Contact { address, share, crosses_zones, .. }: Contact, spare: bool) {
        let Host { signer, connections, .. } = self.host.clone();
        let (broadcast, is_origin) = (self.spec.broadcast, self.is_origin);
        let token = u64::from_le_bytes(signing::random());
        let connect = async move {
            let channel = connections.open((address, 0)).await?;
            let (key, proof) = (signer.public(), strew_transport::prove(&signer, &channel.connection.quic));
            let dialler =
                if is_origin { Dialler::Origin { proof } } else { Dialler::Leecher { key, proof, spare } };
            Some((channel, Some((Open { broadcast, share, token, crosses_zones, dialler }, connections))))
        };
        let side = if is_origin { Side::Source } else { Side::Leecher };
        self.links.insert(
            id,
            Link::spawn(
                id,
                side,
                token,
                self.content.clone(),
                self.gauges(crosses_zones),
                self.inputs.clone(),
                connect,
            ),
        );
    }

    fn gauges(&self, crosses_zones: bool) -> Gauges {
        Gauges {
            limits: self.host.limits.clone(),
            meter: self.host.connections.meters.for_link(crosses_zones),
        }
    }

    fn finish(&mut self) {
        (self.is_whole, self.reuse) = (true, None);
        self.notify(Notice::Complete(self.content.summary(self.transfer.idle_seconds())));
    }

    fn report(&mut self) {
        if self.is_origin || self.transfer.leecher_count() > 0 {
            self.leeched_at = self.clock.now();
        }
        if !self.is_whole {
            let planned = self
                .spec
                .plan
                .size
                .map_or(0, |size| self.spec.plan.block_size.count(size).min(BLOCKS_MAX.into()));
            let blocks = self.content.manifest().blocks().max(planned as u32);
            let map = BlockMap::new(blocks, |block| self.transfer.held().contains(block));
            self.notify(Notice::Progress(self.content.summary(self.transfer.idle_seconds()), map));
        } else if self.clock.now() - self.leeched_at > LINGER {
            self.notify(Notice::Idle);
        }
    }

    fn notify(&self, notice: Notice) {
        let _ = self.host.notices.send((self.spec.broadcast, notice));
    }
}
