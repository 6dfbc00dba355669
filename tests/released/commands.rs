//! The commands of one version against the daemons of the other.

use std::fs;

use serde_json::json;

use super::{BOTH_WAYS, has, make_tree};
use crate::{
    cluster::{Cluster, column, has_released, snapshot, wait_until},
    deploy::{script, with_workers},
};

#[test]
fn content_is_sent_fetched_and_managed() {
    if !has_released() {
        return;
    }
    for (commands, daemons) in BOTH_WAYS {
        let mut cluster = Cluster::of(daemons, 2);
        cluster.build = commands;
        assert_eq!(column(&cluster.json("peers"), "state"), json!(["ALIVE", "ALIVE"]));
        let watchers =
            ["watch app --count 2 --data-dir n1/data", "watch app --count 2"].map(|line| cluster.spawn(line));
        for (count, tree, flags) in [(1, "v1", "--to all --together"), (2, "v2", "--to n1")] {
            make_tree(&cluster, tree);
            assert_eq!(cluster.json(&format!("send {tree} --dest app {flags}"))["version"], count);
            for watcher in &watchers {
                wait_until("it has printed", || watcher.output().matches('\n').count() == count);
            }
        }
        let [on_node, alone] = watchers.map(|watcher| watcher.wait().ok().stdout);
        let notes = on_node.lines().map(|path| fs::read_to_string(format!("{path}/note")).unwrap());
        assert_eq!(Vec::from_iter(notes), ["v1", "v2"]);
        assert_eq!(alone.lines().count(), 2);
        assert_eq!(column(&cluster.json("ls app"), "current"), json!([["n2"], ["n1"]]));

        let id = cluster.json("ls app")[1]["id"].as_str().unwrap().to_owned();
        assert!(cluster.run_on("n2", "get app own").ok().stdout.contains("this node's daemon"));
        cluster.run_on("n2", &format!("get {id} cached")).ok();
        assert!(cluster.run("get app alone").ok().stdout.contains("a temporary peer"));
        for (copy, source) in [("own", "v1"), ("cached", "v2"), ("alone", "v2")] {
            assert_eq!(snapshot(&cluster.path(copy)), snapshot(&cluster.path(source)), "{copy}");
        }

        cluster.run("switch app 1 --to all").ok();
        fs::write(cluster.path("n1/out/app/note"), "edited").unwrap();
        cluster.run("verify app").fails(3, "n1");
        cluster.run("verify app --repair").ok();
        assert!(has(&cluster, "n1", "app", "v1"));

        let checks = cluster.json("doctor")["checks"].clone();
        let udp = checks.as_array().unwrap().iter().find(|found| found["check"] == "udp").unwrap();
        assert_eq!(udp["result"], "ok", "{checks}");

        cluster.file("slow", 8 << 20);
        let send = cluster.spawn("send slow --to all --max-rate 100KB/s");
        wait_until("the send is shown", || cluster.run("status").ok().stdout.contains("slow"));
        drop(send);

        cluster.run("send v1 --to nobody").fails(1, "nobody");
        cluster.stop("n2");
        cluster.run("send v2 --dest app --to all").fails(3, "n2: the node is down");
        cluster.run("rm app --to n1").ok();
        assert!(!cluster.path("n1/out/app").exists());
    }
}

#[test]
fn programs_are_submitted_followed_and_killed() {
    if !has_released() {
        return;
    }
    for (commands, daemons) in BOTH_WAYS {
        let mut cluster = with_workers(Cluster::empty_of(daemons), 2);
        cluster.build = commands;
        let ended =
            cluster.run(&script(&cluster, "echo out $RANK; echo err >&2", "--executors 2 --gang")).ok();
        assert!(ended.stdout.contains("[1] out 1\n") && ended.stderr.contains("[0] err\n"), "{ended:?}");
        assert_eq!(cluster.run("logs 1 --rank 0").ok().stdout, "out 0\n");
        // A full disk leaves an empty segment where the output that it has dropped ends.
        let app = cluster.path("w1/data/work").join(cluster.json("apps")[0]["id"].as_str().unwrap());
        fs::write(app.join("rank-0.1/stdout.106"), "").unwrap();
        assert!(cluster.run("logs 1").stderr.contains("warning: 100 B of the stdout of rank 0"));
        fs::remove_dir_all(app).unwrap();
        assert_eq!(cluster.run("logs 1 --rank 0").ok().stdout, "");
        cluster.run("submit -- nothing").fails(1, "No such file");

        cluster.run(&script(&cluster, "echo ready; exec sleep 9999", "--detach")).ok();
        let logs = cluster.spawn("logs 3 --follow");
        wait_until("it runs", || logs.output() == "[0] ready\n");
        assert_eq!(cluster.json("kill 3")["state"], "KILLED");
        logs.wait().ok();
        assert_eq!(column(&cluster.json("apps"), "state"), json!(["FINISHED", "FAILED", "KILLED"]));
        assert_eq!(cluster.json("drain w1")[0]["state"], "DECOMMISSIONED");
    }
}

/// The stand-in for ssh runs the host's shell on this machine. tests/ssh.rs has real servers.
#[test]
fn a_host_that_has_the_other_version_installed_gets_the_content_over_ssh() {
    if !has_released() {
        return;
    }
    for (sender, installed) in BOTH_WAYS {
        let cluster = Cluster::empty_of(sender);
        make_tree(&cluster, "tree");
        fs::create_dir(cluster.path("bin")).unwrap();
        std::os::unix::fs::symlink(installed.binary(), cluster.path("bin/strew")).unwrap();
        fs::write(cluster.path("ssh"), "exec sh").unwrap();
        let mut command = cluster.command("send tree --ssh host --advertise 127.0.0.1");
        command.args(["--ssh-command", "sh ./ssh", "--dest"]).arg(cluster.path("copy"));
        command.env("PATH", format!("{}:/usr/bin:/bin", cluster.path("bin").display()));
        cluster.start(command.env("HOME", cluster.path("")).env_remove("STREW_KEY")).wait().ok();
        assert_eq!(snapshot(&cluster.path("copy")), snapshot(&cluster.path("tree")));
    }
}
