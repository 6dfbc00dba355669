//! The wire and the disk stay as they were released, and no bytes make a decoder panic.

use std::{fmt::Debug, fs, path::Path, process::Command};

use serde::Serialize;
use serde_json::json;
use strew::{Broadcast, Client, Config};
use strew_peer::blocks::encoding::{
    self,
    difference::{self, Reference},
    outline, planes,
};
use strew_protocol::{
    control::{Order, Report, TargetState, Term, Welcome},
    features::Features,
    frame,
    keys::KeyId,
    link::{BaseMark, BlockHeader, LeecherFrame, SourceFrame},
};
use tokio::runtime::Runtime;

use crate::{
    cluster::{Cluster, column, noise, snapshot},
    deploy::with_workers,
    samples, samples_deploy, samples_mirror, samples_operating,
};

fn encoded<T: Serialize + Debug>(kind: &str, values: impl IntoIterator<Item = T>) -> Vec<(String, Vec<u8>)> {
    let name = |value: &T| format!("{value:?}").split([' ', '(']).next().unwrap().to_owned();
    values.into_iter().map(|value| (format!("{kind}.{}", name(&value)), frame::encode(&value))).collect()
}

/// What a side says that speaks only version 1, and how many kinds of report that has.
const GREETING_1: &[u8] = b"strw\x01\0\x01\0";
const REPORTS_1: usize = 27;

fn reports() -> impl Iterator<Item = Report> {
    samples::reports(samples::signer().sign(b"proof")).into_iter().map(|(report, _)| report)
}

/// What version 2 adds.
fn messages_2() -> Vec<(String, Vec<u8>)> {
    [
        vec![("greeting".into(), frame::greeting())],
        encoded("tracker", [samples::hello()]),
        encoded("report", reports().skip(REPORTS_1)),
        encoded("order", samples::orders_of_version_2()),
        encoded("answer", [strew_deploy::messages::Answer::Unavailable("why".into())]),
        encoded("program", [strew_peer::local::Ask::Read]),
        encoded("daemon", samples::chunks()),
        encoded("source", [SourceFrame::TcpOffer { ticket: 300 }, SourceFrame::Resent { percent: 60 }]),
        encoded("leecher", [LeecherFrame::TcpOffer { ticket: 300 }]),
        encoded("source", samples::source_frames_with_times()),
        encoded("leecher", samples::leecher_frames_for_deltas()),
        encoded("program", samples::asks_for_some()),
        encoded("daemon", [strew_peer::local::Chunk::Times(samples::times())]),
        encoded("report", samples_mirror::reports()),
        encoded("order", samples_mirror::orders()),
        samples_mirror::questions()
            .iter()
            .map(|question| ("resolver.question".into(), frame::encode(&(1_u64, question))))
            .collect(),
        samples_mirror::replies()
            .iter()
            .map(|reply| ("resolver.reply".into(), frame::encode(&(1_u64, reply))))
            .collect(),
        encoded("report", [samples_operating::find_by_number()]),
        encoded("order", samples_operating::orders()),
        encoded("master", samples_operating::to_master()),
        encoded("worker", samples_operating::to_worker()),
        encoded("answer", samples_operating::answers()),
    ]
    .concat()
}

fn messages_1() -> Vec<(String, Vec<u8>)> {
    let header = BlockHeader { link: 1, block: 2, compressed_bytes: 3 }.to_bytes();
    [
        vec![("greeting".into(), GREETING_1.into()), ("block".into(), header)],
        encoded("tracker", [Welcome { term: Term { ledger: 1, epoch: 2 }, revoked: vec![KeyId(3)] }]),
        encoded("report", reports().take(REPORTS_1)),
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

/// A new message adds a line to the newest file. No line may change.
#[test]
fn the_wire_is_as_released() {
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    for (file, messages) in [("wire-1.txt", messages_1()), ("wire-2.txt", messages_2())] {
        let lines: String = messages.iter().map(|(name, bytes)| format!("{name} {}\n", hex(bytes))).collect();
        let found = Path::new(env!("CARGO_TARGET_TMPDIR")).join(file);
        fs::write(&found, &lines).unwrap();
        assert!(fs::read_to_string(golden(file)).unwrap() == lines, "it differs from {}", found.display());
    }
}

#[test]
fn a_side_of_version_1_is_sent_nothing_newer() {
    let silent = Features::default();
    for report in reports().filter_map(|report| Some(report.for_reader(silent)?.into_owned())) {
        let is_introduction = matches!(report, Report::Hello(_));
        assert!(is_introduction || usize::from(frame::encode(&report)[0]) < REPORTS_1, "{report:?}");
    }
    for order in samples::orders_of_version_2().iter().filter_map(|order| order.for_reader(silent)) {
        if let Order::Hold(_) = &*order {
            continue;
        }
        let Order::Targets { changed, .. } = &*order else { panic!("{order:?}") };
        assert!(matches!(changed[0].1.state, TargetState::Fetching | TargetState::Delivered), "{order:?}");
    }
    for order in samples_operating::orders().iter().filter_map(|order| order.for_reader(silent)) {
        assert!(matches!(*order, Order::Refused(_) | Order::Hold(_)), "{order:?}");
    }
    assert!(samples_operating::find_by_number().for_reader(silent).is_none());
    assert!(samples_mirror::reports().iter().all(|report| report.for_reader(silent).is_none()));
    assert!(samples_mirror::orders().iter().all(|order| order.for_reader(silent).is_none()));
    assert!(samples::orders().iter().all(|order| order.for_reader(silent).as_deref() == Some(order)));
}

#[test]
fn a_store_leaves_alone_what_a_newer_version_has_put_there() {
    let mut cluster = Cluster::new(1);
    cluster.file("data", 100);
    cluster.run("send data --to all").ok();
    cluster.stop("n1");
    let store = cluster.path("n1/out/.strew");
    let mut paths = fs::read_dir(&store).unwrap().map(|entry| entry.unwrap().path());
    let beside_a_copy = paths.find(|path| path.extension().is_none()).unwrap().with_extension("times");
    let unknown = [beside_a_copy, store.join("history"), store.join("index.db")];
    let orphan = store.join("0123456789abcdef-01234567.times");
    unknown.iter().chain([&orphan]).for_each(|path| fs::write(path, "new").unwrap());
    cluster.start_peer("n1", "");
    cluster.await_peers(1);
    // It ends only after all earlier deletions have.
    cluster.run("send data --dest other --to all").ok();
    cluster.run("rm other --to all").ok();
    assert!(unknown.iter().all(|path| path.exists()) && !orphan.exists());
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
    let decoded = [messages_1(), messages_2()]
        .concat()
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
fn no_bytes_break_the_decoders_of_blocks() {
    let old = [noise("block", 3000), vec![0; 9000]].concat();
    let new = crate::deltas::stepped("step", &old, 2);
    let reference = Reference { base: BaseMark([0; 4]), shift: 0 };
    let difference = difference::encode(&new, &old, reference, 1.0).unwrap();
    for encoded in
        [difference, outline::encode(&new), planes::encode(&new, 4), encoding::compress(&new, false)]
    {
        let seed = [&(new.len() as u16).to_le_bytes(), &encoded[..]].concat();
        assert!(strew_fuzz::encoding(&seed));
        assert!(mutants(&seed, 1500).filter(|bytes| strew_fuzz::encoding(bytes)).count() > 10);
    }
}

#[test]
fn no_text_breaks_the_parsers() {
    let key = Cluster::empty().read("keys/peer.pem").unwrap();
    let seeds = [
        "gpu[001-064,070]x[1-2],pool=gpu",
        "llm/./policy",
        "Du=rwX,go-w+u,F644",
        "[::1]:7440,ctl",
        "a # b\nzone=c",
        &"ab".repeat(32),
    ];
    for seed in seeds.map(str::as_bytes).into_iter().chain([&key[..]]) {
        assert!(mutants(seed, 600).filter(|bytes| strew_fuzz::text(bytes)).count() > 10);
    }
}

#[test]
fn a_backup_with_each_newer_kind_of_record_reads_as_it_was_written() {
    let entries = strew_tracker::backup::Backup::read(&golden("backup-1")).unwrap().contents.entries;
    let mut kinds = std::collections::BTreeSet::new();
    for (key, value) in &entries {
        let key = str::from_utf8(key).unwrap();
        let again = match key.starts_with("tracker") {
            true => frame::encode(&frame::decode::<strew_tracker::Record>(value).unwrap()),
            false => frame::encode(&frame::decode::<strew_deploy::master::Record>(value).unwrap()),
        };
        assert_eq!(again, *value, "{key}");
        kinds.extend(key.strip_prefix("tracker-2/").and_then(|rest| rest.split('/').next()));
    }
    assert_eq!(Vec::from_iter(kinds), ["ahead", "entries", "entry", "limit", "note", "restore"]);
}
