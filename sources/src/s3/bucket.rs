//! Signed requests to one bucket, in whichever region it turns out to be.

use std::sync::Mutex;

use object_store::{aws::AwsAuthorizer, client::HttpRequestBody};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Response, StatusCode, Url, header::HeaderMap};
use serde::Deserialize;
use strew_protocol::{Invalid, invalid, lock};
use tracing::warn;

use super::{
    credentials::Credentials,
    network::Network,
    profile::Profile,
    settings::{Identity, Settings, Variables, is_region},
};
use crate::{
    changed,
    client::{self, Client, Secrets},
    explain,
    retry::Failure,
};

/// A signature covers the URL as it is with all else escaped.
const ESCAPED_IN_QUERY: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const ESCAPED_IN_KEY: &AsciiSet = &ESCAPED_IN_QUERY.remove(b'/');
const REGION_HEADER: &str = "x-amz-bucket-region";
const REGION_CHANGES_MAX: usize = 2;
const ERROR_MEBIBYTES_MAX: usize = 1;

pub struct Bucket {
    pub client: Client,
    pub name: String,
    endpoint: Option<Url>,
    is_virtual_hosted: bool,
    requester_pays: bool,
    /// Only a directory bucket has one.
    zone: Option<String>,
    key_headers: HeaderMap,
    region: Mutex<String>,
    credentials: Option<Credentials>,
    /// What to say when access is denied.
    advice: String,
}

/// An answer that is no success, and that asking again would not change.
pub struct Refusal {
    pub status: StatusCode,
    /// S3's name for the error, if it gives one.
    pub code: String,
    pub why: Invalid,
}

/// The other fields of such a body may quote the request, with its session token.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct ErrorBody {
    code: String,
    message: String,
    region: Option<String>,
}

impl Bucket {
    /// Reads the variables and the profile. Nothing is contacted yet.
    pub fn new(name: &str) -> Result<Self, Invalid> {
        let variables = Variables::from_env();
        let profile = match Profile::load(&variables) {
            Err(why) if variables.settle_identity() => {
                warn!("{why}; going by the AWS variables alone");
                Profile::default()
            }
            loaded => loaded?,
        };
        let settings = Settings::new(&variables, &profile)?;
        let advice = match &settings.identity {
            Identity::Anonymous(why) => {
                format!(
                    "no keys were sent ({why}); set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
                )
            }
            _ => {
                "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the profile or role, and their rights"
                    .into()
            }
        };
        let network = Network::new(&variables)?;
        let client = Client::with_builder(|| network.configure(client::builder()))?;
        Ok(Self {
            credentials: Credentials::new(settings.identity, &settings.region, &client)?,
            client,
            name: name.into(),
            endpoint: settings.endpoint,
            is_virtual_hosted: settings.is_virtual_hosted,
            requester_pays: settings.requester_pays,
            zone: settings.is_express.then(|| zone_of(name)).transpose()?,
            key_headers: settings.key_headers,
            region: Mutex::new(settings.region),
            advice,
        })
    }

    /// One try at an object, or at the bucket if `key` is empty.
    pub async fn get(
        &self,
        key: &str,
        query: &[(&str, &str)],
        headers: &HeaderMap,
    ) -> Result<Result<Response, Refusal>, Failure> {
        for _ in 0..=REGION_CHANGES_MAX {
            let region = lock(&self.region).clone();
            let is_other = |named: &&str| *named != region && is_region(named);
            let url = self.url(&region, key, query)?;
            let key_headers = if key.is_empty() { HeaderMap::new() } else { self.key_headers.clone() };
            let secrets = Secrets::new(&url, self.sign(&url, &region, key_headers).await?);
            let mut reply = self.client.request(&url, headers, Some(&secrets)).await?;
            if client::text(&reply.response, REGION_HEADER).filter(is_other).is_none() {
                reply = self.client.follow(reply, headers).await?;
            }
            let mut response = reply.response;
            if response.status().is_success() {
                return Ok(Ok(response));
            }
            let body = client::read_body(&mut response, ERROR_MEBIBYTES_MAX).await.unwrap_or_default();
            let error: ErrorBody = quick_xml::de::from_reader(&body[..]).unwrap_or_default();
            match client::text(&response, REGION_HEADER).or(error.region.as_deref()).filter(is_other) {
                Some(named) => *lock(&self.region) = named.into(),
                None => return self.refusal(&response, error, &region).map(Err),
            }
        }
        invalid!("the server names another region each time; set AWS_REGION")
    }

    fn url(&self, region: &str, key: &str, query: &[(&str, &str)]) -> Result<Url, Invalid> {
        let name = &self.name;
        let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
        let endpoint = self.endpoint.as_ref().map(|url| url.as_str().trim_end_matches('/'));
        let mut text = match (endpoint, &self.zone) {
            (Some(endpoint), _) if self.is_virtual_hosted => endpoint.into(),
            (Some(endpoint), _) => format!("{endpoint}/{name}"),
            (None, Some(zone)) => format!("https://{name}.s3express-{zone}.{region}.{domain}"),
            (None, None) if self.is_virtual_hosted => format!("https://{name}.s3.{region}.{domain}"),
            (None, None) => format!("https://s3.{region}.{domain}/{name}"),
        };
        if !key.is_empty() {
            text = format!("{text}/{}", utf8_percent_encode(key, ESCAPED_IN_KEY));
        }
        for (index, (name, value)) in query.iter().enumerate() {
            let separator = if index == 0 { '?' } else { '&' };
            text = format!("{text}{separator}{name}={}", utf8_percent_encode(value, ESCAPED_IN_QUERY));
        }
        Url::parse(&text).map_err(|error| explain(&error))
    }

    /// Adds a signature to `headers`, if there are keys.
    async fn sign(&self, url: &Url, region: &str, headers: HeaderMap) -> Result<HeaderMap, Failure> {
        let Some(credentials) = &self.credentials else { return Ok(headers) };
        let keys = credentials.get().await?;
        let request = http::Request::get(url.as_str()).body(HttpRequestBody::empty());
        let mut request = request.map_err(|error| explain(&error))?;
        *request.headers_mut() = headers;
        let service = if self.zone.is_some() { "s3express" } else { "s3" };
        let authorizer = AwsAuthorizer::new(&keys, service, region).with_request_payer(self.requester_pays);
        authorizer.try_authorize(&mut request, None).map_err(|error| explain(&error))?;
        Ok(request.headers().clone())
    }

    /// Fails if asking again may help.
    fn refusal(&self, response: &Response, error: ErrorBody, region: &str) -> Result<Refusal, Failure> {
        let ErrorBody { code, message, .. } = error;
        let reason = (!code.is_empty()).then(|| format!("{code}: {}", message.trim_end_matches('.')));
        let why = match client::refusal(response, reason.as_deref()) {
            Failure::Permanent(why) if code == "RequestTimeout" => return Err(Failure::temporary(why)),
            Failure::Permanent(why) => why,
            temporary => return Err(temporary),
        };
        let status = response.status();
        let why = match (status.as_u16(), code.as_str()) {
            (_, "InvalidObjectState") => Invalid(
                "it is archived, and must be restored first, as with `aws s3api restore-object`".into(),
            ),
            (412, _) => changed(),
            (301, _) => {
                Invalid(format!("{why}; the endpoint does not serve this bucket in the region {region}"))
            }
            (401 | 403, _) => Invalid(format!("{why}; {}", self.advice)),
            _ => why,
        };
        Ok(Refusal { status, code, why })
    }
}

/// The zone of a directory bucket, or of an access point to one.
fn zone_of(bucket: &str) -> Result<String, Invalid> {
    let stem = bucket.strip_suffix("--x-s3").or(bucket.strip_suffix("--xa-s3"));
    match stem.and_then(|stem| stem.rsplit_once("--")) {
        Some((_, zone)) if is_region(zone) => Ok(zone.into()),
        _ => invalid!("with AWS_S3_EXPRESS, a bucket's name has the form NAME--ZONE--x-s3"),
    }
}
