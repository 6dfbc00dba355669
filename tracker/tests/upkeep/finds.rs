//! Late answers and cancelled fetches.

use strew_protocol::control::{Found, Order, Report, Wanted};

use crate::world::{World, delivered, node_id};

#[test]
fn a_find_is_answered_again_when_the_send_commits_unless_its_node_polls() {
    let mut world = World::new();
    world.join(2, &[]);
    world.join_without_hello(3, &[]);
    world.join(4, &[]);
    let send = world.begin_send("a", 100);
    for node in 2..=4 {
        world.find(node, 7, "a");
        assert_eq!(world.take_answers(node), [(7, Found::NotYet)]);
    }
    world.leave(4);
    world.join(4, &[]);
    world.commit(&send);
    world.pass(2);
    assert!(matches!(world.take_answers(2)[..], [(7, Found::Here(_))]));
    assert_eq!(world.take_answers(3), []);
    assert_eq!(world.take_answers(4), []);
}

#[test]
fn a_find_outlasts_a_send_that_is_run_again_and_fails_with_the_last() {
    let mut world = World::new();
    let first = world.begin_send("a", 100);
    world.find(1, 7, "a");
    world.leave(first.session);
    let second = world.begin_send("a", 100);
    assert_eq!(world.take_answers(1), [(7, Found::NotYet)]);
    world.report(second.session, Report::Unregister);
    assert!(matches!(world.take_answers(1)[..], [(7, Found::Failed(_))]));
}

#[test]
fn a_find_during_recovery_is_answered_when_a_holder_joins_or_time_is_up() {
    let mut world = World::new();
    let hold = world.send("a", 100);
    world.send("b", 100);
    world.restart();
    world.join(2, &[]);
    world.report(2, Report::Find { request: 1, what: Wanted::Id(hold.version.unwrap().seal.id) });
    world.find(2, 2, "b");
    assert_eq!(world.take_answers(2), [(1, Found::NotYet), (2, Found::NotYet)]);
    world.join(1, &[delivered(&hold)]);
    assert_eq!(world.take_answers(2), [(1, Found::Here(hold.into()))]);
    world.pass(4);
    assert!(matches!(world.take_answers(2)[..], [(2, Found::Failed(_))]));
}

#[test]
fn a_node_has_a_limited_number_of_open_finds() {
    let mut world = World::new();
    world.begin_send("a", 100);
    for request in 0..=16_384 {
        world.find(1, request, "a");
    }
    assert!(matches!(world.take_answers(1)[..], [.., (_, Found::NotYet), (_, Found::Failed(_))]));
}

#[test]
fn cancelling_ends_a_get_and_no_delivery() {
    let mut world = World::new();
    let old = world.send("a", 100).spec.broadcast;
    let new = world.send("a", 200).spec.broadcast;
    world.join(2, &[]);
    world.report(2, Report::Find { request: 1, what: Wanted::Broadcast(old) });
    assert_eq!(world.broadcast_count(), 2);
    world.report(2, Report::Cancelled { broadcast: old });
    world.report(2, Report::Cancelled { broadcast: new });
    assert_eq!(world.broadcast_count(), 1);
    assert_eq!(world.list()[1].missing[0].1, None);
}

/// As when each of them gets other files of a tree.
#[test]
fn nodes_that_starve_among_each_other_are_led_to_the_holder() {
    let mut world = World::new();
    let hold = world.send("a", 1000);
    let broadcast = hold.spec.broadcast;
    let getters = Vec::from_iter(2..=12);
    for &node in &getters {
        world.join(node, &[]);
        world.find(node, 1, "a");
    }
    world.starve(&getters, broadcast, 6);
    for node in getters {
        let names_holder = |order: &Order| matches!(order, Order::Sources { sources, .. } if sources.iter().any(|source| source.node == node_id(1)));
        assert!(world.take(node).iter().any(names_holder), "node {node}");
    }
}
