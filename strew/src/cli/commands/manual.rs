//! `completions` and `man`.

use std::path::Path;

use anyhow::{Context, Result};
use clap::CommandFactory;

use crate::cli::{Outcome, args::Cli, output, variables};

pub fn completions(shell: clap_complete::Shell) -> Result<Outcome> {
    let (all, mut script) = (Cli::command(), Vec::new());
    // The generators would offer hidden commands too.
    let shown = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut command = clap::Command::new("strew")
        .version(env!("CARGO_PKG_VERSION"))
        .args(all.get_arguments().cloned())
        .subcommands(shown);
    clap_complete::generate(shell, &mut command, "strew", &mut script);
    output::line(String::from_utf8_lossy(&script).trim_end());
    Ok(Outcome::Done)
}

pub fn man(folder: &Path) -> Result<Outcome> {
    let written = std::fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(variables::apply(Cli::command(), None), folder));
    written.with_context(|| format!("cannot write in {}", folder.display()))?;
    Ok(Outcome::Done)
}
