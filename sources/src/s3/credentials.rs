//! Fetches the keys of an identity, and renews those that expire.

use std::{
    process::Stdio,
    sync::Arc,
    time::{Duration, Instant},
};

use object_store::{
    ClientOptions, RetryConfig,
    aws::{AmazonS3Builder, AmazonS3ConfigKey as ConfigKey, AwsCredential, AwsCredentialProvider},
    client::{HttpClient, HttpConnector},
};
use reqwest::{RequestBuilder, Response, StatusCode, Url, header};
use serde::Deserialize;
use strew_protocol::{Invalid, invalid, small_file};
use time::{OffsetDateTime, format_description::well_known::Rfc3339};
use tokio::{io::AsyncReadExt, process::Command, sync::Mutex};

use super::settings::{Identity, is_one_word};
use crate::{
    client::{self, Client},
    explain,
    retry::Failure,
};

/// Keys are renewed this long before they expire.
const RENEWAL_MARGIN: Duration = Duration::from_secs(300);
/// Between two renewals, since a source may go on giving keys that are about to expire.
const RENEWAL_PAUSE: Duration = Duration::from_secs(5);
/// A command may be waiting for a one-time code.
const PROCESS_TIMEOUT: Duration = Duration::from_secs(120);
/// A machine that is not on AWS has no metadata service, and should learn so soon.
const LOCAL_CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// Of a token file, and of an answer with keys.
const MEBIBYTES_MAX: u64 = 1;

pub struct Credentials {
    source: Source,
    /// How errors name the source, and what to do about them.
    name: String,
    advice: &'static str,
    cached: Mutex<Option<Cached>>,
}

enum Source {
    Keys(Arc<AwsCredential>),
    Process(Vec<String>),
    Container {
        http: reqwest::Client,
        url: Url,
        token: Option<String>,
        token_file: Option<String>,
    },
    Machine {
        http: reqwest::Client,
        metadata: Url,
        allows_version_1: bool,
    },
    /// It has a cache of its own.
    WebIdentity(AwsCredentialProvider),
}

struct Cached {
    keys: Arc<AwsCredential>,
    expires: Option<OffsetDateTime>,
    asked_at: Instant,
}

/// What a command prints, or a container's agent answers.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Answer {
    access_key_id: String,
    secret_access_key: String,
    #[serde(alias = "Token")]
    session_token: Option<String>,
    expiration: Option<String>,
}

/// Lends the library a client that follows no redirect.
#[derive(Debug)]
struct Connector(reqwest::Client);

impl Credentials {
    /// `None` for an anonymous identity. Nothing is contacted yet.
    pub fn new(identity: Identity, region: &str, client: &Client) -> Result<Option<Self>, Invalid> {
        let (source, name, advice) = match identity {
            Identity::Anonymous(_) => return Ok(None),
            Identity::Keys(keys) => (Source::Keys(keys.into()), "the settings".into(), ""),
            Identity::Process(words) => {
                (Source::Process(words), "the profile's credential_process".into(), "")
            }
            Identity::Cli { profile } => {
                let words = ["aws", "configure", "export-credentials", "--profile", &profile];
                let source = Source::Process(words.map(String::from).into());
                let advice =
                    "; a profile with a role or single sign-on needs version 2 of the AWS CLI, logged in";
                (source, format!("`{}`", words.join(" ")), advice)
            }
            Identity::Container { url, token, token_file } => {
                let source = Source::Container { http: local_client(&url)?, url, token, token_file };
                (source, "the container's role".into(), "")
            }
            Identity::WebToken { token_file, role, session, sts } => {
                // The library would read a file of any size.
                small_file::read_text(token_file.as_ref(), MEBIBYTES_MAX)?;
                let mut builder = AmazonS3Builder::new()
                    .with_bucket_name("unused")
                    .with_region(region)
                    .with_http_connector(Connector(client.http.clone()))
                    .with_retry(RetryConfig { max_retries: 5, ..RetryConfig::default() })
                    .with_config(ConfigKey::WebIdentityTokenFile, token_file)
                    .with_config(ConfigKey::RoleArn, role)
                    .with_config(ConfigKey::RoleSessionName, session.unwrap_or("strew".into()));
                if let Some(sts) = sts {
                    builder = builder.with_config(ConfigKey::StsEndpoint, sts);
                }
                let store = builder.build().map_err(|error| explain(&error))?;
                (Source::WebIdentity(store.credentials().clone()), "the pod's role".into(), "")
            }
            Identity::Machine { metadata, allows_version_1 } => {
                let source = Source::Machine { http: local_client(&metadata)?, metadata, allows_version_1 };
                let advice = "; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or for a public bucket AWS_SKIP_SIGNATURE=true";
                (source, "the machine's role".into(), advice)
            }
        };
        Ok(Some(Self { source, name, advice, cached: Mutex::default() }))
    }

    /// A source that has given keys before is taken to be down only for a while.
    pub async fn get(&self) -> Result<Arc<AwsCredential>, Failure> {
        let mut cached = self.cached.lock().await;
        let is_fresh = |cached: &&Cached| {
            cached.is_valid_in(RENEWAL_MARGIN)
                || cached.asked_at.elapsed() < RENEWAL_PAUSE && cached.is_valid_in(Duration::ZERO)
        };
        if let Some(fresh) = cached.as_ref().filter(is_fresh)
            && !matches!(self.source, Source::WebIdentity(_))
        {
            return Ok(fresh.keys.clone());
        }
        let failure = match self.source.fetch().await {
            Ok(new) => return Ok(cached.insert(new).keys.clone()),
            Err(failure) => {
                failure.map(|why| format!("cannot get AWS keys from {}: {why}{}", self.name, self.advice))
            }
        };
        match &mut *cached {
            Some(old) if old.expires.is_some() && old.is_valid_in(Duration::ZERO) => {
                old.asked_at = Instant::now();
                Ok(old.keys.clone())
            }
            Some(_) => Err(Failure::temporary(failure.why())),
            None => Err(failure),
        }
    }
}

impl Source {
    async fn fetch(&self) -> Result<Cached, Failure> {
        let (keys, expires) = match self {
            Self::Keys(keys) => (keys.clone(), None),
            Self::WebIdentity(provider) => {
                (provider.get_credential().await.map_err(|error| explain(&error))?, None)
            }
            Self::Process(words) => match tokio::time::timeout(PROCESS_TIMEOUT, run(words)).await {
                Ok(output) => parse_answer(&output?)?,
                Err(_) => invalid!("it has not ended after {} s", PROCESS_TIMEOUT.as_secs()),
            },
            Self::Container { http, url, token, token_file } => {
                let read = |path: &String| small_file::read_text(path.as_ref(), MEBIBYTES_MAX);
                let mut request = http.get(url.clone());
                if let Some(token) = token_file.as_ref().map(read).transpose()?.as_ref().or(token.as_ref()) {
                    request = request.header(header::AUTHORIZATION, token.trim());
                }
                parse_answer(&ask(request).await?)?
            }
            Self::Machine { http, metadata, allows_version_1 } => {
                parse_answer(&ask_machine(http, metadata, *allows_version_1).await?)?
            }
        };
        if !is_one_word(&keys.key_id) || !keys.token.as_deref().is_none_or(is_one_word) {
            invalid!("they hold a space, or a character that is not plain ASCII");
        }
        Ok(Cached { keys, expires, asked_at: Instant::now() })
    }
}

impl Cached {
    fn is_valid_in(&self, time: Duration) -> bool {
        self.expires.is_none_or(|expires| OffsetDateTime::now_utc() + time < expires)
    }
}

impl HttpConnector for Connector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.0.clone()))
    }
}

/// For a service on this machine. A proxy would see the keys, or answer with its own.
fn local_client(url: &Url) -> Result<reqwest::Client, Invalid> {
    let builder = client::builder().no_proxy().connect_timeout(LOCAL_CONNECT_TIMEOUT);
    let builder = if url.scheme() == "http" { builder.tls_certs_only([]) } else { builder };
    builder.build().map_err(|error| explain(&error))
}

/// Returns the command's output. It shares our terminal, for its prompts and errors.
async fn run(words: &[String]) -> Result<Vec<u8>, Invalid> {
    let failed = |error| Invalid(format!("cannot run {}: {error}", words[0]));
    let mut command = Command::new(&words[0]);
    let mut child =
        command.args(&words[1..]).stdout(Stdio::piped()).kill_on_drop(true).spawn().map_err(failed)?;
    let mut output = Vec::new();
    let stdout = child.stdout.take().expect("it is piped");
    stdout.take(MEBIBYTES_MAX << 20).read_to_end(&mut output).await.map_err(failed)?;
    let status = child.wait().await.map_err(failed)?;
    if !status.success() {
        invalid!("it ended with {status}");
    }
    Ok(output)
}

/// Asks EC2's metadata service for a session, the role's name, and then its keys.
async fn ask_machine(
    http: &reqwest::Client,
    metadata: &Url,
    allows_version_1: bool,
) -> Result<Vec<u8>, Failure> {
    let base = metadata.as_str().trim_end_matches('/');
    let open = http.put(format!("{base}/latest/api/token")).header(header::CONTENT_LENGTH, 0);
    let opened =
        open.header("x-aws-ec2-metadata-token-ttl-seconds", 600).send().await.map_err(client::broken)?;
    let session = match opened.status() {
        StatusCode::FORBIDDEN if allows_version_1 => None,
        _ => Some(read_answer(opened).await?),
    };
    let get = |role: &str| {
        let request = http.get(format!("{base}/latest/meta-data/iam/security-credentials/{role}"));
        ask(match &session {
            Some(session) => request.header("x-aws-ec2-metadata-token", session.trim_ascii()),
            None => request,
        })
    };
    let role = get("").await?;
    get(String::from_utf8_lossy(&role).trim()).await
}

async fn ask(request: RequestBuilder) -> Result<Vec<u8>, Failure> {
    read_answer(request.send().await.map_err(client::broken)?).await
}

async fn read_answer(mut response: Response) -> Result<Vec<u8>, Failure> {
    if !response.status().is_success() {
        return Err(client::refusal(&response, None));
    }
    client::read_body(&mut response, MEBIBYTES_MAX as usize).await
}

fn parse_answer(bytes: &[u8]) -> Result<(Arc<AwsCredential>, Option<OffsetDateTime>), Invalid> {
    // The parser's own error may quote a secret.
    let Ok(answer) = serde_json::from_slice::<Answer>(bytes) else {
        invalid!("the answer is not JSON with an AccessKeyId and a SecretAccessKey");
    };
    let Ok(expires) = answer.expiration.map(|time| OffsetDateTime::parse(&time, &Rfc3339)).transpose() else {
        invalid!("the Expiration is not a time such as 2030-01-01T12:00:00Z");
    };
    let token = answer.session_token.filter(|token| !token.is_empty());
    let keys = AwsCredential { key_id: answer.access_key_id, secret_key: answer.secret_access_key, token };
    Ok((keys.into(), expires))
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
        net::TcpListener,
    };

    use super::*;

    /// Plays a container's agent and a machine's metadata service, on loopback.
    async fn serve(listener: TcpListener) {
        let keys = |id| {
            let expiry = "2999-01-01T00:00:00Z";
            serde_json::json!({"AccessKeyId": id, "SecretAccessKey": "s", "Token": "t", "Expiration": expiry})
                .to_string()
        };
        while let Ok((stream, _)) = listener.accept().await {
            let mut stream = BufReader::new(stream);
            let mut head = String::new();
            while stream.read_line(&mut head).await.unwrap() > 2 {}
            let has_session = head.contains("x-aws-ec2-metadata-token: session");
            let body = match head.split(" HTTP").next().unwrap() {
                "GET /pod" if head.contains("authorization: proof") => keys("pod"),
                "PUT /latest/api/token" => "session".into(),
                "GET /latest/meta-data/iam/security-credentials/" if has_session => "role\n".into(),
                "GET /latest/meta-data/iam/security-credentials/role" if has_session => keys("machine"),
                _ => "<html>Welcome</html>".into(),
            };
            stream.write_all(format!("HTTP/1.0 200 OK\r\n\r\n{body}").as_bytes()).await.unwrap();
        }
    }

    #[tokio::test]
    async fn a_container_and_a_machine_give_their_own_keys() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let base = Url::parse(&format!("http://{}", listener.local_addr().unwrap())).unwrap();
        tokio::spawn(serve(listener));
        let client = Client::new().unwrap();
        let key_id = async |identity| {
            let credentials = Credentials::new(identity, "us-east-1", &client).unwrap().unwrap();
            credentials.get().await.ok().map(|keys| keys.key_id.clone())
        };
        let url = base.join("pod").unwrap();
        let pod = Identity::Container { url, token: Some("proof".into()), token_file: None };
        assert_eq!(key_id(pod).await.unwrap(), "pod");
        let machine = |metadata| Identity::Machine { metadata, allows_version_1: false };
        assert_eq!(key_id(machine(base.join("other").unwrap())).await, None);
        assert_eq!(key_id(machine(base)).await.unwrap(), "machine");
    }
}
