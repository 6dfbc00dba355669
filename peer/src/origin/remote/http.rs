//! `http://` and `https://`: redirects, retries, and resuming a reply that was cut short.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use reqwest::{
    RequestBuilder, Response, StatusCode, Url, Version,
    header::{self, HeaderName, HeaderValue},
    redirect,
};
use strew_protocol::{Invalid, invalid};
use tracing::warn;

use super::{
    explain,
    stream::{Download, Sink, Stream},
};
use crate::origin::Input;

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
pub const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// Tries in a row without progress. The pause between them doubles.
pub const ATTEMPTS: u32 = 6;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// The longest that a server may ask us to wait. Hugging Face counts in windows of five minutes.
const PAUSE_MAX: Duration = Duration::from_secs(600);
const REDIRECTS_MAX: usize = 20;

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    /// A bearer token, and the only server that gets it.
    token: Option<(String, Url)>,
}

/// One object, from its first reply to its end.
pub struct Transfer {
    client: Client,
    url: Url,
    response: Response,
    size: Option<u64>,
    /// The header that changes when the object does, and its value.
    validator: Option<(HeaderName, HeaderValue)>,
    /// The URL names bytes that never change.
    is_pinned: bool,
}

pub async fn open(text: &str, is_size_known: bool) -> Result<Input, Invalid> {
    let url = Url::parse(text).map_err(|error| Invalid(format!("the source is not a URL: {error}")))?;
    let name = shown(&url);
    let transfer = Client::new(None)?
        .begin(url, None)
        .await
        .map_err(|why| Invalid(format!("cannot read {name}: {why}")))?;
    let (size, response) = (transfer.size, &transfer.response);
    let is_framed = size.is_some()
        || response.version() >= Version::HTTP_2
        || response.headers().contains_key(header::TRANSFER_ENCODING);
    if !is_framed && !is_size_known {
        invalid!(
            "{name} comes without a length, so a reply that is cut short would look whole; give --expect-size"
        );
    }
    let download = Download::new(size, async |sink| transfer.run(&sink, |_| {}).await);
    Ok(Input::stream(name, Stream::new([download].into_iter()), size, None))
}

/// Without the password and the query, which may be a signature.
fn shown(url: &Url) -> String {
    format!("{}{}", url.origin().ascii_serialization(), url.path())
}

impl Client {
    pub fn new(token: Option<(String, Url)>) -> Result<Self, Invalid> {
        let policy = redirect::Policy::custom(|attempt| {
            if attempt.previous().len() > REDIRECTS_MAX {
                attempt.error("too many redirects")
            } else if attempt.url().scheme() != "https"
                && attempt.previous().iter().any(|url| url.scheme() == "https")
            {
                attempt.error("a redirect leads from https to plain http")
            } else {
                attempt.follow()
            }
        });
        // With HTTP/1, each download has a connection and a window of its own.
        let builder = reqwest::Client::builder().http1_only().redirect(policy).referer(false);
        let builder = builder.user_agent(concat!("strew/", env!("CARGO_PKG_VERSION")));
        let http = builder.connect_timeout(CONNECT_TIMEOUT).read_timeout(READ_TIMEOUT).build();
        Ok(Self { http: http.map_err(|error| explain(&error))?, token })
    }

    /// reqwest drops the token at a redirect to another server.
    fn request(&self, url: &Url) -> RequestBuilder {
        let request = self.http.get(url.clone()).header(header::ACCEPT_ENCODING, "identity");
        match self.token.as_ref().filter(|(_, server)| server.origin() == url.origin()) {
            Some((token, _)) => request.bearer_auth(token),
            None => request,
        }
    }

    /// Tries again after what may pass, for as long as the server asks.
    pub async fn get(&self, url: &Url, from: u64) -> Result<Response, Invalid> {
        let mut attempt = 0;
        loop {
            let request = self.request(url);
            let request =
                if from > 0 { request.header(header::RANGE, format!("bytes={from}-")) } else { request };
            let (why, asked) = match request.send().await.map_err(reqwest::Error::without_url) {
                Ok(response) if response.status().is_success() => return Ok(response),
                Ok(response) if matches!(response.status().as_u16(), 408 | 429 | 500 | 502..=504) => {
                    (refusal(&response), asked_pause(&response))
                }
                Ok(response) => return Err(refusal(&response)),
                Err(error) if error.is_redirect() || error.is_builder() => return Err(explain(&error)),
                Err(error) => (explain(&error), None),
            };
            pause(url, why, asked, &mut attempt).await?;
        }
    }

    /// With `pinned_size`, the URL names bytes that never change.
    pub async fn begin(self, url: Url, pinned_size: Option<u64>) -> Result<Transfer, Invalid> {
        let response = self.get(&url, 0).await?;
        if response.status() != StatusCode::OK {
            return Err(refusal(&response));
        }
        let (size, validator) = (pinned_size.or(response.content_length()), validator(&response));
        Ok(Transfer { client: self, url, response, size, validator, is_pinned: pinned_size.is_some() })
    }
}

impl Transfer {
    /// `see` is shown each byte once.
    pub async fn run(mut self, sink: &Sink, mut see: impl FnMut(&Bytes)) -> Result<(), Invalid> {
        let (mut done, mut skip, mut attempt) = (0_u64, 0_u64, 0);
        loop {
            let why = match self.response.chunk().await {
                Ok(Some(mut bytes)) => {
                    skip -= bytes.split_to(skip.min(bytes.len() as u64) as usize).len() as u64;
                    if !bytes.is_empty() {
                        (done, attempt) = (done + bytes.len() as u64, 0);
                        see(&bytes);
                        sink.put(bytes).await;
                    }
                    continue;
                }
                Ok(None) if skip == 0 && self.size.is_none_or(|size| done >= size) => {
                    return self.check_unchanged().await;
                }
                Ok(None) => "it ended early".into(),
                Err(error) => explain(&error.without_url()).0,
            };
            let why = format!("the reply was cut short after {done} bytes ({why})");
            if self.validator.is_none() && !self.is_pinned {
                invalid!("{why}, and the server gives no way to tell that the rest would fit");
            }
            pause(&self.url, Invalid(why), None, &mut attempt).await?;
            self.response = self.client.get(&self.url, done).await?;
            // A server without ranges starts again.
            skip = done - self.start().filter(|&start| start <= done).ok_or_else(changed)?;
        }
    }

    /// Where a later reply starts, if it is of the same object.
    fn start(&self) -> Option<u64> {
        let (start, size) = match self.response.status() {
            StatusCode::PARTIAL_CONTENT => {
                let (range, size) =
                    text(&self.response, &header::CONTENT_RANGE)?.strip_prefix("bytes ")?.split_once('/')?;
                (range.split_once('-')?.0.parse().ok()?, size.parse().ok())
            }
            _ => (0, self.response.content_length()),
        };
        let is_same = self.is_pinned
            || self
                .validator
                .as_ref()
                .is_some_and(|(name, value)| self.response.headers().get(name) == Some(value));
        (is_same && size.zip(self.size).is_none_or(|(now, before)| now == before)).then_some(start)
    }

    /// A server that reads a file while someone writes it sends a mix, with no sign of that. No
    /// answer counts as no change, since some links work only once.
    async fn check_unchanged(&self) -> Result<(), Invalid> {
        let Some((name, value)) = self.validator.as_ref().filter(|_| !self.is_pinned) else { return Ok(()) };
        let condition = if name == header::ETAG { header::IF_NONE_MATCH } else { header::IF_MODIFIED_SINCE };
        match self
            .client
            .request(&self.url)
            .header(condition, value)
            .header(header::RANGE, "bytes=0-0")
            .send()
            .await
        {
            Ok(now)
                if now.status().is_success() && now.headers().get(name).is_some_and(|now| now != value) =>
            {
                Err(changed())
            }
            _ => Ok(()),
        }
    }
}

/// A weak tag may stay while bytes change, and a page that is made for each request is dated now.
fn validator(response: &Response) -> Option<(HeaderName, HeaderValue)> {
    let headers = response.headers();
    let tag = headers
        .get(header::ETAG)
        .filter(|tag| !tag.as_bytes().starts_with(b"W/"))
        .map(|tag| (header::ETAG, tag));
    let date = headers.get(header::LAST_MODIFIED).filter(|&date| Some(date) != headers.get(header::DATE));
    tag.or(date.map(|date| (header::LAST_MODIFIED, date))).map(|(name, value)| (name, value.clone()))
}

pub fn changed() -> Invalid {
    Invalid("it changed while it was being read; send it again".into())
}

pub fn text<'a>(response: &'a Response, name: &HeaderName) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn refusal(response: &Response) -> Invalid {
    let reason =
        text(response, &HeaderName::from_static("x-error-message")).map(|reason| format!(": {reason}"));
    Invalid(format!("the server answers {}{}", response.status(), reason.unwrap_or_default()))
}

/// From `Retry-After`, or from the seconds to the reset in `RateLimit: "api";r=0;t=55`.
fn asked_pause(response: &Response) -> Option<Duration> {
    let seconds = |text: &str| text.trim().parse().ok().map(Duration::from_secs);
    let until = |date: &str| {
        Some(httpdate::parse_http_date(date).ok()?.duration_since(SystemTime::now()).unwrap_or_default())
    };
    let reset = || {
        let limit =
            text(response, &HeaderName::from_static("ratelimit")).filter(|_| response.status() == 429)?;
        limit.split([';', ',']).find_map(|field| seconds(field.trim().strip_prefix("t=")?))
    };
    text(response, &header::RETRY_AFTER)
        .and_then(|after| seconds(after).or_else(|| until(after)))
        .or_else(reset)
}

/// Returns `why` as the error when it is time to give up.
pub async fn pause(
    url: &Url,
    why: Invalid,
    asked: Option<Duration>,
    attempt: &mut u32,
) -> Result<(), Invalid> {
    let pause = asked.unwrap_or_default().max(FIRST_PAUSE * 2_u32.pow(*attempt));
    *attempt += 1;
    if *attempt >= ATTEMPTS || pause > PAUSE_MAX {
        return Err(why);
    }
    warn!("{}: {why}; trying again in {:.1} s", shown(url), pause.as_secs_f64());
    tokio::time::sleep(pause).await;
    Ok(())
}
