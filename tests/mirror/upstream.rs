//! A Hub, a registry that wants tokens, and the CDN of both. It counts, and fails on demand.

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Condvar, Mutex, MutexGuard},
    thread,
};

use serde_json::json;
use strew_protocol::digest::{Algorithm, Digest};

use crate::cluster::wait_until;

pub const TOKEN: &str = "hf_secretOfTheCaller";
/// `user:hunter2-pass`
pub const LOGIN: &str = "dXNlcjpodW50ZXIyLXBhc3M=";
pub const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";
const REGISTRY_TOKEN: &str = "secretOfTheRegistry";

#[derive(Clone)]
pub struct Upstream {
    pub url: String,
    cdn_url: String,
    shared: Arc<(Mutex<State>, Condvar)>,
}

#[derive(Default)]
pub struct State {
    /// Those that end in `.bin` are on the CDN. Each is also a blob.
    pub files: BTreeMap<String, Arc<Vec<u8>>>,
    pub is_down: bool,
    /// The first byte of each file is wrong.
    pub lies: bool,
    pub ignores_ranges: bool,
    /// No byte of a file from this offset on is sent, until this changes.
    pub holds_at: Option<usize>,
    pub requests: Vec<Seen>,
    pub sent_bytes: usize,
}

#[derive(Debug, Clone)]
pub struct Seen {
    pub target: String,
    pub headers: BTreeMap<String, String>,
    pub is_for_cdn: bool,
}

struct Reply {
    status: u16,
    headers: Vec<(&'static str, String)>,
    body: Arc<Vec<u8>>,
    is_file: bool,
}

pub fn sha256(bytes: &[u8]) -> String {
    Digest::of(Algorithm::Sha256, bytes).to_string()
}

fn hex(algorithm: Algorithm, bytes: &[u8]) -> String {
    Digest::of(algorithm, bytes).to_string().split_once(':').unwrap().1.into()
}

impl Upstream {
    pub fn start() -> Self {
        let [own, cdn] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [url, cdn_url] =
            [&own, &cdn].map(|listener| format!("http://{}", listener.local_addr().unwrap()));
        let upstream = Self { url, cdn_url, shared: Arc::default() };
        for (listener, is_cdn) in [(own, false), (cdn, true)] {
            let upstream = upstream.clone();
            thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    let upstream = upstream.clone();
                    thread::spawn(move || upstream.serve(stream, is_cdn));
                }
            });
        }
        upstream
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.shared.0.lock().unwrap()
    }

    pub fn add(&self, path: &str, bytes: &[u8]) {
        self.state().files.insert(path.into(), Arc::new(bytes.into()));
    }

    pub fn hold_at(&self, offset: Option<usize>) {
        self.state().holds_at = offset;
        self.shared.1.notify_all();
    }

    pub fn await_sent(&self, bytes: usize) {
        wait_until("the upstream has sent that much", || self.state().sent_bytes >= bytes);
    }

    fn serve(&self, mut stream: TcpStream, is_for_cdn: bool) -> Option<()> {
        let mut reader = BufReader::new(&stream);
        let mut lines = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let first = lines.next()?;
        let [method, target, _] = Vec::from_iter(first.split(' '))[..] else { return None };
        // A client names the server only to a proxy, and as one this always lies.
        let proxied_target = target.strip_prefix("http://").map(|rest| &rest[rest.find('/').unwrap()..]);
        let is_for_cdn = is_for_cdn || target.starts_with(&format!("{}/", self.cdn_url));
        let target = proxied_target.unwrap_or(target);
        let header =
            |line: String| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.into()));
        let seen = Seen { target: target.into(), headers: lines.filter_map(header).collect(), is_for_cdn };
        let mut form = vec![0; seen.headers.get("content-length").map_or(0, |len| len.parse().unwrap())];
        reader.read_exact(&mut form).ok()?;

        let mut state = self.state();
        state.requests.push(seen.clone());
        let mut reply = if state.is_down { return None } else { state.route(&seen, &form, self) };
        let mut range = 0..reply.body.len();
        if let Some(asked) = seen.headers.get("range").filter(|_| reply.is_file && !state.ignores_ranges) {
            let (first, last) = asked.strip_prefix("bytes=")?.split_once('-')?;
            range = first.parse().ok()?..last.parse::<usize>().expect("a range is bounded") + 1;
            reply.status = 206;
            reply.headers.push(("content-range", format!("bytes {first}-{last}/{}", reply.body.len())));
        }
        let lies = (state.lies || proxied_target.is_some()) && reply.is_file;
        drop(state);
        let headers =
            String::from_iter(reply.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
        let head = format!(
            "HTTP/1.1 {} x\r\nconnection: close\r\n{headers}content-length: {}\r\n\r\n",
            reply.status,
            range.len()
        );
        stream.write_all(head.as_bytes()).ok()?;
        for start in range.clone().step_by(1 << 14).filter(|_| method != "HEAD") {
            let mut part = reply.body[start..range.end.min(start + (1 << 14))].to_vec();
            part[0] ^= u8::from(lies && start == 0);
            if reply.is_file {
                let is_held = |state: &mut State| state.holds_at.is_some_and(|offset| start >= offset);
                drop(self.shared.1.wait_while(self.state(), is_held));
            }
            stream.write_all(&part).ok()?;
            self.state().sent_bytes += if reply.is_file { part.len() } else { 0 };
        }
        Some(())
    }
}

impl State {
    /// It changes with the files.
    pub fn commit(&self) -> String {
        hex(
            Algorithm::GitBlob,
            format!("{:?}", Vec::from_iter(self.files.iter().map(|(path, bytes)| (path, bytes.len()))))
                .as_bytes(),
        )
    }

    pub fn manifest(&self) -> Vec<u8> {
        let blob = |kind: &str, bytes: &[u8]| json!({ "mediaType": format!("application/vnd.oci.image.{kind}"), "digest": sha256(bytes), "size": bytes.len() });
        let layers = self
            .files
            .iter()
            .filter(|(path, _)| path.ends_with(".bin"))
            .map(|(_, bytes)| blob("layer.v1.tar", bytes));
        let config = blob("config.v1+json", &self.files["config.json"]);
        // The spaces show whether it is passed on byte for byte.
        format!("{:#} ", json!({ "schemaVersion": 2, "mediaType": MANIFEST_TYPE, "config": config, "layers": Vec::from_iter(layers) })).into()
    }

    fn route(&self, seen: &Seen, form: &[u8], upstream: &Upstream) -> Reply {
        let (path, query) = seen.target.split_once('?').unwrap_or((&seen.target, ""));
        let path = path.replace("%20", " ");
        let parts = Vec::from_iter(path.split('/').skip(1).filter(|&part| part != "datasets"));
        let authorization = seen.headers.get("authorization").map_or("", String::as_str);
        let blob = |digest: &str| self.files.values().find(|bytes| sha256(bytes) == digest);
        match parts[..] {
            [name] if seen.is_for_cdn => Reply::file(&self.files[name]),
            ["token"] if query.contains("private") && authorization != format!("Basic {LOGIN}") => {
                Reply::new(401)
            }
            ["token"] => {
                Reply::json(&json!({ "token": format!("{REGISTRY_TOKEN}{}", query.contains("private")) }))
            }
            ["v2", repository, ..]
                if authorization != format!("Bearer {REGISTRY_TOKEN}{}", repository == "private") =>
            {
                Reply::new(401).with(
                    "www-authenticate",
                    format!("Bearer realm=\"{}/token\",service=\"mock\"", upstream.url),
                )
            }
            ["v2", ""] => Reply::new(200),
            ["v2", _, "manifests", name] if name == "latest" || name == sha256(&self.manifest()) => {
                let reply = Reply { body: self.manifest().into(), ..Reply::new(200) };
                reply
                    .with("content-type", MANIFEST_TYPE)
                    .with("docker-content-digest", sha256(&self.manifest()))
            }
            ["v2", _, "blobs", digest] if let Some(bytes) = blob(digest) => {
                let (name, _) = self.files.iter().find(|(_, other)| Arc::ptr_eq(other, bytes)).unwrap();
                Reply::new(307).with("location", format!("{}/{name}?signature=1", upstream.cdn_url))
            }
            ["v2", _, "referrers", _] => {
                Reply::json(&json!({ "query": query })).with("oci-filters-applied", "artifactType")
            }
            ["v2", ..] => {
                Reply { status: 404, ..Reply::json(&json!({ "errors": [{ "code": "MANIFEST_UNKNOWN" }] })) }
            }
            ["api", "resolve-cache", ref path @ ..] => {
                let bytes = &self.files[&path.join("/")];
                Reply::file(bytes).with("etag", format!("\"{}\"", hex(Algorithm::GitBlob, bytes)))
            }
            ["api", "models", "org", name, ref call @ ..] | ["api", "org", name, ref call @ ..] => self
                .refusal(name, call.get(1).copied(), authorization)
                .unwrap_or_else(|| self.call(call, query, form, &path, upstream)),
            ["org", name, "resolve", revision, ref path @ ..] => self
                .refusal(name, Some(revision), authorization)
                .unwrap_or_else(|| self.resolve(&path.join("/"), upstream)),
            _ => Reply::new(404),
        }
    }

    fn refusal(&self, name: &str, revision: Option<&str>, authorization: &str) -> Option<Reply> {
        let (status, code) = match name {
            "gated" if authorization.is_empty() => (401, "GatedRepo"),
            "gated" if authorization != format!("Bearer {TOKEN}") => (403, "GatedRepo"),
            "open" | "gated" if revision.is_none_or(|name| name == "main" || name == self.commit()) => {
                return None;
            }
            "open" | "gated" => (404, "RevisionNotFound"),
            _ => (401, "RepoNotFound"),
        };
        Some(Reply::new(status).with("x-error-code", code))
    }

    fn resolve(&self, path: &str, upstream: &Upstream) -> Reply {
        let reply = match self.files.get(path) {
            None => Reply::new(404).with("x-error-code", "EntryNotFound"),
            Some(bytes) if path.ends_with(".bin") => Reply::new(302)
                .with("location", format!("{}/{path}?signature=1", upstream.cdn_url))
                .with("x-linked-etag", format!("\"{}\"", hex(Algorithm::Sha256, bytes)))
                .with("x-linked-size", bytes.len())
                .with("x-xet-hash", "0".repeat(64)),
            Some(_) => {
                Reply::new(307).with("location", format!("/api/resolve-cache/{}", path.replace(' ', "%20")))
            }
        };
        reply.with("x-repo-commit", self.commit())
    }

    fn call(&self, call: &[&str], query: &str, form: &[u8], path: &str, upstream: &Upstream) -> Reply {
        let entry = |(path, bytes): (&String, &Arc<Vec<u8>>)| {
            let mut entry = json!({ "type": "file", "path": path, "size": bytes.len(), "oid": hex(Algorithm::GitBlob, bytes) });
            if path.ends_with(".bin") {
                entry["lfs"] =
                    json!({ "oid": hex(Algorithm::Sha256, bytes), "size": bytes.len(), "pointerSize": 130 });
                entry["xetHash"] = "0".repeat(64).into();
            }
            entry
        };
        match call {
            ["tree", _] => {
                let first = query.split_once("cursor=").map_or(0, |(_, cursor)| cursor.parse().unwrap());
                let page = Reply::json(&self.files.iter().skip(first).take(2).map(entry).collect());
                let link =
                    format!("<{}{path}?recursive=true&cursor={}>; rel=\"next\"", upstream.url, first + 2);
                if first + 2 < self.files.len() { page.with("link", link) } else { page }
            }
            ["paths-info", _] => {
                let is_named = |(path, _): &(&String, _)| String::from_utf8_lossy(form).contains(*path);
                Reply::json(&self.files.iter().filter(is_named).map(entry).collect())
            }
            _ => {
                let siblings = Vec::from_iter(self.files.keys().map(|path| json!({ "rfilename": path })));
                Reply::json(&json!({ "id": "org/name", "sha": self.commit(), "siblings": siblings }))
            }
        }
    }
}

impl Reply {
    fn new(status: u16) -> Self {
        Self { status, headers: Vec::new(), body: Arc::default(), is_file: false }
    }

    fn json(value: &serde_json::Value) -> Self {
        Self { body: Arc::new(value.to_string().into()), ..Self::new(200) }
            .with("content-type", "application/json")
    }

    fn file(bytes: &Arc<Vec<u8>>) -> Self {
        Self { body: bytes.clone(), is_file: true, ..Self::new(200) }
    }

    fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }
}
