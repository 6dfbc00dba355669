//! An etcd that is slow, full or locked, and gateways that stand before it.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
};

use serde_json::{Value, json};

use super::start_etcd_with;
use crate::{
    browser::client,
    cluster::{Cluster, Process, column, wait_until},
};

type Reply = (u16, String);

/// In base64: the range of keys from `strew/` to `strew0`.
const FIRST_KEY: &str = "c3RyZXcv";
const END_KEY: &str = "c3RyZXcw";

fn post(url: &str, path: &str, body: &str, token: Option<&str>) -> Reply {
    // Making a client takes long enough to cost a tracker its lease.
    static CLIENT: std::sync::LazyLock<reqwest::blocking::Client> = std::sync::LazyLock::new(client);
    let mut request = CLIENT.post(format!("{url}{path}")).body(body.to_owned());
    if let Some(token) = token {
        request = request.header("authorization", token);
    }
    match request.send() {
        Ok(response) => (response.status().as_u16(), response.text().unwrap()),
        Err(error) => (502, error.to_string()),
    }
}

#[track_caller]
fn call(url: &str, path: &str, request: Value, token: Option<&str>) -> Value {
    let (status, text) = post(url, &format!("/v3/{path}"), &request.to_string(), token);
    assert_eq!(status, 200, "{path}: {text}");
    serde_json::from_str(&text).unwrap()
}

fn start_etcd(cluster: &Cluster, flags: &str) -> Option<(Process, String)> {
    let (server, url) = start_etcd_with(cluster, flags)?;
    wait_until("etcd serves", || post(&url, "/v3/kv/range", r#"{"key": "AA=="}"#, None).0 == 200);
    Some((server, url))
}

/// Serves HTTP until the tests end, and returns its URL. `answer` gets each request's path and body.
fn start_gateway(answer: impl Fn(&str, &str) -> Reply + Send + Sync + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let answer = Arc::new(answer);
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let answer = answer.clone();
            thread::spawn(move || serve_request(&stream, &*answer));
        }
    });
    url
}

fn serve_request(mut stream: &TcpStream, answer: &dyn Fn(&str, &str) -> Reply) -> Option<()> {
    let mut reader = BufReader::new(stream);
    let head: Vec<_> =
        (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok())?;
    let mut body = String::new();
    reader.take(length).read_to_string(&mut body).ok()?;
    let (status, text) = answer(head[0].split(' ').nth(1)?, &body);
    write!(stream, "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{text}", text.len())
        .ok()
}

/// A selector for `n1` that makes a record of about that many KiB.
fn write_selector(cluster: &Cluster, kibibytes: usize) {
    let labels: String = (0..4 * kibibytes).map(|number| format!("pool={number:0250}\n")).collect();
    fs::write(cluster.path("to"), labels + "pool=a").unwrap();
}

fn with_peer(mut cluster: Cluster, tracker_flags: &str) -> Cluster {
    cluster.start_tracker(tracker_flags);
    cluster.start_peer("n1", "--label pool=a");
    cluster.await_peers(1);
    cluster.file("data", 1000);
    cluster
}

#[test]
fn a_write_that_has_timed_out_is_applied_once_and_never_late() {
    for is_first_try_applied in [false, true] {
        let cluster = Cluster::empty();
        let Some((_etcd, url)) = start_etcd(&cluster, "") else { return };
        let mut cluster = with_peer(cluster, "");
        cluster.run("send data --dest app --to all").ok();
        cluster.stop("tracker");

        // The first try of every write times out: the election, the first copy, chunks and records.
        let first_tries = Arc::new(Mutex::new(Vec::new()));
        let gateway = start_gateway({
            let url = url.clone();
            let first_tries = first_tries.clone();
            move |path, body| {
                if path != "/v3/kv/txn" || first_tries.lock().unwrap().iter().any(|tried| tried == body) {
                    return post(&url, path, body, None);
                }
                first_tries.lock().unwrap().push(body.to_owned());
                if is_first_try_applied {
                    post(&url, path, body, None);
                }
                (503, r#"{"message": "etcdserver: request timed out"}"#.into())
            }
        });
        cluster.start_tracker(&format!("--etcd {gateway}"));
        cluster.daemon("tracker").await_log("leading, in epoch");
        write_selector(&cluster, 600);
        cluster.file("data", 2000);
        cluster.run("send data --dest app --to @to").ok();
        // It is acknowledged after the send's record is erased.
        cluster.run("switch app 1 --to all").ok();

        let keys =
            || call(&url, "kv/range", json!({"key": FIRST_KEY, "range_end": END_KEY}), None)["kvs"].take();
        let before = keys();
        let late = first_tries.lock().unwrap().clone();
        assert!(late.len() >= 8, "{} writes", late.len());
        for body in late.iter().rev() {
            post(&url, "/v3/kv/txn", body, None);
        }
        assert!(keys() == before, "a late write has changed etcd");
        let log = cluster.daemon("tracker").log();
        assert!(!log.contains("no longer the leader") && !log.contains("standing by"), "{log}");

        cluster.stop("tracker");
        cluster.start_tracker(&format!("--etcd {url}"));
        cluster.await_peers(1);
        assert_eq!(column(&cluster.json("ls app"), "current"), json!([["n1"], []]));
    }
}

#[test]
fn records_are_read_in_replies_that_an_old_gateway_passes() {
    let cluster = Cluster::empty();
    let Some((_etcd, url)) = start_etcd(&cluster, "") else { return };
    let mut cluster = with_peer(cluster, &format!("--etcd {url}"));
    // Four small records come first, so the page after them is too large.
    for dest in ["a", "b", "c", "d"] {
        cluster.run(&format!("send data --dest {dest} --to all")).ok();
    }
    write_selector(&cluster, 490);
    for number in 0..9 {
        cluster.run(&format!("send data --dest e{number} --to @to")).ok();
    }
    cluster.stop("tracker");
    let gateway = start_gateway(move |path, body| match post(&url, path, body, None) {
        (_, text) if text.len() / 4 * 3 > 4 << 20 => (429, "grpc: received message larger than max".into()),
        reply => reply,
    });
    cluster.start_tracker(&format!("--etcd {gateway}"));
    cluster.daemon("tracker").await_log("429 Too Many Requests grpc: received message larger than max");
    assert_eq!(cluster.json("ls").as_array().unwrap().len(), 13);
}

#[test]
fn each_new_error_is_logged_once() {
    let mut cluster = Cluster::empty();
    let requests = Mutex::new(0);
    let gateway = start_gateway(move |_, _| {
        let mut requests = requests.lock().unwrap();
        *requests += 1;
        match *requests {
            ..=3 => (503, r#"{"message": "etcdserver: no leader"}"#.into()),
            _ => (400, "CommonName of client sending a request against gateway will be ignored\n".into()),
        }
    });
    cluster.start_tracker(&format!("--etcd {gateway}"));
    let tracker = cluster.daemon("tracker");
    assert!(tracker.await_log("400 Bad Request CommonName of client").contains("--etcd-user"));
    assert_eq!(tracker.log().matches("etcdserver: no leader").count(), 1);
}

#[test]
fn a_tracker_signs_in_renews_its_token_and_keeps_its_password_to_itself() {
    const PASSWORD: &str = "open \"sesame\" 42";
    let mut cluster = Cluster::empty();
    let Some((_etcd, url)) = start_etcd(&cluster, "--bcrypt-cost 4") else { return };
    let permission = json!({"permType": "READWRITE", "key": FIRST_KEY, "range_end": END_KEY});
    for (name, password) in [("root", "root"), ("strew", PASSWORD)] {
        call(&url, "auth/user/add", json!({"name": name, "password": password}), None);
        call(&url, "auth/role/add", json!({"name": name}), None);
        call(&url, "auth/user/grant", json!({"user": name, "role": name}), None);
    }
    call(&url, "auth/role/grant", json!({"name": "strew", "perm": permission}), None);
    fs::write(cluster.path("password"), format!("{PASSWORD}\n")).unwrap();
    fs::write(cluster.path("wrong"), "sesame").unwrap();
    let flags = format!("--etcd {url} --etcd-user strew --etcd-password-file");

    // Authentication is turned on under a running tracker.
    cluster = with_peer(cluster, &format!("{flags} password"));
    call(&url, "auth/enable", json!({}), None);
    cluster.run("send data --dest a --to all").ok();
    // Setting a password ends the user's tokens, as their expiry does.
    let root = call(&url, "auth/authenticate", json!({"name": "root", "password": "root"}), None);
    call(&url, "auth/user/changepw", json!({"name": "strew", "password": PASSWORD}), root["token"].as_str());
    cluster.run("send data --dest b --to all").ok();
    assert!(!cluster.daemon("tracker").log().contains("no longer the leader"));

    let page = cluster.daemon("tracker").await_log("web UI at ") + "environment/json";
    let settings = client().get(page).send().unwrap().text().unwrap();
    assert!(settings.contains("--etcd-password-file") && !settings.contains("sesame"), "{settings}");
    cluster.start_leader("tracker", "mistaken", "", &format!("{flags} wrong"));
    cluster.daemon("mistaken").await_log("authentication failed, invalid user ID or password");
    cluster.start_leader("tracker", "nameless", "", &format!("--etcd {url}"));
    assert!(cluster.daemon("nameless").await_log("user name is empty").contains("--etcd-user"));
    for name in ["tracker", "mistaken"] {
        assert!(!cluster.daemon(name).log().contains("sesame"));
    }

    for (flags, cause) in [
        (url.replace("://", "://:sesame@"), "with no user or password"),
        (format!("{url} --etcd-user strew:sesame"), "a name alone"),
        (format!("{url} --etcd-user strew"), "give both"),
        (format!("{url} --etcd-user strew --etcd-password-file /dev/zero"), "larger than the limit"),
        (format!("{url} --etcd-ca /dev/zero"), "larger than the limit"),
    ] {
        let line =
            format!("tracker --key keys/tracker.pem --data-dir d --host 127.0.0.1 -p 0 --etcd {flags}");
        assert!(!cluster.run(&line).fails(1, cause).stderr.contains("sesame"));
    }
}

#[test]
fn an_etcd_over_its_quota_refuses_changes_until_its_alarm_is_cleared() {
    let cluster = Cluster::empty();
    let Some((_etcd, url)) = start_etcd(&cluster, "--quota-backend-bytes 2000000") else { return };
    let mut cluster = with_peer(cluster, &format!("--etcd {url}"));
    cluster.run("send data --dest a --to all").ok();
    let filler = json!({"key": "AA==", "value": "A".repeat(200_000)}).to_string();
    wait_until("etcd is full", || post(&url, "/v3/kv/put", &filler, None).1.contains("space exceeded"));

    cluster.run("send data --dest b --to all").fails(1, "database space exceeded");
    cluster.run("rm a --to all").fails(1, "etcdctl alarm disarm");
    cluster.await_peers(1);
    assert_eq!(column(&cluster.json("ls"), "current"), json!([["n1"]]));

    let revision = call(&url, "kv/deleterange", json!({"key": "AA=="}), None)["header"]["revision"].take();
    call(&url, "kv/compaction", json!({"revision": revision, "physical": true}), None);
    call(&url, "maintenance/defragment", json!({}), None);
    let mut alarm = call(&url, "maintenance/alarm", json!({}), None)["alarms"][0].take();
    alarm["action"] = "DEACTIVATE".into();
    call(&url, "maintenance/alarm", alarm, None);
    cluster.daemon("tracker").await_log("takes changes again");
    cluster.run("send data --dest b --to all").ok();
    assert!(!cluster.daemon("tracker").log().contains("no longer the leader"));

    wait_until("etcd is full", || post(&url, "/v3/kv/put", &filler, None).1.contains("space exceeded"));
    cluster.stop("tracker");
    cluster.start_tracker(&format!("--etcd {url}"));
    cluster.daemon("tracker").await_log("etcdctl alarm disarm");
}
