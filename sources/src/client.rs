//! The HTTP client of all sources, and of the mirror. It follows redirects itself, so that secrets stay with their server.

use std::{
    env, io,
    time::{Duration, SystemTime},
};

use reqwest::{
    ClientBuilder, Method, RequestBuilder, Response, StatusCode, Url,
    header::{self, AsHeaderName, HeaderMap, HeaderValue},
    redirect,
};
use strew_protocol::{Invalid, invalid, small_file};

use super::{
    explain, printable,
    retry::{Backoff, Failure, History},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const READ_TIMEOUT: Duration = Duration::from_secs(30);
pub const REDIRECTS_MAX: usize = 20;
const CA_FILE_MEBIBYTES_MAX: u64 = 16;

pub struct Client {
    pub http: reqwest::Client,
    /// Why no `https` server can be trusted. Plain `http` works all the same.
    ca_problem: Option<Invalid>,
    pub history: History,
}

/// Headers for one server alone: a scheme, a host and a port.
#[derive(Clone)]
pub struct Secrets {
    server: Url,
    headers: HeaderMap,
}

/// The end of a chain of redirects.
pub struct Reply {
    pub response: Response,
    /// What the last request carried. It is nothing once the chain has touched another server.
    pub secrets: Option<Secrets>,
    is_head: bool,
}

impl Client {
    pub fn new() -> Result<Self, Invalid> {
        Self::with_builder(builder)
    }

    /// For a source that has settings of its own, which it adds to [`builder`].
    pub fn with_builder(builder: impl Fn() -> ClientBuilder) -> Result<Self, Invalid> {
        let trusting = check_ca_file().and_then(|()| builder().build().map_err(|error| explain(&error)));
        let ca_problem = trusting.as_ref().err().cloned();
        let http = trusting.or_else(|_| builder().tls_certs_only([]).build());
        Ok(Self { http: http.map_err(|error| explain(&error))?, ca_problem, history: History::default() })
    }

    /// One request, whose redirects are followed. A status other than success is a failure.
    pub async fn get(
        &self,
        url: &Url,
        headers: &HeaderMap,
        secrets: Option<&Secrets>,
    ) -> Result<Reply, Failure> {
        let reply = self.follow(self.request(url, headers, secrets).await?, headers).await?;
        let response = &reply.response;
        if response.status().is_success() {
            return Ok(reply);
        }
        Err(refusal(response, text(response, "x-error-message")))
    }

    /// One request, whatever its answer.
    pub async fn request(
        &self,
        url: &Url,
        headers: &HeaderMap,
        secrets: Option<&Secrets>,
    ) -> Result<Reply, Failure> {
        self.send(Method::GET, url, secrets, |request| request.headers(headers.clone())).await
    }

    /// As [`Self::request`], with any method. `finish` adds headers or a body.
    pub async fn send(
        &self,
        method: Method,
        url: &Url,
        secrets: Option<&Secrets>,
        finish: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<Reply, Failure> {
        if let Some(problem) = self.ca_problem.as_ref().filter(|_| url.scheme() == "https") {
            invalid!(
                "https needs CA certificates; install ca-certificates, or set SSL_CERT_FILE ({problem})"
            );
        }
        let secrets = secrets.filter(|secrets| secrets.server.origin() == url.origin()).cloned();
        let is_head = method == Method::HEAD;
        let mut request = self.http.request(method, url.clone()).header(header::ACCEPT_ENCODING, "identity");
        if let Some(secrets) = &secrets {
            request = request.headers(secrets.headers.clone());
        }
        match finish(request).send().await.map_err(reqwest::Error::without_url) {
            Ok(response) => {
                if response.status().is_success() {
                    self.history.record_success();
                }
                Ok(Reply { response, secrets, is_head })
            }
            Err(error) if error.is_builder() => Err(explain(&error).into()),
            Err(error) => Err(Failure::temporary(explain(&error))),
        }
    }

    /// Follows redirects until there is another kind of answer.
    pub async fn follow(&self, mut reply: Reply, headers: &HeaderMap) -> Result<Reply, Failure> {
        let mut redirects = 0;
        while let Some(url) = redirection(&reply.response)? {
            redirects += 1;
            if redirects > REDIRECTS_MAX {
                invalid!("there are too many redirects");
            }
            let method = if reply.is_head { Method::HEAD } else { Method::GET };
            reply = self
                .send(method, &url, reply.secrets.as_ref(), |request| request.headers(headers.clone()))
                .await?;
        }
        Ok(reply)
    }

    /// Repeats `attempt` after temporary failures. `name` is for the warnings.
    pub async fn retry<T, F>(&self, name: &str, mut attempt: impl FnMut() -> F) -> Result<T, Invalid>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let mut backoff = Backoff::default();
        loop {
            match attempt().await {
                Ok(value) => return Ok(value),
                Err(failure) => backoff.wait(&self.history, name, failure).await?,
            }
        }
    }
}

impl Secrets {
    pub fn new(server: &Url, headers: HeaderMap) -> Self {
        Self { server: server.clone(), headers }
    }

    /// `None` if a header cannot hold `value`.
    pub fn authorization(server: &Url, value: &str) -> Option<Self> {
        let mut value = HeaderValue::from_str(value).ok()?;
        value.set_sensitive(true);
        Some(Self::new(server, HeaderMap::from_iter([(header::AUTHORIZATION, value)])))
    }

    /// Takes `user:password@` out of a URL, as basic authentication.
    pub fn take_from(url: &mut Url, client: &Client) -> Option<Self> {
        let request = client.http.get(url.clone()).build().ok()?;
        url.clone_from(request.url());
        (!request.headers().is_empty()).then(|| Self::new(url, request.headers().clone()))
    }
}

pub fn builder() -> ClientBuilder {
    reqwest::Client::builder()
        // With HTTP/1, each download has a connection and a window of its own.
        .http1_only()
        .redirect(redirect::Policy::none())
        .user_agent(concat!("strew/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(CONNECT_TIMEOUT)
        .read_timeout(READ_TIMEOUT)
}

/// The TLS library would read a file of any size.
fn check_ca_file() -> Result<(), Invalid> {
    let Some(path) = env::var_os("SSL_CERT_FILE") else { return Ok(()) };
    match small_file::read(path.as_ref(), CA_FILE_MEBIBYTES_MAX) {
        Err(error) if error.kind() == io::ErrorKind::FileTooLarge => invalid!("SSL_CERT_FILE: {error}"),
        _ => Ok(()),
    }
}

/// Where the response leads, if it is a redirect.
pub fn redirection(response: &Response) -> Result<Option<Url>, Invalid> {
    let location = response.headers().get(header::LOCATION);
    let location = location.filter(|_| matches!(response.status().as_u16(), 301..=303 | 307 | 308));
    location.map(|location| resolve(response, &String::from_utf8_lossy(location.as_bytes()))).transpose()
}

/// The page that follows, in a listing that has several.
pub fn next_page(response: &Response) -> Result<Option<Url>, Invalid> {
    let links = response.headers().get_all(header::LINK).into_iter().filter_map(|links| links.to_str().ok());
    let next = links
        .flat_map(|links| links.split('<'))
        .filter_map(|link| link.split_once('>'))
        .find(|(_, facts)| facts.replace('"', "").contains("rel=next"));
    next.map(|(target, _)| resolve(response, target)).transpose()
}

/// `base` with these names added to its path, each escaped.
pub fn join(base: &Url, names: impl IntoIterator<Item = impl AsRef<str>>) -> Url {
    let mut url = base.clone();
    if let Ok(mut path) = url.path_segments_mut() {
        path.pop_if_empty().extend(names);
    }
    url
}

/// Where a redirect or a link in `response` leads.
pub fn resolve(response: &Response, target: &str) -> Result<Url, Invalid> {
    let Ok(url) = response.url().join(target) else { invalid!("the server points to an invalid URL") };
    match (response.url().scheme(), url.scheme()) {
        (_, "https") | ("http", "http") => Ok(url),
        (from, to) => invalid!("a redirect or a link leads from {from} to {to}"),
    }
}

/// A whole body, such as a page of a listing.
pub async fn read_body(response: &mut Response, mebibytes_max: usize) -> Result<Vec<u8>, Failure> {
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(broken)? {
        if bytes.len() + chunk.len() > mebibytes_max << 20 {
            invalid!("an answer has more than {mebibytes_max} MiB");
        }
        bytes.extend(chunk);
    }
    Ok(bytes)
}

/// For a body that breaks off.
pub fn broken(error: reqwest::Error) -> Failure {
    Failure::temporary(explain(&error.without_url()))
}

/// For an unwanted status, with the server's own `reason`.
pub fn refusal(response: &Response, reason: Option<&str>) -> Failure {
    let reason = reason.map(|reason| format!(": {}", printable(reason))).unwrap_or_default();
    let why = Invalid(format!("the server answers {}{reason}", response.status()));
    match response.status().as_u16() {
        408 | 429 | 500 | 502..=504 | 520..=524 => {
            Failure::Temporary { why, asked_pause: asked_pause(response) }
        }
        _ => Failure::Permanent(why),
    }
}

/// From `Retry-After`, or from the seconds to the reset in `RateLimit: "api";r=0;t=55`.
fn asked_pause(response: &Response) -> Option<Duration> {
    let seconds = |text: &str| text.trim().parse().ok().map(Duration::from_secs);
    let until = |date: &str| {
        Some(httpdate::parse_http_date(date).ok()?.duration_since(SystemTime::now()).unwrap_or_default())
    };
    let reset = || {
        let limit = text(response, "ratelimit").filter(|_| response.status() == 429)?;
        limit.split([';', ',']).find_map(|field| seconds(field.trim().strip_prefix("t=")?))
    };
    text(response, header::RETRY_AFTER)
        .and_then(|after| seconds(after).or_else(|| until(after)))
        .or_else(reset)
}

/// Asks for the bytes from `first`, to `last` or to the end.
pub fn range(first: u64, last: Option<u64>) -> HeaderMap {
    let value = format!("bytes={first}-{}", last.map(|last| last.to_string()).unwrap_or_default());
    HeaderMap::from_iter([(header::RANGE, value.try_into().expect("digits are valid in a header"))])
}

/// Where a body starts within its object, and the object's size if the server gives it.
pub fn start_and_size(response: &Response) -> Option<(u64, Option<u64>)> {
    match response.status() {
        StatusCode::OK => Some((0, response.content_length())),
        StatusCode::PARTIAL_CONTENT => {
            let (range, size) =
                text(response, header::CONTENT_RANGE)?.strip_prefix("bytes ")?.split_once('/')?;
            Some((range.split_once('-')?.0.parse().ok()?, size.parse().ok()))
        }
        _ => None,
    }
}

pub fn text(response: &Response, name: impl AsHeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

/// Without the password and the query, which may be a signature.
pub fn shown(url: &Url) -> String {
    format!("{}{}", url.origin().ascii_serialization(), url.path())
}
