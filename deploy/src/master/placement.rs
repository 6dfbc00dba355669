//! Which workers get an application's processes.

use std::{cmp::Reverse, collections::BTreeMap};

use strew_protocol::{
    Invalid, Seconds, invalid,
    name::{self, Name},
};

use super::{Master, workers::Member};
use crate::app::{Part, Request, Resources};

/// A new bundle goes to at least this many workers, so that it outlives one of them.
const BUNDLE_COPIES: usize = 3;
const NAMES_SHOWN_MAX: usize = 16;

/// Finds room for up to `count` processes, and returns how many each worker takes. Those with the most
/// free cores come first. Spreading gives each one in turn; packing fills each.
pub fn deal(free: &[Resources], needs: Resources, count: usize, pack: bool) -> Vec<usize> {
    let (mut free, mut counts, mut left) = (free.to_vec(), vec![0; free.len()], count);
    let mut open: Vec<_> = (0..free.len()).collect();
    open.sort_by_key(|&index| Reverse(free[index].cores));
    while left > 0 && !open.is_empty() {
        open.retain(|&index| {
            while let Some(rest) = free[index].less(needs).filter(|_| left > 0) {
                (free[index], counts[index], left) = (rest, counts[index] + 1, left - 1);
                if !pack {
                    return true;
                }
            }
            false
        });
    }
    counts
}

/// How many processes each worker would take, the driver included.
fn deal_all(request: &Request, free: &[Resources]) -> (Vec<usize>, usize) {
    let (mut free, mut driver_at) = (free.to_vec(), None);
    if let Some(driver) = &request.driver {
        driver_at = place_driver(request, &free);
        let Some(at) = driver_at else { return (vec![0; free.len()], 0) };
        free[at] = free[at].less(driver.needs).unwrap_or_default();
    }
    let mut counts = deal(&free, request.executor.needs, request.executors as usize, request.pack);
    let executors = counts.iter().sum();
    driver_at.into_iter().for_each(|at| counts[at] += 1);
    (counts, executors)
}

/// Where it leaves the most room for its executors, and of those workers, the one with the most free cores.
fn place_driver(request: &Request, free: &[Resources]) -> Option<usize> {
    let (needs, each) = (request.program(Part::Driver).needs, request.executor.needs);
    let room = |free: Resources| {
        let shares = [free.cores.checked_div(each.cores), free.gpus.checked_div(each.gpus)];
        shares
            .into_iter()
            .flatten()
            .map(u64::from)
            .chain(free.memory.checked_div(each.memory))
            .min()
            .unwrap_or(0)
    };
    let cost = |index: usize| {
        Some((room(free[index]) - room(free[index].less(needs)?), Reverse(free[index].cores), index))
    };
    (0..free.len()).filter_map(cost).min().map(|(.., index)| index)
}

/// What the active runs take of one worker.
#[derive(Default)]
pub struct Booking {
    pub used: Resources,
    pub runs: u32,
    gpus: Vec<String>,
}

impl Booking {
    fn add(&mut self, needs: Resources, gpus: &[String]) {
        (self.used, self.runs) = (self.used.plus(needs), self.runs + 1);
        self.gpus.extend_from_slice(gpus);
    }
}

type Bookings = BTreeMap<Name, Booking>;

fn free_of(member: &Member, bookings: &Bookings) -> Resources {
    let used = bookings.get(member.name()).map(|booking| booking.used).unwrap_or_default();
    member.record.offer.resources().less(used).unwrap_or_default()
}

/// The end of a sentence that names the workers which would suit a request, and take nothing now.
fn closed_workers(workers: &BTreeMap<Name, Member>, request: &Request) -> String {
    let clause = |state: &str, is_so: fn(&Member) -> bool| {
        let members = workers.values().filter(|member| is_so(member) && member.suits(request));
        match &Vec::from_iter(members.map(Member::name))[..] {
            [] => String::new(),
            [only] => format!("; {only} is {state}"),
            names if names.len() > NAMES_SHOWN_MAX => format!("; {} workers are {state}", names.len()),
            names => format!("; {} are {state}", name::fold(names.iter().copied())),
        }
    };
    clause("drained", |member| member.record.is_drained && member.session.is_some())
        + &clause("out of touch", |member| member.session.is_none())
}

impl Master {
    pub(super) fn bookings(&self) -> Bookings {
        let mut bookings = Bookings::new();
        for app in self.apps.values() {
            for run in app.active() {
                bookings
                    .entry(run.worker.clone())
                    .or_default()
                    .add(app.request.program(run.id.part).needs, &run.gpus);
            }
        }
        bookings
    }

    /// Drivers first, then applications in order of arrival. One that does not fit blocks no other.
    pub(super) fn place(&mut self, now: Seconds) {
        let wanted = self.apps.iter().map(|(&id, app)| (id, app.wanted(now)));
        let mut wanted: Vec<_> = wanted.filter(|(_, parts)| !parts.is_empty()).collect();
        wanted.sort_by_key(|(_, parts)| parts[0] != Part::Driver);
        let mut bookings = if wanted.is_empty() { Bookings::new() } else { self.bookings() };
        for (id, parts) in wanted {
            let Some(app) = self.apps.get_mut(&id) else { continue };
            let request = &app.request;
            let workers: Vec<_> =
                self.workers.values().filter(|member| member.is_open() && member.suits(request)).collect();
            let free: Vec<_> = workers.iter().map(|member| free_of(member, &bookings)).collect();
            let (needs, is_driver) = (request.program(parts[0]).needs, parts[0] == Part::Driver);
            let mut seats = Vec::from_iter(place_driver(request, &free).filter(|_| is_driver));
            if !is_driver {
                let counts = deal(&free, needs, parts.len(), request.pack).into_iter().enumerate();
                seats.extend(counts.flat_map(|(index, count)| std::iter::repeat_n(index, count)));
            }
            let short = parts.len() - seats.len();
            let waits_for = (short > 0).then(|| match (workers.is_empty(), is_driver) {
                (true, _) => format!("a live worker that matches {}, and is not drained", request.selector),
                (_, true) => format!("room for the driver ({needs})"),
                _ => format!("room for {short} more of {} executors ({needs} each)", request.executors),
            });
            let waits_for = waits_for.map(|wanted| wanted + &closed_workers(&self.workers, request));
            if request.gang && short > 0 {
                seats.clear();
            }
            app.is_changed |= app.waits_for != waits_for;
            app.waits_for = waits_for;
            for (part, member) in parts.into_iter().zip(seats.into_iter().map(|index| workers[index])) {
                let booking = bookings.entry(member.name().clone()).or_default();
                let idle = member.record.offer.gpus.iter().filter(|gpu| !booking.gpus.contains(gpu));
                let gpus: Vec<_> = idle.take(needs.gpus as usize).cloned().collect();
                booking.add(needs, &gpus);
                app.place(part, member.name().clone(), member.record.address.ip(), gpus, now);
            }
        }
    }

    /// Refuses what would wait forever, even on idle workers.
    pub(super) fn check_fit(&self, request: &Request) -> Result<(), Invalid> {
        let workers = self.workers.values().filter(|member| !member.is_dead && member.suits(request));
        let (totals, selector): (Vec<_>, _) =
            (workers.map(|member| member.record.offer.resources()).collect(), &request.selector);
        let Some(largest) = totals.iter().max_by_key(|total| (total.cores, total.memory)) else {
            if self.workers.values().any(|member| !member.is_dead && selector.selects(&member.record.profile))
            {
                invalid!("--needs and --collect need newer workers; upgrade those that match {selector}");
            }
            invalid!(
                "no live worker matches {selector}; start `strew worker`, and check with `strew workers`"
            );
        };
        for needs in request.programs().map(|program| program.needs) {
            if !totals.iter().any(|total| total.less(needs).is_some()) {
                invalid!("no worker could ever fit {needs}; the largest of {selector} has {largest}");
            }
        }
        let (fitting, least) =
            (deal_all(request, &totals).1, if request.gang { request.executors } else { 1 });
        if fitting < least as usize {
            let beside = if request.driver.is_some() { " beside the driver" } else { "" };
            invalid!(
                "the workers could never fit {least} of these executors at once{beside}; they have room for {fitting}"
            );
        }
        Ok(())
    }

    /// The workers that would get the processes now, or else once they are idle.
    pub(super) fn bundle_targets(&self, request: &Request) -> Vec<Name> {
        let workers: Vec<_> = self
            .workers
            .values()
            .filter(|member| member.session.is_some() && member.suits(request))
            .collect();
        let deal_with = |bookings: &Bookings| {
            let free = |member: &&Member| {
                if member.is_open() { free_of(member, bookings) } else { Resources::default() }
            };
            deal_all(request, &workers.iter().map(free).collect::<Vec<_>>())
        };
        let now = Some(deal_with(&self.bookings()))
            .filter(|(_, executors)| *executors == request.executors as usize);
        let (counts, _) = now.unwrap_or_else(|| deal_with(&Bookings::new()));
        let (used, idle): (Vec<_>, Vec<_>) = workers.iter().zip(counts).partition(|(_, count)| *count > 0);
        let spares = idle.iter().take(BUNDLE_COPIES.saturating_sub(used.len()));
        used.iter().chain(spares).map(|(member, _)| member.name().clone()).collect()
    }
}
