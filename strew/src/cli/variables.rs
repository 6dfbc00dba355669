//! Flags from the environment and from an env file. A flag beats a variable, which beats the file.

use std::{env, path::PathBuf};

use anyhow::Result;
use clap::{Arg, Command};
use strew_client::internal::Variables;
pub use strew_client::internal::read_text;

/// These flags have one variable for all commands.
const SHARED: [&str; 4] = ["tracker", "key", "zone", "log"];
/// All flags of these commands have a variable under the command's name.
const DAEMONS: [&str; 4] = ["tracker", "peer", "master", "worker"];

/// Makes each variable the default of its flag, and names it in the help.
pub fn apply(command: Command, variables: Option<&Variables>) -> Command {
    let bind = |daemon: Option<&str>, arg: Arg| {
        let Some(flag) = arg.get_long() else { return arg };
        let name = |prefix: &str| format!("STREW_{prefix}{flag}").to_uppercase().replace('-', "_");
        let own = daemon.map(|daemon| name(&format!("{daemon}_")));
        let names: Vec<_> = own.into_iter().chain(SHARED.contains(&flag).then(|| name(""))).collect();
        let Some(shown) = names.last() else { return arg };
        let help = format!("{} [env: {shown}]", arg.get_help().map(ToString::to_string).unwrap_or_default());
        match variables.and_then(|variables| variables.get(&names)) {
            Some(value) => arg.help(help).required(false).default_value(value),
            None => arg.help(help),
        }
    };
    command.mut_args(|arg| bind(None, arg)).mut_subcommands(|subcommand| {
        let daemon = DAEMONS.into_iter().find(|daemon| *daemon == subcommand.get_name());
        subcommand
            .mut_args(|arg| bind(daemon, arg))
            .mut_subcommands(|inner| inner.mut_args(|arg| bind(None, arg)))
    })
}

pub fn load() -> Result<Variables> {
    Ok(Variables::load(named_file())?)
}

/// The data folder of this node's daemon, if a variable names it.
pub fn peer_data_dir() -> Option<PathBuf> {
    load().ok()?.data_dir()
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
