//! The running transfers, and the links that wait for one.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use strew_protocol::{manifest::Manifest, signing, spec::BroadcastId};
use tokio::sync::mpsc;

use super::Daemon;
use crate::{
    content::{Content, Notice, Reuse, Role},
    links::{Handle, Incoming, OpenReuse, Start},
    node::{Event, TransferId, TransferKind, TransferStart},
};

/// A leecher may hear of a broadcast before we do. Its link waits this long, among this many.
const WAITING_LINK_TIMEOUT: Duration = Duration::from_secs(3);
const WAITING_LINKS_MAX: usize = 4096;

pub struct Transfers {
    pub running: HashMap<BroadcastId, Handle>,
    /// It is unbounded, but a transfer adds only a few each second.
    pub notices: mpsc::UnboundedReceiver<(TransferId, Notice)>,
    notify: mpsc::UnboundedSender<(TransferId, Notice)>,
    waiting: HashMap<BroadcastId, Vec<(Instant, Incoming)>>,
    waiting_count: usize,
}

impl Transfers {
    pub fn new() -> Self {
        let (notify, notices) = mpsc::unbounded_channel();
        Self { running: HashMap::new(), notices, notify, waiting: HashMap::new(), waiting_count: 0 }
    }

    pub fn accept_links(&mut self, broadcast: BroadcastId) {
        let links = self.waiting.remove(&broadcast).unwrap_or_default();
        self.waiting_count -= links.len();
        self.running[&broadcast].accept(links.into_iter().map(|(_, incoming)| incoming).collect());
    }

    pub fn drop_stale_links(&mut self) {
        self.waiting.retain(|_, links| {
            self.waiting_count -=
                links.extract_if(.., |(since, _)| since.elapsed() >= WAITING_LINK_TIMEOUT).count();
            !links.is_empty()
        });
    }
}

impl Daemon {
    pub(super) fn handle_link(&mut self, incoming: Incoming) {
        let broadcast = incoming.open.broadcast;
        if self.transfers.waiting_count < WAITING_LINKS_MAX || self.transfers.running.contains_key(&broadcast)
        {
            self.transfers.waiting_count += 1;
            self.transfers.waiting.entry(broadcast).or_default().push((Instant::now(), incoming));
            self.handle(Event::LinkWaiting(broadcast));
        }
    }

    pub(super) fn start_transfer(&mut self, TransferStart { id, place, allowance, kind }: TransferStart) {
        let notices = self.transfers.notify.clone();
        let notify = Box::new(move |notice| {
            let _ = notices.send((id, notice));
        });
        let disk = self.disks.block_threads(place);
        let start = match kind {
            TransferKind::Serve { copy, bases } => {
                let content = Content::new(copy.manifest, Some(copy.files), allowance);
                content.set_bases(bases);
                Start { content, role: Role::Holder, reuse: None, disk, notify }
            }
            TransferKind::Fetch { spec, files, reuse } => {
                let plan = spec.plan;
                let stores = self.disks.stores.clone();
                let reuses = Reuse::is_worthwhile(&reuse, &plan, &files);
                let content = Content::new(Manifest::new(spec), Some(files), allowance);
                Start {
                    content: content.clone(),
                    role: Role::Leecher { seed: u64::from_le_bytes(signing::random()), reuses },
                    reuse: reuses
                        .then(|| Box::new(move || Reuse::open(reuse, &stores, &content)) as OpenReuse),
                    disk,
                    notify,
                }
            }
            TransferKind::FetchObject { spec, key, files } => Start {
                content: Content::for_object(spec, key, files, allowance),
                role: Role::Leecher { seed: u64::from_le_bytes(signing::random()), reuses: false },
                reuse: None,
                disk,
                notify,
            },
            TransferKind::TakeIn { client, spec, files } => {
                return self.values.take_in(
                    client,
                    Content::new(Manifest::new(spec), Some(files), allowance),
                    disk,
                    notify,
                );
            }
        };
        self.transfers.running.insert(id.broadcast, Handle::spawn(self.host.clone(), start));
    }
}

/// glibc keeps the pages of freed blocks in each thread's arena, unless it is asked.
#[cfg(target_env = "gnu")]
#[allow(unsafe_code)]
pub fn give_memory_back() {
    // SAFETY: the call takes no pointer, and is safe from any thread.
    tokio::task::spawn_blocking(|| unsafe { libc::malloc_trim(0) });
}

#[cfg(not(target_env = "gnu"))]
pub fn give_memory_back() {}
