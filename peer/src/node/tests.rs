//! Disk results that come late, in orders that random clusters hardly ever meet.

use strew_protocol::{
    control::Hold,
    manifest::{Kind, Manifest},
    signing::Signer,
    spec::{Plan, Strategy},
};

use super::*;
use crate::{
    content::Content,
    disk::{Store, memory::MemoryDisk},
    ingest::{Cutter, Pager},
};

const BROADCAST: BroadcastId = BroadcastId(7);
const BYTES: &[u8] = b"weights";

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
        let plan = Plan::new(Strategy::Swarm, Some(BYTES.len() as u64));
        let spec = Spec { broadcast: BROADCAST, origin: signer().public(), plan };
        let hold = Hold { spec, dest: "model".parse().unwrap(), force: false, version: None };
        self.tell(Event::Order(Order::Hold(hold.into())));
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
        let mut pager = Pager::new(Kind::File { mode: 0o644 });
        pager.add(content.write_own(cutter.cut(None), BYTES).unwrap());
        while pager.sign_page(&mut content.manifest(), &signer(), false).unwrap() {}
        self.tell(Event::Transfer(start.id, content.completion(0.0)));
    }

    /// Hands in a late result, and tells whether the tracker has then heard of a copy.
    fn is_stored_after(&mut self, late_result: Event) -> bool {
        self.tell(late_result);
        self.run(|_| false);
        self.reports.iter().any(|report| matches!(report, Report::Stored { .. }))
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
