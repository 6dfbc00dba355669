//! An application: what is asked for, and the states that it and its processes go through.

use std::{fmt, net::IpAddr};

use serde::{Deserialize, Serialize};
use strew_protocol::{
    Invalid, Seconds, dest::Dest, frame, hash::Id, invalid, name::Name, selector::Selector, spec::BroadcastId,
};

pub const EXECUTORS_MAX: u32 = 20_000;
const REQUEST_BYTES_MAX: usize = 4 << 20;
const NAME_BYTES_MAX: usize = 1024;
const NEEDS_MAX: usize = 64;

/// The time keeps ids apart when a master starts afresh.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct AppId {
    pub number: u64,
    pub unix_seconds: u32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Request {
    /// Random, so that a request that is sent again makes no second application.
    pub token: u64,
    pub name: String,
    pub bundle: Option<Bundle>,
    pub executor: Program,
    pub executors: u32,
    pub driver: Option<Program>,
    pub env: Vec<(String, String)>,
    pub selector: Selector,
    pub pack: bool,
    pub gang: bool,
    pub retries: u32,
    pub supervise: bool,
    /// Version 1 has no place for them, so they travel and are stored beside the request.
    #[serde(skip)]
    pub options: Options,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Options {
    pub needs: Vec<Need>,
    /// Its results will be asked for.
    pub collects: bool,
    /// The gang gets torchrun's variables.
    pub torchrun: bool,
}

/// A dest that each of an application's workers must hold.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Need {
    pub dest: Dest,
    /// The master fills it in at the submit, so that all processes get the same version.
    pub content: Option<BroadcastId>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Bundle {
    pub id: Id,
    /// If it is a lone file, its name and mode in the working copy. The id covers neither.
    pub file: Option<(String, u32)>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Program {
    pub command: Vec<String>,
    pub needs: Resources,
}

/// A program with 0 memory books none, and has no limit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Resources {
    pub cores: u32,
    pub memory: u64,
    pub gpus: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Part {
    Driver,
    Rank(u32),
}

/// One attempt at one part. Attempts count from 1.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RunId {
    pub app: AppId,
    pub part: Part,
    pub attempt: u32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub id: RunId,
    pub worker: Name,
    pub address: IpAddr,
    pub gpus: Vec<String>,
    pub state: RunState,
    pub started: Seconds,
    pub ended: Option<Seconds>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum RunState {
    Launching,
    Running,
    Exited,
    Failed(String),
    /// The system would not start it, so another attempt would not help.
    Error(String),
    Killed,
    Lost,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum AppState {
    Waiting,
    Running,
    Finished,
    Failed,
    Killed,
}

impl Request {
    pub fn check(&self) -> Result<(), Invalid> {
        if !(1..=EXECUTORS_MAX).contains(&self.executors) {
            invalid!("an application has 1 to {EXECUTORS_MAX} executors");
        }
        if self.name.len() > NAME_BYTES_MAX {
            invalid!("an application's name has at most {NAME_BYTES_MAX} bytes");
        }
        if self.programs().any(|program| program.command.is_empty() || program.needs.cores == 0) {
            invalid!("each program needs a command, and at least one core");
        }
        if self.env.iter().any(|(name, _)| name.is_empty() || name.contains('=')) {
            invalid!("a variable needs a name; write --env NAME=VALUE");
        }
        self.options.check()?;
        let file_name = self.bundle.as_ref().and_then(|bundle| Some(bundle.file.as_ref()?.0.as_str()));
        if file_name.is_some_and(|name| matches!(name, "" | "." | "..") || name.contains('/')) {
            invalid!("the bundle's file needs a plain name");
        }
        if frame::encode(self).len() > REQUEST_BYTES_MAX {
            invalid!(
                "commands and variables have at most {REQUEST_BYTES_MAX} bytes; put the rest in --files"
            );
        }
        Ok(())
    }

    pub fn programs(&self) -> impl Iterator<Item = &Program> {
        self.driver.iter().chain([&self.executor])
    }

    pub fn program(&self, part: Part) -> &Program {
        self.driver.as_ref().filter(|_| part == Part::Driver).unwrap_or(&self.executor)
    }
}

impl Options {
    fn check(&self) -> Result<(), Invalid> {
        if self.needs.len() > NEEDS_MAX {
            invalid!("an application needs at most {NEEDS_MAX} dests");
        }
        for (index, need) in self.needs.iter().enumerate() {
            if let Some(other) = self.needs[..index].iter().find(|other| other.variable() == need.variable())
            {
                invalid!(
                    "--needs {} and --needs {} would both be ${}",
                    other.dest,
                    need.dest,
                    need.variable()
                );
            }
        }
        Ok(())
    }

    /// Whether a worker has to know of them. The rest is the master's business alone.
    pub fn concern_workers(&self) -> bool {
        self.collects || !self.needs.is_empty()
    }
}

impl Need {
    /// The name of the variable that has its path.
    pub fn variable(&self) -> String {
        let letter = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_uppercase() } else { '_' };
        format!("STREW_NEEDS_{}", String::from_iter(self.dest.as_str().chars().map(letter)))
    }
}

impl Resources {
    /// What is left after `needs`, if they fit.
    pub fn less(self, needs: Self) -> Option<Self> {
        Some(Self {
            cores: self.cores.checked_sub(needs.cores)?,
            memory: self.memory.checked_sub(needs.memory)?,
            gpus: self.gpus.checked_sub(needs.gpus)?,
        })
    }

    pub fn plus(self, other: Self) -> Self {
        Self {
            cores: self.cores.saturating_add(other.cores),
            memory: self.memory.saturating_add(other.memory),
            gpus: self.gpus.saturating_add(other.gpus),
        }
    }
}

impl RunId {
    /// Its folder, beside the application's working copy.
    pub fn folder(&self) -> String {
        format!("{}.{}", self.part.to_string().replace(' ', "-"), self.attempt)
    }
}

impl RunState {
    pub fn is_active(&self) -> bool {
        matches!(self, Self::Launching | Self::Running)
    }

    pub fn name(&self, part: Part) -> &'static str {
        match (self, part) {
            (Self::Launching, Part::Driver) => "SUBMITTED",
            (Self::Launching, _) => "LAUNCHING",
            (Self::Running, _) => "RUNNING",
            (Self::Exited, Part::Driver) => "FINISHED",
            (Self::Exited, _) => "EXITED",
            (Self::Error(_), Part::Driver) => "ERROR",
            (Self::Failed(_) | Self::Error(_), _) | (Self::Lost, Part::Driver) => "FAILED",
            (Self::Killed, _) => "KILLED",
            (Self::Lost, _) => "LOST",
        }
    }

    pub fn cause(&self) -> Option<&str> {
        match self {
            Self::Failed(why) | Self::Error(why) => Some(why),
            Self::Lost => Some("its worker was lost"),
            _ => None,
        }
    }
}

impl AppState {
    pub const ALL: [Self; 5] = [Self::Waiting, Self::Running, Self::Finished, Self::Failed, Self::Killed];

    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Waiting | Self::Running)
    }

    pub fn name(self) -> &'static str {
        ["WAITING", "RUNNING", "FINISHED", "FAILED", "KILLED"][self as usize]
    }
}

impl fmt::Display for AppId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let at = time::OffsetDateTime::UNIX_EPOCH + time::Duration::seconds(self.unix_seconds.into());
        let (day, (hour, minute, second)) = (at.date().to_string().replace('-', ""), at.to_hms());
        write!(f, "app-{day}{hour:02}{minute:02}{second:02}-{:04}", self.number)
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Driver => f.write_str("driver"),
            Self::Rank(rank) => write!(f, "rank {rank}"),
        }
    }
}

impl fmt::Display for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = |count| if count == 1 { "" } else { "s" };
        write!(f, "{} core{}", self.cores, plural(self.cores))?;
        if self.memory > 0 {
            write!(f, ", {} of memory", strew_protocol::units::size(self.memory))?;
        }
        if self.gpus > 0 {
            write!(f, ", {} GPU{}", self.gpus, plural(self.gpus))?;
        }
        Ok(())
    }
}
