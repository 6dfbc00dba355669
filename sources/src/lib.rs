//! Inputs at URLs. Each is read once, as a stream, and nothing of it reaches the sender's disk. Internal to strew.

pub mod client;
mod downloads;
mod http;
mod hub;
mod hub_address;
mod ranges;
pub mod retry;
mod s3;
mod stream;

use std::sync::Arc;

use strew_peer::{
    ingest::{Filter, Tree},
    origin::{Input, KnownFiles},
};
use strew_protocol::{Invalid, invalid};
use tokio::task::JoinSet;

use self::{
    downloads::Waiting,
    stream::{Stream, Threads},
};

/// Of one listing.
const PAGES_MAX: usize = 100_000;
const QUOTED_CHARS_MAX: usize = 500;

/// A source that names a scheme.
pub struct Url(String);

/// What a source on the Hub has turned out to be.
pub struct Pinned {
    pub commit: String,
    /// Of the path, or else of the repository.
    pub last_name: String,
    pub known_files: Arc<KnownFiles>,
}

/// What is at a URL, and how to get it.
struct Opened {
    name: String,
    downloads: Waiting,
    size: Option<u64>,
    tree: Option<Tree>,
    pinned: Option<Pinned>,
}

/// One file of a remote tree.
struct Object<T> {
    path: String,
    /// `None` for a folder.
    size: Option<u64>,
    detail: T,
}

impl Url {
    pub fn recognise(source: &str) -> Option<Self> {
        let (scheme, rest) = source.split_once("://")?;
        let is_scheme = !scheme.is_empty() && scheme.chars().all(|c| c.is_ascii_alphanumeric());
        is_scheme.then(|| Self(format!("{}://{rest}", scheme.to_ascii_lowercase())))
    }

    pub fn last_name(&self) -> Option<String> {
        let (scheme, rest) = self.0.split_once("://")?;
        let last = |path: &str| Some(path.trim_end_matches('/').rsplit('/').next()?.to_owned());
        match scheme {
            "s3" => last(rest),
            "hf" => last(rest.split('@').next()?),
            _ => {
                let name = last(reqwest::Url::parse(&self.0).ok()?.path())?;
                Some(percent_encoding::percent_decode_str(&name).decode_utf8().ok()?.into_owned())
                    .filter(|name| !name.contains('/'))
            }
        }
    }

    /// Finds out what is there. `is_size_known` says that the caller will check the size.
    pub async fn open(
        &self,
        filter: &Filter,
        is_size_known: bool,
    ) -> Result<(Input, Option<Pinned>), Invalid> {
        let threads = Threads::start()?;
        let url = Self(self.0.clone());
        let filter = filter.clone();
        let mut task = JoinSet::new();
        task.spawn_on(async move { url.find(&filter, is_size_known).await }, threads.runtime().handle());
        let opened = task.join_all().await.pop().expect("one task has one result");
        let Opened { name, downloads, size, tree, pinned } = opened?;
        let mut input = Input::stream(name, Stream::new(downloads, threads), size, tree);
        if let Some(pinned) = &pinned {
            input.set_known_files(pinned.known_files.clone());
            input.set_commit(pinned.commit.clone());
        }
        Ok((input, pinned))
    }

    async fn find(&self, filter: &Filter, is_size_known: bool) -> Result<Opened, Invalid> {
        match self.0.split_once("://").unwrap_or_default() {
            ("http" | "https", _) => http::open(&self.0, is_size_known).await,
            ("s3" | "hf", rest) if has_password(rest) => {
                invalid!(
                    "such a URL takes no user and password; set AWS_ACCESS_KEY_ID and its secret, or HF_TOKEN"
                )
            }
            ("s3", rest) => s3::open(rest, filter).await.map_err(|why| self.failed(&why)),
            ("hf", rest) => hub::open(rest, filter).await.map_err(|why| self.failed(&why)),
            (scheme, _) => invalid!("strew reads http://, https://, s3:// and hf://, and not {scheme}://"),
        }
    }

    fn failed(&self, why: &Invalid) -> Invalid {
        Invalid(format!("cannot read {}: {why}", self.0))
    }
}

/// Whether it starts with `USER:PASSWORD@`, and so must not be shown. The password may hold slashes.
fn has_password(rest: &str) -> bool {
    rest.split_once(':').is_some_and(|(user, after)| !user.contains(['/', '@']) && after.contains('@'))
}

/// The tree of these objects, and those of them that have bytes in it, in its order.
fn select<T>(mut objects: Vec<Object<T>>, filter: &Filter) -> Result<(Tree, Vec<Object<T>>), Invalid> {
    let tree = Tree::of_objects(objects.iter().map(|object| (object.path.as_str(), object.size)), filter)?;
    objects.retain(|object| object.size > Some(0) && tree.find(object.path.as_bytes()).is_some());
    objects.sort_unstable_by(|a, b| a.path.cmp(&b.path));
    Ok((tree, objects))
}

/// An empty variable counts as unset.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// Reads the `text` of the setting `name`. The error leaves it out, since it may hold a password.
pub fn parse_endpoint(name: &str, text: &str) -> Result<reqwest::Url, Invalid> {
    match reqwest::Url::parse(text) {
        Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(url),
        _ if text.is_empty() => invalid!("{name} is empty; give an http:// or https:// URL, or unset it"),
        _ => invalid!("{name} is not an http:// or https:// URL"),
    }
}

fn changed() -> Invalid {
    Invalid("it changed while it was being read; send it again".into())
}

/// A server's words, made fit for one line of a terminal.
fn printable(text: &str) -> String {
    text.chars().take(QUOTED_CHARS_MAX).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

/// Libraries keep the real cause several levels down.
fn explain(error: &dyn std::error::Error) -> Invalid {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    Invalid(text)
}
