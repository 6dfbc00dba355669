//! What applications need, what they return, and torchrun's variables.

use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::json;

use super::{script, sorted, with_workers, worker_line, write_program};
use crate::{
    cluster::{Cluster, column, noise, skip, wait_until},
    web::gauge,
};

fn text(cluster: &Cluster, path: &str) -> String {
    fs::read_to_string(cluster.path(path)).unwrap_or_else(|error| panic!("{path}: {error}"))
}

#[test]
fn four_ranks_get_one_version_of_what_they_need_and_each_returns_its_files() {
    let cluster = with_workers(Cluster::empty(), 2);
    cluster.run("submit --needs team/env -- true").fails(1, "nothing has been sent to team/env");
    write_program(&cluster, "tool", "#!/bin/sh\necho old", 0o755);
    cluster.run("send job --dest team/env --to all").ok();
    write_program(&cluster, "tool", "#!/bin/sh\necho new $RANK", 0o755);
    cluster.run("send job --dest team/env --to w1").ok();
    cluster.file("large", 5 << 20);
    let program = "cd $STREW_APP_OUTPUT; mkdir -p deep/empty; test $STREW_APP_NEEDS = $STREW_NEEDS_TEAM_ENV || exit 9
        $STREW_NEEDS_TEAM_ENV/tool > deep/said; chmod 4750 deep/said; if [ $RANK = 3 ]; then cp $TOP/large .; fi";
    let line = script(&cluster, program, "--executors 4 --needs team/env --collect out --json");
    let app = cluster.run(&line).ok().json();
    assert_eq!(column(&app["results"], "files"), json!([1, 1, 1, 2]));
    assert_eq!(column(&app["processes"], "worker"), json!(["w1", "w1", "w2", "w2"]));
    for rank in 0..4 {
        assert_eq!(text(&cluster, &format!("out/rank-{rank}/deep/said")), format!("new {rank}\n"));
        assert!(cluster.path(format!("out/rank-{rank}/deep/empty")).is_dir());
    }
    assert_eq!(cluster.read("out/rank-3/large"), Some(noise("large", 5 << 20)));
    assert_eq!(
        fs::metadata(cluster.path("out/rank-0/deep/said")).unwrap().permissions().mode() & 0o7700,
        0o700
    );
    assert!(text(&cluster, "w2/out/team/env/tool").ends_with("old"));
    cluster.run(&line).fails(2, "never overwritten");
    assert_eq!(
        cluster.json("history --last 1")[0]["remark"],
        "accepted, with 4 executors, and team/env version 2"
    );
}

#[test]
fn neither_a_canary_nor_an_edit_decides_what_a_job_gets() {
    let cluster = with_workers(Cluster::empty(), 3);
    for (word, nodes) in [("stable", "all"), ("canary", "w3")] {
        write_program(&cluster, "word", word, 0o644);
        cluster.run(&format!("send job --dest env --to {nodes}")).ok();
    }
    fs::write(cluster.path("w1/out/env/word"), "edited").unwrap();
    let ended = cluster.run(&script(&cluster, "cat $STREW_NEEDS_ENV/word", "--executors 3 --needs env")).ok();
    assert_eq!(sorted(&ended.stdout), ["[0] stable", "[1] stable", "[2] stable"]);
}

#[test]
fn a_gang_waits_until_its_last_node_has_what_it_needs_also_over_a_restart() {
    let mut cluster = with_workers(Cluster::empty(), 2);
    cluster.file("env", 8 << 20);
    cluster.run("send env --to w1").ok();
    cluster.run("limit w2 --max-download 50KB/s").ok();
    let submit = cluster.spawn(&script(
        &cluster,
        "test -e $TOP/lifted",
        "--gang --executors 2 --needs env --retries 0",
    ));
    let series = r#"strew_block_bytes_total{direction="received",zone="same"}"#;
    wait_until("w2 is well into it", || gauge(&cluster, "w2", series) > 100_000.0);
    cluster.kill("tracker");
    cluster.start_leader("master", "tracker", &cluster.address.clone(), "");
    cluster.run("workers --wait 2").ok();
    cluster.file("lifted", 0);
    cluster.run("limit w2 --max-download none").ok();
    submit.wait().ok();
}

#[test]
fn a_rank_that_fails_returns_its_files_and_what_has_changed_since_is_refused() {
    let mut cluster = with_workers(Cluster::empty(), 1);
    let program =
        "cd $STREW_APP_OUTPUT; echo $STREW_APP_ATTEMPT > note; ln -s $TOP/keys link; mkfifo pipe; exit 7";
    let ended =
        cluster.run(&script(&cluster, program, "--retries 1 --collect out --json")).fails(1, "code 7");
    assert!(ended.stderr.contains("2 left on its worker"), "{ended:?}");
    assert_eq!(text(&cluster, "out/rank-0/note"), "2\n");
    assert_eq!(fs::read_dir(cluster.path("out/rank-0")).unwrap().count(), 1);

    let id = ended.json()["id"].as_str().unwrap().to_owned();
    fs::write(cluster.path(format!("w1/data/work/{id}/rank-0.2/output/note")), "3\n").unwrap();
    cluster.run("collect 1 again").fails(1, "has changed since it was first read");
    assert_eq!(fs::read_dir(cluster.path("again")).unwrap().count(), 1);
    assert!(cluster.run("collect 1 out").ok().stdout.contains("1 more were there already"));

    let waiter = "echo begun > $STREW_APP_OUTPUT/note; touch $TOP/begun; sleep 9999";
    let submit = cluster.spawn(&script(&cluster, waiter, "--collect killed"));
    wait_until("it runs", || cluster.path("begun").exists());
    submit.signal(rustix::process::Signal::INT);
    submit.wait().fails(1, "KILLED");
    assert_eq!(text(&cluster, "killed/rank-0/note"), "begun\n");
    assert_eq!(column(&cluster.json("history"), "command"), json!(["submit", "submit", "kill"]));
    cluster.run("collect 2 out").fails(2, "never overwritten");

    cluster.stop("w1");
    cluster.run("collect 2 late").fails(1, "its worker is down");
    cluster.run("forget w1").ok();
    assert_eq!(cluster.json("workers"), json!([]));
}

#[test]
fn a_program_of_another_user_cannot_return_the_workers_key() {
    if !rustix::process::geteuid().is_root() {
        return skip("root");
    }
    let mut cluster = with_workers(Cluster::empty(), 0);
    cluster.start_node("w1", &(worker_line("w1") + " --run-as nobody"));
    let id = cluster.run("submit --detach -- touch ../rank-0.1/output/own").ok().stdout;
    cluster.run("logs 1 --follow").ok();
    // Where links are not protected, the program can make this itself.
    let link = cluster.path(format!("w1/data/work/{}/rank-0.1/output/key", id.trim()));
    fs::hard_link(cluster.path("keys/peer.pem"), link).unwrap();
    cluster.run("collect 1 out").fails(3, "it belongs to another user");
    assert!(cluster.path("out/rank-0/own").exists() && !cluster.path("out/rank-0/key").exists());
}

#[test]
fn with_torchrun_the_local_rank_names_a_ranks_own_gpu() {
    let mut cluster = with_workers(Cluster::empty(), 0);
    for name in ["w1", "w2"] {
        cluster.start_node(name, &(worker_line(name).replace("-c 2", "-c 4") + " --gpus a,b,c,d"));
    }
    cluster.run("workers --wait 2").ok();
    let program = "echo $GROUP_RANK/$GROUP_WORLD_SIZE $LOCAL_RANK $CUDA_VISIBLE_DEVICES $OMP_NUM_THREADS";
    let run = |flags: &str| cluster.run(&script(&cluster, program, flags)).ok();
    let ended = run("--torchrun --executors 4 --executor-gpus 2 --executor-cores 2");
    assert_eq!(
        sorted(&ended.stdout),
        ["[0] 0/2 0 a,c,b,d 2", "[1] 0/2 1 a,c,b,d 2", "[2] 1/2 0 a,c,b,d 2", "[3] 1/2 1 a,c,b,d 2"]
    );
    assert!(!ended.stderr.contains("--torchrun"));
    let ended = run("--gang --executors 2 --executor-gpus 1 --except w2 --env OMP_NUM_THREADS=7");
    assert_eq!(sorted(&ended.stdout), ["[0] / 0 a 7", "[1] / 1 b 7"]);
    assert!(ended.stderr.contains("--torchrun"));
}
