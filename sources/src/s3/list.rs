//! The objects under a prefix. Keys are taken as they are, so that an odd one can still be excluded.

use percent_encoding::percent_decode_str;
use reqwest::header::HeaderMap;
use serde::Deserialize;
use strew_protocol::{Invalid, invalid, listing};

use super::bucket::{Bucket, Refusal};
use crate::{PAGES_MAX, client, printable, retry::Failure};

/// A page has 1,000 keys of up to 1 KiB, which escapes make three times as long.
const PAGE_MEBIBYTES_MAX: usize = 64;

#[derive(Clone, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Listed {
    pub key: String,
    pub size: u64,
    #[serde(rename = "ETag")]
    pub tag: Option<String>,
    pub storage_class: Option<String>,
}

/// Naming the root keeps a proxy's error page from passing for an empty last page.
#[derive(Deserialize)]
enum Document {
    ListBucketResult(Page),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Page {
    contents: Vec<Listed>,
    is_truncated: bool,
    next_continuation_token: Option<String>,
    encoding_type: Option<String>,
}

pub async fn list(bucket: &Bucket, prefix: &str) -> Result<Result<Vec<Listed>, Refusal>, Invalid> {
    let name = format!("s3://{}/{}", bucket.name, printable(prefix));
    let mut objects = Vec::new();
    let mut token = None;
    for _ in 0..PAGES_MAX {
        let page = match bucket.client.retry(&name, || get_page(bucket, prefix, token.as_deref())).await? {
            Ok(page) => page,
            // Only a refusal of the first page says anything about the prefix.
            Err(refusal) if token.is_some() => return Err(refusal.why),
            Err(refusal) => return Ok(Err(refusal)),
        };
        for mut object in page.contents {
            if page.encoding_type.as_deref() == Some("url") {
                object.key = percent_decode_str(&object.key.replace('+', " ")).decode_utf8_lossy().into();
            }
            objects.push(object);
        }
        listing::check_count(objects.len() as u64)?;
        token = page.next_continuation_token.filter(|token| !token.is_empty());
        match token {
            Some(_) => {}
            None if page.is_truncated => {
                invalid!("the server cuts the listing short, and names no next page")
            }
            None => return Ok(Ok(objects)),
        }
    }
    invalid!("the listing has more than {PAGES_MAX} pages")
}

async fn get_page(
    bucket: &Bucket,
    prefix: &str,
    token: Option<&str>,
) -> Result<Result<Page, Refusal>, Failure> {
    // XML cannot hold every character that a key can.
    let mut query = vec![("list-type", "2"), ("encoding-type", "url")];
    query.extend((!prefix.is_empty()).then_some(("prefix", prefix)));
    query.extend(token.map(|token| ("continuation-token", token)));
    let mut response = match bucket.get("", &query, &HeaderMap::new()).await? {
        Ok(response) => response,
        Err(refusal) => return Ok(Err(refusal)),
    };
    let body = client::read_body(&mut response, PAGE_MEBIBYTES_MAX).await?;
    match quick_xml::de::from_reader(&body[..]) {
        Ok(Document::ListBucketResult(page)) => Ok(Ok(page)),
        Err(error) => invalid!("the answer is not an S3 listing: {}", printable(&error.to_string())),
    }
}
