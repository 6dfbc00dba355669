//! Troubles, and versions in pages.

use strew_protocol::control::{Order, Report, TROUBLES_MAX, Trouble};

use crate::world::World;

#[test]
fn troubles_come_before_the_status_and_the_survey_while_their_node_is_alive() {
    let mut world = World::new();
    let trouble = |text: &str| Trouble { text: text.into(), is_over: false };
    world.report(1, Report::Troubles(vec![trouble("read-\x1bonly"); 100]));
    let expected = Order::Troubles(vec![("n1".parse().unwrap(), vec![trouble("read-only"); TROUBLES_MAX])]);
    assert_eq!(world.ask(Report::Status)[0], expected);
    assert_eq!(world.ask(Report::Survey)[0], expected);
    world.leave(1);
    assert!(matches!(world.ask(Report::Status)[..], [Order::Status(_)]));
}

#[test]
fn the_pages_add_up_to_the_list() {
    let mut world = World::new();
    for index in 0..2100 {
        world.send(&format!("d/{index}"), 100);
    }
    for dest in ["a", "d-", "e"] {
        world.send(dest, 100);
    }
    for (under, count) in [(None, 2103), (Some("d".parse().unwrap()), 2100)] {
        let mut pages = Vec::new();
        let mut after = None;
        while pages.is_empty() || after.is_some() {
            let answer = world.ask(Report::VersionPage { under: under.clone(), after }).pop();
            let Some(Order::VersionPage { versions, next }) = answer else { panic!("{answer:?}") };
            pages.push(versions);
            after = next;
        }
        assert_eq!((pages.len(), pages.concat().len()), (2, count));
        assert_eq!(world.ask(Report::Versions { under }), [Order::Versions(pages.concat())]);
    }
}
