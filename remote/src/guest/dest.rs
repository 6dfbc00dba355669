//! Where a job's path leads on this host, and what may never be done there. Every call here blocks.

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail, ensure};

use crate::messages::{Inode, Job};

/// As in Linux.
const LINKS_MAX: usize = 40;

pub struct Dest {
    pub path: PathBuf,
    /// The path that was given, if that is a symlink and has been followed.
    pub link: Option<PathBuf>,
}

impl Dest {
    /// As scp does, a send goes where a symlink leads, also if nothing is there yet. Only `--force` by itself replaces the
    /// link, and spares what it leads to.
    pub fn find(job: &Job) -> Result<Self> {
        let given = crate::path::resolve(job.path.as_ref(), None)?;
        if !given.is_symlink() || job.force && !job.update {
            return Ok(Self { path: given, link: None });
        }
        let mut path = given.canonicalize().unwrap_or_else(|_| given.clone());
        for _ in 0..LINKS_MAX {
            let Ok(target) = path.read_link() else { break };
            path = path.with_file_name(target).components().collect();
        }
        ensure!(
            !path.is_symlink() && path.file_name().is_some(),
            "{} is a symlink that cannot be followed",
            given.display()
        );
        Ok(Self { path, link: Some(given) })
    }

    /// A send never changes its own source. Where another machine shares that, only comparing them tells for sure.
    pub fn is_source(&self, job: &Job) -> Result<bool> {
        let (Some(source), Some(found)) = (&job.source_inode, Inode::of(&self.path)) else {
            return Ok(false);
        };
        let is_source = found.is_surely(source);
        let would_lose_files = job.filters_source && job.force && !job.update && !is_source;
        if (is_source || found.is_likely(source)) && (job.alters_source || would_lose_files) {
            bail!("{} is the source itself there, which a send never changes", self.path.display());
        }
        Ok(is_source)
    }

    /// No flag lets a file take the place of a folder, nor anything that of a device. A symlink to a folder is a folder to
    /// its user.
    pub fn check_kind(&self, job: &Job) -> Result<()> {
        let shown = self.shown().display();
        if self.path.is_dir() && !job.is_tree() {
            bail!("{shown} exists and is not a file; {}", self.advise_inside(job));
        }
        // The shell has often made this of `~/`, which was meant as the place to put the directory in.
        if job.update {
            self.check_not_home(job)?;
        }
        let found = self.path.symlink_metadata();
        if found.is_ok_and(|found| !(found.is_file() || found.is_dir() || found.is_symlink())) {
            bail!("{shown} exists and is not a file; name another path");
        }
        Ok(())
    }

    pub fn check_not_home(&self, job: &Job) -> Result<()> {
        let home = env::home_dir().and_then(|home| home.canonicalize().ok());
        if home.is_some() && self.path.canonicalize().ok() == home {
            bail!(
                "{} is your home folder, and is never replaced; {}",
                self.shown().display(),
                self.advise_inside(job)
            );
        }
        Ok(())
    }

    pub fn shown(&self) -> &Path {
        self.link.as_ref().unwrap_or(&self.path)
    }

    pub fn advise_inside(&self, job: &Job) -> String {
        let example =
            job.source_name.as_ref().map(|name| format!(", such as {}", self.shown().join(name).display()));
        format!("name a path inside it{}", example.unwrap_or_default())
    }
}
