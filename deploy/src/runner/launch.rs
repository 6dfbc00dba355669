//! One run on this worker, from its order to its end.

use std::{
    env, io,
    net::TcpListener,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
    process::Stdio,
    sync::{Arc, Mutex},
};

use strew_protocol::{frame, signing};
use strew_transport::frames::FrameReader;
use tokio::{
    io::AsyncWriteExt,
    process::Command,
    sync::{mpsc, oneshot},
    task::spawn_blocking,
};
use tracing::warn;

use super::{
    User,
    cgroups::Cgroups,
    files::{Provided, WorkDir},
    keeper::{self, Job, Report},
    logs::Logs,
    output::Listings,
    recorder::Gap,
};
use crate::{
    app::{Options, Part, RunId, RunState},
    messages::Launch,
    worker::Event,
};

/// All that a process inherits of the worker's variables, besides `LC_*`.
const INHERITED: [&str; 10] = [
    "OMP_NUM_THREADS",
    "PATH",
    "USER",
    "LOGNAME",
    "LANG",
    "TZ",
    "TMPDIR",
    "LD_LIBRARY_PATH",
    "JAVA_HOME",
    "CUDA_HOME",
];
/// Below the ports that Linux gives to outgoing connections.
const GANG_PORTS: std::ops::Range<u16> = 20_000..29_000;

/// What all runs share.
pub struct Site {
    pub work_dir: WorkDir,
    pub home: PathBuf,
    pub logs: Arc<Logs>,
    pub data_dir: PathBuf,
    pub run_as: Option<User>,
    pub cgroups: Option<Cgroups>,
    pub log_bytes_max: u64,
    pub news: mpsc::UnboundedSender<Event>,
    pub listings: Mutex<Listings>,
}

impl Site {
    pub async fn run(
        self: Arc<Self>,
        mut launch: Launch,
        options: Options,
        begun: oneshot::Receiver<()>,
        mut killed: oneshot::Receiver<()>,
    ) {
        let id = launch.id;
        // The port stays taken until the process starts.
        let mut reserved = None;
        if let Some(gang) = launch.gang.as_mut().filter(|gang| gang.port.is_none()) {
            (gang.port, reserved) = reserve_port().unzip();
            gang.port.map(|port| self.news.send(Event::Port(id, port)));
        }
        let prepare = async {
            let prepared = tokio::try_join!(
                self.work_dir.prepare(id.app, launch.bundle.as_ref()),
                self.work_dir.provide(id.app, &options.needs)
            )?;
            if launch.gang.is_some() && !options.needs.is_empty() {
                let _ = self.news.send(Event::Prepared(id));
                let _ = begun.await;
            }
            Ok(prepared)
        };
        let prepared = tokio::select! {
            biased;
            _ = &mut killed => Err(RunState::Killed),
            prepared = prepare => prepared.map_err(RunState::Failed),
        };
        drop(reserved);
        let state = match prepared {
            Ok(_) if launch.gang.is_some_and(|gang| gang.port.is_none()) => {
                RunState::Failed("no port is free for the gang".into())
            }
            Ok((folder, provided)) => match self.blocking(move |site| site.make_output(id)).await {
                Err(error) if options.collects => {
                    RunState::Failed(format!("cannot make a folder for its results: {error}"))
                }
                _ => {
                    self.execute(launch, folder, provided.get().expect("they have been provided"), killed)
                        .await
                }
            },
            Err(state) => state,
        };
        self.work_dir.touch(id.app);
        let _ = self.news.send(Event::StateChanged(id, state));
    }

    async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> T {
        let site = self.clone();
        match spawn_blocking(move || work(&site)).await {
            Ok(result) => result,
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            // The process is ending.
            Err(_) => std::future::pending().await,
        }
    }

    async fn execute(
        &self,
        launch: Launch,
        folder: PathBuf,
        provided: &[Provided],
        killed: oneshot::Receiver<()>,
    ) -> RunState {
        let (id, needs, parent) = (launch.id, launch.program.needs, self.cgroups.clone());
        let made = spawn_blocking(move || {
            parent.map(|own| own.make(&format!("{}-{}", id.app, id.folder()), needs)).transpose()
        });
        let cgroups = match made.await.unwrap_or(Ok(None)) {
            Ok(cgroups) => cgroups,
            Err(error) => return RunState::Failed(format!("cannot make a cgroup: {error}")),
        };
        let job = Job {
            env: self.environment(&launch, provided),
            command: launch.program.command,
            folder: folder.into_os_string().into_vec(),
            log_folder: self.logs.folder_of(id).into_os_string().into_vec(),
            log_bytes_max: self.log_bytes_max,
            user: self.run_as.clone(),
            cgroups: cgroups.clone(),
        };
        let on_start = || drop(self.news.send(Event::StateChanged(id, RunState::Running)));
        match keep(&job, killed, on_start, |gap| self.handle_gap(id, gap)).await {
            Ok(state) => state,
            Err(error) => {
                let _ = spawn_blocking(move || cgroups.iter().for_each(Cgroups::remove)).await;
                RunState::Failed(format!("lost the process that keeps it: {error}"))
            }
        }
    }

    fn handle_gap(&self, id: RunId, Gap { stream, end, cause }: Gap) {
        if self.logs.add_gap(id, stream, end) {
            let folder = self.work_dir.path.display();
            warn!(
                "dropping {} of {} of {}: cannot write to {folder}: {cause}",
                stream.name(),
                id.part,
                id.app
            );
        }
    }

    /// Later entries win.
    fn environment(&self, launch: &Launch, provided: &[Provided]) -> Vec<(String, Vec<u8>)> {
        let inherited =
            env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_vec())));
        // Libraries would otherwise start a thread for each core of the machine, in each process.
        let mut all = vec![("OMP_NUM_THREADS".into(), launch.program.needs.cores.to_string().into())];
        all.extend(
            inherited.filter(|(name, _)| INHERITED.contains(&name.as_str()) || name.starts_with("LC_")),
        );
        let bytes = |path: &Path| path.as_os_str().as_bytes().to_vec();
        all.push(("HOME".into(), bytes(&self.home)));
        all.push(("STREW_PEER_DATA_DIR".into(), bytes(&self.data_dir)));
        all.push(("STREW_APP_OUTPUT".into(), bytes(&self.output_of(launch.id))));
        all.extend(provided.iter().map(|need| (need.variable.clone(), bytes(&need.path))));
        if !provided.is_empty() {
            let paths = Vec::from_iter(provided.iter().map(|need| bytes(&need.path)));
            all.push(("STREW_APP_NEEDS".into(), paths.join(&b':')));
        }
        let mut set = |name: &str, value: &dyn ToString| all.push((name.into(), value.to_string().into()));
        if let Some(user) = &self.run_as {
            ["USER", "LOGNAME"].into_iter().for_each(|name| set(name, &user.name));
        }
        set("PYTHONUNBUFFERED", &1);
        set("CUDA_VISIBLE_DEVICES", &launch.gpus.join(","));
        launch.env.iter().for_each(|(name, value)| set(name, value));
        set("STREW_APP_ID", &launch.id.app);
        set("STREW_APP_ATTEMPT", &launch.id.attempt);
        set("STREW_APP_CORES", &launch.program.needs.cores);
        set("WORLD_SIZE", &launch.world_size);
        launch.driver_host.iter().for_each(|host| set("STREW_APP_DRIVER_HOST", host));
        if let Part::Rank(rank) = launch.id.part {
            set("RANK", &rank);
        }
        if let Some(gang) = launch.gang {
            set("LOCAL_RANK", &gang.local_rank);
            set("LOCAL_WORLD_SIZE", &gang.local_world_size);
            set("MASTER_ADDR", &gang.host);
            set("MASTER_PORT", &gang.port.unwrap_or(0));
        }
        all
    }
}

fn reserve_port() -> Option<(u16, TcpListener)> {
    (0..100).find_map(|_| {
        let port = GANG_PORTS.start + u16::from_le_bytes(signing::random()) % GANG_PORTS.len() as u16;
        Some((port, TcpListener::bind(("0.0.0.0", port)).ok()?))
    })
}

/// Runs a keeper, and returns when the job has no process left.
async fn keep(
    job: &Job,
    mut killed: oneshot::Receiver<()>,
    on_start: impl Fn(),
    on_gap: impl Fn(Gap),
) -> io::Result<RunState> {
    let mut command = Command::new("/proc/self/exe");
    command.arg0(keeper::NAME).env_clear().process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.spawn()?;
    let (mut orders, reports) =
        child.stdin.take().zip(child.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
    let mut reports = FrameReader::new(reports, 1 << 20);
    let mut is_killed = false;
    let mut bytes = Vec::new();
    frame::put(&mut bytes, job);
    orders.write_all(&bytes).await?;
    loop {
        tokio::select! {
            report = reports.next() => match report.map_err(io::Error::other)? {
                Report::Gap(gap) => on_gap(gap),
                Report::State(RunState::Running) => on_start(),
                // The keeper itself may not be able to end, if its log is on a disk that hangs.
                Report::State(state) => {
                    tokio::spawn(async move { child.wait().await });
                    return Ok(state);
                }
            },
            _ = &mut killed, if !is_killed => {
                is_killed = true;
                let _ = orders.write_all(&[0]).await;
            }
        }
    }
}
