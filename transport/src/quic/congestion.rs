//! How much a connection may have in flight, and how fast that may leave.
//!
//! Cubic decides, above a floor that follows the measured rate and round trip. Cubic alone takes every loss for
//! congestion, and so gets about 10 Mbit/s from a path of 40 ms that loses one packet in a thousand.

use std::{
    any::Any,
    sync::Arc,
    time::{Duration, Instant},
};

use quinn_proto::{
    RttEstimator,
    congestion::{Controller, ControllerFactory, ControllerMetrics, CubicConfig},
};

/// The window starts here, since a link in a swarm is idle too often to grow from ten packets. It
/// stays above this under light loss, since fewer packets would wait for a delayed acknowledgement.
const FLOOR_BYTES: u64 = 72 << 10;
/// Above this share of lost bytes, the floor is no more than what the path has just carried.
const LOSS_MAX: f64 = 0.05;
/// The share is taken over about this many bytes.
const LOSS_SPAN_BYTES: f64 = 2e6;
/// A round trip that loses more than this share, and these few packets, has met a full queue.
const ROUND_LOSS_MAX: f64 = 0.02;
const ROUND_LOSS_BYTES: f64 = 32e3;
/// After that, the floor does not grow for this many round trips.
const CALM_ROUNDS: u32 = 16;
/// The floor over the path's bandwidth-delay product: until the first full queue, and after it.
const FIRST_GAIN: f64 = 2.0;
const LATER_GAIN: f64 = 1.25;
/// What is left of the product after a round trip that could have confirmed it, and has not.
const DECAY: f64 = 0.9;

/// This much may leave at once, as TCP sends it in a few offloaded segments.
const BURST_BYTES: f64 = (256 << 10) as f64;
/// Or this long at the paced rate, since timers may be that late.
const BURST_SECONDS: f64 = 0.002;
/// A window leaves in a little less than a round trip, so that pacing is never the limit.
const PACING_GAIN: f64 = 1.25;

pub struct CongestionControl;

struct Window {
    cubic: Box<dyn Controller>,
    floor: Floor,
    in_flight: u64,
}

#[derive(Clone)]
struct Floor {
    /// In the last span.
    sent: f64,
    lost: f64,
    /// The bytes that the path has been seen to carry in its least round trip.
    product: f64,
    gain: f64,
    calm_rounds: u32,
    round: Round,
}

/// It ends when a packet that was sent in it is acknowledged.
#[derive(Clone)]
struct Round {
    start: Instant,
    acked: f64,
    lost: f64,
    /// There was not always something to send.
    was_idle: bool,
}

/// A token bucket. quinn-proto's own lets out too few packets at a time, and at most 256 for each timer.
pub struct Pacer {
    tokens: f64,
    filled_at: Instant,
}

impl ControllerFactory for CongestionControl {
    fn build(self: Arc<Self>, now: Instant, mtu: u16) -> Box<dyn Controller> {
        let mut cubic = CubicConfig::default();
        cubic.initial_window(FLOOR_BYTES);
        Box::new(Window { cubic: Arc::new(cubic).build(now, mtu), floor: Floor::new(now), in_flight: 0 })
    }
}

impl Window {
    fn bytes(&self) -> u64 {
        self.cubic.window().max(self.floor.bytes())
    }
}

impl Controller for Window {
    /// quinn-proto does not pace a window above 32 bits, and asks again before each batch of packets.
    fn window(&self) -> u64 {
        if self.in_flight < self.bytes() { 1 << 32 } else { self.bytes() }
    }

    fn on_sent(&mut self, now: Instant, bytes: u64, last_packet: u64) {
        self.in_flight += bytes;
        self.floor.count_sent(bytes);
        self.cubic.on_sent(now, bytes, last_packet);
    }

    fn on_ack(&mut self, now: Instant, sent: Instant, bytes: u64, app_limited: bool, rtt: &RttEstimator) {
        self.floor.count_acked(bytes, sent, app_limited, rtt.min(), now);
        self.cubic.on_ack(now, sent, bytes, app_limited, rtt);
    }

    fn on_end_acks(&mut self, now: Instant, in_flight: u64, app_limited: bool, largest: Option<u64>) {
        self.in_flight = in_flight;
        self.cubic.on_end_acks(now, in_flight, app_limited, largest);
    }

    fn on_congestion_event(&mut self, now: Instant, sent: Instant, is_persistent: bool, lost_bytes: u64) {
        self.floor.count_lost(lost_bytes, is_persistent);
        self.cubic.on_congestion_event(now, sent, is_persistent, lost_bytes);
    }

    fn on_mtu_update(&mut self, mtu: u16) {
        self.cubic.on_mtu_update(mtu);
    }

    fn metrics(&self) -> ControllerMetrics {
        let mut metrics = self.cubic.metrics();
        metrics.congestion_window = self.bytes();
        metrics
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(Self { cubic: self.cubic.clone_box(), floor: self.floor.clone(), in_flight: self.in_flight })
    }

    fn initial_window(&self) -> u64 {
        self.cubic.initial_window()
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}

impl Floor {
    fn new(now: Instant) -> Self {
        Self { sent: 0.0, lost: 0.0, product: 0.0, gain: FIRST_GAIN, calm_rounds: 0, round: Round::new(now) }
    }

    fn bytes(&self) -> u64 {
        if self.is_loss_heavy() {
            return self.product as u64;
        }
        let gain = if self.calm_rounds > 0 { 1.0 } else { self.gain };
        FLOOR_BYTES.max((gain * self.product) as u64)
    }

    fn is_loss_heavy(&self) -> bool {
        self.lost > LOSS_MAX * self.sent
    }

    fn count_sent(&mut self, bytes: u64) {
        self.sent += bytes as f64;
        if self.sent > LOSS_SPAN_BYTES {
            self.sent /= 2.0;
            self.lost /= 2.0;
        }
    }

    /// A mark of congestion comes as a loss of no bytes. It is never chance.
    fn count_lost(&mut self, bytes: u64, is_persistent: bool) {
        self.lost += bytes as f64;
        self.round.lost += if bytes == 0 { f64::INFINITY } else { bytes as f64 };
        if is_persistent {
            self.product = 0.0;
        }
    }

    fn count_acked(&mut self, bytes: u64, sent: Instant, is_idle: bool, min_rtt: Duration, now: Instant) {
        self.round.acked += bytes as f64;
        self.round.was_idle |= is_idle;
        if sent <= self.round.start {
            return;
        }
        let round = std::mem::replace(&mut self.round, Round::new(now));
        let product = round.acked * min_rtt.div_duration_f64(now - round.start).min(1.0);
        let has_overflowed = round.lost > ROUND_LOSS_MAX * round.acked + ROUND_LOSS_BYTES;
        // A single overflow may be a receiver that has paused, which says nothing of the path.
        let is_too_large = match has_overflowed {
            true => self.calm_rounds == CALM_ROUNDS,
            false => self.calm_rounds == 0 && !round.was_idle,
        };
        self.product = product.max(if is_too_large { DECAY * self.product } else { self.product });
        if has_overflowed {
            self.gain = LATER_GAIN;
            self.calm_rounds = CALM_ROUNDS;
        } else {
            self.calm_rounds = self.calm_rounds.saturating_sub(1);
        }
    }
}

impl Round {
    fn new(start: Instant) -> Self {
        Self { start, acked: 0.0, lost: 0.0, was_idle: false }
    }
}

impl Pacer {
    pub fn new(now: Instant) -> Self {
        Self { tokens: BURST_BYTES, filled_at: now }
    }

    /// `None` if a batch may leave now.
    pub fn wait_until(&mut self, window_bytes: u64, rtt: Duration, now: Instant) -> Option<Instant> {
        let rate = PACING_GAIN * (window_bytes as f64).max(BURST_BYTES) / rtt.as_secs_f64().max(1e-6);
        let seconds = (now - std::mem::replace(&mut self.filled_at, now)).as_secs_f64();
        self.tokens = (self.tokens + rate * seconds).min(BURST_BYTES.max(rate * BURST_SECONDS));
        (self.tokens < 0.0).then(|| now + Duration::from_secs_f64(-self.tokens / rate))
    }

    pub fn count(&mut self, bytes: usize) {
        self.tokens -= bytes as f64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RTT: Duration = Duration::from_millis(40);
    const PRODUCT: f64 = 50e6;

    /// Sends the floor in each round trip. Returns the shares of the path's rate that is used and of the bytes that
    /// are lost, after the start.
    fn run(queue: f64, random_loss: f64) -> (f64, f64) {
        let mut now = Instant::now();
        let mut floor = Floor::new(now);
        let (mut sent_in_all, mut acked_in_all, mut seconds) = (0.0, 0.0, 0.0);
        for round in 0..300 {
            let sent = floor.bytes().max(FLOOR_BYTES) as f64;
            let acked = sent.min(PRODUCT + queue) * (1.0 - random_loss);
            let rtt = RTT.mul_f64((acked / PRODUCT).max(1.0));
            floor.count_sent(sent as u64);
            if acked < sent {
                floor.count_lost((sent - acked).ceil() as u64, false);
            }
            floor.count_acked(acked as u64, now + Duration::from_micros(1), false, RTT, now + rtt);
            now += rtt;
            if round >= 30 {
                sent_in_all += sent;
                acked_in_all += acked;
                seconds += rtt.as_secs_f64();
            }
        }
        (acked_in_all / seconds / (PRODUCT / RTT.as_secs_f64()), 1.0 - acked_in_all / sent_in_all)
    }

    #[test]
    fn the_floor_fills_a_path_that_loses_by_chance_and_does_not_flood_a_short_queue() {
        for (queue, random_loss) in [(2.0 * PRODUCT, 0.001), (0.3 * PRODUCT, 0.01), (0.02 * PRODUCT, 0.0)] {
            let (used, lost) = run(queue, random_loss);
            assert!(used > 0.85 && lost < random_loss + 0.015, "{queue} {random_loss}: {used} {lost}");
        }
        assert!(run(PRODUCT, 0.1).0 < 0.01);
    }

    #[test]
    fn one_burst_of_losses_leaves_the_floor_and_lasting_ones_lower_it() {
        let mut now = Instant::now();
        let mut floor = Floor::new(now);
        let mut round = |acked: u64, lost: u64| {
            floor.count_sent(acked + lost);
            if lost > 0 {
                floor.count_lost(lost, false);
            }
            floor.count_acked(acked, now + Duration::from_micros(1), false, RTT, now + RTT);
            now += RTT;
            floor.bytes()
        };
        assert_eq!(round(40_000_000, 0), 80_000_000);
        assert_eq!(round(20_000_000, 20_000_000), 40_000_000);
        assert_eq!(round(20_000_000, 20_000_000), 36_000_000);
    }

    #[test]
    fn the_pacer_lets_a_burst_out_and_then_a_window_in_each_round_trip() {
        let start = Instant::now();
        let mut pacer = Pacer::new(start);
        let mut now = start;
        let mut sent_at_once = 0;
        for _ in 0..1000 {
            now = pacer.wait_until(50_000_000, RTT, now).unwrap_or(now);
            pacer.count(50_000);
            sent_at_once += usize::from(now == start);
        }
        assert_eq!(sent_at_once, 6);
        assert!((RTT * 3 / 4..RTT).contains(&(now - start)), "{:?}", now - start);
    }
}
