//! Tables and seeded fault runs for the master and the worker together.

mod journal;
mod world;

use rand::{RngExt, SeedableRng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;
use strew_protocol::keys::Role;

use self::world::{TIMEOUT, World, program, request, settings};
use crate::{
    app::{AppId, AppState, Part, Request, Resources, RunId, RunState},
    master::placement::deal,
    messages::{Answer, Ask, Cursor, Stream},
    runner::{log_writer::LogWriter, logs::Logs, machine},
    worker::{Action, Worker},
};

fn failed() -> RunState {
    RunState::Failed("it exited with code 1".into())
}

/// The seconds until the next process starts.
fn await_start(world: &mut World) -> f64 {
    let since = world.now;
    while world.running().is_empty() {
        world.tick();
        assert!(world.now < since + 100.0);
    }
    (world.now - since).floor()
}

#[test]
fn executors_are_spread_or_packed() {
    let cores = |cores| Resources { cores, ..Resources::default() };
    for (free, count, pack, wanted) in [
        ([8, 4, 2], 4, false, [2, 1, 1]),
        ([8, 4, 2], 4, true, [4, 0, 0]),
        ([2, 4, 8], 2, false, [0, 1, 1]),
        ([2, 4, 8], 5, true, [0, 1, 4]),
        ([8, 4, 1], 99, false, [4, 2, 0]),
    ] {
        assert_eq!(deal(&free.map(cores), cores(2), count, pack), wanted);
    }
}

#[test]
fn a_worker_offers_all_but_one_gibibyte() {
    assert_eq!([Some(8 << 30), Some(1 << 30), None].map(machine::offered), [7 << 30, 1 << 29, 1 << 30]);
}

#[test]
fn what_could_never_fit_is_refused_and_what_does_not_fit_now_blocks_nobody() {
    let mut world = World::new(&[2, 2]);
    for (request, cause) in [
        (request(1, 3), "no worker could ever fit 3 cores"),
        (Request { gang: true, ..request(5, 1) }, "room for 4"),
        (Request { gang: true, driver: Some(program(1)), ..request(2, 2) }, "beside the driver"),
        (Request { selector: "w7".parse().unwrap(), ..request(1, 1) }, "no worker is named w7"),
    ] {
        assert!(matches!(world.submit(request), Answer::Refused(why) if why.contains(cause)), "{cause}");
    }
    for request in [request(1, 1), Request { gang: true, ..request(4, 1) }, request(2, 1)] {
        world.submit(request);
    }
    world.pass(2.0);
    assert_eq!(world.running().iter().map(|id| id.app.number).collect::<Vec<_>>(), [1, 3, 3]);
    assert_eq!(world.app(2).remark.unwrap(), "waiting for room for 3 more of 4 executors (1 core each)");
    world.restart_master();
    world.heal();
    world.pass(2.0);
    assert_eq!((world.app(2).state, world.running().len()), (AppState::Waiting, 3));
}

#[test]
fn only_an_admin_changes_anything_or_reads_logs() {
    let mut world = World::new(&[1]);
    let drain = Ask::Drain { selector: Default::default(), drains: true };
    for ask in [
        Ask::Prepare(request(1, 1).into()),
        Ask::Submit(request(1, 1).into()),
        Ask::Kill("1".into()),
        drain,
        Ask::Logs(Vec::new()),
    ] {
        for role in [Role::Peer, Role::Tracker] {
            assert!(
                matches!(world.ask_as(role, ask.clone()), Answer::Refused(why) if why.contains("role may not"))
            );
        }
    }
}

#[test]
fn a_failed_rank_backs_off_and_then_fails_its_application() {
    let mut world = World::new(&[1]);
    world.submit(request(1, 1));
    let fail = |_| {
        let delay = await_start(&mut world);
        world.pass(30.0);
        world.end(world.running()[0], failed());
        delay
    };
    assert_eq!([0; 4].map(fail), [0.0, 1.0, 2.0, 4.0]);
    world.pass(1.0);
    assert_eq!(world.app(1).remark.unwrap(), "rank 0 on w0, attempt 4: it exited with code 1");
}

#[test]
fn a_supervised_driver_waits_ever_longer_until_it_has_a_good_run() {
    let mut world = World::new(&[2]);
    world.submit(Request { driver: Some(program(1)), supervise: true, ..request(1, 1) });
    let fail = |run_for| {
        let delay = await_start(&mut world);
        world.pass(run_for);
        assert_eq!(world.running().len(), 2);
        world.end(world.running()[0], failed());
        world.pass(0.75);
        delay
    };
    let delays = [2.0, 2.0, 2.0, 2.0, 2.0, 2.0, 2.0, 9.0, 2.0].map(fail);
    assert_eq!(delays[1..], [1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 60.0, 1.0]);
    assert_eq!(world.app(1).driver.unwrap().0, "RELAUNCHING");
    await_start(&mut world);
    world.pass(2.0);
    world.end(world.running()[0], RunState::Exited);
    world.pass(2.0);
    assert_eq!((world.app(1).state, world.running()), (AppState::Finished, Vec::new()));
}

#[test]
fn a_gang_shares_a_port_and_restarts_as_one_and_no_gpu_is_booked_twice() {
    let mut world = World::new(&[2, 2]);
    let mut gang = Request { gang: true, ..request(3, 1) };
    gang.executor.needs.gpus = 1;
    world.submit(gang);
    world.pass(2.0);
    world.end(world.running()[0], RunState::Exited);
    world.end(world.running()[1], failed());
    world.pass(4.0);
    let launches: Vec<_> = world.hosts.iter().flat_map(|host| host.processes.values()).collect();
    let seen = launches.iter().map(|launch| {
        let gang = launch.gang.unwrap();
        (launch.id.attempt, gang.local_rank, gang.local_world_size, gang.port, launch.gpus.concat())
    });
    let wanted = [
        (2, 0, 2, None, "0".into()),
        (2, 1, 2, Some(20_002), "1".into()),
        (2, 0, 1, Some(20_002), "0".into()),
    ];
    assert_eq!(seen.collect::<Vec<_>>(), wanted);
}

#[test]
fn a_job_that_kills_machines_does_not_walk_the_fleet() {
    let mut world = World::new(&[1; 6]);
    world.submit(request(1, 1));
    for host in 0..4 {
        await_start(&mut world);
        world.pass(1.0);
        world.kill_worker(host);
    }
    world.pass(2.0 * TIMEOUT);
    assert_eq!((world.app(1).state, world.running()), (AppState::Failed, Vec::new()));
}

#[test]
fn a_drained_worker_gets_nothing_new_and_only_two_hundred_are_kept() {
    let mut world = World::new(&[4, 1]);
    world.ask(Ask::Drain { selector: "w0".parse().unwrap(), drains: true });
    for _ in 0..210 {
        world.submit(request(1, 1));
        await_start(&mut world);
        assert!(world.hosts[0].processes.is_empty());
        world.end(world.running()[0], RunState::Exited);
    }
    world.pass(1.0);
    assert!(
        matches!(world.ask(Ask::Apps), Answer::Apps(apps) if apps.len() == 200 && apps[0].id.number == 11)
    );
    assert_eq!(world.records(), 2 * 200 + 3);
}

#[test]
fn a_worker_gives_up_only_if_it_has_never_registered() {
    let mut worker = Worker::new(crate::worker::Settings { register_attempts: 3, ..settings(1, 0) }, 0.0);
    let exits_at = (0..).find(|&now| matches!(worker.step(now.into())[..], [Action::Exit(Err(_))]));
    assert_eq!(exits_at, Some(60));
}

#[test]
fn after_any_faults_the_master_knows_what_runs_and_all_of_it_ends() {
    let mut finished = 0;
    for seed in 0..150 {
        let (mut world, mut dice) = (World::new(&[4, 2, 2]), ChaCha8Rng::seed_from_u64(seed));
        for _ in 0..400 {
            let (host, run) = (dice.random_range(0..3), world.running().choose(&mut dice).copied());
            match (dice.random_range(0..100), run) {
                (0..3, _) => {
                    let (gang, driver) =
                        (dice.random(), dice.random_bool(0.3).then(|| program(1)).filter(|_| seed % 2 == 0));
                    world.submit(Request {
                        gang,
                        driver,
                        supervise: true,
                        ..request(dice.random_range(1..5), 1)
                    });
                }
                (3..6, _) => world.cut(host),
                (6, _) => world.kill_worker(host),
                (7, _) => world.restart_master(),
                (8..14, _) => world.heal(),
                (14, _) => world.pass(TIMEOUT + 1.0),
                (15, Some(run)) => drop(world.ask(Ask::Kill(run.app.to_string()))),
                (16..18, Some(run)) => world.end(run, failed()),
                (18..28, Some(run)) => world.end(run, RunState::Exited),
                _ => world.tick(),
            }
        }
        world.heal();
        world.pass(100.0);
        for round in 0.. {
            let Answer::Apps(apps) = world.ask(Ask::Apps) else { panic!() };
            let known: Vec<_> = apps.iter().flat_map(|app| &app.runs).map(|run| run.id).collect();
            assert_eq!(known, world.running(), "seed {seed}");
            if apps.iter().all(|app| app.is_over()) {
                finished += apps.iter().filter(|app| app.state == AppState::Finished).count();
                break;
            }
            assert!(round < 50, "seed {seed}: {apps:#?}");
            known.into_iter().for_each(|run| world.end(run, RunState::Exited));
            world.pass(3.0);
        }
        assert!(world.hosts.iter().all(|host| host.worker.apps().next().is_none()), "seed {seed}");
    }
    assert!(finished > 500, "{finished}");
}

#[test]
fn a_log_is_rolled_and_keeps_its_offsets() {
    let (work, run) = (
        tempfile::tempdir().unwrap(),
        RunId { app: AppId { number: 1, unix_seconds: 0 }, part: Part::Rank(0), attempt: 1 },
    );
    let logs = Logs::new(work.path());
    let folder = logs.folder_of(run);
    let bytes = Vec::from_iter(0..=254_u8);
    std::fs::create_dir_all(&folder).unwrap();
    LogWriter::new(&folder, Stream::Stdout, 100).write(&bytes).unwrap();
    assert_eq!(std::fs::read(folder.join("stdout")).unwrap(), bytes[250..]);
    for (offset, most, wanted) in
        [(Some(0), 999, 175..255), (Some(190), 40, 190..230), (None, 10, 245..255), (Some(999), 9, 255..255)]
    {
        let chunk = logs.read(&Cursor { run, stream: Stream::Stdout, offset }, most).unwrap();
        assert_eq!(
            (chunk.offset as usize, &chunk.bytes[..], chunk.kept),
            (wanted.start, &bytes[wanted], (175, 255))
        );
    }
}

#[test]
fn a_read_skips_a_gap_and_never_spans_one() {
    let work = tempfile::tempdir().unwrap();
    let run = RunId { app: AppId { number: 1, unix_seconds: 0 }, part: Part::Rank(0), attempt: 1 };
    let logs = Logs::new(work.path());
    let folder = logs.folder_of(run);
    let read = |offset| {
        let chunk = logs.read(&Cursor { run, stream: Stream::Stdout, offset }, 99).unwrap();
        (chunk.offset, String::from_utf8(chunk.bytes).unwrap(), chunk.kept)
    };
    assert_eq!(read(Some(0)).2, crate::messages::NO_LOG);
    std::fs::create_dir_all(&folder).unwrap();
    // The second segment finds its disk full.
    std::os::unix::fs::symlink("/dev/full", folder.join("stdout.4")).unwrap();
    let mut writer = LogWriter::new(&folder, Stream::Stdout, 16);
    writer.write(b"abcdef").unwrap_err();
    std::fs::remove_file(folder.join("stdout.6")).unwrap();
    logs.add_gap(run, Stream::Stdout, 6);
    assert_eq!(read(Some(4)), (6, String::new(), (0, 6)));

    std::fs::write(folder.join("stdout.6"), "gh").unwrap();
    assert_eq!(read(Some(0)), (0, "abcd".into(), (0, 8)));
    for offset in [Some(4), None] {
        assert_eq!(read(offset), (6, "gh".into(), (0, 8)));
    }
}
