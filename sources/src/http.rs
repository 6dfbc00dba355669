//! `http://` and `https://`: one object, resumed when its reply is cut short.
//!
//! It starts as one plain reply. A large object goes on in ranges once the server has shown that it gives them. Whatever
//! goes wrong with those counts as a reply that was cut short.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use reqwest::{
    Response, ResponseBuilderExt, StatusCode, Url, Version,
    header::{self, HeaderMap, HeaderName, HeaderValue},
};
use strew_protocol::{Invalid, invalid};
use tokio::task::JoinSet;
use tracing::warn;

use super::{
    Opened, changed,
    client::{self, Client, Reply, Secrets, shown},
    downloads::{Download, Downloads, Sink},
    ranges::Ranges,
    retry::{Backoff, Failure},
};

/// Times in a row that an object is read again from its start, and gets no further than before.
const RESTARTS_MAX: u32 = 5;
/// Less is not worth more connections, and what the first one has on its way would be sent twice.
const RANGED_BYTES_MIN: u64 = 16 << 20;
/// Ranges that fail sooner would fail again, and are not tried again.
const RANGED_TIME_MIN: Duration = Duration::from_secs(30);
/// A value this long in a URL's query may be a signature.
const SIGNATURE_BYTES_MIN: usize = 16;

/// One object, from its first reply to its end.
pub struct Transfer {
    client: Arc<Client>,
    /// As it was given. The reply has the URL that this led to.
    url: Url,
    secrets: Option<Secrets>,
    reply: Reply,
    size: Option<u64>,
    /// The URL names bytes that never change.
    is_pinned: bool,
    /// The bytes that have been passed on.
    done: u64,
    /// Their hash, since the rest may have to come from a reply for which no validator vouches. A pinned URL has none.
    done_hash: Option<blake3::Hasher>,
    /// Where in the object the reply has got to. It is behind `done` after a restart.
    position: u64,
    /// The hash of the reply up to `done`, while it has yet to show that it is of the same object.
    repeated_hash: Option<blake3::Hasher>,
}

/// Where the bytes come from.
enum Body {
    /// The reply itself. Meanwhile a task may be finding out whether ranges are served.
    Whole(JoinSet<Option<Arc<Ranges>>>),
    /// With the time at which they began.
    Ranged(Downloads, Instant),
}

pub async fn open(text: &str, is_size_known: bool) -> Result<Opened, Invalid> {
    let mut url = Url::parse(text).map_err(|error| Invalid(format!("the source is not a URL: {error}")))?;
    let name = shown(&url);
    let client = Arc::new(Client::new()?);
    let secrets = Secrets::take_from(&mut url, &client);
    let transfer = Transfer::begin(client, url, secrets, None)
        .await
        .map_err(|why| Invalid(format!("cannot read {name}: {why}")))?;
    let size = transfer.size;
    if size.is_none() && !marks_its_end(&transfer.reply.response) && !is_size_known {
        invalid!(
            "{name} comes without a length, so a reply that is cut short would look whole; give --expect-size"
        );
    }
    let download = Download::new(size, async |sink| transfer.run(&sink, |_| {}).await);
    Ok(Opened { name, downloads: Box::new([download].into_iter()), size, tree: None, pinned: None })
}

impl Transfer {
    /// With `pinned_size`, the URL names bytes that never change.
    pub async fn begin(
        client: Arc<Client>,
        url: Url,
        secrets: Option<Secrets>,
        pinned_size: Option<u64>,
    ) -> Result<Self, Invalid> {
        let headers = HeaderMap::new();
        let reply = client.retry(&shown(&url), || client.get(&url, &headers, secrets.as_ref())).await?;
        let response = &reply.response;
        if response.status() != StatusCode::OK {
            return Err(client::refusal(response, None).why());
        }
        let is_pinned = pinned_size.is_some();
        Ok(Self {
            size: pinned_size.or(response.content_length()),
            client,
            url,
            secrets,
            reply,
            is_pinned,
            done: 0,
            done_hash: (!is_pinned).then(blake3::Hasher::new),
            position: 0,
            repeated_hash: None,
        })
    }

    /// `see` is shown each byte once.
    pub async fn run(mut self, sink: &Sink, mut see: impl FnMut(&Bytes)) -> Result<(), Invalid> {
        let mut backoff = Backoff::default();
        let mut restarts = 0;
        let mut may_range = !self.may_expire();
        let mut body = self.whole_body(may_range);
        loop {
            let why = match self.next_bytes(&mut body, sink).await {
                Ok(Some(bytes)) => {
                    let bytes = self.take_new(bytes)?;
                    if !bytes.is_empty() {
                        backoff = Backoff::default();
                        restarts = 0;
                        see(&bytes);
                        sink.put(bytes).await;
                    }
                    continue;
                }
                Ok(None) if self.position == self.done && self.size.is_none_or(|size| self.done >= size) => {
                    return self.check_unchanged().await;
                }
                Ok(None) => Invalid("it ended early".into()),
                Err(why) => why,
            };
            let cut = Invalid(format!("the reply was cut short after {} bytes ({why})", self.done));
            if restarts == RESTARTS_MAX {
                return Err(cut);
            }
            may_range &= !matches!(body, Body::Ranged(_, since) if since.elapsed() < RANGED_TIME_MIN);
            drop(body);
            self.resume(&cut, &mut backoff).await?;
            may_range &= self.position > 0 || self.done == 0;
            body = self.whole_body(may_range);
            // Restarts are counted and not timed, since reading the same bytes again may take hours.
            if self.position == 0 && self.done > 0 {
                restarts += 1;
                backoff = Backoff::default();
            }
        }
    }

    /// Only a reply that is already open outlasts a signed link, and nobody can be asked for a new one.
    fn may_expire(&self) -> bool {
        !self.is_pinned && self.url.query_pairs().any(|(_, value)| value.len() >= SIGNATURE_BYTES_MIN)
    }

    fn whole_body(&self, may_range: bool) -> Body {
        let Reply { response, secrets, .. } = &self.reply;
        let validator = validator(response).filter(|_| !self.is_pinned);
        let has_ranges = response.status() == StatusCode::PARTIAL_CONTENT
            || client::text(response, header::ACCEPT_RANGES) == Some("bytes");
        let mut probe = JoinSet::new();
        if let Some(size) = self.size.filter(|size| size.saturating_sub(self.done) >= RANGED_BYTES_MIN)
            && may_range
            && has_ranges
            && (self.is_pinned || validator.is_some())
        {
            let ranges = Arc::new(Ranges {
                client: self.client.clone(),
                url: response.url().clone(),
                secrets: secrets.clone(),
                size,
                validator: validator.map(|(name, value)| (name, value.clone())),
            });
            probe.spawn(async { ranges.are_served().await.then_some(ranges) });
        }
        Body::Whole(probe)
    }

    async fn next_bytes(&mut self, body: &mut Body, sink: &Sink) -> Result<Option<Bytes>, Invalid> {
        loop {
            let probe = match body {
                Body::Ranged(downloads, _) => return downloads.next().await,
                Body::Whole(probe) => probe,
            };
            tokio::select! {
                biased;
                Some(Ok(Some(ranges))) = probe.join_next(), if self.position == self.done => {
                    self.reply.response = without_body(&self.reply.response);
                    *body = Body::Ranged(ranges.read_from(self.done, &sink.pace), Instant::now());
                }
                chunk = self.reply.response.chunk() => return chunk.map_err(|error| client::broken(error).why()),
            }
        }
    }

    /// Returns the part of the reply's next bytes that has not been passed on yet.
    fn take_new(&mut self, mut bytes: Bytes) -> Result<Bytes, Invalid> {
        let repeated = bytes.split_to((self.done - self.position).min(bytes.len() as u64) as usize);
        self.position += repeated.len() as u64;
        if let Some(hash) = &mut self.repeated_hash {
            hash.update(&repeated);
        }
        if self.position == self.done
            && let Some(hash) = self.repeated_hash.take()
            && Some(hash.finalize()) != self.done_hash.as_ref().map(blake3::Hasher::finalize)
        {
            return Err(changed());
        }
        if let Some(hash) = &mut self.done_hash {
            hash.update(&bytes);
        }
        self.position += bytes.len() as u64;
        self.done += bytes.len() as u64;
        Ok(bytes)
    }

    /// Replaces a reply that has broken off with `cut`.
    async fn resume(&mut self, cut: &Invalid, backoff: &mut Backoff) -> Result<(), Invalid> {
        let mut failure = Failure::temporary(cut.clone());
        loop {
            backoff.wait(&self.client.history, &shown(&self.url), failure).await?;
            match self.reopen(backoff.has_waited_long(&self.client.history)).await {
                Ok(()) => return Ok(()),
                Err(next) => {
                    failure =
                        next.map(|why| format!("the reply was cut short after {} bytes: {why}", self.done));
                }
            }
        }
    }

    async fn reopen(&mut self, has_waited_long: bool) -> Result<(), Failure> {
        let can_resume =
            self.is_pinned || self.repeated_hash.is_none() && validator(&self.reply.response).is_some();
        // The last byte is asked for again if only the end may be missing, since an empty range is an error.
        let from = self.done.min(self.size.unwrap_or(self.done).saturating_sub(1));
        let headers = if can_resume && from > 0 { client::range(from, None) } else { HeaderMap::new() };
        let mut reply = self.ask_again(&headers, has_waited_long).await?;

        let is_vouched_for = self.is_pinned || can_resume && self.has_same_validator(&reply.response)?;
        if !is_vouched_for && reply.response.status() != StatusCode::OK {
            let url = reply.response.url().clone();
            reply = self.client.get(&url, &HeaderMap::new(), reply.secrets.as_ref()).await?;
        }
        let Some((start, size)) = client::start_and_size(&reply.response) else {
            return Err(client::refusal(&reply.response, None));
        };
        let start_max = if is_vouched_for { self.done } else { 0 };
        if start > start_max || size.zip(self.size).is_some_and(|(now, before)| now != before) {
            return Err(changed().into());
        }
        self.size = self.size.or(size);
        if self.size.is_none() && marks_its_end(&self.reply.response) && !marks_its_end(&reply.response) {
            invalid!("the next reply comes without a length");
        }
        if start == 0 && self.done > 0 {
            warn!("{} cannot resume, so {} bytes are read again", shown(reply.response.url()), self.done);
        }
        self.repeated_hash = (!is_vouched_for && self.done > 0).then(blake3::Hasher::new);
        self.position = start;
        self.reply = reply;
        Ok(())
    }

    /// Another mirror would have to start again, so the one that has served so far is worth a wait.
    async fn ask_again(&self, headers: &HeaderMap, has_waited_long: bool) -> Result<Reply, Failure> {
        let mirror = self.reply.response.url();
        if !self.is_pinned && *mirror != self.url {
            match self.client.get(mirror, headers, self.reply.secrets.as_ref()).await {
                Ok(reply) => return Ok(reply),
                Err(failure @ Failure::Temporary { .. }) if !has_waited_long => return Err(failure),
                // A signed link may have expired, and the first URL gives a new one.
                Err(_) => {}
            }
        }
        self.client.get(&self.url, headers, self.secrets.as_ref()).await
    }

    /// A validator belongs to one URL: two mirrors may tag the same bytes differently, or other bytes alike.
    fn has_same_validator(&self, next: &Response) -> Result<bool, Invalid> {
        let before = &self.reply.response;
        let is_same = validator(before).is_some_and(|(name, value)| next.headers().get(name) == Some(value));
        if next.url() == before.url() && !is_same {
            return Err(changed());
        }
        // A signed link is the same but for its query.
        Ok(is_same && shown(next.url()) == shown(before.url()))
    }

    /// A server that reads a file while someone writes it sends a mix, with no sign of that. No
    /// answer counts as no change, since some links work only once.
    async fn check_unchanged(&self) -> Result<(), Invalid> {
        let Reply { response, secrets, .. } = &self.reply;
        let Some((name, value)) = validator(response).filter(|_| !self.is_pinned) else { return Ok(()) };
        let condition = if name == header::ETAG { header::IF_NONE_MATCH } else { header::IF_MODIFIED_SINCE };
        let mut headers = client::range(0, Some(0));
        headers.insert(condition, value.clone());
        if let Ok(Reply { response: now, .. }) =
            self.client.request(response.url(), &headers, secrets.as_ref()).await
            && now.status().is_success()
            && now.headers().get(name).is_some_and(|now| now != value)
        {
            return Err(changed());
        }
        Ok(())
    }
}

/// The header that changes when the object does, and its value. A weak tag may stay while bytes
/// change, and a page that is made for each request is dated now.
fn validator(response: &Response) -> Option<(HeaderName, &HeaderValue)> {
    let headers = response.headers();
    let tag = headers.get(header::ETAG).filter(|tag| !tag.as_bytes().starts_with(b"W/"));
    let date = headers.get(header::LAST_MODIFIED).filter(|&date| Some(date) != headers.get(header::DATE));
    tag.map(|tag| (header::ETAG, tag)).or(date.map(|date| (header::LAST_MODIFIED, date)))
}

/// Whether a body without a length can be told from one that was cut short.
fn marks_its_end(response: &Response) -> bool {
    response.version() >= Version::HTTP_2 || response.headers().contains_key(header::TRANSFER_ENCODING)
}

/// Dropping the original then closes its connection.
fn without_body(response: &Response) -> Response {
    let builder = http::Response::builder().status(response.status()).version(response.version());
    let mut copy =
        builder.url(response.url().clone()).body(Bytes::new()).expect("its parts were valid before");
    copy.headers_mut().clone_from(response.headers());
    copy.into()
}
