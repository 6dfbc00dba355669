//! The talk with one host, until it has joined the tracker.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use strew_peer::origin;
use strew_protocol::{hash::Id, name::Name};
use tokio::sync::OnceCell;

use super::Config;
use crate::{
    launch::Line,
    messages::{FromGuest, Job, Route, ToGuest},
    network,
    probe::Echo,
};

/// What all hosts are prepared with.
pub struct Briefing {
    pub config: Config,
    pub job: Job,
    /// On this machine.
    pub tracker: SocketAddr,
    pub source_id: OnceCell<Id>,
}

#[derive(Default)]
pub struct Host {
    pub line: Option<Line>,
    /// What it has last said, or why it has failed. `None` while it is being prepared.
    pub state: Option<FromGuest>,
}

impl Briefing {
    /// The source is read for this only if some host has something at the dest that may be the same.
    pub async fn source_id(&self) -> Result<Option<Id>> {
        let Some((path, options)) = self.config.source.clone() else { return Ok(None) };
        let hash =
            async || anyhow::Ok(tokio::task::spawn_blocking(move || origin::id_of(&path, &options)).await??);
        Ok(Some(*self.source_id.get_or_try_init(hash).await?))
    }

    pub fn direct_route(&self) -> Result<Route> {
        let Config { advertise, network, relay, .. } = &self.config;
        let hosts = match (advertise, network) {
            _ if *relay => Vec::new(),
            (Some((host, _)), _) => vec![host.clone()],
            (None, Some(network)) => Vec::from_iter(network.own_address().map(|address| address.to_string())),
            (None, None) => Vec::from_iter(network::own_addresses().iter().map(ToString::to_string)),
        };
        // Whoever names a port may have opened only that one.
        let is_probed = advertise.as_ref().is_none_or(|(_, port)| *port == 0);
        Ok(Route {
            tries_caller: !relay && advertise.is_none() && network.is_none(),
            hosts,
            port: self.tracker.port(),
            echo: is_probed.then(Echo::start).transpose().context("cannot open a socket")?,
            is_relayed: false,
        })
    }
}

impl Host {
    pub async fn prepare(&mut self, name: &Name, briefing: &Briefing, route: &Route) -> Result<FromGuest> {
        let line = self.line.insert(briefing.config.launcher.start_guest(name, &briefing.job).await?);
        line.send(ToGuest::Job(briefing.job.clone()));
        loop {
            match line.receive().await? {
                FromGuest::Occupied => line.send(ToGuest::Id(briefing.source_id().await?)),
                FromGuest::Ready => return self.join(route).await,
                answer => return Ok(answer),
            }
        }
    }

    pub async fn join(&mut self, route: &Route) -> Result<FromGuest> {
        let line = self.line.as_mut().expect("the guest has been started");
        line.send(ToGuest::Join(route.clone()));
        line.receive().await
    }

    pub fn settle(&mut self, result: Result<FromGuest>) {
        self.state = Some(result.unwrap_or_else(|error| FromGuest::Failed(format!("{error:#}"))));
    }

    pub fn is_stranded(&self) -> bool {
        matches!(self.state, Some(FromGuest::Unreachable { .. }))
    }
}
