//! URLs on servers that misbehave on purpose.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    sync::{Arc, Mutex},
    thread,
};

use serde_json::json;

use crate::cluster::{BLOCK, Cluster, Ended, noise};

pub struct Server {
    pub url: String,
    /// The heads of the requests, in lower case.
    pub requests: Arc<Mutex<Vec<String>>>,
}

/// `answer` gets a request's head and how many have come for its path before, and gives raw bytes.
pub fn serve(answer: impl Fn(&str, usize) -> Vec<u8> + Send + 'static) -> Server {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let server =
        Server { url: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
    let requests = server.requests.clone();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let head = lines.collect::<Vec<_>>().join("\n").to_lowercase();
            let mut seen = requests.lock().unwrap();
            let before = seen.iter().filter(|other| path(other) == path(&head)).count();
            seen.push(head.clone());
            drop(seen);
            let _ = stream.write_all(&answer(&head, before));
        }
    });
    server
}

impl Server {
    pub fn has_seen(&self, text: &str) -> bool {
        self.requests.lock().unwrap().iter().any(|head| head.contains(text))
    }
}

pub fn path(head: &str) -> &str {
    head.split(' ').nth(1).unwrap_or_default()
}

pub fn reply(status: u16, headers: &str, body: &[u8]) -> Vec<u8> {
    let head = format!(
        "HTTP/1.1 {status} x\r\nconnection: close\r\n{headers}content-length: {}\r\n\r\n",
        body.len()
    );
    [head.as_bytes(), body].concat()
}

/// Honours a range's start.
pub fn object(head: &str, headers: &str, body: &[u8]) -> Vec<u8> {
    let Some(from) =
        head.split_once("range: bytes=").map(|(_, range)| range.split('-').next().unwrap().parse().unwrap())
    else {
        return reply(200, headers, body);
    };
    reply(
        206,
        &format!("{headers}content-range: bytes {from}-{}/{}\r\n", body.len() - 1, body.len()),
        &body[from..],
    )
}

pub fn redirect(location: &str) -> Vec<u8> {
    reply(302, &format!("location: {location}\r\n"), b"")
}

/// Redirects once more within itself before it answers, and so takes a request two hops from its start.
pub fn other_server(answer: impl Fn(&str) -> Vec<u8> + Send + 'static) -> Server {
    serve(move |head, _| match path(head).strip_prefix("/first") {
        Some(rest) => redirect(&format!("/second{rest}")),
        None => answer(head),
    })
}

/// The first reply breaks off, and then come more failures in a row than a first request would bear.
fn with_outage(before: usize, whole: Vec<u8>) -> Vec<u8> {
    match before {
        0 => cut(whole, 100),
        1 | 3 | 5 => Vec::new(),
        2 | 4 | 6 => reply(503, "", b""),
        _ => whole,
    }
}

pub fn cut(mut reply: Vec<u8>, missing: usize) -> Vec<u8> {
    reply.truncate(reply.len() - missing);
    reply
}

pub const TAG: &str = "etag: \"1\"\r\n";
pub const NEW_TAG: &str = "etag: \"2\"\r\n";

fn unruly_server() -> (Server, Vec<u8>) {
    let (bytes, other) = (noise("object", 20 * BLOCK), noise("other", 20 * BLOCK));
    let body = bytes.clone();
    let server = serve(move |head, before| match (path(head).split('?').next().unwrap(), before) {
        ("/moved", _) => reply(302, "location: /busy\r\n", b""),
        ("/busy", 0) => reply(429, "retry-after: 1\r\n", b""),
        ("/busy", 1) => reply(503, "", b""),
        ("/cut", 0..3) => cut(object(head, TAG, &body), 15_000 / (before + 1)),
        ("/no-ranges" | "/changed", 0) => cut(reply(200, TAG, &body), 5000),
        ("/no-ranges", _) => reply(200, TAG, &body),
        ("/changed" | "/overwritten", 1..) => object(head, NEW_TAG, &other),
        ("/untagged", _) => cut(reply(200, "", &body), 1),
        ("/unframed", _) => [b"HTTP/1.0 200 x\r\n\r\n", &body[..]].concat(),
        ("/chunked" | "/chunked-cut", _) => {
            let end = if path(head) == "/chunked" { "\r\n0\r\n\r\n" } else { "\r\n" };
            let head = format!(
                "HTTP/1.1 200 x\r\nconnection: close\r\ntransfer-encoding: chunked\r\n\r\n{:x}\r\n",
                body.len()
            );
            [head.as_bytes(), &body, end.as_bytes()].concat()
        }
        ("/loop", _) => reply(302, "location: /loop\r\n", b""),
        ("/missing", _) => reply(404, "", b"an error page"),
        _ => object(head, TAG, &body),
    });
    (server, bytes)
}

#[test]
fn redirects_rate_limits_and_broken_replies_are_got_over() {
    let (cluster, (server, bytes)) = (Cluster::new(2), unruly_server());
    for (name, flags) in
        [("moved", ""), ("cut", ""), ("no-ranges", ""), ("chunked", ""), ("unframed", "--expect-size 320K")]
    {
        let ended = cluster.run(&format!("send {}/{name} --to all {flags}", server.url)).ok();
        assert!(cluster.holds("n1", name, &bytes) && cluster.holds("n2", name, &bytes), "{name}");
        assert_eq!(ended.stderr.contains("trying again in 1.0 s"), name == "moved", "{ended:?}");
    }
    let resumed = format!("range: bytes={}-", bytes.len() - 15_000);
    assert!(
        server.requests.lock().unwrap().iter().any(|head| path(head) == "/cut" && head.contains(&resumed))
    );
}

#[test]
fn a_reply_that_may_be_wrong_is_never_delivered_and_no_secret_is_shown() {
    let (cluster, (server, _)) = (Cluster::new(1), unruly_server());
    let cases = [
        ("changed", "changed while it was being read"),
        ("overwritten", "changed while it was being read"),
        ("untagged", "cut short"),
        ("chunked-cut", "cut short"),
        ("unframed", "give --expect-size"),
        ("loop", "too many redirects"),
        ("missing", "404"),
    ];
    for (name, cause) in cases {
        let url = format!("{}/{name}?signature=secret", server.url.replace("//", "//user:secret@"));
        assert!(!cluster.run(&format!("send {url} --to all")).fails(1, cause).stderr.contains("secret"));
    }
    cluster
        .run(&format!("send {}/unframed --expect-size 321K --to all", server.url))
        .fails(1, "are expected");
    cluster.run(&format!("send {}/ --to all", server.url)).fails(2, "give --dest");
    cluster.run("send ftp://127.0.0.1/x --to all").fails(1, "not ftp://");
    assert_eq!(cluster.json("ls"), json!([]));
}

#[test]
fn a_password_follows_redirects_only_within_its_server() {
    const PASSWORD: &str = "authorization: basic dxnlcjpzzwnyzxq=";
    let other = other_server(|head| object(head, TAG, b"bytes"));
    let elsewhere = format!("{}/first", other.url);
    let home = serve(move |head, _| match path(head) {
        _ if !head.contains(PASSWORD) => reply(401, "", b""),
        "/data" => redirect("/moved"),
        _ => redirect(&elsewhere),
    });
    let cluster = Cluster::new(1);
    cluster.run(&format!("send {}/data --to all", home.url.replace("//", "//user:secret@"))).ok();
    assert!(cluster.holds("n1", "data", b"bytes"));
    assert!(!other.has_seen("authorization"));
}

#[test]
fn a_redirector_may_lead_to_another_mirror_each_time() {
    let bytes = noise("object", 4 * BLOCK);
    let body = bytes.clone();
    let first = serve(move |head, before| match (path(head), before) {
        ("/whole", _) | ("/resumed", 1..) => object(head, TAG, &body),
        (_, 0) => cut(object(head, TAG, &body), 100),
        ("/down", _) => Vec::new(),
        _ => reply(404, "", b""),
    });
    let body = bytes.clone();
    let second = serve(move |head, _| match path(head) {
        "/unlike" => object(head, TAG, &noise("other", 4 * BLOCK)),
        _ => object(head, NEW_TAG, &body),
    });
    let mirrors = [first.url.clone(), second.url.clone()];
    let redirector =
        serve(move |head, before| redirect(&format!("{}{}", mirrors[before.min(1)], path(head))));
    let cluster = Cluster::new(1);
    let send = |name| cluster.run(&format!("send {}/{name} --to all", redirector.url));
    for name in ["whole", "resumed", "gone", "down"] {
        send(name).ok();
        assert!(cluster.holds("n1", name, &bytes), "{name}");
        assert_eq!(second.has_seen(name), matches!(name, "gone" | "down"), "{name}");
    }
    // The tag and the size are the same, and the bytes are not.
    send("unlike").fails(1, "changed while it was being read");
}

#[test]
fn a_reply_without_a_validator_is_read_again_and_compared() {
    let bytes = noise("object", 4 * BLOCK);
    let body = bytes.clone();
    let server = serve(move |head, before| match (path(head), before) {
        (_, 0) => cut(reply(200, "", &body), 100),
        ("/same", _) => object(head, "", &body),
        _ => object(head, "", &noise("other", 4 * BLOCK)),
    });
    let cluster = Cluster::new(1);
    cluster.run(&format!("send {}/same --to all", server.url)).ok();
    assert!(cluster.holds("n1", "same", &bytes));
    cluster.run(&format!("send {}/other --to all", server.url)).fails(1, "changed while it was being read");
}

/// The three run side by side, since each waits through its pauses.
#[test]
fn every_kind_of_source_outlasts_an_outage_and_needs_no_ca_store_for_plain_http() {
    let bytes = noise("object", 4 * BLOCK);
    let body = bytes.clone();
    let server = serve(move |head, before| match path(head) {
        "/api/models/org/model/revision/main" => reply(200, "", br#"{"sha": "c1"}"#),
        path if path.contains("/tree/") => {
            reply(200, "", json!([{"type": "file", "path": "w", "size": body.len()}]).to_string().as_bytes())
        }
        // S3 is first asked for the size.
        "/bucket/key" if before == 0 => object(head, TAG, &body),
        "/bucket/key" => with_outage(before - 1, object(head, TAG, &body)),
        _ => with_outage(before, object(head, TAG, &body)),
    });
    let cluster = Cluster::new(1);
    let start = |source: &str| {
        let mut command = cluster.command(&format!("send {source} --to all"));
        command.env("HOME", cluster.path("")).env("SSL_CERT_FILE", "missing").env("SSL_CERT_DIR", "missing");
        command.env("HF_ENDPOINT", &server.url).env("AWS_ENDPOINT_URL", &server.url);
        cluster.start(command.env("AWS_ACCESS_KEY_ID", "key").env("AWS_SECRET_ACCESS_KEY", "secret"))
    };
    for send in [&format!("{}/plain", server.url), "hf://org/model", "s3://bucket/key"].map(start) {
        send.wait().ok();
    }
    for dest in ["plain", "model/w", "key"] {
        assert!(cluster.holds("n1", dest, &bytes), "{dest}");
    }
    start(&format!("{}/plain", server.url.replace("http", "https"))).wait().fails(1, "needs CA certificates");
}

fn send_from_hub(cluster: &Cluster, hub: &Server, source: &str) -> Ended {
    let mut command = cluster.command(&format!("send {source} --to all"));
    cluster.start(command.env("HF_ENDPOINT", &hub.url).env("HF_TOKEN", "secret")).wait()
}

#[test]
fn the_hub_is_paged_at_one_commit_and_its_token_goes_nowhere_else() {
    let weights = noise("weights", 9 * BLOCK);
    let body = weights.clone();
    let cdn = serve(move |head, before| cut(object(head, "", &body), if before == 0 { 100 } else { 0 }));
    let (digest, cdn_url) = (ring::digest::digest(&ring::digest::SHA256, &weights), cdn.url.clone());
    let sha256: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    let hub = serve(move |head, before| {
        let list = |headers, files: serde_json::Value| reply(200, headers, files.to_string().as_bytes());
        let large =
            |oid: &str| json!({"type": "file", "path": "w.bin", "size": 9 * BLOCK, "lfs": {"oid": oid}});
        match path(head).trim_end_matches("?recursive=true&expand=false") {
            _ if !head.contains("authorization: bearer secret") => reply(401, "", b""),
            "/api/models/org/model/revision/refs%2fpr%2f1" if before == 0 => {
                reply(429, "ratelimit: \"api\";r=0;t=1\r\n", b"")
            }
            "/api/models/org/model/revision/refs%2fpr%2f1" => list("", json!({"sha": "c1"})),
            "/api/models/org/model/tree/c1" => {
                list("link: </next>; rel=\"next\"\r\n", json!([large(&sha256)]))
            }
            "/next" => list(
                "",
                json!([{"type": "directory", "path": "a"}, {"type": "file", "path": "a/b #1", "size": 2}]),
            ),
            "/org/model/resolve/c1/a/b%20%231" => reply(200, "", b"{}"),
            "/api/datasets/org/rotten/tree/c2" => list("", json!([large(&"0".repeat(64))])),
            "/api/models/org/evil/tree/c2" => list("", json!([{"type": "file", "path": "../x", "size": 2}])),
            "/org/model/resolve/c1/w.bin" | "/datasets/org/rotten/resolve/c2/w.bin" => {
                reply(302, &format!("location: {cdn_url}/w\r\n"), b"")
            }
            path if path.ends_with("/revision/main") => list("", json!({"sha": "c2"})),
            _ => reply(404, "", b""),
        }
    });
    let cluster = Cluster::new(2);
    assert!(
        send_from_hub(&cluster, &hub, "hf://org/model@refs/pr/1")
            .ok()
            .stderr
            .contains("trying again in 1.0 s")
    );
    assert!(cluster.holds("n1", "model/w.bin", &weights) && cluster.holds("n2", "model/a/b #1", b"{}"));
    send_from_hub(&cluster, &hub, "hf://datasets/org/rotten").fails(1, "SHA-256");
    send_from_hub(&cluster, &hub, "hf://org/evil").fails(1, "could leave the dest");
    send_from_hub(&cluster, &hub, "hf://org/model@typo").fails(1, "HF_TOKEN");
    send_from_hub(&cluster, &hub, "hf://org//model").fails(1, "write hf://ORG/REPO");
    assert!(cdn.requests.lock().unwrap().iter().all(|head| !head.contains("secret")));
    assert_eq!(cluster.json("ls").as_array().unwrap().len(), 1);
}

#[test]
fn the_token_follows_neither_a_next_page_nor_two_redirects_to_another_server() {
    let other = other_server(|head| match path(head) {
        "/second/page" => reply(200, "", br#"[{"type": "file", "path": "w", "size": 5}]"#),
        _ => object(head, "", b"bytes"),
    });
    let elsewhere = other.url.clone();
    let hub = serve(move |head, _| match path(head) {
        path if path.contains("/revision/") => reply(200, "", br#"{"sha": "c1"}"#),
        path if path.contains("/tree/") => {
            reply(200, &format!("link: <{elsewhere}/first/page>; rel=\"next\"\r\n"), b"[]")
        }
        _ => redirect(&format!("{elsewhere}/first/w")),
    });
    let cluster = Cluster::new(1);
    send_from_hub(&cluster, &hub, "hf://org/model").ok();
    assert!(cluster.holds("n1", "model/w", b"bytes"));
    assert!(hub.has_seen("bearer secret") && !other.has_seen("secret"));
}

#[test]
fn a_reply_that_breaks_off_may_go_on_from_a_mirror() {
    let (cluster, bytes) = (Cluster::new(1), noise("object", 8 * BLOCK));
    let mirror = other_server({
        let bytes = bytes.clone();
        move |head| object(head, "ETag: \"1\"\r\n", &bytes)
    });
    let (whole, location) = (bytes.clone(), format!("{}/data", mirror.url));
    let first = serve(move |head, count| match count {
        0 => cut(object(head, "ETag: \"1\"\r\n", &whole), 3 * BLOCK),
        _ => redirect(&location),
    });
    cluster.run(&format!("send {}/data --to all", first.url)).ok();
    assert!(cluster.holds("n1", "data", &bytes));
    for url in ["s3://key:sec/ret@bucket/data", "hf://user:secret@org/repo"] {
        assert!(
            !cluster.run(&format!("send {url} --to all")).fails(1, "takes no user").stderr.contains("ret@")
        );
    }
}
