//! What commands are told of an `rm`, and how dests that have been removed from everywhere are forgotten.

use strew_protocol::control::{Found, Hold, Order, Report, Summary, TargetState, Task, Wanted};
use strew_tracker::Record;

use crate::world::{FORGET_AFTER, World, delivered};

fn carry_out_removal(world: &mut World, node: u64, hold: &Hold) {
    assert!(world.take(node).contains(&Order::Remove(hold.dest.clone())));
    world.report(node, Report::Dropped { broadcast: hold.spec.broadcast, error: None });
    world.report(node, Report::Removed { dest: hold.dest.clone(), result: Ok(false) });
}

fn is_on_record(world: &World) -> bool {
    world.records.values().any(|record| matches!(record, Record::Change(_)))
}

/// Node 1 has removed the dest. Node 2 has it, and is down.
fn half_removed() -> (World, Hold) {
    let mut world = World::new();
    let hold = world.send("a", 100);
    world.join(2, &[delivered(&hold)]);
    world.leave(2);
    world.errand("a", Task::Remove);
    carry_out_removal(&mut world, 1, &hold);
    world.pass(10);
    (world, hold)
}

#[test]
fn a_removed_dest_is_erased_and_its_numbers_go_on() {
    let mut world = World::new();
    let hold = world.send("a", 100);
    world.errand("a", Task::Remove);
    world.pass(3);
    assert!(is_on_record(&world));
    carry_out_removal(&mut world, 1, &hold);
    world.pass(1);
    assert!(!is_on_record(&world) && world.list().is_empty());
    world.find(1, 1, "a");
    assert_eq!(world.take_answers(1), [(1, Found::Failed("a has been removed".into()))]);
    assert_eq!(world.send("a", 100).version.unwrap().number, 2);
}

#[test]
fn a_node_that_was_down_still_gets_its_rm_also_after_a_restart_and_for_a_damaged_copy() {
    for is_damaged in [false, true] {
        let (mut world, hold) = half_removed();
        world.restart();
        world.join(1, &[]);
        world.pass(10);
        if is_damaged {
            world.join(2, &[]);
            world.pass(1);
            world.report(2, Report::Damaged { broadcast: hold.spec.broadcast });
        } else {
            world.join(2, &[delivered(&hold)]);
        }
        world.pass(10);
        assert!(is_on_record(&world));
        carry_out_removal(&mut world, 2, &hold);
        world.pass(1);
        assert!(!is_on_record(&world));
    }
}

#[test]
fn a_node_that_was_down_before_the_dest_began_does_not_keep_it_on_record() {
    let mut world = World::new();
    world.join(2, &[]);
    world.leave(2);
    world.pass(3);
    let hold = world.send("a", 100);
    world.errand("a", Task::Remove);
    carry_out_removal(&mut world, 1, &hold);
    world.pass(1);
    assert!(!is_on_record(&world));
}

#[test]
fn a_dest_is_forgotten_with_the_last_node_that_may_have_it() {
    let (mut world, _) = half_removed();
    assert!(is_on_record(&world));
    world.pass(FORGET_AFTER as u32);
    assert!(!is_on_record(&world));
}

#[test]
fn an_rm_stays_on_record_for_the_slow_send_that_it_has_overtaken() {
    let mut world = World::new();
    let send = world.begin_send("a", 100);
    world.errand("a", Task::Remove);
    world.report(1, Report::Removed { dest: "a".parse().unwrap(), result: Ok(false) });
    world.pass(10);
    world.take(1);
    world.commit(&send);
    world.report(send.session, Report::Unregister);
    assert!(!world.take(1).iter().any(|order| matches!(order, Order::Hold(_))));
    world.report(1, Report::Dropped { broadcast: send.broadcast, error: None });
    world.pass(1);
    assert!(!is_on_record(&world));
}

fn has_ended(orders: &[Order]) -> bool {
    let is_end = |order: &Order| match order {
        Order::Outcomes(outcomes) => outcomes.iter().all(|(_, outcome)| outcome.state.is_settled()),
        _ => false,
    };
    orders.iter().any(is_end)
}

#[test]
fn the_answer_to_an_earlier_rm_does_not_end_the_next() {
    let removed = || Report::Removed { dest: "a".parse().unwrap(), result: Ok(false) };
    let mut world = World::new();
    world.send("a", 100);
    world.errand("a", Task::Remove);
    world.send("a", 100);
    let second = world.errand("a", Task::Remove);

    world.report(1, removed());
    assert!(!has_ended(&world.take(second)));
    world.report(1, removed());
    assert!(has_ended(&world.take(second)));
}

#[test]
fn a_get_does_not_turn_a_removed_send_into_a_delivery() {
    let mut world = World::new();
    world.join(2, &[]);
    let send = world.begin_send("a", 100);
    world.commit(&send);
    world.errand("a", Task::Remove);
    world.report(2, Report::Find { request: 1, what: Wanted::Broadcast(send.broadcast) });
    assert!(matches!(world.take_answers(2)[..], [(1, Found::Here(_))]));

    // The copy that the `rm` takes along is reported, and then that of the `get`.
    let stored = || Report::Stored { broadcast: send.broadcast, summary: Summary::default() };
    world.report(2, stored());
    world.report(2, Report::Dropped { broadcast: send.broadcast, error: None });
    world.report(2, stored());
    world.pass(1);

    let news = world.take(send.session).into_iter().flat_map(|order| match order {
        Order::Targets { changed, .. } => changed,
        _ => Vec::new(),
    });
    let (_, last) = news.rev().find(|&(position, _)| position == 1).unwrap();
    assert_eq!(last.state, TargetState::Replaced("an rm".into()));
}
