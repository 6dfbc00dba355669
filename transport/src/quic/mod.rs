//! Drives quinn-proto's state machines over UDP sockets, on tokio.
//!
//! Each socket has a task that receives, and decrypts each batch of packets while it is in the CPU's cache. Each
//! connection has a task that sends, in the largest batches that the kernel takes. Whoever needs both locks takes the
//! socket's first.

mod congestion;
mod connection;
mod sending;
mod socket;
mod streams;
mod udp;

pub use quinn_proto::{ConnectError, ConnectionError};

pub use self::udp::PACKET_BYTES_MAX;
pub(crate) use self::{
    congestion::CongestionControl,
    connection::FIRST_RECEIVE_WINDOW,
    socket::Socket,
    udp::{BUFFER_BYTES_MAX, Udp, packet_bytes_towards},
};
pub use self::{
    connection::{Connecting, Connection, ReceiveWindow},
    socket::Incoming,
    streams::{RecvStream, SendStream},
};
