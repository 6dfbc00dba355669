//! Starts and stops transfers, and handles what they tell. Each has its grant for as long as it runs.

use strew_protocol::{
    Seconds,
    control::{Complaint, Report},
    spec::BroadcastId,
};

use super::{
    Action, Node, TransferId, TransferKind, TransferStart,
    admission::{Demand, Priority},
    disks::{Purpose, Queue},
    entry::{Stage, Transfer},
};
use crate::{
    blocks::Allowance,
    content::{Base, Notice},
    disk::{CopyName, DiskError, Done, Job, Place},
    transfer,
};

/// A transfer that has everything ends after this long without leechers.
const LINGER: Seconds = 2.0;
/// A copy at rest is served as differences from this many other versions of its dest.
const BASES_MAX: usize = 2;

impl Node {
    /// A leecher may hear of a broadcast before this node does. Its link then waits for the fetch to start.
    pub(super) fn handle_waiting_link(&mut self, broadcast: BroadcastId) {
        let entry = self.entries.get_mut(&broadcast);
        let is_starting =
            entry.as_ref().and_then(|entry| entry.fetch()).is_some_and(|fetch| fetch.has_part());
        if let Some(transfer) = entry.and_then(|entry| entry.transfer.as_mut()) {
            if transfer.is_running {
                transfer.idle_since = None;
                self.act(Action::AcceptLinks(broadcast));
            }
            return;
        }
        let stored = self.catalogue.intact(broadcast).or_else(|| self.catalogue.of_content(broadcast).next());
        let Some((name, copy)) = stored.filter(|_| !is_starting) else { return };
        let dest = copy.record.dest.clone();
        let descriptors = 1 + BASES_MAX as u64;
        let demand = Demand { plan: copy.record.spec.plan, size: Some(copy.record.seal.size), descriptors };
        let id = self.admission.request(broadcast, Priority::Serving, demand);
        self.entry(broadcast, &dest).transfer = Some(Transfer {
            id,
            name,
            allowance: Allowance::LEAST,
            is_running: false,
            since: self.now,
            idle_since: None,
            will_ration: false,
        });
    }

    /// Starts to serve a copy whose leechers are about to dial.
    pub(super) fn serve_rationed(&mut self, broadcast: BroadcastId) {
        self.send_to_transfer(broadcast, transfer::Event::Ration);
        self.handle_waiting_link(broadcast);
        if let Some(transfer) = self.entries.get_mut(&broadcast).and_then(|entry| entry.transfer.as_mut()) {
            transfer.will_ration = true;
        }
    }

    pub(super) fn admit_transfers(&mut self) {
        for priority in Priority::ALL {
            loop {
                while self.admission.is_short(priority)
                    && let Some(idle) = self.transfer_that_gives_way(priority)
                {
                    self.stop_transfer(idle.broadcast);
                }
                let Some((id, allowance)) = self.admission.admit(priority) else { break };
                match priority {
                    Priority::Serving => self.start_open(id, allowance),
                    _ => self.admit_fetch(id, allowance),
                }
            }
        }
    }

    fn transfer_that_gives_way(&self, waiting: Priority) -> Option<TransferId> {
        self.idle_transfers().find(|&(_, priority, _)| priority.gives_way_to(waiting)).map(|(id, ..)| id)
    }

    /// Those that only serve, and have had no leecher since the time given.
    fn idle_transfers(&self) -> impl Iterator<Item = (TransferId, Priority, Seconds)> {
        self.admission.granted().filter_map(|(id, priority)| {
            let entry = &self.entries[&id.broadcast];
            let transfer = entry.transfer.as_ref().filter(|transfer| transfer.id == id)?;
            let idle_since =
                transfer.idle_since.filter(|_| entry.fetch().is_none_or(|fetch| fetch.id != id))?;
            Some((id, priority, idle_since))
        })
    }

    pub(super) fn stop_lingering_transfers(&mut self) {
        let lingering = self.idle_transfers().filter(|&(.., since)| self.now - since > LINGER);
        let lingering = Vec::from_iter(lingering.map(|(id, ..)| id));
        for id in lingering {
            self.stop_transfer(id.broadcast);
        }
        let is_idle = self.admission.granted().next().is_none();
        if is_idle && std::mem::take(&mut self.health.has_had_transfers) {
            self.act(Action::Idle);
        }
    }

    fn transfer_of(&mut self, id: TransferId) -> Option<&mut Transfer> {
        self.entries.get_mut(&id.broadcast)?.transfer.as_mut().filter(|transfer| transfer.id == id)
    }

    fn start_open(&mut self, id: TransferId, allowance: Allowance) {
        let transfer = self.transfer_of(id).expect("a transfer that ends takes its request back");
        transfer.allowance = allowance;
        let name = transfer.name;
        let copy = self.catalogue.get(name).expect("a copy that goes ends its transfer");
        let mut others = Vec::from_iter(self.catalogue.of_dest(&copy.record.dest));
        others.retain(|(_, other)| other.place == copy.place && other.record.seal.id != copy.record.seal.id);
        others.sort_by_key(|(_, other)| other.record.sequence);
        let bases = others.iter().rev().take(BASES_MAX).map(|&(name, _)| name).collect();
        self.disks.submit(copy.place, Queue::Urgent, Job::Open { name, bases }, Purpose::Open(id));
    }

    pub(super) fn end_open(&mut self, id: TransferId, result: Result<Done, DiskError>) {
        let Some(&mut Transfer { name, allowance, .. }) = self.transfer_of(id) else { return };
        let copy = self.catalogue.get(name).expect("a copy that goes ends its transfer");
        let error = match result {
            Ok(Done::Opened { copy: opened, bases })
                if opened.seal == copy.record.seal && *opened.manifest.spec() == copy.record.spec =>
            {
                let bases =
                    bases.into_iter().map(|files| Base { files: files.into(), is_related: true }).collect();
                let kind = TransferKind::Serve { copy: opened, bases };
                return self.start_transfer(id, name, copy.place, allowance, kind);
            }
            Ok(_) => DiskError::Damaged("its manifest is another's".into()),
            Err(error) => error,
        };
        self.stop_transfer(id.broadcast);
        match error {
            DiskError::Damaged(why) => self.mark_damaged(name, &why),
            error => self.act(Action::Warn(format!("cannot serve broadcast {}: {error}", id.broadcast))),
        }
    }

    pub(super) fn start_transfer(
        &mut self,
        id: TransferId,
        name: CopyName,
        place: Place,
        allowance: Allowance,
        kind: TransferKind,
    ) {
        let broadcast = id.broadcast;
        if self.transfer_of(id).is_none() {
            self.stop_transfer(broadcast);
        }
        let has_links = !matches!(kind, TransferKind::TakeIn { .. });
        let is_fetch = matches!(kind, TransferKind::Fetch { .. } | TransferKind::FetchObject { .. });
        let entry = self.entries.get_mut(&broadcast).expect("a transfer has an entry");
        let will_ration = entry.transfer.as_ref().is_some_and(|transfer| transfer.will_ration);
        entry.transfer = Some(Transfer {
            id,
            name,
            allowance,
            is_running: has_links,
            since: self.now,
            idle_since: None,
            will_ration,
        });
        let sources = entry.sources.clone().filter(|_| is_fetch);
        self.health.has_had_transfers = true;
        self.act(Action::StartTransfer(Box::new(TransferStart { id, place, allowance, kind })));
        if will_ration {
            self.send_to_transfer(broadcast, transfer::Event::Ration);
        }
        if has_links {
            self.act(Action::AcceptLinks(broadcast));
        }
        if self.contact.lost.is_some() {
            self.send_to_transfer(broadcast, transfer::Event::Tracker { connected: false });
        }
        if let Some(sources) = sources {
            self.send_to_transfer(broadcast, sources);
        }
    }

    pub(super) fn stop_transfer(&mut self, broadcast: BroadcastId) {
        let Some(entry) = self.entries.get_mut(&broadcast) else { return };
        let Some(transfer) = entry.transfer.take() else { return };
        let dest = entry.dest.clone();
        self.admission.release(transfer.id);
        self.act(Action::StopTransfer(broadcast));
        self.prune_again(&dest);
        self.due.insert(dest);
    }

    pub(super) fn stop_transfer_of(&mut self, name: CopyName) {
        let transfer = self.entries.get(&name.broadcast).and_then(|entry| entry.transfer.as_ref());
        if transfer.is_some_and(|transfer| transfer.name == name) {
            self.stop_transfer(name.broadcast);
        }
    }

    pub(super) fn is_transfer_running(&self, broadcast: BroadcastId) -> bool {
        self.entries
            .get(&broadcast)
            .and_then(|entry| entry.transfer.as_ref())
            .is_some_and(|transfer| transfer.is_running)
    }

    pub(super) fn send_to_transfer(&mut self, broadcast: BroadcastId, event: transfer::Event) {
        if self.is_transfer_running(broadcast) {
            self.act(Action::ToTransfer(broadcast, event));
        }
    }

    pub(super) fn send_to_all_transfers(&mut self, event: &transfer::Event) {
        for (id, _) in Vec::from_iter(self.admission.granted()) {
            self.send_to_transfer(id.broadcast, event.clone());
        }
    }

    pub(super) fn handle_notice(&mut self, id: TransferId, notice: Notice) {
        let now = self.now;
        let broadcast = id.broadcast;
        let Some(transfer) = self.transfer_of(id) else { return };
        let name = transfer.name;
        match notice {
            Notice::Leechers(true) => transfer.idle_since = None,
            Notice::Leechers(false) => {
                transfer.idle_since.get_or_insert(now);
                self.prune_again(&self.entries[&broadcast].dest.clone());
            }
            Notice::WantsWindow(wanted) => {
                if let Some(blocks) = self.admission.widen(id, wanted) {
                    self.send_to_transfer(broadcast, transfer::Event::WindowLimit(blocks));
                }
            }
            Notice::Complain(complaint) => self.handle_complaint(broadcast, complaint),
            Notice::Measured(measurement) => self.report(Report::Measured { broadcast, measurement }),
            Notice::Progress(summary, map) => {
                if let Some(fetch) = self.fetch_of(id).filter(|fetch| fetch.stage == Stage::Receiving) {
                    if summary.held_bytes > fetch.held_bytes || summary.disk_ms > fetch.disk_ms {
                        fetch.progressed_at = now;
                    }
                    fetch.held_bytes = summary.held_bytes;
                    fetch.disk_ms = summary.disk_ms;
                }
                self.show_progress(broadcast, summary.held_bytes);
                if !self.is_local_copy(broadcast) {
                    self.report(Report::Progress { broadcast, summary });
                    self.report(Report::Blocks { broadcast, map });
                }
                self.grow_partial_fetch(id, summary.held_bytes);
            }
            Notice::Complete { summary, manifest } => {
                // Other nodes may be about to fetch what has only now arrived.
                transfer.idle_since = transfer.idle_since.map(|_| now);
                self.start_sync(id, summary, manifest);
            }
            Notice::Selected { generation, held_bytes, manifest } => {
                self.handle_selected(id, generation, held_bytes, manifest)
            }
            Notice::WriteFailed(cause) => self.explain_write_error(id, cause),
            Notice::Refused(why) => self.fail(broadcast, format!("the manifest is refused: {why}")),
            Notice::WrongDigest => self.handle_wrong_digest(broadcast),
            Notice::Damaged => self.handle_damaged_block(id, name),
        }
    }

    fn handle_complaint(&mut self, broadcast: BroadcastId, complaint: Complaint) {
        if let Complaint::Corrupt(_) = complaint {
            self.act(Action::Warn(format!(
                "a source sent bad data in broadcast {broadcast}; the tracker's log names it"
            )));
        }
        // The copy that it draws on may lack something, and the tracker gives no sources to a node that has one.
        if complaint == Complaint::Starved && self.suspect(broadcast, None) {
            return;
        }
        self.report(Report::Complain { broadcast, complaint });
        // The tracker says so if the content can no longer be had.
        self.programs.ask_again_for(broadcast);
    }
}
