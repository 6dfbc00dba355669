//! The built-in tabs of the web UI.

mod apps;
mod broadcasts;
mod cluster;
mod filter;
mod history;
mod logs;
mod metrics;
mod mirror;
mod parts;
mod process;
mod status;
mod table;
mod workers;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use strew_deploy::{
    messages::{Answer, Ask, ToMaster},
    runner::Board,
};
use strew_peer::daemon::Monitor;
use strew_protocol::{Seconds, frame, name::Name};
use strew_tracker::{Tracker, daemon::Handle};
use strew_ui::{Problem, Request, Ui, server};

use self::parts::Silent;
pub use self::{logs::OwnLog, metrics::probes, mirror::objects_json, process::Setting};

/// The daemon that a UI shows.
#[derive(Clone)]
pub struct Subject {
    pub title: String,
    pub tracker: Option<Leader>,
    master: Option<Leader>,
    peer: Option<Monitor>,
    board: Option<Arc<Mutex<Board>>>,
}

/// A tracker or a master in this process.
#[derive(Clone)]
pub struct Leader(Handle);

impl Subject {
    pub fn tracker(handle: Handle, is_master: bool) -> Self {
        let (title, leader) = (if is_master { "master" } else { "tracker" }.into(), Leader(handle));
        Self {
            title,
            master: is_master.then(|| leader.clone()),
            tracker: Some(leader),
            peer: None,
            board: None,
        }
    }

    pub fn peer(name: &Name, monitor: Monitor, board: Option<Arc<Mutex<Board>>>) -> Self {
        let title = format!("{} {name}", if board.is_some() { "worker" } else { "peer" });
        Self { title, tracker: None, master: None, peer: Some(monitor), board }
    }
}

impl Leader {
    async fn look<T: Send + 'static>(
        &self,
        look: impl FnOnce(&Tracker, Seconds) -> T + Send + 'static,
    ) -> Result<T, Problem> {
        self.0.look(look).await.map_err(unavailable)
    }

    /// The nodes that are out of touch.
    async fn silent_nodes(&self) -> Result<BTreeMap<Name, Silent>, Problem> {
        let (silences, now) = self.look(|tracker, now| (tracker.silences(), now)).await?;
        Ok(silences.into_iter().map(|(name, silence)| (name, Silent::new(silence, now))).collect())
    }

    async fn ask(&self, ask: Ask) -> Result<Answer, Problem> {
        let bytes = self.0.ask(frame::encode(&ToMaster::Command(ask))).await.map_err(unavailable)?;
        match frame::decode(&bytes).map_err(|_| unexpected())? {
            Answer::Refused(why) => Err(Problem::not_found(why)),
            answer => Ok(answer),
        }
    }
}

fn unavailable(why: impl ToString) -> Problem {
    Problem::unavailable(why.to_string())
}

fn unexpected() -> Problem {
    Problem::unavailable("The master has no answer to that now.")
}

/// Gives each request its own clone of `state`.
fn with<S: Clone, F>(state: &S, load: fn(S, Request) -> F) -> impl Fn(Request) -> F + use<S, F> {
    let state = state.clone();
    move |request| load(state.clone(), request)
}

pub fn attach(ui: &Ui, subject: &Subject, settings: Vec<Setting>, log: OwnLog) {
    let mut tabs = Vec::new();
    tabs.extend(subject.tracker.iter().flat_map(|leader| {
        let newer = [mirror::tab(leader), history::tab(leader)].map(server::giving_way);
        [broadcasts::tab(leader), cluster::peers(leader), cluster::storage(leader)].into_iter().chain(newer)
    }));
    tabs.extend(subject.master.iter().map(workers::tab));
    tabs.extend(subject.master.iter().flat_map(apps::tabs));
    tabs.extend(subject.peer.iter().map(|monitor| status::tab(monitor, &subject.board)));
    tabs.extend([logs::tab(subject, log), process::environment(settings), process::threads()]);
    tabs.into_iter().for_each(|tab| ui.attach(tab).expect("the built-in tabs have names of their own"));
}
