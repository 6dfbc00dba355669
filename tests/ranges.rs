//! Large objects over HTTP, which come in ranges over several connections.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    ops::Range,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
};

use crate::{
    cluster::{Cluster, noise, wait_until},
    urls::{NEW_TAG, TAG, cut, path, redirect, reply},
};

const SIZE: usize = 17 << 20;
static OBJECT: LazyLock<Vec<u8>> = LazyLock::new(|| noise("object", SIZE));
static OTHER: LazyLock<Vec<u8>> = LazyLock::new(|| noise("other", SIZE));

struct Request {
    path: String,
    range: Option<Range<usize>>,
}

/// With a thread for each connection. With `stalls`, the first reply with the whole object stops after a little.
fn serve(stalls: bool, answer: impl Fn(&Request) -> Vec<u8> + Send + Sync + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/data", listener.local_addr().unwrap());
    let shared = Arc::new((answer, AtomicUsize::new(0)));
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let shared = shared.clone();
            thread::spawn(move || {
                let (answer, whole_replies) = &*shared;
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head =
                    Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n").to_lowercase();
                let range = head.lines().find_map(|line| line.strip_prefix("range: bytes=")?.split_once('-'));
                let range =
                    range.map(|(first, last)| first.parse().unwrap()..last.parse().unwrap_or(SIZE - 1) + 1);
                let bytes = answer(&Request { path: path(&head).into(), range });
                if stalls && bytes.len() > SIZE && whole_replies.fetch_add(1, SeqCst) == 0 {
                    let _ = stream.write_all(&bytes[..100_000]);
                    let _ = std::io::copy(&mut stream, &mut std::io::sink());
                } else {
                    let _ = stream.write_all(&bytes);
                }
            });
        }
    });
    url
}

fn object(request: &Request, tag: &str, bytes: &[u8]) -> Vec<u8> {
    match request.range.clone() {
        None => reply(200, &format!("{tag}accept-ranges: bytes\r\n"), bytes),
        Some(range) => {
            let headers = format!("{tag}content-range: bytes {}-{}/{SIZE}\r\n", range.start, range.end - 1);
            reply(206, &headers, &bytes[range])
        }
    }
}

/// Whether it asks for a part of the object's second half, and is no probe.
fn is_late(request: &Request) -> bool {
    request.range.as_ref().is_some_and(|range| range.start > SIZE / 2 && range.len() > 1)
}

fn sends_the_object(cluster: &Cluster, url: &str) {
    let report = cluster.json(&format!("send {url} --to all"));
    assert_eq!(report["id"], blake3::hash(&OBJECT).to_string());
    assert!(cluster.holds("n1", "data", &OBJECT));
}

#[test]
fn ranges_are_asked_for_at_once_and_each_byte_once() {
    let counts = Arc::new([AtomicUsize::new(0), AtomicUsize::new(0)]);
    let seen = counts.clone();
    let url = serve(true, move |request| {
        let [ranges, bytes] = &*seen;
        if let Some(range) = request.range.as_ref().filter(|range| range.len() > 1) {
            ranges.fetch_add(1, SeqCst);
            bytes.fetch_add(range.len(), SeqCst);
            wait_until("a second range is asked for before the first is answered", || {
                ranges.load(SeqCst) > 1
            });
        }
        object(request, TAG, &OBJECT)
    });
    sends_the_object(&Cluster::new(1), &url);
    assert!((SIZE - 100_000..=SIZE).contains(&counts[1].load(SeqCst)));
}

#[test]
fn an_object_that_changes_between_ranges_is_never_delivered() {
    let cluster = Cluster::new(1);
    let changes = AtomicUsize::new(0);
    let url = serve(true, move |request| match changes.fetch_add(is_late(request).into(), SeqCst) {
        0 => object(request, TAG, &OBJECT),
        _ => object(request, NEW_TAG, &OTHER),
    });
    cluster.run(&format!("send {url} --to all")).fails(1, "changed while it was being read");

    // It changes back before the last check, so only the ranges' own tags tell.
    let url = serve(true, |request| match is_late(request) {
        true => object(request, NEW_TAG, &OTHER),
        false => object(request, TAG, &OBJECT),
    });
    cluster.run(&format!("send {url} --to all")).fails(1, "changed while it was being read");
    assert!(cluster.read("n1/out/data").is_none());
}

#[test]
fn ranges_that_are_refused_or_cut_short_are_asked_for_again() {
    let requests = AtomicUsize::new(0);
    let url = serve(true, move |request| match requests.fetch_add(1, SeqCst) {
        3 => reply(503, "", b""),
        5 => cut(object(request, TAG, &OBJECT), 1000),
        _ => object(request, TAG, &OBJECT),
    });
    sends_the_object(&Cluster::new(1), &url);
}

#[test]
fn a_signed_link_that_expires_between_ranges_is_asked_for_again() {
    let signatures = AtomicUsize::new(0);
    let url = serve(true, move |request| match &*request.path {
        "/data" => redirect(&format!("/signed?{}", signatures.fetch_add(1, SeqCst))),
        "/signed?0" if is_late(request) => reply(403, "", b""),
        _ => object(request, TAG, &OBJECT),
    });
    sends_the_object(&Cluster::new(1), &url);
}

#[test]
fn ranges_that_keep_failing_are_given_up() {
    let probes = Arc::new(AtomicUsize::new(0));
    let counted = probes.clone();
    let url = serve(true, move |request| match &request.range {
        Some(range) if range.end < SIZE => reply(403, "", b""),
        Some(range) if range.len() == 1 => {
            counted.fetch_add(1, SeqCst);
            object(request, TAG, &OBJECT)
        }
        _ => object(request, TAG, &OBJECT),
    });
    sends_the_object(&Cluster::new(1), &url);
    assert_eq!(probes.load(SeqCst), 1);
}

#[test]
fn one_connection_does_where_ranges_would_not_work_or_could_mix_two_objects() {
    let cluster = Cluster::new(1);
    let works_once = serve(false, |request| match request.range {
        Some(_) => reply(410, "", b""),
        None => object(request, TAG, &OBJECT),
    });
    let ignores_ranges = serve(false, |_| reply(200, &format!("{TAG}accept-ranges: bytes\r\n"), &OBJECT));
    let has_weak_tag = serve(false, |request| {
        object(request, "etag: W/\"1\"\r\n", if request.range.is_some() { &OTHER } else { &OBJECT })
    });
    let expires = serve(false, |request| match &request.range {
        Some(range) if range.len() > 1 => reply(403, "", b""),
        _ => object(request, TAG, &OBJECT),
    });
    for url in [works_once, ignores_ranges, has_weak_tag, expires + "?signature=0123456789abcdef"] {
        sends_the_object(&cluster, &url);
    }
}
