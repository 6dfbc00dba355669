//! The upstreams that the tracker is told to mirror, and its own credentials for them.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    str::FromStr,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::Url;
use serde::Deserialize;
use strew_protocol::{Invalid, invalid, printable, small_file};

use crate::name::{self, HUB, Repository};

const DOCKER_HUB_HOSTS: [&str; 3] = ["docker.io", "index.docker.io", "registry-1.docker.io"];
const AUTH_FILE_MEBIBYTES_MAX: u64 = 1;

pub struct Config {
    pub hub: Option<UpstreamUrl>,
    pub registries: Vec<Registry>,
    pub auth_file: Option<PathBuf>,
    /// Where answers are kept across restarts.
    pub folder: PathBuf,
}

#[derive(Clone)]
pub struct UpstreamUrl(pub(super) Url);

#[derive(Clone)]
pub struct Registry {
    pub(super) name: String,
    pub(super) url: Url,
}

/// `Authorization` values by registry, each with the start of the repositories' names that it is for.
#[derive(Default)]
pub(super) struct Credentials(BTreeMap<(String, String), String>);

#[derive(Deserialize)]
struct DockerConfig {
    auths: BTreeMap<String, DockerAuth>,
}

#[derive(Deserialize)]
struct DockerAuth {
    auth: Option<String>,
    username: Option<String>,
    password: Option<String>,
    identitytoken: Option<String>,
}

impl UpstreamUrl {
    /// The error leaves the text out, since it may hold a password.
    pub fn parse(flag: &str, text: &str) -> Result<Self, Invalid> {
        let url = strew_sources::parse_endpoint(&format!("the URL of {flag}"), text)?;
        if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
            invalid!(
                "the URL of {flag} takes no user, password or query; a registry's credentials go in --mirror-auth"
            );
        }
        Ok(Self(url))
    }
}

impl FromStr for Registry {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (name, url) = text.split_once('=').map_or((text, None), |(name, url)| (name, Some(url.trim())));
        let name = name.trim().to_ascii_lowercase();
        if !name::is_registry(&name) || name == HUB {
            invalid!(
                "--mirror-registry takes NAME[=URL], as in ghcr.io or registry.local=http://10.0.0.5:5000"
            );
        }
        let host = if DOCKER_HUB_HOSTS.contains(&name.as_str()) { "registry-1.docker.io" } else { &name };
        let url = url.map_or(format!("https://{host}"), |url| {
            url.trim_end_matches('/').trim_end_matches("/v2").into()
        });
        Ok(Self { name, url: UpstreamUrl::parse("--mirror-registry", &url)?.0 })
    }
}

impl Registry {
    fn is_called(&self, host: &str) -> bool {
        let is_docker_hub = |host: &str| DOCKER_HUB_HOSTS.contains(&host);
        host == self.name || host == self.url.authority() || is_docker_hub(host) && is_docker_hub(&self.name)
    }
}

impl Credentials {
    /// No error quotes the file.
    pub fn read(path: &Path, registries: &[Registry]) -> Result<Self, Invalid> {
        let shown = path.display();
        let text = small_file::read_text(path, AUTH_FILE_MEBIBYTES_MAX)?;
        let config: DockerConfig = serde_json::from_str(&text).map_err(|error| {
            let (line, column) = (error.line(), error.column());
            Invalid(format!("{shown} is not JSON with \"auths\", as `docker login` writes it: see line {line}, column {column}"))
        })?;
        let mut credentials = BTreeMap::new();
        for (key, entry) in config.auths {
            let address = key.split_once("://").map_or(key.as_str(), |(_, rest)| rest).to_ascii_lowercase();
            let (host, path) = address.split_once('/').unwrap_or((&address, ""));
            let prefix = match path.trim_end_matches('/') {
                "" | "v1" | "v2" => String::new(),
                path => format!("{path}/"),
            };
            for registry in registries.iter().filter(|registry| registry.is_called(host)) {
                let value = entry
                    .authorization()
                    .map_err(|why| Invalid(format!("{shown}: {} {why}", printable(host))))?;
                credentials.insert((registry.name.clone(), prefix.clone()), value);
            }
        }
        if credentials.is_empty() {
            invalid!("{shown} has credentials for none of the registries that --mirror-registry names");
        }
        Ok(Self(credentials))
    }

    /// Of several that fit, the one with the longest prefix.
    pub fn for_repository(&self, repository: &Repository) -> Option<String> {
        let name = format!("{}/", repository.name);
        let fits = |(registry, prefix): &(String, String)| {
            *registry == repository.registry && name.starts_with(prefix)
        };
        self.0.iter().rfind(|(key, _)| fits(key)).map(|(_, value)| value.clone())
    }
}

impl DockerAuth {
    fn authorization(&self) -> Result<String, &'static str> {
        let given = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
        if given(&self.identitytoken).is_some() {
            return Err(
                "has an identity token, which strew cannot use; log in with a user and a password or access token",
            );
        }
        let pair = match (given(&self.auth), given(&self.username), given(&self.password)) {
            (Some(auth), ..) => {
                let pair = BASE64_STANDARD.decode(auth.trim()).ok().filter(|pair| pair.contains(&b':'));
                pair.ok_or("has an \"auth\" that is not USER:PASSWORD in base64")?
            }
            (None, Some(user), Some(password)) => format!("{user}:{password}").into(),
            _ => {
                return Err(
                    "has no password, as when a credential helper keeps it; write the file with `skopeo login --authfile`",
                );
            }
        };
        Ok(format!("Basic {}", BASE64_STANDARD.encode(pair.trim_ascii_end())))
    }
}
