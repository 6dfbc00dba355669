//! Cubic, with short bursts left unpaced.
//!
//! quinn paces a block out a few packets at a time, and each few cost both ends a wake-up and an
//! acknowledgement. TCP sends such a burst as one offloaded segment.

use std::{any::Any, sync::Arc, time::Instant};

use quinn::congestion::{Controller, ControllerFactory, ControllerMetrics, CubicConfig};
use quinn_proto::RttEstimator;

/// Beyond this much in flight, pacing applies.
const BURST_BYTES: u64 = 256 << 10;
/// A link in a swarm is too short-lived, and idle too often, to grow from ten packets.
const INITIAL_WINDOW_BYTES: u64 = 72 << 10;

pub struct Factory;

struct Bursts {
    cubic: Box<dyn Controller>,
    in_flight: u64,
}

impl ControllerFactory for Factory {
    fn build(self: Arc<Self>, now: Instant, mtu: u16) -> Box<dyn Controller> {
        let mut cubic = CubicConfig::default();
        cubic.initial_window(INITIAL_WINDOW_BYTES);
        Box::new(Bursts { cubic: Arc::new(cubic).build(now, mtu), in_flight: 0 })
    }
}

impl Controller for Bursts {
    /// quinn does not pace a window above 32 bits. It asks again before each batch of packets.
    fn window(&self) -> u64 {
        let window = self.cubic.window();
        if self.in_flight < window.min(BURST_BYTES) { 1 << 32 } else { window }
    }

    fn on_sent(&mut self, now: Instant, bytes: u64, last_packet: u64) {
        self.in_flight += bytes;
        self.cubic.on_sent(now, bytes, last_packet);
    }

    fn on_ack(&mut self, now: Instant, sent: Instant, bytes: u64, app_limited: bool, rtt: &RttEstimator) {
        self.cubic.on_ack(now, sent, bytes, app_limited, rtt);
    }

    fn on_end_acks(&mut self, now: Instant, in_flight: u64, app_limited: bool, largest: Option<u64>) {
        self.in_flight = in_flight;
        self.cubic.on_end_acks(now, in_flight, app_limited, largest);
    }

    fn on_congestion_event(&mut self, now: Instant, sent: Instant, is_persistent: bool, lost_bytes: u64) {
        self.cubic.on_congestion_event(now, sent, is_persistent, lost_bytes);
    }

    fn on_mtu_update(&mut self, mtu: u16) {
        self.cubic.on_mtu_update(mtu);
    }

    fn metrics(&self) -> ControllerMetrics {
        self.cubic.metrics()
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(Self { cubic: self.cubic.clone_box(), in_flight: self.in_flight })
    }

    fn initial_window(&self) -> u64 {
        self.cubic.initial_window()
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}
