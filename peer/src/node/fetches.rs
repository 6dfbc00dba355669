//! A content's way from its order to its record: admitted, created, received, synced and recorded.

use std::{
    cmp::Reverse,
    sync::{Arc, Mutex},
};

use rand::RngExt;
use strew_protocol::{
    control::{Report, Summary},
    lock,
    manifest::Manifest,
    object::Object,
    spec::BroadcastId,
};

use super::{
    Action, Node, TransferId, TransferKind,
    admission::Demand,
    catalogue::CopyInfo,
    disks::{DestJob, Purpose, Queue},
    entry::{Fetch, FetchOrder, Goal, Stage, State},
    parts::Part,
    selections::PartialFetch,
};
use crate::{
    blocks::Allowance,
    content::ReuseSource,
    disk::{
        ContentFiles, CopyName, Create, DiskError, Done, Forebear, Job, Label, Place, Record, Replaceable,
    },
};

/// New content draws on this many versions of its own dest, and on as many others.
const REUSED_COPIES_MAX: usize = 8;
/// Content up to this size costs less to fetch than to look for in many copies.
const SMALL_BYTES: u64 = 64 << 10;
const REUSED_COPIES_MAX_IF_SMALL: usize = 2;
/// The manifests of other dests' copies may have one byte for this many of the new content.
const MANIFEST_BYTES_RATIO: u64 = 32;
/// Of the copies that were used last, this many are considered.
const CANDIDATES_MAX: usize = 64;

impl Node {
    pub(super) fn queue_fetch(&mut self, broadcast: BroadcastId) {
        let entry = self.entries.get_mut(&broadcast).expect("an order has an entry");
        let order = entry.order.as_ref().expect("a fetch has an order");
        let descriptors = 1 + 2 * reused_copies_max(order) as u64;
        let demand = Demand { plan: order.hold.spec.plan, size: order.size(), descriptors };
        entry.state = State::Fetching(Box::new(Fetch {
            id: self.admission.request(broadcast, order.priority, demand),
            stage: Stage::Queued,
            name: CopyName { broadcast, nonce: self.rng.random() },
            place: Place::Cache,
            size: 0,
            held_bytes: 0,
            allowance: Allowance::LEAST,
            files: None,
            forebears: Vec::new(),
            started: self.now,
            progressed_at: self.now,
            disk_ms: 0,
            has_made_room: false,
            is_suspect: false,
        }));
    }

    /// `None` if that attempt has been given up.
    pub(super) fn fetch_of(&mut self, id: TransferId) -> Option<&mut Fetch> {
        self.entries.get_mut(&id.broadcast)?.fetch_mut().filter(|fetch| fetch.id == id)
    }

    fn order_of(&self, broadcast: BroadcastId) -> &FetchOrder {
        self.entries[&broadcast].order.as_ref().expect("a fetch has an order")
    }

    /// The fetches that have been admitted.
    pub(super) fn running_fetches(&self) -> impl Iterator<Item = &Fetch> {
        self.admission
            .granted()
            .filter_map(|(id, _)| self.entries.get(&id.broadcast)?.fetch().filter(|fetch| fetch.id == id))
    }

    /// Its dest has its turn when the fetch reaches such a stage.
    pub(super) fn set_stage(&mut self, id: TransferId, stage: Stage) {
        self.fetch_of(id).expect("the fetch is under way").stage = stage;
        self.due.insert(self.entries[&id.broadcast].dest.clone());
    }

    pub(super) fn start_create(&mut self, broadcast: BroadcastId) {
        let order = self.order_of(broadcast).clone();
        let place = if order.goes_to_dest() { Place::Dest } else { Place::Cache };
        let is_partial = self.wanted_files(broadcast).is_some_and(|wanted| !wanted.is_empty());
        let size = order.size().filter(|_| !is_partial).unwrap_or(0);
        if place == Place::Cache
            && let Err(error) = self.evict(size)
        {
            return self.fail(broadcast, error.to_string());
        }
        let device = self.disks.state[place].device;
        let others = self
            .running_fetches()
            .filter(|other| other.has_part() && self.disks.state[other.place].device == device);
        let promised_bytes =
            others.map(|other| other.size.saturating_sub(other.held_bytes)).fold(0, u64::saturating_add);

        let plan = order.hold.spec.plan;
        let dest = order.hold.dest;
        let label = Label { dest: dest.clone(), is_tree: plan.is_tree() };
        let fetch = self
            .entries
            .get_mut(&broadcast)
            .and_then(|entry| entry.fetch_mut())
            .expect("it has been admitted");
        fetch.stage = Stage::Creating;
        fetch.place = place;
        fetch.size = size;
        let is_forebear = |part: &mut Part| {
            part.place == place && part.label == label && !self.programs.uses_part(part.name)
        };
        fetch.forebears.extend(self.abandoned_parts.extract_if(.., is_forebear));
        let create = Create {
            name: fetch.name,
            label,
            replaceable: (place == Place::Dest)
                .then(|| Replaceable { own: self.catalogue.own(&dest), force: order.hold.force }),
            size,
            needed_bytes: if is_partial { 0 } else { size.saturating_add(plan.padding) },
            needed_inodes: plan.entries.filter(|_| !is_partial).unwrap_or(1),
            promised_bytes,
            forebears: fetch
                .forebears
                .iter()
                .map(|part| Forebear { name: part.name, files: part.files.clone() })
                .collect(),
        };
        if is_partial {
            self.partial_fetches.insert(fetch.id, PartialFetch::default());
        }
        let purpose = DestJob::Create(fetch.id);
        self.submit_for_dest(&dest, place, Queue::of(order.priority), Job::Create(create.into()), purpose);
    }

    /// The part of a fetch that has been given up meanwhile is cleaned up next.
    pub(super) fn end_create(&mut self, id: TransferId, result: Result<Done, DiskError>) {
        let Some(fetch) = self.fetch_of(id) else { return };
        match result {
            Ok(Done::Created { files, old_trees }) => self.start_receiving(id, files, old_trees),
            Ok(_) => unreachable!("creating gives files"),
            Err(error) => {
                let lacks_room = matches!(error, DiskError::NoRoom(_));
                let may_retry = lacks_room && !fetch.has_made_room;
                // Any other failure may have left a part, which must be cleaned up.
                if lacks_room {
                    fetch.has_made_room = true;
                    fetch.stage = Stage::MakingRoom;
                }
                let place = fetch.place;
                let forebears = std::mem::take(&mut fetch.forebears);
                if may_retry {
                    self.make_room(place, &self.entries[&id.broadcast].dest.clone());
                } else {
                    self.fail(id.broadcast, error.to_string());
                }
                self.abandoned_parts.extend(forebears);
            }
        }
    }

    fn start_receiving(&mut self, id: TransferId, files: Arc<ContentFiles>, old_trees: Vec<ContentFiles>) {
        let order = self.order_of(id.broadcast).clone();
        let spec = order.hold.spec.clone();
        let now = self.now;
        let fetch = self.fetch_of(id).expect("the fetch is under way");
        fetch.stage = Stage::Receiving;
        fetch.progressed_at = now;
        fetch.files = Some(files.clone());
        let Fetch { name, place, allowance, .. } = *fetch;
        let mut reuse =
            Vec::from_iter((!fetch.forebears.is_empty()).then(|| ReuseSource::Part(files.clone())));
        reuse.extend(old_trees.into_iter().map(ReuseSource::OldTree));
        if !spec.plan.is_tree() {
            for part in std::mem::take(&mut fetch.forebears) {
                self.discard_part(part);
            }
        }
        let kind = match order.goal {
            Goal::Publish(client) => TransferKind::TakeIn { client, spec, files },
            Goal::Object => {
                self.act(Action::Info(format!("fetching {} in broadcast {}", order.hold.dest, id.broadcast)));
                let object =
                    Object::of(&order.hold.dest, &spec.plan).expect("the order was taken for an object's");
                TransferKind::FetchObject { spec, key: object.key, files }
            }
            Goal::Deliver | Goal::Get => {
                self.act(Action::Info(format!("fetching {} in broadcast {}", order.hold.dest, id.broadcast)));
                reuse.extend(self.twin_parts(id, &order, place));
                reuse.extend(self.reusable_copies(&order, place));
                TransferKind::Fetch { spec, files, reuse }
            }
        };
        self.start_transfer(id, name, place, allowance, kind);
        self.note_object_arriving(id.broadcast);
    }

    /// A sender that has been killed counts as alive for a while, and may be started again sooner.
    fn twin_parts(&self, id: TransferId, order: &FetchOrder, place: Place) -> Vec<ReuseSource> {
        let size = order.size().unwrap_or(0);
        let twin = |broadcast: &BroadcastId| {
            let entry = &self.entries[broadcast];
            let is_alike = entry.order.as_ref()?.hold.spec.plan.is_tree() == order.hold.spec.plan.is_tree();
            let fetch = entry.fetch().filter(|fetch| is_alike && fetch.id != id && fetch.place == place)?;
            fetch.files.clone().filter(|_| fetch.size == size || fetch.size == 0).map(ReuseSource::Part)
        };
        self.dests[&order.hold.dest].contents.iter().filter_map(twin).collect()
    }

    /// The copies that new content is likely to share bytes with, the likeliest first.
    fn reusable_copies(&self, order: &FetchOrder, place: Place) -> Vec<ReuseSource> {
        let size = order.size();
        let is_usable = |copy: &CopyInfo| copy.place == place || !self.seems_stalled(copy.place);
        let likeliest_first = |copies: &mut Vec<(CopyName, &CopyInfo)>| {
            copies.sort_by_key(|&(name, copy)| {
                let is_other_content = name.broadcast != order.hold.spec.broadcast;
                let has_other_size = Some(copy.record.seal.size) != size;
                (
                    is_other_content,
                    copy.record.is_damaged,
                    has_other_size,
                    Reverse(copy.used_at.to_bits()),
                    name,
                )
            });
        };
        let mut own = Vec::from_iter(self.catalogue.of_dest(&order.hold.dest));
        own.retain(|(name, copy)| is_usable(copy) || name.broadcast == order.hold.spec.broadcast);
        likeliest_first(&mut own);
        own.truncate(reused_copies_max(order));

        let candidates =
            if reused_copies_max(order) < REUSED_COPIES_MAX { REUSED_COPIES_MAX } else { CANDIDATES_MAX };
        let mut others =
            Vec::from_iter(size.into_iter().flat_map(|size| self.catalogue.with_size(size)).take(candidates));
        for place in Place::ALL {
            others.extend(self.catalogue.in_place(place).rev().take(candidates));
        }
        others.retain(|(_, copy)| {
            is_usable(copy) && copy.record.dest != order.hold.dest && !copy.record.dest.is_object()
        });
        likeliest_first(&mut others);
        others.dedup_by_key(|(name, _)| *name);
        let mut manifest_budget = (size.unwrap_or(0) / MANIFEST_BYTES_RATIO).max(SMALL_BYTES);
        others.retain(|(_, copy)| {
            let rest = manifest_budget.checked_sub(copy.manifest_bytes);
            manifest_budget = rest.unwrap_or(manifest_budget);
            rest.is_some() || Some(copy.record.seal.size) == size
        });
        others.truncate(reused_copies_max(order));

        let source = |(name, copy): (CopyName, &CopyInfo)| ReuseSource::Copy {
            place: copy.place,
            name,
            is_same_dest: copy.record.dest == order.hold.dest,
        };
        own.into_iter().chain(others).map(source).collect()
    }

    /// Serving goes on while the content is synced.
    pub(super) fn start_sync(&mut self, id: TransferId, summary: Summary, manifest: Arc<Mutex<Manifest>>) {
        let Some(fetch) = self.fetch_of(id).filter(|fetch| fetch.stage == Stage::Receiving) else { return };
        let seal = lock(&manifest).seal().expect("whole content has a sealed manifest");
        fetch.stage = Stage::Syncing { seal, summary };
        fetch.held_bytes = fetch.size;
        let files = fetch.files.clone().expect("a fetch that receives has files");
        let job = Job::Sync { name: fetch.name, files, manifest, rereads: fetch.is_suspect };
        let place = fetch.place;
        self.disks.submit(place, Queue::of(self.order_of(id.broadcast).priority), job, Purpose::Sync(id));
        self.show_progress(id.broadcast, seal.size);
    }

    pub(super) fn end_sync(&mut self, id: TransferId, result: Result<Done, DiskError>) {
        let Some(Stage::Syncing { seal, summary }) = self.fetch_of(id).map(|fetch| fetch.stage) else {
            return;
        };
        match result {
            Ok(Done::Synced { manifest_bytes, disk_ms }) => {
                self.set_stage(
                    id,
                    Stage::Synced { seal, summary: Summary { disk_ms, ..summary }, manifest_bytes },
                );
            }
            Ok(_) => unreachable!("syncing gives figures"),
            Err(DiskError::Damaged(why)) => {
                self.fail(
                    id.broadcast,
                    format!("{why} when read back; the disk is failing, or it ignores case in names"),
                );
            }
            Err(error) => self.fail(id.broadcast, error.to_string()),
        }
    }

    /// The cause may be that the folder has been deleted, and then the fetch starts over in the new one.
    pub(super) fn explain_write_error(&mut self, id: TransferId, cause: String) {
        let Some(fetch) = self.fetch_of(id).filter(|fetch| fetch.stage == Stage::Receiving) else { return };
        fetch.stage = Stage::Failing;
        let place = fetch.place;
        let job = Job::Probe { delivered: Vec::new(), used: Vec::new() };
        self.disks.submit(place, Queue::Urgent, job, Purpose::Explain(id, cause));
    }

    pub(super) fn end_explain(&mut self, id: TransferId, cause: &str, result: Result<Done, DiskError>) {
        let Some(&mut Fetch { place, size, .. }) = self.fetch_of(id) else { return };
        let free_bytes = if let Ok(Done::Probed { space, .. }) = result { space.free_bytes } else { 0 };
        let error = DiskError::write_failed(&self.settings.roots[place], cause, free_bytes, size);
        self.fail(id.broadcast, error.to_string());
    }

    pub(super) fn start_record(&mut self, broadcast: BroadcastId) {
        let FetchOrder { hold, priority, .. } = self.order_of(broadcast).clone();
        let fetch =
            self.entries.get_mut(&broadcast).and_then(|entry| entry.fetch_mut()).expect("it has been synced");
        let Stage::Synced { seal, summary, manifest_bytes } =
            std::mem::replace(&mut fetch.stage, Stage::Recording)
        else {
            unreachable!("only a synced part gets a record");
        };
        // Without a version, the copy goes when the tracker no longer knows it.
        let version = hold.version.filter(|_| !hold.dest.is_hidden());
        let is_own_value = hold.dest.publisher() == Some(self.settings.id);
        let record = Record {
            spec: hold.spec,
            dest: hold.dest.clone(),
            seal,
            version,
            is_wanted: is_own_value || fetch.place == Place::Dest && version.is_some(),
            is_damaged: false,
            sequence: self.catalogue.next_sequence(&hold.dest),
        };
        let job = Job::WriteRecord { name: fetch.name, record: record.clone().into() };
        let place = fetch.place;
        let copy = CopyInfo {
            record,
            place,
            used_at: self.now,
            checked_at: self.now,
            stored_at: Some(self.now),
            manifest_bytes,
            is_fresh: false,
            is_written: true,
        };
        let purpose = DestJob::Record { id: fetch.id, name: fetch.name, copy: copy.into(), summary };
        self.submit_for_dest(&hold.dest, place, Queue::of(priority), job, purpose);
    }

    /// The copy is there, even if its fetch has been given up meanwhile.
    pub(super) fn end_record(
        &mut self,
        id: TransferId,
        name: CopyName,
        mut copy: CopyInfo,
        summary: Summary,
        result: Result<Done, DiskError>,
    ) {
        let broadcast = id.broadcast;
        let is_awaited = self.fetch_of(id).is_some();
        if let Err(error) = result {
            if is_awaited {
                self.fail(broadcast, error.to_string());
            }
            return;
        }
        let is_news = !self.is_local_copy(broadcast);
        let Record { spec, dest, seal, .. } = copy.record.clone();
        copy.is_fresh = is_awaited;
        self.catalogue.insert(name, copy);
        if !is_awaited {
            return;
        }
        let fetch = self.entry(broadcast, &dest).take_fetch().expect("it is awaited");
        for part in fetch.forebears {
            self.discard_part(part);
        }
        self.discard_parts_of(&dest);
        self.delete_mended_in_cache(broadcast);
        self.act(Action::Fetched(self.now - fetch.started));
        if let Goal::Publish(client) = self.order_of(broadcast).goal {
            self.stop_transfer(broadcast);
            self.finish_order(broadcast);
            return self.announce_value(client, spec, seal);
        }
        let order = self.order_of(broadcast);
        let delivers_next = order.goes_to_dest() && order.hold.version.is_some();
        self.work(&dest).needs_look |= delivers_next;
        if is_news {
            self.report(Report::Stored { broadcast, summary });
            if self.contact.lost.is_some() {
                self.contact.unreported.push(Report::Progress { broadcast, summary });
            }
        }
        if dest.is_hidden() {
            self.finish_order(broadcast);
        }
    }

    /// Whether a fetch only moves a copy from the cache to the dest root. The tracker takes that for a check.
    pub(super) fn is_local_copy(&self, broadcast: BroadcastId) -> bool {
        self.catalogue.intact(broadcast).is_some()
    }

    pub(super) fn admit_fetch(&mut self, id: TransferId, allowance: Allowance) {
        self.fetch_of(id).expect("a fetch that ends takes its request back").allowance = allowance;
        self.set_stage(id, Stage::Admitted);
    }
}

fn reused_copies_max(order: &FetchOrder) -> usize {
    if order.goal == Goal::Object {
        0
    } else if order.size().is_some_and(|size| size <= SMALL_BYTES) {
        REUSED_COPIES_MAX_IF_SMALL
    } else {
        REUSED_COPIES_MAX
    }
}
