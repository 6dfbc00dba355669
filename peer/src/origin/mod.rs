//! `send`: drives a [`Sender`] and its transfer over QUIC, and reads the input for them.

mod input;
mod known_files;
mod reader;
mod walk;

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use strew_protocol::{
    Invalid,
    control::{Change, Order, Register, Report},
    invalid,
    keys::Role,
    manifest::Manifest,
    name::Name,
    signing::{self, Signer},
    spec::{BroadcastId, Plan, Spec},
};
use strew_transport::{
    Clock,
    endpoint::Endpoint,
    keys::Key,
    prove, quic,
    session::{ReconnectingSession, SessionError, SessionEvent, Trackers},
};
use tokio::{runtime, sync::mpsc, time};
use tracing::warn;

use self::reader::ReadResult;
pub use self::{
    input::Input,
    known_files::{FileTag, KnownFiles},
    walk::{WalkOptions, id_of},
};
use crate::{
    blocks::Allowance,
    content::{self, Content, Notice},
    ingest::{Sender, SenderAction, SenderError},
    links::{Connections, Handle, Host, LANES_MAX, Limits, Start, Tcp},
};
pub use crate::{ingest::State, links::Detours};

const TICK: Duration = Duration::from_millis(100);
/// Without the tracker's answer, the origin's lease ends the broadcast.
const UNREGISTER_TIMEOUT: Duration = Duration::from_secs(1);
/// To all the targets that offer them.
const TCP_LANES_MAX: usize = 64;
/// A thread of a pipeline that is the limit still waits now and then.
const BUSY_SHARE_MIN: f64 = 0.5;

pub struct Config {
    pub key: Key,
    pub trackers: Trackers,
    pub zone: Option<Name>,
    pub change: Change,
    pub plan: Plan,
    /// How long a target may get nowhere, if the user has said so.
    pub stall_timeout: Option<Duration>,
    pub message: Option<String>,
}

struct Origin {
    config: Config,
    input: Arc<Input>,
    sender: Sender,
    host: Host,
    clock: Clock,
    tracker: ReconnectingSession,
    connection: Option<quic::Connection>,
    /// Once the broadcast is registered.
    transfer: Option<Handle>,
    blocks: Option<mpsc::UnboundedReceiver<ReadResult>>,
    notices: mpsc::UnboundedSender<Notice>,
}

/// Returns when every target has the content, has failed or is down, or when `stop` ends.
pub async fn send(
    config: Config,
    input: Input,
    show: impl FnMut(&State),
    stop: impl Future<Output = ()>,
) -> Result<State, Invalid> {
    send_by(Detours::new(), config, input, show, stop).await
}

/// As [`send`], where some targets are reached by detours.
pub async fn send_by(
    detours: Detours,
    config: Config,
    input: Input,
    show: impl FnMut(&State),
    stop: impl Future<Output = ()>,
) -> Result<State, Invalid> {
    config.key.require(&[Role::Admin, Role::Publisher], "send")?;
    let endpoint = Endpoint::client(&config.key)?;
    let (notices_tx, notices_rx) = mpsc::unbounded_channel();
    let clock = Clock::start();
    let mut connections =
        Connections::new(endpoint.clone(), Some(Tcp::dialling(endpoint.clone(), TCP_LANES_MAX)));
    connections.detours = detours.into();
    let mut origin = Origin {
        sender: Sender::new(input.kind(), clock.now()),
        input: Arc::new(input),
        host: Host {
            signer: Arc::new(Signer::from_seed(&signing::random())),
            connections,
            limits: Limits::default(),
        },
        clock,
        tracker: ReconnectingSession::new(endpoint.clone(), config.trackers.clone()),
        config,
        connection: None,
        transfer: None,
        blocks: None,
        notices: notices_tx,
    };
    let result = tokio::select! {
        result = origin.run(notices_rx, show) => result,
        () = stop => Ok(()),
    };
    origin.measure();
    origin.sender.state.would_gain_by_tcp = origin.host.connections.meters.could_use_tcp()
        && busy_share(origin.sender.state.seconds) > BUSY_SHARE_MIN;
    if origin.transfer.is_some() && origin.sender.state.cancellation.is_none() {
        let _ = time::timeout(UNREGISTER_TIMEOUT, origin.unregister()).await;
    }
    endpoint.close().await;
    result.map(|()| origin.sender.state)
}

/// How busy the threads that one link can use have been. A send of less than a second says too little.
fn busy_share(seconds: f64) -> f64 {
    let metrics = runtime::Handle::current().metrics();
    let busy: Duration =
        (0..metrics.num_workers()).map(|worker| metrics.worker_total_busy_duration(worker)).sum();
    busy.as_secs_f64() / seconds.max(1.0) / metrics.num_workers().min(LANES_MAX) as f64
}

impl From<SenderError> for Invalid {
    fn from(error: SenderError) -> Self {
        Self(error.to_string())
    }
}

impl Origin {
    async fn run(
        &mut self,
        mut notices: mpsc::UnboundedReceiver<Notice>,
        mut show: impl FnMut(&State),
    ) -> Result<(), Invalid> {
        let mut ticks = time::interval(TICK);
        ticks.set_missed_tick_behavior(time::MissedTickBehavior::Delay);
        loop {
            let page_due = self.sender.page_due();
            let next_block = async { self.blocks.as_mut()?.recv().await };
            tokio::select! {
                event = self.tracker.next() => self.handle_session_event(event)?,
                Some(block) = next_block, if self.sender.takes_blocks() => self.add_pages(Some(block))?,
                () = time::sleep_until(self.clock.instant(page_due.unwrap_or(0.0))), if page_due.is_some() => {
                    self.add_pages(None)?;
                }
                Some(notice) = notices.recv() => self.handle_notice(notice)?,
                _ = ticks.tick() => {
                    self.measure();
                    show(&self.sender.state);
                }
            }
            while let Some(action) = self.sender.poll_action() {
                match action {
                    SenderAction::Register => self.introduce(None)?,
                    SenderAction::Resume(broadcast) => self.introduce(Some(broadcast))?,
                    SenderAction::Report(report) => self.tracker.send(&report),
                    SenderAction::Begin(spec) => self.begin(spec),
                    SenderAction::Transfer(event) => {
                        if let Some(transfer) = &self.transfer {
                            transfer.send_event(event);
                        }
                    }
                    SenderAction::Warn(text) => warn!("{text}"),
                    SenderAction::Finish => return Ok(()),
                }
            }
        }
    }

    fn handle_session_event(&mut self, event: SessionEvent) -> Result<(), Invalid> {
        match event {
            SessionEvent::Connected(connection) => {
                self.connection = Some(connection);
                self.tracker.set_stall_timeout(self.config.stall_timeout)?;
                self.sender.handle_connected();
            }
            SessionEvent::Order(order) => self.sender.handle_order(order, self.clock.now())?,
            SessionEvent::Lost(SessionError::Lost(why)) => self.sender.handle_lost(why, self.clock.now())?,
            SessionEvent::Lost(error) => invalid!("{error}"),
        }
        Ok(())
    }

    fn handle_notice(&mut self, notice: Notice) -> Result<(), Invalid> {
        match (notice, &self.transfer) {
            (Notice::Complain(complaint), Some(transfer)) => {
                self.tracker
                    .send(&Report::Complain { broadcast: transfer.content.spec.broadcast, complaint });
            }
            // Once there is a version, the peers can do without us.
            (Notice::Damaged, _) if self.sender.state.version.is_none() => {
                return Err(self.input.changed(&[]));
            }
            (Notice::WriteFailed(why), _) => invalid!("{why}"),
            _ => {}
        }
        Ok(())
    }

    fn introduce(&mut self, resumed: Option<BroadcastId>) -> Result<(), Invalid> {
        let Some(connection) = &self.connection else { return Ok(()) };
        let key = self.host.signer.public();
        let proof = prove(&self.host.signer, connection);
        let Config { zone, plan, change, message, .. } = &self.config;
        self.tracker.ask(&Report::Annotate(self.input.annotation(message.clone())))?;
        self.tracker.ask(&match resumed {
            Some(broadcast) => Report::Resume { broadcast, key, proof },
            None => Report::Register(
                Register { key, proof, zone: zone.clone(), plan: *plan, change: change.clone() }.into(),
            ),
        })
    }

    fn begin(&mut self, spec: Spec) {
        // The input is cut by our own plan, whatever the tracker has made of it.
        let spec = Spec { plan: self.config.plan, ..spec };
        let allowance = Allowance::full(spec.plan.block_size);
        let content = Content::new(Manifest::new(spec), self.input.files(), allowance);
        content.set_bases(self.input.bases());
        self.blocks = Some(reader::start(&self.input, &content));
        let notices = self.notices.clone();
        let start = Start {
            content,
            role: content::Role::Origin,
            reuse: None,
            disk: runtime::Handle::current(),
            notify: Box::new(move |notice| {
                let _ = notices.send(notice);
            }),
        };
        self.transfer = Some(Handle::spawn(self.host.clone(), start));
    }

    fn add_pages(&mut self, block: Option<ReadResult>) -> Result<(), Invalid> {
        let transfer = self.transfer.as_ref().expect("blocks are read for a transfer");
        self.sender.limit_pages(transfer.content.page_blocks_max());
        let mut manifest = transfer.content.manifest();
        Ok(self.sender.handle_hashed(
            block.transpose()?,
            &mut manifest,
            &self.host.signer,
            self.clock.now(),
        )?)
    }

    fn measure(&mut self) {
        self.sender.tick(self.clock.now());
        if let Some(Handle { content, .. }) = &self.transfer {
            self.sender.state.is_spool_full = content.is_spool_full();
            if self.input.bases().is_empty() {
                self.sender.state.saving = content.saving();
            }
            self.sender.state.sent_bytes = content.sent_bytes.load(Relaxed);
        }
    }

    async fn unregister(&mut self) {
        self.tracker.send(&Report::Unregister);
        while !matches!(
            self.tracker.next().await,
            SessionEvent::Order(Order::Unregistered) | SessionEvent::Lost(_) | SessionEvent::Connected(_)
        ) {}
    }
}
