//! A file or a directory to a dest on many nodes.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use strew_peer::{
    ingest::Filter,
    origin::{self, Input, State, WalkOptions},
};
use strew_protocol::{
    control::{Change, TargetState},
    dest::{self, Dest},
    name,
    spec::Strategy,
};
use tokio::sync::oneshot;

use crate::{
    Client, Error, ErrorKind, Pending, Progress, Show, blocking, catch_panic,
    node::{Node, use_own_copy},
    variables::parse_selector,
};

/// From [`Client::send`]. Await it. The options are those of `strew send`.
#[must_use = "nothing is sent until this is awaited"]
pub struct SendPath {
    node: Arc<Node>,
    source: PathBuf,
    dest: String,
    to: String,
    excludes: Vec<String>,
    keep: Option<u32>,
    force: bool,
    once: bool,
    together: bool,
    allows_partial: bool,
    show: Show,
}

/// How a send went.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Sent {
    /// The content's id. For a file, that is what `b3sum` prints.
    pub id: String,
    /// Its number at the dest.
    pub version: u64,
    /// Its size.
    pub bytes: u64,
    /// Until the last target had it.
    pub elapsed: Duration,
    /// One for each selected node.
    pub targets: Vec<Delivery>,
}

/// How one target fared.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Delivery {
    /// The node's name.
    pub name: String,
    /// Why it does not hold the content. `None` means that it does, durably, or that `replaced_by` is set.
    pub error: Option<String>,
    /// The change that began after this send, and has taken its place at the dest on this node.
    pub replaced_by: Option<String>,
}

impl Client {
    /// Puts a file or a directory at `dest` on the nodes that the selector `to` names, such as `all` or `pool=gpu`.
    /// A file goes inside a `dest` that ends in `/`. It needs a tracker and an admin key.
    pub fn send(
        &self,
        source: impl Into<PathBuf>,
        dest: impl Into<String>,
        to: impl Into<String>,
    ) -> SendPath {
        SendPath {
            node: self.node.clone(),
            source: source.into(),
            dest: dest.into(),
            to: to.into(),
            excludes: Vec::new(),
            keep: None,
            force: false,
            once: false,
            together: false,
            allows_partial: false,
            show: Box::new(drop),
        }
    }
}

impl SendPath {
    /// `show` is called ten times a second, and at the end.
    pub fn progress(self, show: impl FnMut(Progress) + Send + 'static) -> Self {
        Self { show: Box::new(show), ..self }
    }

    /// Leaves out what matches, as in `.gitignore`. Call it again for more patterns.
    pub fn exclude(mut self, glob: impl Into<String>) -> Self {
        self.excludes.push(glob.into());
        self
    }

    /// The versions that each node keeps, the current one included.
    pub fn keep(self, versions: u32) -> Self {
        Self { keep: Some(versions), ..self }
    }

    /// Replaces a file that strew did not deliver.
    pub fn force(self, force: bool) -> Self {
        Self { force, ..self }
    }

    /// Nodes that connect later do not catch up.
    pub fn once(self, once: bool) -> Self {
        Self { once, ..self }
    }

    /// No node switches to the new version until all of them hold it.
    pub fn together(self, together: bool) -> Self {
        Self { together, ..self }
    }

    /// Succeeds if any target has it, in place of failing with [`ErrorKind::Partial`]. See [`Sent::targets`] then.
    pub fn allow_partial(self, allows_partial: bool) -> Self {
        Self { allows_partial, ..self }
    }

    async fn run(self, stop: impl Future<Output = ()>) -> Result<Sent, Error> {
        let Self { node, source, dest, to, excludes, keep, force, once, together, allows_partial, mut show } =
            self;
        let ((key, trackers), zone) = (node.config.cluster()?, node.config.own_zone()?);
        let mut change = Change {
            dest: dest.parse().map_err(Error::usage)?,
            selector: parse_selector(&to)?,
            once,
            force,
            together,
            keep,
        };
        let excludes =
            excludes.iter().map(|glob| glob.parse()).collect::<Result<Vec<_>, _>>().map_err(Error::usage)?;
        let path = source.clone();
        let filter = Filter::new(&[], &excludes).map_err(Error::usage)?;
        let options = WalkOptions { filter, ..WalkOptions::default() };
        let mut input = blocking(move || Input::open(&path, &options)).await?.map_err(Error::failed)?;
        if input.tree().is_none() && dest::is_written_as_folder(dest.as_ref()) {
            change.dest = inside(&dest, &source)?;
        }
        use_own_copy(&mut input, node.config.key.as_deref(), node.config.data_dir.as_deref(), &change.dest)
            .await;
        let (plan, input) = blocking(move || (input.plan(Strategy::Swarm), input)).await?;
        let tell = |state: &State| {
            show(Progress {
                bytes: state.average_bytes(),
                total: state.seal.map(|seal| seal.size).or(plan.size),
            })
        };
        let state = origin::send(
            origin::Config { key, trackers, zone, change, plan, stall_timeout: None },
            input,
            tell,
            stop,
        )
        .await
        .map_err(Error::failed)?;
        let error = |state: &TargetState| match state {
            TargetState::Delivered | TargetState::Replaced(_) => None,
            TargetState::Failed(why) => Some(why.clone()),
            _ => Some("the node is down".into()),
        };
        let failed = Vec::from_iter(
            state.targets.iter().filter_map(|(name, target)| Some((name, error(&target.state)?))),
        );
        let failure = |kind| {
            let cause = failed.first().map(|(name, why)| format!("; on {name}: {why}")).unwrap_or_default();
            Error::new(
                kind,
                format!(
                    "{dest} was not delivered to {}{cause}",
                    name::fold(failed.iter().map(|&(name, _)| name))
                ),
            )
        };
        let (Some(seal), Some(version), true) =
            (state.seal, state.version, failed.len() < state.targets.len())
        else {
            return Err(failure(ErrorKind::Other));
        };
        if !failed.is_empty() && !allows_partial {
            return Err(failure(ErrorKind::Partial));
        }
        show(Progress { bytes: seal.size, total: Some(seal.size) });
        let targets = state
            .targets
            .iter()
            .map(|(name, target)| Delivery {
                name: name.to_string(),
                error: error(&target.state),
                replaced_by: target.state.replaced_by().map(String::from),
            })
            .collect();
        Ok(Sent {
            id: seal.id.to_string(),
            version,
            bytes: seal.size,
            elapsed: Duration::from_secs_f64(state.seconds),
            targets,
        })
    }
}

fn inside(folder: &str, file: &Path) -> Result<Dest, Error> {
    let name = file.file_name().and_then(|name| name.to_str());
    let name = name.ok_or_else(|| Error::usage(format!("add a name to the dest {folder}")))?;
    format!("{folder}/{name}").parse().map_err(Error::usage)
}

impl IntoFuture for SendPath {
    type Output = Result<Sent, Error>;
    type IntoFuture = Pending<Sent>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(catch_panic(async {
            // On a task of its own, a send that is dropped can still tell the tracker.
            let (_waiting, dropped) = oneshot::channel::<()>();
            tokio::spawn(self.run(async { drop(dropped.await) })).await.map_err(Error::from_task)?
        }))
    }
}
