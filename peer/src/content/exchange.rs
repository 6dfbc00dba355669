//! Joins a [`Transfer`], which sees only block numbers, to its content's manifest, and tells its owner how it fares.
//! It does no I/O: the daemon and the simulator each carry its links.

use std::{
    collections::VecDeque,
    io,
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
};

use strew_protocol::{
    Invalid, Seconds,
    control::{Complaint, Measurement, Summary},
    gauges::BlockMap,
    hash::BlockHash,
    link::{Saving, ToSource},
    lock,
    manifest::{Manifest, PageError, SignedPage},
    spec::{BLOCKS_MAX, Block, NodeId, Share},
    times::SignedTimes,
};

use super::{Content, Deferral, Request, Selection, Verdict, deferred::Deferred};
use crate::{
    ingest::Spool,
    transfer::{Action, Event, LinkId, Transfer},
};

const PROGRESS_INTERVAL: Seconds = 1.0;
/// Each step of an object's check wakes a thread, its readers and their clients. So on a slow link, one waits for this
/// much time or for this many bytes.
const CHECK_INTERVAL: Seconds = 0.25;
const CHECK_BYTES: u64 = 512 << 10;

pub struct Exchange {
    content: Arc<Content>,
    transfer: Transfer,
    role: Role,
    is_whole: bool,
    /// The node has a damaged copy of this very content, and so may other nodes.
    is_repair: bool,
    /// What the owner was last told.
    had_leechers: Option<bool>,
    progress_at: Seconds,
    deferred: Deferred,
    digest: DigestState,
    outputs: VecDeque<Output>,
}

/// An object is complete only once its digest has been found right.
#[derive(Clone, Copy, PartialEq)]
enum DigestState {
    /// It waits for the next block, and unless there are many, until this time.
    Idle(Seconds),
    Checking,
    /// Also for content that has no digest.
    Right,
    Wrong,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Role {
    Origin,
    /// The manifest is sealed, and the files are whole as far as anyone knows.
    Holder,
    /// With `reuses`, each block is looked for on this node before it is asked for.
    Leecher {
        seed: u64,
        reuses: bool,
    },
}

pub enum Input {
    Event(Event),
    /// A page from a copy on this node has `LinkId::NONE`.
    Page {
        link: LinkId,
        index: u32,
        page: Box<SignedPage>,
        times: Option<Box<SignedTimes>>,
    },
    /// For a page that has come without.
    Times {
        link: LinkId,
        index: u32,
        times: Box<SignedTimes>,
    },
    /// What has come over this link does not give the block yet.
    AskAgain(LinkId, Block, Request),
    /// These blocks are not on this node.
    Looked {
        missing: Vec<Block>,
        deferred: Vec<(Block, Deferral)>,
    },
    /// For a tree's leecher.
    Select(Selection),
    /// A pack has been served with blanks.
    ServedInPart,
    DiskFailed(io::Error),
    /// An object's block has come from the upstream, and is stored.
    Fed(Block, BlockHash),
    DigestChecked(Verdict),
}

pub enum Output {
    /// It is about a link.
    Link(Action),
    /// To the transfer, it is still the same request.
    AskAgain(LinkId, Block, Request),
    /// A [`Reuse`](super::Reuse) must answer for each of these blocks.
    LookFor(Vec<Block>),
    /// [`Content::check_digest`] must answer.
    CheckDigest {
        end: Block,
    },
    Notice(Notice),
}

/// What a transfer tells its owner.
pub enum Notice {
    Complain(Complaint),
    Measured(Measurement),
    Progress(Summary, BlockMap),
    /// Every block is written, though not yet synced.
    Complete {
        summary: Summary,
        manifest: Arc<Mutex<Manifest>>,
    },
    /// The files of this selection are written, and others are not.
    Selected {
        generation: u64,
        held_bytes: u64,
        manifest: Arc<Mutex<Manifest>>,
    },
    WriteFailed(String),
    /// The origin has signed a manifest that breaks a rule.
    Refused(Invalid),
    /// Content that was whole no longer matches its hashes. What is intact is still served.
    Damaged,
    /// `Event::WindowLimit` may answer it, if the node has the memory.
    WantsWindow(usize),
    /// Whether anyone fetches from this node.
    Leechers(bool),
    /// An object's bytes are not those that its digest names, or differ from what the upstream has given to another node.
    WrongDigest,
}

impl Exchange {
    pub fn new(content: Arc<Content>, role: Role, now: Seconds) -> Self {
        let plan = content.spec.plan;
        let mut transfer = match role {
            Role::Origin => Transfer::origin(plan, now),
            Role::Holder => Transfer::holder(plan, content.manifest().page_ends().collect(), now),
            Role::Leecher { seed, .. } => Transfer::leecher(plan, content.spec.origin.node(), seed, now),
        };
        if let Role::Leecher { reuses: true, .. } = role {
            transfer.look_before_asking();
        }
        let is_object = content.is_arriving_object();
        if is_object {
            transfer.fetch_as_object();
        }
        transfer.handle(Event::WindowLimit(content.allowance.window_blocks), now);
        content.is_whole_copy.store(role == Role::Holder, Relaxed);
        Self {
            content,
            transfer,
            role,
            is_whole: matches!(role, Role::Origin | Role::Holder),
            is_repair: false,
            had_leechers: Some(false),
            progress_at: now + PROGRESS_INTERVAL,
            deferred: Deferred::default(),
            digest: if is_object { DigestState::Idle(now) } else { DigestState::Right },
            outputs: VecDeque::new(),
        }
    }

    pub fn handle(&mut self, input: Input, now: Seconds) {
        match input {
            Input::Event(event) => {
                match event {
                    Event::Withdrawn(..) => self.note_damage(),
                    Event::WindowLimit(blocks) => {
                        let recent_blocks = self.content.allowance.with_window(blocks).recent_blocks;
                        lock(&self.content.memory).blocks.widen(recent_blocks);
                    }
                    Event::FromLeecher(_, ToSource::Saving(saving)) if self.role == Role::Origin => {
                        self.content.add_saving(saving);
                    }
                    Event::Stored(_, block) | Event::Reused(block) => self.note_gain(block, now),
                    Event::Page { .. } => {
                        let skipped = std::mem::take(&mut lock(&self.content.memory).skipped);
                        if !skipped.is_empty() {
                            self.transfer.handle(Event::Skipped(skipped), now);
                        }
                    }
                    Event::StoredSome(_, block) => self.look_for(vec![block]),
                    _ => {}
                }
                self.transfer.handle(event, now);
            }
            Input::Page { link, index, page, times } => self.accept_page(link, index, *page, times, now),
            Input::Times { link, index, times } => self.accept_times(link, index, &times, now),
            Input::AskAgain(link, block, _) if self.transfer.held().contains(block) => {
                self.transfer.handle(Event::Stored(link, block), now);
            }
            Input::AskAgain(link, block, request) => {
                self.outputs.push_back(Output::AskAgain(link, block, request))
            }
            Input::Looked { missing, deferred } => {
                self.transfer.handle(Event::Missing(missing), now);
                self.defer(deferred, now);
            }
            Input::Select(selection) => {
                let blocks = self.deferred.handle_selection(selection.generation);
                lock(&self.content.selected).selection = selection;
                self.look_for(blocks);
            }
            Input::ServedInPart => self.note_damage(),
            Input::DiskFailed(error) => self.notify(Notice::WriteFailed(error.to_string())),
            Input::Fed(block, hash) => self.accept_fed(block, hash, now),
            Input::DigestChecked(_) if self.digest == DigestState::Wrong => {}
            Input::DigestChecked(Verdict::Unfinished) => {
                self.digest = DigestState::Idle(now + CHECK_INTERVAL)
            }
            Input::DigestChecked(Verdict::Wrong) => self.refuse_object(),
            Input::DigestChecked(Verdict::Right) => {
                self.digest = DigestState::Right;
                self.complete_if_whole();
            }
        }
        self.review_selection();
        self.review_digest(now);
    }

    fn accept_fed(&mut self, block: Block, hash: BlockHash, now: Seconds) {
        if self.digest == DigestState::Wrong {
            return;
        }
        let Some(has_new_page) = self.content.list_fed(block, hash) else { return self.refuse_object() };
        if has_new_page {
            let sealed = self.content.manifest().seal().is_some();
            self.transfer.handle(Event::Page { blocks: block + 1, sealed }, now);
        }
        self.transfer.handle(Event::Fed(block), now);
    }

    fn review_digest(&mut self, now: Seconds) {
        let DigestState::Idle(due_at) = self.digest else { return };
        let held = self.transfer.held();
        let Some(next) = self.content.next_block_to_check().filter(|&block| held.contains(block)) else {
            return;
        };
        let last_of_many = next + (CHECK_BYTES / self.content.spec.plan.block_size.bytes() as u64) as Block;
        if due_at <= now || held.contains(last_of_many) || self.transfer.missing_blocks() == Some(0) {
            self.digest = DigestState::Checking;
            self.outputs.push_back(Output::CheckDigest { end: held.first_missing() });
        }
    }

    fn refuse_object(&mut self) {
        self.digest = DigestState::Wrong;
        self.notify(Notice::WrongDigest);
    }

    fn complete_if_whole(&mut self) {
        if self.is_whole && self.digest == DigestState::Right {
            self.notify(self.content.completion(self.transfer.idle_seconds()));
        }
    }

    fn review_selection(&mut self) {
        if self.transfer.missing_blocks().is_some_and(|missing| self.deferred.is_newly_finished(missing))
            && !self.transfer.awaits_times()
        {
            let generation = self.deferred.finish();
            let held_bytes = self.content.held_bytes.load(Relaxed);
            self.notify(Notice::Selected { generation, held_bytes, manifest: self.content.manifest.clone() });
        }
    }

    /// The caller has checked the leecher's proof. `None` turns it away.
    pub fn accept_leecher(
        &mut self,
        node: NodeId,
        share: Share,
        spare: bool,
        now: Seconds,
    ) -> Option<LinkId> {
        self.transfer.accept_leecher(node, share, spare, now)
    }

    /// The caller has checked the origin's proof.
    pub fn accept_origin(&mut self, share: Share, now: Seconds) -> LinkId {
        self.transfer.accept_origin(share, now)
    }

    /// The owner assumes that the links which it hands over are leechers', and so must hear again whether there are any.
    pub fn note_links_offered(&mut self) {
        self.had_leechers = None;
    }

    /// When [`Self::tick`] may have work next. Any other call may move it closer.
    pub fn next_wake(&self) -> Seconds {
        self.transfer.next_wake().min(if self.is_whole { Seconds::INFINITY } else { self.progress_at })
    }

    pub fn tick(&mut self, now: Seconds) {
        self.review_digest(now);
        if self.transfer.next_wake() <= now {
            self.transfer.tick(now);
            self.review_selection();
        }
        if !self.is_whole && self.progress_at <= now {
            self.progress_at = now + PROGRESS_INTERVAL;
            self.report_progress();
        }
    }

    /// Call it after every other call, until it gives `None`.
    pub fn poll_output(&mut self, now: Seconds) -> Option<Output> {
        while self.outputs.is_empty() {
            match self.transfer.poll_action() {
                Some(Action::Release(block)) => self.content.release(block),
                Some(Action::WantWindow(wanted)) if self.role == Role::Origin => {
                    let blocks = Spool::window(self.content.spec.plan.block_size, wanted);
                    lock(&self.content.memory).spool.widen(blocks);
                    self.transfer.handle(Event::WindowLimit(blocks), now);
                }
                Some(Action::WantWindow(wanted)) => self.notify(Notice::WantsWindow(wanted)),
                Some(Action::Complain(complaint)) => self.complain(complaint, now),
                Some(Action::Measured(measurement)) => self.notify(Notice::Measured(measurement)),
                Some(Action::Complete) => {
                    self.is_whole = true;
                    self.content.is_whole_copy.store(true, Relaxed);
                    self.complete_if_whole();
                }
                Some(action) => return Some(Output::Link(action)),
                None => {
                    let leechers = self.transfer.leecher_count();
                    self.content.leechers.store(leechers as u64, Relaxed);
                    let is_news = self.had_leechers.replace(leechers > 0) != Some(leechers > 0);
                    return is_news.then_some(Output::Notice(Notice::Leechers(leechers > 0)));
                }
            }
        }
        self.outputs.pop_front()
    }

    fn accept_page(
        &mut self,
        link: LinkId,
        index: u32,
        page: SignedPage,
        times: Option<Box<SignedTimes>>,
        now: Seconds,
    ) {
        self.is_repair |= link == LinkId::NONE;
        let mut manifest = self.content.manifest();
        if index as usize != manifest.page_ends().len() {
            return;
        }
        let first = manifest.blocks();
        let accepted = manifest.accept(page);
        let blocks = manifest.blocks();
        let sealed = manifest.seal().is_some();
        drop(manifest);
        match accepted {
            Ok(()) if self.content.has_unfit_pages() => self.refuse_object(),
            Ok(()) => {
                match times {
                    Some(times) => self.accept_times(link, index, &times, now),
                    None if self.content.spec.plan.is_tree() => {
                        self.transfer.handle(Event::LacksTimes(index), now)
                    }
                    None => {}
                }
                if let Role::Leecher { reuses: true, .. } = self.role {
                    self.look_for((first..blocks).collect());
                }
                self.transfer.handle(Event::Page { blocks, sealed }, now);
            }
            Err(PageError::Refused(why)) => self.notify(Notice::Refused(why)),
            Err(PageError::Forged) => self.transfer.handle(Event::Corrupt(link), now),
        }
    }

    fn accept_times(&mut self, link: LinkId, index: u32, times: &SignedTimes, now: Seconds) {
        if !self.content.manifest().accept_times(index, times) {
            self.transfer.handle(Event::LacksTimes(index), now);
            self.transfer.handle(Event::Corrupt(link), now);
        }
    }

    fn look_for(&mut self, blocks: Vec<Block>) {
        if !blocks.is_empty() {
            self.outputs.push_back(Output::LookFor(blocks));
        }
    }

    fn defer(&mut self, mut blocks: Vec<(Block, Deferral)>, now: Seconds) {
        let held = self.transfer.held();
        let outdated =
            blocks.extract_if(.., |&mut (block, deferral)| !self.deferred.add(block, deferral, held));
        let outdated = outdated.map(|(block, _)| block).filter(|&block| !held.contains(block)).collect();
        self.look_for(outdated);
        if !blocks.is_empty() {
            self.transfer.handle(Event::Deferred(blocks.into_iter().map(|(block, _)| block).collect()), now);
        }
    }

    /// A sample goes ahead of the block's `Got`, after which the origin may end.
    fn note_gain(&mut self, block: Block, now: Seconds) {
        let repeats = self.deferred.handle_gain(block);
        self.look_for(repeats);
        let saving = std::mem::take(&mut *lock(&self.content.saving));
        if saving != Saving::default() {
            self.transfer.handle(Event::Saving(saving), now);
        }
    }

    fn complain(&mut self, complaint: Complaint, now: Seconds) {
        // Nodes that each lack another file of one pack would wait for each other for ever.
        if complaint == Complaint::Starved && self.is_repair {
            let packs = lock(&self.content.written).gaps.keys().copied().collect();
            self.transfer.handle(Event::HeldInPart(packs), now);
        }
        self.notify(Notice::Complain(complaint));
    }

    fn note_damage(&mut self) {
        // A stream's blocks leave the spool by design.
        let is_stream = self.role == Role::Origin && self.content.spec.plan.spooled;
        if self.is_whole && !is_stream {
            self.notify(Notice::Damaged);
        }
    }

    fn report_progress(&mut self) {
        let plan = self.content.spec.plan;
        let planned = plan.size.map_or(0, |size| plan.block_size.count(size).min(BLOCKS_MAX.into()));
        let blocks = self.content.manifest().blocks().max(planned as u32);
        let map = BlockMap::new(blocks, |block| self.transfer.held().contains(block));
        self.notify(Notice::Progress(self.content.summary(self.transfer.idle_seconds()), map));
    }

    fn notify(&mut self, notice: Notice) {
        self.outputs.push_back(Output::Notice(notice));
    }
}
