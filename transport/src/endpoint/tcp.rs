//! TLS on TCP, beside a QUIC connection between the same two keys.
//!
//! Whoever keeps such a stream only for as long as that connection lives needs no checks of its own for roles, expiry and
//! revocation.

use std::{io, net::SocketAddr};

use rustls::{client::UnbufferedClientConnection, pki_types::ServerName, server::UnbufferedServerConnection};
use socket2::{Domain, SockRef, Type};
use strew_protocol::keys::Role;
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use super::{Endpoint, IDLE_TIMEOUT, SecureStream, tls::Tls};
use crate::{quic::Connection, session::canonical};

const BACKLOG: i32 = 1024;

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
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        // `--host` chooses the network that blocks travel on.
        if !self.address().ip().is_unspecified() {
            socket.bind(SocketAddr::new(self.address().ip(), 0))?;
        }
        let tcp = prepare(socket.connect(address).await?)?;
        let name = ServerName::try_from(Role::Peer.server_name()).expect("a role has a valid name");
        let tls = UnbufferedClientConnection::new(self.identity.borrow().to_tcp.clone(), name);
        let stream = SecureStream::handshake(tcp, Tls::Client(tls.map_err(io::Error::other)?)).await?;
        match has_same_key(&stream, beside) {
            true => Ok(stream),
            false => Err(io::Error::other("another key answers on TCP")),
        }
    }

    /// The client has a key of this cluster. It must still pass [`has_same_key`].
    pub async fn accept_tcp(&self, tcp: TcpStream) -> io::Result<SecureStream> {
        let tls = UnbufferedServerConnection::new(self.identity.borrow().from_tcp.clone());
        SecureStream::handshake(prepare(tcp)?, Tls::Server(tls.map_err(io::Error::other)?)).await
    }
}

pub fn has_same_key(stream: &SecureStream, beside: &Connection) -> bool {
    let theirs = stream.state().peer_certificates().and_then(<[_]>::first);
    theirs.is_some() && theirs == beside.certificate().as_ref()
}

fn prepare(tcp: TcpStream) -> io::Result<TcpStream> {
    tcp.set_nodelay(true)?;
    // A path that drops TCP must be noticed before the leecher gives the link up.
    SockRef::from(&tcp).set_tcp_user_timeout(Some(IDLE_TIMEOUT / 2))?;
    Ok(tcp)
}
