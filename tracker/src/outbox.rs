//! What the tracker asks of its driver.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use strew_protocol::{
    Invalid,
    control::Order,
    dest::Dest,
    frame,
    hash::Id,
    keys::KeyId,
    name::Name,
    spec::{BroadcastId, NodeId},
};

use crate::{
    backup::RestoreRecord,
    broadcast::SendRecord,
    database::Entry,
    history::HistoryRecord,
    membership::NodeRecord,
    rate_rules::RateRule,
    versions::{ChangeRecord, SendNote},
};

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
    Info(String),
    Warn(String),
    /// An admin has dropped the dead node with this name.
    Forgotten(Name),
}

/// All that outlives a restart. An older tracker that shares the etcd decodes every key under the prefixes that it
/// knows, so each release's new kinds of record need a prefix of their own.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Record {
    Ledger(u64),
    Node(NodeRecord),
    Change(ChangeRecord),
    Send(SendRecord),
    Revoked(KeyId),
    /// The kinds from here on are under the second prefix.
    History(HistoryRecord),
    Note(BroadcastId, SendNote),
    RateRule(RateRule),
    Restore(RestoreRecord),
    /// The node was alive when the backup was taken that these records are from. So what it lacks of that time has
    /// probably been removed since.
    MayBeAhead(NodeId),
}

pub(crate) enum RecordKey {
    Ledger,
    Node(NodeId),
    Change(Dest, u64),
    Send(BroadcastId),
    Revoked(KeyId),
    HistoryEntry(u64),
    HistoryChunk(u64),
    Note(BroadcastId),
    RateRule(u64),
    Restore(Id),
    MayBeAhead(NodeId),
}

const PREFIX_1: &str = "tracker/";
const PREFIX_2: &str = "tracker-2/";

impl Record {
    /// The tracker's own among all that is stored.
    pub fn decode_all(entries: &[Entry]) -> Result<Vec<Self>, Invalid> {
        let own = entries.iter().filter(|(key, _)| Self::is_own(key));
        let records = own.map(|(_, value)| frame::decode(value)).collect::<Result<_, _>>();
        records.map_err(|error| Invalid(format!("cannot read the tracker's records: {error}")))
    }

    pub(crate) fn is_own(key: &[u8]) -> bool {
        [PREFIX_1, PREFIX_2].iter().any(|prefix| key.starts_with(prefix.as_bytes()))
    }

    pub(crate) fn encode(&self) -> Entry {
        (self.key().bytes(), frame::encode(self))
    }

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
            Self::History(record) => record.key(),
            Self::Note(broadcast, _) => RecordKey::Note(*broadcast),
            Self::RateRule(rule) => RecordKey::RateRule(rule.number),
            Self::Restore(restore) => RecordKey::Restore(restore.backup),
            Self::MayBeAhead(node) => RecordKey::MayBeAhead(*node),
        }
    }
}

impl RecordKey {
    pub fn bytes(&self) -> Vec<u8> {
        let key = match self {
            Self::Ledger => format!("{PREFIX_1}ledger"),
            Self::Node(node) => format!("{PREFIX_1}node/{:016x}", node.0),
            Self::Change(dest, serial) => format!("{PREFIX_1}change/{serial}/{}", dest.as_str()),
            Self::Send(broadcast) => format!("{PREFIX_1}send/{broadcast}"),
            Self::Revoked(key) => format!("{PREFIX_1}revoked/{key}"),
            Self::HistoryEntry(number) => format!("{PREFIX_2}entry/{number}"),
            Self::HistoryChunk(first) => format!("{PREFIX_2}entries/{first}"),
            Self::Note(broadcast) => format!("{PREFIX_2}note/{broadcast}"),
            Self::RateRule(number) => format!("{PREFIX_2}limit/{number}"),
            Self::Restore(backup) => format!("{PREFIX_2}restore/{backup}"),
            Self::MayBeAhead(node) => format!("{PREFIX_2}ahead/{:016x}", node.0),
        };
        key.into()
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

    pub fn info(&mut self, text: String) {
        self.0.push_back(Action::Info(text));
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
