//! `doctor`: has the nodes examine themselves and dial each other, and passes their answers on.

use std::collections::BTreeSet;

use rand::seq::SliceRandom;
use strew_protocol::{
    Seconds,
    checkup::{self, Checkup, PARTNERS_MAX, Survey},
    control::Order,
    keys::Role,
    printable,
    spec::NodeId,
};

use super::Tracker;
use crate::outbox::SessionId;

/// Each node dials this many, and so is dialled by as many. That tells which end of a path is at fault.
const PARTNERS: usize = 3;

impl Tracker {
    pub(super) fn survey(&mut self, session: SessionId, role: Role, examines: bool, now: Seconds) {
        self.send_troubles(session, role);
        let (mut ring, dead): (Vec<_>, Vec<_>) =
            self.nodes.named().partition(|(_, node)| node.session.is_some());
        ring.shuffle(&mut self.rng);
        let partners = |first: usize, count: usize| {
            let next = (first..first + count).map(|index| ring[index % ring.len()].1);
            next.map(|node| (node.name().clone(), node.record.address)).collect()
        };
        let asked = if examines { &ring[..] } else { &[] };
        let survey = Survey {
            version: checkup::VERSION.into(),
            unix_seconds: now,
            asked: asked.iter().map(|(_, node)| node.name().clone()).collect(),
            alive: self.nodes.alive(),
            dead: dead.iter().map(|(_, node)| node.name().clone()).collect(),
            partners: partners(0, ring.len().min(PARTNERS_MAX)),
        };
        self.out.send(session, Order::Survey(survey));
        for (index, (_, node)) in asked.iter().enumerate() {
            self.out.send(
                node.session,
                Order::Examine {
                    ticket: session.0,
                    partners: partners(index + 1, PARTNERS.min(ring.len() - 1)),
                },
            );
        }
        self.exams.insert(session, BTreeSet::from_iter(asked.iter().map(|&(id, _)| id)));
    }

    pub(super) fn examined(&mut self, id: NodeId, asker: SessionId, mut checkup: Checkup) {
        if let Some(node) = self.nodes.get(id)
            && self.exams.get_mut(&asker).is_some_and(|awaited| awaited.remove(&id))
        {
            checkup.version = printable(checkup.version);
            checkup.paths.truncate(PARTNERS);
            self.out.send(asker, Order::Examined(node.name().clone(), checkup));
        }
    }
}
