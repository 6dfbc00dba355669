//! What a node or `doctor` asks the resolver, in `Report::Mirror`, and what that answers. Append variants, as on the wire.
//!
//! No type that may hold a token can be printed.

use std::{ops::Range, sync::Arc};

use serde::{Deserialize, Serialize};
use strew_protocol::{Seconds, object::ObjectKey};

use crate::name::Request;

/// The most bytes of an object in one reply. More would hold up the orders behind it.
pub const RELAYED_BYTES_MAX: u64 = 512 << 10;
/// A node that asks for no more than this only wants to keep a client waiting, with the first bytes of its range.
pub const LEAD_BYTES_MAX: u64 = 4096;
pub const COMMIT_HEADER: &str = "x-repo-commit";
pub const DIGEST_HEADER: &str = "docker-content-digest";

/// The asker chooses the number, and the reply has the same.
pub type Numbered<T> = (u64, T);

#[derive(Clone, Serialize, Deserialize)]
pub enum Question {
    Resolve(Request),
    /// Where the object that a request names can be downloaded.
    Locate(Request),
    /// For a node that cannot download it.
    Relay {
        request: Request,
        size: u64,
        range: Range<u64>,
    },
    CheckUpstreams,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Answer(Arc<Answer>),
    Located { url: String, authorization: Option<String> },
    Bytes(Vec<u8>),
    Upstreams(Vec<UpstreamCheck>),
    Failed(String),
}

/// What the upstream has said about a name, in the form in which a client gets it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    pub status: u16,
    pub headers: Vec<(String, String)>,
    /// Of a listing, as a target on the mirror.
    pub next_page: Option<String>,
    pub body: Body,
    /// Unix time.
    pub asked_at: Seconds,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Body {
    Bytes(Vec<u8>),
    /// With a target on the mirror that will go on naming it when its branch moves.
    Object(ObjectKey, String),
    /// The mirror's own words, which each API wraps in its way.
    Problem(String),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct UpstreamCheck {
    pub name: String,
    pub url: String,
    pub problem: Option<String>,
}

impl Answer {
    pub fn new(status: u16, body: Body) -> Self {
        Self { status, headers: Vec::new(), next_page: None, body, asked_at: 0.0 }
    }

    pub fn problem(status: u16, why: impl ToString) -> Self {
        Self::new(status, Body::Problem(why.to_string()))
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(other, _)| other == name).map(|(_, value)| value.as_str())
    }

    pub fn set_header(&mut self, name: &str, value: impl ToString) {
        self.headers.retain(|(other, _)| other != name);
        self.headers.push((name.into(), value.to_string()));
    }

    pub fn is_success(&self) -> bool {
        self.status == 200
    }

    /// It says nothing about the name, only that the upstream cannot say now.
    pub fn is_outage(&self) -> bool {
        matches!(self.status, 408 | 429 | 500..)
    }
}

impl Reply {
    /// For a reply that is not the one that was hoped for.
    pub fn into_failure(self) -> String {
        if let Self::Failed(why) = self { why } else { "the tracker has given an unexpected answer".into() }
    }
}
