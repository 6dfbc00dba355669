//! Holds the promises, by books of its own: what was sent, what commands were told, and what is really on each disk.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use rand::{Rng, RngExt};
use strew_peer::{
    disk::{Access, CopyName, File, FileKind, Place, Volume},
    local::Held,
};
use strew_protocol::{
    Seconds,
    control::{Change, Order, Profile, Report, TargetState, Task, Wanted},
    dest::{Dest, STORE_FOLDER},
    hash::Id,
    name::Name,
    spec::BroadcastId,
};
use strew_tracker::Record;

use super::{
    World,
    hosts::{host_named, name_of, root_path},
    samples::Sample,
    tracker::Party,
};

/// A transfer of a few blocks takes at least this much memory, and one of each priority may run beyond the budget.
const TRANSFER_BYTES: u64 = 256 << 10;

#[derive(Default)]
pub struct Books {
    /// No fault is left, so every command must succeed everywhere.
    pub expects_success: bool,
    commands: Vec<Command>,
    commands_accepted: usize,
    contents: BTreeMap<BroadcastId, Rc<Sample>>,
    ids: Vec<(Id, Rc<Sample>)>,
    dests: BTreeMap<(usize, Dest), DestBook>,
    /// Copies in which something has rotted, by their hosts and their inodes.
    rotten: BTreeSet<(usize, Place, u64)>,
    /// Those of them that rotted away from their dests, on a node at rest. It must check one before it delivers it.
    rotten_aside: BTreeSet<(usize, u64)>,
    mounted_at: BTreeMap<(usize, Place), Seconds>,
    has_restored: bool,
}

/// A send, a switch or an `rm`.
struct Command {
    party: Party,
    change: Change,
    /// What it puts at the dest. That of a switch is known once the tracker has accepted it.
    sample: Option<Rc<Sample>>,
    is_switch: bool,
    /// Its place in the order in which the tracker has accepted the commands.
    rank: Option<usize>,
    started: Seconds,
    targets: Vec<Name>,
    acknowledged: BTreeSet<usize>,
}

/// About one dest on one host.
#[derive(Default)]
struct DestBook {
    /// The rank of the last change that the host has acknowledged.
    floor: Option<usize>,
    /// What lies there, and what has lain there until when. `None` stands for nothing.
    current: Option<Rc<Sample>>,
    past: Vec<(Option<Rc<Sample>>, Seconds)>,
    /// When something last happened to it that no node can be held to account for.
    meddled_at: Option<Seconds>,
}

/// What the checker finds at a path.
enum Found {
    Nothing,
    Rotten,
    Content(Sample),
}

impl Books {
    pub fn add_command(&mut self, party: Party, change: &Change, sample: Option<Rc<Sample>>, now: Seconds) {
        self.commands.push(Command {
            party,
            change: change.clone(),
            sample,
            is_switch: false,
            rank: None,
            started: now,
            targets: Vec::new(),
            acknowledged: BTreeSet::new(),
        });
    }

    pub fn add_value(&mut self, broadcast: BroadcastId, sample: Rc<Sample>) {
        self.contents.insert(broadcast, sample);
    }

    pub fn any_sample(&self, rng: &mut impl Rng) -> Option<Rc<Sample>> {
        self.commands.get(rng.random_range(0..self.commands.len().max(1)))?.sample.clone()
    }

    pub fn any_id(&self, rng: &mut impl Rng) -> Option<Id> {
        self.ids.get(rng.random_range(0..self.ids.len().max(1))).map(|(id, _)| *id)
    }

    pub fn note_report(&mut self, party: Party, report: &Report) {
        let Some(command) = self.commands.iter_mut().find(|command| command.party == party) else { return };
        match (report, &command.sample) {
            (Report::Seal(seal), Some(sample)) => self.ids.push((seal.id, sample.clone())),
            (Report::Errand(_, task), _) => command.is_switch = matches!(task, Task::Switch { .. }),
            _ => {}
        }
    }

    /// A tracker cannot hold nodes to the removals that it has forgotten.
    pub fn note_restore(&mut self) {
        self.has_restored = true;
        for ((_, dest), book) in &mut self.dests {
            if self.commands.iter().any(|command| command.change.dest == *dest && command.is_removal()) {
                book.floor = None;
            }
        }
    }

    pub fn note_mount(&mut self, host: usize, place: Place, now: Seconds) {
        self.mounted_at.insert((host, place), now);
        let dests = self.dests.keys().filter(|&&(own, _)| own == host && place == Place::Dest);
        for (_, dest) in Vec::from_iter(dests.cloned()) {
            self.note_deleted_dest(host, &dest, now);
        }
    }

    pub fn note_deleted_dest(&mut self, host: usize, dest: &Dest, now: Seconds) {
        let book = self.dests.entry((host, dest.clone())).or_default();
        book.floor = None;
        book.meddled_at = Some(now);
    }

    /// Whether this may lie at the dest, where `None` stands for nothing.
    fn allows(&self, host: usize, dest: &Dest, found: Option<&Sample>) -> bool {
        let floor = self.dests.get(&(host, dest.clone())).and_then(|book| book.floor);
        let mut changes = self.commands.iter().filter(|command| {
            command.change.dest == *dest
                && command.rank.is_some()
                && command.rank >= floor
                && selects(&command.change, host)
        });
        found.is_none() && floor.is_none() || changes.any(|command| command.sample.as_deref() == found)
    }
}

impl Command {
    fn is_removal(&self) -> bool {
        self.sample.is_none() && !self.is_switch
    }
}

fn selects(change: &Change, host: usize) -> bool {
    change.selector.selects(&Profile { name: name_of(host), zone: None, labels: BTreeMap::new() })
}

/// Follows a symlink at the dest, as a user would. `None` if nothing is there.
fn follow(root: &File, dest: &Dest) -> std::io::Result<Option<Vec<u8>>> {
    let path = dest.as_str().as_bytes();
    match root.stat(path).map(|stat| stat.kind) {
        Err(_) => Ok(None),
        Ok(FileKind::Symlink) => {
            let target = root.read_symlink(path)?;
            let way_up = "../".repeat(dest.split().0.count());
            Ok(Some(target.strip_prefix(way_up.as_bytes()).ok_or(std::io::ErrorKind::NotFound)?.to_vec()))
        }
        Ok(_) => Ok(Some(path.to_vec())),
    }
}

impl World {
    /// Sees each order as it leaves the tracker.
    pub(super) fn check_order(&mut self, party: Party, order: &Order) {
        let Some(index) = self.books.commands.iter().position(|command| command.party == party) else {
            return;
        };
        match order {
            Order::Registered { spec, targets } => {
                let command = &mut self.books.commands[index];
                command.targets.clone_from(targets);
                self.books
                    .contents
                    .insert(spec.broadcast, command.sample.clone().expect("a send has content"));
                self.accept_command(index);
            }
            Order::Targets { changed, .. } => {
                for (position, target) in changed {
                    let host = host_named(&self.books.commands[index].targets[*position as usize]);
                    self.check_outcome(index, host, &target.state);
                }
            }
            Order::Outcomes(outcomes) => {
                for (name, outcome) in outcomes {
                    self.check_outcome(index, host_named(name), &outcome.state);
                }
            }
            Order::Refused(why) if self.books.expects_success => {
                self.fail(format!("a healed cluster refuses: {why}"))
            }
            _ => {}
        }
    }

    /// A switch or an `rm` is accepted when the tracker saves its record.
    pub(super) fn note_saved(&mut self, party: Party, record: &Record) {
        let index = self.books.commands.iter().position(|command| command.party == party);
        if let (Some(index), Record::Change(change), Party::Errand(_)) = (index, record, party) {
            self.books.commands[index].sample =
                change.broadcast().map(|broadcast| self.books.contents[&broadcast].clone());
            self.accept_command(index);
        }
    }

    fn accept_command(&mut self, index: usize) {
        self.books.commands_accepted += 1;
        self.books.commands[index].rank.get_or_insert(self.books.commands_accepted);
    }

    /// What a command is told of a node must be true, and stay true through a loss of power.
    fn check_outcome(&mut self, index: usize, host: usize, state: &TargetState) {
        let command = &self.books.commands[index];
        let dest = command.change.dest.clone();
        let party = command.party;
        match state {
            TargetState::Delivered if !command.acknowledged.contains(&host) => {}
            TargetState::Replaced(_) => {
                let is_later = |other: &Command| {
                    other.change.dest == dest && other.rank > command.rank && selects(&other.change, host)
                };
                if !self.books.commands.iter().any(is_later) {
                    self.fail(format!(
                        "{party:?} is told that something has replaced it on n{host}, and nothing has"
                    ));
                }
                return self.count("overtaken changes");
            }
            TargetState::Failed(_) | TargetState::Down if self.books.expects_success => {
                return self.fail(format!("on a healed cluster, {party:?} ends on n{host} as {state:?}"));
            }
            _ => return,
        }
        self.check_dests(host);
        let command = &mut self.books.commands[index];
        command.acknowledged.insert(host);
        let book = self.books.dests.entry((host, dest.clone())).or_default();
        if book.meddled_at.is_some_and(|meddled_at| meddled_at >= command.started) {
            return;
        }
        let has_lain_there = book.current == command.sample
            || book.past.iter().any(|(sample, until)| *sample == command.sample && *until >= command.started);
        book.floor = book.floor.max(command.rank);
        if !has_lain_there {
            self.fail(format!(
                "{party:?} is told of a success on n{host}, but {dest} has never been what it ordered"
            ));
        }
        self.count("acknowledgements");
        self.check_dests(host);
    }

    /// Nothing partial, wrong or outdated is ever at a dest, nor would be after a loss of power.
    pub(super) fn check_dests(&mut self, host: usize) {
        for durable_only in [false, true] {
            let root = self.root_of(host, Place::Dest, durable_only);
            for dest in self.dests.clone() {
                let found = match self.read_dest(host, &root, &dest) {
                    Ok(Found::Nothing) => None,
                    Ok(Found::Content(sample)) => Some(sample),
                    Ok(Found::Rotten) => {
                        self.books.dests.entry((host, dest)).or_default().meddled_at = Some(self.now);
                        continue;
                    }
                    Err(error) => return self.fail(format!("{dest} on n{host} cannot be read: {error}")),
                };
                if !self.books.allows(host, &dest, found.as_ref()) {
                    let tense = if durable_only { "would hold, after a loss of power," } else { "holds" };
                    let what = if found.is_some() { "what is partial, wrong or outdated" } else { "nothing" };
                    return self.fail(format!("{dest} on n{host} {tense} {what}"));
                }
                let book = self.books.dests.entry((host, dest)).or_default();
                if !durable_only && book.current.as_deref() != found.as_ref() {
                    book.past.push((std::mem::replace(&mut book.current, found.map(Rc::new)), self.now));
                }
            }
        }
    }

    fn root_of(&self, host: usize, place: Place, durable_only: bool) -> File {
        self.hosts[host].disks[place].files.snapshot(durable_only).open().expect("a snapshot has no faults")
    }

    fn read_dest(&self, host: usize, root: &File, dest: &Dest) -> std::io::Result<Found> {
        let Some(path) = follow(root, dest)? else { return Ok(Found::Nothing) };
        if self.books.rotten_aside.contains(&(host, root.stat(&path)?.inode)) {
            return Sample::read(&**root, &path).map(Found::Content);
        }
        self.read_content(host, Place::Dest, root, &path)
    }

    fn read_content(&self, host: usize, place: Place, root: &File, path: &[u8]) -> std::io::Result<Found> {
        if self.books.rotten.contains(&(host, place, root.stat(path)?.inode)) {
            return Ok(Found::Rotten);
        }
        Sample::read(&**root, path).map(Found::Content)
    }

    /// The names in a store that have a record.
    pub(super) fn stored_copies(&self, host: usize, place: Place) -> Vec<CopyName> {
        let recorded = |name: &String| CopyName::parse(name.strip_suffix(".record")?);
        self.store_names(host, place).iter().filter_map(recorded).collect()
    }

    fn store_names(&self, host: usize, place: Place) -> Vec<String> {
        let names = self
            .root_of(host, place, false)
            .open(STORE_FOLDER.as_bytes(), Access::Folder)
            .and_then(|folder| folder.list());
        names.unwrap_or_default().iter().map(|name| String::from_utf8_lossy(name).into_owned()).collect()
    }

    /// A record that is lost takes along the serial that the node compares orders with.
    pub(super) fn note_rot(&mut self, host: usize, place: Place, name: CopyName, is_record: bool) {
        let root = self.root_of(host, place, false);
        if let Ok(stat) = root.stat(format!("{STORE_FOLDER}/{name}").as_bytes()) {
            let is_new = self.books.rotten.insert((host, place, stat.inode));
            let inode_at = |dest| Some(root.stat(&follow(&root, dest).ok()??).ok()?.inode);
            let is_aside =
                place == Place::Dest && self.dests.iter().all(|dest| inode_at(dest) != Some(stat.inode));
            let is_at_rest = self.hosts[host].process.as_ref().is_some_and(|process| {
                // What has just arrived, and waits for its version, is not read a second time.
                process.node.is_at_rest() && process.node.copies().iter().all(|copy| copy.version.is_some())
            });
            if is_new && is_aside && is_at_rest {
                self.books.rotten_aside.insert((host, stat.inode));
            } else if place == Place::Dest {
                // The first rot may have spared the content, and the node may since have delivered it.
                self.books.rotten_aside.remove(&(host, stat.inode));
            }
        }
        for dest in self.dests.clone() {
            if is_record && matches!(self.read_dest(host, &root, &dest), Ok(Found::Rotten)) {
                self.books.note_deleted_dest(host, &dest, self.now);
            }
        }
    }

    fn read_lent(&self, host: usize, held: &Held) -> (Place, std::io::Result<Found>) {
        let place =
            if held.path.starts_with(root_path(host, Place::Dest)) { Place::Dest } else { Place::Cache };
        let path = held.path.strip_prefix(root_path(host, place)).expect("what is lent lies in a store");
        (
            place,
            self.read_content(
                host,
                place,
                &self.root_of(host, place, false),
                path.as_os_str().as_encoded_bytes(),
            ),
        )
    }

    /// Returns whether the program can use what it has been lent. That it cannot is an error unless there is an excuse.
    pub(super) fn check_lent(
        &mut self,
        host: usize,
        what: &Wanted,
        chosen: Option<&str>,
        held: &Held,
    ) -> bool {
        let expected = self.books.contents[&held.about.broadcast].clone();
        let is_what_was_wanted = match what {
            Wanted::Dest(dest) => held.about.dest == *dest,
            Wanted::Id(id) => {
                self.books.ids.iter().any(|(own, sample)| own == id && sample.size() == expected.size())
            }
            Wanted::Version(dest, _) => held.about.dest == *dest,
            Wanted::Broadcast(broadcast) => held.about.broadcast == *broadcast,
        };
        let is_right = |sample: &Sample| match chosen.filter(|_| expected.listing().is_some()) {
            Some(path) => sample.bytes(path.as_bytes()) == expected.bytes(path.as_bytes()),
            None => *sample == *expected,
        };
        match self.read_lent(host, held) {
            (_, Ok(Found::Content(sample))) if is_what_was_wanted && is_right(&sample) => return true,
            (_, Ok(Found::Rotten)) => {}
            (place, Err(_)) if self.books.mounted_at.contains_key(&(host, place)) => {}
            _ => self.fail(format!(
                "n{host} lends {} for {what:?}, and that is something else",
                held.path.display()
            )),
        }
        false
    }

    /// Only an order to remove it takes a copy from a program, and never pruning or eviction.
    pub(super) fn check_still_lent(&mut self, host: usize, held: &Held, lent_at: Seconds) {
        let (place, found) = self.read_lent(host, held);
        let is_removal = |command: &Command| command.change.dest == held.about.dest && command.is_removal();
        let is_excused = held.about.dest.is_hidden()
            || held.about.version.is_none()
            || self.books.commands.iter().any(is_removal)
            || self.books.rotten.iter().any(|&(own, ..)| own == host)
            || self.books.mounted_at.get(&(host, place)).is_some_and(|&mounted_at| mounted_at >= lent_at);
        if found.is_err() && !is_excused {
            self.fail(format!("n{host} has deleted {} while a program used it", held.path.display()));
        }
    }

    pub(super) fn check_budget(&mut self, host: usize) {
        let state = &self.hosts[host];
        let transfers = state.process.as_ref().map_or(0, |process| process.transfers.len()) as u64;
        if transfers * TRANSFER_BYTES > state.budget.memory_bytes + 4 * TRANSFER_BYTES {
            self.fail(format!("n{host} runs {transfers} transfers within {:?}", state.budget));
        }
    }

    /// Each node must come to hold the last change on record that selects it, if that can still be had anywhere.
    pub(super) fn divergence(&self) -> Option<String> {
        let changes = self
            .tracker
            .records
            .values()
            .filter_map(|record| if let Record::Change(change) = record { Some(change) } else { None });
        for host in 0..self.hosts.len() {
            let root = self.root_of(host, Place::Dest, false);
            for dest in &self.dests {
                let own = changes
                    .clone()
                    .filter(|record| record.change.dest == *dest && selects(&record.change, host));
                // A node that has missed a change with `--once` stays as it is.
                let Some(last) = own.max_by_key(|record| record.serial).filter(|last| !last.change.once)
                else {
                    continue;
                };
                let has_converged = match (last.broadcast(), self.read_dest(host, &root, dest)) {
                    (None, Ok(Found::Nothing)) => true,
                    (Some(broadcast), Ok(Found::Content(sample)))
                        if sample == *self.books.contents[&broadcast] =>
                    {
                        true
                    }
                    (Some(broadcast), Ok(Found::Rotten)) if self.is_whole_at_dest(&root, dest, broadcast) => {
                        true
                    }
                    // It may be ahead of the records.
                    (_, Ok(Found::Content(_) | Found::Rotten)) if self.books.has_restored => true,
                    (Some(broadcast), _) => !self.is_anywhere(broadcast),
                    (None, _) => false,
                };
                if !has_converged {
                    return Some(format!(
                        "{dest} on n{host} lacks the change {} of {:?}",
                        last.serial,
                        last.broadcast()
                    ));
                }
            }
            let cached = self.stored_copies(host, Place::Cache).into_iter();
            let cached_bytes: u64 = cached.map(|name| self.books.contents[&name.broadcast].size()).sum();
            if cached_bytes > self.hosts[host].quota {
                return Some(format!(
                    "the cache of n{host} holds {cached_bytes} bytes, which is over its quota"
                ));
            }
        }
        self.hosts
            .iter()
            .position(|host| host.process.as_ref().is_none_or(|process| process.node.lost().is_some()))
            .map(|host| format!("n{host} has not joined"))
    }

    /// Rot may have struck only the files beside it.
    fn is_whole_at_dest(&self, root: &File, dest: &Dest, broadcast: BroadcastId) -> bool {
        let Ok(Some(path)) = follow(root, dest) else { return false };
        Sample::read(&**root, &path).is_ok_and(|sample| sample == *self.books.contents[&broadcast])
    }

    /// Whether some node has a copy in which nothing has rotted.
    fn is_anywhere(&self, broadcast: BroadcastId) -> bool {
        (0..self.hosts.len()).flat_map(|host| Place::ALL.map(|place| (host, place))).any(|(host, place)| {
            let root = self.root_of(host, place, false);
            self.stored_copies(host, place).iter().filter(|name| name.broadcast == broadcast).any(|name| {
                matches!(
                    self.read_content(host, place, &root, format!("{STORE_FOLDER}/{name}").as_bytes()),
                    Ok(Found::Content(_))
                )
            })
        })
    }

    pub(super) fn leftover(&self) -> Option<String> {
        for (host, state) in self.hosts.iter().enumerate() {
            if !state.process.as_ref().is_some_and(|process| process.node.is_at_rest()) {
                return Some(format!("n{host} is not at rest"));
            }
            for place in Place::ALL {
                let names = self.store_names(host, place);
                if names != ["peer.format"] {
                    return Some(format!("the {place:?} store of n{host} holds {names:?}"));
                }
                // The lock is the one file that stays open.
                if state.disks[place].files.open_files() != 1 {
                    return Some(format!("n{host} keeps files open"));
                }
            }
        }
        let dest_of = |record: &Record| {
            if let Record::Change(change) = record { Some(change.change.dest.clone()) } else { None }
        };
        let recorded = self
            .tracker
            .records
            .values()
            .find_map(dest_of)
            .map(|dest| format!("the tracker remembers {dest}"));
        recorded.or_else(|| (!self.links.is_empty()).then(|| "a transfer runs".into()))
    }
}
