//! A program's output is printed or reported as missing, and output that nobody reads holds nothing up.

use std::{
    fs::{self, File},
    io::{self, PipeReader, Read, Write},
    process::{Command, Stdio},
};

use rustix::{
    fs::{OFlags, fcntl_setfl},
    process::Signal,
};
use serde_json::json;

use super::{script, with_workers, worker_line};
use crate::{
    browser::client,
    cluster::{Cluster, column, skip, wait_until},
};

const UNTIL_GO: &str = "until [ -e $TOP/go ]; do sleep 0.05; done";

/// A master, and the worker `w1` with these flags.
fn with_worker(flags: &str) -> Cluster {
    let mut cluster = with_workers(Cluster::empty(), 0);
    cluster.start_node("w1", &format!("{} {flags}", worker_line("w1").replace("-c 2", "-c 8")));
    cluster.run("workers --wait 1").ok();
    cluster
}

/// A pipe that takes no more until it is read.
pub fn full_pipe() -> (PipeReader, Option<Stdio>) {
    let (reader, mut writer) = io::pipe().unwrap();
    writer.write_all(&vec![b'\n'; rustix::pipe::fcntl_getpipe_size(&writer).unwrap()]).unwrap();
    (reader, Some(writer.into()))
}

fn numbers(prefix: &str, last: u32) -> String {
    (1..=last).map(|number| format!("{prefix}{number}\n")).collect()
}

#[test]
fn output_that_a_full_work_disk_drops_is_reported() {
    let mut cluster = with_workers(Cluster::empty(), 0);
    fs::create_dir(cluster.path("work")).unwrap();
    let mount = "mount -t tmpfs -o size=256k,nr_inodes=60 none work";
    let probe =
        Command::new("unshare").args(["-rm", "sh", "-c", mount]).current_dir(cluster.path("")).output();
    if !probe.is_ok_and(|probe| probe.status.success()) {
        return skip("mounts in a user namespace");
    }
    let line = format!("{mount} && exec \"$0\" {} --work-dir work", worker_line("w1"));
    cluster.start_peer_through("w1", Command::new("unshare").args(["-rm", "sh", "-c", &line]));
    cluster.run("workers --wait 1").ok();
    let lost = "of the stdout of rank 0 on w1 are lost, as its work disk is full";
    let fill = "echo first; until [ -s ../rank-0.1/stdout ]; do sleep 0.05; done; cat /dev/zero >filler";

    // The log goes on when there is room again. What was still in the pipe by then is kept too.
    let text = format!("{fill}; seq 200000; seq 200000 >&2; rm filler; echo last; echo last >&2");
    let ended = cluster.run(&script(&cluster, &text, "")).fails(0, lost);
    assert!(
        ended.stderr.contains("stderr of rank 0 on w1 are lost") && !ended.stderr.contains("no longer kept")
    );
    assert!(ended.stdout.starts_with("[0] first\n") && ended.stdout.ends_with("[0] last\n"));
    let log = &cluster.run("logs 1 --json").fails(3, lost).json()[0];
    let kept = log["text"].as_str().unwrap().len();
    assert_eq!(log["lost_bytes"], "first\nlast\n".len() + numbers("", 200_000).len() - kept);
    assert!(cluster.daemon("w1").await_log("dropping stdout of rank 0").contains("No space left"));

    // Without an inode left, the disk cannot even record where the output has ended.
    let text = format!("{fill}; while touch $((count += 1)); do :; done; seq 200000");
    cluster.run(&script(&cluster, &text, "")).fails(0, lost);
    let log = &cluster.run("logs 2 --json").fails(3, lost).json()[0];
    let kept = log["text"].as_str().unwrap().len();
    assert_eq!(log["lost_bytes"], "first\n".len() + numbers("", 200_000).len() - kept);
    let app = cluster.json("apps")[1]["id"].as_str().unwrap().to_owned();
    for daemon in ["tracker", "w1"] {
        let url = format!("{}logs/{app}/rank-0.1/stdout", cluster.daemon(daemon).await_log("web UI at "));
        let page = client().get(url).send().unwrap().text().unwrap();
        assert!(page.contains("Output is missing here") && page.contains("first\n"), "{page}");
    }
}

#[test]
fn a_line_that_rolling_has_cut_is_not_joined_to_another() {
    let cluster = with_worker("--max-log-size 4K");
    let text = format!("printf 'whole\\ncut'; {UNTIL_GO}; seq 100000; touch $TOP/written");
    let submit = cluster.spawn(&script(&cluster, &text, ""));
    wait_until("it has read the start", || submit.output() == "[0] whole\n");
    submit.signal(Signal::STOP);
    cluster.file("go", 0);
    wait_until("the program has written all", || cluster.path("written").exists());
    submit.signal(Signal::CONT);
    let ended = submit.wait().fails(0, "no longer kept; see the worker's --max-log-size");
    assert!(ended.stdout.starts_with("[0] whole\n[0] cut\n") && ended.stdout.ends_with("\n[0] 100000\n"));
    assert!(ended.stderr.contains("some of the output is missing"));
}

#[test]
fn output_on_a_lost_worker_or_of_forgotten_attempts_is_reported() {
    let mut cluster = with_worker("");
    cluster.run(&script(&cluster, "echo attempt $STREW_APP_ATTEMPT; exec sleep 9999", "--detach")).ok();
    for attempt in 1..=10 {
        if attempt > 1 {
            cluster.stop("w1");
            cluster.start_node("w1", &worker_line("w1"));
        }
        wait_until("it runs", || cluster.run("logs 1").stdout.ends_with(&format!("attempt {attempt}\n")));
    }
    let logs = cluster.run("logs 1").fails(0, "output of rank 0 before attempt 2 is left out");
    assert!(logs.stdout.starts_with("[0] attempt 2\n"));
    cluster.kill("w1");
    cluster.run("logs 1").fails(3, "the output of rank 0 is on w1, which is out of reach");
}

#[test]
fn a_stdout_that_fails_is_an_error_and_one_that_is_closed_is_not() {
    let cluster = with_worker("");
    let run = |line: &str, out: Stdio| cluster.start_with(&mut cluster.command(line), Some(out), None).wait();
    let full = || File::options().write(true).open("/dev/full").unwrap().into();
    let closed = || io::pipe().unwrap().1.into();
    for line in ["submit -- seq 9", "submit --json -- seq 9", "logs 1", "logs 1 --follow", "logs 1 --json"] {
        run(line, full()).fails(1, "cannot write to stdout: No space left");
    }
    run("submit -- seq 9", closed()).fails(0, "stdout has been closed; `strew logs app-");
    assert_eq!(run("logs 1", closed()).ok().stderr, "");
    assert_eq!(column(&cluster.json("apps"), "state"), json!(["FINISHED", "FINISHED", "FINISHED"]));
}

#[test]
fn a_stdout_that_does_not_block_gets_all_of_the_output() {
    let cluster = with_worker("");
    let (mut reader, writer) = io::pipe().unwrap();
    fcntl_setfl(&writer, OFlags::NONBLOCK).unwrap();
    let submit = cluster.start_with(&mut cluster.command("submit -- seq 100000"), Some(writer.into()), None);
    wait_until("it has ended", || cluster.json("apps")[0]["state"] == "FINISHED");
    let mut text = String::new();
    reader.read_to_string(&mut text).unwrap();
    submit.wait().ok();
    assert!(text == numbers("[0] ", 100_000), "only {} lines", text.lines().count());
}

#[test]
fn a_timeout_or_a_signal_ends_submit_and_logs_while_their_output_is_unread() {
    let cluster = with_worker("");
    let start = |line: &str, stream: &str| {
        let mut command = cluster.command(line);
        if line.starts_with("submit") {
            command.args(["--", "sh", "-c", "seq 100000; seq 100000 >&2; exec sleep 9999"]);
        }
        let (reader, pipe) = full_pipe();
        let process = match stream {
            "stdout" => cluster.start_with(&mut command, pipe, None),
            _ => cluster.start_with(&mut command, None, pipe),
        };
        (process, reader)
    };
    let await_printed = |app: usize| {
        let is_all = || cluster.run(&format!("logs {app}")).stderr.ends_with("[0] 100000\n");
        wait_until("the program has printed", is_all);
    };
    let mut signalled = Vec::new();
    let mut timed = Vec::new();
    for (app, stream) in [(1, "stdout"), (2, "stderr")] {
        signalled.push(start("submit", stream));
        await_printed(app);
        timed.push(start(&format!("logs {app} --follow --timeout 3s"), stream));
    }
    let (logs, _unread) = start("logs 1 --follow", "stdout");
    for stream in ["stdout", "stderr"] {
        timed.push(start("submit --timeout 8s", stream));
    }
    let codes: Vec<_> = timed.into_iter().map(|(process, _unread)| process.wait().code).collect();
    assert_eq!(codes, [Some(1); 4]);
    assert_eq!(column(&cluster.json("apps"), "state"), json!(["RUNNING", "RUNNING", "KILLED", "KILLED"]));

    logs.signal(Signal::INT);
    for (process, _) in &signalled {
        process.signal(Signal::INT);
    }
    logs.wait().fails(1, "interrupted");
    let ended: Vec<_> = signalled.into_iter().map(|(process, _unread)| process.wait()).collect();
    assert_eq!([ended[0].code, ended[1].code], [Some(1); 2]);
    assert!(ended[0].stderr.contains("the output is not being read"), "{:?}", ended[0]);
    assert_eq!(column(&cluster.json("apps"), "state"), json!(vec!["KILLED"; 4]));
}

#[test]
fn output_goes_on_after_its_log_has_been_deleted() {
    let cluster = with_worker("");
    let submit = cluster.spawn(&script(&cluster, &format!("echo one; {UNTIL_GO}; echo two"), ""));
    wait_until("it has begun", || submit.output() == "[0] one\n");
    let app = cluster.json("apps")[0]["id"].as_str().unwrap().to_owned();
    let folder = cluster.path("w1/data/work").join(app).join("rank-0.1");
    fs::remove_file(folder.join("stdout.0")).unwrap();
    cluster.file("go", 0);
    assert_eq!(submit.wait().ok().stdout, "[0] one\n[0] two\n");
    fs::remove_file(folder.join("stdout.4")).unwrap();
    cluster.run("logs 1").fails(3, "has no log");
}
