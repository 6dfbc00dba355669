//! Starts a daemon's web UI and its metrics, as the flags say.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::{ArgMatches, builder::BoolishValueParser};
use socket2::{Domain, Socket, Type};
use strew_protocol::{data_folder, signing};
use strew_ui::{Ui, server};
use tracing::{info, warn};

use super::{args, variables};
use crate::tabs::{self, OwnLog, Setting, Subject};

pub const TOKEN_FILE: &str = "webui.token";
const TOKEN_CHARS_MIN: usize = 16;
const PORTS_TRIED: u16 = 100;

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Web UI, metrics and logs")]
pub struct Flags {
    /// Where the web UI listens; off loopback, it asks for its token [default: 127.0.0.1]
    #[arg(long, value_name = "HOST", value_parser = args::parse_ip)]
    webui_host: Option<IpAddr>,
    /// Its TCP port; 0 for any [default: 8080 on a tracker, 8081 on a peer, or the next that is free]
    #[arg(long, value_name = "PORT")]
    webui_port: Option<u16>,
    /// A file with its token [default: DATA-DIR/webui.token, which is made if need be]
    #[arg(long, value_name = "FILE")]
    webui_token_file: Option<PathBuf>,
    /// The path under which a reverse proxy shows it, as in /strew
    #[arg(long, value_name = "PATH", value_parser = parse_base)]
    webui_base_path: Option<String>,
    /// Serve no web UI
    #[arg(long, value_parser = BoolishValueParser::new())]
    no_webui: bool,
    /// Serve /metrics, /healthz and /readyz on this TCP port, on all addresses and with no token
    #[arg(long, value_name = "PORT")]
    metrics_port: Option<u16>,
    /// Log text, or a JSON object on each line
    #[arg(long, value_name = "FORMAT", default_value = "text", value_parser = ["text", "json"])]
    pub log_format: String,
}

/// What the process brings to its UI.
pub struct Web {
    pub started: Box<dyn FnOnce(Ui) + Send>,
    pub settings: Vec<Setting>,
    pub log: OwnLog,
}

impl Web {
    pub fn start(self, flags: &Flags, data_dir: &Path, subject: Subject) -> Result<Option<Ui>> {
        let probes = tabs::probes(&subject);
        let ui = match flags.no_webui {
            true => None,
            false => Some(self.start_ui(flags, data_dir, &subject, probes.clone())?),
        };
        if let Some(port) = flags.metrics_port {
            let listener = listen(Ipv6Addr::UNSPECIFIED.into(), port)
                .or_else(|_| listen(Ipv4Addr::UNSPECIFIED.into(), port));
            let listener = listener.with_context(|| {
                format!("cannot listen on TCP port {port}; choose another --metrics-port")
            })?;
            info!("metrics on port {}", listener.local_addr()?.port());
            server::serve_probes(listener, probes)?;
        }
        Ok(ui)
    }

    fn start_ui(
        self,
        flags: &Flags,
        data_dir: &Path,
        subject: &Subject,
        probes: server::Probes,
    ) -> Result<Ui> {
        let host = flags.webui_host.unwrap_or(Ipv4Addr::LOCALHOST.into());
        let usual = if subject.tracker.is_some() { 8080 } else { 8081 };
        let listener = match flags.webui_port {
            Some(port) => listen(host, port),
            None => (usual..usual + PORTS_TRIED)
                .find_map(|port| listen(host, port).ok())
                .map_or_else(|| listen(host, 0), Ok),
        };
        let listener = listener.with_context(|| {
            format!(
                "the web UI cannot listen on {}; check --webui-host and --webui-port",
                SocketAddr::new(host, flags.webui_port.unwrap_or(usual))
            )
        })?;
        let token = flags
            .webui_token_file
            .as_deref()
            .map_or_else(|| own_token(&data_dir.join(TOKEN_FILE)), read_token)?;
        let config = server::Config {
            title: subject.title.clone(),
            base: flags.webui_base_path.clone().unwrap_or("/".into()),
            token,
        };
        let Self { started, settings, log } = self;
        let ui = server::serve_ui(listener, config, probes, |ui| tabs::attach(ui, subject, settings, log))?;
        info!("web UI at {}", ui.url());
        let given = ui.clone();
        std::thread::spawn(|| started(given));
        Ok(ui)
    }
}

pub fn listen(host: IpAddr, port: u16) -> io::Result<TcpListener> {
    let address = SocketAddr::new(host, port);
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if host.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(1024)?;
    Ok(socket.into())
}

fn read_token(path: &Path) -> Result<String> {
    let token = variables::read_text(path)?.trim().to_owned();
    ensure!(
        token.len() >= TOKEN_CHARS_MIN && token.bytes().all(|byte| byte.is_ascii_graphic()),
        "{} must hold one word of at least {TOKEN_CHARS_MIN} ASCII characters; `openssl rand -hex 16` makes one",
        path.display()
    );
    Ok(token)
}

fn own_token(path: &Path) -> Result<String> {
    if path.exists() {
        return read_token(path);
    }
    let token = format!("{:032x}", u128::from_le_bytes(signing::random()));
    // A daemon on a full disk must still start, so that `strew rm` can make room.
    if let Err(error) = data_folder::replace_file(path, format!("{token}\n").as_bytes()) {
        warn!("cannot write {}: {error}; nobody can sign in to the web UI", path.display());
    }
    Ok(token)
}

fn parse_base(text: &str) -> Result<String> {
    let parts = Vec::from_iter(text.split('/').filter(|part| !part.is_empty()));
    let is_plain = |part: &&str| {
        !matches!(*part, "." | "..") && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.~:".contains(c))
    };
    ensure!(parts.iter().all(is_plain) && !text.contains("://"), "write a plain path, as in /strew/ctl");
    Ok(parts.iter().fold("/".to_owned(), |base, part| base + part + "/"))
}

/// Each flag of the command that runs, with its value from whichever source.
pub fn settings(command: &clap::Command, matches: &ArgMatches) -> Vec<Setting> {
    let Some((command, matches)) =
        matches.subcommand().and_then(|(name, own)| Some((command.find_subcommand(name)?, own)))
    else {
        return Vec::new();
    };
    let setting = |arg: &clap::Arg| {
        let values = matches.try_get_raw(arg.get_id().as_str()).ok()??.map(|value| value.to_string_lossy());
        Some(Setting::new(format!("--{}", arg.get_long()?), values))
    };
    command.get_arguments().filter_map(setting).collect()
}
