//! What the master says and hears, inside the tracker's `Plugin` messages.
//!
//! postcard encodes by position: only append variants.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use strew_protocol::{Seconds, name::Name, selector::Selector};

use crate::app::{AppId, AppState, Bundle, Options, Program, Request, Resources, Run, RunId, RunState};

/// What an empty message from a tracker means.
pub const NO_MASTER: &str = "the tracker is no master; run `strew master` in its place";
pub const GPUS_MAX: usize = 256;
/// The most that one worker puts in one answer.
pub const LOG_BYTES_MAX: u32 = 1 << 20;
pub const RESULT_BYTES_MAX: u32 = 4 << 20;
/// The runs that one question for results names.
pub const RESULT_RUNS_MAX: usize = 256;
/// As [`Chunk::kept`], it says that the run has no folder on its worker. Version 0.1 reads it as an empty log.
pub const NO_LOG: (u64, u64) = (1, 0);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum ToMaster {
    Worker(FromWorker),
    /// Each gets one [`Answer`].
    Command(Ask),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum FromWorker {
    /// `runs` are all that it has not been told to forget.
    RegisterWorker {
        offer: Offer,
        runs: Vec<RunReport>,
    },
    Heartbeat,
    StateChanged(RunReport),
    /// With the ends of its runs.
    Unregister(Vec<RunReport>),
    Logs {
        query: u64,
        chunks: Vec<Chunk>,
    },
    /// Asks which of these folders may go.
    WorkDirCleanup(Vec<String>),
    Results {
        query: u64,
        pieces: Vec<Piece>,
    },
    /// The rank has what it needs, and waits for `Begin`. It is said again after each registration.
    Prepared(RunId),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    /// Random for each process.
    pub instance: u64,
    pub cores: u32,
    pub memory: u64,
    pub gpus: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RunReport {
    pub id: RunId,
    pub state: RunState,
    /// Where a gang meets, as chosen for its rank 0.
    pub port: Option<u16>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum ToWorker {
    RegisteredWorker {
        heartbeat_interval: Seconds,
    },
    RegisterWorkerFailed(String),
    /// The master has given the worker up: register again.
    RequestWorkerState,
    Launch(Box<Launch>),
    Kill(RunId),
    /// The run's end is on the master's disk.
    Forget(RunId),
    ReadLogs {
        query: u64,
        cursors: Vec<Cursor>,
        bytes_max: u32,
    },
    /// Of the folders asked about, those whose applications have ended.
    Clean(Vec<String>),
    Unregistered,
    /// The variants from here on are only for workers with `Feature::Results`.
    LaunchWith(Box<Launch>, Options),
    ReadResults {
        query: u64,
        offsets: Vec<(RunId, u64)>,
        bytes_max: u32,
    },
    /// Every rank of the gang is prepared.
    Begin(RunId),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    pub id: RunId,
    pub name: String,
    pub bundle: Option<Bundle>,
    pub program: Program,
    pub env: Vec<(String, String)>,
    pub gpus: Vec<String>,
    pub world_size: u32,
    pub driver_host: Option<IpAddr>,
    pub gang: Option<Gang>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Gang {
    pub local_rank: u32,
    pub local_world_size: u32,
    pub host: IpAddr,
    /// Without one, the worker chooses it.
    pub port: Option<u16>,
}

/// An application is named by its id, or by the number at the end of that.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Ask {
    /// Checks a request. `SendTo` names the workers that should get its bundle first.
    Prepare(Box<Request>),
    Submit(Box<Request>),
    /// Each comes with its active runs alone.
    Apps,
    /// `Unchanged` answers if the revision is still the `known` one.
    App {
        app: String,
        known: Option<u64>,
    },
    Kill(String),
    Workers,
    Drain {
        selector: Selector,
        drains: bool,
    },
    /// The answer leaves out what is on workers that are out of reach.
    Logs(Vec<Cursor>),
    /// As `Prepare` and `Submit`, with the options of the request. These need `Feature::Results`, as does the next.
    PrepareWith(Box<Request>, Options),
    SubmitWith(Box<Request>, Options),
    /// Asks for the results of runs that have ended, each from an offset on. The answer leaves out what is on workers
    /// that are out of reach.
    Results {
        offsets: Vec<(RunId, u64)>,
        /// From each worker.
        bytes_max: u32,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Refused(String),
    /// The master is RECOVERING: ask again.
    NotYet,
    SendTo(Vec<Name>),
    App(Box<AppInfo>),
    Unchanged,
    Apps(Vec<AppInfo>),
    Workers {
        is_recovering: bool,
        workers: Vec<WorkerInfo>,
    },
    Logs(Vec<Chunk>),
    /// As `Refused`, until the master's storage works again. Only for commands with that feature.
    Unavailable(String),
    Results(Vec<Piece>),
}

/// Some of one run's [results](crate::results).
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Piece {
    pub run: RunId,
    pub offset: u64,
    /// They are empty while the worker is still hashing the files.
    pub bytes: Result<ByteBuf, String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AppInfo {
    pub id: AppId,
    pub revision: u64,
    pub name: String,
    pub state: AppState,
    /// Why it has failed, or what it is waiting for.
    pub remark: Option<String>,
    pub executors: u32,
    pub needs: Resources,
    /// The driver's state, and what it books.
    pub driver: Option<(String, Resources)>,
    pub ended: Option<Seconds>,
    pub seconds: f64,
    pub runs: Vec<Run>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct WorkerInfo {
    pub name: Name,
    pub address: SocketAddr,
    pub state: WorkerState,
    pub total: Resources,
    pub used: Resources,
    pub runs: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum WorkerState {
    Alive,
    Decommissioned,
    Dead,
    Unknown,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// Offsets count all that a process has written, also what has been rolled away.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    pub run: RunId,
    pub stream: Stream,
    /// Without one, it stands for the end.
    pub offset: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Chunk {
    pub run: RunId,
    pub stream: Stream,
    /// Later than what was asked for, if that is gone.
    pub offset: u64,
    pub bytes: Vec<u8>,
    /// The first offset that the log still has, and its end. There may be gaps in between.
    pub kept: (u64, u64),
}

impl Ask {
    /// Puts a request's options where they are encoded. Without any, every master can read it.
    pub fn for_wire(self) -> Self {
        let take = |request: &mut Request| std::mem::take(&mut request.options);
        match self {
            Self::Prepare(mut request) if request.options != Options::default() => {
                let options = take(&mut request);
                Self::PrepareWith(request, options)
            }
            Self::Submit(mut request) if request.options != Options::default() => {
                let options = take(&mut request);
                Self::SubmitWith(request, options)
            }
            other => other,
        }
    }

    /// Undoes [`Self::for_wire`].
    pub fn with_options_inside(self) -> Self {
        match self {
            Self::PrepareWith(request, options) => Self::Prepare(Request { options, ..*request }.into()),
            Self::SubmitWith(request, options) => Self::Submit(Request { options, ..*request }.into()),
            other => other,
        }
    }

    /// What the user has typed, if a master can only do this with `Feature::Results`.
    pub fn results_use(&self) -> Option<&'static str> {
        match self {
            Self::PrepareWith(_, options) | Self::SubmitWith(_, options) => Some(match options {
                Options { torchrun: true, .. } => "--torchrun",
                Options { collects: true, .. } => "--collect",
                _ => "--needs",
            }),
            Self::Results { .. } => Some("`collect`"),
            _ => None,
        }
    }
}

impl Offer {
    pub fn resources(&self) -> Resources {
        Resources { cores: self.cores, memory: self.memory, gpus: self.gpus.len() as u32 }
    }
}

impl WorkerState {
    pub fn name(self) -> &'static str {
        ["ALIVE", "DECOMMISSIONED", "DEAD", "UNKNOWN"][self as usize]
    }
}

impl Stream {
    pub const BOTH: [Self; 2] = [Self::Stdout, Self::Stderr];

    pub fn name(self) -> &'static str {
        ["stdout", "stderr"][self as usize]
    }
}

impl AppInfo {
    /// It has ended, and none of its processes is left.
    pub fn is_over(&self) -> bool {
        self.state.has_ended() && !self.runs.iter().any(|run| run.state.is_active())
    }
}
