//! The least time that physics allows for a scenario, and what sets it.

use std::collections::BTreeMap;

use strew_protocol::Seconds;

use crate::{Fault, Scenario, world::ORIGIN};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Bottleneck {
    OriginUplink,
    OriginDisk,
    /// Of this host. It counts from the time at which the host joins.
    Downlink(usize),
    Disk(usize),
    /// Every timed host needs a copy, and all uplinks share that work.
    AllUplinks,
    /// One copy must leave the origin's rack, and enter each other one.
    RackUplink(u32),
    /// The rack's hosts get only what enters it, and what they upload themselves.
    UplinksInRack(u32),
}

/// A link that can carry blocks from one time until another.
#[derive(Clone, Copy)]
struct Supply {
    rate: f64,
    from: Seconds,
    until: Seconds,
}

impl Scenario {
    /// The fluid bound for the timed hosts. Of the incidents it counts only deaths and freezes that never end.
    pub fn ideal_seconds(&self) -> Seconds {
        self.bounds().into_iter().map(|(_, seconds)| seconds).fold(0.0, f64::max)
    }

    /// The time that each bottleneck would take if it were the only one.
    pub fn bounds(&self) -> Vec<(Bottleneck, Seconds)> {
        let size = self.size as f64;
        let origin = self.hosts[ORIGIN];
        let mut bounds = vec![(Bottleneck::OriginUplink, size / origin.up)];
        bounds.push((Bottleneck::OriginDisk, size / origin.disk));

        let uplinks = self.uplinks();
        let mut racks: BTreeMap<u32, Vec<usize>> = BTreeMap::new();
        for (index, host) in self.hosts.iter().enumerate() {
            racks.entry(host.rack).or_default().push(index);
            if self.is_timed(index) {
                bounds.push((Bottleneck::Downlink(index), host.joins + size / host.down));
                bounds.push((Bottleneck::Disk(index), host.joins + size / host.disk));
            }
        }
        let timed = (0..self.hosts.len()).filter(|&host| self.is_timed(host)).count();
        bounds.push((Bottleneck::AllUplinks, time_to_carry(size * timed as f64, &uplinks)));

        for (&rack, hosts) in &racks {
            let rate = self.rack_rate(rack);
            let copies = hosts.iter().filter(|&&host| self.is_timed(host)).count();
            let must_cross = if rack == origin.rack { copies < timed } else { copies > 0 };
            if must_cross {
                bounds.push((Bottleneck::RackUplink(rack), size / rate));
            }
            let mut supplies: Vec<_> = hosts.iter().map(|&host| uplinks[host]).collect();
            supplies.push(Supply { rate, from: 0.0, until: Seconds::INFINITY });
            bounds.push((Bottleneck::UplinksInRack(rack), time_to_carry(size * copies as f64, &supplies)));
        }
        bounds
    }

    fn is_timed(&self, host: usize) -> bool {
        host != ORIGIN && self.hosts[host].timed
    }

    fn uplinks(&self) -> Vec<Supply> {
        let uplink =
            |host: &crate::Host| Supply { rate: host.up, from: host.joins, until: Seconds::INFINITY };
        let mut uplinks: Vec<_> = self.hosts.iter().map(uplink).collect();
        for incident in self.incidents.iter().filter(|incident| incident.lasts.is_infinite()) {
            if let Fault::Die(host) | Fault::Freeze(host) = incident.fault
                && host != ORIGIN
            {
                uplinks[host].until = uplinks[host].until.min(incident.at);
            }
        }
        uplinks
    }
}

/// When these links together have carried this many bytes.
fn time_to_carry(bytes: f64, supplies: &[Supply]) -> Seconds {
    let used = supplies.iter().filter(|supply| supply.from < supply.until);
    let mut steps: Vec<_> =
        used.flat_map(|supply| [(supply.from, supply.rate), (supply.until, -supply.rate)]).collect();
    steps.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut now = 0.0;
    let mut rate = 0.0;
    let mut left = bytes;
    for (at, change) in steps {
        if rate > 0.0 && now + left / rate <= at {
            return now + left / rate;
        }
        left -= rate * (at - now);
        rate += change;
        now = at;
    }
    now
}

#[cfg(test)]
mod tests {
    use strew_protocol::spec::Strategy;

    use super::*;
    use crate::Incident;

    fn tightest(scenario: &Scenario) -> (Bottleneck, Seconds) {
        scenario.bounds().into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap()
    }

    #[test]
    fn a_rack_gets_what_enters_it_and_what_its_own_hosts_upload() {
        let mut scenario = Scenario::flat(12, 600, 100.0, Strategy::Swarm);
        scenario.rack_rates = vec![400.0, 100.0];
        for host in &mut scenario.hosts[9..] {
            host.rack = 1;
            host.up = 25.0;
        }
        assert_eq!(tightest(&scenario), (Bottleneck::UplinksInRack(1), 12.0));
        scenario.rack_rates = vec![25.0, 400.0];
        assert_eq!(tightest(&scenario), (Bottleneck::RackUplink(0), 24.0));
    }

    #[test]
    fn an_uplink_counts_from_its_host_s_arrival_until_its_death() {
        let mut scenario = Scenario::flat(4, 600, 100.0, Strategy::Swarm);
        scenario.hosts[1].up = 0.0;
        scenario.hosts[2].up = 0.0;
        scenario.hosts[3].joins = 1.0;
        scenario.hosts[4].timed = false;
        scenario.incidents.push(Incident { fault: Fault::Die(4), at: 3.0, lasts: Seconds::INFINITY });
        // Three copies are 1,800 bytes: 800 from the origin, 700 from the latecomer and 300 from the dead host.
        assert_eq!(tightest(&scenario), (Bottleneck::AllUplinks, 8.0));
    }
}
