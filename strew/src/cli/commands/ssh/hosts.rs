//! The list after `--ssh`.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use strew_protocol::{
    name::{self, Expander, Name},
    small_file,
};

/// Each takes a process and three descriptors.
const HOSTS_MAX: usize = 4096;
/// A batch system may list each host once for each of its cores.
const FILE_MEBIBYTES_MAX: u64 = 16;

/// Each with its user, if one is given.
#[derive(Clone)]
pub struct Hosts(pub BTreeMap<Name, Option<Name>>);

pub fn parse(text: &str) -> Result<Hosts> {
    let text = match text.strip_prefix('@') {
        Some(path) => small_file::read_text(path.as_ref(), FILE_MEBIBYTES_MAX)?,
        None => text.into(),
    };
    let mut hosts = BTreeMap::new();
    let mut expander = Expander::new(HOSTS_MAX);
    for line in text.lines().map(|line| line.split('#').next().unwrap_or_default()) {
        for item in name::split_list(line) {
            let (user, pattern) =
                item.split_once('@').map_or((None, item), |(user, pattern)| (Some(user), pattern));
            let user = user.map(str::parse::<Name>).transpose()?;
            for host in expander.expand(pattern)? {
                // A ProxyCommand in the user's configuration would hand these to a shell.
                let is_plain = |name: &Name| {
                    !name.as_str().starts_with('-')
                        && name.as_str().chars().all(|c| c.is_alphanumeric() || "-_.:".contains(c))
                };
                ensure!(user.iter().chain([&host]).all(is_plain), "{item:?} is not [USER@]HOST");
                if hosts.insert(host.clone(), user.clone()).is_some_and(|before| before != user) {
                    bail!("{host} is listed with two users");
                }
                ensure!(
                    hosts.len() <= HOSTS_MAX,
                    "there are more than {HOSTS_MAX} hosts; run a cluster for that many"
                );
            }
        }
    }
    ensure!(!hosts.is_empty(), "the list of hosts is empty");
    Ok(Hosts(hosts))
}
