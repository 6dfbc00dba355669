//! The library's one error.

use std::{any::Any, fmt::Display};

use tokio::task::JoinError;

/// Its text says what failed, why, and what to try.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{text}")]
pub struct Error {
    kind: ErrorKind,
    text: String,
}

/// What a program may want to tell apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a setting is wrong, or is missing.
    Usage,
    /// The handle's value has been destroyed, or no node holds it any more.
    Destroyed,
    /// A send, a switch or a removal has reached some of its targets, but not all.
    Partial,
    /// Anything else. Later releases may give some of these a kind of their own.
    Other,
}

impl Error {
    /// What kind of error it is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn new(kind: ErrorKind, text: impl Display) -> Self {
        Self { kind, text: format!("{text:#}") }
    }

    pub(crate) fn usage(text: impl Display) -> Self {
        Self::new(ErrorKind::Usage, text)
    }

    pub(crate) fn failed(text: impl Display) -> Self {
        Self::new(ErrorKind::Other, text)
    }

    pub(crate) fn from_panic(payload: Box<dyn Any + Send>) -> Self {
        let text =
            payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        Self::failed(format!("a panic has ended the call: {}", text.unwrap_or("it has no message")))
    }

    pub(crate) fn from_task(error: JoinError) -> Self {
        error.try_into_panic().map_or_else(Self::failed, Self::from_panic)
    }
}
