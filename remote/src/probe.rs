//! Finds an address of the sender, or of the relay, at which UDP works both ways.
//!
//! A guest dials the tracker, but the origin dials the guests. So a probe is answered from another port, which a NAT or
//! a firewall that lets only answers in would not let through. Nothing rests on the answer but the choice of a way.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use strew_protocol::signing;
use tokio::{
    net::lookup_host,
    time::{self, timeout},
};

use crate::network::{bind, bind_any};

/// A host that has no answer by then is relayed, which works in any case.
const TIMEOUT: Duration = Duration::from_secs(3);
/// The likeliest address has this long to itself, and all are then tried at this pace.
const INTERVAL: Duration = Duration::from_millis(250);
/// A probe is the secret, and the position of the address that it is sent to.
const SECRET_BYTES: usize = 16;

/// Where probes are answered.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Echo {
    port: u16,
    secret: [u8; SECRET_BYTES],
}

impl Echo {
    /// It answers for as long as the process runs.
    pub fn start() -> io::Result<Self> {
        let listener = bind_any()?;
        let answerer = bind_any()?;
        let echo = Self { port: listener.local_addr()?.port(), secret: signing::random() };
        tokio::spawn(async move {
            let mut probe = [0; SECRET_BYTES + 1];
            loop {
                if let Ok((len, from)) = listener.recv_from(&mut probe).await
                    && len == probe.len()
                    && probe.starts_with(&echo.secret)
                {
                    let _ = answerer.send_to(&probe, from).await;
                }
            }
        });
        Ok(echo)
    }
}

/// The first of these hosts that answers a probe from the address `own`. Without an echo, the first that has an address.
pub async fn find(hosts: &[String], echo: Option<Echo>, own: Option<IpAddr>) -> Option<IpAddr> {
    let mut addresses = Vec::new();
    for host in hosts {
        addresses
            .extend(lookup_host((host.as_str(), 0)).await.into_iter().flatten().map(|address| address.ip()));
    }
    let first = addresses.first()?;
    let Some(Echo { port, secret }) = echo else { return Some(*first) };
    let socket = own.map_or_else(bind_any, |own| bind((own, 0).into())).ok()?;
    let ask = async {
        let mut tried = &addresses[..1];
        loop {
            for (position, &address) in (0..=u8::MAX).zip(std::mem::replace(&mut tried, &addresses)) {
                let _ = socket
                    .send_to(&[&secret[..], &[position]].concat(), SocketAddr::new(address, port))
                    .await;
            }
            time::sleep(INTERVAL).await;
        }
    };
    let listen = async {
        let mut answer = [0; SECRET_BYTES + 1];
        loop {
            if socket.recv_from(&mut answer).await.is_ok()
                && answer.starts_with(&secret)
                && let Some(address) = addresses.get(usize::from(answer[SECRET_BYTES]))
            {
                return *address;
            }
        }
    };
    tokio::select! {
        () = ask => None,
        found = timeout(TIMEOUT, listen) => found.ok(),
    }
}
