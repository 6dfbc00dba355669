use std::fs;

use serde_json::json;

use crate::cluster::{Cluster, column};

const SCENARIO: &str = r#"# Two racks.
peers = [4, 8]
size = "2MiB"
rate = "8Mbit"
racks = 2
rack_rate = "500kB/s"

[[group]]
hosts = "25%"
up = "2Mbit"

[[incident]]
kind = "die"
hosts = 1
at = "1s"
"#;

#[test]
fn a_sweep_is_the_product_of_its_lists_and_the_same_seed_gives_the_same_bytes() {
    let cluster = Cluster::empty();
    let sweep = |name: &str| {
        let flags = "--peers 2,6 --size 1MB --rate 1MB/s --strategy swarm,central --seed 7";
        let ended = cluster.run(&format!("sim {flags} --json --csv {name}.csv --plot {name}.svg")).ok();
        (
            ended.json(),
            ["csv", "svg"].map(|kind| fs::read_to_string(cluster.path(format!("{name}.{kind}"))).unwrap()),
        )
    };
    let (runs, [csv, svg]) = sweep("first");
    assert_eq!(column(&runs, "peers"), json!([2, 2, 6, 6]));
    assert_eq!(column(&runs, "strategy"), json!(["swarm", "central", "swarm", "central"]));
    assert_eq!(column(&runs, "ideal_seconds"), json!([1.0, 1.0, 1.0, 1.0]));
    assert_eq!(runs[3]["origin_copies"], 6.0);
    assert!(
        csv.starts_with("peers,size,") && csv.contains("\n6,1000000,") && csv.lines().count() == 5,
        "{csv}"
    );
    assert!(
        ["Simulated", ">central<", "physical bound"].iter().all(|text| svg.contains(text))
            && !svg.contains("NaN")
    );
    assert_eq!(sweep("second"), (runs, [csv, svg]));
}

#[test]
fn a_scenario_saved_on_windows_reads_the_same_and_flags_beat_it() {
    let cluster = Cluster::empty();
    let windows = format!("\u{feff}{}", SCENARIO.replace('\n', "\r\n"));
    fs::write(cluster.path("plain.toml"), SCENARIO).unwrap();
    fs::write(cluster.path("utf8.toml"), &windows).unwrap();
    fs::write(
        cluster.path("utf16.toml"),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>(),
    )
    .unwrap();
    let runs = cluster.json("sim --scenario plain.toml");
    assert_eq!(column(&runs, "ideal_seconds"), json!([4.194304, 4.194304]));
    assert_eq!(cluster.json("sim --scenario utf8.toml"), runs);
    assert_eq!(cluster.json("sim --scenario utf16.toml"), runs);
    assert_eq!(cluster.json("sim --scenario plain.toml --peers 8"), json!([runs[1]]));
}

#[test]
fn a_bad_scenario_is_refused_with_its_line_and_cause() {
    let cluster = Cluster::empty();
    let cases = [
        ("racks = 2", "rakcs = 2", "line 5: unknown field `rakcs`"),
        ("up = ", "upload = ", "line 10: unknown field `upload`"),
        ("\"8Mbit\"", "8", "line 4: \"8\" is not a rate"),
        ("2MiB", "2Mbit", "line 3: \"2Mbit\" is not a size"),
        ("\"1s\"", "1", "line 15: the time \"1\" needs a unit"),
        ("[4, 8]", "0", "line 2: it must be at least 1"),
        (
            "[4, 8]\nsize = \"2MiB\"",
            "190000\nsize = \"30TB\"",
            "line 2: 190000 peers with 14305115 blocks each need about",
        ),
        ("hosts = 1", "hosts = 5", "line 12: there is no host 5 among 4 peers"),
        ("\"die\"", "\"slow\"", "line 12: a slow incident needs a `rate`"),
    ];
    for (good, bad, cause) in cases {
        fs::write(cluster.path("bad.toml"), SCENARIO.replace(good, bad)).unwrap();
        cluster.run("sim --scenario bad.toml").fails(2, &format!("bad.toml, {cause}"));
    }
    cluster.run("sim --peers 10 --size 1GB").fails(2, "give --rate");
    cluster.run("sim --peers 10 --size 1,5GB --rate 1Gbit").fails(2, "needs a unit");
}

#[test]
fn the_examples_and_a_fault_campaign_run() {
    let cluster = Cluster::empty();
    let examples = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/scenarios")).unwrap();
    for example in examples.flatten() {
        fs::copy(example.path(), cluster.path("example.toml")).unwrap();
        let runs = cluster.json("sim --scenario example.toml --peers 100 --size 100MB --block-size 2M");
        assert!(runs[0]["seconds"].as_f64() >= runs[0]["ideal_seconds"].as_f64(), "{example:?}");
    }
    assert_eq!(cluster.json("sim --faults 3 --seed 1000"), json!({"runs": 15, "failures": []}));
}

#[test]
fn random_clusters_say_how_to_repeat_the_worst() {
    let cluster = Cluster::empty();
    // These seeds make clusters of few hosts.
    let summary = cluster.json("sim --clusters 2 --seed 7");
    assert_eq!(column(&summary["clusters"], "ratio"), json!([summary["median"], summary["worst"]]));
    let repeat = summary["repeat_worst"].as_str().unwrap().strip_prefix("strew ").unwrap();
    let text = cluster.run(repeat).ok().stdout;
    let ratio = format!("{:.3}x the bound", summary["worst"].as_f64().unwrap());
    assert!(text.contains("origin") && text.contains(&ratio), "{text}");
    cluster.run("sim --clusters 2 --peers 3").fails(2, "cannot be used with");
}
