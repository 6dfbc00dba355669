//! `strew send`: what the command does around its [`Sender`].

use std::{rc::Rc, sync::Arc};

use rand::RngExt;
use strew_peer::{
    blocks::Allowance,
    content::{Base, Content, Input, Notice, Role},
    disk::{ContentFiles, Volume, memory::MemoryDisk},
    ingest::{Cutter, Hashed, Sender, SenderAction, SenderError},
};
use strew_protocol::{
    Seconds,
    control::{Change, Order, Register, Report},
    manifest::Manifest,
    signing::{Signature, Signer},
    spec::{BlockSize, Compress, Plan, Spec, Strategy},
};
use strew_tracker::SessionId;

use super::{
    World,
    commands::STALL_TIMEOUT,
    links::Owner,
    samples::{BLOCK_BYTES, Sample},
    tracker::Party,
};

const TICK: Seconds = 0.25;

pub struct SendCommand {
    sender: Sender,
    signer: Signer,
    change: Change,
    plan: Plan,
    sample: Rc<Sample>,
    cutter: Cutter,
    session: Option<SessionId>,
    transfer: Option<u64>,
}

impl World {
    /// A pipe is read once, and slowly, and its size is not known.
    pub(super) fn start_send(&mut self, change: Change, sample: Rc<Sample>, is_pipe: bool) {
        let id = self.new_id();
        let strategy =
            if self.rng.random() { Strategy::Swarm } else { Strategy::ALL[self.rng.random_range(0..5)] };
        let plan = Plan {
            block_size: BlockSize::new(BLOCK_BYTES as u64).expect("it is the least block size"),
            entries: sample.listing().map(|tree| tree.entries.len() as u64),
            spooled: is_pipe,
            // `Auto` goes by the real clock.
            compress: if self.rng.random_bool(0.1) { Compress::On } else { Compress::Off },
            ..Plan::new(strategy, (!is_pipe).then(|| sample.size()))
        };
        self.books.add_command(Party::Sender(id), &change, Some(sample.clone()), self.now);
        let command = SendCommand {
            sender: Sender::new(sample.kind(), self.now),
            signer: Signer::from_seed(&self.rng.random()),
            change,
            plan,
            sample,
            cutter: Cutter::new(&plan),
            session: None,
            transfer: None,
        };
        self.senders.insert(id, command);
        self.tick_sender(id);
        self.connect_sender(id);
    }

    /// Calls the sender, unless it has ended, and performs its actions.
    fn with_sender(
        &mut self,
        id: u64,
        call: impl FnOnce(&mut SendCommand, Seconds) -> Result<(), SenderError>,
    ) {
        let Some(command) = self.senders.get_mut(&id) else { return };
        if let Err(error) = call(command, self.now) {
            self.trace(|| format!("send {id} fails: {error}"));
            return self.end_send(id);
        }
        while let Some(command) = self.senders.get_mut(&id)
            && let Some(action) = command.sender.poll_action()
        {
            let session = command.session;
            let key = command.signer.public();
            let proof = Signature::default();
            match action {
                SenderAction::Register => {
                    let register = Register {
                        key,
                        proof,
                        zone: None,
                        plan: command.plan,
                        change: command.change.clone(),
                    };
                    self.send_report(session, Report::Register(register.into()));
                }
                SenderAction::Resume(broadcast) => {
                    self.send_report(session, Report::Resume { broadcast, key, proof })
                }
                SenderAction::Report(report) => self.send_report(session, report),
                SenderAction::Begin(spec) => self.begin_send(id, spec),
                SenderAction::Transfer(event) => {
                    if let Some(transfer) = command.transfer {
                        self.tell_transfer(transfer, Input::Event(event));
                    }
                }
                SenderAction::Warn(_) => {}
                SenderAction::Finish => self.end_send(id),
            }
        }
    }

    fn tick_sender(&mut self, id: u64) {
        self.with_sender(id, |command, now| {
            command.sender.tick(now);
            Ok(())
        });
        if self.senders.contains_key(&id) {
            self.after(TICK, move |world| world.tick_sender(id));
        }
    }

    fn connect_sender(&mut self, id: u64) {
        if !self.senders.contains_key(&id) {
            return;
        }
        let Some(session) = self.connect(Party::Sender(id)) else {
            return self.retry(move |world| world.connect_sender(id));
        };
        self.send_report(Some(session), Report::StallTimeout(STALL_TIMEOUT));
        self.with_sender(id, |command, _| {
            command.session = Some(session);
            command.sender.handle_connected();
            Ok(())
        });
    }

    pub(super) fn lose_sender_session(&mut self, id: u64, session: SessionId) {
        if self
            .senders
            .get_mut(&id)
            .and_then(|command| command.session.take_if(|own| *own == session))
            .is_some()
        {
            self.with_sender(id, |command, now| {
                command.sender.handle_lost("the tracker is lost".into(), now)
            });
            self.connect_sender(id);
        }
    }

    pub(super) fn order_sender(&mut self, id: u64, session: SessionId, order: Order) {
        if self.senders.get(&id).is_some_and(|command| command.session == Some(session)) {
            self.with_sender(id, |command, now| command.sender.handle_order(order, now));
        }
    }

    pub(super) fn notify_sender(&mut self, id: u64, notice: Notice) {
        let command = &self.senders[&id];
        match (notice, command.transfer) {
            (Notice::Complain(complaint), Some(transfer)) => {
                let broadcast = self.links.content(transfer).spec.broadcast;
                self.send_report(command.session, Report::Complain { broadcast, complaint });
            }
            (Notice::Damaged, _) => self.fail("a sender cannot read its input again".into()),
            _ => {}
        }
    }

    fn begin_send(&mut self, id: u64, spec: Spec) {
        let open = |sample: &Sample| {
            let write = || {
                let folder = MemoryDisk::new("/sender".into(), 0).open()?;
                sample.write(&*folder, b"input")?;
                ContentFiles::open(&*folder, b"input").map(Arc::new)
            };
            write().expect("the sender's disk has no faults")
        };
        let files = (!spec.plan.spooled).then(|| open(&self.senders[&id].sample));
        // It may or may not be what the nodes hold.
        let base = self
            .books
            .any_sample(&mut self.rng)
            .map(|sample| Base { files: open(&sample), is_related: true });
        // With few blocks in memory, small content is read again, or is lost, as large content is.
        let allowance = Allowance { recent_blocks: 1, ..Allowance::full(spec.plan.block_size) };
        let content = Content::new(Manifest::new(spec), files, allowance);
        content.set_bases(Vec::from_iter(base));
        let transfer = self.start_transfer(Owner::Sender(id), content, Role::Origin);
        self.senders.get_mut(&id).expect("it has just been found").transfer = Some(transfer);
        self.after(0.0, move |world| world.read_block(id));
    }

    fn read_block(&mut self, id: u64) {
        let Some(command) = self.senders.get_mut(&id) else { return };
        let content = self.links.content(command.transfer.expect("blocks are read for a transfer")).clone();
        let is_pipe = command.plan.spooled;
        if command.sender.takes_blocks() && !content.is_spool_full() {
            assert!(content.reserve(), "the spool has room");
            let tree = command.sample.listing();
            let mut cut = command.cutter.cut(tree.as_ref());
            let rest = (command.sample.size() - cut.position) as usize;
            if is_pipe && rest <= cut.len {
                command.cutter.end_at(&mut cut, rest);
            }
            let mut bytes = Vec::new();
            for read in cut.reads() {
                let file = command.sample.bytes(read.file.map_or(&[], |file| &file.path));
                bytes.extend(&file[read.offset as usize..][..read.range.len()]);
            }
            let hashed = cut.hash(&bytes);
            content.spool(hashed.block, bytes.into());
            self.add_pages(id, Some(hashed));
        }
        if self.senders.get(&id).is_some_and(|command| !command.cutter.is_done()) {
            let pause = self.delay() * if is_pipe { 3.0 } else { 0.01 };
            self.after(pause, move |world| world.read_block(id));
        }
    }

    fn add_pages(&mut self, id: u64, hashed: Option<Hashed>) {
        let Some(transfer) = self.senders.get(&id).and_then(|command| command.transfer) else { return };
        let content = self.links.content(transfer).clone();
        self.with_sender(id, |command, now| {
            command.sender.limit_pages(content.page_blocks_max());
            command.sender.handle_hashed(
                hashed.map(|hashed| (hashed, 0.0)),
                &mut content.manifest(),
                &command.signer,
                now,
            )
        });
        if let Some(due) = self.senders.get(&id).and_then(|command| command.sender.page_due()) {
            self.at(due, move |world| world.add_pages(id, None));
        }
    }

    fn end_send(&mut self, id: u64) {
        let session = self.senders[&id].session;
        self.send_report(session, Report::Unregister);
        self.close_session(session);
        self.kill_sender(id);
    }

    pub(super) fn kill_sender(&mut self, id: u64) {
        let command = self.senders.remove(&id).expect("a sender ends once");
        self.cut_session(command.session);
        if let Some(transfer) = command.transfer {
            self.stop_transfer(transfer);
        }
    }
}
