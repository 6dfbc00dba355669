//! One value of every message to and from the master.

use strew_deploy::{app::*, messages::*};
use strew_protocol::hash::Id;

const RUN: RunId = RunId { app: AppId { number: 1, unix_seconds: 2 }, part: Part::Rank(3), attempt: 4 };
const NEEDS: Resources = Resources { cores: 1, memory: 2, gpus: 3 };
const CURSOR: Cursor = Cursor { run: RUN, stream: Stream::Stderr, offset: Some(5) };

pub fn request() -> Box<Request> {
    let executor = Program { command: vec!["job".into()], needs: NEEDS };
    Box::new(Request {
        options: Default::default(),
        token: 1,
        name: "name".into(),
        bundle: Some(Bundle { id: Id([7; 32]), file: Some(("job".into(), 0o755)) }),
        driver: Some(executor.clone()),
        executor,
        executors: 2,
        env: vec![("K".into(), "V".into())],
        selector: "pool=gpu".parse().unwrap(),
        pack: true,
        gang: false,
        retries: 3,
        supervise: true,
    })
}

fn chunks() -> Vec<Chunk> {
    vec![Chunk { run: RUN, stream: Stream::Stdout, offset: 1, bytes: vec![2], kept: (0, 3) }]
}

pub fn to_master() -> Vec<ToMaster> {
    let states = [
        RunState::Launching,
        RunState::Running,
        RunState::Exited,
        RunState::Failed("a".into()),
        RunState::Error("b".into()),
        RunState::Killed,
        RunState::Lost,
    ];
    let runs = states.map(|state| RunReport { id: RUN, state, port: Some(6) }).to_vec();
    let reports = [
        FromWorker::RegisterWorker {
            offer: Offer { instance: 1, cores: 2, memory: 3, gpus: vec!["0".into()] },
            runs: runs.clone(),
        },
        FromWorker::Heartbeat,
        FromWorker::StateChanged(runs[0].clone()),
        FromWorker::Unregister(runs),
        FromWorker::Logs { query: 1, chunks: chunks() },
        FromWorker::WorkDirCleanup(vec!["app".into()]),
    ];
    let asks = [
        Ask::Prepare(request()),
        Ask::Submit(request()),
        Ask::Apps,
        Ask::App { app: "1".into(), known: Some(2) },
        Ask::Kill("1".into()),
        Ask::Workers,
        Ask::Drain { selector: request().selector, drains: true },
        Ask::Logs(vec![CURSOR]),
    ];
    reports.map(ToMaster::Worker).into_iter().chain(asks.map(ToMaster::Command)).collect()
}

pub fn to_worker() -> Vec<ToWorker> {
    let (Request { name, bundle, executor: program, env, .. }, host) = (*request(), [10, 0, 0, 1].into());
    let gang = Some(Gang { local_rank: 1, local_world_size: 2, host, port: Some(3) });
    vec![
        ToWorker::RegisteredWorker { heartbeat_interval: 15.0 },
        ToWorker::RegisterWorkerFailed("why".into()),
        ToWorker::RequestWorkerState,
        ToWorker::Launch(
            Launch {
                id: RUN,
                name,
                bundle,
                program,
                env,
                gpus: vec!["0".into()],
                world_size: 4,
                driver_host: Some(host),
                gang,
            }
            .into(),
        ),
        ToWorker::Kill(RUN),
        ToWorker::Forget(RunId { part: Part::Driver, ..RUN }),
        ToWorker::ReadLogs { query: 1, cursors: vec![CURSOR], bytes_max: 2 },
        ToWorker::Clean(vec!["app".into()]),
        ToWorker::Unregistered,
    ]
}

pub fn answers() -> Vec<Answer> {
    let (name, address) = (
        "w1".parse::<strew_protocol::name::Name>().unwrap(),
        "10.0.0.1:1".parse::<std::net::SocketAddr>().unwrap(),
    );
    let run = Run {
        id: RUN,
        worker: name.clone(),
        address: address.ip(),
        gpus: Vec::new(),
        state: RunState::Lost,
        started: 1.0,
        ended: Some(2.0),
    };
    let app = AppInfo {
        id: RUN.app,
        revision: 1,
        name: "name".into(),
        state: AppState::Killed,
        remark: Some("why".into()),
        executors: 2,
        needs: NEEDS,
        driver: Some(("RUNNING".into(), NEEDS)),
        ended: None,
        seconds: 3.0,
        runs: vec![run],
    };
    let worker = WorkerInfo {
        name: name.clone(),
        address,
        state: WorkerState::Unknown,
        total: NEEDS,
        used: NEEDS,
        runs: 1,
    };
    vec![
        Answer::Refused("why".into()),
        Answer::NotYet,
        Answer::SendTo(vec![name]),
        Answer::App(app.clone().into()),
        Answer::Unchanged,
        Answer::Apps(vec![app]),
        Answer::Workers { is_recovering: true, workers: vec![worker] },
        Answer::Logs(chunks()),
    ]
}
