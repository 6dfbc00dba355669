//! A machine's own addresses, and sockets on them.

use std::{
    fmt, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    str::FromStr,
};

use anyhow::{Result, bail};
use ipnet::IpNet;
use nix::{ifaddrs::getifaddrs, net::if_::InterfaceFlags};
use rustix::net::sockopt::{self, Ipv4PathMtuDiscovery, Ipv6PathMtuDiscovery};
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};
use tokio::net::UdpSocket;

/// A machine that runs containers may have hundreds.
const ADDRESSES_MAX: usize = 16;
const SOCKET_BUFFER_BYTES: usize = 4 << 20;

/// An interface's name, or a subnet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Network(String);

impl Network {
    /// This machine's address in it.
    pub fn own_address(&self) -> Option<IpAddr> {
        let subnet = self.0.parse::<IpNet>().ok();
        let fits = |(interface, address): &(String, IpAddr)| {
            subnet.map_or(*interface == self.0, |subnet| subnet.contains(address))
        };
        interfaces().into_iter().find(fits).map(|(_, address)| address)
    }
}

impl FromStr for Network {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_interface =
            text.starts_with(char::is_alphabetic) && !text.contains(['/', ',', ' ']) && !text.contains("::");
        if !is_interface && text.parse::<IpNet>().is_err() {
            bail!("write an interface, such as ib0, or a subnet, such as 10.1.0.0/16");
        }
        Ok(Self(text.into()))
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Those at which other machines may reach this one.
pub fn own_addresses() -> Vec<IpAddr> {
    let addresses = interfaces().into_iter().map(|(_, address)| address);
    addresses.filter(|address| !address.is_loopback()).take(ADDRESSES_MAX).collect()
}

/// IPv4 comes first. A link-local address is of no use without the other machine's interface.
fn interfaces() -> Vec<(String, IpAddr)> {
    let mut found = Vec::new();
    for entry in
        getifaddrs().into_iter().flatten().filter(|entry| entry.flags.contains(InterfaceFlags::IFF_UP))
    {
        let Some(address) = entry.address else { continue };
        let v4 = address.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip()));
        let v6 = address.as_sockaddr_in6().map(|v6| v6.ip()).filter(|v6| !v6.is_unicast_link_local());
        found.extend(v4.or(v6.map(IpAddr::from)).map(|address| (entry.interface_name, address)));
    }
    found.sort_by_key(|(_, address)| address.is_ipv6());
    found
}

/// The address that packets to `other` would come from. Nothing is sent to find out.
pub fn address_towards(other: SocketAddr) -> io::Result<IpAddr> {
    let socket = std::net::UdpSocket::bind(any_address_like(other))?;
    socket.connect(other)?;
    Ok(socket.local_addr()?.ip())
}

pub fn any_address_like(other: SocketAddr) -> SocketAddr {
    if other.is_ipv4() { (Ipv4Addr::UNSPECIFIED, 0).into() } else { (Ipv6Addr::UNSPECIFIED, 0).into() }
}

/// On every address, IPv4 and IPv6.
pub fn bind_any() -> io::Result<UdpSocket> {
    bind((Ipv6Addr::UNSPECIFIED, 0).into()).or_else(|_| bind((Ipv4Addr::UNSPECIFIED, 0).into()))
}

/// A packet that is too large for its path is lost, so that QUIC finds the right size.
pub fn bind(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
        let _ = sockopt::set_ipv6_mtu_discover(&socket, Ipv6PathMtuDiscovery::DO);
    }
    let _ = sockopt::set_ip_mtu_discover(&socket, Ipv4PathMtuDiscovery::DO);
    socket.set_recv_buffer_size(SOCKET_BUFFER_BYTES)?;
    socket.set_send_buffer_size(SOCKET_BUFFER_BYTES)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    UdpSocket::from_std(socket.into())
}
