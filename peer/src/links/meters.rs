//! Running totals of one process's transfers.

use std::collections::HashMap;
use std::sync::Mutex;

use prometheus::{Histogram, HistogramOpts, IntCounter, IntCounterVec, Opts, core::Collector};
use strew_protocol::lock;
use strew_transport::quic;

use super::tcp::ROUND_TRIP_MAX;

pub struct Meters {
    bytes: IntCounterVec,
    rejected: IntCounter,
    pub(crate) over_tcp: IntCounter,
    mirror_bytes: IntCounterVec,
    pub mirror_served_bytes: IntCounter,
    pub(crate) fetch_seconds: Histogram,
    quic: Mutex<(HashMap<usize, quic::Connection>, Quic)>,
}

/// What one link counts into.
#[derive(Clone)]
pub(crate) struct Meter {
    pub sent: IntCounter,
    pub received: IntCounter,
    pub rejected: IntCounter,
    pub over_tcp: IntCounter,
    pub objects_from_peers: IntCounter,
}

/// Of the connections to other peers.
#[derive(Clone, Default)]
pub struct Quic {
    pub sent_packets: u64,
    pub lost_packets: u64,
    /// In seconds, for each connection that is open.
    pub round_trips: Vec<f64>,
}

impl Default for Meters {
    fn default() -> Self {
        let make = || {
            let bytes =
                Opts::new("strew_block_bytes_total", "Block bytes on the network, by the other end's zone.");
            let seconds =
                HistogramOpts::new("strew_transfer_seconds", "From a fetch's start until it is durable.");
            let mirror = Opts::new(
                "strew_mirror_bytes_total",
                "Bytes of the mirror's objects, by where they came from.",
            );
            prometheus::Result::Ok(Self {
                mirror_bytes: IntCounterVec::new(mirror, &["source"])?,
                mirror_served_bytes: IntCounter::new(
                    "strew_mirror_served_bytes_total",
                    "Bytes of objects that clients were sent.",
                )?,
                bytes: IntCounterVec::new(bytes, &["direction", "zone"])?,
                rejected: IntCounter::new("strew_blocks_rejected_total", "Blocks that failed verification.")?,
                over_tcp: IntCounter::new("strew_tcp_bytes_total", "Block bytes sent or received over TCP.")?,
                fetch_seconds: Histogram::with_opts(
                    seconds.buckets(prometheus::exponential_buckets(0.0625, 4.0, 9)?),
                )?,
                quic: Mutex::default(),
            })
        };
        make().expect("the metrics have valid names")
    }
}

impl Meters {
    pub(crate) fn for_link(&self, crosses_zones: bool) -> Meter {
        let bytes = |direction| {
            self.bytes.with_label_values(&[direction, if crosses_zones { "other" } else { "same" }])
        };
        Meter {
            sent: bytes("sent"),
            received: bytes("received"),
            rejected: self.rejected.clone(),
            over_tcp: self.over_tcp.clone(),
            objects_from_peers: self.mirror_peer_bytes(),
        }
    }

    pub fn mirror_peer_bytes(&self) -> IntCounter {
        self.mirror_bytes.with_label_values(&["peers"])
    }

    pub fn mirror_upstream_bytes(&self) -> IntCounter {
        self.mirror_bytes.with_label_values(&["upstream"])
    }

    /// Sent, and received.
    pub(crate) fn bytes(&self) -> (u64, u64) {
        let [near, far] = [false, true].map(|crosses_zones| self.for_link(crosses_zones));
        (near.sent.get() + far.sent.get(), near.received.get() + far.received.get())
    }

    pub(crate) fn opened(&self, connection: &quic::Connection) {
        lock(&self.quic).0.insert(connection.stable_id(), connection.clone());
    }

    pub(crate) fn closed(&self, connection: &quic::Connection) {
        let (open, past) = &mut *lock(&self.quic);
        open.remove(&connection.stable_id());
        past.add(connection);
    }

    /// Blocks have gone over QUIC alone, and on some link that is short enough for TCP.
    pub(crate) fn could_use_tcp(&self) -> bool {
        self.over_tcp.get() == 0 && lock(&self.quic).0.values().any(|open| open.min_rtt() <= ROUND_TRIP_MAX)
    }

    pub fn quic(&self) -> Quic {
        let (open, past) = &*lock(&self.quic);
        let mut all =
            Quic { round_trips: open.values().map(|open| open.rtt().as_secs_f64()).collect(), ..*past };
        open.values().for_each(|connection| all.add(connection));
        all
    }

    pub fn collectors(&self) -> [Box<dyn Collector>; 6] {
        [
            Box::new(self.bytes.clone()),
            Box::new(self.rejected.clone()),
            Box::new(self.over_tcp.clone()),
            Box::new(self.mirror_bytes.clone()),
            Box::new(self.mirror_served_bytes.clone()),
            Box::new(self.fetch_seconds.clone()),
        ]
    }
}

impl Quic {
    fn add(&mut self, connection: &quic::Connection) {
        let path = connection.stats().path;
        self.sent_packets += path.sent_packets;
        self.lost_packets += path.lost_packets;
    }
}
