//! TLS on TCP, beside a QUIC connection between the same two keys.
//!
//! Whoever keeps such a stream only for as long as that connection lives needs no checks of its own for roles, expiry and
//! revocation.

use std::{io, net::SocketAddr};

use rustls::pki_types::ServerName;
use socket2::{Domain, SockRef, Type};
use strew_protocol::keys::Role;
use tokio::{
    io::BufReader,
    net::{TcpListener, TcpStream},
};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::{Endpoint, IDLE_TIMEOUT};
use crate::{quic::Connection, session::canonical};

/// rustls alone would make a system call for each 4 KiB that it reads.
const BUFFER_BYTES: usize = 128 << 10;
const BACKLOG: i32 = 1024;

pub type SecureStream = TlsStream<BufReader<TcpStream>>;

impl Endpoint {
    /// On the address and port number of its UDP socket.
    pub fn listen_on_tcp(&self) -> io::Result<TcpListener> {
        let address = self.address();
        let socket = socket2::Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.set_reuse_address(true)?;
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        TcpListener::from_std(socket.into())
    }

    /// To the peer at the other end of `beside`.
    pub async fn dial_tcp(&self, beside: &Connection) -> io::Result<SecureStream> {
        let address = canonical(beside.remote_address());
        let socket = if address.is_ipv4() {
            tokio::net::TcpSocket::new_v4()
        } else {
            tokio::net::TcpSocket::new_v6()
        }?;
        // `--host` chooses the network that blocks travel on.
        if !self.address().ip().is_unspecified() {
            socket.bind(SocketAddr::new(self.address().ip(), 0))?;
        }
        let tcp = prepare(socket.connect(address).await?)?;
        let connector = TlsConnector::from(self.identity.borrow().to_tcp.clone());
        let name = ServerName::try_from(Role::Peer.server_name()).expect("a role has a valid name");
        let stream =
            connector.connect_with(name, tcp, |tls| tls.set_buffer_limit(Some(BUFFER_BYTES))).await?.into();
        match has_same_key(&stream, beside) {
            true => Ok(stream),
            false => Err(io::Error::other("another key answers on TCP")),
        }
    }

    /// The client has a key of this cluster. It must still pass [`has_same_key`].
    pub async fn accept_tcp(&self, tcp: TcpStream) -> io::Result<SecureStream> {
        let acceptor = TlsAcceptor::from(self.identity.borrow().from_tcp.clone());
        let accepting = acceptor.accept_with(prepare(tcp)?, |tls| tls.set_buffer_limit(Some(BUFFER_BYTES)));
        Ok(accepting.await?.into())
    }
}

pub fn has_same_key(stream: &SecureStream, beside: &Connection) -> bool {
    let theirs = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
    theirs.is_some() && theirs == beside.certificate().as_ref()
}

fn prepare(tcp: TcpStream) -> io::Result<BufReader<TcpStream>> {
    tcp.set_nodelay(true)?;
    // A path that drops TCP must be noticed before the leecher gives the link up.
    SockRef::from(&tcp).set_tcp_user_timeout(Some(IDLE_TIMEOUT / 2))?;
    Ok(BufReader::with_capacity(BUFFER_BYTES, tcp))
}
