//! A file, a directory or a URL to a dest on many nodes.

use std::{path::PathBuf, pin::pin, sync::Arc, time::Duration};

use strew_peer::origin::{self, State};
use strew_protocol::{
    control::Change,
    dest,
    spec::{Plan, Strategy},
};
use tokio::sync::oneshot;

use crate::{
    Client, Delivery, Error, Pending, Progress, Show, blocking, catch_panic,
    node::{Node, use_own_copy},
    source::{Source, last_name},
    targets::{Targets, check_deliveries},
};

/// From [`Client::send`]. Await it. The options are those of `strew send`.
#[must_use = "nothing is sent until this is awaited"]
pub struct SendPath {
    node: Arc<Node>,
    source: Source,
    dest: String,
    targets: Targets,
    keep: Option<u32>,
    force: bool,
    once: bool,
    together: bool,
    stall_timeout: Option<Duration>,
    max_rate: Option<u64>,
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
    /// Of a source on the Hub.
    pub commit: Option<String>,
}

impl Client {
    /// Puts a file, a directory, or what is at an `http(s)://`, `s3://` or `hf://` URL at `dest`, on the nodes that the
    /// selector `to` names, such as `all` or `pool=gpu`. A file goes inside a `dest` that ends in `/`. It needs a
    /// tracker, and an admin's or a publisher's key.
    pub fn send(
        &self,
        source: impl Into<PathBuf>,
        dest: impl Into<String>,
        to: impl Into<String>,
    ) -> SendPath {
        SendPath {
            node: self.node.clone(),
            source: Source { path: source.into(), ..Source::default() },
            dest: dest.into(),
            targets: Targets::new(to.into()),
            keep: None,
            force: false,
            once: false,
            together: false,
            stall_timeout: None,
            max_rate: None,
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
        self.source.excludes.push(glob.into());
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

    /// Succeeds if any target has it, in place of failing with [`ErrorKind::Partial`](crate::ErrorKind::Partial).
    /// See [`Sent::targets`] then.
    pub fn allow_partial(mut self, allows_partial: bool) -> Self {
        self.targets.allows_partial = allows_partial;
        self
    }

    /// Sends only what matches, less what is excluded. Call it again for more patterns.
    pub fn include(mut self, glob: impl Into<String>) -> Self {
        self.source.includes.push(glob.into());
        self
    }

    /// Sends what symlinks point to.
    pub fn follow_links(mut self, follows_links: bool) -> Self {
        self.source.follows_links = follows_links;
        self
    }

    /// Changes permission bits on the way, as chmod would: `a+rX`, `a-w`.
    pub fn chmod(mut self, mode: impl Into<String>) -> Self {
        self.source.chmod = Some(mode.into());
        self
    }

    /// Gives the files in a directory the time of delivery.
    pub fn no_times(mut self, drops_times: bool) -> Self {
        self.source.drops_times = drops_times;
        self
    }

    /// Your copy of the version that the nodes hold, so that only changed values are sent.
    pub fn base(mut self, path: impl Into<PathBuf>) -> Self {
        self.source.base = Some(path.into());
        self
    }

    /// Delivers nothing unless the source has exactly this size.
    pub fn expect_size(mut self, bytes: u64) -> Self {
        self.source.size = Some(bytes);
        self
    }

    /// Leaves out the nodes that this selector names. Call it again for more.
    pub fn except(mut self, selector: impl Into<String>) -> Self {
        self.targets.exceptions.push(selector.into());
        self
    }

    /// It is kept with the version.
    pub fn message(mut self, text: impl Into<String>) -> Self {
        self.targets.message = Some(text.into());
        self
    }

    /// Gives up on a node that is connected but gets nowhere for this long, in place of 5 minutes.
    pub fn stall_timeout(self, timeout: Duration) -> Self {
        Self { stall_timeout: Some(timeout), ..self }
    }

    /// The most that each node, the sender too, sends or receives for this send.
    pub fn max_rate(self, bytes_per_second: u64) -> Self {
        Self { max_rate: Some(bytes_per_second), ..self }
    }

    async fn run(self, stop: impl Future<Output = ()>) -> Result<Sent, Error> {
        let Self {
            node,
            source,
            dest,
            targets,
            keep,
            force,
            once,
            together,
            stall_timeout,
            max_rate,
            mut show,
        } = self;
        let (key, trackers) = node.config.cluster()?;
        let zone = node.config.own_zone()?;
        let message = targets.checked_message()?;
        if stall_timeout.is_some_and(|timeout| timeout.as_secs() == 0) {
            return Err(Error::usage("the stall timeout must be at least 1 s"));
        }
        let mut change = Change {
            dest: dest.parse().map_err(Error::usage)?,
            selector: targets.selector()?,
            once,
            force,
            together,
            keep,
        };
        let mut stop = pin!(stop);
        let (mut input, pinned) = tokio::select! {
            opened = source.open() => opened?,
            () = &mut stop => return Err(Error::failed("the send has been dropped")),
        };
        if input.tree().is_none() && dest::is_written_as_folder(dest.as_ref()) {
            let name =
                pinned.as_ref().map(|pinned| pinned.last_name.clone()).or_else(|| last_name(&source.path));
            let name = name.ok_or_else(|| Error::usage(format!("add a name to the dest {dest}")))?;
            change.dest = format!("{dest}/{name}").parse().map_err(Error::usage)?;
        }
        if source.base.is_none() {
            use_own_copy(
                &mut input,
                node.config.key.as_deref(),
                node.config.data_dir.as_deref(),
                &change.dest,
            )
            .await;
        }
        let (plan, input) =
            blocking(move || (Plan { max_rate, ..input.plan(Strategy::Swarm) }, input)).await?;
        plan.check().map_err(Error::usage)?;
        let tell = |state: &State| {
            show(Progress {
                bytes: state.average_bytes(|summary| summary.held_bytes),
                total: state.seal.map(|seal| seal.size).or(plan.size),
            })
        };
        let config = origin::Config { key, trackers, zone, change, plan, stall_timeout, message };
        let state = origin::send(config, input, tell, stop).await.map_err(Error::failed)?;
        if let Some(why) = state.cancellation {
            return Err(Error::failed(why));
        }
        let nodes =
            Vec::from_iter(state.targets.iter().map(|(name, target)| (name, &target.state, state.version)));
        let deliveries =
            check_deliveries(&format!("{dest} was not delivered to"), &nodes, targets.allows_partial)?;
        let (Some(seal), Some(version)) = (state.seal, state.version) else {
            return Err(Error::failed(format!("{dest} was not delivered")));
        };
        show(Progress { bytes: seal.size, total: Some(seal.size) });
        Ok(Sent {
            id: seal.id.to_string(),
            version,
            bytes: seal.size,
            elapsed: Duration::from_secs_f64(state.seconds),
            targets: deliveries,
            commit: pinned.map(|pinned| pinned.commit),
        })
    }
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
