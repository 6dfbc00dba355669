//! Opens what a send reads, and names it.

use std::{
    io::IsTerminal,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use strew_client::internal::url_in;
use strew_peer::{
    ingest::Filter,
    origin::{Input, WalkOptions},
};
use strew_protocol::{
    Invalid,
    dest::{self, Dest},
    listing::as_path,
    spec::Plan,
};
use strew_sources::Pinned;

use super::warnings;
use crate::cli::{Usage, args, output, stop_signal};

const SKIPPED_SHOWN: usize = 10;

pub struct Opened {
    pub input: Input,
    pub plan: Plan,
    /// For a source on the Hub.
    pub pinned: Option<Pinned>,
}

impl args::Send {
    pub fn walk_options(&self) -> Result<WalkOptions, Usage> {
        Ok(WalkOptions {
            filter: Filter::new(&self.include, &self.exclude).map_err(|Invalid(why)| Usage(why))?,
            follows_links: self.follow_links,
            chmod: self.chmod.clone().unwrap_or_default(),
            drops_times: self.no_times,
        })
    }
}

pub async fn open(args: &args::Send) -> Result<Opened> {
    let is_stdin = args.source == Path::new("-");
    if is_stdin && std::io::stdin().is_terminal() {
        Err(Usage("standard input is a terminal; pipe the content in, or name a file".into()))?;
    }
    let options = args.walk_options()?;
    let open = async {
        let (mut input, pinned) = match url_in(&args.source) {
            Some(url) => url.open(&options.filter, args.expect_size.is_some()).await?,
            None if is_stdin => (Input::stdin()?, None),
            None => return anyhow::Ok((open_path(&args.source, options).await?, None)),
        };
        input.change_modes(&options.chmod);
        Ok((input, pinned))
    };
    let (mut input, pinned) = tokio::select! {
        opened = open => opened?,
        why = stop_signal(args.timeout)? => bail!("{why} while the source was being opened; nothing has changed"),
    };
    for (flag, patterns) in [("--exclude", &args.exclude), ("--include", &args.include)] {
        if input.tree().is_none() && !patterns.is_empty() {
            Err(Usage(format!("the source is a single file, and {flag} is for directories")))?;
        }
    }
    if !args.include.is_empty() && input.tree().is_some_and(|tree| tree.entries.is_empty()) {
        bail!("nothing in the source matches --include; nothing has changed");
    }
    if input.tree().is_some() && input.size() == Some(0) {
        let name = if args.source.is_dir() { args.source.display().to_string() } else { "the source".into() };
        output::note(&format!("warning: {name} is empty, or has only empty files; is a share not mounted?"));
    }
    if let Some(base) = &args.base {
        input.set_base(base).with_context(|| format!("cannot read {} (from --base)", base.display()))?;
    }
    if let Some(Pinned { commit, .. }) = &pinned {
        output::note(&format!("{} is commit {commit}.", args.source.display()));
    }
    args.expect_size.map(|size| input.expect_size(size)).transpose()?;
    Ok(Opened { plan: args.tuning.plan(&input)?, input, pinned })
}

pub async fn open_path(path: &Path, options: WalkOptions) -> Result<Input> {
    let source = path.to_owned();
    let input = tokio::task::spawn_blocking(move || Input::open(&source, &options)).await??;
    let skipped = input.tree().map_or(&[][..], |tree| &tree.skipped);
    for name in skipped.iter().take(SKIPPED_SHOWN) {
        output::note(&format!(
            "warning: skipping {:?}, which is a socket, a device or a named pipe",
            path.join(as_path(name))
        ));
    }
    if skipped.len() > SKIPPED_SHOWN {
        output::note(&format!("warning: skipping {} more of those", skipped.len() - SKIPPED_SHOWN));
    }
    warnings::warn_of_dead_links(path, &input);
    Ok(input)
}

impl args::Tuning {
    pub fn plan(&self, input: &Input) -> Result<Plan, Usage> {
        let usual = input.plan(self.strategy);
        let plan = Plan {
            block_size: self.block_size.unwrap_or(usual.block_size),
            max_degree: self.max_degree.unwrap_or(usual.max_degree),
            max_rate: self.max_rate,
            compress: self.compress,
            ..usual
        };
        plan.check().map(|()| plan).map_err(|error| Usage(error.0))
    }
}

impl Opened {
    /// As [`last_name`]. Only the Hub knows where a revision ends and a path begins.
    pub fn last_name(&self, source: &Path) -> Result<Dest, Usage> {
        match &self.pinned {
            Some(pinned) => pinned.last_name.parse().map_err(|_| nameless_url()),
            None => last_name(source),
        }
    }

    /// A file goes into a dest that is written as a folder, and never takes its place.
    pub fn place_inside(&self, dest: &Path, source: &Path) -> Result<PathBuf, Usage> {
        if self.input.tree().is_some() || !dest::is_written_as_folder(dest) {
            return Ok(dest.into());
        }
        let nameless =
            |_| Usage(format!("the source has no name of its own, so add a name to {}", dest.display()));
        Ok(dest.join(self.last_name(source).map_err(nameless)?.as_str()))
    }
}

pub fn last_name(source: &Path) -> Result<Dest, Usage> {
    match url_in(source) {
        _ if source == Path::new("-") => Err(Usage("standard input has no name; give --dest".into())),
        Some(url) => url.last_name().and_then(|name| name.parse().ok()).ok_or_else(nameless_url),
        None => default_dest(source),
    }
}

fn nameless_url() -> Usage {
    Usage("the URL ends in no name that will do as a dest; give --dest".into())
}

/// `.` and `..` stand for their folders' names.
pub fn default_dest(source: &Path) -> Result<Dest, Usage> {
    let named =
        if source.file_name().is_some() { source.into() } else { source.canonicalize().unwrap_or_default() };
    let name = named.file_name().and_then(|name| name.to_str()).and_then(|name| name.parse().ok());
    name.ok_or_else(|| Usage(format!("the name of {} will not do as a dest; give --dest", source.display())))
}
