//! Disk results that come late or fail, in orders that random clusters hardly ever meet.

use strew_protocol::{
    control::{Hold, Version},
    hash::Id,
    manifest::{Kind, Manifest, Seal},
    signing::Signer,
    spec::{Plan, Strategy},
};

use super::*;
use crate::{
    content::Content,
    disk::{
        Store, Volume,
        memory::{MemoryDisk, Mishap},
    },
    ingest::{Cutter, Pager},
};

const BROADCAST: BroadcastId = BroadcastId(7);
const DEST: &str = "model";
const BYTES: &[u8] = b"weights";
const KIND: Kind = Kind::File { mode: 0o644 };

/// One node whose transfers succeed at once.
struct Host {
    now: Seconds,
    node: Node,
    disks: PerPlace<MemoryDisk>,
    stores: PerPlace<Store>,
    reports: Vec<Report>,
}

fn signer() -> Signer {
    Signer::from_seed(&[1; 32])
}

impl Host {
    fn new() -> Self {
        let roots = PerPlace::new(|place| PathBuf::from(format!("/{place:?}")));
        let disks = PerPlace::new(|place| MemoryDisk::new(roots[place].clone(), place as u64));
        let stores = PerPlace::new(|place| Store::new(place, Box::new(disks[place].clone()), true));
        let settings = Settings {
            id: NodeId(1),
            roots,
            quota: None,
            budget: Budget { memory_bytes: 512 << 20, descriptors: 1000 },
            upkeep: Upkeep::default(),
            check_threads: 1,
            seed: 0,
        };
        let inventories = PerPlace::new(|place| stores[place].load().unwrap());
        let node = Node::new(settings, inventories, String::new(), 0.0);
        let mut host = Self { now: 0.0, node, disks, stores, reports: Vec::new() };
        host.tell(Event::Connected(Features::OURS));
        host.tell(Event::Order(Order::Joined));
        host
    }

    fn tell(&mut self, event: Event) {
        self.node.handle(event, self.now);
    }

    fn order_fetch(&mut self) {
        self.order(BROADCAST, None);
    }

    fn order_delivery(&mut self) {
        let seal = Seal { id: Id(*blake3::hash(BYTES).as_bytes()), size: BYTES.len() as u64, kind: KIND };
        self.order(BROADCAST, Some(Version { ledger: 1, number: 1, seal, serial: 1, keep: 1 }));
    }

    fn order(&mut self, broadcast: BroadcastId, version: Option<Version>) {
        let plan = Plan::new(Strategy::Swarm, Some(BYTES.len() as u64));
        let spec = Spec { broadcast, origin: signer().public(), plan };
        let hold = Hold { spec, dest: DEST.parse().unwrap(), force: false, version };
        self.tell(Event::Order(Order::Hold(hold.into())));
    }

    fn has_dest(&self, durable_only: bool) -> bool {
        self.disks.dest.snapshot(durable_only).open().unwrap().stat(DEST.as_bytes()).is_ok()
    }

    fn count_reports(&self, is_counted: fn(&Report) -> bool) -> usize {
        self.reports.iter().filter(|report| is_counted(report)).count()
    }

    /// Does all that the node asks for, and returns the results of the late jobs instead of telling them.
    fn run(&mut self, is_late: fn(&Job) -> bool) -> Vec<Event> {
        let mut late_results = Vec::new();
        while let Some(action) = self.node.poll_action() {
            match action {
                Action::Disk(place, id, job) => {
                    let is_late = is_late(&job);
                    let result = Event::Disk(id, self.stores[place].run(id.epoch, job));
                    if is_late { late_results.push(result) } else { self.tell(result) }
                }
                Action::StartTransfer(start) => self.receive(*start),
                Action::Report(report) => self.reports.push(report),
                _ => {}
            }
        }
        late_results
    }

    fn run_with_one_late(&mut self, is_late: fn(&Job) -> bool) -> Event {
        let mut late_results = self.run(is_late);
        assert_eq!(late_results.len(), 1);
        late_results.remove(0)
    }

    fn receive(&mut self, start: TransferStart) {
        let TransferKind::Fetch { spec, files, .. } = start.kind else { panic!("it is no fetch") };
        let mut cutter = Cutter::new(&spec.plan);
        let content = Content::new(Manifest::new(spec), Some(files), start.allowance);
        let mut pager = Pager::new(KIND);
        pager.add(content.write_own(cutter.cut(None), BYTES).unwrap());
        while pager.sign_page(&mut content.manifest(), &signer(), false).unwrap() {}
        self.tell(Event::Transfer(start.id, content.completion(0.0)));
    }

    /// Hands in a late result, and tells whether the tracker has then heard of a copy.
    fn is_stored_after(&mut self, late_result: Event) -> bool {
        self.tell(late_result);
        self.run(|_| false);
        self.count_reports(|report| matches!(report, Report::Stored { .. })) > 0
    }
}

#[test]
fn the_sync_of_an_abandoned_fetch_does_not_count_for_the_next() {
    let is_sync = |job: &Job| matches!(job, Job::Sync { .. });
    let mut host = Host::new();
    host.order_fetch();
    let abandoned_sync = host.run_with_one_late(is_sync);
    host.tell(Event::Order(Order::Abandon { broadcast: BROADCAST }));
    host.order_fetch();
    let next_sync = host.run_with_one_late(is_sync);

    assert!(!host.is_stored_after(abandoned_sync));
    assert!(host.is_stored_after(next_sync));
}

#[test]
fn a_record_in_a_folder_that_has_been_mounted_over_makes_no_copy() {
    let is_record = |job: &Job| matches!(job, Job::WriteRecord { .. });
    let mut host = Host::new();
    host.order_fetch();
    let hidden_record = host.run_with_one_late(is_record);
    host.disks.dest.mount_empty();
    host.now += 60.0;
    host.node.tick(host.now);
    host.run(|_| false);

    host.tell(hidden_record);
    assert!(host.node.catalogue.intact(BROADCAST).is_none());
    let next_record = host.run_with_one_late(is_record);
    assert!(host.is_stored_after(next_record));
}

#[test]
fn a_link_that_a_failed_delivery_has_made_counts_only_once_it_is_durable() {
    let mut links_left = 0;
    for calls in 0..100 {
        let mut host = Host::new();
        host.order_fetch();
        host.run(|_| false);
        host.disks.dest.plan_mishap(Some((calls, Mishap::NoDescriptors)));
        host.order_delivery();
        host.run(|_| false);

        let is_current = host.node.catalogue.current(&DEST.parse().unwrap()).is_some();
        assert!(!is_current || host.has_dest(true), "after {calls} calls");
        let has_failed = host.count_reports(|report| matches!(report, Report::Dropped { .. })) > 0;
        links_left += usize::from(has_failed && is_current);
    }
    assert!(links_left > 0);
}

#[test]
fn a_copy_that_was_given_up_on_is_checked_before_it_is_delivered() {
    let mut host = Host::new();
    host.order_delivery();
    let record = host.run_with_one_late(|job| matches!(job, Job::WriteRecord { .. }));
    // A repeated order has the node look at the dest, and that fails.
    host.order_delivery();
    host.disks.dest.plan_mishap(Some((0, Mishap::NoDescriptors)));
    assert!(host.is_stored_after(record) && !host.has_dest(false));

    let (name, _) = host.node.catalogue.intact(BROADCAST).unwrap();
    assert!(host.disks.dest.rot(format!(".strew/{name}").as_bytes(), 0));
    host.order_delivery();
    host.run(|_| false);
    assert_eq!(host.count_reports(|report| matches!(report, Report::Damaged { .. })), 1);
}

#[test]
fn each_rm_of_this_session_gets_its_own_answer() {
    let mut host = Host::new();
    let remove = || Event::Order(Order::Remove(DEST.parse().unwrap()));
    host.tell(remove());
    let cleared = host.run_with_one_late(|job| matches!(job, Job::Clear { .. }));
    host.tell(Event::Connected(Features::OURS));
    host.tell(Event::Order(Order::Joined));
    host.tell(remove());
    host.tell(remove());

    host.tell(cleared);
    host.run(|_| false);
    assert_eq!(host.count_reports(|report| matches!(report, Report::Removed { .. })), 2);
}
