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
        let wanted = self.wanted_files(id.broadcast);
        let partial = self.partial_fetches.get_mut(&id).expect("it has just been listed");
        let generation = partial.generation + 1;
        let Some(wanted) = wanted else {
            self.partial_fetches.remove(&id);
            self.act(Action::Select(id.broadcast, Selection { generation, filters: None }));
            let size = self.entries[&id.broadcast].order.as_ref().and_then(|order| order.size());
            return self.grow_fetch(id, size.unwrap_or(0));
        };
        let can_lend = partial.manifest == ManifestFile::Written;
        let ready = Vec::from_iter(
            wanted.keys().copied().filter(|client| can_lend && partial.ready.contains(client)),
        );
        if partial.generation == 0 || !wanted.keys().all(|client| partial.selected.contains(client)) {
            partial.generation = generation;
            partial.selected = wanted.keys().copied().collect();
            let filters = Some(wanted.into_values().collect());
            self.act(Action::Select(id.broadcast, Selection { generation, filters }));
        }
        for client in ready {
            self.lend_part(client, id);
        }
    }

    /// A partial fetch counts against the quota as it arrives, since its size is known only at its end.
    pub(super) fn grow_fetch(&mut self, id: TransferId, size: u64) {
        let Some(fetch) = self.fetch_of(id).filter(|fetch| size > fetch.size) else { return };
        fetch.size = 0;
        match self.evict(size) {
            Ok(()) => self.fetch_of(id).expect("evicting ends no fetch").size = size,
            Err(error) => self.fail(id.broadcast, error.to_string()),
        }
    }

    pub(super) fn handle_selected(
        &mut self,
        id: TransferId,
        generation: u64,
        held_bytes: u64,
        manifest: Arc<Mutex<Manifest>>,
    ) {
        self.grow_fetch(id, held_bytes);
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
