//! Puts a file or a directory on N machines in the time of one copy.

#![warn(missing_docs)]

mod cli;
mod tabs;

/// Tabs of your own in a daemon's web UI. [`main_with_ui`] gives you the [`Ui`](ui::Ui).
pub mod ui {
    pub use strew_ui::{AttachError, Problem, Request, Tab, Ui};
}

/// Runs the `strew` command with this process's arguments. Call it first in `main`, outside any async runtime.
///
/// If the command serves a web UI, `started` gets that on a thread of its own, and may keep it to attach and
/// detach tabs at any time.
pub fn main_with_ui(started: impl FnOnce(ui::Ui) + Send + 'static) -> std::process::ExitCode {
    cli::main(Box::new(started))
}
