//! Listing versions, switching between them, and removing them.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use strew_protocol::{
    control::{Change, Report, Task},
    dest::Dest,
    name::Name,
};

use crate::{
    Client, Delivery, Error, Pending, catch_panic,
    conversation::{Conversation, Listed},
    node::Node,
    targets::{Targets, check_deliveries},
};

/// One version of a dest, from [`Client::ls`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Version {
    /// Its dest.
    pub dest: String,
    /// Its number at the dest.
    pub number: u64,
    /// The content's id.
    pub id: String,
    /// Its size.
    pub bytes: u64,
    /// When it was sent.
    pub sent: SystemTime,
    /// The holder of the key that has sent it, if that names one.
    pub holder: Option<String>,
    /// What was said with it.
    pub message: Option<String>,
    /// The nodes that have it at the dest.
    pub current: Vec<String>,
    /// The nodes that keep it aside.
    pub kept: Vec<String>,
    /// The nodes that should have it at the dest, and do not.
    pub missing: Vec<String>,
}

/// From [`Client::switch`] or [`Client::switch_to_previous`]. Await it. The options are those of `strew switch`.
#[must_use = "nothing is switched until this is awaited"]
pub struct Switch {
    errand: Errand,
    /// `None` stands for each node's previous one.
    number: Option<u64>,
    force: bool,
    together: bool,
}

/// From [`Client::rm`]. Await it. The options are those of `strew rm`.
#[must_use = "nothing is removed until this is awaited"]
pub struct Remove(Errand);

struct Errand {
    node: Arc<Node>,
    dest: String,
    targets: Targets,
}

impl Client {
    /// Lists the versions of every dest at or under this one, or without one of all. It needs a tracker and a key.
    pub async fn ls(&self, under: Option<&str>) -> Result<Vec<Version>, Error> {
        let under: Option<Dest> = under.map(str::parse).transpose().map_err(Error::usage)?;
        catch_panic(async {
            let mut tracker = Conversation::new(self.node.config.cluster()?).map_err(Error::failed)?;
            let listed = tracker.versions(under.as_ref()).await;
            tracker.close().await;
            Ok(listed.map_err(Error::failed)?.into_iter().map(Version::of).collect())
        })
        .await
    }

    /// Puts the version with this number at its dest, on the nodes that the selector `to` names. It needs a tracker,
    /// and an admin's or a publisher's key.
    pub fn switch(&self, dest: impl Into<String>, number: u64, to: impl Into<String>) -> Switch {
        Switch { number: Some(number), ..self.switch_to_previous(dest, to) }
    }

    /// As [`switch`](Self::switch), to the version that each node had before. A second call undoes the first.
    pub fn switch_to_previous(&self, dest: impl Into<String>, to: impl Into<String>) -> Switch {
        Switch { errand: self.errand(dest.into(), to.into()), number: None, force: false, together: false }
    }

    /// Removes a dest and all of its versions from the nodes that the selector `to` names. It needs a tracker, and an
    /// admin's or a publisher's key.
    pub fn rm(&self, dest: impl Into<String>, to: impl Into<String>) -> Remove {
        Remove(self.errand(dest.into(), to.into()))
    }

    fn errand(&self, dest: String, to: String) -> Errand {
        Errand { node: self.node.clone(), dest, targets: Targets::new(to) }
    }
}

impl Version {
    fn of(Listed { info, note, .. }: Listed) -> Self {
        let texts = |names: &[Name]| names.iter().map(Name::to_string).collect();
        Self {
            dest: info.change.dest.to_string(),
            number: info.number,
            id: info.seal.id.to_string(),
            bytes: info.seal.size,
            sent: SystemTime::UNIX_EPOCH
                .checked_add(Duration::from_secs(info.unix_seconds))
                .unwrap_or(SystemTime::UNIX_EPOCH),
            holder: note.holder,
            message: note.message,
            current: texts(&info.current),
            kept: texts(&info.kept),
            missing: info.missing.iter().map(|(name, _)| name.to_string()).collect(),
        }
    }
}

impl Switch {
    /// Replaces a file that strew did not deliver.
    pub fn force(self, force: bool) -> Self {
        Self { force, ..self }
    }

    /// No node switches until all of them hold the version.
    pub fn together(self, together: bool) -> Self {
        Self { together, ..self }
    }

    /// Leaves out the nodes that this selector names. Call it again for more.
    pub fn except(mut self, selector: impl Into<String>) -> Self {
        self.errand.targets.exceptions.push(selector.into());
        self
    }

    /// For the history.
    pub fn message(mut self, text: impl Into<String>) -> Self {
        self.errand.targets.message = Some(text.into());
        self
    }

    /// Succeeds if any node has switched, in place of failing with [`ErrorKind::Partial`](crate::ErrorKind::Partial).
    pub fn allow_partial(mut self, allows_partial: bool) -> Self {
        self.errand.targets.allows_partial = allows_partial;
        self
    }
}

impl Remove {
    /// Leaves out the nodes that this selector names. Call it again for more.
    pub fn except(mut self, selector: impl Into<String>) -> Self {
        self.0.targets.exceptions.push(selector.into());
        self
    }

    /// For the history.
    pub fn message(mut self, text: impl Into<String>) -> Self {
        self.0.targets.message = Some(text.into());
        self
    }

    /// Succeeds if any node has removed it, in place of failing with [`ErrorKind::Partial`](crate::ErrorKind::Partial).
    pub fn allow_partial(mut self, allows_partial: bool) -> Self {
        self.0.targets.allows_partial = allows_partial;
        self
    }
}

impl Errand {
    /// `verb` ends "was not …".
    async fn run(self, verb: &str, report: impl FnOnce(Change) -> Report) -> Result<Vec<Delivery>, Error> {
        let Self { node, dest, targets } = self;
        let report = report(Change::new(dest.parse().map_err(Error::usage)?, targets.selector()?));
        let message = targets.checked_message()?;
        let mut tracker = Conversation::new(node.config.cluster()?).map_err(Error::failed)?;
        let outcomes = tracker.run_errand(report, message, |_| ()).await;
        tracker.close().await;
        let outcomes = outcomes.map_err(Error::failed)?;
        let states =
            Vec::from_iter(outcomes.iter().map(|(name, outcome)| (name, &outcome.state, outcome.version)));
        check_deliveries(&format!("{dest} was not {verb}"), &states, targets.allows_partial)
    }
}

impl IntoFuture for Switch {
    type Output = Result<Vec<Delivery>, Error>;
    type IntoFuture = Pending<Vec<Delivery>>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { errand, number, force, together } = self;
        Box::pin(catch_panic(errand.run("switched on", move |change| {
            let change = Box::new(Change { force, together, ..change });
            match number {
                Some(number) => Report::Errand(change, Task::Switch { number }),
                None => Report::SwitchBack(change),
            }
        })))
    }
}

impl IntoFuture for Remove {
    type Output = Result<Vec<Delivery>, Error>;
    type IntoFuture = Pending<Vec<Delivery>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(catch_panic(
            self.0.run("removed from", |change| Report::Errand(change.into(), Task::Remove)),
        ))
    }
}
