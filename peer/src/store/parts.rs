//! Content on its way, and what is left of it when a process or a send ends early.
//!
//! A part has a `.part` file beside it that names its dest. The next content for that dest takes over an
//! abandoned part and checks its blocks where they lie, so nothing about it needs to be synced.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, Weak},
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};
use strew_protocol::{
    Invalid, control::Hold, dest::Dest, frame, manifest::Manifest, signing, spec::BroadcastId,
};

use super::{Place, Store};
use crate::{content::Content, reuse::Donor};

/// Beyond this many, the oldest goes.
const ABANDONED_MAX: usize = 64;

pub struct Part {
    pub name: String,
    pub place: Place,
    pub size: u64,
    pub content: Weak<Content>,
    label: Label,
    /// When it was begun, or else abandoned.
    since: SystemTime,
    /// Abandoned trees that it takes its files from.
    forebears: Vec<Part>,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Label {
    dest: Dest,
    is_tree: bool,
}

impl Label {
    pub fn new(dest: &Dest, is_tree: bool) -> Self {
        Self { dest: dest.clone(), is_tree }
    }
}

impl Part {
    pub fn left(name: String, place: Place, label: Label, since: SystemTime) -> Self {
        Self { name, place, size: 0, content: Weak::new(), label, since, forebears: Vec::new() }
    }
}

impl Store {
    /// Makes what the blocks go into, unless it is already clear that they would be wasted. The donors
    /// are other parts.
    pub fn begin(
        &mut self,
        hold: &Hold,
        place: Place,
        in_use: &[BroadcastId],
    ) -> Result<(String, Arc<Content>, Vec<Donor>), Invalid> {
        if place == Place::Dest {
            self.may_replace(hold)?;
        }
        let (spec, is_tree) = (&hold.spec, hold.spec.plan.is_tree());
        let label = Label::new(&hold.dest, is_tree);
        let is_kin = |part: &Part| part.place == place && part.label == label;
        let mut forebears: Vec<_> = self.abandoned.extract_if(.., |part| is_kin(part)).collect();
        forebears.iter().filter_map(|part| part.content.upgrade()).for_each(|content| content.stop_writing());
        let paths: Vec<_> = forebears.iter().map(|part| self.path_of(part)).collect();
        let name = format!("{}-{:08x}", spec.broadcast, u32::from_le_bytes(signing::random()));
        let size = hold.version.map(|version| version.seal.size).or(spec.plan.size).unwrap_or(0);
        let largest = (0..paths.len()).filter(|_| !is_tree).max_by_key(|&index| disk_bytes(&paths[index]));
        let at_hand = || {
            largest.map_or_else(
                || paths.iter().map(|path| disk_bytes(path)).sum(),
                |index| disk_bytes(&paths[index]),
            )
        };
        let made = self.make_room(hold, place, in_use, at_hand).and_then(|()| {
            let (root, old) = (self.root(place), largest.map(|index| forebears[index].name.as_str()));
            let made = root
                .write_label(&name, &frame::encode(&label))
                .and_then(|()| root.create(&name, is_tree, old));
            made.inspect_err(|_| self.sweeper.delete(root.path_of(&name)))
                .map_err(|error| root.failed_with(&error, size))
        });
        let body = Arc::new(made.inspect_err(|_| self.abandoned.append(&mut forebears))?);
        let mut donors = Vec::from_iter((!forebears.is_empty()).then(|| Donor::Part(body.clone())));
        match is_tree {
            true => donors.extend(
                forebears
                    .iter()
                    .filter_map(|part| self.root(place).open_body(&part.name).ok())
                    .map(Donor::Abandoned),
            ),
            false => forebears.drain(..).for_each(|part| self.discard(part)),
        }
        // A sender that has been killed counts as alive for a while, and may be started again sooner.
        let twins = self.parts.values().filter(|part| is_kin(part) && (part.size == size || part.size == 0));
        donors.extend(twins.filter_map(|part| part.content.upgrade()?.body.clone()).map(Donor::Part));
        let content = Content::new(Manifest::new(spec.clone()), Some(body));
        let part = Part {
            size,
            content: Arc::downgrade(&content),
            forebears,
            ..Part::left(name.clone(), place, label, SystemTime::now())
        };
        self.parts.insert(spec.broadcast, part);
        Ok((name, content, donors))
    }

    /// Where the part from [`Self::begin`] is.
    pub fn part_path(&self, broadcast: BroadcastId) -> Option<PathBuf> {
        self.parts.get(&broadcast).map(|part| self.path_of(part))
    }

    /// The part has become a copy, and nothing older for its dest will be resumed.
    pub(super) fn end_part(&mut self, broadcast: BroadcastId) {
        if let Some(Part { forebears, label, .. }) = self.parts.remove(&broadcast) {
            forebears.into_iter().for_each(|part| self.discard(part));
            self.discard_abandoned_of(&label.dest);
        }
    }

    /// Ends what has arrived of a broadcast, unless it became a version. With `keeps`, a later send may
    /// resume from it.
    pub fn abandon(&mut self, broadcast: BroadcastId, keeps: bool) {
        let mut parts = Vec::from_iter(self.parts.remove(&broadcast));
        if let Some((name, _)) =
            self.best(|copy| copy.broadcast() == broadcast && copy.record.dest.is_hidden())
        {
            self.remove(&name.clone());
        }
        if let Some((name, copy)) =
            self.best(|copy| copy.broadcast() == broadcast && copy.record.version.is_none())
        {
            let (name, label) =
                (name.clone(), Label::new(&copy.record.dest, copy.record.spec.plan.is_tree()));
            let (place, since) = (copy.place, copy.used_at);
            if self.forget(&name) {
                let _ = self.root(place).write_label(&name, &frame::encode(&label));
                parts.push(Part::left(name, place, label, since));
            }
        }
        for mut part in parts {
            let is_overtaken =
                self.of(&part.label.dest).any(|(_, copy)| copy.stored_at.is_some_and(|at| at > part.since));
            let family = std::mem::take(&mut part.forebears).into_iter().chain([part]);
            match keeps && !is_overtaken {
                true => self.abandoned.extend(family.map(|part| Part { since: SystemTime::now(), ..part })),
                false => family.for_each(|part| self.discard(part)),
            }
        }
    }

    pub fn clear_abandoned(&mut self, older_than: Duration) {
        let excess = self.abandoned.len().saturating_sub(ABANDONED_MAX);
        let mut old: Vec<_> = self.abandoned.drain(..excess).collect();
        // The clock may have been set back.
        let age = |part: &Part| part.since.elapsed().unwrap_or_else(|ahead| ahead.duration());
        old.extend(self.abandoned.extract_if(.., |part| age(part) >= older_than));
        old.into_iter().for_each(|part| self.discard(part));
    }

    pub(super) fn discard_abandoned_of(&mut self, dest: &Dest) {
        let doomed: Vec<_> = self.abandoned.extract_if(.., |part| part.label.dest == *dest).collect();
        doomed.into_iter().for_each(|part| self.discard(part));
    }

    fn discard(&self, part: Part) {
        self.sweeper.delete(self.path_of(&part));
    }

    fn path_of(&self, part: &Part) -> PathBuf {
        self.root(part.place).path_of(&part.name)
    }
}

fn disk_bytes(root: &Path) -> u64 {
    let (mut paths, mut bytes) = (vec![root.to_owned()], 0);
    while let Some(path) = paths.pop() {
        let Ok(found) = path.symlink_metadata() else { continue };
        bytes += found.blocks() * 512;
        if found.is_dir() {
            paths.extend(path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()));
        }
    }
    bytes
}

/// Whether it is a name that [`Store::begin`] gives.
pub(super) fn is_content_name(name: &str) -> bool {
    let is_hex =
        |text: &str, len: usize| text.len() == len && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    name.split_once('-').is_some_and(|(broadcast, random)| is_hex(broadcast, 16) && is_hex(random, 8))
}
