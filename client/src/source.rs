//! Opens what a send reads.

use std::path::{Path, PathBuf};

use strew_peer::{
    ingest::{Filter, Pattern},
    origin::{Input, WalkOptions},
};
use strew_sources::{Pinned, Url};

use crate::{Error, blocking};

/// As the caller has written it.
#[derive(Default)]
pub struct Source {
    pub path: PathBuf,
    pub includes: Vec<String>,
    pub excludes: Vec<String>,
    pub follows_links: bool,
    pub chmod: Option<String>,
    pub drops_times: bool,
    pub base: Option<PathBuf>,
    pub size: Option<u64>,
}

impl Source {
    pub async fn open(&self) -> Result<(Input, Option<Pinned>), Error> {
        let options = self.walk_options().map_err(Error::usage)?;
        let (mut input, pinned) = match url_in(&self.path) {
            Some(url) => {
                let (mut input, pinned) =
                    url.open(&options.filter, self.size.is_some()).await.map_err(Error::failed)?;
                input.change_modes(&options.chmod);
                (input, pinned)
            }
            None => {
                let path = self.path.clone();
                (blocking(move || Input::open(&path, &options)).await?.map_err(Error::failed)?, None)
            }
        };
        match input.tree() {
            _ if self.includes.is_empty() => {}
            None => {
                return Err(Error::usage("the source is a single file, and `include` is for directories"));
            }
            Some(tree) if tree.entries.is_empty() => {
                return Err(Error::failed("nothing in the source matches `include`; nothing has changed"));
            }
            Some(_) => {}
        }
        if let Some(base) = &self.base {
            let unreadable =
                |error| Error::failed(format!("cannot read the base {}: {error}", base.display()));
            input.set_base(base).map_err(unreadable)?;
        }
        if let Some(size) = self.size {
            input.expect_size(size).map_err(Error::failed)?;
        }
        Ok((input, pinned))
    }

    fn walk_options(&self) -> anyhow::Result<WalkOptions> {
        let patterns =
            |globs: &[String]| globs.iter().map(|glob| glob.parse()).collect::<Result<Vec<Pattern>, _>>();
        Ok(WalkOptions {
            filter: Filter::new(&patterns(&self.includes)?, &patterns(&self.excludes)?)?,
            follows_links: self.follows_links,
            chmod: self.chmod.as_deref().map(str::parse).transpose()?.unwrap_or_default(),
            drops_times: self.drops_times,
        })
    }
}

/// What a file at this path or URL is called.
pub fn last_name(source: &Path) -> Option<String> {
    match url_in(source) {
        Some(url) => url.last_name(),
        None => Some(source.file_name()?.to_str()?.into()),
    }
}

pub fn url_in(source: &Path) -> Option<Url> {
    source.to_str().and_then(Url::recognise)
}
