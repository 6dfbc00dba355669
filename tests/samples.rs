//! One value of every message.

use strew_peer::local::{About, Ask, Chunk, Get, Held, Reply};
use strew_protocol::{
    checkup::{Checkup, PacketSizes, Survey},
    control::*,
    dest::Dest,
    features::{Features, Hello},
    gauges::{BlockMap, Vitals},
    hash::{BlockHash, Id},
    keys::KeyId,
    link::*,
    listing::{Entry, Item},
    manifest::{Kind, Manifest, Piece, Seal},
    name::Name,
    object::ObjectReport,
    signing::{Signature, Signer},
    spec::{BroadcastId, NodeId, Plan, Share, Spec, Strategy},
    times::SignedTimes,
};

pub const BROADCAST: BroadcastId = BroadcastId(0x0102_0304_0506_0708);
pub const SEAL: Seal = Seal { id: Id([7; 32]), size: 1000, kind: Kind::File { mode: 0o644 } };
const SUMMARY: Summary =
    Summary { held_bytes: 1, fetched_bytes: 2, reused_bytes: 3, sent_bytes: 4, idle_ms: 5, disk_ms: 6 };

const VERSION: Version = Version { ledger: 1, number: 2, seal: SEAL, serial: 3, keep: 4 };

pub fn hello() -> Hello {
    Hello { release: "1".into(), features: Features(3) }
}

fn measurement() -> Measurement {
    let link = LinkMeasurement { source: NodeId(3), blocks: 4, busy_micros: 5, backlog: 6 };
    Measurement { micros: 1, held_blocks: 2, links: vec![link] }
}

/// The orders that came with wire version 2, and one with each state that did.
pub fn orders_of_version_2() -> Vec<Order> {
    let waits = [Activity::Stalled, Activity::Syncing, Activity::Checking, Activity::Removing]
        .map(|activity| TargetState::Waiting(Wait { activity, seconds: 7 }));
    let targets = |state| Order::Targets {
        version: None,
        changed: vec![(0, Target { state, seconds: 1.5, summary: SUMMARY })],
    };
    let states = waits.into_iter().chain([TargetState::Replaced("version 2".into())]);
    let limits = [
        Limit::Origin,
        Limit::FirstHop,
        Limit::Downlink,
        Limit::Disk,
        Limit::MaxDownload,
        Limit::LateStart,
        Limit::ZoneLinks,
        Limit::NodeLinks,
    ];
    let of_speeds = [
        Order::Measure { broadcast: BROADCAST },
        Order::Limits((0..).zip(limits).collect()),
        Order::Racks(vec![vec![name("a"), name("b")]]),
    ];
    let dest = change().dest;
    let hold = Hold { spec: spec(), dest: dest.clone(), force: true, version: Some(VERSION) };
    let of_upkeep = [
        Order::CatchUp(hold.into()),
        Order::Troubles(vec![(name("n1"), troubles())]),
        Order::VersionPage { versions: vec![version_info()], next: Some(dest) },
    ];
    states.map(targets).chain(of_speeds).chain(of_upkeep).collect()
}

fn troubles() -> Vec<Trouble> {
    vec![Trouble { text: "why".into(), is_over: true }]
}

pub fn version_info() -> VersionInfo {
    VersionInfo {
        change: change(),
        number: 1,
        seal: SEAL,
        unix_seconds: 2,
        current: vec![name("n1")],
        kept: Vec::new(),
        missing: vec![(name("n2"), None)],
    }
}

pub fn signer() -> Signer {
    Signer::from_seed(&[1; 32])
}

pub fn name(text: &str) -> Name {
    text.parse().unwrap()
}

pub fn spec() -> Spec {
    Spec { broadcast: BROADCAST, origin: signer().public(), plan: Plan::new(Strategy::Swarm, Some(1000)) }
}

pub fn change() -> Change {
    Change { keep: Some(3), ..Change::new("a/b".parse().unwrap(), "n[1-2],pool=gpu".parse().unwrap()) }
}

fn profile() -> Profile {
    Profile { name: name("rogue"), zone: Some(name("east")), labels: [(name("k"), name("v"))].into() }
}

pub fn join(proof: Signature) -> Join {
    Join {
        key: signer().public(),
        proof,
        instance: 9,
        profile: profile(),
        address: "127.0.0.1:9".parse().unwrap(),
        temporary: false,
        holdings: vec![(BROADCAST, Holding::Delivered { serial: 2 }), (BROADCAST, Holding::Getting)],
        applied: vec![(BROADCAST, 2)],
    }
}

/// Each with the roles that may send it.
pub fn reports(proof: Signature) -> Vec<(Report, &'static str)> {
    let (broadcast, summary, key, dest) = (BROADCAST, SUMMARY, signer().public(), change().dest);
    let register = Register { key, proof, zone: None, plan: spec().plan, change: change() };
    vec![
        (Report::Join(join(proof).into()), "peer admin"),
        (Report::Progress { broadcast, summary }, "peer admin publisher"),
        (Report::Stored { broadcast, summary }, "peer admin"),
        (Report::Delivered { broadcast, serial: 2 }, "peer admin"),
        (Report::Dropped { broadcast, error: Some("why".into()) }, "peer admin"),
        (Report::Complain { broadcast, complaint: Complaint::Corrupt(NodeId(5)) }, "peer admin publisher"),
        (Report::Removed { dest: dest.clone(), result: Ok(true) }, "peer admin"),
        (Report::Verified { errand: 1, problem: None, was_wanted: true }, "peer admin"),
        (Report::Find { request: 1, what: Wanted::Id(SEAL.id) }, "peer admin"),
        (Report::Register(register.into()), "admin publisher"),
        (Report::Resume { broadcast, key, proof }, "admin publisher"),
        (Report::Seal(SEAL), "admin publisher"),
        (Report::Unregister, "admin publisher"),
        (Report::Peers { alive_min: 0 }, "peer admin tracker publisher"),
        (Report::Versions { under: Some(dest) }, "peer admin tracker publisher"),
        (Report::Status, "peer admin tracker publisher"),
        (Report::Preview(change().into()), "admin publisher"),
        (Report::Errand(change().into(), Task::Switch { number: 4 }), "admin publisher"),
        (Report::Revoke(KeyId(77)), "admin"),
        (Report::Plugin(vec![1, 2]), "peer admin tracker"),
        (Report::Blocks { broadcast, map: BlockMap::new(9, |block| block > 4) }, "peer admin"),
        (
            Report::Vitals(Vitals {
                upload_rate: 1,
                download_rate: 2,
                max_download: Some(3),
                stored_blocks: 4,
                stored_bytes: 5,
                free_bytes: 6,
            }),
            "peer admin",
        ),
        (Report::Publish { request: 1, spec: spec(), seal: SEAL }, "peer admin"),
        (Report::Release { request: 1, broadcast, destroys: true }, "peer admin"),
        (Report::Survey, "peer admin tracker publisher"),
        (Report::Examine, "admin"),
        (Report::Examined { ticket: 1, checkup: checkup() }, "peer admin"),
        (Report::Hello(hello()), "peer admin tracker publisher"),
        (Report::StallTimeout(300), "peer admin tracker publisher"),
        (
            Report::Working(vec![
                Work::Syncing(broadcast),
                Work::Checking(broadcast),
                Work::Removing(change().dest),
                Work::Queued(broadcast),
            ]),
            "peer admin",
        ),
        (Report::Overtaken { broadcast, by: VERSION }, "peer admin"),
        (Report::Measured { broadcast, measurement: measurement() }, "peer admin"),
        (Report::Damaged { broadcast }, "peer admin"),
        (Report::Displaced { broadcast, why: "why".into(), repairs: true }, "peer admin"),
        (Report::Cancelled { broadcast }, "peer admin"),
        (Report::Troubles(troubles()), "peer admin"),
        (Report::VersionPage { under: None, after: Some(change().dest) }, "peer admin tracker publisher"),
        (Report::Object(ObjectReport::List), "peer admin tracker"),
        (Report::Mirror(vec![1]), "peer admin tracker"),
        (Report::Annotate(crate::samples_operating::annotation()), "admin publisher"),
        (Report::SwitchBack(change().into()), "admin publisher"),
        (Report::Cancel(change().dest), "admin publisher"),
        (
            Report::Limit(
                crate::samples_operating::selector(),
                RateChange { upload: Some(NewRate(Some(9))), download: None },
            ),
            "admin",
        ),
        (Report::Forget(change().selector), "admin"),
        (Report::History { under: Some(change().dest), before: 5, count_max: 6 }, "admin publisher"),
        (Report::Backup { offset: 3 }, "admin"),
        (Report::Values, "admin"),
        (
            Report::Described(vec![Description { broadcast, dest: change().dest, version: VERSION }]),
            "peer admin",
        ),
        (Report::Staged { broadcast }, "peer admin"),
        (
            Report::Rates(strew_protocol::control::Rates { max_upload: Some(3), max_download: None }),
            "peer admin",
        ),
    ]
}

pub fn orders() -> Vec<Order> {
    let (broadcast, dest, address) = (BROADCAST, change().dest, "[::1]:7441".parse().unwrap());
    let version = Some(VERSION);
    let hold = Box::new(Hold { spec: spec(), dest: dest.clone(), force: true, version });
    let contacts =
        vec![Contact { node: NodeId(5), address, share: Share { mask: 5, count: 4 }, crosses_zones: true }];
    let target = Target { state: TargetState::Failed("why".into()), seconds: 1.5, summary: SUMMARY };
    let outcome = Outcome { state: TargetState::Away, version: Some(1), problem: None, fetched_bytes: 8 };
    let (names, nodes) = (vec![name("n1")], vec![(name("n1"), target.clone())]);
    let running = BroadcastInfo {
        broadcast,
        dest: dest.clone(),
        strategy: Strategy::Stripes,
        version: None,
        size: Some(1),
        seconds: 2.0,
        nodes,
    };
    vec![
        Order::Refused("why".into()),
        Order::NotYet,
        Order::Joined,
        Order::Hold(hold.clone()),
        Order::Sources { broadcast, sources: contacts.clone(), spares: Vec::new() },
        Order::Abandon { broadcast },
        Order::Found { request: 1, answer: Found::Here(hold) },
        Order::Registered { spec: spec(), targets: names.clone() },
        Order::Leechers { leechers: contacts, copies: 2 },
        Order::Targets { version: Some(2), changed: vec![(0, target)] },
        Order::Unregistered,
        Order::Peers(vec![PeerInfo { profile: profile(), address, alive: true }]),
        Order::Versions(vec![version_info()]),
        Order::Status(Status { alive: 1, dead: names, broadcasts: vec![running] }),
        Order::Remove(dest),
        Order::Verify { errand: 1, broadcast, repairs: true },
        Order::Previewed(vec![(name("n1"), true)]),
        Order::Outcomes(vec![(name("n1"), outcome)]),
        Order::Done,
        Order::Revoked(vec![KeyId(77)]),
        Order::Check { broadcast },
        Order::Warning("why".into()),
        Order::Plugin(vec![1, 2]),
        Order::Survey(Survey {
            version: "1".into(),
            unix_seconds: 2.0,
            asked: vec![name("n1")],
            alive: 3,
            dead: Vec::new(),
            partners: vec![(name("n1"), address)],
        }),
        Order::Examine { ticket: 1, partners: vec![(name("n1"), address)] },
        Order::Examined(name("n1"), checkup()),
        Order::Found { request: 1, answer: Found::Gone },
        Order::Found { request: 1, answer: Found::Released },
    ]
}

fn checkup() -> Checkup {
    let paths = vec![(name("n2"), Some(PacketSizes { expected: 1472, arriving: 1200 }))];
    Checkup {
        version: "1".into(),
        unix_seconds: 2.0,
        key_seconds_left: 3,
        buffer_bytes: 4,
        disk_bytes: Some((5, 6)),
        paths,
    }
}

pub fn asks() -> Vec<Ask> {
    let get = Get { what: Wanted::Broadcast(BROADCAST), damaged: Some(BROADCAST) };
    vec![
        Ask::Get(get),
        Ask::Publish { size: 1 },
        Ask::Release { broadcast: BROADCAST, destroys: true },
        Ask::Watch,
    ]
}

pub fn replies() -> Vec<Reply> {
    let about =
        About { broadcast: BROADCAST, dest: Dest::value(NodeId(5), BROADCAST), version: Some(1), seal: SEAL };
    vec![
        Reply::Searching,
        Reply::Progress { about: about.clone(), held_bytes: 1 },
        Reply::Done(Held { about, path: "/a".into() }),
        Reply::Failed("why".into()),
        Reply::Gone,
        Reply::Released,
        Reply::Delivered,
    ]
}

pub fn chunks() -> Vec<Chunk> {
    vec![
        Chunk::Spec(spec().into()),
        Chunk::Page(manifest().page(0).unwrap().into()),
        Chunk::Block,
        Chunk::Damaged("why".into()),
        Chunk::Failed("why".into()),
    ]
}

pub fn opens() -> Vec<Open> {
    let (key, proof) = (signer().public(), signer().sign(b"proof"));
    let diallers = [Dialler::Leecher { key, proof, spare: true }, Dialler::Origin { proof }, Dialler::Lane];
    diallers
        .map(|dialler| Open {
            broadcast: BROADCAST,
            share: Share::ALL,
            token: 3,
            crosses_zones: true,
            dialler,
        })
        .into()
}

/// A tree with every kind of entry.
pub fn manifest() -> Manifest {
    let mut manifest = Manifest::new(Spec { plan: Plan { entries: Some(4), ..spec().plan }, ..spec() });
    let entries = [
        ("a", Item::Folder { mode: 0o755 }),
        ("a/link", Item::Link { target: b"small"[..].into() }),
        ("a/small", Item::Small { mode: 0o644, size: 10, id: SEAL.id }),
        ("large", Item::Large { mode: 0o600, size: 20_000 }),
    ];
    let pack = Piece::Pack(entries.map(|(path, item)| Entry { path: path.as_bytes().into(), item }).into());
    let pieces = vec![pack, Piece::Part(BlockHash([1; 32])), Piece::Part(BlockHash([2; 32]))];
    manifest.sign(pieces, Some((20_010, Kind::Tree { mode: 0o755 })), &signer()).unwrap();
    manifest
}

pub fn source_frames() -> Vec<SourceFrame> {
    let messages = [
        ToLeecher::Have { pages: 1, runs: vec![Run { first: 2, count: 3 }] },
        ToLeecher::Offer { pages: 1, block: 2 },
        ToLeecher::Refused { block: 2, gone: true },
    ];
    let page = SourceFrame::Page { index: 0, page: manifest().page(0).unwrap() };
    messages.map(SourceFrame::Message).into_iter().chain([page]).collect()
}

pub fn leecher_frames() -> Vec<LeecherFrame> {
    let messages = [
        ToSource::WantPages { first: 1, count: 2 },
        ToSource::Request(1),
        ToSource::Cancel(1),
        ToSource::Got(1),
        ToSource::Passed(1),
    ];
    let some = LeecherFrame::RequestSome { block: 1, picks: vec![0, 300] };
    messages.map(LeecherFrame::Message).into_iter().chain([some]).collect()
}

pub fn times() -> SignedTimes {
    let mut manifest = manifest();
    let entries = manifest.packs().map(|entries| entries.len() as i64).sum();
    manifest.sign_times(&Vec::from_iter((0..entries).map(|number| 1000 - number)), &signer());
    manifest.page_times(0).unwrap()
}

pub fn source_frames_with_times() -> Vec<SourceFrame> {
    vec![
        SourceFrame::TimedPage { index: 0, page: manifest().page(0).unwrap(), times: times() },
        SourceFrame::Times { index: 0, times: times() },
        SourceFrame::Message(ToLeecher::TimesEnd),
    ]
}

pub fn leecher_frames_for_deltas() -> Vec<LeecherFrame> {
    vec![
        LeecherFrame::RequestDelta { block: 1, bases: vec![BaseMark([2; 4])], takes_outline: true },
        LeecherFrame::RequestRanges { block: 1, ranges: vec![2..3, 4..300] },
        LeecherFrame::Message(ToSource::WantTimes { first: 1 }),
        LeecherFrame::Message(ToSource::Saving(Saving { sent_bytes: 2, difference_bytes: 1 })),
    ]
}

pub fn asks_for_some() -> Vec<Ask> {
    let includes = vec!["*.bin".parse().unwrap()];
    vec![
        Ask::GetSome(Get::new(Wanted::Broadcast(BROADCAST)), includes.clone()),
        Ask::ReadSome(includes),
        Ask::Peek("a/b".parse().unwrap()),
    ]
}
