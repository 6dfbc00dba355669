//! The round trip that a link's windows must cover.
//!
//! A block that loses a packet arrives a round trip late, and most blocks of 2 MiB do where one packet in a thousand is
//! lost. Only the source knows of its losses, so it tells the leecher.

use strew_protocol::Seconds;
use strew_transport::quic;

/// Noticing a loss and sending again, and now and then once more.
const ROUND_TRIPS_PER_RESEND: f64 = 1.5;
/// The share is told in steps of this many percent, so that it seldom changes.
const PERCENT_STEP: u8 = 20;

/// The share of the blocks sent on this connection that lose a packet, in percent.
pub fn resent_percent(connection: &quic::Connection, block_bytes: usize) -> u8 {
    let path = connection.stats().path;
    let packets = block_bytes as f64 / f64::from(path.current_mtu);
    let loss = path.lost_packets as f64 / path.sent_packets.max(1) as f64;
    let percent = (100.0 * (1.0 - (-loss * packets).exp())).round() as u8;
    percent - percent % PERCENT_STEP
}

pub fn effective(connection: &quic::Connection, resent_percent: u8) -> Seconds {
    let resent = f64::from(resent_percent.min(100)) / 100.0;
    connection.min_rtt().as_secs_f64() * (1.0 + ROUND_TRIPS_PER_RESEND * resent)
}
