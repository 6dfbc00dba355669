//! What the master stores of an application with many executors.

use strew_protocol::frame;

use super::world::{World, request};
use crate::{app::RunState, master::Record};

/// Ends that many executors, one in each step. The world fails the test if a run starts twice.
fn finish(world: &mut World, count: u32) {
    for _ in 0..count {
        super::await_start(world);
        world.end(world.running()[0], RunState::Exited);
        world.tick();
    }
}

fn journal_len(world: &World) -> usize {
    world.disk.keys().filter(|key| !key.starts_with(b"deploy/")).count()
}

#[test]
fn writes_grow_with_the_executors_and_no_faster() {
    let written_bytes = |executors| {
        let mut world = World::new(&[4]);
        world.submit(request(executors, 1));
        finish(&mut world, executors);
        world.pass(1.0);
        assert_eq!(journal_len(&world), 0);
        world.written_bytes
    };
    assert!(written_bytes(1000) < 12 * written_bytes(100));
}

#[test]
fn a_restarted_master_runs_no_executor_again() {
    let mut world = World::new(&[4]);
    world.submit(request(100, 1));
    for _ in 0..10 {
        finish(&mut world, 10);
        world.restart_master();
        world.heal();
        world.pass(2.0);
    }
    assert!(world.running().is_empty());
    assert_eq!(journal_len(&world), 0);
}

#[test]
fn a_master_without_a_journal_sees_none_and_makes_it_void() {
    let mut world = World::new(&[4]);
    world.submit(request(100, 1));
    finish(&mut world, 10);
    assert!(journal_len(&world) > 0);
    for (key, value) in &mut world.disk {
        let mut record: Record = frame::decode(value).unwrap();
        assert_eq!(key.starts_with(b"deploy/"), !matches!(record, Record::Journal(_)));
        if let Record::Life(life) = &mut record {
            life.ended = Some(1.0);
            *value = frame::encode(&record);
        }
    }
    world.restart_master();
    world.tick();
    assert_eq!(journal_len(&world), 0);
}
