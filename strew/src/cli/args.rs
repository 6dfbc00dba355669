//! The commands and their flags.

use std::{
    net::{IpAddr, SocketAddr, ToSocketAddrs},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result};
use clap::{Args, Parser, Subcommand};
pub use strew_client::internal::parse_selector;
use strew_peer::ingest::{Chmod, Pattern};
use strew_protocol::{
    control,
    dest::Dest,
    history,
    name::{self, Name},
    selector::Selector,
    spec::{BlockSize, Compress, Strategy},
};
use strew_transport::{
    keys::Key,
    session::{self, Trackers},
};
use tracing::level_filters::LevelFilter;

use super::{Usage, units};

/// Puts a file or a directory on N machines in the time of one copy.
#[derive(Parser)]
#[command(name = "strew", version, max_term_width = 110)]
#[command(
    after_help = "Try `strew demo` first.\nExit codes: 0 done, 1 failed, 2 wrong usage, 3 done on some targets only."
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print one JSON document on standard output
    #[arg(long, global = true, help_heading = "Everywhere")]
    pub json: bool,
    /// How much to log: off, error, warn, info, debug or trace
    #[arg(long, global = true, value_name = "LEVEL", help_heading = "Everywhere")]
    pub log: Option<LevelFilter>,
    /// Read STREW_* variables from this file [default: strew.env in ~/.config/strew, else in /etc/strew]
    #[arg(long, global = true, value_name = "FILE", help_heading = "Everywhere")]
    pub env_file: Option<PathBuf>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a whole cluster on loopback, and send a file or a directory through it
    Demo(Demo),
    /// Make the keys of a new cluster
    Init(Init),
    /// Issue, show or revoke a key
    #[command(subcommand)]
    Key(super::commands::keys::Command),
    /// Run the daemon that knows the peers and assigns their sources
    Tracker(Tracker),
    /// Run the daemon that fetches, delivers and serves on this node
    Peer(Peer),
    /// List the peers
    Peers(Peers),
    /// Put a file, a directory, standard input or what is at a URL on the selected nodes
    Send(Send),
    /// Fetch a version to a path on this machine
    Get(Get),
    /// Print the path of each version of a dest as it arrives on this node
    Watch(super::commands::watch::Args),
    /// List the versions of each dest and who holds which, and what the mirror has cached
    Ls(Ls),
    /// Show the broadcasts under way, and the nodes that are behind
    Status(Status),
    /// List who has changed what, and when
    History(super::commands::history::Args),
    /// End the sends to a dest that are under way
    Cancel(super::commands::controls::Cancel),
    /// Limit what running nodes send and receive, or show those limits
    Limit(super::commands::controls::Limit),
    /// Drop dead nodes, and free their names
    Forget(super::commands::controls::Forget),
    /// Save the records of a tracker or a master while it runs
    Backup(super::commands::backup::Args),
    /// List the values that programs have broadcast, or destroy some
    Values(super::commands::values::Args),
    /// Put an earlier version at its dest: roll back, or promote a canary
    Switch(Switch),
    /// Remove a dest and its versions from the selected nodes
    Rm(Rm),
    /// Check that each node's dest holds the right bytes
    Verify(Verify),
    /// Run a tracker that also schedules applications
    Master(Master),
    /// Run a peer that also runs applications
    Worker(Box<Worker>),
    #[command(flatten)]
    Deploy(super::commands::deploy::Command),
    /// Predict a send on a simulated cluster, with the daemons' own decision code
    Sim(Box<super::commands::sim::Args>),
    /// Check the keys, the network, the clocks and the disks, and say what to mend
    Doctor(super::commands::doctor::Args),
    /// Print a shell's completion script
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Write the manual pages into a folder
    Man {
        /// Such as /usr/local/share/man/man1
        dir: PathBuf,
    },
    /// What `send --ssh` starts on each host
    #[command(hide = true)]
    SshGuest(super::commands::send::remote::GuestFlags),
    /// What `send --slurm` starts on each node
    #[command(hide = true)]
    SlurmGuest(super::commands::send::remote::GuestFlags),
}

#[derive(Args)]
#[command(next_help_heading = "Cluster")]
pub struct Cluster {
    /// The tracker, or all that share an etcd, on port 7440 unless given
    #[arg(long, value_name = "HOST[:PORT][,…]")]
    pub tracker: Option<Trackers>,
    /// A key file from `strew init`
    #[arg(long, value_name = "FILE")]
    pub key: Option<PathBuf>,
    /// This machine's rack or availability zone
    #[arg(long)]
    pub zone: Option<Name>,
}

impl Cluster {
    pub fn load(&self) -> Result<(Key, Trackers)> {
        let missing = |flag: &str, variable: &str| Usage(format!("give {flag}, or set {variable}"));
        let trackers =
            self.tracker.clone().ok_or_else(|| missing("--tracker HOST[:PORT]", "STREW_TRACKER"))?;
        Ok((Key::load(self.key.as_ref().ok_or_else(|| missing("--key FILE", "STREW_KEY"))?)?, trackers))
    }
}

/// What every command takes that asks the tracker something.
#[derive(Args)]
pub struct Reach {
    /// Give up after this long
    #[arg(long, value_name = "TIME", value_parser = units::parse_time)]
    pub timeout: Option<Duration>,
    #[command(flatten)]
    pub cluster: Cluster,
}

#[derive(Args)]
#[group(skip)]
pub struct Except {
    /// Leave out the nodes that this selector names; repeat it for more
    #[arg(long, value_name = "SELECTOR", value_parser = parse_selector)]
    except: Vec<Selector>,
}

impl Except {
    pub fn apply(&self, selector: &Selector) -> Result<Selector, Usage> {
        selector.clone().except(self.except.clone()).map_err(|error| Usage(error.0))
    }
}

#[derive(Args)]
#[group(skip)]
pub struct Message {
    /// Say why, for `ls` and `history`
    #[arg(short, long, value_name = "TEXT", value_parser = history::parse_message, allow_hyphen_values = true)]
    pub message: Option<String>,
}

#[derive(Args)]
pub struct Demo {
    /// What to send [default: 64 MiB of random bytes]
    pub path: Option<PathBuf>,
    /// How many peers to run
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u32).range(1..=128))]
    pub peers: u32,
    /// Keep the cluster running until Ctrl-C
    #[arg(long)]
    pub stay: bool,
}

#[derive(Args)]
pub struct Init {
    /// The folder for tracker.pem, peer.pem, admin.pem and ca.key
    pub dir: PathBuf,
}

#[derive(Args)]
pub struct Tracker {
    /// tracker.pem from `strew init`
    #[arg(long, value_name = "FILE")]
    pub key: PathBuf,
    /// Where node names and versions are kept
    #[arg(long, value_name = "DIR")]
    pub data_dir: PathBuf,
    /// The address to listen on [default: all, IPv4 and IPv6]
    #[arg(long, value_parser = parse_ip)]
    pub host: Option<IpAddr>,
    /// The UDP port; 0 for any
    #[arg(short, long, default_value_t = control::PORT)]
    pub port: u16,
    /// How long a dead node still counts as a target, and keeps its name
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = units::parse_time)]
    pub forget_after: Duration,
    /// Put this file from `strew backup` in the place of all records, once
    #[arg(long, value_name = "FILE")]
    pub restore: Option<PathBuf>,
    #[command(flatten)]
    pub etcd: super::etcd::Flags,
    #[command(flatten)]
    pub upstreams: super::mirror::UpstreamFlags,
    #[command(flatten)]
    pub web: super::web::Flags,
}

#[derive(Args)]
pub struct Peer {
    /// Where this node's own key and records are kept
    #[arg(long, value_name = "DIR")]
    pub data_dir: PathBuf,
    /// Where content is delivered [default: DATA-DIR/dest]
    #[arg(long, value_name = "DIR")]
    pub dest_root: Option<PathBuf>,
    /// This node's name [default: the one in its key, else the host name]
    #[arg(long)]
    pub name: Option<Name>,
    /// A label for selectors; repeat it, or separate with commas
    #[arg(long, value_name = "K=V", value_delimiter = ',', value_parser = name::parse_label)]
    pub label: Vec<(Name, Name)>,
    /// The address to listen on [default: all, IPv4 and IPv6]
    #[arg(long, value_parser = parse_ip)]
    pub host: Option<IpAddr>,
    /// The UDP port, and with --tcp the TCP port; 0 for any
    #[arg(short, long, default_value_t = 7441)]
    pub port: u16,
    /// Where other peers reach this one [default: the address that reaches the tracker]
    #[arg(long, value_name = "HOST[:PORT]", value_parser = parse_address)]
    pub advertise: Option<SocketAddr>,
    /// The most that this node sends, over all transfers, as in 2Gbit
    #[arg(long, value_name = "RATE", value_parser = units::parse_rate)]
    pub max_upload: Option<u64>,
    /// The most that this node receives, over all transfers
    #[arg(long, value_name = "RATE", value_parser = units::parse_rate)]
    pub max_download: Option<u64>,
    /// The most that the cache of what `get` and the mirror have fetched may hold [default: a quarter of its disk]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    pub quota: Option<u64>,
    /// The memory for all transfers together; those that find too little wait their turn
    #[arg(long, value_name = "SIZE", default_value = "512M", value_parser = units::parse_size)]
    pub max_memory: u64,
    /// Also carry blocks over TLS on TCP, on the same port number, with peers that offer it
    #[arg(long)]
    pub tcp: bool,
    /// Serve the tracker's Hub and registries to stock clients, on loopback unless a host is given
    #[arg(long, value_name = "[HOST:]PORT", value_parser = super::mirror::parse_address)]
    pub mirror: Option<SocketAddr>,
    /// The most files and sockets to have open [default: the system's limit]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(64..))]
    pub max_open_files: Option<u64>,
    /// How long an unfinished download waits to be resumed
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = units::parse_time)]
    pub keep_parts: Duration,
    /// How often each stored version is read again, and mended if it differs; 0 for never
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = units::parse_time)]
    pub scrub_every: Duration,
    #[command(flatten)]
    pub cluster: Cluster,
    #[command(flatten)]
    pub web: super::web::Flags,
}

#[derive(Args)]
pub struct Master {
    /// How long a worker may be silent before its programs are started elsewhere
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = parse_patience)]
    pub worker_timeout: Duration,
    #[command(flatten)]
    pub tracker: Tracker,
}

#[derive(Args)]
pub struct Worker {
    /// The cores to offer [default: all that it may use]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=65_536))]
    pub cores: Option<u32>,
    /// The memory to offer, as in 64G [default: all but 1 GiB]
    #[arg(short, long, value_name = "SIZE", value_parser = units::parse_memory)]
    pub memory: Option<u64>,
    /// The GPUs to offer, as CUDA_VISIBLE_DEVICES names them
    #[arg(long, value_name = "ID[,…]", value_delimiter = ',', value_parser = |text: &str| text.trim().parse::<Name>())]
    pub gpus: Vec<Name>,
    /// Where applications run [default: DATA-DIR/work]
    #[arg(short = 'd', long, value_name = "DIR")]
    pub work_dir: Option<PathBuf>,
    /// Run programs as this user, who then cannot read the worker's key
    #[arg(long, value_name = "USER")]
    pub run_as: Option<String>,
    /// How long each attempt at the first registration may take
    #[arg(long, value_name = "TIME", default_value = "20s", value_parser = parse_patience)]
    pub register_timeout: Duration,
    /// Exit after this many; 0 for never
    #[arg(long, value_name = "N", default_value_t = 3)]
    pub register_attempts: u32,
    /// How long the folder of an application that has ended is kept
    #[arg(long, value_name = "TIME", default_value = "7d", value_parser = units::parse_time)]
    pub app_data_ttl: Duration,
    /// The most that is kept of a process's stdout, and of its stderr
    #[arg(long, value_name = "SIZE", default_value = "64M", value_parser = units::parse_memory)]
    pub max_log_size: u64,
    #[command(flatten)]
    pub peer: Peer,
}

#[derive(Args)]
pub struct Peers {
    /// Wait until this many are alive
    #[arg(long, value_name = "N")]
    pub wait: Option<u32>,
    #[command(flatten)]
    pub reach: Reach,
}

#[derive(Args)]
pub struct Send {
    /// A file, a directory, - for standard input, or an http(s)://, s3:// or hf:// URL
    pub source: PathBuf,
    /// `all`, or a comma list of names, ranges (gpu[01-64]) and labels (pool=gpu), or @FILE
    #[arg(long, value_name = "SELECTOR", value_parser = parse_selector, required_unless_present_any = ["ssh", "slurm"])]
    pub to: Option<Selector>,
    #[command(flatten)]
    pub except: Except,
    #[command(flatten)]
    pub message: Message,
    /// The path under each peer's --dest-root, or with --ssh or --slurm the path on the hosts. A file goes inside DIR/ [default: the source's last name]
    #[arg(long, value_name = "PATH")]
    pub dest: Option<PathBuf>,
    /// Nodes that connect later do not catch up
    #[arg(long)]
    pub once: bool,
    /// Replace a file that strew did not deliver, a version with empty input, or with --ssh or --slurm all that is at the dest
    #[arg(long)]
    pub force: bool,
    /// Send only what matches, less what --exclude matches; repeat it for more patterns
    #[arg(long, value_name = "GLOB")]
    pub include: Vec<Pattern>,
    /// Leave out what matches, as in .gitignore, where '!GLOB' brings back; repeat it for more patterns
    #[arg(long, value_name = "GLOB")]
    pub exclude: Vec<Pattern>,
    /// Send what symlinks point to
    #[arg(long)]
    pub follow_links: bool,
    /// Change permission bits on the way, as chmod would: a+rX, a-w
    #[arg(long, value_name = "MODE", allow_hyphen_values = true)]
    pub chmod: Option<Chmod>,
    /// Give the files in a directory the time of delivery
    #[arg(long)]
    pub no_times: bool,
    /// Your copy of the version that the nodes hold, so that only changed values are sent [default: this node's own]
    #[arg(long, value_name = "PATH")]
    pub base: Option<PathBuf>,
    /// List what would be sent, and to whom
    #[arg(long)]
    pub dry_run: bool,
    /// No node switches to the new version until all of them hold it
    #[arg(long)]
    pub together: bool,
    /// Versions that each node keeps, the current one included [default: as before for this dest, else 2]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=100))]
    pub keep: Option<u32>,
    /// Deliver nothing unless the input has exactly this size
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    pub expect_size: Option<u64>,
    /// Give up after this long
    #[arg(long, value_name = "TIME", value_parser = units::parse_time)]
    pub timeout: Option<Duration>,
    /// Give up on a node that is connected but gets nowhere for this long [default: 5m]
    #[arg(long, value_name = "TIME", value_parser = parse_patience)]
    pub stall_timeout: Option<Duration>,
    #[command(flatten)]
    pub tuning: Tuning,
    #[command(flatten)]
    pub remote: super::commands::send::remote::Flags,
    #[command(flatten)]
    pub cluster: Cluster,
}

#[derive(Args)]
#[command(next_help_heading = "Tuning")]
pub struct Tuning {
    /// swarm, tree, chain, stripes or central
    #[arg(long, default_value = "swarm")]
    pub strategy: Strategy,
    /// The most leechers for one source [default: 12 in a swarm, 2 in a tree, 4 in stripes]
    #[arg(long, value_name = "N")]
    pub max_degree: Option<u32>,
    /// A power of two from 16K to 2M [default: about a thousandth of the content]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_block_size)]
    pub block_size: Option<BlockSize>,
    /// The most that each node, the sender too, sends or receives for this send, as in 200MB/s
    #[arg(long, value_name = "RATE", value_parser = units::parse_rate)]
    pub max_rate: Option<u64>,
    /// on, off, or auto: only where it makes the transfer faster
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    pub compress: Compress,
}

#[derive(Args)]
pub struct Get {
    /// A dest, or an id, which may be as short as `ls` shows it
    #[arg(value_name = "DEST|ID")]
    pub what: Dest,
    /// What to write. A path that ends in / is a folder to write in, as for a file is any folder
    #[arg(default_value = ".")]
    pub path: PathBuf,
    /// The dest's version with this number [default: this node's own, else the newest]
    #[arg(long, value_name = "N")]
    pub version: Option<u64>,
    /// Replace a different file or directory at that path
    #[arg(long)]
    pub force: bool,
    /// Fetch only the files of a directory that match, as in .gitignore; repeat it for more patterns
    #[arg(long, value_name = "GLOB")]
    pub include: Vec<Pattern>,
    /// Go through the daemon with this data folder [default: this node's daemon, if it has one]
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// Give up after this long
    #[arg(long, value_name = "TIME", value_parser = units::parse_time)]
    pub timeout: Option<Duration>,
    /// Give up when no block has arrived for this long [default: 5m]
    #[arg(long, value_name = "TIME", value_parser = parse_patience)]
    pub stall_timeout: Option<Duration>,
    #[command(flatten)]
    pub cluster: Cluster,
}

#[derive(Args)]
pub struct Ls {
    /// Only the files and blobs that the mirror has cached
    #[arg(long, conflicts_with = "dest")]
    pub mirror: bool,
    #[command(flatten)]
    pub list: List,
}

#[derive(Args)]
pub struct Status {
    /// Exit 3 if a node is behind or damaged
    #[arg(long)]
    pub check: bool,
    #[command(flatten)]
    pub list: List,
}

#[derive(Args)]
pub struct List {
    /// Only this dest, or those under it
    pub dest: Option<Dest>,
    #[command(flatten)]
    pub reach: Reach,
}

/// It comes last in a command, since the heading of its last flags would go on over whatever follows.
#[derive(Args)]
pub struct Errand {
    /// `all`, or a comma list of names, ranges (gpu[01-64]) and labels (pool=gpu), or @FILE
    #[arg(long, value_name = "SELECTOR", value_parser = parse_selector)]
    pub to: Selector,
    #[command(flatten)]
    pub except: Except,
    /// Give up on a node that is connected but gets nowhere for this long [default: 5m]
    #[arg(long, value_name = "TIME", value_parser = parse_patience)]
    pub stall_timeout: Option<Duration>,
    #[command(flatten)]
    pub reach: Reach,
}

#[derive(Args)]
pub struct Switch {
    /// The dest
    pub dest: Dest,
    /// Its number, from `strew ls DEST`, or `previous` for the version that each node had before
    #[arg(value_parser = parse_version)]
    pub version: VersionChoice,
    /// Replace a file that strew did not deliver
    #[arg(long)]
    pub force: bool,
    /// No node switches until all of them hold the version
    #[arg(long)]
    pub together: bool,
    #[command(flatten)]
    pub message: Message,
    #[command(flatten)]
    pub errand: Errand,
}

#[derive(Clone, Copy)]
pub enum VersionChoice {
    Number(u64),
    Previous,
}

#[derive(Args)]
pub struct Rm {
    /// The dest
    pub dest: Dest,
    #[command(flatten)]
    pub message: Message,
    #[command(flatten)]
    pub errand: Errand,
}

#[derive(Args)]
#[command(mut_arg("to", |to| to.required(false).default_value("all")))]
pub struct Verify {
    /// The dest
    pub dest: Dest,
    /// Fetch again whatever differs
    #[arg(long)]
    pub repair: bool,
    #[command(flatten)]
    pub errand: Errand,
}

fn parse_version(text: &str) -> Result<VersionChoice> {
    if text == "previous" {
        return Ok(VersionChoice::Previous);
    }
    text.parse().ok().map(VersionChoice::Number).context("write a number from `strew ls DEST`, or `previous`")
}

fn parse_patience(text: &str) -> Result<Duration> {
    Some(units::parse_time(text)?).filter(|time| time.as_secs() > 0).context("it must be at least 1s")
}

/// Port 0 stands for the port that the daemon listens on.
pub fn parse_address(text: &str) -> Result<SocketAddr> {
    let (host, port) = session::parse_host(text, 0)?;
    let addresses =
        (host.as_str(), port).to_socket_addrs().with_context(|| format!("cannot look up {host}"))?;
    addresses.min_by_key(SocketAddr::is_ipv6).with_context(|| format!("{host} has no address"))
}

pub fn parse_ip(text: &str) -> Result<IpAddr> {
    let address = parse_address(text)?;
    anyhow::ensure!(address.port() == 0, "give the port with --port");
    Ok(address.ip())
}
