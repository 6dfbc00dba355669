//! Turns facts into findings, each with its remedy.

use std::{
    collections::{BTreeMap, BTreeSet},
    os::unix::fs::PermissionsExt,
};

use strew_mirror::messages::UpstreamCheck;
use strew_peer::local::NoDaemon;
use strew_protocol::{
    checkup::{Checkup, Survey, VERSION},
    control::Trouble,
    name::{self, Name},
    printable,
};
use strew_transport::{
    keys::Key,
    session::{Session, canonical},
};

use crate::cli::{commands::status::each_trouble, output, units};

const KEY_SECONDS_MIN: u64 = 30 * 86_400;
const BUFFER_BYTES_MIN: u64 = 2 << 20;
const CLOCK_SECONDS_MAX: f64 = 60.0;
/// A disk is short of room below one part in this many, and below that size.
const DISK_PARTS: u64 = 10;
const DISK_BYTES_AMPLE: u64 = 20 << 30;
const RENEW: &str = "make another with `strew key issue`, and rename it over the old file";
const SET_CLOCK: &str = "run NTP; a key does not work outside its dates, and logs do not line up";
const UPGRADE: &str = "install the same strew everywhere, the tracker first";

#[derive(Clone, Copy, PartialEq)]
pub enum Level {
    Ok,
    Skipped,
    Warning,
    Failed,
}

pub struct Finding {
    pub check: &'static str,
    pub level: Level,
    pub text: String,
    pub remedy: Option<&'static str>,
}

pub struct Machine {
    /// `None` for the one that runs the command.
    pub name: Option<Name>,
    pub clock_ahead: f64,
    pub checkup: Checkup,
}

impl Level {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Skipped => "skipped",
            Self::Warning => "warning",
            Self::Failed => "failed",
        }
    }
}

impl Finding {
    fn ok(check: &'static str, text: impl Into<String>) -> Self {
        Self { check, level: Level::Ok, text: text.into(), remedy: None }
    }

    pub fn failed(check: &'static str, text: impl Into<String>, remedy: &'static str) -> Self {
        Self { check, level: Level::Failed, text: text.into(), remedy: Some(remedy) }
    }

    fn warning(check: &'static str, text: impl Into<String>, remedy: &'static str) -> Self {
        Self { level: Level::Warning, ..Self::failed(check, text, remedy) }
    }
}

impl Machine {
    pub fn own(checkup: Checkup) -> Self {
        Self { name: None, clock_ahead: 0.0, checkup }
    }
}

pub fn key(key: &Key) -> Vec<Finding> {
    let mut found = vec![Finding::ok(
        "key",
        format!("it has the {} role, and expires on {}", key.role(), key.credential.expiry()),
    )];
    if key.path.iter().flat_map(|path| path.metadata()).any(|file| file.permissions().mode() & 0o004 != 0) {
        found.push(Finding::warning("key", "every user of this machine can read it", "chmod 600 the file"));
    }
    found
}

pub fn upstream(UpstreamCheck { name, url, problem }: &UpstreamCheck) -> Finding {
    match problem {
        None => Finding::ok("mirror", printable(format!("the tracker reaches {name} at {url}"))),
        Some(why) => Finding::failed(
            "mirror",
            printable(format!("the tracker cannot use {name} at {url}: {why}")),
            "check the tracker's --mirror flags, and its route or HTTPS_PROXY; until then, only what is cached is served",
        ),
    }
}

pub fn tracker(survey: &Survey, session: &Session, unix_seconds: f64) -> Vec<Finding> {
    let (address, trip) =
        (canonical(session.connection.remote_address()), session.connection.rtt().as_secs_f64() * 1e3);
    let mut found = vec![Finding::ok(
        "tracker",
        format!(
            "{address} answers in {trip:.1} ms, and has {}",
            units::count(survey.alive as usize, "live peer")
        ),
    )];
    if survey.version != VERSION {
        found.push(Finding::warning(
            "versions",
            format!("the tracker runs {}, and this is {VERSION}", printable(&survey.version)),
            UPGRADE,
        ));
    }
    found.extend(
        skew(survey.unix_seconds - unix_seconds)
            .map(|skew| Finding::warning("clock", format!("the tracker: {skew}"), SET_CLOCK)),
    );
    if !survey.dead.is_empty() {
        found.push(Finding::failed(
            "nodes",
            format!("{}: down", name::fold(&survey.dead)),
            "start `strew peer` there, and run `strew doctor` there if it does not join",
        ));
    }
    if survey.alive == 0 {
        found.push(Finding::warning("nodes", "no peer is alive", "start `strew peer` on each node"));
    } else if survey.asked.is_empty() {
        found.push(Finding {
            level: Level::Skipped,
            ..Finding::failed(
                "nodes",
                "only this machine is examined",
                "give an admin key to examine every node",
            )
        });
    }
    found
}

pub fn silent(survey: &Survey, machines: &[Machine]) -> Option<Finding> {
    let answered = BTreeSet::from_iter(machines.iter().flat_map(|machine| &machine.name));
    let names = name::fold(survey.asked.iter().filter(|name| !answered.contains(name)));
    (!names.is_empty()).then(|| {
        Finding::failed(
            "nodes",
            format!("{names}: no answer"),
            "read the peer's log there; it may be frozen, or its disk may hang",
        )
    })
}

/// Nodes with the same trouble share a finding.
pub fn troubles(by_node: &[(Name, Vec<Trouble>)]) -> Vec<Finding> {
    let texts = |is_over: bool| {
        let troubles = each_trouble(by_node).filter(|(_, trouble)| trouble.is_over == is_over);
        let groups = output::groups(troubles.map(|(name, trouble)| (name, printable(&trouble.text))));
        Vec::from_iter(groups.map(|(names, text)| format!("{names}: {text}")))
    };
    let problem =
        |text| Finding::failed("health", text, "mend that on the node; the peer's log may say more");
    let note =
        |text| Finding::warning("health", text, "the node has dealt with it; check its disk if it recurs");
    texts(false).into_iter().map(problem).chain(texts(true).into_iter().map(note)).collect()
}

pub fn daemon(found: Result<(), NoDaemon>) -> Finding {
    match found {
        Ok(()) => Finding::ok("daemon", "programs here share this node's daemon"),
        Err(NoDaemon::Forbidden(path)) => Finding::warning(
            "daemon",
            format!("permission to use the daemon at {} is denied", path.display()),
            "join the daemon's group, or each program fetches for itself",
        ),
        Err(NoDaemon::Absent(why)) => Finding { level: Level::Skipped, ..Finding::ok("daemon", why) },
    }
}

fn skew(seconds: f64) -> Option<String> {
    let way = if seconds > 0.0 { "ahead of" } else { "behind" };
    (seconds.abs() > CLOCK_SECONDS_MAX)
        .then(|| format!("the clock is {} minutes {way} this machine's", (seconds.abs() / 60.0).round()))
}

fn list<'a>(names: impl IntoIterator<Item = &'a Option<Name>>) -> String {
    let names = Vec::from_iter(names);
    let (own, nodes) =
        (names.contains(&&None).then(|| "this machine".into()), name::fold(names.into_iter().flatten()));
    Vec::from_iter(own.into_iter().chain([nodes]).filter(|part| !part.is_empty())).join(" and ")
}

pub fn machines(machines: &[Machine]) -> Vec<Finding> {
    let mut found = paths(machines);
    let mut check = |check, well: Option<String>, remedy, problem: &dyn Fn(&Machine) -> Option<String>| {
        let mut problems = BTreeMap::<_, Vec<_>>::new();
        machines.iter().for_each(|machine| {
            problem(machine)
                .into_iter()
                .for_each(|text| problems.entry(text).or_default().push(&machine.name))
        });
        found.extend(well.filter(|_| problems.is_empty()).map(|text| Finding::ok(check, text)));
        found.extend(
            problems
                .into_iter()
                .map(|(text, names)| Finding::warning(check, format!("{}: {text}", list(names)), remedy)),
        );
    };
    let least = |figure: &dyn Fn(&Checkup) -> Option<u64>| {
        machines.iter().filter_map(|machine| figure(&machine.checkup)).min()
    };
    let sizes = |checkup: &Checkup| Vec::from_iter(checkup.paths.iter().filter_map(|&(_, sizes)| sizes));
    let for_nodes = |text: String| (machines.len() > 1).then_some(text);

    let well = least(&|checkup| sizes(checkup).iter().map(|sizes| sizes.arriving.into()).min());
    check(
        "mtu",
        well.map(|bytes| format!("packets of {bytes} bytes arrive")),
        "give the interfaces the MTU that the switches and tunnels really carry",
        &|machine| {
            let short = sizes(&machine.checkup).into_iter().find(|sizes| sizes.arriving < sizes.expected)?;
            Some(format!("the route promises packets of {} bytes, and some path drops them", short.expected))
        },
    );
    let well = least(&|checkup| Some(checkup.buffer_bytes))
        .map(|bytes| format!("UDP sockets get {} or more", units::size(bytes)));
    check(
        "buffers",
        well,
        "sysctl -w net.core.rmem_max=8388608 net.core.wmem_max=8388608, and restart the daemon",
        &|machine| {
            let bytes = machine.checkup.buffer_bytes;
            (bytes < BUFFER_BYTES_MIN)
                .then(|| format!("UDP sockets get only {}, which can slow a fast link", units::size(bytes)))
        },
    );
    check(
        "clock",
        for_nodes("the nodes are within a minute of this machine".into()),
        SET_CLOCK,
        &|machine| skew(machine.clock_ahead),
    );
    check("versions", for_nodes(format!("the nodes run {VERSION}")), UPGRADE, &|machine| {
        (machine.checkup.version != VERSION)
            .then(|| format!("strew {}, and this is {VERSION}", printable(&machine.checkup.version)))
    });
    check("key", None, RENEW, &|machine| {
        let left = machine.checkup.key_seconds_left;
        (left < KEY_SECONDS_MIN).then(|| {
            format!("the key expires within {}", units::count(left.div_ceil(86_400) as usize, "day"))
        })
    });
    let well = least(&|checkup| Some(checkup.disk_bytes?.0))
        .map(|bytes| format!("each node has {} free, or more", units::size(bytes)));
    check("disk", well, "make room there, with `strew rm` or a lower --keep", &|machine| {
        let (free, all) = machine.checkup.disk_bytes?;
        (free < (all / DISK_PARTS).min(DISK_BYTES_AMPLE))
            .then(|| format!("only {} of {} is free", units::size(free), units::size(all)))
    });
    found
}

/// A node that nobody reaches is at fault itself. Otherwise the path is.
fn paths(machines: &[Machine]) -> Vec<Finding> {
    let tried = || {
        machines.iter().flat_map(|machine| {
            machine.checkup.paths.iter().map(|(to, sizes)| (&machine.name, to, sizes.is_some()))
        })
    };
    let reached = BTreeSet::from_iter(tried().filter(|&(.., works)| works).map(|(_, to, _)| to));
    let (odd, closed): (Vec<_>, Vec<_>) =
        tried().filter(|&(.., works)| !works).partition(|(_, to, _)| reached.contains(to));
    let mut found = Vec::new();
    if !closed.is_empty() {
        let text = format!(
            "{}: not reached by any machine that tried",
            name::fold(closed.iter().map(|&(_, to, _)| to))
        );
        found.push(Finding::failed(
            "udp",
            text,
            "open the peer's UDP port (7441) there, from any port; behind NAT, give it --advertise",
        ));
    }
    if !odd.is_empty() {
        let text = format!(
            "some paths from {} to {} are closed",
            list(odd.iter().map(|&(from, ..)| from)),
            name::fold(odd.iter().map(|&(_, to, _)| to))
        );
        found.push(Finding::failed(
            "udp",
            text,
            "let UDP through between all nodes and from each sender, from any port to the peer's",
        ));
    }
    if found.is_empty() && !reached.is_empty() {
        found.push(Finding::ok(
            "udp",
            format!("{} tried, and all work", units::count(tried().count(), "path")),
        ));
    }
    found
}
