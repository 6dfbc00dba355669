//! The keyword arguments of the package's functions, which it passes on in dicts.

use std::{path::PathBuf, time::Duration};

use pyo3::prelude::*;
use strew_client::{Client, Remove, SendPath, Switch};

use crate::errors::UsageError;

/// The package looks at each node's result itself, so each of these allows a partial one.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct ChangeOptions {
    dest: String,
    to: String,
    exceptions: Vec<String>,
    message: Option<String>,
    force: bool,
    together: bool,
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct SendOptions {
    include: Vec<String>,
    exclude: Vec<String>,
    keep: Option<u32>,
    once: bool,
    follow_links: bool,
    chmod: Option<String>,
    no_times: bool,
    base: Option<PathBuf>,
    expect_size: Option<u64>,
    max_rate: Option<u64>,
    stall_timeout: Option<f64>,
}

impl ChangeOptions {
    pub fn send(self, client: &Client, source: PathBuf) -> SendPath {
        let send = client.send(source, self.dest, self.to).force(self.force).together(self.together);
        let send = self.exceptions.into_iter().fold(send, SendPath::except);
        self.message.into_iter().fold(send, SendPath::message).allow_partial(true)
    }

    pub fn switch(self, client: &Client, number: Option<u64>) -> Switch {
        let switch = match number {
            Some(number) => client.switch(self.dest, number, self.to),
            None => client.switch_to_previous(self.dest, self.to),
        };
        let switch = self
            .exceptions
            .into_iter()
            .fold(switch.force(self.force).together(self.together), Switch::except);
        self.message.into_iter().fold(switch, Switch::message).allow_partial(true)
    }

    pub fn rm(self, client: &Client) -> Remove {
        let remove = self.exceptions.into_iter().fold(client.rm(self.dest, self.to), Remove::except);
        self.message.into_iter().fold(remove, Remove::message).allow_partial(true)
    }
}

impl SendOptions {
    pub fn apply(self, send: SendPath) -> PyResult<SendPath> {
        let stall_timeout = self.stall_timeout.map(Duration::try_from_secs_f64).transpose();
        let stall_timeout =
            stall_timeout.map_err(|_| UsageError::new_err("stall_timeout is a number of seconds"))?;
        let mut send = send.once(self.once).follow_links(self.follow_links).no_times(self.no_times);
        send = self.include.into_iter().fold(send, SendPath::include);
        send = self.exclude.into_iter().fold(send, SendPath::exclude);
        send = self.keep.into_iter().fold(send, SendPath::keep);
        send = self.chmod.into_iter().fold(send, SendPath::chmod);
        send = self.base.into_iter().fold(send, SendPath::base);
        send = self.expect_size.into_iter().fold(send, SendPath::expect_size);
        send = self.max_rate.into_iter().fold(send, SendPath::max_rate);
        Ok(stall_timeout.into_iter().fold(send, SendPath::stall_timeout))
    }
}
