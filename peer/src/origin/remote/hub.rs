//! `hf://`: a repository on the Hugging Face Hub. The revision is pinned to its commit first.

use reqwest::{Url, header};
use ring::digest;
use serde::{Deserialize, de::DeserializeOwned};
use strew_protocol::{Invalid, invalid, listing};

use super::{
    Object, explain,
    http::{self, Client},
    select,
    stream::{Download, Sink, Stream},
    variable,
};
use crate::origin::{Exclude, Input};

const ENDPOINT: &str = "https://huggingface.co";
const ANSWER_BYTES_MAX: usize = 256 << 20;
const PAGES_MAX: usize = 100_000;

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

pub async fn open(rest: &str, excludes: &[Exclude]) -> Result<Input, Invalid> {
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
    let endpoint = Url::parse(&variable("HF_ENDPOINT").unwrap_or(ENDPOINT.into()))
        .ok()
        .filter(|url| url.scheme().starts_with("http"));
    let Some(endpoint) = endpoint else { invalid!("HF_ENDPOINT is not an http:// or https:// URL") };
    let client = Client::new(variable("HF_TOKEN").map(|token| (token, endpoint.clone())))?;
    let api = join(&endpoint, ["api", kind].iter().chain(id));

    let revision = percent_encoding::percent_decode_str(revision).decode_utf8_lossy();
    let (Revision { sha }, _) =
        ask(&client, &join(&api, ["revision", &revision])).await.map_err(|Invalid(why)| {
            Invalid(if why.contains("answers 4") {
                format!("{why}; check the name, and for a private or gated repository HF_TOKEN")
            } else {
                why
            })
        })?;
    let (tree, objects) = select(list(&client, join(&api, ["tree", &sha])).await?, excludes)?;
    let files =
        join(&endpoint, (kind != "models").then_some(&kind).into_iter().chain(id).chain(&["resolve", &sha]));
    let downloads = objects.into_iter().map(move |object| {
        let (client, url, path) = (client.clone(), join(&files, object.path.split('/')), object.path.clone());
        let named = move |why| Invalid(format!("{path}: {why}"));
        Download::new(object.size, async move |sink| {
            download(client, url, object, &sink).await.map_err(named)
        })
    });
    Ok(Input::stream(format!("hf://{rest}"), Stream::new(downloads), None, Some(tree)))
}

fn join(base: &Url, names: impl IntoIterator<Item = impl AsRef<str>>) -> Url {
    let mut url = base.clone();
    if let Ok(mut path) = url.path_segments_mut() {
        path.pop_if_empty().extend(names);
    }
    url
}

async fn list(client: &Client, mut url: Url) -> Result<Vec<Object<Option<Lfs>>>, Invalid> {
    url.set_query(Some("recursive=true&expand=false"));
    let mut objects = Vec::new();
    for _ in 0..PAGES_MAX {
        let (page, next): (Vec<Listed>, _) = ask(client, &url).await?;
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
async fn ask<T: DeserializeOwned>(client: &Client, url: &Url) -> Result<(T, Option<Url>), Invalid> {
    let mut attempt = 0;
    loop {
        let (mut response, mut bytes) = (client.get(url, 0).await?, Vec::new());
        let links =
            response.headers().get_all(header::LINK).into_iter().filter_map(|links| links.to_str().ok());
        let next = links
            .flat_map(|links| links.split('<'))
            .filter_map(|link| link.split_once('>'))
            .find(|(_, facts)| facts.replace('"', "").contains("rel=next"));
        let next = next
            .map(|(target, _)| response.url().join(target))
            .transpose()
            .map_err(|error| explain(&error))?;
        let error = loop {
            match response.chunk().await {
                Ok(Some(_)) if bytes.len() > ANSWER_BYTES_MAX => {
                    invalid!("an answer has more than {ANSWER_BYTES_MAX} bytes")
                }
                Ok(Some(chunk)) => bytes.extend(chunk),
                Ok(None) => {
                    let answer = serde_json::from_slice(&bytes)
                        .map_err(|error| Invalid(format!("the answer is not the Hub's: {error}")))?;
                    return Ok((answer, next));
                }
                Err(error) => break error.without_url(),
            }
        };
        http::pause(url, explain(&error), None, &mut attempt).await?;
    }
}

async fn download(client: Client, url: Url, object: Object<Option<Lfs>>, sink: &Sink) -> Result<(), Invalid> {
    // A gated repository masks its hashes.
    let wanted = object
        .detail
        .map(|lfs| lfs.oid)
        .filter(|oid| oid.len() == 64 && oid.bytes().all(|digit| digit.is_ascii_hexdigit()));
    let mut hasher = digest::Context::new(&digest::SHA256);
    client.begin(url, object.size).await?.run(sink, |bytes| hasher.update(bytes)).await?;
    let found: String = hasher.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    if wanted.is_some_and(|wanted| !wanted.eq_ignore_ascii_case(&found)) {
        invalid!("its SHA-256 is not the one that the Hub lists");
    }
    Ok(())
}
