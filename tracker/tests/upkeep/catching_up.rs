//! A node catches up a window at a time.

use strew_protocol::control::{Hold, Holding, Order, Report, Task};

use crate::world::{World, delivered};

const MIB: u64 = 1 << 20;

fn send_many(world: &mut World, count: usize, size: u64) -> Vec<Hold> {
    (0..count).map(|index| world.send(&format!("d{size}/{index:04}"), size)).collect()
}

#[test]
fn a_new_node_gets_thousands_of_dests_32_at_a_time_and_sends_go_on() {
    let mut world = World::new();
    send_many(&mut world, 5000, 100);
    world.join(2, &[]);
    let mut window = world.take_catch_ups(2);
    assert_eq!((window.len(), world.broadcast_count()), (32, 32));

    let send = world.begin_send("other", 100);
    assert!(matches!(&world.take(2)[..], [Order::Hold(_), ..]));
    world.report(send.session, Report::Unregister);

    let mut count = 0;
    while let Some(hold) = window.pop() {
        world.deliver(2, &hold);
        count += 1;
        window.extend(world.take_catch_ups(2));
        assert_eq!(window.len(), (5000 - count).min(32));
    }
    assert!(world.list().iter().all(|version| version.current.len() == 2));
    assert_eq!(world.broadcast_count(), 0);
}

#[test]
fn the_window_holds_64_mib_but_always_two() {
    for (size, expected) in [(10 * MIB, 6), (1000 * MIB, 2)] {
        let mut world = World::new();
        send_many(&mut world, 10, size);
        world.join(2, &[]);
        assert_eq!(world.take_catch_ups(2).len(), expected);
    }
}

#[test]
fn fetches_that_are_stuck_make_way_for_the_next() {
    let mut world = World::new();
    let holds = send_many(&mut world, 3, 1000 * MIB);
    world.join(2, &[]);
    world.pass(5);
    assert_eq!(world.take_catch_ups(2), holds[..2]);
    world.pass(10);
    assert_eq!(world.take_catch_ups(2), holds[2..]);
}

#[test]
fn resumed_fetches_go_first_and_small_content_passes_them() {
    let mut world = World::new();
    send_many(&mut world, 40, 100);
    let huge = send_many(&mut world, 4, 1000 * MIB);
    let resumed: Vec<_> = huge[1..].iter().map(|hold| (hold.spec.broadcast, Holding::Fetching)).collect();
    world.join(2, &resumed);
    let orders = world.take(2);
    assert!(!orders.iter().any(|order| matches!(order, Order::Abandon { .. })));
    let window: Vec<_> = orders.iter().filter(|order| matches!(order, Order::CatchUp(_))).collect();
    assert_eq!(window.len(), 32);
    assert_eq!(*window[0], Order::CatchUp(huge[1].clone().into()));
    assert_eq!(*window[1], Order::CatchUp(huge[2].clone().into()));
}

#[test]
fn a_switch_and_a_send_under_way_do_not_wait_for_the_window() {
    let mut world = World::new();
    let holds = send_many(&mut world, 40, 100);
    world.begin_send("slow", 100);
    world.join(2, &[]);
    world.errand(holds[39].dest.as_str(), Task::Switch { number: 1 });
    let dest = |order| if let Order::Hold(hold) = order { Some(hold.dest.to_string()) } else { None };
    assert_eq!(Vec::from_iter(world.take(2).into_iter().filter_map(dest)), ["slow", "d100/0039"]);
}

#[test]
fn a_failure_frees_its_place_and_is_tried_again_later() {
    let mut world = World::new();
    send_many(&mut world, 33, 100);
    world.join(2, &[]);
    let failed = world.take_catch_ups(2).remove(0);
    world.report(2, Report::Dropped { broadcast: failed.spec.broadcast, error: Some("full".into()) });
    let next = world.take_catch_ups(2);
    assert_eq!(next.len(), 1);
    world.deliver(2, &next[0]);
    assert_eq!(world.take_catch_ups(2), []);
    world.pass(6);
    assert_eq!(world.take_catch_ups(2), [failed]);
}

#[test]
fn content_without_a_live_holder_waits_for_one() {
    let mut world = World::new();
    let hold = world.send("a", 100);
    world.leave(1);
    world.join(2, &[]);
    world.pass(3);
    assert_eq!((world.take_catch_ups(2).len(), world.broadcast_count()), (0, 0));
    world.join(1, &[delivered(&hold)]);
    assert_eq!(world.take_catch_ups(2), [hold]);
}

#[test]
fn a_fetch_ends_with_its_last_holder_and_starts_again_with_it() {
    let mut world = World::new();
    let hold = world.send("a", 100);
    world.join(2, &[]);
    world.leave(1);
    world.pass(2);
    assert!(world.is_told_to_abandon(2, hold.spec.broadcast));
    assert_eq!(world.broadcast_count(), 0);
    assert_eq!(world.list()[0].missing[0].1.as_deref(), Some("no live node holds an intact copy"));
    world.join(1, &[delivered(&hold)]);
    assert_eq!(world.take_catch_ups(2), [hold]);
}

#[test]
fn no_fetch_is_ended_while_the_tracker_recovers() {
    let mut world = World::new();
    let hold = world.send("a", 100);
    let broadcast = hold.spec.broadcast;
    world.restart();
    world.join(2, &[(broadcast, Holding::Fetching)]);
    world.pass(3);
    assert!(!world.is_told_to_abandon(2, broadcast));
    world.pass(2);
    assert!(world.is_told_to_abandon(2, broadcast));
}

#[test]
fn only_dests_that_nest_are_refused() {
    let mut world = World::new();
    world.send("a/b", 100);
    world.begin_send("x/y", 100);
    let cases =
        [("a", true), ("a/b/c/d", true), ("x", true), ("x/y/z", true), ("a-", false), ("a/bc", false)];
    for (dest, nests) in cases {
        let session = world.register(dest, 100);
        assert_eq!(matches!(world.take(session)[0], Order::Refused(_)), nests, "{dest}");
    }
}
