//! One ssh for each host. Its arguments are the host and `sh`, and all else goes through its standard input.

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
    process::Stdio,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Result, bail};
use strew_protocol::{lock, name::Name, signing};
use tokio::{
    process::Command,
    sync::Semaphore,
    time::{self, timeout},
};

use super::{
    Line, Process, Readers, Role,
    line::write_orders,
    own_binary,
    process::LOGIN_TIMEOUT,
    script::{self, Greeting},
};
use crate::{
    hosts::Login,
    messages::{FromGuest, MARK},
};

/// Those in `--ssh-command` come first, and so win. As scp does, most turn off what a user's configuration may have for
/// interactive logins. An old ssh does not know them all.
const OPTIONS: [&str; 15] = [
    "IgnoreUnknown=*",
    "BatchMode=yes",
    "ClearAllForwardings=yes",
    "ControlMaster=no",
    "ForkAfterAuthentication=no",
    "ForwardAgent=no",
    "ForwardX11=no",
    "LogLevel=ERROR",
    "PermitLocalCommand=no",
    "RemoteCommand=none",
    "ServerAliveCountMax=3",
    "ServerAliveInterval=5",
    "SessionType=default",
    "StdinNull=no",
    "Tunnel=no",
];
/// Unless the user's configuration has its own.
const CONNECT_TIMEOUT: &str = "ConnectTimeout=10";
const LOGINS_AT_ONCE: usize = 64;
/// sshd starts to drop logins when 10 are pending, and other users need some.
const LOGINS_AT_ONE_SERVER: usize = 8;
/// A login that takes longer has passed the jump host, and waits for a host that may be dead.
const PENDING_TIME_MAX: Duration = Duration::from_secs(5);
const ATTEMPTS_MAX: u32 = 8;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const PAUSE_MAX: Duration = Duration::from_secs(3);
const SETTINGS_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Ssh {
    command: Vec<String>,
    logins: BTreeMap<Name, Login>,
    turns: Semaphore,
    /// By the server that a login meets first.
    server_turns: Mutex<HashMap<String, Arc<Semaphore>>>,
    pub(super) readers: Readers,
}

/// What the user's configuration says about one host.
#[derive(Default)]
struct Settings {
    /// The jump host, or else the host itself.
    first_server: Option<String>,
    has_connect_timeout: bool,
}

impl Ssh {
    /// `command` is a program with any options.
    pub fn new(command: Vec<String>, logins: BTreeMap<Name, Login>) -> Self {
        assert!(!command.is_empty());
        let turns = Semaphore::new(LOGINS_AT_ONCE);
        Self { command, logins, turns, server_turns: Mutex::default(), readers: Readers::default() }
    }

    pub(super) fn names(&self) -> Vec<Name> {
        self.logins.keys().cloned().collect()
    }

    pub(super) async fn start_guest(&self, name: &Name) -> Result<Line> {
        let Process { mut child, input, mut output, mut errors } =
            self.start(name, Role { is_slurm: false, is_relay: false }, &own_binary()).await?;
        let (line, answers) = Line::new(name.clone(), write_orders(input));
        self.readers.spawn(async move {
            let mut has_left = false;
            while let Some(line) = output.line().await {
                if let Some((_, text)) = String::from_utf8_lossy(&line).split_once(MARK) {
                    let unknown = |_| FromGuest::Failed("its strew says something unknown".into());
                    let answer = serde_json::from_str(text).unwrap_or_else(unknown);
                    has_left |= answer == FromGuest::Left;
                    answers.add(answer);
                }
            }
            if !has_left {
                answers.add(FromGuest::Failed(errors.last_words().await));
            }
            drop(answers);
            let _ = child.wait().await;
        });
        Ok(line)
    }

    pub(super) async fn start(&self, name: &Name, role: Role, known: &Path) -> Result<Process> {
        let _turn = self.turns.acquire().await?;
        let login = &self.logins[name];
        let mut settings = self.settings(login).await.unwrap_or_default();
        let script = script::text(role, known, true);
        let mut attempts = 1;
        loop {
            match self.log_in(login, &settings, &script).await {
                Ok((process, greeting)) => return process.until_ready(greeting).await,
                Err(error) if attempts < ATTEMPTS_MAX && is_crowded(&error.to_string()) => {}
                Err(error) => return Err(error),
            }
            // Hosts whose way is unknown may well share it.
            settings.first_server.get_or_insert_default();
            let share = 0.5 + f64::from(signing::random::<1>()[0]) / 512.0;
            time::sleep((FIRST_PAUSE * 2_u32.pow(attempts)).min(PAUSE_MAX).mul_f64(share)).await;
            attempts += 1;
        }
    }

    async fn log_in(&self, login: &Login, settings: &Settings, script: &str) -> Result<(Process, Greeting)> {
        let turns = settings.first_server.clone().map(|server| {
            let new = || Arc::new(Semaphore::new(LOGINS_AT_ONE_SERVER));
            lock(&self.server_turns).entry(server).or_insert_with(new).clone()
        });
        let turn = match &turns {
            Some(turns) => Some(turns.acquire().await?),
            None => None,
        };
        let mut command = self.command(login);
        let connect_timeout = (!settings.has_connect_timeout).then_some(CONNECT_TIMEOUT);
        command.args(OPTIONS.into_iter().chain(connect_timeout).flat_map(|option| ["-o", option]));
        command.args(["-T", &login.host, "sh"]);
        let mut process = Process::spawn(command)?;
        process.write(script.as_bytes()).await;
        let mut greeted = timeout(PENDING_TIME_MAX, process.greeting()).await;
        drop(turn);
        if greeted.is_err() {
            greeted = timeout(LOGIN_TIMEOUT, process.greeting()).await;
        }
        match greeted {
            Ok(greeting) => Ok((process, greeting?)),
            Err(_) => {
                bail!("the login does not finish; check that `ssh {} sh` works without a prompt", login.host)
            }
        }
    }

    /// Another program may be a wrapper, whose own arguments must come first.
    fn is_openssh(&self) -> bool {
        Path::new(&self.command[0]).ends_with("ssh")
    }

    /// What is said of one host must win over what is said of all. A new ssh takes the first value, and an old one the last.
    fn command(&self, Login { user, port, .. }: &Login) -> Command {
        let user = user.iter().flat_map(|user| ["-l".into(), user.clone()]);
        let own = Vec::from_iter(user.chain(port.iter().flat_map(|port| ["-p".into(), port.to_string()])));
        let mut command = Command::new(&self.command[0]);
        if self.is_openssh() {
            command.args(&own);
        }
        command.args(&self.command[1..]).args(&own);
        command
    }

    async fn settings(&self, login: &Login) -> Option<Settings> {
        if !self.is_openssh() {
            return None;
        }
        let mut command = self.command(login);
        command.args(["-G", &login.host]).stdin(Stdio::null()).kill_on_drop(true);
        let output = timeout(SETTINGS_TIMEOUT, command.output()).await.ok()?.ok()?;
        Some(Settings::parse(&String::from_utf8_lossy(&output.stdout)))
    }
}

impl Settings {
    /// Reads what `ssh -G` prints.
    fn parse(text: &str) -> Self {
        let get = |key: &str| {
            let value = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' '));
            value.filter(|value| *value != "none")
        };
        let first_server = match (get("proxyjump"), get("proxycommand")) {
            (Some(jumps), _) => jumps.split(',').next().map(String::from),
            // A cloud's own proxy takes any number at once.
            (None, Some(proxy)) => proxy.contains("ssh ").then(|| proxy.into()),
            (None, None) => get("hostname").zip(get("port")).map(|(host, port)| format!("{host}:{port}")),
        };
        Self { first_server, has_connect_timeout: get("connecttimeout").is_some() }
    }
}

/// Whether a server has dropped the login before it began. A refused key must not be tried again, or the account may be
/// locked.
fn is_crowded(error: &str) -> bool {
    let dropped = ["exchange_identification", "Connection closed by", "Connection reset by"];
    let lasting = [
        "Permission denied",
        "authentication failures",
        "Host key verification",
        "Could not resolve",
        "connect to host",
        "forwarding failed",
    ];
    dropped.iter().any(|words| error.contains(words)) && !lasting.iter().any(|words| error.contains(words))
}
