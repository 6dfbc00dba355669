//! `hf://`: a repository on the Hugging Face Hub. The revision is pinned to its commit first.

use std::{fs::File, path::PathBuf, sync::Arc};

use reqwest::{Url, header::HeaderMap};
use ring::digest;
use serde::{Deserialize, de::DeserializeOwned};
use strew_peer::{
    ingest::Filter,
    origin::{FileTag, KnownFiles},
};
use strew_protocol::{Invalid, invalid, listing, small_file};

use super::{
    Object, Opened, PAGES_MAX, Pinned,
    client::{self, Client, Secrets, join, next_page},
    downloads::{Download, Sink},
    http::Transfer,
    hub_address::HubAddress,
    parse_endpoint, printable, select, variable,
};

const ENDPOINT: &str = "https://huggingface.co";
const ANSWER_MEBIBYTES_MAX: usize = 256;

#[derive(Clone)]
struct Hub {
    client: Arc<Client>,
    /// For the endpoint alone, and not for a server that a redirect or the link to a next page names.
    secrets: Option<Secrets>,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

#[derive(Deserialize)]
struct Listed {
    r#type: String,
    path: String,
    #[serde(default)]
    size: u64,
    /// Git's hash.
    oid: Option<String>,
    lfs: Option<Lfs>,
}

#[derive(Deserialize)]
struct Lfs {
    /// SHA-256.
    oid: String,
}

/// What the listing says of a file's bytes.
struct Digests {
    oid: Option<String>,
    sha256: Option<String>,
}

/// A path at one commit.
struct Found {
    commit: String,
    path: String,
    /// With their whole paths.
    objects: Vec<Object<Digests>>,
}

pub async fn open(rest: &str, filter: &Filter) -> Result<Opened, Invalid> {
    let HubAddress { kind, repository, readings } = HubAddress::parse(rest)?;
    let mut endpoint = parse_endpoint("HF_ENDPOINT", &variable("HF_ENDPOINT").unwrap_or(ENDPOINT.into()))?;
    let client = Arc::new(Client::new()?);
    let mut secrets = Secrets::take_from(&mut endpoint, &client);
    if secrets.is_none()
        && let Some((token, from)) = token()?
    {
        secrets = Secrets::authorization(&endpoint, &format!("Bearer {token}"));
        if secrets.is_none() {
            invalid!("{from} holds a control character");
        }
    }
    let hub = Hub { client, secrets };
    let api = join(&endpoint, ["api", kind].iter().chain(&repository));
    let Found { commit, path, mut objects } = hub.find(&api, readings).await.map_err(with_hint)?;

    let prefix = (kind != "models").then_some(&kind);
    let files = join(&endpoint, prefix.into_iter().chain(&repository).chain(&["resolve", &commit]));
    let base = join(&files, path.split('/').filter(|name| !name.is_empty()));
    let is_file = matches!(&objects[..], [only] if !path.is_empty() && only.path == path);
    for object in objects.iter_mut().filter(|_| !path.is_empty()) {
        object.path = object.path.get(path.len() + 1..).unwrap_or_default().into();
    }
    let (size, tree, objects) = match is_file {
        true => (objects[0].size, None, objects),
        false => select(objects, filter).map(|(tree, objects)| (None, Some(tree), objects))?,
    };
    let url_of =
        move |object: &Object<Digests>| join(&base, object.path.split('/').filter(|name| !name.is_empty()));
    let tag = |object: &Object<Digests>| {
        let digest = object.detail.sha256.as_ref().or(object.detail.oid.as_ref());
        let tag = digest.map_or_else(|| url_of(object).into(), |digest| format!("{endpoint} {digest}"));
        (object.path.as_bytes().into(), FileTag { tag, size: object.size.unwrap_or(0) })
    };
    let known_files = Arc::new(KnownFiles::new(objects.iter().map(tag).collect()));
    let known = known_files.clone();
    let needed = objects.into_iter().filter(move |object| known.skipped(object.path.as_bytes()).is_none());
    let downloads = needed.map(move |object| {
        let hub = hub.clone();
        let url = url_of(&object);
        let name = if object.path.is_empty() { String::new() } else { printable(&object.path) + ": " };
        let named = move |why| with_hint(Invalid(format!("{name}{why}")));
        Download::new(object.size, async move |sink| hub.download(url, object, &sink).await.map_err(named))
    });
    let last_name =
        path.rsplit('/').find(|name| !name.is_empty()).unwrap_or(repository[repository.len() - 1]).into();
    let pinned = Some(Pinned { commit: printable(&commit), last_name, known_files });
    Ok(Opened { name: format!("hf://{rest}"), downloads: Box::new(downloads), size, tree, pinned })
}

/// The token that the Hub's own tools would use, and where it is from.
fn token() -> Result<Option<(String, String)>, Invalid> {
    if let Some(token) = variable("HF_TOKEN") {
        return Ok(Some((token, "HF_TOKEN".into())));
    }
    let is_on = |value: String| matches!(value.to_ascii_uppercase().as_str(), "1" | "ON" | "YES" | "TRUE");
    if variable("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some_and(is_on) {
        return Ok(None);
    }
    let path_in = |name: &str| variable(name).map(PathBuf::from);
    let cache = || path_in("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let home = || path_in("HF_HOME").or_else(|| Some(cache()?.join("huggingface")));
    let path = path_in("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")));
    // Public repositories need no token, so one that this user may not read is no error.
    let Some(path) = path.filter(|path| File::open(path).is_ok()) else { return Ok(None) };
    let token = small_file::read_text(&path, 1)?.trim().to_owned();
    Ok((!token.is_empty()).then(|| (token, path.display().to_string())))
}

fn is_refusal(why: &Invalid) -> bool {
    ["answers 400", "answers 401", "answers 403", "answers 404"].iter().any(|status| why.0.contains(status))
}

fn with_hint(why: Invalid) -> Invalid {
    let hint = "check the name, and for a private or gated repository `hf auth login` or HF_TOKEN";
    if is_refusal(&why) { Invalid(format!("{why}; {hint}")) } else { why }
}

impl Hub {
    /// Takes the first of the revisions and paths that exists.
    async fn find(&self, api: &Url, readings: Vec<(String, String)>) -> Result<Found, Invalid> {
        let mut first_error = None;
        for (revision, path) in readings {
            let error = match self.ask(&join(api, ["revision", &revision])).await {
                Ok((Revision { sha }, _)) => match self.list_path(&join(api, ["tree", &sha]), &path).await? {
                    Some(objects) => return Ok(Found { commit: sha, path, objects }),
                    None => Invalid(format!("revision {revision} has no file or folder {path}")),
                },
                Err(why) if is_refusal(&why) => why,
                Err(why) => return Err(why),
            };
            first_error.get_or_insert(error);
        }
        Err(first_error.expect("an address has a reading"))
    }

    /// All that lies under a path, or else the file at it. The Hub lists a file only with its folder.
    async fn list_path(&self, tree: &Url, path: &str) -> Result<Option<Vec<Object<Digests>>>, Invalid> {
        if path.is_empty() {
            return self.list(tree.clone(), true).await.map(Some);
        }
        let list_folder =
            async |names: &[&str], is_recursive| match self.list(join(tree, names), is_recursive).await {
                Err(why) if is_refusal(&why) => Ok(Vec::new()),
                listed => listed,
            };
        let names = Vec::from_iter(path.split('/'));
        let mut objects = list_folder(&names, true).await?;
        objects.retain(|object| object.path.strip_prefix(path).is_some_and(|rest| rest.starts_with('/')));
        if objects.is_empty() {
            let siblings = list_folder(&names[..names.len() - 1], false).await?;
            objects.extend(siblings.into_iter().find(|object| object.path == path && object.size.is_some()));
        }
        Ok((!objects.is_empty()).then_some(objects))
    }

    async fn list(&self, mut url: Url, is_recursive: bool) -> Result<Vec<Object<Digests>>, Invalid> {
        url.set_query(Some(&format!("recursive={is_recursive}&expand=false")));
        let mut objects = Vec::new();
        for _ in 0..PAGES_MAX {
            let (page, next): (Vec<Listed>, _) = self.ask(&url).await?;
            let object = |Listed { r#type, path, size, oid, lfs }| Object {
                path,
                size: (r#type == "file").then_some(size),
                // A gated repository masks its hashes.
                detail: Digests {
                    oid: oid.filter(|oid| is_hex(oid, 40)),
                    sha256: lfs.map(|lfs| lfs.oid).filter(|oid| is_hex(oid, 64)),
                },
            };
            objects.extend(page.into_iter().map(object));
            listing::check_count(objects.len() as u64)?;
            let Some(next) = next else { return Ok(objects) };
            url = next;
        }
        invalid!("the listing has more than {PAGES_MAX} pages")
    }

    /// An answer, and its next page.
    async fn ask<T: DeserializeOwned>(&self, url: &Url) -> Result<(T, Option<Url>), Invalid> {
        let attempt = || async {
            let mut response = self.client.get(url, &HeaderMap::new(), self.secrets.as_ref()).await?.response;
            let bytes = client::read_body(&mut response, ANSWER_MEBIBYTES_MAX).await?;
            Ok((bytes, next_page(&response)?))
        };
        let (bytes, next) = self.client.retry(&client::shown(url), attempt).await?;
        match serde_json::from_slice(&bytes) {
            Ok(answer) => Ok((answer, next)),
            Err(error) => invalid!("the answer is not the Hub's: {error}"),
        }
    }

    async fn download(self, url: Url, object: Object<Digests>, sink: &Sink) -> Result<(), Invalid> {
        let wanted = object.detail.sha256;
        let mut hasher = digest::Context::new(&digest::SHA256);
        let transfer = Transfer::begin(self.client, url, self.secrets, object.size).await?;
        transfer.run(sink, |bytes| hasher.update(bytes)).await?;
        let found: String = hasher.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        if wanted.is_some_and(|wanted| !wanted.eq_ignore_ascii_case(&found)) {
            invalid!("its SHA-256 is not the one that the Hub lists");
        }
        Ok(())
    }
}

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}
