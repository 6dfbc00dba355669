//! The sender's line to one guest. Under Slurm, many share one process.

use std::time::Duration;

use anyhow::{Result, bail};
use strew_protocol::{
    name::{self, Name},
    printable,
};
use tokio::{
    io::AsyncWriteExt,
    process::ChildStdin,
    sync::mpsc,
    time::{self, timeout},
};

use crate::messages::{Envelope, FromGuest, HEARTBEAT, ToGuest};

const SILENCE_TIMEOUT: Duration = HEARTBEAT.saturating_mul(6);
/// Above all that a guest says in its life, apart from that it is alive.
const ANSWERS_MAX: usize = 16;
/// Equal orders that follow each other this closely are written once, for all their hosts.
const GATHERING_TIME: Duration = Duration::from_millis(10);

/// Each guest gets a handful of orders, so this needs no limit.
pub type Orders = mpsc::UnboundedSender<(Name, ToGuest)>;

pub struct Line {
    name: Name,
    orders: Orders,
    answers: mpsc::Receiver<FromGuest>,
}

/// The end of a line at which the guest's answers go in.
pub struct Answers(mpsc::Sender<FromGuest>);

impl Line {
    pub(super) fn new(name: Name, orders: Orders) -> (Self, Answers) {
        let (answers_tx, answers_rx) = mpsc::channel(ANSWERS_MAX);
        (Self { name, orders, answers: answers_rx }, Answers(answers_tx))
    }

    pub fn send(&self, order: ToGuest) {
        let _ = self.orders.send((self.name.clone(), order));
    }

    /// A guest's failure is an error.
    pub async fn receive(&mut self) -> Result<FromGuest> {
        loop {
            match timeout(SILENCE_TIMEOUT, self.answers.recv()).await {
                Ok(Some(FromGuest::Alive)) => {}
                Ok(Some(FromGuest::Failed(why))) => bail!(printable(why)),
                Ok(Some(FromGuest::Left) | None) => bail!("strew has ended there"),
                Ok(Some(answer)) => return Ok(answer),
                Err(_) => {
                    self.give_up();
                    bail!("the host has stopped answering");
                }
            }
        }
    }

    /// Why the guest has ended, if that is known already.
    pub fn failure(&mut self) -> Option<String> {
        let mut answers = std::iter::from_fn(|| self.answers.try_recv().ok());
        answers
            .find_map(|answer| if let FromGuest::Failed(why) = answer { Some(printable(why)) } else { None })
    }

    /// Nothing more is waited for.
    pub fn give_up(&mut self) {
        self.answers.close();
    }

    /// Returns once the guest has cleaned up.
    pub async fn close(mut self) {
        self.send(ToGuest::Leave);
        while let Ok(Some(answer)) = timeout(SILENCE_TIMEOUT, self.answers.recv()).await
            && answer != FromGuest::Left
        {}
    }
}

impl Answers {
    pub fn add(&self, answer: FromGuest) {
        // Nobody listens during the transfer, so heartbeats must not pile up.
        if answer != FromGuest::Alive || self.0.capacity() == ANSWERS_MAX {
            let _ = self.0.try_send(answer);
        }
    }
}

/// Standard input ends when all lines that share it have been dropped.
pub fn write_orders(mut input: ChildStdin) -> Orders {
    let (orders_tx, mut orders_rx) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        while let Some(first) = orders_rx.recv().await {
            time::sleep(GATHERING_TIME).await;
            let mut orders: Vec<(Name, ToGuest)> = vec![first];
            orders.extend(std::iter::from_fn(|| orders_rx.try_recv().ok()));
            for equal in orders.chunk_by(|a, b| a.1 == b.1) {
                let envelope = Envelope {
                    to: name::fold(equal.iter().map(|(name, _)| name)),
                    order: equal[0].1.clone(),
                };
                // The reader of the answers says why this fails.
                let _ = input.write_all(format!("{}\n", serde_json::json!(envelope)).as_bytes()).await;
            }
        }
    });
    orders_tx
}
