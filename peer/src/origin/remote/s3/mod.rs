//! `s3://`: an object, or all that lie under a prefix. Each range must match the tag first seen.

use std::{ops::Range, time::Duration};

use futures_util::{StreamExt, TryStreamExt};
use object_store::{
    ClientConfigKey, Error, GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, RetryConfig,
    aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Setting},
    path::Path,
};
use strew_protocol::{Invalid, invalid, listing};

use super::{
    Object, explain,
    http::{ATTEMPTS, CONNECT_TIMEOUT, READ_TIMEOUT, changed},
    select,
    stream::{AHEAD_BYTES, Download, Sink, Stream},
    variable,
};
use crate::origin::{Exclude, Input};

const LOOKUPS_AT_ONCE: usize = 32;

pub async fn open(rest: &str, excludes: &[Exclude]) -> Result<Input, Invalid> {
    let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
    if bucket.is_empty() || !bucket.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c)) {
        invalid!("write s3://BUCKET/KEY, or s3://BUCKET/PREFIX/");
    }
    let (store, path) = (connect(bucket)?, Path::parse(key).map_err(|error| explain(&error))?);
    let name = format!("s3://{rest}");
    if !key.is_empty() && !key.ends_with('/') {
        match store.head(&path).await {
            // Some servers answer for a folder as for an empty object.
            Ok(meta)
                if meta.size == 0
                    && store.list(Some(&path)).next().await.is_some_and(|first| first.is_ok()) => {}
            Ok(meta) => {
                return Ok(Input::stream(
                    name,
                    Stream::new(downloads(store, meta.clone())),
                    Some(meta.size),
                    None,
                ));
            }
            Err(Error::NotFound { .. }) => {}
            Err(error) => return Err(failed(error)),
        }
    }
    let objects = list(&store, &path).await?;
    if objects.is_empty() {
        invalid!("there is no such object, and none under that prefix");
    }
    let (tree, objects) = select(objects, excludes)?;
    let stream =
        Stream::new(objects.into_iter().flat_map(move |object| downloads(store.clone(), object.detail)));
    Ok(Input::stream(name, stream, None, Some(tree)))
}

fn connect(bucket: &str) -> Result<AmazonS3, Invalid> {
    let mut builder = AmazonS3Builder::from_env().with_bucket_name(bucket);
    let endpoint =
        [Setting::S3Endpoint, Setting::Endpoint].iter().find_map(|setting| builder.get_config_value(setting));
    let has_role = [
        "AWS_WEB_IDENTITY_TOKEN_FILE",
        "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
        "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    ];
    if variable("AWS_ACCESS_KEY_ID").is_none() && !has_role.iter().any(|name| variable(name).is_some()) {
        if variable("AWS_PROFILE").is_some() {
            invalid!(
                "strew reads no AWS profile; run `eval \"$(aws configure export-credentials --format env)\"` first"
            );
        }
        // The machine's own role is for AWS, and not for whoever runs another endpoint.
        if endpoint.is_some()
            || variable("AWS_EC2_METADATA_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"))
        {
            builder = builder.with_skip_signature(true);
        }
    }
    let seconds = |time: Duration| format!("{}s", time.as_secs());
    let settings = [
        (ClientConfigKey::AllowHttp, endpoint.is_some_and(|url| url.starts_with("http://")).to_string()),
        (ClientConfigKey::ConnectTimeout, seconds(CONNECT_TIMEOUT)),
        (ClientConfigKey::ReadTimeout, seconds(READ_TIMEOUT)),
        (ClientConfigKey::Timeout, "1h".into()),
    ];
    let builder = settings
        .into_iter()
        .fold(builder, |builder, (key, value)| builder.with_config(Setting::Client(key), value));
    let retry = RetryConfig {
        max_retries: ATTEMPTS as usize + 2,
        retry_timeout: Duration::from_secs(3600),
        ..Default::default()
    };
    builder.with_retry(retry).build().map_err(failed)
}

async fn list(store: &AmazonS3, prefix: &Path) -> Result<Vec<Object<ObjectMeta>>, Invalid> {
    // The library drops the slash that marks a folder, so an empty object is asked for by its name.
    let classify = async |found: Result<ObjectMeta, Error>| {
        let meta = found?;
        let size = match if meta.size == 0 { store.head(&meta.location).await.err() } else { None } {
            None => Some(meta.size),
            Some(Error::NotFound { .. }) => None,
            Some(error) => return Err(error),
        };
        let path =
            meta.location.as_ref().strip_prefix(prefix.as_ref()).unwrap_or_default().trim_start_matches('/');
        Ok(Object { path: path.into(), size, detail: meta })
    };
    let limit = listing::ENTRIES_MAX as usize + 1;
    let found = store.list(Some(prefix)).take(limit).map(classify).buffered(LOOKUPS_AT_ONCE);
    let mut objects: Vec<_> = found.try_collect().await.map_err(failed)?;
    listing::check_count(objects.len() as u64)?;
    objects.retain(|object| !object.path.is_empty());
    let folders: std::collections::BTreeSet<String> = objects
        .iter()
        .flat_map(|object| object.path.match_indices('/').map(|(len, _)| object.path[..len].into()))
        .collect();
    objects.retain(|object| object.size != Some(0) || !folders.contains(&object.path));
    Ok(objects)
}

fn downloads(store: AmazonS3, meta: ObjectMeta) -> impl Iterator<Item = Download> {
    (0..meta.size).step_by(AHEAD_BYTES as usize).map(move |start| {
        let (store, meta, end) = (store.clone(), meta.clone(), meta.size.min(start + AHEAD_BYTES));
        Download::new(Some(end - start), async move |sink| {
            download(&store, &meta, start..end, &sink)
                .await
                .map_err(|why| Invalid(format!("{}: {why}", meta.location)))
        })
    })
}

/// The library retries, and resumes a body that breaks off under the same tag.
async fn download(
    store: &AmazonS3,
    meta: &ObjectMeta,
    range: Range<u64>,
    sink: &Sink,
) -> Result<(), Invalid> {
    let options =
        GetOptions { if_match: meta.e_tag.clone(), range: Some(range.into()), ..Default::default() };
    let result = store.get_opts(&meta.location, options).await.map_err(failed)?;
    let tag = |meta: &ObjectMeta| meta.e_tag.as_ref().map(|tag| tag.trim_matches('"').to_owned());
    if result.meta.size != meta.size
        || tag(meta).zip(tag(&result.meta)).is_some_and(|(before, now)| before != now)
    {
        return Err(changed());
    }
    let mut chunks = result.into_stream();
    while let Some(bytes) = chunks.try_next().await.map_err(failed)? {
        sink.put(bytes).await;
    }
    Ok(())
}

fn failed(error: Error) -> Invalid {
    match error {
        Error::Precondition { .. } => changed(),
        Error::PermissionDenied { .. } | Error::Unauthenticated { .. } => Invalid(format!(
            "{}; check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION",
            explain(&error)
        )),
        _ => explain(&error),
    }
}
