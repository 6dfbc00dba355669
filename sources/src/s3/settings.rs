//! What the `AWS_*` variables and the profile say: where the bucket is, and who reads it.

use std::{collections::BTreeMap, env};

use base64::{Engine, prelude::BASE64_STANDARD};
use md5::{Digest, Md5};
use object_store::aws::AwsCredential;
use reqwest::{
    Url,
    header::{HeaderMap, HeaderValue},
};
use strew_protocol::{Invalid, invalid};

use super::profile::Profile;
use crate::parse_endpoint;

const CONTAINER_ENDPOINT: &str = "http://169.254.170.2";
const METADATA_ENDPOINT: &str = "http://169.254.169.254";
/// The parts of static keys, as a profile names them.
const ID: &str = "aws_access_key_id";
const SECRET: &str = "aws_secret_access_key";
const TOKEN: &str = "aws_session_token";

pub struct Variables(BTreeMap<String, String>);

pub struct Settings {
    /// `None` stands for AWS.
    pub endpoint: Option<Url>,
    /// The bucket is named in the host and not in the path. An endpoint then holds it already.
    pub is_virtual_hosted: bool,
    /// The first guess. A server may name another.
    pub region: String,
    pub requester_pays: bool,
    /// The bucket is a directory bucket of S3 Express One Zone.
    pub is_express: bool,
    /// What a request for an object needs if the customer keeps its key (SSE-C). Otherwise it is empty.
    pub key_headers: HeaderMap,
    pub identity: Identity,
}

/// Where the keys come from.
#[derive(Debug, PartialEq)]
pub enum Identity {
    /// There are none, for this reason.
    Anonymous(&'static str),
    Keys(AwsCredential),
    /// A command that prints them.
    Process(Vec<String>),
    /// A profile with single sign-on or a role to assume, which the AWS CLI resolves.
    Cli {
        profile: String,
    },
    WebToken {
        token_file: String,
        role: String,
        session: Option<String>,
        sts: Option<Url>,
    },
    Container {
        url: Url,
        token: Option<String>,
        token_file: Option<String>,
    },
    Machine {
        metadata: Url,
        /// Whether version 1 of the service will do, which has no sessions.
        allows_version_1: bool,
    },
}

impl Variables {
    pub fn from_env() -> Self {
        let variables = env::vars_os().filter_map(|(name, value)| {
            let name = name.into_string().ok().filter(|name| name.starts_with("AWS_"))?;
            Some((name, value.to_string_lossy().trim().to_owned()))
        });
        Self(variables.collect())
    }

    /// An empty variable counts as unset.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn first(&self, names: &[&str]) -> Option<&str> {
        names.iter().find_map(|name| self.get(name))
    }

    /// Whether they say which keys to send, so that no profile is needed.
    pub fn settle_identity(&self) -> bool {
        self.get("AWS_ACCESS_KEY_ID").is_some() || self.is_true("AWS_SKIP_SIGNATURE") == Ok(true)
    }

    /// An empty address is an error, or requests that were meant for another service would go to AWS.
    fn url(&self, names: &[&str]) -> Result<Option<Url>, Invalid> {
        let found = names.iter().find_map(|name| self.0.get_key_value(*name));
        found.map(|(name, text)| parse_service(name, text)).transpose()
    }

    pub fn is_true(&self, name: &str) -> Result<bool, Invalid> {
        match self.get(name).map(str::to_ascii_lowercase).as_deref() {
            Some("true" | "1" | "yes" | "y" | "on") => Ok(true),
            Some("false" | "0" | "no" | "n" | "off") | None => Ok(false),
            Some(_) => invalid!("{name} must be true or false"),
        }
    }
}

impl Settings {
    pub fn new(variables: &Variables, profile: &Profile) -> Result<Self, Invalid> {
        let mut endpoint = variables.url(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"])?;
        for key in ["s3.endpoint_url", "endpoint_url"] {
            if let (None, Some(text)) = (&endpoint, profile.get(key)) {
                endpoint = Some(parse_service(&profile.describe(key), text)?);
            }
        }
        let regions = [
            ("AWS_REGION".into(), variables.get("AWS_REGION")),
            ("AWS_DEFAULT_REGION".into(), variables.get("AWS_DEFAULT_REGION")),
            (profile.describe("region"), profile.get("region")),
        ];
        let region = match regions.into_iter().find_map(|(name, region)| Some((name, region?))) {
            Some((_, region)) if is_region(region) => region,
            Some((name, region)) => invalid!("{name} is {region:?}, and not a region such as eu-west-1"),
            None => "us-east-1",
        };
        let requester_pays =
            variables.get("AWS_REQUEST_PAYER").is_some_and(|payer| payer.eq_ignore_ascii_case("requester"))
                || variables.is_true("AWS_REQUEST_PAYER")?;
        Ok(Self {
            identity: Identity::choose(variables, profile, endpoint.as_ref().is_none_or(is_aws))?,
            endpoint,
            is_virtual_hosted: variables.is_true("AWS_VIRTUAL_HOSTED_STYLE_REQUEST")?,
            region: region.into(),
            requester_pays,
            is_express: variables.is_true("AWS_S3_EXPRESS")?,
            key_headers: key_headers(variables)?,
        })
    }
}

impl Identity {
    /// The order is the AWS CLI's. A role is for AWS, and not for whoever runs another endpoint.
    fn choose(variables: &Variables, profile: &Profile, is_for_aws: bool) -> Result<Self, Invalid> {
        if variables.is_true("AWS_SKIP_SIGNATURE")? {
            return Ok(Self::Anonymous("AWS_SKIP_SIGNATURE is set"));
        }
        let variable = |name: &str| match name {
            TOKEN => variables.first(&["AWS_SESSION_TOKEN", "AWS_TOKEN"]),
            _ => variables.get(&name.to_ascii_uppercase()),
        };
        if let Some(keys) = keys(variable, str::to_ascii_uppercase)? {
            return Ok(Self::Keys(keys));
        }
        if !profile.exists && profile.name != "default" {
            let name = &profile.name;
            invalid!(
                "there is no AWS profile {name:?}: no [profile {name}] in the config file, and no [{name}] in the credentials file"
            );
        }
        if is_for_aws && let Some(role) = Self::named_role(variables, profile)? {
            return Ok(role);
        }
        if let Some(keys) = keys(|name| profile.get(name), |name| profile.describe(name))? {
            return Ok(Self::Keys(keys));
        }
        if let Some(command) = profile.get("credential_process") {
            return match shlex::split(command) {
                Some(words) if !words.is_empty() => Ok(Self::Process(words)),
                _ => invalid!("{} is not a command", profile.describe("credential_process")),
            };
        }
        if !is_for_aws {
            return Ok(Self::Anonymous("there are none, and a role is used only with AWS itself"));
        }
        Self::host_role(variables)
    }

    fn named_role(variables: &Variables, profile: &Profile) -> Result<Option<Self>, Invalid> {
        let needs_cli = ["role_arn", "sso_session", "sso_start_url", "login_session"];
        if needs_cli.iter().any(|key| profile.get(key).is_some()) {
            return Ok(Some(Self::Cli { profile: profile.name.clone() }));
        }
        let Some(token_file) = variables.get("AWS_WEB_IDENTITY_TOKEN_FILE") else { return Ok(None) };
        let Some(role) = variables.get("AWS_ROLE_ARN") else {
            invalid!("AWS_WEB_IDENTITY_TOKEN_FILE is set, and AWS_ROLE_ARN is not");
        };
        let sts = variables.url(&["AWS_ENDPOINT_URL_STS"])?;
        if sts.as_ref().is_some_and(|url| url.scheme() != "https") {
            invalid!("AWS_ENDPOINT_URL_STS is not an https:// URL");
        }
        let session = variables.get("AWS_ROLE_SESSION_NAME").map(str::to_owned);
        Ok(Some(Self::WebToken { token_file: token_file.into(), role: role.into(), session, sts }))
    }

    /// A container that has a role of its own never falls back on the machine's.
    fn host_role(variables: &Variables) -> Result<Self, Invalid> {
        const RELATIVE: &str = "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI";
        let container = match variables.get(RELATIVE) {
            Some(path) if path.starts_with('/') => {
                Some(parse_endpoint(RELATIVE, &format!("{CONTAINER_ENDPOINT}{path}"))?)
            }
            Some(_) => invalid!("{RELATIVE} must start with /"),
            None => variables.url(&["AWS_CONTAINER_CREDENTIALS_FULL_URI"])?,
        };
        if let Some(url) = container {
            let token = variables.get("AWS_CONTAINER_AUTHORIZATION_TOKEN").map(str::to_owned);
            let token_file = variables.get("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE").map(str::to_owned);
            return Ok(Self::Container { url, token, token_file });
        }
        if variables.is_true("AWS_EC2_METADATA_DISABLED")? {
            return Ok(Self::Anonymous("there are none, and AWS_EC2_METADATA_DISABLED is set"));
        }
        let named = variables.url(&["AWS_EC2_METADATA_SERVICE_ENDPOINT", "AWS_METADATA_ENDPOINT"])?;
        let usual = || Url::parse(METADATA_ENDPOINT).expect("it is a constant");
        let allows_version_1 = variables.is_true("AWS_IMDSV1_FALLBACK")?;
        Ok(Self::Machine { metadata: named.unwrap_or_else(usual), allows_version_1 })
    }
}

/// Static keys. `get` and `describe` take the name that a setting has in a profile.
fn keys<'a>(
    get: impl Fn(&str) -> Option<&'a str>,
    describe: impl Fn(&str) -> String,
) -> Result<Option<AwsCredential>, Invalid> {
    let (key_id, secret_key) = match (get(ID), get(SECRET)) {
        (Some(key_id), Some(secret_key)) => (key_id.into(), secret_key.into()),
        (Some(_), None) => invalid!("{} is missing or empty", describe(SECRET)),
        (None, Some(_)) => invalid!("{} is missing or empty", describe(ID)),
        (None, None) => return Ok(None),
    };
    if let Some(name) =
        [ID, TOKEN].into_iter().find(|name| get(name).is_some_and(|value| !is_one_word(value)))
    {
        invalid!("{} holds a space, or a character that is not plain ASCII", describe(name));
    }
    Ok(Some(AwsCredential { key_id, secret_key, token: get(TOKEN).map(str::to_owned) }))
}

/// Other kinds of encryption need nothing from a reader.
fn key_headers(variables: &Variables) -> Result<HeaderMap, Invalid> {
    let mut headers = HeaderMap::new();
    if variables.get("AWS_SERVER_SIDE_ENCRYPTION") != Some("sse-c") {
        return Ok(headers);
    }
    let text = variables.get("AWS_SSE_CUSTOMER_KEY_BASE64");
    let Some(key) = text.and_then(|text| BASE64_STANDARD.decode(text).ok()) else {
        invalid!("AWS_SSE_CUSTOMER_KEY_BASE64 must hold the key for sse-c, in base64");
    };
    let encode = |bytes: &[u8]| {
        let mut value =
            HeaderValue::try_from(BASE64_STANDARD.encode(bytes)).expect("base64 is valid in a header");
        value.set_sensitive(true);
        value
    };
    headers.insert("x-amz-server-side-encryption-customer-algorithm", HeaderValue::from_static("AES256"));
    headers.insert("x-amz-server-side-encryption-customer-key", encode(&key));
    headers.insert("x-amz-server-side-encryption-customer-key-md5", encode(&Md5::digest(&key)));
    Ok(headers)
}

/// Whether it can go into a signed header.
pub fn is_one_word(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_graphic())
}

/// A region becomes part of a host's name, so it must not hold a dot or a slash.
pub fn is_region(text: &str) -> bool {
    (1..=63).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

/// Other hosts under these domains, such as API gateways, belong to AWS's customers.
fn is_aws(endpoint: &Url) -> bool {
    let host = endpoint.domain().unwrap_or_default();
    let inner = host.strip_suffix(".amazonaws.com").or(host.strip_suffix(".amazonaws.com.cn"));
    let is_s3 = |label| matches!(label, "s3" | "s3-fips" | "s3-accelerate" | "s3-accesspoint");
    // Only AWS chooses the last two labels, as in `s3-us-west-2` and `s3-outposts.us-east-1`.
    let is_s3_service = |label: &str| label.starts_with("s3-") || label.starts_with("s3express-");
    let has_s3_service = |inner: &str| inner.rsplit('.').take(2).any(is_s3_service);
    endpoint.scheme() == "https"
        && inner.is_some_and(|inner| inner.split('.').any(is_s3) || has_s3_service(inner))
}

fn parse_service(name: &str, text: &str) -> Result<Url, Invalid> {
    let url = parse_endpoint(name, text)?;
    if url.authority().contains('@') || text.contains(['?', '#']) || text.contains(char::is_whitespace) {
        invalid!("{name} must be a URL without a password, a query or spaces");
    }
    // The signing library takes this for granted, and is stricter than `Url`.
    if url.as_str().parse::<http::Uri>().is_err() {
        invalid!("{name} is not an http:// or https:// URL");
    }
    Ok(url)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROLES: [&str; 4] = [
        "",
        "AWS_WEB_IDENTITY_TOKEN_FILE=token AWS_ROLE_ARN=role",
        "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI=/role",
        "AWS_CONTAINER_CREDENTIALS_FULL_URI=http://127.0.0.1/role",
    ];

    /// Nothing is contacted.
    fn identity(line: &str) -> Result<Identity, Invalid> {
        let pairs = line.split_whitespace().filter_map(|pair| pair.split_once('='));
        let variables = Variables(pairs.map(|(name, value)| (name.into(), value.into())).collect());
        let mut profile = Profile::default();
        profile.name = "default".into();
        Ok(Settings::new(&variables, &profile)?.identity)
    }

    #[test]
    fn a_role_goes_only_to_aws() {
        let endpoints = [
            ("https://s3.eu-west-1.amazonaws.com", true),
            ("https://bucket.vpce-1.s3.cn-north-1.vpce.amazonaws.com.cn", true),
            ("https://s3-us-west-2.amazonaws.com", true),
            ("https://b--use1-az4--x-s3.s3express-use1-az4.us-east-1.amazonaws.com", true),
            ("https://s3-123.us-east-1.elb.amazonaws.com", false),
            ("http://s3.eu-west-1.amazonaws.com", false),
            ("https://x.execute-api.eu-west-1.amazonaws.com", false),
            ("https://s3.amazonaws.com.example", false),
            ("https://minio.example/s3.amazonaws.com", false),
        ];
        for role in ROLES {
            assert!(!matches!(identity(role), Ok(Identity::Anonymous(_)) | Err(_)), "{role}");
            for (endpoint, is_aws) in endpoints {
                let found = identity(&format!("{role} AWS_ENDPOINT_URL={endpoint}")).unwrap();
                assert_eq!(!matches!(found, Identity::Anonymous(_)), is_aws, "{role} {endpoint}");
            }
        }
    }

    #[test]
    fn a_pod_never_falls_back_on_the_machine() {
        assert!(matches!(identity(ROLES[3]), Ok(Identity::Container { token: None, token_file: None, .. })));
        let broken = [
            "AWS_WEB_IDENTITY_TOKEN_FILE=token",
            "AWS_WEB_IDENTITY_TOKEN_FILE=token AWS_ROLE_ARN=role AWS_ENDPOINT_URL_STS=sts.example",
            "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI=.example/role",
            "AWS_CONTAINER_CREDENTIALS_FULL_URI=",
            "AWS_CONTAINER_CREDENTIALS_FULL_URI=localhost/role",
            "AWS_METADATA_ENDPOINT=",
        ];
        for line in broken {
            assert!(identity(line).is_err(), "{line}");
        }
    }
}
