//! What the `AWS_*` variables say about the way to the bucket: a proxy, and which certificates to trust.

use reqwest::{Certificate, ClientBuilder, NoProxy, Proxy};
use strew_protocol::{Invalid, invalid};

use super::settings::Variables;

pub struct Network {
    proxy: Option<Proxy>,
    proxy_authorities: Vec<Certificate>,
    accepts_any_certificate: bool,
}

impl Network {
    pub fn new(variables: &Variables) -> Result<Self, Invalid> {
        let proxy = proxy(variables)?;
        Ok(Self {
            proxy_authorities: if proxy.is_some() { proxy_authorities(variables)? } else { Vec::new() },
            proxy,
            accepts_any_certificate: variables.is_true("AWS_ALLOW_INVALID_CERTIFICATES")?,
        })
    }

    pub fn configure(&self, builder: ClientBuilder) -> ClientBuilder {
        let builder = builder
            .tls_certs_merge(self.proxy_authorities.clone())
            .tls_danger_accept_invalid_certs(self.accepts_any_certificate);
        match &self.proxy {
            Some(proxy) => builder.proxy(proxy.clone()),
            None => builder,
        }
    }
}

fn proxy(variables: &Variables) -> Result<Option<Proxy>, Invalid> {
    let Some(url) = variables.get("AWS_PROXY_URL") else { return Ok(None) };
    // The library's own error may quote a password.
    let Ok(proxy) = Proxy::all(url) else { invalid!("AWS_PROXY_URL is not a URL") };
    Ok(Some(proxy.no_proxy(variables.get("AWS_PROXY_EXCLUDES").and_then(NoProxy::from_string))))
}

fn proxy_authorities(variables: &Variables) -> Result<Vec<Certificate>, Invalid> {
    let Some(text) = variables.get("AWS_PROXY_CA_CERTIFICATE") else { return Ok(Vec::new()) };
    match Certificate::from_pem_bundle(text.as_bytes()) {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        _ => invalid!("AWS_PROXY_CA_CERTIFICATE must hold a certificate as PEM text, and not its path"),
    }
}
