//! The small process between the worker and one program. It adopts every orphan below it, writes the logs,
//! and leaves only when no descendant is left. It is what still acts when the worker has been killed.
//!
//! Its input is the job; then one byte means "end it gently", and the input's end "end it now". Its output
//! is each state of the run, and the gaps in its logs.

use std::{
    collections::BTreeMap,
    ffi::{CString, OsStr},
    fs,
    io::{self, Read, Write},
    os::unix::{ffi::OsStrExt, process::CommandExt},
    path::Path,
    process::{Child, Command, Stdio},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use nix::{
    errno::Errno,
    sys::{
        prctl,
        signal::{self, SigSet, Signal},
        wait::{WaitStatus, wait},
    },
    unistd::{self, Gid, Pid, Uid},
};
use serde::{Deserialize, Serialize};
use strew_protocol::{frame, printable};

use super::{
    User,
    cgroups::Cgroups,
    log_writer::LogWriter,
    recorder::{Gap, Recorder},
};
use crate::{app::RunState, messages::Stream};

/// The binary acts as a keeper when it is started under this name.
pub const NAME: &str = "strew-keeper";
const GRACE: Duration = Duration::from_secs(10);
const ROUND: Duration = Duration::from_millis(20);
const USUAL_PATH: &[u8] = b"/usr/local/bin:/usr/bin:/bin";

#[derive(Serialize, Deserialize)]
pub(super) struct Job {
    pub command: Vec<String>,
    pub env: Vec<(String, Vec<u8>)>,
    pub folder: Vec<u8>,
    pub log_folder: Vec<u8>,
    pub log_bytes_max: u64,
    pub user: Option<User>,
    pub cgroups: Option<Cgroups>,
}

/// The keeper and its worker are the same binary, so this is no stable format.
#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    State(RunState),
    Gap(Gap),
}

enum SessionEvent {
    Kill,
    WorkerGone,
    Ended(WaitStatus),
    NoneLeft,
}

/// Call it before any thread is started.
pub fn main() -> io::Result<()> {
    let mut len = [0; 4];
    io::stdin().read_exact(&mut len)?;
    let mut bytes = vec![0; u32::from_le_bytes(len) as usize];
    io::stdin().read_exact(&mut bytes)?;
    let job: Job = frame::decode(&bytes).map_err(io::Error::other)?;
    // Not under strew's name, so that `pkill strew` spares it.
    prctl::set_name(c"keeper")?;
    prctl::set_child_subreaper(true)?;
    SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]).thread_block()?;
    io::stdout().write_all(&frame::greeting())?;
    let state = match fs::create_dir_all(path(&job.log_folder)).map(|()| start(&job)) {
        Err(error) => RunState::Failed(format!("cannot make a folder for its logs: {error}")),
        Ok(Err(error)) => explain(&job, &error),
        Ok(Ok(child)) => {
            send(&Report::State(RunState::Running));
            keep(&job, child)
        }
    };
    job.cgroups.iter().for_each(Cgroups::remove);
    send(&Report::State(state));
    Ok(())
}

fn path(bytes: &[u8]) -> &Path {
    OsStr::from_bytes(bytes).as_ref()
}

fn send(report: &Report) {
    let mut bytes = Vec::new();
    frame::put(&mut bytes, report);
    let _ = io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush());
}

fn start(job: &Job) -> io::Result<Child> {
    let env: BTreeMap<_, _> = job.env.iter().map(|(name, value)| (name.as_bytes(), &value[..])).collect();
    let program = job.command.first().ok_or(io::ErrorKind::InvalidInput)?.as_bytes();
    // The working copy comes last, so that `train.sh` runs what was shipped.
    let folders = env
        .get(&b"PATH"[..])
        .unwrap_or(&USUAL_PATH)
        .split(|&c| c == b':')
        .filter(|folder| !folder.is_empty())
        .chain([&b"."[..]]);
    let candidates = match program.contains(&b'/') {
        true => vec![CString::new(program)?],
        false => {
            folders.map(|folder| CString::new([folder, program].join(&b'/'))).collect::<Result<_, _>>()?
        }
    };
    let args = job.command.iter().map(|arg| CString::new(arg.as_str())).collect::<Result<Vec<_>, _>>()?;
    let env = env
        .iter()
        .map(|(name, value)| CString::new([*name, value].join(&b'=')))
        .collect::<Result<Vec<_>, _>>()?;
    let (cgroups, user, folder) = (job.cgroups.clone(), job.user.clone(), path(&job.folder).to_owned());
    // The library's own exec would hand a binary for another machine to the shell.
    let become_program = move || {
        cgroups.iter().try_for_each(Cgroups::enter)?;
        std::env::set_current_dir(&folder)?;
        if let Some(User { uid, gid, groups, .. }) = &user {
            unistd::setgroups(&groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
            unistd::setgid(Gid::from_raw(*gid))?;
            unistd::setuid(Uid::from_raw(*uid))?;
        }
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        SigSet::empty().thread_set_mask()?;
        let mut error = Errno::ENOENT;
        for candidate in &candidates {
            match unistd::execve(candidate, &args, &env) {
                Err(Errno::ENOENT | Errno::ENOTDIR) => {}
                Err(Errno::EACCES) if candidates.len() > 1 && !path(candidate.as_bytes()).exists() => {}
                Err(Errno::EACCES) => error = Errno::EACCES,
                Err(other) => return Err(other.into()),
            }
        }
        Err(error.into())
    };
    let mut command = Command::new(NAME);
    command.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    // SAFETY: the keeper has one thread until this returns, so the forked child may allocate and take locks.
    #[allow(unsafe_code)]
    unsafe {
        command.pre_exec(become_program)
    };
    command.spawn()
}

fn explain(job: &Job, error: &io::Error) -> RunState {
    let program = job.command.first().map_or("", String::as_str);
    let hint = match Errno::from_raw(error.raw_os_error().unwrap_or(0)) {
        Errno::EAGAIN | Errno::ENOMEM | Errno::EMFILE | Errno::ENFILE | Errno::ETXTBSY => {
            return RunState::Failed(format!("cannot start it: {error}"));
        }
        Errno::ENOENT if path(&job.folder).join(program).exists() => {
            "; the file is there, so its interpreter or loader is missing"
        }
        Errno::ENOENT => "; ship it with --files, or install it on the workers",
        Errno::EACCES => "; check its execute bit",
        Errno::ENOEXEC => "; it is for another architecture, or lacks a #! line",
        _ => "",
    };
    RunState::Error(format!("cannot start {:.200}: {error}{hint}", printable(program)))
}

fn keep(job: &Job, mut child: Child) -> RunState {
    let ((news, inbox), pid) = (mpsc::channel(), Pid::from_raw(child.id() as i32));
    let worker = news.clone();
    thread::spawn(move || {
        while io::stdin().read_exact(&mut [0]).is_ok() {
            let _ = worker.send(SessionEvent::Kill);
        }
        worker.send(SessionEvent::WorkerGone)
    });
    thread::spawn(move || {
        loop {
            match wait() {
                Ok(status) if status.pid() == Some(pid) => drop(news.send(SessionEvent::Ended(status))),
                Err(Errno::ECHILD) => return news.send(SessionEvent::NoneLeft),
                _ => {}
            }
        }
    });
    let outputs = [child.stdout.take().map(std::os::fd::OwnedFd::from), child.stderr.take().map(Into::into)];
    let mut recorders = Vec::new();
    for (output, stream) in outputs.into_iter().flatten().zip(Stream::BOTH) {
        let log = LogWriter::new(path(&job.log_folder), stream, job.log_bytes_max);
        recorders.push(Recorder::start(fs::File::from(output), stream, log, |gap| send(&Report::Gap(gap))));
    }
    let state = await_end(job, &inbox);
    let deadline = Instant::now() + GRACE;
    for gap in recorders.into_iter().filter_map(|recorder| recorder.finish(deadline)) {
        send(&Report::Gap(gap));
    }
    state
}

fn await_end(job: &Job, inbox: &mpsc::Receiver<SessionEvent>) -> RunState {
    let (mut state, mut deadline, mut is_warned) = (None, None::<Instant>, false);
    loop {
        let patience = if deadline.is_some() { ROUND } else { Duration::from_secs(86_400) };
        let (ended, grace) = match inbox.recv_timeout(patience) {
            Ok(SessionEvent::NoneLeft) | Err(mpsc::RecvTimeoutError::Disconnected) => {
                return state.unwrap_or(RunState::Killed);
            }
            Ok(SessionEvent::Kill) => (RunState::Killed, GRACE),
            Ok(SessionEvent::WorkerGone) => (RunState::Killed, Duration::ZERO),
            Ok(SessionEvent::Ended(status)) => (describe(job, status), GRACE),
            Err(mpsc::RecvTimeoutError::Timeout) => {
                match deadline {
                    Some(at) if at <= Instant::now() => signal_descendants(Signal::SIGKILL),
                    Some(_) if !std::mem::replace(&mut is_warned, true) => {
                        signal_descendants(Signal::SIGTERM)
                    }
                    _ => {}
                }
                continue;
            }
        };
        state.get_or_insert(ended);
        deadline = deadline.into_iter().chain([Instant::now() + grace]).min();
    }
}

fn describe(job: &Job, status: WaitStatus) -> RunState {
    RunState::Failed(match status {
        WaitStatus::Exited(_, 0) => return RunState::Exited,
        _ if job.cgroups.as_ref().is_some_and(Cgroups::has_run_out_of_memory) => {
            "it ran out of memory".into()
        }
        WaitStatus::Exited(_, code) => format!("it exited with code {code}"),
        WaitStatus::Signaled(_, signal, _) => format!("it was ended by {signal}"),
        _ => "it has ended".into(),
    })
}

fn signal_descendants(signal: Signal) {
    let mut children = BTreeMap::<i32, Vec<i32>>::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let family = || {
            let pid = entry.file_name().to_str()?.parse().ok()?;
            let stat = fs::read(entry.path().join("stat")).ok()?;
            // The name before these fields may hold any bytes.
            let fields = str::from_utf8(stat.rsplit(|&c| c == b')').next()?).ok()?;
            Some((fields.split_whitespace().nth(1)?.parse().ok()?, pid))
        };
        family().into_iter().for_each(|(parent, pid)| children.entry(parent).or_default().push(pid));
    }
    let mut parents = vec![std::process::id() as i32];
    while let Some(parent) = parents.pop() {
        for pid in children.remove(&parent).unwrap_or_default() {
            let _ = signal::kill(Pid::from_raw(pid), signal);
            parents.push(pid);
        }
    }
}
