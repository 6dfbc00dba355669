//! What a request's path asks of which upstream. Nothing else in a request decides which server is contacted.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use strew_protocol::digest::{Algorithm, Digest};

/// What the Hub is called among the upstreams.
pub const HUB: &str = "hf";

const REPOSITORY_KINDS: [&str; 3] = ["models", "datasets", "spaces"];
/// What may follow a repository in the Hub's API. All of it only reads.
const HUB_CALLS: [&str; 6] = ["revision", "tree", "paths-info", "refs", "commits", "auth-check"];
const TAG_BYTES_MAX: usize = 128;
const REPOSITORY_BYTES_MAX: usize = 255;

/// What matters of a client's request. Both the node and the tracker parse it, since neither trusts its sender.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Request {
    /// The path and the query.
    pub target: String,
    pub accept: String,
    /// The type and the body of a POST.
    pub form: Option<(String, Vec<u8>)>,
    pub authorization: Option<String>,
}

/// Every part is unescaped, and none leads out of its folder.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Name {
    HubFile {
        repository: HubRepository,
        revision: String,
        path: Vec<String>,
    },
    /// The path follows `/api/`.
    HubCall {
        path: Vec<String>,
        query: String,
        form: Option<(String, Vec<u8>)>,
    },
    /// No request has it. It is where the last known commit of a branch or a tag is remembered.
    HubRevision {
        repository: HubRepository,
        revision: String,
    },
    /// Without `accept`, any type will do.
    Manifest {
        repository: Repository,
        reference: String,
        accept: Option<String>,
    },
    Blob {
        repository: Repository,
        digest: Digest,
    },
    /// Tags, or referrers.
    List {
        repository: Repository,
        path: [String; 2],
        query: String,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct HubRepository {
    kind: String,
    names: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Repository {
    pub registry: String,
    pub name: String,
}

#[derive(Debug, Clone, Copy, PartialEq, thiserror::Error)]
pub enum NameError {
    #[error(
        "the mirror serves /hf/ for downloads from a Hub, and /v2/ for pulls from a registry, and not this path"
    )]
    Unknown,
    #[error("the path has an empty part, `..`, a control character or bytes that are not UTF-8")]
    BadPath,
    #[error(
        "this is not a valid repository, tag or digest; the registry comes first in the name, as in docker.io/library/alpine"
    )]
    BadReference,
    #[error("the mirror only serves downloads; push and upload to the upstream itself")]
    ReadOnly,
}

impl Name {
    pub fn parse(request: &Request) -> Result<Self, NameError> {
        let (path, query) = request.target.split_once('?').unwrap_or((&request.target, ""));
        let name = match (path.strip_prefix("/hf/"), path.strip_prefix("/v2/")) {
            (Some(path), _) => Self::parse_hub(&split(path)?, query, request),
            (_, Some(path)) => Self::parse_registry(&split(path)?, query, request),
            _ => Err(NameError::Unknown),
        };
        let takes_form =
            |path: &[String]| matches!(path, [_, _, call, _] | [_, _, _, call, _] if call == "paths-info");
        match name {
            Ok(Self::HubCall { ref path, .. }) if takes_form(path) => name,
            _ if request.form.is_some() => Err(NameError::ReadOnly),
            _ => name,
        }
    }

    fn parse_hub(parts: &[String], query: &str, request: &Request) -> Result<Self, NameError> {
        let is_kind = |part: &String| REPOSITORY_KINDS.contains(&part.as_str());
        let call = |path: &[String]| Self::HubCall {
            path: path.into(),
            query: query.into(),
            form: request.form.clone(),
        };
        match parts {
            [api, path @ ..] if api == "api" => match path {
                [only] if only == "whoami-v2" => Ok(call(path)),
                [kind, rest @ ..] if is_kind(kind) && is_repository_call(rest) => Ok(call(path)),
                _ => Err(NameError::Unknown),
            },
            [kind, rest @ ..] if is_kind(kind) && kind != "models" => Self::parse_hub_file(kind, rest),
            _ => Self::parse_hub_file("models", parts),
        }
    }

    /// A repository has an owner and a name, or in old times only a name.
    fn parse_hub_file(kind: &str, parts: &[String]) -> Result<Self, NameError> {
        let file = |names: usize| match parts.split_at_checked(names)? {
            (names, [word, revision, path @ ..]) if word == "resolve" && !path.is_empty() => {
                let repository = HubRepository { kind: kind.into(), names: names.into() };
                Some(Self::HubFile { repository, revision: revision.clone(), path: path.into() })
            }
            _ => None,
        };
        file(2).or_else(|| file(1)).ok_or(NameError::Unknown)
    }

    fn parse_registry(parts: &[String], query: &str, request: &Request) -> Result<Self, NameError> {
        let [names @ .., kind, last] = parts else { return Err(NameError::Unknown) };
        let (ns, query): (Vec<_>, Vec<_>) =
            form_urlencoded::parse(query.as_bytes()).partition(|(key, _)| key == "ns");
        let repository = match (ns.first(), names) {
            (Some((_, registry)), _) => Repository::new(registry, names)?,
            (None, [registry, names @ ..]) => Repository::new(registry, names)?,
            (None, []) => return Err(NameError::Unknown),
        };
        let digest = last.parse::<Digest>().ok().filter(|digest| digest.algorithm() != Algorithm::GitBlob);
        match (kind.as_str(), digest) {
            ("blobs", Some(digest)) => Ok(Self::Blob { repository, digest }),
            ("manifests", Some(digest)) => {
                Ok(Self::Manifest { repository, reference: digest.to_string(), accept: None })
            }
            ("manifests", None) if is_tag(last) => Ok(Self::Manifest {
                repository,
                reference: last.clone(),
                accept: Some(request.accept.clone()),
            }),
            ("blobs" | "manifests" | "referrers", None) => Err(NameError::BadReference),
            (word, _) if word == "referrers" || word == "tags" && last == "list" => {
                let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish();
                Ok(Self::List { repository, path: [kind.clone(), last.clone()], query })
            }
            _ => Err(NameError::Unknown),
        }
    }

    pub fn repository(&self) -> Option<&Repository> {
        match self {
            Self::Manifest { repository, .. }
            | Self::Blob { repository, .. }
            | Self::List { repository, .. } => Some(repository),
            Self::HubFile { .. } | Self::HubCall { .. } | Self::HubRevision { .. } => None,
        }
    }

    pub fn upstream(&self) -> &str {
        self.repository().map_or(HUB, |repository| &repository.registry)
    }

    /// The path below the upstream's URL, and the query.
    pub fn at_upstream(&self) -> (Vec<String>, &str) {
        let in_registry = |repository: &Repository, rest: [&str; 2]| {
            ["v2"].into_iter().chain(repository.name.split('/')).chain(rest).map(String::from).collect()
        };
        match self {
            Self::HubFile { repository, revision, path } => {
                ([&repository.path()[..], &["resolve".into(), revision.clone()], path].concat(), "")
            }
            Self::HubCall { path, query, .. } => ([&["api".into()], &path[..]].concat(), query),
            Self::HubRevision { .. } => unreachable!("no request has this name"),
            Self::Manifest { repository, reference, .. } => {
                (in_registry(repository, ["manifests", reference]), "")
            }
            Self::Blob { repository, digest } => {
                (in_registry(repository, ["blobs", &digest.to_string()]), "")
            }
            Self::List { repository, path: [kind, last], query } => {
                (in_registry(repository, [kind, last]), query)
            }
        }
    }

    /// How `ls` shows the object that this names.
    pub fn shown(&self) -> String {
        match self {
            Self::HubFile { repository, path, .. } => {
                format!("{HUB}/{}/{}", repository.path().join("/"), path.join("/"))
            }
            _ => self
                .repository()
                .map_or(HUB.into(), |Repository { registry, name }| format!("{registry}/{name}")),
        }
    }

    /// Whether it names the same bytes for ever.
    pub fn is_immutable(&self) -> bool {
        match self {
            Self::HubFile { revision, .. } => is_commit(revision),
            Self::HubCall { path, .. } => {
                path.windows(2).any(|pair| pair[0] == "tree" && is_commit(&pair[1]))
            }
            Self::Manifest { reference, .. } => !is_tag(reference),
            Self::Blob { .. } => true,
            Self::HubRevision { .. } | Self::List { .. } => false,
        }
    }

    /// The branch or tag whose commit an answer to this gives.
    pub fn hub_revision(&self) -> Option<Self> {
        let (repository, revision) = match self {
            Self::HubFile { repository, revision, .. } => (repository.clone(), revision.clone()),
            Self::HubCall { path, .. } => match &path[..] {
                [kind, names @ .., word, revision] if word == "revision" => {
                    (HubRepository { kind: kind.clone(), names: names.into() }, revision.clone())
                }
                [kind, names @ ..] if names.len() <= 2 => {
                    (HubRepository { kind: kind.clone(), names: names.into() }, "main".into())
                }
                _ => return None,
            },
            _ => return None,
        };
        (!is_commit(&revision)).then_some(Self::HubRevision { repository, revision })
    }

    /// The same file or manifest, at the commit or by the digest that the upstream has given.
    pub fn pinned(&self, pin: &str) -> Option<Self> {
        match self.clone() {
            Self::HubFile { repository, path, .. } if is_commit(pin) => {
                Some(Self::HubFile { repository, revision: pin.into(), path })
            }
            Self::Manifest { repository, .. } => {
                Some(Self::Manifest { repository, reference: pin.into(), accept: None })
            }
            _ => None,
        }
    }

    /// The same tag, for a client that takes any type.
    pub fn of_any_type(&self) -> Option<Self> {
        let Self::Manifest { repository, reference, accept: Some(_) } = self.clone() else { return None };
        Some(Self::Manifest { repository, reference, accept: None })
    }
}

impl HubRepository {
    fn path(&self) -> Vec<String> {
        (self.kind != "models").then(|| self.kind.clone()).into_iter().chain(self.names.clone()).collect()
    }
}

impl Repository {
    fn new(registry: &str, names: &[String]) -> Result<Self, NameError> {
        let mut name = names.join("/");
        let is_allowed =
            |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"._-/".contains(&byte);
        if !(1..=REPOSITORY_BYTES_MAX).contains(&name.len())
            || !name.bytes().all(is_allowed)
            || !is_registry(registry)
        {
            return Err(NameError::BadReference);
        }
        let registry = registry.to_ascii_lowercase();
        // Clients add this themselves only when they know that they speak with Docker Hub.
        if registry == "docker.io" && !name.contains('/') {
            name.insert_str(0, "library/");
        }
        Ok(Self { registry, name })
    }
}

pub fn is_registry(name: &str) -> bool {
    (1..=REPOSITORY_BYTES_MAX).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_:[]".contains(&byte))
}

pub fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn is_tag(text: &str) -> bool {
    text.len() <= TAG_BYTES_MAX
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

/// Whether these are a repository's one or two names, alone or with a call that only reads.
fn is_repository_call(parts: &[String]) -> bool {
    (1..=2).contains(&parts.len())
        || parts.iter().skip(1).take(2).any(|part| HUB_CALLS.contains(&part.as_str()))
}

/// An escaped slash stays within its part, as in the revision `refs%2Fpr%2F1`. A server may still unescape it.
fn split(path: &str) -> Result<Vec<String>, NameError> {
    let is_harmless = |part: &Cow<str>| {
        !part.contains(char::is_control)
            && part.split(['/', '\\']).all(|name| !matches!(name, "" | "." | ".."))
    };
    let unescape =
        |part| percent_decode_str(part).decode_utf8().ok().filter(is_harmless).map(Cow::into_owned);
    let parts = path.strip_suffix('/').unwrap_or(path).split('/');
    parts.map(unescape).collect::<Option<_>>().ok_or(NameError::BadPath)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(target: &str) -> Result<String, NameError> {
        let name = Name::parse(&Request { target: target.into(), ..Request::default() })?;
        let (path, query) = name.at_upstream();
        Ok(format!("{} {} {query}", name.upstream(), path.join("|")).trim_end().into())
    }

    #[test]
    fn a_path_names_one_upstream_and_a_place_within_it() {
        for (target, expected) in [
            ("/hf/gpt2/resolve/main/a/b%20c", "hf gpt2|resolve|main|a|b c"),
            (
                "/hf/datasets/o/resolve/resolve/refs%2Fpr%2F1/f?download=1",
                "hf datasets|o|resolve|resolve|refs/pr/1|f",
            ),
            ("/hf/api/models/o/n/tree/main?cursor=x", "hf api|models|o|n|tree|main cursor=x"),
            ("/v2/docker.io/alpine/manifests/3", "docker.io v2|library|alpine|manifests|3"),
            ("/v2/a/blobs/tags/list?n=2&ns=Host%3A5000", "host:5000 v2|a|blobs|tags|list n=2"),
        ] {
            assert_eq!(check(target).as_deref(), Ok(expected));
        }
        for (target, expected) in [
            ("/hf/o/n/resolve/main/../../../settings", NameError::BadPath),
            ("/hf/o/n/resolve/main/%2e%2e%2fx", NameError::BadPath),
            ("/hf//other.example/n/resolve/main/f", NameError::BadPath),
            ("/hf/o/n/resolve/main/a%0d%0aHost:x", NameError::BadPath),
            ("/hf/api/models/o/n/xet-read-token/main", NameError::Unknown),
            ("/hf/api/settings/tokens", NameError::Unknown),
            ("/v2/alpine/manifests/3", NameError::BadReference),
            ("/v2/a/manifests/3?ns=listed@other.example", NameError::BadReference),
            ("/v2/r/a/blobs/git:ce013625030ba8dba906f756967f9e9ca394464a", NameError::BadReference),
            ("/v2/r/a%3Apush/manifests/3", NameError::BadReference),
            ("http://other.example/", NameError::Unknown),
        ] {
            assert_eq!(check(target), Err(expected), "{target}");
        }
    }
}
