//! Flags from the environment and from an env file. A flag beats a variable, which beats the file.

use std::{
    collections::BTreeMap,
    env,
    ffi::OsString,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use clap::{Arg, Command};

use super::Usage;

/// These flags have one variable for all commands.
const SHARED: [&str; 4] = ["tracker", "key", "zone", "log"];
/// All flags of these commands have a variable under the command's name.
const DAEMONS: [&str; 4] = ["tracker", "peer", "master", "worker"];

struct Variables {
    file: BTreeMap<String, String>,
}

/// Makes each variable the default of its flag, and names it in the help.
pub fn apply(command: Command) -> Result<Command> {
    let variables = Variables::load()?;
    let bind = |daemon: Option<&str>, arg: Arg| {
        let Some(flag) = arg.get_long() else { return arg };
        let name = |prefix: &str| format!("STREW_{prefix}{flag}").to_uppercase().replace('-', "_");
        let own = daemon.map(|daemon| name(&format!("{daemon}_")));
        let names: Vec<_> = own.into_iter().chain(SHARED.contains(&flag).then(|| name(""))).collect();
        let Some(shown) = names.last() else { return arg };
        let help = format!("{} [env: {shown}]", arg.get_help().map(ToString::to_string).unwrap_or_default());
        match variables.get(&names) {
            Some(value) => arg.help(help).required(false).default_value(value),
            None => arg.help(help),
        }
    };
    Ok(command.mut_args(|arg| bind(None, arg)).mut_subcommands(|subcommand| {
        let daemon = DAEMONS.into_iter().find(|daemon| *daemon == subcommand.get_name());
        subcommand
            .mut_args(|arg| bind(daemon, arg))
            .mut_subcommands(|inner| inner.mut_args(|arg| bind(None, arg)))
    }))
}

/// The data folder of this node's daemon, if a variable names it.
pub fn peer_data_dir() -> Option<PathBuf> {
    Variables::load().ok()?.get(&["STREW_PEER_DATA_DIR".into()]).map(PathBuf::from)
}

impl Variables {
    fn load() -> Result<Self> {
        let config = env::var_os("XDG_CONFIG_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(env::home_dir()?.join(".config")));
        let folders =
            config.into_iter().flat_map(|config| [config.join("strew"), config]).chain(["/etc/strew".into()]);
        let usual =
            || folders.map(|folder| folder.join("strew.env")).find(|path| std::fs::File::open(path).is_ok());
        let Some(path) = named_file().or_else(usual) else { return Ok(Self { file: BTreeMap::new() }) };
        let text = read_text(&path).map_err(|error| Usage(format!("{error:#}")))?;
        let mut file = BTreeMap::new();
        // Line by line, so that an error names its line and never quotes a secret.
        for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| line.contains("STREW_")) {
            for pair in dotenvy::from_read_iter(line.trim().as_bytes()) {
                let advice = "write NAME=VALUE, with quotes around a value that holds spaces";
                file.extend([
                    pair.map_err(|_| Usage(format!("{}, line {number}: {advice}", path.display())))?
                ]);
            }
        }
        Ok(Self { file })
    }

    fn get(&self, names: &[String]) -> Option<OsString> {
        let in_file = names.iter().filter_map(|name| self.file.get(name)).map(OsString::from);
        // Kubernetes sets STREW_TRACKER_PORT=udp://… for a Service named strew-tracker.
        let is_meant = |value: &OsString| {
            let bytes = value.as_encoded_bytes();
            !(bytes.is_empty() || bytes.starts_with(b"tcp://") || bytes.starts_with(b"udp://"))
        };
        names.iter().filter_map(env::var_os).chain(in_file).find(is_meant)
    }
}

/// `--env-file` is needed before the other flags can be parsed.
fn named_file() -> Option<PathBuf> {
    let mut args = env::args_os().skip(1).take_while(|arg| arg != "--");
    while let Some(arg) = args.next() {
        match arg.to_str().and_then(|arg| arg.strip_prefix("--env-file")) {
            Some("") => return args.next().map(PathBuf::from),
            Some(rest) if rest.starts_with('=') => return Some(rest[1..].into()),
            _ => {}
        }
    }
    None
}

/// Reads a file that a person has written: UTF-8, or whatever its byte-order mark says.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes =
        std::fs::read(path).map_err(|error| anyhow::anyhow!("cannot read {}: {error}", path.display()))?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    (!is_malformed)
        .then(|| text.into_owned())
        .with_context(|| format!("{} is not UTF-8 text", path.display()))
}
