//! Damaged and displaced copies.

use std::collections::BTreeSet;

use strew_protocol::control::{Found, Hold, Order, Report, Summary, TargetState, Task, Wanted};

use crate::world::{World, delivered, node_id};

/// Node 1 has the only copy, which is damaged, and has been told to repair it.
fn damaged_world() -> (World, Hold) {
    let mut world = World::new();
    let hold = world.send("a", 1000);
    world.report(1, Report::Damaged { broadcast: hold.spec.broadcast });
    world.pass(1);
    assert_eq!(world.take_catch_ups(1), std::slice::from_ref(&hold));
    (world, hold)
}

#[test]
fn a_starved_newcomer_gets_to_try_each_damaged_copy() {
    let mut world = World::new();
    let broadcast = world.send("a", 1000).spec.broadcast;
    // The copies are only kept, so their nodes do not repair them.
    let newer = world.send("a", 2000);
    world.report(1, Report::Damaged { broadcast });
    for node in 2..=4 {
        world.join(node, &[delivered(&newer)]);
        world.report(node, Report::Damaged { broadcast });
    }
    world.join(5, &[delivered(&newer)]);
    world.report(5, Report::Find { request: 1, what: Wanted::Broadcast(broadcast) });
    world.starve(&[5], broadcast, 9);
    let mut tried = BTreeSet::new();
    for order in world.take(5) {
        if let Order::Sources { sources, .. } = order {
            tried.extend(sources.iter().map(|source| source.node));
        }
    }
    assert_eq!(tried, (1..=4).map(node_id).collect());
}

#[test]
fn a_damaged_copy_is_a_source_and_no_holder() {
    let (mut world, hold) = damaged_world();
    world.join(2, &[]);
    assert_eq!(world.take_catch_ups(2), [hold]);
    let listed = world.list().remove(0);
    assert_eq!((listed.current.len(), listed.kept.len(), listed.missing.len()), (0, 0, 2));
    let switch = world.errand("a", Task::Switch { number: 1 });
    assert!(
        matches!(&world.take(switch)[..], [Order::Refused(why)] if why.starts_with("no live node holds"))
    );
}

#[test]
fn a_repair_that_starves_ends_until_the_holders_change() {
    let (mut world, hold) = damaged_world();
    let broadcast = hold.spec.broadcast;
    world.starve(&[1], broadcast, 8);
    world.report(1, Report::Progress { broadcast, summary: Summary { held_bytes: 1, ..Summary::default() } });
    world.starve(&[1], broadcast, 8);
    assert!(!world.is_told_to_abandon(1, broadcast));
    world.starve(&[1], broadcast, 6);
    assert!(world.is_told_to_abandon(1, broadcast));

    world.report(1, Report::Damaged { broadcast });
    world.join(2, &[]);
    world.find(2, 1, "a");
    assert!(
        matches!(&world.take_answers(2)[..], [(1, Found::Failed(why))] if why.starts_with("no live node holds"))
    );
    world.pass(20);
    assert_eq!(world.broadcast_count(), 0);

    world.report(2, Report::Damaged { broadcast });
    assert_eq!(world.take_catch_ups(1), world.take_catch_ups(2));
    assert_eq!(world.broadcast_count(), 1);
}

#[test]
fn verify_with_repair_says_that_no_copy_is_intact() {
    let (mut world, hold) = damaged_world();
    let errand = world.errand("a", Task::Verify { repairs: true });
    world.report(1, Report::Verified { errand, problem: Some("edited".into()), was_wanted: true });
    world.starve(&[1], hold.spec.broadcast, 14);
    let Some(Order::Outcomes(outcomes)) = world.take(errand).pop() else { panic!() };
    assert_eq!(
        outcomes[0].1.state,
        TargetState::Failed("no live node holds an intact copy; send it again".into())
    );
}

#[test]
fn a_damaged_copy_that_is_dropped_is_no_source() {
    let (mut world, hold) = damaged_world();
    world.report(1, Report::Dropped { broadcast: hold.spec.broadcast, error: None });
    world.join(2, &[]);
    assert_eq!(world.take_catch_ups(2), []);
}

#[test]
fn a_displaced_copy_is_put_back_only_if_its_node_asks() {
    let mut world = World::new();
    let hold = world.send("a", 100);
    let other = world.send("b", 100);
    let displaced = |hold: &Hold, repairs| Report::Displaced {
        broadcast: hold.spec.broadcast,
        why: "de\nleted".into(),
        repairs,
    };
    world.report(1, displaced(&hold, false));
    world.report(1, displaced(&other, true));
    world.pass(1);
    assert_eq!(world.take_catch_ups(1), [other]);
    let listed = world.list().remove(0);
    assert_eq!((listed.kept.len(), listed.missing[0].1.as_deref()), (1, Some("deleted")));
    world.deliver(1, &hold);
    assert_eq!(world.list()[0].missing, []);
}
