//! The wire and the disk stay as they were released, and no bytes make a decoder panic.

use std::{fmt::Debug, fs, path::Path, process::Command};

use serde::Serialize;
use serde_json::json;
use strew::{Broadcast, Client, Config};
use strew_protocol::{
    control::{Term, Welcome},
    frame,
    keys::KeyId,
    link::BlockHeader,
};
use tokio::runtime::Runtime;

use crate::{
    cluster::{Cluster, column, noise, snapshot},
    deploy::with_workers,
    samples, samples_deploy,
};

fn encoded<T: Serialize + Debug>(kind: &str, values: impl IntoIterator<Item = T>) -> Vec<(String, Vec<u8>)> {
    let name = |value: &T| format!("{value:?}").split([' ', '(']).next().unwrap().to_owned();
    values.into_iter().map(|value| (format!("{kind}.{}", name(&value)), frame::encode(&value))).collect()
}

fn messages() -> Vec<(String, Vec<u8>)> {
    let header = BlockHeader { link: 1, block: 2, packed_bytes: 3 }.to_bytes();
    [
        vec![("greeting".into(), frame::greeting()), ("block".into(), header)],
        encoded("tracker", [Welcome { term: Term { ledger: 1, epoch: 2 }, revoked: vec![KeyId(3)] }]),
        encoded(
            "report",
            samples::reports(samples::signer().sign(b"proof")).into_iter().map(|(report, _)| report),
        ),
        encoded("order", samples::orders()),
        encoded("link", samples::opens()),
        encoded("source", samples::source_frames()),
        encoded("leecher", samples::leecher_frames()),
        encoded("master", samples_deploy::to_master()),
        encoded("worker", samples_deploy::to_worker()),
        encoded("answer", samples_deploy::answers()),
        encoded("program", samples::asks()),
        encoded("daemon", samples::replies()),
    ]
    .concat()
}

fn golden(name: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/golden").join(name)
}

/// A new message adds a line. No line may change.
#[test]
fn the_wire_is_as_released() {
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let lines: String = messages().iter().map(|(name, bytes)| format!("{name} {}\n", hex(bytes))).collect();
    let found = Path::new(env!("CARGO_TARGET_TMPDIR")).join("wire-1.txt");
    fs::write(&found, &lines).unwrap();
    assert!(
        fs::read_to_string(golden("wire-1.txt")).unwrap() == lines,
        "it differs from {}",
        found.display()
    );
}

fn with_released_folders() -> Cluster {
    let cluster = Cluster::empty();
    let mut tar = Command::new("tar");
    cluster.start(tar.arg("-xpzf").arg(golden("disk-1.tar.gz")).current_dir(cluster.path(""))).wait().ok();
    cluster
}

#[test]
fn released_data_folders_open_whole() {
    let mut cluster = with_released_folders();
    cluster.address = cluster.start_leader("master", "tracker", "", "");
    cluster.start_peer("n1", "");
    let cluster = with_workers(cluster, 1);
    cluster.await_peers(2);
    assert_eq!(column(&cluster.json("ls"), "dest"), json!(["file", "file", "llm/tree"]));
    cluster.run("verify llm/tree").ok();
    assert_eq!(cluster.json("switch file 1 --to n1")["targets"][0]["fetched_bytes"], 0);
    assert_eq!(cluster.read("n1/out/file").unwrap(), b"one\n");

    assert_eq!(column(&cluster.json("apps"), "state"), json!(["FINISHED"]));
    assert!(cluster.run("submit --json -- true").ok().json()["id"].as_str().unwrap().ends_with("-0002"));
    let handle: Broadcast<Vec<String>> = fs::read_to_string(cluster.path("handle")).unwrap().parse().unwrap();
    let on_the_worker = Client::connect(Config::default().data_dir(cluster.path("w1/data")));
    let value = Runtime::new().unwrap().block_on(async { handle.value(&on_the_worker.await?).await });
    assert_eq!(*value.unwrap(), ["kept"]);
}

#[test]
fn a_folder_from_a_newer_version_is_refused_untouched() {
    let tracker = "tracker --key keys/tracker.pem --data-dir tracker --host 127.0.0.1 --port 0";
    let peer = Cluster::peer_line("n1") + " --tracker 127.0.0.1:9";
    for (folder, daemon, line) in
        [("tracker", "tracker", tracker), ("n1/data", "peer", &peer), ("n1/out/.strew", "peer", &peer)]
    {
        let cluster = with_released_folders();
        fs::write(cluster.path(format!("{folder}/{daemon}.format")), "2\n").unwrap();
        let before = snapshot(&cluster.path(folder));
        cluster.run(line).fails(1, "upgrade strew");
        assert_eq!(snapshot(&cluster.path(folder)), before);
    }
}

/// Seeded edits of a valid input: bytes are changed, repeated and cut.
fn mutants(seed: &[u8], count: usize) -> impl Iterator<Item = Vec<u8>> {
    const TELLING: &[u8] = b"\x00\x01\x7f\x80\xff[]-,=/.:#@ \n09";
    let dice = noise(&blake3::hash(seed).to_string(), 12 * count);
    (0..count).map(move |number| {
        let mut bytes = seed.to_vec();
        for &[way, high, low, value] in &dice[12 * number..][..12].as_chunks().0[..1 + number % 3] {
            let at = usize::from(u16::from_be_bytes([high, low])) % (bytes.len() + 1);
            let value = if way & 8 == 0 { value } else { TELLING[usize::from(value) % TELLING.len()] };
            match way % 5 {
                0 => bytes.truncate(at),
                1 => bytes.insert(at, value),
                2 => drop(bytes.splice(at..at, [value; 9])),
                _ => bytes.get_mut(at).into_iter().for_each(|byte| *byte = value),
            }
        }
        bytes
    })
}

#[test]
fn no_bytes_break_the_wires_decoders() {
    let decoded = messages()
        .iter()
        .map(|(_, seed)| mutants(seed, 500).filter(|bytes| strew_fuzz::wire(bytes)).count())
        .sum::<usize>();
    assert!(decoded > 1000, "{decoded}");
}

#[test]
fn no_manifest_leaves_its_dest_or_misplaces_a_block() {
    let manifest = samples::manifest();
    let seed = frame::encode(&(
        manifest.spec(),
        [(manifest.pieces(), Some((20_010_u64, manifest.seal().unwrap().kind)))].as_slice(),
    ));
    assert!(strew_fuzz::manifest(&seed));
    assert!(mutants(&seed, 10_000).filter(|bytes| strew_fuzz::manifest(bytes)).count() > 100);
}

#[test]
fn no_text_breaks_the_parsers() {
    let key = Cluster::empty().read("keys/peer.pem").unwrap();
    let seeds = [
        "gpu[001-064,070]x[1-2],pool=gpu",
        "llm/./policy",
        "[::1]:7440,ctl",
        "a # b\nzone=c",
        &"ab".repeat(32),
    ];
    for seed in seeds.map(str::as_bytes).into_iter().chain([&key[..]]) {
        assert!(mutants(seed, 600).filter(|bytes| strew_fuzz::text(bytes)).count() > 10);
    }
}
