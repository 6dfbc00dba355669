//! One value of every message for operators, and for what applications need and return.

use strew_deploy::{
    app::{AppId, Need, Options, Part, RunId},
    messages::{Answer, Ask, FromWorker, Piece, ToMaster, ToWorker},
};
use strew_protocol::{
    control::*,
    history::{Annotation, Command, Entry, Event, Verdict, VersionNote},
    keys::{Author, KeyId},
    selector::Selector,
};

use crate::{
    samples::{BROADCAST, SEAL, change, name, spec, version_info},
    samples_deploy,
};

const RUN: RunId = RunId { app: AppId { number: 1, unix_seconds: 2 }, part: Part::Rank(3), attempt: 4 };

pub fn annotation() -> Annotation {
    Annotation { message: Some("why".into()), source: Some("hf://a/b".into()), commit: Some("c".into()) }
}

pub fn selector() -> Selector {
    change().selector.except(["n1,ring=canary".parse().unwrap()]).unwrap()
}

pub fn find_by_number() -> Report {
    Report::Find { request: 1, what: Wanted::Version(change().dest, 2) }
}

/// With each command and each verdict, since entries are stored too.
fn entries() -> Vec<Entry> {
    use {Command::*, Verdict::*};
    let commands = [Send, Switch, Remove, Cancel, Limit, Forget, Revoke, Submit, Kill, Drain, Restore];
    let verdicts = [UnderWay, Done, Partial, Failed, Cancelled, Unknown].into_iter().cycle();
    let entry = |(command, verdict)| Entry {
        number: 1,
        unix_seconds: 2,
        author: Author {
            key: Some(KeyId(3)),
            holder: Some("h".into()),
            address: Some(([127, 0, 0, 1], 9).into()),
        },
        event: Event {
            command,
            dest: Some(change().dest),
            subject: Some("s".into()),
            selector: Some("all".into()),
            version: Some(4),
            annotation: annotation(),
        },
        verdict,
        remark: "r".into(),
    };
    commands.into_iter().zip(verdicts).map(entry).collect()
}

pub fn orders() -> Vec<Order> {
    let rates = Rates { max_upload: Some(1), max_download: None };
    let value = ValueInfo {
        broadcast: BROADCAST,
        seal: SEAL,
        unix_seconds: 1,
        publisher: Some(name("n1")),
        holders: 2,
    };
    let note = VersionNote { holder: Some("h".into()), message: Some("m".into()) };
    vec![
        Order::Cancelled("why".into()),
        Order::CancelledSends(vec![CancelledSend { version: Some(1), delivered: vec![name("n1")] }]),
        Order::SetRates(rates),
        Order::NodeRates(vec![NodeRates { name: name("n1"), rates, problem: Some("why".into()) }]),
        Order::Forgotten { forgotten: vec![name("n1")], alive: vec![name("n2")] },
        Order::History { entries: entries(), has_older: true },
        Order::Backup { size: 9, bytes: vec![1, 2] },
        Order::Values(vec![value]),
        Order::Describe(vec![BROADCAST]),
        Order::Stage(Hold { spec: spec(), dest: change().dest, force: true, version: None }.into()),
        Order::PeerDetails(vec![(name("n1"), PeerDetails { release: "1".into(), free_bytes: Some(2) })]),
        Order::VersionNotes(vec![(change().dest, 1, note)]),
        Order::Unrecorded(vec![version_info()]),
    ]
}

fn options() -> Options {
    Options {
        needs: vec![Need { dest: change().dest, content: Some(BROADCAST) }],
        collects: true,
        torchrun: false,
    }
}

fn pieces() -> Vec<Piece> {
    [Ok(vec![1].into()), Err("why".into())].map(|bytes| Piece { run: RUN, offset: 5, bytes }).into()
}

pub fn to_master() -> Vec<ToMaster> {
    vec![
        ToMaster::Worker(FromWorker::Results { query: 1, pieces: pieces() }),
        ToMaster::Command(Ask::PrepareWith(samples_deploy::request(), options())),
        ToMaster::Command(Ask::SubmitWith(samples_deploy::request(), options())),
        ToMaster::Command(Ask::Results { offsets: vec![(RUN, 5)], bytes_max: 6 }),
        ToMaster::Worker(FromWorker::Prepared(RUN)),
    ]
}

pub fn to_worker() -> Vec<ToWorker> {
    let launch = |order| if let ToWorker::Launch(launch) = order { Some(launch) } else { None };
    vec![
        ToWorker::LaunchWith(samples_deploy::to_worker().into_iter().find_map(launch).unwrap(), options()),
        ToWorker::ReadResults { query: 1, offsets: vec![(RUN, 5)], bytes_max: 6 },
        ToWorker::Begin(RUN),
    ]
}

pub fn answers() -> Vec<Answer> {
    vec![Answer::Results(pieces())]
}
