//! Fetches of which programs want only some files. Such a fetch never becomes a copy: programs are lent its part, and
//! it is given up when they have left. It turns into a whole one if anyone comes to want all.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
};

use strew_protocol::{manifest::Manifest, spec::BroadcastId};

use super::{
    Action, ClientId, Node, TransferId,
    disks::{Purpose, Queue},
    entry::{Goal, Stage},
    parts::Remains,
};
use crate::{
    content::Selection,
    disk::{DiskError, Done, Job},
    ingest::Filter,
};

#[derive(Default)]
pub struct PartialFetch {
    generation: u64,
    /// The programs whose files this generation selects, and those whose files have arrived.
    selected: BTreeSet<ClientId>,
    ready: BTreeSet<ClientId>,
    manifest: ManifestFile,
}

#[derive(Default, PartialEq)]
enum ManifestFile {
    #[default]
    Missing,
    Writing,
    Written,
}

impl Node {
    /// What each waiting program wants of a content. `None` if all of it is needed.
    pub(super) fn wanted_files(&self, broadcast: BroadcastId) -> Option<BTreeMap<ClientId, Arc<Filter>>> {
        let order = self.entries.get(&broadcast)?.order.as_ref()?;
        (order.goal == Goal::Get && order.hold.spec.plan.is_tree())
            .then(|| self.programs.filters(broadcast))?
    }

    pub(super) fn review_partial_fetches(&mut self) {
        for id in Vec::from_iter(self.partial_fetches.keys().copied()) {
            match self.fetch_of(id).map(|fetch| fetch.stage) {
                Some(Stage::Receiving) => self.review_partial_fetch(id),
                Some(_) => {}
                None => drop(self.partial_fetches.remove(&id)),
            }
        }
    }

    fn review_partial_fetch(&mut self, id: TransferId) {
        let Some(wanted) = self.wanted_files(id.broadcast) else { return self.make_whole(id) };
        let partial = self.partial_fetches.get_mut(&id).expect("it has just been listed");
        let can_lend = partial.manifest == ManifestFile::Written;
        let ready = Vec::from_iter(
            wanted.keys().copied().filter(|client| can_lend && partial.ready.contains(client)),
        );
        if partial.generation == 0 || !wanted.keys().all(|client| partial.selected.contains(client)) {
            partial.generation += 1;
            let generation = partial.generation;
            partial.selected = wanted.keys().copied().collect();
            let filters = Some(wanted.into_values().collect());
            self.act(Action::Select(id.broadcast, Selection { generation, filters }));
        }
        for client in ready {
            self.lend_part(client, id);
        }
    }

    /// Turns a partial fetch into one of every file. If that does not fit, programs that want only some files still get them.
    fn make_whole(&mut self, id: TransferId) {
        let entry = &self.entries[&id.broadcast];
        let order = entry.order.clone().expect("a fetch has an order");
        if order.goes_to_dest() {
            // It starts over under the dest root, where the cache's quota does not apply.
            let sources = entry.sources.clone();
            self.abandon(id.broadcast, Remains::Everything);
            self.entry(id.broadcast, &order.hold.dest).sources = sources;
            return self.add_order(order);
        }
        match self.reserve(id, order.size().unwrap_or(0)) {
            Ok(()) => {
                let generation = self.partial_fetches.remove(&id).expect("it is partial").generation + 1;
                self.act(Action::Select(id.broadcast, Selection { generation, filters: None }));
            }
            Err(why) if order.goal == Goal::Get => self.fail_programs_that_want_all(id.broadcast, &why),
            Err(why) => self.fail(id.broadcast, why),
        }
    }

    /// A partial fetch counts against the quota as it arrives, since its size is known only at its end.
    pub(super) fn grow_partial_fetch(&mut self, id: TransferId, held_bytes: u64) {
        if self.partial_fetches.contains_key(&id)
            && let Err(why) = self.reserve(id, held_bytes)
        {
            self.fail(id.broadcast, why);
        }
    }

    /// Makes room in the cache for the fetch to grow to `size`.
    fn reserve(&mut self, id: TransferId, size: u64) -> Result<(), String> {
        let Some(fetch) = self.fetch_of(id).filter(|fetch| size > fetch.size) else { return Ok(()) };
        // Eviction counts what running fetches have reserved, and `size` includes that.
        let reserved = std::mem::take(&mut fetch.size);
        let evicted = self.evict(size);
        self.fetch_of(id).expect("evicting ends no fetch").size =
            if evicted.is_ok() { size } else { reserved };
        evicted.map_err(|error| error.to_string())
    }

    pub(super) fn handle_selected(
        &mut self,
        id: TransferId,
        generation: u64,
        held_bytes: u64,
        manifest: Arc<Mutex<Manifest>>,
    ) {
        self.grow_partial_fetch(id, held_bytes);
        let Some((name, place, Some(files))) =
            self.fetch_of(id).map(|fetch| (fetch.name, fetch.place, fetch.files.clone()))
        else {
            return;
        };
        let Some(partial) =
            self.partial_fetches.get_mut(&id).filter(|partial| partial.generation == generation)
        else {
            return;
        };
        partial.ready = partial.selected.clone();
        if partial.manifest == ManifestFile::Missing {
            partial.manifest = ManifestFile::Writing;
            let job = Job::WriteManifest { name, files, manifest };
            self.disks.submit(place, Queue::Urgent, job, Purpose::WriteManifest(id));
        }
    }

    pub(super) fn end_write_manifest(&mut self, id: TransferId, result: Result<Done, DiskError>) {
        match (self.partial_fetches.get_mut(&id), result) {
            (Some(partial), Ok(_)) => partial.manifest = ManifestFile::Written,
            (Some(_), Err(error)) => self.explain_write_error(id, error.to_string()),
            (None, _) => {}
        }
    }
}
