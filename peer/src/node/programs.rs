//! Requests from this node's programs. However many want one content, it is fetched once, and the tracker asked once.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use strew_protocol::{
    Seconds,
    control::{Found, Hold, Report, Wanted},
    dest::{Dest, STORE_FOLDER},
    features::Feature,
    manifest::Seal,
    spec::{BroadcastId, Spec},
};

use super::{
    Action, Node, TransferId,
    admission::Priority,
    entry::{Fetch, FetchOrder, Goal},
    parts::Remains,
};
use crate::{
    disk::{CopyName, Place},
    ingest::Filter,
    local::{About, Ask, Get, Held, Reply},
};

/// How long a program waits for a tracker, and how long if its content is arriving all the same.
const TRACKER_TIMEOUT: Seconds = 8.0;
const TRACKER_TIMEOUT_WHILE_FLOWING: Seconds = 64.0;
/// A fetch goes on for this long after its last program has left, since that may be about to ask again.
const UNWANTED_TIMEOUT: Seconds = 2.0;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClientId(pub u64);

#[derive(Default)]
pub struct Programs {
    clients: BTreeMap<ClientId, Client>,
    /// Of those that want only some files.
    filters: BTreeMap<ClientId, Arc<Filter>>,
    /// By their request numbers.
    questions: BTreeMap<u64, Question>,
    questions_made: u64,
    /// The question that stands for all who wait for a content.
    awaited: BTreeMap<BroadcastId, u64>,
    /// How many programs have been lent each content.
    pins: BTreeMap<BroadcastId, usize>,
    /// What programs that want only some files have been lent.
    lent_parts: BTreeMap<ClientId, CopyName>,
    /// Values that the tracker has not confirmed.
    publishing: BTreeMap<BroadcastId, ClientId>,
    watchers: BTreeSet<ClientId>,
    /// Since when no program has wanted these contents.
    unwanted: BTreeMap<BroadcastId, Seconds>,
}

enum Client {
    /// It waits for a look at the dest, or for a check.
    LookingUp(Wanted),
    Asking(u64),
    /// It keeps the content for as long as it stays.
    Lent(BroadcastId, Dest),
    TakingIn(BroadcastId),
}

struct Question {
    subject: Subject,
    clients: BTreeSet<ClientId>,
    since: Seconds,
    /// The tracker has heard it, and will answer.
    is_asked: bool,
    /// The tracker has said that the first send is still under way.
    awaits_send: bool,
    /// The last `Reply::Progress`, once the tracker has named the content.
    progress: Option<(About, u64)>,
}

enum Subject {
    Find(Wanted),
    Publish(Box<Spec>, Seal),
    Release { broadcast: BroadcastId, destroys: bool },
}

impl Programs {
    pub fn is_empty(&self) -> bool {
        self.clients.is_empty()
            && self.questions.is_empty()
            && self.pins.is_empty()
            && self.unwanted.is_empty()
    }

    pub fn uses(&self, broadcast: BroadcastId) -> bool {
        self.pins.contains_key(&broadcast)
    }

    pub fn uses_part(&self, name: CopyName) -> bool {
        self.lent_parts.values().any(|&lent| lent == name)
    }

    pub fn is_publishing(&self, broadcast: BroadcastId) -> bool {
        self.publishing.contains_key(&broadcast)
    }

    /// Of all who wait for a content, if each has one.
    pub fn filters(&self, broadcast: BroadcastId) -> Option<BTreeMap<ClientId, Arc<Filter>>> {
        let clients =
            self.awaited.get(&broadcast).into_iter().flat_map(|request| &self.questions[request].clients);
        clients.map(|client| Some((*client, self.filters.get(client)?.clone()))).collect()
    }

    /// The question leaves with the next tick.
    pub fn ask_again_for(&mut self, broadcast: BroadcastId) {
        if let Some(question) =
            self.awaited.get(&broadcast).and_then(|request| self.questions.get_mut(request))
        {
            question.is_asked = false;
        }
    }

    pub fn ask_all_again(&mut self) {
        for question in self.questions.values_mut() {
            question.is_asked = false;
        }
    }

    fn take_question(&mut self, request: u64) -> Option<Question> {
        let question = self.questions.remove(&request)?;
        if let Some(broadcast) = question.content() {
            self.awaited.remove(&broadcast);
        }
        for client in &question.clients {
            self.clients.remove(client);
        }
        Some(question)
    }
}

impl Question {
    fn content(&self) -> Option<BroadcastId> {
        if let Subject::Find(Wanted::Broadcast(broadcast)) = self.subject { Some(broadcast) } else { None }
    }

    fn report(&self, request: u64) -> Report {
        match &self.subject {
            Subject::Find(what) => Report::Find { request, what: what.clone() },
            Subject::Publish(spec, seal) => Report::Publish { request, spec: Spec::clone(spec), seal: *seal },
            &Subject::Release { broadcast, destroys } => Report::Release { request, broadcast, destroys },
        }
    }
}

impl Node {
    pub(super) fn handle_ask(&mut self, client: ClientId, ask: Ask) {
        match ask {
            Ask::Get(Get { what, damaged }) => {
                self.programs.clients.insert(client, Client::LookingUp(what));
                // The program may only be unable to see the copy, as in a container.
                if !damaged.is_some_and(|broadcast| self.suspect(broadcast, Some(client))) {
                    self.look_up(client);
                }
            }
            Ask::GetSome(get, includes) => match Filter::new(&includes, &[]) {
                Ok(filter) => {
                    self.programs.filters.insert(client, filter.into());
                    self.handle_ask(client, Ask::Get(get));
                }
                Err(why) => self.reply(client, Reply::Failed(why.0)),
            },
            Ask::Peek(dest) => match self.catalogue.current(&dest) {
                Some((name, copy)) if !copy.record.is_damaged => self.lend(client, name.broadcast),
                _ => self.reply(client, Reply::Gone),
            },
            Ask::Release { broadcast, destroys } => {
                self.ask(client, Subject::Release { broadcast, destroys })
            }
            Ask::Watch => {
                self.programs.watchers.insert(client);
            }
            Ask::Publish { .. } | Ask::Read | Ask::ReadSome(_) => {
                self.reply(client, Reply::Failed("this request is out of place".into()))
            }
        }
    }

    pub(super) fn forget_client(&mut self, client: ClientId) {
        self.programs.watchers.remove(&client);
        self.programs.filters.remove(&client);
        if self.programs.lent_parts.remove(&client).is_some() {
            for part in std::mem::take(&mut self.doomed_parts) {
                self.discard_part(part);
            }
        }
        match self.programs.clients.remove(&client) {
            Some(Client::Asking(request)) => {
                let question =
                    self.programs.questions.get_mut(&request).expect("a question outlasts its clients");
                question.clients.remove(&client);
                if question.clients.is_empty() {
                    self.end_question(request, &Reply::Gone);
                }
            }
            Some(Client::Lent(broadcast, dest)) => {
                let pins = self.programs.pins.get_mut(&broadcast).expect("what is lent is pinned");
                *pins -= 1;
                if *pins == 0 {
                    self.programs.pins.remove(&broadcast);
                    self.prune_again(&dest);
                }
            }
            Some(Client::TakingIn(broadcast)) => {
                self.programs.publishing.remove(&broadcast);
                self.abandon(broadcast, Remains::Nothing);
            }
            Some(Client::LookingUp(_)) | None => {}
        }
    }

    /// Finds the content that a program wants on this node, or else asks the tracker.
    pub(super) fn look_up(&mut self, client: ClientId) {
        let Some(Client::LookingUp(what)) = self.programs.clients.get(&client) else { return };
        match what.clone() {
            Wanted::Dest(dest)
                if self.catalogue.own(&dest).is_empty() && !self.health.is_loading(Place::Dest) =>
            {
                self.ask(client, Subject::Find(Wanted::Dest(dest)));
            }
            Wanted::Dest(dest) => {
                let work = self.work(&dest);
                work.needs_look = true;
                work.gets.push(client);
            }
            Wanted::Id(id) => {
                // A value may be destroyed at any time.
                let mut copies = self.catalogue.with_id(id);
                let found = copies.find(|(_, copy)| {
                    !copy.record.is_damaged
                        && copy.record.dest.publisher().is_none()
                        && !copy.record.dest.is_object()
                });
                let found = found.map(|(name, _)| name.broadcast);
                drop(copies);
                match found {
                    Some(broadcast) => self.lend_or_ask(client, broadcast),
                    None => self.ask(client, Subject::Find(Wanted::Id(id))),
                }
            }
            Wanted::Broadcast(broadcast) => self.lend_or_ask(client, broadcast),
            what @ Wanted::Version(..) => self.ask(client, Subject::Find(what)),
        }
    }

    /// Of a dest, only the version that lies there counts, also if it has to be fetched again.
    pub(super) fn lend_current(&mut self, client: ClientId, dest: &Dest) {
        if !self.programs.clients.contains_key(&client) {
            return;
        }
        match self.catalogue.current(dest) {
            Some((name, _)) => self.lend_or_ask(client, name.broadcast),
            None => self.ask(client, Subject::Find(Wanted::Dest(dest.clone()))),
        }
    }

    /// An object of the mirror is only for those whom its upstream allows to read it.
    fn lend_or_ask(&mut self, client: ClientId, broadcast: BroadcastId) {
        if self.catalogue.intact(broadcast).is_some_and(|(_, copy)| !copy.record.dest.is_object()) {
            self.lend(client, broadcast);
        } else {
            self.ask(client, Subject::Find(Wanted::Broadcast(broadcast)));
        }
    }

    fn lend(&mut self, client: ClientId, broadcast: BroadcastId) {
        let held = self.use_copy(broadcast);
        self.pin_and_reply(client, held);
    }

    /// Counts the copy as used just now. The caller pins it.
    pub(super) fn use_copy(&mut self, broadcast: BroadcastId) -> Held {
        let (name, copy) = self.catalogue.intact(broadcast).expect("only an intact copy is lent");
        let version = copy.record.version.map(|version| version.number);
        let about = About { broadcast, dest: copy.record.dest.clone(), version, seal: copy.record.seal };
        let place = copy.place;
        self.health.note_used(place, name);
        let now = self.now;
        self.catalogue.update(name, |copy| {
            copy.used_at = now;
            copy.is_fresh = false;
        });
        self.held(about, place, name)
    }

    /// The files that this program has selected are there. The fetch stays for as long as it does.
    pub(super) fn lend_part(&mut self, client: ClientId, id: TransferId) {
        let request = self.programs.awaited[&id.broadcast];
        let question = self.programs.questions.get_mut(&request).expect("it waits");
        let Some((about, _)) = question.progress.clone() else { return };
        question.clients.remove(&client);
        if question.clients.is_empty() {
            self.end_question(request, &Reply::Gone);
        }
        let fetch = self.fetch_of(id).expect("the fetch is under way");
        let Fetch { place, name, .. } = *fetch;
        self.programs.lent_parts.insert(client, name);
        self.pin_and_reply(client, self.held(about, place, name));
    }

    fn held(&self, about: About, place: Place, name: CopyName) -> Held {
        Held { about, path: self.settings.roots[place].join(STORE_FOLDER).join(name.to_string()) }
    }

    fn pin_and_reply(&mut self, client: ClientId, held: Held) {
        let About { broadcast, dest, .. } = held.about.clone();
        self.programs.clients.insert(client, Client::Lent(broadcast, dest));
        *self.programs.pins.entry(broadcast).or_default() += 1;
        self.reply(client, Reply::Done(held));
    }

    pub(super) fn lend_to_waiting(&mut self, broadcast: BroadcastId) {
        let Some(&request) = self.programs.awaited.get(&broadcast) else { return };
        let Some((_, copy)) = self.catalogue.intact(broadcast) else { return };
        // The tracker has only the sender's word for an id.
        let promised = self.programs.questions.get(&request).and_then(|question| question.progress.as_ref());
        if let Some((about, _)) = promised.filter(|(about, _)| !about.dest.is_object())
            && about.seal.id != copy.record.seal.id
        {
            let why = format!(
                "the content has id {}, and the tracker names {}",
                copy.record.seal.id, about.seal.id
            );
            return self.end_question(request, &Reply::Failed(why));
        }
        if let Some(question) = self.programs.take_question(request) {
            for client in question.clients {
                self.lend(client, broadcast);
            }
        }
    }

    fn ask(&mut self, client: ClientId, subject: Subject) {
        let is_asked = self.contact.lost.is_none();
        let (request, is_new) = self.join_question(client, subject, is_asked);
        if is_new && is_asked {
            self.report(self.programs.questions[&request].report(request));
        }
    }

    /// Returns the question's number, and whether it is new. Only those for a broadcast are shared, since the answer to
    /// any other may be out of date by the time that the next program asks.
    fn join_question(&mut self, client: ClientId, subject: Subject, is_asked: bool) -> (u64, bool) {
        let programs = &mut self.programs;
        let new = Question {
            subject,
            clients: BTreeSet::new(),
            since: self.now,
            is_asked,
            awaits_send: false,
            progress: None,
        };
        programs.questions_made += 1;
        let mut request = programs.questions_made;
        if let Some(broadcast) = new.content() {
            request = *programs.awaited.entry(broadcast).or_insert(request);
            programs.unwanted.remove(&broadcast);
        }
        let question = programs.questions.entry(request).or_insert(new);
        question.clients.insert(client);
        programs.clients.insert(client, Client::Asking(request));
        let is_new = request == programs.questions_made;
        if let Some((about, held_bytes)) = question.progress.clone() {
            self.reply(client, Reply::Progress { about, held_bytes });
        }
        (request, is_new)
    }

    /// Gives all who wait for it their last reply.
    fn end_question(&mut self, request: u64, reply: &Reply) {
        let Some(question) = self.programs.take_question(request) else { return };
        if let Some(broadcast) = question.content() {
            self.programs.unwanted.insert(broadcast, self.now);
        }
        // Nobody has a handle to it.
        if let Subject::Publish(spec, _) = &question.subject {
            self.programs.publishing.remove(&spec.broadcast);
            self.abandon(spec.broadcast, Remains::Nothing);
        }
        for client in question.clients {
            self.reply(client, reply.clone());
        }
    }

    pub(super) fn handle_answer(&mut self, request: u64, answer: Found) {
        let has_late_answers = self.contact.features.has(Feature::LateAnswers);
        let question = self.programs.questions.get_mut(&request);
        let reply = match (answer, question) {
            (Found::Here(hold), _) => return self.handle_found(request, *hold),
            (_, None) => return,
            (Found::NotYet, Some(question)) => {
                question.awaits_send =
                    matches!(question.subject, Subject::Find(_)) && question.progress.is_none();
                question.is_asked = has_late_answers && matches!(question.subject, Subject::Find(_));
                return;
            }
            (Found::Failed(why), Some(question)) => {
                let fetch = question.content().and_then(|broadcast| self.entries.get(&broadcast)?.fetch());
                if fetch.is_some_and(|fetch| fetch.is_whole()) {
                    return;
                }
                Reply::Failed(why)
            }
            (Found::Gone, _) => Reply::Gone,
            (Found::Released, _) => Reply::Released,
        };
        self.end_question(request, &reply);
    }

    /// The tracker now counts on the node to fetch the content or to say that it does not, even if the program has left.
    fn handle_found(&mut self, request: u64, hold: Hold) {
        let broadcast = hold.spec.broadcast;
        let is_for_content = self.programs.awaited.get(&broadcast) == Some(&request);
        if !is_for_content && let Some(question) = self.programs.take_question(request) {
            self.programs.publishing.remove(&broadcast);
            for client in question.clients {
                self.join_question(client, Subject::Find(Wanted::Broadcast(broadcast)), true);
            }
        }
        let question = self
            .programs
            .awaited
            .get(&broadcast)
            .and_then(|request| self.programs.questions.get_mut(request));
        match (question, hold.version) {
            (Some(question), Some(version)) if question.progress.is_none() => {
                let about = About {
                    broadcast,
                    dest: hold.dest.clone(),
                    version: Some(version.number),
                    seal: version.seal,
                };
                question.progress = Some((about, 0));
                question.awaits_send = false;
                self.show_progress(broadcast, 0);
            }
            (Some(_), _) => {}
            (None, _) => {
                self.programs.unwanted.entry(broadcast).or_insert(self.now);
            }
        }
        self.add_order(FetchOrder { hold, goal: Goal::Get, priority: Priority::Waited });
    }

    pub(super) fn show_progress(&mut self, broadcast: BroadcastId, held_bytes: u64) {
        let Some(question) = self
            .programs
            .awaited
            .get(&broadcast)
            .and_then(|request| self.programs.questions.get_mut(request))
        else {
            return;
        };
        let Some((about, shown_bytes)) = &mut question.progress else { return };
        *shown_bytes = held_bytes;
        for &client in &question.clients {
            self.actions
                .push_back(Action::Reply(client, Reply::Progress { about: about.clone(), held_bytes }));
        }
    }

    pub(super) fn fail_programs(&mut self, broadcast: BroadcastId, why: &str) {
        self.fail_publishing(broadcast, why);
        if let Some(&request) = self.programs.awaited.get(&broadcast) {
            self.end_question(request, &Reply::Failed(why.into()));
        }
    }

    pub(super) fn fail_programs_that_want_all(&mut self, broadcast: BroadcastId, why: &str) {
        let waiting = &self.programs.questions[&self.programs.awaited[&broadcast]].clients;
        for client in Vec::from_iter(
            waiting.iter().copied().filter(|client| !self.programs.filters.contains_key(client)),
        ) {
            self.reply(client, Reply::Failed(why.into()));
            self.forget_client(client);
        }
    }

    pub(super) fn review_questions(&mut self) {
        let is_polled = !self.contact.features.has(Feature::LateAnswers);
        let mut expired = Vec::new();
        for (&request, question) in &mut self.programs.questions {
            question.is_asked &= !(is_polled && matches!(question.subject, Subject::Find(_)));
            let is_unheard = matches!(question.subject, Subject::Find(Wanted::Version(..)))
                && !self.contact.features.has(Feature::Operating);
            if let Some((lost_since, why)) = &self.contact.lost {
                let is_flowing = question.content().and_then(|id| self.entries.get(&id)?.fetch()).is_some();
                let timeout = if is_flowing { TRACKER_TIMEOUT_WHILE_FLOWING } else { TRACKER_TIMEOUT };
                if self.now - lost_since.max(question.since) > timeout {
                    expired.push((request, Reply::Failed(why.clone())));
                }
            } else if is_unheard {
                expired.push((request, Reply::Failed("--version needs a newer tracker; upgrade it".into())));
            } else if question.awaits_send {
                // Saying it again shows a `get` that the wait is not this node's fault.
                self.actions
                    .extend(question.clients.iter().map(|&client| Action::Reply(client, Reply::Searching)));
            }
        }
        for (request, reply) in expired {
            self.end_question(request, &reply);
        }
        self.send_questions();
    }

    /// Tells those that wait for their turn, or for a check, that this is no stall.
    pub(super) fn reassure_programs(&mut self) {
        let mut clients = Vec::new();
        if Place::ALL.iter().all(|&place| !self.seems_stalled(place)) {
            clients.extend(self.checks.waiting_clients());
        }
        for broadcast in self.fetches_in_line() {
            if let Some(request) = self.programs.awaited.get(&broadcast) {
                clients.extend(&self.programs.questions[request].clients);
            }
        }
        for client in clients {
            self.reply(client, Reply::Searching);
        }
    }

    pub(super) fn send_questions(&mut self) {
        for (&request, question) in self.programs.questions.iter_mut().filter(|_| self.contact.lost.is_none())
        {
            if !std::mem::replace(&mut question.is_asked, true) {
                self.actions.push_back(Action::Report(question.report(request)));
            }
        }
    }

    pub(super) fn cancel_unwanted_fetches(&mut self) {
        let now = self.now;
        let Programs { unwanted, pins, .. } = &mut self.programs;
        let expired = unwanted.extract_if(.., |broadcast, since| {
            now - *since >= UNWANTED_TIMEOUT && !pins.contains_key(broadcast)
        });
        for (broadcast, _) in Vec::from_iter(expired) {
            let entry = self.entries.get(&broadcast);
            if entry.and_then(|entry| entry.order.as_ref()).is_some_and(|order| order.goal == Goal::Get) {
                self.act(Action::Info(format!("no program waits for broadcast {broadcast} any more")));
                self.report(Report::Cancelled { broadcast });
                self.abandon(broadcast, Remains::Everything);
            }
        }
    }

    /// The value's bytes are taken in like a fetch, as the pinned copy behind a handle.
    pub(super) fn start_publishing(&mut self, client: ClientId, spec: Spec) {
        if let Err(why) = spec.plan.check() {
            return self.reply(client, Reply::Failed(why.0));
        }
        let broadcast = spec.broadcast;
        self.programs.clients.insert(client, Client::TakingIn(broadcast));
        self.programs.publishing.insert(broadcast, client);
        let hold = Hold { spec, dest: Dest::value(self.settings.id, broadcast), force: false, version: None };
        self.add_order(FetchOrder { hold, goal: Goal::Publish(client), priority: Priority::Waited });
    }

    pub(super) fn announce_value(&mut self, client: ClientId, spec: Spec, seal: Seal) {
        self.ask(client, Subject::Publish(spec.into(), seal));
    }

    /// A value cannot start over, since its bytes are read once.
    pub(super) fn fail_publishing(&mut self, broadcast: BroadcastId, why: &str) {
        if let Some(&client) = self.programs.publishing.get(&broadcast) {
            self.reply(client, Reply::Failed(why.into()));
            self.forget_client(client);
        }
    }

    pub(super) fn notify_watchers(&mut self) {
        self.actions
            .extend(self.programs.watchers.iter().map(|&client| Action::Reply(client, Reply::Delivered)));
    }

    fn reply(&mut self, client: ClientId, reply: Reply) {
        self.act(Action::Reply(client, reply));
    }
}
