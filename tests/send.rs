use std::{fs, os::unix::fs::PermissionsExt};

use rustix::process::Signal;
use serde_json::json;

use crate::cluster::{BLOCK, Cluster, column, noise, wait_until};

#[test]
fn sizes_around_a_block_arrive_from_a_file_and_from_a_pipe_with_their_blake3_id() {
    let cluster = Cluster::new(3);
    for size in [0, 1, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK, 70 * BLOCK + 5] {
        let bytes = cluster.file(&format!("f{size}"), size);
        let mut piped =
            cluster.spawn_piped(&format!("send - --dest p{size} --to all --block-size 16K --json"));
        piped.feed(&bytes);
        for (report, dest) in
            [(cluster.json(&format!("send f{size} --to all")), "f"), (piped.wait().ok().json(), "p")]
        {
            assert_eq!(report["id"], blake3::hash(&bytes).to_string());
            assert_eq!((&report["bytes"], &report["version"]), (&json!(size), &json!(1)));
            assert_eq!(column(&report["targets"], "ok"), json!([true, true, true]));
            assert!(["n1", "n2", "n3"].iter().all(|node| cluster.holds(
                node,
                &format!("{dest}{size}"),
                &bytes
            )));
        }
    }
}

#[test]
fn every_strategy_delivers_and_loads_the_origin_as_it_should() {
    let cluster = Cluster::new(6);
    // A tree's origin gains leechers when its own have finished, so only some bounds are exact.
    for (strategy, least, most) in
        [("swarm", 1, 3), ("tree", 2, 4), ("chain", 1, 2), ("stripes", 1, 3), ("central", 6, 6)]
    {
        let bytes = cluster.file(strategy, 4 << 20);
        let report = cluster.json(&format!("send {strategy} --to all --strategy {strategy}"));
        // The nodes also ask for a few outlines, since they hold other files of this size.
        let copies = report["origin_sent_bytes"].as_f64().unwrap() / bytes.len() as f64;
        assert!((f64::from(least)..=f64::from(most) + 0.01).contains(&copies), "{strategy}: {copies} copies");
        assert!((1..=6).all(|node| cluster.holds(&format!("n{node}"), strategy, &bytes)), "{strategy}");
    }
}

#[test]
fn blocks_flow_before_the_input_ends_and_nothing_shows_before_it_is_whole() {
    let cluster = Cluster::new(3);
    let bytes = noise("stream", 3 << 20);
    let mut send = cluster.spawn_piped("send - --dest a/b/stream --to all");
    send.feed(&bytes[..2 << 20]);
    for node in ["n1", "n2", "n3"] {
        cluster.await_stored(node, 1 << 20);
        assert!(!cluster.path(node).join("out/a").exists());
    }
    assert_eq!(cluster.json("status")["broadcasts"][0]["dest"], "a/b/stream");
    send.feed(&bytes[2 << 20..]);
    send.wait().ok();
    assert!(["n1", "n2", "n3"].iter().all(|node| cluster.holds(node, "a/b/stream", &bytes)));
}

#[test]
fn a_stream_longer_than_the_spool_survives_the_death_of_its_first_leecher() {
    let bytes = noise("long", 100 << 20);
    for strategy in ["swarm", "chain"] {
        let mut cluster = Cluster::new(3);
        let mut send = cluster.spawn_piped(&format!("send - --dest long --to all --strategy {strategy}"));
        send.feed(&bytes[..75 << 20]);
        cluster.kill("n1");
        // It has lost its part, and the origin has forgotten the first blocks.
        cluster.start_peer("n1", "");
        send.feed(&bytes[75 << 20..]);
        send.wait().ok();
        assert!(["n1", "n2", "n3"].iter().all(|node| cluster.holds(node, "long", &bytes)), "{strategy}");
    }
}

#[test]
fn selectors_pick_nodes_by_name_label_zone_and_file() {
    let mut cluster = Cluster::new(2);
    cluster.start_peer("gpu01", "--label pool=gpu --zone east");
    cluster.start_peer("gpu02", "--label pool=gpu --zone west");
    cluster.await_peers(4);
    let bytes = cluster.file("data", 50 * BLOCK);
    fs::write(cluster.path("hosts"), "\u{feff}n2\r\n# spare\r\ngpu01 \r\n").unwrap();
    let cases = [
        ("n[1-2]", json!(["n1", "n2"])),
        ("pool=gpu", json!(["gpu01", "gpu02"])),
        ("pool=gpu,zone=west", json!(["gpu02"])),
        ("@hosts", json!(["gpu01", "n2"])),
    ];
    for (dest, (selector, names)) in cases.into_iter().enumerate() {
        assert_eq!(
            column(&cluster.json(&format!("send data --dest {dest} --to {selector}"))["targets"], "name"),
            names
        );
        for node in ["n1", "n2", "gpu01", "gpu02"] {
            assert_eq!(
                cluster.holds(node, &dest.to_string(), &bytes),
                names.as_array().unwrap().contains(&json!(node))
            );
        }
    }
    cluster.run("send data --to n[1-4]").fails(1, "no peer is named n[3-4]");
    cluster.run("send data --to pool=cpu").fails(1, "no peer matches pool=cpu");
    cluster.run("send data --to=").fails(2, "the selector is empty");
}

#[test]
fn permission_bits_arrive_but_never_setuid() {
    let cluster = Cluster::new(1);
    cluster.file("tool", 10);
    fs::set_permissions(cluster.path("tool"), fs::Permissions::from_mode(0o4750)).unwrap();
    let said = cluster.run("send tool --to all").ok().stdout;
    assert!(said.contains("to 1 node as version 1 of tool") && said.contains("1.00 copies"), "{said}");
    assert_eq!(fs::metadata(cluster.path("n1/out/tool")).unwrap().permissions().mode() & 0o7777, 0o750);
}

#[test]
fn a_target_that_is_down_is_named_and_the_exit_code_is_3() {
    let mut cluster = Cluster::new(3);
    cluster.stop("n2");
    let bytes = cluster.file("data", 1000);
    let report = cluster.run("send data --to all --json").fails(3, "n2: the node is down").json();
    assert_eq!(column(&report["targets"], "ok"), json!([true, false, true]));
    assert!(cluster.holds("n3", "data", &bytes));
}

#[test]
fn an_interrupted_send_leaves_the_old_version_and_in_time_no_parts() {
    let mut cluster = Cluster::new(0);
    ["n1", "n2"].iter().for_each(|name| cluster.start_peer(name, "--keep-parts 1s"));
    cluster.await_peers(2);
    let old = cluster.file("data", 1000);
    cluster.run("send data --to all").ok();
    let mut send = cluster.spawn_piped("send - --dest data --to all");
    send.feed(&noise("new", 1 << 20));
    cluster.await_stored("n1", 256 << 10);
    send.signal(Signal::INT);
    send.wait_with_input_open().fails(1, "interrupted; nothing has changed");
    wait_until("the part is gone", || cluster.stored("n1") == [1000]);
    assert!(cluster.holds("n1", "data", &old));
    assert_eq!(column(&cluster.json("ls data"), "version"), json!([1]));
}

#[test]
fn text_crosses_compressed_and_noise_as_it_is() {
    let cluster = Cluster::new(3);
    let text: String = (0..40_000).map(|line| format!("line {line} of the log\n")).collect();
    let mixed = [text.as_bytes(), &noise("tail", 3 * BLOCK + 1)].concat();
    fs::write(cluster.path("mixed"), &mixed).unwrap();
    let noise = cluster.file("noise", mixed.len());
    for (name, bytes, mode, shrinks) in
        [("mixed", &mixed, "on", true), ("mixed", &mixed, "off", false), ("noise", &noise, "on", false)]
    {
        let report = cluster
            .json(&format!("send {name} --dest {name}-{mode} --to all --compress {mode} --strategy chain"));
        for (target, node) in report["targets"].as_array().unwrap().iter().zip(["n1", "n2", "n3"]) {
            let fetched = target["fetched_bytes"].as_u64().unwrap() as usize;
            assert!(
                if shrinks { fetched < bytes.len() / 3 } else { fetched >= bytes.len() },
                "{name} {mode}: {fetched}"
            );
            assert!(cluster.holds(node, &format!("{name}-{mode}"), bytes));
        }
        cluster.run(&format!("rm {name}-{mode} --to all")).ok();
    }
}

/// Only the lower bound, which no machine is too slow for.
#[test]
fn no_rate_limit_is_exceeded() {
    let mut cluster = Cluster::new(1);
    cluster.start_peer("down", "--max-download 2MB/s");
    cluster.start_peer("a-up", "--max-upload 2MB/s");
    cluster.await_peers(3);
    for flags in ["--to n1 --max-rate 2MB/s", "--to down", "--to a-up,n1 --strategy chain"] {
        fs::write(cluster.path("data"), noise(flags, 1_000_000)).unwrap();
        assert!(cluster.json(&format!("send data {flags}"))["seconds"].as_f64().unwrap() > 0.4, "{flags}");
    }
}
