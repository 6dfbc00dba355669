//! Who may look, and who may act.
//!
//! A cookie lets a browser look. Acting takes the token itself, in a header: no form can set one, and no script
//! of another site may. Cookies would not do for that, since they also go to the host's other ports.

use std::net::IpAddr;

use axum::http::{HeaderMap, header};

pub struct Guard {
    /// Hashes compare in constant time.
    token: blake3::Hash,
    pass: blake3::Hash,
    cookie_name: String,
    is_loopback: bool,
}

impl Guard {
    pub fn new(token: &str, address: std::net::SocketAddr) -> Self {
        Self {
            token: blake3::hash(token.as_bytes()),
            pass: blake3::derive_key("strew 1 web UI cookie", token.as_bytes()).into(),
            cookie_name: format!("strew{}", address.port()),
            is_loopback: address.ip().is_loopback(),
        }
    }

    pub fn is_token(&self, text: &str) -> bool {
        blake3::hash(text.trim().as_bytes()) == self.token
    }

    pub fn may_act(&self, headers: &HeaderMap) -> bool {
        values(headers, header::AUTHORIZATION)
            .filter_map(|value| value.strip_prefix("Bearer "))
            .any(|text| self.is_token(text))
    }

    /// On loopback, a foreign Host is a site that has pointed its own name at this machine, or a proxy.
    pub fn may_look(&self, headers: &HeaderMap) -> bool {
        self.is_loopback && values(headers, header::HOST).next().is_some_and(is_local)
            || self.is_signed_in(headers)
            || self.may_act(headers)
    }

    pub fn is_signed_in(&self, headers: &HeaderMap) -> bool {
        let cookies = values(headers, header::COOKIE).flat_map(|all| all.split(';'));
        let mut ours =
            cookies.filter_map(|cookie| cookie.trim().strip_prefix(&self.cookie_name)?.strip_prefix('='));
        ours.any(|value| blake3::Hash::from_hex(value).is_ok_and(|pass| pass == self.pass))
    }

    pub fn expired_cookie(&self, base: &str) -> String {
        format!("{}=; Path={base}; Max-Age=0", self.cookie_name)
    }

    pub fn cookie(&self, base: &str) -> String {
        format!("{}={}; Path={base}; HttpOnly; SameSite=Strict", self.cookie_name, self.pass)
    }
}

fn values(headers: &HeaderMap, name: header::HeaderName) -> impl Iterator<Item = &str> {
    headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok())
}

fn is_local(host: &str) -> bool {
    let name =
        host.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(host, |(name, _)| name);
    name.eq_ignore_ascii_case("localhost")
        || name.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_loopback_names_are_local() {
        for host in ["localhost", "LOCALHOST:80", "127.0.0.1:8080", "[::1]", "[::1]:1"] {
            assert!(super::is_local(host), "{host}");
        }
        for host in ["", "localhost.example", "127.0.0.1.example:80", "10.0.0.1", "localhost:80@example"] {
            assert!(!super::is_local(host), "{host}");
        }
    }
}
