//! What each source has delivered, and how long it took. The tracker draws its picture of the cluster from this.

use strew_protocol::{
    Seconds,
    control::{LinkMeasurement, MEASURED_LINKS_MAX, Measurement},
    spec::NodeId,
};

use super::Leecher;
use crate::transfer::Shared;

/// One link's account since the last measurement.
#[derive(Default)]
pub struct Tally {
    pub blocks: u32,
    busy: Seconds,
    busy_since: Option<Seconds>,
}

impl Tally {
    /// To be called whenever the link gains or loses a request.
    pub fn set_busy(&mut self, is_busy: bool, now: Seconds) {
        if let Some(since) = self.busy_since {
            self.busy += now - since;
        }
        self.busy_since = is_busy.then_some(now);
    }

    fn take(&mut self, source: NodeId, backlog: u32, now: Seconds) -> LinkMeasurement {
        self.set_busy(self.busy_since.is_some(), now);
        let blocks = std::mem::take(&mut self.blocks);
        let busy_micros = micros(std::mem::take(&mut self.busy));
        LinkMeasurement { source, blocks, busy_micros, backlog }
    }
}

impl Leecher {
    pub(in crate::transfer) fn measure(&mut self, shared: &Shared) -> Measurement {
        let first = self.claimed.first_missing();
        let links = self.links.iter_mut().take(MEASURED_LINKS_MAX).map(|link| {
            let backlog = link.has.count_without(&self.claimed, first);
            link.tally.take(link.node, backlog, shared.now)
        });
        let links = links.collect();
        let since = std::mem::replace(&mut self.measured_at, shared.now);
        Measurement { micros: micros(shared.now - since), held_blocks: shared.held.len(), links }
    }
}

fn micros(seconds: Seconds) -> u64 {
    (seconds * 1e6) as u64
}
