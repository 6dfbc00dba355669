//! `STREW_*` variables, and the files that people write by hand.

use std::{
    collections::BTreeMap,
    env,
    ffi::OsString,
    path::{Path, PathBuf},
};

use strew_protocol::{selector::Selector, small_file};

use crate::Error;

const SETTINGS_MEBIBYTES_MAX: u64 = 1;
/// Room for the most names that a selector can have, each of the greatest length.
const SELECTOR_MEBIBYTES_MAX: u64 = 64;

/// A variable beats the env file.
#[derive(Default)]
pub struct Variables {
    file: BTreeMap<String, String>,
}

impl Variables {
    pub fn load(named: Option<PathBuf>) -> Result<Self, Error> {
        let config = env::var_os("XDG_CONFIG_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(env::home_dir()?.join(".config")));
        let folders =
            config.into_iter().flat_map(|config| [config.join("strew"), config]).chain(["/etc/strew".into()]);
        let usual =
            || folders.map(|folder| folder.join("strew.env")).find(|path| std::fs::File::open(path).is_ok());
        let Some(path) = named.or_else(usual) else { return Ok(Self::default()) };
        let mut file = BTreeMap::new();
        // Line by line, so that an error names its line and never quotes a secret.
        for (number, line) in (1..).zip(read_text(&path)?.lines()).filter(|(_, line)| line.contains("STREW_"))
        {
            for pair in dotenvy::from_read_iter(line.trim().as_bytes()) {
                let advice = "write NAME=VALUE, with quotes around a value that holds spaces";
                file.extend([
                    pair.map_err(|_| Error::usage(format!("{}, line {number}: {advice}", path.display())))?
                ]);
            }
        }
        Ok(Self { file })
    }

    /// The first of these that is set.
    pub fn get(&self, names: &[impl AsRef<str>]) -> Option<OsString> {
        let names = || names.iter().map(AsRef::as_ref);
        let in_file = names().filter_map(|name| self.file.get(name)).map(OsString::from);
        // Kubernetes sets STREW_TRACKER_PORT=udp://… for a Service named strew-tracker.
        let is_meant = |value: &OsString| {
            let bytes = value.as_encoded_bytes();
            !(bytes.is_empty() || bytes.starts_with(b"tcp://") || bytes.starts_with(b"udp://"))
        };
        names().filter_map(env::var_os).chain(in_file).find(is_meant)
    }

    /// Of this node's daemon.
    pub fn data_dir(&self) -> Option<PathBuf> {
        self.get(&["STREW_PEER_DATA_DIR", "STREW_WORKER_DATA_DIR"]).map(PathBuf::from)
    }
}

/// Reads a file of settings that a person has written.
pub fn read_text(path: &Path) -> Result<String, Error> {
    small_file::read_text(path, SETTINGS_MEBIBYTES_MAX).map_err(Error::usage)
}

pub fn parse_selector(text: &str) -> Result<Selector, Error> {
    match text.strip_prefix('@') {
        Some(path) => small_file::read_text(path.as_ref(), SELECTOR_MEBIBYTES_MAX)
            .and_then(|text| Selector::from_lines(&text)),
        None => text.parse(),
    }
    .map_err(Error::usage)
}
