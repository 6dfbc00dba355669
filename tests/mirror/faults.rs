//! What goes wrong at the upstream, at the node that fetches, and at the tracker.

use std::{fs, io::Read, os::unix::fs::FileExt, process::Command, thread};

use reqwest::blocking::Response;
use rustix::process::Signal;

use super::{CONFIG, MIB, Mirrored, WEIGHTS, header};
use crate::{
    cluster::{Cluster, free_ports, has_mounts, noise, wait_until},
    failover::{start_etcd, start_pair},
};

const SIZE: usize = 8 * MIB;
const HALF: usize = SIZE / 2;
/// What a client has surely had when the upstream holds back the second half.
const BEGINNING: usize = HALF - MIB / 4;

fn rest_of(mut response: Response) -> std::io::Result<Vec<u8>> {
    let mut rest = Vec::new();
    response.read_to_end(&mut rest).map(|_| rest)
}

impl Mirrored {
    /// Each node's client gets the beginning of the weights. The first node is the one that fetches.
    fn pull_halfway(&self, nodes: &[&str]) -> Vec<Response> {
        self.upstream.hold_at(Some(HALF));
        let pull = |node: &&str| {
            let mut response = self.get(node, WEIGHTS, &[]);
            let mut beginning = vec![0; BEGINNING];
            response.read_exact(&mut beginning).unwrap();
            assert!(beginning[1..] == self.weights[1..BEGINNING]);
            response
        };
        nodes.iter().map(pull).collect()
    }

    fn finish(&self, responses: Vec<Response>) {
        self.upstream.hold_at(None);
        for response in responses {
            assert!(rest_of(response).unwrap() == self.weights[BEGINNING..]);
        }
    }

    /// How often the upstream has been asked for the first range of the weights.
    fn downloads_begun(&self) -> usize {
        let state = self.upstream.state();
        let ranges =
            state.requests.iter().filter(|seen| seen.is_for_cdn).filter_map(|seen| seen.headers.get("range"));
        ranges.filter(|range| *range == "bytes=0-2097151").count()
    }
}

#[test]
fn another_node_takes_over_from_one_that_is_killed_or_frozen() {
    for signal in [Signal::KILL, Signal::STOP] {
        let mirrored = Mirrored::new(3, SIZE);
        let mut responses = mirrored.pull_halfway(&["n1", "n2", "n3"]);
        let feeder = mirrored.listed()["fetched_through"].as_str().unwrap().to_owned();
        mirrored.cluster.daemon(&feeder).signal(signal);
        responses.remove(mirrored.mirrors.keys().position(|node| *node == feeder).unwrap());
        wait_until("the lease has moved", || mirrored.listed()["fetched_through"] != feeder);
        mirrored.finish(responses);
        assert_eq!(mirrored.downloads_begun(), 1);
    }
}

#[test]
fn a_pull_outlasts_the_tracker_and_what_is_cached_outlasts_the_upstream() {
    let mut mirrored = Mirrored::new(2, SIZE);
    let responses = mirrored.pull_halfway(&["n1", "n2"]);
    mirrored.cluster.kill("tracker");
    mirrored.start_tracker("");
    wait_until("it knows the pull", || mirrored.listed()["fetching"] == 2);
    mirrored.finish(responses);
    assert_eq!(mirrored.downloads_begun(), 1);
    mirrored.await_cached_on(2);

    mirrored.upstream.state().is_down = true;
    mirrored.cluster.kill("tracker");
    mirrored.assert_serves("n1", WEIGHTS, &mirrored.weights);
    for node in ["n1", "n2"] {
        mirrored.cluster.kill(node);
    }
    mirrored.start_tracker("");
    for node in ["n3", "n2"] {
        mirrored.start_peer(node, "");
    }
    mirrored.assert_serves("n3", WEIGHTS, &mirrored.weights);
    let unknown = mirrored.get("n3", "/hf/org/open/resolve/main/config.json", &[]);
    assert!(unknown.status() == 502 && header(&unknown, "x-error-message").contains(&mirrored.upstream.url));
}

#[test]
fn a_pull_outlasts_a_failover_during_which_its_fetching_node_dies() {
    let mut mirrored = Mirrored::without_daemons(SIZE);
    let Some((_etcd, flags)) = start_etcd(&mirrored.cluster) else { return };
    let flags = format!("{flags} {}", mirrored.flags());
    start_pair(&mut mirrored.cluster, "tracker", &flags);
    ["n1", "n2"].iter().for_each(|name| mirrored.start_peer(name, ""));
    let mut responses = mirrored.pull_halfway(&["n1", "n2"]);
    ["t1", "n1"].iter().for_each(|name| mirrored.cluster.kill(name));
    responses.remove(0);
    mirrored.finish(responses);
    assert_eq!(mirrored.downloads_begun(), 1);
}

#[test]
fn no_client_finishes_a_wrong_beginning_with_a_right_end() {
    let mut mirrored = Mirrored::new(2, SIZE);
    mirrored.start_peer("small", "--quota 1M");
    mirrored.upstream.state().lies = true;
    assert_eq!(mirrored.get("n1", "/hf/org/open/resolve/main/config.json", &[]).status(), 502);
    let mut responses = mirrored.pull_halfway(&["n1", "n2", "small"]);
    responses.push(mirrored.get("n1", WEIGHTS, &[("range", "bytes=0-99999")]));
    // A node that is killed never learns that the beginning was wrong.
    mirrored.cluster.kill("n2");
    mirrored.upstream.hold_at(None);
    for response in responses {
        assert!(rest_of(response).is_err());
    }

    mirrored.upstream.state().lies = false;
    mirrored.start_peer("n2", "");
    for node in ["n1", "n2", "small"] {
        let resumed = mirrored.get(node, WEIGHTS, &[("range", "bytes=1000-")]);
        assert_eq!(resumed.status(), 200, "{node}");
        assert!(resumed.bytes().unwrap() == mirrored.weights);
    }
    for (query, status) in [("", 409), ("?starts-over", 200)] {
        let headers = [("range", "bytes=1000-"), ("user-agent", "unknown/None; hf_hub/2.8.0")];
        assert_eq!(mirrored.get("n1", &format!("{WEIGHTS}{query}"), &headers).status(), status);
    }
    mirrored.assert_serves("n1", "/hf/org/open/resolve/main/config.json", CONFIG);
}

#[test]
fn a_node_that_feeds_wrong_bytes_is_found_out_by_each_and_passed_over() {
    let mut mirrored = Mirrored::new(1, SIZE);
    let wrapper = format!("env http_proxy={}", mirrored.upstream.url);
    mirrored.cluster.through(&wrapper, |cluster| cluster.start_peer("liar", "--mirror 0"));
    mirrored.await_mirror("liar");
    let responses = mirrored.pull_halfway(&["liar", "n1"]);
    mirrored.upstream.hold_at(None);
    for response in responses {
        assert!(rest_of(response).is_err());
    }
    for node in ["n1", "liar"] {
        mirrored.assert_serves(node, WEIGHTS, &mirrored.weights);
    }
}

#[test]
fn a_client_that_has_left_resumes_and_none_is_left_in_silence() {
    let mirrored = Mirrored::new(1, SIZE);
    let [left, mut waiting] = mirrored.pull_halfway(&["n1", "n1"]).try_into().unwrap();
    drop(left);
    let resumed = mirrored.get("n1", WEIGHTS, &[("range", &format!("bytes={BEGINNING}-"))]);
    assert_eq!(resumed.status(), 206);
    // All but 4 KiB of the first half comes at once, and then a byte now and then.
    let mut more = vec![0; HALF - BEGINNING - 4096 + 2];
    waiting.read_exact(&mut more).unwrap();
    mirrored.finish(vec![resumed]);
    assert!([more, rest_of(waiting).unwrap()].concat() == mirrored.weights[BEGINNING..]);
}

#[test]
fn a_range_far_ahead_of_a_slow_fetch_begins_before_the_fetch_gets_there() {
    let mut mirrored = Mirrored::new(1, SIZE);
    mirrored.assert_serves("n1", WEIGHTS, &mirrored.weights);
    mirrored.await_cached_on(1);
    mirrored.start_peer("slow", "--max-download 500KB/s");
    let response = mirrored.get("slow", WEIGHTS, &[("range", "bytes=8000000-")]);
    let is_lead = |range: &String| range == "bytes=8000000-8004095";
    assert!(
        mirrored.upstream.state().requests.iter().any(|seen| seen.headers.get("range").is_some_and(is_lead))
    );
    assert!(response.status() == 206 && response.bytes().unwrap() == mirrored.weights[8_000_000..]);
}

#[test]
fn a_copy_that_has_rotted_is_neither_served_nor_passed_on() {
    let mirrored = Mirrored::new(2, SIZE);
    for reader in ["n1", "n1", "n2"] {
        for (path, _) in mirrored.cached("n1") {
            fs::File::options().write(true).open(path).unwrap().write_all_at(b"rot", HALF as u64).unwrap();
        }
        mirrored.assert_serves(reader, WEIGHTS, &mirrored.weights);
        if reader == "n1" {
            mirrored.await_cached_on(1);
            wait_until("the rotten copy is gone", || mirrored.cached("n1").len() == 1);
        }
    }
}

#[test]
fn the_quota_holds_and_what_does_not_fit_is_served_all_the_same() {
    let mut mirrored = Mirrored::new(0, SIZE);
    mirrored.start_peer("n1", "--quota 2500K");
    mirrored.upstream.state().ignores_ranges = true;
    for name in ["a.bin", "b.bin", "c.bin"] {
        mirrored.upstream.add(name, &noise(name, MIB));
    }
    for name in ["a.bin", "b.bin", "c.bin"] {
        mirrored.assert_serves("n1", &format!("/hf/org/open/resolve/main/{name}"), &noise(name, MIB));
        wait_until("it is cached", || {
            mirrored.cluster.json("ls --mirror")["objects"]
                .as_array()
                .unwrap()
                .iter()
                .all(|object| object["nodes"] == 1)
        });
    }
    mirrored.assert_serves("n1", WEIGHTS, &mirrored.weights);
    assert!(
        mirrored.get("n1", WEIGHTS, &[("range", "bytes=5000000-5000009")]).bytes().unwrap()
            == mirrored.weights[5_000_000..][..10]
    );
    wait_until("two are left", || {
        Vec::from_iter(mirrored.cached("n1").into_iter().map(|(_, size)| size)) == [MIB; 2]
    });
}

#[test]
fn a_fetching_node_whose_disk_fills_costs_no_client_an_error() {
    if !has_mounts() {
        return;
    }
    let mut mirrored = Mirrored::new(1, SIZE);
    fs::create_dir(mirrored.cluster.path("full")).unwrap();
    let script = format!(
        "mount -t tmpfs -o size=12m none full && exec \"$0\" {} --mirror 0 --quota 1G",
        Cluster::peer_line("full")
    );
    let inside = mirrored
        .cluster
        .start_peer_through("full", Command::new("unshare").args(["-rm", "sh", "-c", &script]));
    mirrored.await_mirror("full");
    let responses = mirrored.pull_halfway(&["full", "n1"]);
    assert!(fs::write(inside.join("filler"), vec![1; SIZE + MIB]).is_err());
    mirrored.finish(responses);
    mirrored.cluster.daemon("full").await_log("goes past the cache");
    assert_eq!(mirrored.downloads_begun(), 1);
}

#[test]
fn nodes_without_a_route_get_everything() {
    let mut mirrored = Mirrored::new(0, 3 * MIB);
    let [closed] = free_ports();
    for (node, flags) in [("n1", ""), ("n2", ""), ("small", "--quota 1M")] {
        let line = format!("--mirror 0 {flags}");
        mirrored.cluster.through(&format!("env http_proxy=http://127.0.0.1:{closed}"), |cluster| {
            cluster.start_peer(node, &line)
        });
        mirrored.await_mirror(node);
    }
    thread::scope(|scope| {
        for node in ["n1", "n2"] {
            let mirrored = &mirrored;
            scope.spawn(move || mirrored.assert_serves(node, WEIGHTS, &mirrored.weights));
        }
    });
    mirrored.upstream.await_sent(3 * MIB);
    assert_eq!(mirrored.upstream.state().sent_bytes, 3 * MIB);
    mirrored.assert_serves("small", WEIGHTS, &mirrored.weights);

    // The name is known, and no node has the bytes.
    let config = "/hf/org/open/resolve/main/config.json";
    mirrored.request(reqwest::Method::HEAD, "n1", config).send().unwrap();
    mirrored.upstream.state().is_down = true;
    let refused = mirrored.get("n1", config, &[]);
    assert!(
        refused.status() == 502 && header(&refused, "x-error-message").contains("cannot download from hf")
    );
}
