//! Cubic, with short bursts left unpaced and a floor under its window.
//!
//! quinn paces a block out a few packets at a time, and each few cost both ends a wake-up and an
//! acknowledgement. TCP sends such a burst as one offloaded segment.

use std::{any::Any, sync::Arc, time::Instant};

use quinn::congestion::{Controller, ControllerFactory, ControllerMetrics, CubicConfig};
use quinn_proto::RttEstimator;

/// Beyond this much in flight, pacing applies.
const BURST_BYTES: u64 = 256 << 10;
/// The window starts here, since a link in a swarm is idle too often to grow from ten packets. It
/// stays above this under light loss, since fewer packets would wait for a delayed acknowledgement.
const FLOOR_BYTES: u64 = 72 << 10;
/// Above this share of lost bytes, Cubic alone decides.
const LOSS_MAX: f64 = 0.05;
/// The share is taken over about this many bytes.
const LOSS_SPAN_BYTES: f64 = 2e6;

pub struct Factory;

struct Bursts {
    cubic: Box<dyn Controller>,
    in_flight: u64,
    sent: f64,
    lost: f64,
}

impl ControllerFactory for Factory {
    fn build(self: Arc<Self>, now: Instant, mtu: u16) -> Box<dyn Controller> {
        let mut cubic = CubicConfig::default();
        cubic.initial_window(FLOOR_BYTES);
        Box::new(Bursts { cubic: Arc::new(cubic).build(now, mtu), in_flight: 0, sent: 0.0, lost: 0.0 })
    }
}

impl Controller for Bursts {
    /// quinn does not pace a window above 32 bits. It asks again before each batch of packets.
    fn window(&self) -> u64 {
        let is_congested = self.lost > LOSS_MAX * self.sent;
        let window = self.cubic.window().max(if is_congested { 0 } else { FLOOR_BYTES });
        if self.in_flight < window.min(BURST_BYTES) { 1 << 32 } else { window }
    }

    fn on_sent(&mut self, now: Instant, bytes: u64, last_packet: u64) {
        self.in_flight += bytes;
        self.sent += bytes as f64;
        if self.sent > LOSS_SPAN_BYTES {
            (self.sent, self.lost) = (self.sent / 2.0, self.lost / 2.0);
        }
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
        self.lost += lost_bytes as f64;
        self.cubic.on_congestion_event(now, sent, is_persistent, lost_bytes);
    }

    fn on_mtu_update(&mut self, mtu: u16) {
        self.cubic.on_mtu_update(mtu);
    }

    fn metrics(&self) -> ControllerMetrics {
        self.cubic.metrics()
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(Self { cubic: self.cubic.clone_box(), ..*self })
    }

    fn initial_window(&self) -> u64 {
        self.cubic.initial_window()
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}
