//! What goes wrong, and how it heals.

use rand::RngExt;
use strew_peer::{
    disk::{Access, CopyName, FileKind, Place, SyncScope, Volume, memory::Mishap},
    local::Get,
};
use strew_protocol::{Seconds, control::Wanted, dest::STORE_FOLDER};
use strew_transport::endpoint::IDLE_TIMEOUT;

use super::{World, samples::join};

/// No fault lasts longer.
pub const DURATION_MAX: Seconds = 30.0;

impl World {
    pub(super) fn start_fault(&mut self) {
        let host = self.any_host();
        let place = if self.rng.random_bool(0.75) { Place::Dest } else { Place::Cache };
        let duration = DURATION_MAX * self.delay().powf(0.6);
        let until = self.now + duration;
        let disk = self.hosts[host].disks[place].files.clone();
        let kind = match self.rng.random_range(0..24) {
            0..2 => {
                self.hosts[host].loses_power = self.rng.random();
                self.crash(host);
                self.restart_soon(host);
                "crashes"
            }
            2..7 => {
                self.hosts[host].loses_power = self.rng.random_bool(0.7);
                disk.plan_mishap(Some((self.rng.random_range(0..200), Mishap::Halt)));
                "crashes within disk work"
            }
            7..9 => {
                disk.plan_mishap(Some((self.rng.random_range(0..200), Mishap::NoDescriptors)));
                "lacks of descriptors"
            }
            9..11 => {
                disk.set_free_bytes(Some([0, 300, 20_000, 60_000][self.rng.random_range(0..4)]));
                self.after(duration, move |_| disk.set_free_bytes(None));
                "full disks"
            }
            11..13 => {
                self.hosts[host].disks[place].slow_until = until;
                "slow disks"
            }
            13 => {
                self.hosts[host].disks[place].stalled_until = until;
                "stalled disks"
            }
            14..17 => {
                let copies = self.stored_copies(host, place);
                if !copies.is_empty() {
                    let name = copies[self.rng.random_range(0..copies.len())];
                    self.rot(host, place, name);
                }
                "rotting disks"
            }
            17 => {
                self.rot_everywhere();
                "rot in every copy"
            }
            18..20 => {
                self.partition(host, until);
                "partitions"
            }
            20 => {
                self.stop_tracker();
                self.after(duration / 2.0, Self::start_tracker);
                "tracker restarts"
            }
            21 => self.back_up_and_restore(),
            22 => {
                let sender = self.senders.keys().next().copied();
                if let Some(sender) = sender {
                    self.kill_sender(sender);
                }
                "killed senders"
            }
            _ => self.meddle(host, place),
        };
        self.trace(|| format!("fault on n{host}, {place:?}, for {duration:.3} s: {kind}"));
        self.count(kind);
    }

    pub(super) fn restart_soon(&mut self, host: usize) {
        let downtime = DURATION_MAX * self.delay();
        self.after(downtime, move |world| world.start_host(host));
    }

    /// QUIC rides out a short one.
    fn partition(&mut self, host: usize, until: Seconds) {
        self.hosts[host].cut_until = self.hosts[host].cut_until.max(until);
        if until - self.now > IDLE_TIMEOUT.as_secs_f64() {
            self.cut_session(self.hosts[host].process.as_ref().and_then(|process| process.session));
            self.cut_links_of(host);
        }
    }

    fn back_up_and_restore(&mut self) -> &'static str {
        self.tracker.backup = Some(self.tracker.records.clone());
        let age = self.rng.random_range(0.0..DURATION_MAX - 5.0);
        self.after(age, |world| {
            if let Some(backup) = world.tracker.backup.take() {
                world.trace(|| "the tracker is restored".into());
                world.stop_tracker();
                world.tracker.records = backup;
                world.books.note_restore();
                world.after(1.0, Self::start_tracker);
            }
        });
        "tracker restores"
    }

    /// Whoever needs the content must then piece it together, as some program soon does.
    fn rot_everywhere(&mut self) {
        let dest = self.any_dest();
        for host in 0..self.hosts.len() {
            for name in self.stored_copies(host, Place::Dest) {
                self.rot(host, Place::Dest, name);
            }
            let delay = self.delay();
            let get = Get::new(Wanted::Dest(dest.clone()));
            self.after(delay, move |world| world.ask_node(host, get, 0));
        }
    }

    /// One bit flips, in a stored copy, its manifest or its record. Rot in a part would only be found after delivery.
    fn rot(&mut self, host: usize, place: Place, name: CopyName) {
        let disk = self.hosts[host].disks[place].files.clone();
        let root = disk.snapshot(false).open().expect("a snapshot has no faults");
        let mut path = format!(
            "{STORE_FOLDER}/{name}{}",
            ["", "", "", ".manifest", ".record"][self.rng.random_range(0..5)]
        )
        .into_bytes();
        while root.stat(&path).is_ok_and(|stat| stat.kind == FileKind::Folder) {
            let names =
                root.open(&path, Access::Read).and_then(|folder| folder.list()).expect("it is a folder");
            let Some(inner) = names.get(self.rng.random_range(0..names.len().max(1))) else { return };
            path = join(&path, inner);
        }
        if disk.rot(&path, self.rng.random::<u32>() as usize) {
            self.trace(|| format!("{} rots", String::from_utf8_lossy(&path)));
            self.note_rot(host, place, name, path.ends_with(b".record"));
        }
    }

    /// A user deletes a dest, or mounts an empty disk over a folder.
    fn meddle(&mut self, host: usize, place: Place) -> &'static str {
        let disk = self.hosts[host].disks[place].files.clone();
        if self.rng.random() {
            disk.mount_empty();
            self.books.note_mount(host, place, self.now);
            return "mounts";
        }
        let dest = self.any_dest();
        let disk = &self.hosts[host].disks[Place::Dest].files;
        // The user's own calls meet with no mishap, and the deletion is durable.
        disk.plan_mishap(None);
        let root = disk.open().expect("the disk works");
        if root.remove_file(dest.as_str().as_bytes()).is_ok() {
            root.sync(SyncScope::FileSystem).expect("the disk works");
            self.books.note_deleted_dest(host, &dest, self.now);
        }
        "deleted dests"
    }

    /// All else has ended by now.
    pub(super) fn heal(&mut self) {
        self.start_tracker();
        for host in 0..self.hosts.len() {
            for place in Place::ALL {
                self.hosts[host].disks[place].files.plan_mishap(None);
            }
            self.start_host(host);
        }
    }
}
