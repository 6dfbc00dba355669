//! URLs on servers that misbehave on purpose.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    sync::{Arc, Mutex},
    thread,
};

use serde_json::json;

use crate::cluster::{BLOCK, Cluster, Ended, noise};

struct Server {
    url: String,
    /// The heads of the requests, in lower case.
    requests: Arc<Mutex<Vec<String>>>,
}

/// `answer` gets a request's head and how many have come for its path before, and gives raw bytes.
fn serve(answer: impl Fn(&str, usize) -> Vec<u8> + Send + 'static) -> Server {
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

fn path(head: &str) -> &str {
    head.split(' ').nth(1).unwrap_or_default()
}

fn reply(status: u16, headers: &str, body: &[u8]) -> Vec<u8> {
    let head = format!(
        "HTTP/1.1 {status} x\r\nconnection: close\r\n{headers}content-length: {}\r\n\r\n",
        body.len()
    );
    [head.as_bytes(), body].concat()
}

/// Honours a range's start.
fn object(head: &str, headers: &str, body: &[u8]) -> Vec<u8> {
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

fn cut(mut reply: Vec<u8>, missing: usize) -> Vec<u8> {
    reply.truncate(reply.len() - missing);
    reply
}

const TAG: &str = "etag: \"1\"\r\n";
const NEW_TAG: &str = "etag: \"2\"\r\n";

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
    send_from_hub(&cluster, &hub, "hf://org/model/w.bin").fails(1, "write hf://ORG/REPO");
    assert!(cdn.requests.lock().unwrap().iter().all(|head| !head.contains("secret")));
    assert_eq!(cluster.json("ls").as_array().unwrap().len(), 1);
}

#[test]
fn an_s3_object_that_changes_between_two_ranges_is_not_delivered() {
    const SIZE: usize = 9 << 20;
    let server = serve(|head, _| {
        let facts = |tag| format!("{tag}last-modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n");
        match head.split_once("range: bytes=") {
            None => cut(reply(200, &facts(TAG), &vec![0; SIZE]), SIZE),
            Some((_, range)) if range.starts_with("0-") => reply(
                206,
                &format!("{}content-range: bytes 0-8388607/{SIZE}\r\n", facts(TAG)),
                &vec![0; 8 << 20],
            ),
            Some(_) if head.contains("if-match: \"1\"") => reply(412, "", b""),
            Some(_) => reply(
                206,
                &format!("{}content-range: bytes 8388608-{}/{SIZE}\r\n", facts(TAG), SIZE - 1),
                &vec![1; 1 << 20],
            ),
        }
    });
    let cluster = Cluster::new(1);
    cluster
        .run_with_s3(&server.url, "secret", "send s3://bucket/key --to all")
        .fails(1, "changed while it was being read");
    assert_eq!(cluster.json("ls"), json!([]));
}
