//! Which answers are remembered, and when the upstream is asked again: questions and `now` go in, actions come out.
//!
//! The tracker has one for the cluster. Each node has another, whose upstream is the tracker, and which serves only
//! when that cannot.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use strew_protocol::{Seconds, frame};

use crate::{
    messages::{Answer, COMMIT_HEADER, DIGEST_HEADER},
    name::{Name, Request},
};

/// How often [`Memory::tick`] must be called.
pub const TICK_INTERVAL: Seconds = 0.25;
/// The upstream is asked again after this long, so that a moved tag or a revoked token is noticed.
pub const LIFETIME: Seconds = 30.0;
/// For what needs no token and cannot change. It can still be deleted, or be made private.
const IMMUTABLE_LIFETIME: Seconds = 600.0;
/// An outage is not asked about again for this long, or each node would add to it.
const OUTAGE_LIFETIME: Seconds = 2.0;
/// While the upstream cannot answer, what it has allowed a token is taken to hold for this long.
const VERDICT_AGE_MAX: Seconds = 86_400.0;
/// After an upstream has kept one question waiting, others do not wait for it for this long.
const SLOW_LIFETIME: Seconds = 10.0;
/// Different questions that wait for an answer, and all who wait for them.
const PENDING_BYTES_MAX: usize = 16 << 20;
const WAITERS_MAX: usize = 1 << 18;
const OUTAGES_MAX: usize = 1024;
/// What an entry costs beside its text. It limits their number.
const ENTRY_BYTES: usize = 1024;

pub struct Settings {
    /// Whether it answers from memory without asking. A node's does not, so that lifetimes do not add up.
    pub answers_alone: bool,
    /// After this long without an answer, an old one is given if there is any, and after the second time an error.
    pub fallback_delay: Seconds,
    pub timeout: Seconds,
    pub bytes_max: usize,
    /// Who has not answered, for that error. By default, the name's upstream.
    pub asked: Option<&'static str>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub name: Name,
    /// A hash of the caller's token. What one token is told is for that token alone.
    pub caller: Option<[u8; 32]>,
}

pub enum Action<W> {
    /// [`Memory::handle_answer`] must follow, within a limited time. `previous` may save a download.
    Ask {
        key: Key,
        request: Request,
        previous: Option<Arc<Answer>>,
    },
    Reply(W, Arc<Answer>),
    /// An answer that needed no token, to be kept across restarts. `None` erases it.
    Save(Name, Option<Arc<Answer>>),
}

/// `W` stands for one who waits.
pub struct Memory<W> {
    settings: Settings,
    entries: BTreeMap<Key, Entry>,
    /// The one that was used last comes last.
    by_use: BTreeMap<u64, Key>,
    uses: u64,
    bytes: usize,
    pending: BTreeMap<Key, VecDeque<Waiter<W>>>,
    pending_bytes: usize,
    waiters: usize,
    /// Each with the time until which it holds.
    outages: BTreeMap<Key, (Arc<Answer>, Seconds)>,
    slow_upstreams: BTreeMap<String, Seconds>,
    actions: VecDeque<Action<W>>,
}

struct Entry {
    answer: Arc<Answer>,
    fresh_until: Seconds,
    last_use: u64,
    bytes: usize,
}

struct Waiter<W> {
    who: W,
    since: Seconds,
}

impl Settings {
    /// A client of the Hub waits 10 s.
    pub const TRACKER: Self =
        Self { answers_alone: true, fallback_delay: 3.0, timeout: 8.0, bytes_max: 256 << 20, asked: None };
    pub const NODE: Self = Self {
        answers_alone: false,
        fallback_delay: 4.0,
        timeout: 9.0,
        bytes_max: 16 << 20,
        asked: Some("the tracker"),
    };
}

impl Key {
    pub fn new(name: Name, request: &Request) -> Self {
        let hash = |token: &String| blake3::derive_key("strew 2 mirror caller", token.as_bytes());
        Self { name, caller: request.authorization.as_ref().map(hash) }
    }

    /// What it costs to keep, as an entry or as a question. Each has two copies of the name.
    fn bytes(&self) -> usize {
        ENTRY_BYTES + 2 * frame::encode(&self.name).len()
    }
}

impl<W> Memory<W> {
    /// What was `saved` serves only while the upstream cannot answer.
    pub fn new(settings: Settings, saved: impl IntoIterator<Item = (Name, Answer)>) -> Self {
        let mut memory = Self {
            settings,
            entries: BTreeMap::new(),
            by_use: BTreeMap::new(),
            uses: 0,
            bytes: 0,
            pending: BTreeMap::new(),
            pending_bytes: 0,
            waiters: 0,
            outages: BTreeMap::new(),
            slow_upstreams: BTreeMap::new(),
            actions: VecDeque::new(),
        };
        for (name, answer) in saved {
            memory.insert(Key { name, caller: None }, answer.into(), 0.0);
        }
        memory
    }

    pub fn handle_question(&mut self, name: Name, request: Request, who: W, now: Seconds) {
        let key = Key::new(name, &request);
        if let Some(answer) = self.known_answer(&key, now) {
            return self.actions.push_back(Action::Reply(who, answer));
        }
        let is_full = self.waiters >= WAITERS_MAX
            || self.pending_bytes >= PENDING_BYTES_MAX && !self.pending.contains_key(&key);
        if is_full {
            let busy =
                || Answer::problem(503, "the mirror has too many open questions; try again soon").into();
            let answer = self.fallback(&key, now).unwrap_or_else(busy);
            return self.actions.push_back(Action::Reply(who, answer));
        }
        if !self.pending.contains_key(&key) {
            self.pending.insert(key.clone(), VecDeque::new());
            self.pending_bytes += key.bytes();
            let previous = self.entries.get(&key).map(|entry| entry.answer.clone());
            self.actions.push_back(Action::Ask { key: key.clone(), request, previous });
        }
        let is_slow = self.slow_upstreams.get(key.name.upstream()).is_some_and(|&until| now < until);
        match is_slow.then(|| self.fallback(&key, now)).flatten() {
            Some(answer) => self.actions.push_back(Action::Reply(who, answer)),
            None => {
                self.waiters += 1;
                self.pending.entry(key).or_default().push_back(Waiter { who, since: now });
            }
        }
    }

    pub fn handle_answer(&mut self, key: Key, answer: Arc<Answer>, now: Seconds) {
        let waiters = self.pending.remove(&key).expect("only what has been asked is answered");
        self.waiters -= waiters.len();
        self.pending_bytes -= key.bytes();
        let answer = if answer.is_outage() {
            if self.settings.answers_alone
                && self.outages.len() < OUTAGES_MAX
                && !matches!(key.name, Name::HubCall { form: Some(_), .. })
            {
                self.outages.insert(key.clone(), (answer.clone(), now + OUTAGE_LIFETIME));
            }
            self.fallback(&key, now).unwrap_or(answer)
        } else {
            self.slow_upstreams.remove(key.name.upstream());
            self.remember(key, &answer);
            answer
        };
        self.actions.extend(waiters.into_iter().map(|waiter| Action::Reply(waiter.who, answer.clone())));
    }

    pub fn tick(&mut self, now: Seconds) {
        self.outages.retain(|_, (_, until)| now < *until);
        self.slow_upstreams.retain(|_, until| now < *until);
        let delay = self.settings.fallback_delay;
        let is_late =
            |waiters: &VecDeque<Waiter<W>>| waiters.front().is_some_and(|first| now - first.since >= delay);
        let late = self.pending.iter().filter(|(_, waiters)| is_late(waiters)).map(|(key, _)| key.clone());
        for key in Vec::from_iter(late) {
            let (answer, waited) = match self.fallback(&key, now) {
                Some(answer) => {
                    self.slow_upstreams.insert(key.name.upstream().into(), now + SLOW_LIFETIME);
                    (answer, 0.0)
                }
                None => {
                    let Settings { asked, timeout, .. } = self.settings;
                    let why =
                        format!("{} has not answered in {timeout} s", asked.unwrap_or(key.name.upstream()));
                    (Answer::problem(504, why).into(), timeout)
                }
            };
            let waiters = self.pending.get_mut(&key).expect("it has just been found");
            while let Some(waiter) = waiters.pop_front_if(|waiter| now - waiter.since >= waited) {
                self.waiters -= 1;
                self.actions.push_back(Action::Reply(waiter.who, answer.clone()));
            }
        }
    }

    pub fn poll_action(&mut self) -> Option<Action<W>> {
        self.actions.pop_front()
    }

    fn known_answer(&mut self, key: &Key, now: Seconds) -> Option<Arc<Answer>> {
        if self.settings.answers_alone && self.entries.get(key).is_some_and(|entry| now < entry.fresh_until) {
            return self.recall(key, now);
        }
        let (outage, _) = self.outages.get(key).filter(|(_, until)| now < *until).cloned()?;
        Some(self.fallback(key, now).unwrap_or(outage))
    }

    /// What stands in for an answer that cannot be had. Whatever needs no token is for everyone.
    fn fallback(&mut self, key: &Key, now: Seconds) -> Option<Arc<Answer>> {
        let own = self.recall_alike(key, now);
        let is_public = |answer: &Arc<Answer>| answer.is_success() || answer.status == 404;
        own.or_else(|| {
            self.recall_alike(&Key { name: key.name.clone(), caller: None }, now).filter(is_public)
        })
    }

    /// The cluster may have fetched the same thing under another name.
    fn recall_alike(&mut self, key: &Key, now: Seconds) -> Option<Arc<Answer>> {
        let mut recall = |name: Option<Name>| self.recall(&Key { name: name?, caller: key.caller }, now);
        let own = recall(Some(key.name.clone()));
        if own.as_ref().is_some_and(|own| matches!(own.status, 401 | 403)) {
            return own;
        }
        let revision = recall(key.name.hub_revision());
        let at_commit =
            recall(revision.and_then(|revision| key.name.pinned(revision.header(COMMIT_HEADER)?)));
        at_commit.or(own).or_else(|| recall(key.name.of_any_type()))
    }

    fn recall(&mut self, key: &Key, now: Seconds) -> Option<Arc<Answer>> {
        let entry = self.entries.get_mut(key)?;
        if key.caller.is_some() && now - entry.answer.asked_at > VERDICT_AGE_MAX {
            return None;
        }
        self.uses += 1;
        let key = self.by_use.remove(&entry.last_use).expect("each entry is indexed");
        self.by_use.insert(self.uses, key);
        entry.last_use = self.uses;
        Some(entry.answer.clone())
    }

    fn remember(&mut self, Key { name, caller }: Key, answer: &Arc<Answer>) {
        let commit = answer.header(COMMIT_HEADER);
        if let Some((revision, commit)) = name.hub_revision().zip(commit) {
            let mut moved = Answer { asked_at: answer.asked_at, ..Answer::problem(200, "") };
            moved.set_header(COMMIT_HEADER, commit);
            self.keep(Key { name: revision, caller }, moved.into());
        }
        let pinned = commit.or(answer.header(DIGEST_HEADER)).and_then(|pin| name.pinned(pin));
        let of_any_type = name.of_any_type().filter(|_| answer.is_success());
        for name in [pinned, of_any_type, Some(name)].into_iter().flatten() {
            self.keep(Key { name, caller }, answer.clone());
        }
    }

    fn keep(&mut self, key: Key, answer: Arc<Answer>) {
        let is_public = key.caller.is_none();
        let is_lasting = is_public && answer.is_success() && key.name.is_immutable();
        let fresh_until = answer.asked_at + if is_lasting { IMMUTABLE_LIFETIME } else { LIFETIME };
        let is_same = |entry: &Entry| {
            let Answer { status, headers, next_page, body, asked_at: _ } = &*entry.answer;
            (status, headers, next_page, body)
                == (&answer.status, &answer.headers, &answer.next_page, &answer.body)
        };
        if is_public && !self.entries.get(&key).is_some_and(is_same) {
            self.actions.push_back(Action::Save(key.name.clone(), Some(answer.clone())));
        }
        self.insert(key, answer, fresh_until);
    }

    fn insert(&mut self, key: Key, answer: Arc<Answer>, fresh_until: Seconds) {
        self.remove(&key);
        let bytes = key.bytes() + frame::encode(&answer).len();
        self.uses += 1;
        self.bytes += bytes;
        self.by_use.insert(self.uses, key.clone());
        self.entries.insert(key, Entry { answer, fresh_until, last_use: self.uses, bytes });
        while self.bytes > self.settings.bytes_max {
            let oldest = self.by_use.values().next().expect("bytes are those of entries").clone();
            self.remove(&oldest);
            if oldest.caller.is_none() {
                self.actions.push_back(Action::Save(oldest.name, None));
            }
        }
    }

    fn remove(&mut self, key: &Key) {
        if let Some(entry) = self.entries.remove(key) {
            self.by_use.remove(&entry.last_use);
            self.bytes -= entry.bytes;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COMMIT: &str = "0123456789012345678901234567890123456789";

    /// The status that a caller gets, and whether the upstream was asked. That answers with `status`, or never.
    fn ask(
        memory: &mut Memory<()>,
        path: &str,
        token: Option<&str>,
        status: Option<u16>,
        now: Seconds,
    ) -> (u16, bool) {
        let request = Request {
            target: format!("/hf/{path}"),
            authorization: token.map(Into::into),
            ..Request::default()
        };
        memory.handle_question(Name::parse(&request).unwrap(), request, (), now);
        let mut was_asked = false;
        let mut now = now;
        loop {
            match memory.poll_action() {
                Some(Action::Ask { key, .. }) => {
                    was_asked = true;
                    if let Some(status) = status {
                        let mut answer = Answer { asked_at: now, ..Answer::problem(status, "") };
                        if status == 200 {
                            answer.set_header(COMMIT_HEADER, COMMIT);
                        }
                        memory.handle_answer(key, answer.into(), now);
                    }
                }
                Some(Action::Reply((), answer)) => return (answer.status, was_asked),
                Some(Action::Save(..)) => {}
                None => {
                    now += TICK_INTERVAL;
                    memory.tick(now);
                }
            }
        }
    }

    #[test]
    fn a_verdict_is_for_one_token_and_outlasts_its_lifetime_only_in_an_outage() {
        let memory = &mut Memory::new(Settings::TRACKER, []);
        let file = "o/n/resolve/main/f";
        for (token, status, now, expected) in [
            (Some("a"), 200, 0.0, (200, true)),
            (Some("a"), 401, 29.0, (200, false)),
            (Some("b"), 503, 29.0, (503, true)),
            (None, 503, 29.0, (503, true)),
            (None, 503, 30.0, (503, false)),
            (Some("a"), 503, 31.0, (200, true)),
            (Some("a"), 503, 90_000.0, (503, true)),
            (Some("a"), 200, 90_010.0, (200, true)),
            (Some("a"), 401, 90_050.0, (401, true)),
            (Some("a"), 503, 90_090.0, (401, true)),
        ] {
            assert_eq!(ask(memory, file, token, Some(status), now), expected, "{token:?} at {now}");
        }
    }

    #[test]
    fn a_file_that_came_with_a_snapshot_is_found_by_its_branch_while_the_upstream_hangs() {
        let memory = &mut Memory::new(Settings::TRACKER, []);
        ask(memory, "api/models/o/n/revision/main", None, Some(200), 0.0);
        ask(memory, &format!("o/n/resolve/{COMMIT}/f"), None, Some(200), 0.0);
        assert_eq!(ask(memory, "o/n/resolve/main/f", Some("a"), None, 1e6), (200, true));
        assert_eq!(ask(memory, "o/n/resolve/main/g", None, None, 1e6), (504, true));
    }

    #[test]
    fn what_has_been_used_least_lately_is_forgotten() {
        let memory = &mut Memory::new(Settings { bytes_max: 10 * ENTRY_BYTES, ..Settings::TRACKER }, []);
        let mut was_asked =
            |file: u32| ask(memory, &format!("o/n/resolve/{COMMIT}/{file}"), None, Some(200), 0.0).1;
        for file in 0..100 {
            assert!(was_asked(file));
            assert!(!was_asked(0));
        }
        assert!(was_asked(1));
    }
}
