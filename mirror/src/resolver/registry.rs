//! Asks registries, and logs in to them as each demands.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use reqwest::{
    Method, Response, StatusCode, Url,
    header::{self, HeaderMap, HeaderValue},
};
use serde::Deserialize;
use strew_protocol::{
    Invalid,
    digest::{Algorithm, Digest},
    invalid, lock,
    object::ObjectKey,
};
use strew_sources::{
    client::{self, Client, Secrets},
    retry::Failure,
};
use tracing::warn;

use super::{
    config::{Credentials, Registry},
    copy_headers, passed_on, url_of,
};
use crate::{
    messages::{Answer, Body, DIGEST_HEADER},
    name::{Name, Repository, Request},
};

const HEADERS: [&str; 3] = ["content-type", "oci-filters-applied", "retry-after"];
/// For a manifest that is asked for by its digest, and so can have only one type.
const ANY_MANIFEST: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json, */*";
/// A token lasts this long unless it says otherwise. It is used for three quarters of its time.
const TOKEN_SECONDS: u64 = 60;
const LOGIN_LIFETIME_MAX: Duration = Duration::from_secs(600);
/// Beyond this many, all are forgotten.
const LOGINS_MAX: usize = 4096;
const TOKEN_MEBIBYTES_MAX: usize = 1;

pub struct Registries {
    pub all: Vec<Registry>,
    auth_file: Option<PathBuf>,
    credentials: Mutex<Credentials>,
    /// By repository and caller's credentials.
    logins: Mutex<HashMap<(String, Option<String>), LoginSlot>>,
}

/// It is locked while it is renewed, so that happens once.
type LoginSlot = Arc<tokio::sync::Mutex<Option<Login>>>;

/// What a registry accepts for one repository.
#[derive(Clone)]
pub struct Login {
    pub authorization: Option<String>,
    /// It is the password from `--mirror-auth` itself, which may allow more than pulls.
    pub is_tracker_password: bool,
    expires_at: Instant,
}

#[derive(Deserialize)]
struct Token {
    token: Option<String>,
    access_token: Option<String>,
    expires_in: Option<u64>,
}

/// One request to a registry.
struct Call<'a> {
    client: &'a Client,
    method: Method,
    url: Url,
    headers: HeaderMap,
    /// Without a name, it is a login to the registry as a whole.
    repository: &'a Repository,
    caller: Option<&'a String>,
}

impl Registries {
    pub fn new(all: Vec<Registry>, auth_file: Option<PathBuf>) -> Result<Self, Invalid> {
        let credentials = auth_file.as_ref().map(|path| Credentials::read(path, &all)).transpose()?;
        Ok(Self {
            all,
            auth_file,
            credentials: Mutex::new(credentials.unwrap_or_default()),
            logins: Mutex::default(),
        })
    }

    pub async fn resolve(
        &self,
        client: &Client,
        base: &Url,
        (name, request): (&Name, &Request),
        previous: Option<&Answer>,
    ) -> Result<Answer, Failure> {
        let mut call = Call::new(client, base, name, request);
        match name {
            Name::Blob { digest, .. } => {
                let (response, _) = self.send(&call).await?;
                let size = client::text(&response, header::CONTENT_LENGTH).and_then(|size| size.parse().ok());
                let mut answer = Answer::new(response.status().as_u16(), Body::Problem(refusal(&response)));
                copy_headers(&response, &["retry-after"], &mut answer);
                if answer.is_success() {
                    let Some(size) = size else { invalid!("it names no size for the blob") };
                    answer.body =
                        Body::Object(ObjectKey { digest: digest.clone(), size }, request.target.clone());
                    answer.set_header(DIGEST_HEADER, digest);
                }
                Ok(answer)
            }
            Name::Manifest { reference, accept, .. } => {
                let accept = accept.as_deref().filter(|accept| !accept.is_empty()).unwrap_or(ANY_MANIFEST);
                call.headers.extend(HeaderValue::from_str(accept).map(|accept| (header::ACCEPT, accept)));
                self.resolve_manifest(call, reference, previous).await
            }
            _ => {
                let (response, _) = self.send(&Call { method: Method::GET, ..call }).await?;
                let next_page = client::next_page(&response)?.map(|next| with_query(&request.target, &next));
                Ok(Answer { next_page, ..passed_on(response, &HEADERS).await? })
            }
        }
    }

    /// Docker Hub counts a GET against its limit and a HEAD not, so a manifest that is known is only compared.
    async fn resolve_manifest(
        &self,
        call: Call<'_>,
        reference: &str,
        previous: Option<&Answer>,
    ) -> Result<Answer, Failure> {
        if let Some(previous) = previous.filter(|previous| previous.is_success()) {
            let (response, _) = self.send(&call).await?;
            if response.status().is_success()
                && client::text(&response, DIGEST_HEADER) == previous.header(DIGEST_HEADER)
            {
                return Ok(previous.clone());
            }
        }
        let (response, _) = self.send(&Call { method: Method::GET, ..call }).await?;
        let named =
            reference.parse().ok().or_else(|| client::text(&response, DIGEST_HEADER)?.parse::<Digest>().ok());
        let mut answer = passed_on(response, &HEADERS).await?;
        if let (true, Body::Bytes(bytes)) = (answer.is_success(), &answer.body) {
            let found = Digest::of(named.as_ref().map_or(Algorithm::Sha256, Digest::algorithm), bytes);
            if named.is_some_and(|named| named != found) {
                invalid!("the manifest does not have the digest that names it");
            }
            answer.set_header("etag", format!("\"{found}\""));
            answer.set_header(DIGEST_HEADER, found);
        }
        Ok(answer)
    }

    /// What to send with a download of this blob.
    pub async fn login(
        &self,
        client: &Client,
        base: &Url,
        name: &Name,
        request: &Request,
    ) -> Result<Login, Failure> {
        let call = Call::new(client, base, name, request);
        if let Some(login) = self.login_slot(&call).lock().await.clone().filter(Login::is_valid) {
            return Ok(login);
        }
        match self.send(&call).await? {
            (response, login) if response.status().is_success() => Ok(login),
            (response, _) => Err(client::refusal(&response, None)),
        }
    }

    /// Whether it is a registry, and takes the tracker's credentials if there are any.
    pub async fn check(&self, client: &Client, registry: &Registry) -> Result<(), Failure> {
        let repository = &Repository { registry: registry.name.clone(), name: String::new() };
        let url = client::join(&registry.url, ["v2", ""]);
        let call =
            Call { client, method: Method::GET, url, headers: HeaderMap::new(), repository, caller: None };
        let (response, _) = self.send(&call).await?;
        match response.status() {
            StatusCode::OK => Ok(()),
            StatusCode::UNAUTHORIZED if lock(&self.credentials).for_repository(repository).is_none() => {
                Ok(())
            }
            StatusCode::UNAUTHORIZED => invalid!("it refuses the credentials in --mirror-auth"),
            _ => Err(client::refusal(&response, None)),
        }
    }

    async fn send(&self, call: &Call<'_>) -> Result<(Response, Login), Failure> {
        let slot = self.login_slot(call);
        let known = slot.lock().await.clone().filter(Login::is_valid);
        if let Some(login) = &known {
            let response = call.send(login).await?;
            if response.status() != StatusCode::UNAUTHORIZED {
                return Ok((response, login.clone()));
            }
        }
        let mut slot = slot.lock().await;
        let is_renewed = |login: &Login| {
            login.is_valid() && Some(login.expires_at) != known.as_ref().map(|known| known.expires_at)
        };
        if let Some(login) = slot.clone().filter(is_renewed) {
            drop(slot);
            return Ok((call.send(&login).await?, login));
        }
        let mut login = Login::new(None, LOGIN_LIFETIME_MAX);
        let mut response = call.send(&login).await?;
        if response.status() == StatusCode::UNAUTHORIZED
            && response.url().origin() == call.url.origin()
            && let Some(offered) = self.meet_challenge(call, &response).await?
        {
            login = offered;
            response = call.send(&login).await?;
        }
        *slot = (response.status() != StatusCode::UNAUTHORIZED).then(|| login.clone());
        Ok((response, login))
    }

    fn login_slot(&self, call: &Call) -> LoginSlot {
        let mut logins = lock(&self.logins);
        if logins.len() >= LOGINS_MAX {
            logins.clear();
        }
        let Repository { registry, name } = call.repository;
        logins.entry((format!("{registry}/{name}"), call.caller.cloned())).or_default().clone()
    }

    /// `None` if there are no credentials that the registry takes.
    async fn meet_challenge(&self, call: &Call<'_>, response: &Response) -> Result<Option<Login>, Failure> {
        let credentials = call.caller.cloned().or_else(|| self.own_credentials(call.repository));
        let challenges = client::text(response, header::WWW_AUTHENTICATE).map(http_auth::parse_challenges);
        let challenges = challenges.and_then(Result::ok).unwrap_or_default();
        let bearer = challenges.iter().find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"));
        let has_token =
            credentials.as_ref().is_some_and(|value| !value.to_ascii_lowercase().starts_with("basic "));
        let Some(bearer) = bearer.filter(|_| !has_token) else {
            let login = |value| Login {
                is_tracker_password: call.caller.is_none(),
                ..Login::new(Some(value), LOGIN_LIFETIME_MAX)
            };
            return Ok(credentials.map(login));
        };
        let parameter = |name: &str| {
            bearer
                .params
                .iter()
                .find(|(key, _)| key.eq_ignore_ascii_case(name))
                .map(|(_, value)| value.to_unescaped())
        };
        let Some(realm) = parameter("realm") else {
            invalid!("it asks for a token, and does not say where to get one")
        };
        let mut url = client::resolve(response, &realm)?;
        let name = &call.repository.name;
        let scope = (!name.is_empty()).then(|| ("scope", format!("repository:{name}:pull")));
        url.query_pairs_mut()
            .extend_pairs(parameter("service").map(|service| ("service", service)))
            .extend_pairs(scope);
        fetch_token(call.client, &url, credentials).await
    }

    /// The file is read anew, since some registries' passwords last only hours.
    fn own_credentials(&self, repository: &Repository) -> Option<String> {
        match Credentials::read(self.auth_file.as_ref()?, &self.all) {
            Ok(credentials) => *lock(&self.credentials) = credentials,
            Err(why) => warn!("{why}; going on with what it held before"),
        }
        lock(&self.credentials).for_repository(repository)
    }
}

impl Login {
    fn new(authorization: Option<String>, lifetime: Duration) -> Self {
        Self {
            authorization,
            is_tracker_password: false,
            expires_at: Instant::now() + lifetime.min(LOGIN_LIFETIME_MAX),
        }
    }

    fn is_valid(&self) -> bool {
        Instant::now() < self.expires_at
    }
}

impl<'a> Call<'a> {
    fn new(client: &'a Client, base: &Url, name: &'a Name, request: &'a Request) -> Self {
        Self {
            client,
            method: Method::HEAD,
            url: url_of(base, name),
            headers: HeaderMap::new(),
            repository: name.repository().expect("a registry's name has a repository"),
            caller: request.authorization.as_ref(),
        }
    }

    async fn send(&self, login: &Login) -> Result<Response, Failure> {
        let secrets = login.authorization.as_ref().and_then(|value| Secrets::authorization(&self.url, value));
        let finish = |request: reqwest::RequestBuilder| request.headers(self.headers.clone());
        let reply = self.client.send(self.method.clone(), &self.url, secrets.as_ref(), finish).await?;
        Ok(self.client.follow(reply, &self.headers).await?.response)
    }
}

async fn fetch_token(
    client: &Client,
    url: &Url,
    credentials: Option<String>,
) -> Result<Option<Login>, Failure> {
    let secrets = credentials.and_then(|value| Secrets::authorization(url, &value));
    let reply = client.request(url, &HeaderMap::new(), secrets.as_ref()).await?;
    let mut response = client.follow(reply, &HeaderMap::new()).await?.response;
    match response.status().as_u16() {
        200 => {}
        400..=404 => return Ok(None),
        _ => return Err(client::refusal(&response, None).map(|why| format!("for a token, {why}"))),
    }
    let token =
        serde_json::from_slice::<Token>(&client::read_body(&mut response, TOKEN_MEBIBYTES_MAX).await?).ok();
    let login = |token: Token| {
        let value =
            [token.token, token.access_token].into_iter().flatten().find(|value| !value.is_empty())?;
        let lifetime = Duration::from_secs(token.expires_in.unwrap_or(TOKEN_SECONDS)) / 4 * 3;
        Some(Login::new(Some(format!("Bearer {value}")), lifetime))
    };
    match token.and_then(login) {
        Some(login) => Ok(Some(login)),
        None => invalid!("its token service has answered without a token"),
    }
}

/// An answer to HEAD has no body that could say more.
fn refusal(response: &Response) -> String {
    format!("the registry answers {} for this blob", response.status())
}

/// `target` with the query of the registry's `link`, and still with its own `ns`.
fn with_query(target: &str, link: &Url) -> String {
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let ns = form_urlencoded::parse(query.as_bytes()).filter(|(key, _)| key == "ns");
    let query = form_urlencoded::Serializer::new(String::new())
        .extend_pairs(ns)
        .extend_pairs(link.query_pairs())
        .finish();
    format!("{path}?{query}")
}
