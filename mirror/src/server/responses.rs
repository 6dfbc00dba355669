//! Turns a client's request into a question, and the answer into a response.

use std::{io, ops::Range, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::stream;
use http::{HeaderName, HeaderValue, Method, StatusCode, header, request::Parts, uri::Authority};
use http_body_util::{BodyExt, Full, Limited, StreamBody, combinators::UnsyncBoxBody};
use http_range::{HttpRange, HttpRangeParseError};
use hyper::body::{Frame, Incoming};
use serde_json::json;
use strew_protocol::{
    digest::Digest,
    object::{Object, ObjectKey},
};
use tokio::time;

use super::{Server, download::Source, release::Release};
use crate::{
    messages::{Answer, Body},
    name::{Name, NameError, Request},
};

const FORM_BYTES_MAX: usize = 1 << 20;
const FORM_TIMEOUT: Duration = Duration::from_secs(10);
/// The tracker trades a password for a token, if the registry wants one.
const CHALLENGE: &str = "Basic realm=\"strew mirror\"";
/// What podman and skopeo answer to that when they have no password.
const EMPTY_LOGIN: &str = "Basic Og==";

/// Marks the URL that the Hub's client is given for a download.
const STARTS_OVER: &str = "starts-over";

pub type Response = http::Response<UnsyncBoxBody<Bytes, io::Error>>;

impl Server {
    pub(super) async fn respond(&self, request: http::Request<Incoming>) -> Response {
        let (head, body) = request.into_parts();
        let mut response = match self.respond_or_refuse(&head, body).await {
            Ok(response) => response,
            Err(answer) => plain_response(&head, &answer),
        };
        let is_ping = is_ping(&head);
        if is_for_registry(&head) {
            set(&mut response, "docker-distribution-api-version", "registry/2.0");
            // podman and skopeo send a password only if the answer to their ping has asked for one.
            if is_ping || response.status() == StatusCode::UNAUTHORIZED {
                set(&mut response, "www-authenticate", CHALLENGE);
            }
        }
        set(&mut response, "x-content-type-options", "nosniff");
        response
    }

    async fn respond_or_refuse(&self, head: &Parts, body: Incoming) -> Result<Response, Answer> {
        let mut request = read_request(head, body).await?;
        if is_ping(head) && request.form.is_none() {
            let mut answer = Answer::new(200, Body::Bytes(b"{}".into()));
            answer.set_header("content-type", "application/json");
            return Ok(plain_response(head, &answer));
        }
        let name = Name::parse(&request).map_err(|error| Answer::problem(status_of(error), error))?;
        let answer = self.resolve(&name, &mut request).await;
        let Body::Object(key, target) = &answer.body else { return Ok(plain_response(head, &answer)) };
        let source = Source {
            downloads: self.downloads.clone(),
            object: Object { key: key.clone(), name: name.shown() },
            request: Arc::new(Request { target: target.clone(), ..request }),
        };
        let mut response = self.object_response(head, &answer, source).await?;
        // The Hub's client downloads from there, and so gets the file that it has just been told of, also if its branch moves.
        if head.method == Method::HEAD && !is_for_registry(head) {
            set(&mut response, "location", &format!("{}{target}?{STARTS_OVER}", origin(head)));
        }
        Ok(response)
    }

    /// A client may have one login for the mirror, whichever registry it pulls from. So that goes only to one that demands
    /// it, and `request` keeps it only then.
    async fn resolve(&self, name: &Name, request: &mut Request) -> Arc<Answer> {
        if name.repository().is_some() && request.authorization.is_some() {
            let anonymous = Request { authorization: None, ..request.clone() };
            let answer = self.tracker.resolve(name.clone(), anonymous.clone()).await;
            if !matches!(answer.status, 401 | 403) {
                *request = anonymous;
                return answer;
            }
        }
        self.tracker.resolve(name.clone(), request.clone()).await
    }

    async fn object_response(
        &self,
        head: &Parts,
        answer: &Answer,
        source: Source,
    ) -> Result<Response, Answer> {
        let ObjectKey { digest, size } = source.object.key.clone();
        if size == 0 && Digest::of(digest.algorithm(), b"") != digest {
            return Err(Answer::problem(502, "the upstream names no bytes, and a digest that is not theirs"));
        }
        let range = requested_range(head, answer, size).map_err(|refusal| *refusal)?;
        if head.method == Method::HEAD || size == 0 {
            return Ok(ranged_response(answer, None, size, full(Bytes::new())));
        }
        let is_resuming = range.as_ref().is_some_and(|range| range.start > 0) && is_open_ended(head);
        if !is_resuming || self.doubts.may_resume(&digest, None) {
            let release = self.release(source.clone(), range.clone().unwrap_or(0..size)).await?;
            // The transfer that the client's beginning has come from may have ended meanwhile.
            if !is_resuming || release.may_resume() {
                return Ok(ranged_response(answer, range, size, streamed(release)));
            }
        }
        if !can_start_over(head) {
            return Err(Answer::problem(
                409,
                "an earlier response with this file was never verified; read it from its start",
            ));
        }
        Ok(ranged_response(answer, None, size, streamed(self.release(source, 0..size).await?)))
    }

    /// The status waits for the first bytes, so that a failure until then is a proper error.
    async fn release(&self, source: Source, range: Range<u64>) -> Result<Release, Answer> {
        let mut release = Release::start(self.objects.clone(), self.doubts.clone(), source, range);
        release.ready().await.map_err(|why| Answer::problem(502, why))?;
        Ok(release)
    }
}

async fn read_request(head: &Parts, body: Incoming) -> Result<Request, Answer> {
    let texts = |name| head.headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    let form = match head.method {
        Method::GET | Method::HEAD => None,
        Method::POST => {
            let read = time::timeout(FORM_TIMEOUT, Limited::new(body, FORM_BYTES_MAX).collect()).await;
            let Ok(Ok(form)) = read else {
                return Err(Answer::problem(413, "a request's body has at most 1 MiB, and 10 s"));
            };
            Some((texts(header::CONTENT_TYPE).next().unwrap_or_default().into(), form.to_bytes().into()))
        }
        _ => return Err(Answer::problem(405, NameError::ReadOnly)),
    };
    Ok(Request {
        target: head.uri.path_and_query().map(ToString::to_string).unwrap_or_default(),
        accept: Vec::from_iter(texts(header::ACCEPT)).join(", "),
        form,
        authorization: texts(header::AUTHORIZATION).find(|&value| value != EMPTY_LOGIN).map(Into::into),
    })
}

fn status_of(error: NameError) -> u16 {
    match error {
        NameError::Unknown | NameError::BadReference => 404,
        NameError::BadPath => 400,
        NameError::ReadOnly => 405,
    }
}

fn is_for_registry(head: &Parts) -> bool {
    is_ping(head) || head.uri.path().starts_with("/v2/")
}

fn is_ping(head: &Parts) -> bool {
    matches!(head.uri.path(), "/v2" | "/v2/")
}

fn is_open_ended(head: &Parts) -> bool {
    text(head, "range").ends_with('-')
}

/// Whether the client notices that it gets the whole for a range. The streams of the Hub's `HfFileSystem` do not.
fn can_start_over(head: &Parts) -> bool {
    !text(head, "user-agent").contains("hf_hub/") || head.uri.query() == Some(STARTS_OVER)
}

/// How the client has reached the mirror, which may be through a proxy that speaks TLS.
fn origin(head: &Parts) -> String {
    let scheme = if text(head, "x-forwarded-proto") == "https" { "https" } else { "http" };
    Authority::try_from(text(head, "host")).map(|host| format!("{scheme}://{host}")).unwrap_or_default()
}

fn text<'a>(head: &'a Parts, header: &str) -> &'a str {
    head.headers.get(header).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// `None` for the whole, which is also the answer to several ranges, and to one that makes no sense.
fn requested_range(head: &Parts, answer: &Answer, size: u64) -> Result<Option<Range<u64>>, Box<Answer>> {
    let is_same = |tag: &HeaderValue| answer.header("etag").is_some_and(|own| tag == own);
    let range =
        head.headers.get(header::RANGE).filter(|_| head.headers.get(header::IF_RANGE).is_none_or(is_same));
    match range
        .filter(|_| head.method == Method::GET)
        .map(|range| HttpRange::parse_bytes(range.as_bytes(), size))
    {
        Some(Ok(ranges)) => match ranges[..] {
            [HttpRange { start, length: length @ 1.. }] => Ok(Some(start..start + length)),
            _ => Ok(None),
        },
        Some(Err(HttpRangeParseError::NoOverlap)) => {
            let mut refusal =
                Answer::problem(416, format!("the range begins after the last of {size} bytes"));
            refusal.set_header("content-range", format!("bytes */{size}"));
            Err(refusal.into())
        }
        _ => Ok(None),
    }
}

/// For an answer that has its body with it.
fn plain_response(head: &Parts, answer: &Answer) -> Response {
    let mut response = match &answer.body {
        Body::Bytes(bytes) => {
            let size = bytes.len() as u64;
            let range = match answer.is_success().then(|| requested_range(head, answer, size)) {
                Some(Err(refusal)) => return plain_response(head, &refusal),
                Some(Ok(range)) => range,
                None => None,
            };
            let part = range.clone().unwrap_or(0..size);
            ranged_response(
                answer,
                range,
                size,
                full(Bytes::copy_from_slice(&bytes[part.start as usize..part.end as usize])),
            )
        }
        Body::Problem(why) => problem_response(head, answer, why),
        Body::Object(..) => unreachable!("an object is read from the cache"),
    };
    if let Some(target) = &answer.next_page {
        // The Hub's client takes the link as it is, and those of registries take only a path.
        let origin = if is_for_registry(head) { String::new() } else { origin(head) };
        set(&mut response, "link", &format!("<{origin}{target}>; rel=\"next\""));
    }
    response
}

fn problem_response(head: &Parts, answer: &Answer, why: &str) -> Response {
    let message = format!("strew mirror: {why}");
    let code = match answer.status {
        401 => "UNAUTHORIZED",
        403 => "DENIED",
        404 if head.uri.path().contains("/blobs/") => "BLOB_UNKNOWN",
        404 => "NAME_UNKNOWN",
        405 => "UNSUPPORTED",
        429 => "TOOMANYREQUESTS",
        _ => "UNKNOWN",
    };
    let json = match is_for_registry(head) {
        true => json!({ "errors": [{ "code": code, "message": message }] }),
        false => json!({ "error": message }),
    };
    let text = json.to_string();
    let mut response = ranged_response(answer, None, text.len() as u64, full(text.into()));
    set(&mut response, "content-type", "application/json");
    // An answer to HEAD has only this.
    set(&mut response, "x-error-message", &message.replace(|c: char| !(' '..='~').contains(&c), "?"));
    response
}

fn ranged_response(
    answer: &Answer,
    range: Option<Range<u64>>,
    size: u64,
    body: UnsyncBoxBody<Bytes, io::Error>,
) -> Response {
    let mut response = Response::new(body);
    *response.status_mut() = StatusCode::from_u16(answer.status).unwrap_or(StatusCode::BAD_GATEWAY);
    set(&mut response, "content-type", "application/octet-stream");
    for (name, value) in &answer.headers {
        set(&mut response, name, value);
    }
    if answer.is_success() {
        set(&mut response, "accept-ranges", "bytes");
    }
    if let Some(Range { start, end }) = range {
        *response.status_mut() = StatusCode::PARTIAL_CONTENT;
        set(&mut response, "content-range", &format!("bytes {start}-{}/{size}", end - 1));
    }
    set(&mut response, "content-length", &range.map_or(size, |range| range.end - range.start).to_string());
    response
}

fn streamed(release: Release) -> UnsyncBoxBody<Bytes, io::Error> {
    let next = async |mut release: Release| {
        let bytes = release.next().await.map_err(io::Error::other)?;
        Ok(bytes.map(|bytes| (Frame::data(bytes), release)))
    };
    StreamBody::new(stream::try_unfold(release, next)).boxed_unsync()
}

fn full(bytes: Bytes) -> UnsyncBoxBody<Bytes, io::Error> {
    Full::new(bytes).map_err(|never| match never {}).boxed_unsync()
}

/// What no header can hold is left out.
fn set(response: &mut Response, name: &str, value: &str) {
    if let (Ok(name), Ok(value)) = (HeaderName::try_from(name), HeaderValue::try_from(value)) {
        response.headers_mut().insert(name, value);
    }
}
