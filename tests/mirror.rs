//! The mirror, against an upstream that counts its requests.

mod clients;
mod faults;
mod upstream;

use std::{collections::BTreeMap, fs, io::Write, net::TcpStream, process::Command, thread};

use reqwest::{
    Method,
    blocking::{Client, RequestBuilder, Response},
};
use serde_json::{Value, json};

use self::upstream::{LOGIN, MANIFEST_TYPE, TOKEN, Upstream, sha256};
use crate::cluster::{Build, Cluster, column, has_released, noise, wait_until};

const MIB: usize = 1 << 20;
const WEIGHTS: &str = "/hf/org/open/resolve/main/weights.bin";
const CONFIG: &[u8] = br#"{"architecture":"amd64","os":"linux"}"#;

/// A cluster whose tracker mirrors `upstream` as its Hub, and as the registry `mock`.
struct Mirrored {
    cluster: Cluster,
    upstream: Upstream,
    weights: Vec<u8>,
    /// The address of each node's mirror.
    mirrors: BTreeMap<String, String>,
    http: Client,
}

impl Mirrored {
    /// The peers are `n1` to `nN`.
    fn new(peers: usize, weights_bytes: usize) -> Self {
        let mut mirrored = Self::without_daemons(weights_bytes);
        mirrored.start_tracker("");
        (1..=peers).for_each(|number| mirrored.start_peer(&format!("n{number}"), ""));
        mirrored
    }

    fn without_daemons(weights_bytes: usize) -> Self {
        let upstream = Upstream::start();
        let weights = noise("weights", weights_bytes);
        upstream.add("weights.bin", &weights);
        upstream.add("config.json", CONFIG);
        let http = Client::builder().no_proxy().timeout(std::time::Duration::from_secs(120)).build().unwrap();
        Self { cluster: Cluster::empty(), upstream, weights, mirrors: BTreeMap::new(), http }
    }

    fn flags(&self) -> String {
        format!("--mirror-hf {0} --mirror-registry mock={0}", self.upstream.url)
    }

    fn start_tracker(&mut self, flags: &str) {
        self.cluster.start_tracker(&format!("{} {flags}", self.flags()));
    }

    fn start_peer(&mut self, name: &str, flags: &str) {
        self.cluster.start_peer(name, &format!("--mirror 0 {flags}"));
        self.await_mirror(name);
    }

    fn await_mirror(&mut self, name: &str) {
        self.mirrors.insert(name.into(), self.cluster.daemon(name).await_log("mirror listening on "));
        self.cluster.daemon(name).await_log("joined the tracker");
    }

    fn request(&self, method: Method, node: &str, target: &str) -> RequestBuilder {
        self.http.request(method, format!("http://{}{target}", self.mirrors[node]))
    }

    fn get(&self, node: &str, target: &str, headers: &[(&str, &str)]) -> Response {
        let add = |request: RequestBuilder, &(name, value): &(&str, &str)| request.header(name, value);
        headers.iter().fold(self.request(Method::GET, node, target), add).send().unwrap()
    }

    #[track_caller]
    fn assert_serves(&self, node: &str, target: &str, bytes: &[u8]) {
        let response = self.get(node, target, &[]);
        assert_eq!(response.status(), 200, "{:?}", response.text());
        assert!(response.bytes().unwrap() == bytes, "{node} has served other bytes for {target}");
    }

    fn blob(&self, repository: &str) -> String {
        format!("/v2/mock/{repository}/blobs/{}", sha256(&self.weights))
    }

    /// What `ls` says of the weights.
    fn listed(&self) -> Value {
        let digest = sha256(&self.weights);
        let list = self.cluster.json("ls --mirror");
        list["objects"]
            .as_array()
            .unwrap()
            .iter()
            .find(|object| object["digest"] == digest)
            .cloned()
            .unwrap_or_default()
    }

    fn await_cached_on(&self, nodes: usize) {
        wait_until("the nodes have it", || self.listed()["nodes"] == nodes);
    }

    /// The sizes of the objects and parts in a node's cache.
    fn cached(&self, node: &str) -> Vec<(std::path::PathBuf, usize)> {
        let entries = fs::read_dir(self.cluster.path(node).join("data/cache/.strew")).unwrap().flatten();
        let content = entries.filter(|entry| entry.path().extension().is_none());
        content.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?.len() as usize))).collect()
    }

    /// In any log or data folder, or at the CDN.
    fn assert_has_not_leaked(&self, secrets: &[&str]) {
        let mut grep = Command::new("grep");
        grep.args(["-rlF", "--exclude=auth.json", &secrets.join("\n")]).arg(self.cluster.path(""));
        let found = grep.output().unwrap();
        assert_eq!(String::from_utf8_lossy(&found.stdout), "");
        let state = self.upstream.state();
        let at_cdn = Vec::from_iter(state.requests.iter().filter(|seen| seen.is_for_cdn));
        assert!(!at_cdn.is_empty() && at_cdn.iter().all(|seen| !seen.headers.contains_key("authorization")));
    }
}

fn header<'a>(response: &'a Response, name: &str) -> &'a str {
    response.headers().get(name).map_or("", |value| value.to_str().unwrap())
}

fn json_of(response: Response) -> Value {
    serde_json::from_slice(&response.bytes().unwrap()).unwrap()
}

#[test]
fn four_nodes_cost_the_upstream_what_one_does() {
    let cost = |nodes: usize| {
        let mirrored = Mirrored::new(nodes, 5 * MIB + 1);
        let layer = noise("layer", 3 * MIB);
        mirrored.upstream.add("layer.bin", &layer);
        let manifest = mirrored.upstream.state().manifest();
        thread::scope(|scope| {
            for node in mirrored.mirrors.keys() {
                scope.spawn(|| {
                    mirrored.assert_serves(node, WEIGHTS, &mirrored.weights);
                    mirrored.assert_serves(node, "/hf/org/open/resolve/main/config.json", CONFIG);
                    mirrored.assert_serves(node, "/v2/image/manifests/latest?ns=mock", &manifest);
                    mirrored.assert_serves(node, &format!("/v2/mock/image/blobs/{}", sha256(&layer)), &layer);
                    // A digest is one object, whichever upstream names it.
                    mirrored.assert_serves(node, &mirrored.blob("image"), &mirrored.weights);
                });
            }
        });
        mirrored.await_cached_on(nodes);
        let listed = mirrored.listed();
        assert_eq!(
            (&listed["name"], &listed["upstream_bytes"]),
            (&json!("hf/org/open/weights.bin"), &json!(5 * MIB + 1))
        );
        assert!(listed["peer_bytes"].as_u64().unwrap() as usize >= (nodes - 1) * 5 * MIB);
        assert!(mirrored.cluster.run("ls").ok().stdout.contains("mock/image"));
        let state = mirrored.upstream.state();
        (state.requests.len(), state.sent_bytes)
    };
    let alone = cost(1);
    assert_eq!(alone.1, 8 * MIB + 1 + CONFIG.len());
    assert_eq!(cost(4), alone);
}

#[test]
fn headers_ranges_and_errors_are_those_of_the_upstream() {
    let mirrored = Mirrored::new(1, MIB);
    let Mirrored { upstream, weights, .. } = &mirrored;
    upstream.add("a/b c.txt", b"");
    let commit = upstream.state().commit();
    let head = mirrored.request(Method::HEAD, "n1", WEIGHTS).send().unwrap();
    let tag = format!("\"{}\"", &sha256(weights)[7..]);
    assert_eq!(
        ["etag", "content-length", "x-repo-commit", "x-xet-hash"].map(|name| header(&head, name)),
        [&tag, "1048576", &commit, ""]
    );
    assert_eq!(upstream.state().sent_bytes, 0);
    assert!(header(&head, "location").starts_with(&format!(
        "http://{}/hf/org/open/resolve/{commit}/weights.bin?",
        mirrored.mirrors["n1"]
    )));
    mirrored.assert_serves("n1", &format!("/hf/datasets/org/open/resolve/{commit}/a/b%20c.txt"), b"");

    // The first is asked of an object that is cold.
    for (range, expected) in
        [("70000-", 70_000..MIB), ("5-5", 5..6), ("-3", MIB - 3..MIB), ("16383-9999999", 16_383..MIB)]
    {
        let response = mirrored.get("n1", &mirrored.blob("image"), &[("range", &format!("bytes={range}"))]);
        let content_range = format!("bytes {}-{}/{MIB}", expected.start, expected.end - 1);
        assert_eq!((response.status().as_u16(), header(&response, "content-range")), (206, &*content_range));
        assert!(response.bytes().unwrap() == weights[expected]);
    }
    assert_eq!(mirrored.get("n1", WEIGHTS, &[("range", "bytes=1048576-")]).status(), 416);
    assert_eq!(mirrored.get("n1", WEIGHTS, &[("range", "bytes=1-"), ("if-range", "\"old\"")]).status(), 200);

    let missing = mirrored.get("n1", "/hf/org/open/resolve/main/nothing", &[]);
    assert_eq!(
        [header(&missing, "x-error-code"), header(&missing, "x-repo-commit")],
        ["EntryNotFound", &commit]
    );
    assert_eq!(
        json_of(mirrored.get("n1", "/v2/mock/image/manifests/old", &[]))["errors"][0]["code"],
        "MANIFEST_UNKNOWN"
    );

    let manifest = mirrored.get("n1", "/v2/mock/image/manifests/latest", &[("accept", MANIFEST_TYPE)]);
    assert_eq!(header(&manifest, "content-type"), MANIFEST_TYPE);
    assert_eq!(header(&manifest, "docker-content-digest"), sha256(&upstream.state().manifest()));
    assert_eq!(upstream.state().requests.last().unwrap().headers["accept"], MANIFEST_TYPE);
    let referrers =
        mirrored.get("n1", &format!("/v2/image/referrers/{}?ns=mock&artifactType=a", sha256(b"")), &[]);
    assert_eq!(header(&referrers, "oci-filters-applied"), "artifactType");
    assert_eq!(json_of(referrers)["query"], "artifactType=a");
}

#[test]
fn a_moved_tag_and_a_moved_branch_are_seen() {
    let mirrored = Mirrored::new(1, 1);
    let digest = || {
        header(&mirrored.get("n1", "/v2/mock/image/manifests/latest", &[]), "docker-content-digest")
            .to_owned()
    };
    let commit = || header(&mirrored.get("n1", WEIGHTS, &[]), "x-repo-commit").to_owned();
    let before = (digest(), commit());
    mirrored.upstream.add("weights.bin", b"new");
    assert_eq!((digest(), commit()), before);
    wait_until("the branch has moved", || commit() != before.1);
    mirrored.assert_serves("n1", WEIGHTS, b"new");
    assert_eq!(digest(), sha256(&mirrored.upstream.state().manifest()));
}

#[test]
fn only_listed_upstreams_are_contacted_and_only_to_read() {
    let mirrored = Mirrored::new(1, 1);
    let other = Upstream::start();
    let host = other.url.strip_prefix("http://").unwrap();
    for target in [
        format!("/v2/{host}/image/manifests/latest"),
        format!("/v2/image/manifests/latest?ns={host}"),
        "/v2/hf/a/tags/list".into(),
    ] {
        let response = mirrored.get("n1", &target, &[("host", host), ("x-forwarded-host", host)]);
        assert_eq!(response.status(), 404);
        assert!(response.text().unwrap().contains("--mirror-registry"));
    }
    for (method, target) in [
        (Method::POST, "/v2/mock/image/blobs/uploads/"),
        (Method::PUT, "/v2/mock/image/manifests/latest"),
        (Method::DELETE, "/v2/mock/image/manifests/latest"),
        (Method::POST, "/hf/api/models/org/open/commit/main"),
    ] {
        assert_eq!(
            mirrored.request(method, "n1", target).body("x").send().unwrap().status(),
            405,
            "{target}"
        );
    }
    // A library would tidy these paths before it sent them.
    for (target, status) in
        [(&*format!("{}/token", other.url), "404"), ("/hf/org/open/resolve/main/../../../../token", "400")]
    {
        let mut stream = TcpStream::connect(&mirrored.mirrors["n1"]).unwrap();
        write!(stream, "GET {target} HTTP/1.1\r\nhost: {host}\r\nconnection: close\r\n\r\n").unwrap();
        assert_eq!(&std::io::read_to_string(stream).unwrap()[9..12], status);
    }
    assert_eq!(mirrored.upstream.state().requests.len() + other.state().requests.len(), 0);
}

#[test]
fn what_is_cached_is_only_for_those_whom_the_upstream_allows() {
    let mirrored = Mirrored::new(2, MIB);
    let gated = "/hf/org/gated/resolve/main/weights.bin";
    let private = mirrored.blob("private");
    let (bearer, basic) = (format!("Bearer {TOKEN}"), format!("Basic {LOGIN}"));
    for (node, target, authorization) in [("n1", gated, &bearer), ("n2", &private, &basic)] {
        assert!(
            mirrored.get(node, target, &[("authorization", authorization)]).bytes().unwrap()
                == mirrored.weights
        );
    }
    mirrored.await_cached_on(2);
    for (is_down, node) in [(false, "n1"), (true, "n1"), (true, "n2")] {
        mirrored.upstream.state().is_down = is_down;
        assert_eq!(header(&mirrored.get(node, gated, &[]), "x-error-code"), "GatedRepo");
        assert_eq!(mirrored.get(node, gated, &[("authorization", "Bearer other")]).status(), 403);
        assert!(header(&mirrored.get(node, &private, &[]), "www-authenticate").starts_with("Basic"));
        assert_eq!(mirrored.get(node, &private, &[("authorization", "Basic YTpi")]).status(), 401);
    }
    mirrored
        .cluster
        .run_on("n1", &format!("get {} got", blake3::hash(&mirrored.weights)))
        .fails(1, "no version has this id");
    let mode = std::os::unix::fs::PermissionsExt::mode(
        &fs::metadata(&mirrored.cached("n1")[0].0).unwrap().permissions(),
    );
    assert_eq!(mode & 0o077, 0);
    mirrored.assert_has_not_leaked(&[TOKEN, LOGIN, "secretOfTheRegistry"]);

    // A login for the mirror does not go to a registry that asks for none.
    mirrored.upstream.state().is_down = false;
    mirrored.upstream.state().requests.clear();
    assert_eq!(mirrored.get("n1", &mirrored.blob("image"), &[("authorization", &basic)]).status(), 200);
    assert_eq!(
        mirrored.get("n1", "/v2/mock/image/manifests/typo", &[("authorization", &basic)]).status(),
        404
    );
    assert!(!format!("{:?}", mirrored.upstream.state().requests).contains(LOGIN));
}

#[test]
fn the_trackers_own_login_serves_every_node_and_doctor_checks_the_upstreams() {
    let mut mirrored = Mirrored::without_daemons(MIB);
    let start = |text: &str, flags: &str| {
        fs::write(mirrored.cluster.path("auth.json"), text).unwrap();
        mirrored.cluster.run(&format!("tracker --key keys/tracker.pem --data-dir t --port 0 {flags}"))
    };
    for (text, cause) in [
        (r#"{"auths": {"mock": {}}, "credsStore": "desktop"}"#, "credential helper"),
        (r#"{"auths": {"mock": {"auth": "hunter2-pass"}}}"#, "USER:PASSWORD"),
        (r#"{"auths": {"other": {"auth": "YTpi"}}}"#, "none of the registries"),
        (r#"{"auths": "hunter2-pass"}"#, "line 1"),
    ] {
        start(text, "--mirror-registry mock --mirror-auth auth.json").fails(1, cause);
    }
    start("", "--mirror-registry mock=https://user:hunter2-pass@host").fails(1, "--mirror-auth");

    let file = json!({ "auths": { "https://mock/v1/": { "auth": LOGIN } } });
    fs::write(mirrored.cluster.path("auth.json"), format!("\u{feff}{file:#}").replace('\n', "\r\n")).unwrap();
    mirrored.start_tracker("--mirror-auth auth.json");
    mirrored.start_peer("n1", "");
    mirrored.assert_serves("n1", &mirrored.blob("private"), &mirrored.weights);
    mirrored.assert_has_not_leaked(&["hunter2", LOGIN, "secretOfTheRegistry"]);

    let results = || {
        let checks = mirrored.cluster.run("doctor --json").json()["checks"].as_array().unwrap().clone();
        column(&checks.into_iter().filter(|check| check["check"] == "mirror").collect(), "result")
    };
    assert_eq!(results(), json!(["ok", "ok"]));
    mirrored.upstream.state().is_down = true;
    assert_eq!(results(), json!(["failed", "failed"]));
}

#[test]
fn a_master_and_a_worker_mirror_by_their_variables_and_count_the_bytes() {
    let mut mirrored = Mirrored::without_daemons(MIB);
    let url = mirrored.upstream.url.clone();
    let variables = format!(
        "env STREW_MASTER_MIRROR_HF={url} STREW_MASTER_MIRROR_REGISTRY=other,mock={url} STREW_WORKER_MIRROR=0"
    );
    mirrored.cluster.through(&variables, |cluster| {
        cluster.address = cluster.start_leader("master", "tracker", "", "--metrics-port 0");
        cluster.start_node(
            "w1",
            &format!("{} --metrics-port 0", Cluster::peer_line("w1").replacen("peer", "worker", 1)),
        );
    });
    mirrored.await_mirror("w1");
    mirrored.assert_serves("w1", WEIGHTS, &mirrored.weights);
    mirrored.assert_serves("w1", &mirrored.blob("image"), &mirrored.weights);
    mirrored.await_cached_on(1);
    for (daemon, line) in [
        ("w1", "strew_mirror_bytes_total{source=\"upstream\"} 1048576"),
        ("w1", "strew_mirror_served_bytes_total 2097152"),
        ("tracker", "strew_cluster_mirror_bytes_total{source=\"upstream\"} 1048576"),
        ("tracker", "strew_cluster_mirror_objects 1"),
    ] {
        let url = format!(
            "http://127.0.0.1:{}/metrics",
            mirrored.cluster.daemon(daemon).await_log("metrics on port ")
        );
        let metrics = mirrored.http.get(url).send().unwrap().text().unwrap();
        assert!(metrics.lines().any(|found| found == line), "{line} is not in {metrics}");
    }
    let page = format!("{}mirror", mirrored.cluster.daemon("tracker").await_log("web UI at "));
    assert!(mirrored.http.get(page).send().unwrap().text().unwrap().contains("hf/org/open/weights.bin"));
}

#[test]
fn the_released_version_works_beside_the_mirror() {
    if !has_released() {
        return;
    }
    let mut mirrored = Mirrored::new(1, MIB);
    mirrored.cluster.using(Build::Released, |cluster| cluster.start_peer("old", ""));
    mirrored.upstream.hold_at(Some(MIB / 2));
    let response = mirrored.get("n1", WEIGHTS, &[]);
    mirrored
        .cluster
        .using(Build::Released, |cluster| ["status", "ls", "peers"].map(|line| cluster.run(line).ok()));
    mirrored.upstream.hold_at(None);
    assert!(response.bytes().unwrap() == mirrored.weights);
    mirrored.await_cached_on(1);

    mirrored.cluster.stop("tracker");
    mirrored.cluster.using(Build::Released, |cluster| cluster.start_tracker(""));
    mirrored.cluster.await_peers(2);
    let refused = mirrored.get("n1", "/hf/org/open/resolve/main/config.json", &[]);
    assert!(header(&refused, "x-error-message").contains("--mirror-hf"), "{refused:?}");
    mirrored.assert_serves("n1", WEIGHTS, &mirrored.weights);
    assert_eq!(mirrored.cluster.json("ls --mirror")["objects"], json!([]));
}
