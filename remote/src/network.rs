//! A machine's own addresses, and the search for one at which the tracker answers.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    str::FromStr,
    time::Duration,
};

use anyhow::{Result, bail};
use ipnet::IpNet;
use nix::{ifaddrs::getifaddrs, net::if_::InterfaceFlags};
use serde::{Deserialize, Serialize};
use strew_transport::endpoint::{Endpoint, Service};
use tokio::{net::lookup_host, task::JoinSet, time};

/// A machine that runs containers may have hundreds.
const ADDRESSES_MAX: usize = 16;
/// The likeliest address has this long to itself, and all are then tried again at this pace.
const ATTEMPT_INTERVAL: Duration = Duration::from_millis(250);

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
pub fn address_towards(other: SocketAddr) -> std::io::Result<IpAddr> {
    let socket = UdpSocket::bind(any_address_like(other))?;
    socket.connect(other)?;
    Ok(socket.local_addr()?.ip())
}

pub fn any_address_like(other: SocketAddr) -> SocketAddr {
    if other.is_ipv4() { (Ipv4Addr::UNSPECIFIED, 0).into() } else { (Ipv6Addr::UNSPECIFIED, 0).into() }
}

/// Goes on until one answers. Only this send's tracker can finish the handshake.
pub async fn find_tracker(endpoint: &Endpoint, hosts: &[String], port: u16) -> SocketAddr {
    let mut attempts = JoinSet::new();
    let mut ticks = time::interval(ATTEMPT_INTERVAL);
    let mut tried = hosts.get(..1).unwrap_or_default();
    loop {
        tokio::select! {
            _ = ticks.tick() => {
                for host in std::mem::replace(&mut tried, hosts) {
                    attempts.spawn(attempt(endpoint.clone(), host.clone(), port));
                }
            }
            Some(answer) = attempts.join_next() => {
                if let Ok(Some(address)) = answer {
                    return address;
                }
            }
        }
    }
}

async fn attempt(endpoint: Endpoint, host: String, port: u16) -> Option<SocketAddr> {
    let mut handshakes = JoinSet::new();
    for address in lookup_host((host, port)).await.ok()? {
        if let Ok(connecting) = endpoint.dial(address, Service::Tracker) {
            handshakes.spawn(async move { connecting.await.ok().map(|_| address) });
        }
    }
    loop {
        if let Ok(Some(address)) = handshakes.join_next().await? {
            return Some(address);
        }
    }
}
