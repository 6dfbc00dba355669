//! The list after `--ssh`.

use std::{collections::BTreeMap, net::Ipv6Addr};

use anyhow::{Context, Result, bail, ensure};
use strew_protocol::{
    name::{self, Expander, Name},
    small_file,
};

/// Each takes a process and three descriptors.
const HOSTS_MAX: usize = 4096;
/// A batch system may list each host once for each of its cores.
const FILE_MEBIBYTES_MAX: u64 = 16;
/// With these, MPI's host files say how many processes a host may run.
const COUNT_KEYS: [&str; 6] = ["slots", "max_slots", "max-slots", "slots-max", "count", "cpu"];
/// MPICH writes that number where others write a port.
const LIKELY_COUNT_MAX: u16 = 256;
const SSH_PORT: u16 = 22;

#[derive(Clone, Default)]
pub struct Hosts {
    /// A name has the port in it, if one is given, since one address may lead to many hosts.
    pub logins: BTreeMap<Name, Login>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Login {
    pub host: String,
    pub user: Option<String>,
    pub port: Option<u16>,
}

pub fn parse(text: &str) -> Result<Hosts> {
    let text = match text.strip_prefix('@') {
        Some(path) => small_file::read_text(path.as_ref(), FILE_MEBIBYTES_MAX)?,
        None => text.into(),
    };
    let mut hosts = Hosts::default();
    let mut expander = Expander::new(HOSTS_MAX);
    for line in text.lines() {
        if let ["#include", file] = Vec::from_iter(line.split_whitespace())[..] {
            hosts.warnings.push(format!("#include is not followed, so the hosts in {file:?} get nothing"));
        }
        for item in name::split_list(line.split('#').next().unwrap_or_default()) {
            let pattern = parse_item(item)?;
            for host in expand(&pattern.host, &mut expander)? {
                hosts.add(Login { host, ..pattern.clone() }, item)?;
            }
        }
    }
    ensure!(!hosts.logins.is_empty(), "the list of hosts is empty");
    let is_count =
        |login: &&Login| login.port.is_some_and(|port| port <= LIKELY_COUNT_MAX && port != SSH_PORT);
    if let Some(Login { host, port: Some(port), .. }) = hosts.logins.values().find(is_count) {
        let advice = format!("if that is a number of processes, write `{host} slots={port}`");
        hosts.warnings.push(format!("{host}:{port} is taken to mean port {port}; {advice}"));
    }
    Ok(hosts)
}

impl Hosts {
    fn add(&mut self, login: Login, item: &str) -> Result<()> {
        // A ProxyCommand in the user's configuration would hand these to a shell.
        let is_plain = |text: &str, marks: &str| {
            !text.is_empty()
                && !text.starts_with('-')
                && text.chars().all(|c| c.is_alphanumeric() || marks.contains(c))
        };
        let Login { host, user, port } = &login;
        let is_ipv6 = is_ipv6(host);
        ensure!(
            is_plain(host, if is_ipv6 { "-_.:%" } else { "-_." })
                && user.as_ref().is_none_or(|user| is_plain(user, "-_.:@+\\") && !user.ends_with('\\')),
            "{item:.100} is not [USER@]HOST[:PORT]"
        );
        let name: Name = match port {
            None => host.parse()?,
            Some(port) => format!("{host}{}{port}", if is_ipv6 { '.' } else { ':' }).parse()?,
        };
        if self.logins.insert(name.clone(), login.clone()).is_some_and(|before| before != login) {
            bail!("{name} is listed with two users");
        }
        ensure!(
            self.logins.len() <= HOSTS_MAX,
            "there are more than {HOSTS_MAX} hosts; run a cluster for that many"
        );
        Ok(())
    }
}

/// Reads `[ssh://][USER@]HOST[:PORT] [KEY=VALUE…]`. The host may still hold ranges.
fn parse_item(item: &str) -> Result<Login> {
    let mut address = item.strip_prefix("ssh://").unwrap_or(item);
    let mut settings = Vec::new();
    while let Some((before, last)) = address.rsplit_once(char::is_whitespace)
        && let Some(setting) = last.split_once('=')
    {
        settings.push(setting);
        address = before.trim_end();
    }
    let (user, address) = address.rsplit_once('@').map_or((None, address), |(user, rest)| (Some(user), rest));
    let (host, port) = match address.rsplit_once(':') {
        Some((host, port)) if !is_ipv6(address) && !port.contains(']') => (host, Some(port)),
        _ => (address, None),
    };
    let parse_port = |text: &str| {
        let port = text.parse().ok().filter(|&port| port != 0);
        port.with_context(|| format!("{item:.100} has {text:.20} where a port belongs"))
    };
    let mut login =
        Login { host: host.into(), user: user.map(String::from), port: port.map(parse_port).transpose()? };
    for (key, value) in settings {
        match key {
            "port" if login.port.is_none() => login.port = Some(parse_port(value)?),
            "user" | "username" if login.user.is_none() => login.user = Some(value.into()),
            _ if COUNT_KEYS.contains(&key) && value.parse::<u32>().is_ok() => {}
            _ => bail!("{key:.40}= in {item:.100} is not understood; write [USER@]HOST[:PORT]"),
        }
    }
    Ok(login)
}

fn expand(pattern: &str, expander: &mut Expander) -> Result<Vec<String>> {
    let bracketed = pattern.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    if let Some(address) = bracketed.filter(|address| is_ipv6(address)) {
        return Ok(vec![address.into()]);
    }
    let before_ranges = pattern.split('[').next().unwrap_or_default();
    ensure!(
        !before_ranges.contains(char::is_whitespace),
        "{pattern:.100} is not one host; put commas or line ends between hosts, and write a user as USER@HOST"
    );
    Ok(Vec::from_iter(expander.expand(pattern)?.iter().map(Name::to_string)))
}

/// An interface may follow, as in `fe80::1%eth0`.
fn is_ipv6(text: &str) -> bool {
    text.split('%').next().is_some_and(|address| address.parse::<Ipv6Addr>().is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each host as `NAME=USER HOST PORT`.
    fn read(text: &str) -> String {
        let show = |(name, Login { host, user, port }): (Name, Login)| {
            format!("{name}={} {host} {}", user.unwrap_or("-".into()), port.unwrap_or(0))
        };
        Vec::from_iter(parse(text).unwrap().logins.into_iter().map(show)).join(", ")
    }

    #[test]
    fn other_tools_lists_are_read() {
        for (text, hosts) in [
            ("a slots=8\nb\tslots=4 max_slots=8 # new\na", "a=- a 0, b=- b 0"),
            ("a port=2200 username=pat", "a:2200=pat a 2200"),
            ("pat@corp.test@a,CORP\\sam@b", "a=pat@corp.test a 0, b=CORP\\sam b 0"),
            ("gate:2201,ssh://pat@gate:2202", "gate:2201=- gate 2201, gate:2202=pat gate 2202"),
            ("[::1],::2,pat@[::3]:2222", "::1=- ::1 0, ::2=- ::2 0, ::3.2222=pat ::3 2222"),
            ("fe80::1%ib0", "fe80::1%ib0=- fe80::1%ib0 0"),
            ("n[1-3/2]:2222 slots=2", "n1:2222=- n1 2222, n3:2222=- n3 2222"),
            ("n[1:5:4],m[1, 2]", "m1=- m1 0, m2=- m2 0, n1=- n1 0, n5=- n5 0"),
        ] {
            assert_eq!(read(text), hosts, "{text}");
        }
    }

    #[test]
    fn what_is_not_understood_is_refused_or_warned_of() {
        for (text, cause) in [
            ("a pat", "is not one host"),
            ("a 4 all.q@a UNDEFINED", "is not one host"),
            ("a ansible_host=b", "ansible_host= in"),
            ("a slots=8,b slots=x", "slots= in"),
            ("a:0", "where a port belongs"),
            ("a:/scratch", "where a port belongs"),
            ("[workers]", "where a number or a range"),
            ("n{1..4}", "is not [USER@]HOST"),
            ("n[1-4],-n3", "is not [USER@]HOST"),
            ("a user=-oX", "is not [USER@]HOST"),
        ] {
            let error = parse(text).err().unwrap().to_string();
            assert!(error.contains(cause), "{text}: {error}");
        }
        let warnings = |text| parse(text).unwrap().warnings.join("\n");
        assert!(warnings("a\n#include more").contains("\"more\" get nothing"));
        assert!(warnings("a:8").contains("a slots=8"));
        assert_eq!(warnings("a:22,b:2222\n#include the new ones later"), "");
    }
}
