//! What the tracker keeps of who has changed what. Entries are stored and sent by position, so only append variants.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Invalid, dest::Dest, invalid, keys::Author};

pub const MESSAGE_CHARS_MAX: usize = 1000;

/// What a command says about the change that it is about to ask for.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Annotation {
    pub message: Option<String>,
    /// A path, or a URL without its password and its query.
    pub source: Option<String>,
    /// Of a source on the Hub.
    pub commit: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// Entries count from 1.
    pub number: u64,
    pub unix_seconds: u64,
    pub author: Author,
    pub event: Event,
    pub verdict: Verdict,
    /// How it has ended, in words.
    pub remark: String,
}

/// What was asked for.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub command: Command,
    pub dest: Option<Dest>,
    /// What else it is about, such as a key, an application or a rate.
    pub subject: Option<String>,
    pub selector: Option<String>,
    pub version: Option<u64>,
    pub annotation: Annotation,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Command {
    Send,
    Switch,
    Remove,
    Cancel,
    Limit,
    Forget,
    Revoke,
    Submit,
    Kill,
    Drain,
    Restore,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Verdict {
    UnderWay,
    Done,
    /// On some of its nodes.
    Partial,
    Failed,
    Cancelled,
    /// The change stands, but nobody has followed it to its end.
    Unknown,
}

/// What stays with a version, also when its entry has left the history.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct VersionNote {
    pub holder: Option<String>,
    pub message: Option<String>,
}

/// Reads a `--message`. Its line ends and tabs become spaces.
pub fn parse_message(text: &str) -> Result<String, Invalid> {
    let message = Vec::from_iter(text.split_whitespace()).join(" ");
    if message.chars().count() > MESSAGE_CHARS_MAX {
        invalid!("a message has at most {MESSAGE_CHARS_MAX} characters");
    }
    Ok(message)
}

impl Annotation {
    pub fn with_message(message: Option<String>) -> Self {
        Self { message, ..Self::default() }
    }
}

impl Event {
    pub fn new(command: Command) -> Self {
        Self {
            command,
            dest: None,
            subject: None,
            selector: None,
            version: None,
            annotation: Annotation::default(),
        }
    }
}

impl Command {
    pub fn name(self) -> &'static str {
        match self {
            Self::Send => "send",
            Self::Switch => "switch",
            Self::Remove => "rm",
            Self::Cancel => "cancel",
            Self::Limit => "limit",
            Self::Forget => "forget",
            Self::Revoke => "revoke",
            Self::Submit => "submit",
            Self::Kill => "kill",
            Self::Drain => "drain",
            Self::Restore => "restore",
        }
    }
}

impl Verdict {
    pub fn of(done: usize, all: usize) -> Self {
        match done {
            0 => Self::Failed,
            _ if done < all => Self::Partial,
            _ => Self::Done,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::UnderWay => "under way",
            Self::Done => "done",
            Self::Partial => "partial",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
            Self::Unknown => "unknown",
        }
    }
}

/// The command and what it is about.
impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.command.name())?;
        if let Some(dest) = &self.dest {
            write!(f, " {dest}")?;
        }
        if let Some(subject) = &self.subject {
            write!(f, " {subject}")?;
        }
        self.version.map_or(Ok(()), |number| write!(f, " (version {number})"))
    }
}

/// One line for the log.
impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} by {}", self.event, self.author)?;
        let Event { selector, annotation: Annotation { message, source, commit }, .. } = &self.event;
        for (name, text) in
            [("nodes", selector), ("source", source), ("commit", commit), ("message", message)]
        {
            if let Some(text) = text {
                write!(f, ", {name} {text:?}")?;
            }
        }
        write!(f, ": {}", self.verdict.name())?;
        if self.remark.is_empty() { Ok(()) } else { write!(f, ", {}", self.remark) }
    }
}
