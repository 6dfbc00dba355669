//! One application's life: which of its parts should run, and what each end leads to.

use std::{collections::BTreeMap, net::IpAddr};

use serde::{Deserialize, Serialize};
use strew_protocol::{Seconds, name::Name};

use super::{journal::Journal, torchrun};
use crate::{
    app::{AppId, AppState, Part, Request, Run, RunId, RunState},
    messages::{AppInfo, Gang, Launch, ToWorker},
};

/// How often a part moves to another worker. A job that kills machines must not walk the fleet.
const LOSSES_MAX: u32 = 3;
const DELAY_MAX: Seconds = 60.0;
/// A driver that has run for longer starts again after the shortest delay.
const GOOD_RUN: Seconds = 5.0;
/// Earlier attempts that are remembered for each part.
const ATTEMPTS_KEPT: usize = 8;

pub struct App {
    pub request: Request,
    pub life: Life,
    pub waits_for: Option<String>,
    pub revision: u64,
    /// It has news for workers.
    pub is_changed: bool,
    pub journal: Journal,
}

/// What changes, and so is stored apart from the request.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Life {
    pub id: AppId,
    pub state: AppState,
    pub ended: Option<Seconds>,
    submitted: Seconds,
    cause: Option<String>,
    pub(super) slots: BTreeMap<Part, Slot>,
    port: Option<u16>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Slot {
    /// Only the last may be active.
    runs: Vec<Run>,
    /// The last run is to be killed, and its end counts for nothing.
    is_doomed: bool,
    is_done: bool,
    failures: u32,
    losses: u32,
    not_before: Seconds,
    #[serde(skip)]
    told: Told,
    #[serde(skip)]
    readiness: Readiness,
}

/// The ranks of a gang with needs wait for each other, since one node may fetch for longer than the others' programs
/// would wait for it.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
enum Readiness {
    #[default]
    Unknown,
    Waiting,
    Begun,
}

/// The last order about a run that its worker is known to have.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
enum Told {
    #[default]
    Nothing,
    Launch,
    Kill,
}

impl Slot {
    fn active(&self) -> Option<&Run> {
        self.runs.last().filter(|run| run.state.is_active())
    }

    fn is_vacant(&self) -> bool {
        !self.is_done && self.active().is_none()
    }
}

impl App {
    pub fn new(id: AppId, request: Request, now: Seconds) -> Self {
        let parts = request.driver.iter().map(|_| Part::Driver).chain((0..request.executors).map(Part::Rank));
        let slots = parts.map(|part| (part, Slot::default())).collect();
        let life = Life {
            id,
            state: AppState::Waiting,
            ended: None,
            submitted: now,
            cause: None,
            slots,
            port: None,
        };
        Self::restore(request, life, Journal::default(), now)
    }

    /// Revisions start from the time, so that they differ from those of an earlier master.
    pub fn restore(request: Request, life: Life, journal: Journal, now: Seconds) -> Self {
        Self { request, life, waits_for: None, revision: (now * 1e6) as u64, is_changed: true, journal }
    }

    pub fn active(&self) -> impl Iterator<Item = &Run> {
        self.life.slots.values().filter_map(Slot::active)
    }

    pub fn run(&self, id: RunId) -> Option<&Run> {
        self.life.slots.get(&id.part)?.runs.iter().find(|run| run.id == id)
    }

    pub fn is_over(&self) -> bool {
        self.life.state.has_ended() && self.active().next().is_none()
    }

    /// The parts to place now: the driver, and once that runs, the ranks.
    pub fn wanted(&self, now: Seconds) -> Vec<Part> {
        let is_due = |slot: &Slot| slot.is_vacant() && slot.not_before <= now;
        match self.life.slots.get(&Part::Driver) {
            _ if self.life.state.has_ended() => Vec::new(),
            Some(driver) if is_due(driver) => vec![Part::Driver],
            Some(driver) if driver.active().is_none_or(|run| run.state != RunState::Running) => Vec::new(),
            _ if self.request.gang && !self.ranks().all(|(_, slot)| is_due(slot)) => Vec::new(),
            _ => self.ranks().filter(|(_, slot)| is_due(slot)).map(|(&part, _)| part).collect(),
        }
    }

    pub fn next_retry(&self, now: Seconds) -> Option<Seconds> {
        let times = self.life.slots.values().map(|slot| slot.not_before);
        times.filter(|&at| at > now && !self.life.state.has_ended()).reduce(f64::min)
    }

    pub fn place(&mut self, part: Part, worker: Name, address: IpAddr, gpus: Vec<String>, now: Seconds) {
        let slot = self.life.slots.entry(part).or_default();
        let id =
            RunId { app: self.life.id, part, attempt: slot.runs.last().map_or(0, |run| run.id.attempt) + 1 };
        slot.runs.drain(..slot.runs.len().saturating_sub(ATTEMPTS_KEPT));
        slot.runs.push(Run {
            id,
            worker,
            address,
            gpus,
            state: RunState::Launching,
            started: now,
            ended: None,
        });
        slot.is_doomed = false;
        slot.told = Told::Nothing;
        slot.readiness = Readiness::Unknown;
        self.is_changed = true;
        self.journal.mark_slot(part);
        if self.life.state != AppState::Running {
            self.life.state = AppState::Running;
            self.journal.mark_whole();
        }
    }

    /// News of an active run, from its worker or for lack of one.
    pub fn update(&mut self, part: Part, state: RunState, port: Option<u16>, now: Seconds) {
        let Some(slot) = self.life.slots.get_mut(&part) else { return };
        let Some(run) = slot.runs.last_mut() else { return };
        if slot.told == Told::Nothing {
            slot.told = Told::Launch;
        }
        if state == RunState::Running && run.state != state {
            run.started = now;
        }
        (run.state, run.ended, self.is_changed) = (state.clone(), (!state.is_active()).then_some(now), true);
        let (counts, run) = (!slot.is_doomed, run.clone());
        if counts && port.is_some() && self.life.port.is_none() {
            self.life.port = port;
            self.journal.mark_whole();
        }
        // That it runs need not be stored: its worker says so again.
        if !state.is_active() {
            self.journal.mark_slot(part);
        }
        if counts && !state.is_active() {
            self.follow_end(&run, now);
        }
    }

    pub fn note_prepared(&mut self, id: RunId, worker: &Name) {
        if let Some(slot) = self.life.slots.get_mut(&id.part)
            && slot.active().is_some_and(|run| run.id == id && run.worker == *worker)
        {
            slot.readiness = Readiness::Waiting;
            self.is_changed = true;
        }
    }

    /// Orders to this part's worker may have been lost.
    pub fn repeat_orders(&mut self, part: Part) {
        self.life.slots.entry(part).and_modify(|slot| slot.told = Told::Nothing);
        self.is_changed = true;
    }

    fn follow_end(&mut self, run: &Run, now: Seconds) {
        let (part, Request { gang, retries, supervise, .. }) = (run.id.part, &self.request);
        let (is_driver, restarts_all) = (part == Part::Driver, part == Part::Driver || *gang);
        // A gang fails as one, so rank 0 keeps its counts.
        let slot = self
            .life
            .slots
            .entry(if *gang && !is_driver && run.state != RunState::Exited { Part::Rank(0) } else { part })
            .or_default();
        let goes_on = match run.state {
            RunState::Exited if is_driver => return self.end(AppState::Finished, None, now),
            RunState::Exited => return slot.is_done = true,
            RunState::Error(_) => false,
            _ if is_driver && !supervise => false,
            RunState::Failed(_) => {
                slot.failures = if is_driver && now - run.started > GOOD_RUN {
                    1
                } else {
                    slot.failures.saturating_add(1)
                };
                slot.not_before = now + f64::from(slot.failures - 1).exp2().min(DELAY_MAX);
                is_driver || slot.failures <= *retries
            }
            RunState::Lost => {
                slot.losses += 1;
                slot.losses <= LOSSES_MAX
            }
            // Its worker was stopped, which is not the program's doing.
            _ => true,
        };
        if !goes_on {
            let why = run.state.cause().unwrap_or("its worker was stopped");
            let attempt =
                if run.id.attempt > 1 { format!(", attempt {}", run.id.attempt) } else { String::new() };
            self.end(AppState::Failed, Some(format!("{part} on {}{attempt}: {why}", run.worker)), now);
        } else if restarts_all {
            self.life.port = None;
            self.journal.mark_whole();
            for (_, slot) in self.life.slots.range_mut(Part::Rank(0)..) {
                (slot.is_doomed, slot.is_done) = (true, false);
            }
        }
    }

    pub fn end(&mut self, state: AppState, cause: Option<String>, now: Seconds) {
        if !self.life.state.has_ended() {
            (self.life.state, self.life.cause, self.life.ended, self.waits_for) =
                (state, cause, Some(now), None);
            self.life.slots.values_mut().for_each(|slot| slot.is_doomed = true);
            self.is_changed = true;
            self.journal.mark_whole();
        }
    }

    /// Its record is from a backup. It goes on only if its workers still run all that the record names.
    pub fn distrust(&mut self, now: Seconds) {
        if self.active().next().is_none() {
            let why = "it was waiting when the master's backup was taken, and may have run since";
            return self.end(AppState::Failed, Some(why.into()), now);
        }
        for slot in self.life.slots.values_mut() {
            slot.losses = LOSSES_MAX;
            // A run that is only launching would be ordered again.
            if let Some(run) = slot.runs.last_mut().filter(|run| run.state.is_active()) {
                run.state = RunState::Running;
            }
        }
        self.journal.mark_whole();
    }

    pub fn finish_if_done(&mut self, now: Seconds) {
        if self.request.driver.is_none() && self.life.slots.values().all(|slot| slot.is_done) {
            self.end(AppState::Finished, None, now);
        }
    }

    /// The orders that reachable workers have yet to get.
    pub fn orders(&mut self, is_reachable: impl Fn(&Name) -> bool) -> Vec<(Name, ToWorker)> {
        let mut local = BTreeMap::<&Name, Vec<Part>>::new();
        for run in self.ranks().filter_map(|(_, slot)| slot.runs.last()).filter(|_| self.request.gang) {
            local.entry(&run.worker).or_default().push(run.id.part);
        }
        let mut orders = Vec::new();
        for (&part, slot) in &self.life.slots {
            let Some(run) = slot.active().filter(|run| is_reachable(&run.worker)) else { continue };
            let (told, order) = match (slot.is_doomed, slot.told) {
                (true, Told::Nothing | Told::Launch) => (Told::Kill, Some(ToWorker::Kill(run.id))),
                (false, Told::Nothing) => (Told::Launch, self.launch(run, &local)),
                _ => continue,
            };
            orders.extend(order.map(|order| (part, told, (run.worker.clone(), order))));
        }
        for &(part, told, _) in &orders {
            self.life.slots.entry(part).and_modify(|slot| slot.told = told);
        }
        orders.into_iter().map(|(.., order)| order).chain(self.begin_if_prepared()).collect()
    }

    /// A worker that misses its order says again that it is prepared.
    fn begin_if_prepared(&mut self) -> Vec<(Name, ToWorker)> {
        let is_ready = |slot: &Slot| match slot.active() {
            _ if slot.is_doomed => false,
            Some(run) => run.state == RunState::Running || slot.readiness != Readiness::Unknown,
            None => slot.is_done,
        };
        if !self.ranks().all(|(_, slot)| is_ready(slot)) {
            return Vec::new();
        }
        let mut orders = Vec::new();
        for slot in self.life.slots.values_mut().filter(|slot| slot.readiness == Readiness::Waiting) {
            slot.readiness = Readiness::Begun;
            orders.extend(slot.active().map(|run| (run.worker.clone(), ToWorker::Begin(run.id))));
        }
        orders
    }

    /// A gang's other ranks wait until rank 0 has a port.
    fn launch(&self, run: &Run, by_worker: &BTreeMap<&Name, Vec<Part>>) -> Option<ToWorker> {
        let local = by_worker.get(&run.worker);
        let (part, request) = (run.id.part, &self.request);
        let host = |part| Some(self.life.slots.get(&part)?.runs.last()?.address);
        let gang = match local.filter(|_| part != Part::Driver) {
            Some(_) if part != Part::Rank(0) && self.life.port.is_none() => return None,
            Some(local) => Some(Gang {
                local_rank: local.binary_search(&part).ok()? as u32,
                local_world_size: local.len() as u32,
                host: host(Part::Rank(0))?,
                port: self.life.port,
            }),
            None => None,
        };
        let mut launch = Box::new(Launch {
            id: run.id,
            name: request.name.clone(),
            bundle: request.bundle.clone(),
            program: request.program(part).clone(),
            env: request.env.clone(),
            gpus: run.gpus.clone(),
            world_size: request.executors,
            driver_host: host(Part::Driver),
            gang,
        });
        if let Some(local) = local.filter(|_| request.options.torchrun) {
            let gpus_of = |part| Some(self.life.slots.get(part)?.runs.last()?.gpus.clone());
            let group = torchrun::Group {
                rank: by_worker.values().filter(|parts| parts[0] < local[0]).count(),
                count: by_worker.len(),
                gpus: local.iter().filter_map(gpus_of).collect(),
            };
            torchrun::adapt(&mut launch, &group, request.retries);
        }
        Some(match request.options.concern_workers() {
            true => ToWorker::LaunchWith(launch, request.options.clone()),
            false => ToWorker::Launch(launch),
        })
    }

    pub fn info(&self, with_ended_runs: bool, now: Seconds) -> AppInfo {
        let Life { id, state, ended, submitted, .. } = self.life;
        let runs = self.life.slots.values().flat_map(|slot| &slot.runs);
        let driver_state = match self.life.slots.get(&Part::Driver).and_then(|slot| slot.runs.last()) {
            None if state.has_ended() => "KILLED",
            None => "SUBMITTED",
            Some(run) if !run.state.is_active() && !state.has_ended() => "RELAUNCHING",
            Some(run) => run.state.name(Part::Driver),
        };
        let pause = self.next_retry(now).map(|_| "the pause before another attempt");
        let waits = self.waits_for.as_deref().or(pause).map(|what| format!("waiting for {what}"));
        AppInfo {
            id,
            revision: self.revision,
            name: self.request.name.clone(),
            state,
            remark: self.life.cause.clone().or(waits),
            executors: self.request.executors,
            needs: self.request.executor.needs,
            driver: self.request.driver.as_ref().map(|driver| (driver_state.into(), driver.needs)),
            ended,
            seconds: ended.unwrap_or(now) - submitted,
            runs: runs.filter(|run| with_ended_runs || run.state.is_active()).cloned().collect(),
        }
    }

    fn ranks(&self) -> impl Iterator<Item = (&Part, &Slot)> {
        self.life.slots.range(Part::Rank(0)..)
    }
}
