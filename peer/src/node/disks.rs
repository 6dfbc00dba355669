//! The queues of each disk, and where each job's result goes. A disk that hangs holds up only its own.

use std::collections::{BTreeMap, VecDeque};

use strew_protocol::{
    Seconds,
    control::{Hold, Summary},
    dest::Dest,
};

use super::{
    Node, TransferId,
    admission::Priority,
    catalogue::CopyInfo,
    checks::CheckReason,
    parts::{Deletion, Part},
};
use crate::disk::{CopyName, DiskError, Done, Epoch, Job, PerPlace, Place, Record, Space};

/// How many jobs of each [`Queue`] run at once on one disk.
const RUNNING_MAX: [usize; 4] = [16, 16, 4, 2];
/// The threads that a driver needs for one disk's jobs.
pub const RUNNING_JOBS_MAX: usize = RUNNING_MAX[0] + RUNNING_MAX[1] + RUNNING_MAX[2] + RUNNING_MAX[3];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct JobId {
    number: u64,
    pub epoch: Epoch,
}

/// Jobs wait only for others of their own queue. None grows beyond one job for each dest, copy, errand and program.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Queue {
    Urgent,
    Background,
    Checks,
    Deletions,
}

/// What a job is for.
pub enum Purpose {
    Load,
    Probe,
    Sync(TransferId),
    /// Finds the free room, after this write error.
    Explain(TransferId, String),
    Open(TransferId),
    WriteManifest(TransferId),
    Check(CopyName, CheckReason),
    Delete(Deletion),
    /// It is the dest's only such job, so its result always tells what is on disk now.
    ForDest(Dest, DestJob),
}

pub enum DestJob {
    Look,
    Clear,
    Create(TransferId),
    Record { id: TransferId, name: CopyName, copy: Box<CopyInfo>, summary: Summary },
    Rewrite(CopyName, Box<Record>),
    Unrecord(Part),
    Deliver { name: CopyName, record: Box<Record>, hold: Box<Hold> },
}

#[derive(Default)]
pub struct Disks {
    pub state: PerPlace<Disk>,
    tasks: BTreeMap<JobId, Task>,
    jobs_made: u64,
}

#[derive(Default)]
pub struct Disk {
    pub space: Space,
    pub device: u64,
    /// The deletions that have not ended.
    pub deletions: usize,
    /// A job of an earlier one has no result that counts.
    epoch: Epoch,
    waiting: [VecDeque<(JobId, Job)>; 4],
    running: [BTreeMap<JobId, Seconds>; 4],
}

struct Task {
    place: Place,
    queue: Queue,
    purpose: Purpose,
}

impl Queue {
    pub fn of(priority: Priority) -> Self {
        if priority == Priority::CatchUp { Self::Background } else { Self::Urgent }
    }
}

impl Disks {
    pub fn submit(&mut self, place: Place, queue: Queue, job: Job, purpose: Purpose) -> JobId {
        self.jobs_made += 1;
        let disk = &mut self.state[place];
        let id = JobId { number: self.jobs_made, epoch: disk.epoch };
        disk.waiting[queue as usize].push_back((id, job));
        self.tasks.insert(id, Task { place, queue, purpose });
        id
    }

    pub fn next_to_start(&mut self, now: Seconds) -> Option<(Place, JobId, Job)> {
        for place in Place::ALL {
            let disk = &mut self.state[place];
            for ((waiting, running), running_max) in
                disk.waiting.iter_mut().zip(&mut disk.running).zip(RUNNING_MAX)
            {
                if running.len() < running_max
                    && let Some((id, job)) = waiting.pop_front()
                {
                    running.insert(id, now);
                    return Some((place, id, job));
                }
            }
        }
        None
    }

    /// Begins a new epoch, and returns the jobs that will not be started. Each must still get its result.
    pub fn begin_epoch(&mut self, place: Place) -> Vec<JobId> {
        let disk = &mut self.state[place];
        disk.epoch = disk.epoch.next();
        disk.waiting.iter_mut().flat_map(|waiting| waiting.drain(..)).map(|(id, _)| id).collect()
    }

    pub fn purposes(&self) -> impl Iterator<Item = &Purpose> {
        self.tasks.values().map(|task| &task.purpose)
    }

    /// When the oldest job began that still runs, and that any working disk would soon be done with.
    pub fn unanswered_since(&self, place: Place) -> Option<Seconds> {
        let is_short = |id: &JobId| {
            matches!(self.tasks[id].purpose, Purpose::Probe | Purpose::ForDest(..) | Purpose::Explain(..))
        };
        let running = self.state[place].running.iter().flatten();
        running.filter(|(id, _)| is_short(id)).map(|(_, &started)| started).reduce(f64::min)
    }

    pub fn is_at_rest(&self) -> bool {
        self.purposes()
            .all(|purpose| matches!(purpose, Purpose::Probe | Purpose::Check(_, CheckReason::Scrub)))
    }
}

impl Node {
    pub(super) fn handle_disk_result(&mut self, job: JobId, mut result: Result<Done, DiskError>) {
        let Task { place, queue, purpose } = self.disks.tasks.remove(&job).expect("each job ends once");
        let disk = &mut self.disks.state[place];
        disk.running[queue as usize].remove(&job);
        if job.epoch != disk.epoch {
            result = Err(DiskError::Moved);
        } else if let Err(DiskError::Moved) = result {
            self.handle_moved_folder(place);
        }
        match purpose {
            Purpose::Load => self.end_load(place, result),
            Purpose::Probe => self.end_probe(place, result),
            Purpose::Sync(id) => self.end_sync(id, result),
            Purpose::Explain(id, cause) => self.end_explain(id, &cause, result),
            Purpose::Open(id) => self.end_open(id, result),
            Purpose::WriteManifest(id) => self.end_write_manifest(id, result),
            Purpose::Check(name, reason) => self.end_check(job, name, reason, result),
            Purpose::Delete(deletion) => self.end_deletion(deletion, result),
            Purpose::ForDest(dest, dest_job) => {
                let work = self.work(&dest);
                assert!(work.has_job, "a dest's job ends once");
                work.has_job = false;
                match dest_job {
                    DestJob::Look => self.end_look(&dest, result),
                    DestJob::Clear => self.end_clear(&dest, result),
                    DestJob::Create(id) => self.end_create(id, result),
                    DestJob::Record { id, name, copy, summary } => {
                        self.end_record(id, name, *copy, summary, result)
                    }
                    DestJob::Rewrite(name, record) => self.end_rewrite(name, &record, result),
                    DestJob::Unrecord(part) => self.end_unrecord(part, result),
                    DestJob::Deliver { name, record, hold } => {
                        self.end_deliver(job, name, *record, &hold, result)
                    }
                }
            }
        }
    }
}
