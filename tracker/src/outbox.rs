//! What the tracker asks of its driver.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use strew_protocol::{
    control::Order,
    dest::Dest,
    keys::KeyId,
    spec::{BroadcastId, NodeId},
};

use crate::{broadcast::SendRecord, membership::NodeRecord, versions::ChangeRecord};

/// One connection. The driver never uses a number twice.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SessionId(pub u64);

/// A `Save` or an `Erase` must be durable before any later action is carried out.
#[derive(Debug)]
pub enum Action {
    Send(SessionId, Order),
    Close(SessionId),
    Save(Vec<u8>, Box<Record>),
    Erase(Vec<u8>),
    /// For the log.
    Warn(String),
}

/// All that outlives a restart, as disk version 1 has it. A released tracker that shares the etcd decodes every key
/// under [`Record::PREFIX`] as one of these, so a new kind of record needs a prefix of its own.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Record {
    Ledger(u64),
    Node(NodeRecord),
    Change(ChangeRecord),
    Send(SendRecord),
    Revoked(KeyId),
}

pub(crate) enum RecordKey {
    Ledger,
    Node(NodeId),
    Change(Dest, u64),
    Send(BroadcastId),
    Revoked(KeyId),
}

impl Record {
    /// Starts every record's key.
    pub const PREFIX: &[u8] = b"tracker/";

    pub(crate) fn revoked(&self) -> Option<KeyId> {
        if let Self::Revoked(key) = self { Some(*key) } else { None }
    }

    fn key(&self) -> RecordKey {
        match self {
            Self::Ledger(_) => RecordKey::Ledger,
            Self::Node(node) => RecordKey::Node(node.key.node()),
            Self::Change(record) => RecordKey::Change(record.change.dest.clone(), record.serial),
            Self::Send(send) => RecordKey::Send(send.spec.broadcast),
            Self::Revoked(key) => RecordKey::Revoked(*key),
        }
    }
}

impl RecordKey {
    fn bytes(&self) -> Vec<u8> {
        let name = match self {
            Self::Ledger => "ledger".into(),
            Self::Node(node) => format!("node/{:016x}", node.0),
            Self::Change(dest, serial) => format!("change/{serial}/{}", dest.as_str()),
            Self::Send(broadcast) => format!("send/{broadcast}"),
            Self::Revoked(key) => format!("revoked/{key}"),
        };
        [Record::PREFIX, name.as_bytes()].concat()
    }
}

#[derive(Default)]
pub(crate) struct Outbox(pub VecDeque<Action>);

impl Outbox {
    /// Whoever is not connected learns what it has missed when it connects again.
    pub fn send(&mut self, session: impl Into<Option<SessionId>>, order: Order) {
        self.0.extend(session.into().map(|session| Action::Send(session, order)));
    }

    pub fn close(&mut self, session: SessionId) {
        self.0.push_back(Action::Close(session));
    }

    pub fn warn(&mut self, text: String) {
        self.0.push_back(Action::Warn(text));
    }

    pub fn save(&mut self, record: Record) {
        self.0.push_back(Action::Save(record.key().bytes(), record.into()));
    }

    pub fn erase(&mut self, key: RecordKey) {
        self.0.push_back(Action::Erase(key.bytes()));
    }
}
