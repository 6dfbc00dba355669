use std::time::Instant;

use bytes::BytesMut;
use quinn_proto::{DatagramEvent, Dir};
use tokio::io::AsyncReadExt;

use super::*;
use crate::keys::Authority;

const LOOPBACK: Listen = Listen { host: Some(IpAddr::V4(std::net::Ipv4Addr::LOCALHOST)), port: 0 };

fn key(authority: &Authority) -> Key {
    Key::parse(authority.issue(Role::Peer, Duration::from_secs(999)).unwrap().as_bytes()).unwrap()
}

fn peers<const N: usize>() -> [Endpoint; N] {
    let authority = Authority::generate().unwrap();
    [(); N].map(|()| Endpoint::server(&key(&authority), LOOPBACK, Service::Peer, b"").unwrap())
}

async fn connect(client: &Endpoint, server: &Endpoint) -> (quic::Connection, quic::Connection) {
    let dialling = client.dial(server.address(), Service::Peer).unwrap().into_future();
    let accepting = async { server.handshake(server.accept().await.unwrap()).await.unwrap().0 };
    let (dialled, accepted) = tokio::join!(dialling, accepting);
    (dialled.unwrap(), accepted)
}

fn numbered(len: usize) -> Vec<u8> {
    Vec::from_iter((0..len).map(|index| (index % 251) as u8))
}

/// The controller turns quinn-proto's pacer off in a way that its documentation does not promise.
#[test]
fn quinn_lets_a_whole_window_out_at_once_and_no_more() {
    let identity = Identity::new(key(&Authority::generate().unwrap()), Some(Service::Peer)).unwrap();
    let address = SocketAddr::from(([127, 0, 0, 1], 9));
    let endpoint = |server: Option<ServerConfig>| {
        quinn_proto::Endpoint::new(Arc::default(), server.map(Arc::new), false, None)
    };
    let mut endpoints = [endpoint(None), endpoint(identity.server.map(|(_, config)| config))];
    let mut config = identity.to_peer;
    config.transport_config(transport(Service::Peer, address).into());
    let mut now = Instant::now();
    let (_, client) = endpoints[0].connect(now, config, address, Role::Peer.server_name()).unwrap();
    let mut connections = vec![client];
    for from in [0, 1].repeat(4) {
        let to = 1 - from;
        let mut packet = Vec::new();
        while connections[from].poll_transmit(now, 1, &mut packet).is_some() {
            let datagram = BytesMut::from(&std::mem::take(&mut packet)[..]);
            let arrival = now + Duration::from_millis(50);
            match endpoints[to].handle(arrival, address, None, None, datagram, &mut Vec::new()) {
                Some(DatagramEvent::NewConnection(first)) => {
                    connections.push(endpoints[to].accept(first, arrival, &mut Vec::new(), None).unwrap().1);
                }
                Some(DatagramEvent::ConnectionEvent(_, event)) => connections[to].handle_event(event),
                _ => {}
            }
        }
        now += Duration::from_millis(50);
    }

    let client = &mut connections[0];
    let stream = client.streams().open(Dir::Uni).unwrap();
    client.send_stream(stream).write(&[0; 1 << 20]).unwrap();
    let window = client.congestion_state().metrics().congestion_window as usize;
    let batches = std::iter::from_fn(|| client.poll_transmit(now, 44, &mut Vec::new()));
    let sizes = Vec::from_iter(batches.map(|batch| batch.size));
    assert_eq!(sizes[0], 44 * 1200);
    assert!((window - 4096..window + sizes[0]).contains(&sizes.iter().sum()), "{sizes:?} of {window}");
}

#[tokio::test]
async fn a_stream_arrives_whole_in_packets_of_a_whole_jumbo_frame() {
    let [client, server] = peers();
    let (dialled, accepted) = connect(&client, &server).await;
    while dialled.stats().path.current_mtu <= 8972 {
        assert!(dialled.close_reason().is_none() && dialled.stats().udp_tx.datagrams < 30);
        tokio::task::yield_now().await;
    }
    // It is longer than a stream's window, so the writer has to wait for the reader.
    let bytes = numbered(10 << 20);
    let mut found = Vec::new();
    let write = async { dialled.open_uni().await.unwrap().write_chunks(&mut [bytes.clone().into()]).await };
    let read = async { accepted.accept_uni().await.unwrap().read_to_end(&mut found).await };
    tokio::try_join!(write, read).unwrap();
    assert!(found == bytes);
}

/// Stands for `server`, and loses every twentieth packet on the way to it.
async fn lossy_path(server: SocketAddr) -> SocketAddr {
    let socket = tokio::net::UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let address = socket.local_addr().unwrap();
    tokio::spawn(async move {
        let mut packet = [0; 1400];
        let mut client = server;
        for count in 1.. {
            let (len, from) = socket.recv_from(&mut packet).await.unwrap();
            if from == server {
                socket.send_to(&packet[..len], client).await.unwrap();
            } else if count % 20 != 0 {
                client = from;
                socket.send_to(&packet[..len], server).await.unwrap();
            }
        }
    });
    address
}

#[tokio::test]
async fn the_rest_of_a_stream_is_put_together_after_losses_and_must_fit_its_room() {
    let [client, server] = peers();
    let dialling = client.dial(lossy_path(server.address()).await, Service::Peer).unwrap().into_future();
    let accepting = async { server.handshake(server.accept().await.unwrap()).await.unwrap().0 };
    let (dialled, accepted) = tokio::join!(dialling, accepting);
    let dialled = dialled.unwrap();
    let bytes = numbered(500_000);
    let read = async |room_bytes: usize| {
        dialled.open_uni().await?.write_all(&bytes).await?;
        let mut stream = accepted.accept_uni().await?;
        let mut found = vec![0; room_bytes];
        stream.read_exact(&mut found[..10]).await?;
        stream.read_rest(&mut found[10..]).await?;
        io::Result::Ok(found)
    };
    let mut writer = dialled.open_uni().await.unwrap();
    writer.write_all(&bytes).await.unwrap();
    let mut stream = accepted.accept_uni().await.unwrap();
    stream.read_rest(&mut vec![0; bytes.len()]).await.unwrap();
    writer.finish();
    assert_eq!(stream.read(&mut [0]).await.unwrap(), 0);

    assert!(read(bytes.len()).await.unwrap() == bytes);
    assert_eq!(read(bytes.len() + 1).await.unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    assert!(read(bytes.len() - 1).await.unwrap_err().to_string().contains("too long"));
}

#[tokio::test]
async fn a_reset_and_a_dropped_connection_end_whoever_waits() {
    let [client, server] = peers();
    let (dialled, accepted) = connect(&client, &server).await;
    let (mut writer, own_reader) = dialled.open_bi().await.unwrap();
    writer.write_all(b"a").await.unwrap();
    let (mut other_writer, mut reader) = accepted.accept_bi().await.unwrap();
    assert_eq!(reader.read_u8().await.unwrap(), b'a');
    writer.reset();
    assert!(reader.read_u8().await.unwrap_err().to_string().contains("reset"));

    let blocked = tokio::spawn(async move { other_writer.write_all(&vec![0; 8 << 20]).await });
    drop((dialled, writer, own_reader));
    assert!(blocked.await.unwrap().is_err());
    assert!(matches!(accepted.closed().await, quic::ConnectionError::ApplicationClosed(_)));
    assert!(accepted.accept_uni().await.is_err());
}

/// In tests, a key seals few records, so this also crosses several updates of it.
#[tokio::test]
async fn tcp_carries_bytes_both_ways_and_only_beside_a_connection_of_the_same_key() {
    let [client, server, other] = peers();
    let (dialled, accepted) = connect(&client, &server).await;
    let (_, others) = connect(&other, &server).await;
    let listener = server.listen_on_tcp().unwrap();
    let accept = async || server.accept_tcp(listener.accept().await?.0).await;
    let (near, far) = tokio::try_join!(client.dial_tcp(&dialled), accept()).unwrap();
    assert!(has_same_key(&far, &accepted) && !has_same_key(&far, &others));

    let bytes = numbered((5 << 20) + 1);
    let mut ends = [near, far];
    for _ in 0..2 {
        let [from, to] = &mut ends;
        let mut found = vec![0; bytes.len()];
        let write = async {
            from.write_all(&bytes[..3]).await?;
            from.write_all(&bytes[3..]).await?;
            from.flush().await
        };
        let read = async {
            to.read_exact(&mut found[..10]).await?;
            to.read_exact(&mut found[10..]).await
        };
        tokio::try_join!(write, read).unwrap();
        assert!(found == bytes);
        ends.reverse();
    }

    let [stranger] = peers();
    let (_, refused) = tokio::join!(stranger.dial_tcp(&dialled), accept());
    assert!(refused.is_err());
    let (answer, _) =
        tokio::join!(client.dial_tcp(&dialled), async { other.accept_tcp(listener.accept().await?.0).await });
    assert!(answer.is_err_and(|error| error.to_string().contains("another key")));
}
