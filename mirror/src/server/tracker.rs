//! A node's questions to the resolver. They outlast a restart or a failover of the tracker.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use strew_peer::daemon::{Plug, PlugEvent};
use strew_protocol::{Seconds, frame};
use strew_transport::Clock;
use tokio::{
    sync::{mpsc, oneshot},
    time,
};

use crate::{
    memory::{self, Action, Key, Memory, Settings},
    messages::{Answer, Numbered, Question, Reply},
    name::{Name, Request},
};

const INBOX: usize = 256;
/// A question is given up after this long.
const REPLY_TIMEOUT: Seconds = 30.0;
const NO_MIRROR: &str =
    "the tracker mirrors nothing; it needs --mirror-hf or --mirror-registry, and strew 0.2 or later";
const STOPPING: &str = "the peer is stopping";

#[derive(Clone)]
pub struct Tracker(mpsc::Sender<Call>);

enum Call {
    Resolve(Name, Request, oneshot::Sender<Arc<Answer>>),
    Ask(Question, oneshot::Sender<Reply>),
}

struct Conversation {
    plug: Plug,
    memory: Memory<oneshot::Sender<Arc<Answer>>>,
    /// The oldest first.
    open: BTreeMap<u64, OpenQuestion>,
    questions_made: u64,
    /// Why the node is not joined to the tracker.
    lost: Option<String>,
    clock: Clock,
}

struct OpenQuestion {
    bytes: Vec<u8>,
    asker: Asker,
    since: Seconds,
}

enum Asker {
    Memory(Key),
    Task(oneshot::Sender<Reply>),
}

impl Tracker {
    pub fn start(plug: Plug) -> Self {
        let (calls_tx, calls_rx) = mpsc::channel(INBOX);
        let conversation = Conversation {
            plug,
            memory: Memory::new(Settings::NODE, []),
            open: BTreeMap::new(),
            questions_made: 0,
            lost: Some("the peer has not joined the tracker yet".into()),
            clock: Clock::start(),
        };
        tokio::spawn(conversation.run(calls_rx));
        Self(calls_tx)
    }

    pub async fn resolve(&self, name: Name, request: Request) -> Arc<Answer> {
        let (answer_tx, answer_rx) = oneshot::channel();
        let _ = self.0.send(Call::Resolve(name, request, answer_tx)).await;
        answer_rx.await.unwrap_or_else(|_| Answer::problem(503, STOPPING).into())
    }

    pub async fn ask(&self, question: Question) -> Reply {
        let (reply_tx, reply_rx) = oneshot::channel();
        let _ = self.0.send(Call::Ask(question, reply_tx)).await;
        reply_rx.await.unwrap_or(Reply::Failed(STOPPING.into()))
    }
}

impl Conversation {
    async fn run(mut self, mut calls: mpsc::Receiver<Call>) {
        let mut ticks = time::interval(Duration::from_secs_f64(memory::TICK_INTERVAL));
        ticks.set_missed_tick_behavior(time::MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                Some(call) = calls.recv() => match call {
                    Call::Resolve(name, request, waiter) => self.memory.handle_question(name, request, waiter, self.clock.now()),
                    Call::Ask(question, waiter) => self.ask(question, Asker::Task(waiter)).await,
                },
                event = self.plug.events.recv() => match event {
                    Some(event) => self.handle_event(event).await,
                    None => return,
                },
                _ = ticks.tick() => self.tick(),
            }
            while let Some(action) = self.memory.poll_action() {
                match action {
                    Action::Ask { key, request, .. } => {
                        self.ask(Question::Resolve(request), Asker::Memory(key)).await
                    }
                    Action::Reply(waiter, answer) => drop(waiter.send(answer)),
                    Action::Save(..) => {}
                }
            }
        }
    }

    async fn ask(&mut self, question: Question, asker: Asker) {
        self.questions_made += 1;
        let bytes = frame::encode(&(self.questions_made, question));
        if self.lost.is_none() {
            let _ = self.plug.reports.send(bytes.clone()).await;
        }
        self.open.insert(self.questions_made, OpenQuestion { bytes, asker, since: self.clock.now() });
    }

    async fn handle_event(&mut self, event: PlugEvent) {
        match event {
            PlugEvent::Joined(_) => {
                self.lost = None;
                for question in self.open.values() {
                    let _ = self.plug.reports.send(question.bytes.clone()).await;
                }
            }
            PlugEvent::Lost(why) => self.lost = Some(why),
            PlugEvent::Message(bytes) if bytes.is_empty() => {
                for question in std::mem::take(&mut self.open).into_values() {
                    self.end(question.asker, Reply::Failed(NO_MIRROR.into()), 501);
                }
            }
            PlugEvent::Message(bytes) => {
                if let Ok((number, reply)) = frame::decode::<Numbered<Reply>>(&bytes)
                    && let Some(question) = self.open.remove(&number)
                {
                    self.end(question.asker, reply, 502);
                }
            }
        }
    }

    fn tick(&mut self) {
        let now = self.clock.now();
        self.memory.tick(now);
        while let Some(oldest) =
            self.open.first_entry().filter(|oldest| now - oldest.get().since >= REPLY_TIMEOUT)
        {
            let asker = oldest.remove().asker;
            let why =
                self.lost.clone().unwrap_or(format!("the tracker has not answered in {REPLY_TIMEOUT} s"));
            self.end(asker, Reply::Failed(why), 504);
        }
    }

    /// A name that gets no answer gets this status.
    fn end(&mut self, asker: Asker, reply: Reply, status: u16) {
        match (asker, reply) {
            (Asker::Task(waiter), reply) => drop(waiter.send(reply)),
            (Asker::Memory(key), Reply::Answer(answer)) => {
                self.memory.handle_answer(key, answer, self.clock.now())
            }
            (Asker::Memory(key), other) => {
                self.memory.handle_answer(
                    key,
                    Answer::problem(status, other.into_failure()).into(),
                    self.clock.now(),
                );
            }
        }
    }
}
