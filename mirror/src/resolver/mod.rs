//! The mirror's part in the tracker's process. It asks the upstreams what names mean, once for the cluster.

mod config;
mod hub;
mod recent;
mod registry;
mod saved;

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, mpsc::SyncSender},
    time::Duration,
};

use futures_util::future::join_all;
use reqwest::{Response, Url};
use strew_protocol::{Invalid, frame, invalid};
use strew_sources::{
    client::{self, Client},
    retry::Failure,
};
use strew_tracker::daemon::MirrorRequest;
use strew_transport::Clock;
use tokio::{
    sync::{OnceCell, Semaphore, mpsc},
    task::JoinSet,
    time,
};

pub use self::config::{Config, Registry, UpstreamUrl};
use self::{hub::Hub, recent::Recent, registry::Registries};
use crate::{
    memory::{self, Action, Key, Memory, Settings},
    messages::{Answer, Body, LEAD_BYTES_MAX, Numbered, Question, RELAYED_BYTES_MAX, Reply, UpstreamCheck},
    name::{HUB, Name, Request},
    place::{self, OpenError, Place},
};

/// Questions that wait for the resolver. Then QUIC holds their senders back.
const INBOX: usize = 256;
/// To each upstream at once, for names. As many again may be for the bytes of objects.
const REQUESTS_MAX: usize = 64;
/// The questions about objects' bytes that may be open.
const DOWNLOADS_MAX: usize = 4096;
/// Those who ask are told sooner that there is no answer, but a late one serves their next try.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
const CHECK_TIMEOUT: Duration = Duration::from_secs(5);
const ANSWER_MEBIBYTES_MAX: usize = 16;
/// A question has a path and headers of 64 KiB at most, and a form of 1 MiB.
const QUESTION_BYTES_MAX: usize = 2 << 20;

struct Resolver {
    upstreams: Arc<Upstreams>,
    memory: Memory<Numbered<MirrorRequest>>,
    saved: SyncSender<saved::Change>,
    clock: Clock,
    asking: JoinSet<(Key, Answer)>,
    downloading: JoinSet<()>,
}

struct Upstreams {
    client: Client,
    all: BTreeMap<String, Upstream>,
    registries: Registries,
    /// Where the relayed objects' redirects have led.
    places: Recent<Key, Place>,
    /// By their ranges. Every node asks for the same when an object is slow to begin.
    leads: Recent<(Key, u64, u64), SharedBytes>,
}

/// The first task that needs them downloads them.
type SharedBytes = Arc<OnceCell<Vec<u8>>>;

struct Upstream {
    url: Url,
    turns_for_names: Semaphore,
    turns_for_bytes: Semaphore,
}

/// Runs for as long as the tracker's daemon holds the result, which is `None` if there is no upstream.
pub fn start(config: Config) -> Result<Option<mpsc::Sender<MirrorRequest>>, Invalid> {
    let Config { hub, registries, auth_file, folder } = config;
    let mut all = BTreeMap::new();
    let named = registries.iter().map(|registry| (registry.name.clone(), registry.url.clone()));
    for (name, url) in named.chain(hub.map(|hub| (HUB.into(), hub.0))) {
        let upstream = Upstream {
            url,
            turns_for_names: Semaphore::new(REQUESTS_MAX),
            turns_for_bytes: Semaphore::new(REQUESTS_MAX),
        };
        if all.insert(name.clone(), upstream).is_some() {
            invalid!("--mirror-registry names {name} twice");
        }
    }
    let registries = Registries::new(registries, auth_file)?;
    if all.is_empty() {
        return Ok(None);
    }
    let resolver = Resolver {
        upstreams: Arc::new(Upstreams {
            client: place::http_client()?,
            all,
            registries,
            places: Recent::default(),
            leads: Recent::default(),
        }),
        memory: Memory::new(Settings::TRACKER, saved::load(&folder)),
        saved: saved::start_writer(folder),
        clock: Clock::start(),
        asking: JoinSet::new(),
        downloading: JoinSet::new(),
    };
    let (requests_tx, requests_rx) = mpsc::channel(INBOX);
    tokio::spawn(resolver.run(requests_rx));
    Ok(Some(requests_tx))
}

impl Resolver {
    async fn run(mut self, mut requests: mpsc::Receiver<MirrorRequest>) {
        let mut ticks = time::interval(Duration::from_secs_f64(memory::TICK_INTERVAL));
        ticks.set_missed_tick_behavior(time::MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                request = requests.recv() => match request {
                    Some(request) => self.handle_request(request),
                    None => return,
                },
                Some(Ok((key, answer))) = self.asking.join_next() => self.memory.handle_answer(key, answer.into(), self.clock.now()),
                Some(_) = self.downloading.join_next() => {}
                _ = ticks.tick() => self.memory.tick(self.clock.now()),
            }
            while let Some(action) = self.memory.poll_action() {
                self.perform(action);
            }
        }
    }

    fn handle_request(&mut self, mut asker: MirrorRequest) {
        let bytes = std::mem::take(&mut asker.bytes);
        let Some(Ok((number, question))) =
            (bytes.len() <= QUESTION_BYTES_MAX).then(|| frame::decode::<Numbered<Question>>(&bytes))
        else {
            return;
        };
        let asker = (number, asker);
        match question {
            Question::Resolve(request) => match self.upstreams.parse(&request) {
                Ok(name) => self.memory.handle_question(name, request, asker, self.clock.now()),
                Err(why) => reply(asker, Reply::Answer(Answer::problem(404, why).into())),
            },
            _ if self.downloading.len() >= DOWNLOADS_MAX => {
                reply(asker, Reply::Failed("the tracker has too many open questions".into()));
            }
            question => {
                let upstreams = self.upstreams.clone();
                self.downloading.spawn(async move {
                    let result = time::timeout(ANSWER_TIMEOUT, upstreams.answer(question)).await;
                    let result = result.unwrap_or_else(|_| Err(too_late().into()));
                    reply(asker, result.unwrap_or_else(|failure| Reply::Failed(failure.why().0)));
                });
            }
        }
    }

    fn perform(&mut self, action: Action<Numbered<MirrorRequest>>) {
        match action {
            Action::Ask { key, request, previous } => {
                let upstreams = self.upstreams.clone();
                let asked_at = self.clock.now();
                self.asking.spawn(async move {
                    let result = time::timeout(
                        ANSWER_TIMEOUT,
                        upstreams.resolve(&key.name, &request, previous.as_deref()),
                    )
                    .await;
                    let failed = |failure: Failure| {
                        let url = client::shown(&upstreams.all[key.name.upstream()].url);
                        Answer::problem(502, format!("the tracker cannot use {url}: {}", failure.why()))
                    };
                    let answer = result.unwrap_or_else(|_| Err(too_late().into())).unwrap_or_else(failed);
                    (key, Answer { asked_at, ..answer })
                });
            }
            Action::Reply(asker, answer) => reply(asker, Reply::Answer(answer)),
            Action::Save(name, answer) => drop(self.saved.try_send((name, answer))),
        }
    }
}

impl Upstreams {
    /// Only a name of a listed upstream passes.
    fn parse(&self, request: &Request) -> Result<Name, Invalid> {
        let name = Name::parse(request).map_err(|error| Invalid(error.to_string()))?;
        match name.repository().map(|repository| &repository.registry) {
            Some(registry) if registry == HUB || !self.all.contains_key(registry) => {
                invalid!(
                    "the registry {registry} is not mirrored; the tracker needs --mirror-registry for it"
                )
            }
            None if !self.all.contains_key(HUB) => {
                invalid!("no Hub is mirrored; the tracker needs --mirror-hf")
            }
            _ => Ok(name),
        }
    }

    async fn resolve(
        &self,
        name: &Name,
        request: &Request,
        previous: Option<&Answer>,
    ) -> Result<Answer, Failure> {
        let Upstream { url, turns_for_names, .. } = &self.all[name.upstream()];
        let _turn = turns_for_names.acquire().await;
        let answer = match name.repository() {
            Some(_) => self.registries.resolve(&self.client, url, (name, request), previous).await?,
            None => Hub { client: &self.client, base: url }.resolve(name, request).await?,
        };
        if !(answer.is_success() || (400..600).contains(&answer.status)) {
            invalid!("it answers with status {}", answer.status);
        }
        Ok(answer)
    }

    async fn answer(&self, question: Question) -> Result<Reply, Failure> {
        match question {
            Question::Resolve(_) => unreachable!("names go through the memory"),
            Question::Locate(request) => match self.locate(&self.parse(&request)?, &request).await? {
                (_, _, true) => {
                    invalid!("the registry takes only a password, and the tracker keeps that to itself")
                }
                (url, authorization, false) => Ok(Reply::Located { url: url.into(), authorization }),
            },
            Question::Relay { request, size, range } => {
                self.relay(&request, size, range).await.map(Reply::Bytes)
            }
            Question::CheckUpstreams => Ok(Reply::Upstreams(
                join_all(self.all.iter().map(|(name, upstream)| self.check(name, &upstream.url))).await,
            )),
        }
    }

    /// The URL, what to send with it, and whether that is the tracker's own password.
    async fn locate(&self, name: &Name, request: &Request) -> Result<(Url, Option<String>, bool), Failure> {
        let base = &self.all[name.upstream()].url;
        match name {
            Name::HubFile { .. } => Ok((url_of(base, name), request.authorization.clone(), false)),
            Name::Blob { .. } => {
                let login = self.registries.login(&self.client, base, name, request).await?;
                Ok((url_of(base, name), login.authorization, login.is_tracker_password))
            }
            _ => invalid!("only files and blobs are downloaded"),
        }
    }

    async fn relay(&self, request: &Request, size: u64, range: Range<u64>) -> Result<Vec<u8>, Failure> {
        if range.is_empty() || range.end - range.start > RELAYED_BYTES_MAX {
            invalid!("the tracker relays at most {RELAYED_BYTES_MAX} bytes at once");
        }
        let key = Key::new(self.parse(request)?, request);
        if range.end - range.start > LEAD_BYTES_MAX {
            return self.download(key, request, size, range).await;
        }
        let lead = self.leads.get_or_insert((key.clone(), range.start, range.end), Arc::default);
        lead.get_or_try_init(|| self.download(key, request, size, range)).await.cloned()
    }

    async fn download(
        &self,
        key: Key,
        request: &Request,
        size: u64,
        range: Range<u64>,
    ) -> Result<Vec<u8>, Failure> {
        let _turn = self.all[key.name.upstream()].turns_for_bytes.acquire().await;
        let place = match self.places.get(&key) {
            Some(place) => place,
            None => {
                let (url, authorization, _) = self.locate(&key.name, request).await?;
                Place::new(url, authorization.as_deref())
            }
        };
        let opened = place.open(&self.client, &range, size).await;
        let mut body = opened.inspect_err(|_| self.places.remove(&key)).map_err(OpenError::why)?;
        self.places.get_or_insert(key, || body.place.clone());
        body.read_all(range).await
    }

    async fn check(&self, name: &str, url: &Url) -> UpstreamCheck {
        let check = async {
            if let Some(registry) = self.registries.all.iter().find(|registry| registry.name == name) {
                return self.registries.check(&self.client, registry).await;
            }
            // Without a token, a Hub refuses this, and that shows as much as success.
            let reply = self
                .client
                .request(&client::join(url, ["api", "whoami-v2"]), &Default::default(), None)
                .await?;
            match client::refusal(&reply.response, None) {
                failure @ Failure::Temporary { .. } => Err(failure),
                Failure::Permanent(_) => Ok(()),
            }
        };
        let problem = match time::timeout(CHECK_TIMEOUT, check).await {
            Ok(result) => result.err().map(|failure| failure.why().0),
            Err(_) => Some(format!("it has not answered in {} s", CHECK_TIMEOUT.as_secs())),
        };
        UpstreamCheck { name: name.into(), url: client::shown(url), problem }
    }
}

fn reply((number, asker): Numbered<MirrorRequest>, reply: Reply) {
    asker.answer(frame::encode(&(number, reply)));
}

fn too_late() -> Invalid {
    Invalid(format!("it has not answered in {} s", ANSWER_TIMEOUT.as_secs()))
}

fn url_of(base: &Url, name: &Name) -> Url {
    let (path, query) = name.at_upstream();
    let mut url = client::join(base, path);
    url.set_query(Some(query).filter(|query| !query.is_empty()));
    url
}

/// The upstream's status and body, and these of its headers.
async fn passed_on(mut response: Response, headers: &[&str]) -> Result<Answer, Failure> {
    let body = client::read_body(&mut response, ANSWER_MEBIBYTES_MAX).await?;
    let mut answer = Answer::new(response.status().as_u16(), Body::Bytes(body));
    copy_headers(&response, headers, &mut answer);
    Ok(answer)
}

fn copy_headers(response: &Response, names: &[&str], answer: &mut Answer) {
    for &name in names {
        if let Some(value) = client::text(response, name) {
            answer.set_header(name, value);
        }
    }
}
