//! The task that drives one [`Exchange`]: it turns its outputs into I/O, and I/O into its inputs.

use std::{collections::HashMap, sync::Arc};

use strew_protocol::{
    Seconds,
    control::Contact,
    link::{Dialler, LeecherFrame, Open, ToSource},
    signing::{self, Signer},
    spec::Block,
};
use strew_transport::{Clock, is_proven, prove};
use tokio::{
    runtime,
    sync::{mpsc, watch},
    task::{AbortHandle, JoinSet},
    time,
};

use super::{
    Connections, Incoming, Limits,
    link::{Link, LinkSetup, Outgoing, Side},
    reuse::{self, OpenReuse},
};
use crate::{
    content::{Content, Exchange, Input, Notice, Output, Role, Selection},
    transfer::{Action, Event, LinkId},
};

/// Inputs from links that wait for the driver. When it is full, QUIC holds the other ends back.
const INPUTS_MAX: usize = 1024;

/// What all of a process's transfers share.
#[derive(Clone)]
pub struct Host {
    pub signer: Arc<Signer>,
    pub connections: Connections,
    pub limits: Limits,
}

pub struct Start {
    pub content: Arc<Content>,
    pub role: Role,
    /// For a leecher that reuses.
    pub reuse: Option<OpenReuse>,
    /// Its blocking threads are those of the content's disk.
    pub disk: runtime::Handle,
    /// It must not block. A transfer gives only a few notices each second.
    pub notify: Box<dyn Fn(Notice) + Send>,
}

/// Dropping it ends the transfer.
pub struct Handle {
    pub content: Arc<Content>,
    /// It changes when more of an object has been checked.
    pub checks: watch::Receiver<()>,
    /// It is unbounded, so that the owner never waits. The driver waits for nothing, and so keeps it short.
    commands: mpsc::UnboundedSender<Command>,
    task: AbortHandle,
}

enum Command {
    Input(Input),
    Accept(Vec<Incoming>),
}

struct Driver {
    host: Host,
    content: Arc<Content>,
    exchange: Exchange,
    is_origin: bool,
    links: HashMap<LinkId, Link>,
    /// Where new pages go to be looked for on this node, and the task that looks.
    reuse: Option<(mpsc::UnboundedSender<Vec<Block>>, JoinSet<()>)>,
    inputs: mpsc::Sender<Input>,
    disk: runtime::Handle,
    notify: Box<dyn Fn(Notice) + Send>,
    checks: watch::Sender<()>,
    clock: Clock,
}

impl Handle {
    pub fn spawn(host: Host, Start { content, role, reuse, disk, notify }: Start) -> Self {
        let clock = Clock::start();
        let (inputs_tx, inputs_rx) = mpsc::channel(INPUTS_MAX);
        let (commands_tx, commands_rx) = mpsc::unbounded_channel();
        let (checks_tx, checks_rx) = watch::channel(());
        let reuse = reuse.map(|open| {
            let (pages_tx, pages_rx) = mpsc::unbounded_channel();
            let mut task = JoinSet::new();
            task.spawn(reuse::run(content.clone(), open, disk.clone(), pages_rx, inputs_tx.clone()));
            (pages_tx, task)
        });
        let max_rate = content.spec.plan.max_rate;
        let driver = Driver {
            host: Host { limits: host.limits.and(max_rate), ..host },
            content: content.clone(),
            exchange: Exchange::new(content.clone(), role, clock.now()),
            is_origin: role == Role::Origin,
            links: HashMap::new(),
            reuse,
            inputs: inputs_tx,
            disk,
            notify,
            checks: checks_tx,
            clock,
        };
        let task = tokio::spawn(driver.run(inputs_rx, commands_rx)).abort_handle();
        Self { content, checks: checks_rx, commands: commands_tx, task }
    }

    pub fn send_event(&self, event: Event) {
        let _ = self.commands.send(Command::Input(Input::Event(event)));
    }

    pub fn select(&self, selection: Selection) {
        let _ = self.commands.send(Command::Input(Input::Select(selection)));
    }

    /// For a task that feeds the transfer.
    pub fn inlet(&self) -> impl Fn(Input) + Send + use<> {
        let commands = self.commands.clone();
        move |input| {
            let _ = commands.send(Command::Input(input));
        }
    }

    pub fn accept(&self, links: Vec<Incoming>) {
        let _ = self.commands.send(Command::Accept(links));
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.task.abort();
        self.content.close();
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if std::thread::panicking() {
            (self.notify)(Notice::WriteFailed(super::PANIC.into()));
        }
    }
}

impl Driver {
    async fn run(
        mut self,
        mut inputs: mpsc::Receiver<Input>,
        mut commands: mpsc::UnboundedReceiver<Command>,
    ) {
        let mut batch = Vec::new();
        let mut wake_at = self.exchange.next_wake();
        let mut timer = std::pin::pin!(time::sleep_until(self.clock.instant(wake_at)));
        loop {
            tokio::select! {
                _ = inputs.recv_many(&mut batch, INPUTS_MAX) => {
                    let now = self.clock.now();
                    for input in batch.drain(..) {
                        self.exchange.handle(input, now);
                    }
                }
                Some(command) = commands.recv() => self.handle_command(command),
                () = &mut timer => {
                    // A timer may fire a rounding error early.
                    let now = self.clock.now();
                    self.exchange.tick(if wake_at - now < 1e-3 { now.max(wake_at) } else { now });
                    wake_at = Seconds::NAN;
                }
            }
            let now = self.clock.now();
            while let Some(output) = self.exchange.poll_output(now) {
                self.perform(output, now);
            }
            if wake_at != self.exchange.next_wake() {
                wake_at = self.exchange.next_wake();
                timer.as_mut().reset(self.clock.instant(wake_at));
            }
        }
    }

    fn handle_command(&mut self, command: Command) {
        match command {
            Command::Input(input) => self.exchange.handle(input, self.clock.now()),
            Command::Accept(links) => {
                self.exchange.note_links_offered();
                for incoming in links {
                    self.accept(incoming);
                }
            }
        }
    }

    fn accept(&mut self, Incoming { open, channel }: Incoming) {
        let now = self.clock.now();
        let connection = &channel.connection.quic;
        let (id, side) = match open.dialler {
            Dialler::Leecher { key, proof, spare } if is_proven(&key, connection, &proof) => {
                (self.exchange.accept_leecher(key.node(), open.share, spare, now), Side::Source)
            }
            Dialler::Origin { proof } if is_proven(&self.content.spec.origin, connection, &proof) => {
                (Some(self.exchange.accept_origin(open.share, now)), Side::Leecher)
            }
            Dialler::Lane => {
                if let Some(link) = self.links.values().find(|link| link.token == open.token) {
                    link.add_lane(channel);
                }
                return;
            }
            _ => return,
        };
        if let Some(id) = id {
            let setup = self.link_setup(id, side, open.token, open.crosses_zones);
            self.links.insert(id, Link::spawn(setup, async { Some((channel, None)) }));
        }
    }

    fn perform(&mut self, output: Output, now: Seconds) {
        match output {
            Output::Link(action) => self.perform_on_link(action, now),
            Output::AskAgain(id, block, request) => {
                if self.links.get(&id).is_some_and(|link| !link.request(block, Some(request))) {
                    self.exchange.handle(Input::Event(Event::Closed(id)), now);
                }
            }
            Output::LookFor(blocks) => {
                if let Some((pages, _)) = &self.reuse {
                    let _ = pages.send(blocks);
                }
            }
            Output::CheckDigest { end } => {
                let content = self.content.clone();
                let inputs = self.inputs.clone();
                let checks = self.checks.clone();
                self.disk.spawn_blocking(move || {
                    let input = content.check_digest(end);
                    checks.send_replace(());
                    let _ = inputs.blocking_send(input);
                });
            }
            Output::Notice(notice) => {
                if let Notice::Complete { .. } = notice {
                    self.reuse = None;
                }
                (self.notify)(notice);
            }
        }
    }

    fn perform_on_link(&mut self, action: Action, now: Seconds) {
        let send = |id: LinkId, message| (id, self.links.get(&id).is_none_or(|link| link.send(message)));
        let (id, keeps_up) = match action {
            Action::ToSource(id, ToSource::Request(block)) => {
                (id, self.links.get(&id).is_none_or(|link| link.request(block, None)))
            }
            Action::ToSource(id, message) => send(id, Outgoing::ToSource(LeecherFrame::Message(message))),
            Action::SendTimes { link, first } => {
                let mut pages = first..self.content.manifest().page_ends().len() as u32;
                (link, pages.all(|index| send(link, Outgoing::Times(index)).1))
            }
            Action::ToLeecher(id, message) => send(id, Outgoing::ToLeecher(message)),
            Action::SendPages { link, first, count } => send(link, Outgoing::Pages { first, count }),
            Action::Upload(id, block) => (id, self.links.get(&id).is_none_or(|link| link.upload(block, now))),
            Action::Dial { link, contact, spare } => return self.dial(link, contact, spare),
            Action::Close(id) => {
                self.links.remove(&id);
                return;
            }
            action => unreachable!("the exchange itself performs {action:?}"),
        };
        if !keeps_up {
            self.exchange.handle(Input::Event(Event::Closed(id)), now);
        }
    }

    fn dial(&mut self, id: LinkId, Contact { address, share, crosses_zones, .. }: Contact, spare: bool) {
        let Host { signer, connections, .. } = self.host.clone();
        let broadcast = self.content.spec.broadcast;
        let is_origin = self.is_origin;
        let token = u64::from_le_bytes(signing::random());
        let connect = async move {
            let channel = connections.open((address, 0)).await?;
            let proof = prove(&signer, &channel.connection.quic);
            let dialler = match is_origin {
                true => Dialler::Origin { proof },
                false => Dialler::Leecher { key: signer.public(), proof, spare },
            };
            Some((channel, Some(Open { broadcast, share, token, crosses_zones, dialler })))
        };
        let side = if is_origin { Side::Source } else { Side::Leecher };
        self.links.insert(id, Link::spawn(self.link_setup(id, side, token, crosses_zones), connect));
    }

    fn link_setup(&self, id: LinkId, side: Side, token: u64, crosses_zones: bool) -> LinkSetup {
        LinkSetup {
            id,
            side,
            token,
            content: self.content.clone(),
            disk: self.disk.clone(),
            limits: self.host.limits.clone(),
            meter: self.host.connections.meters.for_link(crosses_zones),
            inputs: self.inputs.clone(),
            connections: self.host.connections.clone(),
        }
    }
}
