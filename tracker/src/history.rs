//! Who has changed what.
//!
//! A new entry is a record of its own. Once there are enough of them, they become one record, a chunk. So a change
//! costs one small write, and a new leader reads few keys from etcd.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};
use strew_protocol::{
    Seconds, frame,
    history::{Annotation, Entry, Event, Verdict, VersionNote},
    keys::Author,
    printable,
    spec::BroadcastId,
};

use crate::outbox::{Outbox, Record, RecordKey};

/// The oldest chunk goes when this many entries are left without it, or when all take more than these bytes.
const ENTRIES_KEPT: usize = 100_000;
const BYTES_MAX: usize = 64 << 20;
const CHUNK_ENTRIES: u64 = 64;
const ENTRIES_SEARCHED: usize = 8192;
/// An answer ends once it has passed this size.
const PAGE_BYTES: usize = 4 << 20;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum HistoryRecord {
    Entry(Box<Stored>),
    /// The number of the first.
    Chunk(u64, Vec<Stored>),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Stored {
    entry: Entry,
    /// A send outlives its tracker, and the next one completes its entry.
    send: Option<BroadcastId>,
}

#[derive(Default)]
pub struct History {
    /// In the order of their numbers, each with its size when it is encoded.
    entries: VecDeque<(Stored, usize)>,
    bytes: usize,
    /// The numbers of the entries of sends that are under way.
    sends: BTreeMap<BroadcastId, u64>,
}

impl HistoryRecord {
    pub(crate) fn key(&self) -> RecordKey {
        match self {
            Self::Entry(stored) => RecordKey::HistoryEntry(stored.entry.number),
            Self::Chunk(first, _) => RecordKey::HistoryChunk(*first),
        }
    }
}

impl History {
    pub fn new(
        records: Vec<HistoryRecord>,
        is_sending: impl Fn(BroadcastId) -> bool,
        out: &mut Outbox,
    ) -> Self {
        let mut by_number = BTreeMap::new();
        let mut single = Vec::new();
        for record in records {
            match record {
                HistoryRecord::Entry(stored) => single.push(*stored),
                HistoryRecord::Chunk(_, all) => {
                    by_number.extend(all.into_iter().map(|one| (one.entry.number, one)))
                }
            }
        }
        for stored in single {
            let number = stored.entry.number;
            // A commit has ended between a chunk and the erasing of its entries.
            if by_number.contains_key(&number) {
                out.erase(RecordKey::HistoryEntry(number));
            }
            by_number.entry(number).or_insert(stored);
        }
        let mut history = Self::default();
        for mut stored in by_number.into_values() {
            match stored.send.filter(|&send| is_sending(send)) {
                _ if stored.entry.verdict != Verdict::UnderWay => {}
                Some(send) => {
                    history.sends.insert(send, stored.entry.number);
                }
                None => {
                    stored.entry.verdict = Verdict::Unknown;
                    stored.entry.remark = "the tracker has changed before its end".into();
                }
            }
            history.push(stored);
        }
        history
    }

    /// Adds an entry that has ended already.
    pub fn add(
        &mut self,
        author: &Author,
        event: Event,
        result: (Verdict, String),
        now: Seconds,
        out: &mut Outbox,
    ) {
        let entry = self.next_entry(author, event, result, now);
        self.append(Stored { entry, send: None }, out);
    }

    /// Adds an entry that is under way, and returns its number.
    pub fn begin(
        &mut self,
        author: &Author,
        event: Event,
        send: Option<BroadcastId>,
        now: Seconds,
        out: &mut Outbox,
    ) -> u64 {
        let entry = self.next_entry(author, event, (Verdict::UnderWay, String::new()), now);
        let number = entry.number;
        self.sends.extend(send.map(|send| (send, number)));
        self.append(Stored { entry, send }, out);
        number
    }

    /// Notes a send's version, and returns what stays with that.
    pub fn set_version(&mut self, send: BroadcastId, version: u64, out: &mut Outbox) -> Option<VersionNote> {
        let entry = self.change(*self.sends.get(&send)?, out, |entry| entry.event.version = Some(version))?;
        Some(VersionNote {
            holder: entry.author.holder.clone(),
            message: entry.event.annotation.message.clone(),
        })
    }

    pub fn end(&mut self, number: u64, (verdict, remark): (Verdict, String), out: &mut Outbox) {
        let conclude = |entry: &mut Entry| {
            entry.verdict = verdict;
            entry.remark = printable(remark);
        };
        if let Some(entry) = self.change(number, out, conclude) {
            out.info(entry.to_string());
        }
    }

    /// Only the first call for a send counts.
    pub fn end_send(&mut self, send: BroadcastId, result: (Verdict, String), out: &mut Outbox) {
        if let Some(number) = self.sends.remove(&send) {
            self.end(number, result, out);
        }
    }

    /// The entry of a send that has been cancelled lately.
    pub fn cancellation(&self, send: BroadcastId) -> Option<&Entry> {
        let mut latest = self.entries.iter().rev().take(ENTRIES_SEARCHED);
        let (stored, _) = latest.find(|(stored, _)| stored.send == Some(send))?;
        Some(&stored.entry).filter(|entry| entry.verdict == Verdict::Cancelled)
    }

    /// The newest first, and whether there are older ones.
    pub fn page(
        &self,
        before: u64,
        count_max: u64,
        is_wanted: impl Fn(&Entry) -> bool,
    ) -> (Vec<Entry>, bool) {
        let end = self.entries.partition_point(|(stored, _)| stored.entry.number < before);
        let mut entries = Vec::new();
        let mut page_bytes = 0;
        for (stored, bytes) in self.entries.range(..end).rev().filter(|(stored, _)| is_wanted(&stored.entry))
        {
            if entries.len() as u64 >= count_max || page_bytes >= PAGE_BYTES {
                return (entries, true);
            }
            entries.push(stored.entry.clone());
            page_bytes += bytes;
        }
        (entries, false)
    }

    /// Each text is cut to a length, and freed of what would disturb a terminal.
    fn next_entry(
        &self,
        author: &Author,
        event: Event,
        (verdict, remark): (Verdict, String),
        now: Seconds,
    ) -> Entry {
        let Annotation { message, source, commit } = event.annotation;
        let annotation = Annotation {
            message: message.map(printable),
            source: source.map(printable),
            commit: commit.map(printable),
        };
        Entry {
            number: self.last_number() + 1,
            unix_seconds: now as u64,
            author: author.clone(),
            event: Event {
                subject: event.subject.map(printable),
                selector: event.selector.map(printable),
                annotation,
                ..event
            },
            verdict,
            remark: printable(remark),
        }
    }

    fn last_number(&self) -> u64 {
        self.entries.back().map_or(0, |(stored, _)| stored.entry.number)
    }

    fn push(&mut self, stored: Stored) {
        let bytes = frame::encode(&stored).len();
        self.bytes += bytes;
        self.entries.push_back((stored, bytes));
    }

    fn append(&mut self, stored: Stored, out: &mut Outbox) {
        let number = stored.entry.number;
        out.info(stored.entry.to_string());
        self.push(stored);
        self.save(self.entries.len() - 1, out);
        if number.is_multiple_of(CHUNK_ENTRIES) {
            for single in chunk_start(number)..number {
                out.erase(RecordKey::HistoryEntry(single));
            }
            self.drop_oldest(out);
        }
    }

    fn drop_oldest(&mut self, out: &mut Outbox) {
        while self.entries.len() >= ENTRIES_KEPT + CHUNK_ENTRIES as usize || self.bytes > BYTES_MAX {
            let first = chunk_start(self.entries[0].0.entry.number);
            let end = self.index_of(first + CHUNK_ENTRIES);
            self.bytes -= self.entries.drain(..end).map(|(_, bytes)| bytes).sum::<usize>();
            out.erase(RecordKey::HistoryChunk(first));
        }
    }

    /// `None` if the entry has been dropped.
    fn change(&mut self, number: u64, out: &mut Outbox, change: impl FnOnce(&mut Entry)) -> Option<&Entry> {
        let index = self.index_of(number);
        let (stored, bytes) =
            self.entries.get_mut(index).filter(|(stored, _)| stored.entry.number == number)?;
        change(&mut stored.entry);
        self.bytes -= *bytes;
        *bytes = frame::encode(stored).len();
        self.bytes += *bytes;
        self.save(index, out);
        Some(&self.entries[index].0.entry)
    }

    fn save(&self, index: usize, out: &mut Outbox) {
        let (stored, _) = &self.entries[index];
        let first = chunk_start(stored.entry.number);
        let end = first + CHUNK_ENTRIES;
        let record = if self.last_number() + 1 >= end {
            let chunk = self.entries.range(self.index_of(first)..self.index_of(end));
            HistoryRecord::Chunk(first, chunk.map(|(stored, _)| stored.clone()).collect())
        } else {
            HistoryRecord::Entry(stored.clone().into())
        };
        out.save(Record::History(record));
    }

    /// Of the first entry with at least this number.
    fn index_of(&self, number: u64) -> usize {
        self.entries.partition_point(|(stored, _)| stored.entry.number < number)
    }
}

fn chunk_start(number: u64) -> u64 {
    number - number.saturating_sub(1) % CHUNK_ENTRIES
}

#[cfg(test)]
mod tests {
    use strew_protocol::history::Command;

    use super::*;
    use crate::Action;

    /// Applies the first `count` writes in the outbox, and drops the rest.
    fn store(disk: &mut BTreeMap<Vec<u8>, HistoryRecord>, out: &mut Outbox, count: usize) {
        for action in out.0.drain(..).filter(|action| !matches!(action, Action::Info(_))).take(count) {
            match action {
                Action::Save(key, record) => {
                    let Record::History(record) = *record else { panic!("{record:?}") };
                    disk.insert(key, record)
                }
                Action::Erase(key) => disk.remove(&key),
                other => panic!("{other:?}"),
            };
        }
    }

    fn entries(history: &History) -> Vec<&Entry> {
        history.entries.iter().map(|(stored, _)| &stored.entry).collect()
    }

    fn add(history: &mut History, remark: &str, out: &mut Outbox) {
        history.add(
            &Author::default(),
            Event::new(Command::Forget),
            (Verdict::Done, remark.into()),
            0.0,
            out,
        );
    }

    #[test]
    fn it_is_bounded_by_count_and_by_size_and_reads_back_as_it_was() {
        let long = "\u{1f600}".repeat(2000);
        for (remark, count, kept) in [("", 100_200, 100_000..100_128), (&long[..], 9000, 8000..8400)] {
            let mut history = History::default();
            let mut disk = BTreeMap::new();
            let mut out = Outbox::default();
            for _ in 0..count {
                add(&mut history, remark, &mut out);
                store(&mut disk, &mut out, usize::MAX);
            }
            assert!(kept.contains(&history.entries.len()), "{}", history.entries.len());
            assert!(disk.len() < history.entries.len() / 30);
            let again = History::new(disk.into_values().collect(), |_| false, &mut out);
            assert!(entries(&again) == entries(&history) && again.last_number() == count);
        }
    }

    #[test]
    fn a_send_ends_under_the_next_tracker_although_its_chunk_was_stored_in_part() {
        let mut history = History::default();
        let mut disk = BTreeMap::new();
        let mut out = Outbox::default();
        for send in [Some(BroadcastId(7)), None] {
            history.begin(&Author::default(), Event::new(Command::Send), send, 0.0, &mut out);
        }
        while history.last_number() < CHUNK_ENTRIES {
            store(&mut disk, &mut out, usize::MAX);
            add(&mut history, "", &mut out);
        }
        store(&mut disk, &mut out, 1);

        let mut history = History::new(disk.values().cloned().collect(), |_| true, &mut out);
        history.end_send(BroadcastId(7), (Verdict::Partial, String::new()), &mut out);
        store(&mut disk, &mut out, usize::MAX);
        assert_eq!(disk.len(), 1);
        let history = History::new(disk.into_values().collect(), |_| false, &mut out);
        let verdicts = Vec::from_iter(entries(&history).iter().map(|entry| entry.verdict));
        assert_eq!(verdicts[..3], [Verdict::Partial, Verdict::Unknown, Verdict::Done]);
    }
}
