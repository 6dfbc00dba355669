//! Faults, as the other hosts would see them: mostly as silence.

use strew_protocol::Seconds;
use strew_transport::endpoint::IDLE_TIMEOUT;

use super::{Arrival, Timer, World};
use crate::Fault;

impl World<'_> {
    pub(super) fn apply(&mut self, incident: usize, begins: bool) {
        let count = |going_on: &mut u8| {
            *going_on = going_on.saturating_add_signed(if begins { 1 } else { -1 });
            *going_on
        };
        let host = match self.scenario.incidents[incident].fault {
            Fault::TrackerOutage => {
                return match count(&mut self.tracker.outages) {
                    0 => self.start_tracker(),
                    _ => self.stop_tracker(),
                };
            }
            Fault::Corrupt(host) => {
                count(&mut self.hosts[host].corruptions);
                return;
            }
            Fault::Fail(host) => {
                match count(&mut self.hosts[host].failures) {
                    0 => self.restart(host),
                    _ => self.arrive(host, Arrival::Fail),
                }
                return;
            }
            Fault::Slow(host, _) => host,
            Fault::Freeze(host) => {
                count(&mut self.hosts[host].freezes);
                host
            }
            Fault::Die(host) => {
                if count(&mut self.hosts[host].deaths) == 0 {
                    self.restart(host);
                }
                host
            }
        };
        self.update(host);
    }

    fn restart(&mut self, host: usize) {
        self.forget(host);
        self.end_sessions_of(host);
        self.hosts[host].session = None;
        let at = self.now.max(self.start + self.scenario.hosts[host].joins);
        self.set(at, Timer::Arrival(host, Arrival::Connect));
    }

    /// Brings the host's links, and its silence, in line with the incidents that are going on.
    fn update(&mut self, index: usize) {
        let (host, usual, now) = (&mut self.hosts[index], self.scenario.hosts[index], self.now);
        let is_silent = host.freezes > 0 || host.deaths > 0;
        let going_on = self.scenario.incidents.iter().filter(|incident| {
            (self.start + incident.at..self.start + incident.at + incident.lasts).contains(&now)
        });
        let caps = going_on.filter_map(|incident| match incident.fault {
            Fault::Slow(host, rate) if host == index => Some(rate),
            _ => None,
        });
        let cap = caps.fold(if is_silent { 0.0 } else { f64::INFINITY }, f64::min);
        self.network.set_rates(index, usual.up.min(cap), usual.down.min(cap), now);
        if !is_silent {
            host.silent_since = None;
            for arrival in std::mem::take(&mut host.backlog) {
                self.arrive(index, arrival);
            }
            self.perform(index);
        } else if host.silent_since.is_none() {
            host.silent_since = Some(now);
            self.set(now + IDLE_TIMEOUT.as_secs_f64(), Timer::IdleTimeout(index, now));
        }
    }

    pub(super) fn time_out(&mut self, host: usize, since: Seconds) {
        if self.hosts[host].silent_since == Some(since) {
            self.break_wires(host);
            self.end_sessions_of(host);
        }
    }
}
