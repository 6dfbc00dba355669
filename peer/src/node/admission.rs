//! Shares the node's memory and descriptors out among transfers. One that finds too little waits.

use std::collections::BTreeMap;

use strew_protocol::spec::{BroadcastId, Plan};

use super::TransferId;
use crate::blocks::Allowance;

/// What a transfer's tasks, links and queues take.
const TRANSFER_BYTES: u64 = 256 << 10;
/// What the manifest takes for each entry of a tree, and for each block.
const ENTRY_BYTES: u64 = 128;
const BLOCK_BYTES: u64 = 48;
/// Content up to this size takes little and is soon done, so it passes larger content that waits.
const SMALL_BYTES_MAX: u64 = 1 << 20;
/// The budget of a peer that has no flags.
pub const MAX_MEMORY: u64 = 512 << 20;
/// A window that grows leaves this part of its share, so that later transfers still start.
const RESERVE_DIVISOR: u64 = 8;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Budget {
    pub memory_bytes: u64,
    pub descriptors: u64,
}

/// The most urgent comes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// A send that is under way, or a program's request.
    Waited,
    /// A version that is ordered to its dest, as by `switch`.
    Ordered,
    CatchUp,
    /// Serving a copy at rest. It has a share of its own, or two nodes could wait for each other's fetches.
    Serving,
}

pub struct Admission {
    budget: Budget,
    generations: u64,
    waiting: BTreeMap<Turn, Demand>,
    granted: BTreeMap<TransferId, Grant>,
    /// By priority.
    used: [Budget; 4],
}

#[derive(Clone, Copy)]
struct Grant {
    priority: Priority,
    demand: Demand,
    allowance: Allowance,
}

/// The order in which requests are admitted.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Turn {
    priority: Priority,
    is_large: bool,
    id: TransferId,
}

#[derive(Clone, Copy)]
pub struct Demand {
    pub plan: Plan,
    pub size: Option<u64>,
    pub descriptors: u64,
}

impl Priority {
    pub const ALL: [Self; 4] = [Self::Waited, Self::Ordered, Self::CatchUp, Self::Serving];

    /// The priorities whose transfers count against this one's share, and that share in quarters of the budget.
    fn share(self) -> (&'static [Self], u64) {
        match self {
            Self::Waited => (&[Self::Waited, Self::Ordered, Self::CatchUp], 3),
            Self::Ordered => (&[Self::Ordered, Self::CatchUp], 2),
            Self::CatchUp => (&[Self::CatchUp], 1),
            Self::Serving => (&[Self::Serving], 1),
        }
    }

    /// Whether an idle transfer of this priority ends for one of the `other` that waits.
    pub fn gives_way_to(self, other: Self) -> bool {
        other.share().0.contains(&self)
    }
}

impl Admission {
    pub fn new(budget: Budget) -> Self {
        Self {
            budget,
            generations: 0,
            waiting: BTreeMap::new(),
            granted: BTreeMap::new(),
            used: Default::default(),
        }
    }

    pub fn request(&mut self, broadcast: BroadcastId, priority: Priority, demand: Demand) -> TransferId {
        self.generations += 1;
        let id = TransferId { generation: self.generations, broadcast };
        self.enqueue(id, priority, demand);
        id
    }

    fn enqueue(&mut self, id: TransferId, priority: Priority, demand: Demand) {
        let is_large = demand.size.is_none_or(|size| size > SMALL_BYTES_MAX);
        self.waiting.insert(Turn { priority, is_large, id }, demand);
    }

    /// It makes no difference to a transfer that has been admitted.
    pub fn set_priority(&mut self, id: TransferId, priority: Priority) {
        if let Some(demand) = self.withdraw(id) {
            self.enqueue(id, priority, demand);
        }
    }

    /// Ends a request or a grant. It is safe to repeat.
    pub fn release(&mut self, id: TransferId) {
        self.withdraw(id);
        if let Some(Grant { priority, demand, allowance }) = self.granted.remove(&id) {
            let used = &mut self.used[priority as usize];
            used.memory_bytes -= demand.memory_bytes(allowance);
            used.descriptors -= demand.descriptors;
        }
    }

    /// Gives a running transfer as much of the window that it wants as there is room for, unless others wait.
    pub fn widen(&mut self, id: TransferId, wanted_blocks: usize) -> Option<usize> {
        let Grant { priority, demand, allowance } = *self.granted.get(&id)?;
        let (_, quarters) = priority.share();
        let reserve_bytes = self.budget.memory_bytes / 4 * quarters / RESERVE_DIVISOR;
        let room_bytes = self.room(priority, |budget| budget.memory_bytes).saturating_sub(reserve_bytes);
        if Priority::ALL.into_iter().any(|other| priority.gives_way_to(other) && self.has_waiting(other)) {
            return None;
        }
        let extra_bytes = |wider| demand.memory_bytes(wider) - demand.memory_bytes(allowance);
        let widest_first = (allowance.window_blocks + 1..=wanted_blocks).rev();
        let wider = widest_first
            .map(|blocks| allowance.with_window(blocks))
            .find(|&wider| extra_bytes(wider) <= room_bytes)?;
        self.used[priority as usize].memory_bytes += extra_bytes(wider);
        self.granted.insert(id, Grant { priority, demand, allowance: wider });
        Some(wider.window_blocks)
    }

    /// What all transfers have been granted.
    pub fn memory_bytes(&self) -> u64 {
        self.used.iter().map(|used| used.memory_bytes).sum()
    }

    fn withdraw(&mut self, id: TransferId) -> Option<Demand> {
        let turns = |priority| [false, true].map(|is_large| Turn { priority, is_large, id });
        Priority::ALL.into_iter().flat_map(turns).find_map(|turn| self.waiting.remove(&turn))
    }

    /// Oldest first.
    pub fn granted(&self) -> impl Iterator<Item = (TransferId, Priority)> {
        self.granted.iter().map(|(&id, grant)| (id, grant.priority))
    }

    /// The fetches that a command may be waiting for.
    pub fn waiting_fetches(&self) -> impl Iterator<Item = TransferId> {
        self.waiting.keys().take_while(|turn| turn.priority < Priority::CatchUp).map(|turn| turn.id)
    }

    pub fn has_waiting(&self, priority: Priority) -> bool {
        self.next(priority).is_some()
    }

    /// Whether the next of this priority would get less than it could use.
    pub fn is_short(&self, priority: Priority) -> bool {
        self.next(priority)
            .is_some_and(|(_, demand)| self.allowance(priority, &demand) != Some(demand.full()))
    }

    /// Admits the next of this priority, if it can.
    pub fn admit(&mut self, priority: Priority) -> Option<(TransferId, Allowance)> {
        let (id, demand) = self.next(priority)?;
        // One of each priority always runs, so that no budget is too small to get anywhere.
        let is_first = self.used[priority as usize] == Budget::default();
        let allowance = self.allowance(priority, &demand).or(is_first.then_some(Allowance::LEAST))?;
        self.withdraw(id);
        self.granted.insert(id, Grant { priority, demand, allowance });
        let used = &mut self.used[priority as usize];
        used.memory_bytes += demand.memory_bytes(allowance);
        used.descriptors += demand.descriptors;
        Some((id, allowance))
    }

    fn next(&self, priority: Priority) -> Option<(TransferId, Demand)> {
        let id = TransferId { generation: 0, broadcast: BroadcastId(0) };
        let (turn, &demand) = self.waiting.range(Turn { priority, is_large: false, id }..).next()?;
        (turn.priority == priority).then_some((turn.id, demand))
    }

    /// A transfer takes only a part of what is left, so that later ones find some too.
    fn allowance(&self, priority: Priority, demand: &Demand) -> Option<Allowance> {
        let room_bytes = self.room(priority, |budget| budget.memory_bytes);
        if demand.memory_bytes(Allowance::LEAST) > room_bytes
            || demand.descriptors > self.room(priority, |budget| budget.descriptors)
        {
            return None;
        }
        // Many leechers may want as many different copies, and each would soon give up on a node that kept it waiting.
        let own_bytes = room_bytes / if priority == Priority::Serving { 4 } else { 2 };
        if demand.memory_bytes(demand.full()) <= own_bytes {
            return Some(demand.full());
        }
        let blocks = own_bytes.saturating_sub(demand.fixed_bytes()) / demand.plan.block_size.bytes() as u64;
        Some(Allowance::within(demand.plan.block_size, blocks as usize))
    }

    /// What is left of every share that the priority counts against.
    fn room(&self, priority: Priority, amount: impl Fn(&Budget) -> u64) -> u64 {
        let shares =
            Priority::ALL.map(Priority::share).into_iter().filter(|(members, _)| members.contains(&priority));
        let left = |(members, quarters): (&[Priority], u64)| {
            let used: u64 = members.iter().map(|&member| amount(&self.used[member as usize])).sum();
            (amount(&self.budget) / 4 * quarters).saturating_sub(used)
        };
        shares.map(left).min().expect("each priority counts against its own share")
    }
}

impl Demand {
    fn full(&self) -> Allowance {
        Allowance::full(self.plan.block_size)
    }

    fn blocks(&self) -> Option<u64> {
        // Each large file of a tree brings a pack, and a last block that is short.
        self.size.map(|size| {
            self.plan.block_size.count(size).saturating_mul(if self.plan.is_tree() { 3 } else { 1 })
        })
    }

    /// The plan comes from the network, so its figures may be absurd.
    fn fixed_bytes(&self) -> u64 {
        let entries = self.plan.entries.unwrap_or(0).min(u32::MAX.into());
        TRANSFER_BYTES + entries * ENTRY_BYTES + self.blocks().unwrap_or(0).min(u32::MAX.into()) * BLOCK_BYTES
    }

    fn memory_bytes(&self, allowance: Allowance) -> u64 {
        let blocks = self.blocks().unwrap_or(u64::MAX).min(allowance.blocks() as u64);
        self.fixed_bytes() + blocks * self.plan.block_size.bytes() as u64
    }
}

#[cfg(test)]
mod tests {
    use strew_protocol::spec::Strategy;

    use super::*;

    const BUDGET: Budget = Budget { memory_bytes: 512 << 20, descriptors: 400 };

    /// Asks for a thousand transfers, and returns those that are admitted.
    fn flood(admission: &mut Admission, priority: Priority, size: u64) -> Vec<(TransferId, Allowance)> {
        let demand =
            Demand { plan: Plan::new(Strategy::Swarm, Some(size)), size: Some(size), descriptors: 5 };
        for number in 0..1000 {
            admission.request(BroadcastId(number), priority, demand);
        }
        std::iter::from_fn(|| admission.admit(priority)).collect()
    }

    #[test]
    fn catching_up_keeps_to_its_quarter_and_leaves_a_send_all_that_it_can_use() {
        let mut admission = Admission::new(BUDGET);
        let blocks: usize =
            flood(&mut admission, Priority::CatchUp, 8 << 30).iter().map(|(_, a)| a.blocks()).sum();
        assert!((32..=64).contains(&blocks), "{blocks} blocks of 2 MiB");
        flood(&mut admission, Priority::Serving, 8 << 30);
        let sends = flood(&mut admission, Priority::Waited, 8 << 30);
        assert_eq!(sends[0].1, Allowance { recent_blocks: 16, window_blocks: 16 });
        assert!(admission.memory_bytes() <= BUDGET.memory_bytes);
    }

    #[test]
    fn small_transfers_are_limited_by_descriptors_and_take_turns() {
        let mut admission = Admission::new(BUDGET);
        let admitted = flood(&mut admission, Priority::CatchUp, 100);
        assert_eq!(admitted.len(), 20);
        admission.release(admitted[7].0);
        assert_eq!(admission.admit(Priority::CatchUp).map(|(id, _)| id.broadcast), Some(BroadcastId(20)));
        assert_eq!(admission.admit(Priority::CatchUp), None);
    }

    #[test]
    fn small_content_passes_large_content_that_waits() {
        let mut admission = Admission::new(Budget { descriptors: 100_000, ..BUDGET });
        assert!(flood(&mut admission, Priority::Waited, 8 << 30).len() < 1000);
        assert!(!flood(&mut admission, Priority::Waited, 100).is_empty());
    }

    #[test]
    fn a_window_grows_within_its_share_and_leaves_room_for_the_next_send() {
        let mut admission = Admission::new(BUDGET);
        let size = Some(8 << 30);
        let demand = Demand { plan: Plan::new(Strategy::Swarm, size), size, descriptors: 5 };
        let first = admission.request(BroadcastId(1), Priority::Waited, demand);
        admission.admit(Priority::Waited).unwrap();
        assert_eq!(admission.widen(first, 40), Some(40));
        assert_eq!(admission.widen(first, 500), Some(111));
        assert_eq!(admission.widen(first, 500), None);
        assert!((330 << 20..=336 << 20).contains(&admission.memory_bytes()));

        let second = admission.request(BroadcastId(2), Priority::Waited, demand);
        assert!(admission.admit(Priority::Waited).unwrap().1.blocks() >= 10);
        admission.release(first);
        assert_eq!(admission.widen(second, 100), Some(100));
        admission.release(second);
        assert_eq!(admission.memory_bytes(), 0);
    }

    #[test]
    fn one_transfer_runs_under_any_budget() {
        let mut admission = Admission::new(Budget::default());
        assert_eq!(
            Vec::from_iter(flood(&mut admission, Priority::Waited, 8 << 30).iter().map(|(_, a)| *a)),
            [Allowance::LEAST]
        );
    }
}
