//! Programs on the nodes: they get dests and ids, and publish and use values.

use std::{collections::BTreeMap, rc::Rc, sync::Arc};

use rand::RngExt;
use strew_peer::{
    content::{Content, Notice},
    disk::Place,
    ingest::{Cutter, Pager},
    local::{Ask, Get, Held, Reply},
    node::{ClientId, Event, TransferId},
};
use strew_protocol::{
    control::Wanted,
    signing::Signer,
    spec::{BroadcastId, Compress, Plan, Spec, Strategy},
};

use super::{World, samples::Sample};

#[derive(Default)]
pub struct Programs {
    running: BTreeMap<ClientId, Program>,
    /// Also those whose publishing has failed.
    values: Vec<BroadcastId>,
}

struct Program {
    host: usize,
    what: Wanted,
    /// The only file that it wants, if the content is a tree.
    chosen: Option<&'static str>,
    attempts: usize,
    /// What it publishes, and the seed of the key that signs that.
    value: Option<(Rc<Sample>, [u8; 32])>,
}

impl Programs {
    pub fn running(&self) -> Option<String> {
        self.running
            .values()
            .next()
            .map(|program| format!("a program on n{} waits for {:?}", program.host, program.what))
    }

    pub fn published(&self) -> Vec<BroadcastId> {
        self.values.clone()
    }
}

impl World {
    /// Often several programs ask for the same thing at once.
    pub(super) fn start_get(&mut self) {
        let host = self.any_host();
        let what = match self.books.any_id(&mut self.rng) {
            Some(id) if self.rng.random() => Wanted::Id(id),
            _ => Wanted::Dest(self.any_dest()),
        };
        for _ in 0..self.rng.random_range(1..4) {
            let get = Get::new(what.clone());
            let chosen = ["a", "d/b", "f", "large", "twin"].get(self.rng.random_range(0..10)).copied();
            let delay = self.delay();
            self.after(delay, move |world| world.ask_node_for(host, get, chosen, 0));
        }
    }

    pub(super) fn start_value_request(&mut self) {
        let values = &self.programs.values;
        let Some(&value) = values.get(self.rng.random_range(0..values.len().max(1))) else {
            return self.start_get();
        };
        match self.rng.random_range(0..4) {
            0 => {
                let destroys = self.rng.random();
                self.start_release(value, destroys);
            }
            _ => {
                let host = self.any_host();
                self.ask_node(host, Get::new(Wanted::Broadcast(value)), 0);
            }
        }
    }

    pub(super) fn ask_node(&mut self, host: usize, get: Get, attempts: usize) {
        self.ask_node_for(host, get, None, attempts);
    }

    fn ask_node_for(&mut self, host: usize, get: Get, chosen: Option<&'static str>, attempts: usize) {
        if self.hosts[host].process.is_none() {
            return;
        }
        let client = ClientId(self.new_id());
        self.trace(|| format!("{client:?} on n{host} asks {get:?}"));
        self.programs
            .running
            .insert(client, Program { host, what: get.what.clone(), chosen, attempts, value: None });
        let ask = match chosen {
            Some(path) => Ask::GetSome(get, vec![format!("/{path}").parse().expect("a path is a pattern")]),
            None => Ask::Get(get),
        };
        self.tell_node(host, Event::Ask(client, ask));
        self.maybe_give_up(client);
    }

    fn maybe_give_up(&mut self, client: ClientId) {
        if self.rng.random_bool(0.15) {
            let delay = self.delay();
            self.after(delay, move |world| world.end_program(client));
        }
    }

    pub(super) fn start_publishing(&mut self) {
        let host = self.any_host();
        if self.hosts[host].process.is_none() {
            return;
        }
        let client = ClientId(self.new_id());
        let sample = Rc::new(Sample::file(&mut self.rng, 0o444));
        let seed = self.rng.random();
        let broadcast = BroadcastId(self.rng.random());
        let plan = Plan { compress: Compress::Off, ..Plan::new(Strategy::Swarm, Some(sample.size())) };
        let spec = Spec { broadcast, origin: Signer::from_seed(&seed).public(), plan };
        self.trace(|| format!("{client:?} on n{host} publishes {broadcast}"));
        self.books.add_value(broadcast, sample.clone());
        self.programs.values.push(broadcast);
        let program = Program {
            host,
            what: Wanted::Broadcast(broadcast),
            chosen: None,
            attempts: 0,
            value: Some((sample, seed)),
        };
        self.programs.running.insert(client, program);
        self.tell_node(host, Event::Publish(client, spec.into()));
        self.maybe_give_up(client);
    }

    pub(super) fn take_in_value(
        &mut self,
        host: usize,
        id: TransferId,
        client: ClientId,
        content: Arc<Content>,
    ) {
        let (sample, seed) = self.programs.running[&client].value.clone().expect("only a value is taken in");
        let write = move |_: &mut Self| {
            let signer = Signer::from_seed(&seed);
            let mut cutter = Cutter::new(&content.spec.plan);
            let mut pager = Pager::new(sample.kind());
            while !cutter.is_done() {
                let cut = cutter.cut(None);
                let bytes = &sample.bytes(&[])[cut.position as usize..][..cut.len];
                match content.write_own(cut, bytes) {
                    Ok(hashed) => pager.add(hashed),
                    Err(error) => return Notice::WriteFailed(error.to_string()),
                }
                while pager
                    .sign_page(&mut content.manifest(), &signer, false)
                    .expect("a file makes a manifest")
                {}
            }
            content.completion(0.0)
        };
        self.on_disk(host, Place::Cache, write, move |world, notice| {
            world.tell_node(host, Event::Transfer(id, notice))
        });
    }

    pub(super) fn reply_to_program(&mut self, host: usize, client: ClientId, reply: Reply) {
        self.trace(|| format!("{client:?} gets {reply:?}"));
        match reply {
            Reply::Done(held) => self.after(0.0, move |world| world.use_copy(host, client, held)),
            Reply::Failed(_) | Reply::Gone => self.after(0.0, move |world| world.end_program(client)),
            _ => {}
        }
    }

    /// As real programs do, it checks the copy, and asks again if that is damaged.
    fn use_copy(&mut self, host: usize, client: ClientId, held: Held) {
        let Some(&Program { ref what, chosen, attempts, .. }) = self.programs.running.get(&client) else {
            return;
        };
        let attempts = attempts + 1;
        if self.check_lent(host, &what.clone(), chosen, &held) {
            self.count(if chosen.is_some() { "gets of one file" } else { "gets" });
            let lent_at = self.now;
            let delay = 5.0 * self.delay();
            self.after(delay, move |world| {
                if world.programs.running.contains_key(&client) {
                    world.check_still_lent(host, &held, lent_at);
                    world.end_program(client);
                }
            });
        } else {
            self.end_program(client);
            if attempts < Get::ATTEMPTS {
                self.ask_node_for(host, Get::after_damage(&held), chosen, attempts);
            }
        }
    }

    fn end_program(&mut self, client: ClientId) {
        if let Some(program) = self.programs.running.remove(&client) {
            self.tell_node(program.host, Event::ClientGone(client));
        }
    }

    pub(super) fn end_programs_on(&mut self, host: usize) {
        self.programs.running.retain(|_, program| program.host != host);
    }
}
