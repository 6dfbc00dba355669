//! Examines this machine, and its paths to some peers.

use std::{net::SocketAddr, time::Duration};

use socket2::{Domain, Type};
use strew_protocol::checkup::{self, Checkup, PARTNERS_MAX, PacketSizes, Partner};
use tokio::{task::JoinSet, time};

use super::{Endpoint, Service};
use crate::{quic, session::canonical};

const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(3);
const MTU_PATIENCE: Duration = Duration::from_secs(2);
/// A peer of 0.1.0 takes no larger packets, whatever the path carries.
const OLD_PACKET_BYTES_MAX: u16 = 6500;

impl Endpoint {
    pub async fn examine(&self, partners: Vec<Partner>, disk_bytes: Option<(u64, u64)>) -> Checkup {
        let probe = |(name, address)| {
            let endpoint = self.clone();
            async move { (name, endpoint.probe(address).await) }
        };
        let paths = JoinSet::from_iter(partners.into_iter().take(PARTNERS_MAX).map(probe)).join_all().await;
        Checkup {
            version: checkup::VERSION.into(),
            unix_seconds: checkup::unix_seconds(),
            key_seconds_left: self.identity.borrow().key.credential.time_left().as_secs(),
            buffer_bytes: buffer_bytes().unwrap_or(0) as u64,
            disk_bytes,
            paths,
        }
    }

    async fn probe(&self, address: SocketAddr) -> Option<PacketSizes> {
        let connection =
            time::timeout(HANDSHAKE_PATIENCE, self.dial(address, Service::Peer).ok()?).await.ok()?.ok()?;
        let (expected, arriving) =
            (quic::packet_bytes_towards(canonical(address)), || connection.stats().path.current_mtu);
        let discovered = async {
            while arriving() < expected && arriving() != OLD_PACKET_BYTES_MAX {
                time::sleep(Duration::from_millis(10)).await;
            }
        };
        let _ = time::timeout(MTU_PATIENCE, discovered).await;
        let arriving = arriving();
        Some(PacketSizes {
            expected: if arriving == OLD_PACKET_BYTES_MAX { arriving } else { expected },
            arriving,
        })
    }
}

fn buffer_bytes() -> std::io::Result<usize> {
    let probe = socket2::Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    probe.set_recv_buffer_size(quic::BUFFER_BYTES_MAX)?;
    probe.set_send_buffer_size(quic::BUFFER_BYTES_MAX)?;
    // Linux reports twice what it has granted.
    Ok(probe.recv_buffer_size()?.min(probe.send_buffer_size()?) / 2)
}
