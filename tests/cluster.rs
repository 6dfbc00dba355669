//! Starts daemons and commands in a scratch folder, and ends them when dropped.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::Write,
    os::{
        fd::AsRawFd,
        unix::{ffi::OsStrExt, fs::MetadataExt},
    },
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicU32, Ordering},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

/// Only a test that has already failed waits this long.
const DEADLINE: Duration = Duration::from_secs(120);

/// The variable that names the folder of the released version.
const RELEASED: &str = "STREW_TEST_RELEASED";

pub const BLOCK: usize = 16 << 10;

pub struct Cluster {
    daemons: BTreeMap<String, Process>,
    pub address: String,
    /// Which strew each process is that starts from now on.
    pub build: Build,
    /// The threads that drive QUIC in each of them. 0 means as the tests' own `STREW_THREADS` implies, or else one.
    pub threads: usize,
    /// What each of them is started through, and the address that a daemon listens on.
    pub wrapper: Vec<String>,
    pub host: &'static str,
    folder: tempfile::TempDir,
    logs: AtomicU32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Build {
    Current,
    /// A test that uses it first asks [`has_released`].
    Released,
}

pub struct Process {
    child: Child,
    stdout: PathBuf,
    stderr: PathBuf,
}

#[derive(Debug)]
pub struct Ended {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Cluster {
    /// Keys, and no daemon.
    pub fn empty() -> Self {
        Self::empty_of(Build::Current)
    }

    pub fn empty_of(build: Build) -> Self {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let cluster = Self {
            daemons: BTreeMap::new(),
            address: String::new(),
            build,
            threads: 0,
            wrapper: Vec::new(),
            host: "127.0.0.1",
            folder,
            logs: AtomicU32::new(0),
        };
        cluster.run("init keys").ok();
        cluster
    }

    /// A tracker, and the peers `n1` to `nN`.
    pub fn new(peers: usize) -> Self {
        Self::of(Build::Current, peers)
    }

    pub fn of(build: Build, peers: usize) -> Self {
        let mut cluster = Self::empty_of(build);
        cluster.start_tracker("");
        (1..=peers).for_each(|number| cluster.start_peer(&format!("n{number}"), ""));
        cluster.await_peers(peers);
        cluster
    }

    /// A tracker that starts again gets its old port.
    pub fn start_tracker(&mut self, flags: &str) {
        self.address = self.start_leader("tracker", "tracker", &self.address.clone(), flags);
    }

    /// Starts a tracker or a master on the port of `address`, if that has one. Returns its address.
    pub fn start_leader(&mut self, command: &str, name: &str, address: &str, flags: &str) -> String {
        let (host, port) = (self.host, address.rsplit_once(':').map_or("0", |(_, port)| port));
        let line =
            format!("{command} --key keys/tracker.pem --data-dir {name} --host {host} --port {port} {flags}");
        self.daemons.insert(name.into(), self.spawn(&line));
        self.daemon(name).await_log("listening on ")
    }

    pub fn start_peer(&mut self, name: &str, flags: &str) {
        self.start_node(name, &format!("{} {flags}", Self::peer_line(name)));
    }

    pub fn start_node(&mut self, name: &str, line: &str) {
        let mut command = self.command(&line.replace("--host 127.0.0.1", &format!("--host {}", self.host)));
        let peer = self.start(command.env("XDG_RUNTIME_DIR", self.path(name).join("run")));
        self.daemons.insert(name.into(), peer);
    }

    /// `wrapper` gets the binary as its last argument. Returns the node's folder as the peer sees it.
    pub fn start_peer_through(&mut self, name: &str, wrapper: &mut Command) -> PathBuf {
        let usual = self.command("");
        wrapper.arg(self.build.binary()).current_dir(self.path(""));
        let peer =
            self.start(wrapper.envs(usual.get_envs().filter_map(|(name, value)| Some((name, value?)))));
        let inside = format!("/proc/{}/cwd/{name}", peer.child.id());
        self.daemons.insert(name.into(), peer);
        inside.into()
    }

    pub fn peer_line(name: &str) -> String {
        format!(
            "peer --key keys/peer.pem --name {name} --data-dir {name}/data --dest-root {name}/out --host 127.0.0.1 --port 0"
        )
    }

    pub fn await_peers(&self, count: usize) {
        self.run(&format!("peers --wait {count}")).ok();
    }

    pub fn daemon(&self, name: &str) -> &Process {
        &self.daemons[name]
    }

    /// Ends a daemon in good order, and waits until the tracker knows.
    pub fn stop(&mut self, name: &str) {
        let daemon = self.daemons.remove(name).unwrap();
        daemon.signal(Signal::TERM);
        daemon.wait().ok();
        let is_alive = |peer: &Value| peer["name"] == name && peer["state"] == "ALIVE";
        wait_until("the peer is dead", || {
            name == "tracker" || !self.json("peers").as_array().unwrap().iter().any(is_alive)
        });
    }

    pub fn kill(&mut self, name: &str) {
        self.daemons.remove(name).unwrap();
    }

    /// `line` is split at spaces. The command has an admin key, on a machine without a daemon.
    pub fn command(&self, line: &str) -> Command {
        self.command_of(&self.build.binary(), line)
    }

    pub fn command_of(&self, program: &Path, line: &str) -> Command {
        let own_wrapper = self.build.wrapper();
        let mut words = self.wrapper.iter().chain(&own_wrapper).map(String::as_str).chain(program.to_str());
        let mut command = Command::new(words.next().unwrap());
        command
            .args(words.chain(line.split_whitespace()))
            .current_dir(self.folder.path())
            .stdin(Stdio::null())
            .env_clear();
        fs::write(self.path("strew.env"), "").unwrap();
        for variable in ["XDG_RUNTIME_DIR", "XDG_CONFIG_HOME", "XDG_CACHE_HOME", "TMPDIR"] {
            command.env(variable, self.folder.path());
        }
        command.env("STREW_TRACKER", &self.address).env("STREW_KEY", "keys/admin.pem");
        for daemon in ["TRACKER", "PEER", "MASTER", "WORKER"] {
            command.env(format!("STREW_{daemon}_WEBUI_PORT"), "0");
        }
        let all_threads = std::env::var_os("STREW_THREADS");
        if self.threads > 0 || all_threads.is_none() {
            command.env("TOKIO_WORKER_THREADS", self.threads.max(1).to_string());
        }
        if let Some(count) = all_threads {
            command.env("STREW_THREADS", count);
        }
        command
    }

    pub fn start(&self, command: &mut Command) -> Process {
        self.start_with(command, None, None)
    }

    /// A stream that is given is not recorded.
    pub fn start_with(&self, command: &mut Command, out: Option<Stdio>, err: Option<Stdio>) -> Process {
        let number = self.logs.fetch_add(1, Ordering::Relaxed);
        let [stdout, stderr] = ["out", "err"].map(|kind| self.path(format!("log{number}.{kind}")));
        command.stdout(File::create(&stdout).unwrap()).stderr(File::create(&stderr).unwrap());
        if let Some(out) = out {
            command.stdout(out);
        }
        if let Some(err) = err {
            command.stderr(err);
        }
        Process { child: command.spawn().unwrap(), stdout, stderr }
    }

    pub fn spawn(&self, line: &str) -> Process {
        self.start(&mut self.command(line))
    }

    /// Its standard input is the test's to write.
    pub fn spawn_piped(&self, line: &str) -> Process {
        self.start(self.command(line).stdin(Stdio::piped()))
    }

    pub fn run(&self, line: &str) -> Ended {
        self.spawn(line).wait()
    }

    /// Runs a command as a program on a node would.
    pub fn run_on(&self, node: &str, line: &str) -> Ended {
        let mut command = self.command(line);
        command
            .env("XDG_RUNTIME_DIR", self.path(node).join("run"))
            .env_remove("STREW_KEY")
            .env_remove("STREW_TRACKER");
        self.start(&mut command).wait()
    }

    pub fn run_with_s3(&self, endpoint: &str, secret: &str, line: &str) -> Ended {
        let variables =
            [("AWS_ENDPOINT_URL", endpoint), ("AWS_ACCESS_KEY_ID", "key"), ("AWS_SECRET_ACCESS_KEY", secret)];
        self.start(self.command(line).envs(variables).env("HOME", self.folder.path())).wait()
    }

    /// Leaves a socket at this path, which may be too long to bind.
    pub fn socket(&self, relative: &str) {
        let folder = File::open(self.path("")).unwrap();
        std::os::unix::net::UnixListener::bind(format!("/proc/self/fd/{}/{relative}", folder.as_raw_fd()))
            .unwrap();
    }

    pub fn json(&self, line: &str) -> Value {
        self.run(&format!("{line} --json")).ok().json()
    }

    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(relative)
    }

    /// Writes a file of noise, and returns its bytes.
    pub fn file(&self, name: &str, size: usize) -> Vec<u8> {
        let bytes = noise(name, size);
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), &bytes).unwrap();
        bytes
    }

    pub fn read(&self, relative: &str) -> Option<Vec<u8>> {
        fs::read(self.path(relative)).ok()
    }

    pub fn holds(&self, node: &str, dest: &str, bytes: &[u8]) -> bool {
        self.read(&format!("{node}/out/{dest}")).as_deref() == Some(bytes)
    }

    /// The sizes of the versions and unfinished parts in a node's store.
    pub fn stored(&self, node: &str) -> Vec<u64> {
        let entries = fs::read_dir(self.path(node).join("out/.strew")).unwrap().flatten();
        let content = entries.filter(|entry| entry.path().extension().is_none());
        content.filter_map(|entry| Some(entry.metadata().ok()?.len())).collect()
    }

    /// The names in a node's store, without what tells one copy from another.
    pub fn store_names(&self, node: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(node).join("out/.strew")).unwrap().flatten();
        let kind = |entry: fs::DirEntry| {
            entry.path().extension().map_or("content".into(), |kind| kind.display().to_string())
        };
        let mut names: Vec<_> = entries.map(kind).collect();
        names.sort();
        names
    }

    /// The bytes that a node's store takes on the disk.
    pub fn used(&self, node: &str) -> usize {
        let (mut paths, mut bytes) = (vec![self.path(node).join("out/.strew")], 0);
        while let Some(path) = paths.pop() {
            bytes += path.symlink_metadata().map_or(0, |found| found.blocks() as usize * 512);
            paths.extend(fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path()));
        }
        bytes
    }

    pub fn await_used(&self, node: &str, bytes: usize) {
        wait_until("blocks have arrived", || self.used(node) >= bytes);
    }

    /// Runs `work` with each new process started through `wrapper`, which is split at spaces.
    pub fn through<T>(&mut self, wrapper: &str, work: impl FnOnce(&mut Self) -> T) -> T {
        let usual =
            std::mem::replace(&mut self.wrapper, wrapper.split_whitespace().map(String::from).collect());
        let value = work(self);
        self.wrapper = usual;
        value
    }

    /// Runs `work` with each new daemon and command started from `build`.
    pub fn using<T>(&mut self, build: Build, work: impl FnOnce(&mut Self) -> T) -> T {
        let usual = std::mem::replace(&mut self.build, build);
        let value = work(self);
        self.build = usual;
        value
    }

    pub fn await_stored(&self, node: &str, bytes: usize) {
        wait_until("blocks have arrived", || self.stored(node).iter().any(|&size| size >= bytes as u64));
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for (name, daemon) in self.daemons.iter_mut().filter(|_| thread::panicking()) {
            eprintln!("--- {name} ({:?})\n{}", daemon.child.try_wait(), daemon.log());
        }
        self.daemons.clear();
        // It may hold read-only folders.
        let _ = strew_peer::delete(self.folder.path());
    }
}

impl Build {
    pub fn binary(self) -> PathBuf {
        match self {
            Self::Current => env!("CARGO_BIN_EXE_strew").into(),
            Self::Released => released("strew"),
        }
    }

    /// The released sender can hang when it sees three or more cores, so it is shown two.
    fn wrapper(self) -> Vec<String> {
        if self == Self::Current {
            return Vec::new();
        }
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap();
        // Both ends of each range in the list are allowed.
        let cores: Vec<_> = allowed.trim().split([',', '-']).take(2).collect();
        vec!["taskset".into(), "-c".into(), cores.join(",")]
    }
}

impl Process {
    pub fn log(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap()
    }

    pub fn output(&self) -> String {
        fs::read_to_string(&self.stdout).unwrap()
    }

    /// Returns the rest of the line.
    pub fn await_log(&self, text: &str) -> String {
        let rest = || Some(self.log().split_once(text)?.1.split_once('\n')?.0.to_owned());
        wait_until(text, || rest().is_some());
        rest().unwrap()
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// The most memory that it has had, in bytes.
    pub fn peak_memory(&self) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse::<usize>().unwrap()
            << 10
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        let written = self.child.stdin.as_mut().unwrap().write_all(bytes);
        assert!(written.is_ok(), "the command takes no more input: {}", self.log());
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Ends its standard input first.
    pub fn wait(mut self) -> Ended {
        self.child.stdin.take();
        self.wait_with_input_open()
    }

    pub fn wait_with_input_open(mut self) -> Ended {
        wait_until("the command has ended", || self.child.try_wait().unwrap().is_some());
        let code = self.child.try_wait().unwrap().unwrap().code();
        Ended { code, stdout: self.output(), stderr: self.log() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Ended {
    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self
    }

    #[track_caller]
    pub fn fails(self, code: i32, cause: &str) -> Self {
        assert!(
            self.code == Some(code) && self.stderr.contains(cause),
            "wanted {code} and {cause:?}: {self:#?}"
        );
        self
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

pub fn noise(seed: &str, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    blake3::Hasher::new().update(seed.as_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

/// Each path in a tree, with its kind and mode, and the hash of its bytes or its target.
pub fn snapshot(root: &Path) -> BTreeMap<PathBuf, (u32, String)> {
    let (root, mut found) = (root.canonicalize().unwrap(), BTreeMap::new());
    let mut paths = vec![root.clone()];
    while let Some(path) = paths.pop() {
        let metadata = path.symlink_metadata().unwrap();
        let bytes = match fs::read_link(&path) {
            Ok(target) => target.as_os_str().as_bytes().to_vec(),
            Err(_) if metadata.is_file() => fs::read(&path).unwrap(),
            Err(_) => {
                paths.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
                Vec::new()
            }
        };
        let hash = blake3::hash(&bytes).to_hex()[..16].into();
        found.insert(path.strip_prefix(&root).unwrap().into(), (metadata.mode(), hash));
    }
    found
}

/// Says so past the test runner, which hides what a passing test prints. CI allows no skipping.
pub fn skip(needed: &str) {
    let said = format!("SKIPPED {}: it needs {needed}", thread::current().name().unwrap());
    assert!(std::env::var_os("STREW_TEST_ALL").is_none(), "{said}");
    std::io::stderr().write_all(format!("{said}\n").as_bytes()).unwrap();
}

/// `false` means that the test is skipped.
pub fn has_released() -> bool {
    let is_built = std::env::var_os(RELEASED).is_some();
    if !is_built {
        skip(&format!("{RELEASED}=$(tests/released/build)"));
    }
    is_built
}

/// `false` means that the test is skipped.
pub fn has_mounts() -> bool {
    let mount = Command::new("unshare").args(["-rm", "mount", "-t", "tmpfs", "none", "/tmp"]).output();
    let works = mount.is_ok_and(|mount| mount.status.success());
    if !works {
        skip("mounts in a user namespace");
    }
    works
}

/// One of the things that tests/released/build has made.
pub fn released(name: &str) -> PathBuf {
    let path =
        PathBuf::from(std::env::var_os(RELEASED).expect("the test has asked `has_released`")).join(name);
    assert!(path.is_absolute() && path.exists(), "set {RELEASED} to what tests/released/build prints");
    path
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < DEADLINE, "gave up waiting until: {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// One field of each object in an array.
pub fn column(array: &Value, field: &str) -> Value {
    array.as_array().unwrap().iter().map(|object| object[field].clone()).collect()
}

/// `cargo test` builds the examples, unless it is told to run one target.
pub fn example(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_BIN_EXE_strew")).with_file_name("examples").join(name);
    assert!(path.exists(), "run `cargo build --examples` first");
    path
}

pub fn program(name: &str) -> Option<PathBuf> {
    let folders =
        std::env::split_paths(&std::env::var_os("PATH")?).chain(["/usr/sbin".into()]).collect::<Vec<_>>();
    folders.into_iter().map(|folder| folder.join(name)).find(|path| path.is_file())
}

pub fn free_ports<const N: usize>() -> [u16; N] {
    [(); N]
        .map(|()| std::net::TcpListener::bind("127.0.0.1:0").unwrap())
        .map(|socket| socket.local_addr().unwrap().port())
}
