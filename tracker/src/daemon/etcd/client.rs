//! Requests to etcd's JSON gateway, which takes no generated code: members, signing in, and errors.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use reqwest::{
    StatusCode,
    header::{AUTHORIZATION, HeaderValue},
};
use serde_json::{Value, json};
use strew_protocol::{Invalid, invalid, lock, printable, small_file};
use tracing::warn;

/// Fits a bundle of all public certificate authorities.
const FILE_MEBIBYTES_MAX: u64 = 4;

pub struct EtcdConfig {
    pub urls: Vec<String>,
    /// PEM files: whom to trust, and our certificate with its key.
    pub authority: Option<PathBuf>,
    pub identity: Option<PathBuf>,
    pub user: Option<String>,
    pub password_file: Option<PathBuf>,
}

pub struct Client {
    http: reqwest::Client,
    urls: Vec<String>,
    /// Moves on with each failure.
    turn: AtomicUsize,
    /// The request that signs in. It holds the password.
    login: Option<Value>,
    token: Mutex<Token>,
    /// The last error that is in the log, by member and kind of request.
    logged: Mutex<BTreeMap<(usize, &'static str), String>>,
}

#[derive(Clone)]
enum Token {
    Missing,
    /// Authentication is off in etcd, for now.
    NotNeeded,
    Granted(HeaderValue),
}

#[derive(Debug, thiserror::Error)]
#[error("{text}")]
pub struct Error {
    pub kind: ErrorKind,
    text: String,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ErrorKind {
    /// The member is down, slow or cut off. The request may have been applied, or still be.
    Unavailable,
    /// etcd is over its quota. The write that takes it there may have been applied.
    Full,
    /// The token is missing or has expired.
    BadToken,
    AuthenticationOff,
    Refused,
}

impl Client {
    pub fn new(config: EtcdConfig) -> Result<Self, Invalid> {
        let urls: Vec<_> = config.urls.iter().map(|url| complete_url(url)).collect::<Result<_, _>>()?;
        let unusable = |error| Invalid(format!("cannot use the certificates for etcd: {error}"));
        let mut http = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
        if let Some(path) = &config.authority {
            http =
                http.tls_certs_only(reqwest::Certificate::from_pem_bundle(&read(path)?).map_err(unusable)?);
        } else if urls.iter().all(|url| !url.to_lowercase().starts_with("https://")) {
            http = http.tls_certs_only([]);
        }
        if let Some(path) = &config.identity {
            http = http.identity(reqwest::Identity::from_pem(&read(path)?).map_err(unusable)?);
        }
        Ok(Self {
            http: http.build().map_err(unusable)?,
            urls,
            turn: AtomicUsize::new(0),
            login: login(&config)?,
            token: Mutex::new(Token::Missing),
            logged: Mutex::default(),
        })
    }

    /// Asks one member. If that fails, the error is logged unless it is the same as before, and the next
    /// call asks the next member.
    pub async fn call(&self, path: &'static str, request: &Value, timeout: Duration) -> Result<Value, Error> {
        let turn = self.turn.load(Relaxed);
        let member = turn % self.urls.len();
        let url = &self.urls[member];
        let mut answer = self.post_signed_in(url, path, request, timeout).await;
        if self.login.is_some() && answer.as_ref().is_err_and(|error| error.kind == ErrorKind::BadToken) {
            self.forget_token();
            answer = self.post_signed_in(url, path, request, timeout).await;
        }
        let Err(Error { kind, text }) = answer else {
            lock(&self.logged).remove(&(member, path));
            return answer;
        };
        self.turn.store(turn + 1, Relaxed);
        let text = format!("cannot use etcd at {url}: {text}");
        let previous = lock(&self.logged).insert((member, path), text.clone());
        if previous.as_ref() != Some(&text) {
            warn!("{text}; still trying");
        }
        Err(Error { kind, text })
    }

    pub fn forget_token(&self) {
        *lock(&self.token) = Token::Missing;
    }

    async fn post_signed_in(
        &self,
        url: &str,
        path: &str,
        request: &Value,
        timeout: Duration,
    ) -> Result<Value, Error> {
        let mut token = lock(&self.token).clone();
        if let (Token::Missing, Some(login)) = (&token, &self.login) {
            token = self.sign_in(url, login, timeout).await?;
            *lock(&self.token) = token.clone();
        }
        self.post(url, path, request, token, timeout).await
    }

    async fn sign_in(&self, url: &str, login: &Value, timeout: Duration) -> Result<Token, Error> {
        let answer = match self.post(url, "auth/authenticate", login, Token::Missing, timeout).await {
            Err(error) if error.kind == ErrorKind::AuthenticationOff => return Ok(Token::NotNeeded),
            answer => answer?,
        };
        match answer["token"].as_str().and_then(|token| HeaderValue::from_str(token).ok()) {
            Some(mut token) => {
                token.set_sensitive(true);
                Ok(Token::Granted(token))
            }
            None => {
                Err(Error { kind: ErrorKind::Refused, text: "it gives no token for the password".into() })
            }
        }
    }

    async fn post(
        &self,
        url: &str,
        path: &str,
        request: &Value,
        token: Token,
        timeout: Duration,
    ) -> Result<Value, Error> {
        let mut post = self.http.post(format!("{url}/v3/{path}")).timeout(timeout).body(request.to_string());
        if let Token::Granted(token) = token {
            post = post.header(AUTHORIZATION, token);
        }
        let response = post.send().await?;
        let status = response.status();
        let body = response.bytes().await?;
        let answer = serde_json::from_slice::<Value>(&body).unwrap_or_default();
        // A stream, such as that of renewals, has its error in a field, whatever the status.
        if status.is_success() && answer.is_object() && answer["error"].is_null() {
            return Ok(answer);
        }
        let message = [&answer["message"], &answer["error"]["message"], &answer["error"]]
            .into_iter()
            .find_map(Value::as_str)
            .map_or_else(|| String::from_utf8_lossy(&body), Into::into);
        Err(Error::from_reply(status, message.trim()))
    }
}

impl Error {
    /// The gateway's codes are too coarse and differ between versions. Its texts are what etcd's own client
    /// goes by.
    fn from_reply(status: StatusCode, message: &str) -> Self {
        const SIGN_IN: &str = "; check --etcd-user and --etcd-password-file";
        let says = |text| message.contains(text);
        let (kind, advice) = if says("database space exceeded") {
            (ErrorKind::Full, "; compact and defragment etcd, then run `etcdctl alarm disarm`")
        } else if says("invalid auth token") || says("user name is empty") || says("auth store is old") {
            (ErrorKind::BadToken, SIGN_IN)
        } else if says("authentication is not enabled") {
            (ErrorKind::AuthenticationOff, "")
        } else if says("authentication failed") {
            (ErrorKind::Refused, SIGN_IN)
        } else if says("permission denied") {
            (ErrorKind::Refused, "; its user must be able to read and write the prefix strew/")
        } else if says("CommonName") {
            (ErrorKind::Refused, "; give --etcd-key a certificate with no common name, and use --etcd-user")
        } else if status.is_server_error() {
            (ErrorKind::Unavailable, "")
        } else {
            (ErrorKind::Refused, "")
        };
        Self { kind, text: format!("{status} {}{advice}", printable(message)) }
    }
}

impl From<reqwest::Error> for Error {
    fn from(error: reqwest::Error) -> Self {
        let mut cause: &dyn std::error::Error = &error;
        while let Some(source) = cause.source() {
            cause = source;
        }
        Self { kind: ErrorKind::Unavailable, text: cause.to_string() }
    }
}

fn complete_url(url: &str) -> Result<String, Invalid> {
    let scheme = if url.contains("://") { "" } else { "http://" };
    let url = format!("{scheme}{}", url.trim().trim_end_matches('/'));
    match reqwest::Url::parse(&url) {
        Ok(parsed) if matches!(parsed.scheme(), "http" | "https") && !url.contains('@') => Ok(url),
        _ => invalid!(
            "--etcd takes URLs such as https://etcd1:2379, with no user or password; \
             give those with --etcd-user and --etcd-password-file"
        ),
    }
}

fn login(config: &EtcdConfig) -> Result<Option<Value>, Invalid> {
    match (&config.user, &config.password_file) {
        (None, None) => Ok(None),
        // etcdctl takes NAME:PASSWORD, and the web UI shows every flag.
        (Some(user), _) if user.contains(':') => {
            invalid!("--etcd-user takes a name alone; put the password in a file, for --etcd-password-file")
        }
        (Some(user), Some(path)) => {
            let text = String::from_utf8(read(path)?).unwrap_or_default();
            match text.trim_end_matches(['\r', '\n']) {
                "" => invalid!("{} must hold the password for etcd, as text", path.display()),
                password => Ok(Some(json!({ "name": user, "password": password }))),
            }
        }
        _ => invalid!("give both --etcd-user and --etcd-password-file, or neither"),
    }
}

fn read(path: &Path) -> Result<Vec<u8>, Invalid> {
    small_file::read(path, FILE_MEBIBYTES_MAX)
        .map_err(|error| Invalid(format!("cannot read {}: {error}", path.display())))
}
