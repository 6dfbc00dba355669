//! A guest's standard input and output.

use std::{
    io::{self, BufRead, Write},
    thread,
};

use strew_protocol::{
    hash::Id,
    name::{self, Name},
};
use tokio::sync::{mpsc, oneshot};

use crate::messages::{Envelope, FromGuest, HEARTBEAT, Job, MARK, ToGuest};

/// The sender waits for an answer to most orders.
const ORDERS_MAX: usize = 4;

pub struct Inbox(mpsc::Receiver<(Name, ToGuest)>);

impl Inbox {
    /// A guest without a name is the only reader of its input. The future ends when the guest is to leave.
    pub fn open(own: Option<Name>) -> (Self, impl Future<Output = ()>) {
        let (orders_tx, orders_rx) = mpsc::channel(ORDERS_MAX);
        let (open_tx, open_rx) = oneshot::channel::<()>();
        thread::spawn(move || {
            // Under Slurm, a copy of strew that is meant for other nodes may come first.
            let lines = io::stdin().lock().split(b'\n').map_while(Result::ok);
            for Envelope { to, order } in lines.filter_map(|line| serde_json::from_slice(&line).ok()) {
                let mut names = name::expand_list(&to).unwrap_or_default().into_iter();
                let Some(name) = names.find(|name| own.as_ref().is_none_or(|own| own == name)) else {
                    continue;
                };
                if order == ToGuest::Leave || orders_tx.blocking_send((name, order)).is_err() {
                    break;
                }
            }
            drop(open_tx);
        });
        thread::spawn(|| {
            loop {
                thread::sleep(HEARTBEAT);
                say(&FromGuest::Alive);
            }
        });
        (Self(orders_rx), async {
            let _ = open_rx.await;
        })
    }

    /// With the name of this host.
    pub async fn job(&mut self) -> (Name, Job) {
        loop {
            if let (name, ToGuest::Job(job)) = self.addressed().await {
                return (name, job);
            }
        }
    }

    pub async fn id(&mut self) -> Option<Id> {
        if let ToGuest::Id(id) = self.next().await { id } else { None }
    }

    pub async fn next(&mut self) -> ToGuest {
        self.addressed().await.1
    }

    /// After the last order it waits for good, since the guest is being ended.
    async fn addressed(&mut self) -> (Name, ToGuest) {
        match self.0.recv().await {
            Some(order) => order,
            None => std::future::pending().await,
        }
    }
}

/// A sender that has left is no error.
pub fn say(message: &FromGuest) {
    let _ = io::stdout().write_all(format!("{MARK}{}\n", serde_json::json!(message)).as_bytes());
}
