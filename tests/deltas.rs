//! Only what has changed crosses the network: values, moved bytes, repeated files and zeros.

use std::{
    fs,
    os::unix::fs::{FileExt, MetadataExt},
    process::Command,
};

use serde_json::Value;

use crate::cluster::{Cluster, noise, skip, snapshot};

const MIB: usize = 1 << 20;

/// What each target has fetched, as a share of the content.
pub fn shares(report: &Value) -> Vec<f64> {
    let size = report["bytes"].as_f64().unwrap();
    let targets = report["targets"].as_array().unwrap().iter();
    targets.map(|target| target["fetched_bytes"].as_f64().unwrap() / size).collect()
}

#[track_caller]
fn assert_fetched_under(report: &Value, share: f64) {
    assert!(shares(report).iter().all(|&fetched| fetched < share), "{:?}", shares(report));
}

/// bf16 numbers around zero.
pub fn weights(seed: &str, size: usize) -> Vec<u8> {
    let weight = |dice: &[u8; 4]| dice.iter().map(|&die| f32::from(die) - 127.5).sum::<f32>() / 7001.0;
    let dice = noise(seed, 2 * size);
    dice.as_chunks().0.iter().flat_map(|dice| ((weight(dice).to_bits() >> 16) as u16).to_le_bytes()).collect()
}

/// Moves 4 in 256 of the numbers of this width by one.
pub fn stepped(seed: &str, bytes: &[u8], width: usize) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    let dice = noise(seed, bytes.len() / width);
    for (number, _) in bytes.chunks_exact_mut(width).zip(dice).filter(|&(_, die)| die < 4) {
        number[0] ^= 1;
    }
    bytes
}

fn write(cluster: &Cluster, name: &str, bytes: &[u8]) {
    fs::create_dir_all(cluster.path(name).parent().unwrap()).unwrap();
    fs::write(cluster.path(name), bytes).unwrap();
}

#[test]
fn changed_values_of_each_width_travel_as_differences_behind_a_header_that_grows() {
    let cluster = Cluster::new(3);
    for (width, share) in [(1, 0.04), (2, 0.025), (4, 0.025)] {
        let old = noise(&format!("old{width}"), 2 * MIB);
        write(&cluster, "old", &[b"header", &old[..]].concat());
        cluster.run(&format!("send old --dest m{width} --to all --block-size 64K")).ok();
        let new = [b"a longer header", &stepped("step", &old, width)[..]].concat();
        write(&cluster, "new", &new);
        let sent = cluster
            .run(&format!("send new --dest m{width} --to all --block-size 64K --base old --json"))
            .ok();
        // A block that is late is asked for twice.
        assert_fetched_under(&sent.json(), 2.0 * share);
        assert!(!sent.stderr.contains("--base"), "{sent:?}");
        assert!(["n1", "n2", "n3"].iter().all(|node| cluster.holds(node, &format!("m{width}"), &new)));
    }
}

#[test]
fn the_base_may_be_the_senders_own_nodes_and_nodes_that_come_later_get_differences_too() {
    let cluster = Cluster::new(2);
    let old = noise("old", 2 * MIB);
    write(&cluster, "one/step-100/model.bin", &old);
    cluster.run("send one --dest model --to all").ok();
    write(&cluster, "two/step-200/model.bin", &stepped("step", &old, 2));
    let mut on_node = cluster.command("send two --dest model --to n1 --json");
    let sent = cluster.start(on_node.env("XDG_RUNTIME_DIR", cluster.path("n1/run"))).wait().ok();
    assert_fetched_under(&sent.json(), 0.03);

    // Once it is at rest, n1 has to open both versions anew.
    let mut cluster = cluster;
    cluster.stop("n1");
    cluster.start_peer("n1", "");
    cluster.await_peers(2);
    let switched = cluster.json("switch model 2 --to n2");
    assert!(switched["targets"][0]["fetched_bytes"].as_u64().unwrap() < 64 << 10, "{switched}");
    assert_eq!(snapshot(&cluster.path("n2/out/model")), snapshot(&cluster.path("two")));
}

#[test]
fn blocks_are_larger_only_where_they_will_travel_as_differences() {
    let cluster = Cluster::new(1);
    let old = cluster.file("old", 8 * MIB);
    cluster.run("send old --dest m --to all").ok();
    let cases = [
        (stepped("step", &old, 2), "64.0 KiB"),
        ([b"x", &old[1..]].concat(), "16.0 KiB"),
        (noise("other", 8 * MIB), "16.0 KiB"),
    ];
    for (new, block_size) in cases {
        write(&cluster, "new", &new);
        let report = cluster.run("send new --dest m --to all --base old").ok().stdout;
        assert!(report.contains(&format!("blocks of {block_size}")), "{report}");
    }
}

#[test]
fn a_send_without_a_base_says_once_what_one_would_save_and_only_if_it_would() {
    let cluster = Cluster::new(2);
    let old = cluster.file("model", 2 * MIB);
    assert_eq!(cluster.run("send model --to all").ok().stderr, "");
    write(&cluster, "model", &stepped("step", &old, 2));
    let tip = cluster.run("send model --to all").ok().stderr;
    assert!(tip.matches("--base").count() == 1 && tip.contains("KiB in place of 2."), "{tip}");
    write(&cluster, "model", &noise("other", 2 * MIB));
    assert_eq!(cluster.run("send model --to all").ok().stderr, "");
}

#[test]
fn nodes_with_another_base_an_edited_one_or_none_all_end_right_and_blame_nobody() {
    let cluster = Cluster::new(4);
    let first = cluster.file("v1", 2 * MIB);
    let second = stepped("second", &first, 2);
    let third = stepped("third", &second, 2);
    write(&cluster, "v2", &second);
    write(&cluster, "v3", &third);
    cluster.run("send v1 --dest m --to n1").ok();
    cluster.run("send v2 --dest m --to n2,n3").ok();
    let edited = fs::File::options().write(true).open(cluster.path("n3/out/m")).unwrap();
    edited.write_all_at(b"edited in place", 20_000).unwrap();
    let fetched =
        shares(&cluster.json("send v3 --dest m --to all --base v2 --strategy central --block-size 16K"));
    assert!(fetched[1] < 0.06 && fetched[2] < 0.08 && fetched[3] >= 1.0, "{fetched:?}");
    let nodes = ["n1", "n2", "n3", "n4"];
    assert!(nodes.iter().all(|node| cluster.holds(node, "m", &third)));

    let fourth = stepped("fourth", &third, 2);
    write(&cluster, "v4", &fourth);
    cluster.run("send v1 --dest other --to n1").ok();
    cluster.run("send v4 --dest other --to all --base v1").ok();
    assert!(nodes.iter().all(|node| cluster.holds(node, "other", &fourth)));
    cluster.file("unrelated", 1000);
    for base in ["unrelated", "keys", "/dev/null"] {
        cluster.run(&format!("send v4 --dest m --to all --base {base}")).ok();
    }
    assert!(nodes.iter().all(|node| cluster.holds(node, "m", &fourth) && !cluster.daemon(node).log().contains("bad data")));
    cluster.run("send v4 --dest m --to all --base typo").fails(1, "cannot read typo (from --base)");
}

#[test]
fn inserted_removed_and_moved_bytes_are_found_also_from_a_pipe_and_with_other_blocks() {
    let cluster = Cluster::new(2);
    let old = cluster.file("archive", 8 * MIB);
    cluster.run("send archive --to all --block-size 64K").ok();
    let inserted = [&noise("new", 1000), &old[..]].concat();
    let edited = [&old[..MIB], &old[MIB + 777..3 * MIB], b"new", &old[3 * MIB..]].concat();
    let moved = [&old[5 * MIB + 1..], &old[..4 * MIB]].concat();
    for (new, flags) in
        [(&inserted, "--block-size 64K"), (&edited, "--block-size 256K"), (&moved, "--block-size 32K")]
    {
        write(&cluster, "archive", new);
        assert_fetched_under(&cluster.json(&format!("send archive --to all {flags}")), 0.015);
        assert!(cluster.holds("n1", "archive", new) && cluster.holds("n2", "archive", new));
    }
    let mut pipe = cluster.spawn_piped("send - --dest archive --to all --json");
    pipe.feed(&moved[99..]);
    assert_fetched_under(&pipe.wait().ok().json(), 0.015);
    assert!(cluster.holds("n2", "archive", &moved[99..]));
}

#[test]
fn moved_bytes_are_found_in_a_file_of_another_name() {
    let cluster = Cluster::new(1);
    let old = cluster.file("old", 8 * MIB);
    cluster.run("send old --to all").ok();
    let moved = [&old[MIB + 1..], &noise("new", MIB)[..]].concat();
    write(&cluster, "new", &moved);
    assert_fetched_under(&cluster.json("send new --to all --block-size 512K"), 0.3);
    assert!(cluster.holds("n1", "new", &moved));
}

#[test]
fn weights_without_a_base_travel_as_planes() {
    let cluster = Cluster::new(2);
    let bytes = weights("weights", MIB);
    write(&cluster, "model", &bytes);
    assert_fetched_under(&cluster.json("send model --to all --compress on --strategy chain"), 0.71);
    assert!(cluster.holds("n2", "model", &bytes));
}

#[test]
fn equal_files_cross_once_whether_large_or_small_and_near_or_far() {
    let cluster = Cluster::new(3);
    for folder in 0..5 {
        write(&cluster, &format!("src/{folder}/large"), &noise("large", MIB / 2));
        for (number, suffix) in (0..40).flat_map(|number| [(number, "a"), (number, "b")]) {
            write(&cluster, &format!("src/{folder}/{number}{suffix}"), &noise(&number.to_string(), 3000));
        }
    }
    let distinct = (MIB / 2 + 40 * 3000) as f64 / (5 * (MIB / 2 + 80 * 3000)) as f64;
    assert_fetched_under(&cluster.json("send src --to n1 --compress off"), 1.05 * distinct);
    assert_fetched_under(&cluster.json("send src --to n2,n3 --compress off"), 1.5 * distinct);
    for node in ["n1", "n2", "n3"] {
        assert_eq!(snapshot(&cluster.path(node).join("out/src")), snapshot(&cluster.path("src")));
    }
}

#[test]
fn holes_stay_holes_and_do_not_cross_the_network() {
    let cluster = Cluster::new(2);
    fs::create_dir(cluster.path("src")).unwrap();
    for (name, size) in [("image", 16 * MIB + 5), ("small", 200_000)] {
        let file = fs::File::create(cluster.path("src").join(name)).unwrap();
        file.set_len(size as u64).unwrap();
        file.write_all_at(&noise(name, 9000), 100_001).unwrap();
    }
    assert_fetched_under(&cluster.json("send src --to all --block-size 256K"), 0.03);
    let image = cluster.read("src/image").unwrap();
    let mut pipe = cluster.spawn_piped("send - --dest piped --to all");
    pipe.feed(&image);
    pipe.wait().ok();
    cluster.run_on("n1", "get src got").ok();
    for copy in ["n2/out/src/image", "n2/out/src/small", "n2/out/piped", "got/image"] {
        assert!(fs::metadata(cluster.path(copy)).unwrap().blocks() * 512 <= 32 << 10, "{copy}");
    }
    assert!(cluster.holds("n2", "piped", &image));
    assert_eq!(snapshot(&cluster.path("got")), snapshot(&cluster.path("src")));
}

#[test]
fn zeros_replace_the_bytes_of_a_part_that_is_taken_over() {
    let cluster = Cluster::new(1);
    let mut first = cluster.spawn_piped("send - --dest image --to all");
    first.feed(&noise("first", 2 * MIB));
    cluster.await_stored("n1", MIB);
    first.signal(rustix::process::Signal::INT);
    first.wait_with_input_open();
    write(&cluster, "image", &vec![0; 2 * MIB]);
    cluster.run("send image --to all").ok();
    assert!(cluster.holds("n1", "image", &vec![0; 2 * MIB]));
}

#[test]
fn what_a_node_reuses_is_reflinked_on_xfs() {
    let mut cluster = Cluster::new(0);
    fs::create_dir(cluster.path("n1")).unwrap();
    let mount = "truncate -s 320M xfs && mkfs.xfs -qf -m reflink=1 xfs && mount -o loop xfs n1";
    let shell = |line: &str| {
        let mut command = Command::new("unshare");
        command.args(["-m", "sh", "-c", &format!("PATH=$PATH:/usr/sbin:/usr/bin; {line}")]);
        command
    };
    if !shell(mount).current_dir(cluster.path("")).output().is_ok_and(|output| output.status.success()) {
        return skip("root, loop devices and xfsprogs");
    }
    let line = format!("{mount} && exec \"$0\" {}", Cluster::peer_line("n1"));
    let inside = cluster.start_peer_through("n1", &mut shell(&line));
    cluster.await_peers(1);
    let free_bytes = || rustix::fs::statvfs(&inside).map(|space| space.f_bfree * space.f_frsize).unwrap();
    let mut large = cluster.file("src/large", 8 * MIB + 100);
    for number in 0..40 {
        cluster.file(&format!("src/small{number}"), 100_000);
    }
    cluster.run("send src --to all --block-size 256K").ok();
    let free_before = free_bytes();
    large[3 * MIB] ^= 1;
    write(&cluster, "src/large", &large);
    let edited = fs::File::options().write(true).open(inside.join("out/src/small7")).unwrap();
    edited.write_all_at(b"edited in place", 5).unwrap();
    cluster.run("send src --to all --block-size 256K").ok();
    cluster.run("verify src").ok();
    assert_eq!(fs::read(inside.join("out/src/large")).unwrap(), large);
    let used_bytes = free_before - free_bytes();
    assert!(used_bytes < 3 * MIB as u64, "{used_bytes}");
}
