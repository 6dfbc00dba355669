//! The mirror: an upstream whose tag moves, and that fails, crawls and lies; and readers that pull through their nodes.

use std::{collections::BTreeMap, rc::Rc, sync::Arc};

use bytes::Bytes;
use rand::{Rng, RngExt};
use strew_mirror::{
    memory::{self, Action, Memory, Settings},
    messages::{Answer, Body},
    name::{Name, Request},
};
use strew_peer::{
    content::{Content, Input},
    disk::{Place, Volume},
    local::Held,
    node::{ClientId, Event, ObjectAction, ObjectError, ObjectEvent, TransferId},
};
use strew_protocol::{
    Seconds,
    dest::STORE_FOLDER,
    digest::{Algorithm, Digest},
    object::{Lease, Object, ObjectKey, Route},
    spec::{Block, BroadcastId},
};

use super::{World, faults::DURATION_MAX};

const TARGET: &str = "/hf/org/name/resolve/main/file";
/// Some are larger than the smaller quotas.
const SIZES: [usize; 5] = [1, 64 << 10, 70_000, 200_000, 400_000];

#[derive(Default)]
pub struct Mirror {
    /// What the tag has meant, each since its time.
    versions: Vec<(Seconds, Rc<Version>)>,
    down_until: Seconds,
    lies_until: Seconds,
    pub has_lied: bool,
    /// By host.
    no_route_until: BTreeMap<usize, Seconds>,
    crawls_until: BTreeMap<usize, Seconds>,
    /// The tracker's, with its process's number.
    memory: Option<(u64, Memory<ClientId>)>,
    saved: BTreeMap<Name, Answer>,
    readers: BTreeMap<ClientId, Reader>,
    /// The number of each feed that runs.
    feeds: BTreeMap<(usize, BroadcastId), u64>,
    /// Nothing is wrong any more, so no reader may fail for the upstream's sake.
    is_healed: bool,
}

struct Version {
    key: ObjectKey,
    bytes: Bytes,
}

struct Reader {
    host: usize,
    asked_at: Seconds,
    /// Once the name is resolved.
    version: Option<Rc<Version>>,
    content: Option<Arc<Content>>,
}

#[derive(Clone)]
struct Feed {
    number: u64,
    host: usize,
    id: TransferId,
    lease: Lease,
    content: Arc<Content>,
    version: Rc<Version>,
}

impl Mirror {
    pub fn waiting_reader(&self) -> Option<String> {
        self.readers
            .iter()
            .next()
            .map(|(client, reader)| format!("{client:?} on n{} waits for an object", reader.host))
    }

    pub fn stop_feed(&mut self, host: usize, broadcast: BroadcastId) {
        self.feeds.remove(&(host, broadcast));
    }

    pub fn end_readers_on(&mut self, host: usize) {
        self.readers.retain(|_, reader| reader.host != host);
    }
}

impl World {
    /// Most nodes pull at nearly the same time.
    pub(super) fn start_pull(&mut self) {
        if self.mirror.versions.is_empty() || self.rng.random_bool(0.4) {
            self.move_tag();
        }
        for _ in 0..self.rng.random_range(1..=2 * self.hosts.len()) {
            let host = self.any_host();
            let delay = self.delay();
            self.after(delay, move |world| world.start_reader(host));
        }
    }

    /// Every node pulls a new version. Returns how many bytes that has.
    pub(super) fn pull_everywhere(&mut self) -> u64 {
        self.mirror.is_healed = true;
        self.mirror.has_lied = false;
        self.move_tag();
        self.after(memory::LIFETIME + 1.0, |world| {
            (0..world.hosts.len()).for_each(|host| world.start_reader(host))
        });
        self.mirror.versions.last().expect("the tag has just moved").1.key.size
    }

    fn move_tag(&mut self) {
        let mut bytes = vec![0; SIZES[self.rng.random_range(0..SIZES.len())]];
        self.rng.fill_bytes(&mut bytes);
        let key = ObjectKey { digest: Digest::of(Algorithm::Sha256, &bytes), size: bytes.len() as u64 };
        self.mirror.versions.push((self.now, Rc::new(Version { key, bytes: bytes.into() })));
    }

    pub(super) fn start_upstream_fault(&mut self) {
        let host = self.any_host();
        let until = self.now + DURATION_MAX * self.delay().powf(0.4);
        let (kind, end) = match self.rng.random_range(0..4) {
            0 => ("upstream outages", &mut self.mirror.down_until),
            1 => ("lying upstreams", &mut self.mirror.lies_until),
            2 => ("missing routes", self.mirror.no_route_until.entry(host).or_default()),
            _ => ("crawling downloads", self.mirror.crawls_until.entry(host).or_default()),
        };
        *end = end.max(until);
        self.trace(|| format!("fault on n{host} until {until}: {kind}"));
        self.count(kind);
    }

    fn start_reader(&mut self, host: usize) {
        if self.hosts[host].process.is_none() || !self.is_tracker_up() {
            return;
        }
        let client = ClientId(self.new_id());
        self.mirror.readers.insert(client, Reader { host, asked_at: self.now, version: None, content: None });
        if self.mirror.memory.is_none() {
            self.mirror.memory =
                Some((self.new_id(), Memory::new(Settings::TRACKER, self.mirror.saved.clone())));
        }
        let request = Request { target: TARGET.into(), ..Request::default() };
        let name = Name::parse(&request).expect("it names a file");
        let (process, memory) = self.mirror.memory.as_mut().expect("it has just been made");
        memory.handle_question(name, request, client, self.now);
        let process = *process;
        self.drain_memory(process);
    }

    /// Those who wait for a name ask the next tracker. Here they give up.
    pub(super) fn stop_resolver(&mut self) {
        self.mirror.memory = None;
        self.mirror.readers.retain(|_, reader| reader.version.is_some());
    }

    fn memory_of(&mut self, process: u64) -> Option<&mut Memory<ClientId>> {
        self.mirror.memory.as_mut().filter(|(own, _)| *own == process).map(|(_, memory)| memory)
    }

    fn drain_memory(&mut self, process: u64) {
        while let Some(action) = self.memory_of(process).and_then(Memory::poll_action) {
            match action {
                Action::Ask { key, .. } => {
                    self.count("names asked of the upstream");
                    let (_, version) = self.mirror.versions.last().expect("a pull makes a version");
                    let answer = match self.now < self.mirror.down_until {
                        true => Answer::problem(503, "down"),
                        false => Answer::new(200, Body::Object(version.key.clone(), TARGET.into())),
                    };
                    let answer = Answer { asked_at: self.now, ..answer };
                    let delay = self.delay();
                    self.after(delay, move |world| {
                        let now = world.now;
                        if let Some(memory) = world.memory_of(process) {
                            memory.tick(now);
                            memory.handle_answer(key, answer.into(), now);
                            world.drain_memory(process);
                        }
                    });
                }
                Action::Reply(client, answer) => self.handle_resolved(client, &answer),
                Action::Save(name, Some(answer)) => {
                    drop(self.mirror.saved.insert(name, Answer::clone(&answer)))
                }
                Action::Save(name, None) => drop(self.mirror.saved.remove(&name)),
            }
        }
    }

    fn handle_resolved(&mut self, client: ClientId, answer: &Answer) {
        let Some(&Reader { host, asked_at, .. }) = self.mirror.readers.get(&client) else { return };
        let Body::Object(key, _) = &answer.body else {
            if !self.mirror.saved.is_empty() {
                self.fail("a name that was known is not served while the upstream is down".into());
            }
            return drop(self.mirror.readers.remove(&client));
        };
        let versions = &self.mirror.versions;
        let index =
            versions.iter().rposition(|(_, version)| version.key == *key).expect("the upstream has named it");
        let version = versions[index].1.clone();
        let is_outdated =
            versions.get(index + 1).is_some_and(|&(moved_at, _)| moved_at + memory::LIFETIME < asked_at);
        // An outage is remembered for a moment.
        if is_outdated && self.mirror.down_until + 5.0 < asked_at {
            self.fail("a moved tag has not been seen in time".into());
        }
        self.mirror.readers.get_mut(&client).expect("it has just been found").version = Some(version);
        self.read_object(host, client, None);
        if !self.mirror.is_healed && self.rng.random_bool(0.15) {
            let delay = self.delay();
            self.after(delay, move |world| world.end_reader(client));
        }
    }

    fn read_object(&mut self, host: usize, client: ClientId, damaged: Option<BroadcastId>) {
        let key = self.mirror.readers[&client].version.as_ref().expect("the name is resolved").key.clone();
        self.trace(|| format!("{client:?} on n{host} reads {:.15}", key.digest));
        let object = Object { key, name: "hf/org/name/file".into() };
        self.tell_node(host, Event::Object(ObjectEvent::Read { client, object, damaged }));
    }

    fn end_reader(&mut self, client: ClientId) {
        if let Some(reader) = self.mirror.readers.remove(&client) {
            self.tell_node(reader.host, Event::ClientGone(client));
        }
    }

    pub(super) fn perform_on_object(&mut self, host: usize, action: ObjectAction) {
        match action {
            ObjectAction::Arriving(client, broadcast) => {
                let content = self.running_content(host, broadcast);
                self.mirror.readers.get_mut(&client).expect("only a reader is answered").content =
                    Some(content);
            }
            ObjectAction::Stored(client, held) => {
                self.after(0.0, move |world| world.use_object(client, &held))
            }
            ObjectAction::Failed(client, error) => {
                self.trace(|| format!("{client:?} fails: {error}"));
                if let ObjectError::Upstream(why) = &error {
                    if self.mirror.is_healed || why.contains("digest") && !self.mirror.has_lied {
                        self.fail(format!("{client:?} has failed without cause: {why}"));
                    }
                    self.count("objects that could not be had");
                }
                self.after(0.0, move |world| world.end_reader(client));
            }
            ObjectAction::Feed { id, lease, reader } => {
                let version = self.mirror.readers[&reader].version.clone().expect("the name is resolved");
                let content = self.running_content(host, id.broadcast);
                let feed = Feed { number: self.new_id(), host, id, lease, content, version };
                self.mirror.feeds.insert((host, id.broadcast), feed.number);
                let first = feed.content.first_block_to_feed();
                self.count(if first > 0 { "feeds taken over" } else { "feeds" });
                self.download(feed, first);
            }
            ObjectAction::StopFeed(broadcast) => self.mirror.stop_feed(host, broadcast),
        }
    }

    fn running_content(&mut self, host: usize, broadcast: BroadcastId) -> Arc<Content> {
        let transfer = self.process(host).transfers[&broadcast];
        self.links.content(transfer).clone()
    }

    /// As the real reader does, it checks each block, and asks again if one is wrong.
    fn use_object(&mut self, client: ClientId, held: &Held) {
        let Some(Reader { host, version: Some(version), content, .. }) = self.mirror.readers.get(&client)
        else {
            return;
        };
        let (host, version) = (*host, version.clone());
        let is_verified = content.as_ref().is_none_or(|content| content.checked().is_verified);
        if held.about.seal.id.0 != *blake3::hash(&version.bytes).as_bytes() {
            self.fail(format!("{client:?} is lent an object with other bytes"));
        }
        let root = self.hosts[host].disks[Place::Cache]
            .files
            .snapshot(false)
            .open()
            .expect("a snapshot has no faults");
        let name = held.path.file_name().expect("a copy has a name").to_string_lossy();
        let mut bytes = vec![0; version.bytes.len()];
        let file = root.open(format!("{STORE_FOLDER}/{name}").as_bytes(), strew_peer::disk::Access::ReadOwn);
        let is_intact =
            file.and_then(|file| file.read_exact_at(&mut bytes, 0)).is_ok() && bytes == version.bytes;
        self.count(if is_verified { "objects read" } else { "objects read after a new start" });
        if is_intact {
            let delay = self.delay();
            return self.after(delay, move |world| world.end_reader(client));
        }
        self.count("damaged objects");
        self.end_reader(client);
        let again = ClientId(self.new_id());
        self.mirror
            .readers
            .insert(again, Reader { host, asked_at: self.now, version: Some(version), content: None });
        self.read_object(host, again, Some(held.about.broadcast));
    }

    fn is_running(&self, feed: &Feed) -> bool {
        self.mirror.feeds.get(&(feed.host, feed.id.broadcast)) == Some(&feed.number)
    }

    fn download(&mut self, feed: Feed, block: Block) {
        let Feed { host, id, lease, .. } = feed;
        let block_size = feed.content.spec.plan.block_size;
        let start = block_size.offset(block) as usize;
        let Some(rest) = feed.version.bytes.get(start..).filter(|rest| !rest.is_empty()) else { return };
        let mut bytes = rest[..rest.len().min(block_size.bytes())].to_vec();
        let lasts = |until: Option<&Seconds>| until.is_some_and(|&until| self.now < until);
        let has_no_route = lease.route == Route::Direct && lasts(self.mirror.no_route_until.get(&host));
        let is_unreachable = has_no_route || self.now < self.mirror.down_until;
        let seconds = if lasts(self.mirror.crawls_until.get(&host)) { 4.0 } else { 0.3 * self.delay() };
        if self.now < self.mirror.lies_until && self.rng.random_bool(0.3) {
            self.mirror.has_lied = true;
            bytes[0] ^= 1;
        }
        self.on_process(host, self.now + seconds, move |world| {
            if !world.is_running(&feed) {
                return;
            }
            if is_unreachable {
                return world.tell_node(
                    host,
                    Event::Object(ObjectEvent::FeedFailed { id, lease, why: "no answer".into() }),
                );
            }
            let upstream_bytes = bytes.len() as u64;
            *world.tally.entry("bytes from the upstream").or_default() += upstream_bytes;
            world.tell_node(host, Event::Object(ObjectEvent::Fed { id, upstream_bytes }));
            let content = feed.content.clone();
            world.on_disk(
                host,
                Place::Cache,
                move |_| content.feed(block, bytes.into()),
                move |world, input| {
                    if world.is_running(&feed) {
                        let is_stored = matches!(input, Input::Fed(..));
                        let transfer = world.process(host).transfers[&id.broadcast];
                        world.tell_transfer(transfer, input);
                        if is_stored {
                            world.download(feed, block + 1);
                        }
                    }
                },
            );
        });
    }
}
