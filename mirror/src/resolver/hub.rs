//! Asks a Hugging Face Hub.

use reqwest::{Method, Url, header};
use serde_json::Value;
use strew_protocol::{
    digest::{Algorithm, Digest},
    invalid,
    object::ObjectKey,
};
use strew_sources::{
    client::{self, Client, REDIRECTS_MAX, Secrets},
    retry::Failure,
};

use super::{copy_headers, passed_on, url_of};
use crate::{
    messages::{Answer, Body, COMMIT_HEADER},
    name::{self, Name, Request},
};

/// Xet's headers are not among them, or the client would go round the mirror.
const HEADERS: [&str; 6] =
    ["content-type", COMMIT_HEADER, "x-error-code", "x-error-message", "retry-after", "ratelimit"];

pub struct Hub<'a> {
    pub client: &'a Client,
    pub base: &'a Url,
}

impl Hub<'_> {
    pub async fn resolve(&self, name: &Name, request: &Request) -> Result<Answer, Failure> {
        let secrets =
            request.authorization.as_ref().and_then(|value| Secrets::authorization(self.base, value));
        match name {
            Name::HubFile { .. } => self.resolve_file(name, secrets).await,
            _ => self.call(name, request, secrets).await,
        }
    }

    /// The Hub names a large file's hash and size in the redirect to its CDN, and redirects within itself for others.
    async fn resolve_file(&self, name: &Name, own_secrets: Option<Secrets>) -> Result<Answer, Failure> {
        let mut url = url_of(self.base, name);
        let mut secrets = own_secrets.clone();
        let mut commit = None;
        let mut linked_tag = None;
        for _ in 0..REDIRECTS_MAX {
            let reply = self.client.send(Method::HEAD, &url, secrets.as_ref(), |request| request).await?;
            let response = &reply.response;
            let text = |name: &str| client::text(response, name).map(String::from);
            let next = client::redirection(response)?;
            commit = commit.or(text(COMMIT_HEADER));
            linked_tag = linked_tag.or(text("x-linked-etag"));
            let linked_size = text("x-linked-size").filter(|_| linked_tag.is_some());
            if next.is_none() && !response.status().is_success() {
                let mut answer = Answer::new(response.status().as_u16(), Body::Bytes(Vec::new()));
                copy_headers(response, &HEADERS[1..], &mut answer);
                return Ok(answer);
            }
            if let Some(next) = next.filter(|_| linked_size.is_none()) {
                url = next;
                secrets = reply.secrets;
                continue;
            }
            let Some(commit) = commit.filter(|commit| name::is_commit(commit)) else {
                invalid!("it names no commit for the file, so it is not a Hub");
            };
            let tag = linked_tag.or(text("etag"));
            let size = linked_size.or(text("content-length")).and_then(|size| size.parse().ok());
            let pinned = name.pinned(&commit).expect("a file can be pinned to a commit");
            let mut answer =
                self.file_answer(&pinned, tag.as_deref().and_then(digest_of).zip(size), own_secrets).await?;
            answer.set_header(COMMIT_HEADER, commit);
            answer.headers.extend(tag.map(|tag| ("etag".into(), tag)));
            return Ok(answer);
        }
        invalid!("there are too many redirects")
    }

    /// A file that has no hash could not be checked after a way through the swarm, so it comes with the answer.
    async fn file_answer(
        &self,
        pinned: &Name,
        hash: Option<(Digest, u64)>,
        secrets: Option<Secrets>,
    ) -> Result<Answer, Failure> {
        let url = url_of(self.base, pinned);
        if let Some((digest, size)) = hash {
            return Ok(Answer::new(200, Body::Object(ObjectKey { digest, size }, self.target_of(&url))));
        }
        let reply = self.client.request(&url, &Default::default(), secrets.as_ref()).await?;
        let response = self.client.follow(reply, &Default::default()).await?.response;
        let unhashed = |why| format!("it names no hash and size for the file, and {why}");
        passed_on(response, &[]).await.map_err(|failure| failure.map(unhashed))
    }

    async fn call(
        &self,
        name: &Name,
        request: &Request,
        mut secrets: Option<Secrets>,
    ) -> Result<Answer, Failure> {
        let mut url = url_of(self.base, name);
        for _ in 0..REDIRECTS_MAX {
            let reply = match request.form.clone() {
                Some((kind, form)) => {
                    let finish = |request: reqwest::RequestBuilder| {
                        request.header(header::CONTENT_TYPE, kind).body(form)
                    };
                    self.client.send(Method::POST, &url, secrets.as_ref(), finish).await?
                }
                None => self.client.request(&url, &Default::default(), secrets.as_ref()).await?,
            };
            if let Some(next) = client::redirection(&reply.response)? {
                url = next;
                secrets = reply.secrets;
                continue;
            }
            let next_page = client::next_page(&reply.response)?.map(|url| self.target_of(&url));
            let mut answer = Answer { next_page, ..passed_on(reply.response, &HEADERS).await? };
            if answer.is_success() {
                adapt_json(&mut answer);
            }
            return Ok(answer);
        }
        invalid!("there are too many redirects")
    }

    /// Where the mirror serves this URL of the Hub.
    fn target_of(&self, url: &Url) -> String {
        let path = url.path().strip_prefix(self.base.path().trim_end_matches('/')).unwrap_or(url.path());
        format!("/hf{path}{}", url.query().map(|query| format!("?{query}")).unwrap_or_default())
    }
}

/// An ETag of the Hub is the file's SHA-256 if it is stored apart from git, and else its id in git.
fn digest_of(tag: &str) -> Option<Digest> {
    let digits = tag.trim_start_matches("W/").trim_matches('"');
    Digest::from_hex(Algorithm::Sha256, digits).or_else(|| Digest::from_hex(Algorithm::GitBlob, digits))
}

/// Takes out what would send the client to Xet, and notes the commit that a repository's description names.
fn adapt_json(answer: &mut Answer) {
    let Body::Bytes(bytes) = &mut answer.body else { return };
    let Ok(mut json) = serde_json::from_slice::<Value>(bytes) else { return };
    if remove_xet(&mut json) {
        *bytes = json.to_string().into();
    }
    if let Some(commit) = json.get("sha").and_then(Value::as_str).filter(|commit| name::is_commit(commit)) {
        answer.set_header(COMMIT_HEADER, commit);
    }
}

/// Returns whether there was any. The parser has limited the depth.
fn remove_xet(json: &mut Value) -> bool {
    let mut found = json.as_object_mut().is_some_and(|fields| fields.shift_remove("xetHash").is_some());
    match json {
        Value::Array(items) => items.iter_mut().for_each(|item| found |= remove_xet(item)),
        Value::Object(fields) => fields.values_mut().for_each(|field| found |= remove_xet(field)),
        _ => {}
    }
    found
}
