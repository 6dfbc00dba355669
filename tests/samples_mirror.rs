//! One value of every message about the mirror.

use strew_mirror::{
    messages::{Answer, Body, Question, Reply, UpstreamCheck},
    name::Request,
};
use strew_protocol::{
    control::{Order, Report},
    object::*,
    spec::BroadcastId,
};

const BROADCAST: BroadcastId = BroadcastId(300);
const LEASE: Lease = Lease { number: 1, route: Route::ViaTracker };

fn object() -> Object {
    let digest = "git:ce013625030ba8dba906f756967f9e9ca394464a".parse().unwrap();
    Object { key: ObjectKey { digest, size: 1 << 30 }, name: "hf/o/n/f".into() }
}

/// Beside those that `samples` has.
pub fn reports() -> Vec<Report> {
    let holdings = [ObjectHolding::Stored, ObjectHolding::Fetching(Some(LEASE))];
    let reports = [
        ObjectReport::Holdings(holdings.map(|holding| (object().hold(BROADCAST), holding)).into()),
        ObjectReport::Want(object()),
        ObjectReport::Fed { broadcast: BROADCAST, lease: 1, upstream_bytes: 2, missing_bytes: 3 },
        ObjectReport::FeedFailed { broadcast: BROADCAST, lease: 1, why: "why".into() },
        ObjectReport::WrongDigest { broadcast: BROADCAST },
        ObjectReport::PassedThrough { upstream_bytes: 1 },
    ];
    reports.map(Report::Object).into()
}

pub fn orders() -> Vec<Order> {
    let feeder = Some("n1".parse().unwrap());
    let info =
        ObjectInfo { object: object(), holders: 1, fetchers: 2, feeder, upstream_bytes: 3, peer_bytes: 4 };
    let orders = [
        ObjectOrder::Fetch(object().hold(BROADCAST).into()),
        ObjectOrder::Lease { broadcast: BROADCAST, lease: Some(LEASE) },
        ObjectOrder::Failed { key: object().key, why: "why".into() },
        ObjectOrder::List(ObjectList { objects: vec![info], upstream_bytes: 5, peer_bytes: 6 }),
        ObjectOrder::Ration { broadcast: BROADCAST },
    ];
    orders.map(Order::Object).into_iter().chain([Order::Mirror(vec![1])]).collect()
}

pub fn questions() -> [Question; 4] {
    let request = Request {
        target: "/v2/r/a/manifests/1".into(),
        accept: "a".into(),
        form: Some(("b".into(), vec![1])),
        authorization: Some("c".into()),
    };
    [
        Question::Resolve(request.clone()),
        Question::Locate(request.clone()),
        Question::Relay { request, size: 3, range: 1..2 },
        Question::CheckUpstreams,
    ]
}

pub fn replies() -> Vec<Reply> {
    let answer = |body| {
        let headers = vec![("a".into(), "b".into())];
        Reply::Answer(
            Answer { status: 200, headers, next_page: Some("c".into()), body, asked_at: 1.0 }.into(),
        )
    };
    let bodies = [Body::Bytes(vec![1]), Body::Object(object().key, "/d".into()), Body::Problem("why".into())];
    let others = [
        Reply::Located { url: "a".into(), authorization: Some("b".into()) },
        Reply::Bytes(vec![1]),
        Reply::Upstreams(vec![UpstreamCheck {
            name: "a".into(),
            url: "b".into(),
            problem: Some("why".into()),
        }]),
        Reply::Failed("why".into()),
    ];
    bodies.map(answer).into_iter().chain(others).collect()
}
