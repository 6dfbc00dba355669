//! Turns one HTTP request into its response.

use std::{sync::Arc, time::Duration};

use axum::{
    Form, Router,
    extract::{self, DefaultBodyLimit, FromRequest, State},
    http::{HeaderMap, HeaderValue, Method, StatusCode, header},
    middleware::map_response,
    response::{Html, IntoResponse, Redirect, Response},
    routing::get,
};
use maud::{PreEscaped, html};
use serde::Deserialize;

use crate::{
    Problem, Request, Tab, Ui,
    guard::Guard,
    layout,
    server::Probes,
    tab::{Kind, Pending},
};

const PATIENCE: Duration = Duration::from_secs(10);
const BODY_BYTES_MAX: usize = 16 << 10;
const POLICY: &str =
    "default-src 'self'; object-src 'none'; base-uri 'self'; form-action 'self'; frame-ancestors 'none'";
const PLAIN: &str = "text/plain; charset=utf-8";

pub struct Site {
    pub ui: Ui,
    pub title: String,
    /// It starts and ends with `/`.
    pub base: String,
    pub guard: Guard,
    pub assets: Tab,
    pub probes: Probes,
}

#[derive(Deserialize)]
struct Login {
    token: String,
    next: String,
}

pub fn site(site: Site) -> Router {
    let harden = async |mut response: Response| {
        let headers = [
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::REFERRER_POLICY, "no-referrer"),
            (header::CACHE_CONTROL, "no-store"),
        ];
        response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    };
    // Tabs come and go, so they cannot be routes of axum's.
    Router::new()
        .fallback(answer)
        .layer(DefaultBodyLimit::max(BODY_BYTES_MAX))
        .layer(map_response(harden))
        .with_state(Arc::new(site))
}

pub fn probes(probes: Probes) -> Router {
    let answer = async |State(probes): State<Probes>, uri: axum::http::Uri| {
        probe(&probes, uri.path().trim_start_matches('/')).await.ok_or(StatusCode::NOT_FOUND)
    };
    Router::new().route("/{probe}", get(answer)).with_state(probes)
}

async fn probe(probes: &Probes, name: &str) -> Option<Response> {
    let result = match name {
        "metrics" => in_time((probes.metrics)()).await,
        "readyz" => in_time((probes.ready)()).await.map(|()| "ready\n".into()),
        "healthz" => Ok("ok\n".into()),
        _ => return None,
    };
    Some(match result {
        Ok(text) => {
            ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response()
        }
        Err(problem) => plain(problem),
    })
}

async fn answer(State(site): State<Arc<Site>>, http: extract::Request) -> Response {
    // A proxy may pass the base path on, or strip it.
    let whole = format!("{}/", http.uri().path());
    let path = whole.strip_prefix(&site.base).unwrap_or(&whole).trim_matches('/');
    let decode = |segment| percent_encoding::percent_decode_str(segment).decode_utf8_lossy().into_owned();
    let segments: Vec<String> = path.split_terminator('/').map(decode).collect();
    let query =
        form_urlencoded::parse(http.uri().query().unwrap_or_default().as_bytes()).into_owned().collect();
    let request = Request { path: format!("./{path}"), parameters: Vec::new(), query };
    match (http.method().clone(), &segments[..]) {
        (Method::POST, [only]) if only == "login" => site.sign_in(http).await,
        (Method::POST, [first, second]) if *first == site.assets.name && second == "logout" => {
            site.sign_out()
        }
        // A wrong token leaves a browser at this address.
        (Method::GET | Method::HEAD, [only]) if only == "login" => Redirect::to(&site.base).into_response(),
        (Method::POST, _) => site.act(&segments, &request, http.into_parts().0.headers).await,
        (Method::GET | Method::HEAD, [first, second, name])
            if first == "static" && *second == site.assets.name =>
        {
            file(&site.assets, name).unwrap_or_else(|| plain(nothing()))
        }
        (Method::GET | Method::HEAD, _) if site.guard.may_look(http.headers()) => {
            site.show(&segments, &request, site.guard.is_signed_in(http.headers())).await
        }
        (Method::GET | Method::HEAD, _) => {
            site.challenge(&request.link(&[]), "From this address, the UI needs its token.")
        }
        _ => StatusCode::METHOD_NOT_ALLOWED.into_response(),
    }
}

impl Site {
    fn tab(&self, name: &str) -> Option<Arc<Tab>> {
        self.ui.tabs().into_iter().find(|tab| tab.name == name)
    }

    fn challenge(&self, next: &str, remark: &str) -> Response {
        let page = Html(layout::login(self, next, remark).into_string());
        (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], page).into_response()
    }

    async fn sign_in(&self, http: extract::Request) -> Response {
        let Ok(Ok(Form(Login { token, next }))) =
            tokio::time::timeout(PATIENCE, Form::from_request(http, &())).await
        else {
            return plain(Problem::bad_request("this is not the sign-in form"));
        };
        if !self.guard.is_token(&token) {
            return self.challenge(&next, "That is not the token.");
        }
        // With the dot, no text can name another host.
        let next = next.strip_prefix("./").filter(|next| next.bytes().all(|byte| byte.is_ascii_graphic()));
        let onward = Redirect::to(&format!("{}./{}", self.base, next.unwrap_or_default()));
        ([(header::SET_COOKIE, self.guard.cookie(&self.base))], onward).into_response()
    }

    fn sign_out(&self) -> Response {
        let cookie = self.guard.expired_cookie(&self.base);
        ([(header::SET_COOKIE, cookie)], Redirect::to(&self.base)).into_response()
    }

    async fn act(&self, segments: &[String], request: &Request, headers: HeaderMap) -> Response {
        let find = || {
            let (name, rest) = segments.split_first()?;
            Some((self.tab(name)?, rest))
        };
        let result = match find() {
            None if self.guard.may_look(&headers) => Err(nothing()),
            Some((tab, rest)) if self.guard.may_act(&headers) => {
                match tab.call(Kind::Action, rest, request, false) {
                    Some(acting) => in_time(acting).await,
                    None => Err(nothing()),
                }
            }
            _ => Err(Problem::new(
                StatusCode::FORBIDDEN,
                "this needs the UI's token, as `Authorization: Bearer TOKEN`",
            )),
        };
        result.map_or_else(plain, |_| "done\n".into_response())
    }

    async fn show(&self, segments: &[String], request: &Request, is_signed_in: bool) -> Response {
        let Some((name, rest)) = segments.split_first() else {
            let first = self.ui.tabs().into_iter().find(|tab| tab.is_in_menu());
            return first.map_or_else(
                || plain(nothing()),
                |tab| Redirect::temporary(&format!("{}{}", self.base, tab.name)).into_response(),
            );
        };
        if rest.is_empty()
            && let Some(response) = probe(&self.probes, name).await
        {
            return response;
        }
        if let ("static", [tab, path @ ..]) = (name.as_str(), rest) {
            return self
                .tab(tab)
                .and_then(|tab| file(&tab, &path.join("/")))
                .unwrap_or_else(|| plain(nothing()));
        }
        let tab = self.tab(name);
        let call = |kind, segments, wants_json| tab.as_ref()?.call(kind, segments, request, wants_json);
        if let [page @ .., last] = rest
            && last == "json"
            && let Some(loading) = call(Kind::Page, page, true)
        {
            let failed = |Problem { status, text }| {
                (status, serde_json::json!({ "error": text }).to_string().into_bytes())
            };
            let (status, json) = in_time(loading).await.map_or_else(failed, |json| (StatusCode::OK, json));
            return (status, [(header::CONTENT_TYPE, "application/json")], json).into_response();
        }
        if let Some(loading) = call(Kind::Text, rest, false) {
            return in_time(loading)
                .await
                .map_or_else(plain, |text| ([(header::CONTENT_TYPE, PLAIN)], text).into_response());
        }
        if let Some(opening) = tab.as_ref().and_then(|tab| tab.open_stream(rest, request)) {
            return in_time(opening)
                .await
                .map_or_else(plain, |body| ([(header::CONTENT_TYPE, PLAIN)], body).into_response());
        }
        let loaded =
            in_time(call(Kind::Page, rest, false).unwrap_or_else(|| Box::pin(async { Err(nothing()) })))
                .await;
        let (status, content) = match loaded {
            Ok(bytes) => (StatusCode::OK, PreEscaped(String::from_utf8_lossy(&bytes).into_owned())),
            Err(Problem { status, text }) => (
                status,
                html! { h1 { (status.canonical_reason().unwrap_or_default()) } p.empty #problem { (text) } },
            ),
        };
        let page = layout::page(self, tab.as_deref(), request, is_signed_in, content);
        (status, Html(page.into_string())).into_response()
    }
}

async fn in_time<T>(pending: Pending<T>) -> Result<T, Problem> {
    tokio::time::timeout(PATIENCE, pending)
        .await
        .unwrap_or_else(|_| Err(Problem::unavailable("The daemon is too busy to answer.")))
}

fn nothing() -> Problem {
    Problem::not_found("There is nothing at this address.")
}

fn plain(Problem { status, text }: Problem) -> Response {
    (status, text + "\n").into_response()
}

fn file(tab: &Tab, name: &str) -> Option<Response> {
    let kind = match name.rsplit('.').next()? {
        "css" => "text/css; charset=utf-8",
        "js" | "mjs" => "text/javascript; charset=utf-8",
        "html" => "text/html; charset=utf-8",
        "json" => "application/json",
        "svg" => "image/svg+xml",
        "png" => "image/png",
        "jpg" | "jpeg" => "image/jpeg",
        "txt" => PLAIN,
        _ => "application/octet-stream",
    };
    Some(([(header::CONTENT_TYPE, kind)], tab.files.get(name)?.clone()).into_response())
}
