//! `s3://`: an object, or all that lie under a prefix. Each range must match the tag first seen.

mod bucket;
mod credentials;
mod list;
mod network;
mod profile;
mod settings;

use std::{collections::BTreeSet, ops::Range, sync::Arc};

use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::{StatusCode, header};
use strew_peer::ingest::Filter;
use strew_protocol::{Invalid, invalid};

use self::{
    bucket::{Bucket, Refusal},
    list::{Listed, list},
};
use super::{
    Object, Opened, changed, client,
    downloads::{AHEAD_BYTES, Download, Sink},
    printable,
    retry::{Backoff, Failure},
    select,
};

const PROBES_AT_ONCE: usize = 32;
/// An object in one of these can be read only while a restored copy exists.
const ARCHIVE_CLASSES: [&str; 2] = ["GLACIER", "DEEP_ARCHIVE"];

pub async fn open(rest: &str, filter: &Filter) -> Result<Opened, Invalid> {
    let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    if bucket.is_empty() || !bucket.chars().all(is_plain) {
        invalid!("write s3://BUCKET/KEY, or s3://BUCKET/PREFIX/");
    }
    // A URL cannot hold them, and would name another object.
    if rest.split('/').any(|name| matches!(name, "." | "..")) {
        invalid!("a key with `.` or `..` between its slashes cannot be read");
    }
    let key = key.strip_prefix('/').unwrap_or(key);
    let bucket = Arc::new(Bucket::new(bucket)?);
    let name = format!("s3://{rest}");
    let is_prefix = key.is_empty() || key.ends_with('/');
    let prefix = if is_prefix { key.into() } else { format!("{key}/") };
    let found = if is_prefix {
        Found::Prefix(list(&bucket, &prefix).await?.map_err(|refusal| refusal.why)?)
    } else {
        find(&bucket, key, &prefix).await?
    };
    match found {
        Found::Object(object) => {
            let size = object.size;
            Ok(Opened {
                name,
                downloads: Box::new(downloads(bucket, object)),
                size: Some(size),
                tree: None,
                pinned: None,
            })
        }
        Found::Prefix(listed) => {
            let (tree, objects) = select(relative_to(&prefix, listed)?, filter)?;
            check_restored(&bucket, &objects).await?;
            let all = objects.into_iter().flat_map(move |object| downloads(bucket.clone(), object.detail));
            Ok(Opened { name, downloads: Box::new(all), size: None, tree: Some(tree), pinned: None })
        }
    }
}

enum Found {
    Object(Listed),
    Prefix(Vec<Listed>),
}

/// Tells whether `key` names an object or stands for `prefix`.
async fn find(bucket: &Bucket, key: &str, prefix: &str) -> Result<Found, Invalid> {
    let probed = match probe(bucket, key).await? {
        Ok(object) if object.size > 0 => return Ok(Found::Object(object)),
        // Some servers answer for a folder as for an empty object.
        Ok(empty) => Ok(empty),
        Err(refusal) if matches!(&*refusal.code, "InvalidObjectState" | "NoSuchBucket") => {
            return Err(refusal.why);
        }
        // Rights that are limited to `key/` make `key` itself forbidden, and not missing.
        Err(refusal) if matches!(refusal.status, StatusCode::NOT_FOUND | StatusCode::FORBIDDEN) => {
            Err(refusal)
        }
        Err(refusal) => return Err(refusal.why),
    };
    match (probed, list(bucket, prefix).await?) {
        (_, Ok(listed)) if !listed.is_empty() => Ok(Found::Prefix(listed)),
        (Ok(empty), _) => Ok(Found::Object(empty)),
        (Err(refusal), _) if refusal.code == "AccessDenied" => {
            invalid!(
                "{}. Without the right to list it, a key that does not exist gets this answer too",
                refusal.why
            )
        }
        (Err(refusal), _) if refusal.status == StatusCode::FORBIDDEN => Err(refusal.why),
        (Err(_), Ok(nothing)) => Ok(Found::Prefix(nothing)),
        (Err(_), Err(refusal)) => {
            invalid!("there is no such object, and that prefix cannot be listed: {}", refusal.why)
        }
    }
}

/// Asks for an object's first byte. Unlike a HEAD request, that gets the reason for a refusal.
async fn probe(bucket: &Bucket, key: &str) -> Result<Result<Listed, Refusal>, Invalid> {
    let headers = client::range(0, Some(0));
    let object = |size, tag| Listed { key: key.into(), size, tag, storage_class: None };
    match bucket.client.retry(&printable(key), || bucket.get(key, &[], &headers)).await? {
        Ok(response) => {
            let Some((_, Some(size))) = client::start_and_size(&response) else {
                invalid!("the server does not give the object's size");
            };
            Ok(Ok(object(size, client::text(&response, header::ETAG).map(str::to_owned))))
        }
        Err(refusal) if refusal.status == StatusCode::RANGE_NOT_SATISFIABLE => Ok(Ok(object(0, None))),
        Err(refusal) => Ok(Err(refusal)),
    }
}

fn relative_to(prefix: &str, listed: Vec<Listed>) -> Result<Vec<Object<Listed>>, Invalid> {
    let mut objects = Vec::with_capacity(listed.len());
    for object in listed {
        let Some(path) = object.key.strip_prefix(prefix) else {
            invalid!("the server lists {:?}, which is not under the prefix", printable(&object.key));
        };
        // An empty object whose key ends in a slash marks a folder.
        let (path, size) = match path.strip_suffix('/') {
            _ if path.is_empty() => continue,
            Some(folder) if object.size == 0 => (folder, None),
            _ => (path, Some(object.size)),
        };
        objects.push(Object { path: path.into(), size, detail: object });
    }
    if objects.is_empty() {
        invalid!("there is no such object, and none under that prefix");
    }
    // Some tools mark a folder without the slash.
    let folders: BTreeSet<String> = objects
        .iter()
        .flat_map(|object| object.path.match_indices('/').map(|(len, _)| object.path[..len].into()))
        .collect();
    objects.retain(|object| object.size != Some(0) || !folders.contains(&object.path));
    Ok(objects)
}

/// Finds an archived object now, and not hours into the download.
async fn check_restored(bucket: &Bucket, objects: &[Object<Listed>]) -> Result<(), Invalid> {
    let is_in_archive = |object: &&Object<Listed>| {
        object.detail.storage_class.as_deref().is_some_and(|class| ARCHIVE_CLASSES.contains(&class))
    };
    let suspects: Vec<_> = objects.iter().filter(is_in_archive).collect();
    let count = suspects.len();
    let probes = suspects.into_iter().map(|object| async move {
        match probe(bucket, &object.detail.key).await? {
            Ok(_) => Ok(()),
            Err(refusal) => invalid!(
                "{}: {}; --exclude leaves it out (objects in an archive class: {count})",
                printable(&object.detail.key),
                refusal.why
            ),
        }
    });
    stream::iter(Vec::from_iter(probes)).buffered(PROBES_AT_ONCE).try_collect().await
}

fn downloads(bucket: Arc<Bucket>, object: Listed) -> impl Iterator<Item = Download> {
    (0..object.size).step_by(AHEAD_BYTES as usize).map(move |start| {
        let bucket = bucket.clone();
        let object = object.clone();
        let end = object.size.min(start.saturating_add(AHEAD_BYTES));
        Download::new(Some(end - start), async move |sink| {
            let done = download(&bucket, &object, start..end, &sink).await;
            done.map_err(|why| Invalid(format!("{}: {why}", printable(&object.key))))
        })
    })
}

async fn download(
    bucket: &Bucket,
    object: &Listed,
    mut rest: Range<u64>,
    sink: &Sink,
) -> Result<(), Invalid> {
    let mut backoff = Backoff::default();
    while !rest.is_empty() {
        let start = rest.start;
        let Err(failure) = read_range(bucket, object, &mut rest, sink).await else { break };
        if rest.start > start {
            backoff = Backoff::default();
        }
        backoff.wait(&bucket.client.history, &printable(&object.key), failure).await?;
    }
    Ok(())
}

/// One try. `rest` shrinks by what is passed on.
async fn read_range(
    bucket: &Bucket,
    object: &Listed,
    rest: &mut Range<u64>,
    sink: &Sink,
) -> Result<(), Failure> {
    let mut headers = client::range(rest.start, Some(rest.end - 1));
    if let Some(tag) = object.tag.as_ref().and_then(|tag| tag.parse().ok()) {
        headers.insert(header::IF_MATCH, tag);
    }
    let response = bucket.get(&object.key, &[], &headers).await?.map_err(|refusal| refusal.why)?;
    let Some((_, size)) = client::start_and_size(&response).filter(|(start, _)| *start == rest.start) else {
        invalid!("the server does not give the range that was asked for");
    };
    let tags = object.tag.as_deref().zip(client::text(&response, header::ETAG));
    if size.is_some_and(|size| size != object.size)
        || tags.is_some_and(|(before, now)| before.trim_matches('"') != now.trim_matches('"'))
    {
        return Err(changed().into());
    }
    sink.put_range(response, rest).await
}
