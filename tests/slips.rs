//! A command that was typed or repeated by mistake destroys nothing.

use std::fs;

use serde_json::json;

use crate::cluster::{Cluster, column, wait_until};

#[test]
fn a_file_goes_into_a_folder_and_never_takes_its_place() {
    let cluster = Cluster::new(1);
    let part = cluster.file("data/part", 100);
    let note = cluster.file("note.txt", 10);
    cluster.run("send data --dest data/ --to all").ok();
    for dest in ["data/", "data/."] {
        cluster
            .run(&format!("send note.txt --dest {dest} --to all --force"))
            .fails(1, "nests with dest data");
    }
    cluster.run("send - --dest data/ --to all").fails(2, "add a name to data/");
    assert!(cluster.holds("n1", "data/part", &part));

    assert_eq!(cluster.json("send note.txt --dest notes/ --to all")["dest"], "notes/note.txt");
    let keys = strew::Config::default().tracker(&cluster.address).key(cluster.path("keys/admin.pem"));
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let client = strew::Client::connect(keys).await.unwrap();
        client.send(cluster.path("data/part"), "notes/", "all").await.unwrap();
    });
    assert!(cluster.holds("n1", "notes/note.txt", &note) && cluster.holds("n1", "notes/part", &part));
}

#[test]
fn repeats_never_push_out_the_last_good_version() {
    let cluster = Cluster::new(1);
    let good = cluster.file("good", 100);
    cluster.file("bad", 200);
    for source in ["good", "good", "bad", "bad", "bad", "bad"] {
        cluster.run(&format!("send {source} --dest model --to all")).ok();
    }
    // Of the repeats, only the one that a program may still be reading stays.
    let kept = json!([[], ["n1"], [], [], ["n1"], []]);
    wait_until("the other repeats are gone", || column(&cluster.json("ls model"), "kept") == kept);
    assert_eq!(cluster.json("switch model 1 --to all")["targets"][0]["version"], 2);
    assert!(cluster.holds("n1", "model", &good));
}

#[test]
fn the_last_good_version_stays_on_record_through_any_number_of_repeats() {
    let cluster = Cluster::new(1);
    let good = cluster.file("good", 1);
    cluster.file("bad", 2);
    cluster.run("send good --dest model --to all").ok();
    (0..101).for_each(|_| drop(cluster.run("send bad --dest model --to all").ok()));
    assert_eq!(cluster.json("ls model").as_array().unwrap().len(), 101);
    cluster.run("switch model 1 --to all").ok();
    assert!(cluster.holds("n1", "model", &good));
}

#[test]
fn an_empty_folder_gets_a_warning_and_pushes_out_nothing() {
    let cluster = Cluster::new(1);
    let weights = cluster.file("model/weights", 100);
    fs::create_dir(cluster.path("share")).unwrap();
    assert!(!cluster.run("send model --to all --keep 1").ok().stderr.contains("warning"));
    for _ in 0..3 {
        let sent = cluster.run("send share --dest model --to all").ok();
        assert!(sent.stderr.contains("warning: share is empty"), "{sent:?}");
    }
    cluster.run("switch model 1 --to all").ok();
    assert!(cluster.holds("n1", "model/weights", &weights));
}
