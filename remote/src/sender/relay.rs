//! Chooses a relay for the hosts that cannot reach the sender.

use anyhow::{Context, Result, bail};
use futures_util::future::join_all;
use strew_protocol::name::Name;
use strew_transport::session::PATIENCE;
use tokio::time::timeout;

use super::{
    Guests,
    host::{Briefing, Host},
};
use crate::{
    launch::Process,
    messages::{FromGuest, Route},
    tunnel::Tunnel,
};

/// So many hosts get their turn to be the relay.
const RELAYS_MAX: usize = 3;

pub struct Relay {
    pub host: Name,
    pub tunnel: Tunnel,
    pub child: tokio::process::Child,
}

impl Guests {
    /// The hosts that cannot reach this machine meet at one of them.
    pub(super) async fn relay_the_rest(&mut self) {
        let stranded = self.hosts.iter().filter_map(|(name, host)| match host.state {
            Some(FromGuest::Unreachable { process }) => Some((name.clone(), process)),
            _ => None,
        });
        let candidates = Vec::from_iter(stranded.take(RELAYS_MAX));
        let mut cause = String::new();
        for (tried, (name, process)) in (1..).zip(&candidates) {
            cause = match self.relay_through(name, *process, tried == candidates.len()).await {
                Ok(relay) => {
                    self.relay = Some(relay);
                    format!("nor {name}, which passes the content on")
                }
                Err(error) => format!("and {name} cannot pass the content on: {error:#}"),
            };
            if self.relay.is_some() {
                break;
            }
        }
        for host in self.hosts.values_mut().filter(|host| host.is_stranded()) {
            let why = format!("it cannot reach the sender over UDP, {cause}; open UDP between the hosts");
            host.state = Some(FromGuest::Failed(why));
        }
    }

    async fn relay_through(&mut self, name: &Name, process: u32, is_last_try: bool) -> Result<Relay> {
        let Briefing { config, tracker, .. } = &self.briefing;
        let Process { child, input, output, .. } = config.launcher.start_relay(name, process).await?;
        let opening = Tunnel::open(output.reader, input, *tracker, config.network.clone());
        let (tunnel, listening) = timeout(PATIENCE, opening).await.context("it does not answer")??;
        let route = Route {
            tries_caller: false,
            hosts: listening.hosts,
            port: listening.port,
            echo: Some(listening.echo),
            is_relayed: true,
        };
        // A host behind a firewall of its own would still reach itself, so it joins only after another has.
        let (own, others): (Vec<_>, Vec<_>) = self
            .hosts
            .iter_mut()
            .filter(|(_, host)| host.is_stranded())
            .partition(|(other, _)| *other == name);
        let join = async |(_, host): (_, &mut Host)| {
            let result = host.join(&route).await;
            host.settle(result);
            matches!(host.state, Some(FromGuest::Joined { .. }))
        };
        let mut joined = join_all(others.into_iter().map(join)).await;
        if joined.is_empty() || joined.contains(&true) || is_last_try {
            joined.extend(join_all(own.into_iter().map(join)).await);
        }
        if !joined.contains(&true) {
            bail!("no UDP reaches it");
        }
        Ok(Relay { host: name.clone(), tunnel, child })
    }
}
