//! `hf://`: a repository on the Hugging Face Hub. The revision is pinned to its commit first.

use std::sync::Arc;

use reqwest::{
    Response, Url,
    header::{self, HeaderMap},
};
use ring::digest;
use serde::{Deserialize, de::DeserializeOwned};
use strew_peer::origin::Exclude;
use strew_protocol::{Invalid, invalid, listing};

use super::{
    Object, Opened, PAGES_MAX,
    client::{self, Client, Secrets},
    downloads::{Download, Sink},
    http::Transfer,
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
    lfs: Option<Lfs>,
}

#[derive(Deserialize)]
struct Lfs {
    /// SHA-256.
    oid: String,
}

pub async fn open(rest: &str, excludes: &[Exclude]) -> Result<Opened, Invalid> {
    let (repository, revision) =
        rest.trim_end_matches('/').split_once('@').unwrap_or((rest.trim_end_matches('/'), "main"));
    let names: Vec<_> = repository.split('/').collect();
    let (kind, id) = match names[..] {
        _ if revision.is_empty() || listing::check_path(repository.as_bytes()).is_err() => ("", &[][..]),
        [kind @ ("models" | "datasets" | "spaces"), _, _] => (kind, &names[1..]),
        [_] | [_, _] => ("models", &names[..]),
        _ => ("", &[][..]),
    };
    if id.is_empty() {
        invalid!("write hf://ORG/REPO[@REVISION], or hf://datasets/ORG/REPO; --exclude leaves files out");
    }
    let mut endpoint = parse_endpoint("HF_ENDPOINT", &variable("HF_ENDPOINT").unwrap_or(ENDPOINT.into()))?;
    let client = Arc::new(Client::new()?);
    let mut secrets = Secrets::take_from(&mut endpoint, &client);
    if secrets.is_none()
        && let Some(token) = variable("HF_TOKEN")
    {
        secrets = Secrets::authorization(&endpoint, &format!("Bearer {token}"));
        if secrets.is_none() {
            invalid!("HF_TOKEN holds a control character");
        }
    }
    let hub = Hub { client, secrets };
    let api = join(&endpoint, ["api", kind].iter().chain(id));

    let revision = percent_encoding::percent_decode_str(revision).decode_utf8_lossy();
    let (Revision { sha }, _) =
        hub.ask(&join(&api, ["revision", &revision])).await.map_err(|Invalid(why)| {
            Invalid(if why.contains("answers 4") {
                format!("{why}; check the name, and for a private or gated repository HF_TOKEN")
            } else {
                why
            })
        })?;
    let (tree, objects) = select(hub.list(join(&api, ["tree", &sha])).await?, excludes)?;
    let files =
        join(&endpoint, (kind != "models").then_some(&kind).into_iter().chain(id).chain(&["resolve", &sha]));
    let downloads = objects.into_iter().map(move |object| {
        let hub = hub.clone();
        let url = join(&files, object.path.split('/'));
        let path = printable(&object.path);
        let named = move |why| Invalid(format!("{path}: {why}"));
        Download::new(object.size, async move |sink| hub.download(url, object, &sink).await.map_err(named))
    });
    Ok(Opened { name: format!("hf://{rest}"), downloads: Box::new(downloads), size: None, tree: Some(tree) })
}

fn join(base: &Url, names: impl IntoIterator<Item = impl AsRef<str>>) -> Url {
    let mut url = base.clone();
    if let Ok(mut path) = url.path_segments_mut() {
        path.pop_if_empty().extend(names);
    }
    url
}

impl Hub {
    async fn list(&self, mut url: Url) -> Result<Vec<Object<Option<Lfs>>>, Invalid> {
        url.set_query(Some("recursive=true&expand=false"));
        let mut objects = Vec::new();
        for _ in 0..PAGES_MAX {
            let (page, next): (Vec<Listed>, _) = self.ask(&url).await?;
            let object = |Listed { r#type, path, size, lfs }| Object {
                path,
                size: (r#type == "file").then_some(size),
                detail: lfs,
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

    async fn download(self, url: Url, object: Object<Option<Lfs>>, sink: &Sink) -> Result<(), Invalid> {
        // A gated repository masks its hashes.
        let wanted = object
            .detail
            .map(|lfs| lfs.oid)
            .filter(|oid| oid.len() == 64 && oid.bytes().all(|digit| digit.is_ascii_hexdigit()));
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

fn next_page(response: &Response) -> Result<Option<Url>, Invalid> {
    let links = response.headers().get_all(header::LINK).into_iter().filter_map(|links| links.to_str().ok());
    let next = links
        .flat_map(|links| links.split('<'))
        .filter_map(|link| link.split_once('>'))
        .find(|(_, facts)| facts.replace('"', "").contains("rel=next"));
    next.map(|(target, _)| client::resolve(response, target)).transpose()
}
