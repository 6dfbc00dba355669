//! Links that share their rate equally among the blocks that cross them.
//!
//! A block enters every link on its path at once, and arrives when the last has carried it. A link
//! that is done with it early gives its share to the others, so no link idles while it has work
//! and none exceeds its rate. That approximates max-min fairness at a constant cost for each block.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
};

use strew_protocol::Seconds;

use crate::Scenario;

/// Stands for a sender and a receiver. It has one block on its way at a time.
pub type Flow = u32;

pub struct Network {
    links: Vec<Link>,
    racks: Vec<u32>,
    /// For each flow, the links that still carry its block.
    unfinished: Vec<u8>,
    /// When to look at a link next. An entry counts only if the link still agrees.
    wakes: BinaryHeap<Reverse<(u64, u32)>>,
}

struct Link {
    rate: f64,
    /// The bytes that each of its flows has been given, since the start of time.
    served: f64,
    served_at: Seconds,
    wake_at: Seconds,
    /// Each flow with the value of `served` at which it is done, the soonest first.
    flows: VecDeque<(f64, Flow)>,
}

impl Network {
    pub fn new(scenario: &Scenario) -> Self {
        let racks: Vec<_> = scenario.hosts.iter().map(|host| host.rack).collect();
        let rack_count = racks.iter().max().map_or(0, |&last| last + 1);
        let rates = scenario.hosts.iter().flat_map(|host| [host.up, host.down]);
        let link = |rate| Link {
            rate,
            served: 0.0,
            served_at: 0.0,
            wake_at: Seconds::INFINITY,
            flows: VecDeque::new(),
        };
        let rack_rates = (0..rack_count).flat_map(|rack| [scenario.rack_rate(rack); 2]);
        let links = rates.chain(rack_rates).map(link).collect();
        Self { links, racks, unfinished: Vec::new(), wakes: BinaryHeap::new() }
    }

    fn path(&self, from: usize, to: usize) -> impl Iterator<Item = usize> + use<> {
        let rack = |host: usize| 2 * (self.racks.len() + self.racks[host] as usize);
        let limits =
            |link: usize| (rack(from) != rack(to) && self.links[link].rate.is_finite()).then_some(link);
        [Some(2 * from), Some(2 * to + 1), limits(rack(from)), limits(rack(to) + 1)].into_iter().flatten()
    }

    pub fn start(&mut self, flow: Flow, from: usize, to: usize, bytes: f64, now: Seconds) {
        if self.unfinished.len() <= flow as usize {
            self.unfinished.resize(flow as usize + 1, 0);
        }
        for index in self.path(from, to) {
            let link = &mut self.links[index];
            link.advance(now);
            let done = link.served + bytes;
            let after = link.flows.iter().rposition(|&(other, _)| other <= done).map_or(0, |place| place + 1);
            link.flows.insert(after, (done, flow));
            self.unfinished[flow as usize] += 1;
            self.arm(index);
        }
    }

    pub fn cancel(&mut self, flow: Flow, from: usize, to: usize, now: Seconds) {
        if self.unfinished.get_mut(flow as usize).map_or(0, std::mem::take) > 0 {
            for index in self.path(from, to) {
                self.links[index].advance(now);
                self.links[index].flows.retain(|&(_, other)| other != flow);
                self.arm(index);
            }
        }
    }

    pub fn set_rates(&mut self, host: usize, up: f64, down: f64, now: Seconds) {
        for (index, rate) in [(2 * host, up), (2 * host + 1, down)] {
            self.links[index].advance(now);
            self.links[index].rate = rate;
            self.arm(index);
        }
    }

    pub fn next_wake(&self) -> Seconds {
        self.wakes.peek().map_or(Seconds::INFINITY, |wake| Seconds::from_bits(wake.0.0))
    }

    /// Handles the next wake, and returns the flow whose block has arrived with it, if any.
    pub fn wake(&mut self) -> Option<Flow> {
        let Reverse((bits, index)) = self.wakes.pop()?;
        let (now, link) = (Seconds::from_bits(bits), &mut self.links[index as usize]);
        if link.wake_at != now {
            return None;
        }
        let is_due = link.next_done() <= now;
        link.wake_at = Seconds::INFINITY;
        let flow = is_due.then(|| {
            link.advance(now);
            link.flows.pop_front()
        });
        self.arm(index as usize);
        let (_, flow) = flow??;
        self.unfinished[flow as usize] -= 1;
        (self.unfinished[flow as usize] == 0).then_some(flow)
    }

    /// A wake that is now too early stays, and is put off when it comes.
    fn arm(&mut self, index: usize) {
        let link = &mut self.links[index];
        let at = link.next_done();
        if at < link.wake_at {
            link.wake_at = at;
            self.wakes.push(Reverse((at.to_bits(), index as u32)));
        }
    }
}

impl Link {
    fn advance(&mut self, now: Seconds) {
        if !self.flows.is_empty() {
            self.served += (now - self.served_at) * self.rate / self.flows.len() as f64;
        }
        self.served_at = now;
    }

    fn next_done(&self) -> Seconds {
        match self.flows.front() {
            Some(&(done, _)) if self.rate > 0.0 => {
                self.served_at + (done - self.served).max(0.0) * self.flows.len() as f64 / self.rate
            }
            _ => Seconds::INFINITY,
        }
    }
}

#[cfg(test)]
mod tests {
    use strew_protocol::spec::Strategy;

    use super::*;

    /// Starts 100 bytes for each pair at time 0, and returns when each arrives.
    fn arrivals(scenario: &Scenario, pairs: &[(usize, usize)]) -> Vec<Seconds> {
        let (mut network, mut times) = (Network::new(scenario), vec![0.0; pairs.len()]);
        (0..).zip(pairs).for_each(|(flow, &(from, to))| network.start(flow, from, to, 100.0, 0.0));
        while let now @ ..Seconds::INFINITY = network.next_wake() {
            network.wake().into_iter().for_each(|flow| times[flow as usize] = now);
        }
        times
    }

    #[test]
    fn uplinks_downlinks_and_racks_are_shared() {
        let mut scenario = Scenario::flat(3, 0, 100.0, Strategy::Swarm);
        assert_eq!(arrivals(&scenario, &[(0, 1), (2, 3)]), [1.0, 1.0]);
        assert_eq!(arrivals(&scenario, &[(0, 1), (0, 2)]), [2.0, 2.0]);
        assert_eq!(arrivals(&scenario, &[(0, 3), (1, 3), (2, 3)]), [3.0, 3.0, 3.0]);
        scenario.hosts[1].rack = 1;
        scenario.hosts[3].rack = 1;
        scenario.rack_rates = vec![50.0; 2];
        assert_eq!(arrivals(&scenario, &[(0, 1), (2, 3), (3, 2)]), [4.0, 4.0, 2.0]);
    }
}
